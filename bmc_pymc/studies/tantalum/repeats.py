"""Each tantalum method's bias, width and coverage over repeated synthetic campaigns."""

import tempfile
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import bmc_pymc as bmc
from bmc_pymc.core.files import write_atomically
from bmc_pymc.studies.tantalum import campaign
from bmc_pymc.studies.tantalum.experiments import TRUTH, synthetic_campaign
from bmc_pymc.studies.tantalum.fits import METHODS, Method, compute_estimates

# A campaign is one synthetic data set of all shots, and the coverage is the fraction of campaigns
# whose 90% interval contains the true value. With this many, a coverage of 0.9 has a standard
# error of about 0.06.
DEFAULT_CAMPAIGN_COUNT = 30
_SHORT_RUN_OPTIONS = {"draws": 200, "tune": 80}
_SHORT_CUT_OPTIONS = {"draws": 100}
# The largest R-hat at which a short run counts as converged. It is looser than the library's
# convergence rule, since each reported statistic averages over many campaigns.
_MAX_R_HAT = 1.02
# The smallest bulk effective sample size at which a short run counts as converged.
_MIN_BULK_ESS = 250
# This many resamples estimate the standard error of the median width to about 3%.
_BOOTSTRAP_COUNT = 500


def _sample_posterior(
    method: Method, model: bmc.CalibrationModel, seed: int
) -> tuple[xr.DataTree, bool]:
    """Return a result and whether it converged.

    A short run counts as converged if the chains of B0 and B0′ have mixed, with no divergence and
    no diagnostic message from the sampler (the attribute `sampler_doubt`). Otherwise the model is
    sampled again with default settings, and the flag is the library's attribute `converged`.
    """
    options = {"random_seed": seed, "cores": 1, "progressbar": False}
    short_options = _SHORT_CUT_OPTIONS if method.is_cut else _SHORT_RUN_OPTIONS
    idata = method.sample_posterior(model, **options, **short_options)
    summary = az.summary(idata, var_names=list(TRUTH), kind="diagnostics", round_to="none")
    has_diverged = "diverging" in idata.sample_stats and idata.sample_stats["diverging"].any()
    has_mixed = summary["r_hat"].max() < _MAX_R_HAT and summary["ess_bulk"].min() > _MIN_BULK_ESS
    if has_mixed and not has_diverged and not idata.posterior.attrs["sampler_doubt"]:
        return idata, True
    idata = method.sample_posterior(model, **options)
    return idata, bool(idata.posterior.attrs["converged"])


def _fit_campaign(
    emulators: Mapping[str, bmc.Emulator],
    methods: Sequence[Method],
    seed: int,
    missing_physics: bool,
) -> pd.DataFrame:
    """Fit one synthetic campaign, and return a row for each method and physical parameter."""
    data, _ = synthetic_campaign(seed, missing_physics)
    rows = []
    for method in methods:
        # The column "converged" replaces the warning.
        with (
            warnings.catch_warnings(action="ignore", category=bmc.ConvergenceWarning),
            threadpool_limits(1),
        ):
            model = method.declare_model(emulators, data)
            idata, converged = _sample_posterior(method, model, seed)
        metadata = {
            "missing_physics": missing_physics,
            "seed": seed,
            "method": str(method),
            "converged": converged,
        }
        for name, estimate in compute_estimates(idata).items():
            rows.append(metadata | {"parameter": name} | estimate)
    return pd.DataFrame(rows)


def _summarize_group(fits: pd.DataFrame, true_value: float) -> dict[str, Any]:
    fit_count = len(fits)
    errors = fits["mean"] - true_value
    widths = fits["high"] - fits["low"]
    covered_count = ((fits["low"] <= true_value) & (true_value <= fits["high"])).sum()
    adjusted_coverage = (covered_count + 2) / (fit_count + 4)
    bootstrap = stats.bootstrap(
        (widths,), np.median, n_resamples=_BOOTSTRAP_COUNT, method="basic", rng=0
    )
    return {
        "bias": errors.mean(),
        "bias error": errors.sem(),
        "scatter": errors.std(),
        "median width": widths.median(),
        "width error": bootstrap.standard_error,
        "coverage": covered_count / fit_count,
        "coverage error": np.sqrt(adjusted_coverage * (1 - adjusted_coverage) / (fit_count + 4)),
        "converged": f"{fits['converged'].sum()}/{fit_count}",
    }


def summarize_fits(fits: pd.DataFrame) -> pd.DataFrame:
    """Return each method's bias, interval width and coverage, with Monte Carlo standard errors.

    The error of the coverage follows Agresti and Coull, so it is positive even at a coverage of 1.
    """
    groups = fits.groupby(["missing_physics", "parameter", "method"], sort=False)
    rows = {
        (missing_physics, parameter, method): _summarize_group(group, TRUTH[parameter])
        for (missing_physics, parameter, method), group in groups
    }
    return pd.DataFrame.from_dict(rows, "index").sort_index(level=[0, 1], sort_remaining=False)


def run_study(
    output_path: Path,
    random_seed: int,
    campaign_count: int = DEFAULT_CAMPAIGN_COUNT,
    store: Path | None = None,
) -> None:
    """Fit every campaign, print the summary, and write every fit to `output_path` as CSV.

    Each campaign redraws the nuisance values and the noise, and is fitted with and without the
    missing physics. If `store` is a directory, finished campaigns are cached there and reused.
    """
    if campaign_count < 2:
        raise SystemExit(
            f"--campaigns is {campaign_count}, but standard errors need at least 2 campaigns"
        )
    with tempfile.TemporaryDirectory() as temporary_directory, ProcessPoolExecutor() as pool:
        emulators = campaign.emulate(executor=pool, store=store)
        cache_directory = Path(store or temporary_directory)
        cache_paths = {
            (seed, missing_physics): cache_directory / f"campaign_{seed}_{missing_physics:d}.csv"
            for seed in range(random_seed, random_seed + campaign_count)
            for missing_physics in (False, True)
        }
        pending = [case for case, path in cache_paths.items() if not path.exists()]
        tables = pool.map(
            partial(_fit_campaign, emulators, METHODS),
            [seed for seed, _ in pending],
            [missing_physics for _, missing_physics in pending],
        )
        for case, table in zip(pending, tqdm(tables, "campaigns", len(pending)), strict=True):
            with write_atomically(cache_paths[case]) as temporary_path:
                table.to_csv(temporary_path, index=False)
        fits = pd.concat(map(pd.read_csv, cache_paths.values()))
    fits.to_csv(output_path, index=False)
    print(summarize_fits(fits).to_string(float_format="{:.3g}".format))
    print(f"Every fit of these synthetic campaigns is in {output_path}")
