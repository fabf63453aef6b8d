"""The PyTensor Ops that each implementation of the Gaussian process provides.

K is the correlation matrix of the rows, with a unit diagonal. Every Op takes the same five layout
inputs, in this order:

- `rates`, over (column,): the factor that converts a difference in each column to a scaled one.
  The scaled distance t is the Euclidean norm of the scaled differences.
- `points`, over (column, row): the inputs, sorted by `order`.
- `order`, over (row,): the row indices, sorted by block and then by the first column.
- `block_index`, over (row,): each row's block, sorted by `order`. Blocks are independent.
- `matern_coefficients`: `[c]` for the correlation `(1 + t + c t²) exp(-t)`, or empty for the
  squared exponential `exp(-t² / 2)`.

`arrays` are over (array, row), and `variance` is over (row,). Both are in the table's row order.
In the Numba kernels, `d_x` is the cotangent of x: the gradient of the final scalar with respect to
x. Their flag `is_inverse` selects the inverse of whitening: multiplication by the Cholesky factor.
"""

from typing import Any, ClassVar

import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph.basic import Variable

from bmc_pymc.backend.kernel import KernelOp

# A type is (dtype, ndim).
_LAYOUT_TYPES = (
    ("float64", 1),  # rates
    ("float64", 2),  # points
    ("int64", 1),  # order
    ("int64", 1),  # block_index
    ("float64", 1),  # matern_coefficients
)
# A shape is a tuple of (input index, axis) pairs. This is the shape of the first input.
_ARRAYS_SHAPE = ((0, 0), (0, 1))


class Whiten(KernelOp):
    """Multiply each array by `L⁻¹`, where `L Lᵀ = K + diag(variance)`.

    The inputs are `(arrays, variance, *layout, options)`. The outputs are the whitened arrays, the
    log determinant of `L Lᵀ`, and two tapes of intermediate values for the backward pass:
    `row_tape`, over (row, value), and `element_tape`, over (array, row, value).

    `options` is an empty array that carries three integers in its shape, because a `KernelOp`
    takes its output shapes from its input shapes. That shape is (0, width of `row_tape`, width of
    `element_tape`, 1 to multiply by L instead of its inverse or else 0).

    L is defined up to a rotation within each block. The gradients are therefore valid only for
    functions of the inner products of the whitened arrays.
    """

    input_types = (("float64", 2), ("float64", 1), *_LAYOUT_TYPES, ("float64", 4))
    output_shape_specs = (_ARRAYS_SHAPE, (), ((0, 1), (7, 1)), (*_ARRAYS_SHAPE, (7, 2)))
    backward_op_type: ClassVar[type[KernelOp]]

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        # Only `arrays`, `variance` and `rates` have gradients, and the tapes have none.
        return [[i < 3, i < 3, False, False] for i in range(len(self.input_types))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        whitened, log_determinant, *tapes = outputs
        _, variance, *layout, _ = inputs
        output_cotangents = [
            pt.zeros_like(output) if isinstance(cotangent.type, DisconnectedType) else cotangent
            for output, cotangent in zip((whitened, log_determinant), cotangents[:2], strict=True)
        ]
        gradients = self.backward_op_type()(whitened, variance, *layout, *tapes, *output_cotangents)
        return [*gradients, *(disconnected_type() for _ in inputs[len(gradients) :])]


class WhitenBackward(KernelOp):
    """The backward pass of `Whiten`, whose outputs are `(d_arrays, d_variance, d_rates)`."""

    input_types = (
        ("float64", 2),  # whitened
        ("float64", 1),  # variance
        *_LAYOUT_TYPES,
        ("float64", 2),  # row_tape
        ("float64", 3),  # element_tape
        ("float64", 2),  # d_whitened
        ("float64", 0),  # d_log_determinant
    )
    output_shape_specs = (_ARRAYS_SHAPE, ((1, 0),), ((2, 0),))


class Multiply(KernelOp):
    """Map `(arrays, *layout)` to `arrays @ K` and its derivative, over (rate, array, row)."""

    input_types = (("float64", 2), *_LAYOUT_TYPES)
    output_shape_specs = (_ARRAYS_SHAPE, ((1, 0), *_ARRAYS_SHAPE))

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        # Only `arrays` and `rates` have gradients, and only through the product.
        return [[i < 2, False] for i in range(len(self.input_types))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        _, *layout = inputs
        _, rate_derivative = outputs
        d_product = cotangents[0]
        d_rates = (rate_derivative * d_product).sum(axis=(1, 2))
        d_arrays = self(d_product, *layout)[0]  # K is symmetric.
        return [d_arrays, d_rates, *(disconnected_type() for _ in inputs[2:])]
