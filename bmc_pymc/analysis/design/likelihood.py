"""The likelihood of a candidate's simulated readings, with its latent values integrated out.

The posterior draws are arranged in `groups`, over (group, draw). Each of a group's first
`reading_count` draws generates one vector of readings, which is then evaluated at all its draws.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bmc_pymc.analysis.design.candidate import Candidate, draw_sobol_normals
from bmc_pymc.analysis.design.errors import GaussianErrors
from bmc_pymc.backend.batched import iterate_chunks


@dataclass(frozen=True)
class SimulatedReadings:
    """Readings over (group, reading, row), and their log likelihoods over (group, reading, draw).

    If the likelihoods are Monte Carlo estimates, `half_log_likelihoods` holds those of the two
    halves of their sample. A reading whose run failed is NaN.
    """

    readings: np.ndarray
    log_likelihoods: np.ndarray
    half_log_likelihoods: tuple[np.ndarray, ...] = ()


class CandidateLikelihood(Protocol):
    """Simulates readings and evaluates their likelihoods, within a budget for each call."""

    def count_affordable_readings(self, group_size: int) -> int:
        """Return how many readings one call may simulate, in total over its groups."""

    def simulate_readings(
        self, groups: np.ndarray, reading_count: int, rng: np.random.Generator
    ) -> SimulatedReadings: ...


@dataclass(frozen=True)
class ExactLikelihood:
    """The likelihood of a candidate that has an affine form, which needs no further runs.

    `max_pair_count` limits the pairs of a reading and a draw in one call.
    """

    candidate: Candidate
    max_pair_count: int

    def count_affordable_readings(self, group_size: int) -> int:
        return self.max_pair_count // group_size

    def simulate_readings(
        self, groups: np.ndarray, reading_count: int, rng: np.random.Generator
    ) -> SimulatedReadings:
        readings = self._draw_readings(groups[:, :reading_count], rng)
        group_count, group_size = groups.shape
        row_count = self.candidate.row_count
        log_likelihoods = np.empty((group_count, reading_count, group_size))
        for chunk in iterate_chunks(group_count, reading_count * group_size * row_count):
            for columns in iterate_chunks(group_size, reading_count * row_count):
                logp = self._compute_logp(groups[chunk, columns], readings[chunk, None])
                log_likelihoods[chunk, :, columns] = logp.mT
        return SimulatedReadings(readings, log_likelihoods)

    def _draw_readings(self, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        candidate = self.candidate
        if not isinstance(candidate.errors, GaussianErrors):
            return candidate.errors.draw_readings(candidate.sample[draws], rng)
        assert candidate.affine_mean is not None and candidate.loadings is not None
        dimension = candidate.latent.dimension
        normals = draw_sobol_normals(draws.size, dimension + candidate.row_count, rng)
        normals = rng.permutation(normals).reshape(*draws.shape, -1)
        deviations = np.vecmat(normals[..., :dimension], candidate.loadings[draws])
        errors = candidate.errors.draw_errors(draws, normals[..., dimension:])
        return candidate.affine_mean[draws] + deviations + errors

    def _compute_logp(self, draws: np.ndarray, readings: np.ndarray) -> np.ndarray:
        """Return log likelihoods over (group, draw, reading)."""
        candidate = self.candidate
        if not isinstance(candidate.errors, GaussianErrors):
            outputs = candidate.sample[draws, None]
            return candidate.errors.compute_pointwise_logp(readings, outputs).sum(axis=-1)
        assert candidate.affine_mean is not None and candidate.loadings is not None
        residuals = readings - candidate.affine_mean[draws, None]
        return candidate.errors.compute_marginal_logp(draws, residuals, candidate.loadings[draws])
