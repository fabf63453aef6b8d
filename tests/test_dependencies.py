"""The package's metadata declares every distribution that its source imports."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from reference import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def normalize_name(requirement):
    """Return the distribution name that starts `requirement`, in lower case and with hyphens."""
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def find_imported_packages():
    modules = set()
    for path in (ROOT / "bmc_pymc").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    return {name.partition(".")[0] for name in modules} - sys.stdlib_module_names - {"bmc_pymc"}


def test_every_imported_package_is_declared():
    declared = set(map(normalize_name, PROJECT["dependencies"]))
    imported = find_imported_packages()
    assert {"numpy", "pymc"} <= imported
    distributions = packages_distributions()
    undeclared = [
        package
        for package in imported
        if declared.isdisjoint(map(normalize_name, distributions.get(package, [])))
    ]
    assert not undeclared


def test_every_dependency_has_a_lower_bound():
    assert PROJECT["dependencies"]
    assert all(re.match(r"[\w-]+>=\d", requirement) for requirement in PROJECT["dependencies"])
