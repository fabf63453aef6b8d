"""Gaussian log densities and their gradients, for covariances that are diagonal plus low rank.

The model is `residual[i] = loadings[:, i] @ u[group_index[i]] + noise[i]`. Each group has its own
vector u of standard normal factors, and the noise is independent, with the given `variance`.
`loadings` is over (factor, row), and the other inputs are over (row,). An output `d_x` is the
gradient of the log density with respect to x.
"""

from typing import Any

import numpy as np
from pytensor.gradient import DisconnectedType, disconnected_type, grad_not_implemented
from pytensor.graph.basic import Variable

from bmc_pymc.backend.allocation import allocate_empty, allocate_zeros
from bmc_pymc.backend.kernel import KernelOp, jit
from bmc_pymc.backend.small_matrices import (
    factor_cholesky,
    invert_from_cholesky,
    solve_lower,
    solve_lower_transposed,
    sum_logs,
)

LOG_2PI = float(np.log(2 * np.pi))


@jit
def _compute_diagonal_logp(
    residual: np.ndarray,
    variance: np.ndarray,
    logp: np.ndarray,
    d_residual: np.ndarray,
    d_variance: np.ndarray,
) -> None:
    """The kernel of `DiagonalNormal`. Inputs of unequal lengths give NaN."""
    if len(variance) != len(residual):
        logp[()] = np.nan
        return
    sum_of_squares = 0.0
    for i in range(len(residual)):
        precision = 1.0 / variance[i]
        weighted_residual = residual[i] * precision
        sum_of_squares += weighted_residual * residual[i]
        d_residual[i] = -weighted_residual
        d_variance[i] = 0.5 * (weighted_residual * weighted_residual - precision)
    logp[()] = -0.5 * (sum_of_squares + sum_logs(variance) + len(residual) * LOG_2PI)


@jit
def _find_segment_boundaries(group_index: np.ndarray) -> np.ndarray:
    """Return the start of each segment of consecutive rows of one group, then the row count.

    The array is unsigned, so that a loop over a segment has no negative-index check and vectorizes.
    """
    boundaries = allocate_zeros((len(group_index) + 1,), np.uint64)
    segment_count = 1
    for i in range(1, len(group_index)):
        boundaries[segment_count] = i
        segment_count += group_index[i] != group_index[i - 1]
    boundaries[segment_count] = len(group_index)
    return boundaries[: segment_count + 1]


@jit
def _compute_factor_posterior(
    residual: np.ndarray,
    variance: np.ndarray,
    loadings: np.ndarray,
    group_index: np.ndarray,
    group_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior of each group's factors, in information form.

    That is the Cholesky factor of the precision, over (factor, factor, group), and the information
    vector `precision @ mean`, over (factor, group).
    """
    rank = len(loadings)
    boundaries = _find_segment_boundaries(group_index)
    weighted_loading = allocate_empty(group_index.shape, np.float64)
    precision = allocate_zeros((rank, rank, group_count), np.float64)
    information = allocate_zeros((rank, group_count), np.float64)
    for a in range(rank):
        for i in range(len(group_index)):
            weighted_loading[i] = loadings[a, i] / variance[i]
        for b in range(-1, a + 1):  # The index -1 selects the residual instead of a loading.
            operand = residual if b < 0 else loadings[b]
            group_sums = information[a] if b < 0 else precision[a, b]
            for segment in range(len(boundaries) - 1):
                segment_sum = 0.0
                for i in range(boundaries[segment], boundaries[segment + 1]):
                    segment_sum += weighted_loading[i] * operand[i]
                group_sums[group_index[boundaries[segment]]] += segment_sum
        for j in range(group_count):
            precision[a, a, j] += 1.0
    factor_cholesky(precision)  # In place.
    return precision, information


@jit
def _draw_factors(
    residual: np.ndarray,
    variance: np.ndarray,
    loadings: np.ndarray,
    group_index: np.ndarray,
    normals: np.ndarray,
    draws: np.ndarray,
) -> None:
    """The kernel of `DrawFactors`: `L⁻ᵀ (L⁻¹ information + normals)`, for the precision `L Lᵀ`."""
    group_count = len(normals)
    cholesky, solution = _compute_factor_posterior(
        residual, variance, loadings, group_index, group_count
    )
    solve_lower(cholesky, solution)
    for j in range(group_count):
        for a in range(len(solution)):
            solution[a, j] += normals[j, a]
    solve_lower_transposed(cholesky, solution)
    for j in range(group_count):
        for a in range(len(solution)):
            draws[j, a] = solution[a, j]


@jit
def finish_row_gradients(
    variance: np.ndarray, d_residual: np.ndarray, d_variance: np.ndarray
) -> float:
    """Write the gradients of the rows, and return the sum of squares of the standardized noise.

    On entry, `d_residual` holds the posterior mean of the noise, and `d_variance` its variance.
    """
    sum_of_squares = 0.0
    for i in range(len(variance)):
        precision = 1.0 / variance[i]
        weighted_noise = d_residual[i] * precision
        leverage = d_variance[i] * precision
        sum_of_squares += weighted_noise * d_residual[i]
        d_residual[i] = -weighted_noise
        d_variance[i] = 0.5 * (weighted_noise * weighted_noise - precision * (1.0 - leverage))
    return sum_of_squares


@jit
def _compute_low_rank_logp(
    residual: np.ndarray,
    variance: np.ndarray,
    loadings: np.ndarray,
    group_index: np.ndarray,
    logp: np.ndarray,
    d_residual: np.ndarray,
    d_variance: np.ndarray,
    d_loadings: np.ndarray,
) -> None:
    """The kernel of `LowRankNormal`. Inputs of unequal lengths give NaN.

    The quadratic form is the sum of the squares of the factors' posterior mean and of the
    standardized noise at that mean. The Woodbury identity would give it as a difference, which
    loses precision when the noise is small.
    """
    rank, row_count = loadings.shape
    if not len(residual) == len(variance) == len(group_index) == row_count:
        logp[()] = np.nan
        return
    group_count = np.int64(0)  # A literal would make Numba compile the callee twice.
    for i in range(row_count):
        group_count = max(group_count, group_index[i] + 1)
    cholesky, factor_mean = _compute_factor_posterior(
        residual, variance, loadings, group_index, group_count
    )
    solve_lower(cholesky, factor_mean)
    solve_lower_transposed(cholesky, factor_mean)
    factor_covariance = allocate_zeros(cholesky.shape, np.float64)
    invert_from_cholesky(cholesky, factor_covariance)
    boundaries = _find_segment_boundaries(group_index)
    # Two outputs serve as work arrays until `finish_row_gradients` overwrites them.
    noise_mean = d_residual
    signal_variance = d_variance  # The posterior variance of `loadings[:, i] @ u`.

    deviance = sum_logs(variance) + row_count * LOG_2PI
    for i in range(row_count):
        noise_mean[i] = residual[i]
    for a in range(rank):
        deviance += 2.0 * sum_logs(cholesky[a, a])
        for j in range(factor_mean.shape[1]):
            deviance += factor_mean[a, j] * factor_mean[a, j]
        for i in range(row_count):  # An unsigned index needs no negative-index check.
            noise_mean[i] -= loadings[a, i] * factor_mean[a, np.uint64(group_index[i])]
    for a in range(rank):
        for b in range(rank):  # d_loadings first accumulates `factor_covariance @ loadings`.
            for segment in range(len(boundaries) - 1):
                entry = factor_covariance[a, b, group_index[boundaries[segment]]]
                for i in range(boundaries[segment], boundaries[segment + 1]):
                    d_loadings[a, i] += entry * loadings[b, i]
        for i in range(row_count):
            signal_variance[i] += d_loadings[a, i] * loadings[a, i]
            mean_product = noise_mean[i] * factor_mean[a, np.uint64(group_index[i])]
            d_loadings[a, i] = (mean_product - d_loadings[a, i]) / variance[i]
    deviance += finish_row_gradients(variance, d_residual, d_variance)
    logp[()] = -0.5 * deviance


@jit
def _copy_values(values: np.ndarray, output: np.ndarray) -> None:
    for i in range(len(values)):
        output[i] = values[i]


class LogDensityOp(KernelOp):
    """An Op whose outputs are a log density and its gradient in each floating-point input."""

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        d_logp, *d_gradients = cotangents
        if not all(isinstance(cotangent.type, DisconnectedType) for cotangent in d_gradients):
            return [grad_not_implemented(self, i, value) for i, value in enumerate(inputs)]
        gradients = [d_logp * gradient for gradient in outputs[1:]]
        return gradients + [disconnected_type() for _ in inputs[len(gradients) :]]

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        output_count = len(self.output_shape_specs)
        return [[dtype == "float64"] * output_count for dtype, _ in self.input_types]


class DiagonalNormal(LogDensityOp):
    """The log density of independent readings, from `(residual, variance)`."""

    kernel = _compute_diagonal_logp
    input_types = (("float64", 1), ("float64", 1))
    output_shape_specs = ((), ((0, 0),), ((1, 0),))


class LowRankNormal(LogDensityOp):
    """The marginal log density, from `(residual, variance, loadings, group_index)`."""

    kernel = _compute_low_rank_logp
    input_types = (("float64", 1), ("float64", 1), ("float64", 2), ("int64", 1))
    output_shape_specs = ((), ((0, 0),), ((1, 0),), ((2, 0), (2, 1)))


class DrawFactors(KernelOp):
    """A draw of the factors given the readings, over (group, factor).

    The inputs are those of `LowRankNormal`, followed by standard normals over (group, factor).
    """

    kernel = _draw_factors
    input_types = (*LowRankNormal.input_types, ("float64", 2))
    output_shape_specs = (((4, 0), (4, 1)),)


class StopGradient(KernelOp):
    """The identity on a vector, with no gradient.

    PyTensor's `disconnected_grad` does not serve, because PyMC's rewrites remove it before they
    take the gradient.
    """

    kernel = _copy_values
    input_types = (("float64", 1),)
    output_shape_specs = (((0, 0),),)

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [[False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [disconnected_type()]
