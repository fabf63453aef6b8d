"""F tests for a polynomial trend in the residuals along one input column.

A model with per-unit parameters is linearized at each unit's fitted values. Its whitened
polynomials and slopes then depend on those values, and so does the residual. The usual F test
would take that dependence for a trend, and reject a correct nonlinear model. Such a model gets
tests whose regressors do not depend on the fitted values: one within experiments, and one between
units. A unit is an experiment, or a row if the model has no experiments.

`ranks` are the dense ranks of the column: each row's index among the sorted distinct values.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import stats

from bmc_pymc.analysis.checks.linearized_model import LinearizedModel
from bmc_pymc.declarations.spread import MIN_DIVISOR

# The maximum degree of the trend polynomials, which allows a few turning points. The
# autocorrelation test in `residual_structure` detects trends that oscillate faster.
_MAX_DEGREE = 6
# Normalized regressors with a smaller singular value are linearly dependent, up to rounding.
_MIN_SINGULAR_VALUE = 1e-6
# Multiplying the random effects' sds by this factor turns them into fixed effects, which the test
# then ignores. A larger factor would make a dense covariance ill-conditioned.
_FIXED_EFFECT_FACTOR = 100
# A regressor with a smaller cosine to the parameters' span keeps 99% of its variance after the fit.
_MAX_PARAMETER_COSINE = 0.1


class TrendTest(NamedTuple):
    """An F test of a trend, whose `p_value` is NaN if the data do not allow the test.

    `size` is the trend's root mean square, in sds of the scatter about it. With `is_between_units`
    that is the scatter of the experiments, and otherwise that of the readings.
    """

    p_value: float
    size: float
    is_between_units: bool = False


def build_polynomials(ranks: np.ndarray, max_degree: int, degrees_of_freedom: int) -> np.ndarray:
    """Return Legendre polynomials of the dense `ranks`, over (polynomial, row).

    The degree leaves two thirds of the `degrees_of_freedom` for estimating the variance.
    """
    degree = min(max_degree, ranks.max(), degrees_of_freedom // 3)
    return np.polynomial.legendre.legvander(2 * ranks / ranks.max() - 1, degree).T


def run_trend_tests(linearized: LinearizedModel, ranks: np.ndarray) -> list[TrendTest]:
    """Run each test for a trend along a column with the dense `ranks`."""
    problem = linearized.problem
    if not problem.roles.per_unit_names:
        return [_test_trend(linearized, linearized, ranks, _MIN_SINGULAR_VALUE)]
    if problem.table.experiment is None:
        polynomials = _build_unit_polynomials(linearized, ranks)
        return [_test_between_units(linearized, polynomials)]
    return [
        _test_within_experiments(linearized, ranks),
        _test_between_experiments(linearized, ranks),
    ]


def _test_within_experiments(linearized: LinearizedModel, ranks: np.ndarray) -> TrendTest:
    """Test for a trend that no choice of each experiment's parameter values can reproduce."""
    loadings = tuple(_FIXED_EFFECT_FACTOR * loading for loading in linearized.covariance.loadings)
    weighted = replace(linearized, covariance=replace(linearized.covariance, loadings=loadings))
    # A regressor that the fixed effects reproduce shrinks by the factor, and is dropped.
    return _test_trend(linearized, weighted, ranks, 2 / _FIXED_EFFECT_FACTOR)


def _test_between_experiments(linearized: LinearizedModel, ranks: np.ndarray) -> TrendTest:
    """Test whether the standardized random effects follow each experiment's mean rank."""
    covariance = linearized.covariance
    rank_sums, row_counts = covariance.sum_within_groups(np.array([ranks, np.ones(len(ranks))]))
    _, experiment_ranks = np.unique(rank_sums / row_counts, return_inverse=True)
    if experiment_ranks.max() == 0 or not covariance.loadings:
        return TrendTest(np.nan, np.nan)
    loadings = covariance.whiten_arrays(np.array(covariance.loadings))
    loadings /= np.sqrt(covariance.sum_within_groups(loadings**2)).clip(MIN_DIVISOR)
    polynomials = _build_unit_polynomials(linearized, experiment_ranks)
    regressors = (loadings[:, None] * polynomials).reshape(-1, len(ranks))
    return _test_between_units(linearized, regressors)


def _build_unit_polynomials(linearized: LinearizedModel, ranks: np.ndarray) -> np.ndarray:
    """Return polynomials of a degree that leaves regressors after each parameter removes one."""
    max_degree = max(_MAX_DEGREE, len(linearized.parameter_directions) + 2)
    return build_polynomials(ranks, max_degree, linearized.degrees_of_freedom)


def _test_between_units(linearized: LinearizedModel, regressors: np.ndarray) -> TrendTest:
    """Test the combinations of the whitened `regressors` that are orthogonal to the parameters.

    Projecting the parameters out instead would add their dependence on each unit's fitted values.
    """
    basis = _orthonormalize_rows(regressors, _MIN_SINGULAR_VALUE)
    cosines = basis @ linearized.whitened_basis.T
    squared_cosines, combinations = np.linalg.eigh(cosines @ cosines.T)
    basis = combinations[:, squared_cosines < _MAX_PARAMETER_COSINE**2].T @ basis
    table = linearized.problem.table
    result = _run_f_test(linearized, basis @ linearized.whitened_residual, table.unit_count)
    return result._replace(is_between_units=table.experiment is not None)


def _test_trend(
    linearized: LinearizedModel,
    weighted: LinearizedModel,
    ranks: np.ndarray,
    min_singular_value: float,
) -> TrendTest:
    """Test adding polynomials to the mean. They are fitted with the covariance of `weighted`."""
    polynomials = _build_output_polynomials(linearized, ranks)
    norms = np.linalg.norm(linearized.covariance.whiten_arrays(polynomials), axis=1, keepdims=True)
    regressors = weighted.project_out_parameters(polynomials) / norms
    basis = _orthonormalize_rows(regressors, min_singular_value)
    return _run_f_test(linearized, basis @ weighted.whitened_residual, len(ranks))


def _build_output_polynomials(linearized: LinearizedModel, ranks: np.ndarray) -> np.ndarray:
    """Return separate polynomials for each observed column, so that their trends cannot cancel."""
    output_index = linearized.problem.output_index
    masks = output_index == np.unique(output_index)[:, None]
    shared = build_polynomials(ranks, _MAX_DEGREE, linearized.degrees_of_freedom // len(masks))
    polynomials = (masks[:, None] * shared).reshape(-1, len(ranks))
    return polynomials[polynomials.any(axis=1)]


def _orthonormalize_rows(arrays: np.ndarray, min_singular_value: float) -> np.ndarray:
    _, singular_values, basis = np.linalg.svd(arrays, full_matrices=False)
    return basis[singular_values > min_singular_value]


def _run_f_test(linearized: LinearizedModel, contrasts: np.ndarray, value_count: int) -> TrendTest:
    """Run an F test of `contrasts` against the rest of the whitened residual.

    `contrasts` are the residual's coordinates along orthonormal regressors. The trend extends
    over `value_count` rows or units. The p-value is NaN if `contrasts` is empty.
    """
    explained_squares = contrasts @ contrasts
    total_squares = linearized.whitened_residual @ linearized.whitened_residual
    remaining_dof = linearized.degrees_of_freedom - len(contrasts)
    remaining_variance = (total_squares - explained_squares) / remaining_dof
    statistic = explained_squares / len(contrasts) / remaining_variance
    # Each contrast explains one unit of variance by chance alone.
    size = np.sqrt(np.maximum(statistic - 1, 0) * len(contrasts) / value_count)
    return TrendTest(stats.f.sf(statistic, len(contrasts), remaining_dof), size)
