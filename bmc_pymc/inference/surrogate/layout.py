"""`RunLayout`: the flat vectors of a run's inputs and outputs, and their division into sites."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Self

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort

from bmc_pymc.backend.batched import BatchedFunction
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.declarations.spread import ONE_SD_PROBABILITIES
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.model.problem import Problem
from bmc_pymc.simulators.black_box import BlackBoxOp, CachingRunner, CallGroup, Task
from bmc_pymc.simulators.simulator import Simulator

# The quantiles by which the symmetry of a prior is judged.
_SYMMETRY_PROBABILITIES = (0.02, 0.5, 0.98)
# A parameter counts as positive if it is so this many population sds from the population's mean.
_SIGN_TEST_SD_COUNT = 10.0


@dataclass(frozen=True)
class Site:
    """The indices of some outputs, and those of the inputs on which they depend."""

    input_indices: np.ndarray
    output_indices: np.ndarray


@dataclass(frozen=True)
class ColumnShift:
    """The calls with which `x_error` differentiates the simulator: `column` moved by `steps`."""

    column: str
    steps: np.ndarray
    runner: CachingRunner


@dataclass(frozen=True)
class RunLayout:
    """How the calls of a black box map to a vector of inputs and a vector of outputs.

    The inputs are the simulator's arguments, with logarithms where `is_log_input`. The outputs are
    its result on the noise scale at every row, followed by the slope in each column of `shifts`.

    Attributes
    ----------
    argument_shapes
        The shape of each of the simulator's parameters, in the order of the inputs.
    input_scale
        A robust prior sd of each input.
    """

    problem: Problem
    argument_shapes: Mapping[str, tuple[int, ...]]
    is_log_input: np.ndarray
    input_scale: np.ndarray
    shifts: Sequence[ColumnShift]

    @classmethod
    def from_target(cls, target: ModelTarget) -> Self:
        """Return the layout of a black box's target, whose aleatory values are standardized."""
        problem = target.problem
        assert problem is not None
        nodes = find_simulator_nodes([target.logp_graph])
        function = BatchedFunction(list(target.layout.shapes), get_argument_graphs(nodes[0]))

        def compute_prior_arguments(unit_sd: float) -> list[np.ndarray]:
            points = target.layout.pad_points(target.prior_points).copy()
            unit_values = points[:, target.shared_dimension :]
            unit_values[:] = np.random.default_rng(0).normal(0, unit_sd, unit_values.shape)
            return function(*target.layout.split_points(points).values())

        def flatten_arguments(arrays: list[np.ndarray]) -> np.ndarray:
            return np.hstack([array.reshape(len(array), -1) for array in arrays])

        arrays = compute_prior_arguments(1.0)
        names = nodes[0].op.parameter_names
        shapes = {name: array.shape[1:] for name, array in zip(names, arrays, strict=True)}
        arguments = flatten_arguments(arrays)
        extreme_arguments = flatten_arguments(compute_prior_arguments(_SIGN_TEST_SD_COUNT))
        with np.errstate(all="ignore"):
            logarithms = np.log(arguments)
        is_log = ~(extreme_arguments < 0).any(axis=0) & is_more_symmetric(logarithms, arguments)
        inputs = np.where(is_log, logarithms, arguments)
        low, _, high = np.nanquantile(inputs, ONE_SD_PROBABILITIES, axis=0)
        scale = np.where(high > low, (high - low) / 2, 1.0)
        shifts = {
            shift.column: shift
            for node in nodes
            if (shift := find_column_shift(problem.simulator, node))
        }
        return cls(problem, shapes, is_log, scale, list(shifts.values()))

    @property
    def row_count(self) -> int:
        return len(self.problem.simulator.table)

    @property
    def output_count(self) -> int:
        return self.row_count * (1 + len(self.shifts))

    @cached_property
    def is_measured(self) -> np.ndarray:
        """A mask of the outputs that belong to rows with a reading."""
        is_measured = np.zeros(self.row_count, dtype=bool)
        is_measured[self.problem.simulator.select_measured_rows(np.arange(self.row_count))] = True
        return np.tile(is_measured, 1 + len(self.shifts))

    @cached_property
    def call_groups(self) -> list[CallGroup]:
        """The calls of one run: those at the table's columns, and then those of each shift."""
        runners = [self.problem.simulator.runner, *(shift.runner for shift in self.shifts)]
        return [call_group for runner in runners for call_group in runner.call_groups]

    @cached_property
    def sites(self) -> list[Site]:
        simulator = self.problem.simulator
        plan = replace(simulator.call_plan, vectorized=False)
        indices_by_name = self.name_values(np.arange(len(self.input_scale)))
        rows_by_inputs: dict[tuple[int, ...], list[int]] = {}
        for group in plan.build_call_groups(simulator.columns, simulator.table.experiment_index):
            arguments = group.select_arguments(indices_by_name).values()
            # Outputs that depend on no parameter are constant in the first input, as in any other.
            indices = tuple(int(index) for value in arguments for index in np.ravel(value)) or (0,)
            rows_by_inputs.setdefault(indices, []).extend(group.rows)
        offsets = np.arange(0, self.output_count, self.row_count)
        return [
            Site(np.array(indices), np.add.outer(offsets, rows).ravel())
            for indices, rows in rows_by_inputs.items()
        ]

    @property
    def site_dimension(self) -> int:
        """The largest number of inputs of a site."""
        return max(len(site.input_indices) for site in self.sites)

    @cached_property
    def parameter_directions(self) -> np.ndarray:
        """Masks over (direction, input). A direction moves one parameter in every site at once."""
        per_unit_names = self.problem.roles.per_unit_names
        all_indices = np.arange(len(self.input_scale))
        index_groups = []
        for name, indices in self.name_values(all_indices).items():
            index_groups += [indices] if name in per_unit_names else list(np.ravel(indices))
        return np.array([np.isin(all_indices, indices) for indices in index_groups])

    def name_values(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Split the last axis of `values`, which is over the inputs, by parameter."""
        boundaries = np.cumsum([prod(shape) for shape in self.argument_shapes.values()])
        blocks = np.split(values, boundaries[:-1], axis=-1)
        return {
            name: block.reshape((*values.shape[:-1], *shape))
            for (name, shape), block in zip(self.argument_shapes.items(), blocks, strict=True)
        }

    def to_arguments(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Return the simulator's parameters by name, from inputs over (..., input)."""
        with np.errstate(over="ignore"):
            return self.name_values(np.where(self.is_log_input, np.exp(inputs), inputs))

    def build_tasks(self, inputs: np.ndarray) -> list[Task]:
        """Return the calls of the run at `inputs`, in the order of `call_groups`."""
        arguments = self.to_arguments(inputs)
        return [(i, group.select_arguments(arguments)) for i, group in enumerate(self.call_groups)]

    def join_call_results(self, results: Sequence[np.ndarray]) -> np.ndarray:
        """Return a run's outputs, given the result of each of `call_groups`."""
        blocks = np.empty((1 + len(self.shifts), self.row_count))
        group_count = len(self.call_groups) // len(blocks)
        for index, (call_group, result) in enumerate(zip(self.call_groups, results, strict=True)):
            blocks[index // group_count, call_group.rows] = result
        return self.to_outputs(blocks[None])[0]

    def to_outputs(self, results: np.ndarray) -> np.ndarray:
        """Return outputs over (run, output), from the simulator's results over (run, block, row).

        The first block is at the table's columns, and the others are at those of `shifts`.
        """
        with np.errstate(all="ignore"):
            blocks = np.array(self.problem.to_noise_scale(results))
            for index, shift in enumerate(self.shifts, start=1):
                blocks[:, index] = (blocks[:, index] - blocks[:, 0]) / shift.steps
        outputs = blocks.reshape(len(blocks), -1)
        return np.where(np.isfinite(outputs) | self.is_measured, outputs, 0.0)


def find_simulator_nodes(graphs: Sequence[Variable]) -> list[Apply]:
    """Return the nodes of `graphs` that call a black box."""
    return [node for node in toposort(graphs) if isinstance(node.op, BlackBoxOp)]


def get_argument_graphs(node: Apply) -> list[Variable]:
    """Return the parameters that a node passes to the black box."""
    return node.inputs[node.op.data_input_count :]


def find_column_shift(simulator: Simulator, node: Apply) -> ColumnShift | None:
    """Return how the columns of a black box's node differ from the table's, if they do."""
    runner = node.op.get_runner(*evaluate_graphs(node.inputs[: node.op.data_input_count]))
    for column in simulator.numeric_columns:
        if (steps := runner.columns[column] - simulator.columns[column]).any():
            return ColumnShift(column, steps, runner)
    return None


def is_more_symmetric(draws: np.ndarray, other_draws: np.ndarray) -> np.ndarray:
    """Return whether each column of `draws` is less skewed than that of `other_draws`."""
    with np.errstate(all="ignore"):
        low, median, high = np.quantile([draws, other_draws], _SYMMETRY_PROBABILITIES, axis=1)
        skewness, other_skewness = np.abs((high + low - 2 * median) / (high - low))
    return skewness < other_skewness
