"""Each check fails a model with a known fault, and passes the correct one. Data are synthetic."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import (
    assert_moments,
    make_black_box,
    sample_quietly,
    simulate_equation_4,
    simulate_grouped_data,
    simulate_line,
)
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.likelihood.covariance import Covariance

# `simulate_equation_4` gives y = k x + noise, with a slope k for each row. `psi` is the sd of those
# slopes, so here all rows have the same slope.
LINE_DATA = simulate_equation_4(200, psi=0, sigma=0.1)
WIDE_PRIOR = pm.Normal.dist(0, 10)


def declare_model(data=LINE_DATA, simulator=simulate_line, priors=None, **options):
    return bmc.epistemic_model(
        simulator, data, observed="y", priors=priors or {"k": WIDE_PRIOR}, **options
    )


def get_failed_findings(model, check_name=None, **options):
    """Fit `model`, and return the failed findings of one check or of all."""
    findings = bmc.check(model, sample_quietly(model, **options))
    failed = findings[~findings["passed"]]
    return failed if check_name is None else failed[failed["check"] == check_name]


@pytest.mark.parametrize(
    "simulator", [simulate_line, make_black_box(simulate_line)], ids=["traced", "black box"]
)
def test_correct_epistemic_model_passes_every_check(simulator):
    model = declare_model(simulator=simulator)
    findings = bmc.check(model, sample_quietly(model))
    assert list(findings) == ["check", "variable", "value", "passed", "advice"]
    assert findings["check"].nunique() == 6
    assert findings["passed"].all()


@pytest.mark.parametrize("experiment", [None, "shot"])
def test_correct_aleatory_model_passes_every_check(experiment):
    data = (
        simulate_grouped_data(simulate_line, experiments=15)
        if experiment
        else simulate_equation_4(500)
    )
    assert get_failed_findings(
        bmc.aleatory_model(
            simulate_line, data, observed="y", priors={"k": WIDE_PRIOR}, experiment=experiment
        )
    ).empty


def test_convergence_fails_on_low_ess():
    with pytest.warns(bmc.ConvergenceWarning):
        findings = get_failed_findings(declare_model(), "convergence", draws=40)
    assert findings["advice"].str.contains("ESS").any()


def test_hidden_aleatory_detects_variation_by_row():
    (finding,) = get_failed_findings(
        declare_model(simulate_equation_4(300)), "hidden_aleatory"
    ).itertuples()
    assert finding.variable == "k"
    assert "varied by row" in finding.advice
    assert "Relative noise would explain" in finding.advice


def simulate_saturation(x, height, rate, offset):
    return offset + height * (1 - np.exp(-3 * rate * x))


@pytest.mark.parametrize("name", ["height", "rate", "offset", None])
def test_hidden_aleatory_names_the_parameter_that_varies_by_experiment(name):
    true_values = {"height": 1, "rate": 1, "offset": 1}

    def simulate_experiment(x, k):
        varied_values = {name: k} if name else {}
        return simulate_saturation(x, **true_values | varied_values)

    data = simulate_grouped_data(simulate_experiment, 12, 10, sigma=0.02)
    priors = dict.fromkeys(true_values, pm.LogNormal.dist(0, 1))
    findings = get_failed_findings(
        declare_model(data, simulate_saturation, priors, experiment="shot"), "hidden_aleatory"
    )
    assert findings["variable"].tolist() == ([name] if name else [])
    assert findings["advice"].str.contains("varied by shot").all()
    assert not findings["advice"].str.contains("Relative").any()


def simulate_autocorrelated_noise():
    noise = np.convolve(np.random.default_rng(1).normal(0, 0.05, 203), np.ones(4), "valid")
    return pd.DataFrame({"x": np.linspace(0, 1, 200), "y": np.linspace(0, 1, 200) + noise})


@pytest.mark.parametrize(
    ("data", "options", "variable", "expected_advice"),
    [
        (
            LINE_DATA.assign(y=LINE_DATA.y + 0.1 * np.sin(8 * LINE_DATA.x)),
            {},
            "x",
            "follow a curve",
        ),
        (simulate_autocorrelated_noise(), {}, "x", "simulator has a systematic error"),
        (simulate_equation_4(200), {}, "x", "scatter changes"),
        (LINE_DATA.assign(y=LINE_DATA.y + (LINE_DATA.index == 17)), {}, "y", "row 17"),
        (LINE_DATA, {"noise": 0.07}, "y", "too narrow"),
        (simulate_grouped_data(simulate_line), {"experiment": "shot"}, "shot", "differ by shot"),
    ],
)
def test_residual_structure_names_the_column_and_the_pattern(
    data, options, variable, expected_advice
):
    findings = get_failed_findings(declare_model(data, **options), "residual_structure")
    assert expected_advice in findings.set_index("variable")["advice"][variable]


@pytest.mark.broad
def test_dram_samples_an_unidentified_pair_and_identifiability_names_it():
    priors = dict.fromkeys("abc", WIDE_PRIOR)
    model = declare_model(LINE_DATA, lambda x, a, b, c: (a + b) * x + c, priors, noise=0.1)
    idata = sample_quietly(model, method="dram", chains=2, draws=100_000)
    assert_moments(idata.posterior["a"] - idata.posterior["b"], 0, np.sqrt(200))
    findings = bmc.check(model, idata).query("check == 'identifiability' and not passed")
    assert findings["variable"].tolist() == ["a, b"]


def test_identifiability_passes_strongly_correlated_parameters():
    data = LINE_DATA.assign(x=LINE_DATA.x + 30)
    assert get_failed_findings(
        declare_model(data, lambda x, a, b: a + b * x, dict.fromkeys("ab", WIDE_PRIOR)),
        "identifiability",
    ).empty


def test_identifiability_fails_a_population_sd_confounded_with_the_noise():
    model = bmc.aleatory_model(
        lambda x, k: k + x, LINE_DATA, observed="y", priors={"k": WIDE_PRIOR}
    )
    assert get_failed_findings(model, "identifiability")["variable"].tolist() == ["sigma, k_sigma"]


def test_prior_sensitivity_matches_the_closed_form():
    (finding,) = get_failed_findings(
        declare_model(priors={"k": pm.Normal.dist(0.7, 0.05)}, noise=0.1), "prior_sensitivity"
    ).itertuples()
    precision = 400 + 100 * LINE_DATA.x @ LINE_DATA.x
    mean = (400 * 0.7 + 100 * LINE_DATA.x @ LINE_DATA.y) / precision
    # The estimate is in effect a variance, from at least 1,000 effective draws.
    assert finding.value == pytest.approx((mean - 0.7) * 400 / np.sqrt(precision), rel=0.12)


@pytest.mark.parametrize(("upper", "failure_count"), [(0.95, 1), (2.0, 0)])
def test_prior_sensitivity_fails_a_posterior_concentrated_at_a_bound(upper, failure_count):
    findings = get_failed_findings(
        declare_model(priors={"k": pm.Uniform.dist(0, upper)}), "prior_sensitivity"
    )
    assert findings["advice"].str.contains("bound 0.95").tolist() == [True] * failure_count


@pytest.mark.parametrize("dense", [None, 0.3 * np.ones((9, 9))])
def test_whitening_matches_the_dense_covariance(dense):
    rng = np.random.default_rng(0)
    group_index = np.arange(9) % 3
    variance = rng.random(9)
    *loadings, readings = rng.normal(size=(3, 9))
    is_same_group = group_index[:, None] == group_index
    matrix = np.diag(variance) + is_same_group * sum(np.outer(row, row) for row in loadings)
    if dense is not None:
        matrix += dense
    covariance = Covariance(variance, group_index, tuple(loadings), dense)
    whitened, log_determinant = covariance.whiten_with_log_determinant(readings[None])
    expected = stats.multivariate_normal(cov=matrix).logpdf(readings)
    assert stats.norm.logpdf(whitened).sum() - log_determinant / 2 == pytest.approx(expected)
