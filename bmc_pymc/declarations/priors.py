"""One interface to priors, in all the forms that users may give them."""

from contextlib import suppress
from functools import cached_property
from numbers import Real
from typing import Any, Protocol

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.random.basic import LogNormalRV, NormalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomGeneratorType
from pytensor.tensor.variable import TensorVariable
from scipy.special import ndtri, ndtri_exp

from bmc_pymc.backend.batched import BatchedFunction
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.pymc_adapter import contains_random_variables

PRIOR_FORMS = "pm.X.dist(...), or an object with to_pymc() or create_variable()"

# Probabilities are kept this far from 0 and 1, where quantiles are infinite.
_MIN_TAIL_PROBABILITY = 1e-15
# The normal tail probability beyond this z-score is below the smallest float.
_MAX_NORMAL_SCORE = 40
# An empirical CDF of this many draws has a standard error below 0.008.
_EMPIRICAL_CDF_DRAW_COUNT = 4_000
# The magnitudes of an improper prior's trial values are lognormal with this log sd, so that 95% of
# them span five orders of magnitude.
_IMPROPER_LOG_SD = 3
# A larger array is abbreviated in a prior's description. This prints a 5 by 5 covariance in full.
_MAX_PRINTED_VALUE_COUNT = 25


class SupportsToPyMC(Protocol):
    """A prior that converts itself to a PyMC distribution, as those of PreliZ do."""

    def to_pymc(self) -> TensorVariable:
        """Return an unregistered random variable."""


class SupportsCreateVariable(Protocol):
    """A prior that adds its own variables to a model, as those of pymc-extras do."""

    def create_variable(self, name: str) -> TensorVariable:
        """Add the variable `name` to the model in context, and return it."""


type PriorLike = TensorVariable | SupportsToPyMC | SupportsCreateVariable


def is_number(value: object) -> bool:
    """Return whether `value` is a real number, or a zero-dimensional array of one."""
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and value.dtype.kind in "iuf"
    return isinstance(value, Real)


def is_distribution(value: object) -> bool:
    """Return whether `value` is a PyMC random variable, such as `pm.Normal.dist()`."""
    node = getattr(value, "owner", None)
    return isinstance(getattr(node, "op", None), RandomVariable | pm.SymbolicRandomVariable)


def is_prior(value: object) -> bool:
    """Return whether `value` has one of the forms of `PriorLike`."""
    return is_distribution(value) or hasattr(value, "to_pymc") or hasattr(value, "create_variable")


def is_improper(rv: TensorVariable) -> bool:
    """Return whether `rv` is a `Flat` or `HalfFlat` random variable, which cannot be drawn from."""
    return rv.owner is not None and isinstance(rv.owner.op, pm.Flat | pm.HalfFlat)


class Prior:
    """A validated prior.

    Parameters
    ----------
    source
        The user's prior, which should be a `PriorLike`.
    label
        The quantity that has this prior, as error messages name it.
    shape
        The shape that the prior must have, or None to accept a scalar or a vector.
    """

    def __init__(self, source: Any, label: str, shape: tuple[int, ...] | None = ()) -> None:
        self._label = label
        self._description = ""
        # Set if the prior creates several variables, which it must create again in each model.
        self._factory: SupportsCreateVariable | None = None
        variable = source
        if hasattr(source, "to_pymc"):
            with pm.Model(model=None):
                variable = source.to_pymc()
        elif hasattr(source, "create_variable"):
            with pm.Model(model=None) as temporary_model:
                variable = source.create_variable("prior")
            if temporary_model.free_RVs != [variable] or temporary_model.potentials:
                self._factory = source
        self._variable: TensorVariable = variable
        self._draw_source: TensorVariable = variable
        if self._factory is None:
            self._validate_distribution()
        self.shape = self._read_shape(shape)

    def _validate_distribution(self) -> None:
        """Raise unless the prior is a continuous distribution with constant parameters."""
        variable = self._variable
        if not is_distribution(variable):
            raise TypeError(f"the prior of {self._label} must be {PRIOR_FORMS}, not {variable!r}")
        if not variable.dtype.startswith("float"):
            raise ValueError(
                f"the prior of {self._label} is discrete, and only continuous parameters are "
                "calibrated; fit each value as a fixed number and compare the fits"
            )
        # The components of a mixture are random inputs, but they do not remain in its log density.
        has_random_inputs = contains_random_variables(variable.owner.inputs)
        if has_random_inputs and contains_random_variables(
            pm.logp(variable, variable.type(), warn_rvs=False)
        ):
            raise ValueError(
                f"the prior of {self._label} has another random variable as a parameter; "
                "give it numbers, or use Aleatory for a population"
            )

    def _read_shape(self, expected_shape: tuple[int, ...] | None) -> tuple[int, ...]:
        actual_shape = self._variable.type.shape
        if None in actual_shape:
            actual_shape = evaluate_graphs([self._variable], rng=np.random.default_rng(0))[0].shape
        if expected_shape is None and (len(actual_shape) > 1 or 0 in actual_shape):
            raise ValueError(
                f"the prior of {self._label} has shape {actual_shape}, but must be a scalar or a "
                "vector with at least one element; reshape a vector in the simulator"
            )
        if expected_shape not in (None, actual_shape):
            raise ValueError(
                f"the prior of {self._label} has shape {actual_shape}, but needs shape "
                f"{expected_shape}. Only an epistemic parameter can be a vector, and a tuple of "
                "names needs one name for each component"
            )
        return tuple(actual_shape)

    def add_variable(self, name: str, *dims: str | None) -> TensorVariable:
        """Add a variable with this prior to the model in context, and return it.

        A scalar prior is repeated independently along those of `dims` that are not None.
        """
        dims = tuple(dim for dim in dims if dim is not None)
        is_repeated = bool(dims) and not self.shape
        if self._factory is not None:
            if is_repeated:
                raise ValueError(
                    f"the prior of {self._label} creates several variables, so it cannot be "
                    f"repeated by {dims[0]!r}; give a single distribution"
                )
            return self._factory.create_variable(name)
        model = pm.modelcontext(None)
        # Variables that shared a random generator would have identical draws.
        new_generators = {
            generator: pytensor.shared(np.random.default_rng())
            for generator in graph_inputs([self._variable])
            if isinstance(generator.type, RandomGeneratorType)
        }
        variable = clone_replace(self._variable, new_generators)
        if is_repeated:
            variable = change_dist_size(variable, tuple(model.dim_lengths[dim] for dim in dims))
        return model.register_rv(variable, name, dims=dims or None)

    def draw_values(self, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return independent draws over (draw, ...), or trial values if the prior is improper."""
        return draw_values(self._draw_source, draw_count, rng)

    @property
    def is_improper(self) -> bool:
        """Whether the prior is `Flat` or `HalfFlat`."""
        return is_improper(self._variable)

    @property
    def distribution(self) -> TensorVariable | None:
        """The unregistered variable, or None for a prior that creates several variables."""
        return self._variable if self._factory is None else None

    def replace_distribution(
        self, variable: TensorVariable, description: str, draw_source: TensorVariable | None = None
    ) -> Prior:
        """Return `variable` as a prior of the same quantity, which prints as `description`.

        If `draw_source` is given, `draw_values` samples it instead of `variable`.
        """
        replacement = Prior(variable, self._label, self.shape)
        replacement._description = description
        if draw_source is not None:
            replacement._draw_source = draw_source
        return replacement

    def compute_log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at `points`, over (point, ...). It is -inf outside the support."""
        logp, value = self._logp_graph
        log_density = BatchedFunction([value], [logp.sum()])(points)[0]
        return np.where(np.isfinite(log_density), log_density, -np.inf)

    def is_in_support(self, values: Any) -> bool:
        """Return whether `values` are in the support, or True if the support is unknown."""
        if self._factory is not None:
            return True
        logp, value = self._logp_graph
        log_density = evaluate_graphs([logp], {value: np.reshape(values, self.shape)})[0]
        return bool(np.isfinite(log_density).all())

    @cached_property
    def _logp_graph(self) -> tuple[TensorVariable, TensorVariable]:
        """The graph of the log density, and its input."""
        value = self._variable.type()
        return pm.logp(self._variable, value, warn_rvs=False), value

    def map_from_standard_normal(self, z: TensorVariable) -> TensorVariable:
        """Return `F⁻¹(Φ(z))`, for the prior's CDF F and the standard normal CDF Φ."""
        if self._factory is None:
            node = self._variable.owner
            if isinstance(node.op, NormalRV | LogNormalRV):
                mean, sd = node.op.dist_params(node)
                normal = mean + sd * z
                return normal if isinstance(node.op, NormalRV) else pt.exp(normal)
            probability = 0.5 * pt.erfc(-z / np.sqrt(2.0))
            probability = pt.clip(probability, _MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY)
            with suppress(NotImplementedError):
                return pm.icdf(self._variable, probability, warn_rvs=False)
        raise ValueError(
            f"regularizing {self._label} needs the quantiles of its prior {self}, which PyMC "
            "does not implement; use a Normal, LogNormal, TruncatedNormal or Uniform prior"
        )

    def map_to_standard_normal(self, values: np.ndarray) -> np.ndarray:
        """Return `Φ⁻¹(F(values))`. If PyMC has no CDF F for the prior, an empirical one is used."""
        value = pt.tensor(shape=(None,) * values.ndim)
        with suppress(NotImplementedError, ValueError):
            log_cdf = pm.logcdf(self._variable, value, warn_rvs=False)
            if not contains_random_variables(log_cdf):
                scores = ndtri_exp(evaluate_graphs([log_cdf], {value: values})[0])
                return scores.clip(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE)
        draws = np.sort(self.draw_values(_EMPIRICAL_CDF_DRAW_COUNT, np.random.default_rng(0)))
        return ndtri((np.searchsorted(draws, values) + 0.5) / (len(draws) + 1))

    def __str__(self) -> str:
        return self._description or str(self._factory or describe_distribution(self._variable))


def draw_values(variable: TensorVariable, draw_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return independent draws of `variable`, over (draw, ...).

    An improper variable has no draws, so it gives trial values over several orders of magnitude.
    """
    if is_improper(variable):
        return _draw_improper_values(variable, draw_count, rng)
    source_rvs = list(filter(is_distribution, ancestors([variable])))
    if len(source_rvs) == 1 and not is_improper(source_rvs[0]):
        (source_rv,) = source_rvs
        with suppress(NotImplementedError):  # Not every distribution can be resized.
            batched = change_dist_size(source_rv, (draw_count,), expand=True)
            if variable is not source_rv:
                batched = vectorize_graph(variable, {source_rv: batched})
            return evaluate_graphs([batched], rng=rng)[0]
    return np.array([evaluate_graphs([variable], rng=rng)[0] for _ in range(draw_count)])


def _draw_improper_values(
    rv: TensorVariable, draw_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return values with lognormal magnitudes, and with random signs unless `rv` is `HalfFlat`."""
    shape = (draw_count, *rv.type.shape)
    sign = 1 if isinstance(rv.owner.op, pm.HalfFlat) else rng.choice([-1, 1], shape)
    return sign * np.exp(rng.normal(0, _IMPROPER_LOG_SD, shape))


def describe_distribution(variable: TensorVariable) -> str:
    """Return text such as `Normal(0, 10)`, in PyMC's internal parametrization and order."""
    op = variable.owner.op
    name = getattr(op, "_print_name", (type(op).__name__,))[0]
    try:
        parameters = op.dist_params(variable.owner)
    except TypeError, AttributeError, ValueError:  # A symbolic variable without a signature.
        parameters = [value for value in variable.owner.inputs if isinstance(value, TensorVariable)]
    return f"{name}({', '.join(map(_describe_parameter, parameters))})"


def _describe_parameter(parameter: TensorVariable) -> str:
    """Return a parameter's name or value, or "..." if it is an expression of random variables."""
    if is_distribution(parameter):
        return parameter.name or describe_distribution(parameter)
    if contains_random_variables(parameter):
        return "..."
    return format_numbers(evaluate_graphs([parameter])[0])


def format_numbers(values: Any) -> str:
    """Return a number or an array as one line of text, to six significant digits."""
    text = np.array2string(
        np.squeeze(np.asarray(values, dtype=float)),
        separator=", ",
        threshold=_MAX_PRINTED_VALUE_COUNT,
        formatter={"float_kind": "{:.6g}".format},
    )
    return " ".join(text.split())
