"""Points in a gap of a synthetic design count as extrapolated, and have a larger error sd.

A gap is a region inside the training ranges without a successful run. Ordinary designs have none.
"""

from itertools import product

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
from scipy.stats import qmc

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.emulation.extrapolation_log import ExtrapolationLog, capture_extrapolation
from bmc_pymc.emulation.region import TrainingRegion

FIT_OPTIONS = {"random_seed": 1, "progressbar": False}
SPLIT_LOADS = np.append(np.linspace(0, 2, 20), np.linspace(8, 10, 20))
pytestmark = pytest.mark.filterwarnings("ignore:the emulator extrapolates")


def simulate_resonance(load):
    return load + 8 * np.exp(-(((load - 5) / 0.7) ** 2))


def find_extrapolated_points(runs, points):
    names = [f"x{index}" for index in range(runs.shape[1])]
    region = TrainingRegion.from_runs(runs)
    return ExtrapolationLog().record_points(region, names, np.array(points)).tolist()


@pytest.fixture(scope="module")
def split_emulator():
    return bmc.Emulator.fit({"load": SPLIT_LOADS}, simulate_resonance(SPLIT_LOADS), **FIT_OPTIONS)


@pytest.fixture(scope="module")
def emulator_with_failures():
    """Every run with a load from 6 to 7 failed."""
    scaled_runs = qmc.LatinHypercube(2, rng=1).random(100)
    inputs = pd.DataFrame({"gain": 0.5 + scaled_runs[:, 0], "load": 10 * scaled_runs[:, 1]})
    outputs = (inputs.gain * inputs.load).mask(inputs.load.between(6, 7))
    with pytest.warns(UserWarning, match="10 of 100 runs"):
        return bmc.Emulator.fit(inputs, outputs, tolerance=1e-3, **FIT_OPTIONS)


def test_intervals_cover_a_resonance_inside_a_gap(split_emulator):
    with pytest.warns(UserWarning, match="1 of 3 rows lie in a gap"):
        predicted = split_emulator.predict({"load": [1.0, 5.0, 9.0]})
    assert abs(predicted["mean"][1] - simulate_resonance(5.0)) < 1.96 * predicted["sd"][1]
    assert predicted["sd"][[0, 2]].max() < 1e-3


def test_a_point_in_a_gap_is_logged_with_the_range_to_run(split_emulator):
    with capture_extrapolation() as log:
        split_emulator.predict({"load": [1.0, 4.0, 5.0]})
    assert "'load' over the range 4 to 5" in log.format_advice()


def test_loads_of_the_failed_interval_are_extrapolated_at_any_gain(emulator_with_failures):
    emulator = emulator_with_failures
    for load, expected in ((6.2, True), (6.5, True), (6.8, True), (3.0, False), (9.0, False)):
        points = np.column_stack([np.linspace(0.6, 1.4, 50), np.full(50, load)])
        is_extrapolated = ExtrapolationLog().record_points(emulator.region, emulator.inputs, points)
        assert (is_extrapolated == expected).all()
        sd = emulator.predict(pd.DataFrame(points, columns=emulator.inputs))["sd"]
        assert ((sd > 0.05) == expected).all()


def test_gaps_count_only_if_their_inputs_are_known(emulator_with_failures):
    compute_factor = emulator_with_failures.compute_extrapolation_factor
    failed_run = emulator_with_failures.region.failed[:1]
    assert compute_factor(failed_run, ["gain", "load"]) >= 1
    assert compute_factor(failed_run, ["gain"]) == 0
    assert compute_factor(np.array([[1.0, 6.5]]), ["load"]) > 0


def test_graph_has_the_same_sd_in_a_gap_and_a_finite_gradient(emulator_with_failures):
    point = pt.dvector()
    sd = emulator_with_failures.graph(gain=point[0], load=point[1])[1]
    for value in (np.array([1.0, 6.5]), emulator_with_failures.region.failed[0]):
        actual, gradient = evaluate_graphs([sd, pt.grad(sd, point)], {point: value})
        expected = emulator_with_failures.predict({"gain": value[0], "load": value[1]})["sd"]
        assert actual == pytest.approx(expected.item())
        assert np.isfinite(gradient).all()


def test_points_nearest_an_isolated_failed_run_are_in_a_gap():
    runs = np.delete(np.arange(11.0), 5)[:, None]
    region = TrainingRegion(runs, np.array([False]), np.array([[5.0]]))
    is_in_gap = region.find_in_gaps(np.array([[4.4], [4.6], [5.4], [5.6]]))
    assert is_in_gap.tolist() == [False, True, True, False]


def test_a_hole_that_the_runs_surround_is_detected():
    runs = qmc.LatinHypercube(2, rng=0).random(400)
    runs = runs[np.linalg.norm(runs - 0.5, axis=1) > 0.3]
    assert find_extrapolated_points(runs, [[0.5, 0.5], [0.5, 0.1]]) == [True, False]


def test_a_gap_in_one_input_is_detected_in_many_dimensions_and_in_a_dense_grid():
    runs = qmc.LatinHypercube(12, rng=0).random(200)
    runs = runs[np.abs(runs[:, 0] - 0.5) > 0.15]
    assert find_extrapolated_points(runs, [[0.5] * 12, [0.3] + [0.5] * 11]) == [True, False]
    grid = np.array(list(product(SPLIT_LOADS, [0, 1, 2])))
    assert find_extrapolated_points(grid, [[5, 1], [1, 0.5]]) == [True, False]


@pytest.mark.parametrize("dimension", [1, 2, 3, 6])
@pytest.mark.parametrize("run_count", [12, 60, 500])
def test_space_filling_designs_have_no_gaps(dimension, run_count):
    rng = np.random.default_rng(0)
    for runs in (
        qmc.LatinHypercube(dimension, rng=rng).random(run_count),
        qmc.Halton(dimension, rng=rng).random(run_count),
        rng.random((run_count, dimension)),
    ):
        assert not TrainingRegion.from_runs(runs).gaps


def test_grids_and_locally_refined_designs_have_no_gaps():
    rng = np.random.default_rng(0)
    for runs in (
        np.array(list(product(np.linspace(0, 1, 100), [0, 0.5, 1]))),
        np.array(list(product([0, 1, 10, 100, 1000], range(4)))),
        np.vstack([rng.random((30, 3)), rng.uniform(0.45, 0.55, (300, 3))]),
    ):
        assert not TrainingRegion.from_runs(runs.astype(float)).gaps
