"""Adaptive importance sampling, with a mixture whose components can follow curved ridges."""
