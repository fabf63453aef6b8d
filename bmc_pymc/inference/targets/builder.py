"""Build the target of a model."""

from typing import Literal

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob import transformed_conditional_logp
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from bmc_pymc.inference.targets.affine_units import has_varying_slopes
from bmc_pymc.inference.targets.black_box import BlackBoxTarget
from bmc_pymc.inference.targets.horseshoe import HorseshoeTransform
from bmc_pymc.inference.targets.integrated_levels import IntegratedLevels, can_integrate_levels
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.inference.targets.nested_standardization import NestedStandardization
from bmc_pymc.inference.targets.prior_points import draw_unconstrained_prior
from bmc_pymc.inference.targets.protocol import ParameterLayout, join_values
from bmc_pymc.inference.targets.standardization import UnitStandardization
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.sufficient_statistics import build_compressed_logp

# The number of prior draws that a target stores. They give each coordinate's prior scale to a few
# percent.
PRIOR_POINT_COUNT = 1_000

# "centered" keeps each unit's own aleatory variables, and has no gradient. "standardized"
# standardizes those too. "decorrelated" also transforms horseshoe priors, which only NUTS needs.
type Coordinates = Literal["centered", "standardized", "decorrelated"]


def build_target(
    model: pm.Model, coordinates: Coordinates = "standardized", *, integrate_levels: bool = False
) -> ModelTarget:
    """Return the posterior of a model whose free variables are all continuous.

    With `integrate_levels`, the outer levels of nested groups are integrated out if that is exact.
    """
    if not isinstance(model, CalibrationModel):
        return build_partial_target(model, model.free_RVs, model.logp())
    problem = model.problem
    unit_rvs = [model[name] for name in problem.sampled_names]
    shared_rvs = [rv for rv in model.free_RVs if rv.name not in problem.free_aleatory_names]
    shared_layout, prior_points = _draw_shared_prior(model, shared_rvs)
    if integrate_levels and can_integrate_levels(model):
        logp = IntegratedLevels.from_model(model).build_logp()
        return ModelTarget(
            model, problem, logp, shared_layout, shared_rvs, prior_points, is_differentiable=True
        ).with_validated_gradient()
    shapes = dict(shared_layout.shapes)
    standardization = _build_standardization(model, coordinates)
    if standardization:
        shapes |= standardization.shapes
    else:
        shapes |= {model.rvs_to_values[rv]: (problem.table.unit_count,) for rv in unit_rvs}

    uses_plain_calls = problem.simulator.capabilities.uses_plain_calls
    horseshoe = None
    if coordinates == "decorrelated" and model.graphs.shrinkages and not uses_plain_calls:
        horseshoe = HorseshoeTransform.from_model(model, shared_layout)
    target_class = BlackBoxTarget if uses_plain_calls else ModelTarget
    target = target_class(
        model=model,
        problem=problem,
        model_logp=_build_model_logp(model, unit_rvs),
        layout=ParameterLayout(shapes, shared_layout.dimension),
        shared_rvs=shared_rvs,
        prior_points=prior_points,
        is_differentiable=coordinates != "centered" and not uses_plain_calls,
        standardization=standardization,
        horseshoe=horseshoe,
    ).with_validated_gradient()
    return build_target(model) if horseshoe and not target.is_differentiable else target


def build_centered_target(standardized_target: ModelTarget) -> ModelTarget:
    """Return the target whose last coordinates are the units' own unconstrained values.

    The values of any outer groups stay standardized as in `standardized_target`.
    """
    target = build_target(standardized_target.model, "centered")
    if target.standardization is None:
        return target
    assert standardized_target.standardization is not None
    return target.with_linearization(standardized_target.standardization.linearization)


def _build_standardization(
    model: CalibrationModel, coordinates: Coordinates
) -> UnitStandardization | NestedStandardization | None:
    problem = model.problem
    if problem.roles.score_names or has_varying_slopes(problem):
        nested = NestedStandardization.from_model(model)
        return nested.with_centered_units() if coordinates == "centered" else nested
    if problem.sampled_names and coordinates != "centered":
        return UnitStandardization.from_model(model)
    return None


def _build_model_logp(model: CalibrationModel, unit_rvs: list[Variable]) -> Variable:
    """Return a graph that equals `model.logp()`, and is cheaper to build and to evaluate."""
    graphs = model.graphs
    log_likelihood = build_compressed_logp(model)
    if log_likelihood is None:
        log_likelihood = graphs.reading_distribution.build_logp(graphs.y)
    is_jointly_normal = all(model.problem.roles.aleatory[rv.name].is_normal for rv in unit_rvs)
    if len(unit_rvs) < 2 or graphs.population.factor is None or not is_jointly_normal:
        return model.build_total_logp(log_likelihood)
    # One joint density replaces the conditional density of each sampled aleatory parameter.
    population_logp = graphs.population.build_joint_logp(
        [model.rvs_to_values[rv] for rv in unit_rvs]
    )
    other_terms = [term for term in model.prior_terms if term not in unit_rvs]
    potentials = [term for term in other_terms if term in model.potentials]
    other_rvs = [term for term in other_terms if term not in potentials]
    # `model.logp(other_rvs)` would first derive the density of every variable of the model.
    required_rvs = model.rvs_to_values.keys() & set(ancestors(other_rvs))
    logps = transformed_conditional_logp(
        other_rvs,
        rvs_to_values={rv: model.rvs_to_values[rv] for rv in model.basic_RVs if rv in required_rvs},
        rvs_to_transforms={rv: model.rvs_to_transforms[rv] for rv in required_rvs},
    )
    logps += model.replace_rvs_by_values([log_likelihood, population_logp, *potentials])
    return pt.add(*(pt.as_tensor(logp, allow_xtensor_conversion=True).sum() for logp in logps))


def build_partial_target(model: pm.Model, rvs: list[Variable], logp: Variable) -> ModelTarget:
    """Return the target with the log density `logp`, which depends on the variables `rvs` only."""
    layout, prior_points = _draw_shared_prior(model, rvs)
    target = ModelTarget(model, None, logp, layout, list(rvs), prior_points, is_differentiable=True)
    return target.with_validated_gradient()


def _draw_shared_prior(model: pm.Model, rvs: list[Variable]) -> tuple[ParameterLayout, np.ndarray]:
    # A fixed seed makes the same model give the same target.
    values = draw_unconstrained_prior(model, rvs, PRIOR_POINT_COUNT, np.random.default_rng(0))
    points = join_values(values, PRIOR_POINT_COUNT)
    shapes = {variable: draws.shape[1:] for variable, draws in values.items()}
    return ParameterLayout(shapes, points.shape[1]), points
