"""The collapsed sampler and its adaptive grids, against quadrature and closed forms."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from reference import assert_posterior_moments, compute_grid_moments, sample_quietly, simulate_line
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.inference.samplers.adaptive_grid import draw_on_adaptive_grids

DENSITIES = {
    "standard normal": stats.norm(),
    "narrow and distant": stats.norm(-347.2, 0.05),
    "wide": stats.norm(3, 200),
    "heavy-tailed": stats.t(3, 0.3, 0.01),
    "with a hard bound": stats.expon(0.123, 2),
}


@pytest.mark.broad
@pytest.mark.parametrize("distribution", DENSITIES.values(), ids=DENSITIES)
def test_importance_weights_of_a_grid_have_mean_one_and_low_variance(distribution):
    # A group is a set of densities whose importance weights are multiplied, so the variance of its
    # weight is about `density_count` times that of one density's weight.
    group_count = 200
    density_count = 50
    values, logpdf = draw_on_adaptive_grids(
        lambda groups, nodes: distribution.logpdf(nodes),
        group_count,
        density_count,
        np.random.default_rng(0),
    )
    weights = np.exp(distribution.logpdf(values) - logpdf)
    assert weights.mean() == pytest.approx(1, abs=4 * weights.std() / np.sqrt(weights.size))
    assert density_count * weights.var() < 0.3


def declare_exponential_model(readings):
    """Synthetic readings `exp(a) + noise`, with `a` varying by row."""
    return bmc.calibration_model(
        lambda x, a: x * np.exp(a),
        {"x": np.ones(len(readings)), "y": readings},
        observed="y",
        params={"a": bmc.Aleatory(pm.Normal.dist(0, 1), 0.5)},
        noise=pm.Uniform.dist(0.01, 1),
    )


@pytest.fixture(scope="module")
def readings():
    return np.random.default_rng(0).lognormal(0.3, 0.5, 15)


@pytest.mark.broad
def test_posterior_that_reaches_small_noise_matches_quadrature(readings):
    scores = np.linspace(-6, 6, 241)

    def compute_log_density(a_mu, sigma):
        # The integral is over the noise, whose density stays smooth as its sd vanishes.
        true_values = readings[:, None] - sigma[..., None, None] * scores
        population = stats.lognorm.pdf(true_values, 0.5, scale=np.exp(a_mu)[..., None, None])
        return np.log(population @ stats.norm.pdf(scores)).sum(axis=-1) + stats.norm.logpdf(a_mu)

    moments = compute_grid_moments(compute_log_density, a_mu=(-0.7, 1.3, 40), sigma=(0.01, 1, 40))
    idata = sample_quietly(declare_exponential_model(readings), method="collapsed")
    assert_posterior_moments(idata, moments)


@pytest.mark.broad
def test_checkpoint_reproduces_the_draws_of_a_small_model(readings, tmp_path):
    model = declare_exponential_model(readings[:4])
    options = {"method": "collapsed", "checkpoint": tmp_path / "run"}
    first = sample_quietly(model, **options)
    xr.testing.assert_equal(sample_quietly(model, **options).posterior, first.posterior)


def test_model_without_sampled_aleatory_values_is_refused():
    model = bmc.epistemic_model(
        simulate_line,
        {"x": [1.0, 2.0], "y": [1.0, 1.2]},
        observed="y",
        priors={"k": pm.Normal.dist()},
    )
    with pytest.raises(ValueError, match="exactly one aleatory parameter"):
        bmc.sample(model, method="collapsed")
