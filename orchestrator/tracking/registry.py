"""Syncing the store's registered models to MLflow's model registry."""

import logging
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlflow
from mlflow.entities import Experiment, ViewType

from detectors.base.files import compute_json_digest
from orchestrator.store import Store
from orchestrator.store.registry import Registration, fetch_model, list_registrations, store_model
from orchestrator.tracking import get_embedded_uri, is_server_uri
from orchestrator.tracking.experiments import ExperimentResolver, iterate_pages

_EXPERIMENT_NAME = "detsweep models"
# The experiment has one such tag per model, which remains if the user deletes the model version.
_REGISTERED_TAG_PREFIX = "detsweep.registered."
_KEY_TAG = "detsweep.registration"
_log = logging.getLogger(__name__)


class ModelRegistry:
    """MLflow's model registry at `uri`, or with None in the embedded database of `store`."""

    def __init__(self, store: Store, uri: str | None) -> None:
        self._store, self._uri = store, uri or get_embedded_uri(store)
        self._client = mlflow.MlflowClient(self._uri, self._uri)
        artifacts = None if is_server_uri(self._uri) else store.models.as_uri()
        # A weights file can be exported where there is no store.
        store_id = store.id if store.exists() else compute_json_digest(store.uri)
        self._resolver = ExperimentResolver(self._client, store_id, artifacts)

    @contextmanager
    def _set_global_uris(self) -> Iterator[None]:
        """Set MLflow's global URIs temporarily, since every client resolves `models:/` through
        them.
        """
        mlflow.set_tracking_uri(self._uri)
        mlflow.set_registry_uri(self._uri)
        try:
            yield
        finally:
            mlflow.set_tracking_uri(None)  # type: ignore[arg-type]
            mlflow.set_registry_uri(None)  # type: ignore[arg-type]

    def register_model(self, model_directory: Path, name: str, tags: dict[str, str]) -> int:
        """Register the model in MLflow, and in the store if it exists.

        Return its version number.
        """
        self.restore_models()  # first, or the new version could take the number of an unsynced one
        key = uuid.uuid4().hex
        version = self._add_model_version(model_directory, name, key, tags)
        if self._store.exists():
            registration = Registration(key=key, name=name, version=version, tags=tags)
            store_model(self._store, registration, model_directory)
        return version

    def restore_models(self) -> None:
        """Register each of the store's models that this MLflow has never had."""
        if self._uri == get_embedded_uri(self._store):
            for experiment in self._list_experiments():
                self._import_legacy_models(experiment.experiment_id)
        experiment_tags = {
            tag for experiment in self._list_experiments() for tag in experiment.tags
        }
        for registration in list_registrations(self._store):
            if _REGISTERED_TAG_PREFIX + registration.key in experiment_tags:
                continue
            with tempfile.TemporaryDirectory() as model_directory:
                fetch_model(self._store, registration, Path(model_directory))
                version = self._add_model_version(
                    Path(model_directory),
                    registration.name,
                    registration.key,
                    registration.tags,
                    registration.version,
                )
            if version != registration.version:
                conflict = (
                    f"models:/{registration.name}/{registration.version} is another model in this "
                    f"MLflow"
                )
                _log.warning(f"{conflict}, so the store's model is registered as version {version}")

    def _list_experiments(self) -> list[Experiment]:
        names = self._resolver.list_names(_EXPERIMENT_NAME)
        experiments = iterate_pages(self._client.search_experiments, ViewType.ALL)
        return [experiment for experiment in experiments if experiment.name in names]

    def _import_legacy_models(self, experiment_id: str) -> None:
        """Copy to the store the models that the first release saved only in embedded MLflow."""
        for model_version in self._client.search_model_versions():
            if "detsweep.weights" in model_version.tags and _KEY_TAG not in model_version.tags:
                key, version = (
                    str(model_version.source).rpartition("/")[2],
                    int(model_version.version),
                )
                registration = Registration(
                    key=key, name=model_version.name, version=version, tags=model_version.tags
                )
                self._client.set_experiment_tag(
                    experiment_id, _REGISTERED_TAG_PREFIX + key, version
                )
                download_uri = self._client.get_model_version_download_uri(
                    model_version.name, model_version.version
                )
                store_model(self._store, registration, Path.from_uri(download_uri))
                self._client.set_model_version_tag(
                    model_version.name, model_version.version, _KEY_TAG, key
                )

    def _add_model_version(
        self, model_directory: Path, name: str, key: str, tags: dict[str, str], min_version: int = 1
    ) -> int:
        client, tags = self._client, tags | {_KEY_TAG: key}
        experiment_id = self._resolver.resolve_experiment(_EXPERIMENT_NAME, is_shared=True)
        model = client.create_logged_model(experiment_id, tags=tags)
        client.log_model_artifacts(model.model_id, str(model_directory))
        client.finalize_logged_model(model.model_id, "READY")
        source = f"models:/{model.model_id}"
        # MLflow assigns version numbers, so those below `min_version` are created and deleted.
        with self._set_global_uris():
            while (
                version := int(mlflow.register_model(source, name, tags=tags).version)
            ) < min_version:
                client.delete_model_version(name, str(version))
        client.set_experiment_tag(experiment_id, _REGISTERED_TAG_PREFIX + key, version)
        return version
