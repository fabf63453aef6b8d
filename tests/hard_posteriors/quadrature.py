"""Marginal CDFs from the cell masses of a grid, and the subdivision of a grid's cells."""

import itertools

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import ndtr

# A cell is dropped if its log density is this far below the maximum, which is 7 sds of a Gaussian.
LOG_DENSITY_RANGE = 25.0


def compute_unit_midpoints(cell_count):
    """Return the midpoints of `cell_count` equal cells of the unit interval."""
    return (np.arange(cell_count) + 0.5) / cell_count


def normalize_log_weights(log_weights):
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def build_histogram_cdf(edges, masses):
    """Return a smooth CDF that has these `masses` between consecutive `edges`."""
    cumulative_masses = np.append(0, np.cumsum(masses)) / np.sum(masses)
    # The reciprocal of a subnormal slope overflows, which correctly gives a derivative of zero.
    with np.errstate(over="ignore"):
        interpolator = PchipInterpolator(edges, cumulative_masses)
    return lambda value: interpolator(np.clip(value, edges[0], edges[-1]))


def build_prior_cell_cdf(prior, masses):
    """Return the CDF of a variable with these `masses` in cells of equal `prior` probability."""
    unit_cdf = build_histogram_cdf(np.linspace(0, 1, len(masses) + 1), masses)
    return lambda value: unit_cdf(prior.compute_cdf(value))


def build_normal_mixture_cdf(weights, means, sds):
    return lambda value: ndtr((np.expand_dims(value, -1) - means) / sds) @ weights


def bisect_cells(cell_indices):
    """Return the indices, over (cell, axis), of the cells' parts on a grid of half the spacing."""
    axis_count = cell_indices.shape[1]
    offsets = np.array(list(itertools.product((0, 1), repeat=axis_count)))
    return (2 * cell_indices[:, None] + offsets).reshape(-1, axis_count)
