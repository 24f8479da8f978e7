"""`detsweep table`: a study's table, from the stored results."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from detectors.base.errors import InputError, translate_os_errors
from orchestrator.api import StudyFile, load_manifest_and_store
from orchestrator.cli import options

if TYPE_CHECKING:
    from orchestrator.tables.output_files import Format
    from orchestrator.tables.table import Table

TableFormat = Annotated[
    Literal["md", "latex", "csv", "html", "terminal"],
    typer.Option("--format", help="The output format of the table."),
]

PaperDirectory = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        file_okay=False,
        help="Also write LaTeX files to DIR: the table, its appendix tables, a macro for each"
        " number, and a methods paragraph.",
    ),
]


def show_table(
    study: options.StudyOrArchive,
    output_format: TableFormat = "md",
    effects: Annotated[
        bool,
        typer.Option(
            "--effects",
            help="With --format csv, print main effects and interactions instead of rows.",
        ),
    ] = False,
    paper: PaperDirectory = None,
    overrides: options.Overrides = None,
    scale: options.Scale = 1.0,
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    as_json: options.AsJson = False,
) -> None:
    """Print a study's table from the results in the store, without training."""
    from orchestrator.results.loader import load_results
    from orchestrator.tables import data_export
    from orchestrator.tables.table import build_table

    study_file = StudyFile(study, tuple(overrides or ()), scale)
    manifest, store = load_manifest_and_store(study_file, store_location)
    table = build_table(load_results(store, manifest, with_run_summary=paper is not None))
    if paper:
        write_latex_files(table, paper)
    if effects and not as_json:
        if output_format != "csv":
            raise InputError(
                "applies only to --format csv; the other formats already include the effects",
                "--effects",
            )
        if not table.effects:
            raise InputError("needs finished rows of a grid, or table.effects: true", "--effects")
        print(data_export.render_csv(data_export.build_effects_frame(table)))
    else:
        print_table(table, output_format, as_json)


def write_latex_files(table: "Table", directory: Path) -> None:
    """Write the LaTeX files of `table` to `directory`, replacing only what detsweep wrote."""
    from detectors.base.files import replace_atomically
    from orchestrator.tables.output_files import (
        NUMBERS_SUFFIX,
        protect_reassigned_keys,
        render_latex_files,
    )
    from orchestrator.tables.paper.files import TABLE_HEADER
    from orchestrator.tables.paper.keys import make_file_stem
    from orchestrator.tables.paper.reassigned_keys import has_ambiguous_keys, make_ambiguous_slug

    def read_file(stem: str, suffix: str = NUMBERS_SUFFIX) -> bytes:
        path = directory / f"{stem}.{suffix}"
        with translate_os_errors("read", path):
            return path.read_bytes() if path.is_file() else b""

    stem, legacy_stem = (
        make_file_stem(table.manifest.name),
        make_ambiguous_slug(table.manifest.name),
    )
    if legacy_stem != stem and has_ambiguous_keys(read_file(legacy_stem).decode(errors="replace")):
        message = f"is no longer updated; delete {legacy_stem}.*tex, and input {stem}.*tex instead"
        raise InputError(message, source=directory / f"{legacy_stem}.{NUMBERS_SUFFIX}")
    if (existing := read_file(stem, "tex")) and TABLE_HEADER.encode() not in existing:
        message = "exists, and is not a table that detsweep wrote; name another directory"
        raise InputError(message, "--paper", directory / f"{stem}.tex")
    contents = protect_reassigned_keys(render_latex_files(table), read_file(stem))
    files = {f"{stem}.{suffix}": content for suffix, content in contents.items()}
    for name, content in files.items():
        with (
            translate_os_errors("written", directory / name),
            replace_atomically(directory / name) as temp_path,
        ):
            temp_path.write_bytes(content)
    print(f"Wrote {', '.join(files)} in {directory}", file=sys.stderr)


def print_table(table: "Table", output_format: "Format", as_json: bool) -> None:
    """Print `table` in `output_format`, or as JSON if `as_json` is set."""
    from orchestrator.tables import data_export
    from orchestrator.tables.output_files import render_table

    if as_json:
        options.print_json(data_export.build_table_json(table))
    else:
        print(render_table(table, output_format))
