"""Compare a recorded right-hand side with calls of that function on plain numbers.

A plain solve runs the same recording as a traced one, so the verification of a simulator's trace
cannot reveal a wrong recording. A recording is wrong if the function catches an exception that a
proxy caused, or keeps a state between calls.
"""

import ctypes

import numpy as np

import bmc_pymc.simulators.ode.layout as layout
from bmc_pymc.simulators.ode.compilation import compile_system
from bmc_pymc.simulators.ode.problem import InitialValueProblem
from bmc_pymc.simulators.ode.recording import RightHandSide
from bmc_pymc.simulators.ode.tape import OdeSystem

# The times of the comparisons, as fractions of the integration interval. They are not round
# numbers, so that no comparison is at the threshold of a branch, where rounding decides the result.
_TIME_FRACTIONS = (0.2360679775, 0.8541019662)
# The largest relative offset of a compared state from the solution. On the solution of a stiff
# system, a slope is the small difference of large terms, and is mostly rounding error.
_MAX_STATE_OFFSET = 1e-3
# The accepted difference between two slopes, relative to the plain one.
_RELATIVE_TOLERANCE = 1e-6
# The accepted difference as a fraction of the largest slope, for a slope whose terms cancel.
_SCALED_ABSOLUTE_TOLERANCE = 1e-10
_CompiledFunction = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)
_Header = ctypes.c_int64 * layout.HEADER_FIELD_COUNT
_Context = ctypes.c_int64 * layout.CONTEXT_FIELD_COUNT


def recording_matches_rhs(
    rhs: RightHandSide,
    system: OdeSystem,
    coefficients: np.ndarray,
    tables: list[np.ndarray],
    problem: InitialValueProblem,
    solution: np.ndarray,
) -> bool:
    """Return False if `system` and `rhs` give different slopes at a point near `solution`."""
    start_time = problem.start[0]
    interval_length = problem.times.max(initial=start_time) - start_time
    if not 0 < interval_length < np.inf:
        return True
    recorded_function = _RecordedFunction(system, coefficients, tables)
    # The factors differ, so that a flux that depends on the difference of two states is not zero.
    factors = 1 - _MAX_STATE_OFFSET / np.arange(1, problem.state_count + 1)
    for fraction in _TIME_FRACTIONS:
        time = start_time + fraction * interval_length
        state = solution[:, np.abs(problem.times - time).argmin()]
        state = factors * (state if np.isfinite(state).all() else problem.start[1:])
        with np.errstate(all="ignore"):
            try:
                expected = np.asarray(rhs(time, state.copy()), dtype=float).ravel()
            except ArithmeticError, ValueError:
                # The point is not on the solution, so it may be outside the domain of `rhs`.
                continue
            slope = recorded_function.compute_slope(time, state)
            sizes = np.abs(expected)
            tolerances = _RELATIVE_TOLERANCE * sizes + _SCALED_ABSOLUTE_TOLERANCE * sizes.max()
            # A difference that changes no state by `atol` over the whole interval is irrelevant.
            tolerances += problem.absolute_tolerances / interval_length
            if (np.abs(slope - expected) > tolerances).any():
                return False
    return True


class _RecordedFunction:
    """The compiled right-hand side of a system, with the coefficients and tables of one solve."""

    def __init__(
        self, system: OdeSystem, coefficients: np.ndarray, tables: list[np.ndarray]
    ) -> None:
        header_address = compile_system(system).header_address
        header = _Header.from_address(header_address)
        self._mode_function = _CompiledFunction(header[layout.MODE_FUNCTION])
        self._slope_function = _CompiledFunction(header[layout.SLOPE_FUNCTION])
        # The context holds only addresses, so this dict keeps the arrays alive.
        self._arrays = {
            layout.COEFFICIENTS: np.ascontiguousarray(coefficients),
            layout.MODES: np.empty(header[layout.MODE_COUNT] + 1),
        }
        if tables:
            self._arrays[layout.TABLES] = np.concatenate([table.ravel() for table in tables])
            self._arrays[layout.TABLE_BOUNDS] = np.cumsum([0, *map(len, tables)])
        self._context = _Context()
        for field, array in self._arrays.items():
            self._context[field] = array.ctypes.data

    def compute_slope(self, time: float, state: np.ndarray) -> np.ndarray:
        """Return the slope at a contiguous `state`, in the modes that it implies."""
        context = self._context
        context[layout.TIME] = int(np.float64(time).view(np.int64))
        state_address = state.ctypes.data
        slope = np.empty(len(state))
        self._mode_function(context, state_address, context[layout.MODES])
        self._slope_function(context, state_address, slope.ctypes.data)
        return slope
