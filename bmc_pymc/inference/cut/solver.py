"""Draw from the conditionals of a batch of imputations, in this process or in a worker."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bmc_pymc.inference.cut.conditionals import (
    MAX_OPTIMIZED_DIMENSION,
    ConditionalModes,
    Conditionals,
)
from bmc_pymc.inference.cut.inner_chains import run_inner_chains
from bmc_pymc.inference.cut.mode_search import (
    estimate_missed_log_odds,
    find_modes_from_prior,
    select_distinct_modes,
)
from bmc_pymc.inference.draws import Arrays
from bmc_pymc.inference.search.newton import LaplaceApproximation

# The maximum number of `Solver.seed_modes`. Each costs one maximization for every imputation.
MAX_SEED_MODE_COUNT = 6
# If an imputation has no finite density at a seed mode, this many draws of the prior are tried.
_FALLBACK_START_COUNT = 30
# A singular value of a covariance factor is rounding error below this fraction of the largest.
_MIN_SINGULAR_VALUE_RATIO = 1e-14


@dataclass(frozen=True)
class Solver:
    """Finds the modes of each imputation's conditional, and runs an inner chain from them.

    Attributes
    ----------
    seed_modes
        Modes of the full posterior, over the shared coordinates, from which maximizations start.
    prior_start_count
        The number of further maximizations, which start from draws of the prior.
    """

    conditionals: Conditionals
    seed_modes: list[LaplaceApproximation]
    prior_start_count: int = 0

    def _select_starts(
        self, imputations: np.ndarray, seed_mode: LaplaceApproximation
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a starting point for each imputation, and its log density.

        The start is `seed_mode`'s point, or its conditional mean given the imputation if that has a
        higher density. If neither has a finite density, prior draws are tried.
        """
        target = self.conditionals.target
        is_cut = self.conditionals.is_cut[: target.shared_dimension]
        factor = seed_mode.covariance_factor
        offsets = (imputations - seed_mode.point[is_cut]).T
        whitened = np.linalg.lstsq(factor[is_cut], offsets, _MIN_SINGULAR_VALUE_RATIO)[0]
        regression = seed_mode.point + (factor @ whitened).T
        main_candidates = [regression, seed_mode.point]
        candidates = [*main_candidates, *target.prior_points[:_FALLBACK_START_COUNT]]
        points = np.zeros((len(imputations), target.dimension))
        logp = np.full(len(imputations), -np.inf)
        for candidate_index, candidate in enumerate(candidates):
            is_main_candidate = candidate_index < len(main_candidates)
            indices = np.flatnonzero(is_main_candidate | np.isinf(logp))
            if not len(indices):
                break
            shared_points = np.broadcast_to(candidate, (len(points), target.shared_dimension))
            trials = target.layout.pad_points(shared_points[indices])
            trials[:, self.conditionals.is_cut] = imputations[indices]
            trial_logp = target.compute_logp(trials)
            is_better = trial_logp > logp[indices]
            points[indices[is_better]] = trials[is_better]
            logp[indices[is_better]] = trial_logp[is_better]
        return points, logp

    def _can_optimize(self, seed_mode: LaplaceApproximation) -> bool:
        dimension = len(self.conditionals.optimized_coordinates)
        return seed_mode.has_converged and dimension <= MAX_OPTIMIZED_DIMENSION

    def _approximate_conditionals(
        self, starts: np.ndarray, logp: np.ndarray, seed_mode: LaplaceApproximation
    ) -> ConditionalModes:
        """Return the modes reached from `starts`, whose log densities are `logp`.

        If maximization is not possible, return `starts` with `seed_mode`'s conditional covariance.
        """
        conditionals = self.conditionals
        if self._can_optimize(seed_mode):
            return conditionals.find_modes(starts)
        coordinates = conditionals.optimized_coordinates
        shared_coordinates = coordinates[coordinates < conditionals.target.shared_dimension]
        precision_factor = np.linalg.inv(seed_mode.covariance_factor)[:, shared_coordinates]
        shared = slice(len(shared_coordinates))
        factor = np.eye(len(coordinates))
        factor[shared, shared] = np.linalg.inv(np.linalg.qr(precision_factor, mode="r"))
        return ConditionalModes(
            conditionals.build_inputs(starts),
            np.tile(factor, (len(starts), 1, 1)),
            logp + np.linalg.slogdet(factor)[1],
        )

    def _find_all_modes(
        self, imputations: np.ndarray, rng: np.random.Generator
    ) -> tuple[list[ConditionalModes], np.ndarray]:
        """Return the modes of the imputations that have a finite density, and a mask of those."""
        results = [self._select_starts(imputations, mode) for mode in self.seed_modes]
        starts = np.array([points for points, _ in results])
        logp = np.array([values for _, values in results])
        is_finite = np.isfinite(logp)
        is_valid = is_finite.any(axis=0)
        if not is_valid.any():
            return [], is_valid
        # A seed mode that gives no valid start uses the best start of the others.
        best = (logp.argmax(axis=0), np.arange(len(imputations)))
        starts = np.where(is_finite[..., None], starts, starts[best])[:, is_valid]
        logp = np.where(is_finite, logp, logp[best])[:, is_valid]
        modes = list(
            map(self._approximate_conditionals, starts, logp, self.seed_modes, strict=True)
        )
        modes += find_modes_from_prior(self.conditionals, starts[0], self.prior_start_count, rng)
        if len(modes) > 1:
            modes = select_distinct_modes(self.conditionals, modes)
        return modes, is_valid

    def solve_batch(
        self,
        imputations: np.ndarray,
        has_replicates: bool,
        sweep_count: int,
        rng: np.random.Generator,
    ) -> Arrays:
        """Return `run_inner_chains`' arrays over the valid imputations, then over any replicates.

        The key "valid" is a mask of the `imputations` that have a finite density, and "dispersed"
        is a mask of the replicate chains.
        """
        modes, is_valid = self._find_all_modes(imputations, rng)
        if not modes:
            return {"valid": is_valid}
        indices = np.tile(np.arange(is_valid.sum()), 2 if has_replicates else 1)
        is_replicate = np.arange(len(indices)) >= is_valid.sum()
        stacked_modes = ConditionalModes.stack_modes(modes)[indices]
        result = run_inner_chains(self.conditionals, stacked_modes, is_replicate, sweep_count, rng)
        return result | {"dispersed": is_replicate, "valid": is_valid}

    def estimate_missed_log_odds(
        self, imputations: np.ndarray, start_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the log odds of modes that this solver misses, at each valid imputation."""
        if not self._can_optimize(self.seed_modes[0]):
            return np.zeros(0)
        modes, _ = self._find_all_modes(imputations, rng)
        if not modes:
            return np.zeros(0)
        return estimate_missed_log_odds(self.conditionals, modes, start_count, rng)


def solve_batch(
    conditionals: Conditionals,
    seed_modes: list[LaplaceApproximation],
    prior_start_count: int,
    *arguments: Any,
) -> Arrays:
    """Call `Solver.solve_batch` with `arguments`.

    A worker loads `conditionals` once, and receives the other parameters with each task.
    """
    return Solver(conditionals, seed_modes, prior_start_count).solve_batch(*arguments)
