"""The warm-up and extension schedule that DRAM and the Gibbs sampler share.

A sweep updates every coordinate once. An extension adds draws to a run that has not converged.
"""

from abc import abstractmethod
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bmc_pymc.inference.convergence import Diagnostics
from bmc_pymc.inference.draws import Arrays, Draws
from bmc_pymc.inference.samplers.protocol import (
    Block,
    BlockRequest,
    Sampler,
    SamplerState,
    Transition,
    estimate_additional_draws,
)

# The sweeps between two steps of a checkpoint.
BLOCK_LENGTH = 100
DEFAULT_DRAW_COUNT = 500
# The maximum number of sweeps of each chain, including its warm-up.
MAX_SWEEP_COUNT = 150_000
# The maximum number of stored draws of each chain. A longer chain is thinned, to bound its memory.
MAX_DRAW_COUNT = 25_000
# The minimum number of draws in an extension. Fewer are not worth another diagnosis.
MIN_EXTENSION_LENGTH = 50
# An ESS below this indicates that the proposals are not yet adapted, so the warm-up continues.
MIN_TUNED_ESS = 25
# The warm-up can continue only while the chains' sweeps are fewer than this multiple of
# `initial_warmup_count`.
MAX_RETUNED_WARMUP_MULTIPLE = 20
# Chains that have not moved between modes after this multiple of the initial warm-up's sweeps are
# unlikely ever to do so, and the run ends.
MAX_UNMIXED_WARMUP_MULTIPLE = 10


@dataclass(frozen=True, kw_only=True)
class MetropolisState(SamplerState):
    """A subclass adds the chains' positions and proposals.

    Attributes
    ----------
    initial_warmup_count
        The length of the first warm-up, which sets the scale of the budget.
    sweep_count
        The sweeps of each chain so far.
    thinning
        The sweeps for each stored draw.
    """

    initial_warmup_count: int
    sweep_count: int = 0
    thinning: int = 1


class MetropolisSampler[State: MetropolisState](Sampler[State]):
    """A sampler that moves all chains by one sweep at a time."""

    @abstractmethod
    def run_sweep(self, state: State, rng: np.random.Generator, is_warmup: bool) -> Arrays:
        """Update the arrays of `state` in place, and return statistics and `points` by chain."""

    def build_block(self, points: np.ndarray, stats: Arrays) -> Block:
        return Block(points, stats)

    def build_schedule(self, default_warmup_count: int) -> dict[str, Any]:
        """Return the initial values of the fields of `MetropolisState`."""
        settings = self.context.settings
        warmup_count = default_warmup_count if settings.tune is None else settings.tune
        return {
            "draw_count": settings.draws or DEFAULT_DRAW_COUNT,
            "warmup_count": warmup_count,
            "initial_warmup_count": warmup_count,
        }

    def draw_block(self, state: State, request: BlockRequest) -> Transition[State]:
        state = deepcopy(state)
        is_warmup = state.warmup_count > 0
        length = min(BLOCK_LENGTH, state.warmup_count if is_warmup else request.max_draw_count)
        thinning = 1 if is_warmup else state.thinning
        records = []
        for _ in range(length):
            for _ in range(thinning):
                record = self.run_sweep(state, request.rng, is_warmup)
            if not is_warmup:
                records.append(record)
            request.report_progress(self.context.settings.chains)
        state = replace(
            state,
            warmup_count=state.warmup_count - (length if is_warmup else 0),
            sweep_count=state.sweep_count + length * thinning,
            attrs={"tuning_steps": state.initial_warmup_count, "thinning": state.thinning},
        )
        if is_warmup:
            return Transition(state)
        stats = {name: np.stack([record[name] for record in records], axis=1) for name in record}
        return Transition(state, self.build_block(stats.pop("points"), stats))

    def adapt_state(
        self, state: State, draws: Draws, diagnostics: Diagnostics, rng: np.random.Generator
    ) -> Transition[State] | None:
        extension = estimate_additional_draws(draws.draw_count, diagnostics)
        can_retune = self.context.settings.tune is None
        can_retune &= state.sweep_count < MAX_RETUNED_WARMUP_MULTIPLE * state.initial_warmup_count
        if diagnostics.ess < MIN_TUNED_ESS and can_retune:
            state = replace(state, draw_count=0, warmup_count=state.sweep_count)
            transition = Transition(state, retained_draws="none")
            extension = 2 * draws.draw_count
        elif draws.draw_count + extension > MAX_DRAW_COUNT:
            state = replace(state, draw_count=draws.draw_count // 2, thinning=2 * state.thinning)
            transition = Transition(state, retained_draws="alternate")
            extension //= 2
        else:
            transition = Transition(state)
        committed_sweep_count = state.sweep_count + state.warmup_count
        extension = min(extension, (MAX_SWEEP_COUNT - committed_sweep_count) // state.thinning)
        is_long = committed_sweep_count > MAX_UNMIXED_WARMUP_MULTIPLE * state.initial_warmup_count
        if extension < MIN_EXTENSION_LENGTH or (is_long and diagnostics.diagnostic_message):
            return None
        return replace(transition, state=replace(state, draw_count=state.draw_count + extension))
