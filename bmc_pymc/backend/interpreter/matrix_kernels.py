"""The interpreter's linear algebra, on one small matrix. Every output is zero on entry."""

import numpy as np

from bmc_pymc.backend.kernel import KernelOp, jit

_MATRIX_TYPE = ("float64", 2)


@jit
def _multiply_matrices(left: np.ndarray, right: np.ndarray, product: np.ndarray) -> None:
    for i in range(len(left)):
        if right.shape[1] == 1:
            # For a single column, the loop over `k` is the one to vectorize.
            column = right.ravel()
            total = 0.0
            for k in range(len(right)):
                total += left[i, k] * column[k]
            product[i, 0] = total
            continue
        for k in range(len(right)):
            coefficient = left[i, k]
            for j in range(right.shape[1]):
                product[i, j] += coefficient * right[k, j]


@jit
def _factor_cholesky(matrix: np.ndarray, factor: np.ndarray) -> None:
    for i in range(len(matrix)):
        for j in range(i + 1):
            remainder = matrix[i, j]
            for k in range(j):
                remainder -= factor[i, k] * factor[j, k]
            if j < i:
                factor[i, j] = remainder / factor[j, j]
            elif remainder > 0:
                factor[i, i] = np.sqrt(remainder)
            else:
                factor.fill(np.nan)
                return


@jit
def _solve_lower(matrix: np.ndarray, right_side: np.ndarray, solution: np.ndarray) -> None:
    for i in range(len(matrix)):
        if matrix[i, i] == 0:
            solution.fill(np.nan)
            return
        for k in range(i):
            coefficient = matrix[i, k]
            for j in range(right_side.shape[1]):
                solution[i, j] += coefficient * solution[k, j]
        for j in range(right_side.shape[1]):
            solution[i, j] = (right_side[i, j] - solution[i, j]) / matrix[i, i]


class MatrixProductOp(KernelOp):
    """The product of two matrices."""

    kernel = _multiply_matrices
    input_types = (_MATRIX_TYPE, _MATRIX_TYPE)
    output_shape_specs = (((0, 0), (1, 1)),)


class LowerCholeskyOp(KernelOp):
    """The lower Cholesky factor, or all NaN if the input is not positive definite (as PyTensor)."""

    kernel = _factor_cholesky
    input_types = (_MATRIX_TYPE,)
    output_shape_specs = (((0, 0), (0, 1)),)


class SolveLowerOp(KernelOp):
    """The solution of a lower triangular system, or all NaN if it is singular (as PyTensor)."""

    kernel = _solve_lower
    input_types = (_MATRIX_TYPE, _MATRIX_TYPE)
    output_shape_specs = (((1, 0), (1, 1)),)
