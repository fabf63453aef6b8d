"""Shorten and reorder a tape, without changing any bit of its outputs."""

from dataclasses import replace

import numpy as np

import bmc_pymc.backend.tape.opcodes as opcodes
from bmc_pymc.backend.tape.program import ZERO_REGISTER, Tape


def optimize_tape(tape: Tape) -> Tape:
    """Return an equivalent tape that runs faster."""
    return _interleave_instructions(_remove_dead_code(_merge_duplicates(tape)))


def _merge_duplicates(tape: Tape) -> Tape:
    """Make each use of a repeated instruction, such as a loop invariant, read its first result."""
    code = tape.code.tolist()
    replacements = list(range(len(code)))
    first_registers: dict[tuple[int, int, int], int] = {}
    for register in range(tape.load_count, len(code)):
        opcode, a, b = code[register]
        code[register] = (opcode, replacements[a], replacements[b])
        # Different equations may have the same bounds.
        if opcode != opcodes.UNKNOWN:
            replacements[register] = first_registers.setdefault(code[register], register)
    output_registers = np.array(replacements)[tape.output_registers]
    return replace(tape, code=np.array(code), output_registers=output_registers)


def _remove_dead_code(tape: Tape) -> Tape:
    """Keep the inputs, and the constants and instructions on which the outputs depend."""
    is_required = np.zeros(len(tape.code), dtype=bool)
    is_required[tape.output_registers] = True
    is_required[ZERO_REGISTER] = True
    is_required[len(tape.constants) : tape.load_count] = True
    is_live = is_required.tolist()
    for register, (_, a, b) in reversed(list(enumerate(tape.code.tolist()))):
        if is_live[register]:
            is_live[a] = is_live[b] = True
    return _select_registers(tape, np.flatnonzero(is_live))


def _interleave_instructions(tape: Tape) -> Tape:
    """Sort the instructions by their depth in the graph of dependencies, and then by opcode.

    Neighbors are then independent, such as the same step of different experiments, so a processor
    overlaps them. The instructions of an implicit equation stay consecutive.
    """
    code = tape.code.tolist()
    depths = [0] * len(code)
    sort_opcodes = tape.code[:, 0].copy()
    for register in range(tape.load_count, len(code)):
        opcode, a, b = code[register]
        depths[register] = 1 + max(depths[a], depths[b])
        if opcode == opcodes.ROOT:
            equation = slice(a, register + 1)
            depths[equation] = [1 + max(depths[equation])] * (register + 1 - a)
            sort_opcodes[equation] = opcodes.ROOT
    return _select_registers(tape, np.lexsort((sort_opcodes, np.array(depths))))


def _select_registers(tape: Tape, registers: np.ndarray) -> Tape:
    """Return the tape of these `registers`, in their order, which starts with the loaded ones."""
    new_registers = np.zeros(len(tape.code), dtype=np.uint32)
    new_registers[registers] = np.arange(len(registers))
    code = tape.code[registers].astype(np.uint32)
    code[:, 1:] = new_registers[code[:, 1:]]
    return replace(
        tape,
        code=code,
        constants=tape.constants[registers[registers < len(tape.constants)]],
        output_registers=new_registers[tape.output_registers],
    )
