"""The kernel of `SolveOp`: it lays out the memory, and solves each problem of a batch."""

import math
from typing import Any

import numpy as np

import bmc_pymc.simulators.ode.layout as layout
from bmc_pymc.backend.allocation import allocate_zeros
from bmc_pymc.backend.pointers import FLOAT64_BYTES, cast_to_typed_pointer
from bmc_pymc.simulators.ode.integrator import Schedule, integrate_schedule
from bmc_pymc.simulators.ode.radau import MATRIX_SIZE_FACTOR
from bmc_pymc.simulators.ode.workspace import (
    Workspace,
    jit_exact,
    jit_inline,
    view_floats,
)

# The number of steps that each jump, knot and output time adds to the step limit, because each of
# them can end a step.
_STEP_COUNT_PER_STOP = 20
# The growth factor of the gaps of Shell's sort, in Knuth's sequence 1, 4, 13, 40, ...
_GAP_RATIO = 3


@jit_exact
def _sort_times(times: int, stride: int, count: int, start_time: float, order: int) -> bool:
    """Write the indices that sort `times` to the address `order`.

    `times` is the address of `count` floats that are `stride` elements apart. Return whether
    `start_time` and all times are finite, and no time precedes `start_time`.

    Shell's sort compiles in a fraction of the time of Numba's `argsort`.
    """
    values = view_floats(times)
    indices = cast_to_typed_pointer(order, np.int64)
    is_valid = math.isfinite(start_time)
    for i in range(count):
        indices[i] = i
        is_valid &= start_time <= values[i * stride] < math.inf
    gap = 1
    while _GAP_RATIO * gap < count:
        gap = _GAP_RATIO * gap + 1
    while gap:
        for i in range(gap, count):
            index = indices[i]
            position = i
            while (
                position >= gap
                and values[indices[position - gap] * stride] > values[index * stride]
            ):
                indices[position] = indices[position - gap]
                position -= gap
            indices[position] = index
        gap //= _GAP_RATIO
    return is_valid


@jit_inline
def _has_sorted_knots(tables: int, table_bounds: np.ndarray) -> bool:
    is_sorted = True
    for table_index in range(len(table_bounds) - 1):
        for row in range(table_bounds[table_index] + 1, table_bounds[table_index + 1]):
            is_sorted &= view_floats(tables)[2 * row - 2] <= view_floats(tables)[2 * row]
    return is_sorted


@jit_inline
def _get_address(array: np.ndarray, problem_index: int) -> int:
    """Return the address of one problem's part of `array`, or 0 if it is empty.

    A leading axis of length 1 is broadcast.
    """
    offset = problem_index * array.strides[0] if len(array) > 1 else 0
    address: Any = np.int64(array.ctypes.data)
    return address + offset if array.size else 0


@jit_inline
def _create_workspace(
    header_address: int,
    state_count: int,
    width: int,
    relative_tolerance: float,
    absolute_tolerances: int,
) -> tuple[Workspace, np.ndarray]:
    """Return a workspace, and the array that owns its memory."""
    header = cast_to_typed_pointer(header_address, np.int64)
    mode_count = header[layout.MODE_COUNT]
    vector_count = (state_count * width + layout.VECTOR_LENGTH - 1) // layout.VECTOR_LENGTH
    row_size = vector_count * layout.VECTOR_LENGTH
    function_size = (state_count + mode_count) * (width + layout.JACOBIAN_WIDTH)
    # Each part starts where the previous one ends. The rows are first, which aligns them.
    context = layout.ROW_COUNT * row_size
    direction_scales = context + layout.CONTEXT_FIELD_COUNT
    time_tangents = direction_scales + width
    modes = time_tangents + width
    trial_modes = modes + mode_count + 1
    function_inputs = trial_modes + mode_count + 1
    function_outputs = function_inputs + function_size
    matrices = function_outputs + function_size
    memory = allocate_zeros(
        (matrices + MATRIX_SIZE_FACTOR * state_count * state_count,), np.float64
    )
    base: Any = np.int64(memory.ctypes.data)
    row_bytes = row_size * FLOAT64_BYTES
    slope_field = layout.SLOPE_TANGENT_FUNCTION if width > 1 else layout.SLOPE_FUNCTION
    step_field = layout.STEP_TANGENT_FUNCTION if width > 1 else layout.STEP_FUNCTION
    workspace = Workspace(
        state_count=state_count,
        width=width,
        row_bytes=row_bytes,
        mode_count=mode_count,
        relative_tolerance=relative_tolerance,
        header=header_address,
        slope_function=header[slope_field],
        step_function=header[step_field],
        context=base + context * FLOAT64_BYTES,
        absolute_tolerances=absolute_tolerances,
        direction_scales=base + direction_scales * FLOAT64_BYTES,
        time_tangents=base + time_tangents * FLOAT64_BYTES,
        state=base + layout.STATE_ROW * row_bytes,
        new_state=base + layout.NEW_STATE_ROW * row_bytes,
        error=base + layout.ERROR_ROW * row_bytes,
        trial_state=base + layout.TRIAL_STATE_ROW * row_bytes,
        zeros=base + layout.ZERO_ROW * row_bytes,
        slope=base + layout.SLOPE_ROW * row_bytes,
        modes=base + modes * FLOAT64_BYTES,
        trial_modes=base + trial_modes * FLOAT64_BYTES,
        function_inputs=base + function_inputs * FLOAT64_BYTES,
        function_outputs=base + function_outputs * FLOAT64_BYTES,
        matrices=base + matrices * FLOAT64_BYTES,
    )
    return workspace, memory


@jit_inline
def _fill_nan_on_failure(schedule: Schedule, state_count: int, has_succeeded: bool) -> None:
    """Fill the outputs with NaN, unless the solve has succeeded and its solution is finite."""
    size = state_count * schedule.time_count
    for i in range(size):
        has_succeeded &= math.isfinite(view_floats(schedule.solution)[i])
    if not has_succeeded:
        for i in range(size):
            view_floats(schedule.solution)[i] = math.nan
        for i in range(size * schedule.direction_count):
            view_floats(schedule.sensitivities)[i] = math.nan


@jit_exact
def solve_batch(
    header_address: np.ndarray,
    settings: np.ndarray,
    absolute_tolerances: np.ndarray,
    table_bounds: np.ndarray,
    directions: np.ndarray,
    start: np.ndarray,
    coefficients: np.ndarray,
    times: np.ndarray,
    jumps: np.ndarray,
    tables: np.ndarray,
    start_tangents: np.ndarray,
    coefficient_tangents: np.ndarray,
    time_tangents: np.ndarray,
    jump_tangents: np.ndarray,
    table_tangents: np.ndarray,
    solution: np.ndarray,
    sensitivities: np.ndarray,
) -> None:
    """Solve each problem. `SolveInputs` describes the inputs, and `SolveOp` the outputs."""
    state_count = len(absolute_tolerances)
    time_count = times.shape[1]
    jump_count = jumps.shape[1]
    direction_count = sensitivities.shape[1]
    if time_count == 0:
        return
    workspace, memory = _create_workspace(
        header_address[0],
        state_count,
        start_tangents.shape[2] if direction_count else 1,
        settings[layout.RELATIVE_TOLERANCE],
        np.int64(absolute_tolerances.ctypes.data),
    )
    orders = allocate_zeros((time_count + jump_count,), np.int64)
    orders_address: Any = np.int64(orders.ctypes.data)
    context = cast_to_typed_pointer(workspace.context, np.int64)
    context[layout.TABLE_BOUNDS] = table_bounds.ctypes.data
    context[layout.MODES] = workspace.modes
    stop_count = time_count + jump_count + tables.shape[1]
    max_step_count = settings[layout.MAX_STEP_COUNT] + _STEP_COUNT_PER_STOP * stop_count
    for index in range(len(solution)):
        context[layout.COEFFICIENTS] = _get_address(coefficients, index)
        context[layout.COEFFICIENT_TANGENTS] = _get_address(coefficient_tangents, index)
        context[layout.TABLES] = _get_address(tables, index)
        context[layout.TABLE_TANGENTS] = _get_address(table_tangents, index)
        for direction in range(direction_count):
            size = abs(directions[index, direction])
            view_floats(workspace.direction_scales)[1 + direction] = size if size > 0 else 1.0
        schedule = Schedule(
            start=_get_address(start, index),
            start_tangents=_get_address(start_tangents, index),
            jump_count=jump_count,
            jumps=_get_address(jumps, index),
            jump_tangents=_get_address(jump_tangents, index),
            jump_order=orders_address + time_count * orders.itemsize,
            time_count=time_count,
            times=_get_address(times, index),
            time_tangents=_get_address(time_tangents, index) if direction_count else 0,
            time_order=orders_address,
            solution=_get_address(solution, index),
            direction_count=direction_count,
            sensitivities=_get_address(sensitivities, index),
        )
        start_time = view_floats(schedule.start)[0]
        has_succeeded = (
            _sort_times(schedule.times, np.int64(1), time_count, start_time, schedule.time_order)
            and _sort_times(
                schedule.jumps, 1 + state_count, jump_count, start_time, schedule.jump_order
            )
            and _has_sorted_knots(context[layout.TABLES], table_bounds)
            and integrate_schedule(
                workspace, schedule, settings[layout.MAX_STEP_FRACTION], max_step_count
            )
        )
        _fill_nan_on_failure(schedule, state_count, has_succeeded)
    # Numba frees an array after its last use, and the loop uses `memory` only through addresses.
    memory[0] = 0.0
