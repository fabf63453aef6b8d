"""`SplitDensity`: a black box's log posterior as a function of a point and of given outputs."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace

from bmc_pymc.backend.native import NativeFunction
from bmc_pymc.core.finite_differences import compute_central_gradient
from bmc_pymc.inference.surrogate.layout import (
    RunLayout,
    find_column_shift,
    find_simulator_nodes,
    get_argument_graphs,
)
from bmc_pymc.inference.surrogate.predictor import Surrogate
from bmc_pymc.inference.targets.model_target import RELATIVE_STEP, ModelTarget
from bmc_pymc.inference.targets.protocol import replace_non_finite

# The number of random perturbations from which the curvature in each output is estimated. One is
# exact for independent readings, and this many give correlated ones to within about half.
_CURVATURE_PROBE_COUNT = 12
# The size of such a perturbation, as a fraction of the output. It is far below any noise sd.
_CURVATURE_STEP = 1e-7


class SplitDensity:
    """The density of `target`, with the simulator's outputs as an argument. It makes no call.

    Points and outputs are the rows of two-dimensional arrays. As for the target, a point may omit
    the coordinates of the aleatory values.
    """

    def __init__(self, target: ModelTarget, layout: RunLayout) -> None:
        self.target = target
        self.layout = layout
        nodes = find_simulator_nodes([target.logp_graph])
        outputs = pt.dvector()
        # Row 0 is `eta`. Row `1 + i` is its slope in the data column of `layout.shifts[i]`.
        eta_and_slopes = outputs.reshape((-1, layout.row_count))
        shifted_columns = [shift.column for shift in layout.shifts]
        replacements = {}
        for node in nodes:
            eta = eta_and_slopes[0]
            if shift := find_column_shift(layout.problem.simulator, node):
                eta += shift.steps * eta_and_slopes[1 + shifted_columns.index(shift.column)]
            replacements[node.outputs[0]] = pt.exp(eta) if layout.problem.noise.is_log else eta
        self._logp_graph = graph_replace(target.logp_graph, replacements)
        self._outputs = outputs
        self._shapes = {**target.layout.shapes, outputs: (layout.output_count,)}
        self._inputs_graph = build_inputs_graph(get_argument_graphs(nodes[0]), layout.is_log_input)

    @cached_property
    def _input_function(self) -> NativeFunction:
        shapes = dict(self.target.layout.shapes)
        return NativeFunction(shapes, [self._inputs_graph], len(self.layout.input_scale))

    @cached_property
    def _prior_function(self) -> NativeFunction:
        model = self.target.model
        terms = [term for term in model.prior_terms if not find_simulator_nodes([term])]
        log_prior = model.logp(terms)
        if standardization := self.target.standardization:
            log_prior = graph_replace(log_prior, standardization.values, strict=False)
        return NativeFunction(dict(self.target.layout.shapes), [log_prior])

    @cached_property
    def _logp_function(self) -> NativeFunction:
        """The log density, followed by its gradient if the model has one."""
        try:
            return NativeFunction(self._shapes, [self._logp_graph], 1, len(self._shapes))
        except NullTypeGradError, NotImplementedError:
            return NativeFunction(self._shapes, [self._logp_graph])

    def compile_with_surrogate(self, surrogate: Surrogate) -> NativeFunction:
        """Return the log density at the outputs that `surrogate` predicts, and its gradient."""
        predicted = surrogate.build_graph(self._inputs_graph)
        graph = graph_replace(self._logp_graph, {self._outputs: predicted})
        shapes = dict(self.target.layout.shapes)
        return NativeFunction(shapes, [graph], gradient_input_count=len(shapes))

    def _join_arguments(self, points: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        outputs = np.broadcast_to(outputs, (len(points), self.layout.output_count))
        return np.hstack([self.target.layout.pad_points(points), outputs])

    def compute_inputs(self, points: np.ndarray) -> np.ndarray:
        """Return the simulator's inputs at each point."""
        return self._input_function(self.target.layout.pad_points(points))

    def is_in_support(self, points: np.ndarray) -> np.ndarray:
        """Return whether the priors and the constraint allow a run at each point."""
        log_prior = self._prior_function(self.target.layout.pad_points(points))[:, 0]
        return np.isfinite(log_prior) & np.isfinite(self.compute_inputs(points)).all(axis=1)

    def compute_logp(self, points: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return replace_non_finite(self._logp_function(self._join_arguments(points, outputs))[:, 0])

    def compute_gradients(
        self, points: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the partial derivatives in the coordinates of `points`, and in the outputs."""
        arguments = self._join_arguments(points, outputs)
        function = self._logp_function
        if function.output_size > 1:
            gradient = function(arguments)[:, 1:]
        else:
            steps = RELATIVE_STEP * np.nan_to_num(np.abs(arguments)).max(axis=0)
            steps[: self.target.dimension] = RELATIVE_STEP
            gradient = compute_central_gradient(lambda x: function(x)[:, 0], arguments, steps)
        return gradient[:, : points.shape[1]], gradient[:, self.target.dimension :]

    def compute_scores(
        self, point: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density's slope in each output at one point, and its absolute curvature.

        For Gaussian noise, they are the residual over the variance, and the inverse variance.
        """
        signs = np.random.default_rng(0).choice([-1, 1], (_CURVATURE_PROBE_COUNT, len(outputs)))
        magnitudes = np.maximum(np.abs(outputs), np.median(np.abs(outputs)))
        steps = _CURVATURE_STEP * np.where(magnitudes > 0, magnitudes, 1.0) * signs
        perturbed_outputs = np.vstack([outputs, outputs + steps])
        points = np.tile(point, (len(perturbed_outputs), 1))
        _, slopes = self.compute_gradients(points, perturbed_outputs)
        curvature = np.abs(((slopes[1:] - slopes[0]) / steps).mean(axis=0))
        return np.nan_to_num(slopes[0], posinf=0, neginf=0), np.nan_to_num(curvature, posinf=0)

    def compute_output_weights(self, points: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Return a weight for each output, so that a weighted change of 1 matters at `points`.

        Such a change lowers the log density by about a half. For Gaussian noise, the weight is
        about the inverse of the noise sd.
        """
        scores = [self.compute_scores(*pair) for pair in zip(points, outputs, strict=True)]
        slopes, curvatures = np.array(scores).swapaxes(0, 1)
        curvature = curvatures.mean(axis=0)
        # The slope serves a log density that is piecewise linear, as for Laplace noise.
        return np.sqrt(np.where(curvature > 0, curvature, (slopes**2).mean(axis=0)))


def build_inputs_graph(arguments: Sequence[Variable], is_log_input: np.ndarray) -> Variable:
    """Return the flat vector of inputs, given the graph of each of the simulator's parameters."""
    values = pt.concatenate([pt.atleast_1d(argument).ravel() for argument in arguments])
    log_indices = np.flatnonzero(is_log_input)
    return values[log_indices].set(pt.log(values[log_indices])) if len(log_indices) else values
