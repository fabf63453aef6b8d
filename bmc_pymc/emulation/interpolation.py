"""Map arrays over an emulator's output points to the rows of a data table."""

import numpy as np
import pandas as pd
from scipy.interpolate import Akima1DInterpolator, CubicSpline, make_interp_spline

from bmc_pymc.core.errors import format_items
from bmc_pymc.emulation.emulator import Emulator

# A row may exceed the grid by this fraction of its span, which allows for rounding in a file.
_GRID_TOLERANCE = 1e-6


class GridInterpolator:
    """Interpolates a numeric grid at the values `x`, or looks up labels or positions.

    `x` holds each row's value of the emulator's `grid_column`, or without one each row's position.
    """

    def __init__(self, emulator: Emulator, x: np.ndarray) -> None:
        grid = np.zeros(1) if emulator.grid is None else emulator.grid
        column = emulator.grid_column
        self.is_interpolating = bool(column) and grid.dtype.kind != "U" and len(grid) > 1
        if self.is_interpolating:
            self._x = _clip_to_grid(x, grid, column)
            self._order = np.argsort(grid)
            self._sorted_grid = grid[self._order].astype(float)
        elif emulator.grid is None:
            self._point_indices = np.zeros(len(x), int)
        else:
            self._point_indices = _find_point_indices(x, grid, column)

    def interpolate_values(self, arrays: np.ndarray, derivative: int = 0) -> np.ndarray:
        """Map `arrays` over (..., point) to (..., row), or return that `derivative` in `x`."""
        if self.is_interpolating:
            spline = CubicSpline(self._sorted_grid, arrays[..., self._order], axis=-1)
            return spline(self._x, derivative)
        values = arrays[..., self._point_indices]
        return np.zeros_like(values) if derivative else values

    def interpolate_variances(self, variances: np.ndarray) -> np.ndarray:
        """Map `variances` over (point,) to (row,). Linear interpolation keeps them positive."""
        if not self.is_interpolating:
            return variances[self._point_indices]
        return make_interp_spline(self._sorted_grid, variances[self._order], k=1)(self._x).clip(0)

    def estimate_interpolation_variance(self, curves: np.ndarray) -> np.ndarray | float:
        """Return the mean squared difference between cubic and Akima splines of `curves`."""
        if not self.is_interpolating:
            return 0.0
        akima = Akima1DInterpolator(
            self._sorted_grid, curves[:, self._order], axis=1, method="makima"
        )
        return ((akima(self._x) - self.interpolate_values(curves)) ** 2).mean(axis=0)


def _clip_to_grid(x: np.ndarray, grid: np.ndarray, column: str | None) -> np.ndarray:
    """Return `x` clipped to the span of `grid`. Raise if that changes more than rounding."""
    if x.dtype != float:
        raise ValueError(f"column {column!r} must hold numbers, as the emulator's grid does")
    clipped = x.clip(grid.min(), grid.max())
    is_outside = np.abs(clipped - x) > _GRID_TOLERANCE * np.ptp(grid)
    if is_outside.any():
        raise ValueError(
            f"the emulator covers {column!r} from {grid.min():.6g} to {grid.max():.6g}, but "
            f"{is_outside.sum():,} rows lie beyond that ({format_items(x[is_outside], 3)}); "
            "remove those rows"
        )
    return clipped


def _find_point_indices(x: np.ndarray, grid: np.ndarray, column: str | None) -> np.ndarray:
    """Return the index in `grid` of each label in `x`."""
    labels = pd.to_numeric(grid, errors="coerce") if x.dtype == float else grid
    index_by_label = {label: index for index, label in enumerate(labels.tolist())}
    indices = np.array([index_by_label.get(label, -1) for label in x.tolist()])
    if (indices < 0).any():
        raise ValueError(
            f"the emulator has no {column} {format_items(np.unique(x[indices < 0]), 5)}; "
            f"it has {format_items(grid)}"
        )
    return indices
