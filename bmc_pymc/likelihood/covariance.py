"""The covariance of the readings at fixed parameter values, as NumPy arrays."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg


@dataclass(frozen=True)
class GroupFactor:
    """`loading` times a standard normal that the rows with equal `group_index` share."""

    loading: np.ndarray
    group_index: np.ndarray

    def split_by_group(self) -> np.ndarray:
        """Return each group's part of `loading`, over (group, row)."""
        return self.loading * (self.group_index == np.unique(self.group_index)[:, None])


@dataclass(frozen=True)
class Covariance:
    """A sum of structured covariance terms over the rows of a table.

    Attributes
    ----------
    variance
        The diagonal term, over rows.
    group_index
        The experiment of each row.
    loadings
        Vectors over rows. Each adds its outer product within every group.
    dense
        A full matrix, if there is one. `whiten_with_discrepancy` is then unused.
    whiten_with_discrepancy
        Maps arrays and a diagonal to the arrays whitened by the discrepancy's covariance plus that
        diagonal, and half of the log determinant.
    is_discrepancy_shared
        Whether the discrepancy correlates different groups.
    global_loadings
        Over (factor, row). Each adds its outer product over all rows.
    outer_factors
        The factors of groups that contain several experiments, with the innermost level first.
    """

    variance: np.ndarray
    group_index: np.ndarray
    loadings: tuple[np.ndarray, ...] = ()
    dense: np.ndarray | None = None
    whiten_with_discrepancy: Callable[[np.ndarray, np.ndarray], list[np.ndarray]] | None = None
    is_discrepancy_shared: bool = False
    global_loadings: np.ndarray | None = None
    outer_factors: tuple[GroupFactor, ...] = ()

    def add_factor(self, loading: np.ndarray, is_per_row: bool) -> Covariance:
        """Return this plus `loading` times a standard normal that is drawn per row or per group."""
        if is_per_row:
            return replace(self, variance=self.variance + loading**2)
        return replace(self, loadings=(*self.loadings, loading))

    def sum_within_groups(self, arrays: np.ndarray) -> np.ndarray:
        """Return `arrays`, over (array, row), with each entry replaced by its group's sum."""
        return sum_within_groups(arrays, self.group_index)

    def whiten_arrays(self, arrays: np.ndarray) -> np.ndarray:
        """Return `arrays`, over (array, row), multiplied by an inverse square root of this."""
        return self.whiten_with_log_determinant(arrays)[0]

    def whiten_with_log_determinant(self, arrays: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the result of `whiten_arrays`, and the log determinant of this covariance."""
        if self.global_loadings is not None and len(self.global_loadings):
            remainder = replace(self, global_loadings=None)
            stacked = np.vstack([self.global_loadings, arrays])
            whitened, log_determinant = remainder.whiten_with_log_determinant(stacked)
            return _whiten_low_rank(whitened, len(self.global_loadings), log_determinant)
        if self.outer_factors:
            return self._whiten_outer_factors(arrays)
        if self.dense is not None:
            return self._whiten_dense(self.dense, arrays)

        loadings = list(self.loadings)
        if self.is_discrepancy_shared:
            # Whitening mixes the groups, so each group's part of a loading is a separate factor.
            group_masks = [self.group_index == group for group in np.unique(self.group_index)]
            loadings = [loading * mask for loading in loadings for mask in group_masks]
        stacked = np.vstack([*loadings, arrays])
        if self.whiten_with_discrepancy is None:
            whitened = stacked / np.sqrt(self.variance)
            log_determinant = np.log(self.variance).sum()
        else:
            whitened, half_log_determinant = self.whiten_with_discrepancy(stacked, self.variance)
            log_determinant = 2 * half_log_determinant
        if self.is_discrepancy_shared and loadings:
            return _whiten_low_rank(whitened, len(loadings), log_determinant)
        return _whiten_group_factors(whitened, [self.group_index] * len(loadings), log_determinant)

    def _whiten_outer_factors(self, arrays: np.ndarray) -> tuple[np.ndarray, float]:
        remainder = replace(self, outer_factors=())
        if self.dense is not None or self.is_discrepancy_shared:
            # Whitening mixes the groups, so each group's part of a loading is a separate factor.
            loadings = np.vstack([factor.split_by_group() for factor in self.outer_factors])
            return replace(remainder, global_loadings=loadings).whiten_with_log_determinant(arrays)
        stacked = np.vstack([*(factor.loading for factor in self.outer_factors), arrays])
        whitened, log_determinant = remainder.whiten_with_log_determinant(stacked)
        group_indices = [factor.group_index for factor in self.outer_factors]
        return _whiten_group_factors(whitened, group_indices, log_determinant)

    def _whiten_dense(self, dense: np.ndarray, arrays: np.ndarray) -> tuple[np.ndarray, float]:
        is_same_group = self.group_index[:, None] == self.group_index
        matrix = dense + np.diag(self.variance)
        matrix += sum(is_same_group * np.outer(loading, loading) for loading in self.loadings)
        cholesky_factor = np.linalg.cholesky(matrix)
        whitened = scipy.linalg.solve_triangular(cholesky_factor, arrays.T, lower=True).T
        return whitened, 2 * np.log(np.diag(cholesky_factor)).sum()


def sum_within_groups(arrays: np.ndarray, group_index: np.ndarray) -> np.ndarray:
    """Return `arrays`, over (array, row), with each entry replaced by its group's sum."""
    sums = [np.bincount(group_index, array)[group_index] for array in arrays]
    return np.reshape(sums, arrays.shape)


def _whiten_group_factors(
    stacked: np.ndarray, group_indices: list[np.ndarray], log_determinant: float
) -> tuple[np.ndarray, float]:
    """Apply one rank-one update per group for each loading. Return the whitened arrays.

    `stacked` holds one loading for each of `group_indices`, and then the arrays. The groups of each
    loading must contain those of the loadings before it. Also return the updated `log_determinant`.
    """
    for group_index in group_indices:
        loading = stacked[0]
        stacked = stacked[1:]
        squared_norms = np.bincount(group_index, loading**2)
        scale = np.sqrt(1 + squared_norms)[group_index]
        projections = sum_within_groups(stacked * loading, group_index)
        stacked = stacked - loading / (scale * (1 + scale)) * projections
        log_determinant += np.log1p(squared_norms).sum()
    return stacked, log_determinant


def _whiten_low_rank(
    stacked: np.ndarray, factor_count: int, log_determinant: float
) -> tuple[np.ndarray, float]:
    """Whiten by I + LᵀL, where L is the first `factor_count` rows of `stacked`.

    Returns the other rows whitened, and `log_determinant` plus that of I + LᵀL.
    """
    loadings, arrays = np.split(stacked, [factor_count])
    eigenvalues, eigenvectors = np.linalg.eigh(loadings @ loadings.T)
    scales = np.sqrt(1 + eigenvalues.clip(0))
    directions = eigenvectors.T @ loadings
    coefficients = arrays @ directions.T / (scales * (1 + scales))
    return arrays - coefficients @ directions, log_determinant + 2 * np.log(scales).sum()
