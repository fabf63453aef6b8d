"""Find modes of the posterior conditional on the cut variables, which the uncut one may lack."""

import numpy as np
from scipy.special import logsumexp

from bmc_pymc.inference.cut.conditionals import ConditionalModes, Conditionals
from bmc_pymc.inference.search.valleys import measure_valley_depth

# Each start is the best of several prior draws, whose number cycles through these values. The best
# of few draws can reach a remote mode, and the best of many can reach a narrow mode.
_SCREENING_COUNTS = (1, 8, 2, 32)
# The maximum number of modes for each imputation. Each adds to the cost of every independence
# proposal of the inner chains.
_MAX_MODE_COUNT = 12
# Maxima that are closer than this many standard deviations are the same mode.
_MIN_MODE_DISTANCE = 1
# A mode is ignored if its log mass, minus that of the largest or the known modes, is below this.
_MIN_LOG_ODDS = -30
# Two maxima are separate modes if the log density between them falls by more than this.
_MIN_VALLEY_DEPTH = 2


def find_modes_from_prior(
    conditionals: Conditionals, points: np.ndarray, start_count: int, rng: np.random.Generator
) -> list[ConditionalModes]:
    """Return `start_count` sets of modes, each with one mode for every row of `points`.

    The cut coordinates of a row are its imputation. Each maximization starts from a prior draw of
    the other coordinates, or from the row itself if no draw has a finite density.
    """
    target = conditionals.target
    modes = []
    for start_index in range(start_count):
        shape = (len(points), _SCREENING_COUNTS[start_index % len(_SCREENING_COUNTS)])
        draws = target.layout.pad_points(rng.choice(target.prior_points, np.prod(shape)))
        draws = np.where(conditionals.is_cut, points[:, None], draws.reshape(*shape, -1))
        logp = target.compute_logp(draws.reshape(-1, target.dimension)).reshape(shape)
        best_draws = draws[np.arange(len(points)), logp.argmax(axis=1)]
        is_valid = np.isfinite(logp).any(axis=1)
        modes.append(conditionals.find_modes(np.where(is_valid[:, None], best_draws, points)))
    return modes


def select_distinct_modes(
    conditionals: Conditionals, modes: list[ConditionalModes]
) -> list[ConditionalModes]:
    """Return each imputation's distinct modes by decreasing mass, padded with ones of mass 0."""
    stacked = ConditionalModes.stack_modes(modes)
    log_mass = stacked.log_mass
    centers = stacked.inputs[:, :, conditionals.optimized_coordinates]
    min_log_mass = log_mass.max(axis=1, keepdims=True) + _MIN_LOG_ODDS
    selected: list[ConditionalModes] = []
    while len(selected) < _MAX_MODE_COUNT and (log_mass > min_log_mass).any():
        best = (np.arange(len(log_mass)), log_mass.argmax(axis=1))
        selected.append(stacked[best])
        offsets = (centers - centers[best][:, None]).swapaxes(1, 2)
        whitened = np.linalg.solve(stacked.covariance_factors[best], offsets)
        log_mass[np.linalg.norm(whitened, axis=1) < _MIN_MODE_DISTANCE] = -np.inf
    return selected


def estimate_missed_log_odds(
    conditionals: Conditionals,
    known_modes: list[ConditionalModes],
    start_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return for each imputation the log mass of the largest new mode, relative to `known_modes`.

    The search makes `start_count` maximizations. The result is `-inf` where it finds no new mode.
    """
    point_columns = slice(conditionals.target.dimension)
    known_log_mass = logsumexp([mode.log_mass for mode in known_modes], axis=0)
    log_odds = np.full(len(known_log_mass), -np.inf)
    points = known_modes[0].inputs[:, point_columns]
    found_modes = find_modes_from_prior(conditionals, points, start_count, rng)
    for candidate in select_distinct_modes(conditionals, found_modes):
        candidate_log_odds = candidate.log_mass - known_log_mass
        is_new = candidate_log_odds > np.maximum(log_odds, _MIN_LOG_ODDS)
        for mode in known_modes:
            is_new[is_new] = _find_separated_pairs(
                conditionals,
                candidate.inputs[is_new, point_columns],
                mode.inputs[is_new, point_columns],
            )
        log_odds[is_new] = candidate_log_odds[is_new]
    return log_odds


def _find_separated_pairs(
    conditionals: Conditionals, first_points: np.ndarray, second_points: np.ndarray
) -> np.ndarray:
    """Return which pairs of points have a deep minimum of the log density between them."""
    if not len(first_points):
        return np.zeros(0, dtype=bool)
    compute_logp = conditionals.compute_exact_logp
    end_logp = np.minimum(compute_logp(first_points), compute_logp(second_points))
    depth = measure_valley_depth(compute_logp, first_points, second_points, end_logp)
    return depth > _MIN_VALLEY_DEPTH
