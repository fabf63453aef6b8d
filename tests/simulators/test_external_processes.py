"""`ExternalSimulator` reports failed runs, and leaves no process or directory behind."""

import os
import pickle
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import psutil
import pytest
from external_programs import (
    TIMEOUT_SECONDS,
    create_script_simulator,
    is_running,
    temporary_root,  # noqa: F401
    wait_until,
)

import bmc_pymc as bmc

# A shell script that starts one child in its own process group and one in a new group, as `mpirun`
# does. The script then writes its PID and those of the children to the file `pid_path`.
CHILDREN_SOURCE = """
sleep 600 &
first=$!
bash -c 'set -m; sleep 600 & echo $!' > second
echo $$ $first $(cat second) > {{ pid_path }}.tmp
mv {{ pid_path }}.tmp {{ pid_path }}
"""


def read_pids(path):
    return [int(text) for text in path.read_text().split()]


def list_run_directories():
    return list(Path(os.environ["TMPDIR"]).glob("bmc_pymc_run_*"))


def test_successful_run_leaves_no_directory():
    simulator = create_script_simulator("mkdir d; touch d/f; chmod 500 d; echo {{ a }}")
    assert simulator(a=0.1) == 0.1
    assert not list_run_directories()
    assert not simulator.failure_directory.exists()


def test_arguments_are_not_interpreted_by_a_shell():
    arguments = ["$HOME", "a b; echo c", "*", "{{ a }}"]

    def read_output(directory):
        assert (directory / "stdout").read_text().splitlines() == arguments
        return 1

    bmc.ExternalSimulator(["printf", r"%s\n", *arguments], {}, read_output)()


@pytest.mark.parametrize("program", ["./solver", Path("./solver"), "bin/../solver"])
def test_relative_program_survives_a_change_of_directory(program, monkeypatch):
    Path("bin").mkdir()
    Path("solver").write_text("#!/bin/sh\necho 4")
    Path("solver").chmod(0o755)
    simulator = bmc.ExternalSimulator([program], {}, lambda path: np.loadtxt(path / "stdout"))
    monkeypatch.chdir("bin")
    assert simulator() == 4


def test_template_can_be_the_program_on_many_threads():
    Path("job").write_text("#!/bin/sh\necho {{ a }}")
    simulator = bmc.ExternalSimulator(
        ["./run"], {"run": "job"}, lambda directory: np.loadtxt(directory / "stdout")
    )
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda a: simulator(a=a), range(40))) == list(range(40))


def test_standard_input_is_empty_or_the_file_stdin():
    assert create_script_simulator("wc -c", timeout=TIMEOUT_SECONDS)() == 0
    Path("job").write_text("{{ a }}")
    simulator = bmc.ExternalSimulator(
        ["cat"], {"stdin": "job"}, lambda directory: np.loadtxt(directory / "stdout")
    )
    assert simulator(a=2.5) == 2.5


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("echo 1; echo singular >&2; exit 3", "exited with status 3.*stderr ends with:\nsingular$"),
        ("echo '*ERROR'; exit 1", r"stdout ends with:\n\*ERROR$"),
        (r"printf '\377 lost' >&2; kill -KILL $$", "killed by signal 9.* lost$"),
        ("echo '*****'; echo overflow >&2", r"unreadable output \(ValueError.*overflow$"),
        ("echo nan; echo diverged >&2", "only NaN.*diverged$"),
    ],
)
def test_failed_run_keeps_its_directory(source, message):
    simulator = create_script_simulator("# {{ a }}\n" + source)
    with pytest.raises(bmc.SimulatorError, match=re.compile(message, re.DOTALL)) as error_info:
        simulator(a=0.25)
    (directory,) = simulator.failure_directory.iterdir()
    assert str(directory) in str(error_info.value)
    assert (directory / "job.sh").read_text().startswith("# 0.25")
    assert (directory / "failure.txt").read_text().endswith("a = 0.25\n")
    assert not list_run_directories()


@pytest.mark.parametrize("result", [None, [], {}, "1.0", {"a": None}, np.ma.masked_all(2)])
def test_result_without_numbers_is_a_failed_run(result):
    with pytest.raises(bmc.SimulatorError, match="unreadable output"):
        create_script_simulator("true", lambda directory: result)()


def test_result_keeps_its_labels_and_its_missing_values():
    def convert_result(result, **arguments):
        return create_script_simulator("# {{ x | default(0) }}", lambda _: result)(**arguments)

    assert convert_result({"peak": 1, "rise": np.inf}) == {"peak": 1.0, "rise": np.inf}
    assert convert_result(pd.Series({"peak": 1.0}))["peak"] == 1.0
    np.testing.assert_equal(convert_result(np.ma.masked_equal([1, 2], 2)), [1.0, np.nan])
    assert convert_result(2.0, x=[1.0]).shape == (1,)
    assert convert_result(2.0, x=[1.0, 2.0]).shape == ()


def test_failure_reason_includes_the_last_lines_of_a_huge_stderr():
    simulator = create_script_simulator(
        "yes warning | head -c 20000000 >&2; echo last line >&2\n"
        "{% if a > 1 %}exit 1{% endif %}\necho 1"
    )
    with pytest.warns(UserWarning, match="1 of 2 runs failed"):
        runs = bmc.run_design(simulator, {"a": (0, 2)}, 2, progressbar=False)
    assert "warning\nlast line" in max(runs["reason"].values)
    (stderr_path,) = simulator.failure_directory.glob("*/stderr")
    assert stderr_path.stat().st_size == 2**20


@pytest.mark.parametrize(
    ("source", "retained_count"), [("true", 100), ("dd of=big bs=1M seek=600 count=0", 2)]
)
def test_failed_runs_cannot_fill_the_disk(source, retained_count):
    """`true` reaches the limit on runs, and the sparse 600 MiB file of `dd` the limit on bytes."""
    simulator = create_script_simulator(f"{source}; echo cause >&2; exit 1")
    for _ in range(retained_count):
        with pytest.raises(bmc.SimulatorError, match="files are in"):
            simulator()
    # A worker's copy of the simulator shares the limit.
    with pytest.raises(bmc.SimulatorError, match=r"(?s)were deleted.*cause$"):
        pickle.loads(cloudpickle.dumps(simulator))()
    assert len(list(simulator.failure_directory.iterdir())) == retained_count
    assert not list_run_directories()


def test_children_end_with_the_program(tmp_path):
    pid_path = tmp_path / "pids"
    assert create_script_simulator(CHILDREN_SOURCE + "echo 1")(pid_path=pid_path) == 1
    assert not any(map(is_running, read_pids(pid_path)))


def test_timeout_ends_processes_that_ignore_sigterm(tmp_path):
    pid_path = tmp_path / "pids"
    source = "trap '' TERM; echo iterating >&2" + CHILDREN_SOURCE + "wait"
    with pytest.raises(bmc.SimulatorError, match=r"(?s)timeout of 2 s.*iterating$"):
        create_script_simulator(source, timeout=2)(pid_path=pid_path)
    assert not any(map(is_running, read_pids(pid_path)))


@pytest.mark.parametrize(
    ("caller", "signal_number", "target"),
    [
        ("main thread", signal.SIGINT, "group"),
        ("thread pool", signal.SIGINT, "group"),
        ("main thread", signal.SIGKILL, "process"),
        ("main thread", signal.SIGKILL, "group"),
        ("main thread", signal.SIGKILL, "tree"),
    ],
)
def test_run_ends_with_its_caller(caller, signal_number, target, tmp_path):
    pid_path = tmp_path / "pids"
    Path("simulator").write_bytes(
        cloudpickle.dumps(create_script_simulator(CHILDREN_SOURCE + "wait"))
    )
    script = f"""
import functools, pickle, signal
from concurrent.futures import ThreadPoolExecutor
signal.signal(signal.SIGINT, signal.default_int_handler)
run = functools.partial(pickle.load(open("simulator", "rb")), pid_path={str(pid_path)!r})
with ThreadPoolExecutor() as pool:
    {"pool.submit(run).result()" if caller == "thread pool" else "run()"}
"""
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True) as process:
        try:
            wait_until(pid_path.exists)
            assert list_run_directories()
            descendants = psutil.Process(process.pid).children(recursive=True)
            (os.killpg if target == "group" else os.kill)(process.pid, signal_number)
            # The target "tree" imitates a process pool, which kills a worker and its descendants.
            for descendant in descendants if target == "tree" else []:
                descendant.kill()
            assert process.wait(TIMEOUT_SECONDS) == -signal_number
        finally:
            process.kill()
    wait_until(lambda: not any(map(is_running, read_pids(pid_path))))
    wait_until(lambda: not any(Path(os.environ["TMPDIR"]).iterdir()))


def test_worker_does_not_import_this_package():
    Path("simulator").write_bytes(
        cloudpickle.dumps(create_script_simulator("echo {{ a | field(9) }}; exit {{ a }}"))
    )
    script = """
import pickle, sys
simulator = pickle.load(open("simulator", "rb"))
assert simulator(a=0) == 0
try:
    simulator(a=1)
except RuntimeError as error:
    print(error.is_failed_run, "bmc_pymc" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"True", b"False"]
