"""The model of an emulator's error, fitted to the held-out residuals.

At inputs u, the error's covariance over the output points is
`c(u)² (loadingsᵀ loadings + diag(variance))`. The scalar c(u) is the relative sd, and each row of
`loadings` is one latent factor, as in factor analysis. The residuals are those of whole outputs, so
this includes the truncation error of the principal components.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize

# The loadings explain this fraction of the residual variance, unless that needs too many factors.
# Each factor adds to the cost of the likelihood.
_EXPLAINED_FRACTION = 0.99
_MAX_FACTOR_COUNT = 24
# The maximum number of held-out runs from which the factors are estimated, to bound the SVDs' cost.
_MAX_RESIDUAL_COUNT = 4_000
_FACTOR_FOLD_COUNT = 4
# Prior sds of the trend coefficients around 0 and of the power around 1. They are narrow because
# squared residuals are noisy.
_TREND_PRIOR_SD = 0.25
_POWER_PRIOR_SD = 0.25
# The bounds of `ErrorModel.power`. The error variance cannot fall as a Gaussian process's posterior
# variance grows, nor grow much faster than that variance.
_POWER_BOUNDS = (0, 1.5)
# The bounds of the regression's intercept, which only keep the optimizer's steps from overflowing.
_INTERCEPT_BOUNDS = (-50, 50)
# The limit on the argument of `exp` in the regression's loss, which prevents overflow.
_MAX_EXPONENT = 200
# The number of held-out runs that each latent factor requires.
_RESIDUAL_COUNT_PER_FACTOR = 3
# The number of held-out runs for each output point that a full-rank covariance requires.
_RESIDUAL_COUNT_PER_POINT = 10
# With n residuals, 1 + this / n approximates the squared ratio of the 97.5% quantiles of
# Student's t and the normal distribution.
_STUDENT_INFLATION = 2.5


@dataclass(frozen=True)
class ErrorModel:
    """The error's covariance, with `log c² = level + power * log_variance + trend · (v, v²)`.

    Here v holds the inputs scaled to -1 to 1, and `log_variance` is a Gaussian process's log
    posterior variance. `trend` is over (input, 2), `loadings` over (factor, point) and `variance`
    over (point,).
    """

    level: float
    power: float
    trend: np.ndarray
    loadings: np.ndarray
    variance: np.ndarray

    @classmethod
    def fit_residuals(
        cls, scaled_runs: np.ndarray, log_variance: np.ndarray, residuals: np.ndarray
    ) -> tuple[Self, np.ndarray]:
        """Return the model of `residuals`, over (run, point), and c at each of those runs."""
        centered = 2 * scaled_runs - 1
        features = np.column_stack([np.ones(len(scaled_runs)), log_variance, centered, centered**2])
        feature_means = np.append(0, features[:, 1:].mean(axis=0))
        features = features - feature_means
        squared_errors = (residuals**2).mean(axis=1) + 1e-300
        coefficients = _fit_gamma_regression(features, squared_errors / squared_errors.mean())
        fitted_log_variance = features @ coefficients
        # Normalize c² to a mean of 1 over the held-out runs.
        log_normalizer = np.log(np.exp(fitted_log_variance).mean())
        relative_sd = np.exp((fitted_log_variance - log_normalizer) / 2)
        standardized = residuals / relative_sd[:, None]
        loadings, variance = _fit_factor_model(standardized[:_MAX_RESIDUAL_COUNT])
        model = cls(
            level=coefficients[0] - feature_means @ coefficients - log_normalizer,
            power=coefficients[1],
            trend=coefficients[2:].reshape(2, -1).T,
            loadings=loadings,
            variance=variance,
        )
        return model, relative_sd


def _fit_gamma_regression(features: np.ndarray, squared_errors: np.ndarray) -> np.ndarray:
    """Return the MAP coefficients of a log-linear model of `squared_errors`.

    Each squared error has one degree of freedom. The coefficients are the intercept, the power
    and the trend.
    """
    trend_count = features.shape[1] - 2
    prior_mean = np.array([0.0, 1.0, *[0.0] * trend_count])
    prior_sd = np.array([np.inf, _POWER_PRIOR_SD, *[_TREND_PRIOR_SD] * trend_count])

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        log_variance = features @ coefficients
        standardized = (coefficients - prior_mean) / prior_sd
        ratios = squared_errors * np.exp((-log_variance).clip(None, _MAX_EXPONENT))
        loss = (log_variance + ratios).sum() + standardized @ standardized
        return loss, (1 - ratios) @ features + 2 * standardized / prior_sd

    bounds = [_INTERCEPT_BOUNDS, _POWER_BOUNDS, *[(None, None)] * trend_count]
    start = np.zeros(len(prior_mean))
    return minimize(compute_loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds).x


def _fit_factor_model(residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the loadings and the independent variance of `residuals`, over (run, point)."""
    run_count, point_count = residuals.shape
    _, singular_values, directions = np.linalg.svd(residuals, full_matrices=False)
    if point_count <= min(_MAX_FACTOR_COUNT, run_count // _RESIDUAL_COUNT_PER_POINT):
        rank = len(singular_values)
    else:
        eigenvalues = singular_values**2
        required_rank = (eigenvalues.cumsum() < _EXPLAINED_FRACTION * eigenvalues.sum()).sum() + 1
        rank = min(
            required_rank, _MAX_FACTOR_COUNT, max(1, run_count // _RESIDUAL_COUNT_PER_FACTOR)
        )

    # Principal directions overfit their own sample, so their variances are cross-validated.
    independent_variance = np.zeros(point_count)
    factor_variance = np.zeros(rank)
    for fold in np.array_split(np.arange(run_count), _FACTOR_FOLD_COUNT):
        training = np.delete(residuals, fold, axis=0)
        fold_directions = np.linalg.svd(training, full_matrices=False)[2][:rank]
        projections = residuals[fold] @ fold_directions.T
        unexplained = residuals[fold] - projections @ fold_directions
        independent_variance += (unexplained**2).sum(axis=0) / run_count
        factor_variance[: len(fold_directions)] += (projections**2).sum(axis=0) / run_count
    loadings = np.sqrt(factor_variance)[:, None] * directions[:rank]

    # Rescale each point to its observed variance. The inflation allows for its sampling error.
    observed_variance = (residuals**2).mean(axis=0)
    modeled_variance = (loadings**2).sum(axis=0) + independent_variance + 1e-300
    correction = observed_variance * (1 + _STUDENT_INFLATION / run_count) / modeled_variance
    return loadings * np.sqrt(correction), independent_variance * correction
