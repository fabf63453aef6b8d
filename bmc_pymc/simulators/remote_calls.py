"""Convert a black box's tasks to plain function calls for a worker, and their results back.

A worker calls only the user's function. The arguments are bound and the result is validated in
the calling process, by the same code as for a local call.

A `CallGroup` is the table rows that one simulator call covers, with their columns and function.
A `Task` is the index of a call group, and the parameter values for one call.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from bmc_pymc.simulators.black_box import CallGroup, Task
from bmc_pymc.simulators.user_function import UserFunction

type RemoteCall = tuple[int, tuple[Any, ...], dict[str, Any]]


def get_remote_functions(call_groups: list[CallGroup]) -> list[Callable[..., Any]]:
    """Return the callable that a worker runs for each call group.

    This is the user's own function, so that the worker need not import PyTensor, unless the
    function itself uses PyTensor.
    """
    return [
        call_group.call_with_arguments
        if call_group.function.uses_pytensor
        else call_group.function.function
        for call_group in call_groups
    ]


def _substitute_function(function: UserFunction, replacement: Callable[..., Any]) -> UserFunction:
    substitute = copy(function)
    substitute.function = replacement
    return substitute


def encode_call(call_groups: list[CallGroup], task: Task) -> RemoteCall:
    """Return the index, args and kwargs with which a worker performs `task`."""
    group_index, arguments = task
    call_group = call_groups[group_index]
    if call_group.function.uses_pytensor:
        return group_index, (arguments,), {}
    recorder = _substitute_function(
        call_group.function, lambda *args, **kwargs: (group_index, args, kwargs)
    )
    return recorder.call_without_conversion(call_group.columns | arguments)


def decode_result(call_groups: list[CallGroup], task: Task, result: np.ndarray) -> np.ndarray:
    """Return the output of `task`, given the `result` of the user's function in a worker."""
    group_index, arguments = task
    function = _substitute_function(
        call_groups[group_index].function, lambda *args, **kwargs: result
    )
    return replace(call_groups[group_index], function=function).call_with_arguments(arguments)
