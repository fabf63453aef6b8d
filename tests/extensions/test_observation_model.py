"""Observation models that are defined outside the library. The development page includes one.

All data are synthetic.
"""

import functools

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from reference import (
    MAX_STANDARD_ERRORS,
    assert_posterior_moments,
    compute_grid_moments,
    compute_log_likelihood,
    sample_quietly,
    simulate_line,
)
from scipy import optimize, stats

import bmc_pymc as bmc
from bmc_pymc.analysis.margins.component_noise import ComponentNoise
from bmc_pymc.analysis.prediction.bands import compute_bands

# isort: split
# --8<-- [start:observation_model]
from bmc_pymc.protocols import ObservationModel


class LaplaceNoise(ObservationModel):
    """Additive noise with the density exp(-|y - eta| / scale) / (2 scale)."""

    def __init__(self, scale):
        self.params = {"scale": scale}

    def build_pointwise_logp(self, y, eta, params):
        return pm.logp(pm.Laplace.dist(eta, params["scale"]), y)

    def draw_observations(self, eta, params, rng):
        return rng.laplace(eta, params["scale"])

    def compute_cdf(self, y, eta, params):
        z = (y - eta) / params["scale"]
        tail = np.exp(-np.abs(z)) / 2
        return np.where(z < 0, tail, 1 - tail)


# --8<-- [end:observation_model]


class LaplaceWithMoments(LaplaceNoise):
    def compute_moments(self, eta, params):
        return eta, 2 * params["scale"] ** 2


class PoissonCounts(ObservationModel):
    def build_pointwise_logp(self, y, eta, params):
        return pm.logp(pm.Poisson.dist(eta), y)

    def draw_observations(self, eta, params, rng):
        return rng.poisson(eta)

    def compute_cdf(self, y, eta, params):
        return stats.poisson.cdf(y, eta)


X = np.linspace(0.5, 2, 30)
Y = np.random.default_rng(0).laplace(2 * X, 0.2)
DATA = pd.DataFrame({"x": X, "y": Y})
NEW_ROW = {"x": [3.0]}
MIN_P_VALUE = 1e-4


def simulate_black_box(x, k):
    return float(k) * x


def declare_model(noise=None, simulator=simulate_line, data=DATA, **options):
    noise = noise or LaplaceNoise(pm.HalfNormal.dist(0.5))
    options.setdefault("params", {"k": pm.Normal.dist(1, 2)})
    return bmc.calibration_model(simulator, data, observed="y", noise=noise, **options)


@functools.cache
def fit_model():
    model = declare_model()
    return model, sample_quietly(model)


def compute_expected_moments():
    def compute_log_density(k, scale):
        log_likelihood = stats.laplace.logpdf(Y, k[..., None] * X, scale[..., None]).sum(axis=-1)
        return log_likelihood + stats.norm.logpdf(k, 1, 2) + stats.halfnorm.logpdf(scale, 0, 0.5)

    return compute_grid_moments(compute_log_density, k=(1.7, 2.3, 300), scale=(0.05, 0.7, 200))


def select_posterior(idata, prediction, *names):
    """Return the flat draws of each variable that `prediction` was made from."""
    labels = {dim: prediction.predictions[dim] for dim in ("chain", "draw")}
    return [idata.posterior[name].sel(labels).values.ravel() for name in names]


def compute_confidence_limit(values):
    return np.quantile(values, 0.95, method="weibull")


def test_posterior_matches_quadrature():
    _, idata = fit_model()
    assert_posterior_moments(idata, compute_expected_moments())


@pytest.mark.broad
@pytest.mark.parametrize(
    ("simulator", "method"),
    [
        (simulate_line, "gibbs"),
        (simulate_line, "dram"),
        (simulate_black_box, "auto"),
    ],
)
def test_other_samplers_match_quadrature(simulator, method):
    # A parameter named "sigma" must not receive the conjugate update of a Gaussian noise sd.
    class SigmaNoise(LaplaceNoise):
        def __init__(self):
            self.params = {"sigma": pm.HalfNormal.dist(0.5)}

        def build_pointwise_logp(self, y, eta, params):
            return super().build_pointwise_logp(y, eta, {"scale": params["sigma"]})

        def draw_observations(self, eta, params, rng):
            return super().draw_observations(eta, {"scale": params["sigma"]}, rng)

        def compute_cdf(self, y, eta, params):
            return super().compute_cdf(y, eta, {"scale": params["sigma"]})

    model = declare_model(SigmaNoise(), simulator)
    idata = sample_quietly(model, method=method)
    expected = compute_expected_moments()
    assert_posterior_moments(idata, {"k": expected["k"], "sigma": expected["scale"]})
    prediction = bmc.predict(model, idata, NEW_ROW, draws=200, random_seed=1)
    k, scale = select_posterior(idata, prediction, "k", "sigma")
    expected_limit = compute_confidence_limit(stats.laplace.ppf(0.95, 3 * k, scale))
    assert bmc.tolerance_limit(prediction, "y").item() == pytest.approx(expected_limit)


def test_large_affine_model_is_not_compressed_to_gaussian_statistics():
    x = np.linspace(0.5, 2, 400)
    y = np.random.default_rng(1).laplace(2 * x, 0.2)
    model = declare_model(LaplaceNoise("width"), data={"x": x, "y": y, "width": np.full(400, 0.2)})

    def compute_log_density(k):
        return stats.laplace.logpdf(y, k[:, None] * x, 0.2).sum(axis=1) + stats.norm.logpdf(k, 1, 2)

    expected = compute_grid_moments(compute_log_density, k=(1.9, 2.1, 1_000))
    assert_posterior_moments(sample_quietly(model), expected)


def test_predictions_have_the_declared_distribution():
    model, idata = fit_model()
    prediction = bmc.predict(model, idata, NEW_ROW, draws=400, aleatory_draws=50, random_seed=1)
    k, scale = select_posterior(idata, prediction, "k", "scale")
    readings = prediction.predictions["y"].values.reshape(400, 50)
    standardized = (readings - 3 * k[:, None]) / scale[:, None]
    assert stats.kstest(standardized.ravel(), "laplace").pvalue > MIN_P_VALUE


def test_margins_match_the_closed_form():
    model, idata = fit_model()
    prediction = bmc.predict(model, idata, NEW_ROW, random_seed=1)
    k, scale = select_posterior(idata, prediction, "k", "scale")
    readings = stats.laplace(3 * k, scale)
    upper = bmc.tolerance_limit(prediction, "y", coverage=0.9999)
    assert upper.item() == pytest.approx(compute_confidence_limit(readings.ppf(0.9999)))
    lower = bmc.tolerance_limit(prediction, "y", coverage=0.9999, side="lower")
    assert lower.item() == pytest.approx(-compute_confidence_limit(-readings.ppf(0.0001)))
    above = bmc.exceedance(prediction, "y", above=8)["median"]
    assert above.item() == pytest.approx(np.median(readings.sf(8)))
    below = bmc.exceedance(prediction, "y", below=4)["median"]
    assert below.item() == pytest.approx(np.median(readings.cdf(4)))
    box = bmc.pbox(prediction, "y", at=6.2)
    assert box["median"].item() == pytest.approx(np.median(readings.cdf(6.2)))


def test_variance_split_needs_the_moments():
    model, idata = fit_model()
    with pytest.raises(NotImplementedError, match="LaplaceNoise does not define compute_moments"):
        bmc.variance_split(bmc.predict(model, idata, NEW_ROW, random_seed=1), "y")
    model = declare_model(LaplaceWithMoments(pm.HalfNormal.dist(0.5)))
    prediction = bmc.predict(model, idata, NEW_ROW, random_seed=1)
    k, scale = select_posterior(idata, prediction, "k", "scale")
    split = bmc.variance_split(prediction, "y")
    assert split["aleatory"].item() == pytest.approx(np.mean(2 * scale**2))
    assert split["epistemic"].item() == pytest.approx(np.var(3 * k))


def test_simulate_and_validate_use_the_declared_distribution():
    planned = {"x": np.linspace(0.5, 2, 5_000), "y": np.zeros(5_000)}
    data = bmc.simulate(declare_model(data=planned), {"k": 2, "scale": 0.2}, random_seed=1)
    assert stats.kstest((data["y"] - 2 * data["x"]) / 0.2, "laplace").pvalue > MIN_P_VALUE

    model, idata = fit_model()
    held_out = data.iloc[::100]
    k, scale = (idata.posterior[name].values.reshape(-1, 1) for name in ("k", "scale"))
    expected = stats.laplace.cdf(held_out["y"], k * held_out["x"].values, scale).mean(axis=0)
    u = bmc.validate(model, idata, held_out, random_seed=1)["u"]
    # Each u is a proportion of 4,000 predicted readings, from only 400 of the posterior draws.
    standard_error = np.hypot(0.5 / np.sqrt(4_000), 0.1 / np.sqrt(400))
    np.testing.assert_allclose(u, expected, atol=MAX_STANDARD_ERRORS * standard_error)


def test_saved_result_matches_only_the_same_observation_model(tmp_path):
    model, idata = fit_model()
    bmc.save(idata, tmp_path / "fit.nc")
    loaded = bmc.load(tmp_path / "fit.nc")
    xr.testing.assert_equal(
        bmc.predict(declare_model(), loaded, NEW_ROW, random_seed=1),
        bmc.predict(model, idata, NEW_ROW, random_seed=1),
    )

    class LogisticNoise(LaplaceNoise):
        def build_pointwise_logp(self, y, eta, params):
            return pm.logp(pm.Logistic.dist(eta, params["scale"]), y)

        def draw_observations(self, eta, params, rng):
            return rng.logistic(eta, params["scale"])

        def compute_cdf(self, y, eta, params):
            return stats.logistic.cdf(y, eta, params["scale"])

    with pytest.raises(ValueError, match="the result is of another model"):
        bmc.predict(declare_model(LogisticNoise(pm.HalfNormal.dist(0.5))), loaded)


def test_checks_use_the_declared_distribution():
    findings = bmc.check(*fit_model()).set_index("check")
    tested = findings.loc[["hidden_aleatory", "residual_structure", "identifiability"]]
    assert tested["passed"].all()
    assert tested["value"].notna().all()
    assert set(findings.loc["prior_sensitivity", "variable"]) == {"k", "scale"}


def test_bands_use_the_declared_distribution():
    model, idata = fit_model()
    bands = compute_bands(model, idata)
    k, scale = (idata.posterior[name].values.reshape(-1, 1) for name in ("k", "scale"))
    readings = stats.laplace(k * X, scale)
    # The standard errors are those of 1,000 draws.
    probabilities = stats.norm.cdf(bands.standardized_residuals)
    expected = readings.cdf(Y).mean(axis=0)
    np.testing.assert_allclose(probabilities, expected, atol=MAX_STANDARD_ERRORS * 0.004)
    upper_levels = readings.cdf(bands.reading_interval[1]).mean(axis=0)
    np.testing.assert_allclose(upper_levels, 0.95, atol=MAX_STANDARD_ERRORS * 0.005)


@pytest.mark.broad
def test_report_states_the_observation_model(tmp_path):
    text = bmc.report(*fit_model(), tmp_path / "report.html").read_text()
    assert "<td>LaplaceNoise</td>" in text
    assert "All 6 checks passed" in text


@pytest.mark.broad
def test_pymc_and_compare_use_the_declared_distribution():
    model, idata = fit_model()
    result = idata.copy()
    pm.compute_log_likelihood(result, model=model, progressbar=False)
    k, scale = (idata.posterior[name].values[..., None] for name in ("k", "scale"))
    np.testing.assert_allclose(result.log_likelihood["y"], stats.laplace.logpdf(Y, k * X, scale))
    table = bmc.compare(model, {"laplace": idata}, random_seed=1)
    assert table["elpd_loo"].item() == pytest.approx(az.loo(result).elpd, abs=0.2)
    predictive = pm.sample_posterior_predictive(idata, model, random_seed=1, progressbar=False)
    standardized = (predictive.posterior_predictive["y"].values - k * X) / scale
    assert stats.kstest(standardized.ravel(), "laplace").pvalue > MIN_P_VALUE


@pytest.mark.broad
@pytest.mark.parametrize("method", ["auto", "gibbs"])
def test_aleatory_values_are_sampled_and_not_integrated_as_gaussian(method):
    rng = np.random.default_rng(2)
    x = np.linspace(0.5, 2, 4)
    y = rng.laplace(rng.normal(2, 0.2, (6, 1)) * x, 0.3)
    data = {"x": np.tile(x, 6), "y": y.ravel(), "specimen": np.arange(6).repeat(4)}
    params = {"k": bmc.Aleatory(pm.Normal.dist(1, 2), sigma=0.2)}
    noise = LaplaceNoise(pm.HalfNormal.dist(0.5))
    model = declare_model(noise, data=data, params=params, experiment="specimen")
    idata = sample_quietly(model, method=method)

    def compute_log_density(k_mu, scale):
        k = np.linspace(0, 4, 400)
        distances = np.abs(y - k[:, None, None] * x).sum(axis=2)
        scales = scale[..., None, None]
        likelihoods = np.exp(-distances / scales) / scales**4
        weights = stats.norm.pdf(k, k_mu[..., None], 0.2)[..., None]
        log_likelihood = np.log((weights * likelihoods).sum(axis=2)).sum(axis=2)
        return log_likelihood + stats.norm.logpdf(k_mu, 1, 2) + stats.halfnorm.logpdf(scale, 0, 0.5)

    expected = compute_grid_moments(compute_log_density, k_mu=(1.2, 2.8, 50), scale=(0.08, 1, 50))
    assert_posterior_moments(idata, expected)

    prediction = bmc.predict(model, idata, NEW_ROW, draws=200, random_seed=1)
    normals = stats.norm.ppf((np.arange(2_000) + 0.5) / 2_000)

    def compute_quantile(k_mu, scale):
        eta = 3 * (k_mu + 0.2 * normals)
        return optimize.brentq(lambda q: stats.laplace.cdf(q, eta, scale).mean() - 0.999, 0, 30)

    draws = select_posterior(idata, prediction, "k_mu", "scale")
    quantiles = list(map(compute_quantile, *draws, strict=True))
    limit = bmc.tolerance_limit(prediction, "y", coverage=0.999).item()
    # The library allows each draw's quantile a Monte Carlo error of a fifth of the quantiles' sd.
    assert limit == pytest.approx(compute_confidence_limit(quantiles), abs=0.2 * np.std(quantiles))


@pytest.mark.broad
def test_counts_match_the_conjugate_posterior():
    counts = np.random.default_rng(3).poisson(3 * X)
    params = {"k": pm.Gamma.dist(2, 1)}
    model = declare_model(PoissonCounts(), data={"x": X, "y": counts}, params=params)
    idata = sample_quietly(model)
    posterior = stats.gamma(2 + counts.sum(), scale=1 / (1 + X.sum()))
    assert_posterior_moments(idata, {"k": (posterior.mean(), posterior.std())})
    prediction = bmc.predict(model, idata, NEW_ROW, random_seed=1)
    (k,) = select_posterior(idata, prediction, "k")
    readings = stats.poisson(3 * k)
    upper = bmc.tolerance_limit(prediction, "y")
    assert upper.item() == pytest.approx(compute_confidence_limit(readings.ppf(0.95)))
    lower = bmc.tolerance_limit(prediction, "y", side="lower")
    assert lower.item() == pytest.approx(-compute_confidence_limit(-readings.ppf(0.05)))
    below = bmc.exceedance(prediction, "y", below=5)["median"]
    assert below.item() == pytest.approx(np.median(readings.cdf(4)))


def test_failed_runs_count_as_past_the_limit():
    eta = np.array([0, 0, 0, np.inf])[None, :, None]
    model = declare_model().problem.observation_model
    noise = ComponentNoise(model, {"scale": np.ones(eta.shape)})
    assert noise.compute_quantiles(eta, 0.6, 1).item() == pytest.approx(stats.laplace.ppf(0.8))
    assert noise.compute_quantiles(eta, 0.8, 1).item() == np.inf
    eta = np.array([0, np.nan, np.inf, -np.inf])[None, :, None]
    assert noise.compute_tail_probabilities(eta, 0.0, 1).ravel().tolist() == [0.5, 1, 1, 0]
    assert noise.compute_tail_probabilities(eta, 0.0, -1).ravel().tolist() == [0.5, 1, 0, 1]


def test_discrepancy_is_refused():
    with pytest.raises(ValueError, match=r"a discrepancy needs Gaussian noise.*LaplaceNoise"):
        declare_model(discrepancy=bmc.Discrepancy("x"))


def test_censoring_needs_the_log_cdf():
    data = DATA.assign(run_out=Y > 3)
    options = {"data": data, "censoring": bmc.Censoring(right="run_out")}
    with pytest.raises(ValueError, match=r"Censoring needs the log CDF.*LaplaceNoise"):
        declare_model(**options)

    class LaplaceWithLogCdf(LaplaceNoise):
        def build_logcdf(self, y, eta, params):
            return pm.logcdf(pm.Laplace.dist(eta, params["scale"]), y)

    readings = stats.laplace(2 * X, 0.2)
    expected = np.where(Y > 3, readings.logsf(Y), readings.logpdf(Y)).sum()
    model = declare_model(LaplaceWithLogCdf(0.2), **options)
    assert compute_log_likelihood(model, k=2) == pytest.approx(expected)


class WrongDraws(LaplaceNoise):
    def draw_observations(self, eta, params, rng):
        return rng.normal(eta, np.sqrt(2) * params["scale"])


class ScalarDraws(LaplaceNoise):
    def draw_observations(self, eta, params, rng):
        return rng.laplace()


class UnnormalizedDensity(LaplaceNoise):
    def build_pointwise_logp(self, y, eta, params):
        return -abs(y - eta) / params["scale"]


class WrongJointDensity(LaplaceNoise):
    def build_logp(self, y, eta, params):
        return super().build_logp(y, eta, params) / 2


class DependentReadings(LaplaceNoise):
    is_independent = False


@pytest.mark.parametrize(
    ("noise", "error", "message"),
    [
        (WrongDraws(0.2), ValueError, "draw_observations and compute_cdf describe different"),
        (ScalarDraws(0.2), ValueError, "draw_observations must return the shape of eta"),
        (UnnormalizedDensity(0.2), ValueError, "must include its normalizing constant"),
        (WrongJointDensity(0.2), ValueError, "must be the sum of build_pointwise_logp"),
        (DependentReadings(0.2), TypeError, "must not override"),
        (LaplaceNoise, TypeError, "pass an instance"),
        (LaplaceNoise(np.nan), ValueError, "'scale' must be finite"),
        (bmc.Noise(LaplaceNoise(0.2), x_error=0.1), TypeError, "x_error.*LaplaceNoise"),
    ],
)
def test_invalid_observation_model_is_refused(noise, error, message):
    with pytest.raises(error, match=message):
        declare_model(noise)
