"""Rollback of the changes that a trace makes to the objects that a user's function can reach.

The objects are restored in place, because many cannot be copied: a module's globals, or a solver
that holds a library handle or an open file.
"""

import ctypes
import gc
import inspect
import io
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from operator import is_
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from bmc_pymc.simulators.code_origin import USER, classify_file, is_installed

# A larger array is a mesh or a table rather than a cache, and copying it would slow every trace.
_MAX_ARRAY_BYTES = 2**24
_ATOMIC_TYPES = frozenset({bool, int, float, complex, str, bytes, type(None), np.float64})
_LRU_CACHE_TYPE: Any = type(cache(len))
_WRAPPER_TYPES = (tuple, frozenset, partial, MethodType, property, staticmethod, classmethod)
# Instances of these modules' classes hold the user's attributes or callables.
_CONTAINER_MODULES = ("types", "argparse", "collections", "functools", "queue", "_thread")
_RESOURCE_TYPES = (ModuleType, io.IOBase, ctypes.CDLL, ctypes.c_void_p, ctypes._Pointer)


class _AttributeMapping(MutableMapping[str, Any]):
    """The slots of an instance, or the content of a closure cell, as a mapping."""

    def __init__(self, owner: Any, descriptors: dict[str, Any]) -> None:
        self._owner = owner
        self._descriptors = descriptors

    def __getitem__(self, name: str) -> Any:
        try:
            return self._descriptors[name].__get__(self._owner)
        except AttributeError, ValueError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._descriptors[name].__set__(self._owner, value)

    def __delitem__(self, name: str) -> None:
        self._descriptors[name].__delete__(self._owner)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._descriptors if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(frozen=True)
class _SavedState:
    """The original `content` of the mutable object `target`.

    `is_shared` marks state of an installed package other than the one that defines the function.
    """

    target: Any
    content: Any
    is_shared: bool


class Snapshot:
    """The mutable state that `function` reaches through attributes, closures and globals.

    Parameters
    ----------
    function
        The user's callable.
    symbolic_types
        The types of a trace's values. Another installed package's state is restored only where
        it holds one, since that package may have initialized itself during the trace.
    """

    def __init__(self, function: Any, symbolic_types: tuple[type, ...]) -> None:
        self._symbolic_types = symbolic_types
        self._package = _get_package_name(function)
        self._states: dict[int, _SavedState] = {}
        self._uses_ctypes = False
        visited: dict[int, Any] = {}
        pending = deque([(function, False)])
        while pending:
            value, is_shared = pending.popleft()
            if id(value) not in visited:
                visited[id(value)] = value
                is_shared = self._is_shared(value, is_shared)
                children = self._visit_object(value, is_shared)
                pending.extend(
                    (child, is_shared) for child in children if type(child) not in _ATOMIC_TYPES
                )

    def _is_shared(self, value: Any, is_parent_shared: bool) -> bool:
        """Return whether `value` belongs to an installed package other than the function's."""
        filename = _get_filename(value)
        if _is_scipy_instance(value):
            return True
        if filename is None or classify_file(filename) != USER:
            return is_parent_shared
        return is_installed(filename) and _get_package_name(value) != self._package

    def _save_state(self, target: Any, content: Any, is_shared: bool) -> None:
        self._states.setdefault(id(target), _SavedState(target, content, is_shared))

    def _visit_object(self, value: Any, is_shared: bool) -> list[Any]:
        """Save the state of one object, and return the objects that it refers to."""
        value_type = type(value)
        if issubclass(value_type, self._symbolic_types):
            return []
        if issubclass(value_type, ctypes.CDLL | ctypes._CFuncPtr):  # type: ignore[attr-defined]
            self._uses_ctypes = True
            return []
        if value_type is FunctionType:
            return self._visit_function(value, is_shared)
        if issubclass(value_type, ModuleType):
            return self._visit_module(value, None, is_shared)
        if issubclass(value_type, type):
            if not _is_user_defined(value):
                return []
            self._save_state(value, dict(vars(value)), is_shared)
            return [*vars(value).values(), *value.__bases__]
        children = self._visit_container(value, is_shared)
        if (
            _is_user_defined(value_type)
            or value_type.__module__ in _CONTAINER_MODULES
            or _is_scipy_instance(value)
        ):
            children += [value_type, _AttributeMapping(value, _get_slots(value_type))]
            with suppress(AttributeError):
                children.append(object.__getattribute__(value, "__dict__"))
        return children

    def _visit_container(self, value: Any, is_shared: bool) -> list[Any]:
        """Save the content of a built-in container, array or `lru_cache`, and return its items."""
        value_type = type(value)
        if value_type is CellType:
            return [_AttributeMapping(value, {"content": vars(CellType)["cell_contents"]})]
        if issubclass(value_type, dict | _AttributeMapping):
            entries = dict(value.items())
            self._save_state(value, entries, is_shared)
            return [*entries, *entries.values()]
        if issubclass(value_type, list | deque | set):
            self._save_state(value, list(value), is_shared)
            return list(value)
        if value_type is np.ndarray:
            if not value.flags.owndata:
                # Memory that NumPy does not own may be a mapped file, or already freed.
                return [value.base] if type(value.base) is np.ndarray else []
            if value.flags.writeable and value.nbytes <= _MAX_ARRAY_BYTES:
                self._save_state(value, value.copy(), is_shared)
            return list(value.flat) if value.dtype == object else []
        if value_type is _LRU_CACHE_TYPE:
            self._save_state(value, value.cache_info().misses, is_shared)
            # The cache's own dict has to stay consistent with its linked list, so it is not saved.
            referents = gc.get_referents(value)
            return [
                child
                for referent in referents
                for child in (referent.values() if type(referent) is dict else [referent])
            ]
        return gc.get_referents(value) if issubclass(value_type, _WRAPPER_TYPES) else []

    def _visit_function(self, function: FunctionType, is_shared: bool) -> list[Any]:
        """Save a function's globals, and return its closure, defaults and the globals it names."""
        children = [*(function.__closure__ or ()), vars(function)]
        if not _is_user_defined(function):
            # A library's decorator refers to the user's function, but its state is not the user's.
            contents = [child for child in children for child in gc.get_referents(child)]
            return [child for child in contents if callable(child)]
        children += [function.__defaults__, function.__kwdefaults__]
        names = _collect_names(function.__code__)
        namespace = function.__globals__
        self._save_state(namespace, dict(namespace), is_shared)
        modules = [sys.modules[name] for name in names if name in sys.modules]
        for name in names & namespace.keys():
            is_module = issubclass(type(namespace[name]), ModuleType)
            (modules if is_module else children).append(namespace[name])
        for module in modules:
            children += self._visit_module(module, names, self._is_shared(module, is_shared))
        return children

    def _visit_module(self, module: Any, names: set[str] | None, is_shared: bool) -> list[Any]:
        """Save a module's namespace, and return its attributes in `names` (all if None)."""
        if not _is_user_defined(module):
            return []
        namespace = vars(module)
        self._save_state(namespace, dict(namespace), is_shared)
        if names is None:
            names = (
                set() if is_shared else {name for name in namespace if not name.startswith("__")}
            )
        return [namespace[name] for name in names & namespace.keys()]

    def restore_state(self) -> None:
        """Undo the changes since the snapshot."""
        for state in self._states.values():
            target = state.target
            if type(target) is _LRU_CACHE_TYPE:
                if target.cache_info().misses != state.content:
                    target.cache_clear()
            elif state.is_shared and not self._holds_symbolic_value(target):
                continue
            elif isinstance(target, type):
                assign = partial(setattr, target)
                self._restore_entries(vars(target), state.content, assign, partial(delattr, target))
            elif isinstance(target, MutableMapping):
                self._restore_entries(target, state.content, target.__setitem__, target.__delitem__)
            elif isinstance(target, np.ndarray):
                if target.shape == state.content.shape and target.flags.writeable:
                    np.copyto(target, state.content)
            elif len(target) != len(state.content) or not all(
                map(is_, target, state.content, strict=True)
            ):
                target.clear()
                (target.update if isinstance(target, set) else target.extend)(state.content)

    def _restore_entries(
        self,
        current: Any,
        saved: dict[Any, Any],
        assign: Callable[[Any, Any], None],
        delete: Callable[[Any], None],
    ) -> None:
        """Make the mapping `current` equal `saved`, but keep new imports and reopened resources."""
        for key in [key for key in current if key not in saved]:
            if not issubclass(type(current[key]), ModuleType):
                delete(key)
        for key, value in saved.items():
            if key not in current or (
                current[key] is not value and not self._is_replaced_resource(value, current[key])
            ):
                assign(key, value)

    def _is_replaced_resource(self, saved: Any, current: Any) -> bool:
        """Return whether `saved` is a file or native handle that the trace may have closed."""
        if type(saved) is not type(current):
            return False
        # ctypes returns a pointer as an int.
        return isinstance(saved, _RESOURCE_TYPES) or (self._uses_ctypes and type(saved) is int)

    def _holds_symbolic_value(self, target: Any) -> bool:
        """Return whether a container holds a tracer or tensor within two levels of nesting."""
        items = _list_items(vars(target) if isinstance(target, type) else target)
        nested_items = [nested for item in items for nested in _list_items(item)]
        return any(issubclass(type(item), self._symbolic_types) for item in items + nested_items)


def _list_items(container: Any) -> list[Any]:
    value_type = type(container)
    if issubclass(value_type, dict | _AttributeMapping | type(vars(type))):
        return [*container, *container.values()]
    return list(container) if issubclass(value_type, list | tuple | deque | set) else []


def _collect_names(code: CodeType) -> set[str]:
    """Return the global and attribute names in a code object and in those nested in it."""
    nested: Iterable[CodeType] = filter(inspect.iscode, code.co_consts)
    return set(code.co_names).union(*map(_collect_names, nested))


def _get_slots(value_type: type) -> dict[str, Any]:
    return {
        name: descriptor
        for base in value_type.__mro__
        if "__slots__" in vars(base)
        for name, descriptor in vars(base).items()
        if type(descriptor) is MemberDescriptorType
    }


def _get_module_name(value: Any) -> str:
    value_type = type(value)
    if issubclass(value_type, ModuleType):
        return vars(value).get("__name__", "")
    is_definition = value_type is FunctionType or issubclass(value_type, type)
    return (value if is_definition else value_type).__module__ or ""


def _get_package_name(value: Any) -> str:
    while issubclass(type(value), partial | MethodType):
        value = value.func if isinstance(value, partial) else value.__self__
    return _get_module_name(value).partition(".")[0]


def _get_filename(value: Any) -> str | None:
    """Return the file that defines a function, module, class or instance; None if built in."""
    if type(value) is FunctionType:
        return value.__code__.co_filename
    name = _get_module_name(value)
    if name in sys.builtin_module_names:
        return None
    module = value if issubclass(type(value), ModuleType) else sys.modules.get(name)
    # A notebook's module has no file.
    return getattr(module, "__dict__", {}).get("__file__") or "<interactive>"


def _is_scipy_instance(value: Any) -> bool:
    """Return whether `value` is a SciPy object. A solver such as `ode` stores its arguments."""
    return str(type(value).__module__).startswith("scipy.")


def _is_user_defined(value: Any) -> bool:
    filename = _get_filename(value)
    return filename is not None and classify_file(filename) == USER
