"""Quantiles of many distributions that are known only through their CDFs."""

from collections.abc import Callable

import numpy as np
from scipy.optimize.elementwise import bracket_root, find_root

# The half-width of the first bracket, relative to its center. It doubles until it holds the root.
_INITIAL_RELATIVE_WIDTH = 0.01
# The error of the CDF at a quantile, relative to the tail probability.
_TOLERANCE = 1e-9
# The root finder's iteration limit. It ends the bisection toward a discrete CDF's jump at zero.
_MAX_ITERATION_COUNT = 100


def invert_cdf(
    compute_cdf: Callable[[np.ndarray, np.ndarray], np.ndarray],
    levels: np.ndarray,
    centers: np.ndarray,
) -> np.ndarray:
    """Return the value at which each CDF reaches its level, or NaN if there is no such value.

    `levels` and `centers`, where the search starts, are vectors over the distributions.
    `compute_cdf(y, indices)` evaluates the distributions `indices` at the vector `y`.
    """

    def compute_residual(y: np.ndarray, float_indices: np.ndarray) -> np.ndarray:
        indices = np.broadcast_to(float_indices, y.shape).astype(int).ravel()
        level = levels[indices]
        residual = (compute_cdf(y.ravel(), indices) - level) / np.minimum(level, 1 - level)
        return residual.reshape(y.shape)

    quantiles = np.full(len(centers), np.nan)
    is_finite = np.isfinite(centers)
    if not is_finite.any():
        return quantiles
    arguments = (np.flatnonzero(is_finite).astype(float),)
    starts = centers[is_finite]
    widths = np.where(starts == 0, 1.0, _INITIAL_RELATIVE_WIDTH * np.abs(starts))
    with np.errstate(all="ignore"):
        search = bracket_root(compute_residual, starts - widths, starts + widths, args=arguments)
        root = find_root(
            compute_residual,
            search.bracket,
            args=arguments,
            tolerances={"fatol": _TOLERANCE},
            maxiter=_MAX_ITERATION_COUNT,
        )
    # At a jump, the CDF has reached the level only at the upper end of the bracket.
    values = np.where(np.abs(root.f_x) <= _TOLERANCE, root.x, root.bracket[1])
    is_found = search.success & np.isfinite(root.f_bracket).all(axis=0)
    quantiles[is_finite] = np.where(is_found, values, np.nan)
    return quantiles
