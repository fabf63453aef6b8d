"""The PyTensor Op that calls a `ForwardModel`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import grad_undefined
from pytensor.graph.basic import Apply, Variable

from bmc_pymc.backend.pytensor_adapter import register_vectorization
from bmc_pymc.backend.python_op import PythonOp
from bmc_pymc.core.errors import SimulatorError, format_items
from bmc_pymc.declarations.vectors import Vectors
from bmc_pymc.simulators.multi_output import split_outputs


@dataclass(eq=False)
class ForwardModelOp(PythonOp):
    """Maps (*columns, *parameters) to the outputs over (..., row).

    The parameters may have leading batch axes. With `returns_jacobian`, the result is over
    (..., parameter, row). `constants` are the arguments that are not graph inputs.

    `parameter_names` lists the elements of each of `vectors`. With `output_names`, the row axis
    holds all rows of the first observed column, then all rows of the second, and so on.
    """

    forward_model: Any
    column_names: list[str]
    parameter_names: list[str]
    constants: Mapping[str, Any]
    vectors: Vectors
    output_names: tuple[str, ...]
    returns_jacobian: bool = False

    @classmethod
    def apply_to_arguments(
        cls,
        forward_model: Any,
        arguments: Mapping[str, Any],
        vectors: Vectors,
        output_names: tuple[str, ...],
    ) -> Variable:
        """Return the outputs over (row,), or over (output, row) if there are `output_names`."""
        variables = {
            name: value for name, value in arguments.items() if isinstance(value, Variable)
        }
        constants = {name: value for name, value in arguments.items() if name not in variables}
        column_names = [name for name, variable in variables.items() if variable.ndim]
        parameter_names = [name for name, variable in variables.items() if not variable.ndim]
        op = cls(forward_model, column_names, parameter_names, constants, vectors, output_names)
        outputs = op(*(variables[name] for name in [*column_names, *parameter_names]))
        return outputs.reshape((len(output_names), -1)) if output_names else outputs

    @staticmethod
    def add_draw_axis(arguments: Mapping[str, Any], draw_count: int = 1) -> dict[str, Any]:
        """Give each scalar number the shape (`draw_count`, 1)."""
        return {
            name: np.full((draw_count, 1), value) if isinstance(value, Real) else value
            for name, value in arguments.items()
        }

    def __str__(self) -> str:
        return type(self.forward_model).__name__

    def make_node(self, *inputs: Variable) -> Apply:
        parameters = inputs[len(self.column_names) :]
        batch_ndim = max((parameter.ndim for parameter in parameters), default=0)
        ndim = batch_ndim + (2 if self.returns_jacobian else 1)
        return Apply(self, list(inputs), [pt.tensor(dtype="float64", shape=(None,) * ndim)])

    def perform(
        self, node: Apply, inputs: list[np.ndarray], output_storage: list[list[Any]]
    ) -> None:
        column_count = len(self.column_names)
        parameters = np.broadcast_arrays(*inputs[column_count:])
        # The copies protect the graph's data from a simulator that modifies its arguments.
        arrays = [*inputs[:column_count], *(array.reshape(-1, 1) for array in parameters)]
        names = [*self.column_names, *self.parameter_names]
        arguments = {name: array.copy() for name, array in zip(names, arrays, strict=True)}
        batch_shape = parameters[0].shape if parameters else ()
        draw_count = int(np.prod(batch_shape))
        arguments |= self.add_draw_axis(self.constants, draw_count)
        for name, element_names in self.vectors.items():
            arguments[name] = np.hstack([arguments.pop(element) for element in element_names])
        if self.returns_jacobian:
            result = self._compute_jacobian(arguments, draw_count)
        else:
            result = self._compute_outputs(arguments, draw_count)
        output_storage[0][0] = result.reshape(*batch_shape, *result.shape[1:])

    def _call_method(self, method_name: str, arguments: Mapping[str, Any]) -> Any:
        try:
            with np.errstate(all="ignore"):
                return getattr(self.forward_model, method_name)(arguments)
        except Exception as error:
            raise SimulatorError(
                f"{self}.{method_name} raised {type(error).__name__}: {error}"
            ) from error

    def _list_outputs(self, result: Any, source: str) -> list[Any]:
        return split_outputs(result, self.output_names, source) if self.output_names else [result]

    def _compute_outputs(self, arguments: Mapping[str, Any], draw_count: int) -> np.ndarray:
        """Return the validated result of `evaluate_batch`, over (draw, row)."""
        result = self._call_method("evaluate_batch", arguments)
        outputs = self._list_outputs(result, f"{self}.evaluate_batch")
        for output in outputs:
            if np.ndim(output) != 2 or len(output) != draw_count:
                raise SimulatorError(
                    f"{self}.evaluate_batch returned the shape {np.shape(output)} for {draw_count} "
                    "draws, but must return an array over (draw, row)"
                )
        return np.ascontiguousarray(np.stack(outputs, axis=1, dtype=float).reshape(draw_count, -1))

    def _compute_jacobian(self, arguments: Mapping[str, Any], draw_count: int) -> np.ndarray:
        """Return the validated result of `compute_jacobian`, over (draw, parameter, row)."""
        result = self._call_method("compute_jacobian", arguments)
        element_names = {element for elements in self.vectors.values() for element in elements}
        names = [name for name in self.parameter_names if name not in element_names]
        names += self.vectors
        if missing_names := [name for name in names if name not in result]:
            raise SimulatorError(
                f"{self}.compute_jacobian has no derivative in {format_items(missing_names)}"
            )
        derivatives_by_name: dict[str, list[Any]] = {}
        for name in names:
            by_output = self._list_outputs(result[name], f"{self}.compute_jacobian, for {name!r},")
            if name in self.vectors:
                derivatives_by_name |= self._split_elements(name, by_output)
            else:
                derivatives_by_name[name] = by_output
        derivatives = [
            derivative for name in self.parameter_names for derivative in derivatives_by_name[name]
        ]
        # A derivative may omit an axis along which it is constant.
        columns = [arguments[name] for name in self.column_names]
        shape = np.broadcast_shapes((draw_count, 1), *map(np.shape, [*derivatives, *columns]))
        arrays = [np.broadcast_to(derivative, shape) for derivative in derivatives]
        jacobian = np.stack(arrays, axis=1, dtype=float)
        return jacobian.reshape(draw_count, len(self.parameter_names), -1)

    def _split_elements(self, name: str, derivatives: list[Any]) -> dict[str, list[Any]]:
        """Return each element's part of the `derivatives` of the outputs in the vector `name`."""
        element_names = self.vectors[name]
        for derivative in derivatives:
            if np.shape(derivative)[-2:-1] != (len(element_names),):
                raise SimulatorError(
                    f"{self}.compute_jacobian returned the shape {np.shape(derivative)} for "
                    f"{name!r}, which has {len(element_names)} elements, but must return an array "
                    "over (draw, element, row)"
                )
        return {
            element_name: [np.asarray(derivative)[..., index, :] for derivative in derivatives]
            for index, element_name in enumerate(element_names)
        }

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        undefined = [grad_undefined(self, i, variable) for i, variable in enumerate(inputs)]
        if self.returns_jacobian or outputs[0].ndim > 1:
            return undefined
        jacobian = replace(self, returns_jacobian=True)(*inputs)
        gradient = jacobian @ cotangents[0]
        parameter_gradients = [gradient[i] for i in range(len(self.parameter_names))]
        return [*undefined[: len(self.column_names)], *parameter_gradients]


def _vectorize_node(op: ForwardModelOp, *inputs: Variable) -> Sequence[Variable]:
    """Evaluate a batch of parameters in one call. A batch of columns is evaluated in a loop."""
    if any(column.ndim > 1 for column in inputs[: len(op.column_names)]):
        raise NotImplementedError
    return op.make_node(*inputs).outputs


register_vectorization(ForwardModelOp, _vectorize_node)
