"""The images of a point under the usual symmetries of a simulator: exchanges and sign changes.

An image of a mode under a true symmetry is another mode. One run tests an image, whereas local
searches from the prior may need hundreds to find it.
"""

from collections.abc import Iterator
from itertools import combinations, islice

import numpy as np

from bmc_pymc.inference.surrogate.linear_model import EvaluatedPoint, SearchSpace
from bmc_pymc.inference.targets.bounds import Bounds

# The maximum number of parameter pairs in one exchange. Exchanging two components of a simulator,
# such as two peaks with a center, a width and a height each, takes one pair for each parameter.
_MAX_PAIR_COUNT = 4
# The most sets of pairs that are examined for one offset and size, because there can be millions.
_MAX_COMBINATION_COUNT = 100


def find_plausible_images(space: SearchSpace, run: EvaluatedPoint, min_logp: float) -> np.ndarray:
    """Return the images of `run` whose log density would exceed `min_logp` with the same outputs.

    This makes no call. Exchanges come first, and those of more pairs before those of fewer.
    """
    density = space.density
    bounds = Bounds.from_target(density.target)
    values = bounds.to_constrained(run.point)

    def convert_images(images: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the points of constrained `images`, and whether each is plausible."""
        points = bounds.to_unconstrained(np.array(images))[0]
        is_plausible = np.isfinite(points).all(axis=1)
        points[~is_plausible] = run.point
        return points, is_plausible & (density.compute_logp(points, run.outputs) > min_logp)

    indices = np.flatnonzero(space.is_active).tolist()
    pairs = [
        pair
        for pair in combinations(indices, 2)
        if convert_images([_exchange_values(values, [pair])])[1][0]
    ]
    signed_indices = [i for i in indices if convert_images([_negate_values(values, [i])])[1][0]]
    images = [_exchange_values(values, pair_set) for pair_set in _generate_pair_sets(pairs)]
    index_sets = [signed_indices] if len(signed_indices) > 2 else []
    index_sets += [list(subset) for size in (1, 2) for subset in combinations(signed_indices, size)]
    images += [_negate_values(values, index_set) for index_set in index_sets]
    if not images:
        return np.empty((0, len(values)))
    points, is_plausible = convert_images(images)
    return points[is_plausible]


def _generate_pair_sets(pairs: list[tuple[int, int]]) -> Iterator[list[tuple[int, int]]]:
    """Yield the sets of disjoint `pairs` whose indices all differ by the same offset.

    Components declare their parameters in the same order, so exchanging two components gives such a
    set: the offset is 2 for `a1, b1, a2, b2`, and 1 for `a1, a2, b1, b2`.
    """
    offsets = sorted({second - first for first, second in pairs}, reverse=True)
    for pair_count in range(_MAX_PAIR_COUNT, 0, -1):
        for offset in offsets:
            offset_pairs = [(first, second) for first, second in pairs if second - first == offset]
            for pair_set in islice(combinations(offset_pairs, pair_count), _MAX_COMBINATION_COUNT):
                if len(np.unique(pair_set)) == 2 * pair_count:
                    yield list(pair_set)


def _exchange_values(values: np.ndarray, pairs: list[tuple[int, int]]) -> np.ndarray:
    image = values.copy()
    for first, second in pairs:
        image[[first, second]] = values[[second, first]]
    return image


def _negate_values(values: np.ndarray, indices: list[int]) -> np.ndarray:
    image = values.copy()
    image[indices] *= -1
    return image
