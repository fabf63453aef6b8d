"""Read the `noise` argument of a factory, and adapt a user's observation model to the library."""

from collections.abc import Callable
from copy import copy
from functools import partial

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.declarations.likelihood import Likelihood, resolve_likelihood_arguments
from bmc_pymc.declarations.measurements import Measurements
from bmc_pymc.declarations.noise import (
    Noise,
    NoiseScale,
    NoiseSpec,
    read_noise,
    read_observation_parameters,
)
from bmc_pymc.likelihood.gaussian_noise import GaussianNoise
from bmc_pymc.likelihood.protocol import ObservationModel, ParameterArrays, ParameterGraphs
from bmc_pymc.likelihood.pymc_distribution import PyMCDistribution
from bmc_pymc.likelihood.student_t import StudentTNoise

type NoiseLike = NoiseScale | Noise | Likelihood | ObservationModel


def read_observation_model(
    noise: NoiseLike | NoiseSpec | None, input_columns: list[str], measurements: Measurements
) -> tuple[NoiseSpec, ObservationModel]:
    """Validate `noise`, and return its terms and its observation model.

    `input_columns` are the simulator's columns.
    """
    if isinstance(noise, NoiseSpec):
        return noise, StudentTNoise() if noise.is_student_t else GaussianNoise(noise.cov)
    if isinstance(noise, type) and issubclass(noise, ObservationModel):
        raise TypeError(f"noise is the class {noise.__name__}; pass an instance of it")
    if isinstance(noise, Noise) and isinstance(noise.sigma, ObservationModel):
        raise TypeError(
            "Noise and its options relative, x_error, by and cov are Gaussian, so they cannot be "
            f"combined with the observation model {noise.sigma.name}; pass that alone as noise="
        )
    if isinstance(noise, Noise) and isinstance(noise.sigma, Likelihood):
        raise TypeError("a Likelihood cannot be combined with Noise; pass it alone as noise=")
    if isinstance(noise, Likelihood):
        columns = measurements.frame.columns
        sources = resolve_likelihood_arguments(noise, columns, measurements.observed)
        spec = read_observation_parameters(sources, input_columns)
        return spec, UserModelAdapter(PyMCDistribution(noise.function, list(sources)))
    if not isinstance(noise, ObservationModel):
        spec = read_noise(noise, input_columns, measurements.has_reading)
        return spec, StudentTNoise() if spec.is_student_t else GaussianNoise(spec.cov)
    if noise.get_gaussian_form() is not None or not noise.is_independent:
        raise TypeError(
            f"the observation model {noise.name} must not override get_gaussian_form or "
            "is_independent; declare Gaussian or correlated noise with bmc.Noise"
        )
    return read_observation_parameters(noise.params, input_columns), UserModelAdapter(noise)


class UserModelAdapter(ObservationModel):
    """Broadcasts the arguments of a user's model, and keeps failed simulator runs away from it.

    Where `eta` is not finite, the log density is -inf, a draw is `eta`, and a probability is NaN.
    """

    def __init__(self, user_model: ObservationModel) -> None:
        # The graph is built once, so a later assignment to an attribute must not reach the draws.
        self._user_model = copy(user_model)
        self.is_discrete = user_model.is_discrete
        self.is_symmetric = user_model.is_symmetric
        self.min_reading = user_model.min_reading

    @property
    def has_logcdf(self) -> bool:
        return self._user_model.has_logcdf

    @property
    def name(self) -> str:
        return self._user_model.name

    def build_pointwise_logp(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        logp = pt.as_tensor(self._user_model.build_pointwise_logp(y, eta, params))
        if logp.ndim != max(y.ndim, eta.ndim):
            raise ValueError(
                f"{self.name}.build_pointwise_logp must return one value for each reading, but "
                f"its result has {logp.ndim} dimensions"
            )
        return pt.switch(pt.isnan(eta) | pt.isinf(eta), -np.inf, logp)

    def build_logp(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        has_failed = (pt.isnan(eta) | pt.isinf(eta)).sum() > 0
        return pt.switch(has_failed, -np.inf, self._user_model.build_logp(y, eta, params))

    def build_logcdf(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        return self._user_model.build_logcdf(y, eta, params)

    def build_logccdf(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        return self._user_model.build_logccdf(y, eta, params)

    def draw_at_levels(
        self,
        levels: np.ndarray,
        eta: np.ndarray,
        params: ParameterArrays,
        rng: np.random.Generator,
    ) -> np.ndarray:
        function = partial(self._user_model.draw_at_levels, rng=rng)
        readings = self._apply_to_finite("draw_at_levels", function, [levels, eta], params)
        return np.where(np.isinf(eta), eta, readings)

    def estimate_variance(self, eta: np.ndarray, params: ParameterArrays) -> np.ndarray:
        function = self._user_model.estimate_variance
        return self._apply_to_finite("estimate_variance", function, [eta], params)

    def draw_observations(
        self, eta: np.ndarray, params: ParameterArrays, rng: np.random.Generator
    ) -> np.ndarray:
        def draw_readings(outputs: np.ndarray, values: ParameterArrays) -> np.ndarray:
            return self._user_model.draw_observations(outputs, values, rng)

        readings = self._apply_to_finite("draw_observations", draw_readings, [eta], params)
        return np.where(np.isinf(eta), eta, readings)

    def compute_cdf(self, y: np.ndarray, eta: np.ndarray, params: ParameterArrays) -> np.ndarray:
        return self._apply_to_finite("compute_cdf", self._user_model.compute_cdf, [y, eta], params)

    def compute_survival(
        self, y: np.ndarray, eta: np.ndarray, params: ParameterArrays
    ) -> np.ndarray:
        function = self._user_model.compute_survival
        return self._apply_to_finite("compute_survival", function, [y, eta], params)

    def compute_quantile(
        self, level: np.ndarray | float, eta: np.ndarray, params: ParameterArrays
    ) -> np.ndarray:
        function = self._user_model.compute_quantile
        return self._apply_to_finite("compute_quantile", function, [np.array(level), eta], params)

    def compute_moments(
        self, eta: np.ndarray, params: ParameterArrays
    ) -> tuple[np.ndarray, np.ndarray]:
        def compute_moment(index: int) -> np.ndarray:
            def select_moment(outputs: np.ndarray, values: ParameterArrays) -> np.ndarray:
                return self._user_model.compute_moments(outputs, values)[index]

            return self._apply_to_finite("compute_moments", select_moment, [eta], params)

        return compute_moment(0), compute_moment(1)

    def _apply_to_finite(
        self,
        method_name: str,
        function: Callable[..., np.ndarray],
        arguments: list[np.ndarray],
        params: ParameterArrays,
    ) -> np.ndarray:
        """Return `function(*arguments, params)`, or NaN where the last argument is not finite."""
        arrays = np.broadcast_arrays(*arguments, *params.values())
        is_finite = np.isfinite(arrays[len(arguments) - 1])
        vectors = [array[is_finite] for array in arrays]
        selected_params = dict(zip(params, vectors[len(arguments) :], strict=True))
        values = function(*vectors[: len(arguments)], selected_params)
        if np.shape(values) != vectors[0].shape:
            raise ValueError(
                f"{self.name}.{method_name} must return the shape of eta, {vectors[0].shape}, "
                f"but returned the shape {np.shape(values)}"
            )
        result = np.full(is_finite.shape, np.nan)
        result[is_finite] = values
        return result
