"""Calibrate the same synthetic data with the correct statistical model and an incorrect one."""

from pathlib import Path

import numpy as np
import pandas as pd

import bmc_pymc as bmc
from bmc_pymc.studies.equations import EQUATION_4, declare

_ROW_COUNT = 1_000


def run_study(output_path: Path, random_seed: int) -> None:
    """Print both models' estimates and failed checks, and write their report to `output_path`."""
    # Each row has its own slope, with mean `theta` and sd `psi`, so the aleatory model is correct.
    truth = EQUATION_4
    print(
        f"Synthetic data from Porter and Mousseau's equation 4: {_ROW_COUNT:,} rows of\n"
        f"y = N({truth.theta:g}, {truth.psi:g}²) x + N(0, {truth.sigma:g}²)\n"
    )
    data = truth.synthetic(_ROW_COUNT, random_seed)
    models = {
        name: declare(data, aleatory=name == "aleatory") for name in ("epistemic", "aleatory")
    }
    results = {name: bmc.sample(model, random_seed=random_seed) for name, model in models.items()}

    columns = {"truth": [truth.theta, truth.psi, truth.sigma, 0.0]}
    for name, result in results.items():
        # `theta_new` is the slope of a new, unobserved row, drawn from the fitted population.
        theta = result.posterior["theta_new" if name == "aleatory" else "theta"].values
        sigma = np.mean(result.posterior["sigma"].values)
        columns[name] = [
            theta.mean(),
            theta.std(),
            sigma,
            bmc.area_metric(theta, truth.theta_distribution),
        ]
    row_labels = ["mean of theta", "sd of theta", "noise sigma", "area metric of theta"]
    print(f"\n{pd.DataFrame(columns, row_labels).to_string(float_format='{:.4f}'.format)}\n")
    for name, result in results.items():
        findings = bmc.check(models[name], result)
        failed_checks = findings.loc[~findings["passed"], "check"].unique()
        check_summary = (
            f"fails {' and '.join(failed_checks)}" if len(failed_checks) else "passes every check"
        )
        print(f"The {name} model {check_summary}.")
    title = "Two calibrations of synthetic data from equation 4"
    print(f"The report is in {bmc.report(models, results, output_path, title=title)}")
