"""Loop tiling: run a sequence of instructions on one short part of their long arrays at a time.

Intermediate results then stay in the processor's cache, and need no arrays of the full length.
Elementwise instructions and sums of whole arrays can be tiled.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np

import bmc_pymc.backend.interpreter.opcodes as opcodes
from bmc_pymc.backend.interpreter.instruction import Buffer, Instruction, Location

# The number of elements in a tile. A tile of one array takes 16 kB, so a few dozen fit in a level-2
# cache.
_TILE_LENGTH = 2_048
# The minimum length of an array that is tiled. Shorter arrays fit in the cache without tiling.
_MIN_TILED_LENGTH = 16 * _TILE_LENGTH
# Indices into an instruction's fields. An operand's stride is in the field that follows it.
_COUNT_FIELD = 1
_OUT_FIELD = 2
_OPERAND_FIELDS = (3, 5, 7)
_RUN_TABLE_FIELD = 5


def tile_instructions(
    instructions: list[Instruction], permanent_buffers: Collection[Buffer]
) -> list[Instruction]:
    """Return equivalent instructions, which leave the same values in `permanent_buffers`."""
    if not any(map(_get_tiled_length, instructions)):
        return instructions
    groups = _group_instructions(instructions)
    group_keys_by_buffer = defaultdict(set)
    full_length_buffers = set(permanent_buffers)
    for key, group in groups.items():
        for instruction in group:
            for buffer in instruction.find_buffers():
                group_keys_by_buffer[buffer].add(key)
                if not _is_accessed_in_order(instruction, buffer):
                    full_length_buffers.add(buffer)
    full_length_buffers |= {
        buffer for buffer, keys in group_keys_by_buffer.items() if len(keys) > 1
    }

    result: list[Instruction] = []
    for (_, length), group in sorted(groups.items()):
        result += _iterate_tiles(group, length, full_length_buffers) if length else group
    return result


def _get_tiled_length(instruction: Instruction) -> int:
    """Return the number of elements that `instruction` processes, or 0 if it is not to be tiled."""
    opcode, count = instruction.fields[:_OUT_FIELD]
    length = 0
    if opcode <= opcodes.SWITCH:
        length = count
    elif opcode == opcodes.SCATTER_ADD_RUNS and count == 1:
        ((_, _, length),) = instruction.fields[_RUN_TABLE_FIELD].tolist()
    return length if length >= _MIN_TILED_LENGTH else 0


def _find_advancing_fields(instruction: Instruction) -> list[int]:
    """Return the indices of the fields whose address advances from one tile to the next."""
    fields = instruction.fields
    if fields[0] == opcodes.SCATTER_ADD_RUNS:
        return [_OPERAND_FIELDS[0]]
    return [_OUT_FIELD, *(i for i in _OPERAND_FIELDS if i < len(fields) and fields[i + 1])]


def _is_accessed_in_order(instruction: Instruction, buffer: Buffer) -> bool:
    """Return whether iteration i of a tiled `instruction` accesses only element i of `buffer`."""
    if not 0 < _get_tiled_length(instruction) == buffer.size:
        return False
    advancing_fields = _find_advancing_fields(instruction)
    return all(
        index in advancing_fields
        for index, field in enumerate(instruction.fields)
        if isinstance(field, Location) and field.buffer is buffer
    )


def _group_instructions(
    instructions: list[Instruction],
) -> dict[tuple[int, int], list[Instruction]]:
    """Group instructions by (stage, tiled length). The groups can run in the order of their keys.

    Tiled instructions have odd stages, and the others even ones. Each instruction gets the earliest
    stage that its dependencies allow. Two tiled instructions that depend on each other through a
    buffer can share a stage only if both access that buffer in order.
    """
    stages: dict[Instruction, int] = {}
    writers: dict[Buffer, list[Instruction]] = defaultdict(list)
    accessors: dict[Buffer, list[Instruction]] = defaultdict(list)
    groups = defaultdict(list)
    for instruction in instructions:
        length = _get_tiled_length(instruction)
        parity = 1 if length else 0
        stage = 0
        for buffer in instruction.find_buffers():
            is_written = buffer in instruction.written_buffers
            for earlier in accessors[buffer] if is_written else writers[buffer]:
                pair = (earlier, instruction)
                needs_next_stage = (
                    parity
                    and _get_tiled_length(earlier)
                    and not all(_is_accessed_in_order(member, buffer) for member in pair)
                )
                stage = max(stage, stages[earlier] + bool(needs_next_stage))
            accessors[buffer].append(instruction)
            if is_written:
                writers[buffer].append(instruction)
        if stage % 2 != parity:
            stage += 1
        stages[instruction] = stage
        groups[stage, length].append(instruction)
    return groups


def _iterate_tiles(
    group: list[Instruction], length: int, full_length_buffers: Collection[Buffer]
) -> Iterator[Instruction]:
    """Yield the instructions of `group` for each tile of arrays with `length` elements.

    A buffer that is not in `full_length_buffers` is replaced by one that holds a single tile.
    """
    for offset in range(0, length, _TILE_LENGTH):
        tile_length = min(_TILE_LENGTH, length - offset)
        tile_buffers: dict[Buffer, Buffer] = defaultdict(lambda: Buffer(_TILE_LENGTH))
        for instruction in group:
            fields = list(instruction.fields)
            for index in _find_advancing_fields(instruction):
                field = fields[index]
                if isinstance(field, np.ndarray):
                    fields[index] = field.ravel()[offset:]
                elif field.buffer in full_length_buffers:
                    fields[index] = Location(field.buffer, field.start + offset)
                else:
                    fields[index] = Location(tile_buffers[field.buffer], 0)
            if fields[0] == opcodes.SCATTER_ADD_RUNS:
                output_index = fields[_RUN_TABLE_FIELD][0, 0]
                fields[_RUN_TABLE_FIELD] = np.array([[output_index, 0, tile_length]], np.uint32)
            else:
                fields[_COUNT_FIELD] = tile_length
            yield Instruction(fields, [fields[_OUT_FIELD].buffer])
