"""`ImportanceSample`: the points of several proposals as one weighted sample."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logsumexp, softmax

from bmc_pymc.inference.importance.proposal import Proposal, count_required_points

# The number of most recent batches that a sample retains. Each new batch is evaluated under the
# proposal of every retained one.
MAX_BATCH_COUNT = 6
# The maximum number of points that are kept from one batch. They suffice to fit a proposal.
MAX_POINTS_PER_BATCH = 5_000
# A point is uncovered if the target's density exceeds the proposal's by more than this factor. An
# independence chain stays at such a point for about as many steps.
MAX_COVERED_RATIO = 15.0
# The expectation-maximization steps after components are added, which reassign the points to them.
_STEP_COUNT_AFTER_ADDITION = 2


@dataclass(frozen=True)
class ImportanceSample:
    """Batches that are weighted against the sum of their proposals (Owen and Zhou, 2000).

    Weighted against its own proposal alone, a batch that missed a tail would appear the best.

    Attributes
    ----------
    proposals, batch_sizes
        The proposal of each batch, and the number of points that it drew.
    points, logp, batch_indices
        The points with a finite log density, that density, and the batch of each.
    proposal_logpdf
        The log density of each proposal, over (batch, point).
    """

    proposals: list[Proposal]
    batch_sizes: list[int]
    points: np.ndarray
    logp: np.ndarray
    batch_indices: np.ndarray
    proposal_logpdf: np.ndarray

    @classmethod
    def create_empty(cls, dimension: int) -> Self:
        no_values = np.empty(0)
        return cls([], [], np.empty((0, dimension)), no_values, no_values, np.empty((0, 0)))

    def add_batch(self, proposal: Proposal, points: np.ndarray, logp: np.ndarray) -> Self:
        """Add independent draws of `proposal`, with the target's log density at each."""
        batch_size = min(len(points), MAX_POINTS_PER_BATCH)
        new_indices = np.flatnonzero(np.isfinite(logp[:batch_size]))
        dropped_batch_count = int(len(self.proposals) == MAX_BATCH_COUNT)
        is_kept = self.batch_indices >= dropped_batch_count
        proposals = [*self.proposals[dropped_batch_count:], proposal]
        at_old_points = np.vstack(
            [
                self.proposal_logpdf[dropped_batch_count:, is_kept],
                proposal.compute_logpdf(self.points[is_kept]),
            ]
        )
        at_new_points = [each.compute_logpdf(points[new_indices]) for each in proposals]
        new_batch_indices = np.full(len(new_indices), len(proposals) - 1)
        return type(self)(
            proposals=proposals,
            batch_sizes=[*self.batch_sizes[dropped_batch_count:], batch_size],
            points=np.vstack([self.points[is_kept], points[new_indices]]),
            logp=np.append(self.logp[is_kept], logp[new_indices]),
            batch_indices=np.append(
                self.batch_indices[is_kept] - dropped_batch_count, new_batch_indices
            ),
            proposal_logpdf=np.hstack([at_old_points, at_new_points]),
        )

    def compute_log_weights(self) -> np.ndarray:
        """Return log weights whose sum estimates the integral of the target's density."""
        log_sum = logsumexp(self.proposal_logpdf + np.log(self.batch_sizes)[:, None], axis=0)
        return np.where(np.isfinite(log_sum), self.logp - log_sum, -np.inf)

    def estimate_uncovered_mass(self, proposal: Proposal) -> float:
        """Return the target's probability where `proposal` is so low that a chain would stall."""
        if not len(self.logp):
            return 0.0
        log_weights = self.compute_log_weights()
        log_ratios = self.logp - logsumexp(log_weights) - proposal.compute_logpdf(self.points)
        return float(softmax(log_weights)[log_ratios > np.log(MAX_COVERED_RATIO)].sum())

    def fit_proposal(self, proposal: Proposal, max_new_component_count: int) -> Proposal:
        """Refit `proposal`, after adding components where its density is too low."""
        if not len(self.logp):
            return proposal
        dimension = self.points.shape[1]
        log_weights = self.compute_log_weights()
        # Capping the largest weights keeps a single point from dominating the first fits.
        capped_count = count_required_points(dimension) + 1
        weights = softmax(log_weights.clip(max=np.sort(log_weights)[-capped_count:][0]))
        effective_size = 1 / (weights**2).sum()
        proposal = proposal.fit_points(self.points, weights, effective_size)

        parameter_count = (
            sum(part.parameter_count for part in proposal.components if part.warps)
            + len(proposal.components) * dimension
        )
        points_per_component = 10 + dimension * (dimension + 3) / 2
        supported_count = int((effective_size - parameter_count) / points_per_component - 1)
        new_count = min(max_new_component_count, supported_count)
        if new_count <= 0:
            return proposal
        for _ in range(new_count):
            # This is each point's contribution to the variance of the proposal's weights.
            contributions = log_weights + self.logp - proposal.compute_logpdf(self.points)
            index = np.nanargmax(contributions)
            source = self.proposals[int(self.batch_indices[index])]
            proposal = proposal.add_component(self.points[index], source)
        for _ in range(_STEP_COUNT_AFTER_ADDITION):
            proposal = proposal.fit_points(self.points, weights, effective_size)
        return proposal
