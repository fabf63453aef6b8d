"""A test of an argument's type selects the same code in a trace as in a plain call."""

import collections.abc
import decimal
import functools
import numbers

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from reference import simulate_grouped_data, simulate_line

import bmc_pymc as bmc
from bmc_pymc.analysis.margins.downstream import DownstreamFunction

DATA = simulate_grouped_data(simulate_line, experiments=3, readings=4)  # Synthetic.
# The simulators limit k to this value. It is 40 prior sds above the mean, so no probe reaches it.
CAP = 5.0
# A value of k above `CAP`, at which a trace that omits the limit gives a wrong output.
TAIL_VALUE = 9.0


def matches_float(value):
    match value:
        case float():
            return True
    return False


def create_success_predicate(operation, error_types=(TypeError, AttributeError)):
    def is_successful(value):
        try:
            operation(value)
        except error_types:
            return False
        return True

    return is_successful


@functools.singledispatch
def dispatches_as_float(value):
    return False


dispatches_as_float.register(float, lambda value: True)

# Each is true for a NumPy scalar, and a tracer can give that answer.
TRACEABLE_TYPE_TESTS = {
    "isscalar": np.isscalar,
    "float": lambda k: isinstance(k, float),
    "Real": lambda k: isinstance(k, numbers.Real),
    "derived value": lambda k: isinstance(2 * np.exp(k), np.floating),
    "where gives an array": lambda k: isinstance(np.where(k > 0, k, 0), np.ndarray),
    "not Sized": lambda k: not isinstance(k, collections.abc.Sized | collections.abc.Iterable),
    "no __len__": lambda k: not hasattr(k, "__len__") and not hasattr(k, "__iter__"),
    "no tensor attribute": lambda k: not hasattr(k, "tensor"),
    "dtype": lambda k: getattr(k, "dtype", None) == np.float64,
    "not iterable": lambda k: not np.iterable(k),
    "ndim": lambda k: np.ndim(k) == 0,
    "class name": lambda k: k.__class__.__name__ == "float64",
    "match": matches_float,
    "singledispatch": dispatches_as_float,
}
# Each is true for a NumPy scalar too, but a tracer cannot give that answer.
UNTRACEABLE_TYPE_TESTS = {
    "type": lambda k: type(k) is np.float64,
    "mapped type": lambda k: set(map(type, [k])) == {np.float64},
    "pandas": pd.api.types.is_scalar,
    "item": lambda k: hasattr(k, "item"),
    "float()": create_success_predicate(float),
    "hash": create_success_predicate(hash),
    "Decimal": create_success_predicate(decimal.Decimal),
    "keyword": create_success_predicate(lambda k: np.sum(k, where=True)),
}
TYPE_TESTS = TRACEABLE_TYPE_TESTS | UNTRACEABLE_TYPE_TESTS


def declare_model(simulator, **options):
    priors = {"k": pm.Normal.dist(1, 0.1)}
    return bmc.epistemic_model(simulator, DATA, observed="y", priors=priors, noise=0.1, **options)


def compute_tail_output(model):
    return model.problem.compute_eta({"k": np.array([TAIL_VALUE])})[0]


def apply_cap(k, is_plain):
    """Return `k`, limited to `CAP` if the type test `is_plain(k)` is true.

    The limit uses arithmetic and no Python branch, so only the output shows the test's result.
    """
    return np.minimum(k, CAP + 100 * (1 - is_plain(k)))


@pytest.mark.parametrize("name", TYPE_TESTS)
def test_simulator_applies_its_cap_beyond_the_probes(name):
    model = declare_model(lambda x, k: apply_cap(k, TYPE_TESTS[name]) * x)
    np.testing.assert_allclose(compute_tail_output(model), CAP * DATA.x)
    assert model.problem.simulator.is_black_box == (name in UNTRACEABLE_TYPE_TESTS)


@pytest.mark.parametrize("name", TYPE_TESTS)
def test_constraint_is_right_on_a_branch_that_no_draw_takes(name):
    def constraint(k):
        return k < CAP or not TYPE_TESTS[name](k)

    declaration = declare_model(simulate_line, constraint=constraint).problem.declaration
    is_satisfied = declaration.constraint.is_satisfied
    assert is_satisfied({"k": np.array([1.0, TAIL_VALUE])}).tolist() == [True, False]


@pytest.mark.parametrize("name", TYPE_TESTS)
def test_propagated_function_applies_its_cap_beyond_the_probes(name):
    function = DownstreamFunction(lambda k: apply_cap(k, TYPE_TESTS[name]), ["k"], {}, None, False)
    function.trace_and_verify({"k": np.linspace(0, 1, 10)})
    assert function({"k": np.array([TAIL_VALUE])})[0].item() == CAP
    assert function.is_traced == (name in TRACEABLE_TYPE_TESTS)


def test_black_box_names_the_type_test():
    assert "to type()" in repr(declare_model(lambda x, k: k * x if type(k) is np.float64 else x))


def test_column_is_an_array():
    model = declare_model(lambda x, k: apply_cap(k, lambda _: isinstance(x, np.ndarray)) * x)
    np.testing.assert_allclose(compute_tail_output(model), CAP * DATA.x)
    assert model.problem.simulator.is_portable


def test_vectorized_aleatory_parameter_is_an_array():
    model = bmc.calibration_model(
        lambda x, k: apply_cap(k, lambda value: not np.isscalar(2 * value)) * x,
        DATA,
        observed="y",
        experiment="shot",
        params={"k": bmc.Aleatory(pm.Normal.dist(1, 0.1), 0.1)},
        vectorized=True,
    )
    output = model.problem.compute_eta({"k": np.full((1, 3), TAIL_VALUE)})[0]
    np.testing.assert_allclose(output, CAP * DATA.x)
    assert not model.problem.simulator.is_black_box


def dispatch_on_tensor(x, k):
    return (pt if isinstance(k, pt.TensorVariable) else np).minimum(k, CAP) * x


def dispatch_on_array(x, k):
    return (np if isinstance(x, np.ndarray) else pt).minimum(k, CAP) * x


def convert_to_tensor(x, k):
    if not isinstance(k, pt.TensorVariable):
        k = pt.as_tensor(k)
    return (x * pt.minimum(k, CAP)).dimshuffle(0)


def use_tensor_method(x, k):
    return pt.minimum(k, CAP) * x.dimshuffle(0)


def use_scan(x, k):
    return pytensor.scan(
        lambda value, gain: value * pt.minimum(gain, CAP), [x], None, [k], return_updates=False
    )


@pytest.mark.parametrize(
    "simulator",
    [dispatch_on_tensor, dispatch_on_array, convert_to_tensor, use_tensor_method, use_scan],
)
def test_code_for_tensors_stays_traced(simulator):
    model = declare_model(simulator)
    np.testing.assert_allclose(compute_tail_output(model), CAP * DATA.x)
    assert not model.problem.simulator.is_black_box


def test_type_test_in_a_simulator_written_in_pytensor():
    model = declare_model(lambda x, k: pt.abs(x) * (min(k, CAP) if np.isscalar(k) else k))
    np.testing.assert_allclose(compute_tail_output(model), CAP * DATA.x)
    assert "different code for tensors" in repr(model)


def test_handler_of_floating_point_errors_is_not_traced():
    def saturate(x, k):
        try:
            with np.errstate(over="raise"):
                return np.exp(100 * k) * x
        except FloatingPointError:
            return CAP * x

    np.testing.assert_allclose(compute_tail_output(declare_model(saturate)), CAP * DATA.x)
