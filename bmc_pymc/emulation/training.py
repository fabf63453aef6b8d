"""Read and validate an emulator's training data, and set aside the runs that are not finite."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bmc_pymc.core.errors import format_items, warn_user
from bmc_pymc.emulation.design import read_grid

type InputTable = pd.DataFrame | pd.Series | xr.DataArray | xr.Dataset | Mapping[str, ArrayLike]

# Cross-validation cannot estimate an error from fewer runs.
MIN_RUN_COUNT = 5
# Limits on the size of the training data, which bound the time and the memory of a fit.
_MAX_RUN_COUNT = 200_000
_MAX_INPUT_COUNT = 100
_MAX_OUTPUT_VALUE_COUNT = 200_000_000
# Outputs without a grid are taken as a curve if there are many points, and adjacent points are
# strongly correlated over a sample of the runs.
_MIN_CURVE_POINT_COUNT = 10
_MIN_CURVE_CORRELATION = 0.9
_CURVE_TEST_RUN_COUNT = 1_000


def read_input_table(inputs: InputTable) -> pd.DataFrame:
    """Return `inputs` as a DataFrame with one row for each run. Scalars are broadcast."""
    table: Any = inputs
    if isinstance(table, xr.Dataset) and "inputs" in table:
        table = table["inputs"]
    if isinstance(table, xr.DataArray):
        table = table.transpose(..., "input").to_pandas()
    if isinstance(table, pd.Series):
        table = table.to_dict()
    if isinstance(table, Mapping):
        columns = np.broadcast_arrays(*map(np.atleast_1d, table.values()))
        table = pd.DataFrame(dict(zip(table, columns, strict=True)))
    if not isinstance(table, pd.DataFrame):
        raise TypeError(
            "inputs must be a DataFrame with one row for each run and one named column for each "
            f"input, not {type(table).__name__}"
        )
    if len(duplicates := table.columns[table.columns.duplicated()]):
        raise ValueError(f"the inputs have two columns named {format_items(duplicates)}")
    return table


def read_input_values(table: pd.DataFrame, names: list[str]) -> np.ndarray:
    """Return the columns `names` as finite floats, over (run, input)."""
    values = np.empty((len(table), len(names)))
    for index, name in enumerate(names):
        column = pd.to_numeric(table[name], errors="coerce")
        values[:, index] = column.to_numpy(float, na_value=np.nan)
        is_invalid = ~np.isfinite(values[:, index])
        if is_invalid.any():
            raise ValueError(
                f"input {name!r} must hold finite numbers, but holds "
                f"{format_items(table[name][is_invalid], 3)} in rows "
                f"{format_items(table.index[is_invalid], 3)}"
            )
    return values


@dataclass(frozen=True)
class TrainingData:
    """The validated runs to which an emulator is fitted.

    Attributes
    ----------
    input_names, inputs, outputs
        The runs with finite outputs, over (run, input) and (run, point).
    grid_column
        The data column that the points lie along, or None if they are matched by position.
    grid
        The coordinate of each point, or None for a scalar output.
    failed_inputs
        The inputs of the runs whose outputs are not all finite.
    """

    input_names: list[str]
    inputs: np.ndarray
    outputs: np.ndarray
    grid_column: str | None
    grid: np.ndarray | None
    failed_inputs: np.ndarray

    @classmethod
    def from_arguments(cls, inputs: InputTable, outputs: Any, x: Any) -> Self:
        """Validate the arguments of `Emulator.fit`."""
        table = read_input_table(inputs)
        names = list(table.columns)
        has_string_names = all(isinstance(name, str) for name in names)
        if not has_string_names or not 0 < len(names) <= _MAX_INPUT_COUNT:
            raise ValueError(
                f"inputs must have 1 to {_MAX_INPUT_COUNT} columns whose names are strings, not "
                f"{format_items(names)}"
            )
        if len(table) > _MAX_RUN_COUNT or np.size(outputs) > _MAX_OUTPUT_VALUE_COUNT:
            raise ValueError(
                f"an emulator takes at most {_MAX_RUN_COUNT:,} runs and "
                f"{_MAX_OUTPUT_VALUE_COUNT:,} output values, but got {len(table):,} and "
                f"{np.size(outputs):,}"
            )
        outputs, x = _align_labeled_outputs(outputs, x)
        values = _read_output_values(outputs, table)
        grid_column, grid = _read_output_grid(values, x)
        if grid_column in names:
            raise ValueError(
                f"{grid_column!r} is both an input and the column that the outputs lie along"
            )
        values = values.reshape(len(values), -1)
        is_usable = _find_finite_runs(values, grid)
        excluded = table[~is_usable].apply(pd.to_numeric, errors="coerce")
        failed_inputs = excluded.to_numpy(float, na_value=np.nan)
        return cls(
            input_names=names,
            inputs=read_input_values(table[is_usable], names),
            outputs=values[is_usable],
            grid_column=grid_column,
            grid=grid,
            failed_inputs=failed_inputs[np.isfinite(failed_inputs).all(axis=1)],
        )

    @property
    def is_curve(self) -> bool:
        """Whether the output points share their units, as the points of a curve do."""
        if self.grid_column is not None:
            return self.grid is not None and self.grid.dtype.kind != "U"
        sample = self.outputs[:_CURVE_TEST_RUN_COUNT]
        varying = sample[:, np.ptp(sample, axis=0) > 0]
        if varying.shape[1] < _MIN_CURVE_POINT_COUNT:
            return False
        standardized = (varying - varying.mean(axis=0)) / varying.std(axis=0)
        correlations = (standardized[:, 1:] * standardized[:, :-1]).mean(axis=0)
        return bool(np.median(correlations) > _MIN_CURVE_CORRELATION)


def _find_finite_runs(values: np.ndarray, grid: np.ndarray | None) -> np.ndarray:
    """Return which runs have only finite `values`. Warn of the others, or raise if few remain."""
    is_finite = np.isfinite(values)
    is_never_finite = ~is_finite.any(axis=0)
    if grid is not None and 0 < is_never_finite.sum() < len(grid):
        raise ValueError(
            f"no run has a finite output at {format_items(grid[is_never_finite])}; "
            "remove those points from outputs"
        )
    is_usable = is_finite.all(axis=1)
    if is_usable.sum() < MIN_RUN_COUNT:
        raise ValueError(
            f"an emulator needs at least {MIN_RUN_COUNT} runs whose outputs are all finite, but "
            f"has {is_usable.sum()} of {len(values)}"
        )
    if not is_usable.all():
        warn_user(
            f"{(~is_usable).sum()} of {len(values)} runs have outputs that are not finite, and "
            "are left out"
        )
    return is_usable


def _align_labeled_outputs(outputs: Any, x: Any) -> tuple[Any, Any]:
    """Return `outputs` with its columns ordered as in `x`, and `x`, read from them if None."""
    if isinstance(outputs, xr.DataArray):
        outputs = outputs.transpose("run", ..., missing_dims="ignore")
        if x is None and outputs.ndim == 2 and (dim := outputs.dims[1]) in outputs.coords:
            x = {dim: outputs[dim].values}
        outputs = outputs.to_pandas() if outputs.ndim in (1, 2) else outputs
    if not isinstance(outputs, pd.DataFrame) or not outputs.columns.is_unique:
        return outputs, x
    labels = outputs.columns
    if x is None and len(labels) > 1 and labels.inferred_type == "string":
        raise ValueError(
            "the outputs' columns are labeled, so x must name the data column that holds those "
            f"labels or their positions, such as x={{'feature': [{format_items(labels, 2)}]}}"
        )
    if isinstance(x, Mapping) and len(x) == 1:
        (points,) = map(np.ravel, x.values())
        if len(points) == len(labels) and set(points.tolist()) == set(labels):
            return outputs[points.tolist()], x
    return outputs, x


def _read_output_values(outputs: Any, inputs: pd.DataFrame) -> np.ndarray:
    """Return `outputs` as floats over (run,) or (run, point), with NaN for missing values."""
    if isinstance(outputs, np.ma.MaskedArray):
        outputs = np.ma.filled(outputs.astype(float), np.nan)
    if isinstance(outputs, pd.Series | pd.DataFrame):
        index = outputs.index
        if index.is_unique and not index.equals(inputs.index) and set(index) == set(inputs.index):
            raise ValueError("the inputs and the outputs list the same runs in different orders")
        outputs = outputs.astype(object).where(outputs.notna(), np.nan)
    try:
        values = np.array(outputs, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"outputs must be an array of numbers: {error}") from error
    if values.ndim not in (1, 2) or len(values) != len(inputs) or not values.size:
        raise ValueError(
            f"outputs must have the shape (runs,) or (runs, points) for the {len(inputs)} runs, "
            f"but have {values.shape}"
        )
    return values


def _read_output_grid(values: np.ndarray, x: Any) -> tuple[str | None, np.ndarray | None]:
    """Return the `grid_column` and the `grid` of `TrainingData`."""
    if x is None:
        return None, np.arange(values.shape[1]) if values.ndim == 2 else None
    if not (isinstance(x, Mapping) and len(x) == 1 and isinstance(next(iter(x)), str)):
        raise ValueError('x must be a dict with one entry, such as {"time": grid}')
    ((grid_column, points),) = x.items()
    grid = read_grid(grid_column, points)
    if grid_column == "run":
        raise ValueError("the name in x must not be 'run', which is the dimension of the runs")
    if values.shape[1:] != grid.shape:
        raise ValueError(
            f"x gives {len(grid)} points along {grid_column!r}, so outputs must have the shape "
            f"{(len(values), len(grid))}, but have {values.shape}"
        )
    return grid_column, grid
