"""Fit a `Component` to weighted points: each coordinate's space, their order, and their warps."""

import numpy as np
from scipy.linalg import solve_triangular

from bmc_pymc.inference.importance.component import Component, PointScales, Warp
from bmc_pymc.inference.importance.polynomials import (
    MIN_POINTS_PER_TERM,
    MIN_TERM_CHI_SQUARE,
    HermiteBasis,
    Polynomial,
    list_curved_terms,
    list_linear_terms,
)

# The maximum dimension of a component with warps, whose fit takes time in proportion to the cube of
# the dimension. Larger components are linear.
MAX_WARPED_DIMENSION = 30
# The largest number of coordinates on which the others may depend nonlinearly.
MAX_RIDGE_COORDINATE_COUNT = 6
# The gain in log likelihood that justifies switching coordinates between the constrained and the
# unconstrained space.
MIN_SPACE_CHANGE_GAIN = 3.0
# The number of alternating fits of a warp's mean and scale. The fit of the mean is weighted by the
# scale, which depends on the mean.
_WARP_ITERATION_COUNT = 3
# A residual beyond this many standard deviations is left to the tails of the latent distribution.
_MAX_NORMAL_RESIDUAL = 4.0
# The fraction of the mean squared residual that is added to each squared residual, so that its
# logarithm is finite.
_SQUARE_OFFSET = 1e-12
# Rounding limits a fitted standard deviation to this fraction of the coordinate's spread.
_MIN_RELATIVE_SD = 1e-10
_LOG_SD_FLOOR = np.log(np.finfo(float).tiny)


def fit_component(
    points: PointScales, weights: np.ndarray, effective_size: float, is_constrained: np.ndarray
) -> Component | None:
    """Return the component of about the highest likelihood, or None if the points are degenerate.

    `effective_size` is the effective number of points. `is_constrained` is the initial choice of
    the coordinates to model in the constrained space, which the fit may change.
    """
    weights = weights / weights.sum()
    dimension = len(is_constrained)
    can_warp = dimension <= MAX_WARPED_DIMENSION
    with np.errstate(all="ignore"):
        is_constrained = _select_constrained_coordinates(
            points, weights, effective_size, is_constrained, can_warp
        )
        values = points.get_values(is_constrained)
        center = weights @ values
        deviations = values - center
        if not np.isfinite(deviations).all() or not np.ptp(values, axis=0).all():
            return None
        ridge = _find_ridge_coordinates(deviations, weights, effective_size) if can_warp else []
        order = [*ridge, *(i for i in range(dimension) if i not in ridge)]
        triangle = _factor_covariance(deviations[:, order], weights)
        if not (np.abs(triangle.diagonal()) > _MIN_RELATIVE_SD * np.abs(triangle).max(1)).all():
            return None
        # The prediction of a new point has more variance than the residuals of the fitted ones.
        triangle *= np.sqrt((effective_size + dimension / 2) / (effective_size - dimension / 2))
        latents = solve_triangular(triangle, deviations[:, order].T, lower=True)
        warps = _fit_warps(latents, weights, effective_size, len(ridge)) if ridge else []
    return Component(
        is_constrained, center, triangle[np.argsort(order)], np.zeros(dimension), warps
    )


def _factor_covariance(deviations: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return a lower-triangular factor. QR stays accurate where the covariance is near singular."""
    return np.linalg.qr(deviations * np.sqrt(weights)[:, None], mode="r").T


def _select_constrained_coordinates(
    points: PointScales,
    weights: np.ndarray,
    effective_size: float,
    is_constrained: np.ndarray,
    changes_single_coordinates: bool,
) -> np.ndarray:
    """Return the mask of the coordinates that a normal fits better in the constrained space.

    The greedy search starts from `is_constrained`. It switches all coordinates at once, and with
    `changes_single_coordinates` also one at a time. A ridge along which a sum is constant is
    straight in the constrained space, and one along which a product is constant is straight in the
    logarithms.
    """
    dimension = len(is_constrained)
    is_bounded = (points.log_slopes != 0).any(axis=0)
    if not is_bounded.any() or effective_size < 3 * dimension:
        return is_constrained
    both_spaces = np.hstack([points.unconstrained, points.constrained])
    factor = _factor_covariance(both_spaces - weights @ both_spaces, weights)
    mean_log_slopes = weights @ points.log_slopes

    def compute_log_likelihood(candidate: np.ndarray) -> float:
        rows = factor[np.arange(dimension) + dimension * candidate]
        log_sds = np.log(np.abs(np.linalg.qr(rows.T, mode="r").diagonal()))
        is_valid = (log_sds > _LOG_SD_FLOOR).all()
        return mean_log_slopes @ candidate - log_sds.sum() if is_valid else -np.inf

    single_changes = np.eye(dimension, dtype=bool)[is_bounded & changes_single_coordinates]
    for _ in range(dimension):
        candidates = [is_bounded, np.zeros_like(is_bounded), *(is_constrained ^ single_changes)]
        best = max(candidates, key=compute_log_likelihood)
        gain = compute_log_likelihood(best) - compute_log_likelihood(is_constrained)
        if not effective_size * gain > MIN_SPACE_CHANGE_GAIN:
            break
        is_constrained = best
    return is_constrained


def _find_ridge_coordinates(
    deviations: np.ndarray, weights: np.ndarray, effective_size: float
) -> list[int]:
    """Greedily select the coordinates that best predict the others' curvature and spread."""
    root_weights = np.sqrt(weights)[:, None]
    residuals = deviations
    remaining = list(range(deviations.shape[1]))
    selected: list[int] = []
    while len(remaining) > 1 and len(selected) < MAX_RIDGE_COORDINATE_COUNT:
        residuals = residuals / np.sqrt(weights @ residuals**2)
        orthonormal = np.linalg.qr(residuals * root_weights)[0]
        log_squares = np.log(residuals**2 + _SQUARE_OFFSET)
        log_squares = (log_squares - weights @ log_squares) * root_weights
        log_squares /= np.linalg.norm(log_squares, axis=0)
        spread_correlations = (residuals * root_weights).T @ log_squares
        np.fill_diagonal(spread_correlations, 0)
        gains = -np.log1p(-(spread_correlations**2)).sum(axis=1)
        cubic_bases = []
        for i, column in enumerate(residuals.T):
            cubic_basis = np.linalg.qr(np.vander(column, 4, increasing=True) * root_weights)[0]
            overlap = orthonormal.T @ cubic_basis[:, 2:]
            gains[i] -= np.linalg.slogdet(np.eye(2) - overlap.T @ overlap)[1]
            cubic_bases.append(cubic_basis)
        best = int(np.nan_to_num(gains).argmax())
        # Without any dependence, this statistic is chi-square with this many degrees of freedom.
        degrees_of_freedom = 3 * (len(remaining) - 1)
        if not effective_size * gains[best] > 2 * degrees_of_freedom + MIN_TERM_CHI_SQUARE:
            break
        selected.append(remaining.pop(best))
        others = np.delete(residuals, best, axis=1) * root_weights
        residuals = (others - cubic_bases[best] @ (cubic_bases[best].T @ others)) / root_weights
    return selected


def _fit_warps(
    latents: np.ndarray, weights: np.ndarray, effective_size: float, ridge_coordinate_count: int
) -> list[Warp]:
    """Return the warps. `latents` holds whitened coordinates, and is converted in place."""
    if effective_size < MIN_POINTS_PER_TERM * len(latents):
        return []
    basis = HermiteBasis(latents)
    warps = []
    for index in range(1, len(latents)):
        mean_terms = list_curved_terms(index, ridge_coordinate_count)
        scale_terms = list_linear_terms(min(index, ridge_coordinate_count))
        precisions = np.ones(len(weights))
        for _ in range(_WARP_ITERATION_COUNT):
            mean = Polynomial.fit_values(
                basis, mean_terms, latents[index], weights * precisions, effective_size
            )
            residuals = latents[index] - mean.compute_values(basis)
            free_count = effective_size - len(mean.terms)
            inflation = (effective_size + len(mean.terms)) / free_count
            log_scale = _fit_log_scale(
                basis, scale_terms, inflation * residuals**2, weights, free_count
            )
            scales = np.exp(log_scale.compute_values(basis))
            precisions = 1 / np.maximum(scales, np.abs(residuals) / _MAX_NORMAL_RESIDUAL) ** 2
            if not len(log_scale.terms):
                break
        if (len(mean.terms) or len(log_scale.terms)) and np.isfinite(precisions).all():
            warps.append(Warp(index, mean, log_scale))
            latents[index] = residuals / scales
    return warps


def _fit_log_scale(
    basis: HermiteBasis,
    candidate_terms: np.ndarray,
    squares: np.ndarray,
    weights: np.ndarray,
    effective_size: float,
) -> Polynomial:
    """Return the polynomial that predicts the log sd of residuals whose squares are `squares`.

    It is a regression of their log magnitudes, with the constant set by their mean square.
    """
    squares = squares + _SQUARE_OFFSET * (weights @ squares) + _MIN_RELATIVE_SD**2
    fit = Polynomial.fit_values(
        basis, candidate_terms, np.log(squares) / 2, weights, effective_size
    )
    variance_ratio = weights @ (squares * np.exp(-2 * fit.compute_values(basis)))
    return Polynomial(fit.constant + float(np.log(variance_ratio)) / 2, fit.terms, fit.coefficients)
