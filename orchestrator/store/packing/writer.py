"""Assembling an archive's zip file."""

import hashlib
import json
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from detectors.base.errors import translate_os_errors
from detectors.base.files import compute_json_digest, replace_atomically
from detectors.base.storage import Location
from orchestrator.store import Store
from orchestrator.store.archive import write_index
from orchestrator.store.manifest import Manifest
from orchestrator.store.migration.index import read_original_format
from orchestrator.store.packing import files
from orchestrator.store.packing.fields import Rule
from orchestrator.store.packing.record_filter import RecordFilter
from orchestrator.store.packing.review import Review
from orchestrator.store.packing.scanner import Scanner
from orchestrator.store.packing.study_source import read_study_documents, render_yaml
from orchestrator.store.packing.weights import filter_weights, verify_weights
from orchestrator.store.plugin_snapshots import SnapshotRecord
from orchestrator.store.records import Provenance


@dataclass(frozen=True)
class ArchiveOptions:
    """The options of `detsweep pack`."""

    include_weights: bool = False
    allowed: Collection[str] = ()  # see `Review`
    omitted: Collection[str] = ()


def write_archive(
    manifest: Manifest, store: Store, study_files: list[Path], output: Path, options: ArchiveOptions
) -> None:
    """Write the archive of `manifest` to `output`. After an error, no `output` is created.

    `study_files` are the study's file and the user's recipes.
    """
    with (
        translate_os_errors("written", output),
        replace_atomically(output) as temp_path,
        zipfile.ZipFile(temp_path, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name, content in _generate_entries(manifest, store, study_files, options):
            archive.writestr(name, content)
        write_index(archive, output)


def _generate_entries(
    manifest: Manifest, store: Store, study_files: list[Path], options: ArchiveOptions
) -> Iterator[tuple[str, str | bytes]]:
    run_ids = dict.fromkeys(run.id for run in manifest.runs)
    provenances = list(
        filter(None, (store.get_run_directory(run_id).provenance.read() for run_id in run_ids))
    )
    scanner = Scanner(_list_host_names(provenances))
    review = Review(scanner, options.allowed, options.omitted, study_files)
    user_names = [name for row in manifest.rows for name in (row.name, *row.data.classes)]
    user_names += [name for f, levels in manifest.factors.items() for name in (f, *levels)]
    record_filter = RecordFilter(review, user_names)

    documents = dict(_read_records(manifest, store)) | read_study_documents(study_files)
    for name, (document, rule) in documents.items():
        record_filter.filter_record(document, rule, name)  # registers its paths
    for snapshot in files.list_plugin_snapshots(store, provenances, run_ids):
        yield from _generate_plugin_entries(store, snapshot, record_filter, review)
    # By the entry name of the run's provenance. Filtering the metadata may change a file's hash.
    weights_hashes = {}
    if options.include_weights:
        row_run_ids = dict.fromkeys(run.id for run in files.list_row_runs(manifest))
        requested_ids = [run_id for run_id in row_run_ids if run_id not in options.omitted]
        for run_id in verify_weights(store, requested_ids):
            content = filter_weights(store, run_id, record_filter, review)
            provenance_name = _get_entry_name(
                store, store.get_run_directory(run_id).provenance.file
            )
            weights_hashes[provenance_name] = hashlib.sha256(content).hexdigest()
            yield _get_entry_name(store, store.get_run_directory(run_id).weights), content
    for name, (document, rule) in documents.items():
        filtered = record_filter.filter_record(document, rule, name)
        if name in weights_hashes:
            filtered["weights_sha256"] = weights_hashes[name]
        yield name, render_yaml(filtered) if name.startswith("source/") else json.dumps(filtered)
    review.raise_for_findings()

    for file in files.list_binary_files(manifest, store):
        yield _get_entry_name(store, file), file.read_bytes()
    # A distinct id, so that the MLflow sync never mistakes an extracted archive for this store.
    # It has no migration index, so an extracted archive is migrated again.
    store_record = {
        "format": read_original_format(store),
        "id": compute_json_digest([store.id, "pack"]),
    }
    yield _get_entry_name(store, store.metadata_file), json.dumps(store_record)


def _read_records(manifest: Manifest, store: Store) -> Iterator[tuple[str, tuple[Any, Rule]]]:
    manifest_file = (
        store.get_study_directory(manifest.name) / f"{compute_json_digest(manifest.content)}.json"
    )
    yield _get_entry_name(store, manifest_file), (manifest.model_dump(mode="json"), Manifest)
    record_files = {item[0].path: item for item in files.list_record_files(manifest, store)}
    for file, rule in record_files.values():
        yield _get_entry_name(store, file), (file.read_json(), rule)


def _generate_plugin_entries(
    store: Store, snapshot: SnapshotRecord, record_filter: RecordFilter, review: Review
) -> Iterator[tuple[str, str | bytes]]:
    directory = store.plugin_snapshots / snapshot.key
    prefix = _get_entry_name(store, directory)
    record = record_filter.filter_record(snapshot.model_dump(mode="json"), SnapshotRecord, prefix)
    yield f"{prefix}.json", json.dumps(record)
    for path in map(PurePosixPath, files.list_plugin_sources(store, snapshot)):
        is_inside = path.is_relative_to(snapshot.folder)
        file_name = str(path.relative_to(snapshot.folder)) if is_inside else path.name
        if file_name not in review.omitted:
            content = (directory / str(path)).read_bytes()
            review.check_python(file_name, content)
            if not is_inside:
                review.check_external_path(file_name, path)
            yield f"{prefix}/{path}", content


def _list_host_names(provenances: list[Provenance]) -> Iterator[str]:
    for attempt in (attempt for record in provenances for attempt in record.attempts):
        yield attempt.host
        yield from (rank.get("host", "") for rank in attempt.placement)


def _get_entry_name(store: Store, file: Location) -> str:
    return file.path.removeprefix(f"{store.root.path}/")
