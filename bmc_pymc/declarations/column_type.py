"""The type in which a simulator receives a column, which is the same for every table."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.labels import find_label_indices, require_distinct_spellings, strip_label

# The keys 1 and 0 also match True, False, 1.0 and 0.0.
_BOOLEANS: dict[Any, bool] = {
    1: True,
    "1": True,
    "true": True,
    0: False,
    "0": False,
    "false": False,
    **dict.fromkeys(["t", "yes", "y", "on"], True),
    **dict.fromkeys(["f", "no", "n", "off"], False),
}


@dataclass(frozen=True)
class ColumnType:
    """A column's type. `fitted_values` are a text column's distinct values in the fitted table."""

    kind: Literal["number", "boolean", "text"]
    fitted_values: tuple[str, ...] = ()

    def convert_values(self, column_name: str, values: list[Any]) -> np.ndarray:
        """Convert the distinct values of a boolean or text column to this type."""
        if self.kind == "boolean":
            return _convert_to_booleans(column_name, values)
        texts = [self._convert_to_text(column_name, value) for value in values]
        require_distinct_spellings(
            column_name, self.fitted_values, sorted(set(texts) - set(self.fitted_values))
        )
        return np.array(texts, dtype=str)

    def _convert_to_text(self, column_name: str, value: Any) -> str:
        """Recover the text of a value, which a CSV reader may have parsed as a number."""
        text = format_cell(value)
        if isinstance(value, str) or text in self.fitted_values:
            return text
        (index,) = find_label_indices(pd.Index(self.fitted_values), [value])
        if index >= 0:
            return self.fitted_values[index]
        if padded_codes := [
            fitted for fitted in self.fitted_values if re.fullmatch(r"0\d+", fitted)
        ]:
            raise ValueError(
                f"column {column_name!r} held zero-padded text in the fit, such as "
                f"{padded_codes[0]!r}, but now holds the number {value!r}; give it as text"
            )
        return text


NUMBER = ColumnType("number")
BOOLEAN = ColumnType("boolean")


def format_cell(value: Any) -> str:
    """Return a cell as stripped text. An integer that is stored as a float loses its ".0"."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip()


def parse_boolean(value: Any) -> bool | None:
    """Return the boolean that a cell spells, ignoring case and whitespace, or None."""
    return _BOOLEANS.get(strip_label(value).lower() if isinstance(value, str) else value)


def parse_booleans(column: pd.Series) -> np.ndarray:
    """Return a column as 1.0 and 0.0, with NaN in each cell that is not a boolean."""
    codes, values = pd.factorize(column)
    # A missing cell has the code -1, which selects the appended None.
    return np.array([*map(parse_boolean, values), None], dtype=float)[codes]


def _convert_to_booleans(column_name: str, values: list[Any]) -> np.ndarray:
    if invalid_values := [value for value in values if parse_boolean(value) is None]:
        raise ValueError(
            f"column {column_name!r} was boolean in the fit, but now holds "
            f"{format_items(invalid_values, 3)}; use True or False"
        )
    return np.array([parse_boolean(value) for value in values])
