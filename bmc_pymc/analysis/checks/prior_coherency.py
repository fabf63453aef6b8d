"""Check whether the fitted nuisance values are consistent with their stated measurement errors.

The statistic is the probability of prior coherency of Rumsey et al., "Dealing with nuisance
parameters in Bayesian model calibration".
"""

import numpy as np
import xarray as xr
from scipy import stats

from bmc_pymc.analysis.checks.finding import SIGNIFICANCE_LEVEL, Finding, format_p_value
from bmc_pymc.analysis.draws import select_draws
from bmc_pymc.model.calibration import CalibrationModel

# The number of posterior draws. The mean of a standardized nuisance value then has a Monte Carlo
# error of about 0.02.
_DRAW_COUNT = 2_000
# The probability that the integration grid of `compute_coherency_p_value` omits in each tail.
_GRID_TAIL_PROBABILITY = 1e-14
# The number of points in the integration grid, which resolves a p-value to 0.1%.
_GRID_POINT_COUNT = 20_001


def check_prior_coherency(model: CalibrationModel, idata: xr.DataTree) -> list[Finding]:
    """Return a p-value for each nuisance parameter that the readings update."""
    draws = select_draws(model, idata, _DRAW_COUNT, shared_only=True).values
    cut_names = idata["posterior"].attrs.get("cut", "").split(", ")
    findings = []
    for name, nuisance in model.problem.roles.nuisance.items():
        if name in cut_names:  # A cut parameter keeps its prior.
            continue
        z_scores = nuisance.prior.map_to_standard_normal(draws[name]).reshape(len(draws[name]), -1)
        value_count = z_scores.shape[1]
        mean = z_scores.mean()
        if value_count == 1:
            p_value = 2 * stats.norm.sf(abs(mean))
            description = f"{name} is {mean:+.2f} sd from its measurement"
        else:
            variance = z_scores.var(axis=1, ddof=1).mean()
            p_value = compute_coherency_p_value(mean, variance, value_count)
            description = (
                f"In units of its stated error, {name} has the mean {mean:+.2f} and the variance "
                f"{variance:.2f} over the experiments, where 0 and 1 are expected"
            )
        if np.mean(z_scores**2) < 1:
            remedy = "The measurements are more precise than stated, which does no harm."
        else:
            model_change = (
                "add a discrepancy" if model.problem.allows_discrepancy else "improve the simulator"
            )
            remedy = (
                "It may be absorbing model error, which biases the other parameters. Check the "
                f"stated error, {model_change}, or compare with bmc.sample(cut=[{name!r}])."
            )
        description = f"{description} ({format_p_value(p_value)})."
        passed = p_value >= SIGNIFICANCE_LEVEL
        findings.append(Finding.from_statistic(name, p_value, passed, description, remedy))
    return findings


def compute_coherency_p_value(mean: float, variance: float, count: int) -> float:
    """Return the probability that `count` standard normals have less likely sample moments.

    "Less likely" means a lower joint density of the sample mean and variance than at `mean` and
    `variance`. Given the variance, that probability is a chi-squared tail. It is integrated over
    the sum of squares on a logarithmic grid.
    """
    sum_of_squares = stats.chi2(count - 1)
    observed_log_density = sum_of_squares.logpdf((count - 1) * variance) - count * mean**2 / 2
    lowest = sum_of_squares.ppf(_GRID_TAIL_PROBABILITY)
    highest = sum_of_squares.isf(_GRID_TAIL_PROBABILITY)
    edges = np.geomspace(lowest, highest, _GRID_POINT_COUNT)
    midpoints = np.sqrt(edges[1:] * edges[:-1])
    excess_log_density = sum_of_squares.logpdf(midpoints) - observed_log_density
    cell_probabilities = np.diff(sum_of_squares.cdf(edges))
    return float(cell_probabilities @ stats.chi2.sf(2 * excess_log_density, 1))
