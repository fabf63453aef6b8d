"""The density of the shared coordinates, whose integrals over regions the audit compares."""

import numpy as np

from bmc_pymc.inference.draws import Draws
from bmc_pymc.inference.importance.proposal import Proposal
from bmc_pymc.inference.targets.piecewise import PiecewiseTarget

# The final fraction of each chain from which a black box's aleatory values are taken. The
# simulator's cache usually still holds the outputs of those draws.
RECENT_DRAW_FRACTION = 0.25


class MarginalDensity:
    """The target's own density, or with sampled aleatory values an unbiased estimate of a marginal.

    For a posterior draw `(s, z)` of the shared and the standardized aleatory coordinates, and any
    normalized density `r`, the expectation of `p(t, z) r(s) / p(s, z)` is the normalized marginal
    density at `t`. Taking `z` from the draws keeps that precise where `z` is far from normal.

    Parameters
    ----------
    reference_density
        The density `r`, which should be close to that of the draws.
    max_reference_count
        The largest number of draws whose aleatory values are used.

    Attributes
    ----------
    reference_points
        The draws whose aleatory values are used, as points of the target, if `is_normalized`.
    """

    def __init__(
        self,
        target: PiecewiseTarget,
        draws: Draws,
        reference_density: Proposal,
        max_reference_count: int,
        rng: np.random.Generator,
    ) -> None:
        self._target = target
        self.is_normalized = target.targets[0].standardization is not None
        if not self.is_normalized:
            return
        shared = np.concatenate(draws.points[:, draws.unit_draw_indices])
        indices = np.arange(len(shared)).reshape(len(draws.points), -1)
        if target.targets[0].is_black_box:
            indices = indices[:, int((1 - RECENT_DRAW_FRACTION) * indices.shape[1]) :]
        indices = rng.permutation(indices.ravel())[:max_reference_count]
        self._unit_points = _standardize_draws(target, draws, shared[indices], indices)
        self.reference_points = np.hstack([shared[indices], self._unit_points])
        logp = target.compute_logp(self.reference_points)
        log_factors = reference_density.compute_logpdf(shared[indices]) - logp
        self._log_factors = np.where(np.isfinite(logp), log_factors, -np.inf)

    def limit_batch_size(self, batch_size: int) -> int:
        """Return `batch_size`, limited so that each point gets another draw's aleatory values."""
        return min(batch_size, len(self._log_factors)) if self.is_normalized else batch_size

    def compute_logp(self, points: np.ndarray) -> np.ndarray:
        """Return the log density, which is `-inf` at a point that is not finite."""
        indices = np.flatnonzero(np.isfinite(points).all(axis=1))
        logp = np.full(len(points), -np.inf)
        if self.is_normalized:
            full_points = np.hstack([points[indices], self._unit_points[indices]])
            logp[indices] = self._target.compute_logp(full_points) + self._log_factors[indices]
        else:
            logp[indices] = self._target.compute_logp(points[indices])
        return logp


def _standardize_draws(
    target: PiecewiseTarget, draws: Draws, shared: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """Return the standardized aleatory coordinates of some draws, over (draw, coordinate).

    `indices` selects among the draws that keep their aleatory values, and `shared` holds the
    selected draws' shared coordinates. The values are standardized again, because a sampler may
    have used other coordinates than the target's.
    """
    cells = target.find_cells(shared)
    first_target = target.targets[0]
    standardized = np.empty((len(shared), first_target.dimension - first_target.shared_dimension))
    for cell in np.unique(cells):
        is_in_cell = cells == cell
        standardization = target.targets[cell].standardization
        assert standardization is not None
        drawn = {
            variable: np.concatenate(draws.unit_values[variable.name])[indices[is_in_cell]]
            for variable in standardization.values
        }
        standardized[is_in_cell] = standardization.standardize_values(
            target.to_model_values(shared[is_in_cell]), drawn
        )
    return standardized
