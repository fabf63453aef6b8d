"""Derivatives of a simulator whose output may be rounded, with an estimate of their error.

A small step amplifies rounding, as of float32 or a text file, and a large step adds truncation
error. The step grows until consecutive central differences agree best.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bmc_pymc.core.finite_differences import compute_central_slopes
from bmc_pymc.model.problem import Problem

# The first finite-difference step for a traced simulator, relative to the parameter's scale.
_FIRST_TRACED_STEP = 1e-4
# The first relative step for a black box. It is larger because the output usually has solver error.
_FIRST_BLACK_BOX_STEP = 1e-2
# A parameter with one value per unit (experiment, or else row) is not checked against its prior's
# support, so its step is limited to this fraction of its scale.
_MAX_PER_UNIT_STEP = 0.5
# The ratio of consecutive steps. It is not a power of 2 or 10, so that they do not round alike.
_STEP_RATIO = 4.3
# The maximum number of step sizes tried. The last is about two million times the first.
_MAX_STEP_COUNT = 11
# The relative error of a slope at which the search ends, since no check resolves a smaller one.
_SUFFICIENT_ERROR = 1e-7
# Below this relative error, rounding error falls steadily as the step grows. A rise in the error is
# then truncation error, and ends the search.
_RELIABLE_ERROR = 0.05
# A step of this fraction of the value keeps seven digits after rounding to double precision.
_MIN_STEP_FRACTION = 1e-9


@dataclass(frozen=True)
class Derivative:
    """A `slope` over rows, and its `error`: the change in the slope at the next larger step."""

    slope: np.ndarray
    error: np.ndarray


@dataclass(frozen=True)
class Differentiator:
    """Finite differences of the simulator at `values`, which hold one draw.

    `eta` is the output at `values`, and `noise_sd` weights the rows in error norms.
    """

    problem: Problem
    values: dict[str, np.ndarray]
    eta: np.ndarray
    noise_sd: np.ndarray
    posterior_draws: dict[str, np.ndarray]

    def compute_derivative(self, name: str, scale: float | np.ndarray) -> Derivative:
        """Return d eta / d `name`. `scale` is the parameter's posterior or population sd."""
        slopes = (self._compute_difference(name, step) for step in self._iterate_steps(name, scale))
        previous_slope = next(slopes)
        best = Derivative(previous_slope, np.zeros_like(previous_slope))
        best_error = np.inf
        for slope in slopes:
            norm = self._compute_norm(previous_slope)
            error = self._compute_norm(slope - previous_slope) / norm if norm else np.inf
            if error < best_error:
                best = Derivative(previous_slope, slope - previous_slope)
                best_error = error
            elif best_error < _RELIABLE_ERROR:
                break
            if error < _SUFFICIENT_ERROR:
                break
            previous_slope = slope
        return best

    def _iterate_steps(self, name: str, scale: float | np.ndarray) -> Iterator[np.ndarray]:
        """Yield increasing step sizes, up to the largest that is allowed."""
        value = self.values[name]
        has_solver_error = self.problem.simulator.capabilities.has_solver_error
        relative_step = _FIRST_BLACK_BOX_STEP if has_solver_error else _FIRST_TRACED_STEP
        step = np.maximum(relative_step * scale, _MIN_STEP_FRACTION * np.abs(value))
        yield step
        for _ in range(_MAX_STEP_COUNT - 1):
            step = step * _STEP_RATIO
            if value.ndim > 1 and (step > _MAX_PER_UNIT_STEP * scale).any():
                return
            if value.ndim == 1 and not self._is_step_allowed(name, step):
                return
            yield step

    def _is_step_allowed(self, name: str, step: np.ndarray) -> bool:
        """Whether both ends of the step satisfy the constraint and lie in the prior's support."""
        declaration = self.problem.declaration
        value = self.values[name]
        endpoints = np.concatenate([value - step, value + step])
        supported_values = np.append(declaration.prior_draws[name], self.posterior_draws[name])
        if endpoints.min() < supported_values.min() or endpoints.max() > supported_values.max():
            return False
        constraint = declaration.constraint
        if constraint is None or name not in constraint.names:
            return True
        points = {other: self.values[other].repeat(2) for other in constraint.names}
        return bool(constraint.is_satisfied(points | {name: endpoints}).all())

    def _compute_difference(self, name: str, step: np.ndarray) -> np.ndarray:
        """Return a central difference, or a one-sided one where the simulator fails on one side."""
        value = self.values[name]
        row_step = step[0, self.problem.table.unit_index] if step.ndim > 1 else step

        def compute_quotients(indices: np.ndarray, sign: int) -> np.ndarray:
            shifted_eta = self.problem.compute_eta(self.values | {name: value + sign * step})
            return (shifted_eta - self.eta) / (sign * row_step)

        return compute_central_slopes(compute_quotients, direction_count=1)[0]

    def _compute_norm(self, array: np.ndarray) -> float:
        """Return the Euclidean norm of `array` / `noise_sd`, over the rows that have noise."""
        return float(np.linalg.norm(array / np.where(self.noise_sd > 0, self.noise_sd, np.inf)))
