"""Substitutes for the functions that do not dispatch to tracers, in the user's global namespaces.

`np.zeros` returns an array that cannot hold a tracer, and `np.array`, `math.exp` and `max` convert
their arguments to plain values. While a tape is recorded, the user's global names for these
functions, and for their modules, refer to substitutes. NumPy and `math` themselves are unchanged.
"""

import builtins
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import scipy.special

from bmc_pymc.simulators.code_origin import USER, classify_file, has_exception_handler, is_installed
from bmc_pymc.simulators.loops.array_functions import INTERCEPTED_FUNCTIONS, apply_array_function
from bmc_pymc.simulators.loops.tracer import TapeRecording
from bmc_pymc.simulators.monitoring import EVENTS, monitor_events
from bmc_pymc.simulators.tracer import TraceError

_IDENTICALLY_NAMED_FUNCTIONS = (
    "exp exp2 expm1 log2 log10 log1p sqrt cbrt pow fabs hypot sin cos tan asin acos atan atan2 "
    "sinh cosh tanh asinh acosh atanh radians degrees"
)
# The equivalent, for tracers, of each function of `math`.
_MATH_EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): getattr(np, name) for name in _IDENTICALLY_NAMED_FUNCTIONS.split()},
    math.hypot: lambda *coordinates: reduce(np.hypot, coordinates, 0.0),
    math.log: lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    math.erf: scipy.special.erf,
    math.erfc: scipy.special.erfc,
    math.lgamma: scipy.special.gammaln,
}
# For `max` and `min`, the test `comparison(item, best)` by which an item replaces the best so far.
_COMPARISONS: dict[Any, np.ufunc] = {builtins.max: np.greater, builtins.min: np.less}


class GraphRequiredError(TraceError):
    """The function calls `solve_ode`, which can be part of a PyTensor graph but not of a tape."""


class _ModuleProxy(ModuleType):
    """A module whose attributes pass through `find_substitute`."""

    def __init__(self, module: ModuleType, find_substitute: Callable[[Any], Any]) -> None:
        super().__init__(module.__name__)
        self._module = module
        self._find_substitute = find_substitute

    def __getattr__(self, name: str) -> Any:
        return self._find_substitute(getattr(self._module, name))


class _Substitution:
    """The substitutes of one recording, and the namespaces into which it has put them."""

    def __init__(self, recording: TapeRecording, cleanup: ExitStack) -> None:
        self._recording = recording
        self._cleanup = cleanup
        self._thread_id: int | None = threading.get_ident()
        self._namespace_ids: set[int] = set()
        self._package_name: str | None = None
        self.has_exception_handler = False
        self.uses_python_floats = False
        handlers: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys(INTERCEPTED_FUNCTIONS, self._call_numpy_function),
            **dict.fromkeys(_MATH_EQUIVALENTS, self._call_math_function),
            **dict.fromkeys(_COMPARISONS, self._select_extreme),
        }
        # The keys are identities, because a global variable need not be hashable.
        self._substitutes: dict[int, Any] = {
            id(function): partial(self._dispatch_call, handler, function)
            for function, handler in handlers.items()
        }
        for module in (np, math):
            self._substitutes[id(module)] = _ModuleProxy(module, self._find_substitute)

    def deactivate_substitutes(self) -> None:
        """Make any substitute that the user's code has stored call the original function."""
        self._thread_id = None

    def _find_substitute(self, value: Any) -> Any:
        return self._substitutes.get(id(value), value)

    def handle_function_start(self, code: CodeType, offset: int) -> None:
        """Put the substitutes into the globals of a function of the user's that is starting."""
        origin = classify_file(code.co_filename)
        if threading.get_ident() != self._thread_id:
            return
        if origin == "bmc_pymc" and code.co_qualname == "solve_ode":
            self._recording.abort_trace("it calls solve_ode", GraphRequiredError)
        if origin != USER:
            return
        self.has_exception_handler |= has_exception_handler(code)
        namespace = sys._getframe(1).f_globals
        package_name = str(namespace.get("__name__")).partition(".")[0]
        self._package_name = self._package_name or package_name
        # Another installed package may keep the arrays that it creates.
        is_foreign = is_installed(code.co_filename) and package_name != self._package_name
        if not is_foreign and id(namespace) not in self._namespace_ids:
            self._namespace_ids.add(id(namespace))
            self._substitute_globals(namespace)

    def _substitute_globals(self, namespace: dict[str, Any]) -> None:
        for name, value in list(namespace.items()):
            if id(value) in self._substitutes:
                namespace[name] = self._substitutes[id(value)]
                self._cleanup.callback(namespace.__setitem__, name, value)
        for function in _COMPARISONS:
            if function.__name__ not in namespace:
                namespace[function.__name__] = self._substitutes[id(function)]
                self._cleanup.callback(namespace.pop, function.__name__, None)

    def _dispatch_call(
        self, handler: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if threading.get_ident() != self._thread_id:
            return function(*args, **kwargs)
        return handler(function, args, kwargs)

    def _call_numpy_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        return apply_array_function(self._recording, function, args, kwargs)

    def _call_math_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self._recording.is_constant(*args) or any(map(np.ndim, args)):
            return function(*args, **kwargs)
        self.uses_python_floats = True
        return _MATH_EQUIVALENTS[function](*args)

    def _select_extreme(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Return the result of `max` or `min`, which as in Python depends on where a NaN occurs."""
        if kwargs or not args:
            return function(*args, **kwargs)
        items = list(args[0] if len(args) == 1 else args)
        if self._recording.is_constant(*items) or any(map(np.ndim, items)):
            return function(items)
        self.uses_python_floats = True
        is_more_extreme = _COMPARISONS[function]
        return reduce(
            lambda best, item: np.where(is_more_extreme(item, best), item, best)[()], items
        )


@contextmanager
def substitute_functions(recording: TapeRecording) -> Iterator[None]:
    """Let the user's code in this context use NumPy, `math`, `max` and `min` on tracers."""
    with ExitStack() as cleanup:
        substitution = _Substitution(recording, cleanup)
        cleanup.callback(substitution.deactivate_substitutes)
        with monitor_events({EVENTS.PY_START: substitution.handle_function_start}):
            yield
    if substitution.uses_python_floats and substitution.has_exception_handler:
        # `math.sqrt(-1)` and `1 / max(k, 0.0)` raise in a plain call, but not on a tape.
        recording.abort_trace(
            "it has a `try` or `with` block, which could catch an error of `math`, `max` or `min`; "
            "use NumPy's functions"
        )
