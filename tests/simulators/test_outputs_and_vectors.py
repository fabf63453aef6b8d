"""Emulators and forward models that have several observed columns, or a vector parameter."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from reference import assert_moments, sample_quietly

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.protocols import ForwardModel

pytestmark = pytest.mark.filterwarnings("ignore:.*(readings are blank|rows have no)")

SD = {"u": 0.1, "f": 20.0}
X = np.linspace(0.5, 2, 6)
TRUE_VECTOR = np.array([2.0, 1.0])
RANGES = {"c[0]": (0.0, 4.0), "c[1]": (-1.0, 3.0)}


def compute_outputs(x, c):
    return {"u": c[0] * x + c[1], "f": 100 * (c[0] * x**2 - c[1])}


def compute_slopes(x):
    """Return each output's derivative in the vector, over (element, row)."""
    columns = [compute_outputs(x, unit_vector) for unit_vector in np.eye(2)]
    return {name: np.array([column[name] for column in columns]) for name in SD}


def build_data():
    """Return synthetic readings, with a missing one in each column."""
    rng = np.random.default_rng(1)
    outputs = compute_outputs(X, TRUE_VECTOR)
    data = pd.DataFrame({"x": X} | {name: rng.normal(outputs[name], SD[name]) for name in SD})
    data.loc[1, "u"] = data.loc[4, "f"] = np.nan
    return data


def declare_model(simulator, **options):
    params = {"c": pm.Normal.dist(TRUE_VECTOR, 1)}
    defaults = {"observed": ["u", "f"], "params": params, "noise": SD}
    return bmc.calibration_model(simulator, build_data(), **defaults | options)


def build_weighted_system():
    """Return the slopes over (reading, element) and the readings, divided by the noise sd."""
    data = build_data()
    slopes = np.vstack([compute_slopes(X)[name].T / sd for name, sd in SD.items()])
    readings = np.concatenate([data[name] / sd for name, sd in SD.items()])
    return slopes[~np.isnan(readings)], readings[~np.isnan(readings)]


def assert_outputs(model, relative_tolerance):
    eta = model.problem.compute_eta({"c[0]": np.array([1.5, 2.5]), "c[1]": np.array([0.5, 1.0])})
    names = list(model.problem.declaration.observed_names)
    has_reading = build_data()[names].notna().to_numpy()
    for actual, vector in zip(eta, [[1.5, 0.5], [2.5, 1.0]], strict=True):
        expected = pd.DataFrame(compute_outputs(X, vector))[names].to_numpy()[has_reading]
        np.testing.assert_allclose(actual, expected, rtol=relative_tolerance)


class BlackBoxModel(ForwardModel):
    argument_names = ("x", "c")

    def evaluate_batch(self, arguments):
        slopes = compute_slopes(arguments["x"])
        return {name: arguments["c"] @ slopes[name] for name in reversed(SD)}


class DifferentiableModel(BlackBoxModel):
    def compute_jacobian(self, arguments):
        return {"c": compute_slopes(arguments["x"])}


class ArrayModel(DifferentiableModel):
    def evaluate_batch(self, arguments):
        outputs = super().evaluate_batch(arguments)
        return np.array([outputs[name] for name in SD])


class GraphModel(BlackBoxModel):
    def build_graph(self, arguments):
        return compute_outputs(arguments["x"], arguments["c"])


class ForceModel(ForwardModel):
    argument_names = ("x", "c")

    def evaluate_batch(self, arguments):
        return arguments["c"] @ compute_slopes(arguments["x"])["f"]

    def compute_jacobian(self, arguments):
        return {"c": compute_slopes(arguments["x"])["f"]}


@pytest.mark.parametrize("model_type", [BlackBoxModel, DifferentiableModel, ArrayModel, GraphModel])
def test_forward_model_gives_outputs_and_gradient(model_type):
    model = declare_model(model_type())
    assert_outputs(model, 1e-12)
    assert model.problem.simulator.is_black_box == (model_type is BlackBoxModel)
    if model_type is BlackBoxModel:
        return
    gradient = pt.grad(model.graphs.reading_distribution.build_logp(model.graphs.y), model["c"])
    slopes, readings = build_weighted_system()
    (actual,) = evaluate_graphs([gradient], {model["c"]: TRUE_VECTOR})
    np.testing.assert_allclose(actual, slopes.T @ (readings - slopes @ TRUE_VECTOR))


def test_forward_model_of_one_column_takes_a_vector():
    model = declare_model(ForceModel(), observed="f", noise=SD["f"])
    assert not model.problem.simulator.is_black_box
    assert_outputs(model, 1e-12)


def test_jacobian_without_an_element_axis_is_refused():
    class SummedModel(ForceModel):
        def compute_jacobian(self, arguments):
            return {"c": arguments["x"][None]}

    model = declare_model(SummedModel(), observed="f", noise=SD["f"])
    gradient = pt.grad(model.graphs.gaussian.mean.sum(), model["c"])
    with pytest.raises(bmc.SimulatorError, match=r"over \(draw, element, row\)"):
        evaluate_graphs([gradient], {model["c"]: TRUE_VECTOR})


def fit_emulator(simulator, ranges, x):
    runs = bmc.run_design(simulator, ranges, 30, x=x, random_seed=1, progressbar=False)
    return bmc.Emulator.fit(runs["inputs"], runs["outputs"], random_seed=1, progressbar=False)


@pytest.fixture(scope="module")
def emulators():
    """Return one emulator with labeled outputs, and a dict of each column's curve emulator."""
    return {
        "labeled": fit_emulator(compute_outputs, RANGES | {"x": (0.4, 2.1)}, {"name": ["f", "u"]}),
        "by column": {
            "f": fit_emulator(lambda x, c: compute_outputs(x, c)["f"], RANGES, {"x": X}),
            # This emulator has no grid column, so its points go to the rows in order.
            "u": fit_emulator(lambda c: compute_outputs(X, c)["u"], RANGES, None),
        },
    }


@pytest.mark.broad
@pytest.mark.parametrize("form", ["labeled", "by column"])
def test_emulated_fit_matches_closed_form(emulators, form, tmp_path, monkeypatch):
    model = declare_model(emulators[form])
    assert_outputs(model, 0.05)
    idata = sample_quietly(model, cores=1)
    slopes, readings = build_weighted_system()
    covariance = np.linalg.inv(slopes.T @ slopes + np.eye(2))
    mean = covariance @ (slopes.T @ readings + TRUE_VECTOR)
    for index in range(2):
        sd = np.sqrt(covariance[index, index])
        assert_moments(idata.posterior["c"][..., index], mean[index], sd)
    predictions = bmc.predict(model, idata, {"x": X}, draws=1_000, random_seed=1).predictions
    for name, by_row in compute_slopes(X).items():
        slope = by_row[:, -1]
        eta = predictions["eta"].sel(output=name).isel(obs=-1)
        assert_moments(eta, slope @ mean, np.sqrt(slope @ covariance @ slope))
    synthetic = bmc.simulate(model, {"c": [3, 0]}, random_seed=1)
    assert (synthetic.f - 300 * X**2).abs().max() < 4 * SD["f"]
    monkeypatch.setattr("bmc_pymc.reporting.page.encode_png", lambda figure: b"")
    text = bmc.report(model, idata, tmp_path / "report.html").read_text()
    assert ("all rows of u" in text) == (form == "by column")


@pytest.mark.broad
def test_emulator_that_lacks_a_column_or_an_element_is_refused(emulators):
    with pytest.raises(ValueError, match="one emulator for each observed column"):
        declare_model(emulators["by column"]["f"])
    with pytest.raises(ValueError, match=r"nothing supplies 'c\[1\]'"):
        declare_model(emulators["labeled"], params={"c": pm.Normal.dist(2, 1, shape=1)})
    with pytest.raises(ValueError, match=r"'c\[2\]', which the simulator does not take"):
        declare_model(emulators["labeled"], params={"c": pm.Normal.dist(2, 1, shape=3)})
