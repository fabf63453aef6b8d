"""Append instructions to a tape, for single values or for whole arrays of them."""

from array import array
from collections.abc import Callable

import numpy as np

import bmc_pymc.backend.tape.opcodes as opcodes
from bmc_pymc.backend.tape.optimization import optimize_tape
from bmc_pymc.backend.tape.program import ZERO_REGISTER, Tape

# One register, or an int64 array of them. While a tape is being built, a register `r >= 0` holds
# the result of the instruction `r`, and a negative one holds the constant `~r`.
type Registers = int | np.ndarray


class UnsupportedTapeError(Exception):
    """A tape cannot represent the operations. In the message, "it" is the traced function."""


class TapeBuilder:
    """A tape under construction, which may grow to `max_instruction_count` instructions."""

    def __init__(self, max_instruction_count: int) -> None:
        self.max_instruction_count = max_instruction_count
        self.input_count = 0
        self._fields = array("q")
        # The first constant becomes the finished tape's `ZERO_REGISTER`.
        self._constants = array("d", [0.0])

    @property
    def instruction_count(self) -> int:
        return len(self._fields) // opcodes.FIELD_COUNT

    def add_inputs(self, count: int) -> np.ndarray:
        """Append `count` elements to the tape's input vector, and return their registers.

        All inputs must be added before any other instruction.
        """
        self.input_count += count
        return np.asarray(self.emit_instruction(opcodes.LOAD, np.full(count, ~ZERO_REGISTER)))

    def add_constants(self, values: float | np.ndarray) -> Registers:
        """Return registers that hold `values`, with the same shape and memory order."""
        start = len(self._constants)
        if not isinstance(values, np.ndarray):
            self._constants.append(values)
            return ~start
        self._constants.frombytes(values.astype(np.float64).tobytes())
        registers = np.empty_like(values, dtype=np.int64)
        registers[...] = ~(start + np.arange(values.size).reshape(values.shape))
        return registers

    def read_constants(self, registers: Registers) -> np.ndarray:
        """Return a new array of the values in `registers`, all of which must be constants."""
        return np.array(np.frombuffer(self._constants)[~registers])

    def emit_instruction(
        self, opcode: int, a: Registers | float, b: Registers | float | None = None
    ) -> Registers:
        """Apply `opcode` elementwise, and return the registers of the result.

        An operand that is a `float` is a constant. Arrays are broadcast, and the result has the
        memory order that a ufunc would give it.
        """
        a = self.add_constants(a) if isinstance(a, float) else a
        b = self.add_constants(b) if isinstance(b, float) else a if b is None else b
        start = self.instruction_count
        if not (isinstance(a, np.ndarray) or isinstance(b, np.ndarray)):
            self._require_capacity(1)
            self._fields.extend((opcode, a, b))
            return start
        operands = np.broadcast(a, b)
        self._require_capacity(operands.size)
        instructions = np.empty((*operands.shape, opcodes.FIELD_COUNT), dtype=np.int64)
        for index, field in enumerate((opcode, a, b)):
            instructions[..., index] = field
        self._fields.frombytes(instructions.tobytes())
        registers = np.asarray(np.add(a, b))
        registers[...] = start + np.arange(operands.size).reshape(operands.shape)
        return registers

    def _require_capacity(self, new_instruction_count: int) -> None:
        if self.instruction_count + new_instruction_count > self.max_instruction_count:
            raise UnsupportedTapeError(
                f"it takes more than {self.max_instruction_count:,} operations on single numbers"
            )

    def emit_roots(
        self,
        emit_residuals: Callable[[np.ndarray], Registers],
        lower: np.ndarray,
        upper: np.ndarray,
    ) -> np.ndarray:
        """Return the roots of independent equations, whose bounds have the same shape.

        `emit_residuals` maps the registers of the unknowns to those of the residuals.
        """
        first_unknown = self.instruction_count
        unknowns = np.asarray(self.emit_instruction(opcodes.UNKNOWN, lower, upper))
        residuals = np.broadcast_to(emit_residuals(unknowns.copy()), unknowns.shape)
        equations = self._separate_equations(first_unknown, unknowns.size)
        roots = [
            self._emit_root(equation, residual)
            for equation, residual in zip(equations, residuals.ravel().tolist(), strict=True)
        ]
        return np.reshape(np.array(roots, dtype=np.int64), unknowns.shape)

    def _get_instruction(self, register: int) -> array[int]:
        start = opcodes.FIELD_COUNT * register
        return self._fields[start : start + opcodes.FIELD_COUNT]

    def _separate_equations(self, first_unknown: int, unknown_count: int) -> list[list[int]]:
        """Return a list for each unknown: its register, and the registers that depend on it."""
        equations = [[first_unknown + index] for index in range(unknown_count)]
        equation_indices = {first_unknown + index: index for index in range(unknown_count)}
        for register in range(first_unknown + unknown_count, self.instruction_count):
            opcode, *operands = self._get_instruction(register)
            if opcode == opcodes.UNKNOWN:
                raise UnsupportedTapeError("it calls find_root inside the residual of find_root")
            indices = {equation_indices[each] for each in operands if each in equation_indices}
            if len(indices) > 1:
                raise UnsupportedTapeError("a residual of find_root depends on several unknowns")
            if indices:
                equation_indices[register] = indices.pop()
                equations[equation_indices[register]].append(register)
        return equations

    def _emit_root(self, equation: list[int], residual: int) -> Registers:
        """Copy an equation's instructions so that they are consecutive, and append its `ROOT`."""
        if residual not in equation:
            raise UnsupportedTapeError("a residual of find_root does not depend on its unknown")
        copies: dict[int, Registers] = {}
        for register in equation:
            opcode, a, b = self._get_instruction(register)
            copies[register] = self.emit_instruction(opcode, copies.get(a, a), copies.get(b, b))
        return self.emit_instruction(opcodes.ROOT, copies[equation[0]], copies[residual])

    def build_tape(self, output_registers: np.ndarray) -> Tape:
        """Return the optimized tape that computes `output_registers`."""
        # As unsigned integers, 0.0 sorts first, and differs from -0.0.
        bit_patterns, constant_registers = np.unique(
            np.array(self._constants).view(np.uint64), return_inverse=True
        )
        constant_count = len(bit_patterns)
        # The negative registers of the constants index this array from its end.
        new_registers = np.concatenate(
            [constant_count + np.arange(self.instruction_count), constant_registers[::-1]]
        )
        code = np.array(self._fields, dtype=np.int64).reshape(-1, opcodes.FIELD_COUNT)
        code[:, 1:] = new_registers[code[:, 1:]]
        constant_code = np.tile([opcodes.LOAD, ZERO_REGISTER, ZERO_REGISTER], (constant_count, 1))
        tape = Tape(
            code=np.vstack([constant_code, code]),
            constants=bit_patterns.view(np.float64),
            input_count=self.input_count,
            output_registers=new_registers[output_registers],
        )
        return optimize_tape(tape)
