"""Approximate draws of the posterior under a surrogate, from which the next runs are selected."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import softmax

from bmc_pymc.inference.draws import Draws
from bmc_pymc.inference.importance.proposal import Proposal
from bmc_pymc.inference.importance.sample import ImportanceSample
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.surrogate.density import SplitDensity
from bmc_pymc.inference.surrogate.predictor import Surrogate
from bmc_pymc.inference.targets.bounds import Bounds

# The number of candidates in the bulk, and also in the tails. The time that `select_runs` takes is
# quadratic in this number.
CANDIDATE_COUNT = 200
# The tails are drawn from the posterior to this power, which is 1.5 times as wide if it is normal.
TAIL_INVERSE_TEMPERATURE = 0.45
# The classifier margin above which a point can be a candidate. It admits every point that is not
# certain to fail, so that runs locate the boundary of the failures.
MIN_CANDIDATE_MARGIN = -1.0
# The number of points in one batch of importance sampling on the surrogate.
_BATCH_SIZE = 1_500
# The maximum number of such batches in one round.
_MAX_BATCH_COUNT = 5
# The effective sample size, of both the bulk and the tails, at which no further batch is drawn.
_MIN_EFFECTIVE_SIZE = 200
# A proposal may gain this many components beyond one for each mode. Each one slows its fit.
_MAX_ADDED_COMPONENT_COUNT = 2
# This many of the largest weights are reduced to the smallest among them.
# A poor proposal then still gives candidates that span every direction.
_CAPPED_WEIGHT_COUNT = 30


@dataclass(frozen=True)
class Candidates:
    """Points of the target of `density`, with their inputs, and whether each is in the tails."""

    density: SplitDensity
    points: np.ndarray
    inputs: np.ndarray
    is_tail: np.ndarray

    @classmethod
    def from_points(cls, density: SplitDensity, bulk: np.ndarray, tails: np.ndarray) -> Self:
        points = np.vstack([bulk, tails])
        is_tail = np.arange(len(points)) >= len(bulk)
        return cls(density, points, density.compute_inputs(points), is_tail)

    @classmethod
    def from_draws(
        cls,
        density: SplitDensity,
        points: np.ndarray,
        rng: np.random.Generator,
        extreme_indices: Sequence[int] | np.ndarray = (),
    ) -> Self:
        """Return some of a sampler's `points`, and as tails others that are moved outward.

        With `extreme_indices`, no point is moved. The points at those indices then make up at most
        half of the tails, and random points make up the rest.
        """
        bulk, tails = (rng.permutation(points)[:CANDIDATE_COUNT] for _ in range(2))
        center = points.mean(axis=0)
        if len(extreme_indices):
            extremes = points[rng.permutation(extreme_indices)[: len(tails) // 2]]
            return cls.from_points(density, bulk, np.vstack([extremes, tails[len(extremes) :]]))
        widened = center + (tails - center) / np.sqrt(TAIL_INVERSE_TEMPERATURE)
        tails = np.where(density.is_in_support(widened)[:, None], widened, tails)
        return cls.from_points(density, bulk, tails)


def join_draws(density: SplitDensity, draws: Draws) -> np.ndarray:
    """Return a sampler's draws as points of `density`, which must be in the model's variables."""
    values = draws.values
    if draws.unit_values:
        values = {name: array[:, draws.unit_draw_indices] for name, array in values.items()}
        values |= draws.unit_values
    layout = density.target.layout
    arrays = {variable: np.concatenate(values[variable.name]) for variable in layout.shapes}
    return layout.join_values(arrays, len(next(iter(arrays.values()))))


# Returns candidates under a surrogate, or None if it finds no point with a finite density.
type CandidateSource = Callable[[Surrogate, np.random.Generator], Candidates | None]


class ImportanceCandidateSource:
    """A `CandidateSource` for few coordinates, whose proposal is kept between rounds."""

    def __init__(self, density: SplitDensity, modes: Sequence[LaplaceApproximation]) -> None:
        self._density = density
        tempered_modes = [
            replace(
                mode,
                logp=TAIL_INVERSE_TEMPERATURE * mode.logp,
                covariance_factor=mode.covariance_factor / np.sqrt(TAIL_INVERSE_TEMPERATURE),
            )
            for mode in modes
        ]
        self._proposal = Proposal.from_modes(tempered_modes, Bounds.from_target(density.target))
        self._max_component_count = len(modes) + _MAX_ADDED_COMPONENT_COUNT

    def __call__(self, surrogate: Surrogate, rng: np.random.Generator) -> Candidates | None:
        density = self._density
        sample = ImportanceSample.create_empty(density.target.dimension)
        for _ in range(_MAX_BATCH_COUNT):
            points = self._proposal.draw_points(_BATCH_SIZE, rng)
            outputs = surrogate.predict_outputs(
                density.compute_inputs(points), MIN_CANDIDATE_MARGIN
            )
            tempered_logp = TAIL_INVERSE_TEMPERATURE * density.compute_logp(points, outputs)
            sample = sample.add_batch(self._proposal, points, tempered_logp)
            if not len(sample.logp):
                continue
            tail_log_weights = sample.compute_log_weights()
            log_weights = tail_log_weights + (1 / TAIL_INVERSE_TEMPERATURE - 1) * sample.logp
            both_log_weights = [log_weights, tail_log_weights]
            if min(map(_compute_effective_size, both_log_weights)) >= _MIN_EFFECTIVE_SIZE:
                break
            can_grow = len(self._proposal.components) < self._max_component_count
            self._proposal = sample.fit_proposal(self._proposal, int(can_grow))
        if not len(sample.logp):
            return None
        bulk, tails = (sample.points[_resample_indices(w, rng)] for w in both_log_weights)
        return Candidates.from_points(density, bulk, tails)


def _compute_effective_size(log_weights: np.ndarray) -> float:
    return float(1 / (softmax(log_weights) ** 2).sum())


def _resample_indices(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `CANDIDATE_COUNT` indices by systematic resampling."""
    cap = np.sort(log_weights[np.isfinite(log_weights)])[-_CAPPED_WEIGHT_COUNT:][0]
    cumulative_weights = softmax(log_weights.clip(max=cap)).cumsum()
    levels = (np.arange(CANDIDATE_COUNT) + rng.random()) / CANDIDATE_COUNT
    return np.searchsorted(cumulative_weights, levels * cumulative_weights[-1])
