"""NUTS through nutpie, repeated with a better metric, smaller steps or more draws as needed."""

from dataclasses import dataclass, replace

import numpy as np

from bmc_pymc.inference.convergence import MIN_ESS, Diagnostics
from bmc_pymc.inference.draws import Draws
from bmc_pymc.inference.samplers.collapsed import find_unmet_requirement
from bmc_pymc.inference.samplers.nutpie_adapter import run_chains
from bmc_pymc.inference.samplers.protocol import (
    Block,
    BlockRequest,
    Sampler,
    SamplerAbandonedError,
    SamplerState,
    SamplingContext,
    Transition,
    estimate_additional_draws,
    require_gradient,
)
from bmc_pymc.inference.search.hierarchy import linearize_at
from bmc_pymc.inference.search.ridges import MAX_RIDGE_DIMENSION, has_thin_ridge
from bmc_pymc.inference.targets.linearization import Linearization
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.inference.targets.whitening import Whitening
from bmc_pymc.model.latent_values import estimate_values_per_row

DEFAULT_DRAW_COUNT = 1_000
DEFAULT_WARMUP_COUNT = 400
MAX_WARMUP_COUNT = 2_000
# A gradient is expensive if the table's rows times `estimate_values_per_row`, plus the length of
# the simulator's tapes, exceed this. If the search converged, the first round then uses
# `SHORT_DRAW_COUNT` and `SHORT_WARMUP_COUNT`.
EXPENSIVE_GRADIENT_SIZE = 5_000
SHORT_DRAW_COUNT = 500
SHORT_WARMUP_COUNT = 150
# nutpie cannot save its adaptation, so each block after the first repeats this much warm-up.
REPEATED_WARMUP_COUNT = 150
MIN_CHECKPOINTED_BLOCK_LENGTH = 250
MAX_ROUND_COUNT = 6
# The round limit if another sampler follows and the dimension is small. The independence sampler
# then takes less time than the later rounds would.
SHORT_ROUND_COUNT = 3
# If R-hat is below `MAX_EXTENDED_R_HAT` and the ESS above `MIN_EXTENDED_ESS`, extending a round
# takes fewer iterations than repeating it at twice the length. Each extension adds at least half
# the round's length, and a round has at most `MAX_EXTENSION_COUNT` of them.
MAX_EXTENSION_COUNT = 2
MAX_EXTENDED_R_HAT = 1.025
MIN_EXTENDED_ESS = 0.4 * MIN_ESS
# The budget of gradient evaluations over all rounds and chains. An evaluation counts once for each
# `ROWS_PER_GRADIENT` rows of the table.
MAX_GRADIENT_COUNT = 20_000_000
ROWS_PER_GRADIENT = 1_000
# A round with divergences is repeated at the next of these values of `target_accept`.
ACCEPTANCE_TARGETS = (0.8, 0.9, 0.96, 0.99, 0.998)


@dataclass(frozen=True, kw_only=True)
class NutsRound:
    """The settings of a round, which starts with a warm-up and discards earlier draws."""

    number: int
    draw_count: int
    warmup_count: int
    target_accept: float
    whitening: Whitening
    linearization: Linearization | None = None


@dataclass(frozen=True, kw_only=True)
class NutsState(SamplerState):
    """`points` are the chains' positions, and `gradient_count` is the earlier rounds' cost.

    That cost is in weighted gradient evaluations, as is `MAX_GRADIENT_COUNT`.
    """

    round: NutsRound
    points: np.ndarray
    extension_count: int = 0
    gradient_count: int = 0


class NutsSampler(Sampler[NutsState]):
    """The No-U-Turn sampler (Hoffman and Gelman, 2014), in coordinates whitened at the mode."""

    name = "nuts"
    state_type = NutsState

    def __init__(self, context: SamplingContext) -> None:
        self.context = context
        self._target = context.target
        problem = context.target.problem
        self._row_count = len(problem.table) if problem else 0
        self._has_fast_fallback = (
            context.has_fallback and context.target.dimension <= MAX_RIDGE_DIMENSION
        )

    @classmethod
    def check_support(cls, target: ModelTarget) -> None:
        require_gradient(cls.name, target)

    def initialize_state(self, rng: np.random.Generator) -> NutsState:
        settings = self.context.settings
        problem = self.context.target.problem
        mode = self.context.modes[0]
        can_abandon = self._has_fast_fallback and not settings.nuts_options and mode.has_converged
        if can_abandon and has_thin_ridge(self._target, mode):
            raise SamplerAbandonedError
        gradient_size = 0
        if problem:
            row_value_count = self._row_count * estimate_values_per_row(problem)
            gradient_size = row_value_count + problem.simulator.tape_length
        is_short = gradient_size > EXPENSIVE_GRADIENT_SIZE and mode.has_converged
        warmup_count = SHORT_WARMUP_COUNT if is_short else DEFAULT_WARMUP_COUNT
        first_round = NutsRound(
            number=1,
            draw_count=settings.draws or (SHORT_DRAW_COUNT if is_short else DEFAULT_DRAW_COUNT),
            warmup_count=warmup_count if settings.tune is None else max(settings.tune, 1),
            target_accept=settings.nuts_options.get("target_accept", ACCEPTANCE_TARGETS[0]),
            whitening=Whitening(mode.point, mode.covariance_factor),
        )
        points = self.context.search.draw_initial_points(settings.chains, rng)
        return _start_round(first_round, points, gradient_count=0)

    def _should_collapse(self, last_round: NutsRound, diagnostics: Diagnostics) -> bool:
        """Return whether to fall back to `CollapsedSampler` instead of reducing the step size.

        Smaller steps usually remove the divergences of a first round whose chains have mixed.
        """
        context = self.context
        if not context.has_fallback or context.settings.nuts_options:
            return False
        is_persistent = last_round.number > 1 or not diagnostics.has_mixed
        is_diverging = bool(diagnostics.divergence_count) and is_persistent
        return is_diverging and find_unmet_requirement(context.target) is None

    def _get_target(self, nuts_round: NutsRound) -> ModelTarget:
        if nuts_round.linearization is not None:
            self._target = self._target.with_linearization(nuts_round.linearization)
        return self._target

    def draw_block(self, state: NutsState, request: BlockRequest) -> Transition[NutsState]:
        settings = self.context.settings
        target = self._get_target(state.round)
        draw_count = request.max_draw_count
        if settings.is_checkpointed:
            block_length = max(MIN_CHECKPOINTED_BLOCK_LENGTH, state.round.draw_count // 20)
            draw_count = min(draw_count, block_length)
        options = {"target_accept": state.round.target_accept}
        if "max_treedepth" in settings.nuts_options:
            options["maxdepth"] = settings.nuts_options["max_treedepth"]
        points, stats = run_chains(
            target.function,
            state.round.whitening,
            state.points,
            request.rng.integers(2**62, size=settings.chains),
            settings.cores,
            request.report_progress,
            draws=draw_count,
            tune=state.warmup_count,
            **options,
        )
        warmup_count = min(state.round.warmup_count, REPEATED_WARMUP_COUNT)
        state = replace(state, points=points[:, -1].copy(), warmup_count=warmup_count)
        return Transition(state, Block(points, stats, target.to_model_values))

    def adapt_state(
        self, state: NutsState, draws: Draws, diagnostics: Diagnostics, rng: np.random.Generator
    ) -> Transition[NutsState] | None:
        last_round = state.round
        if state.extension_count < MAX_EXTENSION_COUNT and _needs_only_more_draws(diagnostics):
            missing_count = estimate_additional_draws(state.draw_count, diagnostics)
            draw_count = state.draw_count + max(missing_count, last_round.draw_count // 2)
            extension_count = state.extension_count + 1
            return Transition(
                replace(state, draw_count=draw_count, extension_count=extension_count)
            )

        round_cost = int(draws.stats["n_steps"].sum()) * max(
            1, self._row_count // ROWS_PER_GRADIENT
        )
        gradient_count = state.gradient_count + round_cost
        is_over_budget = gradient_count + 2 * round_cost > MAX_GRADIENT_COUNT
        max_round_count = SHORT_ROUND_COUNT if self._has_fast_fallback else MAX_ROUND_COUNT
        if diagnostics.diagnostic_message or last_round.number >= max_round_count:
            return None
        if is_over_budget and last_round.number > 1:
            return None
        if self._should_collapse(last_round, diagnostics):
            return None
        target_accept = last_round.target_accept
        # Smaller steps also enter a narrow tail that the audit found.
        if diagnostics.divergence_count or diagnostics.audit_message:
            higher_targets = [value for value in ACCEPTANCE_TARGETS if value > target_accept]
            if not higher_targets and diagnostics.has_mixed:
                return None
            target_accept = min(higher_targets, default=target_accept)
        warmup_count = last_round.warmup_count
        if self.context.settings.tune is None:
            warmup_count = min(2 * warmup_count, MAX_WARMUP_COUNT)

        target = self._get_target(last_round)
        whitening = last_round.whitening.fit_points(np.concatenate(draws.points))
        # Chains continue from their positions, so that a disagreement between them stays visible.
        points = state.points.copy()
        linearization = None
        if target.standardization:
            unit_points = target.standardization.linearization.point
            linearization = linearize_at(target, whitening.center, unit_points)
            points[:, target.shared_dimension :] = 0
        next_round = NutsRound(
            number=last_round.number + 1,
            draw_count=last_round.draw_count * (1 if diagnostics.has_mixed else 2),
            warmup_count=warmup_count,
            target_accept=target_accept,
            whitening=whitening,
            linearization=linearization,
        )
        target = self._get_target(next_round)
        if not np.isfinite(target.compute_logp(points)).all():
            points = replace(self.context.search, target=target).draw_initial_points(
                len(points), rng
            )
        return Transition(_start_round(next_round, points, gradient_count), retained_draws="none")


def _start_round(nuts_round: NutsRound, points: np.ndarray, gradient_count: int) -> NutsState:
    return NutsState(
        draw_count=nuts_round.draw_count,
        warmup_count=nuts_round.warmup_count,
        attrs={
            "tuning_steps": nuts_round.warmup_count,
            "target_accept": nuts_round.target_accept,
            "rounds": nuts_round.number,
        },
        round=nuts_round,
        points=points,
        gradient_count=gradient_count,
    )


def _needs_only_more_draws(diagnostics: Diagnostics) -> bool:
    is_nearly_converged = (
        diagnostics.r_hat.value < MAX_EXTENDED_R_HAT and diagnostics.ess > MIN_EXTENDED_ESS
    )
    return is_nearly_converged and not (
        diagnostics.divergence_count or diagnostics.diagnostic_message or diagnostics.audit_message
    )
