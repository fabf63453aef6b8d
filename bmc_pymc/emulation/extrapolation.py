"""The emulator's error at inputs where cross-validation gives no evidence.

Those are inputs outside the training ranges, in a gap of the design, and between the levels of a
two-level input. A simulator can change regime there, so the error scales with the outputs'
variation and is independent of the accuracy on held-out runs.
"""

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.tensor.variable import TensorVariable

from bmc_pymc.emulation.folds import LEVEL_TOLERANCE
from bmc_pymc.emulation.gaps import ArrayOrTensor, DesignGaps
from bmc_pymc.emulation.region import CONSTANT_RTOL, TrainingRegion

# A linear response changes by sqrt(12) of its sds over the range. Outside the range, the slope is
# taken to be uncertain by twice that.
_SLOPE_SD = 2 * np.sqrt(12)
# The curvature is unknown too. Its term equals the slope's at this fraction of the range.
_CURVATURE_DISTANCE = 0.5
# The linear growth is measured from this many run spacings past the outermost run. Any value above
# 1 leaves room for a quadratic onset, which keeps the gradient continuous.
_ONSET_SPACINGS = 1.5


def compute_output_scale(state: xr.Dataset) -> np.ndarray:
    """Return the sd of the training outputs at each point, or the magnitude of a constant output.

    A feature of a curve can move to a point that hardly varied, so a curve's points get at least
    the root mean square of their sds.
    """
    scale = state["spread"].values
    if state.attrs["is_curve"]:
        scale = np.maximum(scale, np.sqrt(np.mean(scale**2)))
    return np.where(scale > 0, scale, np.abs(state["centre"].values))


def compute_relative_sd(region: TrainingRegion, values: TensorVariable) -> TensorVariable:
    """Return the error's sd in units of the output scale, for `values` over (row, input)."""
    scaled_values = scale_to_unit_range(region, values)
    excess = pt.maximum(pt.abs(scaled_values - 0.5) - 0.5 - region.range_tolerance, 0)
    onset_width = 2 * (_ONSET_SPACINGS / len(region.runs) - region.range_tolerance)
    distance = pt.switch(
        excess < onset_width, excess**2 / (2 * onset_width), excess - onset_width / 2
    )
    # The runs give no length scale for a constant input, so any other value counts as one range.
    is_changed = pt.abs(values - region.low) > CONSTANT_RTOL * np.abs(region.low)
    total_distance = pt.switch(region.is_varying, distance, is_changed).sum(axis=1)
    outside_sd = _compute_sd_at_distance(total_distance)
    # This parabola is 0 at both levels and 1 midway between them.
    curvature_sd = pt.maximum(1 - ((scaled_values - 0.5) / (0.5 - LEVEL_TOLERANCE)) ** 2, 0)
    return outside_sd + (curvature_sd * region.is_two_level).max(axis=1)


def compute_gap_sd(gaps: DesignGaps, scaled_points: ArrayOrTensor) -> ArrayOrTensor:
    """Return the error's sd in a design's gaps, in units of the output scale, over (point,).

    It grows with the depth in a gap as it does with the distance outside a range. The output of a
    failed run is unknown, so the sd there is at least the output scale.
    """
    depth_sd = _compute_sd_at_distance(gaps.compute_depth(scaled_points))
    return depth_sd + gaps.compute_failure_proximity(scaled_points)


def _compute_sd_at_distance(distance: ArrayOrTensor) -> ArrayOrTensor:
    """Return the relative sd at a `distance` from the runs, given as a fraction of the range."""
    return _SLOPE_SD * distance * (1 + distance / _CURVATURE_DISTANCE)


def scale_to_unit_range(region: TrainingRegion, values: TensorVariable) -> TensorVariable:
    """Map each range to 0 to 1. As in the kernels, a log scale is linear below its range."""
    linear = (values - region.low) / np.where(region.is_varying, region.high - region.low, 1)
    low = np.where(region.logarithmic, region.low, 1)
    log_span = np.log(np.where(region.logarithmic, region.high, 2) / low)
    clipped = pt.maximum(values, low)
    logarithmic = (pt.log(clipped / low) + values / clipped - 1) / log_span
    return pt.switch(region.logarithmic, logarithmic, linear)
