"""Worked examples that reproduce published studies on synthetic data."""
