"""Numerical tests of whether a simulator's output at one row depends on other rows."""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np
import pandas as pd

from bmc_pymc.core.errors import SimulatorError
from bmc_pymc.core.repeatability import compute_magnitude, outputs_repeat
from bmc_pymc.simulators.probing import (
    ParameterValues,
    ProbeResult,
    probe_functions,
    run_extreme_probes,
)
from bmc_pymc.simulators.simulator import Simulator
from bmc_pymc.simulators.user_function import IncompleteOutputError, UserFunction

ROW_DEPENDENCE_MESSAGE = (
    "without `experiment`, aleatory values vary by row, but the simulator does not act "
    "row by row: a row's output changes with the other rows. Name the `experiment` column"
)
# Each compared experiment costs one call. A sampler makes thousands of vectorized calls.
_MAX_COMPARED_EXPERIMENT_COUNT = 12


def is_row_independent(
    simulator: Simulator,
    params: ParameterValues,
    spare_probes: Sequence[ParameterValues] = (),
    magnitude: float = 0.0,
) -> bool:
    """Return whether rows keep their outputs when other rows are removed or reordered.

    The test covers each function's largest experiment, and those that hold the extremes of its
    columns, because an experiment with zero input, such as a placebo, can hide a dependence on
    earlier rows. Every experiment that has rows without a reading is also called without them.

    A failed call is no evidence of independence, so if the call at `params` fails, the first of
    `spare_probes` that works is used. `magnitude` is passed to `outputs_repeat`.
    """
    try:
        results = probe_functions(simulator, [params], spare_probes)
    except IncompleteOutputError:
        return False
    for result in results:
        if not result.finite_count or not preserves_subset_outputs(result, magnitude):
            return False
        for index in _find_extreme_experiments(simulator, result.call_group.function):
            call_group = simulator.build_experiment_call_group(index)
            if call_group.rows[0] == result.call_group.rows[0]:
                continue
            other_result = ProbeResult(
                call_group, result.params, call_group.compute_output(result.params)
            )
            if not preserves_subset_outputs(other_result, magnitude):
                return False
        if not _ignores_unmeasured_rows(simulator, result, [params, *spare_probes], magnitude):
            return False
    return True


def preserves_subset_outputs(result: ProbeResult, magnitude: float) -> bool:
    """Return whether alternate rows in reverse order, and one row alone, keep their outputs.

    The result is also True if `result` has no finite output, which leaves nothing to compare.
    """
    if not result.finite_count:
        return True
    row_count = len(result.output)
    subsets = (np.arange(row_count)[::-2], np.array([row_count // 2]))
    return all(_preserves_outputs(result, indices, magnitude) for indices in subsets)


def require_independent_experiments(
    simulator: Simulator, result: ProbeResult, probes: Sequence[ParameterValues], magnitude: float
) -> None:
    """Raise unless a vectorized call gives each experiment the output that it has alone.

    At `result.params`, evenly spaced experiments and those with extreme inputs are compared. At
    the extreme `probes` only the experiment of the last row is, where carried state accumulates.
    """
    function = result.call_group.function
    experiment_indices = simulator.call_plan.get_experiment_indices(function)
    if len(experiment_indices) == 1:
        return
    rows = np.flatnonzero(np.isin(simulator.table.experiment_index, experiment_indices))
    experiment_index = simulator.table.experiment_index[rows]
    call_group = simulator.build_call_group(rows)

    def compare_experiment(combined: ProbeResult, index: int) -> None:
        if not _preserves_outputs(combined, np.flatnonzero(experiment_index == index), magnitude):
            raise ValueError(
                f"with vectorized=True the simulator {function.name} is called once for all "
                "experiments, but it then gives other outputs than for one experiment alone "
                f"(experiment {simulator.call_plan.labels[index]!r}). Reset its state where a "
                "new experiment starts, or leave out vectorized=True"
            )

    last_index = int(experiment_index[-1])
    stride = math.ceil(len(experiment_indices) / _MAX_COMPARED_EXPERIMENT_COUNT)
    extreme_indices = _find_extreme_experiments(simulator, function)
    combined = ProbeResult(call_group, result.params, call_group.compute_output(result.params))
    for index in sorted({last_index, *experiment_indices[::stride], *extreme_indices}):
        compare_experiment(combined, index)
    for combined in run_extreme_probes(call_group, probes):
        # A failure in one experiment can make the output of the whole call NaN, or the reverse.
        if combined.finite_count == len(rows):
            compare_experiment(combined, last_index)


def _ignores_unmeasured_rows(
    simulator: Simulator, result: ProbeResult, probes: Sequence[ParameterValues], magnitude: float
) -> bool:
    """Return whether the function of `result` has equal outputs without the unmeasured rows."""
    if simulator.measured_rows is None:
        return True
    has_reading = np.isin(np.arange(len(simulator.table)), simulator.measured_rows)
    for index in simulator.call_plan.get_experiment_indices(result.call_group.function):
        call_group = simulator.build_experiment_call_group(index)
        measured_indices = np.flatnonzero(has_reading[call_group.rows])
        if len(measured_indices) == len(call_group.rows):
            continue
        central = ProbeResult(call_group, result.params, call_group.compute_output(result.params))
        for complete in chain([central], run_extreme_probes(call_group, probes)):
            if not _preserves_outputs(complete, measured_indices, magnitude):
                return False
    return True


def _preserves_outputs(result: ProbeResult, indices: np.ndarray, magnitude: float) -> bool:
    """Return whether a call on the rows at `indices` alone repeats their outputs in `result`."""
    try:
        subset_output = result.call_group.select_rows(indices).compute_output(result.params)
    except SimulatorError, ValueError:
        return False
    magnitude = max(magnitude, compute_magnitude(result.output))
    return outputs_repeat(result.output[indices], subset_output, magnitude)


def _find_extreme_experiments(simulator: Simulator, function: UserFunction) -> list[int]:
    """Return the experiments that hold the minimum or maximum of one of a function's columns."""
    experiment_index = simulator.table.experiment_index
    experiment_indices = simulator.call_plan.get_experiment_indices(function)
    rows = np.flatnonzero(np.isin(experiment_index, experiment_indices))
    extreme_rows = []
    for name in function.column_names:
        ranks, _ = pd.factorize(simulator.columns[name][rows], sort=True)
        extreme_rows += [rows[ranks.argmin()], rows[ranks.argmax()]]
    return sorted({int(experiment_index[row]) for row in extreme_rows})
