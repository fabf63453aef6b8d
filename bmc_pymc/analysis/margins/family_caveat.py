"""The statement that a margin lies beyond the range of the observed experiments."""

import numpy as np

from bmc_pymc.analysis.margins.quantity import Quantity
from bmc_pymc.core.errors import warn_user

CAVEAT_ATTRIBUTE = "caveat"
# The tail probability below which the caveat is also a warning, because families that fit the same
# data then differ by orders of magnitude. Routine limits, such as 95/95, get only the attribute.
_MAX_WARNED_PROBABILITY = 1e-3


def report_family_caveat(
    quantity: Quantity, probabilities: np.ndarray | float, may_warn: bool = True
) -> dict[str, str]:
    """Return the caveat as an attribute if it applies to any of `probabilities`, and warn of it.

    A new experiment lies past all of n observed ones with the probability 1 / (n + 1). A smaller
    tail is an extrapolation of the population's family. `may_warn=False` suppresses the warning.
    """
    if quantity.source is None or not quantity.source.populations.has_fitted_population:
        return {}
    experiment_count = quantity.source.populations.observed_experiment_count
    tails = np.minimum(probabilities, 1 - np.asarray(probabilities))
    smallest_tail = np.fmin.reduce(np.ravel(tails), initial=1)
    if smallest_tail >= 1 / (experiment_count + 1):
        return {}
    caveat = (
        f"this margin of {quantity.name!r} lies beyond the range of the {experiment_count:,} "
        f"observed experiments, which reach a tail probability of about "
        f"{1 / (experiment_count + 1):.2g}. It rests on the population's family, which the data "
        "cannot confirm there; compare the margins of other families with "
        "Aleatory.from_distribution"
    )
    if may_warn and smallest_tail < _MAX_WARNED_PROBABILITY:
        warn_user(caveat)
    return {CAVEAT_ATTRIBUTE: caveat}
