"""The only writer of MLflow runs. Every write is idempotent, and is safe to interrupt."""

import json
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, RunTag, ViewType

from orchestrator.store import Store
from orchestrator.tracking import get_embedded_uri, is_server_uri
from orchestrator.tracking.embedded import prepare_database
from orchestrator.tracking.experiments import STORE_TAG, ExperimentResolver, iterate_pages
from orchestrator.tracking.run_records import CURRENT_TAG, NOTE_TAG, RunRecord

RUN_ID_TAG = "detsweep.run_id"  # of the one MLflow run of a training run
KEY_TAG = "detsweep.entry"  # of any other run, and unique in its experiment
_MAX_VALUE_LENGTH = 5000


@dataclass
class MlflowRun:
    """The cached state of one run in MLflow."""

    mlflow_id: str
    experiment_id: str
    tags: dict[str, str]
    is_deleted: bool = False  # by the user, so it must not be recreated
    logged_steps: dict[str, set[int]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # the latest value of each
    params: dict[str, str] = field(default_factory=dict)
    started: float = 0.0
    duration_seconds: float = 0.0

    def is_stale(self, version_tag: str, version: str) -> bool:
        """Return whether the run is active and its tag `version_tag` differs from `version`."""
        return not self.is_deleted and self.tags.get(version_tag) != version

    def has_conflict_with(self, record: RunRecord) -> bool:
        """Return whether `record` changes or drops a logged metric or param, which MLflow cannot
        undo.
        """
        if self.metrics and CURRENT_TAG not in self.tags:
            return True  # created by an earlier release, which logged every interim mean
        params = {key: value[:_MAX_VALUE_LENGTH] for key, value in record.params.items()}
        are_metrics_unchanged = self.metrics.items() <= record.metrics.items()
        return not (are_metrics_unchanged and self.params.items() <= params.items())


class RunUpserter:
    """Writes a store's runs to MLflow.

    Hold the sync lock while using it; replace it after an error.
    """

    def __init__(self, store: Store, uri: str | None) -> None:
        if uri in (None, get_embedded_uri(store)):
            prepare_database(store)
        self._client, self._store_id = MlflowClient(uri or get_embedded_uri(store)), store.id
        # By default, a database with no server puts artifacts in the working directory.
        artifact_location = None if is_server_uri(uri) else store.mlflow_artifacts.as_uri()
        self._resolver = ExperimentResolver(self._client, store.id, artifact_location)
        self._experiments: dict[str, str] = {}
        self.training_runs: dict[str, MlflowRun] = {}  # by run id
        self.derived_runs: dict[tuple[str, str], MlflowRun] = {}  # by experiment and key
        self._abandoned_ids: set[str] = set()  # of experiments that are no longer usable
        self._load_runs()

    def _load_runs(self) -> None:
        self._listed_experiments = list(
            iterate_pages(self._client.search_experiments, ViewType.ALL)
        )
        experiment_ids = list(
            {e.experiment_id for e in self._listed_experiments} - self._abandoned_ids
        )
        store_filter = f"tags.`{STORE_TAG}` = '{self._store_id}'"
        runs = iterate_pages(self._client.search_runs, experiment_ids, store_filter, ViewType.ALL)
        self.training_runs.clear()
        self.derived_runs.clear()
        # An active run takes precedence over one that was deleted with its experiment.
        for run in sorted(runs, key=lambda run: run.info.lifecycle_stage == "active"):
            self._cache_run(run)

    def _cache_run(self, run: Any) -> MlflowRun:
        info, tags = run.info, run.data.tags
        is_deleted = info.lifecycle_stage != "active"
        mlflow_run = MlflowRun(
            info.run_id, info.experiment_id, tags, is_deleted, started=info.start_time / 1000
        )
        mlflow_run.metrics, mlflow_run.params = dict(run.data.metrics), dict(run.data.params)
        mlflow_run.duration_seconds = ((info.end_time or info.start_time) - info.start_time) / 1000
        if RUN_ID_TAG in tags:
            self.training_runs[tags[RUN_ID_TAG]] = mlflow_run
        elif KEY_TAG in tags:
            self.derived_runs[info.experiment_id, tags[KEY_TAG]] = mlflow_run
        return mlflow_run

    def get_experiment_id(self, study: str) -> str:
        """Return the id of the experiment for `study`, creating it if necessary.

        The first call for `study` may reload the cached runs, so make it before using them.
        """
        if study not in self._experiments:
            self._experiments[study] = experiment_id = self._resolver.resolve_experiment(study)
            names = self._resolver.list_names(study)
            candidates = [
                experiment for experiment in self._listed_experiments if experiment.name in names
            ]
            abandoned_ids = {e.experiment_id for e in candidates} - {experiment_id}
            self._abandoned_ids |= abandoned_ids
            if abandoned_ids or any(e.lifecycle_stage != "active" for e in candidates):
                self._load_runs()
        return self._experiments[study]

    def update_experiment(
        self, experiment_id: str, tags: dict[str, str], default_description: str
    ) -> None:
        """Set the experiment's `tags`.

        An existing description is preserved, as it may be the user's.
        """
        current_tags = self._client.get_experiment(experiment_id).tags
        for key, value in ({NOTE_TAG: default_description} | current_tags | tags).items():
            if current_tags.get(key) != value:
                self._client.set_experiment_tag(experiment_id, key, value)

    def list_active_runs(self, experiment_id: str) -> list[MlflowRun]:
        """Return the store's runs in the experiment that are not deleted."""
        mlflow_runs = (*self.training_runs.values(), *self.derived_runs.values())
        return [
            mlflow_run
            for mlflow_run in mlflow_runs
            if mlflow_run.experiment_id == experiment_id and not mlflow_run.is_deleted
        ]

    def set_tags(self, mlflow_run: MlflowRun, tags: dict[str, str]) -> None:
        """Set those of `tags` that differ on `mlflow_run`, truncating long values."""
        truncated = {key: value[:_MAX_VALUE_LENGTH] for key, value in tags.items()}
        if changed_tags := [
            RunTag(key, value) for key, value in truncated.items() - mlflow_run.tags.items()
        ]:
            self._client.log_batch(mlflow_run.mlflow_id, tags=changed_tags)
            mlflow_run.tags |= truncated

    def create_run(self, experiment_id: str, record: RunRecord, tags: dict[str, str]) -> MlflowRun:
        """Create a run with the name and status of `record`, and with `tags`."""
        tags, start_milliseconds = (
            tags | {STORE_TAG: self._store_id},
            _convert_to_milliseconds(record.started),
        )
        mlflow_run = self._cache_run(
            self._client.create_run(experiment_id, start_milliseconds, tags, record.name)
        )
        self._set_status(mlflow_run, record)  # at once, so that no later failure leaves it running
        return mlflow_run

    def delete_run(self, mlflow_run: MlflowRun) -> None:
        """Delete `mlflow_run`. Its identifying tag is removed first, so it can be recreated."""
        self._client.delete_tag(
            mlflow_run.mlflow_id, KEY_TAG if KEY_TAG in mlflow_run.tags else RUN_ID_TAG
        )
        self._client.delete_run(mlflow_run.mlflow_id)

    def write_record(
        self, mlflow_run: MlflowRun, record: RunRecord, version_tag: str, version: str
    ) -> None:
        """Write `record` to `mlflow_run` if that is stale.

        The tag `version_tag` is set to `version` last, so it marks a complete write.
        """
        if not mlflow_run.is_stale(version_tag, version):
            return
        is_first, now = version_tag not in mlflow_run.tags, _convert_to_milliseconds(None)
        if is_first and (data := record.data):
            name, source = f"{data.name} {data.split}"[:400], json.dumps({"uri": data.name})
            dataset = DatasetInput(Dataset(name, data.digest[:32], "local", source))
            self._client.log_inputs(mlflow_run.mlflow_id, [dataset])
        points = [
            (key, v, 0) for key, v in record.metrics.items() if mlflow_run.metrics.get(key) != v
        ]
        points += self._iterate_new_points(mlflow_run, record)
        params = {
            k: v[:_MAX_VALUE_LENGTH] for k, v in record.params.items() if k not in mlflow_run.params
        }
        self._client.log_batch(
            mlflow_run.mlflow_id,
            metrics=[Metric(key, value, now, step) for key, value, step in points],
            params=[Param(key, value) for key, value in params.items()],
            tags=[RunTag(key, value[:_MAX_VALUE_LENGTH]) for key, value in record.tags.items()],
        )
        self._set_status(mlflow_run, record)
        self._client.set_tag(mlflow_run.mlflow_id, version_tag, version)
        mlflow_run.metrics |= {key: value for key, value, _ in points}
        mlflow_run.params |= params
        mlflow_run.tags |= record.tags | {version_tag: version}
        if record.status not in (None, "RUNNING"):
            mlflow_run.logged_steps.clear()

    def upload_artifacts(self, mlflow_run: MlflowRun, files: dict[str, bytes]) -> None:
        """Log `files`, which are contents by file name, as artifacts of `mlflow_run`."""
        with tempfile.TemporaryDirectory() as temp_directory:
            for name, content in files.items():
                (Path(temp_directory) / name).write_bytes(content)
            self._client.log_artifacts(mlflow_run.mlflow_id, temp_directory)

    def _set_status(self, mlflow_run: MlflowRun, record: RunRecord) -> None:
        if record.status == "RUNNING":
            self._client.update_run(mlflow_run.mlflow_id, record.status)
        elif record.status:
            self._client.set_terminated(
                mlflow_run.mlflow_id, record.status, _convert_to_milliseconds(record.ended)
            )
            mlflow_run.duration_seconds = (record.ended or time.time()) - mlflow_run.started

    def _iterate_new_points(
        self, mlflow_run: MlflowRun, record: RunRecord
    ) -> Iterator[tuple[str, float, int]]:
        """Yield the curve points that are not logged yet.

        MLflow would retain both values of a step.
        """
        for key, values in record.curves.items():
            if key not in mlflow_run.logged_steps:
                history = key in mlflow_run.metrics and self._client.get_metric_history(
                    mlflow_run.mlflow_id, key
                )
                mlflow_run.logged_steps[key] = {metric.step for metric in history or ()}
            yield from [
                (key, values[step], step)
                for step in sorted(values.keys() - mlflow_run.logged_steps[key])
            ]
            mlflow_run.logged_steps[key].update(values)


def _convert_to_milliseconds(seconds: float | None) -> int:
    """Return the Unix time `seconds` in milliseconds, or the current time for None."""
    return int((seconds or time.time()) * 1000)
