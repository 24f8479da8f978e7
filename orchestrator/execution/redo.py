"""Training a stored run again from step 0.

It trains in a staging store inside the main one. So no stored checkpoint is used, an interrupted
redo resumes, and the old result stays until the new one is complete.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from detectors import plugins
from detectors.base.errors import InputError
from detectors.base.files import get_cache_directory, replace_atomically
from detectors.engine.checkpoints import CheckpointStore
from detectors.engine.run_ids import CheckpointChain, ScheduleSegment
from orchestrator.execution.pipeline import execute_plan, prepare_study
from orchestrator.execution.progress import LiveProgress
from orchestrator.planning.config_diff import describe_run_differences
from orchestrator.scheduling.executor import Executor
from orchestrator.store import RunStatus, Store
from orchestrator.store.layout import WEIGHTS_FILE_NAME
from orchestrator.store.manifest import EVALUATION_SEPARATOR
from orchestrator.store.plugin_snapshots import find_snapshot_directory
from orchestrator.store.records import Provenance
from orchestrator.store.retention import CheckpointInventory
from orchestrator.store.weights import reject_imported_run
from orchestrator.study.loader import Study, build_study
from orchestrator.study.settings import Setting

_STORED_WEIGHTS_PATTERN = re.compile(f"/([0-9a-f]{{16}})/{WEIGHTS_FILE_NAME}")


def redo_run(
    run: str,
    store: Store,
    overrides: Iterable[str] | None,
    plugin_directory: Path,
    executor: Executor,
) -> tuple[str, RunStatus]:
    """Retrain `run`, and return its full id and the new attempt's status.

    Only a `done` attempt replaces the stored result.
    """
    run_id = store.find_run_id(run.partition(EVALUATION_SEPARATOR)[0])
    reject_imported_run(run_id, store, "cannot be trained again here")
    plugin_digests = (_read_provenance(run_id, store).setup or {}).get("plugins")
    study = _build_redo_study(run_id, store, overrides, plugin_directory)
    staging_store = Store(store.get_uri(store.redo_stores / run_id))

    if not store.locks.try_acquire(run_id):
        raise InputError(f"another command is working on run {run_id}")
    try:
        plan = prepare_study(study, store, executor)
        if other := next((planned for planned in plan.training_runs if planned.id != run_id), None):
            changes = "; ".join(describe_run_differences(other, run_id, store))
            raise InputError(
                f"retraining would produce a different run id: {changes}", source=study.source
            )
        with LiveProgress(staging_store) as progress:
            manifest = execute_plan(plan, staging_store, executor, on_progress=progress)
        statuses = staging_store.get_statuses(manifest.runs).values()
        status = min(statuses, key=lambda run_status: run_status.state == "done")
        if status.state == "done":
            _replace_stored_run(run_id, staging_store, store)
        if status.state in ("done", "diverged"):
            staging_store.root.filesystem.delete_dir(staging_store.root.path)
    except InputError as error:
        if error.key == "data.path":
            error.message += ". If the dataset has moved, add --set data.path=DIRECTORY"
        elif (
            plugin_digests
            and "images or labels" not in error.message
            and (snapshot_directory := find_snapshot_directory(store, plugin_digests, []))
        ):
            error.message += (
                f". To use the store's snapshot of its plugins, add --parts {snapshot_directory}"
            )
        raise
    finally:
        with suppress(OSError):
            store.locks.close()
    return run_id, status


def _read_provenance(run_id: str, store: Store) -> Provenance:
    run_directory = store.get_run_directory(run_id)
    if not ((provenance := run_directory.provenance.read()) and run_directory.config.exists()):
        raise InputError(
            f"run {run_id} has no stored config or provenance; run its study again to restore them"
        )
    return provenance


def _build_redo_study(
    run_id: str, store: Store, overrides: Iterable[str] | None, plugin_directory: Path
) -> Study:
    """Return a study whose recipe is the run's config, with one row for each stored evaluation."""
    run_directory = store.get_run_directory(run_id)
    config = run_directory.config.read_json()
    if init := config.pop("init"):  # referred to by run id, since the store may have moved
        match = _STORED_WEIGHTS_PATTERN.search(init)
        init = match[1] if match and match[1] in store.runs.list_names() else init
    recipe = get_cache_directory() / "redo" / f"{run_id}.yaml"
    with replace_atomically(recipe) as temp_path:
        temp_path.write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
    key_by_settings = {
        json.dumps(result.settings): key for key, result in run_directory.read_results().items()
    }
    # The config's own evaluation comes first: the weights file records it, and `init` identifies
    # that file by its bytes.
    ordered_settings = sorted(
        key_by_settings, key=lambda settings: json.loads(settings) != config["eval"]
    )
    levels = {
        key_by_settings[settings]: {"eval": json.loads(settings)} for settings in ordered_settings
    }
    document = {"name": "redo", "base": str(recipe), "set": {"init": init}}
    document |= {"seeds": [config["seed"]], "factors": levels and {"evaluation": levels}}
    plugins.set_search_path(plugin_directory)
    study = build_study(document, f"run {run_id}", plugin_directory.resolve(), overrides, 1)
    if not config["data"].get("folds"):
        return study
    fold = Setting("data.fold", config["data"]["fold"], study.source)
    return replace(study, common_settings=[*study.common_settings, fold])


def _replace_stored_run(run_id: str, staging_store: Store, store: Store) -> None:
    """Replace the outputs of `run_id` in `store` with those in `staging_store`.

    If this is interrupted, the run has no result until `redo` or `run` is repeated.
    """
    old_provenance, new_provenance = (
        _read_provenance(run_id, store),
        _read_provenance(run_id, staging_store),
    )
    chain = CheckpointChain(
        new_provenance.trunk,
        tuple(ScheduleSegment(*segment) for segment in new_provenance.stretches),
    )
    run_directory = store.get_run_directory(run_id)
    if not staging_store.get_run_directory(run_id).has_intact_weights():
        raise InputError(f"the new weights of run {run_id} are damaged; repeat the command")
    staging_store.inputs.copy_to(store.inputs, staging_store.inputs.list_files())
    run_directory.supersede_results()
    # Delete the old attempt's checkpoints, so that no other run starts from them.
    checkpoints, inventory = CheckpointStore(store.checkpoints, chain), CheckpointInventory(store)
    old_paths = {(checkpoints.directory / c.file_name).path for c in checkpoints.list_checkpoints()}
    for stored_file in (
        replace(f, use="spare") for f in inventory.files if f.file.path in old_paths
    ):
        if inventory.verify_use(stored_file, excluded_run_id=run_id).use != "recovery":
            stored_file.file.remove()
    for source, destination in (
        (staging_store.checkpoints, store.checkpoints),
        (staging_store.scores, store.scores),
    ):
        source.copy_to(destination, source.list_files())
    attempts = old_provenance.attempts + new_provenance.attempts
    weights_fields = new_provenance.model_dump(
        include={"weights_checksum", "weights_sha256", "best_step"}
    )
    run_directory.provenance.update(attempts=attempts, **weights_fields)
    run_directory.copy_outputs_from(staging_store.get_run_directory(run_id))
