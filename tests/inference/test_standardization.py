"""The change of variables of sampled aleatory values."""

import numpy as np
import pymc as pm
import pytest

import bmc_pymc as bmc
from bmc_pymc.inference.results import compute_constrained_values
from bmc_pymc.inference.targets.builder import build_target
from bmc_pymc.inference.targets.linearization import linearize_units


@pytest.fixture(scope="module")
def target():
    """A target with one integrated and two sampled parameters, which are correlated."""
    x = np.tile([0.2, 0.9, 1.7], 4)
    data = {"shot": np.arange(4).repeat(3), "x": x, "y": np.random.default_rng(0).normal(x, 0.2)}
    params = {name: bmc.Aleatory(pm.Normal.dist(0.5, 0.2), 0.3) for name in "abc"}
    model = bmc.calibration_model(
        lambda x, a, b, c: a * x + np.sin(b * x) + np.tanh(c),
        data,
        observed="y",
        experiment="shot",
        params=params,
        noise=pm.HalfNormal.dist(0.3),
    )
    target = build_target(model)
    values = compute_constrained_values(model, target.to_model_values(target.prior_center[None]))
    return target.with_linearization(linearize_units(model.problem, values, None))


def test_standardizing_inverts_the_change_of_variables(target):
    shared = target.prior_points[:5]
    expected = np.random.default_rng(1).normal(size=(5, *target.standardization.shape))
    values = target.to_model_values(np.hstack([shared, expected.reshape(5, -1)]))
    unit_values = {variable: values[variable] for variable in target.standardization.values}
    actual = target.standardization.standardize_values(target.to_model_values(shared), unit_values)
    np.testing.assert_allclose(actual, expected.reshape(5, -1), atol=1e-9)


def test_gradient_matches_finite_differences(target):
    point = np.random.default_rng(2).normal(0, 0.5, (1, target.dimension))
    step = 1e-6
    shifts = step * np.eye(target.dimension)
    changes = target.compute_logp(point + shifts) - target.compute_logp(point - shifts)
    np.testing.assert_allclose(target.compute_gradient(point)[0], changes / (2 * step), atol=1e-5)
