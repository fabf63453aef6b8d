"""Pareto-smoothed importance sampling (PSIS) for leave-one-out cross-validation (LOO).

The results equal those of `arviz.loo`, which loops over the readings in Python. This module
processes many readings at once, and sorts only the tail of each reading's importance ratios.

The method is that of Vehtari, Simpson, Gelman, Yao and Gabry (2024), "Pareto smoothed importance
sampling", Journal of Machine Learning Research 25(72).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import exprel, softmax

from bmc_pymc.analysis.validation.threads import process_chunks

# The tail has `_TAIL_FACTOR * sqrt(draw_count / relative_ess)` draws. Up to `_SMALL_ESS` effective
# draws, it has `_SMALL_SAMPLE_TAIL_FRACTION` of the draws instead.
_TAIL_FACTOR = 3
_SMALL_ESS = 225
_SMALL_SAMPLE_TAIL_FRACTION = 0.2
_MIN_TAIL_LENGTH = 5
# The generalized Pareto fit integrates over a grid of this many points, plus the square root of the
# tail's length. The grid's prior has the scale 1 / (`_GRID_PRIOR_FACTOR` * the first quartile).
_MIN_GRID_POINT_COUNT = 30
_GRID_PRIOR_FACTOR = 3
# The fitted shape k is shrunk to `_PRIOR_SHAPE` with the weight of `_PRIOR_DRAW_COUNT` draws.
_PRIOR_SHAPE = 0.5
_PRIOR_DRAW_COUNT = 10
# The estimate is unreliable above this shape, however many draws there are.
_MAX_RELIABLE_SHAPE = 0.7
# The range of |log(product)| in which a product of factors `1 + x` keeps ten significant digits.
# Below it the factors are rounded to 1, and above it the product overflows or underflows.
_MIN_LOG_PRODUCT = 1e-3
_MAX_LOG_PRODUCT = 700


@dataclass(frozen=True)
class PointwiseLoo:
    """Each reading's expected log predictive density `elpd`, and the shape of its ratios' tail.

    `pareto_k` is NaN where the tail has too many ties to be fitted.
    """

    elpd: np.ndarray
    pareto_k: np.ndarray
    draw_count: int

    @property
    def unreliable_count(self) -> int:
        """The number of readings whose tail is too heavy for `draw_count` draws."""
        max_shape = min(1 - 1 / np.log10(max(self.draw_count, 2)), _MAX_RELIABLE_SHAPE)
        return int((self.pareto_k > max_shape).sum())


def compute_pointwise_loo(log_likelihood: np.ndarray, relative_ess: float) -> PointwiseLoo:
    """Return the LOO terms of `log_likelihood`, which is over (draw, reading)."""
    draw_count, reading_count = log_likelihood.shape
    tail_length = _choose_tail_length(draw_count, relative_ess)
    elpd = np.empty(reading_count)
    pareto_k = np.empty(reading_count)

    def fill_chunk(chunk: slice) -> None:
        log_ratios = np.negative(log_likelihood[:, chunk].T, order="C")
        elpd[chunk], pareto_k[chunk] = _smooth_and_average(log_ratios, tail_length)

    process_chunks(fill_chunk, reading_count, draw_count)
    return PointwiseLoo(elpd, pareto_k, draw_count)


def _choose_tail_length(draw_count: int, relative_ess: float) -> int:
    length = _SMALL_SAMPLE_TAIL_FRACTION * draw_count
    if draw_count * relative_ess > _SMALL_ESS:
        length = _TAIL_FACTOR * np.sqrt(draw_count / relative_ess)
    return max(int(length), _MIN_TAIL_LENGTH)


@np.errstate(all="ignore")
def _smooth_and_average(log_ratios: np.ndarray, tail_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the elpd and the Pareto k of each row of `log_ratios`, which is overwritten."""
    max_log_ratios = log_ratios.max(axis=1)
    log_ratios -= max_log_ratios[:, None]
    body_length = log_ratios.shape[1] - tail_length
    if body_length < 1:
        elpd = -np.log(np.exp(log_ratios).mean(axis=1)) - max_log_ratios
        return elpd, np.full(len(elpd), np.nan)
    log_ratios.partition(body_length - 1, axis=1)
    log_cutoff = log_ratios[:, body_length - 1, None]
    log_tail = np.sort(log_ratios[:, body_length:], axis=1)
    shape, scale = _fit_generalized_pareto(-np.exp(log_tail) * np.expm1(log_cutoff - log_tail))

    exponential_quantiles = -np.log1p(-(np.arange(tail_length) + 0.5) / tail_length)
    excess = scale[:, None] * exponential_quantiles * exprel(shape[:, None] * exponential_quantiles)
    log_smoothed = np.log(np.exp(log_cutoff) + excess).clip(max=0)
    log_weights = np.where(np.isfinite(shape)[:, None], log_smoothed, log_tail)
    weight_sums = np.exp(log_ratios[:, :body_length]).sum(axis=1) + np.exp(log_weights).sum(axis=1)
    # A ratio is the reciprocal of its likelihood, so each unsmoothed draw contributes 1.
    log_terms = log_weights - log_tail
    log_offsets = log_terms.max(axis=1).clip(min=0)
    term_sums = np.exp(log_terms - log_offsets[:, None]).sum(axis=1)
    term_sums += body_length * np.exp(-log_offsets)
    return np.log(term_sums / weight_sums) + log_offsets - max_log_ratios, shape


def _fit_generalized_pareto(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the shape and the scale of each sorted row of `excess`.

    This is the estimator of Zhang and Stephens (2009). It averages `theta = shape / scale` over a
    grid, weighted by the profile likelihood.
    """
    excess = np.asfortranarray(excess)  # The products along its rows then use SIMD.
    length = excess.shape[1]
    point_count = _MIN_GRID_POINT_COUNT + int(np.sqrt(length))
    first_quartile = excess[:, int(length / 4 - 0.5), None]
    grid_offsets = np.sqrt(point_count / (np.arange(point_count) + 0.5)) - 1
    grid = grid_offsets / (_GRID_PRIOR_FACTOR * first_quartile) - 1 / excess[:, -1:]
    grid_shapes = np.column_stack([_compute_profile_shape(theta, excess) for theta in grid.T])
    log_likelihood = length * (np.log(grid / grid_shapes) - grid_shapes - 1)
    theta = (softmax(log_likelihood, axis=1) * grid).sum(axis=1)
    shape = _compute_profile_shape(theta, excess)
    shrunk = (length * shape + _PRIOR_DRAW_COUNT * _PRIOR_SHAPE) / (length + _PRIOR_DRAW_COUNT)
    # A fit that overflows has an extremely heavy tail.
    shrunk[np.isnan(shrunk)] = np.inf
    return np.where(first_quartile[:, 0] > excess[:, 0], shrunk, np.nan), shape / theta


def _compute_profile_shape(theta: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Return the maximum likelihood shape of each row of `excess`, given its `theta`."""
    # One logarithm of a product is much faster than a sum of logarithms.
    log_products = np.log((1 + theta[:, None] * excess).prod(axis=1))
    magnitudes = np.abs(log_products)
    is_accurate = (magnitudes > _MIN_LOG_PRODUCT) & (magnitudes < _MAX_LOG_PRODUCT)
    if len(rows := np.flatnonzero(~is_accurate)):
        log_products[rows] = np.log1p(theta[rows, None] * excess[rows]).sum(axis=1)
    return log_products / excess.shape[1]
