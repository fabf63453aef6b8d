"""The figure of the cross-validation errors of emulators."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from bmc_pymc.emulation.emulator import Emulator
from bmc_pymc.reporting.plots.canvas import (
    COLORS,
    Figure,
    add_color_legend,
    create_panels,
    get_color,
)
from bmc_pymc.reporting.plots.labels import (
    TICK_FONT_SIZE,
    format_label,
)

# More points would only overlap, and slow the rendering.
_MAX_POINT_COUNT = 3_000
# More tick labels would overlap.
_MAX_TICK_COUNT = 30
# Longer vertical tick labels, in inches, would leave too little height for the panels.
_MAX_TICK_LABEL_WIDTH = 1.4


def emulator(emulators: Emulator | Mapping[Any, Emulator]) -> Figure:
    """Plot an emulator's errors on simulator runs that were held out of its training.

    One panel shows the errors against the simulator's output. Another compares the errors, divided
    by the predicted standard deviation, with normal quantiles. If the output is a vector, two more
    show the root mean square error and the coverage of 95% intervals at each output point.

    Parameters
    ----------
    emulators : Emulator or dict of Emulator
        An emulator, or a dict of emulators to overlay, whose keys label them.

    Returns
    -------
    Figure
        The matplotlib figure.

    Raises
    ------
    TypeError
        If `emulators` is neither an emulator nor a non-empty dict of emulators.

    See Also
    --------
    bmc_pymc.Emulator : Train an emulator.

    Examples
    --------
    >>> k = np.linspace(0, 3, 20)
    >>> emulator = bmc.Emulator.fit({"k": k}, np.sin(k), random_seed=1, progressbar=False)
    >>> len(bmc.plots.emulator(emulator).axes)
    2
    """
    by_name = dict(emulators) if isinstance(emulators, Mapping) else {"": emulators}
    if not by_name or not all(isinstance(item, Emulator) for item in by_name.values()):
        received = [type(item).__name__ for item in by_name.values()]
        raise TypeError(
            f"plots.emulator needs an Emulator, or a dict of them, but emulators holds {received}"
        )
    has_vector_output = any(item.grid is not None for item in by_name.values())
    figure, axes = create_panels(4 if has_vector_output else 2, max_columns=2, row_height=2.9)
    error_ax, quantile_ax, *pointwise_axes = axes
    rng = np.random.default_rng(0)
    levels = np.linspace(0.005, 0.995, 100)
    for i, item in enumerate(by_name.values()):
        color = get_color(i)
        outputs = item.state["held_out"].values.ravel()
        errors = item.state["held_out_error"].values.ravel()
        sd = item.state["held_out_sd"].values.ravel()
        subset = rng.permutation(len(outputs))[: _MAX_POINT_COUNT // len(by_name)]
        error_ax.plot(outputs[subset], errors[subset], ".", ms=3, alpha=0.5, color=color)
        if (sd > 0).any():
            quantiles = np.quantile(errors[sd > 0] / sd[sd > 0], levels)
            quantile_ax.plot(ndtri(levels), quantiles, ".", ms=4, color=color)
        if item.grid is not None:
            for ax, statistic in zip(pointwise_axes, ("rmse", "coverage"), strict=True):
                _draw_pointwise_statistic(ax, item, statistic, color)
    error_ax.axhline(0, color="0.6", lw=0.8)
    error_ax.set(xlabel="simulator output", ylabel="emulator error")
    quantile_ax.axline((0, 0), slope=1, color="0.6", lw=0.8)
    quantile_ax.set(xlabel="normal quantile", ylabel="error / predicted sd")
    if has_vector_output:
        rmse_ax, coverage_ax = pointwise_axes
        rmse_ax.set(ylabel="RMSE", ylim=(0, None))
        coverage_ax.set(ylabel="coverage of 95% intervals", ylim=(0.7, 1.005))
        coverage_ax.axhline(0.95, color="0.6", lw=0.8)
    if len(by_name) <= len(COLORS):  # Beyond that the colors repeat.
        add_color_legend(figure, [str(name) for name in by_name])
    return figure


def _draw_pointwise_statistic(ax: Axes, emulator: Emulator, statistic: str, color: str) -> None:
    """Draw a statistic at each output point: markers for named points, a line for numeric ones."""
    grid = emulator.grid
    assert grid is not None
    values = emulator.state[statistic].values
    if grid.dtype.kind == "U":
        ax.plot(values, "o", ms=4, color=color)
        tick_indices = range(0, len(grid), 1 + len(grid) // _MAX_TICK_COUNT)
        labels = [
            format_label(grid[i], _MAX_TICK_LABEL_WIDTH, TICK_FONT_SIZE, max_line_count=1)
            for i in tick_indices
        ]
        ax.set_xticks(tick_indices, labels, rotation=90)
    else:
        order = np.argsort(grid)
        ax.plot(grid[order], values[order], lw=1, color=color)
        ax.set_xlabel(format_label(emulator.grid_column or "point"))
