"""Grouping of data rows into curves along one input column, with one panel for each curve."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.outputs import OUTPUT_NUMBER_COLUMN
from bmc_pymc.model.problem import Problem
from bmc_pymc.reporting.plots.canvas import Figure, create_panels, set_titles
from bmc_pymc.reporting.plots.labels import (
    LABEL_FONT_SIZE,
    format_label,
)

# Six rows of four panels fit on a printed page.
_MAX_CURVE_COUNT = 24
# With fewer rows than this in the average curve, lines between the points would mislead.
_MIN_MEAN_CURVE_LENGTH = 2.5
# A title gives the values of at most this many input columns, so that it stays short.
_MAX_TITLE_COLUMN_COUNT = 3
_TITLE_FONT_SIZE = 9
# The height of a row of panels in inches, by the number of panels: up to 2, up to 12, and more.
_ROW_HEIGHTS = (3.6, 2.3, 1.75)
_ROW_HEIGHT_PANEL_COUNTS = (2, 12)
# Markers shrink from the largest size, in points, at 80 readings to the smallest at 3,000.
_MARKER_SIZE_RANGE = (2, 6)
_MARKER_SCALE = 22
_MARKER_EXPONENT = 0.3
# An axis is logarithmic if its maximum is over `_MIN_LOG_SCALE_RATIO` times its minimum, and its
# median lies in the lowest `_MAX_SKEWED_MEDIAN_FRACTION` of its range.
_MIN_LOG_SCALE_RATIO = 20
_MAX_SKEWED_MEDIAN_FRACTION = 0.2


@dataclass(frozen=True)
class Curves:
    """Data rows grouped so that, within a curve, only the input `x_column` varies.

    Attributes
    ----------
    row_indices
        The rows of the data table that are displayed. The other arrays have the same length.
    curve_indices
        The curve of each row.
    title_columns
        The columns that distinguish curves of the same experiment.
    is_scattered
        Whether the curves are too short to draw as lines.
    """

    problem: Problem
    row_indices: np.ndarray
    x_column: str
    curve_indices: np.ndarray
    title_columns: dict[str, np.ndarray]
    is_scattered: bool

    @classmethod
    def from_rows(
        cls, problem: Problem, row_indices: np.ndarray, x: str | None, candidates: Sequence[str]
    ) -> Curves:
        """Group along the column `x`, by default the candidate with the most distinct values."""
        inputs = problem.mean_input_columns
        if x is not None and x not in candidates:
            raise ValueError(f"x is {x!r}, but must be one of {format_items(candidates)}")
        x_column = x or max(candidates, key=lambda name: len(np.unique(inputs[name])))
        other_columns = {
            name: values[row_indices]
            for name, values in (problem.argument_columns | inputs).items()
            if name != x_column and len(np.unique(values)) > 1
        }
        group_keys = [
            problem.table.experiment_index[row_indices],
            *(pd.factorize(values, sort=True)[0] for values in other_columns.values()),
        ]
        curve_indices = np.unique(group_keys, axis=1, return_inverse=True)[1].ravel()
        curve_count = int(curve_indices.max() + 1)
        return cls(
            problem=problem,
            row_indices=row_indices,
            x_column=x_column,
            curve_indices=curve_indices,
            title_columns=other_columns if curve_count > len(problem.table.experiments) else {},
            is_scattered=len(row_indices) < _MIN_MEAN_CURVE_LENGTH * curve_count,
        )

    def group_by_experiment(self) -> Curves:
        """Return a copy with one curve for each experiment and observed column."""
        keys = np.array([self.problem.table.experiment_index, self.problem.output_index])
        curve_indices = np.unique(keys[:, self.row_indices], axis=1, return_inverse=True)[1].ravel()
        return replace(self, curve_indices=curve_indices, title_columns={})

    @property
    def x(self) -> np.ndarray:
        return self.problem.mean_input_columns[self.x_column][self.row_indices]

    @property
    def panel_indices(self) -> list[np.ndarray]:
        """For each displayed curve, its indices into `row_indices`, sorted by `x`."""
        order = np.lexsort((self.x, self.curve_indices))
        all_curves = np.split(order, np.flatnonzero(np.diff(self.curve_indices[order])) + 1)
        evenly_spaced = np.linspace(0, len(all_curves) - 1, _MAX_CURVE_COUNT).round().astype(int)
        return [all_curves[i] for i in np.unique(evenly_spaced)]

    def create_panels(self, y_label: str) -> tuple[Figure, list[Axes]]:
        """Create one titled, empty panel for each element of `panel_indices`."""
        panel_indices = self.panel_indices
        panel_count = len(panel_indices)
        row_height = _ROW_HEIGHTS[bisect_left(_ROW_HEIGHT_PANEL_COUNTS, panel_count)]
        figure, axes = create_panels(panel_count, row_height=row_height)
        titles = [self._list_title_parts(indices[0]) for indices in panel_indices]
        set_titles(figure, titles, _TITLE_FONT_SIZE)
        x_label = self.problem.format_label(self.x_column)
        curve_count = self.curve_indices.max() + 1
        if panel_count < curve_count:
            x_label += f" ({panel_count} of {curve_count:,} curves)"
        x_label += format_subset_note(self.problem, self.row_indices)
        figure.supxlabel(format_label(x_label, figure.get_figwidth()), fontsize=LABEL_FONT_SIZE)
        figure.supylabel(format_label(y_label, figure.get_figheight()), fontsize=LABEL_FONT_SIZE)
        return figure, axes

    def _list_title_parts(self, index: int) -> list[str]:
        """Name the observed column, each level's group, and the inputs that identify a curve."""
        table = self.problem.table
        lines = []
        if table.experiment is not None:
            experiment_index = table.experiment_index[self.row_indices[index]]
            groups = table.build_group_frame(table.experiment)
            lines += [
                f"{level} {labels.iloc[experiment_index]}" for level, labels in groups.items()
            ]
        title_columns = dict(self.title_columns)
        if outputs := self.problem.declaration.outputs:
            title_columns.pop(OUTPUT_NUMBER_COLUMN, None)
            number = self.problem.input_columns[OUTPUT_NUMBER_COLUMN][self.row_indices[index]]
            lines.insert(0, self.problem.format_label(outputs.names[int(number)]))
        for name, values in list(title_columns.items())[:_MAX_TITLE_COLUMN_COUNT]:
            format_spec = ".4g" if values.dtype == float else ""
            units = self.problem.physical_units.get(name, "")
            lines.append(f"{name} {values[index]:{format_spec}} {units}".rstrip())
        return lines


def format_subset_note(problem: Problem, row_indices: np.ndarray) -> str:
    """Return a suffix for an axis label if only some data rows are displayed."""
    if len(row_indices) < len(problem.table):
        return f" ({len(row_indices):,} of {len(problem.table):,} rows)"
    return ""


def compute_marker_size(point_count: int) -> float:
    """Return a marker diameter in points, which decreases with `point_count` to limit overlap."""
    return float(np.clip(_MARKER_SCALE / point_count**_MARKER_EXPONENT, *_MARKER_SIZE_RANGE))


def set_x_scale(ax: Axes, x: np.ndarray) -> None:
    """Use a log scale if `x` is positive, spans a factor over 20, and is skewed to the right."""
    minimum, median, maximum = np.nanquantile(x, [0, 0.5, 1])
    is_skewed = median - minimum < _MAX_SKEWED_MEDIAN_FRACTION * (maximum - minimum)
    if 0 < _MIN_LOG_SCALE_RATIO * minimum < maximum and is_skewed:
        ax.set_xscale("log")
        ax.xaxis.set_major_locator(LogLocator(numticks=5))
        ax.xaxis.set_minor_formatter(NullFormatter())
