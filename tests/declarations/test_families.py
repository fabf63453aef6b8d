"""The quantiles, normal scores and densities of PyMC's families, against SciPy's."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.special_ops import LogGamma, NormalScore
from bmc_pymc.declarations.family import read_family
from bmc_pymc.declarations.marginals import FamilyMarginal

# Normal scores, of which -7 and 7 have tail probabilities of 1e-12.
SCORES = np.array([-7, -6, -4.3, -1.1, -0.2, 0.1, 0.9, 3.1, 6, 7])
FAMILIES = [
    (pm.Weibull, {"alpha": 10, "beta": 400}, stats.weibull_min(10, scale=400)),
    (pm.Gamma, {"mu": 6, "sigma": 3}, stats.gamma(4, scale=1.5)),
    (pm.StudentT, {"nu": 3, "mu": 1, "sigma": 2}, stats.t(3, 1, 2)),
    (pm.SkewNormal, {"mu": 1, "sigma": 2, "alpha": 3}, stats.skewnorm(3, 1, 2)),
    (
        pm.TruncatedNormal,
        {"mu": 1, "sigma": 2, "lower": 0, "upper": 9},
        stats.truncnorm(-0.5, 4, 1, 2),
    ),
]
MORE_FAMILIES = [
    (pm.Beta, {"alpha": 2, "beta": 5}, stats.beta(2, 5)),
    (pm.Gamma, {"alpha": 0.3, "beta": 2}, stats.gamma(0.3, scale=0.5)),
    (pm.Gamma, {"alpha": 900, "beta": 2}, stats.gamma(900, scale=0.5)),
    (pm.InverseGamma, {"alpha": 3, "beta": 2}, stats.invgamma(3, scale=2)),
    (pm.Gumbel, {"mu": 1, "beta": 2}, stats.gumbel_r(1, 2)),
    (pm.Logistic, {"mu": 1, "s": 2}, stats.logistic(1, 2)),
    (pm.Cauchy, {"alpha": 1, "beta": 2}, stats.cauchy(1, 2)),
    (pm.Laplace, {"mu": 1, "b": 2}, stats.laplace(1, 2)),
    (pm.AsymmetricLaplace, {"kappa": 2, "mu": 0, "b": 1}, stats.laplace_asymmetric(2)),
    (pm.Exponential, {"lam": 2}, stats.expon(scale=0.5)),
    (pm.HalfNormal, {"sigma": 2}, stats.halfnorm(scale=2)),
    (pm.LogNormal, {"mu": 1, "sigma": 0.5}, stats.lognorm(0.5, scale=np.e)),
    (pm.Pareto, {"alpha": 3, "m": 2}, stats.pareto(3, scale=2)),
    (pm.Uniform, {"lower": 0, "upper": 3}, stats.uniform(0, 3)),
    (pm.Triangular, {"lower": 0, "c": 1, "upper": 4}, stats.triang(0.25, 0, 4)),
    (pm.Wald, {"mu": 2, "lam": 4}, stats.invgauss(0.5, scale=4)),
    (pm.ExGaussian, {"mu": 1, "sigma": 2, "nu": 3}, stats.exponnorm(1.5, 1, 2)),
    (pm.Moyal, {"mu": 1, "sigma": 2}, stats.moyal(1, 2)),
    (pm.TruncatedNormal, {"mu": -8, "sigma": 2, "lower": 0}, stats.truncnorm(4, np.inf, -8, 2)),
    (pm.TruncatedNormal, {"mu": 1, "sigma": 2, "upper": 0}, stats.truncnorm(-np.inf, -0.5, 1, 2)),
]


def compute_reference_scores(reference, values):
    below = reference.cdf(values)
    return np.where(below < 0.5, special.ndtri(below), -special.ndtri(reference.sf(values)))


@pytest.mark.parametrize(
    ("distribution", "arguments", "reference"),
    [*FAMILIES, *(pytest.param(*case, marks=pytest.mark.broad) for case in MORE_FAMILIES)],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_quantiles_and_scores_match_scipy_in_the_far_tails(distribution, arguments, reference):
    family = read_family(distribution, {}, list(arguments), "k")
    marginal = FamilyMarginal(family, [np.array([value], float) for value in arguments.values()])
    # An error of 1e-3 in a score of 7 is an error of 0.7% in its tail probability.
    tolerance = 1e-3
    values = marginal.to_values(SCORES[None])
    np.testing.assert_allclose(
        compute_reference_scores(reference, values[0]), SCORES, atol=tolerance
    )
    np.testing.assert_allclose(marginal.to_latent(values)[0], SCORES, atol=tolerance)
    # The quantiles of many scores are interpolated, unless they have a closed form.
    dense_scores = np.linspace(-7, 7, 301)
    (dense_values,) = marginal.to_values(dense_scores[None])
    actual_scores = compute_reference_scores(reference, dense_values)
    np.testing.assert_allclose(actual_scores, dense_scores, atol=tolerance)
    slopes = stats.norm.pdf(SCORES[2:-2]) / reference.pdf(values[0, 2:-2])
    np.testing.assert_allclose(marginal.compute_latent_slopes(values)[0, 2:-2], slopes, rtol=5e-3)


def test_interpolated_quantiles_use_the_arguments_of_each_draw():
    shapes = np.array([0.5, 3.0, 40.0])
    marginal = FamilyMarginal(read_family(pm.Gamma, {"beta": 2.0}, ["alpha"], "k"), [shapes])
    scores = np.tile(np.linspace(-9, 6, 200), (2, 1))
    expected = stats.gamma.ppf(special.ndtr(scores), shapes[1:, None], scale=0.5)
    np.testing.assert_allclose(marginal.to_values(scores, slice(1, 3)), expected, rtol=1e-4)


def test_special_ops_match_scipy():
    log_probabilities = -np.geomspace(1e-200, 600, 50)
    x = pt.dvector()
    scores = NormalScore().build_values(x)
    actual, slopes = evaluate_graphs([scores, pt.grad(scores.sum(), x)], {x: log_probabilities})
    expected = special.ndtri_exp(log_probabilities)
    np.testing.assert_allclose(actual, expected, rtol=1e-10)
    np.testing.assert_allclose(slopes, np.exp(log_probabilities) / stats.norm.pdf(expected), 1e-7)
    arguments = np.geomspace(1e-3, 1e4, 20)
    log_gamma = LogGamma().build_values(x)
    actual, slopes = evaluate_graphs([log_gamma, pt.grad(log_gamma.sum(), x)], {x: arguments})
    np.testing.assert_allclose(actual, special.gammaln(arguments))
    np.testing.assert_allclose(slopes, special.digamma(arguments))


@pytest.mark.parametrize(
    ("family", "arguments", "error", "message"),
    [
        (pm.Weibull.dist(1, 1), {}, TypeError, "distribution class such as pm.Weibull"),
        (pm.Poisson, {"mu": 3}, ValueError, "Poisson of 'k' must be a proper, continuous"),
        (pm.Flat, {}, ValueError, "must be a proper, continuous"),
        (pm.Weibull, {"alpha": 2}, TypeError, r"cannot be built from the arguments \['alpha'\]"),
        (pm.Weibull, {"alpha": 2, "beta": 1, "scale": 1}, TypeError, "cannot be built"),
        (pm.Weibull, {"alpha": "2", "beta": 1}, TypeError, "the alpha of 'k'"),
        (pm.Weibull, {"alpha": np.nan, "beta": 1}, ValueError, "alpha of 'k' must be finite"),
        (pm.Weibull, {"alpha": -2, "beta": 1}, ValueError, r"Weibull\(alpha=-2, beta=1\)"),
        (pm.Weibull, {"alpha": pm.Normal.dist(), "beta": 1}, ValueError, "not a valid"),
        (pm.TruncatedNormal, {"sigma": 1, "lower": 2, "upper": 1}, ValueError, "not a valid"),
        (pm.TruncatedNormal, {"sigma": pm.Normal.dist(), "lower": 0}, ValueError, "not a valid"),
    ],
)
def test_invalid_family_is_refused_at_declaration(family, arguments, error, message):
    params = {"k": bmc.Aleatory.from_distribution(family, **arguments)}
    with pytest.raises(error, match=message):
        bmc.calibration_model(lambda k: k, {"y": [1.0, 2.0]}, observed="y", params=params, noise=1)
