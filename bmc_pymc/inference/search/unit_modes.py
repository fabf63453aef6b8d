"""A multi-start search in each unit, whose readings may fit several separate aleatory values.

A unit is an experiment or row with its own aleatory values.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from bmc_pymc.inference.search.valleys import measure_valley_depth
from bmc_pymc.inference.targets.unit_least_squares import UnitLeastSquares
from bmc_pymc.model.problem import Problem

# The number of minimizations for each unit, besides the one from its current aleatory values.
_START_COUNT = 8
# The factor on the population's sds during the search. The sds were fitted to each unit's current
# aleatory values, and would be larger if some units lay at more distant modes.
_POPULATION_WIDENING = 2.0
# The next three constants are differences of cost, which is -2 times a log density.
# A unit's current value stays its best mode unless another minimum is lower by this much.
_MIN_IMPROVEMENT = 4.0
# A minimum whose cost exceeds the best one's by more than this has under 0.1% of its density.
_MAX_EXCESS_COST = 14.0
# Two minima are separate modes only if the cost between them rises by this much.
_MIN_BARRIER = 4.0
# Two minima within this many standard deviations are the same mode.
_MIN_MODE_DISTANCE = 3.0
# Candidates are the trial aleatory values from which the starts are selected. This is the budget of
# simulator rows for evaluating them: the number of candidates times the rows of the table.
_CANDIDATE_ROW_COUNT = 1_000_000
# The limits of the number of candidates, which is a power of 2 because a Sobol' sample needs that.
_CANDIDATE_COUNT_RANGE = (32, 256)
# The number of candidates for an expensive simulator, whatever the size of the table.
_EXPENSIVE_CANDIDATE_COUNT = 64
# Candidates omit this probability in each tail of the widened population, where simulators fail.
_TAIL_PROBABILITY = 0.02
# This fraction of the candidates are draws of the prior of the population's mean instead.
_PRIOR_CANDIDATE_FRACTION = 0.25


@dataclass(frozen=True)
class UnitModes:
    """The modes of each unit's aleatory values, best first. Parameters are in declaration order.

    Attributes
    ----------
    points, covariance_factors
        Arrays over (mode, unit, ...). The factors are triangular.
    mode_counts
        The number of leading modes that are valid for each unit.
    """

    points: np.ndarray
    covariance_factors: np.ndarray
    mode_counts: np.ndarray


def find_unit_modes(
    problem: Problem, values: Mapping[str, np.ndarray], point: np.ndarray, rng: np.random.Generator
) -> tuple[UnitModes, bool]:
    """Return the modes at the shared `values`, and whether any improves on a unit's `point`."""
    units = UnitLeastSquares(problem, values, _POPULATION_WIDENING)
    with np.errstate(all="ignore"):
        weights = units.compute_weights(point)

        def compute_cost(points: np.ndarray) -> np.ndarray:
            return units.compute_cost(points, units.compute_residuals(points), weights)

        starts = _select_starts(units, weights, rng)
        minima = _minimize_from_starts(units, weights, point, starts)
        costs = np.array([compute_cost(minimum) for minimum in minima])
        is_improved = costs.min(axis=0) < costs[0] - _MIN_IMPROVEMENT
        sort_keys = costs.copy()
        sort_keys[0, ~is_improved] -= _MIN_IMPROVEMENT
        order = np.argsort(sort_keys, axis=0)
        minima = np.take_along_axis(minima, order[..., None], 0)
        costs = np.take_along_axis(costs, order, 0)

        is_mode = costs < costs[0] + _MAX_EXCESS_COST
        is_mode[0] = True
        factors = [units.compute_covariance_factors(minima[0], weights)]
        for k in range(1, len(minima)):
            for other in range(k):
                offset = np.linalg.solve(factors[other], (minima[k] - minima[other])[..., None])
                is_distant = (offset**2).sum(axis=(1, 2)) > _MIN_MODE_DISTANCE**2
                is_mode[k] &= ~is_mode[other] | is_distant
            if is_mode[k].any():
                barrier = measure_valley_depth(
                    lambda points: -compute_cost(points), minima[0], minima[k], -costs[k]
                )
                is_mode[k] &= barrier > _MIN_BARRIER
            if is_mode[k].any():
                factors.append(units.compute_covariance_factors(minima[k], weights))
            else:
                factors.append(factors[0])
    mode_counts = is_mode.sum(axis=0)
    modes_first = np.argsort(~is_mode, axis=0, kind="stable")[: mode_counts.max()]
    selected = (modes_first, np.arange(len(mode_counts)))
    modes = UnitModes(minima[selected], np.array(factors)[selected], mode_counts)
    return modes, bool(is_improved.any())


def _minimize_from_starts(
    units: UnitLeastSquares, weights: np.ndarray, point: np.ndarray, starts: list[np.ndarray]
) -> np.ndarray:
    """Return the minima from `point` and from each of `starts`, over (start, unit, parameter).

    To save the calls of a black box, a minimization that comes within `_MIN_MODE_DISTANCE` of the
    first minimum, at a higher cost, moves straight to it, where the outputs are cached.
    """
    first_minimum = units.minimize_cost(point, weights)
    if not units.problem.simulator.capabilities.uses_plain_calls:
        return np.array([first_minimum, *(units.minimize_cost(start, weights) for start in starts)])
    factors = units.compute_covariance_factors(first_minimum, weights)

    def redirect_near_points(points: np.ndarray) -> np.ndarray:
        offsets = np.linalg.solve(factors, (points - first_minimum)[..., None])
        is_near = (offsets**2).sum(axis=(1, 2)) < _MIN_MODE_DISTANCE**2
        return np.where(is_near[:, None], first_minimum, points)

    other_minima = [units.minimize_cost(start, weights, redirect_near_points) for start in starts]
    return np.array([first_minimum, *other_minima])


def _select_starts(
    units: UnitLeastSquares, weights: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Split quasi-random candidates into strata, and return each unit's best in each stratum."""
    problem = units.problem
    parameter_count = len(units.mean)
    affordable_count = np.clip(_CANDIDATE_ROW_COUNT / len(problem.table), *_CANDIDATE_COUNT_RANGE)
    candidate_count = 2 ** int(np.log2(affordable_count))
    if problem.simulator.capabilities.is_expensive:
        candidate_count = _EXPENSIVE_CANDIDATE_COUNT
    uniforms = qmc.Sobol(parameter_count, rng=rng).random(candidate_count)
    normals = ndtri(_TAIL_PROBABILITY + (1 - 2 * _TAIL_PROBABILITY) * uniforms)
    candidates = units.mean + normals @ units.factor.T
    prior = np.transpose([problem.declaration.prior_draws[name] for name in problem.roles.aleatory])
    prior_count = int(_PRIOR_CANDIDATE_FRACTION * candidate_count)
    prior = units.to_unconstrained(prior[:prior_count])
    candidates[: len(prior)] = prior
    order = np.argsort(candidates @ (1 / np.diag(units.factor)))
    starts = []
    for stratum in np.array_split(candidates[order], _START_COUNT):
        shape = (len(stratum), problem.table.unit_count, parameter_count)
        points = np.broadcast_to(stratum[:, None], shape)
        costs = [
            units.compute_cost(point, residuals, weights)
            for point, residuals in zip(
                points, units.compute_candidate_residuals(stratum), strict=True
            )
        ]
        starts.append(stratum[np.argmin(costs, axis=0)])
    return starts
