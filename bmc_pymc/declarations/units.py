"""The physical units that label results, plots and reports. Nothing is converted."""

from collections.abc import Collection, Mapping

import xarray as xr

from bmc_pymc.core.errors import format_items

# The attribute of an xarray variable that holds its units, as in the CF conventions.
UNITS_ATTRIBUTE = "units"


def read_units(units: Mapping[str, str] | None, known_names: Collection[str]) -> dict[str, str]:
    """Validate `units`, whose keys must be among the columns and parameters `known_names`."""
    if units is None:
        return {}
    if not isinstance(units, Mapping) or not all(isinstance(text, str) for text in units.values()):
        raise TypeError(
            f"units must be a dict from a column or a parameter to text, but is {units!r}"
        )
    if unknown_names := [name for name in units if name not in known_names]:
        raise ValueError(
            f"units names {format_items(unknown_names)}, but the columns and parameters are "
            f"{format_items(known_names)}"
        )
    return dict(units)


def assign_units(dataset: xr.Dataset, units: Mapping[str, str]) -> xr.Dataset:
    """Return a shallow copy of `dataset`, in which the variables named in `units` have them."""
    labeled = dataset.copy()
    for name in units.keys() & labeled.data_vars.keys():
        labeled[name].attrs[UNITS_ATTRIBUTE] = units[name]
    return labeled


def format_with_units(label: str, units: str | None) -> str:
    """Return text such as `stress (MPa)`, or `label` alone if it has no units."""
    return f"{label} ({units})" if units else str(label)
