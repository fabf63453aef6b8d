"""The area metric against closed forms and SciPy's Wasserstein distance."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bmc_pymc import area_metric


def approx_relative(value):
    return pytest.approx(value, rel=1e-6, abs=0)


def compute_folded_mean(mean, sd):
    """Return E|X| for X ~ N(mean, sd), the mean of a folded normal distribution.

    It is the area between two normal CDFs whose means differ by `mean`, and whose sds by `sd`.
    """
    return sd * np.sqrt(2 / np.pi) * np.exp(-0.5 * (mean / sd) ** 2) + mean * (
        1 - 2 * stats.norm.cdf(-mean / sd)
    )


@pytest.mark.parametrize("normal", [stats.norm, pm.Normal.dist], ids=["scipy", "pymc"])
@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_area_between_normals_scales_with_the_unit(normal, unit):
    assert area_metric(normal(unit, 0.1 * unit), unit) == approx_relative(
        unit * compute_folded_mean(0, 0.1)
    )
    assert area_metric(3 * unit, normal(unit, 2 * unit)) == approx_relative(
        unit * compute_folded_mean(2, 2)
    )
    assert area_metric(normal(0, unit), normal(unit, 3 * unit)) == approx_relative(
        unit * compute_folded_mean(1, 2)
    )
    assert area_metric(normal(0, unit), stats.norm(1e4 * unit, unit)) == approx_relative(1e4 * unit)


@pytest.mark.parametrize(
    ("a", "b", "area"),
    [
        (2, 5.5, 3.5),
        ([0, 1, 3], [1, 1], 1.0),
        (stats.expon(), stats.expon(scale=3), 2.0),
        (pm.Exponential.dist(2), 0, 0.5),
        (pm.Uniform.dist(0, 1), [0.25, 0.75], 0.125),
        (pm.Uniform.dist(0, 3), stats.uniform(1, 1), 0.5),
        (pm.LogNormal.dist(0, 2), 0, np.exp(2)),
        (pm.Gamma.dist(0.25, 3), 0, 0.25 / 3),
        (pm.StudentT.dist(3), 0, 2 * np.sqrt(3) / np.pi),
        (pm.Beta.dist(2, 3), 0, 0.4),
        (stats.pareto(1.5), 0, 3.0),
        (stats.Normal(mu=1, sigma=2), 1, compute_folded_mean(0, 2)),
        (stats.poisson(4), pm.Poisson.dist(6), 2.0),
        (stats.norm(1e6, 1e-2), 1e6, compute_folded_mean(0, 1e-2)),
        (stats.cauchy(), 0, np.inf),
        (stats.lognorm(3), 0, np.exp(4.5)),
        *(
            (
                pm.NormalMixture.dist([1 - weight, weight], [0, mode], 1),
                0,
                (1 - weight) * compute_folded_mean(0, 1) + weight * mode,
            )
            for weight, mode in ((0.01, 10), (1e-3, 100), (1e-4, 1e4))
        ),
    ],
)
def test_area_matches_the_closed_form_in_both_orders(a, b, area):
    assert area_metric(a, b) == approx_relative(area)
    assert area_metric(b, a) == approx_relative(area)


@pytest.mark.parametrize("size", [3, 1_000, 200_000])
def test_area_between_draws_and_a_normal_matches_the_closed_form(size):
    """Between the quantile functions, each draw contributes a truncated moment."""
    draws = np.sort(np.random.default_rng(0).normal(size=size))
    edges = stats.norm.ppf(np.linspace(0, 1, size + 1))
    low = edges[:-1]
    high = edges[1:]
    crossing = draws.clip(low, high)
    cdf = stats.norm.cdf
    pdf = stats.norm.pdf
    contributions = (
        draws * (2 * cdf(crossing) - cdf(low) - cdf(high))
        + 2 * pdf(crossing)
        - pdf(low)
        - pdf(high)
    )
    for normal in (stats.norm(), pm.Normal.dist()):
        assert area_metric(draws, normal) == approx_relative(contributions.sum())


SAMPLES = st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=20)


@given(SAMPLES, SAMPLES, SAMPLES)
def test_area_is_a_metric_and_matches_scipy(a, b, c):
    assert area_metric(a, a) == 0
    assert area_metric(a, b) == pytest.approx(stats.wasserstein_distance(a, b), abs=1e-6)
    assert area_metric(a, c) <= area_metric(a, b) + area_metric(b, c) + 1e-6


def test_dim_keeps_the_other_dimensions():
    draws = xr.DataArray([[0.0, 2], [5, 7]], {"site": ["a", "b"]}, ["site", "draw"])
    xr.testing.assert_allclose(
        area_metric(draws, 1, dim="draw"), draws.mean("draw").copy(data=[1, 5])
    )
    assert area_metric(draws, draws.isel(draw=0, drop=True), dim="draw").values.tolist() == [1, 1]


def test_arviz_results_give_a_dataset():
    values = np.arange(12.0).reshape(2, 3, 2)
    posterior = xr.Dataset(
        {"k": (["chain", "draw", "shot"], values), "c": (["chain", "draw"], values[..., 0])}
    )
    result, shifted_result = (
        xr.DataTree.from_dict({"posterior": posterior + shift}) for shift in (0, 3)
    )
    areas = area_metric(result, shifted_result, var_names=["k"])
    assert list(areas) == ["k"]
    np.testing.assert_allclose(areas["k"], [3, 3])
    assert area_metric(result, {"c": 0.0})["c"] == pytest.approx(5)


@pytest.mark.parametrize("invalid", [[], [1, np.nan], "text", pm.Normal.dist(shape=2)])
def test_invalid_distributions_raise(invalid):
    with pytest.raises((ValueError, TypeError), match="must be"):
        area_metric(invalid, 0)
