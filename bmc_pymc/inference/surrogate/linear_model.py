"""The posterior around one run, with the simulator replaced by its linear approximation.

The search works on the shared coordinates, so every aleatory value is at its population's center.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.optimize import lsq_linear

from bmc_pymc.inference.search.newton import LaplaceApproximation, maximize_log_density
from bmc_pymc.inference.surrogate.density import SplitDensity
from bmc_pymc.inference.surrogate.layout import is_more_symmetric
from bmc_pymc.inference.targets.bounds import Bounds

# The finite-difference step of the map from a point to the inputs, and of the log density's
# gradient, in prior sds.
_RELATIVE_STEP = 1e-6
# The number of prior draws at which it is tested whether a coordinate changes the inputs.
_DEPENDENCE_PROBE_COUNT = 3
# A step covers at most this fraction of the distance to a bound.
_MAX_BOUND_FRACTION = 0.95
# The damping of a step is the smallest of these multiples of the gradient's norm over the radius
# that keeps the step within the radius. The largest multiple, 1, always does.
_RELATIVE_DAMPINGS = np.logspace(-12, 0, 97)
# The fractions of a step that are tried on the linear model, in case it is not quadratic.
_STEP_FRACTIONS = 0.5 ** np.arange(12)
# The maximum number of Newton iterations over the noise and the discrepancy at one run.
_MAX_PROFILE_ITERATION_COUNT = 30


@dataclass(frozen=True)
class EvaluatedPoint:
    """A point of the shared coordinates, with its run and its log density."""

    point: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray
    logp: float


@dataclass(frozen=True)
class SearchSpace:
    """The coordinates in which steps are taken, which are those that change the inputs.

    `is_active` is a mask of them among the shared coordinates, and a *position* holds their values
    in prior sds. A coordinate with finite `bounds` is in the constrained space, because a
    transform would curve a ridge that is straight there.
    """

    density: SplitDensity
    is_active: np.ndarray
    bounds: Bounds
    scale: np.ndarray

    @classmethod
    def from_density(cls, density: SplitDensity) -> Self:
        target = density.target
        probes = target.prior_points[:_DEPENDENCE_PROBE_COUNT]
        shifted = probes[:, None] + np.diag(target.prior_scale)
        inputs = density.compute_inputs(shifted.reshape(-1, target.shared_dimension))
        changes = inputs.reshape(*shifted.shape[:2], -1) - density.compute_inputs(probes)[:, None]
        is_active = (np.abs(changes) > _RELATIVE_STEP * density.layout.input_scale).any(axis=(0, 2))
        bounds = Bounds.from_target(target)
        is_symmetric = is_more_symmetric(
            bounds.to_constrained(target.prior_points), target.prior_points
        )
        bounds = bounds.select(np.isfinite(bounds.high) | is_symmetric)
        bounds = Bounds(bounds.low[is_active], bounds.high[is_active])
        values = bounds.to_constrained(target.prior_points[:, is_active])
        scale = replace(target, prior_points=values).prior_scale
        return cls(density, is_active, bounds, scale)

    def to_positions(self, points: np.ndarray) -> np.ndarray:
        return self.bounds.to_constrained(points[..., self.is_active]) / self.scale

    def move_point(self, point: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return `point` after each step of its position. A point out of bounds contains NaN."""
        points = np.tile(point, (len(steps), 1))
        values = (self.to_positions(point) + steps) * self.scale
        points[:, self.is_active] = self.bounds.to_unconstrained(values)[0]
        return points

    def get_step_limits(self, point: np.ndarray) -> np.ndarray:
        """Return the lowest and the highest allowed step of each position."""
        ends = np.array([self.bounds.low, self.bounds.high]) / self.scale
        limits = _MAX_BOUND_FRACTION * (ends - self.to_positions(point))
        return limits + np.array([[-1], [1]]) * np.finfo(float).tiny

    def profile_run(self, run: EvaluatedPoint) -> EvaluatedPoint:
        """Maximize the density over the coordinates that need no new run, such as the noise sd."""
        if self.is_active.all() or not np.isfinite(run.logp):
            return run
        indices = np.flatnonzero(~self.is_active)
        model = LinearModel(self, run, np.zeros((len(run.outputs), len(run.inputs))))
        (maximum,) = maximize_log_density(
            model, run.point[None], _MAX_PROFILE_ITERATION_COUNT, indices, is_coarse=True
        )
        point = run.point.copy()
        point[indices] = maximum.point
        return replace(run, point=point, logp=maximum.logp)


@dataclass(frozen=True)
class LinearModel:
    """The density whose outputs are linear in the position, with `jacobian` at the run `center`."""

    space: SearchSpace
    center: EvaluatedPoint
    jacobian: np.ndarray

    @property
    def prior_center(self) -> np.ndarray:
        return self.space.density.target.prior_center

    @property
    def prior_scale(self) -> np.ndarray:
        return self.space.density.target.prior_scale

    @cached_property
    def _difference_steps(self) -> np.ndarray:
        """Small steps of each position, which lead away from its nearer bound."""
        low, high = self.space.get_step_limits(self.center.point)
        room = np.minimum(-low, high).clip(_RELATIVE_STEP, 1)
        return _RELATIVE_STEP * room * np.where(high < -low, -1, 1)

    @cached_property
    def _output_slopes(self) -> np.ndarray:
        """The slopes over (position, output)."""
        space = self.space
        steps = self._difference_steps
        if not len(steps) or not self.jacobian.any():
            return np.zeros((len(steps), len(self.jacobian)))
        inputs = space.density.compute_inputs(space.move_point(self.center.point, np.diag(steps)))
        changes = (inputs - self.center.inputs) / space.density.layout.input_scale
        return np.nan_to_num(changes / steps[:, None]) @ self.jacobian.T

    def predict_outputs(self, points: np.ndarray) -> np.ndarray:
        steps = self.space.to_positions(points) - self.space.to_positions(self.center.point)
        return self.center.outputs + steps @ self._output_slopes

    def compute_logp(self, points: np.ndarray) -> np.ndarray:
        return self.space.density.compute_logp(points, self.predict_outputs(points))

    def _compute_position_slopes(self, points: np.ndarray) -> np.ndarray:
        """Return the derivative of each position in its unconstrained coordinate."""
        space = self.space
        return np.exp(space.bounds.compute_log_slopes(points[:, space.is_active])) / space.scale

    def compute_gradient(self, points: np.ndarray) -> np.ndarray:
        space = self.space
        gradient, d_outputs = space.density.compute_gradients(points, self.predict_outputs(points))
        d_positions = d_outputs @ self._output_slopes.T
        gradient[:, space.is_active] += d_positions * self._compute_position_slopes(points)
        return gradient

    def build_laplace_approximation(self) -> LaplaceApproximation:
        return maximize_log_density(self, self.center.point[None], max_iterations=0)[0]

    def shift_outputs(self, change: np.ndarray) -> Self:
        """Return the model with `change` added to its outputs everywhere."""
        return replace(self, center=replace(self.center, outputs=self.center.outputs + change))

    @cached_property
    def _quadratic_form(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The gradient in the positions, and the eigensystem of the precision made positive."""
        steps = self._difference_steps
        points = self.space.move_point(self.center.point, np.vstack([0 * steps, np.diag(steps)]))
        with np.errstate(all="ignore"):
            gradients = self.compute_gradient(points)[:, self.space.is_active]
            gradients /= self._compute_position_slopes(points)
            precision = (gradients[0] - gradients[1:]) / steps[:, None]
            precision = np.nan_to_num((precision + precision.T) / 2, posinf=0, neginf=0)
        eigenvalues, eigenvectors = np.linalg.eigh(precision)
        return np.nan_to_num(gradients[0], posinf=0, neginf=0), np.abs(eigenvalues), eigenvectors

    @np.errstate(all="ignore")
    def propose_point(self, radius: float) -> tuple[np.ndarray, float]:
        """Return the best point within `radius` of the center, and its predicted log density."""
        gradient, eigenvalues, eigenvectors = self._quadratic_form
        if not 0 < np.linalg.norm(gradient) < np.inf:
            return self.center.point, self.center.logp
        projected = gradient @ eigenvectors
        damped = eigenvalues + np.linalg.norm(gradient) / radius * _RELATIVE_DAMPINGS[:, None]
        is_within_radius = np.linalg.norm(projected / damped, axis=1) <= radius
        is_within_radius[-1] = True
        roots = np.sqrt(damped[is_within_radius.argmax()])
        low, high = self.space.get_step_limits(self.center.point)
        step = lsq_linear((eigenvectors * roots).T, projected / roots, (low, high), "bvls").x
        points = self.space.move_point(self.center.point, np.outer(_STEP_FRACTIONS, step))
        logp = self.compute_logp(points)
        return points[logp.argmax()], float(logp.max())
