"""The joint population of the aleatory parameters at each of several draws, in NumPy.

`declarations/marginals.py` defines a parameter's value, latent value and unconstrained value.
A unit is an experiment, or a row if there are no experiments. A level is one tier of nested groups.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bmc_pymc.declarations.marginals import ALL_DRAWS, Marginal
from bmc_pymc.declarations.populations import Level
from bmc_pymc.declarations.roles import Roles
from bmc_pymc.model.population import CORRELATION_NAME
from bmc_pymc.model.problem import Problem

# Added to a correlation matrix's diagonal, which rounding can leave short of positive definite.
_CHOLESKY_JITTER = 1e-12


@dataclass(frozen=True)
class PopulationDraws:
    """A unit's latent values are `mean + sum(level_factors[level] @ normals[level])`.

    The units of one group share the standard normals of that group's level. Parameters are in
    declared order.

    Attributes
    ----------
    marginals
        The maps between each parameter's value, latent value and unconstrained value, by name.
    mean
        The latent mean, over (draw, parameter).
    level_factors
        A lower-triangular factor of each level's covariance, over (draw, parameter, normal), with
        the outermost level first. A row is zero if its parameter does not vary at that level.
    """

    marginals: dict[str, Marginal]
    mean: np.ndarray
    level_factors: dict[Level, np.ndarray]

    @classmethod
    def from_problem(
        cls, problem: Problem, draws: Mapping[str, np.ndarray], draw_count: int
    ) -> Self:
        """Return the population of a model, given `draws` of its variables."""
        correlation = draws[CORRELATION_NAME] if problem.is_correlated else None
        return cls.from_roles(problem.roles, draws, draw_count, correlation)

    @classmethod
    def from_roles(
        cls,
        roles: Roles,
        draws: Mapping[str, np.ndarray],
        draw_count: int,
        correlation: np.ndarray | None = None,
    ) -> Self:
        """Return the population of `roles.aleatory`, given `draws` of its hyperparameters."""
        parameter_count = len(roles.aleatory)
        marginals = {}
        mean = np.empty((draw_count, parameter_count))
        sds = {level: np.zeros(mean.shape) for level in roles.levels}
        for index, (name, population) in enumerate(roles.aleatory.items()):
            hyperparameters = {
                key: np.full(draw_count, source) if isinstance(source, float) else draws[key]
                for key, source in population.sources.items()
            }
            marginals[name] = population.build_marginal(hyperparameters)
            mean[:, index] = population.get_latent_mean(hyperparameters)
            for level, sd in population.compute_latent_sds(hyperparameters).items():
                sds[level][:, index] = sd
        correlation_factor = np.eye(parameter_count)
        if correlation is not None:
            jitter = _CHOLESKY_JITTER * np.eye(parameter_count)
            correlation_factor = np.linalg.cholesky(correlation + jitter)
        factors = {level: sd[..., None] * correlation_factor for level, sd in sds.items()}
        return cls(marginals, mean, factors)

    @cached_property
    def total_factor(self) -> np.ndarray:
        """A lower-triangular factor of the latent covariance of a unit in new groups."""
        return combine_factors(list(self.level_factors.values()))

    def approximate_unconstrained(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `mean` and `total_factor` of a normal approximation of the unconstrained values.

        It is exact for normal and lognormal parameters.
        """
        intercepts = np.empty(self.mean.shape)
        slopes = np.empty(self.mean.shape)
        for index, marginal in enumerate(self.marginals.values()):
            intercepts[:, index], slopes[:, index] = marginal.approximate_unconstrained()
        return intercepts + slopes * self.mean, slopes[..., None] * self.total_factor

    def to_values(self, latent: np.ndarray, draws: slice = ALL_DRAWS) -> dict[str, np.ndarray]:
        """Return values over (draw, sample), from `latent` over (draw, parameter, sample).

        `draws` selects the draws of this population to which the first axis of `latent` refers.
        """
        return {
            name: marginal.to_values(latent[:, index], draws)
            for index, (name, marginal) in enumerate(self.marginals.items())
        }

    def draw_independent_values(
        self, unit_count: int, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Return values over (draw, unit), for new units that share no group."""
        normals = rng.standard_normal((*self.mean.shape, unit_count))
        return self.to_values(self.mean[..., None] + self.total_factor @ normals)

    def draw_grouped_values(
        self, group_indices: Mapping[Level, np.ndarray], rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Return values over (draw, unit), for new units in new groups.

        `group_indices` holds, for each level, the index of each unit's group.
        """
        latent = self.mean[..., None]
        for level, factor in self.level_factors.items():
            group_index = group_indices[level]
            normals = rng.standard_normal((*self.mean.shape, group_index.max() + 1))
            latent = latent + (factor @ normals)[..., group_index]
        return self.to_values(latent)


def combine_factors(factors: list[np.ndarray]) -> np.ndarray:
    """Return a lower-triangular factor of the sum of the covariances that `factors` give."""
    if len(factors) == 1:
        return factors[0]
    upper_factor = np.linalg.qr(np.concatenate(factors, axis=2).swapaxes(1, 2), mode="r")
    signs = np.where(np.diagonal(upper_factor, axis1=1, axis2=2) < 0, -1, 1)
    return upper_factor.swapaxes(1, 2) * signs[:, None]
