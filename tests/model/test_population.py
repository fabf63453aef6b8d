"""The density of a population of many correlated parameters, against SciPy."""

import numpy as np
import pymc as pm
import pytest
from pytensor.graph.traversal import toposort
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.inference.targets.builder import build_target

NAMES = "abcd"
MEANS = np.array([0.5, -0.2, 0.1, 0.3])
SDS = np.array([0.3, 0.5, 0.2, 0.4])
NOISE = 0.3
UNIT_COUNT = 3
X = np.tile([0.2, 0.9, 1.7], UNIT_COUNT)
SHOT = np.arange(UNIT_COUNT).repeat(3)
Y = np.random.default_rng(0).normal(1, 0.5, len(X))


def simulate(x, a, b, c, d):
    return a * x + np.sin(b * x) + c * x**2 + np.log1p(d * x)


def declare_model(centered):
    """`a` and `c` can be integrated out, and `d` is lognormal."""
    params = {
        name: bmc.Aleatory(mean, sd, log=name == "d")
        for name, mean, sd in zip(NAMES, MEANS, SDS, strict=True)
    }
    data = {"shot": SHOT, "x": X, "y": Y}
    return bmc.calibration_model(
        simulate,
        data,
        observed="y",
        experiment="shot",
        params=params,
        noise=NOISE,
        centered=centered,
    )


def compute_reference_logp(correlation, latent_values):
    """Return the joint density of the readings and `latent_values`, with the others integrated."""
    covariance = correlation * np.outer(SDS, SDS)
    is_sampled = np.array([name in latent_values for name in NAMES])
    regression = np.linalg.solve(covariance[is_sampled][:, is_sampled], covariance[is_sampled]).T
    conditional_covariance = covariance - regression @ covariance[is_sampled]
    population = stats.multivariate_normal(MEANS[is_sampled], covariance[is_sampled][:, is_sampled])
    logp = 0.0
    for unit in range(UNIT_COUNT):
        sampled = np.array([latent_values[name][unit] for name in NAMES if name in latent_values])
        a, b, c, log_d = MEANS + regression @ (sampled - MEANS[is_sampled])
        x = X[unit == SHOT]
        slopes = np.column_stack([x, 0 * x, x**2, 0 * x])
        reading_covariance = slopes @ conditional_covariance @ slopes.T + NOISE**2 * np.eye(len(x))
        eta = simulate(x, a, b, c, np.exp(log_d))
        logp += stats.multivariate_normal.logpdf(Y[unit == SHOT], eta, reading_covariance)
        logp += population.logpdf(sampled)
    return logp


@pytest.mark.parametrize("centered", [False, True])
def test_model_and_target_have_the_joint_normal_density(centered):
    model = declare_model(centered)
    rng = np.random.default_rng(1)
    vine = model["aleatory_vine"]
    latent_values = {name: rng.normal(0, 0.4, UNIT_COUNT) for name in model.problem.sampled_names}
    given = {model.rvs_to_values[model[name]]: value for name, value in latent_values.items()}
    given[model.rvs_to_values[vine]] = rng.normal(size=6)
    graphs = [
        *model.replace_rvs_by_values([model["aleatory_corr"]]),
        model.logp([vine]),
        model.logp(),
        build_target(model, "centered").model_logp,
    ]
    correlation, vine_logp, *logps = evaluate_graphs(graphs, given)
    expected = vine_logp + compute_reference_logp(correlation, latent_values)
    np.testing.assert_allclose(logps, expected, rtol=1e-9)


def test_each_correlation_has_the_marginal_of_an_lkj_prior():
    model = declare_model(centered=False)
    rng = np.random.default_rng(2)
    correlations = np.array(
        [evaluate_graphs([model["aleatory_corr"]], rng=rng) for _ in range(400)]
    )
    # With the shape 2 and 4 parameters, (r + 1) / 2 is Beta(3, 3).
    for i, j in zip(*np.tril_indices(len(NAMES), -1), strict=True):
        test = stats.kstest((correlations[:, 0, i, j] + 1) / 2, stats.beta(3, 3).cdf)
        assert test.pvalue > 1e-4


def test_graph_grows_in_proportion_to_the_number_of_parameters():
    def count_nodes(parameter_count):
        names = [f"w{index}" for index in range(parameter_count)]
        terms = " + ".join(f"{name} * x**{index}" for index, name in enumerate(names))
        simulator = eval(f"lambda x, {', '.join(names)}: np.tanh({terms})")
        params = {name: bmc.Aleatory(0.0, pm.HalfNormal.dist()) for name in names}
        data = {"shot": SHOT, "x": X, "y": Y}
        model = bmc.calibration_model(
            simulator, data, observed="y", experiment="shot", params=params, noise=NOISE
        )
        return len(list(toposort([*model.basic_RVs, *model.deterministics])))

    small_count, medium_count, large_count = map(count_nodes, (4, 8, 12))
    assert large_count - medium_count < 1.1 * (medium_count - small_count)
