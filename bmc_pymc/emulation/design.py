"""The design of a campaign: a Latin hypercube over the input ranges, and an output grid."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import qmc

from bmc_pymc.core.errors import format_items
from bmc_pymc.emulation.augmentation import draw_additional_points

# A design is optimized for uniformity (SciPy's centered discrepancy) only up to this many values,
# counted as runs times inputs. A larger one would take seconds.
_MAX_OPTIMIZED_VALUE_COUNT = 1000
# The dimensions and variables of the result of `run_design`.
_RESULT_NAMES = ("run", "input", "inputs", "outputs", "failed", "reason")


@dataclass(frozen=True)
class Design:
    """The arguments of `run_design` that determine the runs. `x` has at most one entry."""

    ranges: dict[str, list[float]]
    run_count: int
    x: dict[str, np.ndarray]
    seed: int | None

    @classmethod
    def from_arguments(cls, ranges: Any, n: Any, x: Any, seed: Any) -> Self:
        """Validate the arguments of `run_design`."""
        if not isinstance(ranges, Mapping) or not ranges:
            raise ValueError(f"ranges must be a dict from name to (low, high), not {ranges!r}")
        if not isinstance(n, Integral) or isinstance(n, bool) or n < 1:
            raise ValueError(f"n must be a positive integer, not {n!r}")
        if x is not None and not (isinstance(x, Mapping) and len(x) == 1):
            raise ValueError('x must be a dict with one entry, such as {"time": grid}')
        grids = x or {}
        if invalid_names := [name for name in [*ranges, *grids] if not isinstance(name, str)]:
            raise ValueError(
                f"the names in ranges and x must be strings, not {format_items(invalid_names)}"
            )
        if reserved_names := [name for name in grids if name in (*ranges, *_RESULT_NAMES)]:
            raise ValueError(
                f"x cannot be called {format_items(reserved_names)}, which is the name of an "
                "input or is used in the result"
            )
        if isinstance(seed, np.random.Generator):
            seed = seed.integers(2**62)
        if seed is not None and (not isinstance(seed, Integral) or seed < 0):
            raise ValueError(
                f"random_seed must be a non-negative integer or a Generator, not {seed!r}"
            )
        return cls(
            ranges={name: _read_bounds(name, bounds) for name, bounds in ranges.items()},
            run_count=int(n),
            x={name: read_grid(name, grid) for name, grid in grids.items()},
            seed=None if seed is None else int(seed),
        )

    def build_metadata(self) -> dict[str, Any]:
        """Return the design in JSON types. The ranges are a list, because their order matters."""
        return {
            "ranges": [[name, *bounds] for name, bounds in self.ranges.items()],
            "n": self.run_count,
            "x": {name: grid.tolist() for name, grid in self.x.items()},
            "random_seed": self.seed,
        }

    def draw_points(self) -> np.ndarray:
        """Draw the Latin hypercube, over (run, input)."""
        input_count = len(self.ranges)
        is_small = self.run_count * input_count <= _MAX_OPTIMIZED_VALUE_COUNT
        sampler = qmc.LatinHypercube(
            input_count, optimization="random-cd" if is_small else None, rng=self.seed
        )
        low, high = np.transpose(list(self.ranges.values()))
        return qmc.scale(sampler.random(self.run_count), low, high)

    def extend_points(self, points: np.ndarray) -> np.ndarray:
        """Return `points`, followed by points in their gaps, to give `run_count` in total."""
        low, high = np.transpose(list(self.ranges.values()))
        # Each extension has its own stream, which also differs from that of the hypercube.
        rng = np.random.default_rng(None if self.seed is None else [self.seed, len(points)])
        unit_points = (points - low) / (high - low)
        added_points = draw_additional_points(unit_points, self.run_count - len(points), rng)
        return np.vstack([points, qmc.scale(added_points, low, high)])


def _read_bounds(name: str, bounds: Any) -> list[float]:
    try:
        low, high = np.asarray(bounds, float).tolist()
        if 0 < high - low < np.inf:
            return [low, high]
    except TypeError, ValueError:
        pass
    raise ValueError(
        f"the range of {name!r} must be finite numbers (low, high) with low < high, not {bounds!r}"
    )


def read_grid(name: str, points: ArrayLike) -> np.ndarray:
    """Return a copy of `points` as a 1-D array of distinct finite numbers or strings."""
    grid = np.asarray(points)
    if grid.dtype.kind in "OT":
        grid = np.array(grid.tolist())
    if grid.ndim != 1 or not grid.size:
        raise ValueError(f"the grid {name!r} must be a 1-D array of points, not shape {grid.shape}")
    if grid.dtype.kind != "U" and not (grid.dtype.kind in "fiu" and np.isfinite(grid).all()):
        raise ValueError(
            f"the grid {name!r} must hold finite numbers or strings: {format_items(grid)}"
        )
    if len(np.unique(grid)) < len(grid):
        raise ValueError(f"the grid {name!r} holds a point more than once")
    return grid.copy()
