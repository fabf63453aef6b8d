"""Split Hamiltonian Monte Carlo, for posteriors that are close to a normal distribution."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from bmc_pymc.backend.batched import iterate_chunks
from bmc_pymc.backend.native import NativeFunction
from bmc_pymc.inference.convergence import Diagnostics
from bmc_pymc.inference.draws import Draws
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
from bmc_pymc.inference.samplers.split_hmc_kernel import (
    ENERGY,
    ENERGY_ERROR,
    LOGP,
    STATISTIC_COUNT,
    run_trajectories,
)
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.inference.targets.whitening import Whitening

# The maximum number of shared coordinates, because the whitening is a dense matrix over them.
MAX_SHARED_DIMENSION = 100
DEFAULT_DRAW_COUNT = 1_000
BLOCK_LENGTH = 500
MAX_EXTENSION_COUNT = 2
# Below this effective sample size for each draw, the next sampler is faster than an extension.
MIN_ESS_PER_DRAW = 0.05
# The iterations in each stage of the warm-up, summed over chains.
WARMUP_STAGE_LENGTH = 200
# The minimum number of iterations in a stage of the warm-up, for each shared coordinate.
STAGE_ITERATIONS_PER_COORDINATE = 5
# The whitening is fitted, by a regression on the shared coordinates, only if there are more than
# this many points for each of those coordinates.
MIN_FITTED_POINTS_PER_COORDINATE = 3
# The minimum number of trajectories before the whitening is fitted. They are nearly independent, so
# a chain leaves its initial point within this many.
MIN_BURN_IN_LENGTH = 10
# The minimum acceptance rate with the whitening at the mode. A lower rate shows that a normal does
# not approximate the posterior.
MIN_WARMUP_ACCEPTANCE_RATE = 0.6
# A fitted precision below this, relative to that at the mode, marks a nearly flat direction.
MIN_RELATIVE_PRECISION = 0.05
# The warm-up stores at most this many coordinates to fit the whitening.
MAX_FITTED_VALUE_COUNT = 10**7
# The warm-up selects the first of these numbers of steps that reaches `MIN_ACCEPTANCE_RATE`.
STEP_COUNTS = (2, 3, 4)
MAX_STEP_COUNT = 6
MIN_ACCEPTANCE_RATE = 0.85
# The range of a trajectory's total rotation. Slightly over a quarter turn decorrelates both a
# position and its square.
ANGLE_RANGE = (0.45 * np.pi, 0.75 * np.pi)
# An energy error above `LARGE_ENERGY_ERROR` adds one integration step to later trajectories.
LARGE_ENERGY_ERROR = 20.0
DIVERGENT_ENERGY_ERROR = 1_000.0
# The maximum lag-1 autocorrelation of a coordinate's square. A higher one indicates a tail heavier
# than normal.
MAX_SQUARED_AUTOCORRELATION = 0.6
# The number of draws in each chain below which that autocorrelation is too noisy to test.
MIN_AUTOCORRELATION_DRAW_COUNT = 50


@dataclass(frozen=True, kw_only=True)
class SplitHmcState(SamplerState):
    """`step_count` is the number of gradients in a trajectory, or 0 before the warm-up."""

    points: np.ndarray
    whitening: Whitening
    step_count: int = 0
    extension_count: int = 0


class SplitHmcSampler(Sampler[SplitHmcState]):
    """HMC that integrates a fitted normal exactly, so that a draw needs two to six gradients."""

    name = "hmc"
    state_type = SplitHmcState

    @classmethod
    def check_support(cls, target: ModelTarget) -> None:
        require_gradient(cls.name, target)
        if target.problem is None:
            # A general model may have heavy tails, which this sampler would truncate undetected.
            raise UnsupportedModelError('method="hmc" needs a model from a factory; use "nuts"')
        require_dimension(cls.name, target.shared_dimension, MAX_SHARED_DIMENSION)

    def initialize_state(self, rng: np.random.Generator) -> SplitHmcState:
        settings = self.context.settings
        mode = self.context.modes[0]
        return SplitHmcState(
            draw_count=settings.draws or DEFAULT_DRAW_COUNT,
            points=self.context.search.draw_initial_points(settings.chains, rng),
            whitening=Whitening(mode.point, mode.covariance_factor),
        )

    def draw_block(self, state: SplitHmcState, request: BlockRequest) -> Transition[SplitHmcState]:
        if not state.step_count:
            return Transition(self._run_warmup(state, request.rng))
        draw_count = min(BLOCK_LENGTH, request.max_draw_count)
        state, block = self._run_chains(state, draw_count, request.rng)
        request.report_progress(block.stats["lp"].size)
        max_error = block.stats["energy_error"].max()
        step_count = state.step_count + int(max_error > LARGE_ENERGY_ERROR)
        shared_points = block.points[..., : self.context.target.shared_dimension]
        if max_error > DIVERGENT_ENERGY_ERROR or step_count > MAX_STEP_COUNT:
            state = self._mark_unsuitable(state, f"an energy error reached {max_error:.3g}")
        elif _has_slow_tails(shared_points):
            state = self._mark_unsuitable(state, "the chains move slowly in a tail")
        return Transition(replace(state, step_count=min(step_count, MAX_STEP_COUNT)), block)

    def adapt_state(
        self, state: SplitHmcState, draws: Draws, diagnostics: Diagnostics, rng: np.random.Generator
    ) -> Transition[SplitHmcState] | None:
        if diagnostics.diagnostic_message:
            return None
        is_inefficient = diagnostics.ess < MIN_ESS_PER_DRAW * draws.stats["lp"].size
        if state.extension_count == MAX_EXTENSION_COUNT or (
            is_inefficient and self.context.has_fallback
        ):
            return None
        draw_count = state.draw_count + estimate_additional_draws(state.draw_count, diagnostics)
        return Transition(
            replace(state, draw_count=draw_count, extension_count=state.extension_count + 1)
        )

    def _mark_unsuitable(self, state: SplitHmcState, reason: str) -> SplitHmcState:
        """Pass the run to the next sampler, or else record that the draws cannot be trusted."""
        if self.context.has_fallback:
            raise SamplerAbandonedError
        message = (
            f'the posterior is too far from normal for split HMC ({reason}); use method="nuts"'
        )
        return replace(state, diagnostic_message=message)

    def _run_warmup(self, state: SplitHmcState, rng: np.random.Generator) -> SplitHmcState:
        """Fit the whitening, and select the fewest steps that give a high acceptance rate."""
        target = self.context.target
        settings = self.context.settings
        min_iteration_count = STAGE_ITERATIONS_PER_COORDINATE * target.shared_dimension
        stage_length = ceil(max(WARMUP_STAGE_LENGTH, min_iteration_count) / settings.chains)
        burn_in_length = max(MIN_BURN_IN_LENGTH, (settings.tune or 0) - 2 * stage_length)
        state, _ = self._run_chains(replace(state, step_count=MAX_STEP_COUNT), burn_in_length, rng)

        fit_length = min(
            stage_length, MAX_FITTED_VALUE_COUNT // (settings.chains * target.dimension) + 1
        )
        state, block = self._run_chains(replace(state, step_count=STEP_COUNTS[-1]), fit_length, rng)
        acceptance_rate = block.stats["acceptance_rate"].mean()
        min_point_count = MIN_FITTED_POINTS_PER_COORDINATE * target.shared_dimension
        if acceptance_rate < MIN_WARMUP_ACCEPTANCE_RATE or block.stats["diverging"].any():
            state = self._mark_unsuitable(state, "the warm-up diverged or rejected most moves")
        elif target.shared_dimension and block.stats["lp"].size > min_point_count:
            if whitening := self._fit_whitening(state.whitening, block.points):
                state = replace(state, whitening=whitening)
            else:
                state = self._mark_unsuitable(
                    state, "the log density is nearly flat in one direction"
                )

        iteration_count = burn_in_length + fit_length
        for step_count in STEP_COUNTS:
            iteration_count += stage_length
            state, block = self._run_chains(
                replace(state, step_count=step_count), stage_length, rng
            )
            if block.stats["acceptance_rate"].mean() >= MIN_ACCEPTANCE_RATE:
                break
        else:
            state = self._mark_unsuitable(
                state, f"the acceptance rate is below {MIN_ACCEPTANCE_RATE}"
            )
            state = replace(state, step_count=MAX_STEP_COUNT)
        return replace(state, attrs={"tuning_steps": iteration_count})

    def _fit_whitening(self, whitening: Whitening, points: np.ndarray) -> Whitening | None:
        """Return the normal whose gradient best fits the target's at `points`.

        Return None if the fitted precision is below `MIN_RELATIVE_PRECISION` in any direction.
        """
        target = self.context.target
        shared = slice(target.shared_dimension)
        points = np.concatenate(points)
        z = whitening.to_whitened(points[:, shared])
        gradient = target.compute_gradient(points)[:, shared] @ whitening.covariance_factor
        slopes = np.linalg.lstsq(z - z.mean(axis=0), gradient - gradient.mean(axis=0))[0]
        precisions, axes = np.linalg.eigh(-(slopes + slopes.T) / 2)
        if not precisions.min() > MIN_RELATIVE_PRECISION:
            return None
        factor = axes / np.sqrt(precisions)
        center = z.mean(axis=0) + factor @ factor.T @ gradient.mean(axis=0)
        return Whitening(
            whitening.center + whitening.covariance_factor @ center,
            whitening.covariance_factor @ factor,
        )

    def _run_chains(
        self, state: SplitHmcState, draw_count: int, rng: np.random.Generator
    ) -> tuple[SplitHmcState, Block]:
        function = self.context.target.function
        chain_count, dimension = state.points.shape
        positions = np.ascontiguousarray(state.whitening.to_whitened(state.points))
        points = np.empty((chain_count, draw_count, dimension))
        stats = np.empty((chain_count, draw_count, STATISTIC_COUNT))

        def run_chain(chain: int, chain_rng: np.random.Generator) -> None:
            for chunk in iterate_chunks(draw_count, dimension):
                advance_chain(
                    function,
                    state.whitening,
                    state.step_count,
                    chain_rng,
                    position=positions[chain],
                    points=points[chain, chunk],
                    stats=stats[chain, chunk],
                )

        with ThreadPoolExecutor(self.context.settings.cores) as threads:
            list(threads.map(run_chain, range(chain_count), rng.spawn(chain_count)))
        function.raise_errors()
        energy_error = stats[..., ENERGY_ERROR]
        named_stats = {
            "lp": stats[..., LOGP],
            "energy": stats[..., ENERGY],
            "energy_error": energy_error,
            "acceptance_rate": np.exp(-energy_error.clip(0)),
            "n_steps": np.full(energy_error.shape, state.step_count),
            "diverging": energy_error > DIVERGENT_ENERGY_ERROR,
        }
        return replace(state, points=points[:, -1].copy()), Block(points, named_stats)


def _has_slow_tails(points: np.ndarray) -> bool:
    """Return whether any coordinate's square is strongly autocorrelated."""
    if points.shape[1] < MIN_AUTOCORRELATION_DRAW_COUNT:
        return False
    squares = (points - points.mean(axis=(0, 1))) ** 2
    mean_squared_jump = (np.diff(squares, axis=1) ** 2).mean(axis=(0, 1))
    limit = 2 * (1 - MAX_SQUARED_AUTOCORRELATION) * squares.var(axis=(0, 1))
    return bool((mean_squared_jump <= limit).any())


def advance_chain(
    function: NativeFunction,
    whitening: Whitening,
    step_count: int,
    rng: np.random.Generator,
    *,
    position: np.ndarray,
    points: np.ndarray,
    stats: np.ndarray,
) -> None:
    """Fill each row of `points` and `stats` by one trajectory, and move the whitened `position`."""
    trajectory_count, dimension = points.shape
    run_trajectories(
        function.address,
        function.table_address,
        np.array(whitening.center),
        np.array(whitening.covariance_factor, order="C"),
        step_count,
        rng.uniform(*ANGLE_RANGE, trajectory_count),
        rng.exponential(size=trajectory_count),
        rng.standard_normal((trajectory_count, dimension)),
        position,
        points,
        stats,
    )
