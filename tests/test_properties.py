"""Results are invariant to row order, experiment labels, units and the number of cores."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_same_moments, make_black_box, sample_quietly, simulate_grouped_data

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.declarations.labels import fold_label


def simulate_growth(x, k, rate):
    return k * np.exp(rate * x)


DATA = simulate_grouped_data(lambda x, k: simulate_growth(x, k, 0.7), experiments=5, readings=5)
VARYING_RATE_DATA = simulate_grouped_data(
    lambda x, k: simulate_growth(x, 1, k), experiments=5, readings=5
)
TEXT_LABELS = st.text(min_size=1).map(str.strip).filter(bool)
# Each function takes the priors of `k` and `rate`, and returns arguments of `calibration_model`.
OPTIONS_BY_KIND = {
    "linear": lambda k, rate: {"params": {"k": bmc.Aleatory(k), "rate": rate}},
    "nonlinear": lambda k, rate: {"params": {"k": k, "rate": bmc.Aleatory(rate)}},
    "discrepancy": lambda k, rate: {
        "params": {"k": bmc.Nuisance(k), "rate": rate},
        "discrepancy": bmc.Discrepancy("x"),
    },
}


def declare_model(kind, data=DATA, x_unit=1.0, y_unit=1.0, simulator=simulate_growth):
    priors = pm.Normal.dist(y_unit, 0.5 * y_unit), pm.Normal.dist(0, 2 / x_unit)
    data = data.assign(x=data.x * x_unit, y=data.y * y_unit)
    return bmc.calibration_model(
        simulator, data, observed="y", experiment="shot", **OPTIONS_BY_KIND[kind](*priors)
    )


def compute_log_density(model, index_by_label):
    """Evaluate the log density at a point that is the same under any relabeling of the shots.

    `index_by_label` gives each shot's original index, which sets its parameter values.
    """
    point = model.initial_point()
    original_indices = np.array([index_by_label[label] for label in model.coords["shot"]])
    replacements = {}
    for variable in model.value_vars:
        shift = 0.1 * original_indices if variable.ndim else 0.1
        replacements[variable] = np.asarray(point[variable.name] + shift)
    return evaluate_graphs([model.logp()], replacements)[0]


@pytest.mark.parametrize("kind", OPTIONS_BY_KIND)
@settings(max_examples=3)
@given(
    order=st.permutations(range(len(DATA))),
    labels=st.lists(TEXT_LABELS, min_size=5, max_size=5, unique_by=fold_label)
    | st.lists(st.integers(-9, 10**9), min_size=5, max_size=5, unique=True),
)
def test_log_density_is_invariant_to_row_order_and_labels(kind, order, labels):
    numbered = DATA.assign(shot=DATA.shot.str[1:].astype(int))
    relabeled = numbered.assign(shot=[labels[i] for i in numbered.shot]).iloc[order]
    expected = compute_log_density(declare_model(kind, numbered), range(5))
    index_by_label = {label: i for i, label in enumerate(labels)}
    assert compute_log_density(declare_model(kind, relabeled), index_by_label) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("kind", "simulator"),
    [
        *((kind, simulate_growth) for kind in OPTIONS_BY_KIND),
        ("discrepancy", make_black_box(simulate_growth)),
    ],
)
@pytest.mark.broad
def test_posterior_and_checks_are_invariant_to_units(kind, simulator):
    def fit_in_units(x_unit, y_unit, function):
        model = declare_model(
            kind, VARYING_RATE_DATA if kind == "nonlinear" else DATA, x_unit, y_unit, function
        )
        idata = sample_quietly(model, cores=1)
        rate = idata.posterior["rate_new" if kind == "nonlinear" else "rate"]
        prediction = bmc.predict(
            model, idata, {"x": [1.2 * x_unit]}, draws=1_000, aleatory_draws=1, random_seed=1
        )
        failed_checks = set(bmc.check(model, idata).query("not passed")["check"])
        draws_in_base_units = [
            rate * x_unit,
            idata.posterior["sigma"] / y_unit,
            prediction.predictions["y"].squeeze() / y_unit,
        ]
        return failed_checks, draws_in_base_units

    expected_failures, expected_draws = fit_in_units(1, 1, simulate_growth)
    unit_pairs = [(1e-12, 1e12)]
    if simulator is simulate_growth:
        unit_pairs.append((1e12, 1e-12))
    for x_unit, y_unit in unit_pairs:
        failed_checks, draws = fit_in_units(x_unit, y_unit, simulator)
        assert failed_checks == expected_failures
        for actual, expected in zip(draws, expected_draws, strict=True):
            assert_same_moments(actual, expected)


@pytest.mark.filterwarnings("ignore::bmc_pymc.ConvergenceWarning")
@pytest.mark.parametrize(
    "options",
    [*({"method": method} for method in ("auto", "nuts", "dram", "gibbs", "smc")), {"cut": "k"}],
    ids=str,
)
def test_draws_are_identical_on_one_core_and_two(options):
    model = declare_model("discrepancy")
    serial, parallel = (
        sample_quietly(model, cores=cores, draws=100, **options).posterior for cores in (1, 2)
    )
    xr.testing.assert_equal(serial, parallel)
