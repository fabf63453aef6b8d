"""Express named dimensions and sparse data as dense tensors, which the back end works with."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.type import DenseTensorType, TensorType
from pytensor.xtensor import as_xtensor
from pytensor.xtensor.type import XTensorType

from bmc_pymc.backend.pytensor_adapter import lower_xtensor_ops


def is_sparse(variable: Variable) -> bool:
    """Return whether `variable` is a sparse matrix, whose type is a subclass of `TensorType`."""
    return isinstance(variable.type, TensorType) and not isinstance(variable.type, DenseTensorType)


def has_named_dimensions(variable: Variable) -> bool:
    """Return whether `variable` is an xtensor, as the variables of `pymc.dims` are."""
    return isinstance(variable.type, XTensorType)


def lower_named_dimensions(
    inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> tuple[list[Variable], list[Variable]]:
    """Return the inputs and outputs of an equivalent graph of plain tensors.

    Each tensor's axes are in the order of its xtensor's `dims`. A graph without xtensors is
    returned unchanged.
    """
    if not any(map(has_named_dimensions, [*inputs, *ancestors(outputs, blockers=inputs)])):
        return list(inputs), list(outputs)
    new_inputs = []
    replacements = {}
    for variable in inputs:
        if has_named_dimensions(variable):
            new_input = pt.tensor(dtype=variable.type.dtype, shape=variable.type.shape)
            replacements[variable] = as_xtensor(new_input, dims=variable.type.dims)
        else:
            new_input = variable.type()
            replacements[variable] = new_input
        new_inputs.append(new_input)
    tensors = [output.values if has_named_dimensions(output) else output for output in outputs]
    return new_inputs, lower_xtensor_ops(clone_replace(tensors, replacements))


def decompose_sparse_data(
    inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> tuple[list[Variable], list[Variable]]:
    """Return the inputs and outputs of a graph that builds its sparse data from dense constants.

    The constants are the current `data`, `indices`, `indptr` and `shape` of each matrix.
    """
    matrices = [
        variable
        for variable in ancestors(outputs, blockers=inputs)
        if isinstance(variable, Constant | SharedVariable) and is_sparse(variable)
    ]
    if not matrices:
        return list(inputs), list(outputs)
    # The import registers rewrites, which models without sparse matrices need not pay for.
    from pytensor.sparse import CSM

    replacements = {}
    for variable in matrices:
        matrix = variable.data if isinstance(variable, Constant) else variable.get_value()
        structure = [matrix.indices, matrix.indptr, matrix.shape]
        index_arrays = [np.asarray(array, dtype=np.int32) for array in structure]
        replacements[variable] = CSM(matrix.format)(matrix.data, *index_arrays)
    new_inputs = [variable.type() for variable in inputs]
    replacements.update(zip(inputs, new_inputs, strict=True))
    return new_inputs, clone_replace(list(outputs), replacements, rebuild_strict=False)
