"""The conditional density of the other variables given each imputation, and its maxima."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pymc as pm

from bmc_pymc.core.finite_differences import compute_central_gradient
from bmc_pymc.inference.search.newton import LaplaceApproximation, maximize_log_density
from bmc_pymc.inference.targets.black_box import BlackBoxTarget
from bmc_pymc.inference.targets.builder import build_target
from bmc_pymc.inference.targets.linearization import Linearization
from bmc_pymc.inference.targets.model_target import RELATIVE_STEP, ModelTarget
from bmc_pymc.inference.targets.protocol import replace_non_finite

# The maximum number of coordinates over which each imputation gets its own mode and curvature.
MAX_OPTIMIZED_DIMENSION = 60
# The maximum number of Newton iterations on the exact density.
_MAX_NEWTON_ITERATION_COUNT = 100
# The maximum number of Newton iterations on one linearization of a black box.
_MAX_LINEARIZED_ITERATION_COUNT = 15
# The maximum number of linearizations of a black box in one maximization. Each costs one simulator
# call for each free parameter of each imputation.
_MAX_LINEARIZATION_COUNT = 25
# The fractions of a Gauss-Newton step that are tried, until one increases the density.
_STEP_LENGTHS = (1, 0.3, 0.1, 0.01)
# The smallest gain of the log density that is worth another linearization of a black box.
_GAIN_TOLERANCE = 0.05


@dataclass(frozen=True)
class ConditionalModes:
    """One Laplace approximation for each imputation, which is the first axis of every array.

    Attributes
    ----------
    inputs
        The inputs of `Conditionals` at the modes.
    covariance_factors
        The factors of the covariance of the optimized coordinates.
    log_mass
        The log density at the mode, plus the log determinant of its covariance factor.
    """

    inputs: np.ndarray
    covariance_factors: np.ndarray
    log_mass: np.ndarray

    def __getitem__(self, index: np.ndarray | tuple[np.ndarray, ...]) -> Self:
        return type(self)(self.inputs[index], self.covariance_factors[index], self.log_mass[index])

    @classmethod
    def stack_modes(cls, modes: list[Self]) -> Self:
        """Return arrays whose leading axes are (imputation, mode)."""
        return cls(
            np.stack([mode.inputs for mode in modes], axis=1),
            np.stack([mode.covariance_factors for mode in modes], axis=1),
            np.stack([mode.log_mass for mode in modes], axis=1),
        )


class Conditionals:
    """The target as an objective in the coordinates that are not cut.

    An array named `inputs` holds points with all of the target's coordinates. For a black box, each
    point is followed by the simulator's linearization, from `BlackBoxTarget.compute_tangents`.

    Attributes
    ----------
    free_coordinates
        The indices of the coordinates that are not cut.
    optimized_coordinates
        The free coordinates that are maximized. The other free ones are standardized aleatory
        values, which are nearly standard normal.
    """

    def __init__(self, target: ModelTarget, is_cut: np.ndarray) -> None:
        self.target = target
        self.is_cut = is_cut
        self.free_coordinates = np.flatnonzero(~is_cut)
        self.optimized_coordinates = self.free_coordinates
        if len(self.free_coordinates) > MAX_OPTIMIZED_DIMENSION:
            self.optimized_coordinates = np.flatnonzero(~is_cut[: target.shared_dimension])
        padding = (0, target.dimension - target.shared_dimension)
        self.prior_center = np.pad(target.prior_center, padding)
        self.prior_scale = np.pad(target.prior_scale, padding, constant_values=1.0)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model, from which a worker builds the target. Native code has no pickle."""
        standardization = self.target.standardization
        linearization = standardization.linearization if standardization else None
        return _rebuild_conditionals, (self.target.model, linearization, self.is_cut)

    def compute_exact_logp(self, inputs: np.ndarray) -> np.ndarray:
        """Return the log density, for which a black box is called and not linearized."""
        return self.target.compute_logp(inputs[:, : self.target.dimension])

    def compute_logp_and_gradient(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        results = self.target.function(inputs)
        return replace_non_finite(results[:, 0]), results[:, 1:]

    def compute_logp(self, points: np.ndarray) -> np.ndarray:
        if self.target.is_black_box:
            return self.compute_logp_and_gradient(points)[0]
        return self.compute_exact_logp(points)

    def compute_gradient(self, points: np.ndarray) -> np.ndarray:
        if self.target.is_black_box or self.target.is_differentiable:
            return self.compute_logp_and_gradient(points)[1]
        steps = np.zeros(points.shape[1])
        coordinates = self.optimized_coordinates
        steps[coordinates] = RELATIVE_STEP * self.prior_scale[coordinates]
        return compute_central_gradient(self.compute_logp, points, steps)

    def build_inputs(self, points: np.ndarray) -> np.ndarray:
        """Return `points`, followed for a black box by its tangents there."""
        target = self.target
        if not isinstance(target, BlackBoxTarget):
            return points
        tangents = target.compute_tangents(points, target.run_simulator(points), ~self.is_cut)
        return np.hstack([points, tangents])

    def find_modes(self, starts: np.ndarray) -> ConditionalModes:
        """Return the mode reached from each of `starts`, which must have a finite density."""
        coordinates = self.optimized_coordinates
        if isinstance(self.target, BlackBoxTarget):
            inputs, logp = self._maximize_black_box(self.target, starts)
            # Zero iterations give only the curvature.
            maxima = self._maximize_density(inputs, 0)
        else:
            inputs = starts.copy()
            maxima = self._maximize_density(inputs, _MAX_NEWTON_ITERATION_COUNT)
            logp = np.array([maximum.logp for maximum in maxima])
        inputs[:, coordinates] = [maximum.point for maximum in maxima]
        factors = np.array([maximum.covariance_factor for maximum in maxima])
        return ConditionalModes(inputs, factors, logp + np.linalg.slogdet(factors)[1])

    def _maximize_density(
        self, inputs: np.ndarray, max_iterations: int
    ) -> list[LaplaceApproximation]:
        coordinates = self.optimized_coordinates
        return maximize_log_density(self, inputs, max_iterations, coordinates, is_coarse=True)

    def _maximize_black_box(
        self, target: BlackBoxTarget, starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return inputs and log densities after Gauss-Newton steps, whose calls are batched.

        `maximize_black_box` takes one start at a time, which would leave workers idle, and would
        also spend simulator calls on the slopes in the cut coordinates.
        """
        coordinates = self.optimized_coordinates
        points = starts.copy()
        outputs = target.run_simulator(starts)
        logp = target.compute_logp(points, outputs)
        inputs = np.empty((len(points), target.function.input_size))
        active = np.arange(len(points))
        for _ in range(_MAX_LINEARIZATION_COUNT):
            tangents = target.compute_tangents(points[active], outputs[active], ~self.is_cut)
            inputs[active] = np.hstack([points[active], tangents])
            maxima = self._maximize_density(inputs[active], _MAX_LINEARIZED_ITERATION_COUNT)
            steps = np.zeros((len(active), target.dimension))
            predicted_modes = np.array([maximum.point for maximum in maxima])
            steps[:, coordinates] = predicted_modes - points[active][:, coordinates]
            previous_logp = logp[active]
            predicted_gain = np.array([maximum.logp for maximum in maxima]) - previous_logp
            is_pending = predicted_gain > _GAIN_TOLERANCE
            for length in _STEP_LENGTHS:
                if not len(pending := active[is_pending]):
                    break
                trials = points[pending] + length * steps[is_pending]
                trial_outputs = target.run_simulator(trials)
                trial_logp = target.compute_logp(trials, trial_outputs)
                is_better = trial_logp > logp[pending]
                points[pending[is_better]] = trials[is_better]
                outputs[pending[is_better]] = trial_outputs[is_better]
                logp[pending[is_better]] = trial_logp[is_better]
                is_pending[is_pending] = ~is_better
            # Where the gain is as predicted, the linearization holds and its maximum is reached.
            gain = logp[active] - previous_logp
            is_mispredicted = np.abs(gain - predicted_gain) > _GAIN_TOLERANCE
            active = active[(gain > _GAIN_TOLERANCE) & is_mispredicted]
            if not len(active):
                break
        inputs[:, : target.dimension] = points
        return inputs, logp


def _rebuild_conditionals(
    model: pm.Model, linearization: Linearization | None, is_cut: np.ndarray
) -> Conditionals:
    target = build_target(model)
    if linearization:
        target = target.with_linearization(linearization)
    return Conditionals(target, is_cut)
