"""Draws of the prior in the unconstrained space, from which a search can start."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
from pymc.distributions.distribution import support_point
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from bmc_pymc.backend.batched import BatchedFunction
from bmc_pymc.backend.lowering import lower_named_dimensions
from bmc_pymc.declarations.priors import draw_values


def draw_unconstrained_prior(
    model: pm.Model,
    rvs: Sequence[Variable],
    draw_count: int,
    rng: np.random.Generator,
    exact: bool = False,
) -> dict[Variable, np.ndarray]:
    """Return draws of the value variable of each of `rvs`, ignoring the model's potentials.

    A variable that has no sampler gets points around its support point, or NaN with `exact`.
    """
    constrained_draws: dict[Variable, np.ndarray] = {}
    unconstrained_draws = {}
    for rv in rvs:
        dependencies = set(ancestors(rv.owner.inputs))
        parents = [parent for parent in constrained_draws if parent in dependencies]
        parent_draws = [constrained_draws[parent] for parent in parents]
        jitter = 0.0
        try:
            if parents:
                (draws,) = BatchedFunction(parents, [rv])(*parent_draws, rng=rng)
            else:
                draws = draw_values(rv, draw_count, rng)
        except NotImplementedError, ValueError, TypeError:
            # PyMC defines support points for plain tensors only.
            inputs, (tensor_rv,) = lower_named_dimensions(parents, [rv])
            (draws,) = BatchedFunction(inputs, [support_point(tensor_rv)])(*parent_draws, rng=rng)
            jitter = np.nan if exact else 1.0
        draws = np.broadcast_to(draws, (draw_count, *draws.shape[1:]))
        constrained_draws[rv] = draws
        if (transform := model.rvs_to_transforms[rv]) is not None:
            value = rv.type()
            graph = transform.forward(value, *rv.owner.inputs)
            (draws,) = BatchedFunction([value, *parents], [graph])(draws, *parent_draws, rng=rng)
        noise = rng.standard_normal(draws.shape)
        unconstrained_draws[model.rvs_to_values[rv]] = draws + jitter * noise
    return unconstrained_draws


def draw_exact_unconstrained_prior(
    model: pm.Model, rvs: Sequence[Variable], draw_count: int, rng: np.random.Generator
) -> dict[Variable, np.ndarray]:
    """Return true draws of the prior. Raise `NotImplementedError` if a variable has no sampler."""
    draws = draw_unconstrained_prior(model, rvs, draw_count, rng, exact=True)
    if not any(np.isnan(array).all() for array in draws.values()):
        return draws
    # A variable that cannot be vectorized over its parents can still be drawn jointly with them.
    graphs = [
        transform.forward(rv, *rv.owner.inputs)
        if (transform := model.rvs_to_transforms[rv])
        else rv
        for rv in rvs
    ]
    arrays = pm.draw(graphs, draws=draw_count + 1, random_seed=rng)  # One draw would have no axis.
    return {variable: array[1:] for variable, array in zip(draws, arrays, strict=True)}
