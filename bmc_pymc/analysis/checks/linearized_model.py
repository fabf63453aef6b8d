"""The linear Gaussian approximation of a fitted model at a central posterior draw.

A unit is an experiment, or a row if the model has no experiments. The loading of a random effect
is the change in each row's output for one standard deviation of that effect.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
import xarray as xr

from bmc_pymc.analysis.checks.derivatives import Derivative, Differentiator
from bmc_pymc.analysis.checks.working_residuals import compute_working_residuals
from bmc_pymc.analysis.draws import Draws, add_fitted_unit_values, select_draws
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.declarations.populations import FamilyPopulation, Level, NormalPopulation, Population
from bmc_pymc.declarations.spread import MIN_DIVISOR, estimate_robust_sd
from bmc_pymc.likelihood.covariance import Covariance, GroupFactor
from bmc_pymc.likelihood.gaussian_noise import GaussianNoise
from bmc_pymc.likelihood.gp.process import build_gaussian_process
from bmc_pymc.likelihood.protocol import select_elements
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.population import CORRELATION_NAME
from bmc_pymc.model.population_draws import PopulationDraws
from bmc_pymc.model.problem import Problem

type Values = dict[str, np.ndarray]

# The number of posterior draws that are read. It suffices to find a draw near the medians, and to
# estimate the sds that scale the finite-difference steps.
_DRAW_COUNT = 400
# The number of draws of a nuisance prior, which estimate its sd to about 2%.
_PRIOR_DRAW_COUNT = 4_000
# A singular value is resolved if it is this many times the error of the finite differences.
ERROR_MARGIN = 2.0
# Normalized slopes with a smaller singular value are linearly dependent, up to rounding.
_MIN_SINGULAR_VALUE = 1e-7
# A family's spread is known if it differs between draws by less than this fraction.
_MAX_KNOWN_SPREAD_VARIATION = 1e-6
# A test of the residuals needs one degree of freedom for its effect, and two for the scale.
MIN_DEGREES_OF_FREEDOM = 3


@dataclass(frozen=True)
class VarianceComponent:
    """The direction in which an unknown sd adds variance.

    The rows with equal `group_index` share that variation. If it is None, each row has its own.
    """

    loading: np.ndarray
    group_index: np.ndarray | None = None


@dataclass(frozen=True)
class LinearizedModel:
    """A linear Gaussian model in which per-unit parameter values are integrated out.

    If the fitted model is correct, `residual` is normal with `covariance`, and its mean is a linear
    combination of the `slopes`. Every array is over the rows that have a reading, and is on the
    noise scale. Readings that are censored or not Gaussian enter as `WorkingResiduals`.

    Attributes
    ----------
    eta
        The simulator's output at the linearization point.
    slopes
        The derivative of `eta` with respect to each shared parameter, and to each population's
        mean, or its median if it is neither normal nor lognormal.
    latent_slopes
        The derivative of `eta` with respect to each aleatory parameter's latent value.
    variance_components
        The term that each unknown standard deviation scales.
    emulator_variance
        The emulators' part of `covariance.variance`.
    emulator_scale
        The factor on the emulators' error.
    derivative_errors
        The finite-difference error of each slope and loading that has one.
    information_fraction
        The fraction of each row's information that censoring leaves.
    """

    problem: Problem
    eta: np.ndarray
    residual: np.ndarray
    slopes: Values
    latent_slopes: Values
    covariance: Covariance
    variance_components: dict[str, VarianceComponent]
    emulator_variance: np.ndarray
    emulator_scale: np.ndarray
    derivative_errors: Values
    information_fraction: np.ndarray

    @cached_property
    def parameter_directions(self) -> np.ndarray:
        """A basis, over (direction, row), of the resolved part of the span of the slopes."""
        slopes = np.reshape(list(self.slopes.values()), (-1, len(self.eta)))
        whitened = self.covariance.whiten_arrays(slopes)
        norms = np.linalg.norm(whitened, axis=1, keepdims=True).clip(MIN_DIVISOR)
        left_vectors, singular_values, _ = np.linalg.svd(whitened / norms, full_matrices=False)
        relative_errors = self.compute_error_norms(list(self.slopes)) / norms[:, 0]
        tolerances = ERROR_MARGIN * np.linalg.norm(left_vectors.T * relative_errors, axis=1)
        is_resolved = singular_values > np.maximum(_MIN_SINGULAR_VALUE, tolerances)
        return (left_vectors[:, is_resolved] / singular_values[is_resolved]).T @ (slopes / norms)

    @cached_property
    def whitened_basis(self) -> np.ndarray:
        """The whitened `parameter_directions`, which are orthonormal."""
        return self.covariance.whiten_arrays(self.parameter_directions)

    @cached_property
    def whitened_residual(self) -> np.ndarray:
        """The whitened residual of the generalized least-squares fit of the slopes."""
        return self.project_out_parameters(self.residual[None])[0]

    @property
    def degrees_of_freedom(self) -> int:
        return len(self.eta) - len(self.parameter_directions)

    def compute_error_norms(self, names: list[str]) -> np.ndarray:
        """Return the norm of each named slope's whitened finite-difference error."""
        errors = np.reshape([self.derivative_errors[name] for name in names], (-1, len(self.eta)))
        return np.linalg.norm(self.covariance.whiten_arrays(errors), axis=1)

    def project_out_parameters(self, arrays: np.ndarray) -> np.ndarray:
        """Whiten `arrays`, over (array, row), and remove their projection on `whitened_basis`."""
        whitened = self.covariance.whiten_arrays(arrays)
        return whitened - (whitened @ self.whitened_basis.T) @ self.whitened_basis


def linearize_model(model: CalibrationModel, idata: xr.DataTree) -> LinearizedModel:
    """Linearize the simulator at a central posterior draw, and integrate out per-unit values."""
    problem = model.problem
    gaussian_noise = problem.observation_model.get_gaussian_form() or GaussianNoise()
    rng = np.random.default_rng(0)
    draws = select_draws(model, idata, _DRAW_COUNT)
    values = _select_linearization_point(model, draws, rng)
    (eta,), batched_params = problem.compute_noise_parameters(values)
    params = select_elements(batched_params, 0)
    working = compute_working_residuals(model, values, eta, params, rng)
    finite_eta = np.where(np.isinf(eta), problem.observations, eta)
    covariance, emulator_variance, emulator_scale = _build_covariance(
        problem, gaussian_noise, values, finite_eta, working.noise_variance
    )
    variance_components = {
        name: VarianceComponent(np.sqrt(np.where(np.isinf(eta), 0, params[name])))
        for name in problem.noise.unknown_scale_names
    }
    noise_sd = np.sqrt(covariance.variance + gaussian_noise.correlated_variance)
    differentiator = Differentiator(problem, values, eta, noise_sd, draws.values)
    linearized = LinearizedModel(
        problem=problem,
        eta=finite_eta,
        residual=working.residual,
        slopes={},
        latent_slopes={},
        covariance=covariance,
        variance_components=variance_components,
        emulator_variance=emulator_variance,
        emulator_scale=emulator_scale,
        derivative_errors={},
        information_fraction=working.information_fraction,
    )
    for name in problem.roles.epistemic_names:
        derivative = differentiator.compute_derivative(name, draws.values[name].std())
        linearized = _add_slope(linearized, name, derivative)
    for name in problem.roles.nuisance:
        linearized = _add_nuisance_parameter(linearized, differentiator, name, rng)
    if problem.roles.aleatory:
        linearized = _add_aleatory_parameters(linearized, differentiator)
    return linearized


def _add_slope(linearized: LinearizedModel, name: str, derivative: Derivative) -> LinearizedModel:
    return replace(
        linearized,
        slopes=linearized.slopes | {name: derivative.slope},
        derivative_errors=linearized.derivative_errors | {name: derivative.error},
    )


def _add_nuisance_parameter(
    linearized: LinearizedModel, differentiator: Differentiator, name: str, rng: np.random.Generator
) -> LinearizedModel:
    """Add a shared nuisance parameter as a slope, or a per-experiment one as a random effect."""
    problem = linearized.problem
    nuisance = problem.roles.nuisance[name]
    draws = differentiator.posterior_draws[name]
    derivative = differentiator.compute_derivative(name, draws.std())
    prior_draws = nuisance.prior.draw_values(_PRIOR_DRAW_COUNT, rng)
    if not nuisance.is_per_experiment:
        return _add_slope(linearized, name, derivative)
    median = np.median(prior_draws)
    # The sd is the prior's, or the spread of the fitted values about the prior's median if that is
    # larger. `prior_coherency` reports a prior that is too narrow, so other checks need not fail.
    sd = max(float(estimate_robust_sd(prior_draws)), np.sqrt(np.mean((draws - median) ** 2)))
    deviations = differentiator.values[name][0, problem.table.experiment_index] - median
    return replace(
        linearized,
        residual=linearized.residual + derivative.slope * deviations,
        covariance=linearized.covariance.add_factor(sd * derivative.slope, is_per_row=False),
    )


def _add_aleatory_parameters(
    linearized: LinearizedModel, differentiator: Differentiator
) -> LinearizedModel:
    """Add the aleatory parameters' latent values as correlated random effects of each level."""
    problem = linearized.problem
    population = PopulationDraws.from_problem(problem, differentiator.values, 1)
    unit_index = problem.table.unit_index
    _, (unconstrained_factor,) = population.approximate_unconstrained()
    latent_slopes = {}
    for i, (name, marginal) in enumerate(population.marginals.items()):
        values = differentiator.values[name]
        value_sd = np.linalg.norm(unconstrained_factor[i])
        value_sd = value_sd * marginal.compute_unconstrained_slopes(values)
        derivative = differentiator.compute_derivative(name, value_sd)
        chain_factor = marginal.compute_latent_slopes(values)[0, unit_index]
        derivative = Derivative(derivative.slope * chain_factor, derivative.error * chain_factor)
        deviations = marginal.to_latent(values)[0, unit_index] - population.mean[0, i]
        residual = linearized.residual + derivative.slope * deviations
        linearized = _add_hyperparameters(
            replace(linearized, residual=residual),
            problem.roles.aleatory[name],
            derivative,
            differentiator,
        )
        latent_slopes[name] = derivative.slope
    covariance = _add_random_effects(problem, linearized.covariance, population, latent_slopes)
    return replace(linearized, covariance=covariance, latent_slopes=latent_slopes)


def _add_random_effects(
    problem: Problem, covariance: Covariance, population: PopulationDraws, slopes: Values
) -> Covariance:
    """Add each level's covariance, given the `slopes` of the output in the latent values."""
    outer_factors = []
    for level, (factor,) in reversed(population.level_factors.items()):
        if not factor.any():
            continue
        for loading in factor.T @ np.array(list(slopes.values())):
            if level == problem.roles.levels[-1]:
                covariance = covariance.add_factor(loading, is_per_row=level is None)
            elif (group_index := _get_row_groups(problem, level)) is not None:
                outer_factors.append(GroupFactor(loading, group_index))
    return replace(covariance, outer_factors=tuple(outer_factors))


def _get_row_groups(problem: Problem, level: Level) -> np.ndarray | None:
    """Return each row's group of `level`, or None if each row is its own group."""
    table = problem.table
    return None if level is None else table.get_group_index(level)[table.experiment_index]


def _add_hyperparameters(
    linearized: LinearizedModel,
    population: Population,
    derivative: Derivative,
    differentiator: Differentiator,
) -> LinearizedModel:
    """Add a population's unknown location as a slope, and its unknown sds as variance components.

    `derivative` is that of the output in the parameter's latent value.
    """
    levels_by_name: dict[str, Level] = {}
    if isinstance(population, NormalPopulation):
        if population.mean_name in differentiator.values:
            linearized = _add_slope(linearized, population.mean_name, derivative)
        names = population.sd_names.items()
        levels_by_name = {name: level for level, name in names if name in differentiator.values}
    elif isinstance(population, FamilyPopulation) and population.unknown_argument_names:
        linearized = _add_median(linearized, population, derivative, differentiator)
        _, sds = population.build_marginal(
            differentiator.posterior_draws
        ).approximate_unconstrained()
        if np.ptp(sds) > _MAX_KNOWN_SPREAD_VARIATION * sds.max():
            levels_by_name = {f"the spread of {population.name}": population.levels[-1]}
    components = {
        name: VarianceComponent(derivative.slope, _get_row_groups(linearized.problem, level))
        for name, level in levels_by_name.items()
    }
    return replace(
        linearized,
        variance_components=linearized.variance_components | components,
        derivative_errors=linearized.derivative_errors
        | dict.fromkeys(components, derivative.error),
    )


def _add_median(
    linearized: LinearizedModel,
    population: FamilyPopulation,
    derivative: Derivative,
    differentiator: Differentiator,
) -> LinearizedModel:
    """Add the slope in the population's median, for a shift of all its normal scores."""
    marginal = population.build_marginal(differentiator.values)
    ((median_slope,),) = marginal.compute_latent_slopes(marginal.to_values(np.zeros((1, 1))))
    derivative = Derivative(derivative.slope / median_slope, derivative.error / median_slope)
    return _add_slope(linearized, population.median_label, derivative)


def _select_linearization_point(
    model: CalibrationModel, draws: Draws, rng: np.random.Generator
) -> Values:
    """Return the central draw, with each scale parameter replaced by its posterior median.

    Quantile residuals and imputed readings need one joint draw, so then nothing is replaced.
    """
    problem = model.problem
    values = add_fitted_unit_values(model, _select_central_draw(problem, draws), rng)
    if problem.is_censored or problem.observation_model.get_gaussian_form() is None:
        return values
    scale_names = [term.name for term in problem.noise.unknown_terms]
    for population in problem.roles.aleatory.values():
        # The arguments of another family must stay those under which its values were drawn.
        if population.is_normal:
            scale_names += [name for name in population.scale_names if name in values]
    if problem.discrepancy:
        scale_names += problem.discrepancy.unknown_names
    values |= {name: np.median(draws.values[name], axis=0, keepdims=True) for name in scale_names}
    if problem.is_correlated:
        values[CORRELATION_NAME] = draws.values[CORRELATION_NAME].mean(axis=0, keepdims=True)
    return values


def _select_central_draw(problem: Problem, draws: Draws) -> Draws:
    """Return the draw nearest to the medians, which may themselves lie between modes."""
    names = [*problem.roles.epistemic_names, *problem.roles.population_location_names]
    squared_distances = np.zeros(len(draws))
    for values in (draws.values[name] for name in names if name in draws.values):
        squared_distances += ((values - np.median(values)) / (values.std() or 1)) ** 2
    index = squared_distances.argmin()
    central_values = {name: values[[index]] for name, values in draws.values.items()}
    return Draws(central_values, draws.chain[:1], draws.draw[:1])


def _build_covariance(
    problem: Problem,
    gaussian_noise: GaussianNoise,
    values: Values,
    eta: np.ndarray,
    variance: np.ndarray,
) -> tuple[Covariance, np.ndarray, np.ndarray]:
    """Return the `covariance`, `emulator_variance` and `emulator_scale` of a `LinearizedModel`.

    The covariance is that of the noise, the discrepancy and the emulators' error.
    `variance` is the variance of each row's independent noise.
    """
    table = problem.table
    noise_covariance = gaussian_noise.build_covariance(variance, table.experiment_index)
    covariance = _add_discrepancy(problem, values, noise_covariance)
    error = problem.emulator_error
    if error is None:
        return covariance, np.zeros(len(eta)), np.zeros(len(eta))
    slope = problem.compute_scale_slope(eta)
    error_scale = slope * problem.compute_emulator_error_scale(values)[0]
    emulator_variance = slope**2 * error.extrapolation_variance + error.variance * error_scale**2
    covariance = replace(
        covariance,
        variance=variance + emulator_variance,
        global_loadings=error.sparse_loadings.multiply(error_scale).toarray(),
    )
    return covariance, emulator_variance, error_scale


def _add_discrepancy(problem: Problem, values: Values, covariance: Covariance) -> Covariance:
    """Add the discrepancy's covariance.

    An orthogonality constraint is ignored, because the checks project out those directions.
    """
    discrepancy = problem.discrepancy
    if discrepancy is None:
        return covariance
    process = build_gaussian_process(
        discrepancy,
        discrepancy.read_points(problem.table),
        discrepancy.get_block_index(problem.table),
        *discrepancy.get_first_scales(values),
    )
    if covariance.dense is not None:
        identity = pt.eye(len(covariance.dense))
        (discrepancy_matrix,) = evaluate_graphs([process.multiply_by_covariance(identity)])
        return replace(covariance, dense=covariance.dense + discrepancy_matrix)
    arrays_input = pt.dmatrix()
    variance_input = pt.dvector()
    graphs = process.whiten(arrays_input, variance_input)

    def whiten_arrays(arrays: np.ndarray, variance: np.ndarray) -> list[np.ndarray]:
        return evaluate_graphs(graphs, {arrays_input: arrays, variance_input: variance})

    return replace(
        covariance, whiten_with_discrepancy=whiten_arrays, is_discrepancy_shared=discrepancy.shared
    )
