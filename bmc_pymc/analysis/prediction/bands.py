"""Posterior means and credible bands at the fitted rows, for plots and reports."""

import warnings
from dataclasses import dataclass

import numpy as np
import xarray as xr

from bmc_pymc.analysis.draws import add_fitted_unit_values, select_draws
from bmc_pymc.analysis.prediction.model_error import ModelError, has_model_error
from bmc_pymc.analysis.prediction.posterior_error import draw_model_error
from bmc_pymc.backend.batched import iterate_chunks
from bmc_pymc.declarations.censoring import ReadingBounds
from bmc_pymc.inference.surrogate.result import get_surrogate_model
from bmc_pymc.likelihood.normal_scores import ProbabilityIntervals
from bmc_pymc.likelihood.protocol import ObservationModel, ParameterArrays, select_elements
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.latent_values import draw_new_values
from bmc_pymc.model.problem import Problem

BAND_PROBABILITY = 0.9
# The maximum number of rows at which bands are computed. A figure cannot resolve more points.
_MAX_ROW_COUNT = 4_000
# The sample size for a band, at which its edges have a Monte Carlo error below 0.1 sd.
_SAMPLE_COUNT = 1_000
# The limit on posterior draws times rows, which bounds the cost on large tables.
_MAX_VALUE_COUNT = 20_000_000
# The minimum number of posterior draws for a simulator that is not expensive.
_MIN_TRACED_DRAW_COUNT = 100
# The number of posterior draws for an expensive simulator, such as a black box.
_EXPENSIVE_DRAW_COUNT = 60


@dataclass(frozen=True)
class Bands:
    """Summaries of a fit at the rows `row_indices`. They include any discrepancy.

    Attributes
    ----------
    center
        The posterior mean of the noise-free output, taken on the noise scale. If that output is
        not a typical reading, it is the mean reading, and `mean_interval` is NaN.
    standardized_residuals
        Each reading minus that output, in standard deviations. If the noise is not Gaussian or
        a reading is censored, its quantile residual under the predictive distribution.
    mean_interval, reading_interval
        The (lower, upper) limits of the output and of a new reading, at `BAND_PROBABILITY`.
    discrepancy
        The (lower, mean, upper) of the discrepancy on the noise scale, or None if there is none.
    """

    row_indices: np.ndarray
    center: np.ndarray
    standardized_residuals: np.ndarray
    mean_interval: np.ndarray
    reading_interval: np.ndarray
    discrepancy: np.ndarray | None


def compute_bands(
    model: CalibrationModel, idata: xr.DataTree, rows: np.ndarray | None = None
) -> Bands:
    """Return the bands at the indices `rows` (default: all), or at a random subset if many.

    Experiments keep their fitted values, and values that vary by row are drawn from the population.
    All rows use the same random numbers, so that the bands are smooth.
    """
    model = get_surrogate_model(model, idata)
    problem = model.problem
    rng = np.random.default_rng(0)
    row_count = len(problem.table)
    varies_by_row = problem.simulator.call_plan.is_per_row
    rows = np.sort(rng.permutation(row_count if rows is None else rows)[:_MAX_ROW_COUNT])
    draws = select_draws(model, idata, _choose_draw_count(problem))
    values = draws.values
    if not varies_by_row or has_model_error(problem):
        values = add_fitted_unit_values(model, draws, rng)
    error = draw_model_error(model, values, rng)
    if varies_by_row:
        new_values = draw_new_values(problem, draws.values, len(draws), 1, rng)
        values = draws.values | {
            name: np.broadcast_to(array, (len(draws), row_count))
            for name, array in new_values.items()
        }
    output, params = _compute_row_parameters(problem, values, error, len(draws), rows)

    levels = 0.5 + BAND_PROBABILITY * np.array([-0.5, 0.5])
    discrepancy_band = None
    if error.delta is not None:
        delta = error.delta[:, rows]
        output += delta
        lower, upper = np.quantile(delta, levels, axis=0)
        discrepancy_band = np.array([lower, delta.mean(axis=0), upper])
    draw_indices = np.arange(_SAMPLE_COUNT) % len(draws)
    stratified_levels = rng.permutation((np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT)
    observation_model = problem.observation_model.select_rows(rows)
    readings = observation_model.draw_at_levels(
        stratified_levels[:, None], output[draw_indices], select_elements(params, draw_indices), rng
    )
    residuals = _standardize_residuals(
        observation_model, problem.observation_bounds[rows], output, params, varies_by_row, rng
    )
    # An infinite end of an interval, or a row without a finite output, gets NaN and is not drawn.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        center = np.nanmean(np.where(np.isfinite(output), output, np.nan), axis=0)
        mean_interval = np.nanquantile(output, levels, axis=0)
        reading_interval = np.nanquantile(readings, levels, axis=0)
        if not _is_typical_reading(observation_model, center, select_elements(params, 0)):
            center = np.nanmean(readings, axis=0)
            mean_interval = np.full_like(mean_interval, np.nan)
    return Bands(
        row_indices=rows,
        center=problem.to_reading_scale(center),
        standardized_residuals=residuals,
        mean_interval=problem.to_reading_scale(mean_interval),
        reading_interval=problem.to_reading_scale(reading_interval),
        discrepancy=discrepancy_band,
    )


def _is_typical_reading(
    observation_model: ObservationModel, output: np.ndarray, params: ParameterArrays
) -> bool:
    """Return whether the output can share an axis with the readings. A logit, say, cannot."""
    if observation_model.get_gaussian_form() is not None:
        return True
    variance = observation_model.estimate_variance(output, params)
    return not np.isnan(variance[np.isfinite(output)]).any()


def _standardize_residuals(
    observation_model: ObservationModel,
    bounds: ReadingBounds,
    output: np.ndarray,
    params: ParameterArrays,
    varies_by_row: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return `Bands.standardized_residuals`. `output` and `params` are over (draw, row)."""
    gaussian_noise = observation_model.get_gaussian_form()
    if gaussian_noise is not None and not bounds.is_censored.any():
        _, noise_variance = gaussian_noise.compute_moments(output, params)
        variance = np.nanmean(noise_variance, axis=0)
        if varies_by_row:
            variance += np.nanvar(output, axis=0)
        return (bounds.lower - np.nanmean(output, axis=0)) / np.sqrt(variance)
    intervals = ProbabilityIntervals.from_model(observation_model, bounds, output, params)
    return intervals.average_over_draws().draw_scores(rng)


def _choose_draw_count(problem: Problem) -> int:
    if problem.simulator.capabilities.is_expensive:
        return _EXPENSIVE_DRAW_COUNT
    max_count_in_budget = _MAX_VALUE_COUNT // len(problem.table)
    return int(np.clip(max_count_in_budget, _MIN_TRACED_DRAW_COUNT, _SAMPLE_COUNT))


def _compute_row_parameters(
    problem: Problem,
    values: dict[str, np.ndarray],
    error: ModelError,
    draw_count: int,
    rows: np.ndarray,
) -> tuple[np.ndarray, ParameterArrays]:
    """Return eta and the noise parameters over (draw, row). A failed eta becomes NaN."""
    eta = np.empty((draw_count, len(rows)))
    params = {term.name: np.empty(eta.shape) for term in problem.noise.terms}
    for chunk in iterate_chunks(draw_count, len(problem.table)):
        chunk_values = {name: array[chunk] for name, array in values.items()}
        chunk_eta, chunk_params = problem.compute_noise_parameters(chunk_values)
        if error.emulator is not None:
            emulator_error = error.compute_emulator_error(problem, chunk_values, chunk)
            chunk_eta = chunk_eta + problem.compute_scale_slope(chunk_eta) * emulator_error
        eta[chunk] = chunk_eta[:, rows]
        for name, array in params.items():
            array[chunk] = chunk_params[name][:, rows]
    eta[problem.find_failed_outputs(eta)] = np.nan
    return eta, params
