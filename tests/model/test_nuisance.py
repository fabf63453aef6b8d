"""Nuisance parameters, their regularizers, and the check of their coherency."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import LinearGaussian, assert_moments, make_black_box, sample_quietly
from scipy import integrate, stats

import bmc_pymc as bmc
from bmc_pymc.analysis.checks.prior_coherency import compute_coherency_p_value
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.inference.results import compute_constrained_values
from bmc_pymc.inference.targets.prior_points import draw_unconstrained_prior

SHOT_COUNT = 9


def declare_offset_model(regularize=None, errors=None, prior=None, shared=False):
    """The synthetic readings determine each shot's offset to a tenth of its stated error."""
    rng = np.random.default_rng(0)
    shot = np.repeat(np.arange(SHOT_COUNT), 12)
    x = np.tile(np.linspace(-1, 1, 12), SHOT_COUNT)
    errors = rng.standard_normal(SHOT_COUNT) if errors is None else errors
    data = pd.DataFrame({"shot": shot, "x": x, "y": rng.normal(x + errors[shot], 0.3)})
    offset = bmc.Nuisance(pm.Normal.dist(0, 1) if prior is None else prior, shared, regularize)
    return bmc.calibration_model(
        lambda x, k, offset: k * x + offset,
        data,
        observed="y",
        experiment="shot",
        params={"k": pm.Normal.dist(0, 2), "offset": offset},
        noise=0.3,
    )


def draw_prior_offsets(model, draw_count=40_000):
    """Return prior draws of the offsets over (chain, draw, shot)."""
    points = draw_unconstrained_prior(
        model, model.free_RVs, draw_count, np.random.default_rng(0), exact=True
    )
    return compute_constrained_values(model, points)["offset"].reshape(4, -1, SHOT_COUNT)


@pytest.mark.parametrize(
    ("regularize", "wrap", "method"),
    [
        (None, None, "auto"),
        ("hierarchical", None, "auto"),
        ("hierarchical", make_black_box, "auto"),
        (None, make_black_box, "gibbs"),
    ],
)
def test_linear_gaussian_posterior_matches_closed_form(regularize, wrap, method):
    case = LinearGaussian(regularize)
    case.assert_matches(
        sample_quietly(case.declare_model(wrap), method=method), *case.compute_full_posterior()
    )


def test_hierarchical_prior_doubles_the_variance_of_the_mean():
    errors = draw_prior_offsets(declare_offset_model("hierarchical"))
    assert_moments(errors.mean(axis=2), 0, np.sqrt(2 / SHOT_COUNT))
    assert_moments(errors.var(axis=2, ddof=1), 1, np.sqrt(2 / (SHOT_COUNT - 1)))


@pytest.mark.parametrize(("w1", "w2"), [(1, 1), (4, 9)])
def test_moment_prior_draws_and_logp_match_the_stated_density(w1, w2):
    def integrate_variance_moment(power):
        def compute_integrand(variance):
            penalty = (SHOT_COUNT - 1) * w2 * (variance - 1) ** 2 / 4
            return variance ** ((SHOT_COUNT - 3) / 2 + power) * np.exp(-penalty)

        return integrate.quad(compute_integrand, 0, 10)[0]

    normalizer = integrate_variance_moment(0)
    mean = integrate_variance_moment(1) / normalizer
    sd = np.sqrt(integrate_variance_moment(2) / normalizer - mean**2)
    assert w2 > 1 or mean == pytest.approx(1.53, abs=0.005)
    model = declare_offset_model(bmc.Moment(w1, w2))
    errors = draw_prior_offsets(model)
    assert_moments(errors.mean(axis=2), 0, np.sqrt(1 / (SHOT_COUNT * w1)))
    assert_moments(errors.var(axis=2, ddof=1), mean, sd)

    value = model["offset_raw"].type()
    graph = pm.logp(model["offset_raw"], value)
    logp = np.array([evaluate_graphs([graph], {value: draw})[0] for draw in errors[0, :300]])
    means = errors[0, :300].mean(axis=1)
    variances = errors[0, :300].var(axis=1, ddof=1)
    expected = -SHOT_COUNT * w1 / 2 * means**2 - (SHOT_COUNT - 1) * w2 / 4 * (variances - 1) ** 2
    assert np.ptp(logp - expected) < 1e-9


def draw_horseshoe_scales(draw_count, outlier_count=1, slab=3):
    """Return the regularized horseshoe's scales over (draw, shot), computed in NumPy."""
    rng = np.random.default_rng(1)
    global_scale = (
        outlier_count / (SHOT_COUNT - outlier_count) * rng.standard_cauchy((draw_count, 1))
    )
    variances = (global_scale * rng.standard_cauchy((draw_count, SHOT_COUNT))) ** 2
    return np.sqrt(slab**2 * variances / (slab**2 + variances))


def test_horseshoe_prior_matches_independent_draws():
    scales = draw_horseshoe_scales(400_000, 2, 4)
    errors = draw_prior_offsets(declare_offset_model(bmc.Horseshoe(2, 4)))
    assert_moments(errors[..., 0], 0, np.sqrt(np.mean(scales**2)))
    probability = np.mean(2 * stats.norm.cdf(0.1 / scales) - 1)
    is_near_zero = np.abs(errors[..., 0]) < 0.1
    assert_moments(
        is_near_zero.astype(float), probability, np.sqrt(probability * (1 - probability))
    )


def test_horseshoe_posterior_matches_importance_sampling():
    """Given the scales the offsets are conjugate, since x is centered in each experiment."""
    model = declare_offset_model("horseshoe", errors=np.eye(SHOT_COUNT)[0] * 3)
    means = model.problem.table.frame.groupby("shot").y.mean().to_numpy()
    scales = draw_horseshoe_scales(5_000_000)
    variance = 0.3**2 / 12
    total_variance = scales**2 + variance
    weights = np.exp(-0.5 * (means**2 / total_variance + np.log(total_variance)).sum(axis=1))
    weights /= weights.sum()
    assert 1 / (weights**2).sum() > 20_000
    shrinkage = scales**2 / total_variance
    mean = weights @ shrinkage * means
    sd = np.sqrt(weights @ (shrinkage * variance + (shrinkage * means) ** 2) - mean**2)
    idata = sample_quietly(model)
    assert not idata.sample_stats["diverging"].any()
    for j in (0, 1, 2):
        assert_moments(idata.posterior["offset"][..., j], mean[j], sd[j])


@pytest.mark.parametrize("regularize", ["hierarchical", "moment", "horseshoe"])
def test_no_divergences_on_nine_experiments(regularize):
    assert not sample_quietly(declare_offset_model(regularize)).sample_stats["diverging"].any()


def test_non_normal_prior_is_standardized_through_its_cdf():
    draws = draw_prior_offsets(declare_offset_model("hierarchical", prior=pm.Uniform.dist(2, 5)))
    assert_moments(stats.norm.ppf((draws - 2) / 3).mean(axis=2), 0, np.sqrt(2 / SHOT_COUNT))


@pytest.mark.parametrize(("mean", "variance"), [(0, 1), (0.5, 1), (0, 2.5), (-0.2, 0.2)])
def test_coherency_matches_simulation(mean, variance):
    def compute_density(sample_mean, sample_variance):
        mean_density = stats.norm.pdf(sample_mean, 0, SHOT_COUNT**-0.5)
        return mean_density * stats.chi2.pdf((SHOT_COUNT - 1) * sample_variance, SHOT_COUNT - 1)

    errors = np.random.default_rng(0).standard_normal((200_000, SHOT_COUNT))
    densities = compute_density(errors.mean(axis=1), errors.var(axis=1, ddof=1))
    expected = np.mean(densities < compute_density(mean, variance))
    standard_error = np.sqrt(expected * (1 - expected) / len(errors))
    p_value = compute_coherency_p_value(mean, variance, SHOT_COUNT)
    assert p_value == pytest.approx(expected, abs=4.5 * standard_error)


@pytest.mark.parametrize(("bias", "passed"), [(0, True), (1.5, False)])
def test_prior_coherency_detects_a_shared_bias(bias, passed):
    model = declare_offset_model(
        errors=stats.norm.ppf((np.arange(SHOT_COUNT) + 0.5) / SHOT_COUNT) + bias
    )
    (finding,) = (
        bmc.check(model, sample_quietly(model)).query("check == 'prior_coherency'").itertuples()
    )
    assert (finding.variable, finding.passed) == ("offset", passed)
    assert passed or "cut=['offset']" in finding.advice


def test_a_new_experiment_gets_aleatory_nuisance_values():
    model = declare_offset_model()
    new_data = {"shot": [0, "new"], "x": [0.0, 0.0]}
    idata = sample_quietly(model)
    result = bmc.predict(model, idata, new_data, draws=4_000, aleatory_draws=1, random_seed=1)
    eta = result.predictions["eta"]
    assert eta.dims == ("chain", "draw", "aleatory_draw", "obs")
    eta = eta.isel(aleatory_draw=0)
    np.testing.assert_allclose(eta[..., 0], idata.posterior["offset"][..., 0])
    assert_moments(eta[..., 1], 0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regularize": "lasso"}, "must be 'hierarchical'"),
        ({"regularize": "moment", "shared": True}, "nothing to regularize"),
        ({"regularize": bmc.Horseshoe(9)}, "below the 9 experiments"),
    ],
)
def test_invalid_regularizer_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        declare_offset_model(**options)


def test_regularizing_needs_three_experiments():
    params = {"k": bmc.Nuisance(pm.Normal.dist(), regularize="moment")}
    data = {"shot": [1, 2], "x": [1, 2], "y": [1, 2]}
    with pytest.raises(ValueError, match="at least three experiments"):
        bmc.calibration_model(
            lambda x, k: k * x, data, observed="y", experiment="shot", params=params
        )
