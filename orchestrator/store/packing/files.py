"""The allow-list of a store's files. A file that is not listed here is never packed."""

import re
from collections.abc import Iterable, Iterator

from detectors.base.storage import Location
from detectors.config.run import RunConfig
from orchestrator.store import Store, records
from orchestrator.store.manifest import Manifest, RunRef
from orchestrator.store.packing.fields import Content, Rule
from orchestrator.store.plugin_snapshots import SnapshotRecord, list_snapshot_records

# File name patterns, with the rule for the JSON in such a file.
_RUN_RECORDS: dict[str, Rule] = {
    r"config\.json": RunConfig,
    r"provenance\.json": records.Provenance,
    r"journal\.json": records.MetricHistory,
    r"imported\.json": records.ImportRecord,
    r"state\.json": records.RunState,
}
_EVALUATION_RECORDS: dict[str, Rule] = {
    r"result\.json": records.Result,
    r"entered\.json": Content.LITERAL,
    r"latency(-[0-9a-f]{16})?\.json": records.Latency,
}
_EVALUATION_BINARIES = re.compile(r"(matches-\w+|resampled-\w+-\d+)\.safetensors|samples\.jpg")


def list_record_files(manifest: Manifest, store: Store) -> Iterator[tuple[Location, Rule]]:
    """Yield each JSON file of the study's runs with its rule. Shared runs' files repeat."""
    for run in manifest.runs:
        for directory, rules in (
            (store.get_run_directory(run.id).root, _RUN_RECORDS),
            (store.get_evaluation_directory(run).root, _EVALUATION_RECORDS),
        ):
            for name in directory.list_names():
                for pattern, rule in rules.items():
                    if re.fullmatch(pattern, name):
                        yield directory / name, rule


def list_row_runs(manifest: Manifest) -> list[RunRef]:
    """Return the runs of the table's rows, without a search's trials."""
    return list(dict.fromkeys(run for row in manifest.rows for run in row.runs))


def list_binary_files(manifest: Manifest, store: Store) -> Iterator[Location]:
    """Yield the arrays and sample images that the table and the report are made from."""
    directories = (store.get_evaluation_directory(run).root for run in list_row_runs(manifest))
    for directory in {directory.path: directory for directory in directories}.values():
        names = filter(_EVALUATION_BINARIES.fullmatch, directory.list_names())
        yield from (directory / name for name in names)


def list_plugin_snapshots(
    store: Store, provenances: list[records.Provenance], run_ids: Iterable[str]
) -> list[SnapshotRecord]:
    """Return the plugin snapshots that `provenances` or the imported runs in `run_ids` refer to."""
    digests = [record.setup["plugins"] for record in provenances if record.setup]
    origins = filter(None, (store.get_run_directory(run_id).imported.read() for run_id in run_ids))
    keys = {origin.snapshot_key for origin in origins}
    return [
        snapshot
        for snapshot in list_snapshot_records(store)
        if snapshot.digests in digests or snapshot.text_digests in digests or snapshot.key in keys
    ]


def list_plugin_sources(store: Store, snapshot: SnapshotRecord) -> list[str]:
    """Return Python files, relative to the snapshot. A plugin's data files could be anything."""
    return [
        name
        for name in (store.plugin_snapshots / snapshot.key).list_files()
        if name.endswith(".py")
    ]
