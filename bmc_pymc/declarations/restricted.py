"""A distribution restricted to a box, for the priors that `pm.Truncated` cannot handle."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import to_tuple
from pymc.distributions.transforms import Interval
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.variable import TensorVariable
from scipy.special import softmax

from bmc_pymc.backend.pymc_adapter import register_distribution

# Maps values over (point, ...) to their log densities, which are -inf outside the support.
type LogDensity = Callable[[np.ndarray], np.ndarray]
type Bound = np.ndarray | np.float64

# Forward draws are taken from a fixed sample of this size, so their moments have a relative error
# of about 1%. The posterior depends only on the log density, which is exact.
_SAMPLE_SIZE = 20_000
# Five refinements of a grid of this size locate the end of a support to double precision.
_GRID_SIZE = 1_001
_REFINEMENT_COUNT = 5


class RestrictedRV(pm.SymbolicRandomVariable):
    """A variable with the log density of `base` between its bounds, without renormalization.

    The inputs are a generator, a sample to draw from, and the lower and upper bounds.
    """

    default_output = 1
    _print_name = ("Restricted", "\\operatorname{Restricted}")
    base: TensorVariable

    def update(self, node: Apply) -> dict[Variable, Variable]:
        """Map the generator to its next state."""
        return {node.inputs[0]: node.outputs[0]}


class _BoxTransform(Interval):
    """An interval transform of each component of a vector."""

    ndim_supp = 1

    def log_jac_det(self, value: Variable, *inputs: Variable) -> Variable:
        return super().log_jac_det(value, *inputs).sum(axis=-1)


def restrict_distribution(
    base: TensorVariable, sample: Any, lower: Any, upper: Any, size: tuple[Any, ...] = ()
) -> TensorVariable:
    """Return `base` restricted to the bounds, as a random variable with the batch shape `size`.

    `sample` holds draws of the restricted distribution, over (draw, ...).
    """
    inputs = [pt.random.shared_rng(seed=None), *map(pt.as_tensor, (sample, lower, upper))]
    inner_inputs = [variable.type() for variable in inputs]
    inner_rng, inner_sample, *_ = inner_inputs
    next_rng, indices = pt.random.integers(
        0, inner_sample.shape[0], size=size, rng=inner_rng, return_next_rng=True
    )
    outputs = [next_rng, inner_sample[indices]]
    op = RestrictedRV(inputs=inner_inputs, outputs=outputs, ndim_supp=base.ndim)
    op.base = base
    return op(*inputs)


def find_support(
    log_density: LogDensity, draws: np.ndarray, lower: np.float64, upper: np.float64
) -> tuple[np.float64, np.float64]:
    """Return the smallest interval that contains a scalar distribution's support within the bounds.

    The search grid includes the distribution's `draws`, so that it finds a narrow support.
    """
    interior_draws = draws[(lower < draws) & (draws < upper)]
    grid = np.union1d(np.linspace(lower, upper, _GRID_SIZE), interior_draws)
    supported_points = grid[np.isfinite(log_density(grid))]
    if not len(supported_points):
        return lower, upper

    def find_endpoint(outside: np.float64, inside: np.float64) -> np.float64:
        """Return the support's point nearest to `outside`, searching from there to `inside`."""
        for _ in range(_REFINEMENT_COUNT):
            points = np.linspace(outside, inside, _GRID_SIZE)
            index = int(np.isfinite(log_density(points)).argmax())
            outside = points[max(index - 1, 0)]
            inside = points[index]
        return inside

    return find_endpoint(lower, supported_points[0]), find_endpoint(upper, supported_points[-1])


def draw_uniform(lower: Bound, upper: Bound, rng: np.random.Generator) -> np.ndarray:
    """Return uniform draws between the bounds, over (draw, ...)."""
    return rng.uniform(lower, upper, (_SAMPLE_SIZE, *lower.shape))


def draw_restricted(
    log_density: LogDensity, draws: np.ndarray, lower: Bound, upper: Bound
) -> np.ndarray:
    """Sample within the bounds, by rejection from `draws` or by importance resampling.

    Rejection suits a narrow distribution and resampling a wide one. The method with the larger
    effective sample size is used.
    """
    rng = np.random.default_rng(0)
    accepted = draws[is_inside(draws, lower, upper)]
    proposals = draw_uniform(lower, upper, rng)
    log_weights = log_density(proposals)
    if not np.isfinite(log_weights).any():
        return accepted
    weights = softmax(log_weights)
    effective_sample_size = 1 / (weights @ weights)
    if len(accepted) >= effective_sample_size:
        return accepted
    return rng.choice(proposals, _SAMPLE_SIZE, p=weights)


def is_inside(points: np.ndarray, lower: Bound, upper: Bound) -> np.ndarray:
    """Return whether each of `points`, over (point, ...), lies strictly between the bounds."""
    return ((lower < points) & (points < upper)).reshape(len(points), -1).all(axis=1)


def _build_logp(op: RestrictedRV, value: Any, *inputs: Any) -> Variable:
    lower, upper = inputs[-2:]
    is_within_bounds = (lower <= value) & (value <= upper)
    if op.ndim_supp:
        is_within_bounds = is_within_bounds.all(axis=-1)
    log_density = pm.logp(op.base, value, warn_rvs=False)
    if log_density.ndim > is_within_bounds.ndim:  # A joint prior with independent components.
        log_density = log_density.sum(axis=-1)
    return pt.switch(is_within_bounds, log_density, -np.inf)


def _get_support_point(op: RestrictedRV, rv: Any, rng: Any, sample: Any, *_: Any) -> Variable:
    # Unlike the midpoint or the mean, a draw cannot lie in a gap of the support.
    return pt.full_like(rv, sample[0])


def _build_transform(op: RestrictedRV) -> Interval:
    transform_type = _BoxTransform if op.ndim_supp else Interval
    return transform_type(bounds_fn=_get_bounds)


def _get_bounds(*inputs: Variable) -> tuple[Variable, ...]:
    """Return the lower and upper bounds among the inputs of a `RestrictedRV`."""
    return inputs[-2:]


def _change_size(op: RestrictedRV, rv: Any, new_size: Any, expand: bool) -> Variable:
    size = tuple(to_tuple(new_size))
    if expand:
        batch_ndim = rv.ndim - op.ndim_supp
        size += rv.type.shape[:batch_ndim]
    _, sample, lower, upper = rv.owner.inputs
    return restrict_distribution(op.base, sample, lower, upper, size)


register_distribution(RestrictedRV, _build_logp, _get_support_point, _build_transform, _change_size)
