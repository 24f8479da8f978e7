"""Checks that run on a node, and fingerprints of its inputs to compare with the driver's."""

import importlib
import os
import socket
from collections.abc import Iterable
from importlib.metadata import version
from typing import TYPE_CHECKING

from detectors.base.errors import InputError
from orchestrator.cluster import FAKE_GPUS_VARIABLE
from orchestrator.cluster.network import find_rendezvous_address, select_ray_interface
from orchestrator.managed_subprocess import reduce_full_collections

if TYPE_CHECKING:
    from detectors.config.run import RunConfig
    from detectors.config.train import Precision

# The libraries that affect results. Ray itself enforces matching Ray and Python versions.
_CORE_LIBRARIES = ("torch", "numpy", "cv2")
_OPTIONAL_LIBRARIES = ("torchvision", "timm")  # slow to import


def deduplicate_by_inputs(configs: Iterable["RunConfig"]) -> list["RunConfig"]:
    """Return one of `configs` for each distinct set of data, weights, plugins and libraries."""
    from detectors.config.components import compute_plugin_digests

    return list(
        {
            (
                c.data.model_dump_json(),
                *_compute_pretrained_fingerprints(c),
                c.init,
                *compute_plugin_digests(c),
                *_list_optional_libraries(c),
            ): c
            for c in configs
        }.values()
    )


def _list_optional_libraries(config: "RunConfig") -> tuple[str, ...]:
    """Return the libraries that `config` uses in addition to `_CORE_LIBRARIES`."""
    backbone = config.model.backbone
    is_built_in = backbone and backbone.type != "timm" and not config.model.torchvision
    return () if is_built_in else _OPTIONAL_LIBRARIES


def _compute_pretrained_fingerprints(config: "RunConfig") -> dict[str, str]:
    from detectors.models.build import compute_pretrained_digests

    return {
        f"the file of {getattr(config.model, component).options.get(option, option)}": digest[:16]
        for (component, option), digest in compute_pretrained_digests(config.model).items()
    }


def compute_fingerprints(configs: Iterable["RunConfig"]) -> dict[str, str]:
    """Return this machine's version or digest of each input of `configs`, keyed by description."""
    from detectors.config.components import compute_plugin_digests
    from detectors.data.dataset import open_dataset
    from detectors.models.detector_plugin import list_extra_libraries
    from detectors.models.transfer import compute_init_digest

    versions = {name: importlib.import_module(name).__version__ for name in _CORE_LIBRARIES}
    versions |= {name: version(name) for name in _OPTIONAL_LIBRARIES}
    fingerprints = {f"the version of {n}": ".".join(r.split(".")[:2]) for n, r in versions.items()}
    for index, config in enumerate(configs):
        dataset = open_dataset(config.data)
        digests = f"{dataset.train.digest[:8]}/{dataset.eval.digest[:8]}"
        # Trailing spaces keep the keys distinct, since configs can read one directory differently.
        fingerprints[f"the dataset {config.data.path}{' ' * index}"] = digests
        fingerprints |= _compute_pretrained_fingerprints(config)
        for library in list_extra_libraries(config.model):
            fingerprints[f"the version of {library}"] = version(library)
        if config.init:
            fingerprints[f"the file {config.init}"] = compute_init_digest(config.init)[:16]
        fingerprints |= {
            f"the source of {n}": digest[:16]
            for n, digest in compute_plugin_digests(config).items()
        }
    return fingerprints


def count_real_gpus(declared_count: float) -> int:
    """Return `declared_count`, or 0 if the cluster's GPUs are fake."""
    return 0 if os.environ.get(FAKE_GPUS_VARIABLE) else int(declared_count)


class NodeProbe:
    """An actor that runs checks on one node. Its methods raise InputError when a check fails."""

    def __init__(self) -> None:
        reduce_full_collections()

    def get_precisions(self, gpu_count: int) -> "set[Precision]":
        """Return the native precisions of the node's GPUs, or of its CPU if `gpu_count` is 0."""
        from orchestrator.runners.health import detect_native_precisions

        return set(detect_native_precisions(gpu_count))

    def check_fingerprints(self, configs: list["RunConfig"], expected: dict[str, str]) -> str:
        """Import the libraries that `configs` use, and compare the node's fingerprints with
        `expected`.

        If `configs` is empty, every library is imported.
        """
        libraries = (
            [name for c in configs for name in _list_optional_libraries(c)]
            if configs
            else _OPTIONAL_LIBRARIES
        )
        for module in ("orchestrator.runners.job_execution", *libraries):
            importlib.import_module(module)
        for description, actual in compute_fingerprints(configs).items():
            if actual != expected[description]:
                problem = (
                    f"{description.strip()} is {actual}, but the driver's is "
                    f"{expected[description]}"
                )
                raise InputError(f"{problem}; the node and the driver must match")
        return f"as the driver's, with torch {version('torch')}"

    def check_convolutions(self, gpu_count: int) -> str:
        """Check a convolution on each of `gpu_count` GPUs, or on the CPU if it is 0."""
        from orchestrator.runners.health import check_convolutions

        return check_convolutions(gpu_count)

    def check_loader(self) -> str:
        """Check that a data loader can pass batches through shared memory."""
        from orchestrator.runners.health import check_loader

        return check_loader()

    def get_rendezvous_address(self) -> str:
        """Return a rendezvous address on this node. Slow imports run now, before any rank waits."""
        importlib.import_module("orchestrator.runners.health")
        select_ray_interface()
        return find_rendezvous_address()

    def measure_collective_throughput(
        self, address: str, rank: int, world_size: int, gpu: int | None
    ) -> float:
        """Join the process group at `address`, and return its all-reduce throughput in bytes per
        second.
        """
        import torch

        from orchestrator.runners.health import measure_collective_throughput

        backend = "gloo" if gpu is None else "nccl"
        torch.distributed.init_process_group(backend, address, world_size=world_size, rank=rank)
        return measure_collective_throughput(
            torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        )

    def measure_training_throughput(self, gpu_count: int, thread_count: int) -> tuple[str, list]:
        """Return the name of the node's first device, and its throughput on each recipe."""
        from detectors.ops.devices import get_device_name
        from orchestrator.runners.health import list_devices
        from orchestrator.runners.throughput_benchmark import measure_training_throughput

        device = list_devices(gpu_count)[0]
        return get_device_name(device), measure_training_throughput(device, thread_count)

    def write_store_probe(self, store_uri: str, token: str) -> None:
        """Write this host's name to the driver's probe file `token`, which must be in the store."""
        from orchestrator.store import Store

        probe_file = Store(store_uri).probes / token
        if not probe_file.exists():
            raise InputError(
                f"{store_uri} is not the driver's store; use a directory that all nodes share, or s3://",
                "--store",
            )
        probe_file.write_bytes(socket.gethostname().encode())
