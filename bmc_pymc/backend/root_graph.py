"""The roots of elementwise implicit equations as a graph, on PyTensor's `root_scalar`."""

from collections.abc import Callable
from typing import Any

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.optimize import root_scalar

from bmc_pymc.backend.root_tolerances import (
    MAX_RESIDUAL_RATIO,
    MAX_ROOT_ITERATION_COUNT,
    ROOT_ABSOLUTE_TOLERANCE,
    ROOT_RELATIVE_TOLERANCE,
)


class _ScalarRootOp(OpFromGraph):
    """The root of one equation, from its two bounds and the other scalars of its residual."""


def is_root_op(op: Op) -> bool:
    """Return whether `op` comes from `build_root_graph`, and therefore acts elementwise."""
    return isinstance(getattr(op, "core_op", op), _ScalarRootOp)


def build_root_graph(
    build_residual: Callable[[Variable], Variable],
    lower: Variable,
    upper: Variable,
    lower_residual: Variable,
) -> Variable:
    """Return the root of each element of the residual between the bounds, or NaN if it has none.

    `lower_residual` is the residual at `lower`, and gives the number of dimensions.
    """
    unknowns = (lower + upper + lower_residual).astype("float64").type()
    unknown = pt.dscalar()
    residual, arguments = _convert_to_scalar_graph(build_residual(unknowns), unknowns, unknown)
    op = _create_root_op(residual, unknown, list(arguments.values()))
    blockwise_op = Blockwise(op, signature=",".join(["()"] * len(op.inner_inputs)) + "->()")
    return blockwise_op(lower.astype("float64"), upper.astype("float64"), *arguments)


def _convert_to_scalar_graph(
    residuals: Variable, unknowns: Variable, unknown: Variable
) -> tuple[Variable, dict[Variable, Variable]]:
    """Return one element of `residuals` in terms of the scalar `unknown` and of other scalars.

    The dict maps each operand that is independent of `unknowns` to the scalar that replaces it.
    """
    scalars = {unknowns: unknown}
    arguments: dict[Variable, Variable] = {}
    for node in toposort([residuals]):
        if not any(operand in scalars for operand in node.inputs):
            continue
        if not isinstance(node.op, Elemwise):
            raise ValueError(
                f"the residual of find_root must be elementwise, but applies {node.op}"
            )
        for operand in node.inputs:
            if operand not in scalars and operand not in arguments:
                arguments[operand] = pt.scalar(dtype=operand.dtype)
        operands = [scalars.get(operand, arguments.get(operand)) for operand in node.inputs]
        scalars.update(zip(node.outputs, node.op(*operands, return_list=True), strict=True))
    if residuals not in scalars:
        raise ValueError("the residual of find_root does not depend on its unknown")
    return scalars[residuals], arguments


def _create_root_op(residual: Variable, unknown: Variable, arguments: list[Variable]) -> Op:
    """Return the Op from `(lower, upper, *arguments)` to the root of a scalar `residual`."""
    lower = pt.dscalar()
    upper = pt.dscalar()
    options = {
        "xtol": ROOT_ABSOLUTE_TOLERANCE,
        "rtol": ROOT_RELATIVE_TOLERANCE,
        "maxiter": MAX_ROOT_ITERATION_COUNT,
    }
    solution = root_scalar(
        residual, unknown, method="brentq", bracket=[lower, upper], optimizer_kwargs=options
    )
    # `root_scalar` takes the unknown as an initial value too, which Brent's method ignores.
    root, has_converged = graph_replace(list(solution), {unknown: lower})
    at_root, at_lower, at_upper = (
        pt.abs(graph_replace(residual, {unknown: x})) for x in (root, lower, upper)
    )
    is_root = has_converged & (at_root <= MAX_RESIDUAL_RATIO * pt.maximum(at_lower, at_upper))

    def build_gradients(inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        """Apply the implicit function theorem, but give 0 for a root that the cost ignores.

        PyTensor's gradient is NaN for a missing root, even if `np.where` discards it.
        """
        variables = [unknown, *arguments]
        slope, *partials = graph_replace(
            pt.grad(residual, variables, disconnected_inputs="ignore"),
            dict(zip(variables, [outputs[0], *inputs[2:]], strict=True)),
            strict=False,
        )
        (cotangent,) = cotangents
        gradients = [pt.switch(cotangent, -cotangent * each / slope, 0.0) for each in partials]
        return [pt.zeros_like(inputs[0]), pt.zeros_like(inputs[1]), *gradients]

    result = pt.switch(is_root, root, float("nan"))
    return _ScalarRootOp([lower, upper, *arguments], [result], pullback=build_gradients)
