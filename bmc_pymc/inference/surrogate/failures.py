"""A classifier of where the simulator fails: a support vector machine with the patches' kernel.

A linear term dominates its kernel, so that a flat boundary is located in few runs.
"""

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

from bmc_pymc.inference.surrogate.frame import Frame
from bmc_pymc.inference.surrogate.predictor import PatchArrays
from bmc_pymc.inference.surrogate.process import MAX_RUN_COUNT, compute_correlation

# The length scale of a curved boundary, in the sds of a frame.
_LENGTH = 3.0
# Runs beyond this many times a typical draw's distance do not inform the boundary.
_MAX_RELATIVE_DISTANCE = 6.0
# The prior variance of the classifier's constant and of each of its slopes, relative to that of its
# nonlinear term.
_TREND_VARIANCE = 3.0
# The ridge on the kernel's diagonal. It is so small that every run is classified correctly.
_RIDGE = 1e-6
# The classifier's value where no near run has failed. Any value above 1 means certain success.
_SUCCESS_MARGIN = 2.0


def fit_classifier(frame: Frame, inputs: np.ndarray, has_failed: np.ndarray) -> PatchArrays:
    """Return a patch whose output is at least 1 at successful runs, and at most -1 at others."""
    dimension = len(frame.center)
    distances = frame.compute_distances(inputs)
    indices = np.argsort(distances)[:MAX_RUN_COUNT]
    indices = indices[distances[indices] < _MAX_RELATIVE_DISTANCE * np.sqrt(dimension)]
    nodes = np.zeros((1, dimension))
    weights = np.zeros(1)
    trend_coefficients = np.append(_SUCCESS_MARGIN, np.zeros(dimension))
    if has_failed[indices].any():
        if has_failed[indices].all():
            indices = np.append(indices, np.where(has_failed, np.inf, distances).argmin())
        points = frame.whiten_inputs(inputs[indices])
        nodes = points / _LENGTH
        trend = np.column_stack([np.ones(len(points)), points])
        kernel = _TREND_VARIANCE * trend @ trend.T + compute_correlation(nodes, nodes)
        weights = _solve_dual_problem(kernel, np.where(has_failed[indices], -1.0, 1.0))
        trend_coefficients = _TREND_VARIANCE * weights @ trend
    inverse_lengths = np.full(dimension, 1 / _LENGTH)
    return PatchArrays.from_expansion(
        frame,
        inverse_lengths,
        nodes,
        weights[:, None],
        trend_coefficients[:, None],
        np.ones((1, 1)),
    )


def _solve_dual_problem(kernel: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the signed weights of the separator with the widest margin."""
    ridge = _RIDGE * np.diag(np.sqrt(np.diag(kernel)))
    factor = cholesky(np.outer(labels, labels) * kernel + ridge)
    multipliers, _ = nnls(factor, solve_triangular(factor, np.ones(len(labels)), trans="T"))
    return labels * multipliers
