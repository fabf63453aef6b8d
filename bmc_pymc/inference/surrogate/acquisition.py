"""Select the candidates at which runs most reduce the surrogate's error over the posterior."""

import numpy as np

from bmc_pymc.inference.surrogate.candidates import Candidates
from bmc_pymc.inference.surrogate.fitting import SurrogateFit

# The largest fraction of the posterior at which it may be unknown whether the simulator fails.
MAX_UNCLASSIFIED_FRACTION = 0.04
# The weight of the error at a tail candidate, relative to that at a draw of the posterior.
_TAIL_WEIGHT = 0.3
# A run in the bulk is the best of this many random draws. The best of all would lie so far out that
# its error says little about the posterior's.
_BULK_CHOICE_COUNT = 10
# An error variance below this fraction of a site's largest one is rounding error.
_RELATIVE_VARIANCE_FLOOR = 1e-6


def compute_unclassified_fraction(fit: SurrogateFit, candidates: Candidates) -> float:
    """Return the fraction of the posterior that lies between the failed and the successful runs."""
    return float(np.mean(fit.surrogate.compute_margins(candidates.inputs[~candidates.is_tail]) < 1))


def select_runs(
    fit: SurrogateFit, candidates: Candidates, run_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the indices of `run_count` candidates, alternately from the bulk and from the tails.

    Each minimizes the summed variance at all candidates, given those before it (Cohn, 1996, "Neural
    network exploration using optimal experiment design"). That favors points where the surrogate
    is least certain, so the errors at the runs overstate the typical error.
    """
    margins = fit.surrogate.compute_margins(candidates.inputs)
    covariances = fit.compute_error_covariances(candidates.inputs)
    floors = _RELATIVE_VARIANCE_FLOOR * covariances.max(axis=(1, 2))[:, None]
    floors += np.finfo(float).tiny
    weights = np.where(candidates.is_tail, _TAIL_WEIGHT, 1.0)
    is_available = np.ones(len(margins), dtype=bool)
    locates_boundary = compute_unclassified_fraction(fit, candidates) > MAX_UNCLASSIFIED_FRACTION
    selected = []
    for position in range(run_count):
        variances = np.maximum(np.diagonal(covariances, axis1=1, axis2=2), 0) + floors
        reductions = (weights @ covariances**2 / variances).sum(axis=0)
        is_preferred = (candidates.is_tail == bool(position % 2)) & (margins > 0)
        if not position % 2:
            indices = rng.permutation(np.flatnonzero(is_preferred & is_available))
            is_preferred[indices[_BULK_CHOICE_COUNT:]] = False
        elif locates_boundary:
            # A random one of the uncertain points halves their fraction on average.
            is_preferred = ~candidates.is_tail & (margins < 1)
            reductions = rng.random(len(margins)) - np.abs(margins)
        if not (is_preferred & is_available).any():
            is_preferred = is_available
        if not is_available.any():
            break
        index = int(np.where(is_preferred & is_available, reductions, -np.inf).argmax())
        selected.append(index)
        is_available &= (candidates.inputs != candidates.inputs[index]).any(axis=1)
        columns = covariances[:, index].copy()
        covariances -= columns[:, :, None] * (columns / variances[:, [index]])[:, None]
    return np.array(selected, dtype=int)
