"""Fitting, predicting, validating and saving emulators."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
import xarray as xr
from reference import ROOT, compute_flyer_error, read_flyer_table

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.emulation import selection

TIME = np.linspace(0, 4, 30)
FIT_OPTIONS = {"random_seed": 1, "progressbar": False}
pytestmark = pytest.mark.filterwarnings("ignore:the emulator extrapolates")


def draw_inputs(run_count, seed=0):
    """Draw synthetic inputs: `a` is uniform, and `rate` is log-uniform."""
    a, rate = np.random.default_rng(seed).random((2, run_count))
    return pd.DataFrame({"a": 1 + a, "rate": 10 ** (2 * rate - 1.5)})


def simulate_curves(inputs):
    a = inputs["a"].to_numpy()[:, None]
    rate = inputs["rate"].to_numpy()[:, None]
    return a * np.exp(-rate * TIME) * np.cos(a * TIME)


def fit_curve_emulator(run_count=60):
    return bmc.Emulator.fit(
        draw_inputs(run_count),
        simulate_curves(draw_inputs(run_count)),
        x={"time": TIME},
        **FIT_OPTIONS,
    )


@pytest.fixture(scope="module")
def emulator():
    return fit_curve_emulator()


def test_curve_predictions_are_accurate_and_intervals_have_nominal_coverage(emulator):
    test_inputs = draw_inputs(1_000, 1)
    predicted = emulator.predict(test_inputs)
    assert predicted["mean"].dims == predicted["sd"].dims == ("run", "time")
    residuals = predicted["mean"] - simulate_curves(test_inputs)
    assert np.sqrt(np.mean(residuals**2)) < 0.01 * simulate_curves(test_inputs).std(axis=0).mean()
    assert 0.88 < (np.abs(residuals) < 1.96 * predicted["sd"]).mean() < 0.999
    assert "rate: " in repr(emulator) and "log scale" in repr(emulator)
    assert emulator.validation["rmse"].dims == ("time",)


@pytest.mark.parametrize("run_count", [10, 400, 3_000])
def test_a_scalar_output_is_accurate_at_each_run_count(run_count):
    emulator = bmc.Emulator.fit(
        draw_inputs(run_count), simulate_curves(draw_inputs(run_count))[:, 5], **FIT_OPTIONS
    )
    predicted = emulator.predict(draw_inputs(300, 1))
    truth = simulate_curves(draw_inputs(300, 1))[:, 5]
    assert predicted["mean"].dims == ("run",)
    assert (predicted["mean"] - truth).std() < (0.5 if run_count == 10 else 1e-3) * truth.std()
    assert (np.abs(predicted["mean"] - truth) < 3 * predicted["sd"]).mean() > 0.8


@pytest.mark.parametrize(("name", "limit"), [("al5083", 0.15), ("copper", 7.0)])
@pytest.mark.broad
def test_flyer_plate_tables_meet_the_error_limit_and_coverage(name, limit, shared_data_directory):
    inputs, outputs, x = read_flyer_table(name)
    predicted = bmc.Emulator.fit(inputs[:800], outputs[:800], x=x, **FIT_OPTIONS).predict(
        inputs[800:]
    )
    residuals = predicted["mean"].values - outputs[800:]
    assert compute_flyer_error(name, residuals, outputs) <= limit
    assert 0.9 <= np.mean(np.abs(residuals) <= 1.96 * predicted["sd"].values) <= 0.98


@pytest.mark.parametrize("family", ["smooth", "rough", "networks"])
def test_graph_matches_predict_and_its_finite_differences(family, monkeypatch):
    inputs = draw_inputs(100)
    outputs = (
        simulate_curves(inputs) if family == "smooth" else np.abs(simulate_curves(inputs))[:, ::6]
    )
    if family == "networks":
        # Force the selection of networks, and shorten their training.
        monkeypatch.setattr(selection, "_TRAINING_ITERATION_COUNT", 50)
        monkeypatch.setattr(selection, "_FINAL_ITERATION_COUNT", 10)
        monkeypatch.setattr(selection.ModelSelector, "_compute_error", lambda *_: np.inf)
        monkeypatch.setattr(
            selection.ModelSelector,
            "fit_best_family",
            lambda selector: selector._fit_networks(selector._fit_processes()),
        )
    emulator = bmc.Emulator.fit(inputs, outputs, **FIT_OPTIONS)
    point = pt.dvector()
    graphs = emulator.graph(a=point[0], rate=point[1])
    for values in np.array([[1.4, 0.5], [2.2, 0.01], [0.5, 5.0]]):
        for graph, name in zip(graphs, ("mean", "sd"), strict=True):
            steps = 1e-3 * np.vstack([[0, 0], np.diag(values), -np.diag(values)])
            perturbed = emulator.predict(pd.DataFrame(values + steps, columns=["a", "rate"]))[
                name
            ].values
            value, gradient = evaluate_graphs([graph, pt.grad(graph.sum(), point)], {point: values})
            np.testing.assert_allclose(value, perturbed[0], rtol=1e-7, atol=1e-9)
            expected = (perturbed[1:3] - perturbed[3:]).sum(axis=1) / 2e-3
            np.testing.assert_allclose(
                gradient * values, expected, atol=0.01 * np.abs(expected).max()
            )


def test_predict_warns_and_increases_the_sd_outside_the_ranges(emulator):
    with pytest.warns(UserWarning, match=r"2 of 3 rows lie outside the training range of 'a' \(1"):
        predicted = emulator.predict({"a": [1.5, 2.5, -1], "rate": 0.3})
    sd = predicted["sd"].mean("time").values
    assert np.isfinite(predicted["mean"]).all() and (sd[1:] > 30 * sd[0]).all()


def test_failed_runs_are_excluded_and_constant_outputs_have_zero_sd():
    inputs = draw_inputs(40).assign(fixed=3.0)
    outputs = simulate_curves(inputs)[:, :3]
    outputs[:, 0] = 7.0
    outputs[[3, 9], 1] = np.nan
    with pytest.warns(UserWarning, match="2 of 40 runs"):
        emulator = bmc.Emulator.fit(inputs, outputs, x={"feature": ["u", "v", "w"]}, **FIT_OPTIONS)
    predicted = emulator.predict(draw_inputs(40)[:3])
    np.testing.assert_allclose(predicted["mean"], outputs[:3], rtol=1e-3)
    assert (predicted["sd"].sel(feature="u") == 0).all()
    constant_prediction = bmc.Emulator.fit(inputs, np.full(40, 0.1), **FIT_OPTIONS).predict(
        inputs[:2]
    )
    assert (
        constant_prediction["mean"].values.tolist() == [0.1, 0.1]
        and not constant_prediction["sd"].any()
    )


def test_fit_is_reproducible_and_invariant_to_units(emulator):
    xr.testing.assert_identical(fit_curve_emulator().state, emulator.state)
    scaled = bmc.Emulator.fit(
        draw_inputs(60) * 1e9,
        simulate_curves(draw_inputs(60)) * 1e-9,
        x={"time": TIME},
        **FIT_OPTIONS,
    )
    expected = emulator.predict(draw_inputs(5, 1))
    rescaled = scaled.predict(draw_inputs(5, 1) * 1e9) * 1e9
    assert (np.abs(expected["mean"] - rescaled["mean"]) < expected["sd"]).all()


def test_fit_accepts_the_result_of_run_design():
    design = bmc.run_design(
        lambda time, a: np.sin(a * time), {"a": (1, 2)}, 20, x={"time": TIME}, **FIT_OPTIONS
    )
    predicted = bmc.Emulator.fit(design["inputs"], design["outputs"], **FIT_OPTIONS).predict(
        {"a": 1.5}
    )
    np.testing.assert_allclose(predicted["mean"].sel(time=TIME)[0], np.sin(1.5 * TIME), atol=1e-4)


def test_a_saved_emulator_predicts_the_same_in_a_new_process(emulator, tmp_path):
    emulator.save(tmp_path / "emulator.nc")
    script = (
        "import bmc_pymc as bmc; "
        "bmc.Emulator.load('emulator.nc').predict({'a': 1.5, 'rate': 0.3}).to_netcdf('out.nc')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = emulator.predict({"a": 1.5, "rate": 0.3})
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "out.nc"), expected)
    with pytest.raises(ValueError, match="not a saved emulator"):
        bmc.Emulator.load(tmp_path / "out.nc")
    emulator.state.assign_attrs(bmc_pymc_emulator=99).to_netcdf(tmp_path / "later.nc")
    with pytest.raises(ValueError, match="needs a newer bmc_pymc"):
        bmc.Emulator.load(tmp_path / "later.nc")


@pytest.mark.parametrize("family", ["processes", "networks"])
def test_format_1_still_loads(family):
    directory = ROOT / "tests" / "stored"
    expected = xr.load_dataset(directory / f"emulator_1_{family}_predictions.nc")
    predicted = bmc.Emulator.load(directory / f"emulator_1_{family}.nc").predict(draw_inputs(3, 1))
    xr.testing.assert_allclose(predicted, expected)


@pytest.mark.parametrize(
    ("inputs", "outputs", "x", "message"),
    [
        (draw_inputs(20).to_numpy(), np.ones(20), None, "must be a DataFrame"),
        (draw_inputs(20), np.ones(19), None, r"\(runs,\) or \(runs, points\)"),
        (draw_inputs(4), np.ones(4), None, "at least 5 runs"),
        (draw_inputs(20).assign(a="low"), np.ones(20), None, "input 'a' must hold finite numbers"),
        (draw_inputs(20), np.ones((20, 3)), {"time": [1, 2]}, "x gives 2 points"),
        (draw_inputs(20), np.ones((20, 2)), {"a": [1, 2]}, "both an input and"),
        (draw_inputs(20), pd.Series(np.ones(20))[::-1], None, "different orders"),
    ],
)
def test_invalid_training_data_are_refused(inputs, outputs, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bmc.Emulator.fit(inputs, outputs, x=x, **FIT_OPTIONS)


def test_tolerance_reduces_the_score_count_and_is_included_in_the_sd():
    inputs = pd.DataFrame({"rate": np.linspace(0.2, 3, 40)})
    outputs = 5 * np.exp(-inputs.values * TIME)
    fine, coarse = (
        bmc.Emulator.fit(inputs, outputs, x={"time": TIME}, tolerance=tolerance, **FIT_OPTIONS)
        for tolerance in (0, 0.01)
    )
    assert coarse.kernel_output_size < fine.kernel_output_size
    predicted = coarse.predict(inputs)
    error = np.sqrt(((predicted["mean"].values - outputs) ** 2).mean())
    assert error < 0.01 and 0.5 < np.sqrt((predicted["sd"] ** 2).mean()) / error < 2


def simulate_wave(t, a, b):
    return np.exp(-3 * a * t) * np.sin(5 * b + 2 * t) + a * b


def build_crossed_design(set_count, setting_count):
    """Run each of `set_count` random parameter sets at `setting_count` values of `t`."""
    a, b = np.random.default_rng(0).random((2, set_count)).repeat(setting_count, axis=1)
    return pd.DataFrame({"t": np.tile(np.linspace(0, 1, setting_count), set_count), "a": a, "b": b})


def draw_uniform_design(run_count, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).random((run_count, 3)), columns=list("tab"))


DESIGNS = {
    "crossed": build_crossed_design(20, 20),
    "crossed with few settings": build_crossed_design(60, 3),
    "grid": pd.DataFrame(np.mgrid[0:1:7j, 0:1:7j, 0:1:7j].reshape(3, -1).T, columns=list("tab")),
    "near repeats": pd.concat([draw_uniform_design(40)] * 3, ignore_index=True)
    + 1e-7 * draw_uniform_design(120),
    "two batches": pd.concat(
        [draw_uniform_design(30), 0.45 + 0.1 * draw_uniform_design(300, 1)], ignore_index=True
    ),
}


@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.broad
def test_intervals_cover_between_the_runs_of_structured_designs(name):
    emulator = bmc.Emulator.fit(DESIGNS[name], simulate_wave(**DESIGNS[name]), **FIT_OPTIONS)
    assert not emulator.region.gaps
    test_inputs = draw_uniform_design(500, 2)
    predicted = emulator.predict(test_inputs)
    residuals = predicted["mean"].values - simulate_wave(**test_inputs)
    assert np.mean(np.abs(residuals) < 1.96 * predicted["sd"].values) > 0.8
    assert np.median(np.abs(residuals)) < 0.1 * simulate_wave(**test_inputs).std()
    if name == "crossed with few settings":
        assert (
            emulator.predict(test_inputs.assign(t=0.5))["sd"].mean() < 0.3 * predicted["sd"].mean()
        )


def test_outputs_are_matched_by_label_and_masked_outputs_count_as_failed_runs():
    inputs = draw_inputs(12)
    outputs = pd.DataFrame({"peak": 100 * inputs.a, "rise": inputs.a})
    emulator = bmc.Emulator.fit(inputs, outputs, x={"feature": ["rise", "peak"]}, **FIT_OPTIONS)
    np.testing.assert_allclose(emulator.predict(inputs[:1])["mean"][0], outputs.iloc[0, ::-1], 1e-4)
    with pytest.raises(ValueError, match="columns are labeled"):
        bmc.Emulator.fit(inputs, outputs)
    with pytest.raises(ValueError, match="different orders"):
        bmc.Emulator.fit(inputs[::-1], xr.DataArray(inputs.a.rename_axis("run")))
    with pytest.warns(UserWarning, match="1 of 12 runs"):
        masked = bmc.Emulator.fit(inputs, np.ma.masked_equal(inputs.a, inputs.a[3]), **FIT_OPTIONS)
    assert masked.region.find_uncovered(inputs.values).tolist() == [i == 3 for i in range(12)]
