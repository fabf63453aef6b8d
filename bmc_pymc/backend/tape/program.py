"""A finished tape, which is a function from one vector to another."""

from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

import bmc_pymc.backend.tape.opcodes as opcodes
from bmc_pymc.backend.tape.ops import TapeOp

# Every tape holds the constant 0.0 in this register.
ZERO_REGISTER = 0


@dataclass(frozen=True, eq=False)
class Tape:
    """A straight-line program, whose first registers hold the `constants` and then the inputs.

    `code` has one instruction for each register, as the module `opcodes` describes.
    """

    code: np.ndarray
    constants: np.ndarray
    input_count: int
    output_registers: np.ndarray

    @property
    def load_count(self) -> int:
        """The number of registers that hold constants and inputs."""
        return len(self.constants) + self.input_count

    def build_graph(self, inputs: Variable) -> Variable:
        """Return the vector of outputs, as a differentiable function of the vector `inputs`."""
        arrays = (self.code, self.constants, self.output_registers)
        # The kernel checks no bounds, so the number of inputs is asserted.
        return TapeOp()(*map(pt.constant, arrays), pt.specify_shape(inputs, self.input_count))[0]

    def extract_linear_part(self, input_indices: np.ndarray) -> Tape | None:
        """Return the tape without the terms that are independent of the inputs at `input_indices`.

        The result is linear in those inputs. It is None unless the outputs are jointly affine in
        them.
        """
        variable_registers = len(self.constants) + input_indices
        is_dependent = np.isin(np.arange(self.load_count), variable_registers).tolist()
        code = self.code.copy()
        for instruction in code[self.load_count :]:
            opcode, a, b = instruction.tolist()
            is_dependent.append(is_dependent[a] or is_dependent[b])
            if not is_dependent[-1]:
                continue
            if not _is_affine(opcode, is_dependent[a], is_dependent[b]):
                return None
            if opcode in (opcodes.ADD, opcodes.SUBTRACT):
                instruction[1] = a if is_dependent[a] else ZERO_REGISTER
                instruction[2] = b if is_dependent[b] else ZERO_REGISTER
        is_dependent_output = np.array(is_dependent)[self.output_registers]
        output_registers = np.where(is_dependent_output, self.output_registers, ZERO_REGISTER)
        return replace(self, code=code, output_registers=output_registers)


def _is_affine(opcode: int, is_a_variable: bool, is_b_variable: bool) -> bool:
    """Return whether an instruction is jointly affine in those of its operands that vary."""
    if opcode == opcodes.MULTIPLY:
        return not (is_a_variable and is_b_variable)
    if opcode == opcodes.DIVIDE:
        return not is_b_variable
    if opcode == opcodes.MASK:
        return not is_a_variable
    return opcode in (opcodes.ADD, opcodes.SUBTRACT)
