"""The PyTensor Ops of a solve, which the interpreter and compiled graphs both run natively."""

from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import llvmlite.binding
import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph.basic import Apply, Variable, equal_computations
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.graph.traversal import toposort
from pytensor.tensor.rewriting.basic import register_specialize

from bmc_pymc.backend.kernel import KernelOp
from bmc_pymc.backend.pytensor_adapter import define_function, register_numba_implementation
from bmc_pymc.simulators.ode.compilation import compile_system
from bmc_pymc.simulators.ode.kernel import solve_batch
from bmc_pymc.simulators.ode.refinement import apply_refinement
from bmc_pymc.simulators.ode.tape import OdeSystem


class SolveInputs(NamedTuple):
    """The inputs of `SolveOp`, as arrays or as tensors.

    The fields from `directions` on have a leading axis over problems. Except in `directions`, that
    axis is broadcast if its length is 1. Tangents add a last axis of the system's width to the
    shape of their values. The tangents of `times`, `jumps` and `tables` are empty if they are zero.

    Attributes
    ----------
    header_address
        The output of `SystemOp`.
    settings, table_bounds
        See `layout`.
    directions
        Over (problem, direction), the scalars in which the solution is differentiated.
    start
        Over (problem, 1 + state), the initial time followed by the initial state.
    jumps
        Over (problem, jump, 1 + state), each jump's time followed by its increment.
    tables
        Over (problem, row, 2), the knots and the values of all tables.
    """

    header_address: Any
    settings: Any
    absolute_tolerances: Any
    table_bounds: Any
    directions: Any
    start: Any
    coefficients: Any
    times: Any
    jumps: Any
    tables: Any
    start_tangents: Any
    coefficient_tangents: Any
    time_tangents: Any
    jump_tangents: Any
    table_tangents: Any


_INPUT_TYPES = SolveInputs(
    header_address=("int64", 1),
    settings=("float64", 1),
    absolute_tolerances=("float64", 1),
    table_bounds=("int64", 1),
    directions=("float64", 2),
    start=("float64", 2),
    coefficients=("float64", 2),
    times=("float64", 2),
    jumps=("float64", 3),
    tables=("float64", 3),
    start_tangents=("float64", 3),
    coefficient_tangents=("float64", 3),
    time_tangents=("float64", 3),
    jump_tangents=("float64", 4),
    table_tangents=("float64", 4),
)
INPUT_INDICES = SolveInputs(*range(len(_INPUT_TYPES)))
_PROBLEM_AXIS = (INPUT_INDICES.directions, 0)
_DIRECTION_AXIS = (INPUT_INDICES.directions, 1)
_STATE_AXIS = (INPUT_INDICES.absolute_tolerances, 0)
_TIME_AXIS = (INPUT_INDICES.times, 1)


class SystemOp(Op):
    """Gives the address of a system's header, as a vector of one int64.

    An address is valid in one process only, so it is never a constant of a graph, which may be
    pickled or cached on disk.
    """

    __props__ = ("system",)

    def __init__(self, system: OdeSystem) -> None:
        self.system = system

    def __str__(self) -> str:
        return type(self).__name__

    def make_node(self) -> Apply:
        return Apply(self, [], [pt.tensor(dtype="int64", shape=(1,))])

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False

    def perform(self, node: Apply, inputs: Any, output_storage: list[list[Any]]) -> None:
        output_storage[0][0] = np.array([compile_system(self.system).header_address])


def _generate_system_function(op: SystemOp) -> tuple[Callable[..., Any], str]:
    """Return `SystemOp` for a compiled graph, which finds the header through a linker symbol."""
    digest = sha256(repr(op.system).encode()).hexdigest()
    symbol = f"bmc_pymc_system_{digest}"
    llvmlite.binding.add_symbol(symbol, compile_system(op.system).header_function_address)
    namespace = {"np": np, "get_header": numba.types.ExternalFunction(symbol, numba.int64())}
    source = "def SystemOp():\n    return np.full(1, get_header())"
    return define_function(source, "SystemOp", namespace), digest


register_numba_implementation(SystemOp, _generate_system_function)


class SolveOp(KernelOp):
    """Solves a batch of initial value problems of one system. `SolveInputs` lists the inputs.

    The outputs are the solution over (problem, state, time), and its sensitivities over (problem,
    direction, state, time), which are empty without `has_sensitivities`.

    The whole gradient goes to `directions`. The tangents account for every path from those scalars
    through the other inputs, which therefore count as disconnected.
    """

    __props__ = ("has_sensitivities",)  # type: ignore[assignment]
    kernel = solve_batch
    input_types = tuple(_INPUT_TYPES)
    output_shape_specs = (
        (_PROBLEM_AXIS, _STATE_AXIS, _TIME_AXIS),
        (_PROBLEM_AXIS, _DIRECTION_AXIS, _STATE_AXIS, _TIME_AXIS),
    )

    def __init__(self, has_sensitivities: bool = False) -> None:
        self.has_sensitivities = has_sensitivities

    def compute_output_shapes(self, input_shapes: list[Any]) -> list[tuple[Any, ...]]:
        shapes = super().compute_output_shapes(input_shapes)
        problem_count, *solution_shape = shapes[0]
        return (
            shapes if self.has_sensitivities else [shapes[0], (problem_count, 0, *solution_shape)]
        )

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[index == INPUT_INDICES.directions] * len(node.outputs) for index in INPUT_INDICES]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        if self.has_sensitivities or isinstance(cotangents[0].type, DisconnectedType):
            gradients = super().pullback(inputs, outputs, cotangents)
            gradient = gradients[INPUT_INDICES.directions]
        else:
            _, sensitivities = SolveOp(has_sensitivities=True)(*inputs)
            gradient = (sensitivities * cotangents[0][:, None]).sum(axis=(2, 3))
        return [
            gradient if index == INPUT_INDICES.directions else disconnected_type()
            for index in INPUT_INDICES
        ]

    def perform(self, node: Any, inputs: list[np.ndarray], output_storage: list[list[Any]]) -> None:
        super().perform(node, _refine_inputs(inputs), output_storage)

    def perform_batch(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return super().perform_batch(_refine_inputs(inputs))


def _refine_inputs(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    inputs = SolveInputs(*arrays)
    settings, tolerances = apply_refinement(inputs.settings, inputs.absolute_tolerances)
    return list(inputs._replace(settings=settings, absolute_tolerances=tolerances))


@register_specialize
@node_rewriter([SolveOp])
def reuse_sensitivity_solve(fgraph: Any, node: Apply) -> dict[Variable, Variable] | None:
    """Take a solution from the solve that its gradient needs, so that the system is solved once."""
    if node.op.has_sensitivities:
        return None
    for other, _ in fgraph.clients[node.inputs[INPUT_INDICES.directions]]:
        if other.op == SolveOp(has_sensitivities=True) and equal_computations(
            node.inputs, other.inputs
        ):
            return {node.outputs[0]: other.outputs[0]}
    return None


def find_solves(outputs: Sequence[Variable]) -> list[Apply]:
    """Return the nodes of a graph that solve an ODE."""
    return [node for node in toposort(outputs) if isinstance(node.op, SolveOp)]


def count_solved_states(outputs: Sequence[Variable]) -> int:
    """Return the total number of states in all the problems that a graph solves."""
    shapes = [node.outputs[0].type.shape for node in find_solves(outputs)]
    return sum(problem_count * state_count for problem_count, state_count, _ in shapes)
