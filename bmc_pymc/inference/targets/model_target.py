"""The log density of a PyMC model as a native function of one unconstrained vector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import pymc as pm
from pymc.logprob.transforms import CircularTransform
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace

from bmc_pymc.backend.batched import BatchedFunction, iterate_chunks
from bmc_pymc.backend.native import NativeFunction
from bmc_pymc.core.finite_differences import compute_central_gradient
from bmc_pymc.inference.targets.cost import estimate_evaluation_seconds
from bmc_pymc.inference.targets.horseshoe import HorseshoeTransform
from bmc_pymc.inference.targets.linearization import Linearization
from bmc_pymc.inference.targets.nested_standardization import NestedStandardization
from bmc_pymc.inference.targets.periodic import build_log_window
from bmc_pymc.inference.targets.prior_points import draw_unconstrained_prior
from bmc_pymc.inference.targets.protocol import (
    ParameterLayout,
    VariableValues,
    join_values,
    replace_non_finite,
)
from bmc_pymc.inference.targets.standardization import UnitStandardization
from bmc_pymc.model.problem import Problem
from bmc_pymc.simulators.black_box import CachingRunner

# The gradient is tested for NaN at this many draws of the prior.
GRADIENT_PROBE_COUNT = 16
# The finite-difference step of a density without a gradient, in prior standard deviations.
RELATIVE_STEP = 1e-6

# From points, and the simulator's outputs at them, to the flattened values of some graphs.
type Evaluator = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class ModelTarget:
    """The posterior of a model, after any exact changes of variables.

    Its methods also accept points of the shared coordinates alone, which `layout` pads.

    Attributes
    ----------
    problem
        The calibration problem, if the model is from a factory.
    model_logp
        The log density as a graph of the model's value variables.
    shared_rvs
        The random variables of the shared coordinates.
    prior_points
        Draws of the prior of `shared_rvs`, over (point, shared coordinate).
    standardization, horseshoe
        The changes of variables for sampled aleatory values and for horseshoe priors.
    window_center
        If set, a point of the shared coordinates. Each periodic coordinate is confined to about one
        period around it, by the smooth window function of `periodic.build_log_window`.
    """

    # Whether an evaluation calls user code, so that algorithms should make few evaluations.
    is_black_box: ClassVar[bool] = False

    model: pm.Model
    problem: Problem | None
    model_logp: Variable
    layout: ParameterLayout
    shared_rvs: list[Variable]
    prior_points: np.ndarray
    is_differentiable: bool
    standardization: UnitStandardization | NestedStandardization | None = None
    horseshoe: HorseshoeTransform | None = None
    window_center: np.ndarray | None = None

    @property
    def dimension(self) -> int:
        return self.layout.dimension

    @property
    def shared_dimension(self) -> int:
        return self.layout.shared_dimension

    @cached_property
    def _prior_quantiles(self) -> np.ndarray:
        return np.nanquantile(self.prior_points, [0.16, 0.5, 0.84], axis=0).reshape(3, -1)

    @property
    def prior_center(self) -> np.ndarray:
        """The prior median of each shared coordinate."""
        return self._prior_quantiles[1]

    @cached_property
    def prior_scale(self) -> np.ndarray:
        """A robust prior standard deviation of each shared coordinate."""
        low, _, high = self._prior_quantiles
        scale = (high - low) / 2
        return np.where(np.isfinite(scale) & (scale > 0), scale, 1.0)

    @property
    def runners(self) -> Sequence[CachingRunner]:
        """The objects that call a black-box simulator."""
        return ()

    @property
    def simulator_mask(self) -> np.ndarray:
        """A mask of the coordinates that cannot change without running the simulator again."""
        return np.ones(self.dimension, dtype=bool)

    @cached_property
    def logp_graph(self) -> Variable:
        """The log density as a graph of the variables of `layout`."""
        graph = self.model_logp
        for transform in filter(None, [self.standardization, self.horseshoe]):
            graph = graph_replace(graph, transform.values, strict=False) + transform.log_jacobian
        if self.window_center is not None:
            centers = self.layout.split_points(self.window_center[None])
            for angle in self._periodic_variables:
                graph += build_log_window(angle, centers[angle][0])
        return graph

    def to_layout_graphs(self, graphs: list[Variable]) -> list[Variable]:
        """Rewrite `graphs` of the model's value variables in terms of the variables of `layout`."""
        if self.standardization is None:
            return graphs
        return graph_replace(graphs, self.standardization.values, strict=False)

    @cached_property
    def _periodic_variables(self) -> list[Variable]:
        transforms = self.model.rvs_to_transforms
        rvs = [rv for rv in self.shared_rvs if isinstance(transforms[rv], CircularTransform)]
        return [self.model.rvs_to_values[rv] for rv in rvs]

    @cached_property
    def is_periodic(self) -> np.ndarray:
        """A mask of the shared coordinates that are angles, with a period of 2π."""
        return self.layout.get_dependency_mask(self._periodic_variables)[: self.shared_dimension]

    @cached_property
    def function(self) -> NativeFunction:
        """The log density, followed by its gradient if `is_differentiable`."""
        shapes = dict(self.layout.shapes)
        gradient_count = len(shapes) if self.is_differentiable else 0
        return NativeFunction(shapes, [self.logp_graph], gradient_input_count=gradient_count)

    @cached_property
    def evaluation_seconds(self) -> float:
        """The nominal time of one evaluation, without the calls of a black box."""
        return estimate_evaluation_seconds(self.logp_graph, self.problem, self.function.is_compiled)

    @property
    def has_unknown_cost(self) -> bool:
        """Whether an evaluation calls user code that may be arbitrarily slow."""
        return bool(self.problem and self.problem.simulator.capabilities.is_expensive)

    def count_affordable_evaluations(self, seconds: float, minimum: int, maximum: int) -> int:
        """Return how many evaluations take `seconds` of nominal time, within the given limits.

        The result is `minimum` if the target `has_unknown_cost`.
        """
        if self.has_unknown_cost:
            return minimum
        return int(max(minimum, min(seconds / self.evaluation_seconds, maximum)))

    def with_validated_gradient(self) -> Self:
        """Return this target, or a copy without a gradient if that is undefined or mostly NaN."""
        if not self.is_differentiable:
            return self
        try:
            # A branch that `np.where` does not select can still make the gradient NaN.
            points = self.prior_points[:GRADIENT_PROBE_COUNT]
            is_finite = np.isfinite(self._evaluate_outputs(points, 1 + self.shared_dimension))
        except NullTypeGradError, NotImplementedError:
            return replace(self, is_differentiable=False)
        if is_finite.all(axis=1).sum() >= is_finite[:, 0].sum() / 2:
            return self
        return replace(self, is_differentiable=False)

    def with_linearization(self, linearization: Linearization) -> Self:
        """Return the same posterior with its aleatory values standardized by `linearization`."""
        assert self.standardization is not None
        if linearization is self.standardization.linearization:
            return self
        return replace(self, standardization=self.standardization.with_linearization(linearization))

    def draw_prior_points(self, point_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return new draws of the prior, over (point, shared coordinate)."""
        values = draw_unconstrained_prior(self.model, self.shared_rvs, point_count, rng)
        return join_values(values, point_count)

    def run_simulator(self, points: np.ndarray) -> np.ndarray:
        """Return the outputs that `compute_logp` can reuse. A traced simulator has none."""
        return np.empty((len(points), 0))

    def compile_graphs(self, graphs: list[Variable], output_size: int) -> Evaluator:
        """Compile graphs of the variables of `layout`, which have `output_size` values in all."""
        function = NativeFunction(dict(self.layout.shapes), graphs, output_size)
        return lambda points, outputs: function(points)

    def compute_logp(self, points: np.ndarray, outputs: np.ndarray | None = None) -> np.ndarray:
        """Return the log density, reusing any `outputs` of `run_simulator` at these points."""
        return replace_non_finite(self._evaluate_outputs(points, 1)[:, 0])

    def compute_gradient(self, points: np.ndarray) -> np.ndarray:
        if self.is_differentiable:
            return self._evaluate_outputs(points, 1 + points.shape[1])[:, 1:]
        steps = np.ones(points.shape[1])
        steps[: self.shared_dimension] = self.prior_scale
        return compute_central_gradient(self.compute_logp, points, RELATIVE_STEP * steps)

    def _evaluate_outputs(self, points: np.ndarray, output_count: int) -> np.ndarray:
        results = np.empty((len(points), output_count))
        for chunk in iterate_chunks(len(points), self.dimension):
            results[chunk] = self.function(self.layout.pad_points(points[chunk]))[:, :output_count]
        return results

    def to_model_values(self, points: np.ndarray) -> VariableValues:
        values = self.layout.split_points(points)
        if self.horseshoe:
            values |= self.horseshoe.to_model_values(values)
        if self.standardization is None or points.shape[1] == self.shared_dimension:
            return values
        variables = self.standardization.values
        aleatory_values: VariableValues = {}
        for chunk in iterate_chunks(len(points), self.dimension):
            arrays = self._unit_value_function(*(array[chunk] for array in values.values()))
            for variable, array in zip(variables, arrays, strict=True):
                if variable not in aleatory_values:
                    aleatory_values[variable] = np.empty((len(points), array.shape[1]))
                aleatory_values[variable][chunk] = array
        model_variables = set(self.model.value_vars)
        return {k: v for k, v in values.items() if k in model_variables} | aleatory_values

    @cached_property
    def _unit_value_function(self) -> BatchedFunction:
        assert self.standardization is not None
        return BatchedFunction(list(self.layout.shapes), list(self.standardization.values.values()))
