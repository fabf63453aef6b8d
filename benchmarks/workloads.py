"""Benchmark problems, each with synthetic data, a bmc model, a PyMC model and exact moments."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from measure import reference
from scipy import stats
from scipy.special import logsumexp

import bmc_pymc as bmc


@dataclass(frozen=True)
class InverseGammaVariance:
    """A prior of an sd whose square is inverse gamma: the conjugate prior that the peers use."""

    shape: float
    scale: float

    def create_variable(self, name):
        variance = pm.InverseGamma(f"{name}_squared", self.shape, self.scale)
        return pm.Deterministic(name, pt.sqrt(variance))

    def logpdf(self, sd):
        return stats.invgamma.logpdf(sd**2, self.shape, scale=self.scale) + np.log(sd)


NOISE_PRIOR = InverseGammaVariance(1, 0.01)
POPULATION_SD_PRIOR = InverseGammaVariance(2, 0.02)


@dataclass(frozen=True)
class LineWorkload:
    """Porter and Mousseau's equation 3: a line with one slope `k` and unknown noise."""

    row_count: int
    var_names = ("k", "sigma")
    parametrizations = ("plain PyMC",)

    def simulate_data(self, seed=0):
        return reference.simulate_equation_4(self.row_count, seed, psi=0, sigma=0.1)

    def declare_bmc_model(self, data):
        priors = {"k": pm.Uniform.dist(-10, 10)}
        return bmc.epistemic_model(
            reference.simulate_line, data, observed="y", priors=priors, noise=NOISE_PRIOR
        )

    def declare_pymc_model(self, data, parametrization):
        with pm.Model() as model:
            mean = pm.Uniform("k", -10, 10) * data.x.to_numpy()
            pm.Normal("y", mean, NOISE_PRIOR.create_variable("sigma"), observed=data.y)
        return model

    def compute_exact_moments(self, data):
        x = data.x.to_numpy()
        y = data.y.to_numpy()
        grid_half_width = 1.5 / np.sqrt(self.row_count)

        def compute_logp(k, sigma):
            sum_of_squares = y @ y - 2 * k * (x @ y) + k**2 * (x @ x)
            return (
                NOISE_PRIOR.logpdf(sigma)
                - self.row_count * np.log(sigma)
                - sum_of_squares / (2 * sigma**2)
            )

        return reference.compute_grid_moments(
            compute_logp,
            k=(1 - grid_half_width, 1 + grid_half_width, 300),
            sigma=(0.1 - grid_half_width / 2, 0.1 + grid_half_width / 2, 300),
        )


@dataclass(frozen=True)
class HierarchicalWorkload:
    """A line `k x` or a decay `exp(-k x)`, whose `k` varies by shot (experiment).

    A line with one reading a shot is Porter and Mousseau's equation 4. `noise` is the known sd.
    """

    shot_count: int
    readings_per_shot: int
    noise: float
    is_linear: bool = True
    var_names = ("k_mu", "k_sigma")
    parametrizations = ("centered", "non-centered")

    def simulate_output(self, x, k):
        return k * x if self.is_linear else np.exp(-k * x)

    def simulate_data(self, seed=0):
        rng = np.random.default_rng(seed)
        shot = np.arange(self.shot_count).repeat(self.readings_per_shot)
        x = rng.random(len(shot)) * (1 if self.is_linear else 3)
        y = rng.normal(
            self.simulate_output(x, rng.normal(1, 0.1, self.shot_count)[shot]), self.noise
        )
        return pd.DataFrame({"shot": shot, "x": x, "y": y})

    def declare_bmc_model(self, data):
        return bmc.calibration_model(
            self.simulate_output,
            data,
            observed="y",
            params={"k": bmc.Aleatory(pm.Normal.dist(1, 2), POPULATION_SD_PRIOR)},
            experiment="shot" if self.readings_per_shot > 1 else None,
            noise=self.noise,
        )

    def declare_pymc_model(self, data, parametrization):
        with pm.Model() as model:
            mu = pm.Normal("k_mu", 1, 2)
            sigma = POPULATION_SD_PRIOR.create_variable("k_sigma")
            if parametrization == "centered":
                k = pm.Normal("k", mu, sigma, shape=self.shot_count)
            else:
                k = mu + sigma * pm.Normal("z", shape=self.shot_count)
            mean = self.simulate_output(data.x.to_numpy(), k[data.shot.to_numpy()])
            pm.Normal("y", mean, self.noise, observed=data.y)
        return model

    def compute_exact_moments(self, data):
        """Integrate out each experiment's `k` on a grid."""
        k = np.linspace(0.3, 1.7, 700)
        grid_half_width = 0.7 / np.sqrt(self.shot_count)
        log_likelihood = stats.norm.logpdf(
            data.y.to_numpy(), self.simulate_output(data.x.to_numpy(), k[:, None]), self.noise
        )
        log_likelihood = log_likelihood.reshape(len(k), self.shot_count, -1).sum(axis=2)
        likelihood = np.exp(log_likelihood - logsumexp(log_likelihood, axis=0))

        def compute_logp(k_mu, k_sigma):
            marginal_likelihoods = (
                stats.norm.pdf(k, k_mu[..., None], k_sigma[..., None]) @ likelihood
            )
            log_prior = stats.norm.logpdf(k_mu, 1, 2) + POPULATION_SD_PRIOR.logpdf(k_sigma)
            return log_prior + np.log(marginal_likelihoods + 1e-300).sum(axis=-1)

        return reference.compute_grid_moments(
            compute_logp,
            k_mu=(1 - grid_half_width, 1 + grid_half_width, 60),
            k_sigma=(max(0.02, 0.1 - grid_half_width), 0.1 + grid_half_width, 60),
        )


WORKLOADS = {
    "equation 3, 100 rows": LineWorkload(100),
    "equation 3, 100,000 rows": LineWorkload(100_000),
    "equation 4, 1,000 rows": HierarchicalWorkload(1_000, 1, 0.01),
    "aleatory slope, 20 experiments of 10": HierarchicalWorkload(20, 10, 0.05),
    "nonlinear, 50 experiments of 10": HierarchicalWorkload(50, 10, 0.05, is_linear=False),
}
