"""`sample(max_calls=...)`: its accuracy, its count of calls, and what it refuses."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from budget_problems import (
    NOISE_SD,
    X,
    Y,
    assert_accurate,
    compute_moments,
    compute_rise_moments,
    declare_rise_model,
    record_calls,
    simulate_rise,
)
from reference import compute_grid_moments, make_black_box, sample_quietly
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.core.finite_differences import compute_central_gradient
from bmc_pymc.inference.surrogate.predictor import PatchArrays
from bmc_pymc.inference.surrogate.result import get_surrogate_model
from bmc_pymc.inference.surrogate.validation import MAX_ERROR, HeldOutBatch, Validation


def sample_within_budget(model, max_calls, **options):
    return sample_quietly(model, max_calls=max_calls, cores=1, **options)


@pytest.fixture(scope="module")
def rise_fit():
    simulator = record_calls(simulate_rise)
    model = declare_rise_model(simulator)
    simulator.calls.clear()
    idata = sample_within_budget(model, 100, idata_kwargs={"log_likelihood": True})
    return idata, list(simulator.calls)


def test_posterior_matches_quadrature(rise_fit):
    idata, _ = rise_fit
    assert_accurate(idata, compute_rise_moments())
    assert set(idata.posterior.data_vars) == {"level", "rate"}
    assert idata.posterior.attrs["surrogate_error"] <= MAX_ERROR


def test_every_call_is_counted_and_stored(rise_fit):
    idata, calls = rise_fit
    runs = idata.simulator_runs
    assert len(calls) == idata.posterior.attrs["simulator_calls"] < 100
    assert runs["rate"].values.tolist() == [call["rate"] for call in calls]
    np.testing.assert_array_equal(runs["y"], [simulate_rise(**call) for call in calls])
    assert idata.surrogate_history["calls"][-1] == len(calls)
    assert "runs were spread over the prior" in idata.posterior.attrs["prior_search"]


def test_saved_result_restores_the_surrogate_without_calls(rise_fit, tmp_path):
    bmc.save(rise_fit[0], tmp_path / "fit.nc")
    idata = bmc.load(tmp_path / "fit.nc")
    simulator = record_calls(simulate_rise)
    model = declare_rise_model(simulator)
    simulator.calls.clear()
    draws = {name: idata.posterior[name].values[0] for name in ("level", "rate")}
    eta = get_surrogate_model(model, idata).problem.compute_eta(draws)
    expected = simulate_rise(X, draws["level"][:, None], draws["rate"][:, None])
    assert np.sqrt(np.mean((eta - expected) ** 2)) < 0.05 * NOISE_SD
    assert not simulator.calls
    model.set_data("x", X + 1)
    with pytest.raises(ValueError, match="another model"):
        get_surrogate_model(model, idata)


@pytest.mark.parametrize(
    ("max_calls", "message"),
    [(7, "max_calls is 7, but must be at least 8"), (0, "at least 1"), (20.5, "an integer")],
)
def test_invalid_budget_is_refused_before_any_call(max_calls, message):
    simulator = record_calls(simulate_rise)
    model = declare_rise_model(simulator)
    simulator.calls.clear()
    with pytest.raises(ValueError, match=message):
        sample_within_budget(model, max_calls)
    assert not simulator.calls


def test_budget_needs_a_calibration_model():
    with pm.Model() as model:
        pm.Normal("mean")
    with pytest.raises(TypeError, match="max_calls needs a model from calibration_model"):
        sample_within_budget(model, 100)


@pytest.mark.parametrize("offset_sd", [0.05, 2.0], ids=["interpolated", "extrapolated"])
def test_kernel_gradient_matches_finite_differences(offset_sd):
    rng = np.random.default_rng(0)
    shapes = [(3,), (3, 3), (3,), (3, 5), (2, 5), (2,), (6, 4)]
    arrays = PatchArrays(*(rng.normal(size=(2, 2, *shape)) for shape in shapes))
    inputs = rng.normal(arrays.centers[:, 1], offset_sd)
    weights = rng.normal(size=(2, 4))
    variable = pt.dmatrix()
    graph = pt.grad((arrays.build_graph(variable) * weights).sum(), variable)

    def compute_total(points):
        return (arrays.compute_values(points.reshape(-1, 2, 3)) * weights).sum(axis=(1, 2))

    expected = compute_central_gradient(compute_total, inputs.reshape(1, -1), np.full(6, 1e-6))
    (gradient,) = evaluate_graphs([graph], {variable: inputs})
    np.testing.assert_allclose(gradient.ravel(), expected[0], rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("bulk_error", "tail_error", "run_count", "message"),
    [(0.5, 0.0, 4, "log likelihood"), (0.0, 0.5, 4, "tails"), (0.0, 0.0, 3, "6 runs have tested")],
)
def test_confirmation_needs_enough_accurate_runs(bulk_error, tail_error, run_count, message):
    errors = [np.full(run_count, error) for error in (bulk_error, tail_error)]
    batch = HeldOutBatch(20, *errors, np.zeros((run_count, 1)), False, 0.0)
    assert message in Validation.from_history([batch], required_count=8).diagnose_errors()


def test_gross_error_doubles_the_runs_that_confirm():
    def build_batch(error):
        return HeldOutBatch(20, np.full(4, error), np.zeros(4), np.zeros((4, 1)), False, 0.0)

    history = [build_batch(-1e4), build_batch(0.1)]
    assert Validation.from_history(history, required_count=8).diagnose_errors()
    history.append(build_batch(0.1))
    assert not Validation.from_history(history, required_count=8).diagnose_errors()


@pytest.mark.broad
def test_traced_simulator_is_sampled_exactly():
    idata = sample_within_budget(declare_rise_model(simulate_rise), 10)
    assert_accurate(idata, compute_rise_moments())
    assert idata.posterior.attrs["simulator_calls"] == 0


@pytest.mark.broad
def test_failed_runs_truncate_the_posterior():
    max_level = compute_rise_moments()["level"][0]

    def simulate_response(x, level, rate):
        return simulate_rise(x, level, rate) * (np.nan if level > max_level else 1)

    idata = sample_within_budget(declare_rise_model(make_black_box(simulate_response)), 150)
    moments = compute_rise_moments(lambda level, rate: np.where(level > max_level, -np.inf, 0))
    assert_accurate(idata, moments)
    failure_count = idata.posterior.attrs["simulator_failures"]
    assert failure_count == idata.simulator_runs["run_failed"].sum() > 0


@pytest.mark.broad
def test_added_terms_and_input_error_enter_the_posterior():
    simulator = record_calls(simulate_rise)
    model = declare_rise_model(simulator, bmc.Noise(NOISE_SD, x_error={"x": 0.2}))
    with model:
        bias = pm.Normal("bias", 0, 0.06)
        pm.Normal("handbook", model["rate"] + bias, 0.08, observed=0.9)
        pm.Potential("penalty", -model["level"])
        pm.Deterministic("initial_slope", model["level"] * model["rate"])
    simulator.calls.clear()
    idata = sample_within_budget(model, 200)
    moments = compute_rise_moments(
        lambda level, rate: stats.norm.logpdf(0.9, rate, 0.1) - level,
        lambda x, level, rate: np.hypot(NOISE_SD, 0.2 * level * rate * np.exp(-rate * x)),
    )
    assert_accurate(idata, moments)
    assert {"bias", "initial_slope"} <= set(idata.posterior.data_vars)
    assert len(simulator.calls) == idata.posterior.attrs["simulator_calls"]


@pytest.mark.broad
def test_rival_modes_get_their_weights():
    def simulate_response(x, root):
        return root**2 * x

    data = {"x": X, "y": np.random.default_rng(1).normal(X, NOISE_SD)}
    priors = {"root": pm.Normal.dist(0.3, 1)}
    model = bmc.epistemic_model(
        make_black_box(simulate_response), data, observed="y", priors=priors, noise=NOISE_SD
    )

    def compute_logp(root):
        residuals = (data["y"] - simulate_response(X, root[:, None])) / NOISE_SD
        return stats.norm.logpdf(root, 0.3, 1) - 0.5 * (residuals**2).sum(axis=1)

    moments = compute_grid_moments(compute_logp, root=(-1.2, 1.2, 10_000))
    assert_accurate(sample_within_budget(model, 150), moments)


def declare_specimen_model(simulator, level_role, **options):
    rng = np.random.default_rng(2)
    tables = [
        pd.DataFrame(
            {"specimen": index, "x": X, "y": rng.normal(simulate_rise(X, level, 0.7), 0.1)}
        )
        for index, level in enumerate(rng.normal(2, 0.2, 4))
    ]
    params = {"level": level_role, "rate": pm.LogNormal.dist(0, 0.7)}
    data = pd.concat(tables, ignore_index=True)
    return bmc.calibration_model(
        simulator, data, observed="y", experiment="specimen", params=params, **options
    )


@pytest.mark.broad
def test_aleatory_fit_matches_the_traced_fit():
    role = bmc.Aleatory(pm.Normal.dist(0.5, 0.5), pm.LogNormal.dist(-2, 0.4), log=True)
    expected = sample_quietly(declare_specimen_model(simulate_rise, role), draws=2_000, cores=1)
    simulator = record_calls(simulate_rise)
    model = declare_specimen_model(simulator, role)
    simulator.calls.clear()
    idata = sample_within_budget(model, 400)
    assert_accurate(idata, compute_moments(expected, ["rate", "level", "level_mu", "sigma"]))
    assert len(simulator.calls) == idata.posterior.attrs["simulator_calls"]
    assert idata.simulator_runs["level"].dims == ("run", "specimen")
    assert idata.simulator_runs.indexes["specimen"].equals(idata.posterior.indexes["specimen"])


@pytest.mark.broad
def test_ridge_counts_as_one_mode():
    def simulate_response(x, stiffness, area):
        return stiffness * area * x

    data = {"x": X, "y": np.random.default_rng(4).normal(2 * X, 4 * NOISE_SD)}
    priors = {name: pm.Uniform.dist(0.5, 3) for name in ("stiffness", "area")}
    model = bmc.epistemic_model(
        make_black_box(simulate_response), data, observed="y", priors=priors, noise=4 * NOISE_SD
    )

    def compute_logp(stiffness, area):
        outputs = simulate_response(X, stiffness[..., None], area[..., None])
        return stats.norm.logpdf(data["y"], outputs, 4 * NOISE_SD).sum(axis=-1)

    moments = compute_grid_moments(compute_logp, stiffness=(0.5, 3, 400), area=(0.5, 3, 400))
    assert_accurate(sample_within_budget(model, 200), moments)


@pytest.mark.broad
def test_cut_matches_the_traced_fit():
    def declare_model(simulator):
        params = {"level": pm.Uniform.dist(0.5, 6), "rate": pm.LogNormal.dist(np.log(0.7), 0.2)}
        data = {"x": X, "y": Y}
        return bmc.calibration_model(simulator, data, observed="y", params=params, noise=NOISE_SD)

    expected = sample_quietly(declare_model(simulate_rise), cut="rate", draws=1_000, cores=1)
    idata = sample_within_budget(declare_model(make_black_box(simulate_rise)), 100, cut="rate")
    assert_accurate(idata, compute_moments(expected, ["level", "rate"]))


@pytest.mark.broad
def test_counts_match_quadrature():
    counts = np.random.default_rng(3).poisson(20 * simulate_rise(X, 2.0, 0.7))
    priors = {"level": pm.Uniform.dist(0.5, 6), "rate": pm.Uniform.dist(0.2, 3)}
    model = bmc.epistemic_model(
        make_black_box(simulate_rise),
        {"x": X, "y": counts},
        observed="y",
        priors=priors,
        noise=bmc.Likelihood(lambda eta: pm.Poisson.dist(20 * eta)),
    )

    def compute_logp(level, rate):
        means = 20 * simulate_rise(X, level[..., None], rate[..., None])
        return stats.poisson.logpmf(counts, means).sum(axis=-1)

    moments = compute_grid_moments(compute_logp, level=(0.5, 6, 200), rate=(0.2, 3, 200))
    assert_accurate(sample_within_budget(model, 120), moments)
