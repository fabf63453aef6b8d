"""Problems with one shared parameter and one aleatory parameter that enters nonlinearly."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from .judge import Reference
from .priors import Normal
from .problem import HardPosterior
from .quadrature import (
    LOG_DENSITY_RANGE,
    build_histogram_cdf,
    build_prior_cell_cdf,
    compute_unit_midpoints,
    normalize_log_weights,
)

# The population's mean and sd each have this many cells of equal prior probability.
POPULATION_CELL_COUNT = 80


@dataclass(frozen=True, kw_only=True, eq=False)
class HierarchicalProblem(HardPosterior):
    """A problem whose reference integrates each experiment's aleatory value on a grid.

    For an aleatory parameter `k`, `priors` holds the shared parameter, `k_mu` and `k_sigma`, in
    that order. The scalar unknown `k_3` is the value in experiment 3. Every region must be an
    `Interval`.

    Attributes
    ----------
    aleatory_name
        The simulator's parameter that has a normal population.
    experiment_indices
        The experiment of each row, counted from 0.
    aleatory_range
        The limits of the grid of aleatory values, outside which the posterior is negligible.
    aleatory_cell_count, shared_cell_count
        The numbers of cells of the aleatory values and of the shared parameter.
    """

    aleatory_name: str
    experiment_indices: np.ndarray
    aleatory_range: tuple[float, float]
    aleatory_cell_count: int
    shared_cell_count: int

    @property
    def shared_name(self):
        return next(iter(self.priors))

    @property
    def aleatory_value_names(self):
        return [f"{self.aleatory_name}_{index}" for index in np.unique(self.experiment_indices)]

    @property
    def variable_names(self):
        return [*self.priors, *self.aleatory_value_names]

    def declare_model(self, simulator):
        import bmc_pymc as bmc

        shared, mu, sigma = (prior.build_distribution() for prior in self.priors.values())
        return bmc.calibration_model(
            simulator,
            self.data | {"specimen": self.experiment_indices},
            observed="y",
            experiment="specimen",
            params={self.shared_name: shared, self.aleatory_name: bmc.Aleatory(mu, sigma)},
            noise=self.noise_sd,
        )

    def compute_outputs(self, values):
        aleatory_values = np.concatenate([values[name] for name in self.aleatory_value_names], -1)
        parameters = {
            self.shared_name: values[self.shared_name],
            self.aleatory_name: aleatory_values[..., self.experiment_indices],
        }
        return self.simulator(**self.input_columns, **parameters)

    def transform_prior(self, unit_points):
        points = super().transform_prior(unit_points)
        _, mu, sigma, unit_values = np.split(points, [1, 2, 3], axis=-1)
        points[..., len(self.priors) :] = Normal(mu, sigma).compute_quantile(unit_values)
        return points

    def extract_draws(self, posterior):
        if self.aleatory_name not in posterior:
            return super().extract_draws(posterior)
        draws = {name: np.asarray(posterior[name]) for name in self.priors}
        aleatory_draws = np.unstack(np.asarray(posterior[self.aleatory_name]), axis=-1)
        return draws | dict(zip(self.aleatory_value_names, aleatory_draws, strict=True))

    def compute_reference(self, resolution=1.0):
        shared_prior, mu_prior, sigma_prior = self.priors.values()
        shared_cell_count = round(resolution * self.shared_cell_count)
        shared_values = shared_prior.compute_quantile(compute_unit_midpoints(shared_cell_count))
        edges = np.linspace(*self.aleatory_range, round(resolution * self.aleatory_cell_count) + 1)
        midpoints = (edges[1:] + edges[:-1]) / 2
        # The axes are (shared cell, experiment, aleatory cell).
        log_likelihoods = np.array(
            [self.compute_experiment_log_likelihoods(value, midpoints) for value in shared_values]
        )
        log_scales = log_likelihoods.max(axis=2)
        profile = log_scales.sum(axis=1)
        # Twice the usual range allows for the population's density, which the profile omits.
        has_mass = profile > profile.max() - 2 * LOG_DENSITY_RANGE
        likelihoods = np.exp(log_likelihoods[has_mass] - log_scales[has_mass, :, None])

        # A population is a cell of (mu, sigma). Exact cell probabilities, over (population,
        # aleatory cell), stay accurate where sigma is smaller than an aleatory cell.
        unit_midpoints = compute_unit_midpoints(round(resolution * POPULATION_CELL_COUNT))
        mu = mu_prior.compute_quantile(unit_midpoints)[:, None, None]
        sigma = sigma_prior.compute_quantile(unit_midpoints)[:, None]
        cell_probabilities = np.diff(ndtr((edges - mu) / sigma)).reshape(-1, len(midpoints))
        # The axes are (shared cell, experiment, population). The floor prevents log(0) and 0 / 0.
        marginal_likelihoods = np.tensordot(likelihoods, cell_probabilities.T, axes=1)
        marginal_likelihoods += np.finfo(float).tiny
        log_weights = profile[has_mass, None] + np.log(marginal_likelihoods).sum(axis=1)
        weights = normalize_log_weights(log_weights)

        shared_masses = np.zeros(shared_cell_count)
        shared_masses[has_mass] = weights.sum(axis=1)
        population_masses = weights.sum(axis=0).reshape(len(unit_midpoints), -1)
        prior_cell_masses = [shared_masses, population_masses.sum(1), population_masses.sum(0)]
        cdfs = {
            name: build_prior_cell_cdf(prior, masses)
            for (name, prior), masses in zip(self.priors.items(), prior_cell_masses, strict=True)
        }
        for index, name in enumerate(self.aleatory_value_names):
            weights_without_experiment = weights / marginal_likelihoods[:, index]
            masses = likelihoods[:, index] * (weights_without_experiment @ cell_probabilities)
            cdfs[name] = build_histogram_cdf(edges, masses.sum(axis=0))
        region_probabilities = {
            name: interval.compute_probability(cdfs) for name, interval in self.regions.items()
        }
        return Reference({name: cdfs[name] for name in self.judged_names}, region_probabilities)

    def compute_experiment_log_likelihoods(self, shared_value, aleatory_values):
        """Return the log likelihood up to a constant, over (experiment, aleatory value)."""
        parameters = {self.shared_name: shared_value, self.aleatory_name: aleatory_values[:, None]}
        outputs = self.simulator(**self.input_columns, **parameters)
        squared_residuals = ((self.data["y"] - outputs) / self.noise_sd) ** 2
        is_in_experiment = np.unique(self.experiment_indices)[:, None] == self.experiment_indices
        return -(is_in_experiment @ squared_residuals.T) / 2
