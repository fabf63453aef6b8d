"""Checks pass harmless rounding and failures, and still find faults. All data are synthetic."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from reference import make_black_box, sample_quietly, simulate_grouped_data, simulate_line
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.analysis.checks.linearized_model import linearize_model
from bmc_pymc.analysis.checks.prior_sensitivity import is_concentrated_at_bound
from bmc_pymc.analysis.checks.residual_structure import check_residual_structure

INPUTS = np.linspace(0.1, 2, 200)
NOISE = np.random.default_rng(0).normal(0, 0.01, len(INPUTS))
parametrize_simulator_kind = pytest.mark.parametrize(
    "wrap", [lambda function: function, make_black_box], ids=["traced", "black box"]
)


def round_to_float32(output):
    return output.astype(np.float32)


def round_to_six_digits(output):
    return np.array([float(f"{value:.6g}") for value in output])


def round_to_three_decimals(output):
    return np.round(output, 3)


parametrize_rounding = pytest.mark.parametrize(
    "round_output", [round_to_float32, round_to_six_digits, round_to_three_decimals]
)


def declare_model(simulator, y, priors, **options):
    data = {"x": INPUTS, "y": y}
    return bmc.epistemic_model(simulator, data, observed="y", priors=priors, noise=0.01, **options)


def get_finding(model, idata, check):
    return next(bmc.check(model, idata).query("check == @check").itertuples())


def make_result(**draws):
    """Return a result with four chains that holds the given posterior draws."""
    posterior = {name: array.reshape(4, -1, *array.shape[1:]) for name, array in draws.items()}
    return az.from_dict({"posterior": posterior})


@parametrize_rounding
def test_rounded_output_gives_the_exact_slopes_and_passes(round_output):
    def simulate_decay(x, height, rate):
        return round_output(300 + height * np.exp(-rate * x))

    priors = {"height": pm.Uniform.dist(0, 25), "rate": pm.Uniform.dist(0, 5)}
    model = declare_model(simulate_decay, 300 + 10 * np.exp(-INPUTS) + NOISE, priors)
    jacobian = np.array([np.exp(-INPUTS), -10 * INPUTS * np.exp(-INPUTS)])
    covariance = 0.01**2 * np.linalg.inv(jacobian @ jacobian.T)
    mean = [10, 1] + covariance @ jacobian @ NOISE / 0.01**2
    height, rate = np.random.default_rng(0).multivariate_normal(mean, covariance, 2_000).T
    idata = make_result(height=height, rate=rate)
    slopes = linearize_model(model, idata).slopes
    np.testing.assert_allclose(slopes["height"], jacobian[0], atol=0.01)
    np.testing.assert_allclose(slopes["rate"], jacobian[1], atol=0.1)
    assert bmc.check(model, idata)["passed"].all()


@parametrize_rounding
def test_rounding_error_does_not_identify_confounded_parameters(round_output):
    def simulate_decay(x, a, b):
        return round_output(300 + 100 * np.exp(-(a + b) * x))

    priors = {"a": pm.Normal.dist(0.3, 0.2), "b": pm.Normal.dist(0.7, 0.4)}
    model = declare_model(simulate_decay, 300 + 100 * np.exp(-INPUTS) + NOISE, priors)
    rng = np.random.default_rng(0)
    a = rng.normal(0.3, (0.2**-2 + 0.4**-2) ** -0.5, 1_000)
    finding = get_finding(model, make_result(a=a, b=rng.normal(1 - a, 2e-5)), "identifiability")
    assert not finding.passed
    assert finding.variable == "a, b"


def test_rounding_does_not_separate_confounded_sds():
    y = 300 + INPUTS + 10 * NOISE
    model = bmc.aleatory_model(
        lambda x, k: round_to_six_digits(np.atleast_1d(300 + x + k)),
        {"x": INPUTS[::5], "y": y[::5]},
        observed="y",
        priors={"k": pm.Normal.dist(0, 1)},
    )
    rng = np.random.default_rng(0)
    angle = rng.uniform(0.1, 1.4, 400)
    idata = make_result(
        k_mu=rng.normal(0, 0.016, 400), k_sigma=0.1 * np.sin(angle), sigma=0.1 * np.cos(angle)
    )
    idata["posterior"]["k"] = xr.Variable(
        ("chain", "draw", "obs"), rng.normal(0, 0.07, (4, 100, 40))
    )
    failed = bmc.check(model, idata).query("check == 'identifiability' and not passed")
    assert failed["variable"].tolist() == ["sigma, k_sigma"]


@parametrize_simulator_kind
@pytest.mark.parametrize(("distance", "passed"), [(0, False), (1.5, False), (6, True)])
def test_failures_count_only_where_they_bound_the_posterior(wrap, distance, passed):
    """The simulator fails more than `distance` posterior sds below the least-squares slope."""
    y = INPUTS + NOISE
    limit = INPUTS @ y / (INPUTS @ INPUTS) - distance * 0.01 / np.linalg.norm(INPUTS)
    simulator = wrap(lambda x, k: (limit + np.sqrt(k - limit) ** 2) * x)
    model = declare_model(simulator, y, {"k": pm.Normal.dist(1, 0.1)})
    finding = get_finding(model, sample_quietly(model), "simulator_failures")
    assert finding.passed == passed
    # The advice says "NaN or infinity in <count> of <total>", and the count must not be zero.
    assert " in 0 of" not in finding.advice


def test_failures_between_two_modes_do_not_bound_the_posterior():
    model = declare_model(
        lambda x, k: np.sqrt(k**2 - 3) * x, INPUTS + NOISE, {"k": pm.Normal.dist(0, 3)}
    )
    rng = np.random.default_rng(0)
    draws = rng.choice([-1, 1], 1_000) * rng.normal(2, 3e-4, 1_000)
    assert get_finding(model, make_result(k=draws), "simulator_failures").passed


def test_failures_that_the_constraint_excludes_pass():
    model = declare_model(
        lambda x, k: (1 + np.sqrt(k - 1) ** 2) * x,
        INPUTS + NOISE,
        {"k": pm.Normal.dist(1, 0.1)},
        constraint=lambda k: k > 1,
    )
    assert get_finding(model, sample_quietly(model), "simulator_failures").value == 0


@pytest.mark.parametrize("limit", [0.7, -1.0])
def test_failure_rate_of_a_fitted_population_matches_its_tail_probability(limit):
    model = bmc.calibration_model(
        lambda x, k: (limit + np.sqrt(k - limit) ** 2) * x,
        simulate_grouped_data(simulate_line, spread=0.05),
        observed="y",
        experiment="shot",
        params={"k": bmc.Aleatory(1.0, 0.2)},
    )
    finding = get_finding(model, sample_quietly(model), "simulator_failures")
    expected = stats.norm.cdf(limit, 1, 0.2)
    assert finding.value == pytest.approx(expected, abs=4 * np.sqrt(expected / 1_000))
    assert finding.passed == (expected < 0.01)


def test_concentration_at_a_bound_detects_a_half_normal_and_not_a_uniform():
    rng = np.random.default_rng(0)
    uniform_results = [is_concentrated_at_bound(rng.uniform(size=400), 0) for _ in range(2_000)]
    half_normal_results = [
        is_concentrated_at_bound(np.abs(rng.normal(size=2_000)), 0) for _ in range(200)
    ]
    assert np.mean(uniform_results) < 0.002
    assert np.mean(half_normal_results) > 0.98


def declare_truncated_offset_model(role, offsets, limit, wrap=lambda function: function):
    """Return a model of one reading of each offset, which fails above `limit`, and exact draws.

    The noise sd is 0.1, and the draws ignore `role`'s prior, which must be much wider.
    """
    model = bmc.calibration_model(
        wrap(lambda x, offset: limit - np.sqrt(limit - offset) ** 2 + x),
        {"shot": np.arange(len(offsets)), "x": np.zeros(len(offsets)), "y": offsets},
        observed="y",
        experiment="shot",
        params={"offset": role},
        noise=0.1,
    )
    posterior = stats.truncnorm(-np.inf, (limit - offsets) / 0.1, offsets, 0.1)
    draws = posterior.rvs((1_000, len(offsets)), random_state=0).reshape(4, -1, len(offsets))
    return model, az.from_dict({"posterior": {"offset": draws}}, dims={"offset": ["shot"]})


@parametrize_simulator_kind
@pytest.mark.parametrize("role", [bmc.Nuisance(pm.Normal.dist(0, 1)), bmc.Aleatory(0.0, 1.0)])
@pytest.mark.parametrize(("largest_offset", "passed"), [(3.5, False), (2.5, True)])
def test_failures_that_bound_one_experiments_value(wrap, role, largest_offset, passed):
    """Only 0.02% of new experiments fail, so only the fitted values can fail the check."""
    offsets = np.append(np.linspace(-1, 1, 19), largest_offset)
    fit = declare_truncated_offset_model(role, offsets, 3.5, wrap)
    assert get_finding(*fit, "simulator_failures").passed == passed


def test_failures_are_found_when_other_experiments_step_outside_a_bounded_prior():
    offsets = np.append(np.zeros(40), 3.5)
    role = bmc.Nuisance(pm.HalfNormal.dist(1))
    model, idata = declare_truncated_offset_model(role, offsets, 3.5)
    idata["posterior"]["offset"] = abs(idata["posterior"]["offset"])
    assert not get_finding(model, idata, "simulator_failures").passed


def test_failure_rate_of_new_nuisance_values_matches_the_priors_tail():
    fit = declare_truncated_offset_model(bmc.Nuisance(pm.Normal.dist(0, 1)), np.zeros(4), 1.5)
    expected = stats.norm.sf(1.5)
    finding = get_finding(*fit, "simulator_failures")
    assert finding.value == pytest.approx(expected, abs=4 * np.sqrt(expected / 1_000))


def compute_decay_p_value(layout, seed, model_error=0.0, unit_count=100, rate_sd=0.05):
    """Return the p-value of `residual_structure` along x, for a decay whose rate is aleatory.

    The true values are a valid posterior draw, so they replace a fit. `layout` says whether x
    varies "within" each experiment, "between" experiments, or between the "rows" of a model without
    experiments. `model_error` is the amplitude of a sine that the data have and the model lacks.
    """
    rng = np.random.default_rng(seed)
    unit_index = np.arange(unit_count).repeat(1 if layout == "rows" else 6)
    x = rng.uniform(0.1, 2, len(unit_index))
    if layout == "between":
        x = x[unit_index]
    rates = rng.normal(0.5, rate_sd, unit_count)
    y = rng.normal(5 * np.exp(-rates[unit_index] * x) + model_error * np.sin(6 * x), 0.05)
    model = bmc.calibration_model(
        lambda x, height, rate: height * np.exp(-rate * x),
        {"shot": unit_index, "x": x, "y": y},
        observed="y",
        experiment=None if layout == "rows" else "shot",
        params={
            "height": pm.Normal.dist(5, 2),
            "rate": bmc.Aleatory(pm.Normal.dist(0.5, 0.3), rate_sd),
        },
        noise=0.05,
    )
    posterior = {
        "height": rng.normal(5, 1e-4, (1, 4)),
        "rate_mu": rng.normal(0.5, 1e-4, (1, 4)),
        "rate": np.tile(rates, (1, 4, 1)),
    }
    idata = az.from_dict({"posterior": posterior}, dims={"rate": [model.problem.unit_dim]})
    findings = check_residual_structure(linearize_model(model, idata))
    return next(finding.value for finding in findings if finding.variable == "x")


@pytest.mark.parametrize(
    ("layout", "model_error"), [("within", 0.03), ("between", 0.2), ("rows", 0.2)]
)
def test_residual_structure_fails_a_nonlinear_aleatory_model_only_if_it_has_model_error(
    layout, model_error
):
    assert compute_decay_p_value(layout, seed=0) > 1e-3
    assert compute_decay_p_value(layout, seed=0, model_error=model_error) < 1e-3


@pytest.mark.broad
@pytest.mark.parametrize("layout", ["within", "between", "rows"])
def test_residual_structure_keeps_its_significance_level_for_a_nonlinear_aleatory_model(layout):
    failure_count = sum(compute_decay_p_value(layout, seed) < 0.01 for seed in range(100))
    assert failure_count <= stats.binom.isf(1e-3, 100, 0.01)
