"""The files that plugins read during runs, by version.

A training config has one version for each state of its plugins' inputs. The version's name replaces
the config's in run ids, so runs, checkpoints and interim scores all belong to one version. Its
records are append-only, and each is written before any result that depends on it.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from detectors.base.files import compute_json_digest
from detectors.base.storage import Location
from detectors.plugins import (
    Accesses,
    compute_input_digest,
    exclude_outputs,
    format_key,
    join_key,
    make_key_relative,
    split_key,
)
from orchestrator.store import Store

_MAX_NAME_COUNT = 5


@dataclass(frozen=True)
class InputRecord:
    """File accesses by key. A key inside `directory` is relative to it; others are absolute."""

    directory: str = ""  # that the plugins were imported from; empty if they are installed
    source: str = ""  # one plugin's file, relative to `directory`
    digests: dict[str, list[str]] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)

    @classmethod
    def from_accesses(
        cls, accesses: Accesses, directory: Path | None, source: str
    ) -> "InputRecord":
        """Return the record of `accesses` by plugins that were imported from `directory`."""
        inputs = accesses.inputs.items()
        digests = {make_key_relative(key, directory): sorted(values) for key, values in inputs}
        outputs = sorted(make_key_relative(key, directory) for key in accesses.outputs)
        return cls(str(directory or ""), source, digests, outputs)

    def to_accesses(self, directory: Path | None) -> Accesses:
        """Return the accesses for plugins that are now imported from `directory`."""
        inputs = self.digests.items()
        return Accesses(
            {
                path: set(values)
                for key, values in inputs
                for path in self._resolve_key(key, directory)
            },
            {path for key in self.outputs for path in self._resolve_key(key, directory)},
        )

    def _resolve_key(self, key: str, directory: Path | None) -> list[str]:
        path, pattern = split_key(key)
        candidates = [(directory or Path(self.directory)) / path]
        if path.is_absolute() and directory and self.directory not in ("", str(directory)):
            # The plugin may use an absolute path, or one relative to its own file.
            moved = Path(os.path.normpath(directory / os.path.relpath(path, self.directory)))
            candidates = [file for file in (path, moved) if file.exists()] or candidates
        return [join_key(file, pattern) for file in candidates]


@dataclass(frozen=True)
class InputVersion:
    """One state of the plugin inputs of a training config."""

    base_name: str  # of the training config, without these inputs
    name: str
    planned: InputRecord = field(default_factory=InputRecord, compare=False)


class InputLog:
    """The records of one version."""

    def __init__(self, store: Store, version: InputVersion) -> None:
        self._store, self._version = store, version
        self._directory = store.inputs / version.base_name / version.name
        self._records: dict[str, InputRecord] = {}

    def read_records(self) -> list[InputRecord]:
        """Return all records of the version. Only files that are new to this instance are read."""
        names = [
            n
            for n in self._directory.list_names()
            if n.endswith(".json") and n not in self._records
        ]
        records = self._store.map_requests(_read_record, [self._directory / n for n in names])
        self._records |= zip(names, records, strict=True)
        return list(self._records.values())

    def read_accesses(self, directory: Path | None) -> Accesses:
        """Return all recorded and planned accesses, for plugins imported from `directory`."""
        accesses = Accesses()
        for record in (self._version.planned, *self.read_records()):
            accesses.update(record.to_accesses(directory))
        return accesses

    def write_planned(self) -> None:
        """Write the record of the inputs that were known when the version was planned."""
        self._write_record(self._version.planned)

    def append(self, accesses: Accesses, directory: Path | None) -> None:
        """Record the planned inputs, and those of `accesses` that are not recorded yet."""
        recorded = self.read_accesses(directory)
        inputs = exclude_outputs(accesses.inputs, accesses.outputs | recorded.outputs)
        new = Accesses(
            {key: values for key, values in inputs.items() if values != recorded.inputs.get(key)},
            accesses.outputs - recorded.outputs,
        )
        self.write_planned()
        if new.inputs or new.outputs:
            source = self._version.planned.source
            self._write_record(InputRecord.from_accesses(new, directory, source))

    def _write_record(self, record: InputRecord) -> None:
        if (name := f"{compute_json_digest(asdict(record))}.json") not in self._records:
            (self._directory / name).write_json(asdict(record))
            self._records[name] = record


def _read_record(file: Location) -> InputRecord:
    """Read one record file.

    A damaged record becomes an input that never matches, so its version is not reused.
    """
    try:
        content = json.loads(file.read_bytes())
    except ValueError:
        content = None
    if not file.path.endswith(f"/{compute_json_digest(content)}.json"):
        return InputRecord(digests={f"/{file.path.lstrip('/')}": ["damaged"]})
    return InputRecord(**content)


def find_changed_inputs(accesses: Accesses) -> dict[str, str]:
    """Return the current digest of each input that differs from what was read."""
    inputs = exclude_outputs(accesses.inputs, accesses.outputs)
    current = {key: compute_input_digest(key) for key in sorted(inputs)}
    return {key: digest for key, digest in current.items() if inputs[key] != {digest}}


def list_versions(store: Store, base_name: str) -> list[InputVersion]:
    """Return the stored versions of the training config `base_name`."""
    entries = (store.inputs / base_name).list_entries()
    names = sorted(info.base_name for info in entries if not info.is_file)
    return [InputVersion(base_name, name) for name in names]


def find_versions_of_runs(store: Store, seeds: Mapping[str, int]) -> Mapping[str, InputVersion]:
    """Return the version of each stored run that has one. `seeds` has each run id's seed."""
    paths = (name.split("/") for name in store.inputs.list_files())
    versions = {InputVersion(path[0], path[1]) for path in paths if len(path) == 3}
    if not versions:
        return {}
    by_base_id = {
        compute_json_digest([v.name, seed]): v for v in versions for seed in set(seeds.values())
    }
    records = store.map_requests(
        lambda run_id: store.get_run_directory(run_id).provenance.read(), seeds
    )
    return {
        run_id: by_base_id[provenance.trunk]
        for run_id, provenance in zip(seeds, records, strict=True)
        if provenance and provenance.trunk in by_base_id
    }


def describe_changed_inputs(
    store: Store, version: InputVersion, directory: Path | None
) -> list[str]:
    """Return the names of the changed inputs, for plugins imported from `directory`."""
    changed = find_changed_inputs(InputLog(store, version).read_accesses(directory))
    names = [format_key(key, directory) for key in changed]
    if len(names) > _MAX_NAME_COUNT + 1:
        return [*names[:_MAX_NAME_COUNT], f"each of {len(names) - _MAX_NAME_COUNT:,} more files"]
    return names
