"""Choose the directions in which a traced solve is differentiated, and build its inputs' tangents.

The cost of a solve grows with its number of directions. They are therefore either the scalars that
the solve reads, or the simulator's parameters from which those are computed, whichever are fewer.
"""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import pushforward
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.random.op import RNGConsumerOp

import bmc_pymc.simulators.ode.layout as layout
from bmc_pymc.simulators.ode.problem import Operand, build_tensor, list_tensors


def _compute_width(direction_count: int) -> int:
    """Return the number of lanes for a value and its tangents, in whole vectors."""
    return (direction_count // layout.VECTOR_LENGTH + 1) * layout.VECTOR_LENGTH


def _is_free_input(variable: Variable) -> bool:
    is_data = isinstance(variable, Constant) or hasattr(variable, "get_value")
    return variable.owner is None and not is_data


def depends_on_unknowns(tensor: Variable) -> bool:
    """Return whether a tensor depends on a random variable or on a free input of its graph."""
    return any(
        _is_free_input(variable) or isinstance(getattr(variable.owner, "op", None), RNGConsumerOp)
        for variable in ancestors([tensor])
    )


def _find_parameters(tensors: Sequence[Variable]) -> list[Variable]:
    """Return the parameters that `tensors` depend on: the inputs of a trace that are scalars."""
    return [root for root in graph_inputs(tensors) if _is_free_input(root) and not root.ndim]


class Directions:
    """The directions of a solve that reads `operands`.

    With `is_simulator_trace`, the free inputs of the graph that are vectors are data columns, in
    which no derivative is taken. Otherwise the graph is the user's own.

    Attributes
    ----------
    scalars
        The scalar tensor of each direction.
    width
        The number of lanes of each tangent.
    """

    def __init__(self, operands: Sequence[Operand], is_simulator_trace: bool) -> None:
        tensors = dict.fromkeys(tensor for operand in operands for tensor in list_tensors(operand))
        if is_simulator_trace:
            active_tensors = [tensor for tensor in tensors if _find_parameters([tensor])]
        else:
            active_tensors = list(filter(depends_on_unknowns, tensors))
        self._active_tensors = set(active_tensors)
        has_active_array = any(tensor.ndim for tensor in active_tensors)
        if has_active_array and not is_simulator_trace:
            raise TypeError(
                "outside a simulator, an array that solve_ode reads must have a static shape if it "
                "depends on a variable of the model; declare it with pt.specify_shape"
            )
        parameters = _find_parameters(active_tensors)
        is_narrower = _compute_width(len(parameters)) < _compute_width(len(active_tensors))
        self._uses_parameters = is_simulator_trace and (has_active_array or is_narrower)
        self.scalars = parameters if self._uses_parameters else active_tensors
        self.width = _compute_width(len(self.scalars))

    def is_active(self, value: Operand | float) -> bool:
        """Return whether an operand, or one of its elements, depends on the directions."""
        if isinstance(value, float):
            return False
        return not self._active_tensors.isdisjoint(list_tensors(value))

    def build_tangents(self, operand: Operand) -> Variable:
        """Return the tangents of `operand`, with the lanes on a new last axis."""
        if isinstance(operand, Variable):
            return self._push_forward(operand)
        tangents = np.full((*operand.shape, self.width), 0.0, dtype=object)
        derivatives = {
            tensor: self._differentiate_scalar(tensor) for tensor in list_tensors(operand)
        }
        for index, scalar in np.ndenumerate(operand):
            if isinstance(scalar, Variable):
                for lane, derivative in derivatives[scalar].items():
                    tangents[(*index, lane)] = derivative
        return build_tensor(tangents)

    def _differentiate_scalar(self, tensor: Variable) -> dict[int, Variable | float]:
        """Return the derivative of a scalar by lane, without the lanes in which it is zero."""
        lanes = {scalar: lane for lane, scalar in enumerate(self.scalars, start=1)}
        if tensor in lanes:
            return {lanes[tensor]: 1.0}
        if not self._uses_parameters or not (parameters := _find_parameters([tensor])):
            return {}
        gradients = pt.grad(tensor, parameters, disconnected_inputs="ignore")
        return dict(zip(map(lanes.__getitem__, parameters), gradients, strict=True))

    def _push_forward(self, tensor: Variable) -> Variable:
        """Return the tangents of an array of unknown length that depends on the parameters."""
        one = pt.constant(np.float64(1))
        unit_vectors = np.eye(self.width)
        return sum(
            pushforward(tensor, scalar, one, disconnected_outputs="ignore")[..., None]
            * pt.constant(unit_vectors[lane])
            for lane, scalar in enumerate(self.scalars, start=1)
        )
