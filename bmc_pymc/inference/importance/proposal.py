"""`Proposal`: a mixture of components over a target's unconstrained shared coordinates."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import logsumexp, softmax

from bmc_pymc.backend.batched import iterate_chunks
from bmc_pymc.inference.importance.component import Component, PointScales
from bmc_pymc.inference.importance.component_fit import fit_component
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.targets.bounds import Bounds

# The expected number of a proposed point's latent coordinates that are heavy-tailed.
TAIL_COORDINATE_COUNT = 0.35
# The upper limit of the default `tail_fraction`, which applies in few dimensions.
MAX_TAIL_FRACTION = 0.08
# The fraction of the mixture's weight that is divided equally among its components, in case the
# mass of one is underestimated.
EQUAL_WEIGHT_FRACTION = 0.1
# The weight of a component that is added where the proposal's density is too low.
NEW_COMPONENT_WEIGHT = 0.15
# A component is fitted to at most about this many points.
MAX_FITTED_POINT_COUNT = 2_500
# A point whose weight is below this fraction of the largest one does not affect a fit.
MIN_RELATIVE_WEIGHT = 1e-6


@dataclass(frozen=True)
class Proposal:
    """A mixture of `components`, with the probabilities `weights`.

    Each latent coordinate is drawn from a heavy-tailed Student-t with probability `tail_fraction`.
    """

    bounds: Bounds
    components: list[Component]
    weights: np.ndarray
    tail_fraction: float

    @classmethod
    def from_modes(
        cls,
        modes: list[LaplaceApproximation],
        bounds: Bounds,
        is_constrained: np.ndarray | None = None,
    ) -> Self:
        """Return a mixture with one component at each mode.

        `is_constrained` is a mask of the coordinates to model in the constrained space. By default,
        those are the ones with both a lower and an upper bound.
        """
        if is_constrained is None:
            is_constrained = np.isfinite(bounds.high)
        return cls(
            bounds,
            [Component.from_mode(mode, bounds, is_constrained) for mode in modes],
            _smooth_weights(softmax([mode.log_mass for mode in modes])),
            min(MAX_TAIL_FRACTION, TAIL_COORDINATE_COUNT / max(len(bounds.low), 1)),
        )

    def draw_points(self, point_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return independent points. One that falls outside the bounds contains NaN."""
        counts = rng.multinomial(point_count, self.weights)
        with np.errstate(all="ignore"):
            parts = [
                component.draw_points(count, self.bounds, self.tail_fraction, rng)
                for component, count in zip(self.components, counts, strict=True)
                if count
            ]
        return rng.permutation(np.vstack(parts))

    def compute_logpdf(self, points: np.ndarray) -> np.ndarray:
        logpdf = np.empty(len(points))
        for chunk in iterate_chunks(len(points), max(len(self.components), points.shape[1])):
            point_scales = PointScales.from_points(points[chunk], self.bounds)
            logpdf[chunk] = logsumexp(self._compute_component_logpdf(point_scales), axis=0)
        return logpdf

    def classify_points(self, points: np.ndarray) -> np.ndarray:
        """Return the index of the component with the highest weighted density at each point."""
        return self._compute_component_logpdf(PointScales.from_points(points, self.bounds)).argmax(
            0
        )

    def _compute_component_logpdf(self, points: PointScales) -> np.ndarray:
        """Return the log of each component's weighted density, over (component, point)."""
        rows = [part.compute_logpdf(points, self.tail_fraction) for part in self.components]
        return np.log(self.weights)[:, None] + rows

    def merge_with(self, other: Proposal, other_weight: float) -> Self:
        return replace(
            self,
            components=[*self.components, *other.components],
            weights=np.append((1 - other_weight) * self.weights, other_weight * other.weights),
        )

    def add_component(self, point: np.ndarray, source: Proposal | None = None) -> Self:
        """Add a copy of the component that is densest at `point`, with its center moved there.

        The component may come from `source`, the proposal that drew the point.
        """
        point_scales = PointScales.from_points(point[None], self.bounds)
        candidates = self.merge_with(source, 0.5) if source else self
        nearest = candidates.components[candidates.classify_points(point[None])[0]]
        moved = replace(nearest, latent_center=nearest.to_latents(point_scales)[0][:, 0])
        added = replace(self, components=[moved], weights=np.ones(1))
        return self.merge_with(added, NEW_COMPONENT_WEIGHT)

    def fit_points(
        self, points: np.ndarray, weights: np.ndarray, max_effective_size: float
    ) -> Self:
        """Return the proposal after one expectation-maximization step on the weighted `points`.

        The points count as at most `max_effective_size` independent ones. A component changes only
        if its new fit is better.
        """
        point_scales = PointScales.from_points(points, self.bounds)
        component_logpdf = self._compute_component_logpdf(point_scales)
        is_covered = np.isfinite(component_logpdf).any(axis=0)
        shares = np.zeros_like(component_logpdf)
        shares[:, is_covered] = softmax(component_logpdf[:, is_covered], axis=0)
        shares *= weights / weights.sum()
        if not shares.any():
            return self
        components = [
            self._refit_component(component, point_scales, share, max_effective_size * share.sum())
            for component, share in zip(self.components, shares, strict=True)
        ]
        mixture_weights = _smooth_weights(shares.sum(axis=1) / shares.sum())
        return replace(self, components=components, weights=mixture_weights)

    def _refit_component(
        self,
        component: Component,
        points: PointScales,
        weights: np.ndarray,
        max_effective_size: float,
    ) -> Component:
        """Return a new fit if it is better than `component` by Akaike's criterion."""
        min_size = count_required_points(len(component.center))
        if max_effective_size < min_size:
            return component
        indices, weights = _thin_points(weights)
        effective_size = min(max_effective_size, 1 / (weights**2).sum())
        if effective_size < min_size:
            return component
        points = points.select_points(indices)
        fitted = fit_component(points, weights, effective_size, component.is_constrained)
        if fitted is None:
            return component
        old_logpdf = weights @ component.compute_logpdf(points, self.tail_fraction)
        new_logpdf = weights @ fitted.compute_logpdf(points, self.tail_fraction)
        # The old component was fitted to most of the same points, unless it comes from a mode.
        added_count = max(fitted.parameter_count - component.parameter_count, 0)
        penalty = (added_count + fitted.parameter_count / 2) / effective_size
        return fitted if new_logpdf - penalty > old_logpdf else component


def count_required_points(dimension: int) -> int:
    """Return the effective number of points from which a component's shape can be fitted."""
    return 2 * dimension + 4


def _smooth_weights(weights: np.ndarray) -> np.ndarray:
    return (1 - EQUAL_WEIGHT_FRACTION) * weights + EQUAL_WEIGHT_FRACTION / len(weights)


def _thin_points(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and normalized weights of about `MAX_FITTED_POINT_COUNT` points at most.

    Points with small weights are thinned, and the retained ones get their weight.
    """
    indices = np.flatnonzero(weights > MIN_RELATIVE_WEIGHT * weights.max())
    weights = weights[indices]
    if len(indices) > MAX_FITTED_POINT_COUNT:
        threshold = weights.sum() / MAX_FITTED_POINT_COUNT
        cumulative_counts = np.floor(np.minimum(weights / threshold, 1).cumsum())
        is_kept = np.diff(cumulative_counts, prepend=0) > 0
        indices = indices[is_kept]
        weights = np.maximum(weights[is_kept], threshold)
    return indices, weights / weights.sum()
