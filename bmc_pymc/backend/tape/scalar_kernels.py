"""The value and the partial derivatives of each instruction of a tape."""

import math
from functools import partial

import numpy as np

import bmc_pymc.backend.tape.opcodes as opcodes
from bmc_pymc.backend.compiler import compile_kernel
from bmc_pymc.backend.special_ops import compute_digamma

# The derivative of the error function at 0.
_ERF_SLOPE = 2 / math.sqrt(math.pi)

# Without `fastmath`, every operation rounds as it does in NumPy.
_jit_inline = partial(compile_kernel, is_inlined=True)


@_jit_inline
def apply_opcode(opcode: int, a: float, b: float) -> float:
    """Return the result of an instruction whose operands have the values `a` and `b`."""
    if opcode == opcodes.MULTIPLY:
        return a * b
    if opcode == opcodes.ADD:
        return a + b
    if opcode == opcodes.SUBTRACT:
        return a - b
    if opcode == opcodes.DIVIDE:
        return a / b
    return _apply_other_opcode(opcode, a, b)


@compile_kernel
def _apply_other_opcode(opcode: int, a: float, b: float) -> float:
    """Apply an opcode other than the four of arithmetic, which are inlined for speed."""
    if opcode == opcodes.POWER:
        return a**b
    if opcode == opcodes.MAXIMUM:
        return a if a > b or math.isnan(a) else b
    if opcode == opcodes.MINIMUM:
        return a if a < b or math.isnan(a) else b
    if opcode == opcodes.ARCTAN2:
        return math.atan2(a, b)
    if opcode == opcodes.MASK:
        return b if a != 0 else -0.0
    if opcode == opcodes.EXP:
        return math.exp(a)
    if opcode == opcodes.EXPM1:
        return math.expm1(a)
    if opcode == opcodes.LOG:
        return math.log(a)
    if opcode == opcodes.LOG1P:
        return math.log1p(a)
    if opcode == opcodes.SQRT:
        return math.sqrt(a)
    if opcode == opcodes.ABS:
        return abs(a)
    if opcode == opcodes.SIN:
        return math.sin(a)
    if opcode == opcodes.COS:
        return math.cos(a)
    if opcode == opcodes.TAN:
        return math.tan(a)
    if opcode == opcodes.ARCSIN:
        return math.asin(a)
    if opcode == opcodes.ARCCOS:
        return math.acos(a)
    if opcode == opcodes.TANH:
        return math.tanh(a)
    if opcode == opcodes.ARCSINH:
        return math.asinh(a)
    if opcode == opcodes.ERF:
        return math.erf(a)
    if opcode == opcodes.ERFC:
        return math.erfc(a)
    if opcode == opcodes.LOG_GAMMA:
        return math.lgamma(a)
    if opcode == opcodes.SIGN:
        return np.sign(a)
    if opcode == opcodes.FLOOR:
        return np.floor(a)
    if opcode == opcodes.LESS:
        return 1.0 if a < b else 0.0
    if opcode == opcodes.LESS_EQUAL:
        return 1.0 if a <= b else 0.0
    if opcode == opcodes.EQUAL:
        return 1.0 if a == b else 0.0
    return a  # An unknown starts at its lower bound.


@_jit_inline
def compute_partials(opcode: int, a: float, b: float, result: float) -> tuple[float, float]:
    """Return the derivatives of an instruction's `result` with respect to `a` and `b`."""
    if opcode == opcodes.MULTIPLY:
        return b, a
    if opcode == opcodes.ADD:
        return 1.0, 1.0
    if opcode == opcodes.SUBTRACT:
        return 1.0, -1.0
    if opcode == opcodes.DIVIDE:
        return 1 / b, -result / b
    return _compute_other_partials(opcode, a, b, result)


@compile_kernel
def _compute_other_partials(opcode: int, a: float, b: float, result: float) -> tuple[float, float]:
    if opcode == opcodes.POWER:
        if a == 0:
            return (0.0 if b == 0 else b * a ** (b - 1)), 0.0
        return b * result / a, result * math.log(a)
    if opcode == opcodes.MAXIMUM or opcode == opcodes.MINIMUM:
        return (1.0, 0.0) if result == a else (0.0, 1.0)
    if opcode == opcodes.ARCTAN2:
        squared_radius = a * a + b * b
        return b / squared_radius, -a / squared_radius
    if opcode == opcodes.MASK:
        return 0.0, (1.0 if a != 0 else 0.0)
    return _compute_derivative(opcode, a, result), 0.0


@_jit_inline
def _compute_derivative(opcode: int, a: float, result: float) -> float:
    """Return the derivative of a function of one operand, or 0 for any other instruction."""
    if opcode == opcodes.EXP:
        return result
    if opcode == opcodes.EXPM1:
        return math.exp(a)
    if opcode == opcodes.LOG:
        return 1 / a
    if opcode == opcodes.LOG1P:
        return 1 / (1 + a)
    if opcode == opcodes.SQRT:
        return 0.5 / result
    if opcode == opcodes.ABS:
        return np.sign(a)
    if opcode == opcodes.SIN:
        return math.cos(a)
    if opcode == opcodes.COS:
        return -math.sin(a)
    if opcode == opcodes.TAN:
        return 1 + result * result
    if opcode == opcodes.ARCSIN:
        return 1 / math.sqrt(1 - a * a)
    if opcode == opcodes.ARCCOS:
        return -1 / math.sqrt(1 - a * a)
    if opcode == opcodes.TANH:
        return 1 - result * result
    if opcode == opcodes.ARCSINH:
        return 1 / math.sqrt(1 + a * a)
    if opcode == opcodes.ERF:
        return _ERF_SLOPE * math.exp(-a * a)
    if opcode == opcodes.ERFC:
        return -_ERF_SLOPE * math.exp(-a * a)
    if opcode == opcodes.LOG_GAMMA:
        if a > 0:
            return compute_digamma(a)
        return compute_digamma(1 - a) - math.pi / math.tan(math.pi * a)
    return 0.0
