"""Maximize the log density of a black box in few simulator calls, by Levenberg-Marquardt steps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bmc_pymc.inference.search.newton import (
    LaplaceApproximation,
    PenalizedObjective,
    QuadraticPenalty,
    maximize_log_density,
)
from bmc_pymc.inference.targets.black_box import BlackBoxTarget

# The default limit of linearizations in one maximization. Each costs one simulator call for each
# parameter.
_MAX_LINEARIZATION_COUNT = 60
# The maximum number of trial steps from one linearization. Each costs one simulator call.
_MAX_TRIALS_PER_LINEARIZATION = 8
# The gain ratio is a step's actual increase of the log density, divided by its predicted increase.
# A step is accepted above `_MIN_GAIN_RATIO`. Above `_ACCURATE_GAIN_RATIO`, the linearization is
# accurate, and the damping falls faster.
_MIN_GAIN_RATIO = 0.05
_ACCURATE_GAIN_RATIO = 0.6
# A search has stalled if `_STALL_STEP_COUNT` more steps with the gain of its last one would leave
# its log density more than `_NEGLIGIBLE_LOGP_GAP` below that of the best known mode.
_STALL_STEP_COUNT = 30
_NEGLIGIBLE_LOGP_GAP = 20
# A search has reached a known mode within this many standard deviations beyond a typical draw's
# distance, unless its log density exceeds the mode's by `_MAX_LOGP_EXCESS`.
_SAME_MODE_DISTANCE = 3.0
_MAX_LOGP_EXCESS = 0.5
# The factor by which the damping grows after a rejected step.
_DAMPING_GROWTH = 6.0
# The damping also grows to at least this fraction of the rejected step's predicted gain, divided by
# the step's squared length in prior standard deviations.
_MIN_DAMPING_COST = 0.05
_NO_PENALTY = QuadraticPenalty()


def maximize_black_box(
    target: BlackBoxTarget,
    start: np.ndarray,
    known_maxima: Sequence[LaplaceApproximation],
    penalty: QuadraticPenalty = _NO_PENALTY,
    tolerance: float = 0.02,
    max_iterations: int = _MAX_LINEARIZATION_COUNT,
) -> LaplaceApproximation:
    """Return a maximum of `target` plus `penalty`, or the one of `known_maxima` that is reached.

    Its `has_converged` is also true if the search has stalled far below `known_maxima`.
    """

    def compute_penalized_logp(point: np.ndarray, outputs: np.ndarray) -> float:
        return (target.compute_logp(point[None], outputs) + penalty.compute_logp(point[None]))[0]

    point = start
    outputs = target.run_simulator(start[None])
    logp = compute_penalized_logp(point, outputs)
    if not np.isfinite(logp):
        return LaplaceApproximation(start, -np.inf, np.diag(target.prior_scale))
    damping = 0.0
    radius = _SAME_MODE_DISTANCE + np.sqrt(len(point))
    highest_logp = max((maximum.logp for maximum in known_maxima), default=-np.inf)
    for iteration in range(max_iterations):
        for maximum in known_maxima:
            is_close = maximum.compute_distance(point[None])[0] < radius
            # A point much lower than the known mode's normal predicts may lie in another basin.
            if is_close and -_MAX_LOGP_EXCESS < maximum.logp - logp < radius**2:
                return replace(maximum, iteration_count=iteration)
        linearized = target.linearize(point, outputs[0])
        undamped = PenalizedObjective(linearized, penalty)
        gain = 0.0
        for _ in range(_MAX_TRIALS_PER_LINEARIZATION):
            damped = PenalizedObjective(replace(linearized, damping=damping), penalty)
            trial = maximize_log_density(damped, point[None], max_iterations=20)[0].point
            predicted_gain = undamped.compute_logp(trial[None])[0] - logp
            if not predicted_gain > tolerance:
                break
            trial_outputs = target.run_simulator(trial[None])
            trial_gain = compute_penalized_logp(trial, trial_outputs) - logp
            if trial_gain > _MIN_GAIN_RATIO * predicted_gain:
                point = trial
                outputs = trial_outputs
                gain = trial_gain
                logp += gain
                damping /= 10 if gain > _ACCURATE_GAIN_RATIO * predicted_gain else 2
                break
            squared_length = (((trial - point) / target.prior_scale) ** 2).sum()
            damping = max(
                _DAMPING_GROWTH * damping, _MIN_DAMPING_COST * predicted_gain / squared_length
            )
        gap = highest_logp - logp - _NEGLIGIBLE_LOGP_GAP
        has_stalled = iteration > 4 and _STALL_STEP_COUNT * gain < gap
        if has_converged := gain < tolerance or has_stalled:
            break
    (approximation,) = maximize_log_density(undamped, point[None], max_iterations=0)
    return replace(
        approximation, logp=logp, has_converged=bool(has_converged), iteration_count=iteration + 1
    )
