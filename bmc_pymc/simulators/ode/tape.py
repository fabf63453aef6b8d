"""The right-hand side of an ODE as a list of scalar operations.

The numbers and tables that it reads are not part of that list. One compilation therefore serves all
parameter values and all data.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

# The bits that say what a node depends on.
DEPENDS_ON_TIME = 1
DEPENDS_ON_STATE = 2
_LEAF_DEPENDENCIES = {"time": DEPENDS_ON_TIME, "state": DEPENDS_ON_STATE}
# The operations whose result is a mode. See `layout`.
SWITCH_OPERATIONS = ("less", "floor", "segment")
# The index of the node of `t` on every tape.
TIME_NODE = 0


class Node(NamedTuple):
    """One scalar operation. `operands` are indices of earlier nodes.

    ============  ==================  ===========================================================
    `operation`   `attribute`         Result
    ============  ==================  ===========================================================
    time, step
    state         an index            that element of the state
    coefficient   an index            that number, of those that the right-hand side reads
    constant      a number
    less                              1 if the first operand is less than the second, or else 0
    is_less                           the same, but evaluated at every call and not a switch
    is_equal                          1 if the operands are equal, or else 0
    where                             the second operand if the first is not 0, or else the third
    segment       a table's index     the number of the table's knots that are at most the operand
    combination   the weights         `base + step * sum(weights * stages)`, for the operands
                                      (step, base, *stages)
    table         (table, side,       the knot (column 0) or value (column 1) at the left (side 0)
                  column)             or right (side 1) end of the segment that is the operand
    ============  ==================  ===========================================================

    Any other operation is arithmetic, or the function of that name in the C library.
    """

    operation: str
    operands: tuple[int, ...] = ()
    attribute: Any = None


class Tape:
    """A growing list of nodes, in which equal nodes are stored once."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes: list[Node] = []
        self.dependencies: list[int] = []
        self._indices: dict[Node, int] = {}
        for node in [Node("time"), *nodes]:
            self.add_node(node.operation, *node.operands, attribute=node.attribute)

    def add_node(self, operation: str, *operands: int, attribute: Any = None) -> int:
        """Return the index of a node, which is appended unless the tape has it."""
        node = Node(operation, operands, attribute)
        index = self._indices.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            dependencies = _LEAF_DEPENDENCIES.get(operation, 0)
            for operand in operands:
                dependencies |= self.dependencies[operand]
            self.nodes.append(node)
            self.dependencies.append(dependencies)
        return index

    def add_constant(self, value: float) -> int:
        return self.add_node("constant", attribute=float(value))

    def find_ancestors(self, outputs: Iterable[int], blockers: Iterable[int] = ()) -> list[int]:
        """Return `outputs` and the nodes that they need, in order, but stop at `blockers`."""
        needed = set(outputs)
        blocked = set(blockers)
        for index in range(len(self.nodes) - 1, -1, -1):
            if index in needed and index not in blocked:
                needed.update(self.nodes[index].operands)
        return sorted(needed)


@dataclass(frozen=True)
class OdeSystem:
    """Everything that determines the compiled code of a right-hand side.

    Attributes
    ----------
    nodes
        The nodes of its tape.
    slopes
        The index of the node of each state's derivative.
    width
        The number of lanes of a value with its tangents, or 1 without sensitivities.
    active_coefficients
        The indices of the coefficients whose tangents may be other than zero.
    has_table_tangents
        Whether the tables have tangents.
    """

    nodes: tuple[Node, ...]
    slopes: tuple[int, ...]
    width: int = 1
    active_coefficients: tuple[int, ...] = ()
    has_table_tangents: bool = False
