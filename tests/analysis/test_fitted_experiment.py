"""`propagate(experiment=...)`, against closed forms and `predict`. Data are synthetic."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from linear_problem import ALEATORY_SD, DRAW_COUNT, NOISE_SD, LinearProblem
from reference import MAX_STANDARD_ERRORS
from scenarios import Scenario

import bmc_pymc as bmc


def build_prior_fit(scenario, draw_count=8):
    """Return the scenario's model, and a result whose posterior holds draws of the prior."""
    rng = np.random.default_rng(0)
    model = scenario.declare_model(rng.uniform(1, 2, len(scenario.table)))
    prior = pm.sample_prior_predictive(draw_count, model=model, random_seed=1)["prior"]
    return model, xr.DataTree.from_dict({"posterior": prior.to_dataset()})


@pytest.fixture(scope="module")
def problem():
    return LinearProblem()


def test_integrated_values_have_their_conditional_posterior(problem):
    row = problem.model.problem.table.frame.iloc[20]
    precision = ALEATORY_SD**-2 + (row.x / NOISE_SD) ** 2
    prior_weight = ALEATORY_SD**-2 / precision
    mean = prior_weight * problem.posterior.mean() + row.x * row.y / NOISE_SD**2 / precision
    sd = np.sqrt(1 / precision + prior_weight**2 * problem.posterior.var())

    output = problem.propagate(lambda k: k, experiment=20, draws=DRAW_COUNT).predictions["output"]
    assert output.dims == ("chain", "draw")
    tolerance = MAX_STANDARD_ERRORS * sd / np.sqrt(DRAW_COUNT)
    assert float(output.mean()) == pytest.approx(mean, abs=tolerance)
    assert float(output.std()) == pytest.approx(sd, abs=tolerance)


def test_params_remain_aleatory_for_a_fitted_experiment(problem):
    params = {"load": bmc.Aleatory(5.0, 0.2)}
    result = problem.propagate(lambda k, load: k + load, experiment=3, params=params)
    assert float(bmc.variance_split(result)["aleatory"]) == pytest.approx(0.2**2)


@pytest.mark.broad
@pytest.mark.parametrize(
    ("role", "name", "label"),
    [("nuisance", "c", 3), ("nested family", "a", (1, 3)), ("nested family", "a", "1/3")],
)
def test_function_receives_the_sampled_values_of_the_experiment(role, name, label):
    model, idata = build_prior_fit(Scenario(role))
    result = bmc.propagate(model, idata, lambda a, c: {"a": a, "c": c}, experiment=label)
    np.testing.assert_allclose(result.predictions[name], idata.posterior[name].isel(shot=3))


@pytest.mark.parametrize(
    ("label", "error", "message"),
    [(30, ValueError, "must be a fitted label of the rows"), ([1, 2], TypeError, "single label")],
)
def test_invalid_label_raises(problem, label, error, message):
    with pytest.raises(error, match=message):
        problem.propagate(lambda k: k, experiment=label)


def test_omitted_discrepancy_is_reported():
    data = {"shot": [1, 1, 2, 2], "x": [1.0, 2.0, 1.0, 2.0], "y": [1.0, 2.1, 0.9, 2.0]}
    model = bmc.calibration_model(
        lambda x, k: k * x,
        data,
        observed="y",
        experiment="shot",
        params={"k": pm.Normal.dist(1, 1)},
        noise=0.1,
        discrepancy=bmc.Discrepancy("x", 0.1, 1.0),
    )
    idata = xr.DataTree.from_dict({"posterior": xr.Dataset({"k": (("chain", "draw"), [[1, 1.1]])})})
    with pytest.warns(UserWarning, match="omits the discrepancy of experiment 2"):
        bmc.propagate(model, idata, lambda k: k, experiment=2)
