"""The explicit method of Dormand and Prince, for problems that are not stiff.

The seven stages are the rows from `Workspace.slope` on. The estimate of stiffness follows Hairer
and Wanner, Solving Ordinary Differential Equations II, section IV.2.
"""

import math

import bmc_pymc.simulators.ode.layout as layout
from bmc_pymc.backend.pointers import call_address
from bmc_pymc.simulators.ode.tableau import (
    ERROR_WEIGHTS,
    QUARTIC_WEIGHTS,
    SOLUTION_WEIGHTS,
    STAGE_TIMES,
    STAGE_WEIGHTS,
)
from bmc_pymc.simulators.ode.workspace import (
    Workspace,
    combine_rows,
    compute_slope,
    compute_squared_norm,
    jit_exact,
    jit_inline,
    view_floats,
)

# The power of the step size to which the error estimate is proportional.
ERROR_ORDER = 5
# The largest product of the step size and the fastest rate of decay at which the method is stable.
STABILITY_LIMIT = 3.3
# The index of the last stage, which is the slope at the end of the step.
LAST_STAGE = 6


@jit_exact
def _compute_stages(workspace: Workspace, time: float, step: float) -> None:
    """Write the same rows as a fused step does, with one call of the right-hand side each."""
    state = workspace.state
    trial = workspace.trial_state
    stages = workspace.slope
    row_bytes = workspace.row_bytes
    combine_rows(trial, state, step, STAGE_WEIGHTS[0], stages, row_bytes)
    compute_slope(workspace, time + STAGE_TIMES[0] * step, trial, stages + row_bytes)
    combine_rows(trial, state, step, STAGE_WEIGHTS[1], stages, row_bytes)
    compute_slope(workspace, time + STAGE_TIMES[1] * step, trial, stages + 2 * row_bytes)
    combine_rows(trial, state, step, STAGE_WEIGHTS[2], stages, row_bytes)
    compute_slope(workspace, time + STAGE_TIMES[2] * step, trial, stages + 3 * row_bytes)
    combine_rows(trial, state, step, STAGE_WEIGHTS[3], stages, row_bytes)
    compute_slope(workspace, time + STAGE_TIMES[3] * step, trial, stages + 4 * row_bytes)
    combine_rows(trial, state, step, STAGE_WEIGHTS[4], stages, row_bytes)
    compute_slope(workspace, time + STAGE_TIMES[4] * step, trial, stages + 5 * row_bytes)
    combine_rows(workspace.new_state, state, step, SOLUTION_WEIGHTS, stages, row_bytes)
    compute_slope(workspace, time + step, workspace.new_state, stages + LAST_STAGE * row_bytes)
    combine_rows(workspace.error, workspace.zeros, step, ERROR_WEIGHTS, stages, row_bytes)


@jit_inline
def attempt_explicit_step(workspace: Workspace, time: float, step: float) -> float:
    """Compute `new_state` and `error`, and return the squared norm of that error."""
    if workspace.step_function:
        view_floats(workspace.context)[layout.TIME] = time
        view_floats(workspace.context)[layout.STEP] = step
        call_address(workspace.step_function, workspace.context, workspace.state, workspace.state)
        squared_norm = compute_squared_norm(workspace, workspace.error)
        # Only `compute_slope` can repair a NaN that comes from a branch beyond its event.
        if not (workspace.mode_count and math.isnan(squared_norm)):
            return squared_norm
    _compute_stages(workspace, time, step)
    return compute_squared_norm(workspace, workspace.error)


@jit_inline
def estimate_decay_rate(workspace: Workspace) -> float:
    """Return the magnitude of the Jacobian's dominant eigenvalue, from the last two stages.

    Both stages are slopes at the end of the step: at `trial_state` and at `new_state`.
    """
    last_stage = workspace.slope + LAST_STAGE * workspace.row_bytes
    slope_distance = 0.0
    state_distance = 0.0
    for i in range(workspace.state_count):
        position = i * workspace.width
        slope_change = view_floats(last_stage)[position]
        slope_change -= view_floats(last_stage - workspace.row_bytes)[position]
        state_change = view_floats(workspace.new_state)[position]
        state_change -= view_floats(workspace.trial_state)[position]
        slope_distance += slope_change * slope_change
        state_distance += state_change * state_change
    return math.sqrt(slope_distance / state_distance) if state_distance > 0 else 0.0


@jit_inline
def interpolate_explicit_step(workspace: Workspace, step: float, fraction: float, out: int) -> None:
    """Write the state at a `fraction` of the step that was just attempted to the row `out`."""
    remainder = 1 - fraction
    solution = fraction * fraction * (3 - 2 * fraction)
    quartic = fraction * fraction * remainder * remainder
    first_slope = fraction * remainder * remainder
    weights = (
        solution * SOLUTION_WEIGHTS[0] + quartic * QUARTIC_WEIGHTS[0] + first_slope,
        0.0,
        solution * SOLUTION_WEIGHTS[2] + quartic * QUARTIC_WEIGHTS[2],
        solution * SOLUTION_WEIGHTS[3] + quartic * QUARTIC_WEIGHTS[3],
        solution * SOLUTION_WEIGHTS[4] + quartic * QUARTIC_WEIGHTS[4],
        solution * SOLUTION_WEIGHTS[5] + quartic * QUARTIC_WEIGHTS[5],
        quartic * QUARTIC_WEIGHTS[6] - fraction * fraction * remainder,
    )
    combine_rows(out, workspace.state, step, weights, workspace.slope, workspace.row_bytes)
