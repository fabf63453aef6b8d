"""`ObservationModel`: the distribution of the readings, given the simulator's output."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from scipy.special import ndtr

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.declarations.priors import PriorLike
from bmc_pymc.likelihood.quantiles import invert_cdf

if TYPE_CHECKING:
    from bmc_pymc.likelihood.gaussian_noise import GaussianNoise

# With the maximum number of random readings for each row, `estimate_information` is accurate to
# about 10%. A large table uses fewer, to limit the total number of values.
_MAX_INFORMATION_DRAW_COUNT = 200
_MIN_INFORMATION_DRAW_COUNT = 10
_MAX_INFORMATION_VALUE_COUNT = 2_000_000

# The parameters of an observation model by name, as graphs and as arrays.
type ParameterGraphs = Mapping[str, Variable]
type ParameterArrays = Mapping[str, np.ndarray]


class ObservationModel(ABC):
    """The distribution of each reading `y`, given the simulator's output `eta` at its row.

    Pass an instance of a subclass as `noise=` to a factory. A subclass sets `params`, and defines
    `build_pointwise_logp`, `draw_observations` and `compute_cdf`. These must be elementwise, so the
    readings are independent given `eta` and the parameters. The NumPy methods of a subclass receive
    arrays of one shape, in which `eta` is finite.

    Attributes
    ----------
    params : dict
        Each parameter by name: a known number, the name of a numeric column, or a prior. One that
        has a prior is in the posterior under its name. Every method receives their values in its
        argument `params`.
    is_discrete : bool
        Whether the readings are whole numbers. Only censoring needs to know.
    is_symmetric : bool
        Whether the noise is additive and symmetric, which censoring uses for accurate tails.
    min_reading : float
        A lower bound of a continuous reading, for any parameters.
    """

    params: Mapping[str, float | str | PriorLike] = MappingProxyType({})
    is_discrete: bool = False
    is_symmetric: bool = False
    min_reading: float = -np.inf

    @abstractmethod
    def build_pointwise_logp(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        """Return the normalized log density, or log probability, of each reading as a graph."""

    @abstractmethod
    def draw_observations(
        self, eta: np.ndarray, params: ParameterArrays, rng: np.random.Generator
    ) -> np.ndarray:
        """Return one random reading for each element of `eta`."""

    @abstractmethod
    def compute_cdf(self, y: np.ndarray, eta: np.ndarray, params: ParameterArrays) -> np.ndarray:
        """Return P(reading <= y) for any real `y`, including values outside the support."""

    def build_logp(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        """Return the joint log density of the readings. An override must have the same value."""
        return self.build_pointwise_logp(y, eta, params).sum()

    def build_logcdf(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        """Return log P(reading <= y) as a graph. Only censoring needs it."""
        raise NotImplementedError

    def build_logccdf(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        """Return log P(reading > y) as a graph. The default derives it from `build_logcdf`."""
        return pt.log1mexp(self.build_logcdf(y, eta, params))

    @property
    def has_logcdf(self) -> bool:
        """Whether `build_logcdf` is defined."""
        return type(self).build_logcdf is not ObservationModel.build_logcdf

    def compute_survival(
        self, y: np.ndarray, eta: np.ndarray, params: ParameterArrays
    ) -> np.ndarray:
        """Return P(reading > y).

        The default, `1 - compute_cdf`, cannot resolve a probability below 2e-16, and returns that
        upper bound in its place. Override it to resolve smaller ones.
        """
        return np.maximum(1 - self.compute_cdf(y, eta, params), np.finfo(float).eps)

    def compute_moments(
        self, eta: np.ndarray, params: ParameterArrays
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of each reading. Only `variance_split` needs them."""
        raise NotImplementedError(
            f"variance_split needs the mean and the variance of a reading, but the observation "
            f"model {self.name} does not define compute_moments; define it, or split 'eta'"
        )

    def compute_quantile(
        self, level: np.ndarray | float, eta: np.ndarray, params: ParameterArrays
    ) -> np.ndarray:
        """Return the quantile of each reading at `level`. The default inverts `compute_cdf`."""
        levels, outputs, *values = np.broadcast_arrays(level, eta, *params.values())
        flat_outputs = outputs.ravel()
        flat_params = {name: value.ravel() for name, value in zip(params, values, strict=True)}

        def compute_selected_cdf(y: np.ndarray, indices: np.ndarray) -> np.ndarray:
            return self.compute_cdf(y, flat_outputs[indices], select_elements(flat_params, indices))

        quantiles = invert_cdf(compute_selected_cdf, levels.ravel(), flat_outputs)
        return quantiles.reshape(outputs.shape)

    def draw_at_levels(
        self,
        levels: np.ndarray,
        eta: np.ndarray,
        params: ParameterArrays,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return readings for a plot's band: quantiles at the uniform `levels`, or random draws."""
        return self.compute_quantile(levels, eta, params)

    def estimate_information(
        self, eta: np.ndarray, params: ParameterArrays, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the Fisher information of each reading about its `eta`, over (row,).

        It is the mean squared score of random readings. If the log density has no slope in `eta`,
        as for uniform noise, the inverse of `estimate_variance` takes its place.
        """
        draw_count = np.clip(
            _MAX_INFORMATION_VALUE_COUNT // len(eta),
            _MIN_INFORMATION_DRAW_COUNT,
            _MAX_INFORMATION_DRAW_COUNT,
        )
        outputs = np.tile(eta, draw_count)
        repeated_params = {name: np.tile(values, draw_count) for name, values in params.items()}
        readings = self.draw_observations(outputs, repeated_params, rng)
        eta_input = pt.dvector()
        constants = {name: pt.constant(values) for name, values in repeated_params.items()}
        logp = self.build_pointwise_logp(pt.constant(readings), eta_input, constants)
        try:
            score = pt.grad(logp.sum(), eta_input, disconnected_inputs="ignore")
            scores = evaluate_graphs([score], {eta_input: outputs})[0].reshape(draw_count, -1)
        except NullTypeGradError, NotImplementedError:
            scores = np.zeros((1, len(eta)))
        information = np.mean(np.where(np.isfinite(scores), scores, 0) ** 2, axis=0)
        if information.any():
            return information
        with np.errstate(divide="ignore"):
            return 1 / self.estimate_variance(eta, params)

    def estimate_variance(self, eta: np.ndarray, params: ParameterArrays) -> np.ndarray:
        """Return the variance of a normal distribution with the same central 68% interval width.

        It exists for heavy tails too. It scales tolerances and samplers' coordinates, and enters
        no result.
        """
        lower = self.compute_quantile(ndtr(-1.0), eta, params)
        upper = self.compute_quantile(ndtr(1.0), eta, params)
        return ((upper - lower) / 2) ** 2

    def get_gaussian_form(self) -> GaussianNoise | None:
        """Return the model as additive Gaussian noise, or None. Only `Noise` has that form.

        This is the only gate to the features that rely on Gaussian noise: exact integration of
        aleatory values, discrepancies and emulator errors, sufficient statistics, the conjugate
        update of `sigma`, and Gaussian-mixture margins.
        """
        return None

    @property
    def name(self) -> str:
        """The name in messages and in a model's description."""
        return type(self).__name__

    @property
    def is_independent(self) -> bool:
        """Whether the readings are independent. If not, the model describes the fitted rows only.

        Only `Noise(cov=...)` makes them dependent.
        """
        return True

    def select_rows(self, row_indices: np.ndarray) -> ObservationModel:
        """Return the model of a subset of the fitted rows."""
        return self


def select_elements(params: ParameterArrays, index: Any) -> dict[str, np.ndarray]:
    """Return each parameter's array at the NumPy index `index`."""
    return {name: values[index] for name, values in params.items()}
