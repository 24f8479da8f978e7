"""The store's snapshots of plugin code, and the digests that stored runs identify it by.

A snapshot is only written and compared. It is executed only if the user passes it to `--parts`.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from detectors.base.errors import InputError
from detectors.base.files import compute_json_digest
from detectors.base.storage import Location
from detectors.config.components import load_plugins
from detectors.plugins import is_installed
from orchestrator.store import Store
from orchestrator.store.plugin_inputs import InputLog, InputVersion
from orchestrator.store.records import RecordFile

_MAX_DATA_FILE_BYTES = (
    1_000_000  # a larger file that a plugin reads is hashed into the id, not copied
)


class SnapshotRecord(BaseModel, frozen=True):
    """The plugins that one run uses. Digests are keyed by `module:Class`."""

    digests: dict[str, str]
    text_digests: dict[str, str]
    read: tuple[tuple[str, str], ...]  # the name and digest of each file that they read
    folder: str  # the directory in the snapshot to pass to --parts
    named_by_text: bool = False  # see orchestrator.store.migration.plugin_aliases

    @property
    def key(self) -> str:
        """A digest of the plugins and the files that they read, which identifies the snapshot."""
        return compute_json_digest([self.digests, self.read])


@dataclass(frozen=True)
class PluginSnapshot:
    """The files of a config's plugins, and the record that identifies them."""

    record: SnapshotRecord
    files: dict[str, bytes]  # by path within the snapshot
    digests: dict[str, str]  # by the file name that is shown to the user
    paths: dict[Path, str]  # the same digests, by the path of the original file
    inputs: InputVersion | None = None

    @classmethod
    def from_config(cls, config: BaseModel, files_read: dict[str, str]) -> Self:
        """Take a snapshot of the plugins in `config`.

        `files_read` has the digests of files they read.
        """
        plugins = load_plugins(config)
        plugin_directories = [
            p.directory for p in plugins.values() if p.directory and not is_installed(p.directory)
        ]
        contents, digests = {}, {}
        paths = {Path(file): digest for file, digest in files_read.items()}
        for plugin in plugins.values():
            for module, source in plugin.sources.items():
                package = module.split(".")[: None if source.file.stem == "__init__" else -1]
                name = "/".join([*package, source.file.name])
                contents[name], digests[name] = source.content, source.digest
                paths[source.file] = source.digest
        for file, digest in files_read.items():
            name = (
                os.path.relpath(file, plugin_directories[0])
                if plugin_directories
                else Path(file).name
            )
            digests[name] = digest
            if file.endswith(".py") or Path(file).stat().st_size <= _MAX_DATA_FILE_BYTES:
                contents[name] = Path(file).read_bytes()
        # Nested deeply enough that a path such as ../lib/blocks.py resolves inside the snapshot.
        code_directory = "code" + "/up" * max((name.count("../") for name in contents), default=0)
        record = SnapshotRecord(
            digests={name: plugin.digest for name, plugin in plugins.items()},
            text_digests={name: plugin.text_digest for name, plugin in plugins.items()},
            read=tuple(sorted((Path(file).name, digest) for file, digest in files_read.items())),
            folder=code_directory,
        )
        files = {
            os.path.normpath(f"{code_directory}/{name}"): data for name, data in contents.items()
        }
        return cls(record, files, digests, paths)

    def add_inputs(self, version: InputVersion) -> Self:
        """Return a copy that also has the planned inputs of `version`, for remote workers."""
        inputs = version.planned.to_accesses(None).inputs.items()
        files = {Path(key): min(digests) for key, digests in inputs if Path(key).is_file()}
        return replace(self, paths=files | self.paths, inputs=version)

    def write(self, store: Store) -> None:
        """Write the planned inputs, and the snapshot unless `store` has a valid record of it."""
        if self.inputs:
            InputLog(store, self.inputs).write_planned()
        if _read_record(store.plugin_snapshots / f"{self.record.key}.json") is None:
            self.write_files(store)

    def write_files(self, store: Store) -> None:
        """Write the files and then the record, replacing any snapshot that has the same key."""
        for name, content in self.files.items():
            (store.plugin_snapshots / self.record.key / name).write_bytes(content)
        record_file = store.plugin_snapshots / f"{self.record.key}.json"
        record_file.write_bytes(self.record.model_dump_json().encode())


def list_snapshot_records(store: Store) -> list[SnapshotRecord]:
    """Return the valid snapshot records in `store`."""
    records = (
        _read_record(store.root.with_path(info.path))
        for info in store.plugin_snapshots.list_entries()
        if info.is_file
    )
    return [record for record in records if record]


def _read_record(file: Location) -> SnapshotRecord | None:
    with suppress(InputError):
        return RecordFile(file, SnapshotRecord).read()
    return None


def find_snapshot_directory(
    store: Store, digests: dict[str, str], file_digests: list[str]
) -> str | None:
    """Return the directory of a snapshot that has the plugin `digests` and the `file_digests`.

    `digests` may be of syntax trees or of source text. Return None if no snapshot matches.
    """
    for record in list_snapshot_records(store):
        stored_digests = record.digests.items() | record.text_digests.items()
        if digests.items() <= stored_digests and set(file_digests) <= {
            digest for _, digest in record.read
        }:
            return str(store.plugin_snapshots / record.key / record.folder)
    return None
