"""One population that covers those of all draws, and each draw's density relative to it."""

from dataclasses import replace
from typing import Self

import numpy as np

from bmc_pymc.analysis.margins.aleatory_sample import MixtureSource
from bmc_pymc.analysis.margins.populations import Populations
from bmc_pymc.analysis.margins.rare_events.proposal import compute_log_density
from bmc_pymc.declarations.marginals import FamilyMarginal

# Reweighting loses a factor of about exp(2 * divergence) in sample size. Beyond this
# Kullback-Leibler divergence of the median draw, separate runs for each draw are more reliable.
_MAX_DIVERGENCE = 1.5
# The number of points from which each draw's Kullback-Leibler divergence is estimated.
_DIVERGENCE_POINT_COUNT = 64
# A family's reference is the draw at this quantile of the widths, so that it covers most others.
_REFERENCE_WIDTH_LEVEL = 0.9
# A family's width is the distance between the values at these normal scores.
_WIDTH_SCORES = np.array([[-3.0, 3.0]])
# The draws' tails are compared with the reference's at this normal score, whose tail is 1e-9.
_TAIL_SCORE = 6.0
# The limit on a tail scale. The reference's density underflows beyond about 38 sds, which is 4.5
# times the largest normal of the search for regions.
_MAX_TAIL_SCALE = 4.0


def _select_draws(marginal: FamilyMarginal, indices: np.ndarray) -> FamilyMarginal:
    return replace(marginal, arguments=[array[indices] for array in marginal.arguments])


def _select_uncertain_families(populations: Populations) -> dict[str, FamilyMarginal]:
    """Return the marginals whose map from latent values to values differs between draws."""
    return {
        name: marginal
        for name, marginal in populations.marginals.items()
        if isinstance(marginal, FamilyMarginal) and marginal.arguments
    }


def _has_fixed_support(marginal: FamilyMarginal) -> bool:
    """Return whether the bounds are equal in all draws, as the map from the real line then is."""
    values = marginal.to_constrained(np.array([[-1.0, 1.0]]))
    return bool((values == values[0]).all())


class ReferencePopulation:
    """Has the pooled mean and covariance of the latent values, and a wide draw of each family."""

    def __init__(self, populations: Populations) -> None:
        self._populations = populations
        self._families = _select_uncertain_families(populations)
        factors = populations.covariance_factor
        self._inverse_factors = np.linalg.inv(factors)
        mean = populations.mean.mean(axis=0)
        deviations = populations.mean - mean
        covariance = (factors @ factors.mT).mean(axis=0)
        covariance += deviations.T @ deviations / len(deviations)
        factor = np.linalg.cholesky(covariance)
        self._log_determinants = np.linalg.slogdet(factors)[1] - np.linalg.slogdet(factor)[1]

        marginals = dict(populations.marginals)
        for name, family in self._families.items():
            widths = np.ptp(family.to_values(_WIDTH_SCORES), axis=1)
            index = np.argsort(widths)[[int(_REFERENCE_WIDTH_LEVEL * len(widths))]]
            marginals[name] = _select_draws(family, index)
        self._reference = Populations(marginals, mean[None], factor[None], populations.nuisance)

    @classmethod
    def build_if_close(cls, source: MixtureSource, rng: np.random.Generator) -> Self | None:
        """Return the reference, or None if its sample cannot be reweighted for the draws."""
        populations = source.populations
        if any(nuisance.shared is not None for nuisance in populations.nuisance):
            return None
        if not all(map(_has_fixed_support, _select_uncertain_families(populations).values())):
            return None
        try:
            reference = cls(populations)
        except np.linalg.LinAlgError:  # A population without spread has no density.
            return None
        normals = rng.standard_normal((_DIVERGENCE_POINT_COUNT, populations.dimension))
        draw_indices = np.arange(populations.draw_count)
        values = reference.compute_values(normals)
        divergences = -reference.compute_log_ratios(draw_indices, normals, values).mean(axis=1)
        return reference if np.median(divergences) <= _MAX_DIVERGENCE else None

    @np.errstate(all="ignore")
    def compute_tail_scales(self) -> np.ndarray:
        """Return, for each normal, how many times farther the widest draw's tail reaches.

        The ratio is to the reference's tail, and is at least 1.
        """
        populations = self._populations
        reference = self._reference
        inverse_factor = np.linalg.inv(reference.covariance_factor[0])
        shifts = np.abs((populations.mean - reference.mean) @ inverse_factor.T)
        sds = np.linalg.norm(inverse_factor @ populations.covariance_factor, axis=2)
        scales = np.ones(populations.dimension)
        scales[: len(inverse_factor)] = (sds + shifts / _TAIL_SCORE).max(axis=0)
        for name, family in self._families.items():
            values = family.to_values(np.array([[-_TAIL_SCORE, _TAIL_SCORE]]))
            scores = reference.marginals[name].to_latent(values.reshape(1, -1))
            largest_score = np.fmax.reduce(np.abs(scores), axis=None, initial=_TAIL_SCORE)
            scales[reference.get_index(name)] *= largest_score / _TAIL_SCORE
        return scales.clip(1, _MAX_TAIL_SCALE)

    def compute_values(self, normals: np.ndarray) -> dict[str, np.ndarray]:
        """Return the parameters over (1, point), from `normals` over (point, normal)."""
        return self._reference.compute_values(slice(0, 1), normals[None])

    @np.errstate(all="ignore")
    def compute_log_ratios(
        self, draw_indices: np.ndarray, normals: np.ndarray, values: dict[str, np.ndarray]
    ) -> np.ndarray:
        """Return the log of each draw's density over the reference's, over (draw, point).

        `values` are the reference's at `normals`. The densities of nuisance parameters cancel.
        """
        reference = self._reference
        aleatory_normals = normals[:, : len(reference.marginals)]
        latent = reference.mean.T + reference.covariance_factor[0] @ aleatory_normals.T
        means = self._populations.mean[draw_indices]
        deviations = latent - means[..., None]
        log_ratios = -self._log_determinants[draw_indices, None]
        log_ratios = log_ratios - compute_log_density(aleatory_normals)
        for name, family in self._families.items():
            index = reference.get_index(name)
            selected = _select_draws(family, draw_indices)
            deviations[:, index] = selected.to_latent(values[name]) - means[:, index, None]
            reference_slopes = reference.marginals[name].compute_latent_slopes(values[name])
            log_ratios += np.log(reference_slopes / selected.compute_latent_slopes(values[name]))
        draw_normals = self._inverse_factors[draw_indices] @ deviations
        log_ratios += compute_log_density(draw_normals.mT)
        # A ratio is not finite only at values so extreme that their score overflows.
        return np.where(np.isfinite(log_ratios), log_ratios, -np.inf)
