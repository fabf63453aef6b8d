"""Wilks' tolerance limits from order statistics, which hold for any distribution."""

from bisect import bisect_left

import numpy as np
from scipy import stats

from bmc_pymc.analysis.margins.quantity import require_probability
from bmc_pymc.core.errors import warn_user

# Admits a confidence that is met exactly, apart from rounding in the binomial CDF.
_ROUNDING_TOLERANCE = 1e-14
# The upper end of the bisection, near the largest length of a `range`.
_MAX_RUN_COUNT = 2**60


def _meets_confidence(run_count: int, order: int, coverage: float, confidence: float) -> bool:
    """Return whether P(`order`-th largest run > `coverage` quantile) is at least `confidence`."""
    probability = stats.binom.cdf(run_count - order, run_count, coverage)
    return bool(probability >= confidence - _ROUNDING_TOLERANCE)


def wilks_sample_size(coverage: float, confidence: float, order: int = 1) -> int:
    """Compute the number of runs that a distribution-free tolerance limit needs.

    This is the smallest n with ``P(Binomial(n, coverage) <= n - order) >= confidence``. The
    `order`-th largest of n independent runs is then a one-sided tolerance limit [1]_.

    Parameters
    ----------
    coverage : float
        The fraction of the distribution that must lie below the limit, between 0 and 1.
    confidence : float
        The probability that it does, between 0 and 1.
    order : int, default 1
        The rank of the run that is the limit, where 1 is the largest. The size for ``order=2``
        also makes the smallest and the largest run a two-sided tolerance interval.

    Returns
    -------
    int
        The number of runs.

    Raises
    ------
    ValueError
        If a probability is not between 0 and 1, or `order` is not a positive integer.

    See Also
    --------
    tolerance_limit : Compute the limit from a list of runs.

    References
    ----------
    .. [1] S. S. Wilks (1941). Determination of sample sizes for setting tolerance limits.
       Annals of Mathematical Statistics 12(1), 91-96.

    Examples
    --------
    >>> bmc.wilks_sample_size(0.95, 0.95)
    59
    >>> bmc.wilks_sample_size(0.95, 0.95, order=2)
    93
    """
    require_probability(coverage=coverage, confidence=confidence)
    if not isinstance(order, int | np.integer) or order < 1:
        raise ValueError(f"order must be an integer of at least 1, not {order!r}")
    return bisect_left(
        range(_MAX_RUN_COUNT),
        True,
        key=lambda run_count: _meets_confidence(run_count, order, coverage, confidence),
    )


def compute_wilks_limit(runs: np.ndarray, coverage: float, confidence: float) -> float:
    """Return the smallest of `runs` that is an upper tolerance limit. NaN counts as the largest."""
    if runs.ndim != 1:
        raise ValueError(f"a list of runs must be one-dimensional, but has the shape {runs.shape}")
    run_count = len(runs)
    failed_count = int(np.isnan(runs).sum())
    # The highest order that meets the confidence, or 0 if none does.
    order = bisect_left(
        range(1, run_count + 1),
        True,
        key=lambda candidate: not _meets_confidence(run_count, candidate, coverage, confidence),
    )
    # With enough infinite runs, the limit is infinite whatever the failed ones would have given.
    is_infinite = 0 < order <= np.isposinf(runs).sum()
    if order <= failed_count and not is_infinite:
        required_count = wilks_sample_size(coverage, confidence, failed_count + 1)
        message = (
            f"a limit with coverage={coverage:g} and confidence={confidence:g} needs "
            f"{required_count} runs, but there are {run_count}"
        )
        if failed_count:
            message += f", of which {failed_count} failed and may lie past the limit"
        raise ValueError(message)
    if failed_count:
        warn_user(f"{failed_count} of the {run_count} runs failed, and count as past the limit")
    return float(np.sort(np.where(np.isnan(runs), np.inf, runs))[-order])
