"""Array allocation in kernels.

Numba implements `np.zeros` and `np.empty` in Python, and takes 0.05 to 0.2 s to compile them for
each type of array. These equivalents emit LLVM IR directly. Only compiled code can call them.
"""

from typing import Any

import numba
from numba.extending import intrinsic

from bmc_pymc.backend.numba_adapter import emit_array_allocation


def _define_allocation(shape: Any, dtype: Any, is_zeroed: bool) -> tuple[Any, Any]:
    """Return the signature and the code generator of an intrinsic, from its arguments' types."""
    array_type = numba.types.Array(dtype.dtype, len(shape), "C")

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lengths = [builder.extract_value(arguments[0], axis) for axis in range(len(shape))]
        return emit_array_allocation(context, builder, array_type, lengths, is_zeroed)

    return array_type(numba.types.UniTuple(numba.int64, len(shape)), dtype), generate_code


@intrinsic
def allocate_zeros(typing_context: Any, shape: Any, dtype: Any) -> Any:
    """Return `np.zeros(shape, dtype)`. `shape` must be a tuple of non-negative lengths."""
    return _define_allocation(shape, dtype, is_zeroed=True)


@intrinsic
def allocate_empty(typing_context: Any, shape: Any, dtype: Any) -> Any:
    """Return `np.empty(shape, dtype)`. `shape` must be a tuple of non-negative lengths."""
    return _define_allocation(shape, dtype, is_zeroed=False)
