"""Separate the rows that have a reading from those that are only inputs to the simulator."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bmc_pymc.core.errors import format_items, warn_user
from bmc_pymc.declarations.column_type import ColumnType, parse_booleans
from bmc_pymc.declarations.labels import require_distinct_spellings
from bmc_pymc.declarations.nesting import ExperimentColumns, join_labels
from bmc_pymc.declarations.table import (
    Table,
    TableData,
    copy_to_frame,
    find_blank_cells,
    parse_numbers,
)


@dataclass(frozen=True)
class Measurements:
    """The user's rows. `table` holds those with a reading, which `has_reading` marks in `frame`.

    A simulator with memory needs the other rows too: a dose, a load step or an initial time.
    `is_input` marks all the rows that it is given. It excludes rows that are blank throughout, and
    experiments without any reading, which do not affect the posterior. `has_invalid_label` marks
    the rows without a reading whose experiment label is blank or appears to be mistyped.
    """

    frame: pd.DataFrame
    table: Table
    has_reading: np.ndarray
    is_input: np.ndarray
    has_invalid_label: np.ndarray
    observed: str

    def build_input_table(self) -> Table:
        """Return the input rows. An invalid label is replaced by that of a neighboring row."""
        if not (self.is_input & ~self.has_reading).any():
            return self.table
        frame = self.frame[self.is_input]
        for level in self.table.levels:
            frame[level] = _fill_cells(frame[level], self.has_invalid_label[self.is_input])
        return self.table.with_frame(frame)

    def find_invalid_cells(self, column_types: Mapping[str, ColumnType]) -> dict[str, np.ndarray]:
        """Return, by column, masks of the input rows that have no reading and no valid value."""
        frame = self.frame[self.is_input]
        is_invalid = {
            name: _find_unparsable_cells(frame[name], column_type)
            for name, column_type in column_types.items()
        }
        for level in self.table.levels:
            is_invalid[level] = self.has_invalid_label[self.is_input]
        has_no_reading = ~self.has_reading[self.is_input]
        masks = {name: mask & has_no_reading for name, mask in is_invalid.items()}
        return {name: mask for name, mask in masks.items() if mask.any()}


def read_measurements(
    data: TableData, observed: str, experiment: ExperimentColumns, is_stacked: bool = False
) -> Measurements:
    """Read a table, and warn of the rows in which the column `observed` is blank.

    If `is_stacked`, each row of `data` is one cell of the user's several observed columns.
    """
    frame = copy_to_frame(data)
    require_no_inequalities(Table(frame, None), observed)
    has_reading = ~np.isnan(Table(frame, None).read_numbers(observed, allow_missing=True))
    if not has_reading.any():
        raise ValueError(f"the table is empty of measurements: every {observed!r} is missing")
    has_invalid_label = np.zeros(len(frame), dtype=bool)
    if has_reading.all():
        table = Table(frame, experiment)
        return Measurements(frame, table, has_reading, has_reading, has_invalid_label, observed)

    table = Table(frame[has_reading], experiment)
    is_blank = np.zeros(len(frame), dtype=bool)
    is_blank[~has_reading] = np.all(
        [find_blank_cells(column) for _, column in frame[~has_reading].items()], axis=0
    )
    is_input = ~is_blank
    description = "readings are blank" if is_stacked else f"rows have no {observed!r}"
    message = (
        f"{(~has_reading).sum()} of {len(frame)} {description}, and add no term to the likelihood"
    )
    if is_blank.any():
        message += f". Blank rows are dropped: {format_items(frame.index[is_blank], 5)}"
    if table.experiment is not None:
        for level in table.levels:
            unmeasured_labels = frame[level][~has_reading].unique()
            require_distinct_spellings(level, table.get_column_labels(level), unmeasured_labels)
            has_invalid_label |= find_blank_cells(frame[level])
        labels = frame[table.experiment]
        if table.nesting:
            rows = frame[list(table.levels)].itertuples(index=False, name=None)
            labels = pd.Series(map(join_labels, rows), frame.index)
        label_indices = table.find_groups(table.experiment, frame)
        label_indices[has_reading] = table.experiment_index
        has_invalid_label |= _find_mistyped_labels(labels, label_indices)
        is_dropped = (label_indices < 0) & ~has_invalid_label
        is_input &= ~is_dropped
        if is_dropped.any():
            message += (
                f". Rows {format_items(frame.index[is_dropped], 5)} are dropped and do not reach "
                f"the simulator, because {table.experiment!r} "
                f"{format_items(labels[is_dropped].unique())} has no reading at all; check these "
                "labels for typing errors"
            )
    warn_user(message)
    return Measurements(frame, table, has_reading, is_input, has_invalid_label, observed)


def require_no_inequalities(table: Table, observed: str) -> None:
    """Raise if a reading is text such as "<2", which stands for a censored reading."""
    column = table.get_column(observed)
    if column.dtype.kind == "O":
        table.require_valid_cells(
            observed,
            column.astype(str).str.match(r"\s*[<>≤≥]", na=False).to_numpy(bool),
            "must hold numbers. For a censored reading, write the limit alone, mark "
            "the row in a boolean column, and pass censoring=bmc.Censoring(left=...) or "
            "(right=...). It holds",
        )


def _find_mistyped_labels(labels: pd.Series, label_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the unknown labels that interrupt the rows of one experiment.

    `label_indices` is each row's experiment, or -1 if its label has no reading. A label that recurs
    in separate blocks of rows belongs to an interleaved experiment, and is not marked.
    """
    known_indices = pd.Series(label_indices).where(label_indices >= 0)
    is_enclosed = (known_indices.ffill() == known_indices.bfill()).to_numpy()
    codes, _ = pd.factorize(labels, use_na_sentinel=False)
    starts_block = np.diff(codes, prepend=-1) != 0
    block_counts = np.bincount(codes[starts_block])
    return (label_indices < 0) & is_enclosed & (block_counts[codes] == 1)


def _find_unparsable_cells(column: pd.Series, column_type: ColumnType) -> np.ndarray:
    """Return a mask of the cells that are not valid values of `column_type`."""
    if column_type.kind == "text":
        return column.isna().to_numpy()
    parse = parse_numbers if column_type.kind == "number" else parse_booleans
    return ~np.isfinite(parse(column))


def fill_invalid_cells(table: Table, is_invalid: Mapping[str, np.ndarray]) -> Table:
    """Return the table with each marked cell replaced by the value of a neighboring row."""
    filled = {name: _fill_cells(table.frame[name], mask) for name, mask in is_invalid.items()}
    return table.with_frame(table.frame.assign(**filled))


def _fill_cells(column: pd.Series, is_invalid: np.ndarray) -> pd.Series:
    """Replace each invalid cell by the previous valid one, or by the next if there is none."""
    source_indices = pd.Series(np.arange(len(column))).mask(is_invalid).ffill().bfill()
    return column.iloc[source_indices.to_numpy(int)].set_axis(column.index)
