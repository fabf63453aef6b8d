"""`RunTable`: makes runs within the budget of calls, and keeps them all."""

from collections.abc import Callable
from hashlib import sha256
from math import ceil

import numpy as np

from bmc_pymc.core.repeatability import outputs_repeat
from bmc_pymc.inference.surrogate.dispatch import CallDispatcher
from bmc_pymc.inference.surrogate.layout import RunLayout
from bmc_pymc.inference.surrogate.store import CallStore
from bmc_pymc.simulators.black_box import Task, serialize_arguments


class RunTable:
    """The runs of one fit, in order.

    A fit that continues from a checkpoint repeats its decisions, and finds their calls in `store`.
    Once it asks for a call that is not there, any stored runs that it has not used are added.

    Attributes
    ----------
    inputs, outputs
        Arrays over (run, input) and (run, output). A failed call has outputs that are not finite.
    batch_indices
        The batch of each run. The runs of one batch are made at the same time.
    """

    def __init__(
        self,
        layout: RunLayout,
        max_calls: int,
        batch_size: int,
        dispatcher: CallDispatcher,
        store: CallStore,
        report_call_count: Callable[[int], object],
    ) -> None:
        self.layout = layout
        self.max_calls = max_calls
        self.inputs = np.empty((0, len(layout.input_scale)))
        self.outputs = np.empty((0, layout.output_count))
        self.batch_indices = np.empty(0, dtype=int)
        self._batch_size = batch_size
        self._dispatcher = dispatcher
        self._store = store
        self._report_call_count = report_call_count
        self._has_failed_by_key: dict[bytes, bool] = {}
        self._is_replaying = bool(store.results)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def call_count(self) -> int:
        """The number of calls made, including those before a checkpoint was reopened."""
        return len(self._store.results)

    @property
    def used_call_count(self) -> int:
        """The number of distinct calls whose results the runs in this table hold."""
        return len(self._has_failed_by_key)

    @property
    def failure_count(self) -> int:
        return sum(self._has_failed_by_key.values())

    @property
    def batch_size(self) -> int:
        """The number of runs that fill the executor."""
        return self._store.batch_size if self._is_replaying else self._batch_size

    @property
    def max_run_count(self) -> int:
        return self.max_calls // len(self.layout.call_groups)

    @property
    def remaining_count(self) -> int:
        """The number of further runs that the budget allows."""
        call_count = self.used_call_count if self._is_replaying else self.call_count
        return max(0, (self.max_calls - call_count) // len(self.layout.call_groups))

    def round_to_batches(self, run_count: int) -> int:
        """Return the smallest number of runs, from `run_count` up, that leaves no worker idle."""
        return ceil(run_count / self.batch_size) * self.batch_size

    def add_runs(self, inputs: np.ndarray) -> np.ndarray:
        """Run as many leading rows of `inputs` as the budget allows, and return their outputs."""
        if self._is_replaying and any(map(self._find_missing_tasks, inputs)):
            self._finish_replay(inputs)
        return self._run_batch(inputs)

    def _run_batch(self, inputs: np.ndarray) -> np.ndarray:
        store = self._store
        tasks: dict[bytes, Task] = {}
        for index, run_inputs in enumerate(inputs):
            extended_tasks = tasks | self._find_missing_tasks(run_inputs)
            if len(extended_tasks) > max(0, self.max_calls - self.call_count):
                inputs = inputs[:index]
                break
            tasks = extended_tasks
            store.write_inputs(run_inputs)
        self._make_calls(tasks)
        outputs = np.empty((len(inputs), self.layout.output_count))
        for index, run_inputs in enumerate(inputs):
            keys = [_hash_task(task) for task in self.layout.build_tasks(run_inputs)]
            outputs[index] = self.layout.join_call_results([store.results[key] for key in keys])
            self._require_emulable_outputs(outputs[index])
            for key, call_group in zip(keys, self.layout.call_groups, strict=True):
                is_measured = self.layout.is_measured[call_group.rows]
                self._has_failed_by_key[key] = not np.isfinite(
                    store.results[key][is_measured]
                ).all()
        self.inputs = np.vstack([self.inputs, inputs])
        self.outputs = np.vstack([self.outputs, outputs])
        batch_index = self.batch_indices.max(initial=-1) + 1
        self.batch_indices = np.append(self.batch_indices, np.full(len(inputs), batch_index))
        return outputs

    def _find_missing_tasks(self, inputs: np.ndarray) -> dict[bytes, Task]:
        tasks = {_hash_task(task): task for task in self.layout.build_tasks(inputs)}
        return {key: task for key, task in tasks.items() if key not in self._store.results}

    def _make_calls(self, tasks: dict[bytes, Task]) -> None:
        keys = list(tasks)

        def record_result(index: int, result: np.ndarray) -> None:
            self._store.write_result(keys[index], result)
            self._report_call_count(self.call_count)

        if tasks:
            self._dispatcher.run_tasks(list(tasks.values()), record_result)

    def _finish_replay(self, requested_inputs: np.ndarray) -> None:
        """Add the stored runs that are complete, and neither in the table nor requested."""
        self._is_replaying = False
        known_inputs = {inputs.tobytes() for inputs in [*self.inputs, *requested_inputs]}
        unused_inputs = [
            inputs
            for inputs in self._store.stored_inputs
            if inputs.tobytes() not in known_inputs and not self._find_missing_tasks(inputs)
        ]
        if unused_inputs:
            self._run_batch(np.array(unused_inputs))

    def verify_stored_calls(self) -> None:
        """Repeat the latest successful call of each function, as far as the budget allows.

        Raise `ValueError` if a result differs, because the simulator has then been changed.
        """
        results = self._store.results
        tasks_by_function = {}
        for inputs in self._store.stored_inputs:
            for task in self.layout.build_tasks(inputs):
                if np.isfinite(results.get(_hash_task(task), np.nan)).any():
                    tasks_by_function[id(self.layout.call_groups[task[0]].function)] = task
        tasks = list(tasks_by_function.values())[: max(0, self.max_calls - self.call_count)]
        repeats = {f"repeat {self.call_count + i}".encode(): task for i, task in enumerate(tasks)}
        self._make_calls(repeats)
        magnitude = self.layout.problem.declaration.reading_magnitude
        for key, task in repeats.items():
            # A call that fails now may have crashed, which says nothing about the simulator.
            has_output = np.isfinite(results[key]).any()
            if has_output and not outputs_repeat(
                results[_hash_task(task)], results[key], magnitude
            ):
                raise self._store.build_mismatch_error("simulator")

    def _require_emulable_outputs(self, outputs: np.ndarray) -> None:
        """Raise for an infinite output that the model accepts, as it does for a censored life."""
        is_valid = ~self.layout.problem.find_failed_outputs(outputs)
        if (is_valid & np.isinf(outputs)).any():
            raise ValueError(
                "the simulator returned an infinite output, which censoring allows but a surrogate "
                "cannot interpolate; return a finite value beyond the censoring limit, or omit "
                "max_calls"
            )


def _hash_task(task: Task) -> bytes:
    group_index, arguments = task
    return sha256(f"{group_index} ".encode() + serialize_arguments(arguments)).digest()
