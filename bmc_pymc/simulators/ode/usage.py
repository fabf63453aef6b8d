"""A count of the calls of `solve_ode`, by which a black box is known to solve an ODE."""

import threading

_thread_state = threading.local()


def get_solve_count() -> int:
    """Return the number of calls of `solve_ode` so far in this thread."""
    return getattr(_thread_state, "solve_count", 0)


def count_solve() -> None:
    _thread_state.solve_count = get_solve_count() + 1
