"""Cross-validate Gaussian processes and neural networks, and fit the better family to all runs.

Both families use the same folds. They predict scores, which are the coefficients of the outputs'
principal components.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bmc_pymc.emulation.folds import Folds, find_sparse_runs
from bmc_pymc.emulation.networks import Network, compute_whitening
from bmc_pymc.emulation.parts import Part, compute_warp_features, evaluate_parts
from bmc_pymc.emulation.processes import MAX_EXACT_RUN_COUNT, Process, group_scores

# The names of the families, as stored in emulator files.
PROCESSES = "Gaussian processes"
NETWORKS = "neural networks"
# The largest run count for which a Gaussian process's posterior variance is used, unless the runs
# are clustered. That variance costs the square of the run count at every gradient.
_MAX_RUN_COUNT_WITH_VARIANCE = 300
# The largest run count for which the hyperparameters are tuned again in each fold. With few runs,
# hyperparameters tuned on the held-out runs would bias the held-out error downward.
_MAX_RUN_COUNT_FOR_RETUNING = 150
# The minimum number of runs for which networks are tried.
_MIN_RUN_COUNT_FOR_NETWORKS = 100
# The smallest error that networks attain, in sds of the outputs. They are tried only if the error
# of the Gaussian processes is larger.
_MIN_NETWORK_ERROR = 0.004
# The candidate weight decays. One pilot network is trained with each.
_WEIGHT_DECAYS = (0.01, 0.1)
# Networks are abandoned if the better pilot's error is over this multiple of the Gaussian
# processes' error. An ensemble would not recover a larger deficit.
_MAX_PILOT_ERROR_RATIO = 1.4
# The number of L-BFGS iterations that train a network on one fold.
_TRAINING_ITERATION_COUNT = 1_000
# The number of further L-BFGS iterations on all the runs.
_FINAL_ITERATION_COUNT = 500
# The maximum number of folds on which networks are trained. Each fold adds two networks to the
# ensemble, and so adds to the cost of every gradient.
_MAX_NETWORK_FOLD_COUNT = 5
# Designs with at most this many runs are fitted in one thread. NumPy releases the GIL for long
# enough only on the arrays of larger designs.
_MAX_SERIAL_RUN_COUNT = 300
_MAX_THREAD_COUNT = 8
# The maximum number of folds whose fits are used to estimate the error's length scales.
_MAX_PROBED_FIT_COUNT = 5
# The number of probes: random points at which finite differences of the folds' fits are taken.
_PROBE_COUNT = 200
# The finite-difference step, as a fraction of an input's range. It is small compared with the
# error's length scales.
_PROBE_STEP = 0.02
# A probe lies this fraction of the way from one run to another.
_PROBE_OFFSET = 0.2
# The bounds of the error's length scales, as fractions of an input's range. Beyond them, the error
# is in effect uncorrelated or constant.
_LENGTH_SCALE_BOUNDS = (1e-3, 10)


@dataclass(frozen=True)
class ValidatedFit:
    """A fit to all the runs, with its cross-validation results.

    Attributes
    ----------
    family, parts
        The name of the model family, and its fit to all the runs.
    held_out_indices
        The held-out runs, concatenated over the folds.
    predicted_scores, log_variance
        The predictions at those runs, by the fits that excluded them.
    fold_parts
        The fit of each fold.
    excess_variance
        The part of the held-out mean squared error that the larger, final ensemble averages out.
    """

    family: str
    parts: list[Part]
    held_out_indices: np.ndarray
    predicted_scores: np.ndarray
    log_variance: np.ndarray
    fold_parts: list[list[Part]]
    excess_variance: float = 0.0


def _compute_rms_norm(residuals: np.ndarray) -> float:
    """Return the root mean square over runs of the norm of `residuals`, over (run, score)."""
    return float(np.sqrt((residuals**2).sum(axis=1).mean()))


class ModelSelector:
    """Selects and fits a model of `scores` as a function of `scaled_runs`.

    The runs must be in random order. `tolerance` is a negligible error, in sds of the outputs.
    `report_progress` is called after each fit.
    """

    def __init__(
        self,
        scaled_runs: np.ndarray,
        scores: np.ndarray,
        is_curve: bool,
        tolerance: float,
        rng: np.random.Generator,
        report_progress: Callable[[], Any],
    ) -> None:
        self._scaled_runs = scaled_runs
        self._scores = scores
        self._is_curve = is_curve
        self._tolerance = tolerance
        self._rng = rng
        self._report_progress = report_progress
        self._features = compute_warp_features(scaled_runs)
        self._run_count, self._input_count = scaled_runs.shape
        self.folds = Folds.from_runs(scaled_runs)
        has_factors = self.folds.input_schemes.any()
        self.sparse_mask = None if has_factors else find_sparse_runs(scaled_runs)
        # The posterior variance shows where runs are sparse, but is uninformative on a grid.
        max_run_count = (
            _MAX_RUN_COUNT_WITH_VARIANCE if self.sparse_mask is None else MAX_EXACT_RUN_COUNT
        )
        self._includes_variance = not has_factors and self._run_count <= max_run_count

    def fit_best_family(self) -> ValidatedFit:
        """Return the family with the smaller held-out error."""
        processes = self._fit_processes()
        is_accurate = self._compute_error(processes) < max(_MIN_NETWORK_ERROR, self._tolerance)
        if is_accurate or self._run_count < _MIN_RUN_COUNT_FOR_NETWORKS:
            return processes
        networks = self._fit_networks(processes)
        if networks is None:
            return processes
        process_variance = self._compute_error(processes, len(networks.held_out_indices)) ** 2
        network_variance = self._compute_error(networks) ** 2 - networks.excess_variance
        return networks if network_variance < process_variance else processes

    def _compute_residuals(self, fit: ValidatedFit) -> np.ndarray:
        return fit.predicted_scores - self._scores[fit.held_out_indices]

    def _compute_error(self, fit: ValidatedFit, run_count: int | None = None) -> float:
        """Return the RMS error over the first `run_count` held-out runs, or over all of them."""
        return _compute_rms_norm(self._compute_residuals(fit)[:run_count])

    def _map_in_threads(self, function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
        """Return the results of `map(function, *arguments)`, and report progress after each."""
        thread_count = 1
        if self._run_count > _MAX_SERIAL_RUN_COUNT:
            thread_count = min(_MAX_THREAD_COUNT, os.process_cpu_count() or 1)
        results = []
        executor = ThreadPoolExecutor(thread_count)
        try:
            for result in executor.map(function, *arguments):
                results.append(result)
                self._report_progress()
        finally:
            executor.shutdown(cancel_futures=True)
        return results

    def _predict_runs(self, parts: list[Part], mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return evaluate_parts(parts, self._scaled_runs[mask], self._scores.shape[1])

    def _validate_fit(
        self,
        family: str,
        parts: list[Part],
        fold_parts: list[list[Part]],
        excess_variance: float = 0.0,
    ) -> ValidatedFit:
        """Predict each fold's held-out runs with that fold's fit."""
        masks = self.folds.masks[: len(fold_parts)]
        predictions = list(map(self._predict_runs, fold_parts, masks, strict=True))
        return ValidatedFit(
            family=family,
            parts=parts,
            held_out_indices=np.concatenate([np.flatnonzero(mask) for mask in masks]),
            predicted_scores=np.concatenate([scores for scores, _ in predictions]),
            log_variance=np.concatenate([log_variance for _, log_variance in predictions]),
            fold_parts=fold_parts,
            excess_variance=excess_variance,
        )

    def _fit_processes(self) -> ValidatedFit:
        """Fit one Gaussian process to each group of scores."""
        select_process = partial(
            Process.select_best, self._features, self._scores, level_counts=self.folds.level_counts
        )
        processes = self._map_in_threads(select_process, group_scores(self._scores.shape[1]))

        def fit_subset(is_training: np.ndarray) -> list[Part]:
            features = self._features[:, is_training]
            scores = self._scores[is_training]
            tuned = processes
            if self._run_count <= _MAX_RUN_COUNT_FOR_RETUNING and not is_training.all():
                tuned = [process.retune_parameters(features, scores) for process in processes]
            return [
                process.build_part(features, scores, self._includes_variance, self._tolerance)
                for process in tuned
            ]

        training_masks = [np.ones(self._run_count, bool), *(~mask for mask in self.folds.masks)]
        parts, *fold_parts = self._map_in_threads(fit_subset, training_masks)
        return self._validate_fit(PROCESSES, parts, fold_parts)

    def _train_network(
        self,
        network: Network,
        is_held_out: np.ndarray,
        weight_decay: float,
        iteration_count: int | None = None,
    ) -> Network:
        return network.fit_scores(
            self._features[:, ~is_held_out],
            self._scores[~is_held_out],
            weight_decay,
            iteration_count or _TRAINING_ITERATION_COUNT,
        )

    def _fit_networks(self, baseline: ValidatedFit) -> ValidatedFit | None:
        """Train two networks on each fold, then train them all on every run and average them.

        Return None if the pilot networks are far less accurate than `baseline`.
        """
        masks = self.folds.masks[: max(_MAX_NETWORK_FOLD_COUNT, len(set(self.folds.fold_schemes)))]
        whitening = compute_whitening(self._compute_residuals(baseline), self._is_curve)
        untrained = [
            Network.initialize_randomly(self._run_count, self._input_count, whitening, self._rng)
            for _ in range(2 * len(masks))
        ]
        pilot_mask = masks[0]
        pilots = self._map_in_threads(
            self._train_network, untrained[:2], [pilot_mask] * 2, _WEIGHT_DECAYS
        )
        pilot_errors = []
        for pilot in pilots:
            predicted = self._predict_runs([pilot.build_part(1)], pilot_mask)[0]
            pilot_errors.append(_compute_rms_norm(predicted - self._scores[pilot_mask]))
        baseline_error = self._compute_error(baseline, pilot_mask.sum())
        if min(pilot_errors) > _MAX_PILOT_ERROR_RATIO * baseline_error:
            return None

        best_index = int(np.argmin(pilot_errors))
        train = partial(self._train_network, weight_decay=_WEIGHT_DECAYS[best_index])
        member_masks = [mask for mask in masks for _ in range(2)]
        remaining = [untrained[1 - best_index], *untrained[2:]]
        members = [pilots[best_index], *self._map_in_threads(train, remaining, member_masks[1:])]
        pairs = list(zip(members[::2], members[1::2], strict=True))
        differences = [
            self._predict_runs([first.build_part(1), second.build_part(-1)], mask)[0]
            for (first, second), mask in zip(pairs, masks, strict=True)
        ]
        # Initialization adds this variance to one network, and 1/n of it to an average of n.
        member_variance = (np.concatenate(differences) ** 2).sum(axis=1).mean() / 2
        excess_variance = member_variance * (1 / 2 - 1 / len(members))

        train_on_all_runs = partial(
            train,
            is_held_out=np.zeros(self._run_count, bool),
            iteration_count=_FINAL_ITERATION_COUNT,
        )
        ensemble = self._map_in_threads(train_on_all_runs, members)
        parts = [network.build_part(1 / len(ensemble)) for network in ensemble]
        fold_parts = [[network.build_part(0.5) for network in pair] for pair in pairs]
        return self._validate_fit(NETWORKS, parts, fold_parts, excess_variance)

    def estimate_error_length_scales(self, fit: ValidatedFit) -> np.ndarray:
        """Return the error's correlation length along each input, as a fraction of its range.

        The deviations of the folds' fits from their mean serve as samples of the error. The
        length scale is their RMS value divided by their RMS derivative.
        """

        def compute_deviations(scaled_points: np.ndarray) -> np.ndarray:
            scores = [
                evaluate_parts(parts, scaled_points, self._scores.shape[1])[0]
                for parts in fit.fold_parts[:_MAX_PROBED_FIT_COUNT]
            ]
            return scores - np.mean(scores, axis=0)

        # Each probe lies between two random runs, so it is inside the design but not at a run.
        near_runs, far_runs = self._scaled_runs[
            self._rng.integers(self._run_count, size=(2, _PROBE_COUNT))
        ]
        probes = (1 - _PROBE_OFFSET) * near_runs + _PROBE_OFFSET * far_runs
        deviations = compute_deviations(probes)
        inward = np.where(probes < 0.5, 1, -1)
        squared_changes = np.array(
            [
                ((compute_deviations(probes + inward * step) - deviations) ** 2).sum()
                for step in _PROBE_STEP * np.eye(self._input_count)
            ]
        )
        ratios = ((deviations**2).sum() + 1e-300) / (squared_changes + 1e-300)
        return (_PROBE_STEP * np.sqrt(ratios)).clip(*_LENGTH_SCALE_BOUNDS)
