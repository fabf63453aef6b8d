"""`solve_ode`: solve an initial value problem inside a simulator."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bmc_pymc.simulators.ode.expression import UnrecordableError
from bmc_pymc.simulators.ode.native_solve import build_solution, compute_solution
from bmc_pymc.simulators.ode.problem import (
    InitialValueProblem,
    convert_operand,
    convert_table,
    is_plain,
)
from bmc_pymc.simulators.ode.recording import RightHandSide, record_system
from bmc_pymc.simulators.ode.scipy_solve import solve_with_scipy
from bmc_pymc.simulators.ode.usage import count_solve
from bmc_pymc.simulators.ode.verification import recording_matches_rhs
from bmc_pymc.simulators.tracer import TraceError, Tracer


def solve_ode(
    rhs: Callable[[Any, Any], Any],
    initial_state: ArrayLike,
    times: ArrayLike,
    *,
    initial_time: float = 0.0,
    jumps: tuple[ArrayLike, ArrayLike] | None = None,
    rtol: float = 1e-6,
    atol: ArrayLike = 1e-9,
) -> np.ndarray:
    """Solve a system of ordinary differential equations, in a simulator or on plain numbers.

    In a simulator the solve is part of the trace, and runs as native code with forward
    sensitivities. Stiffness is detected during the solve, which then changes from the explicit
    method of Dormand and Prince [1]_ to the implicit method Radau IIA [2]_.

    Parameters
    ----------
    rhs : callable
        ``rhs(t, state)`` returns the derivative of each state. It is plain NumPy, and may close
        over parameters and data. Forcing from data is ``np.interp(t, time_column, column)``. It may
        branch on `t` and on the state, with ``np.where`` or with ``if``. It must have no side
        effects, because it is called to record its operations and not in each step.
    initial_state : array_like
        The state at `initial_time`. It may depend on parameters.
    times : array_like
        The times at which the state is returned, from `initial_time` on. They may be unsorted or
        repeated.
    initial_time : float, default 0.0
        The time at which the solve starts.
    jumps : tuple of array_like, optional
        ``(times, increments)``, with one row of `increments` for each time. Each row is added to
        the state at its time, as a dose is. An output at that same time includes the increment.
        Both may depend on parameters.
    rtol : float, default 1e-6
        The relative error that is accepted in each step.
    atol : float or array_like, default 1e-9
        The absolute error that is accepted in each step, for all states or for each. Lower it for
        a state whose values matter below about 1e-3.

    Returns
    -------
    numpy.ndarray
        The solution over (state, time), like ``solve_ivp(...).y``. It is NaN throughout if the
        solution blows up, if `rhs` is NaN, or if the solve takes more than 100,000 steps.

    Raises
    ------
    ValueError
        If a shape or a tolerance is invalid, if a time precedes `initial_time`, or if the knots of
        ``np.interp`` decrease.
    TypeError
        If `rhs` is not callable, `jumps` is not a pair, or an array does not hold numbers.

    See Also
    --------
    calibration_model : Declare a model from a simulator and data.
    check : Test a fit, including whether the tolerances affect it.

    References
    ----------
    .. [1] Dormand and Prince (1980). A family of embedded Runge-Kutta formulae. Journal of
       Computational and Applied Mathematics 6, 19-26.
    .. [2] Hairer and Wanner (1996). Solving Ordinary Differential Equations II. Springer.

    Examples
    --------
    A drug is eliminated at the rate `k`, and a second dose is given at the time 2.

    >>> def compute_amount(time, k):
    ...     doses = ([2.0], [[10.0]])
    ...     return bmc.solve_ode(lambda t, state: -k * state, [10.0], time, jumps=doses)[0]
    >>> compute_amount(np.array([1.0, 2.0, 3.0]), k=np.log(2)).round(3).tolist()
    [5.0, 12.5, 6.25]
    """
    if not callable(rhs):
        raise TypeError(f"rhs must be a function of (t, state), but is {rhs!r}")
    count_solve()
    problem = InitialValueProblem.from_arguments(
        initial_state, times, initial_time, jumps, rtol, atol
    )
    arguments = [initial_state, times, initial_time, jumps]
    try:
        recorded = record_system(rhs, problem.state_count)
    except TraceError:
        raise
    except Exception as error:  # The user's code can raise any exception on a proxy.
        recording_error = error
    else:
        coefficients = convert_operand(recorded.coefficients, "each value that rhs reads")
        tables = [convert_table(knots, values) for knots, values in recorded.tables]
        if problem.is_plain and all(map(is_plain, [coefficients, *tables])):
            solution = compute_solution(recorded.system, coefficients, tables, problem)
            if recording_matches_rhs(rhs, recorded.system, coefficients, tables, problem, solution):
                return solution
            return solve_with_scipy(rhs, problem)
        tracer = next(_iterate_tracers([arguments, recorded.coefficients, recorded.tables]), None)
        graph = build_solution(
            recorded.system, coefficients, tables, problem, is_simulator_trace=tracer is not None
        )
        return graph if tracer is None else Tracer(graph, tracer.recording)  # type: ignore
    _require_plain_solve(rhs, problem, arguments, recording_error)
    return solve_with_scipy(rhs, problem)


def _iterate_tracers(value: Any) -> Iterator[Tracer]:
    """Yield the tracers in a nested sequence."""
    if issubclass(type(value), Tracer):
        yield value
    elif isinstance(value, list | tuple):
        for element in value:
            yield from _iterate_tracers(element)
    elif isinstance(value, np.ndarray) and value.dtype.kind == "O":
        yield from _iterate_tracers(list(value.flat))


def _require_plain_solve(
    rhs: RightHandSide, problem: InitialValueProblem, arguments: list[Any], error: Exception
) -> None:
    """Stop the trace, if there is one, of a solve whose `rhs` has raised `error` on proxies."""
    cause = error.__cause__ if isinstance(error.__cause__, UnrecordableError) else error
    summary = str(cause).strip().partition("\n")[0]
    if not isinstance(cause, UnrecordableError):
        summary = f"raises {type(cause).__name__} on symbolic values: {summary}"
    reason = f"the rhs of solve_ode {summary}"
    # A parameter that only `rhs` reads shows in its result.
    slopes = rhs(problem.start[0], problem.start[1:].copy()) if problem.is_plain else None
    for tracer in _iterate_tracers([arguments, slopes]):
        tracer.recording.abort_trace(reason)
    if not problem.is_plain:
        raise TypeError(reason) from error
