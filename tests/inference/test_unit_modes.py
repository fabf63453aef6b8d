"""Experiments whose readings fit several separate aleatory values. All data are synthetic."""

import numpy as np
import pymc as pm
import pytest
from hard_posteriors import PROBLEMS
from reference import assert_posterior_moments, compute_grid_moments, make_black_box, sample_quietly
from scipy import stats
from scipy.special import logsumexp

import bmc_pymc as bmc

TRACED_AND_BLACK_BOX = pytest.mark.parametrize(
    "wrap_simulator", [lambda f: f, make_black_box], ids=["traced", "black box"]
)


@TRACED_AND_BLACK_BOX
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.broad
def test_no_experiment_stays_at_a_local_optimum(wrap_simulator, seed):
    def simulate_oscillation(t, frequency, damping):
        return np.exp(-damping * t) * np.cos(frequency * t)

    rng = np.random.default_rng(3)
    shot = np.arange(800) // 100
    true_frequencies = rng.normal(10, 1.5, 8)
    t = np.tile(np.linspace(0, 20, 100), 8) + rng.uniform(0, 0.2, 800)
    model = bmc.calibration_model(
        wrap_simulator(simulate_oscillation),
        {
            "shot": shot,
            "t": t,
            "y": rng.normal(simulate_oscillation(t, true_frequencies[shot], 0.03), 0.05),
        },
        observed="y",
        experiment="shot",
        vectorized=True,
        params={
            "frequency": bmc.Aleatory(pm.Normal.dist(10, 2), pm.HalfNormal.dist(2)),
            "damping": pm.Uniform.dist(0, 1),
        },
    )
    np.testing.assert_allclose(
        sample_quietly(model, seed).posterior["frequency"].mean(["chain", "draw"]),
        true_frequencies,
        atol=0.01,
    )


def declare_sign_ambiguous(wrap_simulator):
    rng = np.random.default_rng(1)
    shot = np.arange(40) // 5
    x = np.tile(np.linspace(0.2, 1, 5), 8)
    y = rng.normal(rng.normal(1, 1, 8)[shot] ** 2 * x, 0.05)
    model = bmc.calibration_model(
        wrap_simulator(lambda x, k: k**2 * x),
        {"shot": shot, "x": x, "y": y},
        observed="y",
        experiment="shot",
        noise=0.05,
        params={"k": bmc.Aleatory(pm.Uniform.dist(0, 3), pm.HalfNormal.dist(1))},
    )
    return model, x.reshape(8, 5), y.reshape(8, 5)


@TRACED_AND_BLACK_BOX
@pytest.mark.broad
def test_modes_of_an_experiment_are_weighted_correctly(wrap_simulator):
    model, x, y = declare_sign_ambiguous(wrap_simulator)
    k = np.linspace(-3, 3, 1_500)
    by_shot = stats.norm.logpdf(y, k[:, None, None] ** 2 * x, 0.05).sum(axis=2).T

    def compute_logp(k_mu, k_sigma):
        population = stats.norm.logpdf(k, k_mu[..., None], k_sigma[..., None])
        return (
            sum(logsumexp(population + shot_logp, axis=-1) for shot_logp in by_shot)
            - k_sigma**2 / 2
        )

    assert_posterior_moments(
        sample_quietly(model),
        compute_grid_moments(compute_logp, k_mu=(0, 3, 50), k_sigma=(0, 4, 60)),
    )


def test_nuts_warns_of_an_experiment_with_several_modes():
    with pytest.warns(bmc.ConvergenceWarning, match="several separate aleatory values"):
        sample_quietly(declare_sign_ambiguous(lambda f: f)[0], method="nuts")


@pytest.mark.broad
def test_experiment_modes_that_move_with_a_shared_parameter_match_quadrature():
    problem = PROBLEMS["experiment_rival_modes"]
    posterior = sample_quietly(problem.build_model()).posterior
    assert posterior.attrs["method"] == "gibbs"
    assert problem.find_errors(posterior) == []
