"""Bind a simulator to a table: trace it where possible, and verify it against plain calls."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytensor.tensor as pt

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.rewritten_values import evaluate_as_sampled
from bmc_pymc.core.errors import SimulatorError, format_assignments
from bmc_pymc.core.repeatability import outputs_repeat
from bmc_pymc.simulators.black_box import CallGroup
from bmc_pymc.simulators.emulated_function import list_emulated_functions
from bmc_pymc.simulators.forward_model_function import ForwardModelFunction
from bmc_pymc.simulators.loops.substitution import GraphRequiredError
from bmc_pymc.simulators.loops.trace import TapeTrace, record_tape_trace
from bmc_pymc.simulators.probing import ParameterValues, ProbeResult, probe_functions
from bmc_pymc.simulators.row_independence import (
    ROW_DEPENDENCE_MESSAGE,
    preserves_subset_outputs,
    require_independent_experiments,
)
from bmc_pymc.simulators.simulator import Simulator, TracedPart, find_trace_slopes
from bmc_pymc.simulators.trace import record_trace
from bmc_pymc.simulators.trace_failures import describe_trace_failure
from bmc_pymc.simulators.tracer import TraceError, as_tensor
from bmc_pymc.simulators.user_function import UserFunction

# The maximum number of call groups on which a trace is verified at each probe. One graph serves all
# call groups, so a sample of them is enough.
_MAX_VERIFIED_CALL_SITE_COUNT = 12
# The maximum number of experiments that are traced separately. More graphs take longer to compile
# than a black box takes to sample.
_MAX_SEPARATE_TRACE_COUNT = 12
# The maximum number of instructions of a tape. Its gradient then takes about 20 ms, which is still
# less than the plain calls that it replaces would take for finite differences.
_MAX_TAPE_LENGTH = 2_000_000
# The maximum length of a tape that replaces a working graph. Beyond it, the graph's vectorized
# operations save more time in a fit than their compilation takes.
_MAX_PREFERRED_TAPE_LENGTH = 100_000
# The relative tolerance between a trace and a plain call. A graph reorders floating-point
# operations, which changes their rounding.
_RELATIVE_TOLERANCE = 1e-7
# The absolute tolerance, as a fraction of the largest output. It allows for cancellation in outputs
# near zero.
_SCALED_ABSOLUTE_TOLERANCE = 1e-10


@dataclass(frozen=True)
class _TraceStrategy:
    """One way to trace a function, with one trace for each of `experiment_groups`.

    With `has_constant_columns`, columns are passed as NumPy arrays and become graph constants.
    With `uses_raw_tensors`, the function receives PyTensor variables instead of `Tracer` objects.
    """

    function: UserFunction
    experiment_groups: list[tuple[int, ...]]
    has_constant_columns: bool
    uses_raw_tensors: bool


def bind_simulator(
    untraced: Simulator,
    probes: Sequence[ParameterValues],
    allow_constant_columns: bool,
    spare_probes: Sequence[ParameterValues] = (),
    magnitude: float = 0.0,
    lognormal_names: Sequence[str] = (),
) -> Simulator:
    """Return the simulator with verified traces, or as a black box with the reason it has none.

    Parameters
    ----------
    untraced
        The simulator and its table.
    probes
        Parameter values at which each trace has to match the plain call.
    allow_constant_columns
        Whether a trace may hold the columns as constants, which rules out derivatives in them.
    spare_probes
        Further parameter values, for a simulator that fails at all of `probes`, and for the test
        of `vectorized=True`.
    magnitude
        The size of the readings, which sets the tolerance for repeated outputs near zero.
    lognormal_names
        The lognormal aleatory parameters of a model with lognormal noise. A factor of the output
        among them can be integrated out of a graph, but not out of a tape.
    """
    results = probe_functions(untraced, probes, spare_probes)
    if untraced.call_plan.is_per_row and not all(
        preserves_subset_outputs(result, magnitude) for result in results
    ):
        raise ValueError(ROW_DEPENDENCE_MESSAGE)
    simulator = _trace_functions(untraced, results, probes, allow_constant_columns, lognormal_names)
    if simulator.is_black_box:
        for result in results:
            _require_repeatability(result, magnitude)
    # An elementwise graph of symbolic columns is proof that no experiment affects another.
    may_mix_experiments = simulator.is_black_box or simulator.has_constant_columns
    if simulator.call_plan.vectorized and may_mix_experiments:
        for result in results:
            require_independent_experiments(untraced, result, [*probes, *spare_probes], magnitude)
    return simulator


def verify_trace(simulator: Simulator, draws: Sequence[ParameterValues]) -> None:
    """Raise unless the traces still match the plain call at `draws`."""
    if mismatch := _describe_mismatch(simulator, draws, allow_nondeterminism=True):
        raise SimulatorError(
            f"the simulator no longer matches its traced form at {mismatch}. If it, or a variable "
            "that it reads, was changed, declare the model again. Otherwise it has a branch or a "
            "state that tracing cannot see"
        )


def outputs_agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two outputs are equal up to rounding, and are finite on the same rows."""
    is_finite = np.isfinite(first)
    if first.shape != second.shape or (is_finite != np.isfinite(second)).any():
        return False
    scale = np.abs(first[is_finite]).max(initial=0.0)
    tolerances = {"rtol": _RELATIVE_TOLERANCE, "atol": _SCALED_ABSOLUTE_TOLERANCE * scale}
    return bool(np.allclose(first[is_finite], second[is_finite], **tolerances))


def _require_repeatability(result: ProbeResult, magnitude: float) -> None:
    """Raise unless a repeated call has the same output, without which no posterior is defined."""
    call_group = result.call_group
    if not outputs_repeat(result.output, call_group.compute_output(result.params), magnitude):
        raise ValueError(
            f"the simulator {call_group.function.name} gave two different outputs for the same "
            "arguments (they differ within six significant digits), so it is random or keeps a "
            "state. Fix its seed, reset it on each call, or tighten its solver's tolerance"
        )


def _trace_functions(
    untraced: Simulator,
    results: list[ProbeResult],
    probes: Sequence[ParameterValues],
    allow_constant_columns: bool,
    lognormal_names: Sequence[str],
) -> Simulator:
    """Trace every function except emulators. One failure makes the whole simulator a black box."""
    parts: list[TracedPart] = []
    for result in results:
        function = result.call_group.function
        if list_emulated_functions(function):
            continue
        if function.source_digest:
            return replace(untraced, trace_failure_reason="it runs an external program")
        is_additional_probe = not any(result.params is params for params in probes)
        trace_probes = [result.params, *probes] if is_additional_probe else probes
        new_parts, failure = _trace_function(
            untraced, function, trace_probes, allow_constant_columns, lognormal_names
        )
        if failure is not None:
            return replace(untraced, trace_failure_reason=describe_trace_failure(failure))
        parts += new_parts
    return replace(untraced, parts=tuple(parts))


def _list_strategies(
    simulator: Simulator, function: UserFunction, allow_constant_columns: bool
) -> list[_TraceStrategy]:
    """Return the applicable strategies, starting with the one whose graph is most general."""
    experiment_indices = simulator.call_plan.get_experiment_indices(function)
    layouts: list[tuple[list[tuple[int, ...]], bool]] = []
    if set(function.column_names) <= set(simulator.numeric_columns):
        layouts.append(([experiment_indices], False))
    if allow_constant_columns:
        layouts.append(([experiment_indices], True))
        if 1 < len(experiment_indices) <= _MAX_SEPARATE_TRACE_COUNT:
            layouts.append(([(index,) for index in experiment_indices], True))
    return [
        _TraceStrategy(form, groups, has_constant_columns, uses_raw_tensors)
        for groups, has_constant_columns in layouts
        for form in function.list_traceable_forms()
        for uses_raw_tensors in ([False, True] if function.uses_pytensor else [False])
    ]


def _has_lognormal_factor(parts: list[TracedPart], lognormal_names: Sequence[str]) -> bool:
    """Return whether the log of each part is affine in the log of one of `lognormal_names`."""
    return any(
        all(find_trace_slopes(part.trace, [name], True, [name]) is not None for part in parts)
        for name in lognormal_names
        if any(name in part.trace.inputs for part in parts)
    )


def _trace_function(
    simulator: Simulator,
    function: UserFunction,
    probes: Sequence[ParameterValues],
    allow_constant_columns: bool,
    lognormal_names: Sequence[str],
) -> tuple[list[TracedPart], BaseException | None]:
    """Return the parts of the first strategy that works, or no parts and the last failure.

    A tape is the last strategy, and also replaces a graph that would be slow to compile, unless
    one of `lognormal_names` can be integrated out of that graph.
    """
    is_written_as_graph = function.uses_pytensor or isinstance(function, ForwardModelFunction)
    allows_tape = allow_constant_columns and function.parameter_names and not is_written_as_graph
    trace_on_tape = partial(_trace_on_tape, simulator, function, probes)
    failure: BaseException | None = TraceError("it reads a column that is not numeric")
    for strategy in _list_strategies(simulator, function, allow_constant_columns):
        parts, failure = _attempt_trace(partial(_record_parts, simulator, probes[0], strategy))
        is_slow = any(part.trace.is_slow_to_compile(len(part.experiment_indices)) for part in parts)
        if allows_tape and is_slow and not _has_lognormal_factor(parts, lognormal_names):
            tape_parts, _ = _attempt_trace(partial(trace_on_tape, _MAX_PREFERRED_TAPE_LENGTH))
            if tape_parts:
                return tape_parts, None
        if parts:
            parts, failure = _attempt_trace(partial(_verify_parts, simulator, parts, probes))
        if parts:
            return parts, None
    if not allows_tape:
        return [], failure
    parts, tape_failure = _attempt_trace(partial(trace_on_tape, _MAX_TAPE_LENGTH))
    return parts, failure if isinstance(tape_failure, GraphRequiredError) else tape_failure


def _attempt_trace(
    build_parts: Callable[[], list[TracedPart]],
) -> tuple[list[TracedPart], BaseException | None]:
    """Return the result of `build_parts`, or no parts and the exception that it raised."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return build_parts(), None
    except SimulatorError:
        raise
    except Exception as error:  # The user's code can raise any exception on a tracer.
        return [], error


def _verify_parts(
    simulator: Simulator, parts: list[TracedPart], probes: Sequence[ParameterValues]
) -> list[TracedPart]:
    """Return `parts`, or raise `TraceError` if they differ from the plain call at a probe."""
    if _describe_mismatch(replace(simulator, parts=tuple(parts)), probes):
        raise TraceError("its trace does not match the plain call")
    return parts


def _trace_on_tape(
    simulator: Simulator,
    function: UserFunction,
    probes: Sequence[ParameterValues],
    max_instruction_count: int,
) -> list[TracedPart]:
    """Return the verified part that holds all calls of `function` on one tape."""
    experiment_index = simulator.table.experiment_index
    experiment_indices = simulator.call_plan.get_experiment_indices(function)
    rows = np.flatnonzero(np.isin(experiment_index, experiment_indices))
    call_groups = simulator.call_plan.build_call_groups(simulator.columns, experiment_index, rows)
    trace = record_tape_trace(call_groups, probes[0], max_instruction_count)
    return _verify_parts(simulator, [TracedPart(trace, experiment_indices)], probes)


def _record_parts(
    simulator: Simulator, params: ParameterValues, strategy: _TraceStrategy
) -> list[TracedPart]:
    return [
        _record_part(simulator, group, params, strategy) for group in strategy.experiment_groups
    ]


def _record_part(
    simulator: Simulator,
    experiment_indices: tuple[int, ...],
    params: ParameterValues,
    strategy: _TraceStrategy,
) -> TracedPart:
    """Record one trace for the rows of the given experiments."""
    rows = np.flatnonzero(np.isin(simulator.table.experiment_index, experiment_indices))
    call_group = simulator.build_call_group(rows)
    plain_values = call_group.columns | call_group.select_arguments(params)
    constant_columns = call_group.columns if strategy.has_constant_columns else None
    function = strategy.function
    trace = record_trace(function, plain_values, constant_columns, strategy.uses_raw_tensors)
    must_be_elementwise = (
        function.requires_elementwise_trace
        or simulator.call_plan.is_per_row
        or simulator.call_plan.vectorized
        or (strategy.has_constant_columns and len(experiment_indices) > 1)
    )
    if must_be_elementwise and not trace.is_elementwise:
        raise TraceError("it uses operations that may mix rows")
    return TracedPart(trace, experiment_indices)


def _describe_mismatch(
    simulator: Simulator, draws: Sequence[ParameterValues], allow_nondeterminism: bool = False
) -> str | None:
    """Return the arguments at which a trace first differs from the plain call, or None.

    With `allow_nondeterminism`, a difference beyond the sixth significant digit is ignored if
    repeated plain calls also differ from each other.
    """
    plan = simulator.call_plan
    experiment_index = simulator.table.experiment_index
    for part in simulator.parts:
        rows = simulator.get_rows(part)
        sampled_sites = plan.build_call_groups(
            simulator.columns, experiment_index, rows, _MAX_VERIFIED_CALL_SITE_COUNT
        )
        first_draw_sites = sampled_sites
        if part.trace.has_constant_columns and not plan.is_per_row:
            # NumPy evaluated the operations on the columns alone for all experiments at once, so
            # the graph does not show whether they mix experiments.
            first_draw_sites = plan.build_call_groups(simulator.columns, experiment_index, rows)
        for draw_index, params in enumerate(draws):
            call_groups = sampled_sites if draw_index else first_draw_sites
            traced_outputs = _evaluate_trace(simulator, part, call_groups, params)
            for call_group, traced_output in zip(call_groups, traced_outputs, strict=True):
                arguments = call_group.select_arguments(params)
                plain_output = call_group.call_strictly(arguments)
                if outputs_agree(plain_output, traced_output):
                    continue
                if allow_nondeterminism and _is_jitter(
                    call_group, params, plain_output, traced_output
                ):
                    continue
                return f"{format_assignments(arguments)}{call_group.location_text}"
    return None


def _is_jitter(
    call_group: CallGroup,
    params: ParameterValues,
    plain_output: np.ndarray,
    traced_output: np.ndarray,
) -> bool:
    """Return whether the simulator varies between calls, and matches the trace to six digits."""
    return outputs_repeat(plain_output, traced_output) and not np.array_equal(
        plain_output, call_group.compute_output(params), equal_nan=True
    )


def _evaluate_trace(
    simulator: Simulator, part: TracedPart, call_groups: list[CallGroup], params: ParameterValues
) -> Iterator[np.ndarray]:
    """Yield the output of a part's graph at the rows of each call group."""
    trace = part.trace
    if isinstance(trace, TapeTrace):
        constants = {name: as_tensor(params[name]) for name in trace.inputs}
        (tape_output,) = evaluate_graphs([trace.apply_to_units(trace.output, constants)])
        rows = simulator.get_rows(part)
        yield from (tape_output[np.searchsorted(rows, group.rows)] for group in call_groups)
        return
    if not trace.is_elementwise:
        for call_group in call_groups:
            values = call_group.columns | call_group.select_arguments(params)
            inputs = {variable: np.asarray(values[name]) for name, variable in trace.inputs.items()}
            yield evaluate_as_sampled(trace.output, inputs)
        return
    rows = simulator.get_rows(part)
    unit_index = simulator.table.unit_index[rows]
    arrays = {
        name: value[unit_index] if np.ndim(value) else value for name, value in params.items()
    }
    arrays |= {name: simulator.columns[name][rows] for name in simulator.numeric_columns}
    # Constants would be folded before the rewrites that the sampled graph undergoes.
    tensors = {
        name: pt.tensor(dtype="float64", shape=np.shape(arrays[name])) for name in trace.inputs
    }
    inputs = {tensor: np.asarray(arrays[name], dtype=float) for name, tensor in tensors.items()}
    graph = trace.apply_to_rows(trace.output, tensors, lambda by_row: by_row)
    output = np.full(len(simulator.table), np.nan)
    output[rows] = evaluate_as_sampled(graph, inputs)
    yield from (output[call_group.rows] for call_group in call_groups)
