"""Models whose simulator calls `solve_ode`, against closed forms and reference posteriors."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from ode_references import DECLARATIONS, compute_quantile_errors
from reference import MAX_STANDARD_ERRORS, assert_same_moments, sample_quietly

import bmc_pymc as bmc
from bmc_pymc.inference.targets.builder import build_target
from bmc_pymc.simulators.ode.op import find_solves

ROW_COUNTS = (5, 3, 7, 5, 1)
RATE_PRIOR = pm.LogNormal.dist(-1, 0.3)
RATE_POPULATION = bmc.Aleatory(pm.Normal.dist(-1, 0.3), pm.HalfNormal.dist(0.2), log=True)


def make_table():
    """Return synthetic experiments on different grids, whose rows are interleaved."""
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(len(ROW_COUNTS)), ROW_COUNTS)
    time = rng.uniform(0, 5, len(subject))
    dose = 1.0 + subject
    y = compute_decay(time, dose, 0.4, 1.0) + rng.normal(0, 0.05, len(time))
    table = pd.DataFrame({"subject": subject, "time": time, "dose": dose, "y": y, "z": y})
    return table.sort_values("time", ignore_index=True)


def compute_decay(time, dose, rate, gain):
    return gain * dose * np.exp(-rate * time)


def solve_decay(time, dose, rate, gain):
    return bmc.solve_ode(lambda t, y: -rate * y, [gain * dose[0]], time)[0]


def solve_forced(time, dose, rate, gain):
    def compute_rate(t, y):
        return gain * np.interp(t, time, dose * time) - np.interp(t, time, dose) * rate * y

    return bmc.solve_ode(compute_rate, [0.0], time)[0]


def solve_dosed(time, dose, rate, gain):
    jumps = (time / 2, np.stack([gain * dose, 0 * dose], axis=1))
    return bmc.solve_ode(lambda t, y: [-rate * y[0], y[0]], [0, 0], time, jumps=jumps)[1]


def solve_two_outputs(time, dose, rate, gain):
    return bmc.solve_ode(lambda t, y: [-rate * y[0], gain * y[0]], [dose[0], 0], time)


def solve_unrecordable(time, dose, rate, gain):
    return bmc.solve_ode(lambda t, y: -rate * float(y[0]), [gain * dose[0]], time)[0]


def declare_model(simulator, observed="y", rate=RATE_POPULATION, **options):
    params = {"rate": rate, "gain": pm.LogNormal.dist(0, 0.2)}
    options = {"noise": bmc.Noise(0.05), "experiment": "subject"} | options
    return bmc.calibration_model(
        simulator, make_table(), observed=observed, params=params, **options
    )


@pytest.mark.parametrize(
    ("simulator", "observed", "batch_count"),
    [
        (solve_decay, "y", 1),
        (solve_forced, "y", 1),
        (solve_two_outputs, ["y", "z"], 1),
        pytest.param(solve_dosed, "y", len(set(ROW_COUNTS)), marks=pytest.mark.broad),
    ],
)
def test_experiments_on_different_grids_are_solved_in_batches(simulator, observed, batch_count):
    model = declare_model(simulator, observed)
    assert "traced" in model.problem.simulator.describe_evaluation()
    rates = np.linspace(0.2, 0.6, len(ROW_COUNTS))
    rates_by_label = dict(zip(model.problem.table.experiments, rates, strict=True))
    (eta,) = model.problem.compute_eta({"rate": rates[None], "gain": np.array([1.3])})
    expected = [
        simulator(rows["time"].to_numpy(), rows["dose"].to_numpy(), rates_by_label[label], 1.3)
        for label, rows in make_table().groupby("subject")
    ]
    np.testing.assert_allclose(np.sort(eta), np.sort(np.hstack(expected).ravel()), rtol=1e-9)

    target = build_target(model, "standardized")
    assert len(find_solves([target.logp_graph])) == batch_count
    assert not target.function.is_compiled
    point = target.layout.pad_points(target.prior_points[:1])
    steps = 1e-6 * np.eye(target.dimension)
    slopes = (target.compute_logp(point + steps) - target.compute_logp(point - steps)) / 2e-6
    np.testing.assert_allclose(target.compute_gradient(point)[0], slopes, rtol=1e-4, atol=1e-3)


def test_an_unrecordable_right_hand_side_makes_a_black_box_and_says_why():
    description = declare_model(solve_unrecordable).problem.simulator.describe_evaluation()
    assert "black box" in description
    assert "the rhs of solve_ode needs t or the state as a plain number" in description


def solve_tiny_decay(time, dose, rate, gain):
    """The state is far below the default `atol`, so the steps are much too long."""
    state = bmc.solve_ode(lambda t, y: -4 * rate * y * (1 + np.cos(9e12 * y)), [1e-12], time)[0]
    return 1e12 * gain * dose * state


@pytest.mark.broad
def test_sample_and_check_report_a_tolerance_that_biases_the_fit():
    model = declare_model(solve_tiny_decay, rate=RATE_PRIOR)
    with pytest.warns(bmc.ConvergenceWarning) as records:
        idata = sample_quietly(model, draws=100, tune=100, chains=2, method="nuts", cores=1)
    assert any("rtol and atol of solve_ode" in str(record.message) for record in records)
    assert not bmc.check(model, idata).set_index("check").loc["ode_tolerance", "passed"]


@pytest.mark.broad
def test_a_hierarchical_fit_and_its_analyses_match_the_closed_form():
    model = declare_model(solve_decay)
    idata = sample_quietly(model)
    exact_model = declare_model(compute_decay)
    exact = sample_quietly(exact_model, 2)
    for name in ("gain", "rate_mu", "rate_sigma"):
        assert_same_moments(idata.posterior[name], exact.posterior[name])
    assert bmc.check(model, idata).set_index("check").loc["ode_tolerance", "passed"]

    def solve_remainder(rate):
        return bmc.solve_ode(lambda t, y: -rate * y, [1.0], [2.0])[0, 0]

    remainders = [
        bmc.propagate(model, idata, function, random_seed=1)
        for function in (solve_remainder, lambda rate: np.exp(-2 * rate))
    ]
    limits = [float(bmc.tolerance_limit(remainder)) for remainder in remainders]
    assert limits[0] == pytest.approx(limits[1], rel=1e-4)


@pytest.mark.broad
@pytest.mark.parametrize("problem_name", ["lynx-hare", "one-compartment"])
def test_the_posteriordb_problems_match_their_reference(problem_name, shared_data_directory):
    idata = sample_quietly(DECLARATIONS[problem_name]())
    assert idata.posterior.attrs["converged"]
    assert np.abs(compute_quantile_errors(problem_name, idata)).max() < MAX_STANDARD_ERRORS
