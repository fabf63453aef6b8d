"""Figures of the posterior.

The posterior variable `<name>_new` is the value of the aleatory parameter `<name>` in a new
experiment.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from bmc_pymc.analysis.draws import Results, get_posterior_with_units, normalize_results
from bmc_pymc.analysis.prediction.bands import BAND_PROBABILITY
from bmc_pymc.core.errors import format_items
from bmc_pymc.reporting.estimates import format_scalar_label, select_displayed_scalars
from bmc_pymc.reporting.plots.canvas import (
    MAX_FIGURE_WIDTH,
    Figure,
    add_color_legend,
    add_legend,
    create_panels,
    get_color,
    hide_y_axis,
    set_titles,
)
from bmc_pymc.reporting.plots.densities import estimate_density, estimate_joint_density
from bmc_pymc.reporting.plots.labels import (
    TICK_FONT_SIZE,
    format_label,
    measure_height,
    measure_width,
)

_INTERVAL_QUANTILES = 0.5 + BAND_PROBABILITY * np.array([-0.5, 0.5])
# The number of variable pairs that `pairs` displays by default: two rows of three panels.
_MAX_DEFAULT_PAIR_COUNT = 6
# Beyond these counts, markers, lines and tick labels overlap at the size of a panel.
_MAX_EXPERIMENT_COUNT = 80
_MAX_SCATTER_POINT_COUNT = 500
_MAX_TRACE_POINT_COUNT = 300
# Lengths in `experiments`, in inches. Labels are side by side if they fit the axis with these gaps.
_EXPERIMENT_AXIS_LENGTH = 9.0
_TICK_LABEL_GAP = 0.1
# Otherwise they are rotated, up to this width. Longer labels get one row each.
_MAX_ROTATED_LABEL_WIDTH = 0.45
_MAX_ROW_LABEL_WIDTH = 4.0
# The rows fit a printed page. The margin holds the legend and the value axis.
_MAX_ROWS_HEIGHT = 12.1
_ROWS_MARGIN = 1.2


def posteriors(results: Results, var_names: str | Sequence[str] | None = None) -> Figure:
    """Plot the marginal posterior density of each variable.

    Each scalar has one panel, in which the densities are scaled to the same height. The point and
    bar below a density are its median and equal-tailed 90% interval.

    Parameters
    ----------
    results : xarray.DataTree or dict of xarray.DataTree
        A result of `bmc.sample`, or a dict of results to compare, whose keys label them.
    var_names : str or sequence of str, optional
        The variables to display. The default is those of the report's table of estimates.

    Returns
    -------
    Figure
        The matplotlib figure.

    Raises
    ------
    ValueError
        If `var_names` has an unknown name, or no variable is selected.

    See Also
    --------
    pairs : Joint posteriors of two variables.

    Examples
    --------
    >>> x = np.linspace(0.1, 1, 20)
    >>> y = np.random.default_rng(0).normal(2 * x, 0.1)  # Synthetic data.
    >>> data = pd.DataFrame({"x": x, "y": y})
    >>> priors = {"k": pm.Normal.dist(0, 10)}
    >>> model = bmc.epistemic_model(lambda x, k: k * x, data, observed="y", priors=priors)
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> bmc.plots.posteriors(idata, "k").axes[0].get_title()
    'k'
    """
    named_results = normalize_results(results)
    labels, scalars_by_result = select_displayed_scalars(named_results, var_names)
    figure, axes = create_panels(len(labels), row_height=1.9)
    for label, ax in zip(labels, axes, strict=True):
        for i, scalars in enumerate(scalars_by_result):
            if label not in scalars:
                continue
            color = get_color(i)
            draws = scalars[label].ravel()
            grid, density = estimate_density(draws)
            ax.plot(grid, density / density.max(), color=color)
            ax.fill_between(grid, density / density.max(), color=color, alpha=0.12, lw=0)
            bar_y = -0.07 * (i + 1)
            ax.plot(np.quantile(draws, _INTERVAL_QUANTILES), [bar_y, bar_y], color=color, lw=2)
            ax.plot(np.median(draws), bar_y, "o", color=color, ms=4)
        hide_y_axis(ax)
    set_titles(figure, [[format_scalar_label(named_results.values(), label)] for label in labels])
    add_color_legend(figure, list(named_results))
    return figure


def pairs(results: Results, var_names: str | Sequence[str] | None = None) -> Figure:
    """Plot the joint posteriors of pairs of variables.

    Each pair has one panel, with a subset of the draws and the contours that enclose 50% and 90%
    of the probability.

    Parameters
    ----------
    results : xarray.DataTree or dict of xarray.DataTree
        A result of `bmc.sample`, or a dict of results to compare, whose keys label them.
    var_names : str or sequence of str, optional
        The variables, of which every pair is displayed. The default is the six most strongly
        correlated pairs.

    Returns
    -------
    Figure
        The matplotlib figure.

    Raises
    ------
    ValueError
        If `var_names` has an unknown name, or fewer than two of the variables vary.

    See Also
    --------
    posteriors : Marginal posterior densities.

    Examples
    --------
    >>> x = np.linspace(0.1, 1, 20)
    >>> y = np.random.default_rng(0).normal(2 * x, 0.1)  # Synthetic data.
    >>> data = pd.DataFrame({"x": x, "y": y})
    >>> priors = {"k": pm.Normal.dist(0, 10)}
    >>> model = bmc.epistemic_model(lambda x, k: k * x, data, observed="y", priors=priors)
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> bmc.plots.pairs(idata, ["k", "sigma"]).axes[0].get_ylabel()
    'sigma'
    """
    named_results = normalize_results(results)
    labels, scalars_by_result = select_displayed_scalars(named_results, var_names)
    if var_names is None:
        labels = [label for label in labels if not label.endswith("_new")]
    correlations = _compute_absolute_correlations(labels, scalars_by_result)
    if not correlations:
        raise ValueError(
            "a joint plot needs two variables that vary, "
            f"but var_names selects {format_items(labels)}"
        )
    displayed_pairs = list(correlations)
    if var_names is None:
        displayed_pairs.sort(key=lambda pair: (_is_total_and_part(*pair), -correlations[pair]))
        displayed_pairs = displayed_pairs[:_MAX_DEFAULT_PAIR_COUNT]
    figure, axes = create_panels(len(displayed_pairs), max_columns=3, row_height=2.9)
    for (x_label, y_label), ax in zip(displayed_pairs, axes, strict=True):
        for i, scalars in enumerate(scalars_by_result):
            if x_label in scalars and y_label in scalars:
                points = np.column_stack([scalars[x_label].ravel(), scalars[y_label].ravel()])
                _draw_joint_density(ax, points, get_color(i))
        ax.set_xlabel(_format_axis_label(named_results, x_label))
        ax.set_ylabel(_format_axis_label(named_results, y_label))
    add_color_legend(figure, list(named_results))
    return figure


def _format_axis_label(results: dict[str, xr.DataTree], label: str) -> str:
    return format_label(format_scalar_label(results.values(), label))


def _is_total_and_part(*labels: str) -> bool:
    """Return whether two labels are a total sd and one level's sd, which always correlate."""
    total, part = sorted(labels, key=len)
    return total.endswith("_sigma") and part.startswith(f"{total}_")


def _compute_absolute_correlations(
    labels: list[str], scalars_by_result: list[dict[str, np.ndarray]]
) -> dict[tuple[str, str], float]:
    """Return |correlation| for each pair of labels, from the first result in which both vary."""
    correlations = {}
    for scalars in reversed(scalars_by_result):
        varying = [label for label in labels if label in scalars and np.ptp(scalars[label])]
        for x_label, y_label in combinations(varying, 2):
            matrix = np.corrcoef(scalars[x_label].ravel(), scalars[y_label].ravel())
            correlations[x_label, y_label] = abs(matrix[0, 1])
    return correlations


def _draw_joint_density(ax: Axes, points: np.ndarray, color: str) -> None:
    """Draw a subset of `points`, and their 50% and 90% highest-density contours."""
    grids, density = estimate_joint_density(points)
    sorted_density = np.sort(density, axis=None)
    mass_below = sorted_density.cumsum() / sorted_density.sum()
    levels = sorted_density[np.searchsorted(mass_below, [1 - BAND_PROBABILITY, 0.5])]
    stride = 1 + len(points) // _MAX_SCATTER_POINT_COUNT
    ax.plot(*points[::stride].T, ".", color=color, ms=2, alpha=0.25)
    ax.contour(*grids, density.T, np.unique(levels), colors=color, linewidths=1.2)


def experiments(results: Results, name: str) -> Figure:
    """Plot a parameter's posterior median and 90% interval in each experiment.

    For an aleatory parameter, a band shows the 90% interval of its value in a new
    experiment. At most 80 evenly spaced experiments are displayed. Experiments with long labels are
    listed on the vertical axis.

    Parameters
    ----------
    results : xarray.DataTree or dict of xarray.DataTree
        A result of `bmc.sample`, or a dict of results to compare, whose keys label them.
    name : str
        A variable that has one value for each experiment.

    Returns
    -------
    Figure
        The matplotlib figure.

    Raises
    ------
    ValueError
        If no result has a value of `name` for each experiment.

    See Also
    --------
    nuisance : Posteriors of nuisance parameters against their priors.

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
    >>> bmc.plots.experiments(idata, "k").axes[0].get_xlabel()
    'shot'
    """
    named_results = normalize_results(results)
    posterior_by_index = {
        i: posterior
        for i, posterior in enumerate(map(get_posterior_with_units, named_results.values()))
        if name in posterior and posterior[name].ndim == 3
    }
    if not posterior_by_index:
        raise ValueError(f"no result holds values of {name!r} for each experiment")
    variable_by_index = {
        i: posterior[name].transpose("chain", "draw", ...)
        for i, posterior in posterior_by_index.items()
    }
    experiment_dim = next(iter(variable_by_index.values())).dims[2]
    labels_by_index = {
        i: pd.Index(draws[draws.dims[2]].values).astype(str)
        for i, draws in variable_by_index.items()
    }
    all_labels = list(dict.fromkeys(label for item in labels_by_index.values() for label in item))
    figure, ax, labels, has_rows = _create_experiment_panel(all_labels, str(experiment_dim))
    for i, draws in variable_by_index.items():
        color = get_color(i)
        indices = labels_by_index[i].get_indexer(pd.Index(labels))
        displayed_draws = draws.values[..., indices[indices >= 0]]
        lower, upper = np.quantile(displayed_draws, _INTERVAL_QUANTILES, axis=(0, 1))
        median = np.median(displayed_draws, axis=(0, 1))
        errors = [median - lower, upper - median]
        # Each result is shifted sideways, so that the bars of one experiment do not overlap.
        positions = np.flatnonzero(indices >= 0) + 0.5 * ((i + 0.5) / len(named_results) - 0.5)
        if has_rows:
            ax.errorbar(median, positions, xerr=errors, fmt="o", ms=3, color=color)
        else:
            ax.errorbar(positions, median, yerr=errors, fmt="o", ms=3, color=color)
        if (new_draws := posterior_by_index[i].get(f"{name}_new")) is not None:
            draw_band = ax.axvspan if has_rows else ax.axhspan
            lower, upper = np.quantile(new_draws, _INTERVAL_QUANTILES)
            band = draw_band(lower, upper, color=color, alpha=0.12, lw=0)
            if len(named_results) == 1:
                add_legend(figure, {"90% interval for a new experiment": band})
    value_axis = ax.xaxis if has_rows else ax.yaxis
    value_axis.set_label_text(_format_axis_label(named_results, name))
    add_color_legend(figure, list(named_results))
    return figure


def _create_experiment_panel(
    all_labels: list[str], experiment_dim: str
) -> tuple[Figure, Axes, list[str], bool]:
    """Create a panel with one tick for each of an evenly spaced subset of `all_labels`.

    Also return that subset, and whether the ticks are on the vertical axis.
    """
    figure, (ax,) = create_panels(1, row_height=3.2)
    figure.set_figwidth(MAX_FIGURE_WIDTH)
    labels = _select_evenly(all_labels, _MAX_EXPERIMENT_COUNT)
    label_width = measure_width("\n".join(labels), TICK_FONT_SIZE)
    fits_side_by_side = len(labels) * (label_width + _TICK_LABEL_GAP) <= _EXPERIMENT_AXIS_LENGTH
    has_rows = not fits_side_by_side and label_width > _MAX_ROTATED_LABEL_WIDTH
    text_by_label = {
        label: format_label(label, _MAX_ROW_LABEL_WIDTH, TICK_FONT_SIZE) for label in labels
    }
    if has_rows:
        row_height = max(measure_height(text, TICK_FONT_SIZE) for text in text_by_label.values())
        labels = _select_evenly(labels, int(_MAX_ROWS_HEIGHT / row_height))
        figure.set_figheight(max(figure.get_figheight(), len(labels) * row_height + _ROWS_MARGIN))
        ax.set_yticks(range(len(labels)), [text_by_label[label] for label in labels])
        ax.set_ylim(len(labels) - 0.5, -0.5)
        ax.grid(axis="y", color="0.93", lw=0.6)
        ax.set_axisbelow(True)
    else:
        rotation = 0 if fits_side_by_side else 90
        ax.set_xticks(range(len(labels)), list(text_by_label.values()), rotation=rotation)
        ax.set_xlim(-0.5, len(labels) - 0.5)
    if len(labels) < len(all_labels):
        experiment_dim += f" ({len(labels)} of {len(all_labels):,})"
    label_axis = ax.yaxis if has_rows else ax.xaxis
    label_axis.set_label_text(format_label(experiment_dim))
    return figure, ax, labels, has_rows


def _select_evenly(labels: list[str], max_count: int) -> list[str]:
    indices = np.linspace(0, len(labels) - 1, min(max_count, len(labels))).round().astype(int)
    return [labels[index] for index in indices]


def chains(idata: xr.DataTree, var_names: str | Sequence[str] | None = None) -> Figure:
    """Plot the trace of each chain: its value against the draw index.

    Chains that have converged overlap and show no trend. Each scalar has one panel, and long
    chains are thinned to at most 300 draws.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `bmc.sample`.
    var_names : str or sequence of str, optional
        The variables to display. The default is those of the report's table of estimates,
        except each `<name>_new`, which is an aleatory parameter's value in a new experiment.

    Returns
    -------
    Figure
        The matplotlib figure.

    Raises
    ------
    ValueError
        If `var_names` has an unknown name, or no variable is selected.

    See Also
    --------
    posteriors : Marginal posterior densities.

    Examples
    --------
    >>> x = np.linspace(0.1, 1, 20)
    >>> y = np.random.default_rng(0).normal(2 * x, 0.1)  # Synthetic data.
    >>> data = pd.DataFrame({"x": x, "y": y})
    >>> priors = {"k": pm.Normal.dist(0, 10)}
    >>> model = bmc.epistemic_model(lambda x, k: k * x, data, observed="y", priors=priors)
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> bmc.plots.chains(idata, "k").axes[0].get_title()
    'k'
    """
    labels, (scalars,) = select_displayed_scalars({"": idata}, var_names)
    if var_names is None:
        labels = [label for label in labels if not label.endswith("_new")] or labels
    figure, axes = create_panels(len(labels), row_height=1.5)
    for label, ax in zip(labels, axes, strict=True):
        draw_count = scalars[label].shape[1]
        draw_indices = np.arange(0, draw_count, 1 + draw_count // _MAX_TRACE_POINT_COUNT)
        for i, chain in enumerate(scalars[label]):
            ax.plot(draw_indices, chain[draw_indices], color=get_color(i), lw=0.5, alpha=0.7)
    set_titles(figure, [[format_scalar_label([idata], label)] for label in labels])
    figure.supxlabel("draw", fontsize=10)
    return figure
