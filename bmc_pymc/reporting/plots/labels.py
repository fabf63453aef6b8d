"""Users' text as a matplotlib label, which fits a given width and is never parsed as mathtext."""

import re
from functools import cache
from itertools import accumulate

from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ft2font import LoadFlags

POINTS_PER_INCH = 72
# The font size of titles and axis labels, in points.
LABEL_FONT_SIZE = 10
# The font size of tick labels, in points.
TICK_FONT_SIZE = 8
# The height of a line of text, as a multiple of the font size.
_LINE_SPACING = 1.35
# The width in inches that fits along either axis of the smallest panel.
_DEFAULT_WIDTH = 2.0
# The default maximum number of lines of a label. A longer label is shortened in the middle of its
# last line, because similar labels usually differ at one of their ends.
_MAX_LINE_COUNT = 3
_ELLIPSIS = "…"
# A word with its trailing separators (space, "/", "_" or "-"), after which a line may be broken.
_WORD_PATTERN = r"[^ /_-]*[ /_-]*"
# The divisor of a glyph's advance width, which FreeType gives as a 16.16 fixed-point number.
_FIXED_POINT_SCALE = 2**16


@cache
def _measure_character(character: str) -> float:
    """Return the width of `character` as a multiple of the font size."""
    font = get_font(findfont(FontProperties()))
    font.set_size(1, POINTS_PER_INCH)
    glyph = font.load_glyph(font.get_char_index(ord(character)), LoadFlags.NO_HINTING)
    return glyph.linearHoriAdvance / _FIXED_POINT_SCALE


def measure_width(text: str, font_size: float = LABEL_FONT_SIZE) -> float:
    """Return the width of the longest line of `text`, in inches."""
    relative_width = max(sum(map(_measure_character, line)) for line in text.split("\n"))
    return relative_width * font_size / POINTS_PER_INCH


def measure_height(text: str, font_size: float = LABEL_FONT_SIZE) -> float:
    """Return the height of the lines of `text`, in inches."""
    return (text.count("\n") + 1) * _LINE_SPACING * font_size / POINTS_PER_INCH


def format_label(
    label: object,
    width: float = _DEFAULT_WIDTH,
    font_size: float = LABEL_FONT_SIZE,
    max_line_count: int = _MAX_LINE_COUNT,
) -> str:
    """Wrap `label` to `width` inches, and escape its dollar signs."""
    text = " ".join(str(label).split())
    relative_width = width * POINTS_PER_INCH / font_size
    lines = _wrap_text(text, relative_width)
    if len(lines) > max_line_count:
        *lines, remainder = [*lines[: max_line_count - 1], "".join(lines[max_line_count - 1 :])]
        lines.append(_shorten_text(remainder, relative_width))
    return "\n".join(line.strip() for line in lines).replace("$", r"\$")


def _count_fitting_characters(text: str, relative_width: float) -> int:
    """Count the leading characters of `text` that fit `relative_width` times the font size."""
    return sum(end <= relative_width for end in accumulate(map(_measure_character, text)))


def _wrap_text(text: str, relative_width: float) -> list[str]:
    """Split `text` into lines whose concatenation is `text`."""
    lines = []
    while (length := max(_count_fitting_characters(text, relative_width), 1)) < len(text):
        word_ends = [word.end() for word in re.finditer(_WORD_PATTERN, text)]
        # A line that would be less than half full is broken within a word.
        length = max((end for end in word_ends if length / 2 <= end <= length), default=length)
        lines.append(text[:length])
        text = text[length:]
    return [*lines, text]


def _shorten_text(text: str, relative_width: float) -> str:
    """Replace the middle of `text` by an ellipsis, unless it fits."""
    if _count_fitting_characters(text, relative_width) == len(text):
        return text
    half_width = (relative_width - _measure_character(_ELLIPSIS)) / 2
    head_length = _count_fitting_characters(text, half_width)
    tail_length = _count_fitting_characters(text[::-1], half_width)
    return text[:head_length] + _ELLIPSIS + text[len(text) - tail_length :]
