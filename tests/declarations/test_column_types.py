"""A column has one type in the fit and in every prediction, and labels match despite whitespace."""

import math

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import compute_log_likelihood, sample_quietly
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.declarations.table import Table

X = np.array([1.0, 2.0, 10.0, 3.0])
# Synthetic readings.
TABLE = pd.DataFrame({"x": X, "lot": ["07", "07", "12", "12"], "y": 2 * X, "shot": list("aabb")})
IS_FIRST_LOT = np.array([1.0, 1, 0, 0])


def declare_model(simulator, data=TABLE, **options):
    defaults = {"observed": "y", "noise": 0.1, "params": {"k": pm.Normal.dist(2, 1)}}
    return bmc.calibration_model(simulator, data, **(defaults | options))


def assert_output(model, expected):
    assert compute_log_likelihood(model, k=1.5) == pytest.approx(
        stats.norm.logpdf(TABLE.y, expected, 0.1).sum()
    )


def predict_eta_divided_by_k(model, idata, data):
    """Return the predicted output divided by the parameter k, for each row of `data`."""
    eta = bmc.predict(model, idata, data, random_seed=1).predictions["eta"]
    return (eta / idata.posterior["k"].sel(draw=eta["draw"])).mean(["chain", "draw"]).values


FIRST_LOT_PREDICATES = {
    "equals text": lambda lot: lot == "07",
    "isin text": lambda lot: np.isin(lot, ["07", "99"]),
    "element equals text": lambda lot: np.array([cell == "07" for cell in lot]),
    "text keys": lambda lot: np.array([{"07": 1, "12": 0}[cell] for cell in lot]),
    "text keys with default": lambda lot: np.array([{"07": 1}.get(cell, 0) for cell in lot]),
    "series map": lambda lot: pd.Series(lot).map({"07": 1}).fillna(0).to_numpy(),
    "prefix": lambda lot: np.strings.startswith(lot, "0"),
    "formatted": lambda lot: np.array([f"lot{cell}" == "lot07" for cell in lot]),
    "cast to text": lambda lot: lot.astype(str) == "07",
    "equals number": lambda lot: lot == 7,
    "isin numbers": lambda lot: np.isin(lot, [7, 99]),
    "ordered": lambda lot: lot < 10,
    "numeric keys with default": lambda lot: np.array([{7: 1}.get(cell, 0) for cell in lot]),
    "arithmetic": lambda lot: (12 - lot) / 5,
    "cast to float": lambda lot: lot.astype(float) < 10,
}


@pytest.mark.parametrize("name", FIRST_LOT_PREDICATES)
@pytest.mark.parametrize("form", ["text", "all text", "padded categories"])
def test_numeric_looking_text_gets_the_type_that_the_simulator_uses(name, form):
    data = {
        "text": TABLE,
        "all text": TABLE.astype(str),
        "padded categories": TABLE.assign(lot=pd.Categorical(" " + TABLE.lot)),
    }[form]
    model = declare_model(lambda x, lot, k: k * np.sqrt(x) + FIRST_LOT_PREDICATES[name](lot), data)
    assert_output(model, 1.5 * np.sqrt(X) + IS_FIRST_LOT)


@pytest.mark.parametrize(
    "name", [name for name in FIRST_LOT_PREDICATES if "numeric keys" not in name]
)
def test_inferred_type_also_suits_a_value_absent_from_the_fitted_table(name):
    model = declare_model(
        lambda lot, k: k * FIRST_LOT_PREDICATES[name](lot), TABLE.assign(lot="12")
    )
    problem = model.problem.with_table(Table(TABLE, None))
    np.testing.assert_allclose(problem.compute_eta({"k": np.ones(1)})[0], IS_FIRST_LOT)


def test_column_that_is_converted_to_floats_is_a_numeric_input():
    model = declare_model(lambda x, k: k * np.asarray(x, dtype=float), TABLE.astype(str))
    np.testing.assert_array_equal(model["x"].get_value(), X)


@pytest.mark.parametrize(
    ("simulator", "expected"),
    [
        (lambda x, k: k * np.argsort(x), 1.5 * np.argsort(X)),
        (lambda x, k: k * np.searchsorted([2.5], x), 1.5 * (X > 2.5)),
        (lambda x, k: [k * math.exp(-value) for value in x], 1.5 * np.exp(-X)),
        (lambda x, k: k * (x + x), 3 * X),
    ],
)
def test_quantities_held_as_text_are_numbers(simulator, expected):
    assert_output(declare_model(simulator, TABLE.astype(str)), expected)


def test_column_used_as_text_and_as_a_number_is_refused():
    with pytest.raises(ValueError, match=r"lot\.astype\(float\)"):
        declare_model(lambda lot, k: k * lot * np.where(lot == "07", 1, 2))


def test_stray_text_in_a_numeric_column_names_its_row():
    for simulator in (lambda x, k: k * x, lambda x, k: k * (x == 2)):
        with pytest.raises(ValueError, match="'n/a' in rows 1"):
            declare_model(simulator, TABLE.assign(x=["1", "n/a", "10", "3"]))


@pytest.mark.parametrize("fitted", [["6061", "7075-T6"] * 2, [6061, "7075-T6"] * 2, ["2024"] * 4])
def test_prediction_uses_the_type_of_the_fit(fitted):
    model = declare_model(
        lambda x, alloy, k: k * x * np.where(alloy == "6061", 1.0, 3.0), TABLE.assign(alloy=fitted)
    )
    idata = sample_quietly(model)
    for alloy, expected in [("6061", 2), (" 6061 ", 2), (6061, 2), (6061.0, 2), ("5083-O", 6)]:
        assert predict_eta_divided_by_k(
            model, idata, {"x": [2.0], "alloy": [alloy]}
        ) == pytest.approx([expected])


def test_zero_padded_codes_are_recovered_from_numbers_or_refused():
    model = declare_model(lambda x, lot, k: k * x * np.where(lot == "07", 1.0, 3.0))
    idata = sample_quietly(model)
    assert predict_eta_divided_by_k(model, idata, {"x": 1.0, "lot": [7, 12]}) == pytest.approx(
        [1, 3]
    )
    with pytest.raises(ValueError, match="zero-padded"):
        bmc.predict(model, idata, {"x": [1.0], "lot": [8]})


def test_boolean_column_stays_boolean():
    model = declare_model(lambda x, aged, k: k * np.where(~aged, x, 0), TABLE.assign(aged=X > 5))
    idata = sample_quietly(model)
    for aged in ([False, True], [0, 1], ["FALSE", "True"]):
        assert predict_eta_divided_by_k(model, idata, {"x": 2.0, "aged": aged}) == pytest.approx(
            [2, 0]
        )
    with pytest.raises(ValueError, match="was boolean"):
        bmc.predict(model, idata, {"x": [1.0], "aged": [2]})


def test_default_discrepancy_ignores_text_columns():
    model = bmc.kennedy_ohagan_model(
        lambda x, lot, k: k * x + (lot == "07"), TABLE, observed="y", priors={"k": pm.Normal.dist()}
    )
    assert model.problem.discrepancy.over == ["x"]


def declare_grouped_model(data):
    params = {"k": bmc.Aleatory(pm.Normal.dist(2, 1), 0.3)}
    return declare_model(lambda x, k: k * x, data, experiment="shot", params=params)


def test_whitespace_around_labels_is_ignored():
    model = declare_grouped_model(TABLE.assign(shot=["a", "a\t", " b", "b\N{NO-BREAK SPACE}"]))
    assert model.coords["shot"] == ("a", "b")
    expected = compute_log_likelihood(declare_grouped_model(TABLE), k_mu=1.5)
    assert compute_log_likelihood(model, k_mu=1.5) == pytest.approx(expected)
    idata = sample_quietly(model)
    padded, clean = (
        bmc.predict(model, idata, {"x": [1.0], "shot": [label]}, random_seed=1).predictions["eta"]
        for label in (" a ", "a")
    )
    assert padded.equals(clean)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "A", "b", "b"], "'A' and 'a'"),
        (["a 1", "a  1", "b", "b"], "'a  1' and 'a 1'"),
        (["a", " ", "b", "b"], "blank labels: ' ' in rows 1"),
        (["a", "a", "", "b"], "blank labels: '' in rows 2"),
    ],
)
def test_near_identical_and_blank_labels_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        declare_grouped_model(TABLE.assign(shot=labels))


def test_prediction_with_a_near_identical_label_or_column_is_refused():
    model = declare_grouped_model(TABLE)
    idata = sample_quietly(model)
    with pytest.raises(ValueError, match="'A' and 'a'"):
        bmc.predict(model, idata, {"x": [1.0], "shot": ["A"]})
    for function in (bmc.predict, bmc.validate):
        with pytest.raises(ValueError, match=r"'Shot'.*'shot'"):
            function(model, idata, TABLE.rename(columns={"shot": "Shot"}))
