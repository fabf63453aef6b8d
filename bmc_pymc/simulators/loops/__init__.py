"""Trace simulators that contain loops, by recording their scalar operations on a tape."""
