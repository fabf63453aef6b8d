"""Independence Metropolis on the populations, with two aleatory values drawn from a table.

A unit is an experiment, or a row if there are no experiments. One reading confines a unit's two
aleatory values only to a curved band, along which NUTS needs many steps. If the readings depend on
no shared unknown, each unit's likelihood is tabulated once, and serves every proposed population.
The Metropolis step corrects the table's error with one evaluation of the simulator, so the draws
are exact.
"""

from functools import cached_property

import numpy as np
from pytensor.graph.traversal import ancestors

from bmc_pymc.backend.batched import iterate_chunks
from bmc_pymc.backend.native import NativeFunction
from bmc_pymc.inference.results import compute_constrained_values
from bmc_pymc.inference.samplers.collapsed import PseudoMarginalSampler
from bmc_pymc.inference.samplers.independence import MAX_DIMENSION, IndependenceState
from bmc_pymc.inference.samplers.likelihood_table import INTERVAL_WIDENING, LikelihoodTable
from bmc_pymc.inference.samplers.protocol import (
    SamplerAbandonedError,
    SamplingContext,
    UnsupportedModelError,
)
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.inference.targets.protocol import replace_non_finite
from bmc_pymc.inference.targets.unit_logp import build_unit_log_likelihood, has_independent_units
from bmc_pymc.model.population_draws import PopulationDraws

# The number of aleatory parameters, which is the number of axes of each unit's table.
PARAMETER_COUNT = 2
# The maximum number of units. The variance of the log weights grows with their number, and at this
# number the finest table takes 90 MB.
MAX_UNIT_COUNT = 300
# The numbers of intervals of each parameter, which are tried in turn.
INTERVAL_COUNTS = (48, 96, 192)
# The table is refined while the variance of the estimated log marginal density exceeds this. The
# error then lowers the efficiency of the importance weights by less than 40%.
TARGET_LOG_WEIGHT_VARIANCE = 0.5
# Above this variance, the error alone leaves an efficiency below 5%, so any fallback sampler runs.
MAX_LOG_WEIGHT_VARIANCE = 3.0
# That variance is estimated from `REPEAT_COUNT` proposals at each of `PROBE_COUNT` populations.
PROBE_COUNT = 16
REPEAT_COUNT = 8
# The table's nodes are quantiles of `SAMPLE_COUNT` draws from each of several populations. Most
# populations are drawn from the Laplace approximations at the modes. The others are drawn from the
# prior, in case those approximations are poor.
SAMPLE_COUNT = 64
MODE_POPULATION_COUNT = 300
PRIOR_POPULATION_COUNT = 100


def find_unmet_requirement(target: ModelTarget) -> str | None:
    """Return the requirement of `TabulatedSampler` that `target` does not meet, or None."""
    problem = target.problem
    if (
        not problem
        or not len(problem.sampled_names) == len(problem.roles.aleatory) == PARAMETER_COUNT
        or problem.roles.score_names
    ):
        return "exactly two aleatory parameters, neither integrated out, and no nested groups"
    if not len(problem.table) == problem.table.unit_count <= MAX_UNIT_COUNT:
        return f"one reading for each experiment, and at most {MAX_UNIT_COUNT} readings"
    if target.has_unknown_cost or target.is_black_box:
        return "a traced or emulated simulator"
    model = target.model
    if target.horseshoe or not has_independent_units(model):
        return "experiments that are independent given the shared variables"
    if not 0 < target.shared_dimension <= MAX_DIMENSION:
        return f"1 to {MAX_DIMENSION} shared unknowns"
    reading_inputs = model.replace_rvs_by_values(model.graphs.observed.owner.inputs)
    if {model.rvs_to_values[rv] for rv in target.shared_rvs} & set(ancestors(reading_inputs)):
        return "readings that depend on no unknown except the aleatory values, with known bounds"
    return None


class TabulatedSampler(PseudoMarginalSampler):
    """Pseudo-marginal Metropolis whose aleatory values come from a `LikelihoodTable`."""

    name = "tabulated"
    # The table covers all modes of each unit.
    weighs_unit_modes = True

    def __init__(self, context: SamplingContext) -> None:
        super().__init__(context)
        model = context.model
        target = context.target
        assert target.problem is not None
        self._problem = target.problem
        self._unit_count = self._problem.table.unit_count
        unit_rvs = [model[name] for name in self._problem.roles.aleatory]
        self._unit_variables = [model.rvs_to_values[rv] for rv in unit_rvs]
        self._compute_log_likelihoods = NativeFunction(
            dict.fromkeys(self._unit_variables, (self._unit_count,)),
            [build_unit_log_likelihood(model)],
            self._unit_count,
        )
        shared_variables = [model.rvs_to_values[rv] for rv in target.shared_rvs]
        self._compute_log_prior = NativeFunction(
            {variable: target.layout.shapes[variable] for variable in shared_variables},
            [model.logp([term for term in model.prior_terms if term not in unit_rvs])],
        )

    @classmethod
    def check_support(cls, target: ModelTarget) -> None:
        if requirement := find_unmet_requirement(target):
            raise UnsupportedModelError(
                f'method="{cls.name}" needs {requirement}; use method="auto"'
            )

    def initialize_state(self, rng: np.random.Generator) -> IndependenceState:
        _, variance = self._table_and_variance
        if self.context.has_fallback and not variance <= MAX_LOG_WEIGHT_VARIANCE:
            raise SamplerAbandonedError
        return super().initialize_state(rng)

    def evaluate_proposals(
        self, shared_points: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `shared_points` with a draw of each unit's values appended, and a log density.

        The log density is an estimate of the marginal one of each shared point.
        """
        target = self.context.target
        assert target.standardization is not None
        table, _ = self._table_and_variance
        unconstrained, logp = self._draw_unit_values(table, shared_points, rng)
        unit_values = dict(zip(self._unit_variables, unconstrained.swapaxes(0, 1), strict=True))
        with np.errstate(all="ignore"):
            standardized = target.standardization.standardize_values(
                target.to_model_values(shared_points), unit_values
            )
        is_valid = np.isfinite(standardized).all(axis=1)
        return np.hstack([shared_points, standardized]), np.where(is_valid, logp, -np.inf)

    def _build_population(self, shared_points: np.ndarray) -> PopulationDraws:
        values = self.context.target.to_model_values(shared_points)
        draws = compute_constrained_values(self.context.model, values)
        return PopulationDraws.from_problem(self._problem, draws, len(shared_points))

    def _draw_unit_values(
        self, table: LikelihoodTable, shared_points: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return unconstrained aleatory values over (point, parameter, unit).

        Also return an estimate of the log marginal density of each of `shared_points`.
        """
        with np.errstate(all="ignore"):
            population = self._build_population(shared_points)
            latent, logp = table.draw_latent_values(population, rng)
            unconstrained = _to_unconstrained(population, population.to_values(latent))
            logp += self._compute_log_likelihoods(unconstrained).sum(axis=1)
            logp += self._compute_log_prior(shared_points)[:, 0]
        return unconstrained, replace_non_finite(logp)

    @cached_property
    def _table_and_variance(self) -> tuple[LikelihoodTable, float]:
        """The table, and the variance of the log density that `_draw_unit_values` estimates.

        A fixed seed gives a resumed run the same table.
        """
        rng = np.random.default_rng(0)
        modes = self.context.modes
        mode_points = np.empty((MODE_POPULATION_COUNT, self.context.target.shared_dimension))
        for index, normals in enumerate(rng.standard_normal(mode_points.shape)):
            mode = modes[index % len(modes)]
            mode_points[index] = mode.point + mode.covariance_factor @ normals
        prior_points = self.context.target.prior_points[:PRIOR_POPULATION_COUNT]
        samples = self._draw_widened_values(np.vstack([mode_points, prior_points]), rng)
        probe_points = mode_points[:PROBE_COUNT].repeat(REPEAT_COUNT, axis=0)
        for interval_count in INTERVAL_COUNTS:
            probabilities = (np.arange(interval_count + 1) + 0.5) / (interval_count + 1)
            nodes = np.nanquantile(samples, probabilities, axis=1).T
            table = LikelihoodTable.from_nodes(nodes, self._compute_node_log_likelihoods)
            _, logp = self._draw_unit_values(table, probe_points, rng)
            with np.errstate(invalid="ignore"):
                variances = logp.reshape(PROBE_COUNT, REPEAT_COUNT).var(axis=1, ddof=1)
            variance = float(np.median(np.where(np.isnan(variances), np.inf, variances)))
            if variance <= TARGET_LOG_WEIGHT_VARIANCE:
                break
        return table, variance

    def _draw_widened_values(
        self, shared_points: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return values over (parameter, sample) from the widened populations at these points."""
        with np.errstate(all="ignore"):
            population = self._build_population(shared_points)
            normals = rng.standard_normal((*population.mean.shape, SAMPLE_COUNT))
            deviations = INTERVAL_WIDENING * population.total_factor @ normals
            values = population.to_values(population.mean[..., None] + deviations)
        return np.array([array.ravel() for array in values.values()])

    def _compute_node_log_likelihoods(self, values: np.ndarray) -> np.ndarray:
        """Return each unit's log likelihood over (point, unit), at `values` (point, parameter)."""
        # The bounds are known, so every population has the same map to unconstrained values.
        population = self._build_population(self.context.modes[0].point[None])
        values_by_name = dict(zip(population.marginals, values.T[:, None], strict=True))
        points = _to_unconstrained(population, values_by_name)[0].T
        log_likelihoods = np.empty((len(points), self._unit_count))
        for chunk in iterate_chunks(len(points), PARAMETER_COUNT * self._unit_count):
            inputs = points[chunk].repeat(self._unit_count, axis=1)
            log_likelihoods[chunk] = replace_non_finite(self._compute_log_likelihoods(inputs))
        return log_likelihoods


def _to_unconstrained(population: PopulationDraws, values: dict[str, np.ndarray]) -> np.ndarray:
    """Convert each parameter's values over (draw, sample) to (draw, parameter, sample)."""
    marginals = population.marginals
    return np.stack([marginals[name].to_unconstrained(values[name]) for name in marginals], axis=1)
