"""`solve_ode` on plain numbers and in graphs, against SciPy, closed forms and differences."""

import inspect
import math
import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.special
from ode_systems import (
    LSODA_PROBLEMS,
    PROBLEMS,
    TIMES,
    define_dosed,
    define_lotka_volterra,
    define_van_der_pol,
    solve_with_scipy,
)

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.native import NativeFunction, load_template
from bmc_pymc.simulators.ode import api
from bmc_pymc.simulators.ode.op import SolveOp, find_solves
from bmc_pymc.simulators.tracer import Recording, Tracer, as_tensor

MODERATE_TOLERANCES = {"rtol": 1e-9, "atol": 1e-12}
TIGHT_TOLERANCES = {"rtol": 1e-11, "atol": 1e-15}
each_problem = pytest.mark.parametrize("define", PROBLEMS, ids=lambda define: define.__name__)


@pytest.fixture
def native_only(monkeypatch):
    """Fail the test if a right-hand side cannot be recorded, or differs from its recording."""

    def reraise_error(rhs, problem, arguments, error):
        raise error

    monkeypatch.setattr(api, "_require_plain_solve", reraise_error)
    monkeypatch.delattr(api, "solve_with_scipy")


def solve_problem(define, values=(), **tolerances):
    arguments = define(*values)
    arguments.pop("stops", None)
    return bmc.solve_ode(**arguments, **tolerances)


def get_defaults(define):
    return np.array([p.default for p in inspect.signature(define).parameters.values()])


def trace_problem(define, **tolerances):
    """Return the parameters and the solution of a problem as tensors."""
    parameters = [pt.dscalar() for _ in get_defaults(define)]
    with Recording() as recording:
        tracers = [Tracer(parameter, recording) for parameter in parameters]
        return parameters, as_tensor(solve_problem(define, tracers, **tolerances))


@each_problem
def test_solutions_match_scipy(define, native_only):
    expected = solve_with_scipy("LSODA" if define in LSODA_PROBLEMS else "DOP853", **define())
    scale = np.abs(expected).max(axis=1, keepdims=True)
    assert np.abs((solve_problem(define, **TIGHT_TOLERANCES) - expected) / scale).max() < 2e-8
    assert np.abs((solve_problem(define) - expected) / scale).max() < 5e-5


@each_problem
def test_traced_values_equal_plain_ones_and_gradients_match_differences(define, native_only):
    values = get_defaults(define)
    # The sensitivities of van der Pol's oscillator cancel by six digits after each fast transition.
    tolerances = TIGHT_TOLERANCES if define is define_van_der_pol else MODERATE_TOLERANCES
    plain = solve_problem(define, **tolerances)
    weights = np.random.default_rng(0).normal(size=plain.shape)
    weights /= np.abs(plain).max(axis=1, keepdims=True)

    def compute_total(factors):
        return (weights * solve_problem(define, factors * values, **TIGHT_TOLERANCES)).sum()

    steps = 1e-5 * np.eye(len(values))
    expected = [(compute_total(1 + step) - compute_total(1 - step)) / 2e-5 for step in steps]
    parameters, solution = trace_problem(define, **tolerances)
    outputs = [(weights * solution).sum(), solution]
    function = NativeFunction(dict.fromkeys(parameters, ()), outputs, 1 + plain.size, len(values))
    _, traced, gradient = np.split(function(values)[0], [1, 1 + plain.size])
    assert not function.is_compiled
    np.testing.assert_allclose(traced, plain.ravel(), rtol=1e-8, atol=1e-12)
    np.testing.assert_allclose(gradient * values, expected, rtol=1e-4, atol=1e-5)


def test_a_gradient_solves_the_system_once():
    parameters, solution = trace_problem(define_lotka_volterra)
    template, _ = load_template(parameters, [(solution**2).sum()], len(parameters))
    assert len(find_solves(template.simplified_outputs)) == 1


@pytest.mark.broad
def test_compiled_and_unpickled_graphs_match_the_interpreter():
    parameters, solution = trace_problem(define_dosed)
    total = (solution**2).sum()
    values = get_defaults(define_dosed)
    expected = NativeFunction(dict.fromkeys(parameters, ()), [total], 1, len(values))(values)[0]
    parameters, total = pickle.loads(pickle.dumps((parameters, total)))
    function = pytensor.function(parameters, [total, *pt.grad(total, parameters)], mode="NUMBA")
    np.testing.assert_allclose(function(*values), expected, rtol=1e-10)


def test_a_users_own_graph_is_differentiable():
    rate = pt.dscalar()
    solution = bmc.solve_ode(lambda t, y: -rate * y, [2 * rate], [1.5])[0, 0]
    (slope,) = evaluate_graphs([pt.grad(solution, rate)], {rate: np.array(0.5)})
    assert slope == pytest.approx((2 - 1.5) * np.exp(-0.75), rel=1e-5)


UNARY_FUNCTIONS = [
    *(np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.sqrt, np.cbrt, np.square),
    *(np.sin, np.cos, np.tan, np.sinh, np.cosh, np.tanh, np.arcsin, np.arccos, np.arctan),
    *(np.arcsinh, np.arctanh, np.reciprocal, np.deg2rad, np.rad2deg),
    lambda x: math.exp(x) + math.pow(x, 2.5),
    *(scipy.special.erf, scipy.special.erfc, scipy.special.expit, scipy.special.ndtr),
    lambda x: np.arccosh(1 + x) + x**-3 + 2**x + x**x + x**0,
    lambda x: np.arctan2(x, 1 - x) + np.hypot(x, 2 * x) + np.logaddexp(x, 1 - 2 * x),
    lambda x: abs(x - 1) + np.sign(-x) + np.heaviside(x, 0.5) + np.floor(9 * x) + np.ceil(x),
    lambda x: 7 * x % 1 + 7 * x // 2 + np.clip(x, 0.1, 0.2) + np.clip(x, None, 1) + min(x, 0.9),
    lambda x: np.select([x > 1, ~(x <= 0.1) | (x == 5)], [1.0, x]) + np.polyval([1, 2, 3], x),
    lambda x: np.interp(x, [0, 1], [2, 5]) + np.interp(x, [1, 2], [2, 5], left=x, right=0),
    lambda x: np.linalg.norm(np.array([x, 1])) + np.array([x, 2 * x, 0]).max(),
    lambda x: np.dot([1, 2], np.stack([x, x * x])) + (np.eye(2) @ np.full(2, x)).mean(),
    lambda x: np.cumsum(x * np.ones(3))[-1] + np.roll(np.append(x, 1.0), 1)[1],
    lambda x: x if isinstance(x, float) and np.isscalar(x) and np.ndim(x) == 0 else 0.0,
]


def test_each_function_has_its_value_and_its_derivative(native_only):
    """State 0 is the constant `x`, so state `i + 1` equals `functions[i](x)` at the time 1."""
    functions = UNARY_FUNCTIONS

    def compute_values(x):
        return np.array([function(np.float64(x)) for function in functions])

    def compute_rates(t, y):
        return [0.0, *(function(y[0]) for function in functions)]

    x = pt.dscalar()
    solution = bmc.solve_ode(compute_rates, [x, *[0.0] * len(functions)], [1.0])
    outputs = SolveOp(has_sensitivities=True)(*find_solves([solution])[0].inputs)
    values, slopes = evaluate_graphs(outputs, {x: np.array(0.4)})
    np.testing.assert_allclose(values[0, 1:, 0], compute_values(0.4), rtol=1e-12)
    expected = (compute_values(0.4 + 1e-6) - compute_values(0.4 - 1e-6)) / 2e-6
    np.testing.assert_allclose(slopes[0, 0, 1:, 0], expected, rtol=1e-7)


@pytest.mark.parametrize(
    ("compute_rate", "expected"),
    [
        (lambda t, y: 1.0 if 700 <= t < 700.001 else 0.0, 0.001),
        (lambda t, y: np.where(np.abs(t - 700) < 0.001, 1.0, 0.0), 0.002),
        (lambda t, y: np.where(t % 24 < 0.1, 1.0, 0.0), 4.2),
        (lambda t, y: np.where(np.sin(2 * np.pi * t / 100) > 0.5, 1.0, 0.0), 1000 / 3),
        (lambda t, y: np.interp(t, [700, 700.001, 700.002], [0, 1, 0]), 0.001),
        (lambda t, y: np.interp(t, [700, 700, 701, 701], [0, 1, 1, 0]), 1.0),
        (lambda t, y: np.exp(-((t - 700) ** 2)), np.sqrt(np.pi)),
    ],
)
def test_no_step_passes_over_a_pulse(compute_rate, expected, native_only):
    assert bmc.solve_ode(compute_rate, [0.0], [1000.0]).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "compute_rate",
    [
        lambda t, y: -np.sqrt(np.maximum(y, 0)),
        lambda t, y: np.where(y > 0, -np.sqrt(y), 0.0),
        lambda t, y: -np.sqrt(max(y[0], 0)),
    ],
)
def test_a_tank_drains_to_zero(compute_rate, native_only):
    solution = bmc.solve_ode(compute_rate, [1.0], [1.0, 5.0])
    np.testing.assert_allclose(solution, [[0.25, 0.0]], atol=1e-6)


def test_an_output_at_the_time_of_a_jump_includes_it():
    jumps = ([2.0, 0.0, 9.0], [3.0, 1.0, 5.0])
    solution = bmc.solve_ode(lambda t, y: 0 * y, [0.0], [0.0, 1.0, 2.0], jumps=jumps)
    assert solution.tolist() == [[1.0, 1.0, 4.0]]


@pytest.mark.parametrize(
    ("compute_rate", "initial_value"),
    [
        (lambda t, y: y**2, 1.0),
        (lambda t, y: 1e3 * y, 1.0),
        (lambda t, y: np.log(-y), 1.0),
        (lambda t, y: -y, np.nan),
        (lambda t, y: np.cos(1e9 * t), 0.0),
        (lambda t, y: -np.sign(y), 1.0),
        (lambda t, y: float(y[0]) * float(y[0]), 1.0),
    ],
    ids=["pole", "overflow", "undefined", "nan", "step limit", "sliding", "unrecordable"],
)
def test_a_failed_solve_is_nan(compute_rate, initial_value):
    solution = bmc.solve_ode(compute_rate, [initial_value], [0.5, 5.0])
    assert solution.shape == (1, 2)
    assert np.isnan(solution).all()


def test_an_unrecordable_right_hand_side_has_the_same_solution():
    arguments = define_dosed()
    rhs = arguments.pop("rhs")
    solution = bmc.solve_ode(lambda t, y: rhs(float(t), y), **arguments)
    np.testing.assert_allclose(solution, solve_problem(define_dosed), rtol=2e-5, atol=1e-7)


def write_through_view(t, y):
    matrix = np.zeros((2, 2))
    np.ravel(matrix)[::3] = -1.0
    return matrix @ y


def read_through_view(t, y):
    rates = np.zeros(2)
    column = np.reshape(rates, (2, 1))
    rates[:] = -y
    return column[:, 0]


def overwrite_table(t, y):
    table = np.array([0.0, 0.0])
    zero = np.interp(t, [0, 1], table)
    table[:] = 1.0
    return zero - y


@pytest.mark.parametrize("compute_rates", [write_through_view, read_through_view, overwrite_table])
def test_a_recording_follows_writes_to_arrays(compute_rates, native_only):
    solution = bmc.solve_ode(compute_rates, [1.0, 1.0], [1.0])
    np.testing.assert_allclose(solution, np.exp(-1), rtol=1e-5)


def catch_domain_error(t, y):
    try:
        return -math.sqrt(y[0])
    except ValueError:
        return 0.0


def catch_error_of_proxy(t, y):
    try:
        return -np.sqrt(np.maximum(y[0].real, 0))
    except AttributeError:
        return 0.0


@pytest.mark.parametrize("compute_rate", [catch_domain_error, catch_error_of_proxy])
def test_a_right_hand_side_that_catches_exceptions_has_its_plain_solution(compute_rate):
    solution = bmc.solve_ode(compute_rate, [1.0], [1.0, 5.0])
    np.testing.assert_allclose(solution, [[0.25, 0.0]], atol=1e-6)


def test_a_recording_leaves_numpy_unchanged_and_passes_on_the_users_error():
    originals = (np.zeros, np.array, math.exp)
    with pytest.raises(KeyError, match="absent"):
        bmc.solve_ode(lambda t, y: {}["absent"], [1.0], TIMES)
    assert (np.zeros, np.array, math.exp) == originals


def test_empty_times_and_jumps_are_valid():
    assert bmc.solve_ode(lambda t, y: -y, [1.0, 2.0], [], jumps=([], [])).shape == (2, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rhs": lambda t, y: [y[0]]}, r"shape \(2,\), but returned the shape \(1,\)"),
        ({"rhs": lambda t, y: y * np.interp(t, [1, 0], [0, 1])}, "1 is followed by 0"),
        ({"rhs": None}, "rhs must be a function"),
        ({"initial_state": [[1.0, 2.0]]}, "initial_state must be a vector"),
        ({"initial_state": ["a", "b"]}, "initial_state must hold real numbers"),
        ({"times": [[1.0]]}, "times must be a vector"),
        ({"initial_time": 1.0}, "times must not precede initial_time, which is 1"),
        ({"jumps": ([-1.0], [[1.0, 0.0]])}, "the times of jumps must not precede"),
        ({"jumps": ([1.0, 2.0], [1.0, 0.0])}, "one row for each time"),
        ({"jumps": [1.0]}, "jumps must be a pair"),
        ({"rtol": 0}, "rtol must be"),
        ({"atol": [1e-9] * 3}, "atol must be"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    valid = {"rhs": lambda t, y: -y, "initial_state": [1.0, 2.0], "times": TIMES}
    with pytest.raises((TypeError, ValueError), match=message):
        bmc.solve_ode(**valid | arguments)
