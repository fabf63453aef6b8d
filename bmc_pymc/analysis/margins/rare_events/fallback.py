"""The choice between plain sampling and importance sampling, and the limit on the latter's runs."""

from collections.abc import Callable

import numpy as np

from bmc_pymc.analysis.margins.aleatory_sample import MAX_BLACK_BOX_GROWTH, MixtureSource
from bmc_pymc.analysis.margins.draw_estimates import DrawEstimates
from bmc_pymc.analysis.margins.quantity import Quantity
from bmc_pymc.analysis.margins.rare_events.estimation import RareEventSampler
from bmc_pymc.analysis.margins.rare_events.evaluators import RunBudget
from bmc_pymc.analysis.margins.rare_events.events import MIN_PROBABILITY, Events
from bmc_pymc.analysis.margins.rare_events.plain_check import compare_with_plain_sample
from bmc_pymc.core.errors import warn_user

# Below this probability, importance sampling needs fewer runs than plain sampling.
_MAX_RARE_PROBABILITY = 1e-3
# Plain sampling cannot resolve a probability with fewer hits in the largest sample of each draw.
_MIN_PLAIN_HIT_COUNT = 10
# The largest plain sample is worth drawing if a rough estimate gives each draw this many hits.
_MIN_RETRY_HIT_COUNT = 1
# The search for regions and the smallest final sample take about this many runs.
_MIN_RUN_COUNT = 30_000
# The limits on a traced function's runs and on runs × outputs, which bound a summary's time.
_MAX_TRACED_RUN_COUNT = 20_000_000
_MAX_TRACED_VALUE_COUNT = 240_000_000
# A warning precedes importance sampling that may take longer than this. The estimated duration
# affects only that warning.
_MAX_SILENT_SECONDS = 60


def _compute_default_run_limit(source: MixtureSource) -> int:
    if source.black_box_runs is None:
        return min(_MAX_TRACED_RUN_COUNT, _MAX_TRACED_VALUE_COUNT // source.output_count)
    requested_count = source.populations.draw_count * source.black_box_runs.component_count
    return MAX_BLACK_BOX_GROWTH * requested_count


class RareEventFallback:
    """Importance sampling for those tails of `quantity` that its plain samples cannot resolve.

    `levels` are the epistemic quantile levels that the summary reports, and `max_runs` is the
    summary's argument of that name. Nothing is run until a method needs it.
    """

    def __init__(self, quantity: Quantity, levels: np.ndarray, max_runs: int | None) -> None:
        if max_runs is not None and not (isinstance(max_runs, int | np.integer) and max_runs > 0):
            raise ValueError(f"max_runs must be a whole number of at least 1, not {max_runs!r}")
        self._quantity = quantity
        self._levels = levels
        self._sampler: RareEventSampler | None = None
        # The limit on the runs is 0 if there is nothing to sample.
        self._max_run_count = 0
        source = quantity.source
        if source is not None and not source.is_exact and source.populations.dimension:
            self._max_run_count = int(max_runs or _compute_default_run_limit(source))
        # For each sign: the indices of the events given to importance sampling, and their results.
        self._results_by_sign: dict[int, tuple[np.ndarray, DrawEstimates]] = {}
        self._needs_largest_plain_sample = False
        self._has_missed_region = False

    @property
    def _source(self) -> MixtureSource:
        assert self._quantity.source is not None
        return self._quantity.source

    @property
    def is_available(self) -> bool:
        return self._max_run_count >= _MIN_RUN_COUNT

    def estimate_with_retry[T](self, estimate_tails: Callable[[], T]) -> T:
        """Call `estimate_tails`, and again if plain sampling may resolve what remains.

        `estimate_tails` enlarges a plain sample until `is_plain_sampling_finished`, and then calls
        `refine_estimates`. Its second call reuses the results of importance sampling.
        """
        result = estimate_tails()
        return estimate_tails() if self._needs_largest_plain_sample else result

    def find_rare(self, probabilities: np.ndarray) -> np.ndarray:
        """Return which events suit importance sampling, from estimates over (draw, event)."""
        if self._quantity.source is None:
            return np.zeros(probabilities.shape[1], dtype=bool)
        lower_half = np.sort(probabilities, axis=0)[: (len(probabilities) + 1) // 2]
        plain_limit = _MIN_PLAIN_HIT_COUNT / self._source.max_component_count
        return lower_half.mean(axis=0) < max(_MAX_RARE_PROBABILITY, plain_limit)

    def is_plain_sampling_finished(
        self, is_resolved: np.ndarray, probabilities: np.ndarray
    ) -> bool:
        """Return whether all events are either resolved or left to importance sampling."""
        if is_resolved.all():
            return True
        if self._needs_largest_plain_sample or not self.is_available:
            return False
        return bool((is_resolved | self.find_rare(probabilities)).all())

    def refine_estimates(self, estimates: DrawEstimates, events: Events, mask: np.ndarray) -> None:
        """Replace the `estimates` of the `events` in `mask`, where that resolves them better."""
        if not mask.any() or not self.is_available:
            return
        if events.sign not in self._results_by_sign:
            indices = np.flatnonzero(mask)
            self._results_by_sign[events.sign] = indices, self._estimate_events(events[indices])
        indices, weighted = self._results_by_sign[events.sign]
        estimates.store_events(indices[mask[indices]], weighted[mask[indices]])

    def _estimate_events(self, events: Events) -> DrawEstimates:
        """Run importance sampling. An estimate that the plain sample contradicts is unresolved."""
        if self._sampler is None:
            self._warn_of_long_search()
            budget = RunBudget(self._max_run_count)
            self._sampler = RareEventSampler(self._source, self._levels, budget)
        weighted = self._sampler.estimate_events(events)
        plain_probabilities, is_contradicted = compare_with_plain_sample(
            self._source, events, weighted
        )
        weighted.is_resolved[:, is_contradicted] = False
        self._has_missed_region |= bool(is_contradicted.any())
        hit_counts = plain_probabilities * self._source.max_component_count
        may_resolve = ~weighted.has_resolved_upper_half & (hit_counts >= _MIN_RETRY_HIT_COUNT)
        self._needs_largest_plain_sample |= bool(may_resolve.any())
        return weighted

    def _warn_of_long_search(self) -> None:
        if self._source.black_box_runs is None:
            return
        max_seconds = self._max_run_count * self._source.measure_run_seconds()
        if max_seconds > _MAX_SILENT_SECONDS:
            warn_user(
                f"importance sampling of the tail of {self._quantity.name!r} will run the function "
                f"about {_MIN_RUN_COUNT:,} to {self._max_run_count:,} more times, which may take "
                f"up to {max_seconds / 60:,.0f} minutes; an emulator of it would be faster"
            )

    def build_run_count_attrs(self) -> dict[str, int]:
        """Return the attribute that records the runs of importance sampling, if it was used."""
        if self._sampler is None:
            return {}
        return {"importance_sampling_runs": self._sampler.budget.run_count}

    def describe_failure(self) -> str:
        """Return the sentence that says why importance sampling resolved nothing more, if any."""
        if self._sampler is None:
            is_unaffordable = 0 < self._max_run_count < _MIN_RUN_COUNT
            return (
                f". Importance sampling needs {_MIN_RUN_COUNT:,} runs, but this result allows "
                f"{self._max_run_count:,}; raise max_runs"
                if is_unaffordable
                else ""
            )
        if self._has_missed_region:
            return ". Importance sampling missed a failure region that the plain sample reached"
        budget = self._sampler.budget
        if budget.is_exhausted:
            return (
                f". Importance sampling needs more than its limit of {budget.max_run_count:,} "
                "runs; raise max_runs"
            )
        return (
            f". In {budget.run_count:,} runs, importance sampling found a probability under "
            f"{MIN_PROBABILITY:g}, or failure regions that are too many or too irregular"
        )
