"""The references of the hard posteriors are accurate, and their check rejects wrong samples."""

import numpy as np
import pymc as pm
import pytest
from hard_posteriors import PROBLEMS
from hard_posteriors.epistemic import EpistemicProblem
from hard_posteriors.hierarchical import HierarchicalProblem
from hard_posteriors.judge import JUDGED_QUANTILE_LEVELS
from hard_posteriors.priors import HalfCauchy, HalfNormal, LogNormal, Normal, Uniform
from reference import compute_log_likelihood
from scipy.optimize import brentq

from bmc_pymc.backend.evaluation import evaluate_graphs

# The quadrature error allowed in a probability. It is two thirds of the standard error of the CDF
# at a 1% quantile of 4,000 independent draws.
QUADRATURE_TOLERANCE = 1e-3
SAMPLE_SHAPE = (4, 1_000)


def find_reference_quantile(problem, name, level):
    if name in problem.priors:
        limits = problem.priors[name].compute_quantile(np.array([1e-9, 1 - 1e-9]))
    else:
        limits = problem.aleatory_range
    return brentq(lambda value: problem.reference.cdfs[name](value) - level, *limits, xtol=1e-7)


def draw_prior_points(problem, point_count):
    unit_points = np.random.default_rng(0).random((point_count, len(problem.variable_names)))
    return problem.transform_prior(unit_points)


@pytest.mark.broad
@pytest.mark.parametrize("name", PROBLEMS)
def test_reference_is_stable_under_grid_refinement(name):
    problem = PROBLEMS[name]
    # No midpoint of the default grid is a midpoint of this one.
    refined = problem.compute_reference(resolution=1.2)
    assert refined.region_probabilities == pytest.approx(
        problem.reference.region_probabilities, abs=QUADRATURE_TOLERANCE
    )
    for variable_name, cdf in refined.cdfs.items():
        for level in JUDGED_QUANTILE_LEVELS:
            quantile = find_reference_quantile(problem, variable_name, level)
            assert cdf(quantile) == pytest.approx(level, abs=QUADRATURE_TOLERANCE), variable_name


@pytest.mark.parametrize(
    "name", [name for name, problem in PROBLEMS.items() if isinstance(problem, EpistemicProblem)]
)
def test_analytically_integrated_unknowns_enter_linearly(name):
    problem = PROBLEMS[name]
    first_point, second_point = (
        dict(zip(problem.variable_names, point, strict=True))
        for point in draw_prior_points(problem, 2)
    )
    # The two points differ only in the linear unknowns.
    second_point = first_point | {key: second_point[key] for key in problem.linear_names}
    midpoint = {key: (first_point[key] + second_point[key]) / 2 for key in first_point}
    expected = (problem.compute_outputs(first_point) + problem.compute_outputs(second_point)) / 2
    assert problem.compute_outputs(midpoint) == pytest.approx(expected)


@pytest.mark.parametrize(
    "prior",
    [Uniform(-1, 3), Normal(1, 2), LogNormal(2, 0.5), HalfNormal(2), HalfCauchy(3)],
    ids=str,
)
def test_prior_matches_its_pymc_distribution(prior):
    levels = np.array([0.01, 0.4, 0.99])
    quantiles = prior.compute_quantile(levels)
    [log_cdf] = evaluate_graphs([pm.logcdf(prior.build_distribution(), quantiles)], {})
    assert np.exp(log_cdf) == pytest.approx(levels)
    assert prior.compute_cdf(quantiles) == pytest.approx(levels)


@pytest.mark.broad
@pytest.mark.parametrize("is_black_box", [False, True], ids=["traced", "black-box"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_plain_log_likelihood_equals_that_of_the_model(name, is_black_box):
    problem = PROBLEMS[name]
    model = problem.build_model(is_black_box)
    assert ("black box" in str(model)) == is_black_box
    points = draw_prior_points(problem, 2)
    for point, expected in zip(points, problem.compute_log_likelihood(points), strict=True):
        values = dict(zip(problem.priors, point, strict=False))
        if isinstance(problem, HierarchicalProblem):
            values[problem.aleatory_name] = point[len(problem.priors) :]
        assert {rv.name for rv in model.free_RVs} == set(values)
        assert compute_log_likelihood(model, **values) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["ring", "saturation_tail", "population_funnel"])
def test_reference_agrees_with_importance_sampling_from_the_prior(name):
    problem = PROBLEMS[name]
    points = draw_prior_points(problem, 300_000)
    log_weights = np.concatenate(
        [problem.compute_log_likelihood(batch) for batch in np.array_split(points, 300)]
    )
    weights = np.exp(log_weights - log_weights.max())
    ess = weights.sum() ** 2 / np.sum(weights**2)
    sample = dict(zip(problem.variable_names, points.T, strict=True))
    assert problem.find_errors(sample, weights, ess) == []
    # These wrong weights correspond to the square root of the likelihood, and must be rejected.
    assert problem.find_errors(sample, np.sqrt(weights), ess)


def draw_exact_marginals(problem, level_ranges):
    """Return independent draws from the reference marginal of each judged variable, by name.

    `level_ranges` maps a name to the lowest and highest CDF value at which to truncate its draws.
    """
    rng = np.random.default_rng(0)
    draws = {name: np.zeros(SAMPLE_SHAPE) for name in problem.variable_names}
    for name, cdf in problem.reference.cdfs.items():
        limits = [find_reference_quantile(problem, name, level) for level in (1e-5, 1 - 1e-5)]
        grid = np.linspace(*limits, 2_000)
        levels = rng.uniform(*level_ranges.get(name, (0, 1)), SAMPLE_SHAPE)
        draws[name] = np.interp(levels, cdf(grid), grid)
    return draws


def test_exact_draws_are_accepted():
    problem = PROBLEMS["polarity_30d"]
    assert problem.find_errors(draw_exact_marginals(problem, {})) == []


@pytest.mark.parametrize(("level_range", "level"), [((0.02, 1), "1%"), ((0, 0.98), "99%")])
def test_truncated_tail_is_rejected(level_range, level):
    problem = PROBLEMS["polarity_30d"]
    [message] = problem.find_errors(draw_exact_marginals(problem, {"load_14": level_range}))
    assert message.startswith(f"the {level} quantile of load_14")


def test_wrong_mode_weight_is_rejected():
    problem = PROBLEMS["polarity_30d"]
    draws = draw_exact_marginals(problem, {})
    weights = np.where(draws["coupling"] < 0, 1.5, 1.0)
    messages = problem.find_errors(draws, weights, ess=2_000)
    assert any(message.startswith("the region 'negative coupling'") for message in messages)


def test_tolerance_follows_the_effective_sample_size():
    problem = PROBLEMS["polarity_30d"]
    draws = draw_exact_marginals(problem, {})
    repeated_draws = {
        name: np.repeat(values[:, :100], 40, axis=1) for name, values in draws.items()
    }
    assert problem.find_errors(repeated_draws) == []
    assert problem.find_errors(repeated_draws, ess=16_000)
