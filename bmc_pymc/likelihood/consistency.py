"""Verify that an observation model's density, draws and CDF describe one distribution.

The posterior uses the density, predictions use the draws, and margins use the CDF. A disagreement
between them would give a wrong margin from a correct fit.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import stats

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.likelihood.protocol import ObservationModel, ParameterArrays, select_elements

# The total number of random readings that are tested, spread over at most `_MAX_ROW_COUNT` rows.
_DRAW_COUNT = 20_000
_MAX_ROW_COUNT = 50
# The smallest accepted p-value of the Kolmogorov-Smirnov test of the draws against the CDF. A
# correct model is practically never refused, and a CDF that is off by 0.025 is detected.
_MIN_P_VALUE = 1e-9
# A distribution that is narrower than this, relative to `eta`, is dominated by rounding.
_MIN_RELATIVE_WIDTH = 1e-8
# The step of the CDF's central difference, relative to the width of the distribution.
_RELATIVE_STEP = 1e-4
# A larger jump of the CDF between adjacent floats is the probability of a discrete value.
_MIN_JUMP = 1e-7
# The tolerance between the log density and the log of the CDF's central difference. It is far above
# the error of that difference, except at the few draws next to a kink.
_MAX_LOGP_ERROR = 0.01
# The fraction of the draws that may exceed that tolerance.
_MAX_MISMATCH_FRACTION = 0.05
# Two formulas for one CDF differ by rounding alone, which is far below this.
_MAX_CDF_ERROR = 1e-6


def require_consistent_methods(
    model: ObservationModel, eta: np.ndarray, params: ParameterArrays
) -> None:
    """Raise `ValueError` if the methods of `model` disagree at `eta` and `params`, over (row,)."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.flatnonzero(np.isfinite(eta)))[:_MAX_ROW_COUNT]
    if not len(rows):
        return
    widths = np.sqrt(model.estimate_variance(eta[rows], select_elements(params, rows)))
    is_resolved = widths > _MIN_RELATIVE_WIDTH * np.abs(eta[rows])
    if not is_resolved.any():
        return
    indices = np.resize(rows[is_resolved], _DRAW_COUNT)
    steps = _RELATIVE_STEP * np.resize(widths[is_resolved], _DRAW_COUNT)
    eta = eta[indices]
    params = select_elements(params, indices)

    y = model.draw_observations(eta, params, rng)
    cdf = model.compute_cdf(y, eta, params)
    jumps = cdf - model.compute_cdf(np.nextafter(y, -np.inf), eta, params)
    # This randomized probability integral transform is uniform for discrete readings too.
    test = stats.kstest(cdf - jumps * rng.random(_DRAW_COUNT), "uniform", method="asymp")
    if not test.pvalue > _MIN_P_VALUE:
        raise ValueError(
            f"{model.name}.draw_observations and compute_cdf describe different distributions: "
            f"the CDF of {_DRAW_COUNT:,} draws differs from compute_cdf by {test.statistic:.2g}"
        )

    graphs = (pt.constant(y), pt.constant(eta), {k: pt.constant(v) for k, v in params.items()})
    logp, total = evaluate_graphs([model.build_pointwise_logp(*graphs), model.build_logp(*graphs)])
    upper = model.compute_cdf(y + steps, eta, params)
    lower = model.compute_cdf(y - steps, eta, params)
    with np.errstate(all="ignore"):
        errors = logp - np.log(np.where(jumps > _MIN_JUMP, jumps, (upper - lower) / (2 * steps)))
    is_mismatch = ~(np.abs(errors) < _MAX_LOGP_ERROR)
    if is_mismatch.mean() > _MAX_MISMATCH_FRACTION:
        raise ValueError(
            f"{model.name}.build_pointwise_logp differs from the log density that compute_cdf "
            f"implies at {is_mismatch.mean():.0%} of the draws, by {errors[is_mismatch][0]:.2g} "
            "at the first; it must include its normalizing constant"
        )
    if model.has_logcdf:
        _require_consistent_logcdf(model, graphs, cdf, is_discrete=(jumps > _MIN_JUMP).any())
    if not np.isclose(total, logp.sum(), equal_nan=True):
        raise ValueError(
            f"{model.name}.build_logp must be the sum of build_pointwise_logp, "
            f"{logp.sum():.6g}, but is {float(total):.6g}"
        )


def _require_consistent_logcdf(
    model: ObservationModel, graphs: tuple[Any, Any, Any], cdf: np.ndarray, is_discrete: bool
) -> None:
    """Raise unless the graphs that censoring uses match `cdf`, at the arguments `graphs`."""
    logcdf, logccdf = evaluate_graphs([model.build_logcdf(*graphs), model.build_logccdf(*graphs)])
    error = np.abs([np.exp(logcdf) - cdf, np.exp(logccdf) + cdf - 1]).max()
    if not error < _MAX_CDF_ERROR:
        raise ValueError(
            f"{model.name}.build_logcdf or build_logccdf differs from compute_cdf by {error:.2g}"
        )
    if is_discrete and not model.is_discrete:
        raise ValueError(
            f"the CDF of {model.name} has jumps, so build_logcdf needs is_discrete = True"
        )
