"""A simulator with several outputs, as a function of the rows of the stacked table.

A wide row is a row of the user's table. The stacked table has one row for each wide row and output,
and its column `OUTPUT_NUMBER_COLUMN` holds the output's index.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.outputs import OUTPUT_NUMBER_COLUMN, STACKED_COLUMNS
from bmc_pymc.declarations.roles import Roles
from bmc_pymc.simulators.tracer import Tracer, as_tensor
from bmc_pymc.simulators.user_function import (
    IncompleteOutputError,
    OutputFormatError,
    UserFunction,
    convert_to_array,
    is_incomplete,
)


@dataclass(frozen=True, eq=False)
class MultiOutputSimulator:
    """The user's simulator, and the observed columns that its outputs correspond to.

    `simulator` is a function, a `ForwardModel`, an `Emulator`, or a dict of emulators by column.
    """

    simulator: Any
    output_names: tuple[str, ...]


class MultiOutputFunction(UserFunction):
    """Calls the user's function once on the wide rows, and returns one value for each stacked row.

    Its elementwise form, which is only traced, instead passes the stacked rows and selects each
    row's output. That keeps the graph elementwise, but is valid only if the user's function is
    elementwise too.
    """

    def __init__(self, simulator: MultiOutputSimulator, columns: list[str], roles: Roles) -> None:
        wide_columns = [name for name in columns if name not in STACKED_COLUMNS]
        super().__init__(simulator.simulator, wide_columns, roles, "simulator")
        self.column_names = [*self.column_names, OUTPUT_NUMBER_COLUMN]
        self.output_names = simulator.output_names

    def list_traceable_forms(self) -> list[UserFunction]:
        elementwise_form = copy(self)
        elementwise_form.requires_elementwise_trace = True
        return [elementwise_form, self]

    def call_without_conversion(self, values: Mapping[str, Any]) -> Any:
        if self.requires_elementwise_trace:
            return super().call_without_conversion(values)
        first_rows: np.ndarray | slice
        if _is_symbolic(values[OUTPUT_NUMBER_COLUMN]):
            # A graph that is not elementwise receives every output of each row.
            first_rows = slice(None, None, len(self.output_names))
        else:
            first_rows = self._find_row_starts(values)
        return super().call_without_conversion(
            {
                name: value[first_rows] if getattr(value, "ndim", 0) else value
                for name, value in values.items()
            }
        )

    def _find_row_starts(self, values: Mapping[str, Any]) -> np.ndarray:
        """Return the mask of the stacked rows that are the first of their wide row."""
        starts_row = np.diff(np.asarray(values[OUTPUT_NUMBER_COLUMN]), prepend=np.inf) <= 0
        for name, value in values.items():
            if name != OUTPUT_NUMBER_COLUMN and not _is_symbolic(value) and np.ndim(value):
                array = np.asarray(value)
                starts_row[1:] |= array[1:] != array[:-1]
        return starts_row

    def convert_result(self, result: Any, values: Mapping[str, Any]) -> Any:
        outputs = split_outputs(result, self.output_names, f"the simulator {self.name}")
        numbers = values[OUTPUT_NUMBER_COLUMN]
        if self.requires_elementwise_trace:
            selected = as_tensor(outputs[-1])
            for number, output in enumerate(outputs[:-1]):
                selected = pt.switch(pt.eq(as_tensor(numbers), number), as_tensor(output), selected)
            return selected
        if _is_symbolic(numbers):
            return pt.stack(list(map(as_tensor, outputs)), axis=1).ravel()
        row_indices = np.cumsum(self._find_row_starts(values)) - 1
        row_count = int(row_indices[-1]) + 1
        indices = (np.asarray(numbers, dtype=int), row_indices)
        if not any(map(_is_symbolic, outputs)):
            arrays = [
                self._validate_shape(convert_to_array(output), row_count, f" for {name!r}")
                for name, output in zip(self.output_names, outputs, strict=True)
            ]
            return np.stack(arrays)[indices]
        tensors = [as_tensor(output) for output in outputs]
        if not self._has_input_columns:
            tensors = [pt.broadcast_to(tensor, (row_count,)) for tensor in tensors]
        return pt.stack(tensors)[indices]

    @property
    def _has_input_columns(self) -> bool:
        return self.column_names != [OUTPUT_NUMBER_COLUMN]


def split_outputs(result: Any, names: Sequence[str], source: str) -> list[Any]:
    """Return the outputs in `result`, in the order of the observed columns `names`.

    `source` says in error messages what returned `result`.
    """
    requirement = (
        f"but must return a dict with the keys {format_items(names)}, or {len(names)} outputs in "
        "that order"
    )
    if _is_symbolic(result):
        # An earlier call with numeric arguments has already validated the number of outputs.
        tensor = as_tensor(result)
        if tensor.ndim and tensor.type.shape[0] in (None, len(names)):
            return [tensor[index] for index in range(len(names))]
    elif hasattr(result, "keys"):
        if all(name in result for name in names):
            return [result[name] for name in names]
        raise OutputFormatError(
            f"{source} returned the keys {format_items(result.keys())}, {requirement}"
        )
    elif isinstance(result, list | tuple) or np.ndim(result):
        if len(result) == len(names):
            return list(result)
        error_type = OutputFormatError if len(result) else IncompleteOutputError
        raise error_type(f"{source} returned a sequence of length {len(result)}, {requirement}")
    message = f"{source} returned {result!r}, {requirement}"
    is_failed_run = not _is_symbolic(result) and is_incomplete(np.asarray(result), len(names))
    raise IncompleteOutputError(message) if is_failed_run else OutputFormatError(message)


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, Tracer | Variable)
