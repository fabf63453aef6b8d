"""A Gaussian process over several columns, by a dense Cholesky factorization of each block.

The arguments of the kernels are described in `ops`. Each block's rows of `row_tape` hold its
lower Cholesky factor.
"""

import llvmlite.binding
import numba
import numpy as np
from numba.extending import get_cython_function_address

from bmc_pymc.backend.kernel import jit
from bmc_pymc.core.matern import MAX_SCALED_DISTANCE, evaluate_matern
from bmc_pymc.likelihood.gp.ops import Multiply, Whiten, WhitenBackward

type Array = np.ndarray


def _link_lapack_routine(name: str) -> numba.types.ExternalFunction:
    """Return a LAPACK routine of five pointer arguments, for use in a kernel.

    It is linked by symbol name, because Numba cannot cache code that contains an address.
    """
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    symbol = f"bmc_pymc_{name}"
    llvmlite.binding.add_symbol(symbol, address)
    return numba.types.ExternalFunction(symbol, numba.void(*[numba.uintp] * 5))


_DPOTRF = _link_lapack_routine("dpotrf")
_DPOTRI = _link_lapack_routine("dpotri")


@jit
def _factor_or_invert(matrix: Array, invert: bool) -> bool:
    """Overwrite the lower triangle of `matrix`, and return whether LAPACK succeeded.

    Without `invert`, a covariance matrix is replaced by its Cholesky factor. With `invert`, a
    Cholesky factor is replaced by the inverse of the matrix that was factored.
    """
    # LAPACK's UPLO, N, LDA and INFO. Its column-major upper triangle is our lower triangle.
    arguments = np.array([ord("U"), len(matrix), matrix.shape[1], 0], np.int32)
    uplo_pointer = arguments.ctypes.data
    size_pointer = uplo_pointer + np.uintp(4)
    stride_pointer = uplo_pointer + np.uintp(8)
    info_pointer = uplo_pointer + np.uintp(12)
    if invert:
        _DPOTRI(uplo_pointer, size_pointer, matrix.ctypes.data, stride_pointer, info_pointer)
    else:
        _DPOTRF(uplo_pointer, size_pointer, matrix.ctypes.data, stride_pointer, info_pointer)
    return arguments[3] == 0


@jit
def _find_block_boundaries(block_index: Array) -> list[int]:
    """Return the index at which each block starts, followed by the row count."""
    row_count = len(block_index)
    return [
        i
        for i in range(row_count + 1)
        if i in (0, row_count) or block_index[i] != block_index[i - 1]
    ]


@numba.njit(inline="always")
def _compute_correlation(
    points: Array, rates: Array, matern_coefficients: Array, i: int, j: int
) -> tuple[float, float]:
    """Return `k(t)` and the slope `k'(t) / t`, for the scaled distance t of rows i and j.

    The derivative of k with respect to a column's rate is `slope * rate * difference²`.
    """
    squared_distance = 0.0
    for column in range(len(rates)):
        squared_distance += (rates[column] * (points[column, i] - points[column, j])) ** 2
    if not len(matern_coefficients):
        correlation = np.exp(-0.5 * squared_distance)
        return correlation, -correlation
    t = min(np.sqrt(squared_distance), MAX_SCALED_DISTANCE)
    return evaluate_matern(t, np.exp(-t), matern_coefficients[0])


@jit
def _whiten_arrays(
    arrays: Array,
    variance: Array,
    rates: Array,
    points: Array,
    order: Array,
    block_index: Array,
    matern_coefficients: Array,
    options: Array,
    whitened: Array,
    log_determinant: Array,
    row_tape: Array,
    element_tape: Array,
) -> None:
    """The kernel of `Whiten`: factor each block as `L Lᵀ`, then multiply by `L⁻¹` or by L."""
    is_inverse = options.shape[3] > 0
    boundaries = _find_block_boundaries(block_index)
    standardized = np.empty(len(order))
    for block in range(len(boundaries) - 1):
        start = boundaries[block]
        size = boundaries[block + 1] - start
        factor = row_tape[start : start + size]
        for i in range(size):
            for j in range(i):
                factor[i, j] = _compute_correlation(
                    points, rates, matern_coefficients, start + i, start + j
                )[0]
            factor[i, i] = 1.0 + variance[order[start + i]]
        if not _factor_or_invert(factor, False):
            log_determinant[()] = np.nan
        for i in range(size):
            log_determinant[()] += 2.0 * np.log(factor[i, i])
        for k in range(len(arrays)):
            for i in range(size):
                row = order[start + i]
                prediction = 0.0
                for j in range(i):
                    prediction += factor[i, j] * standardized[j]
                if is_inverse:
                    standardized[i] = arrays[k, row]
                    whitened[k, row] = prediction + factor[i, i] * standardized[i]
                else:
                    standardized[i] = (arrays[k, row] - prediction) / factor[i, i]
                    whitened[k, row] = standardized[i]


@jit
def _solve_transposed(factor: Array, arrays: Array, rows: Array) -> Array:
    """Solve `factorᵀ x = array[rows]` for each of `arrays`, by back substitution."""
    solutions = np.empty((len(arrays), len(rows)))
    for k in range(len(arrays)):
        for i in range(len(rows)):
            solutions[k, i] = arrays[k, rows[i]]
        for i in range(len(rows) - 1, -1, -1):
            value = solutions[k, i] / factor[i, i]
            solutions[k, i] = value
            for j in range(i):
                solutions[k, j] -= factor[i, j] * value
    return solutions


@jit
def _backpropagate_whitening(
    whitened: Array,
    variance: Array,
    rates: Array,
    points: Array,
    order: Array,
    block_index: Array,
    matern_coefficients: Array,
    row_tape: Array,
    element_tape: Array,
    d_whitened: Array,
    d_log_determinant: Array,
    d_arrays: Array,
    d_variance: Array,
    d_rates: Array,
) -> None:
    """The kernel of `WhitenBackward`.

    For a block's covariance `C = L Lᵀ`, the cotangent of C is `d_log_determinant * C⁻¹`, minus
    half the sum over the arrays of `(L⁻ᵀ whitened) (L⁻ᵀ d_whitened)ᵀ`.
    """
    boundaries = _find_block_boundaries(block_index)
    for block in range(len(boundaries) - 1):
        start = boundaries[block]
        rows = order[start : boundaries[block + 1]]
        factor = row_tape[start : start + len(rows)]
        solved_arrays = _solve_transposed(factor, whitened, rows)
        solved_cotangents = _solve_transposed(factor, d_whitened, rows)
        d_covariance = factor.copy()
        _factor_or_invert(d_covariance, True)
        for i in range(len(rows)):
            for j in range(i + 1):
                d_covariance[i, j] *= d_log_determinant[()]
            for k in range(len(whitened)):
                d_arrays[k, rows[i]] = solved_cotangents[k, i]
                for j in range(i + 1):
                    d_covariance[i, j] -= 0.5 * solved_arrays[k, i] * solved_cotangents[k, j]
            d_variance[rows[i]] = d_covariance[i, i]
            for j in range(i):
                slope = _compute_correlation(
                    points, rates, matern_coefficients, start + i, start + j
                )[1]
                weighted_slope = d_covariance[i, j] * slope
                for column in range(len(rates)):
                    difference = points[column, start + i] - points[column, start + j]
                    d_rates[column] += (
                        2.0 * weighted_slope * rates[column] * difference * difference
                    )


@jit
def _multiply_arrays(
    arrays: Array,
    rates: Array,
    points: Array,
    order: Array,
    block_index: Array,
    matern_coefficients: Array,
    product: Array,
    rate_derivative: Array,
) -> None:
    """The kernel of `Multiply`, which computes each entry of K as it is needed."""
    boundaries = _find_block_boundaries(block_index)
    for block in range(len(boundaries) - 1):
        for i in range(boundaries[block], boundaries[block + 1]):
            for j in range(boundaries[block], boundaries[block + 1]):
                correlation, slope = _compute_correlation(points, rates, matern_coefficients, i, j)
                for k in range(len(arrays)):
                    element = arrays[k, order[j]]
                    product[k, order[i]] += correlation * element
                    for column in range(len(rates)):
                        difference = points[column, i] - points[column, j]
                        derivative = slope * rates[column] * difference * difference
                        rate_derivative[column, k, order[i]] += derivative * element


class _DenseBackward(WhitenBackward):
    """The backward pass of `DenseWhiten`."""

    kernel = _backpropagate_whitening


class DenseWhiten(Whiten):
    """`Whiten`, at a cost that is cubic in the size of a block."""

    kernel = _whiten_arrays
    backward_op_type = _DenseBackward


class DenseMultiply(Multiply):
    """`Multiply`, at a cost that is quadratic in the size of a block."""

    kernel = _multiply_arrays
