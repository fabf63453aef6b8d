"""Trial calls of a simulator at probes, which are parameter values drawn from the prior."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bmc_pymc.core.errors import SimulatorError, format_items
from bmc_pymc.simulators.black_box import CallGroup, raise_if_shape_is_constant
from bmc_pymc.simulators.simulator import Simulator
from bmc_pymc.simulators.user_function import IncompleteOutputError

type ParameterValues = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class ProbeResult:
    """The output, over the rows of `call_group`, of one call with the parameter values `params`."""

    call_group: CallGroup
    params: ParameterValues
    output: np.ndarray

    @property
    def finite_count(self) -> int:
        return int(np.isfinite(self.output).sum())


def probe_functions(
    simulator: Simulator,
    probes: Sequence[ParameterValues],
    spare_probes: Sequence[ParameterValues] = (),
) -> list[ProbeResult]:
    """Call each distinct function on its largest experiment, and return its most complete call.

    `spare_probes` are called only if no output at `probes` is finite. A function that returns the
    same wrong shape at every probe raises `IncompleteOutputError`.
    """
    results = []
    for function in dict.fromkeys(simulator.call_plan.functions):
        largest_index = max(
            simulator.call_plan.get_experiment_indices(function),
            key=lambda index: len(simulator.table.rows_by_experiment[index]),
        )
        call_group = simulator.build_experiment_call_group(largest_index)
        results.append(_find_working_probe(call_group, probes, spare_probes))
    return results


def run_extreme_probes(
    call_group: CallGroup, probes: Sequence[ParameterValues]
) -> Iterator[ProbeResult]:
    """Yield the successful calls at the probes where each parameter is smallest and largest.

    An effect that starts at a threshold, such as plastic strain, may be absent at the prior's
    center. A failed call is skipped, because the posterior may never reach these values.
    """
    arguments = [call_group.select_arguments(params) for params in probes]
    probe_indices: set[int] = set()
    for name in call_group.function.parameter_names:
        values = [np.mean(probe_arguments[name]) for probe_arguments in arguments]
        probe_indices |= {int(np.argmin(values)), int(np.argmax(values))}
    for index in sorted(probe_indices):
        try:
            result = ProbeResult(
                call_group, probes[index], call_group.compute_output(probes[index])
            )
        except SimulatorError:
            continue
        if result.finite_count:
            yield result


def _find_working_probe(
    call_group: CallGroup,
    probes: Sequence[ParameterValues],
    spare_probes: Sequence[ParameterValues],
) -> ProbeResult:
    """Return the first call that is finite on every row, or else the one with most finite rows."""
    results: list[ProbeResult] = []
    errors: list[IncompleteOutputError] = []
    for index, params in enumerate([*probes, *spare_probes]):
        if index >= len(probes) and any(result.finite_count for result in results):
            break
        try:
            output = _call_probe(call_group, params)
        except IncompleteOutputError as error:
            errors.append(error)
            output = np.full(len(call_group.rows), np.nan)
        results.append(ProbeResult(call_group, params, output))
        if np.isfinite(output).all():
            break
    if len(errors) == len(results):
        raise_if_shape_is_constant(errors)
    return max(results, key=lambda result: result.finite_count)


def _call_probe(call_group: CallGroup, params: ParameterValues) -> np.ndarray:
    """Make one call, and name the text columns if they may be the cause of an exception."""
    try:
        return call_group.call_strictly(call_group.select_arguments(params))
    except SimulatorError as error:
        text_names = [
            name for name, column in call_group.columns.items() if column.dtype.kind == "U"
        ]
        if text_names and isinstance(error.__cause__, TypeError | ValueError):
            raise ValueError(
                f"column {format_items(text_names)} holds text, not numbers, and {error}"
            ) from error.__cause__
        raise
