"""Numba compilation whose results do not depend on the state of the disk cache.

All compiled entry points of the package go through `compile_kernel` or `compile_callback`.
"""

from collections.abc import Callable
from typing import Any

from bmc_pymc.backend.numba_adapter import create_callback, create_dispatcher
from bmc_pymc.backend.source_digest import compute_source_digest


def compile_kernel(
    function: Callable[..., Any], fastmath: set[str] | bool = False, is_inlined: bool = False
) -> Any:
    """Return `function` as a cached Numba dispatcher that releases the GIL.

    `fastmath` is always passed to Numba, because a function would otherwise inherit the flags of
    the caller that happens to compile it first. With `is_inlined`, LLVM inlines `function` into
    each compiled caller.
    """
    source_digest = compute_source_digest(function.__module__)
    return create_dispatcher(
        function,
        source_digest,
        fastmath=fastmath,
        forceinline=is_inlined,
        error_model="numpy",
        nogil=True,
    )


def compile_callback(function: Callable[..., Any], signature: Any, **options: Any) -> Any:
    """Return `function` as a cached C callback. `options` are those of `numba.cfunc`."""
    source_digest = compute_source_digest(function.__module__)
    return create_callback(function, signature, source_digest, **options)
