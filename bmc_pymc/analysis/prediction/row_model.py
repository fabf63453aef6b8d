"""The distribution of a prediction's rows, given each epistemic draw.

`eta` is the simulator's output. A unit is an experiment, or a row if the model has no experiments.
A repeat is one aleatory draw for one epistemic draw.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bmc_pymc.analysis.margins.aleatory_sample import Components, MixtureSource
from bmc_pymc.analysis.margins.component_noise import ComponentNoise
from bmc_pymc.analysis.margins.populations import Populations
from bmc_pymc.analysis.prediction.model_error import ModelError
from bmc_pymc.analysis.prediction.nested_units import NestedUnits
from bmc_pymc.emulation.extrapolation_log import ExtrapolationLog, capture_extrapolation
from bmc_pymc.model.problem import Problem
from bmc_pymc.simulators.black_box import CallGroup, Task, run_locally, serialize_arguments

type Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class RowModel:
    """The epistemic draws of a prediction, from which the aleatory draws of its rows are made.

    `values` holds the posterior draws, and `populations` the distributions of new units' values.
    `fitted_unit_indices` gives the index in the fit of each unit of the table, or -1 for a new one.
    `noise_label_indices` gives the same for each label of `Noise(by=...)`. `extrapolation_log`
    collects the inputs at which an emulator is evaluated outside its training runs.

    With nested groups, `nested_units` gives the new units' aleatory values, and `populations` holds
    `nested_units.deviations` instead of the aleatory parameters.
    """

    problem: Problem
    values: Values
    fitted_unit_indices: np.ndarray
    noise_label_indices: np.ndarray | None
    populations: Populations
    error: ModelError
    nested_units: NestedUnits | None = None
    extrapolation_log: ExtrapolationLog = field(default_factory=ExtrapolationLog)

    @property
    def is_eta_aleatory(self) -> bool:
        return bool(self.populations.names)

    @property
    def has_new_noise_labels(self) -> bool:
        return self.noise_label_indices is not None and bool((self.noise_label_indices < 0).any())

    def compute_components(
        self, draws: slice, repeat_count: int, new_values: Values | None, rng: np.random.Generator
    ) -> Components:
        """Return eta on the noise scale and the parameters of the noise, over (draw, repeat, row).

        All new units share `new_values`, over (draw, repeat). If it is None, each draws its own.
        """
        problem = self.problem
        arguments = self._build_arguments(draws, repeat_count, new_values, rng)
        if problem.simulator.capabilities.uses_plain_calls:
            eta, params, extrapolated = self._run_black_box(arguments)
        else:
            eta, params = problem.compute_noise_parameters(arguments)
            extrapolated = find_extrapolated_rows(
                self.problem, arguments, len(eta), self.extrapolation_log
            )
        if self.error.emulator is not None:
            error = self.error.compute_emulator_error(problem, arguments, draws, repeat_count)
            eta = eta + problem.compute_scale_slope(eta) * error
        shape = (-1, repeat_count, len(problem.table))
        mask = None if extrapolated is None else extrapolated.reshape(shape)
        params = {name: array.reshape(shape) for name, array in params.items()}
        noise = ComponentNoise(problem.observation_model, params)
        return Components(eta.reshape(shape), extrapolated=mask, noise=noise)

    def build_source(
        self, is_reading: bool, stored_components: Components | None, seed: int
    ) -> MixtureSource:
        """Return the `MixtureSource` from which summaries draw more of the reading, or of eta.

        `stored_components` holds a black box's outputs, which are reused instead of rerun.
        """

        def complete_components(draws: slice, components: Components) -> Components:
            """Remove the noise for eta. Merge Gaussian noise and the discrepancy for a reading."""
            if not is_reading:
                mean = self.problem.to_reading_scale(components.mean)
                return replace(components, mean=mean, noise=None)
            is_log = self.problem.noise.is_log
            if (gaussian_noise := self.problem.observation_model.get_gaussian_form()) is None:
                return replace(components, is_log=is_log)
            assert components.noise is not None
            mean = components.mean
            variance = gaussian_noise.compute_independent_variance(mean, components.noise.params)
            if self.error.delta is not None:
                mean = mean + self.error.delta[draws, None]
                variance = variance + self.error.compute_aleatory_variance(draws)
            variance = variance + gaussian_noise.correlated_variance
            return Components(mean, variance, components.extrapolated, is_log=is_log)

        def compute_moments(draws: slice, *arguments: Any) -> Components:
            return complete_components(draws, self.compute_components(draws, *arguments))

        stored_sample = None
        if stored_components is not None:
            stored_sample = complete_components(slice(None), stored_components).to_mixture()
        return MixtureSource(
            compute_moments,
            self.populations,
            self._select_integrable_names(is_reading),
            len(self.problem.table),
            seed,
            stored_sample,
            is_stochastic=is_reading and self.has_new_noise_labels,
            extrapolation=self.extrapolation_log,
            is_function_shared=self._is_function_shared(is_reading),
        )

    def _is_function_shared(self, is_reading: bool) -> bool:
        """Return whether the draws differ only in the populations, an offset and the noise."""
        noise = self.problem.noise
        has_varying_noise = noise.is_relative or noise.x_error_columns or self.has_new_noise_labels
        return (
            set(self.problem.simulator.parameter_names) <= set(self.populations.names)
            and bool((self.fitted_unit_indices < 0).all())
            and self.nested_units is None
            and self.error.emulator is None
            and not (is_reading and has_varying_noise)
        )

    def build_delta_source(self) -> MixtureSource:
        """Return the source of the discrepancy, which is Gaussian given each draw."""

        def compute_moments(draws: slice, *_: Any) -> Components:
            assert self.error.delta is not None
            variance = self.error.compute_aleatory_variance(draws)
            return Components(self.error.delta[draws, None], variance)

        populations = self.populations.select_parameters([])
        return MixtureSource(compute_moments, populations, [], len(self.problem.table), seed=0)

    def _select_integrable_names(self, is_reading: bool) -> list[str]:
        """Return Gaussian parameters in which eta is jointly affine, on its scale in the mixture.

        For the reading, the noise must also be Gaussian, with a variance that they leave unchanged.
        """
        simulator = self.problem.simulator
        noise = self.problem.noise
        is_gaussian = self.problem.observation_model.get_gaussian_form() is not None
        if is_reading and (noise.is_relative or not is_gaussian):
            return []
        columns_with_x_error = noise.x_error_columns if is_reading else []
        parameter_names = self._map_gaussian_names_to_parameters()
        selected_names: list[str] = []
        for name in dict.fromkeys(parameter_names.values()):
            slopes = simulator.find_affine_slopes(
                [*selected_names, name], is_reading and noise.is_log
            )
            if slopes is not None and all(
                simulator.is_elementwise and not simulator.depends_on_column(slopes[name], column)
                for column in columns_with_x_error
            ):
                selected_names.append(name)
        return [key for key, name in parameter_names.items() if name in selected_names]

    def _map_gaussian_names_to_parameters(self) -> dict[str, str]:
        """Return, for each Gaussian variable of `populations`, the parameter that it adds to."""
        parameter_names = {name: name for name in self.populations.gaussian_names}
        if self.nested_units is None:
            return parameter_names
        for key, deviation in self.nested_units.deviations.items():
            parameter_names[key] = deviation.parameter_name
            if not self.nested_units.population.marginals[deviation.parameter_name].is_gaussian:
                del parameter_names[key]
        return parameter_names

    def _complete_new_values(
        self, draws: slice, repeat_count: int, new_values: Values | None, rng: np.random.Generator
    ) -> Values:
        """Return the new units' parameters, over (draw, repeat) or (draw, repeat * unit)."""
        nested_units = self.nested_units
        if new_values is None:
            sample_count = repeat_count * len(self.fitted_unit_indices)
            values = self.populations.draw_values(draws, sample_count, rng)
            if nested_units:
                values |= nested_units.draw_values(draws, repeat_count, rng)
            return values
        if nested_units:
            return new_values | nested_units.compute_values(draws, repeat_count, new_values)
        return new_values

    def _build_arguments(
        self, draws: slice, repeat_count: int, new_values: Values | None, rng: np.random.Generator
    ) -> Values:
        """Return every unknown for the table, with each of the draws repeated."""
        problem = self.problem
        is_fitted = self.fitted_unit_indices >= 0
        run_count = (draws.stop - draws.start) * repeat_count
        unit_count = len(is_fitted)
        per_unit_names = problem.roles.per_unit_names
        arguments = {
            name: array[draws].repeat(repeat_count, 0)
            for name, array in self.values.items()
            if name not in per_unit_names
        }
        new_values = self._complete_new_values(draws, repeat_count, new_values, rng)
        for name in per_unit_names:
            arguments[name] = np.empty((run_count, unit_count))
            if name in new_values:
                arguments[name][:] = new_values[name].reshape(run_count, -1)
            if is_fitted.any():
                fitted_values = self.values[name][draws][:, self.fitted_unit_indices[is_fitted]]
                arguments[name][:, is_fitted] = fitted_values.repeat(repeat_count, axis=0)
        if (fitted_indices := self.noise_label_indices) is not None:
            # A new experiment or group has the noise of a fitted one, chosen at random.
            label_count = arguments[problem.noise.unknown_terms[0].name].shape[1]
            random_indices = rng.integers(label_count, size=(run_count, len(fitted_indices)))
            indices = np.where(fitted_indices < 0, random_indices, fitted_indices)
            if problem.noise.output_dim:
                indices = indices[..., None]
            for term in problem.noise.unknown_terms:
                arguments[term.name] = np.take_along_axis(arguments[term.name], indices, axis=1)
        return arguments

    def _run_black_box(self, arguments: Values) -> tuple[np.ndarray, Values, np.ndarray | None]:
        """Return eta, the noise parameters, and a mask of where an emulator was extrapolated."""
        simulator = self.problem.simulator
        runner = simulator.runner
        extrapolated_calls: set[tuple[int, bytes]] = set()

        def dispatch_tasks(call_groups: list[CallGroup], tasks: list[Task]) -> Iterator[np.ndarray]:
            for site_index, call_arguments in tasks:
                with capture_extrapolation() as log:
                    (output,) = run_locally(call_groups, [(site_index, call_arguments)])
                if log:
                    self.extrapolation_log.merge_log(log)
                    extrapolated_calls.add((site_index, serialize_arguments(call_arguments)))
                yield output

        # This also clears cached calls, which would hide extrapolation or a changed simulator.
        runner.reset_cache(dispatch_tasks)
        try:
            eta, params = self.problem.compute_noise_parameters(arguments)
        finally:
            runner.dispatch = run_locally
        if not extrapolated_calls and not simulator.capabilities.has_emulator_error:
            return eta, params, None
        extrapolated = np.zeros((len(eta), len(simulator.table)), dtype=bool)
        for run_index in range(len(eta)):
            run_params = {
                name: arguments[name][run_index] for name in self.problem.roles.unknown_names
            }
            for site_index, call_group in enumerate(runner.call_groups):
                key = (site_index, serialize_arguments(call_group.select_arguments(run_params)))
                extrapolated[run_index, call_group.rows] = key in extrapolated_calls
        extrapolated = simulator.select_measured_rows(extrapolated.T).T
        declared_mask = find_extrapolated_rows(
            self.problem, arguments, len(eta), self.extrapolation_log
        )
        if declared_mask is not None:
            extrapolated = extrapolated | declared_mask
        return eta, params, extrapolated


def find_extrapolated_rows(
    problem: Problem, arguments: Values, run_count: int, log: ExtrapolationLog
) -> np.ndarray | None:
    """Return where, over (run, row), a declared emulator is evaluated outside its runs.

    Those inputs are added to `log`.
    """
    emulated = problem.simulator.emulated
    if emulated is None:
        return None
    # A site is one distinct vector of an emulator's inputs. The extra column serves the rows
    # without an emulator, whose site index is -1.
    is_site_extrapolated = np.zeros((run_count, len(emulated.site_first_rows) + 1), dtype=bool)
    for function in emulated.functions:
        emulator = function.emulator
        inputs = emulated.build_site_inputs(function, arguments)
        points = inputs.reshape(-1, inputs.shape[2])
        is_outside = log.record_points(emulator.region, emulator.inputs, points)
        first_rows = np.intersect1d(emulated.site_first_rows, emulated.get_rows(function))
        is_site_extrapolated[:, emulated.site_index[first_rows]] = is_outside.reshape(
            inputs.shape[:2]
        )
    return is_site_extrapolated[:, emulated.site_index]
