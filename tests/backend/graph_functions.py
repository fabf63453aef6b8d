"""Run a graph on rows of flattened inputs, in the interpreter or with `pytensor.function`."""

import ctypes
from math import prod

import numpy as np
import pytensor

from bmc_pymc.backend.interpreter import build_interpreted_function

# PyTensor's own Python implementation of each Op, without rewrites, which would change the NaNs.
UNREWRITTEN_MODE = pytensor.compile.mode.Mode(linker="py", optimizer=None)
NATIVE_PROTOTYPE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


def split_point(input_shapes, point):
    """Return the array of each input."""
    boundaries = np.cumsum([prod(shape) for shape in input_shapes.values()])[:-1]
    blocks = np.split(point, boundaries)
    return [
        block.reshape(shape) for block, shape in zip(blocks, input_shapes.values(), strict=True)
    ]


def flatten_outputs(arrays):
    return np.concatenate([np.ravel(array) for array in arrays]).astype(float)


def compile_reference(input_shapes, outputs, mode=UNREWRITTEN_MODE):
    """Return a function from rows of inputs to rows of outputs that uses PyTensor alone."""
    function = pytensor.function(list(input_shapes), outputs, mode=mode, on_unused_input="ignore")

    def evaluate_points(points):
        with np.errstate(all="ignore"):
            results = [function(*split_point(input_shapes, point)) for point in points]
        return np.array([flatten_outputs(arrays) for arrays in results])

    return evaluate_points


def run_interpreter(input_shapes, outputs, points):
    """Return rows of outputs, through the interpreter's public interface and without rewrites."""
    function = build_interpreted_function(input_shapes, {}, outputs)
    call = NATIVE_PROTOTYPE(function.address)
    results = np.empty((len(points), function.output_size))
    for point, result in zip(np.ascontiguousarray(points), results, strict=True):
        assert call(point.ctypes.data, result.ctypes.data, function.arrays[0].ctypes.data) == 0
    return results
