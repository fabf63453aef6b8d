"""`Frame`: the coordinates of a patch, in which the posterior around its mode is white."""

from dataclasses import dataclass
from typing import Self

import numpy as np

# The smallest sd of a frame in any direction, in prior sds. It keeps the whitening finite.
_MIN_RELATIVE_SD = 1e-7
# The radius is this multiple of the farthest draw's distance, which leaves room for longer tails.
_RADIUS_FACTOR = 1.5


@dataclass(frozen=True)
class Frame:
    """The map `z = whitening @ (x - center)` of a site's inputs `x`.

    A patch interpolates where `|z|` is below `radius`, and extrapolates linearly beyond.
    """

    center: np.ndarray
    whitening: np.ndarray
    radius: float

    @classmethod
    def from_draws(cls, draws: np.ndarray, prior_scale: np.ndarray) -> Self:
        """Return the frame of `draws` over (draw, input), along their principal axes in prior sds.

        A simulator is usually least linear along the longest of these axes, so each axis gets a
        length scale of its own.
        """
        center = draws.mean(axis=0)
        deviations = (draws - center) / prior_scale
        variances, axes = np.linalg.eigh(deviations.T @ deviations / len(draws))
        sds = np.sqrt(variances.clip(_MIN_RELATIVE_SD**2))
        max_distance = np.linalg.norm(deviations @ axes / sds, axis=1).max()
        return cls(center, (axes / sds).T / prior_scale, _RADIUS_FACTOR * max(max_distance, 1.0))

    def whiten_inputs(self, inputs: np.ndarray) -> np.ndarray:
        return (inputs - self.center) @ self.whitening.T

    def compute_distances(self, inputs: np.ndarray) -> np.ndarray:
        """Return the distance of each row of `inputs` from the center, in sds."""
        return np.linalg.norm(self.whiten_inputs(inputs), axis=1)
