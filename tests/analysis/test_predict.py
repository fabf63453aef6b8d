"""`predict` and `simulate` against closed forms, on synthetic data."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from reference import (
    MAX_STANDARD_ERRORS,
    assert_moments,
    sample_quietly,
    simulate_equation_4,
    simulate_grouped_data,
    simulate_line,
)
from scipy import stats

import bmc_pymc as bmc

DATA = simulate_grouped_data(simulate_line, experiments=4, readings=4)
PARAMS = {"k": bmc.Aleatory(pm.Normal.dist(0, 2), 0.2)}
PREDICTION_TABLE = {"shot": ["s01", "other", "other"], "x": [2.0, 2.0, 4.0]}


def declare_model(data=DATA, **options):
    options = {"experiment": "shot", "noise": 0.05, "params": PARAMS} | options
    return bmc.calibration_model(simulate_line, data, observed="y", **options)


@pytest.fixture(scope="module")
def fit():
    model = declare_model()
    return model, sample_quietly(model)


def assert_aleatory_sd(values, expected_sd):
    """Compare the sd along aleatory_draw, pooled over the posterior draws, with `expected_sd`."""
    actual_sd = float(np.sqrt(values.var("aleatory_draw", ddof=1).mean()))
    assert actual_sd == pytest.approx(
        expected_sd, rel=MAX_STANDARD_ERRORS / np.sqrt(2 * values.size)
    )


def test_fitted_experiments_keep_their_values(fit):
    predicted = bmc.predict(*fit, random_seed=1).predictions
    assert predicted["eta"].sizes == {"chain": 4, "draw": 50, "obs": 16}
    assert predicted["y"].dims == ("chain", "draw", "aleatory_draw", "obs")
    k = fit[1].posterior["k"].sel(draw=predicted["draw"], shot=DATA.shot.to_numpy())
    np.testing.assert_allclose(predicted["eta"], k.values * DATA.x.values)
    assert_aleatory_sd(predicted["y"], 0.05)


def test_a_new_label_is_a_new_experiment(fit):
    eta = bmc.predict(*fit, PREDICTION_TABLE, random_seed=1).predictions["eta"]
    assert eta[..., 0].std("aleatory_draw").max() < 1e-12
    assert_aleatory_sd(eta[..., 1], 0.4)
    np.testing.assert_allclose(eta[..., 2], 2 * eta[..., 1])
    k_mu = fit[1].posterior["k_mu"].sel(draw=eta["draw"])
    assert_moments((eta[..., 1].mean("aleatory_draw") - 2 * k_mu).values, 0, 0.04)


@pytest.mark.parametrize(
    "options", [{"data": PREDICTION_TABLE, "new": True}, {"data": {"x": [2.0]}}]
)
def test_new_true_or_missing_labels_redraw_aleatory_values(fit, options):
    assert_aleatory_sd(bmc.predict(*fit, random_seed=1, **options).predictions["eta"][..., 0], 0.4)


def test_per_row_values_are_redrawn_independently():
    model = declare_model(simulate_equation_4(30), experiment=None)
    predicted = bmc.predict(
        model, sample_quietly(model), {"x": [1.0, 1.0]}, random_seed=1
    ).predictions
    assert_aleatory_sd(predicted["eta"][..., 0] - predicted["eta"][..., 1], 0.2 * np.sqrt(2))


def test_noise_uses_the_fitted_sd_of_its_label():
    model = declare_model(DATA.assign(gauge=["a", "b"] * 8), noise=bmc.Noise(by="gauge"))
    idata = sample_quietly(model)
    predicted = bmc.predict(model, idata, {"shot": "s01", "x": [1.0], "gauge": "b"}, random_seed=1)
    y = predicted.predictions["y"]
    assert_aleatory_sd(y / idata.posterior["sigma"].sel(gauge="b", draw=y["draw"]), 1)
    with pytest.raises(ValueError, match="no noise was fitted for gauge 'c'"):
        bmc.predict(model, idata, {"x": [1.0], "gauge": "c"})


def test_stored_result_gives_identical_predictions(fit, tmp_path):
    fit[1].to_netcdf(tmp_path / "fit.nc")
    reloaded_prediction = bmc.predict(
        declare_model(), xr.load_datatree(tmp_path / "fit.nc"), PREDICTION_TABLE, random_seed=1
    )
    xr.testing.assert_equal(reloaded_prediction, bmc.predict(*fit, PREDICTION_TABLE, random_seed=1))


def test_predict_rejects_missing_columns_excessive_size_and_other_models(fit):
    with pytest.raises(ValueError, match="no column 'x'"):
        bmc.predict(*fit, {"t": [1.0]})
    with pytest.raises(ValueError, match="the limit is 8"):
        bmc.predict(*fit, aleatory_draws=10**7)
    with pytest.raises(ValueError, match="another model"):
        bmc.predict(declare_model(noise=None), fit[1])


def test_simulate_draws_a_slope_and_noise_for_each_row():
    template = simulate_equation_4(5_000)
    model = bmc.aleatory_model(
        simulate_line, template, observed="y", priors={"k": pm.Normal.dist()}
    )
    data = bmc.simulate(model, {"k_mu": 2, "k_sigma": 0.3, "sigma": 0.1}, random_seed=1)
    pd.testing.assert_series_equal(data.x, template.x)
    assert stats.kstest((data.y - 2 * data.x) / np.hypot(0.3 * data.x, 0.1), "norm").pvalue > 1e-4


def test_simulate_draws_correlated_values_for_each_experiment():
    model = bmc.calibration_model(
        lambda x, a, b: np.where(x == 0, a, np.log(b)),
        {"shot": np.arange(4_000) // 2, "x": [0, 1] * 2_000, "y": np.zeros(4_000)},
        observed="y",
        params={"a": bmc.Aleatory(1, 2), "b": bmc.Aleatory(pm.Normal.dist(), 1, log=True)},
        experiment="shot",
        noise=1e-9,
    )
    y = bmc.simulate(model, {"b_mu": 3, "aleatory_corr": 0.5}, random_seed=1).y.to_numpy()
    assert_moments((y[::2] - y[1::2])[None], -2, np.sqrt(4 + 1 - 2))


def test_simulate_takes_each_experiments_value():
    k = {"s03": 3.0, "s00": 0.0, "s01": 1.0, "s02": 2.0}
    data = bmc.simulate(declare_model(noise=1e-12), {"k": k})
    np.testing.assert_allclose(data.y, DATA.shot.map(k) * DATA.x, atol=1e-9)
    with pytest.raises(ValueError, match="needs the true value of 'k_mu'"):
        bmc.simulate(declare_model(), {})


@pytest.mark.parametrize(
    ("options", "term"),
    [
        ({"params": {"k": bmc.Nuisance(pm.Normal.dist(1, 0.5))}}, "nuisance parameter 'k'"),
        ({"discrepancy": bmc.Discrepancy("x")}, "the discrepancy"),
    ],
)
def test_new_flag_is_rejected_if_fitted_values_cannot_be_redrawn(fit, options, term):
    model = declare_model(experiment=None, **options)
    with pytest.raises(ValueError, match=f"new=True cannot redraw .*{term}.*experiment="):
        bmc.predict(model, fit[1], new=True)


def test_new_flag_redraws_the_nuisance_value_of_a_single_experiment():
    params = {"k": bmc.Nuisance(pm.Normal.dist(1, 0.5))}
    model = declare_model(DATA[DATA.shot == "s01"], params=params)
    table = {"shot": "s01", "x": [1.0]}
    predicted = bmc.predict(model, sample_quietly(model), table, new=True, random_seed=1)
    assert_aleatory_sd(predicted.predictions["y"], np.hypot(0.5, 0.05))


@pytest.mark.filterwarnings("ignore:.*rows have no 'y'")
@pytest.mark.parametrize(
    ("column", "valid_cell", "dose_cell", "options"),
    [
        ("sd", 0.05, np.nan, {"noise": "sd"}),
        ("sd", 0.05, 0.0, {"noise": "sd"}),
        ("gauge", "a", None, {"noise": bmc.Noise(by="gauge")}),
        ("gauge", "a", "none", {"noise": bmc.Noise(by="gauge")}),
        ("time", 1.0, np.nan, {"noise": 0.05, "discrepancy": bmc.Discrepancy("time", 0.01, 1.0)}),
    ],
)
def test_dose_rows_without_noise_values_reach_the_simulator(column, valid_cell, dose_cell, options):
    """A dose row is an input without a reading. Its `dose_cell` is not valid for a prediction."""
    dose = np.array([1.0, 0.0, 0.0, 2.0, 0.0])
    table = pd.DataFrame({"dose": dose, "y": [np.nan, 2.0, 2.1, np.nan, 6.0]})
    table[column] = [dose_cell if amount else valid_cell for amount in dose]
    model = bmc.epistemic_model(
        lambda dose, gain: gain * np.cumsum(dose),
        table,
        observed="y",
        priors={"gain": pm.Normal.dist(0, 5)},
        **options,
    )
    posterior = {"gain": np.full((2, 100), 2.0), "sigma": np.full((2, 100, 1), 0.05)}
    idata = az.from_dict(
        {"posterior": posterior}, dims={"sigma": ["gauge"]}, coords={"gauge": ["a"]}
    )
    with pytest.warns(UserWarning, match="rows 0, 3 .* omitted from the prediction"):
        predicted = bmc.predict(model, idata, table, random_seed=1).predictions
    assert predicted["obs"].values.tolist() == [1, 2, 4]
    np.testing.assert_allclose(predicted["eta"].mean(["chain", "draw"]), [2, 2, 6])
    if "discrepancy" not in options:
        limits = bmc.tolerance_limit(predicted["y"], coverage=0.9999)
        np.testing.assert_allclose(limits, np.array([2, 2, 6]) + stats.norm.ppf(0.9999, 0, 0.05))
