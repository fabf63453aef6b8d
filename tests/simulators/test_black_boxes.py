"""Simulators without a gradient: any callable, failures, workers, and the count of calls."""

import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from reference import (
    NIST_FUNCTIONS,
    assert_moments,
    assert_posterior_moments,
    compute_grid_moments,
    compute_log_likelihood,
    compute_nist_errors,
    declare_nist_model,
    make_black_box,
    sample_quietly,
    simulate_equation_4,
    simulate_grouped_data,
    simulate_line,
)
from scipy import stats
from scipy.integrate import solve_ivp

import bmc_pymc as bmc

DATA = simulate_equation_4(10, psi=0, sigma=0.1).sort_values("x")
# The least-squares slope of the synthetic readings, which is the posterior mean.
ESTIMATE = DATA.x @ DATA.y / (DATA.x @ DATA.x)
STANDARD_ERROR = 0.1 / np.linalg.norm(DATA.x)


def declare_model(simulator, **options):
    options = {"noise": 0.1} | options
    return bmc.epistemic_model(
        simulator, DATA, observed="y", priors={"k": pm.Uniform.dist(0, 3)}, **options
    )


@pytest.mark.parametrize("name", NIST_FUNCTIONS)
@pytest.mark.broad
def test_posterior_matches_nist_certified_values(name, shared_data_directory):
    model, parameters = declare_nist_model(name, make_black_box)
    mean_error, sd_error = compute_nist_errors(sample_quietly(model).posterior, parameters)
    assert mean_error < 0.2
    assert sd_error < 0.15


def simulate_with_ode_solver(x, k):
    return solve_ivp(lambda t, y: [k], (0, 1), [0.0], t_eval=x).y[0]


@numba.njit
def simulate_with_numba(x, k):
    return k * x


def simulate_with_executable(x, k):
    program = f'{{ printf "%.17g\\n", $1 * {k} }}'
    process = subprocess.run(
        ["awk", program], input="\n".join(map(str, x)), text=True, capture_output=True, check=True
    )
    return np.array(process.stdout.split(), dtype=float)


@pytest.mark.parametrize(
    "simulator", [simulate_with_ode_solver, simulate_with_numba, simulate_with_executable]
)
def test_untraceable_callable_gives_the_exact_posterior(simulator):
    model = declare_model(simulator)
    assert "black box" in repr(model)
    assert_moments(sample_quietly(model).posterior["k"], ESTIMATE, STANDARD_ERROR)


@pytest.mark.broad
def test_plain_pymc_samples_a_black_box():
    with declare_model(make_black_box(simulate_line)):
        idata = pm.sample(
            2_000, step=bmc.DRAM(), chains=2, cores=2, random_seed=1, progressbar=False
        )
    assert_moments(idata.posterior["k"], ESTIMATE, STANDARD_ERROR)


@pytest.mark.parametrize("backend", ["fork", "spawn", "executor"])
@pytest.mark.broad
def test_workers_run_a_closure_and_change_no_draw(backend):
    scale = np.ones(10)
    model = declare_model(lambda x, k: float(k) * x * scale)
    with ThreadPoolExecutor(2) as executor:
        options = (
            {"executor": executor} if backend == "executor" else {"mp_ctx": backend, "cores": 2}
        )
        xr.testing.assert_equal(
            sample_quietly(model, **options).posterior, sample_quietly(model, cores=1).posterior
        )


@pytest.mark.parametrize("method", ["auto", "dram"])
@pytest.mark.parametrize("failed_value", [np.nan, np.inf])
def test_failures_restrict_the_posterior_and_are_counted(failed_value, method):
    idata = sample_quietly(
        declare_model(
            lambda x, k: k * x if k < ESTIMATE + STANDARD_ERROR / 2 else failed_value * x
        ),
        method=method,
    )
    expected = stats.truncnorm(-np.inf, 0.5, ESTIMATE, STANDARD_ERROR)
    assert_moments(idata.posterior["k"], expected.mean(), expected.std())
    assert (
        0 < idata.posterior.attrs["simulator_failures"] < idata.posterior.attrs["simulator_calls"]
    )


@pytest.mark.parametrize("options", [{}, {"mp_ctx": "fork", "cores": 2}])
def test_an_exception_stops_the_run_and_shows_the_values(options):
    def raise_near_estimate(x, k):
        if abs(k - ESTIMATE) < STANDARD_ERROR / 10:
            raise OverflowError("mesh tangled")
        return k * x

    with pytest.raises(bmc.SimulatorError, match=r"mesh tangled\nIt was called with k=\d\.\d+"):
        sample_quietly(declare_model(raise_near_estimate), **options)


@pytest.mark.parametrize(
    ("method", "vectorized"), [("gibbs", False), ("gibbs", True), ("dram", False)]
)
@pytest.mark.broad
def test_no_call_is_repeated(method, vectorized):
    calls = Counter()

    def count_calls(x, k):
        calls[np.asarray(x).tobytes(), np.asarray(k).tobytes()] += 1
        return k * x

    data = simulate_grouped_data(simulate_line, experiments=4)
    priors = {"k": pm.Normal.dist(1, 1)}
    model = bmc.aleatory_model(
        count_calls, data, observed="y", priors=priors, experiment="shot", vectorized=vectorized
    )
    calls.clear()
    idata = sample_quietly(model, method=method, cores=1)
    assert max(calls.values()) == 1
    assert idata.posterior.attrs["simulator_calls"] == len(calls)
    assert {len(x) // 8 for x, _ in calls} == {24 if vectorized else 6}


def test_changing_one_experiment_calls_only_that_one():
    calls = []
    model = bmc.calibration_model(
        make_black_box(lambda x, k: calls.append(k) or k * x),
        simulate_grouped_data(simulate_line, experiments=3),
        observed="y",
        params={"k": bmc.Aleatory(pm.Normal.dist())},
        experiment="shot",
    )
    compute_log_likelihood(model, k=[1, 2, 3], sigma=1)
    calls.clear()
    compute_log_likelihood(model, k=[1, 2, 3], sigma=2)
    compute_log_likelihood(model, k=[1, 5, 3], sigma=2)
    assert calls == [5]


def test_output_dependent_noise_matches_quadrature():
    def compute_log_density(k):
        pairs = zip(DATA.x, DATA.y, strict=True)
        return sum(
            stats.norm.logpdf(y, k * x, np.sqrt(0.01 + (0.3 * k * x) ** 2 + (0.1 * k) ** 2))
            for x, y in pairs
        )

    model = declare_model(
        make_black_box(simulate_line), noise=bmc.Noise(0.1, relative=0.3, x_error=0.1)
    )
    assert_posterior_moments(
        sample_quietly(model), compute_grid_moments(compute_log_density, k=(0, 3, 1_000))
    )


def test_nuts_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="needs a gradient, but the simulator is a black box"):
        sample_quietly(declare_model(simulate_with_ode_solver), method="nuts")


SCRIPT_WITHOUT_MAIN_GUARD = """
import time, numpy as np, pymc as pm, bmc_pymc as bmc
bmc.simulators.workers._MIN_LOCAL_DURATION = 0.2

def simulate_slowly(x, k):
    time.sleep(0.002)
    return float(k) * x

print("started", flush=True)
data = {"x": np.arange(5.0), "y": np.arange(5.0)}
priors = {"k": pm.Normal.dist(1, 1)}
model = bmc.epistemic_model(simulate_slowly, data, observed="y", priors=priors, noise=0.1)
bmc.sample(model, cores=2, random_seed=1, progressbar=False)
bmc.sample(model, step=pm.Metropolis, draws=20, tune=20, cores=2, progressbar=False)
"""


@pytest.mark.broad
def test_a_script_without_a_main_guard_runs_once(tmp_path):
    script = tmp_path / "fit.py"
    script.write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert process.stdout.count("started") == 1


def test_annotations_of_a_simulator_are_not_evaluated():
    def simulate_with_annotations(x: ImportedForCheckersOnly, k: float):  # noqa: F821
        return k * x

    assert "k" in declare_model(simulate_with_annotations).named_vars
    assert (
        bmc.run_design(
            simulate_with_annotations, {"k": (0, 1), "x": (0, 1)}, 10, progressbar=False
        ).sizes["run"]
        == 10
    )
