"""Measure the width of a maximum at which the likelihood is flat, as a step function is."""

from dataclasses import replace

import numpy as np

from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.targets.model_target import ModelTarget

# A coordinate is probed if its conditional sd exceeds this many prior standard deviations.
MIN_FLAT_WIDTH = 0.4
# A normal's log density falls by 0.5 at one sd. The width shrinks until it falls by less than this.
MAX_LOGP_DROP = 2.0
# The factor on the width in each step of shrinking.
SHRINK_FACTOR = 0.4
MAX_SHRINK_COUNT = 12


def narrow_plateau(target: ModelTarget, maximum: LaplaceApproximation) -> LaplaceApproximation:
    """Return `maximum`, with each flat coordinate as narrow as the density around it is.

    Derivatives give such a coordinate the prior's width. The maximum would then appear to
    contain every other mode, and its mass would be far too large.
    """
    factor = maximum.covariance_factor.copy()
    conditional_sds = 1 / np.linalg.norm(np.linalg.inv(factor), axis=0)
    for i in np.flatnonzero(conditional_sds > MIN_FLAT_WIDTH * target.prior_scale):
        probes = np.tile(maximum.point, (2, 1))
        width = conditional_sds[i]
        for _ in range(MAX_SHRINK_COUNT):
            probes[:, i] = maximum.point[i] + np.array([-width, width])
            if target.compute_logp(probes).max() > maximum.logp - MAX_LOGP_DROP:
                break
            width *= SHRINK_FACTOR
        factor[i] *= width / conditional_sds[i]
    return replace(maximum, covariance_factor=factor)
