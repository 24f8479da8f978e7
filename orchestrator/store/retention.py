"""Determining which checkpoints are needed, and limiting the rest to a study's `keep_gb`."""

import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, get_args

from pyarrow import fs

from detectors.base.files import TEMP_FILE_PATTERN
from detectors.base.storage import Location
from detectors.engine.checkpoints import Checkpoint
from detectors.engine.run_ids import CheckpointChain
from orchestrator.store import Store
from orchestrator.store.integrity import RESTORE_HINT

_CLEANUP_INTERVAL_SECONDS = 30
_MIN_ABANDONED_AGE_SECONDS = 24 * 3600
_log = logging.getLogger(__name__)

# In descending order of retention priority. `gc --json` prints these values.
FileUse = Literal["living", "recovery", "unfinished", "last", "spare", "abandoned"]


@dataclass(frozen=True)
class StoredFile:
    """A file in the store, with its size in bytes and the reason to retain it."""

    file: Location
    size: int
    modified_time: float
    use: FileUse = "spare"


def _build_stored_file(store: Store, info: fs.FileInfo, use: FileUse = "spare") -> StoredFile:
    return StoredFile(store.root.with_path(info.path), info.size, info.mtime_ns / 1e9, use)


@dataclass(frozen=True)
class _RunCheckpoints:
    """The checkpoints on one run's checkpoint chain, in descending order of step."""

    run_id: str
    files: list[tuple[Location, Checkpoint]]
    is_trained: bool
    is_resumable: bool
    is_in_table: bool
    extends_from: int


class CheckpointInventory:
    """Every checkpoint in the store, with its use.

    - `living`: on the chain of a run that a live process has yet to finish.
    - `recovery`: the latest intact checkpoint of a run whose weights are corrupt or missing.
    - `unfinished`: pinned by an interrupted command, or the resume point of a failed run.
    - `last`: the resume point for extending a table's run, or a search's best run.

    The uses in `files` assume that no file is corrupt. Call `verify_use` before deleting one.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._is_intact = cache(self._has_intact_content)
        self._needs_recovery = cache(self._has_unusable_weights)
        # Listed first, so that checkpoints written during this scan are never classified.
        infos = [
            (info, Checkpoint.from_file_name(info.base_name))
            for info in _list_checkpoint_files(store)
        ]
        locked_names = store.locks.list_locked_names()
        pinned_ends: dict[FileUse, dict[str, int]] = {"living": {}, "unfinished": {}}
        for name in store.pinned_checkpoints.list_names():
            segments = (store.pinned_checkpoints / name).read_json() or {}
            _extend_segment_ends(
                pinned_ends["living" if _has_live_owner(name, locked_names) else "unfinished"],
                segments.items(),
            )

        by_segment: dict[str, list[tuple[Location, Checkpoint]]] = defaultdict(list)
        for info, checkpoint in infos:
            if checkpoint:
                by_segment[checkpoint.segment_id].append(
                    (store.root.with_path(info.path), checkpoint)
                )
        self._runs_by_file: dict[str, list[_RunCheckpoints]] = defaultdict(list)
        uses_by_path: dict[str, FileUse] = {}
        table_run_ids = _collect_table_run_ids(store)
        for run_id in store.runs.list_names():
            directory = store.get_run_directory(run_id)
            state, provenance = directory.read_state().state, directory.provenance.read()
            if provenance is None:
                continue
            segment_ends = [(name, end) for name, _, end in provenance.stretches]
            on_chain = [
                pair for n, end in segment_ends for pair in by_segment[n] if pair[1].step <= end
            ]
            on_chain.sort(key=lambda pair: -pair[1].step)
            run = _RunCheckpoints(
                run_id,
                on_chain,
                is_trained=state == "done" or provenance.weights_checksum is not None,
                is_resumable=state in ("running", "failed"),
                is_in_table=run_id in table_run_ids,
                extends_from=provenance.extends_from,
            )
            for file, _ in on_chain:
                self._runs_by_file[file.path].append(run)
            if run_id in locked_names:
                _extend_segment_ends(pinned_ends["living"], segment_ends)
            elif run.is_resumable:  # two, in case one is damaged later
                uses_by_path |= dict.fromkeys((file.path for file, _ in on_chain[:2]), "unfinished")
            elif state == "done" and run.is_in_table:
                extendable = [f for f, c in on_chain if c.step <= run.extends_from]
                if extendable:
                    uses_by_path.setdefault(extendable[0].path, "last")

        def get_use(path: str, checkpoint: Checkpoint) -> FileUse:
            uses = (
                u
                for u in pinned_ends
                if checkpoint.step <= pinned_ends[u].get(checkpoint.segment_id, 0)
            )
            return next(uses, uses_by_path.get(path, "spare"))

        self.files = [
            _build_stored_file(store, info, get_use(info.path, c)) for info, c in infos if c
        ]

    def verify_use(
        self, stored_file: StoredFile, *, excluded_run_id: str | None = None
    ) -> StoredFile:
        """Return `stored_file` with the use that it has once checksums are taken into account."""
        uses: list[FileUse] = [stored_file.use]
        for run in self._runs_by_file[stored_file.file.path]:
            if run.run_id == excluded_run_id:
                continue
            needs_recovery = run.is_trained and self._needs_recovery(run.run_id, run.is_in_table)
            if (needs_recovery or run.is_resumable) and self._is_latest_intact(
                stored_file, run.files
            ):
                uses.append("recovery" if needs_recovery else "unfinished")
            elif run.is_trained and run.is_in_table and stored_file.use == "spare":
                extendable = [pair for pair in run.files if pair[1].step <= run.extends_from]
                if self._is_latest_intact(stored_file, extendable):
                    uses.append("last")
        return replace(stored_file, use=min(uses, key=get_args(FileUse).index))

    def _is_latest_intact(
        self, stored_file: StoredFile, files: list[tuple[Location, Checkpoint]]
    ) -> bool:
        if stored_file.file.path not in (file.path for file, _ in files):
            return False
        intact_paths = (file.path for file, _ in files if self._is_intact(file.path))
        return next(intact_paths, None) == stored_file.file.path

    def _has_intact_content(self, path: str) -> bool:
        checkpoint = Checkpoint.from_file_name(path.rpartition("/")[2])
        try:
            return bool(
                checkpoint
                and checkpoint.matches_checksum(self._store.root.with_path(path).read_bytes())
            )
        except FileNotFoundError:
            return False

    def _has_unusable_weights(self, run_id: str, is_in_table: bool) -> bool:
        """Return whether the run's weights are corrupt, or are missing although a table uses the
        run.

        Missing weights of any other run were deleted to stay within `keep_gb`.
        """
        directory = self._store.get_run_directory(run_id)
        if directory.has_intact_weights() or not (is_in_table or directory.weights.exists()):
            return False
        _log.warning(f"the weights of run {run_id} are missing or damaged; {RESTORE_HINT}")
        return True


def unpin_stopped_studies(store: Store) -> None:
    """Unpin the checkpoints of studies with no live process. Running one again still resumes it."""
    names = store.pinned_checkpoints.list_names()
    locked_names = store.locks.list_locked_names()
    for name in names:
        if not _has_live_owner(name, locked_names):
            (store.pinned_checkpoints / name).remove()


def _has_live_owner(pin_file_name: str, locked_names: set[str]) -> bool:
    return any(
        lock_name.startswith(f"needs-{pin_file_name.removesuffix('.json')}-")
        for lock_name in locked_names
    )


def _list_checkpoint_files(store: Store) -> list[fs.FileInfo]:
    return [info for info in store.checkpoints.list_entries(recursive=True) if info.is_file]


def _extend_segment_ends(ends: dict[str, int], segments: Iterable[tuple[str, int]]) -> None:
    for name, end in segments:
        ends[name] = max(end, ends.get(name, 0))


def _collect_table_run_ids(store: Store) -> set[str]:
    run_ids = set()
    for manifest in store.list_manifests().values():
        run_ids |= {run.id for row in manifest.rows for run in row.runs}
        for search in manifest.searches:
            run_ids |= {run.id for number in search.best for run in search.trials[number].runs}
    return run_ids


def list_abandoned_files(store: Store) -> list[StoredFile]:
    """Return the temporary files, older than a day, that killed writers left in `store`."""
    selector = fs.FileSelector(store.root.path, allow_not_found=True, recursive=True)
    infos = store.root.filesystem.get_file_info(selector)
    temp_files = [
        _build_stored_file(store, i, "abandoned")
        for i in infos
        if i.is_file and TEMP_FILE_PATTERN.fullmatch(i.base_name)
    ]
    return [
        file for file in temp_files if time.time() - file.modified_time > _MIN_ABANDONED_AGE_SECONDS
    ]


class RetentionManager:
    """Pins the checkpoints that one command needs, and deletes unneeded files beyond its limit."""

    def __init__(self, store: Store, key: str, gigabytes: float) -> None:
        self._store, self._key, self._limit_bytes = store, key, gigabytes * 1e9
        self._lock_name = f"needs-{key}-{uuid.uuid4().hex}"
        self._next_cleanup_time = 0.0

    def pin_checkpoints(self, chains: Iterable[CheckpointChain]) -> None:
        """Pin the checkpoints on `chains`, replacing any that this study pinned before."""
        ends: dict[str, int] = {}
        _extend_segment_ends(
            ends, ((s.segment_id, s.end) for chain in chains for s in chain.segments)
        )
        file = self._store.pinned_checkpoints / f"{self._key}.json"
        if ends:
            self._store.locks.try_acquire(self._lock_name)
            file.write_json(ends)
        else:
            file.remove()
            self._store.locks.release(self._lock_name)

    def delete_excess_files(
        self, chains: Iterable[CheckpointChain], list_evictable_runs: Callable[[], list[str]] = list
    ) -> None:
        """Delete unneeded checkpoints and weights beyond the limit. Call it whenever a run ends.

        `chains` are those of the unfinished runs. `list_evictable_runs` returns the ids of the runs
        whose weights may be deleted, in deletion order.
        """
        chains = list(chains)
        if chains and time.monotonic() < self._next_cleanup_time:
            return
        self._next_cleanup_time = time.monotonic() + _CLEANUP_INTERVAL_SECONDS
        # A listing may fail on a file that is being replaced; the next cleanup retries.
        with suppress(FileNotFoundError):
            self.pin_checkpoints(chains)
            if sum(info.size for info in _list_checkpoint_files(self._store)) > self._limit_bytes:
                inventory = CheckpointInventory(self._store)
                unneeded = [
                    checkpoint for checkpoint in inventory.files if checkpoint.use == "spare"
                ]
                self._trim_files(
                    sorted(unneeded, key=lambda file: file.modified_time), inventory.verify_use
                )
            self._trim_weights(list_evictable_runs())

    def _trim_weights(self, run_ids: list[str]) -> None:
        files = [self._store.get_run_directory(run_id).weights.path for run_id in run_ids]
        infos = zip(run_ids, self._store.root.filesystem.get_file_info(files), strict=True)
        weights = {
            run_id: _build_stored_file(self._store, info) for run_id, info in infos if info.is_file
        }
        if sum(file.size for file in weights.values()) > self._limit_bytes:
            protected_ids = (
                _collect_table_run_ids(self._store) | self._store.locks.list_locked_names()
            )
            self._trim_files(
                [file for run_id, file in weights.items() if run_id not in protected_ids]
            )

    def _trim_files(
        self, files: list[StoredFile], verify_use: Callable[[StoredFile], StoredFile] | None = None
    ) -> None:
        """Delete `files` in order, until the unneeded ones total no more than the limit."""
        excess_bytes = sum(file.size for file in files) - self._limit_bytes
        for file in files:
            if excess_bytes <= 0:
                break
            if verify_use is None or verify_use(file).use == "spare":
                file.file.remove()
            excess_bytes -= file.size
