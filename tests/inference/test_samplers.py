"""Every sampler against exact posteriors of synthetic data."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from reference import (
    MAX_STANDARD_ERRORS,
    assert_moments,
    assert_posterior_moments,
    compute_grid_moments,
    make_black_box,
    sample_quietly,
    simulate_equation_4,
    simulate_grouped_data,
    simulate_line,
)
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.inference.samplers import dram_kernel

compute_normal_logpdf = stats.norm.logpdf


def declare_correlated(wrap_simulator):
    data = simulate_equation_4(20, psi=0, sigma=0.1).assign(x=lambda d: d.x + 5)
    priors = {"a": pm.Normal.dist(0, 10), "b": pm.Normal.dist(0, 10)}
    model = bmc.epistemic_model(
        wrap_simulator(lambda x, a, b: a + b * x), data, observed="y", priors=priors, noise=0.1
    )
    design = np.column_stack([np.ones(20), data.x])
    cov = np.linalg.inv(design.T @ design / 0.01 + np.eye(2) / 100)
    mean = cov @ design.T @ data.y / 0.01
    return model, {name: (mean[i], np.sqrt(cov[i, i])) for i, name in enumerate("ab")}


def declare_bounded(wrap_simulator):
    data = simulate_equation_4(12, psi=0, sigma=0.2)
    priors = {"k": pm.Uniform.dist(1, 3)}
    noise = pm.Uniform.dist(0.05, 0.25)
    model = bmc.epistemic_model(
        wrap_simulator(simulate_line), data, observed="y", priors=priors, noise=noise
    )

    def compute_logp(k, sigma):
        return sum(
            compute_normal_logpdf(y, k * x, sigma) for x, y in zip(data.x, data.y, strict=True)
        )

    return model, compute_grid_moments(compute_logp, k=(1, 2, 400), sigma=(0.05, 0.25, 200))


def declare_hierarchical(wrap_simulator):
    data = simulate_grouped_data(simulate_line, experiments=6, readings=3, sigma=0.1)
    model = bmc.calibration_model(
        wrap_simulator(simulate_line),
        data,
        observed="y",
        experiment="shot",
        centered=True,
        noise=pm.Uniform.dist(0, 0.3),
        params={"k": bmc.Aleatory(pm.Normal.dist(1, 0.3), pm.HalfNormal.dist(0.2))},
    )

    def compute_logp(k_mu, k_sigma, sigma):
        total = compute_normal_logpdf(k_mu, 1, 0.3) + compute_normal_logpdf(k_sigma, 0, 0.2)
        for _, rows in data.groupby("shot"):
            squared_norm = rows.x @ rows.x
            slope = rows.x @ rows.y / squared_norm
            total += compute_normal_logpdf(
                slope, k_mu, np.sqrt(k_sigma**2 + sigma**2 / squared_norm)
            )
            total -= 2 * np.log(sigma) + ((rows.y - slope * rows.x) ** 2).sum() / (2 * sigma**2)
        return total

    return model, compute_grid_moments(
        compute_logp, k_mu=(0, 2, 100), k_sigma=(0, 0.9, 90), sigma=(0, 0.3, 60)
    )


def keep_traced(function):
    return function


CASES = [declare_correlated, declare_bounded, declare_hierarchical]


@pytest.mark.parametrize("method", ["dram", "gibbs", "smc"])
@pytest.mark.parametrize("declare_case", CASES)
@pytest.mark.broad
def test_traced_model_matches_exact_posterior(declare_case, method):
    model, exact = declare_case(keep_traced)
    idata = sample_quietly(model, method=method)
    assert idata.posterior.attrs["method"] == method
    assert_posterior_moments(idata, exact)


@pytest.mark.parametrize("declare_case", CASES)
def test_default_is_nuts_and_matches_exact_posterior(declare_case):
    model, exact = declare_case(keep_traced)
    idata = sample_quietly(model)
    assert idata.posterior.attrs["method"] == "nuts"
    assert_posterior_moments(idata, exact)


@pytest.mark.parametrize("declare_case", [declare_correlated, declare_hierarchical])
def test_split_hmc_matches_exact_posterior(declare_case):
    test_traced_model_matches_exact_posterior(declare_case, "hmc")


@pytest.mark.parametrize("method", ["independence", "tempering"])
@pytest.mark.parametrize("declare_case", [declare_correlated, declare_bounded])
def test_mixture_sampler_matches_exact_posterior(declare_case, method):
    test_traced_model_matches_exact_posterior(declare_case, method)


@pytest.mark.parametrize("method", ["auto", "dram", "gibbs", "smc"])
@pytest.mark.parametrize("declare_case", CASES)
@pytest.mark.broad
def test_black_box_matches_exact_posterior(declare_case, method):
    model, exact = declare_case(make_black_box)
    assert_posterior_moments(sample_quietly(model, method=method), exact)


def compute_ratio_against_rejected(current_logp, first_logp, second_logp, *steps):
    """Return an incorrect second-stage log ratio, relative to the rejected first proposal."""
    return second_logp - first_logp


def compute_plain_metropolis_ratio(current_logp, first_logp, second_logp, *steps):
    """Return an incorrect second-stage log ratio, which ignores the first stage's rejection."""
    return second_logp - current_logp


@pytest.mark.filterwarnings("ignore::bmc_pymc.ConvergenceWarning")
def test_incorrect_second_stage_does_not_match_the_exact_posterior(monkeypatch):
    monkeypatch.setattr("bmc_pymc.inference.samplers.metropolis.MAX_SWEEP_COUNT", 20_000)
    monkeypatch.setattr(
        dram_kernel, "compute_second_stage_log_ratio", compute_ratio_against_rejected
    )
    with pytest.raises(AssertionError):
        test_traced_model_matches_exact_posterior(declare_correlated, "dram")


def test_dram_preserves_its_target_and_a_wrong_ratio_does_not(monkeypatch):
    def compute_p_value():
        rng = np.random.default_rng(0)
        chain_count = 200_000
        kernel = dram_kernel.DramKernel.from_covariance_factors(np.ones((chain_count, 1, 1)))
        points = rng.standard_normal((chain_count, 1))
        logp = compute_normal_logpdf(points[:, 0])
        for _ in range(20):
            kernel.advance_chains(
                points, logp, lambda x, _: compute_normal_logpdf(x[:, 0]), rng, is_warmup=False
            )
        return stats.kstest(np.abs(points[:, 0]), "halfnorm").pvalue

    assert compute_p_value() > 1e-4
    monkeypatch.setattr(
        dram_kernel, "compute_second_stage_log_ratio", compute_plain_metropolis_ratio
    )
    assert compute_p_value() < 1e-4


def test_the_second_stage_is_in_detailed_balance():
    rng = np.random.default_rng(0)
    current_point, first_proposal, second_proposal = rng.normal(size=(3, 50, 2))
    current_logp, second_logp = rng.normal(size=(2, 50))
    first_logp = np.minimum(current_logp, second_logp) - rng.exponential(size=50)

    def compute_log_flow(start, start_logp, end, end_logp):
        ratio = dram_kernel.compute_second_stage_log_ratio(
            start_logp, first_logp, end_logp, first_proposal - start, first_proposal - end
        )
        log_rejection_probability = np.log1p(-np.exp(first_logp - start_logp))
        return (
            start_logp
            + compute_normal_logpdf(first_proposal, start).sum(axis=1)
            + log_rejection_probability
            + np.minimum(ratio, 0)
        )

    np.testing.assert_allclose(
        compute_log_flow(current_point, current_logp, second_proposal, second_logp),
        compute_log_flow(second_proposal, second_logp, current_point, current_logp),
    )


@pytest.mark.broad
def test_dram_is_a_step_method_for_any_continuous_model():
    with pm.Model():
        pm.MvNormal("v", [0, 5e3], [[1e-6, 0.095], [0.095, 1e4]])
        pm.Gamma("g", 3, 2)
        idata = pm.sample(
            4_000, step=bmc.DRAM(), chains=4, cores=2, random_seed=1, progressbar=False
        )
    assert_moments(idata.posterior["v"][..., 0], 0, 1e-3)
    assert_moments(idata.posterior["v"][..., 1], 5e3, 100)
    assert_moments(idata.posterior["g"], 1.5, np.sqrt(0.75))
    assert set(np.unique(idata.sample_stats["stage"])) == {0, 1, 2}


@pytest.mark.parametrize("wrap_simulator", [keep_traced, make_black_box])
@pytest.mark.parametrize("method", ["smc", "auto"])
def test_weights_of_two_modes_match_quadrature(method, wrap_simulator):
    data = simulate_equation_4(20, psi=0, sigma=0.1)
    priors = {"k": pm.Normal.dist(0.5, 1)}
    model = bmc.epistemic_model(
        wrap_simulator(lambda x, k: k**2 * x), data, observed="y", priors=priors, noise=0.1
    )
    k = np.linspace(-2, 2, 4_000)
    weights = np.exp(
        compute_normal_logpdf(data.y.values, k[:, None] ** 2 * data.x.values, 0.1).sum(1)
        + compute_normal_logpdf(k, 0.5)
    )
    is_positive = (sample_quietly(model, method=method).posterior["k"].values > 0).astype(float)
    assert abs(
        is_positive.mean() - weights[k > 0].sum() / weights.sum()
    ) < MAX_STANDARD_ERRORS * az.mcse(is_positive)


@pytest.mark.broad
def test_tempering_weights_unequal_modes_at_a_boundary(tmp_path):
    weights = np.array([0.8, 0.2])
    centers = np.array([1.0, -1.0])
    sds = np.array([0.3, 0.22])
    with pm.Model() as model:
        x = pm.Normal("x", 0, 2, shape=13)
        component_logp = pm.logp(pm.Normal.dist(centers, sds), x[:, None]).sum(axis=0) + np.log(
            weights
        )
        pm.Potential(
            "modes", pm.math.logsumexp(component_logp) - pm.logp(pm.Normal.dist(0, 2), x).sum()
        )
        pm.Potential("boundary", pm.math.switch(x[1] < 1, 0, -np.inf))
    idata = sample_quietly(model, checkpoint=tmp_path / "run")
    assert idata.posterior.attrs["method"] == "tempering"
    weights = np.array([2, 1]) / 3  # The boundary halves the first mode.
    mean = weights @ centers
    assert_moments(
        idata.posterior["x"][..., 0], mean, np.sqrt(weights @ (centers**2 + sds**2) - mean**2)
    )
    assert idata.posterior.equals(sample_quietly(model, cores=1).posterior)
    assert idata.posterior.equals(sample_quietly(model, checkpoint=tmp_path / "run").posterior)


def test_nuts_warns_of_modes_that_it_cannot_weight():
    data = simulate_equation_4(20, psi=0, sigma=0.1)
    priors = {"k": pm.Normal.dist(0.5, 1)}
    model = bmc.epistemic_model(lambda x, k: k**2 * x, data, observed="y", priors=priors, noise=0.1)
    with pytest.warns(bmc.ConvergenceWarning, match="2 separate modes"):
        sample_quietly(model, method="nuts")


@pytest.mark.parametrize("wrap_simulator", [keep_traced, make_black_box])
def test_curved_ridge_matches_quadrature(wrap_simulator):
    """Only the product is known, so the posterior lies along a hyperbola."""
    data = simulate_equation_4(20, psi=0, sigma=0.1)
    priors = {"a": pm.Uniform.dist(0.1, 5), "b": pm.Uniform.dist(0.1, 5)}
    model = bmc.epistemic_model(
        wrap_simulator(lambda x, a, b: a * b * x), data, observed="y", priors=priors, noise=0.1
    )
    squared_norm = data.x @ data.x

    def compute_logp(a, b):
        return compute_normal_logpdf(
            data.x @ data.y / squared_norm, a * b, 0.1 / np.sqrt(squared_norm)
        )

    assert_posterior_moments(
        sample_quietly(model),
        compute_grid_moments(compute_logp, a=(0.1, 5, 1_500), b=(0.1, 5, 1_500)),
    )


def test_black_box_covers_both_branches_of_a_parabolic_ridge():
    """`a` ~ N(0, 1) and `b` ~ N(a², 0.2), so both branches are long and narrow."""
    model = bmc.epistemic_model(
        make_black_box(lambda x, a, b: np.where(x == 0, a, b - a**2)),
        {"x": [0, 1], "y": [0, 0], "sd": [1, 0.2]},
        observed="y",
        priors={"a": pm.Uniform.dist(-20, 20), "b": pm.Uniform.dist(-50, 50)},
        noise="sd",
    )
    assert_posterior_moments(sample_quietly(model), {"a": (0, 1), "b": (1, np.sqrt(2.04))})


def test_smc_starts_from_true_draws_of_a_dependent_prior():
    with pm.Model() as model:
        log_scale = pm.Normal("log_scale", 0, 1.5)
        pm.Normal("z", 0, pm.math.exp(log_scale), shape=4)
    idata = sample_quietly(model, method="smc", draws=2_000, compute_convergence_checks=False)
    # Four standard errors of an sd at an effective sample size of 400.
    assert float(idata.posterior["log_scale"].std()) == pytest.approx(1.5, abs=0.21)
