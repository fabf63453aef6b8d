"""Separate a graph's operations from its data, so that compiled code serves other data too."""

from collections.abc import Hashable, Sequence

import pytensor.scalar as ps
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.conditional import IfElse
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.type import DenseTensorType
from pytensor.xtensor.type import XTensorType

# The largest number of elements of a constant that stays in the graph and is not treated as data.
# Rewrites need the values of small constants, such as exponents and shapes.
_MAX_INLINE_CONSTANT_SIZE = 4


def compute_structure_key(
    inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> tuple[Hashable, list[Variable]]:
    """Return a key that is equal for graphs that differ only in their data, and those data.

    The data are shared variables and large constants, in the order in which the key numbers them.
    """
    identifiers: dict[Variable, Hashable] = {
        variable: (index, variable.type) for index, variable in enumerate(inputs)
    }
    data: list[Variable] = []

    def get_identifier(variable: Variable) -> Hashable:
        if variable not in identifiers:
            if _is_data(variable):
                identifiers[variable] = ("data", len(data), variable.type)
                data.append(variable)
            elif isinstance(variable, Constant):
                identifiers[variable] = variable.signature()
            else:
                raise ValueError(f"{variable} is neither an input of the graph nor numeric data")
        return identifiers[variable]

    node_keys = []
    for node_index, node in enumerate(toposort(outputs, blockers=inputs)):
        node_keys.append((node.op, tuple(map(get_identifier, node.inputs))))
        for output_index, output in enumerate(node.outputs):
            identifiers[output] = ("node", node_index, output_index)
    input_types = tuple(variable.type for variable in inputs)
    key = (input_types, tuple(node_keys), tuple(map(get_identifier, outputs)))
    return key, data


def _is_data(variable: Variable) -> bool:
    if not isinstance(variable.type, DenseTensorType | XTensorType):
        return False
    if isinstance(variable, Constant):
        return bool(variable.data.size > _MAX_INLINE_CONSTANT_SIZE)
    return isinstance(variable, SharedVariable)


def find_data_terms(outputs: Sequence[Variable], inputs: Sequence[Variable]) -> list[Variable]:
    """Return the maximal subgraphs that depend on the data alone, which can be computed once.

    The data are the roots of the graph that are neither constants nor `inputs`. Within a branch
    of an `ifelse`, only the data themselves are returned, because the branch may be invalid
    whenever it is not selected.
    """
    data_expressions = _find_data_expressions(outputs, inputs)
    terms: dict[Variable, None] = {}
    excluded = set(inputs)
    visited = set()
    stack = [(output, False) for output in outputs]
    while stack:
        entry = stack.pop()
        variable, is_in_branch = entry
        if entry in visited or variable in excluded or isinstance(variable, Constant):
            continue
        visited.add(entry)
        node = variable.owner
        can_precompute = variable in data_expressions and not is_in_branch
        if node is None or (can_precompute and _is_worth_storing(variable)):
            terms[variable] = None
        else:
            is_conditional = isinstance(node.op, IfElse)
            for index, operand in enumerate(node.inputs):
                stack.append((operand, is_in_branch or (is_conditional and index > 0)))
    return list(terms)


def _find_data_expressions(
    outputs: Sequence[Variable], inputs: Sequence[Variable]
) -> set[Variable]:
    """Return the variables that depend on the values of the data, and not on `inputs`."""
    input_dependents = set(inputs)
    expressions: set[Variable] = set()

    def depends_on_data(variable: Variable) -> bool:
        is_data = variable.owner is None and not isinstance(variable, Constant)
        return is_data or variable in expressions

    for node in toposort(outputs):
        if input_dependents.intersection(node.inputs):
            input_dependents.update(node.outputs)
        elif not isinstance(node.op, Shape | Shape_i) and any(map(depends_on_data, node.inputs)):
            expressions.update(node.outputs)
    return expressions


def _is_worth_storing(variable: Variable) -> bool:
    """Return whether `variable` is a dense array and not a broadcast, which is cheaper to fuse."""
    op = variable.owner.op
    return (
        isinstance(variable.type, DenseTensorType)
        and not isinstance(op, Alloc | DimShuffle | MakeVector | SpecifyShape)
        and not isinstance(getattr(op, "scalar_op", None), ps.Second)
    )
