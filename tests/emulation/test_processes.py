"""The tuning of the Gaussian processes: their nugget, and their warps of the inputs."""

import numpy as np
import pytest
from scipy.stats import gmean, qmc

import bmc_pymc as bmc
from bmc_pymc.emulation.parts import compute_warp_features
from bmc_pymc.emulation.processes import Process, _factorize_correlation

# scikit-learn's RMSE divided by the outputs' sd, for the Branin function on the Latin hypercubes
# with the seeds 0, 1 and 2. The values come from `benchmarks/emulators.py`.
SCIKIT_LEARN_BRANIN_ERRORS = (1.46e-5, 1.32e-5, 2.87e-5)


def compute_branin(a, b):
    x1 = 15 * a - 5
    quadratic_term = (15 * b - 5.1 * x1**2 / (4 * np.pi**2) + 5 * x1 / np.pi - 6) ** 2
    return quadratic_term + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x1)


@pytest.mark.filterwarnings("ignore:the emulator extrapolates")
def test_a_smooth_function_is_emulated_as_accurately_as_by_scikit_learn():
    test_inputs = dict(zip("ab", qmc.Sobol(2, rng=0).random(1_024).T, strict=True))
    expected = compute_branin(**test_inputs)
    errors = []
    for seed in range(3):
        inputs = dict(zip("ab", qmc.LatinHypercube(2, rng=seed).random(100).T, strict=True))
        outputs = compute_branin(**inputs)
        emulator = bmc.Emulator.fit(inputs, outputs, random_seed=1, progressbar=False)
        residuals = emulator.predict(test_inputs)["mean"].values - expected
        errors.append(np.sqrt(np.mean(residuals**2)) / expected.std())
    assert gmean(errors) < 1.2 * gmean(SCIKIT_LEARN_BRANIN_ERRORS)


def test_the_nugget_grows_until_the_factorization_succeeds():
    # The smallest eigenvalue of this matrix is -1e-12.
    correlation = np.ones((4, 4)) - 1e-12 * np.eye(4)
    factor = _factorize_correlation(correlation, nugget=1e-15)
    np.testing.assert_allclose(factor @ factor.T, correlation, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("function", "min_fraction", "max_fraction"),
    [(lambda x: np.abs(x - 0.5), 0.5, 0.5), (lambda x: np.log(x + 0.03), 0.8, 1)],
    ids=["kink", "logarithm"],
)
def test_only_a_significant_warp_is_applied_almost_fully(function, min_fraction, max_fraction):
    runs = qmc.LatinHypercube(2, rng=0).random(40)
    outputs = function(runs).sum(axis=1, keepdims=True)
    scores = (outputs - outputs.mean()) / outputs.std()
    level_counts = np.full(2, np.inf)
    process = Process.select_best(compute_warp_features(runs), scores, slice(0, 1), level_counts)
    _, warped = process.optima
    # The slice omits the two inputs' log rates and the log nugget, which leaves the warp weights.
    warp_weights, fitted_weights = (item.parameters[2:-1] for item in (process, warped))
    fraction = np.linalg.norm(warp_weights) / np.linalg.norm(fitted_weights)
    assert min_fraction <= round(fraction, 6) <= max_fraction
