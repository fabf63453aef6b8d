"""Independence Metropolis, with a mixture proposal that starts at the modes and is then refitted.

A draw costs one evaluation and no gradient, proposals are evaluated in parallel, and chains move
freely between modes and along curved ridges. A surrogate screens the proposals of a black box.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import ceil
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.special import logsumexp

from bmc_pymc.backend.kernel import jit
from bmc_pymc.inference.convergence import Diagnostics
from bmc_pymc.inference.draws import Draws
from bmc_pymc.inference.importance.proposal import Proposal
from bmc_pymc.inference.importance.sample import ImportanceSample
from bmc_pymc.inference.samplers.first_proposal import build_first_proposals
from bmc_pymc.inference.samplers.mixture import compute_effective_size
from bmc_pymc.inference.samplers.protocol import (
    Block,
    BlockRequest,
    Sampler,
    SamplerAbandonedError,
    SamplerState,
    SamplingContext,
    Transition,
    estimate_additional_draws,
    require_dimension,
    require_untransformed,
)
from bmc_pymc.inference.samplers.screening import (
    Screen,
    Screener,
    estimate_log_mean_tilt,
    has_improved_efficiency,
)
from bmc_pymc.inference.targets.model_target import ModelTarget

# The maximum dimension of a target that has a gradient. Above it, a sampler that uses the gradient
# is more efficient.
MAX_DIMENSION = 25
# The maximum dimension of any other target.
MAX_DIMENSION_WITHOUT_GRADIENT = 60
# Efficiency is the effective size of a batch's importance weights, over its number of points. The
# warm-up ends above `TARGET_EFFICIENCY`, or above `TARGET_FIRST_EFFICIENCY` in the first batch,
# whose proposal has not been fitted.
TARGET_EFFICIENCY = 0.6
TARGET_FIRST_EFFICIENCY = 0.8
# Above this efficiency, the warm-up also ends if a batch improves on the mean of the last two by a
# factor of less than `MIN_EFFICIENCY_GAIN`.
SUFFICIENT_EFFICIENCY = 0.2
MIN_EFFICIENCY_GAIN = 1.1
# If the warm-up ends below this efficiency, any next sampler takes over.
MIN_EFFICIENCY = 0.05
# While the posterior mass that the proposal barely covers exceeds `MAX_UNCOVERED_MASS`, the warm-up
# continues, and each refit adds `GAP_COMPONENT_COUNT` components.
GAP_COMPONENT_COUNT = 2
MAX_UNCOVERED_MASS = 0.002
# The maximum number of warm-up batches, and so of refits, unless `tune` is given.
MAX_FIT_COUNT = 14
# The warm-up's work is its number of points times the dimension, with which a refit's cost grows.
# If the efficiency is below `SUFFICIENT_EFFICIENCY` after this much work, a sampler that uses the
# gradient will finish sooner.
MAX_WARMUP_WORK = 200_000
# The number of warm-up batches needed before the efficiency is judged too low or no longer rising.
MIN_BATCH_COUNT = 3
# The number of screened warm-up batches from which a screen is dropped if it does not help. The
# first screen learns from a batch that may have few points in the posterior.
MIN_SCREENED_BATCH_COUNT = 2
# The number of components that a refit may add to a proposal with `SUFFICIENT_EFFICIENCY`.
USUAL_NEW_COMPONENT_COUNT = 1
# The number of components that a refit may add to a less efficient proposal.
MAX_NEW_COMPONENT_COUNT = 5
# A warm-up batch has as many points as can be evaluated in this nominal time, between the minimum
# that a fit needs and `MAX_BATCH_FACTOR` times that minimum.
BATCH_SECONDS = 0.5
MAX_BATCH_FACTOR = 10
# The nominal time between two updates of the progress bar.
PROGRESS_SECONDS = 0.5
# The minimum number of evaluations between two updates, which a black box always uses.
PROGRESS_CALL_COUNT = 100
# The maximum number of proposed points in a run, summed over chains.
MAX_PROPOSAL_COUNT = 400_000
# Each chain's number of draws, unless the target is costly. A target is costly if it can afford
# only the minimum size of a warm-up batch.
DEFAULT_DRAW_COUNT = 1_000
# The thinning interval is this number divided by the efficiency, unless the target is costly.
PROPOSALS_PER_EFFECTIVE_POINT = 2
# A costly target gets this many effective proposals, which usually give the required ESS of 400.
COSTLY_EFFECTIVE_SIZE = 850
# Screened proposals have a higher acceptance rate at the same efficiency, so fewer give that ESS.
SCREENED_EFFECTIVE_SIZE = 680
# Weights are uneven if their efficiency is below this fraction of `min(warm-up efficiency, 0.5)`.
MIN_EFFICIENCY_RATIO = 0.4
# Uneven importance weights are reported as a convergence problem if their effective size is below
# this.
MIN_EFFECTIVE_SIZE = 800
# Chains have stalled if their ESS is below this fraction of the ESS that the efficiency predicts.
# The run then starts again with a refitted proposal.
MIN_ESS_RATIO = 0.25
# The factor by which such a restart multiplies the number of draws.
RESTART_GROWTH = 1.3
# A refit after a failed audit starts with this weight on the audit's proposal.
AUDIT_WEIGHT = 0.5


class Batch(NamedTuple):
    """Proposed points, their log densities, and their log importance weights."""

    points: np.ndarray
    logp: np.ndarray
    log_weights: np.ndarray


@dataclass(frozen=True, kw_only=True)
class IndependenceState(SamplerState):
    """The `proposal`, the importance `sample` to which it is fitted, and the chains.

    Attributes
    ----------
    exploring_proposal
        If set, the first batch is drawn from it. It covers more than `proposal` does.
    efficiencies
        The efficiency of each warm-up batch.
    points, logp
        The chains' positions, or None during the warm-up.
    log_weights
        The log importance weight of every point, accepted or not, that was proposed to the chains
        since the draws were last discarded.
    thinning
        The number of proposals for each draw.
    proposal_count
        The number of evaluations so far.
    screen
        If set, it tilts `proposal` toward a surrogate's posterior.
    """

    proposal: Proposal
    sample: ImportanceSample
    exploring_proposal: Proposal | None = None
    efficiencies: list[float] = field(default_factory=list)
    points: np.ndarray | None = None
    logp: np.ndarray | None = None
    log_weights: np.ndarray = field(default_factory=lambda: np.empty(0))
    thinning: int = 1
    proposal_count: int = 0
    screen: Screen | None = None

    @property
    def efficiency(self) -> float:
        return float(np.mean(self.efficiencies[-2:]))

    @property
    def has_uneven_weights(self) -> bool:
        """Whether the weights of the current draws are much less efficient than in the warm-up.

        A large weight reveals mass that the proposal lacks, before a chain stalls there.
        """
        expected_size = min(self.efficiency, 0.5) * len(self.log_weights)
        return compute_effective_size(self.log_weights) < MIN_EFFICIENCY_RATIO * expected_size


class IndependenceSampler(Sampler[IndependenceState]):
    """Independence Metropolis (Tierney, 1994) with a proposal fitted by importance sampling.

    The proposal covers the shared coordinates. A subclass can draw any other coordinates in
    `evaluate_proposals`, and sets `has_costly_evaluations` if that takes many evaluations.
    """

    name = "independence"
    state_type = IndependenceState
    weighs_modes = True
    covers_missed_mass = True
    has_costly_evaluations: ClassVar[bool] = False

    def __init__(self, context: SamplingContext) -> None:
        self.context = context
        settings = context.settings
        target = context.target
        # A fit needs several points for each entry of a covariance, and for each mode.
        dimension = target.shared_dimension
        min_size = 80 + 20 * dimension + 2 * dimension**2
        min_size += 2 * dimension * (len(context.modes) - 1)
        self._max_batch_size = MAX_BATCH_FACTOR * min_size
        self._batch_size = min_size
        if not self.has_costly_evaluations:
            self._batch_size = target.count_affordable_evaluations(
                BATCH_SECONDS, min_size, self._max_batch_size
            )
        self._is_slow_target = self._batch_size == min_size
        self._screener = Screener(target, context.modes)
        self._max_fit_count = MAX_FIT_COUNT
        if settings.tune is not None:
            warmup_size = settings.tune * settings.chains
            self._max_fit_count = max(1, round(warmup_size / self._batch_size))
            self._batch_size = max(warmup_size // self._max_fit_count, 10 * settings.chains)
            self._max_batch_size = self._batch_size

    @classmethod
    def check_support(cls, target: ModelTarget) -> None:
        require_untransformed(cls.name, target)
        limit = MAX_DIMENSION if target.is_differentiable else MAX_DIMENSION_WITHOUT_GRADIENT
        require_dimension(cls.name, target.dimension, limit)

    def create_state(self, proposal: Proposal) -> IndependenceState:
        """Return the state before any evaluation."""
        return IndependenceState(
            draw_count=self.context.settings.draws or DEFAULT_DRAW_COUNT,
            warmup_count=ceil(self._batch_size / self.context.settings.chains),
            proposal=proposal,
            sample=ImportanceSample.create_empty(self.context.target.shared_dimension),
        )

    def initialize_state(self, rng: np.random.Generator) -> IndependenceState:
        proposal, exploring_proposal = build_first_proposals(self.context)
        return replace(self.create_state(proposal), exploring_proposal=exploring_proposal)

    def evaluate_proposals(
        self, shared_points: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the target's points with these shared coordinates, and their log densities."""
        return shared_points, self.context.target.compute_logp(shared_points)

    def _draw_batch(
        self,
        state: IndependenceState,
        size: int,
        rng: np.random.Generator,
        report_progress: Callable[[int], object],
    ) -> tuple[IndependenceState, Batch]:
        target = self.context.target
        proposal = state.exploring_proposal or state.proposal
        if state.screen:
            shared_points, log_tilts = self._screener.draw_points(state.screen, proposal, size, rng)
        else:
            shared_points = proposal.draw_points(size, rng)
            log_tilts = np.zeros(size)
        points = target.layout.pad_points(shared_points)
        logp = np.full(size, -np.inf)
        log_weights = np.full(size, -np.inf)
        chunk_size = target.count_affordable_evaluations(
            PROGRESS_SECONDS, PROGRESS_CALL_COUNT, size
        )
        for chunk in np.array_split(np.arange(size), ceil(size / chunk_size)):
            valid = chunk[np.isfinite(points[chunk]).all(axis=1)]
            points[valid], logp[valid] = self.evaluate_proposals(shared_points[valid], rng)
            report_progress(len(chunk) // state.thinning)
        valid = np.flatnonzero(np.isfinite(logp))
        logpdf = proposal.compute_logpdf(shared_points[valid])
        log_weights[valid] = np.where(np.isfinite(logpdf), logp[valid] - logpdf, -np.inf)
        log_weights -= log_tilts
        # Dividing the density by the normalized tilt lets the points count as draws of `proposal`.
        untilted_logp = logp - log_tilts + estimate_log_mean_tilt(log_tilts)
        state = replace(
            state,
            sample=state.sample.add_batch(proposal, shared_points, untilted_logp),
            exploring_proposal=None,
            proposal_count=state.proposal_count + size,
        )
        return state, Batch(points, logp, log_weights)

    def draw_block(
        self, state: IndependenceState, request: BlockRequest
    ) -> Transition[IndependenceState]:
        if state.points is None:
            return Transition(self._run_warmup_batch(state, request))
        size = self.context.settings.chains * request.max_draw_count * state.thinning
        state, batch = self._draw_batch(state, size, request.rng, request.report_progress)
        assert state.points is not None and state.logp is not None
        shared_points = state.points[:, : self.context.target.shared_dimension]
        log_weights = state.logp - state.proposal.compute_logpdf(shared_points)
        log_weights -= self._compute_log_tilts(state, shared_points)
        return self.run_chains(
            state, Batch(state.points, state.logp, log_weights), batch, request.rng
        )

    def _compute_log_tilts(self, state: IndependenceState, points: np.ndarray) -> np.ndarray:
        if state.screen is None:
            return np.zeros(len(points))
        return self._screener.compute_log_tilts(state.screen, state.proposal, points)

    def _fit_screen(
        self, state: IndependenceState, batch: Batch, rng: np.random.Generator
    ) -> Screen | None:
        """Return the screen for the proposals after `batch`, unless screening is unsuitable.

        A screen must not reduce the proposals in a region that an audit has found. Once one has
        been dropped, no further one is fitted.
        """
        if state.missed_mass is not None or not self._screener.is_applicable:
            return None
        is_first_batch = len(state.efficiencies) == 1
        if not is_first_batch and state.screen is None:
            return None
        log_normalizer = float(logsumexp(state.sample.compute_log_weights()))
        return self._screener.fit_screen(batch.points, batch.log_weights, log_normalizer, rng)

    def run_chains(
        self, state: IndependenceState, starts: Batch, batch: Batch, rng: np.random.Generator
    ) -> Transition[IndependenceState]:
        """Run one chain from each of `starts`, through an equal part of the evaluated `batch`."""
        chain_count = len(starts.points)
        points, logp, log_weights = (
            np.concatenate([start[:, None], new.reshape(chain_count, -1, *new.shape[1:])], axis=1)
            for start, new in zip(starts, batch, strict=True)
        )
        indices = _select_accepted(log_weights, -rng.exponential(size=log_weights.shape))
        acceptance_rate = (
            (np.diff(indices) > 0).reshape(chain_count, -1, state.thinning).mean(axis=2)
        )
        selected = (np.arange(chain_count)[:, None], indices[:, state.thinning :: state.thinning])
        points = points[selected]
        logp = logp[selected]
        state = replace(
            state,
            points=points[:, -1],
            logp=logp[:, -1],
            log_weights=np.append(state.log_weights, batch.log_weights),
            diagnostic_message="",
        )
        if (
            state.has_uneven_weights
            and compute_effective_size(state.log_weights) < MIN_EFFECTIVE_SIZE
        ):
            message = "the proposal's density is too low in part of the posterior"
            state = replace(state, diagnostic_message=message)
        return Transition(state, Block(points, {"lp": logp, "acceptance_rate": acceptance_rate}))

    def _run_warmup_batch(
        self, state: IndependenceState, request: BlockRequest
    ) -> IndependenceState:
        """Evaluate one batch, and refit the proposal unless its efficiency has stopped rising."""
        settings = self.context.settings
        is_exploring = state.exploring_proposal is not None
        # A poor proposal yields few effective points, so batches double until it can be refitted.
        poor_count = sum(value < SUFFICIENT_EFFICIENCY for value in state.efficiencies[1:])
        size = min(self._batch_size * 2**poor_count, self._max_batch_size)
        state, batch = self._draw_batch(state, size, request.rng, request.report_progress)
        efficiency = compute_effective_size(batch.log_weights) / size
        if state.screen and len(state.efficiencies) >= MIN_SCREENED_BATCH_COUNT:
            log_tilts = self._compute_log_tilts(state, batch.points)
            if not has_improved_efficiency(batch.log_weights, log_tilts):
                state = replace(state, screen=None)
        previous = state.efficiencies
        state = replace(state, efficiencies=[*previous, efficiency])
        has_stalled = len(previous) >= MIN_BATCH_COUNT and (
            SUFFICIENT_EFFICIENCY < efficiency < MIN_EFFICIENCY_GAIN * np.mean(previous[-2:])
        )
        if efficiency < SUFFICIENT_EFFICIENCY and self._should_use_fallback(state):
            raise SamplerAbandonedError
        is_efficient = efficiency > (TARGET_EFFICIENCY if previous else TARGET_FIRST_EFFICIENCY)
        # A batch can be efficient although its proposal omits mass that an earlier batch found.
        is_ready = (is_efficient or has_stalled) and not is_exploring
        has_gap = (
            is_ready and state.sample.estimate_uncovered_mass(state.proposal) > MAX_UNCOVERED_MASS
        )
        if settings.tune is not None or has_gap or not is_ready:
            # The first refits change the shapes so much that an added component would be wasted.
            new_count = 0
            if has_gap:
                new_count = GAP_COMPONENT_COUNT
            elif len(previous) > 1:
                is_poor = efficiency < SUFFICIENT_EFFICIENCY
                new_count = MAX_NEW_COMPONENT_COUNT if is_poor else USUAL_NEW_COMPONENT_COUNT
            state = replace(state, proposal=state.sample.fit_proposal(state.proposal, new_count))
            if len(state.efficiencies) < self._max_fit_count:
                return replace(state, screen=self._fit_screen(state, batch, request.rng))

        if self.context.has_fallback and (not efficiency or state.efficiency < MIN_EFFICIENCY):
            raise SamplerAbandonedError
        if not efficiency:
            raise ValueError(f'method="{self.name}" proposed no valid point; use method="auto"')
        if is_efficient and not previous:
            # The posterior is nearly normal, so its surrogate needs no batch to test it.
            state = replace(state, screen=self._fit_screen(state, batch, request.rng))
        starts = select_starts(batch, settings.chains, request.rng)
        usable_efficiency = max(efficiency, state.efficiency, MIN_EFFICIENCY)
        draw_count = DEFAULT_DRAW_COUNT
        thinning = ceil(PROPOSALS_PER_EFFECTIVE_POINT / usable_efficiency)
        if self._is_slow_target:
            effective_size = SCREENED_EFFECTIVE_SIZE if state.screen else COSTLY_EFFECTIVE_SIZE
            draw_count = ceil(effective_size / usable_efficiency / settings.chains)
            thinning = 1
        return replace(
            state,
            draw_count=settings.draws or draw_count,
            warmup_count=0,
            points=starts.points,
            logp=starts.logp,
            thinning=thinning,
        )

    def _should_use_fallback(self, state: IndependenceState) -> bool:
        target = self.context.target
        return (
            self.context.has_fallback
            and target.is_differentiable
            and len(state.efficiencies) >= MIN_BATCH_COUNT
            and state.proposal_count * target.shared_dimension > MAX_WARMUP_WORK
        )

    def adapt_state(
        self,
        state: IndependenceState,
        draws: Draws,
        diagnostics: Diagnostics,
        rng: np.random.Generator,
    ) -> Transition[IndependenceState] | None:
        if diagnostics.audit_message and state.missed_mass:
            proposal = state.proposal.merge_with(state.missed_mass.proposal, AUDIT_WEIGHT)
            restarted = replace(self.create_state(proposal), proposal_count=state.proposal_count)
            return Transition(restarted, retained_draws="none")
        expected_ess = min(state.efficiency * state.thinning, 1) * draws.stats["lp"].size
        if state.has_uneven_weights or diagnostics.ess < MIN_ESS_RATIO * expected_ess:
            new_count = ceil(RESTART_GROWTH * draws.draw_count)
            state = replace(
                state,
                proposal=state.sample.fit_proposal(state.proposal, MAX_NEW_COMPONENT_COUNT),
                draw_count=new_count,
                log_weights=np.empty(0),
                screen=None,
            )
            transition = Transition(state, retained_draws="none")
        else:
            new_count = estimate_additional_draws(draws.draw_count, diagnostics)
            transition = Transition(replace(state, draw_count=draws.draw_count + new_count))
        cost = self.context.settings.chains * new_count * state.thinning
        return transition if state.proposal_count + cost <= MAX_PROPOSAL_COUNT else None


def select_starts(batch: Batch, chain_count: int, rng: np.random.Generator) -> Batch:
    """Resample a batch by its weights without replacement, with the Gumbel-top-k method."""
    keys = batch.log_weights + rng.gumbel(size=len(batch.log_weights))
    indices = np.resize(np.argsort(-keys)[: min(chain_count, np.isfinite(keys).sum())], chain_count)
    return Batch(*(array[indices] for array in batch))


@jit
def _select_accepted(log_weights: np.ndarray, log_uniforms: np.ndarray) -> np.ndarray:
    """Return the column that is each chain's position after each step. Column 0 is its start."""
    indices = np.zeros(log_weights.shape, dtype=np.int64)
    for chain in range(len(indices)):
        for step in range(1, indices.shape[1]):
            current = indices[chain, step - 1]
            log_ratio = log_weights[chain, step] - log_weights[chain, current]
            indices[chain, step] = step if log_uniforms[chain, step] < log_ratio else current
    return indices
