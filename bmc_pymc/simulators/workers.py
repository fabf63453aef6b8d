"""Distribute a black box's calls over worker processes, or over the user's executor."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from functools import partial
from itertools import batched, chain, cycle, islice
from typing import Any

import numpy as np

from bmc_pymc.core.errors import SimulatorError
from bmc_pymc.core.executor_map import ExecutorMap, ExecutorShutdownError
from bmc_pymc.core.processes import (
    PicklableFunction,
    build_pickling_error,
    can_start_processes,
    generate_payloads,
    start_pool,
    warn_of_serial_fallback,
)
from bmc_pymc.core.repeatability import outputs_repeat
from bmc_pymc.core.worker_runtime import run_calls
from bmc_pymc.simulators.black_box import CallGroup, Task, run_locally
from bmc_pymc.simulators.remote_calls import decode_result, encode_call, get_remote_functions

# The shortest duration, in seconds, of a batch of calls that is sent to workers. A shorter batch
# takes less time than the round trip to them.
_MIN_BATCH_DURATION = 2e-3
# The time, in seconds, that local calls must take in total before workers are started. Starting
# workers that import SciPy takes about as long.
_MIN_LOCAL_DURATION = 1.0
# The maximum number of local calls that workers must reproduce before they are used. That is under
# 1% of the calls of a typical run.
_MAX_PROBE_COUNT = 16
# A batch is split into several chunks for each worker, so that a worker with fast calls takes over
# work from a worker with slow ones.
_CHUNK_COUNT_PER_WORKER = 2

# `run_calls`, bound to one payload.
type _CallRunner = PicklableFunction[list[np.ndarray | str]]


class _RemoteSimulator:
    """The state of one list of call groups: its probes, and `runner` once workers are verified.

    A probe is a task and its local output, which the workers have to reproduce.
    """

    def __init__(self, call_groups: list[CallGroup]) -> None:
        self.call_groups = call_groups
        self.runner: _CallRunner | None = None
        self._function_count = len({id(call_group.function) for call_group in call_groups})
        self._probes: dict[int, list[tuple[Task, np.ndarray]]] = {}
        self._recorded_count = 0
        self._rng = np.random.default_rng(0)

    def record_probe(self, task: Task, output: np.ndarray) -> None:
        """Keep a uniform sample of each function's successful calls, by reservoir sampling."""
        if not np.isfinite(output).any():
            return
        self._recorded_count += 1
        probes = self._probes.setdefault(id(self.call_groups[task[0]].function), [])
        if len(probes) < max(1, _MAX_PROBE_COUNT // self._function_count):
            probes.append((task, output))
        elif self._rng.random() * self._recorded_count < _MAX_PROBE_COUNT:
            probes[self._rng.integers(len(probes))] = (task, output)

    def has_probes(self) -> bool:
        return len(self._probes) == self._function_count

    def get_probes(self) -> list[tuple[Task, np.ndarray]]:
        return [probe for probes in self._probes.values() for probe in probes]


class WorkerPool:
    """A dispatcher for `CachingRunner`. The process in which a call runs does not affect draws.

    Without an executor or a start method, processes start once local calls have been slow. A new
    process lacks any state that this one set up at run time, so workers are used only after they
    have reproduced some local calls. Otherwise all calls run in this process.
    """

    def __init__(self, cores: int, executor: Executor | None, context: Any) -> None:
        self._cores = cores
        self._user_executor = executor
        self._context = context
        self._are_workers_requested = executor is not None or (context is not None and cores > 1)
        self._is_enabled = self._are_workers_requested or (cores > 1 and can_start_processes())
        self._pool: Any = None
        self._executor_map: ExecutorMap[list[np.ndarray | str]] | None = None
        self._simulators: dict[int, _RemoteSimulator] = {}
        self._local_call_count = 0
        self._local_duration = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process, such as a chain of `pm.sample`, makes its calls there."""
        return WorkerPool, (1, None, None)

    def __call__(self, call_groups: list[CallGroup], tasks: list[Task]) -> Iterator[np.ndarray]:
        """Yield the output of each task in order, from local calls or from workers."""
        if id(call_groups) not in self._simulators:
            self._simulators[id(call_groups)] = _RemoteSimulator(call_groups)
        simulator = self._simulators[id(call_groups)]
        done_count = 0
        while done_count < len(tasks):
            if not self._is_enabled:
                yield from run_locally(call_groups, tasks[done_count:])
                return
            if self._should_send(len(tasks) - done_count) and self._verify_workers(simulator):
                for output in self._run_remotely(simulator, tasks[done_count:]):
                    done_count += 1
                    yield output
            else:
                yield self._run_locally(simulator, tasks[done_count])
                done_count += 1

    def _should_send(self, task_count: int) -> bool:
        """Return whether a batch of tasks is slow enough to be worth sending to workers."""
        if self._are_workers_requested:
            return True
        if task_count < 2 or self._local_duration <= _MIN_LOCAL_DURATION:
            return False
        return task_count * self._local_duration / self._local_call_count > _MIN_BATCH_DURATION

    def _run_locally(self, simulator: _RemoteSimulator, task: Task) -> np.ndarray:
        start_time = time.perf_counter()
        (output,) = run_locally(simulator.call_groups, [task])
        self._local_duration += time.perf_counter() - start_time
        self._local_call_count += 1
        simulator.record_probe(task, output)
        return output

    def _verify_workers(self, simulator: _RemoteSimulator) -> bool:
        """Return whether workers reproduce the probes, and on success set `simulator.runner`."""
        if simulator.runner is not None or not simulator.has_probes():
            return simulator.runner is not None
        failure_reason = None
        pickling_error = None
        functions = get_remote_functions(simulator.call_groups)
        for payload in generate_payloads(functions, self._user_executor is None):
            if isinstance(payload, Exception):
                pickling_error = payload
                continue
            runner = PicklableFunction(partial(run_calls, payload))
            failure_reason = self._run_probes(simulator, runner)
            if failure_reason is None:
                simulator.runner = runner
                return True
            self.close()
        if failure_reason is None and self._are_workers_requested:
            raise build_pickling_error(pickling_error) from pickling_error
        self._disable_workers(failure_reason)
        return False

    def _run_probes(self, simulator: _RemoteSimulator, runner: _CallRunner) -> str | None:
        """Return how the workers fail to reproduce the probes, or None if they reproduce them."""
        probes = simulator.get_probes()
        if self._user_executor is None:
            # Simultaneous calls also expose a simulator whose calls share a file.
            probes = list(islice(cycle(probes), max(len(probes), self._cores)))
        tasks = [task for task, _ in probes]
        try:
            results = list(self._map_calls(simulator.call_groups, runner, tasks, chunk_size=1))
        except SimulatorError:
            return "a worker process died"
        except ExecutorShutdownError:
            raise
        except Exception as error:
            return f"a worker could not load the simulator ({type(error).__name__}: {error})"
        for (task, expected), result in zip(probes, results, strict=True):
            if isinstance(result, str):
                return f"the simulator raised {result} in a worker only"
            if not self._matches_local_call(simulator.call_groups, task, expected, result):
                return "the simulator returned different outputs in a worker"
        return None

    def _matches_local_call(
        self, call_groups: list[CallGroup], task: Task, expected: np.ndarray, result: np.ndarray
    ) -> bool:
        """Return whether a worker's `result` for `task` reproduces the local output `expected`."""
        try:
            output = decode_result(call_groups, task, result)
        except ValueError, SimulatorError:
            return False
        if np.array_equal(expected, output, equal_nan=True):
            return True
        if not outputs_repeat(expected, output):
            return False
        if self._user_executor is not None:
            # The executor's workers may be on other hardware, which rounds differently.
            return True
        # A small difference is acceptable only if local calls differ from each other too.
        (repeated,) = run_locally(call_groups, [task])
        return not np.array_equal(expected, repeated, equal_nan=True)

    def _map_calls(
        self, call_groups: list[CallGroup], runner: _CallRunner, tasks: list[Task], chunk_size: int
    ) -> Iterator[np.ndarray | str]:
        """Return an iterator over each task's result in a worker, or the text of its exception."""
        if self._user_executor is None and self._pool is None:
            self._pool = start_pool(self._cores, self._context)
        calls = [encode_call(call_groups, task) for task in tasks]
        chunks = [(chunk,) for chunk in batched(calls, chunk_size, strict=False)]
        executor = self._user_executor or self._pool
        self._executor_map = ExecutorMap(runner, chunks, executor, can_restart_workers=False)
        return chain.from_iterable(self._executor_map.iterate_results())

    def _run_remotely(self, simulator: _RemoteSimulator, tasks: list[Task]) -> Iterator[np.ndarray]:
        """Yield the outputs in order, and stop early if a call raises in a worker only."""
        assert simulator.runner is not None
        call_groups = simulator.call_groups
        # The user's executor may have any number of workers, so each call is a task of its own.
        chunk_count = _CHUNK_COUNT_PER_WORKER * self._cores if self._pool else len(tasks)
        chunk_size = math.ceil(len(tasks) / chunk_count)
        results = self._map_calls(call_groups, simulator.runner, tasks, chunk_size)
        for task, result in zip(tasks, results, strict=True):
            if isinstance(result, str):
                self.close()
                # A local call raises the error with its own traceback and `__cause__`.
                (output,) = run_locally(call_groups, [task])
                self._disable_workers(f"the simulator raised {result} in a worker only")
                yield output
                return
            yield decode_result(call_groups, task, result)

    def _disable_workers(self, reason: str | None) -> None:
        self._is_enabled = False
        if reason is not None:
            warn_of_serial_fallback(reason)

    def close(self) -> None:
        """Cancel the outstanding calls, and end the processes that this object started."""
        if self._executor_map is not None:
            if self._pool is None:
                self._executor_map.cancel_tasks()
            else:
                self._pool.shutdown(kill_workers=self._executor_map.is_busy)
        self._pool = None
        self._executor_map = None
