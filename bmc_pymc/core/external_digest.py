"""Identify a simulator that runs an external program, in the layers that cannot import it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any


def get_source_digest(function: Callable[..., Any]) -> str | None:
    """Return the hash of an `ExternalSimulator`'s command and templates, or else None.

    `function` may be a `functools.partial` of the simulator. Any other wrapper gives None.
    """
    while isinstance(function, partial):
        function = function.func
    return inspect.getattr_static(function, "source_digest", None)
