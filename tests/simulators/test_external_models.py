"""`ExternalSimulator` in the factories, `sample`, `run_design` and `propagate`."""

import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import arviz as az
import distributed
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from external_programs import create_script_simulator, temporary_root  # noqa: F401
from reference import MAX_STANDARD_ERRORS
from scipy import stats

import bmc_pymc as bmc

# Synthetic readings of the line y = slope * x.
DATA = pd.DataFrame({"x": [1.0, 2.0, 3.0], "y": [2.1, 3.9, 6.0]})
NOISE_SD = 0.1
PRIORS = {"slope": pm.Uniform.dist(1, 3)}
# The program fails above this slope, which cuts off half of the posterior.
MAX_SLOPE = 1.99
LINE_SOURCE = "{% for value in x %}echo {{ slope * value }}\n{% endfor %}"
FAILING_SOURCE = f"{{% if slope > {MAX_SLOPE} %}}echo diverged >&2; exit 1\n{{% endif %}}"
SHORT_RUN = {"draws": 20, "tune": 20, "chains": 1, "progressbar": False, "random_seed": 1}
ignore_convergence = pytest.mark.filterwarnings("ignore::bmc_pymc.ConvergenceWarning")


def declare_model(simulator, data=DATA):
    return bmc.epistemic_model(simulator, data, observed="y", priors=PRIORS, noise=NOISE_SD)


def create_project_simulator(directory_name):
    """Return a simulator whose program and template are in one directory."""
    directory = Path(directory_name)
    if not directory.exists():
        directory.mkdir()
        (directory / "job").write_text(LINE_SOURCE)
        (directory / "solver").write_text('#!/bin/sh\n. "./$1"')
        (directory / "solver").chmod(0o755)
    return bmc.ExternalSimulator(
        [directory / "solver", "job"],
        {"job": directory / "job"},
        lambda path: np.loadtxt(path / "stdout"),
    )


def edit_template(directory_name):
    """Edit the project's template, and return a new simulator that uses it.

    The output changes only at a slope of exactly 2, which no run uses. The edit is therefore
    detectable from the template's hash, but not by repeating a stored run.
    """
    Path(directory_name, "job").write_text("{% if slope == 2 %}echo 0{% endif %}" + LINE_SOURCE)
    return create_project_simulator(directory_name)


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (bmc.epistemic_model, {"priors": PRIORS}),
        (bmc.kennedy_ohagan_model, {"priors": PRIORS}),
        (bmc.calibration_model, {"params": {"slope": bmc.Aleatory(mu=PRIORS["slope"], sigma=0.1)}}),
        (bmc.aleatory_model, {"priors": PRIORS}),
    ],
)
def test_factory_runs_the_program_on_plain_values_only(factory, options, tmp_path):
    log_path = tmp_path / "log"
    source = f"echo {{{{ slope }}}} {{{{ x | join(' ') }}}} >> {log_path}\n{LINE_SOURCE}"
    model = factory(create_script_simulator(source), DATA, observed="y", noise=NOISE_SD, **options)
    assert "it runs an external program" in str(model)
    for line in log_path.read_text().splitlines():
        slope, *columns = map(float, line.split())
        assert np.isfinite(slope)
        assert set(columns) <= set(DATA["x"])


def test_undefined_variable_is_refused_at_declaration():
    simulator = create_script_simulator(LINE_SOURCE + "# {{ slpoe }}")
    with pytest.raises(ValueError, match="nothing supplies 'slpoe'"):
        declare_model(simulator)
    with pytest.raises(ValueError, match="nothing supplies 'slpoe'"):
        bmc.run_design(simulator, {"slope": (1, 3)}, 2, x={"x": [1.0]})


def test_program_that_always_fails_is_refused_with_its_stderr():
    simulator = create_script_simulator("echo no license >&2; exit 1\n" + LINE_SOURCE)
    with pytest.raises(ValueError, match=r"(?s)exited with status 1.*no license"):
        declare_model(simulator)


def test_text_columns_stay_text(tmp_path):
    log_path = tmp_path / "log"
    source = f"echo {{{{ code | join(' ') }}}} {{{{ mode[0] }}}} >> {log_path}\n{LINE_SOURCE}"
    data = DATA.assign(code=["007", "1e3", "2"], mode="on")
    declare_model(create_script_simulator(source), data)
    assert set(log_path.read_text().splitlines()) == {"007 1e3 2 on"}


def test_python_keyword_can_name_a_parameter():
    simulator = create_script_simulator(LINE_SOURCE.replace("slope", "yield"))
    bmc.epistemic_model(simulator, DATA, observed="y", priors={"yield": PRIORS["slope"]})
    runs = bmc.run_design(simulator, {"yield": (1, 3)}, 2, x={"x": [1.0]}, progressbar=False)
    np.testing.assert_array_equal(runs["outputs"], runs["inputs"])


@pytest.mark.broad
@ignore_convergence
@pytest.mark.filterwarnings("error:sampling continues in one process")
def test_failed_runs_in_workers_truncate_the_posterior():
    simulator = create_script_simulator(FAILING_SOURCE + LINE_SOURCE)
    model = declare_model(lambda x, slope: simulator(x=x, slope=slope))
    with ProcessPoolExecutor(2) as pool:
        options = SHORT_RUN | {"draws": 200, "tune": 100, "chains": 2}
        idata = bmc.sample(model, executor=pool, **options)
    sd = NOISE_SD / np.linalg.norm(DATA["x"])
    mean = DATA["x"] @ DATA["y"] / (DATA["x"] @ DATA["x"])
    expected = stats.truncnorm(-np.inf, (MAX_SLOPE - mean) / sd, mean, sd)
    slopes = idata.posterior["slope"]
    assert slopes.max() <= MAX_SLOPE
    standard_error = az.mcse(idata)["slope"].item()
    assert abs(slopes.mean() - expected.mean()) < MAX_STANDARD_ERRORS * standard_error
    assert any(simulator.failure_directory.iterdir())


@pytest.mark.parametrize(
    "executor_name",
    [
        "none",
        "threads",
        *(pytest.param(name, marks=pytest.mark.broad) for name in ("pool", "dask")),
    ],
)
def test_design_has_exact_outputs_and_failure_reasons_on_each_executor(executor_name):
    simulator = create_script_simulator(FAILING_SOURCE + LINE_SOURCE)
    with ExitStack() as stack:
        executor = None
        if executor_name == "dask":
            cluster = distributed.LocalCluster(
                n_workers=1,
                threads_per_worker=2,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            )
            client = distributed.Client(stack.enter_context(cluster), set_as_default=False)
            executor = stack.enter_context(client).get_executor()
        elif executor_name != "none":
            pool_type = ThreadPoolExecutor if executor_name == "threads" else ProcessPoolExecutor
            executor = stack.enter_context(pool_type(2))
        with pytest.warns(UserWarning, match="runs failed"):
            runs = bmc.run_design(
                simulator, {"slope": (1, 3)}, 8, x={"x": DATA["x"]}, executor=executor
            )
    slopes = runs["inputs"].values
    expected = np.where(slopes > MAX_SLOPE, np.nan, slopes * DATA["x"].values)
    np.testing.assert_array_equal(runs["outputs"], expected)
    for reason in runs["reason"].values[runs["failed"]]:
        assert reason.startswith("sh exited with status 1")
        assert reason.endswith("diverged")


def test_store_accepts_a_moved_project_and_refuses_an_edited_template():
    run_design = partial(
        bmc.run_design, ranges={"slope": (1, 3)}, n=3, x={"x": DATA["x"]}, store="runs.db"
    )
    runs = run_design(create_project_simulator("project"))
    shutil.move("project", "moved")
    assert run_design(create_project_simulator("moved")).equals(runs)
    edited = edit_template("moved")
    with pytest.raises(ValueError, match="another command or other templates"):
        run_design(edited)
    assert run_design(edited, verify_simulator=False).equals(runs)


def test_store_of_failed_runs_accepts_the_corrected_template():
    run_design = partial(
        bmc.run_design, ranges={"slope": (1, 3)}, n=2, x={"x": DATA["x"]}, store="runs.db"
    )
    with pytest.raises(bmc.SimulatorError, match="all 2 runs failed"):
        run_design(create_script_simulator("exit 1\n" + LINE_SOURCE))
    runs = run_design(create_script_simulator(LINE_SOURCE))
    assert run_design(create_script_simulator(LINE_SOURCE)).equals(runs)


@pytest.mark.broad
@ignore_convergence
def test_checkpoint_and_result_accept_a_moved_project_and_refuse_an_edited_template():
    sample = partial(bmc.sample, checkpoint="fit.db", cores=1, **SHORT_RUN)
    idata = sample(declare_model(create_project_simulator("project")))
    shutil.move("project", "moved")
    moved_model = declare_model(create_project_simulator("moved"))
    assert sample(moved_model).posterior["slope"].equals(idata.posterior["slope"])
    bmc.predict(moved_model, idata, draws=2)
    edited_model = declare_model(edit_template("moved"))
    with pytest.raises(ValueError, match="differs in its model"):
        sample(edited_model)
    with pytest.raises(ValueError, match="command or templates differ"):
        bmc.predict(edited_model, idata, draws=2)


@pytest.mark.broad
@ignore_convergence
def test_propagate_records_failed_runs():
    model = declare_model(lambda x, slope: slope * x)
    idata = bmc.sample(model, **SHORT_RUN)
    simulator = create_script_simulator(FAILING_SOURCE + "echo {{ slope * load }}")
    with pytest.warns(UserWarning, match="(?s)runs failed.*diverged"):
        result = bmc.propagate(model, idata, simulator, params={"load": 3.0}, draws=20)
    slopes = idata.posterior["slope"].values
    expected = np.where(slopes > MAX_SLOPE, np.nan, 3 * slopes)
    np.testing.assert_array_equal(result.predictions["output"], expected)
