"""Check whether simulator failures truncate the posterior or a fitted population.

A failure is a NaN or infinite output. A probe is one evaluation of the simulator at a test point,
and a failure rate is the fraction of probes that fail. A unit is an experiment, or a row if the
model has no experiments.
"""

from math import ceil

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.traversal import ancestors

from bmc_pymc.analysis.checks.finding import Finding
from bmc_pymc.analysis.draws import get_posterior, select_draws
from bmc_pymc.backend.batched import BatchedFunction, iterate_chunks
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.latent_values import draw_new_values
from bmc_pymc.model.problem import Problem

type Values = dict[str, np.ndarray]

# The largest failure rate that passes the check. The failure boundary separates the parameter
# values at which the simulator fails from those at which it succeeds. A boundary 2.5 sd from a
# normal posterior's mean, which removes 0.6% of the posterior, gives about this rate.
_MAX_FAILURE_RATE = 0.01
# The number of posterior probes for an expensive simulator, and the minimum for any other. A
# failure boundary 2 sd from the posterior mean makes about 12 of them fail.
_EXPENSIVE_PROBE_COUNT = 200
# The maximum number of posterior probes for a simulator that is not expensive.
_TRACED_PROBE_COUNT = 1_000
# The number of new units that are probed. It estimates a failure rate near `_MAX_FAILURE_RATE` with
# a standard error of 0.3%.
_POPULATION_PROBE_COUNT = 1_000
# The limit on probes times rows, which bounds the run time on large tables.
_MAX_TRACED_VALUE_COUNT = 20_000_000
# Probes of the priors do not decide whether the check passes, so an expensive simulator gets few.
_EXPENSIVE_PRIOR_PROBE_COUNT = 10
# The maximum number of failed probes along whose steps the failure boundary is located.
_MAX_LOCATED_COUNT = 8
# The number of bisections, which locate the failure boundary to 1/128 of a probe's step.
_BISECTION_COUNT = 7
# To bound the cost, the boundary is located for at most this many units: those that fail most.
_MAX_LOCATED_UNIT_COUNT = 3
_REMEDY = (
    "Failed values are rejected, so the failures set that limit and the data do not. If the "
    "values are impossible, say so in the priors or a constraint; if not, repair the simulator."
)


def check_simulator_failures(model: CalibrationModel, idata: xr.DataTree) -> list[Finding]:
    """Return one finding, whose value is the largest failure rate of the probes."""
    problem = model.problem
    attrs = get_posterior(idata).attrs
    has_call_counts = "simulator_calls" in attrs
    if has_call_counts:
        count_text = f"{attrs['simulator_failures']:,} of {attrs['simulator_calls']:,} calls"
    else:
        is_failed = _probe_priors(problem)
        count_text = f"{is_failed.sum():,} of {len(is_failed):,} draws of the priors"
    advice = f"The simulator gave NaN or infinity in {count_text}."
    if has_call_counts and not attrs["simulator_failures"]:
        return [Finding("", 0.0, True, advice)]

    rng = np.random.default_rng(0)
    posterior_failure_rate = _probe_posterior(model, idata, rng)
    population_failure_rate = _probe_populations(model, idata, rng)
    if posterior_failure_rate > _MAX_FAILURE_RATE:
        advice += (
            f" Failures bound the posterior: they reject {posterior_failure_rate:.1%} of "
            "random steps from its draws."
        )
    if population_failure_rate > _MAX_FAILURE_RATE:
        advice += f" It fails for {population_failure_rate:.1%} of new experiments."
    failure_rate = max(posterior_failure_rate, population_failure_rate)
    passed = failure_rate <= _MAX_FAILURE_RATE
    advice += " Failures do not bound the posterior." if passed else f" {_REMEDY}"
    return [Finding("", failure_rate, passed, advice)]


def _choose_probe_count(problem: Problem) -> int:
    if problem.simulator.capabilities.is_expensive:
        return _EXPENSIVE_PROBE_COUNT
    max_count_in_budget = _MAX_TRACED_VALUE_COUNT // len(problem.table)
    return int(np.clip(max_count_in_budget, _EXPENSIVE_PROBE_COUNT, _TRACED_PROBE_COUNT))


def _select_points(values: Values, index: np.ndarray | slice) -> Values:
    return {name: array[index] for name, array in values.items()}


def _find_failed_units(problem: Problem, values: Values) -> np.ndarray:
    """Return a mask over (draw, unit) of the units that have a NaN or infinite output."""
    draw_count = min(map(len, values.values()), default=1)
    is_failed = np.zeros((draw_count, problem.table.unit_count), dtype=bool)
    for chunk in iterate_chunks(draw_count, len(problem.table)):
        eta = problem.compute_eta(_select_points(values, chunk))
        draw_indices, row_indices = np.nonzero(problem.find_failed_outputs(eta))
        is_failed[chunk.start + draw_indices, problem.table.unit_index[row_indices]] = True
    return is_failed


def _probe_priors(problem: Problem) -> np.ndarray:
    """Return a mask of the prior draws at which the simulator fails.

    This replaces the call counts, which compiled simulators and `pm.sample` do not record.
    """
    is_expensive = problem.simulator.capabilities.is_expensive
    probe_count = _EXPENSIVE_PRIOR_PROBE_COUNT if is_expensive else _EXPENSIVE_PROBE_COUNT
    values = _select_points(dict(problem.declaration.prior_draws), slice(probe_count))
    for name in problem.roles.per_unit_names:
        shape = (len(values[name]), problem.table.unit_count)
        values[name] = np.broadcast_to(values[name][:, None], shape)
    return _find_failed_units(problem, values).any(axis=1)


def _probe_populations(
    model: CalibrationModel, idata: xr.DataTree, rng: np.random.Generator
) -> float:
    """Return the fraction of new units that fail, with new aleatory and nuisance values."""
    problem = model.problem
    if not problem.roles.per_unit_names:
        return 0.0
    unit_count = problem.table.unit_count
    draw_count = ceil(_POPULATION_PROBE_COUNT / unit_count)
    draws = select_draws(model, idata, draw_count, shared_only=True)
    values = draws.values | draw_new_values(problem, draws.values, len(draws), unit_count, rng)
    for name, nuisance in problem.roles.nuisance.items():
        if nuisance.is_per_experiment:
            prior_draws = nuisance.prior.draw_values(len(draws) * unit_count, rng)
            values[name] = prior_draws.reshape(len(draws), unit_count)
    return float(_find_failed_units(problem, values).mean())


def _probe_posterior(
    model: CalibrationModel, idata: xr.DataTree, rng: np.random.Generator
) -> float:
    """Return the fraction of random-walk Metropolis steps that only a failure rejects."""
    draws = select_draws(model, idata, _choose_probe_count(model.problem))
    rvs = [rv for rv in model.free_RVs if rv.name in model.declared_names]
    if any(rv.name not in draws.values for rv in rvs):
        return 0.0
    density = _LogDensity(model, rvs)
    start_points = {rv.name: draws.values[rv.name] for rv in rvs}
    # The scaled difference of two random draws has the posterior's covariance.
    first_indices, second_indices = rng.integers(len(draws), size=(2, len(draws)))
    steps = {
        name: (array[first_indices] - array[second_indices]) / np.sqrt(2)
        for name, array in start_points.items()
    }
    shared_rate = _probe_shared_parameters(density, start_points, steps, rng)
    return max(shared_rate, _probe_unit_parameters(density, start_points, steps, rng))


def _probe_shared_parameters(
    density: _LogDensity, start_points: Values, steps: Values, rng: np.random.Generator
) -> float:
    """Return the failure rate of steps in the parameters that all units share."""
    steps = {name: step for name, step in steps.items() if name in density.shared_names}
    if not steps:
        return 0.0
    is_failed = density.find_failed_units(_apply_steps(start_points, steps)).any(axis=1)
    return _compute_weighted_failure_rate(density, start_points, steps, is_failed, rng)


def _probe_unit_parameters(
    density: _LogDensity, start_points: Values, steps: Values, rng: np.random.Generator
) -> float:
    """Return the largest failure rate of steps in one unit's aleatory and nuisance values.

    A unit's output depends on no other unit's values, so one evaluation probes all units. The
    acceptance probability is that of moving a single unit: it would vanish for a step in many.
    """
    if not density.per_unit_names:
        return 0.0
    steps = {name: steps[name] for name in density.per_unit_names}
    # A value outside its prior's support would exclude the point for every unit, so its step is 0.
    is_supported = density.find_supported_values(_apply_steps(start_points, steps))
    steps = {name: np.where(is_supported[name], step, 0.0) for name, step in steps.items()}
    is_failed = density.find_failed_units(_apply_steps(start_points, steps))
    unweighted_rates = is_failed.mean(axis=0)
    largest_rate = 0.0
    for unit_index in np.argsort(-unweighted_rates)[:_MAX_LOCATED_UNIT_COUNT]:
        if unweighted_rates[unit_index] <= largest_rate:
            break
        is_moved = np.arange(len(unweighted_rates)) == unit_index
        unit_steps = {name: np.where(is_moved, step, 0.0) for name, step in steps.items()}
        rate = _compute_weighted_failure_rate(
            density, start_points, unit_steps, is_failed[:, unit_index], rng
        )
        largest_rate = max(largest_rate, rate)
    return largest_rate


def _apply_steps(points: Values, steps: Values, fractions: np.ndarray | float = 1.0) -> Values:
    """Return `points` moved by `fractions`, one for each point, of their `steps`."""
    return points | {name: points[name] + (fractions * step.T).T for name, step in steps.items()}


def _compute_weighted_failure_rate(
    density: _LogDensity,
    start_points: Values,
    steps: Values,
    is_failed: np.ndarray,
    rng: np.random.Generator,
) -> float:
    """Return the mean of `is_failed`, times the acceptance probability at the failure boundary.

    A step may leave a curved ridge or a mode, and fail where the posterior has no mass anyway.
    The weight discounts such steps. The boundary is found by bisection along a sample of them.
    """
    if not is_failed.any():
        return 0.0
    indices = rng.permutation(np.flatnonzero(is_failed))[:_MAX_LOCATED_COUNT]
    start_points = _select_points(start_points, indices)
    steps = _select_points(steps, indices)
    fractions = np.zeros(len(indices))
    for interval in 0.5 ** np.arange(1, _BISECTION_COUNT + 1):
        trial_points = _apply_steps(start_points, steps, fractions + interval)
        fractions[~density.find_failed_units(trial_points).any(axis=1)] += interval
    boundary_points = _apply_steps(start_points, steps, fractions)
    log_ratios = density.compute_logp(boundary_points) - density.compute_logp(start_points)
    acceptance_probabilities = np.nan_to_num(np.exp(np.minimum(log_ratios, 0)))
    return float(is_failed.mean() * acceptance_probabilities.mean())


class _LogDensity:
    """The declared model as a function of its free variables `rvs`, without any added terms.

    `shared_names` are the variables that determine the simulator's shared arguments.
    `per_unit_names` are those, over units, that determine its aleatory and nuisance arguments.
    """

    def __init__(self, model: CalibrationModel, rvs: list[pt.TensorVariable]) -> None:
        self._problem = model.problem
        self._rvs = rvs
        roles = model.problem.roles
        graphs = model.graphs
        shared_arguments = [graphs.values[name] for name in roles.shared_names]
        self.shared_names = {rv.name for rv in set(rvs) & set(ancestors(shared_arguments, rvs))}
        unit_arguments = [graphs.values[name] for name in roles.per_unit_names]
        unit_ancestors = set(ancestors(unit_arguments, rvs))
        unit_rvs = [
            rv
            for rv in rvs
            if rv in unit_ancestors
            and model.problem.unit_dim in model.named_vars_to_dims.get(rv.name, ())
        ]
        self.per_unit_names = [rv.name for rv in unit_rvs]
        unit_log_priors = [pm.logp(rv, rv, warn_rvs=False) for rv in unit_rvs]
        self._unit_log_priors = BatchedFunction(rvs, unit_log_priors)
        terms = [pm.logp(rv, rv, warn_rvs=False).sum() for rv in rvs]
        if model.problem.declaration.constraint:
            terms.append(model["constraint"])
        log_prior = pt.sum(terms)
        arguments = [graphs.values[name] for name in roles.unknown_names]
        self._prior_and_arguments = BatchedFunction(rvs, [log_prior, *arguments])
        log_likelihood = graphs.reading_distribution.build_logp(graphs.y)
        self._log_posterior = BatchedFunction(rvs, [log_prior + log_likelihood])

    def compute_logp(self, points: Values) -> np.ndarray:
        """Return the unnormalized log posterior density at each point."""
        return self._log_posterior(*(points[rv.name] for rv in self._rvs))[0]

    def find_supported_values(self, points: Values) -> Values:
        """Return, for each per-unit variable, where its prior density is positive.

        The masks are over (point, unit), or over (point, 1) for a multivariate prior.
        """
        log_priors = self._unit_log_priors(*(points[rv.name] for rv in self._rvs))
        return {
            name: np.isfinite(log_prior).reshape(len(log_prior), -1)
            for name, log_prior in zip(self.per_unit_names, log_priors, strict=True)
        }

    def find_failed_units(self, points: Values) -> np.ndarray:
        """Return the failures over (point, unit). Points of zero prior density are not run."""
        problem = self._problem
        log_prior, *arrays = self._prior_and_arguments(*(points[rv.name] for rv in self._rvs))
        arguments = dict(zip(problem.roles.unknown_names, arrays, strict=True))
        shape = (len(log_prior), problem.table.unit_count)
        for name in problem.integrated_names:
            arguments[name] = np.broadcast_to(arguments[name].reshape(len(log_prior), -1), shape)
        is_supported = np.isfinite(log_prior)
        supported_arguments = _select_points(arguments, is_supported)
        is_failed = np.zeros(shape, dtype=bool)
        is_failed[is_supported] = _find_failed_units(problem, supported_arguments)
        return is_failed
