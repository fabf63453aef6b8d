"""Rows are dropped or joined only if that changes no output. All data are synthetic."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import bmc_pymc as bmc

pytestmark = pytest.mark.filterwarnings("ignore:.* rows have no 'y'")


def declare_model(simulator, data, **options):
    priors = {"k": pm.Uniform.dist(0, 20)}
    return bmc.epistemic_model(
        simulator, data, observed="y", experiment="arm", priors=priors, noise=0.1, **options
    )


def accumulate_dose(dose, k):
    return k * np.cumsum(dose)


def test_incomplete_dose_row_raises_although_the_largest_experiment_is_a_placebo():
    rows = [("placebo", 0, 1, 0)] * 6 + [("a", 1, 1, 2), ("a", 1, None, None), ("a", 0, 1, 4)]
    data = pd.DataFrame(rows, columns=["arm", "dose", "dilution", "y"])
    with pytest.raises(ValueError, match="'dilution' is missing or invalid in rows 7"):
        declare_model(lambda dose, dilution, k: k * np.cumsum(dose) / dilution, data)
    with pytest.warns(UserWarning, match="dropped: rows 7"):
        declare_model(lambda dose, dilution, k: float(k) * dose / dilution, data)


def test_incomplete_row_raises_if_row_dependence_starts_at_a_threshold():
    def compute_strain(load, modulus, k):
        return load / modulus + np.maximum.accumulate(np.maximum(load - k, 0))

    data = {"arm": "a", "load": [0, 4, 0], "modulus": [1, np.nan, 1], "y": [0, np.nan, 1]}
    with pytest.raises(ValueError, match="'modulus' is missing or invalid in rows 1"):
        declare_model(compute_strain, data)


@pytest.mark.parametrize(
    "simulator",
    [
        accumulate_dose,
        lambda dose, k: accumulate_dose(dose, float(k)),
        lambda dose, k: np.cumsum(np.maximum(4 * dose - k, 0)),
    ],
    ids=["traced", "black box", "threshold"],
)
def test_vectorized_simulator_that_carries_state_across_experiments_raises(simulator):
    data = {"arm": list("aabb"), "dose": 1.0, "y": [2, 4, 2, 4]}
    with pytest.raises(ValueError, match=r"one experiment alone \(experiment 'b'\)"):
        declare_model(simulator, data, vectorized=True)


def test_vectorized_check_needs_few_calls_for_many_experiments():
    calls = []
    data = {"arm": np.arange(500), "dose": np.linspace(1, 2, 500), "y": 1.0}
    declare_model(lambda dose, k: calls.append(float(k)) or k * dose, data, vectorized=True)
    assert len(calls) < 30


@pytest.mark.parametrize("labels", [["a", "a1", "a"], ["1", "1.0", "1"]])
def test_mistyped_label_of_a_dose_row_raises(labels):
    data = {"arm": labels, "dose": [1, 1, 0], "y": [2, np.nan, 4]}
    with pytest.raises(ValueError, match="'arm' is missing or invalid in rows 1"):
        declare_model(accumulate_dose, data)


def test_warning_names_the_rows_and_label_of_a_dropped_experiment():
    data = {"arm": list("abab"), "dose": 1.0, "y": [2, np.nan, 4, np.nan]}
    with pytest.warns(UserWarning, match="Rows 1, 3 are dropped.*'arm' 'b' has no reading"):
        model = declare_model(accumulate_dose, data)
    np.testing.assert_array_equal(model.problem.compute_eta({"k": np.array([2.0])}), [[2, 4]])
