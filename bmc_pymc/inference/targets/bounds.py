"""A target with PyMC's transforms of bounded variables undone.

Correlated parameters usually lie along a ridge that is straight in the constrained space. A
log-odds transform curves that ridge, and a random walk or a fitted proposal then misses its ends.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import IntervalTransform, LogOddsTransform, LogTransform
from pymc.pytensorf import rvs_in_graph
from pytensor.graph.basic import Variable
from scipy.special import expit, log_expit

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.inference.targets.protocol import ParameterLayout, VariableValues

# An unconstrained value whose exponential overflows, so that a transform maps it to the end of the
# variable's support.
SATURATING_VALUE = 800.0


def get_support(model: pm.Model, rv: Variable, shape: tuple[int, ...] = ()) -> np.ndarray:
    """Return the two ends that a variable's transform maps to. Both are `inf` if unknown."""
    transform = model.rvs_to_transforms[rv]
    if isinstance(transform, LogTransform | LogOddsTransform | IntervalTransform):
        graphs = [
            transform.backward(pt.constant(np.full(shape, value)), *rv.owner.inputs)
            for value in (-SATURATING_VALUE, SATURATING_VALUE)
        ]
        if not rvs_in_graph(graphs):
            return np.array(evaluate_graphs(graphs))
    return np.full((2, *shape), np.inf)


@dataclass(frozen=True)
class Bounds:
    """For each coordinate: an interval, a lower bound, or no bound, which leaves it unchanged."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_target(cls, target: ModelTarget) -> Bounds:
        """Return the bounds of the target's shared coordinates."""
        ends = [np.empty((2, 0))]
        for rv in target.shared_rvs:
            shape = target.layout.shapes[target.model.rvs_to_values[rv]]
            ends.append(get_support(target.model, rv, shape).reshape(2, prod(shape)))
        low, high = np.hstack(ends)
        return cls(low, high).select(np.isfinite(low) & (low < high))

    def select(self, mask: np.ndarray) -> Bounds:
        """Return the bounds with the coordinates outside `mask` made unbounded."""
        return Bounds(np.where(mask, self.low, -np.inf), np.where(mask, self.high, np.inf))

    def __getitem__(self, index: int) -> Self:
        return type(self)(self.low[index], self.high[index])

    def to_constrained(self, points: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            interval_offset = (self.high - self.low) * expit(points)
            offset = np.where(np.isfinite(self.high), interval_offset, np.exp(points))
            return np.where(np.isfinite(self.low), self.low + offset, points)

    def compute_log_slopes(self, points: np.ndarray) -> np.ndarray:
        """Return each log(d value / d point), which is finite even if a value rounds to a bound."""
        with np.errstate(all="ignore"):
            in_interval = np.log(self.high - self.low) + log_expit(points) + log_expit(-points)
        above_bound = np.where(np.isfinite(self.low), points, 0.0)
        return np.where(np.isfinite(self.high), in_interval, above_bound)

    def to_unconstrained(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the points, which are NaN out of bounds, and each log(d value / d point)."""
        has_low = np.isfinite(self.low)
        has_high = np.isfinite(self.high)
        with np.errstate(all="ignore"):
            log_above_low = np.where(has_low, np.log(values - self.low), 0.0)
            log_below_high = np.where(has_high, np.log(self.high - values), 0.0)
            log_width = np.where(has_high, np.log(self.high - self.low), 0.0)
            points = np.where(has_low, log_above_low - log_below_high, values)
            return points, log_above_low + log_below_high - log_width


@dataclass(frozen=True)
class ConstrainedTarget:
    """The `base` target, with each coordinate that has finite `bounds` in the constrained space."""

    base: ModelTarget
    bounds: Bounds

    @property
    def layout(self) -> ParameterLayout:
        return self.base.layout

    def map_modes(self, modes: list[LaplaceApproximation]) -> list[LaplaceApproximation]:
        """Map modes of `base` to this target's coordinates, to first order."""
        mapped_modes = []
        for mode in modes:
            point = self.bounds.to_constrained(mode.point)
            log_slopes = self.bounds.to_unconstrained(point)[1]
            factor = np.exp(log_slopes)[:, None] * mode.covariance_factor
            logp = mode.logp - log_slopes.sum()
            mapped_modes.append(replace(mode, point=point, covariance_factor=factor, logp=logp))
        return mapped_modes

    def to_constrained(self, base_points: np.ndarray) -> np.ndarray:
        shared_dimension = self.layout.shared_dimension
        shared = self.bounds.to_constrained(base_points[:, :shared_dimension])
        return np.hstack([shared, base_points[:, shared_dimension:]])

    def to_unconstrained(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the points of `base`, and the log Jacobian to add to its log density."""
        shared_dimension = self.layout.shared_dimension
        shared, log_slopes = self.bounds.to_unconstrained(points[:, :shared_dimension])
        return np.hstack([shared, points[:, shared_dimension:]]), -log_slopes.sum(axis=1)

    def compute_logp(self, points: np.ndarray) -> np.ndarray:
        base_points, log_jacobian = self.to_unconstrained(points)
        is_inside = np.isfinite(log_jacobian)
        logp = np.full(len(points), -np.inf)
        logp[is_inside] = self.base.compute_logp(base_points[is_inside]) + log_jacobian[is_inside]
        return logp

    def to_model_values(self, points: np.ndarray) -> VariableValues:
        return self.base.to_model_values(self.to_unconstrained(points)[0])

    def compute_gradient(self, points: np.ndarray) -> np.ndarray:
        shared = points[:, : self.layout.shared_dimension]
        gradient = self.base.compute_gradient(self.to_unconstrained(points)[0])
        slopes = np.exp(self.bounds.to_unconstrained(shared)[1])
        # An infinite bound contributes zero to the derivative of the log Jacobian.
        jacobian_term = 1 / (self.bounds.high - shared) - 1 / (shared - self.bounds.low)
        gradient[:, : shared.shape[1]] = gradient[:, : shared.shape[1]] / slopes + jacobian_term
        return gradient


def build_constrained_targets(target: ModelTarget) -> list[ConstrainedTarget]:
    """Return one or two versions of `target`, with some coordinates in the constrained space.

    The first version has the coordinates with two bounds in that space. The second adds the
    epistemic parameters that have only a lower bound. It exists if there are several epistemic
    parameters, and at least one has only a lower bound. A product of such parameters is linear on
    the log scale, and a sum is linear in the constrained space, so either version may be better.
    """
    bounds = Bounds.from_target(target)
    is_interval = np.isfinite(bounds.high)
    masks = [is_interval]
    if target.problem:
        model = target.model
        parameters = [model.graphs.values[name] for name in target.problem.roles.epistemic_names]
        is_parameter = target.layout.get_dependency_mask(model.replace_rvs_by_values(parameters))
        is_parameter = is_parameter[: target.shared_dimension]
        if is_parameter.sum() > 1 and (is_parameter & np.isfinite(bounds.low) & ~is_interval).any():
            masks.append(is_interval | is_parameter)
    return [ConstrainedTarget(target, bounds.select(mask)) for mask in masks]
