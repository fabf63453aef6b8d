"""PyMC's functions work on a factory's model. Its synthetic readings are correlated."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from reference import (
    assert_moments,
    compute_log_likelihood,
    make_black_box,
    sample_quietly,
    simulate_grouped_data,
    simulate_line,
)
from scipy import stats

import bmc_pymc as bmc

DATA = simulate_grouped_data(simulate_line, experiments=4, readings=4)
SAMPLING_OPTIONS = {"random_seed": 1, "progressbar": False}


def declare_model(data=DATA, simulator=simulate_line, **options):
    options = {"noise": 0.05, "params": {"k": bmc.Aleatory(pm.Normal.dist(0, 2), 0.2)}} | options
    return bmc.calibration_model(simulator, data, observed="y", experiment="shot", **options)


def compute_covariance(data):
    """Return the readings' covariance given k_mu, for a population sd 0.2 and a noise sd 0.05."""
    is_same_shot = np.equal.outer(data.shot.to_numpy(), data.shot.to_numpy())
    return 0.04 * np.outer(data.x.values, data.x.values) * is_same_shot + 0.05**2 * np.eye(
        len(data)
    )


def compute_exact_moments(data=DATA, extra_precision=0.0, extra_weighted_mean=0.0):
    """Return the posterior mean and sd of k_mu.

    An added normal term contributes its precision, and its mean times that precision.
    """
    weights = np.linalg.solve(compute_covariance(data), data.x)
    precision = 0.25 + weights @ data.x + extra_precision
    return (weights @ data.y + extra_weighted_mean) / precision, precision**-0.5


@pytest.fixture(scope="module")
def fitted():
    model = declare_model()
    return model, pm.sample(model=model, chains=4, cores=1, **SAMPLING_OPTIONS)


def test_pm_sample_matches_the_exact_posterior(fitted):
    assert_moments(fitted[1].posterior["k_mu"], *compute_exact_moments())


def test_prior_predictive_has_the_readings_correlation():
    y = pm.sample_prior_predictive(4_000, model=declare_model(), random_seed=1).prior_predictive[
        "y"
    ]
    contrast = np.linalg.solve(compute_covariance(DATA), np.arange(16.0))
    contrast -= DATA.x.values * (contrast @ DATA.x) / (DATA.x @ DATA.x)
    assert_moments(y.values @ contrast, 0, np.sqrt(contrast @ compute_covariance(DATA) @ contrast))


@pytest.mark.filterwarnings("error::UserWarning")
def test_posterior_predictive_matches_the_exact_moments(fitted):
    model, idata = fitted
    y = pm.sample_posterior_predictive(idata, model=model, **SAMPLING_OPTIONS).posterior_predictive[
        "y"
    ]
    mean, sd = compute_exact_moments()
    x = DATA.x[0]
    assert_moments(y[..., 0], mean * x, np.sqrt((sd * x) ** 2 + compute_covariance(DATA)[0, 0]))


def test_log_likelihood_gives_exact_leave_one_out(fitted):
    model, idata = fitted
    idata = pm.compute_log_likelihood(idata.copy(), model=model, progressbar=False)
    precision = np.linalg.inv(compute_covariance(DATA) + 4 * np.outer(DATA.x, DATA.x))
    sd = np.diag(precision) ** -0.5
    expected = stats.norm.logpdf(precision @ DATA.y * sd**2, 0, sd)
    loo = az.loo(idata, var_name="y", pointwise=True)
    np.testing.assert_allclose(loo.elpd_i, expected, atol=0.03)


def test_graphviz_shows_the_dependence_on_the_population_mean():
    assert "k_mu -> y" in pm.model_to_graphviz(declare_model()).source


def test_added_terms_enter_the_posterior():
    with declare_model() as model:
        pm.Normal("handbook", model["k_mu"], 0.1, observed=1.3)
        pm.Potential("penalty", -50 * (model["k_mu"] - 1.2) ** 2)
        pm.Deterministic("twice", 2 * model["k_mu"])
        pm.Gamma("independent", 4, 2)
    posterior = sample_quietly(model).posterior
    mean, sd = compute_exact_moments(extra_precision=200, extra_weighted_mean=250)
    assert_moments(posterior["twice"], 2 * mean, 2 * sd)
    assert_moments(posterior["independent"], 2, 1)
    assert "handbook" in repr(model)


@pytest.mark.parametrize(
    "simulator", [simulate_line, make_black_box(simulate_line)], ids=["nuts", "gibbs"]
)
@pytest.mark.broad
def test_terms_on_aleatory_values_enter_the_posterior_when_centered(simulator):
    with declare_model(simulator=simulator, centered=True) as model:
        pm.Normal("direct_measurement", model["k"][0], 0.05, observed=1.5)
    extended_data = DATA.copy()
    extended_data.loc[16] = {"shot": "s00", "x": 1.0, "y": 1.5}
    assert_moments(sample_quietly(model).posterior["k_mu"], *compute_exact_moments(extended_data))


def test_terms_on_integrated_values_are_refused():
    with pytest.raises(KeyError, match="centered=True"):
        declare_model()["k"]


def test_set_data_refits_on_other_rows():
    other_data = simulate_grouped_data(simulate_line, experiments=4, readings=7, seed=5)
    with declare_model() as model:
        pm.set_data(
            {
                "x": other_data.x,
                "y": other_data.y,
                "shot_index": other_data.shot.factorize(sort=True)[0],
            }
        )
    assert_moments(sample_quietly(model).posterior["k_mu"], *compute_exact_moments(other_data))


def test_set_data_rescales_default_priors():
    options = {"noise": None, "params": {"k": bmc.Aleatory(pm.Normal.dist(0, 2))}}
    with declare_model(**options) as model:
        pm.set_data({"y": 1_000 * DATA.y})
    redeclared = declare_model(DATA.assign(y=1_000 * DATA.y), **options)
    assert repr(model) == repr(redeclared)
    point = {"k_mu": 900, "k_sigma": 200, "sigma": 50}
    assert compute_log_likelihood(model, **point) == compute_log_likelihood(redeclared, **point)


def test_set_data_refuses_invalid_values():
    with declare_model() as model:
        with pytest.raises(ValueError, match="must be finite"):
            pm.set_data({"x": np.full(16, np.inf)})
        pm.set_data({"x": np.ones(3)})
    with pytest.raises(ValueError, match="different lengths"):
        sample_quietly(model)
