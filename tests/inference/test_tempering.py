"""Parallel tempering on synthetic posteriors that its mixture does not cover."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from reference import MAX_STANDARD_ERRORS, sample_quietly
from scipy import stats

import bmc_pymc as bmc


def test_tempering_does_not_hide_the_divergences_of_a_funnel(monkeypatch):
    """There are too many unknowns for the independence sampler, so tempering would follow NUTS."""
    monkeypatch.setattr("bmc_pymc.inference.samplers.nuts.MAX_ROUND_COUNT", 1)
    with pm.Model() as model:
        log_scale = pm.Normal("log_scale", 0, 3)
        pm.Normal("z", 0, pm.math.exp(log_scale), shape=30)
    with pytest.warns(bmc.ConvergenceWarning):
        idata = sample_quietly(model)
    assert idata.posterior.attrs["method"] == "nuts"


@pytest.mark.broad
def test_curved_tail_is_sampled_beside_a_second_mode():
    """There are 14 unknowns, with two modes in `c`. The exact marginal of `a` is N(0, 1)."""

    def simulate_rows(row, a, b, c, **offsets):
        outputs = [a, 20 * (b - a * a), 10 * (c * c - 1), *offsets.values()]
        return sum((row == index) * output for index, output in enumerate(outputs))

    limits = {"a": (-6, 6), "b": (-5, 45), "c": (-3, 3)}
    priors = {name: pm.Uniform.dist(*bounds) for name, bounds in limits.items()}
    priors |= {f"offset_{index}": pm.Normal.dist(0, 3) for index in range(11)}
    data = {"row": np.arange(14), "y": np.zeros(14)}
    model = bmc.epistemic_model(simulate_rows, data, observed="y", priors=priors, noise=1.0)
    posterior = sample_quietly(model, method="tempering").posterior
    is_in_tail = (np.abs(posterior["a"].values) > stats.norm.ppf(0.99)).astype(float)
    assert abs(is_in_tail.mean() - 0.02) < MAX_STANDARD_ERRORS * az.mcse(is_in_tail)
