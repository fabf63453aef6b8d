"""Runs of the simulator on candidates' rows, at any posterior draws and latent values."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pytensor
import pytensor.tensor as pt

from bmc_pymc.analysis.design.errors import VARIANCE, Outputs
from bmc_pymc.analysis.margins.populations import Populations
from bmc_pymc.backend.batched import BatchedFunction
from bmc_pymc.model.problem import DataTensors, Problem

type Values = dict[str, np.ndarray]


class ElementwiseFunction:
    """One graph for any rows of one unit of `problem`, whose simulator treats each row separately.

    Building a graph for each candidate would take longer than all of that candidate's runs.
    """

    def __init__(self, problem: Problem) -> None:
        self._rows = pytensor.shared(np.zeros(1, dtype=np.int64))
        roles = problem.roles
        inputs = {
            name: pt.tensor(shape=(1,) if name in roles.per_unit_names else ())
            for name in roles.unknown_names
        }
        label_index = None
        if problem.noise_label_index is not None:
            label_index = pt.constant(problem.noise_label_index)[self._rows]
        for term in problem.noise.unknown_terms:
            inputs[term.name] = pt.tensor(shape=(None,) * len(problem.noise.dims))
        columns = {
            name: pt.constant(column)[self._rows]
            for name, column in problem.numeric_columns.items()
        }
        data = DataTensors(columns, pt.zeros_like(self._rows), label_index)
        eta = problem.build_eta_graph(inputs, data)
        params = problem.build_noise_parameters(inputs, data, eta)
        self._input_names = list(inputs)
        self._parameter_names = list(params)
        self._function = BatchedFunction(list(inputs.values()), [eta, *params.values()])

    def compute_noise_parameters(
        self, values: Mapping[str, np.ndarray], rows: np.ndarray
    ) -> tuple[np.ndarray, Values]:
        """Return the result of `Problem.compute_noise_parameters` at the row indices `rows`."""
        self._rows.set_value(rows)
        eta, *arrays = self._function(*(values[name] for name in self._input_names))
        shape = (len(eta), len(rows))
        return np.broadcast_to(eta, shape), {
            name: np.broadcast_to(array.reshape(len(array), -1), shape)
            for name, array in zip(self._parameter_names, arrays, strict=True)
        }


@dataclass(frozen=True)
class BoundSimulator:
    """Evaluates the rows of `problem`, or the subset `rows` of them with `function`.

    `values` holds the posterior draws, and `noise_label_indices` the index in the fit of each of
    the labels of `Noise(by=...)` in `problem`.
    """

    problem: Problem
    values: Values
    populations: Populations
    noise_label_indices: np.ndarray | None
    function: ElementwiseFunction | None = None
    rows: np.ndarray | None = None

    def build_arguments(self, draws: np.ndarray, latent: np.ndarray) -> Values:
        """Return each unknown by run, from `latent` over (draw, sample, unit, latent)."""
        draw_count, sample_count, unit_count, dimension = latent.shape
        samples = latent.reshape(draw_count, sample_count * unit_count, dimension)
        unit_values = self.populations.transform_latent_values(draws, samples, normals=samples)
        arguments = {name: array.reshape(-1, unit_count) for name, array in unit_values.items()}
        for name in set(self.problem.roles.unknown_names) - set(arguments):
            arguments[name] = self.values[name][draws].repeat(sample_count)
        for term in self.problem.noise.unknown_terms:
            array = self.values[term.name][draws]
            if self.noise_label_indices is not None:
                array = array[:, self.noise_label_indices]
            arguments[term.name] = array.repeat(sample_count, axis=0)
        return arguments

    def compute_outputs(self, arguments: Values) -> Outputs:
        """Return the outputs over (run, row)."""
        if self.function is None or self.rows is None:
            eta, params = self.problem.compute_noise_parameters(arguments)
        else:
            eta, params = self.function.compute_noise_parameters(arguments, self.rows)
        if self.problem.observation_model.get_gaussian_form() is None:
            return Outputs(eta, params)
        first_term, *other_terms = params.values()
        return Outputs(eta, {VARIANCE: sum(other_terms, first_term)})
