"""The loop that runs every sampler: draw, diagnose, audit, adapt, and fall back to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from bmc_pymc.inference.audit.auditor import audit_draws
from bmc_pymc.inference.audit.result import MissedMass
from bmc_pymc.inference.checkpoint.log import StepLog
from bmc_pymc.inference.checkpoint.steps import SamplerStep, decode_value
from bmc_pymc.inference.convergence import Diagnostics, diagnose_draws
from bmc_pymc.inference.draws import Arrays, Draws
from bmc_pymc.inference.results import ResultBuilder
from bmc_pymc.inference.samplers.protocol import (
    Block,
    BlockRequest,
    Sampler,
    SamplerAbandonedError,
    SamplerState,
    SamplingContext,
    Transition,
)

# The maximum number of float64 values (1 GB) in a block of draws, which holds every coordinate of
# its draws until they are converted to the model's variables.
MAX_BLOCK_VALUE_COUNT = 125_000_000
# A sampler is given up after it has failed this many audits.
MAX_FAILED_AUDIT_COUNT = 4
# A run cannot converge if the search estimates that it has missed more of the mass than this.
MAX_UNFOUND_MASS = 0.01


@dataclass(frozen=True)
class SamplingOutcome:
    """The draws at the end of a run. `posterior` has the model's variables in constrained space."""

    method: str
    draws: Draws
    posterior: Arrays
    diagnostics: Diagnostics
    attrs: Mapping[str, Any]
    extra_groups: Mapping[str, xr.Dataset]
    missed_mass: MissedMass | None


def run_samplers(
    sampler_classes: Sequence[type[Sampler]],
    context: SamplingContext,
    result_builder: ResultBuilder,
    log: StepLog,
) -> SamplingOutcome:
    """Run each sampler in turn until one converges. If none does, return the last one's draws."""
    steps = log.read_sampler_steps(context.target) if context.search_result else []
    names = [sampler_class.name for sampler_class in sampler_classes]
    first_index = names.index(steps[-1].sampler) if steps else 0
    missed_mass = None
    if steps:
        first_step = next(step for step in steps if step.sampler == names[first_index])
        missed_mass = decode_value(first_step.state, SamplerState).missed_mass
    for sampler_class in sampler_classes[first_index:]:
        has_fallback = sampler_class is not sampler_classes[-1]
        sampler = sampler_class(
            replace(_add_missed_mass(context, missed_mass), has_fallback=has_fallback)
        )
        run = SamplerRun(sampler, result_builder, log)
        run.restore([step for step in steps if step.sampler == sampler_class.name])
        try:
            outcome = run.run_to_convergence()
        except SamplerAbandonedError:
            continue
        if not outcome.diagnostics.problems or not context.settings.can_extend:
            break
        missed_mass = outcome.missed_mass
        context = replace(context, previous_points=np.concatenate(outcome.draws.points))
    return _add_search_diagnosis(outcome, context)


def _add_missed_mass(context: SamplingContext, missed_mass: MissedMass | None) -> SamplingContext:
    """Return the context for a new sampler, which has not yet failed an audit."""
    if missed_mass is None:
        return context
    modes = sorted([*context.modes, *missed_mass.modes], key=lambda mode: -mode.log_mass)
    return replace(
        context,
        search_result=replace(context.search, modes=modes),
        missed_mass=replace(missed_mass, failure_count=0),
    )


def _add_search_diagnosis(outcome: SamplingOutcome, context: SamplingContext) -> SamplingOutcome:
    """Return `outcome` with the mode search's statistics, and a message if it missed too much mass.

    This is not part of the sampling loop, because more draws cannot complete an unfinished search.
    """
    if (search := context.search_result) is None:
        return outcome
    unfound_mass = search.unfound_mass if search.start_count else np.nan
    attrs = {"search_starts": search.start_count, "search_unfound_mass": unfound_mass}
    outcome = replace(outcome, attrs={**outcome.attrs, **attrs})
    if search.unfound_mass <= MAX_UNFOUND_MASS or outcome.diagnostics.audit_message:
        return outcome
    message = (
        f"the search for modes used its budget while {search.unfound_mass:.0%} of the mass was in "
        "modes that it had reached only once or twice, so it has probably missed others"
    )
    return replace(outcome, diagnostics=replace(outcome.diagnostics, audit_message=message))


class SamplerRun:
    """One sampler's current state and draws. Every change to them is one step of the checkpoint."""

    def __init__(self, sampler: Sampler, result_builder: ResultBuilder, log: StepLog) -> None:
        self._sampler = sampler
        self._context = sampler.context
        self._settings = sampler.context.settings
        self._result_builder = result_builder
        self._log = log
        self._state: SamplerState | None = None
        self._blocks: list[Draws] = []

    def restore(self, steps: Sequence[SamplerStep]) -> None:
        """Continue from the steps of an interrupted run."""
        for step in steps:
            self._update_draws(step.retained_draws, step.draws)
        if steps:
            self._state = decode_value(steps[-1].state, self._sampler.state_type)

    def run_to_convergence(self) -> SamplingOutcome:
        """Return the first draws that have converged, or the last within the sampler's budget."""
        state = self._state
        if state is None:
            initial_state = self._sampler.initialize_state(self._log.create_step_rng())
            initial_state = replace(initial_state, missed_mass=self._context.missed_mass)
            state = self.apply_transition(Transition(initial_state))
        while True:
            state = self._draw_blocks(state)
            outcome = self._audit_outcome(self._diagnose_state(state))
            if not outcome.diagnostics.problems or not self._settings.can_extend:
                return outcome
            if outcome.diagnostics.audit_message and not self._can_recover(outcome.missed_mass):
                return outcome
            state = replace(state, missed_mass=outcome.missed_mass)
            transition = self._sampler.adapt_state(
                state, outcome.draws, outcome.diagnostics, self._log.create_step_rng()
            )
            if transition is None:
                return outcome
            next_state = replace(transition.state, missed_mass=outcome.missed_mass)
            state = self.apply_transition(replace(transition, state=next_state))

    def _can_recover(self, missed_mass: MissedMass | None) -> bool:
        """Return whether this sampler should continue after a failed audit."""
        assert missed_mass is not None
        if self._context.has_fallback and not self._sampler.covers_missed_mass:
            return False
        return missed_mass.failure_count < MAX_FAILED_AUDIT_COUNT

    def _draw_blocks(self, state: SamplerState) -> SamplerState:
        chain_count = self._settings.chains
        search_result = self._context.search_result
        dimension = max(search_result.target.dimension, 1) if search_result else 1
        max_block_length = max(1, MAX_BLOCK_VALUE_COUNT // (chain_count * dimension))
        is_hidden = self._sampler.shows_own_progress or not self._settings.shows_progress
        with tqdm(desc=self._sampler.name, unit=" iterations", disable=is_hidden) as bar:
            while (missing_count := state.draw_count - sum(b.draw_count for b in self._blocks)) > 0:
                bar.total = bar.n + chain_count * (state.warmup_count + missing_count)
                rng = self._log.create_step_rng()
                request = BlockRequest(min(missing_count, max_block_length), rng, bar.update)
                state = self.apply_transition(self._sampler.draw_block(state, request))
            bar.total = bar.n
        return state

    def apply_transition(self, transition: Transition) -> SamplerState:
        """Record a transition as the next step, and return its state."""
        state = transition.state
        block = transition.block
        draws = self._convert_block(block, state.draw_count) if block else None
        points = block.points if block else transition.pending_points
        self._log.write_sampler_step(
            self._sampler.name, state, draws, transition.retained_draws, points
        )
        self._update_draws(transition.retained_draws, draws)
        return state

    def _convert_block(self, block: Block, total_draw_count: int) -> Draws:
        search_result = self._context.search_result
        _, draw_count, dimension = block.points.shape
        if not block.to_model_values and dimension != self._context.target.dimension:
            raise ValueError(
                f"the sampler {self._sampler.name!r} returned points with {dimension} coordinates, "
                f"but the target has {self._context.target.dimension}"
            )
        fraction = self._count_unit_draws(total_draw_count) / total_draw_count
        return Draws.from_points(
            block.points,
            block.stats,
            block.to_model_values or self._context.target.to_model_values,
            search_result.target.shared_dimension if search_result else dimension,
            unit_draw_count=ceil(fraction * draw_count),
        )

    def _count_unit_draws(self, draw_count: int) -> int:
        """Return for how many of each chain's `draw_count` draws the aleatory values are kept."""
        chain_count = self._settings.chains
        if self._result_builder.stores_unit_values(chain_count * draw_count):
            return draw_count
        return self._result_builder.count_thinned_draws(chain_count)

    def _update_draws(self, retained_draws: str, new_draws: Draws | None) -> None:
        if retained_draws == "none":
            self._blocks = []
        elif retained_draws == "alternate":
            self._blocks = [Draws.concatenate(self._blocks).select_alternate_draws()]
        if new_draws is not None:
            self._blocks.append(new_draws)

    def _diagnose_state(self, state: SamplerState) -> SamplingOutcome:
        draws = Draws.concatenate(self._blocks)
        self._blocks = [draws]
        draws = draws.limit_unit_draws(self._count_unit_draws(draws.draw_count))
        posterior = self._result_builder.build_posterior(draws, self._log.create_step_rng(stream=1))
        message = state.diagnostic_message
        if search_result := self._context.search_result:
            if not message and not self._sampler.weighs_modes:
                message = search_result.diagnose_mode_mixing(draws.points)
            if not message and not self._sampler.weighs_unit_modes:
                message = search_result.diagnose_unit_modes()
            message = message or search_result.diagnose_group_modes()
        free_names = {
            rv.name for rv in self._context.model.free_RVs if rv.dtype.startswith("float")
        }
        divergence_count = int(np.sum(draws.stats.get("diverging", 0)))
        diagnostics = diagnose_draws(posterior, free_names, divergence_count, message)
        return SamplingOutcome(
            self._sampler.name,
            draws,
            posterior,
            diagnostics,
            state.attrs,
            self._sampler.build_extra_groups(),
            state.missed_mass,
        )

    def _audit_outcome(self, outcome: SamplingOutcome) -> SamplingOutcome:
        """Add the audit to an outcome whose other diagnostics have passed."""
        search_result = self._context.search_result
        if outcome.diagnostics.problems or not search_result or not self._sampler.is_audited:
            return outcome
        is_hidden = not self._settings.shows_progress
        with tqdm(desc="auditing", unit=" points", leave=False, disable=is_hidden) as bar:
            audit = audit_draws(
                search_result,
                outcome.draws,
                outcome.diagnostics.ess,
                outcome.missed_mass,
                self._log.create_step_rng(stream=3),
                bar.update,
            )
        if audit is None:
            return outcome
        return replace(
            outcome,
            diagnostics=replace(outcome.diagnostics, audit_message=audit.message),
            attrs={**outcome.attrs, **audit.attrs},
            missed_mass=audit.missed_mass or outcome.missed_mass,
        )
