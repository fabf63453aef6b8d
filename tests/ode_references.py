"""The two ODE problems of posteriordb, and the comparison with their reference quantiles."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from reference import SHARED_DATA_DIRECTORY

import bmc_pymc as bmc

DATA_DIRECTORY = SHARED_DATA_DIRECTORY / "ode"
# The number of posteriordb's reference draws. They are nearly independent, so it is also their ESS.
REFERENCE_DRAW_COUNT = 10_000
PERCENTAGES = (1, 5, 50, 95, 99)


def simulate_pelts(time, alpha, beta, gamma, delta, hare_0, lynx_0):
    def compute_rates(t, state):
        hare, lynx = state
        return [(alpha - beta * lynx) * hare, (delta * hare - gamma) * lynx]

    return bmc.solve_ode(compute_rates, [hare_0, lynx_0], time)


def declare_lynx_hare():
    """Return the Lotka-Volterra model of posteriordb. `sigma` is over the outputs (hare, lynx)."""
    priors = {}
    for names, mean, sd in [(("alpha", "gamma"), 1, 0.5), (("beta", "delta"), 0.05, 0.05)]:
        priors |= {name: pm.TruncatedNormal.dist(mean, sd, lower=0) for name in names}
    priors |= {name: pm.LogNormal.dist(np.log(10), 1) for name in ("hare_0", "lynx_0")}
    return bmc.epistemic_model(
        simulate_pelts,
        pd.read_csv(DATA_DIRECTORY / "lynx-hare.csv"),
        observed=["hare", "lynx"],
        priors=priors,
        noise=bmc.Noise(pm.LogNormal.dist(-1, 1), log=True),
    )


def simulate_concentration(time, k_a, K_m, V_m):
    def compute_rate(t, state):
        return 15 * k_a * np.exp(-k_a * t) - V_m / 2 * state[0] / (K_m + state[0])

    return bmc.solve_ode(compute_rate, [0.0], time)[0]


def declare_one_compartment():
    """Return posteriordb's model of first-order absorption and Michaelis-Menten elimination."""
    return bmc.epistemic_model(
        simulate_concentration,
        pd.read_csv(DATA_DIRECTORY / "one-compartment.csv"),
        observed="concentration",
        priors={name: pm.HalfCauchy.dist(1) for name in ("k_a", "K_m", "V_m")},
        noise=bmc.Noise(pm.HalfCauchy.dist(1), log=True),
    )


DECLARATIONS = {"lynx-hare": declare_lynx_hare, "one-compartment": declare_one_compartment}


def compute_quantile_errors(problem_name, idata):
    """Return the error of the posterior's CDF at each reference quantile, in standard errors."""
    table = pd.read_csv(DATA_DIRECTORY / "reference.csv").query("problem == @problem_name")
    errors = {}
    for row in table.to_dict("records"):
        name = row["parameter"]
        if name.startswith("sigma_"):
            draws = idata.posterior["sigma"].sel(output=name.removeprefix("sigma_")).values
        else:
            draws = idata.posterior[name].values
        for percentage in PERCENTAGES:
            probability = percentage / 100
            is_below = (draws < row[f"q{percentage}"]).astype(float)
            ess = float(az.ess(is_below, method="mean"))
            variance = probability * (1 - probability) * (1 / ess + 1 / REFERENCE_DRAW_COUNT)
            errors[name, percentage] = (is_below.mean() - probability) / np.sqrt(variance)
    return pd.Series(errors)
