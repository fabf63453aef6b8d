"""Quantile residuals: readings mapped through their CDF to standard normal scores.

A discrete or censored reading covers an interval of the CDF, and gets a random point in it. The
scores are then standard normal if the model is correct (Dunn and Smyth, 1996, "Randomized quantile
residuals").
"""

from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import ndtri

from bmc_pymc.declarations.censoring import ReadingBounds
from bmc_pymc.likelihood.protocol import ObservationModel, ParameterArrays

# Keeps a score finite, at up to 37 sds.
_MIN_TAIL_PROBABILITY = 1e-300
# The variance of a normal score within a narrower interval than this is negligible.
_MIN_SCORE_WIDTH = 1e-3


@dataclass(frozen=True)
class ProbabilityIntervals:
    """The probabilities `below` and `above` each reading's two ends, over (end, ..., row).

    Both are kept, because each is accurate only where it is small.
    """

    below: np.ndarray
    above: np.ndarray

    @classmethod
    def from_model(
        cls,
        model: ObservationModel,
        bounds: ReadingBounds,
        eta: np.ndarray,
        params: ParameterArrays,
    ) -> ProbabilityIntervals:
        """Evaluate the CDF of `model` at `bounds`. Where `eta` is infinite, so is the reading."""
        below = []
        above = []
        for end in (np.nextafter(bounds.lower, -np.inf), bounds.upper):
            is_finite = np.isfinite(end) & ~np.isinf(eta)
            is_reading_below = (end == np.inf) | ((eta == -np.inf) & (end > -np.inf))
            finite_end = np.where(np.isfinite(end), end, bounds.typical_values)
            with np.errstate(all="ignore"):
                cdf = model.compute_cdf(finite_end, eta, params)
                survival = model.compute_survival(finite_end, eta, params)
            below.append(np.where(is_finite, cdf, is_reading_below))
            above.append(np.where(is_finite, survival, ~is_reading_below))
        return cls(np.array(below), np.array(above))

    def average_over_draws(self) -> ProbabilityIntervals:
        """Return the intervals of the mixture along the axis that follows the ends."""
        return ProbabilityIntervals(np.nanmean(self.below, axis=1), np.nanmean(self.above, axis=1))

    def draw_scores(self, rng: np.random.Generator) -> np.ndarray:
        """Return the normal score of a uniform point in each interval."""
        return self._compute_scores(rng.random(self.below.shape[1:]))

    def compute_information_fraction(self) -> np.ndarray:
        """Return the fraction of an exact reading's information that each interval retains.

        The rest is the variance of the score within the interval.
        """
        lower = self._compute_scores(0.0)
        upper = self._compute_scores(1.0)
        is_wide = upper - lower > _MIN_SCORE_WIDTH
        fraction = np.ones(lower.shape)
        if is_wide.any():
            fraction[is_wide] -= stats.truncnorm.var(lower[is_wide], upper[is_wide])
        return np.nan_to_num(fraction, nan=1.0).clip(0, 1)

    def _compute_scores(self, fractions: np.ndarray | float) -> np.ndarray:
        below = (1 - fractions) * self.below[0] + fractions * self.below[1]
        above = (1 - fractions) * self.above[0] + fractions * self.above[1]
        scores = ndtri(np.minimum(below, above).clip(_MIN_TAIL_PROBABILITY))
        return np.where(below < above, scores, -scores)
