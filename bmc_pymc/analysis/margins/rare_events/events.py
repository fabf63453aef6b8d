"""The events to estimate, and their statistics in a weighted sample."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from bmc_pymc.analysis.margins.aleatory_sample import Mixture
from bmc_pymc.likelihood.quantiles import invert_cdf

# The smallest probability that is reported. The quantile functions of most priors end at 1e-15.
MIN_PROBABILITY = 1e-13
# Avoids 0 / 0 where a sample has no hit.
MIN_DIVISOR = 1e-300
# Replaces an infinite limit, at which an observation model's CDF need not be defined.
_MAX_LIMIT = 1e300
# The slope of a quantile is a finite difference over this ratio of tail probabilities.
_SLOPE_PROBABILITY_RATIO = 1.5


@dataclass(frozen=True)
class WeightedSample:
    """An importance sample for some draws. A first axis of length 1 applies to all of them.

    `normals` are over (draw, point, normal), and `mixture` over (draw, point, output). `weights`
    are over (draw, point), and include the division by the number of points.
    """

    normals: np.ndarray
    mixture: Mixture
    weights: np.ndarray


@dataclass(frozen=True)
class EventStatistics:
    """Estimates over (draw, event).

    Attributes
    ----------
    limit, probability
        The limit, and the probability of lying past it. One was given, and the other estimated.
    relative_error
        The Monte Carlo error of the probability, divided by the probability.
    hit_count
        The effective number of hits: the sum of their weights, divided by the largest weight.
    failed, extrapolated, infinite
        The probabilities of a failed run, of an extrapolated run, and of an infinite output that
        is past the limit.
    """

    limit: np.ndarray
    probability: np.ndarray
    relative_error: np.ndarray
    hit_count: np.ndarray
    failed: np.ndarray
    extrapolated: np.ndarray
    infinite: np.ndarray

    @classmethod
    def from_chunks(cls, chunks: Sequence[EventStatistics]) -> Self:
        """Concatenate the statistics of consecutive draws."""
        names = [field.name for field in fields(cls)]
        return cls(**{name: np.vstack([vars(chunk)[name] for chunk in chunks]) for name in names})

    def __getitem__(self, index: Any) -> Self:
        return replace(self, **{name: array[index] for name, array in vars(self).items()})


@dataclass(frozen=True)
class Events:
    """The events `sign * (output - limit) > 0`, for the source's outputs at `output_indices`.

    Either `limits` gives each event's limit, or each draw's limit is the quantile whose tail has
    `tail_probability`.
    """

    sign: int
    output_indices: np.ndarray
    limits: np.ndarray | None = None
    tail_probability: float | None = None

    def __len__(self) -> int:
        return len(self.output_indices)

    def __getitem__(self, indices: np.ndarray) -> Self:
        limits = None if self.limits is None else self.limits[indices]
        return replace(self, output_indices=self.output_indices[indices], limits=limits)

    def compute_hit_probabilities(self, mixture: Mixture, limits: np.ndarray) -> np.ndarray:
        """Return P(event) over (draw, point, event), given `limits` over (draw, event)."""
        finite_limits = limits[:, None].clip(-_MAX_LIMIT, _MAX_LIMIT)
        return mixture.compute_tail_probabilities(finite_limits, self.sign)

    def compute_statistics(self, sample: WeightedSample) -> tuple[EventStatistics, np.ndarray]:
        """Return the statistics, and each point's share of each event over (draw, point, event).

        The mixture of `sample` has one output for each event.
        """
        mixture = sample.mixture
        weights = sample.weights[..., None]
        if self.limits is None:
            limits = self._solve_limits(sample, self.tail_probability)
        else:
            limits = self.limits[None]
        terms = weights * self.compute_hit_probabilities(mixture, limits)
        probability = terms.sum(axis=1)
        sum_of_squares = np.einsum("dpe,dpe->de", terms, terms)
        error = np.sqrt((sum_of_squares - probability**2 / terms.shape[1]).clip(0))
        if self.limits is None:
            # If the output has a point mass at its quantile, there may be no hit past it.
            probability = probability.clip(self.tail_probability)
            inclusive_limits = np.nextafter(limits, -self.sign * np.inf)
            inclusive_terms = weights * self.compute_hit_probabilities(mixture, inclusive_limits)
            largest_shares, shares = _normalize_terms(inclusive_terms)
            shares = (shares + _normalize_terms(terms)[1]) / 2
        else:
            largest_shares, shares = _normalize_terms(terms)

        def sum_weights(mask: np.ndarray | None) -> np.ndarray:
            if mask is None or not mask.any():
                return np.zeros(probability.shape)
            return (weights * mask).sum(axis=1)

        is_failed = np.isnan(mixture.mean)
        if mixture.extrapolated is not None:
            is_failed &= ~mixture.extrapolated
        has_hits = probability > 0
        statistics = EventStatistics(
            limit=np.broadcast_to(limits, probability.shape),
            probability=probability,
            relative_error=np.where(has_hits, error / probability.clip(MIN_DIVISOR), np.inf),
            hit_count=np.where(largest_shares > 0, 1 / largest_shares.clip(MIN_DIVISOR), 0),
            failed=sum_weights(is_failed),
            extrapolated=sum_weights(mixture.extrapolated),
            infinite=sum_weights(mixture.mean == self.sign * np.inf),
        )
        return statistics, shares

    def compute_slopes(self, sample: WeightedSample, statistics: EventStatistics) -> np.ndarray:
        """Return the change of the estimated quantity for a unit change of the log probability."""
        if self.tail_probability is None:
            return statistics.probability
        nearer_limits = self._solve_limits(sample, _SLOPE_PROBABILITY_RATIO * self.tail_probability)
        with np.errstate(invalid="ignore"):
            slopes = np.abs(statistics.limit - nearer_limits) / np.log(_SLOPE_PROBABILITY_RATIO)
        return np.where(np.isfinite(slopes), slopes, 0)

    def _solve_limits(self, sample: WeightedSample, tail_probability: float | None) -> np.ndarray:
        """Return the quantiles over (draw, event), with unknown outputs past every limit."""
        assert tail_probability is not None
        mixture = sample.mixture
        signed_mean = np.where(np.isnan(mixture.mean), np.inf, self.sign * mixture.mean)
        quantiles = _select_weighted_quantiles(signed_mean, sample.weights, tail_probability)
        if mixture.noise is not None or mixture.sd.any():
            quantiles = self._solve_noisy_quantiles(sample, quantiles, tail_probability)
        if not mixture.is_log:
            return self.sign * quantiles
        # A lower limit among unknown outputs must stay infinite, and not become zero.
        is_infinite = mixture.mean == self.sign * np.inf
        infinite_probability = (sample.weights[..., None] * is_infinite).sum(axis=1)
        is_unknown = (quantiles == np.inf) & (infinite_probability <= tail_probability)
        with np.errstate(over="ignore"):
            return np.where(is_unknown, self.sign * np.inf, np.exp(self.sign * quantiles))

    def _solve_noisy_quantiles(
        self, sample: WeightedSample, mean_quantiles: np.ndarray, tail_probability: float
    ) -> np.ndarray:
        """Return the quantiles of `sign * reading`, starting from those of `sign * mean`."""
        mixture = replace(sample.mixture, is_log=False)
        draw_indices, event_indices = np.indices(mean_quantiles.shape).reshape(2, -1)

        def compute_scaled_cdf(signed_limits: np.ndarray, indices: np.ndarray) -> np.ndarray:
            """Return an increasing function that is 0.5 at the quantile, and exact in the tail."""
            selected = mixture[draw_indices[indices], :, event_indices[indices]]
            limits = self.sign * signed_limits[:, None]
            tails = selected.compute_tail_probabilities(limits, self.sign)
            probabilities = np.einsum("ip,ip->i", tails, sample.weights[draw_indices[indices]])
            return tail_probability / (tail_probability + probabilities)

        starts = mean_quantiles.ravel()
        roots = invert_cdf(compute_scaled_cdf, np.full(len(starts), 0.5), starts)
        # Without a root, the conservative limit is infinite.
        roots = np.where(np.isnan(roots), np.inf, roots)
        return np.where(np.isfinite(starts), roots, starts).reshape(mean_quantiles.shape)


def _normalize_terms(terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the largest share over (draw, event), and each point's share of the sum of `terms`."""
    shares = terms / terms.sum(axis=1, keepdims=True).clip(MIN_DIVISOR)
    return shares.max(axis=1), shares


def _select_weighted_quantiles(
    values: np.ndarray, weights: np.ndarray, tail_probability: float
) -> np.ndarray:
    """Return, over (draw, event), the least of `values` with at most that weight above it."""
    order = np.argsort(-values, axis=1)
    tail_weights = np.take_along_axis(weights[..., None], order, axis=1).cumsum(axis=1)
    ranks = (tail_weights <= tail_probability).sum(axis=1, keepdims=True)
    descending_values = np.take_along_axis(values, order, axis=1)
    return np.take_along_axis(descending_values, ranks.clip(max=values.shape[1] - 1), axis=1)[:, 0]
