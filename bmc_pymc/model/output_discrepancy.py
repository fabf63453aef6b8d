"""The discrepancy of several observed columns, which is an independent process for each."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bmc_pymc.declarations.discrepancy import Discrepancy, DiscrepancySpec, read_discrepancy
from bmc_pymc.declarations.outputs import READING_COLUMN, Outputs, require_output_keys
from bmc_pymc.declarations.priors import Prior
from bmc_pymc.declarations.roles import read_scale
from bmc_pymc.declarations.table import Table
from bmc_pymc.model.default_priors import DISCREPANCY_SD_FRACTION
from bmc_pymc.model.output_priors import PriorByOutput, build_default_column_prior


def read_output_discrepancy(
    discrepancy: Discrepancy | None, outputs: Outputs, stacked: Table, is_log: bool
) -> DiscrepancySpec | None:
    """Validate `discrepancy` against the `stacked` table. `is_log` is that of the noise."""
    sigma_by_column = None
    if isinstance(discrepancy, Discrepancy) and isinstance(discrepancy.sigma, Mapping):
        sigma_by_column = discrepancy.sigma
        discrepancy = replace(discrepancy, sigma=None)
    spec = read_discrepancy(discrepancy, stacked, READING_COLUMN)
    if spec is None:
        return None
    sigma = spec.sigma
    if sigma_by_column is not None:
        sigma = _merge_sigmas(sigma_by_column, outputs, is_log)
    elif isinstance(sigma, float):
        sigma = np.full(len(outputs.names), sigma)
    # If the experiments of the stacked table are the user's rows, one function must span them.
    is_shared = spec.shared or outputs.is_by_row
    return replace(spec, sigma=sigma, shared=is_shared, output_names=outputs.names)


def _merge_sigmas(
    sigma_by_column: Mapping[str, Any], outputs: Outputs, is_log: bool
) -> np.ndarray | Prior:
    """Return the known sds over the observed columns, or their prior if any is unknown."""
    label = "the discrepancy's sigma"
    require_output_keys(sigma_by_column, outputs.names, label)
    sources: dict[str, float | Prior] = {}
    for name in outputs.names:
        if (sigma := sigma_by_column.get(name)) is None:
            sources[name] = build_default_column_prior(
                outputs, name, is_log, label, DISCREPANCY_SD_FRACTION
            )
        else:
            sources[name] = read_scale(sigma, f"{label} of {name!r}")
    if not any(isinstance(source, Prior) for source in sources.values()):
        return np.array(list(sources.values()))
    return Prior(PriorByOutput(sources), label, (len(sources),))
