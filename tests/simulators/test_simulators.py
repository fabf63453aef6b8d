"""A model's output equals that of plain calls, however its simulator is written."""

import functools
import math

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.special
from reference import compute_log_likelihood, sample_quietly, simulate_grouped_data, simulate_line
from scipy import stats

import bmc_pymc as bmc

DATA = simulate_grouped_data(simulate_line, experiments=3, readings=5).iloc[:-2]
GAIN_BY_SHOT = {"s00": 0.7, "s01": 1.1, "s02": 1.6}


def clip_in_place(x, k):
    x *= k
    x[x > 0.9] = 0.9
    return x


def simulate_recurrence(x, k):
    outputs = []
    level = 0.0
    for value in x:
        level = 0.5 * level + np.tanh(k * value)
        outputs.append(level)
    return np.stack(outputs)


def branch_on_parameter(x, k):
    return k * x if k > 1 else x * k**2


def simulate_scaled_line(x, k, factor):
    return factor * k * x


TRACEABLE_SIMULATORS = {
    "where": lambda x, k: np.where(x > 0.5 * k, np.maximum(k * x, 0.8), np.clip(x, 0, k)),
    "special": lambda x, k: scipy.special.erf(k * x) + np.polyval([k, 2, 1], x),
    "mixes rows": lambda x, k: np.cumsum(np.sin(k * x)) / x.sum() + x[0],
    "math on data": lambda x, k: k * np.array([math.sqrt(value) for value in x]),
    "math on a parameter": lambda x, k: math.exp(k) * x,
    "in place": clip_in_place,
    "loop": simulate_recurrence,
    "partial": functools.partial(simulate_scaled_line, factor=2.0),
}
UNTRACEABLE_SIMULATORS = {"branch": branch_on_parameter, "float": lambda x, k: float(k) * x}


def declare_model(simulator, data=DATA, **options):
    params = {"k": bmc.Aleatory(pm.Normal.dist(1, 0.3), 0.3)}
    options = {"experiment": "shot", "noise": 0.5, "centered": True} | options
    return bmc.calibration_model(simulator, data, observed="y", params=params, **options)


def assert_likelihood_matches(model, simulator_by_shot):
    expected = sum(
        stats.norm.logpdf(
            rows.y, simulator_by_shot[shot](rows.x.to_numpy(copy=True), GAIN_BY_SHOT[shot]), 0.5
        ).sum()
        for shot, rows in DATA.groupby("shot")
    )
    assert compute_log_likelihood(model, k=list(GAIN_BY_SHOT.values())) == pytest.approx(
        expected, rel=1e-10
    )


@pytest.mark.parametrize("name", [*TRACEABLE_SIMULATORS, *UNTRACEABLE_SIMULATORS])
def test_model_matches_plain_calls(name):
    simulator = (TRACEABLE_SIMULATORS | UNTRACEABLE_SIMULATORS)[name]
    model = declare_model(simulator)
    assert ("traced into PyTensor" if name in TRACEABLE_SIMULATORS else "black box") in repr(model)
    assert_likelihood_matches(model, dict.fromkeys(GAIN_BY_SHOT, simulator))


def test_black_box_reports_the_trace_failure_reason():
    assert "it branches on a parameter" in repr(declare_model(branch_on_parameter))


def test_pytensor_simulator_matches_its_numpy_equivalent():
    model = declare_model(
        lambda x, k: pt.switch(x > 0.5, pt.exp(k * x), pt.cumsum(x).dimshuffle(0))
    )
    assert "written in PyTensor" in repr(model)
    assert_likelihood_matches(
        model,
        dict.fromkeys(GAIN_BY_SHOT, lambda x, k: np.where(x > 0.5, np.exp(k * x), x.cumsum())),
    )


@pytest.mark.parametrize("third_simulator", [simulate_line, branch_on_parameter])
def test_each_experiment_uses_its_simulator_from_a_dict(third_simulator):
    simulators = {
        "s00": TRACEABLE_SIMULATORS["mixes rows"],
        "s01": TRACEABLE_SIMULATORS["where"],
        "s02": third_simulator,
    }
    assert_likelihood_matches(declare_model(simulators), simulators)


def test_a_dict_must_cover_every_experiment():
    with pytest.raises(ValueError, match="no simulator for experiment 's01', 's02'"):
        declare_model({"s00": simulate_line})


def test_per_row_aleatory_values_require_row_independence():
    with pytest.raises(ValueError, match="does not act row by row"):
        declare_model(TRACEABLE_SIMULATORS["mixes rows"], experiment=None)


def test_vectorized_needs_the_same_outputs_for_all_experiments_at_once():
    with pytest.raises(ValueError, match="other outputs than for one experiment"):
        declare_model(lambda x, k: np.asarray(k) * x.cumsum(), vectorized=True)


def test_a_random_simulator_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="random or keeps a state"):
        declare_model(lambda x, k: k * x + rng.normal(size=len(x)))


def test_simulator_modified_after_declaration_raises():
    factor = [1.0]
    model = bmc.epistemic_model(
        lambda x, k: factor[0] * k * x, DATA, observed="y", priors={"k": pm.Normal.dist()}, noise=1
    )
    factor[0] = 2.0
    with pytest.raises(bmc.SimulatorError, match="no longer matches"):
        sample_quietly(model)
