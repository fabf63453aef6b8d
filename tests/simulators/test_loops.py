"""Models whose simulators are Python loops, or call a solver: their traces, reasons and fits."""

import math

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import compute_log_likelihood, sample_quietly
from scipy import integrate, optimize, stats

import bmc_pymc as bmc
from bmc_pymc.inference.targets.builder import build_target

STEP_COUNT = 300
NOISE_SD = 0.05
# Synthetic decay curves of unequal length, whose rows are interleaved.
DATA = pd.DataFrame({"x": np.linspace(0.1, 2, 7), "shot": list("abaabab")})
DATA["y"] = np.exp(-DATA.x) + NOISE_SD * np.cos(5 * DATA.x)
RATES = {"a": 0.8, "b": 1.3}


def decay_into_list(x, k):
    times = np.linspace(0, x.max(), STEP_COUNT + 1)
    amounts = [1.0]
    for step in np.diff(times):
        amounts.append(amounts[-1] - k * amounts[-1] * step)
    return np.interp(x, times, amounts)


def decay_by_row(x, k):
    amounts = np.zeros_like(x)
    amounts[0] = math.exp(-k * x[0])
    for i in range(1, len(x)):
        amounts[i] = amounts[i - 1] * max(0.0, 1 - k * (x[i] - x[i - 1]))
    return amounts


def decay_in_copy_of_column(x, k):
    amounts = 1 + 0 * x
    for i in range(len(x)):
        amounts[i] -= k * x[i] / (1 + k * x[i])
    return amounts


def solve_cubic(x, k):
    return bmc.find_root(lambda y: y + k**2 * x * y**3 - 1, 0, 1)


def compute_cumulative_sum(x, k):
    return np.cumsum(k * x) + x**2


def declare_model(simulator, data=DATA, **options):
    params = {"k": bmc.Aleatory(pm.Normal.dist(1, 0.3), 0.3)}
    options = {"observed": "y", "experiment": "shot", "noise": NOISE_SD, "centered": True} | options
    return bmc.calibration_model(simulator, data, params=params, **options)


@pytest.mark.parametrize(
    "simulator", [decay_into_list, decay_by_row, decay_in_copy_of_column, solve_cubic]
)
def test_loop_is_traced_and_matches_plain_calls(simulator):
    model = declare_model(simulator)
    assert "traced into PyTensor" in repr(model)
    expected = sum(
        stats.norm.logpdf(rows.y, simulator(rows.x.to_numpy(), RATES[shot]), NOISE_SD).sum()
        for shot, rows in DATA.groupby("shot")
    )
    assert compute_log_likelihood(model, k=list(RATES.values())) == pytest.approx(expected)


@pytest.mark.parametrize("options", [{"experiment": None}, {"vectorized": True}])
def test_root_is_traced_with_a_parameter_for_each_row(options):
    assert "traced into PyTensor" in repr(declare_model(solve_cubic, **options))


def test_loop_with_several_outputs_and_a_vector_parameter_is_traced():
    def simulate_oscillator(x, k):
        states = np.empty((2, len(x)))
        states[:, 0] = k
        for i in range(1, len(x)):
            states[:, i] = states[:, i - 1] + np.array([states[1, i - 1], -k[0] * x[i]])
        return {"y": states[0], "speed": states[1]}

    priors = {"k": pm.Normal.dist(0, 1, shape=2)}
    data = DATA.assign(speed=DATA.x)
    model = bmc.epistemic_model(simulate_oscillator, data, observed=["y", "speed"], priors=priors)
    assert "traced into PyTensor" in repr(model)


@pytest.mark.parametrize("experiment", ["shot", None])
def test_cumulative_sum_needs_no_compilation(experiment):
    priors = {"k": pm.Normal.dist(1, 0.3)}
    model = bmc.epistemic_model(
        lambda x, k: np.cumsum(np.exp(-k * x)),
        DATA,
        observed="y",
        experiment=experiment,
        priors=priors,
    )
    assert not build_target(model).function.is_compiled


def test_affine_parameter_of_a_loop_is_integrated_out():
    model = declare_model(compute_cumulative_sum, centered=None)
    assert model.problem.integrated_names == ["k"]
    assert declare_model(decay_by_row).problem.integrable_names == []
    expected = 0
    for _, rows in DATA.groupby("shot"):
        slope = rows.x.cumsum().to_numpy()
        covariance = 0.3**2 * np.outer(slope, slope) + NOISE_SD**2 * np.eye(len(rows))
        expected += stats.multivariate_normal.logpdf(rows.y, 0.7 * slope + rows.x**2, covariance)
    assert compute_log_likelihood(model, k_mu=0.7) == pytest.approx(expected)


SOLVER_CALLS = {
    "solve_ivp; use bmc.solve_ode": lambda x, k: integrate.solve_ivp(
        lambda t, y: -k * y, (0, 2), np.ones(1), t_eval=x
    ).y[0],
    "odeint; use bmc.solve_ode": lambda x, k: integrate.odeint(lambda y, t: -y, k, x)[:, 0],
    "brentq; use bmc.find_root": lambda x, k: [
        optimize.brentq(lambda y, value=value: y**3 - k * value, -9, 9) for value in x
    ],
    "fsolve; use bmc.find_root": lambda x, k: optimize.fsolve(lambda y: y**3 + y - k * x, x),
    "newton; use bmc.find_root": lambda x, k: optimize.newton(lambda y: y**3 + y - k * x, x),
}


@pytest.mark.parametrize("reason", SOLVER_CALLS)
def test_printed_model_names_the_replacement_of_a_solver(reason):
    assert f"it calls SciPy's {reason}" in repr(declare_model(SOLVER_CALLS[reason]))


@pytest.mark.broad
def test_posterior_and_prediction_of_a_loop_match_quadrature():
    model = bmc.epistemic_model(
        decay_into_list, DATA, observed="y", priors={"k": pm.Uniform.dist(0.5, 2)}, noise=NOISE_SD
    )
    idata = sample_quietly(model)
    grid = np.linspace(0.5, 2, 200)
    outputs = np.array([decay_into_list(DATA.x.to_numpy(), k) for k in grid])
    weights = stats.norm.pdf(DATA.y.to_numpy(), outputs, NOISE_SD).prod(axis=1)
    mean = np.average(grid, weights=weights)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
    draws = idata.posterior["k"].to_numpy().ravel()
    # At an effective sample size of 400, these are four standard errors.
    assert draws.mean() == pytest.approx(mean, abs=0.2 * sd)
    assert draws.std() == pytest.approx(sd, rel=0.14)
    new_x = np.array([3.0])
    eta = bmc.predict(model, idata, {"x": new_x}, draws=len(draws), random_seed=1)["predictions"][
        "eta"
    ]
    expected_eta = (1 - draws * 3 / STEP_COUNT) ** STEP_COUNT
    np.testing.assert_allclose(eta.to_numpy().ravel(), expected_eta)
