"""Each keyword of `pm.sample` is honored or refused. All data are synthetic."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from reference import assert_moments, make_black_box, sample_quietly, simulate_line
from scipy import stats

import bmc_pymc as bmc

X = np.linspace(1e6, 2e6, 12)
Y = np.random.default_rng(4).normal(2e-6 * X, 0.1)


def declare_model(simulator=simulate_line):
    """The slope is near 2e-6, which an untuned metric cannot sample."""
    priors = {"k": pm.Normal.dist(0, 1)}
    return bmc.epistemic_model(simulator, {"x": X, "y": Y}, observed="y", priors=priors, noise=0.1)


def assert_exact_slope(idata):
    assert_moments(idata.posterior["k"], X @ Y / (X @ X), 0.1 / np.linalg.norm(X))


@pytest.mark.parametrize(
    "keywords",
    [{"return_inferencedata": True}, {"discard_tuned_samples": True}, {"initvals": None}],
    ids=str,
)
def test_keyword_at_its_default_changes_nothing(keywords):
    idata = sample_quietly(declare_model(), **keywords)
    xr.testing.assert_equal(idata.posterior, sample_quietly(declare_model()).posterior)
    assert_exact_slope(idata)


def test_checkpoint_does_not_change_the_sampler(tmp_path):
    idata = sample_quietly(declare_model(), checkpoint=tmp_path / "run.db")
    assert idata.posterior.attrs["method"] == "nuts"
    assert_exact_slope(idata)


@pytest.mark.parametrize("simulator", [simulate_line, make_black_box(simulate_line)])
def test_idata_kwargs_adds_the_density_groups(simulator):
    groups = {"log_likelihood": True, "log_prior": True}
    idata = sample_quietly(declare_model(simulator), idata_kwargs=groups)
    slope = idata.posterior["k"].values
    expected = stats.norm.logpdf(Y, slope[..., None] * X, 0.1)
    np.testing.assert_allclose(idata.log_likelihood["y"], expected, atol=1e-8)
    np.testing.assert_allclose(idata.log_prior["k"], stats.norm.logpdf(slope))


def test_warmup_draws_are_returned_on_request():
    with pm.Model() as model:
        pm.Normal("z")
    idata = sample_quietly(model, discard_tuned_samples=False, tune=200, chains=2, cores=1)
    assert idata["warmup_posterior"]["z"].shape == (2, 200)
    assert_moments(idata.posterior["z"], 0, 1)


@pytest.mark.parametrize(
    "keywords", [{"max_treedepth": 1}, {"nuts": {"max_treedepth": 1}}], ids=str
)
def test_max_treedepth_limits_the_trajectories(keywords):
    idata = sample_quietly(declare_model(), compute_convergence_checks=False, draws=50, **keywords)
    assert idata.sample_stats["tree_depth"].max() == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"return_inferencedata": False}, "always returns a DataTree"),
        ({"target_accept": 1.5}, "between 0 and 1, not 1.5"),
        ({"nuts": {"target_accept": 0}}, "between 0 and 1, not 0"),
        ({"max_treedepth": 0}, "max_treedepth must be an integer"),
        ({"idata_kwargs": {"coords": {}}}, "idata_kwargs has 'coords'"),
        ({"method": "dram", "target_accept": 0.9}, "does not take 'target_accept'"),
        ({"method": "cut"}, "needs the names of the cut variables"),
        ({"init": "adapt_diag", "checkpoint": "unused.db"}, "a checkpoint cannot hold"),
    ],
    ids=str,
)
def test_unsupported_keyword_is_refused_before_the_search(keywords, message, monkeypatch):
    monkeypatch.delattr("bmc_pymc.inference.api.find_modes")
    with pytest.raises((TypeError, ValueError), match=message):
        sample_quietly(declare_model(), **keywords)
