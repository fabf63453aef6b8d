"""A new experiment's discrepancy and nuisance values are aleatory. Data are synthetic."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import MAX_STANDARD_ERRORS, compute_gp_covariance, make_black_box, sample_quietly
from scipy import integrate, stats

import bmc_pymc as bmc

RUN_OPTIONS = {"random_seed": 1, "progressbar": False}
EXPERIMENT_COUNT = 6
NOISE_SD = 0.1
OFFSET_SD = 0.4
DELTA_SD = 0.3
LENGTHSCALE = 0.8
X = np.tile([0.5, 1.0, 2.0], EXPERIMENT_COUNT)
DATA = pd.DataFrame(
    {"shot": np.arange(len(X)) // 3, "x": X, "y": np.random.default_rng(0).normal(2 * X, 0.2)}
)
OFFSET_PRIOR = pm.Normal.dist(0, OFFSET_SD)


def simulate_line(x, slope, offset):
    return slope * x + offset


def declare_model(offset, simulator=simulate_line, **options):
    params = {"slope": pm.Normal.dist(2, 1), "offset": offset}
    options = {"noise": NOISE_SD} | options
    return bmc.calibration_model(
        simulator, DATA, observed="y", experiment="shot", params=params, **options
    )


def get_selected_draws(idata, result, name):
    """Return the posterior draws of `name` that `result` used."""
    predictions = result.predictions
    selected = idata.posterior[name].sel(chain=predictions["chain"], draw=predictions["draw"])
    return selected.values.ravel()


def compute_upper_bound(values):
    """Return the 95% epistemic quantile, with the ranks that the summaries use."""
    return np.quantile(values, 0.95, method="weibull")


@pytest.fixture(scope="module")
def fitted():
    discrepancy = bmc.Discrepancy("x", pm.LogNormal.dist(np.log(DELTA_SD), 0.3), LENGTHSCALE)
    model = declare_model(bmc.Nuisance(OFFSET_PRIOR), discrepancy=discrepancy)
    return model, sample_quietly(model)


@pytest.mark.parametrize("name", ["eta", "delta", "y"])
def test_every_summary_matches_the_closed_form(fitted, name):
    result = bmc.predict(*fitted, {"x": [3.0]}, aleatory_draws=2, random_seed=1)
    mean = 3 * get_selected_draws(fitted[1], result, "slope")
    delta_sd = get_selected_draws(fitted[1], result, "discrepancy_sigma")
    mean, sd = {
        "eta": (mean, np.full(len(mean), OFFSET_SD)),
        "delta": (0 * mean, delta_sd),
        "y": (mean, np.sqrt(OFFSET_SD**2 + delta_sd**2 + NOISE_SD**2)),
    }[name]
    limit = bmc.tolerance_limit(result, name, coverage=0.999999)
    assert limit.item() == pytest.approx(compute_upper_bound(stats.norm.ppf(0.999999, mean, sd)))
    threshold = mean.mean() + 3 * sd.mean()
    expected = compute_upper_bound(stats.norm.sf(threshold, mean, sd))
    assert bmc.exceedance(result, name, above=threshold)["upper"].item() == pytest.approx(expected)
    assert 1 - bmc.pbox(result, name, at=threshold)["lower"].item() == pytest.approx(expected)
    split = bmc.variance_split(result, name)
    assert split["aleatory"].item() == pytest.approx(np.mean(sd**2))
    assert split["epistemic"].item() == pytest.approx(mean.var())


def test_fitted_labels_stay_epistemic_beside_new_ones(fitted):
    table = {"shot": [2, 77], "x": [1.0, 1.0]}
    result = bmc.predict(*fitted, table, random_seed=1)
    for name in ("eta", "delta"):
        assert np.ptp(result.predictions[name].values[..., 0], axis=-1).max() == 0
    delta_variance = np.mean(get_selected_draws(fitted[1], result, "discrepancy_sigma") ** 2)
    new_variance = OFFSET_SD**2 + delta_variance + NOISE_SD**2
    split = bmc.variance_split(result, "y")
    np.testing.assert_allclose(split["aleatory"], [NOISE_SD**2, new_variance])
    for data in (table, None):
        as_new = bmc.predict(*fitted, data, new=True, random_seed=1)
        np.testing.assert_allclose(bmc.variance_split(as_new, "y")["aleatory"], new_variance)
    assert "aleatory_draw" not in bmc.predict(*fitted).predictions["delta"].dims


@pytest.mark.parametrize(
    "options", [{}, {"kernel": "expquad"}, {"orthogonal": True}, {"over": ["x", "shot"]}], ids=str
)
def test_stored_draws_have_the_covariance_of_one_function_for_each_experiment(options):
    declared = {"over": "x", "sigma": DELTA_SD, "lengthscale": LENGTHSCALE} | options
    model = declare_model(bmc.Nuisance(OFFSET_PRIOR), discrepancy=bmc.Discrepancy(**declared))
    table = pd.DataFrame({"shot": [10, 11, 10, 10, 11], "x": [1.0, 1.0, 0.2, 1.3, 1.5]})
    result = bmc.predict(model, sample_quietly(model), table, random_seed=1)
    same_experiment = np.equal.outer(table["shot"].to_numpy(), table["shot"].to_numpy())
    kernel = options.get("kernel", "matern52")
    delta_covariance = compute_gp_covariance(kernel, table[["x"]].to_numpy(), DELTA_SD, LENGTHSCALE)
    delta_covariance *= same_experiment
    reading_covariance = delta_covariance + OFFSET_SD**2 * same_experiment + NOISE_SD**2 * np.eye(5)
    for name, expected in (("delta", delta_covariance), ("y", reading_covariance)):
        draws = result.predictions[name].values.reshape(200, 100, 5)
        covariance = np.mean([np.cov(inner_sample.T) for inner_sample in draws], axis=0)
        # Each of the 200 covariances has 99 degrees of freedom.
        tolerance = MAX_STANDARD_ERRORS * expected[0, 0] * np.sqrt(2 / 19_800)
        np.testing.assert_allclose(covariance, expected, atol=tolerance)
    np.testing.assert_allclose(bmc.variance_split(result, "delta")["aleatory"], DELTA_SD**2)


def test_shared_values_stay_epistemic():
    discrepancy = bmc.Discrepancy("x", DELTA_SD, LENGTHSCALE, shared=True)
    model = declare_model(bmc.Nuisance(OFFSET_PRIOR, shared=True), discrepancy=discrepancy)
    idata = sample_quietly(model)
    result = bmc.predict(model, idata, {"x": [1.0]}, random_seed=1)
    assert bmc.variance_split(result, "y")["aleatory"].item() == pytest.approx(NOISE_SD**2)
    assert result.predictions["delta"].dims == ("chain", "draw", "obs")
    propagated = bmc.propagate(model, idata, lambda offset: offset, **RUN_OPTIONS)
    assert propagated.predictions["output"].dims == ("chain", "draw")


@pytest.mark.parametrize(
    ("prior", "reference"),
    [
        (pm.LogNormal.dist(-1, 0.5), stats.lognorm(0.5, scale=np.exp(-1))),
        (pm.Uniform.dist(-0.5, 0.7), stats.uniform(-0.5, 1.2)),
        # PyMC has no quantile function for these two.
        (pm.SkewNormal.dist(alpha=4, mu=-0.2, sigma=0.4), stats.skewnorm(4, -0.2, 0.4)),
        (pm.Wald.dist(mu=0.5, lam=1), stats.invgauss(0.5)),
    ],
    ids=["lognormal", "uniform", "skew normal", "Wald"],
)
def test_a_prior_that_is_not_normal_keeps_its_tail(fitted, prior, reference):
    params = {"load": bmc.Nuisance(prior)}
    result = bmc.propagate(*fitted, lambda load: load, params=params, **RUN_OPTIONS)
    for side, level in (("upper", 0.99), ("lower", 0.01)):
        limit = bmc.tolerance_limit(result, coverage=0.99, side=side).item()
        # The inner error is under 0.4% of the aleatory sd.
        assert limit == pytest.approx(
            reference.ppf(level), abs=MAX_STANDARD_ERRORS * 0.004 * reference.std()
        )


@pytest.mark.parametrize(
    "wrap", [lambda function: function, make_black_box], ids=["traced", "black box"]
)
def test_a_nonlinear_nuisance_parameter_is_sampled(fitted, wrap):
    model = declare_model(
        bmc.Nuisance(OFFSET_PRIOR), wrap(lambda x, slope, offset: slope * x * np.exp(offset))
    )
    idata = fitted[1].copy()
    # Only the draws of the slope are used, so the posterior of another model can supply them.
    idata["posterior"].attrs = {}
    result = bmc.predict(model, idata, {"x": [1.0]}, draws=100, aleatory_draws=128, random_seed=1)
    percentiles = get_selected_draws(idata, result, "slope") * np.exp(
        OFFSET_SD * stats.norm.ppf(0.9)
    )
    limit = bmc.tolerance_limit(result, "eta", coverage=0.9).item()
    assert limit == pytest.approx(compute_upper_bound(percentiles), abs=0.4 * percentiles.std())


def test_eta_is_integrated_exactly_under_relative_noise():
    model = declare_model(bmc.Nuisance(OFFSET_PRIOR), noise=bmc.Noise(NOISE_SD, relative=0.05))
    idata = sample_quietly(model)
    result = bmc.predict(model, idata, {"x": [1.0]}, random_seed=1)
    slopes = get_selected_draws(idata, result, "slope")
    expected = compute_upper_bound(stats.norm.ppf(1 - 1e-9, slopes, OFFSET_SD))
    assert bmc.tolerance_limit(result, "eta", coverage=1 - 1e-9).item() == pytest.approx(expected)
    variance = OFFSET_SD**2 + NOISE_SD**2 + 0.05**2 * np.mean(slopes**2 + OFFSET_SD**2)
    assert bmc.variance_split(result, "y")["aleatory"].item() == pytest.approx(variance, rel=0.01)


def compute_offsets(model, idata):
    """Return a new experiment's offset from `predict` and from `propagate`."""
    options = {"draws": 1_000, "aleatory_draws": 2, "random_seed": 1}
    return [
        bmc.predict(model, idata, {"x": [0.0]}, **options).predictions["eta"],
        bmc.propagate(model, idata, lambda offset: offset, **options).predictions["output"],
    ]


@pytest.mark.parametrize("cut", [None, ["offset"]], ids=["full", "cut"])
@pytest.mark.parametrize("regularize", [None, "moment", "hierarchical"])
def test_only_a_shared_bias_is_epistemic(regularize, cut):
    model = declare_model(bmc.Nuisance(OFFSET_PRIOR, regularize=regularize))
    idata = sample_quietly(model, cut=cut)
    expected = 0.0
    if regularize == "hierarchical":
        # Given J errors with the mean M, the bias is N(M / 2, 1 / (2 J)) in units of the sd.
        mean_offset = idata.posterior["offset"].mean("shot")
        expected = float(mean_offset.var()) / 4 + OFFSET_SD**2 / (2 * EXPERIMENT_COUNT)
    for offsets in compute_offsets(model, idata):
        split = bmc.variance_split(offsets)
        assert split["aleatory"].item() == pytest.approx(OFFSET_SD**2)
        assert split["epistemic"].item() == pytest.approx(
            expected, rel=MAX_STANDARD_ERRORS * np.sqrt(2 / 1_000)
        )


def test_a_horseshoe_has_an_epistemic_global_scale_and_aleatory_local_ones():
    model = declare_model(bmc.Nuisance(OFFSET_PRIOR, regularize=bmc.Horseshoe(1, slab_scale=3)))
    idata = sample_quietly(model)
    for offsets in compute_offsets(model, idata):
        global_scales = idata.posterior["offset_global"].sel(draw=offsets["draw"]).values

        def compute_density(local_scale, global_scales=global_scales):
            sd = OFFSET_SD / np.hypot(1 / 3, 1 / (local_scale * global_scales))
            return stats.halfcauchy.pdf(local_scale) * stats.norm.sf(0.3, scale=sd)

        probabilities = integrate.quad_vec(compute_density, 0, np.inf, epsrel=1e-4)[0]
        summary = bmc.exceedance(offsets, above=0.3)
        assert summary["mean"].item() == pytest.approx(probabilities.mean(), rel=0.01)
        expected = compute_upper_bound(probabilities)
        assert summary["upper"].item() == pytest.approx(expected, abs=0.2 * probabilities.std())


def test_a_nuisance_parameter_without_a_distribution_is_refused(fitted):
    for role, message in (
        (bmc.Nuisance(pm.Flat.dist()), "'load' is improper"),
        (bmc.Nuisance(OFFSET_PRIOR, regularize="moment"), "cannot take regularize="),
    ):
        with pytest.raises(ValueError, match=message):
            bmc.propagate(*fitted, lambda load: load, params={"load": role}, **RUN_OPTIONS)


@pytest.mark.broad
def test_plots_validation_and_the_report_accept_new_experiments(fitted, tmp_path):
    result = bmc.predict(*fitted, {"shot": [0, 9], "x": [1.0, 1.0]}, random_seed=1)
    validation = bmc.validate(*fitted, DATA, new=True, random_seed=1)
    assert validation["coverage"] == 1
    extras = {
        "Limit": bmc.tolerance_limit(result, "y"),
        "Box": bmc.plots.pbox(bmc.pbox(result, "y")),
        "Validation": bmc.plots.validation(validation),
    }
    assert "Limit" in bmc.report(*fitted, tmp_path / "report.html", extras=extras).read_text()
