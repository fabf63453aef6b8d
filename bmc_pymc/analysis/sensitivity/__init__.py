"""Global sensitivity analysis."""
