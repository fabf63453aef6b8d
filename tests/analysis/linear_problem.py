"""A synthetic calibration problem with a known posterior, shared by the margin tests."""

import numpy as np
import pymc as pm
import xarray as xr
from reference import simulate_equation_4, simulate_line
from scipy import stats

import bmc_pymc as bmc

ALEATORY_SD = 0.1
NOISE_SD = 0.03
PRIOR_SD = 10
DRAW_COUNT = 4_000
CHAIN_COUNT = 4
RUN_OPTIONS = {"random_seed": 1, "progressbar": False}


class LinearProblem:
    """The model y = k x + noise with k ~ N(k_mu, ALEATORY_SD), and its exact normal `posterior`."""

    def __init__(self, simulator=simulate_line):
        # Synthetic rows of y = k x + noise, each with its own slope k.
        data = simulate_equation_4(30, sigma=NOISE_SD)
        params = {"k": bmc.Aleatory(pm.Normal.dist(0, PRIOR_SD), ALEATORY_SD)}
        self.model = bmc.calibration_model(
            simulator, data, observed="y", params=params, noise=NOISE_SD
        )
        weights = data.x / (ALEATORY_SD**2 * data.x**2 + NOISE_SD**2)
        variance = 1 / (1 / PRIOR_SD**2 + weights @ data.x)
        self.posterior = stats.norm(variance * weights @ data.y, np.sqrt(variance))
        # Evenly spaced quantiles have no sampling error, so only the summaries' error is tested.
        quantiles = self.posterior.ppf((np.arange(DRAW_COUNT) + 0.5) / DRAW_COUNT)
        draws = np.random.default_rng(0).permutation(quantiles).reshape(CHAIN_COUNT, -1)
        dataset = xr.Dataset({"k_mu": (("chain", "draw"), draws)}, {"draw": range(draws.shape[1])})
        self.idata = xr.DataTree.from_dict({"posterior": dataset})

    def propagate(self, function, **options):
        return bmc.propagate(self.model, self.idata, function, **(RUN_OPTIONS | options))

    def get_selected_means(self, result):
        """Return the draws of k_mu that `result` used."""
        return self.idata.posterior["k_mu"].sel(draw=result.predictions["draw"].values)

    def compute_mean_quantiles(self, result):
        """Return the 5%, 50% and 95% quantiles of the draws of k_mu that `result` used."""
        return np.quantile(self.get_selected_means(result), [0.05, 0.5, 0.95], method="weibull")
