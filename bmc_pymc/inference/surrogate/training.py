"""`SurrogateTrainer`: surrogates that guide the proposals of an exact sampler."""

import numpy as np
from scipy.linalg import LinAlgError

from bmc_pymc.inference.surrogate.density import SplitDensity
from bmc_pymc.inference.surrogate.fitting import SurrogateFit
from bmc_pymc.inference.surrogate.layout import RunLayout
from bmc_pymc.inference.surrogate.predictor import Surrogate
from bmc_pymc.inference.targets.model_target import ModelTarget

# The maximum number of simulator parameters at which a surrogate is tried. With more, the few
# hundred runs that a patch can hold no longer resolve the simulator's curvature.
MAX_PARAMETER_COUNT = 12
# The maximum number of table rows. The surrogate's size is proportional to the number of rows, and
# a checkpoint stores it at every step. The cache of calls must also hold all training outputs.
MAX_ROW_COUNT = 5_000
# The number of runs, those with the highest density, from which the weight of each output is
# estimated. The weights only scale the outputs for the fit, so they need not be precise.
_WEIGHT_RUN_COUNT = 4
# The minimum number of successful runs for each coefficient of a patch's linear trend.
_MIN_RUN_COUNT_PER_COEFFICIENT = 2


def can_train_surrogate(target: ModelTarget) -> bool:
    """Return whether `target` has a black box that is small enough for a surrogate."""
    problem = target.problem
    if problem is None or not target.is_black_box:
        return False
    has_few_parameters = 0 < len(problem.roles.unknown_names) <= MAX_PARAMETER_COUNT
    return has_few_parameters and len(problem.simulator.table) <= MAX_ROW_COUNT


class SurrogateTrainer:
    """Fits surrogates of the black box of `target`, whose aleatory values are standardized.

    Its calls go through the target's runners, so they are cached, counted and checkpointed, and
    use the executor, like any other call of an exact run.
    """

    def __init__(self, target: ModelTarget) -> None:
        self.layout = RunLayout.from_target(target)
        self.density = SplitDensity(target, self.layout)
        self._target = target

    def compute_outputs(self, points: np.ndarray) -> np.ndarray:
        """Run the simulator at `points`, and return its outputs on the scales of `layout`."""
        runners = list(self._target.runners)
        results = self._target.run_simulator(points).reshape(len(points), len(runners), -1)
        shifted_indices = [runners.index(shift.runner) for shift in self.layout.shifts]
        unshifted_index = min(set(range(len(runners))) - set(shifted_indices))
        return self.layout.to_outputs(results[:, [unshifted_index, *shifted_indices]])

    def fit_surrogate(
        self, points: np.ndarray, outputs: np.ndarray, typical_points: np.ndarray
    ) -> Surrogate | None:
        """Fit the runs at `points`, in the frame of `typical_points` of the posterior.

        Return None if too few runs have succeeded, or if the fit is numerically singular.
        """
        logp = self.density.compute_logp(points, outputs)
        min_run_count = _MIN_RUN_COUNT_PER_COEFFICIENT * (self.layout.site_dimension + 1)
        if np.isfinite(logp).sum() < min_run_count:
            return None
        best_indices = np.argsort(-logp)[:_WEIGHT_RUN_COUNT]
        weights = self.density.compute_output_weights(points[best_indices], outputs[best_indices])
        is_in_support = self.density.is_in_support(points)
        inputs = self.density.compute_inputs(points[is_in_support])
        typical_inputs = self.density.compute_inputs(typical_points)
        typical_inputs = typical_inputs[np.isfinite(typical_inputs).all(axis=1)]
        try:
            with np.errstate(all="ignore"):
                fit = SurrogateFit.from_runs(
                    self.layout, inputs, outputs[is_in_support], [typical_inputs], weights
                )
        except LinAlgError:
            return None
        return fit.surrogate
