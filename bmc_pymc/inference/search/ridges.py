"""Cover the curved ridges of a posterior with normal distributions, by profiling from its modes.

Independence chains never visit a branch of a ridge that their proposal omits, and no convergence
diagnostic can detect that. A profile of the log density follows the ridge around its curves.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bmc_pymc.inference.search.gauss_newton import maximize_black_box
from bmc_pymc.inference.search.newton import (
    LaplaceApproximation,
    PenalizedObjective,
    QuadraticPenalty,
    maximize_log_density,
)
from bmc_pymc.inference.targets.black_box import BlackBoxTarget
from bmc_pymc.inference.targets.bounds import ConstrainedTarget
from bmc_pymc.inference.targets.model_target import ModelTarget

# Above this dimension there are too many ridges to profile each.
MAX_RIDGE_DIMENSION = 12
# The distance from a mode, in standard deviations, at which each direction is probed. A normal's
# log density has fallen by 4.5 there.
_PROBE_DISTANCE = 3.0
# A direction is profiled if the decrease of the log density at its probe is outside this range.
_NORMAL_DECREASE_RANGE = (3.0, 7.5)
# A profile ends where its log mass is this far below its highest, which is a ratio of 1,000.
_MAX_LOG_MASS_DECREASE = 7.0
# The first step of a profile, in standard deviations, at which neighboring normals overlap.
_INITIAL_STEP = 0.8
# The ratio of each step of a profile to the previous step.
_STEP_GROWTH = 1.1
_MAX_STEP_COUNT = 25

# A normal's log density falls by 0.5 at one standard deviation. Where it falls by this much, a
# ridge has bent away by 14 times its width, and NUTS needs about 100 steps for each draw.
_THIN_RIDGE_DECREASE = 100.0


def has_thin_ridge(target: ModelTarget, mode: LaplaceApproximation) -> bool:
    """Return whether the posterior curves away from `mode` on both sides of some coordinate."""
    covariance = mode.covariance_factor @ mode.covariance_factor.T
    offsets = covariance / np.sqrt(covariance.diagonal())[:, None]
    logp = np.maximum(*(target.compute_logp(mode.point + sign * offsets) for sign in (-1, 1)))
    return bool((mode.logp - logp[np.isfinite(logp)] > _THIN_RIDGE_DECREASE).any())


def approximate_ridges(
    target: ConstrainedTarget, modes: list[LaplaceApproximation]
) -> list[LaplaceApproximation]:
    """Return normals along the ridges of `target`. They and `modes` are over `target.base`."""
    coordinates = np.flatnonzero(target.base.simulator_mask).tolist()
    if len(coordinates) < 2:
        return []
    min_decrease, max_decrease = _NORMAL_DECREASE_RANGE
    approximations: list[LaplaceApproximation] = []
    for mode, constrained_mode in zip(modes, target.map_modes(modes), strict=True):
        covariance = constrained_mode.covariance_factor @ constrained_mode.covariance_factor.T
        for i in coordinates:
            offset = _PROBE_DISTANCE * covariance[i] / np.sqrt(covariance[i, i])
            probes = constrained_mode.point + np.outer([-1, 1], offset)
            decreases = constrained_mode.logp - target.compute_logp(probes)
            for sign, decrease in zip((-1, 1), decreases, strict=True):
                if not min_decrease < decrease < max_decrease:
                    approximations += _iterate_profile(target.base, mode, i, sign)
    return approximations


def _iterate_profile(
    target: ModelTarget, mode: LaplaceApproximation, coordinate: int, sign: int
) -> Iterator[LaplaceApproximation]:
    """Yield the maxima under a penalty that moves `coordinate` in the direction of `sign`."""
    covariances = mode.covariance_factor @ mode.covariance_factor[coordinate]
    step = _INITIAL_STEP * min(np.sqrt(covariances[coordinate]), target.prior_scale[coordinate])
    point = mode.point
    direction = covariances / covariances[coordinate]
    center = point[coordinate]
    highest_log_mass = -np.inf
    for _ in range(_MAX_STEP_COUNT):
        center += sign * step
        penalty = QuadraticPenalty(coordinate, center, 0.5 * step)
        extrapolated = point + direction * (center - point[coordinate])
        start = extrapolated if np.isfinite(target.compute_logp(extrapolated[None])[0]) else point
        if isinstance(target, BlackBoxTarget):
            maximum = maximize_black_box(target, start, [], penalty, tolerance=0.3)
        else:
            objective = PenalizedObjective(target, penalty)
            (maximum,) = maximize_log_density(objective, start[None], max_iterations=20)
        maximum = replace(maximum, logp=maximum.logp - penalty.compute_logp(maximum.point[None])[0])
        highest_log_mass = max(highest_log_mass, maximum.log_mass)
        change = maximum.point[coordinate] - point[coordinate]
        is_negligible = maximum.log_mass < highest_log_mass - _MAX_LOG_MASS_DECREASE
        if sign * change < 0.1 * step or is_negligible:
            return
        yield maximum
        direction = (maximum.point - point) / change
        point = maximum.point
        step *= _STEP_GROWTH
