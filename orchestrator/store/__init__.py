"""The store: the authoritative record of every run, in a directory or an object store."""

import logging
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Self

from pyarrow.fs import FileInfo
from pydantic import ValidationError

from detectors.base.errors import InputError, format_suggestion
from detectors.base.storage import DiskFullError, Location
from orchestrator.store.layout import StoreLayout
from orchestrator.store.locks import LockManager, check_lease
from orchestrator.store.manifest import Manifest, RunRef
from orchestrator.store.migration.manifest_times import resolve_run_time
from orchestrator.store.records import Metrics, Result, RunState

FORMAT_VERSION = 2  # see orchestrator.store.migration
_MAX_CONCURRENT_REQUESTS = 16
_MANIFEST_NAME = re.compile(r"[0-9a-f]{16}\.json")
_log = logging.getLogger(__name__)


class RunStatus(RunState):
    """A run's state for one evaluation, with the result if it is done."""

    result: Result | None = None

    @property
    def metrics(self) -> Metrics:
        """The result's metrics, or {} if there is no result."""
        return self.result.metrics if self.result else {}


class Store(StoreLayout):
    """The store at a path or URI. The constructor writes nothing; `create` does."""

    def __init__(self, uri: str | os.PathLike[str]) -> None:
        root = Location.from_uri(uri := os.fspath(uri))
        unguarded = StoreLayout(root, root.path if root.is_local else uri)
        self.locks = LockManager(unguarded)
        super().__init__(replace(root, guard=self._check_lease), unguarded.uri)
        try:
            metadata = self.metadata_file.read_json()
        except OSError as error:
            raise InputError(f"cannot be read: {error}", "--store") from None
        if metadata and metadata["format"] > FORMAT_VERSION:
            message = f"has format {metadata['format']}, which needs a newer detsweep"
            raise InputError(message, source=root)
        self.format: int = metadata["format"] if metadata else FORMAT_VERSION

    def _check_lease(self) -> None:
        # Called through the store, which is picklable while its locks are not
        self.locks.check_lease()

    def with_write_guard(self, guard: Callable[[], None]) -> Self:
        """Return a view of this store that also calls `guard` before each write.

        `guard` may raise.
        """
        view, previous_guard = object.__new__(type(self)), self.root.guard

        def call_guards() -> None:
            for check in filter(None, (previous_guard, guard)):
                check()

        view.locks, view.format = self.locks, self.format
        StoreLayout.__init__(view, replace(self.root, guard=call_guards), self.uri)
        return view

    def with_lease(self, token: str) -> Self:
        """Return a view for a worker, which can write only while the lease `token` exists."""
        return self.with_write_guard(lambda: check_lease(self.locks.get_lease_file(token)))

    def get_uri(self, location: Location) -> str:
        """Return the path or URI of `location`, which is inside the store."""
        if self.root.is_local:
            return location.path
        base_uri, separator, query = self.uri.partition("?")
        return base_uri.rstrip("/") + location.path.removeprefix(self.root.path) + separator + query

    def __reduce__(self) -> tuple:
        # Pickled as its URI, so that each node uses its own credentials.
        return Store, (self.uri,)

    def exists(self) -> bool:
        """Return whether the store has been created."""
        return self.metadata_file.exists()

    def create(self) -> None:
        """Create the store's metadata file and local directory, unless they exist."""
        try:
            if not self.exists():
                self.metadata_file.write_json({"format": FORMAT_VERSION, "id": uuid.uuid4().hex})
            self.local_directory.mkdir(parents=True, exist_ok=True)
        except DiskFullError:
            raise
        except OSError as error:
            raise InputError(f"cannot be written: {error}", "--store") from None

    @property
    def id(self) -> str:
        """The store's unique id, from its metadata file."""
        return self.metadata_file.read_json()["id"]

    def find_run_id(self, prefix: str) -> str:
        """Return the only run id that starts with `prefix`, or raise InputError."""
        matching_ids = [
            run_id for run_id in self.runs.list_names() if prefix and run_id.startswith(prefix)
        ]
        if len(matching_ids) > 1:
            raise InputError(
                f"'{prefix}' matches {len(matching_ids)} run ids; "
                f"{format_suggestion('', matching_ids)}"
            )
        if not matching_ids:
            raise InputError(
                f"there is no run in {self.root} whose id starts with '{prefix}'; `detsweep "
                f"status` lists the ids"
            )
        return matching_ids[0]

    def make_log_path(self) -> Path:
        """Return the path of a new log file, named by the time and the process id."""
        self.logs.mkdir(exist_ok=True)
        return self.logs / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"

    def get_statuses(self, runs: list[RunRef]) -> dict[RunRef, RunStatus]:
        """Return the status of each of `runs`."""
        started_ids, locked_names = set(self.runs.list_names()), self.locks.list_locked_names()

        def get_run_status(run: RunRef) -> RunStatus:
            return (
                self.get_status(run, run.id in locked_names)
                if run.id in started_ids
                else RunStatus()
            )

        return dict(zip(runs, self.map_requests(get_run_status, runs), strict=True))

    def map_requests[Item, Value](
        self, request: Callable[[Item], Value], items: Iterable[Item]
    ) -> list[Value]:
        """Return `request(item)` for each item. Requests to an object store run concurrently."""
        if self.root.is_local:
            return list(map(request, items))
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            return list(pool.map(request, items))

    def get_status(self, run: RunRef, is_locked: bool = False) -> RunStatus:
        """Return the status of `run`. `is_locked` says whether a live process holds its lock."""
        if result := self.get_evaluation_directory(run).result.read():
            return RunStatus(state="done", step=run.steps, result=result)
        run_state = self.get_run_directory(run.id).read_state()
        if run_state.state in ("pruned", "diverged", "failed"):
            return RunStatus(**vars(run_state))
        if run_state.state == "done":
            return RunStatus(step=run_state.step, reason="trained, but not yet scored in this way")
        if is_locked:
            return RunStatus(state="running", step=run_state.step)
        return RunStatus(step=run_state.step, reason="interrupted" if run_state.step else None)

    def write_manifest(self, manifest: Manifest, key: str) -> Location:
        """Write `manifest` with the current time, and return its file.

        `key` identifies the study version.
        """
        file = self.get_study_directory(manifest.name) / f"{key}.json"
        timestamped = manifest.model_copy(update={"ran": time.time()})
        file.write_bytes(timestamped.model_dump_json().encode())
        return file

    def list_manifest_files(self, name: str | None = None) -> list[FileInfo]:
        """Return the manifest files of the study `name`, or of all studies."""
        entries = (self.get_study_directory(name) if name else self.studies).list_entries(
            recursive=True
        )
        return [e for e in entries if e.is_file and _MANIFEST_NAME.fullmatch(e.base_name)]

    def list_manifests(self, name: str | None = None) -> dict[str, Manifest]:
        """Return the manifests of the study `name`, or of all studies, by version key.

        They are ordered by when they were last run, oldest first.
        """
        manifests = []
        for info in self.list_manifest_files(name):
            try:
                manifests.append((info, read_manifest(self.root.with_path(info.path))))
            except InputError as error:
                _log.warning(str(error))
        if len(manifests) > 1:
            manifests.sort(key=lambda item: resolve_run_time(self, item[1], item[0].mtime_ns))
        return {info.base_name.removesuffix(".json"): manifest for info, manifest in manifests}


def read_manifest(file: Location) -> Manifest:
    """Return the manifest in `file`. Raise InputError if it is corrupt."""
    try:
        return Manifest.model_validate_json(file.read_bytes())
    except ValidationError:
        message = "is damaged and is skipped; run its study again to rewrite it"
        raise InputError(message, source=str(file)) from None
