"""Standardize the aleatory values of nested groups by their linearized conditional distribution.

With a linear simulator, the units and their groups form a Gaussian tree. An upward pass integrates
each level's standard normals out of the likelihood, one at a time. A downward pass then visits them
in the opposite order, and knows the mean and the sd of each, given those before it and the data.
The cost is linear in the number of units. A model with one level uses this too, if it needs
`AffineUnits`.

A unit is an experiment, or else a row, and the shared variables are those common to all units. A
point is the flat vector that a sampler moves. A deviation is a vector of unconstrained values minus
the population's centers. Arrays of deviations are over (group, parameter), with the parameters in
the order of `Problem.ordered_aleatory_names`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.backend.batched import BatchedFunction, iterate_chunks
from bmc_pymc.inference.targets.affine_units import AffineUnits
from bmc_pymc.inference.targets.linearization import Linearization
from bmc_pymc.inference.targets.protocol import VariableValues, join_values
from bmc_pymc.inference.targets.standardization import build_noise_variances
from bmc_pymc.model.calibration import CalibrationModel


@dataclass(frozen=True)
class LevelFactor:
    """One level, whose groups deviate from their parents by `factor @ standard normals`.

    Attributes
    ----------
    value_variables
        The free variable of each leading column of `factor`. Later columns are integrated out. An
        outer level's variables are its standard normals, and the innermost level's are
        unconstrained values.
    parent_index
        Each group's index in the previous level. For the first level it is zero.
    """

    factor: Variable
    column_count: int
    value_variables: list[Variable]
    parent_index: np.ndarray
    is_innermost: bool


@dataclass(frozen=True)
class _Conditional:
    """A standard normal of each group, given the data and the deviation that precedes it.

    The conditional has the precision `precision` and the mean
    `(gradient - coupling @ deviation) / precision`. The normal's value times `column`, which is a
    column of the level's `factor`, is added to the deviation.
    """

    column: Variable
    precision: Variable
    gradient: Variable
    coupling: Variable


# Takes a free variable, an `offset` and a `scale`. Returns the standardized values, for which the
# variable equals `offset + scale * standardized`.
type _Resolver = Callable[[Variable, Variable, Variable], Variable]


@dataclass(frozen=True, eq=False)
class NestedStandardization:
    """The free aleatory variables as graphs of standardized ones and of the shared variables.

    Any linearization leaves the posterior unchanged. Without data, this is the non-centered form.

    Attributes
    ----------
    levels
        The levels at which any parameter varies, outermost first.
    unit_group_index
        Each unit's group in the last of `levels`.
    standardized
        The standardized variable that replaces each free one. `shapes` gives the order in a point.
    parameter_order
        The declared index of each aleatory parameter.
    affine_units
        If set, it gives each unit's likelihood, in place of the linearization's constant slopes.
    """

    levels: list[LevelFactor]
    unit_group_index: np.ndarray
    standardized: dict[Variable, Variable]
    parameter_order: list[int]
    centers: Variable
    noise_variances: Variable
    shared_parameters: list[Variable]
    linearization: Linearization
    affine_units: AffineUnits | None

    @classmethod
    def from_model(cls, model: CalibrationModel) -> Self:
        """Return the non-centered parameterization, which uses no information from the data."""
        problem = model.problem
        population = model.graphs.population
        names = problem.ordered_aleatory_names
        levels, unit_group_index = list_levels(model)
        slopes = population.build_slopes(names)[:, None] if population.slopes else np.float64(1)
        centers, noise_variances, *graphs = model.replace_rvs_by_values(
            [
                pt.stack([population.centers[name] for name in names]),
                build_noise_variances(model),
                *(slopes * level.factor for level in levels),
                *(model.graphs.values[name] for name in problem.roles.shared_names),
            ]
        )
        variables = [variable for level in levels for variable in level.value_variables]
        return cls(
            levels=[
                replace(level, factor=factor) for level, factor in zip(levels, graphs, strict=False)
            ],
            unit_group_index=unit_group_index,
            standardized={v: pt.dvector(f"standardized_{v.name}") for v in variables},
            parameter_order=[list(problem.roles.aleatory).index(name) for name in names],
            centers=centers,
            noise_variances=noise_variances,
            shared_parameters=graphs[len(levels) :],
            linearization=Linearization.from_no_data(problem),
            affine_units=AffineUnits.from_model(model),
        )

    def with_linearization(self, linearization: Linearization) -> Self:
        return replace(self, linearization=linearization)

    def with_centered_units(self) -> Self:
        """Return the change of variables for the outer groups alone."""
        unit_variables = self.unit_variables
        standardized = {k: v for k, v in self.standardized.items() if k not in unit_variables}
        return replace(self, standardized=standardized)

    @property
    def unit_variables(self) -> list[Variable]:
        """The free variables of the innermost level, in the reverse order of the downward pass.

        Each depends on its own standardized variable and on those of the later entries of the list.
        """
        last_level = self.levels[-1]
        return last_level.value_variables[::-1] if last_level.is_innermost else []

    @cached_property
    def _variable_sizes(self) -> dict[Variable, int]:
        """The length of each free variable, with those of the outer groups first."""
        return {
            variable: len(level.parent_index)
            for level in self.levels
            for variable in (self.unit_variables if level.is_innermost else level.value_variables)
        }

    @property
    def shapes(self) -> dict[Variable, tuple[int, ...]]:
        """The variables that follow the shared ones in a point."""
        return {self.standardized.get(v, v): (size,) for v, size in self._variable_sizes.items()}

    def _build_unit_likelihood(self) -> tuple[Variable, Variable]:
        """Return each unit's information matrix, and its log likelihood's gradient.

        Both are with respect to the unit's deviation, and the gradient is at a deviation of zero.
        """
        linearization = self.linearization
        if self.affine_units and linearization.row_weights is not None:
            assert linearization.row_offsets is not None
            return self.affine_units.build_likelihood(
                linearization.row_weights, linearization.row_offsets
            )
        order = self.parameter_order
        information = linearization.information[:, order][:, :, order]
        # Unlike small constants, `pytensor.shared` gives every linearization one graph structure.
        point, information, gradient, coupling, variance_coefficients, reference = (
            pytensor.shared(np.ascontiguousarray(array), shape=array.shape)
            for array in (
                linearization.point[:, order],
                information,
                linearization.gradient[:, order],
                linearization.coupling[:, order],
                linearization.variance_coefficients,
                linearization.shared_values,
            )
        )
        gradient = gradient + (information * (point - self.centers)[:, None]).sum(axis=2)
        if self.shared_parameters:
            gradient -= (coupling * (pt.stack(self.shared_parameters) - reference)).sum(axis=2)
        weight = 1 / (variance_coefficients * self.noise_variances).sum(axis=1)
        return weight[:, None, None] * information, weight[:, None] * gradient

    @cached_property
    def _conditionals(self) -> list[list[_Conditional]]:
        """The upward pass, which gives the conditional of each column of each level."""
        information, gradient = self._build_unit_likelihood()
        parameter_count = len(self.parameter_order)
        group_index = self.unit_group_index
        conditionals: list[list[_Conditional]] = []
        for level in reversed(self.levels):
            if not level.is_innermost:
                shape = (len(level.parent_index), parameter_count)
                information = pt.zeros((*shape, parameter_count))[group_index].inc(information)
                gradient = pt.zeros(shape)[group_index].inc(gradient)
            level_conditionals = []
            for index in reversed(range(level.column_count)):
                column = level.factor[:, index]
                coupling = (information * column).sum(axis=2)
                # Rounding can make the information slightly indefinite.
                precision = 1 + pt.maximum((coupling * column).sum(axis=1), 0)
                column_gradient = (gradient * column).sum(axis=1)
                level_conditionals.append(
                    _Conditional(column, precision, column_gradient, coupling)
                )
                gain = coupling / precision[:, None]
                information = information - gain[:, :, None] * coupling[:, None]
                gradient = gradient - gain * column_gradient[:, None]
            conditionals.append(level_conditionals[::-1])
            group_index = level.parent_index
        return conditionals[::-1]

    def _visit_variables(self, resolve: _Resolver) -> None:
        """Make the downward pass, which calls `resolve` for each variable that is standardized."""
        deviation = pt.zeros((1, len(self.parameter_order)))
        for level, conditionals in zip(self.levels, self._conditionals, strict=True):
            deviation = deviation[level.parent_index]
            for index, variable in enumerate(level.value_variables):
                if variable not in self.standardized:
                    return
                conditional = conditionals[index]
                explained = (conditional.coupling * deviation).sum(axis=1)
                mean = (conditional.gradient - explained) / conditional.precision
                sd = 1 / pt.sqrt(conditional.precision)
                offset = mean
                scale = sd
                if level.is_innermost:
                    diagonal = conditional.column[index]
                    offset = self.centers[index] + deviation[:, index] + diagonal * mean
                    scale = diagonal * sd
                standard_normal = mean + sd * resolve(variable, offset, scale)
                deviation = deviation + standard_normal[:, None] * conditional.column

    @cached_property
    def _values_and_log_jacobian(self) -> tuple[dict[Variable, Variable], Variable]:
        values = {}
        log_scales = []

        def record_value(variable: Variable, offset: Variable, scale: Variable) -> Variable:
            values[variable] = offset + scale * self.standardized[variable]
            log_scales.append(pt.log(scale).sum())
            return self.standardized[variable]

        self._visit_variables(record_value)
        return values, sum(log_scales, pt.constant(np.float64(0)))

    @property
    def values(self) -> dict[Variable, Variable]:
        """The graph that replaces each value variable."""
        return self._values_and_log_jacobian[0]

    @property
    def log_jacobian(self) -> Variable:
        return self._values_and_log_jacobian[1]

    def standardize_values(
        self, shared_values: VariableValues, aleatory_values: VariableValues
    ) -> np.ndarray:
        """Invert the change of variables. The result is over (draw, coordinate)."""
        graphs = {}

        def record_inverse(variable: Variable, offset: Variable, scale: Variable) -> Variable:
            graphs[variable] = (variable - offset) / scale
            return graphs[variable]

        self._visit_variables(record_inverse)
        inputs = shared_values | aleatory_values
        function = BatchedFunction(list(inputs), [graphs[v] for v in self._variable_sizes])
        draw_count = len(next(iter(aleatory_values.values())))
        standardized = np.empty((draw_count, sum(self._variable_sizes.values())))
        for chunk in iterate_chunks(draw_count, self.linearization.information.size):
            arrays = function(*(array[chunk] for array in inputs.values()))
            by_variable = dict(zip(self._variable_sizes, arrays, strict=True))
            standardized[chunk] = join_values(by_variable, chunk.stop - chunk.start)
        return standardized


def list_levels(model: CalibrationModel) -> tuple[list[LevelFactor], np.ndarray]:
    """Return the levels at which any parameter varies, and each unit's group in the last one.

    The levels' factors are those of the latent values.
    """
    problem = model.problem
    population = model.graphs.population
    levels = []
    parent_by_unit = np.zeros(problem.table.unit_count, dtype=np.int64)
    for graph in population.outer_levels.values():
        _, first_units = np.unique(graph.group_index, return_index=True)
        variables = [model.rvs_to_values[rv] for rv in graph.scores]
        parent_index = parent_by_unit[first_units]
        levels.append(LevelFactor(graph.factor, len(variables), variables, parent_index, False))
        parent_by_unit = graph.group_index
    if column_count := len(population.names):
        factor = population.factor
        if factor is None:
            factor = np.eye(column_count) * pt.stack(population.conditional_sds)
        # The parameters that do not vary at this level get rows of zeros.
        factor = np.eye(len(problem.roles.aleatory), column_count) @ factor
        variables = [model.rvs_to_values[model[name]] for name in problem.sampled_names]
        levels.append(LevelFactor(factor, column_count, variables, parent_by_unit, True))
        return levels, np.arange(problem.table.unit_count)
    return levels, parent_by_unit
