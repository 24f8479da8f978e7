"""Fits a subtable to a page.

Widths are in points, estimated for Computer Modern, the widest common font.
"""

import textwrap
import unicodedata
from dataclasses import dataclass, replace
from functools import partial

from orchestrator.study.tex import TEX_MARKER
from orchestrator.tables.layout_model import Column, Subtable

# The widths of LaTeX's article class. Conference templates are slightly wider.
COLUMN_WIDTH, TWO_COLUMN_PAGE_WIDTH, ONE_COLUMN_PAGE_WIDTH = 229, 469, 345
CELL_PADDING = 3  # on each side of a cell
MAX_TEXT_WIDTH = 115  # wider text is wrapped
_FONT_WIDTH_FACTORS = {
    9: 1.03,
    8: 1.07,
}  # font size in points -> glyph width relative to linear scaling
_MAX_FLOAT_LINES = 32  # leaves space for a long caption
_CHARACTER_EMS = (
    dict.fromkeys(" ", 0.34) | dict.fromkeys(".,:;!'il[]|", 0.28) | dict.fromkeys("fjrstI()-", 0.4)
)
_CHARACTER_EMS |= dict.fromkeys("0123456789aceogz/?↑↓†‡§", 0.5) | dict.fromkeys("mMW%#@Δ", 0.95)
_BOLD_WIDTH_FACTOR = 1.16


def _estimate_ems(character: str) -> float:
    if character == TEX_MARKER:
        return 0
    if unicodedata.east_asian_width(character) in ("W", "F"):
        return 1
    return _CHARACTER_EMS.get(character, 0.56 if character.islower() and character != "w" else 0.78)


def estimate_text_width(text: str, font_size: int) -> float:
    """Return the width of `text` in points."""
    ems = sum(map(_estimate_ems, text))
    return ems * font_size * _FONT_WIDTH_FACTORS[font_size]


def wrap_heading(column: Column, font_size: int) -> list[str]:
    """Return the lines of the heading of `column`, wrapped if it is wider than the cells."""
    available_width = _estimate_cells_width(column, font_size)
    if (
        estimate_text_width(column.heading, font_size) <= available_width
        or TEX_MARKER in column.heading
    ):
        return [column.heading]
    line_length = max(int(available_width / font_size * 2), len(column.heading) // 3, 6)
    return textwrap.wrap(
        column.heading, line_length, break_long_words=False, break_on_hyphens=False
    )


def _estimate_cells_width(column: Column, font_size: int) -> float:
    """Return the maximum text width plus the maximum suffix width.

    Suffixes have their own column.
    """
    text_widths = (
        estimate_text_width(cell.text, font_size)
        * (_BOLD_WIDTH_FACTOR if cell.style == "best" else 1)
        for cell in column.cells
    )
    return min(max(text_widths), MAX_TEXT_WIDTH) + max(
        estimate_text_width(cell.suffix, font_size) for cell in column.cells
    )


def estimate_column_width(column: Column, font_size: int) -> float:
    """Return the width of `column` in points, including its padding."""
    heading_widths = (
        estimate_text_width(line, font_size) for line in wrap_heading(column, font_size)
    )
    group_width = (
        estimate_text_width(column.group, font_size) / 2
    )  # a group spans at least two columns
    return (
        max(_estimate_cells_width(column, font_size), group_width, *heading_widths)
        + 2 * CELL_PADDING
    )


def estimate_total_width(columns: list[Column], font_size: int = min(_FONT_WIDTH_FACTORS)) -> float:
    """Return the total width of `columns` in points."""
    return sum(estimate_column_width(column, font_size) for column in columns)


@dataclass(frozen=True)
class TableFloat:
    """One LaTeX float. A wide one spans both columns of the page."""

    subtables: list[Subtable]  # stacked vertically
    font_size: int
    is_wide: bool


def split_into_floats(subtable: Subtable, page_width: int) -> list[TableFloat]:
    """Return the floats of `subtable`, at the largest font size that fits.

    Try one column, then `page_width`, and otherwise split the subtable.
    """
    candidates = [
        (candidate_size, available_width)
        for available_width in (COLUMN_WIDTH, page_width)
        for candidate_size in _FONT_WIDTH_FACTORS
        if estimate_total_width(subtable.columns, candidate_size) <= available_width
    ]
    font_size, available_width = (
        candidates[0] if candidates else (min(_FONT_WIDTH_FACTORS), page_width)
    )
    parts = (
        [subtable]
        if candidates
        else subtable.split_columns(partial(estimate_column_width, font_size=font_size), page_width)
    )
    floats: list[TableFloat] = []
    used_line_count = _MAX_FLOAT_LINES
    for part in (chunk for column_part in parts for chunk in _split_rows(column_part, font_size)):
        if (
            used_line_count
            + (line_count := _estimate_row_height(part, font_size) * len(part.rows) + 4)
            > _MAX_FLOAT_LINES + 4
        ):
            floats.append(TableFloat([], font_size, available_width > COLUMN_WIDTH))
            used_line_count = 0
        floats[-1].subtables.append(part)
        used_line_count += line_count
    return floats


def _estimate_row_height(subtable: Subtable, font_size: int) -> int:
    """Return the line count of the longest cell, assuming that wrapped lines are 85% full."""
    max_width = max(
        estimate_text_width(cell.text, font_size) for row in subtable.rows for cell in row
    )
    return 1 if max_width <= MAX_TEXT_WIDTH else 1 + int(max_width / (0.85 * MAX_TEXT_WIDTH))


def _split_rows(subtable: Subtable, font_size: int) -> list[Subtable]:
    rows_per_chunk = max(1, _MAX_FLOAT_LINES // _estimate_row_height(subtable, font_size))

    def slice_rows(start: int) -> Subtable:
        label_columns, value_columns = (
            [
                replace(column, cells=column.cells[start : start + rows_per_chunk])
                for column in columns
            ]
            for columns in (subtable.label_columns, subtable.value_columns)
        )
        return replace(
            subtable,
            label_columns=label_columns,
            value_columns=value_columns,
            rule_after=subtable.rule_after - start,
        )

    return [slice_rows(start) for start in range(0, len(subtable.rows), rows_per_chunk)]
