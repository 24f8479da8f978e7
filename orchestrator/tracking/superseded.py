"""Marking a study's MLflow runs as current, or as superseded by a later study version."""

from orchestrator.store import Store
from orchestrator.store.manifest import Manifest
from orchestrator.store.settings import diff_settings, format_setting_value, read_run_settings
from orchestrator.study.settings import PATH_KEYS
from orchestrator.tracking.run_records import (
    CURRENT_TAG,
    MAX_NAME_LENGTH,
    NAME_TAG,
    PARENT_TAG,
    REDUCED_RUN_SUFFIX,
)
from orchestrator.tracking.upserter import MlflowRun, RunUpserter

_SUPERSEDED_PREFIX = "[superseded] "  # a prefix, since the UI truncates long names
_DIFFERS_TAG = "detsweep.differs"


def select_current_manifests(manifests: list[Manifest]) -> list[Manifest]:
    """Return the last full version of a study, then the last version if that one is reduced.

    `manifests` are the study's versions, oldest first.
    """
    full_manifests = [manifest for manifest in manifests if not manifest.reductions]
    return full_manifests[-1:] + (manifests[-1:] if manifests[-1].reductions else [])


def mark_superseded_runs(
    upserter: RunUpserter,
    store: Store,
    experiment_id: str,
    manifests: list[Manifest],
    current_ids: set[str],
) -> None:
    """Tag each run of the experiment as current or superseded.

    `manifests` are the current study versions, and `current_ids` are the MLflow ids of their runs.
    """
    mlflow_runs = {
        mlflow_run.mlflow_id: mlflow_run for mlflow_run in upserter.list_active_runs(experiment_id)
    }
    are_all_reduced = all(manifest.reductions for manifest in manifests)
    for mlflow_run in mlflow_runs.values():
        root = mlflow_runs.get(mlflow_run.tags.get(PARENT_TAG, ""), mlflow_run)
        is_current = mlflow_run.mlflow_id in current_ids
        if (
            are_all_reduced
            and not is_current
            and REDUCED_RUN_SUFFIX not in root.tags.get(NAME_TAG, "")
        ):
            continue
        name = mlflow_run.tags.get(NAME_TAG, "").removeprefix(_SUPERSEDED_PREFIX)
        tags = {
            CURRENT_TAG: str(is_current).lower(),
            NAME_TAG: name if is_current else _SUPERSEDED_PREFIX + name,
        }
        if mlflow_run.tags.get("detsweep.kind") == "row" and (
            not is_current or _DIFFERS_TAG in mlflow_run.tags
        ):
            tags[_DIFFERS_TAG] = (
                "" if is_current else _describe_differences(mlflow_run, manifests[0], store)
            )
        upserter.set_tags(mlflow_run, tags)


def _describe_differences(old_run: MlflowRun, manifest: Manifest, store: Store) -> str:
    rows = (
        row for row in manifest.rows if row.name[:MAX_NAME_LENGTH] == old_run.tags["detsweep.row"]
    )
    if not (row := next((row for row in rows if row.runs), None)):
        return "the study no longer has this row"
    run = min(row.runs, key=lambda run: run.seed)
    old_settings = read_run_settings(
        store, old_run.tags["detsweep.runs"].split()[0], old_run.tags.get("detsweep.scored")
    )
    if not (old_settings and (new_settings := read_run_settings(store, run.id, run.evaluation))):
        return "the current row has yet to begin"
    changes = list(diff_settings(old_settings, new_settings))
    if old_settings.get("content") == new_settings.get("content"):  # so files have only moved
        changes = [change for change in changes if change[0] not in PATH_KEYS]
    descriptions = (
        f"{key} was {format_setting_value(old_value)}, and is {format_setting_value(new_value)}"
        for key, old_value, new_value in changes
    )
    return "; ".join(descriptions) or "its levels or its scoring"
