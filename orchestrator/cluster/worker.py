"""The loop of a Ray Train worker, which is started once and runs one job after another.

A plugin may change any state in its process, so no other job runs there afterwards. A single CPU
worker runs such a job in a fork, which is fast. Any other worker runs it and then exits.

torch is imported only where it is used: Ray Train's controller imports this module too, and a
worker whose jobs all run in forks does not need it either.
"""

import importlib
import logging
import os
import pickle
import socket
import time
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any

import ray
import ray.train

from detectors.base import LOADER_COUNT_VARIABLE
from detectors.base.storage import StorageWriteError
from orchestrator.cluster.actors import Actor
from orchestrator.cluster.capacity import get_live_nodes, parse_node_resources
from orchestrator.cluster.dispatcher import Dispatcher, get_dispatcher
from orchestrator.managed_subprocess import SubprocessError, reduce_full_collections
from orchestrator.runners.fork_server import ForkServer, start_fork_server
from orchestrator.runners.outcomes import build_failure_outcome, throttle_heartbeat
from orchestrator.scheduling.jobs import JobOutcome
from orchestrator.store import Store
from orchestrator.study.resources import compute_cpus_for_gpus

if TYPE_CHECKING:
    import torch


class _DispatcherLogHandler(logging.Handler):
    """Forwards log records to the driver, which shows them to the user."""

    def emit(self, record: logging.LogRecord) -> None:
        get_dispatcher().submit(Dispatcher.post_message, record.getMessage())


def select_device(on_gpus: bool) -> "torch.device":
    """Return this worker's device. A GPU also becomes this thread's default device."""
    import torch

    if not on_gpus:
        return torch.device("cpu")
    from ray.train.torch import get_device

    torch.cuda.set_device(device := get_device())
    return device


def _count_loaders_for_node(gpus: float) -> int:
    """Return the loader count for `gpus` GPUs on this node.

    The reservation fits the node with the fewest cores per GPU, but this node may have more.
    """
    node_resources = parse_node_resources(
        get_live_nodes()[ray.get_runtime_context().get_node_id()]["Resources"]
    )
    return max(1, int(compute_cpus_for_gpus(gpus, [node_resources])) - 1)


def run_worker(config: dict[str, Any]) -> None:
    """Run jobs from the dispatcher until the group is stopped.

    This is Ray Train's training loop.
    """
    reduce_full_collections()
    dispatcher = get_dispatcher()
    for package in ("detectors", "orchestrator"):
        logging.getLogger(package).addHandler(_DispatcherLogHandler(logging.WARNING))
    try:
        with ExitStack() as exit_stack:
            _Worker(config, dispatcher, exit_stack).run_jobs()
    except StorageWriteError as error:
        dispatcher.call(Dispatcher.post_message, error)
        time.sleep(config["hang_seconds"])  # the driver stops the group well before this returns


class _Worker:
    def __init__(
        self, config: dict[str, Any], dispatcher: Actor[Dispatcher], exit_stack: ExitStack
    ) -> None:
        self._config, self._dispatcher, self._exit_stack = config, dispatcher, exit_stack
        self._group_name: str = config["group"]
        self._store = Store(config["store"]).with_lease(config["lease"])
        context = ray.train.get_context()
        self._rank, self._world_size = context.get_world_rank(), context.get_world_size()
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        self._placement = {"host": socket.gethostname(), "gpus": gpus}
        self._device: torch.device | None = None
        self._send_heartbeat = throttle_heartbeat(
            lambda: self._rank or dispatcher.submit(Dispatcher.record_heartbeat, self._group_name)
        )

    def run_jobs(self) -> None:
        is_single_cpu_worker = self._world_size == 1 and not self._config["on_gpus"]
        if not is_single_cpu_worker:
            self._initialize_device()  # now, so that an error fails the group's start and not a job
        while serialized_job := self._dispatcher.call(
            Dispatcher.receive_job, self._group_name, self._rank, self._world_size
        ):
            try:
                is_forked = serialized_job.needs_isolation and is_single_cpu_worker
                outcome = (self._run_job_in_fork if is_forked else self._run_job)(
                    serialized_job.pickled
                )
            except SubprocessError as error:
                self._dispatcher.call(
                    Dispatcher.report_failure,
                    self._group_name,
                    JobOutcome("failed", str(error), retry=True),
                )
                return
            except (Exception, SystemExit) as error:
                outcome = build_failure_outcome(error)
                # Other ranks may be stuck waiting for this one, and a GPU may be in a bad state.
                if not is_single_cpu_worker:
                    self._dispatcher.call(Dispatcher.report_failure, self._group_name, outcome)
                    return
            must_exit = serialized_job.needs_isolation and not is_single_cpu_worker
            if self._rank == 0:
                self._dispatcher.call(
                    Dispatcher.report_outcome, self._group_name, outcome, must_exit
                )
            if must_exit:
                return

    def _run_job(self, pickled_job: bytes) -> JobOutcome:
        from detectors.engine.compilation import release_gpu_memory
        from detectors.ops import distributed
        from orchestrator.runners import store_runner
        from orchestrator.runners.job_execution import execute_job, find_resume_step

        device, job = self._initialize_device(), pickle.loads(pickled_job)
        # Also a liveness check: a rank that died while idle is not counted against this job.
        store_runner.placement[:] = distributed.all_gather(self._placement)
        if self._rank == 0:
            self._dispatcher.call(
                Dispatcher.report_job_start, self._group_name, find_resume_step(job, self._store)
            )
        outcome = execute_job(job, self._store, device, self._send_heartbeat)
        if device.type == "cuda":  # the next run may need the memory, or one that shares the GPU
            release_gpu_memory()
        return outcome

    def _initialize_device(self) -> "torch.device":
        """Set this process up for training on the first call, and return its device."""
        if self._device is None:
            import torch

            importlib.import_module("orchestrator.runners.job_execution")
            torch.set_num_threads(self._config["threads"])
            torch.backends.cudnn.benchmark = True
            if self._config["on_gpus"] and (gpus := self._config["gpus_with_open_cpus"]):
                os.environ.setdefault(LOADER_COUNT_VARIABLE, str(_count_loaders_for_node(gpus)))
            self._device = select_device(self._config["on_gpus"])
        return self._device

    def _run_job_in_fork(self, pickled_job: bytes) -> JobOutcome:
        runner, config = self._fork_server.call(), self._config
        self._dispatcher.call(
            Dispatcher.report_job_start,
            self._group_name,
            runner.get_starting_step(pickled_job, self._store),
        )
        return runner.run_job(
            pickled_job, self._store, config["lease"], config["threads"], [self._placement]
        )

    @cached_property
    def _fork_server(self) -> ForkServer:
        fork_server = start_fork_server(stderr=None)
        fork_server.on_progress = self._send_heartbeat
        return self._exit_stack.enter_context(fork_server)
