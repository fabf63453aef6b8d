"""The audit of a run's draws.

R-hat cannot see mass that no chain has visited. An importance sample can, because its estimate of
a region's probability does not depend on where the chains went. Its proposal combines every mode
of the search, the prior, and a widened fit to the draws that extrapolates their curvature.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bmc_pymc.inference.audit.comparison import MIN_SUSPICION_SIZE, Comparison
from bmc_pymc.inference.audit.density import MarginalDensity
from bmc_pymc.inference.audit.regions import Regions
from bmc_pymc.inference.audit.restarts import find_unvisited_modes
from bmc_pymc.inference.audit.result import AuditResult, MissedMass
from bmc_pymc.inference.audit.unit_tails import diagnose_unit_tails
from bmc_pymc.inference.draws import Draws
from bmc_pymc.inference.importance.proposal import Proposal
from bmc_pymc.inference.importance.sample import ImportanceSample
from bmc_pymc.inference.samplers.mixture import compute_effective_size
from bmc_pymc.inference.search.maxima import iterate_maxima
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.search.result import SearchResult
from bmc_pymc.inference.search.ridges import MAX_RIDGE_DIMENSION, approximate_ridges
from bmc_pymc.inference.targets.bounds import Bounds, build_constrained_targets
from bmc_pymc.inference.targets.model_target import ModelTarget

# The maximum number of shared coordinates that importance sampling audits. A dense covariance of
# more cannot be estimated from the draws of a default run.
MAX_DIMENSION = 450
# The nominal time of evaluating one batch of importance points.
BATCH_SECONDS = 0.05
# A batch has at least `MIN_BATCH_SIZE` points plus `MIN_POINTS_PER_COORDINATE` for each shared
# coordinate.
MIN_BATCH_SIZE = 100
MIN_POINTS_PER_COORDINATE = 20
# The maximum number of points in a batch, unless that minimum is larger.
MAX_BATCH_SIZE = 4_000
# The maximum number of further batches, which are drawn while a region `is_suspect`.
MAX_FOLLOW_UP_COUNT = 4
# Further batches are also drawn while the effective size of the importance weights is below this
# fraction of the batch size.
MIN_EFFICIENCY = 0.1
# The smallest effective size that is accepted from a small first batch. Below it, the posterior's
# shape is hard to fit, so the batches double until they are as precise as the largest must be.
MIN_FIRST_EFFECTIVE_SIZE = 50
# The maximum number of shared coordinates at which a low effective size leads to further batches.
# In more dimensions, refitting the proposal does not help.
MAX_ADAPTED_DIMENSION = 12
# The maximum number of components added to the proposal after a batch with a low effective size.
FOLLOW_UP_COMPONENT_COUNT = 3
# The expected number of a proposed point's latent coordinates that are heavy-tailed.
TAIL_COORDINATE_COUNT = 1.2
# The upper limit of `Proposal.tail_fraction`, which applies in few dimensions.
MAX_TAIL_FRACTION = 0.4
# The longest nominal time of one evaluation of the density at which ridges are profiled. Profiling
# takes thousands of evaluations.
MAX_PROFILED_SECONDS = 2e-4
# The proposal's weight on the normals at the search's modes.
MODE_WEIGHT = 0.25
# The proposal's weight on the normals along the profiled ridges.
RIDGE_WEIGHT = 0.25
# The proposal's weight on a normal with the prior's center and scale.
PRIOR_WEIGHT = 0.03
# The proposal's weight on a newly found mode, or on the proposal of an earlier failed audit.
SUSPECT_WEIGHT = 0.3
# A maximum is a new mode beyond this Mahalanobis distance from every known one.
NEW_MODE_DISTANCE = 3.0


def audit_draws(
    search: SearchResult,
    draws: Draws,
    effective_size: float,
    earlier: MissedMass | None,
    rng: np.random.Generator,
    report_progress: Callable[[int], object],
) -> AuditResult | None:
    """Audit draws that passed the other diagnostics, with the effective size `effective_size`.

    Return None if the audit does not apply, because the number of shared coordinates is 0 or above
    `MAX_DIMENSION`. `earlier` is what previous audits of this run have found.
    """
    target = search.target
    dimension = target.shared_dimension
    points = np.concatenate(draws.points)
    can_restart = target.is_differentiable and not (target.standardization or target.horseshoe)
    needs_restarts = not search.start_count and can_restart
    if needs_restarts and (rivals := find_unvisited_modes(target, points, rng, report_progress)):
        return _describe_rival_modes(target, rivals, earlier)
    if not 0 < dimension <= MAX_DIMENSION:
        return None
    min_batch_size = MIN_BATCH_SIZE + MIN_POINTS_PER_COORDINATE * dimension
    batch_size = target.count_affordable_evaluations(BATCH_SECONDS, min_batch_size, MAX_BATCH_SIZE)
    modes = list(search.modes)
    new_modes = list(earlier.modes) if earlier else []

    fitted_points, held_out_points = map(np.concatenate, np.array_split(draws.points, 2, axis=1))
    mode_density = Proposal.from_modes(modes, Bounds.from_target(target))
    weights = np.ones(len(fitted_points))
    draw_density = mode_density.fit_points(fitted_points, weights, effective_size / 2)
    regions = Regions.from_draws(points, held_out_points, draw_density, mode_density)
    frequencies = regions.compute_membership(points).mean(axis=1)
    max_probabilities = regions.compute_upper_bounds(frequencies, min(effective_size, len(points)))
    density = MarginalDensity(search.piecewise_target, draws, draw_density, batch_size, rng)
    batch_size = density.limit_batch_size(batch_size)

    proposal = _build_proposal(search, draw_density, mode_density)
    if earlier:
        proposal = proposal.merge_with(earlier.proposal, SUSPECT_WEIGHT)
    can_adapt = dimension <= MAX_ADAPTED_DIMENSION and not density.is_normalized
    required_size = max(MIN_EFFICIENCY * batch_size, MIN_FIRST_EFFECTIVE_SIZE)
    sample = ImportanceSample.create_empty(dimension)
    for batch_index in range(1 + MAX_FOLLOW_UP_COUNT):
        batch = proposal.draw_points(batch_size, rng)
        sample = sample.add_batch(proposal, batch, density.compute_logp(batch))
        report_progress(batch_size)
        if not len(sample.logp):
            return AuditResult(batch_size, 0.0, 0.0, 1.0)
        log_weights = sample.compute_log_weights()
        is_inside = regions.compute_membership(sample.points)
        comparison = Comparison.from_weights(
            log_weights, is_inside, max_probabilities, density.is_normalized
        )
        is_imprecise = can_adapt and compute_effective_size(log_weights) < required_size
        needs_follow_up = is_imprecise or comparison.is_suspect.any()
        if comparison.is_proven.any() or not needs_follow_up or batch_index == MAX_FOLLOW_UP_COUNT:
            break
        if is_imprecise:
            required_size = MIN_EFFICIENCY * MAX_BATCH_SIZE
            batch_size = min(2 * batch_size, MAX_BATCH_SIZE)
        if not comparison.is_suspect.any():
            proposal = sample.fit_proposal(proposal, FOLLOW_UP_COMPONENT_COUNT)
            continue
        is_suspect = is_inside[comparison.is_suspect].any(axis=0)
        suspect = sample.points[np.where(is_suspect, log_weights, -np.inf).argmax()]
        proposal = sample.fit_proposal(proposal, 0).add_component(suspect)
        known_modes = [*modes, *new_modes]
        (maximum,) = iterate_maxima(target, suspect[None], known_modes)
        if _is_new_mode(maximum, known_modes):
            new_modes.append(maximum)
            proposal = proposal.merge_with(
                Proposal.from_modes([maximum], proposal.bounds), SUSPECT_WEIGHT
            )

    excess = comparison.probabilities - frequencies
    sample_size = compute_effective_size(log_weights)
    detection_limit = float(max_probabilities.min()) if sample_size >= MIN_SUSPICION_SIZE else 1.0
    result = AuditResult(sum(sample.batch_sizes), sample_size, float(excess.max()), detection_limit)
    has_proven_excess = comparison.is_proven.any()
    is_failed = comparison.is_proven if has_proven_excess else comparison.is_unsettled
    message = ""
    if is_failed.any():
        worst = int(np.where(is_failed, excess, -np.inf).argmax())
        message = (
            f"importance sampling {'found' if has_proven_excess else 'could not rule out'} "
            f"{comparison.probabilities[worst]:.1%} of the posterior's mass "
            f"{regions.describe_region(worst, target)}, where the chains have "
            f"{frequencies[worst]:.1%} of their draws"
        )
    elif density.is_normalized:
        message = diagnose_unit_tails(search, draws, effective_size, density.reference_points, rng)
    if not message:
        return result
    failure_count = 1 + (earlier.failure_count if earlier else 0)
    missed_mass = MissedMass(sample.fit_proposal(proposal, 1), new_modes, failure_count)
    return replace(result, message=message, missed_mass=missed_mass)


def _describe_rival_modes(
    target: ModelTarget, modes: list[LaplaceApproximation], earlier: MissedMass | None
) -> AuditResult:
    """Return a failed audit. The first of `modes` holds the draws, and the others hold none."""
    proposal = Proposal.from_modes(modes, Bounds.from_target(target))
    failure_count = 1 + (earlier.failure_count if earlier else 0)
    message = f"the chains stayed in one of {len(modes)} separate modes of similar height"
    return AuditResult(0, 0.0, np.nan, 1.0, message, MissedMass(proposal, modes, failure_count))


def _build_proposal(
    search: SearchResult,
    draw_density: Proposal,
    mode_density: Proposal,
) -> Proposal:
    target = search.target
    bounds = draw_density.bounds
    is_constrained = np.zeros(target.shared_dimension, dtype=bool)
    proposal = draw_density
    if len(search.modes) > 1:
        proposal = proposal.merge_with(mode_density, MODE_WEIGHT)
    # The fit to the draws extrapolates into the tails, but a profile follows the density itself.
    if _can_profile_ridges(search):
        constrained_target = build_constrained_targets(target)[0]
        if ridges := approximate_ridges(constrained_target, search.modes[:1]):
            proposal = proposal.merge_with(Proposal.from_modes(ridges, bounds), RIDGE_WEIGHT)
    prior = LaplaceApproximation(target.prior_center, 0.0, np.diag(target.prior_scale))
    proposal = proposal.merge_with(
        Proposal.from_modes([prior], bounds, is_constrained), PRIOR_WEIGHT
    )
    tail_fraction = min(MAX_TAIL_FRACTION, TAIL_COORDINATE_COUNT / target.shared_dimension)
    return replace(proposal, tail_fraction=tail_fraction)


def _can_profile_ridges(search: SearchResult) -> bool:
    """Return whether the audit should profile the ridges through the largest mode.

    A black box is left out, because its sampler's warm-up has already profiled the ridges.
    """
    target = search.target
    return (
        target.dimension <= MAX_RIDGE_DIMENSION
        and not (target.standardization or target.horseshoe or target.has_unknown_cost)
        and search.modes[0].has_converged
        and target.evaluation_seconds < MAX_PROFILED_SECONDS
    )


def _is_new_mode(maximum: LaplaceApproximation, modes: list[LaplaceApproximation]) -> bool:
    if not (maximum.has_converged and np.isfinite(maximum.log_mass)):
        return False
    return all(
        max(mode.compute_distance(maximum.point[None]), maximum.compute_distance(mode.point[None]))
        > NEW_MODE_DISTANCE
        for mode in modes
    )
