"""Detection of emulator inputs outside the training runs, and a log of the ranges they require."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from bmc_pymc.backend.batched import iterate_chunks
from bmc_pymc.emulation.region import TrainingRegion

# The hull test uses the outermost runs of an evenly spaced subset, which bounds its cost for any
# design. Omitting runs only passes more points on to `find_uncovered`, which uses all runs.
_MAX_SUBSET_RUN_COUNT = 4_096
_MAX_HULL_RUN_COUNT = 256
# Added to the runs' covariance, which is singular if two inputs are collinear.
_COVARIANCE_JITTER = 1e-9


@dataclass(frozen=True)
class _TrainedInput:
    """An input and its training range, as a key of `ExtrapolationLog.ranges`.

    `is_joint` is false for the values outside this input's range. It is true for the values at
    points that are inside every range, but in a gap of the design or outside the runs' hull.
    """

    name: str
    low: float
    high: float
    is_joint: bool


@dataclass
class ExtrapolationLog:
    """For each emulator input, the lowest and highest value at which it was extrapolated."""

    ranges: dict[_TrainedInput, tuple[float, float]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def record_points(
        self, region: TrainingRegion, names: Sequence[str], points: np.ndarray
    ) -> np.ndarray:
        """Return which `points`, over (point, input), lie outside the runs, and log those."""
        outside_range = region.find_out_of_range(points)
        extrapolated = outside_range.any(axis=1)
        in_range = points[~extrapolated]
        is_omitted = np.zeros(len(points), dtype=bool)
        is_omitted[~extrapolated] = region.find_in_gaps(in_range)
        is_omitted[~extrapolated] |= _find_outside_hull(region, in_range)
        for index, name in enumerate(names):
            selections = {
                False: outside_range[:, index],
                True: is_omitted & region.is_varying[index],
            }
            for is_joint, selection in selections.items():
                if selection.any():
                    key = _TrainedInput(name, region.low[index], region.high[index], is_joint)
                    values = points[selection, index]
                    self._extend_range(key, values.min(), values.max())
        return extrapolated | is_omitted

    def merge_log(self, other: ExtrapolationLog) -> None:
        for key, (low, high) in other.ranges.items():
            self._extend_range(key, low, high)

    def _extend_range(self, key: _TrainedInput, low: float, high: float) -> None:
        previous_low, previous_high = self.ranges.get(key, (low, high))
        self.ranges[key] = (min(low, previous_low), max(high, previous_high))

    def format_advice(self) -> str:
        """Return a sentence that names each input and the range of it to run."""
        marginal = [
            f"{key.name!r} over the range {min(low, key.low):.6g} to {max(high, key.high):.6g} "
            f"(the runs cover {key.low:.6g} to {key.high:.6g})"
            for key, (low, high) in self.ranges.items()
            if not key.is_joint
        ]
        joint = [
            f"{key.name!r} over the range {low:.6g} to {high:.6g}"
            for key, (low, high) in self.ranges.items()
            if key.is_joint
        ]
        if joint:
            kind = "combinations" if len(joint) > 1 else "values"
            marginal.append(
                f"the {kind} of {' and '.join(joint)} that the design omits or where its runs fail"
            )
        return f"Run the simulator with {', and with '.join(marginal)}, and fit the emulator again"


def _find_outside_hull(region: TrainingRegion, points: np.ndarray) -> np.ndarray:
    """Return which points lie outside the runs' convex hull, and are also far from the runs.

    The first condition alone holds for most points in many dimensions. The second alone holds
    between the levels of a grid, where the emulator interpolates.
    """
    outside = np.zeros(len(points), dtype=bool)
    if region.is_varying.sum() < 2 or not len(points):
        return outside
    runs = region.scale_to_unit_cube(region.runs[:: 1 + len(region.runs) // _MAX_SUBSET_RUN_COUNT])
    center = runs.mean(axis=0)
    covariance = np.cov(runs.T) + _COVARIANCE_JITTER * np.eye(runs.shape[1])
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
    runs = (runs - center) @ whitening
    outermost = runs[np.argsort((runs**2).sum(axis=1))[-_MAX_HULL_RUN_COUNT:]]
    whitened = (region.scale_to_unit_cube(points) - center) @ whitening
    for chunk in iterate_chunks(len(points), len(outermost)):
        # The hyperplane normal to the point's own direction separates it from every run.
        support = (outermost @ whitened[chunk].T).max(axis=0)
        outside[chunk] = (whitened[chunk] ** 2).sum(axis=1) > support
    if outside.any():
        outside[outside] = region.find_uncovered(points[outside])
    return outside


_ACTIVE_LOG: ContextVar[ExtrapolationLog | None] = ContextVar("extrapolation_log", default=None)


@contextmanager
def capture_extrapolation() -> Iterator[ExtrapolationLog]:
    """Log the extrapolation of every emulator that a user's function calls in this context."""
    log = ExtrapolationLog()
    token = _ACTIVE_LOG.set(log)
    try:
        yield log
    finally:
        _ACTIVE_LOG.reset(token)


def report_inputs(region: TrainingRegion, names: Sequence[str], points: np.ndarray) -> bool:
    """Pass an emulator's inputs to `capture_extrapolation`. Return whether that is active."""
    log = _ACTIVE_LOG.get()
    if log is not None:
        log.record_points(region, names, points)
    return log is not None
