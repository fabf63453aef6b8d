"""The bounds of a probability box, computed from the smaller tail at each of its points.

A cell is one pair of a point and an output. A run is unknown if it failed or was extrapolated.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bmc_pymc.analysis.margins.draw_estimates import DrawEstimates
from bmc_pymc.analysis.margins.monte_carlo_error import (
    compute_quantile_errors,
    distribute_probability_error,
)
from bmc_pymc.analysis.margins.quantity import Estimate, Quantity
from bmc_pymc.analysis.margins.rare_events.events import Events
from bmc_pymc.analysis.margins.rare_events.fallback import RareEventFallback

# The share of the unknown runs that the lower bound, the median and the upper bound count as lying
# below a point.
_UNKNOWN_SHARES = (0, 0.5, 1)


@dataclass(frozen=True)
class BoxTails:
    """Each draw's probabilities in every cell.

    Attributes
    ----------
    draws
        The probability that a run is in the smaller tail or is unknown, with an event per cell.
    plain_cdf
        The plain estimate of the probability that a run is known and at most the point's value,
        over (draw, cell).
    is_upper_tail
        Whether each cell's smaller tail lies above its point.
    shape
        The numbers of points and of outputs.
    """

    draws: DrawEstimates
    plain_cdf: np.ndarray
    is_upper_tail: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def from_estimate(cls, estimate: Estimate, is_resolved: np.ndarray) -> Self:
        """Read an estimate whose statistics are the CDF at each point, and then P(unknown)."""
        cdf = np.hstack(list(estimate.values[:-1]))
        lower_tail = cdf + np.tile(estimate.values[-1], len(is_resolved))
        is_upper_tail = np.median(cdf + lower_tail, axis=0) > 1
        tails = np.where(is_upper_tail, 1 - cdf, lower_tail).clip(0)
        errors = distribute_probability_error(estimate.inner_error[:-1].ravel(), cdf)
        is_level_resolved = np.tile(is_resolved.ravel(), (len(_UNKNOWN_SHARES), 1))
        draws = DrawEstimates.from_plain_sample(tails, errors, estimate, is_level_resolved)
        return cls(draws, cdf, is_upper_tail, is_resolved.shape)

    def refine_rare_cells(
        self, fallback: RareEventFallback, quantity: Quantity, grid: np.ndarray
    ) -> None:
        """Estimate the rare and the unresolved tails again, by importance sampling."""
        needs_refinement = fallback.find_rare(self.draws.values) | ~self.draws.is_resolved[0]
        output_indices = np.tile(quantity.outputs.values.ravel(), len(grid))
        upper_events = Events(1, output_indices, grid.ravel())
        fallback.refine_estimates(self.draws, upper_events, needs_refinement & self.is_upper_tail)
        # A CDF includes the value itself, so the strict limit is the next float.
        lower_events = Events(-1, output_indices, np.nextafter(grid.ravel(), np.inf))
        fallback.refine_estimates(self.draws, lower_events, needs_refinement & ~self.is_upper_tail)

    def compute_bounds(
        self, quantity: Quantity, levels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the bounds and their errors over (level, point, output), NaN if unresolved."""
        draws = self.draws
        unknown = draws.failed + draws.extrapolated
        weighted_cdf = np.where(self.is_upper_tail, 1 - draws.values, draws.values - unknown)
        cdf = np.where(draws.is_weighted, weighted_cdf.clip(0), self.plain_cdf)
        bounds = np.array(
            [
                quantity.compute_epistemic_quantiles(cdf + share * unknown, level)
                for level, share in zip(levels, _UNKNOWN_SHARES, strict=True)
            ]
        )
        errors = compute_quantile_errors(cdf, draws.errors, levels, draws.is_shared)
        # The smallest bound on an upper tail is the largest bound on the CDF.
        is_resolved = np.where(self.is_upper_tail, draws.is_resolved[::-1], draws.is_resolved)
        bounds = np.where(is_resolved, bounds.clip(max=1), np.nan)
        errors = np.where(is_resolved, errors, np.nan)
        # An empty tail is a valid bound where the draws give no better one.
        has_open_bound = draws.is_resolved[-1] & ~draws.is_resolved[0]
        bounds[0, has_open_bound & ~self.is_upper_tail] = 0
        bounds[-1, has_open_bound & self.is_upper_tail] = 1
        return bounds.reshape(-1, *self.shape), errors.reshape(-1, *self.shape)
