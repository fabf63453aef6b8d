"""`sample(max_calls=...)`: search, refine a surrogate, and sample the surrogate model."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from os import PathLike
from typing import Protocol

import numpy as np
import pymc as pm
from tqdm import tqdm

from bmc_pymc.core.futures_adapter import get_worker_count
from bmc_pymc.inference.driver import SamplingOutcome
from bmc_pymc.inference.selection import MAX_MIXTURE_DIMENSION
from bmc_pymc.inference.settings import SamplingSettings
from bmc_pymc.inference.surrogate import result
from bmc_pymc.inference.surrogate.candidates import (
    CANDIDATE_COUNT,
    MIN_CANDIDATE_MARGIN,
    Candidates,
    CandidateSource,
    ImportanceCandidateSource,
    join_draws,
)
from bmc_pymc.inference.surrogate.density import SplitDensity
from bmc_pymc.inference.surrogate.dispatch import CallDispatcher
from bmc_pymc.inference.surrogate.exploration import Exploration
from bmc_pymc.inference.surrogate.layout import RunLayout
from bmc_pymc.inference.surrogate.linear_model import SearchSpace
from bmc_pymc.inference.surrogate.predictor import Surrogate
from bmc_pymc.inference.surrogate.refinement import Refinement
from bmc_pymc.inference.surrogate.ridges import label_ridges
from bmc_pymc.inference.surrogate.runs import RunTable
from bmc_pymc.inference.surrogate.store import CallStore
from bmc_pymc.inference.surrogate.substitution import ERROR_TERM_PREFIX, build_surrogate_model
from bmc_pymc.inference.surrogate.validation import HeldOutBatch
from bmc_pymc.inference.targets.builder import build_target
from bmc_pymc.model.calibration import CalibrationModel

# The fraction of the remaining runs after which no new local search starts.
_SOFT_SEARCH_FRACTION = 0.6
# The fraction of the remaining runs after which every local search stops. The other runs are
# reserved for the surrogate.
_HARD_SEARCH_FRACTION = 0.8
# The smallest budget has two runs for each input of a site, and this many more: a few draws of the
# prior, one set of slopes, a step, and two runs to measure the error.
_MIN_EXTRA_RUN_COUNT = 4
# The number of chains of the sampler that draws candidates.
_CANDIDATE_CHAIN_COUNT = 2
# The number of warm-up iterations of each of those chains.
_CANDIDATE_WARMUP_COUNT = 150
# The number of final draws that are compared with the tested region.
_MAX_CHECKED_DRAW_COUNT = 4_000
# The number of prior draws whose inputs identify the priors in a checkpoint.
_IDENTITY_DRAW_COUNT = 4
# The number of significant digits to which those inputs are stored and compared.
_IDENTITY_DIGIT_COUNT = 6


class ModelSampler(Protocol):
    """Samples a model with the user's method, or if `is_automatic` as `method="auto"` does."""

    def __call__(
        self, model: pm.Model, settings: SamplingSettings, seed: int, is_automatic: bool
    ) -> SamplingOutcome: ...


@dataclass(frozen=True)
class BudgetedFit:
    """The draws of a budgeted fit, and the model that reproduces them without calls."""

    outcome: SamplingOutcome
    surrogate_model: CalibrationModel


def fit_within_budget(
    model: CalibrationModel,
    max_calls: int,
    settings: SamplingSettings,
    seed: int | None,
    checkpoint: str | PathLike[str] | None,
    sample_model: ModelSampler,
) -> BudgetedFit:
    """Sample a model with a black box in at most `max_calls` calls."""
    target = build_target(model)
    layout = RunLayout.from_target(target)
    _require_sufficient_budget(layout, max_calls)
    density = SplitDensity(target, layout)
    worker_count = 1
    if settings.executor is not None:
        worker_count = get_worker_count(settings.executor) or settings.cores
    batch_size = ceil(worker_count / len(layout.call_groups))
    store = CallStore(checkpoint, _describe_identity(density), seed, batch_size)
    is_hidden = not settings.shows_progress
    with closing(store), tqdm(total=max_calls, unit=" calls", disable=is_hidden) as bar:

        def report_call_count(call_count: int) -> None:
            bar.update(call_count - bar.n)

        dispatcher = CallDispatcher(layout.call_groups, settings.executor)
        runs = RunTable(layout, max_calls, batch_size, dispatcher, store, report_call_count)
        report_call_count(runs.call_count)
        runs.verify_stored_calls()
        return _BudgetedRun(
            model, density, runs, settings, store.seed, sample_model, bar
        ).run_stages()


def _require_sufficient_budget(layout: RunLayout, max_calls: int) -> None:
    min_run_count = 2 * layout.site_dimension + _MIN_EXTRA_RUN_COUNT
    calls_per_run = len(layout.call_groups)
    if max_calls < min_run_count * calls_per_run:
        raise ValueError(
            f"max_calls is {max_calls}, but must be at least {min_run_count * calls_per_run} for "
            f"this model: {min_run_count} runs for {layout.site_dimension} parameters, at "
            f"{calls_per_run} call{'' if calls_per_run == 1 else 's'} a run. A converged fit "
            "usually needs 15 to 50 runs for each parameter"
        )


def _describe_identity(density: SplitDensity) -> dict[str, str]:
    """Return what determines which calls a checkpoint holds, apart from a function's code."""
    inputs = density.compute_inputs(density.target.prior_points[:_IDENTITY_DRAW_COUNT])
    return {
        "data": result.hash_simulator_inputs(density.layout.problem),
        "priors": " ".join(f"{value:.{_IDENTITY_DIGIT_COUNT}g}" for value in inputs.ravel()),
        "program": str(density.layout.problem.simulator.source_digests),
        "calls": str([len(group.rows) for group in density.layout.call_groups]),
    }


class _BudgetedRun:
    """The stages of one budgeted fit, and what they share."""

    def __init__(
        self,
        model: CalibrationModel,
        density: SplitDensity,
        runs: RunTable,
        settings: SamplingSettings,
        seed: int,
        sample_model: ModelSampler,
        bar: tqdm,
    ) -> None:
        self._model = model
        self._density = density
        self._runs = runs
        self._settings = settings
        self._seed = seed
        self._sample_model = sample_model
        self._bar = bar
        search_rng, self._rng = np.random.default_rng(seed).spawn(2)
        self._exploration = Exploration(SearchSpace.from_density(density), runs, search_rng)
        self._earlier_history: list[HeldOutBatch] = []

    def run_stages(self) -> BudgetedFit:
        """Search, refine and sample, and refine again if the draws reach untested points."""
        exploration = self._exploration
        self._search_modes()
        refinement = self._refine_at_modes()
        # Calls that the surrogate did not need go to a search that has not finished.
        if not exploration.collect_evidence().is_sufficient:
            refinement = self._extend_search(refinement)
        if exploration.collect_evidence().diagnose_search():
            refinement = self._extend_search(refinement)
        while True:
            outcome, surrogate = self._sample_posterior(refinement)
            points = self._rng.permutation(join_draws(self._centered_density, outcome.draws))
            points = points[:_MAX_CHECKED_DRAW_COUNT]
            message = refinement.validation.diagnose_errors()
            inputs = self._centered_density.compute_inputs(points)
            if not message and refinement.has_unsampled_patch(inputs):
                # More runs cannot help, because they would follow the sampler's draws.
                message = "the sampler has no draws at one of the modes that the search found"
                return self._build_fit(refinement, outcome, surrogate, message)
            message = message or self._test_draws(refinement, points)
            round_count = len(refinement.history)
            if message:
                refinement.refine_surrogate(self._sample_candidates, is_slow_source=True)
            if len(refinement.history) == round_count:
                return self._build_fit(refinement, outcome, surrogate, message)

    def _test_draws(self, refinement: Refinement, points: np.ndarray) -> str:
        """Make runs wherever the final draws reach beyond the tests, and return any problem."""
        density = self._centered_density
        indices = refinement.find_untested_draws(density.compute_inputs(points))
        if not len(indices):
            return ""
        if not refinement.test_draws(Candidates.from_draws(density, points, self._rng, indices)):
            return "some draws lie where no run has tested the surrogate"
        return refinement.validation.diagnose_errors()

    def _search_modes(self) -> None:
        self._bar.set_description("searching")
        runs = self._runs
        self._exploration.search_modes(
            soft_run_limit=len(runs) + int(_SOFT_SEARCH_FRACTION * runs.remaining_count),
            hard_run_limit=len(runs) + int(_HARD_SEARCH_FRACTION * runs.remaining_count),
        )

    def _extend_search(self, refinement: Refinement) -> Refinement:
        """Search with the remaining runs, and return a new refinement if the modes have changed."""
        modes = self._exploration.modes
        self._search_modes()
        if self._exploration.modes == modes:
            return refinement
        self._earlier_history += refinement.history
        return self._refine_at_modes()

    def _refine_at_modes(self) -> Refinement:
        self._bar.set_description("refining the surrogate")
        target = self._density.target
        modes = self._exploration.modes
        refinement = Refinement(self._density, self._runs, modes, self._rng, self._report_error)
        needs_sampler = bool(
            self._settings.cut_names
            or target.standardization
            or target.dimension > MAX_MIXTURE_DIMENSION
        )
        source: CandidateSource = self._sample_candidates
        if not needs_sampler:
            source = ImportanceCandidateSource(self._density, [mode.laplace for mode in modes])
        refinement.refine_surrogate(source, is_slow_source=needs_sampler)
        if len(modes) > 1 and refinement.candidates and not target.standardization:
            points = np.array([mode.laplace.point for mode in modes])
            labels = label_ridges(refinement.fit.surrogate, refinement.candidates, points)
            for mode, label in zip(modes, labels, strict=True):
                mode.ridge_label = int(label)
        return refinement

    def _report_error(self, error: float) -> None:
        self._bar.set_postfix_str(f"error {error:.2g}")

    @cached_property
    def _centered_density(self) -> SplitDensity:
        """The density in the model's own value variables, in which a sampler reports its draws."""
        target = self._density.target
        if target.standardization is None:
            return self._density
        values = target.to_model_values(target.layout.pad_points(target.prior_center[None]))
        shapes = {variable: array.shape[1:] for variable, array in values.items()}
        layout = replace(target.layout, shapes=shapes)
        centered_target = replace(target, layout=layout, standardization=None)
        return SplitDensity(centered_target, self._density.layout)

    def _build_model(
        self, surrogate: Surrogate, error_loadings: np.ndarray | None = None, min_margin: float = 0
    ) -> CalibrationModel:
        columns = [shift.column for shift in self._runs.layout.shifts]
        return build_surrogate_model(self._model, surrogate, columns, error_loadings, min_margin)

    def _sample_candidates(self, surrogate: Surrogate, rng: np.random.Generator) -> Candidates:
        """A `CandidateSource` for any model, which runs short chains of the model's sampler."""
        cut_names = self._settings.cut_names
        settings = SamplingSettings(
            draws=CANDIDATE_COUNT // _CANDIDATE_CHAIN_COUNT,
            tune=None if cut_names else _CANDIDATE_WARMUP_COUNT,
            chains=_CANDIDATE_CHAIN_COUNT,
            can_extend=False,
            cut_names=cut_names,
        )
        model = self._build_model(surrogate, min_margin=MIN_CANDIDATE_MARGIN)
        outcome = self._sample_model(model, settings, int(rng.integers(2**62)), is_automatic=True)
        density = self._centered_density
        return Candidates.from_draws(density, join_draws(density, outcome.draws), rng)

    def _sample_posterior(self, refinement: Refinement) -> tuple[SamplingOutcome, Surrogate]:
        """Sample the surrogate of all runs, with error terms from the latest held-out runs."""
        self._bar.set_description("sampling the surrogate")
        surrogate = refinement.learn_runs().surrogate
        loadings = None
        if refinement.candidates is not None:
            loadings = refinement.validation.compute_error_loadings(
                refinement.fit, refinement.candidates
            )
        # The surrogate makes no calls, so its sampler needs neither the executor nor a checkpoint.
        settings = replace(self._settings, executor=None, is_checkpointed=False)
        model = self._build_model(surrogate, loadings)
        outcome = self._sample_model(model, settings, self._seed, is_automatic=False)
        posterior = {
            k: v for k, v in outcome.posterior.items() if not k.startswith(ERROR_TERM_PREFIX)
        }
        return replace(outcome, posterior=posterior), surrogate

    def _build_fit(
        self, refinement: Refinement, outcome: SamplingOutcome, surrogate: Surrogate, message: str
    ) -> BudgetedFit:
        runs = self._runs
        exploration = self._exploration
        search_message = exploration.collect_evidence().diagnose_search()
        problem_text = "; ".join(filter(None, [message, search_message]))
        if search_message or (message and not runs.remaining_count):
            problem_text += f"; increase max_calls={runs.max_calls}"
        attrs = {
            "simulator_calls": runs.call_count,
            "simulator_failures": runs.failure_count,
            "max_calls": runs.max_calls,
            result.PROBLEM_ATTRIBUTE: problem_text,
            "surrogate_error": refinement.validation.error,
            # The sampler's own search was of the surrogate, and says nothing of the simulator.
            "search_starts": exploration.search_count,
            "search_unfound_mass": np.nan,
            "prior_search": result.describe_prior_search(
                len(exploration.design), exploration.search_count, len(exploration.hit_counts)
            ),
        }
        groups = {
            result.RUNS_GROUP: result.build_runs_group(runs),
            result.HISTORY_GROUP: result.build_history_group(
                [*self._earlier_history, *refinement.history]
            ),
            result.SURROGATE_GROUP: result.build_surrogate_group(surrogate, runs.layout),
        }
        outcome = replace(
            outcome,
            attrs={**outcome.attrs, **attrs},
            extra_groups={**outcome.extra_groups, **groups},
        )
        return BudgetedFit(outcome, self._build_model(surrogate))
