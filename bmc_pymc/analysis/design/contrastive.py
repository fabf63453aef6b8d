"""The information gain from reweighting groups of posterior draws by simulated readings.

The mean Kullback-Leibler divergence of a group's weights from uniform is a lower bound of the gain:
the prior contrastive estimate of Foster et al. (2020), averaged over the group. It cannot exceed
the logarithm of the group size. Its increase from half a group to the whole measures that bias.
"""

from dataclasses import dataclass

import numpy as np

from bmc_pymc.analysis.design.likelihood import CandidateLikelihood

# The largest increase of the divergence from half a group to the whole. It occurs if a reading
# identifies the draw that generated it.
_MAX_INCREASE = np.log(2)
# Beyond this increase the bias is not extrapolated, because the gain may be arbitrarily large.
_SATURATED_INCREASE = 0.55
# The fraction of a bias correction that is counted as its error.
_CORRECTION_ERROR = 0.5
# The maximum number of readings that are simulated from each posterior draw. With this many, their
# Monte Carlo error is small beside that of the posterior sample.
_MAX_READINGS_PER_DRAW = 4


@dataclass(frozen=True)
class GainEstimate:
    """An information gain in nats, with its errors.

    Attributes
    ----------
    sampling_error
        The standard error from the simulated readings and from the posterior sample.
    saturation_error
        The possible bias from too few draws, or from a smooth density in their place.
    integration_error
        The possible bias from too few samples of the latent values.
    lower_bound
        A value that the gain exceeds, apart from its sampling error.
    variance_reduction
        The expected share of the epistemic variance of the `quantity` of `rank_experiments` that
        the readings remove, or NaN if it was not estimated.
    """

    gain: float
    sampling_error: float
    saturation_error: float
    integration_error: float
    lower_bound: float
    variance_reduction: float

    @property
    def standard_error(self) -> float:
        errors = [self.sampling_error, self.saturation_error, self.integration_error]
        return float(np.linalg.norm(errors))


def estimate_by_reweighting(
    likelihood: CandidateLikelihood,
    group_size: int,
    quantity: np.ndarray,
    effective_draw_count: float,
    rng: np.random.Generator,
) -> GainEstimate:
    """Estimate the gain with groups of an even `group_size`. `quantity` is over (draw,)."""
    total_count = max(likelihood.count_affordable_readings(group_size), 2)
    groups = _arrange_groups(len(quantity), group_size, total_count, rng)
    reading_count = min(total_count // len(groups), group_size)
    simulated = likelihood.simulate_readings(groups, reading_count, rng)

    # Each reading's half of its group is the one with the draw that generated it.
    half_size = group_size // 2
    half_index = np.arange(reading_count) // half_size
    by_half = simulated.log_likelihoods.reshape(len(groups), reading_count, 2, half_size)
    group_values = quantity[groups][:, None]
    half_values = quantity[groups].reshape(-1, 2, half_size)[:, half_index]
    whole = _reweight_draws(simulated.log_likelihoods, group_values)
    half = _reweight_draws(by_half[:, np.arange(reading_count), half_index], half_values)
    # Estimated likelihoods add a bias that is inversely proportional to their sample size.
    integration_bias = np.zeros_like(whole)
    for log_likelihoods in simulated.half_log_likelihoods:
        integration_bias += (_reweight_draws(log_likelihoods, group_values) - whole) / 2
    is_valid = np.isfinite(whole + half).all(axis=0)
    if is_valid.sum() < 2:
        return GainEstimate(np.nan, np.nan, np.inf, np.nan, 0.0, np.nan)
    whole = whole[:, is_valid]
    increases = whole - half[:, is_valid]
    integration_bias = np.nan_to_num(integration_bias[:, is_valid])

    increase = float(increases[0].mean().clip(0, _SATURATED_INCREASE))
    saturation = increase / _MAX_INCREASE
    multiplier = _sum_further_increases(saturation)
    # The increases decay more slowly if the information is spread over many unknowns.
    slow_multiplier = _sum_further_increases(np.sqrt(saturation))
    gains, explained, total = whole + multiplier * increases - integration_bias
    gain = max(float(gains.mean()), 0.0)
    saturation_error = _CORRECTION_ERROR * (slow_multiplier - 1) * increase
    # A draw's influence on the gain has at least this sd in a linear-Gaussian model.
    influence_sd = max(whole[0].std(), -np.expm1(-2 * gain) / np.sqrt(2))
    posterior_variance = influence_sd**2 / min(effective_draw_count, groups.size, len(quantity))
    return GainEstimate(
        gain=gain,
        sampling_error=np.sqrt(gains.var() / len(gains) + posterior_variance),
        saturation_error=np.inf if increase == _SATURATED_INCREASE else saturation_error,
        integration_error=_CORRECTION_ERROR * abs(integration_bias[0].mean()),
        lower_bound=float((whole[0] - integration_bias[0]).mean()),
        variance_reduction=float(np.clip(explained.mean() / total.mean(), 0, 1)),
    )


def _sum_further_increases(saturation: float) -> float:
    """Return the total increase from all further doublings of a group, relative to the last one.

    The increases form a geometric series. Its ratio is 1/2 for a small gain, where `saturation` is
    0, and tends to 1 as `saturation` does.
    """
    ratio = (1 + saturation) / 2
    return ratio / (1 - ratio)


def _arrange_groups(
    draw_count: int, group_size: int, reading_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return shuffled groups of draws that are far apart in their chains, over (group, draw).

    There are at most `reading_count` groups. They repeat if that count exceeds the draws.
    """
    stride = draw_count // group_size
    starts = np.linspace(0, stride - 1, min(stride, reading_count)).astype(int)
    starts = starts.repeat(np.clip(reading_count // draw_count, 1, _MAX_READINGS_PER_DRAW))
    return rng.permuted(starts[:, None] + stride * np.arange(group_size), axis=1)


def _reweight_draws(log_likelihoods: np.ndarray, quantity: np.ndarray) -> np.ndarray:
    """Return three statistics of each reading's weights on the last axis, which is the draws.

    They are the divergence from uniform weights, the squared shift of the mean of `quantity`, and
    the unweighted variance of `quantity`.
    """
    shifted = log_likelihoods - log_likelihoods.max(axis=-1, keepdims=True)
    shifted = shifted.clip(np.log(np.finfo(float).tiny) / 2)  # Denormal weights are slow.
    weights = np.exp(shifted)
    total = weights.sum(axis=-1)
    divergence = np.vecdot(weights, shifted) / total - np.log(total / weights.shape[-1])
    shift = np.vecdot(weights, quantity) / total - quantity.mean(axis=-1)
    return np.stack(np.broadcast_arrays(divergence, shift**2, quantity.var(axis=-1)))
