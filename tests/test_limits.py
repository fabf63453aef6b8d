"""A request beyond a documented size limit raises before it allocates memory."""

import tracemalloc

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import sample_quietly, simulate_equation_4, simulate_line

import bmc_pymc as bmc

PRIORS = {"k": pm.Normal.dist(0, 10)}


def declare_model(data, **options):
    return bmc.aleatory_model(simulate_line, data, observed="y", priors=PRIORS, **options)


def broadcast_ones(row_count, column_count):
    """Return a matrix of ones that occupies the memory of one element."""
    return np.broadcast_to(np.ones(()), (row_count, column_count))


# Each function takes a model and its sampling result, and makes one request beyond a size limit.
OVERSIZED_REQUESTS = {
    "rows": lambda *_: declare_model(
        pd.DataFrame(broadcast_ones(6_000_000, 2), columns=["x", "y"], copy=False)
    ),
    "covariance": lambda *_: declare_model(
        simulate_equation_4(9_000), noise=bmc.Noise(cov=broadcast_ones(9_000, 9_000))
    ),
    "dense process": lambda *_: declare_model(
        simulate_equation_4(9_000).eval("w = x**2"), discrepancy=bmc.Discrepancy(["x", "w"])
    ),
    "draws": lambda model, _: sample_quietly(model, draws=10**9),
    "prediction": lambda *model_and_idata: bmc.predict(*model_and_idata, {"x": np.ones(100_000)}),
    "propagation": lambda *model_and_idata: bmc.propagate(
        *model_and_idata, lambda k: k, aleatory_draws=10**8
    ),
    "sobol": lambda _, idata: bmc.sobol(lambda k: k, idata, n=2**30),
    "emulator": lambda *_: bmc.Emulator.fit(
        {"k": np.arange(100_000)}, broadcast_ones(100_000, 9_000)
    ),
}


@pytest.fixture(scope="module")
def model_and_idata():
    model = declare_model(simulate_equation_4(50))
    return model, sample_quietly(model)


@pytest.mark.parametrize("name", OVERSIZED_REQUESTS)
def test_oversized_request_raises_before_allocating(name, model_and_idata):
    # The messages word their limits in one of these three ways.
    size_limit_pattern = r"limit|at most|over 200,000,000"
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=size_limit_pattern):
            OVERSIZED_REQUESTS[name](*model_and_idata)
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < 30e6
    finally:
        tracemalloc.stop()
