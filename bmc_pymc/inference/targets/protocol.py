"""`Target`: an immutable log density over flat vectors, and the layout of those vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Protocol

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

type VariableValues = dict[Variable, np.ndarray]


@dataclass(frozen=True)
class ParameterLayout:
    """The order and shapes of the variables in a flat vector.

    Attributes
    ----------
    shapes
        The shape of each variable, in the order of the vector.
    shared_dimension
        The number of leading coordinates that all units share. The remaining ones are sampled
        aleatory values: those of any outer groups, and then those over (parameter, unit). A unit is
        an experiment, or without an experiment column, a row.
    """

    shapes: Mapping[Variable, tuple[int, ...]]
    shared_dimension: int

    @cached_property
    def dimension(self) -> int:
        return sum(map(prod, self.shapes.values()))

    def split_points(self, points: np.ndarray) -> VariableValues:
        """Return the values of the variables that `points`, over (point, coordinate), cover."""
        values = {}
        start = 0
        for variable, shape in self.shapes.items():
            stop = start + prod(shape)
            if stop <= points.shape[1]:
                values[variable] = points[:, start:stop].reshape(len(points), *shape)
            start = stop
        return values

    def join_values(self, values: Mapping[Variable, np.ndarray], point_count: int) -> np.ndarray:
        """Return points over (point, coordinate), from the leading variables of the layout."""
        return join_values({v: values[v] for v in self.shapes if v in values}, point_count)

    def pad_points(self, points: np.ndarray) -> np.ndarray:
        """Append zeros, a standardized unit's central value, to points of shared coordinates."""
        missing_count = self.dimension - points.shape[1]
        return np.pad(points, ((0, 0), (0, missing_count))) if missing_count else points

    def get_dependency_mask(self, graphs: Sequence[Variable]) -> np.ndarray:
        """Return a mask of the coordinates that `graphs` depend on."""
        inputs = set(ancestors(graphs))
        return np.concatenate([np.full(prod(s), v in inputs) for v, s in self.shapes.items()])


class Target(Protocol):
    """An unnormalized log density. Points are the rows of a two-dimensional array.

    A target is immutable, so a change of variables returns a new one.
    """

    @property
    def layout(self) -> ParameterLayout: ...

    def compute_logp(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each point, which is `-inf` wherever it is not finite."""

    def compute_gradient(self, points: np.ndarray) -> np.ndarray:
        """Return the gradient of the log density, in the shape of `points`."""

    def to_model_values(self, points: np.ndarray) -> VariableValues:
        """Return the model's value variables at `points`, with one leading axis."""


def join_values(values: Mapping[Variable, np.ndarray], point_count: int) -> np.ndarray:
    """Concatenate arrays with one leading axis into points over (point, coordinate)."""
    columns = [array.reshape(point_count, -1) for array in values.values()]
    return np.hstack([np.empty((point_count, 0)), *columns])


def replace_non_finite(logp: np.ndarray) -> np.ndarray:
    """Return `-inf` for a NaN or infinite log density, such as that of a failed simulator call."""
    return np.where(np.isfinite(logp), logp, -np.inf)
