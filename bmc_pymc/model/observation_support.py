"""Validate a model's observation model and censoring against its readings and its other parts."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.core.errors import SimulatorError, format_items
from bmc_pymc.declarations.priors import Prior
from bmc_pymc.likelihood.consistency import require_consistent_methods
from bmc_pymc.likelihood.protocol import ParameterArrays, select_elements
from bmc_pymc.model.problem import Problem

# The median of this many prior draws serves as the typical value of an unknown noise parameter.
_PRIOR_DRAW_COUNT = 101
# The support may depend on the parameters, so it is tested at up to this many draws of them.
_SUPPORT_DRAW_COUNT = 20


def select_censoring_form(problem: Problem) -> Problem:
    """Return `problem`, with its aleatory values sampled if that leaves fewer free variables.

    Integrating out each experiment's values correlates its readings, so each censored reading then
    needs a free variable. The values are also sampled if the simulator's output is infinite in a
    censored row, which correlated readings cannot describe.
    """
    if not problem.is_censored or problem.table.experiment is None or problem.has_correlated_errors:
        return problem
    value_count = problem.table.unit_count * len(problem.integrated_names)
    if (
        value_count >= problem.reading_bounds.is_censored.sum()
        and not _find_infinite_rows(problem).any()
    ):
        return problem
    return replace(problem, declaration=replace(problem.declaration, centered=True))


def require_supported_observation_model(problem: Problem, is_user_defined: bool) -> None:
    """Raise `ValueError` if the observation model cannot describe the readings or the features.

    If `is_user_defined`, its log density, CDF and random draws must also agree with each other at
    typical prior values.
    """
    observation_model = problem.observation_model
    if problem.is_censored:
        _require_censoring_support(problem)
    if observation_model.get_gaussian_form() is not None:
        return
    if problem.discrepancy:
        problem.require_gaussian_noise("a discrepancy")
    if problem.noise.is_student_t:
        return
    outputs = (pair for pair in _iterate_probe_outputs(problem) if np.isfinite(pair[0]).any())
    for eta, params in islice(outputs, 1):
        if is_user_defined:
            require_consistent_methods(observation_model, eta, params)
        _require_readings_in_support(problem, eta, params)


def _require_censoring_support(problem: Problem) -> None:
    observation_model = problem.observation_model
    if not observation_model.has_logcdf:
        raise ValueError(
            f"Censoring needs the log CDF of the observation model {observation_model.name}, which "
            "has none; use a distribution that has a logcdf in PyMC, or define build_logcdf"
        )
    if problem.has_correlated_errors and (is_infinite := _find_infinite_rows(problem)).any():
        raise ValueError(
            "Censoring cannot combine an infinite output, or a zero one under log=True, with a "
            "discrepancy, Noise(cov=...) or an emulator, but the simulator gives one in rows "
            f"{format_items(problem.table.frame.index[is_infinite], 3)}; bound the output"
        )


def _find_infinite_rows(problem: Problem) -> np.ndarray:
    """Return the mask of the censored rows whose output is infinite at some probe."""
    is_infinite = np.zeros(len(problem.table), dtype=bool)
    for eta, _ in _iterate_probe_outputs(problem):
        is_infinite |= np.isinf(eta)
    return is_infinite & problem.reading_bounds.is_censored


def _iterate_probe_outputs(problem: Problem) -> Iterator[tuple[np.ndarray, ParameterArrays]]:
    """Yield `eta` and the observation model's parameters over the rows, at each probe."""
    rng = np.random.default_rng(0)
    medians = {}
    for term in problem.noise.unknown_terms:
        prior = term.source
        draws = prior.draw_values(_PRIOR_DRAW_COUNT, rng) if isinstance(prior, Prior) else [1.0]
        medians[term.name] = np.full(problem.noise_shape, np.median(draws))
    for probe in problem.declaration.build_probes(problem.table.unit_count):
        values = {name: np.array([value]) for name, value in {**probe, **medians}.items()}
        try:
            (eta,), params = problem.compute_noise_parameters(values)
        except SimulatorError:
            continue
        yield eta, select_elements(params, 0)


def _require_readings_in_support(
    problem: Problem, eta: np.ndarray, params: ParameterArrays
) -> None:
    """Raise for exact readings whose log density is finite at no trial value of the parameters.

    At the bound of a support, such as a Weibull reading of zero, the density may be infinite.
    """
    observation_model = problem.observation_model
    y = problem.readings
    eta_input = pt.dvector()
    inputs = {name: pt.dvector() for name in params}
    logp = observation_model.build_pointwise_logp(pt.constant(y), eta_input, inputs)
    is_exact = ~problem.reading_bounds.is_censored
    is_unsupported = is_exact.copy()
    rng = np.random.default_rng(0)
    trial_params = dict(params)
    for _ in range(_SUPPORT_DRAW_COUNT):
        given = {inputs[name]: values for name, values in trial_params.items()}
        # A support that depends on `eta` starts or ends near it, so values around `y` are tried.
        # The value 0.5 is for a distribution whose `eta` is a probability.
        for trial_eta in (eta, y, y / 2, 2 * y, np.full(len(y), 0.5)):
            if is_unsupported.any():
                is_unsupported &= ~np.isfinite(_evaluate_logp(logp, given | {eta_input: trial_eta}))
        if not is_unsupported.any():
            break
        for term in problem.noise.terms:
            if isinstance(term.source, Prior):
                trial_params[term.name] = term.source.draw_values(1, rng).repeat(len(y))
    if observation_model.is_discrete:
        is_unsupported |= is_exact & (y % 1 != 0)
    is_unsupported |= ~is_exact & (problem.reading_bounds.upper <= observation_model.min_reading)
    problem.table.require_valid_cells(
        problem.declaration.observed,
        is_unsupported,
        f"holds readings outside the support of {observation_model.name}",
    )


def _evaluate_logp(logp: Variable, given: dict[Variable, np.ndarray]) -> np.ndarray:
    """Return the log densities, or -inf if PyMC's assertion on a parameter fails."""
    try:
        return evaluate_graphs([logp], given)[0]
    except ValueError:
        return np.array(-np.inf)
