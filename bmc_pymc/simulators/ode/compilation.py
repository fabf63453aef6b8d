"""Compile a system's IR to machine code, which takes milliseconds and so is not cached on disk."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from bmc_pymc.simulators.ode.codegen import HEADER_FUNCTION_NAME, generate_module
from bmc_pymc.simulators.ode.tape import OdeSystem

# LLVM's level of optimization in the selection and scheduling of instructions.
_OPTIMIZATION_LEVEL = 2
# An engine owns its machine code. Graphs hold only addresses, so no engine is ever released.
_engines: list[Any] = []


class CompiledSystem(NamedTuple):
    """The address of a system's header, and that of a C function that returns this address."""

    header_address: int
    header_function_address: int


@cache
def compile_system(system: OdeSystem) -> CompiledSystem:
    """Return the machine code of `system`, which stays valid for the life of the process."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target_machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        opt=_OPTIMIZATION_LEVEL,
        jit=True,
    )
    module = llvm.parse_assembly(generate_module(system))
    module.verify()
    engine = llvm.create_mcjit_compiler(module, target_machine)
    engine.finalize_object()
    _engines.append(engine)
    function_address = engine.get_function_address(HEADER_FUNCTION_NAME)
    return CompiledSystem(ctypes.CFUNCTYPE(ctypes.c_int64)(function_address)(), function_address)
