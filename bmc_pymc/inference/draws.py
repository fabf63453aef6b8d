"""`Draws`: the draws of a run, of which a bounded number keep each unit's aleatory values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bmc_pymc.inference.targets.protocol import VariableValues

type Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Draws:
    """All arrays have the leading axes (chain, draw).

    Attributes
    ----------
    points
        The shared coordinates, in the sampler's target.
    stats
        The sampler's statistics.
    values
        The model's shared value variables, by name.
    unit_values, unit_draw_indices
        The value variables of sampled aleatory parameters, and the draws that they belong to.
    """

    points: np.ndarray
    stats: Arrays
    values: Arrays
    unit_values: Arrays
    unit_draw_indices: np.ndarray

    @classmethod
    def from_points(
        cls,
        points: np.ndarray,
        stats: Arrays,
        to_model_values: Callable[[np.ndarray], VariableValues],
        shared_dimension: int,
        unit_draw_count: int,
    ) -> Self:
        """Return the draws at `points`, over (chain, draw, coordinate).

        The aleatory values are kept for at most `unit_draw_count` evenly spaced draws of a chain.
        """

        def convert(selected: np.ndarray) -> Arrays:
            chain_count, draw_count, dimension = selected.shape
            values = to_model_values(selected.reshape(chain_count * draw_count, dimension))
            return {
                variable.name: array.reshape(chain_count, draw_count, *array.shape[1:])
                for variable, array in values.items()
            }

        shared_points = points[..., :shared_dimension].copy()
        values = convert(shared_points)
        indices = _select_evenly(np.arange(points.shape[1]), unit_draw_count)
        unit_values = {}
        if points.shape[2] > shared_dimension and len(indices):
            selected = points if len(indices) == points.shape[1] else points[:, indices]
            unit_values = {k: v for k, v in convert(selected).items() if k not in values}
        return cls(shared_points, stats, values, unit_values, indices)

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        """Join consecutive blocks along the draw axis."""
        if len(blocks) == 1:
            return blocks[0]

        def join(parts: list[Arrays]) -> Arrays:
            parts = [part for part in parts if part]
            names = parts[0] if parts else ()
            return {name: np.concatenate([part[name] for part in parts], axis=1) for name in names}

        offsets = np.cumsum([0, *(block.draw_count for block in blocks[:-1])])
        indices = [b.unit_draw_indices + offset for b, offset in zip(blocks, offsets, strict=True)]
        return cls(
            points=np.concatenate([block.points for block in blocks], axis=1),
            stats=join([block.stats for block in blocks]),
            values=join([block.values for block in blocks]),
            unit_values=join([block.unit_values for block in blocks]),
            unit_draw_indices=np.concatenate(indices),
        )

    @property
    def draw_count(self) -> int:
        """The number of draws in each chain."""
        return self.points.shape[1]

    @property
    def has_all_unit_values(self) -> bool:
        return len(self.unit_draw_indices) == self.draw_count

    def select_alternate_draws(self) -> Self:
        """Return every second draw, starting with the second."""
        is_kept = self.unit_draw_indices % 2 == 1
        return replace(
            self,
            points=self.points[:, 1::2],
            stats={name: array[:, 1::2] for name, array in self.stats.items()},
            values={name: array[:, 1::2] for name, array in self.values.items()},
            unit_values={name: array[:, is_kept] for name, array in self.unit_values.items()},
            unit_draw_indices=self.unit_draw_indices[is_kept] // 2,
        )

    def limit_unit_draws(self, max_count: int) -> Self:
        """Keep the aleatory values of at most `max_count` evenly spaced draws."""
        if len(self.unit_draw_indices) <= max_count:
            return self
        indices = _select_evenly(self.unit_draw_indices, max_count)
        is_kept = np.isin(self.unit_draw_indices, indices)
        unit_values = {name: array[:, is_kept] for name, array in self.unit_values.items()}
        return replace(self, unit_values=unit_values, unit_draw_indices=indices)


def _select_evenly(indices: np.ndarray, max_count: int) -> np.ndarray:
    if len(indices) <= max_count:
        return indices
    return indices[np.linspace(0, len(indices) - 1, max_count).round().astype(int)]
