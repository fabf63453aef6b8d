"""The importance sampling proposal: a Gaussian mixture over the standard normals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

# The proposal's share for the mixture that is fitted to the hits, which is its most efficient part.
_FITTED_SHARE = 0.45
# The share for a widened copy of the fitted mixture, which bounds the importance weights.
_WIDENED_SHARE = 0.25
# The share for components of sd 1 at the known regions, which sample those that the fit drops.
_REGION_SHARE = 0.2
# The share for the population itself, which covers draws in which the event is common.
_POPULATION_SHARE = 0.05
# The share for a component of sd `_WIDE_SD` at the origin. It gives a region that the search missed
# a chance to appear, as a large reported error.
_WIDE_SHARE = 0.05
_WIDE_SD = 2.5
# The smallest sd of a fitted component. A narrower one would give large weights to nearby hits.
_MIN_SD = 0.5
_MAX_COMPONENT_COUNT = 16
# The largest share of the fitted mixture for one component that spans all hits. The share is
# proportional to the number of other components, because many suggest hits in all directions.
_MAX_SPANNING_SHARE = 0.6
_EM_ITERATION_COUNT = 10
# A component must raise the log likelihood by this much for each of its parameters. It is twice
# Akaike's penalty, because the effective sample size is only an estimate.
_PENALTY_PER_PARAMETER = 2.0
# Keeps the logarithm and the mean of an empty component finite.
_MIN_PROPORTION = 1e-12


def compute_log_density(normals: np.ndarray) -> np.ndarray:
    """Return the standard normal log density over the last axis, without its constant."""
    return -0.5 * np.einsum("...i,...i->...", normals, normals)


@dataclass(frozen=True)
class GaussianMixture:
    """Component k is `means[k] + axes[k] @ (sds[k] * normals)`, where `axes[k]` is orthogonal."""

    proportions: np.ndarray
    means: np.ndarray
    axes: np.ndarray
    sds: np.ndarray

    @classmethod
    def from_means(cls, means: np.ndarray, sd: float = 1.0) -> Self:
        """Return isotropic components of equal proportions, at `means` over (component, normal)."""
        count, dimension = means.shape
        axes = np.broadcast_to(np.eye(dimension), (count, dimension, dimension))
        return cls(np.ones(count) / count, means, axes, np.full(means.shape, sd))

    @classmethod
    def from_parts(cls, parts: Sequence[tuple[float, GaussianMixture]]) -> Self:
        """Return the mixture of several mixtures, each with a relative share."""
        proportions = np.concatenate([share * part.proportions for share, part in parts])
        return cls(
            proportions / proportions.sum(),
            np.concatenate([part.means for _, part in parts]),
            np.concatenate([part.axes for _, part in parts]),
            np.concatenate([part.sds for _, part in parts]),
        )

    def draw_points(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Return independent points over (*shape, normal)."""
        labels = rng.choice(len(self.means), shape, p=self.proportions)
        points = rng.standard_normal((*shape, self.means.shape[1]))
        for index, mean in enumerate(self.means):
            is_member = labels == index
            points[is_member] = mean + (points[is_member] * self.sds[index]) @ self.axes[index].T
        return points

    def compute_log_weights(self, points: np.ndarray) -> np.ndarray:
        """Return the log ratio of the standard normal density to this one, at each point."""
        flat_points = points.reshape(-1, points.shape[-1])
        terms = np.empty((len(self.means), len(flat_points)))
        for index, mean in enumerate(self.means):
            whitening = self.axes[index] / self.sds[index]
            terms[index] = compute_log_density(flat_points @ whitening - mean @ whitening)
        terms += (np.log(self.proportions) - np.log(self.sds).sum(axis=1))[:, None]
        largest = terms.max(axis=0)
        log_density = largest + np.log(np.exp(terms - largest).sum(axis=0))
        return compute_log_density(points) - log_density.reshape(points.shape[:-1])

    def widen_components(self) -> Self:
        """Return a copy in which no sd is below the population's, which is 1."""
        return replace(self, sds=self.sds.clip(1))


def build_proposal(fitted: GaussianMixture | None, region_centers: np.ndarray) -> GaussianMixture:
    """Return the proposal, given any `fitted` mixture and the centers over (region, normal)."""
    origin = np.zeros((1, region_centers.shape[1]))
    parts = [
        (_POPULATION_SHARE, GaussianMixture.from_means(origin)),
        (_WIDE_SHARE, GaussianMixture.from_means(origin, _WIDE_SD)),
    ]
    if len(region_centers):
        parts.append((_REGION_SHARE, GaussianMixture.from_means(region_centers)))
    if fitted is not None:
        parts += [(_FITTED_SHARE, fitted), (_WIDENED_SHARE, fitted.widen_components())]
    return GaussianMixture.from_parts(parts)


def fit_mixture(points: np.ndarray, weights: np.ndarray, effective_count: float) -> GaussianMixture:
    """Fit a mixture to weighted `points`, which are worth `effective_count` independent ones.

    Components of unit covariance are added one at a time while they improve the fit. Each then
    gets the covariance of its own points. If there are several, one more spans all points.
    """
    weights = weights / weights.sum()
    dimension = points.shape[1]
    min_gain = _PENALTY_PER_PARAMETER * (dimension + 1) / effective_count
    fit = _fit_unit_components(points, weights, (weights @ points)[None])
    while len(fit.means) < _MAX_COMPONENT_COUNT:
        nearest_means = fit.means[fit.responsibilities.argmax(axis=0)]
        worst_index = np.argmax(weights * ((points - nearest_means) ** 2).sum(axis=1))
        larger_fit = _fit_unit_components(
            points, weights, np.vstack([fit.means, points[worst_index]])
        )
        if larger_fit.log_likelihood < fit.log_likelihood + min_gain:
            break
        fit = larger_fit

    member_weights = fit.responsibilities * weights
    proportions = member_weights.sum(axis=1).clip(_MIN_PROPORTION)
    shapes = [
        _fit_covariance(points - mean, members / proportion, proportion * effective_count)
        for mean, members, proportion in zip(fit.means, member_weights, proportions, strict=True)
    ]
    axes, sds = map(np.stack, zip(*shapes, strict=True))
    local = GaussianMixture(proportions / proportions.sum(), fit.means, axes, sds)
    if len(fit.means) == 1:
        return local
    mean = weights @ points
    axes, sds = _fit_covariance(points - mean, weights, effective_count)
    spanning = GaussianMixture(np.ones(1), mean[None], axes[None], sds[None])
    share = _MAX_SPANNING_SHARE * len(fit.means) / _MAX_COMPONENT_COUNT
    return GaussianMixture.from_parts([(1 - share, local), (share, spanning)])


@dataclass(frozen=True)
class _UnitFit:
    """A mixture of unit covariances, with `responsibilities` over (component, point)."""

    means: np.ndarray
    responsibilities: np.ndarray
    log_likelihood: float


def _fit_unit_components(points: np.ndarray, weights: np.ndarray, means: np.ndarray) -> _UnitFit:
    """Run expectation-maximization from `means`, with every covariance fixed at the identity."""
    proportions = np.ones(len(means)) / len(means)
    for _ in range(_EM_ITERATION_COUNT):
        terms = means @ points.T + (compute_log_density(means) + np.log(proportions))[:, None]
        largest = terms.max(axis=0)
        densities = np.exp(terms - largest)
        totals = densities.sum(axis=0)
        responsibilities = densities / totals
        member_weights = responsibilities * weights
        proportions = member_weights.sum(axis=1).clip(_MIN_PROPORTION)
        means = member_weights @ points / proportions[:, None]
    return _UnitFit(means, responsibilities, weights @ (largest + np.log(totals)))


def _fit_covariance(
    deviations: np.ndarray, weights: np.ndarray, effective_count: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return principal axes and their sds, which are 1 unless they differ from 1 significantly."""
    variances, axes = np.linalg.eigh((deviations.T * weights) @ deviations)
    sds = np.sqrt(variances.clip(0))
    # By the Marchenko-Pastur law, the principal sds of standard normals lie this close to 1.
    noise_level = np.sqrt(deviations.shape[1] / effective_count)
    return axes, np.where(np.abs(sds - 1) > noise_level, sds.clip(_MIN_SD), 1.0)
