"""The code that runs in a worker process.

It is pickled by value and imports nothing from this package, so a worker does not import PyMC.
"""

import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import current_process
from typing import Any

import numpy as np
import psutil

# Seconds between checks of the parent process, and so the longest that a worker outlives it.
_PARENT_POLL_INTERVAL = 0.2
# The number of payloads, which are pickles of the user's functions, that a worker keeps loaded. A
# call of `sample` sends one, or two if it has a `cut`. The cache is bounded because a user's
# executor can serve many such calls.
_MAX_CACHED_PAYLOAD_COUNT = 2


def initialize_worker(parent_pid: int) -> None:
    """Ignore SIGINT, which the parent process handles, and exit if the parent is killed."""
    # Unlike SIG_IGN, a handler is not inherited by an executable that the simulator starts.
    signal.signal(signal.SIGINT, lambda *_: None)
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Wait until the parent process ends, then kill this process and its descendants."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_POLL_INTERVAL)
    for descendant in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            descendant.kill()
    os._exit(1)


def export_warning_filters() -> list[tuple[Any, ...]]:
    """Return the warning filters with their categories as names, which need no import to load."""
    return [
        (action, message, category.__module__, category.__name__, module, line_number)
        for action, message, categories, module, line_number in warnings.filters
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]


def _import_warning_filters(filters: list[tuple[Any, ...]]) -> None:
    """Install the parent's filters, which decide whether a solver's warning is an exception."""
    warnings.resetwarnings()
    for action, message, category_module, category_name, module, line_number in filters:
        category = getattr(sys.modules.get(category_module), category_name, None)
        if category is not None:
            entry = (action, message, category, module, line_number)
            warnings.filters.append(entry)  # type: ignore[attr-defined]


def call_function(function_id: str, payload: bytes, *args: Any) -> Any:
    """Call the function that is pickled in `payload`, which is loaded if `function_id` is new.

    Unpickling inside the task turns a missing module into an exception, not a worker crash.
    """
    # This module's globals are rebuilt for each task, so the process object holds the cache.
    process_state = vars(current_process())
    # A worker may have several threads, and loading a model compiles it, which is not thread-safe.
    with process_state.setdefault("bmc_pymc_lock", threading.Lock()):
        cached_id, function = process_state.get("bmc_pymc_function", (None, None))
        if cached_id != function_id:
            function = pickle.loads(payload)
            process_state["bmc_pymc_function"] = function_id, function
    return function(*args)


def _load_functions(payload: bytes) -> list[Callable[..., Any]]:
    """Unpickle the functions in `payload` and install its warning filters, once per worker."""
    cache = vars(current_process()).setdefault("bmc_pymc_payloads", {})
    functions = cache.get(payload)
    if functions is None:
        functions, warning_filters = pickle.loads(payload)
        if warning_filters is not None:
            _import_warning_filters(warning_filters)
        if len(cache) >= _MAX_CACHED_PAYLOAD_COUNT:
            cache.clear()
        cache[payload] = functions
    return functions


def _copy_if_array(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def run_calls(
    payload: bytes, calls: Sequence[tuple[int, tuple[Any, ...], dict[str, Any]]]
) -> list[Any]:
    """Return an array for each (function index, args, kwargs), or the text of its exception.

    Arguments and results are copied, because a simulator may modify its arguments, and may reuse
    one buffer for its results.
    """
    functions = _load_functions(payload)
    results: list[np.ndarray | str] = []
    for function_index, args, kwargs in calls:
        keywords = {name: _copy_if_array(value) for name, value in kwargs.items()}
        try:
            with np.errstate(all="ignore"):
                result = functions[function_index](*map(_copy_if_array, args), **keywords)
            results.append(np.array(result, subok=True))
        except Exception as error:
            # An `ExternalSimulator` sets `is_failed_run` if its program fails. The result is NaN.
            is_failed_run = getattr(error, "is_failed_run", False)
            error_text = f"{type(error).__name__}: {error}"
            results.append(np.array(np.nan) if is_failed_run else error_text)
    return results


def run_process(parent_pid: int, payload: bytes, warning_filters: list[tuple[Any, ...]]) -> None:
    """Call the (target, args) that are pickled in `payload`, as a worker of `parent_pid`."""
    initialize_worker(parent_pid)
    target, args = pickle.loads(payload)
    _import_warning_filters(warning_filters)
    target(*args)
