"""The models that `export` registered. MLflow's model registry is rebuilt from these."""

from pathlib import Path

from pydantic import BaseModel

from detectors.base.storage import Location
from orchestrator.store import Store
from orchestrator.store.records import RecordFile


class Registration(BaseModel, frozen=True):
    """The name, version and tags of a registered model. `key` names its directory in the store."""

    key: str
    name: str
    version: int
    tags: dict[str, str]


def _get_record_file(store: Store, key: str) -> RecordFile[Registration]:
    return RecordFile(store.registry / key / "registration.json", Registration)


def store_model(store: Store, registration: Registration, model_directory: Path) -> None:
    """Copy the model in `model_directory` to `store`, and record `registration`."""
    source = Location.from_uri(model_directory)
    source.copy_to(store.registry / registration.key / "model", source.list_files())
    _get_record_file(store, registration.key).write(
        registration
    )  # last, so it marks a complete copy


def fetch_model(store: Store, registration: Registration, model_directory: Path) -> None:
    """Copy the model of `registration` from `store` to `model_directory`."""
    source = store.registry / registration.key / "model"
    source.copy_to(Location.from_uri(model_directory), source.list_files())


def list_registrations(store: Store) -> list[Registration]:
    """Return the registrations in `store`, ordered by version."""
    records = (_get_record_file(store, key).read() for key in store.registry.list_names())
    return sorted(
        filter(None, records), key=lambda registration: (registration.version, registration.key)
    )
