"""Find which ends of local searches lie on one ridge of the posterior, and so are one mode."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from bmc_pymc.inference.surrogate.candidates import Candidates
from bmc_pymc.inference.surrogate.predictor import Surrogate

# Each point is tested for a connection with this many of the nearest ones.
_NEIGHBOR_COUNT = 10
# The fractions of the line between two points at which the log density is evaluated.
_PATH_FRACTIONS = np.array([0.25, 0.5, 0.75])
# Two points are connected if the log density on that line is at most this far below the lower of
# their log densities.
_MAX_LOGP_DROP = 3.0


def label_ridges(
    surrogate: Surrogate, candidates: Candidates, mode_points: np.ndarray
) -> np.ndarray:
    """Return a label for each of `mode_points`, which is equal if `candidates` connect them."""
    density = candidates.density

    def compute_logp(points: np.ndarray) -> np.ndarray:
        return density.compute_logp(
            points, surrogate.predict_outputs(density.compute_inputs(points))
        )

    points = np.vstack([mode_points, np.unique(candidates.points, axis=0)])
    scaled_points = points / points.std(axis=0).clip(np.finfo(float).tiny)
    neighbor_count = min(_NEIGHBOR_COUNT + 1, len(points))
    ends = KDTree(scaled_points).query(scaled_points, neighbor_count)[1].ravel()
    starts = np.repeat(np.arange(len(points)), neighbor_count)
    path_logp = [
        compute_logp((1 - fraction) * points[starts] + fraction * points[ends])
        for fraction in _PATH_FRACTIONS
    ]
    logp = compute_logp(points)
    is_edge = np.min(path_logp, axis=0) > np.minimum(logp[starts], logp[ends]) - _MAX_LOGP_DROP
    is_edge &= np.isfinite(logp[starts] + logp[ends])
    edges = (starts[is_edge], ends[is_edge])
    graph = coo_array((np.ones(is_edge.sum()), edges), shape=(len(points), len(points)))
    return connected_components(graph, directed=False)[1][: len(mode_points)]
