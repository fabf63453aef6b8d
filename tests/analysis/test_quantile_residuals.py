"""The checks and `validate` on readings that are censored or not Gaussian. Data are synthetic."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import bmc_pymc as bmc
from bmc_pymc.analysis.checks.hidden_aleatory import check_hidden_aleatory
from bmc_pymc.analysis.checks.identifiability import check_identifiability
from bmc_pymc.analysis.checks.linearized_model import linearize_model
from bmc_pymc.analysis.checks.residual_structure import check_residual_structure

X = np.linspace(0.5, 2, 200)
SHOT = np.arange(len(X)) % 10
K_GRID = np.linspace(0.01, 6, 3_000)
# Readings of the "censored" family above this limit are right-censored, which is called a run-out.
CENSORING_LIMIT = 3.0
# By name: the declaration, and the distribution of a reading given `eta`.
FAMILIES = {
    "censored": (bmc.Noise(0.3, log=True), lambda eta: stats.lognorm(0.3, scale=eta)),
    "student": (bmc.Noise(0.2, nu=2), lambda eta: stats.t(2, eta, 0.2)),
    "counts": (
        bmc.Likelihood(lambda eta: pm.Poisson.dist(5 * eta)),
        lambda eta: stats.poisson(5 * eta),
    ),
    "binary": (
        bmc.Likelihood(lambda eta: pm.Bernoulli.dist(logit_p=3 * eta - 7)),
        lambda eta: stats.bernoulli(special.expit(3 * eta - 7)),
    ),
}


def fit_by_quadrature(family, true_eta, rng, limit=CENSORING_LIMIT):
    """Return a model of `k * x` for readings about `true_eta`, and exact draws of its posterior."""
    noise, create_distribution = FAMILIES[family]
    y = create_distribution(true_eta).rvs(random_state=rng)
    run_out = (y > limit) & (family == "censored")
    y = np.where(run_out, limit, y)
    model = bmc.calibration_model(
        lambda x, k: k * x,
        pd.DataFrame({"x": X, "shot": SHOT, "y": y, "run_out": run_out}),
        observed="y",
        experiment="shot",
        params={"k": pm.Uniform.dist(0, 6)},
        noise=noise,
        censoring=bmc.Censoring(right="run_out"),
    )
    readings = create_distribution(K_GRID[:, None] * X)
    terms = readings.logpmf(y) if hasattr(readings.dist, "pmf") else readings.logpdf(y)
    if run_out.any():
        terms = np.where(run_out, readings.logsf(y), terms)
    draws = rng.choice(K_GRID, (1, 400), p=special.softmax(terms.sum(axis=1)))
    posterior = xr.Dataset({"k": (("chain", "draw"), draws)}, {"chain": [0], "draw": range(400)})
    return model, xr.DataTree.from_dict({"posterior": posterior})


def run_checks(model, idata):
    """Return whether each of the three checks of the linearized model passes."""
    linearized = linearize_model(model, idata)
    findings = {
        "hidden_aleatory": check_hidden_aleatory(linearized),
        "residual_structure": check_residual_structure(linearized),
        "identifiability": check_identifiability(model, idata, linearized),
    }
    return {name: all(finding.passed for finding in found) for name, found in findings.items()}


@pytest.mark.broad
@pytest.mark.parametrize("family", FAMILIES)
def test_correct_models_fail_no_more_often_than_the_significance_level_allows(family):
    rng = np.random.default_rng(0)
    results = pd.DataFrame(run_checks(*fit_by_quadrature(family, 2 * X, rng)) for _ in range(15))
    # At the 1% level, 3 or more failures in 15 have a probability of 4e-4.
    assert (~results).sum().max() < 3


@pytest.mark.parametrize("family", FAMILIES)
def test_variation_between_experiments_and_a_curve_are_detected(family):
    rng = np.random.default_rng(0)
    k = 2 * np.exp(0.4 * stats.norm.ppf((SHOT + 0.5) / 10))
    assert not run_checks(*fit_by_quadrature(family, k * X, rng))["hidden_aleatory"]
    curve = 2 * X + 1.5 * np.sin(2 * np.pi * (X - 0.5) / 1.5)
    assert not run_checks(*fit_by_quadrature(family, curve, rng))["residual_structure"]


def test_run_outs_far_below_the_fit_do_not_identify_a_parameter():
    fit = fit_by_quadrature("censored", 2 * X, np.random.default_rng(0), limit=0.1)
    assert not run_checks(*fit)["identifiability"]


def test_validation_of_censored_readings_accepts_only_the_right_model():
    rng = np.random.default_rng(0)
    model, idata = fit_by_quadrature("censored", 2 * X, rng)

    def validate_held_out(true_k):
        y = rng.lognormal(np.log(true_k * X), 0.3)
        held_out = {"x": X, "y": y.clip(max=CENSORING_LIMIT), "run_out": y > CENSORING_LIMIT}
        return bmc.validate(model, idata, held_out, random_seed=1)

    validation = validate_held_out(2)
    assert validation["p_value"] > 1e-3
    assert abs(validation["coverage"] - 0.9) < 4.5 * np.sqrt(0.9 * 0.1 / len(X))
    assert validate_held_out(3)["p_value"] < 0.01
