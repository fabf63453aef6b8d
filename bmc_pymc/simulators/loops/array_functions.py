"""NumPy's functions other than ufuncs, on the tracers of a tape.

Each implementation takes the recording, and then the arguments of the NumPy function.
"""

from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from inspect import Signature, signature
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

import bmc_pymc.backend.tape.opcodes as opcodes
from bmc_pymc.simulators.loops.ufuncs import emit_selection

if TYPE_CHECKING:
    from bmc_pymc.simulators.loops.tracer import TapeRecording


def _get_numpy_functions(names: str) -> set[Any]:
    return {getattr(np, name) for name in names.split()}


REARRANGING_METHOD_NAMES = ("copy", "flatten", "ravel", "reshape", "squeeze", "transpose")
ARRAY_METHOD_NAMES = ("sum", "prod", "mean", "max", "min", "cumsum", "cumprod", "clip", "dot")
# Functions that only select or move the elements of their first argument, which is an array. They
# are applied to the registers of that array.
_REARRANGING_FUNCTIONS = _get_numpy_functions(
    "atleast_1d atleast_2d broadcast_to copy delete expand_dims flip moveaxis ravel repeat reshape "
    "roll squeeze tile transpose"
)
# Functions that join a list of arrays. They are applied to the registers of those arrays.
_JOINING_FUNCTIONS = _get_numpy_functions("column_stack concatenate hstack stack vstack")
# Functions that return a new array. It becomes a tracer, so that the caller can assign to it.
_CONSTRUCTORS = _get_numpy_functions(
    "arange array copy empty empty_like eye full full_like linspace ones ones_like zeros zeros_like"
)
_SHAPE_FUNCTIONS = _get_numpy_functions("ndim shape size")


def _build_array(recording: TapeRecording, value: Any, dtype: Any = None) -> Any:
    tracer = recording.convert_to_tracer(value)
    return tracer.astype(tracer.dtype if dtype is None else dtype)


def _convert_to_array(recording: TapeRecording, value: Any, dtype: Any = None) -> Any:
    tracer = recording.convert_to_tracer(value)
    return tracer.astype(tracer.dtype if dtype is None else dtype, copy=False)


def _build_full(recording: TapeRecording, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return np.broadcast_to(_convert_to_array(recording, fill_value, dtype), shape).copy()


def _build_like(name: str, recording: TapeRecording, template: Any, dtype: Any = None) -> Any:
    """Follow `np.zeros_like` or the similar function `name`, which ignores `template`'s values."""
    tracer = recording.convert_to_tracer(template)
    plain_template = np.empty_like(tracer.registers, dtype=tracer.dtype)
    return recording.wrap_new_array(getattr(np, name)(plain_template, dtype))


def _build_full_like(
    recording: TapeRecording, template: Any, fill_value: Any, dtype: Any = None
) -> Any:
    result = _build_like("zeros_like", recording, template, dtype)
    result[...] = fill_value
    return result


def _build_linspace(recording: TapeRecording, start: Any, stop: Any, num: int = 50) -> Any:
    fractions = np.linspace(0, 1, num).reshape(-1, *[1] * np.ndim(stop - start))
    return start * (1 - fractions) + stop * fractions


def _build_append(recording: TapeRecording, array: Any, values: Any, axis: Any = None) -> Any:
    registers = np.append(recording.get_registers(array), recording.get_registers(values), axis)
    return recording.wrap_registers(registers, recording.get_dtype(array, values))


def _build_where(recording: TapeRecording, condition: Any, if_true: Any, if_false: Any) -> Any:
    branches = [recording.get_registers(if_true), recording.get_registers(if_false)]
    if recording.is_constant(condition):
        registers = np.where(recording.export_constants(condition), *branches)
    else:
        emit = recording.builder.emit_instruction
        registers = np.asarray(emit_selection(emit, recording.get_registers(condition), *branches))
    return recording.wrap_registers(registers, recording.get_dtype(if_true, if_false))


def _build_select(recording: TapeRecording, conditions: Any, choices: Any, default: Any = 0) -> Any:
    result = default
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        result = _build_where(recording, condition, choice, result)
    return result


def _build_clip(
    recording: TapeRecording,
    x: Any,
    min: Any = None,
    max: Any = None,
    *,
    a_min: Any = None,
    a_max: Any = None,
) -> Any:
    """Follow `np.clip`, which has two names for each bound."""
    lower = a_min if min is None else min
    upper = a_max if max is None else max
    bounded_below = np.positive(x) if lower is None else np.maximum(x, lower)
    return bounded_below if upper is None else np.minimum(bounded_below, upper)


def _accumulate_registers(
    opcode: int, recording: TapeRecording, x: Any, axis: int | None
) -> np.ndarray:
    """Return the registers of `opcode` accumulated along `axis`, which becomes axis 0."""
    registers = np.asarray(recording.get_registers(x))
    registers = registers.ravel() if axis is None else np.moveaxis(registers, axis, 0)
    operands = registers.tolist() if registers.ndim == 1 else list(registers)
    emit = partial(recording.builder.emit_instruction, opcode)
    return np.array(list(accumulate(operands, emit)), dtype=np.int64).reshape(registers.shape)


def _get_reduced_dtype(opcode: int, recording: TapeRecording, x: Any) -> np.dtype:
    """Return the dtype of a reduction of `x`, in which a sum or product of booleans is integer."""
    is_arithmetic = opcode in (opcodes.ADD, opcodes.MULTIPLY)
    return recording.get_dtype(x, 0) if is_arithmetic else recording.get_dtype(x)


def _build_reduction(opcode: int, recording: TapeRecording, x: Any, axis: int | None = None) -> Any:
    registers = _accumulate_registers(opcode, recording, x, axis)[-1]
    return recording.wrap_result(registers, _get_reduced_dtype(opcode, recording, x))


def _build_accumulation(
    opcode: int, recording: TapeRecording, x: Any, axis: int | None = None
) -> Any:
    registers = np.moveaxis(_accumulate_registers(opcode, recording, x, axis), 0, axis or 0)
    return recording.wrap_registers(registers.copy(), _get_reduced_dtype(opcode, recording, x))


def _build_mean(recording: TapeRecording, x: Any, axis: int | None = None) -> Any:
    x = recording.convert_to_tracer(x)
    return np.sum(x, axis) / (x.size if axis is None else x.shape[axis])


def _build_diff(recording: TapeRecording, x: Any, *, axis: int = -1, prepend: Any = None) -> Any:
    x = np.moveaxis(_convert_to_array(recording, x), axis, 0)
    if prepend is not None:
        x = np.concatenate([_build_full(recording, (1, *x.shape[1:]), prepend), x])
    return np.moveaxis(x[1:] - x[:-1], 0, axis)


def _build_trapezoid(recording: TapeRecording, y: Any, x: Any = None, dx: Any = 1.0) -> Any:
    y = recording.convert_to_tracer(y)
    widths = dx if x is None else _build_diff(recording, x)
    return np.sum(widths * (y[..., 1:] + y[..., :-1]) / 2, axis=-1)


def _build_matrix_product(recording: TapeRecording, a: Any, b: Any) -> Any:
    a = recording.convert_to_tracer(a)
    b = recording.convert_to_tracer(b)
    if not {a.ndim, b.ndim} <= {1, 2}:
        recording.abort_trace(
            "it takes a matrix product of arrays that are not vectors or matrices"
        )
    return np.sum(a * b, axis=-1) if b.ndim == 1 else np.sum(a[..., None] * b, axis=-2)


def _build_outer(recording: TapeRecording, a: Any, b: Any) -> Any:
    return recording.convert_to_tracer(a).reshape(-1, 1) * recording.convert_to_tracer(b).ravel()


def _build_polyval(recording: TapeRecording, coefficients: Any, x: Any) -> Any:
    x = recording.convert_to_tracer(x)
    total = np.zeros(x.shape)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


def _build_interp(
    recording: TapeRecording, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None
) -> Any:
    x, xp, fp = (recording.convert_to_tracer(value) for value in (x, xp, fp))
    if len(xp) == 1:
        inside = fp[0]
    elif recording.is_constant(x, xp):
        inside = _interpolate_at_constants(recording, np.asarray(x), np.asarray(xp), fp)
    else:
        # The segment is unknown until the tape runs, so each one is evaluated and masked.
        column = x[..., None]
        lines = fp[:-1] + (column - xp[:-1]) * (np.diff(fp) / np.diff(xp))
        is_outside = np.logical_or(column < xp[:-1], column >= xp[1:])
        inside = np.sum(_build_where(recording, is_outside, 0.0, lines), axis=-1)
    result = _build_where(recording, x >= xp[-1], fp[-1], inside)
    result = _build_where(recording, x > xp[-1], fp[-1] if right is None else right, result)
    return _build_where(recording, x < xp[0], fp[0] if left is None else left, result)[()]


def _interpolate_at_constants(
    recording: TapeRecording, x: np.ndarray, xp: np.ndarray, fp: Any
) -> Any:
    """Return the line through the two points of `(xp, fp)` that are nearest to each `x`."""
    segments = np.clip(np.searchsorted(xp, x, side="right") - 1, 0, len(xp) - 2)
    fractions = (x - xp[segments]) / np.diff(xp)[segments]
    lines = fp[segments] + fractions * np.diff(fp)[segments]
    return _build_where(recording, fractions == 0, fp[segments], lines)


_IMPLEMENTATIONS_BY_NAME: dict[str, Callable[..., Any]] = {
    "array": _build_array,
    "asarray": _convert_to_array,
    "full": _build_full,
    "full_like": _build_full_like,
    "zeros_like": partial(_build_like, "zeros_like"),
    "ones_like": partial(_build_like, "ones_like"),
    "empty_like": partial(_build_like, "empty_like"),
    "linspace": _build_linspace,
    "append": _build_append,
    "where": _build_where,
    "select": _build_select,
    "clip": _build_clip,
    "sum": partial(_build_reduction, opcodes.ADD),
    "prod": partial(_build_reduction, opcodes.MULTIPLY),
    "max": partial(_build_reduction, opcodes.MAXIMUM),
    "amax": partial(_build_reduction, opcodes.MAXIMUM),
    "min": partial(_build_reduction, opcodes.MINIMUM),
    "amin": partial(_build_reduction, opcodes.MINIMUM),
    "cumsum": partial(_build_accumulation, opcodes.ADD),
    "cumprod": partial(_build_accumulation, opcodes.MULTIPLY),
    "mean": _build_mean,
    "diff": _build_diff,
    "trapezoid": _build_trapezoid,
    "dot": _build_matrix_product,
    "matmul": _build_matrix_product,
    "outer": _build_outer,
    "polyval": _build_polyval,
    "interp": _build_interp,
}
_IMPLEMENTATIONS = {getattr(np, name): each for name, each in _IMPLEMENTATIONS_BY_NAME.items()}
# The functions that have to be intercepted, because NumPy does not dispatch on a tracer in a list,
# or because they create arrays. A ufunc such as `matmul` has attributes that a substitute lacks.
INTERCEPTED_FUNCTIONS = [
    function
    for function in _CONSTRUCTORS.union(
        _IMPLEMENTATIONS, _REARRANGING_FUNCTIONS, _JOINING_FUNCTIONS
    )
    if not isinstance(function, np.ufunc)
]


@cache
def _get_signature(implementation: Callable[..., Any]) -> Signature:
    return signature(implementation, annotation_format=Format.FORWARDREF)


def apply_array_function(
    recording: TapeRecording, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Return the result of a NumPy function, any of whose arguments may be or contain tracers."""
    has_tracer = recording.has_tracer(*args, *kwargs.values())
    if function in _SHAPE_FUNCTIONS:
        return function(recording.get_registers(args[0]), *args[1:], **kwargs)
    # A call with `out` or `copy` could return an alias of an argument, so its result must not
    # become a tracer.
    has_memory_options = not {"out", "copy"}.isdisjoint(kwargs)
    if has_tracer and not has_memory_options and "dtype" not in kwargs:
        if function in _REARRANGING_FUNCTIONS:
            registers = function(recording.get_registers(args[0]), *args[1:], **kwargs)
            return recording.wrap_registers(registers, recording.get_dtype(args[0]))
        if function in _JOINING_FUNCTIONS:
            registers = function(list(map(recording.get_registers, args[0])), *args[1:], **kwargs)
            return recording.wrap_registers(registers, recording.get_dtype(args[0]))
    is_tracer_conversion = has_tracer and function is np.asarray
    if recording.is_constant(*args, *kwargs.values()) and not is_tracer_conversion:
        result = recording.call_on_constants(function, *args, **kwargs)
        creates_array = function in _CONSTRUCTORS or (has_tracer and function in _IMPLEMENTATIONS)
        return (
            recording.wrap_new_array(result) if creates_array and not has_memory_options else result
        )
    if function not in _IMPLEMENTATIONS:
        recording.abort_trace(f"it calls {function.__name__}, which cannot be traced in a loop")
    implementation = _IMPLEMENTATIONS[function]
    try:
        _get_signature(implementation).bind(recording, *args, **kwargs)
    except TypeError:
        recording.abort_trace(f"it calls {function.__name__} in a form that cannot be traced")
    return implementation(recording, *args, **kwargs)
