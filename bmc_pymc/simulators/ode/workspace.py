"""The memory of the integrator, and the operations on it that all of its methods use.

A row is a state with its tangents, as `layout` describes, and is passed as an integer address.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

import bmc_pymc.simulators.ode.layout as layout
from bmc_pymc.backend.compiler import compile_kernel
from bmc_pymc.backend.pointers import FLOAT64_BYTES, call_address, cast_to_typed_pointer

# Without `fastmath`, the values round in the same way with and without their tangents.
jit_exact = compile_kernel
jit_inline = partial(compile_kernel, is_inlined=True)

_INT64 = ir.IntType(64)
_VECTOR = ir.VectorType(ir.DoubleType(), layout.VECTOR_LENGTH)


class Workspace(NamedTuple):
    """The sizes and the memory of one solve. Every field from `header` on is an address.

    Attributes
    ----------
    row_bytes
        The distance between rows, which are padded to whole vectors.
    slope_function, step_function
        The compiled right-hand side for this `width`, and its fused step or 0.
    direction_scales
        For each lane, the factor that gives a tangent the units of the state, or else 0.
    time_tangents
        For each lane, the tangent of the time of the current jump, knot or event.
    state, slope
        The rows at the start of the step. The method's scratch rows follow `slope`.
    new_state, error
        The rows of the state at the end of the step, and of its error estimate.
    trial_state, zeros
        A row for intermediate results, and a row of zeros.
    modes, trial_modes
        The modes of the step, and those that another state implies. The time of the next knot
        follows each.
    function_inputs, function_outputs
        Memory for calls of compiled functions that have another width.
    matrices
        Memory for the Jacobian, its factorizations and their pivots.
    """

    state_count: int
    width: int
    row_bytes: int
    mode_count: int
    relative_tolerance: float
    header: int
    slope_function: int
    step_function: int
    context: int
    absolute_tolerances: int
    direction_scales: int
    time_tangents: int
    state: int
    new_state: int
    error: int
    trial_state: int
    zeros: int
    slope: int
    modes: int
    trial_modes: int
    function_inputs: int
    function_outputs: int
    matrices: int


@intrinsic
def view_floats(typing_context: Any, address: Any) -> Any:
    """Return a pointer to the float64 values at `address`."""
    pointer_type = numba.types.CPointer(numba.float64)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer_type))

    return pointer_type(numba.int64), generate_code


def _emit_broadcast(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    vector = ir.Constant(_VECTOR, ir.Undefined)
    for lane in range(layout.VECTOR_LENGTH):
        vector = builder.insert_element(vector, value, _INT64(lane))
    return vector


@intrinsic
def combine_rows(
    typing_context: Any, out: Any, base: Any, factor: Any, weights: Any, rows: Any, row_bytes: Any
) -> Any:
    """Set the row `out` to `base + factor * sum(weights[j] * rows[j])`, for a tuple of weights.

    This is most of the integrator's arithmetic. LLVM does not vectorize loops as short as a row,
    so the vector instructions are explicit.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, base, factor, weight_tuple, rows, row_bytes = arguments
        factors = [
            _emit_broadcast(builder, builder.fmul(factor, builder.extract_value(weight_tuple, j)))
            for j in range(len(weights))
        ]
        entry_block = builder.block
        loop_block = builder.append_basic_block()
        exit_block = builder.append_basic_block()
        builder.branch(loop_block)
        builder.position_at_end(loop_block)
        offset = builder.phi(_INT64)

        def emit_pointer(row: ir.Value) -> ir.Value:
            return builder.inttoptr(builder.add(row, offset), _VECTOR.as_pointer())

        total = builder.load(emit_pointer(base), align=FLOAT64_BYTES)
        for j, row_factor in enumerate(factors):
            row = builder.add(rows, builder.mul(row_bytes, _INT64(j)))
            vector = builder.load(emit_pointer(row), align=FLOAT64_BYTES)
            product = builder.fmul(row_factor, vector, flags=["contract"])
            total = builder.fadd(total, product, flags=["contract"])
        builder.store(total, emit_pointer(out), align=FLOAT64_BYTES)
        next_offset = builder.add(offset, _INT64(layout.VECTOR_LENGTH * FLOAT64_BYTES))
        offset.add_incoming(_INT64(0), entry_block)
        offset.add_incoming(next_offset, loop_block)
        builder.cbranch(builder.icmp_signed("<", next_offset, row_bytes), loop_block, exit_block)
        builder.position_at_end(exit_block)

    address = numba.int64
    weights_type = numba.types.UniTuple(numba.float64, len(weights))
    signature = numba.void(address, address, numba.float64, weights_type, address, address)
    return signature, generate_code


@jit_inline
def copy_row(workspace: Workspace, out: int, row: int) -> None:
    combine_rows(out, workspace.zeros, 1.0, (1.0,), row, workspace.row_bytes)


@jit_inline
def call_function(workspace: Workspace, field: int, time: float, state: int, out: int) -> None:
    """Call the compiled function in a `field` of the header, which must be an `np.int64`."""
    view_floats(workspace.context)[layout.TIME] = time
    address = cast_to_typed_pointer(workspace.header, np.int64)[field]
    call_address(address, workspace.context, state, out)


@jit_exact
def compute_modes(workspace: Workspace, time: float, state: int, out: int) -> None:
    """Write the modes that the row `state` implies to `out`, followed by the next knot."""
    values = view_floats(workspace.function_inputs)
    for i in range(workspace.state_count):
        values[i] = view_floats(state)[i * workspace.width]
    call_function(workspace, np.int64(layout.MODE_FUNCTION), time, workspace.function_inputs, out)


@jit_exact
def _repair_slope(workspace: Workspace, time: float, state: int, out: int) -> None:
    """If the slope in `out` is NaN, compute it again with the modes that `state` implies.

    A step that passes an event evaluates the old branch beyond it, where that branch may be
    undefined, as in `np.where(level > 0, np.sqrt(level), 0)`.
    """
    total = 0.0
    for i in range(workspace.state_count):
        total += view_floats(out)[i * workspace.width]
    if math.isnan(total):
        context = cast_to_typed_pointer(workspace.context, np.int64)
        compute_modes(workspace, time, state, workspace.trial_modes)
        context[layout.MODES] = workspace.trial_modes
        call_address(workspace.slope_function, workspace.context, state, out)
        context[layout.MODES] = workspace.modes


@jit_inline
def compute_slope(workspace: Workspace, time: float, state: int, out: int) -> None:
    """Write the right-hand side at the row `state` to the row `out`."""
    view_floats(workspace.context)[layout.TIME] = time
    call_address(workspace.slope_function, workspace.context, state, out)
    if workspace.mode_count:
        _repair_slope(workspace, time, state, out)


@jit_inline
def compute_tolerance(workspace: Workspace, index: int) -> float:
    """Return the error that is accepted in element `index` of the state in this step."""
    position = index * workspace.width
    old_size = abs(view_floats(workspace.state)[position])
    new_size = abs(view_floats(workspace.new_state)[position])
    size = old_size if old_size > new_size else new_size
    return view_floats(workspace.absolute_tolerances)[index] + workspace.relative_tolerance * size


@jit_inline
def compute_squared_norm(workspace: Workspace, row: int) -> float:
    """Return the mean square of the values in `row`, in units of their tolerances."""
    total = 0.0
    for i in range(workspace.state_count):
        ratio = view_floats(row)[i * workspace.width] / compute_tolerance(workspace, i)
        total += ratio * ratio
    # The reciprocal does not wait for the sum, as a division would.
    return total * (1 / workspace.state_count)


@intrinsic
def _has_large_lane(
    typing_context: Any, errors: Any, values: Any, scales: Any, relative_limit: Any, limit: Any
) -> Any:
    """Return `any((abs(errors) - relative_limit * abs(values)) * scales > limit)` for a vector."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        errors, values, scales = (
            builder.load(builder.inttoptr(address, _VECTOR.as_pointer()), align=FLOAT64_BYTES)
            for address in arguments[:3]
        )
        relative_limit, limit = (_emit_broadcast(builder, scalar) for scalar in arguments[3:])
        absolute = builder.module.declare_intrinsic(
            f"llvm.fabs.v{layout.VECTOR_LENGTH}f64", fnty=ir.FunctionType(_VECTOR, [_VECTOR])
        )
        allowance = builder.fmul(relative_limit, builder.call(absolute, [values]))
        excess = builder.fmul(builder.fsub(builder.call(absolute, [errors]), allowance), scales)
        mask_type = ir.IntType(layout.VECTOR_LENGTH)
        mask = builder.bitcast(builder.fcmp_ordered(">", excess, limit), mask_type)
        return builder.icmp_unsigned("!=", mask, mask_type(0))

    address = numba.int64
    return numba.boolean(address, address, address, numba.float64, numba.float64), generate_code


@jit_inline
def has_large_tangent(workspace: Workspace, row: int, tolerance_factor: float) -> bool:
    """Return whether a tangent in `row` exceeds `tolerance_factor` times its tolerance."""
    if workspace.width == 1:
        return False
    relative_limit = tolerance_factor * workspace.relative_tolerance
    for i in range(workspace.state_count):
        limit = tolerance_factor * compute_tolerance(workspace, i)
        for lane in range(0, workspace.width, layout.VECTOR_LENGTH):
            offset = (i * workspace.width + lane) * FLOAT64_BYTES
            values = workspace.new_state + offset
            scales = workspace.direction_scales + lane * FLOAT64_BYTES
            if _has_large_lane(row + offset, values, scales, relative_limit, limit):
                return True
    return False
