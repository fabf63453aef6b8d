"""The three exercises of Porter and Mousseau's paper, on synthetic data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from scipy import stats
from tqdm import tqdm

import bmc_pymc as bmc
from bmc_pymc.inference.method import Method
from bmc_pymc.reporting import page
from bmc_pymc.reporting.plots.canvas import Figure, create_panels
from bmc_pymc.studies.equations import EQUATION_3, EQUATION_4, GeneratingModel, declare

# The numbers of data rows, at about half-decade steps.
SIZES = (10, 30, 100, 300, 1_000, 3_000, 10_000)
# The area metric is the area between two CDFs. This many draws of the slope theta make its Monte
# Carlo error, about 1.3 sd(theta) / sqrt(count), negligible.
_THETA_DRAW_COUNT = 1_000_000
# The probabilities at which each posterior's quantiles are stored, to draw its CDF.
_QUANTILE_LEVELS = (np.arange(400) + 0.5) / 400


@dataclass(frozen=True)
class Exercise:
    """A data-generating model, and the statistical model and sampler that are fitted to it.

    `is_aleatory` is whether the fitted model lets the slope vary by row. The module `equations`
    defines the paper's equations 3 and 4, the slope `theta`, its sd `psi` and the noise sd `sigma`.
    """

    title: str
    truth: GeneratingModel
    is_aleatory: bool
    method: Method


EXERCISES = (
    Exercise("Equation 3 data, epistemic model", EQUATION_3, False, "dram"),
    Exercise("Equation 4 data, aleatory model", EQUATION_4, True, "gibbs"),
    Exercise("Equation 4 data, epistemic model", EQUATION_4, False, "dram"),
)


@dataclass(frozen=True)
class ExerciseResult:
    """The results of an exercise for each number of data rows.

    `quantiles[variable][row_count]` holds the posterior quantiles at evenly spaced probabilities.
    `areas` has one row for each row count, with the area metrics against the true distributions.
    """

    exercise: Exercise
    quantiles: dict[str, dict[int, np.ndarray]]
    areas: pd.DataFrame


def run_exercise(
    exercise: Exercise, sizes: Sequence[int], random_seed: int, method: Method | None = None
) -> ExerciseResult:
    """Fit the first `size` rows of one synthetic data set for each of `sizes`, as in the paper.

    `method`, if given, replaces the sampler of `exercise`.
    """
    truth = exercise.truth
    data = truth.synthetic(max(sizes), random_seed)
    quantiles: dict[str, dict[int, np.ndarray]] = {"theta": {}, "sigma": {}}
    rows = {}
    for size in tqdm(sizes, exercise.title, leave=False):
        model = declare(data.head(size), exercise.is_aleatory)
        options: dict[str, Any] = {"random_seed": random_seed, "progressbar": False}
        posterior = bmc.sample(model, method=method or exercise.method, **options).posterior.dataset
        theta = _draw_theta(posterior, random_seed)
        sigma = posterior["sigma"].values
        quantiles["theta"][size] = np.quantile(theta, _QUANTILE_LEVELS)
        quantiles["sigma"][size] = np.quantile(sigma, _QUANTILE_LEVELS)
        rows[size] = {
            "theta": bmc.area_metric(theta, truth.theta_distribution),
            "sigma": bmc.area_metric(sigma, truth.sigma),
            "mean of sigma": sigma.mean(),
            "converged": bool(posterior.attrs["converged"]),
        }
    return ExerciseResult(
        exercise, quantiles, pd.DataFrame.from_dict(rows, "index").rename_axis("N")
    )


def _draw_theta(posterior: xr.Dataset, random_seed: int) -> np.ndarray:
    """Return draws of the slope of a new row: the paper's unconditional distribution of theta.

    For an epistemic model, these are the posterior draws of `theta`. For an aleatory one, they are
    many slopes for each posterior draw of the population's mean and sd. The posterior's variable
    `theta_new` has the same distribution, but only one slope for each draw.
    """
    if "theta_mu" not in posterior:
        return posterior["theta"].values
    population_mean, population_sd = (
        posterior[name].values.reshape(-1, 1) for name in ("theta_mu", "theta_sigma")
    )
    shape = (len(population_mean), _THETA_DRAW_COUNT // len(population_mean))
    normals = np.random.default_rng(random_seed).standard_normal(shape)
    return population_mean + population_sd * normals


def data_figure(random_seed: int) -> Figure:
    """Plot 100 synthetic measurements from each of equations 3 and 4."""
    figure, axes = create_panels(2, row_height=3.2)
    for ax, equation_number, truth in zip(axes, (3, 4), (EQUATION_3, EQUATION_4), strict=True):
        ax.plot(*truth.synthetic(100, random_seed).values.T, "k.", label="synthetic data")
        ax.plot([0, 1], [0, truth.theta], label="θ x")
        ax.set(xlabel="x", ylabel="y", title=f"Equation {equation_number}")
    axes[0].legend(frameon=False)
    return figure


def convergence_figure(result: ExerciseResult, name: str) -> Figure:
    """Plot the posterior CDF and area metric of "theta" or "sigma" for each number of rows."""
    figure, (cdf_ax, area_ax) = create_panels(2, row_height=3.4)
    truth = result.exercise.truth
    quantiles_by_size = result.quantiles[name]
    colors = colormaps["viridis"](np.linspace(0.9, 0, len(quantiles_by_size)))
    for (size, quantiles), color in zip(quantiles_by_size.items(), colors, strict=True):
        cdf_ax.plot(quantiles, _QUANTILE_LEVELS, color=color, label=f"N = {size:,}")
    true_mean, true_sd = (truth.theta, truth.psi) if name == "theta" else (truth.sigma, 0)
    true_quantiles = true_mean + true_sd * stats.norm.ppf(_QUANTILE_LEVELS)
    cdf_ax.plot(true_quantiles, _QUANTILE_LEVELS, "r--", lw=1.2, label="truth")
    symbol = {"theta": "θ", "sigma": "σ"}[name]
    cdf_ax.set(xlabel=symbol, ylabel="CDF")
    cdf_ax.legend(frameon=False, fontsize=8)

    areas = result.areas[name]
    area_ax.loglog(areas, "o-")
    reference_line = areas.iloc[0] * np.sqrt(areas.index[0] / areas.index.to_series())
    area_ax.loglog(reference_line, ":", color="0.5")
    line_end = (areas.index[-1], reference_line.iloc[-1])
    area_ax.annotate("slope −½", line_end, ha="right", color="0.4")
    area_ax.set(xlabel="N", ylabel=f"area metric of {symbol}")
    return figure


def run_study(output_path: Path, random_seed: int, sizes: Sequence[int] = SIZES) -> None:
    """Run every exercise, print its table, and write the paper's seven figures to `output_path`."""
    caption = "Figure 1. One hundred synthetic measurements from each statistical model."
    fragments = [page.render_figure(data_figure(random_seed), caption)]
    for i, exercise in enumerate(EXERCISES):
        result = run_exercise(exercise, sizes, random_seed)
        title = f"{exercise.title}, by {exercise.method}"
        table = result.areas.rename(columns={name: f"area of {name}" for name in result.quantiles})
        print(f"{title}\n{table.to_string(float_format='{:.4f}'.format)}\n")
        fragments.append(page.render_heading(title))
        for figure_number, name in enumerate(("theta", "sigma"), start=2 + 2 * i):
            caption = f"Figure {figure_number}. The distribution of {name} for N rows of data."
            fragments.append(page.render_figure(convergence_figure(result, name), caption))
        rows = [
            [size, *(f"{value:.4f}" for value in values), converged]
            for size, *values, converged in table.itertuples()
        ]
        fragments.append(page.render_table(["N", *table.columns], rows, "numbers"))
    title = "Porter and Mousseau's three exercises, on synthetic data"
    print(f"The figures are in {page.write_page(output_path, title, fragments)}")
