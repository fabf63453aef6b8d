"""Compare a model with the log densities that the sampler stored in `sample_stats["lp"]`."""

import numpy as np
import xarray as xr
from pytensor.graph.basic import Variable

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.probes import (
    bind_free_variables,
    build_logp_graphs,
    evaluate_logp,
    select_spread_indices,
)

# The methods whose `lp` is the model's log density plus a constant and the log Jacobians of some
# of the variables' transforms.
_COMPARABLE_METHODS = (
    "hmc", "nuts", "dram", "gibbs", "surrogate", "independence", "tempering", "smc",
)  # fmt: skip
# Each coordinate costs two evaluations, and adds at most one coefficient to the regression.
_MAX_DIMENSION = 50
# The draws at each coordinate's minimum and maximum are compared, and this many further draws,
# which leave the regression enough degrees of freedom.
_SPREAD_PROBE_COUNT = 12
# Rounding, amplified by the inverse transform of a draw that is close to its bound.
_ABSOLUTE_TOLERANCE = 1e-3
_RELATIVE_TOLERANCE = 1e-6


def contradicts_sampler_logp(
    model: CalibrationModel, idata: xr.DataTree, *, allow_nondeterminism: bool
) -> bool:
    """Return whether `lp` shows that `idata` is not of `model`. False if it has no usable `lp`.

    A result does not record which transforms its sampler used. The difference between `lp` and
    the model's log density is therefore regressed on the log Jacobians, and must leave no residual.

    With `allow_nondeterminism`, a black box whose output does not repeat exactly is tolerated: the
    tolerance grows by the effect of its measured variation between calls.
    """
    if not _has_comparable_logp(model, idata):
        return False
    stored_logp = idata["sample_stats"]["lp"].transpose("chain", "draw").values.ravel()
    draws = {}
    for rv in model.free_RVs:
        array = idata["posterior"][rv.name].transpose("chain", "draw", ...).values
        draws[rv.name] = array.reshape(len(stored_logp), *array.shape[2:])
    points = np.hstack([array.reshape(len(stored_logp), -1) for array in draws.values()])
    if points.shape[1] > _MAX_DIMENSION:
        return False
    spread_indices = select_spread_indices(points[:, 0], _SPREAD_PROBE_COUNT)
    logp_graphs = build_logp_graphs(model)
    jacobian_graphs = _build_jacobian_graphs(model)
    differences = []
    regressors = []
    solver_errors = [0.0]
    for index in {*points.argmin(axis=0), *points.argmax(axis=0), *spread_indices}:
        bindings = bind_free_variables(model, {name: array[index] for name, array in draws.items()})
        regressor_row = np.concatenate(
            [[1.0], *map(np.ravel, evaluate_graphs(jacobian_graphs, bindings))]
        )
        if not np.isfinite([stored_logp[index], *regressor_row]).all():
            continue
        logp, solver_error = evaluate_logp(
            logp_graphs, bindings, allow_nondeterminism=allow_nondeterminism
        )
        differences.append(stored_logp[index] - logp.sum())
        regressors.append(regressor_row)
        solver_errors.append(solver_error.sum())
    if not np.isfinite(differences).all():
        return True
    if not differences:
        return False
    coefficients = np.linalg.lstsq(regressors, differences)[0]
    residuals = differences - np.array(regressors) @ coefficients
    rounding_error = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * np.median(np.abs(stored_logp))
    return bool(np.abs(residuals).max() > rounding_error + max(solver_errors))


def _has_comparable_logp(model: CalibrationModel, idata: xr.DataTree) -> bool:
    """Return whether `idata` has an `lp` for each draw that can be recomputed from `model`."""
    # Aleatory values and horseshoe priors are sampled in coordinates that depend on a
    # linearization of the model. It is not stored, so their part of `lp` cannot be recomputed.
    if model.problem.free_aleatory_names or model.graphs.shrinkages:
        return False
    posterior = idata["posterior"]
    if (
        posterior.attrs.get("method") not in _COMPARABLE_METHODS
        or "sample_stats" not in idata.children
    ):
        return False
    stats = idata["sample_stats"]
    return (
        "lp" in stats
        and all(rv.name in posterior for rv in model.free_RVs)
        and all(np.array_equal(stats[dim], posterior[dim]) for dim in ("chain", "draw"))
    )


def _build_jacobian_graphs(model: CalibrationModel) -> list[Variable]:
    """Return the log Jacobian of each free variable's transform, as a graph of that variable."""
    graphs = []
    for rv in model.free_RVs:
        if (transform := model.rvs_to_transforms[rv]) is not None:
            unconstrained = transform.forward(rv, *rv.owner.inputs)
            graphs.append(transform.log_jac_det(unconstrained, *rv.owner.inputs))
    return graphs
