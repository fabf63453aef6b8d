"""Approximate many densities of one variable at once, each on a grid that adapts to it.

The approximation interpolates the log density linearly between the nodes of the grid, so it can be
normalized and sampled exactly. The densities come in groups that are evaluated together. Arrays of
nodes are over (group, density, node).

A draw's importance weight is the true density divided by the approximation, and a group's weight is
the product over its densities. Each round of refinement bisects some intervals of the grids.
"""

from collections.abc import Callable

import numpy as np

from bmc_pymc.backend.kernel import jit

# The positive half of the initial grid. The inner nodes resolve a standard normal density, and the
# outer nodes locate a peak that is far from zero.
_POSITIVE_NODES = np.array([0.7, 1.4, 2.1, 2.8, 3.6, 5, 8, 20, 100, 1e3, 1e4])
INITIAL_NODES = np.concatenate([-_POSITIVE_NODES[::-1], [0], _POSITIVE_NODES])
# The number of intervals of each grid that a round bisects. It takes two intervals to enclose a
# narrow peak.
SPLIT_COUNT = 4
# The maximum number of rounds, which resolves a peak of width 1 in the widest initial interval.
MAX_ROUND_COUNT = 16
MAX_NODE_COUNT = len(INITIAL_NODES) + SPLIT_COUNT * MAX_ROUND_COUNT
# A group is refined until the estimated variance of its log importance weight is below this.
MAX_LOG_WEIGHT_VARIANCE = 0.15
# The variance of the interpolation error over an interval, as a fraction of the square of the
# error at its midpoint. It is exact for a quadratic log density.
_ERROR_VARIANCE_FRACTION = 4 / 45
# The largest drop of the approximate log density from its maximum. Lower values are clipped, so
# that the approximation is positive on the whole grid, as a proposal must be. The added mass is
# negligible.
_MAX_LOG_DENSITY_RANGE = 60.0
# An interval whose log density is this far below the largest value is not worth bisecting.
_NEGLIGIBLE_LOG_DENSITY = 20.0

# A function that takes group indices and those groups' nodes, and returns the log density at each.
type LogDensities = Callable[[np.ndarray, np.ndarray], np.ndarray]


def draw_on_adaptive_grids(
    compute_logp: LogDensities, group_count: int, density_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return one draw of each approximation, and its log density there, both over (group, density).

    `compute_logp` may be unnormalized, and must return -inf where a density is zero.
    """
    shape = (group_count, density_count)
    nodes = np.empty((*shape, MAX_NODE_COUNT))
    logp = np.empty_like(nodes)
    node_counts = np.zeros(shape, dtype=np.int64)
    variances = np.full(shape, np.inf)
    groups = np.arange(group_count)
    new_nodes = np.tile(INITIAL_NODES, (*shape, 1))
    for _ in range(1 + MAX_ROUND_COUNT):
        new_logp = np.ascontiguousarray(compute_logp(groups, new_nodes))
        midpoints = _refine_grids(nodes, logp, node_counts, variances, groups, new_nodes, new_logp)
        is_coarse = variances[groups].sum(axis=1) > MAX_LOG_WEIGHT_VARIANCE
        if not is_coarse.any():
            break
        groups = groups[is_coarse]
        new_nodes = midpoints[is_coarse]
    return _draw_values(nodes, logp, node_counts, rng.random((*shape, 2)))


@jit
def _refine_grids(
    nodes: np.ndarray,
    logp: np.ndarray,
    node_counts: np.ndarray,
    variances: np.ndarray,
    groups: np.ndarray,
    new_nodes: np.ndarray,
    new_logp: np.ndarray,
) -> np.ndarray:
    """Insert the new nodes of `groups`, update the first four arguments, and return the next nodes.

    `variances` holds the estimated variance of each density's log importance weight. A grid is left
    unchanged if that variance is below `MAX_LOG_WEIGHT_VARIANCE / density_count`.
    """
    density_count = nodes.shape[1]
    midpoints = np.zeros((len(groups), density_count, SPLIT_COUNT))
    curvatures = np.empty(MAX_NODE_COUNT)
    scores = np.empty(MAX_NODE_COUNT)
    for position, group in enumerate(groups):
        for density in range(density_count):
            if variances[group, density] * density_count < MAX_LOG_WEIGHT_VARIANCE:
                continue
            node_counts[group, density] += new_nodes.shape[2]
            node_count = node_counts[group, density]
            grid = nodes[group, density, :node_count]
            grid_logp = logp[group, density, :node_count]
            _insert_nodes(
                grid, grid_logp, new_nodes[position, density], new_logp[position, density]
            )
            variances[group, density] = _score_intervals(grid, grid_logp, curvatures, scores)
            for split in range(SPLIT_COUNT):
                best = 0
                for i in range(1, node_count - 1):
                    if scores[i] > scores[best]:
                        best = i
                midpoints[position, density, split] = (grid[best] + grid[best + 1]) / 2
                scores[best] = -1.0
    return midpoints


@jit
def _insert_nodes(
    grid: np.ndarray, logp: np.ndarray, new_nodes: np.ndarray, new_logp: np.ndarray
) -> None:
    """Insert `new_nodes` into the sorted `grid`, whose last `len(new_nodes)` entries are unused."""
    for new_index, node in enumerate(new_nodes):
        index = len(grid) - len(new_nodes) + new_index
        while index and grid[index - 1] > node:
            grid[index] = grid[index - 1]
            logp[index] = logp[index - 1]
            index -= 1
        grid[index] = node
        logp[index] = new_logp[new_index]


@jit
def _score_intervals(
    grid: np.ndarray, logp: np.ndarray, curvatures: np.ndarray, scores: np.ndarray
) -> float:
    """Write each interval's priority for bisection into `scores`.

    Return the estimated variance of the log importance weight. `curvatures` is a work array, for
    minus the second divided difference of `logp` at each node, or infinity where that is unknown.
    """
    curvatures[0] = np.inf
    curvatures[len(grid) - 1] = np.inf
    max_logp = max(logp[0], logp[-1])
    for i in range(1, len(grid) - 1):
        max_logp = max(max_logp, logp[i])
        left_slope = (logp[i] - logp[i - 1]) / (grid[i] - grid[i - 1])
        right_slope = (logp[i + 1] - logp[i]) / (grid[i + 1] - grid[i])
        curvature = (left_slope - right_slope) / (grid[i + 1] - grid[i - 1])
        curvatures[i] = curvature if np.isfinite(curvature) else np.inf
    total_mass = 0.0
    total_score = 0.0
    for i in range(len(grid) - 1):
        width = grid[i + 1] - grid[i]
        rise = abs(logp[i + 1] - logp[i])
        end_logp = max(logp[i], logp[i + 1]) - max_logp
        # A parabola may peak inside the interval. The parabola uses the smaller curvature of the
        # two ends, since the larger may come from a steep tail.
        bulge = min(curvatures[i], curvatures[i + 1]) * width**2 / 4
        peak_logp = end_logp
        if np.isfinite(bulge) and rise < 4 * bulge:
            peak_logp += bulge * (1 - rise / (4 * bulge)) ** 2
        scores[i] = 0.0
        if peak_logp > -_NEGLIGIBLE_LOG_DENSITY:
            # The mass under the interpolant is about `mass_width` times the interpolant's maximum.
            mass_width = width / (1 + rise / 2) if np.isfinite(rise) else width
            total_mass += mass_width * np.exp(end_logp)
            error = max(abs(curvatures[i]), abs(curvatures[i + 1])) * width**2 / 4
            peak_mass = mass_width * np.exp(min(peak_logp, _MAX_LOG_DENSITY_RANGE))
            scores[i] = peak_mass * min(_ERROR_VARIANCE_FRACTION * error**2, 1.0)
            total_score += scores[i]
    return total_score / total_mass if total_mass else 0.0


@jit
def _draw_values(
    nodes: np.ndarray, logp: np.ndarray, node_counts: np.ndarray, uniforms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of `draw_on_adaptive_grids`, from two uniform numbers for each density."""
    values = np.empty(nodes.shape[:2])
    logpdf = np.empty(nodes.shape[:2])
    cumulative_masses = np.empty(MAX_NODE_COUNT)
    for group in range(len(nodes)):
        for density in range(nodes.shape[1]):
            grid = nodes[group, density]
            grid_logp = logp[group, density, : node_counts[group, density]]
            max_logp = grid_logp.max()
            total_mass = 0.0
            for i in range(len(grid_logp) - 1):
                level, rise = _interpolate_interval(grid_logp[i], grid_logp[i + 1], max_logp)
                mean_factor = np.expm1(rise) / rise if rise else 1.0
                total_mass += (grid[i + 1] - grid[i]) * np.exp(level) * mean_factor
                cumulative_masses[i] = total_mass
            i = 0
            while cumulative_masses[i] < uniforms[group, density, 0] * total_mass:
                i += 1
            level, rise = _interpolate_interval(grid_logp[i], grid_logp[i + 1], max_logp)
            fraction = uniforms[group, density, 1]
            if rise:
                fraction = np.log1p(fraction * np.expm1(rise)) / rise
            values[group, density] = grid[i] + fraction * (grid[i + 1] - grid[i])
            logpdf[group, density] = level + fraction * rise - np.log(total_mass)
    return values, logpdf


@jit
def _interpolate_interval(left: float, right: float, max_logp: float) -> tuple[float, float]:
    """Return the approximation's log density at an interval's left end, and its rise to the right.

    `left` and `right` are the log densities at the ends, and the result is relative to `max_logp`.
    If the support ends inside the interval, the approximation is flat, so that it covers that end.
    """
    if left == -np.inf or right == -np.inf:
        left = right = max(left, right)
    if left == -np.inf:
        return -_MAX_LOG_DENSITY_RANGE, 0.0
    level = max(left - max_logp, -_MAX_LOG_DENSITY_RANGE)
    return level, max(right - max_logp, -_MAX_LOG_DENSITY_RANGE) - level
