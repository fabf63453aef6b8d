"""Compare an importance sample's estimate of each region's probability with the draws' share."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logit, logsumexp

# An excess is the amount by which a region's estimated probability exceeds its upper bound. It is
# proven if it is more than this many standard errors, in log odds.
PROOF_STANDARD_ERRORS = 2.0
# The effective number of points that a proof needs both inside and outside the region.
MIN_PROOF_SIZE = 10
# The effective number of points outside a region that `is_suspect` needs. With fewer, the estimate
# of the region's probability is too noisy.
MIN_SUSPICION_SIZE = 20
# An excess that is never proven still fails the audit if the estimated odds of the region remain
# more than this multiple of the odds of its upper bound.
UNSETTLED_ODDS_RATIO = 2.0
# The effective number of points outside the region that such an unproven failure needs.
MIN_UNSETTLED_SIZE = 100


@dataclass(frozen=True)
class Comparison:
    """Each region's estimated probability, against the upper bound that the draws allow for it.

    Every attribute is an array over the regions.

    Attributes
    ----------
    probabilities
        The importance sample's estimates.
    log_odds_excess
        The log odds of the estimate, minus those of the bound that the draws allow.
    inside_sizes, outside_sizes
        The effective number of points inside and outside the region.
    """

    probabilities: np.ndarray
    log_odds_excess: np.ndarray
    inside_sizes: np.ndarray
    outside_sizes: np.ndarray

    @classmethod
    def from_weights(
        cls, log_weights: np.ndarray, is_inside: np.ndarray, bounds: np.ndarray, is_normalized: bool
    ) -> Self:
        """Compare the importance weights in each region with `bounds`, its maximum probability.

        `is_inside` is over (region, point). `is_normalized` says that the weights have an expected
        sum of 1.
        """
        with np.errstate(all="ignore"):
            inside_log_mass, inside_sizes = _sum_weights(log_weights, is_inside)
            outside_log_mass, outside_sizes = _sum_weights(log_weights, ~is_inside)
            # Noisy weights usually sum to less than their expectation.
            if is_normalized:
                remainder = np.log1p(-np.exp(inside_log_mass.clip(max=0)))
                outside_log_mass = np.maximum(outside_log_mass, remainder)
            log_odds = inside_log_mass - outside_log_mass
            probabilities = np.nan_to_num(1 / (1 + np.exp(-log_odds)))
            excess = np.nan_to_num(log_odds - logit(bounds), nan=-np.inf)
        return cls(probabilities, excess, inside_sizes, outside_sizes)

    @property
    def is_suspect(self) -> np.ndarray:
        """Whether the estimate exceeds the bound at all, which calls for more points."""
        return (self.log_odds_excess > 0) & (self.outside_sizes >= MIN_SUSPICION_SIZE)

    @property
    def is_proven(self) -> np.ndarray:
        """Whether the estimate exceeds the bound by a statistically significant amount."""
        inside_sizes = self.inside_sizes.clip(1)
        outside_sizes = self.outside_sizes.clip(1)
        standard_errors = np.sqrt(1 / inside_sizes + 1 / outside_sizes)
        is_measured = np.minimum(inside_sizes, outside_sizes) >= MIN_PROOF_SIZE
        return is_measured & (self.log_odds_excess > PROOF_STANDARD_ERRORS * standard_errors)

    @property
    def is_unsettled(self) -> np.ndarray:
        """Whether the excess is large enough to fail the audit, even if it is not proven."""
        is_large = self.log_odds_excess > np.log(UNSETTLED_ODDS_RATIO)
        return is_large & (self.outside_sizes >= MIN_UNSETTLED_SIZE)


def _sum_weights(log_weights: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log of the sum of the weights in each row of `mask`, and their effective size."""
    masked = np.where(mask, log_weights, -np.inf)
    log_sums = logsumexp(masked, axis=1)
    return log_sums, np.nan_to_num(np.exp(2 * log_sums - logsumexp(2 * masked, axis=1)))
