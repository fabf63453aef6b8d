"""Roles, executors and argument checks of `propagate`. Data are synthetic."""

import math
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from linear_problem import ALEATORY_SD, DRAW_COUNT, LinearProblem
from reference import (
    MAX_STANDARD_ERRORS,
)

import bmc_pymc as bmc


@pytest.fixture(scope="module")
def problem():
    return LinearProblem()


def test_params_assigns_fixed_epistemic_and_aleatory_roles(problem):
    params = {
        "load": bmc.Aleatory(pm.Normal.dist(5, 0.3), 0.2),
        "bias": pm.Normal.dist(0, 0.4),
        "c": 2,
    }
    result = problem.propagate(
        lambda k, load, bias, c: {"sum": c * k + load + bias, "pair": [k, bias]},
        params=params,
        draws=DRAW_COUNT,
    )
    split = bmc.variance_split(result, "sum")
    assert float(split["aleatory"]) == pytest.approx(4 * ALEATORY_SD**2 + 0.04)
    expected = 4 * problem.posterior.var() + 0.25
    assert float(split["epistemic"]) == pytest.approx(
        expected, rel=MAX_STANDARD_ERRORS * np.sqrt(2 / DRAW_COUNT)
    )
    np.testing.assert_allclose(
        bmc.variance_split(result, "pair")["aleatory"], [ALEATORY_SD**2, 0], atol=1e-15
    )
    assert problem.propagate(lambda k_mu: k_mu).predictions["output"].dims == ("chain", "draw")


def test_every_executor_gives_the_same_result(problem):
    expected = problem.propagate(lambda k: math.sin(k), draws=20, aleatory_draws=3)
    for executor in (ThreadPoolExecutor(2), ProcessPoolExecutor(1, get_context("spawn"))):
        with executor:
            actual = problem.propagate(
                lambda k: math.sin(k), draws=20, aleatory_draws=3, executor=executor
            )
        xr.testing.assert_equal(actual, expected)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_dead_worker_is_replaced_unless_a_run_always_kills_it(problem, tmp_path):
    def crash_once(k):
        if not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os._exit(1)
        return math.sin(k)

    options = {"draws": 20, "aleatory_draws": 3}
    with (
        ProcessPoolExecutor(1, get_context("fork")) as pool,
        pytest.warns(UserWarning, match="a worker died"),
    ):
        actual = problem.propagate(crash_once, executor=pool, **options)
    xr.testing.assert_equal(actual, problem.propagate(lambda k: math.sin(k), **options))
    with (
        ProcessPoolExecutor(1, get_context("fork")) as pool,
        pytest.raises(bmc.SimulatorError, match="a worker process died"),
    ):
        problem.propagate(lambda k: os._exit(1), executor=pool, **options)


@pytest.mark.parametrize(
    ("function", "params", "message"),
    [
        (lambda k, load: k, None, "nothing supplies 'load'"),
        (lambda k: k, {"k": 1.0}, "is calibrated"),
        (lambda k: k, {"load": 1.0}, "does not take"),
        (lambda k, load: k, {"load": bmc.Aleatory(1.0)}, "needs a sigma"),
        (lambda k: k + np.random.default_rng().normal(), None, "two different outputs"),
        (lambda k: None, None, "must return numbers"),
    ],
)
def test_invalid_functions_and_params_raise(problem, function, params, message):
    with pytest.raises(ValueError, match=message):
        problem.propagate(function, params=params)
