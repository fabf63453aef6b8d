"""Map a function over tasks on any executor, and handle the death of its workers."""

import time
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from bmc_pymc.core.errors import SimulatorError, warn_user
from bmc_pymc.core.futures_adapter import create_single_worker_pool, get_worker_count
from bmc_pymc.core.processes import WORKER_DEATH_MESSAGE, PicklableFunction

# The number of tasks submitted at a time to an executor whose worker count is unknown, such as a
# cluster, which may also grow.
_MAX_CLUSTER_TASK_COUNT = 1000
# Tasks are queued behind busy workers only while each result arrives within this time of its
# submission. A pool cannot cancel what it has queued, not even when the parent is killed.
_MAX_QUEUED_TASK_SECONDS = 0.04


@dataclass(frozen=True)
class WorkerDeath:
    """The result of a task whose worker died. `error` is the executor's exception."""

    error: BaseException


class WorkerStartupError(BrokenExecutor):
    """A pool's workers die before they receive a task."""


class ExecutorShutdownError(RuntimeError):
    """A task was submitted to an executor that had been shut down."""


type Completion[Result] = tuple[int, Result | WorkerDeath]


class ExecutorMap[Result]:
    """The calls `function(*task)` for each of `tasks`. They start when the results are iterated.

    The death of one worker breaks a `ProcessPoolExecutor`, and aborts unrelated tasks. New workers
    then finish the tasks, each worker in a separate pool. A task gives a `WorkerDeath` only after
    it has killed two of those workers. Dask does its own retries. Any other broken executor raises
    `BrokenExecutor`.

    Parameters
    ----------
    executor
        With None, the tasks run in this process, in order.
    can_restart_workers
        Whether new workers finish the tasks after a process pool breaks. Pass False if there will
        be thousands of short maps, each of which would start its own workers. All tasks are then
        submitted at once, which gives the lowest latency.
    """

    def __init__(
        self,
        function: PicklableFunction[Result],
        tasks: Sequence[tuple[Any, ...]],
        executor: Executor | None,
        *,
        can_restart_workers: bool = True,
    ) -> None:
        self._function = function
        self._tasks = tasks
        self._executor = executor
        self._can_restart_workers = can_restart_workers
        self._queued_indices = deque(range(len(tasks)))
        self._pending_indices: dict[Future[Result], int] = {}
        self._completed_futures: SimpleQueue[Future[Result]] = SimpleQueue()

    @property
    def is_busy(self) -> bool:
        """Whether a task has been submitted and has not ended."""
        return not all(future.done() for future in self._pending_indices)

    def iterate_completions(self) -> Iterator[Completion[Result]]:
        """Yield each task's index and result as the task ends. A task's exception is raised."""
        if self._executor is None:
            yield from enumerate(self._function(*task) for task in self._tasks)
            return
        yield from self._run_on_executor(self._executor)
        if self._queued_indices:
            assert isinstance(self._executor, ProcessPoolExecutor)
            yield from self._run_in_isolated_workers(self._executor)
            warn_user("a worker died, which broke the process pool; new workers finished the runs")

    def iterate_results(self) -> Iterator[Result]:
        """Yield the results in order, and raise `SimulatorError` at a task whose worker died."""
        buffered_results: dict[int, Result | WorkerDeath] = {}
        next_index = 0
        try:
            for index, result in self.iterate_completions():
                buffered_results[index] = result
                while next_index in buffered_results:
                    next_result = buffered_results.pop(next_index)
                    if isinstance(next_result, WorkerDeath):
                        raise SimulatorError(WORKER_DEATH_MESSAGE) from next_result.error
                    yield next_result
                    next_index += 1
        except WorkerStartupError:
            raise
        except BrokenExecutor as error:
            raise SimulatorError(WORKER_DEATH_MESSAGE) from error

    def cancel_tasks(self) -> dict[int, Result]:
        """Cancel the tasks that have not started. Return the unconsumed results by task index."""
        return {
            index: future.result()
            for future, index in self._pending_indices.items()
            if not future.cancel() and future.done() and future.exception() is None
        }

    def _run_on_executor(self, executor: Executor) -> Iterator[Completion[Result]]:
        """Run the queued tasks. If a process pool breaks, the unfinished ones remain queued."""
        can_restart = self._can_restart_workers and isinstance(executor, ProcessPoolExecutor)
        slot_count = len(self._tasks)
        if self._can_restart_workers:
            slot_count = get_worker_count(executor) or _MAX_CLUSTER_TASK_COUNT
        max_pending_count = slot_count
        submission_times: dict[int, float] = {}
        aborted_indices: list[int] = []
        while self._pending_indices or (self._queued_indices and not aborted_indices):
            if not aborted_indices:
                while self._queued_indices and len(self._pending_indices) < max_pending_count:
                    index = self._submit_next_task(executor)
                    submission_times[index] = time.perf_counter()
            index, death = yield from self._wait_for_task()
            if death is None:
                latency = time.perf_counter() - submission_times[index]
                is_short = latency < _MAX_QUEUED_TASK_SECONDS
                max_pending_count = max_pending_count + 1 if is_short else slot_count
            elif not isinstance(death.error, BrokenExecutor):
                yield index, death
            elif can_restart:
                aborted_indices.append(index)
            else:
                raise death.error
        self._queued_indices.extendleft(sorted(aborted_indices, reverse=True))

    def _run_in_isolated_workers(
        self, broken_pool: ProcessPoolExecutor
    ) -> Iterator[Completion[Result]]:
        """Run the queued tasks with one pool for each worker, so that a crash affects one task."""
        worker_count = get_worker_count(broken_pool) or 1
        idle_workers: list[_IsolatedWorker] = []
        busy_workers: dict[int, _IsolatedWorker] = {}
        crash_counts: Counter[int] = Counter()
        try:
            while self._queued_indices or busy_workers:
                while self._queued_indices and len(busy_workers) < worker_count:
                    worker = idle_workers.pop() if idle_workers else _IsolatedWorker(broken_pool)
                    busy_workers[self._queued_indices[0]] = worker
                    self._submit_next_task(worker.pool)
                index, death = yield from self._wait_for_task()
                worker = busy_workers.pop(index)
                if death is None:
                    idle_workers.append(worker)
                    continue
                worker.pool.shutdown()
                crash_counts[index] += 1
                if crash_counts[index] == 1:
                    self._queued_indices.appendleft(index)
                elif worker.startup_probe.exception() is None:
                    yield index, death
                else:
                    raise WorkerStartupError(
                        "the pool's workers die as they start. Check its initializer, and that "
                        'a script has the `if __name__ == "__main__":` guard'
                    )
        finally:
            for worker in [*idle_workers, *busy_workers.values()]:
                worker.pool.shutdown(wait=worker in idle_workers, cancel_futures=True)

    def _submit_next_task(self, executor: Executor) -> int:
        """Submit the first queued task and return its index. A broken executor fails the task."""
        index = self._queued_indices.popleft()
        try:
            future = executor.submit(self._function, *self._tasks[index])
        except BrokenExecutor as error:
            future = Future()
            future.set_exception(error)
        except RuntimeError as error:
            raise ExecutorShutdownError(
                f"the executor accepts no more tasks ({error}). Stay inside the executor's `with` "
                "block until the last summary, because a summary may need more runs"
            ) from error
        self._pending_indices[future] = index
        future.add_done_callback(self._completed_futures.put)
        return index

    def _wait_for_task(self) -> Generator[Completion[Result], None, tuple[int, WorkerDeath | None]]:
        """Wait for a task to end, and yield its index and result if it succeeded.

        Return its index, and a `WorkerDeath` if its worker died or else None.

        The future is released, because Dask repeats the task of a live future if its worker dies.
        """
        future = self._completed_futures.get()
        error = future.exception()
        if error is None:
            # If the consumer is interrupted, the future is still pending for `cancel_tasks`.
            yield self._pending_indices[future], future.result()
            return self._pending_indices.pop(future), None
        # Dask is an optional dependency, so its exception is identified by name.
        if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":
            return self._pending_indices.pop(future), WorkerDeath(error)
        raise error


class _IsolatedWorker:
    """A pool of one process. `startup_probe` is a trivial task that fails if it cannot start."""

    def __init__(self, template: ProcessPoolExecutor) -> None:
        self.pool = create_single_worker_pool(template)
        self.startup_probe = self.pool.submit(int)


def map_in_order[Result](
    function: PicklableFunction[Result], tasks: Sequence[tuple[Any, ...]], executor: Executor | None
) -> Iterator[Result]:
    """Yield the results of an `ExecutorMap` in order, and cancel its tasks on an early exit."""
    executor_map = ExecutorMap(function, tasks, executor)
    try:
        yield from executor_map.iterate_results()
    finally:
        executor_map.cancel_tasks()
