"""Screening of a black box's independent proposals by a surrogate, before any call is made.

A candidate from the proposal `q` is kept with a probability proportional to its *tilt*: the ratio
of the surrogate's posterior to `q`, clipped to `TILT_RANGE`. The kept points are independent draws
of `q` times the tilt, and the Metropolis test uses that density, so the chains stay exact.
The surrogate covers the largest mode. Nearer to another mode, the tilt is 1.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np
from scipy.special import softmax

from bmc_pymc.backend.batched import iterate_chunks
from bmc_pymc.inference.importance.proposal import Proposal
from bmc_pymc.inference.samplers.mixture import compute_effective_size
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.surrogate.predictor import Surrogate
from bmc_pymc.inference.surrogate.process import MAX_RUN_COUNT
from bmc_pymc.inference.surrogate.training import SurrogateTrainer, can_train_surrogate
from bmc_pymc.inference.targets.model_target import ModelTarget

# The lower and the upper limit of the tilt. The lower one keeps a quarter of the proposal's density
# wherever the surrogate is wrong, and costs 5 to 15% of the calls. The upper one is also about the
# number of candidates that are drawn for each one that is kept.
TILT_RANGE = (0.25, 12.0)
# If the largest mode has less of the mass than this, screening it saves too few calls.
MIN_SCREENED_MASS = 0.7
# The fraction of the training runs, selected by their importance weights, that are passed to
# `SurrogateTrainer.fit_surrogate` as `typical_points` of the posterior.
TYPICAL_RUN_FRACTION = 0.5


@dataclass(frozen=True)
class Screen:
    """A surrogate, and an estimate of the log of the integral of the posterior's density."""

    surrogate: Surrogate
    log_normalizer: float


class Screener:
    """Fits and applies the screens of a black box that has no sampled aleatory values."""

    def __init__(self, target: ModelTarget, modes: list[LaplaceApproximation]) -> None:
        self._target = target
        self._modes = modes

    @property
    def is_applicable(self) -> bool:
        """Whether the target has a black box that suits a surrogate, and one dominant mode."""
        if not can_train_surrogate(self._target):
            return False
        return bool(softmax([mode.log_mass for mode in self._modes])[0] >= MIN_SCREENED_MASS)

    @cached_property
    def _trainer(self) -> SurrogateTrainer:
        return SurrogateTrainer(self._target)

    def fit_screen(
        self,
        points: np.ndarray,
        log_weights: np.ndarray,
        log_normalizer: float,
        rng: np.random.Generator,
    ) -> Screen | None:
        """Return a screen fitted to up to `MAX_RUN_COUNT` last `points`, or None if the fit fails.

        `points` are a batch that was just evaluated, so their outputs are still cached, and
        `log_weights` are their log importance weights.
        """
        indices = np.flatnonzero(self._is_near_largest_mode(points))[-MAX_RUN_COUNT:]
        points = points[indices]
        gumbel_keys = log_weights[indices] + rng.gumbel(size=len(indices))
        typical_count = ceil(TYPICAL_RUN_FRACTION * np.isfinite(gumbel_keys).sum())
        if not typical_count:
            return None
        typical_points = points[np.argsort(-gumbel_keys)[:typical_count]]
        outputs = self._trainer.compute_outputs(points)
        surrogate = self._trainer.fit_surrogate(points, outputs, typical_points)
        return Screen(surrogate, log_normalizer) if surrogate else None

    def compute_log_tilts(
        self, screen: Screen, proposal: Proposal, points: np.ndarray
    ) -> np.ndarray:
        """Return the log of the tilt at each point. It is lowest at predicted failures."""
        density = self._trainer.density
        log_ratios = np.zeros(len(points))
        screened_indices = np.flatnonzero(self._is_near_largest_mode(points))
        with np.errstate(all="ignore"):
            for chunk in iterate_chunks(len(screened_indices), density.layout.output_count):
                indices = screened_indices[chunk]
                chunk_points = points[indices]
                outputs = screen.surrogate.predict_outputs(density.compute_inputs(chunk_points))
                logp = density.compute_logp(chunk_points, outputs) - screen.log_normalizer
                log_ratios[indices] = logp - proposal.compute_logpdf(chunk_points)
        min_log_tilt, max_log_tilt = np.log(TILT_RANGE)
        return np.minimum(np.fmax(log_ratios, min_log_tilt), max_log_tilt)

    def draw_points(
        self, screen: Screen, proposal: Proposal, point_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return independent draws of the tilted proposal, and the log of the tilt at each."""
        max_tilt = TILT_RANGE[1]
        points = np.empty((0, self._target.shared_dimension))
        log_tilts = np.empty(0)
        while (missing_count := point_count - len(points)) > 0:
            candidates = proposal.draw_points(ceil(max_tilt * (missing_count + 1)), rng)
            candidate_log_tilts = self.compute_log_tilts(screen, proposal, candidates)
            is_kept = max_tilt * rng.random(len(candidates)) < np.exp(candidate_log_tilts)
            points = np.vstack([points, candidates[is_kept]])
            log_tilts = np.append(log_tilts, candidate_log_tilts[is_kept])
        # Truncating in a random order does not rely on the order in which a proposal draws.
        indices = rng.permutation(len(points))[:point_count]
        return points[indices], log_tilts[indices]

    def _is_near_largest_mode(self, points: np.ndarray) -> np.ndarray:
        """Return a mask of the finite points whose nearest mode is the first."""
        is_near = np.isfinite(points).all(axis=1)
        if len(self._modes) > 1 and is_near.any():
            distances = [mode.compute_distance(points[is_near]) for mode in self._modes]
            is_near[is_near] = np.argmin(distances, axis=0) == 0
        return is_near


def estimate_log_mean_tilt(log_tilts: np.ndarray) -> float:
    """Return the log of the tilted proposal's integral, from the log tilts of its draws."""
    return float(-np.log(np.exp(-log_tilts).mean()))


def has_improved_efficiency(log_weights: np.ndarray, log_tilts: np.ndarray) -> bool:
    """Return whether a screened batch was more efficient than it would have been unscreened."""
    if not np.isfinite(log_weights).any():
        return False
    weights = np.exp(log_weights - log_weights.max())
    tilts = np.exp(log_tilts - estimate_log_mean_tilt(log_tilts))
    unscreened_size = weights.sum() ** 2 / (weights**2 * tilts).sum()
    return compute_effective_size(log_weights) > unscreened_size
