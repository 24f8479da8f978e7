"""The ids of the runs that were stored in format 1."""

from contextlib import suppress

from pydantic import BaseModel

from detectors.base.errors import InputError
from orchestrator.store import Store
from orchestrator.store.records import RecordFile


class MigrationIndex(BaseModel, frozen=True):
    """The ids of the runs that were stored in format 1."""

    run_ids: tuple[str, ...] = ()


def get_index_file(store: Store) -> RecordFile[MigrationIndex]:
    """Return the file of the migration index of `store`."""
    return RecordFile(store.migration / "index.json", MigrationIndex)


def read_original_format(store: Store) -> int:
    """Return the format that `store` had before any migration."""
    return 1 if get_index_file(store).exists() else store.format


def read_index(store: Store) -> MigrationIndex:
    """Return the stored index. It is computed if `store` is not migrated or the file is corrupt."""
    if store.format > 1:
        with suppress(InputError):
            return get_index_file(store).read() or MigrationIndex()

    def is_format_1_run(run_id: str) -> bool:
        directory = store.get_run_directory(run_id)
        with suppress(InputError):  # a corrupt record is reported when its run is used
            if provenance := directory.provenance.read():
                return not provenance.setup
        return not directory.imported.exists()

    run_ids = store.runs.list_names()
    matches = zip(run_ids, store.map_requests(is_format_1_run, run_ids), strict=True)
    return MigrationIndex(run_ids=tuple(run_id for run_id, is_match in matches if is_match))
