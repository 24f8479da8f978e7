"""`detsweep pack`: a study's results as one archive."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from detectors.base.errors import InputError
from orchestrator.api import StudyFile, load_manifest_and_store
from orchestrator.cli import options
from orchestrator.cli.mlflow_commands import open_existing_store


def pack_study(
    study: options.StudyName,
    out: Annotated[
        Path, typer.Option(metavar="FILE.zip", dir_okay=False, help="The archive to write.")
    ],
    weights: Annotated[
        bool, typer.Option("--weights", help="Include the trained weights of the table's runs.")
    ] = False,
    allowed: Annotated[
        list[str] | None,
        typer.Option(
            "--allow",
            metavar="FILE:LINE|OPTION",
            help="Include this line or option unchanged, although it was flagged as private."
            " Repeatable.",
        ),
    ] = None,
    omitted: Annotated[
        list[str] | None,
        typer.Option(
            "--omit",
            metavar="FILE|OPTION",
            help="Exclude this plugin file, or the value of this config option. Repeatable.",
        ),
    ] = None,
    overrides: options.Overrides = None,
    scale: options.Scale = 1.0,
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    as_json: options.AsJson = False,
) -> None:
    """Write a study's results to a self-contained archive that `table` and `report` read."""
    from orchestrator.store.archive import ARCHIVE_SUFFIX, is_archive
    from orchestrator.store.packing.study_source import list_study_files
    from orchestrator.store.packing.writer import ArchiveOptions, write_archive
    from orchestrator.store.seed_history import add_removed_seeds

    if not is_archive(out):
        raise InputError(f"should end in {ARCHIVE_SUFFIX}", "--out", out)
    if is_archive(study):
        raise InputError("is already an archive; specify a study", source=study)
    open_existing_store(store_location)
    study_file = StudyFile(study, tuple(overrides or ()), scale)
    manifest, store = load_manifest_and_store(study_file, store_location)
    finished_count = sum(
        status.state == "done" for status in store.get_statuses(manifest.runs).values()
    )
    if not finished_count:
        raise InputError(f"has no finished run in {store.root}", source=study)
    pack_options = ArchiveOptions(weights, allowed or (), omitted or ())
    manifest = add_removed_seeds(manifest, store)  # an archive has no other version of the study
    write_archive(manifest, store, list_study_files(study_file.read()), out, pack_options)
    size, run_count = out.stat().st_size, len(set(manifest.runs))
    if as_json:
        options.print_json(
            {"out": str(out), "bytes": size, "runs": run_count, "finished": finished_count}
        )
    print(
        f"Wrote {out}: {finished_count} of {run_count} runs finished, {size / 1e6:.1f} MB",
        file=sys.stderr,
    )
