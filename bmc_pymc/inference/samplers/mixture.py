"""A heavy-tailed mixture that is fitted to weighted points, for use as a proposal."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammaln, softmax

from bmc_pymc.inference.search.newton import LaplaceApproximation

# Each component is the sum of two Student-t terms with one center: a nearly normal one, and a wide
# one that covers tails that the fit has missed.
_TERM_WEIGHTS = np.array([0.92, 0.08])
_TERM_DEGREES_OF_FREEDOM = np.array([25.0, 3.0])
_TERM_SCALES = np.array([1.0, 1.6])
# The number of expectation-maximization steps in a fit. Few suffice, because the fit starts from
# the previous mixture, and a proposal need not be the exact optimum.
_EM_ITERATION_COUNT = 12
# In a fit, a component's current center counts as one point. With more components than this, each
# has so few points that its center also gets the prior count of its covariance.
_MAX_WEAK_PRIOR_COMPONENT_COUNT = 8
# The weight of an added component.
_NEW_COMPONENT_WEIGHT = 0.15
# The sd of an added component, relative to that of the nearest existing one.
_NEW_COMPONENT_SCALE = 0.8
# The total weight that `from_modes` adds in equal parts to the components before it normalizes
# them, so that a mode whose mass is underestimated is still proposed.
_INITIAL_UNIFORM_WEIGHT = 0.1
# The total weight that `fit_points` adds in equal parts, for the same reason.
_FITTED_UNIFORM_WEIGHT = 0.2


@dataclass(frozen=True)
class StudentTMixture:
    """A mixture whose arrays have the component as their first axis."""

    weights: np.ndarray
    centers: np.ndarray
    covariance_factors: np.ndarray

    @classmethod
    def from_modes(cls, modes: list[LaplaceApproximation]) -> StudentTMixture:
        """Weight each mode by its mass, plus a constant in case that is an underestimate."""
        weights = softmax([mode.log_mass for mode in modes]) + _INITIAL_UNIFORM_WEIGHT / len(modes)
        centers = np.array([mode.point for mode in modes])
        covariance_factors = np.array([mode.covariance_factor for mode in modes])
        return cls(weights / weights.sum(), centers, covariance_factors)

    def draw_points(self, point_count: int, rng: np.random.Generator) -> np.ndarray:
        components = rng.choice(len(self.weights), point_count, p=self.weights)
        terms = rng.choice(len(_TERM_WEIGHTS), point_count, p=_TERM_WEIGHTS)
        nu = _TERM_DEGREES_OF_FREEDOM[terms]
        points = rng.standard_normal((point_count, self.centers.shape[1]))
        points *= (_TERM_SCALES[terms] * np.sqrt(nu / rng.chisquare(nu)))[:, None]
        for k, factor in enumerate(self.covariance_factors):
            points[components == k] = self.centers[k] + points[components == k] @ factor.T
        return points

    def compute_logpdf(self, points: np.ndarray) -> np.ndarray:
        # SciPy's `logsumexp` has a fixed cost that would dominate a sweep of a few chains.
        with np.errstate(invalid="ignore"):
            return np.logaddexp.reduce(self._compute_component_logpdf(points), axis=0)

    def _whiten_points(self, points: np.ndarray) -> np.ndarray:
        """Return an array over (component, point, coordinate)."""
        inverses = np.linalg.inv(self.covariance_factors)
        return (points - self.centers[:, None]) @ inverses.swapaxes(1, 2)

    @cached_property
    def term_parameters(self) -> np.ndarray:
        """For each (component, term): log density at the center, degrees of freedom, scale²."""
        dimension = self.centers.shape[1]
        nu = _TERM_DEGREES_OF_FREEDOM
        term_logpdf = np.log(_TERM_WEIGHTS) + gammaln((nu + dimension) / 2) - gammaln(nu / 2)
        term_logpdf -= dimension / 2 * np.log(nu * np.pi * _TERM_SCALES**2)
        offsets = np.log(self.weights) - np.linalg.slogdet(self.covariance_factors)[1]
        fields = np.broadcast_arrays(offsets[:, None] + term_logpdf, nu, _TERM_SCALES**2)
        return np.stack(fields, axis=-1)

    def _compute_component_logpdf(self, points: np.ndarray) -> np.ndarray:
        """Return the log of each component's weighted density, over (component, point)."""
        whitened = self._whiten_points(points)
        squares = np.einsum("kni,kni->kn", whitened, whitened)
        center_logpdf, nu, squared_scale = self.term_parameters.T[..., None]
        exponent = (nu + points.shape[1]) / 2
        return np.logaddexp(*(center_logpdf - exponent * np.log1p(squares / (nu * squared_scale))))

    def fit_points(self, points: np.ndarray, weights: np.ndarray) -> StudentTMixture:
        """Refit by expectation-maximization. `weights` sum to the effective number of points."""
        dimension = points.shape[1]
        component_count = len(self.weights)
        # The current shape counts as this many points, so that no component collapses.
        prior_count = dimension + 2.0
        has_many_components = component_count > _MAX_WEAK_PRIOR_COMPONENT_COUNT
        center_prior_count = 1 + (prior_count if has_many_components else 0)
        whitened = self._whiten_points(points)
        mixture = self
        for _ in range(_EM_ITERATION_COUNT if component_count > 1 else 1):
            responsibilities = softmax(mixture._compute_component_logpdf(points), axis=0) * weights
            counts = responsibilities.sum(axis=1)
            shifts = np.einsum("kn,kni->ki", responsibilities, whitened)
            shifts /= (counts + center_prior_count)[:, None]
            centered = whitened - shifts[:, None]
            scatter = (centered * responsibilities[..., None]).swapaxes(1, 2) @ centered
            scatter += prior_count * np.eye(dimension)
            covariances = scatter / (counts + prior_count)[:, None, None]
            padded_counts = counts + _FITTED_UNIFORM_WEIGHT * counts.mean()
            mixture = StudentTMixture(
                padded_counts / padded_counts.sum(),
                self.centers + np.einsum("kij,kj->ki", self.covariance_factors, shifts),
                self.covariance_factors @ np.linalg.cholesky(covariances),
            )
        return mixture

    def merge_with(self, other: StudentTMixture, other_weight: float) -> StudentTMixture:
        """Return the components of both, of which those of `other` have `other_weight` in all."""
        return StudentTMixture(
            np.append((1 - other_weight) * self.weights, other_weight * other.weights),
            np.vstack([self.centers, other.centers]),
            np.concatenate([self.covariance_factors, other.covariance_factors]),
        )

    def add_component(self, point: np.ndarray) -> StudentTMixture:
        """Return the mixture with a component at `point`, which the others cover poorly."""
        nearest = self._compute_component_logpdf(point[None])[:, 0].argmax()
        factor = _NEW_COMPONENT_SCALE * self.covariance_factors[None, nearest]
        return self.merge_with(
            StudentTMixture(np.ones(1), point[None], factor), _NEW_COMPONENT_WEIGHT
        )


def compute_effective_size(log_weights: np.ndarray) -> float:
    """Return Kish's effective sample size of importance weights."""
    if not np.isfinite(log_weights).any():
        return 0.0
    return float(1 / (softmax(log_weights) ** 2).sum())
