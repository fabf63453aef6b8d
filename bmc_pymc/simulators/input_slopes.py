"""The derivative d eta / dx, which converts the error of an input x into output noise."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import pullback
from pytensor.graph.basic import Variable

from bmc_pymc.core.errors import format_items
from bmc_pymc.core.finite_differences import compute_forward_difference, is_step_resolved
from bmc_pymc.simulators.probing import ParameterValues, ProbeResult, probe_functions
from bmc_pymc.simulators.simulator import Simulator
from bmc_pymc.simulators.trace import Tensors

# Near the square root of float64's precision, which is optimal for a forward difference.
_SMALL_STEP = 1e-7
# The step for outputs that are accurate to six digits only, relative to the column's range.
_LARGE_STEP = 2e-3


def resolves_small_steps(
    simulator: Simulator, column: str, probes: Sequence[ParameterValues]
) -> bool:
    """Return whether two successive small steps in `column` change the output equally."""
    for result in probe_functions(simulator, probes):
        call_group = result.call_group
        if column not in call_group.columns:
            continue
        x = call_group.columns[column]
        step = _SMALL_STEP * np.where(x != 0, np.abs(x), _compute_range(simulator.columns[column]))
        if not is_step_resolved(partial(_rerun_probe, result, column), x, result.output, step):
            return False
    return True


def _rerun_probe(result: ProbeResult, column: str, x: np.ndarray) -> np.ndarray:
    """Return the output of a probe's call with `x` as the values of `column`."""
    call_group = result.call_group
    return replace(call_group, columns=call_group.columns | {column: x}).compute_output(
        result.params
    )


def build_input_slope(
    simulator: Simulator,
    column: str,
    is_row_independent: bool,
    values: Tensors,
    experiment_index: Variable,
    eta: Variable,
    has_full_precision: bool,
) -> Variable:
    """Return the derivative of `eta` in `column` at each row with a reading.

    It is exact for an elementwise graph, and a forward difference for another row-independent
    simulator. Otherwise it is estimated from the outputs at neighboring rows. `has_full_precision`
    says that the outputs resolve a step of `_SMALL_STEP`. If not, the step is `_LARGE_STEP`.
    """
    x = values[column]
    if simulator.is_elementwise:
        return pullback(eta, x, pt.ones_like(eta), disconnected_inputs="ignore")
    if is_row_independent:
        column_range = _compute_range(simulator.columns[column])
        if has_full_precision:
            step = _SMALL_STEP * pt.switch(pt.neq(x, 0), pt.abs(x), column_range)
        else:
            step = pt.constant(np.float64(_LARGE_STEP * column_range))

        def build_eta(shifted_x: Variable) -> Variable:
            return simulator.build_graph({**values, column: shifted_x}, experiment_index)

        return compute_forward_difference(build_eta, x, eta, step)
    neighbor_rows, weights = _build_stencils(simulator, column)
    if simulator.measured_rows is not None:
        eta = simulator.build_graph_on_all_rows(values, experiment_index)
    return simulator.select_measured_rows((eta[neighbor_rows] * weights).sum(axis=0))


def _compute_range(x: np.ndarray) -> float:
    """Return the range of `x`, or 1 if it is constant."""
    return float(np.ptp(x) or 1.0)


def _build_stencils(simulator: Simulator, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices and weights, each of shape (3, row), of a three-point derivative.

    If a simulator mixes rows, perturbing one row's input changes other rows' outputs. The slope is
    therefore that of the parabola through three neighboring points of the output curve. For nodes
    a, b and c, the weight of a at x is ((x - b) + (x - c)) / ((a - b) (a - c)).
    """
    neighbor_rows = np.zeros((3, len(simulator.table)), dtype=np.int64)
    weights = np.zeros(neighbor_rows.shape)
    output_index = simulator.output_index
    curves = [
        rows[output_index[rows] == index]
        for rows in simulator.table.rows_by_experiment
        for index in np.unique(output_index[rows])
    ]
    for rows in curves:
        varying_names = [
            name
            for name, values in simulator.columns.items()
            if name != column and len(set(values[rows])) > 1
        ]
        x = simulator.columns[column][rows]
        grid, first_indices, grid_index = np.unique(x, return_index=True, return_inverse=True)
        if varying_names or len(grid) < 3:
            raise ValueError(
                f"the simulator does not act row by row, so x_error takes its slope from the "
                f"curve along {column!r}. That needs three distinct values in each experiment, "
                f"and its other columns constant (these vary: {format_items(varying_names)})"
            )
        stencil_indices = np.clip(grid_index - 1, 0, len(grid) - 3) + np.arange(3)[:, None]
        a, b, c = (grid[np.roll(stencil_indices, -shift, axis=0)] for shift in range(3))
        neighbor_rows[:, rows] = rows[first_indices[stencil_indices]]
        weights[:, rows] = ((x - b) + (x - c)) / ((a - b) * (a - c))
    return neighbor_rows, weights
