"""The reason that the printed model gives for a trace that stopped."""

from collections.abc import Iterator
from traceback import walk_tb

from bmc_pymc.simulators.code_origin import classify_file
from bmc_pymc.simulators.tracer import TraceError

# The maximum number of characters of an exception's message in the reason for a failed trace. The
# printed model shows that reason in about two lines.
_MAX_REASON_LENGTH = 150
_ODE_ADVICE = "use bmc.solve_ode"
_ROOT_ADVICE = "use bmc.find_root"
_SYSTEM_ADVICE = "use bmc.find_root if each equation has one unknown"
# The traceable replacement of each of SciPy's solvers, by the solver's qualified name.
_ADVICE_BY_SOLVER = {
    **dict.fromkeys(("solve_ivp", "odeint", "ode.integrate", "ode.set_initial_value"), _ODE_ADVICE),
    **dict.fromkeys(("root_scalar", "brentq", "brenth", "bisect", "ridder"), _ROOT_ADVICE),
    **dict.fromkeys(("toms748", "newton", "find_root", "fixed_point"), _ROOT_ADVICE),
    **dict.fromkeys(("fsolve", "root"), _SYSTEM_ADVICE),
}


def describe_trace_failure(error: BaseException) -> str:
    """Return why a trace raised `error`, as a clause whose subject is the simulator.

    It names the SciPy solver in which the trace stopped, if there is one, and its replacement.
    """
    errors = list(iterate_causes(error))
    for cause in errors:
        for frame, _ in walk_tb(cause.__traceback__):
            name = frame.f_code.co_qualname
            if name in _ADVICE_BY_SOLVER and classify_file(frame.f_code.co_filename) == "scipy":
                return f"it calls SciPy's {name}; {_ADVICE_BY_SOLVER[name]}"
    for cause in errors:
        if isinstance(cause, TraceError):
            return str(cause)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:_MAX_REASON_LENGTH]}"


def iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, and then each exception that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
