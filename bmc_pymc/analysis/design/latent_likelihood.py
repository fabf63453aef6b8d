"""A candidate's likelihood by importance sampling of its latent values.

For each simulated vector of readings, Gauss-Newton steps find a mode of the latent values, or one
from each of several starts. For each posterior draw, steps with the same Jacobian then move that
mode, and the proposal mixes its Laplace approximation with the population. All draws of a group
use the same random numbers, so the ratios of their likelihoods have little error.

Readings that are not Gaussian enter the proposal as the working response of Fisher scoring. The
weights always use the exact density.
"""

from dataclasses import dataclass, replace

import numpy as np

from bmc_pymc.analysis.design.candidate import Candidate, draw_sobol_normals
from bmc_pymc.analysis.design.errors import VARIANCE, GaussianErrors, Outputs, compute_squared_norms
from bmc_pymc.analysis.design.likelihood import SimulatedReadings
from bmc_pymc.backend.batched import iterate_chunks

# One sample in this many comes from the population, which bounds the importance weights.
_DEFENSIVE_PERIOD = 4
# The samples for each pair of a reading and a draw: two halves of one period each.
MIN_SAMPLE_COUNT = 2 * _DEFENSIVE_PERIOD
# The samples for each pair if there are several modes. Each half has two samples for each start.
_MULTIMODAL_SAMPLE_COUNT = 32
# The starts of the search for several modes. All but one are random, and those five all miss a
# basin with half of the population's mass 3% of the time.
_MULTIMODAL_START_COUNT = 6
# The number of Gauss-Newton steps if the only start is the latent values that generated a reading.
_LOCAL_STEP_COUNT = 2
# The number of Gauss-Newton steps if there are random starts too.
_GLOBAL_STEP_COUNT = 6
# Steps that move a mode to another posterior draw. The second corrects for curvature.
_TRANSFER_STEP_COUNT = 2
# A step is limited to this many population sds, so that a flat start does not diverge.
_MAX_STEP_LENGTH = 1.5
# The finite-difference step in population sds. It suits a solver that is accurate to six digits.
_DIFFERENCE_STEP = 1e-3
# The number of simulated readings in which further modes are sought.
_PILOT_READING_COUNT = 32
# A candidate is multimodal if at least this many of those readings have a further mode.
_MIN_MULTIMODAL_READING_COUNT = 2
# The squared distance from the first mode, in its Laplace sds, beyond which another mode counts.
_MIN_SQUARED_MODE_DISTANCE = 9.0
# Another mode counts only if its log density is at most this far below the first mode's.
_MAX_LOG_DENSITY_DEFICIT = 3.0


@dataclass(frozen=True)
class _Targets:
    """Simulated `readings`, and the Gaussian `response` and `variance` that stand in for them.

    All are over (*draws.shape, row). `normals` are those of the latent values that generated them.
    """

    draws: np.ndarray
    normals: np.ndarray
    readings: np.ndarray
    response: np.ndarray
    variance: np.ndarray

    def __getitem__(self, groups: slice) -> _Targets:
        return _Targets(**{name: array[groups] for name, array in vars(self).items()})


@dataclass(frozen=True)
class _Modes:
    """The results of Gauss-Newton steps, with the leading axes (group, reading, start).

    `jacobian` adds the axes (latent, row), and is that of the mean in the latent values.
    `precision` is that of the Laplace approximation of the standard `normals`.
    """

    normals: np.ndarray
    jacobian: np.ndarray
    precision: np.ndarray
    log_density: np.ndarray


def count_pilot_runs(dimension: int) -> int:
    """Return the simulator runs of `LatentLikelihood.adapt_to_modes`."""
    search_run_count = _MULTIMODAL_START_COUNT * _GLOBAL_STEP_COUNT * (dimension + 1)
    return _PILOT_READING_COUNT * (1 + search_run_count)


@dataclass(frozen=True)
class LatentLikelihood:
    """The likelihood of a candidate without an affine form.

    `max_run_count` limits the simulator runs of one call of `simulate_readings`. `sample_count` is
    the number of importance samples for each pair of a reading and a draw, and `start_count` is
    the number of starts of the search for each reading's modes.
    """

    candidate: Candidate
    max_run_count: int
    sample_count: int = MIN_SAMPLE_COUNT
    start_count: int = 1

    def adapt_to_modes(self, rng: np.random.Generator) -> LatentLikelihood:
        """Return a likelihood with several starts if the readings often have several modes."""
        multimodal = replace(
            self, sample_count=_MULTIMODAL_SAMPLE_COUNT, start_count=_MULTIMODAL_START_COUNT
        )
        draws = rng.integers(self.candidate.draw_count, size=(_PILOT_READING_COUNT, 1))
        modes = multimodal._find_modes(self._simulate_targets(draws, rng), rng)
        offsets = modes.normals - modes.normals[:, :, :1]
        squared_distances = np.vecdot(offsets, np.matvec(modes.precision[:, :, :1], offsets))
        is_dense = modes.log_density > modes.log_density[..., :1] - _MAX_LOG_DENSITY_DEFICIT
        has_second_mode = (is_dense & (squared_distances > _MIN_SQUARED_MODE_DISTANCE)).any(axis=-1)
        return multimodal if has_second_mode.sum() >= _MIN_MULTIMODAL_READING_COUNT else self

    @property
    def _step_count(self) -> int:
        return _LOCAL_STEP_COUNT if self.start_count == 1 else _GLOBAL_STEP_COUNT

    def count_affordable_readings(self, group_size: int) -> int:
        search_runs = self.start_count * self._step_count * (self.candidate.latent.dimension + 1)
        runs_per_draw = self.start_count * _TRANSFER_STEP_COUNT + self.sample_count
        return self.max_run_count // (1 + search_runs + group_size * runs_per_draw)

    def simulate_readings(
        self, groups: np.ndarray, reading_count: int, rng: np.random.Generator
    ) -> SimulatedReadings:
        candidate = self.candidate
        group_count, group_size = groups.shape
        targets = self._simulate_targets(groups[:, :reading_count], rng)
        halves = np.empty((2, group_count, reading_count, group_size))
        values_per_draw = reading_count * self.sample_count * candidate.row_count
        for chunk in iterate_chunks(group_count, group_size * values_per_draw):
            chunk_targets = targets[chunk]
            modes = self._find_modes(chunk_targets, rng)
            shape = (*chunk_targets.draws.shape, self.sample_count, candidate.latent.dimension)
            normals = rng.standard_normal(shape)[:, None]
            for columns in iterate_chunks(group_size, values_per_draw):
                draws = groups[chunk, columns]
                log_weights = self._compute_log_weights(draws, chunk_targets, modes, normals)
                by_half = log_weights.reshape(*log_weights.shape[:-1], 2, -1)
                halves[:, chunk, :, columns] = _average_in_log_space(by_half).transpose(3, 0, 2, 1)
        log_likelihoods = np.logaddexp(*halves) - np.log(2)
        return SimulatedReadings(targets.readings, log_likelihoods, tuple(halves))

    def _simulate_targets(self, draws: np.ndarray, rng: np.random.Generator) -> _Targets:
        candidate = self.candidate
        errors = candidate.errors
        dimension = candidate.latent.dimension
        all_normals = draw_sobol_normals(draws.size, dimension + candidate.row_count, rng)
        all_normals = rng.permutation(all_normals).reshape(*draws.shape, -1)
        normals = all_normals[..., :dimension]
        latent = candidate.latent[draws].transform_normals(normals)
        outputs = candidate.compute_outputs(draws, latent)
        is_failed = ~np.isfinite(outputs.mean).all(axis=-1)
        if isinstance(errors, GaussianErrors):
            variance = errors.draw_variance[draws]
            if candidate.has_latent_variance:
                variance = outputs.params[VARIANCE]
            noise = errors.draw_errors(draws, all_normals[..., dimension:], variance)
            readings = response = outputs.mean + noise
        else:
            # An observation model needs finite outputs, so a failed run gets a placeholder.
            outputs = _replace_outputs(outputs, candidate.sample[draws], is_failed)
            readings = errors.draw_readings(outputs, rng)
            variance = errors.estimate_equivalent_variance(outputs, rng)
            response = outputs.mean + variance * errors.compute_scores(readings, outputs)
        readings[is_failed] = np.nan
        return _Targets(draws, normals, readings, response, variance)

    def _whiten_vectors(
        self, draws: np.ndarray, vectors: np.ndarray, variance: np.ndarray
    ) -> np.ndarray:
        """Whiten `vectors`, over (*draws.shape, ..., row), and replace failed values by zero.

        `variance` broadcasts to `vectors`. It is unused if the draw alone determines the variance.
        """
        errors = self.candidate.errors
        if not isinstance(errors, GaussianErrors) or (
            errors.correlated is None and self.candidate.has_latent_variance
        ):
            whitened = vectors / np.sqrt(variance)
        else:
            shape = (*draws.shape, -1, vectors.shape[-1])
            flat_variance = None
            if self.candidate.has_latent_variance:
                flat_variance = np.broadcast_to(variance, vectors.shape).reshape(shape)
            whitened, _ = errors.whiten_vectors(draws, vectors.reshape(shape), flat_variance)
        return np.where(np.isfinite(whitened), whitened, 0.0).reshape(vectors.shape)

    def _find_modes(self, targets: _Targets, rng: np.random.Generator) -> _Modes:
        """Maximize the density of the latent values, at the draw that generated each reading."""
        candidate = self.candidate
        draws = targets.draws
        dimension = candidate.latent.dimension
        population = candidate.latent[draws[..., None, None]]
        normals = rng.standard_normal((*draws.shape, self.start_count, dimension))
        normals[:, :, 0] = targets.normals
        offsets = _DIFFERENCE_STEP * np.vstack([np.zeros(dimension), np.eye(dimension)])
        variance = targets.variance[:, :, None, None]
        for _ in range(self._step_count):
            latent = population.transform_normals(normals[..., None, :] + offsets)
            mean = candidate.compute_outputs(draws, latent).mean
            slopes = (mean[..., 1:, :] - mean[..., :1, :]) / _DIFFERENCE_STEP
            residuals = targets.response[:, :, None, None] - mean[..., :1, :]
            whitened_slopes = self._whiten_vectors(draws, slopes, variance)
            whitened_residuals = self._whiten_vectors(draws, residuals, variance)[..., 0, :]
            misfit = compute_squared_norms(whitened_residuals) + compute_squared_norms(normals)
            precision = np.eye(dimension) + whitened_slopes @ whitened_slopes.mT
            gradient = np.matvec(whitened_slopes, whitened_residuals) - normals
            step = np.linalg.solve(precision, gradient[..., None])[..., 0]
            length = np.linalg.norm(step, axis=-1, keepdims=True)
            normals = normals + step / np.maximum(length / _MAX_STEP_LENGTH, 1)
        jacobian = candidate.latent.inverse_factor[draws[..., None]].mT @ slopes
        log_density = np.where(np.isfinite(mean).all(axis=(-2, -1)), -misfit / 2, -np.inf)
        return _Modes(normals, jacobian, precision, log_density)

    def _transfer_modes(
        self, draws: np.ndarray, targets: _Targets, modes: _Modes
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the Laplace approximations of the standard normals, at each of `draws`.

        They are means and covariance factors, with the leading axes (group, draw, reading, start).
        """
        candidate = self.candidate
        population = candidate.latent[draws[..., None, None]]
        latent = candidate.latent[targets.draws[..., None]].transform_normals(modes.normals)
        inverse_factor = candidate.latent.inverse_factor[draws[..., None, None]]
        normals = np.matvec(inverse_factor, latent[:, None] - population.mean)
        variance = targets.variance[:, None, :, None]
        slopes = population.factor.mT @ modes.jacobian[:, None]
        whitened_slopes = self._whiten_vectors(draws, slopes, variance[..., None, :])
        precision = np.eye(population.dimension) + whitened_slopes @ whitened_slopes.mT
        covariance = np.linalg.inv(precision)
        for _ in range(_TRANSFER_STEP_COUNT):
            mean = candidate.compute_outputs(draws, population.transform_normals(normals)).mean
            residuals = targets.response[:, None, :, None] - mean
            whitened_residuals = self._whiten_vectors(draws, residuals, variance)
            gradient = np.matvec(whitened_slopes, whitened_residuals) - normals
            normals = normals + np.matvec(covariance, gradient)
        return normals, np.linalg.cholesky(covariance)

    def _compute_log_weights(
        self, draws: np.ndarray, targets: _Targets, modes: _Modes, normals: np.ndarray
    ) -> np.ndarray:
        """Return log importance weights over (group, draw, reading, sample)."""
        centers, factors = self._transfer_modes(draws, targets, modes)
        is_defensive = np.arange(self.sample_count) % _DEFENSIVE_PERIOD == 0
        # The other samples are assigned to the starts in turn.
        start_index = np.cumsum(~is_defensive) % self.start_count
        samples = np.broadcast_to(normals, (*centers.shape[:3], *normals.shape[-2:])).copy()
        for start in range(self.start_count):
            is_selected = ~is_defensive & (start_index == start)
            deviations = normals[..., is_selected, :] @ factors[:, :, :, start].mT
            samples[..., is_selected, :] = centers[..., start, None, :] + deviations

        log_population = -compute_squared_norms(samples) / 2
        scores = (samples[:, :, :, None] - centers[..., None, :]) @ np.linalg.inv(factors).mT
        log_scales = np.log(np.linalg.diagonal(factors)).sum(axis=-1, keepdims=True)
        log_ratios = -compute_squared_norms(scores) / 2 - log_scales - log_population[..., None, :]
        defensive_share = 1 / _DEFENSIVE_PERIOD
        proposal_ratio = defensive_share + (1 - defensive_share) * np.exp(log_ratios).mean(axis=-2)
        return self._compute_logp(draws, targets, samples) - np.log(proposal_ratio)

    def _compute_logp(
        self, draws: np.ndarray, targets: _Targets, samples: np.ndarray
    ) -> np.ndarray:
        """Return the readings' log density at `samples`, which is -inf where a run fails."""
        candidate = self.candidate
        population = candidate.latent[draws[..., None]]
        latent = population.mean[..., None, :] + samples @ population.factor.mT
        outputs = candidate.compute_outputs(draws, latent)
        readings = targets.readings[:, None, :, None]
        if isinstance(candidate.errors, GaussianErrors):
            shape = (*draws.shape, -1, candidate.row_count)
            residuals = (readings - outputs.mean).reshape(shape)
            variance = None
            if candidate.has_latent_variance:
                variance = outputs.params[VARIANCE].reshape(shape)
            logp = candidate.errors.compute_logp(draws, residuals, variance)
        else:
            logp = candidate.errors.compute_pointwise_logp(readings, outputs).sum(axis=-1)
        return np.where(np.isnan(logp), -np.inf, logp).reshape(samples.shape[:-1])


def _replace_outputs(outputs: Outputs, replacements: Outputs, mask: np.ndarray) -> Outputs:
    """Return `outputs` with the vectors at `mask` taken from `replacements`."""
    params = {
        name: np.where(mask[..., None], replacements.params[name], array)
        for name, array in outputs.params.items()
    }
    return Outputs(np.where(mask[..., None], replacements.mean, outputs.mean), params)


def _average_in_log_space(log_values: np.ndarray) -> np.ndarray:
    """Return the logarithm of the mean of `exp(log_values)` over the last axis."""
    # A reduction over a short leading axis is several times faster than `scipy.special.logsumexp`.
    leading = np.ascontiguousarray(np.moveaxis(log_values, -1, 0))
    shift = leading.max(axis=0).clip(np.finfo(float).min)
    return shift + np.log(np.exp(leading - shift).mean(axis=0))
