"""Check whether the data determine each parameter, or only a combination of several."""

import numpy as np
import xarray as xr
from scipy.sparse.csgraph import connected_components

from bmc_pymc.analysis.checks.finding import Finding
from bmc_pymc.analysis.checks.linearized_model import ERROR_MARGIN, LinearizedModel
from bmc_pymc.analysis.draws import get_posterior
from bmc_pymc.declarations.populations import FamilyPopulation
from bmc_pymc.declarations.priors import is_improper
from bmc_pymc.declarations.spread import MIN_DIVISOR, estimate_robust_sd
from bmc_pymc.likelihood.covariance import sum_within_groups
from bmc_pymc.model.calibration import CalibrationModel

# Above this ratio of posterior to prior variance, the prior is more informative than the data.
_MAX_VARIANCE_RATIO = 0.5
# The draws show a direction to be identified if its ratio is below this value. The priors' bounds
# alone can lower the ratio of an unidentified direction, but seldom so far.
_IDENTIFIED_VARIANCE_RATIO = 0.05
# The number of prior draws of a family's arguments, which give its median's prior sd to about 5%.
_PRIOR_DRAW_COUNT = 400
# An improper prior is given this many posterior sds as its width, so that its parameter passes.
_IMPROPER_PRIOR_WIDTH = 10
# The advice omits a variable whose weight in the unidentified subspace is below this fraction of
# the largest weight.
_MIN_RELATIVE_WEIGHT = 0.1
# Two variables are reported separately if their correlation in that subspace is below this value.
_MIN_CORRELATION = 0.3
# Normalized covariance terms with a smaller singular value count as linearly dependent.
_MIN_SINGULAR_VALUE = 1e-4


def check_identifiability(
    model: CalibrationModel, idata: xr.DataTree, linearized: LinearizedModel
) -> list[Finding]:
    """Return findings on the parameters of the mean, and on the unknown standard deviations."""
    findings = _check_mean_parameters(model, get_posterior(idata), linearized)
    return findings + _check_scale_parameters(linearized)


def _check_mean_parameters(
    model: CalibrationModel, posterior: xr.Dataset, linearized: LinearizedModel
) -> list[Finding]:
    """Compare the Fisher information with the priors' precision, in each principal direction.

    A strong posterior correlation alone is common, and does not fail.
    """
    names = [name for name in linearized.slopes if name not in model.problem.roles.nuisance]
    if not names:
        return [Finding.from_skip_reason("Only standard deviations are unknown.")]
    draws = np.array(collect_slope_draws(posterior, linearized, names))
    posterior_sds = draws.std(axis=1).clip(MIN_DIVISOR)
    prior_sds = np.maximum([estimate_prior_sd(model, name) for name in names], posterior_sds)
    prior_sds = np.where(np.isfinite(prior_sds), prior_sds, _IMPROPER_PRIOR_WIDTH * posterior_sds)
    directions, variance_ratios = _compute_variance_ratios(draws, linearized, names, prior_sds)
    largest_ratio = variance_ratios.max()
    if largest_ratio <= _MAX_VARIANCE_RATIO:
        advice = (
            f"In every direction the data leave at most {largest_ratio:.2g} of the prior variance."
        )
        return [Finding(", ".join(names), largest_ratio, True, advice)]

    is_unidentified = variance_ratios > _MAX_VARIANCE_RATIO
    unidentified_directions = directions[:, is_unidentified] * (prior_sds / posterior_sds)[:, None]
    findings = []
    for indices in _group_confounded_variables(unidentified_directions):
        group_names = [names[i] for i in indices]
        weights = (unidentified_directions[indices] ** 2).sum(axis=0)
        variance_ratio = np.average(variance_ratios[is_unidentified], weights=weights)
        if len(group_names) > 1:
            advice = (
                f"The data do not separate {' and '.join(group_names)}: they determine only a "
                "combination, and the priors determine the rest. Another combination keeps "
                f"{variance_ratio:.0%} of its prior variance. Fix one, merge them, or add data "
                "that distinguish them."
            )
        else:
            advice = (
                f"The data say little about {group_names[0]}, so its interval comes mostly from "
                f"its prior. It keeps {variance_ratio:.0%} of its prior variance. Justify that "
                "prior, or add data that are sensitive to it."
            )
        findings.append(Finding(", ".join(group_names), variance_ratio, False, advice))
    return findings


def collect_slope_draws(
    posterior: xr.Dataset, linearized: LinearizedModel, names: list[str]
) -> list[np.ndarray]:
    """Return the joint posterior draws of the slopes `names`."""
    flat_draws = {
        str(name): array.values.ravel() for name, array in posterior.items() if array.ndim == 2
    }
    for population in linearized.problem.roles.aleatory.values():
        if isinstance(population, FamilyPopulation) and population.median_label in names:
            flat_draws[population.median_label] = population.compute_medians(flat_draws)
    return [flat_draws[name] for name in names]


def _compute_variance_ratios(
    draws: np.ndarray, linearized: LinearizedModel, names: list[str], prior_sds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return principal directions as columns, and the posterior over prior variance along each.

    The directions are in units of `prior_sds`. The ratio is 1 / (1 + s²), where s is a singular
    value of the whitened Jacobian.
    """
    slopes = np.array([linearized.slopes[name] for name in names])
    slopes = slopes * np.sqrt(linearized.information_fraction)
    jacobian = linearized.covariance.whiten_arrays(slopes) * prior_sds[:, None]
    # The padding gives one direction per parameter even if there are fewer readings.
    padded = np.hstack([jacobian, np.zeros((len(names), len(names)))])
    directions, singular_values, _ = np.linalg.svd(padded, full_matrices=False)
    variance_ratios = 1 / (1 + singular_values**2)

    # Where finite-difference error could be mistaken for information, use the posterior draws.
    error_norms = linearized.compute_error_norms(names)
    tolerances = ERROR_MARGIN * np.linalg.norm(directions.T * error_norms * prior_sds, axis=1)
    is_unresolved = (singular_values < tolerances) & (tolerances > 1)
    sampled_ratios = (directions.T @ (draws / prior_sds[:, None])).var(axis=1)
    sampled_ratios = np.where(sampled_ratios < _IDENTIFIED_VARIANCE_RATIO, sampled_ratios, 1.0)
    return directions, np.where(is_unresolved, sampled_ratios, variance_ratios)


def estimate_prior_sd(model: CalibrationModel, variable: str) -> float:
    """Return half the width of the prior's central 68% interval, or infinity if it is improper."""
    for population in model.problem.roles.aleatory.values():
        if isinstance(population, FamilyPopulation) and variable == population.median_label:
            if any(is_improper(model[name]) for name in population.unknown_argument_names):
                return np.inf
            draws = population.draw_hyperparameters(_PRIOR_DRAW_COUNT, np.random.default_rng(0))
            return float(estimate_robust_sd(population.compute_medians(draws)))
    if is_improper(model[variable]):
        return np.inf
    prior_draws = model.problem.declaration.prior_draws
    if variable in prior_draws:
        values = prior_draws[variable]
    else:
        name = variable.removesuffix("_mu")
        is_lognormal = model.problem.roles.aleatory[name].is_log
        values = np.log(prior_draws[name]) if is_lognormal else prior_draws[name]
    return float(estimate_robust_sd(values))


def _group_confounded_variables(directions: np.ndarray) -> list[np.ndarray]:
    """Return index sets of the variables that `directions`, over (variable, direction), couple."""
    gram_matrix = directions @ directions.T
    norms = np.sqrt(np.diag(gram_matrix))
    involved_indices = np.flatnonzero(norms**2 > _MIN_RELATIVE_WEIGHT * norms.max() ** 2)
    is_correlated = np.abs(gram_matrix) > _MIN_CORRELATION * np.outer(norms, norms)
    adjacency = is_correlated[np.ix_(involved_indices, involved_indices)]
    group_count, group_index = connected_components(adjacency)
    return [involved_indices[group_index == i] for i in range(group_count)]


def _check_scale_parameters(linearized: LinearizedModel) -> list[Finding]:
    """Find standard deviations whose covariance matrices are linearly dependent.

    The matrices are compared through their products with random vectors.
    """
    components = linearized.variance_components
    if len(components) < 2:
        return []
    vectors = np.random.default_rng(0).standard_normal((len(components), len(linearized.eta)))
    products = []
    relative_errors = []
    for name, component in components.items():
        projections = vectors * component.loading
        if component.group_index is not None:
            projections = sum_within_groups(projections, component.group_index)
        product = (component.loading * projections).ravel()
        products.append(product / (np.linalg.norm(product) or 1))
        # A covariance is quadratic in its loading, which doubles the relative error.
        error_norm = np.linalg.norm(linearized.derivative_errors.get(name, 0.0))
        relative_errors.append(2 * error_norm / (np.linalg.norm(component.loading) or 1))
    directions, singular_values, _ = np.linalg.svd(products, full_matrices=False)
    direction_errors = np.linalg.norm(directions.T * relative_errors, axis=1)
    is_dependent = singular_values <= np.maximum(
        _MIN_SINGULAR_VALUE, ERROR_MARGIN * direction_errors
    )
    if not is_dependent.any():
        return []
    names = list(components)
    findings = []
    for indices in _group_confounded_variables(directions[:, is_dependent]):
        group_names = [names[i] for i in indices]
        advice = (
            f"The data cannot split the scatter between {' and '.join(group_names)}, so the priors "
            "do. State the noise from what is known of the instrument, or add repeated readings."
        )
        findings.append(Finding(", ".join(group_names), 1.0, False, advice))
    return findings
