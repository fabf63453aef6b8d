"""Locate the change of a mode within a step, and carry the tangents across a discontinuity.

If the slope changes from `f⁻` to `f⁺` at a time whose tangent is `dτ`, then the state's tangent
changes by `(f⁻ - f⁺) dτ`. This holds for events, knots and jumps, and for the start, where `f⁻`
is 0. `layout` defines modes, events and tangents.
"""

import math

import numpy as np

import bmc_pymc.simulators.ode.layout as layout
from bmc_pymc.backend.pointers import cast_to_typed_pointer
from bmc_pymc.simulators.ode.dormand_prince import interpolate_explicit_step
from bmc_pymc.simulators.ode.radau import interpolate_implicit_step
from bmc_pymc.simulators.ode.workspace import (
    Workspace,
    call_function,
    compute_modes,
    compute_slope,
    copy_row,
    jit_exact,
    jit_inline,
    view_floats,
)

# The minimum number of tests of the modes in a step, unless every event's argument is monotonic.
_MIN_TESTS_PER_STEP = 2
# The minimum number of tests of the modes in the integration interval. A constant slope gives long
# steps, which would otherwise pass over the pulses of a condition such as `np.sin(t) > 0.9`.
_MIN_TESTS_PER_INTERVAL = 500
# The maximum number of bisections of a step. This many narrow an event down to two adjacent float64
# times, except near the time 0.
_MAX_BISECTION_COUNT = 60
NO_EVENT = -1


@jit_exact
def _find_changed_mode(workspace: Workspace, time: float, state: int) -> int:
    """Return the first event whose mode at the row `state` is not that of the step."""
    compute_modes(workspace, time, state, workspace.trial_modes)
    for event in range(cast_to_typed_pointer(workspace.header, np.int64)[layout.EVENT_COUNT]):
        if abs(view_floats(workspace.trial_modes)[event] - view_floats(workspace.modes)[event]) > 0:
            return event
    return NO_EVENT


@jit_exact
def find_event(
    workspace: Workspace, start: float, end: float, is_stiff: bool, interval_length: float
) -> tuple[int, float]:
    """Return the first event in an accepted step and its time, or `NO_EVENT` and `end`.

    After an event, `new_state` is the state at its time, which is just beyond the threshold.
    """
    step = end - start
    header = cast_to_typed_pointer(workspace.header, np.int64)
    test_count = 1
    if header[layout.HAS_NONMONOTONIC_EVENTS]:
        test_count = _MIN_TESTS_PER_STEP + int(_MIN_TESTS_PER_INTERVAL * step / interval_length)
    before = start
    after = end
    last_test_time = end
    is_at_knot = end == view_floats(workspace.modes)[workspace.mode_count]
    if is_at_knot and header[layout.HAS_EVENTS_ON_TIME_TABLES]:
        # At a repeated knot, a table may step back across a threshold that it crossed in this step.
        last_test_time = np.nextafter(end, start)
    event = _find_changed_mode(workspace, last_test_time, workspace.new_state)
    # The tests advance on a grid until a mode differs, and then bisect.
    grid_index = 1
    for _ in range(test_count + _MAX_BISECTION_COUNT):
        is_on_grid = grid_index < test_count
        time = start + step * grid_index / test_count if is_on_grid else (before + after) / 2
        if not is_on_grid and (event == NO_EVENT or not before < time < after):
            break
        if is_stiff:
            interpolate_implicit_step(workspace, (time - start) / step, workspace.trial_state)
        else:
            interpolate_explicit_step(workspace, step, (time - start) / step, workspace.trial_state)
        changed_mode = _find_changed_mode(workspace, time, workspace.trial_state)
        if changed_mode == NO_EVENT:
            before = time
            grid_index += 1
        else:
            after = time
            event = changed_mode
            grid_index = test_count
            copy_row(workspace, workspace.new_state, workspace.trial_state)
    return event, after


@jit_exact
def compute_event_time_tangents(workspace: Workspace, time: float, event: int) -> None:
    """Set `time_tangents` so that the event's argument stays at its threshold."""
    inputs = view_floats(workspace.function_inputs)
    outputs = view_floats(workspace.function_outputs)
    for i in range(workspace.state_count):
        inputs[i * layout.JACOBIAN_WIDTH] = view_floats(workspace.state)[i * workspace.width]
        inputs[i * layout.JACOBIAN_WIDTH + 1] = view_floats(workspace.slope)[i * workspace.width]
    field = np.int64(layout.EVENT_RATE_FUNCTION)
    call_function(workspace, field, time, workspace.function_inputs, workspace.function_outputs)
    rate = outputs[event * layout.JACOBIAN_WIDTH + 1]
    field = np.int64(layout.EVENT_TANGENT_FUNCTION)
    call_function(workspace, field, time, workspace.state, workspace.function_outputs)
    for lane in range(1, workspace.width):
        tangent = -outputs[event * workspace.width + lane] / rate
        view_floats(workspace.time_tangents)[lane] = tangent if math.isfinite(tangent) else 0.0


@jit_inline
def compute_knot_time_tangents(workspace: Workspace, step_start: float) -> None:
    """Set `time_tangents` to the tangents of the knot that ends the step from `step_start`."""
    if not cast_to_typed_pointer(workspace.context, np.int64)[layout.TABLE_TANGENTS]:
        return
    field = np.int64(layout.EVENT_TANGENT_FUNCTION)
    call_function(workspace, field, step_start, workspace.state, workspace.function_outputs)
    event_count = cast_to_typed_pointer(workspace.header, np.int64)[layout.EVENT_COUNT]
    for lane in range(1, workspace.width):
        tangent = view_floats(workspace.function_outputs)[event_count * workspace.width + lane]
        view_floats(workspace.time_tangents)[lane] = tangent


@jit_exact
def shift_tangents(
    workspace: Workspace, state: int, slope: int, time_tangents: int, sign: float
) -> None:
    """Add `sign * slope * time_tangents` to the tangents in the row `state`."""
    for lane in range(1, workspace.width):
        shift = sign * view_floats(time_tangents)[lane]
        if shift != 0:
            for i in range(workspace.state_count):
                position = i * workspace.width
                view_floats(state)[position + lane] += shift * view_floats(slope)[position]


@jit_exact
def cross_discontinuity(workspace: Workspace, time: float) -> None:
    """Update the modes, the tangents and the slope, and reset `time_tangents` to zero.

    On entry, `slope` holds the slope before the discontinuity, and `state` the state after it.
    """
    state = workspace.state
    shift_tangents(workspace, state, workspace.slope, workspace.time_tangents, 1.0)
    compute_modes(workspace, time, state, workspace.modes)
    compute_slope(workspace, time, state, workspace.slope)
    if workspace.width > 1:
        shift_tangents(workspace, state, workspace.slope, workspace.time_tangents, -1.0)
        compute_slope(workspace, time, state, workspace.slope)
        for lane in range(workspace.width):
            view_floats(workspace.time_tangents)[lane] = 0.0
