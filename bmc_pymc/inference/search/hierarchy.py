"""Refine the modes of a model with sampled aleatory values, by fitting each unit.

A unit is an experiment or row with its own aleatory values. The candidates for refinement are the
pooled modes, which are the maxima with every unit's values set to the population's mean.
"""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from bmc_pymc.inference.results import compute_constrained_values
from bmc_pymc.inference.search.candidate_ranking import rank_candidates
from bmc_pymc.inference.search.maxima import iterate_maxima, select_significant_modes
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.search.result import SearchRecord, UnitFit
from bmc_pymc.inference.search.unit_modes import UnitModes, find_unit_modes
from bmc_pymc.inference.targets.linearization import Linearization, linearize_units
from bmc_pymc.inference.targets.model_target import ModelTarget

# Linearizing and maximizing alternate until the mode moves less than this many standard
# deviations, which usually takes two or three iterations.
CONVERGED_MODE_SHIFT = 0.5
MAX_RELINEARIZATION_COUNT = 8
# The maximum number of searches for the units' modes at one candidate. A better value of one unit
# moves the population, which can reveal better values of other units.
MAX_UNIT_SEARCH_COUNT = 6
# Two maxima within this many standard deviations are the same mode.
MIN_MODE_DISTANCE = 3.0
# Of two fits of one mode, the later is kept only if its log density is higher by this much.
MIN_LOGP_IMPROVEMENT = 2.0
# Refinement stops when this many consecutive candidates have added no mode with mass. Refining one
# can take a second, or hundreds of calls of a black box for each unit.
MAX_REDUNDANT_CANDIDATE_COUNT = 6
# The maximum number of candidates that are refined. Each needs a target of its own, and takes a few
# tenths of a second.
MAX_CANDIDATE_COUNT = 100
# The maximum number of candidates that are ranked. Ranking one takes about a tenth of the time of
# refining it.
MAX_RANKED_CANDIDATE_COUNT = 300
# The offsets from the best mode at which `_find_unpooled_modes` starts. Each is added to the log of
# every population sd, and subtracted from the log of every noise sd.
RESTART_LOG_SHIFTS = (4.0, -4.0)
# The number of shared coordinates above which `_find_unpooled_modes` is skipped, because its
# Hessians cost too much.
MAX_RESTART_DIMENSION = 30
# `_find_unpooled_modes` keeps maxima whose log density is up to this far below the best mode's,
# because it underestimates the density far from that mode's linearization.
MAX_RESTART_LOGP_DROP = 30


def search_unit_values(
    target: ModelTarget, pooled_modes: list[LaplaceApproximation], rng: np.random.Generator
) -> SearchRecord:
    """Refine modes at which every unit had the population's mean, by fitting each unit.

    The record's `unfound_mass` estimates the mass of the `pooled_modes` that were not refined.
    """
    pooled_modes = sorted(pooled_modes, key=lambda mode: -mode.logp)
    if len(pooled_modes) > MAX_REDUNDANT_CANDIDATE_COUNT:
        pooled_modes[:MAX_RANKED_CANDIDATE_COUNT] = rank_candidates(
            target, pooled_modes[:MAX_RANKED_CANDIDATE_COUNT]
        )
    fits, unfound_mass = _fit_candidates(target, pooled_modes, [], rng)
    fits, _ = _fit_candidates(target, _find_unpooled_modes(target, fits), fits, rng)
    fits = _select_significant_fits(fits)
    has_multimodal_unit = any(fit.unit_modes.mode_counts.max() > 1 for fit in fits)
    return SearchRecord(
        modes=[fit.mode for fit in fits],
        linearization=fits[0].linearization,
        unit_modes=fits[0].unit_modes if has_multimodal_unit else None,
        unfound_mass=unfound_mass,
        unit_fits=fits if len(fits) > 1 else [],
    )


def _fit_candidates(
    target: ModelTarget,
    candidates: list[LaplaceApproximation],
    fits: list[UnitFit],
    rng: np.random.Generator,
) -> tuple[list[UnitFit], float]:
    """Return `fits` plus those of the leading `candidates`, and the mass fraction of the rest."""
    added_log_masses = []
    for candidate in candidates[:MAX_CANDIDATE_COUNT]:
        added_log_mass = -np.inf
        if fit := _fit_units(target, candidate, fits, rng):
            fits = [*(old for old in fits if not _is_same_mode(old.mode, fit.mode)), fit]
            if any(other is fit for other in _select_significant_fits(fits)):
                added_log_mass = fit.mode.log_mass
        added_log_masses.append(added_log_mass)
        recent_log_masses = added_log_masses[-MAX_REDUNDANT_CANDIDATE_COUNT:]
        if recent_log_masses.count(-np.inf) == MAX_REDUNDANT_CANDIDATE_COUNT:
            return fits, 0.0
    if len(candidates) <= MAX_CANDIDATE_COUNT:
        return fits, 0.0
    # Each remaining candidate is assumed to add as much mass as the recent ones did on average.
    found_log_mass = logsumexp([fit.mode.log_mass for fit in fits])
    mean_added_mass = np.exp(np.array(recent_log_masses) - found_log_mass).mean()
    remaining_mass = mean_added_mass * (len(candidates) - MAX_CANDIDATE_COUNT)
    return fits, float(remaining_mass / (1 + remaining_mass))


def _find_unpooled_modes(target: ModelTarget, fits: list[UnitFit]) -> list[LaplaceApproximation]:
    """Search for modes that divide the readings' scatter differently between noise and units.

    The pooled search cannot find a mode at which the units differ and the noise is small.
    """
    assert target.problem is not None and target.standardization is not None
    if target.shared_dimension > MAX_RESTART_DIMENSION:
        return []
    model = target.model
    populations = target.problem.roles.aleatory.values()
    sd_names = {name for population in populations for name in population.scale_names}
    population_sds = [model.rvs_to_values[rv] for rv in model.free_RVs if rv.name in sd_names]
    direction = target.layout.get_dependency_mask(population_sds).astype(float)
    direction -= target.layout.get_dependency_mask([target.standardization.noise_variances])
    best = max(fits, key=lambda fit: fit.mode.log_mass)
    linearized_target = target.with_linearization(best.linearization)
    starts = best.mode.point + np.outer(RESTART_LOG_SHIFTS, direction[: target.shared_dimension])
    starts = starts[np.isfinite(linearized_target.compute_logp(starts))]
    if not direction.any() or not len(starts):
        return []
    modes = [fit.mode for fit in fits]
    for maximum in iterate_maxima(linearized_target, starts, [best.mode]):
        is_high = maximum.logp > best.mode.logp - MAX_RESTART_LOGP_DROP
        if is_high and not any(_is_same_mode(mode, maximum) for mode in modes):
            modes.append(maximum)
    return modes[len(fits) :]


def _is_same_mode(first: LaplaceApproximation, second: LaplaceApproximation) -> bool:
    """Return whether two maxima are within `MIN_MODE_DISTANCE` sds of the higher one."""
    lower, higher = sorted([first, second], key=lambda mode: mode.logp)
    return bool(higher.compute_distance(lower.point[None])[0] <= MIN_MODE_DISTANCE)


def _select_significant_fits(fits: list[UnitFit]) -> list[UnitFit]:
    """Return the fits whose modes have non-negligible mass, with the largest first."""
    fits = sorted(fits, key=lambda fit: -fit.mode.log_mass)
    significant_count = len(select_significant_modes([fit.mode for fit in fits]))
    return fits[: max(significant_count, 1)]


def _fit_units(
    target: ModelTarget,
    mode: LaplaceApproximation,
    known_fits: list[UnitFit],
    rng: np.random.Generator,
) -> UnitFit | None:
    """Refine `mode` until no unit has a better value. Return None if it joins a known fit."""
    assert target.problem is not None
    unit_points = None
    for _ in range(MAX_UNIT_SEARCH_COUNT):
        mode, linearization = _refine_mode(target, mode, unit_points)
        for known in known_fits:
            is_no_better = not mode.logp > known.mode.logp + MIN_LOGP_IMPROVEMENT
            if is_no_better and _is_same_mode(known.mode, mode):
                return None
        values = _compute_values_at(target, mode.point)
        unit_modes, has_improved = find_unit_modes(target.problem, values, linearization.point, rng)
        if not has_improved:
            return UnitFit(mode, linearization, unit_modes)
        unit_points = unit_modes.points[0]
    # The units' best values keep changing, so the previous values count as further modes.
    return UnitFit(mode, linearization, _append_unit_points(unit_modes, linearization.point))


def _append_unit_points(unit_modes: UnitModes, points: np.ndarray) -> UnitModes:
    """Give each unit its row of `points` as its second mode, with the best mode's covariance."""
    factors = unit_modes.covariance_factors
    return replace(
        unit_modes,
        points=np.insert(unit_modes.points, 1, points, axis=0),
        covariance_factors=np.insert(factors, 1, factors[0], axis=0),
        mode_counts=unit_modes.mode_counts + 1,
    )


def _refine_mode(
    target: ModelTarget, mode: LaplaceApproximation, unit_points: np.ndarray | None
) -> tuple[LaplaceApproximation, Linearization]:
    """Alternate between linearizing the units and maximizing over the shared coordinates.

    Return the final mode, and the last linearization at which the log density was finite.
    """
    assert target.problem is not None
    accepted = Linearization.from_no_data(target.problem)
    for _ in range(MAX_RELINEARIZATION_COUNT):
        linearization = linearize_at(target, mode.point, unit_points)
        linearized_target = target.with_linearization(linearization)
        if not np.isfinite(linearized_target.compute_logp(mode.point[None])[0]):
            break
        accepted = linearization
        unit_points = linearization.point
        previous_point = mode.point
        (mode,) = iterate_maxima(linearized_target, mode.point[None], [])
        if mode.compute_distance(previous_point[None])[0] < CONVERGED_MODE_SHIFT:
            break
    return mode, accepted


def _compute_values_at(target: ModelTarget, shared_point: np.ndarray) -> dict[str, np.ndarray]:
    return compute_constrained_values(target.model, target.to_model_values(shared_point[None]))


def linearize_at(
    target: ModelTarget, shared_point: np.ndarray, unit_points: np.ndarray | None
) -> Linearization:
    """Linearize each unit at its best fit given `shared_point`, starting from `unit_points`."""
    assert target.problem is not None
    return linearize_units(target.problem, _compute_values_at(target, shared_point), unit_points)
