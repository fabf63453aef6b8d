"""The Gaussian process of one patch: a linear trend plus a Cauchy kernel, shared by all outputs.

The kernel is `1 / (1 + r²)` at the scaled distance r. A run far from the posterior gets a large
nugget (a variance of its own), so it informs the fit only as far as it agrees with the near ones.
The hyperparameters maximize the restricted likelihood (Rasmussen and Williams, 2006, *Gaussian
Processes for Machine Learning*, sections 2.7 and 5.4).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from bmc_pymc.inference.surrogate.frame import Frame
from bmc_pymc.inference.surrogate.predictor import PatchArrays

# A patch is fitted to at most this many of the nearest runs, because the cost is cubic in them.
MAX_RUN_COUNT = 400
# The hyperparameters are estimated from at most this many runs, evenly spread by distance.
_MAX_ESTIMATION_RUN_COUNT = 240
# A run's remoteness is its distance from the center, divided by the distance of the tails. The
# tails lie this many sds beyond a typical draw.
_TAIL_SD_COUNT = 1.5
# The nugget grows with this power of the remoteness, as a cubic approximation's squared error does.
_REMOTENESS_POWER = 8
# The typical slope is the median over this many of the nearest runs for each input.
_SLOPE_RUN_COUNT_PER_INPUT = 4
# The upper limit of the remoteness. A run at this limit has no influence, and nothing overflows.
_MAX_REMOTENESS = 1e4
# The prior median of a length scale, in the sds of a frame.
_MEDIAN_LENGTH = 10.0
# The lower and the upper bound of a length scale.
_LENGTH_BOUNDS = (0.5, 300.0)
# The prior sd of the logarithm of a length scale.
_LOG_LENGTH_SD = 1.5
# The initial value of the constant nugget, and of the remote nugget at a remoteness of 1.
_INITIAL_NUGGET = 1e-7
# The bounds of both nuggets. The lower bound keeps the Cholesky factorization stable.
_NUGGET_BOUNDS = (1e-11, 1.0)
# The outputs are strongly correlated, so their likelihood counts as that of this many independent
# outputs.
_EFFECTIVE_OUTPUT_COUNT = 2.0
# The maximum number of likelihood evaluations that estimate the hyperparameters. The likelihood is
# flat near its maximum, so more do not improve the predictions.
_MAX_EVALUATION_COUNT = 30
# The size of the gradient at which that estimation ends earlier.
_GRADIENT_TOLERANCE = 1e-2
# The ridge on the precision of the trend's coefficients, relative to its diagonal. It is
# negligible, but keeps the fit defined if there are fewer runs than coefficients.
_TREND_RIDGE = 1e-10
# The amount that is first added to that diagonal, so that the ridge is never zero.
_MIN_TREND_PRECISION = 1e-20
# The weighted error that is assumed for each sd by which a point lies beyond the frame's radius.
_EXTRAPOLATION_ERROR = 0.3
# Principal components with a smaller rms, in noise sds, are omitted.
_MIN_COMPONENT_SIZE = 1e-3
# The maximum number of principal components, which bounds the cost of a prediction.
_MAX_COMPONENT_COUNT = 40


@dataclass(frozen=True)
class _TrainingSet:
    """Runs in whitened coordinates, with `scores` as their weighted outputs."""

    points: np.ndarray
    scores: np.ndarray
    remoteness: np.ndarray


class _Solution:
    """The linear algebra of a process, given its hyperparameters.

    Those are the logarithms of each length scale, the constant nugget and the remote nugget.
    """

    def __init__(self, data: _TrainingSet, hyperparameters: np.ndarray) -> None:
        run_count, dimension = data.points.shape
        self.inverse_lengths = np.exp(-hyperparameters[:dimension])
        self.nodes = data.points * self.inverse_lengths
        self.correlation = compute_correlation(self.nodes, self.nodes)
        nugget_shapes = np.array([np.ones(run_count), data.remoteness**_REMOTENESS_POWER])
        self.nuggets = np.exp(hyperparameters[dimension:, None]) * nugget_shapes
        self.trend = _build_trend(data.points)
        covariance = self.correlation + np.diag(self.nuggets.sum(axis=0))
        self.factor = cho_factor(covariance, lower=True, check_finite=False)
        self.solved_trend = self.apply_precision(self.trend)
        self.trend_precision = self.trend.T @ self.solved_trend
        self.trend_precision += _TREND_RIDGE * np.diag(
            np.diag(self.trend_precision) + _MIN_TREND_PRECISION
        )
        self.trend_map = np.linalg.solve(self.trend_precision, self.solved_trend.T)
        self.degrees_of_freedom = max(run_count - dimension - 1, 1)
        residuals = self.subtract_trend(data.scores)
        self.weights = self.apply_precision(residuals)
        self.sum_of_squares = max(float((self.weights * residuals).sum()), np.finfo(float).eps)

    def apply_precision(self, values: np.ndarray) -> np.ndarray:
        return cho_solve(self.factor, values, check_finite=False)

    def subtract_trend(self, values: np.ndarray) -> np.ndarray:
        return values - self.trend @ (self.trend_map @ values)

    def compute_loss(self) -> tuple[float, np.ndarray]:
        """Return minus twice the log of the restricted likelihood, and its gradient."""
        loss = self.degrees_of_freedom * np.log(self.sum_of_squares)
        loss += 2 * np.log(np.diag(self.factor[0])).sum()
        loss += np.linalg.slogdet(self.trend_precision)[1]
        d_covariance = self.apply_precision(np.eye(len(self.nodes)))
        d_covariance -= self.solved_trend @ self.trend_map
        d_covariance -= (
            self.degrees_of_freedom / self.sum_of_squares * self.weights @ self.weights.T
        )
        pair_weights = 2 * d_covariance * self.correlation**2
        d_lengths = [
            (pair_weights * np.subtract.outer(column, column) ** 2).sum() for column in self.nodes.T
        ]
        return loss, np.append(d_lengths, self.nuggets @ np.diag(d_covariance))


@dataclass(frozen=True)
class Process:
    """A fitted process. `arrays` predicts its mean."""

    frame: Frame
    hyperparameters: np.ndarray
    arrays: PatchArrays
    _solution: _Solution

    @classmethod
    def from_runs(
        cls,
        frame: Frame,
        inputs: np.ndarray,
        outputs: np.ndarray,
        output_weights: np.ndarray,
        hyperparameters: np.ndarray | None = None,
    ) -> Self:
        """Fit a site's successful runs. The `hyperparameters` are estimated unless given."""
        points = frame.whiten_inputs(inputs)
        reference = outputs[np.linalg.norm(points, axis=1).argmin()]
        remoteness = _compute_remoteness(points, (outputs - reference) * output_weights)
        indices = np.argsort(remoteness)[:MAX_RUN_COUNT]
        changes = outputs[indices] - reference
        # No output of a remote run may be so large that its nugget cannot discount it.
        changes[remoteness[indices] >= _MAX_REMOTENESS] = 0
        data = _TrainingSet(points[indices], changes * output_weights, remoteness[indices])
        if hyperparameters is None:
            hyperparameters = _estimate_hyperparameters(data)
        solution = _Solution(data, hyperparameters)

        trend_coefficients = solution.trend_map @ changes
        trend_coefficients[0] += reference
        weights = solution.apply_precision(solution.subtract_trend(changes))
        weights, components = _compress_weights(solution, weights, data, output_weights)
        arrays = PatchArrays.from_expansion(
            frame, solution.inverse_lengths, solution.nodes, weights, trend_coefficients, components
        )
        return cls(frame, hyperparameters, arrays, solution)

    def compute_error_covariance(self, inputs: np.ndarray) -> np.ndarray:
        """Return the covariance of the errors at `inputs`, summed over the weighted outputs."""
        solution = self._solution
        points = self.frame.whiten_inputs(inputs)
        nodes = points * solution.inverse_lengths
        cross_correlation = compute_correlation(solution.nodes, nodes)
        trend_residuals = _build_trend(points).T - solution.solved_trend.T @ cross_correlation
        covariance = compute_correlation(nodes, nodes)
        covariance -= cross_correlation.T @ solution.apply_precision(cross_correlation)
        covariance += trend_residuals.T @ np.linalg.solve(solution.trend_precision, trend_residuals)
        covariance[np.diag_indices(len(inputs))] += solution.nuggets[0, 0]
        covariance *= solution.sum_of_squares / solution.degrees_of_freedom
        excess_distances = np.maximum(np.linalg.norm(points, axis=1) - self.frame.radius, 0)
        covariance[np.diag_indices(len(inputs))] += (_EXTRAPOLATION_ERROR * excess_distances) ** 2
        return covariance


def compute_correlation(nodes: np.ndarray, other_nodes: np.ndarray) -> np.ndarray:
    """Return the Cauchy kernel between two sets of scaled points."""
    return 1 / (1 + cdist(nodes, other_nodes, "sqeuclidean"))


def _build_trend(points: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(points)), points])


@np.errstate(all="ignore")
def _compute_remoteness(points: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return each run's distance relative to the posterior's tails, or to the nearest runs.

    `scores` are the weighted outputs, minus those of the run that is nearest to the center.
    """
    dimension = points.shape[1]
    distances = np.linalg.norm(points, axis=1)
    order = np.argsort(distances)
    separations = np.linalg.norm(points - points[order[0]], axis=1)
    changes = np.linalg.norm(scores, axis=1)
    slopes = (changes / separations)[order[1 : _SLOPE_RUN_COUNT_PER_INPUT * (dimension + 1)]]
    # A run whose outputs have changed faster than is typical, as near a pole, counts as farther.
    if len(positive_slopes := slopes[slopes > 0]):
        distances = np.maximum(distances, changes / np.median(positive_slopes))
    # Enough runs to determine the trend must not be remote.
    radius = max(np.sqrt(dimension) + _TAIL_SD_COUNT, np.sort(distances)[: dimension + 2][-1])
    return np.fmin(distances / radius, _MAX_REMOTENESS)


def _estimate_hyperparameters(data: _TrainingSet) -> np.ndarray:
    dimension = data.points.shape[1]
    initial = np.log([*[_MEDIAN_LENGTH] * dimension, _INITIAL_NUGGET, _INITIAL_NUGGET])
    prior_precision = np.append(np.full(dimension, _LOG_LENGTH_SD**-2), [0, 0])
    indices = np.unique(np.linspace(0, len(data.points) - 1, _MAX_ESTIMATION_RUN_COUNT, dtype=int))
    # The likelihood depends on the scores only through their Gram matrix, which this preserves.
    scores = np.linalg.qr(data.scores[indices].T, mode="r").T
    data = _TrainingSet(data.points[indices], scores, data.remoteness[indices])

    def compute_objective(hyperparameters: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            loss, gradient = _Solution(data, hyperparameters).compute_loss()
        except LinAlgError:
            return np.inf, np.zeros(len(hyperparameters))
        # The loss is taken per run, so that the optimizer's first step has a reasonable length.
        deviations = hyperparameters - initial
        loss = _EFFECTIVE_OUTPUT_COUNT * loss + prior_precision @ deviations**2
        gradient = _EFFECTIVE_OUTPUT_COUNT * gradient + 2 * prior_precision * deviations
        return loss / len(data.points), gradient / len(data.points)

    bounds = np.log([*[_LENGTH_BOUNDS] * dimension, _NUGGET_BOUNDS, _NUGGET_BOUNDS])
    options = {"maxfun": _MAX_EVALUATION_COUNT, "gtol": _GRADIENT_TOLERANCE}
    return minimize(compute_objective, initial, jac=True, bounds=bounds, options=options).x


def _compress_weights(
    solution: _Solution, weights: np.ndarray, data: _TrainingSet, output_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Factor `weights`, over (node, output), into (node, score) and (score, output).

    The scores are the principal components of the fitted nonlinear part at the near runs.
    """
    fitted = solution.correlation @ weights / np.maximum(data.remoteness, 1)[:, None] ** 2
    run_vectors, sizes, output_vectors = np.linalg.svd(fitted * output_weights, full_matrices=False)
    is_significant = sizes > _MIN_COMPONENT_SIZE * np.sqrt(len(fitted))
    count = int(np.clip(is_significant.sum(), 1, _MAX_COMPONENT_COUNT))
    score_weights = (weights * output_weights) @ output_vectors[:count].T
    components = run_vectors[:, :count].T @ fitted / sizes[:count, None].clip(np.finfo(float).eps)
    return score_weights, components
