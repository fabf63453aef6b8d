"""Labels of experiments and noise groups: normalization, lookup and near-duplicate detection."""

import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from bmc_pymc.core.errors import format_items


def strip_label(label: Any) -> Any:
    """Remove the whitespace around a text label. Other labels are returned unchanged."""
    return label.strip() if isinstance(label, str) else label


def fold_label(label: str) -> str:
    """Return a key that ignores case, spacing, invisible characters and Unicode composition."""
    visible = (character for character in label if unicodedata.category(character) != "Cf")
    return " ".join(unicodedata.normalize("NFC", "".join(visible)).casefold().split())


def sort_labels(column: pd.Series) -> pd.Index:
    """Return the distinct, stripped values of a column, in an order independent of its rows."""
    values = pd.factorize(column, sort=True)[1].tolist()
    stripped = [strip_label(value) for value in values]
    if stripped != values:
        values = pd.factorize(pd.Series(stripped, dtype=object), sort=True)[1].tolist()
    labels = pd.Index(values, tupleize_cols=False)
    # Mixed types, intervals, periods and time zones cannot be a stored coordinate.
    if labels.dtype == object or not isinstance(labels.dtype, np.dtype):
        labels = labels.map(str)
    if not labels.is_unique:
        duplicates = format_items(labels[labels.duplicated()])
        raise ValueError(f"column {column.name!r} holds {duplicates} both as text and as a number")
    require_distinct_spellings(str(column.name), labels, labels)
    return labels


def require_distinct_spellings(
    column_name: str, known_labels: Iterable[Any], new_labels: Iterable[Any]
) -> None:
    """Raise if one of `new_labels` differs from one of `known_labels` only by case or spacing."""
    spellings = {fold_label(label): label for label in known_labels if isinstance(label, str)}
    conflicts = [
        f"{label!r} and {spelling!r}"
        for label in map(strip_label, new_labels)
        if isinstance(label, str) and (spelling := spellings.get(fold_label(label), label)) != label
    ]
    if conflicts:
        raise ValueError(
            f"the labels {'; '.join(conflicts[:5])} of column {column_name!r} differ only by case "
            "or spacing. Spell them alike if they are the same, and rename one if they are not"
        )


def find_label_indices(labels: pd.Index, queries: Any) -> np.ndarray:
    """Return the index of each query in `labels`, or -1.

    Surrounding whitespace is ignored, and the number 1.0 matches the text "1".
    """
    queries = pd.Index(list(queries), tupleize_cols=False)
    indices = labels.get_indexer(queries)
    if (indices >= 0).all():
        return indices.astype(np.int64)
    label_keys = labels.map(str).str.strip()
    query_keys = queries.map(str).str.strip()
    indices = np.where(indices < 0, _find_unique_keys(label_keys, query_keys), indices)
    if (indices < 0).any() and is_numeric_dtype(labels) != is_numeric_dtype(queries):
        # One missing cell turns a column of integers into floats, whose text differs.
        numbers = [pd.to_numeric(keys, errors="coerce") for keys in (label_keys, query_keys)]
        indices = np.where(indices < 0, _find_unique_keys(*numbers), indices)
    return indices.astype(np.int64)


def _find_unique_keys(keys: pd.Index, queries: pd.Index) -> np.ndarray:
    """Return the index of each query in `keys`, or -1 if it is absent or ambiguous."""
    unique_indices = np.flatnonzero(keys.notna() & ~keys.duplicated(keep=False))
    return np.append(unique_indices, -1)[keys[unique_indices].get_indexer(queries)]
