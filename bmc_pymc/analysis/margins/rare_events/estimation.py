"""Adaptive importance sampling of rare events, with one proposal for all epistemic draws.

Subset simulation gives a first proposal. Pilot samples then adapt it to the hits of all draws,
each draw counting equally, and the region search adds what it does not cover. The estimate comes
from a new sample of the finished proposal, so the adaptation does not bias it.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bmc_pymc.analysis.margins.aleatory_sample import MixtureSource
from bmc_pymc.analysis.margins.draw_estimates import DrawEstimates
from bmc_pymc.analysis.margins.monte_carlo_error import select_near_levels
from bmc_pymc.analysis.margins.quantity import MAX_RELATIVE_INNER_ERROR
from bmc_pymc.analysis.margins.rare_events.evaluators import (
    Evaluator,
    RunBudget,
    RunBudgetError,
    iterate_evaluators,
)
from bmc_pymc.analysis.margins.rare_events.events import (
    MIN_DIVISOR,
    MIN_PROBABILITY,
    Events,
    EventStatistics,
)
from bmc_pymc.analysis.margins.rare_events.proposal import (
    GaussianMixture,
    build_proposal,
    fit_mixture,
)
from bmc_pymc.analysis.margins.rare_events.region_search import Exploration, RegionSearch
from bmc_pymc.analysis.margins.rare_events.subset_simulation import SubsetSimulation

# The range of the relative error that is allowed in each draw's probability. Within that range, the
# tolerance is proportional to the epistemic sd of the log probability.
_MIN_ERROR_TOLERANCE = 0.05
_MAX_ERROR_TOLERANCE = 0.1
# With fewer effective hits, one weight dominates, and the estimated error is unreliable.
_MIN_HIT_COUNT = 5
# The interquartile range of a standard normal distribution.
_NORMAL_INTERQUARTILE_RANGE = 1.349
_MAX_PILOT_COUNT = 8
# Adaptation ends at this squared relative error of a single point, which is about that of a unit
# normal at the center of a half-space.
_TARGET_RELATIVE_VARIANCE = 8.0
# The squared relative error of a single point below which a stalled adaptation ends.
_MAX_RELATIVE_VARIANCE = 60.0
# Adaptation has stalled if a pilot's variance exceeds this fraction of the previous pilot's.
_MIN_VARIANCE_RATIO = 0.75
# The mixture is fitted to at most about this many points, which bounds the time of a fit.
_MAX_FIT_POINT_COUNT = 3_000
# In that fit, this many of the largest weights are made equal, so that no few points determine it.
_WEIGHT_CAP_RANK = 20
# The points of subset simulation come from Markov chains, and this many are worth one independent
# point.
_SUBSET_AUTOCORRELATION_TIME = 4
_MAX_FINAL_SAMPLE_COUNT = 3
# A final sample that was too small is followed by one with this multiple of the estimated size.
_SIZE_SAFETY_FACTOR = 1.4
# Failed or extrapolated runs with a smaller share of a probability are not worth a warning.
_MIN_UNKNOWN_SHARE = 1e-3
# The key of this module's random stream. It differs from the keys of the plain samples' streams,
# which are their sample sizes.
_SEED_KEY = 0


class RareEventSampler:
    """Estimates the rare events of one summary, within one `budget` of runs.

    `levels` are the ascending epistemic quantile levels that the summary reports. For a quantile,
    they refer to the limit times the events' sign.
    """

    def __init__(self, source: MixtureSource, levels: np.ndarray, budget: RunBudget) -> None:
        self._source = source
        self._levels = levels
        self._rng = np.random.default_rng([source.seed, _SEED_KEY])
        self.budget = budget

    def estimate_events(self, events: Events) -> DrawEstimates:
        """Return the estimates. Events that the budget does not reach are unresolved."""
        draw_count = self._source.populations.draw_count
        estimate = DrawEstimates.allocate_unresolved(draw_count, len(self._levels), len(events))
        pending = np.arange(len(events))
        with suppress(RunBudgetError):
            for evaluator in iterate_evaluators(self._source, len(events), self.budget, self._rng):
                pending = self._estimate_with_evaluator(evaluator, events, pending, estimate)
                if not len(pending):
                    break
        return estimate

    def _estimate_with_evaluator(
        self, evaluator: Evaluator, events: Events, pending: np.ndarray, estimate: DrawEstimates
    ) -> np.ndarray:
        """Store the `pending` events in `estimate`, and return the indices of imprecise ones."""
        exploration = Exploration.draw_sample(evaluator)
        if events.limits is not None:
            # A sample for a more probable event often resolves a less probable one as well.
            limits = events.limits[None, pending]
            frequencies = exploration.compute_hit_probabilities(events[pending], limits)
            pending = pending[np.argsort(-frequencies.mean(axis=(0, 1)), kind="stable")]
        imprecise_indices = []
        while len(pending):
            batch = pending[: evaluator.max_event_count]
            search = self._adapt_proposal(evaluator, exploration, events[batch[:1]])
            if search is None:
                pending = pending[1:]
                continue
            result, is_precise, search_statistics = self._draw_final_sample(
                evaluator, search, events[batch]
            )
            is_accepted = np.arange(len(batch)) == 0
            for index in np.flatnonzero(result.is_resolved.all(axis=0) & ~is_accepted):
                event_statistics = search_statistics[:, [index]]
                is_accepted[index] = search.covers_event(events[batch[[index]]], event_statistics)
            estimate.store_events(batch[is_accepted], result[is_accepted])
            # An unresolved lowest bound is reported as zero, which is not worth a second search.
            if not result.has_resolved_upper_half[0] and not is_precise:
                imprecise_indices.append(batch[0])
            pending = pending[~np.isin(pending, batch[is_accepted])]
        return np.array(imprecise_indices, dtype=int)

    def _adapt_proposal(
        self, evaluator: Evaluator, exploration: Exploration, event: Events
    ) -> RegionSearch | None:
        """Return the regions of a single `event`, or None if they are too rare or too many."""
        draw_index = exploration.select_typical_draw(event.output_indices[0])
        sample = SubsetSimulation(evaluator, event, draw_index).draw_sample()
        _, shares = event.compute_statistics(sample)
        fitted = self._fit_hits(sample.normals[0], shares.ravel(), _SUBSET_AUTOCORRELATION_TIME)
        search = RegionSearch(evaluator, exploration, fitted)
        last_variance = np.inf
        for _ in range(_MAX_PILOT_COUNT):
            all_statistics = self._run_pilot(evaluator, search, event)
            statistics = all_statistics[evaluator.posterior_rows]
            search_statistics = self._select_search_rows(evaluator, event, all_statistics)
            has_grown = search.add_uncovered_regions(event, search_statistics)
            if search.has_failed:
                return None
            if has_grown:
                last_variance = np.inf
                continue
            if statistics.probability.max() < MIN_PROBABILITY:
                return None
            errors = self._select_near_levels(event, statistics, statistics.relative_error)
            variance = evaluator.pilot_point_count * errors.max() ** 2
            is_stalled = _MIN_VARIANCE_RATIO * last_variance < variance <= _MAX_RELATIVE_VARIANCE
            if variance <= _TARGET_RELATIVE_VARIANCE or is_stalled:
                break
            last_variance = variance
        return search

    def _run_pilot(
        self, evaluator: Evaluator, search: RegionSearch, event: Events
    ) -> EventStatistics:
        """Draw a pilot sample, refit `search.fitted` to its hits, and return its statistics."""
        proposal = build_proposal(search.fitted, search.centers)
        chunks = []
        normals = []
        weights = []
        for sample in evaluator.iterate_samples(proposal, event.output_indices, None):
            statistics, shares = event.compute_statistics(sample)
            chunks.append(statistics)
            shares = shares[..., 0] * (statistics.probability >= MIN_PROBABILITY)
            normals.append(sample.normals.reshape(-1, evaluator.dimension))
            weights.append(shares.sum(axis=0) if evaluator.is_shared else shares.ravel())
        if evaluator.is_shared:
            fitted = self._fit_hits(normals[0], np.sum(weights, axis=0))
        else:
            fitted = self._fit_hits(np.vstack(normals), np.concatenate(weights))
        search.fitted = fitted or search.fitted
        return EventStatistics.from_chunks(chunks)

    def _fit_hits(
        self, normals: np.ndarray, weights: np.ndarray, autocorrelation_time: float = 1
    ) -> GaussianMixture | None:
        """Return a mixture fitted to the weighted points, or None if no weight is positive."""
        if not weights.any():
            return None
        largest_weights = np.sort(weights[weights > 0])[-_WEIGHT_CAP_RANK:]
        weights = weights.clip(max=largest_weights[0]) / largest_weights[0]
        # Keep each point of small weight with a probability that preserves its expected weight.
        min_weight = weights.sum() / _MAX_FIT_POINT_COUNT
        is_kept = weights > min_weight * self._rng.random(len(weights))
        weights = weights[is_kept].clip(min_weight)
        effective_count = weights.sum() ** 2 / (weights @ weights) / autocorrelation_time
        return fit_mixture(normals[is_kept], weights, effective_count)

    def _draw_final_sample(
        self, evaluator: Evaluator, search: RegionSearch, events: Events
    ) -> tuple[DrawEstimates, bool, EventStatistics]:
        """Sample until the first of `events` is precise, or until no allowed size would do.

        Return the estimate, whether that event is precise at every level whose probability is
        large enough to report, and the statistics of the search draws.
        """
        proposal = build_proposal(search.fitted, search.centers)
        point_count = evaluator.select_point_count(events)
        for _ in range(_MAX_FINAL_SAMPLE_COUNT):
            chunks = []
            slope_chunks = []
            for sample in evaluator.iterate_samples(proposal, events.output_indices, point_count):
                chunks.append(events.compute_statistics(sample)[0])
                slope_chunks.append(events.compute_slopes(sample, chunks[-1]))
            all_statistics = EventStatistics.from_chunks(chunks)
            statistics = all_statistics[evaluator.posterior_rows]
            slopes = np.vstack(slope_chunks)[evaluator.posterior_rows]
            size_ratios = self._compute_size_ratios(events, statistics, slopes)
            probabilities = self._select_near_levels(events, statistics, statistics.probability)
            is_reportable = probabilities >= MIN_PROBABILITY

            required_counts = point_count * size_ratios[is_reportable[:, 0], 0]
            affordable_count = self.budget.remaining_count // evaluator.search_draw_count
            max_count = min(evaluator.max_point_count, affordable_count)
            if affordable_count < required_counts.max(initial=0) <= evaluator.max_point_count:
                self.budget.is_exhausted = True
            required_count = required_counts[required_counts <= max_count].max(initial=0)
            if required_count <= point_count:
                break
            point_count = min(int(_SIZE_SAFETY_FACTOR * required_count), max_count)

        is_resolved = (size_ratios <= 1) & is_reportable
        is_precise = bool((is_resolved | ~is_reportable)[:, 0].all() and is_resolved[:, 0].any())
        estimate = _build_estimate(events, statistics, slopes, is_resolved, evaluator.is_shared)
        return estimate, is_precise, self._select_search_rows(evaluator, events, all_statistics)

    def _select_search_rows(
        self, evaluator: Evaluator, events: Events, all_statistics: EventStatistics
    ) -> EventStatistics:
        """Return the statistics of the search draws, whose limits define the hits."""
        statistics = all_statistics[evaluator.search_rows]
        if not evaluator.is_shared or events.limits is not None:
            return statistics
        # A region whose outputs do not reach the reference population's quantile can still change
        # an epistemic draw's quantile.
        signed_limits = events.sign * all_statistics.limit
        reported = np.quantile(signed_limits, self._levels[0], axis=0, method="lower")
        nearest = np.minimum(signed_limits[evaluator.search_rows], reported)
        return replace(statistics, limit=events.sign * nearest)

    def _compute_size_ratios(
        self, events: Events, statistics: EventStatistics, slopes: np.ndarray
    ) -> np.ndarray:
        """Return the ratio of the required sample size to the current one, over (level, event)."""
        with np.errstate(all="ignore"):
            if events.limits is None:
                scaled_values = statistics.limit / np.median(slopes, axis=0).clip(MIN_DIVISOR)
            else:
                scaled_values = np.log(statistics.probability.clip(MIN_DIVISOR))
            quartiles = np.quantile(scaled_values, [0.25, 0.75], axis=0)
            log_probability_sd = np.nan_to_num(np.ptp(quartiles, axis=0))
        log_probability_sd /= _NORMAL_INTERQUARTILE_RANGE
        tolerance = np.clip(
            MAX_RELATIVE_INNER_ERROR * log_probability_sd,
            _MIN_ERROR_TOLERANCE,
            _MAX_ERROR_TOLERANCE,
        )
        errors = self._select_near_levels(events, statistics, statistics.relative_error)
        # A region that the proposal covers poorly shows only in the few draws that hit it, and
        # raises their estimates. The errors of all higher draws therefore count too.
        order = _get_estimated_values(events, statistics).argsort(axis=0)
        variances = np.take_along_axis(statistics.relative_error, order, axis=0) ** 2
        for level_errors, level in zip(errors, self._levels, strict=True):
            higher_variances = variances[int(level * len(variances)) :]
            np.maximum(level_errors, np.sqrt(higher_variances.mean(axis=0)), out=level_errors)
        hit_counts = self._select_near_levels(events, statistics, statistics.hit_count)
        with np.errstate(divide="ignore"):
            return np.maximum((errors / tolerance) ** 2, _MIN_HIT_COUNT / hit_counts)

    def _select_near_levels(
        self, events: Events, statistics: EventStatistics, array: np.ndarray
    ) -> np.ndarray:
        """Return the typical value of `array` among the draws near each level."""
        return select_near_levels(array, _get_estimated_values(events, statistics), self._levels)


def _get_estimated_values(events: Events, statistics: EventStatistics) -> np.ndarray:
    """Return the probabilities, or the signed quantiles if `events` give a probability."""
    if events.limits is None:
        return events.sign * statistics.limit
    # Weights are not normalized, so the estimate for an almost certain event can exceed 1.
    return statistics.probability.clip(max=1)


def _build_estimate(
    events: Events,
    statistics: EventStatistics,
    slopes: np.ndarray,
    is_resolved: np.ndarray,
    is_shared: bool,
) -> DrawEstimates:
    """Return the estimate, without the failed and extrapolated runs whose share is negligible."""
    min_probability = _MIN_UNKNOWN_SHARE * statistics.probability.clip(MIN_PROBABILITY)
    return DrawEstimates(
        values=_get_estimated_values(events, statistics),
        errors=slopes * np.nan_to_num(statistics.relative_error, posinf=0),
        failed=np.where(statistics.failed > min_probability, statistics.failed, 0),
        extrapolated=np.where(
            statistics.extrapolated > min_probability, statistics.extrapolated, 0
        ),
        infinite=statistics.infinite,
        is_resolved=is_resolved,
        is_shared=np.full(len(events), is_shared),
        is_weighted=np.ones(len(events), dtype=bool),
    )
