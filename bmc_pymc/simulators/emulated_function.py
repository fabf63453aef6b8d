"""The predictive mean of emulators, with the interface of a user's function."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.outputs import OUTPUT_NUMBER_COLUMN, STACKED_COLUMNS
from bmc_pymc.declarations.roles import Roles
from bmc_pymc.emulation import kernels
from bmc_pymc.emulation.emulator import Emulator
from bmc_pymc.emulation.interpolation import GridInterpolator
from bmc_pymc.simulators.multi_output import MultiOutputSimulator
from bmc_pymc.simulators.user_function import UserFunction


class EmulatedFunction(UserFunction):
    """An emulator's predictive mean, with the interface of a user's function.

    If the emulator gives several observed columns, `output_points` holds the point of its grid for
    each. `point_column` is the data column that determines each row's point, if there is one.
    """

    def __init__(
        self,
        emulator: Emulator,
        columns: list[str],
        roles: Roles,
        output_points: np.ndarray | None = None,
    ) -> None:
        self.emulator = emulator
        self.name = "emulator"
        # There is no plain function to send to a worker, which must then import this package.
        self.uses_pytensor = True
        self._output_points = output_points
        self.point_column = emulator.grid_column if output_points is None else None
        self._resolve_inputs(columns, roles)
        if output_points is not None:
            self.point_column = OUTPUT_NUMBER_COLUMN
            self.column_names.append(OUTPUT_NUMBER_COLUMN)
        if self.point_column and self.point_column not in self.column_names:
            raise ValueError(
                f"the emulator's outputs lie along {self.point_column!r}, which must be "
                "a data column"
            )
        if constant_names := [name for name in self.parameter_names if name in emulator.constants]:
            raise ValueError(
                f"the emulator's runs all have the same {constant_names[0]!r}, so it cannot be "
                "calibrated; leave it out, or make runs that vary it"
            )

    def _resolve_inputs(self, columns: list[str], roles: Roles) -> None:
        """Match each input of the emulator to a data column, a parameter or a fixed value.

        The input `c[0]` is an element of the vector `c`.
        """
        inputs = self.emulator.inputs
        for name, element_names in roles.vectors.items():
            if name in inputs:
                raise ValueError(
                    f"{name!r} is a vector, but the emulator's input {name!r} is a scalar; name "
                    f"the inputs of its runs {format_items(element_names)}"
                )
        vector_names = {
            element: name for name, elements in roles.vectors.items() for element in elements
        }
        names = [vector_names.get(name, name) for name in inputs]
        self.argument_names = list(dict.fromkeys([*names, *filter(None, [self.point_column])]))
        optional_names = list(self.emulator.constants)
        self._resolve_arguments(self.argument_names, optional_names, columns, roles, "simulator")
        # An emulator may take only some elements of a vector.
        self.parameter_names = [
            name for name in self.parameter_names if name in inputs or name not in vector_names
        ]

    @property
    def is_positional(self) -> bool:
        """Whether the emulator's output points are assigned to an experiment's rows in order."""
        return not self.point_column and self.emulator.grid is not None

    @property
    def has_labeled_points(self) -> bool:
        """Whether the emulator's output points are identified by text labels."""
        grid = self.emulator.grid
        is_labeled = grid is not None and grid.dtype.kind == "U"
        return is_labeled and self._output_points is None and bool(self.point_column)

    def build_interpolator(self, point_values: np.ndarray) -> GridInterpolator:
        """Return the interpolator from the emulator's grid to the rows of a table.

        `point_values` holds each row's value of `point_column`, or its position if that is None.
        """
        if self._output_points is not None:
            point_values = self._output_points[point_values.astype(int)]
        return GridInterpolator(self.emulator, point_values)

    def build_inputs(self, values: Mapping[str, Any], row_count: int) -> np.ndarray:
        """Return the emulator's inputs, with shape (row, input)."""
        available_values = {**self.emulator.constants, **self.fixed_values, **values}
        if text_names := [
            name
            for name in self.emulator.inputs
            if np.asarray(available_values[name]).dtype.kind == "U"
        ]:
            raise ValueError(
                f"column {text_names[0]!r} is an input of the emulator, and must hold numbers"
            )
        return np.transpose(
            [np.broadcast_to(available_values[name], row_count) for name in self.emulator.inputs]
        ).astype(float)

    def call_strictly(
        self, values: Mapping[str, Any], row_count: int, location_text: str = ""
    ) -> np.ndarray:
        """Return the mean at each row: the center plus the basis weighted by predicted scores."""
        emulator = self.emulator
        inputs = self.build_inputs(values, row_count)
        sites, site_index = np.unique(inputs, axis=0, return_inverse=True)
        weights = emulator.pack_weights(emulator.inputs)
        # The kernel's first output is the log error variance.
        scores = kernels.evaluate_emulator(sites, weights, emulator.kernel_output_size)[:, 1:]
        if self.point_column:
            point_values = values[self.point_column]
        else:
            point_values = np.arange(row_count) % emulator.state.sizes["point"]
        interpolator = self.build_interpolator(point_values)
        basis = interpolator.interpolate_values(emulator.state["basis"].values)
        center = interpolator.interpolate_values(emulator.state["centre"].values)
        return center + (scores[site_index.ravel()] * basis.T).sum(axis=1)


class MultiOutputEmulatedFunction(UserFunction):
    """The emulators of several observed columns, as one function of the stacked rows.

    `functions_by_output` has one element for each observed column. The columns that share an
    emulator share that element, so that their errors are correlated.
    """

    def __init__(self, simulator: MultiOutputSimulator, columns: list[str], roles: Roles) -> None:
        self.name = "emulator"
        self.uses_pytensor = True
        self.output_names = simulator.output_names
        wide_columns = [name for name in columns if name not in STACKED_COLUMNS]
        emulators = simulator.simulator
        if isinstance(emulators, Emulator):
            points = _find_output_points(emulators, self.output_names)
            function = EmulatedFunction(emulators, wide_columns, roles, points)
            self.functions_by_output = [function] * len(self.output_names)
        else:
            by_emulator = {
                emulator: EmulatedFunction(emulator, wide_columns, roles)
                for emulator in emulators.values()
            }
            self.functions_by_output = [by_emulator[emulators[name]] for name in self.output_names]

        def merge_names(attribute: str) -> list[str]:
            name_lists = [getattr(function, attribute) for function in self.functions_by_output]
            return list(dict.fromkeys(name for names in name_lists for name in names))

        self.argument_names = merge_names("argument_names")
        self.parameter_names = merge_names("parameter_names")
        self.passed_names = merge_names("passed_names")
        self.column_names = list(
            dict.fromkeys([*merge_names("column_names"), OUTPUT_NUMBER_COLUMN])
        )
        self.fixed_values = {name: roles.fixed[name] for name in merge_names("fixed_values")}

    def call_strictly(
        self, values: Mapping[str, Any], row_count: int, location_text: str = ""
    ) -> np.ndarray:
        """Return the mean at each stacked row, from the emulator of its observed column."""
        result = np.empty(row_count)
        for number, function in enumerate(self.functions_by_output):
            if len(rows := np.flatnonzero(values[OUTPUT_NUMBER_COLUMN] == number)):
                selected = {
                    name: value[rows] if np.ndim(value) else value for name, value in values.items()
                }
                result[rows] = function.call_strictly(selected, len(rows), location_text)
        return result


def list_emulated_functions(function: UserFunction) -> Sequence[EmulatedFunction]:
    """Return the emulator of each observed column, or nothing if `function` is not emulated."""
    if isinstance(function, MultiOutputEmulatedFunction):
        return function.functions_by_output
    return [function] if isinstance(function, EmulatedFunction) else []


def _find_output_points(emulator: Emulator, names: tuple[str, ...]) -> np.ndarray | None:
    """Return the point of the emulator's grid for each of the observed columns `names`.

    The result is None if a single observed column takes the emulator's whole output.
    """
    grid = np.zeros(1) if emulator.grid is None else emulator.grid
    if set(names) <= set(grid.tolist()):
        return np.array(names)
    if len(names) == 1:
        return None
    if not emulator.grid_column and len(grid) == len(names):
        return grid
    points = f"the points {format_items(grid)}" if len(grid) > 1 else "one point"
    raise ValueError(
        f"the observed columns are {format_items(names)}, but the emulator's output has {points}. "
        f"Fit it with x={{'output': {list(names)}}}, or pass a dict that has one emulator for each "
        "observed column"
    )
