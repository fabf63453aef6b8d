"""A simulator bound to a table, as traced graphs, emulators or a black box."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.labels import find_label_indices
from bmc_pymc.declarations.nesting import join_labels
from bmc_pymc.declarations.outputs import OUTPUT_NUMBER_COLUMN, ROW_COLUMN, read_output_numbers
from bmc_pymc.declarations.roles import Roles
from bmc_pymc.declarations.table import Table
from bmc_pymc.emulation.emulator import Emulator
from bmc_pymc.simulators.affine import find_affine_slopes
from bmc_pymc.simulators.black_box import BlackBoxOp, CachingRunner, CallGroup, CallPlan
from bmc_pymc.simulators.emulated import EmulatedRows
from bmc_pymc.simulators.emulated_function import EmulatedFunction, MultiOutputEmulatedFunction
from bmc_pymc.simulators.forward_model import Capabilities, ForwardModel
from bmc_pymc.simulators.forward_model_function import (
    ForwardModelFunction,
    MultiOutputForwardModelFunction,
)
from bmc_pymc.simulators.logarithm import expand_logarithm
from bmc_pymc.simulators.loops.trace import TapeTrace
from bmc_pymc.simulators.multi_output import MultiOutputFunction, MultiOutputSimulator
from bmc_pymc.simulators.trace import Tensors, Trace
from bmc_pymc.simulators.user_function import UserFunction


def _wrap_simulator(simulator: Any, column_names: list[str], roles: Roles) -> UserFunction:
    if isinstance(simulator, MultiOutputSimulator):
        if isinstance(simulator.simulator, Emulator | Mapping):
            return MultiOutputEmulatedFunction(simulator, column_names, roles)
        if ForwardModel in type(simulator.simulator).__mro__:
            return MultiOutputForwardModelFunction(simulator, column_names, roles)
        return MultiOutputFunction(simulator, column_names, roles)
    if isinstance(simulator, Emulator):
        return EmulatedFunction(simulator, column_names, roles)
    if ForwardModel in type(simulator).__mro__:
        return ForwardModelFunction(simulator, column_names, roles, "simulator")
    return UserFunction(simulator, column_names, roles, "simulator")


def build_experiment_functions(simulator: Any, table: Table, roles: Roles) -> list[UserFunction]:
    """Return the function of each experiment. Experiments with one callable share one object.

    `simulator` is a callable, an emulator or a `ForwardModel`, or a mapping from experiment label
    to any of them.
    """
    callables = [simulator] * len(table.experiments)
    if isinstance(simulator, Mapping):
        if table.experiment is None:
            raise ValueError("a dict of simulators needs `experiment`, the column of its keys")
        labels = [
            join_labels(key) if table.nesting and isinstance(key, tuple) else key
            for key in simulator
        ]
        keys = pd.Index(labels, tupleize_cols=False)
        key_indices = find_label_indices(keys, table.experiments)
        if (key_indices < 0).any():
            raise ValueError(
                "there is no simulator for experiment "
                f"{format_items(table.experiments[key_indices < 0])}; "
                f"the dict has {format_items(keys)}"
            )
        callables = [list(simulator.values())[i] for i in key_indices]
    column_names = list(table.frame.columns)
    callables_by_id = {id(function): function for function in callables}
    functions_by_id = {
        key: _wrap_simulator(function, column_names, roles)
        for key, function in callables_by_id.items()
    }
    return [functions_by_id[id(function)] for function in callables]


def find_trace_slopes(
    trace: Trace, names: Sequence[str], is_log: bool, log_names: Collection[str]
) -> list[Variable] | None:
    """Return the slopes of `Simulator.find_affine_slopes` for one trace."""
    if isinstance(trace, TapeTrace):
        has_logarithm = is_log or any(name in log_names for name in names)
        return None if has_logarithm else trace.find_affine_slopes(names)
    params = {name: trace.inputs.get(name, pt.dscalar()) for name in names}
    logarithms = {params[name]: pt.dscalar() for name in names if name in log_names}
    output = trace.output
    if logarithms:
        exponentials = {param: pt.exp(logarithm) for param, logarithm in logarithms.items()}
        output = graph_replace(output, exponentials, strict=False)
    variables = [logarithms.get(param, param) for param in params.values()]
    output = expand_logarithm(output) if is_log else output
    slopes = find_affine_slopes(output, variables, trace.is_elementwise)
    if slopes is None or not logarithms:
        return slopes
    # A slope may still take its shape from an expression of a logarithm.
    originals = {logarithm: pt.log(param) for param, logarithm in logarithms.items()}
    return graph_replace(slopes, originals, strict=False)


@dataclass(frozen=True)
class TracedPart:
    """A trace, and the indices of the experiments that it simulates."""

    trace: Trace
    experiment_indices: tuple[int, ...]


@dataclass(frozen=True)
class Simulator:
    """The forward model of a table, whose output is called eta.

    It is a black box if `trace_failure_reason` is set. Otherwise the traced `parts` and the
    `emulated` rows together cover the table. `parameter_names` names the unknown parameters.

    `table` holds every row that the simulator runs on. If some have no reading, `measured_rows`
    indexes the others, and `build_graph` and `emulated` cover only those.
    """

    table: Table
    call_plan: CallPlan
    parameter_names: list[str]
    emulated: EmulatedRows | None
    parts: tuple[TracedPart, ...] = ()
    trace_failure_reason: str = ""
    measured_rows: np.ndarray | None = None

    @property
    def is_black_box(self) -> bool:
        return bool(self.trace_failure_reason)

    @cached_property
    def capabilities(self) -> Capabilities:
        """What code outside this package may assume of the simulator."""
        is_expensive = any(function.is_expensive for function in self.call_plan.functions)
        return Capabilities(
            is_expensive=self.is_black_box or is_expensive,
            uses_plain_calls=self.is_black_box,
            has_solver_error=self.is_black_box,
            has_emulator_error=self.emulated is not None,
        )

    @property
    def has_constant_columns(self) -> bool:
        """Whether a trace holds data as constants, so that it is valid for this table only."""
        return any(part.trace.has_constant_columns for part in self.parts)

    @property
    def tape_length(self) -> int:
        """The number of instructions of all its tapes, or 0 if it has none."""
        traces = [part.trace for part in self.parts]
        return sum(len(trace.tape.code) for trace in traces if isinstance(trace, TapeTrace))

    @property
    def source_digests(self) -> list[str]:
        """The hashes of the commands and templates of its external programs, if it has any."""
        digests = {function.source_digest for function in self.call_plan.functions}
        return sorted(digest for digest in digests if digest)

    def describe_evaluation(self) -> str:
        """Return how the simulator is evaluated, as a phrase for the printed model."""
        plan = self.call_plan
        if self.parts:
            is_explicit = all(
                function.uses_pytensor or isinstance(function, ForwardModelFunction)
                for function in plan.functions
            )
            return f"{'written in' if is_explicit else 'traced into'} PyTensor"
        if not self.is_black_box:
            return "with the emulator's error in the likelihood"
        call_scope = "a row" if plan.is_per_row else "an experiment"
        if plan.vectorized:
            call_scope = "for all experiments"
        reason = self.trace_failure_reason
        return f"a black box with one call {call_scope} (tracing stopped: {reason})"

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """The columns that any function takes, each in its declared type."""
        functions = dict.fromkeys(self.call_plan.functions)
        names = dict.fromkeys(name for function in functions for name in function.column_names)
        return {name: self.table.read_argument(name) for name in names}

    @property
    def numeric_columns(self) -> list[str]:
        return [name for name, values in self.columns.items() if values.dtype == float]

    @property
    def is_elementwise(self) -> bool:
        """Whether the graph proves that each row's output depends on that row alone."""
        is_traced = not (self.is_black_box or self.emulated)
        return is_traced and all(part.trace.is_elementwise for part in self.parts)

    @property
    def is_portable(self) -> bool:
        """Whether the graph is also valid for other tables, without a new trace."""
        if self.emulated or self.measured_rows is not None:
            return False
        if self.is_black_box:
            return len(self.numeric_columns) == len(self.columns)
        is_independent_of_grouping = self.is_elementwise or self.table.experiment is None
        return (
            len(self.parts) == 1
            and is_independent_of_grouping
            and not self.parts[0].trace.has_constant_columns
        )

    def rebind_table(self, table: Table, functions: Sequence[UserFunction]) -> Simulator:
        """Return a portable simulator with its graph applied to another table."""
        call_plan = replace(self.call_plan, functions=functions, labels=table.experiments.tolist())
        parts = tuple(TracedPart(part.trace, tuple(range(len(functions)))) for part in self.parts)
        return replace(self, table=table, call_plan=call_plan, parts=parts)

    def with_table(self, table: Table) -> Simulator:
        """Return the simulator on other rows of the same experiments, all of them measured."""
        return replace(self, table=table, measured_rows=None)

    def build_call_group(self, rows: np.ndarray) -> CallGroup:
        """Return one call that covers `rows`, which have to share a function."""
        return self.call_plan.build_call_group(self.columns, self.table.experiment_index, rows)

    def build_experiment_call_group(self, experiment_index: int) -> CallGroup:
        """Return one call that covers all rows of an experiment."""
        return self.build_call_group(self.table.rows_by_experiment[experiment_index])

    def select_measured_rows(self, values_by_row: Any) -> Any:
        """Return the elements of an array or a tensor that belong to the rows with a reading."""
        return values_by_row if self.measured_rows is None else values_by_row[self.measured_rows]

    def build_graph(
        self, values: Tensors, experiment_index: Variable, outputs: Sequence[Variable] | None = None
    ) -> Variable:
        """Return eta at the rows with a reading.

        `values` holds the numeric columns and the parameters. `outputs` replaces each part's output
        by another expression of its inputs, such as a slope.
        """
        return self.select_measured_rows(
            self.build_graph_on_all_rows(values, experiment_index, outputs)
        )

    def build_graph_on_all_rows(
        self,
        measured_values: Tensors,
        experiment_index: Variable,
        outputs: Sequence[Variable] | None = None,
    ) -> Variable:
        """Return eta at every row of `table`, from tensors over the rows with a reading."""
        values = dict(measured_values)
        if self.measured_rows is not None:
            experiment_index = pt.constant(self.table.experiment_index)
            for name in set(self.numeric_columns) & set(values):
                values[name] = self._expand_column(name, values[name])
        if self.is_black_box:
            op = BlackBoxOp(self.runner, self.numeric_columns, self.parameter_names)
            return op(
                experiment_index,
                *(values[name] for name in [*op.numeric_columns, *self.parameter_names]),
            )
        outputs = outputs or [part.trace.output for part in self.parts]
        segments = [
            self._build_part_graph(part, output, values, experiment_index)
            for part, output in zip(self.parts, outputs, strict=True)
        ]
        if self.emulated:
            covers_table = not segments and self.measured_rows is None
            emulated_rows = self.select_measured_rows(np.arange(len(self.table)))[
                self.emulated.rows
            ]
            emulated_graph = self.emulated.build_graph(measured_values)
            segments.append((emulated_graph, None if covers_table else emulated_rows))
        first_graph, first_rows = segments[0]
        if len(segments) == 1 and first_rows is None:
            return first_graph
        covered_rows = np.concatenate([rows for _, rows in segments])
        # Emulators skip the rows without a reading, which get the last element, NaN.
        source_indices = np.full(len(self.table), len(covered_rows))
        source_indices[covered_rows] = np.arange(len(covered_rows))
        padding = [[np.nan]] if len(covered_rows) < len(source_indices) else []
        return pt.concatenate([*(graph for graph, _ in segments), *padding])[source_indices]

    def _expand_column(self, name: str, measured_values: Variable) -> Variable:
        """Return the column `name` over all rows, given its values at the rows with a reading."""
        assert self.measured_rows is not None
        declared_values = pt.constant(self.columns[name])
        if not self.call_plan.functions[0].output_names or name == OUTPUT_NUMBER_COLUMN:
            return declared_values[self.measured_rows].set(measured_values)
        # One call gives all outputs of a wide row, so its blank cells must get the same inputs.
        wide_rows, _ = pd.factorize(self.table.frame[ROW_COLUMN])
        source_by_wide_row = np.full(wide_rows.max() + 1, -1)
        source_by_wide_row[wide_rows[self.measured_rows]] = np.arange(len(self.measured_rows))
        source_indices = source_by_wide_row[wide_rows]
        source_indices[self.measured_rows] = np.arange(len(self.measured_rows))
        rows = np.flatnonzero(source_indices >= 0)
        return declared_values[rows].set(measured_values[source_indices[rows]])

    @cached_property
    def output_index(self) -> np.ndarray:
        """The index among the observed columns of each row of `table`."""
        if self.call_plan.functions[0].output_names:
            return read_output_numbers(self.table.frame)
        return np.zeros(len(self.table), dtype=int)

    @cached_property
    def runner(self) -> CachingRunner:
        return CachingRunner(
            self.call_plan, self.columns, self.table.experiment_index, self.measured_rows
        )

    def _build_part_graph(
        self, part: TracedPart, output: Variable, values: Tensors, experiment_index: Variable
    ) -> tuple[Variable, Any]:
        """Return one part's graph, and its row indices or None if it covers the table in order."""
        trace = part.trace
        if isinstance(trace, TapeTrace):
            covers_table = len(self.parts) == 1 and not self.emulated
            return trace.apply_to_units(output, values), None if covers_table else self.get_rows(
                part
            )
        if not trace.is_elementwise and len(part.experiment_indices) > 1:
            rows_by_experiment = {
                i: self.table.rows_by_experiment[i] for i in part.experiment_indices
            }
            graph = trace.apply_to_each_experiment(output, values, rows_by_experiment)
            return graph, np.concatenate(list(rows_by_experiment.values()))
        inputs = {name: values[name] for name in trace.inputs}
        rows = None
        if len(self.parts) > 1 or self.emulated:
            rows = self.get_rows(part)
            experiment_index = experiment_index[rows]
            column_names = [name for name, variable in trace.inputs.items() if variable.ndim]
            inputs |= {name: inputs[name][rows] for name in column_names}
        if trace.is_elementwise:

            def expand_to_rows(by_unit: Variable) -> Variable:
                return by_unit if self.call_plan.is_per_row else by_unit[experiment_index]

            graph = trace.apply_to_rows(output, inputs, expand_to_rows)
            if graph.type.shape == (1,):
                graph = pt.fill(experiment_index, graph[0])
            return graph, rows
        per_unit_names = [
            name for name, variable in trace.inputs.items() if inputs[name].ndim > variable.ndim
        ]
        inputs |= {name: inputs[name][part.experiment_indices[0]] for name in per_unit_names}
        return trace.apply_to_experiment(output, inputs), rows

    def get_rows(self, part: TracedPart) -> np.ndarray:
        """Return the indices of the table rows that `part` simulates."""
        return np.flatnonzero(np.isin(self.table.experiment_index, part.experiment_indices))

    def find_affine_slopes(
        self, names: Sequence[str], is_log: bool = False, log_names: Collection[str] = ()
    ) -> dict[str, list[Variable]] | None:
        """Return each part's slope in each parameter, or None unless eta is jointly affine in them.

        With `is_log`, the slopes are those of log(eta). For `log_names` they are with respect to
        the parameter's logarithm. A parameter's slopes can be passed to `build_graph` as `outputs`.
        """
        slopes_by_part = [
            find_trace_slopes(part.trace, names, is_log, log_names) for part in self.parts
        ]
        if self.is_black_box or self.emulated or any(slopes is None for slopes in slopes_by_part):
            return None
        return {
            name: [slopes[i] for slopes in slopes_by_part if slopes] for i, name in enumerate(names)
        }

    def depends_on_column(self, outputs: Sequence[Variable], column: str) -> bool:
        """Return whether `outputs`, expressions of the parts' inputs, depend on a column."""
        variables = {part.trace.inputs.get(column) for part in self.parts}
        return not variables.isdisjoint(ancestors(outputs))
