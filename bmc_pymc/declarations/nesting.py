"""Experiments that are nested in larger groups, such as curves within laboratories.

A level is a label column. A group is one combination of the labels of a level and of all the levels
outside it. The groups of the innermost level are the experiments.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.labels import find_label_indices, strip_label

type ExperimentColumns = str | Sequence[str] | None

_LABEL_SEPARATOR = "/"


def read_levels(experiment: ExperimentColumns) -> tuple[str, ...]:
    """Return the columns that the argument `experiment` names, outermost first."""
    if experiment is None:
        return ()
    if not isinstance(experiment, list | tuple):
        return (experiment,)  # type: ignore[return-value]
    if not experiment or not all(isinstance(level, str) for level in experiment):
        raise TypeError(
            "experiment must be a column name, or a list of column names with the outermost "
            f"first, but is {experiment!r}"
        )
    if len(set(experiment)) < len(experiment):
        raise ValueError(f"experiment must name each column once, but is {experiment!r}")
    return tuple(experiment)


def join_labels(labels: Iterable[Any]) -> str:
    """Return a group's label, such as `north/3`, from its label in each level's column."""
    whole_labels = (
        int(label) if isinstance(label, float) and label.is_integer() else label for label in labels
    )
    return _LABEL_SEPARATOR.join(str(strip_label(label)) for label in whole_labels)


@dataclass(frozen=True)
class Nesting:
    """The groups of two or more levels.

    Attributes
    ----------
    column_labels
        The distinct labels in each level's column, with the outermost level first.
    keys
        Each experiment's indices in `column_labels`, over (experiment, level), in sorted order.
    """

    column_labels: Mapping[str, pd.Index]
    keys: np.ndarray

    @property
    def levels(self) -> list[str]:
        return list(self.column_labels)

    def _list_group_keys(self, level: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the key of each group of `level`, and each experiment's index among those groups.

        A group's key holds the columns of `keys` from the outermost level down to `level`.
        """
        leading_keys = self.keys[:, : self.levels.index(level) + 1]
        return np.unique(leading_keys, axis=0, return_inverse=True)

    def get_group_index(self, level: str) -> np.ndarray:
        """Return each experiment's index among the groups of `level`."""
        return self._list_group_keys(level)[1]

    def count_groups(self, level: str) -> int:
        return len(self._list_group_keys(level)[0])

    def build_group_frame(self, level: str) -> pd.DataFrame:
        """Return one row for each group of `level`, with columns for `level` and outer levels."""
        group_keys, _ = self._list_group_keys(level)
        pairs = zip(self.column_labels.items(), group_keys.T, strict=False)
        return pd.DataFrame({column: labels[indices] for (column, labels), indices in pairs})

    def build_group_labels(self, level: str) -> pd.Index:
        """Return the label of each group of `level`.

        Except at the outermost level, `join_labels` prefixes the labels of the enclosing groups.
        """
        if level == self.levels[0]:
            return self.column_labels[level]
        rows = self.build_group_frame(level).itertuples(index=False, name=None)
        labels = pd.Index([join_labels(row) for row in rows])
        if not labels.is_unique:
            raise ValueError(
                f"different groups of {level!r} would have the label "
                f"{format_items(labels[labels.duplicated()])}; remove the {_LABEL_SEPARATOR!r} "
                f"from the labels of {format_items(self.levels)}"
            )
        return labels

    def find_groups(self, level: str, frame: pd.DataFrame) -> np.ndarray:
        """Return the index of each row's group of `level`, or -1 if there is no such group."""
        group_keys, _ = self._list_group_keys(level)
        row_keys = []
        for column in self.levels[: group_keys.shape[1]]:
            codes, values = pd.factorize(frame[column], use_na_sentinel=False)
            row_keys.append(find_label_indices(self.column_labels[column], values)[codes])
        groups = pd.MultiIndex.from_arrays(list(group_keys.T))
        return groups.get_indexer(pd.MultiIndex.from_arrays(row_keys)).astype(np.int64)

    def require_distinct_levels(self) -> None:
        """Raise unless the data can tell each level's variation from that of the others."""
        outermost = self.levels[0]
        if self.count_groups(outermost) < 2:
            raise ValueError(
                f"the level {outermost!r} has the single group "
                f"{format_items(self.column_labels[outermost])}, so its variation cannot be "
                f"estimated; remove {outermost!r} from experiment, or add data from other groups"
            )
        for outer, inner in pairwise(self.levels):
            if self.count_groups(outer) == self.count_groups(inner):
                raise ValueError(
                    f"each {outer!r} has a single {inner!r}, so the variation of the two levels "
                    "cannot be told apart; remove one of them from experiment, or check that the "
                    "outermost column comes first"
                )
