"""Convert the arguments of a model with several observed columns to those of its stacked table.

The wide table is the user's, with one column for each output. The stacked table has one row for
each reading, and a single observed column.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.measurements import Measurements
from bmc_pymc.declarations.nesting import ExperimentColumns, read_levels
from bmc_pymc.declarations.outputs import (
    READING_COLUMN,
    Outputs,
    read_output_censorings,
    read_output_names,
    read_output_numbers,
)
from bmc_pymc.declarations.roles import Aleatory, Params
from bmc_pymc.declarations.table import Table, TableData, copy_to_frame
from bmc_pymc.emulation.emulator import Emulator
from bmc_pymc.model.problem import Problem
from bmc_pymc.simulators.multi_output import MultiOutputSimulator
from bmc_pymc.simulators.row_independence import ROW_DEPENDENCE_MESSAGE


def read_outputs(
    observed: Sequence[str],
    data: TableData,
    params: Params,
    experiment: ExperimentColumns,
    censoring: object,
) -> Outputs:
    """Return the validated outputs, without their `noise_columns`."""
    wide = Table(copy_to_frame(data), None)
    names = read_output_names(observed, wide)
    for level in read_levels(experiment):
        wide.get_column(level)  # Raises unless the user's table, not only the stacked one, has it.
    roles = params.values() if isinstance(params, Mapping) else ()
    is_by_row = experiment is None and any(isinstance(role, Aleatory) for role in roles)
    return Outputs(names, wide.frame, is_by_row, read_output_censorings(censoring, names))


def add_noise_columns(measurements: Measurements, outputs: Outputs) -> Measurements:
    """Return the stacked `measurements` with the `noise_columns` of `outputs`."""
    if not outputs.noise_columns:
        return measurements
    frame = outputs.stack_measurements(outputs.wide_frame)
    table = measurements.table.with_frame(frame[measurements.has_reading])
    return replace(measurements, frame=frame, table=table)


def attach_output_names(simulator: Any, names: tuple[str, ...]) -> Any:
    """Return the simulator, or each one of a dict by experiment, as a `MultiOutputSimulator`."""
    if not isinstance(simulator, Mapping):
        return MultiOutputSimulator(simulator, names)
    if set(simulator) == set(names):
        if not all(isinstance(value, Emulator) for value in simulator.values()):
            raise TypeError(
                f"simulator is a dict by the observed columns {format_items(names)}, so each value "
                "must be an Emulator; otherwise pass one function that returns all columns"
            )
        return MultiOutputSimulator(dict(simulator), names)
    by_id = {id(value): attach_output_names(value, names) for value in simulator.values()}
    return {label: by_id[id(value)] for label, value in simulator.items()}


def require_valid_row_units(problem: Problem) -> None:
    """Raise `ValueError` unless each row of the wide table can be treated as an experiment."""
    if problem.roles.nuisance:
        raise ValueError(
            "a Nuisance cannot be combined with several observed columns whose aleatory values "
            "vary by row; name the `experiment` column"
        )
    simulator = problem.simulator
    if simulator.is_elementwise and not simulator.has_constant_columns:
        return
    table = Table(problem.table.frame, None).with_column_types(problem.declaration.column_types)
    call_plan = replace(
        simulator.call_plan,
        functions=simulator.call_plan.functions[:1],
        labels=[None],
        is_per_row=True,
        vectorized=False,
    )
    ungrouped = replace(simulator.with_table(table), call_plan=call_plan)
    if not problem.declaration.is_row_by_row(ungrouped):
        raise ValueError(ROW_DEPENDENCE_MESSAGE)


def stack_replacement(problem: Problem, name: str, values: ArrayLike) -> tuple[str, np.ndarray]:
    """Return the name and the new values of the stacked column that `pm.set_data` must replace.

    `values` are the new values of the wide table's column `name`.
    """
    outputs = problem.declaration.outputs
    assert outputs is not None
    if name not in outputs.wide_frame:
        raise ValueError(
            "with several observed columns, pm.set_data replaces only columns of the declared "
            f"table, and {name!r} is not one; declare the model again"
        )
    expected_shape = (len(outputs.wide_frame),)
    if np.shape(values) != expected_shape:
        raise ValueError(
            f"with several observed columns the number of rows is fixed, so {name!r} needs shape "
            f"{expected_shape}, but has {np.shape(values)}; declare the model again"
        )
    frame = problem.table.frame
    stacked_values = np.asarray(values)[outputs.find_wide_rows(frame)]
    if name not in outputs.names:
        return name, stacked_values
    is_replaced = read_output_numbers(frame) == outputs.names.index(name)
    new_column = Table(copy_to_frame({name: values}), None).read_numbers(name, allow_missing=True)
    if np.count_nonzero(~np.isnan(new_column)) != is_replaced.sum():
        raise ValueError(
            f"the new {name!r} must be blank in the same rows as the declared one; declare the "
            "model again"
        )
    new_readings = new_column[outputs.find_wide_rows(frame)]
    return READING_COLUMN, np.where(is_replaced, new_readings, problem.readings)
