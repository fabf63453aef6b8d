"""The comparison of a sample with a reference posterior, within Monte Carlo error.

A variable, quantile or region is "judged" if it is included in this comparison.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import stats

# The probability that one comparison rejects independent draws from the exact posterior.
SIGNIFICANCE_LEVEL = 1e-5
JUDGED_QUANTILE_LEVELS = (0.01, 0.99)
# The tail ESS is the smaller ESS of these two quantiles (Vehtari and others, 2021).
TAIL_ESS_LEVELS = (0.05, 0.95)

# A region maps arrays of values, by variable name, to whether each point lies in it.
type Region = Callable[[Mapping[str, np.ndarray]], np.ndarray]


@dataclass(frozen=True)
class Interval:
    """The region in which the variable `name` lies between `lower` and `upper`."""

    name: str
    lower: float = -np.inf
    upper: float = np.inf

    def __call__(self, values):
        return (self.lower < values[self.name]) & (values[self.name] <= self.upper)

    def compute_probability(self, cdfs):
        """Return the interval's probability, given the marginal CDFs by variable name."""
        cdf = cdfs[self.name]
        return float(cdf(self.upper) - cdf(self.lower))


@dataclass(frozen=True)
class Reference:
    """The marginal CDF of each judged variable, and the probability of each region, by name."""

    cdfs: dict[str, Callable[[float], float]]
    region_probabilities: dict[str, float]


def compute_min_ess(draws):
    """Return the smallest bulk or tail ESS of arrays over (chain, draw), at most the draw count."""
    # A peer's environment does not have ArviZ.
    from arviz_stats.base import array_stats

    series = np.stack(list(draws))
    bulk_ess = array_stats.ess(series, method="bulk")
    tail_ess = array_stats.ess(series, method="tail", prob=TAIL_ESS_LEVELS)
    return float(np.min([*bulk_ess, *tail_ess, series[0].size]))


def find_quantile_errors(name, values, weights, ess, cdf):
    """Return a message for each judged sample quantile that contradicts the reference `cdf`.

    For `ess` independent exact draws, `cdf` at a sample quantile has a Beta distribution.
    """
    order = np.argsort(values)
    sample_cdf = np.cumsum(weights[order]) - weights[order] / 2
    errors = []
    for level in JUDGED_QUANTILE_LEVELS:
        quantile = np.interp(level, sample_cdf, values[order])
        rank = level * (ess + 1)
        lower, upper = stats.beta.interval(1 - SIGNIFICANCE_LEVEL, rank, ess + 1 - rank)
        probability = cdf(quantile)
        if not lower <= probability <= upper:
            errors.append(
                f"the {level:.0%} quantile of {name} is {quantile:.5g}, where the reference CDF is "
                f"{probability:.5f}; expected {lower:.5f} to {upper:.5f} at an ESS of {ess:.0f}"
            )
    return errors


def find_frequency_errors(name, frequency, ess, probability):
    """Return a list of one message if a region's sample `frequency` contradicts `probability`.

    The test is binomial, with `ess` draws. If it passes, the list is empty.
    """
    draw_count = round(ess)
    count_limits = stats.binom.interval(1 - SIGNIFICANCE_LEVEL, draw_count, probability)
    lower, upper = np.divide(count_limits, draw_count)
    if lower <= frequency <= upper:
        return []
    return [
        f"the region '{name}' has the frequency {frequency:.4f} and the reference probability "
        f"{probability:.4f}; expected {lower:.4f} to {upper:.4f} at an ESS of {ess:.0f}"
    ]
