"""Populations of any family, against quadrature and SciPy's densities."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import assert_moments, sample_quietly
from scipy import stats
from scipy.special import softmax

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.inference.targets.builder import build_target

NOISE_SD = 5.0
STRENGTHS = stats.weibull_min(10, scale=400)


def scale_input(x, k):
    return k * x


def make_readings(population, count, noise_sd):
    rng = np.random.default_rng(0)
    return population.rvs(count, random_state=rng) + rng.normal(0, noise_sd, count)


def compute_grid_weights(population, readings, noise_sd):
    """Return the posterior probability of each grid point, under a flat prior.

    `population` is a frozen SciPy distribution whose arguments have one row for each grid point.
    """
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(21)
    likelihoods = sum(
        weight * population.pdf(readings + noise_sd * node)
        for node, weight in zip(nodes, node_weights, strict=True)
    )
    return softmax(np.log(likelihoods + 1e-300).sum(axis=1))


def assert_matches_grid(draws, values, weights):
    mean = weights @ values.ravel()
    assert_moments(draws, mean, np.sqrt(weights @ (values.ravel() - mean) ** 2))


def make_grid(first_range, second_range):
    """Return the midpoints of a rectangle's cells, as two columns."""
    fractions = (np.arange(40) + 0.5) / 40
    axes = [low + (high - low) * fractions for low, high in (first_range, second_range)]
    return np.reshape(np.meshgrid(*axes), (2, -1, 1))


@pytest.mark.broad
def test_weibull_strengths_give_the_posterior_and_tail_probability_of_quadrature():
    readings = make_readings(STRENGTHS, 300, NOISE_SD)
    ranges = [(7, 14), (385, 415)]
    alpha, beta = (pm.Uniform.dist(*bounds) for bounds in ranges)
    params = {"k": bmc.Aleatory.from_distribution(pm.Weibull, alpha=alpha, beta=beta)}
    model = bmc.calibration_model(
        scale_input, {"x": 1.0, "y": readings}, observed="y", params=params, noise=NOISE_SD
    )
    idata = sample_quietly(model, cores=1)
    alphas, betas = make_grid(*ranges)
    populations = stats.weibull_min(alphas, scale=betas)
    weights = compute_grid_weights(populations, readings, NOISE_SD)
    assert_matches_grid(idata.posterior["k_alpha"], alphas, weights)
    assert_matches_grid(idata.posterior["k_beta"], betas, weights)
    mean = weights @ populations.mean().ravel()
    sd = np.sqrt(weights @ (populations.var() + (populations.mean() - mean) ** 2).ravel())
    assert_moments(idata.posterior["k_new"], mean, sd)

    limit = STRENGTHS.ppf(1e-3)
    result = bmc.propagate(model, idata, lambda k: k, draws=400, random_seed=1)
    probability = bmc.exceedance(result, below=limit)
    levels = [0.05, 0.5, 0.95]
    expected = np.quantile(
        populations.cdf(limit).ravel(), levels, weights=weights, method="inverted_cdf"
    )
    # The log probability has a posterior sd of 0.35, so each quantile has an error of up to 0.04.
    actual = [probability[name].item() for name in ("lower", "median", "upper")]
    np.testing.assert_allclose(np.log(actual), np.log(expected), atol=0.18)
    assert actual[0] < 1e-3 < actual[2]
    assert bmc.check(model, idata)["passed"].all()


@pytest.mark.broad
def test_truncated_normal_population_matches_quadrature():
    noise_sd = 0.05
    readings = make_readings(stats.truncnorm(-0.5, 3.5, 0.5, 1), 25, noise_sd)
    ranges = [(-1, 2), (0.3, 2)]
    mu, sigma = (pm.Uniform.dist(*bounds) for bounds in ranges)
    k = bmc.Aleatory.from_distribution(pm.TruncatedNormal, mu=mu, sigma=sigma, lower=0, upper=4)
    model = bmc.calibration_model(
        scale_input,
        {"x": 1.0, "y": readings},
        observed="y",
        params={"k": k},
        noise=noise_sd,
    )
    posterior = sample_quietly(model, cores=1).posterior
    mus, sigmas = make_grid(*ranges)
    # A reading's likelihood is a normal density, times the conditional probability that its true
    # value lies within the bounds, divided by the untruncated population's mass within them.
    variances = sigmas**2 + noise_sd**2
    conditional = stats.norm(
        mus + sigmas**2 / variances * (readings - mus), sigmas * noise_sd / np.sqrt(variances)
    )
    untruncated = stats.norm(mus, sigmas)
    likelihoods = stats.norm.pdf(readings, mus, np.sqrt(variances))
    likelihoods *= conditional.cdf(4) - conditional.cdf(0)
    likelihoods /= untruncated.cdf(4) - untruncated.cdf(0)
    weights = softmax(np.log(likelihoods).sum(axis=1))
    assert_matches_grid(posterior["k_mu"], mus, weights)
    assert_matches_grid(posterior["k_sigma"], sigmas, weights)
    assert 0 < posterior["k_new"].min() < posterior["k_new"].max() < 4


@pytest.mark.broad
def test_unknown_bound_matches_quadrature():
    noise_sd = 0.2
    readings = make_readings(stats.uniform(0, 3), 12, noise_sd)
    k = bmc.Aleatory.from_distribution(pm.Uniform, lower=0, upper=pm.Uniform.dist(1, 6))
    model = bmc.calibration_model(
        scale_input, {"x": 1.0, "y": readings}, observed="y", params={"k": k}, noise=noise_sd
    )
    posterior = sample_quietly(model, cores=1).posterior
    bounds = np.linspace(1, 6, 1_000)[:, None]
    masses = stats.norm.cdf(bounds, readings, noise_sd) - stats.norm.cdf(0, readings, noise_sd)
    weights = softmax(np.log(masses / bounds + 1e-300).sum(axis=1))
    assert_matches_grid(posterior["k_upper"], bounds, weights)


def declare_copula_model():
    params = {
        "a": bmc.Aleatory(1.0, 0.5, log=True),
        "b": bmc.Aleatory.from_distribution(pm.Gamma, alpha=pm.LogNormal.dist(1, 0.3), beta=2),
        "c": bmc.Aleatory.from_distribution(pm.TruncatedNormal, mu=1, sigma=2, lower=0),
        "d": bmc.Aleatory(0.0, 0.7),
    }
    data = pd.DataFrame({"x": [0.5, 1.0, 2.0], "y": [5.0, 6.0, 9.0]})
    model = bmc.calibration_model(
        lambda x, a, b, c, d: a + b * x + c + d, data, observed="y", params=params, noise=0.3
    )
    return model, data


def test_log_density_is_that_of_a_gaussian_copula():
    model, data = declare_copula_model()
    assert model.problem.integrated_names == ["d"]
    rng = np.random.default_rng(0)
    values = {name: rng.uniform(0.2, 5, 3) for name in "abc"}
    bindings = {model[name]: array for name, array in values.items()}
    bindings |= {model["b_alpha"]: np.array(2.5), model["aleatory_vine"]: rng.uniform(0.2, 0.8, 6)}
    terms = [pm.logp(model[name], model[name], warn_rvs=False).sum() for name in "abc"]
    likelihood = model.graphs.reading_distribution.build_logp(model.graphs.y)
    actual, correlation = evaluate_graphs(
        [sum(terms, likelihood), model["aleatory_corr"]], bindings
    )

    marginals = {
        "a": stats.lognorm(0.5, scale=np.e),
        "b": stats.gamma(2.5, scale=0.5),
        "c": stats.truncnorm(-0.5, np.inf, 1, 2),
    }
    scores = np.array([stats.norm.ppf(marginals[name].cdf(values[name])) for name in "abc"])
    residuals = data.y - (values["a"] + values["b"] * data.x + values["c"])
    scales = np.array([1, 1, 1, 0.7])
    covariance = correlation * np.outer(scales, scales) + np.diag([0, 0, 0, 0.3**2])
    expected = stats.multivariate_normal.logpdf(np.vstack([scores, residuals]).T, cov=covariance)
    expected += sum(marginals[name].logpdf(values[name]) for name in "abc")
    expected -= stats.norm.logpdf(scores).sum(axis=0)
    assert actual == pytest.approx(expected.sum(), abs=1e-5)


def test_copula_has_an_interpreted_gradient():
    target = build_target(declare_copula_model()[0])
    assert target.is_differentiable
    assert not target.function.is_compiled
    point = np.random.default_rng(0).normal(0, 0.7, target.dimension)
    steps = 1e-5 * np.eye(target.dimension)
    expected = (target.compute_logp(point + steps) - target.compute_logp(point - steps)) / 2e-5
    np.testing.assert_allclose(target.compute_gradient(point[None])[0], expected, atol=1e-4)


def test_simulate_reproduces_the_marginal_and_the_variance_share_of_each_level():
    data = pd.DataFrame(
        {"lab": np.arange(2_000) // 2, "curve": np.arange(2_000) % 2, "x": 1.0, "y": 1.0}
    )
    k = bmc.Aleatory.from_distribution(pm.Weibull, alpha=pm.HalfNormal.dist(20), beta=400)
    model = bmc.calibration_model(
        scale_input, data, observed="y", params={"k": k}, experiment=["lab", "curve"], noise=0.01
    )
    readings = bmc.simulate(model, {"k_alpha": 10, "k_share_lab": 0.6}, random_seed=1)["y"]
    scores = stats.norm.ppf(STRENGTHS.cdf(readings)).reshape(-1, 2).T
    assert stats.kstest(scores[0], "norm").pvalue > 1e-4
    assert np.corrcoef(scores)[0, 1] == pytest.approx(0.6, abs=0.09)  # The standard error is 0.02.
    with pytest.raises(ValueError, match="'k_share_lab' must be between 0 and 1"):
        bmc.simulate(model, {"k_alpha": 10, "k_share_lab": 2})
    with pytest.raises(ValueError, match="not a valid distribution"):
        bmc.simulate(model, {"k_alpha": -1, "k_share_lab": 0.5})
    outer = bmc.Aleatory.from_distribution(pm.Weibull, alpha=10, beta=400, levels=["lab"])
    with pytest.raises(ValueError, match="must vary at the innermost level 'curve'"):
        bmc.calibration_model(
            scale_input, data, observed="y", params={"k": outer}, experiment=["lab", "curve"]
        )


def test_sobol_accepts_a_family_with_constant_arguments():
    inputs = {
        "a": bmc.Aleatory.from_distribution(pm.Gamma, alpha=3, beta=1),
        "b": bmc.Aleatory(0, 1),
    }
    indices = bmc.sobol(lambda a, b: a + b, inputs, random_seed=1)
    np.testing.assert_allclose(indices["first_order"], [0.75, 0.25], atol=0.02)


@pytest.mark.broad
def test_plain_pymc_draws_the_prior_of_a_family():
    k = bmc.Aleatory.from_distribution(pm.Weibull, alpha=10, beta=400)
    model = bmc.calibration_model(
        scale_input, {"x": 1.0, "y": [390.0, 410.0]}, observed="y", params={"k": k}
    )
    prior = pm.sample_prior_predictive(300, model=model, random_seed=1).prior
    assert stats.kstest(prior["k"].values.ravel(), STRENGTHS.cdf).pvalue > 1e-4
    assert "Weibull(alpha=k_alpha, beta=k_beta)" in repr(model)
