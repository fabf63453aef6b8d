"""Worker processes: they are never forked, are verified before use, and never outlive a run."""

import ctypes
import importlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pymc as pm
import pytest
import xarray as xr

import bmc_pymc as bmc
from bmc_pymc.declarations.roles import read_roles
from bmc_pymc.inference.samplers import pymc_processes
from bmc_pymc.simulators import workers
from bmc_pymc.simulators.black_box import CallGroup, run_locally
from bmc_pymc.simulators.user_function import UserFunction

pytestmark = pytest.mark.filterwarnings(
    "error:sampling continues in one process", "ignore::bmc_pymc.ConvergenceWarning"
)

X = np.linspace(1, 2, 6)
TASKS = [(0, {"k": np.float64(k)}) for k in range(1, 13)]
EXPECTED = np.outer(range(1, 13), X)


@pytest.fixture(autouse=True)
def start_workers_immediately(monkeypatch):
    monkeypatch.setattr(workers, "_MIN_LOCAL_DURATION", 0.0)
    monkeypatch.setattr(workers, "_MIN_BATCH_DURATION", 0.0)


@pytest.fixture
def start_chain_processes_immediately(monkeypatch):
    monkeypatch.setattr(pymc_processes, "_MIN_TIMED_DURATION", 0.02)
    monkeypatch.setattr(pymc_processes, "_STARTUP_DURATION", -np.inf)


@pytest.fixture
def import_source(tmp_path, monkeypatch):
    """Import source text as a user's module, from a directory that is added at run time."""

    def import_module(source):
        (tmp_path / "user_solver.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("user_solver")

    yield import_module
    sys.modules.pop("user_solver", None)


@pytest.fixture(scope="module")
def openmp_library(tmp_path_factory):
    """A synthetic threaded solver, whose gain is state that a call sets."""
    directory = tmp_path_factory.mktemp("openmp")
    (directory / "gain.c").write_text(
        "static int gain = 1;\n"
        "void set_gain(int value) { gain = value; }\n"
        "int get_gain(void) {\n"
        "  int total = 0;\n"
        "#pragma omp parallel for num_threads(3) reduction(+ : total)\n"
        "  for (int i = 0; i < 3; i++) total += gain;\n"
        "  return total / 3;\n"
        "}\n"
    )
    command = ["gcc", "-shared", "-fPIC", "-fopenmp", "gain.c", "-o", "gain.so"]
    if not shutil.which("gcc") or subprocess.run(command, cwd=directory).returncode:
        pytest.skip("no C compiler with OpenMP")
    return str(directory / "gain.so")


def declare_model(simulator):
    data = {"x": X, "y": 1.5 * X}
    return bmc.epistemic_model(
        simulator, data, observed="y", priors={"k": pm.Uniform.dist(0, 3)}, noise=0.2
    )


def build_call_groups(simulator, **fixed):
    roles = read_roles({"k": pm.Uniform.dist(0, 3)} | fixed, None)
    function = UserFunction(simulator, ["x"], roles, "simulator")
    return [CallGroup(function, np.arange(len(X)), 0, {"x": X}, "")]


def dispatch_tasks(simulator, **fixed):
    """Return the outputs of TASKS, of which the first runs locally and is the only probe."""
    with closing(workers.WorkerPool(2, None, None)) as dispatch:
        return np.array(list(dispatch(build_call_groups(simulator, **fixed), TASKS)))


def record_process(directory):
    (Path(directory) / f"{os.getpid()}.pid").touch()


def get_recorded_pids(directory):
    return {int(path.stem) for path in directory.glob("*.pid")}


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_workers_ran_and_exited(directory):
    worker_pids = get_recorded_pids(directory) - {os.getpid()}
    assert worker_pids
    assert not any(map(is_alive, worker_pids))


def test_openmp_simulator_runs_in_workers_that_do_not_import_pymc(openmp_library, tmp_path):
    parent_pid = os.getpid()

    def simulate(x, k):
        record_process(tmp_path)
        assert os.getpid() == parent_pid or "pytensor" not in sys.modules
        return ctypes.CDLL(openmp_library).get_gain() * k * x

    np.testing.assert_array_equal(dispatch_tasks(simulate), EXPECTED)
    assert_workers_ran_and_exited(tmp_path)


def test_worker_has_module_global_that_changed_at_run_time(import_source):
    """The cap is above the only probe, so the verification alone would not detect its absence."""
    module = import_source("CAP = 99\ndef simulate(x, k):\n    return min(float(k), CAP) * x\n")
    module.CAP = 5
    expected = np.outer(np.minimum(range(1, 13), 5), X)
    np.testing.assert_array_equal(dispatch_tasks(module.simulate), expected)


def test_worker_imports_module_that_holds_a_c_library(import_source, openmp_library, tmp_path):
    module = import_source(
        "import ctypes, os, pathlib\n"
        f"LIBRARY = ctypes.CDLL({openmp_library!r})\n"
        "def simulate(x, k):\n"
        f"    pathlib.Path({str(tmp_path)!r}, f'{{os.getpid()}}.pid').touch()\n"
        "    return LIBRARY.get_gain() * k * x\n"
    )
    np.testing.assert_array_equal(dispatch_tasks(module.simulate), EXPECTED)
    assert_workers_ran_and_exited(tmp_path)


def test_c_library_initialized_by_a_call_falls_back_to_local_calls(openmp_library):
    library = ctypes.CDLL(openmp_library)
    library.set_gain(2)
    try:
        with pytest.warns(UserWarning, match="different outputs in a worker"):
            outputs = dispatch_tasks(lambda x, k: ctypes.CDLL(openmp_library).get_gain() * k * x)
    finally:
        library.set_gain(1)
    np.testing.assert_array_equal(outputs, 2 * EXPECTED)


@pytest.mark.parametrize("fault", ["rounding", "exception", "late exception", "crash"])
def test_fault_in_workers_only_falls_back_to_local_calls(fault):
    parent_pid = os.getpid()

    def simulate(x, k):
        if os.getpid() == parent_pid or (fault == "late exception" and k < 7):
            return k * x
        if fault == "rounding":
            return k * x * (1 + 1e-12)
        if fault == "crash":
            os._exit(1)
        raise RuntimeError("no license")

    with pytest.warns(UserWarning, match="continues in one process"):
        np.testing.assert_array_equal(dispatch_tasks(simulate), EXPECTED)


def test_solver_that_repeats_to_six_digits_runs_in_workers(tmp_path):
    def simulate(x, k):
        record_process(tmp_path)
        return k * x * (1 + np.random.default_rng().uniform(0, 1e-6))

    np.testing.assert_allclose(dispatch_tasks(simulate), EXPECTED, rtol=1e-6)
    assert_workers_ran_and_exited(tmp_path)


def test_worker_calls_equal_local_calls_for_unusual_simulators():
    buffer = np.ma.zeros(len(X))

    def simulate(x, /, k, offset):
        x *= k
        buffer[:] = x + offset
        try:
            if k > 10:
                warnings.warn("step size too small", RuntimeWarning, stacklevel=1)
        except RuntimeWarning:
            buffer[0] = np.ma.masked
        return buffer

    warnings.simplefilter("error", (RuntimeWarning, BytesWarning))
    expected = list(run_locally(build_call_groups(simulate, offset=2.0), TASKS))
    assert np.isnan(expected[-1][0])
    np.testing.assert_array_equal(dispatch_tasks(simulate, offset=2.0), expected)


def test_dead_worker_is_an_error(tmp_path):
    def simulate(x, k):
        record_process(tmp_path)
        return k * x if k < 9 else os._exit(1)

    with pytest.raises(bmc.SimulatorError, match="a worker process died"):
        dispatch_tasks(simulate)
    assert_workers_ran_and_exited(tmp_path)


def test_outputs_before_the_death_of_an_executors_worker_are_kept():
    call_groups = build_call_groups(lambda x, k: k * x if k < 9 else os._exit(1))
    outputs = []
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor,
        closing(workers.WorkerPool(1, executor, None)) as dispatch,
        pytest.raises(bmc.SimulatorError, match="a worker process died"),
    ):
        outputs.extend(dispatch(call_groups, TASKS))
    np.testing.assert_array_equal(outputs, EXPECTED[[task["k"] < 9 for _, task in TASKS]])


def test_exception_in_a_worker_is_the_cause_of_the_error():
    with pytest.raises(bmc.SimulatorError, match=r"k=9\.0") as caught:
        dispatch_tasks(lambda x, k: x / int(9 - k) ** -1)  # At k = 9, `0 ** -1` raises.
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


SIGNALED_SCRIPT = """
import os, pathlib, signal, subprocess, sys, numpy as np, pymc as pm, bmc_pymc as bmc
signal.signal(signal.SIGINT, signal.default_int_handler)
bmc.simulators.workers._MIN_LOCAL_DURATION = {min_local_duration}
bmc.simulators.workers._MIN_BATCH_DURATION = 0.0
bmc.inference.samplers.pymc_processes._MIN_TIMED_DURATION = 0.0
bmc.inference.samplers.pymc_processes._STARTUP_DURATION = 0.0
parent_pid = os.getpid()
worker_calls = []

def simulate(x, k):
    if os.getpid() != parent_pid:
        worker_calls.append(k)
        if len(worker_calls) > 20:
            solver = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
            for pid in (os.getpid(), solver.pid):
                pathlib.Path(f"{{pid}}.pid").touch()
            solver.wait()
    return float(k) * x

data = dict(x=np.arange(4.0), y=np.arange(4.0))
priors = dict(k=pm.Normal.dist(1, 1))
model = bmc.epistemic_model(simulate, data, observed="y", priors=priors, noise=0.1)
try:
    bmc.sample(model, chains=2, cores=2, progressbar=False, {options})
except KeyboardInterrupt:
    pathlib.Path("interrupted").touch()
    sys.stdin.read()
"""


@pytest.mark.broad
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
@pytest.mark.parametrize(("min_local_duration", "options"), [(0, ""), (1e9, "step=pm.Metropolis")])
def test_no_process_outlives_a_signal(tmp_path, signal_name, min_local_duration, options):
    source = SIGNALED_SCRIPT.format(min_local_duration=min_local_duration, options=options)
    (tmp_path / "fit.py").write_text(source)
    with subprocess.Popen(
        [sys.executable, "fit.py"], cwd=tmp_path, stdin=subprocess.PIPE
    ) as process:
        try:
            wait_until(lambda: len(get_recorded_pids(tmp_path)) >= 2)
            process.send_signal(getattr(signal, signal_name))
            if signal_name == "SIGINT":
                wait_until((tmp_path / "interrupted").exists, timeout=30)
            wait_until(lambda: not any(map(is_alive, get_recorded_pids(tmp_path))), timeout=20)
        finally:
            process.kill()


def sample_with_step(model, step, cores):
    options = {"draws": 150, "tune": 150, "chains": 2, "random_seed": 4, "progressbar": False}
    return bmc.sample(model, step=step, cores=cores, **options).posterior


@pytest.mark.broad
@pytest.mark.usefixtures("start_chain_processes_immediately")
@pytest.mark.parametrize("step", [pm.Metropolis, pm.Slice, bmc.DRAM])
def test_pymc_chains_with_openmp_equal_sequential_chains(
    openmp_library, tmp_path, monkeypatch, step
):
    monkeypatch.setattr(workers, "_MIN_LOCAL_DURATION", np.inf)

    def simulate(x, k):
        record_process(tmp_path)
        time.sleep(2e-4)
        return ctypes.CDLL(openmp_library).get_gain() * float(k) * x

    model = declare_model(simulate)
    xr.testing.assert_equal(sample_with_step(model, step, 2), sample_with_step(model, step, 1))
    # This process, the probe's process and one process for each chain.
    assert len(get_recorded_pids(tmp_path)) == 4
    assert_workers_ran_and_exited(tmp_path)


@pytest.mark.broad
@pytest.mark.usefixtures("start_chain_processes_immediately")
def test_pymc_nuts_in_workers_equals_sequential_nuts():
    model = declare_model(lambda x, k: np.tanh(k) * x)
    xr.testing.assert_equal(
        sample_with_step(model, pm.NUTS, 2), sample_with_step(model, pm.NUTS, 1)
    )


@pytest.mark.broad
@pytest.mark.usefixtures("start_chain_processes_immediately")
def test_pymc_chains_stay_local_if_a_worker_differs(monkeypatch):
    monkeypatch.setattr(workers, "_MIN_LOCAL_DURATION", np.inf)
    parent_pid = os.getpid()

    def simulate(x, k):
        time.sleep(2e-4)
        return float(k) * x * (1 if os.getpid() == parent_pid else 1.001)

    model = declare_model(simulate)
    with pytest.warns(UserWarning, match="did not reproduce the log density"):
        posterior = sample_with_step(model, pm.Metropolis, 2)
    xr.testing.assert_equal(posterior, sample_with_step(model, pm.Metropolis, 1))


@pytest.mark.broad
@pytest.mark.usefixtures("start_chain_processes_immediately")
def test_dead_pymc_chain_is_an_error(monkeypatch):
    monkeypatch.setattr(workers, "_MIN_LOCAL_DURATION", np.inf)
    parent_pid = os.getpid()
    worker_calls = []

    def simulate(x, k):
        time.sleep(2e-4)
        if os.getpid() != parent_pid:
            worker_calls.append(k)
        return float(k) * x if len(worker_calls) < 50 else os._exit(1)

    with pytest.raises(bmc.SimulatorError, match="a worker process died"):
        sample_with_step(declare_model(simulate), pm.Metropolis, 2)
