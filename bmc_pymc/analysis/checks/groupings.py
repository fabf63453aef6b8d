"""Find the ways in which a table's label columns group its rows, relative to the declared levels.

A partition is an array that holds each row's group, numbered from 0 without gaps.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bmc_pymc.declarations.labels import strip_label
from bmc_pymc.declarations.outputs import OUTPUT_COLUMN
from bmc_pymc.model.problem import Problem

# A numeric column is a code, and not a measurement, if it has this many rows for each value.
_MIN_ROWS_PER_CODE = 2


@dataclass(frozen=True)
class Grouping:
    """A `partition` of the rows by `column`, whose groups may differ.

    Attributes
    ----------
    inner_level
        The outermost level that divides these groups further, or None if only the rows do.
    outer_level
        The innermost level whose groups these divide further, or None if there is none.
    crossed_level
        The level just outside `inner_level`, if the column's labels recur in several of its groups.
        If it is also `outer_level`, a label counts as a separate group in each of them.
    """

    column: Hashable
    partition: np.ndarray
    inner_level: str | None
    outer_level: str | None
    crossed_level: str | None = None


def read_level_partitions(problem: Problem) -> dict[str, np.ndarray]:
    """Return the partition of each declared level, outermost first."""
    table = problem.table
    return {
        level: pd.factorize(table.get_group_index(level)[table.experiment_index])[0]
        for level in table.levels
    }


def find_groupings(problem: Problem, levels: dict[str, np.ndarray]) -> Iterator[Grouping]:
    """Yield the groupings by the declared `levels`, and by the other label columns."""
    names = [None, *levels, None]
    for index, (level, partition) in enumerate(levels.items()):
        yield Grouping(level, partition, inner_level=names[index + 2], outer_level=names[index])
    for column, partition in _read_label_partitions(problem):
        inner_levels = [level for level in levels if _is_constant_within(partition, levels[level])]
        outer_levels = [level for level in levels if _is_constant_within(levels[level], partition)]
        if set(inner_levels) & set(outer_levels):  # The column only renames a level's groups.
            continue
        crossed_levels = [level for level in levels if level not in inner_levels + outer_levels]
        inner_level = inner_levels[0] if inner_levels else None
        outer_level = outer_levels[-1] if outer_levels else None
        crossed_level = crossed_levels[-1] if crossed_levels else None
        yield Grouping(column, partition, inner_level, outer_level, crossed_level)
        if crossed_level is not None:
            pairs, _ = pd.factorize(levels[crossed_level] * (partition.max() + 1) + partition)
            yield Grouping(column, pairs, inner_level, crossed_level, crossed_level)


def _is_constant_within(values: np.ndarray, partition: np.ndarray) -> bool:
    """Return whether all the rows of each group have the same value."""
    group_values = np.empty(partition.max() + 1, values.dtype)
    group_values[partition] = values
    return bool((group_values[partition] == values).all())


def _read_label_partitions(problem: Problem) -> Iterator[tuple[Hashable, np.ndarray]]:
    """Yield the name and the partition of each column that labels the rows."""
    table = problem.table
    used_names = {problem.declaration.observed, *table.levels, *problem.numeric_columns}
    if problem.declaration.outputs:
        used_names.add(OUTPUT_COLUMN)
    if censoring := problem.declaration.censoring:
        used_names.update(censoring.columns)
    for name, column in table.frame.items():
        if name in used_names or not _has_label_type(column):
            continue
        partition = _factorize_labels(column)
        max_group_count = len(table) - 1
        if column.dtype.kind in "iuf":
            max_group_count = len(table) // _MIN_ROWS_PER_CODE
        if 1 < partition.max() + 1 <= max_group_count and not _records_outcome(problem, partition):
            yield name, partition


def _has_label_type(column: pd.Series) -> bool:
    """Return whether a column can hold labels. A missing cell turns integer codes into floats."""
    if column.dtype.kind == "f":
        numbers = column.dropna()
        return bool((numbers == numbers.round()).all())
    return column.dtype.kind != "c"


def _factorize_labels(column: pd.Series) -> np.ndarray:
    """Return the partition by a column's labels. The missing and blank cells are one group."""
    try:
        codes, labels = pd.factorize(column)
    except TypeError:  # Cells such as lists are not hashable.
        codes, labels = pd.factorize(column.map(repr))
    if column.dtype.kind == "O":
        # The appended blank label is that of the missing cells, whose code is -1.
        stripped_labels = pd.Series([*map(strip_label, labels), ""], dtype=object)
        codes = pd.factorize(stripped_labels)[0][codes]
    return pd.factorize(codes)[0]


def _records_outcome(problem: Problem, partition: np.ndarray) -> bool:
    """Return whether the labels determine the reading, or whether it is censored.

    Such a column, for example a status of "failed" or "run-out", is a result of the experiment.
    The residuals differ between its labels even if the model is correct.
    """
    if _is_constant_within(problem.readings, partition):
        return True
    is_censored = problem.reading_bounds.is_censored
    is_partly_censored = is_censored.any() and not is_censored.all()
    if is_partly_censored and _is_constant_within(is_censored, partition):
        return True
    is_right_censored = problem.reading_bounds.is_right_censored
    has_run_outs = is_right_censored.any() and not is_right_censored.all()
    return bool(has_run_outs and _is_constant_within(is_right_censored, partition))
