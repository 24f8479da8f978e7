"""Training and scoring for one job, with the results written to the store. Only rank 0 writes."""

import hashlib
import logging
import platform
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any

import torch

from detectors.base.storage import Location
from detectors.data.dataset import Dataset
from detectors.engine.loss_history import build_loss_history
from detectors.engine.runner import EngineRunner
from detectors.engine.trainer import Trainer
from detectors.evaluation.scoring import Scores
from detectors.models.detector_plugin import list_extra_libraries
from detectors.models.transfer import WeightsFile
from detectors.ops import distributed
from detectors.ops.devices import get_device_name
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.runners.inputs import check_inputs
from orchestrator.store import Store
from orchestrator.store.integrity import get_file_version
from orchestrator.store.layout import WEIGHTS_FILE_NAME
from orchestrator.store.records import Attempt, MetricHistory
from orchestrator.study.resources import MAX_COMPILE_SECONDS

_MIN_UPDATE_INTERVAL_SECONDS = 1.0
# Training blocks on these writes, so a slow store is updated less often.
_MAX_UPDATE_TIME_FRACTION = 0.02
_MAX_UPDATE_INTERVAL_SECONDS = 30.0
# The metric history is rewritten in full, so a long one is written less often.
_HISTORY_ROWS_PER_SECOND = 500
_COMPILATION_STARTED = "begun"
_log = logging.getLogger(__name__)
_PACKAGES = ("detsweep", "torch", "torchvision", "timm", "numpy", "ray")

# Each rank's host and GPUs, where a cluster has placed them.
placement: list[dict[str, Any]] = []


class StoreRunner(EngineRunner):
    """Trains `run`, and writes its state, metric history, weights and interim scores to `store`."""

    def __init__(
        self,
        run: TrainingSpec,
        dataset: Dataset,
        device: torch.device,
        store: Store,
        report_progress: Callable,
        commit_inputs: Callable[[], None],
    ) -> None:
        super().__init__(run.config, dataset, device, report_progress, commit_inputs)
        self._run, self._store = run, store
        self._run_directory = store.get_run_directory(run.id)
        self._attempts: list[Attempt] = []
        self._next_update_time = self._next_history_time = 0.0

    def _start_attempt(self, trainer: Trainer) -> None:
        check_inputs(self._run, self.dataset)  # again, now that the weights have been read
        trainer.compile_context = self._track_compilation
        if distributed.get_rank() == 0 and (provenance := self._run_directory.provenance.read()):
            attempt = Attempt(
                started=time.time(),
                from_step=trainer.step,
                workers=distributed.get_world_size(),
                threads=torch.get_num_threads(),
                device=get_device_name(self.device),
                host=socket.gethostname(),
                placement=placement,
                versions=_get_library_versions(*list_extra_libraries(self.config.model)),
            )
            self._attempts = [*provenance.attempts, attempt]
            if self.config.train.compile is None and provenance.attempts:
                trainer.compile_status = _get_initial_compile_status(
                    provenance.attempts[-1].compiling
                )

    @contextmanager
    def _track_compilation(self) -> Iterator[None]:
        """Send heartbeats during compilation, and record its start in case the worker dies."""
        if self._attempts:
            self._attempts[-1].compiling = _COMPILATION_STARTED
            self._run_directory.provenance.update(attempts=self._attempts)
        has_ended, deadline = threading.Event(), time.monotonic() + MAX_COMPILE_SECONDS

        def send_heartbeats() -> None:
            while not has_ended.wait(_MIN_UPDATE_INTERVAL_SECONDS) and time.monotonic() < deadline:
                self.on_progress()

        threading.Thread(target=send_heartbeats, daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()
            self._next_update_time = self._next_history_time = 0.0

    def record_progress(self, trainer: Trainer, *, last: bool) -> None:
        """Write the run's state, metric history and attempt.

        All calls but the final one are throttled.
        """
        if not (trainer.steps_trained or last):
            self._start_attempt(trainer)
        start_time = time.monotonic()
        if not self._attempts or (start_time < self._next_update_time and not last):
            return
        self._run_directory.write_state("running", trainer.step)
        if last or start_time >= self._next_history_time:
            curve = build_loss_history(trainer, has_ended=trainer.step == self._run.chain.steps)
            self._run_directory.metric_history.write(
                MetricHistory(curve=curve, scores=self._read_interim_scores())
            )
            self._next_history_time = start_time + len(curve["step"]) / _HISTORY_ROWS_PER_SECOND
            attempt = self._attempts[-1]
            attempt.steps_trained = trainer.steps_trained
            attempt.compiling = trainer.compile_status or attempt.compiling
            attempt.seconds_starting = trainer.first_step_seconds
            attempt.seconds = time.time() - attempt.started
            if trainer.steps_trained and trainer.training_seconds:
                image_count = trainer.steps_trained * trainer.config.train.batch
                attempt.images_per_second = image_count / trainer.training_seconds
                attempt.input_wait_share = trainer.input_wait_seconds / trainer.training_seconds
            self._run_directory.provenance.update(attempts=self._attempts)
        interval = (time.monotonic() - start_time) / _MAX_UPDATE_TIME_FRACTION
        interval = min(max(interval, _MIN_UPDATE_INTERVAL_SECONDS), _MAX_UPDATE_INTERVAL_SECONDS)
        self._next_update_time = start_time + interval

    def save_weights(self, weights: WeightsFile, trainer: Trainer, step: int) -> None:
        """Store `weights` and their checksums.

        If they differ from the weights they replace, as after retraining on another device, the
        stored results are superseded.
        """
        provenance = self._run_directory.provenance.read()
        stored_checksum = provenance.weights_checksum if provenance else None
        is_unchanged = (
            not trainer.steps_trained
            if stored_checksum is None
            else stored_checksum == weights.checksum
        )
        if not is_unchanged and self._run_directory.read_results():
            self._run_directory.supersede_results()
        if stored_checksum == weights.checksum:
            weights = self._apply_stored_config(weights)
        with tempfile.TemporaryDirectory() as temp_directory:
            weights.write(temp_file := Location.from_uri(temp_directory) / WEIGHTS_FILE_NAME)
            content = temp_file.read_bytes()
        self._run_directory.provenance.update(
            weights_checksum=weights.checksum,
            weights_sha256=hashlib.sha256(content).hexdigest(),
            weights_version=None,
            best_step=trainer.best_tracker and step,
        )
        self._run_directory.weights.write_bytes(content)
        self._run_directory.provenance.update(
            weights_version=get_file_version(self._run_directory.weights)
        )

    def _apply_stored_config(self, weights: WeightsFile) -> WeightsFile:
        """Return `weights` with the run's original settings in the metadata.

        `init` identifies weights by their bytes, so a restored file must equal the lost one even
        if the restoring study has other `eval` or logging settings.
        """
        config, stored = weights.metadata["config"], self._run_directory.config.read_json() or {}
        original = {key: stored[key] for key in ("train", "eval") if key in stored}
        if list(stored.get("model", {}).get("neck", ())) != list(config["model"]["neck"]):
            original.pop("train", None)  # `freeze` and `lr_scale` refer to neck slots by name
        return replace(weights, metadata=weights.metadata | {"config": config | original})

    def save_scores(self, step: int, scores: Scores) -> None:
        """Store the scores of a step before the run's end."""
        run = self._run
        self._store.get_score_file(run.chain, run.evaluation, step).write_json(scores.metrics)
        self._run_directory.metric_history.update(scores=self._read_interim_scores())

    def _read_interim_scores(self) -> dict[str, dict[int, Any]]:
        """Return the interim scores, including those of the runs that this one branched from."""
        run = self._run
        return {run.evaluation: self._store.read_interim_scores(run.chain, run.evaluation)}


def _get_initial_compile_status(previous_status: str | None) -> str | None:
    """Return the status that disables compilation if the last attempt died in it, or None."""
    if previous_status != _COMPILATION_STARTED:
        return None
    _log.warning("a run's previous attempt ended during compilation, so this one is not compiled")
    return "not tried again"


@cache
def _get_library_versions(*extras: str) -> dict[str, str]:
    libraries = {name: version(name) for name in (*_PACKAGES, *extras)}
    return {"python": platform.python_version()} | libraries
