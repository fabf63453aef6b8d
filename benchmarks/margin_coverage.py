"""How often a 99/95 limit exceeds the true 99th percentile of a new experiment's reading.

A 99/95 limit bounds 99% of readings with 95% confidence. A margin is a distance above the mean.
Each synthetic experiment has its own discrepancy and its own nuisance value. The true parameters
of each data set are drawn from the model's priors, so a correct limit exceeds the true percentile
with a probability of exactly 95%.

    python benchmarks/margin_coverage.py [data set count]
"""

import sys
import warnings

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import bmc_pymc as bmc

DATA_SET_COUNT = 200
EXPERIMENT_COUNT = 8
FITTED_X = np.linspace(0.5, 2.5, 5)
# The discrepancy dominates the variance at the first x, and the nuisance value at the last.
PREDICTED_X = np.array([0.5, 2.0, 6.0])
COVERAGE = 0.99
CONFIDENCE = 0.95
SLOPE_PRIOR = (2.0, 0.3)
# The mean and the sd of the logarithm.
DISCREPANCY_SD_PRIOR = (np.log(0.2), 0.4)
GAIN_SD = 0.05
LENGTHSCALE = 0.7
NOISE_SD = 0.05


def simulate_response(x, slope, gain):
    return gain * slope * x


def generate_data(slope, discrepancy_sd, rng):
    """Return a table of readings, generated without the library."""
    distance = np.sqrt(5) * np.abs(FITTED_X[:, None] - FITTED_X) / LENGTHSCALE
    covariance = discrepancy_sd**2 * (1 + distance + distance**2 / 3) * np.exp(-distance)
    deltas = rng.multivariate_normal(0 * FITTED_X, covariance, EXPERIMENT_COUNT, method="cholesky")
    gains = rng.normal(1, GAIN_SD, (EXPERIMENT_COUNT, 1))
    readings = rng.normal(simulate_response(FITTED_X, slope, gains) + deltas, NOISE_SD)
    return {
        "specimen": np.arange(EXPERIMENT_COUNT).repeat(len(FITTED_X)),
        "x": np.tile(FITTED_X, EXPERIMENT_COUNT),
        "y": readings.ravel(),
    }


def evaluate_data_set(seed):
    """Return, for each x, whether the limit exceeds the true percentile, and the margins' ratio."""
    rng = np.random.default_rng(seed)
    slope = rng.normal(*SLOPE_PRIOR)
    discrepancy_sd = rng.lognormal(*DISCREPANCY_SD_PRIOR)
    model = bmc.calibration_model(
        simulate_response,
        generate_data(slope, discrepancy_sd, rng),
        observed="y",
        experiment="specimen",
        params={
            "slope": pm.Normal.dist(*SLOPE_PRIOR),
            "gain": bmc.Nuisance(pm.Normal.dist(1, GAIN_SD)),
        },
        discrepancy=bmc.Discrepancy("x", pm.LogNormal.dist(*DISCREPANCY_SD_PRIOR), LENGTHSCALE),
        noise=NOISE_SD,
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        idata = bmc.sample(model, cores=1, progressbar=False, random_seed=seed)
    prediction = bmc.predict(
        model, idata, {"x": PREDICTED_X}, draws=1_000, aleatory_draws=1, random_seed=seed
    )
    limits = bmc.tolerance_limit(prediction, "y", coverage=COVERAGE, confidence=CONFIDENCE).values
    true_mean = slope * PREDICTED_X
    true_sd = np.sqrt((GAIN_SD * true_mean) ** 2 + discrepancy_sd**2 + NOISE_SD**2)
    margin_ratios = (limits - true_mean) / (stats.norm.ppf(COVERAGE) * true_sd)
    return pd.DataFrame(
        {
            "x": PREDICTED_X,
            "exceeds": margin_ratios > 1,
            "margin_ratio": margin_ratios,
            "not_converged": any(record.category is bmc.ConvergenceWarning for record in caught),
        }
    )


if __name__ == "__main__":
    data_set_count = int(sys.argv[1]) if len(sys.argv) > 1 else DATA_SET_COUNT
    results = pd.concat(map(evaluate_data_set, range(data_set_count))).groupby("x")
    summary = results.agg(
        rate=("exceeds", "mean"),
        median_margin_ratio=("margin_ratio", "median"),
        not_converged=("not_converged", "sum"),
    )
    standard_error = np.sqrt(CONFIDENCE * (1 - CONFIDENCE) / data_set_count)
    print(summary.round(3))
    print(f"expected rate over {data_set_count} data sets: {CONFIDENCE} ± {standard_error:.3f}")
