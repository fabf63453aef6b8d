"""A simulator's graph for one experiment, and its extension to many."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.subtensor import Subtensor

from bmc_pymc.backend.pymc_adapter import contains_random_variables
from bmc_pymc.backend.root_graph import is_root_op
from bmc_pymc.simulators.monitoring import record_control_flow
from bmc_pymc.simulators.ode.batching import build_experiment_batches
from bmc_pymc.simulators.ode.op import find_solves
from bmc_pymc.simulators.tracer import Recording, TraceError, Tracer, as_tensor
from bmc_pymc.simulators.user_function import UserFunction

type Tensors = Mapping[str, Variable]

# PyTensor takes about 10 ms to differentiate and rewrite a node, so a larger graph delays a fit by
# seconds.
_MAX_QUICK_NODE_COUNT = 300


@dataclass(frozen=True)
class Trace:
    """The graph of `output` in terms of `inputs`: columns (vectors) and parameters (scalars).

    A trace that `has_constant_columns` received its columns as NumPy arrays, so it is valid for
    those rows alone. In one that `is_elementwise`, no operation combines different rows.
    """

    inputs: dict[str, Variable]
    output: Variable
    has_constant_columns: bool
    is_elementwise: bool

    def is_slow_to_compile(self, experiment_count: int) -> bool:
        """Return whether the graph, for this many experiments, takes seconds to become runnable.

        That is so for a long graph, and for one that the back end cannot interpret: a scan over
        experiments, a cumulative sum, an interpolation or a root.
        """
        nodes = list(toposort([self.output]))
        has_scan = experiment_count > 1 and not self.is_elementwise
        has_compiled_op = any(
            isinstance(node.op, CumOp)
            or is_root_op(node.op)
            or (isinstance(node.op, Blockwise) and node.op.batch_ndim(node))
            for node in nodes
        )
        return has_scan or has_compiled_op or len(nodes) > _MAX_QUICK_NODE_COUNT

    def apply_to_experiment(self, output: Variable, values: Tensors) -> Variable:
        """Return `output`, any expression of the inputs, at one experiment's `values`."""
        replacements = {variable: values[name] for name, variable in self.inputs.items()}
        return graph_replace(output, replacements, strict=False)

    def apply_to_rows(
        self, output: Variable, values: Tensors, expand_to_rows: Callable[[Variable], Variable]
    ) -> Variable:
        """Return an elementwise `output` for all rows at once.

        Parameters may be vectors over units. `expand_to_rows` maps such a vector to one over rows,
        and is applied as late as possible, so that operations on parameters alone run once for each
        unit.
        """
        replacements = {variable: values[name] for name, variable in self.inputs.items()}
        for node in toposort([output]):
            inputs = [replacements.get(variable, variable) for variable in node.inputs]
            if isinstance(node.op, DimShuffle) and inputs[0].ndim > node.inputs[0].ndim:
                results = [expand_to_rows(inputs[0])]
            else:
                results = node.op(*inputs, return_list=True)
            replacements.update(zip(node.outputs, results, strict=True))
        return replacements.get(output, output)

    def apply_to_each_experiment(
        self, output: Variable, values: Tensors, rows_by_experiment: Mapping[int, np.ndarray]
    ) -> Variable:
        """Return `output` for the rows of each experiment in turn, concatenated in that order.

        A scan over padded rows keeps the graph's size independent of the number of experiments.
        A graph that solves an ODE is vectorized over the experiments instead.
        """
        if find_solves([output]):
            replacements = {variable: values[name] for name, variable in self.inputs.items()}
            return build_experiment_batches(output, replacements, rows_by_experiment)
        row_counts = np.array([len(rows) for rows in rows_by_experiment.values()])
        max_row_count = row_counts.max()
        padded_rows = np.array(
            [np.resize(rows, max_row_count) for rows in rows_by_experiment.values()]
        )
        experiment_indices = np.array(list(rows_by_experiment))
        sequences = {
            name: values[name][padded_rows if variable.ndim else experiment_indices]
            for name, variable in self.inputs.items()
            if values[name].ndim
        }
        # As implicit inputs, these would pull their ancestor random variables into the inner graph.
        non_sequences = {name: values[name] for name in self.inputs if name not in sequences}

        def build_step(row_count: Variable, *step_inputs: Variable) -> Variable:
            step_values = {
                name: variable[:row_count] if variable.ndim else variable
                for name, variable in zip([*sequences, *non_sequences], step_inputs, strict=True)
            }
            return pt.zeros(max_row_count)[:row_count].set(
                self.apply_to_experiment(output, step_values)
            )

        padded_outputs = pytensor.scan(
            build_step,
            [pt.constant(row_counts), *sequences.values()],
            non_sequences=list(non_sequences.values()),
            return_updates=False,
        )
        is_table_row = np.arange(max_row_count) < row_counts[:, None]
        return padded_outputs.ravel()[np.flatnonzero(is_table_row)]


def record_trace(
    function: UserFunction,
    plain_values: Mapping[str, Any],
    constant_columns: Mapping[str, np.ndarray] | None = None,
    uses_raw_tensors: bool = False,
) -> Trace:
    """Call `function` on tracers, or on raw tensors, and return the graph of its result.

    `plain_values` are the columns and parameters of one plain call for the same rows. If
    `constant_columns` is given, only the parameters are symbolic. Any exception that stops the
    trace propagates.
    """
    inputs = {name: pt.dscalar(name) for name in function.parameter_names}
    if constant_columns is None:
        inputs |= {name: pt.dvector(name) for name in function.column_names}
    copies = {name: column.copy() for name, column in (constant_columns or {}).items()}
    if uses_raw_tensors:
        output = _call_on_tensors(function, inputs | copies, plain_values)
    else:
        with Recording() as recording:
            tracers = {
                name: Tracer(variable, recording, is_per_row=np.ndim(plain_values[name]) > 0)
                for name, variable in inputs.items()
            }
            output = as_tensor(function.call_unchecked(tracers | copies))
    output = output.astype("float64")
    if function.vectors:
        output = _resolve_vector_elements(output)
    if output.ndim == 0 and not function.column_names:
        output = output.dimshuffle("x")
    if output.ndim != 1 or contains_random_variables(output):
        raise TraceError("its output is not a deterministic vector with one value for each row")
    has_constant_columns = constant_columns is not None
    return Trace(
        inputs, output, has_constant_columns, _is_elementwise(output, has_constant_columns)
    )


def _resolve_vector_elements(output: Variable) -> Variable:
    """Replace each constant index into a vector parameter by that element.

    A graph that only indexes its vectors is then elementwise.
    """
    elements = {}
    for node in toposort([output]):
        if isinstance(node.op, Subtensor) and node.outputs[0].ndim == 0:
            vector, index, *_ = node.inputs
            # PyTensor stacks a single scalar with a DimShuffle.
            is_stack = (
                vector.owner is not None
                and isinstance(vector.owner.op, MakeVector | DimShuffle)
                and vector.owner.inputs[0].ndim == 0
            )
            if is_stack and isinstance(index, Constant):
                element = vector.owner.inputs[int(index.data)]
                if element.owner is None and element.dtype == vector.dtype:
                    elements[node.outputs[0]] = element
    return elements[output] if output in elements else graph_replace(output, elements)


def _call_on_tensors(
    function: UserFunction, arguments: Mapping[str, Any], plain_values: Mapping[str, Any]
) -> Variable:
    """Return the result on raw tensors, and raise unless a plain call takes the same branches.

    Unlike a tracer, a tensor fails type tests such as `np.isscalar` that the plain value passes.
    """

    def call_and_record(values: Mapping[str, Any]) -> tuple[Variable, set[tuple[Any, ...]]]:
        with Recording() as recording:
            function.preserve_state(recording)
            with record_control_flow() as transitions:
                result = function.call_unchecked(values)
            return as_tensor(result), transitions

    output, traced_transitions = call_and_record(arguments)
    _, plain_transitions = call_and_record(function.prepare_arguments(plain_values))
    if differences := traced_transitions ^ plain_transitions:
        name = min(code.co_qualname for code, *_ in differences)
        raise TraceError(f"{name} runs different code for tensors than for plain values")
    return output


def _is_elementwise(output: Variable, has_constant_columns: bool) -> bool:
    """Return whether the graph's operations guarantee that no row depends on another."""
    nodes = list(toposort([output]))
    for node in nodes:
        is_broadcast = isinstance(node.op, DimShuffle) and node.inputs[0].ndim == 0
        is_elementwise = is_broadcast or isinstance(node.op, Elemwise) or is_root_op(node.op)
        if not is_elementwise or node.outputs[0].ndim > 1:
            return False
    if has_constant_columns:
        return True
    # A constant vector ties the graph to the number and order of one experiment's rows.
    variables = [output, *(variable for node in nodes for variable in node.inputs)]
    return not any(
        isinstance(variable, Constant) and variable.data.size > 1 for variable in variables
    )
