"""Raw addresses in compiled code.

Numba cannot cache code that refers to another compiled function object. It can cache code that
receives the function's address as an integer argument.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

# The C signature `int64 f(int64, int64, int64)`, whose arguments are addresses.
NATIVE_SIGNATURE = numba.int64(numba.int64, numba.int64, numba.int64)
FLOAT64_BYTES = 8


@intrinsic
def cast_to_pointer(typing_context: Any, address: Any) -> Any:
    """Convert an integer address to a `void` pointer."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())

    return numba.types.voidptr(address), generate_code


@intrinsic
def cast_to_typed_pointer(typing_context: Any, address: Any, dtype: Any) -> Any:
    """Convert an integer address to a pointer to `dtype`, which can be indexed like a vector.

    It compiles faster than an array, because it has no shape, reference count or negative indices.
    """
    pointer_type = numba.types.CPointer(dtype.dtype)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer_type))

    return pointer_type(numba.int64, dtype), generate_code


@intrinsic
def call_address(typing_context: Any, address: Any, first: Any, second: Any, third: Any) -> Any:
    """Call the C function at `address`, which has `NATIVE_SIGNATURE`, with three arguments."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int64 = ir.IntType(64)
        pointer_type = ir.FunctionType(int64, [int64, int64, int64]).as_pointer()
        return builder.call(builder.inttoptr(arguments[0], pointer_type), arguments[1:])

    return numba.int64(numba.int64, *NATIVE_SIGNATURE.args), generate_code
