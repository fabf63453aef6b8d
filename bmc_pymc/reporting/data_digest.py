"""The fingerprint of a model's data, which a reviewer can compute again from the table."""

import hashlib

import numpy as np
import pandas as pd

from bmc_pymc.model.problem import Problem


def restore_user_table(problem: Problem) -> pd.DataFrame:
    """Return the rows that the model uses, with the user's columns and row order."""
    frame = problem.table.frame
    if (measured_rows := problem.simulator.measured_rows) is not None:
        # After `pm.set_data`, only `problem.table` has the current readings.
        all_rows = problem.simulator.table.frame
        input_only_rows = np.setdiff1d(np.arange(len(all_rows)), measured_rows)
        order = np.argsort(np.concatenate([measured_rows, input_only_rows]))
        frame = pd.concat([frame, all_rows.iloc[input_only_rows]]).iloc[order]
    outputs = problem.declaration.outputs
    return outputs.unstack_table(frame) if outputs else frame


def compute_data_digest(table: pd.DataFrame) -> str:
    """Return the SHA-256 hash of `table` as CSV text in UTF-8, without its index."""
    text = table.to_csv(index=False, lineterminator="\n")
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
