"""Exact sampling of black boxes with proposals from a surrogate. All data are synthetic."""

from concurrent.futures import ThreadPoolExecutor
from math import prod

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from budget_problems import (
    NOISE_SD,
    compute_rise_moments,
    declare_rise_model,
    record_calls,
    simulate_rise,
)
from reference import (
    assert_posterior_moments,
    assert_same_moments,
    make_black_box,
    sample_quietly,
    simulate_grouped_data,
)
from scenarios import Scenario
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.inference.samplers.screening import Screener
from bmc_pymc.inference.samplers.surrogate_warmup import estimate_acceptance_rate
from bmc_pymc.inference.surrogate.training import SurrogateTrainer

DECAY_NOISE_SD = 0.05
EXPERIMENT_COUNT = 4
MEAN_PRIOR = (1.0, 0.5)
LOG_SD_PRIOR = (np.log(0.2), 0.5)


def simulate_decay(x, k):
    return np.exp(-k * x)


DATA = simulate_grouped_data(simulate_decay, EXPERIMENT_COUNT, sigma=DECAY_NOISE_SD)


def declare_hierarchy(simulator):
    k = bmc.Aleatory(pm.Normal.dist(*MEAN_PRIOR), pm.LogNormal.dist(*LOG_SD_PRIOR))
    return bmc.calibration_model(
        simulator, DATA, observed="y", experiment="shot", params={"k": k}, noise=DECAY_NOISE_SD
    )


def assert_matches_quadrature(idata, max_k=3.0):
    """Compare the posteriors of the population and of each experiment's `k` with quadrature.

    The quadrature gives `k` no density above `max_k`.
    """
    k = np.linspace(0, max_k, 601)
    k = (k[1:] + k[:-1]) / 2
    mean, log_sd = np.meshgrid(np.linspace(-0.5, 2.5, 120), np.linspace(-4, 1, 60), indexing="ij")
    population = stats.norm.pdf(k, mean[..., None], np.exp(log_sd)[..., None])
    likelihoods = {
        label: stats.norm.pdf(rows.y, simulate_decay(rows.x.values, k[:, None]), DECAY_NOISE_SD)
        for label, rows in DATA.groupby("shot")
    }
    likelihoods = {label: terms.prod(axis=1) for label, terms in likelihoods.items()}
    prior = stats.norm.pdf(mean, *MEAN_PRIOR) * stats.norm.pdf(log_sd, *LOG_SD_PRIOR)
    evidences = {label: population @ likelihood for label, likelihood in likelihoods.items()}
    weights = prod(evidences.values(), start=prior)

    def compute_moments(values, weights):
        center = np.average(values, weights=weights)
        return center, np.sqrt(np.average((values - center) ** 2, weights=weights))

    assert idata.posterior.attrs["converged"] == 1
    population_moments = {
        "k_mu": compute_moments(mean, weights),
        "k_sigma": compute_moments(np.exp(log_sd), weights),
    }
    assert_posterior_moments(idata, population_moments)
    experiment_dim = idata.posterior["k"].dims[-1]
    for label, likelihood in likelihoods.items():
        other_evidences = [value for other, value in evidences.items() if other != label]
        k_prior = np.einsum("ab,abk->k", prod(other_evidences, start=prior), population)
        experiment = idata.sel({experiment_dim: label})
        assert_posterior_moments(experiment, {"k": compute_moments(k, k_prior * likelihood)})


def bias_surrogates(monkeypatch, bias):
    """Add `bias` to the runs that train and test each surrogate, so that its error goes unseen."""
    compute_outputs = SurrogateTrainer.compute_outputs
    monkeypatch.setattr(
        SurrogateTrainer, "compute_outputs", lambda *arguments: compute_outputs(*arguments) + bias
    )


def count_calls_per_effective_draw(idata, name):
    return idata.posterior.attrs["simulator_calls"] / float(az.ess(idata, var_names=name)[name])


def test_a_hierarchy_is_sampled_exactly_at_about_one_run_a_draw():
    simulator = record_calls(simulate_decay)
    model = declare_hierarchy(simulator)
    simulator.calls.clear()
    idata = sample_quietly(model, cores=1, draws=1_000)
    assert idata.posterior.attrs["method"] == "surrogate"
    assert_matches_quadrature(idata)
    assert idata.posterior.attrs["simulator_calls"] == len(simulator.calls)
    assert count_calls_per_effective_draw(idata, "k_sigma") < 2 * EXPERIMENT_COUNT


def test_a_wrong_surrogate_lowers_only_the_acceptance_rate(monkeypatch):
    """The bias moves each `k` of the surrogate's posterior by about half an sd."""
    bias_surrogates(monkeypatch, 0.2 * DECAY_NOISE_SD)
    idata = sample_quietly(declare_hierarchy(make_black_box(simulate_decay)), cores=1)
    assert idata.posterior.attrs["method"] == "surrogate"
    assert idata.sample_stats["accepted"].mean() < 0.7
    assert_matches_quadrature(idata)


@pytest.mark.broad
@pytest.mark.parametrize(("method", "recorded"), [("auto", "gibbs"), ("surrogate", "surrogate")])
def test_gibbs_sweeps_replace_a_useless_surrogate(method, recorded, monkeypatch):
    bias_surrogates(monkeypatch, 3 * DECAY_NOISE_SD)
    model = declare_hierarchy(make_black_box(simulate_decay))
    idata = sample_quietly(model, method=method, cores=1)
    assert idata.posterior.attrs["method"] == recorded
    assert_matches_quadrature(idata)


@pytest.mark.broad
def test_failed_calls_have_no_density_in_a_hierarchy():
    max_k = 1.2

    def fail_at_high_rates(x, k):
        return simulate_decay(x, k) if k < max_k else np.nan

    model = declare_hierarchy(make_black_box(fail_at_high_rates))
    idata = sample_quietly(model, method="surrogate", cores=1)
    assert idata.posterior.attrs["simulator_failures"] > 0
    assert_matches_quadrature(idata, max_k)


@pytest.mark.broad
def test_surrogate_transitions_match_the_traced_model():
    """The model has shared simulator parameters, and `x_error` adds a second set of calls."""
    choices = ("nonlinear", "x_error")
    scenario = Scenario(*choices)
    rng = np.random.default_rng(0)
    y = scenario.build_reading_distribution(scenario.draw_truth(rng)).rvs(random_state=rng)
    model = Scenario(*choices, simulator="vectorized").declare_model(y)
    idata = sample_quietly(model, cores=1)
    expected = sample_quietly(scenario.declare_model(y), cores=1)
    assert idata.posterior.attrs["method"] == "surrogate"
    # A wrong Jacobian would lower this rate, because the surrogate's errors are negligible.
    assert idata.sample_stats["accepted"].mean() > 0.95
    for name, draws in idata.posterior.data_vars.items():
        if draws.ndim == 2:
            assert_same_moments(draws, expected.posterior[name])


@pytest.mark.parametrize(
    "declare_model",
    [
        pytest.param(lambda wrap: declare_rise_model(wrap(simulate_rise)), id="screened"),
        pytest.param(lambda wrap: declare_hierarchy(wrap(simulate_decay)), id="transitions"),
    ],
)
@pytest.mark.broad
def test_a_checkpoint_and_an_executor_do_not_change_the_draws(declare_model, tmp_path):
    expected = sample_quietly(declare_model(make_black_box), cores=1)
    call_count = expected.posterior.attrs["simulator_calls"]

    class InterruptingList(list):
        def append(self, arguments):
            if len(self) > 0.8 * call_count:
                raise KeyboardInterrupt
            super().append(arguments)

    path = tmp_path / "run.db"
    with pytest.raises(KeyboardInterrupt):
        model = declare_model(lambda function: record_calls(function, InterruptingList()))
        sample_quietly(model, cores=1, checkpoint=path)
    calls = []
    with ThreadPoolExecutor(2) as executor:
        model = declare_model(lambda function: record_calls(function, calls))
        resumed = sample_quietly(model, cores=1, checkpoint=path, executor=executor)
    xr.testing.assert_equal(resumed.posterior, expected.posterior)
    assert len(calls) < 0.5 * call_count


@pytest.mark.parametrize(
    "model_factory",
    [
        lambda: declare_hierarchy(simulate_decay),
        lambda: declare_rise_model(record_calls(simulate_rise)),
    ],
    ids=["traced", "epistemic"],
)
def test_surrogate_transitions_need_a_black_box_with_aleatory_parameters(model_factory):
    with pytest.raises(ValueError, match="needs a black box with aleatory parameters"):
        sample_quietly(model_factory(), method="surrogate")


def test_screening_halves_the_rejection_rate(monkeypatch):
    model = declare_rise_model(make_black_box(simulate_rise))
    screened = sample_quietly(model, cores=1, draws=1_000)
    monkeypatch.setattr(Screener, "is_applicable", False)
    unscreened = sample_quietly(model, cores=1, draws=1_000)
    assert screened.posterior.attrs["method"] == "independence"
    assert_posterior_moments(screened, compute_rise_moments())
    rejection_rate, unscreened_rejection_rate = (
        1 - idata.sample_stats["acceptance_rate"].mean() for idata in (screened, unscreened)
    )
    assert rejection_rate < unscreened_rejection_rate / 2


@pytest.mark.parametrize(
    "bias", [0.3 * NOISE_SD, pytest.param(10 * NOISE_SD, marks=pytest.mark.broad)]
)
def test_screening_by_a_wrong_surrogate_is_exact(bias, monkeypatch):
    """The smaller bias moves `level` in the surrogate's posterior by about a third of an sd."""
    bias_surrogates(monkeypatch, bias)
    model = declare_rise_model(make_black_box(simulate_rise))
    idata = sample_quietly(model, cores=1, draws=2_500)
    assert idata.posterior.attrs["converged"] == 1
    assert_posterior_moments(idata, compute_rise_moments())


@pytest.mark.broad
def test_screening_gives_failed_calls_no_density():
    max_rate = 0.75

    def fail_at_high_rates(x, level, rate):
        return simulate_rise(x, level, rate) if rate < max_rate else np.nan

    idata = sample_quietly(declare_rise_model(make_black_box(fail_at_high_rates)), cores=1)
    moments = compute_rise_moments(lambda level, rate: np.where(rate < max_rate, 0, -np.inf))
    assert_posterior_moments(idata, moments)


def test_acceptance_rate_estimate_matches_lognormal_weights():
    """With normal log weights of sd s, the rate is `2 Phi(-s / sqrt(2))`."""
    log_weights = stats.norm.ppf((np.arange(1_000) + 0.5) / 1_000)
    expected = 2 * stats.norm.cdf(-1 / np.sqrt(2))
    assert estimate_acceptance_rate(log_weights) == pytest.approx(expected, abs=0.005)
