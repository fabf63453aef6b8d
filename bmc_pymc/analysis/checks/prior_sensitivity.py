"""Check whether a prior, rather than the data, determines an estimate.

The check uses power-scaling (Kallioinen et al., 2024). If a prior is raised to the power a, the
derivative of a posterior mean with respect to a is the posterior covariance of the parameter with
the log prior. ArviZ's `psense` reports another statistic, the derivative of a cumulative
Jensen-Shannon distance, which is not a shift in posterior sds.
"""

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from bmc_pymc.analysis.checks.finding import Finding
from bmc_pymc.analysis.draws import get_posterior, select_draws
from bmc_pymc.backend.batched import BatchedFunction
from bmc_pymc.backend.pymc_adapter import contains_random_variables
from bmc_pymc.declarations.spread import MIN_DIVISOR
from bmc_pymc.inference.targets.bounds import get_support
from bmc_pymc.model.builder import AUXILIARY_NAMES
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.population import VINE_NAME

# The maximum number of posterior draws used, which is all those of a default run of four chains.
_DRAW_COUNT = 4_000
# The limit on the shift of a posterior mean, in posterior sds. A smaller shift changes a 90%
# interval by less than a sixth of its width.
_MAX_MEAN_SHIFT = 0.5
# The distance from a prior's bound, in posterior sds, within which a draw is near the bound.
_NEAR_BOUND_DISTANCE = 0.25
# The limit on the fraction of draws near a bound. That fraction is 12% for a posterior whose mode
# is on the bound, and 7% for a flat posterior.
_MAX_NEAR_BOUND_FRACTION = 0.1
# The limit on the fraction of draws within one sd of a bound. That fraction is 45% for a posterior
# whose mode is on the bound, and 29% for a flat posterior. At an ESS of 400 the limit is 3.5
# standard errors from each, whereas a flat posterior can exceed `_MAX_NEAR_BOUND_FRACTION` by
# chance alone.
_MAX_WITHIN_SD_FRACTION = 0.37
_NO_PRIOR_REASON = "No parameter has a prior of its own."


def check_prior_sensitivity(model: CalibrationModel, idata: xr.DataTree) -> list[Finding]:
    """Return each parameter's largest mean shift, in sds, if one prior term is counted twice."""
    problem = model.problem
    roles = problem.roles
    draws = select_draws(model, idata, _DRAW_COUNT, shared_only=True).values
    if not draws:
        return [Finding.from_skip_reason(_NO_PRIOR_REASON)]
    term_names, log_priors = _evaluate_log_prior_terms(model, draws)
    # Under a cut, the covariance mostly reflects the imputed nuisance values.
    can_estimate_shift = bool(term_names) and "cut" not in get_posterior(idata).attrs

    location_names = [*roles.epistemic_names, *roles.population_location_names]
    location_names += [term.name for term in problem.noise.unknown_terms if not term.is_scale]
    scale_names = [term.name for term in problem.noise.unknown_terms if term.is_scale]
    scale_names += [name for item in roles.aleatory.values() for name in item.scale_names]
    findings = []
    for name in [*location_names, *scale_names]:
        if name not in draws:
            continue
        values = draws[name].reshape(len(draws[name]), -1)
        standardized = (values - values.mean(axis=0)) / values.std(axis=0).clip(MIN_DIVISOR)
        shift_by_term = np.abs(log_priors @ standardized).max(axis=1) / len(values)
        shift = shift_by_term.max() if can_estimate_shift else np.nan
        advice = f"Doubling the weight of a prior moves its mean by about {shift:.2f} sd."
        if np.isnan(shift):
            advice = "Only the prior's bounds were checked."
        elif shift > _MAX_MEAN_SHIFT:
            advice += (
                f" The prior term {term_names[shift_by_term.argmax()]} conflicts with the data or "
                "is more informative than they are. Justify it, or widen it and compare."
            )
        active_bounds = _find_active_bounds(model, name, values, is_scale=name in scale_names)
        is_emulated = problem.simulator.capabilities.has_emulator_error
        subject = "the prior and the training runs" if is_emulated else "the prior"
        for bound in active_bounds:
            advice += (
                f" The posterior is concentrated at the prior's bound {bound:.6g}. "
                f"Widen {subject}, unless that is a physical limit."
            )
        passed = not (shift > _MAX_MEAN_SHIFT or active_bounds)
        findings.append(Finding(name, shift, passed, advice))
    return findings or [Finding.from_skip_reason(_NO_PRIOR_REASON)]


def is_concentrated_at_bound(draws: np.ndarray, bound: float) -> bool:
    """Return whether the density of any component of `draws` (first axis) peaks at `bound`."""
    distances = np.abs(draws - bound)
    sd = draws.std(axis=0)
    near_fraction = (distances < _NEAR_BOUND_DISTANCE * sd).mean(axis=0)
    within_sd_fraction = (distances < sd).mean(axis=0)
    exceeds_near_limit = near_fraction > _MAX_NEAR_BOUND_FRACTION
    return bool(np.any(exceeds_near_limit & (within_sd_fraction > _MAX_WITHIN_SD_FRACTION)))


def _find_active_bounds(
    model: CalibrationModel, name: str, draws: np.ndarray, is_scale: bool
) -> list[float]:
    """Return the prior's bounds at which `draws` are concentrated, except 0 if `is_scale`."""
    return [
        bound
        for bound in np.unique(_find_prior_bounds(model, name))
        if is_concentrated_at_bound(draws, bound) and not (is_scale and bound == 0)
    ]


def _find_prior_bounds(model: CalibrationModel, name: str) -> np.ndarray:
    """Return the ends of the support of a variable, or of an element of a vector or joint prior."""
    variable = model[name]
    if variable in model.free_RVs:
        return get_support(model, variable)
    for element_names in model.problem.roles.epistemic:
        if name not in element_names:
            continue
        # An element is a deterministic that indexes its nearest named ancestor.
        vector = next(
            ancestor
            for ancestor in ancestors(variable.owner.inputs)
            if ancestor.name in model.named_vars
        )
        if vector in model.free_RVs and vector.ndim == 1:
            support = get_support(model, vector, (len(element_names),))
            return support[:, element_names.index(name)]
    return np.empty(0)


def _evaluate_log_prior_terms(
    model: CalibrationModel, draws: dict[str, np.ndarray]
) -> tuple[list[str], np.ndarray]:
    """Return the names of the prior terms, and their centered log densities over (term, draw).

    Nuisance priors are excluded: they are measurements, and are meant to be informative.
    """
    placeholders = {rv: rv.type() for rv in model.free_RVs if rv.name in draws}
    nuisance_ancestors = set(ancestors([model[name] for name in model.problem.roles.nuisance]))
    graphs = {}
    for term in model.prior_terms:
        lacks_draws = term in model.free_RVs and term not in placeholders
        if term in nuisance_ancestors or term.name in (VINE_NAME, *AUXILIARY_NAMES) or lacks_draws:
            continue
        value = placeholders.get(term, model.rvs_to_values.get(term))
        graph = term if term in model.potentials else pm.logp(term, value, warn_rvs=False)
        graph = graph_replace(graph.sum(), placeholders, strict=False)
        if not contains_random_variables(graph):
            graphs[term.name] = graph
    function = BatchedFunction(list(placeholders.values()), list(graphs.values()))
    outputs = function(*(draws[rv.name] for rv in placeholders))
    draw_count = len(next(iter(draws.values())))
    log_priors = np.reshape(outputs, (len(graphs), draw_count))
    return list(graphs), log_priors - log_priors.mean(axis=1, keepdims=True)
