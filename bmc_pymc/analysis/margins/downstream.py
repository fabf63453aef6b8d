"""Evaluation of a user's function of the parameters, as a traced graph or call by call."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, cast

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from tqdm import tqdm

from bmc_pymc.backend.batched import BatchedFunction, iterate_chunks
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.core.errors import SimulatorError, format_assignments, format_items
from bmc_pymc.core.executor_map import map_in_order
from bmc_pymc.core.processes import PicklableFunction
from bmc_pymc.core.repeatability import compute_magnitude, outputs_repeat
from bmc_pymc.declarations.priors import Prior
from bmc_pymc.declarations.roles import Roles
from bmc_pymc.declarations.vectors import Vectors
from bmc_pymc.emulation.extrapolation_log import ExtrapolationLog, capture_extrapolation
from bmc_pymc.emulation.kernels import EmulateOp
from bmc_pymc.simulators.affine import find_affine_slopes
from bmc_pymc.simulators.binding import outputs_agree
from bmc_pymc.simulators.tracer import Recording, Tracer, as_tensor
from bmc_pymc.simulators.user_function import UserFunction

DEFAULT_OUTPUT_NAME = "output"
# Evenly spaced runs on which a trace is verified, in addition to each argument's extremes.
_PROBE_COUNT = 6
# More runs than this are batched, which bounds an executor's overhead.
_MAX_TASK_COUNT = 2_000
# Before it enlarges a sample, `MixtureSource` makes two runs to check that the function is
# unchanged. Those get no progress bar.
_MIN_PROGRESS_BAR_RUN_COUNT = 3
# Importance sampling runs many small batches. After the first batch, one gets a progress bar only
# if it takes this long.
_LATER_PROGRESS_BAR_DELAY_SECONDS = 1.0

type Arrays = Mapping[str, np.ndarray]
# The outputs of a run by name, the message of its exception, or the log of its extrapolation.
type RunOutcome = dict[str, np.ndarray] | str | ExtrapolationLog


def _name_outputs(result: object) -> dict[str, Any]:
    if isinstance(result, Mapping):
        return {str(name): value for name, value in result.items()}
    return {DEFAULT_OUTPUT_NAME: result}


def _convert_output(output: Any, function_name: str) -> np.ndarray:
    """Return `output`, which may be a constant PyTensor graph, as an array of floats."""
    array = np.array(evaluate_graphs([output])[0] if isinstance(output, Variable) else output)
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{function_name} must return numbers, or a dict of them, not {output!r}")
    return array.astype(float)


def _run_batch(function: UserFunction, points: np.ndarray) -> list[RunOutcome]:
    """Call `function` at each of `points`, over (run, parameter)."""
    outcomes: list[RunOutcome] = []
    for point in points:
        arguments = dict(zip(function.parameter_names, point, strict=True))
        outcome: RunOutcome
        with capture_extrapolation() as log:
            try:
                outputs = _name_outputs(function.call_unchecked(arguments))
            except Exception as error:
                outcome = f"{type(error).__name__}: {error}, at {format_assignments(arguments)}"
            else:
                outcome = {
                    name: _convert_output(output, function.name) for name, output in outputs.items()
                }
        outcomes.append(log or outcome)
    return outcomes


def _select_successful(outcomes: Iterable[RunOutcome]) -> dict[int, dict[str, np.ndarray]]:
    """Return the outputs of the successful runs, by run index."""
    return {index: outcome for index, outcome in enumerate(outcomes) if isinstance(outcome, dict)}


class DownstreamFunction:
    """The function passed to `propagate` or `sobol`, with its outputs flattened to one vector.

    Attributes
    ----------
    function
        The user's function, bound to its fixed arguments.
    output_shapes
        The shape of each named output. It is empty until a run has succeeded.
    first_failure
        The message of the first exception that a run raised.
    extrapolation
        The inputs at which any run called an emulator outside its training runs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        available_names: Sequence[str],
        fixed: dict[str, Any],
        executor: Executor | None,
        progressbar: bool,
        vectors: Vectors | None = None,
    ) -> None:
        # Binding the arguments needs the names of the parameters, but not their priors.
        epistemic: dict[tuple[str, ...], Prior] = {
            (name,): cast(Prior, None) for name in available_names
        }
        roles = Roles(fixed, epistemic, {}, {}, vectors=vectors or {})
        self.function = UserFunction(function, [], roles, "function")
        if not self.function.parameter_names:
            raise ValueError(f"{self.function.name} takes none of {format_items(available_names)}")
        self._executor = executor
        self._progressbar = progressbar
        self._progress_bar_delay = 0.0
        self.output_shapes: dict[str, tuple[int, ...]] = {}
        self.first_failure = ""
        self.extrapolation = ExtrapolationLog()
        self._graph: tuple[dict[str, Variable], Variable] | None = None

    @property
    def is_traced(self) -> bool:
        return self._graph is not None

    @property
    def output_count(self) -> int:
        """The length of the flattened output vector."""
        return sum(map(math.prod, self.output_shapes.values()))

    def trace_and_verify(self, arguments: Arrays) -> None:
        """Trace the function, and keep the graph if it matches direct calls at some `arguments`.

        A function with an executor is not traced, so that the executor receives every call.
        """
        if self._executor is not None:
            return
        points = self._stack_arguments(arguments)
        # Margins lie in the tails, where a branch that tracing cannot see may act alone.
        spaced_indices = np.linspace(0, len(points) - 1, _PROBE_COUNT).astype(int)
        extreme_indices = [*points.argmin(axis=0), *points.argmax(axis=0)]
        probes = points[np.unique([*spaced_indices, *extreme_indices])]
        if (graph := self._trace_graph()) is not None:
            inputs, output = graph
            self._batched_function = BatchedFunction(list(inputs.values()), [output])
            if self._graph_matches_calls(probes):
                self._graph = graph
                return
        if not self._is_repeatable(probes):
            raise ValueError(
                f"{self.function.name} gave two different outputs for the same arguments. Pass "
                "its random inputs as parameters, so that they are treated as aleatory"
            )

    def _trace_graph(self) -> tuple[dict[str, Variable], Variable] | None:
        """Return the scalar inputs and the flat output of the graph, or None if tracing fails."""
        inputs = {name: pt.dscalar(name) for name in self.function.parameter_names}
        try:
            with warnings.catch_warnings(action="ignore"), Recording() as recording:
                tracers = {name: Tracer(variable, recording) for name, variable in inputs.items()}
                named_outputs = _name_outputs(self.function.call_unchecked(tracers))
                outputs = [
                    as_tensor(output).astype("float64").ravel() for output in named_outputs.values()
                ]
        except Exception:  # The tracers pass through arbitrary code, which can raise anything.
            return None
        # An emulator reports its extrapolation only when it is called with numbers.
        if any(isinstance(node.op, EmulateOp) for node in toposort(outputs)):
            return None
        return inputs, pt.concatenate(outputs)

    def _graph_matches_calls(self, probes: np.ndarray) -> bool:
        """Return whether the graph reproduces each successful call, and at least one succeeds."""
        traced_outputs = self._batched_function(*probes.T)[0]
        outcomes = _run_batch(self.function, probes)
        indices = list(_select_successful(outcomes))
        if not indices:
            return False
        called_outputs = self._flatten_outcomes(outcomes)
        return all(outputs_agree(called_outputs[i], traced_outputs[i]) for i in indices)

    def _is_repeatable(self, probes: np.ndarray) -> bool:
        """Return whether two calls at the first successful probe agree to solver tolerance.

        The result is also True if no probe succeeds, or if the second call fails.
        """
        for probe in probes:
            (first_run,) = _run_batch(self.function, probe[None])
            if isinstance(first_run, dict) and any(
                np.isfinite(output).any() for output in first_run.values()
            ):
                break
        else:
            return True
        (second_run,) = _run_batch(self.function, probe[None])
        if not isinstance(second_run, dict):
            return True
        self._record_shapes([first_run, second_run])
        differing_names = [
            name for name in first_run if not outputs_repeat(first_run[name], second_run[name])
        ]
        if not differing_names:
            return True
        # An output may be near zero at this probe, so its magnitude is taken from all probes.
        runs = [first_run, *_select_successful(_run_batch(self.function, probes)).values()]
        for name in differing_names:
            magnitude = np.median([compute_magnitude(outputs[name]) for outputs in runs])
            if not outputs_repeat(first_run[name], second_run[name], float(magnitude)):
                return False
        return True

    def select_affine_parameters(self, names: Sequence[str]) -> list[str]:
        """Return a subset of `names`, chosen greedily, in which the graph is jointly affine."""
        if self._graph is None:
            return []
        inputs, output = self._graph
        selected: list[str] = []
        for name in names:
            variables = [inputs[candidate] for candidate in [*selected, name]]
            if find_affine_slopes(output, variables, False) is not None:
                selected.append(name)
        return selected

    def __call__(self, arguments: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs over (run, output), and which runs extrapolated an emulator.

        The arrays of `arguments` broadcast together. A run that raised or extrapolated gives NaN.
        """
        points = self._stack_arguments(arguments)
        if self.is_traced:
            chunks = iterate_chunks(len(points), self.output_count)
            outputs = [self._batched_function(*points[chunk].T)[0] for chunk in chunks]
            return np.concatenate(outputs), np.zeros(len(points), dtype=bool)
        outcomes = self._run_points(points)
        is_extrapolated = [isinstance(outcome, ExtrapolationLog) for outcome in outcomes]
        return self._flatten_outcomes(outcomes), np.array(is_extrapolated)

    def _stack_arguments(self, arguments: Arrays) -> np.ndarray:
        """Return the broadcast `arguments` over (run, parameter)."""
        arrays = np.broadcast_arrays(*(arguments[name] for name in self.function.parameter_names))
        return np.stack([array.ravel() for array in arrays], axis=1)

    def _run_points(self, points: np.ndarray) -> list[RunOutcome]:
        """Call the function at every point, through the executor if there is one."""
        batches = np.array_split(points, min(len(points), _MAX_TASK_COUNT))
        run_batch = PicklableFunction(partial(_run_batch, self.function))
        tasks = [(batch,) for batch in batches]
        outcomes: list[RunOutcome] = []
        show_progress = self._progressbar and len(points) >= _MIN_PROGRESS_BAR_RUN_COUNT
        with tqdm(
            desc=self.function.name,
            total=len(points),
            disable=not show_progress,
            delay=self._progress_bar_delay,
        ) as bar:
            for batch_outcomes in map_in_order(run_batch, tasks, self._executor):
                outcomes += batch_outcomes
                bar.update(len(batch_outcomes))
        self._progress_bar_delay = _LATER_PROGRESS_BAR_DELAY_SECONDS
        return outcomes

    def _record_shapes(self, runs: Iterable[dict[str, np.ndarray]]) -> None:
        """Set `output_shapes` from the first run, and raise if a later run differs."""
        for outputs in runs:
            shapes = {name: array.shape for name, array in outputs.items()}
            self.output_shapes = self.output_shapes or shapes
            if shapes != self.output_shapes:
                raise ValueError(
                    f"{self.function.name} must return the same output shapes in every run, but "
                    f"returned {self.output_shapes}, and then {shapes}"
                )

    def _flatten_outcomes(self, outcomes: list[RunOutcome]) -> np.ndarray:
        """Return the outputs over (run, output), and record failures and extrapolation."""
        for outcome in outcomes:
            if isinstance(outcome, str):
                self.first_failure = self.first_failure or outcome
            elif isinstance(outcome, ExtrapolationLog):
                self.extrapolation.merge_log(outcome)
        successful = _select_successful(outcomes)
        self._record_shapes(successful.values())
        if not self.output_shapes and self.extrapolation:
            raise ValueError(
                f"no run of {self.function.name} succeeded within the emulator's runs. "
                f"{self.extrapolation.format_advice()}"
            )
        if not self.output_shapes:
            raise SimulatorError(f"every run of {self.function.name} failed: {self.first_failure}")
        flat_outputs = np.full((len(outcomes), self.output_count), np.nan)
        if successful:
            blocks = [
                np.reshape(
                    [outputs[name] for outputs in successful.values()], (len(successful), -1)
                )
                for name in self.output_shapes
            ]
            flat_outputs[list(successful)] = np.hstack(blocks)
        return flat_outputs

    def split_outputs(self, flat_outputs: np.ndarray) -> dict[str, np.ndarray]:
        """Split the last axis of `flat_outputs` into the named outputs, each with its shape."""
        sizes = [math.prod(shape) for shape in self.output_shapes.values()]
        blocks = np.split(flat_outputs, np.cumsum(sizes)[:-1], axis=-1)
        return {
            name: block.reshape(*flat_outputs.shape[:-1], *shape)
            for (name, shape), block in zip(self.output_shapes.items(), blocks, strict=True)
        }
