"""Convert a prediction over the stacked table to one variable for each observed column.

The stacked table has one row for each pair of a data row and an observed column; see
`declarations/outputs.py`.
"""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from bmc_pymc.analysis.margins.aleatory_sample import attach_indexed_source, get_attached_source
from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.outputs import (
    OUTPUT_COLUMN,
    OUTPUT_NUMBER_COLUMN,
    READING_COLUMN,
    ROW_COLUMN,
    Outputs,
)
from bmc_pymc.declarations.table import Table, TableData, copy_to_frame
from bmc_pymc.declarations.units import assign_units
from bmc_pymc.model.builder import format_variable_name


def unstack_prediction(
    tree: xr.DataTree, outputs: Outputs, data: TableData, units: Mapping[str, str]
) -> xr.DataTree:
    """Return `tree`, a prediction for the stacked form of `data`, over the rows of `data`.

    A row is omitted unless `tree` has all of its outputs.
    """
    stacked = tree["predictions"].to_dataset()
    row_labels = Table(copy_to_frame(data), None).row_labels
    stacked_labels = outputs.stack_table(data).index
    indices = stacked.indexes["obs"].get_indexer(stacked_labels).reshape(len(row_labels), -1)
    is_complete = (indices >= 0).all(axis=1)
    if not is_complete.any():
        raise ValueError(
            f"no row can be predicted for all of {format_items(outputs.names)}, because each has a "
            "blank reading that the noise does not describe; pass a table of inputs as data"
        )
    coords = {"obs": row_labels[is_complete].to_numpy(), OUTPUT_COLUMN: list(outputs.names)}
    indexer = xr.DataArray(indices[is_complete], coords, list(coords))

    variables = {
        name: _select_stacked_rows(stacked[name], indexer)
        for name in ("eta", "delta")
        if name in stacked
    }
    # With `Noise(cov=...)`, the readings of new rows are not predicted.
    for name in outputs.names if READING_COLUMN in stacked else ():
        column_indexer = indexer.sel({OUTPUT_COLUMN: name}, drop=True)
        variables[format_variable_name(name)] = _select_stacked_rows(
            stacked[READING_COLUMN], column_indexer
        )
    variable_units = {format_variable_name(name): text for name, text in units.items()}
    for name in {"eta", "delta"} - set(outputs.names):
        variable_units.pop(name, None)  # This key names a parameter, not the predicted variable.
    predictions = assign_units(xr.Dataset(variables, attrs=stacked.attrs), variable_units)

    inputs = tree["predictions_constant_data"].to_dataset()
    inputs = inputs.drop_vars([OUTPUT_NUMBER_COLUMN, ROW_COLUMN], errors="ignore")
    inputs = inputs.isel(obs=indexer.values[:, 0]).assign_coords(obs=coords["obs"])
    return xr.DataTree.from_dict({"predictions": predictions, "predictions_constant_data": inputs})


def _select_stacked_rows(array: xr.DataArray, indexer: xr.DataArray) -> xr.DataArray:
    """Return the rows of `array` at `indexer`.

    If `array` has an attached source of further aleatory samples, from which tail probabilities
    are computed, the result has that source too.
    """
    selected = array.drop_vars("obs").isel(obs=indexer)
    selected.encoding = {}
    if (attachment := get_attached_source(array)) is not None:
        source, output_indices = attachment
        attach_indexed_source(selected, source, np.asarray(output_indices)[indexer.values])
    return selected
