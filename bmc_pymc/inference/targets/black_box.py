"""The target of a black-box simulator, compiled in two parts: before and after its call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort

from bmc_pymc.backend.batched import iterate_chunks
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.native import NativeFunction
from bmc_pymc.core.finite_differences import compute_one_sided_slopes
from bmc_pymc.inference.targets.model_target import Evaluator, ModelTarget
from bmc_pymc.inference.targets.protocol import replace_non_finite
from bmc_pymc.inference.targets.unit_least_squares import compute_difference_step
from bmc_pymc.model.problem import Problem
from bmc_pymc.simulators.black_box import BlackBoxOp, CachingRunner


class BlackBoxTarget(ModelTarget):
    """A target whose graph is split at the simulator, so that its outputs become inputs.

    The outputs enter `function` as `outputs + slopes @ (arguments - reference_arguments)`. With
    zero slopes that is the exact density. With finite-difference slopes it is a differentiable
    approximation, which can be maximized without calling the simulator.
    """

    is_black_box = True

    @property
    def _calibration_problem(self) -> Problem:
        assert self.problem is not None
        return self.problem

    @cached_property
    def _simulator_nodes(self) -> dict[BlackBoxOp, Apply]:
        """One node for each Op. `x_error` adds a second Op, which runs at shifted inputs."""
        return {node.op: node for node in _find_simulator_nodes([self.logp_graph])}

    @cached_property
    def runners(self) -> Sequence[CachingRunner]:
        return [
            op.get_runner(*evaluate_graphs(node.inputs[: op.data_input_count]))
            for op, node in self._simulator_nodes.items()
        ]

    @cached_property
    def _argument_graphs(self) -> list[Variable]:
        """The graphs of the simulator's parameters, in the order of `roles.unknown_names`."""
        op, node = next(iter(self._simulator_nodes.items()))
        return node.inputs[op.data_input_count :]

    @cached_property
    def _argument_shapes(self) -> list[tuple[int, ...]]:
        unit_count = self._calibration_problem.table.unit_count
        return [(unit_count,) if argument.ndim else () for argument in self._argument_graphs]

    @cached_property
    def _argument_function(self) -> NativeFunction:
        """The log prior, followed by the simulator's arguments."""
        log_prior = self.model.logp(self.model.prior_terms)
        if self.standardization:
            log_prior = graph_replace(log_prior, self.standardization.values, strict=False)
        size = 1 + sum(int(np.prod(shape)) for shape in self._argument_shapes)
        return NativeFunction(dict(self.layout.shapes), [log_prior, *self._argument_graphs], size)

    @cached_property
    def _output_placeholders(self) -> dict[BlackBoxOp, Variable]:
        return {op: pt.dvector() for op in self._simulator_nodes}

    @property
    def _row_count(self) -> int:
        return len(self._calibration_problem.simulator.table)

    @property
    def output_size(self) -> int:
        """The number of values that `run_simulator` returns for each point."""
        return len(self._simulator_nodes) * self._row_count

    @property
    def _input_shapes(self) -> dict[Variable, tuple[int, ...]]:
        return {
            **self.layout.shapes,
            **dict.fromkeys(self._output_placeholders.values(), (self._row_count,)),
        }

    @cached_property
    def function(self) -> NativeFunction:
        """The log density and its gradient, from (point, outputs, reference arguments, slopes)."""
        references = [argument.type() for argument in self._argument_graphs]
        slopes = [pt.dvector() for _ in self._argument_graphs]
        unit_index = pt.constant(self._calibration_problem.simulator.table.unit_index)
        change = sum(
            slope * ((argument - reference)[unit_index] if argument.ndim else argument - reference)
            for slope, argument, reference in zip(
                slopes, self._argument_graphs, references, strict=True
            )
        )
        shapes = self._input_shapes | dict(zip(references, self._argument_shapes, strict=True))
        shapes |= dict.fromkeys(slopes, (self._row_count,))
        graphs = self._replace_simulator([self.logp_graph], change)
        return NativeFunction(shapes, graphs, gradient_input_count=len(self.layout.shapes))

    def _replace_simulator(self, graphs: list[Variable], change: Variable) -> list[Variable]:
        nodes = _find_simulator_nodes(graphs)
        outputs = {node.outputs[0]: self._output_placeholders[node.op] + change for node in nodes}
        return graph_replace(graphs, outputs, strict=False)

    @property
    def simulator_mask(self) -> np.ndarray:
        return self.layout.get_dependency_mask(self._argument_graphs)

    def _name_arguments(self, flat_arguments: np.ndarray) -> dict[str, np.ndarray]:
        arguments = {}
        start = 0
        names = self._calibration_problem.roles.unknown_names
        for name, shape in zip(names, self._argument_shapes, strict=True):
            size = shape[0] if shape else 1
            arguments[name] = (
                flat_arguments[start : start + size] if shape else flat_arguments[start]
            )
            start += size
        return arguments

    def compute_arguments(self, points: np.ndarray) -> list[dict[str, np.ndarray]]:
        """Return the simulator's parameters by name, at each point."""
        results = self._argument_function(self.layout.pad_points(points))
        return [self._name_arguments(row[1:]) for row in results]

    def run_simulator(self, points: np.ndarray) -> np.ndarray:
        """Return the outputs at each point. They are NaN, without a call, where the prior is 0."""
        results = self._argument_function(self.layout.pad_points(points))
        is_allowed = np.isfinite(results).all(axis=1)
        arguments = [self._name_arguments(row[1:]) for row in results[is_allowed]]
        outputs = np.full((len(points), self.output_size), np.nan)
        outputs[is_allowed] = np.hstack([runner(arguments) for runner in self.runners])
        return outputs

    def compute_logp(self, points: np.ndarray, outputs: np.ndarray | None = None) -> np.ndarray:
        logp = np.empty(len(points))
        for chunk in iterate_chunks(len(points), self.function.input_size):
            chunk_outputs = self.run_simulator(points[chunk]) if outputs is None else outputs[chunk]
            logp[chunk] = self.function(self.build_inputs(points[chunk], chunk_outputs))[:, 0]
        return replace_non_finite(logp)

    def build_inputs(self, points: np.ndarray, tangents: np.ndarray) -> np.ndarray:
        """Return inputs for `function`, from `points` and a result of `compute_tangents`.

        `tangents` may hold only the simulator's outputs, and the slopes are then zero.
        """
        inputs = np.zeros((len(points), self.function.input_size))
        inputs[:, : points.shape[1]] = points
        inputs[:, self.dimension : self.dimension + tangents.shape[-1]] = tangents
        return inputs

    def compile_graphs(self, graphs: list[Variable], output_size: int) -> Evaluator:
        graphs = self._replace_simulator(graphs, 0.0)
        function = NativeFunction(self._input_shapes, graphs, output_size)
        return lambda points, outputs: function(np.hstack([points, outputs]))

    def compute_tangents(
        self, points: np.ndarray, outputs: np.ndarray, is_free: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the outputs, reference arguments and slopes that linearize `function` at points.

        This costs one call for each parameter that depends on a coordinate in `is_free`, or two
        if the first call fails.
        """
        problem = self._calibration_problem
        simulator = problem.simulator
        names = problem.roles.unknown_names
        references = self._argument_function(self.layout.pad_points(points))[:, 1:]
        arguments = [self._name_arguments(reference) for reference in references]
        pairs = [
            (point_index, parameter_index)
            for parameter_index, graph in enumerate(self._argument_graphs)
            if is_free is None or (self.layout.get_dependency_mask([graph]) & is_free).any()
            for point_index in range(len(points))
        ]

        def compute_quotients(pair_indices: np.ndarray, sign: int) -> np.ndarray:
            selected = [(pairs[i][0], names[pairs[i][1]]) for i in pair_indices]
            steps = [
                sign * compute_difference_step(problem, k, arguments[i][k]) for i, k in selected
            ]
            shifted = [
                arguments[i] | {name: arguments[i][name] + step}
                for (i, name), step in zip(selected, steps, strict=True)
            ]
            changes = (
                self.runners[0](shifted) - outputs[[i for i, _ in selected], : self._row_count]
            )
            row_steps = [s[simulator.table.unit_index] if np.ndim(s) else [s] for s in steps]
            return np.array([c / s for c, s in zip(changes, row_steps, strict=True)])

        slopes = np.zeros((len(points), len(names), self._row_count))
        if pairs:
            measured_rows = simulator.select_measured_rows(np.arange(self._row_count))
            slopes[*np.transpose(pairs)] = compute_one_sided_slopes(
                compute_quotients, len(pairs), measured_rows
            )
        tangents = np.hstack([outputs, references, slopes.reshape(len(points), -1)])
        return np.nan_to_num(tangents, posinf=0, neginf=0)

    def linearize(self, point: np.ndarray, outputs: np.ndarray) -> LinearizedTarget:
        (tangents,) = self.compute_tangents(point[None], outputs[None])
        return LinearizedTarget(self, tangents, point, damping=0.0)


@dataclass(frozen=True)
class LinearizedTarget:
    """The density with the simulator linear around `anchor`, minus a penalty for leaving it."""

    target: BlackBoxTarget
    tangents: np.ndarray
    anchor: np.ndarray
    damping: float

    @property
    def prior_center(self) -> np.ndarray:
        return self.target.prior_center

    @property
    def prior_scale(self) -> np.ndarray:
        return self.target.prior_scale

    def compute_logp(self, points: np.ndarray) -> np.ndarray:
        logp = self.target.function(self.target.build_inputs(points, self.tangents))[:, 0]
        squared_distance = (((points - self.anchor) / self.prior_scale) ** 2).sum(axis=1)
        return replace_non_finite(logp - 0.5 * self.damping * squared_distance)

    def compute_gradient(self, points: np.ndarray) -> np.ndarray:
        results = self.target.function(self.target.build_inputs(points, self.tangents))
        penalty_gradient = self.damping * (points - self.anchor) / self.prior_scale**2
        return results[:, 1 : 1 + points.shape[1]] - penalty_gradient


def _find_simulator_nodes(graphs: list[Variable]) -> list[Apply]:
    return [node for node in toposort(graphs) if isinstance(node.op, BlackBoxOp)]
