"""An instruction before linking, when its operands are buffers and arrays and not yet addresses."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


@dataclass(eq=False)
class Buffer:
    """A block of `size` float64 values in the scratch buffer. Linking assigns its offset."""

    size: int


class Location(NamedTuple):
    """The first element of an operand, `buffer[start]`."""

    buffer: Buffer
    start: int


# Linking replaces a location by its offset, and an array or a list by its address.
type Field = int | Location | np.ndarray | list[Field]


@dataclass(eq=False)
class Instruction:
    """One operation, and the buffers that it writes.

    `fields` are `Field` values in the order that the module `opcodes` lists. Trailing fields that
    the opcode does not use are omitted.
    """

    fields: list[Any]
    written_buffers: list[Buffer]

    def find_buffers(self) -> list[Buffer]:
        """Return the distinct buffers that this instruction reads or writes."""
        flat_fields: list[Field] = []
        for field in self.fields:
            flat_fields += field if isinstance(field, list) else [field]
        buffers = [field.buffer for field in flat_fields if isinstance(field, Location)]
        return list(dict.fromkeys(buffers))
