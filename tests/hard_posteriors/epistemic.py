"""Problems whose unknowns are all epistemic, and enter linearly except for at most three."""

from dataclasses import dataclass

import numpy as np

from .judge import Interval, Reference
from .problem import NOISE_NAME, HardPosterior
from .quadrature import (
    LOG_DENSITY_RANGE,
    bisect_cells,
    build_normal_mixture_cdf,
    build_prior_cell_cdf,
    normalize_log_weights,
)

# The outputs of one batch of cells have about this many elements, so that they fit the CPU cache.
BATCH_ELEMENT_COUNT = 200_000


@dataclass(frozen=True, kw_only=True, eq=False)
class EpistemicProblem(HardPosterior):
    """A problem whose reference is the midpoint rule over its nonlinear unknowns.

    The simulator must be jointly affine in the other unknowns, whose priors must be `Normal`. They
    are integrated analytically. A region that is not an `Interval` must not depend on them.

    Attributes
    ----------
    cell_counts
        For each nonlinear unknown, the initial number of cells of equal prior probability. A cell
        must be at most a few conditional sds wide, so that no mode lies between the midpoints.
    bisection_count
        How many times the cells that have mass are bisected along every axis.
    """

    cell_counts: dict[str, int]
    bisection_count: int

    @property
    def linear_names(self):
        return [name for name in self.priors if name not in self.cell_counts]

    def declare_model(self, simulator):
        import bmc_pymc as bmc

        priors = {name: prior.build_distribution() for name, prior in self.priors.items()}
        noise = priors.pop(NOISE_NAME, self.noise_sd)
        return bmc.epistemic_model(simulator, self.data, observed="y", priors=priors, noise=noise)

    def compute_outputs(self, values):
        parameters = {name: value for name, value in values.items() if name != NOISE_NAME}
        return self.simulator(**self.input_columns, **parameters)

    def compute_reference(self, resolution=1.0):
        grid_shape = np.array([round(resolution * count) for count in self.cell_counts.values()])
        cell_indices = np.indices(grid_shape).reshape(len(grid_shape), -1).T
        for _ in range(self.bisection_count):
            log_weights, _, _ = self.evaluate_cells(cell_indices, grid_shape)
            has_mass = log_weights > log_weights.max() - LOG_DENSITY_RANGE
            cell_indices = bisect_cells(cell_indices[has_mass])
            grid_shape = 2 * grid_shape
        log_weights, means, sds = self.evaluate_cells(cell_indices, grid_shape)
        weights = normalize_log_weights(log_weights)

        cdfs = {}
        for axis, name in enumerate(self.cell_counts):
            masses = np.bincount(cell_indices[:, axis], weights, minlength=grid_shape[axis])
            cdfs[name] = build_prior_cell_cdf(self.priors[name], masses)
        for index, name in enumerate(self.linear_names):
            cdfs[name] = build_normal_mixture_cdf(weights, means[:, index], sds[:, index])
        midpoints = self.compute_midpoints(cell_indices, grid_shape)
        region_probabilities = {
            name: region.compute_probability(cdfs)
            if isinstance(region, Interval)
            else float(weights @ region(midpoints))
            for name, region in self.regions.items()
        }
        return Reference({name: cdfs[name] for name in self.judged_names}, region_probabilities)

    def compute_midpoints(self, cell_indices, grid_shape):
        """Return the value of each nonlinear unknown at the prior median of each cell."""
        unit_points = (cell_indices + 0.5) / grid_shape
        return {
            name: self.priors[name].compute_quantile(unit_points[:, axis])
            for axis, name in enumerate(self.cell_counts)
        }

    def evaluate_cells(self, cell_indices, grid_shape):
        """Return the results of `integrate_linear_unknowns` at the midpoints of the cells."""
        element_count = len(cell_indices) * len(self.data["y"]) * (len(self.linear_names) + 1)
        batches = np.array_split(cell_indices, 1 + element_count // BATCH_ELEMENT_COUNT)
        results = [
            self.integrate_linear_unknowns(self.compute_midpoints(batch, grid_shape))
            for batch in batches
        ]
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def integrate_linear_unknowns(self, nonlinear_values):
        """Integrate over the linear unknowns, given the nonlinear ones over (point,).

        Return the log marginal likelihood up to a constant, over (point,), and the conditional
        means and sds of the linear unknowns, over (point, linear unknown).
        """
        linear_count = len(self.linear_names)
        prior_means = np.array([self.priors[name].mu for name in self.linear_names])
        prior_sds = np.array([self.priors[name].sigma for name in self.linear_names])
        # Probe 0 is the prior mean. Probe i + 1 adds one prior sd to linear unknown i.
        probes = prior_means + np.vstack([np.zeros(linear_count), np.diag(prior_sds)])
        values = {name: value[:, None, None] for name, value in nonlinear_values.items()}
        values |= {name: probes[:, [index]] for index, name in enumerate(self.linear_names)}
        noise_sd = values.get(NOISE_NAME, self.noise_sd)
        # The axes are (point, probe, row).
        probe_residuals = (self.data["y"] - self.compute_outputs(values)) / noise_sd
        residuals = probe_residuals[:, 0]
        basis = probe_residuals[:, :1] - probe_residuals[:, 1:]

        # The coefficients of `basis` have standard normal priors.
        precision = np.eye(linear_count) + basis @ basis.mT
        covariance = np.linalg.inv(precision)
        coefficients = np.matvec(covariance, np.matvec(basis, residuals))
        fit_residuals = residuals - np.vecmat(coefficients, basis)
        penalty = np.vecdot(fit_residuals, fit_residuals) + np.vecdot(coefficients, coefficients)
        log_likelihood = -(penalty + np.linalg.slogdet(precision).logabsdet) / 2
        log_likelihood -= len(self.data["y"]) * np.log(np.ravel(noise_sd))
        means = prior_means + prior_sds * coefficients
        sds = prior_sds * np.sqrt(np.linalg.diagonal(covariance))
        return log_likelihood, means, sds
