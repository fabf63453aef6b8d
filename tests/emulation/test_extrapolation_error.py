"""An emulator's error where its synthetic runs give no evidence."""

from itertools import product

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs

FIT_OPTIONS = {"random_seed": 1, "progressbar": False}
STRAIN = np.linspace(0.2, 1, 5)
pytestmark = pytest.mark.filterwarnings("ignore:the emulator extrapolates")


def simulate_yield(modulus):
    """Linear over the training range of 1 to 2, and softening above it."""
    return np.outer(modulus - 2 * np.maximum(modulus - 2, 0), STRAIN)


@pytest.fixture(scope="module")
def emulator():
    modulus = np.linspace(1, 2, 50)
    outputs = simulate_yield(modulus)
    return bmc.Emulator.fit({"modulus": modulus}, outputs, x={"strain": STRAIN}, **FIT_OPTIONS)


def test_intervals_cover_a_change_of_regime_outside_the_range(emulator):
    assert emulator.predict({"modulus": [1.0, 1.5, 2.0]})["sd"].max() < 1e-3
    modulus = np.array([2.1, 2.25, 2.5, 3.0])
    predicted = emulator.predict({"modulus": modulus})
    errors = np.abs(predicted["mean"].values - simulate_yield(modulus))
    assert (errors < 1.96 * predicted["sd"].values).all()
    assert (errors[:, -1] > 0.1 * predicted["sd"].values[:, -1]).all()


def test_sd_is_continuous_and_increases_with_distance(emulator):
    distances = np.linspace(0, 0.3, 3_001)
    for modulus in (1 - distances, 2 + distances):
        increments = np.diff(emulator.predict({"modulus": modulus})["sd"].values[:, -1])
        assert -1e-6 < increments.min() < increments.max() < 1e-3


def test_graph_has_the_same_sd_and_a_finite_gradient(emulator):
    modulus = pt.dscalar()
    sd = emulator.graph(modulus=modulus)[1]
    for value in (-1.0, 1.5, 2.03, 2.4):
        actual, gradient = evaluate_graphs(
            [sd, pt.grad(sd.sum(), modulus)], {modulus: np.array(value)}
        )
        np.testing.assert_allclose(actual, emulator.predict({"modulus": value})["sd"][0], 1e-7)
        assert np.isfinite(gradient)


def test_two_level_and_constant_inputs_are_not_interpolated():
    runs = pd.DataFrame(product(np.linspace(0, 1, 12), [0, 1], [5]), columns=["a", "b", "c"])
    emulator = bmc.Emulator.fit(runs, runs.a + runs.b**2, **FIT_OPTIONS)
    predicted = emulator.predict({"a": 0.5, "b": [0, 0.5, 1, 1], "c": [5, 5, 5, 6]})
    sd = predicted["sd"].values
    assert sd[[0, 2]].max() < 0.01
    assert sd[1] == pytest.approx((runs.a + runs.b**2).std(ddof=0))
    assert abs(predicted["mean"][1] - 0.75) < sd[1] < sd[3]
