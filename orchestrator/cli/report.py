"""`detsweep report`: a study's HTML report."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from detectors.base.errors import InputError, translate_os_errors
from orchestrator.api import StudyFile, load_manifest_and_store
from orchestrator.cli import options

if TYPE_CHECKING:
    from orchestrator.store import Store
    from orchestrator.store.manifest import Manifest

FigureDirectory = Annotated[
    Path | None,
    typer.Option(
        "--figures",
        metavar="DIR",
        file_okay=False,
        help="Also save each figure of the report in DIR, as PDF and SVG.",
    ),
]


def create_report(
    study: options.StudyOrArchive,
    out: Annotated[
        Path, typer.Option(metavar="FILE", dir_okay=False, help="The HTML file to write.")
    ],
    figure_directory: FigureDirectory = None,
    variants: Annotated[
        tuple[str, str] | None,
        typer.Option(
            metavar="ROW ROW",
            help="The two rows whose detections are shown side by side. Default: the first row"
            " and the best other row.",
        ),
    ] = None,
    overrides: options.Overrides = None,
    scale: options.Scale = 1.0,
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    as_json: options.AsJson = False,
) -> None:
    """Write a self-contained HTML report with a study's table and figures."""
    study_file = StudyFile(study, tuple(overrides or ()), scale)
    manifest, store = load_manifest_and_store(study_file, store_location)
    if not store.exists():
        raise InputError(f"there is no store at {store.root}, so nothing to report", "--store")
    figure_paths = write_report(manifest, store, out, figure_directory, variants)
    if as_json:
        options.print_json({"out": str(out), "figures": list(map(str, figure_paths))})


def write_report(
    manifest: "Manifest",
    store: "Store",
    out: Path,
    figure_directory: Path | None,
    variants: tuple[str, str] | None = None,
) -> list[Path]:
    """Write the report to `out`, and its figures to `figure_directory`. Return their paths."""
    from detectors.base.files import replace_atomically
    from orchestrator.report.loader import load_report

    if out.exists() and out.suffix.lower() not in (".html", ".htm"):
        raise InputError("exists, and is not an .html file; name another file", source=out)
    report = load_report(manifest, store, variants)
    files = {out: report.render_html().encode()}
    if figure_directory:
        files |= {
            figure_directory / name: content
            for name, content in report.render_figure_files().items()
        }
    for path, content in files.items():
        with translate_os_errors("written", path), replace_atomically(path) as temp_path:
            temp_path.write_bytes(content)
    figures_note = (
        f", and {len(report.plots)} figures in {figure_directory}" if figure_directory else ""
    )
    print(f"Wrote {out}{figures_note}", file=sys.stderr)
    return [path for path in files if path != out]
