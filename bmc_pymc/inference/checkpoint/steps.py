"""The steps of a run, and their encoding as MessagePack, which holds no pickles."""

import io
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np

from bmc_pymc.inference.draws import Draws
from bmc_pymc.inference.search.result import SearchRecord


@dataclass(frozen=True)
class SearchStep:
    """The first step of a run: the mode search, whose result is `record`.

    Attributes
    ----------
    omits_horseshoe
        Whether the search was repeated without the change of variables that standardizes a
        horseshoe prior (`targets/horseshoe.py`). The Gibbs sampler needs the original variables.
    probe_logp
        The log density at and around the mode of largest mass, which detects a changed model.
    """

    omits_horseshoe: bool
    record: SearchRecord
    probe_logp: np.ndarray | None = None


@dataclass(frozen=True)
class SamplerStep:
    """The record of one `Transition`: a block of draws, or a change of the sampler's state.

    Attributes
    ----------
    sampler, state
        The sampler's name, and its encoded state after the transition.
    draws
        The new draws, if any.
    retained_draws
        Which draws of earlier steps to keep: all, every second one, or none.
    probe_points, probe_logp
        Some of the new draws and the log density there, by which a changed model is detected.
    """

    sampler: str
    state: bytes
    draws: Draws | None
    retained_draws: Literal["all", "alternate", "none"]
    probe_points: np.ndarray
    probe_logp: np.ndarray


@dataclass(frozen=True)
class StoredStep[Step]:
    """A step, with the number of calls and failures of each black box up to its end."""

    step: Step
    call_counts: list[tuple[int, int]]


def encode_value(value: Any) -> bytes:
    """Encode dataclasses, containers, numbers and text. Arrays are embedded as `.npy` files."""
    return msgspec.msgpack.encode(value, enc_hook=_encode_array)


def decode_value[T](content: bytes, value_type: type[T]) -> T:
    """Invert `encode_value`, following the annotations of `value_type`."""
    return msgspec.msgpack.decode(content, type=value_type, dec_hook=_decode_array)


def _encode_array(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray):
        raise TypeError(f"a checkpoint cannot store a value of type {type(value).__name__}")
    buffer = io.BytesIO()
    np.save(buffer, value, allow_pickle=False)
    return buffer.getvalue()


def _decode_array(value_type: type, content: bytes) -> np.ndarray:
    return np.load(io.BytesIO(content))
