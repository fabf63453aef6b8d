"""The joint population of the aleatory parameters, as variables of the model in context."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.declarations.populations import FamilyPopulation, Level, NormalPopulation, Population
from bmc_pymc.model.default_priors import add_hyperparameter
from bmc_pymc.model.family_variable import add_family_variable
from bmc_pymc.model.problem import Problem

# The density of an LKJ prior with this shape vanishes at correlations of -1 and 1.
LKJ_SHAPE = 2.0
# Names in the result: the correlation matrix, and the Beta variables that parameterize it.
CORRELATION_NAME = "aleatory_corr"
CORRELATION_DIMS = ("aleatory", "aleatory_bis")
VINE_NAME = "aleatory_vine"
VINE_DIM = "aleatory_pair"


@dataclass(frozen=True)
class LevelGraph:
    """An outer level, whose groups deviate from their parents by `factor @ scores`.

    Attributes
    ----------
    scores
        One free standard normal vector over the groups, for each parameter that varies here.
    factor
        Over (parameter, score), with the parameters in the order of `ordered_aleatory_names`.
    group_index
        Each unit's group.
    """

    scores: list[Variable]
    factor: Variable
    group_index: np.ndarray

    @property
    def deviations(self) -> Variable:
        """The latent deviation of each group, over (parameter, group)."""
        return self.factor @ pt.stack(self.scores)


@dataclass(frozen=True)
class PopulationGraph:
    """In the order of `names`, the latent values are `unit_means + factor @ standard normals`.

    A latent value is the value itself, its logarithm or its normal score. Correlations are handled
    by matrix operations, so that the number of nodes in a graph is proportional to the number of
    parameters.

    Attributes
    ----------
    names
        The parameters that vary at the innermost level. Those that are integrated out come last.
    unit_means
        Each latent mean, plus the deviations of a unit's outer groups if it has any.
    factor
        The lower Cholesky factor of the innermost level's covariance, or None if the parameters
        are independent.
    conditional_sds
        The diagonal of that factor: each parameter's sd, given the parameters before it.
    values
        Each aleatory parameter. One that is integrated out has its median, given the free ones.
    centers, slopes
        For each aleatory parameter, the sampler's unconstrained value is about `center + slope *
        (latent - latent mean)`. A normal or lognormal one has no entry in `slopes`: its slope is 1.
    outer_levels
        The levels outside the innermost at which any parameter varies, outermost first.
    """

    names: list[str]
    unit_means: list[Variable]
    factor: Variable | None
    conditional_sds: list[Variable]
    values: dict[str, Variable]
    centers: dict[str, Variable]
    slopes: dict[str, Variable]
    outer_levels: dict[Level, LevelGraph]

    def build_slopes(self, names: list[str]) -> Variable:
        """Return the vector of the `slopes` of `names`."""
        return pt.stack([self.slopes.get(name, np.float64(1)) for name in names])

    def build_unconstrained_covariance(self, names: list[str]) -> Variable:
        """Return the approximate covariance of the unconstrained values of `names`."""
        covariance = self.build_covariance([self.names.index(name) for name in names])
        if not self.slopes:
            return covariance
        slopes = self.build_slopes(names)
        return slopes[:, None] * covariance * slopes

    def build_covariance(self, order: list[int]) -> Variable:
        """Return the latent covariance matrix of the parameters whose indices are `order`."""
        if self.factor is None:
            return np.eye(len(order)) * pt.stack([self.conditional_sds[i] ** 2 for i in order])
        rows = self.factor[np.array(order)]
        return rows @ rows.T

    def build_precision_row(self, index: int) -> list[Variable]:
        """Return row `index` of the inverse of the covariance matrix."""
        size = len(self.names)
        if self.factor is None:
            return [self.conditional_sds[index] ** -2 * float(index == j) for j in range(size)]
        row = pt.linalg.inv(self.build_covariance(list(range(size))))[index]
        return [row[j] for j in range(size)]

    def build_joint_logp(self, values: list[Variable]) -> Variable:
        """Return the total log density of the first `len(values)` parameters, given a `factor`.

        Each of `values` is over (unit,), and holds a normal parameter or a lognormal one's log.
        """
        assert self.factor is not None
        size = len(values)
        factor = self.factor[:size, :size]
        if self.outer_levels:
            pairs = zip(values, self.unit_means, strict=False)
            deviations = pt.stack([value - mean for value, mean in pairs])
        else:
            deviations = pt.stack(values) - pt.stack(self.unit_means[:size])[:, None]
        standard_normals = pt.linalg.solve_triangular(factor, deviations, lower=True)
        log_normalizer = pt.log(pt.diagonal(factor) * np.sqrt(2 * np.pi)).sum()
        return -0.5 * pt.sqr(standard_normals).sum() - deviations.shape[1] * log_normalizer

    def build_loadings(self, slopes: list[Variable]) -> list[Variable]:
        """Convert slopes in the last `len(slopes)` parameters to slopes in their standard normals.

        Each slope is over (row,). Each result is over (row,) or over (standard normal, row).
        """
        first_index = len(self.names) - len(slopes)
        if self.factor is None or len(slopes) < 2:
            sds = self.conditional_sds[first_index:]
            return [slope * sd for slope, sd in zip(slopes, sds, strict=True)]
        return [self.factor[first_index:, first_index:].T @ pt.stack(slopes)]

    def build_deviations(self, standard_normals: Variable, parameter_count: int) -> Variable:
        """Return the last `parameter_count` parameters minus their conditional means.

        Both `standard_normals` and the result are over (unit, parameter).
        """
        if self.factor is None:
            return standard_normals * pt.stack(self.conditional_sds[-parameter_count:])
        return standard_normals @ self.factor[-parameter_count:, -parameter_count:].T


def add_population(problem: Problem, default_scales: Mapping[str, Variable]) -> PopulationGraph:
    """Add the hyperparameters, the correlations, and the values that are not integrated out."""
    roles = problem.roles
    hyperparameters: dict[str, Variable] = {}
    for population in roles.aleatory.values():
        hyperparameters |= _add_hyperparameters(population, default_scales)
    populations = [roles.aleatory[name] for name in problem.ordered_aleatory_names]
    correlation_factor = None
    if problem.is_correlated:
        correlation_factor = _add_correlation(problem.ordered_aleatory_names, list(roles.aleatory))
    outer_levels = {
        level: _add_outer_level(problem, level, hyperparameters, correlation_factor)
        for level in roles.levels[:-1]
        if any(level in population.levels for population in populations)
    }
    means = {
        population.name: _add_group_means(population, index, hyperparameters, outer_levels)
        for index, population in enumerate(populations)
    }
    names = [name for name in means if name not in roles.outer_level_names]
    conditional_sds = [
        pt.as_tensor(roles.aleatory[name].compute_latent_sds(hyperparameters)[roles.levels[-1]])
        for name in names
    ]
    factor = None
    if correlation_factor is not None and names:
        if len(names) < len(populations):
            correlation_factor = correlation_factor[: len(names), : len(names)]
        factor = pt.stack(conditional_sds)[:, None] * correlation_factor
        conditional_sds = [factor[i, i] for i in range(len(names))]

    graph = PopulationGraph(
        names=names,
        unit_means=[means[name] for name in names],
        factor=factor,
        conditional_sds=conditional_sds,
        values={},
        centers={},
        slopes={},
        outer_levels=outer_levels,
    )
    graph.values.update(_add_unit_values(problem, graph, hyperparameters))
    for name in roles.outer_level_names:
        value = pt.exp(means[name]) if roles.aleatory[name].is_log else means[name]
        graph.values[name] = pm.Deterministic(name, value, dims=problem.unit_dim)
    for name, population in roles.aleatory.items():
        if isinstance(population, FamilyPopulation):
            arguments = [hyperparameters[key] for key in population.unknown_argument_names]
            approximation = population.family.build_normal_approximation(arguments)
            graph.centers[name], graph.slopes[name] = approximation
        else:
            graph.centers[name] = population.get_latent_mean(hyperparameters)
    return graph


def _add_hyperparameters(
    population: Population, default_scales: Mapping[str, Variable]
) -> dict[str, Variable]:
    """Add the population's hyperparameters, and the total of its levels' sds if that is unknown."""
    hyperparameters = {
        name: add_hyperparameter(name, source, default_scales)
        for name, source in population.sources.items()
    }
    has_unknown_total = population.is_nested and population.known_sd is None
    if isinstance(population, NormalPopulation) and has_unknown_total:
        variance = sum(pt.sqr(hyperparameters[name]) for name in population.scale_names)
        pm.Deterministic(population.total_sd_name, pt.sqrt(variance))
    return hyperparameters


def _add_outer_level(
    problem: Problem,
    level: Level,
    hyperparameters: Mapping[str, Variable],
    correlation_factor: Variable | None,
) -> LevelGraph:
    """Add the standard normals of the parameters that vary at `level`."""
    populations = [problem.roles.aleatory[name] for name in problem.ordered_aleatory_names]
    indices = np.flatnonzero([level in population.levels for population in populations])
    varying = [populations[index] for index in indices]
    sds = pt.stack(
        [population.compute_latent_sds(hyperparameters)[level] for population in varying]
    )
    if correlation_factor is None or len(indices) == 1:
        varying_factor = np.eye(len(indices))
    elif indices[-1] == len(indices) - 1:
        varying_factor = correlation_factor[: len(indices), : len(indices)]
    else:
        rows = correlation_factor[indices]
        varying_factor = pt.linalg.cholesky(rows @ rows.T)
    factor = np.eye(len(populations))[:, indices] @ (sds[:, None] * varying_factor)
    scores = [pm.Normal(population.score_names[level], dims=level) for population in varying]
    return LevelGraph(scores, factor, problem.table.get_group_index(level))


def _add_group_means(
    population: Population,
    index: int,
    hyperparameters: Mapping[str, Variable],
    outer_levels: Mapping[Level, LevelGraph],
) -> Variable:
    """Add each outer group's median, and return the latent mean of each unit, given its groups.

    `index` is the parameter's row in the factors of `outer_levels`.
    """
    unit_mean = pt.as_tensor(population.get_latent_mean(hyperparameters))
    for level, graph in outer_levels.items():
        if level not in population.levels:
            continue
        unit_mean = unit_mean + graph.deviations[index][graph.group_index]
        if name := population.group_value_names.get(level):
            _, first_units = np.unique(graph.group_index, return_index=True)
            group_mean = unit_mean[first_units]
            median = pt.exp(group_mean) if population.is_log else group_mean
            pm.Deterministic(name, median, dims=level)
    return unit_mean


def _add_unit_values(
    problem: Problem, graph: PopulationGraph, hyperparameters: Mapping[str, Variable]
) -> dict[str, Variable]:
    """Add each sampled parameter, given those before it. Return the values of `graph.names`."""
    values: dict[str, Variable] = {}
    standard_normals: list[Variable] = []
    for i, name in enumerate(graph.names):
        population = problem.roles.aleatory[name]
        mean = graph.unit_means[i]
        sd = graph.conditional_sds[i]
        has_correlated_mean = graph.factor is not None and bool(standard_normals)
        if graph.factor is not None and standard_normals:
            coefficients = graph.factor[i, : len(standard_normals)]
            mean += coefficients @ pt.concatenate(standard_normals)
        if name in problem.integrated_names:
            values[name] = pt.exp(mean) if population.is_log else mean
            continue
        if isinstance(population, FamilyPopulation):
            arguments = [hyperparameters[key] for key in population.unknown_argument_names]
            is_conditional = has_correlated_mean or len(population.levels) > 1
            score_moments = (mean, sd) if is_conditional else None
            values[name] = add_family_variable(
                name, population.family, arguments, problem.unit_dim, score_moments
            )
            latent = population.family.build_scores(values[name], arguments)
        else:
            family = pm.LogNormal if population.is_log else pm.Normal
            values[name] = family(name, mean, sd, dims=problem.unit_dim)
            latent = pt.log(values[name]) if population.is_log else values[name]
        standard_normals.append((latent - mean)[None] / sd)
    return values


def _add_correlation(names: list[str], declared_names: list[str]) -> Variable:
    """Add an LKJ correlation matrix, and return its Cholesky factor in the order of `names`.

    The matrix is stored in the order of `declared_names`. It is built from the partial
    correlations of a vine, which are independent Beta variables (Lewandowski, Kurowicka and Joe,
    2009).
    """
    model = pm.modelcontext(None)
    size = len(names)
    pairs = [(i, j) for i in range(size) for j in range(i)]
    model.add_coord(VINE_DIM, [f"{names[j]}, {names[i]}" for i, j in pairs])
    for dim in CORRELATION_DIMS:
        model.add_coord(dim, declared_names)
    beta_shapes = np.array([LKJ_SHAPE + (size - 2 - j) / 2 for _, j in pairs])
    partial_correlations = 2 * pm.Beta(VINE_NAME, beta_shapes, beta_shapes, dims=VINE_DIM) - 1

    identity = np.eye(size)
    pair_indices = np.zeros((size, size), dtype=int)
    pair_indices[np.tril_indices(size, -1)] = np.arange(len(pairs))
    partial_matrix = partial_correlations[pair_indices] * np.tri(size, k=-1)
    # Entry (i, j) is the product of `sqrt(1 - partial_matrix[i, k]**2)` over k < j.
    is_earlier = np.triu(np.ones((size, size)), 1)
    remaining_norms = pt.exp(0.5 * pt.log1p(-(partial_matrix**2)) @ is_earlier)
    factor = (partial_matrix + identity) * remaining_norms
    rows = factor[np.array([names.index(name) for name in declared_names])]
    # The diagonal is exactly 1, so that diagnostics recognize it as constant.
    correlation = pt.where(identity == 1, identity, rows @ rows.T)
    pm.Deterministic(CORRELATION_NAME, correlation, dims=CORRELATION_DIMS)
    return factor
