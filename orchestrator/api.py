"""The public API that `import detsweep` exposes.

Each function imports its dependencies when it is called, which keeps the import fast.
"""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator import DEFAULT_STORE

if TYPE_CHECKING:
    import pandas as pd

    from detectors.inference.predict import TrainedDetector
    from orchestrator.store import Store
    from orchestrator.store.manifest import Manifest
    from orchestrator.study.loader import Study

PathLike = str | os.PathLike[str]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudyFile:
    """A reference to a study, with its overrides and scale, as `load_study` returns it.

    The file is read again at each use, so an edit to it or to its plugins always takes effect.
    """

    source: str
    """The path of a study file or archive, or the name of a built-in study."""
    overrides: tuple[str, ...] = ()
    """`KEY=VALUE` assignments with dotted keys, as given to `--set`."""
    scale: float = 1.0
    """The factor on steps, warm-up and milestones, as given to `--scale`."""

    def read(self) -> "Study":
        """Read the file as it is now, and return the study with the overrides applied."""
        from orchestrator.study import loader

        return loader.read_study(self.source, self.overrides, self.scale)


def load_study(
    source: PathLike, overrides: Mapping[str, Any] | None = None, *, scale: float = 1.0
) -> StudyFile:
    """Validate a study, and return a reference to it for `run`, `runs` and `table`.

    The dataset is not opened, and a plugin that is not installed is skipped. `run` checks those.

    Args:
        source: A study file, a recipe, a built-in name, or an archive from `detsweep pack`.
        overrides: Values by dotted key, as with `--set`, such as `{"train.lr": 2e-3}`.
        scale: A factor on steps, warm-up and milestones, as with `--scale`.

    Raises:
        InputError: A key or value is invalid, or the study has more than 100,000 runs.
    """
    from orchestrator.results.archive_loader import load_archived_study
    from orchestrator.store.archive import is_archive
    from orchestrator.study.settings import PATH_KEYS
    from orchestrator.study.validation import validate_study

    def format_override(key: str, value: Any) -> str:
        if key in PATH_KEYS and isinstance(value, str | os.PathLike):
            return os.fspath(value)
        return _to_json(value)

    file = Path(source)
    assignments = tuple(
        f"{key}={format_override(key, value)}" for key, value in (overrides or {}).items()
    )
    study = StudyFile(str(file.resolve() if file.is_file() else source), assignments, scale)
    if is_archive(source):
        load_archived_study(study.source, assignments, scale)
    else:
        validate_study(_load_for_planning(study))
    return study


def _to_json(value: Any) -> str:
    return json.dumps(value, default=_to_serializable, ensure_ascii=False)


def _to_serializable(value: Any) -> Any:
    """Convert an array, a tensor or a path to a value that `json` can encode."""
    from detectors.base.errors import InputError

    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not hasattr(value, "tolist"):
        raise InputError(
            f"a setting must be text, a number, a list or a mapping, not {value!r:.60}"
        )
    return value.tolist()


def run(
    study: StudyFile | PathLike,
    store: PathLike = DEFAULT_STORE,
    *,
    address: str | None = None,
    tracking_uri: str | None = None,
) -> "pd.DataFrame":
    """Train the runs that the store lacks, and return the same DataFrame as `runs`.

    A failed run raises no exception: it has a row in the result, and a warning is logged. Calling
    the function again resumes an interrupted study.

    Args:
        study: The result of `load_study`, a study file, or a built-in name.
        store: The store's directory or `s3://` URI.
        address: An existing Ray cluster, as "auto" or the head node's HOST:PORT. By default, a
            private Ray instance is started on this machine.
        tracking_uri: An MLflow server. The default is `MLFLOW_TRACKING_URI`, or else the store's
            own database.

    Raises:
        InputError: The study, its dataset or its resource request is invalid.
    """
    from orchestrator.store import Store
    from orchestrator.store.status import list_incomplete_runs

    uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    run_store = Store(store)
    manifest, _ = train_and_publish(_load_for_planning(study), run_store, address, uri)
    for line in list_incomplete_runs(manifest, run_store):
        _log.warning(line)
    return _build_runs_frame(manifest, run_store)


def train_and_publish(
    study: "Study", store: "Store", address: str | None, tracking_uri: str | None
) -> "tuple[Manifest, str]":
    """Run `study` and save its table. Return the final manifest and the table as terminal text."""
    from orchestrator.cluster.executor import RayExecutor
    from orchestrator.execution.pipeline import execute_plan, prepare_study
    from orchestrator.execution.progress import LiveProgress
    from orchestrator.tracking import Tracker

    with (
        LiveProgress(store) as progress,
        Tracker(tracking_uri) as tracker,
        RayExecutor(address) as executor,
    ):
        plan = prepare_study(study, store, executor)
        manifest = execute_plan(plan, store, executor, tracker=tracker, on_progress=progress)

    from orchestrator.execution.publish import publish_table

    return manifest, publish_table(manifest, store)


def runs(study: StudyFile | PathLike, store: PathLike = DEFAULT_STORE) -> "pd.DataFrame":
    """Return a DataFrame with a row for each run, as in `detsweep status`.

    The columns include `id`, `detector` (for `load_detector`), `row`, `seed`, `split`, `state`,
    `step`, `reason`, `levels.FACTOR`, and the metrics as fractions. The trials of a search also
    have a number in `trial`, and are scored on the search's split.

    Args:
        study: The result of `load_study`, a study file, a built-in name, or an archive.
        store: The store's directory or `s3://` URI.

    Raises:
        InputError: The study is invalid.
    """
    return _build_runs_frame(*load_manifest_and_store(study, store))


def table(study: StudyFile | PathLike, store: PathLike = DEFAULT_STORE) -> "pd.DataFrame":
    """Return the study's table as a DataFrame, as in `detsweep table --format csv`.

    Metrics are percentages. Nothing is trained.

    Args:
        study: The result of `load_study`, a study file, a built-in name, or an archive.
        store: The store's directory or `s3://` URI.

    Raises:
        InputError: The study is invalid.
    """

    return _load_table_frame(*load_manifest_and_store(study, store))


def compare(
    truth: PathLike | Mapping[str, Any],
    rows: Mapping[str, Any],
    *,
    table: Mapping[str, Any] | None = None,
    protocol: str | None = None,
    split: str | None = None,
    data_format: str | None = None,
    images: PathLike | None = None,
    errors: bool = False,
    skip_unknown_classes: bool = False,
    class_ids: str | Mapping[str, str] | None = None,
    image_ids: str | Mapping[str, str] | None = None,
    trust: bool = False,
) -> "pd.DataFrame":
    """Score detections from any framework, and return the table of `detsweep compare`.

    The DataFrame has the columns of `--format csv`, with metrics as percentages. A warning about
    the files is logged, and is in the column `note`.

    Args:
        truth: The ground truth: a file, a dataset directory, or a COCO dictionary in memory.
        rows: For each row name, a glob pattern of result files or a list of seeds. A seed is a
            file, or COCO results as a list of dicts or a DataFrame. The first row is the reference.
        table: Keys of a study's `table`, such as `{"per_class": True}`.
        protocol: "voc07", "voc12", "coco", "uavdt" or "visdrone". The default follows from the
            ground truth's format.
        split: The ground truth's split, if it has several.
        data_format: The ground truth's format, if it is not detected.
        images: The image directory, if it is not found. YOLO labels need the image sizes.
        errors: Whether to add COCO's error analysis.
        skip_unknown_classes: Whether to drop detections of classes that the ground truth lacks.
        class_ids: How the files number classes, as with `--class-ids`: one value for all rows, or a
            dict by row name.
        image_ids: How the files number images, as with `--image-ids`: one value for all rows, or a
            dict by row name.
        trust: Whether to accept, with a warning, files that appear not to match the ground truth.

    Raises:
        InputError: An argument is invalid, or a file is unreadable, duplicates another, or does not
            match the ground truth.
    """
    from orchestrator.execution.compare import GroundTruthSpec, score_result_files
    from orchestrator.execution.in_memory import write_temp_files

    overrides = [f"table.{key}={_to_json(value)}" for key, value in (table or {}).items()]
    id_mappings: dict[str, Any] = {
        key: {None: mapping}
        if isinstance(mapping, str)
        else {str(row): mapping[row] for row in mapping}
        for key, mapping in (("class_ids", class_ids), ("image_ids", image_ids))
        if mapping
    }

    def format_option(row: str, key: str, value: str) -> str:
        return f"{key}={ {row: value} if value else True }"

    with write_temp_files(truth, rows) as (path, files):
        truth_source = GroundTruthSpec(
            path, protocol, split, data_format, Path(images) if images else None, errors
        )
        options = {"skip_unknown_classes": skip_unknown_classes, "trust": trust}
        with score_result_files(
            truth_source,
            files,
            overrides,
            id_mappings=id_mappings,
            format_option=format_option,
            **options,
        ) as stored_results:
            frame = _load_table_frame(*stored_results)
    if len(notes := frame.get("note", [])):
        _log.warning(next(iter(notes)))
    return frame


def load_detector(
    run: PathLike,
    store: PathLike = DEFAULT_STORE,
    *,
    device: str | None = None,
    precision: str = "fp32",
    parts: PathLike = ".",
) -> "TrainedDetector":
    """Load a trained detector, which has `classes` and `predict`.

    Loading imports the modules that the weights file names, so load only trusted files.

    Args:
        run: A `detector` or `id` value from `runs`, a prefix of an id, or a weights file.
        store: The store's directory or `s3://` URI.
        device: A torch device, such as "cuda:1". The default is a GPU if there is one.
        precision: "fp32", "bf16", "fp16", or "auto" for the half precision that the device supports
            natively.
        parts: The directory that contains the run's plugins.

    Raises:
        InputError: The run is unknown, its weights are corrupt, or a plugin is missing or differs
            from the version that was trained.
    """
    import torch

    from detectors import plugins
    from detectors.base.errors import InputError
    from detectors.base.storage import Location
    from detectors.engine.model_artifact import PluginVersionError
    from detectors.inference.predict import TrainedDetector
    from detectors.models.transfer import CorruptWeightsError, WeightsFile
    from detectors.ops.devices import select_device
    from orchestrator.store import Store
    from orchestrator.store.plugin_snapshots import find_snapshot_directory
    from orchestrator.store.weights import (
        load_model_artifact,
        locate_weights,
        read_postprocess_settings,
    )

    name, run_store = os.fspath(run), Store(store)
    file, postprocessing = (
        Location.from_uri(locate_weights(name, run_store)),
        read_postprocess_settings(name, run_store),
    )
    plugins.set_search_path(Path(parts))
    try:
        trained = load_model_artifact(file, run_store, torch.device(device or select_device()))
    except CorruptWeightsError as error:
        if file.path.startswith(f"{run_store.runs.path}/"):
            error.message += f"; `detsweep redo {Path(file.path).parent.name}` trains it again"
        raise
    except InputError as error:
        if isinstance(error, PluginVersionError) or "cannot import" in error.message:
            metadata = WeightsFile.read(file).metadata
            snapshot_path = find_snapshot_directory(
                run_store, metadata["plugins"], metadata.get("read", [])
            )
            error.message += "; name the directory that contains it with --parts"
            if snapshot_path:
                error.message += f". The store has a copy of what was trained, in {snapshot_path}"
        raise
    scoring = trained.config.eval.model_copy(update=postprocessing)
    config = trained.config.model_copy(update={"eval": scoring})
    return TrainedDetector(replace(trained, config=config), precision)


def _load_for_planning(study: StudyFile | PathLike) -> "Study":
    from orchestrator.study import loader

    study_file = study if isinstance(study, StudyFile) else StudyFile(os.fspath(study))
    return loader.load_study(study_file.source, study_file.overrides, study_file.scale)


def load_manifest_and_store(
    study: StudyFile | PathLike, store_location: PathLike
) -> "tuple[Manifest, Store]":
    """Return the manifest of `study`, and the store or archive that contains its runs."""
    from orchestrator.execution.preview import select_or_preview_manifest
    from orchestrator.results.archive_loader import load_archived_study
    from orchestrator.store import Store
    from orchestrator.store.archive import is_archive

    study_file = study if isinstance(study, StudyFile) else StudyFile(os.fspath(study))
    if is_archive(study_file.source):
        return load_archived_study(study_file.source, study_file.overrides, study_file.scale)
    store = Store(store_location)
    return select_or_preview_manifest(study_file.read(), store), store


def _load_table_frame(manifest: "Manifest", store: "Store") -> "pd.DataFrame":
    from orchestrator.results.loader import load_results
    from orchestrator.tables.data_export import build_data_frame
    from orchestrator.tables.table import build_table

    return build_data_frame(build_table(load_results(store, manifest, with_run_summary=False)))


def _build_runs_frame(manifest: "Manifest", store: "Store") -> "pd.DataFrame":
    import pandas as pd

    from orchestrator.store.status import describe_runs

    frame = pd.json_normalize(describe_runs(manifest, store))
    return frame.rename(columns=lambda name: name.removeprefix("metrics."))
