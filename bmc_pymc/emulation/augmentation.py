"""Add points to a design, in the gaps between its points.

Each axis is divided into as many equal intervals (strata) as the augmented design has points. The
new points take strata that are empty, so a Latin hypercube whose size is multiplied by an integer
remains one. Their coordinates are then exchanged to move them away from all other points.
"""

import numpy as np
from scipy.spatial.distance import cdist

# The number of attempted exchanges for each new point. More attempts hardly reduce the gaps.
_ATTEMPT_COUNT_PER_POINT = 12
# Each attempt makes the best exchange with one of this many other new points.
_PARTNER_COUNT = 16
# The maximum total number of attempts, which limits the time to seconds if many points are added.
_MAX_ATTEMPT_COUNT = 5_000
# The maximum of attempts times points times inputs, which limits the time for a large design.
_MAX_ATTEMPT_VALUE_COUNT = 10_000_000
# A pair of points has the energy `distance ** -power` (Morris and Mitchell's criterion). The power
# exceeds the number of inputs by this much, so that the nearest neighbors dominate the sum.
_EXCESS_POWER = 2
# The maximum of that power, which keeps the energy within floating-point range in many dimensions.
_MAX_POWER = 16


def draw_additional_points(
    unit_points: np.ndarray, point_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `point_count` new points for the design `unit_points`, over (point, input).

    Both arrays are in the unit cube.
    """
    existing_count, input_count = unit_points.shape
    total_count = existing_count + point_count
    columns = [_draw_from_empty_strata(column, total_count, rng) for column in unit_points.T]
    points = np.vstack([unit_points, np.transpose(columns)])
    if input_count > 1 and point_count > 1:
        attempt_count = min(
            _ATTEMPT_COUNT_PER_POINT * point_count,
            _MAX_ATTEMPT_COUNT,
            _MAX_ATTEMPT_VALUE_COUNT // points.size,
        )
        new_indices = np.arange(existing_count, total_count)
        for index in np.resize(new_indices, attempt_count):
            other_indices = new_indices[new_indices != index]
            partners = rng.choice(other_indices, min(_PARTNER_COUNT, point_count - 1), False)
            _exchange_coordinate(points, index, partners, int(rng.integers(input_count)))
    return points[existing_count:]


def _draw_from_empty_strata(
    values: np.ndarray, stratum_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `stratum_count - len(values)` values in random order, one per empty stratum."""
    occupied_strata = (values * stratum_count).astype(int).clip(0, stratum_count - 1)
    empty_strata = np.setdiff1d(np.arange(stratum_count), occupied_strata)
    strata = rng.choice(empty_strata, stratum_count - len(values), replace=False)
    return (strata + rng.random(len(strata))) / stratum_count


def _exchange_coordinate(points: np.ndarray, index: int, partners: np.ndarray, axis: int) -> None:
    """Exchange a coordinate of the point `index` with the partner that lowers the energy most.

    `points` is modified in place, unless no exchange lowers the energy.
    """
    moved_points = np.tile(points[index], (len(partners), 1))
    moved_points[:, axis] = points[partners, axis]
    moved_partners = points[partners]
    moved_partners[:, axis] = points[index, axis]
    power = min(points.shape[1] + _EXCESS_POWER, _MAX_POWER)

    def compute_energies(locations: np.ndarray) -> np.ndarray:
        """Return the energy between each of `locations`, one for each partner, and `points`.

        The point `index` and that partner are omitted, since an exchange preserves their distance.
        """
        distances = cdist(locations, points)
        distances[:, index] = np.inf
        distances[np.arange(len(partners)), partners] = np.inf
        return (distances**-power).sum(axis=1)

    unmoved_points = np.tile(points[index], (len(partners), 1))
    energies_before = compute_energies(unmoved_points) + compute_energies(points[partners])
    energies_after = compute_energies(moved_points) + compute_energies(moved_partners)
    best = np.argmin(energies_after - energies_before)
    if energies_after[best] < energies_before[best]:
        points[index] = moved_points[best]
        points[partners[best]] = moved_partners[best]
