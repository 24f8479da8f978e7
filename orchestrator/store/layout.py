"""The paths of the files in a store. docs/reference/store.md describes each file."""

import re
import time
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from detectors.base.files import compute_json_digest, get_cache_directory
from detectors.base.storage import Location
from orchestrator.store import records
from orchestrator.store.integrity import verify_weights
from orchestrator.store.manifest import Manifest, RowSearch, RunRef

if TYPE_CHECKING:
    from detectors.engine.run_ids import CheckpointChain

WEIGHTS_FILE_NAME = "weights.safetensors"
_RESULT_FILE_NAME = "result.json"


class EvaluationDirectory:
    """The files of one evaluation of a run."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self.result = records.RecordFile(root / _RESULT_FILE_NAME, records.Result)  # written last
        self.detections = root / "detections.safetensors"
        self.samples = root / "samples.jpg"
        self.manual_scores = (
            root / "entered.json"
        )  # manually recorded scores from an evaluation server

    def get_matches_file(self, protocol: str) -> Location:
        """Return the file of the match records for `protocol`."""
        return self.root / f"matches-{protocol}.safetensors"

    def get_resampled_file(self, metric: str, resample_count: int) -> Location:
        """Return the file that caches `resample_count` bootstrap values of `metric`."""
        return self.root / f"resampled-{metric}-{resample_count}.safetensors"

    def get_latency_file(self, timed_on: str | None = None) -> records.RecordFile[records.Latency]:
        """Return the latency file of the device `timed_on`, or with None that of the first
        measurement.
        """
        name = f"latency-{compute_json_digest(timed_on)}.json" if timed_on else "latency.json"
        return records.RecordFile(self.root / name, records.Latency)

    def read_latency(self, timed_on: str | None) -> records.Latency | None:
        """Return the latency that was measured on the device `timed_on`, or None."""
        latencies = (self.get_latency_file(device).read() for device in (None, timed_on))
        return next(
            (latency for latency in latencies if latency and latency.timed_on == timed_on), None
        )


class RunDirectory:
    """The files of one run."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self.config = root / "config.json"
        self.provenance = records.RecordFile(root / "provenance.json", records.Provenance)
        self.metric_history = records.RecordFile(root / "journal.json", records.MetricHistory)
        self.imported = records.RecordFile(root / "imported.json", records.ImportRecord)
        self.originals = root / "originals"  # unmodified copies of an imported run's files
        self.weights = root / WEIGHTS_FILE_NAME
        self.superseded = root / "superseded"  # a numbered directory for each replaced result
        self._evaluations = root / "evaluations"
        self._state = records.RecordFile(root / "state.json", records.RunState)

    def get_origin_file(
        self, record: records.Provenance | records.ImportRecord
    ) -> records.RecordFile:
        """Return the file that stores records of the type of `record`."""
        return self.provenance if isinstance(record, records.Provenance) else self.imported

    def get_evaluation_directory(self, key: str) -> EvaluationDirectory:
        """Return the directory of the evaluation `key`."""
        return EvaluationDirectory(self._evaluations / key)

    def read_results(self) -> dict[str, records.Result]:
        """Return the run's stored results by evaluation key."""
        keys = self._evaluations.list_names()
        return {
            key: result
            for key in keys
            if (result := self.get_evaluation_directory(key).result.read())
        }

    def read_state(self) -> records.RunState:
        """Return the run's stored state, which is pending if there is none."""
        return self._state.read() or records.RunState()

    def write_state(
        self, state: records.State, step: int | None = None, reason: str | None = None
    ) -> None:
        """Write `state` with the current time. If `step` is None, the stored step is unchanged."""
        step = self.read_state().step if step is None else step
        self._state.write(records.RunState(state=state, step=step, reason=reason, time=time.time()))

    def has_weights(self) -> bool:
        """Like `has_intact_weights`, but a file is read only if its size or timestamps changed."""
        return verify_weights(self.weights, self.provenance.read(), use_cache=True)

    def has_intact_weights(self) -> bool:
        """Read the whole weights file, and return whether it exists and matches its checksums."""
        return verify_weights(self.weights, self.provenance.read(), use_cache=False)

    def supersede_results(self) -> None:
        """Copy the run's files to a new directory in `superseded`, and delete its evaluations."""
        backup_directory = self.superseded / str(len(self.superseded.list_names()) + 1)
        file_names = [name for name in self.root.list_files() if not name.startswith("superseded/")]
        self.root.copy_to(backup_directory, file_names)
        for name in sorted(
            self._evaluations.list_files(), key=lambda name: not name.endswith(_RESULT_FILE_NAME)
        ):
            (self._evaluations / name).remove()

    def copy_outputs_from(self, other: "RunDirectory") -> None:
        """Copy every file of `other` except its config and provenance. Results are copied last."""
        preserved_files = (self.config, self.provenance.file)
        names = [
            name for name in other.root.list_files() if self.root / name not in preserved_files
        ]
        other.root.copy_to(
            self.root, sorted(names, key=lambda name: name.endswith(_RESULT_FILE_NAME))
        )


class StoreLayout:
    """The files and directories under a store's `root`. `uri` is the root as a path or URI."""

    def __init__(self, root: Location, uri: str) -> None:
        self.root, self.uri = root, uri
        self.metadata_file = root / "store.json"
        self.runs, self.studies, self.plugin_snapshots = (
            root / "runs",
            root / "studies",
            root / "parts",
        )
        self.checkpoints, self.scores = root / "checkpoints", root / "scores"
        self.inputs = root / "inputs"  # see orchestrator.store.plugin_inputs
        self.lock_files, self.lock_owners = root / "claims", root / "claimants"
        self.pinned_checkpoints = (
            root / "needs"
        )  # the checkpoints that unfinished studies would resume from
        self.probes = root / "greetings"  # files that verify that nodes share the driver's store
        self.last_sync_file = root / "mirror.json"
        self.migration = root / "migration"
        self.redo_stores, self.registry = root / "redo", root / "registry"
        # An object store cannot hold logs and SQLite files.
        local_path = (
            Path(root.path)
            if root.is_local
            else get_cache_directory() / "stores" / compute_json_digest(uri)
        )
        self.local_directory, self.logs, self.models = (
            local_path,
            local_path / "logs",
            local_path / "models",
        )
        self.outputs = local_path / "outputs"  # a directory for each run of a user's runner
        self.optuna_database, self.mlflow_database = (
            local_path / "optuna.db",
            local_path / "mlflow.db",
        )
        self.mlflow_artifacts = local_path / "mlflow-artifacts"

    def get_run_directory(self, run_id: str) -> RunDirectory:
        """Return the directory of the run `run_id`."""
        return RunDirectory(self.runs / run_id)

    def get_evaluation_directory(self, run: RunRef) -> EvaluationDirectory:
        """Return the directory of the evaluation that `run` refers to."""
        return self.get_run_directory(run.id).get_evaluation_directory(run.evaluation)

    def get_search_file(self, search_id: str) -> records.RecordFile[RowSearch]:
        """Return the file that records the trials of the search `search_id`."""
        return records.RecordFile(self.root / "searches" / f"{search_id}.json", RowSearch)

    def get_score_file(self, chain: "CheckpointChain", evaluation: str, step: int) -> Location:
        """Return the file of the interim scores at `step`, which all runs on `chain` share."""
        return (
            self.scores / chain.base_id / evaluation / f"{chain.get_segment_id(step)}-{step}.json"
        )

    def read_interim_scores(self, chain: "CheckpointChain", evaluation: str) -> dict[int, dict]:
        """Return the stored interim scores on `chain` for `evaluation`, by step."""
        directory = self.scores / chain.base_id / evaluation
        name_fields = {
            name: name.removesuffix(".json").split("-") for name in directory.list_names()
        }
        return {
            int(step): (directory / name).read_json()
            for name, (segment, step) in name_fields.items()
            if chain.contains_checkpoint(segment, int(step)) and int(step) < chain.steps
        }

    def get_training_images_file(self, key: str) -> Location:
        """Return the file of the `TrainingImages` record `key`."""
        return self.root / "training-images" / f"{key}.safetensors"

    def get_study_directory(self, name: str) -> Location:
        """Return the directory that holds the manifests of the study `name`."""
        return self.studies / _escape_file_name(name)

    def get_table_file(self, manifest: Manifest, extension: str) -> Location:
        """Return the file of the table of `manifest` in the format `extension`."""
        # Escaped so that no name collides with another's escaped form, or with its reduced run.
        stem = re.sub("-(?=rehearsal$)", "~2D", _escape_file_name(manifest.name.replace("~", "~~")))
        suffix = "-rehearsal" if manifest.reductions else ""
        return self.root / "tables" / f"{stem}{suffix}.{extension}"


def _escape_file_name(name: str) -> str:
    escaped = quote(name, safe="").replace(".", "%2E").replace("%", "~")
    return escaped if len(escaped) <= 100 else f"{escaped[:80]}~{compute_json_digest(name)}"
