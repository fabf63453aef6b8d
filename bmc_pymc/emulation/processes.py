"""Gaussian processes on learned warps (nonlinear transforms) of the inputs.

The processes predict scores, which are the coefficients of the outputs' principal components.
Consecutive scores share a kernel. An input's rate is its inverse length scale. The kernel centers
are the runs whose correlations with a point are weighted and summed to predict there.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
from scipy import linalg, spatial
from scipy.optimize import minimize

from bmc_pymc.core.matern import MATERN_52_COEFFICIENT, evaluate_matern
from bmc_pymc.emulation.kernels import EXPQUAD, MATERN, WARP_COUNT
from bmc_pymc.emulation.parts import Part

# The marginal likelihood costs the cube of the run count, so kernels are selected on at most
# this many runs.
_MAX_TUNING_RUN_COUNT = 400
# Below this nugget a process interpolates the runs. Its best length scales then depend on the run
# count, so the selected kernel is refined on more runs, with fewer evaluations of the loss.
_MAX_INTERPOLATING_NUGGET = 1e-8
# The maximum number of runs on which an interpolating kernel is refined.
_MAX_REFINEMENT_RUN_COUNT = 600
# The maximum number of evaluations of the loss in that refinement.
_MAX_REFINEMENT_EVALUATION_COUNT = 25
# Starting points of the optimizer: an inverse length scale times sqrt(inputs), and a log nugget.
# The second is for rough outputs, and is tried only where tuning is cheap.
_STARTS = ((0.7, -7), (3, -4))
_MAX_RUN_COUNT_FOR_SECOND_START = 200
# The candidate numbers of kernel centers. If the run count exceeds the largest candidate, the fit
# is a regression on a subset of the runs.
_CENTER_COUNTS = (125, 250, 500, 1_000)
MAX_EXACT_RUN_COUNT = _CENTER_COUNTS[-1]
# The number of runs per batch in `_regress_on_centers`, which bounds the memory of their
# correlations with the centers.
_REGRESSION_BATCH_SIZE = 2_000
# The lower bound of the nugget is this times the square root of the run count, which is about the
# norm of the correlation matrix's rounding error. For a smooth simulator the nugget is at this
# bound and determines the error, so a larger bound would cost accuracy.
_MIN_NUGGET_SCALE = 2 * np.finfo(float).eps
# If rounding error makes a factorization fail, the nugget is multiplied by this until it succeeds.
_NUGGET_GROWTH_FACTOR = 4
# Regularization of the posterior variance, and of the regression on a subset of the runs.
_MIN_CENTER_NUGGET = 1e-10
_GRAM_JITTER_PER_RUN = 1e-14
# The gain in log density that warps achieve by overfitting alone, for each input.
_OVERFITTING_GAIN_PER_INPUT = 1.5
# The part of the overfitting gain that does not depend on the number of inputs.
_BASE_OVERFITTING_GAIN = 4.5
# The smallest fraction of the fitted warps that is applied. On test functions, half of a warp that
# is not significant predicts better than none or all of it.
_MIN_WARP_FRACTION = 0.5
# An input with fewer levels does not determine the shape of a warp.
_MIN_LEVEL_COUNT_FOR_WARP = 10
_MAX_WARP_WEIGHT = 3.0
# The prior sd of a warp weight, which keeps warps close to linear.
_WARP_PRIOR_SD = 0.1
# The prior sd of a log rate, which leaves the length scales almost unconstrained.
_LOG_RATE_PRIOR_SD = 4.0
# Fewer centers are used if they add at most this to the error, in sds of the outputs.
_NEGLIGIBLE_ERROR = 1e-4
# The allowed increase is instead this fraction of `tolerance`, if that is larger.
_CENTER_TOLERANCE_FRACTION = 0.3
# The increase is measured from this multiple of the smallest error of any center count.
_MAX_ERROR_RATIO = 1.1
# The prior median of an inverse length scale times sqrt(inputs), which suits a smooth output.
_PRIOR_RATE = 0.7
# The bounds of the log rates and of the log nugget are wide, and keep the optimizer from
# overflowing. An input at the lowest rate has no effect on the prediction.
_MIN_LOG_RATE = -12
_MAX_LOG_RATE = 5
_MAX_LOG_NUGGET = 3
# A grid input's rate is at most its number of levels divided by this, so that adjacent levels
# stay correlated.
_MIN_LENGTH_SCALE_IN_LEVELS = 5
# The optimizer's unit for each kind of parameter. The loss is far flatter in the log nugget than in
# the others, and in equal units L-BFGS would stall before the nugget has converged.
_LOG_RATE_STEP = 1.0
_WARP_STEP = 0.3
_LOG_NUGGET_STEP = 4.0
# The relative change of the loss at which the optimizer stops.
_LOSS_TOLERANCE = 1e-5
# The default maximum number of evaluations of the loss in one optimization.
_MAX_EVALUATION_COUNT = 100
# The maximum number of evaluations of the loss in a fold of cross-validation. It is small because
# the optimizer starts from the optimum for all the runs.
_MAX_RETUNING_EVALUATION_COUNT = 15
# The first score of each group that shares a kernel.
_GROUP_STARTS = (0, 1, 3, 7)


def group_scores(score_count: int) -> list[slice]:
    """Return the groups of scores that share a kernel. Later, smaller scores form larger groups."""
    starts = [start for start in _GROUP_STARTS if start < score_count]
    return [slice(start, stop) for start, stop in pairwise([*starts, score_count])]


def _compute_correlation(
    kind: int, left: np.ndarray, right: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the correlation k between two sets of points, and its slope, -2 dk/d(r²)."""
    squared_distances = spatial.distance.cdist(left, right, "sqeuclidean")
    if kind == EXPQUAD:
        correlation = np.exp(-0.5 * squared_distances)
        return correlation, correlation
    scaled_distances = np.sqrt(5 * squared_distances)
    decay = np.exp(-scaled_distances)
    correlation, matern_slope = evaluate_matern(scaled_distances, decay, MATERN_52_COEFFICIENT)
    return correlation, -5 * matern_slope


def _factorize_correlation(correlation: np.ndarray, nugget: float) -> np.ndarray:
    """Return the lower Cholesky factor of `correlation` with `nugget` added to its diagonal.

    The nugget is increased if the sum is not positive definite in floating point.
    """
    while True:
        matrix = correlation.copy()
        np.fill_diagonal(matrix, correlation.diagonal() + nugget)
        try:
            # The matrix is symmetric, and LAPACK factorizes its transpose without a copy.
            return linalg.cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        except linalg.LinAlgError:
            if nugget >= 1:
                raise
            nugget *= _NUGGET_GROWTH_FACTOR


def _compute_min_nugget(run_count: int) -> float:
    return float(_MIN_NUGGET_SCALE * np.sqrt(run_count))


def _compute_warp_weights(parameters: np.ndarray) -> np.ndarray:
    """Return the coefficients of the warp basis, over (warp, input), including the rates."""
    log_rates, *logarithmic_warp_weights = parameters[:-1].reshape(WARP_COUNT, -1)
    return np.exp(log_rates) * np.vstack([np.ones(len(log_rates)), *logarithmic_warp_weights])


@dataclass(frozen=True)
class Process:
    """The hyperparameters of one Gaussian process.

    In the methods, `features` is the warp basis over (warp, run, input), and `scores` holds all
    the scores over (run, score).

    Attributes
    ----------
    kind
        `EXPQUAD` or `MATERN`.
    score_group
        The scores that this process predicts.
    parameters
        Each input's log rate (log inverse length scale), the weights of its two logarithmic
        warps, and last the log of the nugget.
    max_log_rates, max_warp_weights
        The bounds of those parameters, over (input,).
    loss
        The negative log marginal likelihood plus the negative log prior, up to a constant.
    optima
        The optimal processes without and with warps, between whose parameters `parameters` lies.
        None if the warps were not shrunk.
    """

    kind: int
    score_group: slice
    parameters: np.ndarray
    max_log_rates: np.ndarray
    max_warp_weights: np.ndarray
    loss: float = np.inf
    optima: tuple[Self, Self] | None = None

    @classmethod
    def select_best(
        cls, features: np.ndarray, scores: np.ndarray, score_group: slice, level_counts: np.ndarray
    ) -> Self:
        """Select a kernel and a start by marginal likelihood, and then fit warps.

        `level_counts` bounds each input's rate. An input with few levels could otherwise be
        fitted as if its levels were uncorrelated.
        """
        _, run_count, input_count = features.shape
        max_log_rates = np.log(level_counts / _MIN_LENGTH_SCALE_IN_LEVELS).clip(max=_MAX_LOG_RATE)
        start_count = 2 if run_count <= _MAX_RUN_COUNT_FOR_SECOND_START else 1
        candidates = []
        for kind in (EXPQUAD, MATERN):
            for rate, log_nugget in _STARTS[:start_count]:
                log_rates = np.log(rate / np.sqrt(input_count)).clip(max=max_log_rates)
                start = np.concatenate([log_rates, np.zeros(2 * input_count), [log_nugget]])
                process = cls(kind, score_group, start, max_log_rates, np.zeros(input_count))
                candidates.append(process.optimize_parameters(features, scores))
        unwarped = min(candidates, key=lambda candidate: candidate.loss)
        limits = {}
        is_interpolating = unwarped.parameters[-1] < np.log(_MAX_INTERPOLATING_NUGGET)
        if is_interpolating and _MAX_TUNING_RUN_COUNT < run_count <= MAX_EXACT_RUN_COUNT:
            limits["max_run_count"] = _MAX_REFINEMENT_RUN_COUNT
            limits["max_evaluation_count"] = _MAX_REFINEMENT_EVALUATION_COUNT
            unwarped = unwarped.optimize_parameters(features, scores, **limits)
        max_warp_weights = np.where(level_counts < _MIN_LEVEL_COUNT_FOR_WARP, 0.0, _MAX_WARP_WEIGHT)
        if not max_warp_weights.any():
            return unwarped
        warped = replace(unwarped, max_warp_weights=max_warp_weights)
        return unwarped._shrink_warps(warped.optimize_parameters(features, scores, **limits))

    def _shrink_warps(self, warped: Self) -> Self:
        """Return a process between this optimum without warps and the optimum `warped`.

        Fitted warps are too strong, which causes errors near the ends of the ranges. As in a
        James-Stein estimator, they shrink by the fraction of their gain that overfitting explains.
        """
        input_count = len(self.max_log_rates)
        overfitting_gain = _BASE_OVERFITTING_GAIN + _OVERFITTING_GAIN_PER_INPUT * input_count
        gain = max(self.loss - warped.loss, overfitting_gain)
        fraction = max(_MIN_WARP_FRACTION, 1 - overfitting_gain / gain)
        parameters = self.parameters + fraction * (warped.parameters - self.parameters)
        return replace(warped, parameters=parameters, optima=(self, warped))

    def retune_parameters(self, features: np.ndarray, scores: np.ndarray) -> Self:
        """Return the process with the same kernel, tuned on a subset of its runs."""
        unwarped, *warped = (
            process.optimize_parameters(
                features, scores, max_evaluation_count=_MAX_RETUNING_EVALUATION_COUNT
            )
            for process in self.optima or [self]
        )
        return unwarped._shrink_warps(*warped) if warped else unwarped

    def optimize_parameters(
        self,
        features: np.ndarray,
        scores: np.ndarray,
        max_run_count: int = _MAX_TUNING_RUN_COUNT,
        max_evaluation_count: int = _MAX_EVALUATION_COUNT,
    ) -> Self:
        """Return the process with the `parameters` that minimize `loss` on the leading runs."""
        features = features[:, :max_run_count]
        targets = scores[:max_run_count, self.score_group]
        _, run_count, input_count = features.shape
        prior_log_rate = np.log(_PRIOR_RATE / np.sqrt(input_count))
        prior_mean = np.append(np.repeat([prior_log_rate, 0, 0], input_count), 0)
        sds_by_warp = [_LOG_RATE_PRIOR_SD, _WARP_PRIOR_SD, _WARP_PRIOR_SD]
        prior_sd = np.append(np.repeat(sds_by_warp, input_count), np.inf)
        scales_by_warp = [_LOG_RATE_STEP, _WARP_STEP, _WARP_STEP]
        scale = np.append(np.repeat(scales_by_warp, input_count), _LOG_NUGGET_STEP)

        def compute_scaled_loss(scaled_parameters: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = scaled_parameters * scale
            loss, gradient = _compute_likelihood_loss(self.kind, parameters, features, targets)
            standardized = (parameters - prior_mean) / prior_sd
            loss += 0.5 * standardized @ standardized
            gradient += standardized / prior_sd
            return loss / run_count, gradient * scale / run_count

        warp_bounds = np.tile(self.max_warp_weights, 2)
        min_log_nugget = np.log(_compute_min_nugget(run_count))
        lower = np.concatenate(
            [np.full(input_count, _MIN_LOG_RATE), -warp_bounds, [min_log_nugget]]
        )
        upper = np.concatenate([self.max_log_rates, warp_bounds, [_MAX_LOG_NUGGET]])
        result = minimize(
            compute_scaled_loss,
            self.parameters / scale,
            jac=True,
            method="L-BFGS-B",
            bounds=np.column_stack([lower, upper]) / scale[:, None],
            options={"maxfun": max_evaluation_count, "ftol": _LOSS_TOLERANCE},
        )
        return replace(self, parameters=result.x * scale, loss=result.fun * run_count, optima=None)

    def build_part(
        self, features: np.ndarray, scores: np.ndarray, with_variance: bool, tolerance: float
    ) -> Part:
        """Condition the process on the runs, or above `MAX_EXACT_RUN_COUNT` regress on a subset.

        `with_variance` stores the factor for the posterior variance, in the first group only.
        Its cost at every gradient is the square of the run count.
        """
        warp_weights = _compute_warp_weights(self.parameters)
        nugget = np.exp(self.parameters[-1])
        targets = scores[:, self.score_group]
        warped = np.einsum("wi,wri->ri", warp_weights, features)
        centers = warped[:MAX_EXACT_RUN_COUNT]
        correlation = _compute_correlation(self.kind, centers, centers)[0]
        if len(warped) <= MAX_EXACT_RUN_COUNT:
            min_nugget = _compute_min_nugget(len(warped))
            factor = _factorize_correlation(correlation, max(nugget, min_nugget))
            weights = linalg.cho_solve((factor, True), targets)
        else:
            factor = _factorize_correlation(correlation, _MIN_CENTER_NUGGET)
            weights = self._regress_on_centers(warped, targets, factor, nugget, tolerance)
        rows = [centers[: len(weights)].T, weights.T]
        if self.score_group.start == 0 and with_variance:
            # With a smaller nugget, rounding error would dominate the variance.
            factor = _factorize_correlation(correlation, max(nugget, _MIN_CENTER_NUGGET))
            rows.append(linalg.solve_triangular(factor, np.eye(len(factor)), lower=True))
        return Part(
            kind=self.kind,
            first_score=self.score_group.start,
            last_score=self.score_group.stop,
            size=len(weights),
            warp_weights=warp_weights,
            weights=np.vstack(rows).ravel(),
        )

    def _regress_on_centers(
        self,
        warped: np.ndarray,
        targets: np.ndarray,
        center_factor: np.ndarray,
        nugget: float,
        tolerance: float,
    ) -> np.ndarray:
        """Return the weights, over (center, score), of the fewest centers that fit adequately.

        This is the subset-of-regressors approximation, with the leading runs as centers. Their
        number is selected by generalized cross-validation.
        """
        run_count = len(warped)
        centers = warped[: len(center_factor)]
        identity = np.eye(len(centers))
        gram = nugget * identity
        projections = np.zeros((len(centers), targets.shape[1]))
        for start in range(0, run_count, _REGRESSION_BATCH_SIZE):
            batch = slice(start, start + _REGRESSION_BATCH_SIZE)
            correlation = _compute_correlation(self.kind, warped[batch], centers)[0]
            regressors = linalg.solve_triangular(
                center_factor, correlation.T, lower=True, check_finite=False
            )
            gram += regressors @ regressors.T
            projections += regressors @ targets[batch]
        gram_factor = linalg.cholesky(
            gram + _GRAM_JITTER_PER_RUN * run_count * identity, lower=True
        )
        coefficients = linalg.solve_triangular(gram_factor, projections, lower=True)

        center_counts = np.array(_CENTER_COUNTS)
        explained = (coefficients**2).sum(axis=1).cumsum()[center_counts - 1]
        residual_variances = ((targets**2).sum() - explained).clip(0) / run_count
        errors = np.sqrt(residual_variances) / (1 - center_counts / (run_count + 1))
        allowed_increase = max(_NEGLIGIBLE_ERROR, _CENTER_TOLERANCE_FRACTION * tolerance)
        is_adequate = errors <= _MAX_ERROR_RATIO * errors.min() + allowed_increase
        # The error estimate is unreliable unless the runs far outnumber the centers.
        count = center_counts[is_adequate.argmax() if run_count > 2 * MAX_EXACT_RUN_COUNT else -1]
        weights = linalg.solve_triangular(gram_factor[:count, :count].T, coefficients[:count])
        return linalg.solve_triangular(center_factor[:count, :count].T, weights)


def _compute_likelihood_loss(
    kind: int, parameters: np.ndarray, features: np.ndarray, targets: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the negative log marginal likelihood, and its gradient in `parameters`.

    Each score's variance is profiled out. Its term is weighted by its sum of squares, so that
    small scores do not determine the kernel.
    """
    _, run_count, input_count = features.shape
    sums_of_squares = (targets**2).sum(axis=0) + 1e-300
    score_weights = sums_of_squares / sums_of_squares.max()
    nugget = np.exp(parameters[-1])
    warped = np.einsum("wi,wri->ri", _compute_warp_weights(parameters), features)
    correlation, slope = _compute_correlation(kind, warped, warped)
    factor = _factorize_correlation(correlation, nugget)
    solved = linalg.cho_solve((factor, True), targets, check_finite=False)
    quadratic_forms = (solved * targets).sum(axis=0) + 1e-300
    loss = 0.5 * run_count * score_weights @ np.log(quadratic_forms)
    loss += score_weights.sum() * np.log(np.diag(factor)).sum()

    # `cotangent` is twice the derivative of the loss with respect to the correlation matrix.
    lower_inverse = linalg.lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    cotangent = np.add(lower_inverse, lower_inverse.T, order="C")
    np.fill_diagonal(cotangent, lower_inverse.diagonal())
    cotangent *= score_weights.sum()
    cotangent -= (solved * (run_count * score_weights / quadratic_forms)) @ solved.T
    d_log_nugget = 0.5 * nugget * np.trace(cotangent)
    cotangent *= slope
    d_warped = cotangent @ warped - cotangent.sum(axis=1)[:, None] * warped
    d_log_rates = (d_warped * warped).sum(axis=0)
    rates = np.exp(parameters[:input_count])
    d_warp_weights = rates * np.einsum("ri,wri->wi", d_warped, features[1:])
    return loss, np.concatenate([d_log_rates, d_warp_weights.ravel(), [d_log_nugget]])
