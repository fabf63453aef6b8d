"""Values and gradients of seeded random graphs agree with `pytensor.function`."""

import operator

import numpy as np
import pytensor.tensor as pt
import pytest
from backend.graph_functions import compile_reference, flatten_outputs, run_interpreter, split_point
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.mode import Mode
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.db import RewriteDatabaseQuery

from bmc_pymc.backend.batched import BatchedFunction
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.interpreter import tiling
from bmc_pymc.backend.native import NativeFunction

ROW_COUNT = 3
# Long enough for the SIMD `exp` and for the instructions on runs of equal indices.
COLUMN_COUNT = 10
SHAPE = (ROW_COUNT, COLUMN_COUNT)
OPERATION_COUNT = 7
POINT_COUNT = 12
SPECIAL_VALUES = [np.nan, np.inf, -np.inf, 0.0, 1.0]
# The back end and PyTensor round differently, and a chain of operations amplifies the difference.
TOLERANCES = {"rtol": 1e-7, "atol": 1e-9}
REWRITING_MODE = Mode(
    "py", RewriteDatabaseQuery(["canonicalize", "stabilize", "specialize"], exclude=["BlasOpt"])
)
UNARY_NAMES = (
    "abs arccos arcsin arcsinh arctan ceil cos cosh erf erfc exp expm1 floor log log10 log1mexp "
    "log1p log2 neg reciprocal sigmoid sign sin sinh softplus sqr sqrt tan tanh"
)
UNARY_FUNCTIONS = [getattr(pt, name) for name in UNARY_NAMES.split()]
BINARY_FUNCTIONS = [pt.add, pt.sub, pt.mul, pt.true_div, pt.pow, pt.maximum, pt.minimum, pt.arctan2]
COMPARISONS = [pt.lt, pt.le, pt.gt, pt.ge, pt.eq, pt.neq]


def choose_item(rng, items):
    return items[rng.integers(len(items))]


def apply_random_operation(rng, first, second, third):
    """Return a random operation on matrices of `SHAPE`, which has that shape too."""
    columns = rng.integers(COLUMN_COUNT, size=COLUMN_COUNT)
    boundary = int(rng.integers(1, COLUMN_COUNT))
    axis = choose_item(rng, [0, 1, None])
    unary = choose_item(rng, UNARY_FUNCTIONS)
    binary = choose_item(rng, BINARY_FUNCTIONS)
    reduction = choose_item(rng, [pt.sum, pt.mean, pt.max, pt.min])
    comparison = choose_item(rng, COMPARISONS)(first, second)
    predicate = choose_item(rng, [pt.isnan, pt.isinf, lambda values: values > 0])(third)
    condition = choose_item(rng, [operator.and_, operator.or_])(comparison, ~predicate)
    operations = [
        lambda: unary(first),
        lambda: binary(first, unary(second)),
        lambda: binary(first, rng.normal(size=COLUMN_COUNT)),
        lambda: binary(first, reduction(second, axis=axis, keepdims=True)),
        lambda: pt.switch(condition, first, third),
        lambda: pt.switch(pt.any(condition, axis=0), first, second),
        lambda: pt.clip(first, second, third),
        lambda: first[::-1, columns],
        lambda: first.T.reshape(SHAPE),
        lambda: first[:, columns].inc(second),
        lambda: first[:, :boundary].set(second[:, -boundary:]),
        lambda: pt.concatenate([first[:, boundary:], second[:, :boundary]], axis=1),
        lambda: (first @ second.T) @ third / COLUMN_COUNT,
    ]
    return choose_item(rng, operations)()


def generate_graph(rng):
    """Return the shapes of the inputs, and outputs: a cost, a matrix and the cost's gradients."""
    shapes = [SHAPE, (COLUMN_COUNT,), ()]
    input_shapes = {pt.tensor(dtype="float64", shape=shape): shape for shape in shapes}
    matrices = [pt.broadcast_to(variable, SHAPE) for variable in input_shapes]
    for _ in range(OPERATION_COUNT):
        operands = [matrices[-1], choose_item(rng, matrices), choose_item(rng, matrices)]
        matrices.append(apply_random_operation(rng, *operands))
    cost = (matrices[-1] * rng.normal(size=SHAPE)).sum()
    gradients = pt.grad(cost, list(input_shapes), disconnected_inputs="ignore")
    return input_shapes, [cost, matrices[-1], *gradients]


def draw_points(rng, special_fraction):
    """Return rows of inputs. Half lie in (0, 1), where nearly every operation is defined.

    Each element is replaced by one of `SPECIAL_VALUES` with the probability `special_fraction`.
    """
    size = (POINT_COUNT, ROW_COUNT * COLUMN_COUNT + COLUMN_COUNT + 1)
    points = rng.normal(size=size)
    points[::2] = rng.uniform(0.1, 0.9, size)[::2]
    is_special = rng.random(size) < special_fraction
    return np.where(is_special, rng.choice(SPECIAL_VALUES, size), points)


def mark_seeds(fast_count, total_count):
    """Return the seeds below `total_count`, marked `broad` from `fast_count` on."""
    broad_seeds = [
        pytest.param(seed, marks=pytest.mark.broad) for seed in range(fast_count, total_count)
    ]
    return [*range(fast_count), *broad_seeds]


@pytest.mark.parametrize("seed", mark_seeds(20, 200))
def test_interpreter_and_evaluator_match_pytensor_including_nan_and_infinity(seed):
    rng = np.random.default_rng(seed)
    input_shapes, outputs = generate_graph(rng)
    points = np.vstack([draw_points(rng, fraction) for fraction in (0.0, 0.05)])
    expected = compile_reference(input_shapes, outputs)(points)
    interpreted = run_interpreter(input_shapes, outputs, points)
    np.testing.assert_allclose(interpreted, expected, **TOLERANCES)

    arrays_by_point = [split_point(input_shapes, point) for point in points]
    last_inputs = dict(zip(input_shapes, arrays_by_point[-1], strict=True))
    evaluated = flatten_outputs(evaluate_graphs(outputs, last_inputs))
    np.testing.assert_allclose(evaluated, expected[-1], **TOLERANCES)

    batches = map(np.array, zip(*arrays_by_point, strict=True))
    (costs,) = BatchedFunction(list(input_shapes), outputs[:1])(*batches)
    np.testing.assert_allclose(costs, expected[:, 0], **TOLERANCES)


@pytest.mark.parametrize("seed", mark_seeds(10, 100))
def test_tiling_changes_no_result(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    input_shapes, outputs = generate_graph(rng)
    points = draw_points(rng, 0.0)
    expected = run_interpreter(input_shapes, outputs, points)
    # Both the rows and the matrices are tiled, and their last tiles are partial.
    monkeypatch.setattr(tiling, "_TILE_LENGTH", 4)
    monkeypatch.setattr(tiling, "_MIN_TILED_LENGTH", COLUMN_COUNT)
    tiled = run_interpreter(input_shapes, outputs, points)
    np.testing.assert_allclose(tiled, expected, **TOLERANCES)


@pytest.mark.parametrize("seed", mark_seeds(3, 30))
def test_native_function_matches_pytensor_with_the_rewrites_of_pymc(seed):
    rng = np.random.default_rng(seed)
    input_shapes, (cost, *_) = generate_graph(rng)
    points = np.vstack([draw_points(rng, fraction) for fraction in (0.0, 0.05)])
    function = NativeFunction(input_shapes, [cost], gradient_input_count=len(input_shapes))
    assert not function.is_compiled
    stabilized_cost = rewrite_pregrad(clone_replace(cost))
    gradients = pt.grad(stabilized_cost, list(input_shapes), disconnected_inputs="ignore")
    reference = compile_reference(input_shapes, [stabilized_cost, *gradients], REWRITING_MODE)
    np.testing.assert_allclose(function(points), reference(points), **TOLERANCES)
