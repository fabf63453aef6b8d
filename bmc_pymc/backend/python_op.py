"""Ops that call back into Python from compiled code."""

from typing import Any

import numpy as np
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort

from bmc_pymc.backend.pytensor_adapter import has_numba_implementation, register_object_mode


class PythonOp(Op):
    """A base class for Ops whose `perform` is meant to run in Numba's object mode."""

    def do_constant_folding(self, fgraph: Any, node: Any) -> bool:
        return False


register_object_mode(PythonOp)


class _GuardedOp(PythonOp):
    """Runs a node, but appends its exception to `errors` and outputs NaN in place of raising.

    An exception cannot propagate through a C caller. After the first one, the node is not run
    again until `errors` is cleared.
    """

    def __init__(self, guarded_node: Apply, errors: list[BaseException]) -> None:
        self.guarded_node = guarded_node
        self.errors = errors

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [output.type() for output in self.guarded_node.outputs])

    def perform(self, node: Apply, inputs: list[Any], output_storage: list[list[Any]]) -> None:
        try:
            if not self.errors:
                self.guarded_node.op.perform(self.guarded_node, inputs, output_storage)
                for storage, output in zip(output_storage, node.outputs, strict=True):
                    storage[0] = output.type.filter(storage[0], allow_downcast=True)
                return
        except BaseException as error:
            self.errors.append(error)
        for storage, output in zip(output_storage, node.outputs, strict=True):
            shape = [1 if length is None else length for length in output.type.shape]
            fill_value = np.nan if output.dtype.startswith("float") else 0
            storage[0] = np.full(shape, fill_value, output.dtype)


def _runs_user_code(op: Op) -> bool:
    if isinstance(op, PythonOp | FromFunctionOp):
        return True
    is_third_party = not type(op).__module__.startswith(("pytensor.", "pymc."))
    return is_third_party and not has_numba_implementation(op)


def guard_python_ops(outputs: list[Variable], errors: list[BaseException]) -> list[Variable]:
    """Return graphs in which the exceptions of the user's Python code are appended to `errors`."""
    replacements: dict[Variable, Variable] = {}
    for node in toposort(outputs):
        inputs = [replacements.get(variable, variable) for variable in node.inputs]
        if _runs_user_code(node.op):
            new_node = _GuardedOp(node, errors).make_node(*inputs)
        elif inputs != node.inputs:
            new_node = node.clone_with_new_inputs(inputs)
        else:
            continue
        replacements.update(zip(node.outputs, new_node.outputs, strict=True))
    return [replacements.get(output, output) for output in outputs]
