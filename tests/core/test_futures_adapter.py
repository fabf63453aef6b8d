"""The contract of the private `concurrent.futures` attributes that `ExecutorMap` reads."""

import multiprocessing
import os
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

from bmc_pymc.core.futures_adapter import create_single_worker_pool, get_worker_count


def test_worker_count_is_known_for_the_standard_pools_only():
    for pool_type in (ThreadPoolExecutor, ProcessPoolExecutor):
        with pool_type(3) as pool:
            assert get_worker_count(pool) == 3
    assert get_worker_count(Executor()) is None


def test_single_worker_pool_copies_the_initializer_and_the_task_limit(tmp_path):
    context = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(3, context, os.chdir, (tmp_path,), max_tasks_per_child=2) as template,
        create_single_worker_pool(template) as pool,
    ):
        assert get_worker_count(pool) == 1
        first_pid = pool.submit(os.getpid).result()
        assert tmp_path.samefile(pool.submit(os.getcwd).result())
        assert pool.submit(os.getpid).result() != first_pid
