"""Cross-validation folds that measure the error at new points, for any kind of design.

A factor is a set of inputs whose values repeat together, such as one axis of a grid, or parameter
sets that are crossed with settings. Holding out one run of such a design leaves other runs with
the same level in the training set. Each factor therefore also has folds of whole levels.
"""

import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

import numpy as np
from scipy.spatial import KDTree

# Values that differ by less than this fraction of the range are one level.
LEVEL_TOLERANCE = 1e-5
# This many held-out runs estimate the error well enough, so further folds are skipped.
_TARGET_HELD_OUT_COUNT = 1_000
# Small designs use more folds, so that each fit loses few runs. Others use fewer, to save time.
_SMALL_DESIGN_FOLD_COUNT = 10
_FOLD_COUNT = 5
_MAX_SMALL_DESIGN_RUN_COUNT = 500
# A factor with this many levels along each input is treated as continuous.
_MIN_CONTINUOUS_LEVEL_COUNT = 100
# The minimum level count assumed for each input in a factor of several inputs. Such a factor's
# levels are scattered points, so each of its inputs takes several values.
_MIN_JOINT_LEVEL_COUNT = 4
# Bounds the total number of fits over all factors.
_MAX_FACTOR_FOLD_COUNT = 20
# An input joins a factor if that multiplies the factor's level count by at most this.
_MAX_LEVEL_GROWTH = 1.2
# The tenth largest nearest-neighbor distance represents the sparse runs, and is robust to
# outliers. It is meaningful only if the design has several times that many runs.
_SPARSE_DISTANCE_RANK = 10
_MIN_RUN_COUNT_FOR_CLUSTERING = 60
# A design is clustered if its median nearest-neighbor distance is below this fraction of the
# tenth largest.
_MAX_CLUSTERED_DISTANCE = 0.15
# A run is sparse if its nearest-neighbor distance is above this fraction of the tenth largest.
_MIN_SPARSE_DISTANCE = 0.3


def _index_levels(values: np.ndarray) -> np.ndarray:
    """Return the index of each value's level, in ascending order of the levels."""
    order = values.argsort()
    starts_level = np.diff(values[order]) > LEVEL_TOLERANCE
    return np.append(0, starts_level.cumsum())[order.argsort()]


def _index_combinations(level_indices: np.ndarray) -> np.ndarray:
    """Return the index of each row's combination of levels, in order of first appearance."""
    _, first_rows, inverse = np.unique(
        level_indices, axis=0, return_index=True, return_inverse=True
    )
    return first_rows.argsort().argsort()[inverse.ravel()]


def _find_factors(level_indices: np.ndarray) -> list[list[int]]:
    """Return the input indices of each factor, from `level_indices` over (run, input)."""

    def count_combinations(input_indices: list[int]) -> int:
        return int(_index_combinations(level_indices[:, input_indices]).max()) + 1

    distinct_run_count = _index_combinations(level_indices).max() + 1
    level_counts = level_indices.max(axis=0) + 1
    factors: list[list[int]] = []
    for index in np.argsort(-level_counts, kind="stable").tolist():
        if level_counts[index] > distinct_run_count / 2:
            continue
        for factor in factors:
            max_count = _MAX_LEVEL_GROWTH * count_combinations(factor)
            if count_combinations([*factor, index]) <= max_count:
                factor.append(index)
                break
        else:
            factors.append([index])
    return [
        factor
        for factor in factors
        if count_combinations(factor) ** (1 / len(factor)) < _MIN_CONTINUOUS_LEVEL_COUNT
    ]


@dataclass(frozen=True)
class Folds:
    """The folds of a design. Scheme 0 holds out single runs, and scheme k the levels of factor k.

    Attributes
    ----------
    masks
        For each fold, the mask of its held-out runs.
    fold_schemes, input_schemes
        The scheme of each fold, and of each input.
    level_counts
        The approximate number of levels along each input, or infinity if it is continuous.
    """

    masks: list[np.ndarray]
    fold_schemes: np.ndarray
    input_schemes: np.ndarray
    level_counts: np.ndarray

    @classmethod
    def from_runs(cls, scaled_runs: np.ndarray) -> Self:
        """Build the folds of `scaled_runs`, over (run, input), which must be in random order."""
        run_count, input_count = scaled_runs.shape
        level_indices = np.transpose([_index_levels(column) for column in scaled_runs.T])
        factors = _find_factors(level_indices)
        # Repeats of a run share an index, so they are held out together.
        run_indices = _index_combinations(level_indices)
        distinct_count = run_indices.max() + 1
        is_small = distinct_count <= _MAX_SMALL_DESIGN_RUN_COUNT and not factors
        split_count = min(_SMALL_DESIGN_FOLD_COUNT if is_small else _FOLD_COUNT, distinct_count)
        required_count = max(2, math.ceil(_TARGET_HELD_OUT_COUNT * split_count / run_count))
        fold_count = min(split_count, required_count)
        schemes = [[(0, run_indices % split_count == fold) for fold in range(fold_count)]]

        input_schemes = np.zeros(input_count, int)
        level_counts = np.full(input_count, np.inf)
        for scheme, factor in enumerate(factors, 1):
            if len(factor) > 1:
                levels = _index_combinations(level_indices[:, factor])
                tested_levels = np.arange(levels.max() + 1)
                level_counts[factor] = max(
                    len(tested_levels) ** (1 / len(factor)), _MIN_JOINT_LEVEL_COUNT
                )
                max_fold_count = _SMALL_DESIGN_FOLD_COUNT
            else:
                levels = level_indices[:, factor[0]]
                # Holding out the end levels would test extrapolation, not interpolation.
                tested_levels = np.arange(1, levels.max())
                level_counts[factor] = max(levels.max() + 1, 2)
                max_fold_count = _FOLD_COUNT
            input_schemes[factor] = scheme
            fold_budget = max(1, _MAX_FACTOR_FOLD_COUNT // len(factors))
            fold_count = min(len(tested_levels), max_fold_count, fold_budget)
            stride = max(fold_count, 2)
            masks = [np.isin(levels, tested_levels[fold::stride]) for fold in range(fold_count)]
            schemes.append([(scheme, mask) for mask in masks])

        # Interleave the schemes, factors first, so that the leading folds include every scheme.
        folds = [fold for group in zip_longest(*reversed(schemes)) for fold in group if fold]
        fold_schemes = np.array([scheme for scheme, _ in folds])
        return cls([mask for _, mask in folds], fold_schemes, input_schemes, level_counts)


def find_sparse_runs(scaled_runs: np.ndarray) -> np.ndarray | None:
    """If most runs cluster in a small region, return a mask of the others. Otherwise None."""
    points, inverse = np.unique(
        np.round(scaled_runs / LEVEL_TOLERANCE), axis=0, return_inverse=True
    )
    if len(points) < _MIN_RUN_COUNT_FOR_CLUSTERING:
        return None
    # Exact neighbors are slow to find in many dimensions, and approximate ones suffice.
    distances = KDTree(points).query(points, k=2, eps=1)[0][:, 1]
    sparse_distance = np.sort(distances)[-_SPARSE_DISTANCE_RANK]
    if np.median(distances) >= _MAX_CLUSTERED_DISTANCE * sparse_distance:
        return None
    return (distances > _MIN_SPARSE_DISTANCE * sparse_distance)[inverse.ravel()]
