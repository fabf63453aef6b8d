"""Exact sampling of a black box with aleatory parameters, at about one run for each draw.

A proposal is the end of a long Markov chain on a surrogate's posterior. One run of the simulator
then accepts or rejects it, by the ratio of the exact density to the surrogate's at both ends. This
is the surrogate transition method (Liu, 2001, *Monte Carlo Strategies in Scientific Computing*).
The surrogate is fixed before the first draw, so its errors lower only the acceptance rate.

The chains are stored in *centered* coordinates, which hold each unit's aleatory values themselves,
as Gibbs sweeps need. The surrogate's chain moves in those of `context.target`, which hold their
*standardized* values. A unit is an experiment, or a row if aleatory values vary by row.
"""

from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from bmc_pymc.backend.native import NativeFunction
from bmc_pymc.inference.convergence import MIN_ESS, Diagnostics
from bmc_pymc.inference.draws import Arrays, Draws
from bmc_pymc.inference.samplers.gibbs import GibbsChains, GibbsSampler, GibbsState
from bmc_pymc.inference.samplers.metropolis import MAX_DRAW_COUNT
from bmc_pymc.inference.samplers.protocol import (
    SamplerAbandonedError,
    SamplingContext,
    Transition,
    UnsupportedModelError,
    estimate_additional_draws,
    require_dimension,
)
from bmc_pymc.inference.samplers.split_hmc import MAX_SHARED_DIMENSION
from bmc_pymc.inference.samplers.surrogate_warmup import SurrogateProposal, train_proposal
from bmc_pymc.inference.samplers.unit_conditionals import UnitConditionals, UnitMaps
from bmc_pymc.inference.surrogate.training import (
    MAX_PARAMETER_COUNT,
    MAX_ROW_COUNT,
    SurrogateTrainer,
    can_train_surrogate,
)
from bmc_pymc.inference.targets.model_target import ModelTarget

# The draws of each chain. With 50 variables, four chains of this many nearly independent draws
# reach the required ESS, and pass the R-hat limit in about two fits out of three.
DEFAULT_DRAW_COUNT = 200
# Chains that have the required ESS, and an R-hat below this, have only narrowly failed to converge.
MAX_NARROW_FAILURE_R_HAT = 1.02
# The fraction by which such chains are extended. It is less than other samplers add, because a
# diagnosis is cheap next to the simulator's runs.
SHORT_EXTENSION_FRACTION = 0.12
# The warm-up iterations. The chains start at draws of the surrogate's posterior, so few are needed.
DEFAULT_WARMUP_COUNT = 2
# The probability that an iteration also makes a Gibbs sweep, which does not use the surrogate and
# so reaches regions where it is wrong. A sweep takes about 3.5 runs, so this adds 7%.
DEFENSIVE_SWEEP_PROBABILITY = 0.02
# The minimum estimated acceptance rate of transitions. A draw is worth `rate / (2 - rate)`
# independent ones, so at a lower rate, Gibbs sampling needs about as few runs.
MIN_ACCEPTANCE_RATE = 0.35
# Below this effective sample size for each draw, the chains have stalled: the surrogate is less
# accurate than its training runs showed, and Gibbs sweeps take over.
MIN_ESS_PER_DRAW = 0.05


@dataclass(frozen=True, kw_only=True)
class SurrogateState(GibbsState):
    """The chains of the Gibbs sampler, and the trained `proposal`, if there is one.

    Attributes
    ----------
    gibbs_probability
        The probability that an iteration makes a Gibbs sweep. It is 1 if `proposal` is poor.
    """

    proposal: SurrogateProposal | None
    gibbs_probability: float


class SurrogateSampler(GibbsSampler):
    """Surrogate transitions of all variables at once, mixed with a few Gibbs sweeps."""

    name = "surrogate"
    state_type = SurrogateState

    def __init__(self, context: SamplingContext) -> None:
        super().__init__(context)
        self._trainer = SurrogateTrainer(context.target)
        self._surrogate_function: NativeFunction | None = None
        # A transition moves in the coordinates of `context.target`, whichever mode a chain is at.
        first_mode_search = replace(context.search, unit_modes=None, unit_fits=[])
        self._first_mode_conditionals = UnitConditionals(first_mode_search)

    @classmethod
    def check_support(cls, target: ModelTarget) -> None:
        if not (target.is_black_box and target.problem and target.problem.sampled_names):
            raise UnsupportedModelError(
                'method="surrogate" needs a black box with aleatory parameters; use method="auto"'
            )
        if not can_train_surrogate(target):
            simulator = target.problem.simulator
            raise UnsupportedModelError(
                f'method="surrogate" takes at most {MAX_PARAMETER_COUNT} simulator parameters and '
                f"{MAX_ROW_COUNT:,} rows, but the model has {len(simulator.parameter_names)} and "
                f'{len(simulator.table):,}; use method="auto"'
            )
        require_dimension(cls.name, target.shared_dimension, MAX_SHARED_DIMENSION)

    def initialize_state(self, rng: np.random.Generator) -> SurrogateState:
        settings = self.context.settings
        search = self.context.search
        gibbs_state = super().initialize_state(rng)
        chains = gibbs_state.chains
        initial_points, _ = self._standardize_points(chains.points)
        training = train_proposal(self._trainer, search.modes[0], initial_points, rng)
        proposal, surrogate_draws = training or (None, initial_points)
        state = SurrogateState(**vars(gibbs_state), proposal=proposal, gibbs_probability=1.0)
        # The surrogate covers one mode, so only Gibbs sweeps move between several.
        has_one_mode = len(search.modes) == 1 and search.unit_modes is None
        if not (has_one_mode and _is_efficient(proposal)):
            if self.context.has_fallback:
                raise SamplerAbandonedError
            return state
        points = self._center_points(surrogate_draws)
        thresholds = np.full(len(points), -np.inf)
        self._accept_points(chains, points, self._target.run_simulator(points), thresholds)
        schedule = self.build_schedule(DEFAULT_WARMUP_COUNT)
        schedule["draw_count"] = settings.draws or DEFAULT_DRAW_COUNT
        return replace(state, gibbs_probability=DEFENSIVE_SWEEP_PROBABILITY, **schedule)

    def run_sweep(self, state: GibbsState, rng: np.random.Generator, is_warmup: bool) -> Arrays:
        assert isinstance(state, SurrogateState)
        chains = state.chains
        if rng.random() < state.gibbs_probability:
            super().run_sweep(state, rng, is_warmup)
        is_accepted = np.zeros(len(chains.points), dtype=bool)
        if state.proposal is not None:
            with np.errstate(all="ignore"):
                is_accepted = self._make_transitions(chains, state.proposal, rng)
        return {"accepted": is_accepted, "lp": chains.logp.copy(), "points": chains.points.copy()}

    def adapt_state(
        self, state: GibbsState, draws: Draws, diagnostics: Diagnostics, rng: np.random.Generator
    ) -> Transition[GibbsState] | None:
        assert isinstance(state, SurrogateState)
        if state.gibbs_probability == 1:
            return super().adapt_state(state, draws, diagnostics, rng)
        has_stalled = diagnostics.ess < MIN_ESS_PER_DRAW * draws.stats["lp"].size
        if has_stalled or diagnostics.audit_message or diagnostics.diagnostic_message:
            if self.context.has_fallback:
                return None
            schedule = self.build_schedule(self.count_warmup_sweeps())
            restarted = replace(state, gibbs_probability=1.0, **schedule)
            return Transition(restarted, retained_draws="none")
        extension = estimate_additional_draws(draws.draw_count, diagnostics)
        if diagnostics.ess >= MIN_ESS and diagnostics.r_hat.value < MAX_NARROW_FAILURE_R_HAT:
            extension = ceil(SHORT_EXTENSION_FRACTION * draws.draw_count)
        if draws.draw_count + extension > MAX_DRAW_COUNT:
            return None
        return Transition(replace(state, draw_count=draws.draw_count + extension))

    def _make_transitions(
        self, chains: GibbsChains, proposal: SurrogateProposal, rng: np.random.Generator
    ) -> np.ndarray:
        """Make one surrogate transition in each chain, and return the mask of accepted ones."""
        if self._surrogate_function is None:
            density = self._trainer.density
            self._surrogate_function = density.compile_with_surrogate(proposal.surrogate)
        function = self._surrogate_function
        current, current_log_jacobian = self._standardize_points(chains.points)
        proposed = proposal.kernel.draw_transitions(function, current, rng)
        points = self._center_points(proposed)
        _, proposed_log_jacobian = self._standardize_points(points)
        # This is the change of the surrogate's log density, in the centered coordinates.
        surrogate_change = function(proposed)[:, 0] - function(current)[:, 0]
        surrogate_change -= proposed_log_jacobian - current_log_jacobian
        # Where the surrogate has no density, the threshold is NaN or infinite, and the chain stays.
        thresholds = surrogate_change - rng.standard_exponential(len(points))
        return self._accept_points(chains, points, self._target.run_simulator(points), thresholds)

    def _standardize_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map centered points to `context.target`. Also return the inverse map's log Jacobian."""
        leading_points, unit_values = np.split(points, [self._first_unit_index], axis=1)
        maps = self._compute_unit_maps(leading_points)
        standardized = maps.to_standardized(unit_values).reshape(len(points), -1)
        return np.hstack([leading_points, standardized]), maps.log_jacobians.sum(axis=1)

    def _center_points(self, points: np.ndarray) -> np.ndarray:
        """Map points of `context.target` to the centered target."""
        leading_points, standardized = np.split(points, [self._first_unit_index], axis=1)
        maps = self._compute_unit_maps(leading_points)
        return np.hstack([leading_points, maps.to_values(standardized.reshape(maps.center.shape))])

    def _compute_unit_maps(self, leading_points: np.ndarray) -> UnitMaps:
        mixtures = self._first_mode_conditionals.compute_mixtures(leading_points)
        return mixtures.select_maps(np.zeros_like(mixtures.mode_counts))


def _is_efficient(proposal: SurrogateProposal | None) -> bool:
    if proposal is None:
        return False
    return proposal.kernel.is_stable and proposal.acceptance_rate >= MIN_ACCEPTANCE_RATE
