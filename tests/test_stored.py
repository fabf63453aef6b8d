"""Files of every released format load. Never regenerate the fixtures in `stored/`."""

import shutil
import subprocess
import sys

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from reference import ROOT, assert_moments, sample_quietly, simulate_line

import bmc_pymc as bmc

STORED_DIRECTORY = ROOT / "tests" / "stored"
DATA = {"shot": list("aabbcc"), "x": [1.0, 2, 1, 3, 2, 4], "y": [1.1, 2.4, 0.8, 2.6, 2.1, 3.9]}


def declare_model(simulator=simulate_line, data=DATA, mu=1.0, **options):
    """With the default arguments, return the model of `result_1.nc`."""
    params = {"k": bmc.Aleatory(pm.Normal.dist(mu, 1), log=True)}
    options = {"discrepancy": bmc.Discrepancy("x", 0.05, 1.0), "noise": 0.1} | options
    return bmc.calibration_model(
        simulator, data, observed="y", experiment="shot", params=params, **options
    )


def declare_black_box_model():
    """Return the model of `checkpoint_1.db` and `checkpoint_2.db`."""
    priors = {"k": pm.Uniform.dist(0, 3)}
    return bmc.epistemic_model(
        lambda x, k: float(k) * x, DATA, observed="y", priors=priors, noise=0.3
    )


def run_stored_design(simulator, store, **options):
    """Run or resume the design of `store_1.db` and `store_2.db`."""
    options |= {"x": {"x": [1.0, 2.0]}, "random_seed": 1, "progressbar": False}
    return bmc.run_design(simulator, {"k": (0, 1)}, 5, store=store, **options)


@pytest.fixture(scope="module")
def stored_result():
    return bmc.load(STORED_DIRECTORY / "result_1.nc")


def test_a_loaded_result_gives_the_same_predictions_in_a_new_process(stored_result, tmp_path):
    bmc.save(stored_result, tmp_path / "fit.nc")
    script = (
        "import sys, bmc_pymc as bmc, test_stored;"
        "model, idata = test_stored.declare_model(), bmc.load(sys.argv[1] + '/fit.nc');"
        "bmc.report(model, idata, sys.argv[1] + '/report.html');"
        "bmc.save(bmc.predict(model, idata, random_seed=1), sys.argv[1] + '/predicted.nc')"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT / "tests", check=True)
    expected = bmc.predict(declare_model(), stored_result, random_seed=1).predictions
    xr.testing.assert_allclose(bmc.load(tmp_path / "predicted.nc").predictions, expected)
    np.testing.assert_allclose(expected["y"].mean(expected["y"].dims[:-1]), DATA["y"], atol=0.2)
    # "hidden_aleatory" names one of the checks of `bmc.check`, so the report includes the checks.
    assert "hidden_aleatory" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"simulator": lambda x, k: k * x**1.01}, "simulator"),
        ({"data": DATA | {"y": [1.2, *DATA["y"][1:]]}}, "data"),
        ({"noise": 0.11}, "noise"),
        ({"discrepancy": None}, "discrepancy"),
        ({"mu": 0.5}, "priors"),
        ({"noise": None}, "has no 'sigma'"),
    ],
)
def test_a_result_of_another_model_is_refused(stored_result, changes, message, tmp_path):
    model = declare_model(**changes)
    for analyze_fit in (
        bmc.predict,
        bmc.check,
        lambda *fit: bmc.report(*fit, tmp_path / "report.html"),
    ):
        with pytest.raises(ValueError, match=message):
            analyze_fit(model, stored_result.isel(draw=slice(None, None, 2)))


def test_a_failed_save_preserves_the_existing_file(stored_result, tmp_path):
    bmc.save(stored_result, path := tmp_path / "fit.nc")
    with pytest.raises(TypeError):
        bmc.save(xr.DataTree(xr.Dataset(attrs={"unstorable": {}})), path)
    xr.testing.assert_identical(bmc.load(path), stored_result)
    assert list(tmp_path.iterdir()) == [path]


def test_a_newer_format_is_refused(stored_result, tmp_path):
    newer_result = stored_result.copy()
    newer_result.posterior.attrs = {"bmc_pymc_result": 2}
    bmc.save(newer_result, tmp_path / "fit.nc")
    with pytest.raises(ValueError, match="needs a newer"):
        bmc.load(tmp_path / "fit.nc")


@pytest.mark.parametrize("name", ["store_1.db", "store_2.db"])
def test_complete_store_is_read_without_being_modified(name, tmp_path):
    path = shutil.copy(STORED_DIRECTORY / name, tmp_path)
    # This simulator raises, so any run that is executed again would have NaN outputs.
    runs = run_stored_design(lambda x, k: 1 / 0, path, verify_simulator=False)
    np.testing.assert_allclose(runs["outputs"], runs["inputs"].values * [1, 2])
    xr.testing.assert_identical(run_stored_design(simulate_line, path), runs)
    assert (tmp_path / name).read_bytes() == (STORED_DIRECTORY / name).read_bytes()


@pytest.mark.parametrize("name", ["checkpoint_1.db", "checkpoint_2.db"])
def test_checkpoint_is_resumed_without_repeating_the_mode_search(name, tmp_path, monkeypatch):
    monkeypatch.delattr("bmc_pymc.inference.search.multistart.iterate_maxima")
    idata = sample_quietly(
        declare_black_box_model(), checkpoint=shutil.copy(STORED_DIRECTORY / name, tmp_path)
    )
    x, y = np.array(DATA["x"]), np.array(DATA["y"])
    assert_moments(idata.posterior["k"], x @ y / (x @ x), 0.3 / np.sqrt(x @ x))
