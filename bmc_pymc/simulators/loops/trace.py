"""Record the calls of a simulator on one tape, and apply that tape to parameter tensors."""

from collections.abc import Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.backend.tape.builder import TapeBuilder, UnsupportedTapeError
from bmc_pymc.backend.tape.program import Tape
from bmc_pymc.simulators.black_box import CallGroup
from bmc_pymc.simulators.loops.substitution import substitute_functions
from bmc_pymc.simulators.loops.tracer import PlainAssignmentError, TapeRecording
from bmc_pymc.simulators.trace import Tensors, Trace
from bmc_pymc.simulators.trace_failures import iterate_causes
from bmc_pymc.simulators.tracer import TraceError

# The largest number of NumPy operations in all calls together. Recording them takes about 20 s.
_MAX_OPERATION_COUNT = 500_000


@dataclass(frozen=True)
class TapeTrace(Trace):
    """A trace whose `output` runs a `tape`, and covers the rows of all its calls in table order.

    It is valid for those rows alone. Each of its `inputs` is a vector of one parameter's values at
    the `unit_indices`, and the tape's input vector is their concatenation. A unit is what has one
    value of an aleatory parameter: an experiment, or a row if the table has no experiments.
    """

    tape: Tape
    unit_indices: np.ndarray

    def apply_to_units(self, output: Variable, values: Tensors) -> Variable:
        """Return `output` at parameter `values`, which are scalars or vectors over all units."""
        vectors = {
            name: values[name][self.unit_indices]
            if values[name].ndim
            else pt.broadcast_to(values[name], self.unit_indices.shape)
            for name in self.inputs
        }
        return self.apply_to_experiment(output, vectors)

    def find_affine_slopes(self, names: Sequence[str]) -> list[Variable] | None:
        """Return the slope of the output in each parameter, or None unless it is jointly affine."""
        input_names = np.repeat(list(self.inputs), len(self.unit_indices))
        linear_part = self.tape.extract_linear_part(np.flatnonzero(np.isin(input_names, names)))
        if linear_part is None:
            return None
        slopes = []
        for slope_name in names:
            unit_vector = {
                name: np.full(len(self.unit_indices), float(name == slope_name)) for name in names
            }
            vectors = [unit_vector.get(name, variable) for name, variable in self.inputs.items()]
            slopes.append(linear_part.build_graph(pt.concatenate(vectors)))
        return slopes


def record_tape_trace(
    call_groups: Sequence[CallGroup], params: Mapping[str, Any], max_instruction_count: int
) -> TapeTrace:
    """Return the trace of calls that share a function, which must take a parameter.

    `params` are values of the parameters, of which only the shapes matter. Any exception that stops
    the trace propagates.
    """
    try:
        return _record_calls(call_groups, params, max_instruction_count, traces_columns=False)
    except Exception as error:
        if not any(isinstance(cause, PlainAssignmentError) for cause in iterate_causes(error)):
            raise
    # Plain columns are tried first, because they work in any library. But a traced value cannot be
    # assigned to an array that is computed from them, so this attempt makes the columns tracers.
    return _record_calls(call_groups, params, max_instruction_count, traces_columns=True)


def _record_calls(
    call_groups: Sequence[CallGroup],
    params: Mapping[str, Any],
    max_instruction_count: int,
    traces_columns: bool,
) -> TapeTrace:
    """Return the trace. With `traces_columns`, columns are tracers too, and can be assigned to."""
    names = call_groups[0].function.parameter_names
    unit_indices = np.unique(np.hstack([call_group.unit_index for call_group in call_groups]))
    builder = TapeBuilder(max_instruction_count)
    input_registers = {name: builder.add_inputs(len(unit_indices)) for name in names}
    outputs = []
    operation_count = 0
    for call_count, call_group in enumerate(call_groups, start=1):
        unit_offsets = np.searchsorted(unit_indices, call_group.unit_index)
        with TapeRecording(builder) as recording:
            arguments = {name: column.copy() for name, column in call_group.columns.items()}
            if traces_columns:
                arguments = {
                    name: recording.wrap_new_array(array) for name, array in arguments.items()
                }
            for name, registers in input_registers.items():
                offsets = unit_offsets if np.ndim(params[name]) else np.min(unit_offsets)
                arguments[name] = recording.wrap_registers(registers[offsets])
            outputs.append(_record_call(recording, call_group, arguments))
        operation_count += recording.operation_count
        if operation_count / call_count * len(call_groups) > _MAX_OPERATION_COUNT:
            raise TraceError(f"its calls take more than {_MAX_OPERATION_COUNT:,} operations in all")
    table_order = np.argsort(np.concatenate([call_group.rows for call_group in call_groups]))
    tape = builder.build_tape(np.concatenate(outputs)[table_order])
    inputs = {name: pt.dvector(name) for name in names}
    return TapeTrace(
        inputs=inputs,
        output=tape.build_graph(pt.concatenate(list(inputs.values()))),
        has_constant_columns=True,
        is_elementwise=False,
        tape=tape,
        unit_indices=unit_indices,
    )


def _record_call(
    recording: TapeRecording, call_group: CallGroup, arguments: Mapping[str, Any]
) -> np.ndarray:
    """Call the user's function on tracers, and return the register of its output at each row."""
    function = call_group.function
    function.preserve_state(recording)
    try:
        with recording.monitor_type_tests(), substitute_functions(recording):
            result = copy_context().run(function.call_without_conversion, arguments)
    except UnsupportedTapeError as error:
        raise TraceError(str(error)) from error
    if isinstance(result, Mapping):
        registers: Any = {key: recording.get_registers(value) for key, value in result.items()}
    else:
        registers = recording.get_registers(result)
    # The conversion only selects and moves elements, so it applies to their registers too.
    output = function.convert_result(registers, call_group.columns)
    return np.broadcast_to(output, call_group.rows.shape)
