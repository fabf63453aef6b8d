"""A declaration bound to its table, which gives `eta` and the noise parameters of each row."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.backend.batched import BatchedFunction
from bmc_pymc.core.repeatability import compute_magnitude
from bmc_pymc.declarations.censoring import ReadingBounds, read_bounds, require_positive_readings
from bmc_pymc.declarations.discrepancy import (
    DISCREPANCY_LENGTHSCALE,
    DISCREPANCY_SIGMA,
    DiscrepancySpec,
)
from bmc_pymc.declarations.measurements import Measurements
from bmc_pymc.declarations.noise import NoiseSpec, NoiseTerm
from bmc_pymc.declarations.outputs import OUTPUT_NUMBER_COLUMN, read_output_numbers
from bmc_pymc.declarations.roles import Roles
from bmc_pymc.declarations.table import Table
from bmc_pymc.declarations.units import format_with_units
from bmc_pymc.likelihood.emulator_error import (
    EmulatorErrorCovariance,
    build_emulator_error_covariance,
)
from bmc_pymc.likelihood.gaussian_noise import GaussianNoise
from bmc_pymc.likelihood.protocol import ObservationModel
from bmc_pymc.model.declaration import Declaration, build_simulator, select_simulator_rows
from bmc_pymc.simulators.binding import verify_trace
from bmc_pymc.simulators.emulated import EmulatedRows
from bmc_pymc.simulators.input_slopes import build_input_slope, resolves_small_steps
from bmc_pymc.simulators.probing import ParameterValues, probe_functions
from bmc_pymc.simulators.simulator import Simulator
from bmc_pymc.simulators.trace import Tensors


@dataclass(frozen=True)
class DataTensors:
    """The table as tensors: its numeric columns, and each row's experiment and noise label."""

    columns: Tensors
    experiment_index: Variable
    noise_label_index: Variable | None


def build_noise_scale(term: NoiseTerm, values: Tensors, data: DataTensors) -> Variable:
    """Return the coefficient of a noise term: a scalar, or one value for each row."""
    if isinstance(term.source, str):
        return data.columns[term.source]
    if isinstance(term.source, float):
        return pt.constant(np.float64(term.source))
    scale = values[term.name]
    if data.noise_label_index is None:
        return scale
    if scale.ndim == 1:
        return scale[data.noise_label_index]
    output_index = data.columns[OUTPUT_NUMBER_COLUMN].astype("int64")
    return scale.ravel()[data.noise_label_index * scale.shape[1] + output_index]


@dataclass(frozen=True)
class Problem:
    """A declaration, its bound simulator and its data.

    `table` holds the rows that have a reading. `simulator.table` may hold further rows.

    `eta` is the simulator's output. A unit is what an aleatory parameter has one value for: an
    experiment, or a row if there is no experiment column.

    The noise scale is the one on which the noise is added: the logarithm under `Noise(log=True)`,
    and otherwise the readings' own. `observations` and every `eta` that this class returns are on
    the noise scale, and `readings` are as recorded.
    """

    declaration: Declaration
    simulator: Simulator
    table: Table

    @classmethod
    def from_measurements(cls, declaration: Declaration, measurements: Measurements) -> Problem:
        """Bind the declared simulator to the measurements, and trace it if possible."""
        table = measurements.table.with_column_types(declaration.column_types)
        magnitude = compute_magnitude(table.read_numbers(declaration.observed))
        declaration = replace(declaration, reading_magnitude=magnitude)
        input_table, has_reading = select_simulator_rows(declaration, measurements)
        return cls(declaration, build_simulator(declaration, input_table, has_reading), table)

    def with_table(self, table: Table) -> Problem:
        """Return the same declaration on other rows, with its trace verified on them."""
        simulator = self.simulator
        declaration = self.declaration
        table = table.with_column_types(declaration.column_types)
        if not simulator.is_portable or isinstance(declaration.simulator, Mapping):
            verify_trace(simulator, declaration.build_probes(simulator.table.unit_count)[:1])
            for column in simulator.columns:
                table.get_column(column)  # Raises if the column is missing.
            has_reading = np.ones(len(table), dtype=bool)
            return Problem(declaration, build_simulator(declaration, table, has_reading), table)
        for column in simulator.columns:
            table.read_numbers(column)  # Raises if the column is missing or not numeric.
        functions = [simulator.call_plan.functions[0]] * len(table.experiments)
        rebound = simulator.rebind_table(table, functions)
        probes = declaration.build_probes(table.unit_count)
        if rebound.capabilities.uses_plain_calls:
            probe_functions(rebound, probes, declaration.build_spare_probes(table.unit_count))
        verify_trace(rebound, probes)
        return Problem(declaration, rebound, table)

    def with_updated_data(self, table: Table) -> Problem:
        """Return the problem after `pm.set_data`, which keeps any rows without a reading."""
        if self.simulator.measured_rows is None:
            return self.with_table(table)
        return replace(self, table=table.with_column_types(self.declaration.column_types))

    @property
    def roles(self) -> Roles:
        return self.declaration.roles

    @property
    def noise(self) -> NoiseSpec:
        return self.declaration.noise

    @property
    def observation_model(self) -> ObservationModel:
        return self.declaration.observation_model

    def require_gaussian_noise(self, feature: str) -> GaussianNoise:
        """Return the Gaussian form of the noise, or raise a `ValueError` that names `feature`."""
        if (gaussian_noise := self.observation_model.get_gaussian_form()) is None:
            raise ValueError(
                f"{feature} needs Gaussian noise, but the observation model is "
                f"{self.observation_model.name}; omit it, or declare the noise with bmc.Noise "
                "without `nu`"
            )
        return gaussian_noise

    @property
    def allows_discrepancy(self) -> bool:
        """Whether the noise can be combined with a discrepancy."""
        return self.observation_model.get_gaussian_form() is not None

    @property
    def discrepancy(self) -> DiscrepancySpec | None:
        return self.declaration.discrepancy

    @property
    def unit_dim(self) -> str:
        """The dimension along which aleatory values vary."""
        return self.table.experiment or "obs"

    @cached_property
    def physical_units(self) -> dict[str, str]:
        """The declared `units`, and those that follow from them for the variables of results."""
        declared = self.declaration.units
        observed = self.declaration.observed
        sources: dict[str, str] = {}
        for name, population in self.roles.aleatory.items():
            sources |= dict.fromkeys(population.names_with_units, name)
        for term in self.noise.terms:
            if term.kind == "x_error":
                sources[term.name] = term.input_column
            elif term.kind == "sigma" and not self.noise.is_log:
                sources[term.name] = observed
        if self.discrepancy and not self.noise.is_log:
            sources[DISCREPANCY_SIGMA] = observed
        if self.discrepancy and not self.discrepancy.is_dense:
            sources[DISCREPANCY_LENGTHSCALE] = self.discrepancy.over[0]
        derived = {name: declared[source] for name, source in sources.items() if source in declared}
        return derived | dict(declared)

    def format_label(self, name: str) -> str:
        """Return the name of a column or a variable, followed by any units."""
        return format_with_units(name, self.physical_units.get(name))

    @cached_property
    def readings(self) -> np.ndarray:
        """The observed column, which holds a limit in each censored row."""
        return self.table.read_numbers(self.declaration.observed)

    @cached_property
    def reading_bounds(self) -> ReadingBounds:
        """The interval in which each reading lies, as recorded and not on the noise scale."""
        observed = self.declaration.observed
        bounds = read_bounds(self.table, observed, self.declaration.censoring)
        if self.noise.is_log:
            require_positive_readings(self.table, observed, bounds)
        return bounds

    @cached_property
    def observation_bounds(self) -> ReadingBounds:
        """The same intervals on the noise scale."""
        return self.reading_bounds.take_logarithm() if self.noise.is_log else self.reading_bounds

    @cached_property
    def observations(self) -> np.ndarray:
        """The readings on the noise scale. A censored one is its limit, or its midpoint."""
        return self.observation_bounds.typical_values

    @cached_property
    def is_censored(self) -> bool:
        """Whether any reading is censored."""
        return bool(self.reading_bounds.is_censored.any())

    def find_failed_outputs(self, eta: np.ndarray) -> np.ndarray:
        """Return the mask of the values of `eta` that are NaN, or are infinite and not valid.

        +inf, such as the life of a specimen that never fails, is valid if any reading is
        right-censored, and -inf if any is left-censored. Neither is valid if the readings are
        correlated, because the true values of the censored readings must then be finite.
        """
        is_failed = ~np.isfinite(eta)
        if self.is_censored and not self.has_correlated_errors:
            bounds = self.observation_bounds
            is_failed &= ~((eta == np.inf) & bounds.is_right_censored.any())
            is_failed &= ~((eta == -np.inf) & bounds.is_left_censored.any())
        return is_failed

    @property
    def has_correlated_errors(self) -> bool:
        """Whether Gaussian readings are correlated, given the values of all parameters."""
        if self.observation_model.get_gaussian_form() is None:
            return False
        has_emulator_factors = self.emulator_error and len(self.emulator_error.loadings)
        has_covariance = not self.observation_model.is_independent
        return bool(self.discrepancy or has_covariance or has_emulator_factors)

    def to_noise_scale(self, values: np.ndarray) -> np.ndarray:
        """Map values from the readings' units to the noise scale."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(values) if self.noise.is_log else values

    def to_reading_scale(self, values: np.ndarray) -> np.ndarray:
        """Map values from the noise scale to the readings' units."""
        with np.errstate(over="ignore"):
            return np.exp(values) if self.noise.is_log else values

    def compute_scale_slope(self, eta: np.ndarray) -> np.ndarray:
        """Return the factor that converts a small error of the output `eta` to the noise scale."""
        with np.errstate(over="ignore"):
            return np.exp(-eta) if self.noise.is_log else np.ones(())

    @cached_property
    def argument_columns(self) -> dict[str, np.ndarray]:
        """The simulator's columns of every type, at the rows with a reading."""
        columns = self.simulator.columns
        return {
            name: self.simulator.select_measured_rows(column) for name, column in columns.items()
        }

    @cached_property
    def input_columns(self) -> dict[str, np.ndarray]:
        """The numeric ones among `argument_columns`."""
        return {name: self.argument_columns[name] for name in self.simulator.numeric_columns}

    @cached_property
    def mean_input_columns(self) -> dict[str, np.ndarray]:
        """The columns that the mean of the readings depends on: `eta`'s and the discrepancy's."""
        names = self.discrepancy.over if self.discrepancy else ()
        return self.input_columns | {name: self.table.read_numbers(name) for name in names}

    @cached_property
    def numeric_columns(self) -> dict[str, np.ndarray]:
        """All columns that the model's graph reads: those of the mean, and those of the noise."""
        noise_columns = {
            term.source: term.read_column(self.table)
            for term in self.noise.terms
            if isinstance(term.source, str)
        }
        return self.mean_input_columns | noise_columns

    @cached_property
    def output_index(self) -> np.ndarray:
        """Each row's index among the observed columns."""
        if self.declaration.outputs is None:
            return np.zeros(len(self.table), dtype=int)
        return read_output_numbers(self.table.frame)

    @cached_property
    def noise_label_index(self) -> np.ndarray | None:
        """Each row's index among the labels of `Noise(by=...)`, or None without that option."""
        return None if self.noise.by is None else self.table.get_label_indices(self.noise.by)

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """The shape of each unknown noise term."""
        shape = () if self.noise.by is None else (len(self.table.get_labels(self.noise.by)),)
        return (*shape, len(self.declaration.observed_names)) if self.noise.output_dim else shape

    @cached_property
    def noise_element_index(self) -> np.ndarray | None:
        """Each row's index in a flattened unknown noise term, or None if that is a scalar."""
        if self.noise_label_index is None or self.noise.output_dim is None:
            return self.noise_label_index
        return self.noise_label_index * len(self.declaration.observed_names) + self.output_index

    @cached_property
    def is_row_independent(self) -> bool:
        """Whether each row's output is independent of the other rows' inputs."""
        if self.simulator.is_elementwise or self.simulator.call_plan.is_per_row:
            return True
        return self.declaration.is_row_by_row(self.simulator)

    @cached_property
    def has_full_precision(self) -> bool:
        """Whether the simulator resolves the smallest steps in the columns that have `x_error`.

        It is also true, without a test, if the simulator has no solver error or couples its rows.
        """
        if not self.simulator.capabilities.has_solver_error or not self.is_row_independent:
            return True
        probes = self.declaration.build_probes(self.simulator.table.unit_count)
        return all(
            resolves_small_steps(self.simulator, column, probes)
            for column in self.noise.x_error_columns
        )

    @cached_property
    def integrable_names(self) -> list[str]:
        """The aleatory parameters that can be integrated out exactly and jointly.

        `eta` must be jointly affine in them, and the noise must be Gaussian, with a variance that
        does not depend on them. A lognormal parameter enters through its logarithm. Only the
        innermost level is integrated out.
        """
        if self.observation_model.get_gaussian_form() is None:
            return []
        names: list[str] = []
        for name, population in self.roles.aleatory.items():
            if not population.is_normal or name in self.roles.outer_level_names:
                continue
            if (population.is_log and not self.noise.is_log) or self.noise.is_relative:
                continue
            slopes = self.find_affine_slopes([*names, name])
            if slopes is not None and all(
                self.simulator.is_elementwise
                and not self.simulator.depends_on_column(slopes[name], column)
                for column in self.noise.x_error_columns
            ):
                names.append(name)
        return names

    def find_affine_slopes(self, names: list[str]) -> dict[str, list[Variable]] | None:
        """Return `Simulator.find_affine_slopes` on the noise scale and the populations' scales."""
        log_names = [name for name, population in self.roles.aleatory.items() if population.is_log]
        return self.simulator.find_affine_slopes(names, self.noise.is_log, log_names)

    @property
    def integrated_names(self) -> list[str]:
        """The aleatory parameters that the model integrates out."""
        return [] if self.declaration.centered else self.integrable_names

    @property
    def sampled_names(self) -> list[str]:
        """The aleatory parameters whose values are free variables."""
        derived_names = [*self.integrated_names, *self.roles.outer_level_names]
        return [name for name in self.ordered_aleatory_names if name not in derived_names]

    @property
    def free_aleatory_names(self) -> list[str]:
        """The free variables that hold aleatory values: those of outer groups, then of units."""
        return [*self.roles.score_names, *self.sampled_names]

    @property
    def ordered_aleatory_names(self) -> list[str]:
        """The aleatory parameters, in the order in which each is conditional on those before it.

        The integrable ones follow the other parameters of the innermost level. Those that vary at
        outer levels alone come last.
        """
        last_names = [*self.integrable_names, *self.roles.outer_level_names]
        return [name for name in self.roles.aleatory if name not in last_names] + last_names

    @property
    def is_correlated(self) -> bool:
        """Whether the model has a correlation matrix for its aleatory parameters."""
        return self.declaration.correlated and len(self.roles.aleatory) > 1

    @cached_property
    def emulator_error(self) -> EmulatorErrorCovariance | None:
        """The covariance of the emulators' errors in the likelihood, or None without emulators."""
        if (emulated := self.simulator.emulated) is None:
            return None
        return self.build_emulator_error(emulated, inflate_variance=True)

    def build_emulator_error(
        self, emulated: EmulatedRows, inflate_variance: bool
    ) -> EmulatorErrorCovariance:
        """Return the emulators' error covariance over the rows of `emulated`.

        These are the rows of `table`, optionally followed by rows to predict. If the covariance has
        to omit correlations between groups of rows, `inflate_variance` increases the variance to
        compensate.
        """
        extra_row_count = len(emulated.function_index) - len(self.table)
        known_variance = self.compute_known_noise_variance()
        if self.noise.is_log:
            # The known variance is that of the logarithm, and cannot be compared with the
            # emulator's error. With zeros, no factor of that error counts as negligible.
            known_variance = np.zeros(len(self.table))
        noise_variance = np.pad(known_variance, (0, extra_row_count), "median")
        has_correlated_rows = (
            self.discrepancy is not None or not self.observation_model.is_independent
        )
        prior_draws = dict(self.declaration.prior_draws)
        return build_emulator_error_covariance(
            emulated, self.roles, prior_draws, noise_variance, has_correlated_rows, inflate_variance
        )

    def compute_known_noise_variance(self) -> np.ndarray:
        """Return each row's variance from a `sigma` that is a number or a column, or else zeros."""
        variance = np.zeros(len(self.table))
        for term in self.noise.terms:
            if term.kind == "sigma" and not term.is_unknown:
                sd = term.source if isinstance(term.source, float) else term.read_column(self.table)
                variance += np.square(sd)
        return variance

    def build_eta_graph(self, values: Tensors, data: DataTensors) -> Variable:
        """Return the simulator's output over the rows, as a graph of `values` and `data`."""
        output = self.simulator.build_graph({**data.columns, **values}, data.experiment_index)
        return pt.log(output) if self.noise.is_log else output

    def build_noise_parameters(
        self, values: Tensors, data: DataTensors, eta: Variable
    ) -> dict[str, Variable]:
        """Return the observation model's `params`: each a scalar, or one value for each row.

        The entry of a scale term is the square of that scale. `eta` must be a result of
        `build_eta_graph`.
        """
        output = eta.owner.inputs[0] if self.noise.is_log else eta
        params = {}
        for term in self.noise.terms:
            coefficient = build_noise_scale(term, values, data)
            if term.kind == "relative":
                coefficient = coefficient * eta
            elif term.kind == "x_error":
                coefficient = coefficient * build_input_slope(
                    self.simulator,
                    term.input_column,
                    self.is_row_independent,
                    {**data.columns, **values},
                    data.experiment_index,
                    output,
                    self.has_full_precision,
                )
                if self.noise.is_log:
                    coefficient = coefficient / output
            params[term.name] = pt.sqr(coefficient) if term.is_scale else coefficient
        return params

    def compute_eta(self, values: ParameterValues) -> np.ndarray:
        """Return the simulator's output over (draw, row). Each value has a leading draw axis."""
        return self._eta_function(*(values[name] for name in self.roles.unknown_names))[0]

    def compute_noise_parameters(
        self, values: ParameterValues
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return `eta` and the observation model's `params`, all over (draw, row)."""
        names = [*self.roles.unknown_names, *(term.name for term in self.noise.unknown_terms)]
        eta, *arrays = self._noise_parameter_function(*(values[name] for name in names))
        return eta, {
            term.name: np.broadcast_to(array.reshape(len(array), -1), eta.shape)
            for term, array in zip(self.noise.terms, arrays, strict=True)
        }

    def compute_moments(self, values: ParameterValues) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return `eta` and the variance of each term of Gaussian noise, all over (draw, row)."""
        self.require_gaussian_noise("compute_moments")
        eta, variances = self.compute_noise_parameters(values)
        return eta, list(variances.values())

    def compute_emulator_error_scale(self, values: ParameterValues) -> np.ndarray:
        """Return the factor on the emulators' error over (draw, row), or 0 without emulators."""
        if not self.simulator.capabilities.has_emulator_error:
            return np.zeros(())
        return self._error_scale_function(*(values[name] for name in self.roles.unknown_names))[0]

    def _create_parameter_inputs(self) -> dict[str, Variable]:
        """Return a symbolic input for each unknown: a vector over the units, or a scalar."""
        per_unit_names = self.roles.per_unit_names
        return {
            name: pt.dvector(name) if name in per_unit_names else pt.dscalar(name)
            for name in self.roles.unknown_names
        }

    @cached_property
    def _eta_function(self) -> BatchedFunction:
        inputs = self._create_parameter_inputs()
        columns = {name: pt.constant(column) for name, column in self.input_columns.items()}
        data = DataTensors(columns, pt.constant(self.table.experiment_index), None)
        return BatchedFunction(list(inputs.values()), [self.build_eta_graph(inputs, data)])

    @cached_property
    def _noise_parameter_function(self) -> BatchedFunction:
        inputs = self._create_parameter_inputs()
        has_noise_labels = self.noise_label_index is not None
        for term in self.noise.unknown_terms:
            inputs[term.name] = pt.tensor(dtype="float64", shape=(None,) * len(self.noise.dims))
        data = DataTensors(
            columns={name: pt.constant(column) for name, column in self.numeric_columns.items()},
            experiment_index=pt.constant(self.table.experiment_index),
            noise_label_index=pt.constant(self.noise_label_index) if has_noise_labels else None,
        )
        eta = self.build_eta_graph(inputs, data)
        params = self.build_noise_parameters(inputs, data, eta)
        return BatchedFunction(list(inputs.values()), [eta, *params.values()])

    @cached_property
    def _error_scale_function(self) -> BatchedFunction:
        assert self.simulator.emulated is not None
        inputs = self._create_parameter_inputs()
        error_scale = self.simulator.emulated.build_error_scale(inputs)
        return BatchedFunction(list(inputs.values()), [error_scale])
