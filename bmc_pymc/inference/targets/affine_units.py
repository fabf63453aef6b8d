"""Each unit's approximate likelihood, for Student-t noise and an affine simulator.

A unit is an experiment, which has its own aleatory values. A shared parameter has one value for all
units. The simulator must be affine in the latent values of the aleatory parameters.

A `Linearization` treats the slopes in the aleatory parameters as constants. That fails where a
shared parameter multiplies an aleatory one, as thermal softening multiplies a yield stress, because
precise readings then confine the two to a curve. Here the slopes and the residuals are graphs of
the shared parameters.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.problem import Problem


def find_student_t_slopes(problem: Problem) -> dict[str, list[Variable]] | None:
    """Return the affine slopes in the aleatory parameters if `AffineUnits` applies, else None."""
    roles = problem.roles
    if not (problem.noise.is_student_t and roles.shared_names and problem.table.experiment):
        return None
    if not roles.aleatory or not all(role.is_normal for role in roles.aleatory.values()):
        return None
    return problem.find_affine_slopes(problem.ordered_aleatory_names)


def has_varying_slopes(problem: Problem) -> bool:
    """Return whether `AffineUnits` applies, and a slope depends on a shared parameter."""
    slope_outputs = find_student_t_slopes(problem) or {}
    return any(
        problem.simulator.depends_on_column(outputs, name)
        for outputs in slope_outputs.values()
        for name in problem.roles.shared_names
    )


@dataclass(frozen=True, eq=False)
class AffineUnits:
    """The simulator's residuals and slopes over (row,), as graphs of the shared value variables.

    Attributes
    ----------
    residuals
        The observations minus the simulator's output at the populations' centers.
    slopes
        The output's slope in each aleatory parameter, in the order of `ordered_aleatory_names`.
    unit_index
        The index of each row's unit.
    """

    residuals: Variable
    slopes: list[Variable]
    unit_index: np.ndarray
    unit_count: int

    @classmethod
    def from_model(cls, model: CalibrationModel) -> Self | None:
        """Return None unless `find_student_t_slopes` finds the slopes."""
        return None if find_student_t_slopes(model.problem) is None else cls.from_centers(model)

    @classmethod
    def from_centers(cls, model: CalibrationModel) -> Self:
        """Return the graphs at the populations' centers, for any affine simulator and any noise."""
        problem = model.problem
        values = {}
        for name, population in problem.roles.aleatory.items():
            center = model.graphs.population.centers[name] + np.zeros(problem.table.unit_count)
            values[name] = pt.exp(center) if population.is_log else center
        return cls.from_values(model, values)

    @classmethod
    def from_values(cls, model: CalibrationModel, aleatory_values: dict[str, Variable]) -> Self:
        """Return the graphs at `aleatory_values` over (unit,), in place of the centers."""
        problem = model.problem
        graphs = model.graphs
        table = problem.table
        slope_outputs = problem.find_affine_slopes(problem.ordered_aleatory_names)
        assert slope_outputs is not None
        values = graphs.values | aleatory_values
        inputs = {**graphs.data.columns, **values}
        slopes = [
            problem.simulator.build_graph(inputs, graphs.data.experiment_index, slope_outputs[name])
            for name in problem.ordered_aleatory_names
        ]
        residuals = problem.observations - problem.build_eta_graph(values, graphs.data)
        residuals, *slopes = model.replace_rvs_by_values([residuals, *slopes])
        return cls(residuals, slopes, table.unit_index, table.unit_count)

    def build_likelihood(
        self, row_weights: np.ndarray, row_offsets: np.ndarray
    ) -> tuple[Variable, Variable]:
        """Return each unit's information matrix, and the gradient of its log likelihood.

        Both are with respect to the unit's latent values, at the populations' centers.
        The slope of a row's log likelihood in the output is `row_weights * residual + row_offsets`.
        """
        weights, offsets = (pytensor.shared(a, shape=a.shape) for a in (row_weights, row_offsets))
        scores = weights * self.residuals + offsets
        gradient = pt.stack([self._sum_by_unit(slope * scores) for slope in self.slopes], axis=1)
        size = len(self.slopes)
        lower_triangle = {
            (i, j): self._sum_by_unit(weights * self.slopes[i] * self.slopes[j])
            for i in range(size)
            for j in range(i + 1)
        }
        rows = [
            pt.stack([lower_triangle[max(i, j), min(i, j)] for j in range(size)], axis=1)
            for i in range(size)
        ]
        return pt.stack(rows, axis=1), gradient

    def _sum_by_unit(self, by_row: Variable) -> Variable:
        return pt.zeros(self.unit_count)[self.unit_index].inc(by_row)
