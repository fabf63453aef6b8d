"""Gaps in a design: regions inside the training ranges where no successful run gives evidence.

There are three kinds. A space-filling design or a grid without failed runs has none of them.

- An interval gap is an interval of one input that contains no successful run, and is either far
  wider than the run spacing or contains more failed runs than chance explains.
- A hole is a region far from every run in the joint space of the continuous inputs.
- A failure region consists of the points whose nearest run failed.

All coordinates are in the unit cube that the successful runs span.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from scipy.spatial import KDTree
from scipy.stats import qmc

from bmc_pymc.emulation.folds import LEVEL_TOLERANCE

# A NumPy array or a PyTensor variable. The same formulas serve `predict` and `graph`.
type ArrayOrTensor = Any

# An interval gap is this many times as wide as the reference spacing. In a uniformly random
# design that is at least 18 mean spacings, which an interval exceeds with probability 1e-8.
_MIN_GAP_RATIO = 8
_SPACING_QUANTILE = 0.9
# The local reference spacing is the third widest of this many intervals on each side. The sparse
# part of an uneven design then sets its own spacing, and two adjacent gaps do not mask each other.
_NEIGHBOR_INTERVAL_COUNT = 10
_LOCAL_SPACING_RANK = 3
# A grid input with fewer levels has no typical spacing. Cross-validation tests between its levels.
_MIN_GRID_LEVEL_COUNT = 10
# Failed runs that are consecutive along an input form an interval gap if independent failures
# would produce such a sequence with a probability below this.
_FAILURE_P_VALUE = 1e-3
# A point is in a hole if its distance to the runs exceeds `_HOLE_RADIUS_RATIO` times the
# `NEIGHBOR_DISTANCE_QUANTILE` quantile of the runs' nearest-neighbor distances.
_HOLE_RADIUS_RATIO = 2
NEIGHBOR_DISTANCE_QUANTILE = 0.99
# The hole test also clips each point to a margin inside the unit cube's faces. This largest margin
# leaves the middle half of each range.
_MAX_CORNER_MARGIN = 0.25
# In more dimensions, nearest-neighbor distances are comparable to the size of the unit cube.
_MAX_HOLE_DIMENSION = 8
# The number of points that estimate the run spacing and search for holes. Sobol' points are
# balanced at powers of two.
_PROBE_COUNT = 4_096
# Avoids 0/0, and the infinite derivative of a square root at zero.
_MIN_DISTANCE = 1e-100


@dataclass(frozen=True)
class IntervalGap:
    """The interval from `low` to `high` of the unit cube's axis `axis`."""

    axis: int
    low: float
    high: float

    def compute_depth(self, scaled_points: ArrayOrTensor) -> ArrayOrTensor:
        """Return a parabola that has unit slope at both ends of the gap, and is zero outside it."""
        values = scaled_points[:, self.axis]
        depth = (values - self.low) * (self.high - values) / (self.high - self.low)
        return _get_array_module(scaled_points).maximum(depth, 0)


@dataclass(frozen=True)
class Holes:
    """The points that are further than `radius` from every run in `tree`, along `axes`."""

    axes: np.ndarray
    tree: KDTree
    radius: float

    def compute_depth(self, scaled_points: ArrayOrTensor) -> ArrayOrTensor:
        """Return the amount by which each point's distance to the runs exceeds `radius`."""
        module = _get_array_module(scaled_points)
        points = scaled_points[:, self.axes]
        # The corners of any design are far from its runs, so a point is also tested further inside.
        margin = min(self.radius / 2, _MAX_CORNER_MARGIN)
        distance = module.minimum(
            _compute_nearest_distance(self.tree, points),
            _compute_nearest_distance(self.tree, module.clip(points, margin, 1 - margin)),
        )
        return module.maximum(distance - self.radius, 0)


@dataclass(frozen=True)
class FailureRegion:
    """The points that are nearer to a failed run than to any successful run."""

    successful_runs: KDTree
    failed_runs: KDTree

    def compute_proximity(self, scaled_points: ArrayOrTensor) -> ArrayOrTensor:
        """Return a value that rises from 0 at the region's boundary to 1 at a failed run."""
        to_success = _compute_nearest_distance(self.successful_runs, scaled_points)
        to_failure = _compute_nearest_distance(self.failed_runs, scaled_points)
        proximity = (to_success - to_failure) / (to_success + to_failure)
        return _get_array_module(scaled_points).maximum(proximity, 0)


@dataclass(frozen=True)
class DesignGaps:
    """The gaps of one design. The instance is false if there are none."""

    intervals: tuple[IntervalGap, ...] = ()
    holes: Holes | None = None
    failures: FailureRegion | None = None

    def __bool__(self) -> bool:
        return bool(self.intervals or self.holes or self.failures)

    @classmethod
    def from_runs(
        cls, scaled_runs: np.ndarray, scaled_failed_runs: np.ndarray, margin: float
    ) -> Self:
        """Find the gaps among the successful and the failed runs, both over (run, axis).

        An interval gap excludes `margin` at each end.
        """
        distinct_runs = np.unique(np.round(scaled_runs / LEVEL_TOLERANCE), axis=0) * LEVEL_TOLERANCE
        failure_rate = len(scaled_failed_runs) / (len(scaled_failed_runs) + len(scaled_runs))
        intervals = []
        continuous_axes = []
        for axis, values in enumerate(distinct_runs.T):
            levels = np.unique(values)
            is_grid_input = len(levels) <= len(distinct_runs) / 2
            is_gap = _find_failed_intervals(levels, scaled_failed_runs[:, axis], failure_rate)
            if not is_grid_input or len(levels) >= _MIN_GRID_LEVEL_COUNT:
                is_gap |= _find_wide_intervals(np.diff(levels))
            if not is_grid_input:
                continuous_axes.append(axis)
            for low, high in zip(levels[:-1][is_gap], levels[1:][is_gap], strict=True):
                if high - low > 2 * margin:
                    intervals.append(IntervalGap(axis, low + margin, high - margin))
        failures = None
        if len(scaled_failed_runs):
            failures = FailureRegion(KDTree(scaled_runs), KDTree(scaled_failed_runs))
        return cls(tuple(intervals), _find_holes(distinct_runs, continuous_axes), failures)

    def select_axes(self, is_selected: np.ndarray) -> DesignGaps:
        """Return the gaps that depend only on the axes in the mask `is_selected`."""
        return DesignGaps(
            tuple(gap for gap in self.intervals if is_selected[gap.axis]),
            self.holes if self.holes and is_selected[self.holes.axes].all() else None,
            self.failures if is_selected.all() else None,
        )

    def compute_depth(self, scaled_points: ArrayOrTensor) -> ArrayOrTensor:
        """Return each point's greatest depth in an interval gap or a hole, or zero."""
        module = _get_array_module(scaled_points)
        depth = module.zeros_like(scaled_points[:, 0])
        for gap in (*self.intervals, self.holes):
            if gap is not None:
                depth = module.maximum(depth, gap.compute_depth(scaled_points))
        return depth

    def compute_failure_proximity(self, scaled_points: ArrayOrTensor) -> ArrayOrTensor:
        """Return `FailureRegion.compute_proximity`, or zeros if no run failed."""
        if self.failures is None:
            return _get_array_module(scaled_points).zeros_like(scaled_points[:, 0])
        return self.failures.compute_proximity(scaled_points)


def _get_array_module(array: ArrayOrTensor) -> ModuleType:
    return np if isinstance(array, np.ndarray) else pt


def _compute_nearest_distance(tree: KDTree, points: ArrayOrTensor) -> ArrayOrTensor:
    """Return the distance from each of `points`, over (point, axis), to the nearest in `tree`."""
    if isinstance(points, np.ndarray):
        # KDTree refuses non-finite points. They are given a position outside the unit cube.
        finite_points = np.nan_to_num(points, nan=-1, posinf=2, neginf=-1)
        return np.maximum(tree.query(finite_points)[0], _MIN_DISTANCE)
    squared_distances = ((points[:, None] - np.array(tree.data)) ** 2).sum(axis=2)
    return pt.sqrt(squared_distances.min(axis=1) + _MIN_DISTANCE**2)


def _find_wide_intervals(widths: np.ndarray) -> np.ndarray:
    """Return which consecutive intervals far exceed both the overall and the local spacing."""
    is_wide = widths > _MIN_GAP_RATIO * np.quantile(widths, _SPACING_QUANTILE, method="lower")
    for index in np.flatnonzero(is_wide):
        preceding = widths[max(index - _NEIGHBOR_INTERVAL_COUNT, 0) : index]
        following = widths[index + 1 : index + 1 + _NEIGHBOR_INTERVAL_COUNT]
        local_spacing = np.sort(np.append(preceding, following))[-_LOCAL_SPACING_RANK:][0]
        is_wide[index] = widths[index] > _MIN_GAP_RATIO * local_spacing
    return is_wide


def _find_failed_intervals(
    levels: np.ndarray, failed_values: np.ndarray, failure_rate: float
) -> np.ndarray:
    """Return which intervals between `levels` contain improbably many distinct `failed_values`."""
    failure_counts = np.histogram(np.unique(failed_values), bins=levels)[0]
    return len(levels) * failure_rate**failure_counts < _FAILURE_P_VALUE


def _find_holes(scaled_runs: np.ndarray, axes: list[int]) -> Holes | None:
    """Return the holes along the continuous `axes`, or None if no probe point lies in one."""
    if not 2 <= len(axes) <= _MAX_HOLE_DIMENSION:
        return None
    tree = KDTree(np.unique(scaled_runs[:, axes], axis=0))
    sampled_runs = tree.data[:: 1 + tree.n // _PROBE_COUNT]
    neighbor_distances = tree.query(sampled_runs, k=2)[0][:, 1]
    radius = _HOLE_RADIUS_RATIO * np.quantile(neighbor_distances, NEIGHBOR_DISTANCE_QUANTILE)
    holes = Holes(np.array(axes), tree, radius)
    probes = np.zeros((_PROBE_COUNT, scaled_runs.shape[1]))
    probes[:, axes] = qmc.Sobol(len(axes), scramble=False).random(_PROBE_COUNT)
    return holes if holes.compute_depth(probes).any() else None
