"""Graphs with `ifelse`, named dimensions, sparse matrices or Ops without Python code all run."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse
from pytensor import ifelse
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_funcify, numba_njit
from pytensor.xtensor import as_xtensor, xtensor

import bmc_pymc as bmc
from bmc_pymc.backend.batched import BatchedFunction
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.native import NativeFunction
from bmc_pymc.backend.rewritten_values import evaluate_as_sampled

# The data are synthetic.
X = np.linspace(0.1, 1, 8)
NOISE_SD = 0.2
Y = 1.5 * X + np.random.default_rng(0).normal(0, NOISE_SD, len(X))
DESIGN = np.column_stack([X * (X < 0.5), X * (X > 0.5)])


class NumbaOnlyOp(Op):
    itypes = otypes = (pt.dscalar,)

    def perform(self, node, inputs, output_storage):
        raise NotImplementedError


@numba_funcify.register(NumbaOnlyOp)
def convert_numba_only_op(op, **kwargs):
    return numba_njit(lambda value: np.asarray(value + 1))


def sample_model(model):
    return bmc.sample(model, chains=2, cores=1, random_seed=1, progressbar=False)


def assert_matches_conjugate_posterior(draws, design):
    """Compare with the exact posterior of linear regression with standard normal priors."""
    covariance = np.linalg.inv(np.eye(design.shape[1]) + design.T @ design / NOISE_SD**2)
    mean = covariance @ design.T @ Y / NOISE_SD**2
    standardized_draws = (draws.values.reshape(-1, len(mean)) - mean) / np.sqrt(np.diag(covariance))
    # Four standard errors at the effective sample size of 400 that `sample` guarantees.
    np.testing.assert_allclose(standardized_draws.mean(axis=0), 0, atol=0.2)
    np.testing.assert_allclose(standardized_draws.std(axis=0), 1, atol=0.15)


def test_unselected_branch_of_ifelse_is_not_evaluated():
    index = pt.lscalar()
    values = pt.constant(X)
    graph = ifelse(index < len(X), values[index], np.float64(-1))
    assert evaluate_graphs([graph], {index: np.array(99)}) == [-1]
    (results,) = BatchedFunction([index], [graph])(np.array([2, 99]))
    np.testing.assert_array_equal(results, [X[2], -1])


def test_batched_ifelse_selects_a_branch_for_each_row():
    scalar = pt.dscalar()
    graphs = ifelse(scalar > 0, [scalar * X, scalar], [pt.exp(scalar * X), -scalar])
    vectors, magnitudes = BatchedFunction([scalar], graphs)(np.array([2.0, -3.0]))
    np.testing.assert_allclose(vectors, [2 * X, np.exp(-3 * X)])
    np.testing.assert_array_equal(magnitudes, [2, 3])


def test_long_chain_of_ifelse_does_not_recurse():
    start = pt.dscalar()
    total = start
    for _ in range(1_100):
        total = ifelse(start, total, start)
    assert evaluate_graphs([total], {start: np.array(2.0)}) == [2]


@pytest.mark.parametrize("interpreter_setting", ["1", pytest.param("0", marks=pytest.mark.broad)])
def test_ifelse_on_data_skips_the_invalid_branch(interpreter_setting, monkeypatch):
    monkeypatch.setenv("BMC_PYMC_INTERPRETER", interpreter_setting)
    scalar = pt.dscalar()
    index = pytensor.shared(np.array(0))
    graph = ifelse(index < len(X), scalar * pytensor.shared(X)[index], scalar**2)
    for index_value, expected in [(2, 3 * X[2]), (99, 9)]:
        index.set_value(np.array(index_value))
        function = NativeFunction({scalar: ()}, [graph])
        assert function.is_compiled == (interpreter_setting == "0")
        np.testing.assert_allclose(function(np.array([3.0]))[0], expected)


def test_named_dimensions_are_aligned_by_name():
    matrix = xtensor(dims=("row", "column"), dtype="float64")
    weights = np.array([1.0, 10.0])
    graph = (matrix * as_xtensor(weights, dims=("row",))).isel(column=slice(1, None)).sum("row")
    value = np.arange(6.0).reshape(2, 3)
    expected = weights @ value[:, 1:]
    np.testing.assert_allclose(evaluate_graphs([graph], {matrix: value})[0], expected)
    np.testing.assert_allclose(BatchedFunction([matrix], [graph])(value[None])[0][0], expected)
    np.testing.assert_allclose(NativeFunction({matrix: (2, 3)}, [graph], 2)(value)[0], expected)


@pytest.mark.broad
def test_shared_sparse_matrix_is_data():
    vector = pt.dvector()
    matrix = pytensor.shared(scipy.sparse.csc_matrix(DESIGN))
    cost = pytensor.sparse.structured_dot(matrix, vector[:, None]).sum()
    for design in (DESIGN, 2 * DESIGN[:-1]):
        matrix.set_value(scipy.sparse.csc_matrix(design))
        (actual,) = NativeFunction({vector: (2,)}, [cost], gradient_input_count=1)(np.ones(2))
        np.testing.assert_allclose(actual, [design.sum(), *design.sum(axis=0)])


def test_op_without_a_python_implementation_is_compiled():
    scalar = pt.dscalar()
    assert evaluate_graphs([2 * NumbaOnlyOp()(scalar)], {scalar: np.array(1.0)}) == [4]


@pytest.mark.parametrize(
    ("build_graph", "expected"),
    [
        (lambda k: k**0.5 * k**0.5, [-4, 4]),
        (lambda k: k + 0 * pt.log(k), [-4, 4]),
        (pt.sqrt, [np.nan, 2]),
        (lambda k: pt.switch(pt.eq(pt.sqrt(k), pt.sqrt(k)), k, 0), [-4, 4]),
    ],
)
def test_evaluate_as_sampled_treats_nan_as_the_native_function_does(build_graph, expected):
    vector = pt.dvector()
    values = np.array([-4.0, 4.0])
    graph = build_graph(vector)
    np.testing.assert_allclose(NativeFunction({vector: (2,)}, [graph], 2)(values)[0], expected)
    np.testing.assert_allclose(evaluate_as_sampled(graph, {vector: values}), expected)


def test_model_with_ifelse_on_data_and_in_a_deterministic_samples():
    with pm.Model() as model:
        slope = pm.Normal("slope")
        is_linear = pm.Data("is_linear", 1)
        pm.Normal("y", ifelse(is_linear, slope * X, slope * X**2), NOISE_SD, observed=Y)
        pm.Deterministic("excess", ifelse(slope > 1.5, slope - 1.5, np.float64(0)))
    posterior = sample_model(model).posterior
    assert_matches_conjugate_posterior(posterior["slope"], X[:, None])
    np.testing.assert_allclose(posterior["excess"], np.maximum(posterior["slope"] - 1.5, 0))


@pytest.mark.broad
def test_simulator_with_ifelse_samples():
    def simulate(x, slope):
        return ifelse(pt.gt(slope, 0), pt.mul(slope, x), pt.mul(slope, x**2))

    model = bmc.calibration_model(
        simulate, {"x": X, "y": Y}, observed="y", params={"slope": pm.Normal.dist()}, noise=NOISE_SD
    )
    assert not model.problem.simulator.is_black_box
    # The posterior mass of a negative slope is below 1e-20.
    assert_matches_conjugate_posterior(sample_model(model).posterior["slope"], X[:, None])


def test_model_with_named_dimensions_samples():
    with pm.Model(coords={"row": range(len(X)), "term": ["low", "high"]}) as model:
        design = pmd.Data("design", DESIGN, dims=("row", "term"))
        slopes = pmd.Normal("slopes", dims="term")
        mean = pmd.Deterministic("mean", (design * slopes).sum("term"))
        pmd.Normal("y", mean, NOISE_SD, observed=pmd.as_xtensor(Y, dims=("row",)))
    result = sample_model(model)
    posterior = result.posterior
    assert_matches_conjugate_posterior(posterior["slopes"], DESIGN)
    assert posterior["term"].values.tolist() == ["low", "high"]
    assert posterior["mean"].dims == ("chain", "draw", "row")
    np.testing.assert_allclose(posterior["mean"], posterior["slopes"].values @ DESIGN.T)
    np.testing.assert_array_equal(result.observed_data["y"], Y)


@pytest.mark.broad
def test_model_with_a_sparse_product_samples():
    with pm.Model() as model:
        slopes = pm.Normal("slopes", shape=2)
        design = pytensor.sparse.as_sparse_variable(scipy.sparse.csr_matrix(DESIGN))
        product = pytensor.sparse.structured_dot(design, slopes[:, None])
        pm.Normal("y", pm.Deterministic("mean", product[:, 0]), NOISE_SD, observed=Y)
    posterior = sample_model(model).posterior
    assert_matches_conjugate_posterior(posterior["slopes"], DESIGN)
    np.testing.assert_allclose(posterior["mean"], posterior["slopes"].values @ DESIGN.T)


@pytest.mark.broad
def test_named_dimensions_with_transformed_and_improper_priors_sample():
    with pm.Model(coords={"row": range(len(X)), "group": list("abc")}) as model:
        scale = pmd.LogNormal("scale", 0, 0.2)
        pmd.Normal("offsets", 0, scale, dims="group")
        pmd.ZeroSumNormal("contrasts", core_dims="group", dims="group")
        level = pmd.Flat("level")
        pmd.Normal("y", level, 1, observed=pmd.as_xtensor(Y, dims=("row",)), dims="row")
    posterior = sample_model(model).posterior
    # Each tolerance is four standard errors at an effective sample size of 400.
    assert abs(np.log(posterior["scale"]).mean()) < 0.04
    assert abs(posterior["level"].mean() - Y.mean()) < 0.2 / np.sqrt(len(Y))
    np.testing.assert_allclose(posterior["contrasts"].sum("group"), 0, atol=1e-12)
