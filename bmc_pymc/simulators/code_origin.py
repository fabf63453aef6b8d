"""Classification of Python code as the standard library's, a known library's or the user's."""

import dis
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FrameType

STANDARD_LIBRARY = "standard library"
USER = "user"
# Code in these packages builds graphs, so it has to see a tracer's real type.
GRAPH_PACKAGES = ("bmc_pymc", "pytensor", "pymc")
# Packages that keep no state on behalf of a simulator, and whose internal branches are not part of
# the simulator's logic.
_LIBRARY_PACKAGES = (*GRAPH_PACKAGES, "numpy", "scipy", "pandas", "xarray", "numba")


@cache
def _get_package_directories() -> dict[str, Path]:
    specs = {name: find_spec(name) for name in _LIBRARY_PACKAGES}
    return {name: Path(spec.origin).parent for name, spec in specs.items() if spec and spec.origin}


def is_installed(filename: str) -> bool:
    """Return whether a source file belongs to a package that an installer put in place."""
    return "site-packages" in filename or "dist-packages" in filename


@cache
def classify_file(filename: str) -> str:
    """Return the name of the library package that holds a file, `STANDARD_LIBRARY` or `USER`."""
    path = Path(filename)
    for name, directory in _get_package_directories().items():
        if path.is_relative_to(directory):
            return name
    if filename.startswith("<frozen "):
        return STANDARD_LIBRARY
    if path.is_relative_to(sysconfig.get_path("stdlib")) and not is_installed(filename):
        return STANDARD_LIBRARY
    return USER


def classify_caller(frame: FrameType | None) -> str:
    """Classify the innermost frame outside the standard library, which acts for its caller."""
    while frame is not None:
        if (origin := classify_file(frame.f_code.co_filename)) != STANDARD_LIBRARY:
            return origin
        frame = frame.f_back
    return USER


def has_exception_handler(code: CodeType) -> bool:
    """Return whether a function has an `except`, `finally` or `with` block."""
    # Each instruction takes two bytes, of which the first is its opcode.
    return dis.opmap["PUSH_EXC_INFO"] in code.co_code[::2]
