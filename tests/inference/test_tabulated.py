"""The tabulated sampler and its table of likelihoods, against quadrature on synthetic data."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from reference import (
    MAX_STANDARD_ERRORS,
    assert_moments,
    assert_posterior_moments,
    compute_grid_moments,
    sample_quietly,
)
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.declarations.marginals import NormalMarginal
from bmc_pymc.inference.samplers.likelihood_table import LikelihoodTable
from bmc_pymc.inference.samplers.protocol import UnsupportedModelError
from bmc_pymc.inference.samplers.tabulated import TabulatedSampler
from bmc_pymc.inference.search.hierarchy import linearize_at
from bmc_pymc.inference.targets.builder import build_target
from bmc_pymc.model.population_draws import PopulationDraws

NOISE_SD = 0.3
LOG_SD = 0.3
TRUNCATED_SD = 0.6
LOWER = 0.0
UPPER = 2.0


@pytest.mark.parametrize(
    "factor",
    [
        [[1.0, 0], [0, 1.0]],
        [[0.7, 0], [-0.9, 0.2]],
        [[1e-3, 0], [1.0, 0.1]],
        [[1e-3, 0], [0, 1e-3]],
    ],
    ids=["independent", "correlated", "one narrow", "both narrow"],
)
def test_importance_weights_estimate_the_marginal_likelihood(factor):
    # Each reading is the sum of its unit's two values, so its marginal distribution is normal.
    readings = np.array([-0.5, 0.4, 1.0])
    mean = np.array([0.3, -0.1])
    factor = np.array(factor)
    table = LikelihoodTable.from_nodes(
        np.tile(np.linspace(-4, 4, 65), (2, 1)),
        lambda values: stats.norm.logpdf(readings, values.sum(axis=1, keepdims=True), NOISE_SD),
    )
    draw_count = 1_000
    population = PopulationDraws(
        {"a": NormalMarginal(), "b": NormalMarginal()},
        np.tile(mean, (draw_count, 1)),
        {None: np.tile(factor, (draw_count, 1, 1))},
    )
    values, log_weights = table.draw_latent_values(population, np.random.default_rng(0))
    log_weights += stats.norm.logpdf(readings, values.sum(axis=1), NOISE_SD).sum(axis=1)
    marginal_sd = np.linalg.norm([*factor.sum(axis=0), NOISE_SD])
    weights = np.exp(log_weights - stats.norm.logpdf(readings, mean.sum(), marginal_sd).sum())
    tolerance = MAX_STANDARD_ERRORS * weights.std() / np.sqrt(draw_count)
    assert weights.mean() == pytest.approx(1, abs=tolerance)
    assert weights.var() < 0.3


def simulate_band(x, a, b):
    return x * np.sqrt(a) * (1 + b**2)


def make_table(row_count=12):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 2, row_count)
    eta = simulate_band(x, rng.lognormal(0, LOG_SD, row_count), rng.uniform(0, 1.2, row_count))
    return {"x": x, "y": rng.normal(eta, NOISE_SD)}


def declare_model(data=None, noise=NOISE_SD, upper=UPPER, simulator=simulate_band, **options):
    params = {
        "a": bmc.Aleatory(pm.Normal.dist(0, 0.3), LOG_SD, log=True),
        "b": bmc.Aleatory.from_distribution(
            pm.TruncatedNormal,
            mu=pm.Uniform.dist(LOWER, UPPER),
            sigma=TRUNCATED_SD,
            lower=LOWER,
            upper=upper,
        ),
    }
    return bmc.calibration_model(
        simulator,
        data or make_table(),
        observed="y",
        params=params,
        noise=noise,
        correlated=False,
        **options,
    )


@pytest.fixture(scope="module")
def checkpointed_fit(tmp_path_factory):
    options = {"method": TabulatedSampler, "checkpoint": tmp_path_factory.mktemp("fit") / "run"}
    return sample_quietly(declare_model(), **options), options


@pytest.mark.broad
def test_posterior_matches_quadrature(checkpointed_fit):
    data = make_table()
    log_a = np.linspace(-3, 3, 200)
    b = LOWER + (UPPER - LOWER) * (np.arange(200) + 0.5) / 200
    eta = simulate_band(data["x"][:, None, None], np.exp(log_a)[:, None], b)
    likelihoods = stats.norm.pdf(data["y"][:, None, None], eta, NOISE_SD)

    def integrate_units(a_mu, b_mu, integrand):
        """Return the integral of `integrand` over the population, over (..., unit)."""
        a_density = stats.norm.pdf(log_a, a_mu[..., None], LOG_SD)
        b_density = stats.norm.pdf(b, b_mu[..., None], TRUNCATED_SD)
        b_density /= b_density.sum(axis=-1, keepdims=True)
        return np.einsum("...a,uab,...b->...u", a_density, integrand, b_density, optimize=True)

    def compute_log_density(a_mu, b_mu):
        log_likelihood = np.log(integrate_units(a_mu, b_mu, likelihoods)).sum(axis=-1)
        return log_likelihood + stats.norm.logpdf(a_mu, 0, 0.3)

    idata, _ = checkpointed_fit
    moments = compute_grid_moments(
        compute_log_density, a_mu=(-1.3, 1.3, 40), b_mu=(LOWER, UPPER, 60)
    )
    assert_posterior_moments(idata, moments)

    grid = np.meshgrid(np.linspace(-1.3, 1.3, 40), b[2::5])
    weights = np.exp(compute_log_density(*grid))
    totals = [integrate_units(*grid, likelihoods[:1] * b**power)[..., 0] for power in range(3)]
    mean, mean_square = (np.average(total / totals[0], weights=weights) for total in totals[1:])
    assert_moments(idata.posterior["b"][..., 0], mean, np.sqrt(mean_square - mean**2))


@pytest.mark.broad
def test_checkpoint_reproduces_the_draws(checkpointed_fit):
    idata, options = checkpointed_fit
    xr.testing.assert_equal(sample_quietly(declare_model(), **options).posterior, idata.posterior)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": pm.HalfNormal.dist()}, "no unknown except the aleatory values"),
        ({"upper": pm.Uniform.dist(UPPER, 2 * UPPER)}, "with known bounds"),
        (
            {"data": make_table() | {"rod": np.arange(12) // 2}, "experiment": "rod"},
            "one reading for each experiment",
        ),
    ],
)
def test_model_whose_likelihood_cannot_be_tabulated_is_refused(options, message):
    target = build_target(declare_model(**options), "centered")
    with pytest.raises(UnsupportedModelError, match=message):
        TabulatedSampler.check_support(target)


@pytest.mark.broad
def test_emulator_error_of_single_rows_is_tabulated_and_linearized():
    rng = np.random.default_rng(0)
    inputs = pd.DataFrame({"a": rng.uniform(0.2, 4, 60), "b": rng.uniform(LOWER, UPPER, 60)})
    data = make_table(70) | {"rod": np.arange(70)}
    # The runs have a random error that all outputs share, as if a third input had varied.
    outputs = simulate_band(data["x"], inputs[["a"]].values, inputs[["b"]].values)
    outputs += rng.normal(size=(60, 1)) + rng.normal(0, 0.3, (60, 3)) @ rng.normal(size=(3, 70))
    emulator = bmc.Emulator.fit(inputs, outputs, x={"rod": data["rod"]}, random_seed=1)
    model = declare_model(
        data | {"label": data["rod"]}, 0.01, simulator=emulator, experiment="label"
    )
    assert not model.graphs.reading_distribution.is_independent
    target = build_target(model)
    TabulatedSampler.check_support(target)
    target = target.with_linearization(linearize_at(target, target.prior_center, None))
    points = target.layout.pad_points(target.prior_center[None]).repeat(2, axis=0)
    points[1, target.shared_dimension :] = 1
    gradients = target.compute_gradient(points)[:, target.shared_dimension :]
    # Standard normal coordinates have a curvature of 1. Without the emulator's error, one
    # coordinate of each rod would be so narrow that its curvature is near 0.
    curvatures = (gradients[0] - gradients[1]).reshape(2, -1)
    assert (np.median(curvatures, axis=1) > 0.5).all()
