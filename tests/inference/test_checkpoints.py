"""Resuming from a checkpoint, and refusing that of another run. All data are synthetic."""

import multiprocessing
import os
import signal

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from reference import (
    assert_moments,
    sample_quietly,
    simulate_equation_4,
    simulate_grouped_data,
    simulate_line,
)

import bmc_pymc as bmc
from bmc_pymc.inference.checkpoint import file as checkpoint_file

DATA = simulate_equation_4(10, psi=0, sigma=0.1)


class CountingSimulator:
    """A black box that counts its calls, and calls `stop` when that count reaches `stop_index`."""

    def __init__(self, stop_index=None, stop=None):
        self.call_count = 0
        self.stop_index = stop_index
        self.stop = stop

    def __call__(self, x, k):
        self.call_count += 1
        if self.call_count == self.stop_index:
            self.stop()
        return float(k) * x


def declare_model(simulator, data=DATA, prior=None, **options):
    priors = {"k": pm.Uniform.dist(0, 3) if prior is None else prior}
    return bmc.epistemic_model(simulator, data, observed="y", priors=priors, noise=0.1, **options)


def declare_hierarchy(simulator):
    data = simulate_grouped_data(simulate_line, experiments=4)
    priors = {"k": pm.Normal.dist(1, 1)}
    return bmc.aleatory_model(simulator, data, observed="y", priors=priors, experiment="shot")


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("build", "method"),
    [
        (declare_model, "auto"),
        (declare_model, "dram"),
        (declare_model, "smc"),
        (declare_hierarchy, "gibbs"),
    ],
)
def test_resumed_run_equals_an_uninterrupted_one(build, method, tmp_path):
    """The run is interrupted halfway, so the resumed one makes just over half of the calls."""
    options = {"method": method, "cores": 1}
    expected = sample_quietly(build(uninterrupted := CountingSimulator()), **options)
    with pytest.raises(KeyboardInterrupt):
        sample_quietly(
            build(CountingSimulator(uninterrupted.call_count // 2, raise_interrupt)),
            checkpoint=tmp_path / "run",
            **options,
        )
    resumed = sample_quietly(
        build(continued := CountingSimulator()), checkpoint=tmp_path / "run", **options
    )
    assert continued.call_count < 0.53 * uninterrupted.call_count
    xr.testing.assert_equal(resumed.posterior, expected.posterior)


def run_until_killed(path, stop_index):
    # These calls take microseconds, so the default commit interval is longer than the run.
    checkpoint_file.COMMIT_INTERVAL_SECONDS = 0.002
    model = declare_model(
        CountingSimulator(stop_index, lambda: os.kill(os.getpid(), signal.SIGKILL))
    )
    sample_quietly(model, method="dram", draws=3_000, cores=1, checkpoint=path)


@pytest.mark.broad
def test_killed_run_resumes(tmp_path):
    sample_quietly(
        declare_model(uninterrupted := CountingSimulator()), method="dram", draws=3_000, cores=1
    )
    child = multiprocessing.get_context("spawn").Process(
        target=run_until_killed, args=(tmp_path / "run", uninterrupted.call_count // 2)
    )
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    model = declare_model(continued := CountingSimulator())
    idata = sample_quietly(
        model, None, method="dram", draws=3_000, cores=1, checkpoint=tmp_path / "run"
    )
    assert continued.call_count < 0.53 * uninterrupted.call_count
    assert_moments(
        idata.posterior["k"], DATA.x @ DATA.y / (DATA.x @ DATA.x), 0.1 / np.linalg.norm(DATA.x)
    )


def test_finished_nuts_run_is_restored_without_sampling(tmp_path, monkeypatch):
    first = sample_quietly(declare_model(simulate_line), checkpoint=tmp_path / "run")
    monkeypatch.delattr("bmc_pymc.inference.samplers.nuts.run_chains")
    xr.testing.assert_equal(
        sample_quietly(declare_model(simulate_line), checkpoint=tmp_path / "run").posterior,
        first.posterior,
    )


@pytest.mark.parametrize(
    ("changes", "seed", "difference"),
    [
        ({"data": DATA.assign(y=DATA.y + 1e-9)}, 1, "data"),
        ({"prior": pm.Uniform.dist(0, 4)}, 1, "model"),
        ({"simulator": lambda x, k: float(k) * x**1.001}, 1, "model"),
        ({"simulator": lambda x, k: k * x * (1.1 if abs(k - 1) < 0.2 else 1)}, 1, "model"),
        ({"constraint": lambda k: abs(k - 1) > 0.1}, 1, "model"),
        ({}, 2, "random_seed"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(changes, seed, difference, tmp_path):
    sample_quietly(declare_model(CountingSimulator()), checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match=f"differs in its {difference}"):
        sample_quietly(
            declare_model(**{"simulator": CountingSimulator()} | changes),
            seed,
            checkpoint=tmp_path / "run",
        )


def test_foreign_file_is_not_modified(tmp_path):
    (path := tmp_path / "notes.txt").write_text("measurements " * 50)
    with pytest.raises(ValueError, match="not a checkpoint"):
        sample_quietly(declare_model(CountingSimulator()), checkpoint=path)
    assert path.read_text() == "measurements " * 50


@pytest.mark.parametrize(
    ("offsets", "scales", "edit"),
    [(1e6, 1.0, 3.0), (np.tile([1e6, 0], 5), np.tile([1e3, 1e-4], 5), np.tile([0, 3e-4], 5))],
    ids=["sixth digit", "small rows"],
)
def test_edit_that_is_large_only_relative_to_the_noise_is_refused(offsets, scales, edit, tmp_path):
    data = DATA.assign(y=offsets + scales * DATA.y * 10, sd=scales)

    def declare_with_shift(shift):
        return bmc.epistemic_model(
            lambda x, k: offsets + scales * 10 * float(k) * x + shift,
            data,
            observed="y",
            priors={"k": pm.Uniform.dist(0, 3)},
            noise="sd",
        )

    sample_quietly(declare_with_shift(0), checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="differs in its model"):
        sample_quietly(declare_with_shift(edit), checkpoint=tmp_path / "run")
