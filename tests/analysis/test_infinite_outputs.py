"""An infinite output keeps its sign, and only NaN is a failure. Data are synthetic."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from reference import make_black_box
from scipy import stats

import bmc_pymc as bmc

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

RUN_OPTIONS = {"random_seed": 1, "progressbar": False}
STRESS = stats.norm(10, 1)
# The life is infinite below this stress, in 30% of the experiments.
THRESHOLD = STRESS.ppf(0.3)
NOISE_SD = 0.01
# The inner error of a quantile is under 0.4% of the aleatory sd, which is about 0.7 here.
LIMIT_TOLERANCE = 0.01


def compute_life(stress):
    return np.where(stress > THRESHOLD, 20 - stress, np.inf)


def build_fit(simulator=lambda x, stress: x * stress, noise=NOISE_SD):
    """Return a model, and a posterior in which the population is known."""
    params = {"stress": bmc.Aleatory(pm.Normal.dist(10.5, 0.1), 1.0)}
    data = {"x": [1.0, 1.0], "y": [9.0, 9.5]}
    model = bmc.calibration_model(simulator, data, observed="y", params=params, noise=noise)
    posterior = xr.Dataset({"stress_mu": (("chain", "draw"), np.full((1, 100), 10.0))})
    return model, xr.DataTree.from_dict({"posterior": posterior})


def simulate_life(x, stress):
    return x * compute_life(stress)


@pytest.fixture(scope="module", params=["propagated", "eta", "y", "relative noise", "stored"])
def lives(request):
    """Return the fatigue life as each kind of variable that the summaries accept."""
    if request.param in ("propagated", "stored"):
        is_stored = request.param == "stored"
        aleatory_draw_count = 40_000 if is_stored else 100
        result = bmc.propagate(
            *build_fit(), compute_life, aleatory_draws=aleatory_draw_count, **RUN_OPTIONS
        )
        assert result.predictions.attrs["failed_runs"] == 0
        # Arithmetic detaches the source, so the summaries use the stored draws.
        return 1 * result.predictions["output"] if is_stored else result.predictions["output"]
    noise = bmc.Noise(NOISE_SD, relative=1e-3) if request.param == "relative noise" else NOISE_SD
    result = bmc.predict(*build_fit(simulate_life, noise), {"x": [1.0]}, random_seed=1)
    return result.predictions["eta" if request.param == "eta" else "y"]


def test_positive_infinity_exceeds_only_upper_limits(lives):
    assert not np.isnan(lives).any()
    assert bmc.exceedance(lives, below=8)["mean"].item() == pytest.approx(STRESS.sf(12), rel=0.02)
    assert bmc.exceedance(lives, above=1e9)["mean"].item() == pytest.approx(0.3, rel=0.01)
    with pytest.raises(ValueError, match="infinite in some runs"):
        bmc.variance_split(lives)


@pytest.mark.parametrize("sign", [1, -1])
def test_tolerance_limits_keep_the_sign_of_infinite_outputs(sign):
    model, idata = build_fit(lambda x, stress: sign * simulate_life(x, stress))
    result = bmc.predict(model, idata, {"x": [1.0]}, random_seed=1)
    short_side, long_side = ["lower", "upper"][::sign]
    for name in ("eta", "y"):
        for side, coverage, level in ((short_side, 0.9, 0.9), (long_side, 0.6, 0.4)):
            limit = bmc.tolerance_limit(result, name, coverage=coverage, side=side).item()
            assert sign * limit == pytest.approx(20 - STRESS.ppf(level), abs=LIMIT_TOLERANCE)
        for side, coverage in ((long_side, 0.9), (short_side, 0.2)):
            limit = bmc.tolerance_limit(result, name, coverage=coverage, side=side).item()
            assert limit == sign * np.inf


def test_infinite_outputs_do_not_widen_a_pbox():
    box = bmc.pbox(bmc.propagate(*build_fit(), compute_life, **RUN_OPTIONS))
    for bound in ("lower", "upper"):
        np.testing.assert_allclose(box[bound], STRESS.sf(20 - box["value"]), atol=0.005)


def test_a_black_box_keeps_the_sign_of_infinite_outputs():
    result = bmc.propagate(
        *build_fit(), make_black_box(compute_life), aleatory_draws=20, **RUN_OPTIONS
    )
    assert np.isposinf(result.predictions["output"]).mean() == pytest.approx(0.3, abs=0.05)


def test_a_limit_is_infinite_only_if_failed_runs_cannot_change_that():
    def compute_life_or_fail(stress):
        return np.where(stress > 11, np.nan, compute_life(stress))

    with pytest.warns(UserWarning, match="runs.* failed"):
        result = bmc.propagate(*build_fit(), compute_life_or_fail, **RUN_OPTIONS)
        assert bmc.tolerance_limit(result, coverage=0.8).item() == np.inf
    with pytest.raises(ValueError, match="too many for it to exist"):
        bmc.tolerance_limit(result, coverage=0.6)


def test_wilks_limit_distinguishes_infinite_from_failed_runs():
    runs = np.append(np.arange(1.0, 50), np.full(10, np.inf))
    assert bmc.tolerance_limit(runs, side="lower") == 1
    assert bmc.tolerance_limit(runs) == np.inf
    assert bmc.tolerance_limit(-runs) == -1
    with pytest.raises(ValueError, match="1 failed"):
        bmc.tolerance_limit(np.append(runs, np.nan), side="lower")
    with pytest.warns(UserWarning, match="1 of the 60 runs failed"):
        assert bmc.tolerance_limit(np.append(runs, np.nan)) == np.inf


def test_sobol_raises_on_infinite_outputs():
    with pytest.raises(ValueError, match="gave an infinite output"):
        bmc.sobol(compute_life, {"stress": STRESS}, n=64, **RUN_OPTIONS)
