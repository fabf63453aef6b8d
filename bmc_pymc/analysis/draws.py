"""Posterior draws as plain arrays, checked against the model that they are used with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.labels import strip_label
from bmc_pymc.declarations.vectors import add_vector_elements
from bmc_pymc.inference.results import THINNED_GROUP
from bmc_pymc.inference.surrogate.result import get_surrogate_model
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.fingerprint import FINGERPRINT_ATTRIBUTE, require_same_model
from bmc_pymc.model.latent_values import draw_integrated_values

type Results = xr.DataTree | Mapping[Any, xr.DataTree]


@dataclass(frozen=True)
class Draws:
    """Posterior draws by variable name, with the chains concatenated along the first axis.

    `chain` and `draw` are the coordinates of the selected draws in the posterior.
    """

    values: dict[str, np.ndarray]
    chain: np.ndarray
    draw: np.ndarray

    def __len__(self) -> int:
        return len(self.chain) * len(self.draw)


def get_posterior(idata: xr.DataTree) -> xr.Dataset:
    """Return the posterior group, or raise TypeError if `idata` is not a sampling result.

    Each element of a vector parameter is added as a scalar variable.
    """
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise TypeError(
            "expected the result of bmc.sample or pm.sample, with a posterior group, but got "
            f"a {type(idata).__name__} without one"
        )
    return add_vector_elements(idata["posterior"].to_dataset())


def get_posterior_with_units(idata: xr.DataTree) -> xr.Dataset:
    """Return the posterior with the parameter values of each unit (experiment, or else row).

    If those values are thinned, only the draws that have them are returned.
    """
    posterior = get_posterior(idata)
    if THINNED_GROUP not in idata.children:
        return posterior
    thinned = idata[THINNED_GROUP].to_dataset()
    merged = posterior.merge(thinned, join="inner", compat="override", combine_attrs="override")
    return merged if merged.sizes["chain"] and merged.sizes["draw"] else posterior


def normalize_results(results: Results) -> dict[str, xr.DataTree]:
    """Return the validated results by name. A single result gets the empty string as its name."""
    named: dict[str, Any]
    if isinstance(results, xr.DataTree) or not isinstance(results, Mapping):
        named = {"": results}
    else:
        named = {str(name): result for name, result in results.items()}
    if not named:
        raise ValueError("the dict of results is empty")
    for result in named.values():
        get_posterior(result)
    return named


def match_models(model: Any, results: Mapping[str, xr.DataTree]) -> dict[str, Any]:
    """Return the model of each result, given one shared model or a dict with the same keys."""
    if not isinstance(model, Mapping):
        return dict.fromkeys(results, model)
    models = {str(name): value for name, value in model.items()}
    if models.keys() != results.keys():
        raise ValueError(
            f"the models have the keys {format_items(models)}, but the results have "
            f"{format_items(results)}; the keys must be the same"
        )
    return models


def select_draws(
    model: CalibrationModel, idata: xr.DataTree, draw_count: int, shared_only: bool = False
) -> Draws:
    """Return up to `draw_count` evenly spaced draws. Raise if `idata` is another model's result.

    With `shared_only`, the aleatory values of each unit (experiment, or else row) are omitted.
    Otherwise the selection is from the draws for which each unit's sampled values are stored.
    """
    posterior = get_posterior(idata)
    problem = model.problem
    if not isinstance(draw_count, int | np.integer) or draw_count < 1:
        raise ValueError(f"draws must be a whole number of at least 1, not {draw_count!r}")
    aleatory_names = problem.roles.aleatory_variable_names
    if shared_only:
        posterior = posterior.drop_vars(aleatory_names, errors="ignore")
    elif any(name not in posterior for name in problem.free_aleatory_names):
        posterior = get_posterior_with_units(idata)
    selected = _thin_posterior(posterior, draw_count)

    model_names = [rv.name for rv in model.unobserved_RVs if rv.name in model.declared_names]
    if missing := [
        name for name in model_names if name not in selected and name not in aleatory_names
    ]:
        raise ValueError(
            f"the result has no {format_items(missing)}, so it belongs to another model or was "
            f"restricted by var_names; it has {format_items(selected.data_vars)}"
        )
    selected_count = selected.sizes["chain"] * selected.sizes["draw"]
    values = {}
    for name in {*model_names, *problem.roles.aleatory} & set(map(str, selected.data_vars)):
        array = selected[name].transpose("chain", "draw", ...)
        _require_matching_labels(model, array)
        values[name] = array.values.reshape(selected_count, *array.shape[2:])
    if FINGERPRINT_ATTRIBUTE in posterior.attrs:
        sampled_model = get_surrogate_model(model, idata)
        require_same_model(sampled_model, posterior.attrs[FINGERPRINT_ATTRIBUTE], idata)
    return Draws(values, selected["chain"].values, selected["draw"].values)


def _thin_posterior(posterior: xr.Dataset, draw_count: int) -> xr.Dataset:
    """Return evenly spaced draws from the largest number of chains that divides `draw_count`.

    If no such number of chains holds enough draws, all chains are used, and fewer are returned.
    """
    max_chain_count = posterior.sizes["chain"]
    chain_length = posterior.sizes["draw"]
    divisors = (
        count
        for count in range(max_chain_count, 0, -1)
        if draw_count % count == 0 and draw_count <= count * chain_length
    )
    chain_count = next(divisors, max_chain_count)
    draws_per_chain = min(draw_count // chain_count, chain_length)
    draw_indices = np.linspace(0, chain_length - 1, draws_per_chain).round().astype(int)
    return posterior.isel(chain=slice(chain_count), draw=draw_indices)


def _require_matching_labels(model: CalibrationModel, array: xr.DataArray) -> None:
    """Raise if the coordinates of `array` are not the model's. Rows need only match in number."""
    for dim in set(array.dims) & set(model.coords):
        expected = list(model.coords[dim])
        is_matching = array.sizes[dim] == len(expected)
        if is_matching and dim != "obs":
            is_matching = list(map(strip_label, array[dim].values)) == expected
        if not is_matching:
            raise ValueError(f"the result is of other data: its {dim!r} labels are not the model's")


def add_fitted_unit_values(
    model: CalibrationModel, draws: Draws, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return the draws with each unit's aleatory values, drawing those that were integrated out."""
    problem = model.problem
    values = draws.values
    needs_conditional_draws = any(name not in values for name in problem.integrated_names)
    required_names = [*problem.sampled_names, *problem.roles.outer_level_names]
    if needs_conditional_draws:
        required_names += problem.roles.score_names
    if missing := [name for name in required_names if name not in values]:
        raise ValueError(
            f"the result does not hold each experiment's {format_items(missing)}; sample "
            "again without var_names, or predict with new=True"
        )
    if not needs_conditional_draws:
        return values
    return values | draw_integrated_values(model, values, rng)
