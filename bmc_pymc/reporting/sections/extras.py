"""The sections that the user adds to a report: text, tables, summaries and figures."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from bmc_pymc.declarations.units import UNITS_ATTRIBUTE, format_with_units
from bmc_pymc.reporting import page

type SectionContent = str | pd.DataFrame | xr.DataArray | xr.Dataset | Figure

# The attributes of a tolerance limit that the sentence of `_describe_margin` states.
_TOLERANCE_LIMIT_KEYS = {"coverage", "confidence", "side"}
# The attributes that give a margin's name and units. The note below its table does not repeat them.
_LABEL_KEYS = {"name", "long_name", UNITS_ATTRIBUTE}


def render_extra_section(heading: str, content: SectionContent) -> list[str]:
    """Return the fragments of one entry of `extras`."""
    if isinstance(content, str):
        return [page.render_heading(heading), page.render_paragraph(content, "text")]
    if isinstance(content, Figure):
        return [page.render_heading(heading), page.render_figure(content, "", heading)]
    if isinstance(content, xr.DataArray | xr.Dataset):
        return [page.render_heading(heading), *_render_summary(content)]
    if isinstance(content, pd.DataFrame):
        note = page.render_paragraph(str(content.attrs.get("note", "")), "note")
        return [page.render_heading(heading), _render_frame(content), note]
    raise TypeError(
        f"extras[{heading!r}] must be text, a table or a figure, not {type(content).__name__}"
    )


def _render_summary(summary: xr.DataArray | xr.Dataset) -> list[str]:
    """Return a sentence on a margin, the table of `summary`, and a note of its other attributes."""
    if isinstance(summary, xr.DataArray):
        name = str(summary.attrs.get("long_name") or summary.name or "value")
        dataset = summary.to_dataset(name=name)
    else:
        name = summary.attrs.get("name", "the quantity")
        dataset = summary
    dataset = dataset.reset_coords(drop=True)
    if dataset.sizes:
        table = dataset.to_dataframe()
    else:
        table = pd.DataFrame([{key: array.item() for key, array in dataset.items()}], index=[""])
    table.columns = pd.Index(
        [format_with_units(str(key), dataset[key].attrs.get(UNITS_ATTRIBUTE)) for key in table]
    )
    description, described_keys = _describe_margin(name, summary.attrs)
    note = "; ".join(
        f"{str(key).replace('_', ' ')} {_format_value(value)}"
        for key, value in summary.attrs.items()
        if key not in described_keys
    )
    return [
        page.render_paragraph(description, "lead"),
        _render_frame(table),
        page.render_paragraph(note, "note"),
    ]


def _describe_margin(name: str, attrs: Mapping[Hashable, Any]) -> tuple[str, set[str]]:
    """Return a sentence that describes a margin, and the keys of `attrs` that need no further note.

    The sentence is empty unless `attrs` are those of a result of `tolerance_limit` or `exceedance`.
    """
    if attrs.keys() >= _TOLERANCE_LIMIT_KEYS and attrs["side"] in ("lower", "upper"):
        relation = "above" if attrs["side"] == "lower" else "below"
        sentence = (
            f"With {100 * attrs['confidence']:.10g}% confidence, {name} is {relation} this limit "
            f"in at least {100 * attrs['coverage']:.10g}% of experiments."
        )
        return sentence, _TOLERANCE_LIMIT_KEYS | _LABEL_KEYS
    for side in ("above", "below"):
        if attrs.keys() >= {side, "ci_prob"}:
            limit = f"{_format_value(attrs[side], '.10g')} {attrs.get(UNITS_ATTRIBUTE, '')}".strip()
            sentence = (
                f"The probability that {name} is {side} {limit} in an experiment, with its "
                f"{100 * attrs['ci_prob']:.10g}% epistemic interval from lower to upper."
            )
            return sentence, {side, "ci_prob"} | _LABEL_KEYS
    return "", {"long_name"}


def _render_frame(table: pd.DataFrame) -> str:
    """Return `table` with one column for each level of its index, unless that index is blank."""
    header = [*(name or "" for name in table.index.names), *table.columns]
    labels = table.index.to_frame().itertuples(index=False)
    rows = [
        [_format_value(cell) for cell in (*row_labels, *cells)]
        for row_labels, cells in zip(labels, table.itertuples(index=False), strict=False)
    ]
    if table.index.tolist() == [""]:
        return page.render_table(header[1:], [row[1:] for row in rows], "scalars")
    return page.render_table(header, rows, "numbers")


def _format_value(value: object, format_spec: str = ".4g") -> str:
    if isinstance(value, np.ndarray):
        return ", ".join(_format_value(element, format_spec) for element in value.flat)
    return format(value, format_spec) if isinstance(value, float | np.floating) else str(value)
