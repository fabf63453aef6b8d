"""The region that an emulator's training runs cover, and tests of whether points lie in it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from bmc_pymc.emulation.folds import LEVEL_TOLERANCE
from bmc_pymc.emulation.gaps import NEIGHBOR_DISTANCE_QUANTILE, DesignGaps

# A value that was rounded to single precision still equals a constant input.
CONSTANT_RTOL = 2e-7
# Over a smaller ratio of highest to lowest value, a log scale is close to a linear one.
_MIN_LOG_SCALE_RATIO = 5
# A log scale must at least halve the runs' distance from a uniform distribution.
_MAX_NONUNIFORMITY_RATIO = 0.5
# Limits the tolerance at the ends of a range for designs of fewer than 20 runs.
_MAX_RANGE_TOLERANCE = 0.05
# This many runs suffice to estimate the statistics of a design.
_MAX_SAMPLED_RUN_COUNT = 2_000
# An inequality between two inputs is a constraint of the design if every run satisfies it, and
# more than this many runs would violate it by chance.
_MIN_EXPECTED_VIOLATION_COUNT = 20
# A point is far from the runs beyond this multiple of a high quantile of their spacing.
_MAX_DISTANCE_RATIO = 1.5


@dataclass(frozen=True)
class TrainingRegion:
    """The inputs of an emulator's runs. Points are over (point, input), and are not scaled.

    Attributes
    ----------
    runs, failed
        The inputs of the successful runs, and of the failed ones.
    logarithmic
        A mask of the inputs that are on a log scale.
    """

    runs: np.ndarray
    logarithmic: np.ndarray
    failed: np.ndarray | None = None

    @classmethod
    def from_runs(cls, runs: np.ndarray) -> Self:
        """Return the region of `runs`, with a log scale where that makes them far more uniform."""
        logarithmic = [
            0 < _MIN_LOG_SCALE_RATIO * values.min() < values.max()
            and _measure_nonuniformity(np.log(values))
            < _MAX_NONUNIFORMITY_RATIO * _measure_nonuniformity(values)
            for values in runs.T
        ]
        return cls(runs, np.array(logarithmic))

    @cached_property
    def low(self) -> np.ndarray:
        return self.runs.min(axis=0)

    @cached_property
    def high(self) -> np.ndarray:
        return self.runs.max(axis=0)

    @cached_property
    def is_varying(self) -> np.ndarray:
        return self.high > self.low

    @cached_property
    def range_tolerance(self) -> float:
        """The fraction of a range by which a point can exceed it and still count as inside.

        The runs of a Latin hypercube stop short of the intended range by up to one cell.
        """
        return min(_MAX_RANGE_TOLERANCE, 1 / len(self.runs)) + 1e-12

    @cached_property
    def is_two_level(self) -> np.ndarray:
        """A mask of the inputs whose runs all lie at the two ends of their range."""
        scaled_runs = self.scale_to_unit_cube(self.runs)
        is_at_end = np.minimum(scaled_runs, 1 - scaled_runs) < LEVEL_TOLERANCE
        mask = self.is_varying.copy()
        mask[self.is_varying] = is_at_end.all(axis=0)
        return mask

    @cached_property
    def gaps(self) -> DesignGaps:
        """The regions inside the ranges where no successful run gives evidence."""
        if not self.is_varying.any():
            return DesignGaps()
        failed = self.runs[:0] if self.failed is None else self.failed
        return DesignGaps.from_runs(
            self.scale_to_unit_cube(self.runs),
            self.scale_to_unit_cube(failed),
            self.range_tolerance,
        )

    def scale_to_unit_cube(self, points: np.ndarray) -> np.ndarray:
        """Return the varying inputs of `points`, scaled so that the runs span 0 to 1."""
        stacked = np.vstack([self.low, self.high, points])
        stacked[:, self.logarithmic] = np.log(stacked[:, self.logarithmic].clip(1e-300))
        stacked = stacked[:, self.is_varying]
        low, high = stacked[:2]
        return (stacked[2:] - low) / (high - low)

    def find_out_of_range(self, points: np.ndarray) -> np.ndarray:
        """Return which values of `points` lie outside their input's range, over (point, input)."""
        is_outside = ~np.isclose(points, self.low, rtol=CONSTANT_RTOL, atol=0)
        distance_from_center = np.abs(self.scale_to_unit_cube(points) - 0.5)
        is_outside[:, self.is_varying] = distance_from_center > 0.5 + self.range_tolerance
        return is_outside

    def find_in_gaps(self, points: np.ndarray) -> np.ndarray:
        """Return which `points` lie in one of the design's `gaps`."""
        if not self.gaps:
            return np.zeros(len(points), dtype=bool)
        scaled_points = self.scale_to_unit_cube(points)
        is_near_failure = self.gaps.compute_failure_proximity(scaled_points) > 0
        return is_near_failure | (self.gaps.compute_depth(scaled_points) > 0)

    def find_uncovered(self, points: np.ndarray) -> np.ndarray:
        """Return which `points` the runs do not cover.

        Such a point is out of range, in a gap, or far from every run, or it violates an inequality
        between two inputs that all the runs satisfy.
        """
        is_uncovered = self.find_out_of_range(points).any(axis=1) | self.find_in_gaps(points)
        rng = np.random.default_rng(0)
        shuffled = rng.permuted(self.runs[:_MAX_SAMPLED_RUN_COUNT], axis=0)
        for i, j in permutations(range(self.runs.shape[1]), 2):
            is_violable = (shuffled[:, i] > shuffled[:, j]).sum() > _MIN_EXPECTED_VIOLATION_COUNT
            if is_violable and (self.runs[:, i] <= self.runs[:, j]).all():
                is_uncovered |= points[:, i] > points[:, j]
        if self.is_varying.any():
            tree = KDTree(np.unique(self.scale_to_unit_cube(self.runs), axis=0))
            sampled_runs = rng.permutation(tree.data)[:_MAX_SAMPLED_RUN_COUNT]
            neighbor_distances = tree.query(sampled_runs, k=2)[0][:, 1]
            distances = tree.query(self.scale_to_unit_cube(points))[0]
            spacing = np.quantile(neighbor_distances, NEIGHBOR_DISTANCE_QUANTILE)
            is_uncovered |= distances > _MAX_DISTANCE_RATIO * spacing
        return is_uncovered


def _measure_nonuniformity(values: np.ndarray) -> float:
    """Return the Kolmogorov distance of `values` from a uniform distribution over their range."""
    quantiles = np.sort(values - values.min()) / np.ptp(values)
    return np.abs(quantiles - np.linspace(0, 1, len(quantiles))).max()
