"""Joint posterior draws of the discrepancy and the emulator error, by Matheron's rule.

For a Gaussian term f and readings y, a posterior draw is f₀ + Cov(f, y) Cov(y)⁻¹ (y - y₀), where
(f₀, y₀) is a joint draw of the prior. The "joint rows" are the fitted rows, followed by the rows of
the prediction table if there is one. `target` is the problem of that table. A unit is an
experiment, or a row if the model has no experiments.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.analysis.draws import Draws, add_fitted_unit_values
from bmc_pymc.analysis.prediction.model_error import (
    DENSE_LIMIT_MULTIPLIER,
    ModelError,
    find_aleatory_rows,
    has_epistemic_error,
    has_model_error,
)
from bmc_pymc.backend.batched import BatchedFunction, iterate_chunks
from bmc_pymc.likelihood.emulator_error import EmulatorErrorCovariance
from bmc_pymc.likelihood.gaussian_noise import GaussianNoise
from bmc_pymc.likelihood.gp.process import GaussianProcess, build_gaussian_process
from bmc_pymc.model.builder import DISCREPANCY_GRADIENTS
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.complete_readings import draw_complete_readings, evaluate_at_draws
from bmc_pymc.model.latent_values import estimate_values_per_row
from bmc_pymc.model.problem import Problem

# A sampled emulator error is treated as measured with this fraction of its mean square as noise.
# That keeps the covariance invertible, and adds a tenth of the error's sd at most.
_SAMPLED_ERROR_NOISE_FRACTION = 0.01


def draw_prediction_error(
    model: CalibrationModel,
    draws: Draws,
    target: Problem | None,
    fitted_unit_indices: np.ndarray,
    rng: np.random.Generator,
) -> ModelError:
    """Return the result of `draw_model_error`, split into its epistemic and aleatory parts.

    A new experiment's discrepancy is independent of the readings, so it has the prior's variance.
    That also holds for an orthogonal one, because orthogonality constrains the fitted rows alone.
    """
    fitted = model.problem
    problem = target or fitted
    discrepancy = fitted.discrepancy
    if has_epistemic_error(problem, fitted_unit_indices):
        values = draws.values
        if fitted.roles.aleatory and has_model_error(fitted):
            values = add_fitted_unit_values(model, draws, rng)
        error = draw_model_error(model, values, rng, target, fitted_unit_indices)
    else:
        error = ModelError(np.zeros((len(draws), len(problem.table))) if discrepancy else None)
    is_aleatory = find_aleatory_rows(problem, fitted_unit_indices)
    if not is_aleatory.any():
        return error
    assert discrepancy is not None and error.delta is not None
    sigmas, _ = discrepancy.get_scale_draws(draws.values, len(draws))
    delta = np.where(is_aleatory, 0.0, error.delta)
    row_sigmas = sigmas.reshape(len(draws), -1)[:, problem.output_index]
    return replace(error, delta=delta, aleatory_sd=row_sigmas * is_aleatory)


def draw_model_error(
    model: CalibrationModel,
    values: Mapping[str, np.ndarray],
    rng: np.random.Generator,
    target: Problem | None = None,
    fitted_unit_indices: np.ndarray | None = None,
) -> ModelError:
    """Draw the model error once for each draw of `values`, at the fitted rows or those of `target`.

    `fitted_unit_indices` gives the index in the fit of each unit of `target`, or -1 for a new one.
    """
    fitted = model.problem
    if not has_model_error(fitted) and not (
        target and target.simulator.capabilities.has_emulator_error
    ):
        return ModelError()
    if target is None:
        target_experiment_index = np.empty(0, int)
        emulator_covariance = fitted.emulator_error
        output_rows = slice(None)
    else:
        assert fitted_unit_indices is not None
        target_experiment_index, emulator_covariance = _join_tables(
            fitted, target, fitted_unit_indices
        )
        output_rows = slice(len(fitted.table), None)
    function = _compile_conditioning(model, target, target_experiment_index, emulator_covariance)
    joint_row_count = len(fitted.table) + len(target_experiment_index)
    delta, joint_emulator_error = _draw_joint_errors(
        model, values, function, emulator_covariance, joint_row_count, rng
    )

    emulator_error = None
    if emulator_covariance is not None:
        emulator_error = joint_emulator_error[:, output_rows]
    elif target and (emulated := target.simulator.emulated) is not None:
        # No fitted experiment has an emulator, so the readings do not inform its error.
        prior_covariance = target.build_emulator_error(emulated, inflate_variance=False)
        emulator_error = prior_covariance.draw_errors(len(delta), rng)
    return ModelError(
        delta=delta[:, output_rows] if fitted.discrepancy else None,
        emulator=emulator_error,
        extrapolation=None if emulator_error is None else rng.standard_normal((len(delta), 1)),
    )


def _join_tables(
    fitted: Problem, target: Problem, fitted_unit_indices: np.ndarray
) -> tuple[np.ndarray, EmulatorErrorCovariance | None]:
    """Return each target row's experiment index, and the joint rows' emulator error covariance.

    New experiments are numbered after the fitted ones.
    """
    new_unit_indices = fitted.table.unit_count + np.arange(len(fitted_unit_indices))
    joint_unit_indices = np.where(fitted_unit_indices < 0, new_unit_indices, fitted_unit_indices)
    unit_index = joint_unit_indices[target.table.unit_index]
    has_experiments = target.table.experiment is not None
    experiment_index = unit_index if has_experiments else target.table.experiment_index
    emulated = fitted.simulator.emulated
    if emulated is None:
        return experiment_index, None
    joint_rows = emulated.append_rows(target.simulator.emulated, experiment_index, unit_index)
    return experiment_index, fitted.build_emulator_error(joint_rows, inflate_variance=False)


def _compile_conditioning(
    model: CalibrationModel,
    target: Problem | None,
    target_experiment_index: np.ndarray,
    emulator_covariance: EmulatorErrorCovariance | None,
) -> BatchedFunction:
    """Return a function that gives the discrepancy at the joint rows, and Cov(y)⁻¹ (y - y₀)."""
    fitted = model.problem
    row_count = len(fitted.table)
    joint_row_count = row_count + len(target_experiment_index)
    sigma = pt.tensor(
        dtype="float64", shape=fitted.discrepancy.sigma_shape if fitted.discrepancy else ()
    )
    lengthscales = pt.dvector()
    residual = pt.dvector()
    noise_variance = pt.dvector()
    error_scale = pt.dvector()
    discrepancy_normals = pt.dvector()

    gaussian_noise = _get_conditioning_noise(fitted)
    observations = gaussian_noise.build_distribution(residual, {"variance": noise_variance})
    delta = pt.zeros(joint_row_count)
    if fitted.discrepancy:
        fitted_process, joint_process = _build_processes(
            model, target, target_experiment_index, sigma, lengthscales
        )
        delta = joint_process.draw_prior(discrepancy_normals)
        observations = replace(observations, process=fitted_process)
    if emulator_covariance:
        fitted_covariance = _select_leading_rows(emulator_covariance, row_count)
        observations = observations.with_emulator_error(fitted_covariance, error_scale)
    weights = observations.apply_precision(residual - delta[:row_count])
    if fitted.discrepancy:
        padded_weights = pt.zeros(joint_row_count)[:row_count].set(weights)
        delta += joint_process.multiply_by_covariance(padded_weights[None])[0]
    inputs = [sigma, lengthscales, residual, noise_variance, error_scale, discrepancy_normals]
    return BatchedFunction(inputs, [delta, weights])


def _get_conditioning_noise(fitted: Problem) -> GaussianNoise:
    """Return the noise on the values that `_compute_conditioning_data` gives."""
    return fitted.observation_model.get_gaussian_form() or GaussianNoise()


def _compute_conditioning_data(
    model: CalibrationModel, values: Mapping[str, np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return eta, the model error plus Gaussian noise, and that noise's variance, over (draw, row).

    If the readings' noise is not Gaussian, the emulator error is a sampled variable, and the
    predictions are conditioned on it in place of the residuals.
    """
    fitted = model.problem
    eta, params = fitted.compute_noise_parameters(values)
    if (gaussian_noise := fitted.observation_model.get_gaussian_form()) is not None:
        residuals = draw_complete_readings(model, values, rng) - eta
        return eta, residuals, gaussian_noise.compute_independent_variance(eta, params)
    if model.graphs.emulator_error is None:
        return eta, np.zeros(eta.shape), np.ones(eta.shape)
    (errors,) = evaluate_at_draws(model, [model.graphs.emulator_error], values)
    variance = _SAMPLED_ERROR_NOISE_FRACTION * np.mean(errors**2, axis=1, keepdims=True)
    return eta, errors, np.broadcast_to(variance, eta.shape)


def _draw_joint_errors(
    model: CalibrationModel,
    values: Mapping[str, np.ndarray],
    conditioning_function: BatchedFunction,
    emulator_covariance: EmulatorErrorCovariance | None,
    joint_row_count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the discrepancy and the emulator error over (draw, joint row), or zeros if absent."""
    fitted = model.problem
    gaussian_noise = _get_conditioning_noise(fitted)
    row_count = len(fitted.table)
    draw_count = len(next(iter(values.values())))
    if fitted.discrepancy:
        sigmas, lengthscales = fitted.discrepancy.get_scale_draws(values, draw_count)
    else:
        sigmas = np.ones(draw_count)
        lengthscales = np.ones((draw_count, 1))
    if emulator_covariance:
        loadings = emulator_covariance.sparse_loadings
    delta = np.zeros((draw_count, joint_row_count))
    emulator_error = np.zeros(delta.shape)
    for chunk in iterate_chunks(draw_count, joint_row_count * estimate_values_per_row(fitted)):
        chunk_size = chunk.stop - chunk.start
        chunk_values = {name: array[chunk] for name, array in values.items()}
        eta, residuals, variance = _compute_conditioning_data(model, chunk_values, rng)
        error_scale = np.zeros(eta.shape)
        if emulator_covariance:
            emulator_error[chunk] = emulator_covariance.draw_errors(chunk_size, rng)
            slope = fitted.compute_scale_slope(eta)
            error_scale += slope * fitted.compute_emulator_error_scale(chunk_values)
            variance = variance + slope**2 * emulator_covariance.extrapolation_variance[:row_count]
        prior_errors = error_scale * emulator_error[chunk, :row_count]
        prior_residuals = gaussian_noise.draw_observations(
            prior_errors, {"variance": variance}, rng
        )
        delta[chunk], weights = conditioning_function(
            sigmas[chunk],
            lengthscales[chunk],
            residuals - prior_residuals,
            variance,
            error_scale,
            rng.standard_normal((chunk_size, joint_row_count)),
        )
        if emulator_covariance:
            weights = np.pad(error_scale * weights, ((0, 0), (0, joint_row_count - row_count)))
            low_rank_update = (weights @ loadings.T) @ loadings
            emulator_error[chunk] += low_rank_update + emulator_covariance.variance * weights
    return delta, emulator_error


def _select_leading_rows(
    covariance: EmulatorErrorCovariance, row_count: int
) -> EmulatorErrorCovariance:
    """Return the covariance of the first `row_count` rows. Rows are each field's last axis."""
    arrays = {name: array[..., :row_count] for name, array in vars(covariance).items()}
    return replace(covariance, **arrays)


def _build_processes(
    model: CalibrationModel,
    target: Problem | None,
    target_experiment_index: np.ndarray,
    sigma: Variable,
    lengthscales: Variable,
) -> tuple[GaussianProcess, GaussianProcess]:
    """Return the discrepancy's Gaussian process at the fitted rows, and at the joint rows."""
    fitted = model.problem
    discrepancy = fitted.discrepancy
    assert discrepancy is not None
    points = discrepancy.read_points(fitted.table)
    block_index = discrepancy.get_block_index(fitted.table)
    joint_points = points
    joint_block_index = block_index
    if target is not None:
        joint_points = np.hstack([points, discrepancy.read_points(target.table)])
        target_block_index = discrepancy.get_block_index(target.table, target_experiment_index)
        joint_block_index = np.append(block_index, target_block_index)
    discrepancy.validate_block_sizes(joint_block_index, limit_multiplier=DENSE_LIMIT_MULTIPLIER)
    gradients = None
    joint_gradients = None
    if discrepancy.orthogonal:
        gradients = model.graphs.derived_data[DISCREPANCY_GRADIENTS].get_value()
        joint_gradients = np.pad(gradients, ((0, 0), (0, len(target_experiment_index))))
    fitted_process = build_gaussian_process(
        discrepancy, points, block_index, sigma, lengthscales, gradients=gradients
    )
    joint_process = build_gaussian_process(
        discrepancy, joint_points, joint_block_index, sigma, lengthscales, gradients=joint_gradients
    )
    return fitted_process, joint_process
