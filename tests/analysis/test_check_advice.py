"""Checks of several observed columns, and advice that the model's other options must allow."""

import re

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import bmc_pymc as bmc
from bmc_pymc.analysis.checks.family_advice import _fit_families
from bmc_pymc.analysis.checks.prior_sensitivity import check_prior_sensitivity

ROW_COUNT = 120
X = np.linspace(1, 2, ROW_COUNT)
SLOPE_PRIOR = pm.Normal.dist(2, 1)


def compute_equal_outputs(x, k):
    return k * x, k * x


def build_two_columns(u_error, f_error):
    """Return synthetic readings of `compute_equal_outputs` with these systematic errors."""
    noise = np.random.default_rng(1).normal(0, 0.1, (2, ROW_COUNT))
    return pd.DataFrame({"x": X, "u": 2 * X + u_error + noise[0], "f": 2 * X + f_error + noise[1]})


def declare_two_columns(data, role=SLOPE_PRIOR, **options):
    return bmc.calibration_model(
        compute_equal_outputs, data, observed=["u", "f"], params={"k": role}, **options
    )


def find_failure_advice(model, check_name, variable):
    idata = bmc.sample(model, random_seed=1, progressbar=False, cores=1)
    finding = bmc.check(model, idata).set_index(["check", "variable"]).loc[[(check_name, variable)]]
    assert not finding["passed"].item()
    return finding["advice"].item()


def test_opposite_curves_of_two_columns_do_not_cancel():
    curve = 0.1 * np.cos(2 * np.pi * X)
    model = declare_two_columns(build_two_columns(curve, -curve))
    advice = find_failure_advice(model, "residual_structure", "x")
    assert "follow a curve along x" in advice
    assert "add a discrepancy" in advice


def test_autocorrelation_within_one_column_is_found():
    oscillation = 0.4 * np.sin(30 * np.pi * X)
    model = declare_two_columns(build_two_columns(oscillation, 0))
    assert "are correlated" in find_failure_advice(model, "residual_structure", "x")


@pytest.mark.parametrize(("noise", "is_advised"), [(None, True), (bmc.Noise(nu=4), False)])
def test_discrepancy_is_advised_only_if_the_noise_allows_it(noise, is_advised):
    data = build_two_columns(0.3 * np.cos(2 * np.pi * X), 0)
    model = bmc.calibration_model(
        lambda x, k: k * x, data, observed="u", params={"k": SLOPE_PRIOR}, noise=noise
    )
    advice = find_failure_advice(model, "residual_structure", "x")
    assert ("add a discrepancy" in advice) == is_advised


def test_scatter_advice_omits_relative_noise_on_the_log_scale():
    log_errors = np.random.default_rng(1).normal(0, 0.01 * X**5)
    model = bmc.calibration_model(
        lambda x, k: k * x,
        {"x": X, "y": 2 * X * np.exp(log_errors)},
        observed="y",
        params={"k": pm.LogNormal.dist(0, 1)},
        noise=bmc.Noise(log=True),
    )
    advice = find_failure_advice(model, "residual_structure", "x")
    assert "scatter changes" in advice
    assert "relative" not in advice


@pytest.mark.broad
def test_grouping_advice_for_several_columns_can_be_declared():
    rng = np.random.default_rng(2)
    lab = np.arange(ROW_COUNT) % 6
    error = X * (rng.normal(0, 0.5, 6)[lab] + rng.normal(0, 0.2, ROW_COUNT))
    data = build_two_columns(error, error).assign(lab=lab)
    role = bmc.Aleatory(SLOPE_PRIOR)
    advice = find_failure_advice(declare_two_columns(data, role), "hidden_grouping", "lab")
    assert "experiment=['lab', 'row_id'] with a new column 'row_id'" in advice
    declare_two_columns(data.assign(row_id=data.index), role, experiment=["lab", "row_id"])


def test_opposite_scatter_trends_of_two_columns_do_not_cancel():
    noise = np.random.default_rng(2).normal(0, 0.3, (2, ROW_COUNT))
    model = declare_two_columns(build_two_columns(noise[0] * (X > 1.5), noise[1] * (X < 1.5)))
    advice = find_failure_advice(model, "residual_structure", "x")
    # The sd of u changes from 0.1 to 0.32. Each mean of 40 residuals has an error of 12%.
    ratio = re.search(r"scatter changes along x. The residuals of u are ([\d.]+) times", advice)
    assert np.log(float(ratio[1]) / np.sqrt(10)) == pytest.approx(0, abs=0.6)


def test_noise_that_is_too_small_for_one_column_is_reported_under_that_column():
    # The pooled variance of the two columns equals the declared one.
    noise = {"u": 0.1 / np.sqrt(1.8), "f": 0.1 / np.sqrt(0.2)}
    model = declare_two_columns(build_two_columns(0, 0), noise=noise)
    assert "The residuals of f are 0.4" in find_failure_advice(model, "residual_structure", "f")


def test_curve_is_reported_with_its_size_and_a_bounded_p_value():
    data = build_two_columns(0.3 * np.cos(2 * np.pi * X), 0)
    model = bmc.calibration_model(lambda x, k: k * x, data, observed="u", params={"k": SLOPE_PRIOR})
    advice = find_failure_advice(model, "residual_structure", "x")
    size = re.search(r"rms size is ([\d.]+) times the scatter by reading \(p < 0.0001\)", advice)
    # The estimate from 120 readings has a standard error of 8%.
    assert float(size[1]) == pytest.approx(0.3 / np.sqrt(2) / 0.1, rel=0.25)


def test_prior_sensitivity_finds_the_bound_of_a_vector_element():
    prior = pm.Uniform.dist(np.array([-5, 0]), np.array([5, 1.8]), shape=2)
    model = bmc.calibration_model(
        lambda x, c: c[0] + c[1] * x, build_two_columns(0, 0), observed="u", params={"c": prior}
    )
    idata = bmc.sample(model, random_seed=1, progressbar=False, cores=1)
    advice = {finding.variable: finding.advice for finding in check_prior_sensitivity(model, idata)}
    assert "the prior's bound 1.8" in advice["c[1]"]
    assert "bound" not in advice["c[0]"]


@pytest.mark.parametrize("sign", [1, -1])
def test_skew_normal_that_is_advised_has_both_tails(sign):
    values = sign * np.abs(np.random.default_rng(0).normal(size=60)) - 0.1
    assert _fit_families(values)["SkewNormal"].arguments["alpha"] == sign * 10
