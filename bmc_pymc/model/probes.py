"""Choose the points at which a stored model is compared with the current one, and compare them.

Two evaluations of one model can differ by rounding, and by the error of a black box's solver.
A solver's error is accepted if it is too small to change the posterior, or if repeated calls
show that the solver varies that much. That variation between calls is called jitter.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.core.repeatability import REPEAT_TOLERANCE, estimate_jitter
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.simulators.black_box import BlackBoxOp, CallGroup

# A change of this size in the log density, or in the norm of the residuals in units of the noise,
# moves a posterior by about this many standard deviations. That is within its Monte Carlo error.
NEGLIGIBLE_CHANGE = 0.05
# Tolerances on a log density, for rounding differences between machines and compiler flags.
_RELATIVE_TOLERANCE = 1e-6
_ABSOLUTE_TOLERANCE = 1e-4
# `estimate_solver_error` takes the largest effect of this many random perturbations of the
# outputs. It is improbable that all of them have an unusually small effect.
_PERTURBATION_COUNT = 8


def select_spread_indices(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of `count` evenly spaced quantiles of `values`, without the extremes."""
    ranks = (np.arange(count) + 0.5) / count * len(values)
    return np.argsort(values)[ranks.astype(int)]


def log_densities_match(
    stored: ArrayLike, current: ArrayLike, solver_error: ArrayLike = 0.0
) -> np.ndarray:
    """Compare elementwise, within rounding plus the result of `estimate_solver_error`."""
    tolerance = _ABSOLUTE_TOLERANCE + np.asarray(solver_error)
    return np.isclose(current, stored, _RELATIVE_TOLERANCE, tolerance, equal_nan=True)


def estimate_solver_error(
    compute_logp: Callable[[np.ndarray], np.ndarray],
    outputs: np.ndarray,
    output_error: np.ndarray | None = None,
) -> np.ndarray:
    """Return how much `compute_logp(outputs)` changes if each output is off by `output_error`.

    The default `output_error` is the sixth significant digit of each output.
    """
    if output_error is None:
        output_error = REPEAT_TOLERANCE * np.where(np.isfinite(outputs), outputs, 0.0)
    rng = np.random.default_rng(0)
    reference_logp = compute_logp(outputs)
    error = np.zeros_like(reference_logp)
    for _ in range(_PERTURBATION_COUNT):
        perturbed_outputs = outputs + output_error * rng.standard_normal(outputs.shape)
        with np.errstate(invalid="ignore"):
            change = np.abs(compute_logp(perturbed_outputs) - reference_logp)
        error = np.maximum(error, np.where(np.isfinite(change), change, 0.0))
    return error


def measure_jitter(
    call_groups: Sequence[CallGroup], params: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Return a bound on each row's variation between calls at `params`, bypassing the cache."""
    row_count = sum(len(call_group.rows) for call_group in call_groups)

    def run_simulator() -> np.ndarray:
        outputs = np.empty(row_count)
        for call_group in call_groups:
            outputs[call_group.rows] = call_group.compute_output(params)
        return outputs

    return estimate_jitter(run_simulator)


def bind_free_variables(
    model: CalibrationModel, values: Mapping[str, ArrayLike]
) -> dict[Variable, np.ndarray]:
    """Map each free variable to its entry in `values`. One aleatory value serves all units."""
    bindings = {}
    for rv in model.free_RVs:
        bindings[rv] = np.asarray(values[rv.name], dtype=rv.dtype)
        if rv.name in model.problem.free_aleatory_names:
            shape = [len(model.coords[dim]) for dim in model.named_vars_to_dims.get(rv.name, ())]
            bindings[rv] = np.broadcast_to(bindings[rv], shape)
    return bindings


def build_logp_graphs(model: CalibrationModel) -> list[Variable]:
    """Return the log density of the readings and that of all other terms, from the free RVs."""
    prior_logps = []
    for term in model.prior_terms:
        if term in model.potentials:
            prior_logps.append(term)
        else:
            value = model.rvs_to_values[term] if term in model.observed_RVs else term
            prior_logps.append(pm.logp(term, value, warn_rvs=False))
    return [
        model.graphs.reading_distribution.build_logp(model.graphs.y),
        sum(logp.sum() for logp in prior_logps),
    ]


def evaluate_logp(
    graphs: list[Variable], bindings: dict[Variable, np.ndarray], *, allow_nondeterminism: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scalar `graphs` at a posterior draw, and the solver error to accept in each.

    `bindings` holds the draw. With `allow_nondeterminism`, a black box whose output does not repeat
    exactly is tolerated: it is called several more times, and the effect of the variation between
    those calls is added to the solver error.
    """
    nodes = toposort(graphs, blockers=list(bindings))
    call_nodes = [node for node in nodes if isinstance(node.op, BlackBoxOp)]
    if not call_nodes:
        return np.array(evaluate_graphs(graphs, bindings)), np.zeros(len(graphs))
    output_variables = [node.outputs[0] for node in call_nodes]

    def compute_logp(outputs: np.ndarray) -> np.ndarray:
        output_bindings = dict(zip(output_variables, outputs, strict=True))
        return np.array(evaluate_graphs(graphs, bindings | output_bindings))

    outputs = np.array(evaluate_graphs(output_variables, bindings))
    solver_error = np.minimum(estimate_solver_error(compute_logp, outputs), NEGLIGIBLE_CHANGE)
    if allow_nondeterminism:
        jitter = np.array([_measure_node_jitter(node, bindings) for node in call_nodes])
        solver_error += estimate_solver_error(compute_logp, outputs, jitter)
    return compute_logp(outputs), solver_error


def _measure_node_jitter(node: Apply, bindings: dict[Variable, np.ndarray]) -> np.ndarray:
    op: BlackBoxOp = node.op
    inputs = evaluate_graphs(node.inputs, bindings)
    runner = op.get_runner(*inputs[: op.data_input_count])
    params = dict(zip(op.parameter_names, inputs[op.data_input_count :], strict=True))
    return measure_jitter(runner.call_groups, params)
