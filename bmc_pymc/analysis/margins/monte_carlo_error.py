"""The Monte Carlo standard error of a summary over the epistemic draws.

It has two parts. The outer error comes from the finite number of draws, which are treated as
independent. The inner error comes from the finite aleatory sample of each draw.
"""

import numpy as np
from scipy.special import ndtri

# The draws near a quantile are those whose levels are within this distance of its level.
_LEVEL_WINDOW = 0.05
# The slope of the quantile function is a finite difference over this many standard errors of the
# level, on each side.
_SLOPE_STEP_COUNT = 2


def select_near_levels(array: np.ndarray, values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the median of `array` over the draws near each quantile of `values`.

    Both are over (draw, output), and the result is over (level, output).
    """
    sorted_array = np.take_along_axis(array, values.argsort(axis=0), axis=0)
    window_levels = levels[:, None] + [-_LEVEL_WINDOW, _LEVEL_WINDOW]
    windows = (len(values) * window_levels).astype(int).clip(0)
    return np.array([np.median(sorted_array[first : last + 1], axis=0) for first, last in windows])


@np.errstate(invalid="ignore")
def compute_quantile_errors(
    values: np.ndarray, inner_errors: np.ndarray, levels: np.ndarray, is_shared: np.ndarray | bool
) -> np.ndarray:
    """Return the standard errors of the quantiles of `values`, over (level, output).

    `values` and their `inner_errors` are over (draw, output). `is_shared` says, for each output,
    whether all draws used the same aleatory sample.
    """
    level_errors = np.sqrt(levels * (1 - levels) / len(values))
    low_levels = (levels - _SLOPE_STEP_COUNT * level_errors).clip(0)
    high_levels = (levels + _SLOPE_STEP_COUNT * level_errors).clip(max=1)
    low, high = np.quantile(values, [low_levels, high_levels], axis=0)
    slopes = (high - low) / (high_levels - low_levels)[:, None]
    outer_errors = slopes * level_errors[:, None]
    # A shared inner error shifts the quantile. Independent ones are part of the draws' scatter,
    # and so of the outer error, but they also move the quantile away from the median.
    local_errors = select_near_levels(inner_errors, values, levels)
    z_scores = ndtri(levels)[:, None]
    local_sds = slopes * np.exp(-(z_scores**2) / 2) / np.sqrt(2 * np.pi)
    biases = z_scores * (local_sds - np.sqrt((local_sds**2 - local_errors**2).clip(0)))
    return np.hypot(outer_errors, np.where(is_shared, local_errors, biases))


def compute_mean_error(
    values: np.ndarray, inner_errors: np.ndarray, is_shared: np.ndarray | bool
) -> np.ndarray:
    """Return the standard error of the mean, with the arguments of `compute_quantile_errors`."""
    outer_error = values.std(axis=0) / np.sqrt(len(values))
    return np.hypot(outer_error, is_shared * inner_errors.mean(axis=0))


def distribute_probability_error(rms_error: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return each draw's inner error, given their root mean square, as if they were binomial."""
    variances = (probabilities * (1 - probabilities)).clip(0)
    mean_variance = variances.mean(axis=0)
    with np.errstate(invalid="ignore"):  # The error from a single component is infinite.
        return rms_error * np.sqrt(variances / np.where(mean_variance > 0, mean_variance, 1))
