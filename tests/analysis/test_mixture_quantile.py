"""Quantiles of Gaussian mixtures against SciPy's root finder."""

import numpy as np
import pytest
from scipy import optimize, stats

from bmc_pymc.analysis.margins.mixture_quantile import solve_mixture_quantiles


@pytest.mark.parametrize("level", [0.001, 0.5, 0.95, 1 - 1e-6])
@pytest.mark.parametrize("sd", [1e-9, 0.01, 3.0])
def test_quantiles_of_mixtures_match_a_root_finder(level, sd):
    rng = np.random.default_rng(0)
    means = rng.standard_t(3, (20, 63))
    sds = sd * rng.lognormal(size=(20, 63))
    component_quantiles = means + stats.norm.ppf(level) * sds
    actual = solve_mixture_quantiles(
        means, sds, level, component_quantiles.min(axis=1), component_quantiles.max(axis=1)
    )
    for mean, scale, quantile in zip(means, sds, actual, strict=True):
        expected = optimize.brentq(
            lambda x, *parameters: stats.norm.cdf(x, *parameters).mean() - level,
            -1e4,
            1e4,
            (mean, scale),
        )
        assert quantile == pytest.approx(expected, abs=1e-4 * (1 + sd))
