"""The cut posterior against closed forms, quadrature and published values.

The published example relates human papillomavirus (HPV) prevalence to cancer incidence. In the
synthetic PyMC models, `g` is the cut variable.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from pytensor.compile.ops import wrap_py
from reference import (
    LinearGaussian,
    assert_moments,
    assert_posterior_moments,
    make_black_box,
    sample_quietly,
)
from scipy import stats
from scipy.special import softmax

import bmc_pymc as bmc
from bmc_pymc.inference.cut.solver import Solver


@pytest.mark.parametrize(
    ("wrap_simulator", "regularize"), [(None, None), (None, "hierarchical"), (make_black_box, None)]
)
def test_linear_gaussian_matches_its_closed_form(wrap_simulator, regularize):
    case = LinearGaussian(regularize)
    model = case.declare_model(wrap_simulator)
    idata = sample_quietly(model, cut=["offset"])
    case.assert_matches(idata, *case.compute_cut_posterior())
    assert bmc.check(model, idata).query("check == 'convergence'")["passed"].all()


@pytest.mark.parametrize("first_module", ["binomial", "beta"])
def test_hpv_matches_published_values(first_module, shared_data_directory):
    data = pd.read_csv(shared_data_directory / "hpv.csv")
    with pm.Model() as model:
        if first_module == "beta":
            phi = pm.Beta("phi", 1 + data.infected.values, 1 + (data.tested - data.infected).values)
        else:
            phi = pm.Beta("phi", 1, 1, shape=len(data))
            pm.Binomial("infected", data.tested.values, phi, observed=data.infected)
        a, b = (pm.Normal(name, 0, np.sqrt(1_000)) for name in "ab")
        pm.Poisson(
            "cases", data.woman_years.values / 1_000 * pt.exp(a + b * phi), observed=data.cases
        )
    assert_posterior_moments(
        sample_quietly(model, cut="phi", draws=1_000), {"a": (-1.709, 0.141), "b": (13.71, 2.54)}
    )


def declare_skewed():
    """Given g, the rate is Gamma(0.6, 1 + 2 exp(g)), whose log has a long left tail."""
    with pm.Model() as model:
        rate = pm.Gamma("rate", 0.6, 1)
        pm.Poisson("count", rate * pt.exp(pm.Normal("g")), observed=[0, 0])
    return model


def test_skewed_conditionals_match_quadrature_where_laplace_does_not():
    g = np.linspace(-6, 6, 200)[:, None]
    log_rate = np.linspace(-40, 5, 3_000)
    conditional = softmax(0.6 * log_rate - np.exp(log_rate) * (1 + 2 * np.exp(g)), axis=1)
    weights = softmax(-(g[:, 0] ** 2) / 2) @ conditional
    mean = weights @ log_rate
    posterior = sample_quietly(declare_skewed(), cut="g", draws=1_000).posterior
    assert_moments(np.log(posterior["rate"]), mean, np.sqrt(weights @ (log_rate - mean) ** 2))
    assert_moments(posterior["g"], 0, 1)
    assert softmax(-(g[:, 0] ** 2) / 2) @ log_rate[conditional.argmax(axis=1)] > mean + 0.9


@pytest.mark.parametrize("sweep_count", [0, 2])
def test_inner_chains_stopped_early_fail_the_diagnostic(sweep_count):
    with pytest.warns(bmc.ConvergenceWarning, match="inner chains"):
        idata = sample_quietly(declare_skewed(), cut="g", tune=sweep_count)
    failed = bmc.check(declare_skewed(), idata).query("not passed")
    assert failed["variable"].tolist() == ["inner chains"]


def test_bimodal_conditionals_match_quadrature():
    with pm.Model() as model:
        g = pm.Normal("g", 0.3, 0.2)
        pm.Normal("y", pm.Normal("k", g, 1) ** 2, 0.1, observed=4)
    g = np.linspace(-1, 1.6, 100)[:, None]
    k = np.linspace(-3, 3, 6_000)
    conditional = softmax(stats.norm.logpdf(k, g) + stats.norm.logpdf(4, k**2, 0.1), axis=1)
    weights = softmax(stats.norm.logpdf(g[:, 0], 0.3, 0.2)) @ conditional
    assert_moments(
        sample_quietly(model, cut="g").posterior["k"],
        weights @ k,
        np.sqrt(weights @ k**2 - (weights @ k) ** 2),
    )


def assert_matches_grid(draws, log_prior, log_conditional, grid):
    weights = softmax(log_prior) @ softmax(log_conditional, axis=1)
    mean = weights @ grid
    assert_moments(draws, mean, np.sqrt(weights @ (grid - mean) ** 2))


def test_mode_of_only_some_imputations_is_found():
    with pm.Model() as model:
        g = pm.Normal("g")
        b = pm.Normal("b", 0, 3)
        pm.Normal("square", b**2, 0.2, observed=4)
        pm.Normal("sum", b / 2 + g, 0.15, observed=2)
        pm.Normal("strong", g, 0.05 + 0 * b, observed=1)
    g = np.linspace(-6, 6, 1_200)[:, None]
    b = np.linspace(-4, 4, 4_000)
    logp = -(b**2) / 18 - ((b**2 - 4) / 0.2) ** 2 / 2 - ((b / 2 + g - 2) / 0.15) ** 2 / 2
    draws = sample_quietly(model, cut="g", draws=1_000).posterior["b"]
    assert_matches_grid(draws, -(g[:, 0] ** 2) / 2, logp, b)


@pytest.mark.broad
def test_dominant_mode_may_depend_on_the_cut_variable():
    time = np.linspace(0, 6, 25)
    y = np.random.default_rng(0).normal(np.sin(2 * time), 0.2)
    params = {"w": pm.Uniform.dist(0.2, 5), "phase": bmc.Nuisance(pm.Normal.dist(0, 2), True)}
    model = bmc.calibration_model(
        lambda time, w, phase: np.sin(w * time + phase),
        {"time": time, "y": y},
        observed="y",
        params=params,
        noise=0.2,
    )
    phase = np.linspace(-9, 9, 360)
    w = np.linspace(0.2, 5, 1_500)
    logp = -(((np.sin(w[:, None] * time + phase[:, None, None]) - y) / 0.2) ** 2).sum(axis=2) / 2
    idata = sample_quietly(model, cut="phase", draws=500)
    assert_matches_grid(idata.posterior["w"], -(phase**2) / 8, logp, w)
    assert "prior_coherency" not in set(bmc.check(model, idata)["check"])


def test_part_of_a_joint_prior_cannot_be_cut():
    params = {("a", "b"): pm.MvNormal.dist(np.zeros(2), np.eye(2))}
    data = {"x": [0.0, 1.0, 2.0], "y": [0.1, 1.2, 1.9]}
    model = bmc.calibration_model(lambda x, a, b: a + b * x, data, observed="y", params=params)
    with pytest.raises(ValueError, match="'b' shares a joint prior with 'a'"):
        sample_quietly(model, cut="a")


def test_centered_hierarchy_without_a_mode_matches_quadrature():
    y = np.array([-2.0, -1.0, 0.5, 1.0, 3.0, 4.0])
    with pm.Model() as model:
        effects = pm.Normal(
            "effects", pm.Normal("mean", 0, 10), pm.Exponential("spread", 0.5), shape=6
        )
        pm.Normal("y", effects + pm.Normal("g", 0, 1), 0.5, observed=y)
    spread = np.linspace(0.005, 15, 1_500)
    variances = spread**2 + 0.25
    logp = [stats.multivariate_normal(cov=100 + v * np.eye(6)).logpdf(y) for v in variances]
    weights = softmax(logp - spread / 2)
    mean = weights @ spread
    assert_moments(
        sample_quietly(model, cut="g").posterior["spread"],
        mean,
        np.sqrt(weights @ spread**2 - mean**2),
    )


def declare_with_python_op(function):
    with pm.Model() as model:
        total = wrap_py([pt.dscalar] * 2, [pt.dscalar])(function)(pm.Normal("g"), pm.Normal("k"))
        pm.Normal("y", total, 0.5, observed=1)
    return model


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_plain_model_without_a_gradient_matches_its_closed_form():
    idata = sample_quietly(declare_with_python_op(lambda g, k: np.asarray(g + k)), cut="g")
    assert_moments(idata.posterior["k"], 0.8, np.sqrt(0.2 + 0.64))
    with pytest.raises(ZeroDivisionError):
        sample_quietly(
            declare_with_python_op(lambda g, k: np.asarray(g + k if k < 0.5 else 1 / 0)), cut="g"
        )


@pytest.mark.broad
def test_an_executor_and_a_checkpoint_change_no_draw(tmp_path):
    model = LinearGaussian().declare_model()
    expected = sample_quietly(model, cut="offset", cores=1).posterior
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        xr.testing.assert_equal(
            sample_quietly(model, cut="offset", executor=executor).posterior, expected
        )
    for _ in ("written", "replayed"):
        xr.testing.assert_equal(
            sample_quietly(model, cut="offset", checkpoint=tmp_path / "run").posterior, expected
        )


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_dead_worker_is_replaced_unless_a_batch_always_kills_it(tmp_path, monkeypatch):
    model = LinearGaussian().declare_model()
    expected = sample_quietly(model, cut="offset", cores=1).posterior
    solve_batch = Solver.solve_batch

    def crash_once(*arguments):
        if not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os._exit(1)
        return solve_batch(*arguments)

    def sample_in_worker(replacement):
        # A forked worker inherits the patch.
        monkeypatch.setattr(Solver, "solve_batch", replacement)
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return sample_quietly(model, cut="offset", executor=pool).posterior

    with pytest.warns(UserWarning, match="a worker died"):
        xr.testing.assert_equal(sample_in_worker(crash_once), expected)
    with pytest.raises(bmc.SimulatorError, match="a worker process died"):
        sample_in_worker(lambda *arguments: os._exit(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cut": "h"}, "cut names 'h'"),
        ({"cut": ["g", "rate"]}, "nothing is left"),
        ({"cut": "g", "method": "dram"}, "sampler of its own"),
    ],
)
def test_invalid_cut_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sample_quietly(declare_skewed(), **options)
