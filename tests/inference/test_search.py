"""The mode search, and default fits of posteriors with many modes or thin ridges."""

import json

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hard_posteriors import PROBLEMS
from reference import assert_moments, compute_nist_errors, make_black_box, sample_quietly
from scipy.special import softmax

import bmc_pymc as bmc
from bmc_pymc.inference.search import budget
from bmc_pymc.inference.search.multistart import find_modes
from bmc_pymc.inference.search.starts import spread_points
from bmc_pymc.inference.targets.builder import build_target

RIDGE_FUNCTIONS = {
    "Bennett5": lambda x, b1, b2, b3: b1 * (b2 + x) ** (-1 / b3),
    "Lanczos3": lambda x, b1, b2, b3, b4, b5, b6: (
        b1 * np.exp(-b2 * x) + b3 * np.exp(-b4 * x) + b5 * np.exp(-b6 * x)
    ),
}


def search_modes(model, seed=0):
    return find_modes(build_target(model), np.random.default_rng(seed), lambda count: None)


def declare_comb(mode_count):
    """One reading of a sine leaves a mode of equal mass at each integer phase."""
    return bmc.epistemic_model(
        lambda x, phase: x * np.sin(np.pi * phase),
        {"x": [1.0], "y": [0.0]},
        observed="y",
        priors={"phase": pm.Uniform.dist(0.5, mode_count + 0.5)},
        noise=0.02,
    )


def test_every_mode_of_a_comb_is_found():
    record = search_modes(declare_comb(60))
    phases = [0.5 + 60 / (1 + np.exp(-mode.point[0])) for mode in record.modes]
    np.testing.assert_allclose(np.sort(phases), np.arange(1, 61), atol=0.01)
    assert record.unfound_mass == 0


def test_run_has_not_converged_if_the_search_uses_its_budget(monkeypatch):
    monkeypatch.setattr(budget, "FIRST_ROUND_SECONDS", 0)
    monkeypatch.setattr(budget, "MAX_SECONDS", 0)
    with pytest.warns(bmc.ConvergenceWarning, match="the search for modes used its budget"):
        idata = sample_quietly(declare_comb(2_000), draws=100)
    assert idata.posterior.attrs["search_unfound_mass"] > 0.5


@pytest.mark.parametrize("seed", range(2))
def test_black_box_search_finds_a_short_burst_in_a_long_record(seed):
    def simulate_burst(time, height, onset):
        return height * np.sinc(2 * (time - onset)) * np.exp(-((time - onset) ** 2))

    time = np.linspace(0, 40, 300)
    data = {"time": time, "y": np.random.default_rng(1).normal(simulate_burst(time, 2, 8.6), 0.2)}
    priors = {"height": pm.Uniform.dist(0, 6), "onset": pm.Uniform.dist(0, 40)}
    model = bmc.epistemic_model(make_black_box(simulate_burst), data, observed="y", priors=priors)
    (mode,) = search_modes(model, seed).modes
    assert 40 / (1 + np.exp(-mode.point[1])) == pytest.approx(8.6, abs=0.1)


def test_spread_points_keep_their_values_and_correlation():
    rng = np.random.default_rng(0)
    points = rng.multivariate_normal([0, 5], [[1, 0.9], [0.9, 1]], 500)
    spread = spread_points(points, rng)
    np.testing.assert_array_equal(np.sort(spread, axis=0), np.sort(points, axis=0))
    assert np.corrcoef(spread.T)[0, 1] == pytest.approx(np.corrcoef(points.T)[0, 1], abs=0.02)


@pytest.mark.broad
@pytest.mark.parametrize("name", RIDGE_FUNCTIONS)
def test_thin_nist_ridge_matches_its_reference(name, shared_data_directory):
    directory = shared_data_directory / "nist-ridges"
    problem = json.loads((directory / "reference.json").read_text())[name]
    parameters = problem["parameters"]
    model = bmc.epistemic_model(
        RIDGE_FUNCTIONS[name],
        pd.read_csv(directory / f"{name}.csv"),
        observed="y",
        priors={key: pm.Uniform.dist(p["lower"], p["upper"]) for key, p in parameters.items()},
        noise=problem["residual_sd"],
    )
    mean_error, sd_error = compute_nist_errors(sample_quietly(model).posterior, parameters)
    assert mean_error < 0.2
    assert sd_error < 0.15


@pytest.mark.broad
@pytest.mark.parametrize("name", PROBLEMS)
def test_hard_posterior_matches_its_reference(name):
    problem = PROBLEMS[name]
    posterior = sample_quietly(problem.build_model(is_black_box=False)).posterior
    assert posterior.attrs["converged"]
    assert problem.find_errors(posterior) == []


def test_both_plateaus_of_a_step_function_get_their_weight():
    """The readings are mirror-symmetric, so each half of the range has the probability 0.5."""
    position = np.linspace(0, 8, 120)
    readings = np.random.default_rng(2).normal(1.0 * (np.abs(position - 2) < 0.3), 0.2)
    model = bmc.epistemic_model(
        lambda position, center, height: height * (np.abs(position - float(center)) < 0.3),
        {"position": position, "y": readings + readings[::-1]},
        observed="y",
        priors={"center": pm.Uniform.dist(0, 8), "height": pm.Normal.dist(0, 2)},
        noise=0.3,
    )
    assert_moments((sample_quietly(model).posterior["center"] > 4).astype(float), 0.5, 0.5)


@pytest.mark.parametrize("wrap_simulator", [lambda function: function, make_black_box])
def test_circular_prior_across_its_ends_matches_quadrature(wrap_simulator):
    time = np.linspace(0, 6, 12)
    y = np.random.default_rng(0).normal(np.sin(time + np.pi), 0.5)
    model = bmc.epistemic_model(
        wrap_simulator(lambda time, phase: np.sin(time + phase)),
        {"time": time, "y": y},
        observed="y",
        priors={"phase": pm.VonMises.dist(1, 0.5)},
        noise=0.5,
    )
    phases = np.linspace(-np.pi, np.pi, 4_000, endpoint=False)
    squares = ((y - np.sin(time + phases[:, None])) ** 2).sum(axis=1)
    weights = softmax(0.5 * np.cos(phases - 1) - squares / (2 * 0.5**2))
    mean = weights @ np.sin(phases)
    sd = np.sqrt(weights @ (np.sin(phases) - mean) ** 2)
    assert_moments(np.sin(sample_quietly(model).posterior["phase"]), mean, sd)


@pytest.mark.broad
def test_frequency_is_found_although_the_experiments_phases_cancel():
    def simulate_wave(time, frequency, phase):
        return np.sin(frequency * time + phase)

    rng = np.random.default_rng(3)
    shot = np.repeat(np.arange(6), 20)
    time = np.tile(rng.uniform(0, 6, 20), 6)
    phases = np.linspace(-np.pi, np.pi, 6, endpoint=False)
    data = {"shot": shot, "time": time, "y": rng.normal(simulate_wave(time, 11, phases[shot]), 0.1)}
    params = {"frequency": pm.Uniform.dist(1, 20), "phase": bmc.Aleatory(pm.Normal.dist(0, 1))}
    model = bmc.calibration_model(
        simulate_wave, data, observed="y", experiment="shot", params=params
    )
    mode = search_modes(model).modes[0]
    assert 1 + 19 / (1 + np.exp(-mode.point[0])) == pytest.approx(11, abs=0.05)
