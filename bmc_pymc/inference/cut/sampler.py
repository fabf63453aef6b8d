"""The cut posterior: draw imputations of the cut variables, and sample each one's conditional."""

from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil

import numpy as np
from scipy.special import expit

from bmc_pymc.core.executor_map import map_in_order
from bmc_pymc.core.processes import PicklableFunction
from bmc_pymc.inference.convergence import Diagnostics
from bmc_pymc.inference.cut.conditionals import Conditionals
from bmc_pymc.inference.cut.diagnostics import diagnose_inner_chains
from bmc_pymc.inference.cut.first_module import FirstModule
from bmc_pymc.inference.cut.solver import MAX_SEED_MODE_COUNT, Solver, solve_batch
from bmc_pymc.inference.cut.subsampling import sample_search_result
from bmc_pymc.inference.draws import Arrays, Draws
from bmc_pymc.inference.samplers.protocol import (
    Block,
    BlockRequest,
    Sampler,
    SamplerState,
    SamplingContext,
    Transition,
    estimate_additional_draws,
)
from bmc_pymc.inference.search.newton import LaplaceApproximation

# Draws for each chain. They are nearly independent, so fewer are needed than with MCMC.
DEFAULT_DRAW_COUNT = 250
MAX_DRAW_COUNT = 2_500
# The factor by which the inner chains are lengthened, until they converge.
SWEEP_GROWTH_FACTOR = 3
# The initial and the maximum length of an inner chain, unless `tune` sets the length.
INITIAL_SWEEP_COUNT = 12
MAX_SWEEP_COUNT = 1_000
# This many imputations get a second inner chain, for the convergence diagnostic.
REPLICATE_COUNT = 256
# The number of imputations whose conditionals are searched for further modes.
SEARCHED_COUNT = 128
# Replaces `SEARCHED_COUNT` if the model has no gradient, or more than `MAX_CHEAP_ROW_COUNT` rows.
EXPENSIVE_SEARCHED_COUNT = 24
MAX_CHEAP_ROW_COUNT = 500
# The log odds of a missed mode, at any searched imputation, above which all imputations get random
# starts. A mode this small may have much more mass at other imputations.
MIN_SUSPECT_LOG_ODDS = -20
# The numbers of random starts for each imputation, which are tried in turn until the missed mass is
# below `MAX_MISSED_MASS`.
START_COUNTS = (8, 24, 72)
# The largest acceptable probability of the missed modes, averaged over the searched imputations.
MAX_MISSED_MASS = 0.005
# The number of imputations in one vectorized batch.
BATCH_SIZE = 64
# The number of imputations in one block of draws, which is one step of a checkpoint.
BLOCK_SIZE = 1_024
# The attribute that counts the imputations without a finite density, which were drawn again.
REDRAWN_COUNT_ATTRIBUTE = "cut_redrawn_count"
# Bounds the redrawn imputations as a multiple of those requested, so that the loop ends.
_MAX_REDRAW_RATIO = 10
# The draws in each chain of a pilot run. If the search did not converge, a normal fitted to that
# run replaces the search's mode.
_PILOT_DRAW_COUNT = 500
# The fraction of each variance that is added to the diagonal of that normal's covariance, to keep
# it positive definite.
_PILOT_RIDGE_FRACTION = 0.02
_DIAGNOSED_KEYS = ("halfway", "end", "acceptance_rate")


@dataclass(frozen=True, kw_only=True)
class CutState(SamplerState):
    """Imputations are ordered by draw and then by chain, so every leading part has all chains.

    Attributes
    ----------
    seed_modes, start_count
        Where each imputation's maximization starts, and its number of further random starts.
    outer_message
        A problem with the imputations or the mode search, or "".
    solved, replicates
        The arrays named in `_DIAGNOSED_KEYS`, for the main chains so far and for the replicates.
    has_final_length
        Whether `sweep_count` is final. It is once the inner chains of all the initial imputations
        have been diagnosed without a restart.
    """

    imputations: np.ndarray
    seed_modes: list[LaplaceApproximation]
    start_count: int = 0
    sweep_count: int
    outer_message: str = ""
    solved_count: int = 0
    redrawn_count: int = 0
    solved: Arrays = field(default_factory=dict)
    replicates: Arrays = field(default_factory=dict)
    has_final_length: bool = False


class CutSampler(Sampler[CutState]):
    """Nested MCMC for the cut posterior (Plummer, 2015). Each draw has its own inner chain."""

    name = "cut"
    state_type = CutState
    weighs_modes = True
    is_audited = False

    def __init__(self, context: SamplingContext) -> None:
        self.context = context
        self._module = FirstModule.from_model(context.model, context.settings.cut_names)
        variables = [context.model.rvs_to_values[rv] for rv in self._module.rvs]
        is_cut = context.target.layout.get_dependency_mask(variables)
        self._conditionals = Conditionals(context.target, is_cut)
        self._solve_batch = PicklableFunction(partial(solve_batch, self._conditionals))

    def initialize_state(self, rng: np.random.Generator) -> CutState:
        settings = self.context.settings
        draw_count = settings.draws or DEFAULT_DRAW_COUNT
        seed_modes = self._find_seed_modes(rng)
        imputations, imputation_message = self._draw_imputations(draw_count, rng)
        start_count, search_message = self._select_start_count(seed_modes, imputations, rng)
        return CutState(
            draw_count=draw_count,
            imputations=imputations,
            seed_modes=seed_modes,
            start_count=start_count,
            sweep_count=INITIAL_SWEEP_COUNT if settings.tune is None else settings.tune,
            outer_message=search_message or imputation_message,
        )

    def _find_seed_modes(self, rng: np.random.Generator) -> list[LaplaceApproximation]:
        """Return the full posterior's modes, or if it has none, a normal fitted to a short run."""
        modes = self.context.modes[:MAX_SEED_MODE_COUNT]
        if modes[0].has_converged:
            return modes
        settings = replace(
            self.context.settings, draws=_PILOT_DRAW_COUNT, tune=None, can_extend=False
        )
        points = np.concatenate(
            sample_search_result(self.context.search, settings, rng).draws.points
        )
        covariance = np.atleast_2d(np.cov(points.T))
        ridge = _PILOT_RIDGE_FRACTION * np.diag(covariance) + 1e-300
        factor = np.linalg.cholesky(covariance + np.diag(ridge))
        return [replace(modes[0], point=np.median(points, axis=0), covariance_factor=factor)]

    def _draw_imputations(
        self, draw_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, str]:
        points, message = self._module.draw_imputations(draw_count, self.context.settings, rng)
        return points.swapaxes(0, 1).reshape(-1, points.shape[2]), message

    def _select_start_count(
        self,
        seed_modes: list[LaplaceApproximation],
        imputations: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[int, str]:
        """Return the number of random starts after which a second search finds no further mass.

        Also return a message, which is empty unless the largest of `START_COUNTS` is too small.
        """
        target = self.context.target
        has_many_rows = (
            target.problem is not None and len(target.problem.table) > MAX_CHEAP_ROW_COUNT
        )
        is_expensive = not target.is_differentiable or has_many_rows
        count = EXPENSIVE_SEARCHED_COUNT if is_expensive else SEARCHED_COUNT
        # A missed mode is most likely to dominate at extreme values of the cut variables.
        extremes = np.unique([imputations.argmin(axis=0), imputations.argmax(axis=0)])[: count // 2]
        leading = np.arange(len(imputations))[: count - len(extremes)]
        searched = imputations[np.union1d(extremes, leading)]
        solver = Solver(self._conditionals, seed_modes)
        screening_start_count = 1 if is_expensive else 2
        missed_log_odds = solver.estimate_missed_log_odds(searched, screening_start_count, rng)
        if not (missed_log_odds > MIN_SUSPECT_LOG_ODDS).any():
            return 0, ""
        for start_count in START_COUNTS:
            solver = Solver(self._conditionals, seed_modes, start_count)
            missed_mass = expit(solver.estimate_missed_log_odds(searched, start_count, rng)).mean()
            if missed_mass < MAX_MISSED_MASS:
                return start_count, ""
        return start_count, (
            "the conditionals of the cut have too many modes: a second search finds another "
            f"{missed_mass:.1%} of their mass"
        )

    def _can_lengthen_chains(self, state: CutState) -> bool:
        is_automatic = self.context.settings.tune is None and not state.has_final_length
        return is_automatic and SWEEP_GROWTH_FACTOR * state.sweep_count <= MAX_SWEEP_COUNT

    def draw_block(self, state: CutState, request: BlockRequest) -> Transition[CutState]:
        chain_count = self.context.settings.chains
        needs_replicates = not state.replicates
        block_size = REPLICATE_COUNT if needs_replicates else BLOCK_SIZE
        count = chain_count * min(ceil(block_size / chain_count), request.max_draw_count)
        imputations = state.imputations[state.solved_count : state.solved_count + count]
        solutions = self._solve_imputations(state, imputations, needs_replicates, request)
        if needs_replicates:
            if not solutions["valid"].any():
                raise ValueError("the model has no finite density at any draw of the cut variables")
            is_replicate = solutions["dispersed"]
            replicates = {key: solutions[key][is_replicate] for key in _DIAGNOSED_KEYS}
            solutions = {
                key: array[~is_replicate] for key, array in solutions.items() if key != "valid"
            }
            # The replicates can show that the chains are too short before more blocks are solved.
            if (
                self._can_lengthen_chains(state)
                and diagnose_inner_chains(solutions, replicates).problem
            ):
                return Transition(
                    replace(state, sweep_count=SWEEP_GROWTH_FACTOR * state.sweep_count)
                )
            state = replace(state, replicates=replicates)
        while (missing_count := count - len(solutions.get("lp", ()))) > 0:
            state = replace(state, redrawn_count=state.redrawn_count + missing_count)
            if state.redrawn_count > _MAX_REDRAW_RATIO * len(state.imputations):
                raise ValueError(
                    "the model has no finite density at most draws of the cut variables"
                )
            redrawn, _ = self._draw_imputations(ceil(missing_count / chain_count), request.rng)
            solutions = join_solutions(
                [solutions, self._solve_imputations(state, redrawn[:missing_count], False, request)]
            )
        return self.record_solutions(state, solutions)

    def record_solutions(self, state: CutState, solutions: Arrays) -> Transition[CutState]:
        """Return a transition whose block of draws is `solutions`.

        After the last initial imputation, the inner chains are diagnosed. If they are too short and
        may be lengthened, the transition instead discards all draws and restarts with more sweeps.
        """
        state = replace(state, solved_count=state.solved_count + len(solutions["lp"]))
        attrs = state.attrs | {REDRAWN_COUNT_ATTRIBUTE: state.redrawn_count}
        if not state.has_final_length:
            solved = join_solutions(
                [state.solved, {key: solutions[key] for key in _DIAGNOSED_KEYS}]
            )
            state = replace(state, solved=solved)
        if not state.has_final_length and state.solved_count == len(state.imputations):
            inner = diagnose_inner_chains(state.solved, state.replicates)
            if inner.problem and self._can_lengthen_chains(state):
                state = replace(state, solved_count=0, redrawn_count=0, solved={}, replicates={})
                return Transition(
                    replace(state, sweep_count=SWEEP_GROWTH_FACTOR * state.sweep_count),
                    None,
                    "none",
                )
            message = inner.problem or state.outer_message
            state = replace(state, has_final_length=True, solved={}, diagnostic_message=message)
            attrs |= {
                "cut": ", ".join(self._module.names),
                "cut_informed_by": ", ".join(term.name for term in self._module.terms),
                "inner_sweeps": state.sweep_count,
                "inner_memory": inner.autocorrelation,
            }
        chain_count = self.context.settings.chains
        stats = {
            key: solutions[key].reshape(-1, chain_count, *solutions[key].shape[1:]).swapaxes(0, 1)
            for key in ("points", "lp", "acceptance_rate")
        }
        return Transition(replace(state, attrs=attrs), Block(stats.pop("points"), stats))

    def adapt_state(
        self, state: CutState, draws: Draws, diagnostics: Diagnostics, rng: np.random.Generator
    ) -> Transition[CutState] | None:
        if diagnostics.diagnostic_message or draws.draw_count >= MAX_DRAW_COUNT:
            return None
        new_count = estimate_additional_draws(draws.draw_count, diagnostics)
        imputations, message = self._draw_imputations(new_count, rng)
        state = replace(
            state,
            draw_count=draws.draw_count + new_count,
            imputations=np.vstack([state.imputations, imputations]),
            diagnostic_message=message,
        )
        return Transition(state)

    def _solve_imputations(
        self, state: CutState, imputations: np.ndarray, has_replicates: bool, request: BlockRequest
    ) -> Arrays:
        """Return the joined results of `Solver.solve_batch` for batches of `imputations`."""
        batches = [imputations[i : i + BATCH_SIZE] for i in range(0, len(imputations), BATCH_SIZE)]
        tasks = [
            (state.seed_modes, state.start_count, batch, has_replicates, state.sweep_count, rng)
            for batch, rng in zip(batches, request.rng.spawn(len(batches)), strict=True)
        ]
        solutions = []
        with self._open_executor() as executor:
            for solution in map_in_order(self._solve_batch, tasks, executor):
                solutions.append(solution)
                request.report_progress(len(solution["valid"]))
        return join_solutions(solutions)

    def _open_executor(self) -> AbstractContextManager[Executor | None]:
        """Return the user's executor, threads if the density is native code, or else None."""
        target = self.context.target
        settings = self.context.settings
        # A factory's black box sends its own calls to the executor.
        if settings.executor is not None and not target.runners:
            return nullcontext(settings.executor)
        return ThreadPoolExecutor(settings.cores) if target.is_differentiable else nullcontext()


def join_solutions(batches: Sequence[Arrays]) -> Arrays:
    """Concatenate batches by key. One without a valid imputation has only the key "valid"."""
    keys = dict.fromkeys(key for batch in batches for key in batch)
    return {key: np.concatenate([batch[key] for batch in batches if key in batch]) for key in keys}
