"""Solve a recorded system: at once on plain numbers, or as a node of a graph."""

from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.simulators.ode.compilation import compile_system
from bmc_pymc.simulators.ode.op import SolveInputs, SolveOp, SystemOp
from bmc_pymc.simulators.ode.problem import (
    InitialValueProblem,
    Operand,
    build_tensor,
    concatenate_operands,
    get_static_shape,
)
from bmc_pymc.simulators.ode.refinement import build_settings
from bmc_pymc.simulators.ode.tangents import Directions
from bmc_pymc.simulators.ode.tape import OdeSystem


def _concatenate_tables(tables: list[Operand]) -> Operand:
    return concatenate_operands(tables, axis=0) if tables else np.empty((0, 2))


def _create_empty_array(ndim: int) -> np.ndarray:
    """Return an input of one problem that has no elements."""
    return np.empty((1, *[0] * (ndim - 1)))


def compute_solution(
    system: OdeSystem, coefficients: np.ndarray, tables: list[Operand], problem: InitialValueProblem
) -> np.ndarray:
    """Return the solution over (state, time), for operands that are all plain."""
    inputs = SolveInputs(
        header_address=np.array([compile_system(system).header_address]),
        settings=build_settings(problem.relative_tolerance),
        absolute_tolerances=problem.absolute_tolerances,
        table_bounds=np.cumsum([0, *map(len, tables)]),
        directions=_create_empty_array(2),
        start=problem.start[None],
        coefficients=coefficients[None],
        times=problem.times[None],
        jumps=problem.jumps[None],
        tables=_concatenate_tables(tables)[None],
        start_tangents=_create_empty_array(3),
        coefficient_tangents=_create_empty_array(3),
        time_tangents=_create_empty_array(3),
        jump_tangents=_create_empty_array(4),
        table_tangents=_create_empty_array(4),
    )
    solution: list[Any] = [None]
    SolveOp().perform(None, list(inputs), [solution, [None]])
    return solution[0][0]


def build_solution(
    system: OdeSystem,
    coefficients: np.ndarray,
    tables: list[Operand],
    problem: InitialValueProblem,
    is_simulator_trace: bool,
) -> Variable:
    """Return the graph of the solution over (state, time)."""
    table_rows = _concatenate_tables(tables)
    operands = [problem.start, coefficients, problem.times, problem.jumps, table_rows]
    directions = Directions(operands, is_simulator_trace)
    system = replace(
        system,
        width=directions.width,
        active_coefficients=tuple(
            index for index, value in enumerate(coefficients) if directions.is_active(value)
        ),
        has_table_tangents=directions.is_active(table_rows),
    )

    def build_optional_tangents(operand: Operand) -> Variable:
        if directions.is_active(operand):
            return directions.build_tangents(operand)[None]
        return pt.constant(_create_empty_array(operand.ndim + 2))

    table_lengths = [get_static_shape(table)[0] or table.shape[0] for table in tables]
    table_bounds = [sum(table_lengths[:count]) for count in range(len(tables) + 1)]
    inputs = SolveInputs(
        header_address=SystemOp(system)(),
        settings=pt.constant(build_settings(problem.relative_tolerance)),
        absolute_tolerances=pt.constant(problem.absolute_tolerances),
        table_bounds=pt.as_tensor(table_bounds, dtype="int64"),
        directions=pt.stack(directions.scalars)[None]
        if directions.scalars
        else pt.constant(_create_empty_array(2)),
        start=build_tensor(problem.start)[None],
        coefficients=build_tensor(coefficients)[None],
        times=build_tensor(problem.times)[None],
        jumps=build_tensor(problem.jumps)[None],
        tables=build_tensor(table_rows)[None],
        start_tangents=directions.build_tangents(problem.start)[None],
        coefficient_tangents=build_optional_tangents(coefficients),
        time_tangents=build_optional_tangents(problem.times),
        jump_tangents=build_optional_tangents(problem.jumps),
        table_tangents=build_optional_tangents(table_rows),
    )
    solution, _ = SolveOp()(*inputs)
    return solution[0]
