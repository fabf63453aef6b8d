"""Solve scalar implicit equations inside a simulator, on plain numbers or under a trace."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable
from scipy.optimize import brentq, elementwise

from bmc_pymc.backend.root_graph import build_root_graph
from bmc_pymc.backend.root_tolerances import (
    MAX_RESIDUAL_RATIO,
    MAX_ROOT_ITERATION_COUNT,
    ROOT_ABSOLUTE_TOLERANCE,
    ROOT_RELATIVE_TOLERANCE,
)
from bmc_pymc.simulators.loops.tracer import TapeRecording, TapeTracer
from bmc_pymc.simulators.tracer import Tracer, as_tensor

type _Residual = Callable[[Any], Any]


def find_root(
    residual: Callable[[Any], ArrayLike], lower: ArrayLike, upper: ArrayLike
) -> np.ndarray | np.float64:
    """Solve `residual(x) = 0` for `x` between two bounds, separately for each element.

    Call it inside a simulator in place of `scipy.optimize.brentq`. The simulator is then still
    traced, and the root has exact gradients. On plain numbers it gives the same values.

    Parameters
    ----------
    residual : callable
        A NumPy function of the unknown, which may close over parameters and columns. Each element
        of its result must depend on the same element of its argument, and on no other.
    lower, upper : array_like
        Finite bounds that enclose exactly one root. They may depend on parameters and columns.

    Returns
    -------
    numpy.ndarray or numpy.float64
        The roots to full precision, with the broadcast shape of the bounds and the residual. An
        element is NaN if its residual has the same sign at both bounds, or is NaN. It is also NaN
        if the sign changes at a pole or a jump, where the residual stays above 1e-4 of the larger
        one at the bounds.

    See Also
    --------
    solve_ode : Solve ordinary differential equations inside a simulator.

    Examples
    --------
    A diode in series with a resistor, at three voltages:

    >>> def diode(voltage, resistance):
    ...     def residual(current):
    ...         return 1e-9 * np.expm1((voltage - resistance * current) / 0.045) - current
    ...
    ...     return bmc.find_root(residual, 0.0, voltage / resistance)
    >>> diode(np.array([0.6, 0.8, 1.0]), 10.0).round(4)
    array([0.0005, 0.0083, 0.0236])
    """
    if not callable(residual):
        raise TypeError(f"residual must be a function of the unknown, not {residual!r}")
    lower = _convert_bound(lower)
    upper = _convert_bound(upper)
    with np.errstate(all="ignore"):
        # Only a call of `residual` shows whether it closes over traced values.
        values = (lower, upper, residual(lower))
        for value in values:
            if isinstance(value, TapeTracer):
                return _record_roots(value.recording, residual, *values)
        if any(isinstance(value, Tracer | Variable) for value in values):
            return _build_roots(residual, *values)
        return _compute_roots(residual, *values)


def _convert_bound(bound: Any) -> Any:
    """Return a plain bound as NumPy floats, whose arithmetic gives NaN and never raises."""
    is_plain = type(bound) in (int, float, list, tuple, np.ndarray)
    return np.array(bound, dtype=float)[()] if is_plain else bound


def _record_roots(
    recording: TapeRecording, residual: _Residual, lower: Any, upper: Any, lower_residual: Any
) -> Any:
    """Return the roots as a tracer of a tape."""
    values = (lower, upper, lower_residual)
    if recording.is_constant(values):
        return _compute_roots(residual, *recording.export_constants(values))
    lower_registers, upper_registers, _ = np.broadcast_arrays(*map(recording.get_registers, values))
    registers = recording.builder.emit_roots(
        lambda unknowns: recording.get_registers(residual(recording.wrap_result(unknowns))),
        lower_registers,
        upper_registers,
    )
    return recording.wrap_result(registers)


def _build_roots(residual: _Residual, lower: Any, upper: Any, lower_residual: Any) -> Any:
    """Return the roots as a tracer of a graph, or as a tensor if no value is a tracer."""
    values = (lower, upper, lower_residual)
    tracers = [value for value in values if isinstance(value, Tracer)]

    def wrap_tensor(tensor: Variable) -> Any:
        return tracers[0].wrap_elementwise_result(tensor, tracers) if tracers else tensor

    roots = build_root_graph(
        lambda unknown: as_tensor(residual(wrap_tensor(unknown))), *map(as_tensor, values)
    )
    return wrap_tensor(roots)


def _compute_roots(residual: _Residual, lower: Any, upper: Any, lower_residual: Any) -> Any:
    """Return the roots for plain values."""
    lower, upper, lower_residual = np.broadcast_arrays(
        *(np.asarray(value, dtype=float) for value in (lower, upper, lower_residual))
    )
    upper_residual = np.asarray(residual(upper.copy()[()]))
    has_sign_change = np.sign(lower_residual) * np.sign(upper_residual) <= 0
    is_solvable = has_sign_change & np.isfinite(upper - lower)
    roots = np.full(lower.shape, np.nan)
    if not is_solvable.any():
        return roots[()]
    if roots.size == 1:
        roots[...] = _compute_single_root(residual, lower, upper)
    else:
        roots[is_solvable] = _compute_many_roots(residual, lower, upper, is_solvable)
    max_residual = MAX_RESIDUAL_RATIO * np.maximum(np.abs(lower_residual), np.abs(upper_residual))
    final_residual = np.asarray(residual(np.where(np.isnan(roots), lower, roots)[()]))
    return np.where(np.abs(final_residual) <= max_residual, roots, np.nan)[()]


def _compute_single_root(residual: _Residual, lower: np.ndarray, upper: np.ndarray) -> float:
    """Return the root of one equation by Brent's method, whose overhead is small."""
    is_nan_seen = False

    def compute_residual(x: float) -> float:
        nonlocal is_nan_seen
        value = np.asarray(residual(np.broadcast_to(x, lower.shape).copy()[()])).item()
        is_nan_seen = is_nan_seen or np.isnan(value)
        # `brentq` raises at a NaN, and stops at a zero.
        return 0.0 if is_nan_seen else value

    root, report = brentq(
        compute_residual,
        lower.item(),
        upper.item(),
        xtol=ROOT_ABSOLUTE_TOLERANCE,
        rtol=ROOT_RELATIVE_TOLERANCE,
        maxiter=MAX_ROOT_ITERATION_COUNT,
        full_output=True,
        disp=False,
    )
    return root if report.converged and not is_nan_seen else np.nan


def _compute_many_roots(
    residual: _Residual, lower: np.ndarray, upper: np.ndarray, is_solvable: np.ndarray
) -> np.ndarray:
    """Return the roots of the equations that the mask `is_solvable` selects."""

    def compute_residuals(x: np.ndarray, flat_indices: np.ndarray) -> np.ndarray:
        # SciPy passes only the unconverged elements, but the residual closes over whole columns.
        unknowns = lower.copy()
        unknowns.flat[flat_indices] = x
        return np.asarray(residual(unknowns), dtype=float).flat[flat_indices]

    result = elementwise.find_root(
        compute_residuals,
        (np.minimum(lower, upper)[is_solvable], np.maximum(lower, upper)[is_solvable]),
        args=(np.flatnonzero(is_solvable),),
        tolerances={"xatol": ROOT_ABSOLUTE_TOLERANCE, "xrtol": ROOT_RELATIVE_TOLERANCE},
        maxiter=MAX_ROOT_ITERATION_COUNT,
    )
    return np.where(result.success, result.x, np.nan)
