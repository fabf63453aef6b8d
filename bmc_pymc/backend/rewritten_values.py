"""Evaluate a graph in the form that samplers run, which is after PyTensor's rewrites."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable

from bmc_pymc.backend.evaluation import evaluate_graphs, perform_node, propagate_values
from bmc_pymc.backend.lowering import lower_named_dimensions
from bmc_pymc.backend.native import load_template


def evaluate_as_sampled(output: Variable, given: Mapping[Variable, np.ndarray]) -> np.ndarray:
    """Return the value of `output`, with NaN treated as a `NativeFunction` treats it.

    Rewrites assume that no value is NaN. They reduce `k**0.5 * k**0.5` to `k`, which is finite at
    a negative `k`, and `x == x` to true. They take milliseconds, so they are applied only if some
    node gives NaN. `given` holds the value of each input. Its keys must be symbolic, because
    constants would be folded.
    """
    inputs, outputs = lower_named_dimensions(list(given), [output])
    has_nan = False

    def perform_and_detect_nan(node: Apply, operands: list[Any]) -> list[Any]:
        nonlocal has_nan
        results = perform_node(node, operands)
        has_nan = has_nan or any(map(_contains_nan, results))
        return results

    with np.errstate(all="ignore"):
        input_values = dict(zip(inputs, given.values(), strict=True))
        (value,) = propagate_values(outputs, input_values, perform_and_detect_nan)
    if not has_nan:
        return np.asarray(value)
    template, data = load_template(inputs, outputs, gradient_input_count=0)
    placeholder_values = dict(zip(template.inputs, given.values(), strict=True))
    return evaluate_graphs(template.simplified_outputs, data | placeholder_values)[0]


def _contains_nan(value: Any) -> bool:
    array = np.asarray(value)
    return array.dtype.kind == "f" and bool(np.isnan(array).any())
