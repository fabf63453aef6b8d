"""The search for regions that a proposal does not cover.

The *exploration sample* has inflated sds. A half-space at a distance of 6 holds 1e-9 of the
population, but 2% of the points with an sd of 3, in any dimension and whether or not the output
rises toward it. A *descent* moves an uncovered hit toward the origin, to the center of its region.

Noise is one further normal, the last. A point where the event has the probability p is a hit if
that normal exceeds `-ndtri(p)`.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from bmc_pymc.analysis.margins.aleatory_sample import Mixture
from bmc_pymc.analysis.margins.rare_events.evaluators import Evaluator
from bmc_pymc.analysis.margins.rare_events.events import MIN_PROBABILITY, Events, EventStatistics
from bmc_pymc.analysis.margins.rare_events.proposal import GaussianMixture, compute_log_density
from bmc_pymc.backend.batched import iterate_chunks

_EXPLORATION_POINT_COUNT = 8_192
# Each point has one of these sds. The small ones reach regions that are bounded on their far side.
_EXPLORATION_SDS = (1.5, 2.0, 2.5, 3.0)
# The limit on the magnitude of an exploration point's normals, before `tail_scales` apply. Larger
# values are not needed, and the function is likely to fail there.
_MAX_EXPLORATION_NORMAL = 8.5
# A hit is covered if its importance weight is at most this multiple of the event's probability.
# Under a unit normal at the center of a half-space, the largest multiple is about 15.
_MAX_RELATIVE_WEIGHT = 100.0
# A center covers the half-space that faces away from the origin, and whose boundary is this many
# sds nearer to the origin than the center is.
_HALF_SPACE_MARGIN = 1.0
# In a draw with a larger probability, the proposal's population component finds the regions.
_MAX_RARE_PROBABILITY = 0.01
# The upper limit of the probability with which a reference population's weights are compared. An
# event that is common in that population but rare in most draws then still has its regions found.
_MAX_SHARED_PROBABILITY = 1e-3
# Weights are compared with at least this quantile of the draws' probabilities. No summary needs
# the probabilities of lower draws.
_MIN_DRAW_LEVEL = 0.02
# The largest distance of a region's center from the origin, in the sds of the widest draw. A more
# distant region adds nothing to a reported probability.
_MAX_CENTER_DISTANCE = 8.5
# The search fails if it finds more regions than this.
_MAX_REGION_COUNT = 64
# The search ends after this many descents have led to regions that were already covered.
_MAX_REDUNDANT_DESCENT_COUNT = 32
# A step samples points about a contracted center, and moves to the mean of the hits. These counts
# keep the error of a center near 1 sd in any dimension.
_MIN_DESCENT_POINT_COUNT = 64
_DESCENT_POINTS_PER_DIMENSION = 10
# The steps of a descent. Together they divide the normals that the event does not constrain by 30.
_DESCENT_STEP_COUNT = 12
# The fraction of its distance by which a full step moves toward the origin.
_CONTRACTION = 0.25
# A region's center is the mean of this many last steps, which reduces its noise.
_AVERAGED_STEP_COUNT = 4


@dataclass(frozen=True)
class Exploration:
    """The exploration sample: `normals` over (draw, point, normal), and outputs by chunk."""

    normals: np.ndarray
    chunks: list[tuple[slice, Mixture]]

    @classmethod
    def draw_sample(cls, evaluator: Evaluator) -> Exploration:
        """Run the function at new points, which are spread evenly over the search draws."""
        draw_count = evaluator.search_draw_count
        point_count = -(-_EXPLORATION_POINT_COUNT // draw_count)
        normals = evaluator.rng.standard_normal((draw_count, point_count, evaluator.dimension))
        normals *= np.resize(_EXPLORATION_SDS, (draw_count, point_count, 1))
        normals = normals.clip(-_MAX_EXPLORATION_NORMAL, _MAX_EXPLORATION_NORMAL)
        # Half of the points cover the widest draw, which a reference population may not reach.
        normals[:, point_count // 2 :] *= evaluator.tail_scales
        slices = iterate_chunks(draw_count, point_count * evaluator.source.output_count)
        chunks = [(draws, evaluator.evaluate_normals(draws, normals[draws])) for draws in slices]
        return cls(normals, chunks)

    def compute_hit_probabilities(self, events: Events, limits: np.ndarray) -> np.ndarray:
        """Return P(event) over (draw, point, event), given `limits` over (draw, event)."""
        limits = np.broadcast_to(limits, (len(self.normals), len(events)))
        return np.concatenate(
            [
                events.compute_hit_probabilities(mixture[..., events.output_indices], limits[draws])
                for draws, mixture in self.chunks
            ]
        )

    def select_typical_draw(self, output_index: int) -> int:
        """Return the search draw whose median output is the median over all draws."""
        outputs = np.vstack([mixture.mean[..., output_index] for _, mixture in self.chunks])
        medians = np.sort(outputs, axis=1)[:, outputs.shape[1] // 2]
        return int(np.argsort(medians)[len(medians) // 2])


def _find_in_half_spaces(points: np.ndarray, centers: list[np.ndarray]) -> np.ndarray:
    """Return which of `points` lie in the half-space of any of `centers`."""
    is_inside = np.zeros(len(points), dtype=bool)
    for center in centers:
        distance = np.linalg.norm(center)
        is_inside |= points @ center >= distance * (distance - _HALF_SPACE_MARGIN)
    return is_inside


class RegionSearch:
    """The known regions of one event, and the search for others.

    Attributes
    ----------
    fitted
        The latest mixture that was fitted to the event's hits, if there were any.
    has_failed
        Whether hits remain uncovered because there are too many regions.
    """

    def __init__(
        self, evaluator: Evaluator, exploration: Exploration, fitted: GaussianMixture | None
    ) -> None:
        self.fitted = fitted
        self.has_failed = False
        self._evaluator = evaluator
        self._exploration = exploration
        self._initial_centers = np.empty((0, evaluator.dimension))
        if fitted is not None:
            self._initial_centers = fitted.means
        # The ends of the descents to new regions, and the steps of all descents. Both include the
        # normal of the noise.
        self._found_centers: list[np.ndarray] = []
        self._visited_points: list[np.ndarray] = []
        self._descent_count = 0
        self._redundant_count = 0

    @property
    def centers(self) -> np.ndarray:
        """The centers of the regions that can matter, over (region, normal)."""
        scales = np.append(self._evaluator.tail_scales, 1)
        found = [
            center[:-1]
            for center in self._found_centers
            if np.linalg.norm(center / scales) <= _MAX_CENTER_DISTANCE
        ]
        return np.vstack([self._initial_centers, *found])

    def covers_event(self, event: Events, statistics: EventStatistics) -> bool:
        """Return whether every hit of `event` is covered, given the search draws' `statistics`."""
        points, _ = self._select_uncovered_hits(event, statistics)
        return not len(points)

    def add_uncovered_regions(self, event: Events, statistics: EventStatistics) -> bool:
        """Descend from the uncovered hits of `event`, and return whether `centers` has grown."""
        center_count = len(self.centers)
        points, draw_indices = self._select_uncovered_hits(event, statistics)
        probabilities = self._compute_reference_probabilities(statistics)
        while len(points) and self._redundant_count < _MAX_REDUNDANT_DESCENT_COUNT:
            if len(self._found_centers) == _MAX_REGION_COUNT:
                self.has_failed = True
                break
            # Alternate between the most probable hit and the one farthest from known regions.
            self._descent_count += 1
            if self._descent_count % 2 == 0:
                index = np.argmax(self._compute_log_weights(points))
            else:
                index = np.argmax(compute_log_density(points))
            draw_index = draw_indices[index]
            limit = statistics.limit[[draw_index]]
            visited_count = len(self._visited_points)
            self._descend_from_hit(
                event, points[index], draw_index, limit, probabilities[draw_index]
            )
            is_uncovered = ~_find_in_half_spaces(points, self._visited_points[visited_count:])
            points = points[is_uncovered]
            draw_indices = draw_indices[is_uncovered]
        return len(self.centers) > center_count

    def _compute_reference_probabilities(self, statistics: EventStatistics) -> np.ndarray:
        """Return the probability with which each search draw's importance weights are compared."""
        probabilities = statistics.probability[:, 0]
        if self._evaluator.is_shared:
            probabilities = probabilities.clip(max=_MAX_SHARED_PROBABILITY)
        return probabilities.clip(max(np.quantile(probabilities, _MIN_DRAW_LEVEL), MIN_PROBABILITY))

    def _select_uncovered_hits(
        self, event: Events, statistics: EventStatistics
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the uncovered hits over (hit, normal), and the search draw of each."""
        exploration = self._exploration
        hit_probabilities = exploration.compute_hit_probabilities(event, statistics.limit)[..., 0]
        probabilities = self._compute_reference_probabilities(statistics)
        is_rare = probabilities <= _MAX_RARE_PROBABILITY
        # Where the event is no more probable than on average, no region adds to its probability.
        is_hit = (hit_probabilities > probabilities[:, None]) & is_rare[:, None]
        draw_indices, _ = np.nonzero(is_hit)
        noise_normals = -ndtri(hit_probabilities[is_hit].clip(max=0.5))
        points = np.column_stack([exploration.normals[is_hit], noise_normals])
        is_covered = self._find_covered(points, probabilities[draw_indices])
        is_covered |= _find_in_half_spaces(points, self._visited_points)
        return points[~is_covered], draw_indices[~is_covered]

    def _compute_log_weights(self, points: np.ndarray) -> np.ndarray:
        """Return each hit's log importance weight under a unit normal at the best found center."""
        centers = np.reshape(self._found_centers, (-1, points.shape[1]))[:, :-1]
        log_weights = -points[:, :-1] @ centers.T - compute_log_density(centers)
        # The initial value is the weight under the population itself.
        return log_weights.min(axis=1, initial=0) + np.log(ndtr(-points[:, -1]))

    def _find_covered(self, points: np.ndarray, probabilities: np.ndarray | float) -> np.ndarray:
        """Return which hits belong to a known region, for an event of `probabilities`.

        Only the ends of descents count. A fitted component can rest on one stray point, or be so
        wide that it covers a region's distant hits but not those that hold its probability.
        """
        max_log_weights = np.log(_MAX_RELATIVE_WEIGHT * probabilities)
        has_small_weight = self._compute_log_weights(points) <= max_log_weights
        return has_small_weight | _find_in_half_spaces(points, self._found_centers)

    def _is_covered_by_fit(self, center: np.ndarray, probability: float) -> bool:
        """Return whether the fitted mixture samples the region around `center` adequately."""
        if self.fitted is None:
            return False
        weight = np.exp(self.fitted.compute_log_weights(center[None, :-1])) * ndtr(-center[-1])
        return weight.item() <= _MAX_RELATIVE_WEIGHT * probability

    def _descend_from_hit(
        self,
        event: Events,
        point: np.ndarray,
        draw_index: int,
        limit: np.ndarray,
        probability: float,
    ) -> None:
        """Follow the region of the hit `point` toward the origin, and record it if it is new."""
        evaluator = self._evaluator
        path = [point]
        step_size = 1.0
        point_count = max(_MIN_DESCENT_POINT_COUNT, _DESCENT_POINTS_PER_DIMENSION * len(point))
        for _ in range(_DESCENT_STEP_COUNT):
            offsets = evaluator.rng.standard_normal((point_count, len(point)))
            points = (1 - step_size * _CONTRACTION) * path[-1] + step_size * offsets
            draws = slice(draw_index, draw_index + 1)
            mixture = evaluator.evaluate_normals(draws, points[None, :, :-1])
            selected = mixture[..., event.output_indices]
            is_hit = event.compute_hit_probabilities(selected, limit).ravel() > ndtr(-points[:, -1])
            if not is_hit.any():
                step_size /= 2
                continue
            step_size = min(2 * step_size, 1.0)
            path.append(points[is_hit].mean(axis=0))
            if self._find_covered(path[-1][None], probability).item():
                self._redundant_count += 1
                break
        else:
            self._found_centers.append(np.mean(path[-_AVERAGED_STEP_COUNT:], axis=0))
            path.append(self._found_centers[-1])
            self._redundant_count += self._is_covered_by_fit(path[-1], probability)
        self._visited_points += path
