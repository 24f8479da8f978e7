"""The writes of the migration.

Each step replaces one file atomically, and does nothing if that file is converted already. So a
migration that is interrupted is completed by the next one.
"""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from detectors.base.errors import InputError
from detectors.base.storage import Location
from orchestrator.store import Store, read_manifest
from orchestrator.store.manifest import Objective, RunRef
from orchestrator.store.migration.index import get_index_file, read_index
from orchestrator.store.migration.manifest_times import resolve_run_time
from orchestrator.study.table_spec import SPEED_METRICS

LOCK_NAME = "migration"
_MAX_RETRY_SECONDS = 0.5


@contextmanager
def lock_store(store: Store) -> Iterator[Store]:
    """Wait for any other migration to end, and yield a locked instance with the current format."""
    # A second instance has its own lock manager, so closing it does not release those of `store`.
    locked_store = Store(store.uri)
    try:
        while not locked_store.locks.try_acquire(LOCK_NAME):
            time.sleep(random.uniform(0, _MAX_RETRY_SECONDS))
        locked_store.format = Store(store.uri).format
        yield locked_store
    finally:
        with suppress(OSError):
            locked_store.locks.close()


def upgrade_store(store: Store) -> None:
    """Convert a store of format 1 to format 2."""
    if store.format > 1:
        return
    get_index_file(store).write(read_index(store))
    for info in store.list_manifest_files():
        file = store.root.with_path(info.path)
        with suppress(InputError):  # readers warn of a corrupt record
            if (manifest := read_manifest(file)).ran is None:
                _update_fields(store, file, ran=resolve_run_time(store, manifest, info.mtime_ns))
    # Last, since the run times depend on this file's modification time.
    _update_fields(store, store.metadata_file, format=2)
    store.format = 2


def upgrade_result(store: Store, run: RunRef, macs: int, macs_version: int) -> None:
    """Replace a count of multiply-adds that covers only convolution and linear layers."""
    record = store.get_evaluation_directory(run).result
    if (result := record.read()) and result.macs_version != macs_version:
        _update_fields(store, record.file, macs=macs, macs_version=macs_version)


def upgrade_search(store: Store, search_id: str, objectives: Sequence[Objective]) -> bool:
    """Record the device of a search for speed, and reopen the trials that were timed on another.

    Returns whether the search's record changed.
    """
    record = store.get_search_file(search_id)
    search = record.read()
    if not search or search.timed_on or not any(o.metric in SPEED_METRICS for o in objectives):
        return False
    device, trials = None, []
    for trial in search.trials:
        if trial.state == "done":
            latency = store.get_evaluation_directory(trial.runs[0]).get_latency_file().read()
            device = device or (latency.timed_on if latency else None)
            if not latency or latency.timed_on != device:
                reset = {"state": "running", "reason": None, "values": None}
                trial = trial.model_copy(update=reset)
        trials.append(trial)
    if not device and tuple(trials) == search.trials:
        return False
    raw_trials = [trial.model_dump(mode="json") for trial in trials]
    _update_fields(store, record.file, timed_on=device, trials=raw_trials)
    return True


def _update_fields(store: Store, file: Location, **fields: Any) -> None:
    """Set `fields` in a JSON file. Its other fields stay, and its first version is copied."""
    backup = store.migration / "originals" / file.path.removeprefix(f"{store.root.path}/")
    if not backup.exists():
        backup.write_bytes(file.read_bytes())
    file.write_json(file.read_json() | fields)
