"""PyTensor Ops that are implemented by a Numba kernel, which is compiled once per installation."""

import itertools
from collections.abc import Callable
from functools import cache, partial
from hashlib import sha256
from typing import Any, ClassVar

import llvmlite.binding
import numba
import numpy as np
import pytensor.tensor as pt
from llvmlite import ir
from pytensor.gradient import DisconnectedType, disconnected_type, grad_not_implemented
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from bmc_pymc.backend.compiler import compile_callback, compile_kernel
from bmc_pymc.backend.numba_adapter import emit_array_fields, emit_array_view
from bmc_pymc.backend.pointers import NATIVE_SIGNATURE
from bmc_pymc.backend.pytensor_adapter import define_function, register_numba_implementation
from bmc_pymc.backend.source_digest import compute_source_digest

# The `fastmath` flags of `jit`. They allow sums to be reordered, which lets loops use SIMD, and
# they preserve the semantics of NaN and infinity.
_FASTMATH_FLAGS = {"reassoc", "contract", "nsz"}
# The decorator of the package's kernels, in place of `numba.njit`.
jit = partial(compile_kernel, fastmath=_FASTMATH_FLAGS)
_INT64 = ir.IntType(64)


class KernelOp(Op):
    """An Op that calls `kernel(*inputs, *outputs)`, with float64 outputs that are zero on entry.

    Attributes
    ----------
    kernel
        A function that is decorated with `jit`. It receives C-contiguous arrays.
    input_types
        The (dtype, ndim) of each input.
    output_shape_specs
        The shape of each output. A length is a fixed integer, or an (input index, axis) pair.
    """

    __props__ = ()
    kernel: ClassVar[Any]
    input_types: ClassVar[tuple[tuple[str, int], ...]]
    output_shape_specs: ClassVar[tuple[tuple[tuple[int, int] | int, ...], ...]]

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [
            pt.as_tensor(value, ndim=ndim).astype(dtype)
            for value, (dtype, ndim) in zip(inputs, self.input_types, strict=True)
        ]
        static_shapes = self.compute_output_shapes([tensor.type.shape for tensor in tensors])
        outputs = [pt.tensor(dtype="float64", shape=shape) for shape in static_shapes]
        return Apply(self, tensors, outputs)

    def compute_output_shapes(self, input_shapes: list[Any]) -> list[tuple[Any, ...]]:
        """Return the shape of each output, by applying `output_shape_specs` to `input_shapes`.

        A length may be a number, a tensor, or a string of generated source code.
        """

        def get_length(spec: tuple[int, int] | int) -> Any:
            if isinstance(spec, int):
                return spec
            input_index, axis = spec
            return input_shapes[input_index][axis]

        return [tuple(map(get_length, specs)) for specs in self.output_shape_specs]

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[tuple[Any, ...]]:
        return self.compute_output_shapes(shapes)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        # PyTensor calls this even if every output is disconnected from the cost.
        if all(isinstance(cotangent.type, DisconnectedType) for cotangent in cotangents):
            return [disconnected_type() for _ in inputs]
        return [grad_not_implemented(self, i, value) for i, value in enumerate(inputs)]

    def perform(
        self, node: Apply, inputs: list[np.ndarray], output_storage: list[list[Any]]
    ) -> None:
        shapes = self.compute_output_shapes([array.shape for array in inputs])
        outputs = [np.zeros(shape) for shape in shapes]
        arrays = [*map(_require_kernel_layout, inputs), *outputs]
        table = [field for array in arrays for field in (array.ctypes.data, *array.shape)]
        self._call_kernel(np.array([table], dtype=np.int64))
        for storage, output in zip(output_storage, outputs, strict=True):
            storage[0] = output

    def perform_batch(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Map the kernel over one leading axis, along which inputs of length 1 are broadcast."""
        (batch_size,) = np.broadcast_shapes(*map(len, inputs))
        shapes = self.compute_output_shapes([array.shape[1:] for array in inputs])
        outputs = [np.zeros((batch_size, *shape)) for shape in shapes]
        arrays = [*map(_require_kernel_layout, inputs), *outputs]
        first_table = []
        increments = []
        for array in arrays:
            first_table += [array.ctypes.data, *array.shape[1:]]
            row_bytes = array[0].nbytes if len(array) > 1 else 0
            increments += [row_bytes, *[0] * (array.ndim - 1)]
        self._call_kernel(first_table + np.outer(np.arange(batch_size), increments))
        return outputs

    def _call_kernel(self, tables: np.ndarray) -> None:
        """Call the kernel once for each row of `tables`. See `compile_table_callback`."""
        op_type: Any = type(self)
        callback = compile_table_callback(op_type).ctypes
        start = tables.ctypes.data
        for address in range(start, start + tables.nbytes, tables[:1].nbytes or 1):
            if not callback(address, 0, 0):
                raise RuntimeError(f"the kernel of {self} raised the exception that it printed")


def _require_kernel_layout(array: Any) -> np.ndarray:
    """Return `array` as a writable C-contiguous array, and copy it only if necessary.

    Numba code can call this too.
    """
    return np.require(array, requirements=["C", "W"])


@numba.extending.overload(_require_kernel_layout, strict=False)
def _overload_require_kernel_layout(array: Any) -> Any:
    if array.layout == "C" and array.mutable:
        return lambda array: array
    return lambda array: array.copy()


def _get_argument_types(op_type: type[KernelOp]) -> list[Any]:
    """Return the Numba types of the kernel's inputs and outputs."""
    output_types = [("float64", len(specs)) for specs in op_type.output_shape_specs]
    return [
        numba.types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C")
        for dtype, ndim in [*op_type.input_types, *output_types]
    ]


@cache
def compile_table_callback(op_type: Any) -> Any:
    """Return the kernel as the C function `f(table_address, base_address, unused)`.

    The table holds int64 values: for each argument, its location followed by its shape. A positive
    location is an address, and any other is a byte offset from `base_address`. The function returns
    1, or 0 if the kernel raised an exception. It is the only machine code of the kernel, and serves
    Python, the interpreter and compiled graphs.
    """
    argument_types = _get_argument_types(op_type)
    tuple_type = numba.types.Tuple(argument_types)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table_address, base_address = arguments
        table = builder.inttoptr(table_address, _INT64.as_pointer())
        entries = (builder.load(builder.gep(table, [_INT64(i)])) for i in itertools.count())
        arrays = []
        for array_type in argument_types:
            location, *shape = itertools.islice(entries, 1 + array_type.ndim)
            is_absolute = builder.icmp_signed(">", location, _INT64(0))
            address = builder.add(location, builder.select(is_absolute, _INT64(0), base_address))
            arrays.append(emit_array_view(context, builder, array_type, address, shape))
        return context.make_tuple(builder, tuple_type, arrays)

    def read_arrays(typing_context: Any, table_address: Any, base_address: Any) -> Any:
        return tuple_type(table_address, base_address), generate_code

    source = (
        f"def {op_type.__name__}(table_address, base_address, unused):\n"
        "    kernel(*read_arrays(table_address, base_address))\n"
        "    return 1\n"
    )
    kernel = op_type.kernel
    namespace = {
        "__name__": __name__,
        "kernel": kernel,
        "read_arrays": numba.extending.intrinsic(read_arrays),
    }
    kernel_digest = compute_source_digest(kernel.__module__)
    key_text = f"{source}{argument_types}{kernel.__qualname__}{kernel_digest}"
    cache_key = sha256(key_text.encode()).hexdigest()
    function = define_function(source, op_type.__name__, namespace, cache_key)
    return compile_callback(function, NATIVE_SIGNATURE)


@cache
def _create_kernel_intrinsic(op_type: Any) -> Any:
    """Return a Numba intrinsic that calls the kernel on a tuple of arrays.

    It calls a linker symbol, so a compiled graph holds no copy of the kernel and can be cached.
    """
    symbol = f"bmc_pymc_table_{op_type.__name__}"
    llvmlite.binding.add_symbol(symbol, compile_table_callback(op_type).address)
    argument_types = _get_argument_types(op_type)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        fields = []
        for index, array_type in enumerate(argument_types):
            array = builder.extract_value(arguments[0], index)
            fields += emit_array_fields(context, builder, array_type, array)
        with builder.goto_entry_block():
            table = builder.alloca(_INT64, len(fields))
        for index, field in enumerate(fields):
            builder.store(field, builder.gep(table, [_INT64(index)]))
        function = builder.module.globals.get(symbol)
        if function is None:
            function = ir.Function(builder.module, ir.FunctionType(_INT64, [_INT64] * 3), symbol)
        builder.call(function, [builder.ptrtoint(table, _INT64), _INT64(0), _INT64(0)])

    def call_kernel(typing_context: Any, arrays: Any) -> Any:
        return numba.void(numba.types.Tuple(argument_types)), generate_code

    return numba.extending.intrinsic(call_kernel)


def _generate_numba_function(op: KernelOp) -> tuple[Callable[..., Any], str]:
    """Return the function that implements `op` in a compiled graph, and its cache key."""
    op_type: Any = type(op)
    input_names = [f"input_{i}" for i in range(len(op.input_types))]
    output_names = [f"output_{i}" for i in range(len(op.output_shape_specs))]
    input_shapes = [
        [f"{name}.shape[{axis}]" for axis in range(ndim)]
        for name, (_, ndim) in zip(input_names, op.input_types, strict=True)
    ]
    lines = [f"def {op_type.__name__}({', '.join(input_names)}):"]
    for name, shape in zip(output_names, op.compute_output_shapes(input_shapes), strict=True):
        lengths = "".join(f"{length}, " for length in shape)
        lines.append(f"    {name} = np.zeros(({lengths}))")
    arguments = [f"require_layout({name})" for name in input_names] + output_names
    lines.append(f"    call_kernel(({', '.join(arguments)}))")
    lines.append(f"    return {', '.join(output_names)}")
    source = "\n".join(lines)
    namespace = {
        "np": np,
        "call_kernel": _create_kernel_intrinsic(op_type),
        "require_layout": _require_kernel_layout,
    }
    key_text = f"{source}{op.input_types}{compute_source_digest(__name__)}"
    cache_key = sha256(key_text.encode()).hexdigest()
    return define_function(source, op_type.__name__, namespace), cache_key


register_numba_implementation(KernelOp, _generate_numba_function)
