"""ArviZ's functions on our results, against independent densities. All data are synthetic.

The aleatory slope `k` is integrated out, so the readings of a shot are correlated. The
`log_likelihood` group then holds the leave-one-out terms `y`, and the joint correction
`y_joint_correction`, which is the joint log-likelihood minus the sum of those terms.
"""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from reference import sample_quietly, simulate_grouped_data, simulate_line
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.inference.convergence import diagnose_draws
from bmc_pymc.inference.result_tree import to_result_tree
from bmc_pymc.reporting.estimates import summarize_posterior

DATA = simulate_grouped_data(simulate_line, experiments=5, readings=6)
X = DATA.x.to_numpy()
IS_SAME_SHOT = np.equal.outer(DATA.shot.to_numpy(), DATA.shot.to_numpy())
COVARIANCE = 0.2**2 * np.outer(X, X) * IS_SAME_SHOT + 0.05**2 * np.eye(len(X))


def declare_model(**options):
    """The prior of `k_mu` conflicts with the data, whose slopes are near 1."""
    params = {"k": bmc.Aleatory(pm.Normal.dist(0.5, 0.1), 0.2), "c": pm.Normal.dist(0, 1)}
    return bmc.calibration_model(
        lambda x, k, c: k * x + c,
        DATA,
        observed="y",
        experiment="shot",
        params=params,
        noise=0.05,
        **options,
    )


def add_log_densities(model, idata):
    """Add the groups `log_likelihood` and `log_prior` to `idata`."""
    pm.compute_log_likelihood(idata, model=model, progressbar=False)
    return pm.stats.compute_log_prior(idata, model=model, progressbar=False)


def compute_joint_log_likelihood(posterior):
    mean = posterior["k_mu"].values[..., None] * X + posterior["c"].values[..., None]
    return stats.multivariate_normal(cov=COVARIANCE).logpdf(DATA.y.to_numpy() - mean)


def assert_psense_matches(idata, joint_log_likelihood, **options):
    """Compare with a plain tree that holds the independently computed joint log-likelihood.

    A plain tree is an `xr.DataTree` itself, and not the subclass that `to_result_tree` returns.
    """
    reference_tree = xr.DataTree.from_dict(idata.to_dict())
    joint_terms = idata.posterior["k_mu"].copy(data=joint_log_likelihood)
    reference_tree["log_likelihood"] = xr.Dataset({"y": joint_terms})
    actual = az.psense_summary(idata, ["k_mu"], **options)
    expected = az.psense_summary(reference_tree, ["k_mu"])
    assert actual["likelihood"].item() == pytest.approx(expected["likelihood"].item(), abs=1e-3)
    assert actual["diagnosis"].item() == "potential prior-data conflict"


@pytest.fixture(scope="module")
def idata():
    model = declare_model()
    return add_log_densities(model, sample_quietly(model))


def test_psense_uses_the_joint_likelihood(idata):
    assert_psense_matches(idata, compute_joint_log_likelihood(idata.posterior))


@pytest.mark.parametrize("names", [["y"], ["y", "y_joint_correction"]])
def test_psense_of_selected_variables_uses_the_joint_likelihood(idata, names):
    joint_log_likelihood = compute_joint_log_likelihood(idata.posterior)
    assert_psense_matches(idata, joint_log_likelihood, likelihood_var_names=names)


def test_psense_rejects_a_subset_of_correlated_readings(idata):
    with pytest.raises(KeyError, match="obs"):
        az.psense(idata, group="likelihood", group_coords={"obs": [0, 1]})


def test_psense_raises_without_the_joint_correction(idata, tmp_path):
    partial = pm.compute_log_likelihood(
        idata.copy(), model=declare_model(), var_names=["y"], progressbar=False
    )
    bmc.save(partial, tmp_path / "fit.nc")
    for tree in (partial, bmc.load(tmp_path / "fit.nc")):
        assert az.loo(tree).elpd == pytest.approx(az.loo(idata).elpd)
        with pytest.raises(ValueError, match="without var_names"):
            az.psense_summary(tree, ["k_mu"])


def add_predictive_draws(idata, draws):
    """Return a copy of `idata` with `draws`, over (chain, draw, obs), added as PyMC adds them."""
    predictive = xr.Dataset({"y": idata.log_likelihood["y"].copy(data=draws).drop_attrs()})
    extended = idata.copy()
    extended.update(xr.DataTree.from_dict({"posterior_predictive": predictive}))
    return extended


@pytest.mark.parametrize(
    "function",
    [az.loo_pit, az.loo_expectations, az.loo_metrics, az.loo_r2, az.loo_score],
    ids=lambda function: function.__name__,
)
def test_loo_predictive_functions_raise_on_correlated_readings(idata, function):
    draws = np.random.default_rng(0).normal(size=idata.log_likelihood["y"].shape)
    extended = add_predictive_draws(idata, draws)
    options = {"var_name": "y"} if function is az.loo_r2 else {}
    with pytest.raises(ValueError, match="'y' are correlated"):
        function(extended, **options)
    np.testing.assert_array_equal(extended.posterior_predictive["y"], draws)
    assert az.loo(extended).elpd == pytest.approx(az.loo(idata).elpd)


def test_loo_pit_of_independent_readings_matches_the_closed_form():
    model = bmc.epistemic_model(
        simulate_line, DATA, observed="y", priors={"k": pm.Normal.dist(0, 1)}, noise=0.2
    )
    fit = pm.compute_log_likelihood(sample_quietly(model), model=model, progressbar=False)
    draws = np.random.default_rng(0).normal(fit.posterior["k"].values[..., None] * X, 0.2)
    precision = np.linalg.inv(np.outer(X, X) + 0.2**2 * np.eye(len(X)))
    expected = stats.norm.cdf(precision @ DATA.y / np.sqrt(np.diag(precision)))
    # At an effective sample size of 2,000, a probability has a standard error of up to 0.011.
    actual = az.loo_pit(add_predictive_draws(fit, draws))["y"]
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_psense_with_a_constraint_and_an_added_observation():
    with declare_model(constraint=lambda c: c > -0.01) as model:
        pm.Normal("handbook", model["k_mu"], 0.3, observed=1.1)
    idata = add_log_densities(model, sample_quietly(model))
    joint_log_likelihood = compute_joint_log_likelihood(idata.posterior)
    joint_log_likelihood += stats.norm.logpdf(1.1, idata.posterior["k_mu"], 0.3)
    assert_psense_matches(idata, joint_log_likelihood)


def test_loo_and_compare_need_no_variable_name(idata):
    precision = np.linalg.inv(COVARIANCE + 0.1**2 * np.outer(X, X) + 1)
    sd = np.diag(precision) ** -0.5
    expected = stats.norm.logpdf(precision @ (DATA.y - 0.5 * X) * sd**2, 0, sd)
    np.testing.assert_allclose(az.loo(idata, pointwise=True).elpd_i, expected, atol=0.05)
    table = az.compare(
        {"all chains": idata, "two chains": idata.sel(chain=[0, 1])}, round_to="none"
    )
    np.testing.assert_allclose(table["elpd"], expected.sum(), atol=0.2)


def test_plain_tree_supports_psense_and_needs_var_name_for_loo(idata, tmp_path):
    bmc.save(idata, tmp_path / "fit.nc")
    plain = xr.load_datatree(tmp_path / "fit.nc", engine="h5netcdf")
    assert_psense_matches(plain, compute_joint_log_likelihood(idata.posterior))
    with pytest.raises(TypeError, match="var_name"):
        az.loo(plain)
    assert az.loo(plain, var_name="y").elpd == pytest.approx(az.loo(idata).elpd)
    assert az.loo(to_result_tree(plain)).elpd == pytest.approx(az.loo(idata).elpd)


def test_joint_correction_is_absent_from_predictive_draws_and_from_the_logp_of_a_copy():
    model = declare_model()
    prior = pm.sample_prior_predictive(5, model=model, random_seed=1)
    assert list(prior.prior_predictive) == list(prior.observed_data) == ["y"]
    point = {"k_mu": 0.8, "c": 0.1}
    copy_logp = model.copy().compile_logp(mode="FAST_COMPILE")(point)
    expected = stats.multivariate_normal(0.8 * X + 0.1, COVARIANCE).logpdf(DATA.y)
    expected += stats.norm.logpdf(0.8, 0.5, 0.1) + stats.norm.logpdf(0.1)
    assert copy_logp == pytest.approx(expected)


@pytest.mark.parametrize("chain_count", [1, 4])
def test_ess_matches_az_summary(chain_count):
    noise = np.random.default_rng(0).normal(size=(chain_count, 1_001))
    draws = noise + np.roll(noise, 1, axis=1) + np.roll(noise, 2, axis=1)
    tree = az.from_dict({"posterior": {"a": draws}})
    expected = az.summary(tree, round_to="none").loc["a"]
    diagnostics = diagnose_draws({"a": draws}, {"a"})
    assert diagnostics.ess_tail.value == pytest.approx(expected["ess_tail"])
    assert diagnostics.ess_bulk.value == pytest.approx(expected["ess_bulk"])
    assert summarize_posterior(tree).loc["a", "ess_tail"] == pytest.approx(expected["ess_tail"])
