"""Prove that repeating an experiment's last row leaves a graph's output at its other rows alone.

In a trace, an axis whose length is unknown comes from the rows. The proof is that every operation
on such an axis keeps its padding a repetition of the last true element, or does not depend on it.
"""

import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import Subtensor, get_idx_list

from bmc_pymc.simulators.ode.op import SolveInputs, SolveOp


def _find_row_axes(variable: Variable) -> list[int]:
    shape = getattr(variable.type, "shape", ())
    return [axis for axis, length in enumerate(shape) if length is None]


def find_row_stride(output: Variable) -> int:
    """Return `k` if the graph reads each column only as `column[::k]`, and otherwise 1.

    A simulator with `k` outputs does so, because the stacked table has `k` rows for each wide row.
    """
    strides = set()
    for node in toposort([output]):
        if any(variable.owner is None and _find_row_axes(variable) for variable in node.inputs):
            strides.add(_get_stride(node))
    return strides.pop() if len(strides) == 1 else 1


def _get_stride(node: Apply) -> int:
    """Return `k` if `node` is `vector[::k]` for a positive constant, and otherwise 1."""
    if not isinstance(node.op, Subtensor):
        return 1
    index, *_ = get_idx_list(node.inputs, node.op.idx_list)
    is_stride = isinstance(index, slice) and index.start is None and index.stop is None
    return max(int(index.step.data), 1) if is_stride and isinstance(index.step, Constant) else 1


def allows_padding(output: Variable, row_stride: int) -> bool:
    """Return whether the graph allows repeats of the last row that it reads at `row_stride`."""
    if output.owner and isinstance(output.owner.op, Reshape):
        # Several outputs are flattened row by row, which leaves the padding at the end.
        output = output.owner.inputs[0]
    if _find_row_axes(output) != [0]:
        return False
    pending = [output]
    visited = set()
    while pending:
        node = pending.pop().owner
        if node is None or node in visited:
            continue
        visited.add(node)
        if isinstance(node.op, SolveOp):
            inputs = SolveInputs(*node.inputs)
            # A repeated time or knot has no effect, but a repeated jump has. The tangents need no
            # check, as they derive from the inputs below. Nor does `table_bounds`, which is meant
            # to include the padding.
            if _find_row_axes(inputs.jumps):
                return False
            pending += [inputs.directions, inputs.start, inputs.coefficients, inputs.times]
            pending += [inputs.jumps, *_split_tables(inputs.tables)]
        elif row_stride > 1 and node.inputs[0].owner is None and _get_stride(node) == row_stride:
            continue
        elif _preserves_padding(node):
            pending += node.inputs
        else:
            return False
    return True


def _split_tables(tables: Variable) -> list[Variable]:
    """Return the tables that the input `tables` of a solve concatenates, or else that input."""
    last_nodes = list(toposort([tables]))[-2:]
    if [type(node.op) for node in last_nodes] == [Join, DimShuffle] and last_nodes[0].op.axis == 0:
        return last_nodes[0].inputs
    return [tables]


def _preserves_padding(node: Apply) -> bool:
    op = node.op
    if not any(map(_find_row_axes, [*node.inputs, *node.outputs])):
        return True
    row_axes = _find_row_axes(node.inputs[0])
    if isinstance(op, Join):
        return all(op.axis not in _find_row_axes(variable) for variable in node.inputs)
    if isinstance(op, CAReduce):
        reduces_rows = op.axis is None or not set(op.axis).isdisjoint(row_axes)
        return not reduces_rows or isinstance(op.scalar_op, ps.Maximum | ps.Minimum)
    if isinstance(op, Subtensor):
        indices = get_idx_list(node.inputs, op.idx_list)
        return all(_preserves_last_row(indices[axis]) for axis in row_axes if axis < len(indices))
    return isinstance(op, Elemwise | DimShuffle | SpecifyShape)


def _preserves_last_row(index: Variable | slice) -> bool:
    """Return whether an index into the rows gives the first or last row, or every one of them."""
    if isinstance(index, slice):
        return index == slice(None)
    return isinstance(index, Constant) and int(index.data) in (0, -1)
