"""A result with its model, and the analyses that several sections of the report share."""

from dataclasses import dataclass
from math import ceil

import numpy as np
import pandas as pd
import xarray as xr

from bmc_pymc.analysis.checks.api import check
from bmc_pymc.analysis.draws import (
    get_posterior,
)
from bmc_pymc.analysis.prediction.bands import Bands, compute_bands
from bmc_pymc.declarations.units import assign_units
from bmc_pymc.model.calibration import CalibrationModel, get_problem
from bmc_pymc.reporting.estimates import summarize_posterior

# Six rows of four panels fit on a printed page.
_MAX_PANELS_PER_FIGURE = 24


@dataclass(frozen=True)
class Fit:
    """One result with its model, and the analyses that several sections of the report use."""

    name: str
    model: CalibrationModel
    idata: xr.DataTree
    findings: pd.DataFrame
    summary: pd.DataFrame
    bands: Bands


def analyze_fit(name: str, model: CalibrationModel, idata: xr.DataTree) -> Fit:
    if units := get_problem(model, "report").physical_units:
        idata = idata.copy()  # A result of `pm.sample` has no units.
        idata["posterior"].dataset = assign_units(get_posterior(idata), units)
    return Fit(
        name=name,
        model=model,
        idata=idata,
        findings=check(model, idata),
        summary=summarize_posterior(idata),
        bands=compute_bands(model, idata),
    )


def paginate_variables(fits: list[Fit]) -> list[list[str] | None]:
    """Return the `var_names` of each figure, so that a figure fits on a printed page."""
    labels = list(dict.fromkeys(label for fit in fits for label in fit.summary.index))
    if len(labels) <= _MAX_PANELS_PER_FIGURE:
        return [None]
    all_names = dict.fromkeys(str(name) for fit in fits for name in get_posterior(fit.idata))
    displayed_names = [
        name
        for name in all_names
        if any(label == name or label.startswith(f"{name}[") for label in labels)
    ]
    figure_count = ceil(len(labels) / _MAX_PANELS_PER_FIGURE)
    return [names.tolist() for names in np.array_split(displayed_names, figure_count) if len(names)]
