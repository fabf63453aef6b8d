"""The observation model that `Likelihood` declares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors
from scipy.integrate import tanhsinh
from scipy.special import ndtr

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.pymc_adapter import (
    contains_random_variables,
    has_positive_support,
    split_parameter_checks,
)
from bmc_pymc.declarations.priors import is_distribution, is_improper
from bmc_pymc.declarations.spread import ONE_SD_PROBABILITIES
from bmc_pymc.likelihood.protocol import (
    ObservationModel,
    ParameterArrays,
    ParameterGraphs,
    select_elements,
)

# The quadrature of a density needs only a rough center and width, which this many draws give.
_PILOT_DRAW_COUNT = 15
# The relative error of a tail probability, which is far below any margin's Monte Carlo error.
_QUADRATURE_TOLERANCE = 1e-7
# The last refinement level of the tanh-sinh quadrature, which has about 1,000 nodes.
_MAX_QUADRATURE_LEVEL = 6
# The distributions are integrated in batches of this size, which bounds the memory to 100 MB.
_QUADRATURE_BATCH_SIZE = 2_000
# `eta` counts as a typical reading if it is within this many sds of the median.
_MAX_TYPICAL_SCORE = 2.0


@dataclass(frozen=True)
class _ElementwiseGraph:
    """A scalar `output` of the scalar `inputs`, which is applied elementwise to vectors."""

    inputs: list[Variable]
    output: Variable

    def build_graph(self, *arguments: Variable) -> Variable:
        used_inputs = set(ancestors([self.output]))
        pairs = zip(self.inputs, arguments, strict=True)
        replacements = {key: pt.as_tensor(value) for key, value in pairs if key in used_inputs}
        return vectorize_graph(self.output, replacements) if replacements else self.output

    def compute_values(self, *arrays: np.ndarray) -> np.ndarray:
        vectors = [array.ravel() for array in np.broadcast_arrays(*arrays)]
        placeholders = [pt.dvector() for _ in vectors]
        given = dict(zip(placeholders, vectors, strict=True))
        (values,) = evaluate_graphs([self.build_graph(*placeholders)], given)
        shape = np.broadcast_shapes(*map(np.shape, arrays))
        return np.broadcast_to(values, vectors[0].shape).reshape(shape)


class PyMCDistribution(ObservationModel):
    """The distribution `function(eta=..., **params)`, with PyMC's own density and CDF.

    Where the distribution's parameters are invalid, the log density is -inf, and draws and
    probabilities are NaN. A continuous distribution that has no CDF in PyMC is integrated
    numerically.
    """

    def __init__(self, function: Callable[..., Variable], parameter_names: Sequence[str]) -> None:
        self._function = function
        self._parameter_names = list(parameter_names)
        # A reading (or a probability, for the inverse CDF), followed by `eta` and the parameters.
        self._inputs = [pt.dscalar() for _ in range(2 + len(parameter_names))]
        self._rv = self._create_rv(self._inputs[1:])
        self._validate_rv()
        self.is_discrete = not self._rv.dtype.startswith("float")
        self.min_reading = 0.0 if has_positive_support(self._rv) else -np.inf
        logp = pm.logp(self._rv, self._inputs[0], warn_rvs=False)
        if contains_random_variables(logp):
            raise ValueError(
                f"{self.name} has another random variable as a parameter; name it as an argument "
                "of the function, and give its prior in params"
            )
        logp, is_valid = split_parameter_checks(logp)
        self._is_valid = _ElementwiseGraph(self._inputs, is_valid)
        self._logp = _ElementwiseGraph(self._inputs, pt.switch(is_valid, logp, -np.inf))
        self._logcdf = self._build_optional_graph(pm.logcdf)
        self._logccdf = self._build_optional_graph(pm.logccdf)
        self._icdf = self._build_optional_graph(pm.icdf)
        if self.is_discrete and self._logcdf is None:
            raise ValueError(
                f"{self.name} is discrete and has no logcdf in PyMC, which margins and checks "
                "need; define its CDF in a subclass of bmc_pymc.protocols.ObservationModel"
            )

    def _create_rv(self, arguments: Sequence[Variable]) -> Variable:
        keywords = dict(zip(["eta", *self._parameter_names], arguments, strict=True))
        with pm.Model(model=None):
            return self._function(**keywords)

    def _validate_rv(self) -> None:
        rv = self._rv
        if not is_distribution(rv) or rv.name is not None or is_improper(rv):
            raise TypeError(
                "the function of a Likelihood must return a proper distribution as "
                f"pm.X.dist(...), but returned {rv!r}"
            )
        if rv.ndim:
            raise ValueError(
                f"{self.name} must be the distribution of one reading, but has {rv.ndim} "
                "dimensions; omit its shape, and give values that differ by row as data columns"
            )
        if self._inputs[1] not in ancestors([rv]):
            raise ValueError(f"{self.name} does not use `eta`, the simulator's output")

    def _build_optional_graph(self, build: Callable[..., Variable]) -> _ElementwiseGraph | None:
        """Return the graph that `build`, such as `pm.logcdf`, gives, or None if PyMC has none."""
        try:
            graph = build(self._rv, self._inputs[0], warn_rvs=False)
        except NotImplementedError:
            return None
        graph, is_valid = split_parameter_checks(graph)
        return _ElementwiseGraph(self._inputs, pt.switch(is_valid, graph, np.nan))

    def _order_parameters(self, params: ParameterGraphs | ParameterArrays) -> list[Any]:
        return [params[name] for name in self._parameter_names]

    @property
    def name(self) -> str:
        op = self._rv.owner.op
        return f"Likelihood({getattr(op, '_print_name', (type(op).__name__,))[0]})"

    @property
    def has_logcdf(self) -> bool:
        return self._logcdf is not None

    def build_pointwise_logp(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        return self._logp.build_graph(y, eta, *self._order_parameters(params))

    def build_logcdf(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        assert self._logcdf is not None
        return self._logcdf.build_graph(y, eta, *self._order_parameters(params))

    def build_logccdf(self, y: Variable, eta: Variable, params: ParameterGraphs) -> Variable:
        assert self._logccdf is not None
        return self._logccdf.build_graph(y, eta, *self._order_parameters(params))

    def draw_observations(
        self, eta: np.ndarray, params: ParameterArrays, rng: np.random.Generator
    ) -> np.ndarray:
        arrays = np.broadcast_arrays(eta, *self._order_parameters(params))
        is_valid = self._is_valid.compute_values(np.zeros(()), *arrays).astype(bool)
        vectors = [array[is_valid] for array in arrays]
        readings = np.full(is_valid.shape, np.nan)
        try:
            readings[is_valid] = self._draw_vector(vectors, rng)
        except TypeError:
            # NumPy needs an integer type for some parameters, such as a number of trials.
            vectors = [v.astype(np.int64) if (v == v.round()).all() else v for v in vectors]
            readings[is_valid] = self._draw_vector(vectors, rng)
        return readings

    def _draw_vector(self, vectors: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        given = {pt.vector(dtype=vector.dtype.name): vector for vector in vectors}
        return evaluate_graphs([self._create_rv(list(given))], given, rng)[0]

    def compute_cdf(self, y: np.ndarray, eta: np.ndarray, params: ParameterArrays) -> np.ndarray:
        if self._logcdf is None:
            return self._integrate_tails(y, eta, params)[0]
        return np.exp(self._evaluate_at_readings(self._logcdf, y, eta, params))

    def compute_survival(
        self, y: np.ndarray, eta: np.ndarray, params: ParameterArrays
    ) -> np.ndarray:
        """Return P(reading > y). Where PyMC's CDF rounds to 1, return the bound 2e-16."""
        if self._logccdf is None:
            survival = self._integrate_tails(y, eta, params)[1]
        else:
            survival = np.exp(self._evaluate_at_readings(self._logccdf, y, eta, params))
        return np.where(survival == 0, np.finfo(float).eps, survival)

    def _evaluate_at_readings(
        self, graph: _ElementwiseGraph, y: np.ndarray, eta: np.ndarray, params: ParameterArrays
    ) -> np.ndarray:
        # PyMC's discrete CDFs are defined at whole numbers only.
        values = np.floor(y) if self.is_discrete else y
        return graph.compute_values(values, eta, *self._order_parameters(params))

    def compute_quantile(
        self, level: np.ndarray | float, eta: np.ndarray, params: ParameterArrays
    ) -> np.ndarray:
        if self._icdf is not None:
            return self._icdf.compute_values(np.array(level), eta, *self._order_parameters(params))
        quantiles = super().compute_quantile(level, eta, params)
        return quantiles.round() if self.is_discrete else quantiles

    def compute_moments(
        self, eta: np.ndarray, params: ParameterArrays
    ) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError(
            f"variance_split needs the mean and the variance of a reading, which PyMC does not "
            f"give for {self.name}; split 'eta', or use tolerance_limit, exceedance or pbox"
        )

    def draw_at_levels(
        self,
        levels: np.ndarray,
        eta: np.ndarray,
        params: ParameterArrays,
        rng: np.random.Generator,
    ) -> np.ndarray:
        if self._icdf is None:
            return self.draw_observations(eta, params, rng)
        return self.compute_quantile(levels, eta, params)

    def estimate_variance(self, eta: np.ndarray, params: ParameterArrays) -> np.ndarray:
        """Return NaN unless `eta` is a typical reading, as a logit or a probability is not.

        Least squares would then mislead the samplers, and NaN makes them ignore the row.
        """
        variance = super().estimate_variance(eta, params)
        tail_probability = ndtr(-_MAX_TYPICAL_SCORE)
        is_typical = self.compute_cdf(eta, eta, params) > tail_probability
        is_typical &= self.compute_survival(eta, eta, params) > tail_probability
        return np.where(is_typical, variance, np.nan)

    def _integrate_tails(
        self, y: np.ndarray, eta: np.ndarray, params: ParameterArrays
    ) -> np.ndarray:
        """Return P(reading <= y) and P(reading > y), along a new first axis."""
        arrays = np.broadcast_arrays(y, eta, *params.values())
        flat_y, flat_eta, *flat_values = (array.ravel() for array in arrays)
        flat_params = dict(zip(params, flat_values, strict=True))
        tails = np.empty((2, len(flat_y)))
        for start in range(0, len(flat_y), _QUADRATURE_BATCH_SIZE):
            batch = slice(start, start + _QUADRATURE_BATCH_SIZE)
            batch_params = select_elements(flat_params, batch)
            tails[:, batch] = self._integrate_batch(flat_y[batch], flat_eta[batch], batch_params)
        return tails.reshape(2, *arrays[0].shape)

    def _integrate_batch(
        self, y: np.ndarray, eta: np.ndarray, params: ParameterArrays
    ) -> np.ndarray:
        """Integrate the density from `y` away from the median, which keeps small tails accurate."""
        repeated_eta = np.broadcast_to(eta, (_PILOT_DRAW_COUNT, len(eta)))
        draws = self.draw_observations(repeated_eta, params, np.random.default_rng(0))
        lower, median, upper = np.quantile(draws, ONE_SD_PROBABILITIES, axis=0)
        is_lower_tail = y < median
        step = np.where(is_lower_tail, lower - upper, upper - lower)

        def compute_integrand(
            t: np.ndarray, y: np.ndarray, step: np.ndarray, *rest: np.ndarray
        ) -> np.ndarray:
            return np.abs(step) * np.exp(self._logp.compute_values(y + step * t, *rest))

        end = np.where(is_lower_tail, (self.min_reading - y) / step, np.inf).clip(0)
        with np.errstate(all="ignore"):
            tail = tanhsinh(
                compute_integrand,
                0,
                end,
                args=(y, step, eta, *self._order_parameters(params)),
                rtol=_QUADRATURE_TOLERANCE,
                maxlevel=_MAX_QUADRATURE_LEVEL,
            ).integral
        return np.where(is_lower_tail, [tail, 1 - tail], [1 - tail, tail])
