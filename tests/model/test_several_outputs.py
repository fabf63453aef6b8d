"""Several observed columns, against closed forms and against the same model stacked by hand."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import bmc_pymc as bmc

pytestmark = pytest.mark.filterwarnings("ignore:.*readings are blank")

# The noise sd of each observed column: a displacement `u` and a force `f`.
SD = {"u": 0.1, "f": 20.0}
PRIOR_SD = 5.0


def build_data():
    """Return synthetic readings on two scales, with a missing one in each column."""
    rng = np.random.default_rng(1)
    x = np.tile(np.linspace(0.5, 2, 6), 2)
    data = pd.DataFrame({"x": x, "test": np.repeat(["a", "b"], 6)}, index=range(10, 22))
    data["u"] = 2 * x + rng.normal(0, SD["u"], 12)
    data["f"] = 200 * x**2 + rng.normal(0, SD["f"], 12)
    data.loc[11, "u"] = data.loc[18, "f"] = np.nan
    return data


def declare_model(simulator, data=None, **options):
    defaults = {"observed": ["u", "f"], "params": {"k": pm.Normal.dist(0, PRIOR_SD)}, "noise": SD}
    data = build_data() if data is None else data
    return bmc.calibration_model(simulator, data, **defaults | options)


def compute_dict(x, k):
    return {"f": 100 * k * x**2, "u": k * x, "unused": x}


def compute_array(x, k):
    return np.stack([k * x, 100 * k * x**2])


def compute_black_box(x, k):
    return float(k) * x, 100 * float(k) * x**2


def compute_cumulative(x, k):
    return np.cumsum(k * x), k * x


def compute_cumulative_black_box(x, k):
    # With an `assert`, tracing would save the state of all pytest objects that it can reach.
    if not np.diff(x).all():
        raise ValueError("the simulator received a repeated row")
    return np.cumsum(float(k) * x), k * x


def compute_tensors(x, k):
    return [pm.math.exp(0 * k) * k * x, 100 * k * pm.math.sqr(x)]


def compute_with_label(x, test, k):
    return compute_dict(np.where(test == "a", x, 2 * x), k)


def compute_exact_posterior(data):
    """Return the conjugate normal posterior of `k`, for the simulator `compute_dict`."""
    slopes = np.concatenate([data.x / SD["u"], 100 * data.x**2 / SD["f"]])
    readings = np.concatenate([data.u / SD["u"], data.f / SD["f"]])
    slopes, readings = slopes[~np.isnan(readings)], readings[~np.isnan(readings)]
    precision = slopes @ slopes + PRIOR_SD**-2
    return stats.norm(slopes @ readings / precision, precision**-0.5)


def compute_logp(model, **point):
    return float(model.compile_logp(mode="FAST_COMPILE")(point))


@pytest.fixture(scope="module")
def fit():
    model = declare_model(compute_dict, units={"u": "mm", "f": "N"})
    return model, bmc.sample(model, random_seed=1, progressbar=False)


@pytest.mark.parametrize(
    ("simulator", "is_traced"),
    [
        (compute_dict, True),
        (compute_array, True),
        (compute_tensors, True),
        (compute_with_label, True),
        (compute_cumulative, True),
        (compute_black_box, False),
        (compute_cumulative_black_box, False),
    ],
)
def test_outputs_match_direct_calls(simulator, is_traced):
    problem = declare_model(simulator, experiment="test").problem
    expected = []
    for _, rows in build_data().groupby("test"):
        labels = [rows.test.to_numpy()] if simulator is compute_with_label else []
        reference = compute_dict if simulator is compute_tensors else simulator
        result = reference(rows.x.to_numpy(), *labels, 1.5)
        outputs = [result["u"], result["f"]] if isinstance(result, dict) else result
        expected += np.transpose(outputs)[rows[["u", "f"]].notna()].tolist()
    np.testing.assert_allclose(problem.compute_eta({"k": np.array([1.5])})[0], expected)
    assert problem.simulator.is_black_box != is_traced


def test_one_call_gives_all_outputs():
    row_counts = []

    def record_call(x, k):
        row_counts.append(len(x))
        return compute_black_box(x, k)

    problem = declare_model(record_call).problem
    row_counts.clear()
    problem.compute_eta({"k": np.array([1.234])})
    assert row_counts == [12]


def test_posterior_and_margins_match_closed_form(fit):
    model, idata = fit
    exact = compute_exact_posterior(build_data())
    assert float(idata.posterior["k"].mean()) == pytest.approx(exact.mean(), abs=exact.std() / 5)
    assert float(idata.posterior["k"].std()) == pytest.approx(exact.std(), rel=0.15)
    prediction = bmc.predict(model, idata, {"x": [1.0, 3.0]}, draws=1_000, random_seed=1)
    predictions = prediction.predictions
    assert predictions["eta"].dims == ("chain", "draw", "obs", "output")
    assert predictions["f"].dims == ("chain", "draw", "aleatory_draw", "obs")
    assert predictions["f"].attrs["units"] == "N"
    for name, slopes in {"u": np.array([1, 3]), "f": np.array([100, 900])}.items():
        limit = bmc.tolerance_limit(prediction, name, coverage=0.9999, side="upper")
        expected = slopes * exact.ppf(0.95) + stats.norm.ppf(0.9999) * SD[name]
        assert (np.abs(limit.values - expected) < 0.4 * slopes * exact.std()).all()


def test_fitted_table_is_predicted_simulated_and_validated(fit):
    model, idata = fit
    data = build_data()
    predictions = bmc.predict(model, idata, random_seed=1).predictions
    assert predictions["obs"].values.tolist() == data.index.tolist()
    synthetic = bmc.simulate(model, {"k": 3.0}, random_seed=1)
    pd.testing.assert_frame_equal(synthetic.isna(), data.isna())
    assert (synthetic.u - 3 * data.x).abs().max() < 4 * SD["u"]
    assert (synthetic.f - 300 * data.x**2).abs().max() < 4 * SD["f"]
    areas = bmc.validate(model, idata, data, random_seed=1)["area_metric"]
    assert all(0.3 < areas.sel(output=name) / sd < 2 for name, sd in SD.items())
    assert "area_metric_f" in bmc.compare(model, {"fit": idata}, random_seed=1)


@pytest.mark.broad
def test_outputs_of_a_row_share_its_aleatory_value():
    data = build_data().dropna()
    model = declare_model(compute_dict, data, params={"k": bmc.Aleatory(pm.Normal.dist(2, 1), 0.3)})
    expected = stats.norm(2, 1).logpdf(1.9)
    for row in data.itertuples():
        slopes = np.array([row.x, 100 * row.x**2])
        covariance = 0.3**2 * np.outer(slopes, slopes) + np.diag(np.square(list(SD.values())))
        expected += stats.multivariate_normal(1.9 * slopes, covariance).logpdf([row.u, row.f])
    assert compute_logp(model, k_mu=1.9) == pytest.approx(expected)
    idata = bmc.sample(model, random_seed=1, progressbar=False)
    eta = bmc.predict(model, idata, data.head(2), random_seed=1).predictions["eta"]
    values = eta.values.reshape(-1, 4).T
    correlation = np.corrcoef(values)
    assert correlation[0, 1] == pytest.approx(1)
    assert correlation[0, 2] < 0.3
    assert values[0].std() / data.x.iloc[0] == pytest.approx(0.3, rel=0.15)


def test_default_noise_scales_with_each_column():
    model = declare_model(compute_dict, noise=None)
    assert model.coords["output"] == ("u", "f")
    expected = build_data()[["u", "f"]].std(ddof=0)
    np.testing.assert_allclose(model["sigma_prior_scale"].get_value(), expected)


def test_noise_may_be_known_for_one_column_only():
    data = build_data()
    model = declare_model(compute_dict, noise={"u": 0.1, "f": pm.LogNormal.dist(3, 1)})
    expected = stats.norm(0, PRIOR_SD).logpdf(2) + stats.norm(3, 1).logpdf(2.5)
    expected += np.nansum(stats.norm(2 * data.x, 0.1).logpdf(data.u))
    expected += np.nansum(stats.norm(200 * data.x**2, np.exp(2.5)).logpdf(data.f))
    assert compute_logp(model, k=2.0, sigma_f_log__=2.5) == pytest.approx(expected)


def test_set_data_takes_columns_of_the_declared_table():
    data = build_data()
    model = declare_model(compute_dict)
    changed = data.assign(x=data.x + 1, f=2 * data.f)
    pm.set_data({"x": changed.x, "f": changed.f}, model=model)
    expected = compute_logp(declare_model(compute_dict, changed), k=2.0)
    assert compute_logp(model, k=2.0) == pytest.approx(expected)
    with pytest.raises(ValueError, match="blank in the same rows"):
        pm.set_data({"f": data.f.fillna(0)}, model=model)
    with pytest.raises(ValueError, match="number of rows is fixed"):
        pm.set_data({"x": [1.0]}, model=model)


@pytest.mark.parametrize(
    ("simulator", "options", "message"),
    [
        (lambda x, k: {"u": k * x}, {}, "returned the keys 'u'"),
        (lambda x, k: k * x, {}, "sequence of length 12"),
        (lambda x, k: (k * x, k), {}, r"shape \(\) for 'f'"),
        (compute_dict, {"experiment": ["test", "row"]}, "no column 'row'"),
        (compute_dict, {"observed": ["u", "u"]}, "each column once"),
        (compute_dict, {"noise": {"v": 0.1}}, "noise has the key 'v'"),
        (compute_dict, {"noise": {"u": bmc.Noise(log=True)}}, "same terms and the same `log`"),
        (compute_cumulative, {"params": {"k": bmc.Aleatory(1.0)}}, "does not act row by row"),
    ],
)
def test_invalid_declarations_are_refused(simulator, options, message):
    with pytest.raises(ValueError, match=message):
        declare_model(simulator, **options)


@pytest.mark.parametrize("convert", [lambda value: value, float])
@pytest.mark.parametrize("experiment", [None, "test"])
def test_one_number_is_broadcast_if_the_simulator_takes_no_column(convert, experiment):
    data = build_data().dropna()
    options = {"observed": "u", "noise": 0.1, "experiment": experiment}
    problem = declare_model(lambda k: convert(k), data, **options).problem
    assert problem.simulator.is_black_box == (convert is float)
    assert problem.compute_eta({"k": np.array([1.5])}).tolist() == [[1.5] * len(data)]
    params = {"k": bmc.Aleatory(1.0)}
    problem = declare_model(lambda k: convert(k), data, params=params, **options).problem
    values = np.arange(float(problem.table.unit_count))
    assert (problem.compute_eta({"k": values[None]}) == problem.table.unit_index).all()
    problem = declare_model(lambda k: (convert(k), 2 * k), data, experiment=experiment).problem
    assert problem.compute_eta({"k": np.array([1.5])}).tolist() == [[1.5, 3] * len(data)]


def test_inequality_in_a_column_points_to_censoring():
    data = build_data().astype({"u": object})
    data.loc[12, "u"] = "<2"
    with pytest.raises(ValueError, match=r"'u'.*Censoring.*rows 12"):
        declare_model(compute_dict, data)


@pytest.mark.parametrize("convert", [lambda value: value, float])
def test_rows_with_equal_inputs_and_complementary_blanks_stay_separate(convert):
    def accumulate_steps(step, k):
        return np.cumsum(convert(k) * step), -np.cumsum(convert(k) * step)

    data = {"step": [1.0] * 4, "u": [1, np.nan, 3, np.nan], "f": [np.nan, -2, np.nan, -4]}
    problem = declare_model(accumulate_steps, data).problem
    (eta,), _ = problem.compute_noise_parameters({"k": np.ones(1)})
    np.testing.assert_allclose(eta, [1, -2, 3, -4])
