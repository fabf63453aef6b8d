"""A target whose aleatory values are standardized by the linearization of the nearest mode."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.inference.targets.protocol import VariableValues


@dataclass(frozen=True, eq=False)
class PiecewiseTarget:
    """The posterior, in the coordinates of `targets[i]` within the cell of `modes[i]`.

    A mode's cell holds the shared coordinates whose Mahalanobis distance to it is the smallest.
    The cell does not depend on the aleatory values, so this change of variables is exact. The
    standardized values are nearly standard normal at every mode, so a sampler can move between
    modes by changing the shared coordinates alone.
    """

    modes: list[LaplaceApproximation]
    targets: list[ModelTarget]

    @cached_property
    def centers(self) -> np.ndarray:
        """The modes, over (cell, shared coordinate)."""
        return np.array([mode.point for mode in self.modes])

    @cached_property
    def inverse_factors(self) -> np.ndarray:
        """The inverse of each mode's covariance factor."""
        return np.linalg.inv([mode.covariance_factor for mode in self.modes])

    def find_cells(self, points: np.ndarray) -> np.ndarray:
        """Return the index of the cell of each of `points`, over (point, coordinate)."""
        if len(self.modes) == 1:
            return np.zeros(len(points), dtype=int)
        offsets = points[:, : self.centers.shape[1]] - self.centers[:, None]
        whitened = offsets @ self.inverse_factors.swapaxes(1, 2)
        return (whitened**2).sum(axis=2).argmin(axis=0)

    def evaluate_by_cell(
        self, evaluate_in_cell: Callable[[int, np.ndarray], np.ndarray], points: np.ndarray
    ) -> np.ndarray:
        """Call `evaluate_in_cell(cell, its_points)`, and return the rows in the points' order."""
        if len(self.modes) == 1 or not len(points):
            return evaluate_in_cell(0, points)
        cells = self.find_cells(points)
        parts = [evaluate_in_cell(cell, points[cells == cell]) for cell in np.unique(cells)]
        sorted_rows = np.concatenate(parts)
        rows = np.empty_like(sorted_rows)
        rows[np.argsort(cells, kind="stable")] = sorted_rows
        return rows

    def compute_logp(self, points: np.ndarray) -> np.ndarray:
        return self.evaluate_by_cell(
            lambda cell, cell_points: self.targets[cell].compute_logp(cell_points), points
        )

    def to_model_values(self, points: np.ndarray) -> VariableValues:
        if len(self.modes) == 1 or points.shape[1] == self.centers.shape[1]:
            return self.targets[0].to_model_values(points)
        cells = self.find_cells(points)
        values: VariableValues = {}
        for cell in np.unique(cells):
            is_in_cell = cells == cell
            for variable, array in self.targets[cell].to_model_values(points[is_in_cell]).items():
                if variable not in values:
                    values[variable] = np.empty((len(points), *array.shape[1:]))
                values[variable][is_in_cell] = array
        return values
