"""Figures of p-boxes, Sobol indices and validation results."""

from itertools import batched
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

from bmc_pymc.declarations.units import UNITS_ATTRIBUTE, format_with_units
from bmc_pymc.reporting.plots.canvas import COLORS, Figure, add_legend, create_panels, set_titles
from bmc_pymc.reporting.plots.labels import (
    TICK_FONT_SIZE,
    format_label,
)

# With more outputs the panels would be too small to read.
_MAX_PANEL_COUNT = 12
# Two bars and a gap fill the distance of 1 between the tick positions of two inputs.
_BAR_HEIGHT = 0.36
# A p-box with at most this many points shows each one, because the lines between them are rough.
_MAX_MARKED_POINT_COUNT = 10
# The axis of a tail ends at a power of ten within these limits. The lower one is near the rounding
# error of 1 - CDF.
_TAIL_AXIS_END_LIMITS = (1e-15, 1e-2)


def _split_by_output(dataset: xr.Dataset, plotted_dim: str) -> list[tuple[str, xr.Dataset]]:
    """Return (title, slice) for each element of the dimensions other than `plotted_dim`."""
    dims = [dim for dim in dataset.sizes if dim != plotted_dim]
    indices = list(np.ndindex(*(dataset.sizes[dim] for dim in dims)))
    if len(indices) > _MAX_PANEL_COUNT:
        raise ValueError(
            f"there are {len(indices)} outputs; select at most {_MAX_PANEL_COUNT} with .sel"
        )
    outputs = [dataset.isel(dict(zip(dims, index, strict=True))) for index in indices]
    return [
        (", ".join(f"{dim} {output[dim].item()}" for dim in dims), output) for output in outputs
    ]


def pbox(box: xr.Dataset) -> Figure:
    """Plot a probability box: a cumulative distribution function with its uncertainty.

    The horizontal extent of the curve shows the aleatory variation between experiments. The width
    of the band shows the epistemic uncertainty. Each output has a row of three panels: the
    distribution function, and its lower and upper tails on logarithmic axes. To reach further into
    a tail, pass values as `at` to `bmc.pbox`.

    Parameters
    ----------
    box : xarray.Dataset
        A result of `bmc.pbox`.

    Returns
    -------
    Figure
        The matplotlib figure.

    Raises
    ------
    ValueError
        If `box` has more than 12 outputs. Select some with `.sel`.

    See Also
    --------
    bmc_pymc.pbox : Compute the probability box.

    Examples
    --------
    >>> rng = np.random.default_rng(0)  # Synthetic data, with one slope for each shot.
    >>> data = pd.DataFrame({"shot": np.arange(40) % 8, "x": np.linspace(0.1, 1, 40)})
    >>> data["y"] = rng.normal(rng.normal(2, 0.3, 8)[data["shot"]] * data["x"], 0.05)
    >>> model = bmc.aleatory_model(
    ...     lambda x, k: k * x, data, observed="y", experiment="shot",
    ...     priors={"k": pm.Normal.dist(0, 10)},
    ... )
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> prediction = bmc.predict(model, idata, {"x": [1.0]}, draws=100, random_seed=1)
    >>> bmc.plots.pbox(bmc.pbox(prediction, "y")).savefig("pbox.png")
    """
    outputs = _split_by_output(box, "point")
    figure, axes = create_panels(3 * len(outputs), max_columns=3, row_height=2.8)
    x_label = format_with_units(box.attrs["name"], box["value"].attrs.get(UNITS_ATTRIBUTE))
    titles = []
    panel_rows = batched(axes, 3, strict=True)
    for (title, output), (cdf_ax, lower_ax, upper_ax) in zip(outputs, panel_rows, strict=True):
        cdf = output.sortby("value")
        values = cdf["value"].values
        bounds = np.array([cdf["lower"], cdf["median"], cdf["upper"]])
        line, band = _draw_band(cdf_ax, values, bounds)
        _draw_tail(lower_ax, values, bounds)
        _draw_tail(upper_ax, values, 1 - bounds[::-1])
        cdf_ax.set_ylabel("cumulative probability")
        lower_ax.set_ylabel("probability below")
        upper_ax.set_ylabel("probability above")
        titles += [[title, part] for part in ("distribution", "lower tail", "upper tail")]
    for ax in axes:
        ax.set_xlabel(format_label(x_label))
    set_titles(figure, titles)
    band_label = f"{100 * box.attrs['ci_prob']:g}% epistemic interval"
    add_legend(figure, {"median": line, band_label: band})
    return figure


def _draw_band(ax: Axes, values: np.ndarray, bounds: np.ndarray) -> tuple[Any, Any]:
    """Draw `bounds`, over (lower, median, upper), and return the artists of the line and band."""
    lower, median, upper = bounds
    is_marked = len(values) <= _MAX_MARKED_POINT_COUNT
    band = ax.fill_between(values, lower, upper, color=COLORS[0], alpha=0.3, lw=0)
    (line,) = ax.plot(values, median, color=COLORS[0], marker="o" if is_marked else "", ms=4)
    if is_marked:
        ax.vlines(values, lower, upper, color=COLORS[0], lw=1)
    return line, band


def _draw_tail(ax: Axes, values: np.ndarray, bounds: np.ndarray) -> None:
    """Draw tail probabilities on a logarithmic axis, which ends below their smallest median."""
    median_and_upper = bounds[1:]
    smallest = median_and_upper[median_and_upper > 0].min(initial=1)
    axis_end = np.clip(10 ** np.floor(np.log10(smallest)), *_TAIL_AXIS_END_LIMITS)
    ax.set(yscale="log", ylim=(axis_end, 1))
    ax.yaxis.set_minor_formatter(NullFormatter())
    ax.grid(color="0.9", lw=0.6)
    ax.set_axisbelow(True)
    # A probability of zero is drawn below the axis.
    _draw_band(ax, values, bounds.clip(min=axis_end / 10))


def sobol(indices: xr.Dataset) -> Figure:
    """Plot first-order and total-order Sobol indices as bars, with their intervals.

    The first-order index is the fraction of the output variance that an input causes alone. The
    total-order index adds its interactions with other inputs. Each output has one panel.

    Parameters
    ----------
    indices : xarray.Dataset
        A result of `bmc.sobol`.

    Returns
    -------
    Figure
        The matplotlib figure.

    Raises
    ------
    ValueError
        If `indices` has more than 12 outputs. Select some with `.sel`.

    See Also
    --------
    bmc_pymc.sobol : Compute the indices.

    Examples
    --------
    >>> x = np.linspace(0.1, 1, 20)
    >>> y = np.random.default_rng(0).normal(2 * x, 0.1)  # Synthetic data.
    >>> data = pd.DataFrame({"x": x, "y": y})
    >>> priors = {"k": pm.Normal.dist(0, 10)}
    >>> model = bmc.epistemic_model(lambda x, k: k * x, data, observed="y", priors=priors)
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> loads = {"load": pm.Normal.dist(80, 6)}
    >>> indices = bmc.sobol(lambda k, load: k * load, idata, loads, random_seed=1)
    >>> bmc.plots.sobol(indices).savefig("sobol.png")
    """
    outputs = _split_by_output(indices, "input")
    input_count = indices.sizes["input"]
    tick_positions = np.arange(input_count)
    figure, axes = create_panels(len(outputs), max_columns=2, row_height=0.9 + 0.4 * input_count)
    input_labels = [
        format_label(name, font_size=TICK_FONT_SIZE) for name in indices["input"].values
    ]
    for (_, output), ax in zip(outputs, axes, strict=True):
        handles = {}
        for i, order in enumerate(("first_order", "total_order")):
            positions = tick_positions + _BAR_HEIGHT * (i - 0.5)
            bars = ax.barh(positions, output[order], _BAR_HEIGHT, color=COLORS[i])
            handles[order.replace("_", " ")] = bars
            ax.hlines(positions, output[f"{order}_lower"], output[f"{order}_upper"], "k", lw=1)
        ax.set_yticks(tick_positions, input_labels)
        ax.set(xlabel="fraction of the output variance", ylim=(input_count - 0.4, -0.6))
    set_titles(figure, [[title] for title, _ in outputs])
    add_legend(figure, handles)
    return figure


def validation(judged: xr.Dataset) -> Figure:
    """Plot the empirical distribution of the pooled u-values of a validation.

    A measurement's u-value is the predictive probability of a smaller value. If the predictions
    are correct, u is uniform and the curve follows the diagonal. The title gives the shaded area
    between the two, and its p-value.

    Parameters
    ----------
    judged : xarray.Dataset
        A result of `bmc.validate`.

    Returns
    -------
    Figure
        The matplotlib figure.

    See Also
    --------
    bmc_pymc.validate : Compare predictions with held-out measurements.

    Examples
    --------
    >>> x = np.linspace(0.1, 1, 20)
    >>> y = np.random.default_rng(0).normal(2 * x, 0.1)  # Synthetic data.
    >>> data = pd.DataFrame({"x": x, "y": y})
    >>> priors = {"k": pm.Normal.dist(0, 10)}
    >>> model = bmc.epistemic_model(lambda x, k: k * x, data, observed="y", priors=priors)
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> held_out = pd.DataFrame({"x": [0.3, 0.6, 0.9], "y": [0.65, 1.1, 1.85]})
    >>> result = bmc.validate(model, idata, held_out, random_seed=1)
    >>> bmc.plots.validation(result).savefig("validation.png")
    """
    figure, (ax,) = create_panels(1, row_height=3.8)
    grid = np.linspace(0, 1, 1_001)
    ecdf = np.searchsorted(np.sort(judged["u"]), grid, side="right") / judged.sizes["obs"]
    ax.fill_between(grid, grid, ecdf, color=COLORS[1], alpha=0.25, lw=0)
    ax.plot(grid, ecdf, color=COLORS[1])
    ax.plot(grid, grid, color="0.4", lw=0.8)
    ax.set_xlabel("u: predictive probability below the measurement")
    ax.set_ylabel("cumulative fraction of measurements")
    title = f"area {float(judged['u_area']):.3f}, p = {float(judged['p_value']):.2g}"
    ax.set_title(title, fontsize=10)
    return figure
