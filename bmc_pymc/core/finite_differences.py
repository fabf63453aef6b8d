"""Finite differences that tolerate a function that fails on one side of a point."""

from collections.abc import Callable
from typing import Any

import numpy as np

# A function that takes the indices of some directions and a sign, and returns the quotients
# `(f(x + sign * step) - f(x)) / (sign * step)`, over (direction, output). A failure gives NaN.
type Quotients = Callable[[np.ndarray, int], np.ndarray]

# The relative tolerance of `is_step_resolved`. The changes of a smooth function over two successive
# small steps agree to this fraction.
_MAX_DIFFERENCE_MISMATCH = 0.01


def compute_forward_difference(
    function: Callable[[Any], Any], x: Any, value: Any, step: Any
) -> Any:
    """Return the slope from `value = function(x)` to `x + step`, of arrays or of graphs."""
    return (function(x + step) - value) / step


def is_step_resolved(
    function: Callable[[np.ndarray], np.ndarray], x: np.ndarray, value: np.ndarray, step: np.ndarray
) -> bool:
    """Return whether two successive steps from `value = function(x)` change it equally.

    If they do not, a difference over `step` measures rounding or a solver's error, not a slope.
    The result is also False if the first step does not change the value at all.
    """
    values = [value, function(x + step), function(x + 2 * step)]
    first_difference, second_difference = np.nan_to_num(np.diff(values, axis=0))
    mismatch = np.linalg.norm(second_difference - first_difference)
    return bool(mismatch < _MAX_DIFFERENCE_MISMATCH * np.linalg.norm(first_difference))


def compute_one_sided_slopes(
    compute_quotients: Quotients,
    direction_count: int,
    required_outputs: np.ndarray | slice = slice(None),
) -> np.ndarray:
    """Return forward differences over (direction, output), at one evaluation for each direction.

    A direction in which any of the `required_outputs` is not finite gets a backward difference.
    A slope that is still not finite is 0.
    """
    with np.errstate(all="ignore"):
        slopes = np.array(compute_quotients(np.arange(direction_count), 1))
        failed_indices = np.flatnonzero(~np.isfinite(slopes[:, required_outputs]).all(axis=1))
        if len(failed_indices):
            slopes[failed_indices] = compute_quotients(failed_indices, -1)
    return np.where(np.isfinite(slopes), slopes, 0.0)


def compute_central_slopes(compute_quotients: Quotients, direction_count: int) -> np.ndarray:
    """Return central differences over (direction, output), at two evaluations for each direction.

    An output that is not finite on one side gets a one-sided difference, and on both sides 0.
    """
    with np.errstate(all="ignore"):
        sides = np.array([compute_quotients(np.arange(direction_count), sign) for sign in (1, -1)])
    is_finite = np.isfinite(sides)
    return np.where(is_finite, sides, 0.0).sum(axis=0) / is_finite.sum(axis=0).clip(1)


def compute_central_gradient(
    function: Callable[[np.ndarray], np.ndarray], points: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Return the gradient of a batched scalar function at points over (point, coordinate).

    A coordinate whose element of `steps` is 0 is not varied, and gets a gradient of 0.
    """
    coordinates = np.flatnonzero(steps)
    values = function(points)

    def compute_quotients(indices: np.ndarray, sign: int) -> np.ndarray:
        varied = coordinates[indices]
        shifted = points + sign * np.diag(steps)[varied, None]
        shifted_values = function(shifted.reshape(-1, points.shape[1])).reshape(shifted.shape[:2])
        return (shifted_values - values) / (sign * steps[varied, None])

    gradient = np.zeros(points.shape)
    gradient[:, coordinates] = compute_central_slopes(compute_quotients, len(coordinates)).T
    return gradient
