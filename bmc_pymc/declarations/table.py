"""The user's data, validated and held as a private copy."""

from collections.abc import Mapping
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.column_type import ColumnType
from bmc_pymc.declarations.labels import find_label_indices, sort_labels
from bmc_pymc.declarations.nesting import ExperimentColumns, Nesting, read_levels

# A float column of this length takes 40 MB, and every draw of a prediction holds one.
MAX_ROW_COUNT = 5_000_000

type TableData = pd.DataFrame | Mapping[str, Any]


def copy_to_frame(data: TableData) -> pd.DataFrame:
    """Return a DataFrame that is a copy of `data`, and raise if it is empty or too long."""
    if isinstance(data, Mapping):
        shapes = {name: np.shape(values) for name, values in data.items() if np.ndim(values)}
        if len(set(shapes.values())) > 1 or any(len(shape) > 1 for shape in shapes.values()):
            raise ValueError(f"the columns must be 1-D and equally long, but have shapes {shapes}")
        data = pd.DataFrame(dict(data), index=None if shapes or not data else [0])
    if not isinstance(data, pd.DataFrame):
        raise TypeError(f"data must be a DataFrame or a dict of arrays, not {type(data).__name__}")
    if len(data) == 0:
        raise ValueError("the table is empty: it needs at least one row")
    if len(data) > MAX_ROW_COUNT:
        raise ValueError(f"the table has {len(data):,} rows, and the limit is {MAX_ROW_COUNT:,}")
    return data.copy()


class Table:
    """Data in long format, with one row for each reading.

    `experiment` names the column of experiment labels, and without it the table is one experiment.
    `experiment_index` is each row's index in `experiments`. `labels` sets the distinct labels of
    some columns, which otherwise come from `frame`.

    Several experiment columns are the `levels` of nested groups, and the attribute `experiment` is
    the innermost. The labels of a level are then those of its groups. `nesting` sets the groups,
    which otherwise come from `frame`.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        experiment: ExperimentColumns,
        labels: Mapping[str, pd.Index] | None = None,
        nesting: Nesting | None = None,
    ) -> None:
        self.frame = frame
        self.levels = read_levels(experiment)
        self.experiment = self.levels[-1] if self.levels else None
        self.column_types: Mapping[str, ColumnType] = {}
        self._labels = dict(labels or {})
        self.nesting = nesting
        if nesting is None and len(self.levels) > 1:
            self.nesting = self._read_nesting()
        self.experiment_index: np.ndarray = (
            np.zeros(len(frame), dtype=np.int64)
            if self.experiment is None
            else self.get_label_indices(self.experiment)
        )

    def _read_nesting(self) -> Nesting:
        ungrouped = Table(self.frame, None)
        column_labels = {level: ungrouped.get_labels(level) for level in self.levels}
        row_keys = pd.DataFrame(
            {level: ungrouped.get_label_indices(level) for level in self.levels}
        )
        return Nesting(column_labels, np.unique(row_keys.drop_duplicates().to_numpy(), axis=0))

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def experiments(self) -> pd.Index:
        """The experiments' labels, in the order that `experiment_index` refers to."""
        return pd.Index([None]) if self.experiment is None else self.get_labels(self.experiment)

    @property
    def unit_index(self) -> np.ndarray:
        """Each row's unit: the experiment, or else the row, that has its own aleatory values."""
        return np.arange(len(self)) if self.experiment is None else self.experiment_index

    @property
    def unit_count(self) -> int:
        return len(self) if self.experiment is None else len(self.experiments)

    @cached_property
    def rows_by_experiment(self) -> list[np.ndarray]:
        """The row indices of each experiment, in the table's order."""
        row_counts = np.bincount(self.experiment_index, minlength=len(self.experiments))
        return np.split(
            np.argsort(self.experiment_index, kind="stable"), np.cumsum(row_counts)[:-1]
        )

    @cached_property
    def row_labels(self) -> pd.Index:
        """The table's own index where it can serve as a coordinate, and otherwise positions."""
        index = self.frame.index
        is_valid_coordinate = index.is_unique and index.inferred_type in ("integer", "string")
        return pd.Index(index.tolist()) if is_valid_coordinate else pd.RangeIndex(len(self))

    def get_column(self, name: str) -> pd.Series:
        """Return a column, and raise unless exactly one has this name."""
        if name not in self.frame.columns:
            raise ValueError(
                f"the data have no column {name!r}; the columns are "
                f"{format_items(self.frame.columns)}"
            )
        column = self.frame[name]
        if column.ndim > 1:
            raise ValueError(f"the data have {column.shape[1]} columns named {name!r}")
        return column

    def read_numbers(self, name: str, allow_missing: bool = False) -> np.ndarray:
        """Return a column as finite floats, parsing numeric text. Allowed missing cells are NaN."""
        column = self.get_column(name)
        if column.dtype.kind in "mMc":
            raise ValueError(f"column {name!r} holds {column.dtype}; convert it to real numbers")
        values = parse_numbers(column)
        is_missing = find_blank_cells(column)
        self.require_valid_cells(
            name, np.isnan(values) & ~is_missing, "must hold numbers, but holds text"
        )
        self.require_valid_cells(name, np.isinf(values), "must be finite, but holds infinity")
        if not allow_missing:
            self.require_valid_cells(name, is_missing, "has missing values")
        return values

    def read_argument(self, name: str) -> np.ndarray:
        """Return a column as the simulator receives it, in the type that was declared for it."""
        column = self.get_column(name)
        column_type = self.column_types[name]
        if column_type.kind == "number":
            return self.read_numbers(name)
        self.require_valid_cells(name, column.isna().to_numpy(), "has missing values")
        codes, values = pd.factorize(column)
        converted = column_type.convert_values(name, values.tolist())
        return converted[codes]

    def get_labels(self, name: str) -> pd.Index:
        """Return the distinct values of a column, sorted so that row order does not matter."""
        if name not in self._labels and self.nesting and name in self.levels:
            self._labels[name] = self.nesting.build_group_labels(name)
        if name not in self._labels:
            column = self.get_column(name)
            self.require_valid_cells(name, column.isna().to_numpy(), "has missing labels")
            self.require_valid_cells(name, find_blank_cells(column), "has blank labels")
            self._labels[name] = sort_labels(column)
        return self._labels[name]

    def get_label_indices(self, name: str) -> np.ndarray:
        """Return each row's index in `get_labels(name)`."""
        if self.nesting and name in self.levels:
            return self.nesting.find_groups(name, self.frame)
        codes, values = pd.factorize(self.get_column(name))
        return find_label_indices(self.get_labels(name), values)[codes]

    def get_column_labels(self, level: str) -> pd.Index:
        """Return the distinct labels in the column of `level`, without those of outer levels."""
        return self.nesting.column_labels[level] if self.nesting else self.get_labels(level)

    def get_group_index(self, level: str | None) -> np.ndarray:
        """Return each unit's index among the groups of `level`."""
        if self.nesting and level is not None:
            return self.nesting.get_group_index(level)
        return np.arange(self.unit_count)

    def find_groups(self, level: str, frame: pd.DataFrame) -> np.ndarray:
        """Return the group of `level` that each row of `frame` belongs to, or -1 for a new one."""
        if self.nesting:
            return self.nesting.find_groups(level, frame)
        return find_label_indices(self.get_labels(level), frame[level])

    def build_group_frame(self, level: str) -> pd.DataFrame:
        """Return one row for each group of `level`, with the labels that identify it."""
        if self.nesting:
            return self.nesting.build_group_frame(level)
        return pd.DataFrame({level: self.get_labels(level)})

    def with_column_types(self, column_types: Mapping[str, ColumnType]) -> Table:
        """Return the same rows, with the types in which the simulator receives its columns."""
        table = copy(self)
        table.column_types = column_types
        return table

    def select_rows(self, mask: np.ndarray) -> Table:
        return self.with_frame(self.frame[mask])

    def with_frame(self, frame: pd.DataFrame) -> Table:
        """Return a table of other rows, with the same experiments and column types."""
        labels = {} if self.experiment is None else {self.experiment: self.experiments}
        table = Table(frame, self.levels or None, labels, self.nesting)
        return table.with_column_types(self.column_types)

    def require_valid_cells(self, name: str, is_invalid: np.ndarray, description: str) -> None:
        """Raise an error that names the first cells and rows of a column where `is_invalid`."""
        if is_invalid.any():
            raise ValueError(
                f"column {name!r} {description}: {format_items(self.frame[name][is_invalid], 3)} "
                f"in rows {format_items(self.frame.index[is_invalid], 3)}"
            )


def find_blank_cells(column: pd.Series) -> np.ndarray:
    """Return a mask of the cells that are missing or hold only whitespace."""
    if column.dtype.kind != "O":
        return column.isna().to_numpy()
    is_whitespace = [isinstance(cell, str) and not cell.strip() for cell in column.tolist()]
    return column.isna().to_numpy() | np.array(is_whitespace, dtype=bool)


def parse_numbers(column: pd.Series) -> np.ndarray:
    """Return a column as floats, with NaN in each cell that is not a number."""
    if column.dtype.kind == "O":
        column = column.astype(object)
    return pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan, copy=True)
