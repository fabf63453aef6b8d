"""Test whether the inner chains of a cut have converged to their conditionals.

Independent imputations give a perfect R-hat even if no inner chain ever moves. So some imputations
get a replicate chain from a dispersed start, and the difference within each pair must decorrelate.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import stats

# The limit of the correlation between an inner chain's states halfway and at its end. The
# correlation between its start and its end is about the square of that correlation.
MAX_AUTOCORRELATION = 0.3
# The probability that converged chains fail any of the four tests in any coordinate.
_FALSE_ALARM_RATE = 0.002
# The difference of means, in standard deviations, below which a test passes even if the difference
# is significant.
_NEGLIGIBLE_SHIFT = 0.05
# The largest fraction of inner chains that may accept no proposal in their second half. Such a
# chain returns the point that it had halfway, which may be its start.
_MAX_ZERO_ACCEPTANCE_FRACTION = 0.01


@dataclass(frozen=True)
class InnerDiagnostics:
    """The largest autocorrelation over the chains' second half, and a message if a test failed."""

    autocorrelation: float
    problem: str


def diagnose_inner_chains(
    main: Mapping[str, np.ndarray], replicates: Mapping[str, np.ndarray]
) -> InnerDiagnostics:
    """Return the diagnostics of two results of `run_inner_chains`.

    Chain `i` of `replicates` has the same imputation as chain `i` of `main`, which may be longer.
    """
    chain_count = len(main["end"])
    pair_count = len(replicates["end"])
    states = np.vstack([main["halfway"], main["end"], replicates["halfway"], replicates["end"]])
    # Absolute values of the positions test their spread. The last column is the log density.
    features = np.hstack([states, np.abs(states[:, :-1])])
    scores = stats.norm.ppf(stats.rankdata(features, axis=0) / (len(states) + 1))
    boundaries = np.cumsum([chain_count, chain_count, pair_count])
    halfway, end, replicate_halfway, replicate_end = np.split(scores, boundaries)
    critical_t = stats.t.isf(_FALSE_ALARM_RATE / (4 * scores.shape[1]), max(pair_count - 1, 1))

    # A difference within a pair cancels the variation of the conditionals between imputations.
    halfway_differences = halfway[:pair_count] - replicate_halfway
    end_differences = end[:pair_count] - replicate_end
    norms = np.linalg.norm(halfway_differences, axis=0) * np.linalg.norm(end_differences, axis=0)
    with np.errstate(invalid="ignore"):
        correlations = (halfway_differences * end_differences).sum(axis=0) / norms
    autocorrelation = float(np.nan_to_num(correlations, nan=1).max())
    max_autocorrelation = max(MAX_AUTOCORRELATION, critical_t / np.sqrt(pair_count + critical_t**2))

    def has_nonzero_mean(differences: np.ndarray) -> bool:
        standard_error = differences.std(axis=0) / np.sqrt(len(differences))
        limit = np.maximum(critical_t * standard_error, _NEGLIGIBLE_SHIFT)
        return bool((np.abs(differences.mean(axis=0)) > limit).any())

    zero_acceptance_fraction = np.mean(main["acceptance_rate"] == 0)
    if zero_acceptance_fraction > max(_MAX_ZERO_ACCEPTANCE_FRACTION, 1 / chain_count):
        cause = f"{zero_acceptance_fraction:.0%} of them accepted no proposal"
    elif autocorrelation > max_autocorrelation:
        cause = (
            f"their autocorrelation over the second half is {autocorrelation:.2f} "
            f"(limit {max_autocorrelation:.2f})"
        )
    elif has_nonzero_mean(end_differences):
        cause = "the distribution of their last draws depends on their initial points"
    elif has_nonzero_mean(end - halfway) or has_nonzero_mean(replicate_end - replicate_halfway):
        cause = "their distribution still changes during the second half"
    else:
        return InnerDiagnostics(autocorrelation, "")
    problem = f"the inner chains have not converged: {cause}; increase `tune`"
    return InnerDiagnostics(autocorrelation, problem)
