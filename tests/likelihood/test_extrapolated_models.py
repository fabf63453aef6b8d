"""Extrapolation error in the likelihood and in predictions. The runs and data are synthetic."""

from itertools import product

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import assert_moments, sample_quietly
from scipy import stats

import bmc_pymc as bmc

SEEDED_OPTIONS = {"random_seed": 1, "progressbar": False}
pytestmark = pytest.mark.filterwarnings("ignore:the emulator extrapolates")


def simulate_spring(load, compliance):
    """Linear over the training loads of 0 to 1, and yielding above them."""
    return compliance * load + 2 * np.maximum(load - 1, 0)


@pytest.fixture(scope="module")
def emulator():
    runs = bmc.run_design(
        simulate_spring, {"load": (0, 1), "compliance": (1, 2)}, 60, **SEEDED_OPTIONS
    )
    return bmc.Emulator.fit(runs["inputs"], runs["outputs"], **SEEDED_OPTIONS)


def test_extrapolated_rows_do_not_bias_the_fit_and_have_wide_predictions(emulator):
    load = np.append(np.linspace(0.1, 0.9, 9), np.full(20, 1.3))
    data = {"load": load, "y": simulate_spring(load, 1.4)}
    priors = {"compliance": pm.Uniform.dist(1, 2)}
    model = bmc.epistemic_model(emulator, data, observed="y", priors=priors, noise=0.02)
    idata = sample_quietly(model)
    assert_moments(idata.posterior["compliance"], 1.4, 0.02 / np.linalg.norm(load[:9]))

    eta = bmc.predict(model, idata, {"load": [0.5, 1.3]}, random_seed=1).predictions["eta"]
    expected = emulator.predict({"load": 1.3, "compliance": 1.4})
    assert eta[..., 0].std() < 0.01
    assert_moments(eta[..., 1], expected["mean"].item(), expected["sd"].item())
    assert abs(eta[..., 1].mean() - simulate_spring(1.3, 1.4)) < eta[..., 1].std()


def test_aleatory_value_outside_the_training_range_is_unbiased_and_has_wide_predictions(emulator):
    compliance = np.array([1.5, 1.7, 1.8, 1.9, 1.99, 2.2])
    load = np.array([0.3, 0.6, 0.9])
    data = {
        "unit": np.arange(6).repeat(3),
        "load": np.tile(load, 6),
        "y": np.outer(compliance, load).ravel(),
    }
    params = {"compliance": bmc.Aleatory(pm.Normal.dist(1.8, 0.3), 0.3)}
    model = bmc.calibration_model(
        emulator, data, observed="y", experiment="unit", params=params, noise=0.01
    )
    idata = sample_quietly(model)
    assert not idata.sample_stats["diverging"].any()
    estimates = idata.posterior["compliance"].mean(["chain", "draw"])
    np.testing.assert_allclose(estimates, compliance, atol=0.002)

    new_rows = {"unit": [0, 5], "load": 0.9}
    eta = bmc.predict(model, idata, new_rows, random_seed=1).predictions["eta"]
    expected_sd = emulator.predict({"load": 0.9, "compliance": 2.2})["sd"].item()
    assert eta[..., 0].std() < 0.01
    assert_moments(eta[..., 1], 0.9 * 2.2, expected_sd)


def test_parameter_with_two_training_levels_keeps_a_wide_posterior():
    runs = pd.DataFrame(product(np.linspace(0, 1, 12), [0, 1]), columns=["load", "offset"])
    emulator = bmc.Emulator.fit(runs, runs.load + runs.offset**2, **SEEDED_OPTIONS)
    load = np.linspace(0, 1, 12)
    priors = {"offset": pm.Uniform.dist(0, 1)}
    data = {"load": load, "y": load + 0.5**2}
    model = bmc.epistemic_model(emulator, data, observed="y", priors=priors, noise=0.01)
    offset = sample_quietly(model).posterior["offset"]
    assert offset.std() > 0.8 * stats.uniform.std()


def test_sampled_result_has_variable_checksums(emulator):
    priors = {"compliance": pm.Uniform.dist(1, 2)}
    data = {"load": [0.5], "y": [0.7]}
    idata = sample_quietly(
        bmc.epistemic_model(emulator, data, observed="y", priors=priors, noise=0.02)
    )
    assert idata.posterior["compliance"].encoding["fletcher32"]
