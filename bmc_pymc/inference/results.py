"""Convert a sampler's unconstrained draws into the DataTree that `sample` returns.

A unit is what has its own aleatory values: an experiment, or a row if there are no experiments.
"""

from collections.abc import Collection, Mapping
from functools import cached_property
from importlib.metadata import version
from math import ceil, prod
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_constants, find_observations
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, explicit_graph_inputs

from bmc_pymc.backend.batched import BatchedFunction, iterate_chunks
from bmc_pymc.core.errors import format_items
from bmc_pymc.core.netcdf import enable_variable_checksums
from bmc_pymc.declarations.units import assign_units
from bmc_pymc.inference.draws import Arrays, Draws
from bmc_pymc.inference.result_tree import ResultTree
from bmc_pymc.inference.targets.integrated_levels import IntegratedLevels
from bmc_pymc.model.latent_values import draw_integrated_values, draw_new_values
from bmc_pymc.model.problem import Problem
from bmc_pymc.model.regularizers import list_auxiliary_names

# The group of a result that holds each unit's aleatory values at a subset of the draws.
THINNED_GROUP = "thinned_posterior"
# The maximum size of the units' aleatory values in the posterior group. Larger ones are stored in
# `THINNED_GROUP` instead, unless `var_names` lists them.
MAX_UNIT_VALUE_BYTES = 100e6
# The minimum number of draws in `THINNED_GROUP`, over all chains. `validate` and `compare` need
# this many.
MIN_THINNED_DRAW_COUNT = 400
# The maximum number of draws in `THINNED_GROUP`. No default analysis of units uses more.
MAX_THINNED_DRAW_COUNT = 1_000
_VERSIONS = {name: version(name) for name in ("bmc_pymc", "pymc", "pytensor", "nutpie", "arviz")}


def compute_constrained_values(model: pm.Model, values: Mapping[Variable, np.ndarray]) -> Arrays:
    """Return every free and deterministic variable that these value variables determine."""
    if not values:
        return {}
    absent_variables = set(model.value_vars) - set(values)
    all_graphs = model.replace_rvs_by_values(model.unobserved_RVs)
    graphs = {
        variable.name: graph
        for variable, graph in zip(model.unobserved_RVs, all_graphs, strict=True)
        if absent_variables.isdisjoint(explicit_graph_inputs([graph]))
    }
    function = BatchedFunction(list(values), list(graphs.values()))
    draw_count = len(next(iter(values.values())))
    results: Arrays = {}
    for chunk in iterate_chunks(draw_count, sum(array[0].size for array in values.values())):
        outputs = function(*(array[chunk] for array in values.values()))
        for name, output in zip(graphs, outputs, strict=True):
            if name not in results:
                results[name] = np.empty((draw_count, *output.shape[1:]), output.dtype)
            results[name][chunk] = output
    return results


class ResultBuilder:
    """Decides what a result stores, and adds the variables that the sampler did not draw.

    Parameters
    ----------
    problem
        The model's calibration problem, or None. It is None for a plain PyMC model, and when only
        the first module of a cut (`FirstModule`) is sampled.
    var_names
        The variables to store, or None for the default.
    needs_unit_values
        Whether every draw needs its sampled aleatory values, as the log likelihood does.
    """

    def __init__(
        self,
        model: pm.Model,
        problem: Problem | None,
        var_names: Collection[str] | None,
        needs_unit_values: bool = False,
    ) -> None:
        self._model = model
        self._problem = problem
        self._var_names = var_names
        self._needs_unit_values = needs_unit_values
        self._aleatory_names = list(problem.roles.aleatory) if problem else []
        self._aleatory_variable_names = problem.roles.aleatory_variable_names if problem else []
        known_names = [variable.name for variable in model.unobserved_RVs]
        known_names += [name + suffix for name in self._aleatory_names for suffix in ("", "_new")]
        if unknown_names := [name for name in var_names or () if name not in known_names]:
            raise ValueError(
                f"var_names has {format_items(unknown_names)}, but the variables are "
                f"{format_items(dict.fromkeys(known_names))}"
            )

    @cached_property
    def _unit_value_count(self) -> int:
        """The number of aleatory values in one draw."""
        return self._problem.table.unit_count * len(self._aleatory_names) if self._problem else 0

    @cached_property
    def _always_stores_unit_values(self) -> bool:
        if self._problem is None or not self._aleatory_names:
            return True
        sampled_rvs = {self._model[name] for name in self._problem.free_aleatory_names}
        if sampled_rvs and self._needs_unit_values:
            return True
        other_deterministics = [
            variable
            for variable in self._model.deterministics
            if variable.name not in self._aleatory_variable_names
        ]
        return not sampled_rvs.isdisjoint(ancestors(other_deterministics))

    def stores_unit_values(self, total_draw_count: int) -> bool:
        """Return whether all `total_draw_count` draws of a result keep the aleatory values."""
        if self._always_stores_unit_values:
            return True
        if self._var_names is not None:
            return not set(self._aleatory_variable_names).isdisjoint(self._var_names)
        return 8 * total_draw_count * self._unit_value_count <= MAX_UNIT_VALUE_BYTES

    def count_stored_values(self, total_draw_count: int, shared_dimension: int) -> int:
        """Return the number of values that the result holds for each draw."""
        stores_units = self.stores_unit_values(total_draw_count)
        return shared_dimension + (self._unit_value_count if stores_units else 0)

    def count_thinned_draws(self, chain_count: int) -> int:
        """Return the number of draws of each chain in `THINNED_GROUP`."""
        max_count_in_budget = MAX_UNIT_VALUE_BYTES / (8 * self._unit_value_count)
        return ceil(
            np.clip(max_count_in_budget, MIN_THINNED_DRAW_COUNT, MAX_THINNED_DRAW_COUNT)
            / chain_count
        )

    def _lacks_group_scores(self, values: Arrays) -> bool:
        """Return whether the sampler's target has integrated out the outer levels."""
        score_names = self._problem.roles.score_names if self._problem else []
        return not values.keys() >= set(score_names)

    @cached_property
    def _integrated_levels(self) -> IntegratedLevels:
        return IntegratedLevels.from_model(self._model)

    def _compute_variables(
        self, values: Arrays, shape: tuple[int, int], includes_units: bool, rng: np.random.Generator
    ) -> Arrays:
        """Return the model's variables from value variables by name. `shape` is (chain, draw)."""
        flat_values = {
            variable: np.concatenate(values[variable.name])
            for variable in self._model.value_vars
            if variable.name in values
        }
        integrated_values: Arrays = {}
        if includes_units and self._lacks_group_scores(values):
            scores, integrated_values = self._integrated_levels.draw_group_values(flat_values, rng)
            flat_values |= scores
        variables = compute_constrained_values(self._model, flat_values) | integrated_values
        if self._problem:
            if self._problem.integrated_names and includes_units and not integrated_values:
                variables |= draw_integrated_values(self._model, variables, rng)
            new_values = draw_new_values(self._problem, variables, prod(shape), 1, rng)
            variables |= {f"{name}_new": array[:, 0] for name, array in new_values.items()}
        return {k: v.reshape(*shape, *v.shape[1:]) for k, v in variables.items()}

    def build_posterior(self, draws: Draws, rng: np.random.Generator) -> Arrays:
        """Return the variables of the posterior group, over (chain, draw, ...)."""
        includes_units = self.stores_unit_values(len(draws.points) * draws.draw_count)
        includes_units &= draws.has_all_unit_values
        values = draws.values | (draws.unit_values if includes_units else {})
        return self._compute_variables(
            values, (len(draws.points), draws.draw_count), includes_units, rng
        )

    def build_tree(
        self, draws: Draws, posterior: Arrays, attrs: dict[str, Any], rng: np.random.Generator
    ) -> xr.DataTree:
        """Return the result with all of `posterior`, which `select_variables` then reduces."""
        chain_count = len(draws.points)
        coordinates = {"chain": np.arange(chain_count), "draw": np.arange(draws.draw_count)}
        stats = {name: (list(coordinates), array) for name, array in draws.stats.items()}
        groups = {
            "posterior": self._build_dataset(posterior, coordinates),
            "sample_stats": xr.Dataset(stats, coordinates),
            "observed_data": self._build_dataset(find_observations(self._model), {}),
            "constant_data": self._build_dataset(find_constants(self._model), {}),
        }
        if self._var_names is None and not posterior.keys() >= set(self._aleatory_names):
            groups[THINNED_GROUP] = self._build_thinned_group(draws, rng)
        if self._problem and (nuisance := self._problem.roles.nuisance):
            # Reports omit per-experiment nuisance variables from tables, and plot them separately.
            names = [
                variable_name
                for name, spec in nuisance.items()
                if spec.is_per_experiment
                for variable_name in [name, *list_auxiliary_names(name, spec)]
            ]
            attrs = attrs | {"nuisance": ", ".join(names)}
        groups["posterior"].attrs = attrs | {f"{k}_version": v for k, v in _VERSIONS.items()}
        return ResultTree.from_dict({name: group for name, group in groups.items() if group})

    def select_variables(self, tree: xr.DataTree) -> xr.DataTree:
        """Reduce the posterior to `var_names`, and make `to_netcdf` write checksums."""
        if self._var_names:
            tree["posterior"] = tree["posterior"].to_dataset()[list(self._var_names)]
        elif self._problem and (vectors := self._problem.roles.vectors):
            # The elements are variables of the model, but repeat the values of their vector.
            element_names = [name for names in vectors.values() for name in names]
            tree["posterior"] = tree["posterior"].to_dataset().drop_vars(element_names)
        return enable_variable_checksums(tree)

    def _build_thinned_group(self, draws: Draws, rng: np.random.Generator) -> xr.Dataset:
        """Return each unit's aleatory values at a subset of the draws."""
        assert self._problem is not None
        if not self._problem.sampled_names and self._problem.table.experiment is None:
            return xr.Dataset()  # Analyses draw integrated per-row values on demand.
        indices = draws.unit_draw_indices
        values = {name: array[:, indices] for name, array in draws.values.items()}
        shape = (len(draws.points), len(indices))
        variables = self._compute_variables(values | draws.unit_values, shape, True, rng)
        coordinates = {"chain": np.arange(len(draws.points)), "draw": indices}
        arrays = {name: variables[name] for name in self._aleatory_variable_names}
        return self._build_dataset(arrays, coordinates)

    def _build_dataset(
        self, arrays: Mapping[str, np.ndarray], leading_coordinates: Arrays
    ) -> xr.Dataset:
        variables = {}
        for name, array in arrays.items():
            model_dims = self._model.named_vars_to_dims.get(name) or ()
            if self._problem and name in self._aleatory_names:
                model_dims = (self._problem.unit_dim,)
            axis_count = np.ndim(array) - len(leading_coordinates)
            padded_dims = [*model_dims, *[None] * axis_count][:axis_count]
            dims = [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(padded_dims)]
            variables[name] = ([*leading_coordinates, *dims], array)
        dataset = xr.Dataset(variables, leading_coordinates)
        coordinates = {}
        for dim, size in dataset.sizes.items():
            if dim not in leading_coordinates:
                labels = self._model.coords.get(dim)
                labels = range(size) if labels is None else labels
                coordinates[dim] = pd.Index(labels, tupleize_cols=False).to_numpy()
        physical_units = self._problem.physical_units if self._problem else {}
        return assign_units(dataset.assign_coords(coordinates), physical_units)
