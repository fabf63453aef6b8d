"""Lognormal, Student-t and PyMC observation models, and censoring. All data are synthetic.

Each density is compared with SciPy, and each posterior with quadrature or a closed form.
"""

import warnings
from dataclasses import replace

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from reference import (
    assert_moments,
    assert_posterior_moments,
    compute_gp_covariance,
    compute_grid_moments,
    compute_log_likelihood,
    make_black_box,
    sample_quietly,
    simulate_line,
)
from scipy import special, stats

import bmc_pymc as bmc
from bmc_pymc.analysis.prediction.bands import compute_bands
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.special_ops import NormalLogCdf
from bmc_pymc.likelihood.special_functions import StudentTLogCdf, StudentTLogConstant
from bmc_pymc.model.sufficient_statistics import build_compressed_logp

X = np.linspace(0.5, 2, 12)
CENSORING = bmc.Censoring(right="run_out", left="below", upper="upper")
SCALE_PRIOR = pm.LogNormal.dist(np.log(0.3), 0.4)
# By name: the declaration, and the distribution of a reading given `eta` and the unknown `sigma`.
FAMILIES = {
    "normal": (bmc.Noise(SCALE_PRIOR), stats.norm),
    "lognormal": (bmc.Noise(SCALE_PRIOR, log=True), lambda eta, s: stats.lognorm(s, scale=eta)),
    "student": (bmc.Noise(SCALE_PRIOR, nu=4), lambda eta, s: stats.t(4, eta, s)),
    "weibull": (
        bmc.Likelihood(lambda eta, sigma: pm.Weibull.dist(1 / sigma, eta), {"sigma": SCALE_PRIOR}),
        lambda eta, s: stats.weibull_min(1 / s, scale=eta),
    ),
}


def create_table(distribution, is_censored=True):
    """Return readings of `distribution`, with two rows of each kind of censoring."""
    y = distribution.rvs(random_state=0)
    kinds = np.arange(len(y)) % 6 if is_censored else np.zeros(len(y))
    limits = np.select([kinds == 1, kinds == 2, kinds == 3], [0.9 * y, 1.2 * y, 0.8 * y], y)
    flags = {"run_out": kinds == 1, "below": kinds == 2}
    return pd.DataFrame(
        {"x": X, "y": limits, "upper": np.where(kinds == 3, 1.1 * y, np.nan)} | flags
    )


def compute_pointwise_logp(distribution, table):
    """Return each row's log density or log probability, along the last axis."""
    y = table["y"].to_numpy()
    with np.errstate(all="ignore"):
        interval = np.log(distribution.cdf(table["upper"].to_numpy()) - distribution.cdf(y))
        masks = [table["run_out"], table["below"], table["upper"].notna()]
        choices = [distribution.logsf(y), distribution.logcdf(y), interval]
        return np.select(masks, choices, distribution.logpdf(y))


def declare_model(noise, table, simulator=simulate_line, **options):
    options.setdefault("params", {"k": pm.LogNormal.dist(0.5, 0.5)})
    return bmc.calibration_model(simulator, table, observed="y", noise=noise, **options)


def compute_expected_moments(create_distribution, table):
    def compute_log_density(k, sigma):
        terms = compute_pointwise_logp(
            create_distribution(k[..., None] * X, sigma[..., None]), table
        )
        log_prior = stats.lognorm.logpdf(k, 0.5, scale=np.exp(0.5))
        return terms.sum(axis=-1) + log_prior + stats.lognorm.logpdf(sigma, 0.4, scale=0.3)

    return compute_grid_moments(compute_log_density, k=(1, 4.5, 150), sigma=(0.05, 1.2, 100))


def evaluate_op(op, *arrays):
    inputs = [pt.dvector() for _ in arrays]
    value = op(*inputs)[0]
    graphs = [value, *pt.grad(value.sum(), inputs)]
    return evaluate_graphs(graphs, dict(zip(inputs, arrays, strict=True)))


def test_normal_logcdf_matches_scipy_in_both_tails():
    z = np.array([-1e3, -36, -34, -5, 0, 1, 9, 30])
    logcdf, slope = evaluate_op(NormalLogCdf(), z)
    np.testing.assert_allclose(logcdf, special.log_ndtr(z), rtol=1e-10)
    np.testing.assert_allclose(slope, np.exp(stats.norm.logpdf(z) - logcdf), rtol=1e-8)


def test_student_t_functions_match_scipy():
    z, nu = (a.ravel() for a in np.meshgrid([-30, -2, -1.5, 0, 0.3, 1.8, 30], [0.3, 1, 4.5, 300]))
    logcdf, d_z, d_nu = evaluate_op(StudentTLogCdf(), z, nu)
    np.testing.assert_allclose(logcdf, stats.t.logcdf(z, nu), rtol=1e-9)
    np.testing.assert_allclose(d_z, np.exp(stats.t.logpdf(z, nu) - logcdf), rtol=1e-9)
    step = 1e-6 * nu
    expected = (stats.t.logcdf(z, nu + step) - stats.t.logcdf(z, nu - step)) / (2 * step)
    np.testing.assert_allclose(d_nu, expected, rtol=1e-4, atol=1e-9)
    constant, slope = evaluate_op(StudentTLogConstant(), nu)
    np.testing.assert_allclose(constant, stats.t.logpdf(0, nu), rtol=1e-10)
    expected = (special.digamma((nu + 1) / 2) - special.digamma(nu / 2) - 1 / nu) / 2
    np.testing.assert_allclose(slope, expected, atol=1e-9)


@pytest.mark.parametrize("is_censored", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_density_matches_scipy(family, is_censored):
    noise, create_distribution = FAMILIES[family]
    table = create_table(create_distribution(2 * X, 0.3), is_censored)
    model = declare_model(noise, table, censoring=CENSORING)
    expected = compute_pointwise_logp(create_distribution(1.9 * X, 0.25), table)
    assert compute_log_likelihood(model, k=1.9, sigma=0.25) == pytest.approx(expected.sum())
    pointwise = pm.logp(model["y"], table["y"].to_numpy(), warn_rvs=False)
    values = {model["k"]: np.array(1.9), model["sigma"]: np.array(0.25)}
    np.testing.assert_allclose(evaluate_graphs([pointwise], values)[0], expected)


def test_log_student_t_density_with_input_error_matches_scipy():
    y = stats.lognorm(0.2, scale=2 * X**2).rvs(random_state=0)
    noise = bmc.Noise(0.1, x_error=0.05, log=True, nu=pm.Gamma.dist(2, 0.1))
    model = declare_model(noise, {"x": X, "y": y}, lambda x, k: k * x**2)
    scale = np.hypot(0.1, 0.05 * 2 / X)
    expected = stats.t.logpdf(np.log(y), 5, np.log(1.9 * X**2), scale) - np.log(y)
    assert compute_log_likelihood(model, k=1.9, noise_nu=5) == pytest.approx(expected.sum())


def test_censored_counts_include_their_limits():
    table = create_table(stats.poisson(10 * X)).round({"y": 0, "upper": 0})
    table["upper"] += 1
    model = declare_model(
        bmc.Likelihood(lambda eta: pm.Poisson.dist(eta)), table, censoring=CENSORING
    )
    counts = stats.poisson(9 * X)
    lower = np.where(table["below"], 0, table["y"])
    upper = np.where(table["run_out"], np.inf, table["upper"].fillna(table["y"]))
    expected = np.log(counts.cdf(upper) - counts.cdf(lower - 1)).sum()
    assert compute_log_likelihood(model, k=9) == pytest.approx(expected)


@pytest.mark.parametrize("family", ["lognormal", "weibull"])
def test_interval_that_starts_at_zero_is_left_censored(family):
    noise, create_distribution = FAMILIES[family]
    table = {"x": [1.0, 2.0], "y": [0.0, 3.0], "upper": [1.5, np.nan]}
    model = declare_model(noise, table, censoring=bmc.Censoring(upper="upper"))
    expected = create_distribution(2, 0.3).logcdf(1.5) + create_distribution(4, 0.3).logpdf(3)
    assert compute_log_likelihood(model, k=2, sigma=0.3) == pytest.approx(expected)
    gradient = pt.grad(model.logp(), model.value_vars)
    assert np.isfinite(
        evaluate_graphs(gradient, dict.fromkeys(model.value_vars, np.zeros(())))
    ).all()


@pytest.mark.parametrize(("family", "lower"), [("weibull", 0.9), ("normal", 9.0)])
def test_interval_whose_upper_tail_underflows_has_a_finite_gradient(family, lower):
    noise, create_distribution = FAMILIES[family]
    table = {"x": [1.0], "y": [lower], "upper": [20.0]}
    model = declare_model(noise, table, censoring=bmc.Censoring(upper="upper"))
    expected = create_distribution(1, 0.1).logsf(lower)
    assert compute_log_likelihood(model, k=1, sigma=0.1) == pytest.approx(expected)
    gradient = pt.grad(model.logp(), model.value_vars)
    point = dict(zip(model.value_vars, map(np.array, np.log([1, 0.1])), strict=True))
    assert np.isfinite(evaluate_graphs(gradient, point)).all()


def test_lognormal_factor_and_discrepancy_are_integrated_on_the_log_scale():
    shot = np.arange(len(X)) % 3
    y = stats.lognorm(0.3, scale=2 * X).rvs(random_state=0)
    params = {
        "k": bmc.Aleatory(pm.Normal.dist(), 0.2, log=True),
        "b": bmc.Aleatory(0.1, 0.3),
    }
    model = declare_model(
        bmc.Noise(0.1, log=True),
        {"x": X, "y": y, "shot": shot},
        lambda x, k, b: k * x / 10 ** (b * x),
        params=params,
        experiment="shot",
        correlated=False,
        discrepancy=bmc.Discrepancy("x", 0.15, 0.5),
    )
    assert [rv.name for rv in model.free_RVs] == ["k_mu"]
    within_shot = 0.2**2 + (0.3 * np.log(10)) ** 2 * np.outer(X, X)
    within_shot += compute_gp_covariance("matern52", X[:, None], 0.15, 0.5)
    covariance = np.equal.outer(shot, shot) * within_shot + 0.1**2 * np.eye(len(X))
    mean = 0.6 + np.log(X) - 0.1 * np.log(10) * X
    expected = stats.multivariate_normal.logpdf(np.log(y), mean, covariance) - np.log(y).sum()
    assert compute_log_likelihood(model, k_mu=0.6) == pytest.approx(expected)


def test_lognormal_factor_of_a_cumulative_output_and_an_unused_one_are_integrated():
    shot = np.arange(len(X)) % 2
    simulators = {0: lambda x, k: k * np.cumsum(x), 1: lambda x, b: b * x}
    params = {"k": bmc.Aleatory(pm.Normal.dist(), 0.2, log=True), "b": bmc.Aleatory(0, 0.2, True)}
    table = {"x": X, "y": 2 * X, "shot": shot}
    options = {"params": params, "experiment": "shot", "correlated": False}
    model = declare_model(bmc.Noise(0.1, log=True), table, simulators, **options)
    assert model.problem.integrated_names == ["k", "b"]
    medians = np.where(shot, X, np.exp(0.6) * np.cumsum(X * (shot == 0)))
    covariance = 0.2**2 * np.equal.outer(shot, shot) + 0.1**2 * np.eye(len(X))
    logp = stats.multivariate_normal.logpdf(np.log(2 * X), np.log(medians), covariance)
    assert compute_log_likelihood(model, k_mu=0.6) == pytest.approx(logp - np.log(2 * X).sum())


def test_parameter_that_is_affine_only_in_the_readings_units_is_sampled():
    params = {"k": bmc.Aleatory(pm.Normal.dist(2, 0.1), 0.1)}
    model = declare_model(bmc.Noise(0.1, log=True), {"x": X, "y": 2 * X}, params=params)
    assert model.problem.sampled_names == ["k"]


def test_log_linear_model_is_compressed_with_its_jacobian():
    x = np.linspace(0.5, 2, 400)
    y = stats.lognorm(0.2, scale=x * np.exp(0.7 * x)).rvs(random_state=0)
    model = declare_model(bmc.Noise(log=True), {"x": x, "y": y}, lambda x, k: x * np.exp(k * x))
    values = {model["k"]: np.array(0.6), model["sigma"]: np.array(0.3)}
    expected = stats.lognorm.logpdf(y, 0.3, scale=x * np.exp(0.6 * x)).sum()
    assert evaluate_graphs([build_compressed_logp(model)], values)[0] == pytest.approx(expected)


def declare_correlated_model(kind):
    """Return a model with three censored rows, its table, and the covariance of the logarithms."""
    table = create_table(stats.lognorm(0.3, scale=2 * X)).iloc[:6].assign(shot=[0, 0, 1, 1, 2, 2])
    table["x"] = X[::2]
    noise = bmc.Noise(0.2, log=True)
    if kind == "discrepancy":
        covariance = compute_gp_covariance("matern52", table[["x"]], 0.3, 0.8)
        options = {
            "discrepancy": bmc.Discrepancy("x", 0.3, 0.8),
            "params": {"k_mu": pm.Normal.dist()},
        }
        simulator = lambda x, k_mu: np.exp(k_mu) * x  # noqa: E731
    else:
        covariance = 0.3**2 * np.equal.outer(table["shot"].values, table["shot"].values)
        options = {"experiment": "shot", "params": {"k": bmc.Aleatory(pm.Normal.dist(), 0.3, True)}}
        simulator = simulate_line
    model = declare_model(noise, table, simulator, censoring=CENSORING, **options)
    return model, table, covariance + 0.2**2 * np.eye(len(table))


def compute_correlated_log_likelihood(k_mu, table, covariance):
    """Return the density of the exact rows, times the conditional probability of the others."""
    mean = k_mu + np.log(table["x"].to_numpy())
    log_y = np.log(table["y"].to_numpy())
    censored = [1, 2, 3]
    exact = [0, 4, 5]
    gain = covariance[np.ix_(censored, exact)] @ np.linalg.inv(covariance[np.ix_(exact, exact)])
    conditional = stats.multivariate_normal(
        mean[censored] + gain @ (log_y - mean)[exact],
        covariance[np.ix_(censored, censored)] - gain @ covariance[np.ix_(exact, censored)],
        seed=0,
    )
    upper = [np.inf, log_y[2], np.log(table["upper"][3])]
    probability = conditional.cdf(upper, lower_limit=[log_y[1], -np.inf, log_y[3]])
    marginal = stats.multivariate_normal(mean[exact], covariance[np.ix_(exact, exact)])
    return np.log(probability) + marginal.logpdf(log_y[exact]) - log_y[exact].sum()


@pytest.mark.broad
@pytest.mark.parametrize("kind", ["discrepancy", "integrated"])
def test_correlated_censored_posterior_matches_quadrature(kind):
    model, table, covariance = declare_correlated_model(kind)
    assert [rv.name for rv in model.free_RVs] == ["k_mu", "censored_fraction"]

    def compute_log_density(k_mu):
        terms = [compute_correlated_log_likelihood(value, table, covariance) for value in k_mu]
        return terms + stats.norm.logpdf(k_mu)

    idata = sample_quietly(model, cores=1)
    assert_posterior_moments(idata, compute_grid_moments(compute_log_density, k_mu=(-1, 2, 40)))
    assert np.isfinite(bmc.compare(model, idata, random_seed=1)["elpd_loo"].item())


def test_leave_one_out_term_of_a_correlated_censored_reading_is_its_probability():
    model, table, covariance = declare_correlated_model("integrated")
    pointwise = pm.logp(model["y"], table["y"].to_numpy(), warn_rvs=False)
    values = {model["k_mu"]: np.array(0.5), model["censored_fraction"]: np.full(3, 0.3)}
    # Row 1 is right-censored, and shares its experiment with the exact row 0 only.
    residuals = np.log(table["y"] / table["x"]) - 0.5
    gain = covariance[0, 1] / covariance[0, 0]
    sd = np.sqrt(covariance[1, 1] - gain * covariance[0, 1])
    expected = stats.norm.logsf(residuals[1], gain * residuals[0], sd)
    assert evaluate_graphs([pointwise], values)[0][1] == pytest.approx(expected)


def test_aleatory_values_are_sampled_if_they_are_fewer_than_the_censored_readings():
    table = create_table(stats.norm(2 * X, 0.3)).assign(shot=np.arange(len(X)) % 2)
    params = {"k": bmc.Aleatory(pm.Normal.dist(2), 0.3)}
    model = declare_model(0.3, table, params=params, experiment="shot", censoring=CENSORING)
    assert [rv.name for rv in model.free_RVs] == ["k_mu", "k"]


@pytest.mark.broad
@pytest.mark.parametrize(
    ("family", "simulator", "method"),
    [
        ("normal", simulate_line, "gibbs"),
        ("lognormal", make_black_box(simulate_line), "auto"),
        ("student", simulate_line, "auto"),
        ("weibull", simulate_line, "auto"),
    ],
)
@pytest.mark.filterwarnings("ignore:the mean probability")
def test_censored_posterior_and_margins_match_references(family, simulator, method):
    noise, create_distribution = FAMILIES[family]
    table = create_table(create_distribution(2 * X, 0.3))
    model = declare_model(noise, table, simulator, censoring=CENSORING)
    idata = sample_quietly(model, method=method, cores=1)
    assert_posterior_moments(idata, compute_expected_moments(create_distribution, table))

    prediction = bmc.predict(model, idata, {"x": [3.0]}, aleatory_draws=20, random_seed=1)
    predictions = prediction.predictions
    draws = idata.posterior.sel(chain=predictions["chain"], draw=predictions["draw"])
    k, sigma = (draws[name].values.reshape(-1, 1) for name in ("k", "sigma"))
    readings = create_distribution(3 * k, sigma)
    np.testing.assert_allclose(predictions["eta"].values.reshape(-1, 1), 3 * k)
    levels = readings.cdf(predictions["y"].values.reshape(len(k), -1))
    assert stats.kstest(levels.ravel(), "uniform").pvalue > 1e-4
    lower = bmc.tolerance_limit(prediction, "y", coverage=0.99, side="lower").item()
    assert lower == pytest.approx(np.quantile(readings.ppf(0.01), 0.05, method="weibull"))
    upper = bmc.tolerance_limit(prediction, "y", coverage=0.99).item()
    assert upper == pytest.approx(np.quantile(readings.ppf(0.99), 0.95, method="weibull"))
    above = bmc.exceedance(prediction, "y", above=9)["median"].item()
    assert above == pytest.approx(np.median(readings.sf(9)))
    box = bmc.pbox(prediction, "y", at=[-1, 5])["median"].values.ravel()
    np.testing.assert_allclose(box, np.median(readings.cdf([-1, 5]), axis=0))
    if family != "weibull":
        split = bmc.variance_split(prediction, "y")
        assert split["aleatory"].item() == pytest.approx(readings.var().mean())
        assert split["epistemic"].item() == pytest.approx(readings.mean().var())

    findings = bmc.check(model, idata).query("check != 'prior_sensitivity'")
    assert findings["passed"].all(), findings.query("not passed")["advice"].tolist()
    legend = bmc.plots.fit(model, idata).legends[0]
    assert {"right-censored", "left-censored", "in an interval"} < {
        text.get_text() for text in legend.get_texts()
    }
    other = declare_model(noise, table.assign(run_out=False), simulator, censoring=CENSORING)
    with pytest.raises(ValueError, match="the result is of another model"):
        bmc.predict(other, idata)


@pytest.mark.broad
def test_integrated_values_of_censored_rows_match_the_truncated_normal():
    table = {"x": [1.0, 1.0], "y": [2.0, 3.0], "run_out": [False, True]}
    params = {"k": bmc.Aleatory(pm.Normal.dist(0.5, 1e-4), 0.3, log=True)}
    censoring = bmc.Censoring(right="run_out")
    model = declare_model(bmc.Noise(0.4, log=True), table, params=params, censoring=censoring)
    log_k = np.log(sample_quietly(model, cores=1).posterior["k"].values)
    # The logarithm of a reading has the sd 0.5, and that of k is 0.36 times its deviation.
    deviation = stats.truncnorm((np.log(3) - 0.5) / 0.5, np.inf, scale=0.5)
    assert_moments(log_k[..., 0], 0.5 + 0.36 * (np.log(2) - 0.5), 0.24)
    assert_moments(
        log_k[..., 1], 0.5 + 0.36 * deviation.mean(), np.hypot(0.24, 0.36 * deviation.std())
    )


@pytest.mark.broad
@pytest.mark.parametrize("family", ["lognormal", "student", "weibull"])
def test_emulator_error_widens_the_posterior_as_in_quadrature(family):
    """With one reading, the emulator's error is one normal variable, whose sd the model states."""
    rng = np.random.default_rng(0)
    inputs = pd.DataFrame({"k": np.linspace(1, 4, 40)})
    outputs = inputs["k"] + rng.normal(0, 0.06, len(inputs))
    emulator = bmc.Emulator.fit(inputs, outputs.to_numpy(), random_seed=1, progressbar=False)
    noise, create_distribution = FAMILIES[family]
    sigma = 0.1 if family == "student" else 0.04
    noise = replace(
        noise, **({"params": {"sigma": sigma}} if family == "weibull" else {"sigma": sigma})
    )
    model = declare_model(noise, {"y": [2.5]}, emulator, params={"k": pm.Uniform.dist(1.5, 3.5)})
    problem = model.problem
    error = problem.emulator_error
    normals = stats.norm.ppf((np.arange(200) + 0.5) / 200)

    def compute_log_density(k):
        sd = problem.compute_emulator_error_scale({"k": k})
        sd = sd * np.sqrt(error.variance + (error.loadings**2).sum(axis=0))
        assert sd.min() > 0.03
        eta = problem.to_reading_scale(problem.compute_eta({"k": k}))
        return np.log(create_distribution(eta + sd * normals, sigma).pdf(2.5).mean(axis=1) + 1e-300)

    idata = sample_quietly(model, cores=1)
    assert_posterior_moments(idata, compute_grid_moments(compute_log_density, k=(1.5, 3.5, 200)))
    # The reading determines the emulated output plus its error to within the noise alone.
    eta = bmc.predict(model, idata, draws=2_000, aleatory_draws=1, random_seed=1).predictions["eta"]
    expected = compute_grid_moments(
        lambda eta: create_distribution(eta, sigma).logpdf(2.5), eta=(1.5, 3.5, 200)
    )
    assert eta.std() == pytest.approx(expected["eta"][1], rel=0.12)


@pytest.mark.broad
@pytest.mark.parametrize("is_correlated", [False, True])
def test_pymc_scores_and_predicts_censored_readings(is_correlated, tmp_path):
    if is_correlated:
        model, table, _ = declare_correlated_model("integrated")
    else:
        noise, create_distribution = FAMILIES["lognormal"]
        table = create_table(create_distribution(2 * X, 0.3))
        model = declare_model(noise, table, censoring=CENSORING)
    options = {"model": model, "progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    idata = sample_quietly(model, cores=1)
    bmc.save(idata, tmp_path / "fit.nc")
    loaded = bmc.load(tmp_path / "fit.nc")
    expected = bmc.compare(model, loaded, random_seed=1)["elpd_loo"].item()
    pm.compute_log_likelihood(loaded, **options)
    with warnings.catch_warnings(action="ignore"):
        assert az.loo(loaded).elpd == pytest.approx(expected, abs=0.2)
        predictive = pm.sample_posterior_predictive(
            loaded.isel(draw=slice(100)), random_seed=1, **options
        )
    ratios = predictive.posterior_predictive["y"].median(["chain", "draw"]) / table["x"].values
    assert ((ratios > 1.5) & (ratios < 3)).all()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda eta, n: pm.Binomial.dist(n, logit_p=eta), stats.binom(10, special.expit(0.8))),
        (lambda eta: pm.SkewNormal.dist(alpha=3, mu=eta, sigma=0.2), stats.skewnorm(3, 0.8, 0.2)),
        (lambda eta: pm.Gamma.dist(3, 3 / eta), stats.gamma(3, scale=0.8 / 3)),
        (lambda eta: pm.Rice.dist(nu=eta, sigma=0.5), stats.rice(1.6, scale=0.5)),
    ],
)
def test_draws_and_tails_of_a_likelihood_match_scipy(function, expected):
    table = {"x": np.ones(2_000), "y": np.ones(2_000), "n": np.full(2_000, 10)}
    model = declare_model(bmc.Likelihood(function), table)
    readings = bmc.simulate(model, {"k": 0.8}, random_seed=1)["y"]
    standard_error = expected.std() / np.sqrt(len(readings))
    assert abs(readings.mean() - expected.mean()) < 4.5 * standard_error
    observation_model = model.problem.observation_model
    y = expected.ppf([1e-4, 0.3, 0.7, 0.9])
    arguments = (
        y,
        np.full(4, 0.8),
        {term.name: np.full(4, 10.0) for term in model.problem.noise.terms},
    )
    np.testing.assert_allclose(observation_model.compute_cdf(*arguments), expected.cdf(y), 1e-5)
    np.testing.assert_allclose(observation_model.compute_survival(*arguments), expected.sf(y), 1e-5)


@pytest.mark.broad
def test_hit_counts_with_an_aleatory_logit_match_quadrature():
    hits = np.random.default_rng(0).binomial(20, special.expit(np.linspace(0, 2, 8)))
    model = declare_model(
        bmc.Likelihood(lambda eta, n: pm.Binomial.dist(n, logit_p=eta)),
        {"x": np.ones(8), "n": np.full(8, 20), "y": hits},
        params={"k": bmc.Aleatory(pm.Normal.dist(0, 2), 0.5)},
    )
    idata = sample_quietly(model, cores=1)
    deviations = 0.5 * stats.norm.ppf((np.arange(400) + 0.5) / 400)

    def compute_log_density(k_mu):
        probabilities = special.expit(k_mu[:, None, None] + deviations[:, None])
        likelihoods = stats.binom.pmf(hits, 20, probabilities).mean(axis=1)
        return np.log(likelihoods).sum(axis=1) + stats.norm.logpdf(k_mu, 0, 2)

    assert_posterior_moments(idata, compute_grid_moments(compute_log_density, k_mu=(-1, 3, 100)))
    # The fit is drawn in counts, and not in logits.
    assert (compute_bands(model, idata).center > 10).all()


def test_simulate_censors_at_the_tables_limits():
    planned = {"x": np.ones(2_000), "y": np.full(2_000, 2.5), "run_out": True}
    censoring = bmc.Censoring(right="run_out")
    model = declare_model(bmc.Noise(0.3, log=True), planned, censoring=censoring)
    table = bmc.simulate(model, {"k": 2}, random_seed=1)
    assert ((table["y"] == 2.5) == table["run_out"]).all()
    assert table["y"].max() == 2.5
    probability = stats.lognorm.sf(2.5, 0.3, scale=2)
    assert stats.binomtest(table["run_out"].sum(), 2_000, probability).pvalue > 1e-4


WEIBULL = FAMILIES["weibull"][0]
POISSON = bmc.Likelihood(lambda eta: pm.Poisson.dist(eta))
RIGHT = {"censoring": bmc.Censoring(right="flag")}
UPPER = {"censoring": bmc.Censoring(upper="upper")}
# Its density at zero is infinite for a shape below 1, and zero for a shape above 1.
WEIBULL_OF_ANY_SHAPE = bmc.Likelihood(
    lambda eta, shape: pm.Weibull.dist(shape, eta), params={"shape": pm.LogNormal.dist(0, 1)}
)


@pytest.mark.parametrize(
    ("noise", "columns", "options", "message"),
    [
        (bmc.Noise(log=True), {"y": [1, 0, 2]}, {}, r"positive under Noise\(log=True\).*rows 1"),
        (bmc.Noise(log=True, relative=0.1), {}, {}, "cannot take `relative`"),
        (bmc.Noise(log="yes"), {}, {}, "log must be True or False"),
        (bmc.Noise(nu=0), {}, {}, "nu must be positive"),
        (bmc.Noise(nu=4, cov=np.eye(3)), {}, {}, "cannot take `nu`"),
        (bmc.Noise(nu=4), {}, {"discrepancy": bmc.Discrepancy("x")}, r"discrepancy.*nu="),
        (WEIBULL, {}, {"discrepancy": bmc.Discrepancy("x")}, r"discrepancy.*Weibull"),
        (WEIBULL, {"y": [1, 2, -1]}, {}, r"outside the support of Likelihood\(Weibull\).*rows 2"),
        (WEIBULL_OF_ANY_SHAPE, {"y": [1, 0, 2]}, {}, "outside the support.*rows 1"),
        (POISSON, {"y": [1, 2.5, 3]}, {}, "outside the support.*2.5 in rows 1"),
        (bmc.Likelihood(lambda eta: pm.Bernoulli.dist(logit_p=eta)), {}, {}, "support.*rows 1, 2"),
        (bmc.Likelihood(lambda mu: pm.Poisson.dist(mu)), {}, {}, "output as `eta`"),
        (bmc.Likelihood(lambda eta, s: pm.Normal.dist(eta, s)), {}, {}, "nothing supplies 's'"),
        (bmc.Likelihood(POISSON.function, {"s": 1}), {}, {}, "'s', which its function does not"),
        (bmc.Likelihood(lambda eta: pm.Normal.dist()), {}, {}, "does not use `eta`"),
        (bmc.Likelihood(lambda eta: eta), {}, {}, "must return a proper distribution"),
        (bmc.Likelihood(lambda eta: pm.Normal.dist(eta, shape=3)), {}, {}, "of one reading"),
        (0.1, {"y": [1, "<2", 3]}, {}, r"bmc.Censoring.*'<2' in rows 1"),
        (0.1, {"flag": ["no", "yes", "maybe"]}, RIGHT, "True or False.*'maybe' in rows 2"),
        (0.1, {"flag": [0, 1, 2]}, RIGHT, "True or False.*rows 2"),
        (0.1, {"flag": [False, None, True]}, RIGHT, "True or False.*rows 1"),
        (0.1, {"flag": [False, True, True], "y": [1, None, 3]}, RIGHT, "must hold the limit"),
        (0.1, {}, RIGHT, "no column 'flag'"),
        (0.1, {"upper": [None, 1.5, 4]}, UPPER, "below the lower ends.*rows 1"),
        (0.1, {}, {"censoring": bmc.Censoring()}, "needs right=, left= or upper="),
        (0.1, {}, {"censoring": "flag"}, "must be a bmc.Censoring"),
        (
            0.1,
            {"flag": [True, False, False], "upper": [2, None, None]},
            {"censoring": bmc.Censoring(right="flag", upper="upper")},
            "rows 0 are censored by more than one",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*rows have no")
def test_invalid_declaration_is_refused(noise, columns, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        declare_model(noise, {"x": [1, 2, 3], "y": [1, 2, 3]} | columns, **options)
