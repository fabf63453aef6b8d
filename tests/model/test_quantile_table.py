"""Tabulated quantiles of nuisance priors, against SciPy's distribution functions."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from bmc_pymc.declarations.priors import Prior
from bmc_pymc.model.quantile_table import build_quantile_table

RARE_WEIGHT = 3e-4
WEIGHTS = [1 - RARE_WEIGHT, RARE_WEIGHT]
LEVELS = np.array([1e-6, 1e-4, 0.01, 0.11, 0.5, 0.8, 0.99, 1 - 5e-4, 1 - 1e-4, 1 - 1e-6])


def compute_quantiles(distribution, levels):
    table = build_quantile_table(Prior(distribution, "'load'"), "load")
    return table.compute_quantiles(np.asarray(levels))


def compute_rare_mode_cdf(values):
    return WEIGHTS[0] * stats.norm.cdf(values) + WEIGHTS[1] * stats.norm.cdf(values, 30, 0.01)


@pytest.mark.parametrize(
    ("distribution", "compute_cdf"),
    [
        (pm.NormalMixture.dist(WEIGHTS, mu=[0, 30], sigma=[1, 0.01]), compute_rare_mode_cdf),
        # PyMC has no logcdf for a skew normal, so the density is integrated.
        (
            pm.Mixture.dist(WEIGHTS, pm.SkewNormal.dist(alpha=0, mu=[0, 30], sigma=[1, 0.01])),
            compute_rare_mode_cdf,
        ),
        (pm.SkewNormal.dist(alpha=4), stats.skewnorm(4).cdf),
        (pm.Wald.dist(mu=0.5, lam=1), stats.invgauss(0.5).cdf),
        pytest.param(
            pm.Truncated.dist(pm.Wald.dist(mu=0.5, lam=1), upper=1.0),
            lambda values: stats.invgauss.cdf(values, 0.5) / stats.invgauss.cdf(1.0, 0.5),
            marks=pytest.mark.broad,
        ),
    ],
    ids=["rare mode", "rare mode without logcdf", "skew normal", "Wald", "truncated Wald"],
)
def test_tail_probabilities_are_accurate(distribution, compute_cdf):
    levels = compute_cdf(compute_quantiles(distribution, LEVELS))
    np.testing.assert_allclose(levels, LEVELS, rtol=1e-3)
    np.testing.assert_allclose(1 - levels, 1 - LEVELS, rtol=1e-3)


def test_point_mass_at_the_lower_bound_keeps_its_probability():
    quantiles = compute_quantiles(pm.HurdleLogNormal.dist(psi=0.9, mu=0, sigma=1), LEVELS)
    expected = stats.lognorm(1).ppf(((LEVELS - 0.1) / 0.9).clip(0))
    np.testing.assert_allclose(quantiles, expected, rtol=1e-3)


def test_point_mass_at_the_upper_bound_keeps_its_probability():
    censored = pm.Censored.dist(pm.Wald.dist(mu=0.5, lam=1), lower=None, upper=0.8)
    expected = np.minimum(stats.invgauss(0.5).ppf(LEVELS), 0.8)
    np.testing.assert_allclose(compute_quantiles(censored, LEVELS), expected, rtol=1e-3)


def test_density_that_contradicts_the_draws_is_refused():
    distribution = pm.CustomDist.dist(
        0.0,
        random=lambda mean, rng, size: rng.normal(mean, 1.1, size),
        logp=lambda value, mean: pm.logp(pm.Normal.dist(mean, 1), value),
    )
    with pytest.raises(ValueError, match="quantiles of the nuisance parameter 'load'"):
        compute_quantiles(distribution, LEVELS)
