"""Hierarchical Metropolis-within-Gibbs.

A sweep updates every unit's aleatory values, then the populations and the noise without a simulator
call, and then all shared variables with the units' standardized values held fixed. That last update
replaces the many sweeps that plain Gibbs sampling needs where units and populations are coupled.
It also moves between modes of the shared variables, each of which has its own linearization.
With nested groups, a further update moves the outer groups' standardized values in the same way.

DRAM is delayed rejection adaptive Metropolis, a random walk that retries after a rejection.
"""

from dataclasses import dataclass

import numpy as np

from bmc_pymc.inference.draws import Arrays
from bmc_pymc.inference.samplers.conjugate import STATISTIC_COUNT, Update, build_conjugate_updates
from bmc_pymc.inference.samplers.dram import DramUpdate
from bmc_pymc.inference.samplers.metropolis import MetropolisSampler, MetropolisState
from bmc_pymc.inference.samplers.mixture import StudentTMixture
from bmc_pymc.inference.samplers.protocol import Block, SamplingContext, UnsupportedModelError
from bmc_pymc.inference.samplers.unit_conditionals import UnitConditionals, UnitMixtures
from bmc_pymc.inference.targets.bounds import build_constrained_targets
from bmc_pymc.inference.targets.builder import build_centered_target
from bmc_pymc.inference.targets.model_target import Evaluator, ModelTarget
from bmc_pymc.inference.targets.protocol import join_values, replace_non_finite
from bmc_pymc.inference.targets.unit_logp import build_unit_logp, has_independent_units

# The sd of a unit's normal proposal, as a multiple of the sd of its linearized conditional.
UNIT_PROPOSAL_SCALE = 1.15
# The warm-up shortens a unit's steps while its acceptance rate is below `TARGET_UNIT_ACCEPTANCE`.
# `UNIT_ADAPTATION_RATE` is the gain on the log step size, which settles within about 50 sweeps.
TARGET_UNIT_ACCEPTANCE = 0.35
UNIT_ADAPTATION_RATE = 0.1
# This fraction of unit proposals is a random walk, which can explore tails heavier than normal.
RANDOM_WALK_PROBABILITY = 0.2
# The factor on a unit's step in a random-walk proposal. Its product with `UNIT_PROPOSAL_SCALE` is
# the optimal random-walk step for two parameters.
RANDOM_WALK_SCALE = 1.5
# The number of updates of the outer groups in each sweep. They share one acceptance test, so each
# moves less far than an update of the units does.
GROUP_UPDATE_COUNT = 2
# Below this acceptance rate of independent proposals, every sweep also makes a DRAM step.
# Otherwise a sweep makes one with the probability `LOCAL_STEP_PROBABILITY`.
MIN_INDEPENDENT_ACCEPTANCE = 0.35
LOCAL_STEP_PROBABILITY = 0.25
# The factor on `acceptance_sums` in each warm-up sweep. It averages the acceptance rate of
# independent proposals over about the last 50 sweeps.
ACCEPTANCE_DECAY = 0.98
# The joint update is skipped if no marginal sd exceeds its conditional sd by this factor.
MAX_UNCOUPLED_SD_RATIO = 1.5
# The finite-difference step for a conditional sd, in marginal sds.
CURVATURE_STEP = 0.1
# The warm-up sweeps between two fits of the independent proposal.
REFIT_INTERVAL = 100
# The warm-up fits the independent proposal `MIN_REFIT_COUNT` times, and once more for each
# `DIMENSIONS_PER_REFIT` shared coordinates.
MIN_REFIT_COUNT = 2
DIMENSIONS_PER_REFIT = 8
# The initial fraction of the warm-up draws that such a fit omits, because they still depend on the
# initial points.
TRANSIENT_FRACTION = 0.25
# In a fit, an autocorrelated draw counts as this fraction of an independent one.
EFFECTIVE_DRAW_FRACTION = 0.25


@dataclass
class GibbsChains:
    """The chains in the centered target, where moving a population leaves the outputs unchanged.

    Attributes
    ----------
    points, outputs, logp
        Each chain's position, and the simulator's outputs and the log density there.
    unit_step_sizes
        Over (chain, unit). At 1, a unit's proposal is independent of its current value.
    group_step_sizes
        The outer groups' step size, over (chain, 1), or None if there are no outer groups.
    proposal, history
        The independent proposal of the shared variables, and the warm-up draws that it fits.
    acceptance_sums
        Exponentially weighted counts of the accepted and the attempted draws of `proposal`.
    cached_update, joint_update
        DRAM on the variables that need no simulator call, and on all shared variables.
    """

    points: np.ndarray
    outputs: np.ndarray
    logp: np.ndarray
    unit_step_sizes: np.ndarray
    proposal: StudentTMixture
    history: np.ndarray
    acceptance_sums: np.ndarray
    cached_update: DramUpdate | None = None
    joint_update: DramUpdate | None = None
    group_step_sizes: np.ndarray | None = None

    def move_chains(
        self, mask: np.ndarray, points: np.ndarray, outputs: np.ndarray, logp: np.ndarray
    ) -> None:
        """Move the chains in `mask` to their rows of the other arguments."""
        self.points[mask] = points[mask]
        self.outputs[mask] = outputs[mask]
        self.logp[mask] = logp[mask]

    def record_warmup_points(self, points: np.ndarray) -> None:
        """Append each chain's shared point to `history`, and refit `proposal` if that is due."""
        self.history = np.vstack([self.history, points])
        if len(self.history) % (REFIT_INTERVAL * len(points)) == 0:
            recent = self.history[int(TRANSIENT_FRACTION * len(self.history)) :]
            weights = np.full(len(recent), EFFECTIVE_DRAW_FRACTION)
            self.proposal = self.proposal.fit_points(recent, weights)


@dataclass(frozen=True, kw_only=True)
class GibbsState(MetropolisState):
    chains: GibbsChains


class GibbsSampler(MetropolisSampler[GibbsState]):
    """Updates all experiments in parallel, with conjugate proposals where the priors allow."""

    name = "gibbs"
    state_type: type[GibbsState] = GibbsState
    weighs_unit_modes = True

    def __init__(self, context: SamplingContext) -> None:
        assert context.target.problem is not None
        self.context = context
        self._problem = context.target.problem
        self._target = build_centered_target(context.target)
        self._shared_dimension = self._target.shared_dimension
        self._constrained = build_constrained_targets(context.target)[0]
        self._conditionals = UnitConditionals(context.search)
        # The coordinates of any outer groups lie between the shared ones and this index.
        unit_value_count = self._conditionals.parameter_count * self._conditionals.unit_count
        self._first_unit_index = self._target.dimension - unit_value_count
        self._conjugate_updates = [
            (update, self._compile_statistics(update))
            for update in build_conjugate_updates(self._target)
        ]
        self._compute_unit_logp = self._compile_unit_logp()

    @classmethod
    def check_support(cls, target: ModelTarget) -> None:
        if target.problem is None:
            raise UnsupportedModelError(
                'method="gibbs" needs a model from calibration_model or one of its presets'
            )

    def _compile_statistics(self, update: Update) -> Evaluator:
        graphs = self.context.model.replace_rvs_by_values(update.statistics)
        return self._target.compile_graphs(graphs, STATISTIC_COUNT)

    def _compile_unit_logp(self) -> Evaluator | None:
        """Compile each unit's term of the log density, unless the units are dependent."""
        model = self.context.model
        if not has_independent_units(model):
            return None
        graphs = self._target.to_layout_graphs([build_unit_logp(model)])
        return self._target.compile_graphs(graphs, self._problem.table.unit_count)

    def initialize_state(self, rng: np.random.Generator) -> GibbsState:
        model = self.context.model
        chain_count = self.context.settings.chains
        dimension = self._shared_dimension
        search = self.context.search
        standardized_points = search.draw_initial_points(chain_count, rng, is_piecewise=True)
        values = search.piecewise_target.to_model_values(standardized_points)
        points = standardized_points.copy()
        unit_variables = list(self._target.layout.shapes)[::-1][
            : self._conditionals.parameter_count
        ]
        unit_values = {variable: values[variable] for variable in reversed(unit_variables)}
        points[:, self._first_unit_index :] = join_values(unit_values, chain_count)
        outputs = self._target.run_simulator(points)
        modes = self._constrained.map_modes(self.context.modes)
        chains = GibbsChains(
            points=points,
            outputs=outputs,
            logp=self._target.compute_logp(points, outputs),
            unit_step_sizes=np.ones((chain_count, self._conditionals.unit_count)),
            proposal=StudentTMixture.from_modes(modes),
            history=np.empty((0, dimension)),
            acceptance_sums=np.zeros(2),
        )
        if self._first_unit_index > dimension:
            chains.group_step_sizes = np.ones((chain_count, 1))
        eta_graphs = model.replace_rvs_by_values([model.graphs.reading_distribution.eta])
        affects_eta = self._target.layout.get_dependency_mask(
            self._target.to_layout_graphs(eta_graphs)
        )
        cached_coordinates = np.flatnonzero(~affects_eta[:dimension])
        marginal_sds = np.linalg.norm(self.context.modes[0].covariance_factor, axis=1)
        sds = self._estimate_conditional_sds(chains, cached_coordinates, marginal_sds)
        if len(cached_coordinates):
            factors = np.tile(np.diag(sds), (chain_count, 1, 1))
            chains.cached_update = DramUpdate.from_covariance_factors(cached_coordinates, factors)
        is_coupled = (marginal_sds > MAX_UNCOUPLED_SD_RATIO * sds).any()
        if len(cached_coordinates) < dimension or len(modes) > 1 or is_coupled:
            factors = np.array(
                [modes[i % len(modes)].covariance_factor for i in range(chain_count)]
            )
            chains.joint_update = DramUpdate.from_covariance_factors(np.arange(dimension), factors)
        return GibbsState(chains=chains, **self.build_schedule(self.count_warmup_sweeps()))

    def count_warmup_sweeps(self) -> int:
        """Return the length of the warm-up, unless `tune` is given."""
        return REFIT_INTERVAL * (MIN_REFIT_COUNT + self._shared_dimension // DIMENSIONS_PER_REFIT)

    def _estimate_conditional_sds(
        self, chains: GibbsChains, coordinates: np.ndarray, marginal_sds: np.ndarray
    ) -> np.ndarray:
        """Return `marginal_sds`, with `coordinates` replaced by their sds given all else."""
        sds = marginal_sds.copy()
        outputs = chains.outputs[:1].repeat(3, axis=0)
        for i in coordinates:
            points = np.tile(chains.points[0], (3, 1))
            points[:, i] += CURVATURE_STEP * marginal_sds[i] * np.array([-1, 0, 1])
            curvature = (
                -np.diff(self._target.compute_logp(points, outputs), 2)[0] / CURVATURE_STEP**2
            )
            sds[i] /= np.sqrt(curvature) if 1 < curvature < np.inf else 1
        return sds

    def build_block(self, points: np.ndarray, stats: Arrays) -> Block:
        return Block(points, stats, self._target.to_model_values)

    def run_sweep(self, state: GibbsState, rng: np.random.Generator, is_warmup: bool) -> Arrays:
        chains = state.chains
        stats = {}

        def compute_cached_logp(points: np.ndarray, indices: np.ndarray) -> np.ndarray:
            return self._target.compute_logp(points, chains.outputs[indices])

        with np.errstate(all="ignore"):
            if self._problem.sampled_names:
                leading_points = chains.points[:, : self._first_unit_index]
                mixtures = self._conditionals.compute_mixtures(leading_points)
                stats["unit_acceptance_rate"] = self._update_units(chains, mixtures, rng, is_warmup)
                if not mixtures.is_unimodal:
                    self._switch_unit_modes(chains, mixtures, rng)
            if chains.group_step_sizes is not None:
                for _ in range(GROUP_UPDATE_COUNT):
                    self._update_groups(chains, rng, is_warmup)
            self._run_conjugate_updates(chains, rng)
            if chains.cached_update:
                chains.cached_update.advance_chains(
                    chains.points, chains.logp, compute_cached_logp, rng, is_warmup
                )
            if chains.joint_update:
                stats["accepted"] = self._update_jointly(
                    chains, chains.joint_update, rng, is_warmup
                )
        return stats | {"lp": chains.logp.copy(), "points": chains.points.copy()}

    def _update_units(
        self, chains: GibbsChains, mixtures: UnitMixtures, rng: np.random.Generator, is_warmup: bool
    ) -> np.ndarray:
        """Make a preconditioned Crank-Nicolson or random-walk step within each unit's mode.

        Return each chain's fraction of units whose proposal was accepted.
        """
        values = chains.points[:, self._first_unit_index :]
        mode_indices = mixtures.draw_mode_indices(values, rng)
        maps = mixtures.select_maps(mode_indices)
        current = maps.to_standardized(values)
        step_size = chains.unit_step_sizes[:, None]
        is_random_walk = rng.random(step_size.shape) < RANDOM_WALK_PROBABILITY
        noise = UNIT_PROPOSAL_SCALE * step_size * rng.standard_normal(current.shape)
        autoregressive = np.sqrt(1 - step_size**2) * current + noise
        proposed = np.where(is_random_walk, current + RANDOM_WALK_SCALE * noise, autoregressive)
        proposed_values = maps.to_values(proposed)
        log_proposal_ratio = (proposed**2 - current**2).sum(axis=1) / (2 * UNIT_PROPOSAL_SCALE**2)
        log_proposal_ratio[is_random_walk[:, 0]] = 0
        if not mixtures.is_unimodal:
            log_proposal_ratio += mixtures.compute_log_corrections(mode_indices, proposed_values)
            log_proposal_ratio -= mixtures.compute_log_corrections(mode_indices, values)
        is_accepted = self._accept_units(chains, proposed_values, log_proposal_ratio, rng)
        if is_warmup:
            factor = np.exp(UNIT_ADAPTATION_RATE * (is_accepted - TARGET_UNIT_ACCEPTANCE))
            chains.unit_step_sizes = np.minimum(chains.unit_step_sizes * factor, 1)
        return is_accepted.mean(axis=1)

    def _switch_unit_modes(
        self, chains: GibbsChains, mixtures: UnitMixtures, rng: np.random.Generator
    ) -> None:
        """Propose for each unit the same standardized values in another of its modes."""
        values = chains.points[:, self._first_unit_index :]
        mode_counts = mixtures.mode_counts
        source = mixtures.draw_mode_indices(values, rng)
        destination = (source + rng.integers(1, mode_counts.clip(2))) % mode_counts
        standardized = mixtures.select_maps(source).to_standardized(values)
        # Half of the coordinates are also reflected, as a symmetry between the modes would do.
        standardized *= 2 * rng.integers(2, size=standardized.shape) - 1
        proposed_values = mixtures.select_maps(destination).to_values(standardized)
        log_proposal_ratio = mixtures.compute_log_corrections(destination, proposed_values)
        log_proposal_ratio -= mixtures.compute_log_corrections(source, values)
        self._accept_units(chains, proposed_values, log_proposal_ratio, rng)

    def _accept_units(
        self,
        chains: GibbsChains,
        unit_values: np.ndarray,
        log_proposal_ratio: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Accept or reject each unit's proposal, and return the mask over (chain, unit)."""
        target = self._target
        dimension = self._first_unit_index
        thresholds = -rng.standard_exponential(log_proposal_ratio.shape) - log_proposal_ratio
        proposal = np.hstack([chains.points[:, :dimension], unit_values])
        if self._compute_unit_logp is None:
            is_accepted = np.empty(thresholds.shape, dtype=bool)
            unit_count = thresholds.shape[1]
            for unit in range(unit_count):
                coordinates = slice(dimension + unit, None, unit_count)
                points = chains.points.copy()
                points[:, coordinates] = proposal[:, coordinates]
                outputs = target.run_simulator(points)
                is_accepted[:, unit] = self._accept_points(
                    chains, points, outputs, thresholds[:, unit]
                )
            return is_accepted
        # The units are independent given the shared variables, so one evaluation decides them all.
        outputs = target.run_simulator(proposal)
        log_ratio = replace_non_finite(self._compute_unit_logp(proposal, outputs))
        log_ratio -= self._compute_unit_logp(chains.points, chains.outputs)
        is_accepted = thresholds < log_ratio
        value_mask = np.tile(is_accepted, len(self._problem.sampled_names))
        row_mask = is_accepted[:, self._problem.simulator.table.unit_index]
        np.copyto(chains.points[:, dimension:], unit_values, where=value_mask)
        np.copyto(chains.outputs, outputs, where=np.tile(row_mask, len(target.runners)))
        chains.logp = target.compute_logp(chains.points, chains.outputs)
        return is_accepted

    def _accept_points(
        self, chains: GibbsChains, points: np.ndarray, outputs: np.ndarray, thresholds: np.ndarray
    ) -> np.ndarray:
        """Move each chain whose log density rises by more than its threshold. Return their mask."""
        logp = self._target.compute_logp(points, outputs)
        is_accepted = thresholds < logp - chains.logp
        chains.move_chains(is_accepted, points, outputs, logp)
        return is_accepted

    def _update_groups(
        self, chains: GibbsChains, rng: np.random.Generator, is_warmup: bool
    ) -> None:
        """Make a preconditioned Crank-Nicolson step in the outer groups, with their units."""
        step_sizes = chains.group_step_sizes
        assert step_sizes is not None
        leading_points, unit_values = np.split(chains.points, [self._first_unit_index], axis=1)
        mixtures = self._conditionals.compute_mixtures(leading_points)
        mode_indices = mixtures.draw_mode_indices(unit_values, rng)
        standardized = mixtures.select_maps(mode_indices).to_standardized(unit_values)
        shared_points, current = np.split(leading_points, [self._shared_dimension], axis=1)
        noise = step_sizes * rng.standard_normal(current.shape)
        proposed = np.sqrt(1 - step_sizes**2) * current + noise
        new_mixtures = self._conditionals.compute_mixtures(np.hstack([shared_points, proposed]))
        new_values = new_mixtures.select_maps(mode_indices).to_values(standardized)
        log_ratio = (proposed**2 - current**2).sum(axis=1) / 2
        log_ratio += new_mixtures.compute_log_corrections(mode_indices, new_values).sum(axis=1)
        log_ratio -= mixtures.compute_log_corrections(mode_indices, unit_values).sum(axis=1)
        points = np.hstack([shared_points, proposed, new_values])
        thresholds = -rng.standard_exponential(len(points)) - log_ratio
        outputs = self._target.run_simulator(points)
        is_accepted = self._accept_points(chains, points, outputs, thresholds)
        if is_warmup:
            factor = np.exp(UNIT_ADAPTATION_RATE * (is_accepted - TARGET_UNIT_ACCEPTANCE))
            chains.group_step_sizes = np.minimum(step_sizes * factor[:, None], 1)

    def _run_conjugate_updates(self, chains: GibbsChains, rng: np.random.Generator) -> None:
        for update, compute_statistics in self._conjugate_updates:
            statistics = compute_statistics(chains.points, chains.outputs).T
            index = update.coordinate.index
            bounds = update.coordinate.bounds
            points = chains.points.copy()
            current = bounds.to_constrained(points[:, index])
            proposed = update.draw_proposal(statistics, rng)
            points[:, index], log_slope = bounds.to_unconstrained(proposed)
            forward = update.compute_logpdf(proposed, statistics) + log_slope
            backward = (
                update.compute_logpdf(current, statistics) + bounds.to_unconstrained(current)[1]
            )
            thresholds = forward - backward - rng.standard_exponential(len(current))
            self._accept_points(chains, points, chains.outputs, thresholds)

    def _update_jointly(
        self, chains: GibbsChains, update: DramUpdate, rng: np.random.Generator, is_warmup: bool
    ) -> np.ndarray:
        """Move the shared variables by an independent proposal, and sometimes by a DRAM step.

        Return a mask of the chains that accepted either.
        """
        chain_count = len(chains.points)
        leading_points, unit_values = np.split(
            chains.points.copy(), [self._first_unit_index], axis=1
        )
        shared_points, group_points = np.split(leading_points, [self._shared_dimension], axis=1)
        mixtures = self._conditionals.compute_mixtures(leading_points)
        mode_indices = mixtures.draw_mode_indices(unit_values, rng)
        standardized = mixtures.select_maps(mode_indices).to_standardized(unit_values)
        current = self._constrained.to_constrained(shared_points)
        current_logp = chains.logp + self._constrained.to_unconstrained(current)[1]
        current_logp += mixtures.compute_log_corrections(mode_indices, unit_values).sum(axis=1)
        # The latest proposal of each chain, in the coordinates of the centered target.
        trial_points = chains.points.copy()
        trial_outputs = chains.outputs.copy()
        trial_logp = chains.logp.copy()

        def compute_joint_logp(proposals: np.ndarray, indices: np.ndarray) -> np.ndarray:
            unconstrained, log_jacobian = self._constrained.to_unconstrained(proposals)
            new_leading_points = np.hstack([unconstrained, group_points[indices]])
            new_mixtures = self._conditionals.compute_mixtures(new_leading_points)
            new_maps = new_mixtures.select_maps(mode_indices[indices])
            new_values = new_maps.to_values(standardized[indices])
            log_corrections = new_mixtures.compute_log_corrections(
                mode_indices[indices], new_values
            )
            points = np.hstack([new_leading_points, new_values])
            trial_points[indices] = points
            trial_outputs[indices] = self._target.run_simulator(points)
            trial_logp[indices] = self._target.compute_logp(points, trial_outputs[indices])
            return replace_non_finite(
                trial_logp[indices] + log_corrections.sum(axis=1) + log_jacobian
            )

        proposals = chains.proposal.draw_points(chain_count, rng)
        proposal_logp = compute_joint_logp(proposals, np.arange(chain_count))
        forward, backward = np.split(
            chains.proposal.compute_logpdf(np.vstack([proposals, current])), 2
        )
        thresholds = forward - backward - rng.standard_exponential(chain_count)
        is_accepted = thresholds < proposal_logp - current_logp
        chains.move_chains(is_accepted, trial_points, trial_outputs, trial_logp)
        current[is_accepted] = proposals[is_accepted]
        current_logp[is_accepted] = proposal_logp[is_accepted]
        if is_warmup:
            chains.acceptance_sums = ACCEPTANCE_DECAY * chains.acceptance_sums + [
                is_accepted.mean(),
                1,
            ]
        accepted_sum, attempted_sum = chains.acceptance_sums
        # Only local steps reach the parts of the posterior that the proposal does not cover.
        is_poor_fit = accepted_sum <= MIN_INDEPENDENT_ACCEPTANCE * attempted_sum
        if is_poor_fit or rng.random() < LOCAL_STEP_PROBABILITY:
            # The delayed-rejection stage at which each chain accepted, or 0 if it did not move.
            stage = update.advance_chains(current, current_logp, compute_joint_logp, rng, is_warmup)
            chains.move_chains(stage > 0, trial_points, trial_outputs, trial_logp)
            is_accepted = is_accepted | (stage > 0)
        if is_warmup:
            chains.record_warmup_points(current)
        return is_accepted
