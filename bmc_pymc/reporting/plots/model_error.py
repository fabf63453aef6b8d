"""Figures of the terms that can account for model error: discrepancy and nuisance parameters."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import product

import numpy as np
from matplotlib import colormaps
from matplotlib.lines import Line2D

from bmc_pymc.analysis.draws import Results, normalize_results, select_draws
from bmc_pymc.analysis.prediction.bands import Bands, compute_bands
from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.censoring import ReadingBounds
from bmc_pymc.declarations.discrepancy import DISCREPANCY_SIGMA
from bmc_pymc.declarations.labels import find_label_indices
from bmc_pymc.declarations.units import format_with_units
from bmc_pymc.model.calibration import CalibrationModel, get_problem
from bmc_pymc.model.problem import Problem
from bmc_pymc.reporting.estimates import normalize_var_names
from bmc_pymc.reporting.plots.canvas import (
    Figure,
    add_color_legend,
    add_legend,
    create_panels,
    get_color,
    hide_y_axis,
    set_titles,
)
from bmc_pymc.reporting.plots.curves import Curves, set_x_scale
from bmc_pymc.reporting.plots.densities import estimate_density
from bmc_pymc.reporting.plots.markers import draw_readings

# With more experiments their colors cannot be matched to a legend.
_MAX_LEGEND_EXPERIMENT_COUNT = 12
# Enough draws for smooth density curves. The prior gets more, because its draws are cheap.
_POSTERIOR_DRAW_COUNT = 4_000
_PRIOR_DRAW_COUNT = 50_000


def discrepancy(
    model: CalibrationModel,
    results: Results,
    x: str | None = None,
    experiments: Sequence[Hashable] | None = None,
) -> Figure:
    """Plot the posterior mean and 90% interval of the discrepancy.

    The interval includes the uncertainty of the parameters. For a single result, points show the
    measurements minus the simulator's mean output. Each curve has one panel, up to 24.

    Parameters
    ----------
    model : CalibrationModel
        The model that was sampled.
    results : xarray.DataTree or dict of xarray.DataTree
        A result of `bmc.sample`, or a dict of results to compare, whose keys label them.
    x : str, optional
        The column on the horizontal axis, one of the discrepancy's `over` columns. The default is
        the one with the most distinct values.
    experiments : sequence, optional
        The labels of the experiments to display. The default is all.

    Returns
    -------
    Figure
        The matplotlib figure.

    Raises
    ------
    ValueError
        If the model has no discrepancy, or `x` or a label in `experiments` is unknown.

    See Also
    --------
    bmc_pymc.Discrepancy : Declare a discrepancy.

    Examples
    --------
    >>> x = np.linspace(0.1, 1, 20)
    >>> y = np.random.default_rng(0).normal(2 * x, 0.1)  # Synthetic data.
    >>> data = pd.DataFrame({"x": x, "y": y})
    >>> model = bmc.calibration_model(
    ...     lambda x, k: k * x, data, observed="y", params={"k": pm.Normal.dist(0, 10)},
    ...     noise=0.1, discrepancy=bmc.Discrepancy("x", sigma=0.1, lengthscale=0.5),
    ... )
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> bmc.plots.discrepancy(model, idata).savefig("discrepancy.png")
    """
    problem = get_problem(model, "plots.discrepancy")
    if problem.discrepancy is None:
        raise ValueError("the model has no discrepancy; declare one with discrepancy=")
    row_indices = None
    if experiments is not None:
        experiment_indices = find_label_indices(problem.table.experiments, experiments)
        if not len(experiment_indices) or (experiment_indices < 0).any():
            available = format_items(problem.table.experiments)
            raise ValueError(f"the experiments are {available}, not {format_items(experiments)}")
        row_indices = np.flatnonzero(np.isin(problem.table.experiment_index, experiment_indices))
    bands_by_result = {
        name: compute_bands(model, idata, row_indices)
        for name, idata in normalize_results(results).items()
    }
    return draw_discrepancy(problem, bands_by_result, x)


def draw_discrepancy(
    problem: Problem, bands_by_result: Mapping[str, Bands], x: str | None = None
) -> Figure:
    """Draw the figure of `discrepancy` from bands that all cover the same rows."""
    assert problem.discrepancy is not None
    row_indices = next(iter(bands_by_result.values())).row_indices
    curves = Curves.from_rows(problem, row_indices, x, problem.discrepancy.over)
    if curves.is_scattered:
        curves = curves.group_by_experiment()
    y_label = format_with_units("discrepancy", problem.physical_units.get(DISCREPANCY_SIGMA))
    if problem.noise.is_log:
        y_label = "discrepancy of the logarithm"
    figure, axes = curves.create_panels(y_label)
    for indices, ax in zip(curves.panel_indices, axes, strict=True):
        x_values = curves.x[indices]
        ax.axhline(0, color="0.6", lw=0.8)
        for i, bands in enumerate(bands_by_result.values()):
            assert bands.discrepancy is not None
            lower, mean, upper = bands.discrepancy[:, indices]
            if curves.is_scattered or not np.ptp(x_values):
                ax.vlines(x_values, lower, upper, color=get_color(i), alpha=0.4)
            else:
                ax.fill_between(x_values, lower, upper, color=get_color(i), alpha=0.22, lw=0)
                ax.plot(x_values, mean, color=get_color(i), lw=1.2)
            if len(bands_by_result) == 1:
                simulator_mean = problem.to_noise_scale(bands.center[indices]) - mean
                bounds = problem.observation_bounds[row_indices[indices]]
                residuals = ReadingBounds(
                    bounds.lower - simulator_mean, bounds.upper - simulator_mean
                )
                draw_readings(ax, x_values, residuals, size_factor=0.7, alpha=0.6)
        set_x_scale(ax, curves.x)
    add_color_legend(figure, list(bands_by_result))
    return figure


def nuisance(
    model: CalibrationModel, results: Results, var_names: str | Sequence[str] | None = None
) -> Figure:
    """Plot the posterior densities of nuisance parameters over their stated priors.

    Each parameter has one panel for each result, with one curve for each experiment. A posterior
    far outside the prior indicates that the parameter compensates for model error.

    Parameters
    ----------
    model : CalibrationModel
        The model that was sampled.
    results : xarray.DataTree or dict of xarray.DataTree
        A result of `bmc.sample`, or a dict of results to compare, whose keys label them.
    var_names : str or sequence of str, optional
        The nuisance parameters to display. The default is all.

    Returns
    -------
    Figure
        The matplotlib figure.

    Raises
    ------
    ValueError
        If the model has no nuisance parameter, or `var_names` names another variable.

    See Also
    --------
    bmc_pymc.Nuisance : Declare a nuisance parameter.

    Examples
    --------
    >>> x = np.linspace(0.1, 1, 20)
    >>> y = np.random.default_rng(0).normal(2 * x, 0.1)  # Synthetic data.
    >>> data = pd.DataFrame({"x": x, "y": y})
    >>> params = {"k": pm.Normal.dist(0, 10), "offset": bmc.Nuisance(pm.Normal.dist(0, 0.1))}
    >>> model = bmc.calibration_model(
    ...     lambda x, k, offset: k * x + offset, data.assign(shot=np.arange(20) % 2),
    ...     observed="y", experiment="shot", params=params, noise=0.1,
    ... )
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> bmc.plots.nuisance(model, idata).axes[0].get_title()
    'offset'
    """
    problem = get_problem(model, "plots.nuisance")
    named_results = normalize_results(results)
    declared = problem.roles.nuisance
    names = normalize_var_names(var_names) or list(declared)
    if not names:
        raise ValueError("the model has no nuisance parameters; declare them with bmc.Nuisance")
    if not set(names) <= set(declared):
        raise ValueError(
            f"var_names has {format_items(names)}, "
            f"but the nuisance parameters are {format_items(declared)}"
        )
    labels = problem.table.experiments
    experiment_colors = colormaps["turbo"](np.linspace(0.05, 0.95, len(labels)))
    result_count = len(named_results)
    max_columns = min(4, result_count) if result_count > 1 else 4
    figure, axes = create_panels(len(names) * result_count, max_columns)
    draws = {
        result_name: select_draws(model, idata, _POSTERIOR_DRAW_COUNT, shared_only=True).values
        for result_name, idata in named_results.items()
    }
    for ax, (name, result_name) in zip(axes, product(names, named_results), strict=True):
        values = draws[result_name][name]
        for i, experiment_draws in enumerate(values.reshape(len(values), -1).T):
            color = experiment_colors[i] if declared[name].is_per_experiment else get_color(0)
            ax.plot(*estimate_density(experiment_draws), lw=1.1, color=color)
        prior_draws = declared[name].prior.draw_values(_PRIOR_DRAW_COUNT, np.random.default_rng(0))
        grid, prior_density = estimate_density(prior_draws)
        ax.fill_between(grid, prior_density, color="0.85", lw=0, zorder=0)
        hide_y_axis(ax)
    set_titles(figure, list(product(map(problem.format_label, names), named_results)))
    handles = {"prior": Line2D([], [], color="0.85", lw=8)}
    has_experiment_curves = any(declared[name].is_per_experiment for name in names)
    if has_experiment_curves and len(labels) <= _MAX_LEGEND_EXPERIMENT_COUNT:
        handles |= {
            f"{problem.table.experiment} {label}": Line2D([], [], color=color)
            for label, color in zip(labels, experiment_colors, strict=True)
        }
    add_legend(figure, handles)
    return figure
