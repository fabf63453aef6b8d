"""The table rows that emulators simulate, and the graph of their outputs."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.roles import Roles
from bmc_pymc.declarations.table import Table
from bmc_pymc.emulation import kernels
from bmc_pymc.emulation.emulator import apply_smooth_floor
from bmc_pymc.emulation.interpolation import GridInterpolator
from bmc_pymc.simulators.black_box import CallPlan
from bmc_pymc.simulators.emulated_function import EmulatedFunction, list_emulated_functions
from bmc_pymc.simulators.trace import Tensors
from bmc_pymc.simulators.user_function import UserFunction


@dataclass(frozen=True)
class EmulatedRows:
    """The assignment of a table's rows to emulators. Every array has one element for each row.

    `function_index` is the row's element of `functions`, or -1 if it is not emulated.
    `per_unit_names` are the parameters that vary by experiment or by row. `index_in_experiment`
    counts only the rows of the same observed column.

    A site is one distinct vector of an emulator's inputs. All rows of a site share one evaluation.
    """

    functions: list[EmulatedFunction]
    per_unit_names: list[str]
    function_index: np.ndarray
    experiment_index: np.ndarray
    unit_index: np.ndarray
    index_in_experiment: np.ndarray
    columns: Mapping[str, np.ndarray]

    @classmethod
    def from_table(
        cls,
        functions_by_experiment: Sequence[UserFunction],
        input_table: Table,
        output_index: np.ndarray,
        has_reading: np.ndarray,
        roles: Roles,
    ) -> Self | None:
        """Return the assignment for the rows with a reading, or None if there is no emulator.

        `output_index` is the observed column of each row of `input_table`. The rows without a
        reading only count toward `index_in_experiment`.
        """
        emulated_by_experiment = list(map(list_emulated_functions, functions_by_experiment))
        candidates = list(dict.fromkeys(chain.from_iterable(emulated_by_experiment)))
        if not candidates:
            return None
        output_count = max(map(len, emulated_by_experiment))
        candidate_indices = np.array(
            [
                list(map(candidates.index, functions)) or [-1] * output_count
                for functions in emulated_by_experiment
            ]
        )
        candidate_index = candidate_indices[input_table.experiment_index, output_index][has_reading]
        # The emulator of a column has no rows if that column is blank in all its experiments.
        used_indices = np.unique(candidate_index[candidate_index >= 0])
        functions = [candidates[index] for index in used_indices]
        if not functions:
            return None
        function_index = np.where(
            candidate_index >= 0, np.searchsorted(used_indices, candidate_index), -1
        )
        index_in_experiment = (
            pd.Series(output_index)
            .groupby([input_table.experiment_index, output_index])
            .cumcount()
            .to_numpy()[has_reading]
        )
        table = input_table.select_rows(has_reading)
        columns = {
            name: table.read_argument(name)
            for function in functions
            for name in function.column_names
        }
        return cls(
            functions,
            roles.per_unit_names,
            function_index,
            table.experiment_index,
            table.unit_index,
            index_in_experiment,
            columns,
        )

    def check_coverage(self, call_plan: CallPlan, input_table: Table) -> None:
        """Raise for rows outside an emulator's grid, and warn of inputs outside its ranges."""
        output_count = len(call_plan.functions[0].output_names) or 1
        row_counts_by_experiment = np.bincount(input_table.experiment_index) // output_count
        for function in self.functions:
            emulator = function.emulator
            rows = self.get_rows(function)
            row_counts = row_counts_by_experiment[np.unique(self.experiment_index[rows])]
            if (
                emulator.grid is not None
                and function.is_positional
                and (call_plan.is_per_row or (row_counts != len(emulator.grid)).any())
            ):
                raise ValueError(
                    f"the emulator was fitted without `x`, so its {len(emulator.grid)} points "
                    "go to each experiment's rows in order, but those number "
                    f"{format_items(np.unique(row_counts))}; fit it with x={{column: points}}"
                )
            self.build_interpolator(function)  # Raises for a row outside the grid.
            lower_bounds = dict(zip(emulator.inputs, emulator.region.low, strict=True))
            values = {name: lower_bounds[name] for name in function.parameter_names}
            values |= {name: self.columns[name][rows] for name in function.column_names}
            emulator.warn_if_outside(function.build_inputs(values, len(rows)), "rows")

    def append_rows(
        self, other: Self | None, experiment_index: np.ndarray, unit_index: np.ndarray
    ) -> Self:
        """Return these rows followed by another table's, which get the given indices.

        `other` is None if the other table has no emulated rows.
        """
        functions = list(self.functions)
        function_index = np.full(len(experiment_index), -1)
        if other is not None:
            for function in other.functions:
                emulators = [existing.emulator for existing in functions]
                if function.emulator not in emulators:
                    functions.append(function)
                    emulators.append(function.emulator)
                function_index[other.get_rows(function)] = emulators.index(function.emulator)
        other_columns = other.columns if other else {}
        columns = {}
        # A column that one table lacks is unused on its rows, so any valid values can fill it.
        for name, filler in {**self.columns, **other_columns}.items():
            leading = self.columns.get(name, np.resize(filler, len(self.experiment_index)))
            trailing = other_columns.get(name, np.resize(filler, len(experiment_index)))
            columns[name] = np.append(leading, trailing)
        index_in_experiment = other.index_in_experiment if other else experiment_index
        return replace(
            self,
            functions=functions,
            function_index=np.append(self.function_index, function_index),
            experiment_index=np.append(self.experiment_index, experiment_index),
            unit_index=np.append(self.unit_index, unit_index),
            index_in_experiment=np.append(self.index_in_experiment, index_in_experiment),
            columns=columns,
        )

    @cached_property
    def rows(self) -> np.ndarray:
        """The indices of the rows that any emulator simulates."""
        return np.flatnonzero(self.function_index >= 0)

    def get_rows(self, function: EmulatedFunction) -> np.ndarray:
        """Return the indices of the rows that `function` simulates."""
        return np.flatnonzero(self.function_index == self.functions.index(function))

    def build_interpolator(self, function: EmulatedFunction) -> GridInterpolator:
        """Return the interpolator from the emulator's output grid to the rows of `function`."""
        column = function.point_column
        point_values = self.columns[column] if column else self.index_in_experiment
        return function.build_interpolator(point_values[self.get_rows(function)])

    @cached_property
    def site_index(self) -> np.ndarray:
        """The site of each row, or -1 if the row is not emulated."""
        site_index = np.full(len(self.function_index), -1)
        for function in self.functions:
            rows = self.get_rows(function)
            input_columns = [
                name for name in function.column_names if name in function.emulator.inputs
            ]
            keys = [self.columns[name][rows] for name in input_columns]
            varies_by_unit = any(name in self.per_unit_names for name in function.parameter_names)
            keys.append(self.unit_index[rows] if varies_by_unit else np.zeros(len(rows), dtype=int))
            _, key_index = np.unique(keys, axis=1, return_inverse=True)
            site_index[rows] = site_index.max() + 1 + key_index.ravel()
        return site_index

    @cached_property
    def site_first_rows(self) -> np.ndarray:
        """The index of the first row of each site."""
        return self.rows[np.unique(self.site_index[self.rows], return_index=True)[1]]

    def build_site_inputs(
        self, function: EmulatedFunction, draws: Mapping[str, np.ndarray]
    ) -> np.ndarray:
        """Return inputs of shape (draw, site, input), given draws over (draw,) or (draw, unit)."""
        first_rows = np.intersect1d(self.site_first_rows, self.get_rows(function))
        draw_count = len(draws[function.parameter_names[0]]) if function.parameter_names else 1
        values = {
            name: np.tile(self.columns[name][first_rows], draw_count)
            for name in function.column_names
        }
        for name in function.parameter_names:
            parameter_draws = draws[name]
            values[name] = (
                parameter_draws[:, self.unit_index[first_rows]].ravel()
                if parameter_draws.ndim > 1
                else parameter_draws.repeat(len(first_rows))
            )
        return function.build_inputs(values, draw_count * len(first_rows)).reshape(
            draw_count, len(first_rows), -1
        )

    @cached_property
    def _input_names(self) -> list[str]:
        """The inputs that vary in the training runs of any emulator."""
        emulators = [function.emulator for function in self.functions]
        return list(
            dict.fromkeys(
                name
                for emulator in emulators
                for name in emulator.inputs
                if name not in emulator.constants
            )
        )

    @cached_property
    def _graph_cache(self) -> dict[Hashable, Variable]:
        """Subgraphs that eta, its slope and its error share, which no later rewrite would merge."""
        return {}

    def _build_site_graph(self, values: Tensors) -> Variable:
        """Return each site's log error variance and basis scores, with shape (site, 1 + score)."""
        if (key := tuple(map(values.get, self._input_names))) in self._graph_cache:
            return self._graph_cache[key]
        first_rows = self.site_first_rows
        fixed = {
            name: value
            for function in self.functions
            for name, value in function.fixed_values.items()
        }
        columns = []
        for name in self._input_names:
            value = pt.constant(np.float64(fixed[name])) if name in fixed else values.get(name)
            value = pt.constant(self.columns[name] * 1.0) if value is None else value
            indices = self.unit_index[first_rows] if name in self.per_unit_names else first_rows
            columns.append(value[indices] if value.ndim else pt.alloc(value, len(first_rows)))
        self._graph_cache[key] = kernels.EmulateOp()(
            pt.stack(columns, axis=1), *self._kernel_constants
        )
        return self._graph_cache[key]

    @cached_property
    def _kernel_constants(self) -> list[Variable]:
        """All emulators' packed weights, each site's offset in them, and an output template."""
        weights = [function.emulator.pack_weights(self._input_names) for function in self.functions]
        weight_offsets = np.cumsum([0, *map(len, weights)])[
            self.function_index[self.site_first_rows]
        ]
        output_size = max(function.emulator.kernel_output_size for function in self.functions)
        return [
            pt.constant(array)
            for array in (np.concatenate(weights), weight_offsets, np.zeros(output_size))
        ]

    def _build_basis(self, grid_column: str | None = None) -> Variable:
        """Return each row's center and basis, or their derivatives in `grid_column` if given.

        The shape is (emulated row, 1 + score).
        """
        basis = np.zeros((len(self.function_index), len(self._kernel_constants[2].data)))
        for function in self.functions:
            if grid_column in (None, function.emulator.grid_column):
                state = function.emulator.state
                interpolated = self.build_interpolator(function).interpolate_values(
                    np.vstack([state["centre"], state["basis"]]), bool(grid_column)
                )
                basis[self.get_rows(function), : len(interpolated)] = interpolated.T
        return pt.constant(basis[self.rows])

    def build_graph(self, values: Tensors) -> Variable:
        """Return eta at the emulated `rows`."""
        site_graph = self._build_site_graph(values)
        site_index = pt.constant(self.site_index[self.rows])
        if site_graph not in self._graph_cache:
            self._graph_cache[site_graph] = kernels.ExpandOp()(
                site_graph, site_index, self._build_basis()
            )
        eta = self._graph_cache[site_graph]
        for grid_column in dict.fromkeys(
            function.emulator.grid_column for function in self.functions
        ):
            # A column that is an expression was perturbed for the finite difference of `x_error`.
            if grid_column and grid_column in values and values[grid_column].owner is not None:
                perturbation = (values[grid_column] - self.columns[grid_column])[self.rows]
                eta += perturbation * kernels.ExpandOp()(
                    site_graph, site_index, self._build_basis(grid_column)
                )
        return eta

    def build_error_scale(self, values: Tensors) -> Variable:
        """Return the scale of the emulator's error at each row, relative to its typical error.

        The scale has a floor. Without one, the likelihood would favor the parameter values at which
        the predicted error is small.
        """
        first_rows = self.site_first_rows
        log_error_floor = np.zeros(len(self.function_index))
        error_fraction = np.ones(len(self.function_index))
        for function in self.functions:
            emulator = function.emulator
            rows = np.intersect1d(first_rows, self.get_rows(function))
            log_error_floor[rows] = np.log(emulator.state.attrs["error_floor"])
            column_values = {name: self.columns[name][rows] for name in function.column_names}
            lower_bounds = dict(zip(emulator.inputs, emulator.region.low, strict=True))
            inputs = function.build_inputs(
                lower_bounds | function.fixed_values | column_values, len(rows)
            )
            error_fraction[rows] = emulator.compute_error_fraction(
                inputs, [*column_values, *function.fixed_values]
            )
        log_variance = apply_smooth_floor(
            self._build_site_graph(values)[:, 0], log_error_floor[first_rows]
        )
        return (pt.exp(log_variance / 2) * np.sqrt(error_fraction[first_rows]))[self.site_index]
