"""Small shell programs for the tests of `ExternalSimulator`."""

import tempfile
import time

import numpy as np
import psutil
import pytest

import bmc_pymc as bmc

# The timeout of each wait for a process, which is long enough for a heavily loaded machine.
TIMEOUT_SECONDS = 60


@pytest.fixture(autouse=True)
def temporary_root(tmp_path, monkeypatch):
    """Return the parent of all run directories, including those that subprocesses create."""
    directory = tmp_path / "runs"
    directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    monkeypatch.chdir(tmp_path)
    return directory


def create_script_simulator(source, read_output=None, timeout=None):
    """Return a simulator that runs the template `source` with sh, and reads its stdout."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(source)
        file.flush()
        return bmc.ExternalSimulator(
            ["sh", "job.sh"],
            {"job.sh": file.name},
            read_output or (lambda directory: np.loadtxt(directory / "stdout")),
            timeout,
        )


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
