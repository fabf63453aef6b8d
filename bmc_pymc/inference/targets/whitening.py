"""The affine change of variables in which gradient samplers move."""

from dataclasses import dataclass

import numpy as np

# The number of draws for each coordinate at or below which a sample covariance is replaced by its
# diagonal. With more draws, the diagonal's weight falls in inverse proportion to their number.
_SHRINKAGE_DRAWS_PER_COORDINATE = 5
# The amount added to each whitened variance, so that the covariance stays invertible even if a
# coordinate never moved.
_VARIANCE_JITTER = 1e-6


@dataclass(frozen=True)
class Whitening:
    """`point = center + covariance_factor @ z` in the shared coordinates, and `z` in the others."""

    center: np.ndarray
    covariance_factor: np.ndarray

    def to_whitened(self, points: np.ndarray) -> np.ndarray:
        """Map points over (point, coordinate) to `z`."""
        shared, unit = np.split(points, [len(self.center)], axis=1)
        return np.hstack(
            [np.linalg.solve(self.covariance_factor, (shared - self.center).T).T, unit]
        )

    def fit_points(self, points: np.ndarray) -> Whitening:
        """Return the whitening of draws over (draw, shared coordinate).

        The covariance is shrunk toward a matrix that is diagonal in the current whitened
        coordinates, which keeps it invertible if chains stalled.
        """
        draw_count, dimension = points.shape
        whitened = np.linalg.solve(self.covariance_factor, (points - points.mean(axis=0)).T)
        covariance = whitened @ whitened.T / draw_count
        shrinkage = min(1.0, _SHRINKAGE_DRAWS_PER_COORDINATE * dimension / draw_count)
        diagonal = shrinkage * np.diag(covariance) + _VARIANCE_JITTER
        covariance = (1 - shrinkage) * covariance + np.diag(diagonal)
        factor = self.covariance_factor @ np.linalg.cholesky(covariance)
        return Whitening(np.median(points, axis=0), factor)
