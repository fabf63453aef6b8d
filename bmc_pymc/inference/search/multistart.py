"""The multi-start search for the modes of a posterior.

Each round maximizes the density from new draws of the prior, and from the peaks on lines through
the modes. The search stops when its estimate of the mass that it has not found is negligible.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from bmc_pymc.core.errors import format_assignments, format_items
from bmc_pymc.inference.results import compute_constrained_values
from bmc_pymc.inference.search.budget import TYPICAL_ITERATION_COUNT, SearchBudget
from bmc_pymc.inference.search.catalog import ModeCatalog
from bmc_pymc.inference.search.hierarchy import search_unit_values
from bmc_pymc.inference.search.maxima import iterate_maxima, select_significant_modes
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.search.result import SearchRecord
from bmc_pymc.inference.search.starts import scan_coordinates, select_starts, spread_points
from bmc_pymc.inference.targets.model_target import ModelTarget

# The search is done when less than this fraction of the mass is in unconfirmed modes.
TARGET_UNFOUND_MASS = 0.002
# The search continues while the maxima that only one start has reached are more than this fraction
# of the starts, until its cost reaches `SearchBudget.exploration_start_count`.
MAX_DISCOVERY_RATE = 0.1
# The number of shared coordinates above which the search is skipped, because a dense Hessian is too
# slow.
MAX_DIMENSION = 150
# Replaces `MAX_DIMENSION` as that limit for a model from a factory.
MAX_FACTORY_DIMENSION = 450
# The most attempts to draw a prior point with a finite log density. Each draws more points.
MAX_PRIOR_ATTEMPT_COUNT = 10
# The maximum number of successive line scans in a round. A scan that finds a higher mode is
# followed by a scan through that mode.
MAX_SCAN_COUNT = 5
# A line scan's local maxima (peaks) and its local minima next to the mode (troughs) are both used
# as starts. Each kind is limited to this fraction of `SearchBudget.start_count`.
SCAN_START_FRACTION = 1 / 4
# A Laplace approximation narrower than this many prior standard deviations marks a funnel.
MIN_RELATIVE_WIDTH = 1e-7
# Without a usable mode, chains start within about this many prior standard deviations of a draw.
FALLBACK_RELATIVE_WIDTH = 0.3


def find_modes(
    target: ModelTarget, rng: np.random.Generator, report_progress: Callable[[int], object]
) -> SearchRecord:
    """Maximize the density from many starts, and return the distinct modes."""
    budget = SearchBudget.from_target(target)
    catalog = ModeCatalog(target)

    def maximize_from(starts: np.ndarray) -> float:
        """Add the maxima to the catalog, and return their cost in typical maximizations.

        The cost is the total number of iterations divided by `TYPICAL_ITERATION_COUNT`.
        """
        maxima = []
        for maximum in iterate_maxima(target, starts, catalog.modes, budget.is_slow_target):
            maxima.append(maximum)
            report_progress(1)
        catalog.add_maxima(maxima)
        return sum(maximum.iteration_count for maximum in maxima) / TYPICAL_ITERATION_COUNT

    max_dimension = MAX_FACTORY_DIMENSION if target.problem else MAX_DIMENSION
    cost_in_starts = 0.0
    random_start_count = 0
    while True:
        is_first_round = not catalog.modes
        points, logp = _draw_valid_prior_points(target, budget, rng, is_first_round)
        if target.shared_dimension > max_dimension:
            return _build_fallback_record(target, points[logp.argmax()])
        starts = points[select_starts(points, logp, budget.start_count)]
        cost_in_starts += max(budget.start_count, maximize_from(starts))
        # Only the first half of the starts is random. `select_starts` chooses the others for their
        # density or their distance from higher points.
        random_start_count += min(len(starts), budget.start_count // 2)
        if _is_funnel(target, catalog.highest_mode) and np.isfinite(logp).any():
            return _build_fallback_record(target, points[logp.argmax()])

        origins = [catalog.highest_mode]
        if not is_first_round:
            # A mode that only a scan reaches is confirmed by scans from other modes.
            origins.insert(0, _select_other_mode(catalog, rng))
        for _ in range(MAX_SCAN_COUNT):
            highest_logp = catalog.highest_mode.logp
            for origin in origins:
                scan = scan_coordinates(target, origin, budget.scan_point_count, rng)
                count = max(2, int(SCAN_START_FRACTION * budget.start_count))
                maximize_from(np.vstack([scan.peaks[:count], scan.troughs[:count]]))
            if catalog.highest_mode.logp < highest_logp + 1:
                break
            origins = [catalog.highest_mode]

        unfound_mass = catalog.estimate_unfound_mass()
        has_explored = (
            catalog.estimate_discovery_rate() <= MAX_DISCOVERY_RATE
            or cost_in_starts >= budget.exploration_start_count
        )
        is_done = has_explored and unfound_mass < TARGET_UNFOUND_MASS
        if is_done or cost_in_starts >= budget.max_start_count:
            break
        budget = budget.plan_next_round()

    modes = sorted(catalog.modes, key=lambda mode: -mode.logp)
    if target.standardization:
        record = search_unit_values(target, modes, rng)
    else:
        record = SearchRecord(select_significant_modes(modes))
    return replace(
        record, start_count=random_start_count, unfound_mass=max(unfound_mass, record.unfound_mass)
    )


def _draw_valid_prior_points(
    target: ModelTarget, budget: SearchBudget, rng: np.random.Generator, is_first: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return prior draws and their log density. In the first round, at least one is valid."""
    for attempt_index in range(MAX_PRIOR_ATTEMPT_COUNT):
        points = target.draw_prior_points(budget.prior_draw_count * (1 + 2 * attempt_index), rng)
        if budget.is_slow_target and 0 < target.shared_dimension <= MAX_DIMENSION:
            # `spread_points` permutes each column so that the points cover the prior more evenly.
            # The first points remain independent draws, because they are the random starts.
            points[budget.start_count // 2 :] = spread_points(
                points[budget.start_count // 2 :], rng
            )
        logp = target.compute_logp(points)
        if not is_first or np.isfinite(logp).any():
            return points, logp
    raise ValueError(
        f"no draw of the prior has a finite posterior density{_explain_zero_density(target)}"
    )


def _select_other_mode(catalog: ModeCatalog, rng: np.random.Generator) -> LaplaceApproximation:
    """Return a random mode besides the highest. Its probability falls with its rank."""
    modes = sorted(catalog.modes, key=lambda mode: -mode.logp)
    others = modes[1:] or modes
    probabilities = softmax(-2 * np.log(np.arange(1, len(others) + 1)))
    return others[rng.choice(len(others), p=probabilities)]


def _explain_zero_density(target: ModelTarget) -> str:
    if (problem := target.problem) is None:
        return "; model.debug() can say why"
    points = target.layout.pad_points(target.prior_points[:20])
    draws = compute_constrained_values(target.model, target.to_model_values(points))
    for name in problem.roles.aleatory.keys() - draws.keys():
        first_draw = problem.declaration.prior_draws[name][:1]
        draws[name] = np.tile(first_draw, (len(points), problem.table.unit_count))
    eta, params = problem.compute_noise_parameters(draws)
    row_labels = problem.table.frame.index
    if (always_fails := ~np.isfinite(eta).any(axis=0)).any():
        first_row = {k: v[always_fails.argmax()] for k, v in problem.argument_columns.items()}
        return (
            f": the simulator gives NaN or infinity for rows "
            f"{format_items(row_labels[always_fails], 5)}. "
            f"The first of them has {format_assignments(first_row)}"
        )
    observation_model = problem.observation_model
    if observation_model.get_gaussian_form() is None:
        return (
            f"; check that the observation model {observation_model.name} allows every reading, "
            "and check the priors against the constraint and the simulator's valid range"
        )
    has_no_noise = ~(np.nan_to_num(sum(params.values()), posinf=0) > 0).any(axis=0)
    if observation_model.is_independent and has_no_noise.any():
        return (
            f": the noise is zero or infinite in rows {format_items(row_labels[has_no_noise], 5)}. "
            "Add a `sigma` to the noise, or leave those rows out"
        )
    return "; check the priors against the constraint and the simulator's valid range"


def _is_funnel(target: ModelTarget, maximum: LaplaceApproximation) -> bool:
    """Return whether `maximum` is unconverged or extremely narrow, as at the tip of a funnel.

    A hand-written hierarchy can have a density that is unbounded as a scale tends to zero. The
    result is always False for a model whose free variables were all declared by a factory.
    """
    model = target.model
    if target.problem and all(rv.name in model.declared_names for rv in model.free_RVs):
        return False
    relative_factor = maximum.covariance_factor / target.prior_scale[:, None]
    min_width = np.linalg.svd(relative_factor, compute_uv=False)[-1]
    return not maximum.has_converged or min_width < MIN_RELATIVE_WIDTH


def _build_fallback_record(target: ModelTarget, start: np.ndarray) -> SearchRecord:
    """Return the record of a search without a usable mode, so that chains begin near `start`."""
    logp = target.compute_logp(start[None])[0]
    factor = np.diag(FALLBACK_RELATIVE_WIDTH * target.prior_scale)
    return SearchRecord([LaplaceApproximation(start, logp, factor, has_converged=False)])
