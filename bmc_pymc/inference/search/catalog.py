"""`ModeCatalog`: the distinct maxima of a search, and how often each was reached."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from bmc_pymc.inference.search.maxima import NEGLIGIBLE_LOGP_DROP, maximize_target
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.search.ravines import RETURN_ITERATION_COUNT
from bmc_pymc.inference.search.valleys import measure_valley_depth
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.inference.targets.periodic import wrap_angles

# A mode is confirmed once this many starts have reached it.
CONFIRMATION_COUNT = 3
# On a thin ridge or a noisy surface, starts stop at different points of one mode. So a maximum
# also confirms a mode if each of its coordinates is within this many standard deviations.
CONFIRMATION_DISTANCE = 3.0
# Two maxima within this Mahalanobis distance are one mode.
SAME_MODE_DISTANCE = 1.0
# Two maxima are also one mode if the log density between them falls by less than this.
MIN_VALLEY_DEPTH = 1.0
# The number of points between two maxima at which that valley is measured.
VALLEY_PROBE_COUNT = 7
# A new maximum is tested for a valley against this many of the nearest modes.
TESTED_NEIGHBOR_COUNT = 3
# Halving a chord of a curved ridge divides its valley's depth by 16, and leaves a true valley as it
# is. Two maxima are separate unless each halving reduces the depth to below this fraction.
MAX_DEPTH_RATIO = 0.4
# The maximum number of such halvings for one pair of maxima.
MAX_BISECTION_COUNT = 16


class _Segment(NamedTuple):
    """A straight path, and the depth of the valley on it."""

    depth: float
    first: np.ndarray
    second: np.ndarray


class ModeCatalog:
    """The modes found so far. `hit_counts` has the number of starts that reached each one."""

    def __init__(self, target: ModelTarget) -> None:
        self._target = target
        self.modes: list[LaplaceApproximation] = []
        self.hit_counts: list[int] = []
        self._end_points: list[np.ndarray] = []

    @property
    def highest_mode(self) -> LaplaceApproximation:
        return max(self.modes, key=lambda mode: mode.logp)

    def add_maxima(self, maxima: list[LaplaceApproximation]) -> None:
        """Count each maximum as a hit of a known mode, or list it as a new one."""
        if not maxima:
            return
        maxima = sorted(maxima, key=lambda maximum: -maximum.logp)
        points = np.array([maximum.point for maximum in maxima])
        if (is_periodic := self._target.is_periodic).any():
            points = wrap_angles(points, (self.modes or maxima)[0].point, is_periodic)
            maxima = [replace(m, point=point) for m, point in zip(maxima, points, strict=True)]
        self._end_points += list(points)
        distances = np.full((len(self.modes) + len(maxima), len(maxima)), np.inf)
        for index, mode in enumerate(self.modes):
            distances[index] = mode.compute_distance(points)
        min_log_mass = max(maxima[0].log_mass, *(mode.log_mass for mode in self.modes), -np.inf)
        min_log_mass -= NEGLIGIBLE_LOGP_DROP
        # With sampled aleatory values, the masses are meaningless until the units are fitted.
        if self._target.standardization:
            min_log_mass = -np.inf
        for column, maximum in enumerate(maxima):
            is_negligible = maximum.log_mass < min_log_mass
            match = self._find_mode(maximum, distances[: len(self.modes), column], is_negligible)
            if match is None:
                distances[len(self.modes)] = maximum.compute_distance(points)
                self.modes.append(maximum)
                self.hit_counts.append(1)
                continue
            self.hit_counts[match] += 1
            if maximum.logp > self.modes[match].logp:
                distances[match] = maximum.compute_distance(points)
                self.modes[match] = maximum

    def _find_mode(
        self, maximum: LaplaceApproximation, distances: np.ndarray, is_negligible: bool
    ) -> int | None:
        """Return the index of the mode that `maximum` belongs to, if it is known."""
        for index in np.argsort(distances)[:TESTED_NEIGHBOR_COUNT].tolist():
            mode = self.modes[index]
            # A wide, low mode can contain a narrow, higher one.
            is_close = distances[index] < SAME_MODE_DISTANCE
            if is_close and maximum.logp < mode.logp + MIN_VALLEY_DEPTH:
                return index
            is_much_higher = maximum.logp > mode.logp + MIN_VALLEY_DEPTH
            if not (is_negligible or is_much_higher) and self._are_connected(mode, maximum):
                return index
        return None

    def _are_connected(self, mode: LaplaceApproximation, maximum: LaplaceApproximation) -> bool:
        """Return whether a path without a valley joins two maxima. It may follow a curved ridge."""
        min_logp = min(mode.logp, maximum.logp)

        def measure_segment(first: np.ndarray, second: np.ndarray) -> _Segment:
            compute_logp = self._target.compute_logp
            depth = measure_valley_depth(compute_logp, first, second, min_logp, VALLEY_PROBE_COUNT)
            return _Segment(float(depth), first, second)

        segments = [measure_segment(mode.point, maximum.point)]
        is_near = _is_near(mode, maximum.point[None])[0]
        for _ in range(MAX_BISECTION_COUNT):
            segments.sort(key=lambda segment: segment.depth)
            depth, first, second = segments.pop()
            if depth < MIN_VALLEY_DEPTH:
                return True
            if not is_near:
                return False
            midpoint = (first + second)[None] / 2
            on_ridge = maximize_target(self._target, midpoint, RETURN_ITERATION_COUNT)[0].point
            halves = [measure_segment(first, on_ridge), measure_segment(on_ridge, second)]
            if not all(half.depth < MAX_DEPTH_RATIO * depth for half in halves):
                return False
            segments += halves
        return False

    def estimate_unfound_mass(self) -> float:
        """Return the fraction of the mass that lies in unconfirmed modes.

        The modes that were reached once estimate the mass of those that were not reached at all
        (Good, 1953). Counting those that were reached twice as well makes that conservative.
        """
        end_points = np.array(self._end_points)
        masses = softmax([mode.log_mass for mode in self.modes])
        unconfirmed_mass = 0.0
        for mode, mass, hit_count in zip(self.modes, masses, self.hit_counts, strict=True):
            if hit_count < CONFIRMATION_COUNT and mass > np.exp(-NEGLIGIBLE_LOGP_DROP):
                unconfirmed_mass += mass * (_is_near(mode, end_points).sum() < CONFIRMATION_COUNT)
        return float(unconfirmed_mass)

    def estimate_discovery_rate(self) -> float:
        """Return Good's estimate of the probability that one more start reaches a new maximum."""
        return self.hit_counts.count(1) / sum(self.hit_counts)


def _is_near(mode: LaplaceApproximation, points: np.ndarray) -> np.ndarray:
    radii = CONFIRMATION_DISTANCE * np.linalg.norm(mode.covariance_factor, axis=1)
    return (np.abs(points - mode.point) <= radii).all(axis=1)
