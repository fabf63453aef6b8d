"""Figures of the fit against the measurements."""

from typing import Any

import numpy as np
import xarray as xr
from scipy.special import ndtri

from bmc_pymc.analysis.prediction.bands import Bands, compute_bands
from bmc_pymc.declarations.outputs import OUTPUT_NUMBER_COLUMN, read_output_numbers
from bmc_pymc.model.calibration import CalibrationModel, get_problem
from bmc_pymc.model.problem import Problem
from bmc_pymc.reporting.plots.canvas import (
    COLORS,
    Figure,
    add_legend,
    create_panels,
    get_color,
    set_log_y_scale,
)
from bmc_pymc.reporting.plots.curves import (
    Curves,
    compute_marker_size,
    format_subset_note,
    set_x_scale,
)
from bmc_pymc.reporting.plots.labels import (
    format_label,
)
from bmc_pymc.reporting.plots.markers import draw_readings, list_censored_markers

# The maximum number of input columns that `residuals` plots. With the panels of the fitted values
# and of the normal quantiles, they fill two rows of three panels.
_MAX_INPUT_COUNT = 4


def fit(model: CalibrationModel, idata: xr.DataTree, x: str | None = None) -> Figure:
    """Plot the measurements with the calibrated model and its 90% intervals.

    The inner band is the interval of the model's mean, and the outer band that of a measurement,
    which adds the noise. Each curve has one panel, up to 24 curves and 4,000 rows. Data that form
    no curves are plotted as measured against fitted values. Censored readings have open markers.

    Parameters
    ----------
    model : CalibrationModel
        The model that was sampled.
    idata : xarray.DataTree
        A result of `bmc.sample`.
    x : str, optional
        The input column on the horizontal axis. The default is the one with the most distinct
        values.

    Returns
    -------
    Figure
        The matplotlib figure.

    Raises
    ------
    ValueError
        If `x` is not an input column.

    See Also
    --------
    residuals : Standardized residuals of the same fit.

    Examples
    --------
    >>> x = np.linspace(0.1, 1, 20)
    >>> y = np.random.default_rng(0).normal(2 * x, 0.1)  # Synthetic data.
    >>> data = pd.DataFrame({"x": x, "y": y})
    >>> priors = {"k": pm.Normal.dist(0, 10)}
    >>> model = bmc.epistemic_model(lambda x, k: k * x, data, observed="y", priors=priors)
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> bmc.plots.fit(model, idata, x="x").savefig("fit.png")
    """
    return draw_fit(get_problem(model, "plots.fit"), compute_bands(model, idata), x)


def residuals(model: CalibrationModel, idata: xr.DataTree) -> Figure:
    """Plot standardized residuals against the inputs, the fitted values and normal quantiles.

    A standardized residual is the measurement minus the fitted value, divided by the predicted
    standard deviation. If the model is adequate they show no pattern, and about 95% lie within ±2.
    If the noise is not Gaussian, it is the normal quantile of the reading's predictive probability.
    A censored or discrete reading gets a random probability within its interval.
    At most four inputs and 4,000 rows are displayed.

    Parameters
    ----------
    model : CalibrationModel
        The model that was sampled.
    idata : xarray.DataTree
        A result of `bmc.sample`.

    Returns
    -------
    Figure
        The matplotlib figure.

    See Also
    --------
    fit : The measurements with the calibrated model.

    Examples
    --------
    >>> x = np.linspace(0.1, 1, 20)
    >>> y = np.random.default_rng(0).normal(2 * x, 0.1)  # Synthetic data.
    >>> data = pd.DataFrame({"x": x, "y": y})
    >>> priors = {"k": pm.Normal.dist(0, 10)}
    >>> model = bmc.epistemic_model(lambda x, k: k * x, data, observed="y", priors=priors)
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> len(bmc.plots.residuals(model, idata).axes)
    3
    """
    return draw_residuals(get_problem(model, "plots.residuals"), compute_bands(model, idata))


def draw_fit(problem: Problem, bands: Bands, x: str | None = None) -> Figure:
    """Draw the figure of `fit` from precomputed bands."""
    observed_name = problem.format_label(problem.declaration.observed)
    bounds = problem.reading_bounds[bands.row_indices]
    if not (input_names := _list_input_names(problem)):
        return _draw_measured_against_fitted(problem, bands)
    curves = Curves.from_rows(problem, bands.row_indices, x, input_names)
    if curves.is_scattered:
        return _draw_measured_against_fitted(problem, bands)
    figure, axes = curves.create_panels(observed_name)
    handles: dict[str, Any] = {}
    for indices, ax in zip(curves.panel_indices, axes, strict=True):
        x_values = curves.x[indices]
        for label, interval, alpha in (
            ("90% band, readings", bands.reading_interval, 0.18),
            ("90% band, mean", bands.mean_interval, 0.4),
        ):
            if np.isnan(interval).all():
                continue
            style: dict[str, Any] = {"color": COLORS[0], "alpha": alpha}
            if np.ptp(x_values) > 0:
                handles[label] = ax.fill_between(x_values, *interval[:, indices], lw=0, **style)
            else:
                handles[label] = ax.vlines(x_values, *interval[:, indices], lw=10, **style)
        ax.plot(x_values, bands.center[indices], color=COLORS[0], lw=1)
        handles |= draw_readings(ax, x_values, bounds[indices])
        if bands.discrepancy is not None:
            simulator_mean = problem.to_reading_scale(
                problem.to_noise_scale(bands.center[indices]) - bands.discrepancy[1, indices]
            )
            (handles["simulator only"],) = ax.plot(
                x_values, simulator_mean, "--", color=COLORS[1], lw=1
            )
        set_x_scale(ax, curves.x)
        if problem.noise.is_log:
            set_log_y_scale(ax)
    add_legend(figure, handles)
    return figure


def _list_input_names(problem: Problem) -> list[str]:
    """Return the numeric columns of the user's table that the mean of the readings depends on."""
    excluded_name = OUTPUT_NUMBER_COLUMN if problem.declaration.outputs else None
    return [name for name in problem.mean_input_columns if name != excluded_name]


def _draw_measured_against_fitted(problem: Problem, bands: Bands) -> Figure:
    """Draw one panel for each observed column."""
    names = problem.declaration.observed_names
    output_numbers = np.zeros(len(bands.row_indices))
    if problem.declaration.outputs:
        output_numbers = read_output_numbers(problem.table.frame)[bands.row_indices]
    figure, axes = create_panels(len(names), row_height=4.2)
    handles: dict[str, Any] = {}
    for number, (name, ax) in enumerate(zip(names, axes, strict=True)):
        if not len(indices := np.flatnonzero(output_numbers == number)):
            continue
        center = bands.center[indices]
        handles["90% band, readings"] = ax.vlines(
            center, *bands.reading_interval[:, indices], color=COLORS[0], alpha=0.3, lw=1
        )
        handles |= draw_readings(ax, center, problem.reading_bounds[bands.row_indices[indices]])
        diagonal = [np.nanmin(center), np.nanmax(center)]
        ax.plot(diagonal, diagonal, color=COLORS[0], lw=1)
        if problem.noise.is_log:
            ax.set(xscale="log", yscale="log")
        label = problem.format_label(name)
        ax.set(xlabel=format_label(f"fitted {label}"), ylabel=format_label(f"measured {label}"))
    add_legend(figure, handles)
    return figure


def draw_residuals(problem: Problem, bands: Bands) -> Figure:
    """Draw the figure of `residuals` from precomputed bands."""
    row_indices = bands.row_indices
    standardized_residuals = bands.standardized_residuals
    varying_inputs = [
        (problem.format_label(name), values[row_indices])
        for name in _list_input_names(problem)
        if np.ptp(values := problem.mean_input_columns[name]) > 0
    ]
    x_variables = varying_inputs[:_MAX_INPUT_COUNT]
    x_variables.append(
        (f"fitted {problem.format_label(problem.declaration.observed)}", bands.center)
    )
    figure, (*axes, quantile_ax) = create_panels(
        len(x_variables) + 1, max_columns=3, row_height=2.7
    )
    colors = np.array([get_color(index) for index in problem.table.experiment_index[row_indices]])
    bounds = problem.reading_bounds[row_indices]
    is_exact = ~bounds.is_censored
    area = compute_marker_size(len(row_indices)) ** 2
    handles = {}
    for (name, x_values), ax in zip(x_variables, axes, strict=True):
        ax.axhspan(-2, 2, color="0.93", lw=0, zorder=0)
        ax.axhline(0, color="0.6", lw=0.8, zorder=0)
        points = np.array([x_values, standardized_residuals])
        ax.scatter(points[0, is_exact], points[1, is_exact], s=area, c=colors[is_exact], lw=0)
        for label, marker, mask in list_censored_markers(bounds):
            style: dict[str, Any] = {"marker": marker, "facecolors": "none", "lw": 0.8}
            handles[label] = ax.scatter(
                points[0, mask], points[1, mask], s=area, edgecolors=colors[mask], **style
            )
        ax.set_xlabel(format_label(name))
        set_x_scale(ax, x_values)
    normal_quantiles = ndtri((np.arange(len(row_indices)) + 0.5) / len(row_indices))
    quantile_ax.axline((0, 0), slope=1, color="0.6", lw=0.8)
    quantile_ax.plot(
        normal_quantiles,
        np.sort(standardized_residuals),
        "k.",
        ms=compute_marker_size(len(row_indices)),
    )
    subset_note = format_subset_note(problem, row_indices).strip()
    quantile_ax.set_xlabel(f"normal quantile\n{subset_note}".strip())
    figure.supylabel("residual / sd", fontsize=10)
    if handles:
        add_legend(figure, handles)
    return figure
