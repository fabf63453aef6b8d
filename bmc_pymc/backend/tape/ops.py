"""The Ops that run a tape forward for its outputs, and backward for their gradient.

In the kernels, `values` holds the value of each register, and `code` its instruction.
"""

import math
from typing import Any

import numpy as np
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph.basic import Variable
from pytensor.tensor.blockwise import Blockwise

import bmc_pymc.backend.tape.opcodes as opcodes
from bmc_pymc.backend.allocation import allocate_empty, allocate_zeros
from bmc_pymc.backend.compiler import compile_kernel
from bmc_pymc.backend.kernel import KernelOp
from bmc_pymc.backend.pytensor_adapter import register_vectorization
from bmc_pymc.backend.root_tolerances import (
    MAX_RESIDUAL_RATIO,
    MAX_ROOT_ITERATION_COUNT,
    ROOT_ABSOLUTE_TOLERANCE,
    ROOT_RELATIVE_TOLERANCE,
)
from bmc_pymc.backend.tape.scalar_kernels import apply_opcode, compute_partials


@compile_kernel
def _run_until_root(code: np.ndarray, values: np.ndarray, start: int) -> int:
    """Run the instructions from the register `start`, and return the register of the next `ROOT`.

    The result is `len(code)` if no `ROOT` follows.
    """
    for signed_register in range(start, len(code)):
        # With an unsigned index, Numba omits the wraparound of negative indices.
        register = np.uint64(signed_register)
        opcode = code[register, 0]
        if opcode == opcodes.ROOT:
            return signed_register
        a = code[register, 1]
        b = code[register, 2]
        values[register] = apply_opcode(opcode, values[a], values[b])
    return len(code)


@compile_kernel
def _evaluate_residual(code: np.ndarray, values: np.ndarray, root: int, x: float) -> float:
    """Return the residual of the equation that ends at the register `root`, at the unknown `x`."""
    unknown = np.int64(code[root, 1])
    values[unknown] = x
    _run_until_root(code, values, unknown + 1)
    return values[code[root, 2]]


@compile_kernel
def _choose_step_fraction(
    x: float, f: float, opposite_x: float, opposite_f: float, old_x: float, old_f: float
) -> float:
    """Return the next point of Chandrupatla's method, as a fraction from `x` to `opposite_x`.

    The residuals `f` and `opposite_f` differ in sign, and `old_x` is the end of the bracket that
    the last iteration replaced. The step is an inverse quadratic interpolation if that is
    monotonic, and otherwise a bisection.
    """
    x_ratio = (x - opposite_x) / (old_x - opposite_x)
    f_ratio = (f - opposite_f) / (old_f - opposite_f)
    if not (f_ratio * f_ratio < x_ratio and (1 - f_ratio) * (1 - f_ratio) < 1 - x_ratio):
        return 0.5
    opposite_weight = f / (opposite_f - f) * (old_f / (opposite_f - old_f))
    old_weight = f / (old_f - f) * (opposite_f / (old_f - opposite_f))
    return opposite_weight + old_weight * (old_x - x) / (opposite_x - x)


@compile_kernel
def _find_root(code: np.ndarray, values: np.ndarray, root: int) -> float:
    """Return the root of the equation that ends at the register `root`, or NaN if there is none.

    Afterwards the equation's registers hold their values at the root.
    """
    unknown = code[root, 1]
    x = values[code[unknown, 1]]
    opposite_x = values[code[unknown, 2]]
    f = values[code[root, 2]]
    opposite_f = _evaluate_residual(code, values, root, opposite_x)
    has_sign_change = (f <= 0 and opposite_f >= 0) or (f >= 0 and opposite_f <= 0)
    if not (has_sign_change and math.isfinite(opposite_x - x)):
        return np.nan
    max_residual = MAX_RESIDUAL_RATIO * (abs(f) if abs(f) > abs(opposite_f) else abs(opposite_f))
    fraction = 0.5
    for _ in range(MAX_ROOT_ITERATION_COUNT):
        best_x = x if abs(f) < abs(opposite_f) else opposite_x
        tolerance = ROOT_RELATIVE_TOLERANCE * abs(best_x) + ROOT_ABSOLUTE_TOLERANCE
        width = abs(opposite_x - x)
        if f == 0 or opposite_f == 0 or width <= tolerance:
            residual = _evaluate_residual(code, values, root, best_x)
            return best_x if abs(residual) <= max_residual else np.nan
        new_x = _clip_to_bracket(x + fraction * (opposite_x - x), x, opposite_x, tolerance / 2)
        new_f = _evaluate_residual(code, values, root, new_x)
        if math.isnan(new_f):
            return np.nan
        if (new_f > 0) == (f > 0):
            old_x, old_f = x, f
        else:
            old_x, old_f = opposite_x, opposite_f
            opposite_x, opposite_f = x, f
        x, f = new_x, new_f
        fraction = _choose_step_fraction(x, f, opposite_x, opposite_f, old_x, old_f)
    return np.nan


@compile_kernel
def _clip_to_bracket(x: float, first_bound: float, second_bound: float, margin: float) -> float:
    """Return the point nearest to `x` that is at least `margin` inside both bounds."""
    is_ascending = first_bound < second_bound
    lowest = (first_bound if is_ascending else second_bound) + margin
    highest = (second_bound if is_ascending else first_bound) - margin
    if x < lowest:
        return lowest
    return highest if x > highest else x


@compile_kernel
def _compute_residual_slope(
    code: np.ndarray, values: np.ndarray, scratch: np.ndarray, root: int
) -> float:
    """Return the derivative of an equation's residual in its unknown, by forward differentiation.

    `scratch` has one element for each register. Those of the equation are 0 on entry and on exit.
    """
    unknown = np.int64(code[root, 1])
    scratch[unknown] = 1.0
    for register in range(unknown + 1, root):
        a = np.int64(code[register, 1])
        b = np.int64(code[register, 2])
        d_a, d_b = compute_partials(code[register, 0], values[a], values[b], values[register])
        if a >= unknown and d_a != 0 and scratch[a] != 0:
            scratch[register] += d_a * scratch[a]
        if b >= unknown and d_b != 0 and scratch[b] != 0:
            scratch[register] += d_b * scratch[b]
    slope = scratch[code[root, 2]]
    for register in range(unknown, root):
        scratch[register] = 0.0
    return slope


@compile_kernel
def _compute_registers(
    code: np.ndarray,
    constants: np.ndarray,
    output_registers: np.ndarray,
    inputs: np.ndarray,
    outputs: np.ndarray,
    values: np.ndarray,
) -> None:
    for i in range(len(constants)):
        values[i] = constants[i]
    for i in range(len(inputs)):
        values[len(constants) + i] = inputs[i]
    root = _run_until_root(code, values, len(constants) + len(inputs))
    while root < len(code):
        values[root] = _find_root(code, values, root)
        root = _run_until_root(code, values, root + 1)
    for i in range(len(outputs)):
        outputs[i] = values[output_registers[i]]


@compile_kernel
def _compute_outputs(
    code: np.ndarray,
    constants: np.ndarray,
    output_registers: np.ndarray,
    inputs: np.ndarray,
    outputs: np.ndarray,
) -> None:
    values = allocate_empty((len(code),), np.float64)
    _compute_registers(code, constants, output_registers, inputs, outputs, values)


@compile_kernel
def _compute_gradient(
    code: np.ndarray,
    constants: np.ndarray,
    output_registers: np.ndarray,
    inputs: np.ndarray,
    values: np.ndarray,
    cotangents: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Differentiate in reverse mode.

    A product with a factor of 0 is skipped, so that a NaN or an infinite derivative in a branch
    that `np.where` or `np.maximum` did not select stays out of the gradient.
    """
    adjoints = allocate_zeros((len(code),), np.float64)
    for i in range(len(cotangents)):
        adjoints[output_registers[i]] += cotangents[i]
    for signed_register in range(len(code) - 1, len(constants) + len(inputs) - 1, -1):
        register = np.uint64(signed_register)
        adjoint = adjoints[register]
        if adjoint == 0:
            continue
        opcode = code[register, 0]
        a = code[register, 1]
        b = code[register, 2]
        if opcode == opcodes.ROOT:
            # By the implicit function theorem, d root = -d residual / slope at a fixed unknown.
            slope = _compute_residual_slope(code, values, adjoints, signed_register)
            adjoints[b] = -adjoint / slope
            continue
        d_a, d_b = compute_partials(opcode, values[a], values[b], values[register])
        if d_a != 0:
            adjoints[a] += adjoint * d_a
        if d_b != 0:
            adjoints[b] += adjoint * d_b
    for i in range(len(gradient)):
        gradient[i] = adjoints[len(constants) + i]


class TapeOp(KernelOp):
    """A tape's outputs and registers, from `(code, constants, output_registers, inputs)`."""

    kernel = _compute_registers
    input_types = (("uint32", 2), ("float64", 1), ("uint32", 1), ("float64", 1))
    output_shape_specs = (((2, 0),), ((0, 0),))

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [[False, False], [False, False], [False, False], [True, True]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        d_outputs, d_registers = cotangents
        if isinstance(d_registers.type, DisconnectedType):
            gradient = _TapeGradientOp()(*inputs, outputs[1], d_outputs)
        else:
            gradient = super().pullback(inputs, outputs, cotangents)[-1]
        return [disconnected_type(), disconnected_type(), disconnected_type(), gradient]


class _TapeOutputsOp(KernelOp):
    """The first output of `TapeOp` alone."""

    kernel = _compute_outputs
    input_types = TapeOp.input_types
    output_shape_specs = TapeOp.output_shape_specs[:1]


class _TapeGradientOp(KernelOp):
    """The gradient in a tape's inputs.

    It takes the inputs of `TapeOp`, then its registers, and then the cotangents of its outputs.
    """

    kernel = _compute_gradient
    input_types = (*TapeOp.input_types, ("float64", 1), ("float64", 1))
    output_shape_specs = (((3, 0),),)


def _vectorize_tape(op: TapeOp, *inputs: Variable) -> list[Variable]:
    """Compute the outputs of a batch separately, so as not to store every draw's registers."""
    signature = "(register,field),(constant),(output),(input)->(output)"
    outputs = Blockwise(_TapeOutputsOp(), signature=signature)(*inputs)
    _, registers = Blockwise(op, signature=f"{signature},(register)")(*inputs)
    return [outputs, registers]


register_vectorization(TapeOp, _vectorize_tape)
