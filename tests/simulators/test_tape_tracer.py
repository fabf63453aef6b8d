"""A tape reproduces NumPy's values, derivatives and mutation semantics, or the trace stops."""

import math
from math import exp

import numpy as np
import pytest
import scipy.special
import test_tracer
from numpy import zeros
from tape_functions import assert_tape_matches_numpy, record_tape

from bmc_pymc.simulators.tracer import TraceError

UNARY_UFUNCS = (
    "exp exp2 expm1 log log2 log10 log1p sqrt cbrt square reciprocal absolute fabs negative "
    "positive sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh sign floor "
    "ceil deg2rad degrees isnan isinf isfinite logical_not erf erfc gammaln expit ndtr"
)
BINARY_UFUNCS = (
    "add subtract multiply divide power float_power maximum minimum arctan2 hypot logaddexp "
    "heaviside less less_equal greater greater_equal equal not_equal logical_and logical_or"
)


@pytest.mark.parametrize("name", UNARY_UFUNCS.split())
def test_unary_ufunc_matches_numpy(name):
    ufunc = getattr(np, name, None) or getattr(scipy.special, name)
    assert_tape_matches_numpy(lambda x, k: ufunc(k * x), [0.3, -0.3, 2.3, np.nan])


@pytest.mark.parametrize("name", BINARY_UFUNCS.split())
def test_binary_ufunc_matches_numpy(name):
    ufunc = getattr(np, name)
    assert_tape_matches_numpy(lambda x, k: ufunc(k * x, 1.1 - k), [0.3, -0.3, 2.3, np.nan])


def append_to_list(x, k):
    values = [1]
    for step in x:
        values.append(values[-1] * (1 - k * step))
    return np.array(values)


def fill_empty_array(x, k):
    values = np.empty(len(x) + 2)
    values[0] = k
    for i in range(1, len(x)):
        values[i] = values[i - 1] + np.sin(values[i - 1]) * x[i]
    return values[: len(x)]


def fill_rows_of_matrix(x, k):
    states = zeros((len(x), 2))
    states[0] = [1, k]
    matrix = np.array([[1, 0.1], [-0.1 * k, 1]])
    for previous, current in zip(states, states[1:]):  # noqa: B905, RUF007
        current += matrix @ previous
    return states.T


def diffuse_in_place(x, k):
    profile = np.zeros_like(x)
    profile[0] = k
    for _ in range(5):
        profile[1:-1] += 0.1 * k * np.diff(np.diff(profile))
        profile[-1] = profile[-2]
    return profile


def swap_buffers(x, k):
    old = np.ones(4)
    new = np.full(4, k)
    for _ in range(3):
        new[:] = old * x + k
        old, new = new, old
    return np.concatenate([old, new])


def append_one_array_repeatedly(x, k):
    state = np.array([1.0, 2.0])
    history = []
    for _ in range(3):
        state *= k
        history += [state, state.copy(), np.array(state), np.asarray(state)]
    return np.array(history)


def write_through_views_and_copies(x, k):
    matrix = np.zeros((2, 2))
    matrix.reshape(-1)[1] = k
    matrix.T[0, 1] = k**2
    matrix.T.ravel()[0] = 5 * k
    matrix.flatten()[3] = 7 * k
    transposed = matrix.T * k
    transposed.ravel()[0] = 9 * k
    return np.vstack([matrix, transposed])


def read_scalar_before_write(x, k):
    values = k * x
    first = values[0]
    values[0] = 0
    values[[1, 1]] += k
    return values + first


def use_python_functions(x, k):
    values = [max(0, k - v) + min(k, v, 1.5) + exp(-k * v) + math.log(v + k**2, 3) for v in x]
    return [*values, max(values), sum(values), abs(k), math.hypot(k, 2, 3), math.atan2(k, 2)]


def pass_constant_array_to_library(x, k):
    weights = np.zeros(len(x))
    weights[1:] = np.sort(x)[1:]
    smoothed = np.convolve(weights, np.ones(2), "same")[np.argsort(weights)]
    weights += k * smoothed * weights.std() * scipy.special.logsumexp(weights)
    return weights


def discard_invalid_branch(x, k):
    return np.where(k * x > 1, np.sqrt(k * x - 1), 0) + np.maximum(k - x, 0) ** 0.5


FUNCTIONS = {
    "booleans": lambda x, k: ((k > x) + (k > 1)) * 1.0 + (~(k > x) | (x > 1)) + (k > x).sum(),
    "reductions": lambda x, k: [np.sum([k, k]), (k * x).prod(), np.mean(k * x), (k * x).min()],
    "axes": lambda x, k: np.outer(x, k * x[:3]).cumsum(axis=1) / np.outer(x + k, x[:3]).max(axis=0),
    "cumprod": lambda x, k: np.cumprod(k + x) + np.trapezoid(k * x, x) + np.diff(k * x, prepend=0),
    "matrices": lambda x, k: np.dot(x, k * x) + x @ np.outer(x, k * x) @ np.outer(x + k, x[:2]),
    "piecewise": lambda x, k: np.clip(k * x, 0.5, 4) + np.select([x > k], [np.polyval([k, 1], x)]),
    "joins": lambda x, k: np.append(np.roll(k * x, 1), np.linspace(k, 2 * k, 3)),
    "traced values": lambda x, k: np.interp(x, [0.75, 1, 1.5], [k, k**2, 1], right=-k),
    "traced argument": lambda x, k: np.interp(k * x, [0.7, 1, 1, 3], [1, 2, 5, k], left=0),
    "traced grid": lambda x, k: np.interp(x[0], k * np.arange(3) + 0.1, np.arange(3) ** 2),
}
LOOPS = [
    append_to_list,
    fill_empty_array,
    fill_rows_of_matrix,
    diffuse_in_place,
    swap_buffers,
    append_one_array_repeatedly,
    write_through_views_and_copies,
    read_scalar_before_write,
    use_python_functions,
    pass_constant_array_to_library,
    discard_invalid_branch,
    test_tracer.write_to_out_argument,
    test_tracer.write_through_slice,
    test_tracer.write_to_base_of_slice,
    test_tracer.write_through_alias,
    test_tracer.write_to_overlapping_slices,
    test_tracer.increment_immutable_scalar,
    test_tracer.write_to_copies,
    test_tracer.write_to_zero_dimensional_array,
    test_tracer.write_through_reshaped_view,
]
FUNCTIONS |= {function.__name__: function for function in LOOPS}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_matches_numpy(name):
    assert_tape_matches_numpy(FUNCTIONS[name], [0.3, 1.1, 9.0])


def test_nan_propagates_as_in_a_plain_call():
    assert_tape_matches_numpy(
        lambda x, k: [max(k, 1), max(1, k), min(k, 1), np.interp(k, [0, 1], [0, 1])], [np.nan]
    )


def write_while_library_holds_view(x, k):
    values = np.zeros(4)
    window = np.lib.stride_tricks.sliding_window_view(values, 2)
    values[0] = np.maximum(k - 7, 0)
    return window[0] + k


def write_to_integer_array(x, k):
    values = np.zeros(4, dtype=int)
    values[0] = k
    return values


def add_to_plain_array(x, k):
    alias = x
    x += np.maximum(k - 7, 0)
    return alias


def catch_domain_error(x, k):
    try:
        return x * math.sqrt(7 - k)
    except ValueError:
        return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (write_while_library_holds_view, "still refers to"),
        (write_to_integer_array, "cannot hold one"),
        (add_to_plain_array, "cannot hold one"),
        (catch_domain_error, "could catch an error"),
        (test_tracer.catch_type_error, "branches on a parameter"),
        (lambda x, k: np.array([k], dtype=np.float32), "float32"),
        (lambda x, k: np.sort(k * x), "calls sort"),
        (lambda x, k: np.sum(k * x, keepdims=True), "calls sum in a form"),
        (lambda x, k: (k * x)[k * x > 1], "indexes by a traced value"),
    ],
)
def test_untraceable_function_raises_and_restores_globals(function, reason):
    original_globals = dict(globals())
    with pytest.raises(TraceError, match=reason):
        record_tape(function)
    assert globals().keys() == original_globals.keys()
    assert all(globals()[name] is value for name, value in original_globals.items())
