"""Parallel tempering with Hamiltonian moves, for several modes in many dimensions or a hierarchy.

The hottest replica is drawn from a mixture that is fitted to the posterior, so few temperatures are
needed, and each replica that reaches the posterior is a new draw of the mode (Surjanovic, Syed,
Bouchard-Côté and Campbell, 2022).
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

import numpy as np

from bmc_pymc.backend.batched import iterate_chunks
from bmc_pymc.inference.convergence import Diagnostics
from bmc_pymc.inference.draws import Draws
from bmc_pymc.inference.samplers.mixture import StudentTMixture
from bmc_pymc.inference.samplers.nuts import ROWS_PER_GRADIENT
from bmc_pymc.inference.samplers.protocol import (
    Block,
    BlockRequest,
    Sampler,
    SamplerAbandonedError,
    SamplerState,
    Transition,
    UnsupportedModelError,
    estimate_additional_draws,
    require_dimension,
    require_gradient,
)
from bmc_pymc.inference.samplers.tempering_kernel import (
    RECORD_ACCEPTANCE,
    RECORD_ARRIVAL,
    RECORD_LOGP,
    UNIFORM_COUNT,
    MixtureArrays,
    PosteriorArrays,
    run_sweeps,
)
from bmc_pymc.inference.search.result import diagnose_unvisited_modes
from bmc_pymc.inference.targets.model_target import ModelTarget

# The maximum number of shared coordinates, over which each component of the mixture has a dense
# covariance.
MAX_SHARED_DIMENSION = 100
DEFAULT_DRAW_COUNT = 1_000
# The sweeps between two steps of a checkpoint.
BLOCK_LENGTH = 100
# The budget of gradient evaluations, summed over chains and replicas. An evaluation counts once for
# each `ROWS_PER_GRADIENT` rows of the table.
MAX_GRADIENT_COUNT = 20_000_000
# No further draws are requested once this fraction of `MAX_GRADIENT_COUNT` is spent.
MAX_EXTENDED_BUDGET_FRACTION = 2 / 3
# Each chain needs this many arrivals of a replica from the hottest level to weigh the modes.
MIN_ARRIVAL_COUNT = 10

# The sweeps of each warm-up round. One more round then tunes the temperatures alone.
WARMUP_ROUND_LENGTHS = np.array([40, 80, 160, 320])
# The minimum number of sweeps in a round. It needs an even and an odd sweep, to try every swap.
MIN_ROUND_LENGTH = 2
# The initial leapfrog step size, in standard deviations of a component of the mixture.
INITIAL_STEP_SIZE = 0.3
# The gain of the log step size's adaptation in the first warm-up round.
INITIAL_ADAPTATION_RATE = 0.15

# The number of temperatures in the first round, and its limits when they are tuned.
INITIAL_REPLICA_COUNT = 6
MIN_REPLICA_COUNT = 3
MAX_REPLICA_COUNT = 30
# The rejection rate of swaps that the temperatures are spaced for. At about one half, replicas
# travel between the extreme temperatures at the lowest cost in gradients.
TARGET_REJECTION_RATE = 0.45
# Added to each rejection rate, which keeps the inverse temperatures distinct.
MIN_REJECTION_RATE = 1e-3

# The initial weight of a component with the prior's shape, which reaches modes the search missed.
PRIOR_COMPONENT_WEIGHT = 0.3
# A fit adds at most `MAX_NEW_COMPONENTS_PER_FIT` components, until the mixture has
# `MAX_ADDED_COMPONENT_COUNT` more than there are modes. Each one slows every gradient.
MAX_NEW_COMPONENTS_PER_FIT = 3
MAX_ADDED_COMPONENT_COUNT = 18
# A component needs two draws for each of its parameters, and this many more.
MIN_SPARE_POINT_COUNT = 20
# The maximum number of draws to which a mixture is fitted, which limits the time of a fit.
MAX_FITTED_POINT_COUNT = 10_000
# The maximum size of a fit's arrays over (component, point, coordinate), which limits its memory.
MAX_FITTED_VALUE_COUNT = 10_000_000
# In a fit, an autocorrelated draw counts as this fraction of an independent one.
EFFECTIVE_DRAW_FRACTION = 0.3


@dataclass(frozen=True, kw_only=True)
class TemperingState(SamplerState):
    """Each chain has one replica at each of the `inverse_temperatures`.

    Attributes
    ----------
    mixture
        The distribution of the shared coordinates at the highest temperature.
    mode_mixture
        One component for each mode, whose covariance is the metric of the long trajectories.
    replicas, step_sizes
        Over (chain, replica, ...). The kernel defines their layout.
    history
        The shared coordinates of warm-up draws, and their log density as the last column.
    rejection_rates
        For each block since the last tuning, the rejection rate of each adjacent swap.
    arrival_counts
        For each chain, the replicas that have reached the posterior from the hottest level.
    visit_counts
        The number of draws in each cell of the piecewise target, which is the region of one mode.
    warmup_round
        The number of finished warm-up rounds.
    """

    mixture: StudentTMixture
    mode_mixture: StudentTMixture
    inverse_temperatures: np.ndarray
    replicas: np.ndarray
    step_sizes: np.ndarray
    history: np.ndarray
    rejection_rates: list[np.ndarray]
    arrival_counts: np.ndarray
    visit_counts: np.ndarray
    warmup_round: int = 0
    gradient_count: int = 0


class TemperingSampler(Sampler[TemperingState]):
    """Non-reversible parallel tempering between a fitted mixture and the piecewise target."""

    name = "tempering"
    state_type = TemperingState
    weighs_modes = True

    @classmethod
    def check_support(cls, target: ModelTarget) -> None:
        require_gradient(cls.name, target)
        if target.horseshoe:
            raise UnsupportedModelError(
                f'method="{cls.name}" does not support the transform of a horseshoe prior'
            )
        require_dimension(cls.name, target.shared_dimension, MAX_SHARED_DIMENSION)

    @cached_property
    def round_lengths(self) -> list[int]:
        """The sweeps of each warm-up round, including the last, which fits no mixture."""
        lengths = WARMUP_ROUND_LENGTHS
        if (tune := self.context.settings.tune) is not None:
            lengths = (lengths * tune // lengths.sum()).clip(MIN_ROUND_LENGTH)
        return [*lengths.tolist(), int(lengths[1])]

    @cached_property
    def _posterior_arrays(self) -> PosteriorArrays:
        piecewise = self.context.search.piecewise_target
        return PosteriorArrays(
            piecewise.centers,
            np.ascontiguousarray(piecewise.inverse_factors),
            np.array([target.function.address for target in piecewise.targets]),
            np.array([target.function.table_address for target in piecewise.targets]),
        )

    def initialize_state(self, rng: np.random.Generator) -> TemperingState:
        search = self.context.search
        target = search.target
        settings = self.context.settings
        # In a hierarchy with one mode, the previous sampler probably failed in a funnel. Tempering
        # would truncate that without reporting a divergence.
        may_have_funnel = target.problem is None or bool(target.problem.roles.aleatory)
        follows_failed_sampler = self.context.previous_points is not None
        if follows_failed_sampler and may_have_funnel and len(search.modes) == 1:
            raise SamplerAbandonedError
        shape = (settings.chains, INITIAL_REPLICA_COUNT)
        prior = StudentTMixture(
            np.ones(1), target.prior_center[None], np.diag(target.prior_scale)[None]
        )
        points = search.draw_initial_points(shape[0] * shape[1], rng, is_piecewise=True)
        replicas = np.zeros((*shape, 3 * target.dimension + 3))
        replicas[..., : target.dimension] = points.reshape(*shape[::-1], -1).swapaxes(0, 1)
        modes = StudentTMixture.from_modes(search.modes)
        return TemperingState(
            draw_count=settings.draws or DEFAULT_DRAW_COUNT,
            warmup_count=sum(self.round_lengths),
            mixture=modes.merge_with(prior, PRIOR_COMPONENT_WEIGHT),
            mode_mixture=modes,
            inverse_temperatures=np.linspace(0, 1, INITIAL_REPLICA_COUNT) ** 2,
            replicas=replicas,
            step_sizes=np.full(shape, INITIAL_STEP_SIZE),
            history=np.empty((0, target.shared_dimension + 1)),
            rejection_rates=[],
            arrival_counts=np.zeros(settings.chains),
            visit_counts=np.zeros(len(search.piecewise_target.modes), dtype=int),
        )

    def draw_block(
        self, state: TemperingState, request: BlockRequest
    ) -> Transition[TemperingState]:
        if state.warmup_round < len(self.round_lengths):
            return Transition(self._run_warmup_round(state, request))
        length = min(BLOCK_LENGTH, request.max_draw_count)
        return self.record_draws(*self._run_chains(state, length, request, adaptation_rate=0.0))

    def record_draws(
        self, state: TemperingState, records: np.ndarray
    ) -> Transition[TemperingState]:
        """Return the kernel's records as a block, and count their arrivals and visits."""
        piecewise = self.context.search.piecewise_target
        points = records[..., :RECORD_LOGP]
        cells = piecewise.find_cells(np.concatenate(points))
        visit_counts = state.visit_counts + np.bincount(cells, minlength=len(piecewise.modes))
        arrival_counts = state.arrival_counts + records[..., RECORD_ARRIVAL].sum(axis=1)
        message = diagnose_unvisited_modes(piecewise.modes, visit_counts)
        if (arrival_count := int(arrival_counts.min())) < MIN_ARRIVAL_COUNT:
            message = (
                f"in one chain only {arrival_count} replicas reached the posterior from the "
                f"highest temperature (at least {MIN_ARRIVAL_COUNT} are needed)"
            )
        state = replace(
            state,
            arrival_counts=arrival_counts,
            visit_counts=visit_counts,
            diagnostic_message=message,
            attrs={"temperature_count": len(state.inverse_temperatures)},
        )
        stats = {
            "lp": records[..., RECORD_LOGP].copy(),
            "acceptance_rate": records[..., RECORD_ACCEPTANCE].copy(),
        }
        return Transition(state, Block(points, stats, piecewise.to_model_values))

    def _run_warmup_round(self, state: TemperingState, request: BlockRequest) -> TemperingState:
        length = self.round_lengths[state.warmup_round]
        adaptation_rate = INITIAL_ADAPTATION_RATE / (1 + state.warmup_round)
        state, records = self._run_chains(state, length, request, adaptation_rate)
        columns = [*range(self.context.target.shared_dimension), RECORD_LOGP]
        history = np.vstack([state.history[len(state.history) // 2 :], *records[..., columns]])
        state = replace(
            _tune_temperatures(state),
            history=history,
            warmup_round=state.warmup_round + 1,
            warmup_count=state.warmup_count - length,
        )
        if state.warmup_round == len(self.round_lengths):
            return replace(state, history=history[:0])
        return self._refit_mixtures(state, history[:, :-1], history[:, -1])

    def adapt_state(
        self,
        state: TemperingState,
        draws: Draws,
        diagnostics: Diagnostics,
        rng: np.random.Generator,
    ) -> Transition[TemperingState] | None:
        problem = self.context.target.problem
        gradient_cost = max(1, len(problem.table) // ROWS_PER_GRADIENT) if problem else 1
        spent_budget = gradient_cost * state.gradient_count
        is_over_budget = spent_budget > MAX_EXTENDED_BUDGET_FRACTION * MAX_GRADIENT_COUNT
        # This sampler cannot weigh the modes of a single unit, so more draws would not help.
        if is_over_budget or self.context.search.unit_modes:
            return None
        # A chain that stalled has shown where the mixture's density is too low.
        state = self._refit_mixtures(state, np.concatenate(draws.points), draws.stats["lp"].ravel())
        draw_count = draws.draw_count + estimate_additional_draws(draws.draw_count, diagnostics)
        return Transition(replace(_tune_temperatures(state), draw_count=draw_count))

    def _refit_mixtures(
        self, state: TemperingState, points: np.ndarray, logp: np.ndarray
    ) -> TemperingState:
        """Add components at the draws that are covered worst, and fit both mixtures to all."""
        mixture = state.mixture
        dimension = points.shape[1]
        component_count = len(mixture.weights)
        max_point_count = MAX_FITTED_VALUE_COUNT // (component_count * max(dimension, 1))
        stride = 1 + len(points) // min(max_point_count, MAX_FITTED_POINT_COUNT)
        points = points[::stride]
        logp = logp[::stride]
        supported_count = min(
            len(self.context.modes) + MAX_ADDED_COMPONENT_COUNT,
            len(points) // (dimension * (dimension + 3) + MIN_SPARE_POINT_COUNT),
        )
        for _ in range(min(MAX_NEW_COMPONENTS_PER_FIT, supported_count - component_count)):
            log_weights = logp - mixture.compute_logpdf(points)
            mixture = mixture.add_component(points[log_weights.argmax()])
        weights = np.full(len(points), EFFECTIVE_DRAW_FRACTION)
        return replace(
            state,
            mixture=mixture.fit_points(points, weights),
            mode_mixture=state.mode_mixture.fit_points(points, weights),
        )

    def _run_chains(
        self, state: TemperingState, sweep_count: int, request: BlockRequest, adaptation_rate: float
    ) -> tuple[TemperingState, np.ndarray]:
        """Return the next state, and the kernel's records over (chain, sweep, column)."""
        target = self.context.target
        unit_dimension = target.dimension - target.shared_dimension
        mixture = state.mixture
        replicas = state.replicas.copy()
        step_sizes = state.step_sizes.copy()
        chain_count, replica_count = step_sizes.shape
        records = np.empty((chain_count, sweep_count, target.dimension - RECORD_LOGP))
        rejection_sums = np.zeros((chain_count, replica_count - 1))
        posterior_arrays = self._posterior_arrays
        mixture_arrays = _to_kernel_arrays(mixture)
        mode_mixture_arrays = _to_kernel_arrays(state.mode_mixture)

        def run_chain(chain: int, rng: np.random.Generator) -> int:
            gradient_count = 0
            for chunk in iterate_chunks(sweep_count, replica_count * target.dimension):
                length = chunk.stop - chunk.start
                shared_points = mixture.draw_points(length, rng)
                unit_points = rng.standard_normal((length, unit_dimension))
                gradient_count += run_sweeps(
                    posterior_arrays,
                    mixture_arrays,
                    mode_mixture_arrays,
                    state.inverse_temperatures,
                    step_sizes[chain],
                    adaptation_rate,
                    chunk.start,
                    np.hstack([shared_points, unit_points]),
                    rng.standard_normal((length, replica_count, target.dimension)),
                    rng.random((length, replica_count, UNIFORM_COUNT)),
                    replicas[chain],
                    records[chain, chunk],
                    rejection_sums[chain],
                )
            return gradient_count

        with ThreadPoolExecutor(self.context.settings.cores) as threads:
            counts = threads.map(run_chain, range(chain_count), request.rng.spawn(chain_count))
            gradient_count = state.gradient_count + sum(counts)
        for cell_target in self.context.search.piecewise_target.targets:
            cell_target.function.raise_errors()
        request.report_progress(chain_count * sweep_count)
        # Each swap is tried in every second sweep.
        rejection_rates = rejection_sums.mean(axis=0) / (sweep_count / 2)
        state = replace(
            state,
            replicas=replicas,
            step_sizes=step_sizes,
            rejection_rates=[*state.rejection_rates, rejection_rates],
            gradient_count=gradient_count,
        )
        return state, records


def _to_kernel_arrays(mixture: StudentTMixture) -> MixtureArrays:
    return MixtureArrays(
        centers=np.ascontiguousarray(mixture.centers),
        factors=np.ascontiguousarray(mixture.covariance_factors),
        inverse_factors=np.ascontiguousarray(np.linalg.inv(mixture.covariance_factors)),
        term_parameters=np.ascontiguousarray(mixture.term_parameters),
    )


def _tune_temperatures(state: TemperingState) -> TemperingState:
    """Space the temperatures so that each swap has about `TARGET_REJECTION_RATE`."""
    if not state.rejection_rates:
        return state
    rejection_rates = np.mean(state.rejection_rates, axis=0) + MIN_REJECTION_RATE
    cumulative_rates = np.append(0, rejection_rates.cumsum())
    replica_count = ceil(cumulative_rates[-1] / TARGET_REJECTION_RATE) + 1
    replica_count = min(max(replica_count, MIN_REPLICA_COUNT), MAX_REPLICA_COUNT)
    old_indices = np.arange(len(cumulative_rates))
    equal_spacing = np.linspace(0, cumulative_rates[-1], replica_count)
    fractional_indices = np.interp(equal_spacing, cumulative_rates, old_indices)
    # Rounding up copies the hottest replica, whose posterior density can be zero, only to itself.
    sources = np.ceil(fractional_indices).astype(int)
    step_sizes = state.step_sizes.mean(axis=0)[sources]
    return replace(
        state,
        inverse_temperatures=np.interp(fractional_indices, old_indices, state.inverse_temperatures),
        replicas=np.ascontiguousarray(state.replicas[:, sources]),
        step_sizes=np.tile(step_sizes, (len(state.step_sizes), 1)),
        rejection_rates=[],
    )
