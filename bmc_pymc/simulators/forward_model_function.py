"""A `ForwardModel`, with the interface of a user's function."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from bmc_pymc.declarations.roles import Roles
from bmc_pymc.simulators.forward_model import ForwardModel, build_default_graph
from bmc_pymc.simulators.multi_output import MultiOutputFunction
from bmc_pymc.simulators.tracer import Tracer
from bmc_pymc.simulators.user_function import UserFunction


class ForwardModelFunction(UserFunction):
    """A `ForwardModel`, which builds its graph itself instead of being called on tracers."""

    def __init__(
        self, forward_model: ForwardModel, columns: list[str], roles: Roles, description: str
    ) -> None:
        super().__init__(forward_model, columns, roles, description)
        self.is_expensive = forward_model.is_expensive
        self._forward_model = forward_model

    def call_unchecked(self, values: Mapping[str, Any]) -> Any:
        tensors = {
            name: value.tensor if isinstance(value, Tracer) else value
            for name, value in values.items()
        }
        return super().call_unchecked(tensors)

    def call_without_conversion(self, values: Mapping[str, Any]) -> Any:
        if not any(isinstance(value, Variable) for value in values.values()):
            return super().call_without_conversion(values)
        forward_model = self._forward_model
        if type(forward_model).build_graph is not ForwardModel.build_graph:
            return forward_model.build_graph(super()._bind_arguments(values))
        column_names = [name for name in self.column_names if name in self.passed_names]
        arguments = {name: values[name] for name in [*column_names, *self.parameter_names]}
        return build_default_graph(
            forward_model, arguments | self.fixed_values, self.vectors, self.output_names
        )

    def _bind_arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Give each vector its draw axis, because `ForwardModel` cannot tell it from a column."""
        arguments = super()._bind_arguments(values)
        return arguments | {name: arguments[name][np.newaxis] for name in self.vectors}

    def _accepts_tensors(self, values: Mapping[str, Any]) -> bool:
        return False


class MultiOutputForwardModelFunction(MultiOutputFunction, ForwardModelFunction):
    """A `ForwardModel` of several observed columns."""
