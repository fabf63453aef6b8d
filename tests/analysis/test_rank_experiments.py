"""`rank_experiments`, against closed forms and nested Monte Carlo. All data are synthetic."""

import re
import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from design_problems import (
    DRAW_COUNT,
    NonlinearProblem,
    build_candidates,
    build_result,
    compute_linear_gain,
    declare_model,
    draw_normals,
)
from reference import MAX_STANDARD_ERRORS, compute_gp_covariance, make_black_box
from scenarios import Scenario, TwoOutputScenario, VectorScenario
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs

NOISE_SD = 0.1
PRIOR = pm.Normal.dist(0, 1)
NORMALS = draw_normals(3)


def rank_by_label(model, idata, candidates, quantity=None, **options):
    ranking = bmc.rank_experiments(model, idata, candidates, quantity, random_seed=1, **options)
    return ranking.sort_index()


def assert_gains(ranking, expected, relative_tolerance=0.05, reference_error=0.0):
    """Assert that the gains are accurate, and that their standard errors cover their errors."""
    errors = np.abs(ranking["information_gain"].to_numpy() - expected)
    allowance = MAX_STANDARD_ERRORS * np.asarray(reference_error) + 1e-12
    np.testing.assert_array_less(errors, relative_tolerance * np.asarray(expected) + allowance)
    standard_errors = np.hypot(ranking["standard_error"].to_numpy(), reference_error)
    np.testing.assert_array_less(errors, MAX_STANDARD_ERRORS * standard_errors + 1e-12)


def draw_prior_result(model, draw_count=128):
    """Return a result whose posterior holds draws of the model's prior."""
    rng = np.random.default_rng(0)
    variables = [rv for rv in model.unobserved_RVs if rv.name in model.declared_names]
    draws = [evaluate_graphs(variables, rng=rng) for _ in range(draw_count)]
    arrays = {}
    for variable, values in zip(variables, zip(*draws, strict=True), strict=True):
        dims = model.named_vars_to_dims.get(variable.name, ())
        coords = {dim: list(model.coords[dim]) for dim in dims}
        arrays[variable.name] = xr.DataArray(np.array([values]), coords, ("chain", "draw", *dims))
    return xr.DataTree.from_dict({"posterior": xr.Dataset(arrays)})


@pytest.fixture(scope="module")
def line_fit():
    """The model y = a x, with a standard normal posterior of a."""
    model = declare_model(lambda x, a: a * x, {"a": PRIOR}, noise=NOISE_SD)
    return model, build_result(a=NORMALS[0])


def test_linear_gaussian_gains_match_the_closed_form_from_0_to_14_nats():
    params = dict.fromkeys("abc", PRIOR)
    model = declare_model(lambda x, a, b, c: a * x + b * x**2 + c * x**3, params, noise=NOISE_SD)
    designs = [[0], [0.02], [0.1], [0.3], [1], [5], [50], [0.5, 1, 2], np.linspace(0, 1, 10)]
    idata = build_result(**dict(zip("abc", NORMALS, strict=True)))
    ranking = rank_by_label(model, idata, build_candidates(designs), lambda a: a)

    matrices = [np.array(x, dtype=float)[:, None] ** [1, 2, 3] / NOISE_SD for x in designs]
    assert_gains(ranking, [compute_linear_gain(X @ X.T, np.eye(len(X))) for X in matrices])
    expected = [1 - np.linalg.inv(np.eye(3) + X.T @ X)[0, 0] for X in matrices]
    np.testing.assert_allclose(ranking["variance_reduction"], expected, rtol=0.05, atol=0.01)


def test_gain_spread_over_ten_unknowns_matches_the_closed_form():
    params = {"a": pm.Normal.dist(0, 1, shape=10)}
    model = declare_model(
        lambda x, a: sum(a[i] * np.cos(i * x) for i in range(10)) / (1 + x // 10), params, noise=1.0
    )
    draws = draw_normals(10).T.reshape(4, -1, 10)
    (dim,) = model.named_vars_to_dims["a"]
    posterior = xr.Dataset({"a": (("chain", "draw", dim), draws)}, {dim: list(model.coords[dim])})
    designs = [np.linspace(0, 3, 10) + 4 * np.pi * period for period in (0, 1, 2, 5)]
    idata = xr.DataTree.from_dict({"posterior": posterior})
    ranking = rank_by_label(model, idata, build_candidates(designs))
    matrices = [np.cos(np.outer(x, range(10))) / (1 + x[:, None] // 10) for x in designs]
    assert_gains(ranking, [compute_linear_gain(X @ X.T, np.eye(10)) for X in matrices])


@pytest.mark.parametrize("kernel", ["matern32", "matern52", "expquad"])
def test_aleatory_values_nuisance_values_and_discrepancy_are_integrated_out(kernel):
    params = {"a": PRIOR, "k": bmc.Aleatory(PRIOR, 0.5), "c": bmc.Nuisance(pm.Normal.dist(0, 0.3))}
    model = declare_model(
        lambda x, a, k, c: a * x**2 + k * x + c,
        params,
        noise=NOISE_SD,
        discrepancy=bmc.Discrepancy("x", 0.2, 1.5, kernel),
    )
    idata = build_result(a=NORMALS[0], k_mu=0.2 * NORMALS[1], c=NORMALS[2])
    idata["posterior"]["c"] = idata["posterior"]["c"].expand_dims(shot=[0, 1], axis=2)
    designs = [np.array([0.3]), np.linspace(0, 1, 4), np.linspace(-8, 8, 6)]
    ranking = rank_by_label(model, idata, build_candidates(designs))

    expected = []
    for x in designs:
        signal = np.outer(x**2, x**2) + 0.2**2 * np.outer(x, x)
        errors = 0.5**2 * np.outer(x, x) + 0.3**2 + NOISE_SD**2 * np.eye(len(x))
        errors += compute_gp_covariance(kernel, x[:, None], 0.2, 1.5)
        expected.append(compute_linear_gain(signal, errors))
    assert_gains(ranking, expected)


@pytest.mark.broad
def test_shared_discrepancy_is_epistemic():
    discrepancy = bmc.Discrepancy("x", 0.5, 1.0, shared=True)
    model = declare_model(lambda x, a: a * x, {"a": PRIOR}, noise=NOISE_SD, discrepancy=discrepancy)
    x = np.array([0.5, 1.0, 0.5, 1.0, 3.0])  # The last value is the candidate's.
    prior = np.outer(x, x) + compute_gp_covariance("matern52", x[:, None], 0.5, 1.0)
    precision = np.linalg.inv(prior[:4, :4] + NOISE_SD**2 * np.eye(4))
    a_sd = np.sqrt(1 - x[:4] @ precision @ x[:4])
    variance = prior[4, 4] - prior[4, :4] @ precision @ prior[4, :4]
    ranking = rank_by_label(model, build_result(a=a_sd * NORMALS[0]), {"x": [3.0]})
    assert_gains(ranking, [np.log1p(variance / NOISE_SD**2) / 2])


def test_gain_above_the_log_draw_count_is_accurate_for_a_non_gaussian_posterior(line_fit):
    model, _ = line_fit
    candidates = {"x": [1e4]}
    noise_entropy = stats.norm(0, NOISE_SD / 1e4).entropy()
    bimodal = NORMALS[0] + 20 * np.sign(NORMALS[1])
    ranking = rank_by_label(model, build_result(a=bimodal), candidates)
    assert_gains(ranking, [stats.norm.entropy() + np.log(2) - noise_entropy], 0.02)
    ranking = rank_by_label(model, build_result(a=np.exp(NORMALS[0])), candidates)
    assert_gains(ranking, [stats.lognorm(1).entropy() - noise_entropy], 0.02)


def test_repeated_draws_do_not_limit_the_gain(line_fit):
    model, _ = line_fit
    draws = NORMALS[0, : DRAW_COUNT // 20].repeat(20)
    ranking = rank_by_label(model, build_result(a=draws), {"x": [100.0]})
    assert_gains(ranking, [np.log(100 / NOISE_SD)])


@pytest.mark.filterwarnings("ignore:the gains of the candidates")
@pytest.mark.parametrize("noise_sd", [1e-2, 1e-6])
def test_standard_error_covers_the_gain_on_a_thin_curved_manifold(noise_sd):
    model = declare_model(lambda x, a: np.cos(a + x), {"a": PRIOR}, noise=noise_sd)
    candidates = build_candidates([[0, np.pi / 2]])
    ranking = rank_by_label(model, build_result(a=NORMALS[0]), candidates)
    # The outputs lie on the unit circle, at the angle a.
    expected = -np.log(noise_sd)
    assert abs(ranking["information_gain"].item() - expected) < 2 * ranking["standard_error"].item()


def test_large_gain_with_a_nonlinear_aleatory_parameter():
    params = {"a": PRIOR, "k": bmc.Aleatory(PRIOR, 0.5)}
    model = declare_model(lambda x, a, k: a * x + np.exp(k), params, noise=0.005)
    idata = build_result(a=NORMALS[0], k_mu=0.3 * NORMALS[1])
    ranking = rank_by_label(model, idata, build_candidates([[-0.01, 0.01], [-1, 1]]))
    # The sum of the two readings gives k almost exactly, and their difference informs a.
    signal_to_noise = 2 * (np.array([0.01, 1]) / 0.005) ** 2
    assert_gains(ranking, (np.log1p(signal_to_noise) + np.log1p((0.3 / 0.5) ** 2)) / 2)


def test_large_gain_with_student_t_noise_and_an_aleatory_parameter():
    params = {"a": PRIOR, "k": bmc.Aleatory(0.0, 0.001)}
    model = declare_model(lambda x, a, k: a * x + k, params, noise=bmc.Noise(NOISE_SD, nu=3.0))
    ranking = rank_by_label(model, build_result(a=NORMALS[0]), {"x": [100.0]})
    assert_gains(ranking, [stats.norm(0, 100).entropy() - stats.t(3, 0, NOISE_SD).entropy()])


def compute_decay(x, k):
    return np.exp(-k * x)


@pytest.mark.broad
@pytest.mark.parametrize(
    "options",
    [
        {"function": compute_decay, "noise_sd": 0.02},
        {"function": compute_decay, "noise_sd": 0.3, "mu_sd": 0.6},
        {"function": compute_decay, "noise_sd": 0.1, "nu": 3.0},
        {"function": lambda x, k: x * k**2, "noise_sd": 0.05, "mu_sd": 0.3},
    ],
    ids=["precise", "noisy", "student", "two modes"],
)
def test_nonlinear_aleatory_model_matches_nested_monte_carlo(options):
    problem = NonlinearProblem(**options)
    x = [0.5, 1, 2]
    ranking = rank_by_label(problem.model, problem.idata, build_candidates([x]), lambda k: k)
    gain, standard_error, variance_reduction = problem.compute_nested_monte_carlo(x)
    assert_gains(ranking, [gain], reference_error=standard_error)
    assert ranking["variance_reduction"].item() == pytest.approx(variance_reduction, rel=0.15)


def test_counts_match_a_sum_over_their_values():
    noise = bmc.Likelihood(lambda eta: pm.Poisson.dist(eta))
    model = declare_model(lambda x, a: x * np.exp(a), {"a": PRIOR}, noise=noise)
    exposures = [1.0, 30.0, 1e7]
    ranking = rank_by_label(model, build_result(a=0.3 * NORMALS[0]), {"x": exposures})
    expected = []
    for exposure in exposures[:2]:
        pmf = stats.poisson.pmf(np.arange(200)[:, None], exposure * np.exp(0.3 * NORMALS[0]))
        expected.append(stats.entropy(pmf.mean(axis=1)) - stats.entropy(pmf).mean())
    # For a large count n, the logarithm of the rate is measured with the variance 1 / n.
    assert_gains(ranking, [*expected, np.log(0.3**2 * exposures[2]) / 2], 0.08)


def test_new_group_teaches_more_about_the_population_than_a_fitted_one():
    data = {"lab": [0, 0, 1, 1], "shot": [0, 1, 0, 1], "y": [1.0, 2.0, 1.0, 2.0]}
    params = {"k": bmc.Aleatory(pm.Normal.dist(0, 100), {"lab": 1.0, "shot": 0.5})}
    model = bmc.calibration_model(
        lambda k: k, data, observed="y", experiment=["lab", "shot"], params=params, noise=NOISE_SD
    )
    # This is the exact posterior of k_mu and the two labs' values, about its mean.
    shot_variance = 0.5**2 + NOISE_SD**2
    lab_precision = 1 + 2 / shot_variance
    covariance = np.linalg.inv([[2, -1, -1], [-1, lab_precision, 0], [-1, 0, lab_precision]])
    mu, *labs = np.linalg.cholesky(covariance) @ NORMALS
    idata = build_result(k_mu=mu)
    lab_values = np.transpose(labs).reshape(4, -1, 2)
    (score_name,) = model.problem.roles.score_names
    scores = lab_values - mu.reshape(4, -1, 1)
    idata["posterior"][score_name] = xr.DataArray(scores, {"lab": [0, 1]}, ("chain", "draw", "lab"))
    ranking = rank_by_label(model, idata, {"lab": [0, 7], "shot": [5, 5]})

    explained = covariance[0, 1] ** 2 / covariance[0, 0]
    fitted_gain = -np.log1p(-explained / (covariance[1, 1] + shot_variance)) / 2
    assert ranking.index.tolist() == ["0/5", "7/5"]
    assert_gains(ranking, [fitted_gain, np.log1p(covariance[0, 0] / (1 + shot_variance)) / 2])


def test_several_observed_columns_add_their_information():
    data = {"x": [1.0, 2.0], "y": [1.0, 2.0], "z": [1.0, 2.0]}
    model = bmc.calibration_model(
        lambda x, a, b: {"y": a * x, "z": b * x},
        data,
        observed=["y", "z"],
        params={"a": PRIOR, "b": PRIOR},
        noise={"y": 1.0, "z": 0.5},
    )
    candidates = pd.DataFrame({"x": [0.5, 2.0]}, index=["low", "high"])
    ranking = rank_by_label(model, build_result(a=NORMALS[0], b=NORMALS[1]), candidates)
    x = candidates["x"][ranking.index].to_numpy()
    assert_gains(ranking, (np.log1p(x**2) + np.log1p(4 * x**2)) / 2)


def test_each_observed_column_has_its_own_discrepancy():
    data = {"shot": [0, 1], "x": [1.0, 2.0], "y": [1.0, 2.0], "z": [1.0, 2.0]}
    model = bmc.calibration_model(
        lambda x, a: {"y": a * x, "z": a * x},
        data,
        observed=["y", "z"],
        experiment="shot",
        params={"a": PRIOR},
        noise=NOISE_SD,
        discrepancy=bmc.Discrepancy("x", {"y": 1.0, "z": 0.5}, 1.0),
    )
    ranking = rank_by_label(model, build_result(a=NORMALS[0]), {"x": [1.0]})
    precision = 1 / (1 + NOISE_SD**2) + 1 / (0.5**2 + NOISE_SD**2)
    assert_gains(ranking, [np.log1p(precision) / 2])


@pytest.mark.broad
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "scenario",
    [
        Scenario("by row", "relative"),
        Scenario("lognormal", "x_error", "two columns", family="log"),
        Scenario("copula", "by", family="student", censoring="censored"),
        Scenario("nested family", "unknown", "orthogonal"),
        Scenario("nested", family="weibull"),
        Scenario("horseshoe", "column", simulator="dict"),
        Scenario("hierarchical", simulator="vectorized"),
        Scenario("nonlinear", "unknown", "shared", simulator="emulator"),
        TwoOutputScenario("by row"),
        VectorScenario("shared nuisance"),
    ],
    ids=str,
)
def test_each_kind_of_model_ranks_its_own_table(scenario):
    model = scenario.declare_model(np.random.default_rng(0).uniform(1, 2, len(scenario.table)))
    table = getattr(scenario, "wide_table", scenario.table)
    candidates = table[table["shot"] < 2].head(4)
    ranking = bmc.rank_experiments(model, draw_prior_result(model), candidates, random_seed=1)
    assert len(ranking) == (4 if scenario.role == "by row" else 2)
    assert (ranking > 0).all(axis=None) and np.isfinite(ranking).all(axis=None)
    assert ranking["information_gain"].is_monotonic_decreasing


@pytest.mark.broad
def test_black_box_states_its_calls_first_and_matches_the_traced_gain():
    events = []

    def record_call(x, k):
        events.append("call")
        return compute_decay(x, k)

    problem = NonlinearProblem(record_call, 0.02, wrap=make_black_box)
    traced = NonlinearProblem(compute_decay, 0.02)
    candidates = build_candidates([[0.5, 1]])
    events.clear()
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: events.append(str(message))
        ranking = rank_by_label(problem.model, problem.idata, candidates, draws=400)
    stated_count = re.search(r"up to about ([\d,]+) calls", events[0])[1]
    assert events.count("call") <= int(stated_count.replace(",", ""))
    expected = rank_by_label(traced.model, traced.idata, candidates)
    error = ranking["information_gain"].item() - expected["information_gain"].item()
    assert abs(error) < MAX_STANDARD_ERRORS * ranking["standard_error"].item()


def test_each_row_is_a_candidate_without_the_experiment_column(line_fit):
    ranking = bmc.rank_experiments(*line_fit, {"x": [0.1, 0.3, 0.1]}, random_seed=1)
    assert ranking.index.tolist() == [1, 0, 2]
    assert ranking.columns.tolist() == ["information_gain", "standard_error"]
    assert ranking.loc[0].equals(ranking.loc[2])


def test_failed_runs_are_reported():
    model = declare_model(lambda x, a: np.sqrt(x + a), {"a": pm.HalfNormal.dist()}, noise=NOISE_SD)
    idata = build_result(a=np.abs(NORMALS[0]))
    with pytest.warns(UserWarning, match="NaN or infinity in up to 100.0% .* candidates 0, 1"):
        ranking = rank_by_label(model, idata, {"x": [-100.0, -0.1, 1.0]})
    assert ranking["information_gain"].isna().tolist() == [True, False, False]


def test_cut_of_a_shared_variable_is_reported(line_fit):
    model, idata = line_fit
    idata = idata.copy()
    idata["posterior"].attrs["cut"] = "a"
    with pytest.warns(UserWarning, match="information about 'a', which the cut would discard"):
        bmc.rank_experiments(model, idata, {"x": [0.1]})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"candidates": {"z": [1.0]}}, ValueError, "no column 'x'"),
        ({"candidates": {"x": [np.nan]}}, ValueError, "missing values"),
        ({"candidates": {"x": []}}, ValueError, "empty"),
        ({"draws": 20}, ValueError, "at least 64 posterior draws"),
        ({"quantity": "a"}, TypeError, "must be a function"),
        ({"quantity": lambda a: [a, a]}, ValueError, "must return one number"),
        ({"quantity": lambda a: 0 * a}, ValueError, "no epistemic variance"),
        ({"quantity": lambda a: np.log(a)}, ValueError, "must be finite"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_invalid_arguments_raise(line_fit, options, error, message):
    with pytest.raises(error, match=message):
        bmc.rank_experiments(*line_fit, **({"candidates": {"x": [1.0]}} | options))


@pytest.mark.parametrize(
    ("noise", "message"),
    [(bmc.Noise(cov=np.eye(4)), r"Noise\(cov=...\)"), (bmc.Noise(by="shot"), "has none for 9")],
)
def test_noise_without_a_value_for_new_readings_is_refused(noise, message):
    model = declare_model(lambda x, a: a * x, {"a": PRIOR}, noise=noise)
    with pytest.raises(ValueError, match=message):
        bmc.rank_experiments(model, draw_prior_result(model), {"shot": [9], "x": [1.0]})


def test_plot_shows_the_best_candidates_first(line_fit):
    ranking = bmc.rank_experiments(*line_fit, {"x": [0.01, 0.03]}, lambda a: a, random_seed=1)
    gain_axes, variance_axes = bmc.plots.ranking(ranking).axes
    assert [label.get_text() for label in gain_axes.get_yticklabels()] == ["1", "0"]
    assert gain_axes.yaxis_inverted()
    widths = [bar.get_width() for bar in variance_axes.patches]
    assert widths == ranking["variance_reduction"].tolist()
    with pytest.raises(TypeError, match="must be a result of"):
        bmc.plots.ranking(ranking["information_gain"])
