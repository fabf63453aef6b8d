"""Order the pooled modes of a hierarchy by how well the units could fit at each.

A unit is an experiment or row with its own aleatory values. A pooled mode is a maximum of the
density with every unit's values set to the population's mean.
"""

import numpy as np

from bmc_pymc.inference.results import compute_constrained_values
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.inference.targets.unit_least_squares import UnitLeastSquares

# Each unit's fit starts from the best of this many prior draws of its aleatory values.
TRIAL_VALUE_COUNT = 24
# The factor on the population's sds while the units are fitted. A pooled mode cannot estimate those
# sds, because all of its units have the same values.
POPULATION_WIDENING = 3.0


def rank_candidates(
    target: ModelTarget, candidates: list[LaplaceApproximation]
) -> list[LaplaceApproximation]:
    """Return `candidates` in an order that interleaves two rankings.

    One ranking is by the total cost after fitting each unit, and the other by pooled density.
    A unit's cost is -2 times its log density, with the shared variables fixed at the candidate.

    The pooled density gives every unit the same values. It is low at the true mode if the units'
    responses cancel, as those with different phases or signs do.
    """
    assert target.problem is not None
    problem = target.problem
    by_density = sorted(candidates, key=lambda candidate: -candidate.logp)
    prior_draws = [problem.declaration.prior_draws[name] for name in problem.roles.aleatory]
    trial_values = np.transpose(prior_draws)[:TRIAL_VALUE_COUNT]
    weights = None
    total_costs = []
    for candidate in by_density:
        values = compute_constrained_values(
            target.model, target.to_model_values(candidate.point[None])
        )
        with np.errstate(all="ignore"):
            units = UnitLeastSquares(problem, values, POPULATION_WIDENING)
            trials = np.vstack([units.mean, units.to_unconstrained(trial_values)])
            points = np.repeat(trials[:, None], problem.table.unit_count, axis=1)
            # `weights` are the rows' inverse noise variances. All candidates use those of the
            # first, so that their costs can be compared.
            if weights is None:
                weights = units.compute_weights(points[0])
            # In this method's name, a candidate is one row of `trials`, and not a pooled mode.
            residuals = units.compute_candidate_residuals(trials)
            costs = [
                units.compute_cost(*pair, weights) for pair in zip(points, residuals, strict=True)
            ]
            point = units.minimize_cost(trials[np.argmin(costs, axis=0)], weights)
            total_costs.append(
                units.compute_cost(point, units.compute_residuals(point), weights).sum()
            )
    alternating = np.transpose([np.argsort(total_costs), np.arange(len(by_density))]).ravel()
    return [by_density[index] for index in dict.fromkeys(alternating.tolist())]
