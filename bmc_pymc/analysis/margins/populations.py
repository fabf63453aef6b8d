"""The parameters that vary between new experiments, as functions of standard normals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.marginals import Marginal
from bmc_pymc.declarations.roles import Roles
from bmc_pymc.model.nuisance_distribution import NuisanceDistribution
from bmc_pymc.model.population_draws import PopulationDraws
from bmc_pymc.model.problem import Problem


@dataclass(frozen=True)
class Populations:
    """For each epistemic draw, the joint distribution of aleatory and nuisance parameters.

    The latent values of the aleatory parameters are `mean + covariance_factor @ normals` for the
    leading standard normals, and `marginals` maps them to values. `mean` is over (draw, parameter),
    and `covariance_factor` over (draw, parameter, normal). The `nuisance` parameters use the
    remaining normals, in order.

    `observed_experiment_count` is the number of experiments in the fit. They inform every aleatory
    parameter except those in `declared_names`, which were added afterward.
    """

    marginals: Mapping[str, Marginal]
    mean: np.ndarray
    covariance_factor: np.ndarray
    nuisance: list[NuisanceDistribution]
    observed_experiment_count: int = 0
    declared_names: tuple[str, ...] = ()

    @classmethod
    def from_fit(
        cls,
        problem: Problem,
        draws: Mapping[str, np.ndarray],
        draw_count: int,
        rng: np.random.Generator,
    ) -> Populations:
        """Return the populations of an experiment in new groups, given the posterior `draws`."""
        nuisance = _build_nuisance_distributions(problem.roles, draws, rng)
        if not problem.roles.aleatory:
            return cls({}, np.empty((draw_count, 0)), np.empty((draw_count, 0, 0)), nuisance)
        population = PopulationDraws.from_problem(problem, draws, draw_count)
        return cls(
            population.marginals,
            population.mean,
            population.total_factor,
            nuisance,
            observed_experiment_count=problem.table.unit_count,
        )

    def add_roles(self, roles: Roles, rng: np.random.Generator) -> Populations:
        """Return a copy with the varying parameters of `roles` added as independent ones."""
        nuisance = [*self.nuisance, *_build_nuisance_distributions(roles, {}, rng)]
        aleatory = roles.aleatory
        if not aleatory:
            return replace(self, nuisance=nuisance)
        missing = [name for name, item in aleatory.items() if None in item.sources.values()]
        if missing:
            raise ValueError(
                f"no data inform {format_items(missing)}, so its Aleatory needs a sigma"
            )
        hyperparameters: dict[str, np.ndarray] = {}
        for population in aleatory.values():
            hyperparameters |= population.draw_hyperparameters(self.draw_count, rng)
        added = PopulationDraws.from_roles(roles, hyperparameters, self.draw_count)
        return replace(
            self,
            marginals={**self.marginals, **added.marginals},
            mean=np.hstack([self.mean, added.mean]),
            covariance_factor=block_diag(self.covariance_factor, added.total_factor),
            nuisance=nuisance,
            declared_names=(*self.declared_names, *aleatory),
        )

    @property
    def has_fitted_population(self) -> bool:
        """Whether the population of any aleatory parameter comes from observed experiments."""
        has_fitted_names = not set(self.marginals) <= set(self.declared_names)
        return has_fitted_names and self.observed_experiment_count > 0

    @property
    def aleatory_names(self) -> list[str]:
        return list(self.marginals)

    @property
    def draw_count(self) -> int:
        return len(self.mean)

    @property
    def names(self) -> list[str]:
        return [*self.aleatory_names, *(distribution.name for distribution in self.nuisance)]

    @property
    def gaussian_names(self) -> list[str]:
        """The parameters that can be integrated exactly where an output is affine in them."""
        names = [name for name, marginal in self.marginals.items() if marginal.is_gaussian]
        return names + [nuisance.name for nuisance in self.nuisance if nuisance.is_gaussian]

    @property
    def dimension(self) -> int:
        """The number of standard normals."""
        return len(self.aleatory_names) + sum(nuisance.dimension for nuisance in self.nuisance)

    def select_parameters(
        self, names: Sequence[str], last_names: Sequence[str] = ()
    ) -> Populations:
        """Return the marginal distribution of `names`, with a lower-triangular covariance factor.

        The aleatory parameters in `last_names` come last, so their normals affect no others.
        """
        indices = [i for i, name in enumerate(self.aleatory_names) if name in names]
        order = sorted(indices, key=lambda i: self.aleatory_names[i] in last_names)
        ordered_names = [self.aleatory_names[i] for i in order]
        upper_factor = np.linalg.qr(self.covariance_factor[:, order].swapaxes(1, 2), mode="r")
        return replace(
            self,
            marginals={name: self.marginals[name] for name in ordered_names},
            mean=self.mean[:, order],
            covariance_factor=upper_factor.swapaxes(1, 2),
            nuisance=[distribution for distribution in self.nuisance if distribution.name in names],
        )

    def get_index(self, name: str) -> int:
        """Return the index of the parameter's first standard normal."""
        dimensions = [1] * len(self.aleatory_names) + [
            nuisance.dimension for nuisance in self.nuisance
        ]
        return sum(dimensions[: self.names.index(name)])

    def compute_values(self, draws: slice, normals: np.ndarray) -> dict[str, np.ndarray]:
        """Return values over (draw, sample), from normals over (draw, sample, dimension)."""
        aleatory_normals = normals[..., : len(self.aleatory_names)]
        deviations = aleatory_normals @ self.covariance_factor[draws].swapaxes(1, 2)
        return self.transform_latent_values(draws, self.mean[draws, None] + deviations, normals)

    def transform_latent_values(
        self, draws: Any, latent: np.ndarray, normals: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return each parameter over (draw, sample), at the posterior's slice or indices `draws`.

        The aleatory parameters come from `latent`, and the nuisance parameters from `normals`.
        Both are over (draw, sample, dimension), and are indexed as `get_index` gives.
        """
        values = {
            name: marginal.to_values(latent[..., i], draws)
            for i, (name, marginal) in enumerate(self.marginals.items())
        }
        for distribution in self.nuisance:
            start = self.get_index(distribution.name)
            nuisance_normals = normals[..., start : start + distribution.dimension]
            values[distribution.name] = distribution.compute_values(draws, nuisance_normals)
        return values

    def draw_values(
        self, draws: slice, sample_count: int, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Return independent values over (draw, sample)."""
        shape = (draws.stop - draws.start, sample_count, self.dimension)
        return self.compute_values(draws, rng.standard_normal(shape))


def _build_nuisance_distributions(
    roles: Roles, draws: Mapping[str, np.ndarray], rng: np.random.Generator
) -> list[NuisanceDistribution]:
    """Return the distribution of each nuisance parameter that varies between experiments."""
    return [
        NuisanceDistribution.from_draws(name, nuisance, draws, rng)
        for name, nuisance in roles.nuisance.items()
        if nuisance.is_per_experiment
    ]
