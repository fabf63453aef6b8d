"""`ExecutorMap`: the order of results, pickling, and workers that die."""

import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from bmc_pymc.core.errors import SimulatorError
from bmc_pymc.core.executor_map import (
    ExecutorMap,
    ExecutorShutdownError,
    WorkerDeath,
    WorkerStartupError,
    map_in_order,
)
from bmc_pymc.core.processes import PicklableFunction

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
TASKS = [(index,) for index in range(8)]
CRASH_INDEX = 5
CRASHING_FUNCTION = PicklableFunction(lambda index: os._exit(1) if index == CRASH_INDEX else index)


def create_process_pool(worker_count, method="fork", **options):
    return ProcessPoolExecutor(worker_count, multiprocessing.get_context(method), **options)


def test_results_are_in_order_if_the_first_task_ends_last():
    has_last_task_started = threading.Event()

    def run_task(index):
        if index == len(TASKS) - 1:
            has_last_task_started.set()
        assert index > 0 or has_last_task_started.wait(60)
        return index

    with ThreadPoolExecutor(2) as threads:
        assert list(map_in_order(PicklableFunction(run_task), TASKS, threads)) == list(range(8))


def test_a_worker_loads_each_function_once_and_does_not_import_the_library():
    calls = []

    def count_calls(index):
        calls.append(index)
        return len(calls), "bmc_pymc" in sys.modules

    with create_process_pool(1, "spawn") as pool:
        for _ in range(2):
            results = list(map_in_order(PicklableFunction(count_calls), TASKS, pool))
            assert results == [(index + 1, False) for (index,) in TASKS]


def test_a_crash_repeats_no_finished_task(tmp_path):
    def crash_once(index):
        if index == CRASH_INDEX and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os._exit(1)
        (tmp_path / f"finished_{index}").touch(exist_ok=False)
        return index

    with create_process_pool(1) as pool, pytest.warns(UserWarning, match="a worker died"):
        assert list(map_in_order(PicklableFunction(crash_once), TASKS, pool)) == list(range(8))


def test_only_the_task_that_always_crashes_gives_a_worker_death():
    with create_process_pool(2) as pool, pytest.warns(UserWarning, match="a worker died"):
        results = dict(ExecutorMap(CRASHING_FUNCTION, TASKS, pool).iterate_completions())
    assert isinstance(results.pop(CRASH_INDEX), WorkerDeath)
    assert results == {index: index for (index,) in TASKS if index != CRASH_INDEX}


@pytest.mark.parametrize("can_restart_workers", [True, False])
def test_results_before_a_crash_are_yielded_before_the_error(can_restart_workers):
    results = []
    with (
        create_process_pool(1) as pool,
        pytest.raises(SimulatorError, match="a worker process died"),
    ):
        executor_map = ExecutorMap(
            CRASHING_FUNCTION, TASKS, pool, can_restart_workers=can_restart_workers
        )
        results.extend(executor_map.iterate_results())
    assert results == list(range(CRASH_INDEX))


def test_a_failed_initializer_is_not_reported_as_a_simulator_crash():
    with (
        create_process_pool(1, initializer=os._exit, initargs=(1,)) as pool,
        pytest.raises(WorkerStartupError, match="initializer"),
    ):
        list(map_in_order(PicklableFunction(abs), TASKS, pool))


def test_an_exception_of_a_task_stops_the_map():
    started_indices = []

    def raise_error(index):
        started_indices.append(index)
        raise ZeroDivisionError

    with ThreadPoolExecutor(1) as threads, pytest.raises(ZeroDivisionError):
        list(map_in_order(PicklableFunction(raise_error), TASKS, threads))
    assert started_indices == [0]


def test_cancellation_returns_the_results_that_were_not_consumed():
    with ThreadPoolExecutor(len(TASKS)) as threads:
        executor_map = ExecutorMap(PicklableFunction(abs), TASKS, threads)
        next(executor_map.iterate_completions())
        while executor_map.is_busy:
            time.sleep(0.01)
        assert executor_map.cancel_tasks() == {index: index for (index,) in TASKS}


def test_an_executor_that_was_shut_down_is_refused():
    threads = ThreadPoolExecutor(1)
    threads.shutdown()
    with pytest.raises(ExecutorShutdownError, match="`with` block"):
        list(map_in_order(PicklableFunction(abs), TASKS, threads))
