"""Exporting a study's stored detections as COCO files."""

import glob
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from detectors.base.errors import InputError, translate_os_errors
from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.results.coco_dictionary import write_detections, write_ground_truth
from orchestrator.results.manifest_lookup import load_test_splits
from orchestrator.store import Store
from orchestrator.store.manifest import Manifest, RowRef
from orchestrator.study.loader import Study
from orchestrator.study.slugs import make_caseless_slug


@dataclass(frozen=True)
class ExportedGroup:
    """Rows with the same ground truth and protocol.

    The field names are keys of `detections --json`.
    """

    truth: str
    protocol: str
    rows: dict[str, str]  # name -> the pattern of its files


def export_detections(
    study: Study, manifest: Manifest, store: Store, output_directory: Path
) -> list[ExportedGroup]:
    """Write the detections of each finished run and their ground truth to `output_directory`."""
    if output_directory.is_dir() and any(
        output_directory.iterdir()
    ):  # an existing file could be mistaken for a seed
        raise InputError("is not empty; specify a new directory", "--out", output_directory)
    groups: dict[tuple[str, str], list[RowRef]] = defaultdict(list)
    for row in manifest.rows:
        if not row.data.labelled:
            continue
        runs = defaultdict(list)  # each fold has its own ground truth
        for run in row.runs:
            if result := store.get_evaluation_directory(run).result.read():
                runs[result.data.digest].append(run)
        for digest, digest_runs in runs.items():
            groups[digest, row.data.protocol].append(
                row.model_copy(update={"runs": (*digest_runs,)})
            )
    if not groups:
        raise InputError("has no finished run on a labelled split", source=study.source)
    splits = load_test_splits(study, manifest)
    if not all(digest in splits for digest, _ in groups):
        raise InputError("needs the dataset as it was when the study was run", source=study.source)
    exported_groups = []
    with translate_os_errors("written", output_directory):
        for (digest, protocol), rows in groups.items():
            suffix = "" if len(groups) == 1 else f"-{protocol}-{digest[:8]}"
            ground_truth_file = output_directory / f"truth{suffix}.json"
            write_ground_truth(splits[digest], ground_truth_file, protocol)
            files = {r.name: _write_row(r, splits[digest], store, output_directory) for r in rows}
            exported_groups.append(ExportedGroup(str(ground_truth_file), protocol, files))
    return exported_groups


def _write_row(row: RowRef, ground_truth: Split, store: Store, output_directory: Path) -> str:
    """Write one file for each run of `row`, and return the glob pattern of the files."""
    row_directory = output_directory / make_caseless_slug(
        row.name, is_reserved=row.name.endswith(".json")
    )
    if (fold := row.runs[0].fold) is not None:
        row_directory /= f"fold{fold + 1}"
    for run in row.runs:
        detections = Detections.from_bytes(
            store.get_evaluation_directory(run).detections.read_bytes()
        )
        write_detections(
            ground_truth, detections, row_directory / f"seed{run.seed}.json", row.data.protocol
        )
    return f"{glob.escape(str(row_directory))}/seed*.json"
