"""The simulator's gradients at its least-squares fit, which define an orthogonal discrepancy."""

import numpy as np
from scipy.optimize import least_squares

from bmc_pymc.core.finite_differences import compute_central_slopes
from bmc_pymc.declarations.spread import MIN_DIVISOR, ONE_SD_PROBABILITIES
from bmc_pymc.likelihood.covariance import sum_within_groups
from bmc_pymc.model.default_priors import compute_output_scales
from bmc_pymc.model.problem import Problem

# The number of prior draws that are evaluated as candidate starting points for the optimizer.
_CANDIDATE_COUNT = 50
# The number of best candidates from which the optimizer starts, since there may be local minima.
_START_COUNT = 6
# The residual of a point outside the support, or of a failed call. SciPy requires it to be finite.
_INFEASIBLE_RESIDUAL = 1e50
# A larger difference quotient comes from a step to an infeasible point.
_MAX_FEASIBLE_SLOPE = 1e-3 * _INFEASIBLE_RESIDUAL
# The maximum number of residual evaluations for each start. A least-squares fit that converges at
# all needs far fewer.
_MAX_EVALUATION_COUNT = 100
# Finite-difference steps, as fractions of the width of the prior's central 68% interval. A black
# box needs the larger step, because it is accurate to six digits only.
_TRACED_STEP = 1e-6
_BLACK_BOX_STEP = 1e-4
# With a smaller singular value, normalized gradients are collinear within their numerical error.
_MIN_SINGULAR_VALUE = 1e-6


def compute_best_fit_gradients(problem: Problem) -> np.ndarray:
    """Return an orthonormal basis of the gradients in the epistemic parameters.

    The basis is over (direction, row). The fit is least squares within the priors' support,
    weighted if the noise is a column. Each aleatory parameter has one fitted value for the whole
    table, and nuisance parameters are fixed at their prior medians.

    Several observed columns are each divided by their scale, in the fit and in the inner product
    with the discrepancy, so that the result does not depend on their units.
    """
    roles = problem.roles
    prior_draws = problem.declaration.prior_draws
    names = [*roles.epistemic_names, *roles.aleatory]
    draws = np.array([prior_draws[name] for name in names])
    lower, median, upper = np.quantile(draws, ONE_SD_PROBABILITIES, axis=1)
    prior_width = upper - lower
    nuisance_medians = {name: np.median(prior_draws[name]) for name in roles.nuisance}
    noise_sd, output_scale = _compute_row_scales(problem)
    residual_scale = noise_sd * (np.abs(problem.observations / noise_sd).max() or 1.0)
    step_size = _BLACK_BOX_STEP if problem.simulator.capabilities.has_solver_error else _TRACED_STEP

    def compute_residuals(standardized: np.ndarray) -> np.ndarray:
        fitted_values = dict(zip(names, median + prior_width * standardized, strict=True))
        return _compute_scaled_residuals(problem, nuisance_medians | fitted_values, residual_scale)

    def compute_jacobian(standardized: np.ndarray) -> np.ndarray:
        """Use central differences, or one-sided ones next to an infeasible point."""
        residuals = compute_residuals(standardized)
        steps = step_size * np.eye(len(standardized))

        def compute_quotients(indices: np.ndarray, sign: int) -> np.ndarray:
            shifted = np.array([compute_residuals(standardized + sign * steps[i]) for i in indices])
            quotients = (shifted - residuals) * sign / step_size
            is_feasible = np.abs(quotients).max(axis=1, keepdims=True) < _MAX_FEASIBLE_SLOPE
            return np.where(is_feasible, quotients, np.nan)

        return compute_central_slopes(compute_quotients, len(standardized)).T

    candidates = (draws.T[:_CANDIDATE_COUNT] - median) / prior_width
    starts = sorted(candidates, key=lambda point: np.linalg.norm(compute_residuals(point)))
    fits = [
        least_squares(
            compute_residuals,
            start,
            compute_jacobian,
            x_scale="jac",
            gtol=None,
            max_nfev=_MAX_EVALUATION_COUNT,
        )
        for start in starts[:_START_COUNT]
    ]
    best_fit = min(fits, key=lambda fit: fit.cost)
    gradients = best_fit.jac.T[: len(roles.epistemic_names)] * noise_sd / output_scale**2
    gradients /= np.linalg.norm(gradients, axis=1, keepdims=True).clip(MIN_DIVISOR)
    _, singular_values, basis = np.linalg.svd(gradients, full_matrices=False)
    if not singular_values.max() > 0:
        raise ValueError(
            "orthogonal=True needs an epistemic parameter that changes the output, but the "
            f"gradient in {roles.epistemic_names} is zero at the best fit"
        )
    return basis[singular_values > _MIN_SINGULAR_VALUE]


def _compute_row_scales(problem: Problem) -> tuple[np.ndarray | float, np.ndarray | float]:
    """Return the sd that weights each row in the fit, and the scale of its observed column."""
    noise_sd = _read_noise_column(problem)
    if problem.declaration.outputs is None:
        return noise_sd, 1.0
    output_index = problem.output_index
    if np.ndim(noise_sd) == 0:
        noise_sd = compute_output_scales(problem)[output_index]
    (variance_sums, row_counts) = sum_within_groups(
        np.array([np.square(noise_sd), np.ones(len(output_index))]), output_index
    )
    return noise_sd, np.sqrt(variance_sums / row_counts)


def _read_noise_column(problem: Problem) -> np.ndarray | float:
    """Return the column that gives the noise `sigma`, or 1 if there is none."""
    for term in problem.noise.terms:
        if term.kind == "sigma" and isinstance(term.source, str):
            return term.read_column(problem.table)
    return 1.0


def _compute_scaled_residuals(
    problem: Problem, point: dict[str, float], scale: np.ndarray | float
) -> np.ndarray:
    """Return `(eta - y) / scale` at `point`, which has one value for each parameter."""
    roles = problem.roles
    values = {}
    for name, value in point.items():
        shape = (1, problem.table.unit_count) if name in roles.per_unit_names else (1,)
        values[name] = np.full(shape, value)
    in_support = all(
        prior.is_in_support([point[name] for name in names])
        for names, prior in roles.epistemic.items()
    )
    constraint = problem.declaration.constraint
    if not in_support or (constraint and not constraint.is_satisfied(values)[0]):
        return np.full(len(problem.table), _INFEASIBLE_RESIDUAL)
    residuals = (problem.compute_eta(values)[0] - problem.observations) / scale
    residuals = np.nan_to_num(residuals, nan=_INFEASIBLE_RESIDUAL)
    return residuals.clip(-_INFEASIBLE_RESIDUAL, _INFEASIBLE_RESIDUAL)
