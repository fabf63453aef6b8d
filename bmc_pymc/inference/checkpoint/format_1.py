"""Read the steps of a checkpoint of format 1, which are `.npz` archives of named arrays."""

import io
from contextlib import closing

import numpy as np

from bmc_pymc.inference.checkpoint.steps import SearchStep
from bmc_pymc.inference.draws import Arrays
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.search.result import SearchRecord
from bmc_pymc.inference.search.unit_modes import UnitModes
from bmc_pymc.inference.targets.linearization import Linearization

_ZIP_MAGIC = b"PK"
_LINEARIZATION_KEYS = ("point", "information", "gradient", "coupling", "share", "epistemic")


def is_format_1_step(content: bytes) -> bool:
    return content.startswith(_ZIP_MAGIC)


def read_step(content: bytes) -> Arrays:
    """Decode a step. Reading an array to its end verifies the archive's CRC-32 for it."""
    with closing(np.load(io.BytesIO(content))) as arrays:
        return dict(arrays)


def read_search(steps: list[Arrays]) -> SearchStep:
    """Return the search from the first step, with the probed log densities from the second.

    A horseshoe model with multimodal units was searched a second time, without the horseshoe
    transform. That search and its log densities are the third and fourth steps, and are returned.
    """
    is_repeated = len(steps) > 2 and "settled" in steps[2] and "rival count" in steps[0]
    search, *later = steps[2:] if is_repeated else steps
    modes = [
        LaplaceApproximation(point, float(logp), factor, bool(has_converged))
        for point, logp, factor, has_converged in zip(
            search["point"], search["logp"], search["root"], search["settled"], strict=True
        )
    ]
    linearization = None
    if "unit point" in search:
        linearization = Linearization(*(search[f"unit {key}"] for key in _LINEARIZATION_KEYS))
    unit_modes = None
    if "rival count" in search:
        unit_modes = UnitModes(search["rival points"], search["rival roots"], search["rival count"])
    return SearchStep(
        is_repeated,
        SearchRecord(modes, linearization, unit_modes),
        later[0]["logp"] if later else None,
    )
