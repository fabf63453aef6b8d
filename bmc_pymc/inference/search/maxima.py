"""Maximize a target from given starts, and reduce the maxima to distinct modes."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from bmc_pymc.inference.search.gauss_newton import maximize_black_box
from bmc_pymc.inference.search.newton import LaplaceApproximation, maximize_log_density
from bmc_pymc.inference.search.plateaus import narrow_plateau
from bmc_pymc.inference.search.ravines import maximize_along_ridges
from bmc_pymc.inference.targets.black_box import BlackBoxTarget
from bmc_pymc.inference.targets.model_target import ModelTarget

# A mode with less than this fraction of the largest one's mass is omitted.
MIN_MASS_RATIO = 1e-4
# A log density this far below the maximum has no influence on the posterior.
NEGLIGIBLE_LOGP_DROP = 30


def maximize_target(
    target: ModelTarget,
    starts: np.ndarray,
    max_iterations: int,
    known_maxima: Sequence[LaplaceApproximation] = (),
    is_slow_target: bool = False,
) -> list[LaplaceApproximation]:
    """Run the maximizer that suits `target` from each of `starts`."""
    if not isinstance(target, BlackBoxTarget):
        return maximize_log_density(target, starts, max_iterations, is_coarse=is_slow_target)
    return [
        maximize_black_box(target, start, known_maxima, max_iterations=max_iterations)
        for start in starts
    ]


def iterate_maxima(
    target: ModelTarget,
    starts: np.ndarray,
    known_maxima: list[LaplaceApproximation],
    is_slow_target: bool = False,
) -> Iterator[LaplaceApproximation]:
    """Yield the maximum that each start reaches.

    For a black box, a maximization stops once it is near one of `known_maxima`. `is_slow_target`
    selects the coarser tolerance of `maximize_log_density`.
    """
    known_maxima = list(known_maxima)
    maximize = partial(
        maximize_target, target, known_maxima=known_maxima, is_slow_target=is_slow_target
    )
    if not len(starts):
        return
    # Costly maximizations run one at a time, so that the progress bar advances.
    for batch in starts[:, None] if is_slow_target or target.is_black_box else [starts]:
        maxima = maximize_along_ridges(maximize, batch, target.prior_scale)
        highest_logp = max(maximum.logp for maximum in [*known_maxima, *maxima])
        maxima = [
            narrow_plateau(target, maximum)
            if maximum.logp > highest_logp - NEGLIGIBLE_LOGP_DROP
            else maximum
            for maximum in maxima
        ]
        known_maxima += maxima
        yield from maxima


def select_significant_modes(modes: list[LaplaceApproximation]) -> list[LaplaceApproximation]:
    modes = sorted(modes, key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass + np.log(MIN_MASS_RATIO)]
