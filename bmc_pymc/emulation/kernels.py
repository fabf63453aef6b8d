"""Numba kernels that evaluate emulators, and their gradients, from flat arrays of weights.

An emulator is a sum of parts. Each part is a neural network or a Gaussian process, with its own
warp (a nonlinear transform) of the inputs scaled to the unit cube. A site is one point of inputs.
The output at a site is the log of the relative error variance, followed by the scores of the
principal components. In the backward pass, `d_name` is the cotangent of `name`.
"""

from typing import Any

import numpy as np
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Variable

from bmc_pymc.backend.exponential import MAX_EXPONENT, compute_bounded_exp
from bmc_pymc.backend.kernel import KernelOp, jit
from bmc_pymc.backend.vector_kernels import add_scaled, compute_dot
from bmc_pymc.core.matern import MATERN_52_COEFFICIENT, evaluate_matern

type Array = np.ndarray

# The kinds of part. These codes are stored in emulator files.
NETWORK, EXPQUAD, MATERN = range(3)
# A part's header: its kind, first score, last score (exclusive), size and number of weights.
PART_HEADER_SIZE = 5
# An emulator's header: its input count, part count, and the error model's level and power.
_EMULATOR_HEADER_SIZE = 4
# The fields of an input's record: its column in `x`, its training range, whether it is on a log
# scale, and the coefficients of its trend in the log error variance.
INPUT_FIELD_COUNT = 6
COLUMN, LOW, HIGH, IS_LOGARITHMIC, LINEAR_TREND, QUADRATIC_TREND = range(INPUT_FIELD_COUNT)
# The warp basis consists of a line and two logarithms.
WARP_COUNT = 3
# The logarithms are singular this far past each end of the unit range.
_WARP_MARGIN = 0.03
# The scales and the shift of the warp basis functions, which give each function about zero mean and
# unit variance over the unit range.
_LINEAR_WARP_SCALE = 3.4
_LOG_WARP_SCALE = 1.3
_LOG_WARP_SHIFT = 0.87
# The error's sd doubles at this distance outside the unit range.
_DOUBLING_DISTANCE = 0.1
# Keeps the log of a posterior variance finite at a training run.
_VARIANCE_FLOOR = 1e-11
# Numba converts a mixture of unsigned and signed integers, so literals must be unsigned too.
_ONE, _TWO, _THREE, _FOUR = map(np.uint64, (1, 2, 3, 4))


@jit
def _compute_exp(exponent: float) -> float:
    """Return exp(`exponent`) for a non-positive `exponent`, in a form that vectorizes."""
    return compute_bounded_exp(max(exponent, -MAX_EXPONENT))


@jit
def compute_warp_basis(unit_values: Array) -> Array:
    """Return the warp basis at `unit_values`, over (value or derivative, warp, input).

    Outside 0 to 1 the logarithms saturate. Their steep ends would otherwise reverse the slope of
    a weighted sum of the basis functions.
    """
    basis = np.empty((2, WARP_COUNT, len(unit_values)))
    for i in range(len(unit_values)):
        clipped = min(max(unit_values[i], 0.0), 1.0)
        from_low = clipped + _WARP_MARGIN
        from_high = 1 - clipped + _WARP_MARGIN
        basis[0, 0, i] = _LINEAR_WARP_SCALE * (unit_values[i] - 0.5)
        basis[1, 0, i] = _LINEAR_WARP_SCALE
        for warp, sign, distance in ((1, 1.0, from_low), (2, -1.0, from_high)):
            excess = (unit_values[i] - clipped) / distance
            damping = 1 / (1 + abs(excess))
            logarithm = sign * (np.log(distance) + _LOG_WARP_SHIFT)
            basis[0, warp, i] = _LOG_WARP_SCALE * (logarithm + excess * damping)
            basis[1, warp, i] = _LOG_WARP_SCALE * damping**2 / distance
    return basis


@jit
def _evaluate_network(
    warped: Array, weights: Array, width: int, depth: int, scores: Array, d_scores: Array
) -> Array:
    """Add a tanh network's output to `scores`. Return `d_warped`, or zeros if `d_scores` is empty.

    Each layer's weights are a matrix with one row for each of its inputs, then a row of biases.
    Indices are unsigned and nothing is sliced, or overhead would dominate these short loops.
    """
    activations = np.zeros((depth + 2, max(width, len(warped), len(scores))))
    add_scaled(activations[0, : len(warped)], 1.0, warped)
    offset = np.uint64(0)
    row_count = np.uint64(len(warped))
    for layer in range(depth + 1):
        column_count = np.uint64(width if layer < depth else len(scores))
        inputs = activations[layer]
        outputs = activations[layer + 1]
        for j in range(column_count):
            outputs[j] = weights[offset + row_count * column_count + j]
        # Unrolling by four rows saves most of the loads and stores of `outputs`.
        unrolled_count = row_count - row_count % _FOUR
        for block in range(unrolled_count // _FOUR):
            row = _FOUR * block
            input_0 = inputs[row]
            input_1 = inputs[row + _ONE]
            input_2 = inputs[row + _TWO]
            input_3 = inputs[row + _THREE]
            start_0 = offset + row * column_count
            start_1 = start_0 + column_count
            start_2 = start_0 + _TWO * column_count
            start_3 = start_2 + column_count
            for j in range(column_count):
                pair = input_0 * weights[start_0 + j] + input_1 * weights[start_1 + j]
                outputs[j] += pair + input_2 * weights[start_2 + j] + input_3 * weights[start_3 + j]
        for i in range(unrolled_count, row_count):
            factor = inputs[i]
            start = offset + i * column_count
            for j in range(column_count):
                outputs[j] += factor * weights[start + j]
        if layer < depth:
            # This form of tanh vectorizes.
            for j in range(column_count):
                decay = _compute_exp(-2 * abs(outputs[j]))
                outputs[j] = np.copysign((1 - decay) / (1 + decay), outputs[j])
        offset += (row_count + _ONE) * column_count
        row_count = column_count
    add_scaled(scores, 1.0, activations[-1])
    if not len(d_scores):
        return np.zeros(len(warped))

    # Backpropagation overwrites each layer's activations with their cotangents. The input layer
    # has no tanh, and zero activations make its derivative factor 1.
    activations[0] = 0.0
    activations[-1] = 0.0
    add_scaled(activations[-1, : len(d_scores)], 1.0, d_scores)
    column_count = np.uint64(len(scores))
    for layer in range(depth, -1, -1):
        row_count = np.uint64(width if layer else len(warped))
        d_outputs = activations[layer + 1]
        inputs = activations[layer]
        offset -= (row_count + _ONE) * column_count
        for i in range(row_count):
            total = 0.0
            start = offset + i * column_count
            for j in range(column_count):
                total += weights[start + j] * d_outputs[j]
            inputs[i] = total * (1 - inputs[i] ** 2)
        column_count = row_count
    return activations[0]


@jit
def _evaluate_process(
    warped: Array,
    weights: Array,
    kind: int,
    center_count: int,
    scores: Array,
    d_scores: Array,
    power: float,
    d_log_variance: float,
) -> tuple[Array, float]:
    """Add a Gaussian process's mean to `scores`, or backpropagate `d_scores` if it is not empty.

    `weights` is a matrix with one column for each kernel center. Its rows are the centers'
    coordinates, each score's weights, and optionally the inverse Cholesky factor of the centers'
    correlation. Return `d_warped`, and `power` times the log of the relative posterior variance,
    which requires that factor.
    """
    rows = weights.reshape(-1, center_count)
    input_count = len(warped)
    score_count = len(scores)
    squared_distances = np.zeros(center_count)
    correlation = np.empty(center_count)
    slope = np.empty(center_count)  # -2 dk/d(r²), for the correlation k at the distance r.
    for i in range(input_count):
        coordinate = warped[i]
        for j in range(center_count):
            squared_distances[j] += (coordinate - rows[i, j]) ** 2
    if kind == EXPQUAD:
        for j in range(center_count):
            slope[j] = correlation[j] = _compute_exp(-0.5 * squared_distances[j])
    else:
        for j in range(center_count):
            distance = np.sqrt(5 * squared_distances[j])
            decay = _compute_exp(-distance)
            correlation[j], matern_slope = evaluate_matern(distance, decay, MATERN_52_COEFFICIENT)
            slope[j] = -5 * matern_slope

    d_correlation = np.zeros(center_count)
    variance = 1.0
    for j in range(len(rows) - input_count - score_count):
        factor_row = rows[input_count + score_count + j, : j + 1]
        whitened = compute_dot(factor_row, correlation)
        variance -= whitened**2
        if len(d_scores):
            add_scaled(d_correlation[: j + 1], -2 * whitened, factor_row)
    variance = max(variance, 0.0) + _VARIANCE_FLOOR
    d_correlation *= d_log_variance * power / variance

    for k in range(score_count):
        if len(d_scores):
            add_scaled(d_correlation, d_scores[k], rows[input_count + k])
        else:
            scores[k] += compute_dot(rows[input_count + k], correlation)
    d_warped = np.zeros(input_count)
    for i in range(input_count if len(d_scores) else 0):
        coordinate = warped[i]
        total = 0.0
        for j in range(center_count):
            total += d_correlation[j] * slope[j] * (rows[i, j] - coordinate)
        d_warped[i] = total
    return d_warped, power * np.log(variance)


@jit
def _evaluate_site(x: Array, weights: Array, output: Array, d_output: Array, d_x: Array) -> None:
    """Evaluate the emulator from `pack_weights` at `x`. Fill `d_x` unless `d_output` is empty."""
    input_count = int(weights[0])
    part_count = int(weights[1])
    output[0] = weights[2]
    power = weights[3]
    offset = _EMULATOR_HEADER_SIZE + INPUT_FIELD_COUNT * input_count
    records = weights[_EMULATOR_HEADER_SIZE:offset].reshape(input_count, INPUT_FIELD_COUNT)
    d_log_variance = d_output[0] if len(d_output) else 0.0

    # Scale the inputs to the unit cube, and add their trend to the log error variance.
    scaled_x = np.empty(input_count)
    scaling_slope = np.empty(input_count)
    d_scaled_x = np.zeros(input_count)
    squared_excess = 0.0
    for i in range(input_count):
        value = x[int(records[i, COLUMN])]
        low = records[i, LOW]
        high = records[i, HIGH]
        if records[i, IS_LOGARITHMIC]:
            # The scale continues linearly below the range, so it is defined for any value.
            clipped = max(value, low)
            log_span = np.log(high / low)
            scaled_x[i] = (np.log(clipped / low) + value / clipped - 1) / log_span
            scaling_slope[i] = 1 / (clipped * log_span)
        else:
            scaled_x[i] = (value - low) / (high - low)
            scaling_slope[i] = 1 / (high - low)
        centered = min(max(2 * scaled_x[i] - 1, -1.0), 1.0)
        linear_trend = records[i, LINEAR_TREND]
        quadratic_trend = records[i, QUADRATIC_TREND]
        output[0] += centered * (linear_trend + centered * quadratic_trend)
        squared_excess += ((scaled_x[i] - (centered + 1) / 2) / _DOUBLING_DISTANCE) ** 2
        if abs(centered) < 1:
            d_scaled_x[i] = 2 * d_log_variance * (linear_trend + 2 * centered * quadratic_trend)
    output[0] += 2 * np.log1p(squared_excess)
    for i in range(input_count):
        excess = scaled_x[i] - min(max(scaled_x[i], 0.0), 1.0)
        d_scaled_x[i] += (
            4 * d_log_variance * excess / (_DOUBLING_DISTANCE**2 * (1 + squared_excess))
        )

    basis = compute_warp_basis(scaled_x)
    warped = np.empty(input_count)
    for _ in range(part_count):
        header = weights[offset : offset + PART_HEADER_SIZE].astype(np.int64)
        kind, first_score, last_score, size, weight_count = header
        offset += PART_HEADER_SIZE
        warp_weights = weights[offset : offset + WARP_COUNT * input_count].reshape(
            WARP_COUNT, input_count
        )
        offset += WARP_COUNT * input_count
        part_weights = weights[offset : offset + weight_count]
        offset += weight_count
        for i in range(input_count):
            warped[i] = (
                warp_weights[0, i] * basis[0, 0, i]
                + warp_weights[1, i] * basis[0, 1, i]
                + warp_weights[2, i] * basis[0, 2, i]
            )
        scores = output[1 + first_score : 1 + last_score]
        d_scores = d_output[1 + first_score : 1 + last_score]
        if kind == NETWORK:
            hidden_weight_count = weight_count - (input_count + 1) * size - (size + 1) * len(scores)
            depth = 1 + hidden_weight_count // (size * (size + 1))
            d_warped = _evaluate_network(warped, part_weights, size, depth, scores, d_scores)
        else:
            d_warped, log_variance = _evaluate_process(
                warped, part_weights, kind, size, scores, d_scores, power, d_log_variance
            )
            has_variance = weight_count > size * (input_count + len(scores))
            output[0] += log_variance if has_variance else 0.0
        for i in range(input_count):
            for warp in range(WARP_COUNT):
                d_scaled_x[i] += d_warped[i] * warp_weights[warp, i] * basis[1, warp, i]
    for i in range(input_count if len(d_output) else 0):
        d_x[int(records[i, COLUMN])] += d_scaled_x[i] * scaling_slope[i]


def pack_weights(
    input_records: Array, error_level: float, error_power: float, part_count: int, parts: Array
) -> Array:
    """Concatenate the header, `input_records` over (input, field), and the packed `parts`."""
    header = [len(input_records), part_count, error_level, error_power]
    return np.concatenate([header, input_records.ravel(), parts])


@jit
def _evaluate_sites(
    x: Array, weights: Array, offsets: Array, output_template: Array, output: Array
) -> None:
    no_gradient = np.empty(0)
    for site in range(len(x)):
        _evaluate_site(x[site], weights[offsets[site] :], output[site], no_gradient, no_gradient)
        if not np.isfinite(x[site].sum()):
            output[site] = np.nan


@jit
def _backpropagate_sites(
    x: Array, weights: Array, offsets: Array, d_output: Array, d_x: Array
) -> None:
    for site in range(len(x)):
        output = np.zeros(d_output.shape[1])
        _evaluate_site(x[site], weights[offsets[site] :], output, d_output[site], d_x[site])


class _EmulateBackward(KernelOp):
    """The pullback of `EmulateOp` with respect to its first input."""

    kernel = _backpropagate_sites
    input_types = (("float64", 2), ("float64", 1), ("int64", 1), ("float64", 2))
    output_shape_specs = (((0, 0), (0, 1)),)


class EmulateOp(KernelOp):
    """Evaluate emulators at sites. The result is over (site, output).

    The inputs are `x` over (site, column), the concatenated weights of the emulators, the offset
    of each site's emulator in those weights, and any array with the length of one site's output.
    """

    kernel = _evaluate_sites
    input_types = (("float64", 2), ("float64", 1), ("int64", 1), ("float64", 1))
    output_shape_specs = (((0, 0), (3, 0)),)

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [[True], [False], [False], [False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        d_x = _EmulateBackward()(*inputs[:3], cotangents[0])
        return [d_x, *(disconnected_type() for _ in inputs[1:])]


@jit
def _expand_scores(output: Array, site_indices: Array, basis: Array, values: Array) -> None:
    for row in range(len(site_indices)):
        values[row] = basis[row, 0] + compute_dot(basis[row, 1:], output[site_indices[row], 1:])


@jit
def _backpropagate_expansion(
    output: Array, site_indices: Array, basis: Array, d_values: Array, d_output: Array
) -> None:
    for row in range(len(site_indices)):
        add_scaled(d_output[site_indices[row], 1:], d_values[row], basis[row, 1:])


class ExpandOp(KernelOp):
    """Convert principal component scores to the emulated value at each row of a table.

    The inputs are the result of `EmulateOp`, each row's site index, and a matrix whose rows hold
    the mean output followed by the basis coefficients.
    """

    kernel = _expand_scores
    input_types = (("float64", 2), ("int64", 1), ("float64", 2))
    output_shape_specs = (((1, 0),),)

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [[True], [False], [False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [_ExpandBackward()(*inputs, cotangents[0]), disconnected_type(), disconnected_type()]


class _ExpandBackward(KernelOp):
    """The pullback of `ExpandOp` with respect to its first input."""

    kernel = _backpropagate_expansion
    input_types = (*ExpandOp.input_types, ("float64", 1))
    output_shape_specs = (((0, 0), (0, 1)),)


def evaluate_emulator(x: Array, weights: Array, output_size: int) -> Array:
    """Evaluate one emulator at each row of `x`. The result is over (row, output)."""
    output = np.zeros((len(x), output_size))
    offsets = np.zeros(len(x), np.int64)
    sites = np.array(x, dtype=float, order="C")
    _evaluate_sites(sites, weights, offsets, np.zeros(output_size), output)
    return output
