"""The graphs of a continuous PyMC family: its density, normal scores, quantiles and support.

The normal score of a value x is `Φ⁻¹(F(x))`, for the family's CDF F and the standard normal CDF Φ.
`arguments` holds a tensor for each of a family's unknown arguments, in order. Every function is
elementwise, and broadcasts its inputs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar.math as scalar_math
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.logprob.transforms import (
    CircularTransform,
    IntervalTransform,
    LogOddsTransform,
    LogTransform,
)
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors, toposort
from scipy.special import ndtr

from bmc_pymc.backend.pymc_adapter import split_parameter_checks
from bmc_pymc.backend.special_ops import LogGamma, NormalLogCdf, NormalScore
from bmc_pymc.declarations.priors import is_distribution, is_improper
from bmc_pymc.declarations.spread import MIN_DIVISOR
from bmc_pymc.declarations.support import Support

type Arguments = Sequence[Variable]

LOG_SQRT_2PI = float(np.log(2 * np.pi) / 2)
# The special functions that are computed by iteration. Their derivatives with respect to a shape
# argument are slow or missing.
_ITERATIVE_OPS = (
    scalar_math.GammaInc,
    scalar_math.GammaIncC,
    scalar_math.GammaIncInv,
    scalar_math.GammaIncCInv,
    scalar_math.BetaInc,
    scalar_math.BetaIncInv,
)
# The exp-sinh quadrature rule for an integral from 0 to infinity (Takahasi and Mori, 1974). Its 65
# nodes reach from 1e-11 to 1e11, and give a smooth density's tail probability to about six digits.
_QUADRATURE_STEP = 7 / 64
_QUADRATURE_GRID = _QUADRATURE_STEP * np.arange(-32, 33)
_QUADRATURE_NODES = np.exp(np.pi / 2 * np.sinh(_QUADRATURE_GRID))
_QUADRATURE_WEIGHTS = _QUADRATURE_STEP * np.pi / 2 * np.cosh(_QUADRATURE_GRID) * _QUADRATURE_NODES
# The quadrature nodes are scaled by the distribution's sd plus this fraction of the distance from
# its center to the start of the integral, so that they also cover a power-law tail.
_RELATIVE_QUADRATURE_LENGTH = 0.01


class Family:
    """The distribution `distribution.dist(**constants, **unknown_arguments)`.

    `unknown_names` lists the keys of `unknown_arguments`, in the order of each method's
    `arguments`. `label` names the population in error messages.
    """

    def __init__(
        self,
        distribution: Any,
        constants: Mapping[str, float],
        unknown_names: Sequence[str],
        label: str,
    ) -> None:
        self.name: str = distribution.__name__
        # The inputs and the output of each graph that `FamilyMarginal` has built from this family.
        self.graph_cache: dict[object, tuple[list[Variable], Variable]] = {}
        self._value = pt.dscalar()
        self._arguments = [pt.dscalar() for _ in unknown_names]
        keywords = {name: np.float64(value) for name, value in constants.items()}
        keywords |= dict(zip(unknown_names, self._arguments, strict=True))
        self._rv = _create_rv(distribution, keywords, label)
        self._support = _find_support(_create_rv(distribution, keywords, label))
        logp = pm.logp(self._rv, self._value, warn_rvs=False)
        self._logp, self._is_valid = split_parameter_checks(logp)
        self._logcdf = self._build_optional_graph(pm.logcdf)
        self._icdf = self._build_optional_graph(pm.icdf)

    def _build_optional_graph(self, build_graph: Callable[..., Variable]) -> Variable | None:
        """Return the result of `pm.logcdf` or `pm.icdf`, or None if PyMC lacks that function."""
        try:
            return split_parameter_checks(build_graph(self._rv, self._value, warn_rvs=False))[0]
        except NotImplementedError:
            return None

    def _substitute_inputs(self, graph: Variable, value: Any, arguments: Arguments) -> Variable:
        """Return the scalar `graph`, applied elementwise to `value` and `arguments`."""
        used_inputs = set(ancestors([graph]))
        pairs = zip([self._value, *self._arguments], [value, *arguments], strict=True)
        replacements = {key: pt.as_tensor(tensor) for key, tensor in pairs if key in used_inputs}
        if not replacements:
            return graph
        return _replace_log_gamma(vectorize_graph(graph, replacements), list(replacements.values()))

    @property
    def is_bounded(self) -> bool:
        return self._support.lower is not None or self._support.upper is not None

    @property
    def has_quantile_function(self) -> bool:
        return self._icdf is not None

    @property
    def has_closed_form_quantiles(self) -> bool:
        return _is_closed_form(self._icdf)

    def build_support(self, arguments: Arguments) -> Support:
        lower, upper = (
            None if bound is None else self._substitute_inputs(bound, 0.0, arguments)
            for bound in (self._support.lower, self._support.upper)
        )
        return Support(lower, upper)

    def build_validity(self, arguments: Arguments) -> Variable:
        """Return whether the family accepts `arguments`."""
        return self._substitute_inputs(self._is_valid, 0.0, arguments)

    def build_logp(self, values: Variable, arguments: Arguments) -> Variable:
        """Return the log density, which is -inf if `arguments` are invalid."""
        logp = self._substitute_inputs(self._logp, values, arguments)
        return pt.switch(self.build_validity(arguments), logp, -np.inf)

    def build_unconstrained_logp(self, unconstrained: Variable, arguments: Arguments) -> Variable:
        """Return the log density of the unconstrained value that `Support` defines."""
        support = self.build_support(arguments)
        logp = self.build_logp(support.to_constrained(unconstrained), arguments)
        return logp + support.build_log_slope(unconstrained)

    def build_quantiles(self, scores: Any, arguments: Arguments) -> Variable:
        """Return the values that have the normal `scores`. It needs `has_quantile_function`."""
        is_constant = not isinstance(scores, Variable)
        probabilities = ndtr(scores) if is_constant else pt.erfc(-scores / np.sqrt(2)) / 2
        return self._substitute_inputs(self._icdf, probabilities, arguments)

    def build_normal_approximation(self, arguments: Arguments) -> tuple[Variable, Variable]:
        """Return a differentiable center and sd of the unconstrained value."""
        support = self.build_support(arguments)
        if self.has_closed_form_quantiles:
            lower, center, upper = (
                support.to_unconstrained(self.build_quantiles(np.float64(score), arguments))
                for score in (-1, 0, 1)
            )
            return center, (upper - lower) / 2
        typical_value = self._substitute_inputs(self._build_typical_value(), 0.0, arguments)
        center = support.to_unconstrained(typical_value)
        return center, pt.exp(-self.build_unconstrained_logp(center, arguments) - LOG_SQRT_2PI)

    def _build_typical_value(self) -> Variable:
        """Return a central value, on each side of which the density is smooth."""
        node = self._rv.owner
        if isinstance(node.op, pm.AsymmetricLaplace):
            return node.op.dist_params(node)[-1]  # The mode `mu`, where the density has a kink.
        return support_point(self._rv)

    def build_scores(self, values: Variable, arguments: Arguments) -> Variable:
        """Return the normal scores of the vector `values`."""
        if _is_closed_form(self._logcdf):
            logcdf = self._substitute_inputs(self._logcdf, values, arguments)
            return NormalScore().build_values(logcdf)
        unconstrained = self.build_support(arguments).to_unconstrained(values)
        return self.integrate_scores(unconstrained, arguments)

    def integrate_scores(self, unconstrained: Variable, arguments: Arguments) -> Variable:
        """Return the normal scores of a vector of unconstrained values, by quadrature.

        The density is integrated from each value away from the distribution's center, which keeps
        both tails accurate.
        """
        center, sd = self.build_normal_approximation(arguments)
        direction = pt.switch(unconstrained < center, np.float64(-1), np.float64(1))
        length = sd + _RELATIVE_QUADRATURE_LENGTH * direction * (unconstrained - center)
        nodes = unconstrained + _QUADRATURE_NODES[:, None] * (direction * length)
        lowest, highest = self.build_support(arguments).unconstrained_limits
        logp = self.build_unconstrained_logp(pt.clip(nodes, lowest, highest), arguments)
        is_included = (nodes > lowest) & (nodes < highest) & (logp < np.inf)
        density = pt.exp(pt.switch(is_included, logp, -np.inf))
        tail = length * (_QUADRATURE_WEIGHTS[:, None] * density).sum(axis=0)
        return -direction * NormalScore().build_values(pt.log(tail + MIN_DIVISOR))


class TruncatedNormalFamily(Family):
    """`pm.TruncatedNormal`, whose own graphs have NaN gradients far from a bound."""

    has_closed_form_quantiles = True

    def _standardize_bounds(self, arguments: Arguments) -> tuple[Variable, ...]:
        """Return the normal's mean and sd, and the bounds in sds from that mean."""
        mean, sd = (
            self._substitute_inputs(parameter, 0.0, arguments)
            for parameter in self._rv.owner.op.dist_params(self._rv.owner)[:2]
        )
        support = self.build_support(arguments)
        lower = None if support.lower is None else (support.lower - mean) / sd
        upper = None if support.upper is None else (support.upper - mean) / sd
        return mean, sd, lower, upper

    def build_logp(self, values: Variable, arguments: Arguments) -> Variable:
        mean, sd, lower, upper = self._standardize_bounds(arguments)
        logp = -pt.sqr((values - mean) / sd) / 2 - pt.log(sd) - LOG_SQRT_2PI
        is_supported = self.build_validity(arguments)
        support = self.build_support(arguments)
        if support.lower is not None:
            is_supported = is_supported & (values >= support.lower)
        if support.upper is not None:
            is_supported = is_supported & (values <= support.upper)
        return pt.switch(is_supported, logp - _build_log_mass(lower, upper), -np.inf)

    def build_scores(self, values: Variable, arguments: Arguments) -> Variable:
        mean, sd, lower, upper = self._standardize_bounds(arguments)
        standardized = (values - mean) / sd
        log_below = _build_log_mass(lower, standardized)
        log_above = _build_log_mass(standardized, upper)
        log_tail = pt.minimum(log_below, log_above) - _build_log_mass(lower, upper)
        scores = NormalScore().build_values(log_tail)
        return pt.switch(log_below < log_above, scores, -scores)

    def build_quantiles(self, scores: Any, arguments: Arguments) -> Variable:
        mean, sd, lower, upper = self._standardize_bounds(arguments)
        log_mass = _build_log_mass(lower, upper)
        # Once the mass beyond each bound is added, `log_below` and `log_above` are the untruncated
        # normal's log probabilities below and above the quantile.
        log_below = NormalLogCdf().build_values(scores) + log_mass
        log_above = NormalLogCdf().build_values(-scores) + log_mass
        if lower is not None:
            log_below += pt.softplus(_build_log_mass(None, lower) - log_below)
        if upper is not None:
            log_above += pt.softplus(_build_log_mass(upper, None) - log_above)
        deviations = NormalScore().build_values(pt.minimum(log_below, log_above))
        return mean + sd * pt.switch(log_below < log_above, deviations, -deviations)


def read_family(
    distribution: Any, constants: Mapping[str, float], unknown_names: Sequence[str], label: str
) -> Family:
    """Return the `Family` of a PyMC distribution class, and raise if it or a keyword is invalid."""
    if not isinstance(distribution, type) or not hasattr(distribution, "dist"):
        raise TypeError(
            f"the family of {label} must be a PyMC distribution class such as pm.Weibull, "
            f"without .dist(...), but is {distribution!r}"
        )
    family_type = TruncatedNormalFamily if distribution is pm.TruncatedNormal else Family
    return family_type(distribution, constants, unknown_names, label)


def _create_rv(distribution: Any, keywords: Mapping[str, Any], label: str) -> Variable:
    """Return `distribution.dist(**keywords)`; raise unless it is a proper, continuous scalar."""
    subject = f"the family {distribution.__name__} of {label}"
    try:
        rv = distribution.dist(**keywords)
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise TypeError(
            f"{subject} cannot be built from the arguments {list(keywords)}: {error}"
        ) from error
    if not is_distribution(rv) or is_improper(rv) or rv.ndim or not rv.dtype.startswith("float"):
        raise ValueError(f"{subject} must be a proper, continuous distribution of one number")
    used_inputs = set(ancestors([rv]))
    for name, value in keywords.items():
        if isinstance(value, Variable) and value not in used_inputs:
            raise TypeError(f"{subject} does not use its argument {name!r}; omit it")
    return rv


def _find_support(rv: Variable) -> Support:
    """Return the interval onto which PyMC's default transform of `rv` maps."""
    with pm.Model(model=None) as model:
        model.register_rv(rv, "value")
    transform = model.rvs_to_transforms[rv]
    if isinstance(transform, IntervalTransform):
        return Support(*transform.args_fn(*rv.owner.inputs))
    bounds_by_transform: dict[type, tuple[float | None, float | None]] = {
        LogTransform: (0.0, None),
        LogOddsTransform: (0.0, 1.0),
        CircularTransform: (-np.pi, np.pi),
    }
    lower, upper = (
        None if bound is None else pt.constant(np.float64(bound))
        for bound in bounds_by_transform.get(type(transform), (None, None))
    )
    return Support(lower, upper)


def _is_closed_form(graph: Variable | None) -> bool:
    """Return whether `graph` exists, and has none of `_ITERATIVE_OPS`."""
    return graph is not None and not any(
        isinstance(getattr(node.op, "scalar_op", None), _ITERATIVE_OPS)
        for node in toposort([graph])
    )


def _replace_log_gamma(graph: Variable, inputs: Sequence[Variable]) -> Variable:
    """Return `graph` with `LogGamma` in place of `gammaln`, whose gradient needs compilation.

    The ancestors of `inputs` are left unchanged.
    """
    replacements: dict[Variable, Variable] = {}
    for node in toposort([graph], blockers=inputs):
        operands = [replacements.get(variable, variable) for variable in node.inputs]
        if isinstance(getattr(node.op, "scalar_op", None), scalar_math.GammaLn):
            replacements[node.outputs[0]] = LogGamma().build_values(operands[0])
        elif operands != node.inputs:
            outputs = node.clone_with_new_inputs(operands).outputs
            replacements.update(zip(node.outputs, outputs, strict=True))
    return replacements.get(graph, graph)


def _build_log_mass(lower: Variable | None, upper: Variable | None) -> Variable:
    """Return the standard normal log probability of an interval. A missing bound is None."""
    build_logcdf = NormalLogCdf().build_values
    if lower is None:
        return pt.constant(np.float64(0)) if upper is None else build_logcdf(upper)
    if upper is None:
        return build_logcdf(-lower)
    # An interval with a positive midpoint is reflected: the log CDF is accurate in the lower tail.
    is_reflected = lower > -upper
    log_below_end = build_logcdf(pt.switch(is_reflected, -lower, upper))
    log_below_start = build_logcdf(pt.switch(is_reflected, -upper, lower))
    return log_below_end + pt.log(-pt.expm1(log_below_start - log_below_end))
