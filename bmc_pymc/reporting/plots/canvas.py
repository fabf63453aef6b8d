"""The figure class, panel layout, colors, titles and legends that all plots share."""

import io
from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

import matplotlib.figure
from matplotlib.axes import Axes
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter

from bmc_pymc.reporting.plots.labels import (
    LABEL_FONT_SIZE,
    TICK_FONT_SIZE,
    format_label,
    measure_height,
    measure_width,
)

# Okabe and Ito's colors, which color-blind readers can tell apart.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
# The resolution at which a figure is displayed, and the higher one at which a report stores it, so
# that it stays sharp in print.
SCREEN_DPI = 100
_PRINT_DPI = 150
# The width of the report's page, in inches at `SCREEN_DPI`.
MAX_FIGURE_WIDTH = 10.0
# The inches of a panel's width that its tick labels and its axis label take.
_PANEL_MARGIN = 0.6
# The inches above and below a panel, so that a title is not read as the label of the axis above it.
_VERTICAL_PADDING = 0.08
_LEGEND_FONT_SIZE = 9
# The inches that a legend entry takes besides its text, and the most that its text may take.
_LEGEND_HANDLE_WIDTH = 0.65
_MAX_LEGEND_LABEL_WIDTH = 3.5


class Figure(matplotlib.figure.Figure):
    """A matplotlib figure that notebooks display without pyplot.

    Every function of `bmc.plots` returns one. It is not registered with pyplot, so it opens no
    window, needs no `close`, and is garbage-collected like any other object. The constructor
    takes the arguments of `matplotlib.figure.Figure`.

    See Also
    --------
    matplotlib.figure.Figure : The base class, with `axes` and `savefig`.

    Examples
    --------
    >>> figure = bmc.plots.Figure()
    >>> lines = figure.subplots().plot([0, 1])
    >>> figure.savefig("line.png")
    """

    def _repr_png_(self) -> bytes:
        return encode_png(self, SCREEN_DPI)


def encode_png(figure: matplotlib.figure.Figure, dpi: int = _PRINT_DPI) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=dpi)
    return image.getvalue()


def create_panels(
    panel_count: int, max_columns: int = 4, row_height: float = 2.4
) -> tuple[Figure, list[Axes]]:
    """Create a grid of panels with rows of nearly equal length. `row_height` is in inches."""
    row_count = ceil(panel_count / max_columns)
    column_count = ceil(panel_count / row_count)
    size_inches = (min(MAX_FIGURE_WIDTH, 4.0 * column_count + 1), row_height * row_count + 0.5)
    figure = Figure(size_inches, layout=ConstrainedLayoutEngine(h_pad=_VERTICAL_PADDING))
    axes = [figure.add_subplot(row_count, column_count, i + 1) for i in range(panel_count)]
    for ax in axes:
        style_axes(ax)
    return figure, axes


def style_axes(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(which="both", labelsize=TICK_FONT_SIZE)
    ax.locator_params(nbins=4)
    ax.ticklabel_format(scilimits=(-3, 5))
    for axis in (ax.xaxis, ax.yaxis):
        axis.get_offset_text().set_fontsize(TICK_FONT_SIZE)


def set_log_y_scale(ax: Axes) -> None:
    """Use a logarithmic y axis whose tick labels are plain numbers, such as 30 and not 3 × 10¹."""
    ax.set_yscale("log")
    ax.yaxis.set_major_formatter(LogFormatter())
    ax.yaxis.set_minor_formatter(LogFormatter())


def hide_y_axis(ax: Axes) -> None:
    ax.set_yticks([])
    ax.spines["left"].set_visible(False)


def set_titles(
    figure: Figure, titles: Sequence[Sequence[str]], font_size: float = LABEL_FONT_SIZE
) -> None:
    """Title each panel with the parts in `titles`, each of which starts a line.

    The figure grows by the height of any further lines, so the panels keep their size.
    """
    grid = figure.axes[0].get_gridspec()
    assert grid is not None
    width = figure.get_figwidth() / grid.ncols - _PANEL_MARGIN
    for ax, parts in zip(figure.axes, titles, strict=True):
        lines = [format_label(part, width, font_size) for part in parts if part]
        ax.set_title("\n".join(lines), fontsize=font_size)
    height = max(measure_height(ax.get_title(), font_size) for ax in figure.axes)
    added_height = grid.nrows * (height - measure_height("", font_size))
    figure.set_figheight(figure.get_figheight() + added_height)


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def add_color_legend(figure: Figure, names: Sequence[str]) -> None:
    """Label color `i` with `names[i]`. Add no legend if all names are empty."""
    if any(names):
        handles = {name: Line2D([], [], color=get_color(i)) for i, name in enumerate(names)}
        add_legend(figure, handles)


def add_legend(figure: Figure, handles: Mapping[str, Any]) -> None:
    """Add a legend above the panels. `handles` maps each unescaped label to its artist.

    The figure grows by the height of the legend's further lines.
    """
    if not handles:
        return
    labels = [format_label(label, _MAX_LEGEND_LABEL_WIDTH, _LEGEND_FONT_SIZE) for label in handles]
    entry_width = _LEGEND_HANDLE_WIDTH + measure_width("\n".join(labels), _LEGEND_FONT_SIZE)
    column_count = max(1, int(figure.get_figwidth() / entry_width))
    entry_height = max(measure_height(label, _LEGEND_FONT_SIZE) for label in labels)
    height = ceil(len(labels) / column_count) * entry_height
    figure.set_figheight(figure.get_figheight() + height - measure_height("", _LEGEND_FONT_SIZE))
    figure.legend(
        list(handles.values()),
        labels,
        loc="outside upper center",
        ncols=column_count,
        frameon=False,
        fontsize=_LEGEND_FONT_SIZE,
    )
