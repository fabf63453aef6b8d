"""Utilities that do not depend on calibration: errors, files, processes and numerics."""
