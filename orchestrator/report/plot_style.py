"""The shared style, labels and file export of the figures."""

import io
import textwrap
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import matplotlib
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from orchestrator.report.fonts import DEFAULT_FAMILY, LEFT_TO_RIGHT_MARK, choose_fonts, is_truetype
from orchestrator.tables.escaping import escape_plain_text

# Okabe and Ito's palette, which is distinguishable with any color vision deficiency.
COLORS = ("#333333", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#999933")
MARKERS = "osD^vP<X"
GRAY = "#9aa1ad"
_FIGURE_WIDTH = 4.2  # inches; the text is legible on a phone, and in one column of a paper
_LABEL_LINE_LENGTH = 56
_PADDING = "\0"  # `escape_plain_text` removes it from names
_LEGEND_LINE_HEIGHT = 0.17  # inches
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "text.parse_math": False,  # a row's name may hold $
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "svg.fonttype": "none",
    "svg.hashsalt": "detsweep",
}
_escaped_labels: ContextVar[set[str] | None] = ContextVar("escaped_labels", default=None)


@dataclass(frozen=True, eq=False)
class Plot:
    """A matplotlib figure, with its title and caption."""

    name: str  # the file stem
    title: str
    caption: str
    figure: Figure

    @cached_property
    def svg(self) -> bytes:
        """The figure for the HTML page, whose text the browser sets in its own fonts."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            return self._render_figure("svg", is_standalone=False)

    def render_file(self, output_format: str) -> bytes:
        """Return an "svg" or "pdf" file that needs no viewer font beyond the default one."""
        return self._render_figure(output_format, is_standalone=True)

    def has_missing_glyphs(self) -> bool:
        """Return True if a text in the figure has a character that no installed font has."""
        return any(choose_fonts(text.get_text()).missing for text in self.figure.findobj(Text))

    def _render_figure(self, output_format: str, *, is_standalone: bool) -> bytes:
        style: Any = {}
        for text in self.figure.findobj(Text):
            if (families := choose_fonts(text.get_text()).families) != [DEFAULT_FAMILY]:
                text.set_fontfamily([*families, "sans-serif"])
                style = {"svg.fonttype": "path"} if is_standalone else {}
                as_outlines = output_format == "pdf" and not all(map(is_truetype, families))
                text.set_path_effects([patheffects.Normal()] if as_outlines else [])
        file, metadata = io.BytesIO(), {"Date" if output_format == "svg" else "CreationDate": None}
        with use_plot_style(), matplotlib.rc_context(style):
            self.figure.savefig(file, format=output_format, metadata=metadata)
        return file.getvalue()


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply the report's matplotlib style within the context."""
    with matplotlib.rc_context(_STYLE):
        yield


@contextmanager
def escape_missing_glyphs() -> Iterator[set[str]]:
    """Make `format_label` write code points for characters that no font has.

    Yield the affected texts.
    """
    texts: set[str] = set()
    token = _escaped_labels.set(texts)
    try:
        yield texts
    finally:
        _escaped_labels.reset(token)


def create_panels(height: float = 2.6, panel_count: int = 1) -> tuple[Figure, list[Axes]]:
    """Return a figure with `panel_count` vertically stacked axes, each `height` inches tall."""
    figure = Figure((_FIGURE_WIDTH, height * panel_count), layout="constrained")
    return figure, list(figure.subplots(panel_count, squeeze=False).flat)


def add_legend(figure: Figure, handles: dict[str, Any]) -> None:
    """Add a legend of `handles` (label -> artist) below `figure`, which grows to fit."""
    names = list(map(format_label, handles))
    column_count = (
        2 if max(map(_count_columns, names), default=0) < _LABEL_LINE_LENGTH // 2 - 4 else 1
    )
    line_count = sum(name.count("\n") + 1 for name in names)
    figure.set_figheight(
        figure.get_figheight() + _LEGEND_LINE_HEIGHT * -(-line_count // column_count)
    )
    figure.legend(list(handles.values()), names, loc="outside lower center", ncols=column_count)


def format_label(text: str, line_length: int = _LABEL_LINE_LENGTH) -> str:
    """Wrap `text` at `line_length` columns.

    It is never truncated, so distinct names stay distinct.
    """
    text = escape_plain_text(text)
    if (escaped := _escaped_labels.get()) is not None and (missing := choose_fonts(text).missing):
        escaped.add(text)
        text = "".join(
            f"[U+{ord(character):04X}]" if character in missing else character for character in text
        )
    # Pad each double-width character, so that `textwrap` counts columns.
    padded = "".join(
        character + _PADDING if _count_columns(character) == 2 else character for character in text
    )
    return textwrap.fill(padded, line_length).replace(_PADDING, "").rstrip("\n")


def force_left_to_right(text: str) -> str:
    """Keep the word order of a sentence whose lines may start with a right-to-left name."""
    if not any(unicodedata.bidirectional(character) in ("R", "AL") for character in text):
        return text
    return "\n".join(LEFT_TO_RIGHT_MARK + line for line in text.split("\n"))


def _count_columns(text: str) -> int:
    return sum(
        2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in text
    )
