"""The source of a simulator: its functions and constants, or its command and input files."""

import dis
import inspect
import shlex
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from numbers import Number
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from bmc_pymc.reporting.function_source import (
    SourceUnavailableError,
    iterate_code_objects,
    read_function_source,
)
from bmc_pymc.simulators.code_origin import USER, classify_file, is_installed
from bmc_pymc.simulators.external import ExternalSimulator
from bmc_pymc.simulators.external_templates import TemplateFile

# The maximum number of source listings of one model. A dict of simulators, or a large code base,
# would otherwise fill hundreds of pages.
_MAX_LISTING_COUNT = 40
# The size of the largest array that is printed whole. A larger one shows only its two ends.
_MAX_PRINTED_ELEMENT_COUNT = 20


class Listing(NamedTuple):
    """A block of source `text`. If the text is empty, `caption` says why."""

    caption: str
    text: str


def collect_listings(simulators: Iterable[object]) -> list[Listing]:
    """List the `simulators`, and the user's functions and numeric constants that they refer to."""
    collector = _ListingCollector()
    for simulator in simulators:
        collector.add_callable(simulator)
    listings = list(dict.fromkeys(collector.listings))
    if (omitted_count := len(listings) - _MAX_LISTING_COUNT) > 0:
        listings[_MAX_LISTING_COUNT:] = [Listing(f"{omitted_count:,} more are not shown.", "")]
    if collector.constants:
        text = "\n".join(dict.fromkeys(collector.constants))
        listings.append(Listing("Constants, with their values when the report was written", text))
    return listings


class _ListingCollector:
    """A breadth-first search from a simulator through the objects that its code refers to.

    Text values are never listed, because they may hold passwords or private paths.
    """

    def __init__(self) -> None:
        self.listings: list[Listing] = []
        self.constants: list[str] = []
        # The objects are stored, so that their ids cannot be reused.
        self._visited: dict[int, object] = {}

    def add_callable(self, simulator: object) -> None:
        """Add `simulator`, wherever it is defined, and the user's code that it refers to."""
        queue = deque([simulator])
        while queue:
            item = queue.popleft()
            if id(item) in self._visited:
                continue
            self._visited[id(item)] = item
            self.listings += _list_source(item)
            for name, value in _find_references(item):
                if _is_numeric(value):
                    self.constants.append(f"{name} = {_format_constant(value)}")
                elif _is_user_code(value) or (not name and callable(value)):
                    queue.append(value)
        if not self.listings:
            name = getattr(simulator, "__name__", type(simulator).__name__)
            self.listings.append(Listing(f"No Python source was found for {name}.", ""))


def _list_source(item: object) -> Iterator[Listing]:
    """Yield the text of `item` itself. A wrapper or an instance has none."""
    if isinstance(item, ExternalSimulator):
        yield from _list_external_program(item)
    elif isinstance(item, FunctionType):
        code = item.__code__
        try:
            text = read_function_source(code)
        except SourceUnavailableError as error:
            yield Listing(f"The source of {code.co_qualname} is not shown, because {error}.", "")
        else:
            name = code.co_qualname.rpartition("<locals>.")[2]
            yield Listing(f"{name}, in {Path(code.co_filename).name}", text)


def _list_external_program(simulator: ExternalSimulator) -> Iterator[Listing]:
    yield Listing("Command", shlex.join(simulator.command))
    yield Listing("SHA-256 hash of the command and the input files", simulator.source_digest)
    static_digests = []
    for name, file in simulator.input_files.items():
        if isinstance(file, TemplateFile):
            (_, text), *included = file.sources.items()
            yield Listing(f"Template of {name}", text)
            for included_name, included_text in included:
                yield Listing(f"{included_name}, which that template includes", included_text)
        elif file is not None:
            static_digests.append(f"{file.digest}  {name}")
    if static_digests:
        yield Listing("SHA-256 hashes of the files that are copied", "\n".join(static_digests))


def _find_references(item: Any) -> Iterator[tuple[str, object]]:
    """Yield `(name, object)` for each object that `item` refers to.

    The name is empty for a callable that `item` wraps.
    """
    if isinstance(item, ExternalSimulator):
        yield "", item.read_output
    elif isinstance(item, partial):
        yield "", item.func
        yield from ((f"argument {index}", value) for index, value in enumerate(item.args))
        yield from item.keywords.items()
    elif isinstance(item, MethodType):
        yield "", item.__func__
        yield "self", item.__self__
    elif isinstance(item, FunctionType):
        yield from _find_function_references(item)
    elif (wrapped := _get_wrapped(item)) is not None:
        yield "", wrapped  # From a decorator such as `numba.njit` or `functools.cache`.
    elif _is_user_code(item):
        yield from _find_member_references(item)
    elif isinstance(call_method := inspect.getattr_static(item, "__call__", None), FunctionType):
        yield "", call_method  # The simulator is an instance of an installed class.


def _find_function_references(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Yield the closure's variables, the globals that are read, and their module attributes."""
    code = function.__code__
    variables = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has not been assigned.
            variables[name] = cell.cell_contents
    codes = list(iterate_code_objects(code))
    for inner_code in codes:
        for instruction in dis.get_instructions(inner_code):
            if instruction.opname == "LOAD_GLOBAL" and instruction.argval in function.__globals__:
                variables[instruction.argval] = function.__globals__[instruction.argval]
    attribute_names = dict.fromkeys(name for inner_code in codes for name in inner_code.co_names)
    for name, value in variables.items():
        if not isinstance(value, ModuleType):
            yield name, value
        elif _is_user_file(getattr(value, "__file__", None)):
            members = vars(value)
            yield from (
                (f"{name}.{key}", members[key]) for key in attribute_names if key in members
            )


def _find_member_references(item: object) -> Iterator[tuple[str, object]]:
    """Yield the methods and attributes of an instance or a class."""
    item_type = item if isinstance(item, type) else type(item)
    user_types = [base for base in item_type.__mro__ if _is_user_code(base)]
    members = {key: value for base in reversed(user_types) for key, value in vars(base).items()}
    if not isinstance(item, type):
        members |= getattr(item, "__dict__", {})
    for key, value in members.items():
        is_special = key.startswith("__") or key == "_is_protocol"
        if is_special and key not in ("__init__", "__call__"):
            continue
        function = value.fget if isinstance(value, property) else value
        yield f"{item_type.__name__}.{key}", function


def _is_user_code(item: object) -> bool:
    """Return whether `item`, or what it wraps, is defined outside the installed packages."""
    if isinstance(item, ExternalSimulator):
        return True
    if isinstance(item, partial):
        return _is_user_code(item.func)
    if isinstance(item, MethodType):
        return _is_user_code(item.__func__)
    if isinstance(item, FunctionType) and _is_user_file(item.__code__.co_filename):
        return True
    if (wrapped := _get_wrapped(item)) is not None:
        return _is_user_code(wrapped)
    module_name = (item if isinstance(item, type) else type(item)).__module__
    # A notebook's main module has no file.
    return module_name == "__main__" or _is_user_file(
        getattr(sys.modules.get(module_name), "__file__", None)
    )


def _get_wrapped(item: object) -> object | None:
    """Return the callable that a decorator wraps, without running any of the user's code."""
    if isinstance(item, staticmethod | classmethod):
        return item.__func__
    wrapped = inspect.getattr_static(item, "__wrapped__", None)
    return wrapped if callable(wrapped) else None


def _is_user_file(filename: str | None) -> bool:
    return filename is not None and classify_file(filename) == USER and not is_installed(filename)


def _is_numeric(value: object) -> bool:
    """Return whether `value` is a number, or a non-empty array, list, tuple or dict of numbers."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "fiub"
    if isinstance(value, list | tuple | dict):
        elements = value.values() if isinstance(value, dict) else value
        return bool(value) and all(isinstance(element, Number) for element in elements)
    return isinstance(value, Number)


def _format_constant(value: Any) -> str:
    if isinstance(value, Number | dict):
        return str(value)
    return np.array2string(
        np.asarray(value), separator=", ", threshold=_MAX_PRINTED_ELEMENT_COUNT, floatmode="unique"
    )
