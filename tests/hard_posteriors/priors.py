"""Scalar priors with a NumPy quantile function and CDF, and the equivalent PyMC distribution.

Each imports PyMC only in `build_distribution`, because a peer's environment does not have it.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri


@dataclass(frozen=True)
class Uniform:
    lower: float
    upper: float

    def compute_quantile(self, probability):
        return self.lower + (self.upper - self.lower) * probability

    def compute_cdf(self, value):
        return np.clip((value - self.lower) / (self.upper - self.lower), 0, 1)

    def build_distribution(self):
        import pymc as pm

        return pm.Uniform.dist(self.lower, self.upper)


@dataclass(frozen=True)
class Normal:
    mu: float
    sigma: float

    def compute_quantile(self, probability):
        return self.mu + self.sigma * ndtri(probability)

    def compute_cdf(self, value):
        return ndtr((value - self.mu) / self.sigma)

    def build_distribution(self):
        import pymc as pm

        return pm.Normal.dist(self.mu, self.sigma)


@dataclass(frozen=True)
class LogNormal:
    median: float
    log_sd: float

    def compute_quantile(self, probability):
        return self.median * np.exp(self.log_sd * ndtri(probability))

    def compute_cdf(self, value):
        positive_value = np.maximum(value, np.finfo(float).tiny)
        return ndtr((np.log(positive_value) - np.log(self.median)) / self.log_sd)

    def build_distribution(self):
        import pymc as pm

        return pm.LogNormal.dist(np.log(self.median), self.log_sd)


@dataclass(frozen=True)
class HalfNormal:
    sigma: float

    def compute_quantile(self, probability):
        return -self.sigma * ndtri((1 - probability) / 2)

    def compute_cdf(self, value):
        return 2 * ndtr(np.maximum(value, 0) / self.sigma) - 1

    def build_distribution(self):
        import pymc as pm

        return pm.HalfNormal.dist(self.sigma)


@dataclass(frozen=True)
class HalfCauchy:
    scale: float

    def compute_quantile(self, probability):
        return self.scale * np.tan(np.pi / 2 * probability)

    def compute_cdf(self, value):
        return 2 / np.pi * np.arctan(np.maximum(value, 0) / self.scale)

    def build_distribution(self):
        import pymc as pm

        return pm.HalfCauchy.dist(self.scale)


type Prior = Uniform | Normal | LogNormal | HalfNormal | HalfCauchy
