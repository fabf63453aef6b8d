"""Record a right-hand side on a tape, along every path through its Python branches."""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from traceback import walk_stack
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from bmc_pymc.simulators.code_origin import USER, classify_file, has_exception_handler
from bmc_pymc.simulators.ode.expression import (
    CURRENT_RECORDER,
    Expression,
    ExpressionArray,
    Recorder,
    contains_symbols,
    create_filled_array,
    to_expression_array,
    to_object_array,
)
from bmc_pymc.simulators.ode.tape import TIME_NODE, OdeSystem

type RightHandSide = Callable[[Any, Any], Any]

# The maximum number of paths through the Python branches of a right-hand side, which six
# independent `if` statements reach. Each path costs one call of the right-hand side in every solve
# on plain numbers, and is evaluated in every step.
_MAX_PATH_COUNT = 64
# Functions are replaced for all threads, so recordings in different threads are serialized.
_LOCK = threading.RLock()


class RecordedSystem(NamedTuple):
    """A system, and the coefficients and tables that its tape refers to by index."""

    system: OdeSystem
    coefficients: list[Any]
    tables: list[tuple[Any, Any]]


def record_system(rhs: RightHandSide, state_count: int) -> RecordedSystem:
    """Return the tape of `rhs`. Any exception that stops the recording propagates."""
    recorder = Recorder()
    with CURRENT_RECORDER.set(recorder), _substitute_functions():
        slopes = _PathExplorer(rhs, state_count, recorder).record_paths(())
    if recorder.error:
        raise recorder.error
    system = OdeSystem(tuple(recorder.tape.nodes), tuple(slopes))
    return RecordedSystem(system, recorder.coefficients, recorder.tables)


def require_slope_shape(shape: tuple[int, ...], state_count: int) -> None:
    """Raise unless `rhs` has returned one derivative for each state."""
    if shape != (state_count,) and (shape or state_count != 1):
        raise ValueError(
            f"rhs must return one derivative for each element of initial_state, which is the "
            f"shape ({state_count},), but returned the shape {shape}"
        )


class _PathExplorer:
    """Calls `rhs` once for each path, and joins the results with `where` nodes."""

    def __init__(self, rhs: RightHandSide, state_count: int, recorder: Recorder) -> None:
        self._rhs = rhs
        self._state_count = state_count
        self._recorder = recorder
        self._path_count = 0

    def record_paths(self, first_outcomes: tuple[bool, ...]) -> list[int]:
        """Return the nodes of the slopes, for all paths that start with `first_outcomes`."""
        recorder = self._recorder
        slopes = self._record_path(first_outcomes)
        conditions = recorder.conditions
        outcomes = recorder.outcomes
        for depth in reversed(range(len(first_outcomes), len(outcomes))):
            other_slopes = self.record_paths((*outcomes[:depth], False))
            slopes = [
                recorder.tape.add_node("where", conditions[depth], if_true, if_false)
                for if_true, if_false in zip(slopes, other_slopes, strict=True)
            ]
        return slopes

    def _record_path(self, first_outcomes: tuple[bool, ...]) -> list[int]:
        recorder = self._recorder
        self._path_count += 1
        if self._path_count > _MAX_PATH_COUNT:
            recorder.abort_recording(
                f"has more than {_MAX_PATH_COUNT} paths through its Python branches; use np.where"
            )
        recorder.start_path(first_outcomes)
        state = np.empty(self._state_count, dtype=object)
        for index in range(self._state_count):
            state[index] = Expression(recorder, recorder.tape.add_node("state", attribute=index))
        result = self._rhs(Expression(recorder, TIME_NODE), state.view(ExpressionArray))
        if type(result) not in (list, tuple) or any(type(x) is not Expression for x in result):
            scalars = to_object_array(result)
            require_slope_shape(scalars.shape, self._state_count)
            result = scalars.ravel()
        require_slope_shape((len(result),), self._state_count)
        return [recorder.get_node(slope) for slope in result]


def _is_float(dtype: Any) -> bool:
    return dtype is None or np.dtype(dtype) == np.float64


def _allocate_array(fill_value: float, shape: Any, dtype: Any = None) -> Any:
    return create_filled_array(shape, fill_value) if _is_float(dtype) else None


def _fill_array(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    is_float = isinstance(fill_value, float) or contains_symbols(fill_value)
    return create_filled_array(shape, fill_value) if is_float and _is_float(dtype) else None


def _copy_array(value: Any, dtype: Any = None) -> Any:
    return to_expression_array(value) if contains_symbols(value) and _is_float(dtype) else None


def _convert_array(value: Any, dtype: Any = None) -> Any:
    is_unchanged = type(value) is ExpressionArray and _is_float(dtype)
    return value if is_unchanged else _copy_array(value, dtype)


# The constructors that NumPy does not dispatch on their arguments. Each substitute returns an
# `ExpressionArray`, or None if NumPy's own function applies.
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "zeros": partial(_allocate_array, 0.0),
    "ones": partial(_allocate_array, 1.0),
    "empty": partial(_allocate_array, np.nan),
    "full": _fill_array,
    "array": _copy_array,
    "asarray": _convert_array,
}


def _call_constructor(
    substitute: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    is_recording = CURRENT_RECORDER.get(None) is not None
    if is_recording and classify_file(sys._getframe(1).f_code.co_filename) == USER:
        array = substitute(*args, **kwargs) if kwargs.keys() <= {"dtype", "shape"} else None
        if array is not None:
            return array
    return original(*args, **kwargs)


def _call_math_function(ufunc: np.ufunc, original: Callable[..., Any], *args: Any) -> Any:
    is_recorded = len(args) == ufunc.nin and any(type(value) is Expression for value in args)
    if not is_recorded:
        return original(*args)
    # `math.sqrt(-1)` raises in a plain call, but gives NaN on a tape.
    rhs_frames = takewhile(
        lambda frame: frame.f_code is not _PathExplorer._record_path.__code__,
        (frame for frame, _ in walk_stack(sys._getframe(1))),
    )
    if any(has_exception_handler(frame.f_code) for frame in rhs_frames):
        CURRENT_RECORDER.get().abort_recording(
            f"has a `try` or `with` block that could catch an error of math.{original.__name__}; "
            "use NumPy's functions"
        )
    return ufunc(*args)


_MATH_NAMES = ("exp", "log", "sqrt", "pow", "fabs", "sin", "cos", "tanh")
# The substitute of each function, which takes the original function before its own arguments.
_SUBSTITUTES: dict[tuple[ModuleType, str], Callable[..., Any]] = {
    **{(np, name): partial(_call_constructor, create) for name, create in _CONSTRUCTORS.items()},
    **{(math, name): partial(_call_math_function, getattr(np, name)) for name in _MATH_NAMES},
}


@contextmanager
def _substitute_functions() -> Iterator[None]:
    """Within the block, let `np.zeros`, `math.exp` and the like work with expressions.

    The substitutes call the original functions for other threads and for library code.
    """
    with _LOCK:
        originals = {key: getattr(*key) for key in _SUBSTITUTES}
        try:
            for key, substitute in _SUBSTITUTES.items():
                setattr(*key, partial(substitute, originals[key]))
            yield
        finally:
            for key, original in originals.items():
                setattr(*key, original)
