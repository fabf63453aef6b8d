"""`hidden_grouping` and `population_shape` find known faults in synthetic data, and no others."""

from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import make_black_box, sample_quietly, simulate_line
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.analysis.checks.family_advice import format_family_advice
from bmc_pymc.analysis.checks.groupings import find_groupings, read_level_partitions
from bmc_pymc.analysis.checks.hidden_grouping import check_hidden_grouping
from bmc_pymc.analysis.checks.linearized_model import linearize_model
from bmc_pymc.analysis.checks.population_shape import (
    _build_finding,
    _LevelScores,
    check_population_shape,
)

SLOPE_PRIOR = pm.Normal.dist(2, 1)
SD_PRIOR = pm.HalfNormal.dist(0.5)
ALEATORY_SLOPE = bmc.Aleatory(SLOPE_PRIOR, SD_PRIOR)
# The deviations of the five labs' mean slopes, standardized to a mean of 0 and an sd of 1.
LAB_SCORES = stats.zscore(np.arange(5), ddof=1)


def simulate_curves(lab_sd=0.0, curve_sd=0.1, operator_shift=0.0, channel_shift=0.0):
    """Return 5 labs of 8 curves. Operators are crossed with labs, and channels with curves."""
    rng = np.random.default_rng(1)
    curve = np.arange(40).repeat(4)
    data = pd.DataFrame({"curve": curve, "lab": curve // 8, "x": np.tile([1.0, 2, 3, 4], 40)})
    data["operator"] = np.where(curve % 2, "Ann", "Bo")
    data["channel"] = rng.random(len(data)) < 0.5
    slopes = rng.normal(2, curve_sd, 40)[curve] + lab_sd * LAB_SCORES[data.lab]
    slopes += operator_shift * (curve % 2)
    data["y"] = rng.normal(slopes * data.x + channel_shift * data.channel, 0.1)
    return data


def declare_model(data, k=ALEATORY_SLOPE, simulator=simulate_line, **options):
    return bmc.calibration_model(simulator, data, observed="y", params={"k": k}, **options)


def run_check(model, check_name):
    """Fit `model`, and return the findings of one check by variable."""
    findings = bmc.check(model, sample_quietly(model))
    return findings[findings["check"] == check_name].set_index("variable")


def get_failure_advice(model, check_name):
    """Fit `model`, and return the advice of one check's failed findings by variable."""
    return run_check(model, check_name).query("not passed")["advice"].to_dict()


def test_grouping_matches_the_analysis_of_variance_of_least_squares_slopes():
    data = simulate_curves(lab_sd=0.25)[["curve", "lab", "x", "y"]]
    finding = run_check(declare_model(data, experiment="curve"), "hidden_grouping").loc["lab"]
    # The divisor 30 is the sum of x**2 over a curve.
    slopes = ((data.x * data.y).groupby(data.curve).sum() / 30).to_numpy().reshape(5, 8)
    expected = stats.f_oneway(*slopes)
    # The check makes two tests: of the slope, and of an offset.
    assert finding["value"] == pytest.approx(2 * expected.pvalue, rel=1e-4, abs=0)
    assert f"about {np.sqrt((expected.statistic - 1) / 8):.2g} times" in finding["advice"]
    assert "experiment=['lab', 'curve']" in finding["advice"]


@pytest.mark.broad
def test_correct_nested_model_passes_both_checks():
    model = declare_model(simulate_curves(lab_sd=0.25), experiment=["lab", "curve"])
    idata = sample_quietly(model)
    findings = bmc.check(model, idata)
    pd.testing.assert_frame_equal(findings, bmc.check(model, idata))
    tested = findings.query("check in ['hidden_grouping', 'population_shape']")
    assert tested["passed"].all()
    assert {"k by lab", "k by curve", "operator", "channel"} <= set(tested["variable"])


def test_grouping_finds_a_column_that_is_crossed_with_the_experiments():
    model = declare_model(simulate_curves(channel_shift=0.3), experiment="curve")
    advice = get_failure_advice(model, "hidden_grouping")
    assert list(advice) == ["channel"]
    assert "The residuals cluster" in advice["channel"]
    assert "channel is crossed with curve" in advice["channel"]


def test_grouping_does_not_attribute_variation_between_experiments_to_their_labels():
    model = declare_model(simulate_curves(), SLOPE_PRIOR, experiment="curve")
    assert run_check(model, "hidden_grouping").loc[["lab", "operator"], "passed"].all()


def test_grouping_advises_an_aleatory_parameter_and_quotes_the_column():
    column = "lot's <b>{0}"
    data = simulate_curves(lab_sd=0.1, curve_sd=0)[["lab", "x", "y"]]
    model = declare_model(data.rename(columns={"lab": column}), SLOPE_PRIOR)
    advice = get_failure_advice(model, "hidden_grouping")
    assert f"Declare experiment={column!r}, and k as bmc.Aleatory(...)." in advice[column]


@pytest.mark.broad
@pytest.mark.parametrize(
    ("faults", "options", "column", "expected_advice"),
    [
        ({"lab_sd": 0.25}, {}, "lab", "experiment=['lab', 'row']"),
        ({}, {"experiment": "lab"}, "curve", "experiment=['lab', 'curve']"),
        (
            {"operator_shift": 0.4},
            {"experiment": ["lab", "curve"]},
            "operator",
            "operator is crossed with lab",
        ),
        (
            {"lab_sd": 0.25},
            {"experiment": ["lab", "curve"], "k": bmc.Aleatory(SLOPE_PRIOR, levels=["curve"])},
            "lab",
            "levels=['lab', 'curve']",
        ),
        (
            {"lab_sd": 0.25},
            {"experiment": "curve", "noise": bmc.Noise(0.1, nu=8)},
            "lab",
            "experiment=['lab', 'curve']",
        ),
    ],
    ids=["by row", "inner level", "crossed with a level", "omitted level", "Student-t"],
)
def test_grouping_advice_names_the_missing_declaration(faults, options, column, expected_advice):
    model = declare_model(simulate_curves(**faults), **options)
    assert expected_advice in get_failure_advice(model, "hidden_grouping")[column]


def test_only_label_columns_are_tested():
    data = simulate_curves()[["curve", "lab", "x", "y"]]
    data = data.assign(
        is_run_out=data.y > 8,
        status=np.where(data.y > 8, "run-out", "failed"),
        reading_text=data.y.round(1).astype(str),
        y=data.y.round(1),
        curve_name=data.curve.map("curve {}".format),
        row_id=np.arange(len(data)),
        temperature=data.lab + 0.5,
        material="steel",
        lot=data.lab.where(data.lab > 0),
        site=data.lab.map({0: "A", 1: " A", 2: "B", 3: ""}),
        tags=[[lab] for lab in data.lab],
        supplier=pd.Categorical(data.lab, categories=range(9)),
    )
    model = declare_model(data, experiment="curve", censoring=bmc.Censoring(right="is_run_out"))
    groupings = find_groupings(model.problem, read_level_partitions(model.problem))
    group_counts = {grouping.column: grouping.partition.max() + 1 for grouping in groupings}
    assert group_counts == {"curve": 40, "lab": 5, "lot": 5, "site": 3, "tags": 5, "supplier": 5}


def declare_strengths(strengths, k=None, **options):
    """Return a model of one reading for each of `strengths`."""
    rng = np.random.default_rng(2)
    areas = rng.uniform(1, 2, len(strengths))
    data = {"x": areas, "y": rng.normal(areas * strengths, 5)}
    return declare_model(data, k or bmc.Aleatory(pm.Normal.dist(400, 200)), noise=5.0, **options)


def compute_quantiles(distribution, count=300):
    return distribution.ppf((np.arange(count) + 0.5) / count)


WEIBULL_STRENGTHS = compute_quantiles(stats.weibull_min(10, scale=400))


def test_shape_finds_weibull_strengths():
    advice = get_failure_advice(declare_strengths(WEIBULL_STRENGTHS), "population_shape")["k"]
    assert "do not follow Normal(k_mu, k_sigma)" in advice
    assert "lower tail is longer" in advice
    assert "bmc.Aleatory.from_distribution(pm.Weibull, alpha=..., beta=...)" in advice


@pytest.mark.broad
def test_shape_passes_the_advised_family():
    k = bmc.Aleatory.from_distribution(
        pm.Weibull, alpha=pm.LogNormal.dist(2, 1), beta=pm.LogNormal.dist(6, 1)
    )
    findings = run_check(declare_strengths(WEIBULL_STRENGTHS, k), "population_shape")
    assert findings.loc["k", "passed"]
    assert "Weibull(alpha=k_alpha, beta=k_beta)" in findings.loc["k", "advice"]


def test_shape_finds_a_known_sd_that_is_too_small():
    k = bmc.Aleatory(pm.Normal.dist(400, 200), 20.0)
    model = declare_strengths(compute_quantiles(stats.norm(400, 40), 50), k)
    assert "where 1 is expected" in get_failure_advice(model, "population_shape")["k"]


def test_shape_passes_values_whose_posterior_means_are_not_normal():
    """Half of the readings carry almost no information, so their `k` shrinks to `k_mu`."""
    rng = np.random.default_rng(1)
    x = np.tile([0.01, 10.0], 300)
    data = {"x": x, "y": rng.normal(rng.normal(2, 0.2, len(x)) * x, 0.1)}
    model = declare_model(data, noise=0.1)
    idata = sample_quietly(model)
    assert stats.normaltest(idata.posterior["k"].mean(["chain", "draw"])).pvalue < 1e-6
    assert check_population_shape(model, idata)[0].passed


@pytest.mark.broad
def test_neither_check_calls_a_black_box():
    calls = []

    def simulate_counted_line(x, k):
        calls.append(k)
        return k * x

    data = simulate_curves(lab_sd=0.25).query("curve % 8 < 2")
    model = declare_model(data, simulator=make_black_box(simulate_counted_line), experiment="curve")
    idata = sample_quietly(model, cores=1)
    linearized = linearize_model(model, idata)
    calls.clear()
    assert check_hidden_grouping(linearized)
    assert np.isfinite(check_population_shape(model, idata)[0].value)
    assert not calls


@cache
def declare_normal_problem():
    """Return a problem that declares `k` as normal. Its callers do not use the readings."""
    return declare_strengths(WEIBULL_STRENGTHS).problem


@pytest.mark.broad
@pytest.mark.parametrize("group_count", [4, 20, 300])
def test_shape_false_positive_rate_is_at_most_one_percent(group_count, monkeypatch):
    monkeypatch.setattr(
        "bmc_pymc.analysis.checks.population_shape.format_family_advice", lambda *_: ""
    )
    problem = declare_normal_problem()
    sample_count = 1_000
    failure_count = 0
    for scores in np.random.default_rng(1).standard_normal((sample_count, 1, group_count)):
        sample = _LevelScores(problem.roles.aleatory["k"], None, scores, scores[0])
        failure_count += not _build_finding(problem.table, sample, 1).passed
    assert failure_count <= stats.binom.isf(1e-3, sample_count, 0.01)


@pytest.mark.parametrize(
    ("distribution", "expected_advice"),
    [
        (stats.lognorm(0.6, scale=1e-9), "bmc.Aleatory(mu=..., sigma=..., log=True)"),
        (stats.weibull_min(200, scale=1e9), "pm.Weibull, alpha=..., beta=..."),
        (stats.gamma(1.5, scale=3), "pm.Gamma, alpha=..., beta=..."),
        (stats.t(3, scale=1e-6), "pm.StudentT, nu=..., mu=..., sigma=..."),
        (stats.gumbel_r(-5), "pm.Gumbel, mu=..., beta=..."),
        (stats.skewnorm(-8), "pm.SkewNormal, alpha=..., mu=..., sigma=..."),
        (stats.uniform(1, 2), "pm.Uniform, lower=..., upper=..."),
        (stats.norm(), "No other common family"),
    ],
)
def test_advice_names_the_family_of_the_values(distribution, expected_advice):
    population = declare_normal_problem().roles.aleatory["k"]
    assert expected_advice in format_family_advice(
        population, compute_quantiles(distribution, 3_000)
    )
