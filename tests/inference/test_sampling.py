"""What `sample` promises whatever the method: convergence, seeds, storage and progress."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from reference import assert_moments, sample_quietly, simulate_equation_4, simulate_line

import bmc_pymc as bmc
from bmc_pymc.inference.convergence import diagnose_draws


def declare_model(row_count=50):
    return bmc.aleatory_model(
        simulate_line,
        simulate_equation_4(row_count),
        observed="y",
        priors={"k": pm.Normal.dist(0, 2)},
    )


def test_the_default_run_has_converged_by_arviz():
    idata = sample_quietly(declare_model())
    summary = az.summary(idata, round_to="none")
    assert summary.r_hat.max() <= 1.01
    assert summary[["ess_bulk", "ess_tail"]].min(axis=None) >= 400
    assert not idata.sample_stats["diverging"].any()
    assert (idata.posterior.attrs["converged"], idata.posterior.attrs["method"]) == (1, "nuts")


def test_a_short_run_warns_and_records_it():
    with pytest.warns(bmc.ConvergenceWarning, match="ESS of"):
        idata = sample_quietly(declare_model(), draws=30, chains=2)
    assert idata.posterior["sigma"].shape == (2, 30)
    assert idata.posterior.attrs["converged"] == 0


def test_the_seed_gives_the_same_draws_on_any_number_of_cores():
    one_core, two_cores, other_seed = (
        sample_quietly(declare_model(), seed, cores=n) for seed, n in ((1, 1), (1, 2), (2, 2))
    )
    xr.testing.assert_equal(one_core.posterior, two_cores.posterior)
    assert not one_core.posterior.equals(other_seed.posterior)


def test_large_values_by_row_are_stored_only_on_request():
    model = declare_model(4_000)
    assert "k" not in sample_quietly(model).posterior
    assert sample_quietly(model, var_names=["k"]).posterior["k"].shape == (4, 1_000, 4_000)


def test_progress_is_shown(capsys):
    bmc.sample(declare_model(), random_seed=1)
    assert "100%" in capsys.readouterr().err


def test_metropolis_step_is_scaled_at_the_mode():
    data = simulate_equation_4(30, psi=0, sigma=0.1).assign(x=lambda d: d.x * 1e6)
    model = bmc.epistemic_model(
        simulate_line, data, observed="y", priors={"k": pm.Flat.dist()}, noise=0.1
    )
    idata = sample_quietly(model, step=pm.Metropolis, cores=1)
    assert idata.posterior.attrs["method"] == "metropolis"
    assert_moments(
        idata.posterior["k"], data.x @ data.y / (data.x @ data.x), 0.1 / np.linalg.norm(data.x)
    )


def test_plain_pymc_model_matches_its_closed_form():
    with pm.Model(coords={"site": ["a", "b"]}) as model:
        pm.Binomial("hits", 20, pm.Beta("p", 1, 1, dims="site"), observed=[3, 12])
    assert_moments(
        sample_quietly(model).posterior["p"].sel(site="a"), 4 / 22, np.sqrt(4 * 18 / 22**2 / 23)
    )


def test_one_unmixed_element_among_thousands_is_detected():
    draws = np.random.default_rng(0).normal(size=(4, 500, 3_000))
    draws[2, :, 1_234] += 1
    assert diagnose_draws({"k": draws}, {"k"}).r_hat.value > 1.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "slice"}, "must be one of 'auto'"),
        ({"draw": 100}, "takes 'draw'"),
        ({"draws": 0}, "at least 1"),
        ({"var_names": ["c"]}, "var_names has 'c'"),
        ({"method": "dram", "step": pm.Metropolis}, "either"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sample_quietly(declare_model(), **options)


def test_single_draw_is_reported_as_unconverged():
    with pytest.warns(bmc.ConvergenceWarning):
        idata = sample_quietly(declare_model(), draws=1, chains=1)
    assert idata.posterior["sigma"].shape == (1, 1)


def test_known_population_can_store_only_its_new_value():
    params = {"k": bmc.Aleatory(1.0, 0.15)}
    data = {"shot": [0, 0, 1, 1], "x": [0.5, 1.0, 0.5, 1.0], "y": [0.6, 0.4, 0.65, 0.35]}
    model = bmc.calibration_model(
        lambda x, k: np.exp(-k * x),
        data,
        observed="y",
        experiment="shot",
        params=params,
        noise=0.05,
    )
    assert_moments(sample_quietly(model, var_names=["k_new"]).posterior["k_new"], 1, 0.15)
