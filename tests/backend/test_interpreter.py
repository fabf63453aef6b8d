"""The interpreter agrees with `pytensor.function` on each operation that it supports."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from backend.graph_functions import compile_reference, run_interpreter
from pytensor.tensor.elemwise import Elemwise

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.interpreter.elementwise import SCALAR_OPCODES
from bmc_pymc.backend.native import NativeFunction

RNG = np.random.default_rng(0)
MATRIX = pt.dmatrix("matrix")
VECTOR = pt.dvector("vector")
SCALAR = pt.dscalar("scalar")
INPUT_SHAPES = {MATRIX: (3, 20), VECTOR: (20,), SCALAR: ()}
REPEATED_INDICES = np.repeat([2, 0, 5], 10)
RANDOM_INDICES = RNG.integers(20, size=30)
DATA = pytensor.shared(RNG.normal(size=(20, 3)))
FACTOR = pt.linalg.cholesky(MATRIX @ MATRIX.T + np.eye(3))
EDGE_VALUES = [-np.inf, -800, -2.5, -0.3, -1e-20, 0, 1e-20, 0.3, 1, 2.5, 800, np.inf, np.nan]

GRAPHS = {
    "broadcasting": MATRIX * VECTOR - SCALAR / (2 + VECTOR**2) + MATRIX[:, 0, None] ** 4,
    "gather of runs": pt.exp(VECTOR[REPEATED_INDICES]) * SCALAR,
    "power of a long column": np.linspace(0, 3, 300)[:, None] ** pt.stack([SCALAR**2, 0 * SCALAR]),
    "gather": pt.sin(VECTOR[RANDOM_INDICES]) * MATRIX[1, RANDOM_INDICES],
    "slicing": MATRIX[::-1, 3:9:2].T.ravel() * VECTOR[-9:],
    "sums": MATRIX.sum(axis=0) * MATRIX.sum(axis=1)[1] + MATRIX.mean() + pt.std(VECTOR),
    "extrema": MATRIX.max(axis=1) * VECTOR.min() + pt.logsumexp(VECTOR),
    "boolean operators": (MATRIX > 0)
    * pt.switch(
        pt.all(MATRIX > -9) & ~pt.any(VECTOR > 9) & ((VECTOR < 0) | (VECTOR > 1)), VECTOR, SCALAR
    ),
    "boolean stack": pt.switch(
        pt.all(pt.stack([SCALAR < 9, SCALAR > -9, VECTOR[0] > 0])), VECTOR, SCALAR
    ),
    "boolean concatenation": SCALAR
    * pt.concatenate([MATRIX > 0, MATRIX[:, :5] < 0], axis=1)[::-1].T.reshape((-1, 5)),
    "boolean indexing": pt.broadcast_to((VECTOR > 0)[RANDOM_INDICES], (4, 30))[1:] * SCALAR,
    "boolean split": pt.split((VECTOR > 0).astype("int8"), [5, 15], n_splits=2)[1] * SCALAR,
    "clip": pt.clip(MATRIX, -SCALAR, 0.3),
    "clip with crossed bounds": pt.clip(MATRIX, VECTOR, -VECTOR),
    "concatenation": pt.concatenate([VECTOR**2, pt.stack([SCALAR, 2.0, VECTOR[0]]), MATRIX[0]])
    ** 2,
    "indexed updates": VECTOR[RANDOM_INDICES]
    .inc(pt.exp(VECTOR[RANDOM_INDICES]))[2:5]
    .set(SCALAR)[REPEATED_INDICES]
    .inc(SCALAR)
    ** 2,
    "matrix products": pt.tanh(MATRIX @ DATA) @ (MATRIX @ VECTOR),
    "cholesky": pt.diag(FACTOR),
    "triangular solve": pt.linalg.solve_triangular(FACTOR.T, MATRIX, lower=False),
    "cholesky solve": pt.linalg.cho_solve((FACTOR, True), VECTOR[:3]),
    "shapes": pt.zeros((MATRIX.shape[0], 1)) + VECTOR / VECTOR.shape[0],
}


def assert_matches_pytensor(graph, is_compiled=False):
    """Compare the value and the gradient of a scalar function of `graph` at random points."""
    cost = pt.cos(graph).sum()
    function = NativeFunction(INPUT_SHAPES, [cost], gradient_input_count=len(INPUT_SHAPES))
    assert function.is_compiled == is_compiled
    gradients = pt.grad(cost, list(INPUT_SHAPES), disconnected_inputs="ignore")
    reference = compile_reference(INPUT_SHAPES, [cost, *gradients])
    points = np.random.default_rng(1).normal(size=(3, function.input_size))
    np.testing.assert_allclose(function(points), reference(points), rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("name", GRAPHS)
def test_value_and_gradient_match_pytensor(name):
    assert_matches_pytensor(GRAPHS[name])


def test_long_arrays_are_interpreted_in_little_scratch_memory():
    x = np.linspace(0, 3, 600_001)
    cost = pt.sqr(pt.exp(-SCALAR * x) - x).sum()
    function = NativeFunction({SCALAR: ()}, [cost], gradient_input_count=1)
    assert not function.is_compiled
    _, _, scratch_size, _, _ = function._arrays[0]
    assert scratch_size < len(x) / 10
    decay = np.exp(-0.7 * x)
    expected = [((decay - x) ** 2).sum(), (-2 * (decay - x) * decay * x).sum()]
    np.testing.assert_allclose(function(np.array([0.7]))[0], expected, rtol=1e-11)


def test_graph_with_an_unsupported_op_is_compiled():
    assert_matches_pytensor(pt.cumsum(VECTOR), is_compiled=True)


@pytest.mark.broad
def test_environment_variable_disables_the_interpreter(monkeypatch):
    monkeypatch.setenv("BMC_PYMC_INTERPRETER", "0")
    assert_matches_pytensor(GRAPHS["clip with crossed bounds"], is_compiled=True)


def test_invalid_value_of_the_environment_variable_is_refused(monkeypatch):
    monkeypatch.setenv("BMC_PYMC_INTERPRETER", "off")
    with pytest.raises(ValueError, match=r"BMC_PYMC_INTERPRETER must be '0'.*not 'off'"):
        NativeFunction({SCALAR: ()}, [SCALAR**2])


@pytest.mark.parametrize("op_type", [*SCALAR_OPCODES, pytensor.scalar.Clip])
def test_scalar_op_matches_pytensor_at_edge_values(op_type):
    scalar_op = next(op for op in vars(pytensor.scalar).values() if type(op) is op_type)
    operand_count = 2 if scalar_op.nin == -1 else scalar_op.nin
    operands = [grid.ravel() for grid in np.meshgrid(*[EDGE_VALUES] * operand_count)]
    if op_type is pytensor.scalar.GammaLn:
        operands = [np.linspace(1e-9, 200, 144)]
    given = {pt.dvector(): operand for operand in operands}
    shapes = {variable: operand.shape for variable, operand in given.items()}
    output = Elemwise(scalar_op)(*given)
    points = np.hstack(operands)[None]
    expected = compile_reference(shapes, [output])(points)
    np.testing.assert_allclose(run_interpreter(shapes, [output], points), expected, rtol=1e-12)
    np.testing.assert_allclose(evaluate_graphs([output], given), expected, rtol=1e-12)


@pytest.mark.parametrize("last_entry", [0.0, -1.0])
def test_failed_factorization_and_singular_solve_are_nan_as_in_pytensor(last_entry):
    shapes = {MATRIX: (2, 2)}
    outputs = [
        pt.linalg.cholesky(MATRIX),
        pt.linalg.solve_triangular(MATRIX, np.ones(2), lower=True),
    ]
    points = np.array([[4.0, 0.0, 0.0, last_entry]])
    expected = compile_reference(shapes, outputs)(points)
    np.testing.assert_allclose(run_interpreter(shapes, outputs, points), expected)


def test_exp_is_accurate_to_two_ulp():
    rng = np.random.default_rng(2)
    edges = [0, -0.0, 1e-300, 699.99, 700, 709.7, 710, -700, -745, -746, np.inf, -np.inf, np.nan]
    values = np.concatenate([rng.uniform(-700, 700, 20_000), rng.normal(size=20_000), edges])
    (actual,) = NativeFunction({VECTOR: values.shape}, [pt.exp(VECTOR)], len(values))(values)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(actual, np.exp(values), rtol=2 * np.finfo(float).eps)
