"""Run the SLURM recipe of docs/campaigns.md on a temporary one-node cluster.

    apt-get install --no-install-recommends iproute2 munge slurm-client slurmctld slurmd
    .venv/bin/pip install -c constraints.txt dask-jobqueue
    .venv/bin/python scripts/check_slurm.py

It needs Linux and root. The daemons run in a new network namespace, whose only interface is
loopback, with their configuration, key and state in a temporary directory. All stop on exit.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

MANUAL_PATH = Path(__file__).resolve().parents[1] / "docs" / "campaigns.md"
REQUIRED_PROGRAMS = ("ip", "munged", "sbatch", "slurmctld", "slurmd")
# The number of the recipe's jobs that the node runs at a time.
NODE_JOB_COUNT = 2
# The number of started runs at which the campaign is interrupted: a tenth of the recipe's runs.
INTERRUPTED_RUN_COUNT = 100
# The longest wait for any one event. Slurm enforces time limits every 30 s.
TIMEOUT_SECONDS = 180
# The time that a process gets to exit after SIGTERM.
SHUTDOWN_SECONDS = 10
POLL_INTERVAL_SECONDS = 0.5
ACTIVE_STATES = "PENDING,RUNNING,COMPLETING"
SLURM_CONFIGURATION = """\
ClusterName=recipe
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
# The seconds between SIGTERM and SIGKILL at the end of a job.
KillWait=5
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs={cpu_count} RealMemory=16384
PartitionName=batch Nodes=localhost Default=YES State=UP
"""
# A mock solver. It logs its Slurm job ID, and does not finish while the file `lock` exists.
SOLVER_TEMPLATE = r"""#!/bin/sh
echo "$SLURM_JOB_ID" >> "$SLURM_SUBMIT_DIR/started_runs"
while [ -e "$SLURM_SUBMIT_DIR/lock" ]; do sleep 1; done
awk 'BEGIN {
{% for value in time %}
    printf "%.17g\n", {{ height }} * exp(-{{ rate }} * {{ value }})
{% endfor %}
}'
"""
# The user's script, which defines the names that the recipe needs and verifies its result.
CAMPAIGN_SCRIPT = """\
import numpy as np
import bmc_pymc as bmc

hydrocode = bmc.ExternalSimulator(
    ["./solver.sh"], {{"solver.sh": "solver.sh"}}, lambda path: np.loadtxt(path / "stdout")
)
ranges = dict(height=(1, 9), rate=(0, 2))
grid = dict(time=np.linspace(0, 10, 21))

{recipe}
height, rate = runs["inputs"].values.T
expected = height[:, None] * np.exp(-rate[:, None] * grid["time"])
np.testing.assert_allclose(runs["outputs"], expected, rtol=1e-14)
print(len(expected), "runs match the closed form")
"""


def run_command(*command: str) -> str:
    result = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    return result.stdout.strip()


def wait_until(condition: Callable[[], object], description: str) -> None:
    start_time = time.monotonic()
    while not condition():
        if time.monotonic() - start_time > TIMEOUT_SECONDS:
            raise TimeoutError(f"waited {TIMEOUT_SECONDS} s until {description}")
        time.sleep(POLL_INTERVAL_SECONDS)
    print(f"{time.monotonic() - start_time:5.1f} s until {description}", flush=True)


def list_jobs(states: str) -> list[str]:
    return run_command("squeue", "--noheader", "--format=%i", f"--states={states}").split()


def isolate_network() -> None:
    """Move this process to a network namespace that has only loopback, as the host localhost."""
    os.unshare(os.CLONE_NEWNET | os.CLONE_NEWUTS)
    socket.sethostname("localhost")
    run_command("ip", "link", "set", "lo", "up")
    # Slurm's address lookups return IPv4 results only if an address besides 127.0.0.1 exists.
    run_command("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    # Without an interface, Dask selects the one that has a route to the internet.
    os.environ["DASK_JOBQUEUE__SLURM__INTERFACE"] = "lo"


def get_log_path(directory: Path, program: str) -> Path:
    return directory / f"{Path(program).name}.log"


@contextmanager
def run_process(directory: Path, *command: str) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` in `directory` within the block, and print its log after an exception."""
    log_path = get_log_path(directory, command[0])
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, cwd=directory, start_new_session=True
        )
    try:
        yield process
    except Exception:
        print(f"--- {log_path.name}\n{log_path.read_text()}", file=sys.stderr)
        raise
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(SHUTDOWN_SECONDS)
        process.kill()
        process.wait()


def cancel_jobs() -> None:
    """End all jobs, whose processes would outlive the daemons."""
    run_command("scancel", "--partition=batch")
    wait_until(lambda: not list_jobs(ACTIVE_STATES), "no job is left")


@contextmanager
def run_cluster(directory: Path) -> Iterator[None]:
    """Run MUNGE and Slurm within the block, and point Slurm's commands at them."""
    configuration_path = directory / "slurm.conf"
    configuration = SLURM_CONFIGURATION.format(directory=directory, cpu_count=NODE_JOB_COUNT)
    configuration_path.write_text(configuration)
    os.environ["SLURM_CONF"] = str(configuration_path)
    (directory / "state").mkdir()
    (directory / "spool").mkdir()
    key_path = directory / "munge.key"
    run_command("mungekey", "--create", f"--keyfile={key_path}")
    # munged requires that every user can reach its socket.
    directory.chmod(0o711)
    munge_options = [
        f"--key-file={key_path}",
        f"--socket={directory}/munge.socket",
        f"--pid-file={directory}/munge.pid",
        f"--seed-file={directory}/munge.seed",
    ]
    with ExitStack() as stack:
        stack.enter_context(run_process(directory, "munged", "--foreground", *munge_options))
        wait_until((directory / "munge.socket").exists, "munged listens")
        stack.enter_context(run_process(directory, "slurmctld", "-D"))
        stack.enter_context(run_process(directory, "slurmd", "-D"))
        stack.callback(cancel_jobs)
        wait_until(lambda: run_command("sinfo", "-h", "-o", "%t") == "idle", "the node is idle")
        yield


def read_recipe() -> str:
    """Return the first code block of the manual's section on SLURM."""
    section = MANUAL_PATH.read_text(encoding="utf-8").partition("## On a SLURM cluster")[2]
    return re.findall(r"```py\n(.*?)```", section, re.DOTALL)[0]


def start_campaign(directory: Path, recipe: str) -> AbstractContextManager[subprocess.Popen[bytes]]:
    """Return a context in which a user's script with `recipe` runs."""
    (directory / "solver.sh").write_text(SOLVER_TEMPLATE)
    (directory / "campaign.py").write_text(CAMPAIGN_SCRIPT.format(recipe=recipe))
    return run_process(directory, sys.executable, "campaign.py")


def wait_for_campaign(directory: Path, campaign: subprocess.Popen[bytes], expected: str) -> None:
    """Raise unless the script ends, prints `expected` last, and leaves no job or directory."""
    wait_until(lambda: campaign.poll() is not None, "the campaign ends")
    last_line = get_log_path(directory, sys.executable).read_text().strip().splitlines()[-1]
    print(f"It printed: {last_line}")
    if expected not in last_line:
        raise RuntimeError(f"the campaign's last line must contain {expected!r}")
    wait_until(lambda: not list_jobs(ACTIVE_STATES), "its jobs have ended")
    wait_until(lambda: not any(directory.glob("bmc_pymc_*")), "no run's directory is left")


def check_recipe(directory: Path, recipe: str) -> None:
    """End a campaign's jobs by their time limit, interrupt it with Ctrl-C, and then resume it."""
    lock_path = directory / "lock"
    lock_path.touch()
    run_log_path = directory / "started_runs"
    run_log_path.touch()

    def list_run_jobs() -> list[str]:
        """Return the job ID of each run that has started."""
        if campaign.poll() is not None:
            raise RuntimeError(f"the campaign ended early, with status {campaign.returncode}")
        return run_log_path.read_text().split()

    # Submit no more jobs than the node runs at once. No job is then pending, so only a new
    # submission can replace a job that ends.
    limited_recipe = re.sub(r"maximum_jobs=\d+", f"maximum_jobs={NODE_JOB_COUNT}", recipe)
    with start_campaign(directory, limited_recipe) as campaign:
        wait_until(lambda: len(list_run_jobs()) >= NODE_JOB_COUNT, "runs fill the node")
        first_jobs = set(list_run_jobs())
        for job_id in first_jobs:
            run_command("scontrol", "update", f"JobId={job_id}", "EndTime=now+1")
        wait_until(lambda: first_jobs <= set(list_jobs("TIMEOUT")), "their jobs time out")
        wait_until(
            lambda: len(set(list_run_jobs()) - first_jobs) >= NODE_JOB_COUNT, "new jobs start"
        )
        lock_path.unlink()
        wait_until(lambda: len(list_run_jobs()) >= INTERRUPTED_RUN_COUNT, "more runs have started")
        campaign.send_signal(signal.SIGINT)
        wait_for_campaign(directory, campaign, "repeat the call to resume")
    with start_campaign(directory, recipe) as campaign:
        wait_for_campaign(directory, campaign, "runs match the closed form")


def main() -> None:
    if missing_programs := [name for name in REQUIRED_PROGRAMS if not shutil.which(name)]:
        sys.exit(f"{', '.join(missing_programs)} not found on PATH.\n\n{__doc__}")
    try:
        isolate_network()
    except PermissionError as error:
        sys.exit(f"cannot create a network namespace, which needs root: {error}")
    # `SystemExit` unwinds the blocks that stop the daemons.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="slurm_") as name, run_cluster(Path(name)):
        os.environ["TMPDIR"] = name
        check_recipe(Path(name), read_recipe())


if __name__ == "__main__":
    main()
