"""Syncing a study to MLflow: a parent run per row, a child run per seed, and the table and report.

Runs created here never have the tag `detsweep.run_id`, which marks the one MLflow run of a training
run.
"""

from collections import defaultdict
from dataclasses import replace
from importlib import import_module
from itertools import count

from orchestrator.results.loader import load_results
from orchestrator.store import Store
from orchestrator.store.manifest import Manifest, RunRef
from orchestrator.tracking.run_hierarchy import (
    ChildRun,
    RunGroup,
    build_run_groups,
    build_summary_record,
)
from orchestrator.tracking.run_records import (
    NAME_TAG,
    NOTE_TAG,
    PARENT_TAG,
    PERCENT_TAG_SUFFIX,
    RunRecord,
)
from orchestrator.tracking.superseded import mark_superseded_runs, select_current_manifests
from orchestrator.tracking.ui_views import (
    EXPERIMENT_DESCRIPTION,
    VIEW_TAG,
    build_view_state,
    make_files_previewable,
)
from orchestrator.tracking.upserter import KEY_TAG, MlflowRun, RunUpserter

_DIGEST_TAG = "detsweep.shown"
_SAMPLES_TAG = "detsweep.samples"


class StudySynchronizer:
    """Syncs studies. Every call is idempotent.

    Replace it, with its `RunUpserter`, after an error.
    """

    def __init__(self, upserter: RunUpserter, store: Store) -> None:
        self._upserter, self._store = upserter, store
        self._synced_states: list | None = None

    def update_study(self, manifest: Manifest, *, is_final: bool) -> None:
        """Sync `manifest`, whose runs must be synced first.

        `is_final` means that the command is ending.
        """
        mlflow_runs = [self._get_training_run(run) for run in manifest.runs]
        states = [
            mlflow_run and mlflow_run.tags.get("detsweep.state") for mlflow_run in mlflow_runs
        ]
        if is_final or (any(states) and states != self._synced_states):
            experiment_id = self._upserter.get_experiment_id(manifest.name)
            current_ids = self._sync_manifest(manifest, set(), is_final=is_final, sets_view=True)
            mark_superseded_runs(
                self._upserter, self._store, experiment_id, [manifest], current_ids
            )
            self._synced_states = states
        if "done" in states and not is_final:
            import_module("orchestrator.report.loader")  # preloaded to shorten the final pass

    def rebuild_studies(self, manifests: list[Manifest]) -> None:
        """Sync all `manifests`, given oldest first.

        A row in two study versions follows the newer one.
        """
        locked_names, studies = self._store.locks.list_locked_names(), defaultdict(list)
        for manifest in manifests:
            studies[manifest.name].append(manifest)
        for name, versions in studies.items():
            synced_keys, current_ids, current_versions = (
                set[str](),
                set[str](),
                select_current_manifests(versions),
            )
            for manifest in reversed(versions):
                is_final = not any(run.id in locked_names for run in manifest.runs)
                mlflow_ids = self._sync_manifest(
                    manifest, synced_keys, is_final=is_final, sets_view=manifest is versions[-1]
                )
                current_ids |= (
                    mlflow_ids
                    if any(manifest is version for version in current_versions)
                    else set()
                )
            experiment_id = self._upserter.get_experiment_id(name)
            mark_superseded_runs(
                self._upserter, self._store, experiment_id, current_versions, current_ids
            )

    def _sync_manifest(
        self, manifest: Manifest, synced_keys: set[str], *, is_final: bool, sets_view: bool
    ) -> set[str]:
        """Sync the groups and summary not in `synced_keys`, and return their MLflow ids."""
        results = load_results(
            self._store,
            manifest,
            with_comparisons=False,
            with_run_summary=False,
            with_trial_outcomes=True,
        )
        groups = build_run_groups(results, is_final=is_final)
        experiment_id, mlflow_ids = self._upserter.get_experiment_id(manifest.name), set[str]()
        if sets_view:
            view = build_view_state([group.parent for group in groups])
            self._upserter.update_experiment(
                experiment_id, {VIEW_TAG: view}, EXPERIMENT_DESCRIPTION
            )
        start_times = [
            mlflow_run.started
            for run in manifest.runs
            if (mlflow_run := self._get_training_run(run))
        ]
        if not start_times:
            return mlflow_ids
        # The UI lists runs by start time, 100 per page. So parents start first, in table order.
        parent_start_times = (min(start_times) - 1 + index / 500 for index in count())
        for group, start_time in zip(groups, parent_start_times, strict=False):
            if group.parent.key not in synced_keys:
                mlflow_ids |= self._sync_group(experiment_id, group, start_time)
            synced_keys.add(group.parent.key)
        summary, summary_time = (
            build_summary_record(manifest, groups, is_final=is_final),
            next(parent_start_times),
        )
        # Once every result exists, the report is rendered while Ray is still shutting down.
        if summary.key not in synced_keys:
            record = replace(summary, started=summary_time, ended=summary_time)
            is_due = is_final or summary.status == "FINISHED"
            mlflow_run = self._sync_summary(experiment_id, record, manifest) if is_due else None
            mlflow_ids |= {mlflow_run.mlflow_id} if mlflow_run else set()
            synced_keys.add(summary.key)
        return mlflow_ids

    def _sync_group(self, experiment_id: str, group: RunGroup, start_time: float) -> set[str]:
        mlflow_runs = {
            c.run: mlflow_run
            for c in group.children
            if (mlflow_run := self._get_training_run(c.run))
        }
        if not mlflow_runs:
            return set()
        devices = {
            mlflow_run.tags.get("detsweep.device", "") for mlflow_run in mlflow_runs.values()
        } - {""}
        record = group.parent.with_tags({"detsweep.device": ", ".join(sorted(devices))})
        seconds = sum(mlflow_run.duration_seconds for mlflow_run in mlflow_runs.values())
        parent = self._upsert_run(experiment_id, replace(record, started=start_time), seconds)
        if parent.is_deleted:
            return set()
        # A run whose parent is not among these has none, or one that has been replaced.
        other_parent_ids = {
            mlflow_run.mlflow_id
            for mlflow_run in self._upserter.derived_runs.values()
            if mlflow_run is not parent
        }
        mlflow_ids = {parent.mlflow_id}
        for child in group.children:
            if mlflow_run := mlflow_runs.get(child.run):
                can_nest = (
                    mlflow_run.experiment_id == experiment_id
                    and mlflow_run.tags.get("detsweep.evaluation") == child.run.evaluation
                    and mlflow_run.tags.get(PARENT_TAG) not in other_parent_ids
                )
                if can_nest and child.nested:
                    self._write_record(
                        mlflow_run, child.nested.with_tags({PARENT_TAG: parent.mlflow_id})
                    )
                else:
                    mlflow_run = self._upsert_link_run(experiment_id, child, mlflow_run, parent)
                if child.is_done:
                    self._add_samples(mlflow_run, child.run)
                mlflow_ids.add(mlflow_run.mlflow_id)
        return mlflow_ids

    def _upsert_link_run(
        self, experiment_id: str, child: ChildRun, original: MlflowRun, parent: MlflowRun
    ) -> MlflowRun:
        """Upsert a run that links to `original`, which can have only one experiment and parent."""
        address = f"#/experiments/{original.experiment_id}/runs/{original.mlflow_id}"
        tags = {
            PARENT_TAG: parent.mlflow_id,
            NAME_TAG: child.link.name,
            "detsweep.shared_mlflow_run": original.mlflow_id,
            "detsweep.device": original.tags.get("detsweep.device", ""),
            NOTE_TAG: f"Trained once; its curves are in [the original]({address}).",
        }
        record = replace(child.link.with_tags(tags), started=original.started)
        return self._upsert_run(experiment_id, record, original.duration_seconds)

    def _sync_summary(self, experiment_id: str, record: RunRecord, manifest: Manifest) -> MlflowRun:
        mlflow_run = self._find_or_create_run(experiment_id, record)
        if mlflow_run.is_stale(_DIGEST_TAG, record.digest):
            # These are slow to import.
            from orchestrator.report.html_report import render_study_files
            from orchestrator.report.loader import load_report

            files = render_study_files(load_report(manifest, self._store))
            self._upserter.upload_artifacts(mlflow_run, make_files_previewable(files))
            self._write_record(mlflow_run, replace(record, ended=mlflow_run.started))
        return mlflow_run

    def _add_samples(self, mlflow_run: MlflowRun, run: RunRef) -> None:
        file, name = self._store.get_evaluation_directory(run).samples, "samples.jpg"
        if mlflow_run.is_stale(_SAMPLES_TAG, name) and file.exists():
            self._upserter.upload_artifacts(mlflow_run, {name: file.read_bytes()})
            self._upserter.write_record(mlflow_run, RunRecord(), _SAMPLES_TAG, name)

    def _get_training_run(self, run: RunRef) -> MlflowRun | None:
        mlflow_run = self._upserter.training_runs.get(run.id)
        return mlflow_run if mlflow_run and not mlflow_run.is_deleted else None

    def _upsert_run(self, experiment_id: str, record: RunRecord, seconds: float) -> MlflowRun:
        mlflow_run = self._find_or_create_run(experiment_id, record)
        self._write_record(mlflow_run, replace(record, ended=mlflow_run.started + seconds))
        return mlflow_run

    def _find_or_create_run(self, experiment_id: str, record: RunRecord) -> MlflowRun:
        existing, user_tags = self._upserter.derived_runs.get((experiment_id, record.key)), {}
        if existing and (existing.is_deleted or not existing.has_conflict_with(record)):
            return existing
        if existing:
            # MLflow cannot delete a metric, and plots the old and the new value as a range.
            self._upserter.delete_run(existing)
            user_tags = {key: value for key, value in existing.tags.items() if _is_user_tag(key)}
        return self._upserter.create_run(experiment_id, record, user_tags | {KEY_TAG: record.key})

    def _write_record(self, mlflow_run: MlflowRun, record: RunRecord) -> None:
        self._upserter.write_record(mlflow_run, record, _DIGEST_TAG, record.digest)


def _is_user_tag(tag: str) -> bool:
    return tag == NOTE_TAG or not (
        tag.startswith(("detsweep.", "mlflow.")) or PERCENT_TAG_SUFFIX in tag
    )
