"""Results that hold each experiment's values for a subset of the draws. All data are synthetic.

A unit is an experiment, and unit values are the experiments' aleatory values. A shared variable has
one value for all experiments, and is stored for every draw.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from reference import make_black_box, sample_quietly, simulate_grouped_data

import bmc_pymc as bmc
from bmc_pymc.inference import results
from bmc_pymc.inference.draws import Draws


def simulate_decay(x, k):
    return np.exp(-k * x)


def declare_model(simulator=simulate_decay, experiment_count=8):
    return bmc.calibration_model(
        simulator,
        simulate_grouped_data(simulate_decay, experiments=experiment_count, readings=5, sigma=0.02),
        observed="y",
        experiment="shot",
        params={"k": bmc.Aleatory(pm.Normal.dist(1, 0.5), 0.2)},
        noise=0.02,
    )


@pytest.fixture
def small_unit_value_limit(monkeypatch):
    """Lower the memory limit, so that a small model gets a `thinned_posterior` group."""
    monkeypatch.setattr(results, "MAX_UNIT_VALUE_BYTES", 1_000)


def assert_draws_match_quadrature(model, idata):
    """Given its own draw of `k_mu`, each stored `k` follows its conditional distribution."""
    thinned = idata["thinned_posterior"]["k"]
    assert 400 <= thinned[..., 0].size <= 1_000
    k_mu = idata.posterior["k_mu"].sel(draw=thinned["draw"]).values
    grid = np.linspace(0, 2.5, 1_001)
    frame = model.problem.table.frame
    rows = frame[frame["shot"] == thinned["shot"].values[0]]
    residuals = rows.y.to_numpy() - simulate_decay(rows.x.to_numpy(), grid[:, None])
    log_weights = -0.5 * (residuals**2).sum(axis=1) / 0.02**2
    weights = np.exp(log_weights - 0.5 * ((grid - k_mu[..., None]) / 0.2) ** 2)
    mean = weights @ grid / weights.sum(axis=-1)
    sd = np.sqrt(weights @ grid**2 / weights.sum(axis=-1) - mean**2)
    standardized = (thinned.values[..., 0] - mean) / sd
    # Four standard errors of at least 200 effective draws.
    assert standardized.mean() == pytest.approx(0, abs=0.28)
    assert standardized.std() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("method", ["hmc", "nuts", "gibbs", "smc"])
def test_every_sampler_thins_the_unit_values(small_unit_value_limit, method):
    model = declare_model()
    idata = sample_quietly(model, method=method)
    assert "k" not in idata.posterior
    assert_draws_match_quadrature(model, idata)


@pytest.mark.parametrize("method", ["nuts", "hmc", "gibbs"])
def test_a_checkpoint_restores_the_thinned_posterior(small_unit_value_limit, tmp_path, method):
    model = declare_model()
    first, second = (
        sample_quietly(model, method=method, checkpoint=tmp_path / "run.db") for _ in range(2)
    )
    xr.testing.assert_equal(first["thinned_posterior"], second["thinned_posterior"])
    assert_draws_match_quadrature(model, second)


@pytest.mark.parametrize(
    "simulator",
    [
        simulate_decay,
        pytest.param(lambda x, k: 1 - 0.7 * k * x, marks=pytest.mark.broad),
        pytest.param(make_black_box(simulate_decay), marks=pytest.mark.broad),
    ],
    ids=["sampled", "integrated", "black box"],
)
def test_report_predict_and_compare_accept_a_thinned_posterior(
    small_unit_value_limit, tmp_path, simulator
):
    model = declare_model(simulator)
    bmc.save(sample_quietly(model), tmp_path / "fit.nc")
    idata = bmc.load(tmp_path / "fit.nc")
    assert "k in each experiment" in bmc.report(model, idata, tmp_path / "r.html").read_text()
    eta = bmc.predict(model, idata, random_seed=1).predictions["eta"].mean(["chain", "draw"])
    assert np.abs(eta - model.problem.observations).mean() < 0.05
    assert np.isfinite(bmc.compare(model, {"fit": idata})["elpd_loo"]).all()


@pytest.mark.broad
def test_a_default_fit_of_many_experiments_can_be_checked():
    model = declare_model(experiment_count=5_000)
    idata = sample_quietly(model)
    assert idata.nbytes < 50e6
    assert bmc.check(model, idata).query("check == 'identifiability'")["passed"].all()


def test_unit_values_stay_aligned_with_their_draws():
    shared, unit = pt.dscalar("shared"), pt.dscalar("unit")

    def to_model_values(points):
        return dict(zip([shared, unit], points.T, strict=False))

    def build_block(start):
        points = np.arange(start, start + 35.0).repeat(2).reshape(1, 35, 2)
        return Draws.from_points(points, {}, to_model_values, 1, unit_draw_count=6)

    alternate_draws = Draws.concatenate([build_block(0), build_block(35)]).select_alternate_draws()
    draws = Draws.concatenate(
        [alternate_draws, build_block(70), build_block(105)]
    ).limit_unit_draws(10)
    assert len(draws.unit_draw_indices) == 10
    assert np.ptp(draws.unit_draw_indices) > 0.8 * draws.draw_count
    expected = draws.values["shared"][:, draws.unit_draw_indices]
    np.testing.assert_array_equal(draws.unit_values["unit"], expected)


@pytest.mark.parametrize("name", ["r.pdf", "r.DOCX", "r.html.md"])
def test_report_refuses_another_format_before_any_work(tmp_path, name):
    with pytest.raises(ValueError, match="print it to PDF"):
        bmc.report(None, None, tmp_path / name)
    assert not list(tmp_path.iterdir())
