"""The groups that a budgeted fit adds to its result, and the surrogate model that they restore."""

from collections.abc import Sequence
from hashlib import sha256
from weakref import WeakKeyDictionary

import numpy as np
import xarray as xr

from bmc_pymc.core.errors import warn_user
from bmc_pymc.inference.surrogate.layout import RunLayout
from bmc_pymc.inference.surrogate.predictor import Surrogate
from bmc_pymc.inference.surrogate.runs import RunTable
from bmc_pymc.inference.surrogate.substitution import SurrogateProblem, build_surrogate_model
from bmc_pymc.inference.surrogate.validation import MAX_ERROR, HeldOutBatch, compute_rms
from bmc_pymc.model.builder import format_variable_name
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.problem import Problem

RUNS_GROUP = "simulator_runs"
HISTORY_GROUP = "surrogate_history"
SURROGATE_GROUP = "surrogate"
# The attribute of the posterior that says why the surrogate or the search has not converged.
PROBLEM_ATTRIBUTE = "surrogate_problem"
# The confidence of the statement of how much of the prior was searched.
_SEARCH_CONFIDENCE = 0.95

# For each model, its latest surrogate model and the key that it was built for. Building one takes
# as long as a declaration, and a report needs it many times.
_surrogate_models: WeakKeyDictionary[CalibrationModel, tuple[object, CalibrationModel]]
_surrogate_models = WeakKeyDictionary()


def get_surrogate_model[Model](model: Model, idata: xr.DataTree) -> Model | CalibrationModel:
    """Return the model that `idata` was sampled from, which makes no call if it had `max_calls`.

    That model has the stored surrogate as its simulator. It is accurate only for the fitted rows,
    and for parameter values near the posterior. For any other result, `model` itself is returned.
    """
    if not (isinstance(model, CalibrationModel) and isinstance(idata, xr.DataTree)):
        return model
    if SURROGATE_GROUP not in idata.children or isinstance(model.problem, SurrogateProblem):
        return model
    group = idata[SURROGATE_GROUP].to_dataset()
    if group.attrs["simulator_inputs"] != hash_simulator_inputs(model.problem):
        raise ValueError(
            "the result is of another model: the simulator's parameters or columns differ from "
            "this one's. Declare the model as it was sampled, or sample this one"
        )
    data_digest = _hash_arrays([variable.get_value() for variable in model.data_vars])
    key = (
        _hash_arrays([array.values for array in group.values()]),
        data_digest,
        len(model.named_vars),
    )
    if model not in _surrogate_models or _surrogate_models[model][0] != key:
        slope_columns = group["slope_column"].values.tolist() if "slope_column" in group else []
        surrogate_model = build_surrogate_model(model, Surrogate.from_dataset(group), slope_columns)
        _surrogate_models[model] = (key, surrogate_model)
    return _surrogate_models[model][1]


def warn_of_calls(idata: xr.DataTree, caller: str, call_count: int) -> None:
    """Announce the calls that `caller` is about to make, if `idata` was sampled with a budget."""
    if SURROGATE_GROUP in idata.children:
        warn_user(
            f"{caller} will make about {call_count:,} calls, which max_calls does not limit, "
            "because the stored runs cover only the fitted rows and experiments; for fewer, "
            "reduce draws or aleatory_draws"
        )


def count_calls_per_run(problem: Problem) -> int:
    """Return the most calls that a black box needs for one value of each parameter."""
    shifted_column_count = len(problem.noise.x_error_columns)
    return len(problem.simulator.runner.call_groups) * (1 + shifted_column_count)


def hash_simulator_inputs(problem: Problem) -> str:
    """Return a digest of the simulator's parameter names, fixed values, columns and experiments."""
    simulator = problem.simulator
    fixed = sorted((name, float(value)) for name, value in problem.roles.fixed.items())
    names = np.array([*simulator.parameter_names, *simulator.columns, str(fixed)])
    return _hash_arrays([names, simulator.table.unit_index, *simulator.columns.values()])


def _hash_arrays(arrays: Sequence[np.ndarray]) -> str:
    digest = sha256()
    for array in arrays:
        # The bytes of an object array are addresses.
        is_numeric = array.dtype.kind in "biuf"
        digest.update(array.astype("<f8").tobytes() if is_numeric else str(array.tolist()).encode())
    return digest.hexdigest()


def build_surrogate_group(surrogate: Surrogate, layout: RunLayout) -> xr.Dataset:
    group = surrogate.to_dataset()
    if layout.shifts:
        group["slope_column"] = ("slope", [shift.column for shift in layout.shifts])
    return group.assign_attrs(simulator_inputs=hash_simulator_inputs(layout.problem))


def build_runs_group(runs: RunTable) -> xr.Dataset:
    """Return each run's parameter values, and its outputs at the rows with a reading."""
    layout = runs.layout
    problem = layout.problem
    variables = {}
    coords = {"run": np.arange(len(runs))}
    for name, values in layout.to_arguments(runs.inputs).items():
        dims = [f"{name}_dim_{axis}" for axis in range(values.ndim - 1)]
        if name in problem.roles.per_unit_names:
            dims = [problem.unit_dim]
            if problem.table.experiment:
                coords[problem.unit_dim] = np.array(problem.table.experiments.tolist())
        variables[name] = (["run", *dims], values)
    rows = problem.simulator.select_measured_rows(np.arange(layout.row_count))
    outputs = problem.to_reading_scale(runs.outputs[:, rows])
    variables[format_variable_name(problem.declaration.observed)] = (["run", "obs"], outputs)
    variables["run_failed"] = (["run"], ~np.isfinite(runs.outputs).all(axis=1))
    variables["run_batch"] = (["run"], runs.batch_indices)
    return xr.Dataset(variables, coords)


def build_history_group(history: Sequence[HeldOutBatch]) -> xr.Dataset:
    """Return the calls used after each round, and the errors at that round's runs."""
    errors = np.array([compute_rms(batch.bulk_errors) for batch in history])
    tail_errors = np.array([compute_rms(batch.tail_errors) for batch in history])
    variables = {
        "calls": np.array([batch.call_count for batch in history], dtype=int),
        "error": np.where(np.isfinite(errors), errors, np.nan),
        "tail_error": np.where(np.isfinite(tail_errors), tail_errors, np.nan),
    }
    return xr.Dataset({k: ("round", v) for k, v in variables.items()}, attrs={"limit": MAX_ERROR})


def describe_prior_search(design_size: int, start_count: int, mode_count: int) -> str:
    """Return a statement of how much of the prior was searched."""

    def compute_missable_fraction(draw_count: int) -> float:
        return 1 - (1 - _SEARCH_CONFIDENCE) ** (1 / draw_count)

    return (
        f"{design_size} runs were spread over the prior, so a region with less than "
        f"{compute_missable_fraction(design_size):.0%} of its probability may have had no run. "
        f"{start_count} local searches from the best of them found {mode_count} "
        f"mode{'' if mode_count == 1 else 's'} with mass. A mode whose basin holds less than "
        f"{compute_missable_fraction(start_count):.0%} of the prior may have been missed "
        f"({_SEARCH_CONFIDENCE:.0%} bounds, for random runs and starts)."
    )
