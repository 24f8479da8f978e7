"""Measuring a finished run's batch-1 latency."""

import torch

from detectors.data.samples import load_image
from detectors.data.split import Split
from detectors.inference.latency import is_device_busy, measure_latency
from detectors.ops import distributed
from detectors.ops.devices import get_device_name
from orchestrator.planning.pending_runs import compute_network_digest
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.scheduling.jobs import Job, JobOutcome
from orchestrator.store import Store
from orchestrator.store.integrity import RESTORE_HINT
from orchestrator.store.layout import EvaluationDirectory
from orchestrator.store.records import Latency, format_timing_device
from orchestrator.store.weights import load_model_artifact

_MAX_IDLE_CHECKS = 30


def measure_and_store_latency(
    run: TrainingSpec, job: Job, split: Split, store: Store, device: torch.device
) -> JobOutcome:
    """Store the latency of `run`, reusing a stored measurement of the same network if possible.

    A new measurement is accepted only if `device` was idle both before and after it.
    """
    if distributed.get_rank() > 0:
        return JobOutcome("done")
    thread_count = torch.get_num_threads()
    directory, config = store.get_evaluation_directory(run.ref), run.config
    local_device = format_timing_device(get_device_name(device), thread_count)
    if job.timed_on not in (None, local_device):
        reason = f"its search is timed on {job.timed_on}, and this worker has {local_device}"
        return JobOutcome("failed", reason, retry=True, timed_on=local_device)
    stored_latencies = (
        store.get_evaluation_directory(ref).read_latency(local_device)
        for ref in (run.ref, *job.same_network)
    )
    # A search reuses any stored latency, even one without a spread.
    if record := next(
        (t for t in stored_latencies if t and (t.spread_ms or not job.same_network)), None
    ):
        _store_latency(record, directory)
        return JobOutcome("done", timed_on=local_device)
    if not store.get_run_directory(run.id).has_intact_weights():
        return JobOutcome("failed", f"its weights are missing or damaged; {RESTORE_HINT}")
    detector = load_model_artifact(store.get_run_directory(run.id).weights, store, device).detector
    for _ in range(_MAX_IDLE_CHECKS):
        if is_device_busy(device):
            continue
        image = load_image(split, 0)
        latency = measure_latency(detector, image, config.eval, device, config.train.precision)
        if not is_device_busy(device):
            precision, network = config.train.precision, compute_network_digest(run)
            _store_latency(
                Latency(**latency, precision=precision, threads=thread_count, network=network),
                directory,
            )
            return JobOutcome("done", timed_on=local_device)
    return JobOutcome("failed", "another process kept the device busy, or its load is unknown")


def _store_latency(record: Latency, directory: EvaluationDirectory) -> None:
    """Write `record`. Tables show a run's first measurement, unless only `record` has a spread."""
    primary = directory.get_latency_file().read()
    if primary is None or (record.spread_ms and not primary.spread_ms):
        if primary and primary.timed_on != record.timed_on:
            directory.get_latency_file(primary.timed_on).write(primary)
        directory.get_latency_file().write(record)
    elif primary.timed_on != record.timed_on:
        directory.get_latency_file(record.timed_on).write(record)
