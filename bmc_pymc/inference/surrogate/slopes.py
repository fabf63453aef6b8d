"""`SlopeEstimate`: the simulator's Jacobian at one run, from other runs around it.

Each site's outputs are modeled as a Taylor series with random coefficients, so a run counts for
less the farther it is. This is the regression form of the minimum Frobenius norm models of
derivative-free optimization (Conn, Scheinberg and Vicente, 2009, *Introduction to Derivative-Free
Optimization*, chapter 5). All lengths are in prior sds.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bmc_pymc.inference.surrogate.layout import RunLayout
from bmc_pymc.inference.surrogate.runs import RunTable

# The number of nearest runs that are used, as a multiple of a site's inputs plus one.
_NEIGHBOR_COUNT_PER_INPUT = 4
# The uncertainty of a slope about which no run is informative. A slope's uncertainty is the step
# length at which a forward difference would be equally inaccurate.
_MAX_UNCERTAINTY = 100.0
# The variance of a run's solver error, relative to that of the run's quadratic term.
_RELATIVE_NUGGET = 0.01
# The variance of a run's cubic term at a distance of 1, relative to that of its quadratic term.
_CUBIC_VARIANCE = 4.0
# Both variances grow with this power of the excess ratio, which is the factor by which a run's
# outputs changed faster than those of the nearest runs, as they do near a pole.
_EXCESS_RATIO_POWER = 4
# The upper limit of the excess ratio, which prevents overflow.
_MAX_EXCESS_RATIO = 1e50
# A run nearer than this repeats the center, within a solver's error.
_MIN_DISTANCE = 1e-9


@dataclass(frozen=True)
class SlopeEstimate:
    """The Jacobian at a run, and how well the other runs determine it.

    Attributes
    ----------
    jacobian
        The slopes over (output, input), for inputs in prior sds.
    covariances
        For each site, the covariance of the slopes over (input, input). A forward difference with
        the step h gives the variance h² along that step.
    """

    layout: RunLayout
    jacobian: np.ndarray
    covariances: list[np.ndarray]

    @classmethod
    def from_runs(
        cls, runs: RunTable, run_indices: list[int], inputs: np.ndarray, outputs: np.ndarray
    ) -> Self:
        """Return the estimate at `inputs` and `outputs`, from the runs with these `run_indices`."""
        layout = runs.layout
        offsets = (runs.inputs[run_indices] - inputs) / layout.input_scale
        changes = runs.outputs[run_indices] - outputs
        jacobian = np.zeros((len(outputs), len(inputs)))
        covariances = []
        for site in layout.sites:
            slopes, covariance = _regress_slopes(
                offsets[:, site.input_indices], changes[:, site.output_indices]
            )
            jacobian[np.ix_(site.output_indices, site.input_indices)] = slopes.T
            covariances.append(covariance)
        return cls(layout, jacobian, covariances)

    def select_directions(self, max_uncertainty: float, step_length: float) -> list[int]:
        """Return the `parameter_directions` in which runs are needed, with the most needed first.

        After a run at `step_length` along each, no uncertainty exceeds `max_uncertainty`.
        """
        directions = self.layout.parameter_directions.astype(float)
        site_directions = [directions[:, site.input_indices] for site in self.layout.sites]
        covariances = [
            masks @ covariance @ masks.T
            for masks, covariance in zip(site_directions, self.covariances, strict=True)
        ]
        selected: list[int] = []
        while True:
            variances = np.max([np.diag(covariance) for covariance in covariances], axis=0)
            variances[selected] = 0
            if variances[index := int(variances.argmax())] <= max_uncertainty**2:
                return selected
            selected.append(index)
            for covariance in covariances:
                column = covariance[index].copy()
                covariance -= np.outer(column, column) / (column[index] + step_length**2)


@np.errstate(all="ignore")
def _regress_slopes(offsets: np.ndarray, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one site's slopes over (input, output), and their covariance."""
    dimension = offsets.shape[1]
    distances = np.linalg.norm(offsets, axis=1)
    secant_norms = np.linalg.norm(changes, axis=1) / distances
    indices = np.flatnonzero(np.isfinite(secant_norms) & (distances > _MIN_DISTANCE))
    indices = indices[np.argsort(distances[indices])][: _NEIGHBOR_COUNT_PER_INPUT * (dimension + 1)]
    if not len(indices):
        return np.zeros((dimension, changes.shape[1])), _MAX_UNCERTAINTY**2 * np.eye(dimension)
    distances = distances[indices]
    secant_norms = secant_norms[indices]
    excess_ratios = np.fmax(secant_norms / secant_norms[: dimension + 1].max(), 1).clip(
        max=_MAX_EXCESS_RATIO
    )
    directions = offsets[indices] / distances[:, None]
    nuggets = (
        _RELATIVE_NUGGET + _CUBIC_VARIANCE * distances**2
    ) * excess_ratios**_EXCESS_RATIO_POWER
    factor = np.linalg.cholesky((directions @ directions.T) ** 2 + np.diag(nuggets))
    design = np.linalg.solve(factor, directions / distances[:, None])
    responses = np.linalg.solve(factor, changes[indices] / distances[:, None] ** 2)
    pseudoinverse = np.linalg.pinv(np.vstack([design, np.eye(dimension) / _MAX_UNCERTAINTY]))
    return pseudoinverse[:, : len(indices)] @ responses, pseudoinverse @ pseudoinverse.T
