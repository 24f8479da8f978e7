"""`detsweep detections`: export of a study's detections as COCO files."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options


def export_detections(
    study: options.StudyName,
    out: Annotated[
        Path, typer.Option(metavar="DIR", file_okay=False, help="The output directory.")
    ],
    overrides: options.Overrides = None,
    scale: options.Scale = 1.0,
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    as_json: options.AsJson = False,
) -> None:
    """Write each finished run's detections, and the ground truth, as COCO JSON."""
    import shlex

    from orchestrator.api import StudyFile, load_manifest_and_store
    from orchestrator.execution.detections import export_detections

    study_file = StudyFile(study, tuple(overrides or ()), scale)
    groups = export_detections(
        study_file.read(), *load_manifest_and_store(study_file, store_location), out
    )
    if as_json:
        options.print_json([vars(group) for group in groups])
        return
    for group in groups:
        rows = [f"{name}={pattern}" for name, pattern in group.rows.items()]
        print("To compare these files, without the caveats of the study:", file=sys.stderr)
        arguments, protocol = [group.truth, *rows], ["--protocol", group.protocol]
        if any(argument.startswith("-") for argument in arguments):  # it would parse as an option
            print(shlex.join(["detsweep", "compare", *protocol, "--", *arguments]))
        else:
            print(shlex.join(["detsweep", "compare", *arguments, *protocol]))
