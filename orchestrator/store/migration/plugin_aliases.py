"""Format 1 hashed a plugin's source text, and format 2 hashes its syntax tree.

A store of format 1 has no copy of the source, so an alias between the two digests can be made
only when a study imports the plugin. It is stored as a snapshot with `named_by_text`.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

from detectors.base.errors import InputError
from detectors.base.files import compute_json_digest
from detectors.config.run import RunConfig
from detectors.engine.run_ids import build_hashed_config
from orchestrator.store import Store
from orchestrator.store.migration.index import read_index
from orchestrator.store.plugin_snapshots import (
    PluginSnapshot,
    SnapshotRecord,
    list_snapshot_records,
)
from orchestrator.store.records import Provenance


class PluginBehavior(Protocol):
    """The plugin behavior that a dry run observed."""

    @property
    def has_changed_attributes(self) -> bool: ...
    @property
    def has_changed_buffers(self) -> bool: ...
    @property
    def has_group_rates(self) -> bool: ...


class PluginAliases:
    """Resolves plugins to the digests that the ids of a store's runs were made from."""

    def __init__(self, store: Store | None) -> None:
        self._store = store

    def resolve(
        self,
        snapshot: PluginSnapshot,
        hash_input: dict[str, Any],
        config: RunConfig,
        behavior: PluginBehavior,
    ) -> tuple[PluginSnapshot, dict[str, Any]]:
        """Return `snapshot` and `hash_input`, the input of the run id, with any alias applied."""
        if not (alias := self._find_alias(snapshot.record)):
            return snapshot, hash_input
        if _is_unaffected_by_format_1_bugs(config, behavior):
            hash_input = hash_input | {"plugins": alias.text_digests}
            hash_input.pop("read", None)
        return replace(snapshot, record=alias), hash_input

    def _find_alias(self, record: SnapshotRecord) -> SnapshotRecord | None:
        for alias in _read_aliases(self._store) if self._store else ():
            if alias.key == record.key:
                return alias
            if alias.text_digests == record.text_digests:
                return None  # a file that the plugins read has changed since
        if any(self._match_runs(record.text_digests)):
            return record.model_copy(update={"named_by_text": True})
        return None

    def _match_runs(self, text_digests: dict[str, str]) -> Iterator[bool]:
        """For each format 1 run with these plugin types, yield whether it has the digests."""
        for raw_config, provenance in self._format_1_runs:
            # Checked before parsing, which would import plugins that the study does not name.
            if _find_plugin_types(raw_config) == text_digests.keys():
                with suppress(InputError):
                    config = RunConfig.parse(raw_config)
                    setup = build_hashed_config(config, provenance.data_digest or "")
                    name = compute_json_digest(setup | {"plugins": text_digests})
                    yield compute_json_digest([name, config.seed]) == provenance.trunk

    @cached_property
    def _format_1_runs(self) -> list[tuple[object, Provenance]]:
        if not self._store:
            return []
        return [
            (directory.config.read_json(), provenance)
            for directory in map(self._store.get_run_directory, read_index(self._store).run_ids)
            if (provenance := directory.provenance.read())
        ]


def write_aliases(store: Store, snapshots: list[PluginSnapshot]) -> None:
    """Store those of `snapshots` that are aliases, replacing a stored snapshot that is not one."""
    stored_keys = {alias.key for alias in _read_aliases(store)}
    for snapshot in snapshots:
        if snapshot.record.named_by_text and snapshot.record.key not in stored_keys:
            snapshot.write_files(store)


def list_digest_aliases(store: Store) -> list[tuple[str, str]]:
    """Return pairs of a plugin's digest and the digest that a weights file may have for it."""
    return [
        (alias.digests[plugin_type], text_digest)
        for alias in _read_aliases(store)
        for plugin_type, text_digest in alias.text_digests.items()
    ]


def list_rejection_reasons(provenance: Provenance) -> list[str]:
    """Return why a stored run may not be reused although its plugins' code is unchanged."""
    reason = (
        "it has plugin state or parameter group rates, which the first release handled incorrectly"
    )
    return [] if provenance.setup else [reason]


def _is_unaffected_by_format_1_bugs(config: RunConfig, behavior: PluginBehavior) -> bool:
    """Return whether plugins with `behavior` trained `config` correctly in format 1.

    Format 1 lost non-tensor state, ignored per-group learning rates and averaged no buffers.
    """
    has_averaged_buffers = behavior.has_changed_buffers and bool(config.train.ema)
    return not (behavior.has_changed_attributes or behavior.has_group_rates or has_averaged_buffers)


def _read_aliases(store: Store) -> list[SnapshotRecord]:
    return [record for record in list_snapshot_records(store) if record.named_by_text]


def _find_plugin_types(raw_config: object) -> set[str]:
    if not isinstance(raw_config, dict):
        return set()
    if isinstance(name := raw_config.get("type"), str):
        return {name} if ":" in name else set()
    return set().union(*map(_find_plugin_types, raw_config.values()))
