"""Run NumPy code, which releases the global interpreter lock, on the chunks of an array."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from bmc_pymc.backend.batched import iterate_chunks

# More threads would be limited by the memory bandwidth.
_MAX_THREAD_COUNT = 4


def process_chunks(function: Callable[[slice], None], row_count: int, row_size: int) -> None:
    """Call `function` on each slice of `iterate_chunks(row_count, row_size)`, in threads."""
    thread_count = min(os.process_cpu_count() or 1, _MAX_THREAD_COUNT)
    with ThreadPoolExecutor(thread_count) as executor:
        # Reading the results raises any exception of `function`.
        list(executor.map(function, iterate_chunks(row_count, row_size)))
