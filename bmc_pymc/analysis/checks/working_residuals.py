"""Residuals that are Gaussian under a correct model, whatever the observation model is.

At a posterior draw, the quantile residuals of a correct model are independent standard normals.
Dividing each by the square root of its reading's Fisher information about `eta` puts it in the
units of `eta`, like the working residual of a generalized linear model.
"""

from dataclasses import dataclass

import numpy as np

from bmc_pymc.declarations.spread import MIN_DIVISOR
from bmc_pymc.likelihood.gaussian_noise import GaussianNoise
from bmc_pymc.likelihood.normal_scores import ProbabilityIntervals
from bmc_pymc.likelihood.protocol import ParameterArrays
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.complete_readings import draw_complete_readings, evaluate_at_draws

# A row without information gets this multiple of the other rows' median variance, and so no weight.
_UNINFORMATIVE_VARIANCE_RATIO = 1e8


@dataclass(frozen=True)
class WorkingResiduals:
    """Gaussian residuals that stand in for the readings in the checks, as arrays over the rows.

    Attributes
    ----------
    residual
        The reading minus the simulator's output `eta`, or its Gaussian equivalent if the reading
        is censored or not Gaussian.
    noise_variance
        The variance of its independent noise.
    information_fraction
        The fraction of the row's information that censoring leaves.
    """

    residual: np.ndarray
    noise_variance: np.ndarray
    information_fraction: np.ndarray


def compute_working_residuals(
    model: CalibrationModel,
    values: dict[str, np.ndarray],
    eta: np.ndarray,
    params: ParameterArrays,
    rng: np.random.Generator,
) -> WorkingResiduals:
    """Return the residuals at the single draw `values`, which gives `eta` and `params`."""
    problem = model.problem
    if (gaussian_noise := problem.observation_model.get_gaussian_form()) is None:
        return _compute_quantile_residuals(model, values, eta, params, rng)
    variance = gaussian_noise.compute_independent_variance(eta, params)
    if not problem.is_censored:
        return WorkingResiduals(problem.observations - eta, variance, np.ones(len(eta)))
    # A row whose output is infinite has no information, and gets pure noise of any size.
    variance = np.where(np.isinf(eta), variance.max(), variance)
    total_variance = variance + gaussian_noise.correlated_variance
    bounds = problem.observation_bounds
    is_conditional = model.graphs.reading_distribution.is_independent and not problem.emulator_error
    if not is_conditional:
        residual = draw_complete_readings(model, values, rng)[0] - eta
        # The information in a censoring limit depends on the readings' whole scatter about `eta`,
        # which includes any discrepancy.
        total_variance = np.maximum(total_variance, np.mean(residual[np.isfinite(eta)] ** 2))
    intervals = ProbabilityIntervals.from_model(
        GaussianNoise(), bounds, eta, {"variance": total_variance}
    )
    noise = np.sqrt(variance) * intervals.draw_scores(rng)
    if is_conditional:
        residual = np.where(bounds.is_censored, noise, problem.observations - eta)
    residual = np.where(np.isinf(eta), noise, residual)
    return WorkingResiduals(residual, variance, intervals.compute_information_fraction())


def _compute_quantile_residuals(
    model: CalibrationModel,
    values: dict[str, np.ndarray],
    eta: np.ndarray,
    params: ParameterArrays,
    rng: np.random.Generator,
) -> WorkingResiduals:
    problem = model.problem
    observation_model = problem.observation_model
    emulator_error = np.zeros(len(eta))
    if model.graphs.emulator_error is not None:
        ((emulator_error,),) = evaluate_at_draws(model, [model.graphs.emulator_error], values)
    output = eta + emulator_error
    bounds = problem.observation_bounds
    intervals = ProbabilityIntervals.from_model(observation_model, bounds, output, params)
    information = observation_model.estimate_information(output, params, rng)
    is_informative = np.isfinite(information) & (information > MIN_DIVISOR)
    median_information = np.median(information[is_informative]) if is_informative.any() else 1.0
    min_information = median_information / _UNINFORMATIVE_VARIANCE_RATIO
    variance = 1 / np.where(is_informative, information, 0).clip(min_information)
    residual = np.sqrt(variance) * intervals.draw_scores(rng) + emulator_error
    # The information of a discrete reading already allows for its interval of the CDF.
    fraction = np.where(bounds.is_censored, intervals.compute_information_fraction(), 1.0)
    return WorkingResiduals(residual, variance, fraction)
