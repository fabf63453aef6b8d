"""Every use of Numba's private API in the back end.

Numba has no public way to skip a stage of compilation, to set the linkage of a compiled function,
to extend a cache key, or to build an array in generated code.
`tests/backend/test_adapters.py` checks each assumption that this module makes.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any

import numba
from llvmlite import ir
from llvmlite.binding import Linkage
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.ccallback import CFunc
from numba.core.cgutils import memset, unpack_tuple
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher
from numba.np.arrayobj import populate_array

# The prefix of mangled function names. Numba's optimizer identifies its runtime functions by
# their unmangled names, so those keep their linkage.
_MANGLED_PREFIX = "_ZN"
# The alignment in bytes that Numba gives its own arrays, which suits AVX.
_ARRAY_ALIGNMENT = 32
_INT64 = ir.IntType(64)


class _KernelLibrary(JITCodeLibrary):
    """The LLVM module of one function, with those of its callees."""

    def _optimize_functions(self, module: Any) -> None:
        """Skip Numba's passes on single functions, which the module's passes repeat."""
        module.data_layout = self._codegen._data_layout


class _CalleeLibrary(_KernelLibrary):
    """LLVM IR that is optimized and translated to machine code only as a part of its callers."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class _SelfContainedLibrary(_KernelLibrary):
    """Object code that always calls its own copies of its callees.

    Numba links a copy of each callee into the caller as a weak symbol, and optimizes that copy
    again. With `fastmath`, the copies round differently. A weak symbol resolves to the first copy
    that the process loaded, which depends on the state of the cache. Internal linkage removes that
    dependence at no cost in speed.
    """

    def _optimize_final_module(self) -> None:
        super()._optimize_final_module()
        for function in self._final_module.functions:
            is_weak = function.linkage == Linkage.linkonce_odr
            if is_weak and function.name.startswith(_MANGLED_PREFIX):
                function.linkage = Linkage.internal


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector within the block. It takes a tenth of a compilation's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _SelfContainedCompiler(Compiler):
    """Numba's default pipeline, which emits its code into a `_SelfContainedLibrary`."""

    def compile_extra(self, func: Callable[..., Any]) -> Any:
        library = _SelfContainedLibrary(self.state.targetctx.codegen(), func.__qualname__)
        library.enable_object_caching()
        self.state.library = library
        with _pause_garbage_collection():
            return super().compile_extra(func)


class _CalleeCompiler(Compiler):
    """Numba's default pipeline, which emits no wrappers and stops at a `_CalleeLibrary`."""

    def compile_extra(self, func: Callable[..., Any]) -> Any:
        context = self.state.targetctx
        library = _CalleeLibrary(context.codegen(), func.__qualname__)
        self.state.library = library
        self.state.flags.no_compile = True
        self.state.flags.no_cpython_wrapper = True
        self.state.flags.no_cfunc_wrapper = True
        result = super().compile_extra(func)
        # Callers look the function up by its entry point, which can be any unique object.
        context.insert_user_function(library, result.fndesc, [library])
        return result._replace(entry_point=library)


class _CalleeDispatcher(CPUDispatcher):
    """A dispatcher that only compiled code can call."""

    def add_overload(self, cres: Any) -> None:
        self.overloads[tuple(cres.signature.args)] = cres


class _KernelDispatcher(CPUDispatcher):
    """A dispatcher for which compiled callers substitute `callee`.

    Numba would otherwise generate wrappers and machine code for a function that Python never calls.
    """

    callee: Any

    @property
    def _numba_type_(self) -> Any:
        return numba.types.Dispatcher(self.callee)


class _DependencyCache(FunctionCache):
    """A disk cache that a change of `source_digest` invalidates, and that tolerates I/O errors.

    Numba checks only the function's own file, though callees and constants are compiled in.
    """

    def __init__(self, function: Callable[..., Any], source_digest: str) -> None:
        super().__init__(function)
        stamp = (self._impl.locator.get_source_stamp(), source_digest)
        self._cache_file = IndexDataCacheFile(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except OSError:
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except OSError:
            # The index is written first, so it may now refer to an outdated data file.
            with suppress(OSError):
                self.flush()


def _open_cache(function: Callable[..., Any], source_digest: str) -> Any:
    try:
        return _DependencyCache(function, source_digest)
    except RuntimeError:
        # Numba found no writable directory, or the function is generated and has no cache key.
        return NullCache()


def create_dispatcher(function: Callable[..., Any], source_digest: str, **options: Any) -> Any:
    """Return `numba.njit(function, **options)`, self-contained and cached by `source_digest`."""
    options |= {"nopython": True}
    dispatcher = _KernelDispatcher(function, {}, options, _SelfContainedCompiler)
    dispatcher.callee = _CalleeDispatcher(function, {}, options, _CalleeCompiler)
    dispatcher._cache = _open_cache(function, source_digest)
    return dispatcher


def create_callback(
    function: Callable[..., Any], signature: Any, source_digest: str, **options: Any
) -> Any:
    """Return the equivalent of `numba.cfunc`, self-contained and cached by `source_digest`."""
    callback = CFunc(
        function,
        (signature.args, signature.return_type),
        locals={},
        options=options,
        pipeline_class=_SelfContainedCompiler,
    )
    callback._cache = _open_cache(function, source_digest)
    callback.compile()
    return callback


def _get_itemsize(context: Any, array_type: Any) -> ir.Constant:
    return _INT64(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))


def emit_array_view(
    context: Any,
    builder: ir.IRBuilder,
    array_type: Any,
    address: ir.Value,
    shape: Sequence[ir.Value],
    owner: ir.Value | None = None,
) -> ir.Value:
    """Emit a C-contiguous array of `array_type` that views the memory at an integer `address`.

    `owner` is the reference-counted allocation that holds the memory, if Numba manages it.
    """
    array = context.make_array(array_type)(context, builder)
    itemsize = _get_itemsize(context, array_type)
    strides: list[ir.Value] = []
    stride = itemsize
    for length in reversed(shape):
        strides.insert(0, stride)
        stride = builder.mul(stride, length)
    data = builder.inttoptr(address, array.data.type)
    populate_array(array, data, list(shape), strides, itemsize, meminfo=owner)
    return array._getvalue()


def emit_array_allocation(
    context: Any, builder: ir.IRBuilder, array_type: Any, shape: Sequence[ir.Value], is_zeroed: bool
) -> ir.Value:
    """Emit a new C-contiguous array of `array_type`, which Numba frees after its last use."""
    byte_count = reduce(builder.mul, shape, _get_itemsize(context, array_type))
    owner = context.nrt.meminfo_alloc_aligned(builder, byte_count, _ARRAY_ALIGNMENT)
    data = context.nrt.meminfo_data(builder, owner)
    if is_zeroed:
        memset(builder, data, byte_count, 0)
    address = builder.ptrtoint(data, _INT64)
    return emit_array_view(context, builder, array_type, address, shape, owner)


def emit_array_fields(
    context: Any, builder: ir.IRBuilder, array_type: Any, value: ir.Value
) -> list[ir.Value]:
    """Emit the integer address of an array's data, followed by its shape."""
    array = context.make_array(array_type)(context, builder, value)
    return [builder.ptrtoint(array.data, _INT64), *unpack_tuple(builder, array.shape)]
