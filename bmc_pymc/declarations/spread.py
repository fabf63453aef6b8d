"""Measures of spread that exist for heavy tails too, and a floor for dividing by one."""

import numpy as np

# The probabilities one sd below the mean of a normal distribution, at it, and one sd above it.
ONE_SD_PROBABILITIES = (0.16, 0.5, 0.84)
# A floor on a norm, an sd or a variance that may be zero, so that dividing by it is defined.
MIN_DIVISOR = 1e-300


def estimate_robust_sd(draws: np.ndarray) -> np.ndarray:
    """Return half the width of the central 68% interval of `draws`, along their last axis."""
    lower, _, upper = np.quantile(draws, ONE_SD_PROBABILITIES, axis=-1)
    return (upper - lower) / 2
