"""The first module of a cut: the cut variables, and the only terms that may inform them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.priors import is_improper
from bmc_pymc.inference.cut.subsampling import sample_search_result
from bmc_pymc.inference.search.multistart import find_modes
from bmc_pymc.inference.search.result import SearchResult
from bmc_pymc.inference.settings import SamplingSettings
from bmc_pymc.inference.targets.builder import build_partial_target
from bmc_pymc.inference.targets.prior_points import draw_unconstrained_prior
from bmc_pymc.inference.targets.protocol import join_values
from bmc_pymc.model.calibration import CalibrationModel

# The minimum number of MCMC draws for each imputation, which makes imputations nearly independent.
_THINNING = 4
# The minimum number of draws in each MCMC chain of the first module.
_MIN_CHAIN_LENGTH = 1_000


@dataclass(frozen=True)
class FirstModule:
    """The part of a model from which the imputations are drawn.

    Attributes
    ----------
    names, rvs
        The names that the user gave, and the free variables that those depend on.
    terms
        The observed variables and potentials that depend on no other free variable.
    """

    model: pm.Model
    names: list[str]
    rvs: list[Variable]
    terms: list[Variable]

    @classmethod
    def from_model(cls, model: pm.Model, cut: str | Variable | Iterable[str | Variable]) -> Self:
        """Return the first module for the argument `cut` of `sample`, after validating `cut`."""
        is_collection = isinstance(cut, Iterable) and not isinstance(cut, str | Variable)
        names: list[Any] = [
            getattr(item, "name", item) for item in (cut if is_collection else [cut])
        ]
        aleatory = (
            model.problem.roles.aleatory_variable_names
            if isinstance(model, CalibrationModel)
            else []
        )
        if aleatory_names := [name for name in names if name in aleatory]:
            raise ValueError(
                f"{format_items(aleatory_names)} is aleatory, and its values cannot be cut; cut "
                "its population's variables, or declare it as a Nuisance"
            )
        known_names = [rv.name for rv in model.unobserved_RVs if rv.name not in aleatory]
        if unknown_names := [name for name in names if name not in known_names]:
            raise ValueError(
                f"cut names {format_items(unknown_names)}, but the variables are "
                f"{format_items(known_names)}"
            )
        if model.discrete_value_vars:
            raise ValueError("a cut needs a model whose free variables are all continuous")

        def find_free_ancestors(variables: list[Variable]) -> set[Variable]:
            return set(model.free_RVs) & set(ancestors(variables, blockers=model.observed_RVs))

        cut_rvs = find_free_ancestors([model[name] for name in names])
        if not cut_rvs or any(rv.name in aleatory for rv in cut_rvs):
            raise ValueError(
                f"{format_items(names)} must follow from variables that all experiments share"
            )
        if isinstance(model, CalibrationModel):
            roles = model.problem.roles
            scalar_names = {
                element for name in names for element in roles.vectors.get(name, [name])
            }
            other_names = [name for name in roles.epistemic_names if name not in scalar_names]
            dependent_names = [
                name for name in other_names if find_free_ancestors([model[name]]) & cut_rvs
            ]
            if dependent_names:
                raise ValueError(
                    f"{format_items(dependent_names)} shares a joint prior with "
                    f"{format_items(names)}; cut all of its parameters or none"
                )
        if cut_rvs == set(model.free_RVs):
            raise ValueError("the cut holds every free variable, so nothing is left to calibrate")
        terms = [term for term in model.potentials if find_free_ancestors([term]) <= cut_rvs]
        terms += [
            rv for rv in model.observed_RVs if find_free_ancestors(rv.owner.inputs) <= cut_rvs
        ]
        return cls(model, names, [rv for rv in model.free_RVs if rv in cut_rvs], terms)

    def draw_imputations(
        self, draw_count: int, settings: SamplingSettings, rng: np.random.Generator
    ) -> tuple[np.ndarray, str]:
        """Return unconstrained draws over (chain, draw, coordinate), and a message.

        The message is empty unless the draws come from MCMC that has not converged.
        """
        if not self.terms:
            if improper_names := [rv.name for rv in self.rvs if is_improper(rv)]:
                raise ValueError(
                    f"the cut keeps {format_items(improper_names)} at its prior, which is improper"
                )
            point_count = settings.chains * draw_count
            values = draw_unconstrained_prior(self.model, self.rvs, point_count, rng, exact=True)
            points = join_values(values, point_count)
            if np.isfinite(points).all():
                return points.reshape(settings.chains, draw_count, -1), ""
        target = build_partial_target(self.model, self.rvs, self.model.logp(self.rvs + self.terms))
        search = SearchResult.from_record(target, find_modes(target, rng, lambda count: None))
        chain_length = max(_MIN_CHAIN_LENGTH, _THINNING * draw_count)
        settings = replace(settings, draws=chain_length, tune=None, can_extend=True)
        outcome = sample_search_result(search, settings, rng)
        indices = np.linspace(0, outcome.draws.draw_count - 1, draw_count).astype(int)
        values = {
            variable: outcome.draws.values[variable.name][:, indices]
            for variable in target.layout.shapes
        }
        points = join_values(values, settings.chains * draw_count)
        message = ""
        if problems := outcome.diagnostics.problems:
            message = f"the cut variables have not converged ({'; '.join(problems)})"
        return points.reshape(settings.chains, draw_count, -1), message
