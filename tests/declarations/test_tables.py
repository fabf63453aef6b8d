"""A table in any common form gives the clean table's result, or an error that names the cause."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import compute_log_likelihood, sample_quietly, simulate_line

import bmc_pymc as bmc

CLEAN_TABLE = pd.DataFrame(
    {"shot": [1, 1, 2, 2, 3, 3], "x": [1.0, 2, 1, 3, 2, 4], "y": [1.0, 3, 1, 2, 3, 5], "sd": 1.0}
)
EQUIVALENT_TABLES = {
    "nullable": CLEAN_TABLE.convert_dtypes(),
    "arrow": CLEAN_TABLE.convert_dtypes(dtype_backend="pyarrow"),
    "categorical": CLEAN_TABLE.astype("category"),
    "unused category": CLEAN_TABLE.assign(shot=pd.Categorical(CLEAN_TABLE.shot, [9, 3, 2, 1])),
    "small integers": CLEAN_TABLE.astype("uint8"),
    "single precision": CLEAN_TABLE.astype("float32"),
    "text": CLEAN_TABLE.astype(str),
    "padded text": CLEAN_TABLE.map(lambda cell: f" {cell} "),
    "repeated index": CLEAN_TABLE.set_axis([0, 1] * 3),
    "multi-index": CLEAN_TABLE.set_index(["shot", "x"], drop=False),
    "dated index": CLEAN_TABLE.set_axis(pd.date_range("2020", periods=6)),
    "mixed labels": CLEAN_TABLE.assign(shot=[1, 1, "b", "b", 2.5, 2.5]),
    "dates as labels": CLEAN_TABLE.assign(shot=pd.to_datetime(CLEAN_TABLE.shot, unit="D")),
    "zoned dates as labels": CLEAN_TABLE.assign(
        shot=pd.to_datetime(CLEAN_TABLE.shot, unit="D", utc=True)
    ),
    "intervals as labels": CLEAN_TABLE.assign(shot=pd.cut(CLEAN_TABLE.shot, 3)),
    "periods as labels": CLEAN_TABLE.assign(
        shot=pd.to_datetime(CLEAN_TABLE.shot, unit="D").dt.to_period("D")
    ),
    "unused columns": CLEAN_TABLE.assign(
        **{"chain": 1, "note": None, "a b": "?", "sigma": 2, "k_mu": 3}
    ),
    "dict": CLEAN_TABLE.to_dict("list"),
}


def declare_model(data, simulator=simulate_line, **options):
    defaults = {"observed": "y", "experiment": "shot", "noise": "sd"}
    params = {"k": bmc.Aleatory(pm.Normal.dist(1, 1), 0.3)}
    return bmc.calibration_model(simulator, data, **({"params": params} | defaults | options))


def compute_log_likelihood_at_fixed_mean(model):
    """Return the log-likelihood at an arbitrary value of `k_mu`, the same for every model."""
    return compute_log_likelihood(model, k_mu=1.1)


def run_workflow(model, data, output_directory):
    """Sample, save and load a result, and then predict, validate and report with it."""
    bmc.save(sample_quietly(model), output_directory / "fit.nc")
    idata = bmc.load(output_directory / "fit.nc")
    assert np.isfinite(bmc.predict(model, idata, data).predictions["eta"]).all()
    assert 0 <= bmc.validate(model, idata, data)["u_area"] <= 0.5
    assert "Verdict" in bmc.report(model, idata, output_directory / "report.html").read_text()
    return idata


@pytest.fixture(autouse=True)
def skip_figure_rendering(monkeypatch):
    monkeypatch.setattr("bmc_pymc.reporting.page.encode_png", lambda figure: b"")


@pytest.mark.parametrize("name", EQUIVALENT_TABLES)
def test_equivalent_table_gives_the_same_likelihood(name, tmp_path):
    model = declare_model(EQUIVALENT_TABLES[name])
    assert compute_log_likelihood_at_fixed_mean(model) == pytest.approx(
        compute_log_likelihood_at_fixed_mean(declare_model(CLEAN_TABLE))
    )
    idata = run_workflow(model, EQUIVALENT_TABLES[name], tmp_path)
    # The experiments are recognized, so no aleatory value is drawn afresh.
    assert (
        "aleatory_draw"
        not in bmc.predict(model, idata, EQUIVALENT_TABLES[name]).predictions["eta"].dims
    )


@pytest.mark.parametrize(
    "data", [CLEAN_TABLE[:1], CLEAN_TABLE[:2], CLEAN_TABLE.assign(x=2), CLEAN_TABLE.assign(y=0)]
)
def test_degenerate_table_matches_the_conjugate_posterior(data, tmp_path):
    idata = run_workflow(declare_model(data), data, tmp_path)
    is_same_shot = np.equal.outer(*[data.shot.to_numpy()] * 2)
    weights = np.linalg.solve(
        np.eye(len(data)) + 0.09 * is_same_shot * np.outer(data.x, data.x), data.x
    )
    variance = 1 / (1 + weights @ data.x)
    error = idata.posterior["k_mu"].mean() - variance * (1 + weights @ data.y)
    assert abs(error) < 4.5 * np.sqrt(variance / 400)


def test_column_names_may_contain_spaces_and_units(tmp_path):
    names = {"y": "speed (m/s)", "shot": "test no.", "sd": "1 sd"}
    data = CLEAN_TABLE.rename(columns=names)
    model = declare_model(data, observed=names["y"], experiment=names["shot"], noise=names["sd"])
    assert compute_log_likelihood_at_fixed_mean(model) == pytest.approx(
        compute_log_likelihood_at_fixed_mean(declare_model(CLEAN_TABLE))
    )
    run_workflow(model, data, tmp_path)


@pytest.mark.parametrize("name", ["chain", "draw", "obs", "eta", "k_mu", "sigma"])
def test_input_column_may_share_a_name_with_a_result_variable(name, tmp_path):
    data = CLEAN_TABLE.rename(columns={"x": name})
    simulator = eval(f"lambda {name}, k: k * {name}")
    model = declare_model(data, simulator)
    assert compute_log_likelihood_at_fixed_mean(model) == pytest.approx(
        compute_log_likelihood_at_fixed_mean(declare_model(CLEAN_TABLE))
    )
    run_workflow(model, data, tmp_path)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (CLEAN_TABLE.assign(shot=[1, 1, None, 2, 3, 3]), {}, "'shot' has missing labels"),
        (CLEAN_TABLE.assign(shot=[1, "1", 2, 2, 3, 3]), {}, "both as text and as a number"),
        (CLEAN_TABLE.assign(x=pd.array([1, None, 1, 3, 2, 4])), {}, "'x' has missing values"),
        (CLEAN_TABLE.assign(y=["1,5", *"31235"]), {}, "'y' must hold numbers.*'1,5'"),
        (
            CLEAN_TABLE.assign(x=pd.to_timedelta(CLEAN_TABLE.x, "s")),
            {},
            "convert it to real numbers",
        ),
        (
            CLEAN_TABLE.rename(columns={"shot": "chain"}),
            {"experiment": "chain"},
            "'chain' would stand for two things",
        ),
        (
            CLEAN_TABLE.rename(columns={"y": "k_mu"}),
            {"observed": "k_mu"},
            "'k_mu' would stand for two things",
        ),
        (CLEAN_TABLE.rename(columns={"sd": "x"}), {}, "2 columns named 'x'"),
    ],
)
def test_invalid_table_raises_with_the_cause(data, options, message):
    with pytest.raises(ValueError, match=message):
        declare_model(data, **options)


@pytest.mark.parametrize(
    ("fitted_type", "requested_type"), [(str, float), (float, str), (int, float)]
)
def test_a_label_is_found_as_a_number_or_as_text(fitted_type, requested_type):
    model = declare_model(CLEAN_TABLE.astype({"shot": fitted_type}))
    idata = sample_quietly(model)
    options = {"random_seed": 1}
    actual = bmc.predict(
        model, idata, CLEAN_TABLE.astype({"shot": requested_type}), **options
    ).predictions["eta"]
    np.testing.assert_allclose(actual, bmc.predict(model, idata, **options).predictions["eta"])


@pytest.mark.parametrize(
    ("changed_table", "experiment"),
    [(CLEAN_TABLE.assign(shot=4 - CLEAN_TABLE.shot), "shot"), (CLEAN_TABLE[::-1], None)],
)
def test_a_result_is_refused_once_its_values_belong_to_other_readings(changed_table, experiment):
    idata = sample_quietly(declare_model(CLEAN_TABLE, experiment=experiment))
    with pytest.raises(ValueError, match="labels or row order"):
        bmc.predict(declare_model(changed_table, experiment=experiment), idata)
