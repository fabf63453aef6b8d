"""The errors of a surrogate at runs that it had not learned from, and whether they confirm it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bmc_pymc.inference.surrogate.acquisition import (
    MAX_UNCLASSIFIED_FRACTION,
    compute_unclassified_fraction,
)
from bmc_pymc.inference.surrogate.candidates import Candidates
from bmc_pymc.inference.surrogate.density import SplitDensity
from bmc_pymc.inference.surrogate.fitting import SurrogateFit
from bmc_pymc.inference.surrogate.predictor import Surrogate

# The largest rms error of the log likelihood that confirms a surrogate. An error of this size moves
# a posterior mean by at most as many sds, and by less once the runs have been learned from.
MAX_ERROR = 0.2
# An error of the log likelihood above this shows that the surrogate can put mass where none exists.
_GROSS_ERROR = 100.0
# The factor on the number of required runs after such an error, because few runs can miss a region.
_GROSS_ERROR_RUN_FACTOR = 2
# The error that is allowed at a run in the tails, as a multiple of `MAX_ERROR`.
_TAIL_ERROR_FACTOR = 1.5
# The increase of that multiple for each 1 by which the run's log density is below a typical draw's.
_TAIL_ERROR_FACTOR_PER_DROP = 1 / 3
# The error that is recorded where the surrogate gives a finite density and the simulator does not.
_MAX_RECORDED_ERROR = 1e6
# A log density matters down to this far below a typical draw's, and is negligible at twice as far.
_PLAUSIBLE_DROP = 8.0
# An error in the outputs is left out of the posterior if it can add at most this fraction to a
# parameter's variance.
_MIN_ERROR_VARIANCE = 0.01
# The maximum number of error terms in the posterior. Each is a further unknown for the sampler.
_MAX_ERROR_TERM_COUNT = 8
# The fraction of an error along which the curvature of the log density is measured.
_CURVATURE_STEP = 1e-4


@dataclass(frozen=True)
class ImplausibleRun:
    """A run at a candidate whose true density is negligible.

    A smooth surrogate may be unable to learn such a run, as at a pole or a jump of the simulator.
    """

    density: SplitDensity
    point: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray
    min_plausible_logp: float

    def is_unlearned(self, surrogate: Surrogate) -> bool:
        """Return whether `surrogate` still gives the run's point a density that matters."""
        outputs = surrogate.predict_outputs(self.inputs[None], -np.inf)
        return self.density.compute_logp(self.point[None], outputs)[0] > self.min_plausible_logp


@dataclass(frozen=True)
class HeldOutBatch:
    """A surrogate's errors at the successful runs of one batch.

    Attributes
    ----------
    call_count
        The number of calls up to the end of the batch.
    bulk_errors
        The true minus the predicted log likelihood, at draws of the posterior.
    tail_errors
        The same in the tails, divided by the factor that is allowed there.
    output_errors
        The true minus the predicted outputs at the draws of the posterior, over (run, output).
    has_unexpected_failure
        Whether a draw of the posterior failed where the classifier was certain of success.
    implausible_runs
        The runs whose true density is negligible, and far below the predicted one.
    unclassified_fraction
        A result of `compute_unclassified_fraction`.
    """

    call_count: int
    bulk_errors: np.ndarray
    tail_errors: np.ndarray
    output_errors: np.ndarray
    has_unexpected_failure: bool
    unclassified_fraction: float
    implausible_runs: Sequence[ImplausibleRun] = ()

    @classmethod
    def from_runs(
        cls,
        fit: SurrogateFit,
        candidates: Candidates,
        indices: np.ndarray,
        outputs: np.ndarray,
        call_count: int,
    ) -> Self:
        """Compare `fit` with the `outputs` of the runs at the candidates with these `indices`."""
        density = candidates.density
        predicted_outputs = fit.surrogate.predict_outputs(candidates.inputs, -np.inf)
        predicted_logp = density.compute_logp(candidates.points, predicted_outputs)
        typical_logp = np.median(predicted_logp[~candidates.is_tail])
        logp = density.compute_logp(candidates.points[indices], outputs)
        with np.errstate(invalid="ignore"):
            errors = np.nan_to_num(logp - predicted_logp[indices])
        errors = errors.clip(-_MAX_RECORDED_ERROR, _MAX_RECORDED_ERROR)
        drops = np.maximum(typical_logp - np.maximum(logp, predicted_logp[indices]), 0)
        # However far the density is overstated, no more than all of a tail's mass is false.
        bounded_errors = np.maximum(errors, np.expm1(np.minimum(errors, 0)))
        tail_errors = bounded_errors / (_TAIL_ERROR_FACTOR + _TAIL_ERROR_FACTOR_PER_DROP * drops)
        has_succeeded = np.isfinite(outputs).all(axis=1)
        is_tail = candidates.is_tail[indices]
        expects_success = fit.surrogate.compute_margins(candidates.inputs[indices]) >= 1
        min_plausible_logp = np.minimum(typical_logp, predicted_logp[indices]) - _PLAUSIBLE_DROP
        is_implausible = has_succeeded & (logp < min_plausible_logp - _PLAUSIBLE_DROP)
        implausible_runs = [
            ImplausibleRun(
                density,
                candidates.points[indices[i]],
                candidates.inputs[indices[i]],
                outputs[i],
                typical_logp - _PLAUSIBLE_DROP,
            )
            for i in np.flatnonzero(is_implausible)
        ]
        # Where the classifier is uncertain, such a run locates its boundary, as a failure does.
        has_succeeded &= expects_success | ~is_implausible
        return cls(
            call_count,
            errors[has_succeeded & ~is_tail],
            tail_errors[has_succeeded & is_tail],
            (outputs - predicted_outputs[indices])[has_succeeded & ~is_tail],
            bool((~has_succeeded & expects_success & ~is_tail).any()),
            compute_unclassified_fraction(fit, candidates),
            implausible_runs,
        )

    @property
    def run_count(self) -> int:
        return len(self.bulk_errors) + len(self.tail_errors)


@dataclass(frozen=True)
class Validation:
    """The latest `batches`, which have to hold `required_count` runs to confirm a surrogate."""

    batches: Sequence[HeldOutBatch]
    required_count: int

    @classmethod
    def from_history(cls, history: Sequence[HeldOutBatch], required_count: int) -> Self:
        if any((np.abs(batch.bulk_errors) > _GROSS_ERROR).any() for batch in history):
            required_count *= _GROSS_ERROR_RUN_FACTOR
        cumulative_counts = np.cumsum([batch.run_count for batch in reversed(history)])
        batch_count = int(np.searchsorted(cumulative_counts, required_count)) + 1
        return cls(history[-batch_count:], required_count)

    @property
    def error(self) -> float:
        """The rms error of the log likelihood at the posterior, or inf if it is unmeasured."""
        return compute_rms([error for batch in self.batches for error in batch.bulk_errors])

    def diagnose_errors(self) -> str:
        """Return why the runs do not confirm the surrogate, or "" if they do."""
        run_count = sum(batch.run_count for batch in self.batches)
        tail_error = compute_rms([error for batch in self.batches for error in batch.tail_errors])
        if MAX_ERROR < self.error < np.inf:
            return (
                f"the surrogate's error in the log likelihood is {self.error:.2g}, "
                f"above the limit of {MAX_ERROR}"
            )
        if run_count < self.required_count or self.error == np.inf:
            return f"{run_count} runs have tested the surrogate, and {self.required_count} must"
        if (fraction := self.batches[-1].unclassified_fraction) > MAX_UNCLASSIFIED_FRACTION:
            return f"it is unknown whether the simulator fails in {fraction:.0%} of the posterior"
        if any(batch.has_unexpected_failure for batch in self.batches):
            return "the simulator failed at a draw of the posterior that was expected to succeed"
        if tail_error > MAX_ERROR:
            return (
                f"the surrogate's error in the posterior's tails is {tail_error / MAX_ERROR:.2g} "
                "times its limit"
            )
        return ""

    def compute_error_loadings(self, fit: SurrogateFit, candidates: Candidates) -> np.ndarray:
        """Return the loadings over (term, output) of standard normals that have the errors' size.

        They are the principal components of the errors in the outputs, in the metric of the
        likelihood at the most central candidate.
        """
        no_errors = np.empty((0, fit.layout.output_count))
        errors = np.vstack([no_errors, *(batch.output_errors for batch in self.batches)])
        errors /= np.sqrt(max(1, len(errors)))
        index = fit.compute_patch_distances(candidates.inputs).sum(axis=0).min(axis=0).argmin()
        outputs = fit.surrogate.predict_outputs(candidates.inputs[[index]], -np.inf)
        outputs = np.vstack([outputs, outputs + _CURVATURE_STEP * errors])
        points = np.tile(candidates.points[index], (len(outputs), 1))
        _, slopes = candidates.density.compute_gradients(points, outputs)
        gram = np.nan_to_num((slopes[0] - slopes[1:]) @ errors.T / _CURVATURE_STEP)
        variances, components = np.linalg.eigh((gram + gram.T) / 2)
        return (components[:, variances > _MIN_ERROR_VARIANCE].T @ errors)[-_MAX_ERROR_TERM_COUNT:]


def compute_rms(errors: Sequence[float] | np.ndarray) -> float:
    """Return the root mean square of `errors`, or inf if there are none."""
    return float(np.sqrt(np.mean(np.square(errors)))) if len(errors) else np.inf
