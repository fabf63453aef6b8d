"""Seconds from declaration to a converged answer with default settings, on large synthetic data.

Each posterior is compared with the values that generated its data. Pass "rows", "bumps" or
"linear bumps" to run only those problems.
"""

import inspect
import sys

import numpy as np
import pandas as pd
import pymc as pm
from measure import measure_time, reference

import bmc_pymc as bmc

ROW_COUNT = 1_000_000
BUMP_COUNT = 20
EXPERIMENT_COUNT = 40
READINGS_PER_EXPERIMENT = 30
INTERVAL_PROBABILITIES = (0.05, 0.95)


def declare_decay(rng):
    """Return a two-parameter exponential decay on a million rows, and its true values."""

    def simulate_decay(x, amplitude, rate):
        return amplitude * np.exp(-rate * x)

    truth = {"amplitude": 2.0, "rate": 0.7, "sigma": 0.05}
    x = rng.uniform(0, 3, ROW_COUNT)
    y = rng.normal(simulate_decay(x, truth["amplitude"], truth["rate"]), truth["sigma"])
    priors = {"amplitude": pm.Uniform.dist(0, 5), "rate": pm.Uniform.dist(0, 3)}
    data = pd.DataFrame({"x": x, "y": y})
    return bmc.epistemic_model(simulate_decay, data, observed="y", priors=priors), truth


def declare_bumps(rng, link=np.log1p):
    """Return a model whose correlated aleatory parameters weight 20 bumps, and its true values."""
    names = [f"w{index}" for index in range(BUMP_COUNT)]
    centers = np.linspace(0, 1, BUMP_COUNT)

    def simulate_bumps(x, **weights):
        bumps = [np.exp(-0.5 * ((x - center) * BUMP_COUNT) ** 2) for center in centers]
        return link(sum(weights[name] * bump for name, bump in zip(names, bumps, strict=True)))

    # The factory matches columns and parameters to the names in the signature.
    simulate_bumps.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in ["x", *names]]
    )
    means = rng.normal(1, 0.2, BUMP_COUNT)
    sd = 0.2
    indices = np.arange(BUMP_COUNT)
    correlation = 0.5 ** np.abs(indices[:, None] - indices)
    weights = rng.multivariate_normal(means, sd**2 * correlation, EXPERIMENT_COUNT)
    truth = dict(zip(names, weights.T, strict=True))
    shot = np.arange(EXPERIMENT_COUNT).repeat(READINGS_PER_EXPERIMENT)
    x = np.tile(np.linspace(0, 1, READINGS_PER_EXPERIMENT), EXPERIMENT_COUNT)
    truth["sigma"] = 0.02
    eta = simulate_bumps(x, **{name: truth[name][shot] for name in names})
    data = pd.DataFrame({"shot": shot, "x": x, "y": rng.normal(eta, truth["sigma"])})
    params = {name: bmc.Aleatory(pm.Normal.dist(1, 0.5), pm.HalfNormal.dist(0.3)) for name in names}
    for name, mean in zip(names, means, strict=True):
        truth[f"{name}_mu"] = mean
        truth[f"{name}_sigma"] = sd
    model = bmc.calibration_model(
        simulate_bumps, data, observed="y", experiment="shot", params=params
    )
    return model, truth


PROBLEMS = {
    "rows": declare_decay,
    "bumps": declare_bumps,
    # The weights enter linearly, so they are integrated out.
    "linear bumps": lambda rng: declare_bumps(rng, link=lambda total: total),
}


def count_covered_values(posterior, truth):
    """Return the number of true values inside their posterior interval, and the total number."""
    is_covered = []
    for name, value in truth.items():
        lower, upper = np.quantile(posterior[name], INTERVAL_PROBABILITIES, axis=(0, 1))
        is_covered += np.ravel((lower < value) & (value < upper)).tolist()
    return sum(is_covered), len(is_covered)


if __name__ == "__main__":
    for label in sys.argv[1:] or PROBLEMS:
        with measure_time() as elapsed:
            model, truth = PROBLEMS[label](np.random.default_rng(0))
            posterior = reference.sample_quietly(model).posterior
        covered_count, value_count = count_covered_values(posterior, truth)
        status = "converged" if posterior.attrs["converged"] else "NOT CONVERGED"
        print(
            f"{label:<13}{elapsed.wall:6.1f} s ({elapsed.cpu:.1f} CPU s), {status} by "
            f"{posterior.attrs['method']}; {covered_count} of {value_count} true values are in "
            "their 90% intervals",
            flush=True,
        )
