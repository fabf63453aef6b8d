"""Regions of the shared coordinates, and the most probability that the draws allow in each."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import betaincinv

from bmc_pymc.inference.importance.proposal import Proposal
from bmc_pymc.inference.targets.model_target import ModelTarget

# A tail region lies beyond this quantile of the draws, or beyond all of them.
TAIL_PROBABILITY = 0.01
# The probability that correct draws leave one region's true probability above its bound.
REGION_SIGNIFICANCE = 1e-4


@dataclass(frozen=True)
class Regions:
    """Four tails of each coordinate, the low-density region, and the cell of each mode.

    A mode's cell is the set of points that `mode_density` assigns to that mode's component.

    Attributes
    ----------
    thresholds
        For each coordinate: the smallest draw, the two tail quantiles, and the largest draw.
    draw_density, min_logpdf
        A density that was fitted to the draws. The low-density region is where its log is below
        `min_logpdf`.
    mode_density, is_unvisited
        A mixture with one component for each mode, or None if there is only one mode, and a mask
        of the modes whose cell holds no draw.
    """

    thresholds: np.ndarray
    draw_density: Proposal
    min_logpdf: float
    mode_density: Proposal | None
    is_unvisited: np.ndarray

    @classmethod
    def from_draws(
        cls,
        points: np.ndarray,
        held_out_points: np.ndarray,
        draw_density: Proposal,
        mode_density: Proposal,
    ) -> Self:
        """Return the regions for the draws `points`.

        `held_out_points` are the half of `points` to which `draw_density` was not fitted.
        """
        levels = [0, TAIL_PROBABILITY, 1 - TAIL_PROBABILITY, 1]
        mode_count = len(mode_density.components)
        is_unvisited = np.zeros(mode_count, dtype=bool)
        if mode_count > 1:
            is_unvisited = ~np.isin(np.arange(mode_count), mode_density.classify_points(points))
        held_out_logpdf = draw_density.compute_logpdf(held_out_points)
        return cls(
            np.quantile(points, levels, axis=0),
            draw_density,
            float(np.quantile(held_out_logpdf, TAIL_PROBABILITY, method="lower")),
            mode_density if mode_count > 1 else None,
            is_unvisited,
        )

    def compute_membership(self, points: np.ndarray) -> np.ndarray:
        """Return a mask over (region, point)."""
        is_below = self.thresholds[:2, :, None] > points.T
        is_above = self.thresholds[2:, :, None] < points.T
        rows = [*is_below, *is_above, self.draw_density.compute_logpdf(points) < self.min_logpdf]
        if self.mode_density:
            cells = self.mode_density.classify_points(points)
            rows += [self.is_unvisited[cells], cells == np.arange(len(self.is_unvisited))[:, None]]
        return np.vstack(rows)

    def compute_upper_bounds(self, frequencies: np.ndarray, effective_size: float) -> np.ndarray:
        """Return Clopper and Pearson's upper limit of each region's probability."""
        sizes = np.full(len(frequencies), effective_size)
        # The threshold of the low-density region comes from the held-out half of the draws.
        low_density_index = self.thresholds.size
        sizes[low_density_index] /= 2
        frequencies = frequencies.copy()
        frequencies[low_density_index] = TAIL_PROBABILITY
        counts = frequencies * sizes
        bounds = betaincinv(counts + 1, sizes - counts, 1 - REGION_SIGNIFICANCE)
        return np.where(frequencies < 1, bounds, 1.0)

    def describe_region(self, index: int, target: ModelTarget) -> str:
        threshold_index, coordinate = divmod(index, self.thresholds.shape[1])
        if index == self.thresholds.size:
            return "away from the draws"
        if index > self.thresholds.size:
            return "in a separate mode"
        sizes = [int(np.prod(shape)) for shape in target.layout.shapes.values()]
        names = np.repeat([rv.name for rv in target.shared_rvs], sizes[: len(target.shared_rvs)])
        return f"in the {'lower' if threshold_index < 2 else 'upper'} tail of {names[coordinate]}"
