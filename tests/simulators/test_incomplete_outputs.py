"""A solver that stops early has failed that call, but a constant wrong shape is an error."""

import numpy as np
import pymc as pm
import pytest
from reference import (
    assert_moments,
    sample_quietly,
    simulate_equation_4,
    simulate_grouped_data,
    simulate_line,
)
from scipy import stats

import bmc_pymc as bmc

DATA = simulate_equation_4(10, psi=0, sigma=0.1)  # Synthetic.
ESTIMATE = DATA.x @ DATA.y / (DATA.x @ DATA.x)
STANDARD_ERROR = 0.1 / np.linalg.norm(DATA.x)
# The solver fails on two thirds of the prior, including the central probe, which comes first.
FAILURE_THRESHOLD = ESTIMATE + STANDARD_ERROR / 2
FAILED_OUTPUTS = {
    "short": lambda x: x[:3],
    "empty": lambda x: [],
    "NaN": lambda x: float("nan"),
}


def declare_model(simulator, data=DATA, **options):
    priors = {"k": pm.Uniform.dist(0, 3)}
    return bmc.epistemic_model(simulator, data, observed="y", priors=priors, noise=0.1, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [("short", {}), ("empty", {}), ("NaN", {}), ("short", {"mp_ctx": "fork", "cores": 2})],
)
def test_early_stop_truncates_the_posterior(name, options):
    create_failed_output = FAILED_OUTPUTS[name]
    idata = sample_quietly(
        declare_model(lambda x, k: k * x if k < FAILURE_THRESHOLD else create_failed_output(x)),
        **options,
    )
    expected = stats.truncnorm(-np.inf, 0.5, ESTIMATE, STANDARD_ERROR)
    assert_moments(idata.posterior["k"], expected.mean(), expected.std())
    assert idata.posterior.attrs["simulator_failures"] > 0


@pytest.mark.parametrize(
    ("simulator", "shape"),
    [
        (lambda x, k: float(k) * x[:3], r"\(3,\)"),
        (lambda x, k: [], r"\(0,\)"),
        (lambda x, k: np.nan, r"\(\)"),
        (lambda x, k: k, r"\(\)"),
        (lambda x, k: np.tile(k * x, 2), r"\(20,\)"),
    ],
)
def test_constant_wrong_shape_is_an_error_at_declaration(simulator, shape):
    with pytest.raises(ValueError, match=rf"returned shape {shape}.*shape \(10,\)"):
        declare_model(simulator)


@pytest.mark.parametrize("convert", [float, lambda k: k], ids=["black box", "traced"])
def test_constant_wrong_shape_is_an_error_in_a_prediction(convert):
    model = declare_model(lambda x, k: convert(k) * x[:10])
    with pytest.raises(ValueError, match=r"returned shape \(10,\).*shape \(15,\)"):
        bmc.predict(model, sample_quietly(model), {"x": np.linspace(0, 1, 15)}, random_seed=1)


def test_constant_wrong_shape_of_a_small_experiment_is_an_error():
    data = simulate_grouped_data(simulate_line, experiments=2).iloc[:-1]
    model = declare_model(
        lambda x, k: float(k) * (x if len(x) == 6 else x[1:]), data, experiment="shot"
    )
    with pytest.raises(ValueError, match=r"returned shape \(4,\) for experiment.*shape \(5,\)"):
        sample_quietly(model)


def fail_at_first_probe(simulator, failed_output):
    called_values = []

    def simulate(x, k):
        called_values.append(float(k))
        return failed_output(x) if k == called_values[0] else simulator(x, k)

    return simulate


@pytest.mark.parametrize("failed_output", [lambda x: x[:0], lambda x: np.nan * x])
def test_checks_use_a_probe_that_works(failed_output):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="random or keeps a state"):
        declare_model(fail_at_first_probe(lambda x, k: rng.normal(k * x), failed_output))
    with pytest.raises(ValueError, match="does not act row by row"):
        bmc.aleatory_model(
            fail_at_first_probe(lambda x, k: k * x.cumsum(), failed_output),
            DATA,
            observed="y",
            priors={"k": pm.Normal.dist(1, 1)},
        )


def test_solver_that_fails_on_most_of_the_prior_is_accepted_and_checked():
    rng = np.random.default_rng(0)
    assert declare_model(lambda x, k: k * x if k < 0.25 else np.nan).problem.is_row_independent
    with pytest.raises(ValueError, match="random or keeps a state"):
        declare_model(lambda x, k: rng.normal(k * x) if k < 0.25 else np.nan)


def test_constant_wrong_shape_is_an_error_in_a_prediction_of_few_draws():
    model = declare_model(lambda x, k: float(k) * x[:10])
    with pytest.raises(ValueError, match=r"returned shape \(10,\).*shape \(15,\)"):
        bmc.predict(model, sample_quietly(model), {"x": np.linspace(0, 1, 15)}, draws=10)
