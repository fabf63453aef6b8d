"""The model error of a prediction: the discrepancy and the emulators' errors."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt

from bmc_pymc.backend.batched import BatchedFunction, iterate_chunks
from bmc_pymc.likelihood.extrapolation_error import compute_extrapolation_sd
from bmc_pymc.likelihood.gp.process import build_gaussian_process
from bmc_pymc.model.problem import Problem

# A prediction factorizes a dense discrepancy once per draw, and not once per gradient, so its
# blocks may have this many times the rows that a fit allows.
DENSE_LIMIT_MULTIPLIER = 3


@dataclass(frozen=True)
class ModelError:
    """Draws of the model error. An attribute is None if the prediction has no such term.

    Attributes
    ----------
    delta
        The epistemic discrepancy over (draw, row). It is zero where `aleatory_sd` is positive.
    emulator
        The emulator error over (draw, row), in units of `Problem.compute_emulator_error_scale`.
    aleatory_sd
        The sd of a new experiment's discrepancy over (draw, row), and zero in the other rows.
    extrapolation
        The extrapolation error over (draw, 1), in units of its sd.
    """

    delta: np.ndarray | None = None
    emulator: np.ndarray | None = None
    aleatory_sd: np.ndarray | None = None
    extrapolation: np.ndarray | None = None

    def compute_emulator_error(
        self,
        problem: Problem,
        arguments: dict[str, np.ndarray],
        draws: slice,
        repeat_count: int = 1,
    ) -> np.ndarray | float:
        """Return the emulators' error in eta at `arguments`, over (draw * repeat, row)."""
        emulated = problem.simulator.emulated
        if emulated is None or self.emulator is None or self.extrapolation is None:
            return 0.0
        unscaled_error = self.emulator[draws].repeat(repeat_count, 0)
        validated_error = problem.compute_emulator_error_scale(arguments) * unscaled_error
        normals = self.extrapolation[draws].repeat(repeat_count, 0)
        return validated_error + compute_extrapolation_sd(emulated, arguments) * normals

    def compute_aleatory_variance(self, draws: slice) -> np.ndarray | float:
        """Return the discrepancy's variance given each draw, over (draw, 1, row)."""
        return 0.0 if self.aleatory_sd is None else self.aleatory_sd[draws, None] ** 2


def has_model_error(problem: Problem) -> bool:
    """Return whether `problem` has a discrepancy or an emulator."""
    return bool(problem.discrepancy or problem.simulator.capabilities.has_emulator_error)


def find_aleatory_rows(problem: Problem, fitted_unit_indices: np.ndarray) -> np.ndarray:
    """Return the mask of the rows of new experiments that draw an independent discrepancy.

    `fitted_unit_indices` gives the index in the fit of each experiment, or -1 for a new one.
    """
    discrepancy = problem.discrepancy
    if discrepancy is None or discrepancy.shared or problem.table.experiment is None:
        return np.zeros(len(problem.table), dtype=bool)
    return fitted_unit_indices[problem.table.unit_index] < 0


def has_epistemic_error(problem: Problem, fitted_unit_indices: np.ndarray) -> bool:
    """Return whether any model error at the rows of `problem` depends on the fitted readings."""
    if problem.simulator.capabilities.has_emulator_error:
        return True
    return bool(problem.discrepancy) and not find_aleatory_rows(problem, fitted_unit_indices).all()


def draw_aleatory_delta(
    problem: Problem,
    values: Mapping[str, np.ndarray],
    error: ModelError,
    repeat_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the discrepancy over (draw, repeat, row): a new function for each new experiment."""
    discrepancy = problem.discrepancy
    assert discrepancy is not None and error.delta is not None and error.aleatory_sd is not None
    rows = np.flatnonzero(error.aleatory_sd.any(axis=0))
    points = discrepancy.read_points(problem.table)[:, rows]
    block_index = discrepancy.get_block_index(problem.table)[rows]
    discrepancy.validate_block_sizes(block_index, limit_multiplier=DENSE_LIMIT_MULTIPLIER)
    sigma = pt.tensor(dtype="float64", shape=discrepancy.sigma_shape)
    lengthscales = pt.dvector()
    normals = pt.dmatrix()
    process = build_gaussian_process(discrepancy, points, block_index, sigma, lengthscales)
    function = BatchedFunction([sigma, lengthscales, normals], [process.draw_prior(normals)])

    delta = error.delta[:, None].repeat(repeat_count, axis=1)
    sigma_draws, lengthscale_draws = discrepancy.get_scale_draws(values, len(delta))
    values_per_row = repeat_count
    if discrepancy.is_dense:
        values_per_row += int(np.bincount(block_index).max())
    for chunk in iterate_chunks(len(delta), len(rows) * values_per_row):
        normal_draws = rng.standard_normal((chunk.stop - chunk.start, repeat_count, len(rows)))
        (prior_draws,) = function(sigma_draws[chunk], lengthscale_draws[chunk], normal_draws)
        delta[chunk, :, rows] = prior_draws
    return delta
