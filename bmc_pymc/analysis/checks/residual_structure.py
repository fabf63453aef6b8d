"""Check whether the residuals are consistent with the declared noise."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from bmc_pymc.analysis.checks.finding import SIGNIFICANCE_LEVEL, Finding, format_p_value
from bmc_pymc.analysis.checks.lack_of_fit import build_polynomials, run_trend_tests
from bmc_pymc.analysis.checks.linearized_model import MIN_DEGREES_OF_FREEDOM, LinearizedModel
from bmc_pymc.model.problem import Problem

# A quadratic detects scatter that grows, shrinks or peaks along an input.
_SCATTER_DEGREE = 2
# The advice compares the scatter in this many ranges of an input, the fewest that show a peak.
_SCATTER_RANGE_COUNT = 3
_MODEL_ERROR_ADVICE = (
    "The simulator has a systematic error, so the parameters may be biased and their intervals too "
    "narrow."
)
_DISCREPANCY_ADVICE = (
    "The simulator has a systematic error that the discrepancy does not describe, so the "
    "parameters may be biased. If the error is the same in all experiments, use shared=True. "
    "Otherwise widen the discrepancy's priors."
)

# A row that alone determines a parameter has a residual of variance zero, which this replaces.
_MIN_RESIDUAL_VARIANCE = 1e-6


class _TestResult(NamedTuple):
    """One hypothesis test. `p_value` is NaN if the data do not allow the test.

    `effect` is a sentence without its period, which gives the kind and the size of a failure.
    """

    variable: str
    p_value: float
    effect: str
    remedy: str


def check_residual_structure(linearized: LinearizedModel) -> list[Finding]:
    """Return the smallest Bonferroni-corrected p-value of the tests on each column."""
    if linearized.degrees_of_freedom < MIN_DEGREES_OF_FREEDOM:
        return [Finding.from_skip_reason("There are too few readings to test.")]
    with np.errstate(all="ignore"):
        results = [result for result in _run_tests(linearized) if np.isfinite(result.p_value)]
    results = [
        result._replace(p_value=min(1.0, result.p_value * len(results))) for result in results
    ]
    findings = []
    for variable in dict.fromkeys(result.variable for result in results):
        variable_results = [result for result in results if result.variable == variable]
        p_value = min(result.p_value for result in variable_results)
        failures = [result for result in variable_results if result.p_value < SIGNIFICANCE_LEVEL]
        if failures:
            first = failures[0]
            advice = f"{first.effect} ({format_p_value(first.p_value)}). {first.remedy}"
        else:
            advice = (
                f"The residuals are consistent with the declared noise ({format_p_value(p_value)})."
            )
        findings.append(Finding(variable, p_value, not failures, advice))
    return findings


def _run_tests(linearized: LinearizedModel) -> Iterator[_TestResult]:
    """Yield each column's tests in the order in which their causes should be repaired."""
    problem = linearized.problem
    table = problem.table
    leverages = (linearized.whitened_basis**2).sum(axis=0)
    standardized = linearized.whitened_residual / np.sqrt(
        (1 - leverages).clip(_MIN_RESIDUAL_VARIANCE)
    )
    for name, column in problem.mean_input_columns.items():
        _, ranks = np.unique(column, return_inverse=True)
        if ranks.max() > 0:
            yield from _test_input_column(linearized, standardized, name, ranks)
    if table.experiment is not None and len(table.experiments) > 1:
        yield _test_offsets(linearized, table.experiment)
    for observed, rows in _split_rows_by_output(problem).items():
        yield _test_residual_magnitude(linearized, observed, rows)
    yield _test_largest_outlier(linearized, standardized)


def _split_rows_by_output(problem: Problem) -> dict[str, np.ndarray]:
    """Return the row indices of each observed column that has readings."""
    names = problem.declaration.observed_names
    output_index = problem.output_index
    return {
        names[index]: np.flatnonzero(output_index == index) for index in np.unique(output_index)
    }


def _describe_residuals(problem: Problem, observed: str) -> str:
    """Return the subject of a sentence, which names the column if the model has several."""
    return f"The residuals of {observed}" if problem.declaration.outputs else "The residuals"


def _test_input_column(
    linearized: LinearizedModel, standardized: np.ndarray, name: str, ranks: np.ndarray
) -> Iterator[_TestResult]:
    """Test for a trend, autocorrelation and changing variance along the column's dense `ranks`."""
    problem = linearized.problem
    remedy = _format_model_error_advice(problem)
    for trend in run_trend_tests(linearized, ranks):
        scatter_level = problem.table.experiment if trend.is_between_units else "reading"
        effect = (
            f"The residuals follow a curve along {name}, whose rms size is {trend.size:.2g} times "
            f"the scatter by {scatter_level}"
        )
        yield _TestResult(name, trend.p_value, effect, remedy)
    yield _test_autocorrelation(linearized, name, ranks)
    for observed, rows in _split_rows_by_output(problem).items():
        _, output_ranks = np.unique(ranks[rows], return_inverse=True)
        degrees_of_freedom = min(len(rows), linearized.degrees_of_freedom)
        if output_ranks.max() == 0 or degrees_of_freedom < MIN_DEGREES_OF_FREEDOM:
            continue
        polynomials = build_polynomials(output_ranks, _SCATTER_DEGREE, degrees_of_freedom)
        p_value = _compute_heteroscedasticity_p_value(standardized[rows], polynomials.T)
        effect = (
            f"The scatter changes along {name}. {_describe_residuals(problem, observed)} are "
            f"{_compute_scatter_ratio(standardized[rows], output_ranks):.2f} times as large in one "
            "part of its range as in another"
        )
        remedy = f"See hidden_aleatory, or describe it with {_format_scatter_options(problem)}."
        yield _TestResult(name, p_value, effect, remedy)


def _format_model_error_advice(problem: Problem) -> str:
    if problem.discrepancy:
        return _DISCREPANCY_ADVICE
    restriction = "restrict the data to the range where it is valid"
    if problem.allows_discrepancy:
        return f"{_MODEL_ERROR_ADVICE} Improve it, {restriction}, or add a discrepancy."
    return f"{_MODEL_ERROR_ADVICE} Improve it, or {restriction}."


def _has_additive_noise(problem: Problem) -> bool:
    """Return whether the noise is Gaussian or Student-t, on the readings or their logarithms."""
    return problem.noise.is_student_t or problem.observation_model.get_gaussian_form() is not None


def _format_scatter_options(problem: Problem) -> str:
    """List the ways to declare unequal scatter that the model's other options allow."""
    if not _has_additive_noise(problem):
        return "a parameter of the observation model that depends on that column"
    options = ["a column of standard deviations"]
    if not problem.noise.is_log:
        options.append("bmc.Noise(relative=...)")
    options.append("bmc.Noise(by=...)")
    return " or ".join(options)


def _format_outlier_advice(problem: Problem) -> str:
    """Return the advice on heavier tails that the model's other options allow."""
    if problem.noise.is_student_t:
        return "If outliers are expected, lower `nu` or give it a prior."
    if not _has_additive_noise(problem):
        return "If outliers are expected, use a distribution with heavier tails."
    advice = "If outliers are expected, use heavier tails, such as those of bmc.Noise(nu=...)."
    if problem.discrepancy or not problem.observation_model.is_independent:
        advice += " That rules out a discrepancy and `cov`."
    return advice


def _test_autocorrelation(linearized: LinearizedModel, name: str, ranks: np.ndarray) -> _TestResult:
    """Test for positive correlation between neighboring rows of one experiment and observed column.

    Fitting the parameters lowers that correlation, so the test is conservative.
    """
    experiment_index = linearized.problem.table.experiment_index
    output_index = linearized.problem.output_index
    series_index = experiment_index * (output_index.max() + 1) + output_index
    order = np.lexsort((ranks, series_index))
    is_neighbor_pair = (np.diff(series_index[order]) == 0) & (np.diff(ranks[order]) > 0)
    residual = linearized.whitened_residual[order]
    previous = residual[:-1][is_neighbor_pair]
    following = residual[1:][is_neighbor_pair]
    products = previous * following
    p_value = stats.norm.sf(products.sum() / np.linalg.norm(products))
    correlation = products.sum() / (np.linalg.norm(previous) * np.linalg.norm(following))
    effect = (
        f"Neighboring residuals along {name} are correlated, with a coefficient of "
        f"{correlation:.2g}"
    )
    return _TestResult(name, p_value, effect, _format_model_error_advice(linearized.problem))


def _compute_heteroscedasticity_p_value(standardized: np.ndarray, design: np.ndarray) -> float:
    """Regress the ranks of the absolute residuals on `design`. Ranks are robust to outliers."""
    ranks = stats.rankdata(np.abs(standardized))
    ranks -= ranks.mean()
    fitted = design @ np.linalg.lstsq(design, ranks)[0]
    statistic = (len(ranks) - 1) * (fitted @ fitted) / (ranks @ ranks)
    return stats.chi2.sf(statistic, design.shape[1] - 1)


def _compute_scatter_ratio(standardized: np.ndarray, ranks: np.ndarray) -> float:
    """Return the largest over the smallest mean absolute residual in a range of `ranks`."""
    range_index = ranks * _SCATTER_RANGE_COUNT // (ranks.max() + 1)
    means = np.bincount(range_index, np.abs(standardized)) / np.bincount(range_index)
    return np.nanmax(means) / np.nanmin(means)


def _test_offsets(linearized: LinearizedModel, experiment: str) -> _TestResult:
    """Run a one-way analysis of variance of the residuals by experiment."""
    residual = linearized.whitened_residual
    experiment_index = linearized.problem.table.experiment_index
    row_counts = np.bincount(experiment_index)
    experiment_count = np.count_nonzero(row_counts)
    between_squares = (np.bincount(experiment_index, residual) ** 2 / row_counts.clip(1)).sum()
    within_dof = linearized.degrees_of_freedom - experiment_count
    within_variance = (residual @ residual - between_squares) / within_dof
    statistic = between_squares / experiment_count / within_variance
    sd_ratio = np.sqrt(np.maximum(statistic - 1, 0) * experiment_count / len(residual))
    effect = (
        f"The residuals differ by {experiment}, with offsets whose sd is {sd_ratio:.2g} times the "
        "scatter by reading"
    )
    remedy = (
        "Let a parameter vary between experiments, as hidden_aleatory may suggest, or add an "
        "aleatory offset."
    )
    p_value = stats.f.sf(statistic, experiment_count, within_dof)
    return _TestResult(experiment, p_value, effect, remedy)


def _test_residual_magnitude(
    linearized: LinearizedModel, observed: str, rows: np.ndarray
) -> _TestResult:
    """Run a two-sided chi-squared test of the sum of squares in the `rows` of one column."""
    sum_of_squares = (linearized.whitened_residual[rows] ** 2).sum()
    degrees_of_freedom = len(rows) - (linearized.whitened_basis[:, rows] ** 2).sum()
    if degrees_of_freedom < 1:  # The parameters reproduce this column's readings.
        return _TestResult(observed, np.nan, "", "")
    sd_ratio = np.sqrt(sum_of_squares / degrees_of_freedom)
    subject = _describe_residuals(linearized.problem, observed)
    effect = f"{subject} are {sd_ratio:.3g} times the size that the noise allows"
    if sd_ratio > 1:
        remedy = "The intervals are too narrow. Leave the noise unknown, or give it a wider prior."
    else:
        remedy = "The noise is overstated, or it is shared between readings and not independent."

    # A constraint or a tight prior may keep the parameters from the least-squares solution. The
    # lower tail therefore also uses the residuals before projection, less what fitting can remove.
    unprojected = linearized.covariance.whiten_arrays(linearized.residual[None])[0, rows]
    max_reduction = stats.chi2.isf(SIGNIFICANCE_LEVEL, len(linearized.parameter_directions) + 1)
    null_distribution = stats.chi2(degrees_of_freedom)
    lower_tail = null_distribution.cdf(max(sum_of_squares, (unprojected**2).sum() - max_reduction))
    p_value = 2 * min(null_distribution.sf(sum_of_squares), lower_tail)
    return _TestResult(observed, p_value, effect, remedy)


def _test_largest_outlier(linearized: LinearizedModel, standardized: np.ndarray) -> _TestResult:
    """Test the largest externally studentized residual, with Bonferroni's correction."""
    problem = linearized.problem
    row_index = np.abs(standardized).argmax()
    sum_of_squares = linearized.whitened_residual @ linearized.whitened_residual
    remaining_squares = max(sum_of_squares - standardized[row_index] ** 2, 0)
    remaining_dof = linearized.degrees_of_freedom - 1
    statistic = abs(standardized[row_index]) / np.sqrt(remaining_squares / remaining_dof)
    effect = (
        f"The reading in row {problem.table.frame.index[row_index]} lies {statistic:.3g} sd from "
        "the fit"
    )
    remedy = (
        "Check it for an error, and see how far the estimates move without it. "
        f"{_format_outlier_advice(problem)}"
    )
    p_value = 2 * len(standardized) * stats.t.sf(statistic, remaining_dof)
    observed = problem.declaration.observed_names[problem.output_index[row_index]]
    return _TestResult(observed, p_value, effect, remedy)
