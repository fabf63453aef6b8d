"""Map standard normals to each unit's aleatory values, through a normal that approximates them.

With the fields of `Linearization` and the population's `mean` and precision `Q`, the normal has

    precision = Q + weight * information
    mean      = point + precision⁻¹ (Q (mean - point) + weight * shifted_gradient)

where `shifted_gradient = gradient - coupling @ shift`, `shift` is the change of the shared
parameters, and `weight = 1 / (variance_coefficients @ noise)`. Integrated parameters come first,
so that the last rows of the precision's factor describe the sampled ones. The unit is the last
axis of every array that has one. `d_x` is the derivative of the log density with respect to `x`.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph.basic import Variable

from bmc_pymc.backend.kernel import KernelOp, jit
from bmc_pymc.backend.small_matrices import (
    backpropagate_cholesky,
    factor_cholesky,
    invert_from_cholesky,
    solve_lower,
    solve_lower_transposed,
    sum_logs,
)

type Array = np.ndarray


@jit
def _run_forward(
    standardized: Array,
    mean: Array,
    covariance: Array,
    noise: Array,
    shift: Array,
    point: Array,
    information: Array,
    gradient: Array,
    coupling: Array,
    variance_coefficients: Array,
    values: Array,
    log_jacobian: Array,
    population_precision: Array,
    weight: Array,
    shifted_gradient: Array,
    precision_factor: Array,
    whitened_mean: Array,
    offset: Array,
    scratch: Array,
) -> None:
    """Write `values` and `log_jacobian`. The later outputs are saved for the backward pass.

    `precision_factor` is the Cholesky factor `R`, `whitened_mean` is `Rᵀ (normal's mean - point)`,
    and `offset` is `values - point`. `scratch` is an output because that is faster than allocating.
    """
    parameter_count, unit_count = point.shape
    integrated_count = parameter_count - len(standardized)
    for a in range(parameter_count):
        for b in range(parameter_count):
            scratch[a, b, 0] = covariance[a, b]
    factor_cholesky(scratch)
    invert_from_cholesky(scratch, population_precision)
    for m in range(len(noise)):
        for j in range(unit_count):
            weight[j] += variance_coefficients[m, j] * noise[m]
    for j in range(unit_count):
        weight[j] = 1.0 / weight[j]
    for a in range(parameter_count):
        for m in range(len(shift)):
            for j in range(unit_count):
                shifted_gradient[a, j] -= coupling[a, m, j] * shift[m]
        for j in range(unit_count):
            shifted_gradient[a, j] += gradient[a, j]
            whitened_mean[a, j] = weight[j] * shifted_gradient[a, j]
        for b in range(parameter_count):
            for j in range(unit_count):
                whitened_mean[a, j] += population_precision[a, b, 0] * (mean[b] - point[b, j])
                precision_factor[a, b, j] = (
                    population_precision[a, b, 0] + weight[j] * information[a, b, j]
                )
    factor_cholesky(precision_factor)
    solve_lower(precision_factor, whitened_mean)
    for a in range(parameter_count):
        for j in range(unit_count):
            offset[a, j] = whitened_mean[a, j] + (
                standardized[a - integrated_count, j] if a >= integrated_count else 0.0
            )
    solve_lower_transposed(precision_factor, offset)
    for a in range(integrated_count, parameter_count):
        log_jacobian[()] -= sum_logs(precision_factor[a, a])
        for j in range(unit_count):
            values[a - integrated_count, j] = point[a, j] + offset[a, j]


@jit
def _run_backward(
    standardized: Array,
    mean: Array,
    covariance: Array,
    noise: Array,
    shift: Array,
    point: Array,
    information: Array,
    gradient: Array,
    coupling: Array,
    variance_coefficients: Array,
    population_precision: Array,
    weight: Array,
    shifted_gradient: Array,
    precision_factor: Array,
    whitened_mean: Array,
    offset: Array,
    d_values: Array,
    d_log_jacobian: Array,
    d_standardized: Array,
    d_mean: Array,
    d_covariance: Array,
    d_noise: Array,
    d_shift: Array,
    d_weight: Array,
    d_offset: Array,
    d_right_side: Array,
    d_precision_factor: Array,
    d_precision_product: Array,
) -> None:
    """Write `d_standardized` to `d_shift`. The later outputs are work arrays.

    `d_right_side` is the gradient in `precision @ (normal's mean - point)`, and
    `d_precision_product` is `d_Q Q`.
    """
    parameter_count, unit_count = point.shape
    integrated_count = parameter_count - len(standardized)
    for a in range(integrated_count, parameter_count):
        for j in range(unit_count):
            d_offset[a, j] = d_values[a - integrated_count, j]
            d_precision_factor[a, a, j] = -d_log_jacobian[()] / precision_factor[a, a, j]
    solve_lower(precision_factor, d_offset)
    for a in range(parameter_count):
        for j in range(unit_count):
            d_right_side[a, j] = d_offset[a, j]
    solve_lower_transposed(precision_factor, d_right_side)
    for a in range(parameter_count):
        for b in range(a + 1):
            for j in range(unit_count):
                d_precision_factor[a, b, j] -= (
                    offset[a, j] * d_offset[b, j] + d_right_side[a, j] * whitened_mean[b, j]
                )
    for a in range(integrated_count, parameter_count):
        for j in range(unit_count):
            d_standardized[a - integrated_count, j] = d_offset[a, j]
    backpropagate_cholesky(precision_factor, d_precision_factor)

    for a in range(parameter_count):
        for j in range(unit_count):
            d_weight[j] += d_right_side[a, j] * shifted_gradient[a, j]
        for m in range(len(shift)):
            total = 0.0
            for j in range(unit_count):
                total += weight[j] * coupling[a, m, j] * d_right_side[a, j]
            d_shift[m] -= total
        for b in range(parameter_count):
            right_side_sum = 0.0
            total = 0.0
            for j in range(unit_count):
                right_side_sum += d_right_side[a, j]
                total += d_right_side[a, j] * (mean[b] - point[b, j]) + d_precision_factor[a, b, j]
                d_weight[j] += d_precision_factor[a, b, j] * information[a, b, j]
            d_mean[b] += population_precision[a, b, 0] * right_side_sum
            for c in range(parameter_count):
                d_precision_product[a, c] += total * population_precision[b, c, 0]
    # For `Q = covariance⁻¹`, the gradient in the covariance is `-Q d_Q Q`, made symmetric.
    for a in range(parameter_count):
        for b in range(parameter_count):
            total = 0.0
            for c in range(parameter_count):
                total += population_precision[a, c, 0] * d_precision_product[c, b]
            d_covariance[a, b] -= 0.5 * total
            d_covariance[b, a] -= 0.5 * total
    for m in range(len(noise)):
        total = 0.0
        for j in range(unit_count):
            total += d_weight[j] * weight[j] * weight[j] * variance_coefficients[m, j]
        d_noise[m] = -total


_INPUT_TYPES = tuple(("float64", ndim) for ndim in (2, 1, 2, 1, 1, 2, 3, 2, 3, 2))
# The leading inputs are variables, and the others are the data of the linearization.
_DIFFERENTIABLE_COUNT = 5
# An output's shape is a tuple of (input index, axis). These two are the axes of `point`.
_PARAMETER_AXIS = (5, 0)
_UNIT_AXIS = (5, 1)
_VECTORS = (_PARAMETER_AXIS, _UNIT_AXIS)
_MATRICES = (_PARAMETER_AXIS, _PARAMETER_AXIS, _UNIT_AXIS)
_MATRIX = (_PARAMETER_AXIS, _PARAMETER_AXIS, 1)
_SAVED_SHAPES = (_MATRIX, (_UNIT_AXIS,), _VECTORS, _MATRICES, _VECTORS, _VECTORS)
# The index of `precision_factor` among the outputs of `StandardizeOp`.
PRECISION_FACTOR_OUTPUT = 5


class _StandardizeBackwardOp(KernelOp):
    kernel = _run_backward
    input_types = (*_INPUT_TYPES, *(("float64", ndim) for ndim in (*map(len, _SAVED_SHAPES), 2, 0)))
    output_shape_specs = (
        *(
            tuple((i, axis) for axis in range(_INPUT_TYPES[i][1]))
            for i in range(_DIFFERENTIABLE_COUNT)
        ),
        *((_UNIT_AXIS,), _VECTORS, _VECTORS, _MATRICES, (_PARAMETER_AXIS, _PARAMETER_AXIS)),
    )


class StandardizeOp(KernelOp):
    """From the arguments of `_run_forward` to the values and the log Jacobian, which come first."""

    kernel = _run_forward
    input_types = _INPUT_TYPES
    output_shape_specs = (((0, 0), (0, 1)), (), *_SAVED_SHAPES, _MATRIX)

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [
            [i < _DIFFERENTIABLE_COUNT] * len(self.output_shape_specs)
            for i in range(len(_INPUT_TYPES))
        ]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        dense_cotangents = [
            pt.zeros_like(output) if isinstance(cotangent.type, DisconnectedType) else cotangent
            for output, cotangent in zip(outputs[:2], cotangents, strict=False)
        ]
        gradients = _StandardizeBackwardOp()(*inputs, *outputs[2:-1], *dense_cotangents)[
            :_DIFFERENTIABLE_COUNT
        ]
        return [*gradients, *(disconnected_type() for _ in inputs[_DIFFERENTIABLE_COUNT:])]
