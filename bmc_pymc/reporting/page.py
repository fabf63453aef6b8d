"""HTML fragments and the self-contained page that holds them. All text arguments are escaped."""

import base64
import os
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path

from matplotlib.figure import Figure

from bmc_pymc.core.files import write_atomically
from bmc_pymc.reporting.plots.canvas import SCREEN_DPI, encode_png


def render_heading(text: str, level: int = 2) -> str:
    """Return a heading element, or an empty string if `text` is empty."""
    return f"<h{level}>{escape(str(text))}</h{level}>" if text else ""


def render_paragraph(text: str, css_class: str = "") -> str:
    """Return a paragraph element, or an empty string if `text` is empty."""
    return f'<p class="{css_class}">{escape(text)}</p>' if text else ""


def render_listing(caption: str, text: str) -> str:
    """Return `text` in a fixed-width font below `caption`, or `caption` alone if it is empty."""
    if not text:
        return render_paragraph(caption, "note")
    # A browser drops one newline at the start of a `pre` element.
    return f"{render_paragraph(caption, 'note lead')}<pre>\n{escape(text)}</pre>"


def render_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], css_class: str = ""
) -> str:
    def render_row(cells: Sequence[object], tag: str) -> str:
        elements = (f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells)
        return f"<tr>{''.join(elements)}</tr>"

    body = "".join(render_row(cells, "td") for cells in rows)
    head = render_row(header, "th")
    return f'<table class="{css_class}"><thead>{head}</thead><tbody>{body}</tbody></table>'


def render_figure(figure: Figure, caption: str, alt_text: str = "") -> str:
    """Embed `figure` as a PNG data URI. `alt_text` is used if `caption` is empty."""
    encoded_png = base64.b64encode(encode_png(figure)).decode()
    width = round(figure.get_figwidth() * SCREEN_DPI)
    alt = escape(caption or alt_text)
    image = f'<img src="data:image/png;base64,{encoded_png}" width="{width}" alt="{alt}">'
    return f"<figure>{image}<figcaption>{escape(caption)}</figcaption></figure>"


def write_page(path: str | os.PathLike[str], title: str, fragments: Iterable[str]) -> Path:
    """Write the HTML `fragments` atomically as one page with an inline style sheet."""
    style = (files("bmc_pymc.reporting") / "page.css").read_text(encoding="utf-8")
    page = (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{style}</style>'
        f"</head><body>\n{render_heading(title, 1)}\n{'\n'.join(fragments)}\n</body></html>\n"
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
    return Path(path)
