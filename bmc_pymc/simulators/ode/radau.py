"""The implicit Runge-Kutta method Radau IIA of order 5, for stiff problems.

It follows Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.8. The unknowns
are the offsets of the three stage values from the state. A simplified Newton iteration solves for
them and for their tangents with the same two factorizations.
"""

import math
from typing import Any

import numpy as np

import bmc_pymc.simulators.ode.layout as layout
from bmc_pymc.backend.pointers import FLOAT64_BYTES
from bmc_pymc.simulators.ode.workspace import (
    Workspace,
    call_function,
    combine_rows,
    compute_slope,
    compute_squared_norm,
    copy_row,
    has_large_tangent,
    jit_exact,
    jit_inline,
    view_floats,
)

# The power of the step size to which the error estimate is proportional.
ERROR_ORDER = 4
# The float64 values of `Workspace.matrices` for each pair of states: 1 for the Jacobian, 1 and 4
# for the two factorizations, and up to 3 for their pivots.
MATRIX_SIZE_FACTOR = 9

_STAGE_COUNT = 3
# The index of the first row of each group, counted from `Workspace.slope`. A group has one row for
# each stage.
_STAGE_SLOPES = 1
_OFFSETS = 4
_CORRECTIONS = 7
_PREVIOUS_OFFSETS = 10
# The maximum number of Newton iterations for the values, and again for the tangents. Hairer and
# Wanner find 7 to 10 best, after which a shorter step converges sooner.
_MAX_ITERATION_COUNT = 8
# The estimated error at which Newton's iteration stops, as a fraction of the tolerance. A step's
# true error is far below the tolerance, so a larger iteration error would dominate it.
_NEWTON_TOLERANCE = 1e-3
# The size, relative to the state, below which a Newton correction is only rounding error.
_ROUNDING_ERROR = 10 * float(np.finfo(float).eps)
# The largest ratio of a step's size to the previous size at which the stages are extrapolated.
_MAX_EXTRAPOLATION_RATIO = 12.0
# The squared error norm that is reported if the iteration fails. It about halves the step.
_DIVERGED_SQUARED_NORM = 100.0


def _convert_to_tuples(matrix: np.ndarray) -> Any:
    return tuple(map(tuple, matrix.tolist()))


def _derive_coefficients(times: np.ndarray) -> tuple[float, complex, np.ndarray, np.ndarray]:
    """Return the eigenvalues of the inverse Butcher matrix, that matrix, and its real basis.

    In that basis the matrix is block diagonal: the real eigenvalue, and `[[a, -b], [b, a]]` for the
    complex eigenvalue `a + ib`.
    """
    powers = np.arange(1, _STAGE_COUNT + 1)
    integrals = times[:, None] ** powers / powers
    inverse_matrix = times[:, None] ** (powers - 1) @ np.linalg.inv(integrals)
    eigenvalues, eigenvectors = np.linalg.eig(inverse_matrix)
    _, real_index, complex_index = np.argsort(eigenvalues.imag)
    complex_vector = eigenvectors[:, complex_index]
    columns = [eigenvectors[:, real_index].real, complex_vector.real, -complex_vector.imag]
    real_eigenvalue = float(eigenvalues[real_index].real)
    return real_eigenvalue, complex(eigenvalues[complex_index]), inverse_matrix, np.array(columns).T


# The time of each stage, as a fraction of the step.
_STAGE_TIMES = ((4 - math.sqrt(6)) / 10, (4 + math.sqrt(6)) / 10, 1.0)
# The weights of the offsets in the error estimate.
_ERROR_WEIGHTS = ((-13 - 7 * math.sqrt(6)) / 3, (-13 + 7 * math.sqrt(6)) / 3, -1 / 3)
_REAL_EIGENVALUE, _complex_eigenvalue, _inverse_matrix, _basis = _derive_coefficients(
    np.array(_STAGE_TIMES)
)
_COMPLEX_REAL_PART = _complex_eigenvalue.real
_COMPLEX_IMAGINARY_PART = _complex_eigenvalue.imag
_FROM_BASIS = _convert_to_tuples(_basis)
_SLOPES_TO_BASIS = _convert_to_tuples(np.linalg.inv(_basis))
_OFFSETS_TO_BASIS = _convert_to_tuples(np.linalg.solve(_basis, _inverse_matrix))


@jit_inline
def _compute_interpolation_weights(fraction: float) -> tuple[float, float, float]:
    """Return the weights of the offsets in the cubic through the state and the three stages."""
    first, second, third = _STAGE_TIMES
    return (
        fraction * (fraction - second) * (fraction - third)
        / (first * (first - second) * (first - third)),
        fraction * (fraction - first) * (fraction - third)
        / (second * (second - first) * (second - third)),
        fraction * (fraction - first) * (fraction - second)
        / (third * (third - first) * (third - second)),
    )  # fmt: skip


@jit_inline
def interpolate_implicit_step(workspace: Workspace, fraction: float, out: int) -> None:
    """Write the state at a `fraction` of the step that was just attempted to the row `out`."""
    offsets = workspace.slope + _OFFSETS * workspace.row_bytes
    weights = _compute_interpolation_weights(fraction)
    combine_rows(out, workspace.state, 1.0, weights, offsets, workspace.row_bytes)


@jit_exact
def update_jacobian(workspace: Workspace, time: float) -> float:
    """Store the Jacobian at the state, and return a bound on the magnitude of its eigenvalues."""
    size = workspace.state_count
    width = layout.JACOBIAN_WIDTH
    jacobian = view_floats(workspace.matrices)
    inputs = view_floats(workspace.function_inputs)
    outputs = view_floats(workspace.function_outputs)
    for first_column in range(0, size, width - 1):
        for i in range(size):
            inputs[i * width] = view_floats(workspace.state)[i * workspace.width]
            for lane in range(1, width):
                inputs[i * width + lane] = 1.0 if i == first_column + lane - 1 else 0.0
        field = np.int64(layout.JACOBIAN_FUNCTION)
        call_function(workspace, field, time, workspace.function_inputs, workspace.function_outputs)
        for i in range(size):
            for lane in range(1, width):
                if first_column + lane <= size:
                    jacobian[i * size + first_column + lane - 1] = outputs[i * width + lane]
    bound = 0.0
    for i in range(size):
        row_sum = 0.0
        for j in range(size):
            row_sum += abs(jacobian[i * size + j])
        bound = row_sum if row_sum > bound else bound
    return bound


@jit_exact
def _factor_matrix(address: int, size: int) -> None:
    """Replace a matrix by its LU factors, and store the pivot rows after it.

    Rows are swapped from the current column on, and zeros are skipped. A banded matrix then takes
    quadratic time.
    """
    matrix = view_floats(address)
    for k in range(size):
        pivot = k
        for i in range(k + 1, size):
            if abs(matrix[i * size + k]) > abs(matrix[pivot * size + k]):
                pivot = i
        matrix[size * size + k] = pivot
        for j in range(k, size):
            swapped = matrix[k * size + j]
            matrix[k * size + j] = matrix[pivot * size + j]
            matrix[pivot * size + j] = swapped
        for i in range(k + 1, size):
            if matrix[i * size + k] != 0:
                factor = matrix[i * size + k] / matrix[k * size + k]
                matrix[i * size + k] = factor
                for j in range(k + 1, size):
                    matrix[i * size + j] -= factor * matrix[k * size + j]


@jit_inline
def _get_lanes(workspace: Workspace, rows: int, is_complex: int, index: int) -> Any:
    """Return a pointer to the lanes of unknown `index`. A complex system alternates two rows."""
    row = rows + (index & is_complex) * workspace.row_bytes
    return view_floats(row + (index >> is_complex) * workspace.width * FLOAT64_BYTES)


@jit_exact
def _solve_factored(workspace: Workspace, address: int, is_complex: int, rows: int) -> None:
    """Solve in place for every lane of `rows`, with the factors that `_factor_matrix` stored."""
    size = workspace.state_count << is_complex
    matrix = view_floats(address)
    for k in range(size):
        source = _get_lanes(workspace, rows, is_complex, k)
        pivot = _get_lanes(workspace, rows, is_complex, np.int64(matrix[size * size + k]))
        for lane in range(workspace.width):
            swapped = source[lane]
            source[lane] = pivot[lane]
            pivot[lane] = swapped
        for i in range(k + 1, size):
            factor = matrix[i * size + k]
            if factor != 0:
                target = _get_lanes(workspace, rows, is_complex, i)
                for lane in range(workspace.width):
                    target[lane] -= factor * source[lane]
    for i in range(size - 1, -1, -1):
        target = _get_lanes(workspace, rows, is_complex, i)
        for k in range(i + 1, size):
            factor = matrix[i * size + k]
            if factor != 0:
                source = _get_lanes(workspace, rows, is_complex, k)
                for lane in range(workspace.width):
                    target[lane] -= factor * source[lane]
        reciprocal = 1 / matrix[i * size + i]
        for lane in range(workspace.width):
            target[lane] *= reciprocal


@jit_inline
def _factor_newton_matrices(workspace: Workspace, step: float) -> tuple[int, int]:
    """Factor `eigenvalue / step - Jacobian` for the real and for the complex eigenvalue.

    Return the addresses of the two factorizations, in that order.
    """
    size = workspace.state_count
    real_address = workspace.matrices + size * size * FLOAT64_BYTES
    complex_address = real_address + size * (size + 1) * FLOAT64_BYTES
    real_matrix = view_floats(real_address)
    complex_matrix = view_floats(complex_address)
    for i in range(size):
        for j in range(size):
            entry = view_floats(workspace.matrices)[i * size + j]
            diagonal = 1 / step if i == j else 0.0
            real_matrix[i * size + j] = _REAL_EIGENVALUE * diagonal - entry
            upper_left = 4 * i * size + 2 * j
            lower_left = upper_left + 2 * size
            complex_matrix[upper_left] = _COMPLEX_REAL_PART * diagonal - entry
            complex_matrix[upper_left + 1] = -_COMPLEX_IMAGINARY_PART * diagonal
            complex_matrix[lower_left] = _COMPLEX_IMAGINARY_PART * diagonal
            complex_matrix[lower_left + 1] = complex_matrix[upper_left]
    _factor_matrix(real_address, size)
    _factor_matrix(complex_address, 2 * size)
    return real_address, complex_address


@jit_inline
def _predict_offsets(workspace: Workspace, step: float, previous_step: float) -> None:
    """Start the offsets at the previous step's cubic, or at zero if `previous_step` is short."""
    row_bytes = workspace.row_bytes
    previous_offsets = workspace.slope + _PREVIOUS_OFFSETS * row_bytes
    for stage in range(_STAGE_COUNT):
        offset = workspace.slope + (_OFFSETS + stage) * row_bytes
        if step > _MAX_EXTRAPOLATION_RATIO * previous_step:
            copy_row(workspace, offset, workspace.zeros)
        else:
            fraction = 1 + _STAGE_TIMES[stage] * step / previous_step
            first, second, third = _compute_interpolation_weights(fraction)
            weights = (first, second, third - 1)
            combine_rows(offset, workspace.zeros, 1.0, weights, previous_offsets, row_bytes)


@jit_inline
def _compute_corrections(
    workspace: Workspace, time: float, step: float, real_factors: int, complex_factors: int
) -> None:
    """Write Newton's correction of each offset over the row of that stage's slope."""
    row_bytes = workspace.row_bytes
    slopes = workspace.slope + _STAGE_SLOPES * row_bytes
    offsets = workspace.slope + _OFFSETS * row_bytes
    corrections = workspace.slope + _CORRECTIONS * row_bytes
    trial = workspace.trial_state
    for stage in range(_STAGE_COUNT):
        combine_rows(trial, workspace.state, 1.0, (1.0,), offsets + stage * row_bytes, row_bytes)
        compute_slope(
            workspace, time + _STAGE_TIMES[stage] * step, trial, slopes + stage * row_bytes
        )
    for stage in range(_STAGE_COUNT):
        residual = corrections + stage * row_bytes
        combine_rows(residual, workspace.zeros, 1.0, _SLOPES_TO_BASIS[stage], slopes, row_bytes)
        combine_rows(residual, residual, -1 / step, _OFFSETS_TO_BASIS[stage], offsets, row_bytes)
    _solve_factored(workspace, real_factors, np.int64(0), corrections)
    _solve_factored(workspace, complex_factors, np.int64(1), corrections + row_bytes)
    for stage in range(_STAGE_COUNT):
        out = slopes + stage * row_bytes
        combine_rows(out, workspace.zeros, 1.0, _FROM_BASIS[stage], corrections, row_bytes)


@jit_exact
def attempt_implicit_step(
    workspace: Workspace, time: float, step: float, previous_step: float
) -> float:
    """Compute `new_state`, and return the squared norm of its error estimate.

    `previous_step` is the size of the step that `accept_implicit_step` stored, or 0 if there is no
    such step since the last discontinuity.
    """
    row_bytes = workspace.row_bytes
    offsets = workspace.slope + _OFFSETS * row_bytes
    real_factors, complex_factors = _factor_newton_matrices(workspace, step)
    _predict_offsets(workspace, step, previous_step)
    rounding_norm = _ROUNDING_ERROR / workspace.relative_tolerance
    has_converged = False
    previous_norm = 0.0
    for iteration in range(2 * _MAX_ITERATION_COUNT):
        _compute_corrections(workspace, time, step, real_factors, complex_factors)
        squared_norm = 0.0
        has_pending_tangents = False
        for stage in range(_STAGE_COUNT - 1, -1, -1):
            offset = offsets + stage * row_bytes
            correction = workspace.slope + (_STAGE_SLOPES + stage) * row_bytes
            if has_converged:
                # Further iterations are for the tangents, and must not change the values.
                for i in range(workspace.state_count):
                    view_floats(correction)[i * workspace.width] = 0.0
            combine_rows(offset, offset, 1.0, (1.0,), correction, row_bytes)
            if stage == _STAGE_COUNT - 1:
                combine_rows(workspace.new_state, workspace.state, 1.0, (1.0,), offset, row_bytes)
            squared_norm += compute_squared_norm(workspace, correction)
            has_pending_tangents |= has_large_tangent(workspace, correction, 1.0)
        if not has_converged:
            norm = math.sqrt(squared_norm / _STAGE_COUNT)
            # The corrections form a geometric series, whose remainder estimates the error.
            is_contracting = norm < previous_norm
            remainder = norm * norm / (previous_norm - norm) if is_contracting else norm
            has_converged = remainder < _NEWTON_TOLERANCE or norm < rounding_norm
            is_last_iteration = iteration == _MAX_ITERATION_COUNT - 1
            if not has_converged and (is_last_iteration or (iteration and not is_contracting)):
                return _DIVERGED_SQUARED_NORM
            previous_norm = norm
        if has_converged and not has_pending_tangents:
            break
    combine_rows(workspace.error, workspace.slope, 1 / step, _ERROR_WEIGHTS, offsets, row_bytes)
    _solve_factored(workspace, real_factors, np.int64(0), workspace.error)
    return compute_squared_norm(workspace, workspace.error)


@jit_inline
def accept_implicit_step(workspace: Workspace) -> None:
    """Store the offsets of the step, from which the next one starts its iteration."""
    for stage in range(_STAGE_COUNT):
        offset = workspace.slope + (_OFFSETS + stage) * workspace.row_bytes
        stored_offset = workspace.slope + (_PREVIOUS_OFFSETS + stage) * workspace.row_bytes
        copy_row(workspace, stored_offset, offset)
