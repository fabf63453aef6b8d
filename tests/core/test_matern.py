"""The Matérn correlation and its slope against the general form with Bessel functions."""

import numpy as np
import pytest
from scipy.special import gamma, kv

from bmc_pymc.core.matern import MATERN_52_COEFFICIENT, evaluate_matern


@pytest.mark.parametrize(("smoothness", "coefficient"), [(1.5, 0.0), (2.5, MATERN_52_COEFFICIENT)])
def test_correlation_and_slope_match_the_bessel_form(smoothness, coefficient):
    t = np.geomspace(1e-3, 50, 30)
    correlation, slope = evaluate_matern(t, np.exp(-t), coefficient)
    prefactor = 2 ** (1 - smoothness) / gamma(smoothness) * t**smoothness
    np.testing.assert_allclose(correlation, prefactor * kv(smoothness, t), rtol=1e-12)
    np.testing.assert_allclose(slope * t, -prefactor * kv(smoothness - 1, t), rtol=1e-12)
