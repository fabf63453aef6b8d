"""The settings of the solver, and a context that tightens them to measure the solver's error."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

import bmc_pymc.simulators.ode.layout as layout

# The number of steps after which a solve fails. They take about 10 ms for a small system that is
# not stiff, and cover about 3,000 periods of an oscillation at the default tolerance.
MAX_STEP_COUNT = 100_000
# The smallest valid `rtol`. Below it, rounding error dominates the error estimate.
MIN_RELATIVE_TOLERANCE = 1e-13
# The factor on `rtol` and `atol` in a refined solve, which is a solve within `refine_solves`.
REFINEMENT_FACTOR = 1e-3
# The factor on the step limit of a refined solve, which takes about five times as many steps.
_REFINED_STEP_COUNT_FACTOR = 10
# The longest step of a refined solve, as a fraction of the integration interval. Such steps find a
# pulse that longer ones have passed over.
_REFINED_MAX_STEP_FRACTION = 1e-3

_is_refined = ContextVar("is_refined", default=False)


def build_settings(relative_tolerance: float) -> np.ndarray:
    """Return the settings that `layout` lists."""
    settings = {
        layout.RELATIVE_TOLERANCE: relative_tolerance,
        layout.MAX_STEP_FRACTION: 1.0,
        layout.MAX_STEP_COUNT: MAX_STEP_COUNT,
    }
    return np.array([settings[index] for index in range(len(settings))])


@contextmanager
def refine_solves() -> Iterator[None]:
    """Within the block, tighten the tolerances of plain calls and of graphs evaluated in NumPy."""
    with _is_refined.set(True):
        yield


def apply_refinement(
    settings: np.ndarray, absolute_tolerances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the arguments, which may have batch axes, tightened if `refine_solves` is active."""
    if not _is_refined.get():
        return settings, absolute_tolerances
    refined = np.array(settings)
    tolerance = REFINEMENT_FACTOR * refined[..., layout.RELATIVE_TOLERANCE]
    refined[..., layout.RELATIVE_TOLERANCE] = np.maximum(tolerance, MIN_RELATIVE_TOLERANCE)
    refined[..., layout.MAX_STEP_FRACTION] = _REFINED_MAX_STEP_FRACTION
    refined[..., layout.MAX_STEP_COUNT] *= _REFINED_STEP_COUNT_FACTOR
    return refined, REFINEMENT_FACTOR * absolute_tolerances
