"""Comparison of two calls of one simulator, which is required to repeat to six digits only."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

# The largest relative difference between two calls that counts as a repeat. One unit of the sixth
# significant digit is up to 1e-5 of a value. The same bound is 7 standard deviations of the
# difference between two calls that each have a relative error of 1e-6.
REPEAT_TOLERANCE = 1e-5
# Jitter is the variation of a simulator's output between calls with the same arguments. It is
# measured as the range (maximum minus minimum) of the outputs of this many calls.
_JITTER_CALL_COUNT = 6
# The bound on the jitter is this multiple of that range. If the jitter is normal, the difference
# between two later calls exceeds the bound about once in 100,000 comparisons.
_JITTER_RANGE_MULTIPLE = 10


def compute_magnitude(outputs: ArrayLike) -> float:
    """Return the largest finite absolute value of `outputs`, or 0 if none is finite."""
    values = np.asarray(outputs, dtype=float)
    return float(np.abs(values[np.isfinite(values)]).max(initial=0.0))


def estimate_jitter(run_simulator: Callable[[], np.ndarray]) -> np.ndarray:
    """Call `run_simulator` repeatedly, and return each row's bound on the difference of two calls.

    The bound is zero if all calls are identical, and at most the sixth significant digit of the
    largest output.
    """
    outputs = np.array([run_simulator() for _ in range(_JITTER_CALL_COUNT)])
    outputs = np.where(np.isfinite(outputs).all(axis=0), outputs, 0.0)
    ranges = np.ptp(outputs, axis=0)
    if not ranges.any():
        return ranges
    magnitudes = np.abs(outputs).max(axis=0)
    # A rounded output can repeat by chance, so each row gets at least the mean relative range.
    ranges = np.maximum(ranges, magnitudes * ranges.sum() / magnitudes.sum())
    return np.minimum(_JITTER_RANGE_MULTIPLE * ranges, REPEAT_TOLERANCE * magnitudes.max())


def outputs_repeat(first: ArrayLike, second: ArrayLike, magnitude: float = 0.0) -> bool:
    """Return whether two outputs for the same arguments are equal to six significant digits.

    The tolerance is relative to the largest output, because a solver's error does not vanish
    where its output crosses zero. Compare quantities that have different units separately.

    Parameters
    ----------
    first, second
        The outputs. They must have the same shape, and NaN or infinity at the same indices.
    magnitude
        The typical size of the simulator's outputs, if `first` may be much smaller than that.
    """
    first = np.asarray(first, dtype=float)
    second = np.asarray(second, dtype=float)
    if first.shape != second.shape:
        return False
    absolute_tolerance = REPEAT_TOLERANCE * max(magnitude, compute_magnitude(first))
    return bool(
        np.allclose(first, second, rtol=REPEAT_TOLERANCE, atol=absolute_tolerance, equal_nan=True)
    )
