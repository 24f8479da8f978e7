"""The executor that runs jobs with Ray Tune and Ray Train, through the driver subprocess."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from detectors.config.train import Precision
from orchestrator.cluster import LoggerSettings, start_driver
from orchestrator.managed_subprocess import PendingCall, RemoteObject, reset_cached_log
from orchestrator.store import Store
from orchestrator.study.loader import Study
from orchestrator.study.resources import Hardware, ResourceRequest
from orchestrator.study.settings import annotate_error_source, has_key_overlap

if TYPE_CHECKING:
    from orchestrator.cluster.driver import Cluster, ProbedNodes
    from orchestrator.planning.plan import Plan
    from orchestrator.scheduling.scheduler import Scheduler

_MIN_PROGRESS_INTERVAL_SECONDS = 0.5
_MAX_PROGRESS_TIME_FRACTION = 0.1
_log = logging.getLogger(__name__)


class RayExecutor:
    """Uses the cluster at `address`, or with None starts one on this machine.

    The driver starts immediately, so that it imports Ray while the caller plans. It exits, with
    every process that it started, at the end of the `with` block.
    """

    def __init__(self, address: str | None) -> None:
        self._address, self._driver = address, start_driver(address)
        self._nodes: RemoteObject[ProbedNodes] | None = None
        self._pending_start: PendingCall[RemoteObject[Cluster]] | None = None
        self._cluster: RemoteObject[Cluster] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._driver.__exit__(*exception)

    def connect(self, study: Study, store: Store) -> dict[Precision, str]:
        """Join or prepare the cluster. Return each native precision, with a node that has it."""
        self._resources = study.resources
        study_directory_name = Path(store.get_study_directory(study.spec.name).path).name
        output_directory = store.local_directory.absolute() / "tune" / study_directory_name
        self._loggers = LoggerSettings(study.spec.loggers, study.directory, output_directory)
        if not (address := self._address):
            self._set_hardware(study, Hardware.detect_local())
            if _is_certain_to_train(study, store):
                with suppress(OSError):  # the cache is not writable; `execute` starts Ray then
                    self._start_log = reset_cached_log("ray-start")
                    self._pending_start = self._submit_start(self._start_log)
            return {self._hardware.resolve_precision(study.resources): "this machine"}
        log = reset_cached_log("join")
        joined = self._driver.create(
            lambda driver: driver.join_cluster(address, study), log
        ).result()
        self._set_hardware(study, joined.call(log).get_hardware())
        self._nodes = joined.create(
            lambda remote: remote.probe_nodes(self._resource_request), log
        ).result()
        return self._nodes.call(log).get_precisions()

    def _set_hardware(self, study: Study, hardware: Hardware) -> None:
        with annotate_error_source(study.common_settings, study.source):
            self._hardware, self._resource_request = (
                hardware,
                ResourceRequest.from_resources(study.resources, hardware),
            )

    def validate(self, plan: "Plan", store: Store, log: Path) -> None:
        """Check the store, data and code on every node of a joined cluster."""
        if self._nodes:
            _log.info(f"Checking the nodes; the log is {log}")
            configs = [run.config for run in plan.all_sample_runs]
            pending_call = self._nodes.create(lambda nodes: nodes.validate(store, configs), log)
            self._cluster = pending_call.result()

    def execute(
        self, scheduler: "Scheduler", store: Store, log: Path, on_progress: Callable[[], None]
    ) -> None:
        """Run the jobs of `scheduler` on the cluster, and call `on_progress` periodically."""
        if self._loggers.options_by_name:
            _log.info(f"The loggers write to {self._loggers.output_directory}")
        cluster = self._cluster or self._start_embedded(log)
        pending_call = cluster.submit(
            lambda remote: remote.run_scheduler(
                scheduler, store, self._resource_request, self._resources, self._loggers
            ),
            log,
        )
        interval = _MIN_PROGRESS_INTERVAL_SECONDS
        while not pending_call.wait(interval):
            start_time = time.monotonic()
            on_progress()
            interval = (time.monotonic() - start_time) / _MAX_PROGRESS_TIME_FRACTION
            interval = max(interval, _MIN_PROGRESS_INTERVAL_SECONDS)
        pending_call.result()
        self._driver.close()  # Ray shuts down while the caller finishes
        on_progress()

    def _start_embedded(self, log: Path) -> "RemoteObject[Cluster]":
        _log.info(f"Starting Ray; the log is {log}")
        if not self._pending_start:
            return self._submit_start(log).result()
        cluster = self._pending_start.result()
        with suppress(OSError), log.open("ab") as file:  # the disk may be full
            file.write(self._start_log.read_bytes())
        return cluster

    def _submit_start(self, log: Path) -> "PendingCall[RemoteObject[Cluster]]":
        return self._driver.create(
            lambda driver: driver.start_embedded_cluster(self._hardware, self._resource_request),
            log,
        )


def _is_certain_to_train(study: Study, store: Store) -> bool:
    """Return whether a valid `study` has jobs, as far as is known before it is planned."""
    levels = (level for factor in study.levels.values() for level in factor.values())
    has_result_files = any(has_key_overlap(s.key, "results") for level in levels for s in level)
    return not has_result_files and store.root.is_local and not store.runs.exists()
