"""Measure how much the tolerances of `solve_ode` change the log likelihood at posterior draws."""

from dataclasses import dataclass

import numpy as np
import xarray as xr
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.inference.results import THINNED_GROUP
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.probes import bind_free_variables, build_logp_graphs
from bmc_pymc.simulators.black_box import BlackBoxOp
from bmc_pymc.simulators.ode.op import find_solves
from bmc_pymc.simulators.ode.refinement import REFINEMENT_FACTOR, refine_solves

# The limit on the sd, over the posterior, of the solver's error in the log likelihood. A smaller
# error moves no posterior mean by more than this many posterior sds.
MAX_ERROR_SD = 0.1
# The limit on the mean of that error. A constant error does not change the posterior, but it enters
# `compare` and shows that predictions are inaccurate. Differences below 1 do not separate models.
MAX_MEAN_ERROR = 1.0
# The number of posterior draws at which the error is measured, which gives its sd to 20%. Each draw
# costs a black box two calls for each experiment.
_DRAW_COUNT = 12


@dataclass(frozen=True)
class OdeError:
    """The mean and the sd, over posterior draws, of the solver's error in the log likelihood."""

    mean: float
    sd: float

    @property
    def is_negligible(self) -> bool:
        return self.sd <= MAX_ERROR_SD and abs(self.mean) <= MAX_MEAN_ERROR

    @property
    def description(self) -> str:
        refinement = f"With rtol and atol of solve_ode {1 / REFINEMENT_FACTOR:,.0f} times smaller"
        if not np.isfinite(self.mean):
            return f"{refinement}, the log likelihood is not finite at some posterior draws."
        return (
            f"{refinement} and shorter steps, the log likelihood at posterior draws changes by "
            f"{-self.mean:.2g} on average (limit {MAX_MEAN_ERROR:g}), with an sd of {self.sd:.2g} "
            f"(limit {MAX_ERROR_SD:g})."
        )

    @property
    def remedy(self) -> str:
        return (
            "The solver's error may bias this fit. Lower rtol, and lower atol to a millionth of "
            "the smallest state that matters. If rhs has a short smooth pulse, add a jump of zero "
            "at its peak. Then sample again."
        )


def measure_ode_error(model: CalibrationModel, idata: xr.DataTree) -> OdeError | None:
    """Return the error, or None if the model solves no ODE or `idata` lacks a free variable."""
    simulator = model.problem.simulator
    if not any(function.solves_ode for function in simulator.call_plan.functions):
        return None
    posterior = idata["posterior"].to_dataset()
    if THINNED_GROUP in idata.children:
        thinned = idata[THINNED_GROUP].to_dataset()
        posterior = posterior.merge(thinned, join="inner", compat="override")
    if any(rv.name not in posterior for rv in model.free_RVs):
        return None
    draws = {rv.name: np.concatenate(posterior[rv.name].values) for rv in model.free_RVs}
    draw_count = posterior.sizes["chain"] * posterior.sizes["draw"]
    logp, _ = build_logp_graphs(model)
    call_nodes = [node for node in toposort([logp]) if isinstance(node.op, BlackBoxOp)]
    if not draw_count or not (call_nodes or find_solves([logp])):
        return None

    def compute_logp(bindings: dict[Variable, np.ndarray]) -> float:
        outputs = {node.outputs[0]: _call_black_box(node, bindings) for node in call_nodes}
        return float(evaluate_graphs([logp], bindings | outputs)[0])

    errors = []
    for index in np.unique(np.linspace(0, draw_count - 1, _DRAW_COUNT).astype(int)):
        bindings = bind_free_variables(model, {name: array[index] for name, array in draws.items()})
        with refine_solves():
            refined_logp = compute_logp(bindings)
        errors.append(compute_logp(bindings) - refined_logp)
    with np.errstate(invalid="ignore"):
        return OdeError(float(np.mean(errors)), float(np.std(errors)))


def _call_black_box(node: Apply, bindings: dict[Variable, np.ndarray]) -> np.ndarray:
    """Return a black box's output from calls in this process, which bypass its cache."""
    op: BlackBoxOp = node.op
    inputs = evaluate_graphs(node.inputs, bindings)
    runner = op.get_runner(*inputs[: op.data_input_count])
    params = dict(zip(op.parameter_names, inputs[op.data_input_count :], strict=True))
    outputs = np.empty(sum(len(call_group.rows) for call_group in runner.call_groups))
    for call_group in runner.call_groups:
        outputs[call_group.rows] = call_group.compute_output(params)
    return outputs
