"""The observation model that `Noise` declares."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy.special import ndtr, ndtri

from bmc_pymc.backend.special_ops import NormalLogCdf
from bmc_pymc.likelihood.covariance import Covariance
from bmc_pymc.likelihood.gaussian import GaussianObservations, factor_covariance
from bmc_pymc.likelihood.gaussian_kernels import LOG_2PI
from bmc_pymc.likelihood.protocol import ObservationModel, ParameterArrays, ParameterGraphs


@dataclass(frozen=True, eq=False)
class GaussianNoise(ObservationModel):
    """Additive Gaussian noise. The values in `params` are the variances of independent terms.

    `cov` is a known covariance over the fitted rows, which is added to those terms. With it, the
    last axis of every array must be those rows.
    """

    cov: np.ndarray | None = None

    is_symmetric = True

    def get_gaussian_form(self) -> Self:
        return self

    @property
    def is_independent(self) -> bool:
        return self.cov is None

    @property
    def correlated_variance(self) -> np.ndarray | float:
        """The diagonal of `cov`, or zero without one."""
        return 0.0 if self.cov is None else np.diag(self.cov)

    def select_rows(self, row_indices: np.ndarray) -> GaussianNoise:
        if self.cov is None:
            return self
        return GaussianNoise(self.cov[np.ix_(row_indices, row_indices)])

    def build_distribution(self, eta: Variable, params: ParameterGraphs) -> GaussianObservations:
        """Return the symbolic distribution, to which further Gaussian terms can be added."""
        variance = sum(params.values(), pt.constant(np.float64(0)))
        return GaussianObservations(eta, variance, cov=self.cov)

    def build_covariance(self, variance: np.ndarray, group_index: np.ndarray) -> Covariance:
        """Return the numeric covariance, given the independent `variance` of each row."""
        return Covariance(variance, group_index, dense=self.cov)

    def build_logp(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        return self.build_distribution(eta, params).build_logp(y)

    def build_pointwise_logp(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        """Return each reading's log density given the others. With `cov` it has no gradient."""
        distribution = self.build_distribution(eta, params)
        if self.cov is not None:
            return distribution.build_leave_one_out_logp(y)
        variance = distribution.variance
        return -0.5 * (pt.sqr(y - eta) / variance + pt.log(variance) + LOG_2PI)

    def build_logcdf(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        variance = sum(params.values(), pt.as_tensor(np.float64(self.correlated_variance)))
        return NormalLogCdf()((y - eta) / pt.sqrt(variance))[0]

    def build_logccdf(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        return self.build_logcdf(-y, -eta, params)

    def compute_independent_variance(self, eta: np.ndarray, params: ParameterArrays) -> np.ndarray:
        """Return the sum of the terms' variances, without `cov`, in the shape of `eta`."""
        variance = sum(params.values(), np.zeros(eta.shape))
        # Relative noise is infinite where eta is, and must not turn the reading into NaN.
        return np.where(np.isinf(eta), 0.0, variance)

    def estimate_variance(self, eta: np.ndarray, params: ParameterArrays) -> np.ndarray:
        """Return the exact variance of each reading."""
        return self.compute_independent_variance(eta, params) + self.correlated_variance

    def compute_moments(
        self, eta: np.ndarray, params: ParameterArrays
    ) -> tuple[np.ndarray, np.ndarray]:
        return eta, self.estimate_variance(eta, params)

    def draw_observations(
        self, eta: np.ndarray, params: ParameterArrays, rng: np.random.Generator
    ) -> np.ndarray:
        sd = np.sqrt(self.compute_independent_variance(eta, params))
        readings = eta + sd * rng.standard_normal(eta.shape)
        if self._covariance_factor is not None:
            readings += rng.standard_normal(eta.shape) @ self._covariance_factor.T
        return readings

    def compute_cdf(self, y: np.ndarray, eta: np.ndarray, params: ParameterArrays) -> np.ndarray:
        return ndtr((y - eta) / np.sqrt(self.estimate_variance(eta, params)))

    def compute_survival(
        self, y: np.ndarray, eta: np.ndarray, params: ParameterArrays
    ) -> np.ndarray:
        return ndtr((eta - y) / np.sqrt(self.estimate_variance(eta, params)))

    def compute_quantile(
        self, level: np.ndarray | float, eta: np.ndarray, params: ParameterArrays
    ) -> np.ndarray:
        return eta + np.sqrt(self.estimate_variance(eta, params)) * ndtri(level)

    @cached_property
    def _covariance_factor(self) -> np.ndarray | None:
        return None if self.cov is None else factor_covariance(self.cov)
