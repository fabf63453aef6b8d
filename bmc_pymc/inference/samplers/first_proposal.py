"""The proposals with which the independence sampler starts."""

from dataclasses import replace

import numpy as np

from bmc_pymc.inference.importance.proposal import Proposal
from bmc_pymc.inference.samplers.protocol import SamplingContext
from bmc_pymc.inference.search.ridges import MAX_RIDGE_DIMENSION, approximate_ridges
from bmc_pymc.inference.targets.bounds import Bounds, build_constrained_targets

# Ridges are profiled from this many of the largest modes.
MAX_RIDGE_MODE_COUNT = 6
# The weight of the first batch on the normals along the ridges.
RIDGE_WEIGHT = 0.6
# The first batch's weight on each alternative proposal: that of a failed audit, one fitted to the
# previous sampler's draws, or one that models more coordinates in the constrained space.
ALTERNATIVE_WEIGHT = 0.5
# Each unconverged draw of the previous sampler counts as this fraction of an independent draw.
PREVIOUS_DRAW_EFFICIENCY = 0.1


def build_first_proposals(context: SamplingContext) -> tuple[Proposal, Proposal | None]:
    """Return the proposal to refit, and any wider one from which to draw the first batch.

    The wider one covers curved ridges with many normals. The refit replaces them by one curved
    component for each mode.
    """
    target = context.target
    bounds = Bounds.from_target(target)
    proposal = Proposal.from_modes(context.modes, bounds)
    exploring = proposal
    constrained_target, *alternatives = build_constrained_targets(target)
    for alternative in alternatives:
        alternative_proposal = Proposal.from_modes(
            context.modes, bounds, np.isfinite(alternative.bounds.low)
        )
        exploring = exploring.merge_with(alternative_proposal, ALTERNATIVE_WEIGHT)
    # A profile needs the mode's covariance in every coordinate, and it omits aleatory values.
    can_profile = target.dimension <= MAX_RIDGE_DIMENSION and not target.standardization
    if can_profile and context.modes[0].has_converged:
        ridges = approximate_ridges(constrained_target, context.modes[:MAX_RIDGE_MODE_COUNT])
        if ridges:
            exploring = exploring.merge_with(Proposal.from_modes(ridges, bounds), RIDGE_WEIGHT)

    previous = None
    if context.missed_mass:
        previous = context.missed_mass.proposal
    elif (points := context.previous_points) is not None:
        effective_size = PREVIOUS_DRAW_EFFICIENCY * len(points)
        previous = proposal.fit_points(points, np.ones(len(points)), effective_size)
    if previous:
        exploring = exploring.merge_with(previous, ALTERNATIVE_WEIGHT)
        proposal = replace(previous, tail_fraction=proposal.tail_fraction)
    return proposal, None if exploring is proposal else exploring
