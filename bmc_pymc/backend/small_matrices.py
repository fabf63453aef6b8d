"""Linear algebra for kernels, on a batch of small matrices.

Matrices have the shape (size, size, batch) and vectors (size, batch). The batch is the last axis so
that the innermost loops use SIMD. Only lower triangles are read. A matrix that is not positive
definite gives NaN. In the loops, `i`, `j` and `k` index a matrix, and `b` indexes the batch.
"""

import numpy as np

from bmc_pymc.backend.allocation import allocate_empty
from bmc_pymc.backend.kernel import jit

# The number of values that `sum_logs` multiplies before it takes one logarithm. A longer product
# would overflow more often.
_PRODUCT_LENGTH = 16
# The range of a product whose logarithm `sum_logs` uses. Both limits are far from the underflow and
# the overflow of float64.
_MIN_PRODUCT = 1e-100
_MAX_PRODUCT = 1e100


@jit
def factor_cholesky(matrices: np.ndarray) -> None:
    """Overwrite each lower triangle with its Cholesky factor."""
    size, _, batch_size = matrices.shape
    for i in range(size):
        for j in range(i + 1):
            for k in range(j):
                for b in range(batch_size):
                    matrices[i, j, b] -= matrices[i, k, b] * matrices[j, k, b]
            if j < i:
                for b in range(batch_size):
                    matrices[i, j, b] /= matrices[j, j, b]
        for b in range(batch_size):
            matrices[i, i, b] = np.sqrt(matrices[i, i, b])


@jit
def backpropagate_cholesky(factors: np.ndarray, gradients: np.ndarray) -> None:
    """Differentiate `factor_cholesky` in reverse mode, in place.

    `gradients` are with respect to the factors on entry, and with respect to the lower triangles
    of the factored matrices on return.
    """
    size, _, batch_size = factors.shape
    for i in range(size - 1, -1, -1):
        for j in range(i, -1, -1):
            for b in range(batch_size):
                gradients[i, j, b] /= factors[j, j, b] * (2.0 if i == j else 1.0)
            if j < i:
                for b in range(batch_size):
                    gradients[j, j, b] -= gradients[i, j, b] * factors[i, j, b]
            for k in range(j):
                for b in range(batch_size):
                    gradients[i, k, b] -= gradients[i, j, b] * factors[j, k, b]
                    gradients[j, k, b] -= gradients[i, j, b] * factors[i, k, b]


@jit
def solve_lower(factors: np.ndarray, vectors: np.ndarray) -> None:
    """Overwrite each vector with `factor⁻¹ vector`, by forward substitution."""
    size, batch_size = vectors.shape
    for i in range(size):
        for j in range(i):
            for b in range(batch_size):
                vectors[i, b] -= factors[i, j, b] * vectors[j, b]
        for b in range(batch_size):
            vectors[i, b] /= factors[i, i, b]


@jit
def solve_lower_transposed(factors: np.ndarray, vectors: np.ndarray) -> None:
    """Overwrite each vector with `factor⁻ᵀ vector`, by back substitution."""
    size, batch_size = vectors.shape
    for i in range(size - 1, -1, -1):
        for j in range(i + 1, size):
            for b in range(batch_size):
                vectors[i, b] -= factors[j, i, b] * vectors[j, b]
        for b in range(batch_size):
            vectors[i, b] /= factors[i, i, b]


@jit
def invert_from_cholesky(factors: np.ndarray, inverses: np.ndarray) -> None:
    """Write each `(factor factorᵀ)⁻¹` to `inverses`, which must be zero on entry."""
    size, _, batch_size = factors.shape
    if batch_size >= size:
        for i in range(size):
            for b in range(batch_size):
                inverses[i, i, b] = 1.0
            solve_lower(factors, inverses[i])
            solve_lower_transposed(factors, inverses[i])
        return
    # With few matrices, SIMD gains more if the columns of one inverse are the batch.
    repeated_factor = allocate_empty((size, size, size), np.float64)
    inverse = allocate_empty((size, size), np.float64)
    for b in range(batch_size):
        for i in range(size):
            for j in range(size):
                inverse[i, j] = i == j
            for j in range(i + 1):
                for k in range(size):
                    repeated_factor[i, j, k] = factors[i, j, b]
        solve_lower(repeated_factor, inverse)
        solve_lower_transposed(repeated_factor, inverse)
        for i in range(size):
            for j in range(size):
                inverses[i, j, b] = inverse[i, j]


@jit
def sum_logs(values: np.ndarray) -> float:
    """Return `log(values).sum()` of a positive vector, with one logarithm per block of values.

    The values are divided by the first one, so that the product of a block is usually in range.
    """
    total = 0.0
    blocked_count = len(values) - len(values) % _PRODUCT_LENGTH
    scale = 1.0 / values[0]
    for start in range(0, blocked_count, _PRODUCT_LENGTH):
        product = 1.0
        for i in range(_PRODUCT_LENGTH):
            product *= values[start + i] * scale
        if _MIN_PRODUCT < product < _MAX_PRODUCT:
            total += np.log(product)
        else:
            for i in range(_PRODUCT_LENGTH):
                total += np.log(values[start + i] * scale)
    total -= blocked_count * np.log(scale)
    for i in range(blocked_count, len(values)):
        total += np.log(values[i])
    return total
