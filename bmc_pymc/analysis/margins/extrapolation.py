"""The coordinates that mark the draws of a result in which an emulator extrapolated.

xarray keeps coordinates through selection, arithmetic and saving, so the summaries can treat these
draws as unknown even when they have only the stored values.

xarray also keeps the mask of each row through operations that mix rows, such as `diff` and
`cumsum`, after which that mask is wrong. A row therefore uses its own mask only while its values
match their checksum. Otherwise it uses the union of the masks of all rows.
"""

import zlib

import numpy as np
import xarray as xr

from bmc_pymc.emulation.extrapolation_log import ExtrapolationLog

EXTRAPOLATED = "emulator_extrapolated"
# The union over rows. It remains after a reduction over rows, or arithmetic between rows.
ANY_ROW_EXTRAPOLATED = "emulator_extrapolated_any"
# The union over rows and aleatory draws. It remains after a reduction over `aleatory_draw`.
ANY_RUN_EXTRAPOLATED = "emulator_extrapolated_any_run"
# For each row, the checksums of its values in every variable, separated by spaces.
ROW_CHECKSUMS = "emulator_row_checksums"
EXTRAPOLATION_COORDINATES = (
    EXTRAPOLATED,
    ANY_ROW_EXTRAPOLATED,
    ANY_RUN_EXTRAPOLATED,
    ROW_CHECKSUMS,
)

_SAMPLE_DIMS = ("chain", "draw", "aleatory_draw")
_ADVICE_ATTRIBUTE = "advice"
_DEFAULT_ADVICE = "Run the simulator over a wider range of its inputs"
_CHANGED_VALUES_NOTE = (
    ". The values were changed after predict, so a draw that is extrapolated in any row counts as "
    "extrapolated in all rows; predict only the rows that this quantity needs"
)


def mark_extrapolated(dataset: xr.Dataset, mask: xr.Variable, log: ExtrapolationLog) -> xr.Dataset:
    """Return `dataset` with `mask` and its unions as coordinates that carry the advice of `log`."""
    masks = {EXTRAPOLATED: mask}
    if "obs" in mask.dims:
        masks[ANY_ROW_EXTRAPOLATED] = mask.any("obs")
    if "aleatory_draw" in mask.dims:
        masks[ANY_RUN_EXTRAPOLATED] = mask.any({"aleatory_draw", "obs"} & set(mask.dims))
    attrs = {_ADVICE_ATTRIBUTE: log.format_advice()} if log else {}
    marked = dataset.assign_coords(
        {name: (variable.dims, variable.values, attrs) for name, variable in masks.items()}
    )
    if "obs" not in mask.dims or not mask.values.any():
        return marked
    checksums = [_compute_checksums(array) for array in dataset.data_vars.values()]
    by_row = [" ".join(row_checksums) for row_checksums in zip(*checksums, strict=True)]
    return marked.assign_coords({ROW_CHECKSUMS: ("obs", by_row)})


def split_extrapolated(array: xr.DataArray) -> tuple[xr.DataArray, np.ndarray | None, str]:
    """Return `array` without the extrapolation coordinates, its mask, and the advice.

    `array` has the dimensions (chain, draw, aleatory_draw, ...), and the mask has its shape. The
    mask is None if no value is marked.
    """
    unmarked = array.drop_vars(EXTRAPOLATION_COORDINATES, errors="ignore")
    candidates = [ANY_ROW_EXTRAPOLATED, EXTRAPOLATED]
    if "aleatory_draw" not in array.coords:
        candidates.append(ANY_RUN_EXTRAPOLATED)
    name = next((name for name in candidates if name in array.coords), None)
    # A dataset's coordinates reach all its variables, but the discrepancy is not emulated.
    if name is None or array.name == "delta" or not array[name].values.any():
        return unmarked, None, ""

    advice = array[name].attrs.get(_ADVICE_ATTRIBUTE, _DEFAULT_ADVICE)
    mask = _broadcast_mask(array, name)
    if name == ANY_ROW_EXTRAPOLATED and EXTRAPOLATED in array.coords:
        row_mask = _broadcast_mask(array, EXTRAPOLATED)
        mask = np.where(_find_unchanged_outputs(array), row_mask, mask)
        if (mask != row_mask).any():
            advice += _CHANGED_VALUES_NOTE
    return unmarked, mask if mask.any() else None, advice


def _broadcast_mask(array: xr.DataArray, name: str) -> np.ndarray:
    """Return the coordinate `name` as booleans with the shape of `array`."""
    return array[name].variable.set_dims(dict(array.sizes)).values.astype(bool)


def _compute_checksums(array: xr.DataArray) -> list[str]:
    """Return a checksum of all the draws of each output, with the outputs in C order."""
    sample_dims = [dim for dim in _SAMPLE_DIMS if dim in array.dims]
    values = array.transpose(..., *sample_dims).values
    output_shape = values.shape[: values.ndim - len(sample_dims)]
    return [f"{zlib.crc32(values[index].tobytes()):08x}" for index in np.ndindex(output_shape)]


def _find_unchanged_outputs(array: xr.DataArray) -> np.ndarray:
    """Return, over the output dimensions, whether the draws are those that `predict` returned."""
    output_sizes = {dim: size for dim, size in array.sizes.items() if dim not in _SAMPLE_DIMS}
    output_shape = tuple(output_sizes.values())
    stored = array.coords.get(ROW_CHECKSUMS)
    if stored is None or not set(stored.dims) <= set(output_sizes):
        return np.zeros(output_shape, dtype=bool)
    expected = stored.variable.set_dims(output_sizes).values.ravel()
    is_unchanged = [
        checksum in str(row_checksums).split()
        for checksum, row_checksums in zip(_compute_checksums(array), expected, strict=True)
    ]
    return np.reshape(is_unchanged, output_shape)
