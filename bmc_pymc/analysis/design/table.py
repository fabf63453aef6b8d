"""The table of candidate experiments, and the check that a model supports ranking them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bmc_pymc.analysis.prediction.input_only_rows import fill_input_only_rows
from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.labels import find_label_indices
from bmc_pymc.declarations.outputs import ROW_COLUMN
from bmc_pymc.declarations.table import Table, TableData
from bmc_pymc.model.new_tables import read_prediction_table
from bmc_pymc.model.problem import Problem

# Candidates are simulated in batches of about this many rows. With 4,000 draws, an array of their
# outputs takes 16 MB.
_BATCH_ROW_COUNT = 500


@dataclass(frozen=True)
class CandidateTable:
    """The candidates' rows, stacked if the model has several observed columns.

    Attributes
    ----------
    labels
        The label of each candidate.
    candidate_index
        Each row's index in `labels`.
    is_reading
        Whether each row gives a reading. The other rows are only inputs of the simulator.
    """

    table: Table
    labels: pd.Index
    candidate_index: np.ndarray
    is_reading: np.ndarray

    @classmethod
    def from_data(cls, fitted: Problem, data: TableData) -> Self:
        """Read `data`, in which each row is a candidate unless it has the experiment column."""
        outputs = fitted.declaration.outputs
        frame, is_reading = fill_input_only_rows(
            fitted, outputs.stack_table(data) if outputs else data
        )
        table, missing_levels = read_prediction_table(fitted, frame)
        if is_reading is None:
            is_reading = np.ones(len(table), dtype=bool)
        if table.experiment is not None and table.experiment not in missing_levels:
            labels = table.experiments.rename(table.experiment)
            return cls(table, labels, table.experiment_index, is_reading)

        row_labels = pd.Index(table.frame[ROW_COLUMN]) if outputs else table.row_labels
        candidate_index, labels = pd.factorize(row_labels)
        if table.experiment is not None:
            table = Table(table.frame.assign(**{table.experiment: candidate_index}), table.levels)
        return cls(table, labels.rename("candidate"), candidate_index, is_reading)

    def select_rows(self, mask: np.ndarray) -> CandidateTable:
        table = Table(self.table.frame[mask], self.table.levels or None)
        return CandidateTable(table, self.labels, self.candidate_index[mask], self.is_reading[mask])

    def iterate_batches(self) -> Iterator[CandidateTable]:
        """Yield tables of whole candidates. Without experiments, a simulator gets all rows."""
        if self.table.experiment is None:
            yield self
            return
        row_counts = np.bincount(self.candidate_index)
        batch_index = (np.cumsum(row_counts) - 1) // _BATCH_ROW_COUNT
        for batch in np.unique(batch_index):
            yield self.select_rows(batch_index[self.candidate_index] == batch)


def require_supported_model(fitted: Problem) -> None:
    """Raise `ValueError` if the model does not give the likelihood of a new experiment."""
    if not fitted.observation_model.is_independent:
        raise ValueError(
            "rank_experiments does not support Noise(cov=...), which describes the fitted rows "
            "alone; declare the correlated errors as a Discrepancy or a Nuisance"
        )
    is_gaussian = fitted.observation_model.get_gaussian_form() is not None
    if fitted.simulator.capabilities.has_emulator_error and not is_gaussian:
        raise ValueError(
            f"rank_experiments does not support an Emulator with {fitted.observation_model.name}; "
            "use Gaussian noise, or the simulator itself"
        )
    if fitted.table.experiment is None and fitted.roles.aleatory and not fitted.is_row_independent:
        raise ValueError(
            "rank_experiments does not support aleatory values by row with a simulator that "
            "couples its rows; declare the model with experiment="
        )


def find_noise_labels(fitted: Problem, table: Table) -> np.ndarray | None:
    """Return the index in the fit of each label of `Noise(by=...)`, or None without that option."""
    column = fitted.noise.by
    if column is None:
        return None
    labels = table.get_labels(column)
    indices = find_label_indices(fitted.table.get_labels(column), labels)
    if (indices < 0).any():
        raise ValueError(
            f"rank_experiments needs a fitted noise level, but Noise(by={column!r}) has none for "
            f"{format_items(labels[indices < 0])}; give each candidate one of the labels "
            f"{format_items(fitted.table.get_labels(column))}"
        )
    return indices
