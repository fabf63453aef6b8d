"""Synthetic data from a model, for given true values."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from numpy.typing import ArrayLike

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.censoring import censor_readings
from bmc_pymc.declarations.discrepancy import DISCREPANCY_LENGTHSCALE
from bmc_pymc.declarations.labels import find_label_indices
from bmc_pymc.declarations.noise import NU_NAME
from bmc_pymc.declarations.populations import FamilyPopulation
from bmc_pymc.likelihood.protocol import select_elements
from bmc_pymc.model.calibration import CalibrationModel, get_problem
from bmc_pymc.model.population import CORRELATION_NAME
from bmc_pymc.model.population_draws import PopulationDraws
from bmc_pymc.model.problem import Problem

type TrueValue = ArrayLike | pd.Series | Mapping[Hashable, float]
type Values = dict[str, np.ndarray]

# A singular correlation matrix may have a slightly negative eigenvalue through rounding.
_MIN_EIGENVALUE = -1e-13


def simulate(
    model: CalibrationModel,
    values: Mapping[str, TrueValue],
    *,
    random_seed: int | np.random.Generator | None = None,
) -> pd.DataFrame:
    """Generate synthetic readings at the model's inputs, for given true parameter values.

    Fitting the synthetic data shows what a planned experiment could determine. The noise, the
    discrepancy and an emulator's error are drawn from their distributions.

    Parameters
    ----------
    model : CalibrationModel
        The model whose table, simulator and noise are used. Its readings are ignored.
    values : dict
        The true value of every unknown, under its name in the posterior. The values of an aleatory
        parameter ``k`` are drawn from its population's variables, such as ``k_mu`` and ``k_sigma``
        or each level's ``k_sigma_<level>``, unless ``k`` itself is given: as a dict or Series by
        label, or as an array in the order of the sorted labels. Aleatory parameters are independent
        unless ``aleatory_corr`` is given, as a matrix or as one number for every pair. Nuisance
        values that are omitted are drawn from their priors.
    random_seed : int or numpy.random.Generator, optional
        The seed of the random draws.

    Returns
    -------
    pandas.DataFrame
        A copy of the model's table, with synthetic readings in the observed column. A row without
        a reading stays blank if the simulator needs it, and is otherwise omitted. A censored row
        keeps its limits if the synthetic reading lies within them, and is otherwise exact.

    Raises
    ------
    TypeError
        If `model` does not come from a model factory.
    ValueError
        If `values` lacks an unknown, names something else or holds an invalid value, or if the
        simulator returns NaN or infinity at `values`.

    See Also
    --------
    predict : Predict new readings from a fit.

    Examples
    --------
    >>> planned = {"x": [1.0, 2.0, 3.0], "y": [0.0, 0.0, 0.0]}
    >>> priors = {"slope": pm.Normal.dist(0, 5)}
    >>> model = bmc.epistemic_model(
    ...     lambda x, slope: slope * x, planned, observed="y", priors=priors, noise=0.01
    ... )
    >>> bmc.simulate(model, {"slope": 2.0}, random_seed=1)["y"].round().tolist()
    [2.0, 4.0, 6.0]
    """
    problem = get_problem(model, "simulate")
    rng = np.random.default_rng(random_seed)
    values = _split_vectors(problem, values)
    true_values = _read_true_values(model, values)
    true_values |= _draw_aleatory_values(
        problem, true_values, values.get(CORRELATION_NAME, 0.0), rng
    )
    for name in problem.roles.nuisance:
        if name not in true_values:
            true_values[name] = evaluate_graphs([model[name]], rng=rng)[0][None]
    frame = _insert_readings(problem, _draw_readings(model, true_values, rng))
    outputs = problem.declaration.outputs
    return outputs.unstack_table(frame) if outputs else frame


def _split_vectors(problem: Problem, values: Mapping[str, TrueValue]) -> dict[str, TrueValue]:
    """Return `values` with the elements of each vector parameter in its place."""
    scalars = dict(values)
    for name, element_names in problem.roles.vectors.items():
        if name in scalars:
            (elements,) = _read_true_value(
                name, scalars.pop(name), pd.RangeIndex(len(element_names))
            )
            scalars.update(zip(element_names, elements, strict=True))
    return scalars


def _list_required_values(
    model: CalibrationModel, values: Mapping[str, TrueValue]
) -> dict[str, pd.Index | None]:
    """Return the labels of each variable that `values` must give, or None for a scalar."""
    problem = model.problem
    table = problem.table
    roles = problem.roles
    output_labels = pd.Index(problem.declaration.observed_names)
    noise_labels = None if problem.noise.by is None else table.get_labels(problem.noise.by)
    if noise_labels is not None and problem.noise.output_dim:
        noise_labels = pd.MultiIndex.from_product([noise_labels, output_labels])
    unit_labels = table.row_labels if table.experiment is None else table.experiments
    labels_by_name: dict[str, pd.Index | None] = dict.fromkeys(roles.epistemic_names)
    labels_by_name |= {term.name: noise_labels for term in problem.noise.unknown_terms}
    for name in roles.aleatory:
        if name in values:
            labels_by_name[name] = unit_labels
        else:
            labels_by_name |= dict.fromkeys(_list_population_variables(model, name))
    for name, nuisance in roles.nuisance.items():
        if name in values:
            labels_by_name[name] = unit_labels if nuisance.is_per_experiment else None
    if discrepancy := problem.discrepancy:
        for name in discrepancy.unknown_names:
            if name == DISCREPANCY_LENGTHSCALE:
                labels_by_name[name] = pd.Index(discrepancy.over) if discrepancy.is_dense else None
            else:
                labels_by_name[name] = output_labels if discrepancy.output_names else None
    return labels_by_name


def _list_population_variables(model: CalibrationModel, name: str) -> list[str]:
    """Return the names of the unknown hyperparameters of the aleatory parameter `name`."""
    sources = model.problem.roles.aleatory[name].sources
    return [variable for variable, source in sources.items() if not isinstance(source, float)]


def _read_true_values(model: CalibrationModel, values: Mapping[str, TrueValue]) -> Values:
    """Validate `values`, and return the required ones as arrays with a leading axis of one draw."""
    problem = model.problem
    labels_by_name = _list_required_values(model, values)
    accepted_names = set(labels_by_name)
    for name in problem.roles.aleatory:
        accepted_names.update(_list_population_variables(model, name))
    if CORRELATION_NAME in model:
        accepted_names.add(CORRELATION_NAME)
    if unexpected_names := [name for name in values if name not in accepted_names]:
        raise ValueError(
            f"values names {format_items(unexpected_names)}, but the unknowns are "
            f"{format_items(labels_by_name)}"
        )
    if missing_names := [name for name in labels_by_name if name not in values]:
        raise ValueError(f"values needs the true value of {format_items(missing_names)} too")

    true_values = {
        name: _read_true_value(name, values[name], labels)
        for name, labels in labels_by_name.items()
    }
    populations = problem.roles.aleatory.values()
    for population in populations:
        if isinstance(population, FamilyPopulation) and population.name not in true_values:
            population.require_valid_hyperparameters(true_values)
    sd_names = [name for population in populations for name in population.scale_names]
    sd_names += [term.name for term in problem.noise.unknown_terms if term.is_scale]
    for name in sd_names:
        if name in true_values and (true_values[name] < 0).any():
            raise ValueError(
                f"{name!r} is a standard deviation, and cannot be negative, but is {values[name]!r}"
            )
    positive_names = problem.discrepancy.unknown_names if problem.discrepancy else []
    if problem.noise.is_student_t and NU_NAME in true_values:
        positive_names.append(NU_NAME)
    for name in positive_names:
        if (true_values[name] <= 0).any():
            raise ValueError(f"{name!r} must be positive, but is {values[name]!r}")
    return true_values


def _read_value_by_label_and_output(name: str, value: Any, labels: pd.MultiIndex) -> np.ndarray:
    """Return a noise term over (draw, label of `Noise(by=...)`, observed column), for one draw.

    `value` is a number, an array over (label, column), or a dict of each column's values by label.
    """
    noise_labels = labels.unique(0)
    output_names = labels.unique(1)
    if not isinstance(value, Mapping | pd.Series | pd.DataFrame):
        shape = (len(noise_labels), len(output_names))
        if np.shape(value) not in ((), shape):
            raise ValueError(f"{name!r} must have shape {shape}, but has {np.shape(value)}")
        value = dict(zip(output_names, np.broadcast_to(value, shape).T, strict=True))
    if missing_names := [output for output in output_names if output not in value]:
        raise ValueError(f"{name!r} has no value for {format_items(missing_names)}")
    columns = [_read_true_value(name, value[output], noise_labels) for output in output_names]
    return np.stack(columns, axis=-1)


def _read_true_value(name: str, value: TrueValue, labels: pd.Index | None) -> np.ndarray:
    """Return `value` in the order of `labels`, with a leading axis of one draw."""
    if isinstance(labels, pd.MultiIndex):
        return _read_value_by_label_and_output(name, value, labels)
    if labels is not None and isinstance(value, Mapping | pd.Series):
        series = pd.Series(value)
        indices = find_label_indices(series.index, labels)
        if (indices < 0).any():
            raise ValueError(f"{name!r} has no value for {format_items(labels[indices < 0])}")
        value = series.iloc[indices]
    array = np.asarray(value, dtype=float)
    shape = () if labels is None else (len(labels),)
    if array.shape not in ((), shape) or not np.isfinite(array).all():
        raise ValueError(f"{name!r} must be finite with shape {shape}, but is {value!r}")
    return np.broadcast_to(array, (1, *shape))


def _read_correlation(problem: Problem, value: TrueValue, selected_names: list[str]) -> np.ndarray:
    """Return the correlation matrix of `selected_names`, with a leading axis of one draw."""
    names = list(problem.roles.aleatory)
    matrix = np.asarray(value, dtype=float)
    if matrix.ndim == 0:
        matrix = np.where(np.eye(len(names)), 1.0, matrix)
    is_valid = (
        matrix.shape == (len(names), len(names))
        and np.allclose(matrix, matrix.T)
        and np.allclose(np.diag(matrix), 1)
        and np.linalg.eigvalsh(matrix)[0] > _MIN_EIGENVALUE
    )
    if not is_valid:
        raise ValueError(
            f"{CORRELATION_NAME} must be a correlation matrix over {format_items(names)}, "
            f"but is {value!r}"
        )
    indices = [names.index(name) for name in selected_names]
    return matrix[np.ix_(indices, indices)][None]


def _draw_aleatory_values(
    problem: Problem, true_values: Values, correlation: TrueValue, rng: np.random.Generator
) -> Values:
    """Draw each unit's values of the aleatory parameters that `true_values` lacks."""
    populations = {
        name: population
        for name, population in problem.roles.aleatory.items()
        if name not in true_values
    }
    if not populations:
        return {}
    matrix = None
    if problem.is_correlated:
        matrix = _read_correlation(problem, correlation, list(populations))
    roles = replace(problem.roles, aleatory=populations)
    group_indices = {level: problem.table.get_group_index(level) for level in roles.levels}
    population = PopulationDraws.from_roles(roles, true_values, 1, matrix)
    return population.draw_grouped_values(group_indices, rng)


def _draw_readings(
    model: CalibrationModel, true_values: Values, rng: np.random.Generator
) -> np.ndarray:
    """Return one draw of the readings, with emulator error and discrepancy, before censoring."""
    problem = model.problem
    row_count = len(problem.table)
    (eta,), params = problem.compute_noise_parameters(true_values)
    if problem.emulator_error:
        scale = problem.compute_scale_slope(eta) * problem.compute_emulator_error_scale(true_values)
        eta = eta + (scale * problem.emulator_error.draw_errors(1, rng))[0]
    readings = problem.observation_model.draw_observations(eta, select_elements(params, 0), rng)
    if discrepancy := problem.discrepancy:
        gaussian = model.graphs.gaussian
        assert gaussian is not None and gaussian.process is not None
        scales = {
            model[name]: np.asarray(true_values[name][0]) for name in discrepancy.unknown_names
        }
        delta = gaussian.process.draw_prior(pt.constant(rng.standard_normal(row_count)))
        readings += evaluate_graphs([delta], scales)[0]
    readings = problem.to_reading_scale(readings)
    is_failed = ~np.isfinite(readings) & ~_find_censored_readings(problem, readings)
    if is_failed.any():
        raise ValueError(
            "the simulator gives NaN or infinity at these values, or an output that the noise "
            f"does not allow, in rows {format_items(problem.table.frame.index[is_failed], 5)}"
        )
    return readings


def _find_censored_readings(problem: Problem, readings: np.ndarray) -> np.ndarray:
    """Return the mask of the `readings` that lie in the interval of a censored row."""
    bounds = problem.reading_bounds
    return bounds.is_censored & (bounds.lower <= readings) & (readings <= bounds.upper)


def _insert_readings(problem: Problem, readings: np.ndarray) -> pd.DataFrame:
    """Return a copy of the simulator's table, with `readings` in the rows that have a reading."""
    simulator = problem.simulator
    if simulator.measured_rows is None:
        frame = problem.table.frame.copy()
        column = readings
    else:
        frame = simulator.table.frame.copy()
        column = np.full(len(frame), np.nan)
        column[simulator.measured_rows] = readings
    observed = problem.declaration.observed
    frame[observed] = column
    if (censoring := problem.declaration.censoring) is None:
        return frame
    rows = simulator.select_measured_rows(np.arange(len(frame)))
    is_censored = _find_censored_readings(problem, readings)
    return censor_readings(frame, rows, observed, censoring, is_censored, problem.readings)
