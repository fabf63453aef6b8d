"""Predictions that keep epistemic and aleatory uncertainty on separate axes."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from bmc_pymc.analysis.draws import Draws, add_fitted_unit_values, select_draws
from bmc_pymc.analysis.margins.aleatory_sample import Components, attach_source
from bmc_pymc.analysis.margins.component_noise import ComponentNoise
from bmc_pymc.analysis.margins.extrapolation import mark_extrapolated
from bmc_pymc.analysis.margins.populations import Populations
from bmc_pymc.analysis.prediction.input_only_rows import fill_input_only_rows
from bmc_pymc.analysis.prediction.model_error import (
    draw_aleatory_delta,
    find_aleatory_rows,
    has_epistemic_error,
)
from bmc_pymc.analysis.prediction.nested_units import NestedUnits
from bmc_pymc.analysis.prediction.posterior_error import draw_prediction_error
from bmc_pymc.analysis.prediction.row_model import RowModel
from bmc_pymc.analysis.prediction.unstacking import unstack_prediction
from bmc_pymc.backend.batched import iterate_chunks
from bmc_pymc.core.errors import format_items, warn_user
from bmc_pymc.declarations.labels import find_label_indices
from bmc_pymc.declarations.populations import Level
from bmc_pymc.declarations.table import Table, TableData
from bmc_pymc.declarations.units import UNITS_ATTRIBUTE, assign_units
from bmc_pymc.inference.surrogate.result import (
    count_calls_per_run,
    get_surrogate_model,
    warn_of_calls,
)
from bmc_pymc.likelihood.gaussian_noise import GaussianNoise
from bmc_pymc.likelihood.protocol import ObservationModel
from bmc_pymc.model.builder import format_variable_name
from bmc_pymc.model.calibration import CalibrationModel, get_problem
from bmc_pymc.model.new_tables import read_prediction_table
from bmc_pymc.model.problem import Problem

# A larger prediction would exhaust the memory of a typical workstation.
MAX_PREDICTION_BYTES = 8e9
_BYTES_PER_VALUE = 8


def predict(
    model: CalibrationModel,
    idata: xr.DataTree,
    data: TableData | None = None,
    *,
    draws: int = 200,
    aleatory_draws: int = 100,
    new: bool = False,
    random_seed: int | np.random.Generator | None = None,
) -> xr.DataTree:
    """Predict the simulator's output and new readings from a fit.

    The two kinds of uncertainty are on separate axes [1]_. ``chain`` and ``draw`` are epistemic:
    they index the posterior draws, shared nuisance values, a shared discrepancy and an emulator's
    error. ``aleatory_draw`` indexes what varies when an experiment is repeated: the noise, and a
    new experiment's aleatory parameters, nuisance values and discrepancy.

    Parameters
    ----------
    model : CalibrationModel
        The model that was fitted.
    idata : xarray.DataTree
        The result of `sample` for `model`.
    data : pandas.DataFrame or dict of array_like, optional
        The inputs to predict at. The default is the fitted rows. A fitted experiment keeps its
        fitted values, and any other label is a new experiment. A table without the experiment
        column is one new experiment. With nested groups, the same holds at each level. A row whose
        reading is blank, and that lacks a value needed to predict it, is given to the simulator as
        in a fit and is omitted from the result.
    draws : int, default 200
        The number of posterior draws to use, in total over the chains.
    aleatory_draws : int, default 100
        The number of aleatory draws for each posterior draw.
    new : bool, default False
        Whether to treat every label as a new experiment, even if it was fitted. A model with
        nuisance parameters or an unshared discrepancy needs an ``experiment`` column for this.
    random_seed : int or numpy.random.Generator, optional
        The seed of the random draws.

    Returns
    -------
    xarray.DataTree
        The group ``predictions`` holds the simulator's output ``eta``, any discrepancy ``delta``,
        and the readings under the observed column's name, over (chain, draw, aleatory_draw, obs).
        ``eta`` and ``delta`` lack ``aleatory_draw`` if they do not vary along it. With an emulator,
        ``eta`` includes its error, and the coordinate ``emulator_extrapolated`` marks the draws
        outside its training runs. The group ``predictions_constant_data`` holds the inputs.
        Predicted readings are never censored. Under ``Noise(log=True)``, ``delta`` is added to the
        logarithm of ``eta``. With several observed columns, each is a variable, and ``eta`` and
        ``delta`` have the further dimension ``output``.

    Raises
    ------
    TypeError
        If `model` does not come from a model factory, or `idata` has no ``posterior`` group.
    ValueError
        If `idata` is the result of another model, `data` lacks a required column or value, `new`
        needs an experiment column that the model lacks, or the result would exceed 8 GB.

    See Also
    --------
    tolerance_limit : Compute a limit with stated coverage and confidence from a prediction.
    propagate : Propagate a fit through another simulator.

    References
    ----------
    .. [1] Porter and Mousseau. Understanding aleatory and epistemic parameter uncertainty in
       statistical models. Sandia National Laboratories.

    Examples
    --------
    >>> data = {"x": [1.0, 2.0, 3.0], "y": [2.1, 3.9, 6.0]}  # synthetic
    >>> priors = {"slope": pm.Normal.dist(0, 5)}
    >>> model = bmc.epistemic_model(
    ...     lambda x, slope: slope * x, data, observed="y", priors=priors, noise=0.1
    ... )
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> readings = bmc.predict(model, idata, {"x": [5.0]}, random_seed=1).predictions["y"]
    >>> readings.dims
    ('chain', 'draw', 'aleatory_draw', 'obs')
    >>> round(float(readings.mean()))
    10
    """
    fitted = get_problem(model, "predict")
    rng = np.random.default_rng(random_seed)
    if (outputs := fitted.declaration.outputs) is None:
        return predict_rows(model, idata, data, draws, aleatory_draws, new, rng)
    if data is None:
        simulator = fitted.simulator
        table = fitted.table if simulator.measured_rows is None else simulator.table
        data = outputs.unstack_table(table.frame)
        # `Noise(cov=...)` describes the fitted readings alone, and not the blank cells beside them.
        stacked = outputs.stack_table(data) if fitted.observation_model.is_independent else None
    else:
        stacked = outputs.stack_table(data)
    tree = predict_rows(model, idata, stacked, draws, aleatory_draws, new, rng)
    return unstack_prediction(tree, outputs, data, fitted.physical_units)


def predict_rows(
    model: CalibrationModel,
    idata: xr.DataTree,
    data: TableData | None,
    draws: int,
    aleatory_draws: int,
    new: bool,
    rng: np.random.Generator,
) -> xr.DataTree:
    """Return `predict`'s result, without converting between wide and stacked tables.

    With several observed columns, `data` and the result have one row for each reading.
    """
    fitted = model.problem
    new = new or fitted.declaration.has_row_experiments
    # A surrogate from `sample(max_calls=...)` covers the fitted units' parameter values only.
    if not (fitted.simulator.call_plan.is_per_row or (new and fitted.roles.per_unit_names)):
        model = get_surrogate_model(model, idata)
        fitted = model.problem
    if new:
        _require_redrawable_terms(fitted)
    is_predicted = None
    if data is None:
        problem = fitted
        missing_levels: list[str] = []
    else:
        data, is_predicted = fill_input_only_rows(fitted, data)
        table, missing_levels = read_prediction_table(fitted, data)
        problem = fitted.with_table(table)
    new_levels = fitted.table.levels if new else missing_levels
    fitted_group_indices = _match_groups(fitted, problem.table, new_levels)
    fitted_unit_indices = fitted_group_indices[fitted.roles.levels[-1]]

    has_fitted_groups = any((indices >= 0).any() for indices in fitted_group_indices.values())
    needs_unit_values = has_fitted_groups or has_epistemic_error(problem, fitted_unit_indices)
    posterior_draws = select_draws(model, idata, draws, shared_only=not needs_unit_values)
    array_count = 3 if find_aleatory_rows(problem, fitted_unit_indices).any() else 2
    validate_prediction_size(len(posterior_draws), aleatory_draws, len(problem.table), array_count)
    target = None if data is None and not new else problem
    row_model = _build_row_model(model, posterior_draws, target, fitted_group_indices, rng)
    if problem.simulator.capabilities.uses_plain_calls:
        has_repeats = row_model.is_eta_aleatory or row_model.has_new_noise_labels
        run_count = len(posterior_draws) * (aleatory_draws if has_repeats else 1)
        warn_of_calls(idata, "predict", run_count * count_calls_per_run(problem))
    components, arrays = _draw_variables(row_model, aleatory_draws, data is None, rng)

    tree = _build_result_tree(problem, arrays, posterior_draws, missing_levels)
    if components.extrapolated is not None:
        _mark_extrapolation(tree, components.extrapolated, row_model)
    _attach_sources(tree, row_model, components, rng)
    return tree if is_predicted is None else tree.isel(obs=is_predicted)


def validate_prediction_size(
    draws: int, aleatory_draws: object, outputs: int, array_count: int = 2
) -> None:
    """Raise unless `aleatory_draws` is a positive integer and the result is small enough.

    The result is `array_count` arrays, each of `draws` × `aleatory_draws` × `outputs` values.
    """
    if not isinstance(aleatory_draws, int | np.integer) or aleatory_draws < 1:
        raise ValueError(
            f"aleatory_draws must be a whole number of at least 1, not {aleatory_draws!r}"
        )
    byte_count = _BYTES_PER_VALUE * array_count * draws * int(aleatory_draws) * outputs
    if byte_count > MAX_PREDICTION_BYTES:
        raise ValueError(
            f"{draws} draws × {aleatory_draws} aleatory draws × {outputs:,} rows would take "
            f"{byte_count / 1e9:.0f} GB, and the limit is {MAX_PREDICTION_BYTES / 1e9:.0f} GB; "
            "reduce draws or aleatory_draws, or predict the rows in batches"
        )


def _require_redrawable_terms(fitted: Problem) -> None:
    """Reject `new=True` if it would keep fitted values that belong to the fitted experiment."""
    if fitted.table.experiment is not None:
        return
    terms = [f"the nuisance parameter {name!r}" for name in fitted.roles.nuisance]
    if fitted.discrepancy and not fitted.discrepancy.shared:
        terms.append("the discrepancy")
    if terms:
        raise ValueError(
            f"new=True cannot redraw {' or '.join(terms)}, because the model has no experiment "
            "column. To predict a new experiment, declare the model with experiment=, naming a "
            "column that may hold a single label. To keep the fitted values, omit new=True"
        )


def _match_groups(
    fitted: Problem, table: Table, new_levels: Collection[str]
) -> dict[Level, np.ndarray]:
    """Return, by level, the index in the fit of each group of `table`, or -1 for a new one."""
    if table.experiment is None:
        return {None: np.full(table.unit_count, -1)}
    indices: dict[Level, np.ndarray] = {}
    for level in table.levels:
        groups = table.build_group_frame(level)
        is_new = level in new_levels
        indices[level] = (
            np.full(len(groups), -1) if is_new else fitted.table.find_groups(level, groups)
        )
    return indices


def _build_row_model(
    model: CalibrationModel,
    draws: Draws,
    target: Problem | None,
    fitted_group_indices: Mapping[Level, np.ndarray],
    rng: np.random.Generator,
) -> RowModel:
    """Draw every epistemic quantity for the rows of `target`, or for the fitted rows if None."""
    fitted = model.problem
    problem = target or fitted
    fitted_unit_indices = fitted_group_indices[fitted.roles.levels[-1]]
    is_fitted_unit = fitted_unit_indices >= 0
    if fitted.roles.aleatory and is_fitted_unit.any():
        draws = replace(draws, values=add_fitted_unit_values(model, draws, rng))
    error = draw_prediction_error(model, draws, target, fitted_unit_indices, rng)
    populations = Populations.from_fit(fitted, draws.values, len(draws), rng)
    nested_units = None
    if is_fitted_unit.all():
        populations = populations.select_parameters([])
    elif fitted.roles.score_names:
        nested_units = NestedUnits.from_fit(
            model, draws.values, len(draws), problem.table, fitted_group_indices
        )
        populations = nested_units.build_populations(populations)
    return RowModel(
        problem=problem,
        values=draws.values,
        fitted_unit_indices=fitted_unit_indices,
        noise_label_indices=_match_noise_labels(fitted, problem.table, fitted_group_indices),
        populations=populations,
        error=error,
        nested_units=nested_units,
    )


def _match_noise_labels(
    fitted: Problem, table: Table, fitted_group_indices: Mapping[Level, np.ndarray]
) -> np.ndarray | None:
    """Return the index in the fit of each noise label of `table`, or -1 for a new group."""
    column = fitted.noise.by
    if column is None:
        return None
    if column in table.levels:
        return fitted_group_indices[column]
    fitted_labels = fitted.table.get_labels(column)
    labels = table.get_labels(column)
    indices = find_label_indices(fitted_labels, labels)
    if (indices < 0).any():
        raise ValueError(
            f"no noise was fitted for {column} {format_items(labels[indices < 0])}; "
            f"the fitted labels are {format_items(fitted_labels)}"
        )
    return indices


def _draw_variables(
    row_model: RowModel, aleatory_draws: int, is_fitted_table: bool, rng: np.random.Generator
) -> tuple[Components, dict[str, np.ndarray]]:
    """Return the evaluated components, and the result's variables over (draw, [repeat,] row)."""
    problem = row_model.problem
    error = row_model.error
    can_predict_readings = is_fitted_table or problem.observation_model.is_independent
    # Readings that cannot be predicted are drawn without their covariance, and discarded below.
    observation_model = problem.observation_model if can_predict_readings else GaussianNoise()
    components, readings = _draw_readings(row_model, aleatory_draws, observation_model, rng)
    observed = format_variable_name(problem.declaration.observed)
    eta = components.mean if row_model.is_eta_aleatory else components.mean[:, 0]
    arrays = {"eta": problem.to_reading_scale(eta), observed: readings}
    if error.aleatory_sd is not None:
        arrays["delta"] = draw_aleatory_delta(problem, row_model.values, error, aleatory_draws, rng)
        readings += arrays["delta"]
    elif error.delta is not None:
        arrays["delta"] = error.delta
        readings += error.delta[:, None]
    arrays[observed] = problem.to_reading_scale(readings)
    if not can_predict_readings:
        names = format_items(problem.declaration.observed_names)
        warn_user(f"Noise(cov=...) describes the fitted rows alone, so {names} is not predicted")
        del arrays[observed]
    if nan_count := int(np.isnan(eta).sum()):
        failure = "NaN or a negative output" if problem.noise.is_log else "NaN"
        warn_user(f"the simulator gave {failure} in {nan_count:,} of {eta.size:,} values")
    elif nan_count := int(np.isnan(readings).sum()):
        warn_user(
            f"{nan_count:,} of {readings.size:,} readings are NaN, because the parameters of "
            f"{observation_model.name} are invalid at the simulator's output"
        )
    return components, arrays


def _draw_readings(
    row_model: RowModel,
    aleatory_draws: int,
    observation_model: ObservationModel,
    rng: np.random.Generator,
) -> tuple[Components, np.ndarray]:
    """Return the draws of eta, and of the readings without a discrepancy.

    The noise parameters are kept only for a black box, whose runs the summaries reuse.
    """
    simulator = row_model.problem.simulator
    draw_count = row_model.populations.draw_count
    row_count = len(row_model.problem.table)
    needs_repeats = row_model.is_eta_aleatory or row_model.has_new_noise_labels
    repeat_count = aleatory_draws if needs_repeats else 1
    eta = np.empty((draw_count, repeat_count, row_count))
    stores_runs = simulator.capabilities.is_expensive
    stored_terms = row_model.problem.noise.terms if stores_runs else ()
    stored_params = {term.name: np.empty(eta.shape) for term in stored_terms}
    is_extrapolated = np.zeros(eta.shape, dtype=bool)
    readings = np.empty((draw_count, aleatory_draws, row_count))
    for chunk in iterate_chunks(draw_count, aleatory_draws * row_count):
        components = row_model.compute_components(chunk, repeat_count, None, rng)
        eta[chunk] = components.mean
        assert components.noise is not None
        for name, array in stored_params.items():
            array[chunk] = components.noise.params[name]
        if components.extrapolated is not None:
            is_extrapolated[chunk] = components.extrapolated
        outputs = np.broadcast_to(components.mean, readings[chunk].shape)
        readings[chunk] = observation_model.draw_observations(outputs, components.noise.params, rng)
    mask = (
        is_extrapolated
        if simulator.capabilities.has_emulator_error or row_model.extrapolation_log
        else None
    )
    noise = ComponentNoise(observation_model, stored_params) if stores_runs else None
    return Components(eta, extrapolated=mask, noise=noise), readings


def _build_result_tree(
    problem: Problem, arrays: dict[str, np.ndarray], draws: Draws, missing_levels: list[str]
) -> xr.DataTree:
    """Label `arrays`, over (draw, [repeat,] row), and add the inputs as a second group."""
    table = problem.table
    variables = {}
    for name, array in arrays.items():
        inner_dims = ["aleatory_draw", "obs"] if array.ndim == 3 else ["obs"]
        shape = (len(draws.chain), len(draws.draw), *array.shape[1:])
        variables[name] = (["chain", "draw", *inner_dims], array.reshape(shape))
    row_coords = {"obs": table.row_labels.to_numpy()}
    predictions = xr.Dataset(variables, {"chain": draws.chain, "draw": draws.draw} | row_coords)
    if "aleatory_draw" in predictions.dims:
        predictions["aleatory_draw"] = np.arange(predictions.sizes["aleatory_draw"])
    columns = problem.argument_columns | problem.mean_input_columns
    for level in table.levels:
        if level not in missing_levels:
            labels = table.build_group_frame(table.levels[-1])[level]
            columns[level] = pd.Index(labels)[table.experiment_index].to_numpy()
    input_variables = {
        format_variable_name(name): ("obs", column)
        for name, column in columns.items()
        if name != "obs"
    }
    inputs = xr.Dataset(input_variables, row_coords)
    units = {format_variable_name(name): text for name, text in problem.physical_units.items()}
    _assign_prediction_units(problem, predictions)
    return xr.DataTree.from_dict(
        {"predictions": predictions, "predictions_constant_data": assign_units(inputs, units)}
    )


def _assign_prediction_units(problem: Problem, predictions: xr.Dataset) -> None:
    """Give the readings' physical units to each variable that is known to have them."""
    observed = problem.declaration.observed
    names = [format_variable_name(observed)]
    # The output of another observation model may be a rate, a probability or a logit.
    if problem.observation_model.get_gaussian_form() is not None or problem.noise.is_student_t:
        names += ["eta"] if problem.noise.is_log else ["eta", "delta"]
    if observed in problem.physical_units:
        for name in set(names) & set(predictions):
            predictions[name].attrs[UNITS_ATTRIBUTE] = problem.physical_units[observed]


def _mark_extrapolation(
    tree: xr.DataTree, is_extrapolated: np.ndarray, row_model: RowModel
) -> None:
    """Add the mask `is_extrapolated`, over (draw, repeat, row), to the predictions."""
    predictions = tree["predictions"].to_dataset()
    eta = predictions["eta"]
    mask = is_extrapolated if row_model.is_eta_aleatory else is_extrapolated[:, 0]
    mask_variable = xr.Variable(eta.dims, mask.reshape(eta.shape))
    log = row_model.extrapolation_log
    tree["predictions"].dataset = mark_extrapolated(predictions, mask_variable, log)
    if mask.any():
        warn_user(
            f"the emulator extrapolates in {mask.sum():,} of {mask.size:,} values, which the "
            f"summaries treat as unknown. {log.format_advice()}"
        )


def _attach_sources(
    tree: xr.DataTree, row_model: RowModel, components: Components, rng: np.random.Generator
) -> None:
    """Attach to each aleatory variable the `MixtureSource` from which its tails are computed."""
    problem = row_model.problem
    variables = tree["predictions"].data_vars
    observed = format_variable_name(problem.declaration.observed)
    stored_components = components if problem.simulator.capabilities.is_expensive else None

    def attach_mixture(name: str, is_reading: bool) -> None:
        seed = int(rng.integers(2**62))
        attach_source(variables[name], row_model.build_source(is_reading, stored_components, seed))

    if observed in variables:
        attach_mixture(observed, is_reading=True)
    if row_model.is_eta_aleatory:
        attach_mixture("eta", is_reading=False)
    if row_model.error.aleatory_sd is not None:
        attach_source(variables["delta"], row_model.build_delta_source())
