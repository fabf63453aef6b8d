"""Traces of in-place operations and exception handlers are exact for all values, or raise."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from reference import sample_quietly, simulate_equation_4, simulate_line

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.simulators.tracer import Recording, TraceError, Tracer, as_tensor

X = np.array([1.0, 0.5, 2.0])


def write_to_out_argument(x, k):
    values = k * x
    np.minimum(values, 7, out=values)
    return values


def write_through_slice(x, k):
    values = k * x
    view = values[:2][1:]
    view += np.maximum(k - 7, 0)
    return values


def write_to_base_of_slice(x, k):
    values = k * x
    first = values[:1]
    values[values > 7] = 0
    return first * x


def write_through_alias(x, k):
    values = alias = k * x
    alias -= np.maximum(values - 7, 0)
    return values


def write_to_overlapping_slices(x, k):
    values = k * x
    values[1:] += values[:-1]
    values[::2][values[::2] > 7] = 7
    return values


def increment_immutable_scalar(x, k):
    before = k
    k += 1
    return before * x + k


def write_to_copies(x, k):
    values = k * x
    for other in (values.copy(), values[[0, 1]], values + 0):
        other *= 2
    return values


def write_to_zero_dimensional_array(x, k):
    values = alias = np.where(k > 0, k, 0)
    alias += np.maximum(k - 7, 0)
    return values * x


def accumulate_into_numpy_array(x, k):
    total = np.zeros(3)
    total += k * x
    return total


def evaluate_trace(function, k):
    with Recording() as recording:
        tracers = [Tracer(pt.constant(np.float64(value)), recording) for value in (X, k)]
        return evaluate_graphs([as_tensor(function(*tracers))])[0]


@pytest.mark.parametrize(
    "function",
    [
        write_to_out_argument,
        write_through_slice,
        write_to_base_of_slice,
        write_through_alias,
        write_to_overlapping_slices,
        increment_immutable_scalar,
        write_to_copies,
        write_to_zero_dimensional_array,
        accumulate_into_numpy_array,
    ],
)
def test_in_place_operations_match_numpy(function):
    for k in (1.0, 9.0):
        np.testing.assert_allclose(evaluate_trace(function, k), function(X.copy(), k))


def catch_type_error(x, k):
    try:
        return x * (100.0 if k > 7 else k)
    except TypeError:
        return x * k


def write_through_reshaped_view(x, k):
    values = k * x
    values.ravel()[0] = np.minimum(values[0], 7)
    return values


@pytest.mark.parametrize("function", [catch_type_error, write_through_reshaped_view])
def test_untraceable_function_raises(function):
    with pytest.raises(TraceError):
        evaluate_trace(function, 1.0)


def test_numpy_array_used_as_out_is_invalidated_and_restored():
    buffer = X.copy()

    def clip_into_buffer(x, k):
        np.minimum(buffer, 100 * k, out=buffer)
        return k * buffer

    assert np.isnan(evaluate_trace(clip_into_buffer, 1.0)).all()
    np.testing.assert_array_equal(buffer, X)


def test_propagate_applies_a_type_dependent_cap_in_the_tail():
    model = bmc.epistemic_model(
        simulate_line, simulate_equation_4(20), observed="y", priors={"k": pm.Flat.dist()}
    )
    result = bmc.propagate(
        model,
        sample_quietly(model),
        lambda load: min(load, 8.0) if np.isscalar(load) else load,
        params={"load": bmc.Aleatory(5, 1)},
        random_seed=1,
        progressbar=False,
    )
    (values,) = result["predictions"].data_vars.values()
    assert values.max() == 8
