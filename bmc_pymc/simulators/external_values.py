"""The values that a template of `ExternalSimulator` receives, and their formatting as text.

This module is pickled by value and imports nothing from this package, so a worker does not import
PyMC.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

# The number of significant digits that identifies any double.
_MAX_DIGIT_COUNT = 17
# The packages that define symbolic values: tracers, tensors and the recording arrays of type
# inference. Values are recognized by package, since some pass `isinstance` tests for plain types.
_SYMBOLIC_PACKAGES = ("bmc_pymc", "pytensor", "pymc")


class _Text(str):
    """Text from the data. Unlike a `str`, "1.5" times 2 is an error and not "1.51.5"."""

    def __mul__(self, other: object) -> NoReturn:
        raise TypeError(f"{self!r} is text, not a number; convert it with the filter `float`")

    __rmul__ = __mul__


def convert_argument(name: str, value: Any) -> Any:
    """Return a copy of the argument `name` that holds only doubles, integers, booleans and text.

    Raise `TypeError` for any other value, so that a program never runs on a symbolic one.
    """
    if type(value).__module__.partition(".")[0] in _SYMBOLIC_PACKAGES:
        raise TypeError("an external program cannot take symbolic values")
    if isinstance(value, str | os.PathLike):
        return _Text(os.fspath(value))
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return np.float64(value)
    if isinstance(value, Mapping):
        return {key: convert_argument(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        items = [convert_argument(name, item) for item in value]
        # Arithmetic on a list would repeat or concatenate it.
        is_numeric = all(isinstance(item, Real) for item in items)
        return np.array(items) if is_numeric else items
    if hasattr(value, "__array__") and not np.ma.is_masked(value):
        array = np.array(value)
        if array.dtype.kind in "fiub":
            return (array.astype(float) if array.dtype.kind == "f" else array)[()]
        if array.dtype.kind in "UTO":
            items = [convert_argument(name, item) for item in array.flat]
            return np.array(items, dtype=object).reshape(array.shape)[()]
    raise TypeError(
        f"the argument {name!r} must be a real number, text, or an array of those, not {value!r}"
    )


def format_value(value: Any, max_width: int | None = None) -> Any:
    """Return the text of a number or an array, and any other value unchanged.

    A float has the fewest digits that identify it, unless those exceed `max_width` characters. An
    array is written in full, as `[1.0, 2.0]`.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        text = repr(value)
        return text if max_width is None or len(text) <= max_width else _fit_float(value, max_width)
    if isinstance(value, list | tuple):
        texts = [
            json.dumps(item, ensure_ascii=False)
            if isinstance(item, str)
            else str(format_value(item, max_width))
            for item in value
        ]
        return f"[{', '.join(texts)}]"
    return value


def format_field(value: Any, width: int) -> str:
    """Return a number or text, right-aligned in exactly `width` characters."""
    if isinstance(value, np.ndarray):
        raise TypeError(f'the filter `field` takes one value; write map("field", {width}) | join')
    text = _fit_float(value, width) if isinstance(value, float) else str(value)
    if len(text) > width:
        raise ValueError(f"{value} does not fit in a field of width {width}")
    return text.rjust(width)


def _fit_float(value: float, width: int) -> str:
    """Return the most precise text of at most `width` characters, or else the shortest text.

    The text has a decimal point, without which a Fortran format such as F10.3 scales the number.
    """
    for digit_count in range(_MAX_DIGIT_COUNT, 0, -1):
        positional = np.format_float_positional(value, digit_count, fractional=False)
        scientific = np.format_float_scientific(value, digit_count - 1, exp_digits=1)
        for text in (positional, scientific.replace("e+", "e")):
            if len(text) <= width:
                return text
    return text
