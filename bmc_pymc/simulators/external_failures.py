"""The error of an external program's failed run, and the retention of its directory.

This module is pickled by value. So is `external_process`, its only import from this package, so a
worker does not import PyMC.
"""

from __future__ import annotations

import shutil
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bmc_pymc.simulators.external_process import STDERR_NAME, STDOUT_NAME

# The file in a retained directory that holds the error message and the run's arguments.
_REPORT_NAME = "failure.txt"
# The maximum number of retained directories. A sampler can make thousands of failed runs, and this
# many are enough to diagnose the failures.
_MAX_RETAINED_RUN_COUNT = 100
# The total size of the retained directories at which no further directory is retained.
_MAX_RETAINED_BYTE_COUNT = 2**30
# A retained stdout or stderr is cut to its end, so that a solver that logs in an endless loop does
# not exhaust `_MAX_RETAINED_BYTE_COUNT` in one run.
_MAX_RETAINED_LOG_BYTE_COUNT = 2**20
# The length of an error message to which its log excerpt is cut. `run_design` stores 1,000
# characters of a failure, which start with the name of the exception.
_MAX_MESSAGE_LENGTH = 950
# The maximum length of the cause of a failure, which leaves half of the message for the log.
# It is also the length below which the log excerpt is never cut.
_MAX_CAUSE_LENGTH = 300


def record_failure(
    cause: str, arguments: Mapping[str, Any], run_directory: Path, failure_directory: Path
) -> RuntimeError:
    """Move a failed run's directory into `failure_directory`, and return the error to raise.

    The error has the attribute `is_failed_run`, which makes a sampler reject the proposal.
    """
    log_name, log_text = _read_log_end(run_directory)
    if len(cause) > _MAX_CAUSE_LENGTH:
        cause = f"{cause[:_MAX_CAUSE_LENGTH]}..."
    retained_directory = None
    try:
        if _has_capacity(failure_directory):
            retained_directory = _retain_directory(run_directory, failure_directory)
            location = f"are in {retained_directory} on {socket.gethostname()}"
        else:
            location = f"were deleted, because {failure_directory} is at its limit"
    except OSError as error:
        location = f"could not be kept ({error.strerror})"
    message = f"{cause}. The run's files {location}"
    if log_text:
        message += f". Its {log_name} ends with:\n"
        message += log_text[-max(_MAX_MESSAGE_LENGTH - len(message), _MAX_CAUSE_LENGTH) :]
    if retained_directory:
        assignments = "".join(f"{name} = {value}\n" for name, value in arguments.items())
        with suppress(OSError):
            report = f"{message}\n\nArguments:\n{assignments}"
            (retained_directory / _REPORT_NAME).write_bytes(report.encode(errors="replace"))
    # A worker that has not imported the package raises the base class of `SimulatorError`.
    error_type = getattr(sys.modules.get("bmc_pymc.core.errors"), "SimulatorError", RuntimeError)
    failure: Any = error_type(message)
    failure.is_failed_run = True
    return failure


def _read_log_end(run_directory: Path) -> tuple[str, str]:
    """Return the file name and the last text of stderr, or of stdout if stderr is blank.

    Some solvers, such as CalculiX, report their errors on stdout.
    """
    for name in (STDERR_NAME, STDOUT_NAME):
        with suppress(OSError):
            content = _read_file_end(run_directory / name, _MAX_RETAINED_LOG_BYTE_COUNT)
            if text := content.decode(errors="replace").strip():
                return name, text
    return STDERR_NAME, ""


def _read_file_end(path: Path, byte_count: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - byte_count))
        return file.read(byte_count)


def _has_capacity(failure_directory: Path) -> bool:
    """Return whether `failure_directory`, which a host's workers share, is below its limits."""
    failure_directory.mkdir(mode=0o700, exist_ok=True)
    if len(list(failure_directory.iterdir())) >= _MAX_RETAINED_RUN_COUNT:
        return False
    byte_count = sum(path.lstat().st_size for path in failure_directory.rglob("*"))
    return byte_count < _MAX_RETAINED_BYTE_COUNT


def _retain_directory(run_directory: Path, failure_directory: Path) -> Path:
    """Cut the run's logs, move its directory into `failure_directory`, and return the new path."""
    for name in (STDOUT_NAME, STDERR_NAME):
        path = run_directory / name
        if path.is_file() and path.stat().st_size > _MAX_RETAINED_LOG_BYTE_COUNT:
            path.write_bytes(_read_file_end(path, _MAX_RETAINED_LOG_BYTE_COUNT))
    return Path(shutil.move(run_directory, failure_directory))
