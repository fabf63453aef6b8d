"""Prove from its graph that a simulator is affine in some parameters, and find the slopes."""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, IncSubtensor, Subtensor


def find_affine_slopes(
    output: Variable, params: Sequence[Variable], is_elementwise: bool
) -> list[Variable] | None:
    """Return the slope of `output` in each of `params`, or None unless it is jointly affine.

    The slopes are propagated forward through the graph. If `is_elementwise`, a slope that is equal
    on every row may be left unbroadcast.
    """
    one = pt.constant(np.float64(1.0))
    slopes: dict[Variable, dict[Variable, Variable]] = {param: {param: one} for param in params}
    for node in toposort([output]):
        dependent_indices = [i for i, variable in enumerate(node.inputs) if variable in slopes]
        if isinstance(getattr(node.op, "scalar_op", None), ps.Second):
            # `Second(a, b)` broadcasts b to the shape of a, whose values it ignores.
            dependent_indices = [i for i in dependent_indices if i == 1]
        if not dependent_indices or isinstance(node.op, Shape | Shape_i):
            continue
        linear_indices = _find_linear_inputs(node, dependent_indices)
        if linear_indices is None or not set(dependent_indices) <= set(linear_indices):
            return None
        node_slopes = {}
        for param in params:
            input_slopes = {i: slopes[node.inputs[i]].get(param) for i in dependent_indices}
            if any(slope is not None for slope in input_slopes.values()):
                node_slopes[param] = _build_output_slope(
                    node, linear_indices, input_slopes, is_elementwise
                )
        slopes[node.outputs[0]] = node_slopes
    output_slopes = slopes.get(output, {})
    return [output_slopes.get(param, pt.zeros_like(output)) for param in params]


def _build_output_slope(
    node: Apply,
    linear_indices: Sequence[int],
    slopes: dict[int, Variable | None],
    is_elementwise: bool,
) -> Variable:
    """Return the slope of a linear node's output, which is its operation on its inputs' slopes."""
    inputs = list(node.inputs)
    for i in linear_indices:
        if (slope := slopes.get(i)) is not None:
            inputs[i] = slope
        elif is_elementwise:
            inputs[i] = pt.constant(np.zeros((1,) * inputs[i].ndim))
        else:
            inputs[i] = pt.zeros_like(inputs[i], dtype="float64")
    return node.op(*inputs)


def _find_linear_inputs(node: Apply, dependent_indices: list[int]) -> Sequence[int] | None:
    """Return the indices of the inputs in which a node is jointly linear, with the others fixed."""
    op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
    if isinstance(op, Sum):
        return [0]
    if type(op) is pt.elemwise.Elemwise:
        op = op.scalar_op
    if isinstance(op, ps.Add | ps.Sub | ps.Neg | ps.Identity | MakeVector):
        return range(len(node.inputs))
    if isinstance(op, Join):
        return [i for i, variable in enumerate(node.inputs) if variable.ndim]
    if isinstance(op, ps.Mul | Dot):
        return dependent_indices[:1]
    if isinstance(op, ps.Switch):
        return [1, 2]
    if isinstance(op, ps.Second):
        return [1]
    if isinstance(op, IncSubtensor):
        return [0, 1]
    indexing_op_types = DimShuffle | Subtensor | AdvancedSubtensor | Alloc | Reshape | SpecifyShape
    if (
        isinstance(op, ps.TrueDiv | indexing_op_types)
        or (isinstance(op, CumOp) and op.mode == "add")
        or (isinstance(op, ps.Cast) and node.outputs[0].dtype == "float64")
    ):
        return [0]
    return None
