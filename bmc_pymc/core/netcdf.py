"""Write netCDF files with a checksum, and refuse damaged ones.

The checksum is a trailer after the end of the HDF5 data, which netCDF readers ignore. It covers
every byte and is verified before HDF5 parses any. Unlike an attribute, it is not copied into a file
that xarray writes from modified data, so it cannot become stale.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import xarray as xr

from bmc_pymc.core.files import write_atomically

_TRAILER_PREFIX = b"\nbmc_pymc sha256 "
_TRAILER_SIZE = len(_TRAILER_PREFIX) + 2 * hashlib.sha256().digest_size
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# For each superblock version, the offsets of the address size and of the first address.
_SUPERBLOCK_OFFSETS = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}
# The number of bytes read from the HDF5 superblock. In every version they include its third
# address, which is the end of the file.
_SUPERBLOCK_SIZE = 64
# The number of bytes hashed at a time, which bounds the memory that hashing uses.
_BLOCK_SIZE = 2**20


def write_netcdf(contents: xr.Dataset | xr.DataTree, path: str | os.PathLike[str]) -> None:
    """Replace `path` atomically with `contents` and a checksum."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb+") as file:
        contents.to_netcdf(file, engine="h5netcdf")  # type: ignore[call-overload]
        trailer = _compute_trailer(file, file.seek(0, os.SEEK_END))
        file.write(trailer)


def read_netcdf(
    path: str | os.PathLike[str], find_damage: Callable[[xr.DataTree], str | None]
) -> xr.DataTree:
    """Read a file into memory, or raise a ValueError that names it and its damage.

    `find_damage` is called only for a file without a checksum. It returns a description of any
    contents that an intact file cannot have, or None if there are none.
    """
    with Path(path).expanduser().open("rb") as file:
        try:
            has_checksum = _verify_bytes(file)
            file.seek(0)
            contents = xr.load_datatree(file, engine="h5netcdf")
        except MemoryError:
            raise
        except Exception as error:  # For corrupt metadata, h5py and xarray raise many types.
            raise ValueError(f"{path} is damaged or is not netCDF-4: {error}") from error
    if not has_checksum and (damage := find_damage(contents)):
        raise ValueError(f"{path} is damaged: {damage}")
    return contents


def enable_variable_checksums(tree: xr.DataTree) -> xr.DataTree:
    """Make `tree.to_netcdf` store HDF5's Fletcher-32 checksums for numeric arrays. Return `tree`.

    HDF5 computes them on each write and verifies them on each read, whatever the reader.
    """
    for group in tree.subtree:
        for variable in group.variables.values():
            if variable.dtype.kind in "biuf" and variable.ndim and variable.size:
                variable.encoding.pop("contiguous", None)
                variable.encoding["fletcher32"] = True
    return tree


def _compute_trailer(file: BinaryIO, data_size: int) -> bytes:
    """Return the trailer of the first `data_size` bytes, and leave the file position after them."""
    digest = hashlib.sha256()
    file.seek(0)
    for offset in range(0, data_size, _BLOCK_SIZE):
        digest.update(file.read(min(_BLOCK_SIZE, data_size - offset)))
    return _TRAILER_PREFIX + digest.hexdigest().encode()


def _verify_bytes(file: BinaryIO) -> bool:
    """Return whether the file has a checksum. Raise a ValueError for a wrong checksum or size."""
    file_size = file.seek(0, os.SEEK_END)
    data_size = file.seek(max(0, file_size - _TRAILER_SIZE))
    trailer = file.read()
    if trailer.startswith(_TRAILER_PREFIX):
        if trailer != _compute_trailer(file, data_size):
            raise ValueError("its SHA-256 checksum does not match its contents")
        return True
    data_size = _read_data_size(file)
    if file_size < data_size:
        raise ValueError(f"it is truncated to {file_size:,} of at least {data_size:,} bytes")
    file.seek(data_size)
    # Other writers may pad a file, but by far more than a trailer's size.
    has_short_suffix = 0 < file_size - data_size <= _TRAILER_SIZE
    has_misplaced_trailer = file.read(_TRAILER_SIZE).startswith(_TRAILER_PREFIX)
    if has_short_suffix or has_misplaced_trailer:
        raise ValueError("the checksum at its end is truncated or corrupt")
    return False


def _read_data_size(file: BinaryIO) -> int:
    """Return the end-of-file address that the HDF5 superblock records."""
    file.seek(0)
    superblock = file.read(_SUPERBLOCK_SIZE)
    if len(superblock) < _SUPERBLOCK_SIZE:
        raise ValueError(f"it is truncated to {len(superblock)} bytes")
    version = superblock[len(_HDF5_SIGNATURE)]
    if not superblock.startswith(_HDF5_SIGNATURE) or version not in _SUPERBLOCK_OFFSETS:
        raise ValueError("it does not start with an HDF5 superblock")
    size_offset, address_offset = _SUPERBLOCK_OFFSETS[version]
    address_size = superblock[size_offset]
    start = address_offset + 2 * address_size
    return int.from_bytes(superblock[start : start + address_size], "little")
