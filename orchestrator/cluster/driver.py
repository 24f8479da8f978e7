"""The Ray driver: it starts or joins a cluster, and runs a scheduler's jobs there."""

import os
import socket
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import ray
from ray.exceptions import RayError

from detectors.base import LOADER_COUNT_VARIABLE
from detectors.base.errors import InputError
from orchestrator.cluster import (
    FAKE_GPUS_VARIABLE,
    WORKER_ENVIRONMENT,
    CheckResult,
    LoggerSettings,
    ThroughputResult,
    capacity,
    diagnostics,
)
from orchestrator.cluster.code_packaging import package_code
from orchestrator.cluster.daemon_threads import CompletionFuture
from orchestrator.cluster.node_probe import NodeProbe, count_real_gpus, deduplicate_by_inputs
from orchestrator.cluster.node_validation import NodeCheckError, NodeClient, NodeValidator
from orchestrator.cluster.ray_internals import start_minimal_head
from orchestrator.cluster.tune import run_trials
from orchestrator.cluster.worker_groups import ClusterContext, WorkerGroupPool
from orchestrator.planning.dry_runs import share_dry_run_process
from orchestrator.store import Store
from orchestrator.study.loader import Study
from orchestrator.study.resources import Hardware, ResourceRequest, Resources

if TYPE_CHECKING:
    from detectors.config.run import RunConfig
    from detectors.config.train import Precision
    from orchestrator.scheduling.scheduler import Scheduler

# Only job descriptions pass through Ray's object store.
_OBJECT_STORE_BYTES = 200 * 2**20
_CONNECT_TIMEOUT_SECONDS = 10

_TEMP_DIRECTORY = Path(tempfile.gettempdir())  # the subprocess's own directory


class Driver:
    """The entry point of the driver subprocess.

    Each step returns the object that has the next steps, so types enforce their order.
    """

    def start_embedded_cluster(
        self, hardware: Hardware, resource_request: ResourceRequest
    ) -> "Cluster":
        """Start a single-node cluster on this machine, with the resources of `hardware`."""
        # Workers can import what this process can, such as plugins beside the study file, but not
        # other modules in the user's working directory.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        os.chdir(_TEMP_DIRECTORY)
        (node,) = hardware.nodes
        start_minimal_head(
            int(max(node.memory, resource_request.workers * resource_request.memory)),
            str(_TEMP_DIRECTORY),
            num_cpus=int(node.cpus),
            num_gpus=int(node.gpus),
            object_store_memory=_OBJECT_STORE_BYTES,
        )
        return Cluster(
            ClusterContext(
                max_groups=resource_request.count_run_slots(hardware.nodes),
                rendezvous_directory=_TEMP_DIRECTORY,
            )
        )

    def join_cluster(self, address: str, study: Study | None) -> "JoinedCluster":
        """Connect to the cluster at `address`, and upload detsweep and the plugins of `study`."""
        _check_address(address)
        # Uploaded as one directory, since a plugin may read files relative to its source file.
        package_code(study, code_directory := _TEMP_DIRECTORY / "shipped")
        os.chdir(_TEMP_DIRECTORY)
        # No other environment variable is passed, since Ray stores them in its job records.
        variables = WORKER_ENVIRONMENT | {
            n: os.environ[n]
            for n in (FAKE_GPUS_VARIABLE, LOADER_COUNT_VARIABLE)
            if os.environ.get(n)
        }
        try:
            ray.init(
                address, runtime_env={"working_dir": str(code_directory), "env_vars": variables}
            )
        except (OSError, RuntimeError, ValueError, RayError) as error:
            reason = str(error).strip().splitlines()[0][:300]
            hint = "`run` works on a node of the cluster, and `submit` from anywhere"
            raise InputError(f"cannot join {address} ({hint}): {reason}", "--address") from None
        return JoinedCluster(ClusterContext())


def _check_address(address: str) -> None:
    """Raise InputError if `address` is malformed or unreachable. Ray would retry for minutes."""
    if "://" in address or "@" in address:
        hint = "for a dashboard's URL, use `detsweep submit`"
        raise InputError(f"should be 'auto' or the head's HOST:PORT; {hint}", "--address")
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(f"should be 'auto' or the head's HOST:PORT, not '{address}'", "--address")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise InputError(f"cannot connect to {address}: {error}", "--address") from None


class Cluster:
    """A cluster that this process is connected to."""

    def __init__(self, context: ClusterContext) -> None:
        self._context = context

    def run_diagnostics(
        self, store: Store | None, benchmark: bool
    ) -> tuple[list[CheckResult], list[ThroughputResult]]:
        """Run the `doctor` checks on every node, and with `benchmark` measure throughput."""
        return diagnostics.run_diagnostics(store, benchmark, self._context.rendezvous_directory)

    def run_scheduler(
        self,
        scheduler: "Scheduler",
        store: Store,
        resource_request: ResourceRequest,
        resources: Resources,
        loggers: LoggerSettings | None = None,
    ) -> None:
        """Run every job of `scheduler`, then release the locks in `store`."""
        if resource_request.gpus and not self._context.node_validator:
            _check_local_gpus()
        completion = CompletionFuture()
        groups = WorkerGroupPool(store, resource_request, resources, self._context, completion)
        with share_dry_run_process():
            completion.start_thread(
                run_trials,
                scheduler,
                groups,
                _TEMP_DIRECTORY,
                completion,
                loggers,
                completes_on_return=True,
            )
            # After an error the locks stay until this process ends: workers may still be writing.
            completion.result()
        with suppress(OSError):
            store.locks.close()


class JoinedCluster(Cluster):
    """An existing cluster that this process has joined."""

    def get_hardware(self) -> Hardware:
        """Return the cluster's nodes at its maximum size."""
        return capacity.get_max_hardware()

    def probe_nodes(self, resource_request: ResourceRequest) -> "ProbedNodes":
        """Query the precisions of the nodes that can hold a worker of `resource_request`."""
        return ProbedNodes(NodeValidator(resource_request))


class ProbedNodes:
    """The nodes of a joined cluster that can hold a worker."""

    def __init__(self, node_validator: NodeValidator) -> None:
        self._node_validator, self._precisions = node_validator, node_validator.probe_precisions()

    def get_precisions(self) -> "dict[Precision, str]":
        """Return each precision that the devices support natively, with a node that has it."""
        return self._precisions

    def validate(self, store: Store, configs: list["RunConfig"]) -> Cluster:
        """Check every node. The returned cluster also checks each node that is added later."""
        self._node_validator.validate_initial_nodes(store, deduplicate_by_inputs(configs))
        return Cluster(ClusterContext(node_validator=self._node_validator))


def _check_local_gpus() -> None:
    """Check the GPUs in a temporary actor, whose exit frees the memory that it allocated."""
    ((node_id, node_info),) = capacity.get_live_nodes().items()
    with closing(NodeClient(node_id)) as client:
        try:
            client.call(
                NodeProbe.get_precisions,
                count_real_gpus(capacity.parse_node_resources(node_info["Resources"]).gpus),
            )
        except NodeCheckError as error:
            raise InputError(str(error)) from None
