"""Priors are truncated to an emulator's ranges, whatever their family. The runs are synthetic."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
from reference import assert_moments, sample_quietly
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.declarations.priors import draw_values

LOW = 2.0
HIGH = 3.0
GRID = np.linspace(LOW, HIGH, 20_000, endpoint=False) + 0.5 / 20_000
Normal = pm.Normal.dist


def truncate_density(distribution, lower):
    return lambda x: distribution.pdf(x) * (x > lower)


def compute_mixture_density(x):
    return 0.3 * stats.norm.pdf(x, 2.2, 0.2) + 0.7 * stats.norm.pdf(x, 3.2, 0.4)


# Each prior, and its density from SciPy up to a constant.
CASES = {
    "lower bound": (pm.TruncatedNormal.dist(2, 0.5, lower=0), stats.norm(2, 0.5).pdf),
    "upper bound": (pm.TruncatedNormal.dist(2, 0.5, upper=9), stats.norm(2, 0.5).pdf),
    "bound in the range": (
        pm.TruncatedNormal.dist(2, 0.5, lower=2.3),
        truncate_density(stats.norm(2, 0.5), 2.3),
    ),
    "truncated gamma": (
        pm.Truncated.dist(pm.Gamma.dist(3, 2), lower=2.2),
        truncate_density(stats.gamma(3, scale=0.5), 2.2),
    ),
    "mean below the range": (pm.HalfNormal.dist(1), stats.halfnorm().pdf),
    "support starts in the range": (pm.Pareto.dist(3, 2.4), stats.pareto(3, scale=2.4).pdf),
    "support ends in the range": (
        pm.Triangular.dist(lower=0, c=2.2, upper=2.6),
        stats.triang(2.2 / 2.6, 0, 2.6).pdf,
    ),
    "no quantile function": (pm.SkewNormal.dist(mu=1, sigma=1, alpha=2), stats.skewnorm(2, 1).pdf),
    "wide": (Normal(0, 1e6), np.ones_like),
    "wide and one-sided": (pm.HalfNormal.dist(1e7), np.ones_like),
    "wide uniform": (pm.Uniform.dist(-1e7, 1e7), np.ones_like),
    "censored": (pm.Censored.dist(Normal(2, 0.5), 0, None), stats.norm(2, 0.5).pdf),
    "mixture": (pm.NormalMixture.dist([0.3, 0.7], [2.2, 3.2], [0.2, 0.4]), compute_mixture_density),
    "to_pymc": (
        SimpleNamespace(to_pymc=lambda: pm.TruncatedNormal.dist(3, 0.4, lower=0)),
        stats.norm(3, 0.4).pdf,
    ),
}


@pytest.fixture(scope="module")
def emulator():
    a = np.linspace(LOW, HIGH, 12)
    b = np.random.default_rng(0).permutation(a)
    return bmc.Emulator.fit({"a": a, "b": b}, a + b, random_seed=1, progressbar=False)


def declare_model(emulator, priors):
    """The noise is so large that the posterior is the prior."""
    return bmc.epistemic_model(emulator, {"y": [5.0]}, observed="y", priors=priors, noise=1e4)


def compute_moments(density):
    """Return the mean and sd of `density` between LOW and HIGH, by the midpoint rule."""
    mean = np.average(GRID, weights=density(GRID))
    return mean, np.sqrt(np.average((GRID - mean) ** 2, weights=density(GRID)))


@pytest.mark.parametrize("case", CASES)
def test_density_draws_and_initial_point_are_truncated(emulator, case):
    prior, density = CASES[case]
    model = declare_model(emulator, {"a": prior, "b": 2.5})
    points = GRID[::1_000]
    logp_inside, logp_outside = evaluate_graphs(
        [pm.logp(model["a"], x) for x in (points, np.array([1.9, 3.1]))]
    )
    expected = density(points)
    np.testing.assert_allclose(
        np.exp(logp_inside - logp_inside.max()), expected / expected.max(), atol=1e-9
    )
    assert np.isneginf(logp_outside).all()

    draws = draw_values(model["a"], 2_000, np.random.default_rng(0))
    mean, sd = compute_moments(density)
    # The draws may come from a fixed sample of a few thousand, which adds its own error.
    assert draws.mean() == pytest.approx(mean, abs=4 * sd * np.sqrt(2 / len(draws)))
    initial_point = evaluate_graphs([pm.distributions.distribution.support_point(model["a"])])[0]
    assert LOW < initial_point < HIGH
    assert density(initial_point) > 0


@pytest.mark.parametrize("case", ["lower bound", "support starts in the range", "mixture"])
def test_posterior_matches_quadrature(emulator, case):
    prior, density = CASES[case]
    idata = sample_quietly(declare_model(emulator, {"a": prior, "b": 2.5}))
    assert_moments(idata.posterior["a"], *compute_moments(density))


def test_wide_joint_prior_is_truncated(emulator):
    prior = pm.MvNormal.dist([2.0, 0.0], np.diag([0.25, 1e12]))
    posterior = sample_quietly(declare_model(emulator, {("a", "b"): prior})).posterior
    assert_moments(posterior["a"], *compute_moments(stats.norm(2, 0.5).pdf))
    assert_moments(posterior["b"], *compute_moments(np.ones_like))


@pytest.mark.parametrize(
    "prior",
    [Normal(-3, 0.5), pm.LogNormal.dist(20, 1), pm.Beta.dist(2, 2), pm.Uniform.dist(3, 4)],
)
def test_prior_with_negligible_mass_in_the_range_is_rejected(emulator, prior):
    with pytest.raises(ValueError, match="almost no mass"):
        declare_model(emulator, {"a": prior, "b": 2.5})


@pytest.mark.broad
def test_plain_pymc_samples_a_truncated_prior(emulator):
    priors = {"a": CASES["mean below the range"][0], "b": CASES["no quantile function"][0]}
    with declare_model(emulator, priors):
        draws = pm.draw(pm.modelcontext(None)["b"], 100, random_seed=1)
        idata = pm.sample(chains=2, cores=1, random_seed=1, progressbar=False, nuts_sampler="pymc")
    assert ((draws > LOW) & (draws < HIGH)).all()
    assert_moments(idata.posterior["a"], *compute_moments(CASES["mean below the range"][1]))
    assert_moments(idata.posterior["b"], *compute_moments(CASES["no quantile function"][1]))
