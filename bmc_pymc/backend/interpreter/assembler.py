"""Translate a graph into a program, by partial evaluation.

A node that does not depend on the graph's inputs is evaluated here, in NumPy. Any other node gives
`View`s, and emits the instructions that compute them.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, elemwise, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

import bmc_pymc.backend.interpreter.opcodes as opcodes
from bmc_pymc.backend.evaluation import perform_node, propagate_values
from bmc_pymc.backend.interpreter.elementwise import translate_elementwise, translate_reduction
from bmc_pymc.backend.interpreter.matrix_kernels import (
    LowerCholeskyOp,
    MatrixProductOp,
    SolveLowerOp,
)
from bmc_pymc.backend.interpreter.program import Program, UnsupportedGraphError, Value, View
from bmc_pymc.backend.kernel import KernelOp
from bmc_pymc.backend.lowering import is_sparse

# Ops that only select or move the elements of their first input, and so can be applied to the
# indices of a `View`.
_REINDEXING_OPS = (
    basic.Alloc,
    basic.ExtractDiag,
    basic.Split,
    elemwise.DimShuffle,
    subtensor.AdvancedSubtensor,
    subtensor.Subtensor,
    JoinDims,
    Reshape,
    SplitDims,
)
# Ops that return their first input, in some cases after a check of the other inputs.
_IDENTITY_OPS = (
    basic.ScalarFromTensor,
    basic.TensorFromScalar,
    CheckAndRaise,
    DeepCopyOp,
    SpecifyShape,
    ViewOp,
)
# The maximum number of elements in an operand of an interpreted linear-algebra Op. For larger
# matrices, the BLAS that compiled graphs call is faster than plain loops.
_MAX_MATRIX_SIZE = 20_000
# A matrix product with at most this many scalar multiplications is interpreted even if an operand
# exceeds `_MAX_MATRIX_SIZE`.
_MAX_MULTIPLICATION_COUNT = 500_000


def assemble_program(
    input_shapes: Mapping[Variable, tuple[int, ...]],
    data: Mapping[Variable, np.ndarray],
    outputs: Sequence[Variable],
) -> tuple[list[np.ndarray], int]:
    """Return the program's header followed by the arrays it points to, and the output size.

    Raise `UnsupportedGraphError` if the interpreter does not run the graph.
    """
    program = Program(sum(map(prod, input_shapes.values())))
    values: dict[Variable, Value] = dict(data)
    start = 0
    for variable, shape in input_shapes.items():
        stop = start + prod(shape)
        values[variable] = View(program.inputs.buffer, np.arange(start, stop).reshape(shape))
        start = stop
    try:
        with np.errstate(all="ignore"):
            results = _translate_graph(program, values, outputs)
    except NotImplementedError as error:
        raise UnsupportedGraphError(str(error)) from error
    return program.link_outputs([_as_value(result) for result in results])


def _as_value(value: Any) -> Value:
    return value if isinstance(value, View) else np.asarray(value)


def _read_condition(condition: Any) -> bool:
    if isinstance(condition, View):
        raise UnsupportedGraphError("there is no jump instruction for an ifelse on the inputs")
    return bool(condition)


def _translate_graph(
    program: Program, given: Mapping[Variable, Value], outputs: Sequence[Variable]
) -> list[Any]:
    translate_node = partial(_translate_or_evaluate, program)
    return propagate_values(outputs, given, translate_node, is_true=_read_condition)


def _translate_or_evaluate(program: Program, node: Apply, values: list[Any]) -> Sequence[Any]:
    if not any(isinstance(value, View) for value in values):
        return perform_node(node, values)
    if any(map(is_sparse, [*node.inputs, *node.outputs])):
        raise UnsupportedGraphError(f"{node.op} operates on a sparse matrix")
    return _translate_node(program, node, [_as_value(value) for value in values])


def _translate_node(program: Program, node: Apply, values: list[Any]) -> Sequence[Any]:
    """Return the outputs of a node, at least one of whose input `values` is a `View`."""
    op = node.op
    if isinstance(op, Blockwise) and not op.batch_ndim(node):
        op = op.core_op
    operand, *arguments = values
    has_constant_arguments = not any(isinstance(value, View) for value in arguments)
    if isinstance(op, elemwise.Elemwise):
        return translate_elementwise(program, node, values)
    if isinstance(op, Shape | Shape_i):
        return perform_node(node, [operand.indices])
    if isinstance(op, _IDENTITY_OPS) and has_constant_arguments:
        if isinstance(op, CheckAndRaise | SpecifyShape):
            # The check involves only constants and the shape, so it is run once, here.
            perform_node(node, [operand.indices, *(value[()] for value in arguments)])
        return [operand]
    if isinstance(op, _REINDEXING_OPS) and has_constant_arguments:
        results = perform_node(node, [operand.indices, *arguments])
        return [View(operand.buffer, np.asarray(indices, dtype=int)) for indices in results]
    if isinstance(op, basic.Join | basic.MakeVector):
        # Their `perform` would cast the indices to the dtype of the values, which may be bool.
        views = program.emit_concatenation(values)
        index_arrays = [np.atleast_1d(view.indices) for view in views]
        return [View(views[0].buffer, np.concatenate(index_arrays, axis=getattr(op, "axis", 0)))]
    if isinstance(node.op, elemwise.CAReduce):
        return [translate_reduction(program, node, operand)]
    if isinstance(node.op, subtensor.IncSubtensor | subtensor.AdvancedIncSubtensor):
        return [_translate_indexed_update(program, node, values)]
    if isinstance(op, KernelOp):
        return program.emit_kernel_call(op, values)
    if isinstance(op, OpFromGraph):
        inner_values = dict(zip(op.inner_inputs, values, strict=True))
        return _translate_graph(program, inner_values, op.inner_outputs)
    if isinstance(op, Dot | Cholesky | SolveTriangular | CholeskySolve):
        return _translate_linear_algebra(program, op, values)
    raise UnsupportedGraphError(f"there is no instruction for {op}")


def _translate_indexed_update(program: Program, node: Apply, values: list[Value]) -> View:
    """Return the result of `base[indices].set(updates)` or `base[indices].inc(updates)`."""
    op = node.op
    base, updates, *indices = values
    if any(isinstance(index, View) for index in indices):
        raise UnsupportedGraphError(f"the indices of {op} depend on the inputs")
    if getattr(op, "ignore_duplicates", False):
        raise UnsupportedGraphError(f"{op} ignores duplicate indices")
    is_basic = isinstance(op, subtensor.IncSubtensor)
    indexing_op = (subtensor.Subtensor if is_basic else subtensor.AdvancedSubtensor)(op.idx_list)
    indexing_node = indexing_op.make_node(node.inputs[0], *node.inputs[2:])
    base_indices = np.arange(prod(base.shape)).reshape(base.shape)
    (flat_indices,) = perform_node(indexing_node, [base_indices, *indices])
    opcode = opcodes.COPY if op.set_instead_of_inc else opcodes.ADD
    return program.emit_scatter(opcode, base, np.asarray(flat_indices, dtype=int), updates)


def _translate_linear_algebra(program: Program, op: Op, values: list[Value]) -> list[View]:
    is_small_product = (
        isinstance(op, Dot)
        and prod(values[0].shape) * values[1].shape[-1] <= _MAX_MULTIPLICATION_COUNT
    )
    if max(prod(value.shape) for value in values) > _MAX_MATRIX_SIZE and not is_small_product:
        raise UnsupportedGraphError(f"an operand of {op} has over {_MAX_MATRIX_SIZE:,} elements")
    # The kernels check no bounds, so operands whose shapes do not match must not reach them.
    matrix = values[0]
    is_square = matrix.shape[0] == matrix.shape[1]
    if matrix.shape[1] != values[-1].shape[0] or not (is_square or isinstance(op, Dot)):
        raise UnsupportedGraphError(f"the shapes of the operands of {op} do not match")
    if isinstance(op, Dot):
        return program.emit_kernel_call(MatrixProductOp(), values)
    if isinstance(op, Cholesky) and op.lower:
        return program.emit_kernel_call(LowerCholeskyOp(), values)
    if isinstance(op, SolveTriangular) and not op.unit_diagonal:
        return [_emit_triangular_solve(program, matrix, values[1], is_lower=op.lower)]
    if isinstance(op, CholeskySolve):
        lower_factor = matrix if op.lower else _reindex_value(matrix, np.transpose)
        upper_factor = _reindex_value(lower_factor, np.transpose)
        intermediate = _emit_triangular_solve(program, lower_factor, values[1], is_lower=True)
        return [_emit_triangular_solve(program, upper_factor, intermediate, is_lower=False)]
    raise UnsupportedGraphError(f"there is no kernel for {op}")


def _emit_triangular_solve(
    program: Program, matrix: Value, right_side: Value, is_lower: bool
) -> View:
    """Return `matrix⁻¹ right_side`, where `right_side` is a vector or a matrix."""
    # Reversing both axes turns an upper triangular matrix into a lower triangular one.
    order = slice(None, None, 1 if is_lower else -1)
    lower_matrix = _reindex_value(matrix, lambda array: array[order, order])
    columns = _reindex_value(right_side, lambda array: array[order].reshape(len(array), -1))
    (solution,) = program.emit_kernel_call(SolveLowerOp(), [lower_matrix, columns])
    return View(solution.buffer, solution.indices[order].reshape(right_side.shape))


def _reindex_value(value: Value, reindex: Callable[[np.ndarray], np.ndarray]) -> Value:
    """Apply a function that only selects or moves elements."""
    if isinstance(value, View):
        return View(value.buffer, reindex(value.indices))
    return reindex(value)
