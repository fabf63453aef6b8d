"""Make a batch of calls on an executor, and report each result as soon as it exists.

`WorkerPool` does not serve a budget, because it repeats calls to verify its workers, and holds back
a result until all earlier ones have arrived.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np

from bmc_pymc.core.errors import SimulatorError, format_assignments
from bmc_pymc.core.executor_map import ExecutorMap, WorkerDeath
from bmc_pymc.core.processes import PicklableFunction, build_pickling_error, generate_payloads
from bmc_pymc.core.worker_runtime import run_calls
from bmc_pymc.simulators.black_box import CallGroup, Task, run_locally
from bmc_pymc.simulators.remote_calls import decode_result, encode_call, get_remote_functions

# Takes the index of a task and its result.
type ResultRecorder = Callable[[int, np.ndarray], None]
# How a call ends: in a thread, as a result of `run_calls` in a worker, or with that worker's death.
type _Completion = np.ndarray | SimulatorError | list[np.ndarray | str] | WorkerDeath


class CallDispatcher:
    """Makes the calls of `call_groups` on `executor`, or with None in this process."""

    def __init__(self, call_groups: list[CallGroup], executor: Executor | None) -> None:
        self._call_groups = call_groups
        self._executor = executor

    @cached_property
    def _remote_function(self) -> PicklableFunction[list[np.ndarray | str]]:
        functions = get_remote_functions(self._call_groups)
        pickling_error = None
        for payload in generate_payloads(functions, include_warning_filters=False):
            if not isinstance(payload, Exception):
                return PicklableFunction(partial(run_calls, payload))
            pickling_error = payload
        raise build_pickling_error(pickling_error) from pickling_error

    def run_tasks(self, tasks: Sequence[Task], record_result: ResultRecorder) -> None:
        """Record every result. A task that keeps killing its worker is a failed call.

        If the simulator raises an exception in a worker, the other tasks are finished first.
        """
        if self._executor is None:
            for index, result in enumerate(run_locally(self._call_groups, list(tasks))):
                record_result(index, result)
            return
        errors = []

        def record_completion(index: int, completion: _Completion) -> None:
            try:
                record_result(index, self._read_completion(tasks[index], completion))
            except SimulatorError as error:
                errors.append(error)

        executor_map: ExecutorMap[Any]
        if isinstance(self._executor, ThreadPoolExecutor):
            # Threads call the function itself, so it need not be picklable.
            function = PicklableFunction(self._run_in_thread)
            executor_map = ExecutorMap(function, [(task,) for task in tasks], self._executor)
        else:
            calls = [([encode_call(self._call_groups, task)],) for task in tasks]
            executor_map = ExecutorMap(self._remote_function, calls, self._executor)
        try:
            for index, completion in executor_map.iterate_completions():
                record_completion(index, completion)
        finally:
            for index, completion in executor_map.cancel_tasks().items():
                record_completion(index, completion)
        if errors:
            raise errors[0]

    def _run_in_thread(self, task: Task) -> np.ndarray | SimulatorError:
        try:
            (result,) = run_locally(self._call_groups, [task])
        except SimulatorError as error:
            return error
        return result

    def _read_completion(self, task: Task, completion: _Completion) -> np.ndarray:
        """Return the result of a call, or raise the error that it ended with."""
        group_index, arguments = task
        call_group = self._call_groups[group_index]
        if isinstance(completion, SimulatorError):
            raise completion
        if isinstance(completion, WorkerDeath):
            return np.full(len(call_group.rows), np.nan)
        if isinstance(completion, np.ndarray):
            return completion
        (result,) = completion
        if isinstance(result, str):
            raise SimulatorError(
                f"the simulator {call_group.function.name} raised {result}\nIt was called"
                f"{call_group.location_text} with {format_assignments(arguments)}"
            )
        return decode_result(self._call_groups, task, result)
