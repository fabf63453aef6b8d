"""The test of whether two points belong to separate modes."""

from collections.abc import Callable

import numpy as np


def measure_valley_depth(
    compute_logp: Callable[[np.ndarray], np.ndarray],
    first: np.ndarray,
    second: np.ndarray,
    end_logp: np.ndarray | float,
    probe_count: int = 5,
) -> np.ndarray:
    """Return how far the log density falls below `end_logp` on the segment between two points.

    `first` and `second` may be batches of points, over (pair, coordinate). `compute_logp` is called
    on one such batch for each of `probe_count` evenly spaced interior positions.
    """
    interior = np.linspace(np.atleast_2d(first), np.atleast_2d(second), probe_count + 2)[1:-1]
    lowest_logp = np.min([compute_logp(points) for points in interior], axis=0)
    return (end_logp - lowest_logp).reshape(first.shape[:-1])
