"""Ranks within each column of a large array."""

import numpy as np
from scipy import stats

from bmc_pymc.analysis.validation.threads import process_chunks


def rank_columns(values: np.ndarray) -> np.ndarray:
    """Return `scipy.stats.rankdata(values, axis=0)` as float32, for fewer than 2**23 rows."""
    ranks = np.empty(values.shape, np.float32)

    def fill_chunk(chunk: slice) -> None:
        ranks[:, chunk] = _rank_rows(values[:, chunk].T).T

    process_chunks(fill_chunk, values.shape[1], len(values))
    return ranks


def _rank_rows(values: np.ndarray) -> np.ndarray:
    """Return the ranks within each row.

    NumPy's `sort` is several times faster than `argsort`. Each value's lowest bits are therefore
    replaced by its index, which the sorted values then carry. SciPy ranks the rows that have an
    infinite value, or two values that are equal without those bits.
    """
    row_count, row_size = values.shape
    index_mask = 2 ** row_size.bit_length() - 1
    keys = np.array(values, dtype=np.float64, order="C")
    needs_scipy = ~np.isfinite(keys).all(axis=1)
    keys[needs_scipy] = 0
    bits = keys.view(np.int64)
    bits &= ~index_mask
    bits |= np.arange(row_size)
    keys.sort(axis=1)
    flat_order = bits & index_mask
    flat_order += row_size * np.arange(row_count)[:, None]
    ranks = np.empty(values.shape, np.float32)
    ranks.ravel()[flat_order] = np.arange(1, row_size + 1, dtype=np.float32)

    bits &= ~index_mask
    needs_scipy |= (keys[:, 1:] == keys[:, :-1]).any(axis=1)
    if needs_scipy.any():
        ranks[needs_scipy] = stats.rankdata(values[needs_scipy], axis=1)
    return ranks
