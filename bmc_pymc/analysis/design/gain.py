"""The choice of estimator, and of its effort, for one candidate's information gain."""

from dataclasses import dataclass, replace

import numpy as np

from bmc_pymc.analysis.design.candidate import Candidate
from bmc_pymc.analysis.design.contrastive import GainEstimate, estimate_by_reweighting
from bmc_pymc.analysis.design.errors import VARIANCE, GaussianErrors, Outputs
from bmc_pymc.analysis.design.latent_likelihood import LatentLikelihood, count_pilot_runs
from bmc_pymc.analysis.design.likelihood import CandidateLikelihood, ExactLikelihood
from bmc_pymc.analysis.design.smoothing import estimate_by_smoothing, regress_quantity

# The number of posterior draws in each group of the first, or pilot, estimate (`contrastive.py`).
# It is the smallest group whose halves still show the trend of the bias.
_PILOT_GROUP_SIZE = 16
# The number of a group's draws that should keep a large weight given a reading, after the pilot
# estimate. The fraction that does so is about exp(-gain).
_MIN_EFFECTIVE_GROUP_SIZE = 48
# A group is limited to the size at which the budget still allows this many simulated readings.
_MIN_READING_COUNT = 100
# A bias is negligible if it is below this fraction of the sampling error.
_MAX_BIAS_TO_SAMPLING_ERROR = 0.5
# A bias is also negligible if it is below this fraction of the gain.
_MAX_RELATIVE_BIAS = 0.01
# Smoothing has a bias of its own, so it is skipped if the bias of reweighting is at most this
# multiple of the sampling error.
_MAX_UNSMOOTHED_BIAS = 1.5
# The budget of one pass (one estimate by reweighting or smoothing) for each posterior draw, summed
# over the candidates. A value is one row of a simulator run, or of a pair of a reading and a draw.
_TOTAL_VALUES_PER_DRAW = 10_000
# The lower limit of one candidate's part of that budget. With 4,000 draws, it takes about 30 ms.
_MIN_VALUES_PER_DRAW = 200
# The upper limit of one candidate's part of that budget.
_MAX_VALUES_PER_DRAW = 4_000
# The overhead of a pair or a run, as a number of rows.
_OVERHEAD_ROW_COUNT = 6
# A candidate with many rows still gets this many pairs or runs for each draw.
_MIN_RUNS_PER_DRAW = 12
# The runs of an expensive simulator in one pass, for each posterior draw. With 1,000 draws, they
# give about 100 simulated readings.
_EXPENSIVE_RUNS_PER_DRAW = 20
# The passes of an expensive simulator: two of reweighting, and one of smoothing.
_EXPENSIVE_PASS_COUNT = 3
# The factor by which the importance sample of the latent values grows if it is too inaccurate.
_SAMPLE_GROWTH_FACTOR = 4
# The size at which that importance sample stops growing.
_MAX_SAMPLE_COUNT = 128
# The error of replacing other noise by Gaussian noise with the same Fisher information, as a
# fraction of the gain. For one reading with Student-t noise and nu=3, it is 0.15 nats.
_GAUSSIAN_APPROXIMATION_ERROR = 0.05


def count_max_runs(draw_count: int, dimension: int) -> int:
    """Return the most runs of an expensive simulator for a candidate with `dimension` latents."""
    if not dimension:
        return draw_count
    runs_per_draw = dimension + 2 + _EXPENSIVE_PASS_COUNT * _EXPENSIVE_RUNS_PER_DRAW
    return draw_count * runs_per_draw + count_pilot_runs(dimension)


def _is_negligible(bias: float, estimate: GainEstimate) -> bool:
    limit = _MAX_BIAS_TO_SAMPLING_ERROR * estimate.sampling_error
    return bias <= max(limit, _MAX_RELATIVE_BIAS * estimate.gain)


def _is_larger_group_useful(
    candidate: Candidate, likelihood: CandidateLikelihood, group_size: int, pilot: GainEstimate
) -> bool:
    """Return whether `group_size` can reduce the error of `pilot`, despite its fewer readings."""
    pilot_count, count = (
        np.clip(likelihood.count_affordable_readings(size), 1, candidate.draw_count)
        for size in (_PILOT_GROUP_SIZE, group_size)
    )
    sampling_error = pilot.sampling_error * np.sqrt(pilot_count / count)
    return group_size > _PILOT_GROUP_SIZE and sampling_error < pilot.standard_error


@dataclass(frozen=True)
class GainEstimator:
    """Estimates each candidate's gain, with the same random numbers.

    `quantity` holds a value for each posterior draw, or is None.
    """

    draw_count: int
    effective_draw_count: float
    candidate_count: int
    is_expensive: bool
    quantity: np.ndarray | None
    seed: int

    def estimate_gain(self, candidate: Candidate) -> GainEstimate:
        """Reweight groups of draws, and fit a smooth density if their size limits the gain."""
        likelihood = self._build_likelihood(candidate)
        estimate = self._reweight_groups(candidate, likelihood, _PILOT_GROUP_SIZE)
        while (
            isinstance(likelihood, LatentLikelihood)
            and not self.is_expensive
            and likelihood.sample_count < _MAX_SAMPLE_COUNT
            and not _is_negligible(estimate.integration_error, estimate)
        ):
            # The budget grows by half as much as the sample, so the readings are only halved.
            likelihood = replace(
                likelihood,
                sample_count=_SAMPLE_GROWTH_FACTOR * likelihood.sample_count,
                max_run_count=_SAMPLE_GROWTH_FACTOR // 2 * likelihood.max_run_count,
            )
            estimate = self._reweight_groups(candidate, likelihood, _PILOT_GROUP_SIZE)
        if np.isnan(estimate.gain) or _is_negligible(estimate.saturation_error, estimate):
            return estimate

        group_size = self._select_group_size(candidate, likelihood, estimate.gain)
        if _is_larger_group_useful(candidate, likelihood, group_size, estimate):
            estimate = self._reweight_groups(candidate, likelihood, group_size)
            if _is_negligible(estimate.saturation_error, estimate):
                return estimate
        elif estimate.saturation_error <= _MAX_UNSMOOTHED_BIAS * estimate.sampling_error:
            return estimate
        smoothed = self._smooth_draws(candidate, likelihood, estimate.lower_bound)
        return min(smoothed, estimate, key=lambda item: item.standard_error)

    def _create_rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def _build_likelihood(self, candidate: Candidate) -> CandidateLikelihood:
        values_per_draw = np.clip(
            _TOTAL_VALUES_PER_DRAW / self.candidate_count,
            _MIN_VALUES_PER_DRAW,
            _MAX_VALUES_PER_DRAW,
        )
        runs_per_draw = values_per_draw / (candidate.row_count + _OVERHEAD_ROW_COUNT)
        budget = int(self.draw_count * max(runs_per_draw, _MIN_RUNS_PER_DRAW))
        if candidate.affine_mean is not None:
            return ExactLikelihood(candidate, 2 * budget)
        if self.is_expensive:
            budget = self.draw_count * _EXPENSIVE_RUNS_PER_DRAW
        return LatentLikelihood(candidate, budget).adapt_to_modes(self._create_rng())

    def _select_group_size(
        self, candidate: Candidate, likelihood: CandidateLikelihood, gain: float
    ) -> int:
        """Return a power of 2. A group larger than the effective sample would repeat draws."""
        limit = min(candidate.draw_count, self.effective_draw_count)
        limit = min(limit, 2 * _MIN_EFFECTIVE_GROUP_SIZE * np.exp(gain))
        size = _PILOT_GROUP_SIZE
        while (
            2 * size <= limit
            and likelihood.count_affordable_readings(2 * size) >= _MIN_READING_COUNT
        ):
            size *= 2
        return size

    def _reweight_groups(
        self, candidate: Candidate, likelihood: CandidateLikelihood, group_size: int
    ) -> GainEstimate:
        quantity = np.zeros(self.draw_count) if self.quantity is None else self.quantity
        return estimate_by_reweighting(
            likelihood,
            group_size,
            quantity[candidate.posterior_indices],
            self.effective_draw_count,
            self._create_rng(),
        )

    def _smooth_draws(
        self, candidate: Candidate, likelihood: CandidateLikelihood, lower_bound: float
    ) -> GainEstimate:
        rng = self._create_rng()
        is_gaussian = isinstance(candidate.errors, GaussianErrors)
        if not is_gaussian:
            assert isinstance(likelihood, ExactLikelihood | LatentLikelihood)
            candidate = _approximate_errors(candidate, rng)
            likelihood = replace(likelihood, candidate=candidate)
        estimate = estimate_by_smoothing(
            candidate, likelihood, lower_bound, self.effective_draw_count, rng
        )
        if not is_gaussian:
            error = estimate.saturation_error + _GAUSSIAN_APPROXIMATION_ERROR * estimate.gain
            estimate = replace(estimate, saturation_error=error)
        if self.quantity is None:
            return estimate
        share = regress_quantity(candidate, self.quantity[candidate.posterior_indices], rng)
        return replace(estimate, variance_reduction=share)


def _approximate_errors(candidate: Candidate, rng: np.random.Generator) -> Candidate:
    """Return the candidate with Gaussian noise that has the same Fisher information."""
    assert not isinstance(candidate.errors, GaussianErrors)
    variance = candidate.errors.estimate_equivalent_variance(candidate.sample, rng)
    # The random error of each estimate would be mistaken for information about its draw. A product
    # of one factor for each row and one for each draw averages that error out.
    logs = np.log(variance)
    variance = np.exp(logs.mean(axis=0) + logs.mean(axis=1, keepdims=True) - logs.mean())
    sample = Outputs(candidate.sample.mean, {VARIANCE: variance})
    return replace(candidate, errors=GaussianErrors(variance, None), sample=sample)
