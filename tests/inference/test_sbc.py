"""A quick slice of simulation-based calibration. `benchmarks/calibration_ranks.py` is the study."""

import pytest
from sbc import compute_p_values, compute_ranks
from scenarios import Scenario

pytestmark = pytest.mark.broad
SHORT_RUN = {"draws": 100, "tune": 150, "chains": 2}


def compute_smallest_p_value(scenario):
    """Return the smallest p-value with Bonferroni's correction."""
    p = compute_p_values([compute_ranks(scenario, seed, **SHORT_RUN) for seed in range(40)])
    return p.min() * len(p)


@pytest.mark.parametrize(
    "scenario",
    [Scenario("correlated", "by"), Scenario("hierarchical", "relative", "matern52")],
    ids=str,
)
def test_ranks_are_uniform(scenario):
    assert compute_smallest_p_value(scenario) > 1e-3


def test_ranks_are_not_uniform_with_an_incorrect_noise_sd():
    assert compute_smallest_p_value(Scenario(noise_sd_factor=0.5)) < 1e-3
