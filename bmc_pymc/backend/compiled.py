"""Compile a graph with PyTensor's Numba back end, for graphs that the interpreter does not run.

The compiled function reads the addresses and shapes of its arguments from a table, so one
compilation serves every data set.
"""

import warnings
from collections.abc import Mapping, Sequence
from hashlib import sha256
from math import prod
from typing import Any

import numba
import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from bmc_pymc.backend.compiler import compile_callback
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.kernel import jit
from bmc_pymc.backend.pointers import FLOAT64_BYTES, NATIVE_SIGNATURE, cast_to_pointer
from bmc_pymc.backend.pytensor_adapter import define_function, translate_to_numba
from bmc_pymc.backend.python_op import guard_python_ops
from bmc_pymc.backend.structure import find_data_terms


@jit
def _write_flattened(buffer: np.ndarray, start: int, array: np.ndarray) -> int:
    """Copy `array` into `buffer` at `start` if it fits. Return `start + array.size`."""
    if start + array.size <= buffer.size:
        if array.ndim == 0:  # Numba's `flat` yields nothing for some 0-d arrays.
            buffer[start] = array[()]
        else:
            for i, value in enumerate(array.flat):
                buffer[start + i] = value
    return start + array.size


class CompiledGraph:
    """A graph as the C function `status = f(input_address, output_address, table_address)`.

    Attributes
    ----------
    callback
        The C function. Its status is 0 on success, and 1 if the graph raised or if its outputs
        do not have the `output_size` that was passed to `bind_data`.
    errors
        The exceptions that the user's Python code in the graph has raised.
    """

    def __init__(self, inputs: list[Variable], outputs: list[Variable]) -> None:
        self._data_terms = find_data_terms(outputs, inputs)
        data_inputs = [term.type() for term in self._data_terms]
        graphs = clone_replace(outputs, dict(zip(self._data_terms, data_inputs, strict=True)))
        self.errors: list[BaseException] = []
        guarded_graphs = guard_python_ops(graphs, self.errors)
        self.callback = _compile_entry_point(inputs, data_inputs, guarded_graphs)

    def bind_data(
        self,
        input_shapes: Sequence[tuple[int, ...]],
        data: Mapping[Variable, np.ndarray],
        output_size: int,
    ) -> list[np.ndarray]:
        """Return the table, followed by the arrays that it points to, which must stay referenced.

        The table holds `output_size`, then each input's byte offset and shape, and then each data
        term's address and shape. A data term is a subgraph that depends on `data` alone, and is
        evaluated once, here.
        """
        term_values = evaluate_graphs(self._data_terms, data)
        arrays = [
            np.array(value, dtype=term.dtype, order="C")
            for term, value in zip(self._data_terms, term_values, strict=True)
        ]
        table = [output_size]
        offset = 0
        for shape in input_shapes:
            table += [FLOAT64_BYTES * offset, *shape]
            offset += prod(shape)
        for array in arrays:
            table += [array.ctypes.data, *array.shape]
        return [np.array(table, dtype=np.int64), *arrays]


def _format_array_source(address_source: str, table_index: int, variable: Variable) -> str:
    """Return the source of an array at an address, whose shape follows `table[table_index]`."""
    shape = "".join(f"table[{table_index + 1 + axis}], " for axis in range(variable.ndim))
    dtype = "bool_" if variable.dtype == "bool" else variable.dtype
    return f"carray(cast_to_pointer({address_source}), ({shape}), np.{dtype})"


def _compile_entry_point(
    inputs: list[Variable], data_inputs: list[Variable], outputs: list[Variable]
) -> Any:
    """Return the C function that reads the graph's arguments through the table."""
    run_graph, graph_key = translate_to_numba([*inputs, *data_inputs], outputs)
    arguments = []
    table_index = 1
    for variable in [*inputs, *data_inputs]:
        address_source = f"table[{table_index}]"
        if variable in inputs:
            address_source = f"input_address + {address_source}"
        arguments.append(_format_array_source(address_source, table_index, variable))
        table_index += 1 + variable.ndim
    lines = [
        "def entry_point(input_address, output_address, table_address):",
        f"    table = carray(cast_to_pointer(table_address), ({table_index},), np.int64)",
        "    buffer = carray(cast_to_pointer(output_address), (table[0],), np.float64)",
        # Numba cannot build a tuple of more than 30 items inside a `try` block.
        f"    arguments = ({', '.join(arguments)},)",
        "    try:",
        "        results = run_graph(*arguments)",
        "    except Exception:",
        "        return 1",
        "    end = np.int64(0)",
        *(f"    end = write_flattened(buffer, end, results[{i}])" for i in range(len(outputs))),
        "    return 0 if end == table[0] else 1",
    ]
    source = "\n".join(lines)
    namespace = {
        "__name__": __name__,
        "np": np,
        "carray": numba.carray,
        "cast_to_pointer": cast_to_pointer,
        "write_flattened": _write_flattened,
        "run_graph": run_graph,
    }
    cache_key = sha256(f"{graph_key}{source}".encode()).hexdigest() if graph_key else None
    function = define_function(source, "entry_point", namespace, cache_key)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Cannot cache compiled function")
        return compile_callback(function, NATIVE_SIGNATURE)
