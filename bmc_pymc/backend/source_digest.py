"""A digest of the source that a module can depend on, for use in cache keys."""

import re
from functools import cache
from hashlib import sha256
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# Matches an import of one of the package's modules. The groups are (parent, members, module), for
# "from parent import members" and "import module". About 100 files are scanned whenever the package
# is imported, and `ast.parse` would be too slow for that.
_IMPORT_STATEMENT = re.compile(
    r"(?:from (bmc_pymc[\w.]*) import (\([^)]*\)|.*)|import (bmc_pymc[\w.]*))"
)


@cache
def _read_source(module_name: str) -> str:
    """Return the source of one of the package's modules, or "" if there is no such module."""
    path = _PACKAGE_DIRECTORY.joinpath(*module_name.split(".")[1:])
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return path.read_text(encoding="utf-8") if path.is_file() else ""


@cache
def _find_imports(module_name: str) -> set[str]:
    """Return the modules of the package that `module_name` imports directly."""
    candidates = set()
    for parent, members, module in _IMPORT_STATEMENT.findall(_read_source(module_name)):
        candidates.add(parent or module)
        candidates.update(f"{parent}.{member}" for member in re.findall(r"\w+", members))
    # The top-level package only exports names, and imports every module to do so.
    return {name for name in candidates - {"bmc_pymc"} if _read_source(name)}


def find_dependencies(module_name: str) -> set[str]:
    """Return `module_name` and the package's modules that it imports, directly or indirectly."""
    dependencies = set()
    pending = {module_name}
    while pending:
        name = pending.pop()
        dependencies.add(name)
        pending |= _find_imports(name) - dependencies
    return dependencies


@cache
def compute_source_digest(module_name: str) -> str:
    """Return the SHA-256 digest of `module_name` and of all its dependencies in the package."""
    sources = [_read_source(name) for name in sorted(find_dependencies(module_name))]
    return sha256("\0".join(sources).encode()).hexdigest()
