"""Accelerate a maximizer along a thin, curved ridge, by Gelfand and Tsetlin's ravine method.

A Newton step along such a ridge leaves it almost at once, so thousands of steps would be needed.
A long step in the direction of the recent progress, followed by a few Newton steps back to the
ridge, goes much further.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bmc_pymc.inference.search.newton import LaplaceApproximation

# From starting points and an iteration limit to the maxima.
type Maximizer = Callable[[np.ndarray, int], list[LaplaceApproximation]]

# Most maximizations end within this many iterations, and are not accelerated.
INITIAL_ITERATION_COUNT = 25
# The iterations over which each cycle measures the direction of progress.
DIRECTION_ITERATION_COUNT = 6
# The iterations that return to the ridge after each long step.
RETURN_ITERATION_COUNT = 4
MAX_CYCLE_COUNT = 8
MAX_EXTRAPOLATION_COUNT = 12
# The factor on the length of a long step after one that increased the log density.
GROWTH_FACTOR = 2.5
# The factor on the length of a long step after one that failed to increase it.
SHRINK_FACTOR = 0.3
# The number of failed long steps that ends a cycle.
MAX_FAILURE_COUNT = 2
# A cycle that gains less log density than this has reached the maximum.
MIN_CYCLE_GAIN = 0.02


def maximize_along_ridges(
    maximize: Maximizer, starts: np.ndarray, prior_scale: np.ndarray
) -> list[LaplaceApproximation]:
    """Return a maximum for each of `starts`, with the iterations that it took in all."""
    maxima = maximize(starts, INITIAL_ITERATION_COUNT)
    iteration_counts = np.array([maximum.iteration_count for maximum in maxima])

    def advance_maxima(indices: np.ndarray, steps: np.ndarray, limit: int) -> np.ndarray:
        """Maximize from the shifted maxima, keep each improvement, and return how far it moved."""
        points = np.array([maxima[i].point for i in indices])
        # A longer step could end where the transform of a bounded parameter is flat.
        steps = steps / np.abs(steps / prior_scale).max(axis=1, keepdims=True).clip(1)
        for i, trial in zip(indices, maximize(points + steps, limit), strict=True):
            iteration_counts[i] += trial.iteration_count
            if trial.logp >= maxima[i].logp:
                maxima[i] = trial
        return np.array([maxima[i].point for i in indices]) - points

    for _ in range(MAX_CYCLE_COUNT):
        active = np.flatnonzero([not maximum.has_converged for maximum in maxima])
        if not len(active):
            break
        initial_logp = [maxima[i].logp for i in active]
        no_steps = np.zeros((len(active), starts.shape[1]))
        steps = GROWTH_FACTOR * advance_maxima(active, no_steps, DIRECTION_ITERATION_COUNT)
        failure_counts = np.zeros(len(active), dtype=int)
        for _ in range(MAX_EXTRAPOLATION_COUNT):
            is_moving = np.array([not maxima[i].has_converged for i in active])
            is_moving &= failure_counts < MAX_FAILURE_COUNT
            if not is_moving.any():
                break
            moves = advance_maxima(active[is_moving], steps[is_moving], RETURN_ITERATION_COUNT)
            has_moved = moves.any(axis=1)
            failure_counts[is_moving] += ~has_moved
            steps[is_moving] = np.where(
                has_moved[:, None], GROWTH_FACTOR * moves, SHRINK_FACTOR * steps[is_moving]
            )
        for i, logp in zip(active, initial_logp, strict=True):
            if maxima[i].logp < logp + MIN_CYCLE_GAIN:
                maxima[i] = replace(maxima[i], has_converged=True)
    return [
        replace(maximum, iteration_count=int(count))
        for maximum, count in zip(maxima, iteration_counts, strict=True)
    ]
