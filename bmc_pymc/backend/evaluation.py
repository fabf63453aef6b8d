"""Evaluate graphs in NumPy, node by node. This avoids compiling a graph that runs only once."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pytensor
import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.conditional import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.graph.utils import MethodNotDefined
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.random.type import RandomType
from pytensor.xtensor.basic import XOp

from bmc_pymc.backend.kernel import KernelOp
from bmc_pymc.backend.lowering import has_named_dimensions, lower_named_dimensions
from bmc_pymc.backend.pytensor_adapter import run_python_thunk

# The number of graphs whose lowering from named dimensions to plain tensors is cached. A lowering
# takes milliseconds, and a few graphs are evaluated thousands of times in a row.
_MAX_CACHED_LOWERING_COUNT = 16
_lower_with_cache = lru_cache(_MAX_CACHED_LOWERING_COUNT)(lower_named_dimensions)
# The functions that PyTensor compiled for nodes without a Python implementation.
_compiled_nodes: WeakKeyDictionary[Apply, Callable[..., Any]] = WeakKeyDictionary()


def _clip_values(values: Any, lower: Any, upper: Any) -> np.ndarray:
    """Clip as PyTensor does. `np.clip` differs if a bound is NaN or if `lower > upper`."""
    return np.where(values < lower, lower, np.where(values > upper, upper, values))


def _compute_log1mexp(values: Any) -> np.ndarray:
    """Return `log(1 - exp(values))`, by the formula that is accurate in each range."""
    return np.where(values < np.log(0.5), np.log1p(-np.exp(values)), np.log(-np.expm1(values)))


# Vectorized forms of the scalar Ops that PyTensor would run in a Python loop over the elements.
_VECTORIZED_SCALAR_OPS: dict[type, Callable[..., Any]] = {
    ps.Second: lambda template, values: np.broadcast_arrays(template, values)[1],
    ps.Clip: _clip_values,
    ps.Identity: np.asarray,
    ps.Log1mexp: _compute_log1mexp,
    ps.Softplus: lambda values: np.logaddexp(0.0, values),
}


def evaluate_graphs(
    outputs: Sequence[Variable],
    given: Mapping[Variable, Any] | None = None,
    rng: np.random.Generator | None = None,
) -> list[np.ndarray]:
    """Return the values of `outputs`.

    Parameters
    ----------
    given
        The values of the graph's inputs, and of any intermediate variables to override.
    rng
        The source of random draws. If it is passed, the graph's own generators are not advanced.
    """
    with np.errstate(all="ignore"):
        return [np.asarray(value) for value in _compute_values(outputs, given or {}, rng)]


def _compute_values(
    outputs: Sequence[Variable], given: Mapping[Variable, Any], rng: np.random.Generator | None
) -> list[Any]:
    """Return the values of `outputs`, which may be generators or sparse matrices too."""
    get_root = partial(get_root_value, rng=rng)
    try:
        return propagate_values(outputs, given, perform_node, get_root)
    except NotImplementedError:
        # Testing for xtensors beforehand would add a traversal to every evaluation.
        if not any(map(has_named_dimensions, ancestors(outputs, blockers=given))):
            raise
    inputs, lowered_outputs = _lower_with_cache(tuple(given), tuple(outputs))
    input_values = dict(zip(inputs, given.values(), strict=True))
    return propagate_values(lowered_outputs, input_values, perform_node, get_root)


def get_root_value(variable: Variable, rng: np.random.Generator | None = None) -> Any:
    """Return the value of a constant or a shared variable. Generators are spawned from `rng`."""
    if isinstance(variable.type, RandomType) and rng is not None:
        return rng.spawn(1)[0]
    if isinstance(variable, Constant):
        return variable.data
    if isinstance(variable, SharedVariable):
        return variable.get_value(borrow=True)
    raise ValueError(f"no value was given for {variable}, which is an input of the graph")


def propagate_values(
    outputs: Sequence[Variable],
    given: Mapping[Variable, Any],
    evaluate_node: Callable[[Apply, list[Any]], Sequence[Any]],
    get_root: Callable[[Variable], Any] = get_root_value,
    is_true: Callable[[Any], bool] = bool,
) -> list[Any]:
    """Call `evaluate_node(node, input_values)` in topological order, and return the outputs.

    `ifelse` is lazy, as in PyTensor: only the branch that `is_true(condition)` selects is visited,
    because the other one may be invalid. `get_root` returns the value of a variable that no node
    computes and that is not in `given`.
    """
    values = dict(given)

    def is_available(variable: Variable) -> bool:
        return variable.owner is None or variable in values

    def get_value(variable: Variable) -> Any:
        return values[variable] if variable in values else get_root(variable)

    stack = list(outputs)
    while stack:
        variable = stack.pop()
        if is_available(variable):
            continue
        node = variable.owner
        operands = node.inputs
        is_conditional = isinstance(node.op, IfElse)
        if is_conditional:
            condition, *branches = node.inputs
            if not is_available(condition):
                operands = [condition]
            elif is_true(get_value(condition)):
                operands = branches[: node.op.n_outs]
            else:
                operands = branches[node.op.n_outs :]
        if missing := [operand for operand in operands if not is_available(operand)]:
            stack += [variable, *missing]
            continue
        operand_values = [get_value(operand) for operand in operands]
        results = operand_values if is_conditional else evaluate_node(node, operand_values)
        for output, result in zip(node.outputs, results, strict=True):
            values.setdefault(output, result)
    return [get_value(output) for output in outputs]


def perform_node(node: Apply, inputs: list[Any]) -> list[Any]:
    """Return the outputs of `node`. PyTensor compiles an Op that has no Python implementation."""
    op = node.op
    core_op = getattr(op, "core_op", None)
    if isinstance(op, Elemwise) and (function := _VECTORIZED_SCALAR_OPS.get(type(op.scalar_op))):
        return [np.asarray(function(*inputs), dtype=node.outputs[0].dtype)]
    if isinstance(op, Elemwise) and node.outputs[0].dtype.startswith("float"):
        # PyMC stores small integers as int8, whose reciprocal in NumPy is zero.
        inputs = [np.asarray(value, dtype=float) for value in inputs]
    if isinstance(op, OpFromGraph):
        inner_values = dict(zip(op.inner_inputs, inputs, strict=True))
        return _compute_values(op.inner_outputs, inner_values, rng=None)
    if isinstance(op, Scan):
        return run_python_thunk(node, inputs)
    if isinstance(core_op, ViewOp):  # A vectorized `pm.Deterministic`.
        return inputs
    if isinstance(core_op, IfElse):
        return _select_batched_branches(node, inputs)
    if isinstance(core_op, KernelOp) and op.batch_ndim(node) == 1:
        return core_op.perform_batch(inputs)
    output_storage: list[list[Any]] = [[None] for _ in node.outputs]
    try:
        op.perform(node, inputs, output_storage)
    except NotImplementedError, MethodNotDefined:
        # An xtensor Op is lowered with its whole graph, and an improper prior has no draws.
        if isinstance(op, XOp | RNGConsumerOp):
            raise
        return _perform_with_pytensor(node, inputs)
    return [storage[0] for storage in output_storage]


def _select_batched_branches(node: Apply, inputs: list[Any]) -> list[np.ndarray]:
    """Return the outputs of a vectorized `ifelse`, both of whose branches have been evaluated."""
    condition, *branches = inputs
    batch_ndim = condition.ndim
    output_count = len(node.outputs)
    results = []
    for if_true, if_false in zip(branches[:output_count], branches[output_count:], strict=True):
        if if_true.shape[batch_ndim:] != if_false.shape[batch_ndim:]:
            raise ValueError(
                "a vectorized ifelse needs branches of equal shape, but they have the shapes "
                f"{if_true.shape[batch_ndim:]} and {if_false.shape[batch_ndim:]}"
            )
        core_axes = tuple(range(batch_ndim, if_true.ndim))
        results.append(np.where(np.expand_dims(condition, core_axes), if_true, if_false))
    return results


def _perform_with_pytensor(node: Apply, inputs: list[Any]) -> list[Any]:
    if node not in _compiled_nodes:
        placeholders = [variable.type() for variable in node.inputs]
        outputs = node.clone_with_new_inputs(placeholders).outputs
        _compiled_nodes[node] = pytensor.function(
            placeholders, outputs, on_unused_input="ignore", allow_input_downcast=True
        )
    return list(_compiled_nodes[node](*inputs))
