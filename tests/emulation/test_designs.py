"""`run_design`: the design, failed runs, the store, and campaigns whose processes are killed.

Simulators are closures, so that workers need import neither this file nor the library.
"""

import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import qmc

import bmc_pymc as bmc

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
RANGES = {"a": (0, 1), "b": (10, 20)}
TIME_GRID = {"time": np.linspace(0, 1, 4)}
# A Latin hypercube of this size has one run with `a` in each twelfth of (0, 1).
RUN_COUNT = 12
# Resuming a store repeats one of its runs.
VERIFICATION_RUN_COUNT = 1


def run_campaign(simulator, ranges=RANGES, n=RUN_COUNT, **options):
    return bmc.run_design(
        simulator, ranges, n, **{"random_seed": 1, "progressbar": False} | options
    )


def create_process_pool(method="fork", **options):
    return ProcessPoolExecutor(2, multiprocessing.get_context(method), **options)


def make_logging_simulator(directory, before_run=lambda a: None):
    """Return a simulator that appends the `a` of each finished run to a file in `directory`."""

    def simulator(a, b):
        before_run(a)
        with (directory / "finished").open("a") as log:
            log.write(f"{a!r}\n")
        return a + b

    return simulator


def count_finished_runs(directory):
    """Return the number of times that each value of `a` appears in the log."""
    log = directory / "finished"
    return Counter(map(float, log.read_text().split() if log.exists() else ()))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def expected():
    """The result of an uninterrupted serial campaign of the simulator `a + b`."""
    return run_campaign(lambda a, b: a + b)


@pytest.fixture(scope="module")
def dask_client():
    distributed = pytest.importorskip("distributed")
    settings = {
        "distributed.scheduler.allowed-failures": 0,
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
    }
    with (
        pytest.importorskip("dask").config.set(settings),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.parametrize("n", [1, 30, 5000])
def test_each_stratum_of_each_range_contains_one_run(n):
    runs = run_campaign(lambda b, a, /, c=2: c * a + b, n=n)
    a, b = runs["inputs"].T
    assert sorted(np.floor(a.values * n)) == list(range(n))
    assert sorted(np.floor((b.values - 10) / 10 * n)) == list(range(n))
    assert runs["outputs"].dims == ("run",)
    np.testing.assert_array_equal(runs["outputs"], 2 * a + b)


def test_a_small_design_is_more_uniform_than_unoptimized_hypercubes():
    points = run_campaign(lambda **inputs: 0, dict.fromkeys("abc", (0, 1)), 30)["inputs"].values
    unoptimized_discrepancies = [
        qmc.discrepancy(qmc.LatinHypercube(3, rng=seed).random(30)) for seed in range(20)
    ]
    assert qmc.discrepancy(points) < min(unoptimized_discrepancies)


def test_the_simulator_may_modify_or_omit_its_grid_argument():
    def modify_grid_in_place(time, a, b):
        time *= a
        return time + b

    runs = run_campaign(modify_grid_in_place, x=TIME_GRID)
    assert runs["outputs"].dims == ("run", "time")
    xr.testing.assert_identical(
        runs, run_campaign(lambda a, b: TIME_GRID["time"] * a + b, x=TIME_GRID)
    )
    assert run_campaign(lambda a, b: [a, b, a])["outputs"].sizes == {"run": RUN_COUNT, "point": 3}


@pytest.mark.parametrize(
    "container", [dict, pd.Series, lambda features: [features["peak"], features["rise"]]]
)
def test_features_are_matched_by_label(container):
    runs = run_campaign(
        lambda a, b: container({"rise": b, "peak": a}), x={"feature": pd.Index(["peak", "rise"])}
    )
    np.testing.assert_array_equal(runs["outputs"].sel(feature=["peak", "rise"]), runs["inputs"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"simulator": lambda a, b, time: 0}, "nothing supplies 'time'"),
        ({"simulator": lambda a: 0}, "ranges has 'b'"),
        ({"simulator": 3}, "must be a function"),
        ({"ranges": {}}, "ranges must be a dict"),
        *[
            ({"ranges": {"a": invalid}}, "range of 'a'")
            for invalid in [(1, 1), (0, np.inf), 3, (0, 1, 2)]
        ],
        *[({"n": invalid}, "n must be") for invalid in [0, 2.5, True]],
        ({"x": np.arange(3)}, "one entry"),
        ({"x": {"a": [1]}}, "cannot be called 'a'"),
        ({"x": {"t": [[1]]}}, "1-D"),
        ({"x": {"t": [np.nan]}}, "finite"),
        ({"x": {"t": [1, 1]}}, "more than once"),
        ({"random_seed": -1}, "random_seed"),
        ({"executor": 2}, "get_executor"),
    ],
)
def test_invalid_arguments_raise_before_a_store_is_created(overrides, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        run_campaign(**{"simulator": lambda a, b: 0, "store": tmp_path / "runs.db"} | overrides)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("get_invalid_output", "x", "reason"),
    [
        (lambda: 1 / 0, TIME_GRID, "ZeroDivisionError: division by zero (in <lambda>, line"),
        (lambda: sys.exit("mesh\0\udcff"), TIME_GRID, "SystemExit: mesh"),
        (lambda: [1, 2, 3, np.nan], TIME_GRID, "non-finite"),
        (lambda: np.ma.masked_less(np.arange(4), 1), TIME_GRID, "non-finite"),
        (lambda: None, TIME_GRID, "NoneType"),
        (lambda: np.ones(4) * 1j, TIME_GRID, "complex"),
        (lambda: np.ones(3), TIME_GRID, "shape (3,)"),
        (lambda: {"p": 1}, {"feature": list("pqrs")}, "labels ['p']"),
        (lambda: np.ones(3), None, "where other runs returned (4,)"),
        (lambda: np.ones((2, 2)), None, "shape (2, 2)"),
    ],
)
def test_a_failed_run_is_recorded_with_its_reason(get_invalid_output, x, reason, tmp_path):
    with pytest.warns(UserWarning, match="3 of 12 runs failed") as caught_warnings:
        runs = run_campaign(
            lambda a, b: get_invalid_output() if a < 0.25 else np.full(4, b),
            x=x,
            store=tmp_path / "runs.db",
        )
    assert len(caught_warnings) == 1
    is_failed = runs["inputs"].values[:, 0] < 0.25
    np.testing.assert_array_equal(runs["failed"], is_failed)
    assert (np.isnan(runs["outputs"].values.T) == is_failed).all()
    assert [reason in text for text in runs["reason"].values] == list(is_failed)
    runs.to_netcdf(tmp_path / "runs.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "runs.nc"), runs)


def test_infinite_outputs_keep_their_sign_and_are_excluded_from_an_emulator(tmp_path):
    def simulate(a, b):
        return [np.inf, -np.inf, b] if a < 0.25 else [a, a, b]

    store = tmp_path / "runs.db"
    runs = run_campaign(simulate, store=store)
    np.testing.assert_array_equal(
        runs["outputs"], [simulate(*point) for point in runs["inputs"].values]
    )
    assert not runs["failed"].any()
    xr.testing.assert_identical(run_campaign(simulate, store=store), runs)
    with pytest.warns(UserWarning, match="3 of 12 runs have outputs that are not finite"):
        bmc.Emulator.fit(runs["inputs"], runs["outputs"], random_seed=1, progressbar=False)


def test_a_stored_infinite_output_is_verified_by_its_sign(tmp_path):
    store = tmp_path / "runs.db"
    for _ in range(2):
        run_campaign(lambda a, b: np.inf, store=store)
    with pytest.raises(ValueError, match="another simulator"):
        run_campaign(lambda a, b: -np.inf, store=store)


def test_a_simulator_that_always_fails_warns_early_and_its_runs_are_retried(tmp_path, expected):
    with (
        pytest.warns(UserWarning, match="first 10 runs .* KeyError: 'typo'"),
        pytest.raises(bmc.SimulatorError, match=r"all 12 runs failed.* a=0\..* KeyError: 'typo'"),
    ):
        run_campaign(lambda a, b: {}["typo"], store=tmp_path / "runs.db")
    xr.testing.assert_identical(
        run_campaign(lambda a, b: a + b, store=tmp_path / "runs.db"), expected
    )


def test_failed_runs_are_retried_only_after_deletion(tmp_path, expected):
    store = tmp_path / "runs.db"
    for simulator in (lambda a, b: np.nan if a < 0.25 else a + b), make_logging_simulator(tmp_path):
        with pytest.warns(UserWarning, match="3 of 12"):
            run_campaign(simulator, store=store)
    assert count_finished_runs(tmp_path).total() == VERIFICATION_RUN_COUNT
    with closing(sqlite3.connect(store)) as database, database:
        database.execute("DELETE FROM runs WHERE reason != ''")
    xr.testing.assert_identical(
        run_campaign(make_logging_simulator(tmp_path), store=store), expected
    )
    assert count_finished_runs(tmp_path).total() == 3 + 2 * VERIFICATION_RUN_COUNT


@pytest.mark.parametrize("seed", [None, 1])
def test_a_rerun_uses_the_stored_points(seed, tmp_path, monkeypatch, capsys):
    first = run_campaign(
        make_logging_simulator(tmp_path), store=tmp_path / "runs.db", random_seed=seed
    )
    monkeypatch.delattr(qmc, "LatinHypercube")
    resumed = run_campaign(
        make_logging_simulator(tmp_path),
        store=tmp_path / "runs.db",
        random_seed=None,
        progressbar=True,
    )
    xr.testing.assert_identical(resumed, first)
    assert count_finished_runs(tmp_path).total() == RUN_COUNT + VERIFICATION_RUN_COUNT
    assert "12/12" in capsys.readouterr().err


@pytest.mark.parametrize(
    "overrides",
    [{"ranges": RANGES | {"a": (0, 2)}}, {"n": 11}, {"x": TIME_GRID}, {"random_seed": 2}],
)
def test_a_store_of_another_design_is_refused_and_unmodified(overrides, tmp_path):
    store = tmp_path / "runs.db"
    run_campaign(lambda a, b: a, store=store)
    original_bytes = store.read_bytes()
    with pytest.raises(
        ValueError, match=f"another design, which differs in {next(iter(overrides))}[;:]"
    ):
        run_campaign(lambda a, b: a, store=store, **overrides)
    assert store.read_bytes() == original_bytes


@pytest.mark.parametrize("content", [b"\n", b"a,b\n" * 500, "CREATE TABLE design (facts, points)"])
def test_a_file_that_is_not_a_store_is_refused_and_unmodified(content, tmp_path):
    store = tmp_path / "runs.db"
    if isinstance(content, bytes):
        store.write_bytes(content)
    else:
        with closing(sqlite3.connect(store)) as database:
            database.execute(content)
    original_bytes = store.read_bytes()
    with pytest.raises(ValueError, match="a store of runs"):
        run_campaign(lambda a, b: a, store=store)
    assert store.read_bytes() == original_bytes
    assert list(tmp_path.iterdir()) == [store]


def test_a_store_in_use_or_of_a_later_format_is_refused(tmp_path):
    store = tmp_path / "runs.db"
    with pytest.raises(bmc.SimulatorError, match="in use by another campaign"):
        run_campaign(lambda a, b: run_campaign(lambda a, b: a, n=1, store=store), n=1, store=store)
    with closing(sqlite3.connect(store)) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(ValueError, match="has format 3"):
        run_campaign(lambda a, b: a, n=1, store=store)


@pytest.mark.filterwarnings("ignore:3 of 12 runs failed")
@pytest.mark.parametrize("executor_kind", ["threads", "fork", "spawn", "dask"])
def test_the_result_is_the_same_on_every_executor(executor_kind, request):
    def simulator(time, a, b):
        # The three runs with `a` below 0.25 raise ZeroDivisionError.
        return np.exp(-a * time) * (b / int(a > 0.25))

    if executor_kind == "dask":
        runs = run_campaign(
            simulator, x=TIME_GRID, executor=request.getfixturevalue("dask_client").get_executor()
        )
    else:
        with (
            ThreadPoolExecutor(2)
            if executor_kind == "threads"
            else create_process_pool(executor_kind) as pool
        ):
            runs = run_campaign(simulator, x=TIME_GRID, executor=pool)
    xr.testing.assert_identical(runs, run_campaign(simulator, x=TIME_GRID))


def test_a_worker_does_not_import_the_library():
    with create_process_pool("spawn") as pool:
        runs = run_campaign(lambda a, b: "bmc_pymc" in sys.modules, executor=pool)
    assert not runs["outputs"].any()


def test_only_processes_need_a_simulator_that_can_be_pickled(expected):
    # The simulators below refer to this lock only because a lock cannot be pickled.
    lock = threading.Lock()
    with (
        create_process_pool() as pool,
        pytest.raises(TypeError, match="cannot be sent to a worker"),
    ):
        run_campaign(lambda a, b: lock and a + b, executor=pool)
    with ThreadPoolExecutor(2) as pool:
        xr.testing.assert_identical(
            run_campaign(lambda a, b: lock and a + b, executor=pool), expected
        )


@pytest.mark.parametrize("executor_kind", ["fork", "dask"])
def test_only_the_run_that_always_kills_its_worker_fails(executor_kind, expected, request):
    def simulator(a, b):
        return os.kill(os.getpid(), signal.SIGKILL) if a < 1 / RUN_COUNT else a + b

    with create_process_pool() as pool, pytest.warns(UserWarning) as caught_warnings:
        executor = (
            pool
            if executor_kind == "fork"
            else request.getfixturevalue("dask_client").get_executor()
        )
        runs = run_campaign(simulator, executor=executor)
    is_crashing = expected["inputs"].values[:, 0] < 1 / RUN_COUNT
    assert ["killed its worker" in reason for reason in runs["reason"].values] == list(is_crashing)
    xr.testing.assert_identical(runs.isel(run=~is_crashing), expected.isel(run=~is_crashing))
    assert any("broke the process pool" in str(warning.message) for warning in caught_warnings) == (
        executor_kind == "fork"
    )


@pytest.mark.filterwarnings("ignore:a worker died")
@pytest.mark.parametrize("executor_kind", ["fork", "dask"])
def test_killing_a_worker_loses_no_finished_run(executor_kind, tmp_path, expected, request):
    client = request.getfixturevalue("dask_client") if executor_kind == "dask" else None

    def block_worker(a):
        with suppress(FileNotFoundError):
            if (tmp_path / "finished").read_text().count("\n") >= 4 and not resume_flag.exists():
                (tmp_path / f"{os.getpid()}.stalled").touch()
                time.sleep(120)

    def kill_blocked_workers():
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.stalled"))) == 2)
            # Dask would repeat any run whose result it still held.
            wait_until(lambda: not client or not any(client.has_what().values()))
        finally:
            resume_flag.touch()
            for file in list(tmp_path.glob("*.stalled"))[: 2 if client else 1]:
                os.kill(int(file.stem), signal.SIGKILL)

    resume_flag = tmp_path / "resume"
    with create_process_pool() as pool, ThreadPoolExecutor(1) as thread:
        kill_future = thread.submit(kill_blocked_workers)
        executor = client.get_executor() if client else pool
        runs = run_campaign(
            make_logging_simulator(tmp_path, block_worker),
            executor=executor,
            store=tmp_path / "runs.db",
        )
    kill_future.result()
    xr.testing.assert_identical(runs, expected)
    assert count_finished_runs(tmp_path).total() == RUN_COUNT


def test_worker_startup_failures_are_not_recorded_as_failed_runs(tmp_path, expected):
    with (
        create_process_pool(initializer=os._exit, initargs=(1,)) as pool,
        pytest.raises(BrokenExecutor, match="die as they start"),
    ):
        run_campaign(lambda a, b: a + b, executor=pool, store=tmp_path / "runs.db")
    xr.testing.assert_identical(
        run_campaign(lambda a, b: a + b, store=tmp_path / "runs.db"), expected
    )


def test_an_interrupt_keeps_the_finished_runs(tmp_path, expected):
    def raise_interrupt(a):
        if count_finished_runs(tmp_path).total() == 5:
            raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="KeyboardInterrupt.* only the 5 of 12 runs"):
        runs = run_campaign(make_logging_simulator(tmp_path, raise_interrupt))
    xr.testing.assert_identical(runs, expected.isel(run=slice(5)))
    (tmp_path / "finished").unlink()
    with pytest.raises(KeyboardInterrupt, match="5 of 12 runs are in"):
        run_campaign(make_logging_simulator(tmp_path, raise_interrupt), store=tmp_path / "runs.db")
    xr.testing.assert_identical(
        run_campaign(make_logging_simulator(tmp_path), store=tmp_path / "runs.db"), expected
    )
    assert count_finished_runs(tmp_path).total() == RUN_COUNT + VERIFICATION_RUN_COUNT


def test_executor_shutdown_returns_the_finished_runs(tmp_path, expected):
    def shut_down_pool(a):
        if count_finished_runs(tmp_path).total() == 5:
            pool.shutdown(wait=False, cancel_futures=True)

    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="was stopped by"):
        runs = run_campaign(make_logging_simulator(tmp_path, shut_down_pool), executor=pool)
    assert 4 <= runs.sizes["run"] <= 6
    xr.testing.assert_identical(runs, expected.sel(run=runs["run"]))


CAMPAIGN_SCRIPT = """
import multiprocessing, signal, time
from concurrent.futures import ProcessPoolExecutor
import bmc_pymc as bmc

def simulator(a, b):
    if a < 1 / 12:
        time.sleep(120)
    with open("finished", "a") as log:
        log.write(f"{a!r}\\n")
    return a + b

signal.signal(signal.SIGINT, signal.default_int_handler)
with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
    bmc.run_design(
        simulator, {"a": (0, 1), "b": (10, 20)}, 12, executor=pool, store="runs.db", random_seed=1
    )
"""


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_parent_loses_no_finished_run(signal_number, tmp_path, expected):
    progress = tmp_path / "progress"
    with progress.open("w") as stderr:
        parent = subprocess.Popen(
            [sys.executable, "-c", CAMPAIGN_SCRIPT],
            cwd=tmp_path,
            stderr=stderr,
            env=os.environ | {"TQDM_MININTERVAL": "0", "TQDM_MINITERS": "1"},
            start_new_session=True,
        )
    try:
        wait_until(lambda: b"11/12" in progress.read_bytes() or parent.poll() is not None)
        os.killpg(parent.pid, signal_number)
        assert parent.wait(120) == -signal_number
    finally:
        with suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)
    assert count_finished_runs(tmp_path).total() == RUN_COUNT - 1
    xr.testing.assert_identical(
        run_campaign(make_logging_simulator(tmp_path), store=tmp_path / "runs.db"), expected
    )
    assert count_finished_runs(tmp_path).total() == RUN_COUNT + VERIFICATION_RUN_COUNT
