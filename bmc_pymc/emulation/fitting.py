"""Fit an emulator's state: the dataset that defines it, and that `Emulator.save` writes.

A score is the coefficient of one principal component of the outputs. `folds` defines a design's
factors and their fold schemes, and `error_model` defines the stored `error_*` coefficients.
"""

import numpy as np
import xarray as xr
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from bmc_pymc.emulation.error_model import ErrorModel
from bmc_pymc.emulation.parts import pack_parts
from bmc_pymc.emulation.region import TrainingRegion
from bmc_pymc.emulation.selection import ModelSelector, ValidatedFit
from bmc_pymc.emulation.training import MIN_RUN_COUNT, TrainingData

FORMAT_VERSION = 1
# The maximum number of principal components. Each adds to the cost of every gradient.
_MAX_SCORE_COUNT = 64
# The fraction of the output variance that the principal components may omit. A large design omits
# more: its scores are expensive, and its error is no longer far smaller near each run.
_TRUNCATED_FRACTION = 1e-10
_LARGE_DESIGN_TRUNCATED_FRACTION = 1e-8
_LARGE_DESIGN_RUN_COUNT = 1_000
# The fraction of `tolerance` that truncation may use. The rest is for the regression error.
_TRUNCATION_TOLERANCE_FRACTION = 0.8
# The maximum number of runs in the SVD that gives the principal components, which bounds its cost.
_MAX_BASIS_RUN_COUNT = 5_000
# The limit on runs times output points of the held-out predictions that are stored for plots. It
# keeps the emulator's file small.
_MAX_STORED_VALUE_COUNT = 40_000
# The number of held-out runs that are stored even if they exceed `_MAX_STORED_VALUE_COUNT`.
_MIN_STORED_RUN_COUNT = 50
# The half-width of a 95% normal interval, in sds.
_Z_95 = 1.959964
# The final ensemble averages more networks than a fold's fit does, so its error variance is set
# below the held-out one, by at most this fraction.
_MAX_AVERAGED_FRACTION = 0.5
# The error floor of a small design is this quantile of the held-out runs' relative sds.
_ERROR_FLOOR_QUANTILE = 0.75


def _compute_basis(standardized: np.ndarray, tolerance: float) -> np.ndarray:
    """Return principal components over (score, point), scaled so the score variances sum to 1."""
    _, singular_values, directions = np.linalg.svd(
        standardized[:_MAX_BASIS_RUN_COUNT], full_matrices=False
    )
    tail_variances = (singular_values[::-1] ** 2).cumsum()[::-1]
    is_large = len(standardized) > _LARGE_DESIGN_RUN_COUNT
    truncated_fraction = _LARGE_DESIGN_TRUNCATED_FRACTION if is_large else _TRUNCATED_FRACTION
    is_required = tail_variances > max(truncated_fraction, tolerance**2) * tail_variances[0]
    score_count = np.clip(is_required.sum(), 1, _MAX_SCORE_COUNT)
    total_sd = np.sqrt((standardized**2).sum(axis=1).mean())
    return directions[:score_count] * (total_sd or 1.0)


def _select_representative_residuals(
    selector: ModelSelector, fit: ValidatedFit, residuals: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Select the held-out residuals that represent the error at a new point.

    A new point lies between the levels of every factor, so the variances of the fold schemes add.
    The residuals of the scheme with the largest variance are scaled up to that sum. Return their
    mask, the scaled residuals, and each scheme's fraction of the variance.
    """
    folds = selector.folds
    fold_count = len(fit.fold_parts)
    fold_sizes = [mask.sum() for mask in folds.masks[:fold_count]]
    schemes = folds.fold_schemes[:fold_count].repeat(fold_sizes)
    counts = np.bincount(schemes, minlength=folds.input_schemes.max() + 1)
    sums_of_squares = np.bincount(schemes, (residuals**2).sum(axis=1), len(counts))
    variances = sums_of_squares / counts.clip(1) + 1e-300
    fractions = variances / variances.sum()
    is_selected = schemes == variances.argmax()
    # Without a posterior variance, clustered runs would understate the error elsewhere.
    if selector.sparse_mask is not None and not np.ptp(fit.log_variance):
        is_sparse = selector.sparse_mask[fit.held_out_indices]
        if is_sparse.sum() >= MIN_RUN_COUNT:
            is_selected = is_sparse
    return is_selected, residuals[is_selected] / np.sqrt(fractions.max()), fractions


def fit_state(
    data: TrainingData,
    tolerance: float,
    random_seed: int | np.random.Generator | None,
    progressbar: bool,
) -> xr.Dataset:
    """Fit an emulator and its error model. The names in the result are the file format's."""
    rng = np.random.default_rng(random_seed)
    region = TrainingRegion.from_runs(data.inputs)
    if (distinct_count := len(np.unique(data.inputs, axis=0))) < MIN_RUN_COUNT:
        raise ValueError(
            f"an emulator needs {MIN_RUN_COUNT} runs with different inputs, "
            f"but has {distinct_count}"
        )
    order = rng.permutation(len(data.inputs))
    scaled_runs = region.scale_to_unit_cube(data.inputs[order])
    outputs = data.outputs[order]
    is_varying = np.ptp(outputs, axis=0) > 0
    output_mean = np.where(is_varying, outputs.mean(axis=0), outputs[0])
    output_sd = outputs.std(axis=0) * is_varying
    scale = is_varying * (np.sqrt((output_sd**2).mean()) if data.is_curve else output_sd)
    standardized = (outputs - output_mean) / np.where(is_varying, scale, 1)

    # Single-threaded BLAS makes the rounding independent of the number of cores.
    with (
        threadpool_limits(1),
        tqdm(desc="fitting the emulator", unit=" fits", disable=not progressbar) as progress,
    ):
        relative_tolerance = tolerance / (scale.max() or 1.0)
        basis = _compute_basis(standardized, _TRUNCATION_TOLERANCE_FRACTION * relative_tolerance)
        squared_basis_norm = basis[0] @ basis[0]
        scores = standardized @ basis.T / squared_basis_norm
        selector = ModelSelector(
            scaled_runs, scores, data.is_curve, relative_tolerance, rng, progress.update
        )
        fit = selector.fit_best_family()
        residuals = standardized[fit.held_out_indices] - fit.predicted_scores @ basis
        mean_squared_error = (residuals**2).sum(axis=1).mean() + 1e-300
        averaged_fraction = fit.excess_variance * squared_basis_norm / mean_squared_error
        shrinkage = 1 - min(_MAX_AVERAGED_FRACTION, averaged_fraction)
        is_selected, residuals, fractions = _select_representative_residuals(
            selector, fit, residuals
        )
        held_out_indices = fit.held_out_indices[is_selected]
        error, relative_sd = ErrorModel.fit_residuals(
            scaled_runs[held_out_indices], fit.log_variance[is_selected], residuals
        )
        length_scales = selector.estimate_error_length_scales(fit)

    def expand_to_all_inputs(values: np.ndarray, fill_value: int) -> np.ndarray:
        expanded = np.full((len(data.input_names), *values.shape[1:]), fill_value, values.dtype)
        expanded[region.is_varying] = values
        return expanded

    point_sd = np.sqrt((error.loadings**2).sum(axis=0) + error.variance)
    held_out_sd = relative_sd[:, None] * point_sd * scale
    output_residuals = residuals * scale
    stored = slice(max(_MIN_STORED_RUN_COUNT, _MAX_STORED_VALUE_COUNT // len(scale)))
    variables = {
        "factor_of": ("input", expand_to_all_inputs(selector.folds.input_schemes, 0)),
        "error_share": ("scheme", fractions),
        "failed": (("failed_run", "input"), data.failed_inputs),
        "runs": (("run", "input"), data.inputs),
        "logarithmic": ("input", region.logarithmic),
        "centre": ("point", output_mean),
        "basis": (("score", "point"), basis * scale),
        "parts": ("weight", pack_parts(fit.parts)),
        "error_trend": (("input", "power"), expand_to_all_inputs(error.trend, 0)),
        "error_length": ("input", expand_to_all_inputs(length_scales, 1)),
        "error_loadings": (("factor", "point"), error.loadings * scale * np.sqrt(shrinkage)),
        "error_variance": ("point", error.variance * scale**2 * shrinkage),
        "spread": ("point", output_sd),
        "rmse": ("point", np.sqrt((output_residuals**2).mean(axis=0))),
        "coverage": ("point", (np.abs(output_residuals) <= _Z_95 * held_out_sd).mean(axis=0)),
        "held_out": (("sample", "point"), outputs[held_out_indices[stored]]),
        "held_out_error": (("sample", "point"), -output_residuals[stored]),
        "held_out_sd": (("sample", "point"), held_out_sd[stored]),
    }
    attrs = {
        "bmc_pymc_emulator": FORMAT_VERSION,
        "family": fit.family,
        "part_count": len(fit.parts),
        "error_level": error.level,
        "error_power": error.power,
        "error_floor": min(1.0, np.quantile(relative_sd, _ERROR_FLOOR_QUANTILE) ** 2),
        "along": data.grid_column or "",
        "is_curve": int(data.is_curve),
        "held_out_runs": len(np.unique(held_out_indices)),
    }
    coords = {"input": data.input_names} | ({} if data.grid is None else {"point": data.grid})
    return xr.Dataset(variables, coords, attrs)
