"""The search for the modes of a posterior: a design over the prior, and local searches from it."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

from bmc_pymc.core.errors import SimulatorError
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.surrogate.fit_quality import FitQuality, judge_fit
from bmc_pymc.inference.surrogate.linear_model import EvaluatedPoint, LinearModel, SearchSpace
from bmc_pymc.inference.surrogate.runs import RunTable
from bmc_pymc.inference.surrogate.stopping import THOROUGH_SEARCH_COUNT, SearchEvidence
from bmc_pymc.inference.surrogate.symmetry import find_plausible_images
from bmc_pymc.inference.surrogate.trust_region import TrustRegionSearch

# The number of runs in the design, for each input of a site.
_DESIGN_SIZE_PER_INPUT = 3
# The minimum number of runs in the design.
_MIN_DESIGN_SIZE = 8
# Each run of the design is the farthest from the earlier ones among this many draws of the prior.
# More would push the design toward the prior's corners.
_CANDIDATE_COUNT = 3
# The prior is drawn this many times before it is concluded that the constraint allows no draw.
_MAX_DRAW_ATTEMPT_COUNT = 100
# The number of draws of the prior in each such attempt.
_PRIOR_DRAW_COUNT = 1_000
# Further searches start, up to `THOROUGH_SEARCH_COUNT`, while the number of runs is below this
# fraction of `soft_run_limit`.
_SPARE_RUN_FRACTION = 0.4
# A mode counts as a "mode with mass" if its mass is at least this fraction of the largest mode's.
_MIN_MASS_RATIO = 1e-3
# A search has reached a known mode if the linear model at that mode predicts its outputs to within
# this fraction of their change. No other maximum then lies between the two.
_MAX_NONLINEARITY = 0.25
# A search has also reached a mode if its distance from the mode, in posterior sds, exceeds that of
# a typical draw by less than this.
_SAME_MODE_DISTANCE = 3.0
# A search whose log density exceeds a mode's by this much has found a better point than that mode.
_MAX_LOGP_EXCESS = 1.0
# A log density is negligible if it is more than this far below the best mode's.
_NEGLIGIBLE_LOGP_GAP = 10.0
# A search has stalled if this many times its recent gain would leave its log density negligible.
# With a factor of 3, searches on the flank of a peak are stopped before they reach it.
_STALL_FACTOR = 30.0
# At most this many symmetric images of a mode are run, for each input of a site.
_MAX_IMAGE_COUNT_PER_INPUT = 2
# A start's rank by distance from the known modes has this weight, beside its rank by density.
_ISOLATION_WEIGHT = 0.5


@dataclass(eq=False)
class Mode:
    """The end of a local search, and the number of searches from the design that have reached it.

    Ends that are known to lie on one ridge have the same `ridge_label`.
    """

    model: LinearModel
    laplace: LaplaceApproximation
    output_weights: np.ndarray
    quality: FitQuality
    has_converged: bool
    hit_count: int
    ridge_label: int | None = None
    has_tested_images: bool = False

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        """Return whether each point is within the tails of this mode's Laplace approximation."""
        radius = _SAME_MODE_DISTANCE + np.sqrt(points.shape[1])
        return self.laplace.compute_distance(points) < radius

    def is_reached_by(self, run: EvaluatedPoint) -> bool:
        """Return whether a search that is at `run` would end at this mode."""
        if run.logp > self.model.center.logp + _MAX_LOGP_EXCESS:
            return False
        if self.contains_points(run.point[None])[0]:
            return True
        predicted_outputs = self.model.predict_outputs(run.point[None])[0]
        error = np.linalg.norm((run.outputs - predicted_outputs) * self.output_weights)
        return bool(error < _MAX_NONLINEARITY * self.measure_change(run.outputs))

    def measure_change(self, outputs: np.ndarray) -> np.ndarray:
        """Return the weighted distance of each row of `outputs` from the outputs at this mode."""
        return np.linalg.norm((outputs - self.model.center.outputs) * self.output_weights, axis=-1)


class Exploration:
    """The state of the search.

    Attributes
    ----------
    design
        The runs at draws of the prior, including those that failed.
    search_count
        The number of local searches from those runs that have ended or stalled.
    """

    def __init__(self, space: SearchSpace, runs: RunTable, rng: np.random.Generator) -> None:
        self.design: list[EvaluatedPoint] = []
        self.search_count = 0
        self._space = space
        self._density = space.density
        self._runs = runs
        self._rng = rng
        self._modes: list[Mode] = []
        self._unused_starts: list[EvaluatedPoint] = []
        self._unfinished_searches: list[TrustRegionSearch] = []
        self._has_postponed_images = False
        self._candidates = np.empty((0, space.density.target.shared_dimension))
        self._design_size = max(
            _MIN_DESIGN_SIZE, _DESIGN_SIZE_PER_INPUT * runs.layout.site_dimension
        )

    @property
    def modes(self) -> list[Mode]:
        """The modes with mass, with the largest first."""
        modes = sorted(self._modes, key=lambda mode: -mode.laplace.log_mass)
        min_log_mass = modes[0].laplace.log_mass + np.log(_MIN_MASS_RATIO) if modes else 0.0
        return [mode for mode in modes if mode.laplace.log_mass >= min_log_mass]

    @property
    def hit_counts(self) -> list[int]:
        """The number of searches that reached each mode with mass. A ridge counts as one mode."""
        counts: Counter[object] = Counter()
        for mode in self.modes:
            counts[id(mode) if mode.ridge_label is None else mode.ridge_label] += mode.hit_count
        return list(counts.values())

    @property
    def _best_logp(self) -> float:
        return max((mode.model.center.logp for mode in self._modes), default=-np.inf)

    def search_modes(self, soft_run_limit: int, hard_run_limit: int) -> None:
        """Search until the evidence is sufficient, or the table has `soft_run_limit` runs.

        A search whose density is not negligible goes on up to `hard_run_limit` runs. The next call
        resumes any search that a limit has interrupted.
        """
        self._resume_searches(soft_run_limit, hard_run_limit)
        while self._should_continue(soft_run_limit):
            if self._unused_starts:
                # No known mode can attract the first search, so it may use the whole design.
                run_indices = () if self._modes else range(len(self._runs))
                search = TrustRegionSearch(self._space, self._runs, self._pop_start(), run_indices)
                self._unfinished_searches.append(search)
                self._resume_searches(soft_run_limit, hard_run_limit)
                continue
            # The runs that one search needs for its first slopes are held back.
            available_count = soft_run_limit - len(self._runs) - self._runs.layout.site_dimension
            design_size = min(self._runs.round_to_batches(self._design_size), available_count)
            if not self._extend_design(max(design_size, 1)):
                break
        if not self._modes:
            raise SimulatorError(
                f"none of the {len(self.design)} runs at draws of the prior that max_calls="
                f"{self._runs.max_calls} allows has a finite posterior density, and "
                f"{self._runs.failure_count} calls failed; narrow the priors to where the "
                "simulator works, and check the shape of its output"
            )

    def collect_evidence(self) -> SearchEvidence:
        """Return what the searches so far show. There must be a mode."""
        modes = self.modes
        # With pooled aleatory values, the residuals do not show whether the fit can be improved.
        is_pooled = self._density.target.standardization is not None
        min_logp = self._best_logp - _NEGLIGIBLE_LOGP_GAP
        has_high_search = any(search.center.logp > min_logp for search in self._unfinished_searches)
        return SearchEvidence(
            search_count=self.search_count,
            hit_counts=self.hit_counts,
            quality="good" if is_pooled else modes[0].quality,
            has_similar_maximum=any(
                mode.has_converged and (is_pooled or mode.quality != "poor")
                for mode in self._modes
                if mode not in modes
            ),
            has_unfinished_rival=has_high_search or self._has_postponed_images,
            change_ratio=self._compute_change_ratio(modes[0]),
        )

    @np.errstate(all="ignore")
    def _compute_change_ratio(self, mode: Mode) -> float:
        """Return `SearchEvidence.change_ratio`."""
        design = [run for run in self.design if np.isfinite(run.logp)]
        changes = mode.measure_change(np.array([run.outputs for run in design]))
        predicted_outputs = mode.model.predict_outputs(np.array([run.point for run in design]))
        ratios = changes / mode.measure_change(predicted_outputs)
        return float(np.median(np.nan_to_num(ratios, nan=1.0, posinf=np.inf)))

    def _should_continue(self, run_limit: int) -> bool:
        if not self._modes:
            return True
        has_spare_runs = len(self._runs) < _SPARE_RUN_FRACTION * run_limit
        if has_spare_runs and self.search_count < THOROUGH_SEARCH_COUNT:
            return True
        return len(self._runs) < run_limit and not self.collect_evidence().is_sufficient

    def _draw_candidates(self, count: int) -> np.ndarray:
        """Return the next draws of the prior that satisfy the constraint."""
        for _ in range(_MAX_DRAW_ATTEMPT_COUNT):
            if len(self._candidates) >= count:
                break
            points = self._density.target.draw_prior_points(_PRIOR_DRAW_COUNT, self._rng)
            valid_points = points[self._density.is_in_support(points)]
            self._candidates = np.vstack([self._candidates, valid_points])
        points, self._candidates = np.split(self._candidates, [count])
        return points

    def _extend_design(self, run_count: int) -> bool:
        """Run further draws of the prior, and return whether the budget allowed any."""
        points = [run.point for run in self.design]
        for _ in range(run_count):
            if len(candidates := self._draw_candidates(_CANDIDATE_COUNT)):
                points.append(candidates[self._measure_isolation(candidates, points).argmax()])
        new_points = np.array(points[len(self.design) :])
        new_runs = self._run_points(new_points)
        self.design += new_runs
        self._unused_starts += [run for run in new_runs if np.isfinite(run.logp)]
        return bool(new_runs)

    def _run_points(self, points: np.ndarray) -> list[EvaluatedPoint]:
        """Run as many leading rows of `points` as the budget allows."""
        if not len(points):
            return []
        inputs = self._density.compute_inputs(points)
        outputs = self._runs.add_runs(inputs)
        runs = []
        for point, run_inputs, run_outputs in zip(points, inputs, outputs, strict=False):
            logp = self._density.compute_logp(point[None], run_outputs)[0]
            run = EvaluatedPoint(point, run_inputs, run_outputs, logp)
            runs.append(self._space.profile_run(run))
        return runs

    def _measure_isolation(self, points: np.ndarray, other_points: list[np.ndarray]) -> np.ndarray:
        """Return each point's distance to the nearest of `other_points`, in prior quantiles."""
        if not other_points:
            return np.zeros(len(points))
        prior_points = self._density.target.prior_points
        all_points = np.vstack([points, other_points])
        quantiles = (prior_points < all_points[:, None]).mean(axis=1)[:, self._space.is_active]
        return cdist(quantiles[: len(points)], quantiles[len(points) :]).min(axis=1)

    def _pop_start(self) -> EvaluatedPoint:
        """Remove the unused run that ranks best by density and by distance from the known modes."""
        starts = self._unused_starts
        mode_points = [mode.model.center.point for mode in self._modes]
        isolation = self._measure_isolation(np.array([run.point for run in starts]), mode_points)
        ranks = rankdata([run.logp for run in starts]) + _ISOLATION_WEIGHT * rankdata(isolation)
        return starts.pop(int(ranks.argmax()))

    def _resume_searches(self, soft_run_limit: int, hard_run_limit: int) -> None:
        """Advance the unfinished searches, and those from the images of any new best mode."""
        while True:
            self._unfinished_searches = [
                search
                for search in self._unfinished_searches
                if not self._finish_search(search, soft_run_limit, hard_run_limit)
            ]
            if not (starts := self._run_images(hard_run_limit)):
                return
            self._unfinished_searches += [
                TrustRegionSearch(self._space, self._runs, start) for start in starts
            ]

    def _run_images(self, run_limit: int) -> list[EvaluatedPoint]:
        """Run any untested symmetric images of the best mode, and return those that fit well."""
        modes = self.modes
        self._has_postponed_images = False
        if not modes or any(mode.has_tested_images for mode in modes):
            return []
        mode = modes[0]
        # A poor fit is likely to be replaced, so its images wait until the search is thorough.
        is_poor = self.collect_evidence().quality == "poor"
        if is_poor and self.search_count < THOROUGH_SEARCH_COUNT:
            return []
        min_logp = mode.model.center.logp - _NEGLIGIBLE_LOGP_GAP
        points = find_plausible_images(self._space, mode.model.center, min_logp)
        max_count = _MAX_IMAGE_COUNT_PER_INPUT * self._runs.layout.site_dimension
        points = points[~mode.contains_points(points)][:max_count]
        if len(points) > max(0, run_limit - len(self._runs)):
            self._has_postponed_images = True
            return []
        mode.has_tested_images = True
        # Under an approximate symmetry, an image is not at its mode but beats the whole design.
        min_logp = min(min_logp, max(run.logp for run in self.design))
        return [run for run in self._run_points(points) if run.logp > min_logp]

    def _finish_search(
        self, search: TrustRegionSearch, soft_run_limit: int, hard_run_limit: int
    ) -> bool:
        """Advance `search` until it reaches a mode or stalls, or return False at a limit."""
        runs = self._runs
        best_logp = self._best_logp
        # A start at an image is not a draw of the prior, so it says nothing about other basins.
        hit_count = int(any(search.start is run for run in self.design))
        while True:
            center = search.center
            gap = best_logp - center.logp - _NEGLIGIBLE_LOGP_GAP
            run_limit = hard_run_limit if gap < 0 else soft_run_limit
            is_at_limit = len(runs) >= run_limit or not runs.remaining_count
            if reached_mode := self._find_reached_mode(search):
                reached_mode.hit_count += hit_count
                break
            is_far_above_modes = center.logp > best_logp + _NEGLIGIBLE_LOGP_GAP
            if search.has_converged or (is_at_limit and is_far_above_modes):
                self._add_mode(search, hit_count)
                break
            if _STALL_FACTOR * search.compute_recent_gain() < gap:
                break
            if is_at_limit:
                return False
            search.take_step()
        self.search_count += hit_count
        return True

    def _find_reached_mode(self, search: TrustRegionSearch) -> Mode | None:
        # At a draw of the prior, the change due to a linear parameter can hide any nonlinearity.
        if search.center is search.start and not search.has_converged:
            return None
        converged_modes = [mode for mode in self._modes if mode.has_converged]
        return next((mode for mode in converged_modes if mode.is_reached_by(search.center)), None)

    def _add_mode(self, search: TrustRegionSearch, hit_count: int) -> None:
        """Add the end of a search, which replaces any earlier end on the way to it."""
        center = search.center
        model = search.build_linear_model()
        mode = Mode(
            model,
            model.build_laplace_approximation(),
            self._density.compute_output_weights(center.point[None], center.outputs[None]),
            judge_fit(self._density, center),
            search.has_converged,
            hit_count,
        )
        other_modes = []
        for old_mode in self._modes:
            if mode.is_reached_by(old_mode.model.center):
                mode.hit_count += old_mode.hit_count
            else:
                other_modes.append(old_mode)
        self._modes = [*other_modes, mode]
