"""The loop that executes a program. It is compiled once per installation, and serves all models.

`opcodes` describes the instructions and their operands `out`, `a`, `b` and `c`.
"""

import math
from functools import cache, partial
from typing import Any

import numpy as np

import bmc_pymc.backend.interpreter.opcodes as opcodes
from bmc_pymc.backend.allocation import allocate_empty
from bmc_pymc.backend.compiler import compile_callback, compile_kernel
from bmc_pymc.backend.exponential import compute_exp
from bmc_pymc.backend.kernel import jit
from bmc_pymc.backend.pointers import (
    FLOAT64_BYTES,
    NATIVE_SIGNATURE,
    call_address,
    cast_to_typed_pointer,
)

# About -log(2), where the two formulas for log(1 - exp(a)) are equally accurate.
_LOG1MEXP_THRESHOLD = -0.7
# Up to this many elements, the C library's `exp` is faster than a call of the SIMD loop.
_MAX_SCALAR_EXP_COUNT = 8
_INSTRUCTION_BYTES = opcodes.FIELD_COUNT * np.dtype(np.int64).itemsize

# Without `fastmath`, every operation rounds as it does in NumPy.
_jit_inline = partial(compile_kernel, is_inlined=True)


@compile_kernel
def _apply_scalar_opcode(opcode: int, a: float, b: float) -> float:
    """Apply an elementwise opcode to scalars. LLVM turns the comparisons into a jump table."""
    if opcode == opcodes.ADD:
        return a + b
    if opcode == opcodes.MULTIPLY:
        return a * b
    if opcode == opcodes.COPY:
        return a
    if opcode == opcodes.MAXIMUM:
        return np.maximum(a, b)
    if opcode == opcodes.MINIMUM:
        return np.minimum(a, b)
    if opcode == opcodes.POWER:
        return a**b
    if opcode == opcodes.ARCTAN2:
        return np.arctan2(a, b)
    if opcode == opcodes.LESS:
        return a < b
    if opcode == opcodes.LESS_EQUAL:
        return a <= b
    if opcode == opcodes.GREATER:
        return a > b
    if opcode == opcodes.GREATER_EQUAL:
        return a >= b
    if opcode == opcodes.EQUAL:
        return a == b
    if opcode == opcodes.NOT_EQUAL:
        return a != b
    if opcode == opcodes.ABS:
        return abs(a)
    if opcode == opcodes.SIGN:
        return np.sign(a)
    if opcode == opcodes.FLOOR:
        return np.floor(a)
    if opcode == opcodes.CEIL:
        return np.ceil(a)
    if opcode == opcodes.IS_NAN:
        return np.isnan(a)
    if opcode == opcodes.IS_INF:
        return np.isinf(a)
    if opcode == opcodes.EXP:
        return np.exp(a)
    if opcode == opcodes.EXPM1:
        return np.expm1(a)
    if opcode == opcodes.LOG:
        return np.log(a)
    if opcode == opcodes.LOG1P:
        return np.log1p(a)
    if opcode == opcodes.LOG2:
        return np.log2(a)
    if opcode == opcodes.LOG10:
        return np.log10(a)
    if opcode == opcodes.SIGMOID:
        return 1 / (1 + np.exp(-a))
    if opcode == opcodes.SOFTPLUS:
        return np.maximum(a, 0) + np.log1p(np.exp(-abs(a)))
    if opcode == opcodes.LOG1MEXP:
        return np.log(-np.expm1(a)) if a > _LOG1MEXP_THRESHOLD else np.log1p(-np.exp(a))
    if opcode == opcodes.SIN:
        return np.sin(a)
    if opcode == opcodes.COS:
        return np.cos(a)
    if opcode == opcodes.TAN:
        return np.tan(a)
    if opcode == opcodes.ARCSIN:
        return np.arcsin(a)
    if opcode == opcodes.ARCCOS:
        return np.arccos(a)
    if opcode == opcodes.ARCTAN:
        return np.arctan(a)
    if opcode == opcodes.SINH:
        return np.sinh(a)
    if opcode == opcodes.COSH:
        return np.cosh(a)
    if opcode == opcodes.TANH:
        return np.tanh(a)
    if opcode == opcodes.ARCSINH:
        return np.arcsinh(a)
    if opcode == opcodes.ERF:
        return math.erf(a)
    if opcode == opcodes.ERFC:
        return math.erfc(a)
    return math.lgamma(a)


@_jit_inline
def _apply_simd_opcode(opcode: int, a: float, b: float) -> float:
    """Apply one of the opcodes that map to a single SIMD instruction."""
    if opcode == opcodes.ADD:
        return a + b
    if opcode == opcodes.SUBTRACT:
        return a - b
    if opcode == opcodes.MULTIPLY:
        return a * b
    if opcode == opcodes.DIVIDE:
        return a / b
    return a if opcode == opcodes.COPY else np.sqrt(a)


@_jit_inline
def _run_simd_loop(
    opcode: Any, count: int, out: Any, a: Any, a_stride: int, b: Any, b_stride: int
) -> None:
    """Apply a constant `opcode` to arrays, in a loop that LLVM vectorizes after inlining.

    Pass the opcode as `np.int64`. Numba would compile this again for each integer literal.
    """
    if a_stride and b_stride:
        for i in range(count):
            out[i] = _apply_simd_opcode(opcode, a[i], b[i])
    elif a_stride:
        scalar = b[0]
        for i in range(count):
            out[i] = _apply_simd_opcode(opcode, a[i], scalar)
    elif b_stride:
        scalar = a[0]
        for i in range(count):
            out[i] = _apply_simd_opcode(opcode, scalar, b[i])
    else:
        scalar = _apply_simd_opcode(opcode, a[0], b[0])
        for i in range(count):
            out[i] = scalar


@jit
def _sum_values(address: int, count: int) -> float:
    """Sum the float64 array at `address`. This is a separate kernel so that it can reassociate."""
    values = cast_to_typed_pointer(address, np.float64)
    total = 0.0
    for i in range(count):
        total += values[i]
    return total


@_jit_inline
def _resolve_address(operand: int, scratch_end: int) -> int:
    return operand if operand > 0 else scratch_end + operand


@_jit_inline
def _get_operand_pointer(operand: int, scratch_end: int) -> Any:
    return cast_to_typed_pointer(_resolve_address(operand, scratch_end), np.float64)


@_jit_inline
def _execute_instructions(code_address: int, instruction_count: int, scratch_end: int) -> None:
    for row in range(instruction_count):
        fields = cast_to_typed_pointer(code_address + row * _INSTRUCTION_BYTES, np.int64)
        opcode = fields[0]
        count = fields[1]
        out = _get_operand_pointer(fields[2], scratch_end)
        a_operand = fields[3]
        a_stride = fields[4]
        b_operand = fields[5]
        b_stride = fields[6]
        a = _get_operand_pointer(a_operand, scratch_end)
        b = _get_operand_pointer(b_operand, scratch_end)
        indices = cast_to_typed_pointer(b_operand, np.uint32)
        if opcode == opcodes.MULTIPLY:
            _run_simd_loop(np.int64(opcodes.MULTIPLY), count, out, a, a_stride, b, b_stride)
        elif opcode == opcodes.ADD:
            _run_simd_loop(np.int64(opcodes.ADD), count, out, a, a_stride, b, b_stride)
        elif opcode == opcodes.SUBTRACT:
            _run_simd_loop(np.int64(opcodes.SUBTRACT), count, out, a, a_stride, b, b_stride)
        elif opcode == opcodes.DIVIDE:
            _run_simd_loop(np.int64(opcodes.DIVIDE), count, out, a, a_stride, b, b_stride)
        elif opcode == opcodes.COPY:
            _run_simd_loop(np.int64(opcodes.COPY), count, out, a, a_stride, a, a_stride)
        elif opcode == opcodes.SQRT:
            _run_simd_loop(np.int64(opcodes.SQRT), count, out, a, a_stride, a, a_stride)
        elif opcode == opcodes.EXP and a_stride and count > _MAX_SCALAR_EXP_COUNT:
            compute_exp(count, a, out)
        elif opcode < opcodes.SWITCH:
            for i in range(count):
                out[i] = _apply_scalar_opcode(opcode, a[i * a_stride], b[i * b_stride])
        elif opcode == opcodes.SWITCH:
            c = _get_operand_pointer(fields[7], scratch_end)
            c_stride = fields[8]
            for i in range(count):
                out[i] = b[i * b_stride] if a[i * a_stride] != 0 else c[i * c_stride]
        elif opcode == opcodes.GATHER:
            for i in range(count):
                out[i] = a[indices[i]]
        elif opcode == opcodes.SCATTER:
            combining_opcode = b_stride
            for i in range(count):
                current = out[indices[i]]
                update = a[i * a_stride]
                if combining_opcode == opcodes.ADD:
                    out[indices[i]] = current + update
                else:
                    out[indices[i]] = _apply_scalar_opcode(combining_opcode, update, current)
        elif opcode == opcodes.GATHER_RUNS:
            for run in range(count):
                value = a[indices[3 * run]]
                for i in range(np.int64(indices[3 * run + 1]), np.int64(indices[3 * run + 2])):
                    out[i] = value
        elif opcode == opcodes.SCATTER_ADD_RUNS:
            for run in range(count):
                start = np.int64(indices[3 * run + 1])
                stop = np.int64(indices[3 * run + 2])
                run_address = _resolve_address(a_operand, scratch_end) + FLOAT64_BYTES * start
                out[indices[3 * run]] += _sum_values(run_address, stop - start)
        else:  # opcodes.CALL
            call_address(a_operand, b_operand, scratch_end, 0)


def _run_program(input_address: int, output_address: int, header_address: int) -> int:
    """Run the program that a header describes, and return the status 0.

    The inputs are copied to the end of the scratch buffer, and the outputs directly precede them.
    Each call allocates its own buffer, so threads can share a program.
    """
    header = cast_to_typed_pointer(header_address, np.int64)
    code_address = header[0]
    instruction_count = header[1]
    scratch_size = header[2]
    input_size = header[3]
    output_size = header[4]
    scratch = allocate_empty((scratch_size,), np.float64)
    input_start = scratch_size - input_size
    inputs = cast_to_typed_pointer(input_address, np.float64)
    for i in range(input_size):
        scratch[input_start + i] = inputs[i]
    scratch_end = np.int64(scratch.ctypes.data) + FLOAT64_BYTES * scratch_size
    _execute_instructions(code_address, instruction_count, scratch_end)
    outputs = cast_to_typed_pointer(output_address, np.float64)
    for i in range(output_size):
        outputs[i] = scratch[input_start - output_size + i]
    return 0


@cache
def compile_entry_point() -> Any:
    """Return the C function `f(input_address, output_address, header_address)`."""
    return compile_callback(_run_program, NATIVE_SIGNATURE, error_model="numpy")
