"""Synthetic calibrations for `max_calls`, with a simulator that records its calls."""

import functools

import numpy as np
import pymc as pm
from reference import compute_grid_moments, make_black_box

import bmc_pymc as bmc

NOISE_SD = 0.1
X = np.linspace(0.2, 4, 12)
BOUNDS = {"level": (0.5, 6.0), "rate": (0.05, 3.0)}
# The maximum error of a converged fit's posterior mean, in posterior sds.
MAX_MEAN_ERROR = 0.2
# The maximum relative error of a converged fit's posterior sd.
MAX_SD_ERROR = 0.15


def simulate_rise(x, level, rate):
    return level * (1 - np.exp(-rate * x))


Y = np.random.default_rng(0).normal(simulate_rise(X, 2.0, 0.7), NOISE_SD)


def record_calls(function, calls=None):
    """Return `function` as a black box that appends each call to `calls`, its attribute."""

    @functools.wraps(function)
    def record_call(**arguments):
        calls.append(arguments)
        return function(**arguments)

    calls = [] if calls is None else calls
    black_box = make_black_box(record_call)
    black_box.calls = calls
    return black_box


def declare_rise_model(simulator, noise=NOISE_SD, **options):
    priors = {name: pm.Uniform.dist(*bounds) for name, bounds in BOUNDS.items()}
    data = {"x": X, "y": Y}
    return bmc.epistemic_model(simulator, data, observed="y", priors=priors, noise=noise, **options)


def compute_rise_moments(
    compute_extra_logp=lambda level, rate: 0.0, compute_sd=lambda *_: NOISE_SD
):
    """Return the posterior mean and sd of `level` and `rate`, by quadrature.

    `compute_extra_logp(level, rate)` is added to the log density, and `compute_sd(x, level, rate)`
    gives the noise sd.
    """

    def compute_logp(level, rate):
        arguments = (X, level[..., None], rate[..., None])
        sd = compute_sd(*arguments)
        terms = -0.5 * ((Y - simulate_rise(*arguments)) / sd) ** 2 - np.log(sd)
        return terms.sum(axis=-1) + compute_extra_logp(level, rate)

    return compute_grid_moments(compute_logp, level=(1.2, 3.5, 300), rate=(0.2, 1.6, 300))


def assert_accurate(idata, moments):
    """Assert that the fit has converged, and matches each variable's (mean, sd) in `moments`."""
    assert idata.posterior.attrs["converged"] == 1
    for name, (mean, sd) in moments.items():
        draws = idata.posterior[name]
        assert (abs(draws.mean(["chain", "draw"]) - mean) < MAX_MEAN_ERROR * sd).all(), name
        assert (abs(draws.std(["chain", "draw"]) / sd - 1) < MAX_SD_ERROR).all(), name


def compute_moments(idata, names):
    """Return the mean and the sd of each variable of a result."""
    dims = ["chain", "draw"]
    return {k: (idata.posterior[k].mean(dims), idata.posterior[k].std(dims)) for k in names}
