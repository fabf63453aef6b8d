"""Record a function of a column `x` and a parameter `k` on a tape, and compare it with NumPy."""

import numpy as np
import pytensor.tensor as pt

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.tape.builder import TapeBuilder
from bmc_pymc.simulators.loops.substitution import substitute_functions
from bmc_pymc.simulators.loops.tracer import TapeRecording

X = np.array([1.0, 0.5, 2.0, 1.25])
DIFFERENCE_STEP = 1e-6


def record_tape(function):
    builder = TapeBuilder(max_instruction_count=100_000)
    with TapeRecording(builder) as recording:
        k = recording.wrap_registers(builder.add_inputs(1)[0])
        with np.errstate(all="ignore"), substitute_functions(recording):
            result = function(X.copy(), k)
        return builder.build_tape(np.ravel(recording.get_registers(result)))


def assert_tape_matches_numpy(function, parameter_values):
    """Compare the values, and the gradient of a weighted sum with a central difference."""
    inputs = pt.dvector()
    outputs = record_tape(function).build_graph(inputs)

    def call_function(k):
        with np.errstate(all="ignore"):
            return np.ravel(function(X.copy(), np.float64(k))).astype(float)

    weights = np.cos(np.arange(len(call_function(parameter_values[0]))))
    gradient = pt.grad((outputs * weights).sum(), inputs)
    for k in parameter_values:
        values, slope = evaluate_graphs([outputs, gradient], {inputs: np.array([k], dtype=float)})
        np.testing.assert_allclose(values, call_function(k), rtol=1e-12, atol=1e-14)
        if np.isfinite(values).all():
            difference = call_function(k + DIFFERENCE_STEP) - call_function(k - DIFFERENCE_STEP)
            expected_slope = weights @ difference / (2 * DIFFERENCE_STEP)
            np.testing.assert_allclose(slope, expected_slope, rtol=1e-6, atol=1e-7)
