"""A study's table in each output format."""

from typing import Literal

from orchestrator.tables import data_export, writers
from orchestrator.tables.layout_model import TableLayout
from orchestrator.tables.layouts import build_layout
from orchestrator.tables.paper.files import PaperRenderer
from orchestrator.tables.paper.reassigned_keys import block_reassigned_keys
from orchestrator.tables.table import Table

Format = Literal["md", "latex", "csv", "html", "terminal"]
NUMBERS_SUFFIX = "numbers.tex"

_WRITERS = {
    "md": writers.render_markdown,
    "html": writers.render_html,
    "terminal": writers.render_terminal,
}
_TEXT_FORMATS: tuple[Format, ...] = ("md", "csv")


def render_table(table: Table, output_format: Format, layout: TableLayout | None = None) -> str:
    """Return `table` in `output_format`.

    `layout` is built if the format needs one and it is None.
    """
    if output_format == "csv":
        return data_export.render_csv(data_export.build_data_frame(table))
    if output_format == "latex":
        return PaperRenderer(table).render_table()
    return _WRITERS[output_format](layout or build_layout(table))


def render_text_files(table: Table, layout: TableLayout) -> dict[str, bytes]:
    """Return the Markdown and CSV files of `table`, keyed by file extension."""
    return {
        output_format: f"{render_table(table, output_format, layout)}\n".encode()
        for output_format in _TEXT_FORMATS
    }


def render_latex_files(table: Table) -> dict[str, bytes]:
    """Return the LaTeX files of `table`, keyed by file suffix."""
    return {
        suffix: f"{text}\n".encode() for suffix, text in PaperRenderer(table).render_files().items()
    }


def protect_reassigned_keys(files: dict[str, bytes], previous_numbers: bytes) -> dict[str, bytes]:
    """Return `files`, prepared to replace a numbers file whose content is `previous_numbers`."""
    content = block_reassigned_keys(
        files[NUMBERS_SUFFIX].decode(), previous_numbers.decode(errors="replace")
    )
    return files | {NUMBERS_SUFFIX: content.encode()}
