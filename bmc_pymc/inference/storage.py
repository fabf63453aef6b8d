"""Results as netCDF files."""

import json
import os
from collections.abc import Hashable, Iterator
from contextlib import suppress

import numpy as np
import xarray as xr

from bmc_pymc.core.netcdf import enable_variable_checksums, read_netcdf, write_netcdf
from bmc_pymc.inference.result_tree import to_result_tree
from bmc_pymc.inference.results import THINNED_GROUP
from bmc_pymc.model.fingerprint import FINGERPRINT_ATTRIBUTE

FORMAT = "bmc_pymc_result"
FORMAT_VERSION = 1
# The number of consecutive zeros among continuous draws that indicates a damaged file. Underflow
# gives only isolated zeros, whereas a zeroed 512-byte sector gives 64 in a row.
_MIN_ZEROED_VALUE_COUNT = 8


def save(result: xr.DataTree, path: str | os.PathLike[str]) -> None:
    """Write a result to a netCDF file with a checksum.

    An existing file is replaced atomically, so an interrupted call leaves it intact.

    Parameters
    ----------
    result : xarray.DataTree
        A result of `sample`, `predict` or `propagate`.
    path : path-like
        The file to write.

    Raises
    ------
    TypeError
        If `result` is not a DataTree.

    See Also
    --------
    load : Read the file.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     rate = pm.Gamma("rate", 3, 2)
    >>> bmc.save(bmc.sample(model, random_seed=1, progressbar=False), "fit.nc")
    """
    if not isinstance(result, xr.DataTree):
        raise TypeError(f"save takes a result, which is a DataTree, not {type(result).__name__}")
    write_netcdf(result, path)


def load(path: str | os.PathLike[str]) -> xr.DataTree:
    """Read a saved result into memory.

    The file does not contain the model. To predict from the result or to check it, declare the
    same model again.

    Parameters
    ----------
    path : path-like
        A file that `save` or `DataTree.to_netcdf` wrote.

    Returns
    -------
    xarray.DataTree
        The result.

    Raises
    ------
    ValueError
        If the file is damaged, or has a newer format. The message names the cause.

    See Also
    --------
    save : Write the file.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     rate = pm.Gamma("rate", 3, 2)
    >>> bmc.save(bmc.sample(model, random_seed=1, progressbar=False), "fit.nc")
    >>> list(bmc.load("fit.nc").posterior.data_vars)
    ['rate']
    """
    result = read_netcdf(path, _find_zeroed_block)
    if (version := _get_format_version(result)) > FORMAT_VERSION:
        raise ValueError(f"{path} is in format {version}, which needs a newer bmc_pymc")
    if "posterior" in result.children:
        result = to_result_tree(result)
    return enable_variable_checksums(result)


def _get_format_version(result: xr.DataTree) -> int:
    return max(group.attrs.get(FORMAT, 0) for group in result.subtree)


def _find_zeroed_block(result: xr.DataTree) -> str | None:
    """Describe a block of zeros among continuous draws, in a file that has no checksum."""
    if _get_format_version(result) > FORMAT_VERSION:
        return None
    for label, draws in _iterate_continuous_draws(result):
        # A component that is zero in every draw is structural, or was assigned.
        is_random = (draws != 0).any(set(draws.dims) & {"chain", "draw"})
        values = draws.values[is_random.set_dims(draws.sizes).values]
        zero_count = np.diff(np.flatnonzero(values), prepend=-1, append=values.size).max() - 1
        if zero_count >= _MIN_ZEROED_VALUE_COUNT:
            return (
                f"{label} has {zero_count:,} consecutive values of exactly 0. If they are "
                "intended, read the file with xarray.load_datatree and write it with bmc.save"
            )
    return None


def _iterate_continuous_draws(result: xr.DataTree) -> Iterator[tuple[str, xr.Variable]]:
    """Yield the path and values of each array that cannot validly hold a run of zeros.

    Those are continuous parameters and statistics, and the draw numbers, but not deterministics.
    """
    posterior = result.children.get("posterior", xr.DataTree())
    parameter_names: list[Hashable] = []
    # An invalid fingerprint is refused when the result is used with a model.
    with suppress(KeyError, ValueError):
        parameter_names += json.loads(posterior.attrs[FINGERPRINT_ATTRIBUTE])["values"]
        for name in posterior.data_vars:
            if f"{name}_new" in posterior:
                parameter_names += [name, f"{name}_new"]
    names_by_group: dict[str, list[Hashable]] = {
        "posterior": parameter_names,
        THINNED_GROUP: parameter_names,
        "sample_stats": ["lp", "energy", "step_size"],
    }
    for group_name, group in result.children.items():
        for name, variable in group.variables.items():
            is_listed = name in names_by_group.get(group_name, ())
            is_continuous = is_listed and variable.dtype.kind == "f"
            if is_continuous or (name == "draw" and name in group.coords):
                yield f"{group_name}/{name}", variable
