"""One component of a proposal: a triangular map of independent, heavy-tailed latent coordinates.

See Parno and Marzouk (2018), "Transport map accelerated Markov chain Monte Carlo", SIAM/ASA Journal
on Uncertainty Quantification 6.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from bmc_pymc.inference.importance.polynomials import HermiteBasis, Polynomial
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.targets.bounds import Bounds

# Each latent coordinate is normal, or with the probability `tail_fraction` a Student-t
# with two degrees of freedom and this scale. Widening one coordinate at a time, and not all at
# once, keeps a point in the tail of a thin ridge on that ridge.
TAIL_SCALE = 1.8
# The standard deviation of a normal latent coordinate is `1 + CORE_WIDENING / sqrt(dimension)`.
# That lowers the effective sample size by about 6%, and prevents the large importance weights at
# which an independence chain would stall.
CORE_WIDENING = 0.2


@dataclass(frozen=True)
class PointScales:
    """Points in the unconstrained and constrained spaces. Arrays are over (point, coordinate).

    Attributes
    ----------
    unconstrained, constrained
        The points after PyMC's transforms of bounded variables, and before them.
    log_slopes
        The log of the derivative of `constrained` with respect to `unconstrained`.
    """

    unconstrained: np.ndarray
    constrained: np.ndarray
    log_slopes: np.ndarray

    @classmethod
    def from_points(cls, points: np.ndarray, bounds: Bounds) -> Self:
        return cls(points, bounds.to_constrained(points), bounds.compute_log_slopes(points))

    def select_points(self, indices: np.ndarray) -> Self:
        return type(self)(
            self.unconstrained[indices], self.constrained[indices], self.log_slopes[indices]
        )

    def get_values(self, is_constrained: np.ndarray) -> np.ndarray:
        return np.where(is_constrained, self.constrained, self.unconstrained)


@dataclass(frozen=True)
class Warp:
    """Whitened coordinate `index` is `mean + exp(log_scale) * z`, where `z` is its latent.

    `mean` and `log_scale` are polynomials of the latents with a lower index.
    """

    index: int
    mean: Polynomial
    log_scale: Polynomial


@dataclass(frozen=True)
class Component:
    """The distribution of `center + covariance_factor @ whitened`.

    Attributes
    ----------
    is_constrained
        For each coordinate, whether `center` and `covariance_factor` are in the constrained space.
    latent_center
        The center of the latent coordinates, which lets two components share one map.
    warps
        In ascending order of index. A whitened coordinate without one equals its latent.
    """

    is_constrained: np.ndarray
    center: np.ndarray
    covariance_factor: np.ndarray
    latent_center: np.ndarray
    warps: list[Warp] = field(default_factory=list)

    @classmethod
    def from_mode(
        cls, mode: LaplaceApproximation, bounds: Bounds, is_constrained: np.ndarray
    ) -> Self:
        """Return the normal at `mode`, linearly mapped to the spaces that `is_constrained` sets."""
        scales = PointScales.from_points(mode.point[None], bounds)
        # A mode that rounds to its bound has zero width in the constrained space.
        is_inside = np.isfinite(bounds.to_unconstrained(scales.constrained[0])[0])
        is_constrained = is_constrained & is_inside
        slopes = np.exp(np.where(is_constrained, scales.log_slopes[0], 0.0))
        return cls(
            is_constrained,
            scales.get_values(is_constrained)[0],
            slopes[:, None] * mode.covariance_factor,
            np.zeros(len(slopes)),
        )

    @property
    def parameter_count(self) -> float:
        """The number of values that a fit of this component estimates."""
        dimension = len(self.center)
        term_count = sum(len(warp.mean.terms) + len(warp.log_scale.terms) for warp in self.warps)
        return dimension * (dimension + 3) / 2 + term_count

    @cached_property
    def _core_sd(self) -> float:
        return 1 + CORE_WIDENING / np.sqrt(len(self.center))

    @cached_property
    def _inverse_factor(self) -> np.ndarray:
        return np.linalg.inv(self.covariance_factor)

    @cached_property
    def _log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.covariance_factor)[1])

    def draw_points(
        self, point_count: int, bounds: Bounds, tail_fraction: float, rng: np.random.Generator
    ) -> np.ndarray:
        """Return unconstrained points. A coordinate outside its bounds is NaN."""
        latents = self._core_sd * rng.standard_normal((len(self.center), point_count))
        is_tail = rng.random(latents.shape) < tail_fraction
        latents[is_tail] = TAIL_SCALE * rng.standard_t(2, is_tail.sum())
        latents += self.latent_center[:, None]
        basis = HermiteBasis(latents)
        whitened = latents.copy()
        for warp in self.warps:
            scale = np.exp(warp.log_scale.compute_values(basis))
            whitened[warp.index] = warp.mean.compute_values(basis) + scale * latents[warp.index]
        values = self.center + whitened.T @ self.covariance_factor.T
        return np.where(self.is_constrained, bounds.to_unconstrained(values)[0], values)

    def to_latents(self, points: PointScales) -> tuple[np.ndarray, np.ndarray]:
        """Return the latents over (coordinate, point), and the log Jacobian of that map."""
        latents = self._inverse_factor @ (points.get_values(self.is_constrained) - self.center).T
        log_jacobian = points.log_slopes @ self.is_constrained - self._log_determinant
        basis = HermiteBasis(latents)
        for warp in self.warps:
            log_scale = warp.log_scale.compute_values(basis)
            residuals = latents[warp.index] - warp.mean.compute_values(basis)
            latents[warp.index] = residuals * np.exp(-log_scale)
            log_jacobian -= log_scale
        return latents, log_jacobian

    def compute_logpdf(self, points: PointScales, tail_fraction: float) -> np.ndarray:
        """Return the log density over the unconstrained coordinates."""
        with np.errstate(all="ignore"):
            latents, log_jacobian = self.to_latents(points)
            squares = (latents - self.latent_center[:, None]) ** 2
            normal = np.exp(-0.5 / self._core_sd**2 * squares) / (
                self._core_sd * np.sqrt(2 * np.pi)
            )
            shifted = 2 + squares / TAIL_SCALE**2
            student_t = 1 / (TAIL_SCALE * shifted * np.sqrt(shifted))
            densities = (1 - tail_fraction) * normal + tail_fraction * student_t
            logpdf = np.log(densities).sum(axis=0) + log_jacobian
        return np.where(np.isnan(logpdf), -np.inf, logpdf)
