"""Start worker processes without forking, and pickle the user's code for them.

A fork of a process that has used OpenMP deadlocks. The standard library's other start methods run
the user's script again in each worker. loky starts a new interpreter that does neither.
"""

import multiprocessing
import os
import pickle
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import uuid4

import cloudpickle
import loky

from bmc_pymc.core import worker_runtime
from bmc_pymc.core.errors import warn_user

cloudpickle.register_pickle_by_value(worker_runtime)

WORKER_DEATH_MESSAGE = (
    "a worker process died during a simulator call. The simulator crashed or exited, or the "
    "operating system killed the process for lack of memory. To debug the call in this process, "
    "omit `executor`, and pass cores=1 to `sample`"
)


class PicklableFunction[Result]:
    """A function that `pickle` can serialize, even if it is a lambda or defined in a notebook.

    It is pickled once, and a worker unpickles it once for consecutive tasks. An executor that
    pickles nothing, such as a thread pool, calls `function` directly.
    """

    __name__ = "bmc_pymc"  # Dask uses this as the prefix of its task names.

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function = function
        # Dask would return its cached result or error for a task with an identical pickle.
        self._function_id = uuid4().hex

    def __call__(self, *args: Any) -> Result:
        return self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled_caller,)

    @cached_property
    def _pickled_caller(self) -> bytes:
        try:
            payload = cloudpickle.dumps(self._function)
        except Exception as error:
            raise build_pickling_error(error) from error
        return cloudpickle.dumps(partial(worker_runtime.call_function, self._function_id, payload))


def build_pickling_error(cause: Exception | None) -> TypeError:
    """Return the error for a simulator that cloudpickle refused with the exception `cause`."""
    return TypeError(f"the simulator cannot be sent to a worker: {cause}")


def start_pool(worker_count: int, context: Any = None) -> loky.ProcessPoolExecutor:
    """Return a process pool whose workers exit with this process.

    `context` is the user's `mp_ctx`: a start method's name, a context, or None for loky's.
    """
    if isinstance(context, str):
        context = multiprocessing.get_context(context)
    return loky.ProcessPoolExecutor(
        worker_count,
        context=context or loky.backend.get_context("loky"),
        initializer=worker_runtime.initialize_worker,
        initargs=(os.getpid(),),
    )


def can_start_processes() -> bool:
    """Return False in a daemon, such as a worker of `multiprocessing.Pool` or of Dask."""
    return not multiprocessing.current_process().daemon


def _find_user_modules() -> list[ModuleType]:
    """Return the imported Python modules that are not installed in the environment."""
    directories = [
        *map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        Path(__file__).parents[1],
    ]
    prefixes = tuple(f"{directory}{os.sep}" for directory in directories)
    modules = []
    for name, module in list(sys.modules.items()):
        # A subclass may be a lazy module, which any attribute access would import.
        if type(module) is ModuleType and module.__name__ == name:
            path = vars(module).get("__file__") or ""
            is_installed = path.startswith(prefixes) or f"{os.sep}site-packages{os.sep}" in path
            if path.endswith(".py") and not is_installed:
                modules.append(module)
    return modules


@contextmanager
def _pickle_by_value(modules: list[ModuleType]) -> Iterator[None]:
    """Make cloudpickle serialize the code of `modules`, not their names, within the block."""
    registered_names = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for module in modules:
            if module.__name__ not in registered_names:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _copy_user_modules() -> AbstractContextManager[None]:
    """Give a worker the current globals of the user's modules, without running their code again."""
    return _pickle_by_value(_find_user_modules())


def _import_user_modules() -> AbstractContextManager[None]:
    """Let a worker import the user's modules, which may load and initialize a C library.

    A module whose import is in progress is the one that called `sample`, so it is still copied.
    """
    # CPython has no public test for an import in progress.
    importing_modules = [
        module
        for module in _find_user_modules()
        if getattr(module.__spec__, "_initializing", False)
    ]
    return _pickle_by_value(importing_modules)


# Context managers that decide how cloudpickle treats the user's modules, in order of preference.
PICKLING_MODES = (_copy_user_modules, _import_user_modules)


def generate_payloads(
    functions: list[Callable[..., Any]], include_warning_filters: bool
) -> Iterator[bytes | Exception]:
    """Yield a payload for `run_calls`, or the pickling error, for each of `PICKLING_MODES`.

    A payload is the pickle of `functions` and, with `include_warning_filters`, of this process's
    warning filters. A payload that equals the previous one is skipped.
    """
    filters = worker_runtime.export_warning_filters() if include_warning_filters else None
    previous_payload = None
    for pickling_mode in PICKLING_MODES:
        try:
            with pickling_mode():
                payload = cloudpickle.dumps((functions, filters))
        except Exception as error:
            yield error
            continue
        if payload != previous_payload:
            yield payload
        previous_payload = payload


def warn_of_serial_fallback(reason: str) -> None:
    """Warn that no workers are used. `reason` completes a sentence after "because"."""
    warn_user(
        f"sampling continues in one process, because {reason}. The draws are not affected. To use "
        "several cores, make the simulator initialize the state that it needs when it is called"
    )
