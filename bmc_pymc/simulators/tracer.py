"""Tracers: array proxies that record a NumPy function as a PyTensor graph.

An operation that cannot be recorded exactly, such as a Python branch on a traced value, raises
`TraceError`. A test of a tracer's type either has the result that it has for the plain value, or
stops the trace.
"""

import math
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from types import BuiltinFunctionType, CodeType
from typing import Any, NoReturn, Self

import numpy as np
import pytensor.tensor as pt
from numpy.lib.mixins import NDArrayOperatorsMixin
from pytensor.graph.basic import Variable

from bmc_pymc.backend.pytensor_adapter import register_tensor_conversion
from bmc_pymc.simulators.code_origin import GRAPH_PACKAGES, USER, classify_caller, classify_file
from bmc_pymc.simulators.monitoring import EVENTS, monitor_events
from bmc_pymc.simulators.snapshot import Snapshot

# A longer graph takes longer to compile than a black box to sample. A long loop is recorded on a
# tape instead, by the package `loops`.
_MAX_OPERATION_COUNT = 1_500
BRANCH_REASON = "it branches on a parameter (`if`, `while`, `and`); use np.where"
CONVERSION_REASON = "it needs a parameter as a plain number or array"


class TraceError(TypeError):
    """The function does something that a graph cannot express."""


@dataclass
class Recording:
    """The state that the tracers of one call share.

    `resolve_branch` returns the outcome of a Python branch on a traced condition. Without it, such
    a branch stops the trace.

    Use it as a context manager around the call. On exit it rolls back the user's state, and raises
    any `TraceError` again that the user's function has caught.
    """

    resolve_branch: Callable[[Variable], bool] | None = None
    operation_count: int = field(default=0, init=False)
    _trace_error: TraceError | None = field(default=None, init=False)
    _cleanup: ExitStack = field(default_factory=ExitStack, init=False)
    _thread_id: int = field(default_factory=threading.get_ident, init=False)

    def abort_trace(self, reason: str, error_type: type[TraceError] = TraceError) -> NoReturn:
        """Raise a `TraceError`, and store it in case the user's function catches it."""
        self._trace_error = error_type(reason)
        raise self._trace_error

    def require_silent_errors(self) -> None:
        """Abort the trace if a plain call would raise an exception in place of returning NaN."""
        if "raise" in np.geterr().values():
            self.abort_trace("it sets NumPy to raise floating-point errors")

    def invalidate_array(self, array: np.ndarray) -> None:
        """Fill a NumPy array that was the target of a traced in-place operation with NaN.

        It cannot hold the traced result, so any later use has to give a visibly wrong output. Its
        content is restored on exit.
        """
        self._cleanup.callback(np.copyto, array, array.copy())
        array[...] = np.nan

    def preserve_state(self, function: Callable[..., Any]) -> None:
        """On exit, undo all changes to the objects that `function` can reach."""
        self._cleanup.callback(Snapshot(function, (ArrayProxy, Variable)).restore_state)

    def monitor_type_tests(self) -> AbstractContextManager[None]:
        """Return a context that watches the user's code for tests that bypass the tracers."""
        return monitor_events(
            {EVENTS.CALL: self._check_call, EVENTS.EXCEPTION_HANDLED: self._check_handler}
        )

    def _check_call(self, code: CodeType, offset: int, function: Any, argument: Any) -> None:
        """Fail the trace if user code passes a tracer to a function that sees its real type."""
        if function is map and argument is type and threading.get_ident() == self._thread_id:
            function = type
        elif not issubclass(type(argument), ArrayProxy) or not _reads_real_type(function):
            return
        if classify_caller(sys._getframe(1)) not in (*GRAPH_PACKAGES, "numpy"):
            self._trace_error = TraceError(
                f"it passes a parameter or column to {function.__name__}(), which can tell a "
                "traced value from a plain one; use isinstance"
            )

    def _check_handler(self, code: CodeType, offset: int, error: BaseException) -> None:
        """Fail the trace if user code catches a `TypeError`, which a tracer may have caused."""
        is_user_code = classify_file(code.co_filename) == USER
        if (
            is_user_code
            and isinstance(error, TypeError)
            and threading.get_ident() == self._thread_id
        ):
            self._trace_error = self._trace_error or TraceError(
                f"it catches a TypeError that a plain call may not raise: {error}"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: Any, *_: Any) -> None:
        self._cleanup.close()
        if self._trace_error and exception_type is None:
            raise self._trace_error


def _reads_real_type(function: Any) -> bool:
    """Return whether a function is `type`, or compiled code that does not dispatch to tracers."""
    if function is type:
        return True
    if type(function) is BuiltinFunctionType or "cython_function" in type(function).__name__:
        package = (function.__module__ or "builtins").partition(".")[0]
        return package != "numpy" and package not in sys.stdlib_module_names
    return False


def as_tensor(value: Any) -> Any:
    """Convert a tracer, array, number or sequence of them to a tensor.

    Numbers become float64, because PyTensor would store small integers and floats in fewer bits.
    """
    if isinstance(value, Tracer):
        return value.tensor
    if isinstance(value, Variable):
        return value
    if isinstance(value, list | tuple) and any(
        isinstance(item, Tracer | Variable) for item in value
    ):
        return pt.stack([as_tensor(item) for item in value])
    array = np.array(value)
    return pt.constant(array if array.dtype == bool else array.astype(float, casting="same_kind"))


def _convert_to_boolean(x: Variable) -> Variable:
    return x if x.dtype == "bool" else pt.neq(x, 0)


_IDENTICALLY_NAMED_UFUNCS = (
    "add exp exp2 expm1 log log2 log10 log1p sqrt square sin cos tan arcsin arccos arctan "
    "arctan2 sinh cosh tanh arcsinh arccosh arctanh maximum minimum sign floor ceil trunc "
    "deg2rad rad2deg logaddexp reciprocal matmul isnan isinf invert bitwise_and bitwise_or "
    "bitwise_xor erf erfc erfcx erfinv gamma gammaln expit"
)
_UFUNCS: dict[str, Callable[..., Variable]] = {
    **{name: getattr(pt, name) for name in _IDENTICALLY_NAMED_UFUNCS.split()},
    "subtract": pt.sub,
    "multiply": pt.mul,
    "divide": pt.true_div,
    "floor_divide": pt.int_div,
    "remainder": pt.mod,
    "power": pt.pow,
    "float_power": pt.pow,
    "negative": pt.neg,
    "positive": lambda x: x,
    "absolute": pt.abs,
    "fabs": pt.abs,
    "radians": pt.deg2rad,
    "degrees": pt.rad2deg,
    "cbrt": lambda x: pt.sign(x) * pt.abs(x) ** np.float64(1 / 3),
    "hypot": lambda x, y: pt.sqrt(x**2 + y**2),
    "heaviside": lambda x, at_zero: pt.switch(pt.eq(x, 0), at_zero, x > 0),
    "ndtr": lambda x: 0.5 * pt.erfc(-x / np.sqrt(2.0)),
    "less": pt.lt,
    "less_equal": pt.le,
    "greater": pt.gt,
    "greater_equal": pt.ge,
    "equal": pt.eq,
    "not_equal": pt.neq,
    "logical_and": lambda x, y: _convert_to_boolean(x) & _convert_to_boolean(y),
    "logical_or": lambda x, y: _convert_to_boolean(x) | _convert_to_boolean(y),
    "logical_not": lambda x: ~_convert_to_boolean(x),
}


def _build_clip(
    x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    """Follow `np.clip`, in which the upper bound takes precedence if the bounds cross."""
    x = as_tensor(x)
    for lower in (a_min, min):
        if lower is not None:
            x = pt.maximum(x, as_tensor(lower))
    for upper in (a_max, max):
        if upper is not None:
            x = pt.minimum(x, as_tensor(upper))
    return x


def _build_select(conditions: Any, choices: Any, default: Any = 0) -> Variable:
    result = as_tensor(default)
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        result = pt.switch(as_tensor(condition), as_tensor(choice), result)
    return result


def _build_polyval(coefficients: Any, x: Any) -> Variable:
    """Follow `np.polyval`, by Horner's method."""
    x = as_tensor(x)
    first, *remaining_coefficients = map(as_tensor, coefficients)
    return reduce(
        lambda total, coefficient: total * x + coefficient,
        remaining_coefficients,
        pt.fill(x, first),
    )


def _convert_all_arguments(function: Callable[..., Variable]) -> Callable[..., Variable]:
    """Wrap `function` so that it receives every argument as a tensor."""
    return lambda *arrays: function(*map(as_tensor, arrays))


def _convert_first_argument(function: Callable[..., Variable]) -> Callable[..., Variable]:
    """Wrap `function` so that it receives its first argument as a tensor."""
    return lambda array, *args, **kwargs: function(as_tensor(array), *args, **kwargs)


_REDUCTIONS = ("sum", "prod", "mean", "max", "min", "cumsum", "cumprod", "all", "any", "std")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: _convert_first_argument(getattr(pt, name))
        for name in (*_REDUCTIONS, "diff", "reshape")
    },
    "ravel": _convert_all_arguments(pt.flatten),
    "amax": _convert_first_argument(pt.max),
    "amin": _convert_first_argument(pt.min),
    "where": _convert_all_arguments(pt.switch),
    "dot": _convert_all_arguments(pt.dot),
    "outer": _convert_all_arguments(pt.outer),
    "interp": _convert_all_arguments(pt.interp),
    "copy": as_tensor,
    "clip": _build_clip,
    "select": _build_select,
    "polyval": _build_polyval,
    "zeros_like": lambda x, dtype=float: pt.zeros_like(as_tensor(x), np.dtype(dtype).name),
    "ones_like": lambda x, dtype=float: pt.ones_like(as_tensor(x), np.dtype(dtype).name),
    "full_like": lambda x, value, dtype=float: pt.fill(as_tensor(x), as_tensor(value)),
    "stack": lambda arrays, axis=0: pt.stack(list(map(as_tensor, arrays)), axis),
    "concatenate": lambda arrays, axis=0: pt.concatenate(list(map(as_tensor, arrays)), axis),
}


# NumPy functions that return an array even for scalar arguments.
_ARRAY_CONSTRUCTORS = ("where", "select", "copy", "zeros_like", "ones_like", "full_like")
# NumPy functions that always return an array, which may share memory with their argument.
_RESHAPING_FUNCTIONS = ("ravel", "reshape")
_ALIASED_WRITE_REASON = "it changes an array in place that may share memory with another"


@dataclass
class _View:
    """The origin of a tracer that aliases `base[index]`, or a reshaped `base` if `index` is None.

    `base_tensor` is the tensor that `base` held when the view was last updated.
    """

    base: Tracer
    base_tensor: Variable
    index: tuple[Any, ...] | None


class InnerTracer:
    """The base of proxies that record an inner function, such as the right-hand side of an ODE.

    They handle every NumPy operation that combines them with a `Tracer`.
    """


class ArrayProxy(NDArrayOperatorsMixin):
    """The base of the objects that a trace passes to the user's function in place of NumPy values.

    Outside the graph libraries it has the `__class__` and the attributes of the plain value, so
    `isinstance`, `hasattr`, `match` and `singledispatch` select the code that a plain call runs.
    A subclass defines `dtype`, `shape` and `_get_method`, which returns any other attribute of the
    plain value or raises `AttributeError`.
    """

    recording: Recording
    # Whether the plain value is an array, and not a NumPy scalar.
    _is_mutable: bool

    def __getattribute__(self, name: str) -> Any:
        if classify_caller(sys._getframe(1)) in GRAPH_PACKAGES:
            with suppress(AttributeError):
                return super().__getattribute__(name)
            return self._get_method(name)
        plain_type = np.ndarray if self._is_mutable else self.dtype.type
        if name == "__class__":
            return plain_type
        if not any(name in vars(base) for base in plain_type.__mro__):
            raise AttributeError(f"{plain_type.__name__!r} object has no attribute {name!r}")
        with suppress(AttributeError):
            return getattr(self, name)
        self.recording.abort_trace(f"it uses the array attribute {name!r}")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _reject_conversion(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.recording.abort_trace(CONVERSION_REASON)

    __float__ = __int__ = __index__ = __round__ = __array__ = _reject_conversion
    # A wrapper around an executable would otherwise write a placeholder into its input file.
    __str__ = __format__ = __reduce_ex__ = _reject_conversion


class Tracer(ArrayProxy):
    """A proxy for a NumPy array or scalar that records each operation in `tensor`.

    As in NumPy, an in-place operation is visible through every alias and slice of the array.

    Parameters
    ----------
    is_array
        Whether a scalar `tensor` stands for a 0-d array rather than a NumPy scalar.
    is_per_row
        Whether a scalar `tensor` stands for one value for each row, as in a vectorized call.
    """

    def __new__(
        cls,
        tensor: Variable,
        recording: Recording,
        is_array: bool = False,
        is_per_row: bool = False,
    ) -> Tracer:
        return super().__new__(
            _ArrayTracer if is_array or is_per_row or tensor.ndim else _ScalarTracer
        )

    def __init__(
        self,
        tensor: Variable,
        recording: Recording,
        is_array: bool = False,
        is_per_row: bool = False,
    ) -> None:
        self._tensor = tensor
        self.recording = recording
        self._is_mutable = type(self) is _ArrayTracer
        self._is_per_row = is_per_row and not tensor.ndim
        self._view: _View | None = None

    @property
    def tensor(self) -> Variable:
        """The current value, which for a view reflects in-place changes of its base."""
        if (view := self._view) and view.base.tensor is not view.base_tensor:
            if view.index is None:
                self.recording.abort_trace(_ALIASED_WRITE_REASON)
            view.base_tensor = view.base.tensor
            self._tensor = view.base_tensor[view.index]
        return self._tensor

    def _assign_in_place(self, tensor: Variable) -> None:
        """Replace this tracer's value, and propagate the change to the array that it views."""
        tensor = self._record_operation(tensor).tensor
        if (view := self._view) is None:
            self._tensor = tensor
        elif view.index is None:
            self.recording.abort_trace(_ALIASED_WRITE_REASON)
        else:
            view.base._assign_in_place(view.base.tensor[view.index].set(tensor))

    def _record_operation(
        self, tensor: Variable, is_array: bool = False, is_per_row: bool = False
    ) -> Tracer:
        """Count an operation, and return a tracer for its result."""
        self.recording.require_silent_errors()
        self.recording.operation_count += 1
        if self.recording.operation_count > _MAX_OPERATION_COUNT:
            self.recording.abort_trace(f"it takes more than {_MAX_OPERATION_COUNT:,} operations")
        return Tracer(tensor, self.recording, is_array, is_per_row)

    def wrap_elementwise_result(self, tensor: Variable, operands: Any) -> Tracer:
        """Return a tracer of `tensor`, which is an elementwise function of `operands`."""
        return self._record_operation(tensor, is_per_row=_is_any_per_row(operands))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(value, InnerTracer) for value in inputs):
            return NotImplemented
        (out, *_) = kwargs.pop("out", (None,))
        if method != "__call__" or kwargs or ufunc.__name__ not in _UFUNCS:
            self.recording.abort_trace(
                f"it calls {ufunc.__name__}, which has no PyTensor form here"
            )
        result = self._build_tensor(_convert_all_arguments(_UFUNCS[ufunc.__name__]), *inputs)
        if out is None and any(isinstance(value, Variable) for value in inputs):
            # In a plain call too, arithmetic with a tensor gives a tensor.
            return result
        if isinstance(out, Tracer) and out._is_mutable:
            result = result if result.ndim == out.tensor.ndim else pt.fill(out.tensor, result)
            out._assign_in_place(result.astype(out.tensor.dtype))
            return out
        # `y += ...` rebinds y to the result, if y was a number or a plain array.
        if isinstance(out, np.ndarray):
            self.recording.invalidate_array(out)
        return self.wrap_elementwise_result(result, inputs)

    def _build_tensor(
        self, function: Callable[..., Variable], *args: Any, **kwargs: Any
    ) -> Variable:
        """Call a PyTensor function, and abort the trace if it raises.

        A plain call may not raise the same exception, so the user's code must not be able to handle
        it.
        """
        try:
            return function(*args, **kwargs)
        except TraceError:
            raise
        except Exception as error:
            summary = str(error).strip().partition("\n")[0]
            self.recording.abort_trace(f"an operation has no PyTensor form here: {summary}")

    def _call_array_function(self, name: str, *args: Any, **kwargs: Any) -> Tracer:
        tensor = self._build_tensor(_FUNCTIONS[name], *args, **kwargs)
        is_per_row = name not in _REDUCTIONS and _is_any_per_row(args)
        result = self._record_operation(
            tensor, name in _ARRAY_CONSTRUCTORS + _RESHAPING_FUNCTIONS, is_per_row
        )
        if name in _RESHAPING_FUNCTIONS and args[0]._is_mutable:
            result._view = _View(args[0], args[0].tensor, None)
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(value_type, InnerTracer) for value_type in types):
            return NotImplemented
        if function in (np.ndim, np.shape, np.size) and len(args) == 1 and not kwargs:
            return getattr(self, function.__name__)
        if function.__name__ not in _FUNCTIONS or function.__module__ != "numpy":
            self.recording.abort_trace(
                f"it calls {function.__name__}, which has no PyTensor form here"
            )
        return self._call_array_function(function.__name__, *args, **kwargs)

    def _get_method(self, name: str) -> Any:
        if name not in (*_REDUCTIONS, *_RESHAPING_FUNCTIONS, "clip", "copy", "dot"):
            raise AttributeError(f"it uses the array attribute {name!r}")
        if name == "copy" and not self._is_mutable:
            return lambda: self
        return partial(self._call_array_function, name, self)

    def __getitem__(self, index: Any) -> Tracer:
        index_parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, Tracer) for part in index_parts):
            self.recording.abort_trace("it indexes by a traced value")
        if self._is_per_row:
            self.recording.abort_trace("it indexes a parameter that has one value a row")
        result = self._record_operation(self.tensor[index])
        if self._is_mutable and result._is_mutable and not any(map(np.ndim, index_parts)):
            result._view = _View(self, self.tensor, index_parts)
        return result

    def __setitem__(self, index: Any, value: Any) -> None:
        value = as_tensor(value)
        if not isinstance(index, Tracer):
            self._assign_in_place(self.tensor[index].set(value))
        elif index.tensor.dtype != "bool" or value.ndim:
            self.recording.abort_trace("it indexes by a traced value")
        else:
            self._assign_in_place(pt.switch(index.tensor, value, self.tensor))

    def astype(self, dtype: Any) -> Tracer:
        tensor = self._build_tensor(self.tensor.astype, np.dtype(dtype).name)
        return self._record_operation(tensor, self._is_mutable, self._is_per_row)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._tensor.dtype)

    @property
    def ndim(self) -> int:
        return 1 if self._is_per_row else self._tensor.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        if self._is_per_row or None in self.tensor.type.shape:
            self.recording.abort_trace("it asks for the length of an array")
        return self.tensor.type.shape

    def __bool__(self) -> bool:
        if self.recording.resolve_branch is None or self.tensor.ndim:
            self.recording.abort_trace(BRANCH_REASON)
        return self.recording.resolve_branch(_convert_to_boolean(self.tensor))


class _ScalarTracer(Tracer):
    """A tracer without `__len__` or `__iter__`, since `collections.abc` tests the real type too."""

    __iter__ = None
    __hash__ = Tracer._reject_conversion


class _ArrayTracer(Tracer):
    """A tracer that supports `len`, iteration and in-place operations."""

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    __buffer__ = Tracer._reject_conversion


def _is_any_per_row(values: Any) -> bool:
    return any(isinstance(value, Tracer) and value._is_per_row for value in values)


register_tensor_conversion(Tracer, lambda tracer: tracer.tensor)
