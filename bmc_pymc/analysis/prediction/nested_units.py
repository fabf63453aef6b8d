"""The aleatory values of a prediction's new experiments, in a model with nested groups.

A new experiment keeps the fitted deviation of each of its groups that was fitted, and draws those
of the other levels. Its first new level is the outermost one at which its group was not fitted.

A unit is an experiment of the prediction's table. A latent value is the normal variable of which an
aleatory value is a monotonic function, and a deviation is one level's contribution to it. A repeat
is one random realization of the new deviations, for a given posterior draw.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import block_diag

from bmc_pymc.analysis.margins.populations import Populations
from bmc_pymc.declarations.marginals import NormalMarginal
from bmc_pymc.declarations.populations import Level
from bmc_pymc.declarations.table import Table
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.latent_values import compute_group_deviations
from bmc_pymc.model.population_draws import PopulationDraws, combine_factors

type Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class NewDeviation:
    """The sum of one parameter's latent deviations, from `first_level` to the innermost level."""

    parameter_name: str
    parameter_index: int
    first_level: Level


@dataclass(frozen=True)
class NestedUnits:
    """The distribution of the aleatory values of a table's units, given each posterior draw.

    Attributes
    ----------
    fitted_latent
        The latent mean plus the fitted outer groups' deviations, over (draw, parameter, unit).
    group_indices, is_new
        By level, each unit's group in the table, and whether that group was not fitted.
    """

    population: PopulationDraws
    fitted_latent: np.ndarray
    group_indices: dict[Level, np.ndarray]
    is_new: dict[Level, np.ndarray]

    @classmethod
    def from_fit(
        cls,
        model: CalibrationModel,
        draws: Mapping[str, np.ndarray],
        draw_count: int,
        table: Table,
        fitted_group_indices: Mapping[Level, np.ndarray],
    ) -> Self:
        """Return the distribution for the units of `table`, given the posterior `draws`.

        `fitted_group_indices` gives each group of `table` its index in the fit, or else -1.
        """
        population = PopulationDraws.from_problem(model.problem, draws, draw_count)
        group_indices = {level: table.get_group_index(level) for level in fitted_group_indices}
        fitted_indices = {
            level: indices[group_indices[level]] for level, indices in fitted_group_indices.items()
        }
        is_new = {level: indices < 0 for level, indices in fitted_indices.items()}
        fitted_latent = population.mean[..., None].repeat(table.unit_count, axis=2)
        if not is_new[table.levels[0]].all():
            for level, deviations in compute_group_deviations(model, draws).items():
                fitted_latent += np.where(is_new[level], 0, deviations[..., fitted_indices[level]])
        return cls(population, fitted_latent, group_indices, is_new)

    @cached_property
    def _masks_by_first_level(self) -> dict[Level, np.ndarray]:
        """For each level that is the first new level of any units, the mask of those units."""
        masks = {}
        has_new_parent = np.zeros(self.fitted_latent.shape[2], dtype=bool)
        for level, is_new in self.is_new.items():
            masks[level] = is_new & ~has_new_parent
            has_new_parent = is_new
        return {level: mask for level, mask in masks.items() if mask.any()}

    def _combine_factors_from(self, first_level: Level) -> np.ndarray:
        """Return a covariance factor of the summed deviations of `first_level` and inner levels."""
        factors = self.population.level_factors
        return combine_factors(list(factors.values())[list(factors).index(first_level) :])

    @cached_property
    def deviations(self) -> dict[str, NewDeviation]:
        """The deviations that determine each unit's marginal distribution, under unique names."""
        deviations = {}
        for level in self._masks_by_first_level:
            is_varying = self._combine_factors_from(level).any(axis=(0, 2))
            for index, name in enumerate(self.population.marginals):
                if is_varying[index]:
                    deviations[f"{name} in a new {level}"] = NewDeviation(name, index, level)
        return deviations

    def build_populations(self, nuisance: Populations) -> Populations:
        """Return the joint distribution of `deviations` and of `nuisance.nuisance`."""
        blocks = [np.empty((len(self.fitted_latent), 0, 0))]
        for level in self._masks_by_first_level:
            deviations = self.deviations.values()
            indices = [item.parameter_index for item in deviations if item.first_level == level]
            if indices:
                rows = self._combine_factors_from(level)[:, indices]
                blocks.append(np.linalg.qr(rows.swapaxes(1, 2), mode="r").swapaxes(1, 2))
        factor = block_diag(*blocks[1:]) if self.deviations else blocks[0]
        marginals = dict.fromkeys(self.deviations, NormalMarginal())
        mean = np.zeros(factor.shape[:2])
        return replace(nuisance, marginals=marginals, mean=mean, covariance_factor=factor)

    def compute_values(self, draws: slice, repeat_count: int, deviations: Values) -> Values:
        """Return values over (draw, repeat * unit), from `deviations` over (draw, repeat).

        The units share those deviations, so only each unit's marginal distribution is right.
        """
        latent = self.fitted_latent[draws, :, None].repeat(repeat_count, axis=2)
        for name, deviation in self.deviations.items():
            mask = self._masks_by_first_level[deviation.first_level]
            latent[:, deviation.parameter_index] += deviations[name][..., None] * mask
        return self.population.to_values(latent.reshape(*latent.shape[:2], -1), draws)

    def draw_values(self, draws: slice, repeat_count: int, rng: np.random.Generator) -> Values:
        """Return joint draws of the aleatory values, over (draw, repeat * unit).

        In each repeat, the units of one new group share that group's deviation.
        """
        latent = self.fitted_latent[draws, :, None].repeat(repeat_count, axis=2)
        for level, factor in self.population.level_factors.items():
            group_index = self.group_indices[level]
            normals = rng.standard_normal((*latent.shape[:3], group_index.max() + 1))
            deviations = np.einsum("dpn,dnrg->dprg", factor[draws], normals)
            latent += deviations[..., group_index] * self.is_new[level]
        return self.population.to_values(latent.reshape(*latent.shape[:2], -1), draws)
