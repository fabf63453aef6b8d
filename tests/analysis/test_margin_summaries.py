"""Limits, probabilities and variances against closed forms. Data are synthetic."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from linear_problem import ALEATORY_SD, DRAW_COUNT, NOISE_SD, RUN_OPTIONS, LinearProblem
from reference import (
    MAX_STANDARD_ERRORS,
    make_black_box,
    simulate_grouped_data,
    simulate_line,
)
from scipy import stats

import bmc_pymc as bmc

# The input at which the closed forms are tested.
X = 2.0


@pytest.fixture(scope="module")
def problem():
    return LinearProblem()


@pytest.fixture(params=["propagated", "eta", "y"])
def linear_output(problem, request):
    """Return a variable that is N(X * k_mu, sd) given k_mu, and that sd."""
    if request.param == "propagated":
        result = problem.propagate(lambda k: X * k, draws=DRAW_COUNT, aleatory_draws=5)
        return result.predictions["output"], X * ALEATORY_SD
    result = bmc.predict(
        problem.model, problem.idata, {"x": [0.3, X]}, draws=DRAW_COUNT, aleatory_draws=5
    )
    sd = np.hypot(X * ALEATORY_SD, NOISE_SD * (request.param == "y"))
    return result.predictions[request.param].isel(obs=1), sd


@pytest.mark.parametrize("z_score", [1, 5, 12])
@pytest.mark.filterwarnings("ignore:the mean probability")
def test_exceedance_matches_the_closed_form(problem, linear_output, z_score):
    variable, sd = linear_output
    center = X * problem.posterior.mean()
    actual = bmc.exceedance(variable, above=center + z_score * sd)
    expected = stats.norm.sf(
        center + z_score * sd, X * problem.posterior.ppf([0.05, 0.5, 0.95]), sd
    )
    np.testing.assert_allclose(
        actual[["lower", "median", "upper"]].to_dataarray(), expected, rtol=0.01
    )
    if z_score < 10:
        pooled = stats.norm.sf(z_score * sd / np.hypot(sd, X * problem.posterior.std()))
        assert float(actual["mean"]) == pytest.approx(pooled, rel=0.02)
    below = bmc.exceedance(variable, below=center - z_score * sd)
    assert float(below["upper"]) == pytest.approx(expected[2], rel=0.01)


def test_pbox_matches_the_closed_form(problem, linear_output):
    variable, sd = linear_output
    for at in (None, [0.0, 1.0, 2.1]):
        box = bmc.pbox(variable, at=at)
        for name, level in (("lower", 0.95), ("median", 0.5), ("upper", 0.05)):
            expected = stats.norm.cdf(box["value"], X * problem.posterior.ppf(level), sd)
            np.testing.assert_allclose(box[name], expected, rtol=0.01)


def test_variance_split_matches_the_closed_form(problem, linear_output):
    variable, sd = linear_output
    split = bmc.variance_split(variable)
    assert float(split["aleatory"]) == pytest.approx(sd**2)
    assert float(split["epistemic"]) == pytest.approx(X**2 * problem.posterior.var(), rel=0.002)


def test_tolerance_limit_matches_the_closed_form(problem, linear_output):
    variable, sd = linear_output
    for side, sign in (("upper", 1), ("lower", -1)):
        limit = bmc.tolerance_limit(variable, coverage=0.99999, side=side)
        expected = sign * (
            X * problem.posterior.std() * stats.norm.ppf(0.95) + sd * stats.norm.ppf(0.99999)
        )
        assert float(limit) - X * problem.posterior.mean() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("function", [lambda k: np.exp(3 * k), lambda k: math.exp(3 * k)])
def test_a_nonlinear_function_enlarges_its_inner_sample(problem, function):
    result = problem.propagate(function, aleatory_draws=64)
    mean_quantiles = problem.compute_mean_quantiles(result)
    tolerance = 0.2 * problem.posterior.std()
    limit = bmc.tolerance_limit(result)
    assert limit.attrs["aleatory_draws"] > 64
    assert np.log(limit) / 3 == pytest.approx(
        mean_quantiles[2] + ALEATORY_SD * stats.norm.ppf(0.95), abs=tolerance
    )
    summary = bmc.exceedance(result, above=np.exp(3 * 1.2))
    actual = summary[["lower", "median", "upper"]].to_dataarray()
    np.testing.assert_allclose(
        1.2 - ALEATORY_SD * stats.norm.isf(actual), mean_quantiles, atol=2 * tolerance
    )
    means = np.exp(3 * problem.get_selected_means(result) + 4.5 * ALEATORY_SD**2)
    split = bmc.variance_split(result)
    assert float(split["epistemic"]) == pytest.approx(
        float(means.var()), rel=MAX_STANDARD_ERRORS * 0.4 / 14
    )
    aleatory = float((means**2).mean()) * np.expm1(9 * ALEATORY_SD**2)
    assert float(split["aleatory"]) == pytest.approx(aleatory, rel=0.03)
    with pytest.raises(ValueError, match="cannot resolve so small a probability"):
        bmc.exceedance(result, above=np.exp(3 * 1.9))


def test_a_black_box_prediction_integrates_its_noise():
    problem = LinearProblem(make_black_box(simulate_line))
    result = bmc.predict(
        problem.model, problem.idata, {"x": [0.3]}, aleatory_draws=64, random_seed=1
    )
    expected = 0.3 * problem.compute_mean_quantiles(result)[2] + np.hypot(
        0.3 * ALEATORY_SD, NOISE_SD
    ) * stats.norm.ppf(0.95)
    actual = bmc.tolerance_limit(result, "y").item()
    assert actual == pytest.approx(expected, abs=0.2 * 0.3 * problem.posterior.std())


def test_an_integrated_parameter_keeps_its_correlation_with_a_sampled_one():
    def simulate_curve(x, a, b):
        return a + np.exp(b) * x

    data = simulate_grouped_data(simulate_line)
    params = {"a": bmc.Aleatory(pm.Normal.dist(), 0.3), "b": bmc.Aleatory(0.0, 0.4)}
    model = bmc.calibration_model(
        simulate_curve, data, observed="y", experiment="shot", params=params, noise=0.1
    )
    values = {"a_mu": 0.0, "aleatory_vine": [0.1], "aleatory_corr": [[1, -0.8], [-0.8, 1]]}
    posterior = xr.Dataset()
    for name, value in values.items():
        dims = ["chain", "draw", *(f"{name}{axis}" for axis in range(np.ndim(value)))]
        posterior[name] = (dims, np.full((1, 100, *np.shape(value)), value))
    idata = xr.DataTree.from_dict({"posterior": posterior})
    # Given b, a is N(-0.6 b, 0.18). The expected value integrates over b on a grid.
    b = np.linspace(-4, 4, 8_001)
    weights = stats.norm.pdf(b, 0, 0.4) * 1e-3
    expected = weights @ stats.norm.sf(2.5, -0.6 * b + np.exp(b), 0.18)
    predicted = bmc.predict(model, idata, {"x": [1.0]}, random_seed=1).predictions["eta"]
    propagated = bmc.propagate(model, idata, simulate_curve, params={"x": 1}, **RUN_OPTIONS)
    for result in (predicted, propagated):
        assert bmc.exceedance(result, above=2.5)["mean"].item() == pytest.approx(expected, rel=0.01)


def test_modified_or_saved_results_use_only_their_stored_draws(problem, tmp_path):
    result = problem.propagate(lambda k: k)
    result.to_netcdf(tmp_path / "result.nc")
    output = result.predictions["output"]
    shifted = output.copy()
    shifted += 1
    for detached in (
        xr.load_datatree(tmp_path / "result.nc"),
        2 * output,
        shifted,
        pickle.loads(pickle.dumps(result)),
    ):
        with pytest.raises(ValueError, match="100 aleatory draws cannot resolve"):
            bmc.tolerance_limit(detached)
    large = 2 * problem.propagate(lambda k: k, aleatory_draws=10_000).predictions["output"]
    expected = 2 * bmc.tolerance_limit(output).item()
    assert bmc.tolerance_limit(large).item() == pytest.approx(
        expected, abs=0.4 * problem.posterior.std()
    )


@pytest.mark.broad
def test_failed_runs_count_as_past_the_limit(problem):
    failure_threshold = problem.posterior.mean() - 2.6 * ALEATORY_SD

    def fail_below_threshold(k):
        return k if k > failure_threshold else 1 / 0

    with pytest.warns(UserWarning, match=r"runs failed.*ZeroDivisionError.*k="):
        result = problem.propagate(fail_below_threshold, aleatory_draws=256)
    assert (
        result.predictions.attrs["failed_runs"] == result.predictions["output"].isnull().sum() > 0
    )
    failed_fraction = stats.norm.cdf(
        failure_threshold, problem.posterior.mean(), np.hypot(ALEATORY_SD, problem.posterior.std())
    )
    with pytest.warns(UserWarning, match="count as past the limit"):
        actual = bmc.exceedance(result, above=problem.posterior.mean() + 2.6 * ALEATORY_SD)["mean"]
        limit = bmc.tolerance_limit(result, coverage=0.9)
    assert float(actual) == pytest.approx(2 * failed_fraction, rel=0.15)
    assert limit > bmc.tolerance_limit(problem.propagate(lambda k: k), coverage=0.9)
    with pytest.raises(ValueError, match="too many for it to exist"):
        bmc.tolerance_limit(
            problem.propagate(fail_below_threshold, aleatory_draws=400), coverage=0.99
        )
    with pytest.raises(bmc.SimulatorError, match="every run"):
        problem.propagate(lambda k: 1 / 0)


def test_refinement_raises_if_the_function_changed_or_the_executor_closed(problem):
    load = [1.0]
    result = problem.propagate(lambda k: math.sqrt(k) * load[0], aleatory_draws=20)
    load[0] = 10.0
    with pytest.raises(bmc.SimulatorError, match="no longer gives"):
        bmc.tolerance_limit(result)
    with ThreadPoolExecutor(1) as executor:
        result = problem.propagate(lambda k: k, aleatory_draws=2, executor=executor)
    with pytest.raises(RuntimeError, match="inside the executor's"):
        bmc.tolerance_limit(result)


def test_a_gaussian_term_does_not_hide_a_rare_branch(problem):
    result = problem.propagate(
        lambda k, flaw: k + np.where(flaw > 3.4, 10.0, 0.0), params={"flaw": bmc.Aleatory(0, 1)}
    )
    actual = bmc.exceedance(result, above=1.7)
    assert float(actual["mean"]) == pytest.approx(stats.norm.sf(3.4), rel=0.02)


def test_draws_that_mix_aleatory_and_epistemic_variation_are_refused(problem):
    output = problem.propagate(lambda k: k, aleatory_draws=1).predictions["output"]
    for pooled in (
        1 * output,
        output[..., 0],
        # Named like the posterior's value of k in a new experiment.
        output[..., 0].drop_vars("aleatory_draw").rename("k_new"),
    ):
        with pytest.raises(ValueError, match="cannot be told apart"):
            bmc.tolerance_limit(pooled)
