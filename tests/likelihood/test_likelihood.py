"""Noise and integrated parameters, against SciPy's multivariate normal. The data are synthetic."""

import numpy as np
import pymc as pm
import pytest
from reference import compute_log_likelihood, make_black_box, simulate_grouped_data, simulate_line
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.backend.batched import BatchedFunction
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.inference.targets.builder import build_target
from bmc_pymc.model.sufficient_statistics import build_compressed_logp

DATA = simulate_grouped_data(simulate_line, experiments=4, readings=5).assign(
    sd=np.linspace(0.02, 0.1, 20), gauge=["a", "b"] * 10
)
X, Y, SD = (DATA[name].to_numpy() for name in ("x", "y", "sd"))
IS_SAME_SHOT = DATA.shot.to_numpy()[:, None] == DATA.shot.to_numpy()
COV = 0.003 * np.exp(-np.abs(X[:, None] - X))
NORMAL_PRIOR = pm.Normal.dist(1, 1)
POSITIVE_PRIOR = pm.HalfNormal.dist(1)


def simulate_exponential(x, k):
    return np.exp(k * x)


def build_expected_logp(mean, cov):
    """Return SciPy's log density of the readings, as a `pytest.approx`."""
    return pytest.approx(stats.multivariate_normal(mean, cov).logpdf(Y), rel=1e-6)


ETA = simulate_exponential(X, 0.3)
# The `noise` argument, the values of its unknown terms, and the covariance that they imply.
NOISE_CASES = {
    "number": (0.2, {}, np.eye(20) * 0.04),
    "column": ("sd", {}, np.diag(SD**2)),
    "prior": (POSITIVE_PRIOR, {"sigma": 0.2}, np.eye(20) * 0.04),
    "default": (None, {"sigma": 0.2}, np.eye(20) * 0.04),
    "relative": (bmc.Noise(relative=0.1), {}, np.diag((0.1 * ETA) ** 2)),
    "x_error": (bmc.Noise(0.1, x_error="sd"), {}, np.diag(0.01 + (SD * 0.3 * ETA) ** 2)),
    "all three": (
        bmc.Noise("sd", POSITIVE_PRIOR, {"x": POSITIVE_PRIOR}),
        {"noise_relative": 0.1, "noise_x_error_x": 0.4},
        np.diag(SD**2 + (0.1 * ETA) ** 2 + (0.4 * 0.3 * ETA) ** 2),
    ),
    "by": (bmc.Noise(by="gauge"), {"sigma": [0.1, 0.3]}, np.diag([0.01, 0.09] * 10)),
    "cov": (bmc.Noise(cov=COV), {}, COV),
    "cov and sigma": (bmc.Noise(POSITIVE_PRIOR, cov=COV), {"sigma": 0.2}, COV + np.eye(20) * 0.04),
    "cov and column": (bmc.Noise("sd", cov=COV), {}, COV + np.diag(SD**2)),
}


@pytest.mark.parametrize(
    "simulator",
    [simulate_exponential, make_black_box(simulate_exponential)],
    ids=["traced", "black box"],
)
@pytest.mark.parametrize("form", NOISE_CASES)
def test_noise_likelihood_matches_scipy(form, simulator):
    noise, values, cov = NOISE_CASES[form]
    model = bmc.epistemic_model(
        simulator, DATA, observed="y", priors={"k": NORMAL_PRIOR}, noise=noise
    )
    assert compute_log_likelihood(model, k=0.3, **values) == build_expected_logp(ETA, cov)


@pytest.mark.parametrize("experiment", ["shot", None])
@pytest.mark.parametrize("form", ["number", "column", "by", "cov and sigma", "cov and column"])
def test_correlated_linear_parameters_are_integrated_out(form, experiment):
    noise, values, cov = NOISE_CASES[form]
    model = bmc.calibration_model(
        lambda x, a, b, rate: a + b * np.exp(rate * x),
        DATA,
        observed="y",
        params={
            "a": bmc.Aleatory(0.1, 0.2),
            "b": bmc.Aleatory(NORMAL_PRIOR, 0.5),
            "rate": NORMAL_PRIOR,
        },
        experiment=experiment,
        noise=noise,
    )
    design = np.column_stack([np.ones(20), ETA])
    population_cov = np.array([[0.04, 0.6 * 0.1], [0.6 * 0.1, 0.25]])
    total_cov = cov + design @ population_cov @ design.T * (
        IS_SAME_SHOT if experiment else np.eye(20)
    )
    actual = compute_log_likelihood(model, b_mu=0.4, rate=0.3, aleatory_vine=[0.8], **values)
    assert actual == build_expected_logp(0.1 + 0.4 * ETA, total_cov)


@pytest.mark.parametrize(
    ("simulator", "options", "integrated_names"),
    [
        (lambda x, a, b: a + b * x, {}, ["a", "b"]),
        (lambda x, a, b: np.cumsum(a * x) - b, {}, ["a", "b"]),
        (lambda x, a, b: a * b * x, {}, ["a"]),
        (lambda x, a, b: a * x + 1e-12 * a**2 + b, {}, ["b"]),
        (lambda x, a, b: np.where(a > 0, a * x, b), {}, ["b"]),
        (lambda x, a, b: a + b * x, {"noise": bmc.Noise(relative=0.1)}, []),
        (lambda x, a, b: a + b * x, {"noise": bmc.Noise(0.1, x_error=0.1)}, ["a"]),
        (lambda x, a, b: a + b * x, {"centered": True}, []),
    ],
)
def test_only_exactly_gaussian_parameters_are_integrated(simulator, options, integrated_names):
    priors = {"a": NORMAL_PRIOR, "b": NORMAL_PRIOR}
    model = bmc.aleatory_model(
        simulator, DATA, observed="y", priors=priors, experiment="shot", **options
    )
    assert {"a", "b"} - set(model.named_vars) == set(integrated_names)


def test_a_lognormal_population_is_not_integrated():
    params = {"k": bmc.Aleatory(NORMAL_PRIOR, log=True)}
    assert "k" in bmc.calibration_model(simulate_line, DATA, observed="y", params=params).named_vars


@pytest.mark.parametrize("form", ["number", "cov and sigma"])
def test_pointwise_density_leaves_one_reading_out(form):
    noise, values, cov = NOISE_CASES[form]
    model = bmc.calibration_model(
        simulate_line,
        DATA,
        observed="y",
        params={"k": bmc.Aleatory(NORMAL_PRIOR, 0.3)},
        experiment="shot",
        noise=noise,
    )
    total_cov = cov + 0.09 * np.outer(X, X) * IS_SAME_SHOT
    expected = []
    for i in range(20):
        is_other = np.arange(20) != i
        others_logp = stats.multivariate_normal(
            X[is_other], total_cov[np.ix_(is_other, is_other)]
        ).logpdf(Y[is_other])
        expected.append(stats.multivariate_normal(X, total_cov).logpdf(Y) - others_logp)
    inputs = {model[name]: np.array(value) for name, value in (values | {"k_mu": 1.0}).items()}
    np.testing.assert_allclose(
        evaluate_graphs([pm.logp(model["y"], Y)], inputs)[0], expected, rtol=1e-8
    )


@pytest.mark.parametrize("unit_factor", [1e-9, 1e9])
def test_default_priors_scale_with_the_units(unit_factor):
    def compute_prior_scales(unit_factor):
        priors = {"k": pm.Normal.dist(unit_factor, unit_factor)}
        model = bmc.aleatory_model(
            simulate_line, DATA.assign(y=Y * unit_factor), observed="y", priors=priors
        )
        return np.array([model[f"{name}_prior_scale"].get_value() for name in ("sigma", "k_sigma")])

    np.testing.assert_allclose(
        compute_prior_scales(unit_factor), unit_factor * compute_prior_scales(1.0), rtol=1e-6
    )


@pytest.mark.parametrize("noise", [None, 0.1, "sd", bmc.Noise("sd", pm.HalfNormal.dist())], ids=str)
def test_many_affine_rows_are_compressed_exactly(noise):
    x = np.random.default_rng(0).random(500)
    data = {"x": x, "y": 1e6 + np.sin(40 * x), "sd": 0.5 + x}
    priors = {"a": pm.Normal.dist(1e6, 1), "b": pm.Uniform.dist(-1, 2)}
    model = bmc.epistemic_model(
        lambda x, a, b: a + b * np.sqrt(x) + x**2, data, observed="y", priors=priors, noise=noise
    )
    assert (build_compressed_logp(model) is None) == isinstance(noise, bmc.Noise)
    target = build_target(model)
    points = target.prior_points[:3]
    uncompressed_logp = BatchedFunction(list(target.layout.shapes), [model.logp()])
    expected = uncompressed_logp(*target.layout.split_points(points).values())[0]
    np.testing.assert_allclose(target.compute_logp(points), expected, rtol=1e-8)
