"""Each epistemic draw's estimate of one statistic, whichever sampling method gave it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bmc_pymc.analysis.margins.quantity import Estimate


@dataclass(frozen=True)
class DrawEstimates:
    """Arrays whose last axis is the events, each of which is one output with one limit or level.

    Attributes
    ----------
    values, errors
        A probability or a quantile, and its inner Monte Carlo error, over (draw, event).
    failed, extrapolated, infinite
        The probabilities of a failed run, of an extrapolated run, and of an infinite output that
        is past the limit, over (draw, event).
    is_resolved
        Whether the epistemic quantiles of `values` are accurate, over (level, event).
    is_weighted, is_shared
        Whether importance sampling gave the estimates, and whether all draws then used the same
        runs, so that their errors do not average out.
    """

    values: np.ndarray
    errors: np.ndarray
    failed: np.ndarray
    extrapolated: np.ndarray
    infinite: np.ndarray
    is_resolved: np.ndarray
    is_weighted: np.ndarray
    is_shared: np.ndarray

    @classmethod
    def allocate_unresolved(cls, draw_count: int, level_count: int, event_count: int) -> Self:
        """Return zeros, of which nothing is resolved."""
        shape = (draw_count, event_count)
        return cls(
            values=np.zeros(shape),
            errors=np.zeros(shape),
            failed=np.zeros(shape),
            extrapolated=np.zeros(shape),
            infinite=np.zeros(shape),
            is_resolved=np.zeros((level_count, event_count), dtype=bool),
            is_weighted=np.zeros(event_count, dtype=bool),
            is_shared=np.zeros(event_count, dtype=bool),
        )

    @classmethod
    def from_plain_sample(
        cls, values: np.ndarray, errors: np.ndarray, estimate: Estimate, is_resolved: np.ndarray
    ) -> Self:
        """Return copies of the arrays. The events cycle through the outputs of `estimate`."""
        draw_count, event_count = values.shape
        repeat_count = event_count // estimate.failed_fraction.shape[1]
        return replace(
            cls.allocate_unresolved(draw_count, len(is_resolved), event_count),
            values=values.copy(),
            errors=errors.copy(),
            failed=np.tile(estimate.failed_fraction, repeat_count),
            extrapolated=np.tile(estimate.extrapolated_fraction, repeat_count),
            is_resolved=is_resolved.copy(),
        )

    def __getitem__(self, events: np.ndarray) -> Self:
        return replace(self, **{name: array[..., events] for name, array in vars(self).items()})

    @property
    def has_resolved_upper_half(self) -> np.ndarray:
        """Whether each event is resolved at the middle level and at all higher levels."""
        return np.all(self.is_resolved[len(self.is_resolved) // 2 :], axis=0)

    def store_events(self, indices: np.ndarray, other: DrawEstimates) -> None:
        """Overwrite the events at `indices` with the qualifying events of `other`.

        An event of `other` qualifies if it resolves the upper half of the levels, or else more
        levels than are resolved here.
        """
        resolves_more = other.is_resolved.sum(axis=0) > self.is_resolved[:, indices].sum(axis=0)
        is_better = other.has_resolved_upper_half | resolves_more
        for name, array in vars(self).items():
            array[..., indices[is_better]] = vars(other)[name][..., is_better]

    def copy_unknown_fractions(self, estimate: Estimate) -> Estimate:
        """Return `estimate` with each output's largest failed and extrapolated fractions."""
        draw_count, output_count = estimate.failed_fraction.shape
        shape = (draw_count, -1, output_count)
        return replace(
            estimate,
            failed_fraction=self.failed.reshape(shape).max(axis=1),
            extrapolated_fraction=self.extrapolated.reshape(shape).max(axis=1),
        )
