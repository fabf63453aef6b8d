"""One explicit step as a single tape, with the right-hand side inlined at each stage.

For a small system, most of a step's run time is the latency of passing each stage through memory.
The fused step keeps the stages in registers, and writes the same rows as `dormand_prince` does.
"""

from collections.abc import Collection, Sequence

import bmc_pymc.simulators.ode.layout as layout
from bmc_pymc.simulators.ode.tableau import ERROR_WEIGHTS, STAGE_TIMES, STAGE_WEIGHTS
from bmc_pymc.simulators.ode.tape import TIME_NODE, Tape

# The size of the largest right-hand side whose step is fused, which counts each node once for each
# vector of its tangents. A larger one gains little, and would take over 0.1 s to compile.
_MAX_FUSED_SIZE = 150


def is_worth_fusing(tape: Tape, slopes: Sequence[int], width: int) -> bool:
    vector_count = max(width // layout.VECTOR_LENGTH, 1)
    return (len(tape.find_ancestors(slopes)) + len(slopes)) * vector_count <= _MAX_FUSED_SIZE


def build_fused_step(
    tape: Tape, slopes: Sequence[int], switches: Collection[int], width: int
) -> dict[int, int]:
    """Return a map from each entry's index in the workspace's rows to the node written there."""
    state_count = len(slopes)
    row_length = state_count if width > 1 else state_count + -state_count % layout.VECTOR_LENGTH

    def read_row(row: int) -> list[int]:
        return [tape.add_node("state", attribute=row * row_length + i) for i in range(state_count)]

    step = tape.add_node("step")
    stages = [read_row(layout.SLOPE_ROW)]

    def combine_stages(bases: Sequence[int], weights: tuple[float, ...]) -> list[int]:
        return [
            tape.add_node("combination", step, base, *column, attribute=weights)
            for base, *column in zip(bases, *stages, strict=True)
        ]

    stage_states = []
    for fraction, weights in zip(STAGE_TIMES, STAGE_WEIGHTS, strict=True):
        elapsed = tape.add_node("multiply", tape.add_constant(fraction), step)
        time = tape.add_node("add", TIME_NODE, elapsed)
        stage_states.append(combine_stages(read_row(layout.STATE_ROW), weights))
        stages.append(_inline_slopes(tape, slopes, switches, time, stage_states[-1]))
    rows = {
        layout.TRIAL_STATE_ROW: stage_states[-2],
        layout.NEW_STATE_ROW: stage_states[-1],
        layout.ERROR_ROW: combine_stages([tape.add_constant(0)] * state_count, ERROR_WEIGHTS),
        **dict(enumerate(stages[1:], start=layout.SLOPE_ROW + 1)),
    }
    return {
        row * row_length + i: node for row, nodes in rows.items() for i, node in enumerate(nodes)
    }


def _inline_slopes(
    tape: Tape, slopes: Sequence[int], switches: Collection[int], time: int, state: Sequence[int]
) -> list[int]:
    """Return a copy of `slopes` at other nodes for the time and the state, with the same modes."""
    copies = {TIME_NODE: time} | {switch: switch for switch in switches}
    for index in tape.find_ancestors(slopes, switches):
        operation, operands, attribute = tape.nodes[index]
        if operation == "state":
            copies[index] = state[attribute]
        elif index not in copies:
            new_operands = [copies[operand] for operand in operands]
            copies[index] = tape.add_node(operation, *new_operands, attribute=attribute)
    return [copies[slope] for slope in slopes]
