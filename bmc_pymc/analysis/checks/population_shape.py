"""Check whether the fitted aleatory values are consistent with their declared family.

A group's score is its latent deviation from its parent, divided by the sd of its level. If the
model is correct, the scores of one joint posterior draw are independent standard normals, however
little the readings determine them. Posterior means are not, because they are shrunk.

Each test gives a standard normal statistic at each draw. Its mean over the draws is less noisy
than one draw's, and has a variance of at most 1, so a standard normal is a conservative reference.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import stats

from bmc_pymc.analysis.checks.family_advice import format_family_advice
from bmc_pymc.analysis.checks.finding import SIGNIFICANCE_LEVEL, Finding, format_p_value
from bmc_pymc.analysis.draws import add_fitted_unit_values, select_draws
from bmc_pymc.declarations.populations import Level, NormalPopulation, Population
from bmc_pymc.declarations.spread import MIN_DIVISOR
from bmc_pymc.declarations.table import Table
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.latent_values import compute_group_deviations
from bmc_pymc.model.population_draws import PopulationDraws

# The mean of a statistic over this many independent draws has a Monte Carlo error below 0.13.
_MAX_DRAW_COUNT = 64
# A large table gets fewer draws, so that draws times rows stays near `_MAX_VALUE_COUNT`. The tests
# are valid with any number of draws.
_MIN_DRAW_COUNT = 4
_MAX_VALUE_COUNT = 200_000
# The smallest samples for which each test's null distribution is accurate.
_MIN_GROUP_COUNT = 4
_MIN_SKEWNESS_GROUP_COUNT = 8
_MIN_KURTOSIS_GROUP_COUNT = 20
# The skewness test gets this many times another test's share of the significance level, because
# the usual alternatives to a normal population (lognormal, Weibull, gamma) differ mainly in skew.
_SKEWNESS_WEIGHT = 4.0
# Replaces the infinite score of a value that is rounded to a bound of its family's support.
_BOUND_SCORE = 8.0
# Probabilities are kept within these limits, so that their normal quantiles are finite.
_PROBABILITY_LIMITS = (1e-300, 1 - 1e-12)


@dataclass(frozen=True)
class _LevelScores:
    """The `scores` of one parameter at one level, over (draw, group).

    `values` holds the population's quantiles at the last draw's scores. Without nesting, they are
    that draw's fitted values.
    """

    population: Population
    level: Level
    scores: np.ndarray
    values: np.ndarray


class _TestResult(NamedTuple):
    """One hypothesis test. `weight` is its relative share of the significance level."""

    p_value: float
    failure_description: str
    weight: float = 1.0
    is_about_shape: bool = True


def check_population_shape(model: CalibrationModel, idata: xr.DataTree) -> list[Finding]:
    """Return a p-value for each aleatory parameter, at each level that has enough groups."""
    if not model.problem.roles.aleatory:
        return []
    samples = [
        sample
        for sample in _draw_level_scores(model, idata)
        if sample.scores.shape[1] >= _MIN_GROUP_COUNT and np.ptp(sample.scores, axis=1).all()
    ]
    if not samples:
        return [Finding.from_skip_reason("There are too few aleatory values to test their shape.")]
    return [_build_finding(model.problem.table, sample, len(samples)) for sample in samples]


def _draw_level_scores(model: CalibrationModel, idata: xr.DataTree) -> Iterator[_LevelScores]:
    """Yield the scores of each parameter, at each level at which it varies."""
    problem = model.problem
    table = problem.table
    draw_count = int(np.clip(_MAX_VALUE_COUNT // len(table), _MIN_DRAW_COUNT, _MAX_DRAW_COUNT))
    draws = select_draws(model, idata, draw_count)
    values = add_fitted_unit_values(model, draws, np.random.default_rng(0))
    joint = PopulationDraws.from_problem(problem, values, len(draws))
    outer_deviations = compute_group_deviations(model, values)
    for index, (name, population) in enumerate(problem.roles.aleatory.items()):
        marginal = joint.marginals[name]
        mean = joint.mean[:, index, None]
        total_sd = np.linalg.norm(joint.total_factor[:, index], axis=1, keepdims=True)
        latent = np.nan_to_num(
            marginal.to_latent(values[name]), posinf=_BOUND_SCORE, neginf=-_BOUND_SCORE
        )
        deviations = {level: array[:, index] for level, array in outer_deviations.items()}
        outer_sum = sum(
            array[:, table.get_group_index(level)] for level, array in deviations.items()
        )
        deviations[problem.roles.levels[-1]] = latent - mean - outer_sum
        for level in population.levels:
            sd = np.linalg.norm(joint.level_factors[level][:, index], axis=1, keepdims=True)
            scores = deviations[level] / sd.clip(MIN_DIVISOR)
            level_values = values[name][-1]
            if population.is_nested:
                last_draw = slice(len(draws) - 1, len(draws))
                (level_values,) = marginal.to_values((mean + total_sd * scores)[-1:], last_draw)
            yield _LevelScores(population, level, scores, level_values)


def _build_finding(table: Table, sample: _LevelScores, finding_count: int) -> Finding:
    """Combine the tests of one of `finding_count` samples by a weighted Bonferroni correction."""
    population = sample.population
    results = list(_run_tests(sample))
    total_weight = finding_count * sum(result.weight for result in results)
    strongest = min(results, key=lambda result: result.p_value / result.weight)
    p_value = min(1.0, strongest.p_value * total_weight / strongest.weight)
    variable = f"{population.name} by {sample.level}" if population.is_nested else population.name
    subject = f"The {sample.scores.shape[1]:,} values of {variable}"
    declared = population.describe_distribution()
    if p_value >= SIGNIFICANCE_LEVEL:
        advice = f"{subject} show no departure from {declared} ({format_p_value(p_value)})."
        return Finding(variable, p_value, True, advice)
    if not strongest.is_about_shape:
        remedy = "Give the population's known arguments priors, or widen its priors."
    elif sample.level != table.experiment:
        remedy = (
            "The deviations of an outer level are always normal on the population's latent scale. "
            "Check that group's data, and compare with a fit that omits it or changes `log`."
        )
    else:
        remedy = format_family_advice(population, sample.values)
    advice = (
        f"{subject} do not follow {declared} ({format_p_value(p_value)}). "
        f"{strongest.failure_description} {_describe_extreme_group(table, sample)} "
        f"Tail probabilities and tolerance limits depend on this distribution. {remedy}"
    )
    return Finding(variable, p_value, False, advice)


def _run_tests(sample: _LevelScores) -> Iterator[_TestResult]:
    """Yield the tests that the number of groups and the population's declaration allow."""
    scores = sample.scores
    group_count = scores.shape[1]
    yield _test_largest_outlier(scores)
    if group_count >= _MIN_SKEWNESS_GROUP_COUNT:
        yield _test_skewness(scores)
    if group_count >= _MIN_KURTOSIS_GROUP_COUNT:
        yield _test_kurtosis(scores)
    # A normal population adapts to the values' mean and sd if they are unknown. `prior_sensitivity`
    # reports a prior that prevents this.
    population = sample.population
    if not isinstance(population, NormalPopulation):
        yield _test_mean(scores)
        yield _test_spread(scores)
        return
    if isinstance(population.sources[population.mean_name], float):
        yield _test_mean(scores)
    if isinstance(population.sources[population.sd_names[sample.level]], float):
        yield _test_spread(scores)


def _compute_two_sided_p_value(statistics: np.ndarray) -> float:
    """Return the p-value of a standard normal statistic, given its value at each draw."""
    return float(2 * stats.norm.sf(abs(statistics.mean())))


def _to_normal_statistics(upper_tail_probabilities: np.ndarray) -> np.ndarray:
    return stats.norm.isf(np.clip(upper_tail_probabilities, *_PROBABILITY_LIMITS))


def _test_skewness(scores: np.ndarray) -> _TestResult:
    """Run D'Agostino's test."""
    skewness = stats.skew(scores, axis=1).mean()
    description = (
        f"Their normal scores have a skewness of {skewness:+.2f} where 0 is expected, so the "
        f"{'lower' if skewness < 0 else 'upper'} tail is longer than declared."
    )
    p_value = _compute_two_sided_p_value(stats.skewtest(scores, axis=1).statistic)
    return _TestResult(p_value, description, _SKEWNESS_WEIGHT)


def _test_kurtosis(scores: np.ndarray) -> _TestResult:
    """Run the test of Anscombe and Glynn."""
    kurtosis = stats.kurtosis(scores, axis=1).mean()
    cause = "the tails are heavier than declared"
    if kurtosis < 0:
        cause = "the tails are lighter than declared, or the values form clusters"
    description = (
        f"Their normal scores have an excess kurtosis of {kurtosis:+.2f} where 0 is expected, so "
        f"{cause}."
    )
    p_value = _compute_two_sided_p_value(stats.kurtosistest(scores, axis=1).statistic)
    return _TestResult(p_value, description)


def _test_largest_outlier(scores: np.ndarray) -> _TestResult:
    """Run Grubbs's test, in the form of the largest externally studentized score."""
    count = scores.shape[1]
    squares = (scores - scores.mean(axis=1, keepdims=True)) ** 2
    outlier_squares = squares.max(axis=1) * count / (count - 1)
    remaining_variance = (squares.sum(axis=1) - outlier_squares).clip(MIN_DIVISOR) / (count - 2)
    distances = np.sqrt(outlier_squares / remaining_variance)
    # The probability that at least one of `count` scores is this far from the others.
    p_values = stats.binom.sf(0, count, 2 * stats.t.sf(distances, count - 2))
    p_value = float(stats.norm.sf(_to_normal_statistics(p_values).mean()))
    return _TestResult(p_value, f"One lies {np.median(distances):.3g} sd from the others.")


def _test_mean(scores: np.ndarray) -> _TestResult:
    p_value = _compute_two_sided_p_value(scores.mean(axis=1) * np.sqrt(scores.shape[1]))
    description = f"Their normal scores have a mean of {scores.mean():+.2f} where 0 is expected."
    return _TestResult(p_value, description, is_about_shape=False)


def _test_spread(scores: np.ndarray) -> _TestResult:
    degrees_of_freedom = scores.shape[1] - 1
    variances = scores.var(axis=1, ddof=1)
    upper_tails = stats.chi2.sf(degrees_of_freedom * variances, degrees_of_freedom)
    p_value = _compute_two_sided_p_value(_to_normal_statistics(upper_tails))
    sd = np.sqrt(variances.mean())
    description = f"Their normal scores have an sd of {sd:.3g} where 1 is expected."
    return _TestResult(p_value, description, is_about_shape=False)


def _describe_extreme_group(table: Table, sample: _LevelScores) -> str:
    """Name the group with the largest absolute score, and the median of that largest score."""
    mean_scores = sample.scores.mean(axis=0)
    index = np.abs(mean_scores).argmax()
    labels = table.frame.index if sample.level is None else table.get_labels(sample.level)
    (label,) = labels[[index]].tolist()
    expected_score = stats.halfnorm.ppf(0.5 ** (1 / len(mean_scores)))
    return (
        f"The most extreme is {sample.level or 'row'} {label!r}, with a score of "
        f"{mean_scores[index]:+.1f} where about ±{expected_score:.1f} is expected."
    )
