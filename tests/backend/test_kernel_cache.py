"""The disk cache of compiled code changes no result, is never stale, and is not required."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bmc_pymc as bmc
from bmc_pymc.backend.source_digest import find_dependencies

PACKAGE_DIRECTORY = Path(bmc.__file__).parent
DIGEST_SCRIPT = Path(__file__).with_name("kernel_digests.py")
CACHE_VARIABLES = ("NUMBA_CACHE_DIR", "PYTENSOR_FLAGS", "PYTENSORRC", "MPLCONFIGDIR")


def run_python(arguments, directory, **environment_overrides):
    environment = {name: value for name, value in os.environ.items() if name not in CACHE_VARIABLES}
    environment |= {name: str(value) for name, value in environment_overrides.items()}
    command = [sys.executable, *arguments]
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def copy_package(directory):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(PACKAGE_DIRECTORY, directory / "bmc_pymc", ignore=ignore)


@pytest.mark.long
def test_cold_and_warm_caches_give_identical_draws(tmp_path):
    environment_overrides = {
        "NUMBA_CACHE_DIR": tmp_path,
        "PYTENSOR_FLAGS": f"base_compiledir={tmp_path}",
    }
    cold_digests = json.loads(run_python([DIGEST_SCRIPT], tmp_path, **environment_overrides))
    # Another order of the families loads the cached code in another order.
    warm_digests = json.loads(
        run_python([DIGEST_SCRIPT, *reversed(cold_digests)], tmp_path, **environment_overrides)
    )
    assert warm_digests == cold_digests


def test_change_to_an_indirect_dependency_invalidates_the_cache(tmp_path):
    package = copy_package(tmp_path)
    (package / "__init__.py").write_text("")
    header = "from bmc_pymc.backend.compiler import compile_kernel\n"
    (package / "inner.py").write_text(
        f"{header}from bmc_pymc.constants import FACTOR\n"
        "@compile_kernel\ndef scale(x):\n    return FACTOR * x\n"
    )
    (package / "outer.py").write_text(
        f"{header}from bmc_pymc import inner\n"
        "@compile_kernel\ndef shift(x):\n    return inner.scale(x) + 1\n"
    )
    source = "from bmc_pymc.outer import shift; print(shift(5), len(shift.stats.cache_hits))"

    def run_with_factor(factor):
        (package / "constants.py").write_text(f"FACTOR = {factor}\n")
        return run_python(["-B", "-c", source], tmp_path, PYTHONPATH=tmp_path).split()

    # Each run prints the result, `FACTOR * 5 + 1`, and the number of cache hits.
    assert run_with_factor(2) == ["11", "0"]
    assert run_with_factor(2) == ["11", "1"]
    assert run_with_factor(3) == ["16", "0"]


def test_dependencies_include_every_import_in_the_syntax_tree():
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
        dependencies = find_dependencies(".".join(parts).removesuffix(".__init__"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                assert node.module in dependencies or not node.module.startswith("bmc_pymc.")


def test_no_kernel_uses_the_cache_of_numba_directly():
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("numba."):
                assert "cache" not in [keyword.arg for keyword in node.keywords], path


@pytest.mark.broad
def test_fit_without_a_writable_cache_gives_the_same_draws(tmp_path):
    """A file occupies the path of each cache directory, since permissions do not restrict root."""
    package = copy_package(tmp_path)
    for initializer in package.rglob("__init__.py"):
        initializer.with_name("__pycache__").touch()
    blocking_file = tmp_path / "blocked"
    blocking_file.touch()
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    environment_overrides = dict.fromkeys(
        ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"), blocking_file
    )
    source = "import bmc_pymc, runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    uncached_output = run_python(
        ["-c", source, DIGEST_SCRIPT, "aleatory"],
        tmp_path,
        TMPDIR=temporary_directory,
        **environment_overrides,
    )
    assert not list(temporary_directory.glob("bmc_pymc-*"))
    assert uncached_output == run_python([DIGEST_SCRIPT, "aleatory"], tmp_path)
