"""The rounds of simulator runs that train the surrogate of `SurrogateSampler`."""

from dataclasses import dataclass, replace
from math import ceil

import numpy as np
from pytensor.gradient import NullTypeGradError
from scipy.special import softmax

from bmc_pymc.inference.samplers.surrogate_kernel import SurrogateKernel
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.surrogate.predictor import Surrogate
from bmc_pymc.inference.surrogate.process import MAX_RUN_COUNT
from bmc_pymc.inference.surrogate.training import SurrogateTrainer
from bmc_pymc.inference.targets.protocol import replace_non_finite
from bmc_pymc.inference.targets.whitening import Whitening

# The number of runs in the first design, for each coefficient of the surrogate's linear trend.
INITIAL_RUN_COUNT_PER_COEFFICIENT = 8
# The number of draws of the Laplace approximation that are the `typical_points` of the first fit.
FRAME_DRAW_COUNT = 200
# The minimum number of runs in a round after the first design. This many measure the surrogate's
# error to about 20%.
MIN_ROUND_RUN_COUNT = 24
# The number of runs in such a round, as a fraction of the runs so far, if that is more.
ROUND_GROWTH = 0.5
# One run in every `TAIL_RUN_INTERVAL` lies `TAIL_FACTOR` times as far from the center as its draw.
# A chain stalls in a tail where the surrogate's density is too low, so the tails need runs too.
TAIL_RUN_INTERVAL = 3
TAIL_FACTOR = 1.6
# Training ends at this estimated acceptance rate. Each further percent would save about 20
# simulator runs in a default fit, which is less than a round costs.
TARGET_ACCEPTANCE_RATE = 0.96
# At this acceptance rate, a further fit to the last round's runs is not worth its time.
NEARLY_EXACT_ACCEPTANCE_RATE = 0.998
# Training also ends if a round multiplies the rejection rate by more than this, as it does when the
# error comes from failed runs or a discontinuity.
MAX_REJECTION_RATIO = 0.85
# The number of rounds from which `MAX_REJECTION_RATIO` applies.
MIN_ROUND_COUNT = 3


@dataclass(frozen=True)
class SurrogateProposal:
    """A surrogate, the kernel that samples its posterior, and the expected acceptance rate."""

    surrogate: Surrogate
    kernel: SurrogateKernel
    acceptance_rate: float


def train_proposal(
    trainer: SurrogateTrainer,
    mode: LaplaceApproximation,
    initial_points: np.ndarray,
    rng: np.random.Generator,
) -> tuple[SurrogateProposal, np.ndarray] | None:
    """Add runs at the surrogate's posterior until new runs show that it is accurate.

    Return the proposal, and a draw of its posterior for each of `initial_points`. Return None if
    no surrogate can be fitted, or if its posterior has no gradient.
    """
    kernel = SurrogateKernel(Whitening(mode.point, mode.covariance_factor))
    typical_points = rng.standard_normal((FRAME_DRAW_COUNT, initial_points.shape[1]))
    shared = slice(len(mode.point))
    typical_points[:, shared] = mode.point + typical_points[:, shared] @ mode.covariance_factor.T
    run_count = INITIAL_RUN_COUNT_PER_COEFFICIENT * (trainer.layout.site_dimension + 1)
    points, _ = _select_design(typical_points, run_count, rng)
    outputs = trainer.compute_outputs(points)
    chain_points = initial_points
    acceptance_rates: list[float] = []
    surrogate = None
    while True:
        if not acceptance_rates or acceptance_rates[-1] < NEARLY_EXACT_ACCEPTANCE_RATE:
            surrogate = trainer.fit_surrogate(points, outputs, typical_points)
        if surrogate is None:
            return None
        # The exact test rejects failed runs. A classifier could only exclude valid points.
        surrogate = replace(surrogate, classifier=None)
        try:
            function = trainer.density.compile_with_surrogate(surrogate)
        except NullTypeGradError, NotImplementedError:
            return None
        kernel, draws = kernel.tune_settings(function, chain_points, rng)
        chain_points = draws[:, -1]
        if _has_stopped_improving(acceptance_rates) or len(points) >= MAX_RUN_COUNT:
            return SurrogateProposal(surrogate, kernel, acceptance_rates[-1]), chain_points
        typical_points = np.concatenate(draws)
        run_count = max(MIN_ROUND_RUN_COUNT, ceil(ROUND_GROWTH * len(points)))
        new_points, is_tail = _select_design(typical_points, run_count, rng)
        new_outputs = trainer.compute_outputs(new_points)
        logp = trainer.density.compute_logp(new_points, new_outputs)
        with np.errstate(invalid="ignore"):
            log_weights = replace_non_finite(logp - function(new_points)[:, 0])
        acceptance_rates.append(estimate_acceptance_rate(log_weights[~is_tail]))
        points = np.vstack([points, new_points])
        outputs = np.vstack([outputs, new_outputs])


def estimate_acceptance_rate(log_weights: np.ndarray) -> float:
    """Return the stationary acceptance rate of independent proposals with these log weights."""
    if not np.isfinite(log_weights).any():
        return 0.0
    weights = softmax(log_weights)
    sum_over_pairs = np.minimum.outer(weights, weights).sum() - weights.sum()
    return float(sum_over_pairs / (len(weights) - 1))


def _select_design(
    draws: np.ndarray, run_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the points of new runs among `draws`, and a mask of those moved into the tails."""
    points = rng.choice(draws, run_count, replace=False)
    is_tail = np.arange(run_count) % TAIL_RUN_INTERVAL == 0
    center = draws.mean(axis=0)
    points[is_tail] = center + TAIL_FACTOR * (points[is_tail] - center)
    return points, is_tail


def _has_stopped_improving(acceptance_rates: list[float]) -> bool:
    """Return whether the rounds' acceptance rates have reached the target or levelled off."""
    if acceptance_rates and acceptance_rates[-1] >= TARGET_ACCEPTANCE_RATE:
        return True
    if len(acceptance_rates) < MIN_ROUND_COUNT:
        return False
    previous_rejection_rate, rejection_rate = 1 - np.array(acceptance_rates[-2:])
    return bool(rejection_rate > MAX_REJECTION_RATIO * previous_rejection_rate)
