"""Split HMC against exact posteriors, and the models for which it is the default."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import (
    assert_posterior_moments,
    compute_grid_moments,
    sample_quietly,
    simulate_equation_4,
    simulate_grouped_data,
    simulate_line,
)
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.inference import selection


def declare_skewed_model(row_count):
    """The noise's posterior is a scaled inverse chi, and the slope's a Student t."""
    data = simulate_equation_4(row_count, psi=0, sigma=0.1)
    model = bmc.epistemic_model(
        simulate_line, data, observed="y", priors={"k": pm.Flat.dist()}, noise=pm.HalfFlat.dist()
    )
    slope = data.x @ data.y / (data.x @ data.x)
    squares = ((data.y - slope * data.x) ** 2).sum()
    variance = stats.invgamma((row_count - 2) / 2, scale=squares / 2)
    k = stats.t(row_count - 2, slope, np.sqrt(squares / (row_count - 2) / (data.x @ data.x)))
    return model, {"k": k.cdf, "sigma": lambda sd: variance.cdf(sd**2)}


@pytest.mark.parametrize("row_count", [25, 200])
def test_tail_probabilities_match_the_closed_form(row_count):
    model, cdfs = declare_skewed_model(row_count)
    idata = sample_quietly(model, method="hmc", draws=25_000)
    assert idata.posterior.attrs["method"] == "hmc"
    for name, cdf in cdfs.items():
        probabilities = cdf(idata.posterior[name].values)
        for tail in (0.001, 0.01, 0.1):
            for is_in_tail in (probabilities < tail, probabilities > 1 - tail):
                block_means = is_in_tail.reshape(50, -1).mean(axis=1)
                assert abs(block_means.mean() - tail) < 4 * block_means.std() / np.sqrt(50)


def test_a_nonlinear_hierarchy_matches_quadrature():
    def simulate_fast_decay(x, k):
        return np.exp(-2 * k * x)

    data = simulate_grouped_data(simulate_fast_decay, experiments=25, readings=6, sigma=0.02)
    params = {"k": bmc.Aleatory(pm.Normal.dist(1, 1), pm.HalfNormal.dist(0.5))}
    model = bmc.calibration_model(
        simulate_fast_decay, data, observed="y", experiment="shot", params=params, noise=0.02
    )
    k = np.linspace(0, 2, 800)
    row_logp = stats.norm.logpdf(
        data.y.to_numpy(), simulate_fast_decay(data.x.to_numpy(), k[:, None]), 0.02
    )
    likelihood = np.exp(row_logp @ pd.get_dummies(data.shot).to_numpy())

    def compute_logp(k_mu, k_sigma):
        experiment_likelihoods = stats.norm.pdf(k, k_mu[..., None], k_sigma[..., None]) @ likelihood
        return np.log(experiment_likelihoods).sum(axis=-1) - (k_mu - 1) ** 2 / 2 - k_sigma**2 / 0.5

    idata = sample_quietly(model, method="hmc", draws=5_000)
    assert idata.posterior.attrs["method"] == "hmc"
    assert_posterior_moments(
        idata, compute_grid_moments(compute_logp, k_mu=(0.8, 1.2, 80), k_sigma=(0.03, 0.35, 80))
    )


def simulate_decay(x, k):
    return np.exp(-k * x)


def declare_hierarchy(experiment_count):
    data = simulate_grouped_data(simulate_decay, experiment_count, readings=5, sigma=0.02)
    params = {"k": bmc.Aleatory(pm.Normal.dist(1, 1), pm.HalfNormal.dist(0.5))}
    return bmc.calibration_model(
        simulate_decay, data, observed="y", experiment="shot", params=params, noise=0.02
    )


def test_many_aleatory_values_select_split_hmc_with_or_without_a_checkpoint(tmp_path):
    model = declare_hierarchy(selection.MIN_SPLIT_HMC_UNIT_VALUE_COUNT)
    idata = sample_quietly(model)
    assert idata.posterior.attrs["method"] == "hmc"
    assert idata.posterior.equals(sample_quietly(model, checkpoint=tmp_path / "run.db").posterior)


@pytest.fixture
def select_split_hmc_for_any_hierarchy(monkeypatch):
    monkeypatch.setattr(selection, "MIN_SPLIT_HMC_UNIT_VALUE_COUNT", 1)


@pytest.mark.usefixtures("select_split_hmc_for_any_hierarchy")
def test_nuts_takes_over_at_a_boundary():
    limit = float(sample_quietly(declare_hierarchy(25)).posterior["k_mu"].mean())
    model = declare_hierarchy(25)
    with model:
        pm.Potential("boundary", pm.math.switch(model["k_mu"] < limit, 0, -np.inf))
    assert sample_quietly(model).posterior.attrs["method"] == "nuts"


@pytest.mark.usefixtures("select_split_hmc_for_any_hierarchy")
def test_an_option_of_nuts_selects_nuts():
    idata = sample_quietly(declare_hierarchy(25), target_accept=0.9)
    assert idata.posterior.attrs["method"] == "nuts"


def test_a_funnel_is_reported_as_unconverged():
    with pytest.warns(bmc.ConvergenceWarning, match="too far from normal"):
        sample_quietly(declare_skewed_model(3)[0], method="hmc")


def test_plain_pymc_model_is_refused():
    with pm.Model() as model:
        pm.StudentT("t", nu=3)
    with pytest.raises(ValueError, match="needs a model from a factory"):
        sample_quietly(model, method="hmc")
