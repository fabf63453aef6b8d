"""Stores, results and checkpoints are refused for an edited simulator. All data are synthetic."""

import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from reference import sample_quietly

import bmc_pymc as bmc
from bmc_pymc.model.fingerprint import (
    FINGERPRINT_ATTRIBUTE,
    compute_fingerprint,
    require_same_model,
)

LOAD = np.linspace(1, 2, 8)
DATA = {"load": LOAD, "y": np.random.default_rng(0).normal(3 * LOAD, 0.4)}
# The posterior under a flat prior, in closed form.
POSTERIOR_MEAN = LOAD @ DATA["y"] / (LOAD @ LOAD)
POSTERIOR_SD = 0.4 / np.linalg.norm(LOAD)
# Intervals of k in the upper and the lower tail of the posterior.
EDITED_INTERVALS = [
    (POSTERIOR_MEAN + 2 * POSTERIOR_SD, POSTERIOR_MEAN + 2.2 * POSTERIOR_SD + 1),
    (POSTERIOR_MEAN - 2.2 * POSTERIOR_SD - 1, POSTERIOR_MEAN - 2 * POSTERIOR_SD),
]


def run_campaign(simulator, store, **options):
    return bmc.run_design(
        simulator, {"k": (1, 2)}, 6, store=store, random_seed=1, progressbar=False, **options
    )


def build_simulator(is_black_box=False, edited_interval=(0, 0), solver_seed=None):
    """Return `k * load`, with an output that is 1% larger where k is in `edited_interval`.

    `solver_seed` adds a relative error of 1e-6, which is repeatable for one seed and one k.
    """
    lower, upper = edited_interval

    def simulate(load, k):
        if is_black_box:
            k = float(k)
        if solver_seed is not None:
            rng = np.random.default_rng([solver_seed, abs(hash(k))])
            k = k * (1 + 1e-6 * rng.standard_normal(len(load)))
        return np.where((k > lower) & (k < upper), 1.01 * k, k) * load

    return simulate


def declare_model(simulator, data=DATA, noise=0.4, **options):
    priors = {"k": pm.Uniform.dist(0, 6)}
    return bmc.epistemic_model(simulator, data, observed="y", priors=priors, noise=noise, **options)


def verify_result(model, idata):
    require_same_model(model, idata.posterior.attrs[FINGERPRINT_ATTRIBUTE], idata)


@pytest.mark.parametrize("edited", [lambda k: [1e9, 1.001 * k], lambda k: [1e9, k, k]])
def test_complete_store_of_another_simulator_is_refused(edited, tmp_path):
    run_campaign(lambda k: [1e9, k], path := tmp_path / "runs.db")
    original = path.read_bytes()
    with pytest.raises(ValueError, match=r"runs\.db .* another simulator.*verify_simulator=False"):
        run_campaign(edited, path)
    assert path.read_bytes() == original


def test_random_simulator_resumes_without_verification(tmp_path):
    rng = np.random.default_rng(0)
    expected = run_campaign(lambda k: rng.normal(k), path := tmp_path / "runs.db")
    resumed = run_campaign(lambda k: rng.normal(k), path, verify_simulator=False)
    xr.testing.assert_identical(resumed, expected)


def test_store_is_verified_once_on_the_executor_to_six_digits(tmp_path):
    threads = []

    def simulate(k):
        threads.append(threading.current_thread())
        return k * (1 + 1e-6)

    expected = run_campaign(lambda k: k, path := tmp_path / "runs.db")
    with ThreadPoolExecutor(1) as pool:
        xr.testing.assert_identical(run_campaign(simulate, path, executor=pool), expected)
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()


def test_transient_failure_of_the_verification_run_leaves_the_store_intact(tmp_path):
    expected = run_campaign(lambda k: k, path := tmp_path / "runs.db")
    original = path.read_bytes()
    factors = iter([np.nan, np.nan, np.nan, 1.0])
    with pytest.raises(ValueError, match="failed 2 times"):
        run_campaign(lambda k: k * next(factors), path)
    xr.testing.assert_identical(run_campaign(lambda k: k * next(factors), path), expected)
    assert path.read_bytes() == original


@pytest.mark.parametrize("is_black_box", [False, True])
def test_result_is_refused_for_an_edit_in_any_part_of_the_posterior(is_black_box):
    idata = sample_quietly(declare_model(build_simulator(is_black_box)), cores=1)
    verify_result(declare_model(build_simulator(not is_black_box)), idata)
    for interval in [
        *EDITED_INTERVALS,
        (POSTERIOR_MEAN + 0.3 * POSTERIOR_SD, POSTERIOR_MEAN + POSTERIOR_SD),
    ]:
        with pytest.raises(ValueError, match="another model"):
            bmc.predict(declare_model(build_simulator(is_black_box, interval)), idata)
    constrained = declare_model(
        build_simulator(is_black_box), constraint=lambda k: k < POSTERIOR_MEAN + 2.5 * POSTERIOR_SD
    )
    with pytest.raises(ValueError, match="priors or added terms"):
        verify_result(constrained, idata)


def test_result_accepts_reordered_rows():
    idata = sample_quietly(declare_model(build_simulator()))
    reversed_data = {name: values[::-1] for name, values in DATA.items()}
    verify_result(declare_model(build_simulator(), reversed_data), idata)


def test_result_is_refused_for_an_edit_in_the_tail_of_a_population():
    def declare_population(simulator):
        data = DATA | {"specimen": np.arange(8) // 2}
        params = {"k": bmc.Aleatory(pm.Normal.dist(1, 0.5), sigma=0.3, log=True)}
        options = {"observed": "y", "experiment": "specimen", "noise": 0.4}
        return bmc.calibration_model(simulator, data, params=params, **options)

    idata = sample_quietly(declare_population(build_simulator()))
    threshold = float(idata.posterior["k_new"].quantile(0.99))
    assert idata.posterior["k"].max() < threshold
    verify_result(declare_population(build_simulator()), idata)
    with pytest.raises(ValueError, match="part of the posterior"):
        verify_result(declare_population(build_simulator(False, (threshold, 1e9))), idata)


@pytest.mark.parametrize("method", ["auto", "nuts", "dram", "smc"])
def test_fingerprint_without_probes_uses_the_stored_log_densities(method):
    idata = sample_quietly(declare_model(build_simulator(), noise=None), method=method)
    stored = json.loads(idata.posterior.attrs[FINGERPRINT_ATTRIBUTE])
    keys = ("values", "log_densities", "assignment")
    idata.posterior.attrs[FINGERPRINT_ATTRIBUTE] = json.dumps({key: stored[key] for key in keys})
    verify_result(declare_model(build_simulator(), noise=None), idata)
    interval = (float(idata.posterior["k"].quantile(0.995)), 6)
    with pytest.raises(ValueError, match="another model"):
        bmc.predict(declare_model(build_simulator(False, interval), noise=None), idata)


def test_solver_error_is_accepted_with_precise_readings(tmp_path):
    # The solver's error changes the log density by about 0.004 here.
    data = {"load": LOAD, "y": np.random.default_rng(0).normal(3 * LOAD, 0.003)}
    options = {"checkpoint": tmp_path / "run.db", "cores": 1}
    first = sample_quietly(
        declare_model(build_simulator(True, solver_seed=1), data, 0.003), **options
    )
    simulator = build_simulator(True, solver_seed=2)
    resumed = sample_quietly(model := declare_model(simulator, data, 0.003), **options)
    xr.testing.assert_equal(resumed.posterior, first.posterior)
    verify_result(model, first)
    with pytest.raises(ValueError, match="noise"):
        verify_result(declare_model(simulator, data, 0.006), first)


def build_fingerprint(model, draws, has_probes=True):
    """Return the fingerprint of a result whose posterior is `draws`, without sampling."""
    stored = json.loads(compute_fingerprint(model, {"k": draws[None]}))
    keys = stored if has_probes else ("values", "log_densities", "assignment")
    return json.dumps({key: stored[key] for key in keys})


def declare_large_offset_model(
    shift=0.0, jitter=0.0, seed=0, is_black_box=True, min_edited_k=-np.inf
):
    """The readings are near 1e6 with a noise sd of 1, so the sixth digit is 10 noise sds.

    `shift` is added to the output where k exceeds `min_edited_k`. `jitter` is the sd of a random
    error that differs between calls.
    """
    rng = np.random.default_rng(seed)

    def simulate(load, k):
        k = float(k) if is_black_box else k
        output = 1e6 + k * load + np.where(k > min_edited_k, shift, 0.0)
        return output + jitter * rng.standard_normal() if jitter else output

    return declare_model(simulate, DATA | {"y": 1e6 + DATA["y"]}, noise=1.0)


K_DRAWS = np.linspace(3.5, 2.5, 50)


@pytest.mark.parametrize("has_probes", [True, False])
@pytest.mark.parametrize("jitter", [0.0, 0.01])
def test_edit_in_the_sixth_digit_is_refused_if_it_exceeds_the_jitter(jitter, has_probes):
    fingerprint = build_fingerprint(declare_large_offset_model(jitter=jitter), K_DRAWS, has_probes)
    require_same_model(declare_large_offset_model(jitter=jitter, seed=1), fingerprint)
    for shift in (3.0, 8.0):
        with pytest.raises(ValueError, match="another model"):
            require_same_model(declare_large_offset_model(shift, jitter, seed=1), fingerprint)


@pytest.mark.parametrize("seed", range(1, 6))
def test_measured_jitter_is_accepted_even_if_it_changes_the_log_density(seed):
    fingerprint = build_fingerprint(declare_large_offset_model(jitter=0.3), K_DRAWS)
    require_same_model(declare_large_offset_model(jitter=0.3, seed=seed), fingerprint)


@pytest.mark.parametrize("is_black_box", [False, True])
def test_probes_detect_an_edit_in_the_sixth_digit(is_black_box):
    fingerprint = build_fingerprint(declare_large_offset_model(is_black_box=is_black_box), K_DRAWS)
    edited = declare_large_offset_model(1.0, is_black_box=is_black_box, min_edited_k=3.2)
    with pytest.raises(ValueError, match="part of the posterior"):
        require_same_model(edited, fingerprint)


# The column y mixes pressures near 1e8 with strains near 1e-3.
MIXED_UNITS = {
    "is_strain": [0.0, 0.0, 1.0, 1.0],
    "y": [3e8, 3.01e8, 3e-3, 3.1e-3],
    "sd": [1e6, 1e6, 1e-4, 1e-4],
}


@pytest.mark.parametrize("noise", ["sd", bmc.Noise(relative=0.03)], ids=["column", "relative"])
@pytest.mark.parametrize("convert", [float, lambda k: k], ids=["black box", "traced"])
def test_probes_detect_an_edit_of_small_valued_rows(convert, noise):
    def declare_with_threshold(threshold):
        def simulate(is_strain, k):
            k = convert(k)
            return np.where(is_strain, 1e-3 * np.where(k > threshold, 1.1 * k, k), 1e8 * k)

        return declare_model(simulate, MIXED_UNITS, noise)

    fingerprint = build_fingerprint(declare_with_threshold(9), K_DRAWS)
    require_same_model(declare_with_threshold(9), fingerprint)
    with pytest.raises(ValueError, match="part of the posterior"):
        require_same_model(declare_with_threshold(3.2), fingerprint)


@pytest.mark.parametrize(
    "noise",
    ["sd", bmc.Noise(relative=0.03), bmc.Noise(by="gauge")],
    ids=["column", "relative", "by label"],
)
@pytest.mark.parametrize("convert", [float, lambda k: k], ids=["black box", "traced"])
def test_random_small_valued_rows_are_refused(convert, noise):
    rng = np.random.default_rng(0)

    def declare_with_jitter(jitter):
        def simulate(is_strain, k):
            k = convert(k)
            return np.where(is_strain, 1e-3 * k * rng.normal(1, jitter), 1e8 * k)

        return declare_model(simulate, MIXED_UNITS | {"gauge": list("aabb")}, noise)

    declare_with_jitter(1e-6)
    with pytest.raises(ValueError, match="two different outputs"):
        declare_with_jitter(0.3)


@pytest.mark.parametrize(
    ("is_black_box", "method"), [(True, "auto"), (False, "smc"), (False, "nuts"), (False, "dram")]
)
def test_interrupted_checkpoint_is_refused_for_an_edit_in_a_tail(is_black_box, method, tmp_path):
    options = {"checkpoint": tmp_path / "run.db", "method": method, "cores": 1}
    expected = sample_quietly(declare_model(build_simulator(is_black_box)), **options)
    with closing(sqlite3.connect(tmp_path / "run.db", autocommit=True)) as connection:
        connection.execute("DELETE FROM steps WHERE number = (SELECT max(number) FROM steps)")
    # A black box's extreme calls are far out in the prior. Neither edit touches the mode's probes.
    interval = (
        (5.5, 6)
        if is_black_box
        else (POSTERIOR_MEAN + 2.6 * POSTERIOR_SD, POSTERIOR_MEAN + 9 * POSTERIOR_SD)
    )
    with pytest.raises(ValueError, match="differs in its model"):
        sample_quietly(declare_model(build_simulator(is_black_box, interval)), **options)
    resumed = sample_quietly(declare_model(build_simulator(is_black_box)), **options)
    xr.testing.assert_equal(resumed.posterior, expected.posterior)


def test_checkpoint_is_refused_if_a_text_column_of_the_simulator_changes(tmp_path):
    def declare_with_grades(grades):
        return declare_model(lambda load, grade, k: float(k) * load, DATA | {"grade": list(grades)})

    for _ in range(2):
        sample_quietly(declare_with_grades("aaaabbbb"), checkpoint=tmp_path / "run.db", cores=1)
    with pytest.raises(ValueError, match="differs in its data"):
        sample_quietly(declare_with_grades("aaaabbbc"), checkpoint=tmp_path / "run.db", cores=1)
