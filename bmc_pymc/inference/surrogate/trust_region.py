"""A derivative-free Gauss-Newton search for a local maximum.

It follows Cartis and Roberts (2019), "A derivative-free Gauss-Newton method", Mathematical
Programming Computation 11, with the model's own log density in place of a sum of squares. A trial
step costs one run. Further runs renew the slopes only after a step has failed, or if workers would
otherwise be idle. All lengths are in prior sds.

A search does not use the runs of other searches. A secant to a run at a known mode predicts a good
fit there from any start, so it would lead the search to that mode and away from its own basin.
"""

from collections.abc import Iterable

import numpy as np

from bmc_pymc.inference.surrogate.linear_model import EvaluatedPoint, LinearModel, SearchSpace
from bmc_pymc.inference.surrogate.runs import RunTable
from bmc_pymc.inference.surrogate.slopes import SlopeEstimate

# The initial trust radius, as a multiple of the square root of the number of coordinates.
_INITIAL_RADIUS = 0.5
# The maximum trust radius, in the same units.
_MAX_RADIUS = 2.0
# A search ends at this radius, where a solver's error hides the slopes.
_MIN_RADIUS = 1e-5
# A maximum has been reached if no step is predicted to gain this much log density. It is then
# within about one posterior sd, from where the surrogate takes over.
_MIN_GAIN = 0.4
# If only a step beyond the radius would gain `_MIN_GAIN`, the search goes on while a step within
# the radius is predicted to gain this much log density.
_MIN_LOCAL_GAIN = 0.04
# The gain ratio is a step's actual gain over its predicted gain. Below this, the step has failed.
_MIN_GAIN_RATIO = 0.2
# Above this gain ratio, the radius grows.
_HIGH_GAIN_RATIO = 0.6
# The next radius as a multiple of the step's length, after a high gain ratio.
_RADIUS_GROWTH = 2.5
# The next radius as a multiple of the step's length, after a failed step.
_RADIUS_SHRINKAGE = 0.5
# The length of a step that measures a slope, as a fraction of the radius or of the last step.
_SLOPE_STEP_FRACTION = 0.05
# After a failed step, slopes are renewed if their uncertainty exceeds this fraction of its length.
_MAX_UNCERTAINTY_FRACTION = 0.5
# The multiples of a slope's step that are tried in turn, until one is in the prior's support.
_SLOPE_STEP_FACTORS = np.array([1, -1, 0.1, -0.1, 0.01, -0.01])
# A slope's step may be this many times longer than intended, because of a parameter's transform.
_MAX_STEP_EXCESS = 2.0
# The finite-difference step of the map from a point to the inputs.
_COORDINATE_STEP = 1e-6
# `compute_recent_gain` covers as many runs as it takes to measure all slopes this many times.
_RECENT_SLOPE_SET_COUNT = 2


class TrustRegionSearch:
    """One local search. `take_step` advances it, until `has_converged`.

    Its slopes come from the runs that it makes, and from the stored runs with `run_indices`.
    """

    def __init__(
        self,
        space: SearchSpace,
        runs: RunTable,
        start: EvaluatedPoint,
        run_indices: Iterable[int] = (),
    ) -> None:
        self.start = start
        self.center = start
        self.has_converged = False
        self._space = space
        self._density = space.density
        self._runs = runs
        (start_indices,) = np.nonzero((runs.inputs == start.inputs).all(axis=1))
        self._run_indices = sorted({*run_indices, *start_indices.tolist()})
        self._logp_by_run_count: dict[int, float] = {}
        self._unit_radius = np.sqrt(max(1, space.is_active.sum()))
        self._radius = _INITIAL_RADIUS * self._unit_radius
        self._step_length = self._radius
        self._needs_slopes = True
        # This limits the renewals of the slopes to one for each center and radius.
        self._has_fresh_slopes = False

    def build_linear_model(self) -> LinearModel:
        return LinearModel(self._space, self.center, self._estimate_slopes().jacobian)

    def _estimate_slopes(self) -> SlopeEstimate:
        center = self.center
        return SlopeEstimate.from_runs(self._runs, self._run_indices, center.inputs, center.outputs)

    def compute_recent_gain(self) -> float:
        """Return the log density that the latest runs have gained, or inf if there are too few."""
        window = _RECENT_SLOPE_SET_COUNT * (self._runs.layout.site_dimension + 1)
        if self._runs.batch_size > 1:
            window *= 2  # Each step then also measures slopes, so it takes more runs.
        max_count = len(self._run_indices) - window
        earlier = [logp for count, logp in self._logp_by_run_count.items() if count <= max_count]
        return self.center.logp - max(earlier, default=-np.inf)

    def _add_runs(self, inputs: np.ndarray) -> np.ndarray:
        outputs = self._runs.add_runs(inputs)
        self._run_indices += range(len(self._runs) - len(outputs), len(self._runs))
        return outputs

    def take_step(self) -> None:
        """Renew the slopes if the last step called for it, or else try a step."""
        self._logp_by_run_count[len(self._run_indices)] = self.center.logp
        if self._needs_slopes:
            self._needs_slopes = False
            if self._renew_slopes():
                return
        model = self.build_linear_model()
        point, predicted_logp = model.propose_point(self._radius)
        predicted_gain = predicted_logp - self.center.logp
        if not predicted_gain > _MIN_GAIN:
            # Within a small radius the gain is small even far from a maximum.
            distant_gain = (
                model.propose_point(_MAX_RADIUS * self._unit_radius)[1] - self.center.logp
            )
            if not (distant_gain > _MIN_GAIN and predicted_gain > _MIN_LOCAL_GAIN):
                self.has_converged = not self._renew_slopes()
                return
        trial = self._run_trial(point)
        step_length = self._measure_step(point)
        if trial.logp - self.center.logp < _MIN_GAIN_RATIO * predicted_gain:
            trial = self._correct_trial(model, trial, predicted_gain)
        gain = trial.logp - self.center.logp
        self._step_length = step_length
        if gain > 0:
            self.center = self._space.profile_run(trial)
            self._has_fresh_slopes = False
        if gain > _HIGH_GAIN_RATIO * predicted_gain:
            self._radius = min(_RADIUS_GROWTH * step_length, _MAX_RADIUS * self._unit_radius)
        elif gain > _MIN_GAIN_RATIO * predicted_gain:
            self._radius = step_length
        else:
            self._radius = _RADIUS_SHRINKAGE * step_length
            self._needs_slopes = True
            self._has_fresh_slopes = False
        self.has_converged = self._radius < _MIN_RADIUS

    def _measure_step(self, point: np.ndarray) -> float:
        to_positions = self._space.to_positions
        return float(np.linalg.norm(to_positions(point) - to_positions(self.center.point)))

    def _correct_trial(
        self, model: LinearModel, trial: EvaluatedPoint, predicted_gain: float
    ) -> EvaluatedPoint:
        """Repeat a failed step with the linear model's error at `trial` added to the model.

        This second-order correction follows a curved ridge. Return the better of the two trials.
        """
        error = trial.outputs - model.predict_outputs(trial.point[None])[0]
        if not np.isfinite(error).all():
            return trial
        point, logp = model.shift_outputs(error).propose_point(self._measure_step(trial.point))
        if not logp - self.center.logp > _HIGH_GAIN_RATIO * predicted_gain:
            return trial
        return max(trial, self._run_trial(point), key=lambda run: run.logp)

    def _run_trial(self, point: np.ndarray) -> EvaluatedPoint:
        """Run `point`, and let any idle workers measure the slopes there."""
        inputs = self._density.compute_inputs(point[None])
        if idle_count := self._runs.batch_size - 1:
            step_length = _SLOPE_STEP_FRACTION * self._measure_step(point)
            directions = self._estimate_slopes().select_directions(0.0, step_length)[:idle_count]
            inputs = np.vstack([inputs, self._build_slope_inputs(point, directions, step_length)])
        outputs = self._add_runs(inputs)[:1]
        if not len(outputs):
            return EvaluatedPoint(point, inputs[0], np.nan * self.center.outputs, -np.inf)
        logp = self._density.compute_logp(point[None], outputs)[0]
        return EvaluatedPoint(point, inputs[0], outputs[0], logp)

    def _renew_slopes(self) -> bool:
        """Make runs along the directions whose slopes are uncertain, and return whether any are."""
        if self._has_fresh_slopes:
            return False
        self._has_fresh_slopes = True
        step_length = _SLOPE_STEP_FRACTION * self._step_length
        max_uncertainty = _MAX_UNCERTAINTY_FRACTION * self._step_length
        directions = self._estimate_slopes().select_directions(max_uncertainty, step_length)
        if not directions:
            return False
        point = self.center.point
        outputs = self._add_runs(self._build_slope_inputs(point, directions, step_length))
        if not np.isfinite(outputs).all():
            directions = self._estimate_slopes().select_directions(max_uncertainty, step_length)
            self._add_runs(self._build_slope_inputs(point, directions, -step_length))
        return True

    def _build_slope_inputs(
        self, point: np.ndarray, directions: list[int], step_length: float
    ) -> np.ndarray:
        """Return valid inputs near those of `point`, along some of the `parameter_directions`."""
        density = self._density
        layout = density.layout
        (point,) = density.target.layout.pad_points(point[None])
        coordinate_steps = np.full(len(point), _COORDINATE_STEP)
        coordinate_steps[: density.target.shared_dimension] *= density.target.prior_scale
        center_inputs = density.compute_inputs(point[None])
        changes = density.compute_inputs(point + np.diag(coordinate_steps)) - center_inputs
        inverse = np.linalg.pinv(np.nan_to_num(changes / layout.input_scale), rtol=_COORDINATE_STEP)
        selected_inputs = [center_inputs[:0]]
        for mask in layout.parameter_directions[directions]:
            step = step_length * (mask @ inverse) * coordinate_steps
            # Near a bound, a step toward it changes the inputs less than intended, and a step away
            # from it more.
            candidates = point + np.outer(_SLOPE_STEP_FACTORS, step)
            inputs = density.compute_inputs(candidates)
            lengths = (np.abs(inputs - center_inputs) / layout.input_scale).max(axis=1)
            is_valid = density.is_in_support(candidates) & (
                lengths < _MAX_STEP_EXCESS * abs(step_length)
            )
            selected_inputs.append(inputs[is_valid][:1])
        return np.vstack(selected_inputs)
