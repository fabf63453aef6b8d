"""The observation model that `Noise(nu=...)` declares."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy.special import stdtr, stdtrit

from bmc_pymc.declarations.noise import NU_NAME
from bmc_pymc.likelihood.protocol import ObservationModel, ParameterArrays, ParameterGraphs
from bmc_pymc.likelihood.special_functions import StudentTLogCdf, StudentTLogConstant


class StudentTNoise(ObservationModel):
    """Additive Student-t noise, parametrized as `pm.StudentT`.

    `params` holds the degrees of freedom, and terms whose sum is the square of the scale.
    """

    is_symmetric = True

    @property
    def name(self) -> str:
        return "Noise(nu=...)"

    def build_pointwise_logp(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        nu = params[NU_NAME]
        squared_scale = _sum_scale_terms(params)
        log_constant = StudentTLogConstant()(pt.atleast_1d(nu))[0] - pt.log(squared_scale) / 2
        return log_constant - (nu + 1) / 2 * pt.log1p(pt.sqr(y - eta) * (1 / (nu * squared_scale)))

    def build_logcdf(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        z = (y - eta) / pt.sqrt(_sum_scale_terms(params))
        return StudentTLogCdf()(z, pt.broadcast_to(params[NU_NAME], z.shape))[0]

    def build_logccdf(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        return self.build_logcdf(-y, -eta, params)

    def draw_observations(
        self, eta: np.ndarray, params: ParameterArrays, rng: np.random.Generator
    ) -> np.ndarray:
        return eta + _compute_scale(eta, params) * rng.standard_t(params[NU_NAME], eta.shape)

    def compute_cdf(self, y: np.ndarray, eta: np.ndarray, params: ParameterArrays) -> np.ndarray:
        return stdtr(params[NU_NAME], (y - eta) / _compute_scale(eta, params))

    def compute_survival(
        self, y: np.ndarray, eta: np.ndarray, params: ParameterArrays
    ) -> np.ndarray:
        return self.compute_cdf(-y, -eta, params)

    def compute_quantile(
        self, level: np.ndarray | float, eta: np.ndarray, params: ParameterArrays
    ) -> np.ndarray:
        nu = np.asarray(params[NU_NAME])
        if nu.ndim and (nu == nu[..., :1]).all():
            nu = nu[..., :1]  # `stdtrit` is slow, and the rows usually share one value.
        return eta + _compute_scale(eta, params) * stdtrit(nu, level)

    def compute_moments(
        self, eta: np.ndarray, params: ParameterArrays
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance, which is infinite unless nu exceeds 2."""
        nu = params[NU_NAME]
        with np.errstate(divide="ignore"):
            return eta, _compute_scale(eta, params) ** 2 * nu / np.maximum(nu - 2, 0)

    def estimate_information(
        self, eta: np.ndarray, params: ParameterArrays, rng: np.random.Generator
    ) -> np.ndarray:
        nu = params[NU_NAME]
        return (nu + 1) / (nu + 3) / _compute_scale(eta, params) ** 2


def _sum_scale_terms(params: ParameterGraphs | ParameterArrays) -> Variable:
    return sum(value for name, value in params.items() if name != NU_NAME)


def _compute_scale(eta: np.ndarray, params: ParameterArrays) -> np.ndarray:
    # Relative noise is infinite where eta is, and must not turn the reading into NaN.
    return np.sqrt(np.where(np.isinf(eta), 1.0, _sum_scale_terms(params)))
