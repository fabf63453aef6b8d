"""The reference solutions that other tests rely on agree with PyMC."""

import numpy as np
import pymc as pm
import pytest
from scenarios import Scenario

from bmc_pymc.backend.evaluation import evaluate_graphs


@pytest.mark.parametrize(
    ("discrepancy", "covariance_class"),
    [
        ("matern52", pm.gp.cov.Matern52),
        ("matern32", pm.gp.cov.Matern32),
        ("expquad", pm.gp.cov.ExpQuad),
        ("shared", pm.gp.cov.Matern52),
    ],
)
def test_scenario_draws_data_from_the_kernel_that_it_declares(discrepancy, covariance_class):
    # With values that vary by row, the discrepancy is one process over all rows.
    scenario = Scenario("by row", "number", discrepancy)
    truth = scenario.draw_truth(np.random.default_rng(0))
    kernel = covariance_class(1, ls=truth["discrepancy_lengthscale"])
    (correlation,) = evaluate_graphs([kernel(scenario.table[["x"]].to_numpy())], {})
    noise_sd = 0.08  # The known sd of a scenario whose noise is "number".
    noise_covariance = noise_sd**2 * np.eye(len(scenario.table))
    expected = truth["discrepancy_sigma"] ** 2 * correlation + noise_covariance
    np.testing.assert_allclose(scenario.build_reading_distribution(truth).cov, expected, rtol=1e-6)
