"""Read a table for prediction or validation consistently with the fitted one."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.censoring import Censoring, validate_censoring
from bmc_pymc.declarations.labels import fold_label, require_distinct_spellings
from bmc_pymc.declarations.measurements import fill_invalid_cells, read_measurements
from bmc_pymc.declarations.table import Table, TableData, copy_to_frame, find_blank_cells
from bmc_pymc.model.declaration import select_simulator_rows
from bmc_pymc.model.problem import Problem


def read_prediction_table(fitted: Problem, data: TableData) -> tuple[Table, list[str]]:
    """Return the table, and the experiment columns that `data` lacks, which get a new label."""
    frame, missing_levels = _add_missing_labels(fitted, data)
    table = Table(frame, fitted.table.levels or None)
    for level in table.levels:
        if level not in missing_levels:
            fitted_labels = fitted.table.get_column_labels(level)
            require_distinct_spellings(level, fitted_labels, table.get_column_labels(level))
    return table, missing_levels


def read_validation_table(
    fitted: Problem, data: TableData, censoring: Censoring | None = None
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the rows to predict, and the mask of those that have a reading."""
    frame, missing_levels = _add_missing_labels(fitted, data)
    experiment = fitted.table.levels or None
    is_stacked = fitted.declaration.outputs is not None
    measurements = read_measurements(frame, fitted.declaration.observed, experiment, is_stacked)
    validate_censoring(
        censoring, measurements.frame, measurements.has_reading, measurements.observed
    )
    table, has_reading = select_simulator_rows(fitted.declaration, measurements)
    # The noise and the discrepancy of a row without a reading are predicted and then discarded.
    unused_names = {*fitted.numeric_columns, fitted.noise.by} - {*fitted.argument_columns, None}
    blank_cells = {
        str(name): find_blank_cells(table.get_column(str(name))) & ~has_reading
        for name in unused_names
    }
    frame = fill_invalid_cells(table, blank_cells).frame
    return frame.drop(columns=missing_levels), has_reading


def _add_missing_labels(fitted: Problem, data: TableData) -> tuple[pd.DataFrame, list[str]]:
    """Return a copy of `data`, and the experiment columns that were added to it.

    A table that lacks one of the fit's experiment columns gets one new label in it, unless the
    simulator needs the labels.
    """
    frame = copy_to_frame(data)
    levels = fitted.table.levels
    missing_levels = [level for level in levels if level not in frame]
    for level in missing_levels:
        similar_names = [
            name
            for name in frame.columns
            if fold_label(str(name)) == fold_label(level) and name not in fitted.argument_columns
        ]
        if similar_names:
            raise ValueError(
                f"the table has the column {format_items(similar_names)}, but the fit's "
                f"experiment column is {level!r}. Rename it, or drop it to predict a new "
                "experiment"
            )
        if inner_levels := [name for name in levels[levels.index(level) :] if name in frame]:
            raise ValueError(
                f"the table has the column {format_items(inner_levels)}, but not {level!r}, in "
                f"which it is nested. Add {level!r}, or drop both to predict a new group"
            )
    needs_labels = isinstance(fitted.declaration.simulator, Mapping)
    if needs_labels or not fitted.argument_columns.keys().isdisjoint(missing_levels):
        return frame, []  # The labels are required, and reading the table reports their absence.
    return frame.assign(**dict.fromkeys(missing_levels, "new")), missing_levels
