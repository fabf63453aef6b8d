"""Inspect the signatures of the user's functions."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any


def get_parameters(function: Callable[..., Any], role: str) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `function`, which an error message calls "the `role`".

    Annotations may name types that only a type checker imports, so they need not resolve.
    """
    if not callable(function):
        raise TypeError(f"the {role} must be a function, not {type(function).__name__}")
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
