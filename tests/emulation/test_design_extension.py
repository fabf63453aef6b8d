"""`run_design` adds runs to a store when it is called with a larger `n`."""

import shutil

import numpy as np
import pytest
import xarray as xr
from reference import ROOT
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from scipy.stats import qmc

import bmc_pymc as bmc
from bmc_pymc.emulation.augmentation import draw_additional_points

RANGES = {"a": (0, 1), "b": (10, 20)}


def run_campaign(store, n, simulator=lambda a, b: a + b, **options):
    options = {"random_seed": 1, "progressbar": False} | options
    return bmc.run_design(simulator, RANGES, n, store=store, **options)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "runs.db"


@pytest.mark.parametrize("n", [13, 17, 36])
def test_a_larger_n_keeps_the_stored_runs_and_executes_only_the_new_ones(store, n):
    calls = []

    def simulator(a, b):
        calls.append((a, b))
        return a + b

    original = run_campaign(store, 12)
    extended = run_campaign(store, n, simulator, verify_simulator=False)
    xr.testing.assert_identical(extended.isel(run=slice(12)), original)
    np.testing.assert_array_equal(calls, extended["inputs"][12:])
    np.testing.assert_array_equal(extended["outputs"], extended["inputs"].sum("input"))
    strata = np.floor((extended["inputs"].values - [0, 10]) / [1, 10] * n)
    # On each axis, every new run is in a separate stratum that no original run occupies.
    for column in strata.T:
        assert len(set(column[12:]) & set(range(n)) - set(column[:12])) == n - 12


def test_repeating_an_earlier_n_returns_its_runs_and_leaves_the_store_unmodified(store):
    results = {n: run_campaign(store, n) for n in (5, 10, 23)}
    original_bytes = store.read_bytes()
    for n, expected in results.items():
        xr.testing.assert_identical(run_campaign(store, n), expected)
    with pytest.raises(ValueError, match="has 5 runs, so n must be at least that, not 4"):
        run_campaign(store, 4)
    with pytest.raises(ValueError, match="another simulator"):
        run_campaign(store, 30, lambda a, b: a - b)
    with pytest.raises(ValueError, match="differs in random_seed"):
        run_campaign(store, 30, random_seed=2)
    assert store.read_bytes() == original_bytes


def test_an_interrupted_extension_resumes_with_the_stored_seed(store, tmp_path):
    calls = []

    def interrupt_fourth_run(a, b):
        calls.append(a)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return a + b

    run_campaign(store, 6)
    uninterrupted_store = shutil.copy(store, tmp_path / "copy.db")
    with pytest.raises(KeyboardInterrupt, match="9 of 12 runs are in"):
        run_campaign(store, 12, interrupt_fourth_run, verify_simulator=False, random_seed=None)
    xr.testing.assert_identical(run_campaign(store, 12), run_campaign(uninterrupted_store, 12))


@pytest.mark.filterwarnings("ignore:.* runs failed")
def test_retrying_a_failed_hypercube_keeps_the_runs_that_were_added(store):
    hypercube_values = run_campaign(None, 2)["inputs"].values[:, 0]

    def fail_in_hypercube(a, b):
        return np.nan if a in hypercube_values else a + b

    with pytest.raises(bmc.SimulatorError):
        run_campaign(store, 2, fail_in_hypercube)
    run_campaign(store, 6, fail_in_hypercube)
    run_campaign(store, 2)
    assert not run_campaign(store, 6, lambda a, b: 1 / 0, verify_simulator=False)["failed"].any()


@pytest.mark.parametrize("name", ["store_1.db", "store_2.db"])
def test_a_store_of_each_released_format_is_extended(name, tmp_path):
    path = shutil.copy(ROOT / "tests" / "stored" / name, tmp_path)
    options = {"x": {"x": [1.0, 2.0]}, "store": path, "random_seed": 1, "progressbar": False}
    stored, extended, reopened = (
        bmc.run_design(lambda x, k: k * x, {"k": (0, 1)}, n, **options) for n in (5, 10, 10)
    )
    xr.testing.assert_identical(extended.isel(run=slice(5)), stored)
    xr.testing.assert_identical(reopened, extended)
    assert sorted(np.floor(10 * extended["inputs"].values[:, 0])) == list(range(10))


@pytest.mark.parametrize("input_count", [2, 3, 6])
def test_added_points_fill_gaps_better_than_a_second_hypercube(input_count):
    existing = qmc.LatinHypercube(input_count, optimization="random-cd", rng=0).random(30)
    probes = qmc.Sobol(input_count, rng=0).random(4_096)

    def compute_mean_gap(added_points):
        return KDTree(np.vstack([existing, added_points])).query(probes)[0].mean()

    added = draw_additional_points(existing, 30, np.random.default_rng(0))
    hypercubes = [qmc.LatinHypercube(input_count, rng=seed).random(30) for seed in range(1, 21)]
    assert compute_mean_gap(added) < min(map(compute_mean_gap, hypercubes))
    assert pdist(np.vstack([existing, added])).min() > 0.9 * pdist(existing).min() / 2


def test_an_extended_store_keeps_the_digest_of_its_external_program(store):
    def simulator(a, b):
        return a + b

    simulator.source_digest = "original"
    for n in (3, 6):
        run_campaign(store, n, simulator)
    simulator.source_digest = "edited"
    with pytest.raises(ValueError, match="another command or other templates"):
        run_campaign(store, 6, simulator)
