"""Tabulate the quantile function of a scalar prior for which PyMC has none.

A level is a cumulative probability, a knot is a point of the grid of the prior's values, and a
cell is the interval between two neighboring knots.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from scipy.stats import binom

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.declarations.priors import Prior

# A mode or a point mass with a probability of 5e-5 appears 10 times among this many draws.
_DRAW_COUNT = 200_000
# The draw count for a prior that is drawn by a rejection loop, or one draw at a time.
_EXPENSIVE_DRAW_COUNT = 2_000
# The grid starts from this many quantiles of the draws, so that it follows the probability mass,
# and from both ends of this many of the widest gaps between draws, which mark the rare modes.
_KNOT_COUNT = 1_000
# Further knots beyond the extreme draws, in units of the draws' range. They reach a tail
# probability below 1e-9 for a Cauchy distribution.
_TAIL_OFFSETS = np.geomspace(1e-9, 1e6, 500)
# A cell is bisected until linear interpolation has this error, relative to the tail probability.
_RELATIVE_TOLERANCE = 1e-5
# The interpolation error in a level that is always accepted. Levels near 1 have rounding errors of
# up to this size.
_ABSOLUTE_TOLERANCE = 1e-12
# Limits on the refinement of the grid. Bisection never meets the tolerance at a jump of the
# distribution function, or where that function is noisy.
_MAX_BISECTION_COUNT = 50
_MAX_GRID_SIZE = 200_000
# Levels stay this far from 0 and 1, where the table is flat outside the prior's support.
_MIN_LEVEL = 1e-15
# The table is compared with the draws at these levels, most of which are in the tails.
_TAIL_LEVELS = np.geomspace(1e-6, 0.05, 15)
_CHECKED_LEVELS = np.concatenate([_TAIL_LEVELS, np.linspace(0.1, 0.9, 17), 1 - _TAIL_LEVELS])
# The smallest accepted p-value of the binomial test at each checked level. Over all those levels, a
# correct table is refused for one prior in a million.
_MIN_P_VALUE = 1e-8

type _ArrayFunction = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class QuantileTable:
    """A piecewise linear quantile function. A point mass is one value at two levels."""

    levels: np.ndarray
    values: np.ndarray

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Return the value at each probability in `levels`."""
        return np.interp(levels.clip(_MIN_LEVEL, 1 - _MIN_LEVEL), self.levels, self.values)


def build_quantile_table(prior: Prior, name: str) -> QuantileTable:
    """Invert the prior's distribution function, or else the integral of its density.

    Raises `ValueError`, which names the parameter `name`, unless one of the two agrees with
    draws of the prior.
    """
    draws = np.sort(_draw_prior(prior))
    distinct_values, counts = np.unique(draws, return_counts=True)
    point_masses = distinct_values[counts > 1]
    knots = _select_knots(draws, point_masses)
    if (variable := prior.distribution) is None:
        with pm.Model(model=None):
            variable = prior.add_variable("value")
    for tabulate in (_tabulate_cdf, partial(_tabulate_density, point_masses=point_masses)):
        try:
            grid, levels = tabulate(variable, knots)
        except NotImplementedError, ValueError:
            # PyMC lacks this function, or it depends on further random variables.
            continue
        # The jump at a point mass starts one floating-point number below it.
        next_values = np.nextafter(grid, np.inf)
        values = np.where(np.isin(next_values, point_masses), next_values, grid)
        table = QuantileTable(levels, values)
        if _agrees_with_draws(table, draws):
            return table
    raise ValueError(
        f"cannot compute the quantiles of the nuisance parameter {name!r}: its prior {prior} has "
        "no icdf, and no logcdf or logp that agrees with its random draws. Use a distribution "
        "that supports pm.icdf or pm.logcdf"
    )


def _draw_prior(prior: Prior) -> np.ndarray:
    # A fixed seed gives the same table for the same prior.
    rng = np.random.default_rng(0)
    if prior.distribution is not None and not _contains_loop([prior.distribution]):
        with suppress(NotImplementedError):
            batch = change_dist_size(prior.distribution, (_DRAW_COUNT,))
            return evaluate_graphs([batch], rng=rng)[0]
    return prior.draw_values(_EXPENSIVE_DRAW_COUNT, rng)


def _contains_loop(outputs: list[Variable]) -> bool:
    """Return whether the graph has a `Scan`, whose buffer holds every draw for every step."""
    return any(
        isinstance(node.op, Scan)
        or (isinstance(node.op, OpFromGraph) and _contains_loop(node.op.inner_outputs))
        for node in toposort(outputs)
    )


def _select_knots(sorted_draws: np.ndarray, point_masses: np.ndarray) -> np.ndarray:
    """Return the initial grid, which brackets each point mass by its floating-point neighbors."""
    gap_indices = np.argsort(np.diff(sorted_draws))[-_KNOT_COUNT:]
    offsets = np.ptp(sorted_draws) * _TAIL_OFFSETS
    knots = [
        sorted_draws[np.linspace(0, len(sorted_draws) - 1, _KNOT_COUNT).astype(int)],
        sorted_draws[gap_indices],
        sorted_draws[gap_indices + 1],
        sorted_draws[0] - offsets,
        sorted_draws[-1] + offsets,
        np.nextafter(point_masses, -np.inf),
        point_masses,
        np.nextafter(point_masses, np.inf),
    ]
    return np.unique(np.concatenate(knots))


def _build_evaluator(build_graph: Callable[..., Variable], variable: Variable) -> _ArrayFunction:
    """Return `pm.logp` or `pm.logcdf` of `variable` as a function of an array."""
    points = pt.dvector()
    graph = build_graph(variable, points, warn_rvs=False)
    return lambda values: evaluate_graphs([graph], {points: values})[0]


def _tabulate_cdf(variable: Variable, knots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid and the distribution function on it, from `pm.logcdf`."""

    def compute_levels(grid: np.ndarray, log_cdf: np.ndarray) -> np.ndarray:
        return np.maximum.accumulate(np.nan_to_num(np.exp(np.minimum(log_cdf, 0.0))))

    return _refine_grid(knots, _build_evaluator(pm.logcdf, variable), compute_levels)


def _tabulate_density(
    variable: Variable, knots: np.ndarray, point_masses: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid and the distribution function on it, by the trapezoidal rule on `pm.logp`.

    At a point mass, PyMC's log density is the log of its probability.
    """

    def compute_levels(grid: np.ndarray, log_density: np.ndarray) -> np.ndarray:
        is_point_mass = np.isin(grid, point_masses)
        jumps = np.exp(np.where(is_point_mass, log_density, -np.inf))
        in_support = np.isfinite(log_density) & ~is_point_mass
        log_density = np.where(in_support, log_density, -np.inf)
        density = np.exp(log_density - log_density.max())
        areas = np.diff(grid) * (density[:-1] + density[1:])
        # A cell that crosses a bound has no mass, so that no value lies outside the support.
        areas[~(in_support[:-1] & in_support[1:])] = 0.0
        cumulative_area = np.cumulative_sum(areas, include_initial=True)
        return (1 - jumps.sum()) * cumulative_area / cumulative_area[-1] + np.cumsum(jumps)

    return _refine_grid(knots, _build_evaluator(pm.logp, variable), compute_levels)


@np.errstate(all="ignore")
def _refine_grid(
    grid: np.ndarray,
    evaluate: _ArrayFunction,
    compute_levels: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Bisect cells until the levels, `compute_levels(grid, evaluate(grid))`, are locally linear."""
    log_values = evaluate(grid)
    levels = compute_levels(grid, log_values)
    for _ in range(_MAX_BISECTION_COUNT):
        fractions = (grid[1:-1] - grid[:-2]) / (grid[2:] - grid[:-2])
        interpolated = levels[:-2] + fractions * (levels[2:] - levels[:-2])
        tail_probabilities = np.minimum(levels, 1 - levels)[1:-1]
        tolerances = _RELATIVE_TOLERANCE * tail_probabilities + _ABSOLUTE_TOLERANCE
        is_knot_inaccurate = np.pad(np.abs(interpolated - levels[1:-1]) > tolerances, 1)
        is_cell_inaccurate = is_knot_inaccurate[:-1] | is_knot_inaccurate[1:]
        midpoints = (grid[:-1] + grid[1:]) / 2
        is_divisible = (grid[:-1] < midpoints) & (midpoints < grid[1:])
        cell_indices = np.flatnonzero(is_cell_inaccurate & is_divisible)
        if not len(cell_indices) or len(grid) > _MAX_GRID_SIZE:
            break
        grid = np.insert(grid, cell_indices + 1, midpoints[cell_indices])
        log_values = np.insert(log_values, cell_indices + 1, evaluate(midpoints[cell_indices]))
        levels = compute_levels(grid, log_values)
    return grid, levels


def _agrees_with_draws(table: QuantileTable, sorted_draws: np.ndarray) -> bool:
    """Return whether the number of draws below each checked quantile passes a binomial test."""
    if not np.isfinite(table.levels).all():
        return False
    quantiles = table.compute_quantiles(_CHECKED_LEVELS)
    # The two counts differ at a point mass.
    below_counts = np.searchsorted(sorted_draws, quantiles, side="left")
    at_most_counts = np.searchsorted(sorted_draws, quantiles, side="right")
    p_values = np.minimum(
        binom.sf(below_counts - 1, len(sorted_draws), _CHECKED_LEVELS),
        binom.cdf(at_most_counts, len(sorted_draws), _CHECKED_LEVELS),
    )
    return bool(p_values.min() > _MIN_P_VALUE)
