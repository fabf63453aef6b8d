"""Starting points for the mode search: draws of the prior, and peaks on lines through a mode."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import ndtri
from scipy.stats import qmc

from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.targets.model_target import ModelTarget

# The number of highest-density prior draws among which `select_starts` seeks isolated points. That
# takes quadratic time.
MAX_RANKED_POINT_COUNT = 1_000
# One in this many starts is among the highest draws.
_HIGHEST_START_RATIO = 6
# One in this many of a scan's points is near the mode, at geometrically increasing distances. The
# others are spread over the prior.
_NEAR_POINT_RATIO = 3
# The smallest distance of those near points from the mode, in conditional standard deviations.
_MIN_NEAR_DISTANCE = 3.0


class LineScan(NamedTuple):
    """Points on the lines through a mode, over (point, coordinate).

    Attributes
    ----------
    peaks
        The local maxima along the lines, besides the mode itself, with the highest first.
    troughs
        The nearest local minimum on each side of each line, with the nearest first. There the
        model's response is opposite to the data's, so an amplitude of the other sign may fit.
    """

    peaks: np.ndarray
    troughs: np.ndarray


def spread_points(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Reorder each column of prior draws, so that the rows leave smaller gaps than random ones.

    The new ranks are those of a Sobol' sequence with the draws' own rank correlations (Iman and
    Conover, 1982).
    """
    point_count, dimension = points.shape
    uniforms = qmc.Sobol(dimension, rng=rng).random_base2(int(np.ceil(np.log2(point_count))))
    scores = ndtri((_rank_columns(points) + 0.5) / point_count)
    eigenvalues, eigenvectors = np.linalg.eigh(scores.T @ scores / point_count)
    correlation_sqrt = eigenvectors * np.sqrt(eigenvalues.clip(0)) @ eigenvectors.T
    normals = ndtri(uniforms[:point_count].clip(np.finfo(float).eps)) @ correlation_sqrt
    return np.take_along_axis(np.sort(points, axis=0), _rank_columns(normals), 0)


def _rank_columns(points: np.ndarray) -> np.ndarray:
    return points.argsort(axis=0).argsort(axis=0)


def select_starts(points: np.ndarray, logp: np.ndarray, start_count: int) -> np.ndarray:
    """Return indices of independent prior draws: random ones, the highest, and isolated ones.

    The first `start_count // 2` are random, so they reach each mode in proportion to its basin
    of attraction. An isolated point is far from every higher one, so it tends to lie in a basin of
    its own (Preuss, 2010).
    """
    valid = np.flatnonzero(np.isfinite(logp))
    random = valid[: start_count // 2]
    ranked = valid[np.argsort(-logp[valid])[:MAX_RANKED_POINT_COUNT]]
    # In terms of each coordinate's ranks, the draws are as dense in the prior's tails as elsewhere.
    ranks = _rank_columns(points)[ranked]
    distances = cdist(ranks, ranks, "sqeuclidean")
    is_higher = np.tri(len(ranked), k=-1, dtype=bool)
    isolation = distances.min(axis=1, where=is_higher, initial=np.inf)
    isolated = ranked[np.argsort(-isolation)]
    highest = ranked[: start_count // _HIGHEST_START_RATIO]
    return np.array(list(dict.fromkeys([*random, *highest, *isolated]))[:start_count], dtype=int)


def scan_coordinates(
    target: ModelTarget, origin: LaplaceApproximation, point_count: int, rng: np.random.Generator
) -> LineScan:
    """Vary one coordinate at a time, with `point_count` points for each.

    With the remaining parameters at a fit, a line reveals another frequency, arrival time or sign
    whose basin few prior draws would reach in several dimensions.
    """
    dimension = len(origin.point)
    near_count = point_count // _NEAR_POINT_RATIO
    spread_count = point_count - near_count
    conditional_sds = 1 / np.linalg.norm(np.linalg.inv(origin.covariance_factor), axis=0)
    peaks = [np.empty((0, dimension))]
    peak_logp = [np.empty(0)]
    troughs = [np.empty((0, dimension))]
    for i, value in enumerate(origin.point):
        levels = (np.arange(spread_count) + rng.random()) / spread_count
        prior_values = np.sort(target.prior_points[:, i])
        spread = np.interp(levels, np.linspace(0, 1, len(prior_values)), prior_values)
        min_distance = _MIN_NEAR_DISTANCE * conditional_sds[i]
        exponents = (np.arange(near_count) + rng.random()) / near_count
        distances = min_distance * max(target.prior_scale[i] / min_distance, 1) ** exponents
        near = value + distances * rng.choice([-1, 1]) * (-1) ** np.arange(near_count)
        # Negation maps one end of an interval to the other, where a phase continues.
        values = np.unique([value, -value, *spread, *near])
        points = np.tile(origin.point, (len(values), 1))
        points[:, i] = values
        logp = target.compute_logp(points)
        padded = np.pad(logp, 1, constant_values=-np.inf)
        is_peak = (logp > padded[:-2]) & (logp >= padded[2:])
        is_peak &= np.abs(values - value) > conditional_sds[i]
        peaks.append(points[is_peak])
        peak_logp.append(logp[is_peak])
        is_trough = (logp < padded[:-2]) & (logp <= padded[2:]) & np.isfinite(logp)
        troughs += [
            points[is_trough & (values < value)][-1:],
            points[is_trough & (values > value)][:1],
        ]
    trough_points = np.vstack(troughs)
    return LineScan(
        np.vstack(peaks)[np.argsort(-np.concatenate(peak_logp))],
        trough_points[np.argsort(origin.compute_distance(trough_points))],
    )
