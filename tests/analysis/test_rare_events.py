"""Tails from importance sampling, against closed forms and quadrature. Data are synthetic."""

import math

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from linear_problem import ALEATORY_SD, RUN_OPTIONS, LinearProblem
from rare_problems import PROBLEMS
from reference import MAX_STANDARD_ERRORS
from scipy import integrate, stats

import bmc_pymc as bmc
from bmc_pymc.analysis.margins.aleatory_sample import MixtureSource
from bmc_pymc.analysis.margins.draw_estimates import DrawEstimates
from bmc_pymc.analysis.margins.rare_events.estimation import RareEventSampler

pytestmark = pytest.mark.filterwarnings(
    "ignore:this margin of", "ignore:the mean probability", "error::RuntimeWarning"
)

BOUND_NAMES = ["lower", "median", "upper"]
LEVELS = [0.05, 0.5, 0.95]
STANDARD_NORMAL = bmc.Aleatory(0, 1)
# Options of `propagate`: the fewest posterior draws that give a 90% interval, with few runs each.
SMALL_RESULT = {"draws": 100, "aleatory_draws": 2}


@pytest.fixture(scope="module")
def problem():
    return LinearProblem()


def build_posterior(**draws):
    """Return a result whose posterior is one chain of the given `draws`."""
    variables = {
        name: (
            ["chain", "draw", *(f"{name}{axis}" for axis in range(1, values.ndim))],
            values[None],
        )
        for name, values in draws.items()
    }
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables)})


def assert_matches_draws(summary, expected_by_draw, rtol=0.12):
    """Compare the bounds with the quantiles of each draw's exact probability.

    The default `rtol` is four times the importance-sampling error of a bound, which is about 3%.
    """
    expected = np.quantile(expected_by_draw, LEVELS, method="weibull")
    np.testing.assert_allclose(summary[BOUND_NAMES].to_dataarray().squeeze(), expected, rtol=rtol)


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("product", "hidden flaw") else pytest.param(name, marks=pytest.mark.broad)
        for name in PROBLEMS
    ],
)
def test_known_probabilities_are_within_the_reported_error(problem, name):
    case = PROBLEMS[name]
    calls = []
    params = dict.fromkeys(case.input_names, STANDARD_NORMAL)
    result = problem.propagate(case.build_black_box(calls), params=params, **SMALL_RESULT)
    summary = bmc.exceedance(result, above=0, max_runs=500_000)
    error = summary["median_mcse"].item()
    assert error < 0.06 * case.probability
    assert abs(summary["median"].item() - case.probability) < MAX_STANDARD_ERRORS * error
    assert len(calls) < 150_000


def test_draws_share_their_runs_if_only_the_population_is_uncertain(problem):
    calls = []

    def compute_output(k):
        calls.append(None)
        return math.exp(k)

    result = problem.propagate(compute_output, draws=1_000, aleatory_draws=2)
    limit = problem.posterior.mean() + 6 * ALEATORY_SD
    summary = bmc.exceedance(result, above=math.exp(limit), max_runs=500_000)
    expected = stats.norm.sf(limit, problem.get_selected_means(result), ALEATORY_SD)
    assert_matches_draws(summary, expected)
    assert summary["mean"].item() == pytest.approx(expected.mean(), rel=0.12)
    assert summary.attrs["importance_sampling_runs"] < len(calls) < 50_000


def test_a_region_that_only_some_draws_have_is_found(problem):
    threshold = problem.posterior.ppf(0.8)
    result = problem.propagate(
        lambda k_mu, load, flaw: np.where((k_mu > threshold) & (flaw > 4.5), 10.0, load),
        params={"load": STANDARD_NORMAL, "flaw": STANDARD_NORMAL},
    )
    has_flaw_mode = problem.get_selected_means(result) > threshold
    expected = stats.norm.sf(5.5) + has_flaw_mode * stats.norm.sf(4.5)
    assert_matches_draws(bmc.exceedance(result, above=5.5), expected, rtol=0.25)


@pytest.mark.parametrize("side", ["upper", "lower"])
@pytest.mark.parametrize("function", [lambda k: np.exp(k), lambda k, k_mu: np.exp(k) + 0 * k_mu])
def test_tolerance_limit_matches_the_closed_form(problem, function, side):
    result = problem.propagate(function)
    limit = bmc.tolerance_limit(result, coverage=1 - 1e-9, side=side)
    sign = 1 if side == "upper" else -1
    mean = problem.compute_mean_quantiles(result)[1 + sign]
    # A 10% error in the tail probability moves the quantile by 0.016 sd.
    expected = mean + sign * ALEATORY_SD * stats.norm.isf(1e-9)
    assert np.log(limit.item()) == pytest.approx(expected, abs=0.04 * ALEATORY_SD)
    assert 0 < limit.attrs["mcse"] / limit.item() < 0.3 * problem.posterior.std()


def test_tolerance_limit_finds_a_step_and_stays_on_a_point_mass(problem):
    result = problem.propagate(
        lambda flaw: np.where(flaw > 5, 10.0, 1.0), params={"flaw": STANDARD_NORMAL}
    )
    assert bmc.tolerance_limit(result, coverage=1 - 1e-6).item() == 1
    assert bmc.tolerance_limit(result, coverage=1 - 1e-7).item() == 10


def test_pbox_resolves_both_tails_of_every_output(problem):
    result = problem.propagate(lambda k: np.exp(k) * np.array([1, 1.05]))
    at = np.exp(problem.posterior.mean() + ALEATORY_SD * np.array([-5.5, -5, 0, 4, 6]))
    box = bmc.pbox(result, at=at)
    means = problem.get_selected_means(result).values.reshape(-1, 1, 1) + np.log([1, 1.05])
    cdfs = stats.norm.cdf(np.log(at)[:, None], means, ALEATORY_SD)
    expected = np.quantile(cdfs, LEVELS, axis=0, method="weibull")
    actual = box[BOUND_NAMES].to_dataarray().values
    np.testing.assert_allclose(actual[:, :3], expected[:, :3], rtol=0.25)
    np.testing.assert_allclose(1 - actual[:, 3:], 1 - expected[:, 3:], rtol=0.25)
    assert (box["median_mcse"] > 0).all()


@pytest.mark.broad
def test_an_uncertain_weibull_population_matches_its_cdf():
    alpha = np.linspace(9, 11, 100)
    role = bmc.Aleatory.from_distribution(pm.Weibull, alpha=pm.Uniform.dist(7, 14), beta=400.0)
    model = bmc.calibration_model(
        lambda x, k: x * k, {"x": 1.0, "y": [380, 410]}, observed="y", params={"k": role}, noise=1
    )
    result = bmc.propagate(model, build_posterior(k_alpha=alpha), lambda k: k, **RUN_OPTIONS)
    assert_matches_draws(bmc.exceedance(result, below=100), stats.weibull_min.cdf(0.25, alpha))


@pytest.mark.parametrize("is_log", [False, pytest.param(True, marks=pytest.mark.broad)])
def test_a_reading_includes_each_draws_noise(is_log):
    sigma = np.linspace(0.2, 0.3, 100)
    model = bmc.calibration_model(
        lambda x, k: x + np.exp(k),
        {"x": 1.0, "y": [2.0, 2.1]},
        observed="y",
        params={"k": bmc.Aleatory(0.0, 0.2)},
        noise=bmc.Noise(pm.HalfNormal.dist(1), log=is_log),
    )
    result = bmc.predict(model, build_posterior(sigma=sigma), {"x": [1.0]}, random_seed=1)
    to_noise_scale = np.log if is_log else np.asarray

    def compute_tails(limit):
        def compute_density(k):
            tails = stats.norm.sf(to_noise_scale(limit), to_noise_scale(1 + np.exp(k)), sigma)
            return stats.norm.pdf(k, 0, 0.2) * tails

        k = np.linspace(-2, 2, 401)[:, None]
        return integrate.trapezoid(compute_density(k), k, axis=0)

    limit = 7.5 if is_log else 4.0
    assert_matches_draws(bmc.exceedance(result, "y", above=limit), compute_tails(limit))
    limit = bmc.tolerance_limit(result, "y", coverage=1 - 1e-7).item()
    assert np.quantile(compute_tails(limit), 0.95, method="weibull") == pytest.approx(
        1e-7, rel=0.15
    )


@pytest.mark.broad
def test_a_reading_with_student_t_noise_matches_quadrature():
    sigma = np.linspace(0.02, 0.03, 100)
    model = bmc.calibration_model(
        lambda x, k: x * np.exp(k),
        {"x": 1.0, "y": [1.0, 1.1]},
        observed="y",
        params={"k": bmc.Aleatory(0.0, 0.2)},
        noise=bmc.Noise(pm.HalfNormal.dist(1), nu=4),
    )
    result = bmc.predict(model, build_posterior(sigma=sigma), {"x": [1.0]}, random_seed=1)
    k = np.linspace(-2, 2, 4_001)[:, None]
    densities = stats.norm.pdf(k, 0, 0.2) * stats.t.sf(2.8, 4, np.exp(k), sigma)
    summary = bmc.exceedance(result, "y", above=2.8)
    assert_matches_draws(summary, integrate.trapezoid(densities, k, axis=0))


@pytest.mark.broad
def test_a_new_experiment_includes_every_level_and_its_discrepancy():
    means = np.linspace(-0.05, 0.05, 100)
    data = {"lab": [0, 0, 1, 1], "curve": [0, 1, 0, 1], "x": [1.0, 2, 1, 2], "y": [1.0, 2, 1, 2]}
    model = bmc.calibration_model(
        lambda x, k: x * np.exp(k),
        data,
        observed="y",
        experiment=["lab", "curve"],
        params={"k": bmc.Aleatory(pm.Normal.dist(), {"lab": 0.12, "curve": 0.16})},
        noise=0.15,
        discrepancy=bmc.Discrepancy("x", sigma=0.2, lengthscale=1.0),
    )
    result = bmc.predict(model, build_posterior(k_mu=means), {"x": [1.0]}, random_seed=1)
    # The two levels add to an sd of 0.2, and the noise and the discrepancy to 0.25.
    k = np.linspace(-2, 2, 401)[:, None]
    densities = stats.norm.pdf(k, means, 0.2) * stats.norm.sf(3, np.exp(k), 0.25)
    summary = bmc.exceedance(result, "y", above=3)
    assert_matches_draws(summary, integrate.trapezoid(densities, k, axis=0))
    assert "importance_sampling_runs" in summary.attrs
    assert "4 observed experiments" in summary.attrs["caveat"]


def test_rare_failed_runs_count_as_past_the_limit(problem):
    result = problem.propagate(
        lambda load: np.where(load < -5, np.nan, load), params={"load": STANDARD_NORMAL}
    )
    with pytest.warns(UserWarning, match=r"e-05% of the runs .* count as past the limit"):
        summary = bmc.exceedance(result, above=5)
    assert summary["median"].item() == pytest.approx(2 * stats.norm.sf(5), rel=0.12)
    with pytest.raises(ValueError, match="too many for it to exist"):
        bmc.tolerance_limit(result, coverage=1 - 1e-7)


def test_an_event_without_hits_is_refused(problem):
    result = problem.propagate(lambda k: np.sin(k))
    with pytest.raises(ValueError, match="importance sampling found a probability under 1e-13"):
        bmc.exceedance(result, above=1.5)


def test_a_slow_function_is_run_within_its_limit_and_after_a_warning(problem, monkeypatch):
    monkeypatch.setattr(MixtureSource, "measure_run_seconds", lambda _: 1.0)
    calls = []
    case = PROBLEMS["unequal modes"]
    params = dict.fromkeys(case.input_names, STANDARD_NORMAL)
    result = problem.propagate(case.build_black_box(calls), params=params, **SMALL_RESULT)
    with pytest.raises(ValueError, match="needs 30,000 runs, but this result allows 3,200"):
        bmc.exceedance(result, above=0)

    result = problem.propagate(
        case.build_black_box(calls), params=params, draws=100, aleatory_draws=20
    )
    calls.clear()
    with (
        pytest.warns(UserWarning, match="about 30,000 to 32,000 more times"),
        pytest.raises(ValueError, match="more than its limit of 32,000 runs"),
    ):
        bmc.exceedance(result, above=0)
    assert len(calls) <= 32_000


def test_a_seeded_result_does_not_depend_on_the_run_time(problem, monkeypatch):
    result = problem.propagate(lambda k: math.exp(k), **SMALL_RESULT)
    limit = math.exp(problem.posterior.mean() + 5 * ALEATORY_SD)
    monkeypatch.setattr(MixtureSource, "measure_run_seconds", lambda _: 1e-9)
    with pytest.raises(ValueError, match="allows 3,200; raise max_runs"):
        bmc.exceedance(result, above=limit)
    expected = bmc.exceedance(result, above=limit, max_runs=50_000)
    monkeypatch.setattr(MixtureSource, "measure_run_seconds", lambda _: 1.0)
    with pytest.warns(UserWarning, match="may take up to 833 minutes"):
        xr.testing.assert_identical(bmc.exceedance(result, above=limit, max_runs=50_000), expected)
    with pytest.raises(ValueError, match="max_runs must be a whole number of at least 1, not 0"):
        bmc.exceedance(result, above=limit, max_runs=0)


def test_a_thin_region_that_the_search_misses_is_not_omitted(problem, monkeypatch):
    # Importance sampling misses the region only for some seeds, so its result is replaced.
    def estimate_main_region(self, events):
        estimates = DrawEstimates.allocate_unresolved(100, len(LEVELS), len(events))
        estimates.values[:] = stats.norm.sf(5)
        estimates.is_resolved[:] = True
        return estimates

    monkeypatch.setattr(RareEventSampler, "estimate_events", estimate_main_region)
    half_width = 1.5e-3
    result = problem.propagate(
        lambda load, speed: np.where(np.abs(speed - 1) < half_width, 10.0, 0.0) + np.exp(load - 5),
        params={"load": STANDARD_NORMAL, "speed": STANDARD_NORMAL},
        draws=100,
    )
    expected = 2 * half_width * stats.norm.pdf(1) + stats.norm.sf(5)
    assert bmc.exceedance(result, above=1)["median"].item() == pytest.approx(expected, rel=0.12)


def test_shared_runs_reach_a_region_that_only_the_widest_draws_have():
    # The widest tenth of the draws has twice the pooled sd, so the region is at 11 pooled sds.
    sigma = np.where(np.arange(100) < 90, 1.0, 2.5)
    model = bmc.calibration_model(
        lambda x, k: x * k,
        {"x": 1.0, "y": [0.5, -1.0]},
        observed="y",
        params={"k": bmc.Aleatory(0.0, pm.HalfNormal.dist(2))},
        noise=0.1,
    )
    result = bmc.propagate(
        model,
        build_posterior(k_sigma=sigma),
        lambda k, load: np.where(k > 13, 10.0, load),
        params={"load": STANDARD_NORMAL},
        **RUN_OPTIONS,
    )
    expected = stats.norm.sf(6) + stats.norm.sf(13, 0, sigma)
    assert_matches_draws(bmc.exceedance(result, above=6), expected, rtol=0.25)


def test_a_margin_beyond_the_observed_experiments_names_the_family(problem):
    result = problem.propagate(lambda k: k)
    center = problem.posterior.mean()
    with pytest.warns(UserWarning, match="30 observed experiments.*population's family"):
        assert "caveat" in bmc.exceedance(result, above=center + 5 * ALEATORY_SD).attrs
    assert "caveat" in bmc.tolerance_limit(result, coverage=0.99).attrs
    assert "caveat" not in bmc.tolerance_limit(result, coverage=0.95).attrs
    declared = problem.propagate(lambda load: load, params={"load": STANDARD_NORMAL})
    assert "caveat" not in bmc.exceedance(declared, above=5).attrs


def test_the_error_of_a_bound_matches_its_scatter_over_posterior_samples():
    rng = np.random.default_rng(1)
    repeat_count = 200
    # Each output is an independent sample of 400 posterior draws, with no aleatory variation.
    draws = xr.DataArray(rng.normal(size=(1, 400, repeat_count)), dims=["chain", "draw", "repeat"])
    limits = bmc.tolerance_limit(draws)
    assert np.sqrt(np.mean(limits.attrs["mcse"] ** 2)) == pytest.approx(
        limits.std().item(), rel=MAX_STANDARD_ERRORS / np.sqrt(2 * repeat_count)
    )
