"""The built-in runner, which trains a detector from its latest checkpoint."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from detectors.config.components import activate_config_plugins
from detectors.engine.checkpoints import CheckpointStore
from detectors.engine.trainer import DivergenceError
from detectors.models.mac_count import MACS_VERSION
from detectors.models.transfer import CorruptWeightsError
from detectors.ops import distributed
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.runners.input_recorder import record_inputs
from orchestrator.runners.inputs import check_files_read, open_run_dataset
from orchestrator.runners.latency import measure_and_store_latency
from orchestrator.runners.runner import JobContext, RunOutput
from orchestrator.runners.store_runner import StoreRunner
from orchestrator.scheduling.jobs import JobOutcome
from orchestrator.store import Store
from orchestrator.store.weights import load_model_artifact

_log = logging.getLogger(__name__)


def run_training(run: TrainingSpec, context: JobContext) -> RunOutput | None:
    """Train `run` to the job's target step, reusing any weights or result that the store has."""
    job, directory = context.job, context.store.get_run_directory(run.id)
    is_final_step, detector = job.target_step == run.steps, None
    with _open_store_runner(run, context) as (runner, store):
        if is_final_step and distributed.broadcast_from_rank_zero(
            distributed.get_rank() == 0 and directory.has_intact_weights()
        ):
            with suppress(CorruptWeightsError):
                detector = load_model_artifact(directory.weights, store, context.device).detector
        if detector is None:
            if is_final_step and distributed.get_rank() == 0 and directory.weights.exists():
                _log.warning(f"replacing the damaged weights of run {run.id}")
            checkpoints = CheckpointStore(store.checkpoints, run.chain)
            detector = runner.train_detector(checkpoints, job.target_step, job.branches)
        if not is_final_step:
            runner.score_detector(detector, job.target_step)
            return None
        if distributed.broadcast_from_rank_zero(
            store.get_evaluation_directory(run.ref).result.exists()
        ):
            return None
        detections = runner.detect_eval_split(detector)
        if run.setup.files:
            check_files_read(run)
    if distributed.get_rank() > 0:
        return None
    assert job.model_stats
    return RunOutput(
        runner.dataset.eval,
        detections,
        parameters=job.model_stats.parameters,
        macs=job.model_stats.macs,
        macs_version=MACS_VERSION,
        train_images=run.training_data.image_count,
    )


def measure_run_latency(run: TrainingSpec, context: JobContext) -> JobOutcome:
    """Measure and store the latency of the finished `run`, with its plugins active."""
    with _open_store_runner(run, context) as (runner, store):
        return measure_and_store_latency(
            run, context.job, runner.dataset.eval, store, context.device
        )


@contextmanager
def _open_store_runner(
    run: TrainingSpec, context: JobContext
) -> Iterator[tuple[StoreRunner, Store]]:
    """Activate the plugins of `run`. The store rejects writes once they read an unplanned file."""
    store = context.store
    if run.setup.files:
        store = store.with_write_guard(partial(check_files_read, run))
    with record_inputs(run, store) as commit_inputs, activate_config_plugins(run.config):
        dataset, device = open_run_dataset(run), context.device
        try:
            yield (
                StoreRunner(run, dataset, device, store, context.report_progress, commit_inputs),
                store,
            )
        except DivergenceError:
            commit_inputs()  # a divergence is reused like any other result
            raise
