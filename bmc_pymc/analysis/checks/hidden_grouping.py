"""Check whether parameter values or residuals cluster by a label column, such as a lab or a lot.

Each test is a nested analysis of variance of the linearized model's whitened residual, along the
sensitivity to one parameter. The aleatory values are integrated out of that model, so the test does
not depend on how well the readings determine them. Differences between the groups are compared
with those between the experiments of one group, so variation between experiments alone passes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from bmc_pymc.analysis.checks.finding import SIGNIFICANCE_LEVEL, Finding, format_p_value
from bmc_pymc.analysis.checks.groupings import Grouping, find_groupings, read_level_partitions
from bmc_pymc.analysis.checks.linearized_model import LinearizedModel
from bmc_pymc.declarations.outputs import ROW_COLUMN
from bmc_pymc.declarations.spread import MIN_DIVISOR
from bmc_pymc.model.problem import Problem

# A direction is within the span of the fitted parameters if less of its squared norm is outside.
_MIN_UNFITTED_FRACTION = 1e-8
# A group has no sensitivity if its squared norm is below this fraction of the largest group's.
_MIN_RELATIVE_SQUARED_NORM = 1e-16
# A parameter acts as an offset if its slope varies between rows by less than this fraction.
_MAX_OFFSET_VARIATION = 1e-3
# Another parameter explains a grouping about as well if it has this fraction of the F statistic.
_MIN_COMPARABLE_FRACTION = 0.5


class _SumOfSquares(NamedTuple):
    """A part of the whitened residual's squared norm."""

    value: float
    degrees_of_freedom: int

    def subtract_part(self, part: _SumOfSquares) -> _SumOfSquares:
        value = max(self.value - part.value, 0.0)
        return _SumOfSquares(value, self.degrees_of_freedom - part.degrees_of_freedom)

    @property
    def mean_square(self) -> float:
        return self.value / self.degrees_of_freedom


@dataclass(frozen=True)
class _TestResult:
    """The F test of whether `parameter`, or an offset if it is None, differs between groups."""

    grouping: Grouping
    parameter: str | None
    between: _SumOfSquares
    within: _SumOfSquares

    @property
    def statistic(self) -> float:
        return self.between.mean_square / max(self.within.mean_square, MIN_DIVISOR)

    @property
    def p_value(self) -> float:
        degrees_of_freedom = (self.between.degrees_of_freedom, self.within.degrees_of_freedom)
        return float(stats.f.sf(self.statistic, *degrees_of_freedom))


def check_hidden_grouping(linearized: LinearizedModel) -> list[Finding]:
    """Return a Bonferroni-corrected p-value for each column that can be tested."""
    problem = linearized.problem
    levels = read_level_partitions(problem)
    slopes = _collect_slopes(linearized)
    candidates = [
        (grouping, parameter)
        for grouping in find_groupings(problem, levels)
        for parameter in slopes
        if _is_undeclared(problem, grouping, parameter)
    ]
    if not candidates:
        return []
    # A group of whole experiments shifts the whitened residual along the whitened slope. For a
    # group of single rows, the slope divided by the noise's sd approximates that direction.
    slope_matrix = np.array(list(slopes.values()))
    whitened = dict(zip(slopes, linearized.covariance.whiten_arrays(slope_matrix), strict=True))
    scaled = dict(zip(slopes, slope_matrix / np.sqrt(linearized.covariance.variance), strict=True))
    results = []
    for grouping, parameter in candidates:
        direction = (scaled if grouping.inner_level is None else whitened)[parameter]
        between, within = _split_sum_of_squares(linearized, levels, grouping, direction)
        if min(between.degrees_of_freedom, within.degrees_of_freedom) > 0:
            results.append(_TestResult(grouping, parameter, between, within))
    findings = []
    for column in dict.fromkeys(result.grouping.column for result in results):
        column_results = [result for result in results if result.grouping.column == column]
        findings.append(_build_finding(problem, levels, column_results, len(results)))
    return findings


def _collect_slopes(linearized: LinearizedModel) -> dict[str | None, np.ndarray]:
    """Return the slopes of the aleatory parameters, the epistemic ones, and an offset, in order."""
    slopes: dict[str | None, np.ndarray] = dict(linearized.latent_slopes.items())
    slopes |= {name: linearized.slopes[name] for name in linearized.problem.roles.epistemic_names}
    if not any(
        np.ptp(slope) < _MAX_OFFSET_VARIATION * np.abs(slope).max() for slope in slopes.values()
    ):
        slopes[None] = np.ones(len(linearized.eta))
    return slopes


def _is_undeclared(problem: Problem, grouping: Grouping, parameter: str | None) -> bool:
    """Return whether neither the model nor another check covers this variation of `parameter`."""
    if parameter in problem.roles.aleatory:
        return grouping.column not in problem.roles.aleatory[parameter].levels
    # `hidden_aleatory` and `residual_structure` test for differences between the experiments.
    return grouping.column != problem.table.experiment


def _split_sum_of_squares(
    linearized: LinearizedModel,
    levels: dict[str, np.ndarray],
    grouping: Grouping,
    direction: np.ndarray,
) -> tuple[_SumOfSquares, _SumOfSquares]:
    """Return the sums of squares between the groups of one outer group, and within the groups."""
    explained = _compute_explained_squares(linearized, direction, grouping.partition)
    if grouping.inner_level is None:
        residual = linearized.whitened_residual
        total = _SumOfSquares(float(residual @ residual), linearized.degrees_of_freedom)
    else:
        total = _compute_explained_squares(linearized, direction, levels[grouping.inner_level])
    if grouping.outer_level is None:
        outer_partition = np.zeros(len(direction), dtype=int)
    else:
        outer_partition = levels[grouping.outer_level]
    outer = _compute_explained_squares(linearized, direction, outer_partition)
    return explained.subtract_part(outer), total.subtract_part(explained)


def _compute_explained_squares(
    linearized: LinearizedModel, direction: np.ndarray, partition: np.ndarray
) -> _SumOfSquares:
    """Return what a separate multiple of `direction` in each group adds to the fitted parameters.

    The groups' unit vectors are the orthonormal rows of D. With the parameters' basis B, the
    projections `D @ residual` have the covariance `I - A Aᵀ`, where `A = D Bᵀ`. The SVD of A
    inverts it in a time that is linear in the number of groups.
    """
    squared_norms = np.bincount(partition, direction**2)
    is_sensitive = squared_norms > _MIN_RELATIVE_SQUARED_NORM * squared_norms.max()
    norms = np.sqrt(np.where(is_sensitive, squared_norms, np.inf))
    unit_vectors = sparse.coo_array(
        (direction / norms[partition], (partition, np.arange(len(partition))))
    )
    projections = np.bincount(partition, unit_vectors.data * linearized.whitened_residual)
    overlaps = unit_vectors @ linearized.whitened_basis.T
    left_vectors, cosines, _ = np.linalg.svd(overlaps, full_matrices=False)
    is_unfitted = 1 - cosines**2 > _MIN_UNFITTED_FRACTION
    components = (projections @ left_vectors * cosines)[is_unfitted]
    value = projections @ projections + (components**2 / (1 - cosines[is_unfitted] ** 2)).sum()
    return _SumOfSquares(float(value), int(is_sensitive.sum() - (~is_unfitted).sum()))


def _build_finding(
    problem: Problem, levels: dict[str, np.ndarray], results: list[_TestResult], test_count: int
) -> Finding:
    """Summarize the `results` of one column, which are among `test_count` tests in total."""
    column = str(results[0].grouping.column)
    p_value = min(1.0, test_count * min(result.p_value for result in results))
    failures = [result for result in results if test_count * result.p_value < SIGNIFICANCE_LEVEL]
    if not failures:
        advice = (
            f"There is no evidence of undeclared clustering by {column} "
            f"({format_p_value(p_value)})."
        )
        return Finding(column, p_value, True, advice)
    strongest = max(failures, key=lambda result: result.statistic)
    # The order of `_collect_slopes` puts the parameter that needs the smallest change first.
    preferred, *alternatives = (
        result
        for result in failures
        if result.grouping is strongest.grouping
        and result.statistic >= _MIN_COMPARABLE_FRACTION * strongest.statistic
    )
    subject = f"values of {preferred.parameter}" if preferred.parameter else "residuals"
    finest_level = "reading" if problem.declaration.outputs else "row"
    advice = (
        f"The {subject} cluster by {column} ({format_p_value(p_value)}). The sd between its "
        f"groups is about {_estimate_sd_ratio(levels, preferred):.2g} times the scatter by "
        f"{preferred.grouping.inner_level or finest_level} within a group. The fit treats related "
        "data as independent, so its intervals are too narrow. "
        f"{_format_remedy(problem, preferred)}"
    )
    if alternatives:
        names = " or ".join(result.parameter or "an offset" for result in alternatives)
        advice += f" The data also support differences in {names}."
    return Finding(column, p_value, False, advice)


def _estimate_sd_ratio(levels: dict[str, np.ndarray], result: _TestResult) -> float:
    """Return the moment estimate of the sd between groups, over the sd within them."""
    grouping = result.grouping
    member_groups = grouping.partition
    if grouping.inner_level is not None:
        _, first_rows = np.unique(levels[grouping.inner_level], return_index=True)
        member_groups = member_groups[first_rows]
    sizes = np.bincount(member_groups)
    effective_size = (sizes.sum() - sizes @ sizes / sizes.sum()) / (len(sizes) - 1)
    return float(np.sqrt(max(result.statistic - 1, 0) / effective_size))


def _format_remedy(problem: Problem, result: _TestResult) -> str:
    """Return the declaration that lets the result's parameter vary between its groups."""
    grouping = result.grouping
    column = grouping.column
    levels = problem.table.levels
    parameter = result.parameter or "an offset that you add to the simulator"
    population = problem.roles.aleatory.get(result.parameter or "")
    if column in levels:
        varying_levels = {column, *(population.levels if population else ())}
        level_list = [level for level in levels if level in varying_levels]
        return f"Declare {parameter} as bmc.Aleatory(..., levels={level_list!r})."
    declaration = _format_experiment_argument(problem, grouping)
    if population is None:
        is_nested = bool(levels or problem.roles.aleatory)
        new_levels = _rename_row_level(problem, [column])
        role = f"bmc.Aleatory(..., levels={new_levels!r})" if is_nested else "bmc.Aleatory(...)"
        declaration += f", and {parameter} as {role}"
    elif population.levels != problem.roles.levels:
        declaration += f", and add {column!r} to the levels of {parameter}"
    if grouping.crossed_level in (None, grouping.outer_level):
        return f"Declare {declaration}."
    return (
        f"{column} is crossed with {grouping.crossed_level}, and levels can only be nested. Pass "
        f"{column} to the simulator, and give each label its own shift of "
        f"{result.parameter or 'the output'}. If equal labels in different groups of "
        f"{grouping.crossed_level} are unrelated, declare {declaration} instead."
    )


def _format_experiment_argument(problem: Problem, grouping: Grouping) -> str:
    """Return the `experiment` argument that has the grouping's column as a further level."""
    row_column = _choose_row_column_name(problem)
    levels: list[object] = list(problem.table.levels)
    if not levels and problem.roles.aleatory:
        levels = [grouping.column, row_column]
    else:
        index = len(levels) if grouping.inner_level is None else levels.index(grouping.inner_level)
        levels.insert(index, grouping.column)
    levels = _rename_row_level(problem, levels)
    argument = f"experiment={levels if len(levels) > 1 else levels[0]!r}"
    if row_column in levels:
        return f"{argument} with a new column {row_column!r} that numbers the rows"
    return argument


def _choose_row_column_name(problem: Problem) -> str:
    """Return an unused name for a column that numbers the rows of the user's table."""
    name = "row"
    while name in problem.table.frame.columns:
        name += "_id"
    return name


def _rename_row_level(problem: Problem, levels: list[object]) -> list[object]:
    """Replace `ROW_COLUMN` in `levels`. With several observed columns, that name is reserved."""
    if problem.declaration.outputs is None:
        return levels
    return [_choose_row_column_name(problem) if level == ROW_COLUMN else level for level in levels]
