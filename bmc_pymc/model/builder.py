"""Add a problem's data, random variables and likelihood to the PyMC model in context.

The docstring of `Problem` defines the terms `eta`, unit and noise scale.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.discrepancy import (
    DISCREPANCY_LENGTHSCALE,
    DISCREPANCY_OVER_DIM,
    DISCREPANCY_SIGMA,
)
from bmc_pymc.declarations.outputs import OUTPUT_COLUMN
from bmc_pymc.declarations.priors import Prior
from bmc_pymc.declarations.spread import MIN_DIVISOR
from bmc_pymc.declarations.vectors import get_element_dim
from bmc_pymc.likelihood.gaussian import GaussianObservations
from bmc_pymc.likelihood.gp.process import (
    GaussianProcess,
    build_gaussian_process,
    compute_row_order,
)
from bmc_pymc.likelihood.independent import IndependentObservations
from bmc_pymc.likelihood.recorded import RecordedObservations
from bmc_pymc.model.best_fit import compute_best_fit_gradients
from bmc_pymc.model.default_priors import add_hyperparameter, compute_default_scales
from bmc_pymc.model.population import (
    CORRELATION_DIMS,
    CORRELATION_NAME,
    VINE_DIM,
    VINE_NAME,
    PopulationGraph,
    add_population,
)
from bmc_pymc.model.problem import DataTensors, Problem
from bmc_pymc.model.regularizers import HorseshoeGraphs, add_nuisance, list_auxiliary_names

# Names of the `pm.Data` variables that hold a discrepancy's sort order and orthogonality basis.
DISCREPANCY_ORDER = "discrepancy_order"
DISCREPANCY_GRADIENTS = "discrepancy_gradients"
# Names and dimensions of the auxiliary free variables: the position of each correlated censored
# reading in its interval, and the standardized emulator error under noise that is not Gaussian.
CENSORED_FRACTION = "censored_fraction"
CENSORED_DIM = "censored_obs"
EMULATOR_SCORE = "emulator_error_score"
EMULATOR_DIM = "emulator_error_term"
AUXILIARY_NAMES = (CENSORED_FRACTION, EMULATOR_SCORE)


@dataclass(frozen=True)
class ModelGraphs:
    """The variables of a model that samplers and analyses need.

    Attributes
    ----------
    data
        The `pm.Data` variables of the input columns and labels.
    y
        The `pm.Data` variable of the readings.
    derived_data
        The `pm.Data` variables of `compute_derived_data`, under its keys.
    values
        Each unknown parameter and noise term. For an aleatory parameter that is integrated out,
        its population's median, given the sampled aleatory values.
    population
        The joint distribution of the aleatory parameters.
    shrinkages
        The variables of each horseshoe prior.
    reading_distribution
        The distribution of the recorded readings, given the free variables.
    gaussian
        The distribution of the uncensored readings on the noise scale, if it is Gaussian.
    emulator_error
        The emulators' error on the noise scale, if it is sampled and not integrated out.
    observed
        The observed random variable.
    dependence_potential
        For correlated readings, the potential that turns the sum of the leave-one-out log
        densities of `observed` into the joint log density.
    """

    data: DataTensors
    y: Variable
    derived_data: dict[str, Variable]
    values: dict[str, Variable]
    population: PopulationGraph
    shrinkages: list[HorseshoeGraphs]
    reading_distribution: GaussianObservations | IndependentObservations | RecordedObservations
    gaussian: GaussianObservations | None
    emulator_error: Variable | None
    observed: Variable
    dependence_potential: Variable | None


def format_variable_name(column: str) -> str:
    """Return `column` without slashes, which PyMC and netCDF read as path separators."""
    return str(column).replace("/", " per ")


def list_result_names(problem: Problem) -> list[str]:
    """Return every variable and dimension name that a result can hold, except for the data's."""
    roles = problem.roles
    names = ["chain", "draw", "aleatory_draw", "obs", *roles.unknown_names]
    names += [*roles.vectors, *map(get_element_dim, roles.vectors)]
    for population in roles.aleatory.values():
        names += [*population.sources, *population.derived_names]
    names += [*roles.score_names, *roles.group_value_names]
    names += [term.name for term in problem.noise.unknown_terms]
    names += {name for name in (*problem.table.levels, problem.noise.by) if name is not None}
    for name, spec in roles.nuisance.items():
        names += list_auxiliary_names(name, spec)
    prediction_names = ["eta"]
    if problem.discrepancy:
        prediction_names.append("delta")
        names += [DISCREPANCY_SIGMA, DISCREPANCY_LENGTHSCALE, DISCREPANCY_OVER_DIM]
    if problem.is_correlated:
        names += [CORRELATION_NAME, VINE_NAME, VINE_DIM, *CORRELATION_DIMS]
    if problem.declaration.censoring:
        names += [CENSORED_FRACTION, CENSORED_DIM]
    if problem.simulator.emulated:
        names += [EMULATOR_SCORE, EMULATOR_DIM]
    # A parameter may be named "eta" or "delta", because predictions hold no parameters.
    names += [name for name in prediction_names if name not in roles.unknown_names]
    if outputs := problem.declaration.outputs:
        names += {OUTPUT_COLUMN} - {problem.noise.by}
        names += {*map(format_variable_name, outputs.names)} - {problem.declaration.observed}
    return [*names, format_variable_name(problem.declaration.observed)]


def compute_derived_data(problem: Problem) -> dict[str, np.ndarray]:
    """Return the arrays that are computed from the table, which `pm.set_data` must update.

    They are the scales of the default priors, and a discrepancy's sort order and gradients.
    """
    derived = compute_default_scales(problem)
    if (discrepancy := problem.discrepancy) is None:
        return derived
    points = discrepancy.read_points(problem.table)
    block_index = discrepancy.get_block_index(problem.table)
    discrepancy.validate_block_sizes(block_index)
    derived[DISCREPANCY_ORDER] = compute_row_order(points, block_index)
    if discrepancy.orthogonal:
        gradients = compute_best_fit_gradients(problem)
        distinct_input_count = np.unique([*points, block_index], axis=1).shape[1]
        if len(gradients) >= distinct_input_count:
            raise ValueError(
                "orthogonal=True needs more distinct inputs than parameters, but there are "
                f"{distinct_input_count} inputs and {len(gradients)} parameters"
            )
        derived[DISCREPANCY_GRADIENTS] = gradients
    return derived


def build_graphs(problem: Problem) -> ModelGraphs:
    """Add the problem's variables to the model in context."""
    used_names = list_result_names(problem)
    if duplicate_names := [name for name, count in Counter(used_names).items() if count > 1]:
        raise ValueError(
            f"the name {format_items(duplicate_names)} would stand for two things in the result; "
            "rename that parameter or column"
        )
    observed_name = format_variable_name(problem.declaration.observed)
    data = _add_input_data(problem, used_names)
    y = _add_data(f"{observed_name}_observed", problem.readings, "obs", used_names)
    derived = _add_derived_data(problem, used_names)

    values = _add_epistemic_parameters(problem)
    population = add_population(problem, derived)
    values |= population.values
    shrinkages = []
    for name, spec in problem.roles.nuisance.items():
        values[name], shrinkage = add_nuisance(name, spec, problem.table.experiment)
        if shrinkage:
            shrinkages.append(shrinkage)
    for term in problem.noise.unknown_terms:
        prior = term.source if isinstance(term.source, Prior) else None
        values[term.name] = add_hyperparameter(term.name, prior, derived, *problem.noise.dims)

    eta = problem.build_eta_graph(values, data)
    params = problem.build_noise_parameters(values, data, eta)
    emulator_error = None
    base: GaussianObservations | IndependentObservations
    if (gaussian_noise := problem.observation_model.get_gaussian_form()) is not None:
        base = replace(
            gaussian_noise.build_distribution(eta, params),
            loadings=_build_loadings(problem, population, values, data),
            group_index=None if problem.table.experiment is None else data.experiment_index,
            process=_add_discrepancy(problem, data, derived),
        )
        base = _integrate_emulator_error(problem, base, values, data)
    else:
        emulator_error = _add_emulator_error(problem, eta, values, data)
        output = eta if emulator_error is None else eta + emulator_error
        base = IndependentObservations(problem.observation_model, output, params)
    distribution = _build_recorded_distribution(problem, base)
    observed, dependence = distribution.add_observed_variable(observed_name, y)
    return ModelGraphs(
        data=data,
        y=y,
        derived_data=derived,
        values=values,
        population=population,
        shrinkages=shrinkages,
        reading_distribution=distribution,
        gaussian=base.get_gaussian_form(),
        emulator_error=emulator_error,
        observed=observed,
        dependence_potential=dependence,
    )


def _add_data(
    name: str, values: np.ndarray, dims: str | tuple[str, ...] | None, used_names: list[str]
) -> Variable:
    """Add a `pm.Data` under a name that is not in `used_names`, and append that name."""
    name = format_variable_name(name)
    while name in used_names:
        name += "_data"
    used_names.append(name)
    return pm.Data(name, values, dims=dims)


def _add_input_data(problem: Problem, used_names: list[str]) -> DataTensors:
    """Add the numeric columns, and a coordinate and an index variable for each label column."""
    model = pm.modelcontext(None)
    table = problem.table
    model.add_coord("obs", table.row_labels.tolist())
    columns = {
        name: _add_data(name, values, "obs", used_names)
        for name, values in problem.numeric_columns.items()
    }
    label_indices: dict[str | None, Variable] = {}
    for column in dict.fromkeys([*table.levels, problem.noise.by]):
        if column is None:
            continue
        if not isinstance(column, str) or "/" in column:
            raise ValueError(
                f"the label column {column!r} names a dimension of the result, so its name must "
                "be a string without a slash"
            )
        model.add_coord(column, table.get_labels(column).tolist())
        if column in table.levels[:-1]:
            continue
        indices = table.get_label_indices(column)
        label_indices[column] = _add_data(f"{column}_index", indices, "obs", used_names)
    if problem.noise.output_dim or (problem.discrepancy and problem.discrepancy.output_names):
        model.add_coord(OUTPUT_COLUMN, problem.declaration.observed_names)
    single_experiment_index = pt.zeros((model.dim_lengths["obs"],), "int64")
    experiment_index = label_indices.get(table.experiment, single_experiment_index)
    for level in table.levels[:-1]:
        label_indices[level] = pt.constant(table.get_group_index(level))[experiment_index]
    return DataTensors(columns, experiment_index, label_indices.get(problem.noise.by))


def _add_derived_data(problem: Problem, used_names: list[str]) -> dict[str, Variable]:
    if problem.discrepancy and problem.discrepancy.is_dense:
        pm.modelcontext(None).add_coord(DISCREPANCY_OVER_DIM, problem.discrepancy.over)
    dims: dict[str, str | tuple[str, ...]] = {
        "sigma": problem.noise.dims,
        DISCREPANCY_SIGMA: OUTPUT_COLUMN,
        DISCREPANCY_LENGTHSCALE: DISCREPANCY_OVER_DIM,
        DISCREPANCY_ORDER: "obs",
    }
    derived = {}
    for key, array in compute_derived_data(problem).items():
        name = key if key in (DISCREPANCY_ORDER, DISCREPANCY_GRADIENTS) else f"{key}_prior_scale"
        derived[key] = _add_data(name, array, dims.get(key) if array.ndim else None, used_names)
    return derived


def _add_epistemic_parameters(problem: Problem) -> dict[str, Variable]:
    """Add each epistemic parameter, and a potential for the constraint."""
    model = pm.modelcontext(None)
    values: dict[str, Variable] = {}
    for names, prior in problem.roles.epistemic.items():
        if not prior.shape:
            values[names[0]] = prior.add_variable(names[0])
            continue
        if vector_name := problem.roles.find_vector_name(names):
            dim = get_element_dim(vector_name)
            model.add_coord(dim, range(len(names)))
            joint = prior.add_variable(vector_name, dim)
            # A prior that creates its own variables does not assign the dimension.
            model.named_vars_to_dims[vector_name] = (dim,)
        else:
            joint_name = "_".join([*names, "joint"])
            dim = f"{joint_name}_component"
            model.add_coord(dim, names)
            joint = prior.add_variable(joint_name, dim)
        values |= {name: pm.Deterministic(name, joint[i]) for i, name in enumerate(names)}
    if constraint := problem.declaration.constraint:
        is_satisfied = constraint.build_graph(values)
        pm.Potential("constraint", pt.switch(is_satisfied, np.float64(0), -np.inf))
    return values


def _build_recorded_distribution(
    problem: Problem, base: GaussianObservations | IndependentObservations
) -> GaussianObservations | IndependentObservations | RecordedObservations:
    """Apply the noise scale and censoring, and add any variable for the censored values."""
    is_log = problem.noise.is_log
    if not problem.is_censored:
        return RecordedObservations(base, is_log) if is_log else base
    bounds = problem.observation_bounds
    fractions = None
    if not base.is_independent:
        censored_labels = problem.table.row_labels[bounds.is_censored]
        pm.modelcontext(None).add_coord(CENSORED_DIM, censored_labels.tolist())
        fractions = pm.Uniform(CENSORED_FRACTION, dims=CENSORED_DIM)
    return RecordedObservations(base, is_log, bounds, fractions, problem.output_index)


def _build_emulator_scales(
    problem: Problem, eta: Variable, values: dict[str, Variable], data: DataTensors
) -> tuple[Variable, Variable]:
    """Return the emulators' error scale and extrapolation variance, on the noise scale."""
    assert problem.simulator.emulated is not None and problem.emulator_error is not None
    scale = problem.simulator.emulated.build_error_scale({**data.columns, **values})
    extrapolation_variance = pt.constant(problem.emulator_error.extrapolation_variance)
    if not problem.noise.is_log:
        return scale, extrapolation_variance
    slope = pt.exp(-eta)
    return scale * slope, extrapolation_variance * slope**2


def _integrate_emulator_error(
    problem: Problem, gaussian: GaussianObservations, values: dict[str, Variable], data: DataTensors
) -> GaussianObservations:
    """Return `gaussian` with the covariance of any emulators' error."""
    if (error := problem.emulator_error) is None:
        return gaussian
    scale, extrapolation_variance = _build_emulator_scales(problem, gaussian.mean, values, data)
    if error.extrapolation_variance.any():
        gaussian = replace(gaussian, variance=gaussian.variance + extrapolation_variance)
    return gaussian.with_emulator_error(error, scale)


def _add_emulator_error(
    problem: Problem, eta: Variable, values: dict[str, Variable], data: DataTensors
) -> Variable | None:
    """Return the emulators' error over the rows, or None without emulators.

    This adds one standard normal for each row, and one for each factor of each group of rows.
    """
    if (error := problem.emulator_error) is None:
        return None
    scale, extrapolation_variance = _build_emulator_scales(problem, eta, values, data)
    rank, row_count = error.loadings.shape
    term_count = row_count + rank * (error.group_index.max() + 1)
    pm.modelcontext(None).add_coord(EMULATOR_DIM, range(term_count))
    scores = pm.Normal(EMULATOR_SCORE, dims=EMULATOR_DIM)
    # `sqrt` has no gradient at zero, which is the variance of a row that is not emulated.
    sd = pt.sqrt(error.variance * scale**2 + extrapolation_variance + MIN_DIVISOR)
    if not rank:
        return sd * scores
    factor_indices = row_count + rank * error.group_index + np.arange(rank)[:, None]
    return sd * scores[:row_count] + scale * (error.loadings * scores[factor_indices]).sum(axis=0)


def _add_discrepancy(
    problem: Problem, data: DataTensors, derived: dict[str, Variable]
) -> GaussianProcess | None:
    """Add the discrepancy's sd and length scale, and return its Gaussian process."""
    if (discrepancy := problem.discrepancy) is None:
        return None
    sigma_dim = OUTPUT_COLUMN if discrepancy.output_names else None
    sigma = add_hyperparameter(DISCREPANCY_SIGMA, discrepancy.sigma, derived, sigma_dim)
    dim = DISCREPANCY_OVER_DIM if discrepancy.is_dense else None
    lengthscale = add_hyperparameter(DISCREPANCY_LENGTHSCALE, discrepancy.lengthscale, derived, dim)
    block_index = (
        pt.zeros_like(data.experiment_index) if discrepancy.shared else data.experiment_index
    )
    return build_gaussian_process(
        discrepancy,
        pt.stack([data.columns[name] for name in discrepancy.over]),
        discrepancy.split_blocks_by_output(block_index, problem.table),
        sigma,
        pt.atleast_1d(lengthscale),
        derived[DISCREPANCY_ORDER],
        derived.get(DISCREPANCY_GRADIENTS),
    )


def _build_loadings(
    problem: Problem, population: PopulationGraph, values: dict[str, Variable], data: DataTensors
) -> tuple[Variable, ...]:
    """Return the slope of `eta` in each standard normal of the integrated parameters.

    These are the columns of `slopes @ factor`, for the population's Cholesky factor.
    """
    simulator = problem.simulator
    inputs = {**data.columns, **values}
    slope_outputs = problem.find_affine_slopes(problem.integrated_names) or {}
    slopes = [
        simulator.build_graph(inputs, data.experiment_index, slope_outputs[name])
        for name in problem.integrated_names
    ]
    loadings = population.build_loadings(slopes)
    if problem.table.experiment is None and len(loadings) < len(slopes):
        # Where each row is a unit, the likelihood needs one vector for each standard normal.
        return tuple(loadings[0][i] for i in range(len(slopes)))
    return tuple(loadings)
