"""Loading a damaged file raises an error that names it, and a killed save leaves no files."""

import os
import shutil
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest
import xarray as xr
from reference import ROOT

import bmc_pymc as bmc
from bmc_pymc.core import files

STORED_DIRECTORY = ROOT / "tests" / "stored"
LOAD_AND_SAVE_BY_FILE = {
    "result_1.nc": (bmc.load, bmc.save),
    "emulator_1_processes.nc": (bmc.Emulator.load, bmc.Emulator.save),
    "emulator_1_networks.nc": (bmc.Emulator.load, bmc.Emulator.save),
}


def overwrite_with_zeros(path, variable, start, count):
    """Overwrite `count` float64 values of `variable` with zeros, bypassing the HDF5 library."""
    with h5py.File(path) as file:
        dataset = file[variable].id
        offset = dataset.get_offset() or dataset.get_chunk_info(0).byte_offset
    with path.open("rb+") as file:
        file.seek(offset + 8 * start)
        file.write(bytes(8 * count))


@pytest.mark.parametrize("name", LOAD_AND_SAVE_BY_FILE)
def test_any_damage_to_a_saved_file_is_refused(name, tmp_path):
    load, save = LOAD_AND_SAVE_BY_FILE[name]
    path = tmp_path / "saved.nc"
    save(load(STORED_DIRECTORY / name), path)
    load(path)
    intact = path.read_bytes()
    size = len(intact)
    variants = [intact[:length] for length in (0, 9, size // 2, size - 4096, size - 50, size - 1)]
    variants.append(intact + b"appended")
    for offset in [*range(0, size, 997), *range(size - 100, size)]:
        with_flipped_bit = intact[:offset] + bytes([intact[offset] ^ 1]) + intact[offset + 1 :]
        with_zeroed_block = intact[:offset] + bytes(4096) + intact[offset + 4096 :]
        variants += [with_flipped_bit, with_zeroed_block[:size]]
    message_pattern = r"saved\.nc is damaged.*(checksum|truncated|HDF5 superblock)"
    for damaged in variants:
        if damaged != intact:
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=message_pattern):
                load(path)


@pytest.mark.parametrize("name", LOAD_AND_SAVE_BY_FILE)
def test_truncated_file_without_a_checksum_is_refused(name, tmp_path):
    path = tmp_path / name
    path.write_bytes((STORED_DIRECTORY / name).read_bytes()[:-50])
    load, _ = LOAD_AND_SAVE_BY_FILE[name]
    with pytest.raises(ValueError, match=f"{name} is damaged.*truncated"):
        load(path)


@pytest.mark.parametrize(
    ("name", "variable", "start", "cause"),
    [
        ("result_1.nc", "posterior/k_mu", 100, "k_mu has 16 consecutive values of exactly 0"),
        ("result_1.nc", "posterior/k", 1_000, "k has 16 consecutive values of exactly 0"),
        ("emulator_1_processes.nc", "parts", 0, "headers in 'parts' do not match"),
        ("emulator_1_processes.nc", "parts", 30, "predictions at the training runs"),
    ],
)
def test_zeroed_block_without_a_checksum_is_refused(name, variable, start, cause, tmp_path):
    path = tmp_path / name
    shutil.copyfile(STORED_DIRECTORY / name, path)
    overwrite_with_zeros(path, variable, start, 16)
    load, _ = LOAD_AND_SAVE_BY_FILE[name]
    with pytest.raises(ValueError, match=f"{name} is damaged.*{cause}"):
        load(path)


def test_to_netcdf_stores_checksums_of_the_arrays(tmp_path):
    path = tmp_path / "fit.nc"
    bmc.load(STORED_DIRECTORY / "result_1.nc").to_netcdf(path)
    overwrite_with_zeros(path, "observed_data/y", 2, 1)
    with pytest.raises(ValueError, match=r"fit\.nc is damaged"):
        bmc.load(path)


def test_modified_result_is_not_refused(tmp_path):
    path = tmp_path / "fit.nc"
    bmc.save(bmc.load(STORED_DIRECTORY / "result_1.nc"), path)
    result = bmc.load(path)
    assert xr.load_datatree(path).identical(result)
    result.posterior["k_mu"].values[:] += 1
    result.posterior["excess"] = (result.posterior["k_new"] - 2).clip(0)
    result.posterior["k"].values[..., 0] = 0
    result.constant_data["energy"] = xr.DataArray(np.append(np.zeros(20), 1.0), dims="step")
    result.posterior.attrs["note"] = "shifted"
    for selection in ({}, {"draw": slice(50)}, {"chain": 0, "draw": 0}, {"draw": slice(0)}):
        modified = result.isel(selection)
        modified.to_netcdf(path)
        xr.testing.assert_identical(bmc.load(path), modified)

    bmc.save(result, path)
    xr.Dataset({"load": 1.0}).to_netcdf(path, mode="a", group="notes")
    assert bmc.load(path)["notes/load"] == 1


def test_missing_file_is_not_reported_as_damaged(tmp_path):
    with pytest.raises(FileNotFoundError):
        bmc.load(tmp_path / "absent.nc")


KILLED_WRITER_SOURCE = """
import os, runpy, signal, sys
if sys.argv[3] == "named":
    vars(os).pop("O_TMPFILE", None)
with runpy.run_path(sys.argv[1])["write_atomically"](sys.argv[2]) as temporary_path:
    temporary_path.write_text("partial")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("temporary_file_kind", ["anonymous", "named"])
def test_killed_writer_leaves_the_old_file_and_no_other(temporary_file_kind, tmp_path):
    path = tmp_path / "report.html"
    path.write_text("old")
    command = [
        sys.executable,
        "-c",
        KILLED_WRITER_SOURCE,
        files.__file__,
        path,
        temporary_file_kind,
    ]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert path.read_text() == "old"
    if temporary_file_kind == "anonymous" and hasattr(os, "O_TMPFILE"):
        assert list(tmp_path.iterdir()) == [path]
    with files.write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


def test_cleanup_keeps_the_temporary_file_of_a_running_writer(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    path = tmp_path / "fit.nc"
    with files.write_atomically(path) as temporary_path:
        temporary_path.write_text("outer")
        bmc.save(xr.DataTree(xr.Dataset({"x": ("row", np.ones(3))})), path)
        assert bmc.load(path)["x"].sum() == 3
    assert path.read_text() == "outer"
