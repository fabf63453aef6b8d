"""The prior of a scale that has its own prior or known value for each observed column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor.variable import TensorVariable

from bmc_pymc.declarations.outputs import OUTPUT_COLUMN, Outputs
from bmc_pymc.declarations.priors import Prior, format_numbers
from bmc_pymc.declarations.table import Table
from bmc_pymc.model.builder import format_variable_name
from bmc_pymc.model.default_priors import build_default_sd_prior


@dataclass(frozen=True)
class PriorByOutput:
    """A variable whose last dimension is the observed columns, which are the keys of `sources`.

    Each element is repeated independently along the leading dimensions, which `coords` labels.
    """

    sources: Mapping[str, float | Prior]
    coords: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*map(len, self.coords.values()), len(self.sources))

    def create_variable(self, name: str) -> TensorVariable:
        """Add `<name>_<column>` for each column with a prior, and the whole variable `name`."""
        pm.modelcontext(None).add_coords({**self.coords, OUTPUT_COLUMN: list(self.sources)})
        elements = [
            source.add_variable(f"{name}_{format_variable_name(column)}", *self.coords)
            if isinstance(source, Prior)
            else pt.constant(np.full(self.shape[:-1], source))
            for column, source in self.sources.items()
        ]
        stacked = pt.stack(elements, axis=len(self.coords))
        return pm.Deterministic(name, stacked, dims=(*self.coords, OUTPUT_COLUMN))

    def __str__(self) -> str:
        return "; ".join(
            f"{column}: {source if isinstance(source, Prior) else format_numbers(source)}"
            for column, source in self.sources.items()
        )


def build_default_column_prior(
    outputs: Outputs, name: str, is_log: bool, label: str, sd_fraction: float = 1.0
) -> Prior:
    """Return the default prior of an sd, scaled by `sd_fraction` of the sd of the column `name`.

    With `is_log`, that is the sd of the column's logarithm. `label` names the sd in error messages.
    """
    readings = Table(outputs.wide_frame, None).read_numbers(name, allow_missing=True)
    readings = np.log(readings[readings > 0]) if is_log else readings[~np.isnan(readings)]
    return build_default_sd_prior(readings, f"{label} of {name!r}", sd_fraction)
