"""Column types follow the simulator's use of them in every experiment. All data are synthetic."""

import io

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import bmc_pymc as bmc

pytestmark = pytest.mark.filterwarnings("ignore:.* rows have no 'y'")


def declare_model(simulator, cells, trailer="", **read_options):
    """Read a CSV file with `cells[0]` in its largest experiment and `cells[1]` in the other."""
    rows = [f"a,{cells[0]},1"] * 3 + [f"b,{cells[1]},1"] * 2
    text = "\n".join(["shot,code,y", *rows, trailer])
    data = pd.read_csv(io.StringIO(text), **read_options)
    priors = {"k": pm.Normal.dist(2, 1)}
    return bmc.epistemic_model(
        simulator, data, observed="y", experiment="shot", priors=priors, noise=0.1
    )


def compute_output_at_k_1(model):
    return model.problem.compute_eta({"k": np.ones(1)})[0]


@pytest.mark.parametrize(
    ("cells", "select_rows"),
    [
        (("1", "0"), lambda code: np.where(code, 1, 0)),
        (("1", "0"), lambda code: np.full(len(code), 1 if code[0] else 0)),
        (("1", "2"), lambda code: np.full(len(code), code[0] not in {2, 5})),
        (("1", "2"), lambda code: np.full(len(code), {2: 0}.get(code[0], 1))),
        (("1", "2"), lambda code: np.full(len(code), {"2": 0}.get(code[0], 1))),
        (("True", "False"), lambda code: np.where(code, 1, 0)),
        ((" TRUE", " false"), lambda code: np.equal(code, True)),
        (("True", "False"), lambda code: np.where(~code, 0, 1)),
        (("True", "False"), lambda code: code == "True"),
        (("yes", "no"), lambda code: np.where(code, 1, 0)),
        (("Y", "N"), lambda code: np.full(len(code), {"Y": 1, "N": 0}[code[0]])),
    ],
)
def test_text_column_has_the_right_type_in_every_experiment(cells, select_rows):
    model = declare_model(lambda code, k: k * select_rows(code), cells, dtype=str)
    np.testing.assert_array_equal(compute_output_at_k_1(model), [1, 1, 1, 0, 0])


def test_blank_row_does_not_make_a_boolean_column_numeric():
    model = declare_model(lambda code, k: k * ~code, ("True", "False"), trailer=",,")
    np.testing.assert_array_equal(compute_output_at_k_1(model), [0, 0, 0, 1, 1])


def test_flag_that_is_true_throughout_the_fit_is_numeric():
    model = declare_model(lambda code, k: np.where(code, k, 0), ("1", "1"), dtype=str)
    assert model.problem.declaration.column_types["code"].kind == "number"


def test_numeric_column_may_be_converted_to_text_and_compared():
    model = declare_model(lambda code, k: k * (code.astype(int).astype(str) == "1"), ("1", "2"))
    np.testing.assert_array_equal(compute_output_at_k_1(model), [1, 1, 1, 0, 0])


def test_cumulative_sum_of_a_text_column_is_numeric():
    model = declare_model(lambda code, k: k * np.cumsum(code), ("1", "2"), dtype=str)
    np.testing.assert_array_equal(compute_output_at_k_1(model), [1, 2, 3, 2, 4])


@pytest.mark.parametrize(
    ("cells", "select_rows"),
    [
        (("01", "02"), lambda code: code == "01"),
        (("01", "02"), lambda code: np.exp(code) * (code != "02")),
        (("01", "02"), lambda code: np.isin(code, ["01"])),
        (("01", "02"), lambda code: np.array([cell in ("01", "03") for cell in code])),
        (("01", "02"), lambda code: np.full(len(code), {"01": 1}.get(code[0], 0))),
        (("True", "False"), lambda code: code == "True"),
    ],
)
def test_comparison_of_a_parsed_column_with_text_raises(cells, select_rows):
    with pytest.raises(ValueError, match=r"'code' holds .* compares it with the text"):
        declare_model(lambda code, k: k * select_rows(code), cells)
