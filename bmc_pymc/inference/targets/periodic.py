"""Coordinates in which the density repeats, because PyMC's circular transform wraps an angle."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

# A window is a smooth factor of the density, near 1 within one period of an angle and near 0
# outside it. It falls from 1 to 0 over a few times this many radians.
WINDOW_EDGE_WIDTH = 0.25


def wrap_angles(points: np.ndarray, center: np.ndarray, is_periodic: np.ndarray) -> np.ndarray:
    """Move each periodic coordinate of `points` by whole periods to within π of `center`."""
    period_counts = np.where(is_periodic, np.round((points - center) / (2 * np.pi)), 0)
    return points - 2 * np.pi * period_counts


def build_log_window(angle: Variable, center: np.ndarray) -> Variable:
    """Return the log of a smooth window of one period around `center`, up to a constant.

    The window is the difference of two logistic functions that are 2π apart, so its copies at all
    whole periods sum to a constant. Multiplying by it leaves the distribution of the wrapped angle
    unchanged, and makes the density integrable.
    """
    offset = angle - center
    below, above = ((sign * offset - np.pi) / WINDOW_EDGE_WIDTH for sign in (-1, 1))
    return -(pt.softplus(below) + pt.softplus(above)).sum()
