"""A pool of Ray Train worker groups, which are started once and reused between runs.

They belong to the driver and not to a trial, so a trial that ends or is pruned kills no process. A
group begins as a placement group, which is granted atomically. While it is pending it needs no
process, and signals demand to the autoscaler. It ends with the driver.
"""

import logging
import threading
import time
import uuid
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from orchestrator.cluster.actors import start_actor
from orchestrator.cluster.capacity import get_live_nodes, get_node_name
from orchestrator.cluster.daemon_threads import CompletionFuture, run_in_thread
from orchestrator.cluster.dispatcher import DISPATCHER_ACTOR_NAME, Dispatcher
from orchestrator.cluster.network import RENDEZVOUS_TIMEOUT_SECONDS, find_network_error
from orchestrator.cluster.node_validation import NodeValidator
from orchestrator.cluster.train_group import GroupTrainer
from orchestrator.managed_subprocess import WORKER_DIED_MESSAGE
from orchestrator.store import Store
from orchestrator.study.resources import ResourceRequest, Resources

_MAX_PENDING_GROUPS = 256
_MAX_FAILED_STARTS = 3
_SEVERE_FAILURE_WEIGHT = (
    2  # failed starts counted for a network error, or for a start that failed slowly
)
_RESTART_DELAY_SECONDS = 5
_WAIT_NOTICE_DELAY_SECONDS = 30
_POLL_INTERVAL_SECONDS = 5
_NETWORK_CHECK_INTERVAL_SECONDS = 30
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Group:
    failed_starts_before: int
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_granted: bool = False


@dataclass(frozen=True)
class ClusterContext:
    """The settings that differ between an embedded cluster and a joined one."""

    max_groups: int | None = None
    rendezvous_directory: Path | None = None
    node_validator: NodeValidator | None = None


class WorkerGroupPool:
    """Starts the dispatcher, and starts and stops the worker groups that run its jobs."""

    def __init__(
        self,
        store: Store,
        resource_request: ResourceRequest,
        resources: Resources,
        context: ClusterContext,
        completion: CompletionFuture,
    ) -> None:
        self.store = store
        self._resource_request, self._context, self._completion = (
            resource_request,
            context,
            completion,
        )
        self._limits = [limit for limit in (resources.max_concurrent, context.max_groups) if limit]
        self._config = {
            "store": store.uri,
            "lease": store.locks.open_lease(),
            "threads": resource_request.threads,
            "gpus_with_open_cpus": 0 if resources.cpus_per_worker else resource_request.gpus,
            "hang_seconds": resources.hang_seconds,
        }
        driver_node_selector = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        options = {"name": DISPATCHER_ACTOR_NAME, "num_cpus": 0, "max_concurrency": 100_000}
        self.dispatcher = start_actor(
            Dispatcher,
            options | {"label_selector": driver_node_selector},
            resources.attempts,
            resources.hang_seconds,
        )
        self._groups: list[_Group] = []
        self._failed_start_count = 0
        self._lock = threading.Lock()
        self._wait_notice_time = time.monotonic() + _WAIT_NOTICE_DELAY_SECONDS
        completion.start_thread(self._forward_messages)

    @property
    def capacity(self) -> int:
        """The number of groups whose resources have been granted."""
        return sum(group.is_granted for group in self._groups)

    def resize_pool(self, job_count: int) -> None:
        """Request or stop groups so that there is one for each of `job_count` jobs, within the
        limits.
        """
        with self._lock:
            target_count = min(job_count, self.capacity + _MAX_PENDING_GROUPS, *self._limits)
            for _ in range(target_count - len(self._groups)):
                self._groups.append(_Group(self._failed_start_count))
                self._completion.start_thread(self._run_group, self._groups[-1])
            if len(self._groups) > target_count:
                granted = [group for group in self._groups if group.is_granted]
                pending = [group for group in self._groups if not group.is_granted]
                surplus = len(granted) - target_count
                stopped_names = (
                    self.dispatcher.call(Dispatcher.stop_idle_groups, surplus)
                    if surplus > 0
                    else []
                )
                retained = [group for group in granted if group.name not in stopped_names]
                self._groups = retained + pending[: max(0, -surplus)]
        if self.capacity or not target_count:
            self._wait_notice_time = time.monotonic() + _WAIT_NOTICE_DELAY_SECONDS
        elif time.monotonic() > self._wait_notice_time:
            _log.info(f"Waiting for the cluster to grant {self._resource_request}")
            self._wait_notice_time = float("inf")

    def _forward_messages(self) -> None:
        """Log the workers' warnings, and raise the first exception that one posts."""
        while isinstance(message := self.dispatcher.call(Dispatcher.receive_message), str):
            _log.warning(message)
        raise message

    def _run_group(self, group: _Group) -> None:
        """Reserve resources for `group`, validate its nodes, and run its workers to completion."""
        node_validator = self._context.node_validator
        label_selector = node_validator.build_label_selector() if node_validator else {}
        worker_count = self._resource_request.workers
        placement = placement_group(
            [self._resource_request.bundle] * worker_count,
            bundle_label_selector=[label_selector] * worker_count if label_selector else None,
        )
        try:
            while not placement.wait(1):
                if group not in self._groups:
                    return
            node_by_bundle = ray.util.placement_group_table(placement)["bundles_to_node_id"]
            node_ids = [node_by_bundle[index] for index in range(worker_count)]
            if node_validator and (problem := node_validator.validate_nodes(node_ids)):
                self._record_failed_start(group, problem, has_other_ready_groups=self.capacity > 0)
            elif problem := find_network_error(node_ids):
                self._record_failed_start(
                    group, problem, _SEVERE_FAILURE_WEIGHT, has_other_ready_groups=self.capacity > 0
                )
            elif get_live_nodes().keys() >= set(node_ids) and self._mark_granted(group):
                self._supervise_workers(group, placement, node_ids)
        finally:
            remove_placement_group(placement)
            with self._lock:
                self._groups = [other for other in self._groups if other is not group]

    def _mark_granted(self, group: _Group) -> bool:
        with self._lock:
            group.is_granted = group in self._groups
        return group.is_granted

    def _supervise_workers(
        self, group: _Group, placement: PlacementGroup, node_ids: list[str]
    ) -> None:
        rendezvous_directory, config = (
            self._context.rendezvous_directory,
            self._config | {"group": group.name},
        )
        rendezvous_file = (
            rendezvous_directory / f"meeting-{group.name}" if rendezvous_directory else None
        )
        trainer = GroupTrainer(
            config, self._resource_request, placement, node_ids[0], rendezvous_file
        )
        stop_future = self.dispatcher.submit(Dispatcher.monitor_group, group.name).future()
        fit_future = run_in_thread(trainer.fit)
        start_time, network_error = time.monotonic(), None
        next_check_time = start_time
        while not wait([fit_future, stop_future], _POLL_INTERVAL_SECONDS, FIRST_COMPLETED).done:
            # After a node is lost, Train may wait forever for an actor that was to start there.
            if ray.util.placement_group_table(placement)["state"] == "RESCHEDULING":
                break
            # A collective over a broken network blocks without an error.
            is_stalled = (
                self.dispatcher.call(Dispatcher.get_seconds_since_heartbeat, group.name)
                > _NETWORK_CHECK_INTERVAL_SECONDS
            )
            if is_stalled and time.monotonic() > next_check_time:
                if network_error := find_network_error(node_ids):
                    break
                next_check_time = time.monotonic() + _NETWORK_CHECK_INTERVAL_SECONDS
        error = fit_future.exception() if fit_future.done() else None
        if error:
            logging.getLogger("ray").error("a worker group failed", exc_info=error)
        remove_placement_group(placement)  # which kills the workers
        while not fit_future.done():
            if trainer.controller:
                ray.kill(trainer.controller)
            wait([fit_future], timeout=0.5)

        node_lost = not get_live_nodes().keys() >= set(node_ids)
        reason = (
            "a node was lost" if node_lost else network_error or _describe_worker_failure(error)
        )
        removal = self.dispatcher.call(
            Dispatcher.remove_group, group.name, reason, node_lost or bool(network_error)
        )
        if removal.failed_to_start:
            group.is_granted = False
            hosts = ", ".join(map(get_node_name, dict.fromkeys(node_ids)))
            weight = (
                _SEVERE_FAILURE_WEIGHT
                if time.monotonic() - start_time > RENDEZVOUS_TIMEOUT_SECONDS
                else 1
            )
            self._record_failed_start(
                group,
                f"on {hosts}, {reason}",
                weight,
                has_other_ready_groups=removal.has_other_ready_groups,
            )
        else:
            self._failed_start_count = _SEVERE_FAILURE_WEIGHT if network_error else 0

    def _record_failed_start(
        self, group: _Group, reason: str, weight: int = 1, *, has_other_ready_groups: bool
    ) -> None:
        # Groups that were started together, and fail together, count once.
        self._failed_start_count = max(
            self._failed_start_count, group.failed_starts_before + weight
        )
        if self._failed_start_count >= _MAX_FAILED_STARTS and not has_other_ready_groups:
            raise RuntimeError(f"worker groups repeatedly failed to start: {reason}")
        _warn_once(f"a group of workers did not start: {reason}")
        time.sleep(_RESTART_DELAY_SECONDS)


@cache
def _warn_once(problem: str) -> None:
    _log.warning(problem)


def _describe_worker_failure(error: BaseException | None) -> str:
    text = str(error or "").strip()
    if "low on memory" in text:
        return "a worker ran out of memory; see resources.memory_per_worker"
    if "died" in text or "health check" in text:
        return WORKER_DIED_MESSAGE
    return f"a worker was lost: {text.splitlines()[-1][:300]}" if text else "a worker stopped"
