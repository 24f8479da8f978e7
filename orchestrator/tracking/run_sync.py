"""Copying training runs from the store to MLflow."""

from orchestrator.store import Store
from orchestrator.tracking.run_records import build_imported_record, build_training_record
from orchestrator.tracking.upserter import RUN_ID_TAG, RunUpserter

_SYNC_VERSION_TAG = "detsweep.mirrored"
_GENERATION_TAG = "detsweep.superseded"
_MAX_LISTED_EVALUATIONS = 250  # a tag's length is limited


def sync_run(upserter: RunUpserter, store: Store, run_id: str, *, is_locked: bool) -> str:
    """Sync the run `run_id`, and return its state.

    `is_locked` says whether a live process has it.
    """
    run_directory = store.get_run_directory(run_id)
    run_state, results = run_directory.read_state(), run_directory.read_results()
    if results:
        run_state.state = "done"
    elif run_state.state == "running" and not is_locked:
        run_state.state = "pending"
    version = f"{run_state.state} {run_state.time} {' '.join([*results][:_MAX_LISTED_EVALUATIONS])}"
    mlflow_run = upserter.training_runs.get(run_id)
    if mlflow_run and not mlflow_run.is_stale(_SYNC_VERSION_TAG, version):
        return run_state.state
    provenance, config = run_directory.provenance.read(), run_directory.config.read_json()
    if provenance and config:
        record = build_training_record(
            config, provenance, run_state, run_directory.metric_history.read(), results
        )
    elif imported := run_directory.imported.read():
        record = build_imported_record(imported, run_state, results)
    else:
        return run_state.state
    generation = str(len(run_directory.superseded.list_names()))
    if mlflow_run and mlflow_run.tags.get(_GENERATION_TAG, "0") != generation:
        # MLflow cannot replace a metric, so a retrained run gets a new MLflow run.
        upserter.delete_run(mlflow_run)
        mlflow_run = None
    tags = {RUN_ID_TAG: run_id, _GENERATION_TAG: generation}
    mlflow_run = mlflow_run or upserter.create_run(
        upserter.get_experiment_id(record.tags["detsweep.study"]), record, tags
    )
    upserter.write_record(mlflow_run, record, _SYNC_VERSION_TAG, version)
    return run_state.state
