"""Fits, predictions and reports with a discrepancy, against closed forms and dense densities.

All data are synthetic.
"""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import (
    LinearGaussian,
    assert_moments,
    assert_posterior_moments,
    compute_gp_covariance,
    compute_grid_moments,
    sample_quietly,
    simulate_grouped_data,
    simulate_line,
)
from scipy import linalg, special, stats

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.model.default_priors import LENGTHSCALE_LOG_SD

PARAMETER_NAMES = ["k", "sigma", "discrepancy_sigma", "discrepancy_lengthscale"]


def compute_dense_log_likelihood(kernel, x, y, k, sigma, process_sigma, lengthscale):
    """Return the log-likelihood up to a constant, by a dense Cholesky factorization."""
    covariance = compute_gp_covariance(kernel, x[:, None], process_sigma, lengthscale)
    cholesky = np.linalg.cholesky(covariance + sigma**2 * np.eye(len(x)))
    whitened = linalg.solve_triangular(cholesky, y - k * x, lower=True)
    return -whitened @ whitened / 2 - np.log(np.diag(cholesky)).sum()


@pytest.mark.parametrize("kernel", ["matern32", "matern52", "expquad"])
@pytest.mark.broad
def test_reweighting_by_the_dense_density_preserves_the_posterior_moments(kernel):
    rng = np.random.default_rng(0)
    x = rng.random(80)
    for noise, lengthscale in ((0.1, 0.3), (1e-3, 0.3), (1e-3, 0.02)):
        covariance = compute_gp_covariance(kernel, x[:, None], 0.5, lengthscale)
        y = rng.multivariate_normal(2 * x, covariance + noise**2 * np.eye(80))
        model = bmc.kennedy_ohagan_model(
            simulate_line,
            {"x": x, "y": y},
            observed="y",
            priors={"k": pm.Normal.dist(0, 5)},
            noise=pm.LogNormal.dist(np.log(noise), 0.5),
            discrepancy=bmc.Discrepancy("x", kernel=kernel),
        )
        idata = sample_quietly(model)
        thinned = idata.isel(draw=slice(None, None, 8), missing_dims="ignore")
        draws = np.array([thinned.posterior[name].values.ravel() for name in PARAMETER_NAMES])
        k, sigma, process_sigma, process_lengthscale = draws
        sigma_prior_scale = model["discrepancy_sigma_prior_scale"].get_value()
        lengthscale_prior_scale = model["discrepancy_lengthscale_prior_scale"].get_value()
        log_prior = (
            stats.norm.logpdf(k, 0, 5)
            + stats.lognorm.logpdf(sigma, 0.5, scale=noise)
            + stats.t.logpdf(process_sigma, 3, scale=sigma_prior_scale)
            + stats.lognorm.logpdf(
                process_lengthscale, LENGTHSCALE_LOG_SD, scale=lengthscale_prior_scale
            )
        )
        log_jacobian = np.log(draws[1:]).sum(axis=0)
        sampled_logp = thinned.sample_stats["lp"].values.ravel()
        dense_log_likelihood = [
            compute_dense_log_likelihood(kernel, x, y, *draw) for draw in draws.T
        ]
        weights = special.softmax(dense_log_likelihood + log_prior + log_jacobian - sampled_logp)
        mean = draws @ weights
        sd = np.sqrt((draws - mean[:, None]) ** 2 @ weights)
        assert (np.abs(mean - draws.mean(axis=1)) < 0.005 * sd).all()
        np.testing.assert_allclose(sd, draws.std(axis=1), rtol=0.005)


@pytest.mark.parametrize("options", [{}, {"shared": True}, {"kernel": "expquad"}], ids=str)
def test_predictions_match_the_closed_form(options):
    case = LinearGaussian(**options)
    model = case.declare_model()
    idata = sample_quietly(model)
    new_rows = pd.DataFrame({"shot": ["s01", "s01", "s02", "other"], "x": [0.5, 1.3, 0.5, 0.5]})
    predicted = bmc.predict(model, idata, new_rows, draws=4_000, aleatory_draws=2, random_seed=1)

    # Everything is jointly Gaussian, so condition on the readings directly.
    precision = np.linalg.inv(
        case.design_matrix @ case.prior_covariance @ case.design_matrix.T + case.error_covariance
    )
    design = case.build_design(new_rows)
    delta_cov = case.compute_process_covariance(new_rows, new_rows)
    delta_cross_cov = case.compute_process_covariance(new_rows, case.data)
    new_offset_variance = np.where(new_rows.shot == "other", case.OFFSET_SD**2, 0)
    eta_cov = design @ case.prior_covariance @ design.T + np.diag(new_offset_variance)
    y_cov = eta_cov + delta_cov + 0.05**2 * np.eye(4)
    y_cross_cov = delta_cross_cov + design @ case.prior_covariance @ case.design_matrix.T
    for name, prior_cov, cross_cov in (
        ("delta", delta_cov, delta_cross_cov),
        ("y", y_cov, y_cross_cov),
    ):
        mean = cross_cov @ precision @ case.data.y
        cov = prior_cov - cross_cov @ precision @ cross_cov.T
        draws = predicted.predictions[name].isel(aleatory_draw=0, missing_dims="ignore").values
        for weights in [*np.eye(4), np.array([1, -1, 1, -1])]:
            assert_moments(draws @ weights, weights @ mean, np.sqrt(weights @ cov @ weights))


def test_an_orthogonal_discrepancy_identifies_the_best_fit():
    x = np.linspace(0.2, 4, 30)
    y = np.random.default_rng(0).normal(0.65 * x / (1 + x / 20), 0.01)
    model = bmc.kennedy_ohagan_model(
        simulate_line,
        {"x": x, "y": y},
        observed="y",
        priors={"k": pm.Normal.dist(0, 10)},
        noise=0.01,
        discrepancy=bmc.Discrepancy("x", 0.1, 2.0, orthogonal=True),
    )
    idata = sample_quietly(model)
    assert_moments(idata.posterior["k"], x @ y / (x @ x), 0.01 / np.sqrt(x @ x))
    for data in (None, {"x": x}):
        delta = bmc.predict(model, idata, data, random_seed=1).predictions["delta"].values
        assert np.abs(delta @ x).max() < 1e-3 * np.abs(delta).max()


@pytest.mark.parametrize("centered", [False, True])
def test_posterior_with_an_aleatory_parameter_matches_quadrature(centered):
    data = simulate_grouped_data(simulate_line, experiments=5)
    model = bmc.aleatory_model(
        simulate_line,
        data,
        observed="y",
        experiment="shot",
        priors={"k": bmc.Aleatory(pm.Normal.dist(0, 2), pm.HalfNormal.dist(0.3))},
        noise=0.05,
        discrepancy=bmc.Discrepancy("x", 0.05, 0.3),
        centered=centered,
    )
    x = data.x.to_numpy()
    is_same_shot = np.equal.outer(data.shot.to_numpy(), data.shot.to_numpy())
    delta_cov = is_same_shot * compute_gp_covariance("matern52", data[["x"]], 0.05, 0.3)
    error_cov = delta_cov + 0.05**2 * np.eye(len(x))

    def compute_log_posterior(k_mu, k_sigma):
        covariances = [error_cov + sd**2 * is_same_shot * np.outer(x, x) for sd in k_sigma[0]]
        residuals = data.y.to_numpy() - k_mu[:, :1] * x
        logp = [stats.multivariate_normal(cov=cov).logpdf(residuals) for cov in covariances]
        return np.transpose(logp) - k_mu**2 / 8 - k_sigma**2 / 0.18

    assert_posterior_moments(
        sample_quietly(model),
        compute_grid_moments(compute_log_posterior, k_mu=(-0.5, 2.5, 150), k_sigma=(0, 1.5, 150)),
    )


def test_simulated_data_have_the_covariance():
    case = LinearGaussian()
    model = case.declare_model()
    y = np.array([bmc.simulate(model, {"k": 1}, random_seed=seed).y for seed in range(400)])
    covariance = (
        case.error_covariance
        + case.OFFSET_SD**2 * case.design_matrix[:, 1:] @ case.design_matrix[:, 1:].T
    )
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (y - case.data.x.values).T)
    assert_moments(whitened, 0, 1)


def test_loo_matches_exact_leave_one_out():
    case = LinearGaussian()
    model = case.declare_model()
    idata = pm.compute_log_likelihood(sample_quietly(model), model=model, progressbar=False)
    precision = np.linalg.inv(
        case.design_matrix @ case.prior_covariance @ case.design_matrix.T + case.error_covariance
    )
    sd = np.diag(precision) ** -0.5
    expected = stats.norm.logpdf(precision @ case.data.y * sd**2, 0, sd)
    np.testing.assert_allclose(az.loo(idata, pointwise=True).elpd_i, expected, atol=0.05)


def test_gradient_after_pm_do_matches_finite_differences():
    model = pm.do(LinearGaussian(lengthscale=None).declare_model(), {"k": 1.0})
    point = {
        variable: np.full(4, 0.1) if variable.ndim else np.array(0.1)
        for variable in model.value_vars
    }
    lengthscale_rv = model["discrepancy_lengthscale"]
    log_lengthscale = model.rvs_to_values[lengthscale_rv]
    logp = model.logp()
    step = 1e-5
    logp_above = evaluate_graphs([logp], point | {log_lengthscale: np.array(0.1 + step)})[0]
    logp_below = evaluate_graphs([logp], point | {log_lengthscale: np.array(0.1 - step)})[0]
    gradient = evaluate_graphs([model.dlogp([lengthscale_rv])], point)[0]
    assert gradient == pytest.approx((logp_above - logp_below) / (2 * step), rel=1e-5)


def test_posterior_matches_its_closed_form_after_set_data_reverses_the_rows():
    case = LinearGaussian()
    model = case.declare_model()
    case.data = case.data.assign(x=1 - case.data.x)
    pm.set_data({"x": case.data.x}, model=model)
    case.design_matrix = case.build_design(case.data)
    delta_cov = case.compute_process_covariance(case.data, case.data)
    case.error_covariance = delta_cov + 0.05**2 * np.eye(len(case.data))
    case.assert_matches(sample_quietly(model), *case.compute_full_posterior())


@pytest.mark.broad
def test_the_report_compares_a_full_and_a_cut_fit(tmp_path):
    model = LinearGaussian().declare_model()
    fits = {"full": sample_quietly(model), "cut": sample_quietly(model, cut="offset")}
    text = bmc.report(model, fits, tmp_path / "report.html").read_text()
    for phrase in (
        "The discrepancy, with",
        "outside the stated prior",
        "inner chains",
        "cut offset",
    ):
        assert phrase in text
    assert len(bmc.plots.discrepancy(model, fits).axes) == 4
    assert len(bmc.plots.nuisance(model, fits).axes[0].lines) == 4
    assert len(bmc.plots.pairs(fits, ["k", "offset"]).axes) == 10
