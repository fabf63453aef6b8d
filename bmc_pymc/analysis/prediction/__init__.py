"""Predictions and synthetic data from a fitted model."""
