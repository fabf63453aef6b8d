"""Evaluate a simulator by plain Python calls, with a cache of recent outputs."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import grad_undefined
from pytensor.graph.basic import Apply, Variable

from bmc_pymc.backend.python_op import PythonOp
from bmc_pymc.simulators.user_function import IncompleteOutputError, UserFunction

# The cache holds at least this many outputs for each `CallGroup`, so that every chain's current
# point stays cached while its proposals are rejected.
_MIN_CACHED_CALL_COUNT = 64
# An optimizer revisits much older points, so the cache holds more calls, up to 40 MB of outputs.
_MAX_EXTRA_CACHED_CALL_COUNT = 100_000
_MAX_EXTRA_CACHED_VALUE_COUNT = 5_000_000
# If this many calls all return only NaN, with no success before, the simulator is checked for a
# constant wrong output shape. A correct solver that succeeds on only 10% of the prior triggers
# that check with a probability of 0.9 ** 100, or 3e-5.
_FAILURE_COUNT_BEFORE_SHAPE_CHECK = 100
# The number of failed calls that the check repeats, to obtain their output shapes. A solver that
# stops early rarely returns the same shape this many times.
_SHAPE_CHECK_CALL_COUNT = 5


@dataclass(frozen=True)
class CallGroup:
    """The table rows that one simulator call covers, with their columns.

    `unit_index` selects the call's values from a parameter that varies by unit, which is an
    experiment or a row. `location_text` names the experiment in error messages.
    """

    function: UserFunction
    rows: np.ndarray
    unit_index: int | np.ndarray
    columns: dict[str, np.ndarray]
    location_text: str

    def select_arguments(self, params: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Return this call's parameter arguments, from scalars or vectors over units."""
        return {
            name: params[name][self.unit_index]
            if np.ndim(params[name])
            else np.float64(params[name])
            for name in self.function.parameter_names
        }

    def select_rows(self, indices: np.ndarray) -> CallGroup:
        """Return the call group for the elements `indices` of `rows`, in that order."""
        unit_index = self.unit_index
        return replace(
            self,
            rows=self.rows[indices],
            unit_index=unit_index[indices] if isinstance(unit_index, np.ndarray) else unit_index,
            columns={name: column[indices] for name, column in self.columns.items()},
        )

    def compute_output(self, params: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the output over `rows`, given the parameter values of all units."""
        return self.call_with_arguments(self.select_arguments(params))

    def call_with_arguments(self, arguments: dict[str, Any]) -> np.ndarray:
        """Return the output over `rows`, given the result of `select_arguments`."""
        return self.function(self.columns | arguments, len(self.rows), self.location_text)

    def call_strictly(self, arguments: dict[str, Any]) -> np.ndarray:
        """Like `call_with_arguments`, but an early stop raises `IncompleteOutputError`."""
        return self.function.call_strictly(
            self.columns | arguments, len(self.rows), self.location_text
        )


def raise_if_shape_is_constant(errors: Sequence[IncompleteOutputError]) -> None:
    """Raise if all `errors` report one shape, which indicates a bug in the simulator.

    A solver that stops early does so at different rows for different parameter values.
    """
    if len({error.shape for error in errors}) == 1:
        raise IncompleteOutputError(
            f"{errors[0]}. It did so for every set of parameter values that was tried",
            errors[0].shape,
        )


@dataclass(frozen=True)
class CallPlan:
    """How a table's rows are partitioned into simulator calls.

    `functions` and `labels` have one element for each experiment. By default each experiment is one
    call. With `is_per_row` each row is one, and with `vectorized` each distinct function is
    called once.
    """

    functions: Sequence[UserFunction]
    labels: Sequence[Any]
    is_per_row: bool
    vectorized: bool

    def get_experiment_indices(self, function: UserFunction) -> tuple[int, ...]:
        """Return the indices of the experiments that `function` simulates."""
        return tuple(index for index, other in enumerate(self.functions) if other is function)

    def build_call_groups(
        self,
        columns: Mapping[str, np.ndarray],
        experiment_index: np.ndarray,
        rows: np.ndarray | None = None,
        max_count: int | None = None,
    ) -> list[CallGroup]:
        """Return the call groups of a table or its `rows`, or `max_count` evenly spaced ones."""
        rows = np.arange(len(experiment_index)) if rows is None else rows
        if self.vectorized:
            function_indices = [self.functions.index(function) for function in self.functions]
            call_index = np.array(function_indices)[experiment_index]
        else:
            call_index = np.arange(len(experiment_index)) if self.is_per_row else experiment_index
        sorted_rows = rows[np.argsort(call_index[rows], kind="stable")]
        boundaries = np.flatnonzero(np.diff(call_index[sorted_rows], prepend=-1, append=-1))
        site_indices = np.arange(len(boundaries) - 1)
        if max_count is not None and len(site_indices) > max_count:
            site_indices = np.linspace(0, len(site_indices) - 1, max_count).astype(int)
        return [
            self.build_call_group(
                columns, experiment_index, sorted_rows[boundaries[i] : boundaries[i + 1]]
            )
            for i in site_indices
        ]

    def build_call_group(
        self, columns: Mapping[str, np.ndarray], experiment_index: np.ndarray, rows: np.ndarray
    ) -> CallGroup:
        """Return one call group for `rows`, which have to share a function."""
        function = self.functions[experiment_index[rows[0]]]
        label = self.labels[experiment_index[rows[0]]]
        unit_indices = rows if self.is_per_row else experiment_index[rows]
        return CallGroup(
            function=function,
            rows=rows,
            unit_index=unit_indices if self.vectorized else int(unit_indices[0]),
            columns={name: columns[name][rows] for name in function.column_names},
            location_text="" if self.vectorized or label is None else f" for experiment {label!r}",
        )


# The index of a call group, and its parameter arguments.
type Task = tuple[int, dict[str, Any]]
type Dispatcher = Callable[[list[CallGroup], list[Task]], Iterable[np.ndarray]]


def run_locally(call_groups: list[CallGroup], tasks: list[Task]) -> Iterable[np.ndarray]:
    """Yield the output of each task, computed in this process."""
    return (
        call_groups[group_index].call_with_arguments(arguments) for group_index, arguments in tasks
    )


class CachingRunner:
    """Runs the calls of one table through `dispatch`, with an LRU cache and call counts."""

    def __init__(
        self,
        plan: CallPlan,
        columns: Mapping[str, np.ndarray],
        experiment_index: np.ndarray,
        measured_rows: np.ndarray | None = None,
    ) -> None:
        """A call counts as failed if its output is not finite at one of `measured_rows`."""
        self.columns = {name: np.array(values) for name, values in columns.items()}
        self.experiment_index = np.array(experiment_index)
        self.plan = plan
        self.call_groups = plan.build_call_groups(self.columns, self.experiment_index)
        is_measured = np.zeros(len(self.experiment_index), dtype=bool)
        is_measured[slice(None) if measured_rows is None else measured_rows] = True
        self._is_measured = [is_measured[call_group.rows] for call_group in self.call_groups]
        self._cache: OrderedDict[tuple[int, bytes], np.ndarray] = OrderedDict()
        extra_capacity = min(
            _MAX_EXTRA_CACHED_CALL_COUNT,
            _MAX_EXTRA_CACHED_VALUE_COUNT * len(self.call_groups) // len(self.experiment_index),
        )
        self._capacity = _MIN_CACHED_CALL_COUNT * len(self.call_groups) + extra_capacity
        # The arguments of the failed calls, for each call group that has returned only NaN so far.
        self._initial_failures: dict[int, list[dict[str, Any]]] = {
            group_index: [] for group_index in range(len(self.call_groups))
        }
        self.reset_cache()

    def reset_cache(self, dispatch: Dispatcher = run_locally) -> None:
        """Clear the cache and the counts, and use `dispatch` from now on."""
        self.dispatch = dispatch
        self.call_count = self.failure_count = 0
        self._cache.clear()

    def __call__(self, draws: Sequence[Mapping[str, np.ndarray]]) -> np.ndarray:
        """Return the simulator's output, with shape (draw, row)."""
        keys = []
        uncached_tasks = {}
        for params in draws:
            for group_index, call_group in enumerate(self.call_groups):
                arguments = call_group.select_arguments(params)
                key = (group_index, serialize_arguments(arguments))
                keys.append(key)
                if key in self._cache:
                    self._cache.move_to_end(key)
                else:
                    uncached_tasks[key] = (group_index, arguments)
        outputs = self.dispatch(self.call_groups, list(uncached_tasks.values()))
        for key, output in zip(uncached_tasks, outputs, strict=True):
            group_index, arguments = uncached_tasks[key]
            self._cache[key] = output
            self.call_count += 1
            if not np.isfinite(output[self._is_measured[group_index]]).all():
                self.failure_count += 1
            if group_index in self._initial_failures:
                self._track_initial_failure(group_index, arguments, output)
        eta = np.empty((len(draws), len(self.experiment_index)))
        for key_index, key in enumerate(keys):
            draw_index, group_index = divmod(key_index, len(self.call_groups))
            eta[draw_index, self.call_groups[group_index].rows] = self._cache[key]
        while len(self._cache) > self._capacity:
            self._cache.popitem(last=False)
        return eta

    def _track_initial_failure(
        self, group_index: int, arguments: dict[str, Any], output: np.ndarray
    ) -> None:
        """Raise if a call group keeps failing because it always returns one wrong shape."""
        failures = self._initial_failures.pop(group_index)
        if not np.isnan(output).all():
            return
        failures.append(arguments)
        if len(failures) < _FAILURE_COUNT_BEFORE_SHAPE_CHECK:
            self._initial_failures[group_index] = failures
            return
        call_group = self.call_groups[group_index]
        errors = []
        for failed_arguments in failures[:: len(failures) // _SHAPE_CHECK_CALL_COUNT]:
            try:
                call_group.call_strictly(failed_arguments)
                return
            except IncompleteOutputError as error:
                errors.append(error)
        # A scalar NaN is legitimate for one of several experiments, whose inputs may be infeasible.
        if errors[0].shape != () or len(self.call_groups) == 1:
            raise_if_shape_is_constant(errors)


def serialize_arguments(arguments: Mapping[str, Any]) -> bytes:
    """Return the bytes of a call's parameter arguments, which serve as its cache key."""
    return b"".join(value.tobytes() for value in arguments.values())


class BlackBoxOp(PythonOp):
    """Computes the simulator's output from (experiment index, *numeric columns, *parameters).

    Text and boolean columns are not graph inputs. The runner holds them.
    """

    def __init__(
        self, runner: CachingRunner, numeric_columns: list[str], params: list[str]
    ) -> None:
        self._runner = runner
        self.numeric_columns = numeric_columns
        self.parameter_names = params

    def __str__(self) -> str:
        return "BlackBoxSimulator"

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, [pt.as_tensor(value) for value in inputs], [pt.dvector()])

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        return [shapes[0]]

    @property
    def data_input_count(self) -> int:
        """The number of leading inputs that are data rather than parameters."""
        return 1 + len(self.numeric_columns)

    def get_runner(
        self, experiment_index: np.ndarray, *numeric_columns: np.ndarray
    ) -> CachingRunner:
        """Return the runner for these data, which is new if `pm.set_data` has replaced them."""
        columns = dict(zip(self.numeric_columns, numeric_columns, strict=True))
        runner = self._runner
        if not np.array_equal(runner.experiment_index, experiment_index) or not all(
            np.array_equal(runner.columns[name], columns[name]) for name in columns
        ):
            runner = self._runner = CachingRunner(
                runner.plan, runner.columns | columns, experiment_index
            )
        return runner

    def perform(
        self, node: Apply, inputs: list[np.ndarray], output_storage: list[list[Any]]
    ) -> None:
        params = dict(zip(self.parameter_names, inputs[self.data_input_count :], strict=True))
        output_storage[0][0] = self.get_runner(*inputs[: self.data_input_count])([params])[0]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [
            grad_undefined(self, i, variable, "A black-box simulator has no gradient.")
            for i, variable in enumerate(inputs)
        ]
