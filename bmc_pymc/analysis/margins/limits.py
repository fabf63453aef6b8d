"""Tolerance limits, and the split of a variance into its aleatory and epistemic parts.

The inner error is the Monte Carlo error of an aleatory statistic, given one epistemic draw. A
statistic is resolved if that error is small enough.

The aleatory distribution at one epistemic draw is a `Mixture`, which has one component for each
sampled set of aleatory values. A component is unknown if its run failed or was extrapolated by an
emulator. A plain sample or estimate comes from ordinary Monte Carlo, without importance sampling.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, overload

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy.special import ndtri

from bmc_pymc.analysis.margins.aleatory_sample import Mixture
from bmc_pymc.analysis.margins.draw_estimates import DrawEstimates
from bmc_pymc.analysis.margins.family_caveat import report_family_caveat
from bmc_pymc.analysis.margins.mixture_quantile import (
    solve_mixture_quantiles,
    summarize_finite_mixtures,
)
from bmc_pymc.analysis.margins.monte_carlo_error import compute_quantile_errors
from bmc_pymc.analysis.margins.quantity import (
    MAX_RELATIVE_INNER_ERROR,
    Estimate,
    Quantity,
    Result,
    require_probability,
)
from bmc_pymc.analysis.margins.rare_events.events import Events
from bmc_pymc.analysis.margins.rare_events.fallback import RareEventFallback
from bmc_pymc.analysis.margins.wilks import compute_wilks_limit

# The inner error is compared with the epistemic sd, or with this fraction of the aleatory sd if
# that is larger. Without a floor, a negligible epistemic sd would need an unbounded sample.
_MIN_SD_RATIO = 0.02
# The inner error is estimated from the two halves of a sample. For a quantile, that estimate is
# unreliable with fewer components beyond the quantile.
_MIN_TAIL_COMPONENT_COUNT = 10
# The relative Monte Carlo error allowed in the aleatory variance.
_MAX_VARIANCE_ERROR = 0.01
# The limit on the fraction of extrapolated runs that `variance_split` may omit. This fraction of a
# normal distribution, taken from its tails, holds about 1% of its variance.
_MAX_EXTRAPOLATED_FRACTION = 0.001
# Replaces an sd of zero, by which the quantile solver would divide.
_MIN_SD = 1e-300

type Side = Literal["upper", "lower"]


def _interpolate_order_statistics(values: np.ndarray, rank: float, axis: int) -> np.ndarray:
    """Return the value at a fractional, zero-based `rank`. Next to an infinity it rounds up."""
    rank = float(np.clip(round(rank, 9), 0, values.shape[axis] - 1))
    indices = [math.floor(rank), math.ceil(rank)]
    neighbors = np.partition(values, indices, axis).take(indices, axis)
    lower, upper = np.moveaxis(neighbors, axis, 0)
    with np.errstate(invalid="ignore"):
        interpolated = lower + (rank - indices[0]) * (upper - lower)
    return np.where(np.isfinite(interpolated), interpolated, upper)


def _compute_quantiles(mean: np.ndarray, sd: np.ndarray, level: float) -> np.ndarray:
    """Return each mixture's quantile, over (draw, output). A mean may be infinite, but not NaN."""
    draw_count, component_count, _ = mean.shape
    if component_count == 1:
        return (mean + ndtri(level) * sd)[:, 0]
    if not sd.any():
        return _interpolate_order_statistics(mean, level * component_count - 0.5, axis=1)
    mean = _flatten_mixtures(mean)
    sd = _flatten_mixtures(sd)
    is_finite = np.isfinite(mean)
    # The level among the finite components. Their quantiles at that level bracket the mixture's.
    finite_level = (level - (mean == -np.inf).mean(axis=1)) / is_finite.mean(axis=1)
    component_quantiles = np.where(is_finite, mean + ndtri(finite_level)[:, None] * sd, np.nan)
    low = np.fmin.reduce(component_quantiles, axis=1)
    high = np.fmax.reduce(component_quantiles, axis=1)
    quantiles = solve_mixture_quantiles(mean, sd.clip(_MIN_SD), level, low, high)
    quantiles = np.select([finite_level < 0, np.isfinite(quantiles)], [-np.inf, quantiles], np.inf)
    return quantiles.reshape(draw_count, -1)


def _compute_moments(mixture: Mixture) -> np.ndarray:
    """Return the mean and the variance of the finite components, over (moment, draw, output)."""
    if np.isfinite(mixture.mean).all():  # Masked arrays take several times as long.
        variance = mixture.mean.var(axis=1) + (mixture.sd**2).mean(axis=1)
        return np.stack([mixture.mean.mean(axis=1), variance])
    mean = np.ma.masked_invalid(mixture.mean)
    variance = mean.var(axis=1) + np.ma.array(mixture.sd**2, mask=mean.mask).mean(axis=1)
    return np.stack([mean.mean(axis=1).filled(np.nan), variance.filled(np.nan)])


def _convert_lognormal_components(mixture: Mixture) -> Mixture:
    """Return components with the mean and the sd of the exponentials of those of `mixture`."""
    if mixture.noise is not None:
        raise ValueError(
            "the exponential of Student-t noise has no finite mean and variance; use "
            "tolerance_limit, exceedance or pbox"
        )
    mean = np.exp(mixture.mean + mixture.sd**2 / 2)
    return Mixture(mean, mean * np.sqrt(np.expm1(mixture.sd**2)))


def _flatten_mixtures(array: np.ndarray) -> np.ndarray:
    """Convert (draw, component, output) to a contiguous array over (draw × output, component)."""
    return np.ascontiguousarray(array.swapaxes(1, 2)).reshape(-1, array.shape[1])


def _compute_limit_statistics(mixture: Mixture, sign: int, coverage: float) -> np.ndarray:
    """Return three statistics of `sign` times the mixture, over (statistic, draw, output).

    They are the `coverage` quantile with unknown components at infinity, the variance, and whether
    the quantile is infinite for any values of the unknown components. The variance omits any
    `mixture.noise`, which only makes the limit on the inner error stricter.
    """

    def compute_quantiles(signed_mean: np.ndarray) -> np.ndarray:
        if mixture.noise is not None:
            return mixture.noise.compute_quantiles(signed_mean, coverage, sign)
        return _compute_quantiles(signed_mean, mixture.sd, coverage)

    mean = mixture.mean if sign > 0 else -mixture.mean
    is_infinite = np.zeros(mean[:, 0].shape, dtype=bool)
    is_smooth = mixture.noise is None and mixture.component_count > 1 and mixture.sd.min() > 0
    if is_smooth and np.isfinite(mean).all():
        statistics = summarize_finite_mixtures(
            _flatten_mixtures(mean), _flatten_mixtures(mixture.sd), coverage, ndtri(coverage)
        )
        quantile, signed_center, variance = statistics.reshape(-1, *is_infinite.shape)
        center = sign * signed_center
    else:
        is_unknown = np.isnan(mean)
        quantile = compute_quantiles(np.where(is_unknown, np.inf, mean))
        if (mean == np.inf).any():
            is_infinite = compute_quantiles(np.where(is_unknown, -np.inf, mean)) == np.inf
        center, variance = _compute_moments(mixture)
    if mixture.is_log:
        # A lower limit among unknown components must stay infinite, and not become zero.
        is_among_unknown = (quantile == np.inf) & ~is_infinite
        quantile = np.where(is_among_unknown, np.inf, sign * np.exp(sign * quantile))
        variance = variance * np.fmin(quantile**2, np.exp(2 * center))
    return np.stack([quantile, variance, is_infinite])


def _find_resolved_quantiles(estimate: Estimate, coverage: float) -> np.ndarray:
    """Return for which outputs `_compute_limit_statistics` has a small enough inner error."""
    if estimate.component_count * min(coverage, 1 - coverage) < _MIN_TAIL_COMPONENT_COUNT:
        return np.zeros(estimate.values.shape[2], dtype=bool)
    _, variances, _ = estimate.values
    median_variance = np.ma.median(np.ma.masked_invalid(variances), axis=0).filled(0)
    scale = np.maximum(estimate.epistemic_sd[0], _MIN_SD_RATIO * np.sqrt(median_variance))
    return estimate.inner_error[0] <= MAX_RELATIVE_INNER_ERROR * scale


def _select_limits(values: np.ndarray, confidence: float) -> np.ndarray:
    """Return the value that a new draw falls below with exactly the probability `confidence`."""
    return _interpolate_order_statistics(values, confidence * (len(values) + 1) - 1, axis=0)


def _find_unknown_limits(draws: DrawEstimates, coverage: float, confidence: float) -> np.ndarray:
    """Return which limits fall among failed or extrapolated runs."""
    is_infinite = (draws.infinite > 1 - coverage).astype(float)
    is_unbounded = _select_limits(draws.values, confidence) == np.inf
    return is_unbounded & (_select_limits(is_infinite, confidence) == 0)


def _estimate_quantiles(
    quantity: Quantity, sign: int, coverage: float, confidence: float, fallback: RareEventFallback
) -> tuple[DrawEstimates, Estimate]:
    """Return each draw's quantile of `sign` times the output, and the last plain estimate."""
    compute_statistics = partial(_compute_limit_statistics, sign=sign, coverage=coverage)
    tail_probabilities = np.full((1, quantity.outputs.size), 1 - coverage)
    is_rare = fallback.find_rare(tail_probabilities)
    # Importance sampling resolves rare tails, so if all are rare the plain sample may be small.
    # Otherwise `_find_resolved_quantiles` would reject fewer components than `min_count`.
    min_count = 0 if is_rare.all() else _MIN_TAIL_COMPONENT_COUNT / min(coverage, 1 - coverage)
    for estimate in quantity.iterate_estimates(compute_statistics, min_count):
        quantiles, _, is_infinite = estimate.values
        is_resolved = _find_resolved_quantiles(estimate, coverage) | quantity.is_exact
        errors = np.broadcast_to(estimate.inner_error[0], quantiles.shape)
        draws = DrawEstimates.from_plain_sample(quantiles, errors, estimate, is_resolved[None])
        draws = replace(draws, infinite=is_infinite)
        # With this many extrapolated components, a larger sample would not give a limit either.
        conclusive_fraction = max(
            2 * (1 - coverage), _MIN_TAIL_COMPONENT_COUNT / estimate.component_count
        )
        is_conclusive = _select_limits(draws.extrapolated, confidence) >= conclusive_fraction
        if (_find_unknown_limits(draws, coverage, confidence) & is_conclusive).any():
            return draws, estimate
        if fallback.is_plain_sampling_finished(is_resolved, tail_probabilities):
            break
    events = Events(sign, quantity.outputs.values.ravel(), tail_probability=1 - coverage)
    fallback.refine_estimates(draws, events, ~is_resolved & is_rare)
    return draws, draws.copy_unknown_fractions(estimate)


@overload
def tolerance_limit(
    result: Result,
    var_name: str | None = None,
    *,
    coverage: float = 0.95,
    confidence: float = 0.95,
    side: Side = "upper",
    max_runs: int | None = None,
) -> xr.DataArray: ...


@overload
def tolerance_limit(
    result: Sequence[float] | np.ndarray,
    var_name: None = None,
    *,
    coverage: float = 0.95,
    confidence: float = 0.95,
    side: Side = "upper",
    max_runs: int | None = None,
) -> float: ...


def tolerance_limit(
    result: Result | ArrayLike,
    var_name: str | None = None,
    *,
    coverage: float = 0.95,
    confidence: float = 0.95,
    side: Side = "upper",
    max_runs: int | None = None,
) -> xr.DataArray | float:
    """Compute the value that bounds a fraction of all experiments, with a stated confidence.

    Each epistemic draw gives the `coverage` quantile of its aleatory distribution. The limit is the
    `confidence` quantile of those values. A failed run counts as past the limit, and so does a draw
    outside an emulator's runs. A `coverage` close to 1, up to 1 - 1e-9 and beyond, is resolved by
    adaptive importance sampling.

    Parameters
    ----------
    result : DataTree, Dataset, DataArray or array_like
        A result of `predict` or `propagate`, or one variable of it. A one-dimensional list of
        independent runs gives Wilks' distribution-free limit [1]_.
    var_name : str, optional
        The variable to summarize. It is required if `result` has several.
    coverage : float, default 0.95
        The fraction of experiments that the limit bounds.
    confidence : float, default 0.95
        The epistemic probability that the limit bounds at least that fraction.
    side : {"upper", "lower"}, default "upper"
        Whether the experiments lie below an upper limit or above a lower limit.
    max_runs : int, optional
        The limit on the runs of importance sampling. For a black box, the default is 16 times the
        runs that the result holds. For a traced function, it is up to 20 million.

    Returns
    -------
    DataArray or float
        The limit of each output, or a float for a list of runs. It is infinite if enough outputs
        are infinite. The attribute `mcse` is its Monte Carlo standard error: a number, or one for
        each output in C order. The attribute `caveat` is set if the limit lies beyond the range of
        the observed experiments.

    Raises
    ------
    ValueError
        If there are too few draws for `coverage` or `confidence`, or if the limit falls among
        failed or extrapolated runs.
    SimulatorError
        If more runs of a black box are needed, and its outputs have changed.

    See Also
    --------
    exceedance : Compute the probability of passing a given limit.
    wilks_sample_size : Compute the number of runs that Wilks' limit needs.

    References
    ----------
    .. [1] S. S. Wilks (1941). Determination of sample sizes for setting tolerance limits.
       Annals of Mathematical Statistics 12(1), 91-96.

    Examples
    --------
    Synthetic stresses with an epistemic sd of 5 and an aleatory sd of 10:

    >>> import xarray as xr
    >>> rng = np.random.default_rng(1)
    >>> draws = rng.normal(rng.normal(305, 5, (1, 500, 1)), 10, (1, 500, 2_000))
    >>> stress = xr.DataArray(draws, dims=["chain", "draw", "aleatory_draw"])
    >>> round(bmc.tolerance_limit(stress, coverage=0.95, confidence=0.95).item(), -1)
    330.0

    Wilks' 95/95 limit from 59 runs is the largest of them:

    >>> bmc.tolerance_limit(np.arange(1, 60))
    59.0
    """
    require_probability(coverage=coverage, confidence=confidence)
    if side not in ("upper", "lower"):
        raise ValueError(f"side must be 'upper' or 'lower', not {side!r}")
    # A lower limit is the negated upper limit of the negated values.
    sign = 1 if side == "upper" else -1
    if not isinstance(result, xr.DataTree | xr.Dataset | xr.DataArray):
        runs = np.asarray(result, dtype=float)
        return sign * compute_wilks_limit(sign * runs, coverage, confidence)
    quantity = Quantity.from_result(result, var_name)
    quantity.require_tail_draws(confidence)
    levels = np.array([confidence])
    fallback = RareEventFallback(quantity, levels, max_runs)
    draws, estimate = fallback.estimate_with_retry(
        partial(_estimate_quantiles, quantity, sign, coverage, confidence, fallback)
    )
    is_unknown = _find_unknown_limits(draws, coverage, confidence)
    if estimate.extrapolated_fraction[:, is_unknown].any():
        consequence = f"they decide the {100 * coverage:.13g}/{100 * confidence:g} limit"
        raise ValueError(quantity.describe_extrapolation(estimate, consequence))
    if not draws.is_resolved.all():
        message = quantity.describe_unresolved(estimate, f"the {coverage:.15g} quantile")
        raise ValueError(message + fallback.describe_failure())
    if is_unknown.any():
        raise ValueError(
            f"{100 * estimate.failed_fraction.mean():.3g}% of the runs of {quantity.name!r} "
            "failed. They may all lie past the limit, and are too many for it to exist; fix the "
            f"failures, or lower coverage={coverage:.15g}"
        )
    quantity.warn_of_unknown_draws(estimate, "count as past the limit")
    attrs: dict[str, object] = {"coverage": coverage, "confidence": confidence, "side": side}
    (errors,) = compute_quantile_errors(draws.values, draws.errors, levels, draws.is_shared)
    attrs["mcse"] = errors.item() if errors.size == 1 else errors
    attrs |= report_family_caveat(quantity, coverage) | fallback.build_run_count_attrs()
    limit = _select_limits(draws.values, confidence)
    labeled = quantity.label_outputs(sign * limit).rename(quantity.name)
    labeled = labeled.assign_attrs(quantity.build_units_attrs())
    return labeled.assign_attrs(attrs | quantity.build_sample_size_attrs(estimate))


def variance_split(result: Result, var_name: str | None = None) -> xr.Dataset:
    """Split the variance of a result into its aleatory and epistemic parts.

    This is the law of total variance. The aleatory part is the mean, over the epistemic draws, of
    the variance between experiments. The epistemic part is the variance, over those draws, of the
    mean of all experiments. Failed runs are omitted, with a warning.

    Parameters
    ----------
    result : DataTree, Dataset or DataArray
        A result of `predict` or `propagate`, or one variable of it.
    var_name : str, optional
        The variable to summarize. It is required if `result` has several.

    Returns
    -------
    Dataset
        For each output, the `aleatory` and `epistemic` variances, their `total`, and
        `epistemic_share`, the epistemic fraction of the total.

    Raises
    ------
    ValueError
        If an output is infinite, if over 0.1% of the draws lie outside an emulator's runs, or if
        there are too few aleatory draws.

    See Also
    --------
    sobol : Split a variance by input.

    Examples
    --------
    Synthetic stresses with an epistemic sd of 5 and an aleatory sd of 10:

    >>> import xarray as xr
    >>> rng = np.random.default_rng(1)
    >>> draws = rng.normal(rng.normal(305, 5, (1, 500, 1)), 10, (1, 500, 2_000))
    >>> stress = xr.DataArray(draws, dims=["chain", "draw", "aleatory_draw"])
    >>> round(bmc.variance_split(stress)["epistemic_share"].item(), 1)
    0.2
    """
    quantity = Quantity.from_result(result, var_name)

    def compute_statistics(mixture: Mixture) -> np.ndarray:
        if mixture.is_log:
            mixture = _convert_lognormal_components(mixture)
        if np.isinf(mixture.mean).any():
            raise ValueError(
                f"{quantity.name!r} is infinite in some runs, so its variance does not exist; use "
                "tolerance_limit, exceedance or pbox, or a bounded function such as its reciprocal"
            )
        if mixture.noise is not None:
            mean, variance = mixture.noise.compute_moments(mixture.mean)
            mixture = Mixture(mean, np.sqrt(variance))
        return _compute_moments(mixture)

    for estimate in quantity.iterate_estimates(compute_statistics):
        if estimate.extrapolated_fraction.mean(axis=0).max() > _MAX_EXTRAPOLATED_FRACTION:
            raise ValueError(quantity.describe_extrapolation(estimate, "they decide the variances"))
        _, variances = estimate.values
        mean_error, variance_error = estimate.inner_error
        epistemic_sd = estimate.epistemic_sd[0]
        # A variance about the sample mean is too low by the squared error of that mean.
        aleatory = np.nanmean(variances, axis=0) + mean_error**2
        scale = np.maximum(epistemic_sd, _MIN_SD_RATIO * np.sqrt(aleatory))
        is_resolved = (
            np.isfinite(mean_error)
            & (mean_error <= MAX_RELATIVE_INNER_ERROR * scale)
            & (variance_error <= _MAX_VARIANCE_ERROR * np.sqrt(quantity.draw_count) * aleatory)
        )
        if quantity.is_exact or is_resolved.all():
            break
    else:
        raise ValueError(quantity.describe_unresolved(estimate, "the variances"))

    quantity.warn_of_unknown_draws(estimate, "are left out of the variances")
    epistemic = epistemic_sd**2
    total = aleatory + epistemic
    variables = {
        "aleatory": aleatory,
        "epistemic": epistemic,
        "total": total,
        "epistemic_share": epistemic / np.where(total > 0, total, np.nan),
    }
    return xr.Dataset({name: quantity.label_outputs(values) for name, values in variables.items()})
