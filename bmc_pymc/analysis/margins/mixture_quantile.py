"""One quantile of each of many Gaussian mixtures.

The root finder is compiled, because a summary solves mixtures of up to 60 million components in
all. SciPy's `find_root` would use no derivative, and allocate an array of that size per iteration.
"""

import math

import numpy as np

from bmc_pymc.backend.kernel import jit

# Beyond this many sds, a normal CDF is 0 or 1 to double precision.
_MAX_Z_SCORE = 9.0
# The root finder's tolerance, relative to the initial bracket's width or to the tail probability.
# It is far below the Monte Carlo error of a quantile.
_TOLERANCE = 1e-6
# After this many iterations, every other iteration bisects, which guarantees convergence.
_NEWTON_ITERATION_COUNT = 8
_MAX_ITERATION_COUNT = 100
# With these coefficients of a polynomial p, highest power first, the normal tail beyond z >= 0 is
# p(z)^-16 / 2 to within 1.5e-7 (Abramowitz and Stegun, 26.2.19). Unlike `erfc`, it uses SIMD.
_TAIL_COEFFICIENTS = (
    5.383e-6,
    4.88906e-5,
    3.80036e-5,
    0.0032776263,
    0.0211410061,
    0.049867347,
    1.0,
)
_TAIL_EXPONENT = 16
# That error is negligible beside a tail probability of at least this.
_MIN_APPROXIMATED_TAIL = 0.005


@jit
def _sum_exact_cdfs(value: float, mean: np.ndarray, sd: np.ndarray) -> tuple[float, float]:
    """Return the sums of the components' CDFs and of their densities at `value`."""
    cdf = 0.0
    density = 0.0
    for j in range(len(mean)):
        z_score = (value - mean[j]) / sd[j]
        if abs(z_score) < _MAX_Z_SCORE:
            cdf += 0.5 * math.erfc(-z_score / math.sqrt(2))
            density += math.exp(-z_score * z_score / 2) / (math.sqrt(2 * math.pi) * sd[j])
        else:
            cdf += z_score > 0
    return cdf, density


@jit
def _sum_approximate_cdfs(value: float, mean: np.ndarray, sd: np.ndarray) -> tuple[float, float]:
    """Return what `_sum_exact_cdfs` does, from a polynomial."""
    c6, c5, c4, c3, c2, c1, c0 = _TAIL_COEFFICIENTS
    cdf = 0.0
    density = 0.0
    for j in range(len(mean)):
        inverse_sd = 1 / sd[j]
        z_score = (value - mean[j]) * inverse_sd
        is_near = abs(z_score) < _MAX_Z_SCORE
        z = abs(z_score) if is_near else _MAX_Z_SCORE
        reciprocal = 1 / (c0 + z * (c1 + z * (c2 + z * (c3 + z * (c4 + z * (c5 + z * c6))))))
        derivative = c1 + z * (2 * c2 + z * (3 * c3 + z * (4 * c4 + z * (5 * c5 + z * 6 * c6))))
        square = reciprocal * reciprocal
        fourth_power = square * square
        eighth_power = fourth_power * fourth_power
        tail = 0.5 * eighth_power * eighth_power
        cdf += 1 - tail if z_score > 0 else tail
        density += _TAIL_EXPONENT * tail * reciprocal * derivative * inverse_sd if is_near else 0.0
    return cdf, density


@jit
def _solve_quantile(
    mean: np.ndarray, sd: np.ndarray, level: float, low: float, high: float, start: float
) -> float:
    """Return one mixture's quantile, by Newton's method safeguarded with bisection."""
    tail_probability = min(level, 1 - level)
    quantile = start
    lower = low
    upper = high
    for iteration in range(_MAX_ITERATION_COUNT):
        if not upper - lower > _TOLERANCE * (high - low):
            break
        if tail_probability >= _MIN_APPROXIMATED_TAIL:
            cdf, slope = _sum_approximate_cdfs(quantile, mean, sd)
        else:
            cdf, slope = _sum_exact_cdfs(quantile, mean, sd)
        residual = cdf - level * len(mean)
        if abs(residual) < _TOLERANCE * len(mean) * tail_probability:
            break
        if residual < 0:
            lower = quantile
        else:
            upper = quantile
        newton_point = quantile - residual / slope
        # Narrow components make the CDF a step function, on which Newton's method can stall.
        may_use_newton = iteration < _NEWTON_ITERATION_COUNT or iteration % 2 == 0
        is_newton_valid = may_use_newton and lower < newton_point < upper
        quantile = newton_point if is_newton_valid else (lower + upper) / 2
    return quantile


@jit
def solve_mixture_quantiles(
    mean: np.ndarray, sd: np.ndarray, level: float, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Return the `level` quantile of each mixture.

    `mean` and `sd` are over (mixture, component). `low` and `high` bracket each quantile, and a
    NaN bracket gives NaN.
    """
    quantiles = (low + high) / 2
    for i in range(len(mean)):
        quantiles[i] = _solve_quantile(mean[i], sd[i], level, low[i], high[i], quantiles[i])
    return quantiles


@jit
def summarize_finite_mixtures(
    mean: np.ndarray, sd: np.ndarray, level: float, z_score: float
) -> np.ndarray:
    """Return the `level` quantile, the mean and the variance, over (statistic, mixture).

    `mean` is finite and `sd` is positive, both over (mixture, component). `z_score` is the standard
    normal quantile at `level`.
    """
    mixture_count, component_count = mean.shape
    statistics = np.empty((3, mixture_count))
    for i in range(mixture_count):
        center = mean[i].sum() / component_count
        variance = 0.0
        for j in range(component_count):
            variance += ((mean[i, j] - center) ** 2 + sd[i, j] ** 2) / component_count
        # The components' quantiles bracket the mixture's.
        low = np.inf
        high = -np.inf
        for j in range(component_count):
            low = min(low, mean[i, j] + z_score * sd[i, j])
            high = max(high, mean[i, j] + z_score * sd[i, j])
        start = min(max(center + z_score * math.sqrt(variance), low), high)
        statistics[0, i] = _solve_quantile(mean[i], sd[i], level, low, high, start)
        statistics[1, i] = center
        statistics[2, i] = variance
    return statistics
