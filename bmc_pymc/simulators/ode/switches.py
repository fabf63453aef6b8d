"""Find the switches of a tape, and how its slopes depend on time. `layout` defines the terms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from bmc_pymc.simulators.ode.tape import SWITCH_OPERATIONS, TIME_NODE, Tape

# The degree of a node in time or in the state, for as long as no mode changes.
_CONSTANT = 0
_AFFINE = 1
_NONLINEAR = 2


@dataclass(frozen=True)
class Switches:
    """The switches that the slopes depend on.

    Attributes
    ----------
    nodes
        The switches in the order of their modes: those with events, and then lookups at `t`.
    event_arguments
        For each switch with events, the node whose crossing of a constant threshold is the event.
    next_knot
        The node of the earliest knot after `t` in the tables over time, which may be infinite.
    has_nonmonotonic_events, has_events_on_time_tables, is_time_dependent, is_linear
        The fields of the header that have these names.
    """

    nodes: list[int]
    event_arguments: list[int]
    next_knot: int
    has_nonmonotonic_events: bool
    has_events_on_time_tables: bool
    is_time_dependent: bool
    is_linear: bool

    @classmethod
    def from_tape(cls, tape: Tape, slopes: Sequence[int]) -> Self:
        """Return the switches of `slopes`, and add the nodes that they need to `tape`."""
        switches = [
            index
            for index in tape.find_ancestors(slopes)
            if tape.nodes[index].operation in SWITCH_OPERATIONS
        ]
        time_lookups = [
            index
            for index in switches
            if tape.nodes[index].operation == "segment"
            and tape.nodes[index].operands == (TIME_NODE,)
        ]
        events = [index for index in switches if index not in time_lookups]
        arguments = [_build_event_argument(tape, index) for index in events]
        degrees = _find_degrees(tape, "time")
        state_degrees = _find_degrees(tape, "state")
        # A linear interpolation in time cannot hide a pulse between two of its knots.
        interpolations = [
            index
            for index, (operation, operands, _) in enumerate(tape.nodes)
            if operation == "where" and tape.nodes[operands[-1]].operation == "table"
        ]
        return cls(
            nodes=[*events, *time_lookups],
            event_arguments=[
                _build_knot_distance(tape, event)
                if tape.nodes[event].operation == "segment"
                else argument
                for event, argument in zip(events, arguments, strict=True)
            ],
            next_knot=_build_next_knot(tape, time_lookups),
            has_nonmonotonic_events=any(degrees[index] == _NONLINEAR for index in arguments),
            has_events_on_time_tables=not set(time_lookups).isdisjoint(
                tape.find_ancestors(arguments)
            ),
            is_time_dependent=TIME_NODE
            in tape.find_ancestors(slopes, [*switches, *interpolations]),
            is_linear=not switches and all(state_degrees[slope] != _NONLINEAR for slope in slopes),
        )


def _build_event_argument(tape: Tape, switch: int) -> int:
    operation, operands, _ = tape.nodes[switch]
    return tape.add_node("subtract", *operands) if operation == "less" else operands[0]


def _build_knot_distance(tape: Tape, segment: int) -> int:
    """Return the argument of a table lookup minus the nearer end of its `segment`.

    That end is the knot that is crossed at an event, and it may depend on the parameters.
    """
    _, (x,), table_index = tape.nodes[segment]
    left_knot, right_knot = (
        tape.add_node("table", segment, attribute=(table_index, side, 0)) for side in (0, 1)
    )
    from_left = tape.add_node("subtract", x, left_knot)
    from_right = tape.add_node("subtract", x, right_knot)
    is_left_nearer = tape.add_node("is_less", from_left, tape.add_node("subtract", right_knot, x))
    return tape.add_node("where", is_left_nearer, from_left, from_right)


def _build_next_knot(tape: Tape, time_lookups: Sequence[int]) -> int:
    earliest = tape.add_constant(math.inf)
    for segment in time_lookups:
        table_index = tape.nodes[segment].attribute
        right_knot = tape.add_node("table", segment, attribute=(table_index, 1, 0))
        is_ahead = tape.add_node("is_less", TIME_NODE, right_knot)
        candidate = tape.add_node("where", is_ahead, right_knot, earliest)
        is_earlier = tape.add_node("is_less", candidate, earliest)
        earliest = tape.add_node("where", is_earlier, candidate, earliest)
    return earliest


def _find_degrees(tape: Tape, variable: str) -> list[int]:
    """Return each node's degree in `variable`, which is "time" or "state".

    A node that depends on the other of those two variables counts as nonlinear.
    """
    degrees: list[int] = []
    for operation, operands, _ in tape.nodes:
        operand_degrees = [degrees[operand] for operand in operands]
        if operation == variable:
            degree = _AFFINE
        elif operation in ("time", "state"):
            degree = _NONLINEAR
        elif operation in SWITCH_OPERATIONS or not any(operand_degrees):
            degree = _CONSTANT
        elif operation in ("add", "subtract"):
            degree = max(operand_degrees)
        elif operation == "multiply":
            degree = min(sum(operand_degrees), _NONLINEAR)
        elif operation == "divide" and operand_degrees[1] == _CONSTANT:
            degree = operand_degrees[0]
        elif operation == "where" and operand_degrees[0] == _CONSTANT:
            degree = max(operand_degrees)
        else:
            degree = _NONLINEAR
        degrees.append(degree)
    return degrees
