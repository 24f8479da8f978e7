"""Validating every node that may train, both at the start and when one joins later."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Concatenate

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group

from detectors.base.errors import InputError
from orchestrator.cluster.capacity import (
    get_live_nodes,
    get_node_name,
    parse_node_resources,
    start_actor_on_node,
)
from orchestrator.cluster.daemon_threads import run_in_thread
from orchestrator.cluster.node_probe import NodeProbe, compute_fingerprints, count_real_gpus
from orchestrator.store import Store
from orchestrator.study.resources import ResourceRequest

if TYPE_CHECKING:
    from detectors.config.run import RunConfig
    from detectors.config.train import Precision

# A node's first read of a large dataset opens every image.
_CALL_TIMEOUT_SECONDS = 3600
_log = logging.getLogger(__name__)


class NodeCheckError(Exception):
    """A node failed a check, or did not respond."""


class NodeClient:
    """A client of a `NodeProbe` actor on one node. Any failure there raises NodeCheckError."""

    def __init__(self, node_id: str, timeout_seconds: float = _CALL_TIMEOUT_SECONDS) -> None:
        self.node_id, self.timeout_seconds, self._probe = (
            node_id,
            timeout_seconds,
            start_actor_on_node(node_id, NodeProbe),
        )

    def call[**P, Result](
        self, method: Callable[Concatenate[NodeProbe, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> Result:
        """Call `method` on the node's probe, and wait up to `timeout_seconds` for its result."""
        future = self._probe.submit(method, *args, **kwargs)
        deadline = time.monotonic() + self.timeout_seconds
        while not ray.wait([future], timeout=5)[0]:
            if time.monotonic() > deadline or self.node_id not in get_live_nodes():
                raise NodeCheckError(f"did not respond within {self.timeout_seconds:g} s")
        try:
            return ray.get(future)
        except RayTaskError as error:
            raise NodeCheckError(
                (str(error.cause).strip() or repr(error.cause)).splitlines()[0]
            ) from None
        except RayError as error:
            raise NodeCheckError(str(error).strip().splitlines()[-1]) from None

    def check_store(self, store: Store) -> str:
        """Check that the node and the driver see each other's writes to `store`."""
        token = uuid.uuid4().hex
        probe_file = store.probes / token
        probe_file.write_bytes(b"")
        try:
            self.call(NodeProbe.write_store_probe, store.uri, token)
            if not probe_file.read_bytes():
                raise NodeCheckError(
                    "--store: the node's writes to the store are not visible to the driver"
                )
        finally:
            probe_file.remove()
        return f"shares {store.root} with the driver"

    def close(self) -> None:
        """Kill the probe actor."""
        self._probe.kill()


class NodeValidator:
    """Validates each node once, and excludes those that fail from later placement groups."""

    def __init__(self, resource_request: ResourceRequest) -> None:
        self._resource_request = resource_request
        self._clients: dict[str, NodeClient] = {}
        self._validation_futures: dict[str, Future] = {}
        self._excluded_node_ids: set[str] = set()
        self._lock = threading.Lock()

    def probe_precisions(self) -> "dict[Precision, str]":
        """Return each precision that the devices support natively, with a node that has it."""
        precisions: dict[Precision, str] = {}
        while not precisions:
            futures = {
                node_id: run_in_thread(self._get_precisions, node_id)
                for node_id in self._wait_for_usable_nodes()
            }
            for node_id, future in futures.items():
                try:
                    precisions |= dict.fromkeys(future.result(), get_node_name(node_id))
                except NodeCheckError as error:
                    if message := _format_node_error(node_id, error):
                        raise InputError(message) from None
        return precisions

    def validate_initial_nodes(self, store: Store, configs: list["RunConfig"]) -> None:
        """Check the probed nodes against `store` and `configs`. Raise InputError if any fails."""
        self._store, self._configs, self._expected_fingerprints = (
            store,
            configs,
            compute_fingerprints(configs),
        )
        if errors := self._collect_errors(list(self._clients)):
            suffix = f" ({len(errors)} nodes fail)" if len(errors) > 1 else ""
            raise InputError(errors[0] + suffix)

    def validate_nodes(self, node_ids: Iterable[str]) -> str | None:
        """Return the error of the first of `node_ids` that fails, or None.

        Failed nodes are excluded.
        """
        return next(iter(self._collect_errors(node_ids, warn=True)), None)

    def build_label_selector(self) -> dict[str, str]:
        """Return the Ray label selector that excludes the nodes that failed validation."""
        return (
            {"ray.io/node-id": f"!in({','.join(sorted(self._excluded_node_ids))})"}
            if self._excluded_node_ids
            else {}
        )

    def _wait_for_usable_nodes(self) -> list[str]:
        """Return the nodes that can hold a worker.

        If there is none, make the autoscaler add one.
        """
        while True:
            resources_by_node = {
                node_id: parse_node_resources(node_info["Resources"])
                for node_id, node_info in get_live_nodes().items()
            }
            if usable := [
                n
                for n, node_resources in resources_by_node.items()
                if self._resource_request.count_worker_slots((node_resources,))
            ]:
                return usable
            _log.info("Waiting for the cluster to add a node")
            placement = placement_group([self._resource_request.bundle])
            while not placement.wait(60):
                pass
            remove_placement_group(placement)

    def _collect_errors(self, node_ids: Iterable[str], *, warn: bool = False) -> list[str]:
        with self._lock:
            for node_id in set(node_ids) - self._validation_futures.keys():
                self._validation_futures[node_id] = run_in_thread(
                    self._validate_node, node_id, warn
                )
        return [
            problem
            for node_id in node_ids
            if (problem := self._validation_futures[node_id].result())
        ]

    def _validate_node(self, node_id: str, warn: bool) -> str | None:
        client = self._get_client(node_id)
        try:
            self._get_precisions(node_id)
            client.check_store(self._store)
            client.call(NodeProbe.check_fingerprints, self._configs, self._expected_fingerprints)
        except NodeCheckError as error:
            self._excluded_node_ids.add(node_id)
            problem = _format_node_error(node_id, error)
            if problem and warn:
                _log.warning(f"{problem}; the node is excluded")
            return problem
        finally:
            self._clients.pop(node_id).close()
        return None

    def _get_precisions(self, node_id: str) -> "set[Precision]":
        node_resources = parse_node_resources(
            get_live_nodes().get(node_id, {}).get("Resources", {})
        )
        return self._get_client(node_id).call(
            NodeProbe.get_precisions,
            count_real_gpus(self._resource_request.gpus and node_resources.gpus),
        )

    def _get_client(self, node_id: str) -> NodeClient:
        if node_id not in self._clients:
            self._clients[node_id] = NodeClient(node_id)
        return self._clients[node_id]


def _format_node_error(node_id: str, error: NodeCheckError) -> str | None:
    """Return `error` with the node's name, or None if the node has since left the cluster."""
    return f"node {get_node_name(node_id)}: {error}" if node_id in get_live_nodes() else None
