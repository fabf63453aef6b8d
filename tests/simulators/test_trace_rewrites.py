"""A trace is checked in the form that is sampled, after PyTensor's rewrites."""

import numpy as np
import pymc as pm
import pytest

import bmc_pymc as bmc
from bmc_pymc.simulators.loops.trace import TapeTrace

# The data are synthetic.
DATA = {"x": np.linspace(1, 2, 6), "y": np.linspace(1, 2, 6)}


@pytest.mark.parametrize(
    ("simulator", "loses_nan"),
    [
        (lambda x, k: x * k * np.sqrt(k) / np.sqrt(k), True),
        (lambda x, k: np.cumsum(x) * k + 0 * np.log(k), True),
        (lambda x, k: x * np.sqrt(k), False),
    ],
)
def test_graph_whose_nan_a_rewrite_removes_is_replaced_by_a_tape(simulator, loses_nan):
    params = {"k": pm.Uniform.dist(-1, 1.2)}
    model = bmc.calibration_model(simulator, DATA, observed="y", params=params, noise=1.0)
    (part,) = model.problem.simulator.parts
    assert isinstance(part.trace, TapeTrace) == loses_nan
    assert np.isnan(model.problem.compute_eta({"k": np.array([-0.5])})).all()
