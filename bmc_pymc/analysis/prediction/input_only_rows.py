"""Rows of a prediction table that are inputs to the simulator, but cannot be predicted.

A fit lets a row without a reading, such as a dose, lack its noise and discrepancy values. A
prediction accepts the same rows. They reach the simulator, and are omitted from the result.
"""

import numpy as np
import pandas as pd

from bmc_pymc.core.errors import format_items, warn_user
from bmc_pymc.declarations.labels import find_label_indices
from bmc_pymc.declarations.table import (
    Table,
    TableData,
    copy_to_frame,
    find_blank_cells,
    parse_numbers,
)
from bmc_pymc.model.new_tables import read_validation_table
from bmc_pymc.model.problem import Problem


def fill_input_only_rows(
    fitted: Problem, data: TableData
) -> tuple[pd.DataFrame, np.ndarray | None]:
    """Return a table that has no invalid cell in a row without a reading, and the rows to report.

    The rows to report are a boolean mask, or None if every row can be predicted. Invalid cells are
    replaced with placeholder values, which affect no reported row.
    """
    frame = copy_to_frame(data)
    observed = fitted.declaration.observed
    if list(frame.columns).count(observed) != 1:
        return frame, None
    has_no_reading = find_blank_cells(frame[observed])
    if not has_no_reading.any():
        return frame, None
    invalid_cells = _find_invalid_cells(fitted, Table(frame, None))
    is_input_only = has_no_reading & np.any(list(invalid_cells.values()), axis=0)
    if not is_input_only.any() or is_input_only.all():
        return frame, None

    warn_user(
        f"rows {format_items(frame.index[is_input_only], 5)} have no {observed!r} and lack a "
        "value that is needed to predict it, so they are omitted from the prediction"
    )
    for name in invalid_cells.keys() - {*fitted.argument_columns, *fitted.table.levels}:
        frame[name] = frame[name].mask(invalid_cells[name] & is_input_only)
    # The table is read as a fit's, with a placeholder reading in each row to be predicted.
    frame[observed] = np.where(is_input_only, np.nan, 0.0)
    return read_validation_table(fitted, frame)


def _find_invalid_cells(fitted: Problem, table: Table) -> dict[str, np.ndarray]:
    """Return, for each column that a prediction reads, a mask of the cells that it cannot use."""
    levels = fitted.table.levels
    masks = {name: table.get_column(name).isna().to_numpy() for name in fitted.argument_columns}
    for name in fitted.numeric_columns:
        masks[name] = ~np.isfinite(parse_numbers(table.get_column(name)))
    for term in fitted.noise.terms:
        if isinstance(term.source, str):
            values = parse_numbers(table.get_column(term.source))
            masks[term.source] |= term.find_invalid_values(values)
    column = fitted.noise.by
    if column is not None and column not in levels:
        labels = table.get_column(column)
        masks[column] = find_label_indices(fitted.table.get_labels(column), labels) < 0
    for level in levels:
        if level in table.frame:
            masks[level] = find_blank_cells(table.get_column(level))
    return masks
