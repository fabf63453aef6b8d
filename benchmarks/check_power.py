"""Measure how often the statistical checks fail on synthetic data, with and without a fault.

The cases "equation 4" and "equation 3" are lines whose slope does and does not vary by row
(see `reference.simulate_equation_4`). A fault is a varying parameter that is declared epistemic.

Usage: python benchmarks/check_power.py [number of data sets for each case]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
from measure import reference

import bmc_pymc as bmc

TRUE_VALUES = {"height": 1, "rate": 1, "offset": 1}
# With this many data sets, a check's failure fraction of 1% has a standard error of 0.7 points.
DEFAULT_DATA_SET_COUNT = 200


def simulate_saturation(x, height, rate, offset):
    return offset + height * (1 - np.exp(-3 * rate * x))


def declare_per_row_case(row_count, slope_sd, noise_sd, seed):
    """Return an epistemic model of data whose slope varies by row, and the slope's name."""
    data = reference.simulate_equation_4(row_count, seed, slope_sd, noise_sd)
    priors = {"k": pm.Normal.dist(0, 10)}
    return bmc.epistemic_model(reference.simulate_line, data, observed="y", priors=priors), "k"


def declare_per_experiment_case(experiment_count, population_sd, seed):
    """Return an epistemic model, and the parameter that varies by experiment. `seed` selects it."""
    varying_name = list(TRUE_VALUES)[seed % len(TRUE_VALUES)]

    def simulate_experiment(x, k):
        return simulate_saturation(x, **TRUE_VALUES | {varying_name: k})

    data = reference.simulate_grouped_data(
        simulate_experiment, experiment_count, 10, population_sd, 0.02, seed
    )
    priors = dict.fromkeys(TRUE_VALUES, pm.LogNormal.dist(0, 1))
    model = bmc.epistemic_model(
        simulate_saturation, data, observed="y", priors=priors, experiment="shot"
    )
    return model, varying_name


def run_checks(declare_case, seed):
    """Fit one data set, and return which checks fail.

    "correct parameter" is true if `hidden_aleatory` names the varying parameter and no other.
    """
    model, varying_name = declare_case(seed)
    idata = reference.sample_quietly(model, seed, cores=1)
    failed = bmc.check(model, idata).query("not passed")
    reported_names = failed.query("check == 'hidden_aleatory'")["variable"].tolist()
    return {
        "hidden_aleatory fails": bool(reported_names),
        "correct parameter": reported_names == [varying_name],
        "residual_structure fails": (failed["check"] == "residual_structure").any(),
    }


def build_cases():
    """Return, by label, functions from a seed to a model and the name of its varying parameter."""
    cases = {}
    for count in (1_000, 100, 30, 10):
        cases[f"equation 4, {count} rows"] = partial(declare_per_row_case, count, 0.1, 0.01)
    for count in (1_000, 30):
        cases[f"equation 3, {count} rows"] = partial(declare_per_row_case, count, 0, 0.1)
    for count in (12, 6, 3):
        cases[f"10% spread, {count} experiments"] = partial(declare_per_experiment_case, count, 0.1)
    cases["no spread, 12 experiments"] = partial(declare_per_experiment_case, 12, 0)
    return cases


def main():
    data_set_count = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_DATA_SET_COUNT
    with ProcessPoolExecutor() as executor:
        for label, declare_case in build_cases().items():
            outcomes = executor.map(partial(run_checks, declare_case), range(data_set_count))
            fractions = pd.DataFrame(outcomes).mean()
            cells = [f"{name} {fraction:6.1%} " for name, fraction in fractions.items()]
            print(f"{label:<28}", *cells, flush=True)


if __name__ == "__main__":
    main()
