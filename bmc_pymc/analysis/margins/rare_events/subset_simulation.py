"""Subset simulation, which follows one output into its tail to give the first proposal.

It works in any dimension and finds narrow regions, but only those toward which the output rises.
See S.-K. Au and J. L. Beck (2001), Probabilistic Engineering Mechanics 16(4), 263-277.
"""

from dataclasses import dataclass

import numpy as np

from bmc_pymc.analysis.margins.aleatory_sample import Mixture, concatenate_components
from bmc_pymc.analysis.margins.rare_events.evaluators import Evaluator
from bmc_pymc.analysis.margins.rare_events.events import MIN_PROBABILITY, Events, WeightedSample

# Each level continues from the highest eighth of its points, with one Markov chain from each.
_CHAIN_COUNT = 128
_CHAIN_LENGTH = 8
_LEVEL_POINT_COUNT = _CHAIN_COUNT * _CHAIN_LENGTH
# The step size is adapted toward the acceptance rate that is optimal in one dimension.
_INITIAL_STEP_SIZE = 0.6
_TARGET_ACCEPTANCE_RATE = 0.44
# Bounds the work on a step function, whose levels can have almost the same probability.
_MAX_LEVEL_COUNT = 20


@dataclass(frozen=True)
class _Level:
    """Points over (point, normal), and their output over (1, point, 1)."""

    normals: np.ndarray
    mixture: Mixture

    def select_points(self, indices: np.ndarray) -> _Level:
        return _Level(self.normals[indices], self.mixture[:, indices])


def _concatenate_levels(levels: list[_Level]) -> _Level:
    normals = np.vstack([level.normals for level in levels])
    return _Level(normals, concatenate_components([level.mixture for level in levels]))


class SubsetSimulation:
    """Samples the tail of a single `event`, for the search draw `draw_index`."""

    def __init__(self, evaluator: Evaluator, event: Events, draw_index: int) -> None:
        self._evaluator = evaluator
        self._event = event
        self._draws = slice(draw_index, draw_index + 1)
        self._step_size = _INITIAL_STEP_SIZE

    def draw_sample(self) -> WeightedSample:
        """Return the points of all levels, weighted so that they represent the population."""
        rng = self._evaluator.rng
        shape = (_LEVEL_POINT_COUNT, self._evaluator.dimension)
        level = self._evaluate_points(rng.standard_normal(shape))
        level_probability = 1.0
        # The points of each earlier level that lie below the next level, and their weights.
        strata: list[_Level] = []
        stratum_weights: list[np.ndarray] = []
        for _ in range(_MAX_LEVEL_COUNT):
            weights = np.full(_LEVEL_POINT_COUNT, level_probability / _LEVEL_POINT_COUNT)
            points = _concatenate_levels([*strata, level])
            all_weights = np.concatenate([*stratum_weights, weights])
            sample = WeightedSample(points.normals[None], points.mixture, all_weights[None])
            scores = self._compute_scores(level)
            threshold = np.sort(scores)[-_CHAIN_COUNT - 1]
            is_above = scores > threshold
            level_probability *= is_above.mean()
            if level_probability <= max(self._estimate_probability(sample), MIN_PROBABILITY):
                break
            strata.append(level.select_points(~is_above))
            stratum_weights.append(weights[~is_above])
            start_indices = np.resize(np.flatnonzero(is_above), _CHAIN_COUNT)
            level = self._run_chains(level.select_points(start_indices), threshold)
        return sample

    def _estimate_probability(self, sample: WeightedSample) -> float:
        if self._event.tail_probability is not None:
            return self._event.tail_probability
        return self._event.compute_statistics(sample)[0].probability.item()

    def _evaluate_points(self, normals: np.ndarray) -> _Level:
        mixture = self._evaluator.evaluate_normals(self._draws, normals[None])
        return _Level(normals, mixture[..., self._event.output_indices])

    def _compute_scores(self, level: _Level) -> np.ndarray:
        """Return the output without its noise, signed so that the tail is high."""
        mean = level.mixture.mean.ravel()
        return np.where(np.isnan(mean), np.inf, self._event.sign * mean)

    def _run_chains(self, state: _Level, threshold: float) -> _Level:
        """Return the states of preconditioned Crank-Nicolson chains that stay above `threshold`."""
        states = [state]
        for _ in range(_CHAIN_LENGTH - 1):
            steps = self._step_size * self._evaluator.rng.standard_normal(state.normals.shape)
            proposed = self._evaluate_points(
                np.sqrt(1 - self._step_size**2) * state.normals + steps
            )
            is_accepted = self._compute_scores(proposed) > threshold
            indices = np.arange(_CHAIN_COUNT) + _CHAIN_COUNT * is_accepted
            state = _concatenate_levels([state, proposed]).select_points(indices)
            states.append(state)
            growth = np.exp(is_accepted.mean() - _TARGET_ACCEPTANCE_RATE)
            self._step_size = min(self._step_size * growth, 1.0)
        return _concatenate_levels(states)
