"""Measure how often `hidden_grouping` and `population_shape` fail, on synthetic data.

Usage: python benchmarks/population_checks.py [number of data sets for each case]
"""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
from measure import reference

import bmc_pymc as bmc

# The number of data sets for each case. A failure fraction of 1% then has a standard error of 0.7
# percentage points.
DEFAULT_DATA_SET_COUNT = 200
LAB_COUNT = 5
CURVES_PER_LAB = 20
# The sd of the curves' slopes within one lab.
CURVE_SD = 0.1
STRENGTH_COUNT = 300
# The draws of each chain. The checks need fewer than `sample` requires for convergence.
DRAW_COUNT = 200


def declare_curves(lab_sd_ratio, rng):
    """Return a model whose slope varies by curve, and which omits the grouping of curves by lab.

    In the data, the sd of the labs' mean slopes is `lab_sd_ratio * CURVE_SD`.
    """
    curve_count = LAB_COUNT * CURVES_PER_LAB
    curves = pd.DataFrame({"curve": np.arange(curve_count)})
    curves["lab"] = curves.curve // CURVES_PER_LAB
    lab_deviations = rng.normal(0, lab_sd_ratio * CURVE_SD, LAB_COUNT)
    slopes = rng.normal(2 + lab_deviations[curves.lab], CURVE_SD)
    data = curves.merge(pd.DataFrame({"x": np.linspace(0.5, 2.5, 5)}), how="cross")
    data["y"] = rng.normal(slopes[data.curve] * data.x, 0.1)
    priors = {"k": pm.Normal.dist(2, 1)}
    return bmc.aleatory_model(
        reference.simulate_line, data, observed="y", priors=priors, experiment="curve"
    )


def declare_strengths(is_weibull, rng):
    """Return a model with a normal population of strengths.

    The true strengths are Weibull if `is_weibull`, and else normal with the same mean and sd.
    """
    if is_weibull:
        strengths = 400 * rng.weibull(10, STRENGTH_COUNT)
    else:
        strengths = rng.normal(380, 46, STRENGTH_COUNT)
    areas = rng.uniform(1, 2, STRENGTH_COUNT)
    data = {"x": areas, "y": rng.normal(areas * strengths, 5)}
    priors = {"k": pm.Normal.dist(400, 200)}
    return bmc.aleatory_model(reference.simulate_line, data, observed="y", priors=priors, noise=5.0)


CASES = {
    "labs differ by 2.5 sd": ("hidden_grouping", partial(declare_curves, 2.5)),
    "labs do not differ": ("hidden_grouping", partial(declare_curves, 0)),
    "Weibull strengths": ("population_shape", partial(declare_strengths, True)),
    "normal strengths": ("population_shape", partial(declare_strengths, False)),
}


def run_check(check_name, declare_model, seed):
    """Fit one data set, and return the advice of the check's failed findings."""
    model = declare_model(np.random.default_rng(seed))
    idata = reference.sample_quietly(model, seed, cores=1, chains=2, draws=DRAW_COUNT)
    findings = bmc.check(model, idata)
    return findings["advice"][(findings["check"] == check_name) & ~findings["passed"]].str.cat()


def main():
    warnings.simplefilter("ignore", bmc.ConvergenceWarning)
    data_set_count = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_DATA_SET_COUNT
    for label, (check_name, declare_model) in CASES.items():
        advice = pd.Series(
            [run_check(check_name, declare_model, seed) for seed in range(data_set_count)]
        )
        line = f"{label:<24}{check_name} fails {(advice != '').mean():6.1%}"
        if check_name == "population_shape":
            line += f", and advises Weibull {advice.str.contains('pm.Weibull').mean():6.1%}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
