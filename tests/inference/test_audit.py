"""The audit, on exact draws from which a known part of the posterior has been removed."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from reference import assert_moments, sample_quietly, simulate_grouped_data
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.analysis.checks.convergence import check_convergence
from bmc_pymc.inference import api
from bmc_pymc.inference.audit.auditor import audit_draws
from bmc_pymc.inference.draws import Draws
from bmc_pymc.inference.driver import SamplerRun
from bmc_pymc.inference.samplers.nutpie_adapter import run_chains
from bmc_pymc.inference.search.multistart import find_modes
from bmc_pymc.inference.search.result import SearchResult
from bmc_pymc.inference.targets.builder import build_target
from bmc_pymc.inference.targets.whitening import Whitening

DRAW_COUNT = 2_000
SECOND_MODE_WEIGHT = 0.3


def search_model(model):
    target = build_target(model)
    record = find_modes(target, np.random.default_rng(0), lambda count: None)
    return SearchResult.from_record(target, record)


def audit_points(search, points, seed=0, effective_size=DRAW_COUNT):
    target = search.target
    chains = points[:DRAW_COUNT].reshape(4, -1, target.dimension)
    draws = Draws.from_points(
        chains, {}, target.to_model_values, target.shared_dimension, DRAW_COUNT
    )
    rng = np.random.default_rng(seed)
    return audit_draws(search, draws, effective_size, None, rng, lambda count: None)


@pytest.fixture(scope="module")
def ridge_search():
    with pm.Model() as model:
        slope = pm.Normal("slope")
        pm.Normal("curve", slope**2, 0.03)
        pm.Normal("offsets", shape=6)
    return search_model(model)


def draw_ridge(seed):
    points = np.random.default_rng(seed).standard_normal((2 * DRAW_COUNT, 8))
    points[:, 1] = points[:, 0] ** 2 + 0.03 * points[:, 1]
    return points


def declare_two_modes():
    with pm.Model() as model:
        location = pm.Normal("location", 6, 10)
        log_weights = np.log([1 - SECOND_MODE_WEIGHT, SECOND_MODE_WEIGHT])
        logp = pm.logp(pm.Normal.dist([0.0, 12.0], 0.5), location) + log_weights
        pm.Potential("modes", pm.math.logsumexp(logp) - pm.logp(pm.Normal.dist(6, 10), location))
        pm.Normal("offset")
    return model


@pytest.fixture
def search_without_second_mode(monkeypatch):
    def find_first_mode(*arguments):
        record = find_modes(*arguments)
        return replace(record, modes=record.modes[:1])

    monkeypatch.setattr(api, "find_modes", find_first_mode)


def test_exact_draws_pass(ridge_search):
    for seed in range(10):
        audit = audit_points(ridge_search, draw_ridge(seed), seed)
        assert not audit.message
        assert audit.effective_size > 500


@pytest.mark.parametrize("seed", range(3))
def test_mass_of_a_truncated_curved_tail_is_found(ridge_search, seed):
    points = draw_ridge(seed)
    audit = audit_points(ridge_search, points[points[:, 0] < 2], seed)
    assert "found" in audit.message
    # About 100 effective points lie in the tail, so 0.01 is four standard errors.
    assert audit.excess_probability == pytest.approx(stats.norm.sf(2), abs=0.01)


def test_wrong_weights_of_known_modes_are_found():
    rng = np.random.default_rng(0)
    points = rng.normal(0, [0.5, 1], (DRAW_COUNT, 2))
    points[:, 0] += 12 * (rng.random(DRAW_COUNT) < SECOND_MODE_WEIGHT / 2)
    assert "in a separate mode" in audit_points(search_model(declare_two_modes()), points).message


def test_truncated_tail_of_a_hierarchy_is_found():
    def simulate_decay(x, k):
        return np.exp(-2 * k * x)

    data = simulate_grouped_data(simulate_decay, experiments=8, readings=4, sigma=0.03)
    params = {"k": bmc.Aleatory(pm.Normal.dist(0.5, 0.5), pm.LogNormal.dist(-1.5, 0.5))}
    search = search_model(
        bmc.calibration_model(
            simulate_decay, data, observed="y", params=params, experiment="shot", noise=0.03
        )
    )
    mode = search.modes[0]
    starts = search.draw_initial_points(4, np.random.default_rng(0))
    whitening = Whitening(mode.point, mode.covariance_factor)
    chains, _ = run_chains(
        search.target.function, whitening, starts, np.arange(4), 1, bool, draws=2_000, tune=300
    )
    points = np.concatenate(chains[:, ::3])
    assert not audit_points(search, points, effective_size=1_000).message
    truncated = points[points[:, 0] < np.quantile(points[:, 0], 0.92)]
    assert "upper tail of k_mu" in audit_points(search, truncated, effective_size=1_000).message


@pytest.mark.usefixtures("search_without_second_mode")
def test_sampling_continues_with_a_mode_that_the_audit_found(tmp_path, monkeypatch):
    model = declare_two_modes()
    idata = sample_quietly(model, checkpoint=tmp_path / "complete.db")
    variance = 0.5**2 + 12**2 * SECOND_MODE_WEIGHT * (1 - SECOND_MODE_WEIGHT)
    assert idata.posterior.attrs["method"] == "independence"
    assert_moments(idata.posterior["location"], 12 * SECOND_MODE_WEIGHT, np.sqrt(variance))
    assert "found no mass" in check_convergence(model, idata)[-1].advice

    apply_transition = SamplerRun.apply_transition

    def interrupt_second_sampler(run, transition):
        state = apply_transition(run, transition)
        if state.missed_mass:
            raise KeyboardInterrupt
        return state

    with monkeypatch.context() as patch:
        patch.setattr(SamplerRun, "apply_transition", interrupt_second_sampler)
        with pytest.raises(KeyboardInterrupt):
            sample_quietly(model, checkpoint=tmp_path / "interrupted.db")
    resumed = sample_quietly(model, checkpoint=tmp_path / "interrupted.db")
    xr.testing.assert_equal(resumed.posterior, idata.posterior)


@pytest.mark.usefixtures("search_without_second_mode")
@pytest.mark.parametrize("options", [{"draws": 1_000}, {"method": "nuts"}])
def test_run_that_cannot_reach_the_missed_mass_has_not_converged(options):
    model = declare_two_modes()
    with pytest.warns(bmc.ConvergenceWarning, match=r"importance sampling found \d\d\.\d%"):
        idata = sample_quietly(model, **options)
    assert not idata.posterior.attrs["converged"]
    assert not check_convergence(model, idata)[-1].passed


def test_gap_in_a_thin_ring_is_found_for_a_black_box():
    model = bmc.epistemic_model(
        lambda x, east, north: x * np.hypot(float(east), north),
        {"x": [1.0], "y": [2.0]},
        observed="y",
        priors=dict.fromkeys(["east", "north"], pm.Normal.dist(0, 2)),
        noise=0.05,
    )
    rng = np.random.default_rng(0)
    # The posterior's angle is uniform, so these draws omit a quarter of its mass.
    angles = rng.uniform(0.25 * np.pi, 1.75 * np.pi, DRAW_COUNT)
    points = (rng.normal(2, 0.05, DRAW_COUNT) * [np.cos(angles), np.sin(angles)]).T
    assert audit_points(search_model(model), points, effective_size=600).message


def add_mirrored_pair():
    """Add two variables whose posterior has equal modes at (2, 2) and (-2, -2)."""
    first = pm.Normal("first", 0, 2)
    second = pm.Normal("second", 0, 2)
    pm.Normal("pair", pm.math.stack([first * second, first - second]), 0.1, observed=[4.0, 0.0])


@pytest.mark.broad
def test_modes_beside_a_centered_hierarchy_get_their_weight():
    with pm.Model() as model:
        effects = pm.Normal("effects", 0, pm.HalfNormal("scale", 5), shape=6)
        pm.Normal("y", effects, 1.0, observed=[-6, -3, -1, 1, 4, 7])
        add_mirrored_pair()
    assert_moments((sample_quietly(model).posterior["first"] > 0).astype(float), 0.5, 0.5)


def test_unvisited_mode_is_reported_above_the_dimension_of_the_search():
    with pm.Model() as model:
        pm.Normal("offsets", shape=160)
        add_mirrored_pair()
    with pytest.warns(bmc.ConvergenceWarning, match="one of 2 separate modes"):
        idata = sample_quietly(model, draws=1_000)
    assert np.isnan(idata.posterior.attrs["search_unfound_mass"])
