"""The proxies for `t` and the state, which record a right-hand side on a tape.

They are not PyTensor variables, because every plain call records its right-hand side again, and
building one PyTensor node takes longer than a whole solve.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any, NoReturn

import numpy as np
from pytensor.graph.basic import Variable

from bmc_pymc.simulators.ode.operations import (
    UFUNC_BUILDERS,
    Builder,
    build_integer_power,
    build_interpolation,
)
from bmc_pymc.simulators.ode.tape import Tape
from bmc_pymc.simulators.tracer import InnerTracer, Tracer

# The largest integer exponent computed by repeated multiplication, which is then faster than `pow`.
_MAX_INTEGER_EXPONENT = 16
# The maximum number of branches on one path. A loop with a condition on the state would never end.
_MAX_BRANCH_COUNT = 64


class UnrecordableError(TypeError):
    """The right-hand side does something that a tape cannot express."""


class Recorder:
    """The state of recording one right-hand side, which is called once for each of its paths.

    Attributes
    ----------
    coefficients
        The scalars that the right-hand side has read: numbers, tracers of the simulator's trace, or
        tensors.
    tables
        The knots and the values of each call of `np.interp`.
    conditions, outcomes
        The node of each Python branch on the current path, and the way that the branch went.
    error
        The reason why the recording is invalid, which is kept in case the user's code catches it.
    """

    def __init__(self) -> None:
        self.tape = Tape()
        self.coefficients: list[Any] = []
        self.tables: list[tuple[Any, Any]] = []
        self.error: UnrecordableError | None = None
        self._indices_by_position: dict[tuple[Any, ...], int] = {}
        self.start_path(())

    def start_path(self, first_outcomes: tuple[bool, ...]) -> None:
        """Prepare for a call whose first branches have `first_outcomes`. Later ones are true."""
        self.conditions: list[int] = []
        self.outcomes: tuple[bool, ...] = ()
        self._first_outcomes = first_outcomes
        self._read_count = 0

    def resolve_branch(self, condition: int) -> bool:
        if condition in self.conditions:
            return self.outcomes[self.conditions.index(condition)]
        depth = len(self.outcomes)
        if depth == _MAX_BRANCH_COUNT:
            self.abort_recording(f"branches on t or the state over {_MAX_BRANCH_COUNT} times")
        outcome = self._first_outcomes[depth] if depth < len(self._first_outcomes) else True
        self.conditions.append(condition)
        self.outcomes += (outcome,)
        return outcome

    def abort_recording(self, reason: str) -> NoReturn:
        self.error = UnrecordableError(reason)
        raise self.error

    def store_input(self, inputs: list[Any], value: Any) -> int:
        """Return the index of `value` in `inputs`, which is `coefficients` or `tables`.

        Inputs are identified by their position on the path. Comparing values would make the tape
        depend on the parameters.
        """
        self._read_count += 1
        position = (self._read_count, self.outcomes)
        index = self._indices_by_position.setdefault(position, len(inputs))
        if index == len(inputs):
            inputs.append(value)
        return index

    def get_node(self, value: Any) -> int:
        """Return the index of the node that holds a scalar."""
        if type(value) is Expression:
            if value.recorder is not self:
                self.abort_recording("keeps values from one call to the next")
            return value.index
        if type(value) is ExpressionArray and not value.ndim:
            return self.get_node(value[()])
        if not is_traced(value):
            value = float(value)
        index = self.store_input(self.coefficients, value)
        return self.tape.add_node("coefficient", attribute=index)

    def apply_builder(self, builder: Builder, *operands: Any) -> Expression:
        return Expression(self, builder(self.tape, *map(self.get_node, operands)))


CURRENT_RECORDER: ContextVar[Recorder] = ContextVar("CURRENT_RECORDER")


def is_traced(value: Any) -> bool:
    """Return whether `value` belongs to the simulator's trace, or to another PyTensor graph."""
    return issubclass(type(value), (Tracer, Variable))


def get_tensor(value: Any) -> Any:
    """Return the tensor of a tracer. Any other value is returned unchanged."""
    return value.tensor if issubclass(type(value), Tracer) else value


def contains_symbols(value: Any) -> bool:
    """Return whether a scalar, an array or a nested sequence holds anything but plain values."""
    if type(value) is Expression or is_traced(value):
        return True
    if isinstance(value, np.ndarray):
        return value.dtype == object and any(map(contains_symbols, value.flat))
    return isinstance(value, list | tuple) and any(map(contains_symbols, value))


def to_object_array(value: Any) -> np.ndarray:
    """Return the scalars of `value` as a plain array. A traced array needs a static shape."""
    if type(value) is Expression or (is_traced(value) and not get_tensor(value).ndim):
        array = np.empty((), dtype=object)
        array[()] = value
        return array
    if is_traced(value):
        length = get_tensor(value).type.shape[0]
        if length is None:
            raise UnrecordableError("uses a whole column other than as a table of np.interp")
        value = [value[index] for index in range(length)]
    if isinstance(value, list | tuple) and contains_symbols(value):
        return np.stack(list(map(to_object_array, value)))
    return np.asarray(value, dtype=object)


def _wrap_result(result: Any) -> Any:
    """Return the result of a NumPy function with each object array as an `ExpressionArray`."""
    if type(result) in (list, tuple):
        return type(result)(map(_wrap_result, result))
    if type(result) is np.ndarray and result.dtype.kind == "O":
        return result.view(ExpressionArray) if result.ndim else result[()]
    return result


def _unwrap_argument(value: Any) -> Any:
    """Return an argument of a NumPy function with each proxy as a plain array of its scalars."""
    if type(value) in (list, tuple):
        return type(value)(map(_unwrap_argument, value))
    if type(value) is ExpressionArray and not contains_symbols(value):
        numbers = np.array(value.tolist())
        # A write to this copy would be lost, so it has to raise.
        numbers.flags.writeable = False
        return numbers
    return to_object_array(value) if contains_symbols(value) else value


def _apply_scalar_ufunc(ufunc: np.ufunc, *operands: Any) -> Any:
    if not any(map(contains_symbols, operands)):
        return ufunc(*operands)
    recorder = CURRENT_RECORDER.get()
    if ufunc is np.power and type(operands[1]) is int and abs(operands[1]) <= _MAX_INTEGER_EXPONENT:
        builder = partial(build_integer_power, exponent=operands[1])
        return recorder.apply_builder(builder, operands[0])
    if ufunc.__name__ not in UFUNC_BUILDERS:
        recorder.abort_recording(f"calls {ufunc.__name__}, which has no native form here")
    return recorder.apply_builder(UFUNC_BUILDERS[ufunc.__name__], *operands)


def _map_scalars(function: Callable[..., Any], *arrays: Any) -> Any:
    """Apply a function of scalars to each element of the broadcast `arrays`."""
    return _wrap_result(np.frompyfunc(function, len(arrays), 1)(*map(to_object_array, arrays)))


def _select_scalar(condition: Any, if_true: Any, if_false: Any) -> Any:
    if not contains_symbols(condition):
        return if_true if condition else if_false
    return CURRENT_RECORDER.get().apply_builder(
        lambda tape, *operands: tape.add_node("where", *operands), condition, if_true, if_false
    )


def _record_where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return _map_scalars(_select_scalar, condition, if_true, if_false)


def _record_select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    result = default
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = _record_where(condition, choice, result)
    return result


def _record_clip(
    x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    bounds = [(np.maximum, a_min), (np.maximum, min), (np.minimum, a_max), (np.minimum, max)]
    for ufunc, bound in bounds:
        if bound is not None:
            x = _map_scalars(partial(_apply_scalar_ufunc, ufunc), x, bound)
    return x


def _record_interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    recorder = CURRENT_RECORDER.get()
    for column in (xp, fp):
        scalars = () if is_traced(column) or not contains_symbols(column) else column
        if any(type(scalar) is Expression for scalar in scalars):
            recorder.abort_recording("calls np.interp with a table that depends on t or the state")
    # The right-hand side may overwrite a plain array after this call.
    table = tuple(column.copy() if type(column) is np.ndarray else column for column in (xp, fp))
    table_index = recorder.store_input(recorder.tables, table)
    builder = partial(build_interpolation, table_index=table_index)
    result = _map_scalars(partial(recorder.apply_builder, builder), x)
    if left is not None:
        result = _record_where(x < xp[0], left, result)
    if right is not None:
        result = _record_where(x > xp[-1], right, result)
    return result


def _record_polyval(p: Any, x: Any) -> Any:
    return reduce(lambda total, coefficient: total * x + coefficient, to_object_array(p), 0 * x)


def _record_norm(x: Any) -> Any:
    return np.sqrt(np.sum(np.square(_wrap_result(to_object_array(x)))))


def create_filled_array(shape: Any, fill_value: Any) -> ExpressionArray:
    """Return an array of `fill_value`, into which expressions can be assigned."""
    array = np.empty(shape, dtype=object).view(ExpressionArray)
    array[...] = fill_value
    return array


def _record_full_like(prototype: Any, fill_value: Any, dtype: Any = None) -> ExpressionArray:
    return create_filled_array(to_object_array(prototype).shape, fill_value)


# The NumPy functions whose own implementation would fail, or would branch on each element.
_ARRAY_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.where: _record_where,
    np.select: _record_select,
    np.clip: _record_clip,
    np.interp: _record_interp,
    np.polyval: _record_polyval,
    np.linalg.norm: _record_norm,
    np.full_like: _record_full_like,
    np.empty_like: partial(_record_full_like, fill_value=np.nan),
    np.zeros_like: partial(_record_full_like, fill_value=0.0),
    np.ones_like: partial(_record_full_like, fill_value=1.0),
    np.max: lambda array, axis=None: np.maximum.reduce(array, axis),
    np.min: lambda array, axis=None: np.minimum.reduce(array, axis),
}


class _NumpyProxy(InnerTracer):
    """NumPy's dispatch protocols, for scalars and arrays of expressions."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        (out, *_) = kwargs.pop("out", (None,))
        if kwargs.get("where", True) is not True:
            CURRENT_RECORDER.get().abort_recording(f"passes `where` to {ufunc.__name__}")
        if method == "__call__" and all(map(_is_scalar, inputs)):
            result = _apply_scalar_ufunc(ufunc, *inputs)
        elif ufunc is np.matmul:
            result = np.matmul(*map(to_object_array, inputs))
        else:
            kwargs.pop("dtype", None)
            scalar_function = partial(_apply_scalar_ufunc, ufunc)
            # With an identity, even None, NumPy allows a reduction over several axes.
            object_ufunc = np.frompyfunc(scalar_function, ufunc.nin, 1, identity=None)
            result = getattr(object_ufunc, method)(*map(to_object_array, inputs), **kwargs)
        if type(out) is ExpressionArray:
            out[...] = result
            return out
        # An in-place operation on a traced scalar only rebinds its name.
        if out is not None and not _is_scalar(out):
            CURRENT_RECORDER.get().abort_recording("writes into an array that it did not create")
        return _wrap_result(result)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _ARRAY_FUNCTIONS:
            return _ARRAY_FUNCTIONS[function](*args, **kwargs)
        if kwargs.get("out") is not None or function in (np.copyto, np.put, np.fill_diagonal):
            CURRENT_RECORDER.get().abort_recording(f"writes into an array with {function.__name__}")
        # On object arrays, NumPy moves the elements or applies Python's operators to them.
        keywords = {name: _unwrap_argument(value) for name, value in kwargs.items()}
        result = function(*_unwrap_argument(args), **keywords)
        if args and type(args[0]) is ExpressionArray and _contains_read_only_array(result):
            # The result is a view of the read-only copy. It must be a view of the argument.
            result = function(to_object_array(args[0]), *_unwrap_argument(args[1:]), **keywords)
        return _wrap_result(result)


def _contains_read_only_array(result: Any) -> bool:
    if type(result) in (list, tuple):
        return any(map(_contains_read_only_array, result))
    return type(result) is np.ndarray and not result.flags.writeable


def _is_scalar(value: Any) -> bool:
    if is_traced(value):
        return not get_tensor(value).ndim
    return type(value) is Expression or isinstance(value, (float, int, np.generic))


def _define_operator(ufunc: np.ufunc, is_reflected: bool = False) -> Callable[..., Any]:
    """Return the method of a Python operator. On scalars it bypasses NumPy's slower dispatch."""
    builder = UFUNC_BUILDERS[ufunc.__name__]

    def apply_operator(self: Expression, *others: Any) -> Any:
        operands = (*others, self) if is_reflected else (self, *others)
        if ufunc is not np.power and all(map(_is_scalar, others)):
            return CURRENT_RECORDER.get().apply_builder(builder, *operands)
        return self.__array_ufunc__(ufunc, "__call__", *operands)

    return apply_operator


class Expression(_NumpyProxy):
    """A proxy for a float64 scalar that depends on `t` or the state: node `index` of a tape."""

    ndim = 0
    size = 1
    shape = ()

    def __init__(self, recorder: Recorder, index: int) -> None:
        self.recorder = recorder
        self.index = index

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The type that `isinstance` sees, so that the user's code takes its plain branches."""
        return np.float64

    def __bool__(self) -> bool:
        recorder = CURRENT_RECORDER.get()
        return recorder.resolve_branch(recorder.get_node(self))

    def __getattr__(self, name: str) -> Any:
        """Return the method that a ufunc calls on the elements of an object array."""
        if name not in UFUNC_BUILDERS:
            raise AttributeError(f"a state or time in solve_ode has no attribute {name!r}")
        return partial(getattr(np, name), self)

    def _reject_conversion(self, *args: Any) -> NoReturn:
        self.recorder.abort_recording("needs t or the state as a plain number")

    __float__ = __int__ = __index__ = __round__ = __hash__ = _reject_conversion


_ARITHMETIC_OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}
_UNREFLECTED_OPERATORS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}
for _name, _ufunc in (_ARITHMETIC_OPERATORS | _UNREFLECTED_OPERATORS).items():
    setattr(Expression, f"__{_name}__", _define_operator(_ufunc))
for _name, _ufunc in _ARITHMETIC_OPERATORS.items():
    setattr(Expression, f"__r{_name}__", _define_operator(_ufunc, is_reflected=True))


class ExpressionArray(_NumpyProxy, np.ndarray):  # type: ignore[misc]
    """An object array of expressions and numbers, which stands for a float64 array."""

    def __setitem__(self, index: Any, value: Any) -> None:
        if type(index) is ExpressionArray and _is_scalar(value):
            value = _record_where(index, value, self)
            index = ...
        if contains_symbols(value):
            value = _map_scalars(_to_expression, value)
        super().__setitem__(index, value)

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        if np.dtype(dtype) == np.float64:
            return self.copy()
        return super().astype(dtype, *args, **kwargs)

    def clip(self, min: Any = None, max: Any = None) -> Any:  # type: ignore[override]
        return _record_clip(self, min, max)


def _to_expression(value: Any) -> Any:
    """Return a traced scalar as an expression, on which NumPy can operate in an object array."""
    return (
        CURRENT_RECORDER.get().apply_builder(lambda tape, x: x, value)
        if is_traced(value)
        else value
    )


def to_expression_array(value: Any) -> ExpressionArray:
    """Return a new array of the scalars in `value`."""
    scalars = to_object_array(value)
    return create_filled_array(scalars.shape, scalars)
