"""Margins through a function that calls an emulator itself. Data are synthetic."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from scipy import stats
from test_extrapolated_margins import (
    ADVICE_PATTERN,
    RUN_COUNT,
    RUN_OPTIONS,
    build_fit,
    train_emulator,
)

import bmc_pymc as bmc

pytestmark = pytest.mark.filterwarnings("ignore:.*(emulator extrapolates|outside the emulator)")

STIFFNESS_DRAWS = np.linspace(2, 3.2, 100)
IS_EXTRAPOLATED = 3 + 2 / RUN_COUNT < STIFFNESS_DRAWS


@pytest.fixture(scope="module")
def emulator():
    return train_emulator()


def assert_only_limits_among_extrapolated_draws_raise(force):
    np.testing.assert_array_equal(force["emulator_extrapolated"].values.ravel(), IS_EXTRAPOLATED)
    with pytest.raises(ValueError, match=ADVICE_PATTERN):
        bmc.tolerance_limit(force)
    limit = bmc.tolerance_limit(force, confidence=0.5).item()
    assert limit == pytest.approx(np.median(STIFFNESS_DRAWS), abs=0.005)


@pytest.mark.parametrize("method", ["predict", "predict in threads", "graph"])
def test_extrapolation_inside_a_propagated_function_is_detected(emulator, method):
    def compute_force(stiffness):
        if method == "graph":
            return emulator.graph(stiffness=stiffness, stroke=1.0)[0]
        return emulator.predict({"stiffness": stiffness, "stroke": 1.0})["mean"].item()

    fitted = build_fit(emulator, "shared", STIFFNESS_DRAWS)
    pool = ThreadPoolExecutor(2) if "threads" in method else nullcontext()
    with pool as executor, pytest.warns(UserWarning, match=ADVICE_PATTERN):
        result = bmc.propagate(*fitted, compute_force, executor=executor, **RUN_OPTIONS)
    force = result.predictions["output"]
    assert result.predictions.attrs["failed_runs"] == 0
    np.testing.assert_array_equal(np.isnan(force).values.ravel(), IS_EXTRAPOLATED)
    assert_only_limits_among_extrapolated_draws_raise(force)
    if method == "predict":
        with pytest.raises(ValueError, match=ADVICE_PATTERN):
            bmc.sobol(compute_force, {"stiffness": stats.uniform(2, 2)}, n=16, **RUN_OPTIONS)


def test_extrapolation_inside_a_simulator_is_detected(emulator):
    def compute_force(stroke, stiffness):
        return emulator.predict({"stiffness": stiffness, "stroke": stroke})["mean"].values

    prediction = bmc.predict(
        *build_fit(compute_force, "shared", STIFFNESS_DRAWS), {"stroke": [1.0]}
    )
    assert_only_limits_among_extrapolated_draws_raise(prediction.predictions["eta"])
