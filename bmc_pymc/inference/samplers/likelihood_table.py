"""Propose two aleatory values for each unit from a table of the units' likelihoods.

A unit is an experiment, or a row if there are no experiments. The table has one cell for each pair
of intervals of the two parameters, and does not depend on the population. Given a population, a
unit's proposal is about proportional to the population's density times the tabulated likelihood.

The population's latent values are `mean + factor @ normals`, for a lower-triangular `factor` and
two standard normals. The first normal's range is divided into bins, and the table gives each bin's
approximate marginal likelihood. After a bin and a value within it have been drawn, the table's row
at that value weights the intervals of the second parameter. Within a bin or an interval, the
proposal is proportional to the population, so a population may be narrower than one cell.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri

from bmc_pymc.model.population_draws import PopulationDraws

# Intervals are at equal steps of the CDF of the population, widened by this factor. For a normal
# population, that minimizes the mean squared error of a piecewise constant approximation.
INTERVAL_WIDENING = np.sqrt(3)
# The lower limit of a cell's likelihood, relative to the unit's largest. It keeps the proposal
# positive wherever the population is.
_MIN_RELATIVE_LIKELIHOOD = 1e-12


@dataclass(frozen=True)
class LikelihoodTable:
    """Each unit's likelihood, as a piecewise constant function of two parameters.

    Attributes
    ----------
    edges
        The values between each parameter's intervals, over (parameter, edge). The first and the
        last interval extend to the ends of the support.
    likelihoods
        Over (first parameter's interval, second parameter's interval, unit). Each unit's values
        are divided by its largest likelihood at any node.
    """

    edges: np.ndarray
    likelihoods: np.ndarray

    @classmethod
    def from_nodes(
        cls, nodes: np.ndarray, compute_log_likelihood: Callable[[np.ndarray], np.ndarray]
    ) -> Self:
        """Tabulate between the sorted values `nodes`, which are over (parameter, node).

        `compute_log_likelihood` maps values over (point, parameter) to an array over (point, unit).
        A cell gets the mean of the likelihoods at its corners.
        """
        node_count = nodes.shape[1]
        points = np.stack(np.meshgrid(*nodes, indexing="ij"), axis=-1).reshape(-1, len(nodes))
        log_likelihoods = compute_log_likelihood(points)
        log_likelihoods -= np.nan_to_num(log_likelihoods.max(axis=0), neginf=0)
        corners = np.exp(log_likelihoods).reshape(node_count, node_count, -1)
        means = (corners[:-1, :-1] + corners[:-1, 1:] + corners[1:, :-1] + corners[1:, 1:]) / 4
        return cls(nodes[:, 1:-1], means + _MIN_RELATIVE_LIKELIHOOD)

    def draw_latent_values(
        self, population: PopulationDraws, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return proposals over (draw, parameter, unit), one for each draw of `population`.

        Also return the log of the population's density divided by the proposal's, summed over the
        units. It is NaN for a draw whose population is invalid.
        """
        draw_count, parameter_count = population.mean.shape
        latent_edges = np.empty((draw_count, *self.edges.shape))
        for index, marginal in enumerate(population.marginals.values()):
            latent_edges[:, index] = marginal.to_latent(self.edges[None, index])
        offsets = latent_edges - population.mean[..., None]
        factors = population.total_factor
        normals = np.empty((draw_count, parameter_count, self.likelihoods.shape[-1]))
        log_ratios = np.empty(draw_count)
        for draw in range(draw_count):
            normals[draw], log_ratios[draw] = self._draw_normals(offsets[draw], factors[draw], rng)
        return population.mean[..., None] + factors @ normals, log_ratios

    def _draw_normals(
        self, edge_offsets: np.ndarray, factor: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, float]:
        """Return one population's normals over (parameter, unit), and the total log ratio.

        `edge_offsets` are the latent values of `edges`, minus the population's mean.
        """
        bin_count, _, unit_count = self.likelihoods.shape

        def find_rows(first_normals: np.ndarray) -> np.ndarray:
            """Return the index of the first parameter's interval that each normal falls in."""
            return np.searchsorted(edge_offsets[0], factor[0, 0] * first_normals)

        def compute_second_cdfs(first_normals: np.ndarray) -> np.ndarray:
            """Return the conditional CDF at the ends of the intervals, over (normal, end)."""
            ends = np.concatenate([[-np.inf], edge_offsets[1], [np.inf]])
            return ndtr((ends - factor[1, 0] * first_normals[:, None]) / factor[1, 1])

        # The even elements are the ends of the bins, and the odd elements are their centers.
        bin_points = INTERVAL_WIDENING * ndtri(np.linspace(0, 1, 2 * bin_count + 1))
        bin_centers = bin_points[1::2]
        probabilities = np.diff(compute_second_cdfs(bin_centers))
        bin_likelihoods = (probabilities[:, None] @ self.likelihoods[find_rows(bin_centers)])[:, 0]
        first, first_log_ratios = _draw_weighted_normals(
            ndtr(bin_points[None, ::2]), bin_likelihoods.T, rng
        )
        row_likelihoods = self.likelihoods[find_rows(first), :, np.arange(unit_count)]
        second, second_log_ratios = _draw_weighted_normals(
            compute_second_cdfs(first), row_likelihoods, rng
        )
        return np.array([first, second]), float((first_log_ratios + second_log_ratios).sum())


def _draw_weighted_normals(
    cdfs: np.ndarray, weights: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw from a standard normal density times piecewise constant `weights`, once for each unit.

    `weights` is over (unit, interval), and `cdfs` has the normal CDF at the intervals' ends. Also
    return the log of the normal density divided by the density of each draw.
    """
    unit_count, interval_count = weights.shape
    units = np.arange(unit_count)
    cdfs = np.broadcast_to(cdfs, (unit_count, interval_count + 1))
    cumulative_masses = np.cumsum(np.diff(cdfs).clip(0) * weights, axis=1)
    total_masses = cumulative_masses[:, -1]
    thresholds = rng.random(unit_count) * total_masses
    intervals = (cumulative_masses[:, :-1] <= thresholds[:, None]).sum(axis=1)
    lower = cdfs[units, intervals]
    upper = cdfs[units, intervals + 1]
    normals = ndtri(lower + rng.random(unit_count) * (upper - lower))
    return normals, np.log(total_masses / weights[units, intervals])
