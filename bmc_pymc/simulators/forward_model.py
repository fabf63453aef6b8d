"""`ForwardModel`: a simulator that evaluates many draws at once, and may supply its Jacobian."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from pytensor.graph.basic import Variable

from bmc_pymc.declarations.vectors import Vectors
from bmc_pymc.simulators.forward_model_op import ForwardModelOp
from bmc_pymc.simulators.tracer import TraceError

# One value, or one for each of several observed columns.
type ByOutput[T] = T | Mapping[str, T] | Sequence[T]


@dataclass(frozen=True)
class Capabilities:
    """What inference and analyses may assume of a simulator. They test nothing else about its kind.

    Attributes
    ----------
    is_expensive
        Whether an evaluation takes so long that analyses should use few of them.
    uses_plain_calls
        Whether its graph calls a Python function for each experiment, through a `CachingRunner`.
        Such a graph has no gradient.
    has_solver_error
        Whether its outputs may be accurate to six digits only, and may differ between calls.
    has_emulator_error
        Whether it approximates another simulator, with an error that `Simulator.emulated` gives.
    """

    is_expensive: bool
    uses_plain_calls: bool
    has_solver_error: bool
    has_emulator_error: bool


class ForwardModel(Protocol):
    """A simulator as a class. Pass an instance of a subclass to a factory as `simulator`.

    A subclass sets `argument_names` and defines `evaluate_batch`. If it also defines
    `compute_jacobian` or `build_graph`, gradient samplers apply. Otherwise it is a black box.

    Each method receives the arguments of one experiment by name. A data column has the shape
    (row,), and a numeric parameter has the shape (draw, 1), so the two broadcast to (draw, row).
    A vector parameter has the shape (draw, element).

    With several observed columns, a dict by column or a sequence in their order replaces each
    result: the outputs, each parameter's derivative, and the graph.

    Attributes
    ----------
    argument_names
        The data columns and parameters that the simulator takes.
    is_expensive
        Whether predictions and checks should use few draws, as they do for a black box.
    """

    argument_names: Sequence[str]
    is_expensive: bool = False

    def evaluate_batch(self, arguments: Mapping[str, Any]) -> ByOutput[np.ndarray]:
        """Return the outputs over (draw, row), with NaN for a failed run."""

    def compute_jacobian(self, arguments: Mapping[str, Any]) -> Mapping[str, ByOutput[np.ndarray]]:
        """Return the derivative of the outputs in each parameter, over (draw, row).

        The derivative in a vector parameter is over (draw, element, row).
        """
        raise NotImplementedError

    def build_graph(self, arguments: Mapping[str, Any]) -> ByOutput[Variable]:
        """Return the outputs over the rows as a PyTensor graph.

        Each scalar unknown is a scalar variable, and each vector parameter and numeric column a
        vector. The default graph calls `evaluate_batch`, and `compute_jacobian` for its gradient.
        """
        return build_default_graph(self, arguments, vectors={}, output_names=())

    def __call__(self, **arguments: Any) -> Any:
        """Return the outputs for one value of each parameter, as a plain function does."""
        return _remove_draw_axis(self.evaluate_batch(ForwardModelOp.add_draw_axis(arguments)))

    @property
    def __signature__(self) -> inspect.Signature:
        kind = inspect.Parameter.KEYWORD_ONLY
        return inspect.Signature([inspect.Parameter(name, kind) for name in self.argument_names])


def build_default_graph(
    forward_model: ForwardModel,
    arguments: Mapping[str, Any],
    vectors: Vectors,
    output_names: tuple[str, ...],
) -> Variable:
    """Return the graph that calls `evaluate_batch`, over (row,) or (output, row).

    `arguments` holds the elements of each of `vectors` as scalars.
    """
    if type(forward_model).compute_jacobian is ForwardModel.compute_jacobian:
        raise TraceError("it defines neither compute_jacobian nor build_graph")
    return ForwardModelOp.apply_to_arguments(forward_model, arguments, vectors, output_names)


def _remove_draw_axis(result: Any) -> Any:
    """Return the result of `evaluate_batch` for one draw, with each output over (row,)."""
    if isinstance(result, Mapping):
        return {name: _remove_draw_axis(output) for name, output in result.items()}
    is_sequence = isinstance(result, list | tuple) and any(np.ndim(item) == 2 for item in result)
    if is_sequence or np.ndim(result) == 3:
        return [_remove_draw_axis(output) for output in result]
    outputs = np.asarray(result)
    return outputs[0] if outputs.ndim == 2 and len(outputs) == 1 else outputs
