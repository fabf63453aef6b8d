"""Damped Newton maximization of a log density, from many starting points at once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

# Every iteration tries each (damping, step length) and takes the best, so nothing needs tuning.
_DAMPINGS = np.array([1e-12, 1e-12, 1e-12, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1, 10, 1e3])
_STEP_LENGTHS = np.array([1, 3, 0.3, 1, 1, 1, 1, 1, 1, 1, 1, 1])
# Iteration stops when the log density increases by less than the tolerance. `is_coarse` selects
# `_FAST_TOLERANCE`.
_TOLERANCE = 1e-4
_FAST_TOLERANCE = 1e-2
# With `is_coarse`, a full Newton step that gains less log density than this, and as much as
# predicted, is the last. Such a step barely changes the curvature.
_FINAL_STEP_GAIN = 0.3
# The magnitude from which a derivative is replaced by 0, because its square could overflow.
_MAX_DERIVATIVE = 1e150


class Objective(Protocol):
    """A log density of points over (point, coordinate), with a typical location and scale."""

    @property
    def prior_center(self) -> np.ndarray: ...

    @property
    def prior_scale(self) -> np.ndarray: ...

    def compute_logp(self, points: np.ndarray) -> np.ndarray: ...

    def compute_gradient(self, points: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class LaplaceApproximation:
    """A normal at a maximum, with the covariance `covariance_factor @ covariance_factor.T`.

    `has_converged` and `iteration_count` describe the maximization that found it.
    """

    point: np.ndarray
    logp: float
    covariance_factor: np.ndarray
    has_converged: bool = True
    iteration_count: int = 0

    @cached_property
    def log_mass(self) -> float:
        """The log of the probability around this maximum, up to a constant."""
        return float(self.logp + np.linalg.slogdet(self.covariance_factor)[1])

    def compute_distance(self, points: np.ndarray) -> np.ndarray:
        """Return the Mahalanobis distance of points over (point, coordinate)."""
        whitened = np.linalg.solve(self.covariance_factor, (points - self.point).T)
        return np.linalg.norm(whitened, axis=0)


@dataclass(frozen=True)
class QuadraticPenalty:
    """The term `-((x[coordinate] - center) / width)² / 2`. The default is zero everywhere."""

    coordinate: int = 0
    center: float = 0.0
    width: float = np.inf

    def compute_logp(self, points: np.ndarray) -> np.ndarray:
        offset = points[:, self.coordinate : self.coordinate + 1] - self.center
        return -0.5 * ((offset / self.width) ** 2).sum(axis=1)

    def compute_gradient(self, points: np.ndarray) -> np.ndarray:
        is_penalized = np.arange(points.shape[1]) == self.coordinate
        return np.where(is_penalized, (self.center - points) / self.width**2, 0.0)


class PenalizedObjective:
    """The sum of an objective and a penalty."""

    def __init__(self, objective: Objective, penalty: QuadraticPenalty) -> None:
        self._objective = objective
        self._penalty = penalty
        self.prior_center = objective.prior_center
        self.prior_scale = objective.prior_scale

    def compute_logp(self, points: np.ndarray) -> np.ndarray:
        return self._objective.compute_logp(points) + self._penalty.compute_logp(points)

    def compute_gradient(self, points: np.ndarray) -> np.ndarray:
        return self._objective.compute_gradient(points) + self._penalty.compute_gradient(points)


def maximize_log_density(
    objective: Objective,
    starts: np.ndarray,
    max_iterations: int = 300,
    coordinates: np.ndarray | None = None,
    is_coarse: bool = False,
) -> list[LaplaceApproximation]:
    """Return a maximum for each of `starts`, over the `coordinates` that vary, by default all.

    With `is_coarse`, the tolerance is coarser, and a full Newton step whose gain is as predicted is
    accepted without trying the others.
    """
    points = starts.copy()
    logp = objective.compute_logp(starts)
    coordinates = np.arange(points.shape[1]) if coordinates is None else coordinates
    point_count = len(points)
    dimension = len(coordinates)
    center = objective.prior_center[coordinates]
    scale = objective.prior_scale[coordinates]
    widths = np.tile(scale, (point_count, 1))
    gradient = np.zeros((point_count, dimension))
    precision = np.zeros((point_count, dimension, dimension))
    needs_final_curvature = np.ones(point_count, dtype=bool)
    iteration_counts = np.zeros(point_count, dtype=int)
    active = np.arange(point_count)

    def compute_gains(indices: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the increase of the log density for steps over (point, candidate, coordinate)."""
        trials = np.repeat(points[indices, None], steps.shape[1], axis=1)
        trials[:, :, coordinates] += steps
        trial_logp = objective.compute_logp(trials.reshape(-1, points.shape[1]))
        return trial_logp.reshape(steps.shape[:2]) - logp[indices, None]

    with np.errstate(all="ignore"):
        for _ in range(max_iterations if dimension else 0):
            iteration_counts[active] += 1
            gradient[active], precision[active] = _compute_derivatives(
                objective, points[active], coordinates, widths[active]
            )
            widths[active], steps, predicted_gain = _propose_steps(
                gradient[active], precision[active], scale
            )
            # A longer step could end where the transform of a bounded parameter is flat.
            max_step = np.maximum(2 * scale, np.abs(points[active][:, coordinates] - center))
            steps /= np.abs(steps / max_step[:, None]).max(axis=2, keepdims=True).clip(1)

            gains = np.full(steps.shape[:2], -np.inf)
            gains[:, :1] = compute_gains(active, steps[:, :1])
            is_as_predicted = np.abs(gains[:, 0] - predicted_gain) < 0.4 * predicted_gain + 1e-3
            tries_all = ~(is_as_predicted & is_coarse)
            if tries_all.any():
                gains[tries_all, 1:] = compute_gains(active[tries_all], steps[tries_all, 1:])
            gain = gains.max(axis=1)
            is_better = gain > 0
            best_steps = steps[is_better, gains.argmax(axis=1)[is_better]]
            points[active[is_better, None], coordinates] += best_steps
            logp[active[is_better]] += gain[is_better]

            is_final_step = ~tries_all & (gain < _FINAL_STEP_GAIN)
            needs_final_curvature[active[is_final_step]] = False
            gradient[active[is_final_step]] = 0
            tolerance = _FAST_TOLERANCE if is_coarse else _TOLERANCE
            active = active[(gain > tolerance) & ~is_final_step]
            if not len(active):
                break
        if (has_stale_curvature := needs_final_curvature).any():
            gradient[has_stale_curvature], precision[has_stale_curvature] = _compute_derivatives(
                objective, points[has_stale_curvature], coordinates, widths[has_stale_curvature]
            )
        # At a boundary of the support, the slope sets the width instead of the curvature.
        precision += gradient[:, :, None] * gradient[:, None, :]
        # The added diagonal limits a flat direction to ten prior standard deviations.
        precision += np.diag(0.01 / scale**2)
        widths, eigenvalues, eigenvectors = _decompose_precision(precision, scale)
    factors = widths[:, :, None] * eigenvectors / np.sqrt(eigenvalues.clip(1e-14))[:, None]
    return [
        LaplaceApproximation(
            points[i, coordinates],
            logp[i],
            factors[i],
            not dimension or i not in active,
            int(iteration_counts[i]),
        )
        for i in range(point_count)
    ]


def _propose_steps(
    gradient: np.ndarray, precision: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the conditional sds, the trial steps, and the full Newton step's predicted gain.

    The steps are over (point, candidate, coordinate). A gain is an increase of the log density.
    """
    widths, eigenvalues, eigenvectors = _decompose_precision(precision, scale)
    projected = np.einsum("sij,si->sj", eigenvectors, gradient * widths)
    predicted_gain = 0.5 * (projected**2 / (eigenvalues + _DAMPINGS[0])).sum(axis=1)
    damped_eigenvalues = eigenvalues[:, None] + _DAMPINGS[:, None]
    projected_steps = _STEP_LENGTHS[:, None] * projected[:, None] / damped_eigenvalues
    steps = np.einsum("sij,stj->sti", eigenvectors, projected_steps) * widths[:, None]
    return widths, steps, predicted_gain


def _compute_derivatives(
    objective: Objective, points: np.ndarray, coordinates: np.ndarray, widths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient, and the negative Hessian from forward differences of the gradient."""
    point_count, dimension = widths.shape
    steps = np.minimum(1e-3 * widths, 1e-4 * objective.prior_scale[coordinates])
    steps = np.maximum(steps, 1e-11 * np.abs(points[:, coordinates]))
    shifted = np.repeat(points[:, None], dimension + 1, axis=1)
    shifted[:, 1 + np.arange(dimension), coordinates] += steps
    flat_shifted = shifted.reshape(point_count * (dimension + 1), points.shape[1])
    gradients = objective.compute_gradient(flat_shifted)[:, coordinates]
    gradients = gradients.reshape(point_count, dimension + 1, dimension)
    precision = (gradients[:, :1] - gradients[:, 1:]) / steps[:, :, None]
    precision = (precision + precision.swapaxes(1, 2)) / 2
    return _zero_overflow(gradients[:, 0]), _zero_overflow(precision)


def _zero_overflow(array: np.ndarray) -> np.ndarray:
    return np.where(np.abs(array) < _MAX_DERIVATIVE, array, 0.0)


def _decompose_precision(
    precision: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each coordinate's conditional sd, at most `scale`, and the eigensystem in those units.

    The eigenvalues are absolute values, which turns a step toward a saddle into one away from it.
    """
    diagonal = np.abs(np.diagonal(precision, axis1=1, axis2=2))
    widths = 1 / np.sqrt(np.maximum(diagonal, 1 / scale**2))
    eigenvalues, eigenvectors = np.linalg.eigh(precision * widths[:, :, None] * widths[:, None, :])
    return widths, np.abs(eigenvalues), eigenvectors
