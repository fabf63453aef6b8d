"""Student-t readings that confine each experiment's value to a curve, against quadrature."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import assert_posterior_moments, compute_grid_moments, sample_quietly
from scipy import stats
from scipy.special import logsumexp

import bmc_pymc as bmc

pytestmark = pytest.mark.broad

NOISE_SCALE = 0.005
# Each curve's `x`, which is the logarithm of the factor `exp(rate * x)` if `rate` is 1.
LOG_FACTORS = np.linspace(-1, 1, 6)


@pytest.mark.parametrize("method", ["auto", "gibbs"])
def test_shared_factor_on_an_aleatory_parameter_matches_quadrature(method):
    """The synthetic readings determine only `strength * exp(rate * x)` for each curve.

    Only the known population of `strength` therefore identifies `rate`.
    """
    rng = np.random.default_rng(0)
    products = rng.normal(1, 0.2, len(LOG_FACTORS)) * np.exp(0.5 * LOG_FACTORS)
    readings = products[:, None] + NOISE_SCALE * rng.standard_t(4, (len(LOG_FACTORS), 12))
    table = pd.DataFrame({"x": LOG_FACTORS.repeat(12), "y": readings.ravel()})
    model = bmc.calibration_model(
        lambda x, strength, rate: strength * np.exp(rate * x),
        table.assign(curve=table.x),
        observed="y",
        experiment="curve",
        params={"strength": bmc.Aleatory(1.0, 0.2), "rate": pm.Normal.dist(0, 1)},
        noise=bmc.Noise(NOISE_SCALE, nu=4),
    )
    grid = products[:, None] + np.linspace(-0.03, 0.03, 301)
    log_likelihood = stats.t.logpdf(readings[:, None], 4, grid[..., None], NOISE_SCALE).sum(axis=2)

    def compute_log_density(rate):
        factors = np.exp(rate[:, None, None] * LOG_FACTORS[:, None])
        log_joint = log_likelihood + stats.norm.logpdf(grid, factors, 0.2 * factors)
        return logsumexp(log_joint, axis=2).sum(axis=1) + stats.norm.logpdf(rate)

    idata = sample_quietly(model, method=method)
    assert idata.posterior.attrs.get("rounds", 1) == 1
    assert_posterior_moments(idata, compute_grid_moments(compute_log_density, rate=(-1, 2, 300)))
