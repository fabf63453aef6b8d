"""A check of importance sampling against the first plain sample.

That sample has more points near the origin than the search for regions has. It can therefore hit
a thin region, such as a resonance, that the search missed.
"""

import numpy as np
from scipy.special import gammainc

from bmc_pymc.analysis.margins.aleatory_sample import MixtureSource
from bmc_pymc.analysis.margins.draw_estimates import DrawEstimates
from bmc_pymc.analysis.margins.rare_events.events import Events

# The limit on the probability of rejecting any of several correct estimates.
_SIGNIFICANCE_LEVEL = 1e-3
# The expected number of hits is multiplied by this factor, which allows for the estimates' error.
_EXPECTED_HIT_FACTOR = 1.5


def compare_with_plain_sample(
    source: MixtureSource, events: Events, weighted: DrawEstimates
) -> tuple[np.ndarray, np.ndarray]:
    """Return each event's rough probability, and whether it has too many hits for `weighted`.

    The probability is pooled over the draws, and does not come from importance sampling.
    """
    if events.limits is None:
        limits = events.sign * weighted.values
        probabilities = np.full(limits.shape, events.tail_probability)
    else:
        limits = np.broadcast_to(events.limits, weighted.values.shape)
        probabilities = weighted.values
    hit_counts, point_count = _count_plain_hits(source, events, limits)
    expected_counts = _EXPECTED_HIT_FACTOR * point_count * probabilities.sum(axis=0)
    # This is the probability that a Poisson count is at least `hit_counts`. Noise makes hit counts
    # fractional, and a count below 1 is no evidence of a region.
    p_values = np.where(hit_counts >= 1, gammainc(hit_counts, expected_counts), 1)
    is_rejected = p_values < _SIGNIFICANCE_LEVEL / len(events)
    is_contradicted = is_rejected & weighted.is_resolved.any(axis=0)
    if events.limits is None:
        return probabilities[0], is_contradicted
    return hit_counts / (point_count * len(limits)), is_contradicted


def _count_plain_hits(
    source: MixtureSource, events: Events, limits: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return each event's hits over all draws, and the number of points in each draw.

    `limits` are over (draw, event). No point is past an infinite limit.
    """
    hit_counts = np.zeros(len(events))
    # A batch of events is no larger than the outputs, for which the chunks of draws are sized.
    batches = np.array_split(np.arange(len(events)), -(-len(events) // source.output_count))
    first_draw = 0
    for mixture in next(source.iterate_samples()):
        draw_limits = limits[first_draw : first_draw + len(mixture.mean)]
        first_draw += len(mixture.mean)
        for batch in batches:
            selected = mixture[..., events.output_indices[batch]]
            hits = events.compute_hit_probabilities(selected, draw_limits[:, batch]).sum(axis=1)
            hit_counts[batch] += hits.sum(axis=0, where=np.isfinite(draw_limits[:, batch]))
    return hit_counts, mixture.component_count
