"""The fast forms of `validate` and `compare` equal the ArviZ, SciPy and general ones."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from reference import sample_quietly, simulate_equation_4, simulate_line
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.analysis.validation.loo import compute_loo
from bmc_pymc.analysis.validation.psis import compute_pointwise_loo
from bmc_pymc.analysis.validation.ranks import rank_columns
from bmc_pymc.analysis.validation.validation import _compute_area_to_uniform, _compute_areas


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("draw_count", "relative_ess"), [(4_000, 0.7), (1_000, 0.1), (30, 1.0)])
def test_pointwise_loo_equals_arviz(draw_count, relative_ess):
    rng = np.random.default_rng(0)
    # Tails from very light to very heavy, a column with ties, and a constant column.
    log_likelihood = -(rng.normal(1, np.geomspace(1e-4, 5, 40), (draw_count, 40)) ** 2)
    log_likelihood[:, 0] = rng.integers(3, size=draw_count)
    log_likelihood[:, 1] = -2.0
    group = xr.Dataset({"y": (("chain", "draw", "obs"), log_likelihood[None])})
    tree = xr.DataTree.from_dict({"log_likelihood": group, "posterior": group.isel(obs=5)})
    expected = az.loo(tree, pointwise=True, reff=relative_ess)
    actual = compute_pointwise_loo(log_likelihood, relative_ess)
    np.testing.assert_allclose(actual.elpd, expected.elpd_i, rtol=1e-9)
    np.testing.assert_allclose(actual.pareto_k, expected.pareto_k, atol=1e-8)
    assert actual.unreliable_count == (expected.pareto_k > expected.good_k).sum()


def test_native_and_batched_log_likelihoods_give_the_same_loo(monkeypatch):
    priors = {"k": pm.Normal.dist(0, 10)}
    model = bmc.aleatory_model(simulate_line, simulate_equation_4(40), observed="y", priors=priors)
    idata = sample_quietly(model, cores=1)
    expected = compute_loo(model, idata)
    monkeypatch.setattr("bmc_pymc.analysis.validation.loo._MIN_NATIVE_VALUE_COUNT", 0)
    np.testing.assert_allclose(compute_loo(model, idata).elpd, expected.elpd, atol=1e-9)


def test_column_ranks_equal_scipy():
    values = np.random.default_rng(0).normal(size=(512, 7))
    values[:, 1] = values[:, 1].round()
    values[:3, 2] = [np.inf, np.inf, -np.inf]
    values[:2, 3] = [np.nextafter(1, 2), 1]
    values[:2, 4] = [0.0, -0.0]
    values[:, 5] *= 1e-320
    np.testing.assert_array_equal(rank_columns(values), stats.rankdata(values, axis=0))


def test_areas_equal_the_general_area_metric():
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(50, 6))
    measured = rng.normal(size=6)
    settings = [np.array([0]), np.array([1, 4]), np.array([2, 3, 5])]
    areas = _compute_areas(draws, measured, settings)
    for rows in settings:
        expected = bmc.area_metric(draws[:, rows].ravel(), measured[rows])
        np.testing.assert_allclose(areas[rows], expected)
    u = np.sort(rng.random(7))
    assert _compute_area_to_uniform(u) == pytest.approx(bmc.area_metric(u, stats.uniform()))
