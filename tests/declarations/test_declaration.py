"""Invalid declarations, the forms of a prior, and the printed model. The data are synthetic."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import compute_log_likelihood, simulate_grouped_data, simulate_line
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.declarations.priors import is_improper

DATA = simulate_grouped_data(simulate_line, experiments=3, readings=4)
NORMAL_PRIOR = pm.Normal.dist(1, 2)


def declare_model(simulator=simulate_line, data=DATA, **options):
    options = {"observed": "y", "params": {"k": NORMAL_PRIOR}} | options
    return bmc.calibration_model(simulator, data, **options)


def replace_cell(column, value):
    """Return a copy of DATA with `value` in row 4 of `column`."""
    data = DATA.astype({column: object})
    data.loc[4, column] = value
    return data


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observed": "z"}, "no column 'z'; the columns are 'shot', 'x', 'y'"),
        ({"experiment": "run"}, "no column 'run'"),
        ({"noise": "sd"}, "no column 'sd'"),
        (
            {"params": {"k": NORMAL_PRIOR, "c": 1.0}},
            "'c', which the simulator does not take.*'x', 'k'",
        ),
        ({"simulator": lambda x, k, c: k * x}, "nothing supplies 'c'"),
        ({"simulator": lambda x, k: k * x[1:]}, r"returned shape \(11,\).*\(12,\)"),
        ({"simulator": lambda x, k: k * x[:, None]}, r"returned shape \(12, 1\)"),
        ({"simulator": lambda y, k: k * y}, "the observed column"),
        ({"data": replace_cell("x", "n/a")}, "'x' must hold numbers.*'n/a' in rows 4"),
        ({"data": replace_cell("y", "<0.1")}, "'y' must hold numbers"),
        ({"data": replace_cell("y", np.inf)}, "'y' must be finite"),
        ({"data": replace_cell("x", None)}, "'x' has missing values"),
        ({"data": replace_cell("shot", None), "experiment": "shot"}, "missing labels"),
        ({"data": DATA.iloc[:0]}, "empty"),
        ({"data": DATA.assign(y=np.nan)}, "empty of measurements"),
        ({"data": {"x": [1, 2], "y": [1]}}, "equally long"),
        ({"noise": 0}, "must be positive"),
        ({"noise": NORMAL_PRIOR}, "allows negative values"),
        ({"data": DATA.assign(sd=-1.0), "noise": "sd"}, "'sd' must be positive"),
        ({"noise": bmc.Noise(cov=np.eye(3))}, r"needs \(12, 12\)"),
        ({"noise": bmc.Noise(cov=-np.eye(12))}, "positive semi-definite"),
        ({"noise": bmc.Noise(cov=np.tri(12))}, "must be symmetric.*by up to 1"),
        ({"noise": bmc.Noise(cov=np.ones((12, 12)))}, "positive definite unless a `sigma`"),
        ({"noise": bmc.Noise(x_error={"t": 0.1})}, "x_error names 't'"),
        ({"params": {"k": "wide"}}, "must be a number, an Aleatory"),
        ({"params": {"k": pm.Poisson.dist(2)}}, "discrete"),
        ({"params": {"k": 1.0}, "noise": 1.0}, "nothing to calibrate"),
        ({"constraint": lambda k: k > 100}, "the constraint allows none of"),
        ({"constraint": lambda k: k - 1}, "must return True or False"),
        (
            {"simulator": lambda x, sigma: sigma * x, "params": {"sigma": NORMAL_PRIOR}},
            "'sigma' would stand for two things",
        ),
    ],
)
def test_invalid_declaration_raises_an_error_that_names_the_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        declare_model(**options)


def test_missing_readings_are_excluded_with_one_warning():
    data = DATA.assign(y=DATA.y.where(DATA.index > 2))
    original_data = data.copy()
    with pytest.warns(UserWarning, match="3 of 12 rows") as recorded_warnings:
        model = declare_model(data=data, noise=0.5)
    assert len(recorded_warnings) == 1
    pd.testing.assert_frame_equal(data, original_data)
    assert compute_log_likelihood(model, k=1) == pytest.approx(
        stats.norm.logpdf(DATA.y, DATA.x, 0.5)[3:].sum()
    )


@pytest.mark.parametrize(
    "data",
    [
        DATA.to_dict("list"),
        DATA.convert_dtypes(),
        DATA.astype({"x": str, "shot": "category"}),
        DATA.set_axis([7] * 12),
    ],
    ids=["dict", "nullable", "text", "repeated index"],
)
def test_likelihood_is_independent_of_table_type_dtypes_and_index(data):
    model = declare_model(data=data, noise=0.5, experiment="shot")
    assert compute_log_likelihood(model, k=1) == pytest.approx(
        stats.norm.logpdf(DATA.y, DATA.x, 0.5).sum()
    )


class PriorWithToPyMC:
    def to_pymc(self):
        return pm.Normal.dist(1, 2)


class PriorWithCreateVariable:
    def create_variable(self, name):
        return pm.Deterministic(name, 1 + 2 * pm.Normal(f"{name}_offset"))


def test_priors_in_every_form_are_independent_variables():
    params = {
        "a": NORMAL_PRIOR,
        "b": NORMAL_PRIOR,
        "c": PriorWithToPyMC(),
        "d": PriorWithCreateVariable(),
    }
    params["e", "f"] = pm.MvNormal.dist([1, 1], [[4, 2], [2, 4]])
    model = declare_model(lambda x, a, b, c, d, e, f: (a + b + c + d + e + f) * x, params=params)
    draws = np.array(pm.draw([model[name] for name in "abcdef"], 4_000, random_seed=1))
    expected = 4 * np.eye(6)
    expected[4, 5] = expected[5, 4] = 2
    # The standard error of each entry is at most 4 * sqrt(2 / 4000) = 0.09.
    np.testing.assert_allclose(np.cov(draws), expected, atol=0.4)


def test_only_flat_and_half_flat_variables_are_improper():
    assert is_improper(pm.Flat.dist())
    assert is_improper(pm.HalfFlat.dist(shape=3))
    assert not is_improper(NORMAL_PRIOR)


def test_printed_model_shows_every_role_and_prior():
    model = declare_model(
        lambda x, k, c, g, h: k * x + c + g * h,
        DATA.rename(columns={"shot": "<shot>"}),
        params={"k": bmc.Aleatory(NORMAL_PRIOR), "c": pm.Uniform.dist(0, 3), "g": 9.81}
        | {"h": bmc.Aleatory(0, 0.5, log=True)},
        experiment="<shot>",
    )
    rows = [" ".join(line.split()) for line in repr(model).splitlines()]
    for prefix in (
        "g fixed 9.81",
        "c epistemic Uniform(0, 3)",
        "k aleatory, by <shot> Normal(k_mu, k_sigma), integrated out",
        "k_mu population Normal(1, 2)",
        "k_sigma population HalfStudentT(3, ",
        "h aleatory, by <shot> LogNormal(h_mu, h_sigma)",
        "aleatory_corr population LKJ(2)",
        "sigma noise HalfStudentT(3, ",
    ):
        assert any(row.startswith(prefix) for row in rows), prefix
    assert str(model) == repr(model)
    assert "Uniform(0, 3)" in model._repr_html_()
    assert "<shot>" not in model._repr_html_()
