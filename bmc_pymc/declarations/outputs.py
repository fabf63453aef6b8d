"""Several observed columns, as a stacked table with one row for each row and output.

The user's table is called wide. Everything between the declaration and the results treats the
stacked table as the data of a model with one observed column, `READING_COLUMN`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.censoring import (
    Censoring,
    read_bounds,
    require_column_names,
    validate_censoring,
)
from bmc_pymc.declarations.column_type import parse_booleans
from bmc_pymc.declarations.measurements import require_no_inequalities
from bmc_pymc.declarations.table import (
    Table,
    TableData,
    copy_to_frame,
    find_blank_cells,
    parse_numbers,
)

# The stacked column of observed values.
READING_COLUMN = "reading"
# The stacked column that holds the name of each reading's observed column.
OUTPUT_COLUMN = "output"
# The stacked column that holds the index of each reading among the simulator's outputs.
OUTPUT_NUMBER_COLUMN = "output_number"
# The stacked column that holds the label of each reading's row in the wide table.
ROW_COLUMN = "row"
STACKED_COLUMNS = (READING_COLUMN, OUTPUT_COLUMN, OUTPUT_NUMBER_COLUMN, ROW_COLUMN)
# The stacked column for each argument of `Censoring`. It replaces those of all observed columns.
_CENSORING_COLUMNS = {"right": "reading_right", "left": "reading_left", "upper": "reading_upper"}


@dataclass(frozen=True)
class Outputs:
    """The observed columns of a model whose `observed` is a list.

    Attributes
    ----------
    names
        The observed columns, in the order of the simulator's outputs.
    wide_frame
        The declared table.
    is_by_row
        Whether aleatory values vary by row. `ROW_COLUMN` is then the experiment column, so that the
        outputs of a row share its values.
    censorings
        The censoring of each observed column that has any.
    noise_columns
        Further columns of the stacked table, for known noise terms that differ between outputs.
        Each has one source for each output: a number, or a column of the wide table.
    """

    names: tuple[str, ...]
    wide_frame: pd.DataFrame
    is_by_row: bool
    censorings: Mapping[str, Censoring]
    noise_columns: Mapping[str, Sequence[float | str]] = field(default_factory=dict)

    @property
    def stacked_censoring(self) -> Censoring | None:
        """The censoring of `READING_COLUMN`, in terms of the columns of `stack_measurements`."""
        if not self.censorings:
            return None
        arguments = {argument for _, argument, _ in self._list_censoring_columns()}
        return Censoring(**{argument: _CENSORING_COLUMNS[argument] for argument in arguments})

    def _list_censoring_columns(self) -> list[tuple[int, str, str]]:
        """Return (output number, `Censoring` argument, column name) for each censoring column."""
        return [
            (self.names.index(name), argument, column)
            for name, censoring in self.censorings.items()
            for argument in _CENSORING_COLUMNS
            if (column := getattr(censoring, argument)) is not None
        ]

    def stack_table(self, data: TableData) -> pd.DataFrame:
        """Return the stacked form of `data`, in which the outputs of each row are consecutive.

        The readings of an observed column that `data` lacks are NaN. If `data` has no observed
        column, the result has no `READING_COLUMN`.
        """
        wide = Table(copy_to_frame(data), None)
        reserved_names = [*STACKED_COLUMNS, *self.noise_columns]
        if self.censorings:
            reserved_names += _CENSORING_COLUMNS.values()
        censoring_names = [column for _, _, column in self._list_censoring_columns()]
        other_columns = wide.frame.drop(columns=[*self.names, *censoring_names], errors="ignore")
        if conflicts := [name for name in reserved_names if name in other_columns]:
            raise ValueError(
                f"with several observed columns, the column name {format_items(conflicts)} is "
                "reserved; rename or drop that column"
            )
        output_count = len(self.names)
        row_indices = np.repeat(np.arange(len(wide)), output_count)
        output_numbers = np.tile(np.arange(output_count), len(wide))
        stacked = other_columns.iloc[row_indices].copy()
        stacked.index = pd.Index(
            [f"{row}/{name}" for row in wide.row_labels for name in self.names]
        )
        stacked[ROW_COLUMN] = wide.row_labels[row_indices]
        stacked[OUTPUT_COLUMN] = pd.Categorical.from_codes(output_numbers, pd.Index(self.names))
        stacked[OUTPUT_NUMBER_COLUMN] = output_numbers
        if any(name in wide.frame for name in self.names):
            sources = [name if name in wide.frame else np.nan for name in self.names]
            stacked[READING_COLUMN] = _interleave_sources(wide, sources)
        for column, noise_sources in self.noise_columns.items():
            stacked[column] = _interleave_sources(wide, noise_sources)
        return stacked

    def stack_measurements(self, data: TableData) -> pd.DataFrame:
        """Like `stack_table`, but with any censoring, and without rows that are entirely blank."""
        frame = copy_to_frame(data)
        if not any(name in frame for name in self.names):
            raise ValueError(f"the data have none of the columns {format_items(self.names)}")
        is_blank = np.all([find_blank_cells(column) for _, column in frame.items()], axis=0)
        stacked = self.stack_table(frame).assign(**self._stack_censoring(frame))
        return stacked[np.repeat(~is_blank, len(self.names))]

    def _stack_censoring(self, frame: pd.DataFrame) -> dict[str, np.ndarray]:
        """Validate the censoring of the wide table `frame`, and return its stacked columns."""
        for name, censoring in self.censorings.items():
            if name in frame:
                has_reading = ~find_blank_cells(frame[name])
                validate_censoring(censoring, frame, has_reading, name)
                # This raises for an invalid flag or a reversed interval.
                read_bounds(Table(frame[has_reading], None), name, censoring)
        shape = (len(frame), len(self.names))
        cells: dict[str, np.ndarray] = {}
        for number, argument, column in self._list_censoring_columns():
            is_flag = argument != "upper"
            uncensored = np.full(shape, False if is_flag else np.nan)
            values = cells.setdefault(_CENSORING_COLUMNS[argument], uncensored)
            if self.names[number] in frame:
                source = frame[column]
                values[:, number] = (
                    parse_booleans(source) == 1 if is_flag else parse_numbers(source)
                )
        return {name: values.ravel() for name, values in cells.items()}

    def find_wide_rows(self, stacked: pd.DataFrame) -> np.ndarray:
        """Return the index in `wide_frame` of the row that each row of `stacked` came from."""
        return Table(self.wide_frame, None).row_labels.get_indexer(pd.Index(stacked[ROW_COLUMN]))

    def unstack_table(self, stacked: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of `wide_frame` that `stacked` covers, with the values of `stacked`."""
        wide_rows, first_indices, row_indices = np.unique(
            self.find_wide_rows(stacked), return_index=True, return_inverse=True
        )
        wide = self.wide_frame.iloc[wide_rows].copy()
        for column in wide.columns.intersection(stacked.columns).difference(list(self.names)):
            wide[column] = stacked[column].array[first_indices]

        def unstack_column(name: str) -> np.ndarray:
            cells = np.full((len(wide), len(self.names)), np.nan)
            cells[row_indices, read_output_numbers(stacked)] = stacked[name]
            return cells

        wide[list(self.names)] = unstack_column(READING_COLUMN)
        for number, argument, column in self._list_censoring_columns():
            values = unstack_column(_CENSORING_COLUMNS[argument])[:, number]
            wide[column] = values if argument == "upper" else values == 1
        return wide


def read_output_numbers(stacked: pd.DataFrame) -> np.ndarray:
    """Return the index among the observed columns of each row of a stacked table."""
    return stacked[OUTPUT_NUMBER_COLUMN].to_numpy(int)


def read_output_names(observed: Sequence[str], wide: Table) -> tuple[str, ...]:
    """Return `observed` as a tuple. Each name must be a distinct column that has a reading."""
    if not observed or not all(isinstance(name, str) for name in observed):
        raise TypeError(f"observed must be a column name or a list of them, but is {observed!r}")
    if len(set(observed)) < len(observed):
        raise ValueError(f"observed must list each column once, but is {observed!r}")
    for name in observed:
        require_no_inequalities(wide, name)
        if np.isnan(wide.read_numbers(name, allow_missing=True)).all():
            raise ValueError(f"the observed column {name!r} has no reading; remove it")
    return tuple(observed)


def require_output_keys(by_column: Mapping[str, object], names: Sequence[str], label: str) -> None:
    """Raise `ValueError` if the argument `label` has a key that is not an observed column."""
    if unknown_names := [name for name in by_column if name not in names]:
        raise ValueError(
            f"{label} has the key {format_items(unknown_names)}, but the observed columns are "
            f"{format_items(names)}"
        )


def read_output_censorings(censoring: object, names: Sequence[str]) -> dict[str, Censoring]:
    """Return the `censoring` argument as a dict by observed column."""
    if censoring is None:
        return {}
    if len(names) == 1 and isinstance(censoring, Censoring):
        censoring = {names[0]: censoring}
    if not isinstance(censoring, Mapping):
        raise ValueError(
            f"censoring is {censoring!r}, but must say which of the observed columns "
            f"{format_items(names)} it applies to; pass a dict by column, such as "
            f"{{{names[0]!r}: bmc.Censoring(...)}}"
        )
    require_output_keys(censoring, names, "censoring")
    censorings = {name: value for name, value in censoring.items() if value is not None}
    used_columns = list(names)
    for name, value in censorings.items():
        if not isinstance(value, Censoring):
            raise TypeError(f"the censoring of {name!r} must be a bmc.Censoring, not {value!r}")
        require_column_names(value)
        if repeated_columns := [column for column in value.columns if column in used_columns]:
            raise ValueError(
                f"the censoring of {name!r} names {format_items(repeated_columns)}, which is an "
                "observed column or censors another one; give each observed column its own"
            )
        used_columns += value.columns
    return censorings


def _interleave_sources(wide: Table, sources: Sequence[float | str]) -> np.ndarray:
    """Return a stacked column from one number, or one column of `wide`, for each output."""
    columns = [
        wide.read_numbers(source, allow_missing=True)
        if isinstance(source, str)
        else np.full(len(wide), source)
        for source in sources
    ]
    return np.column_stack(columns).ravel()
