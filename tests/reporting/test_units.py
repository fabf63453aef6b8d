"""`units` labels the printed model, predictions, margins, plots and the report."""

import functools

import numpy as np
import pymc as pm
import pytest
from reference import sample_quietly, simulate_grouped_data, simulate_line

import bmc_pymc as bmc

UNITS = {"x": "s", "y": "m", "k": "m/s"}


def declare_model(units=UNITS, log=False, **options):
    data = simulate_grouped_data(simulate_line)
    return bmc.calibration_model(
        simulate_line,
        data.assign(y=np.abs(data["y"])),
        observed="y",
        experiment="shot",
        params={"k": bmc.Aleatory(pm.Normal.dist(1, 1), log=log)},
        noise=bmc.Noise(log=log),
        units=units,
        **options,
    )


@functools.cache
def fit_model():
    model = declare_model()
    return model, sample_quietly(model, cores=1)


def test_derived_variables_inherit_units_except_on_a_log_scale():
    discrepancy = bmc.Discrepancy("x")
    # `k_new` is the value of k in a new experiment, which is never a logarithm.
    on_any_scale = UNITS | {"k_new": "m/s", "discrepancy_lengthscale": "s"}
    assert declare_model(log=True, discrepancy=discrepancy).problem.physical_units == on_any_scale
    model = declare_model(discrepancy=discrepancy)
    on_linear_scale = {"k_mu": "m/s", "k_sigma": "m/s", "sigma": "m", "discrepancy_sigma": "m"}
    assert model.problem.physical_units == on_any_scale | on_linear_scale
    assert "k_mu (m/s)" in repr(model)


@pytest.mark.broad
def test_predictions_and_margins_have_units_until_they_are_changed():
    prediction = bmc.predict(*fit_model(), {"x": [2.0]}, aleatory_draws=4_000, random_seed=1)
    readings = prediction.predictions["y"]
    assert readings.attrs["units"] == prediction.predictions["eta"].attrs["units"] == "m"
    assert prediction.predictions_constant_data["x"].attrs["units"] == "s"
    assert bmc.tolerance_limit(readings).attrs["units"] == "m"
    assert bmc.plots.pbox(bmc.pbox(readings)).axes[0].get_xlabel() == "y (m)"
    assert "units" not in bmc.tolerance_limit(1_000 * readings).attrs


@pytest.mark.broad
def test_report_and_plots_show_units(tmp_path):
    model, idata = fit_model()
    figure = bmc.plots.fit(model, idata)
    assert (figure.get_supxlabel(), figure.get_supylabel()) == ("x (s)", "y (m)")
    assert "sigma (m)</t" in bmc.report(model, idata, tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("units", "message"),
    [({"z": "m"}, "units names 'z', but the columns"), ({"y": 1}, "to text"), ("m", "a dict")],
)
def test_invalid_units_are_refused(units, message):
    with pytest.raises((ValueError, TypeError), match=message):
        declare_model(units)


@pytest.mark.broad
def test_propagated_quantity_is_labeled_with_its_name_and_units():
    def travel_time(k):
        return 10 - k

    result = bmc.propagate(*fit_model(), travel_time, units="s", random_seed=1)
    assert bmc.plots.pbox(bmc.pbox(result)).axes[0].get_xlabel() == "travel_time (s)"
    attrs = bmc.exceedance(result, above=9).attrs
    assert (attrs["name"], attrs["units"]) == ("travel_time", "s")
    with pytest.raises(ValueError, match="from the outputs 'output'"):
        bmc.propagate(*fit_model(), travel_time, units={"time": "s"})
