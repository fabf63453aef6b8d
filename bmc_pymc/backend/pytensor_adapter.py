"""Every use of PyTensor's undocumented API in the back end.

That API is the internals of its Numba linker, the names of individual rewrites, and the protocol of
thunks. `tests/backend/test_adapters.py` checks each assumption that this module makes.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import pytensor
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.mode import get_mode
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node, clone_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.link.numba.cache import CACHED_SRC_FUNCTIONS, compile_numba_function_src
from pytensor.link.numba.dispatch.basic import (
    generate_fallback_impl,
    numba_funcify,
    numba_njit,
    register_funcify_and_cache_key,
)
from pytensor.tensor import _as_tensor_variable

# PyMC's rewrite that makes an invalid parameter give a log density of -inf, not an exception.
_PARAMETER_CHECK_REWRITE = "local_check_parameter_to_ninf_switch"


def rewrite_before_gradient(outputs: Sequence[Variable]) -> list[Variable]:
    """Apply, in place, the stabilizing rewrites that PyMC applies before it differentiates."""
    return rewrite_pregrad(list(outputs))


def simplify_graphs(outputs: Sequence[Variable]) -> list[Variable]:
    """Return a copy with PyTensor's algebraic rewrites, but none that is specific to a linker."""
    return rewrite_graph(
        clone_replace(list(outputs)),
        include=("canonicalize", "stabilize", "specialize", _PARAMETER_CHECK_REWRITE),
        exclude=("cxx_only", "BlasOpt"),
    )


def lower_xtensor_ops(outputs: Sequence[Variable]) -> list[Variable]:
    """Replace, in place, each Op on named dimensions by Ops on plain tensors."""
    return rewrite_graph(list(outputs), include=("lower_xtensor",))


def run_python_thunk(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    """Return the outputs of a node, such as a `Scan`, whose Python implementation is a thunk."""
    storage = {variable: [value] for variable, value in zip(node.inputs, inputs, strict=True)}
    storage |= {variable: [None] for variable in node.outputs}
    is_computed = {variable: [False] for variable in storage}
    thunk = node.op.make_thunk(node, storage, is_computed, [], impl="py")
    thunk()
    return [storage[variable][0] for variable in node.outputs]


def translate_to_numba(
    inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> tuple[Any, str | None]:
    """Return a graph as a function that Numba code can call, and its cache key if it has one.

    The function returns a tuple of arrays, which may share memory with its arguments.
    """
    function = pytensor.function(
        list(inputs),
        [pytensor.Out(output, borrow=True) for output in outputs],
        mode=get_mode("NUMBA").including(_PARAMETER_CHECK_REWRITE),
        on_unused_input="ignore",
    )
    python_function = function.vm.jit_fn.py_func
    return numba_njit(python_function), CACHED_SRC_FUNCTIONS.get(python_function)


def define_function(
    source: str, name: str, namespace: dict[str, Any], cache_key: str | None = None
) -> Callable[..., Any]:
    """Execute `source` and return its function `name`, which Numba can cache by `cache_key`."""
    return compile_numba_function_src(source, name, namespace, cache_key=cache_key)


def register_numba_implementation(
    op_type: type[Op], generate: Callable[[Any], tuple[Callable[..., Any], str]]
) -> None:
    """Compile Ops of `op_type` with `generate(op)`, which returns a function and its cache key."""

    @register_funcify_and_cache_key(op_type)
    def convert_op(op: Op, node: Apply, **kwargs: Any) -> tuple[Any, str]:
        function, cache_key = generate(op)
        return numba_njit(function), cache_key


def register_object_mode(op_type: type[Op]) -> None:
    """Make compiled graphs call `perform` of `op_type` in object mode, without a warning."""

    @numba_funcify.register(op_type)
    def convert_op(op: Op, node: Apply, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Numba will use object mode")
            return generate_fallback_impl(op, node)


def register_vectorization(op_type: type[Op], vectorize: Callable[..., Sequence[Variable]]) -> None:
    """Make `vectorize_graph` call `vectorize(op, *batched_inputs)` for nodes of `op_type`."""
    _vectorize_node.register(op_type, lambda op, node, *inputs: vectorize(op, *inputs))


def register_tensor_conversion(value_type: type, get_tensor: Callable[[Any], Variable]) -> None:
    """Make PyTensor's functions accept a value of `value_type` in place of `get_tensor(value)`."""

    @_as_tensor_variable.register(value_type)
    def convert_value(value: Any, name: str | None, ndim: int | None, **kwargs: Any) -> Variable:
        return _as_tensor_variable(get_tensor(value), None, ndim, **kwargs)


def has_numba_implementation(op: Op) -> bool:
    """Return whether a conversion of `op` is registered with `numba_funcify`."""
    return numba_funcify.dispatch(type(op)) is not numba_funcify.dispatch(object)
