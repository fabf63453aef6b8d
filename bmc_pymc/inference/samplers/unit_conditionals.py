"""Each unit's conditional distribution, approximated by one normal at each of its modes.

A unit is an experiment, or a row if the table has no experiment column. A cell is the region of the
shared coordinates that `PiecewiseTarget` assigns to one mode of the shared variables.
"""

from dataclasses import dataclass

import numpy as np

from bmc_pymc.backend.native import NativeFunction
from bmc_pymc.inference.search.hierarchy import linearize_at
from bmc_pymc.inference.search.result import SearchResult
from bmc_pymc.inference.search.unit_modes import UnitModes
from bmc_pymc.inference.targets.model_target import ModelTarget


@dataclass(frozen=True)
class UnitMaps:
    """The affine map `values = center + factor.T @ standardized`, for each chain and unit.

    `center` is over (..., chain, parameter, unit). `factor` is over (..., chain, standardized
    coordinate, parameter, unit), so it is the transpose of the map's Jacobian. Its element (i, j)
    is the slope of parameter j in standardized coordinate i, which is zero for j > i.
    """

    center: np.ndarray
    factor: np.ndarray

    def to_standardized(self, values: np.ndarray) -> np.ndarray:
        """Standardize `values`, over (chain, coordinate). The result has the shape of `center`."""
        standardized = values.reshape(self.center.shape[-3:]) - self.center
        for i in reversed(range(self.center.shape[-2])):
            standardized[..., i, :] /= self.factor[..., i, i, :]
            standardized[..., :i, :] -= self.factor[..., i, :i, :] * standardized[..., i, None, :]
        return standardized

    def to_values(self, standardized: np.ndarray) -> np.ndarray:
        """Invert `to_standardized`, for maps whose first axis is the chain."""
        values = self.center + (self.factor * standardized[:, :, None]).sum(axis=1)
        return values.reshape(len(values), -1)

    @property
    def log_jacobians(self) -> np.ndarray:
        """The log determinant of each `factor`, over (..., chain, unit)."""
        return np.log(np.diagonal(self.factor, axis1=-3, axis2=-2)).sum(axis=-1)


@dataclass(frozen=True)
class UnitMixtures:
    """The normals of every unit's modes, given each chain's shared variables.

    An update draws an auxiliary mode index for each unit, with the probability that the unit's
    values came from that normal. It then moves the indices and the standardized values.

    Attributes
    ----------
    maps
        The maps of the normals, with the mode as their first axis.
    mode_counts
        The number of leading modes that are valid, over (chain, unit).
    """

    maps: UnitMaps
    mode_counts: np.ndarray

    @property
    def is_unimodal(self) -> bool:
        return len(self.maps.center) == 1

    def draw_mode_indices(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a mode over (chain, unit), for `values` over (chain, coordinate)."""
        if self.is_unimodal:
            return np.zeros_like(self.mode_counts)
        logpdf = self._compute_mode_logpdf(values)
        return (logpdf + rng.gumbel(size=logpdf.shape)).argmax(axis=0)

    def select_maps(self, mode_indices: np.ndarray) -> UnitMaps:
        """Return the map of one mode for each (chain, unit)."""
        if self.is_unimodal:
            return UnitMaps(self.maps.center[0], self.maps.factor[0])
        return UnitMaps(
            np.choose(mode_indices[:, None], self.maps.center),
            np.choose(mode_indices[:, None, None], self.maps.factor),
        )

    def compute_log_corrections(self, mode_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return each unit's log density of its (mode, standardized values) minus that of `values`.

        That is the log Jacobian of the mode's map, plus the log probability of drawing the mode.
        """
        log_jacobians = self.maps.log_jacobians
        if self.is_unimodal:
            return log_jacobians[0]
        logpdf = self._compute_mode_logpdf(values)
        return np.choose(mode_indices, logpdf + log_jacobians) - np.logaddexp.reduce(logpdf)

    def _compute_mode_logpdf(self, values: np.ndarray) -> np.ndarray:
        """Return each normal's log density up to a constant, over (mode, chain, unit)."""
        squared_distances = (self.maps.to_standardized(values) ** 2).sum(axis=-2)
        logpdf = -0.5 * squared_distances - self.maps.log_jacobians
        is_valid = np.arange(len(logpdf))[:, None, None] < self.mode_counts
        return np.where(is_valid & np.isfinite(logpdf), logpdf, -np.inf)


class UnitConditionals:
    """Computes `UnitMixtures` from standardized targets, whose transform is affine in each unit.

    There is one such target for each cell of the piecewise target, and each mode of the units.
    """

    def __init__(self, search: SearchResult) -> None:
        self._piecewise_target = search.piecewise_target
        self._dimension = search.target.dimension
        self._shared_dimension = search.target.shared_dimension
        standardization = search.target.standardization
        self.parameter_count = len(standardization.unit_variables) if standardization else 0
        self.unit_count = len(standardization.linearization.point) if standardization else 0
        if not self.parameter_count:
            self.unit_count = 0
        cell_targets = self._piecewise_target.targets if self.parameter_count else []
        self._functions = [[_compile_unit_values(target)] for target in cell_targets]
        self._mode_counts = np.ones((len(self._piecewise_target.targets), self.unit_count), int)
        if search.unit_modes and self.parameter_count:
            modes_by_cell = [fit.unit_modes for fit in search.unit_fits] or [search.unit_modes]
            for cell, unit_modes in enumerate(modes_by_cell):
                self._add_further_modes(cell, unit_modes)
        self._max_mode_count = int(self._mode_counts.max(initial=1))

    def _add_further_modes(self, cell: int, unit_modes: UnitModes) -> None:
        """Append to `cell`'s functions one for each further mode, linearized at that mode.

        The first function comes from the cell's target, which is linearized at the first mode.
        """
        target = self._piecewise_target.targets[cell]
        shared_point = self._piecewise_target.centers[cell]
        self._mode_counts[cell] = unit_modes.mode_counts
        for index in range(1, unit_modes.mode_counts.max()):
            is_valid = index < unit_modes.mode_counts[:, None]
            unit_points = np.where(is_valid, unit_modes.points[index], unit_modes.points[0])
            linearization = linearize_at(target, shared_point, unit_points)
            function = _compile_unit_values(target.with_linearization(linearization))
            self._functions[cell].append(function)

    def compute_mixtures(self, leading_points: np.ndarray) -> UnitMixtures:
        """Return the mixtures at each chain's shared coordinates and those of any outer groups."""
        chain_count, leading_dimension = leading_points.shape
        parameter_count = self.parameter_count
        cells = self._piecewise_target.find_cells(leading_points[:, : self._shared_dimension])
        # A map is affine, so its values at the origin and at each basis vector determine it.
        origin_and_basis = np.eye(parameter_count + 1, parameter_count, -1)
        points = np.empty((chain_count, parameter_count + 1, self._dimension))
        points[:, :, :leading_dimension] = leading_points[:, None]
        points[:, :, leading_dimension:] = np.repeat(origin_and_basis, self.unit_count, axis=1)
        chain_shape = (parameter_count + 1, parameter_count, self.unit_count)
        values = np.empty((self._max_mode_count, chain_count, *chain_shape))
        for cell in set(cells) if parameter_count else ():
            is_in_cell = cells == cell
            functions = self._functions[cell]
            for index in range(self._max_mode_count):
                # A mode that this cell lacks is masked by `mode_counts`.
                function = functions[min(index, len(functions) - 1)]
                values[index, is_in_cell] = function(points[is_in_cell]).reshape(-1, *chain_shape)
        maps = UnitMaps(values[:, :, 0], values[:, :, 1:] - values[:, :, :1])
        return UnitMixtures(maps, self._mode_counts[cells])


def _compile_unit_values(target: ModelTarget) -> NativeFunction:
    """Return the function from a point of `target` to its aleatory values."""
    assert target.standardization is not None
    standardization = target.standardization
    graphs = [standardization.values[variable] for variable in standardization.unit_variables]
    value_count = len(graphs) * len(standardization.linearization.point)
    return NativeFunction(dict(target.layout.shapes), graphs, value_count)
