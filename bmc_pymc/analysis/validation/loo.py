"""Leave-one-out cross-validation (LOO) of a model's fitted readings."""

import arviz as az
import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from bmc_pymc.analysis.draws import select_draws
from bmc_pymc.analysis.validation.psis import PointwiseLoo, compute_pointwise_loo
from bmc_pymc.backend.batched import BatchedFunction, iterate_chunks
from bmc_pymc.backend.native import NativeFunction
from bmc_pymc.inference.surrogate.result import get_surrogate_model
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.latent_values import estimate_values_per_row

# The maximum number of posterior draws that LOO uses, which is all of a default run of `sample`.
_MAX_LOO_DRAW_COUNT = 4_000
# The maximum number of draws if the simulator is expensive.
_MAX_EXPENSIVE_LOO_DRAW_COUNT = 1_000
# `_MAX_LOO_VALUE_COUNT` never reduces the draws below this number.
_MIN_LOO_DRAW_COUNT = 400
# The limit on draws × readings, which bounds the memory of the log likelihoods.
_MAX_LOO_VALUE_COUNT = 80_000_000
# From this many log likelihoods, a `NativeFunction` saves more time than it takes to build.
_MIN_NATIVE_VALUE_COUNT = 10_000_000


def compute_loo(model: CalibrationModel, idata: xr.DataTree) -> PointwiseLoo:
    """Return the pointwise LOO, from the density of each reading given all other readings."""
    model = get_surrogate_model(model, idata)
    problem = model.problem
    row_count = len(problem.table)
    is_expensive = problem.simulator.capabilities.is_expensive
    max_draw_count = _MAX_EXPENSIVE_LOO_DRAW_COUNT if is_expensive else _MAX_LOO_DRAW_COUNT
    draw_count = int(
        np.clip(_MAX_LOO_VALUE_COUNT // row_count, _MIN_LOO_DRAW_COUNT, max_draw_count)
    )
    draws = select_draws(model, idata, draw_count)
    free_rvs = [rv for rv in model.free_RVs if rv.name in model.declared_names]
    if missing := [rv.name for rv in free_rvs if rv.name not in draws.values]:
        raise ValueError(f"LOO needs each experiment's {missing[0]!r}; list it in var_names")

    log_likelihood = _evaluate_log_likelihood(model, {rv: draws.values[rv.name] for rv in free_rvs})

    posterior = idata["posterior"].to_dataset().sel(chain=draws.chain, draw=draws.draw)
    unshared_names = [*problem.roles.per_unit_names, *problem.roles.score_names]
    shared_names = [rv.name for rv in free_rvs if rv.name not in unshared_names]
    relative_ess = _compute_relative_ess(posterior[shared_names or [free_rvs[0].name]])
    return compute_pointwise_loo(log_likelihood, relative_ess)


def _evaluate_log_likelihood(
    model: CalibrationModel, draws: dict[Variable, np.ndarray]
) -> np.ndarray:
    """Return each reading's log density given all other readings, over (draw, reading)."""
    problem = model.problem
    row_count = len(problem.table)
    draw_count = len(next(iter(draws.values())))
    logp = model.graphs.reading_distribution.build_leave_one_out_logp(model.graphs.y)
    is_large = draw_count * row_count >= _MIN_NATIVE_VALUE_COUNT
    if is_large and not problem.simulator.capabilities.is_expensive:
        shapes = {rv: values.shape[1:] for rv, values in draws.items()}
        flat_draws = np.hstack([values.reshape(draw_count, -1) for values in draws.values()])
        return NativeFunction(shapes, [logp], row_count)(flat_draws)
    compute_logp = BatchedFunction(list(draws), [logp])
    log_likelihood = np.empty((draw_count, row_count))
    for chunk in iterate_chunks(draw_count, row_count * estimate_values_per_row(problem)):
        (log_likelihood[chunk],) = compute_logp(*(values[chunk] for values in draws.values()))
    return log_likelihood


def _compute_relative_ess(posterior: xr.Dataset) -> float:
    """Return the mean effective sample size per draw, or 1 for one chain, as `arviz.loo` does."""
    chain_count = posterior.sizes["chain"]
    if chain_count == 1:
        return 1.0
    ess = az.ess(posterior, method="mean")
    mean_ess = np.concatenate([array.values.ravel() for array in ess.values()]).mean()
    return float(mean_ess / (chain_count * posterior.sizes["draw"]))
