"""Propagation, tolerance limits and exceedance probabilities."""
