"""One `fit()` of Ray Train, on resources that are already reserved.

Each group's controller imports this module. Unlike Ray's TorchTrainer, it imports torch only in the
workers, which saves the time and memory of one import per group.
"""

import importlib
import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.util.placement_group import PlacementGroup

from orchestrator.cluster import FAKE_GPUS_VARIABLE, worker
from orchestrator.cluster.daemon_threads import run_in_thread
from orchestrator.cluster.network import (
    COLLECTIVE_HINT,
    RENDEZVOUS_TIMEOUT_SECONDS,
    find_rendezvous_address,
    select_ray_interface,
)
from orchestrator.cluster.ray_internals import ReservedTrainer
from orchestrator.managed_subprocess import reduce_full_collections
from orchestrator.study.resources import MAX_COMPILE_SECONDS, ResourceRequest


class GroupTrainer(ReservedTrainer):
    """Runs one worker group. `fit` returns when its workers do; killing `controller` stops them."""

    def __init__(
        self,
        config: dict,
        resource_request: ResourceRequest,
        placement: PlacementGroup,
        node_id: str,
        rendezvous_file: Path | None,
    ) -> None:
        """`node_id` hosts the controller. `rendezvous_file` is used only on a single machine."""
        on_gpus = resource_request.gpus > 0 and not os.environ.get(FAKE_GPUS_VARIABLE)
        scaling = ScalingConfig(
            num_workers=resource_request.workers,
            use_gpu=resource_request.gpus > 0,
            resources_per_worker={"CPU": resource_request.cpus, "GPU": resource_request.gpus},
        )
        # The dispatcher detects hangs, so the timeout of a collective must be longer than its own.
        collective_timeout_seconds = int(2 * config["hang_seconds"] + MAX_COMPILE_SECONDS)
        # Nothing is read from Train's storage, so it need not be on a shared file system.
        run_config: Any = RunConfig(  # Ray's annotation names the class of its older API
            name=config["group"],
            storage_path="train",
            storage_filesystem=PyFileSystem(FSSpecHandler(MemoryFileSystem())),
            failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
        )
        super().__init__(
            worker.run_worker,
            train_loop_config=config | {"placement": placement, "on_gpus": on_gpus},
            backend_config=_RendezvousConfig(on_gpus, rendezvous_file, collective_timeout_seconds),
            scaling_config=scaling,
            run_config=run_config,
        )
        self.controller_node = node_id


@dataclass
class _RendezvousConfig(BackendConfig):
    on_gpus: bool
    file: Path | None
    collective_timeout_seconds: int

    @property
    def backend_name(self) -> str:
        return "nccl" if self.on_gpus else "gloo"

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(Backend):
    share_cuda_visible_devices = True  # or NCCL could not copy directly between a node's GPUs

    def on_start(self, worker_group: Any, config: Any) -> None:
        """Run a collective, so that a broken network fails the start before any job is assigned."""
        if len(worker_group) == 1:
            return
        worker_group.execute(_prepare_worker)
        try:
            run_in_thread(self._join_process_group, worker_group, config).result(
                RENDEZVOUS_TIMEOUT_SECONDS
            )
        except TimeoutError:
            problem = (
                f"{config.backend_name} completed no collective within "
                f"{RENDEZVOUS_TIMEOUT_SECONDS} s"
            )
            raise RuntimeError(f"{problem}; {COLLECTIVE_HINT}") from None

    def _join_process_group(self, worker_group: Any, config: _RendezvousConfig) -> None:
        # Prefer a file, since torch's TCP rendezvous listens on every interface, whatever its host.
        file = config.file
        address = file.as_uri() if file else worker_group.execute_single(0, find_rendezvous_address)
        worker_group.execute(_run_first_collective, address, config)


def _prepare_worker() -> None:
    """Run the slow imports now, so that they do not count towards the rendezvous timeout."""
    reduce_full_collections()
    importlib.import_module("orchestrator.runners.health")
    select_ray_interface()


def _run_first_collective(address: str, config: _RendezvousConfig) -> None:
    import torch.distributed as dist

    from orchestrator.runners.health import check_collective

    context, device = ray.train.get_context(), worker.select_device(config.on_gpus)
    rank, world_size = context.get_world_rank(), context.get_world_size()
    timeout = timedelta(seconds=config.collective_timeout_seconds)
    dist.init_process_group(config.backend_name, address, timeout, world_size, rank)
    check_collective(device)
