"""Validate the arrays that `pm.set_data` receives, and rebuild the problem from them."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from bmc_pymc.declarations.censoring import read_bounds, require_positive_readings
from bmc_pymc.declarations.table import Table
from bmc_pymc.model.builder import ModelGraphs
from bmc_pymc.model.problem import Problem


def list_row_variables(problem: Problem, graphs: ModelGraphs) -> list[Variable]:
    """Return the `pm.Data` variables of the readings, the numeric columns and the label indices."""
    label_variables = _get_label_variables(problem, graphs)
    return [graphs.y, *graphs.data.columns.values(), *label_variables.values()]


def read_replacement(
    problem: Problem, graphs: ModelGraphs, variable: Variable, values: ArrayLike
) -> np.ndarray:
    """Return `values` in the dtype of `variable`, or raise `ValueError` if they are invalid."""
    columns = graphs.data.columns
    column = next((name for name in columns if columns[name] is variable), variable.name)
    table = Table(pd.DataFrame({column: np.asarray(values)}), None)
    new_values = table.read_numbers(column)
    old_values = variable.get_value(borrow=True)
    for term in problem.noise.terms:
        if term.source == column:
            term.read_column(table)  # Raises if a value is not a valid standard deviation.
    for label_column, label_variable in _get_label_variables(problem, graphs).items():
        label_count = len(problem.table.get_labels(label_column))
        if label_variable is variable and not np.isin(new_values, np.arange(label_count)).all():
            raise ValueError(
                f"{variable.name!r} must hold indices of the declared labels, from 0 to "
                f"{label_count - 1}; for new labels use bmc.predict, or declare the model again"
            )

    if variable is graphs.y:
        _validate_readings(problem, table, column)

    is_resized = len(new_values) != len(old_values)
    is_input = variable is graphs.data.experiment_index or column in problem.input_columns
    changes_inputs = is_resized or (is_input and (new_values != old_values).any())
    has_fixed_inputs = not problem.simulator.is_portable or (
        problem.noise.x_error_columns and not problem.is_row_independent
    )
    has_fixed_row_count = not problem.observation_model.is_independent or bool(
        problem.declaration.censoring
    )
    if (has_fixed_inputs and changes_inputs) or (has_fixed_row_count and is_resized):
        raise ValueError(
            f"{variable.name!r} cannot be replaced, because this model's graph holds constants "
            "that depend on its rows; use bmc.predict for new inputs, or declare the model again"
        )
    return new_values.astype(old_values.dtype)


def _validate_readings(problem: Problem, table: Table, column: str) -> None:
    """Raise `ValueError` unless `column` can replace the readings."""
    if problem.declaration.censoring:
        raise ValueError(
            f"{column!r} cannot be replaced, because the model holds the limits of its censored "
            "readings as constants; declare the model again"
        )
    if problem.noise.is_log:
        require_positive_readings(table, column, read_bounds(table, column, None))
    if problem.observation_model.is_discrete:
        table.require_valid_cells(column, table.read_numbers(column) % 1 != 0, "must be whole")


def rebuild_problem(problem: Problem, graphs: ModelGraphs, row_labels: pd.Index) -> Problem:
    """Return `problem` on the data that the variables of `graphs` now hold."""
    if len(row_labels) == len(problem.table):
        frame = problem.table.frame.set_axis(row_labels)
    else:
        frame = pd.DataFrame(index=row_labels)
    labels = {}
    for column, variable in _get_label_variables(problem, graphs).items():
        labels[column] = problem.table.get_labels(column)
        frame[column] = labels[column][variable.get_value()]
    table = problem.table
    if table.experiment is not None:
        experiments = table.build_group_frame(table.experiment)
        for level in table.levels:
            frame[level] = pd.Index(experiments[level])[graphs.data.experiment_index.get_value()]
    for column, variable in graphs.data.columns.items():
        if column not in (*labels, *table.levels):
            frame[column] = variable.get_value()
    frame[problem.declaration.observed] = graphs.y.get_value()
    return problem.with_updated_data(Table(frame, table.levels or None, labels, table.nesting))


def _get_label_variables(problem: Problem, graphs: ModelGraphs) -> dict[str, Variable]:
    """Return the index variable of the experiment column, and that of `Noise(by=...)`.

    An outer level has no such variable, because its index follows from the experiment's.
    """
    variables = {
        problem.table.experiment: graphs.data.experiment_index,
        problem.noise.by: graphs.data.noise_label_index,
    }
    excluded_columns = (None, *problem.table.levels[:-1])
    return {
        str(column): variable
        for column, variable in variables.items()
        if column not in excluded_columns
    }
