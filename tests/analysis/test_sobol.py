"""Sobol' indices against closed forms. Posterior draws are synthetic."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from linear_problem import RUN_OPTIONS
from scipy import stats

import bmc_pymc as bmc


@pytest.mark.parametrize(
    "uniform", [stats.uniform(-np.pi, 2 * np.pi), pm.Uniform.dist(-np.pi, np.pi)]
)
def test_sobol_indices_match_the_ishigami_closed_form(uniform):
    def compute_ishigami(a, b, c):
        return np.sin(a) * (1 + 0.1 * c**4) + 7 * np.sin(b) ** 2

    actual = bmc.sobol(compute_ishigami, dict.fromkeys("abc", uniform), n=2**13, **RUN_OPTIONS)
    variance_a = (1 + 0.1 * np.pi**4 / 5) ** 2 / 2
    variance_b = 49 / 8
    variance_ac = 0.01 * np.pi**8 * 8 / 225
    partial_variances = {
        "first_order": [variance_a, variance_b, 0],
        "total_order": [variance_a + variance_ac, variance_b, variance_ac],
    }
    for name, variances in partial_variances.items():
        expected = np.array(variances) / (variance_a + variance_b + variance_ac)
        np.testing.assert_allclose(actual[name], expected, atol=0.01)
        assert ((actual[f"{name}_lower"] < expected) & (expected < actual[f"{name}_upper"])).all()
    bmc.plots.sobol(actual)


def test_sobol_groups_dependent_inputs():
    rng = np.random.default_rng(0)
    a, b, c = rng.standard_normal((3, 4, 2_000))
    # `sobol` passes `c_new`, the value of an aleatory parameter in a new experiment, as `c`.
    draws = {"a": a, "curved": a**2 + 0.1 * b, "c_new": 2 * c}
    posterior = xr.Dataset({name: (("chain", "draw"), array) for name, array in draws.items()})
    joint = {("d", "e"): pm.MvNormal.dist([0, 0], [[1, 0.5], [0.5, 1]])}
    actual = bmc.sobol(
        lambda a, curved, c, d, e: a + curved + c + d + e,
        xr.DataTree.from_dict({"posterior": posterior}),
        joint,
        **RUN_OPTIONS,
    )["total_order"].to_series()
    assert actual.to_dict() == pytest.approx({"a, curved": 0.3, "c": 0.4, "d, e": 0.3}, abs=0.03)
    with pytest.raises(ValueError, match="'d', 'e' depend on each other"):
        bmc.sobol(lambda d, e: d + e, joint, **RUN_OPTIONS)


def test_sobol_raises_if_runs_fail():
    with pytest.raises(ValueError, match="runs failed"):
        bmc.sobol(lambda d: np.log(d), {"d": stats.norm()}, **RUN_OPTIONS)


def test_sobol_gives_nan_for_a_constant_output():
    indices = bmc.sobol(lambda d: [d, 0 * d], {"d": bmc.Aleatory(0, 1)}, **RUN_OPTIONS)[
        "total_order"
    ]
    np.testing.assert_allclose(indices, [[1], [np.nan]], atol=0.01)
