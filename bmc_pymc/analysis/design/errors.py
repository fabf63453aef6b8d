"""The distribution of a candidate's readings about their mean, given all parameter values.

The last axis of every array is the candidate's rows. `draws` holds indices of posterior draws, and
an array of shape `(*draws.shape, vector, row)` holds several vectors for each of them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.likelihood.gaussian_kernels import LOG_2PI
from bmc_pymc.likelihood.protocol import ObservationModel

# The one parameter of Gaussian errors: the variance of each row's independent noise.
VARIANCE = "variance"
# The number of random readings from which each Fisher information is estimated. The estimate's
# error is about 35%, and averages out over the posterior draws.
_FISHER_SAMPLE_COUNT = 16
# The step of the central difference in `compute_scores`, relative to the reading's mean.
_RELATIVE_STEP = 1e-6
# The variance given to a reading without information. Its square is still a finite float.
_UNINFORMATIVE_VARIANCE = 1e100


@dataclass(frozen=True)
class Outputs:
    """The mean of the readings on the noise scale, and the parameters of their errors."""

    mean: np.ndarray
    params: Mapping[str, np.ndarray]

    def __getitem__(self, index: Any) -> Outputs:
        return Outputs(self.mean[index], {key: array[index] for key, array in self.params.items()})

    def reshape_leading_axes(self, *shape: int) -> Outputs:
        """Return the outputs over (*shape, row)."""
        full_shape = (*shape, self.mean.shape[-1])
        params = {key: array.reshape(full_shape) for key, array in self.params.items()}
        return Outputs(self.mean.reshape(full_shape), params)


@dataclass(frozen=True)
class GaussianErrors:
    """Independent Gaussian noise plus a correlated Gaussian term.

    Attributes
    ----------
    draw_variance
        The noise variance over (draw, row). It applies wherever a method gets no `variance`.
    correlated
        The covariance of a new discrepancy and of emulator error, over (draw, row, row), or None.
        Its first axis has length 1 if it is the same for all draws.
    """

    draw_variance: np.ndarray
    correlated: np.ndarray | None

    def build_covariance(self, draws: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Return the covariance matrices for `variance`, whose leading axes match `draws`."""
        covariance = variance[..., None] * np.eye(variance.shape[-1])
        if self.correlated is None:
            return covariance
        return covariance + self.correlated[draws if len(self.correlated) > 1 else 0]

    @cached_property
    def is_constant(self) -> bool:
        """Whether all draws have the same covariance."""
        has_one_matrix = self.correlated is None or len(self.correlated) == 1
        return has_one_matrix and bool((self.draw_variance == self.draw_variance[0]).all())

    @cached_property
    def _inverse_factors(self) -> np.ndarray:
        """The inverse Cholesky factor of each draw's covariance."""
        draws = np.arange(1 if self.is_constant else len(self.draw_variance))
        factors = np.linalg.cholesky(self.build_covariance(draws, self.draw_variance[draws]))
        return np.broadcast_to(np.linalg.inv(factors), (*self.draw_variance.shape, len(factors[0])))

    def whiten_vectors(
        self, draws: np.ndarray, vectors: np.ndarray, variance: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the whitened `vectors`, and half the log determinant over (*draws.shape, vector).

        `variance` broadcasts to the shape of `vectors`.
        """
        if self.correlated is None:
            sd = np.sqrt(self.draw_variance[draws, None] if variance is None else variance)
            return vectors / sd, np.log(sd).sum(axis=-1)
        if variance is None:
            inverses = self._inverse_factors[draws]
            half_log_determinant = -np.log(np.linalg.diagonal(inverses)).sum(axis=-1)
            return vectors @ inverses.mT, half_log_determinant[..., None]
        # The variance is NaN where a run failed, and `vectors` is then NaN too.
        variance = np.where(np.isfinite(variance), variance, 1.0)
        factors = np.linalg.cholesky(self.build_covariance(draws[..., None], variance))
        whitened = np.linalg.solve(factors, vectors[..., None])[..., 0]
        return whitened, np.log(np.linalg.diagonal(factors)).sum(axis=-1)

    def draw_errors(
        self, draws: np.ndarray, normals: np.ndarray, variance: np.ndarray | None = None
    ) -> np.ndarray:
        """Transform standard `normals`, over (*draws.shape, row), to errors."""
        if variance is None:
            variance = self.draw_variance[draws]
        if self.correlated is None:
            return np.sqrt(variance) * normals
        variance = np.where(np.isfinite(variance), variance, 1.0)
        return np.matvec(np.linalg.cholesky(self.build_covariance(draws, variance)), normals)

    def compute_logp(
        self, draws: np.ndarray, residuals: np.ndarray, variance: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the log density of `residuals`, over (*draws.shape, vector)."""
        return _compute_whitened_logp(*self.whiten_vectors(draws, residuals, variance))

    def compute_marginal_logp(
        self, draws: np.ndarray, residuals: np.ndarray, loadings: np.ndarray
    ) -> np.ndarray:
        """Like `compute_logp`, with `normals @ loadings` added to the errors and integrated out.

        `loadings` is over (*draws.shape, normal, row).
        """
        whitened, half_log_determinant = self.whiten_vectors(draws, residuals)
        logp = _compute_whitened_logp(whitened, half_log_determinant)
        if not (normal_count := loadings.shape[-2]):
            return logp
        # This is the Woodbury identity.
        whitened_loadings, _ = self.whiten_vectors(draws, loadings)
        precision = np.eye(normal_count) + whitened_loadings @ whitened_loadings.mT
        factor = np.linalg.cholesky(precision)
        projections = whitened @ np.linalg.solve(factor, whitened_loadings).mT
        log_scale = np.log(np.linalg.diagonal(factor)).sum(axis=-1, keepdims=True)
        return logp + compute_squared_norms(projections) / 2 - log_scale


def compute_squared_norms(vectors: np.ndarray) -> np.ndarray:
    """Return the sum of squares over the last axis."""
    return np.einsum("...i,...i->...", vectors, vectors)


def _compute_whitened_logp(whitened: np.ndarray, half_log_determinant: np.ndarray) -> np.ndarray:
    log_scale = half_log_determinant + whitened.shape[-1] * LOG_2PI / 2
    return -compute_squared_norms(whitened) / 2 - log_scale


@dataclass(frozen=True)
class IndependentErrors:
    """Independent readings from an observation model that is not Gaussian."""

    observation_model: ObservationModel
    parameter_names: tuple[str, ...]

    @cached_property
    def _graph(self) -> tuple[list[Variable], Variable]:
        """The inputs, which are readings, means and parameters, and the pointwise log density."""
        inputs = [pt.dvector() for _ in range(2 + len(self.parameter_names))]
        params = dict(zip(self.parameter_names, inputs[2:], strict=True))
        return inputs, self.observation_model.build_pointwise_logp(inputs[0], inputs[1], params)

    def compute_pointwise_logp(self, readings: np.ndarray, outputs: Outputs) -> np.ndarray:
        """Return the log density of each of `readings`, which broadcast with `outputs`."""
        params = (outputs.params[name] for name in self.parameter_names)
        arrays = np.broadcast_arrays(readings, outputs.mean, *params)
        inputs, logp = self._graph
        vectors = {key: array.ravel() for key, array in zip(inputs, arrays, strict=True)}
        return evaluate_graphs([logp], vectors)[0].reshape(arrays[0].shape)

    def draw_readings(self, outputs: Outputs, rng: np.random.Generator) -> np.ndarray:
        readings = self.observation_model.draw_observations(outputs.mean, outputs.params, rng)
        return readings.astype(float)

    def compute_scores(self, readings: np.ndarray, outputs: Outputs) -> np.ndarray:
        """Return the derivative of each log density in its mean, or 0 where it has none."""
        step = _RELATIVE_STEP * np.where(outputs.mean == 0, 1.0, np.abs(outputs.mean))
        upper = self.compute_pointwise_logp(readings, Outputs(outputs.mean + step, outputs.params))
        lower = self.compute_pointwise_logp(readings, Outputs(outputs.mean - step, outputs.params))
        return np.nan_to_num((upper - lower) / (2 * step), nan=0.0, posinf=0.0, neginf=0.0)

    def estimate_equivalent_variance(
        self, outputs: Outputs, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the variance of Gaussian noise with the same Fisher information about the mean."""
        repeated = outputs[None][np.zeros(_FISHER_SAMPLE_COUNT, dtype=int)]
        readings = self.draw_readings(repeated, rng)
        information = np.mean(self.compute_scores(readings, repeated) ** 2, axis=0)
        # A density that is flat in the mean, as uniform noise is, has no Fisher information.
        variance = np.where(information > 0, 1 / information, readings.var(axis=0))
        return np.where(np.isfinite(variance) & (variance > 0), variance, _UNINFORMATIVE_VARIANCE)
