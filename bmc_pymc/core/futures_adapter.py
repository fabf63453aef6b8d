"""The private attributes of `concurrent.futures` that `ExecutorMap` reads.

An executor has no public record of its size or settings. tests/core/test_futures_adapter.py
checks these attributes against the installed Python.
"""

from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any


def get_worker_count(executor: Executor) -> int | None:
    """Return the size of a thread or process pool, or None for another kind of executor."""
    return getattr(executor, "_max_workers", None)


def create_single_worker_pool(template: ProcessPoolExecutor) -> ProcessPoolExecutor:
    """Return a pool of one process with the start method and the initializer of `template`."""
    settings: Any = template
    return ProcessPoolExecutor(
        max_workers=1,
        mp_context=settings._mp_context,
        initializer=settings._initializer,
        initargs=settings._initargs,
        max_tasks_per_child=settings._max_tasks_per_child,
    )
