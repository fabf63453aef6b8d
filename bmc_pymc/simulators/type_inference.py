"""Decide, at declaration, whether each of a simulator's columns is numeric, boolean or text.

A text column such as "01", "02" may be a code or a quantity, and "True" may be a label or a flag.
Only the simulator can tell, so it is called with both types, and with cells that record the
operations that are applied to them.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, islice, product
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bmc_pymc.core.errors import SimulatorError, format_items
from bmc_pymc.core.repeatability import outputs_repeat
from bmc_pymc.declarations.column_type import (
    BOOLEAN,
    NUMBER,
    ColumnType,
    format_cell,
    parse_boolean,
    parse_booleans,
)
from bmc_pymc.declarations.table import Table, parse_numbers
from bmc_pymc.simulators.emulated_function import list_emulated_functions
from bmc_pymc.simulators.usage_recording import ComparisonLog, RecordingCell, Usage
from bmc_pymc.simulators.user_function import UserFunction

# Enough for every assignment of types to six columns. Each trial is one simulator call.
MAX_TYPE_ASSIGNMENT_COUNT = 64
# Lookups are tested for text keys from "7" to "0007". Each width costs one simulator call.
_MAX_KEY_WIDTH = 4

# A function, and the row indices of one of its experiments.
type _Call = tuple[UserFunction, np.ndarray]


@dataclass(frozen=True)
class _Trial:
    """Calls of the simulator at the parameter values `params`, with columns in either type.

    `available_calls` has one call for each experiment, and `compute_outputs` makes only `calls`.
    `parsed_columns` holds every column as floats or booleans, and `text_columns` those with text.
    """

    calls: list[_Call]
    available_calls: list[_Call]
    params: Mapping[str, Any]
    parsed_columns: Mapping[str, np.ndarray]
    text_columns: Mapping[str, np.ndarray]

    def build_arguments(self, call: _Call, overrides: Mapping[str, np.ndarray]) -> dict[str, Any]:
        function, rows = call
        columns = {**self.parsed_columns, **overrides}
        arguments = {name: columns[name][rows] for name in function.column_names}
        return arguments | {name: self.params[name] for name in function.parameter_names}

    def compute_outputs(self, overrides: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """Return the outputs with some columns replaced, or None if a function raises or fails."""
        outputs = []
        working_functions = set()
        for function, rows in self.calls:
            try:
                output = function(self.build_arguments((function, rows), overrides), len(rows))
            except SimulatorError, ValueError:
                return None
            outputs.append(output)
            if not np.isnan(output).all():
                working_functions.add(function)
        if any(function not in working_functions for function, _ in self.calls):
            return None
        return np.concatenate(outputs)

    def select_texts(self, names: Collection[str]) -> dict[str, np.ndarray]:
        return {name: self.text_columns[name] for name in names}

    def record_usage(self, name: str, text_names: Collection[str]) -> Usage:
        """Return the operations on the column `name`, with the columns `text_names` as text."""
        usages: set[Usage] = set()
        cells = np.empty(len(self.text_columns[name]), dtype=object)
        cells[:] = [RecordingCell(text, usages) for text in self.text_columns[name].tolist()]
        self.compute_outputs(self.select_texts(text_names) | {name: cells})
        return Usage(sum(usage.value for usage in usages))

    def cover_values(self, name: str) -> _Trial:
        """Return the trial with calls added until each function sees every value of a column."""
        calls = []
        covered_values: dict[UserFunction, set[str]] = {}
        for function, rows in [*self.calls, *self.available_calls]:
            is_first_call = function not in covered_values
            covered = covered_values.setdefault(function, set())
            values = set(self.text_columns[name][rows].tolist())
            if is_first_call or (name in function.column_names and not values <= covered):
                calls.append((function, rows))
                covered |= values
        return replace(self, calls=calls)


def infer_column_types(
    table: Table,
    has_reading: np.ndarray,
    functions: Sequence[UserFunction],
    probes: Sequence[Mapping[str, Any]],
    numeric_names: Collection[str],
) -> dict[str, ColumnType]:
    """Return the type of each column that the `functions`, one for each experiment, take.

    They are called at the first of `probes`, which are scalar parameter values, that works. The
    columns in `numeric_names` are known to be numeric. A row without a reading may hold invalid
    cells, and is then left out of the calls.
    """
    distinct_functions = list(dict.fromkeys(functions))
    names = dict.fromkeys(name for function in distinct_functions for name in function.column_names)
    columns = {name: table.get_column(name) for name in names}
    types = {
        name: BOOLEAN if _is_boolean(column[has_reading]) else NUMBER
        for name, column in columns.items()
    }
    numbers = {
        name: parse_booleans(column) if types[name] is BOOLEAN else parse_numbers(column)
        for name, column in columns.items()
    }
    text_types = {
        name: ColumnType("text", tuple(dict.fromkeys(map(format_cell, values))))
        for name, column in columns.items()
        if (values := _get_values_if_text(column))
    }
    is_parsed = {name: ~np.isnan(numbers[name][has_reading]) for name in text_types}
    text_names = {name for name in text_types if not is_parsed[name].any()}
    undecided_names = [name for name in text_types if name not in {*text_names, *numeric_names}]
    for function in distinct_functions:
        if emulated_functions := list_emulated_functions(function):
            undecided_names = [
                name for name in undecided_names if name not in function.column_names
            ]
            for emulated in emulated_functions:
                if emulated.has_labeled_points and emulated.point_column in text_types:
                    text_names.add(emulated.point_column)
        elif function.source_digest:
            # An external program receives the text of a cell, and makes no trial runs.
            text_names |= set(undecided_names) & set(function.column_names)
            undecided_names = [name for name in undecided_names if name not in text_names]

    partly_numeric_names = {name for name in undecided_names if not is_parsed[name].all()}
    is_valid = ~table.frame[list(names)].isna().any(axis=1).to_numpy()
    for name in set(names) - text_names - partly_numeric_names:
        is_valid &= np.isfinite(numbers[name])
    parsed_columns = {
        name: values == 1 if types[name] is BOOLEAN else values for name, values in numbers.items()
    }
    text_columns = {name: columns[name].map(format_cell).to_numpy(str) for name in text_types}
    calls = _list_calls(table, functions, is_valid)
    largest_calls = _select_largest_calls(calls)
    trials = [_Trial(largest_calls, calls, probe, parsed_columns, text_columns) for probe in probes]
    if undecided_names:
        text_names |= _select_text_columns(
            trials, undecided_names, text_names, partly_numeric_names
        )
    _require_no_text_comparison(trials[0], text_names)
    return types | {name: text_types[name] for name in text_names}


def _is_boolean(column: pd.Series) -> bool:
    """Return whether every value is a boolean, or a word for one such as "False" or "yes"."""
    if column.dtype.kind != "O":
        return column.dtype.kind == "b"
    values = column.dropna().drop_duplicates()
    has_numbers = any(
        not isinstance(value, bool | np.bool_) and not np.isnan(number)
        for value, number in zip(values, parse_numbers(values), strict=True)
    )
    return len(values) > 0 and not has_numbers and not np.isnan(parse_booleans(values)).any()


def _get_values_if_text(column: pd.Series) -> list[Any]:
    """Return the distinct values of a column that holds any text, and otherwise an empty list."""
    if column.dtype.kind != "O":
        return []
    values = column.dropna().unique().tolist()
    return [] if all(isinstance(value, Real | np.bool_) for value in values) else values


def _list_calls(
    table: Table, functions: Sequence[UserFunction], is_valid: np.ndarray
) -> list[_Call]:
    """Return a call on the valid rows of each experiment that a Python function simulates."""
    return [
        (function, rows[is_valid[rows]])
        for function, rows in zip(functions, table.rows_by_experiment, strict=True)
        if is_valid[rows].any()
        and not (list_emulated_functions(function) or function.source_digest)
    ]


def _select_largest_calls(calls: list[_Call]) -> list[_Call]:
    """Return, for each function, the call with the most rows."""
    largest_rows: dict[UserFunction, np.ndarray] = {}
    for function, rows in calls:
        if len(rows) > len(largest_rows.get(function, ())):
            largest_rows[function] = rows
    return list(largest_rows.items())


def _select_text_columns(
    trials: list[_Trial],
    undecided_names: list[str],
    text_names: set[str],
    partly_numeric_names: set[str],
) -> set[str]:
    """Return the names of the undecided columns that the simulator uses as text.

    A column in `partly_numeric_names` has cells that are not numbers. If it is not returned,
    reading it as numbers raises an error that names those cells.
    """
    if not trials[0].calls:
        return partly_numeric_names
    ambiguous_names = [name for name in undecided_names if name not in partly_numeric_names]
    subsets = list(islice(_iterate_subsets(ambiguous_names), MAX_TYPE_ASSIGNMENT_COUNT))
    for trial, subset in product(trials, subsets):
        selected_names = {*text_names, *partly_numeric_names, *subset}
        if trial.compute_outputs(trial.select_texts(selected_names)) is not None:
            break
    else:
        # The simulator raises for every assignment, and the declaration will report why.
        return {
            name
            for name in undecided_names
            if Usage.COMPARED_WITH_TEXT
            in trial.record_usage(name, text_names | partly_numeric_names)
        }
    for name in undecided_names:
        usage = trial.record_usage(name, selected_names)
        if name in selected_names:
            is_text = Usage.COMPARED_WITH_TEXT in usage or Usage.USED_AS_NUMBER not in usage
        else:
            is_text = _prefers_text(name, usage, trial, selected_names)
        selected_names = selected_names | {name} if is_text else selected_names - {name}
    return selected_names


def _prefers_text(name: str, usage: Usage, trial: _Trial, text_names: set[str]) -> bool:
    """Return whether a column is text, given that the simulator also accepts it parsed."""
    is_compared_with_text = Usage.COMPARED_WITH_TEXT in usage
    if Usage.USED_AS_NUMBER in usage and not is_compared_with_text:
        return False
    texts = trial.select_texts({*text_names, name})
    text_outputs = trial.compute_outputs(texts)
    if text_outputs is None and is_compared_with_text:
        raise ValueError(
            f"the simulator compares column {name!r} with text, but raises unless it holds "
            f"numbers. Write {name}.astype(float) where the simulator needs numbers"
        )
    if text_outputs is None or is_compared_with_text:
        return is_compared_with_text
    parsed_outputs = trial.compute_outputs(trial.select_texts(text_names))
    if parsed_outputs is None:
        return True
    if not outputs_repeat(text_outputs, parsed_outputs):
        # A leading space changes neither a cell's value nor its order, but stops a match with text.
        padded_outputs = trial.compute_outputs(texts | {name: np.strings.add(" ", texts[name])})
        return padded_outputs is None or not outputs_repeat(text_outputs, padded_outputs)
    if usage == Usage.CONVERTED_TO_FLOAT:
        return False
    # Both types give equal outputs so far, which may not hold for the other experiments' values.
    covering_trial = trial.cover_values(name)
    if len(covering_trial.calls) > len(trial.calls):
        usage = covering_trial.record_usage(name, text_names)
        return _prefers_text(name, usage, covering_trial, text_names)
    # An empty usage means that compiled code, such as `pd.Series.map`, read the cells as text.
    return not usage or Usage.FORMATTED_OR_HASHED in usage


def _require_no_text_comparison(trial: _Trial, text_names: set[str]) -> None:
    """Raise if a parsed column is compared with the text of a number or boolean, such as "01".

    NumPy evaluates such a comparison to False without a warning. The usual cause is a CSV reader
    that parsed a column of codes.
    """
    for call in trial.calls:
        function = call[0]
        names = [name for name in function.column_names if name not in text_names]
        for key_width in range(_MAX_KEY_WIDTH + 1 if names else 0):
            logs = {name: ComparisonLog(key_width) for name in names}
            arguments = trial.build_arguments(call, trial.select_texts(text_names))
            arguments |= {name: log.wrap_column(arguments[name]) for name, log in logs.items()}
            # The plain calls that follow report any error that is not due to the recording arrays.
            with suppress(Exception):
                function.call_unchecked(arguments)
            for name, log in logs.items():
                _require_unparsable_texts(name, log.texts, trial.parsed_columns[name].dtype)
            if not any(log.is_hashed for log in logs.values()):
                break


def _require_unparsable_texts(name: str, texts: list[str], dtype: np.dtype) -> None:
    """Raise if one of `texts` spells a value that the parsed column `name` could hold."""
    distinct_texts = pd.Series(list(dict.fromkeys(texts)), dtype=object)
    if dtype.kind == "b":
        kind = "booleans"
        matches = [text for text in distinct_texts if parse_boolean(text) is not None]
    else:
        kind = "numbers"
        matches = distinct_texts[np.isfinite(parse_numbers(distinct_texts))].tolist()
    if matches:
        raise ValueError(
            f"column {name!r} holds {kind}, but the simulator compares it with the text "
            f"{format_items(matches, 3)}, which never equals them. Compare it with {kind}, or "
            f"read the column as text, as in pd.read_csv(path, dtype={{{name!r}: str}})"
        )


def _iterate_subsets(names: list[str]) -> Iterator[tuple[str, ...]]:
    """Yield every subset of `names`, in order of increasing size."""
    for size in range(len(names) + 1):
        yield from combinations(names, size)
