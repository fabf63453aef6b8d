"""A user's function, with each argument resolved to a data column or a parameter."""

from collections.abc import Callable, Mapping
from contextvars import copy_context
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.core.errors import SimulatorError, format_assignments, format_items
from bmc_pymc.core.external_digest import get_source_digest
from bmc_pymc.core.signatures import get_parameters
from bmc_pymc.declarations.roles import Roles
from bmc_pymc.simulators.ode.usage import get_solve_count
from bmc_pymc.simulators.tracer import ArrayProxy, Recording, Tracer, as_tensor


class OutputFormatError(ValueError):
    """A simulator returned a value of the wrong structure or shape."""


class IncompleteOutputError(OutputFormatError):
    """A solver stopped early: it returned too few values or a bare NaN, or its program failed."""

    def __init__(self, message: str, shape: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.shape = shape


def is_incomplete(output: np.ndarray, row_count: int) -> bool:
    """Return whether an output of the wrong shape can come from a solver that stopped early."""
    if output.ndim == 0:
        return output.dtype.kind == "f" and not np.isfinite(output)
    return output.size == 0 or (output.ndim == 1 and output.size < row_count)


def convert_to_array(result: Any) -> np.ndarray:
    """Return a numeric `result` as a plain array, with NaN for each masked value."""
    if isinstance(result, np.ma.MaskedArray):
        return np.ma.filled(result.astype(float), np.nan)
    return np.asarray(result)


def _stack_elements(elements: list[Any]) -> Any:
    """Return a vector of the same kind as its `elements`: a tensor, a tracer or an array."""
    if isinstance(elements[0], ArrayProxy):
        return np.stack(elements)
    return pt.stack(elements) if isinstance(elements[0], Variable) else np.array(elements)


class UserFunction:
    """A callable whose arguments are supplied by name.

    `column_names`, `parameter_names` and `fixed_values` are the data columns, unknown parameters
    and fixed parameters that it takes, and `argument_names` all the names in its signature.
    `parameter_names` lists the elements of each of its `vectors`. `passed_names` holds the columns
    and the unknown parameters as the function receives them.
    `description`, such as "simulator", is the noun that error messages use for it.
    `source_digest` is None unless the function is an `ExternalSimulator`. `output_names` is empty
    unless the model has several observed columns.
    """

    is_expensive = False
    # Whether a plain call has called `solve_ode`.
    solves_ode = False
    requires_elementwise_trace = False
    source_digest: str | None = None
    output_names: tuple[str, ...] = ()

    def __init__(
        self, function: Callable[..., Any], columns: list[str], roles: Roles, description: str
    ) -> None:
        signature = get_parameters(function, description).values()
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.source_digest = get_source_digest(function)
        self.uses_pytensor = False
        self._needs_tensors = False
        named_arguments = [
            argument
            for argument in signature
            if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        ]
        self.argument_names = [argument.name for argument in named_arguments]
        names = list(self.argument_names)
        if any(argument.kind is argument.VAR_KEYWORD for argument in signature):
            declared_names = [*roles.declared_unknown_names, *roles.fixed]
            names += [name for name in declared_names if name not in names]
        optional_names = [
            argument.name for argument in named_arguments if argument.default is not argument.empty
        ]
        self._resolve_arguments(names, optional_names, columns, roles, description)
        self._positional_defaults = {
            argument.name: argument.default
            for argument in named_arguments
            if argument.kind is argument.POSITIONAL_ONLY
        }

    def _resolve_arguments(
        self,
        names: list[str],
        optional_names: list[str],
        columns: list[str],
        roles: Roles,
        description: str,
    ) -> None:
        """Assign each name to its source, and raise for a name with no source or with two."""
        parameter_names = [*roles.declared_unknown_names, *roles.fixed]
        if missing_names := [
            name for name in names if name not in [*parameter_names, *columns, *optional_names]
        ]:
            raise ValueError(
                f"nothing supplies {format_items(missing_names)}, which the {description} "
                f"{self.name} takes. Its arguments can be parameters "
                f"({format_items(parameter_names)})"
                + (f" or data columns ({format_items(columns)})" if columns else "")
            )
        if ambiguous_names := [
            name for name in parameter_names if name in names and name in columns
        ]:
            raise ValueError(
                f"{format_items(ambiguous_names)} is both a parameter and a data column; "
                "rename or drop one"
            )
        self.column_names = [name for name in names if name in columns]
        self.vectors = {name: roles.vectors[name] for name in roles.vectors if name in names}
        scalar_names = {element for name in names for element in self.vectors.get(name, (name,))}
        self.parameter_names = [name for name in roles.unknown_names if name in scalar_names]
        self.passed_names = [
            *self.column_names,
            *(name for name in roles.declared_unknown_names if name in names),
        ]
        self.fixed_values = {name: value for name, value in roles.fixed.items() if name in names}

    def call_unchecked(self, values: Mapping[str, Any]) -> Any:
        """Return the function's unvalidated result for these plain values or tracers."""
        for value in values.values():
            if isinstance(value, Tracer):
                self.preserve_state(value.recording)
                with value.recording.monitor_type_tests():
                    return copy_context().run(self._call_function, values)
        return self._call_function(values)

    def preserve_state(self, recording: Recording) -> None:
        """Undo what a call changes in the user's objects when `recording` ends."""
        recording.preserve_state(partial(self.function, **self.fixed_values))

    def list_traceable_forms(self) -> list[UserFunction]:
        """Return the equivalent functions to try to trace, starting with the preferred one."""
        return [self]

    def _call_function(self, values: Mapping[str, Any]) -> Any:
        return self.convert_result(self.call_without_conversion(values), values)

    def convert_result(self, result: Any, values: Mapping[str, Any]) -> Any:
        """Return the `result` of the user's function at `values`, as one value for each row."""
        return result

    def call_without_conversion(self, values: Mapping[str, Any]) -> Any:
        """Bind `values` to the arguments of the user's function, and return what it returns."""
        keywords = self._bind_arguments(values)
        positional_arguments = [
            keywords.pop(name, default) for name, default in self._positional_defaults.items()
        ]
        with np.errstate(all="ignore"):
            return self.function(*positional_arguments, **keywords)

    def _bind_arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the user's arguments by name, with the elements of each vector stacked."""
        if self.vectors:
            values = {**values} | {
                name: _stack_elements([values[element] for element in elements])
                for name, elements in self.vectors.items()
            }
        return {name: values[name] for name in self.passed_names} | self.fixed_values

    def __call__(
        self, values: Mapping[str, Any], row_count: int, location_text: str = ""
    ) -> np.ndarray:
        """Return `row_count` floats, which are all NaN if the solver stopped early."""
        try:
            return self.call_strictly(values, row_count, location_text)
        except IncompleteOutputError:
            return np.full(row_count, np.nan)

    def call_strictly(
        self, values: Mapping[str, Any], row_count: int, location_text: str = ""
    ) -> np.ndarray:
        """Return `row_count` floats, and raise for any other shape.

        The function receives copies of the arrays in `values`, which it may modify. An exception in
        it is raised as a `SimulatorError` that shows `location_text` and the parameter values.
        """
        try:
            result = self._call_with_plain_values(values)
        except OutputFormatError:
            raise
        except Exception as error:
            parameter_text = format_assignments(
                {name: values[name] for name in self.parameter_names} | self.fixed_values
            )
            if getattr(error, "is_failed_run", False):
                raise IncompleteOutputError(
                    f"the simulator {self.name} failed{location_text} with {parameter_text}: "
                    f"{error}"
                ) from error
            raise SimulatorError(
                f"the simulator {self.name} raised {type(error).__name__}: {error}\n"
                f"It was called{location_text} with {parameter_text}"
            ) from error
        result = self._validate_shape(result, row_count, location_text)
        if result.dtype.kind not in "fiub":
            raise ValueError(f"the simulator {self.name} returned {result.dtype}, not real numbers")
        return result.astype(float)

    @property
    def _has_input_columns(self) -> bool:
        return bool(self.column_names)

    def _validate_shape(self, result: np.ndarray, row_count: int, location_text: str) -> np.ndarray:
        """Return `result` over the rows. It may be one number if the function takes no column."""
        if result.ndim == 0 and not self._has_input_columns:
            return np.full(row_count, result)
        if result.shape != (row_count,):
            message = (
                f"the simulator {self.name} returned shape {result.shape}{location_text}, "
                f"but must return one value a row: shape ({row_count},)"
            )
            if is_incomplete(result, row_count):
                raise IncompleteOutputError(message, result.shape)
            raise OutputFormatError(message)
        return result

    def prepare_arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return what a plain call receives: copies, or constants if it needs tensors."""
        if self._needs_tensors:
            return {name: pt.constant(value) for name, value in values.items()}
        return {name: np.copy(value) if np.ndim(value) else value for name, value in values.items()}

    def _call_with_plain_values(self, values: Mapping[str, Any]) -> np.ndarray:
        """Call the function on arrays, or on constant tensors if it only accepts those."""
        solve_count = get_solve_count()
        try:
            result = self._call_function(self.prepare_arguments(values))
        except AttributeError, TypeError:
            if self._needs_tensors or not self._accepts_tensors(values):
                raise
            self._needs_tensors = True
            return self._call_with_plain_values(values)
        self.solves_ode |= get_solve_count() > solve_count
        if isinstance(result, Variable):
            self.uses_pytensor = True
            return evaluate_graphs([result])[0]
        return convert_to_array(result)

    def _accepts_tensors(self, values: Mapping[str, Any]) -> bool:
        """Return whether the function works on tensors, which have methods that arrays lack."""
        try:
            with Recording() as recording:
                self.preserve_state(recording)
                tensors = {name: as_tensor(value) for name, value in values.items()}
                return isinstance(self.call_unchecked(tensors), Variable)
        except Exception:
            return False
