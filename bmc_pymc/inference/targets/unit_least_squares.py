"""The weighted least-squares problem of each unit's aleatory values, vectorized over units.

A unit is an experiment or row with its own aleatory values.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
import scipy.sparse

from bmc_pymc.backend.batched import BatchedFunction, iterate_chunks
from bmc_pymc.core.finite_differences import compute_one_sided_slopes
from bmc_pymc.core.repeatability import REPEAT_TOLERANCE
from bmc_pymc.declarations.noise import NU_NAME
from bmc_pymc.likelihood.gaussian import GaussianObservations
from bmc_pymc.likelihood.gp.process import build_gaussian_process
from bmc_pymc.model.population_draws import PopulationDraws
from bmc_pymc.model.problem import Problem

# The maximum number of Gauss-Newton steps. They usually converge in under ten, and an inexact fit
# only slows sampling.
_MAX_ITERATION_COUNT = 25
# A step that raises the cost is divided by this factor, down to 0.4% of its length.
_BACKTRACK_FACTOR = 3
_MAX_BACKTRACK_COUNT = 6
# Iteration stops at a decrease of the cost below this, which is 0.1 standard deviations.
_COST_TOLERANCE = 0.01
# A finite difference is resolved if it changes a black box's output by this much of its size,
# which leaves about two digits of the slope where the output has six.
_RESOLVED_CHANGE = 10 * REPEAT_TOLERANCE
# The factor by which an unresolved finite-difference step grows. It takes the smallest step to
# `_MAX_RELATIVE_STEP` in 4 rounds.
_STEP_GROWTH = 20.0
# The largest finite-difference step, in prior standard deviations. It keeps the difference local.
_MAX_RELATIVE_STEP = 0.02
# The initial step is kept if it changes the output by this fraction of `_RESOLVED_CHANGE`. That
# leaves one digit of the slope for a six-digit output, and suffices for an exact simulator.
_INITIAL_RESOLVED_FRACTION = 0.1
# The finite-difference step for a simulator without solver error, relative to the parameter's
# magnitude. A step near the square root of the output's relative error balances that error against
# the truncation error.
_EXACT_RELATIVE_STEP = 1e-7
# The relative step for a simulator with solver error.
_INEXACT_RELATIVE_STEP = 1e-4
# The step in the unconstrained value of a bounded aleatory parameter, for any simulator.
_UNCONSTRAINED_STEP = 1e-5
# The lower limit of a parameter's magnitude, in widths of its prior's central 68% interval. It
# keeps the step positive at a value of 0.
_MIN_MAGNITUDE_IN_WIDTHS = 1e-3
# The upper limit of the magnitude, in such widths. It keeps the step local for a narrow prior far
# from 0.
_MAX_MAGNITUDE_IN_WIDTHS = 10
# The upper limit grows by this fraction of the magnitude, so that the step is not lost to rounding.
_MIN_MAGNITUDE_FRACTION = 1e-3
# The probabilities of a normal's mean minus one sd, its mean, and its mean plus one sd.
_ONE_SD_PROBABILITIES = (0.16, 0.5, 0.84)
# A weight of 0 is replaced by this, so that the variance is finite.
_MIN_WEIGHT = 1e-300
# The lower limit of an eigenvalue of a correlation matrix. A smaller one is rounding error.
_MIN_EIGENVALUE = 1e-14


def compute_difference_step(problem: Problem, name: str, value: np.ndarray) -> np.ndarray:
    """Return a finite-difference step. It is larger for a black box, which has fewer digits."""
    low, _, high = np.quantile(problem.declaration.prior_draws[name], _ONE_SD_PROBABILITIES)
    width = high - low
    magnitude = np.abs(value) + _MIN_MAGNITUDE_IN_WIDTHS * width
    max_magnitude = _MAX_MAGNITUDE_IN_WIDTHS * width + _MIN_MAGNITUDE_FRACTION * magnitude
    is_inexact = problem.simulator.capabilities.has_solver_error
    relative_step = _INEXACT_RELATIVE_STEP if is_inexact else _EXACT_RELATIVE_STEP
    return relative_step * np.minimum(magnitude, max_magnitude)


class UnitLeastSquares:
    """Each unit's cost, which is -2 times its log density, with the shared variables at `values`.

    A `point` is an array over (unit, aleatory parameter) of unconstrained values, such as logs.
    `weights` are the inverse noise variances of the rows.

    Attributes
    ----------
    mean, factor, precision
        The mean of a normal approximation of the population, a factor of its covariance times
        `widening`, and the inverse of the widened covariance. It includes every level's variation.
    """

    def __init__(
        self, problem: Problem, values: Mapping[str, np.ndarray], widening: float = 1.0
    ) -> None:
        self.problem = problem
        self.values = dict(values)
        population = PopulationDraws.from_problem(problem, values, 1)
        self._marginals = population.marginals
        mean, factor = population.approximate_unconstrained()
        self.mean = mean[0]
        self.factor = widening * factor[0]
        inverse_factor = np.linalg.inv(self.factor)
        self.precision = inverse_factor.T @ inverse_factor
        self._solve_covariance = None
        if problem.discrepancy and problem.table.experiment is not None:
            discrepancy = replace(problem.discrepancy, shared=False)
            residual = pt.dvector()
            variance = pt.dvector()
            process = build_gaussian_process(
                discrepancy,
                discrepancy.read_points(problem.table),
                discrepancy.get_block_index(problem.table),
                *discrepancy.get_first_scales(values),
            )
            solved = GaussianObservations(residual, variance, process=process).apply_precision(
                residual
            )
            self._solve_covariance = BatchedFunction([residual, variance], [solved])
        row_count = len(problem.table)
        self._unit_indicators = scipy.sparse.csr_array(
            (np.ones(row_count), (problem.table.unit_index, np.arange(row_count))),
            (problem.table.unit_count, row_count),
        )

    def sum_by_unit(self, by_row: np.ndarray) -> np.ndarray:
        sums = self._unit_indicators @ by_row.reshape(len(by_row), -1)
        return sums.reshape(len(sums), *by_row.shape[1:])

    def to_unconstrained(self, values: np.ndarray) -> np.ndarray:
        """Return the points that have `values`, over (point, parameter).

        A value outside its population's support is replaced by the population's center.
        """
        pairs = zip(self._marginals.values(), values.T, strict=True)
        points = np.transpose([marginal.to_unconstrained(v[None])[0] for marginal, v in pairs])
        return np.where(np.isfinite(points), points, self.mean)

    def _to_constrained(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Return each aleatory parameter over (1, point)."""
        pairs = zip(self._marginals.items(), points.T, strict=True)
        return {name: marginal.to_constrained(column[None]) for (name, marginal), column in pairs}

    def build_values(self, point: np.ndarray) -> dict[str, np.ndarray]:
        return self.values | self._to_constrained(point)

    def compute_residuals(self, point: np.ndarray) -> np.ndarray:
        return self.problem.observations - self.problem.compute_eta(self.build_values(point))[0]

    def compute_candidate_residuals(self, candidates: np.ndarray) -> np.ndarray:
        """Return residuals over (candidate, row), with every unit at that candidate's values."""
        candidate_count = len(candidates)
        values = {
            name: np.broadcast_to(array, (candidate_count, *array.shape[1:]))
            for name, array in self.values.items()
        }
        for name, row in self._to_constrained(candidates).items():
            values[name] = np.broadcast_to(row.T, (candidate_count, self.problem.table.unit_count))
        return self.problem.observations - self.problem.compute_eta(values)

    def compute_variances(self, point: np.ndarray) -> list[np.ndarray]:
        """Return the rows' variances: that of a known covariance and emulators, then each term's.

        Noise that is not Gaussian gives one approximate variance instead. That affects the
        samplers' coordinates and proposals, but not the density that they sample.
        """
        observation_model = self.problem.observation_model
        eta, params = self.problem.compute_noise_parameters(self.build_values(point))
        if (gaussian_noise := observation_model.get_gaussian_form()) is None:
            return [observation_model.estimate_variance(eta, params)[0]]
        diagonal = np.zeros(len(self.problem.table)) + gaussian_noise.correlated_variance
        diagonal += self._emulator_variance
        return [diagonal, *(variance[0] for variance in params.values())]

    @cached_property
    def _emulator_variance(self) -> np.ndarray | float:
        """The typical variance of the emulators' error at each row that shares it with no other."""
        problem = self.problem
        if (error := problem.emulator_error) is None:
            return 0.0
        is_single_row = np.bincount(error.group_index)[error.group_index] == 1
        variance = error.variance + (error.loadings**2).sum(axis=0) + error.extrapolation_variance
        variance = np.where(is_single_row, variance, 0.0)
        return variance * np.exp(-2 * problem.observations) if problem.noise.is_log else variance

    def compute_weights(self, point: np.ndarray) -> np.ndarray:
        weights = np.nan_to_num(1 / np.sum(self.compute_variances(point), axis=0), posinf=0)
        bounds = self.problem.reading_bounds
        # A one-sided limit does not locate the output, so it gets no weight.
        return np.where(bounds.is_right_censored | bounds.is_left_censored, 0.0, weights)

    def compute_student_t_weights(self, point: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Return the weights with which least squares has the gradient of Student-t noise."""
        _, params = self.problem.compute_noise_parameters(self.build_values(point))
        nu = params[NU_NAME][0]
        squared_scale = sum(array[0] for name, array in params.items() if name != NU_NAME)
        weights = np.nan_to_num((nu + 1) / (nu * squared_scale + residuals**2), posinf=0)
        return np.where(self.compute_weights(point) > 0, weights, 0.0)

    def _apply_precision(self, columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Multiply by the readings' precision. Any discrepancy is taken as independent by unit."""
        if self._solve_covariance is None:
            return columns * weights[:, None]
        variance = np.broadcast_to(1 / weights.clip(_MIN_WEIGHT), columns.T.shape)
        return self._solve_covariance(np.nan_to_num(columns.T, posinf=0, neginf=0), variance)[0].T

    def compute_cost(
        self, point: np.ndarray, residuals: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        offset = point - self.mean
        cost = self.sum_by_unit(
            residuals * self._apply_precision(residuals[:, None], weights)[:, 0]
        )
        cost += ((offset @ self.precision) * offset).sum(axis=1)
        return np.where(np.isfinite(cost), cost, np.inf)

    def compute_slopes(
        self, names: list[str], point: np.ndarray, residuals: np.ndarray
    ) -> np.ndarray:
        """Return one-sided differences over (row, name), in the unconstrained aleatory values."""
        values = self.build_values(point)
        eta = self.problem.observations - residuals

        def compute_quotients(indices: np.ndarray, sign: int) -> np.ndarray:
            quotients = np.empty((len(indices), len(eta)))
            for chunk in iterate_chunks(len(indices), len(eta)):
                varied_names = [names[i] for i in indices[chunk]]
                quotients[chunk] = self._compute_quotients(varied_names, values, eta, sign)
            return quotients

        return compute_one_sided_slopes(compute_quotients, len(names), np.isfinite(eta)).T

    def _compute_quotients(
        self, names: list[str], values: dict[str, np.ndarray], eta: np.ndarray, sign: int
    ) -> list[np.ndarray]:
        """Return a difference quotient of `eta` for each of `names`, from one batch of values."""
        problem = self.problem
        aleatory = problem.roles.aleatory
        # The derivative of each transformed parameter in its unconstrained value.
        transform_slopes = {
            name: marginal.compute_unconstrained_slopes(values[name])
            for name, marginal in self._marginals.items()
            if name in names and marginal.is_bounded
        }
        batch = {name: values[name].repeat(len(names), 0) for name in problem.roles.unknown_names}
        steps = []
        for i, name in enumerate(names):
            if name in transform_slopes:
                steps.append(sign * _UNCONSTRAINED_STEP * transform_slopes[name])
            else:
                steps.append(sign * compute_difference_step(problem, name, values[name]))
            batch[name][i] = (values[name] + steps[i])[0]
        changes = problem.compute_eta(batch) - eta
        quotients = []
        for name, step, change in zip(names, steps, changes, strict=True):
            if problem.simulator.capabilities.has_solver_error:
                step, change = self._resolve_difference(name, values, eta, step, change)
            if name in transform_slopes:
                step = step / transform_slopes[name]
            if name in aleatory:
                step = step[0, problem.table.unit_index]
            quotients.append(change / step)
        return quotients

    def _resolve_difference(
        self,
        name: str,
        values: dict[str, np.ndarray],
        eta: np.ndarray,
        step: np.ndarray,
        change: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `step` and its `change` of `eta`, enlarged where solver error would dominate."""
        problem = self.problem
        prior_draws = problem.declaration.prior_draws[name]
        low, median, high = np.quantile(prior_draws, _ONE_SD_PROBABILITIES)
        max_step = _MAX_RELATIVE_STEP * min(median - low, high - median)
        # Stepping toward the median stays within the prior's support.
        direction = np.where(values[name] > median, -1, 1)

        def compute_norm(by_row: np.ndarray) -> np.ndarray:
            squares = np.nan_to_num(by_row, posinf=0, neginf=0) ** 2
            return np.sqrt(self.sum_by_unit(squares) if step.ndim > 1 else squares.sum())

        threshold = _RESOLVED_CHANGE * compute_norm(eta)
        is_pending = compute_norm(change) < _INITIAL_RESOLVED_FRACTION * threshold
        while (is_pending := is_pending & (np.abs(step) < max_step)).any():
            enlarged = direction * np.minimum(_STEP_GROWTH * np.abs(step), max_step)
            step = np.where(is_pending, enlarged, step)
            change = problem.compute_eta(values | {name: values[name] + step})[0] - eta
            is_pending &= compute_norm(change) < threshold
        return step, change

    def build_normal_equations(
        self, point: np.ndarray, residuals: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `W J` over rows, and each unit's `Jᵀ W J` and `Jᵀ W r`, for the slopes `J`."""
        slopes = self.compute_slopes(list(self.problem.roles.aleatory), point, residuals)
        weighted_slopes = self._apply_precision(slopes, weights)
        information = self.sum_by_unit(weighted_slopes[:, :, None] * slopes[:, None, :])
        gradient = self.sum_by_unit(weighted_slopes * np.nan_to_num(residuals)[:, None])
        return weighted_slopes, information, gradient

    def compute_covariance_factors(self, point: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return a triangular factor of each unit's covariance around `point`."""
        _, information, _ = self.build_normal_equations(
            point, self.compute_residuals(point), weights
        )
        precision_factor = _factor_semidefinite(information + self.precision)
        return np.linalg.inv(np.linalg.qr(precision_factor, mode="r"))

    def minimize_cost(
        self,
        start: np.ndarray,
        weights: np.ndarray,
        redirect_points: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> np.ndarray:
        """Take Gauss-Newton steps, each of which is shortened until its unit's cost decreases.

        Before each step, `redirect_points(point)` may offer each unit a better point.
        """
        point = start.copy()
        residuals = self.compute_residuals(point)
        cost = self.compute_cost(point, residuals, weights)

        def accept_if_better(trial: np.ndarray) -> np.ndarray:
            trial_residuals = self.compute_residuals(trial)
            trial_cost = self.compute_cost(trial, trial_residuals, weights)
            is_better = trial_cost < cost
            point[is_better] = trial[is_better]
            cost[is_better] = trial_cost[is_better]
            rows = is_better[self.problem.table.unit_index]
            residuals[rows] = trial_residuals[rows]
            return is_better

        for _ in range(_MAX_ITERATION_COUNT):
            if redirect_points is not None:
                accept_if_better(redirect_points(point))
            _, information, gradient = self.build_normal_equations(point, residuals, weights)
            gradient = gradient - (point - self.mean) @ self.precision
            step = np.linalg.solve(information + self.precision, gradient[..., None])[..., 0]
            is_pending = (step * gradient).sum(axis=1) > _COST_TOLERANCE
            previous_cost = cost.copy()
            for _ in range(_MAX_BACKTRACK_COUNT):
                if is_pending.any():
                    is_pending &= ~accept_if_better(point + step * is_pending[:, None])
                    step /= _BACKTRACK_FACTOR
            if not (previous_cost - cost > _COST_TOLERANCE).any():
                break
        return point


def _factor_semidefinite(matrices: np.ndarray) -> np.ndarray:
    """Return `R` with `Rᵀ R = matrix`, for matrices that rounding may have made singular."""
    scale = np.sqrt(np.diagonal(matrices, axis1=1, axis2=2))[:, None]
    correlations = np.nan_to_num(matrices / scale / scale.swapaxes(1, 2))
    eigenvalues, eigenvectors = np.linalg.eigh(correlations)
    return (
        np.sqrt(eigenvalues.clip(_MIN_EIGENVALUE))[..., None] * eigenvectors.swapaxes(1, 2) * scale
    )
