"""Emit the interpreter's instructions for arrays of known shapes, and link them into a program."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

import bmc_pymc.backend.interpreter.opcodes as opcodes
from bmc_pymc.backend.interpreter.instruction import Buffer, Field, Instruction, Location
from bmc_pymc.backend.interpreter.tiling import tile_instructions
from bmc_pymc.backend.kernel import KernelOp, compile_table_callback
from bmc_pymc.backend.pointers import FLOAT64_BYTES

# The maximum number of element operations in one call, after subtracting the savings of
# `_OPERATIONS_SAVED_PER_EXP`. An element operation is one instruction applied to one element. For a
# larger graph, PyTensor's fused loops save more time than their compilation takes.
_MAX_NET_OPERATION_COUNT = 2_000_000
# The time that the interpreter saves on each exponential, in element operations. It has a SIMD
# `exp`, and a compiled graph does not.
_OPERATIONS_SAVED_PER_EXP = 10
# The maximum number of element operations in one call, without those savings. It bounds the memory
# of assembling, which takes about 16 bytes for each operation.
_MAX_OPERATION_COUNT = 20_000_000
# Below this mean length of the runs of equal indices, a loop per run is slower than indexing.
_MIN_MEAN_RUN_LENGTH = 8


class UnsupportedGraphError(Exception):
    """The graph needs an instruction that the interpreter lacks, or is faster when compiled."""


@dataclass(frozen=True, eq=False)
class View:
    """The run-time array `buffer[indices]`. Reshaping or indexing it emits no instruction."""

    buffer: Buffer
    indices: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.indices.shape


# An array that depends on the inputs, or one that is constant at assembly time.
type Value = View | np.ndarray


def _allocate_view(shape: tuple[int, ...]) -> View:
    """Return a contiguous view of a new buffer."""
    size = prod(shape)
    return View(Buffer(size), np.arange(size).reshape(shape))


class Program:
    """A list of instructions under construction. `inputs` is the view of its input vector."""

    def __init__(self, input_size: int) -> None:
        self.inputs = _allocate_view((input_size,))
        self._instructions: list[Instruction] = []
        # The buffers of operations already emitted, for common subexpression elimination.
        self._result_cache: dict[Hashable, Buffer] = {}
        self._operation_count = 0
        self._exp_count = 0

    def _emit_instruction(
        self, opcode: int, count: int, out: Location, *operand_fields: Field
    ) -> None:
        self._operation_count += count
        if opcode == opcodes.EXP:
            self._exp_count += count
        if self._operation_count > _MAX_OPERATION_COUNT:
            raise UnsupportedGraphError(f"a call takes over {_MAX_OPERATION_COUNT:,} operations")
        if count:
            fields = [opcode, count, out, *operand_fields]
            self._instructions.append(Instruction(fields, [out.buffer]))

    def _prepare_operand(
        self, value: Value, shape: tuple[int, ...], allows_zero_stride: bool = True
    ) -> tuple[Location | np.ndarray, int]:
        """Return the start and the stride of `value` broadcast to `shape`.

        A view that is not contiguous is first gathered into a new buffer. With
        `allows_zero_stride`, a single repeated value gets the stride 0 and is not expanded.
        """
        if not isinstance(value, View):
            if allows_zero_stride and value.size == 1:
                return np.array(value, dtype=float).ravel(), 0
            return np.array(np.broadcast_to(value, shape), dtype=float, order="C"), 1
        indices = np.broadcast_to(value.indices, shape).ravel()
        increments = np.diff(indices)
        location = Location(value.buffer, int(indices[0]) if len(indices) else 0)
        if (increments == 1).all():
            return location, 1
        if allows_zero_stride and not increments.any():
            return location, 0
        return Location(self._emit_gather(value.buffer, indices), 0), 1

    def _emit_gather(self, source: Buffer, indices: np.ndarray) -> Buffer:
        """Return a buffer that holds `source[indices]`."""
        key = (source, indices.tobytes())
        if key not in self._result_cache:
            runs = _find_runs(indices)
            opcode = opcodes.GATHER if runs is None else opcodes.GATHER_RUNS
            table = (indices if runs is None else runs).astype(np.uint32)
            result = Buffer(len(indices))
            self._emit_instruction(
                opcode, len(table), Location(result, 0), Location(source, 0), 1, table
            )
            self._result_cache[key] = result
        return self._result_cache[key]

    def emit_elementwise(self, opcode: int, *values: Value) -> View:
        """Return the result of an elementwise `opcode` on `values`, which are broadcast."""
        shape = np.broadcast_shapes(*(value.shape for value in values))
        fields: list[Any] = []
        for value in values:
            fields += self._prepare_operand(value, shape)
        result = _allocate_view(shape)
        field_keys = [
            field.tobytes() if isinstance(field, np.ndarray) else field for field in fields
        ]
        key = (opcode, result.buffer.size, *field_keys)
        if key not in self._result_cache:
            if len(values) == 1:
                # The loop reads operand `b` for every opcode, so it needs a valid address.
                fields = [*fields, *fields]
            self._emit_instruction(opcode, result.buffer.size, Location(result.buffer, 0), *fields)
            self._result_cache[key] = result.buffer
        return View(self._result_cache[key], result.indices)

    def emit_concatenation(self, values: Sequence[Value]) -> list[View]:
        """Copy `values` into consecutive parts of one new buffer, and return their views."""
        buffer = Buffer(sum(prod(value.shape) for value in values))
        views = []
        start = 0
        for value in values:
            size = prod(value.shape)
            operand = self._prepare_operand(value, value.shape)
            self._emit_instruction(opcodes.COPY, size, Location(buffer, start), *operand)
            views.append(View(buffer, start + np.arange(size).reshape(value.shape)))
            start += size
        return views

    def emit_scatter(
        self, combining_opcode: int, base: Value, flat_indices: np.ndarray, updates: Value
    ) -> View:
        """Return a copy of `base` with `updates` combined into its elements at `flat_indices`."""
        (result,) = self.emit_concatenation([base])
        runs = _find_runs(flat_indices.ravel()) if combining_opcode == opcodes.ADD else None
        operand = self._prepare_operand(
            updates, flat_indices.shape, allows_zero_stride=runs is None
        )
        opcode = opcodes.SCATTER if runs is None else opcodes.SCATTER_ADD_RUNS
        table = (flat_indices.ravel() if runs is None else runs).astype(np.uint32)
        out = Location(result.buffer, 0)
        self._emit_instruction(opcode, len(table), out, *operand, table, combining_opcode)
        return result

    def emit_kernel_call(self, op: KernelOp, values: Sequence[Value]) -> list[View]:
        """Return the outputs of `op` on `values`."""
        table: list[Field] = []
        for value, (dtype, _) in zip(values, op.input_types, strict=True):
            if not isinstance(value, View):
                table += [np.array(value, dtype=dtype, order="C"), *value.shape]
            elif dtype == "float64":
                start, _ = self._prepare_operand(value, value.shape, allows_zero_stride=False)
                table += [start, *value.shape]
            else:
                raise UnsupportedGraphError(f"a {dtype} argument of {op} depends on the inputs")
        shapes = op.compute_output_shapes([value.shape for value in values])
        outputs = [_allocate_view(shape) for shape in shapes]
        for output in outputs:
            location = Location(output.buffer, 0)
            self._emit_instruction(opcodes.COPY, output.buffer.size, location, np.zeros(1), 0)
            # Compiled code has to zero the outputs too, so this does not favor compilation.
            self._operation_count -= output.buffer.size
            table += [location, *output.shape]
        op_type: Any = type(op)
        fields: list[Field] = [
            opcodes.CALL,
            0,
            0,
            compile_table_callback(op_type).address,
            0,
            table,
        ]
        self._instructions.append(Instruction(fields, [output.buffer for output in outputs]))
        return outputs

    def link_outputs(self, outputs: Sequence[Value]) -> tuple[list[np.ndarray], int]:
        """Return the program's header followed by the arrays it points to, and the output size."""
        output_buffer = self.emit_concatenation(outputs)[0].buffer
        input_buffer = self.inputs.buffer
        saved_count = _OPERATIONS_SAVED_PER_EXP * self._exp_count
        if self._operation_count - saved_count > _MAX_NET_OPERATION_COUNT:
            raise UnsupportedGraphError(f"a call takes {self._operation_count:,} operations")
        permanent_buffers = [input_buffer, output_buffer]
        instructions = _remove_dead_code(self._instructions, permanent_buffers)
        instructions = tile_instructions(instructions, permanent_buffers)
        last_uses = {
            buffer: instruction
            for instruction in instructions
            for buffer in instruction.find_buffers()
            if buffer not in permanent_buffers
        }

        # An offset counts elements back from the end of the scratch buffer.
        scratch_size = input_buffer.size + output_buffer.size
        offsets = {input_buffer: input_buffer.size, output_buffer: scratch_size}
        # Reusing the space of dead buffers keeps the scratch buffer in the processor's cache.
        free_offsets_by_size: defaultdict[int, list[int]] = defaultdict(list)
        referenced_arrays: list[np.ndarray] = []

        def encode_field(field: Field) -> int:
            if isinstance(field, Location):
                return FLOAT64_BYTES * (field.start - offsets[field.buffer])
            if isinstance(field, list):
                field = np.array([encode_field(entry) for entry in field], dtype=np.int64)
            if isinstance(field, np.ndarray):
                referenced_arrays.append(field)
                return field.ctypes.data
            return field

        code = np.zeros((len(instructions), opcodes.FIELD_COUNT), dtype=np.int64)
        for row, instruction in zip(code, instructions, strict=True):
            buffers = instruction.find_buffers()
            for buffer in buffers:
                if buffer in offsets:
                    continue
                if free_offsets := free_offsets_by_size[buffer.size]:
                    offsets[buffer] = free_offsets.pop()
                else:
                    scratch_size += buffer.size
                    offsets[buffer] = scratch_size
            row[: len(instruction.fields)] = [encode_field(field) for field in instruction.fields]
            for buffer in buffers:
                if last_uses.get(buffer) is instruction:
                    free_offsets_by_size[buffer.size].append(offsets[buffer])
        header = [code.ctypes.data, len(code), scratch_size, input_buffer.size, output_buffer.size]
        return [np.array(header, dtype=np.int64), code, *referenced_arrays], output_buffer.size


def _remove_dead_code(
    instructions: list[Instruction], permanent_buffers: list[Buffer]
) -> list[Instruction]:
    """Return the instructions on which the final values of `permanent_buffers` depend."""
    live_buffers = set(permanent_buffers)
    live_instructions = []
    for instruction in reversed(instructions):
        if not live_buffers.isdisjoint(instruction.written_buffers):
            live_instructions.append(instruction)
            live_buffers.update(instruction.find_buffers())
    return live_instructions[::-1]


def _find_runs(indices: np.ndarray) -> np.ndarray | None:
    """Return a row (index, start, stop) per run of equal `indices`, or None if runs are short."""
    boundaries = np.flatnonzero(np.diff(indices, prepend=-1, append=-1))
    run_count = len(boundaries) - 1
    if run_count < 1 or _MIN_MEAN_RUN_LENGTH * run_count > len(indices):
        return None
    starts = boundaries[:-1]
    return np.column_stack([indices[starts], starts, boundaries[1:]])
