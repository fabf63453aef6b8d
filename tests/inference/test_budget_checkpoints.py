"""A budgeted fit on an executor, and one that is continued or killed, loses no run."""

import os
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
from budget_problems import (
    assert_accurate,
    compute_rise_moments,
    declare_rise_model,
    record_calls,
    simulate_rise,
)
from reference import make_black_box, sample_quietly

import bmc_pymc as bmc

KILLED_SCRIPT = """
import os, signal, sys
from budget_problems import *
from reference import sample_quietly

finished_rates = None

def simulate_response(x, level, rate):
    if finished_rates is not None:
        if len(finished_rates) == 15:
            print(*finished_rates, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        finished_rates.append(float(rate))
    return simulate_rise(x, level, rate)

model = declare_rise_model(make_black_box(simulate_response))
finished_rates = []
sample_quietly(model, max_calls=100, checkpoint=sys.argv[1])
"""


def test_larger_budget_continues_from_every_run(tmp_path):
    simulator = record_calls(simulate_rise)
    model = declare_rise_model(simulator)
    simulator.calls.clear()
    options = {"checkpoint": tmp_path / "calls.db", "cores": 1}
    with pytest.warns(bmc.ConvergenceWarning, match="increase max_calls=10"):
        first = sample_quietly(model, max_calls=10, **options)
    assert first.posterior.attrs["converged"] == 0
    assert len(simulator.calls) == first.posterior.attrs["simulator_calls"] == 10
    assert np.isfinite(first.posterior.attrs["surrogate_error"])

    second = sample_quietly(model, max_calls=100, **options)
    assert_accurate(second, compute_rise_moments())
    assert len(simulator.calls) == second.posterior.attrs["simulator_calls"]
    assert set(first.simulator_runs["rate"].values) < set(second.simulator_runs["rate"].values)
    # The one repeated call verifies that the simulator is unchanged.
    assert (
        len({(call["level"], call["rate"]) for call in simulator.calls}) == len(simulator.calls) - 1
    )

    changed = make_black_box(lambda x, level, rate: 1.01 * simulate_rise(x, level, rate))
    with pytest.raises(ValueError, match="differs in its simulator"):
        sample_quietly(declare_rise_model(changed), max_calls=100, **options)
    with pytest.raises(ValueError, match="differs in its random_seed"):
        sample_quietly(model, random_seed=2, max_calls=100, **options)


@pytest.mark.broad
def test_killed_process_loses_no_finished_run(tmp_path):
    path = tmp_path / "calls.db"
    directory = Path(__file__).parent
    search_path = os.pathsep.join(map(str, [directory, directory.parent, directory.parents[1]]))
    process = subprocess.run(
        [sys.executable, "-c", KILLED_SCRIPT, path],
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == -signal.SIGKILL, process.stderr
    finished_rates = list(map(float, process.stdout.split()))

    simulator = record_calls(simulate_rise)
    model = declare_rise_model(simulator)
    simulator.calls.clear()
    idata = sample_quietly(model, max_calls=100, checkpoint=path, cores=1)
    assert_accurate(idata, compute_rise_moments())
    assert idata.simulator_runs["rate"].values[:15].tolist() == finished_rates
    assert len(simulator.calls) == idata.posterior.attrs["simulator_calls"] - 15


@pytest.mark.broad
def test_killed_worker_loses_no_run(tmp_path):
    marker_path = tmp_path / "killed"
    parent_id = os.getpid()

    def simulate_response(x, level, rate):
        if os.getpid() != parent_id and not marker_path.exists():
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return float(level) * (1 - np.exp(-rate * x))

    model = declare_rise_model(simulate_response)
    with (
        ProcessPoolExecutor(2, get_context("spawn")) as executor,
        pytest.warns(UserWarning, match="a worker died"),
    ):
        idata = sample_quietly(model, max_calls=100, executor=executor, cores=1)
    assert_accurate(idata, compute_rise_moments())
    assert idata.posterior.attrs["simulator_failures"] == 0


@pytest.mark.broad
def test_batches_fill_the_executor():
    thread_ids = set()

    def simulate_response(x, level, rate):
        thread_ids.add(threading.get_ident())
        return simulate_rise(x, level, rate)

    simulator = record_calls(simulate_response)
    model = declare_rise_model(simulator)
    thread_ids.clear()
    with ThreadPoolExecutor(8) as executor:
        idata = sample_quietly(model, max_calls=120, executor=executor, cores=1)
    assert_accurate(idata, compute_rise_moments())
    batch_sizes = np.bincount(idata.simulator_runs["run_batch"])
    assert batch_sizes[0] == batch_sizes[-1] == 8
    assert thread_ids and threading.get_ident() not in thread_ids


def test_exception_in_a_batch_keeps_the_other_calls(tmp_path):
    def simulate_response(x, level, rate):
        if len(simulator.calls) == 5:
            raise ZeroDivisionError("singular matrix")
        return simulate_rise(x, level, rate)

    simulator = record_calls(simulate_response)
    model = declare_rise_model(simulator)
    simulator.calls.clear()
    path = tmp_path / "calls.db"
    with ThreadPoolExecutor(1) as executor, pytest.raises(bmc.SimulatorError, match="singular"):
        sample_quietly(model, max_calls=100, executor=executor, checkpoint=path)
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT COUNT(*) FROM calls").fetchone() == (7,)
