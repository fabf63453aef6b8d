"""Draws outside an emulator's runs are unknown in every summary. Data are synthetic."""

import re

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.emulation.extrapolation_log import ExtrapolationLog
from bmc_pymc.emulation.region import TrainingRegion

pytestmark = pytest.mark.filterwarnings("ignore:.*(emulator extrapolates|outside the emulator)")

RUN_OPTIONS = {"random_seed": 1, "progressbar": False}
RUN_COUNT = 60
STIFFNESS = stats.norm(2, 0.5)
# The probability of extrapolation in each tail. The training runs span the stiffnesses 1 to 3, and
# a value within 2 / RUN_COUNT of that range counts as inside it.
TAIL_PROBABILITY = STIFFNESS.sf(3 + 2 / RUN_COUNT)
# Captures the ends of the range of stiffness over which the message advises more runs.
ADVICE_PATTERN = r"'stiffness' over the range (\S+) to (\S+) \(the runs cover 1 to 3\)"


def compute_force(stiffness, stroke):
    return stiffness * stroke


def train_emulator(low=1.0, high=3.0):
    """Return an emulator of the force, trained on a lattice with stiffness in [low, high]."""
    levels = np.linspace(0, 1, RUN_COUNT)
    strokes = 0.5 + levels[np.arange(RUN_COUNT) * 23 % RUN_COUNT]
    inputs = pd.DataFrame({"stiffness": low + (high - low) * levels, "stroke": strokes})
    return bmc.Emulator.fit(inputs, compute_force(**inputs), tolerance=1e-3, **RUN_OPTIONS)


def build_fit(simulator, role="aleatory", mean=2.0):
    """Return a model, and a posterior in which the stiffness has a known distribution."""
    params = {
        "aleatory": bmc.Aleatory(pm.Normal.dist(2, 0.1), STIFFNESS.std()),
        "nuisance": bmc.Nuisance(pm.Normal.dist(2, STIFFNESS.std())),
        "shared": bmc.Nuisance(pm.Normal.dist(2, STIFFNESS.std()), shared=True),
    }
    data = {"shot": [0, 1], "stroke": [1.0, 1.0], "y": [2.0, 2.0]}
    model = bmc.calibration_model(
        simulator,
        data,
        observed="y",
        experiment="shot",
        params={"stiffness": params[role]},
        noise=0.01,
    )
    means = np.broadcast_to(mean, (1, 100))
    variables = {"stiffness_mu": (("chain", "draw"), means)}
    if role == "shared":
        variables["stiffness"] = (("chain", "draw"), means)
    else:
        variables["stiffness"] = (("chain", "draw", "shot"), np.tile([2.0, 3.5], (1, 100, 1)))
    posterior = xr.Dataset(variables, {"shot": [0, 1]})
    return model, xr.DataTree.from_dict({"posterior": posterior})


@pytest.fixture(scope="module")
def emulator():
    return train_emulator()


@pytest.fixture(
    scope="module",
    params=[("aleatory", "eta"), pytest.param(("nuisance", "y"), marks=pytest.mark.broad)],
    ids=str,
)
def force(emulator, request):
    role, name = request.param
    with pytest.warns(UserWarning, match=ADVICE_PATTERN):
        prediction = bmc.predict(*build_fit(emulator, role), {"stroke": [1.0]}, random_seed=1)
    return prediction.predictions[name]


def test_summaries_dominated_by_extrapolated_draws_raise(force):
    for summarize in (
        lambda: bmc.tolerance_limit(force, coverage=0.995),
        lambda: bmc.tolerance_limit(force, coverage=0.999999, side="lower"),
        lambda: bmc.exceedance(force, above=3.5),
        lambda: bmc.exceedance(force, below=0.98),
        lambda: bmc.pbox(force, at=[2.0, 3.2]),
        lambda: bmc.variance_split(force),
    ):
        with pytest.raises(ValueError, match=ADVICE_PATTERN):
            summarize()


@pytest.mark.broad
def test_summaries_not_dominated_by_extrapolation_count_both_tails_as_past_the_limit(force):
    with pytest.warns(UserWarning, match="count as past the limit"):
        limit = bmc.tolerance_limit(force, coverage=0.7).item()
    assert limit == pytest.approx(STIFFNESS.ppf(0.7 + TAIL_PROBABILITY), abs=0.005)
    probability = bmc.exceedance(force, below=1.5)["mean"].item()
    assert probability == pytest.approx(STIFFNESS.cdf(1.5) + TAIL_PROBABILITY, abs=0.001)


@pytest.mark.broad
def test_extrapolated_draws_widen_a_pbox(force):
    box = bmc.pbox(force, at=2.0)
    assert box["lower"].item() == pytest.approx(0.5 - TAIL_PROBABILITY, abs=0.002)
    assert box["upper"].item() == pytest.approx(0.5 + TAIL_PROBABILITY, abs=0.002)


@pytest.mark.broad
def test_running_the_advised_range_gives_the_limit(emulator):
    means = np.linspace(1.7, 2.3, 100)

    def compute_limit(simulator):
        fitted = build_fit(simulator, mean=means)
        prediction = bmc.predict(*fitted, {"stroke": [1.0]}, random_seed=1)
        return bmc.tolerance_limit(prediction, "eta", coverage=0.99).item()

    with pytest.raises(ValueError, match=ADVICE_PATTERN) as error:
        compute_limit(emulator)
    low, high = map(float, re.search(ADVICE_PATTERN, str(error.value)).groups())
    wider_emulator = train_emulator(low, high)
    expected = np.quantile(means, 0.95, method="weibull") + STIFFNESS.std() * stats.norm.ppf(0.99)
    assert compute_limit(wider_emulator) == pytest.approx(expected, abs=0.2 * means.std())


def test_an_extrapolated_input_or_fitted_value_affects_only_its_row(emulator):
    table = {"shot": [0, 0, 1], "stroke": [1.0, 2.5, 1.0]}
    forces = bmc.predict(*build_fit(emulator), table, random_seed=1).predictions["y"]
    expected = stats.norm.ppf(0.95, 2, 0.01)
    assert bmc.tolerance_limit(forces.isel(obs=0)).item() == pytest.approx(expected, abs=0.005)
    assert bmc.variance_split(forces.isel(obs=0))["aleatory"].item() == pytest.approx(1e-4)
    for row, advice in ((1, "'stroke' over the range 0.5 to 2.5"), (2, "range 1 to 3.5")):
        for summarize in (bmc.tolerance_limit, bmc.pbox, bmc.variance_split):
            with pytest.raises(ValueError, match=advice):
                summarize(forces.isel(obs=row))


def test_extrapolated_epistemic_draws_count_against_the_confidence(emulator):
    values = np.append(np.linspace(2, 2.9, 90), np.full(10, 0.5))
    prediction = bmc.predict(*build_fit(emulator, "shared", values), {"stroke": [1.0]})
    with pytest.raises(ValueError, match=r"range 0\.5 to 3"):
        bmc.tolerance_limit(prediction, "eta")
    limit = bmc.tolerance_limit(prediction, "eta", confidence=0.8).item()
    assert limit == pytest.approx(2 + 0.9 * (0.8 * 101 - 1) / 89, abs=0.005)
    with pytest.warns(UserWarning, match="they decide the mean"):
        summary = bmc.exceedance(prediction, "y", above=2.89, ci_prob=0.6)
    assert np.isnan(summary["mean"]).all()


def test_masks_survive_saving_selection_and_arithmetic(emulator, tmp_path):
    table = {"stroke": [1.0, 0.9]}
    prediction = bmc.predict(*build_fit(emulator), table, aleatory_draws=400, random_seed=1)
    bmc.save(prediction, tmp_path / "prediction.nc")
    forces = bmc.load(tmp_path / "prediction.nc").predictions["y"]
    for derived in (
        forces,
        forces.isel(obs=1, aleatory_draw=slice(300)),
        2 * forces,
        forces.max("obs"),
        forces.isel(obs=0) - forces.isel(obs=1),
    ):
        with pytest.raises(ValueError, match=ADVICE_PATTERN):
            bmc.tolerance_limit(derived, coverage=0.995)
    assert np.isfinite(forces).all()
    assert not forces["emulator_extrapolated"].all()


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_row_keeps_its_mask_only_while_its_values_are_unchanged(emulator, tmp_path, is_saved):
    # The first stroke lies outside the emulator's runs, and the second inside.
    stiffness = np.linspace(1.5, 2.5, 100)
    prediction = bmc.predict(*build_fit(emulator, "shared", stiffness), {"stroke": [2.5, 1.0]})
    if is_saved:
        bmc.save(prediction, tmp_path / "prediction.nc")
        prediction = bmc.load(tmp_path / "prediction.nc")
    forces = prediction.predictions["eta"]
    expected = np.quantile(stiffness, 0.95, method="weibull")
    assert bmc.tolerance_limit(forces.isel(obs=1)).item() == pytest.approx(expected, abs=0.005)
    for mixed in (
        forces.diff("obs"),
        forces.cumsum("obs").isel(obs=1),
        forces.shift(obs=1).isel(obs=1),
        forces.roll(obs=1).isel(obs=1),
        forces.rolling(obs=2).mean().isel(obs=1),
        (forces - forces.mean("obs")).isel(obs=1),
    ):
        with pytest.raises(ValueError, match=r"'stroke' over the range 0\.5 to 2\.5"):
            bmc.tolerance_limit(mixed)


def test_masks_survive_a_reduction_over_aleatory_draws(force):
    with pytest.raises(ValueError, match=ADVICE_PATTERN):
        bmc.tolerance_limit(force.max("aleatory_draw"))


def test_only_points_outside_the_hull_of_the_runs_are_extrapolated():
    rng = np.random.default_rng(0)
    triangle = TrainingRegion.from_runs(np.sort(rng.random((200, 2))))
    log = ExtrapolationLog()
    outside = log.record_points(triangle, ["a", "b"], np.array([[0.3, 0.7], [0.7, 0.3]]))
    assert outside.tolist() == [False, True]
    assert "combinations of 'a' over the range 0.7 to 0.7 and 'b'" in log.format_advice()
    two_levels = TrainingRegion.from_runs(
        np.column_stack([np.linspace(0, 1, 200), np.arange(200) % 2])
    )
    assert not log.record_points(two_levels, ["a", "b"], np.array([[0.4, 0.5]])).any()
    for dimension in (2, 5, 20):
        hypercube = TrainingRegion.from_runs(
            stats.qmc.LatinHypercube(dimension, rng=rng).random(20 * dimension)
        )
        points = rng.uniform(0.1, 0.9, (5_000, dimension))
        assert not log.record_points(hypercube, list(map(str, range(dimension))), points).any()
