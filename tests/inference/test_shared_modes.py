"""Several modes of the shared parameters, with sampled aleatory values and synthetic data."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from hard_posteriors import PROBLEMS
from reference import (
    MAX_STANDARD_ERRORS,
    assert_posterior_moments,
    compute_grid_moments,
    make_black_box,
    sample_quietly,
)
from scipy import stats
from scipy.special import logsumexp

import bmc_pymc as bmc
from bmc_pymc.inference.search import hierarchy
from bmc_pymc.inference.search.multistart import find_modes
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.search.result import SearchResult
from bmc_pymc.inference.targets.builder import build_target


def assert_converged_and_correct(problem, idata):
    assert idata.posterior.attrs["converged"]
    assert problem.find_errors(idata.posterior) == []


@pytest.mark.broad
def test_aliases_of_a_shared_frequency_match_quadrature():
    problem = PROBLEMS["shared_rival_modes"]
    idata = sample_quietly(problem.build_model())
    assert idata.posterior.attrs["method"] == "tempering"
    assert_converged_and_correct(problem, idata)


@pytest.mark.broad
@pytest.mark.parametrize(("method", "is_black_box"), [("auto", True), ("smc", False)])
def test_black_box_default_and_smc_weight_the_frequency_aliases(method, is_black_box):
    problem = PROBLEMS["shared_rival_modes"]
    idata = sample_quietly(problem.build_model(is_black_box), method=method)
    assert_converged_and_correct(problem, idata)


def declare_noise_or_spread():
    """Either the noise or the population explains the scatter. Also return P(sigma < 0.08)."""
    readings = np.random.default_rng(0).normal(np.linspace(-0.5, 0.5, 8)[:, None], 0.01, (8, 2))
    spread_prior = stats.lognorm(0.42, scale=0.01)
    model = bmc.calibration_model(
        lambda x, k: k * x,
        {"shot": np.arange(16) // 2, "x": np.ones(16), "y": readings.ravel()},
        observed="y",
        experiment="shot",
        centered=True,
        noise=pm.LogNormal.dist(-3, 2),
        params={"k": bmc.Aleatory(pm.Normal.dist(0, 1), pm.LogNormal.dist(np.log(0.01), 0.42))},
    )
    k_sigma = np.geomspace(1e-3, 2, 300)[:, None, None]
    sigma = np.geomspace(1e-3, 2, 300)[:, None]
    k_mu = np.linspace(-0.8, 0.8, 41)
    logp = spread_prior.logpdf(k_sigma) + np.log(k_sigma) + stats.norm.logpdf(np.log(sigma), -3, 2)
    logp = logp + stats.norm.logpdf(k_mu)
    for first_reading, second_reading in readings:
        logp += stats.norm.logpdf(first_reading - second_reading, 0, np.sqrt(2) * sigma)
        logp += stats.norm.logpdf(
            (first_reading + second_reading) / 2, k_mu, np.sqrt(k_sigma**2 + sigma**2 / 2)
        )
    sigma_masses = np.exp(logsumexp(logp, axis=(0, 2)) - logsumexp(logp))
    return model, sigma_masses[sigma[:, 0] < 0.08].sum()


def test_low_noise_mode_with_a_wide_population_gets_its_exact_weight(tmp_path):
    model, expected_probability = declare_noise_or_spread()
    assert 0.1 < expected_probability < 0.9
    idata = sample_quietly(model, checkpoint=tmp_path / "run")
    has_low_noise = (idata.posterior["sigma"].values < 0.08).astype(float)
    error = has_low_noise.mean() - expected_probability
    assert abs(error) < MAX_STANDARD_ERRORS * az.mcse(has_low_noise)
    assert idata.posterior.equals(sample_quietly(model, checkpoint=tmp_path / "run").posterior)


@pytest.mark.broad
@pytest.mark.parametrize("wrap_simulator", [lambda f: f, make_black_box], ids=["traced", "box"])
def test_modes_of_the_population_and_of_single_experiments_together(wrap_simulator):
    """Only `k**2` is measured, so the population and each experiment can have either sign."""
    x = np.linspace(0.2, 1, 5)
    true_values = np.array([1.0, 1.3, 0.7, 1.1, 0.25, 0.9])
    y = np.random.default_rng(1).normal(true_values[:, None] ** 2 * x, 0.01)
    model = bmc.calibration_model(
        wrap_simulator(lambda x, k: k**2 * x),
        {"shot": np.arange(30) // 5, "x": np.tile(x, 6), "y": y.ravel()},
        observed="y",
        experiment="shot",
        noise=0.01,
        params={"k": bmc.Aleatory(pm.Normal.dist(0.3, 1), pm.HalfNormal.dist(0.3))},
    )
    k = np.linspace(-1.5, 1.5, 1_500)
    by_shot = stats.norm.logpdf(y, k[:, None, None] ** 2 * x, 0.01).sum(axis=2).T

    def compute_logp(k_mu, k_sigma):
        population = stats.norm.pdf(k, k_mu[..., None], k_sigma[..., None])
        log_likelihood = np.log(population @ np.exp(by_shot.T) + np.finfo(float).tiny).sum(axis=-1)
        return log_likelihood + stats.norm.logpdf(k_mu, 0.3) + stats.norm.logpdf(k_sigma, 0, 0.3)

    assert_posterior_moments(
        sample_quietly(model),
        compute_grid_moments(compute_logp, k_mu=(-2.5, 2.5, 100), k_sigma=(0, 1.6, 50)),
    )


def test_candidates_beyond_the_limit_are_reported_as_unfound_mass(monkeypatch):
    target = build_target(PROBLEMS["shared_rival_modes"].build_model())
    rng = np.random.default_rng(0)
    modes = find_modes(target, rng, lambda count: None).modes
    assert len(modes) == 3
    monkeypatch.setattr(hierarchy, "MAX_CANDIDATE_COUNT", 2)
    assert hierarchy.search_unit_values(target, modes, rng).unfound_mass == pytest.approx(1 / 3)


def test_chains_that_switch_between_two_of_three_modes_have_not_mixed():
    with pm.Model() as model:
        pm.Normal("x")
    modes = [LaplaceApproximation(np.array([x]), 0.0, np.eye(1)) for x in (-10.0, 0.0, 10.0)]
    search = SearchResult(build_target(model), modes)
    assert search.diagnose_mode_mixing(np.resize([-10.0, 0.0, 10.0], (4, 30, 1))) == ""
    assert "no draw is in 1 of" in search.diagnose_mode_mixing(np.resize([-10.0, 0.0], (4, 30, 1)))
