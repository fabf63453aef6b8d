"""Delayed rejection adaptive Metropolis (Haario, Laine, Mira and Saksman, 2006), batched.

A step's first stage is a random-walk proposal, and its second is a narrower one after a rejection.
A window is a run of warm-up steps from which the proposal's covariance is estimated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

# The standard deviation of the second proposal, relative to the first.
_SECOND_STAGE_SCALE = 0.3
# The optimal random-walk step for a normal target is this times its sd, over sqrt(dimension).
_OPTIMAL_SCALE = 2.38
# That step has the acceptance rate `_OPTIMAL_ACCEPTANCE_RATE` in many dimensions. Adding
# `_LOW_DIMENSION_ACCEPTANCE_EXCESS / dimension` gives nearly 0.44, the optimum in one dimension.
_OPTIMAL_ACCEPTANCE_RATE = 0.234
_LOW_DIMENSION_ACCEPTANCE_EXCESS = 0.2
# The Robbins-Monro gain of the scale is `_GAIN / (step + _GAIN_OFFSET) ** _GAIN_DECAY`. An exponent
# above 0.5 makes the scale converge, and the offset damps the first steps of a window.
_GAIN = 2
_GAIN_OFFSET = 10
_GAIN_DECAY = 0.6
# The first window has `_MIN_WINDOW_LENGTH` steps, plus `_WINDOW_LENGTH_PER_DIMENSION` for each
# coordinate.
_MIN_WINDOW_LENGTH = 40
_WINDOW_LENGTH_PER_DIMENSION = 5.0
# The ratio of each window's length to that of the previous window.
_WINDOW_GROWTH = 1.3
# In a new covariance, the previous proposal counts as `_MIN_PRIOR_STEP_COUNT` accepted steps, plus
# `_PRIOR_STEPS_PER_ELEMENT` for each element of the matrix. A random walk needs about that many
# steps to estimate a covariance.
_MIN_PRIOR_STEP_COUNT = 5
_PRIOR_STEPS_PER_ELEMENT = 2

# From proposals, and the indices of the chains that made them, to log densities.
type LogDensity = Callable[[np.ndarray, np.ndarray], np.ndarray]


def compute_second_stage_log_ratio(
    current_logp: np.ndarray,
    first_logp: np.ndarray,
    second_logp: np.ndarray,
    forward_step: np.ndarray,
    backward_step: np.ndarray,
) -> np.ndarray:
    """Return the log acceptance ratio of the second proposal.

    `forward_step` leads from the current point to the first proposal, and `backward_step` from the
    second proposal to the first. Both are in standard deviations of the first stage.
    """
    log_backward_rejection = np.log(-np.expm1(np.minimum(first_logp - second_logp, 0)))
    log_forward_rejection = np.log(-np.expm1(first_logp - current_logp))
    log_proposal_ratio = 0.5 * ((forward_step**2).sum(axis=1) - (backward_step**2).sum(axis=1))
    log_ratio = second_logp - current_logp + log_proposal_ratio
    return log_ratio + log_backward_rejection - log_forward_rejection


@dataclass
class DramKernel:
    """Each chain's proposal, `exp(log_scale) * covariance_factor @ normals`, and its adaptation.

    The covariance is estimated over windows of growing length, which discards the transient from
    a poor initial point. The first axis of every array is the chain.

    Attributes
    ----------
    position, position_sum, outer_product_sum
        The displacement since the window began, and its sums over the window. It is in units of
        `covariance_factor`, in which the sums lose no digits.
    accepted_count, step_count, window_length
        The accepted and total steps in this window so far, and the steps at which it ends.
    """

    covariance_factor: np.ndarray
    log_scale: np.ndarray
    position: np.ndarray
    position_sum: np.ndarray
    outer_product_sum: np.ndarray
    accepted_count: np.ndarray
    step_count: np.ndarray
    window_length: np.ndarray

    @classmethod
    def from_covariance_factors(cls, factors: np.ndarray) -> Self:
        """Start from an estimate of a factor of the posterior's covariance, for each chain."""
        chain_count, dimension, _ = factors.shape
        return cls(
            covariance_factor=factors * _OPTIMAL_SCALE / np.sqrt(dimension),
            log_scale=np.zeros(chain_count),
            position=np.zeros((chain_count, dimension)),
            position_sum=np.zeros((chain_count, dimension)),
            outer_product_sum=np.zeros((chain_count, dimension, dimension)),
            accepted_count=np.zeros(chain_count),
            step_count=np.zeros(chain_count),
            window_length=np.full(
                chain_count, _MIN_WINDOW_LENGTH + _WINDOW_LENGTH_PER_DIMENSION * dimension
            ),
        )

    def advance_chains(
        self,
        points: np.ndarray,
        logp: np.ndarray,
        compute_logp: LogDensity,
        rng: np.random.Generator,
        is_warmup: bool,
    ) -> np.ndarray:
        """Update `points` and `logp` in place. Return the stage that each chain accepted, or 0."""
        chains = np.arange(len(points))
        scale = np.exp(self.log_scale)[:, None]
        steps = rng.standard_normal((2, *points.shape))
        steps[1] *= _SECOND_STAGE_SCALE
        steps *= scale
        proposals = points + (self.covariance_factor @ steps[..., None])[..., 0]
        thresholds = -rng.standard_exponential((2, len(points)))
        proposed_logp = compute_logp(proposals[0], chains)
        with np.errstate(all="ignore"):
            stage = (thresholds[0] < proposed_logp - logp).astype(np.int64)
            if len(rejected := chains[stage == 0]):
                second_logp = compute_logp(proposals[1, rejected], rejected)
                first_step, second_step = steps[:, rejected] / scale[rejected]
                log_ratio = compute_second_stage_log_ratio(
                    logp[rejected],
                    proposed_logp[rejected],
                    second_logp,
                    first_step,
                    first_step - second_step,
                )
                stage[rejected] = np.where(thresholds[1, rejected] < log_ratio, 2, 0)
                proposed_logp[rejected] = second_logp
        accepted = chains[stage > 0]
        points[accepted] = proposals[stage[accepted] - 1, accepted]
        logp[accepted] = proposed_logp[accepted]
        if is_warmup:
            self.position[accepted] += steps[stage[accepted] - 1, accepted]
            self._adapt_scale(stage)
            if self.step_count[0] >= self.window_length[0]:
                self._adapt_covariance()
        return stage

    def _adapt_scale(self, stage: np.ndarray) -> None:
        """Record a step, and move the first stage toward its optimal acceptance rate."""
        self.step_count += 1
        self.accepted_count += stage > 0
        self.position_sum += self.position
        self.outer_product_sum += self.position[:, :, None] * self.position[:, None]
        dimension = self.position.shape[1]
        optimal_rate = _OPTIMAL_ACCEPTANCE_RATE + _LOW_DIMENSION_ACCEPTANCE_EXCESS / dimension
        gain = _GAIN / (self.step_count + _GAIN_OFFSET) ** _GAIN_DECAY
        self.log_scale += gain * ((stage == 1) - optimal_rate)

    def _adapt_covariance(self) -> None:
        """Set the proposal from the window's covariance, and start a longer window."""
        dimension = self.position.shape[1]
        mean = self.position_sum / self.step_count[:, None]
        covariance = self.outer_product_sum / self.step_count[0] - mean[:, :, None] * mean[:, None]
        # The previous proposal keeps some weight, so the new one is positive definite even if
        # the chain did not move, or moved along a line.
        prior_step_count = _MIN_PRIOR_STEP_COUNT + _PRIOR_STEPS_PER_ELEMENT * dimension**2
        weight = (self.accepted_count / (self.accepted_count + prior_step_count))[:, None, None]
        previous = np.exp(2 * self.log_scale)[:, None, None] * np.eye(dimension)
        blended = weight * covariance * _OPTIMAL_SCALE**2 / dimension + (1 - weight) * previous
        self.covariance_factor = self.covariance_factor @ np.linalg.cholesky(blended)
        self.window_length *= _WINDOW_GROWTH
        for array in (
            self.log_scale,
            self.position,
            self.position_sum,
            self.outer_product_sum,
            self.accepted_count,
            self.step_count,
        ):
            array[...] = 0
