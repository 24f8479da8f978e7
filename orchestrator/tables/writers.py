"""Rendering of a table layout as Markdown, HTML, or plain text for a terminal."""

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import jinja2
from tabulate import tabulate

from orchestrator.tables import escaping
from orchestrator.tables.layout_model import Cell, Column, Subtable, TableLayout

TERMINAL_WIDTH = 104
_MARKDOWN_STYLES = {"best": "**{}**", "second": "<ins>{}</ins>", "quoted": "*{}*", "absent": "*{}*"}
_RANK_SUFFIXES = {"best": " 1st", "second": " 2nd"}
_COLUMN_GAP = 2
_MAX_UNWRAPPED_LENGTH = 28


@cache
def get_template_environment() -> jinja2.Environment:
    """Return the Jinja environment of the table and report templates."""
    packages = ("orchestrator.tables", "orchestrator.report")
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in packages]),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"split_for_page": _split_for_page}
    return environment


def render_html(layout: TableLayout) -> str:
    """Return `layout` as a standalone HTML page."""
    return get_template_environment().get_template("table.html").render(layout=layout)


def _measure_terminal_width(column: Column) -> int:
    cell_widths = (len(_format_plain_cell(cell)) for cell in column.cells)
    return max(len(column.full_heading) + _COLUMN_GAP, *cell_widths) + _COLUMN_GAP


def _split_for_page(subtable: Subtable) -> list[Subtable]:
    """Split `subtable` to the width of an HTML page, on which headings and names can wrap."""

    def measure_width(column: Column) -> int:
        cells = [*column.cells, *map(Cell, column.heading.split())]
        return (
            min(max(len(cell.text + cell.suffix) for cell in cells), _MAX_UNWRAPPED_LENGTH)
            + _COLUMN_GAP
        )

    return subtable.split_columns(measure_width, TERMINAL_WIDTH)


def render_markdown(layout: TableLayout) -> str:
    """Return `layout` as Markdown, with the run ids in an HTML comment."""
    escape = escaping.escape_markdown

    def format_cell(cell: Cell) -> str:
        emphasis = _MARKDOWN_STYLES.get(cell.style, "{}") if cell.text else "{}"
        return emphasis.format(escape(cell.text)) + cell.suffix

    blocks = [f"**{escape(warning)}**" for warning in layout.warnings]
    for subtable in layout.subtables:
        blocks += [escape(subtable.title) + ":"] if subtable.title else []
        blocks.append(_tabulate_columns(subtable.columns, format_cell, escape, "pipe"))
    legend = layout.legend.format(best="**Bold**", second="<ins>underlined</ins>")
    blocks.append(" ".join(filter(None, [*map(escape, layout.notes), legend])))
    blocks.append("\n".join(["<!-- Runs", *map(escape, _format_run_lines(layout)), "-->"]))
    return "\n\n".join(blocks)


def render_terminal(layout: TableLayout, *, with_runs: bool = True) -> str:
    """Return `layout` as plain text for `TERMINAL_WIDTH` columns.

    `with_runs` appends the run ids.
    """
    blocks = [_wrap_lines([layout.title, *layout.warnings])]
    for subtable in layout.subtables:
        blocks += [escaping.escape_plain_text(subtable.title)] if subtable.title else []
        blocks += [
            _tabulate_columns(columns, _format_plain_cell, escaping.escape_plain_text, "simple")
            for columns in _split_for_terminal(subtable)
        ]
    blocks.append(_wrap_lines(layout.notes))
    if with_runs:
        blocks.append(_wrap_lines(["Runs", *_format_run_lines(layout)]))
    return "\n\n".join(blocks)


def _format_plain_cell(cell: Cell) -> str:
    return escaping.escape_plain_text(cell.text) + cell.suffix + _RANK_SUFFIXES.get(cell.style, "")


def _split_for_terminal(subtable: Subtable) -> Iterator[list[Column]]:
    """Split the columns of `subtable` to fit the terminal, repeating the label columns."""
    aligned = replace(subtable, value_columns=list(map(_align_digits, subtable.value_columns)))
    return (
        part.columns
        for part in aligned.split_columns(_measure_terminal_width, TERMINAL_WIDTH + _COLUMN_GAP)
    )


def _align_digits(column: Column) -> Column:
    """Pad the cell suffixes to equal length, so that the digits stay aligned."""
    if column.align != "right":
        return column
    suffixes = [cell.suffix + _RANK_SUFFIXES.get(cell.style, "") for cell in column.cells]
    max_length = max(map(len, suffixes))
    cells = [
        Cell(cell.text, suffix=suffix.ljust(max_length))
        for cell, suffix in zip(column.cells, suffixes, strict=True)
    ]
    return replace(column, cells=cells)


def _tabulate_columns(
    columns: list[Column],
    format_cell: Callable[[Cell], str],
    escape: Callable[[str], str],
    table_format: str,
) -> str:
    text = tabulate(
        zip(*(map(format_cell, column.cells) for column in columns), strict=True),
        headers=[escape(column.full_heading) for column in columns],
        tablefmt=table_format,
        colalign=[column.align for column in columns],
        disable_numparse=True,
        preserve_whitespace=True,
    )
    return "\n".join(line.rstrip() for line in text.split("\n"))


def _format_run_lines(layout: TableLayout) -> list[str]:
    return [f"{row}: {', '.join(runs)}" for row, runs in layout.runs.items()]


def _wrap_lines(lines: list[str]) -> str:
    wrapper = textwrap.TextWrapper(
        TERMINAL_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(wrapper.fill(escaping.escape_plain_text(line)) for line in lines)
