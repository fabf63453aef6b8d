"""A simulator needs to repeat its outputs to six digits only.

Jitter is a small random error that differs between calls with the same arguments.
"""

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

import bmc_pymc as bmc
from bmc_pymc.core.repeatability import outputs_repeat
from bmc_pymc.simulators.binding import verify_trace

# 12 synthetic rows of `y = x + noise`. `psi` is the sd of the slope between rows.
DATA = simulate_equation_4(12, psi=0, sigma=0.1)


def add_jitter(simulator, jitter_sd=1e-6):
    """Return `simulator` with additive normal jitter, which dominates outputs near zero."""
    rng = np.random.default_rng(0)
    return lambda x, k: simulator(x, k) + jitter_sd * rng.normal(size=len(x))


def declare_model(simulator, data=DATA, **options):
    priors = {"k": pm.Uniform.dist(0, 3)}
    return bmc.epistemic_model(simulator, data, observed="y", priors=priors, noise=0.1, **options)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([1.00001, 0.0], [1.00002, 1e-6], True),
        ([1.0, 2.0], [1.0, 2.0002], False),
        ([1e-12, 2e-12], [1e-12, 3e-12], False),
        ([np.nan, np.inf], [np.nan, np.inf], True),
        ([np.inf], [-np.inf], False),
        ([1.0, np.nan], [1.0, 1.0], False),
        ([1.0], [1.0, 1.0], False),
    ],
)
def test_outputs_repeat_compares_six_digits_and_non_finite_values(first, second, expected):
    assert outputs_repeat(first, second) is expected


@pytest.mark.parametrize("options", [{}, {"experiment": "shot", "vectorized": True}])
def test_jitter_is_accepted_by_the_row_and_experiment_independence_checks(options):
    data = simulate_grouped_data(simulate_line, experiments=3)
    data.loc[len(data) // 2, "x"] = 0.0
    options |= {"observed": "y", "priors": {"k": pm.Normal.dist(1, 0.1)}}
    assert bmc.aleatory_model(
        add_jitter(simulate_line), data, **options
    ).problem.simulator.is_black_box
    with pytest.raises(ValueError, match=r"row by row|random"):
        bmc.aleatory_model(add_jitter(simulate_line, 1e-3), data, **options)


def test_trace_must_match_more_closely_than_a_repeated_call():
    gain = [1.0]
    model = declare_model(lambda x, k: gain[0] * k * x)
    gain[0] += 1e-6
    with pytest.raises(bmc.SimulatorError, match="no longer matches"):
        verify_trace(model.problem.simulator, [{"k": np.float64(1)}])


def test_jitter_that_passed_the_probes_is_accepted_by_verification():
    rng = np.random.default_rng(0)
    jitter_sd = [1e-9]
    model = declare_model(lambda x, k: k * x * (1 + jitter_sd[0] * rng.normal()))
    assert not model.problem.simulator.is_black_box
    jitter_sd[0] = 1e-6
    verify_trace(model.problem.simulator, [{"k": np.float64(1)}] * 5)


def create_jittered_line():
    rng = np.random.default_rng(0)
    return lambda x, a, b: (10 + a + b * x) * (1 + 1e-6 * rng.normal(size=len(x)))


def test_population_posterior_is_exact_despite_jitter():
    """Each experiment's value is near zero and changes the output little, so slopes are noisy."""
    data = simulate_grouped_data(simulate_line, experiments=4)
    rng = np.random.default_rng(0)
    model = bmc.calibration_model(
        lambda x, a: (10 + (1 + a) * x) * (1 + 1e-6 * rng.normal(size=len(x))),
        data.assign(y=data.y + 10),
        observed="y",
        experiment="shot",
        params={"a": bmc.Aleatory(pm.Normal.dist(0, 1), 0.2)},
        noise=0.05,
    )
    information = (data.x**2).groupby(data.shot).sum()
    estimates = (data.x * data.y).groupby(data.shot).sum() / information - 1
    weights = 1 / (0.2**2 + 0.05**2 / information)
    precision = 1 + weights.sum()
    draws = sample_quietly(model, cores=1).posterior["a_mu"]
    assert_moments(draws, weights @ estimates / precision, precision**-0.5)


def compute_float32_line(x, a, b):
    return np.float32(10) + np.float32(a) + np.float32(b) * x.astype(np.float32)


@pytest.mark.parametrize("simulator", [create_jittered_line(), compute_float32_line])
def test_posterior_is_exact_for_an_imprecise_simulator(simulator):
    """The intercept is near zero, where a step relative to its value would measure only noise."""
    design = np.column_stack([np.ones(len(DATA)), DATA.x])
    covariance = np.linalg.inv(design.T @ design / 0.1**2 + np.eye(2))
    mean = np.array([0.0, 1.0])
    y = 10 + design @ np.linalg.solve(covariance @ design.T @ design / 0.1**2, mean)
    priors = {"a": pm.Normal.dist(0, 1), "b": pm.Normal.dist(0, 1)}
    model = bmc.epistemic_model(simulator, DATA.assign(y=y), observed="y", priors=priors, noise=0.1)
    idata = sample_quietly(model)
    for index, name in enumerate(priors):
        assert_moments(idata.posterior[name], mean[index], np.sqrt(covariance[index, index]))


def test_jitter_is_accepted_where_all_outputs_are_near_zero():
    """The string column `grade` makes `predict` bind the simulator again, on its own table."""
    rng = np.random.default_rng(0)
    model = declare_model(
        lambda x, grade, k: k * x + 1e-6 * rng.normal(size=len(x)), DATA.assign(grade="A")
    )
    prediction = bmc.predict(model, sample_quietly(model), {"x": [0.0], "grade": ["A"]}, draws=20)
    np.testing.assert_allclose(prediction.predictions["eta"], 0, atol=1e-5)


@pytest.mark.parametrize(
    "simulator", [add_jitter(simulate_line), lambda x, k: np.float32(k) * x.astype(np.float32)]
)
def test_x_error_uses_the_true_slope_of_an_imprecise_simulator(simulator):
    noise = bmc.Noise(0.1, x_error=0.05)
    priors = {"k": pm.Uniform.dist(0, 3)}
    model = bmc.epistemic_model(simulator, DATA, observed="y", priors=priors, noise=noise)
    _, variances = model.problem.compute_moments({"k": np.array([2.0])})
    np.testing.assert_allclose(sum(variances), 0.1**2 + (2 * 0.05) ** 2, rtol=0.005)


def test_propagate_accepts_jitter_and_refuses_a_small_random_output():
    rng = np.random.default_rng(0)
    model = declare_model(simulate_line)
    idata = sample_quietly(model)
    options = {"params": {"load": bmc.Aleatory(5, 1)}, "random_seed": 1, "progressbar": False}
    options |= {"draws": 100, "aleatory_draws": 20}
    result = bmc.propagate(model, idata, lambda load: load * (1 + 1e-6 * rng.normal()), **options)
    assert float(bmc.exceedance(result, above=6)["median"]) == pytest.approx(0.1587, rel=0.3)
    with pytest.raises(ValueError, match="two different outputs"):
        bmc.propagate(
            model, idata, lambda load: {"stress": 1e9 * load, "gap": rng.normal()}, **options
        )
