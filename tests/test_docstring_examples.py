"""Every docstring example in the package runs. `make test-docs` selects these tests."""

import doctest
import importlib
import re

import matplotlib as mpl
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import ROOT

import bmc_pymc as bmc

pytestmark = pytest.mark.docs
# An example sees only these names, and not the globals of its module.
PREDEFINED_NAMES = {"np": np, "pd": pd, "pm": pm, "bmc": bmc}
# Matches a `>>>` prompt that is followed by code. doctest skips one with only a comment.
PROMPT_PATTERN = re.compile(r"^ *>>> +[^#\s]", re.MULTILINE)
SOURCE_PATHS = sorted((ROOT / "bmc_pymc").rglob("*.py"))


def count_prompts(path):
    return len(PROMPT_PATTERN.findall(path.read_text(encoding="utf-8")))


def find_doctests(path):
    """Return one doctest for each docstring with examples in the source file `path`."""
    module_name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
    module = importlib.import_module(module_name.removesuffix(".__init__"))
    doctests = doctest.DocTestFinder().find(module, globs=PREDEFINED_NAMES)
    return [test for test in doctests if test.examples]


DOCTESTS_BY_PATH = {path: find_doctests(path) for path in SOURCE_PATHS if count_prompts(path)}
DOCTESTS = [test for doctests in DOCTESTS_BY_PATH.values() for test in doctests]


def test_every_example_is_collected():
    assert DOCTESTS
    for path, doctests in DOCTESTS_BY_PATH.items():
        assert sum(len(test.examples) for test in doctests) == count_prompts(path), path


@pytest.mark.parametrize("docstring_test", DOCTESTS, ids=lambda test: test.name)
def test_example_prints_documented_output(docstring_test, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mpl.use("Agg")
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    failure_reports = []
    results = runner.run(docstring_test, out=failure_reports.append)
    if results.failed:
        pytest.fail("".join(failure_reports), pytrace=False)
    assert not results.skipped
