"""Vector parameters, against the closed form of linear regression."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import bmc_pymc as bmc

NOISE_SD = 0.1
X = np.linspace(-1, 1, 12)
DESIGN = np.vander(X, 3, increasing=True)
# Synthetic readings of a parabola.
DATA = pd.DataFrame({"x": X, "y": np.random.default_rng(1).normal(DESIGN @ [1, 2, 3], NOISE_SD)})
PRIOR_COV = 4 * (np.eye(3) + 0.5)
POSTERIOR_COV = np.linalg.inv(DESIGN.T @ DESIGN / NOISE_SD**2 + np.linalg.inv(PRIOR_COV))
POSTERIOR_MEAN = POSTERIOR_COV @ DESIGN.T @ DATA.y / NOISE_SD**2


def compute_by_index(x, c):
    return c[0] + c[1] * x + c[-1] * x**2


def compute_by_unpacking(x, **params):
    offset, slope, curvature = params["c"]
    return offset + slope * x + curvature * x**2


def compute_by_product(x, c):
    return c @ np.stack([x**0, x, x**2])


def compute_black_box(x, c):
    return np.polynomial.Polynomial(np.asarray(c))(x)


def declare_model(simulator=compute_by_index, prior=None, **options):
    params = {"c": pm.MvNormal.dist(np.zeros(3), PRIOR_COV) if prior is None else prior}
    defaults = {"observed": "y", "params": params, "noise": NOISE_SD}
    return bmc.calibration_model(simulator, DATA, **defaults | options)


@pytest.fixture(scope="module")
def fit():
    model = declare_model(units={"c": "m"})
    return model, bmc.sample(model, random_seed=1, progressbar=False)


@pytest.mark.parametrize(
    ("simulator", "is_traced", "is_elementwise"),
    [
        (compute_by_index, True, True),
        (compute_by_unpacking, True, True),
        (compute_by_product, True, False),
        (compute_black_box, False, False),
    ],
)
def test_simulator_receives_a_vector_parameter_as_an_array(simulator, is_traced, is_elementwise):
    problem = declare_model(simulator).problem
    eta = problem.compute_eta({f"c[{index}]": np.array([index + 1.0]) for index in range(3)})
    np.testing.assert_allclose(eta[0], DESIGN @ [1, 2, 3])
    assert problem.simulator.is_black_box != is_traced
    assert problem.simulator.is_elementwise == is_elementwise


def test_vector_of_one_element_keeps_the_graph_elementwise():
    model = declare_model(lambda x, c: c[0] * x, pm.Normal.dist(shape=1))
    assert model.problem.simulator.is_elementwise


def test_posterior_matches_closed_form(fit, tmp_path):
    model, idata = fit
    assert list(idata.posterior) == ["c"]
    draws = idata.posterior["c"]
    assert draws.dims == ("chain", "draw", "c_element")
    assert draws.attrs["units"] == "m"
    sd = np.sqrt(np.diag(POSTERIOR_COV))
    assert (np.abs(draws.mean(["chain", "draw"]) - POSTERIOR_MEAN) < sd / 5).all()
    np.testing.assert_allclose(draws.std(["chain", "draw"]), sd, rtol=0.15)
    idata.to_netcdf(tmp_path / "fit.nc")
    stored = az.from_netcdf(tmp_path / "fit.nc")
    eta = bmc.predict(declare_model(), stored, {"x": [2.0]}).predictions["eta"]
    basis = np.array([1, 2, 4])
    assert float(eta.std()) == pytest.approx(np.sqrt(basis @ POSTERIOR_COV @ basis), rel=0.2)
    assert "c[0:3]" in str(model)


def test_propagate_simulate_and_check_take_vectors(fit):
    model, idata = fit
    params = {"weights": pm.Dirichlet.dist(np.ones(2))}
    result = bmc.propagate(model, idata, lambda c, weights: c * weights.sum(), params=params)
    (values,) = result.predictions.data_vars.values()
    np.testing.assert_allclose(values.mean(["chain", "draw"]), POSTERIOR_MEAN, atol=0.03)
    synthetic = bmc.simulate(model, {"c": [3, 2, 1]}, random_seed=1)
    assert np.abs(synthetic.y - DESIGN @ [3, 2, 1]).max() < 4 * NOISE_SD
    findings = bmc.check(model, idata).query("check == 'identifiability'")
    assert findings["variable"].tolist() == ["c[0], c[1], c[2]"]


def test_sobol_ranks_independent_elements(fit):
    inputs = {"c": pm.Normal.dist(0, np.array([1, 2]))}
    indices = bmc.sobol(lambda c: c.sum(), fit[1], inputs, random_seed=1)["first_order"]
    assert indices["input"].values.tolist() == ["c[0]", "c[1]"]
    np.testing.assert_allclose(indices, [0.2, 0.8], atol=0.03)
    indices = bmc.sobol(lambda c: c[1], fit[1], random_seed=1)["first_order"]
    assert float(indices.sel(input="c[1]")) == pytest.approx(1, abs=0.03)


def test_dirichlet_prior_matches_quadrature():
    model = declare_model(lambda x, c: 3 * c[0] + 3 * c[1] * x, pm.Dirichlet.dist([2, 3]), noise=2)
    draws = bmc.sample(model, random_seed=1, progressbar=False).posterior["c"]
    np.testing.assert_allclose(draws.sum("c_element"), 1)
    grid = np.linspace(0, 1, 501)[:, None]
    likelihood = stats.norm(3 * grid + 3 * (1 - grid) * X, 2).pdf(DATA.y).prod(axis=1)
    expected = np.average(grid[:, 0], weights=likelihood * stats.beta(2, 3).pdf(grid[:, 0]))
    assert float(draws[..., 0].mean()) == pytest.approx(
        expected, abs=float(draws[..., 0].std()) / 5
    )


def test_constraint_receives_an_array():
    constraint = declare_model(
        constraint=lambda c: (np.diff(c) > 0).all()
    ).problem.declaration.constraint
    assert constraint.evaluate_point([1, 2, 3])
    assert not constraint.evaluate_point([1, 3, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": pm.Normal.dist(shape=(3, 3))}, "must be a scalar or a vector"),
        ({"prior": bmc.Aleatory(pm.Normal.dist(shape=3))}, "Only an epistemic parameter"),
        (
            {
                "prior": pm.Dirichlet.dist(np.ones(3)),
                "discrepancy": bmc.Discrepancy("x", orthogonal=True),
            },
            "fixes the sum of its elements",
        ),
    ],
)
def test_invalid_declarations_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        declare_model(**options)
