"""A row without a reading reaches the simulator, and only its likelihood term is omitted.

A simulator "has memory" if its output at one row depends on the inputs of earlier rows.
"""

from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import compute_log_likelihood, make_black_box, sample_quietly
from scipy import stats
from scipy.linalg import block_diag

import bmc_pymc as bmc

pytestmark = pytest.mark.filterwarnings("ignore:.* rows have no 'y'")

TIME = np.array([0.0, 0.5, 1.5, 2.0, 3.0])
NOISE_SD = 0.3
RATE = 0.45
PRIORS = {"rate": pm.Uniform.dist(0.2, 0.8)}
# Synthetic dosing records of three patients.
RECORDS = pd.DataFrame(
    {
        "patient": np.repeat(["a", "b", "c"], len(TIME)),
        "time": np.tile(TIME, 3),
        "dose": [4.0, 0, 1, 0, 0, 2, 2, 0, 0, 1, 3, 0, 0, 5, 0],
        "y": np.random.default_rng(0).normal(3, 1, 15),
        "sd": NOISE_SD,
    }
)


def simulate_concentration(time, dose, rate):
    return np.exp(-rate * time) * np.cumsum(dose * np.exp(rate * time))


def simulate_with_loop(time, dose, rate):
    """Reads its columns as plain arrays, so that the trace holds them as constants."""
    return sum(
        dose[i] * np.exp(-rate * (time - time[i])) * (time >= time[i]) for i in range(len(time))
    )


@cache
def fit_emulator(is_positional):
    """Few runs of a rough function, so that the emulator's error is not negligible."""
    rates = np.linspace(0.2, 0.8, 8)
    outputs = 4 * np.exp(-rates[:, None] * TIME) + 0.3 * np.sin(40 * rates[:, None] + TIME)
    grid = None if is_positional else {"time": TIME}
    return bmc.Emulator.fit({"rate": rates}, outputs, x=grid, random_seed=1, progressbar=False)


def declare_model(simulator, data, **options):
    defaults = {"observed": "y", "experiment": "patient", "noise": "sd", "params": PRIORS}
    return bmc.calibration_model(simulator, data, **(defaults | options))


def remove_readings(rows, data=RECORDS):
    """Return `data` with NaN readings in `rows`, and the mask of the rows that keep theirs."""
    is_measured = ~np.isin(np.arange(len(data)), list(rows))
    return data.assign(y=data.y.where(is_measured), sd=data.sd.where(is_measured)), is_measured


def compute_mean(rate, data=RECORDS):
    """Return the concentration at every row, simulating each patient separately."""
    return np.concatenate(
        [
            simulate_concentration(rows.time.to_numpy(), rows.dose.to_numpy(), rate)
            for _, rows in data.groupby("patient")
        ]
    )


def build_discrepancy(has_discrepancy):
    """Return the declaration, and its covariance over all rows."""
    if not has_discrepancy:
        return None, 0.0
    distance = np.sqrt(5) * np.abs(TIME[:, None] - TIME) / 1.2
    block = 0.7**2 * (1 + distance + distance**2 / 3) * np.exp(-distance)
    return bmc.Discrepancy("time", sigma=0.7, lengthscale=1.2), block_diag(block, block, block)


UNMEASURED_ROW_SETS = st.sets(
    st.integers(0, len(RECORDS) - 1), min_size=1, max_size=len(RECORDS) - 2
)
SIMULATORS = {
    "traced": simulate_concentration,
    "traced with constant columns": simulate_with_loop,
    "black box": make_black_box(simulate_concentration),
}


@pytest.mark.parametrize("has_discrepancy", [False, True])
@pytest.mark.parametrize("kind", SIMULATORS)
@settings(max_examples=6)
@given(rows=UNMEASURED_ROW_SETS)
def test_removing_readings_marginalizes_the_likelihood(kind, has_discrepancy, rows):
    data, is_measured = remove_readings(rows)
    discrepancy, covariance = build_discrepancy(has_discrepancy)
    covariance = covariance + NOISE_SD**2 * np.eye(len(data))
    model = declare_model(SIMULATORS[kind], data, discrepancy=discrepancy)
    assert model.problem.simulator.is_black_box == (kind == "black box")
    expected = stats.multivariate_normal.logpdf(
        data.y[is_measured],
        compute_mean(RATE)[is_measured],
        covariance[np.ix_(is_measured, is_measured)],
    )
    assert compute_log_likelihood(model, rate=RATE) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("has_discrepancy", [False, True])
@pytest.mark.parametrize("is_positional", [False, True])
@settings(max_examples=6)
@given(rows=UNMEASURED_ROW_SETS)
def test_removing_readings_marginalizes_an_emulated_likelihood(
    is_positional, has_discrepancy, rows
):
    """A reading with a very large sd adds only its normalizing constant to the full likelihood."""
    data, is_measured = remove_readings(rows)
    emulator = fit_emulator(is_positional)
    options = {"discrepancy": build_discrepancy(has_discrepancy)[0]}
    uninformative_sd = 1e7
    uninformative_data = RECORDS.assign(sd=np.where(is_measured, NOISE_SD, uninformative_sd))
    expected = compute_log_likelihood(
        declare_model(emulator, uninformative_data, **options), rate=RATE
    )
    expected -= len(rows) * stats.norm.logpdf(0, scale=uninformative_sd)
    model = declare_model(emulator, data, **options)
    assert compute_log_likelihood(model, rate=RATE) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("kind", ["traced", "black box"])
@pytest.mark.broad
def test_posterior_of_a_simulator_with_memory_matches_quadrature(kind):
    readings = np.random.default_rng(1).normal(compute_mean(RATE), NOISE_SD)
    data, is_measured = remove_readings(np.flatnonzero(RECORDS.dose), RECORDS.assign(y=readings))
    rates = np.linspace(0.2, 0.8, 601)
    residuals = np.array([(readings - compute_mean(rate))[is_measured] for rate in rates])
    weights = np.exp(-0.5 * (residuals**2).sum(axis=1) / NOISE_SD**2)
    mean = np.average(rates, weights=weights)
    sd = np.sqrt(np.average((rates - mean) ** 2, weights=weights))

    model = declare_model(SIMULATORS[kind], data)
    idata = sample_quietly(model)
    assert float(idata.posterior["rate"].mean()) == pytest.approx(mean, abs=4.5 * sd / 20)
    eta = bmc.predict(model, idata, random_seed=1).predictions["eta"]
    assert list(eta["obs"]) == list(np.flatnonzero(is_measured))
    np.testing.assert_allclose(eta.mean(["chain", "draw"]), compute_mean(mean)[is_measured], 0.03)
    assert bmc.check(model, idata)["passed"].all()
    validation = bmc.validate(model, idata, data, random_seed=1)
    assert float(validation["area_metric"]) < 2 * NOISE_SD
    synthetic = bmc.simulate(model, {"rate": RATE}, random_seed=1)
    assert list(synthetic.y.notna()) == list(is_measured)
    assert np.abs(synthetic.y - compute_mean(RATE)).max() < 4.5 * NOISE_SD


@pytest.mark.parametrize(
    "wrap", [lambda function: function, make_black_box], ids=["traced", "black box"]
)
@pytest.mark.broad
def test_aleatory_gain_matches_its_closed_form(wrap):
    """The black box samples each patient's gain, and the traced model integrates it out."""
    data, is_measured = remove_readings([0, 2, 5, 13])
    simulator = wrap(lambda dose, gain: gain * np.cumsum(dose))
    model = declare_model(simulator, data, params={"gain": bmc.Aleatory(pm.Normal.dist(1, 1), 0.2)})
    cumulative_doses = RECORDS.groupby("patient").dose.cumsum().to_numpy()[is_measured]
    patients = RECORDS.patient.to_numpy()[is_measured]
    covariance = (
        0.2**2 * np.outer(cumulative_doses, cumulative_doses) * (patients[:, None] == patients)
    )
    weights = np.linalg.solve(
        covariance + NOISE_SD**2 * np.eye(len(cumulative_doses)), cumulative_doses
    )
    variance = 1 / (1 + weights @ cumulative_doses)
    expected = variance * (1 + weights @ RECORDS.y[is_measured])
    mean = float(sample_quietly(model).posterior["gain_mu"].mean())
    assert mean == pytest.approx(expected, abs=4.5 * np.sqrt(variance / 400))


def test_x_error_slope_includes_rows_without_a_reading():
    data, is_measured = remove_readings([1, 3], RECORDS[:5])
    model = declare_model(
        lambda time, rate: np.cumsum(rate * time**2),
        data,
        noise=bmc.Noise(sigma=NOISE_SD, x_error={"time": 0.2}),
    )
    eta = np.cumsum(RATE * TIME**2)
    sd = np.hypot(NOISE_SD, 0.2 * np.gradient(eta, TIME, edge_order=2))
    expected = stats.norm.logpdf(data.y, eta, sd)[is_measured].sum()
    assert compute_log_likelihood(model, rate=RATE) == pytest.approx(expected)


def test_set_data_replaces_readings_and_keeps_the_doses():
    data, is_measured = remove_readings([0, 5])
    model = declare_model(make_black_box(simulate_concentration), data)
    pm.set_data({"y": np.ones(is_measured.sum())}, model=model)
    expected = stats.norm.logpdf(1, compute_mean(RATE)[is_measured], NOISE_SD).sum()
    assert compute_log_likelihood(model, rate=RATE) == pytest.approx(expected)
    eta = model.problem.compute_eta({"rate": np.array([RATE])})[0]
    np.testing.assert_allclose(eta, compute_mean(RATE)[is_measured])
    with pytest.raises(ValueError, match="declare the model again"):
        pm.set_data({"dose": np.ones(is_measured.sum())}, model=model)


def test_rows_that_are_entirely_blank_are_dropped():
    blank = pd.DataFrame({"patient": [None, " "], "y": np.nan})
    data = pd.concat([RECORDS[:3], blank, RECORDS[3:]], ignore_index=True)
    expected = stats.norm.logpdf(RECORDS.y, compute_mean(RATE), NOISE_SD).sum()
    model = declare_model(simulate_concentration, data)
    assert compute_log_likelihood(model, rate=RATE) == pytest.approx(expected)


@pytest.mark.parametrize("column", ["patient", "dose", "time"])
def test_incomplete_row_is_rejected_only_if_the_simulator_has_memory(column):
    data, is_measured = remove_readings([2])
    data[column] = data[column].where(is_measured)
    with pytest.raises(ValueError, match=f"{column!r} is missing or invalid in rows 2"):
        declare_model(simulate_concentration, data)
    model = declare_model(make_black_box(lambda time, dose, rate: rate * time + dose), data)
    expected = stats.norm.logpdf(RECORDS.y, RATE * RECORDS.time + RECORDS.dose, NOISE_SD)
    assert compute_log_likelihood(model, rate=RATE) == pytest.approx(expected[is_measured].sum())


@pytest.mark.parametrize(
    "wrap", [lambda function: function, make_black_box], ids=["traced", "black box"]
)
def test_undefined_output_at_a_row_without_a_reading_is_ignored(wrap):
    data, is_measured = remove_readings([0, 5, 10])
    model = declare_model(wrap(lambda time, rate: rate * np.log(time)), data)
    expected = stats.norm.logpdf(data.y[is_measured], RATE * np.log(data.time[is_measured]), 0.3)
    assert compute_log_likelihood(model, rate=RATE) == pytest.approx(expected.sum())
    assert sample_quietly(model).posterior.attrs.get("simulator_failures", 0) == 0


def test_values_that_vary_by_row_need_a_simulator_without_memory():
    data, is_measured = remove_readings(np.flatnonzero(RECORDS.dose))
    options = {"experiment": None, "params": {"gain": bmc.Aleatory(pm.Normal.dist(1, 1), 0.2)}}
    with pytest.raises(ValueError, match="row by row"):
        declare_model(lambda dose, gain: gain * np.cumsum(dose), data, **options)
    model = declare_model(lambda time, gain: gain * time, data, **options)
    assert len(model.coords["obs"]) == is_measured.sum()
