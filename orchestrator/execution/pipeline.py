"""Running a study in two steps: `prepare_study` plans it, and `execute_plan` fills the store."""

import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from detectors.base.errors import InputError
from orchestrator.scheduling.executor import Executor
from orchestrator.store import Store, read_manifest
from orchestrator.store.manifest import Manifest
from orchestrator.study.loader import Study, make_missing_dataset_error
from orchestrator.tracking import Tracker

if TYPE_CHECKING:
    from orchestrator.planning.plan import Plan

_MAX_INPUT_WAIT_FRACTION = 0.2
_SAMPLED_RUN_COUNT = 100
_log = logging.getLogger(__name__)

# Called with the study's current manifest, and the multiply-adds of a step by run id.
ProgressCallback = Callable[[Manifest, Mapping[str, int]], None]


def prepare_study(study: Study, store: Store, executor: Executor) -> "Plan":
    """Resolve `study` to run specs for the devices of `executor`. Writes nothing to `store`."""
    # Imported here, so that the executor's subprocesses start before torch is imported.
    from orchestrator.planning.planner import make_plan
    from orchestrator.store.weights import resolve_init_weights

    study = resolve_init_weights(study, store)
    precisions = executor.connect(study, store)
    plan, *other_plans = (make_plan(study, precision, store) for precision in sorted(precisions))
    if plan.lacks_data:
        raise make_missing_dataset_error(study)
    if (
        len({tuple(run.id for run in candidate.sample_runs) for candidate in (plan, *other_plans)})
        > 1
    ):
        nodes = " and ".join(f"{precision} on {node}" for precision, node in precisions.items())
        message = f"'auto' would mean {nodes}, which one table must not mix; name one"
        raise InputError(message, "train.precision", study.source)
    return plan


def execute_plan(
    plan: "Plan",
    store: Store,
    executor: Executor,
    *,
    tracker: Tracker | None = None,
    on_progress: ProgressCallback = lambda manifest, loads: None,
) -> Manifest:
    """Run what `store` lacks of `plan`, and return the study's final manifest.

    `executor` is the one that `plan` was prepared for. `tracker` copies the runs to MLflow.
    Nothing is written until every run has passed its checks.
    """
    from orchestrator.execution.migration import migrate_store
    from orchestrator.planning.config_diff import find_changes_since_last_run, format_changes
    from orchestrator.planning.preflight import Preflight
    from orchestrator.scheduling.scheduler import Scheduler

    preflight = Preflight(plan.resolver)
    scheduler = Scheduler(plan, store, preflight)
    for warning in (*plan.warnings, *preflight.warnings):
        _log.warning(warning)
    for sentence in format_changes(find_changes_since_last_run(plan, store)):
        _log.info(sentence)

    store.create()
    _store_inputs(plan, store)
    if migrate_store(plan, store, preflight):
        scheduler = Scheduler(plan, store, preflight)
    if not all(run.needs_worker for run in plan.runs):
        from orchestrator.runners.in_process import run_in_process  # imports the trainer

        run_in_process(plan, store)
    log = store.make_log_path()
    if scheduler.remaining_job_count:
        executor.validate(plan, store, log)
    manifest_file = store.write_manifest(plan.load_manifest(store), plan.key)
    if tracker:
        tracker.start_sync(store, manifest_file, log)

    def report_progress() -> None:
        try:
            on_progress(read_manifest(manifest_file), preflight.macs_per_step)
        except (OSError, InputError) as error:  # must not stop the training
            _log.warning(f"progress cannot be read: {error}")

    if scheduler.remaining_job_count:
        executor.execute(scheduler, store, log, report_progress)
        warn_of_slow_input(read_manifest(manifest_file), store)
    else:
        scheduler.restore_derived_data()
    if tracker:
        tracker.finish_sync()
    return read_manifest(manifest_file)


def _store_inputs(plan: "Plan", store: Store) -> None:
    """Store copies of the plugins of `plan`, and the digests of the images that it trains on."""
    for snapshot in plan.plugin_snapshots:
        snapshot.write(store)
    for file, images in plan.init_chains.list_new_records(plan.all_sample_runs, store):
        images.write(file)


def warn_of_slow_input(manifest: Manifest, store: Store) -> None:
    """Warn if the study's latest runs on GPUs spent much of their time waiting for batches."""
    records = (
        store.get_run_directory(run.id).provenance.read()
        for run in manifest.runs[-_SAMPLED_RUN_COUNT:]
    )
    attempts = [
        attempt
        for record in filter(None, records)
        for attempt in record.attempts
        if attempt.input_wait_share is not None and any(rank["gpus"] for rank in attempt.placement)
    ]
    wait_seconds = sum((attempt.input_wait_share or 0) * attempt.seconds for attempt in attempts)
    fraction = wait_seconds / sum(attempt.seconds for attempt in attempts) if attempts else 0
    if fraction > _MAX_INPUT_WAIT_FRACTION:
        hint = "raise resources.cpus_per_worker, or put the data on a faster disk"
        _log.warning(f"the GPUs waited for input {fraction:.0%} of the time; {hint}")
