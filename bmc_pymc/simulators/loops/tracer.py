"""Array proxies that record each operation on each of their elements on a tape.

A tracer holds a NumPy array of the registers of its elements. Indexing, assignment and reshaping
act on that array, so views and aliases behave exactly as they do in NumPy. A tracer whose registers
are all constants also works in functions that cannot be recorded.
"""

import dis
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from bmc_pymc.backend.tape.builder import Registers, TapeBuilder
from bmc_pymc.simulators.loops.array_functions import (
    ARRAY_METHOD_NAMES,
    REARRANGING_METHOD_NAMES,
    apply_array_function,
)
from bmc_pymc.simulators.loops.ufuncs import emit_ufunc
from bmc_pymc.simulators.tracer import (
    BRANCH_REASON,
    CONVERSION_REASON,
    ArrayProxy,
    Recording,
    TraceError,
)

_FLOAT64 = np.dtype(np.float64)
# A tape computes in float64, which represents booleans and small integers exactly.
_SUPPORTED_DTYPES = (_FLOAT64, np.dtype(np.int64), np.dtype(bool))
_SEQUENCE_TYPES = (list, tuple)
_STORE_OPCODES = (dis.opmap["STORE_SUBSCR"], dis.opmap["STORE_SLICE"])
_PLAIN_ASSIGNMENT_REASON = (
    "it assigns a traced value to an array that cannot hold one; create that array inside the "
    "function with np.zeros or np.array, as floats"
)


class PlainAssignmentError(TraceError):
    """The function writes a traced value into a plain NumPy array, such as a copy of a column."""


class TapeRecording(Recording):
    """The state that the tracers of one call share, and their conversions to and from registers."""

    def __init__(self, builder: TapeBuilder) -> None:
        super().__init__()
        self.builder = builder
        # Each read-only copy of a constant tracer that other code received, with its registers.
        self._exported_arrays: list[tuple[weakref.ref[np.ndarray], np.ndarray]] = []

    def get_registers(self, value: Any) -> Registers:
        """Return the registers of a tracer, or new ones for numbers, arrays and nested lists."""
        if issubclass(type(value), TapeTracer):
            return value.registers
        if isinstance(value, float | int):
            return self.builder.add_constants(float(value))
        if isinstance(value, _SEQUENCE_TYPES):
            return np.array([self.get_registers(item) for item in value], dtype=np.int64)
        is_plain = type(value) is np.ndarray or isinstance(value, np.generic | range)
        if not is_plain or np.asarray(value).dtype.kind not in "fiub":
            self.abort_trace(f"it combines a parameter with a {type(value).__name__}")
        return self.builder.add_constants(np.asarray(value))

    def wrap_registers(self, registers: Registers, dtype: Any = _FLOAT64) -> Any:
        """Return a tracer of `registers`, or a NumPy scalar for a single constant register."""
        if dtype not in _SUPPORTED_DTYPES:
            self.abort_trace(f"it computes with a parameter in {dtype}, not in float64")
        if isinstance(registers, np.ndarray):
            return _ArrayTracer(registers, dtype, self)
        if registers < 0:
            return self.builder.read_constants(registers).astype(dtype)[()]
        return _ScalarTracer(int(registers), dtype, self)

    def wrap_result(self, registers: Registers, dtype: Any = _FLOAT64) -> Any:
        """Return the result of a ufunc or a reduction, which is a scalar if it has no axis."""
        is_scalar = not isinstance(registers, np.ndarray) or not registers.ndim
        return self.wrap_registers(int(registers) if is_scalar else registers, dtype)

    def convert_to_tracer(self, value: Any) -> Any:
        """Return an array tracer of any value, which is `value` itself if it is one."""
        if type(value) is _ArrayTracer:
            return value
        return _ArrayTracer(np.asarray(self.get_registers(value)), self.get_dtype(value), self)

    def wrap_new_array(self, result: Any) -> Any:
        """Return a new float array as a tracer, which can be assigned to. Return others as is."""
        is_new_array = type(result) is np.ndarray and result.flags.writeable
        if is_new_array and result.dtype == _FLOAT64:
            return self.convert_to_tracer(result)
        return result

    def get_dtype(self, *values: Any) -> np.dtype:
        """Return the common dtype of tracers, numbers, arrays and nested lists of them."""
        dtypes = {
            item.dtype if hasattr(item, "dtype") else np.asarray(item).dtype
            for item in _iterate_leaves(values)
        }
        return np.result_type(*dtypes) if dtypes else _FLOAT64

    def has_tracer(self, *values: Any) -> bool:
        return any(issubclass(type(item), TapeTracer) for item in _iterate_leaves(values))

    def is_constant(self, *values: Any) -> bool:
        """Return whether no value, and no item of a nested list, depends on a parameter."""
        return not any(
            issubclass(type(item), TapeTracer) and item.depends_on_inputs()
            for item in _iterate_leaves(values)
        )

    def export_constants(self, value: Any) -> Any:
        """Return `value` with each tracer, which must be constant, as a read-only plain array."""
        if type(value) in _SEQUENCE_TYPES and self.has_tracer(value):
            return type(value)(map(self.export_constants, value))
        if not issubclass(type(value), TapeTracer):
            return value
        array = np.empty_like(value.registers, dtype=value.dtype)
        array[...] = self.builder.read_constants(value.registers)
        array.flags.writeable = False
        self._exported_arrays.append((weakref.ref(array), value.registers))
        return array

    def call_on_constants(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call any function, with the constant tracers among its arguments as plain arrays."""
        plain_kwargs = {name: self.export_constants(value) for name, value in kwargs.items()}
        return function(*self.export_constants(args), **plain_kwargs)

    def require_no_plain_alias(self, registers: np.ndarray) -> None:
        """Abort the trace if a plain array that should reflect a write to `registers` is in use."""
        self._exported_arrays = [pair for pair in self._exported_arrays if pair[0]() is not None]
        if any(np.may_share_memory(registers, other) for _, other in self._exported_arrays):
            self.abort_trace("it changes an array in place that a library function still refers to")


def _iterate_leaves(values: Any) -> Iterator[Any]:
    """Yield the items of nested lists and tuples."""
    for value in values:
        if issubclass(type(value), _SEQUENCE_TYPES):
            yield from _iterate_leaves(value)
        else:
            yield value


@cache
def _resolve_result_dtype(ufunc: np.ufunc, operand_dtypes: tuple[np.dtype, ...]) -> np.dtype:
    return ufunc.resolve_dtypes((*operand_dtypes, None))[-1]


class TapeTracer(ArrayProxy):
    """A proxy for a NumPy array or scalar, whose elements are the `registers` of a tape."""

    recording: TapeRecording

    def __init__(self, registers: Any, dtype: np.dtype, recording: TapeRecording) -> None:
        self.registers = registers
        self.dtype = dtype
        self.recording = recording

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.registers)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def depends_on_inputs(self) -> bool:
        registers = self.registers
        return type(registers) is int or bool((registers >= 0).any())

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        recording = self.recording
        (out, *_) = kwargs.pop("out", (None,))
        if recording.is_constant(*inputs, *kwargs.values()) and (out is None or not kwargs):
            result = recording.call_on_constants(getattr(ufunc, method), *inputs, **kwargs)
            if out is None:
                return recording.wrap_new_array(result)
        elif method != "__call__" or kwargs:
            recording.abort_trace(f"it calls {ufunc.__name__} in a form that cannot be traced")
        else:
            result = self._record_ufunc(ufunc, inputs)
        # `y += ...` rebinds y to the result if y is a scalar.
        if out is None or type(out) is _ScalarTracer:
            return result
        if type(out) is not _ArrayTracer and not recording.is_constant(result):
            recording.abort_trace(_PLAIN_ASSIGNMENT_REASON, PlainAssignmentError)
        out[...] = result
        return out

    def _record_ufunc(self, ufunc: np.ufunc, inputs: tuple[Any, ...]) -> Any:
        recording = self.recording
        recording.require_silent_errors()
        recording.operation_count += 1
        if ufunc is np.matmul:
            return apply_array_function(recording, ufunc, inputs, {})
        operands = [recording.get_registers(value) for value in inputs]
        dtypes = tuple(
            _FLOAT64 if type(value) is float else recording.get_dtype(value) for value in inputs
        )
        dtype = _resolve_result_dtype(ufunc, dtypes) if ufunc.nout == 1 else _FLOAT64
        emit = recording.builder.emit_instruction
        registers = emit_ufunc(emit, ufunc.__name__, operands, is_boolean=dtype.kind == "b")
        if registers is None:
            recording.abort_trace(f"it calls {ufunc.__name__}, which cannot be traced in a loop")
        return recording.wrap_result(registers, dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return apply_array_function(self.recording, function, args, kwargs)

    def _get_method(self, name: str) -> Any:
        recording = self.recording
        if name == "copy" and not self._is_mutable:
            return lambda: self
        if name in REARRANGING_METHOD_NAMES:
            method = getattr(np.asarray(self.registers), name)
            return lambda *args, **kwargs: recording.wrap_registers(
                method(*args, **kwargs), self.dtype
            )
        if name in ARRAY_METHOD_NAMES:
            return partial(getattr(np, name), self)
        if name.startswith("__") or self.depends_on_inputs():
            raise AttributeError(f"it uses the array attribute {name!r}")
        return getattr(recording.export_constants(self), name)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if not copy and np.dtype(dtype) == self.dtype:
            return self
        if not self.depends_on_inputs():
            plain_array = self.recording.export_constants(self)
            return self.recording.wrap_new_array(plain_array.astype(dtype))
        if not np.can_cast(self.dtype, dtype):
            self.recording.abort_trace(f"it converts a parameter to {np.dtype(dtype)}")
        registers = self.registers.copy(order="K") if self._is_mutable else self.registers
        return self.recording.wrap_registers(registers, np.dtype(dtype))

    def __getitem__(self, index: Any) -> Any:
        self._require_plain_index(index)
        return self.recording.wrap_registers(np.asarray(self.registers)[index], self.dtype)

    def _require_plain_index(self, index: Any) -> None:
        if type(index) is not int and self.recording.has_tracer(index):
            self.recording.abort_trace("it indexes by a traced value")

    def _export_array(self) -> np.ndarray:
        """Return the plain value that a conversion needs, or abort if it is not a constant."""
        if not self.depends_on_inputs():
            return self.recording.export_constants(self)
        # The caller of the conversion method is the code that triggered it.
        frame = sys._getframe(2)
        if frame.f_code.co_code[frame.f_lasti] in _STORE_OPCODES:
            self.recording.abort_trace(_PLAIN_ASSIGNMENT_REASON, PlainAssignmentError)
        self.recording.abort_trace(CONVERSION_REASON)

    def __float__(self) -> float:  # type: ignore[override]
        return float(self._export_array())

    def __int__(self) -> int:  # type: ignore[override]
        return int(self._export_array())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:  # type: ignore[override]
        return np.array(self._export_array(), dtype=dtype, copy=copy)

    def __bool__(self) -> bool:
        if self.depends_on_inputs():
            self.recording.abort_trace(BRANCH_REASON)
        return bool(self._export_array())


class _ScalarTracer(TapeTracer):
    """A tracer without `__len__` or `__iter__`, since `collections.abc` tests the real type too."""

    _is_mutable = False
    __iter__ = None

    def __hash__(self) -> NoReturn:
        self._reject_conversion()


class _ArrayTracer(TapeTracer):
    """A tracer that supports `len`, iteration and in-place operations."""

    _is_mutable = True

    @property
    def T(self) -> Any:
        return self.recording.wrap_registers(self.registers.T, self.dtype)

    def __len__(self) -> int:
        return len(self.registers)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __setitem__(self, index: Any, value: Any) -> None:
        recording = self.recording
        if self.dtype != _FLOAT64 and recording.get_dtype(value) != self.dtype:
            recording.abort_trace(f"it converts a parameter to {self.dtype}")
        is_mask = issubclass(type(index), TapeTracer) and index.dtype.kind == "b"
        if is_mask and index.shape == self.shape and not np.ndim(value):
            value = np.where(index, value, self)
            index = ...
        self._require_plain_index(index)
        new_registers = recording.get_registers(value)
        recording.require_no_plain_alias(self.registers)
        self.registers[index] = new_registers

    def fill(self, value: Any) -> None:
        self[...] = value

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(self._export_array())  # type: ignore[arg-type]
