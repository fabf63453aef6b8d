"""Run a program in a temporary directory, and leave no process or file behind.

The program leads a new POSIX session, which holds its process group and any group that it creates,
as `mpirun` does for each rank. This module is pickled by value and imports nothing from this
package, so a worker does not import PyMC.
"""

from __future__ import annotations

import atexit
import errno
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import current_process
from pathlib import Path
from typing import BinaryIO

import cloudpickle
import psutil

# The files in a run's directory that hold the program's standard streams.
STDIN_NAME = "stdin"
STDOUT_NAME = "stdout"
STDERR_NAME = "stderr"
# The seconds between SIGTERM and SIGKILL, in which a solver can release its license.
_TERMINATION_GRACE_SECONDS = 2.0
# The seconds between checks for an exit or for Ctrl-C. A user does not notice so short a delay.
_POLL_INTERVAL_SECONDS = 0.02
# The maximum number of attempts, a poll interval apart, to start a program whose file is busy.
_MAX_START_ATTEMPT_COUNT = 50
# The program of the watchdog, a process that cleans up if this one is killed. It calls the function
# that is pickled on its standard input.
_WATCHDOG_SCRIPT = "import pickle, sys; pickle.load(sys.stdin.buffer)()"


@contextmanager
def create_run_directory() -> Iterator[Path]:
    """Yield a new directory, which is deleted on exit or when this process is killed."""
    directory = tempfile.TemporaryDirectory(prefix="bmc_pymc_run_", ignore_cleanup_errors=True)
    with directory, _register_with_watchdog(directory.name):
        yield Path(directory.name)


def run_program(command: Sequence[str], directory: Path, timeout: float | None) -> str | None:
    """Run `command` in `directory`, and return how it failed, or None if its exit status is 0.

    When this function returns or raises, the processes that the program started have ended.
    """
    with _start_interrupt_sentinel() as sentinel:
        process = _start_program(command, directory)
        with ExitStack() as stack:
            try:
                stack.enter_context(_register_with_watchdog(process.pid))
                has_exited = _wait_for_exit(process, timeout, sentinel)
            finally:
                _terminate_session(process.pid)
                process.wait()
    if not has_exited:
        return f"exceeded its timeout of {timeout:g} s"
    if process.returncode == -signal.SIGTERM:
        # A batch system ends a job by sending SIGTERM to all of its processes. If this worker is
        # among them, it must die before it reports a failure, so that the run is repeated.
        time.sleep(_TERMINATION_GRACE_SECONDS)
    if process.returncode < 0:
        signal_number = -process.returncode
        return f"was killed by signal {signal_number} ({signal.strsignal(signal_number)})"
    return f"exited with status {process.returncode}" if process.returncode else None


def _start_program(command: Sequence[str], directory: Path) -> subprocess.Popen[bytes]:
    """Start the program, with its standard streams redirected to files in `directory`.

    A pipe would block when it is full, or while a child of the program holds it open.
    """
    stdin_path = directory / STDIN_NAME
    with (
        (stdin_path if stdin_path.is_file() else Path(os.devnull)).open("rb") as stdin,
        (directory / STDOUT_NAME).open("wb") as stdout,
        (directory / STDERR_NAME).open("wb") as stderr,
    ):
        attempt_count = 0
        while True:
            attempt_count += 1
            try:
                return subprocess.Popen(
                    command,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    cwd=directory,
                    env=os.environ | {"PWD": str(directory)},
                    start_new_session=True,
                )
            except OSError as error:
                # A script among the templates is busy while another thread's child process, between
                # its fork and its exec, holds the descriptor through which it was written.
                if error.errno != errno.ETXTBSY or attempt_count == _MAX_START_ATTEMPT_COUNT:
                    raise
                time.sleep(_POLL_INTERVAL_SECONDS)


@contextmanager
def _start_interrupt_sentinel() -> Iterator[subprocess.Popen[bytes] | None]:
    """Yield an idle process that Ctrl-C kills, or None in the main thread.

    Ctrl-C reaches neither a program in another session, nor any thread but the main one. A thread
    pool would therefore wait for its programs to finish.
    """
    if threading.current_thread() is threading.main_thread():
        yield None
        return
    command = [shutil.which("cat", path=os.defpath) or "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as sentinel:
        try:
            yield sentinel
        finally:
            sentinel.kill()


def _wait_for_exit(
    process: subprocess.Popen[bytes],
    timeout: float | None,
    sentinel: subprocess.Popen[bytes] | None,
) -> bool:
    """Return whether `process` exits within `timeout`. Raise if SIGINT kills `sentinel`."""
    if timeout is None and sentinel is None:
        process.wait()
        return True
    start_time = time.monotonic()
    while timeout is None or time.monotonic() - start_time < timeout:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_INTERVAL_SECONDS)
            return True
        if sentinel is not None and sentinel.poll() == -signal.SIGINT:
            raise KeyboardInterrupt
    return process.poll() is not None


def _terminate_session(session_id: int) -> None:
    """End a session's processes and their descendants, with SIGTERM and then with SIGKILL."""
    processes = _find_live_processes(session_id, [])
    if not processes:
        return
    try:
        _send_signal(processes, signal.SIGTERM)
        deadline = time.monotonic() + _TERMINATION_GRACE_SECONDS
        while any(map(_is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
    finally:
        # The search is repeated, because a process can fork before it is killed. One that is
        # blocked in the kernel, or belongs to another user, may outlast the deadline.
        deadline = time.monotonic() + _TERMINATION_GRACE_SECONDS
        while processes := _find_live_processes(session_id, processes):
            _send_signal(processes, signal.SIGKILL)
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_INTERVAL_SECONDS)


def _find_live_processes(
    session_id: int, known_processes: list[psutil.Process]
) -> list[psutil.Process]:
    """Return the members of a session, `known_processes` and their descendants, if alive."""
    ancestors = set(known_processes)
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == session_id:
                ancestors.add(psutil.Process(pid))
    processes = set(ancestors)
    for ancestor in ancestors:
        with suppress(psutil.Error):
            processes.update(ancestor.children(recursive=True))
    return list(filter(_is_alive, processes))


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _send_signal(processes: list[psutil.Process], signal_number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signal_number)


@contextmanager
def _register_with_watchdog(resource: int | str) -> Iterator[None]:
    """Have the watchdog clean up `resource` if this process dies within the block.

    `resource` is the ID of a session to terminate, or the path of a directory to delete.
    """
    # This module's globals are rebuilt for each task of a worker, so the process object holds the
    # watchdog's pipe and lock. The key has the PID, since a forked process needs its own watchdog.
    process_state = vars(current_process())
    key = f"bmc_pymc_watchdog_{os.getpid()}"
    with process_state.setdefault(f"{key}_lock", threading.Lock()):
        pipe = process_state.get(key)
        if pipe is None or not _send_message(pipe, resource, is_active=True):
            pipe = process_state[key] = _start_watchdog()
            _send_message(pipe, resource, is_active=True)
    try:
        yield
    finally:
        _send_message(pipe, resource, is_active=False)


def _send_message(pipe: BinaryIO, resource: int | str, is_active: bool) -> bool:
    """Register (`is_active`) or unregister `resource`, and return whether the write succeeded.

    A message is small enough for its write to the pipe to be atomic.
    """
    try:
        pipe.write(pickle.dumps((resource, is_active)))
    except BrokenPipeError, ValueError:  # At interpreter exit, the pipe is closed.
        return False
    return True


def _start_watchdog() -> BinaryIO:
    """Start a process that runs `_run_watchdog`, and return the pipe to its standard input."""
    read_descriptor, write_descriptor = os.pipe()
    pipe = os.fdopen(write_descriptor, "wb", buffering=0)
    atexit.register(pipe.close)
    # The watchdog detects this process's death by the end of the pipe, which a fork would delay.
    os.register_at_fork(after_in_child=pipe.close)
    with os.fdopen(read_descriptor, "rb") as stdin:
        launcher = subprocess.Popen(
            [sys.executable, "-P", "-c", _WATCHDOG_SCRIPT],
            stdin=stdin,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    with suppress(BrokenPipeError):
        pipe.write(cloudpickle.dumps(_run_watchdog))
    if launcher.wait():
        raise RuntimeError(
            f"{sys.executable} cannot run the watchdog that ends an external program if this "
            "process is killed. It must be able to import cloudpickle and psutil"
        )
    return pipe


def _run_watchdog() -> None:
    """Read messages until their sender dies, then remove the resources that are still active."""
    # A pool kills a worker together with its descendants. Forking and exiting the parent makes the
    # watchdog an orphan, which is no longer a descendant of the worker.
    if os.fork():
        os._exit(0)
    # A batch system sends SIGTERM to all of a job's processes, and the cleanup comes after that.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    active_resources: set[int | str] = set()
    with suppress(EOFError):
        while True:
            resource, is_active = pickle.load(sys.stdin.buffer)
            if is_active:
                active_resources.add(resource)
            else:
                active_resources.discard(resource)
    for resource in active_resources:
        if isinstance(resource, int):
            _terminate_session(resource)
    for resource in active_resources:
        if isinstance(resource, str):
            shutil.rmtree(resource, ignore_errors=True)
