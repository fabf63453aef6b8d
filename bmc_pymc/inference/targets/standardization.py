"""An exact change of variables that removes the funnel of sampled aleatory values."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.backend.batched import BatchedFunction, iterate_chunks
from bmc_pymc.declarations.discrepancy import DISCREPANCY_SIGMA
from bmc_pymc.inference.targets.linearization import Linearization, has_unknown_discrepancy
from bmc_pymc.inference.targets.protocol import VariableValues
from bmc_pymc.inference.targets.standardization_kernel import PRECISION_FACTOR_OUTPUT, StandardizeOp
from bmc_pymc.model.calibration import CalibrationModel

# A difference within this fraction of a value is rounding error, which must not be standardized.
_RELATIVE_ROUNDING_ERROR = 4 * np.finfo(float).eps


def build_noise_variances(model: CalibrationModel) -> Variable:
    """Return the vector that `Linearization.variance_coefficients` multiplies."""
    problem = model.problem
    values = model.graphs.values
    variances = [
        pt.atleast_1d(values[name]).ravel() ** 2 for name in problem.noise.unknown_scale_names
    ]
    if has_unknown_discrepancy(problem):
        variances.append(pt.atleast_1d(model[DISCREPANCY_SIGMA]) ** 2)
    return pt.concatenate([pt.ones(1), *variances])


@dataclass(frozen=True, eq=False)
class UnitStandardization:
    """The sampled aleatory values as graphs of `standardized` and the shared value variables.

    Any linearization leaves the posterior unchanged. An accurate one makes `standardized` nearly
    independent and standard normal, whatever the shared variables are.

    Attributes
    ----------
    standardized, shape
        The new variable, over (sampled parameter, unit), and its shape.
    unit_variables
        The model's value variables that it replaces.
    parameter_order
        The declared index of each aleatory parameter, with the integrated ones first.
    population_mean, population_covariance, noise_variances, shared_parameters
        The graphs on which each unit's conditional distribution depends.
    """

    standardized: Variable
    shape: tuple[int, int]
    unit_variables: list[Variable]
    parameter_order: list[int]
    population_mean: Variable
    population_covariance: Variable
    noise_variances: Variable
    shared_parameters: list[Variable]
    linearization: Linearization

    @classmethod
    def from_model(cls, model: CalibrationModel) -> Self:
        """Return the non-centered parameterization, which uses no information from the data."""
        problem = model.problem
        graphs = model.graphs
        names = [*problem.integrated_names, *problem.sampled_names]
        mean, covariance, noise_variances, *shared_parameters = model.replace_rvs_by_values(
            [
                pt.stack([graphs.population.centers[name] for name in names]),
                graphs.population.build_unconstrained_covariance(names),
                build_noise_variances(model),
                *(graphs.values[name] for name in problem.roles.shared_names),
            ]
        )
        sampled_count = len(problem.sampled_names)
        return cls(
            standardized=pt.tensor("standardized", dtype="float64", shape=(sampled_count, None)),
            shape=(sampled_count, problem.table.unit_count),
            unit_variables=[model.rvs_to_values[model[name]] for name in problem.sampled_names],
            parameter_order=[list(problem.roles.aleatory).index(name) for name in names],
            population_mean=mean,
            population_covariance=covariance,
            noise_variances=noise_variances,
            shared_parameters=shared_parameters,
            linearization=Linearization.from_no_data(problem),
        )

    def with_linearization(self, linearization: Linearization) -> Self:
        return replace(self, linearization=linearization)

    @property
    def shapes(self) -> dict[Variable, tuple[int, ...]]:
        """The variables that follow the shared ones in a point."""
        return {self.standardized: self.shape}

    @cached_property
    def _kernel_outputs(self) -> list[Variable]:
        linearization = self.linearization
        order = self.parameter_order
        unit_arrays = [
            linearization.point[:, order],
            linearization.information[:, order][:, :, order],
            linearization.gradient[:, order],
            linearization.coupling[:, order],
            linearization.variance_coefficients,
        ]
        # Unlike small constants, shared variables give every linearization one graph structure.
        unit_data = [pytensor.shared(np.moveaxis(array, 0, -1).copy()) for array in unit_arrays]
        reference = pytensor.shared(linearization.shared_values)
        shift = (
            pt.stack(self.shared_parameters) - reference if self.shared_parameters else reference
        )
        return StandardizeOp()(
            self.standardized,
            self.population_mean,
            self.population_covariance,
            self.noise_variances,
            shift,
            *unit_data,
        )

    @cached_property
    def values(self) -> dict[Variable, Variable]:
        """The graph that replaces each of `unit_variables`."""
        return {
            variable: self._kernel_outputs[0][i] for i, variable in enumerate(self.unit_variables)
        }

    @property
    def log_jacobian(self) -> Variable:
        return self._kernel_outputs[1]

    def standardize_values(
        self, shared_values: VariableValues, aleatory_values: VariableValues
    ) -> np.ndarray:
        """Invert the change of variables. The result is over (draw, coordinate)."""
        values = np.stack([aleatory_values[variable] for variable in self.unit_variables], axis=1)
        parameter_count, unit_count = self.shape
        function = BatchedFunction(
            [self.standardized, *shared_values],
            [self._kernel_outputs[0], self._kernel_outputs[PRECISION_FACTOR_OUTPUT]],
        )
        sampled = slice(-parameter_count, None)
        lower_triangle = np.tri(parameter_count)[..., None]
        standardized = np.empty(values.shape)
        for chunk in iterate_chunks(len(values), parameter_count**2 * unit_count):
            means, factors = function(
                np.zeros(values[chunk].shape), *(array[chunk] for array in shared_values.values())
            )
            deviations = values[chunk] - means
            deviations[np.abs(deviations) <= _RELATIVE_ROUNDING_ERROR * np.abs(means)] = 0
            factors = factors[:, sampled, sampled] * lower_triangle
            standardized[chunk] = np.einsum("dabu,dau->dbu", factors, deviations)
        return standardized.reshape(len(values), -1)
