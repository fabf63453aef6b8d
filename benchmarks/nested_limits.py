"""How often a 95/95 limit holds for a new curve in a new lab, with 5 labs of 20 synthetic curves.

A 95/95 limit is an upper tolerance limit for 95% of new readings, with 95% confidence.
The true parameters of each data set are drawn from the nested model's priors, so a correct limit
exceeds the true 95th percentile with a probability of exactly 95%.

    python benchmarks/nested_limits.py [data set count]
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats
from threadpoolctl import threadpool_limits

import bmc_pymc as bmc

DATA_SET_COUNT = 200
LAB_COUNT = 5
CURVES_PER_LAB = 20
FITTED_X = np.array([0.5, 1.0, 1.5])
COVERAGE = 0.95
CONFIDENCE = 0.95
# The mean and the sd of the normal prior of the population's mean slope.
MEAN_PRIOR = (2.0, 2.0)
# The scales of the half-normal priors of the sds between labs, and between the curves of a lab.
SD_PRIOR_SCALES = {"lab": 0.5, "curve": 0.2}
NOISE_SD = 0.05
# The options of `bmc.sample`. The limit is a 95% quantile over the posterior draws, and with 800
# draws its confidence has a Monte Carlo error of about one percentage point.
SAMPLING_OPTIONS = {"draws": 400, "tune": 200, "chains": 2, "cores": 1, "progressbar": False}


def evaluate_data_set(seed):
    """Return whether the limit at x = 1 exceeds the true 95th percentile of a reading."""
    rng = np.random.default_rng(seed)
    mean = rng.normal(*MEAN_PRIOR)
    lab_sd, curve_sd = np.abs(rng.normal(0, list(SD_PRIOR_SCALES.values())))
    slopes = rng.normal(rng.normal(mean, lab_sd, LAB_COUNT).repeat(CURVES_PER_LAB), curve_sd)
    curve = np.arange(len(slopes)).repeat(len(FITTED_X))
    x = np.tile(FITTED_X, len(slopes))
    data = {"lab": curve // CURVES_PER_LAB, "curve": curve, "x": x}
    sd_priors = {level: pm.HalfNormal.dist(scale) for level, scale in SD_PRIOR_SCALES.items()}
    model = bmc.calibration_model(
        lambda x, slope: slope * x,
        pd.DataFrame(data).assign(y=rng.normal(slopes[curve] * x, NOISE_SD)),
        observed="y",
        experiment=["lab", "curve"],
        params={"slope": bmc.Aleatory(pm.Normal.dist(*MEAN_PRIOR), sd_priors)},
        noise=NOISE_SD,
    )
    with warnings.catch_warnings(action="ignore", category=bmc.ConvergenceWarning):
        idata = bmc.sample(model, random_seed=seed, **SAMPLING_OPTIONS)
    prediction = bmc.predict(model, idata, {"x": [1.0]}, random_seed=seed)
    limit = bmc.tolerance_limit(prediction, "y", coverage=COVERAGE, confidence=CONFIDENCE).item()
    return limit > stats.norm.ppf(COVERAGE, mean, np.linalg.norm([lab_sd, curve_sd, NOISE_SD]))


if __name__ == "__main__":
    data_set_count = int(sys.argv[1]) if len(sys.argv) > 1 else DATA_SET_COUNT
    with ProcessPoolExecutor(initializer=threadpool_limits, initargs=(1,)) as executor:
        success_fraction = np.mean(list(executor.map(evaluate_data_set, range(data_set_count))))
    standard_error = np.sqrt(CONFIDENCE * (1 - CONFIDENCE) / data_set_count)
    print(
        f"the limit holds in {success_fraction:.1%}; "
        f"expected {CONFIDENCE:.0%} ± {standard_error:.1%}"
    )
