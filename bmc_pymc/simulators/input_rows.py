"""Select the rows without a reading that a simulator must receive."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from bmc_pymc.core.errors import SimulatorError, format_items, warn_user
from bmc_pymc.declarations.measurements import Measurements, fill_invalid_cells
from bmc_pymc.declarations.table import Table
from bmc_pymc.simulators.emulated_function import list_emulated_functions
from bmc_pymc.simulators.row_independence import ROW_DEPENDENCE_MESSAGE
from bmc_pymc.simulators.simulator import Simulator


def select_input_rows(
    measurements: Measurements,
    measured_simulator: Simulator,
    is_row_independent: Callable[[Simulator], bool],
) -> tuple[Table, np.ndarray]:
    """Return the table that the simulator runs on, and the mask of its rows that have a reading.

    `measured_simulator` is the untraced simulator on the rows with a reading. A row without one is
    omitted only where it cannot change the output at any other row.
    """
    measured_table = measured_simulator.table
    table = measurements.build_input_table().with_column_types(measured_table.column_types)
    has_reading = measurements.has_reading[measurements.is_input]
    if has_reading.all():
        return measured_table, has_reading

    def can_omit_unmeasured_rows(candidate_table: Table, is_measured: np.ndarray) -> bool:
        measured_rows = np.flatnonzero(is_measured)
        return is_row_independent(
            replace(measured_simulator, table=candidate_table, measured_rows=measured_rows)
        )

    # An emulator evaluates each row separately, unless it assigns its outputs to rows by position.
    emulated_by_experiment = map(list_emulated_functions, measured_simulator.call_plan.functions)
    is_pointwise = np.array(
        [
            bool(functions) and not any(function.is_positional for function in functions)
            for functions in emulated_by_experiment
        ]
    )
    is_required = has_reading | ~is_pointwise[table.experiment_index]
    invalid_cells = measurements.find_invalid_cells(table.column_types)
    filled_table = fill_invalid_cells(table, invalid_cells).select_rows(is_required)
    is_invalid = np.any([np.zeros_like(has_reading), *invalid_cells.values()], axis=0) & is_required
    if is_invalid.any():
        try:
            can_omit = can_omit_unmeasured_rows(filled_table, has_reading[is_required])
        except SimulatorError:
            can_omit = False
        if not can_omit:
            raise ValueError(_describe_invalid_rows(table, invalid_cells))
        warn_user(
            f"{is_invalid.sum()} rows have no {measurements.observed!r} and a missing or invalid "
            f"{format_items(invalid_cells)}. The simulator acts row by row, so they are dropped: "
            f"rows {format_items(table.frame.index[is_invalid], 5)}"
        )
    is_required &= ~is_invalid
    table = table.select_rows(is_required)
    has_reading = has_reading[is_required]
    if not measured_simulator.call_plan.is_per_row or has_reading.all():
        return table, has_reading
    # Aleatory values that vary by row exist only for the rows with a reading.
    if not can_omit_unmeasured_rows(table, has_reading):
        raise ValueError(ROW_DEPENDENCE_MESSAGE)
    return measured_table, has_reading[has_reading]


def _describe_invalid_rows(table: Table, invalid_cells: Mapping[str, np.ndarray]) -> str:
    name, mask = next(iter(invalid_cells.items()))
    return (
        f"column {name!r} is missing or invalid in rows "
        f"{format_items(table.frame.index[mask], 5)}, "
        "which have no reading. The simulator's output at one row depends on the other rows, so "
        "it needs them: fill those cells in, or delete the rows if they are not part of its input"
    )
