"""Contract tests of the private behavior of Numba and PyTensor that the adapters rely on."""

import ast
import gc
from pathlib import Path

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from llvmlite.binding import Linkage
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.traversal import toposort
from pytensor.xtensor import as_xtensor
from pytensor.xtensor.basic import XOp

import bmc_pymc.backend
from bmc_pymc.backend import numba_adapter, pytensor_adapter
from bmc_pymc.backend.allocation import allocate_zeros
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.interpreter.matrix_kernels import MatrixProductOp
from bmc_pymc.backend.kernel import KernelOp, jit
from bmc_pymc.backend.native import NativeFunction
from bmc_pymc.backend.python_op import PythonOp

ADAPTER_BY_PRIVATE_PACKAGE = {
    "numba.core": "numba_adapter.py",
    "numba.np": "numba_adapter.py",
    "pytensor.link": "pytensor_adapter.py",
}


def double_value(value):
    return 2 * value


class FailingOp(PythonOp):
    itypes = otypes = (pt.dscalar,)

    def perform(self, node, inputs, output_storage):
        raise KeyError("raised in object mode")


@jit
def raise_in_kernel(values, output):
    if len(values):
        raise ValueError("raised in a kernel")


class FailingKernelOp(KernelOp):
    kernel = raise_in_kernel
    input_types = (("float64", 1),)
    output_shape_specs = ((),)


def test_only_the_adapters_import_private_packages():
    for path in Path(bmc_pymc.backend.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for package, adapter_name in ADAPTER_BY_PRIVATE_PACKAGE.items():
                    assert package not in ast.unparse(node) or path.name == adapter_name


def test_cache_is_keyed_by_the_source_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    signature = numba.int64(numba.int64)
    hit_counts = []
    for digest in ("first", "first", "second"):
        callback = numba_adapter.create_callback(double_value, signature, digest)
        assert callback.ctypes(4) == 8
        dispatcher = numba_adapter.create_dispatcher(double_value, digest)
        assert dispatcher(1.5) == 3
        hit_counts.append((callback.cache_hits, len(dispatcher.stats.cache_hits)))
    assert hit_counts == [(0, 0), (1, 1), (0, 0)]


def test_callee_is_linked_with_internal_linkage(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    @numba.njit
    def compute_fibonacci(count):
        # Recursion keeps LLVM from inlining and then deleting the callee.
        return 1 if count < 2 else compute_fibonacci(count - 1) + compute_fibonacci(count - 2)

    caller = numba_adapter.create_dispatcher(lambda count: compute_fibonacci(count), "digest")
    assert caller(5) == 8
    module = caller.overloads[caller.signatures[0]].library._final_module
    linkages = {
        function.linkage for function in module.functions if "compute_fibonacci" in function.name
    }
    assert linkages == {Linkage.internal}


def test_callee_gets_no_machine_code_and_can_still_be_called_from_python():
    @jit
    def add_one(value):
        return value + 1

    assert jit(lambda value: 2 * add_one(value))(1.0) == 4
    assert not add_one.signatures
    (result,) = add_one.callee.overloads.values()
    assert not result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
    assert add_one(1.0) == 2
    assert gc.isenabled()


def test_allocated_array_has_the_requested_layout_and_is_freed():
    @jit
    def allocate_matrix(row_count):
        return allocate_zeros((row_count, 3), np.uint64)

    matrix = allocate_matrix(2)
    np.testing.assert_array_equal(matrix, np.zeros((2, 3), np.uint64), strict=True)
    assert matrix.flags.c_contiguous
    assert matrix.base.refcount == 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_exception_in_a_kernel_fails_the_evaluation():
    with pytest.raises(RuntimeError, match="the kernel of FailingKernelOp"):
        evaluate_graphs([FailingKernelOp()(np.ones(1))])


@pytest.mark.parametrize("interpreter_setting", ["1", "0"])
def test_kernel_receives_its_arrays_through_the_table(interpreter_setting, monkeypatch):
    monkeypatch.setenv("BMC_PYMC_INTERPRETER", interpreter_setting)
    left = np.arange(6.0).reshape(2, 3)
    right = np.arange(12.0).reshape(3, 4)
    variable = pt.dmatrix()
    function = NativeFunction({variable: left.shape}, [MatrixProductOp()(variable, right)], 8)
    np.testing.assert_array_equal(function(left)[0], (left @ right).ravel())


def test_exception_in_object_mode_reaches_the_caller_without_a_warning(recwarn):
    variable = pt.dscalar()
    with pytest.raises(KeyError, match="raised in object mode"):
        NativeFunction({variable: ()}, [FailingOp()(variable)])(np.ones(1))
    assert not [warning for warning in recwarn if "object mode" in str(warning.message)]


def test_translated_graph_has_a_reproducible_cache_key():
    variables = [pt.dscalar(), pt.dscalar()]
    keys = [pytensor_adapter.translate_to_numba([x], [pt.exp(x)])[1] for x in variables]
    assert keys[0] is not None
    assert keys[0] == keys[1]


def test_rewrites_that_the_adapter_selects_by_name_take_effect():
    scale = pt.dscalar()
    checked = CheckParameterValue("scale > 0", can_be_replaced_by_ninf=True)(scale, scale > 0)
    simplified = pytensor_adapter.simplify_graphs([checked])
    assert not any(isinstance(node.op, CheckParameterValue) for node in toposort(simplified))

    total = as_xtensor(pt.dvector(), dims=("row",)).sum("row").values
    lowered = pytensor_adapter.lower_xtensor_ops([total])
    assert not any(isinstance(node.op, XOp) for node in toposort(lowered))

    (stabilized,) = pytensor_adapter.rewrite_before_gradient([pt.log(1 + pt.exp(scale))])
    assert isinstance(stabilized.owner.op.scalar_op, pytensor.scalar.Softplus)


def test_scan_runs_as_a_python_thunk():
    squares = pytensor.scan(pt.square, [pt.arange(3.0)], return_updates=False)
    (node,) = [node for node in toposort([squares]) if type(node.op).__name__ == "Scan"]
    inputs = [variable.eval(mode="FAST_COMPILE") for variable in node.inputs]
    np.testing.assert_array_equal(pytensor_adapter.run_python_thunk(node, inputs), [[0, 1, 4]])
