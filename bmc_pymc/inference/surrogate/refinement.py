"""`Refinement`: rounds that fit a surrogate around the modes, and test it on new runs."""

from collections.abc import Callable, Sequence
from math import ceil

import numpy as np

from bmc_pymc.inference.search.result import MIN_REQUIRED_MASS_FRACTION
from bmc_pymc.inference.surrogate.acquisition import select_runs
from bmc_pymc.inference.surrogate.candidates import (
    CANDIDATE_COUNT,
    TAIL_INVERSE_TEMPERATURE,
    Candidates,
    CandidateSource,
)
from bmc_pymc.inference.surrogate.density import SplitDensity
from bmc_pymc.inference.surrogate.exploration import Mode
from bmc_pymc.inference.surrogate.fitting import SurrogateFit
from bmc_pymc.inference.surrogate.runs import RunTable
from bmc_pymc.inference.surrogate.validation import HeldOutBatch, Validation

# The minimum number of held-out runs that confirm a surrogate. Half of them are in the tails.
_MIN_VALIDATION_COUNT = 8
# The number of held-out runs must also exceed the number of a site's inputs by this many.
_EXTRA_VALIDATION_COUNT = 3
# A round has at least this fraction of the runs of all earlier rounds, so there are few rounds.
_MIN_ROUND_GROWTH = 0.12
# The number of distinct candidates for each input from which a patch gets a new frame.
_MIN_DRAW_COUNT_PER_INPUT = 4
# The number of distinct candidates that suffices for a new frame with any number of inputs.
_SUFFICIENT_DRAW_COUNT = 50
# The number of candidates at which the weights of the outputs are computed.
_WEIGHT_POINT_COUNT = 4
# The first frames also spread the aleatory values by this fraction of their populations' sds.
_INITIAL_UNIT_SD = 0.3
# A final draw counts as tested if its predicted error variance, in weighted outputs, is below this.
_NEGLIGIBLE_VARIANCE = 0.1
# It also counts as tested if that variance is below this multiple of the largest at a candidate.
_MAX_VARIANCE_RATIO = 2.0
# Untested draws may account for this fraction of an input's posterior variance, or 2% of its sd.
_MAX_UNTESTED_VARIANCE_FRACTION = 0.04
# The factor by which the Laplace approximation is narrowed to linearize the parameters' transforms.
_LINEARIZATION_FACTOR = 1e-3


class Refinement:
    """The surrogate around `modes`, and its tests so far.

    Attributes
    ----------
    fit, candidates
        The fit that the latest round tested, and the points from which it selected its runs.
    history
        The test of each round.
    """

    def __init__(
        self,
        density: SplitDensity,
        runs: RunTable,
        modes: Sequence[Mode],
        rng: np.random.Generator,
        report_error: Callable[[float], object],
    ) -> None:
        self.history: list[HeldOutBatch] = []
        self.candidates: Candidates | None = None
        self._runs = runs
        self._rng = rng
        self._report_error = report_error
        self._output_weights = modes[0].output_weights
        self._patch_draws = [_draw_inputs_near_mode(density, mode, rng) for mode in modes]
        self._required_count = max(
            _MIN_VALIDATION_COUNT, runs.layout.site_dimension + _EXTRA_VALIDATION_COUNT
        )
        self.fit = self._fit_surrogate()

    @property
    def validation(self) -> Validation:
        return Validation.from_history(self.history, self._required_count)

    def refine_surrogate(self, draw_candidates: CandidateSource, is_slow_source: bool) -> None:
        """Add rounds until the surrogate is confirmed, or the budget is used.

        With `is_slow_source`, each round has enough runs to confirm the surrogate by itself.
        """
        runs = self._runs
        min_round_size = self._required_count if is_slow_source else ceil(self._required_count / 2)
        while runs.remaining_count:
            if self.candidates is not None:
                self._move_patches(self.candidates)
            if (candidates := draw_candidates(self.fit.surrogate, self._rng)) is None:
                return
            earlier_count = sum(batch.run_count for batch in self.history)
            round_size = max(min_round_size, int(_MIN_ROUND_GROWTH * earlier_count))
            if not self._test_surrogate(candidates, round_size):
                return
            if not self.validation.diagnose_errors():
                return

    def learn_runs(self) -> SurrogateFit:
        """Return the tested fit after it has also learned from the runs that tested it."""
        return self._exclude_unlearned_runs(
            self.fit.with_runs(self._runs.inputs, self._runs.outputs)
        )

    def _exclude_unlearned_runs(self, fit: SurrogateFit) -> SurrogateFit:
        """Treat as failed each implausible run that `fit` has not learned, to remove false mass."""
        runs = self._runs
        outputs = runs.outputs.copy()
        implausible_runs = [run for batch in self.history for run in batch.implausible_runs]
        unlearned_runs = [run for run in implausible_runs if run.is_unlearned(fit.surrogate)]
        for run in unlearned_runs:
            errors = run.outputs - fit.surrogate.predict_outputs(run.inputs[None], -np.inf)[0]
            # One NaN marks the failure of the site that has the largest error.
            output_index = np.abs(errors * fit.output_weights).argmax()
            outputs[(runs.inputs == run.inputs).all(axis=1), output_index] = np.nan
        return fit.with_runs(runs.inputs, outputs) if unlearned_runs else fit

    def find_untested_draws(self, inputs: np.ndarray) -> np.ndarray:
        """Return the indices of the draws beyond the tests, or none if they matter little."""
        assert self.candidates is not None

        def compute_variances(points: np.ndarray) -> np.ndarray:
            chunks = np.array_split(points, ceil(len(points) / CANDIDATE_COUNT))
            covariances = map(self.fit.compute_error_covariances, chunks)
            return np.concatenate([np.diag(covariance.sum(axis=0)) for covariance in covariances])

        max_variance = _MAX_VARIANCE_RATIO * compute_variances(self.candidates.inputs).max()
        is_untested = compute_variances(inputs) > max(max_variance, _NEGLIGIBLE_VARIANCE)
        squared_deviations = (inputs - inputs.mean(axis=0)) ** 2
        limits = _MAX_UNTESTED_VARIANCE_FRACTION * squared_deviations.sum(axis=0)
        is_influential = (squared_deviations[is_untested].sum(axis=0) > limits).any()
        return np.flatnonzero(is_untested & is_influential)

    def has_unsampled_patch(self, inputs: np.ndarray) -> bool:
        """Return whether a patch that holds part of the posterior holds none of these draws."""
        assert self.candidates is not None
        patch_indices = self._assign_patches(self.candidates.inputs[~self.candidates.is_tail])
        fractions = np.bincount(patch_indices) / len(patch_indices)
        required_indices = np.flatnonzero(fractions >= MIN_REQUIRED_MASS_FRACTION)
        return not np.isin(required_indices, self._assign_patches(inputs)).all()

    def _assign_patches(self, inputs: np.ndarray) -> np.ndarray:
        """Return the index of the patch that is nearest to each point, over all sites."""
        return self.fit.compute_patch_distances(inputs).sum(axis=0).argmin(axis=0)

    def test_draws(self, candidates: Candidates) -> bool:
        """Test the fit of `learn_runs` at `candidates`, and return whether any run was made."""
        self.fit = self.learn_runs()
        return self._test_surrogate(candidates, ceil(self._required_count / 2))

    def _test_surrogate(self, candidates: Candidates, run_count: int) -> bool:
        """Run some of the `candidates`, record the errors, and return whether any run was made."""
        runs = self._runs
        self.candidates = candidates
        indices = select_runs(self.fit, candidates, runs.round_to_batches(run_count), self._rng)
        outputs = runs.add_runs(candidates.inputs[indices[: runs.remaining_count]])
        if not len(outputs):
            return False
        indices = indices[: len(outputs)]
        self.history.append(
            HeldOutBatch.from_runs(self.fit, candidates, indices, outputs, runs.used_call_count)
        )
        self._report_error(self.validation.error)
        return True

    def _move_patches(self, candidates: Candidates) -> None:
        """Fit all runs, with each patch around the tail candidates that are nearest to it."""
        tail_inputs = candidates.inputs[candidates.is_tail]
        patch_indices = self._assign_patches(tail_inputs)
        min_draw_count = _MIN_DRAW_COUNT_PER_INPUT * self._runs.layout.site_dimension
        for index in range(len(self._patch_draws)):
            draws = tail_inputs[patch_indices == index]
            if len(np.unique(draws, axis=0)) >= min(min_draw_count, _SUFFICIENT_DRAW_COUNT):
                self._patch_draws[index] = draws
        indices = self._rng.choice(np.flatnonzero(~candidates.is_tail), _WEIGHT_POINT_COUNT)
        outputs = self.fit.surrogate.predict_outputs(candidates.inputs[indices], -np.inf)
        self._output_weights = candidates.density.compute_output_weights(
            candidates.points[indices], outputs
        )
        self.fit = self._fit_surrogate()

    def _fit_surrogate(self) -> SurrogateFit:
        runs = self._runs
        fit = SurrogateFit.from_runs(
            runs.layout, runs.inputs, runs.outputs, self._patch_draws, self._output_weights
        )
        return self._exclude_unlearned_runs(fit)


def _draw_inputs_near_mode(
    density: SplitDensity, mode: Mode, rng: np.random.Generator
) -> np.ndarray:
    """Return inputs from the tempered Laplace approximation, which is normal in the inputs."""
    target = density.target
    shared = slice(target.shared_dimension)
    offsets = _INITIAL_UNIT_SD * rng.standard_normal((CANDIDATE_COUNT, target.dimension))
    normals = rng.standard_normal((CANDIDATE_COUNT, target.shared_dimension))
    offsets[:, shared] = normals @ mode.laplace.covariance_factor.T
    offsets /= np.sqrt(TAIL_INVERSE_TEMPERATURE)
    center = target.layout.pad_points(mode.laplace.point[None])
    center_inputs = density.compute_inputs(center)
    changes = density.compute_inputs(center + _LINEARIZATION_FACTOR * offsets) - center_inputs
    return center_inputs + changes / _LINEARIZATION_FACTOR
