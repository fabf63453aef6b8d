"""Execute a campaign's runs on an executor, and record the ones that kill their worker."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor

import numpy as np

from bmc_pymc.core.executor_map import ExecutorMap, WorkerDeath
from bmc_pymc.core.processes import PicklableFunction
from bmc_pymc.emulation.runs import Outcome, RunFunction

_CRASH_REASON = "killed its worker repeatedly (a crash, or lack of memory)"


def execute_runs(
    run_function: RunFunction,
    points: np.ndarray,
    indices: Sequence[int],
    executor: Executor | None,
    record_outcome: Callable[[int, Outcome], None],
    is_retry: bool = False,
) -> None:
    """Run the simulator at `points[indices]`, and call `record_outcome` as each run ends.

    A worker's death also aborts unrelated runs. A run is therefore recorded as a crash only after
    its worker has died while it ran in isolation. `ExecutorMap` ensures that for a process pool.
    On a cluster, the runs whose workers died are retried one at a time, with `is_retry`.
    """
    tasks = [(points[index].tolist(),) for index in indices]
    executor_map = ExecutorMap(PicklableFunction(run_function), tasks, executor)
    aborted_indices = []
    try:
        for task_index, result in executor_map.iterate_completions():
            if not isinstance(result, WorkerDeath):
                record_outcome(indices[task_index], result)
            elif is_retry or isinstance(executor, ProcessPoolExecutor):
                record_outcome(indices[task_index], (None, _CRASH_REASON, np.inf))
            else:
                aborted_indices.append(indices[task_index])
    finally:
        for task_index, outcome in executor_map.cancel_tasks().items():
            record_outcome(indices[task_index], outcome)
    for index in aborted_indices:
        execute_runs(run_function, points, [index], executor, record_outcome, is_retry=True)
