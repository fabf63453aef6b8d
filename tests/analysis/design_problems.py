"""Synthetic design problems whose posteriors are given as draws, and their reference gains.

A gain is the expected information gain of a candidate experiment, in nats.
"""

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy import stats
from scipy.special import logsumexp

import bmc_pymc as bmc

DRAW_COUNT = 4_000
CHAIN_COUNT = 4


def draw_normals(dimension, seed=0):
    """Return shuffled quasi-random normals over (dimension, draw), which have little error."""
    rng = np.random.default_rng(seed)
    points = stats.qmc.Sobol(dimension, rng=rng).random(4_096)[:DRAW_COUNT]
    return stats.norm.ppf(rng.permutation(points)).T


def build_result(**draws):
    """Return a result whose posterior holds `draws`, each over (draw,)."""
    variables = {
        name: (("chain", "draw"), values.reshape(CHAIN_COUNT, -1)) for name, values in draws.items()
    }
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables)})


def declare_model(simulator, params, **options):
    """Return a model with placeholder readings. The tests supply its posterior draws directly."""
    data = {"shot": [0, 0, 1, 1], "x": [0.5, 1.0, 0.5, 1.0], "y": [1.0, 2.0, 1.0, 2.0]}
    return bmc.calibration_model(
        simulator, data, observed="y", experiment="shot", params=params, **options
    )


def build_candidates(designs):
    """Return a table with one candidate for each list of x values, labelled by its index."""
    frames = [pd.DataFrame({"shot": index, "x": x}) for index, x in enumerate(designs)]
    return pd.concat(frames, ignore_index=True).astype({"x": float})


def compute_linear_gain(signal_covariance, error_covariance):
    """Return the mutual information of a Gaussian signal and its sum with Gaussian errors."""
    total = np.linalg.slogdet(signal_covariance + error_covariance)[1]
    return (total - np.linalg.slogdet(error_covariance)[1]) / 2


class NonlinearProblem:
    """The model `function(x, k)` with k ~ N(k_mu, k_sigma), for uncertain k_mu and k_sigma."""

    def __init__(self, function, noise_sd, mu_sd=0.15, wrap=lambda function: function, nu=None):
        self.function = function
        self.noise = stats.norm(0, noise_sd) if nu is None else stats.t(nu, 0, noise_sd)
        params = {"k": bmc.Aleatory(pm.Normal.dist(1, 1), pm.HalfNormal.dist(1))}
        self.model = declare_model(wrap(function), params, noise=bmc.Noise(noise_sd, nu=nu))
        normals = draw_normals(2)
        self.mu = 0.5 + mu_sd * normals[0]
        self.sigma = 0.4 * np.exp(0.2 * normals[1])
        self.idata = build_result(k_mu=self.mu, k_sigma=self.sigma)

    def compute_nested_monte_carlo(self, x, reading_count=2_000):
        """Return the gain, its standard error, and the share of the variance of k_mu removed.

        Each simulated reading reweights all posterior draws, with k integrated on a fine grid.
        """
        rng = np.random.default_rng(1)
        x = np.asarray(x, dtype=float)
        grid = np.linspace(-4, 5, 1_500)
        population = stats.norm.pdf(grid[:, None], self.mu, self.sigma)
        marginal = population.mean(axis=1).cumsum()
        levels = (np.arange(reading_count) + 0.5) / reading_count
        k = np.interp(levels, marginal / marginal[-1], grid + np.diff(grid)[0] / 2)
        y = self.function(x, k[:, None]) + self.noise.rvs((reading_count, len(x)), rng)
        outputs = self.function(x, grid[:, None])
        logp = sum(self.noise.logpdf(y[:, [row]] - outputs[:, row]) for row in range(len(x)))
        weights = np.exp(logp - logsumexp(logp, axis=1, keepdims=True)).round(30) @ population
        weights /= weights.sum(axis=1, keepdims=True)
        divergences = stats.entropy(weights, np.ones((1, DRAW_COUNT)), axis=1)
        standard_error = divergences.std() / np.sqrt(reading_count)
        return divergences.mean(), standard_error, np.var(weights @ self.mu) / self.mu.var()
