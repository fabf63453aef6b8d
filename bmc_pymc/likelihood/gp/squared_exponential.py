"""A squared-exponential process over one column, at a cost that is linear in the row count.

The process is a sum of Gaussian basis functions on a regular grid, with standard normal weights.
That reproduces the correlation to 1e-12, and each row depends only on a window of the nearest basis
functions. A Kalman filter carries the mean and covariance of the weights in the window. They are
stored in a ring buffer, in which basis function n has the slot `n % _WINDOW_SIZE`.

The derivative with respect to the log rate is computed in forward mode: `x_tangent` is that
derivative of x. The arguments of the kernels are described in `ops`.
"""

import numpy as np

from bmc_pymc.backend.kernel import jit
from bmc_pymc.likelihood.gp.ops import Multiply, Whiten, WhitenBackward

type Array = np.ndarray

# The spacing of the basis functions in length scales. The discretization error is near 1e-12.
_GRID_SPACING = 0.38
# The number of basis functions on which each row depends. The truncation error is near 1e-12.
_WINDOW_SIZE = 32
# The distance from the window's first basis function to the last one that precedes the row.
_WINDOW_RADIUS = (_WINDOW_SIZE // 2 - 1) * _GRID_SPACING
# This amplitude gives the process unit variance.
_AMPLITUDE = float(np.sqrt(_GRID_SPACING * np.sqrt(2 / np.pi)))
# The window's basis functions, at unit amplitude, for a row that lies on a grid point.
_BASIS_AT_GRID_POINT = np.exp(
    -((_GRID_SPACING * (np.arange(_WINDOW_SIZE) - _WINDOW_SIZE // 2 + 1)) ** 2)
)

# The columns of `row_tape`: the basis values by slot, the Kalman gain by slot, and three scalars.
_GAIN_OFFSET = _WINDOW_SIZE
_INNOVATION_VARIANCE = -3
_LOG_VARIANCE_TANGENT = -2
_WINDOW_START = -1
_SCALAR_COUNT = 3
# The widths of `row_tape`, and of `element_tape`, which holds the whitened value's tangent.
TAPE_WIDTHS = (2 * _WINDOW_SIZE + _SCALAR_COUNT, 1)


@jit
def _evaluate_basis(rate: float, x: Array, block_index: Array) -> tuple[Array, Array, Array]:
    """Return each row's first basis function, and the values and tangents over (row, slot).

    A new block, or a gap wider than the window, advances the grid by one whole window.
    """
    window_starts = np.zeros(len(x), np.int64)
    basis = np.empty((len(x), _WINDOW_SIZE))
    basis_tangent = np.empty((len(x), _WINDOW_SIZE))
    cell_fraction = 0.0  # The row's position within its grid cell.
    for i in range(len(x)):
        if i:
            cell_distance = rate * (x[i] - x[i - 1]) / _GRID_SPACING
            is_overlapping = block_index[i] == block_index[i - 1] and cell_distance < _WINDOW_SIZE
            cell_fraction += cell_distance if is_overlapping else _WINDOW_SIZE
            window_starts[i] = window_starts[i - 1] + int(cell_fraction)
            cell_fraction -= int(cell_fraction)
        # The offset multiplies the basis by a geometric sequence, so two exponentials suffice.
        offset = cell_fraction * _GRID_SPACING
        multiplier = _AMPLITUDE * np.exp(-offset * (offset + 2 * _WINDOW_RADIUS))
        common_ratio = np.exp(2 * offset * _GRID_SPACING)
        slot = window_starts[i] % _WINDOW_SIZE
        for j in range(_WINDOW_SIZE):
            distance = offset + _WINDOW_RADIUS - j * _GRID_SPACING
            basis[i, slot] = multiplier * _BASIS_AT_GRID_POINT[j]
            basis_tangent[i, slot] = (0.5 - 2 * distance**2) * basis[i, slot]
            multiplier *= common_ratio
            slot = slot + 1 if slot + 1 < _WINDOW_SIZE else 0
    return window_starts, basis, basis_tangent


@jit
def _reset_slots(matrix: Array, vectors: Array, start: int, stop: int, diagonal: float) -> None:
    """Zero the slots of the basis functions in `range(start, stop)`, in `matrix` and `vectors`.

    Their diagonal entries in `matrix` are set to `diagonal`.
    """
    for basis_index in range(start, stop):
        slot = basis_index % _WINDOW_SIZE
        for j in range(_WINDOW_SIZE):
            matrix[slot, j] = matrix[j, slot] = 0.0
        matrix[slot, slot] = diagonal
        for k in range(len(vectors)):
            vectors[k, slot] = 0.0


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
    """The kernel of `Whiten`: a Kalman filter, whose standardized innovations are the output."""
    is_inverse = options.shape[3] > 0
    # `slot_count` equals _WINDOW_SIZE. It is computed at run time, because LLVM unrolls a loop of
    # constant length instead of vectorizing it.
    slot_count = (row_tape.shape[1] - _SCALAR_COUNT) // 2
    window_starts, basis, basis_tangent = _evaluate_basis(rates[0], points[0], block_index)
    covariance = np.zeros((_WINDOW_SIZE, _WINDOW_SIZE))
    covariance_tangent = np.zeros((_WINDOW_SIZE, _WINDOW_SIZE))
    mean = np.zeros((len(arrays), _WINDOW_SIZE))
    mean_tangent = np.zeros((len(arrays), _WINDOW_SIZE))
    # The covariance of the weights with the current row.
    cross_covariance = np.empty(_WINDOW_SIZE)
    cross_covariance_tangent = np.empty(_WINDOW_SIZE)
    gain = np.empty(_WINDOW_SIZE)
    gain_tangent = np.empty(_WINDOW_SIZE)
    for i in range(len(order)):
        row = order[i]
        previous_stop = window_starts[i - 1] + _WINDOW_SIZE if i else 0
        stop = window_starts[i] + _WINDOW_SIZE
        if stop > previous_stop:  # The weights that enter the window have their prior.
            _reset_slots(covariance, mean, previous_stop, stop, 1.0)
            _reset_slots(covariance_tangent, mean_tangent, previous_stop, stop, 0.0)

        innovation_variance = variance[row]
        variance_tangent = 0.0
        for a in range(slot_count):
            entry = entry_tangent = 0.0
            for b in range(slot_count):
                entry += covariance[a, b] * basis[i, b]
                entry_tangent += (
                    covariance_tangent[a, b] * basis[i, b] + covariance[a, b] * basis_tangent[i, b]
                )
            cross_covariance[a] = entry
            cross_covariance_tangent[a] = entry_tangent
            innovation_variance += basis[i, a] * entry
            variance_tangent += basis_tangent[i, a] * entry + basis[i, a] * entry_tangent
        precision = 1.0 / innovation_variance
        innovation_sd = np.sqrt(innovation_variance)
        for a in range(slot_count):
            gain[a] = cross_covariance[a] * precision
            gain_tangent[a] = (cross_covariance_tangent[a] - gain[a] * variance_tangent) * precision
            row_tape[i, a] = basis[i, a]
            row_tape[i, _GAIN_OFFSET + a] = gain[a]
        row_tape[i, _INNOVATION_VARIANCE] = innovation_variance
        row_tape[i, _LOG_VARIANCE_TANGENT] = variance_tangent * precision
        row_tape[i, _WINDOW_START] = window_starts[i]
        log_determinant[()] += np.log(innovation_variance)

        for a in range(slot_count):
            entry = cross_covariance[a]
            entry_tangent = cross_covariance_tangent[a]
            for b in range(slot_count):
                covariance[a, b] -= entry * gain[b]
                covariance_tangent[a, b] -= entry_tangent * gain[b] + entry * gain_tangent[b]

        for k in range(len(arrays)):
            prediction = innovation_tangent = 0.0
            for a in range(slot_count):
                prediction += basis[i, a] * mean[k, a]
                innovation_tangent -= (
                    basis_tangent[i, a] * mean[k, a] + basis[i, a] * mean_tangent[k, a]
                )
            if is_inverse:
                innovation = arrays[k, row] * innovation_sd
                whitened[k, row] = innovation + prediction
            else:
                innovation = arrays[k, row] - prediction
                whitened[k, row] = innovation / innovation_sd
            log_sd_tangent = 0.5 * variance_tangent * precision
            element_tape[k, i, 0] = (
                innovation_tangent - innovation * log_sd_tangent
            ) / innovation_sd
            for a in range(slot_count):
                mean[k, a] += gain[a] * innovation
                mean_tangent[k, a] += gain_tangent[a] * innovation + gain[a] * innovation_tangent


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
    """The kernel of `WhitenBackward`: the filter in reverse, and `d_rates` from the tangents."""
    slot_count = (row_tape.shape[1] - _SCALAR_COUNT) // 2  # Not a constant, as in `_whiten_arrays`.
    d_covariance = np.zeros((_WINDOW_SIZE, _WINDOW_SIZE))
    d_mean = np.zeros((len(whitened), _WINDOW_SIZE))
    d_cross_covariance = np.empty(_WINDOW_SIZE)
    basis = np.empty(_WINDOW_SIZE)
    for i in range(len(order) - 1, -1, -1):
        row = order[i]
        precision = 1.0 / row_tape[i, _INNOVATION_VARIANCE]
        inverse_sd = np.sqrt(precision)
        d_innovation_variance = d_log_determinant[()] * precision
        d_rates[0] += d_log_determinant[()] * row_tape[i, _LOG_VARIANCE_TANGENT] / rates[0]

        # The update of the covariance.
        for a in range(slot_count):
            gain_product = 0.0
            for b in range(slot_count):
                gain_product += d_covariance[a, b] * row_tape[i, _GAIN_OFFSET + b]
            d_cross_covariance[a] = -2.0 * gain_product
            basis[a] = row_tape[i, a]
            d_innovation_variance += gain_product * row_tape[i, _GAIN_OFFSET + a]

        # The update of each array's mean, and its innovation.
        for k in range(len(whitened)):
            weighted_innovation = whitened[k, row] * inverse_sd
            gain_product = 0.0
            for a in range(slot_count):
                gain_product += d_mean[k, a] * row_tape[i, _GAIN_OFFSET + a]
                d_cross_covariance[a] += d_mean[k, a] * weighted_innovation
            d_innovation_variance -= (
                gain_product * weighted_innovation
                + 0.5 * precision * d_whitened[k, row] * whitened[k, row]
            )
            d_innovation = d_whitened[k, row] * inverse_sd + gain_product
            d_arrays[k, row] = d_innovation
            d_rates[0] += d_whitened[k, row] * element_tape[k, i, 0] / rates[0]
            for a in range(slot_count):
                d_mean[k, a] -= d_innovation * basis[a]
        d_variance[row] = d_innovation_variance

        # The product `covariance @ basis`. The factor 0.5 symmetrizes its cotangent.
        for a in range(slot_count):
            d_cross_covariance[a] = 0.5 * (d_cross_covariance[a] + d_innovation_variance * basis[a])
        for a in range(slot_count):
            d_entry = d_cross_covariance[a]
            basis_value = basis[a]
            for b in range(slot_count):
                d_covariance[a, b] += d_entry * basis[b] + basis_value * d_cross_covariance[b]
        if i:
            previous_start = int(row_tape[i - 1, _WINDOW_START])
            start = int(row_tape[i, _WINDOW_START])
            if start > previous_start:
                _reset_slots(d_covariance, d_mean, previous_start, start, 0.0)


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
    """The kernel of `Multiply`. With the basis B over (row, basis function), `K = B Bᵀ`."""
    window_starts, basis, basis_tangent = _evaluate_basis(rates[0], points[0], block_index)
    basis_count = window_starts[-1] + _WINDOW_SIZE
    for k in range(len(arrays)):
        weights = np.zeros(basis_count)
        weights_tangent = np.zeros(basis_count)
        for i in range(len(order)):
            for j in range(window_starts[i], window_starts[i] + _WINDOW_SIZE):
                weights[j] += basis[i, j % _WINDOW_SIZE] * arrays[k, order[i]]
                weights_tangent[j] += basis_tangent[i, j % _WINDOW_SIZE] * arrays[k, order[i]]
        for i in range(len(order)):
            for j in range(window_starts[i], window_starts[i] + _WINDOW_SIZE):
                slot = j % _WINDOW_SIZE
                product[k, order[i]] += basis[i, slot] * weights[j]
                tangent = basis_tangent[i, slot] * weights[j] + basis[i, slot] * weights_tangent[j]
                rate_derivative[0, k, order[i]] += tangent / rates[0]


class _SquaredExponentialBackward(WhitenBackward):
    """The backward pass of `SquaredExponentialWhiten`."""

    kernel = _backpropagate_whitening


class SquaredExponentialWhiten(Whiten):
    """`Whiten` for a squared-exponential process over one column."""

    kernel = _whiten_arrays
    backward_op_type = _SquaredExponentialBackward


class SquaredExponentialMultiply(Multiply):
    """`Multiply` for a squared-exponential process over one column."""

    kernel = _multiply_arrays
