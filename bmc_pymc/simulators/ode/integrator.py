"""The loop that solves one initial value problem: step control, stiffness, jumps and outputs.

The error of the values selects the steps, so a solve gives the same values with and without
sensitivities, unless a step is rejected by `_TANGENT_TOLERANCE_FACTOR`. Step sizes are rounded to a
few bits. They are then locally constant in the parameters, so the tangents are the exact
derivatives of the computed values, and a rounding error in an input does not change the steps.

A tangent is a forward-mode derivative in one direction. Each entry of the state has `width` floats,
called lanes: its value, and then its tangents. A jump adds an increment to the state at a given
time. A knot is a breakpoint of a table over time, and an event is a discontinuity of the slope
whose time has to be searched for. `layout` describes the memory.
"""

import math
from typing import NamedTuple

import numpy as np

import bmc_pymc.simulators.ode.dormand_prince as dormand_prince
import bmc_pymc.simulators.ode.layout as layout
import bmc_pymc.simulators.ode.radau as radau
import bmc_pymc.simulators.ode.taylor as taylor
from bmc_pymc.backend.pointers import FLOAT64_BYTES, cast_to_typed_pointer
from bmc_pymc.simulators.ode.events import (
    NO_EVENT,
    compute_event_time_tangents,
    compute_knot_time_tangents,
    cross_discontinuity,
    find_event,
    shift_tangents,
)
from bmc_pymc.simulators.ode.workspace import (
    Workspace,
    compute_slope,
    compute_tolerance,
    copy_row,
    has_large_tangent,
    jit_exact,
    jit_inline,
    view_floats,
)

# The usual limits of a step size controller (Hairer, Nørsett and Wanner, section II.4).
_SAFETY_FACTOR = 0.87
_MIN_STEP_FACTOR = 0.2
_MAX_STEP_FACTOR = 10.0
# The bit pattern of the float64 1.0, read as an integer.
_BITS_OF_ONE = int(np.float64(1).view(np.int64))
# Veltkamp's splitting constant, which rounds a float64 to 53 - 48 = 5 significant bits.
_SPLITTING_FACTOR = 2.0**48 + 1
# The fraction by which the first step changes the state. The controller corrects a poor first step
# by a factor of 5 to 10 in each step.
_FIRST_STEP_CHANGE = 0.1
# The size of the first step if the state or the slope is zero, and so gives no time scale.
_DEFAULT_FIRST_STEP = 1e-3
# `_FIRST_STEP_CHANGE` for the Taylor method, whose higher order allows a longer step.
_FIRST_LINEAR_STEP_CHANGE = 2.0
# A step below this fraction of the time is lost to rounding, as it is where a solution blows up.
_MIN_RELATIVE_STEP = 4 * float(np.finfo(float).eps)
# The longest step of a time-dependent system, as a fraction of the integration interval.
_MAX_TIME_DEPENDENT_STEP_FRACTION = 0.1
# The longest step of a time-dependent system whose state is stationary, as a fraction of the
# integration interval. The error estimate then gives no sign of a coming pulse.
_MAX_STATIONARY_STEP_FRACTION = 0.005
# An explicit step is rejected if a tangent's error exceeds its tolerance by this factor. That
# happens where the state is at an equilibrium, so that its own error does not limit the step.
_TANGENT_TOLERANCE_FACTOR = 300.0
# The squared error norm that is reported for a step that its tangents reject. It about halves the
# step size.
_TANGENT_REJECTION_SQUARED_NORM = 400.0
# Each explicit step adds the square of its fraction of the stability limit to a score, and the
# problem counts as stiff at this score. An implicit step costs about as much as ten explicit ones.
_STIFF_SCORE = 20.0
# A step below this fraction of the stability limit is limited by accuracy, and halves the score.
_MIN_STIFF_STABILITY_FRACTION = 0.15
# The score of a step that is rejected for its tangents alone.
_TANGENT_REJECTION_SCORE = 4.0
# The explicit method resumes after this many consecutive implicit steps that it could have taken.
_NONSTIFF_STEP_COUNT = 10


class Schedule(NamedTuple):
    """The times at which a solve starts, jumps and reports. Each field but a count is an address.

    An address of tangents is 0 if they are all zero.

    Attributes
    ----------
    start, jumps
        Rows of a time followed by an increment of the state. The start is an increment from zero.
    jump_order, time_order
        The int64 indices that sort the jumps and the output times.
    solution, sensitivities
        The outputs, over (state, time) and (direction, state, time).
    """

    start: int
    start_tangents: int
    jump_count: int
    jumps: int
    jump_tangents: int
    jump_order: int
    time_count: int
    times: int
    time_tangents: int
    time_order: int
    solution: int
    direction_count: int
    sensitivities: int


@jit_exact
def _apply_jump(workspace: Workspace, rows: int, tangents: int, index: int) -> None:
    """Add the increment in row `index` of `rows` to the state."""
    width = workspace.width
    first = index * (1 + workspace.state_count)
    state = view_floats(workspace.state)
    for i in range(workspace.state_count):
        state[i * width] += view_floats(rows)[first + 1 + i]
    if tangents:
        for lane in range(1, width):
            view_floats(workspace.time_tangents)[lane] = view_floats(tangents)[first * width + lane]
            for i in range(workspace.state_count):
                state[i * width + lane] += view_floats(tangents)[(first + 1 + i) * width + lane]
    cross_discontinuity(workspace, view_floats(rows)[first])


@jit_inline
def _get_jump_time(workspace: Workspace, schedule: Schedule, rank: int) -> float:
    if rank == schedule.jump_count:
        return math.inf
    index = cast_to_typed_pointer(schedule.jump_order, np.int64)[rank]
    return view_floats(schedule.jumps)[index * (1 + workspace.state_count)]


@jit_inline
def _get_output_time(schedule: Schedule, rank: int) -> float:
    if rank == schedule.time_count:
        return math.inf
    return view_floats(schedule.times)[cast_to_typed_pointer(schedule.time_order, np.int64)[rank]]


@jit_inline
def _write_output(workspace: Workspace, schedule: Schedule, rank: int) -> None:
    """Store `trial_state` as the output at the time of this `rank`."""
    index = cast_to_typed_pointer(schedule.time_order, np.int64)[rank]
    trial = workspace.trial_state
    if schedule.time_tangents:
        compute_slope(workspace, view_floats(schedule.times)[index], trial, workspace.error)
        tangents = schedule.time_tangents + index * workspace.width * FLOAT64_BYTES
        shift_tangents(workspace, trial, workspace.error, tangents, 1.0)
    output_size = workspace.state_count * schedule.time_count
    for i in range(workspace.state_count):
        position = i * schedule.time_count + index
        view_floats(schedule.solution)[position] = view_floats(trial)[i * workspace.width]
        for direction in range(schedule.direction_count):
            tangent = view_floats(trial)[i * workspace.width + 1 + direction]
            view_floats(schedule.sensitivities)[direction * output_size + position] = tangent


@jit_inline
def _get_smaller(first: float, second: float) -> float:
    """Return `min(first, second)`, whose Numba implementation is slow to compile."""
    return first if first < second else second


@jit_inline
def _round_step(step: float) -> float:
    scaled = _SPLITTING_FACTOR * step
    return scaled - (scaled - step)


@jit_inline
def _choose_first_step(workspace: Workspace, relative_change: float) -> float:
    state_size = 0.0
    slope_size = 0.0
    for i in range(workspace.state_count):
        state_size += abs(view_floats(workspace.state)[i * workspace.width])
        slope_size += abs(view_floats(workspace.slope)[i * workspace.width])
    if state_size > 0 and slope_size > 0:
        return relative_change * state_size / slope_size
    return _DEFAULT_FIRST_STEP


@jit_inline
def _is_stationary(workspace: Workspace, step: float) -> bool:
    """Return whether the current slope changes no state by its tolerance within `step`."""
    for i in range(workspace.state_count):
        change = step * view_floats(workspace.slope)[i * workspace.width]
        if abs(change) > compute_tolerance(workspace, i):
            return False
    return True


@jit_inline
def _compute_step_factor(squared_norm: float, is_stiff: bool, is_linear: bool) -> float:
    """Return the factor on the step size that would make the error norm slightly less than 1.

    The bits of a float64 are nearly affine in its logarithm. Dividing them as an integer gives the
    root of `squared_norm` to within 6%, whereas `math.pow` would take as long as the rest of the
    step.
    """
    if not squared_norm < math.inf:
        return _MIN_STEP_FACTOR
    logarithm = np.float64(squared_norm).view(np.int64) - _BITS_OF_ONE
    if is_stiff:
        root_logarithm = logarithm // (2 * radau.ERROR_ORDER)
    elif is_linear:
        root_logarithm = logarithm // (2 * taylor.ERROR_ORDER)
    else:
        root_logarithm = logarithm // (2 * dormand_prince.ERROR_ORDER)
    factor = _SAFETY_FACTOR * np.int64(_BITS_OF_ONE - root_logarithm).view(np.float64)
    return _get_smaller(factor, _MAX_STEP_FACTOR) if factor > _MIN_STEP_FACTOR else _MIN_STEP_FACTOR


@jit_inline
def _update_stiffness_score(
    workspace: Workspace, score: float, step: float, is_linear: bool
) -> float:
    """Return the score after an accepted explicit step."""
    if is_linear:
        fraction = taylor.estimate_stability_fraction(workspace)
    else:
        decay_rate = dormand_prince.estimate_decay_rate(workspace)
        fraction = step * decay_rate / dormand_prince.STABILITY_LIMIT
    if fraction > _MIN_STIFF_STABILITY_FRACTION:
        return score + _get_smaller(fraction * fraction, 1.0)
    return score / 2 if fraction > 0 else score


@jit_exact
def integrate_schedule(
    workspace: Workspace, schedule: Schedule, max_step_fraction: float, max_step_count: float
) -> bool:
    """Write the outputs of `schedule`, and return whether the solve succeeded."""
    header = cast_to_typed_pointer(workspace.header, np.int64)
    is_linear = header[layout.IS_LINEAR] != 0
    time = view_floats(schedule.start)[0]
    end_time = _get_output_time(schedule, schedule.time_count - 1)
    interval_length = end_time - time
    if header[layout.IS_TIME_DEPENDENT]:
        max_step_fraction = _get_smaller(max_step_fraction, _MAX_TIME_DEPENDENT_STEP_FRACTION)
    copy_row(workspace, workspace.state, workspace.zeros)
    copy_row(workspace, workspace.new_state, workspace.zeros)
    copy_row(workspace, workspace.slope, workspace.zeros)
    jump_rank = np.int64(0)
    output_rank = np.int64(0)
    _apply_jump(workspace, schedule.start, schedule.start_tangents, jump_rank)

    proposed_step = _DEFAULT_FIRST_STEP
    previous_implicit_step = 0.0
    is_stiff = False
    was_rejected = False
    stiffness_score = 0.0
    nonstiff_step_count = 0
    max_decay_rate = 0.0
    step_count = 0
    while step_count < max_step_count:
        while _get_jump_time(workspace, schedule, jump_rank) <= time:
            index = cast_to_typed_pointer(schedule.jump_order, np.int64)[jump_rank]
            _apply_jump(workspace, schedule.jumps, schedule.jump_tangents, index)
            jump_rank += 1
            previous_implicit_step = 0.0
        while _get_output_time(schedule, output_rank) <= time:
            copy_row(workspace, workspace.trial_state, workspace.state)
            _write_output(workspace, schedule, output_rank)
            output_rank += 1
        if output_rank == schedule.time_count:
            return True

        # Choose the end of the step.
        if step_count == 0:
            change = _FIRST_LINEAR_STEP_CHANGE if is_linear else _FIRST_STEP_CHANGE
            proposed_step = _round_step(_choose_first_step(workspace, change))
        proposed_step = _get_smaller(proposed_step, max_step_fraction * interval_length)
        if header[layout.IS_TIME_DEPENDENT] and _is_stationary(workspace, proposed_step):
            max_step = _MAX_STATIONARY_STEP_FRACTION * interval_length
            proposed_step = _get_smaller(proposed_step, max_step)
        min_step = _MIN_RELATIVE_STEP * abs(time)
        if not proposed_step > min_step:
            if was_rejected:
                return False
            proposed_step = 2 * min_step
        next_knot = view_floats(workspace.modes)[workspace.mode_count]
        # The implicit method's interpolant is less accurate than its steps, so it stops at outputs.
        stop_time = _get_output_time(schedule, output_rank) if is_stiff else end_time
        stop_time = _get_smaller(stop_time, _get_jump_time(workspace, schedule, jump_rank))
        stop_time = _get_smaller(stop_time, next_knot)
        is_shortened = time + proposed_step >= stop_time
        new_time = stop_time if is_shortened else time + proposed_step
        step = new_time - time

        # Attempt the step.
        step_count += 1
        if is_stiff:
            max_decay_rate = radau.update_jacobian(workspace, time)
            squared_norm = radau.attempt_implicit_step(
                workspace, time, step, previous_implicit_step
            )
        else:
            if is_linear:
                squared_norm = taylor.attempt_taylor_step(workspace, time, step)
            else:
                squared_norm = dormand_prince.attempt_explicit_step(workspace, time, step)
            is_accurate = squared_norm <= 1
            if is_accurate and has_large_tangent(
                workspace, workspace.error, _TANGENT_TOLERANCE_FACTOR
            ):
                squared_norm = _TANGENT_REJECTION_SQUARED_NORM
                stiffness_score += _TANGENT_REJECTION_SCORE
        factor = _compute_step_factor(squared_norm, is_stiff, is_linear)
        if not squared_norm <= 1:
            proposed_step = _round_step(factor * step)
            was_rejected = True
            continue
        next_step = _round_step((_get_smaller(factor, 1.0) if was_rejected else factor) * step)
        if not is_shortened or next_step > proposed_step:
            proposed_step = next_step
        was_rejected = False
        if is_stiff:
            radau.accept_implicit_step(workspace)
            previous_implicit_step = step
            is_stable = proposed_step * max_decay_rate < dormand_prince.STABILITY_LIMIT
            nonstiff_step_count = nonstiff_step_count + 1 if is_stable else 0
        else:
            stiffness_score = _update_stiffness_score(workspace, stiffness_score, step, is_linear)

        # Advance to the end of the step, or to its first event.
        event = NO_EVENT
        if header[layout.EVENT_COUNT]:
            event, new_time = find_event(workspace, time, new_time, is_stiff, interval_length)
        while _get_output_time(schedule, output_rank) < new_time:
            fraction = (_get_output_time(schedule, output_rank) - time) / step
            trial = workspace.trial_state
            if is_linear:
                taylor.interpolate_taylor_step(workspace, fraction, trial)
            else:
                dormand_prince.interpolate_explicit_step(workspace, step, fraction, trial)
            _write_output(workspace, schedule, output_rank)
            output_rank += 1
        if new_time == next_knot and workspace.width > 1:
            compute_knot_time_tangents(workspace, time)
        time = new_time
        copy_row(workspace, workspace.state, workspace.new_state)
        if is_stiff or is_linear or event != NO_EVENT:
            compute_slope(workspace, time, workspace.state, workspace.slope)
        else:
            last_stage = workspace.slope + dormand_prince.LAST_STAGE * workspace.row_bytes
            copy_row(workspace, workspace.slope, last_stage)
        if event != NO_EVENT and workspace.width > 1:
            compute_event_time_tangents(workspace, time, event)
        if event != NO_EVENT or time == next_knot:
            cross_discontinuity(workspace, time)
            previous_implicit_step = 0.0

        if stiffness_score >= _STIFF_SCORE or nonstiff_step_count == _NONSTIFF_STEP_COUNT:
            is_stiff = not is_stiff
            stiffness_score = 0.0
            nonstiff_step_count = 0
            previous_implicit_step = 0.0
    return False
