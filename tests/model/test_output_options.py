"""The options of a model with several observed columns, against closed forms and separate fits."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import assert_moments, compute_gp_covariance, sample_quietly
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.model.row_repeatability import _compute_tolerances

pytestmark = pytest.mark.filterwarnings("ignore:.*(readings are blank|rows have no)")

# The noise sd and the discrepancy's sd of a displacement `u` and a force `f`.
SD = {"u": 0.1, "f": 20.0}
DISCREPANCY_SD = {"u": 0.3, "f": 40.0}
LENGTHSCALE = 0.8
PRIOR_SD = 5.0
ROW_COUNT = 12
ROW_CORRELATION = 0.6 ** np.abs(np.subtract.outer(np.arange(ROW_COUNT), np.arange(ROW_COUNT)))
CENSORING = {
    "u": bmc.Censoring(right="u_saturated"),
    "f": bmc.Censoring(left="f_below", upper="f_upper"),
}


def compute_outputs(x, k):
    return {"u": k * x, "f": 100 * k * x**2}


def build_data():
    """Return synthetic readings, with a missing one in each column."""
    rng = np.random.default_rng(1)
    x = np.tile(np.linspace(0.5, 2, 6), 2)
    data = pd.DataFrame({"x": x, "test": np.repeat(["a", "b"], 6)}, index=range(10, 22))
    for name, eta in compute_outputs(x, 2).items():
        data[name] = rng.normal(eta, SD[name])
    data.loc[11, "u"] = data.loc[18, "f"] = np.nan
    return data


def build_censored_data():
    data = build_data()
    data = data.assign(u_saturated=data.u > 3.5, u=data.u.clip(upper=3.5))
    data = data.assign(f_below=data.f < 70, f=data.f.clip(lower=70))
    return data.assign(f_upper=(data.f + 30).where(data.index == 13))


def declare_model(data=None, simulator=compute_outputs, **options):
    defaults = {"observed": ["u", "f"], "params": {"k": pm.Normal.dist(0, PRIOR_SD)}, "noise": SD}
    data = build_data() if data is None else data
    return bmc.calibration_model(simulator, data, **defaults | options)


def declare_column_model(name, data=None, simulator=compute_outputs, **options):
    options = {"observed": name, "noise": SD[name]} | options
    return declare_model(data, lambda x, k: simulator(x, k)[name], **options)


def compute_log_likelihood(model, **values):
    graph = model.graphs.reading_distribution.build_logp(model.graphs.y)
    bindings = {model[name]: np.asarray(value, dtype=float) for name, value in values.items()}
    return float(evaluate_graphs([graph], bindings)[0])


def compute_normal_logp(data, covariance, k=2.1):
    """Return the log likelihood for a `covariance` over all cells, in row-major order."""
    residuals = (data[["u", "f"]] - pd.DataFrame(compute_outputs(data.x, k))).to_numpy().ravel()
    has_reading = ~np.isnan(residuals)
    covariance = covariance[np.ix_(has_reading, has_reading)]
    return stats.multivariate_normal(cov=covariance).logpdf(residuals[has_reading])


@pytest.mark.parametrize("shared", [False, True])
def test_discrepancy_matches_separate_models(shared):
    def build_options(sigma):
        discrepancy = bmc.Discrepancy("x", sigma, LENGTHSCALE, shared=shared)
        return {"experiment": "test", "discrepancy": discrepancy}

    model = declare_model(**build_options({"u": DISCREPANCY_SD["u"]}))
    expected = sum(
        compute_log_likelihood(declare_column_model(name, **build_options(sd)), k=2.1)
        for name, sd in DISCREPANCY_SD.items()
    )
    actual = compute_log_likelihood(model, k=2.1, discrepancy_sigma_f=DISCREPANCY_SD["f"])
    assert actual == pytest.approx(expected)


def test_orthogonal_discrepancy_matches_closed_form():
    data = build_data().dropna()
    discrepancy = bmc.Discrepancy("x", DISCREPANCY_SD, LENGTHSCALE, orthogonal=True)
    correlation = compute_gp_covariance("matern52", data[["x"]], 1.0, LENGTHSCALE)
    process = np.kron(correlation, np.diag(np.square(list(DISCREPANCY_SD.values()))))
    variances = np.tile(np.square(list(SD.values())), len(data))
    direction = pd.DataFrame(compute_outputs(data.x, 1)).to_numpy().ravel() / variances
    projection = process @ direction
    process -= np.outer(projection, projection) / (direction @ projection)
    actual = compute_log_likelihood(declare_model(data, discrepancy=discrepancy), k=2.1)
    assert actual == pytest.approx(compute_normal_logp(data, process + np.diag(variances)))


def test_default_discrepancy_scales_with_each_column():
    data = build_data()
    priors = {"k": pm.Normal.dist(0, PRIOR_SD)}
    model = bmc.kennedy_ohagan_model(compute_outputs, data, observed=["u", "f"], priors=priors)
    assert model.problem.discrepancy.over == ["x"]
    assert model.named_vars_to_dims["discrepancy_sigma"] == ("output",)
    expected = data[["u", "f"]].std(ddof=0) / 2
    np.testing.assert_allclose(model["discrepancy_sigma_prior_scale"].get_value(), expected)
    values = {"k": 2, "sigma": 1e-6, "discrepancy_lengthscale": 1}
    values["discrepancy_sigma"] = {"f": 100, "u": 1e-6}
    synthetic = bmc.simulate(model, values, random_seed=1)
    assert (synthetic.u - 2 * data.x).abs().max() < 1e-4
    assert (synthetic.f - 200 * data.x**2).abs().max() > 10


@pytest.mark.broad
def test_predicted_discrepancy_matches_closed_form():
    data = build_data()
    discrepancy = bmc.Discrepancy("x", DISCREPANCY_SD, LENGTHSCALE)
    model = declare_model(experiment="test", discrepancy=discrepancy)
    idata = sample_quietly(model, cores=1)
    # The last row belongs to the fitted experiment "a", and lies beyond its readings.
    rows = pd.concat([data, pd.DataFrame({"x": [2.4], "test": "a"})])
    correlation = compute_gp_covariance("matern52", rows[["x"]], 1.0, LENGTHSCALE)
    correlation *= np.equal.outer(*[rows.test.to_numpy(str)] * 2)
    process = np.kron(correlation, np.diag(np.square(list(DISCREPANCY_SD.values()))))
    slopes = pd.DataFrame(compute_outputs(rows.x, 1)).to_numpy().ravel()
    noise = np.diag(np.tile(np.square(list(SD.values())), len(rows)))
    readings = rows[["u", "f"]].to_numpy().ravel()
    has_reading = ~np.isnan(readings)
    covariance = PRIOR_SD**2 * np.outer(slopes, slopes) + process + noise
    precision = np.linalg.inv(covariance[np.ix_(has_reading, has_reading)])

    def compute_moments(cross_covariance, variance):
        weights = precision @ cross_covariance[has_reading]
        explained_variance = weights @ cross_covariance[has_reading]
        return weights @ readings[has_reading], np.sqrt(variance - explained_variance)

    assert_moments(idata.posterior["k"], *compute_moments(PRIOR_SD**2 * slopes, PRIOR_SD**2))
    new_rows = {"x": [2.4, 2.4], "test": ["a", "new"]}
    prediction = bmc.predict(model, idata, new_rows, draws=1_000, aleatory_draws=4, random_seed=1)
    for index, name in zip([-2, -1], SD, strict=True):
        delta = prediction.predictions["delta"].sel(output=name)
        moments = compute_moments(process[index], process[index, index])
        assert_moments(delta.isel(obs=0, aleatory_draw=0), *moments)
        assert_moments(delta.isel(obs=1, aleatory_draw=0), 0, DISCREPANCY_SD[name])
        limit = bmc.tolerance_limit(prediction, name, coverage=0.99, side="upper")[1]
        slope_mean, slope_sd = compute_moments(PRIOR_SD**2 * slopes, PRIOR_SD**2)
        expected = slopes[index] * stats.norm(slope_mean, slope_sd).ppf(0.95)
        expected += stats.norm.ppf(0.99) * np.hypot(SD[name], DISCREPANCY_SD[name])
        assert float(limit) == pytest.approx(expected, abs=0.4 * slopes[index] * slope_sd)


def test_censoring_matches_separate_models_and_is_simulated():
    data = build_censored_data()
    model = declare_model(data, censoring=CENSORING)
    expected = sum(
        compute_log_likelihood(declare_column_model(name, data, censoring=censoring), k=2.1)
        for name, censoring in CENSORING.items()
    )
    assert compute_log_likelihood(model, k=2.1) == pytest.approx(expected)
    synthetic = bmc.simulate(model, {"k": 10.0}, random_seed=1)
    assert synthetic.columns.tolist() == data.columns.tolist()
    pd.testing.assert_series_equal(synthetic.u_saturated, data.u_saturated)
    assert (synthetic.u[data.u_saturated] == 3.5).all()
    assert data.f_below.any()
    assert not synthetic.f_below.any()
    assert synthetic.f_upper.isna().all()


def test_censored_readings_are_validated_and_checked():
    data = build_censored_data()
    model = declare_model(data, censoring=CENSORING)
    idata = sample_quietly(model, cores=1)
    assert bmc.validate(model, idata, data, random_seed=1)["p_value"] > 0.01
    assert np.isfinite(bmc.predict(model, idata, {"x": [3.0]}).predictions["u"]).all()
    with pytest.raises(ValueError, match="no column 'u_saturated'"):
        bmc.validate(model, idata, data.drop(columns="u_saturated"))


@pytest.mark.parametrize("is_dict", [False, True])
def test_noise_by_label_has_a_value_for_each_label_and_column(is_dict):
    data = build_data()
    noise = bmc.Noise(by="test")
    model = declare_model(noise={"u": 0.1, "f": noise} if is_dict else noise)
    sigma = np.array([[0.1, 15], [0.1 if is_dict else 0.2, 30]])
    values = {"sigma_f": sigma[:, 1]} if is_dict else {"sigma": sigma}
    assert model.named_vars_to_dims["sigma"] == ("test", "output")
    expected = compute_normal_logp(data, np.diag(sigma.repeat(6, axis=0).ravel() ** 2))
    assert compute_log_likelihood(model, k=2.1, **values) == pytest.approx(expected)
    true_sigma = {"u": {"b": 1e-6, "a": 1.0}, "f": 1e-6}
    errors = bmc.simulate(model, {"k": 2, "sigma": true_sigma}, random_seed=1).u - 2 * data.x
    assert errors[data.test == "b"].abs().max() < 1e-4 < errors[data.test == "a"].abs().min()


@pytest.mark.broad
def test_new_experiment_has_the_noise_of_its_own_column():
    model = declare_model(experiment="test", noise=bmc.Noise(by="test"))
    idata = sample_quietly(model, cores=1)
    predictions = bmc.predict(model, idata, {"x": [1.0]}, random_seed=1).predictions
    for name in SD:
        noise = predictions[name] - predictions["eta"].sel(output=name)
        expected = np.sqrt((idata.posterior["sigma"].sel(output=name) ** 2).mean())
        assert float(noise.std()) == pytest.approx(float(expected), rel=0.2)


def compute_black_box(x, k):
    return compute_outputs(x, float(k))


def compute_with_product(x, k):
    """Act row by row, through a graph that is not elementwise."""
    return {"u": k * x, "f": np.stack([k, k]) @ np.stack([50 * x**2, 50 * x**2])}


def compute_with_memory(x, k):
    return {name: output + k * np.sum(x) for name, output in compute_outputs(x, k).items()}


@pytest.mark.parametrize(
    "simulator", [compute_outputs, compute_black_box, compute_with_product, compute_with_memory]
)
def test_input_error_uses_the_slope_of_each_column(simulator):
    data = build_data()
    x_errors = {"u": 0.05, "f": 0.02}
    noise = {name: bmc.Noise(SD[name], x_error=x_errors[name]) for name in SD}
    problem = declare_model(data, simulator, noise=noise).problem
    _, params = problem.compute_noise_parameters({"k": np.array([2.0])})
    sd = np.column_stack([np.full(ROW_COUNT, 2 * x_errors["u"]), 400 * data.x * x_errors["f"]])
    expected = sd[data[["u", "f"]].notna()] ** 2
    np.testing.assert_allclose(params["noise_x_error_x"][0], expected, rtol=1e-5)


@pytest.mark.parametrize("form", ["dict", "each column", "joint"])
def test_known_covariance_matches_closed_form(form):
    output_covariance = np.diag(np.square(list(SD.values())))
    if form == "dict":
        noise = {name: bmc.Noise(cov=sd**2 * ROW_CORRELATION) for name, sd in SD.items()}
    elif form == "each column":
        output_covariance = 100 * np.eye(2)
        noise = bmc.Noise(cov=100 * ROW_CORRELATION)
    else:
        output_covariance += np.array([[0, 1], [1, 0]])
        noise = bmc.Noise(cov=np.einsum("ij,ab->iajb", ROW_CORRELATION, output_covariance))
    expected = compute_normal_logp(build_data(), np.kron(ROW_CORRELATION, output_covariance))
    assert compute_log_likelihood(declare_model(noise=noise), k=2.1) == pytest.approx(expected)


@pytest.mark.broad
def test_known_covariance_predicts_the_fitted_readings_only():
    noise = {name: bmc.Noise(cov=sd**2 * ROW_CORRELATION) for name, sd in SD.items()}
    model = declare_model(noise=noise)
    idata = sample_quietly(model, cores=1)
    predictions = bmc.predict(model, idata, random_seed=1).predictions
    assert predictions["obs"].values.tolist() == build_data().dropna().index.tolist()
    errors = predictions["f"] - predictions["eta"].sel(output="f")
    covariance = (errors.sel(obs=12) * errors.sel(obs=13)).mean()
    assert float(covariance) == pytest.approx(0.6 * SD["f"] ** 2, rel=0.1)
    with pytest.warns(UserWarning, match="fitted rows alone"):
        assert list(bmc.predict(model, idata, {"x": [1.0]}).predictions) == ["eta"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"censoring": CENSORING["u"]}, "pass a dict by column"),
        ({"censoring": {"v": CENSORING["u"]}}, "censoring has the key 'v'"),
        ({"censoring": dict.fromkeys(SD, CENSORING["u"])}, "censors another one"),
        ({"censoring": {"u": bmc.Censoring(right="test")}}, "column 'test' marks censored"),
        ({"discrepancy": bmc.Discrepancy("x", {"v": 1.0})}, "sigma has the key 'v'"),
        ({"noise": bmc.Noise(0.1, x_error=0.1)}, "share the error of a row's input"),
        ({"noise": {"u": bmc.Noise(by="test")}}, "must have the same `by`"),
        ({"noise": bmc.Noise(cov=np.eye(2 * ROW_COUNT))}, r"over \(row, output, row, output\)"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        declare_model(build_censored_data(), **options)


def test_repeat_tolerance_with_noise_by_label_scales_with_each_column():
    x = np.arange(1.0, 5.0)
    model = bmc.calibration_model(
        lambda x, k: {"stress": 1e9 * k * x, "strain": k * x},
        {"x": x, "gauge": list("aabb"), "stress": 1e9 * x, "strain": x},
        observed=["stress", "strain"],
        params={"k": pm.Normal.dist()},
        noise=bmc.Noise(pm.HalfNormal.dist(), by="gauge"),
    )
    stress_tolerances, strain_tolerances = _compute_tolerances(model.problem).reshape(-1, 2).T
    np.testing.assert_allclose(stress_tolerances, 1e9 * strain_tolerances)
