"""An interrupted checkpoint of format 1 continues from its finished work, for every sampler."""

import lzma
import sqlite3
from contextlib import closing

import pytest
import xarray as xr
from format_1_runs import RUNS
from reference import ROOT, assert_posterior_moments, sample_quietly

from bmc_pymc.inference.driver import SamplerRun


def extract_checkpoint(name, directory):
    path = directory / "run.db"
    archive = ROOT / "tests" / "stored" / f"checkpoint_1_{name}.db.xz"
    path.write_bytes(lzma.decompress(archive.read_bytes()))
    return path


def read_steps(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("SELECT number, arrays FROM steps").fetchall()


@pytest.mark.parametrize("name", RUNS)
def test_migrated_run_reaches_the_exact_posterior_in_fewer_steps(name, tmp_path, monkeypatch):
    model, keywords, exact = RUNS[name]()
    keywords["cores"] = 1
    fresh_keywords = keywords | {"method": name.removesuffix("_hierarchical")}
    sample_quietly(model, checkpoint=tmp_path / "fresh.db", **fresh_keywords)

    monkeypatch.delattr("bmc_pymc.inference.search.multistart.iterate_maxima")
    path = extract_checkpoint(name, tmp_path)
    idata = sample_quietly(model, checkpoint=path, **keywords)
    assert idata.posterior.attrs["method"] == name.removesuffix("_hierarchical")
    assert_posterior_moments(idata, exact)
    assert len(read_steps(path)) < len(read_steps(tmp_path / "fresh.db"))

    monkeypatch.delattr(SamplerRun, "apply_transition")
    repeated = sample_quietly(model, checkpoint=path, **keywords)
    xr.testing.assert_equal(repeated.posterior, idata.posterior)


def test_interrupted_migration_keeps_the_steps_of_format_1(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model, keywords, _ = RUNS["dram"]()
    path = extract_checkpoint("dram", tmp_path)
    steps = read_steps(path)
    monkeypatch.setattr(SamplerRun, "apply_transition", interrupt)
    with pytest.raises(KeyboardInterrupt):
        sample_quietly(model, checkpoint=path, **keywords)
    assert read_steps(path) == steps
