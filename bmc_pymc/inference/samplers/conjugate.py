"""Conjugate proposals for population means, population standard deviations and the noise.

Each is the variable's exact conditional if its prior is conjugate, and is then always accepted.
Under any other prior, or with terms that the user added, a Metropolis test corrects it.
"""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.random.basic import NormalRV

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.inference.targets.bounds import Bounds
from bmc_pymc.inference.targets.model_target import ModelTarget

# The length of the `statistics` of every update.
STATISTIC_COUNT = 2


@dataclass(frozen=True)
class ScalarCoordinate:
    """A scalar variable's index in a point, and the bounds that map it to the constrained space."""

    index: int
    bounds: Bounds


@dataclass(frozen=True)
class MeanUpdate:
    """A normal proposal. `statistics` are its precision, and its precision times its mean."""

    coordinate: ScalarCoordinate
    statistics: list[Variable]

    @staticmethod
    def draw_proposal(statistics: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        precision, weighted_mean = statistics
        normals = rng.standard_normal(len(precision))
        return (weighted_mean + np.sqrt(precision) * normals) / precision

    @staticmethod
    def compute_logpdf(value: np.ndarray, statistics: np.ndarray) -> np.ndarray:
        precision, weighted_mean = statistics
        return -0.5 * precision * (value - weighted_mean / precision) ** 2


@dataclass(frozen=True)
class ScaleUpdate:
    """A proposal of an sd whose square is inverse gamma.

    `statistics` are the number of deviations from the mean, and the sum of their squares.
    """

    coordinate: ScalarCoordinate
    statistics: list[Variable]

    @staticmethod
    def draw_proposal(statistics: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        count, sum_of_squares = statistics
        return np.sqrt(sum_of_squares / rng.chisquare(count - 1))

    @staticmethod
    def compute_logpdf(value: np.ndarray, statistics: np.ndarray) -> np.ndarray:
        count, sum_of_squares = statistics
        return -count * np.log(value) - 0.5 * sum_of_squares / value**2


type Update = MeanUpdate | ScaleUpdate


def build_conjugate_updates(target: ModelTarget) -> list[Update]:
    """Return the updates of a centered target. Statistics are graphs of its random variables."""
    problem = target.problem
    model = target.model
    assert problem is not None
    if problem.integrated_names or problem.roles.score_names:
        return []
    bounds = Bounds.from_target(target)
    updates: list[Update] = []
    populations = problem.roles.aleatory.values()
    if all(population.is_normal and not population.is_nested for population in populations):
        updates += _build_population_updates(target, bounds)

    if (gaussian := model.graphs.reading_distribution.get_gaussian_form()) is None:
        return updates
    row_count = np.float64(len(problem.table))
    has_only_sigma = [term.name for term in problem.noise.terms] == ["sigma"]
    is_conjugate = has_only_sigma and problem.noise.unknown_terms and gaussian.is_independent
    if is_conjugate and row_count > 1 and (coordinate := _find_coordinate(target, bounds, "sigma")):
        sum_of_squares = pt.sqr(model.graphs.y - gaussian.mean).sum()
        updates.append(ScaleUpdate(coordinate, [pt.constant(row_count), sum_of_squares]))
    return updates


def _build_population_updates(target: ModelTarget, bounds: Bounds) -> list[Update]:
    """Return the updates of the means and sds of normal and lognormal populations."""
    problem = target.problem
    model = target.model
    assert problem is not None
    population = model.graphs.population
    unit_count = np.float64(problem.table.unit_count)
    deviations = [
        (pt.log(model[name]) if problem.roles.aleatory[name].is_log else model[name]) - mean
        for name, mean in zip(population.names, population.unit_means, strict=True)
    ]
    updates: list[Update] = []
    for i, name in enumerate(population.names):
        if coordinate := _find_coordinate(target, bounds, f"{name}_mu"):
            precision_row = population.build_precision_row(i)
            precision = unit_count * precision_row[i]
            weighted_mean = sum(
                element * deviation.sum()
                for element, deviation in zip(precision_row, deviations, strict=True)
            )
            weighted_mean += precision * population.unit_means[i]
            prior_precision, prior_weighted_mean = _read_normal_prior(model[f"{name}_mu"])
            statistics = [precision + prior_precision, weighted_mean + prior_weighted_mean]
            updates.append(MeanUpdate(coordinate, statistics))
        coordinate = _find_coordinate(target, bounds, f"{name}_sigma")
        if coordinate and unit_count > 1 and not problem.is_correlated:
            statistics = [pt.constant(unit_count), pt.sqr(deviations[i]).sum()]
            updates.append(ScaleUpdate(coordinate, statistics))
    return updates


def _read_normal_prior(rv: Variable) -> tuple[float, float]:
    """Return a normal prior's precision, and precision times mean. Any other prior gives zeros."""
    if not isinstance(rv.owner.op, NormalRV):
        return 0.0, 0.0
    mean, sd = map(float, evaluate_graphs(rv.owner.op.dist_params(rv.owner)))
    return np.float64(sd**-2), np.float64(mean * sd**-2)


def _find_coordinate(target: ModelTarget, bounds: Bounds, name: str) -> ScalarCoordinate | None:
    """Return None unless `name` is a free scalar whose transform `bounds` can undo."""
    model = target.model
    rv = model.named_vars.get(name)
    if rv not in model.free_RVs or rv.ndim:
        return None
    index = int(target.layout.get_dependency_mask([model.rvs_to_values[rv]]).argmax())
    is_invertible = model.rvs_to_transforms[rv] is None or np.isfinite(bounds.low[index])
    return ScalarCoordinate(index, bounds[index]) if is_invertible else None
