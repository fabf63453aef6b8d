"""The likelihood of each unit's aleatory values, under a linear approximation of the simulator."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from bmc_pymc.declarations.discrepancy import DISCREPANCY_SIGMA
from bmc_pymc.declarations.noise import NU_NAME
from bmc_pymc.inference.targets.unit_least_squares import UnitLeastSquares
from bmc_pymc.model.problem import Problem

# The factor on an unknown noise variance while the units are fitted. The linearization must be most
# accurate at small noise, where the posterior is narrowest.
_NOISE_DEFLATION = 0.1
# The number of times that a fit under Student-t noise is repeated with updated weights. Each
# repetition removes about half of the remaining distance to a unit's mode.
_REWEIGHTING_COUNT = 6
# A unit's information under Student-t noise is kept above this fraction of its value under
# reweighted least squares, in every direction. The exact curvature can be zero or negative.
_MIN_INFORMATION_FRACTION = 0.15
# The amount added to each row's information. It gives equal weights to the rows of a unit whose
# readings do not depend on its aleatory parameters.
_MIN_ROW_INFORMATION = 1e-300


@dataclass(frozen=True)
class Linearization:
    """The data of `UnitStandardization`, with the aleatory parameters in declared order.

    `J` and `K` are the slopes of the simulator in the aleatory and the shared parameters, `W` is
    the precision of the readings, and `r` the residuals.

    Attributes
    ----------
    point
        The aleatory values at which the simulator is linearized, over (unit, parameter).
    information, gradient, coupling
        Each unit's `Jᵀ W J`, `Jᵀ W r` and `Jᵀ W K`.
    variance_coefficients
        Over (unit, term). A unit's noise variance, relative to that in `W`, is the dot product of
        these with 1 and the square of each unknown noise or discrepancy scale.
    shared_values
        The shared parameters at which the simulator is linearized.
    row_weights, row_offsets
        Only for Student-t noise. Near the fit, the slope of a row's log likelihood in the
        simulator's output is `row_weights * residual + row_offsets`.
    """

    point: np.ndarray
    information: np.ndarray
    gradient: np.ndarray
    coupling: np.ndarray
    variance_coefficients: np.ndarray
    shared_values: np.ndarray
    row_weights: np.ndarray | None = None
    row_offsets: np.ndarray | None = None

    @classmethod
    def from_no_data(cls, problem: Problem) -> Self:
        """Return the linearization with which standardizing gives the non-centered form."""
        unit_count = problem.table.unit_count
        aleatory_count = len(problem.roles.aleatory)
        shared_count = len(problem.roles.shared_names)
        scale_count = math.prod(problem.noise_shape) * len(problem.noise.unknown_scale_names)
        if has_unknown_discrepancy(problem):
            scale_count += len(problem.declaration.observed_names)
        variance_coefficients = np.zeros((unit_count, 1 + scale_count))
        variance_coefficients[:, 0] = 1
        return cls(
            point=np.zeros((unit_count, aleatory_count)),
            information=np.zeros((unit_count, aleatory_count, aleatory_count)),
            gradient=np.zeros((unit_count, aleatory_count)),
            coupling=np.zeros((unit_count, aleatory_count, shared_count)),
            variance_coefficients=variance_coefficients,
            shared_values=np.zeros(shared_count),
        )


def has_unknown_discrepancy(problem: Problem) -> bool:
    discrepancy = problem.discrepancy
    return discrepancy is not None and DISCREPANCY_SIGMA in discrepancy.unknown_names


def linearize_units(
    problem: Problem, values: Mapping[str, np.ndarray], start: np.ndarray | None
) -> Linearization:
    """Return the linearization at each unit's best fit, given one draw of the shared `values`.

    The fit begins at `start`, over (unit, parameter), or at the population's mean if that is None.
    """
    units = UnitLeastSquares(problem, values)
    names = problem.roles.shared_names
    with np.errstate(all="ignore"):
        point = np.tile(units.mean, (problem.table.unit_count, 1)) if start is None else start
        deflation = _NOISE_DEFLATION if problem.noise.unknown_terms else 1.0
        point = units.minimize_cost(point, units.compute_weights(point) / deflation)
        variances = units.compute_variances(point)
        residuals = units.compute_residuals(point)
        weights = units.compute_weights(point)
        if problem.noise.is_student_t:
            point, residuals, weights = _fit_student_t(units, point)
            variances = [np.nan_to_num(1 / weights, posinf=0)]
        weighted_slopes, information, gradient = units.build_normal_equations(
            point, residuals, weights
        )
        shared_slopes = units.compute_slopes(names, point, residuals)
        coefficients = _compute_variance_coefficients(
            units, variances, weights, weighted_slopes, information
        )
        row_weights = row_offsets = None
        if problem.noise.is_student_t:
            row_weights = _compute_student_t_curvatures(units, point, residuals, information)
            row_offsets = (weights - row_weights) * np.nan_to_num(residuals, posinf=0, neginf=0)
            weighted_slopes, information, _ = units.build_normal_equations(
                point, residuals, row_weights
            )
        coupling = units.sum_by_unit(weighted_slopes[:, :, None] * shared_slopes[:, None])
    shared_values = np.array([values[name][0] for name in names])
    return Linearization(
        point,
        information,
        gradient,
        coupling,
        coefficients,
        shared_values,
        row_weights,
        row_offsets,
    )


def _fit_student_t(
    units: UnitLeastSquares, point: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each unit's mode, the residuals and the weights, by reweighted least squares."""
    residuals = units.compute_residuals(point)
    for _ in range(_REWEIGHTING_COUNT):
        point = units.minimize_cost(point, units.compute_student_t_weights(point, residuals))
        residuals = units.compute_residuals(point)
    return point, residuals, units.compute_student_t_weights(point, residuals)


def _compute_student_t_curvatures(
    units: UnitLeastSquares, point: np.ndarray, residuals: np.ndarray, information: np.ndarray
) -> np.ndarray:
    """Return minus the second derivative of each row's log likelihood in the simulator's output.

    The result is moved toward the least-squares weights, whose `information` is given, as far as
    `_MIN_INFORMATION_FRACTION` requires.
    """
    weights = units.compute_student_t_weights(point, residuals)
    nu = units.problem.compute_noise_parameters(units.build_values(point))[1][NU_NAME][0]
    curvatures = np.nan_to_num(weights - 2 * (weights * residuals) ** 2 / (nu + 1))
    _, exact_information, _ = units.build_normal_equations(point, residuals, curvatures)
    ratios = np.linalg.solve(information + units.precision, exact_information + units.precision)
    min_ratios = np.linalg.eigvals(np.nan_to_num(ratios)).real.min(axis=1)
    min_ratios = min_ratios.clip(max=_MIN_INFORMATION_FRACTION)
    fractions = (_MIN_INFORMATION_FRACTION - min_ratios) / (1 - min_ratios)
    return curvatures + fractions[units.problem.table.unit_index] * (weights - curvatures)


def _compute_variance_coefficients(
    units: UnitLeastSquares,
    variances: list[np.ndarray],
    weights: np.ndarray,
    weighted_slopes: np.ndarray,
    information: np.ndarray,
) -> np.ndarray:
    """Average each term's variance over a unit's rows, weighted by their information."""
    problem = units.problem
    label_index = problem.noise_element_index
    row_information = ((weighted_slopes @ units.factor) ** 2).sum(axis=1) / weights
    row_information = np.nan_to_num(row_information, posinf=0) + _MIN_ROW_INFORMATION
    noise_information = units.sum_by_unit(row_information)
    row_weights = row_information * (weights / noise_information[problem.table.unit_index])
    columns = [variances[0].copy()]
    for term, variance in zip(problem.noise.scale_terms, variances[1:], strict=True):
        if not term.is_unknown:
            columns[0] += variance
            continue
        for label, scale in enumerate(np.ravel(units.values[term.name])):
            has_label = label_index is None or label_index == label
            columns.append(variance * has_label / scale**2)
    coefficients = units.sum_by_unit(
        np.nan_to_num(np.stack(columns, axis=1) * row_weights[:, None])
    )
    if problem.discrepancy:
        total_information = np.einsum("ai,uab,bi->u", units.factor, information, units.factor)
        noise_fraction = np.nan_to_num(noise_information / total_information).clip(0, 1)
        coefficients *= noise_fraction[:, None]
        if has_unknown_discrepancy(problem):
            # Several observed columns have one variance each, and get equal weights.
            discrepancy_variances = np.ravel(units.values[DISCREPANCY_SIGMA]) ** 2
            weight = (1 - noise_fraction[:, None]) / len(discrepancy_variances)
            coefficients = np.column_stack([coefficients, weight / discrepancy_variances])
        else:
            coefficients[:, 0] += 1 - noise_fraction
    coefficients[~coefficients.any(axis=1), 0] = 1
    return coefficients
