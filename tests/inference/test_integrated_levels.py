"""The target with every level integrated out, against dense Gaussian algebra on synthetic data."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import MAX_STANDARD_ERRORS
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.backend.batched import BatchedFunction
from bmc_pymc.core.finite_differences import compute_central_gradient
from bmc_pymc.inference.results import compute_constrained_values
from bmc_pymc.inference.targets.builder import build_target
from bmc_pymc.inference.targets.integrated_levels import IntegratedLevels, can_integrate_levels
from bmc_pymc.model.latent_values import draw_integrated_values

LEVELS = ["lab", "lot", "curve"]


def make_table(row_count=90):
    """Return shuffled rows, whose curves have unequal numbers of readings."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.integers([3, 2, 3], size=(row_count, 3)), columns=LEVELS)
    return data.assign(
        x=rng.random(row_count), y=rng.lognormal(size=row_count), sd=rng.uniform(1, 2, row_count)
    )


def declare_model(simulator=lambda x, k: k * x, params=None, data=None, **options):
    return bmc.calibration_model(
        simulator,
        make_table() if data is None else data,
        observed="y",
        params=params or {"k": bmc.Aleatory(pm.Normal.dist())},
        experiment=LEVELS,
        **options,
    )


def declare_three_parameter_model():
    params = {
        "a": bmc.Aleatory(pm.Normal.dist(), levels=["lab", "curve"]),
        "b": bmc.Aleatory(pm.Normal.dist(), levels=["lot"]),
        "c": bmc.Aleatory(pm.Normal.dist()),
        "d": pm.Normal.dist(),
    }
    return declare_model(lambda x, a, b, c, d: a + b * x + c * np.exp(d * x), params)


def declare_log_model():
    params = {
        "a": bmc.Aleatory(pm.Normal.dist(), log=True),
        "b": bmc.Aleatory(pm.Normal.dist()),
    }
    return declare_model(lambda x, a, b: a * np.exp(b * x), params, noise=bmc.Noise(log=True))


DECLARATIONS = {
    "three parameters": declare_three_parameter_model,
    "compressed log readings": declare_log_model,
    "compressed known noise": lambda: declare_model(noise="sd"),
    "noise by lab": lambda: declare_model(noise=bmc.Noise(pm.HalfNormal.dist(), by="lab")),
    "outer levels alone": lambda: declare_model(
        params={"k": bmc.Aleatory(pm.Normal.dist(), levels=["lab", "lot"])}
    ),
}


def compute_score_conditional(model, shared_values):
    """Return the marginal log density, and the scores' conditional mean and covariance.

    The model's own log density is quadratic in the scores, so its differences determine all three.
    """
    variables = [model.rvs_to_values[model[name]] for name in model.problem.roles.score_names]
    sizes = [len(model.coords[model.named_vars_to_dims[v.name][0]]) for v in variables]
    function = BatchedFunction([*shared_values, *variables], [model.logp()])

    def compute_logp(scores):
        points = scores.reshape(-1, sum(sizes))
        shared_arrays = [array.repeat(len(points), axis=0) for array in shared_values.values()]
        (logp,) = function(*shared_arrays, *np.split(points, np.cumsum(sizes)[:-1], axis=1))
        return logp.reshape(scores.shape[:-1])

    basis = np.eye(sum(sizes))
    origin = np.zeros(len(basis))
    origin_logp = compute_logp(origin)
    axis_logp = compute_logp(basis)
    precision = axis_logp + axis_logp[:, None] - compute_logp(basis + basis[:, None]) - origin_logp
    covariance = np.linalg.inv(precision)
    mean = covariance @ (axis_logp - compute_logp(-basis)) / 2
    log_marginal = origin_logp - stats.multivariate_normal.logpdf(origin, mean, covariance)
    return log_marginal, mean, covariance


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if index == 0 else pytest.mark.broad)
        for index, name in enumerate(DECLARATIONS)
    ],
)
def test_density_gradient_and_draws_match_the_model(name):
    model = DECLARATIONS[name]()
    target = build_target(model, integrate_levels=True)
    assert target.dimension == target.shared_dimension
    rng = np.random.default_rng(1)
    point = rng.normal(0, 0.5, (1, target.dimension))
    log_marginal, mean, covariance = compute_score_conditional(model, target.to_model_values(point))
    assert target.compute_logp(point)[0] == pytest.approx(log_marginal, abs=1e-7)
    steps = np.full(target.dimension, 1e-5)
    expected_gradient = compute_central_gradient(target.compute_logp, point, steps)
    np.testing.assert_allclose(target.compute_gradient(point), expected_gradient, atol=1e-5)

    roles = model.problem.roles
    draw_count = 4_000
    shared_values = target.to_model_values(point.repeat(draw_count, axis=0))
    scores, unit_values = IntegratedLevels.from_model(model).draw_group_values(shared_values, rng)
    score_draws = np.hstack([scores[model.rvs_to_values[model[key]]] for key in roles.score_names])
    assert_standard_normal(np.linalg.solve(np.linalg.cholesky(covariance), (score_draws - mean).T))
    if not unit_values:
        return
    # Given the scores, the model's own likelihood gives other draws of the same distribution.
    draws = compute_constrained_values(model, shared_values | scores)
    for parameter_name, expected in draw_integrated_values(model, draws, rng).items():
        values = unit_values[parameter_name]
        if roles.aleatory[parameter_name].is_log:
            values = np.log(values)
            expected = np.log(expected)
        differences = (values - expected) / (values - expected).std(axis=0)
        assert np.abs(differences.mean(axis=0)).max() < MAX_STANDARD_ERRORS / np.sqrt(draw_count)
        tolerance = MAX_STANDARD_ERRORS / np.sqrt(draw_count)
        np.testing.assert_allclose(values.std(axis=0), expected.std(axis=0), rtol=tolerance)


def assert_standard_normal(draws):
    """Assert that `draws`, over (coordinate, draw), have zero mean and the identity covariance."""
    tolerance = MAX_STANDARD_ERRORS / np.sqrt(draws.shape[1])
    np.testing.assert_allclose(draws.mean(axis=1), 0, atol=tolerance)
    np.testing.assert_allclose(np.cov(draws), np.eye(len(draws)), atol=np.sqrt(2) * tolerance)


@pytest.mark.parametrize("noise_sd", [1e-5, 1e-10])
def test_density_stays_precise_when_the_noise_is_small(noise_sd):
    data = make_table().drop_duplicates(LEVELS)
    params = {"k": bmc.Aleatory(pm.Normal.dist(), 1.0)}
    model = declare_model(params=params, data=data, noise=noise_sd)
    is_same = [np.equal.outer(*[data.groupby(LEVELS[:i]).ngroup().values] * 2) for i in (1, 2, 3)]
    covariance = sum(is_same) * np.outer(data.x, data.x) + noise_sd**2 * np.eye(len(data))
    expected = stats.multivariate_normal.logpdf(data.y, cov=covariance) + stats.norm.logpdf(0)
    logp = build_target(model, integrate_levels=True).compute_logp(np.zeros((1, 1)))
    assert logp[0] == pytest.approx(expected, abs=1e-4)


def test_repeated_readings_without_noise_give_the_density_of_the_slopes():
    data = make_table()
    curve_index = data.groupby(LEVELS).ngroup().to_numpy()
    curves = data.drop_duplicates(LEVELS).sort_values(LEVELS)
    slopes = np.random.default_rng(1).normal(size=len(curves))
    data["y"] = slopes[curve_index] * data.x
    params = {"k": bmc.Aleatory(pm.Normal.dist(), 1.0)}
    target = build_target(
        declare_model(params=params, data=data, noise=1e-9), integrate_levels=True
    )
    covariance = sum(
        np.equal.outer(*[curves.groupby(LEVELS[:i]).ngroup().values] * 2) for i in (1, 2, 3)
    )
    means = np.linspace(-1, 1, 5)[:, None]
    expected = stats.multivariate_normal.logpdf(slopes - means, cov=covariance)
    differences = target.compute_logp(means) - expected - stats.norm.logpdf(means[:, 0])
    assert np.ptp(differences) < 1e-3
    expected_gradient = np.linalg.solve(covariance, (slopes - means).T).sum(axis=0) - means[:, 0]
    np.testing.assert_allclose(target.compute_gradient(means)[:, 0], expected_gradient, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"simulator": lambda x, k: np.exp(k * x)},
        {"noise": bmc.Noise(nu=4)},
        {"centered": True},
        {"discrepancy": bmc.Discrepancy("x")},
        {"params": {"k": bmc.Aleatory(1.0, 1.0)}, "noise": 1.0},
        {
            "simulator": lambda x, k: np.exp(k * x),
            "params": {"k": bmc.Aleatory(pm.Normal.dist(), levels=["lab"])},
        },
        {
            "noise": bmc.Noise(relative=0.1),
            "params": {"k": bmc.Aleatory(pm.Normal.dist(), levels=["lab"])},
        },
    ],
)
def test_levels_are_sampled_where_the_integral_is_not_exact(options):
    assert not can_integrate_levels(declare_model(**options))


def test_levels_are_sampled_if_an_added_term_uses_them():
    model = declare_model()
    assert can_integrate_levels(model)
    with model:
        pm.Normal("handbook", model["k_lab"][0], 0.1, observed=1.0)
    assert not can_integrate_levels(model)
