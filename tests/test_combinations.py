"""Pairwise tests: every pair of modeling choices reaches a report, or raises a specific error.

`combinations.csv` is a covering array: each valid pair of choices occurs in one of its valid rows.
After you add a choice, `test_table_covers_every_pair` lists the pairs that need new rows.
"""

import csv
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from reference import sample_quietly
from scenarios import (
    ALEATORY_NAMES_BY_ROLE,
    CENSORINGS,
    DISCREPANCIES,
    FAMILIES,
    NOISES,
    ROLES,
    SAMPLERS,
    SIMULATORS,
    Scenario,
    TwoOutputScenario,
    TwoOutputVectorScenario,
    VectorScenario,
)

import bmc_pymc as bmc

pytestmark = pytest.mark.filterwarnings("ignore")


class Combination(NamedTuple):
    role: str
    noise: str
    discrepancy: str | None
    simulator: str
    sampler: str
    family: str
    censoring: str | None
    outputs: str
    parameters: str

    def __str__(self):
        return ", ".join(map(str, self))


CHOICES = Combination(
    role=ROLES,
    noise=NOISES,
    discrepancy=DISCREPANCIES,
    simulator=SIMULATORS,
    sampler=(*SAMPLERS, "cut"),
    family=FAMILIES,
    censoring=CENSORINGS,
    outputs=("one output", "two outputs"),
    parameters=("scalars", "vector"),
)
SCENARIO_TYPES = {
    ("one output", "scalars"): Scenario,
    ("one output", "vector"): VectorScenario,
    ("two outputs", "scalars"): TwoOutputScenario,
    ("two outputs", "vector"): TwoOutputVectorScenario,
}
# The pattern of the error for each pair that is invalid, whatever the other choices are.
REFUSED_PAIRS = {
    (("role", "by row"), ("simulator", "dict")): "experiment",
    (("noise", "relative"), ("family", "log")): "cannot take `relative`",
    (("noise", "cov"), ("family", "student")): "cannot take `nu`",
    **{
        (("discrepancy", discrepancy), ("family", family)): "a discrepancy needs Gaussian noise"
        for discrepancy, family in product(filter(None, DISCREPANCIES), ["student", "weibull"])
    },
    (("simulator", "black box"), ("sampler", "nuts")): "needs a gradient",
    (("simulator", "vectorized"), ("sampler", "nuts")): "needs a gradient",
}


def read_combinations():
    with Path(__file__).with_name("combinations.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [Combination(**{name: cell or None for name, cell in row.items()}) for row in rows]


def list_pairs(combination):
    return set(combinations(combination._asdict().items(), 2))


def get_expected_error(combination):
    """Return a pattern of the error that this combination must raise, or None if it is valid."""
    for pair in list_pairs(combination) & REFUSED_PAIRS.keys():
        return REFUSED_PAIRS[pair]
    aleatory_names = ALEATORY_NAMES_BY_ROLE.get(combination.role, ())
    has_vector = combination.parameters == "vector"
    if len(aleatory_names) == 2 and not has_vector and combination.discrepancy == "orthogonal":
        return "orthogonal=True needs an epistemic parameter"
    is_covariance_known = (
        combination.noise in ("number", "column")
        and combination.discrepancy is None
        and combination.family in ("normal", "log")
    )
    has_one_prior = combination.role == "joint" or (combination.role == "epistemic" and has_vector)
    if has_one_prior and combination.sampler == "cut" and is_covariance_known:
        return "nothing is left"
    return None


def build_scenario(combination):
    choices = combination._asdict()
    scenario_type = SCENARIO_TYPES[choices.pop("outputs"), choices.pop("parameters")]
    if combination.sampler == "cut":
        choices["sampler"] = "auto"
    return scenario_type(**choices)


def select_cut_variables(scenario):
    if scenario.has_nuisance:
        return ["c"]
    if scenario.aleatory_names:
        return scenario.spread_names[-len(scenario.aleatory_names) :]
    if isinstance(scenario, VectorScenario):
        return ["v"]
    return ["a", "b"] if scenario.role == "joint" else ["a"]


def run_workflow(combination, path):
    scenario = build_scenario(combination)
    family = scenario.family
    rng = np.random.default_rng(1)
    y = scenario.build_reading_distribution(scenario.draw_truth(rng)).rvs(random_state=rng)
    model = scenario.declare_model(y)
    options = {"draws": 30, "tune": 40, "chains": 2} | scenario.sample_options
    if combination.sampler == "cut":
        options |= {"cut": select_cut_variables(scenario), "tune": 4}
    idata = sample_quietly(model, cores=1, **options)
    predictions = bmc.predict(model, idata, draws=20, aleatory_draws=5, random_seed=1).predictions
    names = model.problem.declaration.observed_names
    for name, readings in zip(names, np.split(y, len(names)), strict=True):
        fitted = predictions[name]
        # A short chain has not converged, but it starts at the mode, so it must fit the readings.
        errors = np.abs(fitted.mean(fitted.dims[:-1]) - readings)
        assert (errors < 8 * fitted.std(fitted.dims[:-1])).all()
    new_data = scenario.table[:3].assign(shot=[0, 1, 1 if scenario.simulator == "dict" else 99])
    if "lab" in new_data and scenario.simulator == "dict":
        new_data = new_data.assign(lab=0)
    eta = bmc.predict(model, idata, new_data, draws=10, aleatory_draws=3).predictions["eta"]
    # A normal population can give a new unit a negative output, which positive readings exclude.
    assert np.isfinite(eta).mean() >= (0.8 if family == "log" else 1)
    has_invalid_outputs = scenario.role == "by row" and family in ("log", "weibull")
    if (family, scenario.censoring) != ("normal", None) and not has_invalid_outputs:
        assert 0 < bmc.validate(model, idata, random_seed=1)["p_value"] <= 1
    assert "residual_structure" in bmc.report(model, idata, path).read_text()


def test_table_covers_every_pair():
    axes = [[(name, choice) for choice in axis] for name, axis in CHOICES._asdict().items()]
    all_pairs = {pair for two_axes in combinations(axes, 2) for pair in product(*two_axes)}
    covered_pairs = set()
    for combination in read_combinations():
        pairs = list_pairs(combination)
        assert pairs <= all_pairs
        covered_pairs |= pairs & REFUSED_PAIRS.keys() if get_expected_error(combination) else pairs
    assert all_pairs - covered_pairs == set()


@pytest.mark.broad
@pytest.mark.parametrize("combination", read_combinations(), ids=str)
def test_combination_reaches_a_report_or_raises(combination, tmp_path, monkeypatch):
    # Rendering images takes most of a small report's time, and other tests cover it.
    monkeypatch.setattr("bmc_pymc.reporting.page.encode_png", lambda figure: b"")
    if message := get_expected_error(combination):
        with pytest.raises(ValueError, match=message):
            run_workflow(combination, tmp_path / "report.html")
    else:
        run_workflow(combination, tmp_path / "report.html")
