"""An exact change of variables that removes the funnels of a horseshoe prior.

Non-centered errors form a funnel where the data determine them, and centered ones where they do
not. Given their scales the errors are nearly Gaussian, and are standardized by that conditional.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple, Self

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from bmc_pymc.backend.batched import BatchedFunction
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.targets.protocol import ParameterLayout, VariableValues
from bmc_pymc.model.calibration import CalibrationModel


class _Graphs(NamedTuple):
    """The non-centered errors, the shift of the other variables, and the log Jacobian."""

    raw_errors: Variable
    shift: Variable
    log_jacobian: Variable


@dataclass(frozen=True, eq=False)
class HorseshoeTransform:
    """The shared value variables as graphs of new coordinates of the same shapes.

    Without `search_modes`, every scale is held at its upper limit (the slab scale), and the density
    is a smooth approximation for the mode search. `fit_to_modes` returns the exact transform.

    Attributes
    ----------
    error_variables
        The value variables of the horseshoes' non-centered errors.
    other_variables
        The value variables that are neither errors nor scales. They are regressed on the errors.
    scales, slab_scales
        For each error, the graph of its scale and the upper limit of that scale.
    search_modes
        The modes of the approximation, in its coordinates.
    """

    layout: ParameterLayout
    error_variables: list[Variable]
    other_variables: list[Variable]
    scales: Variable
    slab_scales: np.ndarray
    search_modes: tuple[LaplaceApproximation, ...] = ()

    @classmethod
    def from_model(cls, model: CalibrationModel, layout: ParameterLayout) -> Self:
        shrinkages = model.graphs.shrinkages
        errors = [model.rvs_to_values[shrinkage.raw] for shrinkage in shrinkages]
        scales = pt.concatenate(model.replace_rvs_by_values([s.scales for s in shrinkages]))
        excluded = {*errors, *ancestors([scales])}
        slab_scales = [
            np.full(layout.shapes[variable], shrinkage.slab_scale)
            for variable, shrinkage in zip(errors, shrinkages, strict=True)
        ]
        others = [variable for variable in layout.shapes if variable not in excluded]
        return cls(layout, errors, others, scales, np.concatenate(slab_scales))

    def _get_indices(self, variables: list[Variable]) -> np.ndarray:
        indices = self.layout.split_points(np.arange(self.layout.dimension)[None])
        return np.concatenate([np.empty(0, int), *(indices[v].ravel() for v in variables)])

    @cached_property
    def _error_indices(self) -> np.ndarray:
        return self._get_indices(self.error_variables)

    @cached_property
    def _other_indices(self) -> np.ndarray:
        return self._get_indices(self.other_variables)

    @cached_property
    def _likelihood_terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The precision and the linear term that the data give the errors, and a regression.

        The regression holds the slopes of `other_variables` on the errors.
        """
        errors = self._error_indices
        error_count = len(errors)
        if not self.search_modes:
            regression = np.zeros((len(self._other_indices), error_count))
            return np.zeros((error_count, error_count)), np.zeros(error_count), regression
        mode = self.search_modes[0]
        covariance = mode.covariance_factor @ mode.covariance_factor.T
        precision = np.linalg.inv(covariance[np.ix_(errors, errors)])
        eigenvalues, eigenvectors = np.linalg.eigh(precision)
        # The standard normal prior contributes 1 to each eigenvalue, and the data the remainder.
        information = (eigenvectors * (eigenvalues - 1).clip(0)) @ eigenvectors.T
        linear_term = (information + np.eye(error_count)) @ mode.point[errors]
        return information, linear_term, covariance[np.ix_(self._other_indices, errors)] @ precision

    @cached_property
    def _transform_graphs(self) -> _Graphs:
        slab_scales = self.slab_scales
        scales = self.scales
        information, linear_term, regression = self._likelihood_terms
        # Shared variables give the approximation and the exact transform one graph structure.
        information = pytensor.shared(information / np.outer(slab_scales, slab_scales))
        linear_term = pytensor.shared(linear_term / slab_scales)
        regression = pytensor.shared(regression / slab_scales)
        is_approximate = pytensor.shared(np.array(float(not self.search_modes)))

        standardized = pt.concatenate(self.error_variables)
        precision = np.eye(len(slab_scales)) + scales[:, None] * information * scales
        factor = pt.linalg.cholesky(precision)
        center = pt.linalg.solve_triangular(factor, scales * linear_term, lower=True, b_ndim=1)
        raw = pt.linalg.solve_triangular(factor.T, center + standardized, lower=False, b_ndim=1)
        # The approximation rescales the errors as if each scale were its slab. Its Jacobian term
        # replaces the prior of the rescaled errors by that of `standardized`.
        raw *= 1 + is_approximate * (slab_scales / scales - 1)
        log_jacobian = 0.5 * is_approximate * (raw**2 - standardized**2).sum()
        log_jacobian -= pt.log(pt.diag(factor)).sum()
        return _Graphs(raw, regression @ (raw * scales), log_jacobian)

    def _split_vector(
        self, vector: Variable, variables: list[Variable]
    ) -> dict[Variable, Variable]:
        pieces = {}
        start = 0
        for variable in variables:
            shape = self.layout.shapes[variable]
            pieces[variable] = vector[start : start + prod(shape)].reshape(shape)
            start += prod(shape)
        return pieces

    @cached_property
    def values(self) -> dict[Variable, Variable]:
        """The graph that replaces each transformed value variable."""
        shifts = self._split_vector(self._transform_graphs.shift, self.other_variables)
        errors = self._split_vector(self._transform_graphs.raw_errors, self.error_variables)
        return errors | {variable: variable + shift for variable, shift in shifts.items()}

    @property
    def log_jacobian(self) -> Variable:
        return self._transform_graphs.log_jacobian

    def _evaluate_graphs(
        self, graphs: list[Variable], coordinates: VariableValues
    ) -> list[np.ndarray]:
        variables = list(self.layout.shapes)
        return BatchedFunction(variables, graphs)(*(coordinates[v] for v in variables))

    def to_model_values(self, coordinates: VariableValues) -> VariableValues:
        """Return the transformed value variables, from all shared coordinates by variable."""
        arrays = self._evaluate_graphs(list(self.values.values()), coordinates)
        return dict(zip(self.values, arrays, strict=True))

    def to_search_coordinates(self, points: np.ndarray) -> np.ndarray:
        """Map points over (point, shared coordinate) to the coordinates of `search_modes`."""
        graphs = [
            self._transform_graphs.raw_errors * self.scales / self.slab_scales,
            self._transform_graphs.shift,
        ]
        errors, shift = self._evaluate_graphs(graphs, self.layout.split_points(points))
        mapped = np.tile(self.search_modes[0].point, (len(points), 1))
        mapped[:, self._error_indices] = errors
        mapped[:, self._other_indices] = points[:, self._other_indices] + shift
        return mapped

    def fit_to_modes(
        self, modes: list[LaplaceApproximation]
    ) -> tuple[Self, list[LaplaceApproximation]]:
        """Return the transform fitted at the first mode, and the modes in its coordinates."""
        fitted = replace(self, search_modes=tuple(modes))
        errors = self._error_indices
        others = self._other_indices
        _, _, regression = fitted._likelihood_terms
        mapped_modes = []
        for mode in modes:
            point = mode.point.copy()
            point[others] -= regression @ point[errors]
            point[errors] = 0
            residual = mode.covariance_factor[others] - regression @ mode.covariance_factor[errors]
            factor = np.eye(len(point))
            factor[np.ix_(others, others)] = np.linalg.qr(residual.T, mode="r").T
            mapped_modes.append(replace(mode, point=point, covariance_factor=factor))
        return fitted, mapped_modes
