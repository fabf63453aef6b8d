"""The Taylor series method, for systems `state' = A state + b` with constant `A` and `b`.

Compartment models, decay chains and thermal networks have this form. Each derivative of the state
is `A` times the previous one, so a step costs one call of the right-hand side for each order. That
needs far fewer calls than the method of Dormand and Prince.
"""

from bmc_pymc.simulators.ode.workspace import (
    Workspace,
    combine_rows,
    compute_slope,
    compute_squared_norm,
    copy_row,
    jit_exact,
    jit_inline,
    view_floats,
)

# The number of terms, the last of which is the error estimate. Longer series allow steps in which
# the terms cancel by more than three digits.
ERROR_ORDER = 16
# The largest product of the step size and the fastest rate of decay at which the method is stable.
STABILITY_LIMIT = 7.3
# The row of `b`. All three row indices here are counted from `Workspace.slope`.
_INTERCEPT_ROW = 1
# The row of the latest result of the right-hand side.
_RESULT_ROW = 2
# The row of the first term of the series, which the other terms follow.
_FIRST_TERM_ROW = 3
# The number of terms that one `combine_rows` adds.
_GROUP_SIZE = 4


@jit_inline
def interpolate_taylor_step(workspace: Workspace, fraction: float, out: int) -> None:
    """Write the state at a `fraction` of the step that was just attempted to the row `out`."""
    square = fraction * fraction
    powers = (fraction, square, square * fraction, square * square)
    factor = 1.0
    base = workspace.state
    for term in range(0, ERROR_ORDER, _GROUP_SIZE):
        terms = workspace.slope + (_FIRST_TERM_ROW + term) * workspace.row_bytes
        combine_rows(out, base, factor, powers, terms, workspace.row_bytes)
        factor *= powers[-1]
        base = out


@jit_exact
def attempt_taylor_step(workspace: Workspace, time: float, step: float) -> float:
    """Compute `new_state` and `error`, and return the squared norm of that error."""
    row_bytes = workspace.row_bytes
    intercept = workspace.slope + _INTERCEPT_ROW * row_bytes
    term = workspace.slope + _FIRST_TERM_ROW * row_bytes
    compute_slope(workspace, time, workspace.zeros, intercept)
    combine_rows(term, workspace.zeros, step, (1.0,), workspace.slope, row_bytes)
    for order in range(2, ERROR_ORDER + 1):
        compute_slope(workspace, time, term, workspace.slope + _RESULT_ROW * row_bytes)
        term += row_bytes
        combine_rows(term, workspace.zeros, step / order, (-1.0, 1.0), intercept, row_bytes)
    copy_row(workspace, workspace.error, term)
    interpolate_taylor_step(workspace, 1.0, workspace.new_state)
    return compute_squared_norm(workspace, workspace.error)


@jit_inline
def estimate_stability_fraction(workspace: Workspace) -> float:
    """Return the step's fraction of the stability limit. The terms are a power iteration of `A`."""
    last_term = workspace.slope + (_FIRST_TERM_ROW + ERROR_ORDER - 1) * workspace.row_bytes
    last_size = 0.0
    previous_size = 0.0
    for i in range(workspace.state_count):
        last_size += abs(view_floats(last_term)[i * workspace.width])
        previous_size += abs(view_floats(last_term - workspace.row_bytes)[i * workspace.width])
    if previous_size == 0:
        return 0.0
    return ERROR_ORDER * last_size / previous_size / STABILITY_LIMIT
