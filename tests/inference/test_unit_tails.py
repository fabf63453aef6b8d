"""The audit of each experiment's aleatory values. All data are synthetic."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import make_black_box, sample_quietly

import bmc_pymc as bmc

SATURATION_LEVEL = 1.3
NOISE_SD = 0.01


def simulate_saturation(x, k, offset):
    return offset + x * np.minimum(k, SATURATION_LEVEL)


def sample_saturation_model(largest_k, offset):
    x = np.array([-1, 0, 1]) / np.sqrt(2)
    true_k = [0.8, 0.95, 1.05, 1.15, largest_k]
    data = pd.DataFrame(
        {"shot": np.repeat(list("abcde"), 3), "x": np.tile(x, 5), "y": np.outer(true_k, x).ravel()}
    )
    k = bmc.Aleatory(pm.Normal.dist(1, 0.3), pm.LogNormal.dist(np.log(0.25), 0.3))
    model = bmc.calibration_model(
        make_black_box(simulate_saturation),
        data,
        observed="y",
        experiment="shot",
        params={"offset": offset, "k": k},
        noise=NOISE_SD,
    )
    return sample_quietly(model, cores=1, draws=400)


@pytest.mark.parametrize(
    "has_aleatory_offset", [False, pytest.param(True, marks=pytest.mark.broad)]
)
def test_a_plateau_of_one_experiment_fails_the_audit(has_aleatory_offset):
    """The plateau starts 2.6 sds above the peak, and holds about 16% of the mass."""
    offset = 0.0
    if has_aleatory_offset:
        offset = bmc.Aleatory(pm.Normal.dist(0, 0.1), pm.LogNormal.dist(np.log(0.1), 0.1))
    with pytest.warns(bmc.ConvergenceWarning, match="above all draws of k for shot e"):
        idata = sample_saturation_model(SATURATION_LEVEL - 2.6 * NOISE_SD, offset)
    assert idata.posterior.attrs["converged"] == 0


def test_a_plateau_without_mass_passes_the_audit():
    idata = sample_saturation_model(SATURATION_LEVEL - 5 * NOISE_SD, offset=0.0)
    assert idata.posterior.attrs["method"] == "surrogate"
    assert idata.posterior.attrs["converged"] == 1
