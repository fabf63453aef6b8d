"""The `emulator` check fails if the emulator's error changes the posterior. Data are synthetic."""

import numpy as np
import pymc as pm
import pytest
from reference import sample_quietly

import bmc_pymc as bmc
from bmc_pymc.analysis.checks.emulator_effect import _estimate_variance_information
from bmc_pymc.analysis.checks.linearized_model import VarianceComponent
from bmc_pymc.likelihood.covariance import Covariance

TIME = np.linspace(0.2, 4, 12)
PRIORS = {"height": pm.Uniform.dist(1, 3)}
OFFSET_SD = 0.05


def simulate_decay(time, height):
    return height * np.exp(-0.3 * time)


def fit_emulator(offset_sd):
    """Return an emulator whose error is a random multiple of the curve, plus a smaller noise."""
    rng = np.random.default_rng(0)
    height = np.linspace(1, 3, 40)
    outputs = simulate_decay(TIME, rng.normal(height, offset_sd)[:, None])
    outputs = rng.normal(outputs, offset_sd / 5)
    return bmc.Emulator.fit(
        {"height": height}, outputs, x={"time": TIME}, random_seed=1, progressbar=False
    )


@pytest.fixture(scope="module")
def coarse_emulator():
    return fit_emulator(OFFSET_SD)


@pytest.fixture(scope="module")
def accurate_emulator():
    return fit_emulator(OFFSET_SD / 100)


def fit_model(simulator, sd, params=PRIORS, shot_count=1, **options):
    """Return the model of readings whose noise has the sd `sd`, and its result."""
    rng = np.random.default_rng(1)
    shot = np.repeat(np.arange(shot_count), len(TIME))
    time = np.tile(TIME, shot_count)
    height = rng.normal(2, 0.1, shot_count)[shot]
    data = {"shot": shot, "time": time, "y": rng.normal(simulate_decay(time, height), sd)}
    data["is_censored"] = time < 1
    model = bmc.calibration_model(
        simulator, data, observed="y", experiment="shot", params=params, **{"noise": sd} | options
    )
    return model, sample_quietly(model, cores=1)


def get_error_finding(model, idata):
    return bmc.check(model, idata).query("check == 'emulator' and variable == 'error'").iloc[0]


@pytest.mark.parametrize(("sd", "passed"), [(0.02, False), (0.4, True)])
def test_the_estimated_widening_matches_the_ratio_of_posterior_sds(coarse_emulator, sd, passed):
    """One emulator fails for precise readings, and passes for imprecise ones."""
    model, idata = fit_model(coarse_emulator, sd)
    finding = get_error_finding(model, idata)
    exact_sd = sd / np.linalg.norm(simulate_decay(TIME, 1))
    sd_ratio = float(idata.posterior["height"].std()) / exact_sd
    # The emulator's slope and its error's sd vary by up to a tenth over the posterior.
    assert np.hypot(1, finding["value"]) == pytest.approx(sd_ratio, rel=0.2)
    assert finding["passed"] == passed
    assert f"height by about {finding['value']:.2f} sd" in finding["advice"]
    assert ("max_calls" in finding["advice"]) != passed


def test_the_error_does_not_matter_if_the_prior_determines_the_posterior(coarse_emulator):
    fit = fit_model(coarse_emulator, 0.02, {"height": pm.Normal.dist(2, 0.001)})
    assert get_error_finding(*fit)["passed"]


def test_an_error_that_affects_only_the_noise_sd_fails(coarse_emulator):
    fit = fit_model(coarse_emulator, 0.005, {"height": 2.0}, noise=None)
    finding = get_error_finding(*fit)
    assert not finding["passed"]
    assert "estimate of sigma" in finding["advice"]


@pytest.mark.broad
@pytest.mark.parametrize(
    "options",
    [
        {"noise": bmc.Noise(log=True)},
        {"noise": bmc.Noise(nu=4)},
        {"noise": bmc.Likelihood(lambda eta: pm.Logistic.dist(eta, 0.03))},
        {"censoring": bmc.Censoring(right="is_censored")},
        {"discrepancy": bmc.Discrepancy("time", 0.5, 2.0, orthogonal=True)},
        {
            "params": {"height": bmc.Aleatory(pm.Normal.dist(2, 0.3), pm.HalfNormal.dist(0.1))},
            "shot_count": 4,
        },
    ],
    ids=["log", "student_t", "likelihood", "censoring", "orthogonal", "aleatory"],
)
def test_every_kind_of_model_is_checked(coarse_emulator, accurate_emulator, options):
    assert not get_error_finding(*fit_model(coarse_emulator, 0.05, **options))["passed"]
    assert get_error_finding(*fit_model(accurate_emulator, 0.05, **options))["passed"]


@pytest.mark.parametrize("is_per_row", [True, False])
def test_the_information_about_a_variance_matches_the_trace_formula(is_per_row):
    rng = np.random.default_rng(0)
    group_index = np.repeat(np.arange(10), 4)
    variance, loading, error_loading = rng.uniform(0.5, 2, (3, len(group_index)))
    covariance = Covariance(variance, group_index, global_loadings=error_loading[None])
    unit_index = np.arange(len(group_index)) if is_per_row else group_index
    derivative = np.outer(loading, loading) * np.equal.outer(unit_index, unit_index)
    product = np.linalg.solve(
        np.diag(variance) + np.outer(error_loading, error_loading), derivative
    )
    component = VarianceComponent(loading, None if is_per_row else group_index)
    estimate = _estimate_variance_information(component, covariance)
    # The estimate is a mean of 2,016 squares of nearly normal variables, with a relative sd of 3%.
    assert estimate == pytest.approx(np.trace(product @ product) / 2, rel=0.12)
