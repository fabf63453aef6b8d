"""Checks, predictions, margins, sensitivity and validation of a fitted model."""
