"""Wilks' distribution-free tolerance limits."""

import numpy as np
import pytest

import bmc_pymc as bmc


def test_wilks_sample_sizes_match_published_values():
    assert [bmc.wilks_sample_size(0.95, 0.95, order) for order in (1, 2, 3)] == [59, 93, 124]
    assert bmc.wilks_sample_size(0.99, 0.99) == 459


def test_wilks_limit_is_an_order_statistic():
    runs = np.random.default_rng(0).permutation(124.0 - np.arange(124))
    assert bmc.tolerance_limit(runs) == 122
    assert bmc.tolerance_limit(runs, side="lower") == 3
    with pytest.warns(UserWarning, match="1 of the 124 runs failed"):
        assert bmc.tolerance_limit(np.where(runs == 1, np.nan, runs)) == 123
    with pytest.raises(ValueError, match="needs 59 runs"):
        bmc.tolerance_limit(runs[:58])
