"""Integrate out every level of nested groups, if the simulator is affine in all aleatory values.

The model keeps the outer groups' scores as free variables, and its likelihood integrates out only
the innermost level. A target with `IntegratedLevels.build_logp` has the shared coordinates alone,
and the scores are drawn from their exact conditional distribution afterward. A group's scores are
the standard normals that its level's covariance factor maps to its deviation from its parent.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from bmc_pymc.backend.batched import BatchedFunction, iterate_chunks
from bmc_pymc.inference.targets.affine_units import AffineUnits
from bmc_pymc.inference.targets.grouped_rows import GroupedRows, compress_rows
from bmc_pymc.inference.targets.nested_standardization import LevelFactor, list_levels
from bmc_pymc.inference.targets.protocol import VariableValues
from bmc_pymc.likelihood.nested_kernels import DrawNestedScores, NestedNormal
from bmc_pymc.model.calibration import CalibrationModel

# The lower limit of a row's noise variance, as a fraction of its variance at the last level. The
# rounding error of `NestedNormal` is about the machine epsilon divided by this fraction.
_MIN_NOISE_VARIANCE_FRACTION = 1e-10


def _list_shared_terms(model: CalibrationModel) -> list[Variable]:
    """Return the terms of the log density other than the readings and the outer groups' scores."""
    return [term for term in model.prior_terms if term.name not in model.problem.roles.score_names]


def can_integrate_levels(model: CalibrationModel) -> bool:
    """Return whether the model has outer levels, and `IntegratedLevels` is exact for it."""
    problem = model.problem
    roles = problem.roles
    gaussian = model.graphs.gaussian
    if not roles.score_names or problem.sampled_names or problem.declaration.centered:
        return False
    if gaussian is None or gaussian.cov is not None or gaussian.process is not None:
        return False
    if problem.is_censored or problem.simulator.emulated or model.graphs.shrinkages:
        return False
    if any(role.is_log and not problem.noise.is_log for role in roles.aleatory.values()):
        return False
    scores = {model[name] for name in roles.score_names}
    if scores.issuperset(model.free_RVs):
        return False  # The sampler would have no coordinate.
    if not scores.isdisjoint(ancestors([gaussian.variance, *_list_shared_terms(model)])):
        return False
    return problem.find_affine_slopes(problem.ordered_aleatory_names) is not None


def _apply_variance_floor(rows: GroupedRows, last_factor: Variable) -> Variable:
    """Return the noise variance of `rows`, raised to where `NestedNormal` keeps its precision.

    `last_factor` is the last level's factor. That level alone must give each group's rows a
    nonsingular covariance, so that the floor and its gradient have a negligible effect.
    """
    level_variance = pt.sqr(last_factor.T @ rows.slopes).sum(axis=0)
    floor = disconnected_grad(_MIN_NOISE_VARIANCE_FRACTION * level_variance)
    return pt.maximum(rows.variance, floor)


@dataclass(frozen=True, eq=False)
class IntegratedLevels:
    """The tree of groups of a model that satisfies `can_integrate_levels`.

    Attributes
    ----------
    levels
        The levels at which any parameter varies, outermost first.
    level_starts
        The first node of each level in the tree of `NestedNormal`, followed by the node count.
    op_inputs
        The inputs of `NestedNormal`, as graphs of the shared value variables.
    omitted_logp
        The part of the log likelihood that the rows of `op_inputs` omit if they are compressed.
    row_count
        The number of rows in `op_inputs`.
    centers
        The population mean of each latent value, in the order of `ordered_aleatory_names`.
    """

    model: CalibrationModel
    levels: list[LevelFactor]
    level_starts: np.ndarray
    op_inputs: list[Variable]
    omitted_logp: Variable | float
    row_count: int
    centers: Variable

    @classmethod
    def from_model(cls, model: CalibrationModel) -> Self:
        problem = model.problem
        graphs = model.graphs
        names = problem.ordered_aleatory_names
        assert graphs.gaussian is not None
        units = AffineUnits.from_centers(model)
        levels, unit_group_index = list_levels(model)
        level_starts = np.cumsum([1, *(len(level.parent_index) for level in levels)])
        parent_starts = [0, *level_starts]
        parent_nodes = [parent_starts[i] + level.parent_index for i, level in enumerate(levels)]
        # Columns of zeros give every level as many scores as there are parameters.
        factors = [level.factor @ np.eye(level.column_count, len(names)) for level in levels]
        variance, stacked_factors, centers = model.replace_rvs_by_values(
            [
                graphs.gaussian.variance,
                pt.stack(factors),
                pt.stack([graphs.population.centers[name] for name in names]),
            ]
        )
        group_index = unit_group_index[problem.table.unit_index]
        all_rows = GroupedRows(units.residuals, variance, pt.stack(units.slopes), group_index)
        rows = compress_rows(model, all_rows, centers)
        has_single_rows = np.bincount(rows.group_index).max() == 1
        has_one_row_per_score = rows is not all_rows and levels[-1].column_count == len(names)
        row_variance = rows.variance
        if has_single_rows or has_one_row_per_score:
            row_variance = _apply_variance_floor(rows, stacked_factors[-1])
        index_arrays = (
            level_starts[-2] + rows.group_index,
            np.concatenate([[0], *parent_nodes]),
            level_starts,
        )
        row_count = len(rows.group_index)
        op_inputs = [
            rows.residuals,
            row_variance + np.zeros(row_count),
            rows.slopes,
            stacked_factors,
        ]
        op_inputs += map(pt.constant, index_arrays)
        return cls(model, levels, level_starts, op_inputs, rows.omitted_logp, row_count, centers)

    def build_logp(self) -> Variable:
        """Return the marginal log density of the shared value variables."""
        problem = self.model.problem
        log_likelihood = NestedNormal()(*self.op_inputs)[0] + self.omitted_logp
        if problem.noise.is_log:
            log_likelihood -= pytensor.shared(problem.observations.sum())  # The log Jacobian.
        return self.model.logp(_list_shared_terms(self.model)) + log_likelihood

    @cached_property
    def _shared_variables(self) -> list[Variable]:
        scores = {self.model[name] for name in self.model.problem.roles.score_names}
        return [self.model.rvs_to_values[rv] for rv in self.model.free_RVs if rv not in scores]

    @cached_property
    def _draw_function(self) -> BatchedFunction:
        """The function from standard normals and shared values to scores and latent values."""
        normals = pt.dmatrix()
        scores, deviations = DrawNestedScores()(*self.op_inputs, normals)
        latent_values = self.centers[:, None] + deviations
        return BatchedFunction([normals, *self._shared_variables], [scores, latent_values])

    def draw_group_values(
        self, shared_values: VariableValues, rng: np.random.Generator
    ) -> tuple[VariableValues, dict[str, np.ndarray]]:
        """Draw all groups given the readings, once for each draw of `shared_values`.

        Return the value variables of the outer groups' scores, and each of the problem's
        `integrated_names` over (draw, unit).
        """
        problem = self.model.problem
        arrays = [shared_values[variable] for variable in self._shared_variables]
        draw_count = len(arrays[0])
        parameter_count = len(problem.roles.aleatory)
        # Each dict maps a returned variable to its row and columns in the kernel's output.
        score_indices: dict[pt.TensorVariable, tuple[int, slice]] = {}
        unit_indices = {}
        for index, level in enumerate(self.levels):
            nodes = slice(*self.level_starts[index : index + 2])
            score_indices |= {v: (i, nodes) for i, v in enumerate(level.value_variables)}
            if level.is_innermost:
                unit_indices = {name: (i, nodes) for i, name in enumerate(problem.integrated_names)}

        def allocate_draws[Key](indices: dict[Key, tuple[int, slice]]) -> dict[Key, np.ndarray]:
            return {
                key: np.empty((draw_count, nodes.stop - nodes.start))
                for key, (_, nodes) in indices.items()
            }

        group_scores = allocate_draws(score_indices)
        unit_values = allocate_draws(unit_indices)
        for chunk in iterate_chunks(draw_count, parameter_count * self.row_count):
            shape = (chunk.stop - chunk.start, parameter_count, self.level_starts[-1])
            scores, latent_values = self._draw_function(
                rng.standard_normal(shape), *(array[chunk] for array in arrays)
            )
            for variable, (index, nodes) in score_indices.items():
                group_scores[variable][chunk] = scores[:, index, nodes]
            for name, (index, nodes) in unit_indices.items():
                latent = latent_values[:, index, nodes]
                is_log = problem.roles.aleatory[name].is_log
                unit_values[name][chunk] = np.exp(latent) if is_log else latent
        return group_scores, unit_values
