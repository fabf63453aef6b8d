"""Aleatory probabilities, with their epistemic intervals.

A hit is a mixture component that contributes to a tail probability. A probability is resolved if
it has enough hits and its inner Monte Carlo error is small. Those that plain sampling cannot
resolve go to `rare_events/`.
"""

from functools import partial

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bmc_pymc.analysis.margins.aleatory_sample import Mixture
from bmc_pymc.analysis.margins.box_tails import BoxTails
from bmc_pymc.analysis.margins.draw_estimates import DrawEstimates
from bmc_pymc.analysis.margins.family_caveat import report_family_caveat
from bmc_pymc.analysis.margins.monte_carlo_error import (
    compute_mean_error,
    compute_quantile_errors,
    distribute_probability_error,
    select_near_levels,
)
from bmc_pymc.analysis.margins.quantity import (
    MAX_RELATIVE_INNER_ERROR,
    Estimate,
    Quantity,
    Result,
    require_probability,
)
from bmc_pymc.analysis.margins.rare_events.events import Events
from bmc_pymc.analysis.margins.rare_events.fallback import RareEventFallback
from bmc_pymc.core.errors import warn_user

_BOUND_NAMES = ("lower", "median", "upper")
# The number of values in the default grid of a p-box, which is enough for a plot.
_GRID_POINT_COUNT = 61
# The probability that the default grid of a p-box omits in each tail.
_GRID_TAIL_PROBABILITY = 0.002
# Below this many hits per draw, the half-sample estimate of the inner error is unreliable.
_MIN_HIT_COUNT_PER_DRAW = 10
# The minimum hit count for an average over the epistemic draws, which is less noisy than one draw.
_MIN_HIT_COUNT_FOR_AVERAGE = 5
# A region that no run reached may have a probability of about 1 / (run count). A probability of
# at least this many times that value is changed by about 0.5% by such a region.
_MIN_TOTAL_HIT_COUNT = 200
# Floors on the epistemic sd with which the inner error is compared. Without them, a negligible
# sd would need an unbounded sample. `_MIN_RELATIVE_SD` is a fraction of an exceedance probability,
# and `_MIN_CDF_SD` is an absolute value for the CDF of a p-box.
_MIN_RELATIVE_SD = 0.25
_MIN_CDF_SD = 0.002
# Extrapolated draws dominate a probability if they contribute more to it than the known draws do.
_MAX_EXTRAPOLATED_CONTRIBUTION = 0.5
# Avoids 0 / 0 where every probability is zero.
_MIN_PROBABILITY = 1e-320
_DOMINATED_PROBABILITY = "they decide the probability"
_DOMINATED_BOX = "they decide the probability box"


def _count_hits(probabilities: np.ndarray, axis: int) -> np.ndarray:
    """Return the effective number of terms in a sum: the sum divided by its largest term."""
    return probabilities.sum(axis=axis) / probabilities.max(axis=axis).clip(_MIN_PROBABILITY)


def _compute_interval_levels(ci_prob: float) -> np.ndarray:
    """Return the levels of the lower bound, the median and the upper bound."""
    require_probability(ci_prob=ci_prob)
    return 0.5 + ci_prob * np.array([-0.5, 0, 0.5])


def _find_dominated_bounds(
    quantity: Quantity,
    probabilities: np.ndarray,
    extrapolated: np.ndarray,
    levels: float | np.ndarray,
) -> np.ndarray:
    """Return where extrapolated draws dominate the epistemic quantiles of `probabilities`.

    `probabilities` include the `extrapolated` fractions. Both are over (..., draw, output).
    """
    bounds = quantity.compute_epistemic_quantiles(probabilities, levels, axis=-2)
    extrapolated_bounds = quantity.compute_epistemic_quantiles(extrapolated, levels, axis=-2)
    return extrapolated_bounds > _MAX_EXTRAPOLATED_CONTRIBUTION * bounds


def _is_extrapolation_conclusive(is_dominated: np.ndarray, estimate: Estimate) -> bool:
    """Return whether enough components are extrapolated to dominate in larger samples too."""
    hit_counts = estimate.extrapolated_fraction.mean(axis=0) * estimate.component_count
    return bool((is_dominated & (hit_counts >= _MIN_HIT_COUNT_PER_DRAW)).any())


def _report_unresolved(is_resolved: np.ndarray, message: str) -> None:
    """Raise if no value is resolved, and warn if only some are."""
    if not is_resolved.any():
        raise ValueError(message)
    if not is_resolved.all():
        warn_user(f"{message}. The unresolved values are NaN")


def exceedance(
    result: Result,
    var_name: str | None = None,
    *,
    above: ArrayLike | None = None,
    below: ArrayLike | None = None,
    ci_prob: float = 0.9,
    max_runs: int | None = None,
) -> xr.Dataset:
    """Compute the probability that an experiment lies above a limit, or below one.

    Each epistemic draw gives one aleatory probability, and the result summarizes those. A failed
    run counts as past the limit, and so does a draw outside an emulator's runs. Small
    probabilities, down to 1e-9 and below, come from adaptive importance sampling.

    Parameters
    ----------
    result : DataTree, Dataset or DataArray
        A result of `predict` or `propagate`, or one variable of it.
    var_name : str, optional
        The variable to summarize. It is required if `result` has several.
    above, below : float or array_like, optional
        The limit: a number, or one number for each output. Give exactly one of the two.
    ci_prob : float, default 0.9
        The probability of the equal-tailed credible interval.
    max_runs : int, optional
        The limit on the runs of importance sampling. For a black box, the default is 16 times the
        runs that the result holds. For a traced function, it is up to 20 million.

    Returns
    -------
    Dataset
        For each output, the `median` probability, its interval from `lower` to `upper`, and the
        `mean`, which pools both kinds of uncertainty. A value that the draws cannot resolve is
        NaN, with a warning. An unresolved `lower` bound is 0 if `upper` is resolved. The variables
        `median_mcse`, `lower_mcse`, `upper_mcse` and `mean_mcse` are Monte Carlo standard errors.
        The attribute `caveat` is set if a limit lies beyond the range of the observed experiments.

    Raises
    ------
    TypeError
        If both or neither of `above` and `below` are given.
    ValueError
        If no output is resolved, or if draws outside an emulator's runs contribute over half of
        the `median` or of the `upper` bound.

    See Also
    --------
    pbox : Bound the whole distribution function.
    tolerance_limit : Compute the limit for a given probability.

    Examples
    --------
    Synthetic stresses with an epistemic sd of 5 and an aleatory sd of 10:

    >>> import xarray as xr
    >>> rng = np.random.default_rng(1)
    >>> draws = rng.normal(rng.normal(305, 5, (1, 500, 1)), 10, (1, 500, 2_000))
    >>> stress = xr.DataArray(draws, dims=["chain", "draw", "aleatory_draw"])
    >>> probability = bmc.exceedance(stress, above=310)
    >>> round(probability["median"].item(), 1)
    0.3
    """
    if above is not None and below is None:
        side, sign, limit = "above", 1, above
    elif below is not None and above is None:
        side, sign, limit = "below", -1, below
    else:
        raise TypeError("give the limit as either above= or below=")
    quantity = Quantity.from_result(result, var_name)
    levels = _compute_interval_levels(ci_prob)
    limits = quantity.broadcast_to_outputs(limit, side)
    events = Events(sign, quantity.outputs.values.ravel(), limits)
    fallback = RareEventFallback(quantity, levels, max_runs)
    draws, estimate = fallback.estimate_with_retry(
        partial(_estimate_probabilities, quantity, events, levels, fallback)
    )
    variables = _summarize_probabilities(quantity, estimate, draws, levels, fallback)
    attrs = {side: limits if np.ptp(limits) else limits[0], "ci_prob": ci_prob}
    attrs |= {"name": quantity.name} | quantity.build_units_attrs()
    attrs |= quantity.build_sample_size_attrs(estimate) | fallback.build_run_count_attrs()
    # If the median is unresolved, the upper bound is the margin that remains.
    attrs |= report_family_caveat(quantity, np.fmin(variables["median"], variables["upper"]))
    return xr.Dataset(
        {name: quantity.label_outputs(values) for name, values in variables.items()}, attrs=attrs
    )


def _estimate_probabilities(
    quantity: Quantity, events: Events, levels: np.ndarray, fallback: RareEventFallback
) -> tuple[DrawEstimates, Estimate]:
    """Return each draw's probability of `events`, and the last plain estimate."""

    def compute_statistics(mixture: Mixture) -> np.ndarray:
        assert events.limits is not None
        by_component = mixture.compute_tail_probabilities(events.limits, events.sign)
        return np.stack([by_component.mean(axis=1), _count_hits(by_component, axis=1)])

    for estimate in quantity.iterate_estimates(compute_statistics):
        probabilities, _ = estimate.values
        is_resolved = _find_resolved_bounds(estimate, levels) | quantity.is_exact
        is_dominated = _find_dominated_bounds(
            quantity, probabilities, estimate.extrapolated_fraction, levels[1:]
        )
        if _is_extrapolation_conclusive(is_dominated, estimate):
            raise ValueError(quantity.describe_extrapolation(estimate, _DOMINATED_PROBABILITY))
        if fallback.is_plain_sampling_finished(is_resolved.all(axis=0), probabilities):
            break

    errors = distribute_probability_error(estimate.inner_error[0], probabilities)
    draws = DrawEstimates.from_plain_sample(probabilities, errors, estimate, is_resolved)
    fallback.refine_estimates(draws, events, ~is_resolved.all(axis=0))
    return draws, estimate


def _summarize_probabilities(
    quantity: Quantity,
    plain_estimate: Estimate,
    draws: DrawEstimates,
    levels: np.ndarray,
    fallback: RareEventFallback,
) -> dict[str, np.ndarray]:
    """Return the variables of `exceedance`, and raise or warn for those that are unreliable."""
    estimate = draws.copy_unknown_fractions(plain_estimate)
    if _find_dominated_bounds(quantity, draws.values, draws.extrapolated, levels[1:]).any():
        raise ValueError(quantity.describe_extrapolation(estimate, _DOMINATED_PROBABILITY))
    is_lower_resolved, is_median_resolved, is_upper_resolved = draws.is_resolved
    if (is_output_unresolved := ~(is_median_resolved & is_upper_resolved)).any():
        message = _describe_unresolved_probability(quantity, estimate, is_output_unresolved)
        _report_unresolved(draws.is_resolved[1:], message + fallback.describe_failure())
    quantiles = quantity.compute_epistemic_quantiles(draws.values, levels)
    bounds = np.where(draws.is_resolved, quantiles, np.nan)
    # Zero is a valid lower bound where the draws give no better one.
    bounds[0, is_upper_resolved & ~is_lower_resolved] = 0
    mean = _compute_mean_probability(quantity, estimate, draws.values, is_upper_resolved)
    quantity.warn_of_unknown_draws(estimate, "count as past the limit")

    bound_errors = compute_quantile_errors(draws.values, draws.errors, levels, draws.is_shared)
    bound_errors = np.where(draws.is_resolved, bound_errors, np.nan)
    mean_error = compute_mean_error(draws.values, draws.errors, draws.is_shared)
    mean_error = np.where(np.isnan(mean), np.nan, mean_error)
    names = [*_BOUND_NAMES, "mean"]
    names += [f"{name}_mcse" for name in names]
    return dict(zip(names, [*bounds, mean, *bound_errors, mean_error], strict=True))


def _find_resolved_bounds(estimate: Estimate, levels: np.ndarray) -> np.ndarray:
    """Return which epistemic quantiles of a probability are resolved, over (level, output)."""
    probabilities, hit_counts = estimate.values
    draw_count = len(probabilities)
    scale = np.maximum(estimate.epistemic_sd[0], _MIN_RELATIVE_SD * probabilities.mean(axis=0))
    is_precise = estimate.inner_error[0] <= MAX_RELATIVE_INNER_ERROR * scale

    hits_at_levels = select_near_levels(hit_counts, probabilities, levels)
    # A Gaussian term gives every component a positive probability, even if no component reached
    # a rare region that contributes far more. The total number of hits guards against that.
    total_hits = np.quantile(probabilities, levels, axis=0) * draw_count * estimate.component_count
    return (
        is_precise
        & (hits_at_levels >= _MIN_HIT_COUNT_PER_DRAW)
        & (total_hits >= _MIN_TOTAL_HIT_COUNT)
    )


def _describe_unresolved_probability(
    quantity: Quantity, estimate: Estimate, is_unresolved: np.ndarray
) -> str:
    """Return the message for the unresolved outputs, with their largest pooled probability."""
    probabilities, _ = estimate.values
    run_count = estimate.component_count * quantity.draw_count
    pooled = probabilities.mean(axis=0)[is_unresolved].max(initial=0)
    # A Poisson count with the mean 2 k + 5 is at most k with a probability under 1%.
    upper_bound = 2 * pooled + 5 / run_count
    return (
        f"{quantity.describe_unresolved(estimate, 'so small a probability')}. Over all "
        f"{run_count:,} runs it is about {pooled:.2g}, and very likely under {upper_bound:.2g}"
    )


def _compute_mean_probability(
    quantity: Quantity, estimate: Estimate, probabilities: np.ndarray, is_resolved: np.ndarray
) -> np.ndarray:
    """Return the mean over the epistemic draws. Where it is unreliable, warn and give NaN."""
    has_enough_draws = _count_hits(probabilities, axis=0) >= _MIN_HIT_COUNT_FOR_AVERAGE
    if (is_resolved & ~has_enough_draws).any():
        warn_user(
            f"the mean probability for {quantity.name!r} is determined by fewer than "
            f"{_MIN_HIT_COUNT_FOR_AVERAGE} of the {quantity.draw_count:,} epistemic draws, and is "
            "NaN; use the interval, or raise draws"
        )
    mean = probabilities.mean(axis=0)
    extrapolated = estimate.extrapolated_fraction.mean(axis=0)
    is_dominated = extrapolated > _MAX_EXTRAPOLATED_CONTRIBUTION * mean
    if is_dominated.any():
        warn_user(quantity.describe_extrapolation(estimate, "they decide the mean, which is NaN"))
    return np.where(is_resolved & has_enough_draws & ~is_dominated, mean, np.nan)


def pbox(
    result: Result,
    var_name: str | None = None,
    *,
    at: ArrayLike | None = None,
    ci_prob: float = 0.9,
    max_runs: int | None = None,
) -> xr.Dataset:
    """Compute a probability box: epistemic bounds on the aleatory distribution function.

    Each epistemic draw gives one cumulative distribution function (CDF). The box is the pointwise
    credible interval of those functions [1]_. Failed runs, and draws outside an emulator's runs,
    widen the box by their fraction of all runs.

    Parameters
    ----------
    result : DataTree, Dataset or DataArray
        A result of `predict` or `propagate`, or one variable of it.
    var_name : str, optional
        The variable to summarize. It is required if `result` has several.
    at : float or array_like, optional
        The values at which to evaluate the CDF. The default is 61 values from the 0.2% to the
        99.8% quantile of each output. Values that are given may lie far in either tail, which is
        then resolved by importance sampling, as in `exceedance`.
    ci_prob : float, default 0.9
        The epistemic probability that the box contains the CDF at each value.
    max_runs : int, optional
        The limit on the runs of importance sampling. For a black box, the default is 16 times the
        runs that the result holds. For a traced function, it is up to 20 million.

    Returns
    -------
    Dataset
        `value`, and the probabilities `lower`, `median` and `upper`, over `point` and the outputs.
        A point that the draws cannot resolve is NaN, with a warning. `lower_mcse`, `median_mcse`
        and `upper_mcse` are Monte Carlo standard errors. The attribute `caveat` is set if a point
        lies beyond the range of the observed experiments.

    Raises
    ------
    ValueError
        If no point is resolved, or if draws outside an emulator's runs contribute over half of a
        tail probability at any value of `at`, or at every default value.

    See Also
    --------
    exceedance : Compute one tail probability, with a relative accuracy criterion.
    plots.pbox : Plot the result.

    References
    ----------
    .. [1] W. L. Oberkampf and C. J. Roy (2010). Verification and Validation in Scientific
       Computing. Cambridge University Press.

    Examples
    --------
    Synthetic stresses with an epistemic sd of 5 and an aleatory sd of 10:

    >>> import xarray as xr
    >>> rng = np.random.default_rng(1)
    >>> draws = rng.normal(rng.normal(305, 5, (1, 500, 1)), 10, (1, 500, 2_000))
    >>> stress = xr.DataArray(draws, dims=["chain", "draw", "aleatory_draw"])
    >>> box = bmc.pbox(stress, at=305)
    >>> [round(box[name].item(), 1) for name in ("lower", "median", "upper")]
    [0.2, 0.5, 0.8]
    """
    quantity = Quantity.from_result(result, var_name)
    levels = _compute_interval_levels(ci_prob)
    if at is None:
        grid = _build_default_grid(quantity.draws)
    else:
        grid = np.array([quantity.broadcast_to_outputs(value, "at") for value in np.ravel(at)])

    fallback = RareEventFallback(quantity, levels, max_runs)
    tails, estimate = fallback.estimate_with_retry(
        partial(_estimate_box_tails, quantity, grid, at is not None, levels, fallback)
    )
    bounds, errors = tails.compute_bounds(quantity, levels)
    if np.isnan(bounds).any():
        message = quantity.describe_unresolved(estimate, "the probability box")
        _report_unresolved(~np.isnan(bounds), message + fallback.describe_failure())
    quantity.warn_of_unknown_draws(estimate, "widen the box by their fraction")

    names = [*_BOUND_NAMES, *(f"{name}_mcse" for name in _BOUND_NAMES)]
    variables = {
        "value": quantity.label_outputs(grid, "point").assign_attrs(quantity.build_units_attrs())
    }
    for name, array in zip(names, [*bounds, *errors], strict=True):
        variables[name] = quantity.label_outputs(array, "point")
    attrs = {"name": quantity.name, "ci_prob": ci_prob}
    attrs |= quantity.build_sample_size_attrs(estimate) | fallback.build_run_count_attrs()
    attrs |= report_family_caveat(quantity, bounds[1], may_warn=at is not None)
    return xr.Dataset(variables, attrs=attrs)


def _estimate_box_tails(
    quantity: Quantity,
    grid: np.ndarray,
    is_user_grid: bool,
    levels: np.ndarray,
    fallback: RareEventFallback,
) -> tuple[BoxTails, Estimate]:
    """Return each draw's tail probabilities at `grid`, and the last plain estimate.

    `is_user_grid` says whether the grid is the argument `at`, whose rare tails must be resolved.
    """
    for estimate in quantity.iterate_estimates(partial(_compute_cdf_statistics, grid=grid)):
        is_resolved = _find_resolved_points(estimate, is_user_grid) | quantity.is_exact
        tails = BoxTails.from_estimate(estimate, is_resolved)
        is_dominated = _find_dominated_points(quantity, tails, levels[2])
        if not is_user_grid:
            is_dominated = is_dominated & is_dominated.all(axis=0)
        if _is_extrapolation_conclusive(is_dominated, estimate):
            raise ValueError(quantity.describe_extrapolation(estimate, _DOMINATED_BOX))
        if is_resolved.all() or (
            is_user_grid
            and fallback.is_plain_sampling_finished(is_resolved.ravel(), tails.draws.values)
        ):
            break

    if is_user_grid:
        tails.refine_rare_cells(fallback, quantity, grid)
        is_dominated = _find_dominated_points(quantity, tails, levels[2])
    estimate = tails.draws.copy_unknown_fractions(estimate)
    if is_dominated.any():
        raise ValueError(quantity.describe_extrapolation(estimate, _DOMINATED_BOX))
    return tails, estimate


def _build_default_grid(draws: np.ndarray) -> np.ndarray:
    """Return evenly spaced values that span the finite `draws`, over (point, output)."""
    finite_draws = np.where(np.isfinite(draws), draws, np.nan)
    # An output without a finite draw gets a grid at zero, where its box is still valid.
    finite_draws[0, 0, np.isnan(finite_draws).all(axis=(0, 1))] = 0
    levels = [_GRID_TAIL_PROBABILITY, 1 - _GRID_TAIL_PROBABILITY]
    low, high = np.nanquantile(finite_draws, levels, axis=(0, 1))
    return np.linspace(low, high, _GRID_POINT_COUNT)


def _compute_cdf_statistics(mixture: Mixture, grid: np.ndarray) -> np.ndarray:
    """Return P(known and at most the value) at each grid point, followed by P(unknown)."""
    is_unknown = np.isnan(mixture.mean)
    statistics = []
    for values in grid:
        # A CDF includes the value itself, so the strict limit is the next float.
        below = mixture.compute_tail_probabilities(np.nextafter(values, np.inf), sign=-1)
        statistics.append((below * ~is_unknown).mean(axis=1))
    return np.stack([*statistics, is_unknown.mean(axis=1)])


def _find_resolved_points(estimate: Estimate, require_hits: bool) -> np.ndarray:
    """Return which values of the CDF are resolved, over (point, output).

    With `require_hits`, the smaller tail at a point must also have enough hits.
    """
    cdf = estimate.values[:-1]
    rms_error = np.sqrt((estimate.inner_error[:-1] ** 2).mean(axis=0))
    rms_sd = np.sqrt((estimate.epistemic_sd[:-1] ** 2).mean(axis=0))
    is_precise = rms_error <= MAX_RELATIVE_INNER_ERROR * rms_sd.clip(_MIN_CDF_SD)
    hit_counts = np.minimum(cdf, 1 - cdf).mean(axis=1) * estimate.component_count
    return is_precise & ((hit_counts >= _MIN_HIT_COUNT_FOR_AVERAGE) | (not require_hits))


def _find_dominated_points(quantity: Quantity, tails: BoxTails, level: float) -> np.ndarray:
    """Return where, over (point, output), extrapolated draws dominate the tail of a p-box."""
    draws = tails.draws
    if not draws.extrapolated.any():
        return np.zeros(tails.shape, dtype=bool)
    is_dominated = _find_dominated_bounds(quantity, draws.values, draws.extrapolated, level)
    return is_dominated.reshape(tails.shape)
