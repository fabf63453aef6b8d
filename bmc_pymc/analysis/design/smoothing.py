"""The information gain of a candidate that is too informative to reweight the posterior draws.

The gain is the mean of `log p(y | draw) - log p(y)` over simulated readings y. Any normalized
density in place of p(y) gives an upper bound (Foster et al., 2019). Here that density is a Gaussian
mixture fitted to the candidate's outputs, convolved with its errors. It is exact for a
linear-Gaussian model, and components are added while they improve it on held-out draws.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax

from bmc_pymc.analysis.design.candidate import Candidate
from bmc_pymc.analysis.design.contrastive import GainEstimate
from bmc_pymc.analysis.design.errors import GaussianErrors, compute_squared_norms
from bmc_pymc.analysis.design.likelihood import CandidateLikelihood

_COMPONENT_COUNTS = (1, 4, 16, 64)
# A component needs this many training draws for each dimension of its covariance.
_MIN_DRAWS_PER_DIMENSION = 5
# The number of expectation-maximization iterations. It is enough for the held-out score to
# converge, from a start that assigns points to random centers.
_EM_ITERATION_COUNT = 12
# The ratio of the outputs' variance to the errors' below which a principal axis is dropped. Such an
# axis adds under 0.0005 nats.
_MIN_SIGNAL_TO_NOISE = 1e-3
# Draws are assigned to components by this many principal components, which bounds the cost.
_MAX_FEATURE_COUNT = 10
# The number of posterior draws, summed over the mixture's components, whose error covariances
# represent those of all draws.
_ERROR_DRAW_COUNT = 64
# No more components are added once they improve the gain's upper bound by less than this, in nats.
_MIN_GAIN_IMPROVEMENT = 0.03
# The same threshold for the share of a quantity's variance that `regress_quantity` predicts.
_MIN_SHARE_IMPROVEMENT = 0.002
# A last improvement above this, in nats, shows that the upper bound is not close to the gain.
_MAX_FINAL_IMPROVEMENT = 0.5
# The floor of a component's variance in the regression, relative to the variance over all draws.
_REGRESSION_VARIANCE_FLOOR = 1e-4


@dataclass(frozen=True)
class _PrincipalAxes:
    """The principal axes of a candidate's outputs, after whitening by their mean error covariance.

    `projection` maps a vector over the rows to coordinates, and `basis` maps coordinates back.
    """

    center: np.ndarray
    projection: np.ndarray
    basis: np.ndarray

    @classmethod
    def from_outputs(cls, outputs: np.ndarray, errors: GaussianErrors) -> _PrincipalAxes:
        covariance = np.diag(errors.draw_variance.mean(axis=0))
        if errors.correlated is not None:
            covariance = covariance + errors.correlated.mean(axis=0)
        factor = np.linalg.cholesky(covariance)
        inverse = np.linalg.inv(factor)
        signal = inverse @ np.atleast_2d(np.cov(outputs, rowvar=False)) @ inverse.T
        variances, vectors = np.linalg.eigh(signal)
        rank = max(np.count_nonzero(variances > _MIN_SIGNAL_TO_NOISE), 1)
        leading = vectors[:, ::-1][:, :rank]
        return cls(outputs.mean(axis=0), inverse.T @ leading, (factor @ leading).T)

    def compute_coordinates(self, vectors: np.ndarray) -> np.ndarray:
        return (vectors - self.center) @ self.projection


def _compute_moments(
    points: np.ndarray, memberships: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the weights, means and covariances for `memberships` over (component, point)."""
    totals = memberships.sum(axis=1)
    means = memberships @ points / totals[:, None]
    deviations = points - means[:, None]
    covariances = (memberships[..., None] * deviations).mT @ deviations / totals[:, None, None]
    return totals / totals.sum(), means, covariances


def _compute_memberships(
    points: np.ndarray, weights: np.ndarray, means: np.ndarray, covariances: np.ndarray
) -> np.ndarray:
    """Return the probability of each component, over (component, point)."""
    inverses = np.linalg.inv(np.linalg.cholesky(covariances))
    scores = (points - means[:, None]) @ inverses.mT
    log_scales = np.log(weights) + np.log(np.linalg.diagonal(inverses)).sum(axis=1)
    return softmax(log_scales[:, None] - compute_squared_norms(scores) / 2, axis=0)


def _fit_memberships(
    points: np.ndarray, component_count: int, variance_floor: float, rng: np.random.Generator
) -> np.ndarray:
    """Fit a Gaussian mixture by expectation-maximization, and return the points' memberships."""
    centers = points[rng.choice(len(points), component_count, replace=False)]
    nearest = cdist(centers, points, "sqeuclidean").argmin(axis=0)
    memberships = (nearest == np.unique(nearest)[:, None]).astype(float)
    for _ in range(_EM_ITERATION_COUNT if component_count > 1 else 0):
        weights, means, covariances = _compute_moments(points, memberships)
        covariances += variance_floor * np.eye(points.shape[1])
        memberships = _compute_memberships(points, weights, means, covariances)
        memberships = memberships[memberships.sum(axis=1) > 1 / 2]  # Drop empty components.
    return memberships


def _list_component_counts(training_count: int, dimension: int) -> list[int]:
    limit = training_count / (_MIN_DRAWS_PER_DIMENSION * (dimension + 1))
    return [count for count in _COMPONENT_COUNTS if count == 1 or count <= limit]


def _compute_predictive_logp(
    readings: np.ndarray,
    coordinates: np.ndarray,
    memberships: np.ndarray,
    axes: _PrincipalAxes,
    errors: GaussianErrors,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the log density of `readings`, under a mixture of the training `coordinates`."""
    weights, means, covariances = _compute_moments(coordinates, memberships)
    variances, vectors = np.linalg.eigh(covariances)
    loadings = (vectors * np.sqrt(variances.clip(0))[:, None]).mT @ axes.basis
    error_count = 1 if errors.is_constant else max(_ERROR_DRAW_COUNT // len(weights), 2)
    terms = []
    for component, membership in enumerate(memberships):
        draws = rng.choice(len(membership), error_count, p=membership / membership.sum())
        residuals = readings - axes.center - means[component] @ axes.basis
        log_weight = np.log(weights[component] / error_count)
        terms += [
            log_weight + errors.compute_marginal_logp(draw, residuals, loadings[component])
            for draw in draws
        ]
    return logsumexp(terms, axis=0)


def estimate_by_smoothing(
    candidate: Candidate,
    likelihood: CandidateLikelihood,
    lower_bound: float,
    effective_draw_count: float,
    rng: np.random.Generator,
) -> GainEstimate:
    """Estimate the gain of a candidate with Gaussian errors, which exceeds `lower_bound`."""
    errors = candidate.errors
    assert isinstance(errors, GaussianErrors)
    reading_count = np.clip(likelihood.count_affordable_readings(1), 2, candidate.draw_count)
    draws = np.linspace(0, candidate.draw_count - 1, reading_count).astype(int)
    simulated = likelihood.simulate_readings(draws[:, None], 1, rng)
    log_likelihoods = simulated.log_likelihoods.ravel()
    # An estimated log likelihood is biased low, and the bias doubles with half the sample size.
    corrections = np.zeros(reading_count)
    for half in simulated.half_log_likelihoods:
        corrections += np.nan_to_num(log_likelihoods - half.ravel(), posinf=0.0) / 2
    is_valid = np.isfinite(log_likelihoods)
    readings = simulated.readings[is_valid, 0]
    correction = float(corrections[is_valid].mean())

    axes = _PrincipalAxes.from_outputs(candidate.sample.mean, errors)
    training_count = candidate.draw_count // 2
    coordinates = axes.compute_coordinates(candidate.sample.mean[:training_count])
    rank = coordinates.shape[1]
    is_held_out = draws[is_valid] >= training_count
    best_ratios = np.full(len(readings), np.inf)
    best_count = 1
    improvement = np.inf
    for count in _list_component_counts(training_count, rank):
        # The whitened noise has unit variance, so finer structure does not affect the readings.
        memberships = _fit_memberships(coordinates[:, :_MAX_FEATURE_COUNT], count, 1.0, rng)
        logp = _compute_predictive_logp(readings, coordinates, memberships, axes, errors, rng)
        ratios = log_likelihoods[is_valid] - logp
        improvement = float(np.mean((best_ratios - ratios)[is_held_out]))
        if improvement > 0:
            best_ratios = ratios
            best_count = count
        if improvement < _MIN_GAIN_IMPROVEMENT:
            break

    # The mean covers training and held-out draws, whose biases from the fit have opposite signs.
    gain = float(best_ratios.mean()) + correction
    fitted_parameter_count = best_count * (rank + 1) * (rank + 2) / 2
    fit_error = fitted_parameter_count / (2 * min(training_count, effective_draw_count))
    saturation_error = np.hypot(fit_error, max(improvement, _MIN_GAIN_IMPROVEMENT))
    estimate = GainEstimate(
        gain=max(gain, lower_bound),
        sampling_error=best_ratios.std() / np.sqrt(min(len(readings), effective_draw_count)),
        saturation_error=saturation_error,
        integration_error=abs(correction),
        lower_bound=lower_bound,
        variance_reduction=np.nan,
    )
    if improvement <= _MAX_FINAL_IMPROVEMENT:
        return estimate
    half_width = abs(gain - lower_bound) / 2
    return replace(estimate, gain=lower_bound + half_width, saturation_error=half_width)


def regress_quantity(candidate: Candidate, quantity: np.ndarray, rng: np.random.Generator) -> float:
    """Return the share of the variance of `quantity` that simulated readings predict.

    The regression is a Gaussian mixture's conditional mean, and is scored on held-out draws.
    """
    errors = candidate.errors
    assert isinstance(errors, GaussianErrors)
    outputs = candidate.sample.mean
    draws = np.arange(len(outputs))
    readings = outputs + errors.draw_errors(draws, rng.standard_normal(outputs.shape))
    axes = _PrincipalAxes.from_outputs(outputs, errors)
    coordinates = axes.compute_coordinates(readings)
    columns = [coordinates]
    if len(axes.basis) < candidate.row_count and not errors.is_constant:
        # The residuals about the principal axes inform the scale of the errors.
        residuals = readings - axes.center - coordinates @ axes.basis
        columns.append(np.log(compute_squared_norms(residuals / readings.std(axis=0))))
    points = np.column_stack([*columns, quantity])
    points = (points - points.mean(axis=0)) / points.std(axis=0)
    first_half, second_half = np.array_split(points, 2)
    best_share = 0.0
    for count in _list_component_counts(len(second_half), points.shape[1]):
        squared_error = _compute_regression_error(first_half, second_half, count, rng)
        squared_error += _compute_regression_error(second_half, first_half, count, rng)
        share = 1 - squared_error / len(points)
        improvement = share - best_share
        best_share = max(share, best_share)
        if count > 1 and improvement < _MIN_SHARE_IMPROVEMENT:
            break
    return best_share


def _compute_regression_error(
    training: np.ndarray, held_out: np.ndarray, component_count: int, rng: np.random.Generator
) -> float:
    """Return the sum of squared errors in predicting the last column from the others."""
    memberships = _fit_memberships(training, component_count, _REGRESSION_VARIANCE_FLOOR, rng)
    weights, means, covariances = _compute_moments(training, memberships)
    covariances += _REGRESSION_VARIANCE_FLOOR * np.eye(training.shape[1])
    features = held_out[:, :-1]
    feature_covariances = covariances[:, :-1, :-1]
    slopes = np.linalg.solve(feature_covariances, covariances[:, :-1, -1:])
    predictions = means[:, -1:] + ((features - means[:, None, :-1]) @ slopes)[..., 0]
    memberships = _compute_memberships(features, weights, means[:, :-1], feature_covariances)
    return float(np.sum((held_out[:, -1] - np.sum(memberships * predictions, axis=0)) ** 2))
