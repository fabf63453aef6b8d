"""Observation of the user's code during a trace, through `sys.monitoring`."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType
from typing import Any

from bmc_pymc.simulators.code_origin import USER, classify_file

EVENTS = sys.monitoring.events
# CPython has six tool identifiers, and reserves all but 3 and 4 for debuggers and the like.
_TOOL_IDS = (3, 4, 5, 2, 1, 0)
# Events are global, so concurrent traces in different threads are serialized.
_LOCK = threading.RLock()


@contextmanager
def monitor_events(callbacks: Mapping[int, Callable[..., Any]]) -> Iterator[None]:
    """Register a callback for each `sys.monitoring` event while the context is active."""
    with _LOCK:
        tool_id = next((i for i in _TOOL_IDS if sys.monitoring.get_tool(i) is None), None)
        if tool_id is None:
            raise RuntimeError("every sys.monitoring tool identifier is in use")
        sys.monitoring.use_tool_id(tool_id, "bmc_pymc")
        try:
            for event, callback in callbacks.items():
                sys.monitoring.register_callback(tool_id, event, callback)
            sys.monitoring.set_events(tool_id, sum(callbacks))
            yield
        finally:
            sys.monitoring.free_tool_id(tool_id)


@contextmanager
def record_control_flow() -> Iterator[set[tuple[Any, ...]]]:
    """Collect the functions, branches and handlers of the user's code that this thread enters."""
    transitions: set[tuple[Any, ...]] = set()
    thread_id = threading.get_ident()

    def add_transition(code: CodeType, offset: int, destination: int | None = None) -> None:
        if classify_file(code.co_filename) == USER and threading.get_ident() == thread_id:
            transitions.add((code, offset, destination))

    callbacks: dict[int, Callable[..., Any]] = {
        EVENTS.PY_START: add_transition,
        EVENTS.BRANCH_LEFT: add_transition,
        EVENTS.BRANCH_RIGHT: add_transition,
        EVENTS.EXCEPTION_HANDLED: lambda code, offset, _: add_transition(code, offset),
    }
    with monitor_events(callbacks):
        yield transitions
