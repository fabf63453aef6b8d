"""The latent values of a new experiment: normal variables that map to its varying parameters.

The aleatory parameters' latent values come first, and then the standard normals of the nuisance
parameters. Given a posterior draw, they are jointly normal.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from bmc_pymc.analysis.margins.populations import Populations
from bmc_pymc.analysis.prediction.nested_units import NestedUnits
from bmc_pymc.declarations.table import Table
from bmc_pymc.model.calibration import CalibrationModel

# Added to a covariance's diagonal, relative to it, because correlations may be close to 1.
_RELATIVE_JITTER = 1e-10


@dataclass(frozen=True)
class LatentNormal:
    """A `mean` over (draw, latent), and a Cholesky `factor` over (draw, latent, latent)."""

    mean: np.ndarray
    factor: np.ndarray

    @classmethod
    def from_moments(cls, mean: np.ndarray, covariance: np.ndarray, dimension: int) -> Self:
        """Append standard normals to the aleatory parameters' moments, up to `dimension`."""
        draw_count, aleatory_count = mean.shape
        factor = np.tile(np.eye(dimension), (draw_count, 1, 1))
        jittered = covariance * (1 + _RELATIVE_JITTER * np.eye(aleatory_count))
        factor[:, :aleatory_count, :aleatory_count] = np.linalg.cholesky(jittered)
        return cls(np.pad(mean, ((0, 0), (0, dimension - aleatory_count))), factor)

    def __getitem__(self, draws: Any) -> LatentNormal:
        return LatentNormal(self.mean[draws], self.factor[draws])

    @property
    def dimension(self) -> int:
        return self.mean.shape[-1]

    @cached_property
    def inverse_factor(self) -> np.ndarray:
        return np.linalg.inv(self.factor)

    def transform_normals(self, normals: np.ndarray) -> np.ndarray:
        """Return the latent values for standard `normals`, which broadcast with `mean`."""
        return self.mean + np.matvec(self.factor, normals)


def build_latent_normals(
    model: CalibrationModel,
    values: Mapping[str, np.ndarray],
    populations: Populations,
    table: Table,
) -> list[LatentNormal]:
    """Return the latent distribution of each unit of `table`, as a new experiment.

    A unit in a fitted outer group shares that group's deviation. The posterior `values` hold one
    deviation for each draw, so its distribution given the epistemic unknowns is taken from their
    linear regression.
    """
    fitted = model.problem
    factor = populations.covariance_factor
    dimension = populations.dimension
    in_new_groups = LatentNormal.from_moments(populations.mean, factor @ factor.mT, dimension)
    normals = [in_new_groups] * table.unit_count
    if not fitted.roles.score_names:
        return normals

    group_indices: dict[Any, np.ndarray] = {
        level: fitted.table.find_groups(level, table.build_group_frame(level))
        for level in table.levels[:-1]
    }
    group_indices[table.experiment] = np.full(table.unit_count, -1)
    units = NestedUnits.from_fit(model, values, populations.draw_count, table, group_indices)
    scalars = [array for array in values.values() if array.ndim == 1]
    predictors = np.column_stack([populations.mean, *scalars])
    predictors = predictors[:, predictors.std(axis=0) > 0]
    standardized = (predictors - predictors.mean(axis=0)) / predictors.std(axis=0)
    design = np.column_stack([np.ones(len(standardized)), standardized])
    projection = np.linalg.pinv(design)
    for unit in np.flatnonzero(~units.is_new[table.levels[0]]):
        group_latent = units.fitted_latent[..., unit]
        mean = design @ (projection @ group_latent)
        covariance = np.atleast_2d(np.cov(group_latent - mean, rowvar=False))
        for level, level_factor in units.population.level_factors.items():
            if units.is_new[level][unit]:
                covariance = covariance + level_factor @ level_factor.mT
        normals[unit] = LatentNormal.from_moments(mean, covariance, dimension)
    return normals
