"""The report's fingerprint of the data, and its listing of the simulator's source."""

import functools
import hashlib
import runpy

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import bmc_pymc as bmc
from bmc_pymc.reporting.data_digest import compute_data_digest, restore_user_table
from bmc_pymc.reporting.source_listing import collect_listings

MODULE_TEXT = """\
import functools
import numpy as np

GAIN = 2.5
UNUSED = 7
LICENSE_TEXT = "not for the report"


@functools.cache
def get_gain():
    return GAIN if LICENSE_TEXT else 0


def simulate_growth(x, k):
    return get_gain() * np.exp(k * x)  # <b>$1</b>


class Beam:
    def __init__(self):
        self.length = np.array([1.5, 3.0])

    def __call__(self, x, k):
        return simulate_growth(x, k) * self.length[0]


first, second = lambda x, k: k * x, lambda x, k: (
    k + x
)
"""


@pytest.fixture
def module_path(tmp_path):
    path = tmp_path / "solver.py"
    path.write_text(MODULE_TEXT)
    return path


def load_module(path):
    return runpy.run_path(str(path), run_name="__main__")


def join_listings(simulator):
    return "\n".join(f"{caption}\n{text}" for caption, text in collect_listings([simulator]))


def test_listing_follows_the_users_functions_and_numeric_constants(module_path):
    namespace = {"__name__": "__main__"}
    exec(compile(MODULE_TEXT, str(module_path), "exec"), namespace)
    text = join_listings(functools.partial(namespace["Beam"](), k=0.25))
    for expected in (
        "Beam.__call__, in solver.py",
        "np.exp(k * x)  # <b>$1</b>",
        "@functools.cache\ndef get_gain():",
        "GAIN = 2.5",
        "k = 0.25",
        "Beam.length = [1.5, 3. ]",
    ):
        assert expected in text
    assert "UNUSED" not in text
    assert "not for the report" not in text


def test_each_lambda_of_one_line_has_its_own_text(module_path):
    namespace = load_module(module_path)
    assert collect_listings([namespace["first"]])[0].text == "lambda x, k: k * x"
    assert collect_listings([namespace["second"]])[0].text == "lambda x, k: (\n    k + x\n)"


def test_source_that_has_moved_is_listed_but_edited_source_is_not(module_path):
    simulate_growth = load_module(module_path)["simulate_growth"]
    module_path.write_text("\n\n\n" + MODULE_TEXT)
    assert collect_listings([simulate_growth])[0].text.startswith("def simulate_growth(x, k):")
    module_path.write_text(MODULE_TEXT.replace("exp(k * x)", "exp(k / x)"))
    caption, text = collect_listings([simulate_growth])[0]
    assert "has changed" in caption
    assert not text


@pytest.mark.parametrize("simulator", [eval("lambda x, k: k * x"), np.multiply])
def test_missing_source_is_stated(simulator):
    ((caption, text),) = collect_listings([simulator])
    assert "source" in caption
    assert not text


def test_external_program_is_listed_with_its_templates(tmp_path):
    (tmp_path / "job.awk").write_text("BEGIN { print {% include 'term.txt' %} }")
    (tmp_path / "term.txt").write_text("{{ k }} * 2")
    (tmp_path / "mesh.txt").write_text("1 2 3")
    templates = {name: tmp_path / name for name in ("job.awk", "mesh.txt")}
    simulator = bmc.ExternalSimulator(
        ["awk", "-v", "note=a b", "-f", "job.awk"],
        templates,
        lambda directory: np.loadtxt(directory / "stdout"),
    )
    text = join_listings(simulator)
    for expected in (
        "awk -v 'note=a b' -f job.awk",
        "{% include 'term.txt' %}",
        "{{ k }} * 2",
        f"{hashlib.sha256(b'1 2 3').hexdigest()}  mesh.txt",
        'np.loadtxt(directory / "stdout")',
    ):
        assert expected in text


TABLE = pd.DataFrame(
    {"shot": list("bbaa"), "x": [1, 2, 3, 4], "y": [1.0, 2.1, 2.9, 4.2], "z": [2.0, 4.0, 6.1, 8.0]}
)


@pytest.mark.parametrize(
    ("simulator", "data", "observed"),
    [
        (lambda x, k: k * x, TABLE, "y"),
        (lambda x, k: k * np.cumsum(x), TABLE.assign(y=[np.nan, 3, 7, 8]), "y"),
        (lambda x, k: (k * x, 2 * k * x), TABLE.assign(y=[1, np.nan, 3, 4]), ["y", "z"]),
    ],
    ids=["complete", "row without a reading", "two columns"],
)
def test_digest_is_the_hash_of_the_users_table(simulator, data, observed):
    params = {"k": pm.Normal.dist(1, 1)}
    model = bmc.calibration_model(
        simulator, data, observed=observed, params=params, experiment="shot"
    )
    expected = hashlib.sha256(data.to_csv(index=False, lineterminator="\n").encode()).hexdigest()
    assert compute_data_digest(restore_user_table(model.problem)) == expected
