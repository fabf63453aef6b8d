"""Atomic file replacement: after a crash, the path holds the old file or the complete new one."""

import os
import secrets
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

# The umask is applied to this mode, as for any file that `open` creates.
_FILE_MODE = 0o666


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path whose contents replace `path` unless the block raises.

    Open the temporary path with Python's `open`, in this process. Where the file system supports
    `O_TMPFILE`, the file has no directory entry until it is complete, so the kernel reclaims it if
    the process is killed. Any named temporary file is removed by the next write to `path`.
    """
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the directory {target.parent} does not exist")
    # The target's name is hashed because it may already have the maximum length.
    prefix = f".bmc_pymc-{zlib.crc32(os.fsencode(target.name)):08x}-"
    for candidate in target.parent.glob(f"{prefix}*.tmp"):
        _remove_if_abandoned(candidate)
    named_path = target.with_name(f"{prefix}{secrets.token_hex(8)}.tmp")
    descriptor = _open_anonymous_file(target.parent)
    is_anonymous = descriptor is not None
    if descriptor is None:
        descriptor = os.open(named_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, _FILE_MODE)
    try:
        with os.fdopen(descriptor, "rb+") as file:
            _try_lock(descriptor)
            yield _get_descriptor_path(descriptor) if is_anonymous else named_path
            os.fsync(descriptor)
            if is_anonymous:
                # Only with a directory descriptor does `os.link` follow the link in /proc.
                os.link(_get_descriptor_path(descriptor), named_path, src_dir_fd=descriptor)
            if sys.platform == "win32":  # Windows cannot rename an open file.
                file.close()
            named_path.replace(target)
    finally:
        named_path.unlink(missing_ok=True)


def _get_descriptor_path(descriptor: int) -> Path:
    return Path(f"/proc/self/fd/{descriptor}")


def _open_anonymous_file(directory: Path) -> int | None:
    """Return the descriptor of a new file without a name, or None if that is unsupported."""
    if not hasattr(os, "O_TMPFILE") or not Path("/proc/self/fd").is_dir():
        return None
    try:
        return os.open(directory, os.O_RDWR | os.O_TMPFILE, _FILE_MODE)
    except OSError:
        return None


def _try_lock(descriptor: int) -> bool:
    """Lock the file without waiting, and return False only if another writer holds the lock.

    The result is also True on Windows and on a file system without locks.
    """
    try:
        if sys.platform != "win32":
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _remove_if_abandoned(temporary_path: Path) -> None:
    """Remove a temporary file unless its writer, which holds a lock on it, is still running."""
    with suppress(OSError):
        with temporary_path.open("rb+") as file:
            is_abandoned = _try_lock(file.fileno())
        if is_abandoned:
            temporary_path.unlink()
