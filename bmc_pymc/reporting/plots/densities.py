"""Kernel density estimates of one and two variables, for figures."""

import numpy as np
from arviz_stats.base import array_stats
from scipy import ndimage, stats

# The grid spans these quantiles, so that a few outliers cannot compress the rest of the plot.
_RANGE_QUANTILES = (0.0005, 0.9995)
# Bins along each axis: enough for a curve to look smooth at the size of a panel.
_BIN_COUNT = 200
_JOINT_BIN_COUNT = 100
# A narrower kernel would show the individual bins.
_MIN_BANDWIDTH_IN_BINS = 0.8
# Draws that are all equal get a range of this relative width, and appear as a spike.
_CONSTANT_RELATIVE_WIDTH = 1e-6


def estimate_density(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid and ArviZ's density estimate on it, for a vector of draws.

    The bandwidth follows Scott's rule, with the sd estimated from the interquartile range. ArviZ
    reflects the kernel at the ends of the grid, so the density does not decay at a bound.
    """
    draws = draws.astype(float)
    lower, upper = _compute_range(draws)
    central_draws = draws[(lower <= draws) & (draws <= upper)]
    if len(np.unique(central_draws)) < 2:
        # ArviZ has no estimate for a constant. Return a narrow triangle of unit area.
        half_width = (upper - lower) / _BIN_COUNT
        grid = np.median(draws) + half_width * np.array([-_BIN_COUNT, -1, 0, 1, _BIN_COUNT])
        return grid, np.array([0, 0, 1, 0, 0]) / half_width
    bandwidth = max(
        stats.iqr(draws, scale="normal") * len(draws) ** (-1 / 5),
        _MIN_BANDWIDTH_IN_BINS * (upper - lower) / _BIN_COUNT,
    )
    grid, density, _ = array_stats.kde(central_draws, grid_len=_BIN_COUNT, bw=float(bandwidth))
    return grid, density


def estimate_joint_density(points: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Return two grids and an unnormalized density over them, for `points` of shape (draw, 2).

    It is a histogram smoothed by a Gaussian kernel that is reflected at the ends of the grids.
    """
    ranges = [_compute_range(column) for column in points.T.astype(float)]
    counts, bin_edges = np.histogramdd(points, _JOINT_BIN_COUNT, ranges)
    bandwidths = stats.iqr(points, axis=0, scale="normal") * len(points) ** (-1 / 6)
    # Scale to the conditional sd. The marginal sd would oversmooth strongly correlated variables.
    correlation = np.corrcoef(points.T)[0, 1]
    bandwidths *= np.sqrt(np.nan_to_num(1 - correlation**2).clip(0))
    bin_widths = np.ptp(ranges, axis=1) / _JOINT_BIN_COUNT
    density = ndimage.gaussian_filter(
        counts, (bandwidths / bin_widths).clip(_MIN_BANDWIDTH_IN_BINS)
    )
    return [(edges[1:] + edges[:-1]) / 2 for edges in bin_edges], density


def _compute_range(draws: np.ndarray) -> tuple[float, float]:
    """Return the ends of the grid, which differ even if the draws are constant."""
    lower, upper = np.quantile(draws, _RANGE_QUANTILES)
    if lower == upper:
        upper += _CONSTANT_RELATIVE_WIDTH * (abs(lower) or 1.0)
    return lower, upper
