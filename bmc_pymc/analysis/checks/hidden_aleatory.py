"""Check whether a parameter that is declared epistemic varies between rows or experiments.

Each candidate adds a variance component to the linearized model, and is scored by its restricted
likelihood (REML). A score test would also detect the variation, but could not attribute it to one
of several parameters with correlated sensitivities.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from bmc_pymc.analysis.checks.finding import SIGNIFICANCE_LEVEL, Finding, format_p_value
from bmc_pymc.analysis.checks.linearized_model import MIN_DEGREES_OF_FREEDOM, LinearizedModel
from bmc_pymc.likelihood.covariance import Covariance

# The data do not distinguish two candidates whose log likelihoods differ by less than this.
_LOG_LIKELIHOOD_TOLERANCE = 2.0
# The grid that brackets the log of a component's sd relative to the noise: 0.02 to 3,000 times.
_LOG_SD_STEP = 2.0
_LOG_SD_GRID = np.arange(-4.0, 9.0, _LOG_SD_STEP)
# The advice gives the sd as approximate, so 5% is accurate enough.
_LOG_SD_TOLERANCE = 0.05
# Keeps the logarithm of a norm finite if the fit is exact.
_MIN_NORM = 1e-150


class _Candidate(NamedTuple):
    """A parameter that may vary, either between rows or between experiments."""

    name: str
    is_per_row: bool


@dataclass(frozen=True)
class _ComponentFit:
    """The estimated `sd` of a variance component, and the log likelihood that it adds."""

    log_likelihood_gain: float
    sd: float


def check_hidden_aleatory(linearized: LinearizedModel) -> list[Finding]:
    """Return a p-value for each epistemic parameter. Only the likeliest to vary can fail."""
    problem = linearized.problem
    names = problem.roles.epistemic_names
    if not names:
        return [Finding.from_skip_reason("No parameter is epistemic.")]
    if linearized.degrees_of_freedom < MIN_DEGREES_OF_FREEDOM:
        return [Finding.from_skip_reason("There are too few readings to test.")]
    per_row_options = [True] if len(problem.table.experiments) < 2 else [True, False]
    fits = {
        _Candidate(name, is_per_row): _fit_component(
            linearized, linearized.slopes[name], is_per_row
        )
        for name in names
        for is_per_row in per_row_options
    }
    best = max(fits, key=lambda candidate: fits[candidate].log_likelihood_gain)
    findings = []
    for name in names:
        gain = max(fits[_Candidate(name, option)].log_likelihood_gain for option in per_row_options)
        # Under the null hypothesis the likelihood ratio statistic is zero at least half of the
        # time, and otherwise chi-squared. The factor len(fits) is Bonferroni's correction.
        p_value = min(1.0, len(fits) * stats.chi2.sf(2 * gain, 1) / 2)
        is_significant = p_value < SIGNIFICANCE_LEVEL
        if not is_significant:
            advice = f"There is no evidence that {name} varies ({format_p_value(p_value)})."
        elif name != best.name:
            advice = (
                f"Variation in {best.name} explains the residuals at least as well as in {name}."
            )
        else:
            advice = _format_failure_advice(linearized, fits, best, p_value)
        findings.append(Finding(name, p_value, not is_significant or name != best.name, advice))
    return findings


def _format_failure_advice(
    linearized: LinearizedModel,
    fits: dict[_Candidate, _ComponentFit],
    best: _Candidate,
    p_value: float,
) -> str:
    """Describe the `best` candidate, and the alternatives that fit about as well."""
    experiment = linearized.problem.table.experiment
    level = "row" if best.is_per_row else experiment
    condition = ", without `experiment`" if best.is_per_row and experiment else ""
    units = linearized.problem.physical_units.get(best.name, "")
    sd_text = f"{fits[best].sd:.3g} {units}".rstrip()
    advice = (
        f"The scatter of the residuals follows the sensitivity to {best.name}, as if it varied by "
        f"{level} with an sd near {sd_text} ({format_p_value(p_value)}). Treated as one value, "
        f"it gives margins that are too narrow. Declare it as bmc.Aleatory(...){condition}."
    )
    best_gain = fits[best].log_likelihood_gain
    min_comparable_gain = best_gain - _LOG_LIKELIHOOD_TOLERANCE
    alternative_names = {
        candidate.name
        for candidate, fit in fits.items()
        if candidate.name != best.name and fit.log_likelihood_gain > min_comparable_gain
    }
    if alternative_names:
        advice += f" Variation in {' or '.join(sorted(alternative_names))} fits about as well."
    problem = linearized.problem
    is_gaussian = problem.observation_model.get_gaussian_form() is not None
    if problem.noise.is_log or not (is_gaussian or problem.noise.is_student_t):
        return advice
    relative_noise = _fit_component(linearized, linearized.eta, is_per_row=True)
    if relative_noise.log_likelihood_gain > min_comparable_gain:
        is_better = relative_noise.log_likelihood_gain > best_gain + _LOG_LIKELIHOOD_TOLERANCE
        comparison = " better" if is_better else ""
        advice += (
            f" Relative noise would explain the same pattern{comparison}"
            ": if the instrument's error grows with the reading, use bmc.Noise(relative=...)."
        )
    return advice


def _fit_component(
    linearized: LinearizedModel, slope: np.ndarray, is_per_row: bool
) -> _ComponentFit:
    """Maximize the restricted likelihood over the sd of a random multiple of `slope`."""
    covariance = linearized.covariance
    slope_norm = np.linalg.norm(covariance.whiten_arrays(slope[None]))
    if not slope_norm > 0:
        return _ComponentFit(0.0, 0.0)
    unit_count = len(slope) if is_per_row else len(linearized.problem.table.experiments)
    # At this sd, the component is about as large as the noise of one row or one experiment.
    reference_sd = np.sqrt(unit_count) / slope_norm

    def evaluate_log_sd(log_sd: float) -> tuple[float, float]:
        loading = reference_sd * np.exp(log_sd) * slope
        extended = covariance.add_factor(loading, is_per_row)
        return _compute_restricted_likelihood(linearized, extended)

    def compute_loss(log_sd: float) -> float:
        return -evaluate_log_sd(log_sd)[0]

    grid_optimum = min(_LOG_SD_GRID, key=compute_loss)
    bounds = (grid_optimum - _LOG_SD_STEP, grid_optimum + _LOG_SD_STEP)
    log_sd = optimize.minimize_scalar(
        compute_loss, bounds=bounds, options={"xatol": _LOG_SD_TOLERANCE}
    ).x
    log_likelihood, scale = evaluate_log_sd(log_sd)
    null_log_likelihood, _ = _compute_restricted_likelihood(linearized, covariance)
    gain = max(0.0, log_likelihood - null_log_likelihood)
    return _ComponentFit(gain, scale * reference_sd * np.exp(log_sd))


def _compute_restricted_likelihood(
    linearized: LinearizedModel, covariance: Covariance
) -> tuple[float, float]:
    """Maximize the restricted log likelihood of scale² * `covariance` over the scale.

    Return the maximum, and the scale at which it is reached.
    """
    arrays = np.vstack([linearized.parameter_directions, linearized.residual])
    whitened, log_determinant = covariance.whiten_with_log_determinant(arrays)
    triangular_factor = np.linalg.qr(whitened.T, mode="r")
    *direction_norms, residual_norm = np.abs(np.diag(triangular_factor)).clip(_MIN_NORM)
    log_likelihood = (
        -0.5 * log_determinant
        - np.log(direction_norms).sum()
        - linearized.degrees_of_freedom * np.log(residual_norm)
    )
    return log_likelihood, residual_norm / np.sqrt(linearized.degrees_of_freedom)
