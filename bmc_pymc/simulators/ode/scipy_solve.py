"""Solve with SciPy's LSODA, for a right-hand side that cannot be recorded on a tape."""

import warnings

import numpy as np

import bmc_pymc.simulators.ode.layout as layout
from bmc_pymc.simulators.ode.problem import InitialValueProblem
from bmc_pymc.simulators.ode.recording import RightHandSide, require_slope_shape
from bmc_pymc.simulators.ode.refinement import apply_refinement, build_settings

# The longest step, as a fraction of the interval. The switches of such a right-hand side are not
# known, so a longer step could pass over a pulse.
_MAX_STEP_FRACTION = 0.01
# The factor on the tolerances that gives LSODA about the global error of the native methods.
_TOLERANCE_FACTOR = 0.1


def solve_with_scipy(rhs: RightHandSide, problem: InitialValueProblem) -> np.ndarray:
    """Return the solution over (state, time) of a plain problem, or NaN if the solve fails."""
    # The import takes 0.1 s, which programs that never get here need not pay.
    from scipy.integrate import LSODA

    def compute_slope(time: float, state: np.ndarray) -> np.ndarray:
        slope = np.asarray(rhs(np.float64(time), state.copy()), dtype=float)
        require_slope_shape(slope.shape, problem.state_count)
        return slope.ravel()

    settings, absolute_tolerances = apply_refinement(
        build_settings(problem.relative_tolerance), problem.absolute_tolerances
    )
    times = problem.times
    jump_times = problem.jumps[:, 0]
    failure = np.full((problem.state_count, len(times)), np.nan)
    is_finite = np.isfinite(np.concatenate([problem.start, times, jump_times])).all()
    if not is_finite or not len(times):
        return failure
    solution = failure.copy()
    time = problem.start[0]
    state = problem.start[1:]
    end_time = times.max()
    max_step = min(settings[layout.MAX_STEP_FRACTION], _MAX_STEP_FRACTION) * (end_time - time)
    step_count = 0
    for stop_time in np.unique([time, end_time, *jump_times[jump_times < end_time]]):
        if stop_time > time:
            solver = LSODA(
                compute_slope,
                time,
                state,
                stop_time,
                rtol=_TOLERANCE_FACTOR * settings[layout.RELATIVE_TOLERANCE],
                atol=_TOLERANCE_FACTOR * absolute_tolerances,
                max_step=max_step,
            )
            while solver.status == "running":
                with warnings.catch_warnings(action="ignore", category=UserWarning):
                    solver.step()
                step_count += 1
                has_failed = solver.status == "failed" or not np.isfinite(solver.y).all()
                if has_failed or solver.t == time or step_count > settings[layout.MAX_STEP_COUNT]:
                    return failure
                if (is_in_step := (time < times) & (times < solver.t)).any():
                    solution[:, is_in_step] = solver.dense_output()(times[is_in_step])
                time = solver.t
                state = solver.y
                solution[:, times == time] = state[:, None]
        state = state + problem.jumps[jump_times == stop_time, 1:].sum(axis=0)
        if not np.isfinite(state).all():
            return failure
        solution[:, times == stop_time] = state[:, None]
    return solution
