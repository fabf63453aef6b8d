"""Observation models: the distribution of the readings given the simulator's output."""
