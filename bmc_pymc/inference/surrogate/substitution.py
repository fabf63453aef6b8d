"""The surrogate model: a calibration with its black box replaced by a `Surrogate`.

It is an ordinary model with a differentiable simulator, so every sampler and analysis accepts it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace

from bmc_pymc.declarations.priors import Prior
from bmc_pymc.declarations.table import Table
from bmc_pymc.inference.surrogate.density import build_inputs_graph
from bmc_pymc.inference.surrogate.layout import find_simulator_nodes
from bmc_pymc.inference.surrogate.predictor import Surrogate
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.problem import Problem
from bmc_pymc.simulators.forward_model import Capabilities
from bmc_pymc.simulators.simulator import Simulator
from bmc_pymc.simulators.trace import Tensors

# The names of the standard normals that carry the surrogate's error start with this.
ERROR_TERM_PREFIX = "surrogate_error_score_"


@dataclass(frozen=True, kw_only=True)
class SurrogateSimulator(Simulator):
    """A black box whose graph is that of `surrogate`, on the same table.

    Attributes
    ----------
    input_names
        The black box's own parameters. The rest of `parameter_names` are error terms.
    slope_columns
        The columns whose slopes follow the simulator's result among the outputs.
    error_loadings
        The change of the outputs for each error term, over (term, output).
    min_margin
        The argument of `Surrogate.build_graph`.
    """

    surrogate: Surrogate
    input_names: Sequence[str]
    slope_columns: Sequence[str]
    is_log_output: bool
    error_loadings: np.ndarray
    min_margin: float

    @cached_property
    def capabilities(self) -> Capabilities:
        return replace(
            super().capabilities, is_expensive=False, uses_plain_calls=False, has_solver_error=False
        )

    def build_graph_on_all_rows(
        self,
        measured_values: Tensors,
        experiment_index: Variable,
        outputs: Sequence[Variable] | None = None,
    ) -> Variable:
        arguments = [measured_values[name] for name in self.input_names]
        inputs = build_inputs_graph(arguments, self.surrogate.is_log_input)
        predicted = self.surrogate.build_graph(inputs, self.min_margin)
        error_names = self.parameter_names[len(self.input_names) :]
        for name, loadings in zip(error_names, self.error_loadings, strict=True):
            predicted += measured_values[name] * loadings
        row_count = len(self.table)
        eta = predicted[:row_count]
        rows = self.select_measured_rows(np.arange(row_count))
        for index, column in enumerate(self.slope_columns, start=1):
            shift = measured_values[column] - self.columns[column][rows]
            eta = eta[rows].inc(shift * predicted[index * row_count + rows])
        return pt.exp(eta) if self.is_log_output else eta


@dataclass(frozen=True)
class SurrogateProblem(Problem):
    """The problem of a surrogate model. On other rows it is the `original` problem."""

    original: Problem

    def with_table(self, table: Table) -> Problem:
        table = table.with_column_types(self.declaration.column_types)
        if not self._has_fitted_rows(table):
            return self.original.with_table(table)
        return replace(self, table=table)

    def _has_fitted_rows(self, table: Table) -> bool:
        """Return whether `table` has the fitted experiments and simulator columns, in order."""
        simulator = self.simulator
        return (
            simulator.measured_rows is None
            and table.experiments.tolist() == self.table.experiments.tolist()
            and np.array_equal(table.experiment_index, self.table.experiment_index)
            and all(np.array_equal(table.read_argument(k), v) for k, v in simulator.columns.items())
        )

    @cached_property
    def is_row_independent(self) -> bool:
        """Whether the surrogate predicts the slopes for `x_error`. Testing it would make calls."""
        assert isinstance(self.simulator, SurrogateSimulator)
        return bool(self.simulator.slope_columns) or self.simulator.call_plan.is_per_row


def build_surrogate_model(
    model: CalibrationModel,
    surrogate: Surrogate,
    slope_columns: Sequence[str],
    error_loadings: np.ndarray | None = None,
    min_margin: float = 0.0,
) -> CalibrationModel:
    """Return `model` with `surrogate` as its simulator. This makes no call.

    Each row of `error_loadings` adds an epistemic parameter with a standard normal prior.
    """
    problem = model.problem
    if error_loadings is None:
        error_loadings = np.empty((0, len(surrogate.output_positions)))
    error_names = [f"{ERROR_TERM_PREFIX}{index}" for index in range(len(error_loadings))]
    declaration = problem.declaration
    error_priors: dict[Any, Prior] = {
        (name,): Prior(pm.Normal.dist(), name) for name in error_names
    }
    draw_count = min(map(len, declaration.prior_draws.values()))
    rng = np.random.default_rng(0)
    error_draws = {name: rng.standard_normal(draw_count) for name in error_names}
    declaration = replace(
        declaration,
        roles=replace(problem.roles, epistemic={**problem.roles.epistemic, **error_priors}),
        prior_draws={**declaration.prior_draws, **error_draws},
    )
    input_names = problem.simulator.parameter_names
    simulator = SurrogateSimulator(
        **_get_fields(replace(problem.simulator, parameter_names=[*input_names, *error_names])),
        surrogate=surrogate,
        input_names=input_names,
        slope_columns=slope_columns,
        is_log_output=problem.noise.is_log,
        error_loadings=error_loadings,
        min_margin=min_margin,
    )
    problem_fields = _get_fields(replace(problem, declaration=declaration, simulator=simulator))
    surrogate_model = CalibrationModel(SurrogateProblem(**problem_fields, original=problem))
    # The default priors and an orthogonal discrepancy were derived from the black box.
    for key, variable in model.graphs.derived_data.items():
        surrogate_model.graphs.derived_data[key].set_value(variable.get_value())
    _copy_added_variables(model, surrogate_model)
    return surrogate_model


def _get_fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _copy_added_variables(source: CalibrationModel, destination: CalibrationModel) -> None:
    """Add to `destination` what the user added to `source` after declaring it."""
    added = {k: v for k, v in source.named_vars.items() if k not in source.declared_names}
    if not added:
        return
    for dim in source.coords.keys() - destination.coords.keys():
        destination.add_coord(dim, source.coords[dim], length=source.dim_lengths[dim])
    replacements = {source[name]: destination[name] for name in source.declared_names}
    graphs = destination.graphs
    for node in find_simulator_nodes(list(added.values())):
        columns = dict(zip(node.op.numeric_columns, node.inputs[1:], strict=False))
        select_rows = destination.problem.simulator.select_measured_rows
        columns = {name: select_rows(column) for name, column in columns.items()}
        values = graph_replace(list(columns.values()), replacements, strict=False)
        replacements[node.outputs[0]] = destination.problem.simulator.build_graph_on_all_rows(
            dict(zip(columns, values, strict=True)) | graphs.values, graphs.data.experiment_index
        )
    copies = graph_replace(list(added.values()), replacements, strict=False)
    for (name, variable), copy in zip(added.items(), copies, strict=True):
        dims = source.named_vars_to_dims.get(name)
        if variable in source.free_RVs:
            transform = source.rvs_to_transforms[variable]
            initval = source.rvs_to_initial_values[variable]
            destination.register_rv(
                copy, name, dims=dims, default_transform=transform, initval=initval
            )
        elif variable in source.observed_RVs:
            destination.register_rv(copy, name, observed=source.rvs_to_values[variable], dims=dims)
        else:
            for kind in ("deterministics", "potentials", "data_vars"):
                if variable in getattr(source, kind):
                    getattr(destination, kind).append(copy)
            destination.add_named_variable(copy, dims)
