"""Validation statistics and model comparison. Data are synthetic."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from linear_problem import ALEATORY_SD, NOISE_SD, LinearProblem
from reference import (
    MAX_STANDARD_ERRORS,
    sample_quietly,
    simulate_equation_4,
    simulate_grouped_data,
    simulate_line,
)
from scipy import stats

import bmc_pymc as bmc

# The input at which the closed forms are tested.
X = 2.0


@pytest.fixture(scope="module")
def problem():
    return LinearProblem()


@pytest.fixture(scope="module")
def competing_fits():
    options = {"observed": "y", "priors": {"k": pm.Normal.dist(0, 10)}}
    factories = {"epistemic": bmc.epistemic_model, "aleatory": bmc.aleatory_model}
    models = {
        name: factory(simulate_line, simulate_equation_4(200), **options)
        for name, factory in factories.items()
    }
    return models, {name: sample_quietly(model) for name, model in models.items()}


def test_validate_matches_the_closed_form(problem):
    held_out = {"x": [X, X, X, 0.5], "y": [1.8, 2.0, 2.3, 0.45]}
    validation = bmc.validate(problem.model, problem.idata, held_out, random_seed=1)
    x = np.array(held_out["x"])
    mean = x * problem.posterior.mean()
    sd = np.sqrt(x**2 * (ALEATORY_SD**2 + problem.posterior.var()) + NOISE_SD**2)
    u = stats.norm.cdf(held_out["y"], mean, sd)
    np.testing.assert_allclose(validation["u"], u, atol=MAX_STANDARD_ERRORS * 0.5 / np.sqrt(2_000))
    areas = [
        bmc.area_metric(stats.norm(mean[i], sd[i]), y) for i, y in ((0, [1.8, 2, 2.3]), (3, 0.45))
    ]
    np.testing.assert_allclose(
        validation["area"][[0, 3]] / sd[[0, 3]], areas / sd[[0, 3]], atol=0.08
    )
    assert float(validation["u_area"]) == pytest.approx(
        bmc.area_metric(validation["u"], stats.uniform())
    )
    bmc.plots.validation(validation)


def test_the_p_value_is_uniform_for_readings_that_share_an_experiment():
    params = {"k": bmc.Aleatory(pm.Normal.dist(1, 1e-3), 0.2)}
    model = bmc.calibration_model(
        simulate_line,
        simulate_grouped_data(simulate_line),
        observed="y",
        experiment="shot",
        params=params,
        noise=0.05,
    )
    idata = sample_quietly(model)
    tables = [simulate_grouped_data(simulate_line, 3, 20, seed=seed) for seed in range(1, 61)]
    p_values = [
        bmc.validate(model, idata, table, new=True, random_seed=1)["p_value"] for table in tables
    ]
    assert stats.kstest(p_values, "uniform").pvalue > 1e-3


def test_compare_prefers_the_data_generating_model(competing_fits):
    models, fits = competing_fits
    table = bmc.compare(models, fits, simulate_equation_4(1_000, seed=1), random_seed=1)
    assert table["p_value"]["epistemic"] < 0.01 < table["p_value"]["aleatory"]
    assert table["elpd_diff"]["epistemic"] < -4 * table["diff_se"]["epistemic"]
    pointwise = pm.compute_log_likelihood(
        fits["aleatory"].copy(), model=models["aleatory"], progressbar=False
    )
    # Pareto smoothing depends on the posterior's ESS, which `compare` takes from shared variables.
    pointwise["posterior"] = pointwise.posterior.to_dataset()[["k_mu", "k_sigma", "sigma"]]
    assert table["elpd_loo"]["aleatory"] == pytest.approx(az.loo(pointwise).elpd, abs=1e-6)
    bmc.plots.pbox(
        bmc.pbox(bmc.predict(models["aleatory"], fits["aleatory"], {"x": [0.5, 1]}), "y")
    )
