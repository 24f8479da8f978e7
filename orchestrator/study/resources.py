"""A study's resource request, the available hardware, and how many runs fit concurrently."""

import math
from dataclasses import dataclass, replace
from typing import Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from detectors.base.errors import InputError
from detectors.config.schema import Schema
from detectors.config.train import Precision

# Compilation counts as progress for this long, after which `hang_seconds` applies.
MAX_COMPILE_SECONDS = 900
# Small convolutions gain little from more threads, so other cores are used for other runs.
_MAX_THREADS = 4
_MAX_CPUS_PER_GPU = 16
_GIB = 2**30
# Memory for torch, a small model and the group's controller, and for each thread or loader process.
_BYTES_PER_WORKER = 1.5 * _GIB
_BYTES_PER_CPU = 0.5 * _GIB


class Resources(Schema):
    """The resources of each run. They affect a run's id only through `train.precision: auto`."""

    workers: PositiveInt = 1
    """The number of worker processes that share one run's batch."""
    gpus_per_worker: NonNegativeFloat | None = None
    """GPUs for each worker; a fraction lets runs share a GPU. Default: 1 if there are GPUs."""
    cpus_per_worker: PositiveFloat | None = None
    """CPU cores for each worker. Default: up to 16 with a GPU, and otherwise up to 4."""
    memory_per_worker: PositiveFloat | None = None
    """Main memory reserved for each worker, in GiB. Default: 1.5, plus 0.5 for each CPU core."""
    max_concurrent: PositiveInt | None = None
    """The maximum number of concurrent runs. Default: as many as the cluster has room for."""
    attempts: PositiveInt = 3
    """How many times a run may fail from the same checkpoint. A lost node counts as 0.25."""
    hang_seconds: PositiveFloat = 900
    """The time without a training step after which a run's workers are replaced, in seconds."""

    @property
    def devices_per_worker(self) -> float:
        """The device hours that one worker uses in an hour."""
        return self.gpus_per_worker or 1.0


@dataclass(frozen=True)
class Node:
    """The CPUs, GPUs and memory of one machine."""

    cpus: float
    gpus: float
    memory: float = 0  # bytes; 0 if an autoscaler's config does not specify it


@dataclass(frozen=True)
class Hardware:
    """The nodes that are available for training."""

    nodes: tuple[Node, ...]

    @classmethod
    def detect_local(cls) -> Self:
        """Return the hardware of this machine."""
        import joblib
        import psutil
        import torch

        memory = psutil.virtual_memory().total
        return cls((Node(joblib.cpu_count(), torch.cuda.device_count(), memory),))

    def resolve_gpus_per_worker(self, resources: Resources) -> float:
        """Return `resources.gpus_per_worker`, which defaults to 1 if any node has a GPU."""
        if resources.gpus_per_worker is not None:
            return resources.gpus_per_worker
        return 1 if any(node.gpus for node in self.nodes) else 0

    def resolve_precision(self, resources: Resources) -> Precision:
        """Return the native precision of this machine. Cluster nodes are queried separately."""
        import torch

        from detectors.ops.devices import get_native_precision

        if not self.resolve_gpus_per_worker(resources):
            return get_native_precision(torch.device("cpu"))
        return get_native_precision(torch.device("cuda")) if torch.cuda.is_available() else "fp32"


@dataclass(frozen=True)
class ResourceRequest:
    """The resources that one run reserves while it trains."""

    workers: int
    cpus: float  # for each worker
    gpus: float
    memory: int = 0  # bytes

    @classmethod
    def from_resources(cls, resources: Resources, hardware: Hardware) -> Self:
        """Fill in the defaults of `resources`. Raise InputError if `hardware` cannot meet it."""
        gpus = hardware.resolve_gpus_per_worker(resources)
        _check_capacity("GPU", resources.workers, gpus, sum(node.gpus for node in hardware.nodes))
        if gpus > 1 or (0 < gpus < 1 and resources.workers > 1):
            raise InputError(
                "a worker uses at most one GPU, and only one-worker runs can use a fraction; "
                "set resources.workers to the number of GPUs for a run",
                "resources.gpus_per_worker",
            )
        usable_nodes = [node for node in hardware.nodes if node.cpus and node.gpus >= gpus]
        cpus = resources.cpus_per_worker or _compute_default_cpus(
            resources.workers, gpus, usable_nodes
        )
        _check_capacity("CPU", resources.workers, cpus, sum(node.cpus for node in usable_nodes))
        request = cls(resources.workers, cpus, gpus)
        if not request.count_run_slots(hardware.nodes):
            raise InputError(
                f"a run needs {request.workers} workers with {cpus:g} CPUs each, but the nodes "
                f"have "
                f"room for only {request.count_worker_slots(hardware.nodes)}",
                "resources.cpus_per_worker",
            )
        return request._add_memory(resources.memory_per_worker, usable_nodes)

    def _add_memory(self, gibibytes: float | None, nodes: list[Node]) -> Self:
        """Return the request with memory. The default is reduced until at least one run fits."""
        if gibibytes is None:
            if not all(node.memory for node in nodes):
                return self
            request = replace(self, memory=int(_BYTES_PER_WORKER + _BYTES_PER_CPU * self.cpus))
            while not request.count_run_slots(tuple(nodes)):
                request = replace(request, memory=int(request.memory * 0.8))
            return request
        request = replace(self, memory=int(gibibytes * _GIB))
        if not request.count_run_slots(tuple(nodes)):
            raise InputError(
                f"a run needs {self.workers} x {gibibytes:g} GiB, but the nodes have room for "
                f"{request.count_worker_slots(tuple(nodes))} such workers; the largest has "
                f"{max(node.memory for node in nodes) / _GIB:.1f} GiB",
                "resources.memory_per_worker",
            )
        return request

    def __str__(self) -> str:
        per_worker = f"{self.gpus:g} GPUs, {self.cpus:g} CPUs, {self.memory / _GIB:.1f} GiB"
        return f"{self.workers} x ({per_worker})"

    @property
    def bundle(self) -> dict[str, float]:
        """One worker's resources, as a Ray placement group bundle."""
        amounts = {"CPU": self.cpus, "GPU": self.gpus, "memory": self.memory}
        return {kind: amount for kind, amount in amounts.items() if amount}

    @property
    def threads(self) -> int:
        """A worker's thread count: its whole CPU cores, and at least 1."""
        return max(1, int(self.cpus))

    def count_worker_slots(self, nodes: tuple[Node, ...]) -> int:
        """Return how many workers fit on `nodes` concurrently."""
        return sum(
            min(
                _count_allocations(self.cpus, node.cpus),
                _count_allocations(self.gpus, node.gpus),
                _count_allocations(self.memory if node.memory else 0, node.memory),
            )
            for node in nodes
        )

    def count_run_slots(self, nodes: tuple[Node, ...]) -> int:
        """Return how many runs fit on `nodes` concurrently."""
        return self.count_worker_slots(nodes) // self.workers


def _count_allocations(required: float, available: float) -> int:
    if not required:
        return 2**31
    # A fractional request is allocated from one device, never from the remainders of two.
    return (
        int(available) * math.floor(1 / required + 1e-9)
        if required < 1
        else int(available // required)
    )


def compute_cpus_for_gpus(gpus: float, nodes: list[Node]) -> float:
    """Return the CPU cores proportional to `gpus` that every one of `nodes` can provide."""
    return gpus * min(_MAX_CPUS_PER_GPU, *(node.cpus / node.gpus for node in nodes))


def _compute_default_cpus(workers: int, gpus: float, nodes: list[Node]) -> float:
    """Return a worker's default CPU count.

    Use only the hardware, since the thread count affects a result's last bits.
    """
    if not nodes:
        return 1
    if gpus:
        cpus = compute_cpus_for_gpus(gpus, nodes)
        return float(int(cpus)) or 1 / math.ceil(1 / cpus)
    # Two runs with half the threads each have more throughput than one run with all of them.
    threads = range(min(_MAX_THREADS, int(max(node.cpus for node in nodes))), 0, -1)
    return next(
        (t for t in threads if ResourceRequest(workers, t, 0).count_run_slots(tuple(nodes)) > 1), 1
    )


def _check_capacity(kind: str, workers: int, per_worker: float, available: float) -> None:
    """Raise InputError if `workers` x `per_worker` of the resource `kind` exceeds `available`."""
    if workers * per_worker > available:
        key = "workers" if per_worker <= available else f"{kind.lower()}s_per_worker"
        raise InputError(
            f"a run needs {workers * per_worker:g} {kind}s ({workers} x {per_worker:g}), "
            f"but there are {available:g}: {workers * per_worker - available:g} short",
            f"resources.{key}",
        )
