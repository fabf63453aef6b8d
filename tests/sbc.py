"""Simulation-based calibration (Talts and others, 2018; Modrák and others, 2023).

If inference is right, a truth drawn from the prior has a uniform rank among its posterior's draws.
"""

import warnings
from types import MappingProxyType

import numpy as np
import pandas as pd
import pymc as pm
from reference import sample_quietly
from scipy import stats

import bmc_pymc as bmc

RANKED_DRAW_COUNT = 40


class CutScenario:
    """A model whose cut posterior equals its full posterior, so that its ranks are uniform.

    The readings depend on `a + c` alone, whose prior is independent of the cut variable `c`.
    """

    x = np.linspace(0.2, 1, 5)
    noise_sd = 0.3

    def __str__(self):
        return "cut"

    @property
    def sample_options(self):
        return {"cut": "c"}

    def draw_truth(self, rng):
        c = rng.normal()
        return {"a": rng.normal(-c, 0.7), "c": c}

    def build_reading_distribution(self, values):
        mean = np.exp((values["a"] + values["c"]) * self.x)
        return stats.multivariate_normal(mean, self.noise_sd**2)

    def declare_model(self, y):
        with pm.Model() as model:
            c = pm.Normal("c")
            a = pm.Normal("a", -c, 0.7)
            pm.Normal("y", pm.math.exp((a + c) * self.x), self.noise_sd, observed=y)
        return model


def compute_ranks(scenario, seed, **options):
    """Return each quantity's randomized rank in (0, 1), for one synthetic data set.

    The rank is that of the true value among the posterior draws. Of an array, only the element at
    flat index 1 is ranked.
    """
    rng = np.random.default_rng([seed, *str(scenario).encode()])
    truth = scenario.draw_truth(rng)
    y = scenario.build_reading_distribution(truth).rvs(random_state=rng)
    with warnings.catch_warnings(action="ignore", category=bmc.ConvergenceWarning):
        idata = sample_quietly(
            scenario.declare_model(y), seed, cores=1, **(scenario.sample_options | options)
        )
    flat_draws = {name: np.concatenate(idata.posterior[name].values) for name in truth}
    draw_indices = np.linspace(0, len(flat_draws["a"]), RANKED_DRAW_COUNT, endpoint=False).astype(
        int
    )
    value_sets = [
        truth,
        *({name: draws[i] for name, draws in flat_draws.items()} for i in draw_indices),
    ]

    def compute_quantities(values):
        elements = {
            name: np.ravel(array)[min(1, np.size(array) - 1)] for name, array in values.items()
        }
        return elements | {"log-likelihood": scenario.build_reading_distribution(values).logpdf(y)}

    table = pd.DataFrame(map(compute_quantities, value_sets))
    return ((table[1:] < table.iloc[0]).sum() + rng.random(table.shape[1])) / (
        RANKED_DRAW_COUNT + 1
    )


def compute_p_values(all_ranks):
    """Return p-values of each quantity's ranks, for a bias, a wrong width and a wrong shape."""
    table = pd.DataFrame(all_ranks)
    replication_count = len(table)
    z = stats.norm.ppf(table)
    variance_probability = stats.chi2.cdf((z**2).sum(axis=0), replication_count)
    tests = {
        "bias": 2 * stats.norm.sf(np.abs(z.sum(axis=0)) / np.sqrt(replication_count)),
        "width": 2 * np.minimum(variance_probability, 1 - variance_probability),
        "shape": stats.kstest(table.to_numpy(), stats.uniform.cdf).pvalue,
    }
    return pd.DataFrame(tests, table.columns).stack()


class OdeScenario:
    """Logistic growth through `solve_ode`. The data come from the equation's closed form."""

    time = np.linspace(0.5, 6, 8)
    noise_sd = 0.1
    log_sd = 0.3
    medians = MappingProxyType({"a": 1.0, "capacity": 2.0, "start": 0.2})

    def __str__(self):
        return "ode"

    @property
    def sample_options(self):
        return {}

    def draw_truth(self, rng):
        return {name: m * rng.lognormal(0, self.log_sd) for name, m in self.medians.items()}

    def build_reading_distribution(self, values):
        ratio = values["capacity"] / values["start"] - 1
        mean = values["capacity"] / (1 + ratio * np.exp(-values["a"] * self.time))
        return stats.multivariate_normal(mean, self.noise_sd**2)

    def declare_model(self, y):
        def solve_growth(time, a, capacity, start):
            return bmc.solve_ode(lambda t, n: a * n * (1 - n / capacity), [start], time)[0]

        priors = {
            name: pm.LogNormal.dist(np.log(median), self.log_sd)
            for name, median in self.medians.items()
        }
        data = {"time": self.time, "y": y}
        noise = bmc.Noise(self.noise_sd)
        return bmc.epistemic_model(solve_growth, data, observed="y", priors=priors, noise=noise)
