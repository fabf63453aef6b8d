"""The analyses of a fit with `max_calls` use its surrogate, or announce their calls."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import sample_quietly

import bmc_pymc as bmc

pytestmark = pytest.mark.broad

X = np.linspace(0.2, 4, 12)
DATA = pd.DataFrame({"specimen": np.repeat(["a", "b", "c"], len(X)), "x": np.tile(X, 3)})
LEVELS = np.repeat([1.8, 2.0, 2.3], len(X))
DATA["y"] = np.random.default_rng(0).normal(LEVELS * (1 - np.exp(-0.7 * DATA["x"])), 0.1)
ROLES = {
    "epistemic": pm.Uniform.dist(0.5, 6),
    "aleatory": bmc.Aleatory(pm.Normal.dist(0.5, 0.5), pm.LogNormal.dist(-2, 0.4), log=True),
}


def declare_model(role, calls, **options):
    """Return a model of synthetic data, whose black box appends to `calls`."""

    def simulate_response(x, level, rate):
        calls.append(float(level))
        return level * (1 - np.exp(-rate * x))

    params = {"level": ROLES[role], "rate": pm.Uniform.dist(0.05, 3)}
    return bmc.calibration_model(
        simulate_response, DATA, observed="y", experiment="specimen", params=params, **options
    )


@pytest.fixture(scope="module", params=ROLES)
def loaded_fit(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("budget") / "fit.nc"
    bmc.save(sample_quietly(declare_model(request.param, []), max_calls=300, cores=1), path)
    return request.param, bmc.load(path)


def test_analyses_at_the_fitted_settings_make_no_call(loaded_fit, tmp_path):
    role, idata = loaded_fit
    calls = []
    model = declare_model(role, calls)
    assert len(calls) <= 3
    calls.clear()
    findings = bmc.check(model, idata).set_index("check")
    assert findings.loc["surrogate", "passed"]
    predictions = [bmc.predict(model, idata, data, random_seed=1) for data in (None, DATA)]
    bmc.tolerance_limit(predictions[0], "y")
    bmc.compare(model, {"only": idata}, random_seed=1)
    html = bmc.report(model, idata, tmp_path / "report.html").read_text(encoding="utf-8")
    assert not calls
    assert "runs were spread over the prior" in html
    for prediction in predictions:
        eta = prediction.predictions["eta"]
        draws = idata.posterior.to_dataset().sel(chain=eta["chain"], draw=eta["draw"])
        level = draws["level"].values.reshape(*eta.shape[:2], -1)
        level = level.repeat(len(DATA) // level.shape[2], axis=2)
        expected = level * (1 - np.exp(-draws["rate"].values[..., None] * DATA["x"].to_numpy()))
        np.testing.assert_allclose(eta, expected, atol=0.01)


def test_new_settings_announce_their_calls(loaded_fit):
    role, idata = loaded_fit
    calls = []
    model = declare_model(role, calls)
    calls.clear()
    expected_count = 20 if role == "epistemic" else 60
    with pytest.warns(UserWarning, match=f"predict will make about {expected_count} calls"):
        bmc.predict(model, idata, {"x": [5.0]}, draws=20, aleatory_draws=3, random_seed=1)
    # A few further calls test the simulator on the new rows.
    assert expected_count <= len(calls) < 1.1 * expected_count
    with pytest.warns(UserWarning, match=f"propagate will make about {expected_count} calls"):
        bmc.propagate(model, idata, lambda level: float(level), draws=20, aleatory_draws=3)


def test_result_of_another_model_is_refused(loaded_fit):
    role, idata = loaded_fit
    with pytest.raises(ValueError, match="another model"):
        bmc.check(declare_model(role, [], noise=bmc.Noise(pm.HalfNormal.dist(9))), idata)


def test_unconfirmed_surrogate_fails_its_check():
    model = declare_model("epistemic", [])
    with pytest.warns(bmc.ConvergenceWarning):
        idata = sample_quietly(model, max_calls=24, cores=1)
    assert not bmc.check(model, idata).set_index("check").loc["surrogate", "passed"]
