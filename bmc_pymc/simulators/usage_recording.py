"""Column values that record which operations a simulator applies to them."""

import operator
from collections.abc import Callable, Iterator
from enum import Flag, auto
from numbers import Real
from typing import Any, Self

import numpy as np

from bmc_pymc.declarations.column_type import parse_boolean


class Usage(Flag):
    """The operations that a simulator applied to the cells of a text column."""

    COMPARED_WITH_TEXT = auto()
    USED_AS_NUMBER = auto()
    CONVERTED_TO_FLOAT = auto()
    FORMATTED_OR_HASHED = auto()
    # Truth tests and sorting work on text, but treat "0" as True and put "10" before "9".
    TRUTH_TESTED_OR_SORTED = auto()


class RecordingCell(str):
    """A text cell that adds each operation on it to the set `usages`."""

    usages: set[Usage]

    def __new__(cls, text: str, usages: set[Usage]) -> Self:
        cell = super().__new__(cls, text)
        cell.usages = usages
        return cell

    def __hash__(self) -> int:
        self.usages.add(Usage.FORMATTED_OR_HASHED)
        return super().__hash__()

    def __str__(self) -> str:
        self.usages.add(Usage.FORMATTED_OR_HASHED)
        return self[:]

    def __float__(self) -> float:
        self.usages.add(Usage.CONVERTED_TO_FLOAT)
        return _parse_float(self[:])

    def __bool__(self) -> bool:
        self.usages.add(Usage.TRUTH_TESTED_OR_SORTED)
        return len(self) > 0

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)


def _parse_float(text: str) -> float:
    boolean = parse_boolean(text)
    return float(text if boolean is None else boolean)


def _record_operator(
    operation: Callable[[Any, Any], Any], usage_between_cells: Usage | None
) -> Callable[..., Any]:
    """Return a method that records `usage_between_cells` if both operands are cells."""

    def apply_operator(cell: RecordingCell, other: Any) -> Any:
        is_cell = isinstance(other, RecordingCell)
        if isinstance(other, Real | np.bool_) or (
            is_cell and usage_between_cells == Usage.USED_AS_NUMBER
        ):
            cell.usages.add(Usage.USED_AS_NUMBER)
            return operation(float(cell), float(other))
        if not isinstance(other, str):
            return NotImplemented
        if usage := (usage_between_cells if is_cell else Usage.COMPARED_WITH_TEXT):
            cell.usages.add(usage)
        return operation(cell[:], other[:])

    return apply_operator


def _reflect_operator(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda first, second: operation(second, first)


def _define_cell_operators() -> None:
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        usage = None if name in ("eq", "ne") else Usage.TRUTH_TESTED_OR_SORTED
        setattr(RecordingCell, f"__{name}__", _record_operator(getattr(operator, name), usage))
    # Arithmetic succeeds, so that a comparison with text later in the simulator is still recorded.
    for name in ("add", "sub", "mul", "truediv", "pow"):
        operation = getattr(operator, name)
        reflected = _reflect_operator(operation)
        setattr(RecordingCell, f"__{name}__", _record_operator(operation, Usage.USED_AS_NUMBER))
        setattr(RecordingCell, f"__r{name}__", _record_operator(reflected, Usage.USED_AS_NUMBER))


_define_cell_operators()


class ComparisonLog:
    """The strings that a numeric or boolean column was compared with, which never equal it.

    A dict or set compares a value only with keys of equal hash. To expose text keys, a nonzero
    `key_width` makes each integer hash as its text, padded with zeros to that width.
    """

    def __init__(self, key_width: int) -> None:
        self.key_width = key_width
        self.texts: list[str] = []
        self.is_hashed = False

    def record_operand(self, operand: Any) -> None:
        if isinstance(operand, str):
            self.texts.append(str(operand))
        elif isinstance(operand, list | tuple | set):
            self.texts += [str(item) for item in operand if isinstance(item, str)]
        elif isinstance(operand, np.ndarray) and operand.dtype.kind in "UO":
            self.record_operand(operand.ravel().tolist())

    def wrap_column(self, column: np.ndarray) -> np.ndarray:
        """Return a copy of `column` that reports its comparisons to this log."""
        array = column.copy().view(_RecordingArray)
        array.log = self
        return array


class _RecordingFloat(np.float64):
    """An element of a `_RecordingArray`."""

    log: ComparisonLog

    def __eq__(self, other: Any) -> Any:
        self.log.record_operand(other)
        return super().__eq__(other)

    def __ne__(self, other: Any) -> Any:
        self.log.record_operand(other)
        return super().__ne__(other)

    def __hash__(self) -> int:
        self.log.is_hashed = True
        if self.log.key_width and self.is_integer():
            return hash(str(int(self)).zfill(self.log.key_width))
        return super().__hash__()


class _RecordingArray(np.ndarray):
    """An array that logs `==`, `!=` and `np.isin`. Arithmetic on it returns plain arrays."""

    log: ComparisonLog

    def __array_finalize__(self, source: Any) -> None:
        # A copy that was converted to text may be compared with text, so it gets a separate log.
        inherits_log = hasattr(source, "log") and self.dtype.kind in "fiub"
        self.log = source.log if inherits_log else ComparisonLog(0)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        plain = np.asarray(array)
        return plain[()] if return_scalar else plain

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.isin:
            for operand in (*args, *kwargs.values()):
                self.log.record_operand(operand)
        return super().__array_function__(function, types, args, kwargs)

    def __eq__(self, other: Any) -> Any:
        self.log.record_operand(other)
        return np.asarray(self) == other

    def __ne__(self, other: Any) -> Any:
        self.log.record_operand(other)
        return np.asarray(self) != other

    def __getitem__(self, index: Any) -> Any:
        item: Any = super().__getitem__(index)
        if type(item) is np.float64:
            item = _RecordingFloat(item)
            item.log = self.log
        return item

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))
