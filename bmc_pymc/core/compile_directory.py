"""Give PyTensor a temporary compilation directory where its default one is not writable.

PyTensor reads its configuration when it is imported, and fails if it cannot write there. This
module is therefore imported before any other module of the package.
"""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path


def _is_configured_by_user() -> bool:
    """Return whether PyTensor's flags or configuration files set a compilation directory."""
    settings = [os.environ.get("PYTENSOR_FLAGS", "")]
    for name in os.environ.get("PYTENSORRC", "~/.pytensorrc").split(os.pathsep):
        path = Path(name).expanduser()
        if path.is_file():
            settings.append(path.read_text(errors="replace"))
    return any("compiledir" in text for text in settings)


def _is_writable(directory: Path) -> bool:
    """Create `directory` if necessary, and return whether a file can be created in it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True


def _remove_directory(directory: str, owner_pid: int) -> None:
    # A forked child inherits the exit handler.
    if os.getpid() == owner_pid:
        shutil.rmtree(directory, ignore_errors=True)


def ensure_compile_directory() -> None:
    """Set `base_compiledir` for this process and its children, if the default is unusable."""
    # On Windows the default is under LOCALAPPDATA, which also holds the temporary directory.
    if "pytensor" in sys.modules or os.name == "nt":
        return
    try:
        if _is_configured_by_user() or _is_writable(Path.home() / ".pytensor"):
            return
    except OSError, RuntimeError:
        pass  # The home directory is unreadable or unknown.
    directory = tempfile.mkdtemp(prefix="bmc_pymc-")
    atexit.register(_remove_directory, directory, os.getpid())
    flags = [os.environ.get("PYTENSOR_FLAGS"), f"base_compiledir={directory}"]
    os.environ["PYTENSOR_FLAGS"] = ",".join(filter(None, flags))


ensure_compile_directory()
