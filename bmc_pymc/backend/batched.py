"""Evaluate one graph at many draws of its inputs."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
import pytensor.tensor as pt
from pytensor.conditional import IfElse
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RNGConsumerOp

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.lowering import is_sparse, lower_named_dimensions
from bmc_pymc.backend.native import NativeFunction

# The maximum number of values in a chunk of `iterate_chunks`. A float64 array of this size takes 2
# MB, and a few such arrays fit in a processor's cache.
_MAX_CHUNK_ELEMENT_COUNT = 250_000


class BatchedFunction:
    """Maps a leading axis of the inputs to a leading axis of the outputs, which are read-only.

    The graph is vectorized and evaluated in NumPy. A graph with a `scan` runs as a
    `NativeFunction`. Any other graph that cannot be vectorized is evaluated row by row.
    """

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self._inputs, self._outputs = lower_named_dimensions(inputs, outputs)
        nodes = list(toposort(self._outputs, self._inputs))
        self._has_scan = any(isinstance(node.op, Scan) for node in nodes)
        self._has_ifelse = any(isinstance(node.op, IfElse) for node in nodes)
        self._output_shapes: list[tuple[int, ...]] | None = None
        self._batched_inputs = [
            pt.tensor(dtype=variable.dtype, shape=(None, *variable.type.shape))
            for variable in self._inputs
        ]
        self._batched_outputs: list[Variable] | None = None
        # A sparse matrix has exactly two axes, so it cannot gain a batch axis.
        has_sparse_operand = any(any(map(is_sparse, node.inputs)) for node in nodes)
        if self._has_scan or has_sparse_operand:
            return
        replacements = dict(zip(self._inputs, self._batched_inputs, strict=True))
        try:
            self._batched_outputs = vectorize_graph(self._outputs, replacements)
        except NotImplementedError:
            # A graph with random draws would be too slow row by row, so it has no fallback.
            if any(isinstance(node.op, RNGConsumerOp) for node in nodes):
                raise

    def __call__(
        self, *arrays: np.ndarray, rng: np.random.Generator | None = None
    ) -> list[np.ndarray]:
        """Return each output over (row, ...). Without inputs, there is one row."""
        batches = [
            np.asarray(array, dtype=variable.dtype)
            for variable, array in zip(self._inputs, arrays, strict=True)
        ]
        if self._has_scan and batches:
            return self._evaluate_natively(batches)
        row_count = len(batches[0]) if batches else 1
        if self._batched_outputs is None:
            return self._evaluate_rows(batches, row_count, rng)
        given = dict(zip(self._batched_inputs, batches, strict=True))
        try:
            results = evaluate_graphs(self._batched_outputs, given, rng)
        except Exception:
            # A vectorized `ifelse` evaluates both branches, and the unselected one may raise.
            if not self._has_ifelse:
                raise
            return self._evaluate_rows(batches, row_count, rng)
        return [
            np.broadcast_to(result, (row_count, *result.shape[result.ndim - output.ndim :]))
            for result, output in zip(results, self._outputs, strict=True)
        ]

    def _get_row(self, batches: list[np.ndarray], row_index: int) -> dict[Variable, np.ndarray]:
        """Return the inputs of one row. A batch of length 1 is broadcast."""
        return {
            variable: batch[row_index if len(batch) > 1 else 0, ...]
            for variable, batch in zip(self._inputs, batches, strict=True)
        }

    def _evaluate_rows(
        self, batches: list[np.ndarray], row_count: int, rng: np.random.Generator | None
    ) -> list[np.ndarray]:
        rows = [
            evaluate_graphs(self._outputs, self._get_row(batches, i), rng) for i in range(row_count)
        ]
        return [np.stack(values) for values in zip(*rows, strict=True)]

    def _evaluate_natively(self, batches: list[np.ndarray]) -> list[np.ndarray]:
        first_row = self._get_row(batches, 0)
        if self._output_shapes is None:
            first_results = evaluate_graphs(self._outputs, first_row)
            self._output_shapes = [result.shape for result in first_results]
        sizes = [prod(shape) for shape in self._output_shapes]
        input_shapes = {variable: value.shape for variable, value in first_row.items()}
        function = NativeFunction(input_shapes, self._outputs, sum(sizes))
        flat_results = function(np.hstack([batch.reshape(len(batch), -1) for batch in batches]))
        blocks = np.split(flat_results, np.cumsum(sizes)[:-1], axis=1)
        return [
            block.reshape(-1, *shape)
            for block, shape in zip(blocks, self._output_shapes, strict=True)
        ]


def iterate_chunks(row_count: int, row_size: int) -> Iterator[slice]:
    """Yield slices of `row_count` rows of `row_size` values, each small enough to stay in cache."""
    step = max(1, _MAX_CHUNK_ELEMENT_COUNT // max(row_size, 1))
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))
