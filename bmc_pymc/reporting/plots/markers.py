"""Markers that distinguish exact readings from each kind of censored reading."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bmc_pymc.declarations.censoring import ReadingBounds
from bmc_pymc.reporting.plots.curves import compute_marker_size


def list_censored_markers(bounds: ReadingBounds) -> list[tuple[str, str, np.ndarray]]:
    """Return the legend label, the marker and the mask of each kind of censoring in `bounds`."""
    kinds = [
        ("right-censored", "^", bounds.is_right_censored),
        ("left-censored", "v", bounds.is_left_censored),
        ("in an interval", "s", bounds.is_interval),
    ]
    return [(label, marker, mask) for label, marker, mask in kinds if mask.any()]


def draw_readings(
    ax: Axes, x: np.ndarray, bounds: ReadingBounds, size_factor: float = 1.0, alpha: float = 1.0
) -> dict[str, Any]:
    """Draw exact readings as dots, and censored ones as open markers. Return the legend entries."""
    size = size_factor * compute_marker_size(len(x))
    y = bounds.typical_values
    is_exact = ~bounds.is_censored
    handles = {"measured": ax.plot(x[is_exact], y[is_exact], "k.", ms=size, alpha=alpha)[0]}
    for label, marker, mask in list_censored_markers(bounds):
        style: dict[str, Any] = {"ms": size, "mfc": "none", "mew": 0.8, "alpha": alpha}
        (handles[label],) = ax.plot(x[mask], y[mask], f"k{marker}", **style)
    if (is_interval := bounds.is_interval).any():
        ends = (bounds.lower[is_interval], bounds.upper[is_interval])
        ax.vlines(x[is_interval], *ends, color="k", lw=0.6, alpha=alpha)
    return handles
