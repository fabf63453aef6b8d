"""Corruption, format detection, migration and locking of the SQLite files, on synthetic runs."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import warnings
from contextlib import closing

import numpy as np
import pytest
import xarray as xr
from conftest import skip_or_fail
from reference import ROOT, sample_quietly, simulate_line
from test_stored import STORED_DIRECTORY, declare_black_box_model, run_stored_design

import bmc_pymc as bmc
from bmc_pymc.core import database, lease

RUN_COUNT = 40
# Resuming a store repeats one of its runs.
VERIFICATION_RUN_COUNT = 1
# SQLite's default page size.
PAGE_BYTES = 4096
GRID = np.linspace(1, 2, 40)


class CountingSimulator:
    def __init__(self):
        self.call_count = 0

    def __call__(self, time, rate):
        self.call_count += 1
        return np.sin(rate * time) + 2


def run_campaign(store, simulator=None):
    options = {"x": {"time": GRID}, "random_seed": 3, "progressbar": False}
    simulator = simulator or CountingSimulator()
    return bmc.run_design(simulator, {"rate": (1, 3)}, RUN_COUNT, store=store, **options)


def execute_sql(path, statement):
    with closing(sqlite3.connect(path, autocommit=True)) as connection:
        return connection.execute(statement).fetchall()


def truncate_content(content, rng):
    return content[: rng.integers(len(content))]


def zero_block(content, rng):
    start = rng.integers(len(content))
    block = content[start : start + rng.choice([8, 512, PAGE_BYTES])]
    return content[:start] + bytes(len(block)) + content[start + len(block) :]


def flip_bit(content, rng):
    damaged = bytearray(content)
    # Half of the flips are in the header of a page, where SQLite's own structure is.
    page_start = PAGE_BYTES * rng.integers(len(content) // PAGE_BYTES)
    damaged[page_start + rng.integers(rng.choice([120, PAGE_BYTES]))] ^= 1 << rng.integers(8)
    return bytes(damaged)


@pytest.fixture(scope="module")
def intact_store(tmp_path_factory):
    """Return the runs of a complete campaign, and the bytes of its store."""
    path = tmp_path_factory.mktemp("store") / "intact.db"
    return run_campaign(path), path.read_bytes()


@pytest.mark.parametrize("trial_count", [30, pytest.param(500, marks=pytest.mark.long)])
@pytest.mark.parametrize("damage_content", [truncate_content, zero_block, flip_bit])
def test_damaged_store_is_repaired_or_refused(damage_content, trial_count, intact_store, tmp_path):
    expected, content = intact_store
    rng = np.random.default_rng(0)
    repair_count = 0
    for trial in range(trial_count):
        path = tmp_path / f"{trial}.db"
        damaged = damage_content(content, rng)
        path.write_bytes(damaged)
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                runs = run_campaign(path, simulator := CountingSimulator())
            except ValueError as error:
                assert str(path) in str(error)
                assert path.read_bytes() == damaged
                continue
        xr.testing.assert_identical(runs, expected)
        if simulator.call_count > VERIFICATION_RUN_COUNT:
            assert f"{path} was damaged" in str(caught[0].message)
            repair_count += 1
        with warnings.catch_warnings(action="error"):
            xr.testing.assert_identical(run_campaign(path), expected)
    assert repair_count >= trial_count // 4


def test_repair_keeps_the_intact_runs(intact_store, tmp_path):
    expected, content = intact_store
    path = tmp_path / "runs.db"
    path.write_bytes(content[:-50])
    with pytest.warns(UserWarning, match="39 of 40 runs are intact"):
        runs = run_campaign(path, simulator := CountingSimulator())
    xr.testing.assert_identical(runs, expected)
    assert simulator.call_count == VERIFICATION_RUN_COUNT + 1


def test_runs_after_a_zeroed_page_are_kept(intact_store, tmp_path):
    expected, content = intact_store
    path = tmp_path / "runs.db"
    path.write_bytes(content[: 4 * PAGE_BYTES] + bytes(PAGE_BYTES) + content[5 * PAGE_BYTES :])
    with pytest.warns(UserWarning, match="was damaged"):
        runs = run_campaign(path, simulator := CountingSimulator())
    xr.testing.assert_identical(runs, expected)
    assert simulator.call_count <= VERIFICATION_RUN_COUNT + PAGE_BYTES // GRID.nbytes


@pytest.mark.parametrize("is_truncated", [True, False])
def test_damaged_checkpoint_gives_the_same_draws(is_truncated, tmp_path):
    model = declare_black_box_model()
    expected = sample_quietly(model, checkpoint=tmp_path / "intact.db", cores=1)
    execute_sql(tmp_path / "intact.db", "VACUUM")  # Damage to a free page would be harmless.
    content = (tmp_path / "intact.db").read_bytes()
    middle = len(content) // 2
    damaged = content[:middle]
    if not is_truncated:
        damaged += bytes(2 * PAGE_BYTES) + content[middle + 2 * PAGE_BYTES :]
    path = tmp_path / "damaged.db"
    path.write_bytes(damaged)
    with pytest.warns(UserWarning, match="damaged.db was damaged"):
        resumed = sample_quietly(model, checkpoint=path, cores=1)
    xr.testing.assert_equal(resumed.posterior, expected.posterior)


@pytest.mark.parametrize("missing_byte_count", [1, 50, PAGE_BYTES])
def test_truncated_files_of_format_1_are_refused(missing_byte_count, tmp_path):
    path = tmp_path / "short.db"
    path.write_bytes((STORED_DIRECTORY / "store_1.db").read_bytes()[:-missing_byte_count])
    with pytest.raises(ValueError, match=r"short\.db is damaged"):
        run_stored_design(simulate_line, path)
    path.write_bytes((STORED_DIRECTORY / "checkpoint_1.db").read_bytes()[:-missing_byte_count])
    with pytest.raises(ValueError, match=r"short\.db is damaged"):
        sample_quietly(declare_black_box_model(), checkpoint=path)


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE design SET points = zeroblob(40)",
        "UPDATE runs SET output = zeroblob(16) WHERE run = 0",
        "UPDATE runs SET output = zeroblob(8) WHERE run = 0",
    ],
)
def test_zeroed_values_in_a_store_of_format_1_are_refused(statement, tmp_path):
    execute_sql(path := shutil.copy(STORED_DIRECTORY / "store_1.db", tmp_path), statement)
    with pytest.raises(ValueError, match=r"store_1\.db .*is damaged"):
        run_stored_design(simulate_line, path)


def test_flipped_bit_in_a_checkpoint_of_format_1_is_refused(tmp_path):
    content = bytearray((STORED_DIRECTORY / "checkpoint_1.db").read_bytes())
    # This offset is in the data of the last array, after its 128-byte NPY header.
    content[content.rindex(b"\x93NUMPY") + 130] ^= 1
    path = tmp_path / "flipped.db"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"flipped\.db is damaged"):
        sample_quietly(declare_black_box_model(), checkpoint=path)


def test_store_of_format_1_is_migrated_at_the_first_write(tmp_path):
    path = shutil.copy(STORED_DIRECTORY / "store_1.db", tmp_path)
    expected = run_stored_design(simulate_line, path)
    execute_sql(path, "DELETE FROM runs WHERE run = 4")
    execute_sql(path, "CREATE TABLE notes AS SELECT 'mesh 2' AS note")
    query = "SELECT run, output, ndim, reason, seconds FROM runs WHERE run < 4"
    original_rows = execute_sql(path, query)
    for _ in range(2):
        with warnings.catch_warnings(action="error"):
            xr.testing.assert_identical(run_stored_design(simulate_line, path), expected)
    assert execute_sql(path, "PRAGMA user_version") == [(2,)]
    assert execute_sql(path, query) == original_rows
    assert execute_sql(path, "SELECT note FROM notes") == [("mesh 2",)]


def test_checkpoint_of_format_1_is_migrated_at_the_first_write(tmp_path):
    path = shutil.copy(STORED_DIRECTORY / "checkpoint_1.db", tmp_path)
    execute_sql(path, "DELETE FROM steps WHERE number > 10")
    query = "SELECT facts FROM run"  # The JSON metadata that identifies the sampling run.
    original_rows = execute_sql(path, query)
    migrated_result = sample_quietly(declare_black_box_model(), checkpoint=path)
    assert execute_sql(path, "PRAGMA user_version") == [(2,)]
    assert execute_sql(path, query) == original_rows
    xr.testing.assert_equal(
        sample_quietly(declare_black_box_model(), checkpoint=path).posterior,
        migrated_result.posterior,
    )


@pytest.mark.parametrize("kind", ["store", "checkpoint"])
def test_files_of_other_formats_are_refused_and_unmodified(kind, tmp_path):
    for size in (0, 1, 100, 5000):
        (tmp_path / f"{size}.txt").write_bytes(b"x" * size)
    execute_sql(tmp_path / "no_tables.db", "PRAGMA user_version = 1")
    execute_sql(tmp_path / "similar.db", "CREATE TABLE run (facts TEXT NOT NULL)")
    shutil.copy(
        STORED_DIRECTORY / ("checkpoint_2.db" if kind == "store" else "store_2.db"), tmp_path
    )
    paths = [*tmp_path.iterdir(), tmp_path / "lab", tmp_path]
    # An unrelated file has the name that SQLite would give to the rollback journal of "lab".
    (tmp_path / "lab-journal").write_text("Monday: calibrated the load cell")
    original = {path: path.read_bytes() for path in tmp_path.iterdir()}
    model = declare_black_box_model()
    for path in paths:
        with pytest.raises(ValueError, match="give another path"):
            if kind == "store":
                run_stored_design(simulate_line, path)
            else:
                sample_quietly(model, checkpoint=path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original


def test_log_of_a_deleted_store_is_not_applied_to_a_new_one(tmp_path):
    def copy_log(x, k):
        if (tmp_path / "old.db-wal").exists():
            shutil.copy(tmp_path / "old.db-wal", tmp_path / "new.db-wal")
        return 5 * k * x

    run_stored_design(copy_log, tmp_path / "old.db")
    assert (tmp_path / "new.db-wal").exists()
    runs = run_stored_design(simulate_line, tmp_path / "new.db")
    np.testing.assert_allclose(runs["outputs"], runs["inputs"].values * [1, 2])


def test_process_that_lost_its_lease_stops_writing(tmp_path, monkeypatch):
    def remove_lease(x, k):
        for path in tmp_path.glob("*-lease-*"):
            path.unlink()
        return k * x

    monkeypatch.setattr(database, "supports_posix_locks", lambda path: False)
    with pytest.raises(ValueError, match="in use by another campaign"):
        run_stored_design(remove_lease, tmp_path / "runs.db")
    assert execute_sql(tmp_path / "runs.db", "SELECT count(*) FROM runs") == [(0,)]


# An LD_PRELOAD library under which every POSIX lock request fails with ENOLCK.
FAILING_FCNTL_SOURCE = """
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

int fcntl(int descriptor, int command, ...) {
    va_list arguments;
    va_start(arguments, command);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (command == F_GETLK || command == F_SETLK || command == F_SETLKW) {
        errno = ENOLCK;
        return -1;
    }
    return syscall(SYS_fcntl, descriptor, command, argument);
}
int fcntl64(int descriptor, int command, ...) __attribute__((alias("fcntl")));
"""
# Checks that SQLite's own locks fail under that library, and that checkpoints and stores work
# nevertheless. It then holds the lease of runs.db, and blocks in the simulator after 30 runs.
LEASE_OWNER_SCRIPT = """
import ctypes, sqlite3, pytest
from test_database import *

with pytest.raises(sqlite3.OperationalError):
    execute_sql("control.db", "CREATE TABLE control (value)")
sample_quietly(declare_black_box_model(), checkpoint="checkpoint.db", cores=1)
sample_quietly(declare_black_box_model(), checkpoint="checkpoint.db", cores=1)
run_stored_design(simulate_line, shutil.copy(STORED_DIRECTORY / "store_1.db", "."))
with closing(sqlite3.connect("file:checkpoint.db?vfs=unix-dotfile", uri=True)) as connection:
    connection.execute("SELECT facts FROM run")

simulator = CountingSimulator()
def block_at_run_30(time, rate):
    if simulator.call_count == 30:
        print("blocked", flush=True)
        ctypes.PyDLL(None).sleep(600)  # Holds the GIL, as a compiled solver does.
    return simulator(time, rate)
run_campaign("runs.db", block_at_run_30)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses LD_PRELOAD")
def test_lease_excludes_other_processes_until_its_owner_is_killed(
    intact_store, tmp_path, monkeypatch
):
    compiler = shutil.which("gcc") or skip_or_fail("gcc")
    library = tmp_path / "no_locks.so"
    command = [compiler, "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=FAILING_FCNTL_SOURCE, text=True, check=True)
    search_path = os.pathsep.join([str(ROOT), str(ROOT / "tests"), str(ROOT / "tests" / "core")])
    environment = os.environ | {"LD_PRELOAD": str(library), "PYTHONPATH": search_path}
    monkeypatch.setattr(database, "supports_posix_locks", lambda path: False)
    with subprocess.Popen(
        [sys.executable, "-c", LEASE_OWNER_SCRIPT],
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
    ) as owner:
        try:
            assert owner.stdout.readline() == b"blocked\n"
            with pytest.raises(ValueError, match="in use by another campaign"):
                run_campaign(tmp_path / "runs.db")
        finally:
            owner.send_signal(signal.SIGKILL)
    assert len(list(tmp_path.glob("*-lease-*"))) == 1
    monkeypatch.setattr(lease, "TIMEOUT_SECONDS", 1.0)
    runs = run_campaign(tmp_path / "runs.db", simulator := CountingSimulator())
    xr.testing.assert_identical(runs, intact_store[0])
    assert simulator.call_count == VERIFICATION_RUN_COUNT + RUN_COUNT - 30
    assert [path.name for path in tmp_path.glob("runs.db*")] == ["runs.db"]
