"""A bytecode interpreter that runs supported graphs without compiling them.

It is only an optimization. Other packages use nothing but the names in `__all__`, and PyTensor
compiles every graph that the interpreter rejects.
"""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from bmc_pymc.backend.interpreter.assembler import assemble_program
from bmc_pymc.backend.interpreter.program import UnsupportedGraphError
from bmc_pymc.backend.interpreter.virtual_machine import compile_entry_point

__all__ = [
    "InterpretedFunction",
    "UnsupportedGraphError",
    "build_interpreted_function",
    "is_interpreter_enabled",
]

_ENVIRONMENT_VARIABLE = "BMC_PYMC_INTERPRETER"


class InterpretedFunction(NamedTuple):
    """The C function `status = f(input_address, output_address, table_address)` of a graph.

    Attributes
    ----------
    address
        The address of the function.
    arrays
        The program's header, whose address is `table_address`, followed by the arrays that it
        points to. All must stay referenced.
    output_size
        The number of float64 values that a call writes.
    """

    address: int
    arrays: list[np.ndarray]
    output_size: int


def is_interpreter_enabled() -> bool:
    """Return False if the environment variable `BMC_PYMC_INTERPRETER` is 0."""
    setting = os.environ.get(_ENVIRONMENT_VARIABLE) or "1"
    if setting not in ("0", "1"):
        raise ValueError(
            f"the environment variable {_ENVIRONMENT_VARIABLE} must be '0' (compile every graph "
            f"with PyTensor) or '1' (the default), not {setting!r}"
        )
    return setting == "1"


def build_interpreted_function(
    input_shapes: Mapping[Variable, tuple[int, ...]],
    data: Mapping[Variable, np.ndarray],
    outputs: Sequence[Variable],
) -> InterpretedFunction:
    """Return the flattened `outputs` as a function of the flattened inputs, for fixed `data`.

    Raises
    ------
    UnsupportedGraphError
        If the graph has an Op that the interpreter lacks, or is large enough to be faster compiled.
    """
    arrays, output_size = assemble_program(input_shapes, data, outputs)
    return InterpretedFunction(compile_entry_point().address, arrays, output_size)
