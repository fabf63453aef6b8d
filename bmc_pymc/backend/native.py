"""A graph as a C function from one flat float64 vector to another.

The signature is `status = f(input_address, output_address, table_address)`, and a status other than
0 means that the evaluation failed. Compiling a model takes far longer than sampling a small one, so
the interpreter runs every graph that it supports, and PyTensor compiles the rest. Samplers hold
only the addresses of the function and of its table of data, so their own compiled code does not
depend on the model.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from math import prod

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from bmc_pymc.backend.compiled import CompiledGraph
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.interpreter import (
    UnsupportedGraphError,
    build_interpreted_function,
    is_interpreter_enabled,
)
from bmc_pymc.backend.kernel import jit
from bmc_pymc.backend.lowering import decompose_sparse_data, lower_named_dimensions
from bmc_pymc.backend.pointers import call_address
from bmc_pymc.backend.pytensor_adapter import rewrite_before_gradient, simplify_graphs
from bmc_pymc.backend.structure import compute_structure_key

# The maximum number of cached `GraphTemplate`s. A fit and its analyses use about ten graphs, so the
# cache serves several models in one session.
_MAX_CACHED_TEMPLATE_COUNT = 64
_template_cache: OrderedDict[Hashable, GraphTemplate] = OrderedDict()


@jit
def _call_for_each_row(
    address: int, table_address: int, inputs: np.ndarray, outputs: np.ndarray
) -> None:
    for row in range(len(inputs)):
        if call_address(address, inputs[row].ctypes.data, outputs[row].ctypes.data, table_address):
            for i in range(outputs.shape[1]):
                outputs[row, i] = np.nan


class GraphTemplate:
    """A graph with placeholders for its inputs and data. It serves every graph of its structure."""

    def __init__(
        self,
        inputs: list[Variable],
        data: list[Variable],
        outputs: Sequence[Variable],
        gradient_input_count: int,
    ) -> None:
        self.inputs = [variable.type() for variable in inputs]
        self.data = [variable.type() for variable in data]
        placeholders = dict(zip([*inputs, *data], [*self.inputs, *self.data], strict=True))
        self._outputs = rewrite_before_gradient(clone_replace(list(outputs), placeholders))
        if gradient_input_count:
            differentiated = self.inputs[:gradient_input_count]
            self._outputs += pt.grad(self._outputs[0], differentiated, disconnected_inputs="ignore")

    @cached_property
    def simplified_outputs(self) -> list[Variable]:
        return simplify_graphs(self._outputs)

    @cached_property
    def compiled_graph(self) -> CompiledGraph:
        return CompiledGraph(self.inputs, self._outputs)


def load_template(
    inputs: list[Variable], outputs: Sequence[Variable], gradient_input_count: int
) -> tuple[GraphTemplate, dict[Variable, np.ndarray]]:
    """Return the graph's template, cached if possible, and the values of its data placeholders."""
    inputs, outputs = lower_named_dimensions(inputs, outputs)
    inputs, outputs = decompose_sparse_data(inputs, outputs)
    structure_key, data = compute_structure_key(inputs, outputs)
    key = (structure_key, gradient_input_count)
    if key not in _template_cache:
        _template_cache[key] = GraphTemplate(inputs, data, outputs, gradient_input_count)
    _template_cache.move_to_end(key)
    template = _template_cache[key]
    if len(_template_cache) > _MAX_CACHED_TEMPLATE_COUNT:
        _template_cache.popitem(last=False)
    return template, dict(zip(template.data, evaluate_graphs(data), strict=True))


class NativeFunction:
    """A graph as a function from one flat vector of all `inputs` to one of all `outputs`.

    The graph's data are copied, so later changes to them have no effect.

    Parameters
    ----------
    inputs
        The shape of each input variable.
    value_count
        The total number of elements of `outputs`.
    gradient_input_count
        The number of leading inputs with respect to which the first output is differentiated.
        That gradient is appended to the outputs.

    Attributes
    ----------
    address, table_address
        The C function and its third argument. They are valid while this object is referenced.
    input_size, output_size
        The lengths of the input vector and of the output vector, which includes the gradient.
    is_compiled
        Whether PyTensor compiled the graph. Otherwise the interpreter runs it.
    """

    def __init__(
        self,
        inputs: dict[Variable, tuple[int, ...]],
        outputs: Sequence[Variable],
        value_count: int = 1,
        gradient_input_count: int = 0,
    ) -> None:
        template, data = load_template(list(inputs), outputs, gradient_input_count)
        shapes = list(inputs.values())
        self.input_size = sum(map(prod, shapes))
        self.output_size = value_count + sum(map(prod, shapes[:gradient_input_count]))
        interpreted = None
        if is_interpreter_enabled():
            input_shapes = dict(zip(template.inputs, shapes, strict=True))
            with suppress(UnsupportedGraphError):
                interpreted = build_interpreted_function(
                    input_shapes, data, template.simplified_outputs
                )
        self.is_compiled = interpreted is None
        self._compiled_graph: CompiledGraph | None = None
        if interpreted is None:
            self._compiled_graph = template.compiled_graph
            self._arrays = self._compiled_graph.bind_data(shapes, data, self.output_size)
            self.address: int = self._compiled_graph.callback.address
        else:
            assert interpreted.output_size == self.output_size
            self._arrays = interpreted.arrays
            self.address = interpreted.address
        self.table_address: int = self._arrays[0].ctypes.data

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Return one row of outputs for each row of inputs. A row that fails is NaN."""
        inputs = np.require(inputs, np.float64, ["C", "W"]).reshape(-1, self.input_size)
        outputs = np.empty((len(inputs), self.output_size))
        _call_for_each_row(self.address, self.table_address, inputs, outputs)
        self.raise_errors()
        return outputs

    def raise_errors(self) -> None:
        """Raise the first exception, if any, that the user's Python code in the graph raised."""
        if self._compiled_graph is not None and (errors := self._compiled_graph.errors):
            first_error = errors[0]
            errors.clear()
            raise first_error
