"""Tantalum's equation of state from nine synthetic velocity traces, after Rumsey et al."""

import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import bmc_pymc as bmc
from bmc_pymc.reporting.report import SectionContent
from bmc_pymc.studies.tantalum import campaign, figures
from bmc_pymc.studies.tantalum.experiments import SHOTS, TRUTH, synthetic_campaign
from bmc_pymc.studies.tantalum.fits import METHODS, Method, compute_estimates

# The reduced study of `--quick`: three shots, fewer runs, every fifth reading and three methods.
QUICK_SHOTS = SHOTS[::4]
QUICK_RUNS = 160
QUICK_STRIDE = 5
QUICK_METHODS = METHODS[:3]
_DECIMAL_COUNTS = {"B0": 1, "B0_prime": 2}


def quick_data(data: pd.DataFrame) -> pd.DataFrame:
    """Select the rows that the reduced study uses."""
    return data[data["shot"].isin([shot.label for shot in QUICK_SHOTS])][::QUICK_STRIDE]


def run_study(
    output_path: Path,
    random_seed: int,
    quick: bool = False,
    missing_physics: bool = True,
    store: Path | None = None,
) -> None:
    """Train the emulators, fit one synthetic campaign by each method, and write the report."""
    data, _ = synthetic_campaign(random_seed, missing_physics)
    if quick:
        data = quick_data(data)
    shots = QUICK_SHOTS if quick else SHOTS
    run_count = QUICK_RUNS if quick else campaign.DEFAULT_RUN_COUNT
    methods = QUICK_METHODS if quick else METHODS
    with ProcessPoolExecutor() as pool:
        emulators = campaign.emulate(shots, run_count, pool, store)
    max_error_to_noise_ratio = max(
        float(np.sqrt((emulators[shot.label].validation["rmse"] ** 2).mean())) / shot.noise
        for shot in shots
    )
    print(f"The emulators' held-out error is at most {max_error_to_noise_ratio:.3f} of the noise.")

    models = {}
    fits = {}
    for method in methods:
        print(f"Fitting: {method}", flush=True)
        models[method] = method.declare_model(emulators, data)
        fits[method] = method.sample_posterior(models[method], random_seed=random_seed)
    rows = {str(method): _format_table_row(models[method], fits[method]) for method in methods}
    table = pd.DataFrame(rows).T
    print(table.to_string())

    if missing_physics:
        physics_note = "The data include material strength, which the simulator omits."
    else:
        physics_note = "The simulator is exact."
    extras: dict[str, SectionContent] = {
        "The study": f"All data are synthetic, with B0 = {TRUTH['B0']:g} GPa and "
        f"B0′ = {TRUTH['B0_prime']:g}. {physics_note} "
        "The sections after the figures describe the fits in which no thickness is fixed.",
        "Means and 90% intervals": table,
        **_plot_poster_figures(data, models, fits),
    }
    title = "Tantalum's equation of state, from synthetic data"
    start_time = time.perf_counter()
    bmc.report(
        _select_methods(models, has_fixed_thicknesses=False),
        _select_methods(fits, has_fixed_thicknesses=False),
        output_path,
        title=title,
        extras=extras,
    )
    print(
        f"The report is in {output_path}; writing it took {time.perf_counter() - start_time:.0f} s."
    )


def _select_methods[T](by_method: dict[Method, T], *, has_fixed_thicknesses: bool) -> dict[str, T]:
    """Return the values of the methods with, or without, fixed thicknesses, keyed by name."""
    return {
        method.name: value
        for method, value in by_method.items()
        if method.has_fixed_thicknesses == has_fixed_thicknesses
    }


def _plot_poster_figures(
    data: pd.DataFrame, models: dict[Method, bmc.CalibrationModel], fits: dict[Method, xr.DataTree]
) -> dict[str, bmc.plots.Figure]:
    """Return the poster's five figures, keyed by heading."""
    free_models = _select_methods(models, has_fixed_thicknesses=False)
    free_fits = _select_methods(fits, has_fixed_thicknesses=False)
    scale_figure = bmc.plots.nuisance(free_models["regularized"], free_fits["regularized"], "scale")
    scale_figure.set_size_inches(9, 3.5)
    by_heading = {
        "Figure 1. The experimental setup": figures.plot_setup(),
        "Figure 2. The synthetic velocity traces": figures.traces(data),
        "Figure 3. The magnetic field's scale factors under the hierarchical prior": scale_figure,
        "Figure 4. 50% and 90% contours for each method; the star marks the true values": (
            figures.plot_joint_posteriors(free_fits)
        ),
    }
    if fixed_fits := _select_methods(fits, has_fixed_thicknesses=True):
        heading = "Figure 4, with the thicknesses fixed"
        by_heading[heading] = figures.plot_joint_posteriors(fixed_fits)
    heading = "Figure 5. The first shot's discrepancy (m/s), with its 90% interval"
    by_heading[heading] = bmc.plots.discrepancy(
        free_models["standard"],
        {name: free_fits[name] for name in ("standard", "modularized")},
        experiments=[data["shot"].iloc[0]],
    )
    return by_heading


def _format_table_row(model: bmc.CalibrationModel, idata: xr.DataTree) -> dict[str, str]:
    """Format each physical parameter as "mean (low to high)", and list the failed checks."""
    row = {}
    for name, estimate in compute_estimates(idata).items():
        spec = f".{_DECIMAL_COUNTS[name]}f"
        interval = f"{estimate['low']:{spec}} to {estimate['high']:{spec}}"
        row[name] = f"{estimate['mean']:{spec}} ({interval})"
    findings = bmc.check(model, idata)
    failed_checks = findings.loc[~findings["passed"], "check"].unique()
    row["failed checks"] = ", ".join(failed_checks) or "none"
    return row
