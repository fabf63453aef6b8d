"""An exclusive lock for file systems without POSIX locks, which expires when its owner dies."""

import glob
import os
import subprocess
import sys
import time
from pathlib import Path
from uuid import uuid4

# The interval at which the owner rewrites its lease file. Another process that requests the lease
# detects a live owner within about two heartbeats, so this keeps that wait short.
HEARTBEAT_SECONDS = 0.25
# A lease expires if its file is unchanged for this long, which is enough for a network file system
# to publish a heartbeat under load.
TIMEOUT_SECONDS = 15.0
# A thread would stop while a compiled simulator holds the GIL, so the heartbeat is a process.
_HEARTBEAT_SOURCE = """
import os, sys, time
path, owner_pid, interval = sys.argv[1:]
while os.getppid() == int(owner_pid):
    with open(path, "r+b") as file:
        file.write(os.urandom(8))
    time.sleep(float(interval))
"""


def supports_posix_locks(path: Path) -> bool:
    """Return whether an existing file can be locked. This releases the process's locks on it."""
    if sys.platform == "win32":
        return True
    import fcntl

    with path.open("rb") as file:
        try:
            # SQLite never locks the first byte, so another connection cannot make this fail.
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1)
        except OSError:
            return False
    return True


class Lease:
    """A file beside `path` whose content changes for as long as this process is alive.

    Each process creates its own file before it looks for others, so two cannot both hold the lease.
    Expiry compares contents, not timestamps or process IDs, and therefore works across hosts.

    Raises
    ------
    BlockingIOError
        If a live process holds a lease on `path`.
    """

    def __init__(self, path: Path) -> None:
        prefix = f"{path.name}-lease-"
        token = uuid4().hex
        self._path = path.with_name(prefix + token)
        self._path.touch(exist_ok=False)
        arguments = [str(self._path), str(os.getpid()), str(HEARTBEAT_SECONDS)]
        self._heartbeat = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _HEARTBEAT_SOURCE, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            # A notebook's interrupt goes to the process group, and must not end the heartbeat.
            start_new_session=True,
        )
        try:
            pattern = glob.escape(prefix) + "[0-9a-f]" * len(token)
            lease_paths = set(path.parent.glob(pattern))
            _remove_expired_leases(lease_paths - {self._path})
        except BaseException:
            self.release()
            raise

    def is_held(self) -> bool:
        """Return False if another process removed this lease as expired, as after a suspension."""
        return _read_heartbeat(self._path) is not None

    def release(self) -> None:
        """Stop the heartbeat and remove the lease file."""
        self._heartbeat.kill()
        self._heartbeat.wait()
        self._path.unlink(missing_ok=True)


def _read_heartbeat(path: Path) -> bytes | None:
    """Return the content of a lease file, or None if it has been removed."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _remove_expired_leases(paths: set[Path]) -> None:
    """Wait until each lease is released or expires. Raise `BlockingIOError` if one is renewed."""
    if not paths:
        return
    # The heartbeat of an owner that was just killed can still write once.
    time.sleep(HEARTBEAT_SECONDS)
    initial_heartbeats = {path: _read_heartbeat(path) for path in paths}
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        heartbeats = {path: _read_heartbeat(path) for path in paths}
        remaining_paths = [path for path in paths if heartbeats[path] is not None]
        if not remaining_paths:
            return
        if any(heartbeats[path] != initial_heartbeats[path] for path in remaining_paths):
            raise BlockingIOError("a live process holds the lease")
        time.sleep(HEARTBEAT_SECONDS)
    for path in paths:
        path.unlink(missing_ok=True)
