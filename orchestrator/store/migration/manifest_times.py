"""Estimating when a study was last run, which a manifest of format 1 does not record."""

from orchestrator.store.layout import StoreLayout
from orchestrator.store.manifest import Manifest


def resolve_run_time(store: StoreLayout, manifest: Manifest, mtime_ns: int) -> float:
    """Return `manifest.ran`, or else an estimate. `mtime_ns` is that of the manifest's file."""
    if manifest.ran:
        return manifest.ran
    provenances = (store.get_run_directory(run.id).provenance.read() for run in manifest.runs)
    start_time = max((record.started for record in provenances if record), default=0)
    # A `store.json` that is newer than the runs shows that a copy has reset all file times.
    creation_ns = store.root.filesystem.get_file_info(store.metadata_file.path).mtime_ns or 0
    return mtime_ns / 1e9 if creation_ns / 1e9 <= start_time else start_time
