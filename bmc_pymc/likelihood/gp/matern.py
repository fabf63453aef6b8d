"""A Matérn process over one column, in state-space form: exact, and linear in the row count.

The correlation at the scaled distance t is `(1 + t + c t²) exp(-t) = e₀ᵀ A(t) p`, where
`e₀ = (1, 0, 0)`, `p = (1, 1, p2)`, `p2 = 2 c`, and the transition matrix is

    A(t) = exp(-t) [[1, t, t²/2], [0, 1, t], [0, 0, 1]].

The Cholesky factor then follows from a Kalman-like recursion over the sorted rows:

    S <- A S Aᵀ            the part of the state's covariance that earlier rows explain
    u = p - S e₀           the covariance of the state with this row's innovation
    d = variance + u₀      the innovation's variance
    S <- S + u uᵀ / d

    f <- A f               the predicted state, for each array y
    z = y - f₀             the innovation; the whitened value is z / sqrt(d)
    f <- f + u z / d

Vectors and symmetric matrices are held as scalars, such as `s01` for `S[0, 1]`, which keeps them in
registers. The arguments of the kernels are described in `ops`.
"""

import numpy as np

from bmc_pymc.backend.kernel import jit
from bmc_pymc.backend.small_matrices import sum_logs
from bmc_pymc.core.matern import MAX_SCALED_DISTANCE, compute_matern, compute_matern_slope
from bmc_pymc.likelihood.gp.ops import Multiply, Whiten, WhitenBackward

type Array = np.ndarray

# The columns of `row_tape`: t, exp(-t), 1 / d, 1 / sqrt(d), and the predicted S.
_DISTANCE, _DECAY, _PRECISION, _INVERSE_SD, _S00, _S01, _S02, _S11, _S12, _S22 = range(10)
# The widths of `row_tape`, and of `element_tape`, which holds the predicted f.
TAPE_WIDTHS = (10, 3)
# Distances that agree to rounding share one exponential, so an even grid needs only one.
_SAME_DISTANCE_TOLERANCE = 1e-13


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
    """The kernel of `Whiten`: the recursion of the module's docstring."""
    is_inverse = options.shape[3] > 0
    row_count = len(order)
    p2 = 2.0 * matern_coefficients[0]

    # The first row of a block keeps a decay of zero, which resets the state.
    cached_distance = -1.0
    cached_decay = 0.0
    for i in range(1, row_count):
        if block_index[i] == block_index[i - 1]:
            t = min(rates[0] * (points[0, i] - points[0, i - 1]), MAX_SCALED_DISTANCE)
            if abs(t - cached_distance) > _SAME_DISTANCE_TOLERANCE * t:
                cached_distance = t
                cached_decay = np.exp(-t)
            row_tape[i, _DISTANCE] = cached_distance
            row_tape[i, _DECAY] = cached_decay

    innovation_variance = np.empty(row_count)
    s00 = s01 = s02 = s11 = s12 = s22 = 0.0
    for i in range(row_count):
        t = row_tape[i, _DISTANCE]
        half_t_squared = 0.5 * t * t
        decay_squared = row_tape[i, _DECAY] * row_tape[i, _DECAY]
        # S <- A S Aᵀ, through M = A S / exp(-t).
        m00 = s00 + t * s01 + half_t_squared * s02
        m01 = s01 + t * s11 + half_t_squared * s12
        m02 = s02 + t * s12 + half_t_squared * s22
        m11 = s11 + t * s12
        m12 = s12 + t * s22
        s00 = decay_squared * (m00 + t * m01 + half_t_squared * m02)
        s01 = decay_squared * (m01 + t * m02)
        s02 = decay_squared * m02
        s11 = decay_squared * (m11 + t * m12)
        s12 = decay_squared * m12
        s22 = decay_squared * s22
        u0, u1, u2 = 1.0 - s00, 1.0 - s01, p2 - s02
        innovation_variance[i] = variance[order[i]] + u0
        precision = 1.0 / innovation_variance[i]
        row_tape[i, _PRECISION] = precision
        row_tape[i, _INVERSE_SD] = np.sqrt(precision)
        row_tape[i, _S00], row_tape[i, _S01], row_tape[i, _S02] = s00, s01, s02
        row_tape[i, _S11], row_tape[i, _S12], row_tape[i, _S22] = s11, s12, s22
        s00 += u0 * u0 * precision
        s01 += u0 * u1 * precision
        s02 += u0 * u2 * precision
        s11 += u1 * u1 * precision
        s12 += u1 * u2 * precision
        s22 += u2 * u2 * precision
    log_determinant[()] = sum_logs(innovation_variance)

    for k in range(len(arrays)):
        f0 = f1 = f2 = 0.0
        for i in range(row_count):
            row = order[i]
            t = row_tape[i, _DISTANCE]
            decay = row_tape[i, _DECAY]
            f0 = decay * (f0 + t * f1 + 0.5 * t * t * f2)
            f1 = decay * (f1 + t * f2)
            f2 = decay * f2
            element_tape[k, i, 0], element_tape[k, i, 1], element_tape[k, i, 2] = f0, f1, f2
            if is_inverse:
                innovation = arrays[k, row] / row_tape[i, _INVERSE_SD]
                whitened[k, row] = innovation + f0
            else:
                innovation = arrays[k, row] - f0
                whitened[k, row] = innovation * row_tape[i, _INVERSE_SD]
            weighted_innovation = innovation * row_tape[i, _PRECISION]
            f0 += weighted_innovation * (1.0 - row_tape[i, _S00])
            f1 += weighted_innovation * (1.0 - row_tape[i, _S01])
            f2 += weighted_innovation * (p2 - row_tape[i, _S02])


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
    """The kernel of `WhitenBackward`: the recursions for f and then for S, in reverse."""
    row_count = len(order)
    p2 = 2.0 * matern_coefficients[0]
    d_log_rate = 0.0
    # The cotangents of each row's u and d, summed over the arrays.
    d_u = np.zeros((row_count, 3))
    d_innovation_variance = np.zeros(row_count)

    for k in range(len(whitened)):
        d_f0 = d_f1 = d_f2 = 0.0
        for i in range(row_count - 1, -1, -1):
            row = order[i]
            t = row_tape[i, _DISTANCE]
            decay = row_tape[i, _DECAY]
            precision = row_tape[i, _PRECISION]
            inverse_sd = row_tape[i, _INVERSE_SD]
            u0, u1, u2 = 1.0 - row_tape[i, _S00], 1.0 - row_tape[i, _S01], p2 - row_tape[i, _S02]
            weighted_innovation = whitened[k, row] * inverse_sd
            d_weighted_innovation = d_f0 * u0 + d_f1 * u1 + d_f2 * u2
            d_u[i, 0] += d_f0 * weighted_innovation
            d_u[i, 1] += d_f1 * weighted_innovation
            d_u[i, 2] += d_f2 * weighted_innovation
            d_innovation_variance[i] -= precision * (
                d_weighted_innovation * weighted_innovation
                + 0.5 * d_whitened[k, row] * whitened[k, row]
            )
            d_innovation = d_whitened[k, row] * inverse_sd + d_weighted_innovation * precision
            d_arrays[k, row] = d_innovation
            d_f0 -= d_innovation
            f0, f1, f2 = element_tape[k, i, 0], element_tape[k, i, 1], element_tape[k, i, 2]
            d_log_rate += t * (d_f0 * (f1 - f0) + d_f1 * (f2 - f1) - d_f2 * f2)
            # d_f <- Aᵀ d_f
            d_f2 = decay * (d_f2 + t * d_f1 + 0.5 * t * t * d_f0)
            d_f1 = decay * (d_f1 + t * d_f0)
            d_f0 = decay * d_f0

    # The symmetric matrix R is the cotangent of S.
    r00 = r01 = r02 = r11 = r12 = r22 = 0.0
    for i in range(row_count - 1, -1, -1):
        t = row_tape[i, _DISTANCE]
        precision = row_tape[i, _PRECISION]
        s00, s01, s02 = row_tape[i, _S00], row_tape[i, _S01], row_tape[i, _S02]
        s11, s12, s22 = row_tape[i, _S11], row_tape[i, _S12], row_tape[i, _S22]
        # The Kalman gain g = u / d, and v = R g.
        g0, g1, g2 = precision * (1.0 - s00), precision * (1.0 - s01), precision * (p2 - s02)
        v0 = r00 * g0 + r01 * g1 + r02 * g2
        v1 = r01 * g0 + r11 * g1 + r12 * g2
        v2 = r02 * g0 + r12 * g1 + r22 * g2
        d_row_variance = d_innovation_variance[i] + d_log_determinant[()] * precision
        d_row_variance -= g0 * v0 + g1 * v1 + g2 * v2
        d_variance[order[i]] = d_row_variance
        r00 -= d_u[i, 0] + 2.0 * v0 + d_row_variance
        r01 -= 0.5 * d_u[i, 1] + v1
        r02 -= 0.5 * d_u[i, 2] + v2
        half_d_t = r00 * (s01 - s00) + r01 * (s11 + s02 - 2.0 * s01) + r02 * (s12 - 2.0 * s02)
        half_d_t += r11 * (s12 - s11) + r12 * (s22 - 2.0 * s12) - r22 * s22
        d_log_rate += 2.0 * t * half_d_t
        # R <- Aᵀ R A, through M = R A / exp(-t).
        half_t_squared = 0.5 * t * t
        decay_squared = row_tape[i, _DECAY] * row_tape[i, _DECAY]
        m02 = r02 + t * r01 + half_t_squared * r00
        m12 = r12 + t * r11 + half_t_squared * r01
        m22 = r22 + t * r12 + half_t_squared * r02
        m01 = r01 + t * r00
        m11 = r11 + t * r01
        r22 = decay_squared * (m22 + t * m12 + half_t_squared * m02)
        r12 = decay_squared * (m12 + t * m02)
        r02 = decay_squared * m02
        r11 = decay_squared * (m11 + t * m01)
        r01 = decay_squared * m01
        r00 = decay_squared * r00
    d_rates[0] = d_log_rate / rates[0]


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
    """The kernel of `Multiply`: one pass over the rows in each direction.

    A pass carries the moments `m_n = sum(tⁿ exp(-t) * element)` of the rows that it has visited,
    where t is the distance from the current row. The binomial theorem shifts them to the next row.
    """
    row_count = len(order)
    c = matern_coefficients[0]
    for direction in (1, -1):
        moments = np.zeros((len(arrays), 4))
        for step in range(row_count):
            i = step if direction > 0 else row_count - 1 - step
            row = order[i]
            t = 0.0
            decay = 0.0
            if step and block_index[i] == block_index[i - direction]:
                t = min(
                    rates[0] * abs(points[0, i] - points[0, i - direction]), MAX_SCALED_DISTANCE
                )
                decay = np.exp(-t)
            for k in range(len(arrays)):
                m0, m1, m2, m3 = moments[k, 0], moments[k, 1], moments[k, 2], moments[k, 3]
                m3 = decay * (m3 + t * (3.0 * m2 + t * (3.0 * m1 + t * m0)))
                m2 = decay * (m2 + t * (2.0 * m1 + t * m0))
                m1 = decay * (m1 + t * m0)
                m0 = decay * m0
                # Each pass adds half of the diagonal term.
                product[k, row] += 0.5 * arrays[k, row] + compute_matern(m0, m1, m2, c)
                rate_derivative[0, k, row] += compute_matern_slope(m2, m3, c) / rates[0]
                moments[k, 0] = m0 + arrays[k, row]
                moments[k, 1], moments[k, 2], moments[k, 3] = m1, m2, m3


class _MaternBackward(WhitenBackward):
    """The backward pass of `MaternWhiten`."""

    kernel = _backpropagate_whitening


class MaternWhiten(Whiten):
    """`Whiten` for a Matérn process over one column."""

    kernel = _whiten_arrays
    backward_op_type = _MaternBackward


class MaternMultiply(Multiply):
    """`Multiply` for a Matérn process over one column."""

    kernel = _multiply_arrays
