"""Benchmark utilities: timers, effective sample sizes, and runners of peer (competing) packages."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import arviz as az
import numpy as np

# The benchmarks reuse the reference problems of the tests.
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import reference

__all__ = ["compute_min_ess", "measure_time", "prepare_peer_python", "reference", "run_peer"]


@contextmanager
def measure_time():
    """Time the block. On exit the yielded object has `wall` and `cpu` (all threads) in seconds."""
    elapsed = SimpleNamespace()
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    yield elapsed
    elapsed.wall = time.perf_counter() - wall_start
    elapsed.cpu = time.process_time() - cpu_start


def compute_min_ess(idata, names):
    """Return the smallest bulk ESS of any element of the variables `names`."""
    ess = az.ess(idata, var_names=list(names))
    return min(float(ess[name].min()) for name in names)


BENCHMARK_DIRECTORY = Path(__file__).parent
_REQUIREMENTS_BY_ENVIRONMENT = {
    "nautilus": ["nautilus-sampler==1.0.6"],
    "openturns": ["openturns==1.28", "scipy"],
    "numpyro": ["numpyro==0.23.0", "diffrax==0.7.2", "jax==0.12.2"],
    "peers": ["impala-calib==0.12.1", "pybass-emu==0.9.0", "scikit-learn==1.10.0", "emcee==3.1.6"],
    "pyvbmc": ["pyvbmc==1.5.0"],
    "pymcmcstat": ["pymcmcstat==1.9.1", "scipy==1.11.4", "numpy<2"],
}


def prepare_peer_python(name):
    """Return the interpreter of the virtual environment `name`, which is created on first use."""
    directory = BENCHMARK_DIRECTORY.parent / f".venv-{name}"
    python = directory / "bin" / "python"
    marker_path = directory / ".installed"
    if not marker_path.exists():
        # The SciPy version that pymcmcstat needs has no build for a later Python.
        base_python = "python3.12" if name == "pymcmcstat" else sys.executable
        environment = os.environ | {"PYENV_VERSION": "3.12"}
        subprocess.run([base_python, "-m", "venv", directory], env=environment, check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", *_REQUIREMENTS_BY_ENVIRONMENT[name]],
            check=True,
        )
        marker_path.touch()
    return python


def run_peer(job, **arrays):
    """Run a job of `run_peers.py` on one thread, and return its arrays."""
    python = prepare_peer_python("pymcmcstat" if job == "pymcmcstat" else "peers")
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "inputs.npz")
        result_path = Path(directory, "results.npz")
        np.savez(input_path, **arrays)
        command = [python, BENCHMARK_DIRECTORY / "run_peers.py", job, input_path, result_path]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        return dict(np.load(result_path))
