"""An emulator's error that many experiments share, against its exact dense covariance.

The simulator is synthetic and linear, so the expected estimates have closed forms.
"""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy.optimize import minimize_scalar

import bmc_pymc as bmc
from bmc_pymc.likelihood import emulator_error
from bmc_pymc.model.fingerprint import compute_fingerprint, require_same_model

EXPERIMENT_COUNT = 100
X = np.linspace(-1, 1, 4)
# The output is `offset + slope * X`, and the error is a sum of these two patterns.
ERROR_LOADINGS = 0.03 * np.array([1 + X, X**2])
POPULATION_SD = 0.1
NOISE_SD = 0.02
# The error's length scale is twice the population's sd, and the training range is 1.
LENGTHSCALE = 0.2
# The mean correlation between the emulator's errors in two different experiments.
CORRELATION = (1 + 2 * (POPULATION_SD / LENGTHSCALE) ** 2) ** -0.5


@pytest.fixture(scope="module")
def emulator():
    """An emulator of the linear simulator, whose error model is replaced by a known one."""
    offset, slope = np.random.default_rng(0).uniform(size=(2, 20))
    offset[:2] = 0, 1
    inputs = pd.DataFrame({"offset": offset, "slope": slope})
    outputs = offset[:, None] + slope[:, None] * X
    fitted = bmc.Emulator.fit(inputs, outputs, x={"x": X}, random_seed=1, progressbar=False)
    state = fitted.state.drop_vars("error_loadings")
    state["error_loadings"] = ("factor", "point"), ERROR_LOADINGS
    state["error_variance"] = "point", np.zeros(len(X))
    state["error_length"] = "input", np.full(2, LENGTHSCALE)
    return bmc.Emulator(state)


def declare_model(emulator, points, sigma=None, noise=NOISE_SD):
    x = np.tile(X[points], EXPERIMENT_COUNT)
    data = {"shot": np.repeat(np.arange(EXPERIMENT_COUNT), len(points)), "x": x, "y": 0.5 + x / 2}
    params = {
        "offset": bmc.Aleatory(pm.Normal.dist(0.5, 0.1), sigma or pm.HalfNormal.dist(0.1)),
        "slope": pm.Uniform.dist(0.2, 0.8),
    }
    return bmc.calibration_model(
        emulator, data, observed="y", experiment="shot", params=params, noise=noise
    )


def compute_exact_covariance(points, noise_sd):
    """Return the dense covariance of all readings."""
    identity = np.eye(EXPERIMENT_COUNT)
    correlation = CORRELATION + (1 - CORRELATION) * identity
    loadings = ERROR_LOADINGS[:, points]
    independent = POPULATION_SD**2 + noise_sd**2 * np.eye(len(points))
    return np.kron(correlation, loadings.T @ loadings) + np.kron(identity, independent)


def compute_block_covariance(loadings, point_count, population_sd, noise_sd):
    """Return the covariance that the likelihood gives to the first experiment's readings."""
    block = loadings[:, :point_count]
    return block.T @ block + population_sd**2 + noise_sd**2 * np.eye(point_count)


def estimate_population_sd(loadings, points, noise_sd):
    """Return the sd that maximizes the expected likelihood of the contrasts between experiments."""
    count = len(points)
    exact = compute_exact_covariance(points, noise_sd)
    contrast_covariance = exact[:count, :count] - exact[:count, count : 2 * count]

    def compute_loss(sd):
        assumed = compute_block_covariance(loadings, count, sd, noise_sd)
        return np.linalg.slogdet(assumed)[1] + np.linalg.solve(assumed, contrast_covariance).trace()

    return minimize_scalar(compute_loss, bounds=(0, 1), options={"xatol": 1e-7}).x


def test_the_spread_is_unbiased_with_one_reading_for_each_experiment(emulator):
    error = declare_model(emulator, [3]).problem.emulator_error
    assert len(set(error.group_index)) == EXPERIMENT_COUNT
    assert estimate_population_sd(error.loadings, [3], NOISE_SD) == pytest.approx(
        POPULATION_SD, rel=1e-4
    )
    assert estimate_population_sd(error.fully_inflated_loadings, [3], NOISE_SD) < POPULATION_SD / 10


@pytest.mark.parametrize("is_noise_known", [True, False])
@pytest.mark.parametrize("noise_sd", [0.002, 0.02, 0.1])
def test_curves_keep_the_spread_and_the_epistemic_uncertainty(emulator, noise_sd, is_noise_known):
    points = [0, 1, 2, 3]
    noise = noise_sd if is_noise_known else pm.HalfNormal.dist(0.1)
    error = declare_model(emulator, points, noise=noise).problem.emulator_error
    assert len(set(error.group_index)) == EXPERIMENT_COUNT
    sd = estimate_population_sd(error.loadings, points, noise_sd)
    # The upper limit attributes all of the largest unshared error to the population.
    unshared_variance = (1 - CORRELATION) * (ERROR_LOADINGS**2).sum(axis=0).max()
    assert 0.99 * POPULATION_SD < sd < np.sqrt(POPULATION_SD**2 + unshared_variance)

    # The reported sd of the epistemic slope, and the exact sd of its estimate.
    design = np.column_stack([np.ones(len(X)), X])
    weights = np.linalg.solve(compute_block_covariance(error.loadings, 4, sd, noise_sd), design)
    reported_covariance = np.linalg.inv(EXPERIMENT_COUNT * design.T @ weights)
    estimator = np.tile(weights @ reported_covariance[1], EXPERIMENT_COUNT)
    exact_variance = estimator @ compute_exact_covariance(points, noise_sd) @ estimator
    assert np.sqrt(reported_covariance[1, 1] / exact_variance) == pytest.approx(1, abs=0.05)


def test_a_known_spread_keeps_the_shared_error_of_the_mean(emulator):
    error = declare_model(emulator, [3], sigma=POPULATION_SD).problem.emulator_error
    variance = compute_block_covariance(error.loadings, 1, POPULATION_SD, NOISE_SD).item()
    expected = compute_exact_covariance([3], NOISE_SD).mean()
    assert variance / EXPERIMENT_COUNT == pytest.approx(expected)


def test_the_sites_of_one_unit_share_the_unshared_error():
    site_count = 5
    unit_index = np.repeat(np.arange(20), site_count)
    correlation = emulator_error._SiteCorrelation(np.zeros((100, 1)), unit_index, CORRELATION)
    block_index = np.arange(100)
    inflation = correlation.estimate_variance_inflation(block_index)
    unshared = correlation.estimate_unshared_inflation(block_index, inflation)
    # The mean error of a unit differs between units with the variance `1 - CORRELATION`.
    np.testing.assert_allclose(unshared / site_count, 1 - CORRELATION)


def test_a_result_with_fully_inflated_loadings_is_accepted_with_a_warning(emulator, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(emulator_error, "list_unknown_spread_names", lambda *_: [])
        inflated_model = declare_model(emulator, [3])
    values = {"offset_mu": 0.5, "offset_sigma": 0.1, "offset_new": 0.5, "slope": 0.5}
    posterior = {name: np.full((1, 2), value) for name, value in values.items()}
    fingerprint = compute_fingerprint(inflated_model, posterior)
    with pytest.warns(UserWarning, match="understates the spread"):
        require_same_model(declare_model(emulator, [3]), fingerprint)
    with pytest.raises(ValueError, match="another model"):
        require_same_model(declare_model(emulator, [3], noise=0.1), fingerprint)
