"""Evaluate a model's graphs at posterior draws, and impute the values of censored readings."""

from collections.abc import Mapping

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from bmc_pymc.backend.batched import BatchedFunction
from bmc_pymc.likelihood.gaussian_noise import GaussianNoise
from bmc_pymc.likelihood.normal_scores import ProbabilityIntervals
from bmc_pymc.likelihood.recorded import RecordedObservations
from bmc_pymc.model.calibration import CalibrationModel


def evaluate_at_draws(
    model: CalibrationModel, graphs: list[Variable], draws: Mapping[str, np.ndarray]
) -> list[np.ndarray]:
    """Return `graphs` of the model's free variables at each of `draws`, over (draw, ...)."""
    used_variables = set(ancestors(graphs, blockers=model.free_RVs))
    rvs = [rv for rv in model.free_RVs if rv in used_variables]
    return BatchedFunction(rvs, graphs)(*(draws[rv.name] for rv in rvs))


def draw_complete_readings(
    model: CalibrationModel, draws: Mapping[str, np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """Return the readings on the noise scale over (draw, row), with censored ones imputed.

    A model with censored readings must have Gaussian noise. Independent censored readings are drawn
    with `rng`. Correlated ones are computed from `draws`, because a free variable locates each.
    """
    problem = model.problem
    shape = (len(next(iter(draws.values()))), len(problem.table))
    if not problem.is_censored:
        return np.broadcast_to(problem.observations, shape)
    recorded = model.graphs.reading_distribution
    assert isinstance(recorded, RecordedObservations) and model.graphs.gaussian is not None
    if not recorded.is_independent:
        return evaluate_at_draws(model, [recorded.build_complete_values(model.graphs.y)], draws)[0]
    gaussian = model.graphs.gaussian
    mean, variance = evaluate_at_draws(model, [gaussian.mean, gaussian.independent_variance], draws)
    mean = np.broadcast_to(mean, shape)
    variance = variance.reshape(len(variance), -1)
    bounds = problem.observation_bounds
    intervals = ProbabilityIntervals.from_model(
        GaussianNoise(), bounds, mean, {"variance": variance}
    )
    imputed = mean + np.sqrt(variance) * intervals.draw_scores(rng)
    return np.where(bounds.is_censored, imputed, problem.observations)
