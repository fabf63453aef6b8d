"""Calibration through emulators: their error in the likelihood, ranges, checks and the report."""

import warnings
from itertools import product

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from reference import (
    assert_moments,
    assert_posterior_moments,
    compute_gp_covariance,
    compute_grid_moments,
    compute_log_likelihood,
    make_black_box,
    sample_quietly,
)
from scipy import stats

import bmc_pymc as bmc

TIME = np.linspace(0, 4, 21)
FIT_OPTIONS = {"random_seed": 1, "progressbar": False}
RANGES = {"height": (1, 3), "rate": (0.2, 1.5)}
PRIORS = {name: pm.Uniform.dist(*bounds) for name, bounds in RANGES.items()}


def simulate_decay(time, height, rate):
    return height * np.exp(-rate * time) * (1 + 0.3 * np.sin(3 * height * rate + time))


def fit_emulator(run_count, simulator=simulate_decay, ranges=RANGES, **x):
    design = bmc.run_design(simulator, ranges, run_count, x=x or None, **FIT_OPTIONS)
    return bmc.Emulator.fit(design["inputs"], design["outputs"], **FIT_OPTIONS)


@pytest.fixture(scope="module")
def accurate_emulator():
    return fit_emulator(120, time=TIME)


@pytest.fixture(scope="module")
def coarse_emulator():
    return fit_emulator(14, time=TIME)


def simulate_readings(time=TIME, shot_count=1, sd=0.02):
    """Return synthetic readings of the simulator at height 2 and rate 0.7."""
    shot = np.repeat(np.arange(shot_count), len(time))
    time = np.tile(time, shot_count)
    y = np.random.default_rng(0).normal(simulate_decay(time, 2, 0.7), sd)
    return pd.DataFrame({"shot": shot, "time": time, "y": y})


def build_model(simulator, data, priors=PRIORS, **options):
    return bmc.calibration_model(
        simulator, data, observed="y", params=priors, **{"noise": 0.02} | options
    )


def compute_emulator_moments(emulator, **point):
    """Return the mean and the error's covariance over the emulator's points."""
    predicted = emulator.predict(point)
    loadings = emulator.state["error_loadings"].values
    cov = loadings.T @ loadings + np.diag(emulator.state["error_variance"])
    return predicted["mean"].values[0], cov * predicted["sd"].values[0, 0] ** 2 / cov[0, 0]


@pytest.mark.parametrize("discrepancy", [None, "independent", "shared"])
def test_repeated_experiments_share_the_error(coarse_emulator, discrepancy):
    data = simulate_readings(shot_count=3).sample(frac=1, random_state=0)
    process = discrepancy and bmc.Discrepancy("time", 0.05, 1.0, shared=discrepancy == "shared")
    model = build_model(
        coarse_emulator, data, experiment="shot", noise=pm.HalfNormal.dist(), discrepancy=process
    )
    mean, cov = compute_emulator_moments(coarse_emulator, height=2.1, rate=0.6)
    point_indices = data.index.to_numpy() % len(TIME)
    shot = data.shot.to_numpy()
    is_same_shot = np.equal.outer(shot, shot)
    relative_variance = cov[0, 0] / coarse_emulator._error_sd[0] ** 2
    independent_variance = (
        coarse_emulator.state["error_variance"].values[point_indices] * relative_variance
    )
    total_covariance = (
        cov[np.ix_(point_indices, point_indices)]
        - np.equal.outer(point_indices, point_indices) * independent_variance
    )
    total_covariance += np.diag(independent_variance + 0.02**2)
    if discrepancy:
        total_covariance += compute_gp_covariance("matern52", data[["time"]], 0.05, 1.0) * (
            is_same_shot | (discrepancy == "shared")
        )
    expected = stats.multivariate_normal(mean[point_indices], total_covariance).logpdf(data.y)
    assert compute_log_likelihood(model, height=2.1, rate=0.6, sigma=0.02) == pytest.approx(
        expected
    )


def test_the_posterior_with_emulator_error_matches_quadrature(coarse_emulator):
    data = simulate_readings(sd=0.002)
    idata = sample_quietly(build_model(coarse_emulator, data, noise=0.002))
    loadings = coarse_emulator.state["error_loadings"].values
    eigenvalues, eigenvectors = np.linalg.eigh(
        loadings.T @ loadings + np.diag(coarse_emulator.state["error_variance"])
    )

    def compute_log_density(height, rate):
        predicted = coarse_emulator.predict({"height": height.ravel(), "rate": rate.ravel()})
        variance = (
            eigenvalues * ((predicted["sd"].values[:, :1] / coarse_emulator._error_sd[0]) ** 2)
            + 0.002**2
        )
        residuals = (data.y.to_numpy() - predicted["mean"].values) @ eigenvectors
        return stats.norm.logpdf(residuals, 0, np.sqrt(variance)).sum(axis=1).reshape(height.shape)

    bounds = zip(RANGES, coarse_emulator.region.low, coarse_emulator.region.high, strict=True)
    assert_posterior_moments(
        idata,
        compute_grid_moments(
            compute_log_density, **{name: (low, high, 500) for name, low, high in bounds}
        ),
    )
    for name, truth in (("height", 2), ("rate", 0.7)):
        assert abs(idata.posterior[name].mean() - truth) < 3 * idata.posterior[name].std()


@pytest.mark.broad
def test_intervals_from_a_coarse_emulator_have_nominal_coverage():
    """The emulator's error is a hundred times the noise, so it sets the intervals' width."""
    emulator = fit_emulator(22, time=TIME)
    rng = np.random.default_rng(0)
    covered = []
    for truth in rng.uniform(emulator.region.low, emulator.region.high, (20, 2)):
        data = {"time": TIME, "y": rng.normal(simulate_decay(TIME, *truth), 0.002)}
        with warnings.catch_warnings(action="ignore", category=bmc.ConvergenceWarning):
            posterior = sample_quietly(
                build_model(emulator, data, noise=0.002), draws=200, chains=2
            ).posterior
        bounds = np.array([np.quantile(posterior[name], [0.05, 0.95]) for name in RANGES])
        covered += list((bounds[:, 0] < truth) & (truth < bounds[:, 1]))
    assert np.mean(covered) > 0.9 - 3 * np.sqrt(0.09 / 20)


def assert_posteriors_close(idata, reference_idata):
    for name in RANGES:
        actual = idata.posterior[name]
        expected = reference_idata.posterior[name]
        assert abs(actual.mean() - expected.mean()) < 0.3 * expected.std()
        assert 0.85 < actual.std() / expected.std() < 1.2


@pytest.mark.parametrize(
    "noise", [0.02, bmc.Noise(0.02, x_error={"time": 0.05})], ids=["", "x_error"]
)
def test_an_accurate_emulator_matches_the_simulator_between_grid_points(accurate_emulator, noise):
    data = simulate_readings(np.random.default_rng(1).uniform(0, 4, 40))
    assert_posteriors_close(
        *(
            sample_quietly(build_model(simulator, data, noise=noise))
            for simulator in (accurate_emulator, simulate_decay)
        )
    )


@pytest.mark.broad
def test_data_columns_can_be_emulator_inputs():
    emulator = fit_emulator(450, ranges=RANGES | {"time": (0, 4)})
    data = simulate_readings(np.linspace(0.2, 3.8, 12), 2)
    options = {"discrepancy": bmc.Discrepancy("time", 0.02, 1)}
    model = build_model(emulator, data, **options)
    idata = sample_quietly(model)
    assert_posteriors_close(idata, sample_quietly(build_model(simulate_decay, data, **options)))
    eta = bmc.predict(model, idata, {"time": [1.0, 2.5]}, random_seed=1).predictions["eta"]
    assert (
        abs(eta.mean(["chain", "draw"]) - simulate_decay(np.array([1, 2.5]), 2, 0.7))
        < 4 * eta.std(["chain", "draw"])
    ).all()
    with pytest.warns(UserWarning, match="1 of 1 rows lie outside the training range of 'time'"):
        bmc.predict(model, idata, {"time": [5.0]})


@pytest.mark.parametrize(
    "function", [simulate_decay, make_black_box(simulate_decay)], ids=["traced", "black box"]
)
@pytest.mark.broad
def test_a_dict_mixes_emulators_and_functions(accurate_emulator, function):
    data = simulate_readings(shot_count=3)
    model = build_model(
        {0: accurate_emulator, 1: function, 2: fit_emulator(100, time=TIME)},
        data,
        experiment="shot",
    )
    idata = sample_quietly(model)
    assert_posteriors_close(
        idata, sample_quietly(build_model(simulate_decay, data, experiment="shot"))
    )
    eta = bmc.predict(model, idata, {"shot": [2, 1], "time": 1.0}, random_seed=1).predictions["eta"]
    # Shot 2 is emulated and shot 1 is exact, so they differ by the emulator's zero-mean error.
    difference = eta[..., 0] - eta[..., 1]
    assert difference.std() < 0.005 and abs(difference.mean()) < difference.std()


def test_predictions_condition_the_error_on_the_readings(coarse_emulator):
    """With the parameters known, the readings and the error are jointly Gaussian."""
    data = simulate_readings()[:12]
    model = build_model(
        coarse_emulator, data, {"height": 2, "rate": 0.7}, noise=pm.Uniform.dist(0.02, 0.020001)
    )
    idata = sample_quietly(model)
    mean, cov = compute_emulator_moments(coarse_emulator, height=2, rate=0.7)
    gain = np.linalg.solve(cov[:12, :12] + 0.02**2 * np.eye(12), cov[:12]).T
    conditional_mean = mean + gain @ (data.y - mean[:12])
    sd = np.sqrt(np.diag(cov - gain @ cov[:12]))
    for new_data, rows in ((None, [0, 5]), ({"time": TIME}, [13, 20])):
        eta = bmc.predict(
            model, idata, new_data, draws=2_000, aleatory_draws=1, random_seed=1
        ).predictions["eta"]
        for row in rows:
            assert_moments(eta[..., row], conditional_mean[row], sd[row])


@pytest.mark.parametrize(
    "priors",
    [
        {"height": pm.Normal.dist(1, 1), "rate": pm.Uniform.dist(0, 9)},
        {"height": pm.Flat.dist(), "rate": pm.Gamma.dist(2, 1)},
        {("height", "rate"): pm.MvNormal.dist([1, 1], np.eye(2))},
    ],
)
def test_priors_are_truncated_to_the_ranges(accurate_emulator, priors):
    model = build_model(accurate_emulator, simulate_readings(), priors, noise=1e4)
    assert repr(model).count("truncated to the emulator's range") == 2
    posterior = sample_quietly(model).posterior
    for name, low, high in zip(
        RANGES, accurate_emulator.region.low, accurate_emulator.region.high, strict=True
    ):
        assert low <= posterior[name].min() < posterior[name].max() <= high
    if "Normal" in repr(model):
        exact = stats.truncnorm(
            accurate_emulator.region.low[0] - 1, accurate_emulator.region.high[0] - 1, loc=1
        )
        assert_moments(posterior["height"], exact.mean(), exact.std())


def run_emulator_check(model, idata):
    return bmc.check(model, idata).query("check == 'emulator'").set_index("variable")


@pytest.mark.parametrize(("sd", "passed"), [(0.1, True), (1.0, False)])
def test_a_nuisance_prior_is_not_truncated_but_reported(accurate_emulator, sd, passed):
    priors = PRIORS | {"height": bmc.Nuisance(pm.Normal.dist(2, sd))}
    model = build_model(
        accurate_emulator, simulate_readings(shot_count=3), priors, experiment="shot"
    )
    results = run_emulator_check(model, sample_quietly(model))
    assert results.loc["height", "value"] == pytest.approx(2 * stats.norm.sf(1 / sd), abs=0.05)
    assert results["passed"].tolist() == [True, passed, True, True]


def test_a_posterior_outside_the_design_fails_the_check_unless_constrained():
    inputs = pd.DataFrame(np.sort(np.random.default_rng(0).random((100, 2))), columns=["a", "b"])
    emulator = bmc.Emulator.fit(inputs, inputs.a + inputs.b, **FIT_OPTIONS)
    priors = {name: pm.Uniform.dist(0, 1) for name in "ab"}
    for constraint in (None, lambda a, b: a < b):
        model = build_model(emulator, {"y": [1.0]}, priors, constraint=constraint)
        assert run_emulator_check(model, sample_quietly(model)).loc["posterior", "passed"] == bool(
            constraint
        )


@pytest.mark.broad
def test_an_emulated_aleatory_model_samples_predicts_and_reports(accurate_emulator, tmp_path):
    priors = PRIORS | {"height": bmc.Aleatory(pm.Normal.dist(2, 0.2), pm.HalfNormal.dist(0.1))}
    models = [
        build_model(simulator, simulate_readings(shot_count=4), priors, experiment="shot")
        for simulator in (accurate_emulator, simulate_decay)
    ]
    emulated_idata, exact_idata = map(sample_quietly, models)
    assert_posteriors_close(emulated_idata, exact_idata)
    assert (
        "aleatory_draw"
        in bmc.predict(models[0], emulated_idata, {"time": [1.0]}).predictions["eta"].dims
    )
    assert (
        "Cross-validation"
        in bmc.report(models[0], emulated_idata, tmp_path / "report.html").read_text()
    )


def test_labeled_features_are_matched():
    inputs = pd.DataFrame({"k": np.linspace(0, 1, 12)})
    emulator = bmc.Emulator.fit(
        inputs, np.outer(inputs.k, [1, 2, 3]), x={"feature": ["u", "v", "w"]}, **FIT_OPTIONS
    )
    data = {"feature": ["w", "u"], "y": [1.5, 0.5]}
    priors = {"k": pm.Uniform.dist(0, 1)}
    assert_moments(
        sample_quietly(build_model(emulator, data, priors)).posterior["k"], 0.5, 0.02 / np.sqrt(10)
    )
    with pytest.raises(ValueError, match="has no feature 'z'"):
        build_model(emulator, data | {"feature": ["w", "z"]}, priors)


@pytest.mark.parametrize(
    ("data", "priors", "message"),
    [
        (simulate_readings(TIME + 1), PRIORS, "covers 'time' from 0 to 4, but 5 rows"),
        (simulate_readings().drop(columns="time"), PRIORS, "nothing supplies 'time'"),
        (simulate_readings(), PRIORS | {"rate": pm.Uniform.dist(200, 900)}, "almost no mass"),
    ],
)
def test_data_and_priors_that_the_emulator_does_not_cover_are_refused(
    accurate_emulator, data, priors, message
):
    with pytest.raises(ValueError, match=message):
        build_model(accurate_emulator, data, priors)


@pytest.mark.broad
def test_the_posterior_includes_interpolation_error_between_grid_levels():
    def simulator(t, u, a, b):
        return np.exp(-5 * a) * (1 + t) + b * u

    runs = pd.DataFrame(product(np.linspace(0, 1, 5), repeat=4), columns=list("tuab"))
    emulator = bmc.Emulator.fit(runs, simulator(**runs), **FIT_OPTIONS)
    data = runs.query("a == 0 and b == 0")[["t", "u"]]
    data["y"] = np.random.default_rng(0).normal(simulator(data.t, data.u, 0.12, 0.5), 0.005)
    priors = {name: pm.Uniform.dist(0, 1) for name in "ab"}
    a = sample_quietly(build_model(emulator, data, priors, noise=0.005)).posterior["a"]
    assert abs(a.mean() - 0.12) < 3 * a.std() < 0.4


def test_a_true_value_outside_the_training_range_fails_the_check():
    emulator = bmc.Emulator.fit({"k": np.linspace(1, 2, 12)}, np.linspace(1, 2, 12), **FIT_OPTIONS)
    model = build_model(emulator, {"y": [2.1]}, {"k": pm.Normal.dist(2, 1)})
    assert (
        "where the training runs end"
        in run_emulator_check(model, sample_quietly(model)).loc["k", "advice"]
    )
