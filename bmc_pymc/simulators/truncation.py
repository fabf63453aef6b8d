"""Keep epistemic parameters within the ranges that their emulators were trained on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
import pymc as pm
from pymc.distributions.continuous import HalfFlatRV, TruncatedNormalRV
from pymc.distributions.distribution import support_point
from pymc.distributions.shape_utils import change_dist_size
from pytensor.tensor.random.basic import UniformRV
from pytensor.tensor.variable import TensorVariable

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.declarations.priors import Prior
from bmc_pymc.declarations.restricted import (
    draw_restricted,
    draw_uniform,
    find_support,
    is_inside,
    restrict_distribution,
)
from bmc_pymc.declarations.roles import Roles
from bmc_pymc.simulators.emulated_function import list_emulated_functions
from bmc_pymc.simulators.user_function import UserFunction

type Ranges = dict[str, tuple[float, float]]

# A range that none of this many draws reaches holds less than about 1e-4 of the prior's mass.
_DRAW_COUNT = 20_000
# Failures of PyMC's inverse-CDF sampler affect most draws, so a few are enough to reveal them.
_TEST_DRAW_COUNT = 20


def truncate_priors(roles: Roles, functions: Sequence[UserFunction]) -> tuple[Roles, Ranges]:
    """Return the roles with truncated priors, and the ranges that a constraint has to enforce.

    Where `pm.Truncated` does not apply, the declaration draws from the untruncated prior and
    rejects by the constraint, unless that would accept too few. Default priors are scaled by those
    draws, so changing them would change the log density that stored results are checked against.
    """
    training_ranges = _intersect_training_ranges(functions)
    epistemic = dict(roles.epistemic)
    constraint_ranges: Ranges = {}
    acceptance_rate = 1.0
    for names, prior in roles.epistemic.items():
        ranges = {name: training_ranges[name] for name in names if name in training_ranges}
        if not ranges:
            continue
        draws = _draw_prior(prior)
        _require_overlap(prior, names, draws, ranges)
        if not _can_use_interval_transform(prior, ranges):
            constraint_ranges |= ranges
            continue
        if (normalized_prior := _truncate_and_normalize(prior, draws, ranges)) is not None:
            epistemic[names] = normalized_prior
            continue
        restricted = _restrict_prior(prior, draws, ranges)
        mass = is_inside(draws, *_get_bounds(prior, ranges)).mean()
        if acceptance_rate * mass < 1 / _DRAW_COUNT:
            epistemic[names] = prior.replace_distribution(
                restricted, _describe_truncated_prior(prior, ranges)
            )
        else:
            epistemic[names] = prior.replace_distribution(
                restricted, str(prior), prior.distribution
            )
            acceptance_rate *= mass
            constraint_ranges |= ranges
    return replace(roles, epistemic=epistemic), constraint_ranges


def _draw_prior(prior: Prior) -> np.ndarray:
    """Return `_DRAW_COUNT` draws of a prior, from a fixed seed."""
    rng = np.random.default_rng(0)
    if prior.distribution is not None and not prior.is_improper:
        # `Prior.draw_values` would sample a mixture or censored distribution one value at a time.
        with suppress(NotImplementedError):
            batch = change_dist_size(prior.distribution, (_DRAW_COUNT,), expand=True)
            return evaluate_graphs([batch], rng=rng)[0]
    return prior.draw_values(_DRAW_COUNT, rng)


def _intersect_training_ranges(functions: Sequence[UserFunction]) -> Ranges:
    """Return, for each emulator input, the interval that all emulators were trained on."""
    ranges: Ranges = {}
    for function in chain.from_iterable(map(list_emulated_functions, functions)):
        region = function.emulator.region
        for name, low, high in zip(function.emulator.inputs, region.low, region.high, strict=True):
            previous = ranges.get(name, (-np.inf, np.inf))
            ranges[name] = (max(previous[0], float(low)), min(previous[1], float(high)))
    return ranges


def _require_overlap(
    prior: Prior, names: tuple[str, ...], draws: np.ndarray, ranges: Ranges
) -> None:
    """Raise if a range lies in the prior's far tail. A very wide prior is accepted."""
    for name, (low, high) in ranges.items():
        values = draws.reshape(len(draws), -1)[:, names.index(name)]
        overlaps = low < high and values.min() < high and low < values.max()
        if prior.is_improper and prior.shape:
            overlaps = low < high
        elif low < high and not overlaps and prior.distribution is not None and not prior.shape:
            # The range may lie next to the mode of a one-sided prior, below all its draws.
            points = draw_uniform(np.array(low), np.array(high), np.random.default_rng(0))
            draw_densities = prior.compute_log_density(draws)
            lowest_density = draw_densities[np.isfinite(draw_densities)].min(initial=np.inf)
            overlaps = prior.compute_log_density(points).max() >= lowest_density
        if not overlaps:
            raise _build_overlap_error(prior, {name: (low, high)})


def _build_overlap_error(prior: Prior, ranges: Ranges) -> ValueError:
    names = ", ".join(map(repr, ranges))
    intervals = " and ".join(f"from {low:.6g} to {high:.6g}" for low, high in ranges.values())
    return ValueError(
        f"the prior of {names}, {prior}, has almost no mass where the emulator was trained, "
        f"{intervals}; check its units"
    )


def _can_use_interval_transform(prior: Prior, ranges: Ranges) -> bool:
    """Return whether a prior can be sampled on its ranges through an interval transform.

    A joint prior needs a range for each component, and no default transform.
    """
    if (distribution := prior.distribution) is None:
        return False
    if not prior.shape:
        return True
    return len(ranges) == prior.shape[0] and not _has_default_transform(distribution)


def _has_default_transform(distribution: TensorVariable) -> bool:
    """Return whether PyMC samples a distribution in a transformed space, such as a simplex."""
    # Registration names the variable, so it receives a clone.
    variable = distribution.owner.clone().outputs[distribution.index]
    with pm.Model(model=None) as model:
        model.register_rv(variable, "prior")
    return model.rvs_to_transforms[variable] is not None


def _get_bounds(prior: Prior, ranges: Ranges) -> np.ndarray:
    """Return the lower and upper bounds, with shape (2, *prior.shape)."""
    return np.transpose(list(ranges.values())).reshape(2, *prior.shape)


def _describe_truncated_prior(prior: Prior, ranges: Ranges) -> str:
    description = str(prior)
    for name, (low, high) in ranges.items():
        subject = f"{name} " if prior.shape else ""
        description += f", {subject}truncated to the emulator's range, {low:.6g} to {high:.6g}"
    return description


def _restrict_prior(prior: Prior, draws: np.ndarray, ranges: Ranges) -> TensorVariable:
    """Return the prior restricted to `ranges`, with an unnormalized density."""
    assert prior.distribution is not None
    lower, upper = _get_bounds(prior, ranges)
    if not prior.shape:
        lower, upper = find_support(prior.compute_log_density, draws, lower, upper)
    sample = draw_restricted(prior.compute_log_density, draws, lower, upper)
    if not len(sample):
        raise _build_overlap_error(prior, ranges)
    return restrict_distribution(prior.distribution, sample, lower, upper)


def _truncate_and_normalize(prior: Prior, draws: np.ndarray, ranges: Ranges) -> Prior | None:
    """Return the prior truncated to `ranges`, or None if PyMC cannot normalize its density."""
    distribution = prior.distribution
    if distribution is None or prior.shape:
        return None
    lower, upper = _get_bounds(prior, ranges)
    description = _describe_truncated_prior(prior, ranges)
    if isinstance(distribution.owner.op, UniformRV) or prior.is_improper:
        support = _get_uniform_support(distribution)
        if lower <= support[0] and support[1] <= upper:
            return prior
        uniform = pm.Uniform.dist(*np.clip([lower, upper], support[0], support[1]))
        return prior.replace_distribution(uniform, description)
    if (variable := _truncate_with_pymc(prior, distribution, lower, upper)) is None:
        return None
    candidate = prior.replace_distribution(variable, description)
    rng = np.random.default_rng(0)
    if not is_inside(candidate.draw_values(_TEST_DRAW_COUNT, rng), lower, upper).all():
        return None
    if lower < evaluate_graphs([support_point(variable)], rng=rng)[0] < upper:
        return candidate
    # PyMC's initial point is outside the bounds, so `pm.sample` could not start.
    restricted = _restrict_prior(candidate, draws, ranges)
    return prior.replace_distribution(restricted, description, variable)


def _get_uniform_support(variable: TensorVariable) -> list[float]:
    op = variable.owner.op
    if isinstance(op, UniformRV):
        return [float(end) for end in evaluate_graphs(op.dist_params(variable.owner))]
    return [0.0 if isinstance(op, HalfFlatRV) else -np.inf, np.inf]


def _truncate_with_pymc(
    prior: Prior, distribution: TensorVariable, lower: np.float64, upper: np.float64
) -> TensorVariable | None:
    """Return `pm.Truncated`, or None if the support is too small or PyMC has no inverse CDF."""
    if not (prior.is_in_support(lower) and prior.is_in_support(upper)):
        return None
    try:
        # Without quantiles PyMC would draw by rejection, which can fail.
        pm.icdf(distribution, 0.5, warn_rvs=False)
        if isinstance(distribution.owner.op, TruncatedNormalRV):
            # The prior's own bounds are dropped. They enclose `lower` and `upper`, and an infinite
            # bound would make PyMC's CDF NaN.
            distribution = pm.Normal.dist(
                *distribution.owner.op.dist_params(distribution.owner)[:2]
            )
        return pm.Truncated.dist(distribution, lower, upper)
    except NotImplementedError, ValueError, TypeError:
        return None
