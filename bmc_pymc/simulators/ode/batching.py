"""Extend one experiment's graph to many, so that each of its solves becomes one batched solve.

A scan over the experiments would need seconds of compilation. Here, the experiments form a new
leading axis instead. If the graph allows it, shorter experiments are padded by repeating their last
row. Otherwise the experiments of each length form a batch of their own.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Join
from pytensor.tensor.shape import Shape

from bmc_pymc.simulators.ode.op import INPUT_INDICES, SolveOp
from bmc_pymc.simulators.ode.padding import allows_padding, find_row_stride


def build_experiment_batches(
    output: Variable,
    values: Mapping[Variable, Variable],
    rows_by_experiment: Mapping[int, np.ndarray],
) -> Variable:
    """Return `output` for the rows of each experiment in turn, concatenated in that order.

    `values` replaces each input of the trace: a column by a vector over the table's rows, and a
    parameter by a scalar or by a vector over the experiments.
    """
    row_counts = {index: len(rows) for index, rows in rows_by_experiment.items()}
    row_stride = find_row_stride(output)
    is_padded = allows_padding(output, row_stride)
    max_row_count = max(row_counts.values())
    indices_by_length = defaultdict(list)
    for index, row_count in row_counts.items():
        indices_by_length[max_row_count if is_padded else row_count].append(index)

    flat_outputs = []
    positions_by_experiment = {}
    start = 0
    for length, indices in indices_by_length.items():
        rows = np.array([_pad_rows(rows_by_experiment[i], length, row_stride) for i in indices])
        replacements = {
            variable: value[rows if variable.ndim else np.array(indices)] if value.ndim else value
            for variable, value in values.items()
        }
        batch = _vectorize_output(output, replacements, len(indices))
        flat_outputs.append(pt.broadcast_to(batch, rows.shape).ravel())
        for index in indices:
            positions_by_experiment[index] = start + np.arange(row_counts[index])
            start += length
    positions = np.concatenate([positions_by_experiment[index] for index in rows_by_experiment])
    return pt.concatenate(flat_outputs)[positions]


def _pad_rows(rows: np.ndarray, length: int, row_stride: int) -> np.ndarray:
    return np.append(rows, np.full(length - len(rows), rows[::row_stride][-1]))


def _vectorize_output(
    output: Variable, replacements: Mapping[Variable, Variable], batch_size: int
) -> Variable:
    """Return `vectorize_graph(output, replacements)`, but with Ops that the interpreter runs."""
    new_variables = dict(replacements)
    for node in toposort([output]):
        if not new_variables.keys().isdisjoint(node.inputs):
            inputs = [new_variables.get(variable, variable) for variable in node.inputs]
            outputs = _vectorize_node(node, inputs, batch_size)
            new_variables.update(zip(node.outputs, outputs, strict=True))
    return new_variables.get(output, output)


def _broadcast_batch(tensor: Variable, core_ndim: int, batch_size: int) -> Variable:
    if tensor.ndim > core_ndim:
        return pt.specify_shape(tensor, (batch_size, *[None] * core_ndim))
    return pt.broadcast_to(tensor, (batch_size, *tensor.shape))


def _vectorize_node(node: Apply, inputs: list[Variable], batch_size: int) -> list[Variable]:
    """Return the outputs of `node` for `inputs`, some of which may have a leading batch axis."""
    pairs = list(zip(node.inputs, inputs, strict=True))
    if all(new.ndim == old.ndim for old, new in pairs):
        return node.op.make_node(*inputs).outputs
    if isinstance(node.op, Shape):
        # All experiments of a batch have one shape, so it needs no batch axis.
        return [pt.as_tensor(list(inputs[0].shape)[1:], dtype="int64")]
    if isinstance(node.op, Join):
        tensors = [_broadcast_batch(new, old.ndim, batch_size) for old, new in pairs]
        return [pt.concatenate(tensors, axis=node.op.axis + 1)]
    if isinstance(node.op, SolveOp):
        # The batch axis replaces the axis of the problems, whose length is 1 in a trace.
        index = INPUT_INDICES.directions
        old, new = pairs[index]
        pairs[index] = (old, _broadcast_batch(new, old.ndim, batch_size))
        outputs = node.op(*(new[:, 0] if new.ndim > old.ndim else new for old, new in pairs))
        return [output[:, None] for output in outputs]
    # Placeholders keep `vectorize_graph` from visiting the node's ancestors again.
    placeholders = [old if new is old else old.type() for old, new in pairs]
    replacements = dict(zip(placeholders, inputs, strict=True))
    return vectorize_graph(node.clone_with_new_inputs(placeholders).outputs, replacements)
