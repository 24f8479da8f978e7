"""Checking that nodes can connect to each other on arbitrary ports, as collectives require."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import ray
from ray.exceptions import RayError

from orchestrator.cluster.capacity import get_node_name, start_actor_on_node

RENDEZVOUS_TIMEOUT_SECONDS = 45
COLLECTIVE_HINT = (
    "open every TCP port between the nodes; NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME chooses "
    "another interface than Ray's, and NCCL_DEBUG=INFO logs details"
)
_CONNECT_TIMEOUT_SECONDS, _RESPONSE_TIMEOUT_SECONDS = 8, 30
_MAX_LISTED_NODES = 3


def select_ray_interface() -> None:
    """Make gloo and NCCL default to the network interface that Ray uses.

    Otherwise gloo resolves the host name, which may be loopback, and NCCL may choose a container
    bridge.
    """
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == ray.util.get_node_ip_address() for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


class ConnectivityProbe:
    """An actor that listens on a port of its node, and connects to those of other nodes."""

    def open_port(self) -> tuple[str, int]:
        """Listen on a free port, and return the host and port."""
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # The kernel completes connections in the backlog, so none needs to be accepted or read.
        self._socket = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        return host, self._socket.getsockname()[1]

    def list_unreachable_nodes(self, addresses: dict[str, tuple[str, int]]) -> list[str]:
        """Return the ids of the nodes in `addresses` that this node cannot connect to."""
        with ThreadPoolExecutor(len(addresses)) as pool:
            results = pool.map(_can_connect, addresses.values())
        return [
            node_id
            for node_id, is_reachable in zip(addresses, results, strict=True)
            if not is_reachable
        ]


def find_rendezvous_address() -> str:
    """Return a `tcp://` address with a free port on this node."""
    host, port = ConnectivityProbe().open_port()
    return f"tcp://{f'[{host}]' if ':' in host else host}:{port}"


def _can_connect(address: tuple[str, int]) -> bool:
    with suppress(OSError), socket.create_connection(address, _CONNECT_TIMEOUT_SECONDS):
        return True
    return False


def find_network_error(node_ids: list[str], timeout_seconds: float | None = None) -> str | None:
    """Return a message that says which of `node_ids` cannot reach which, or None.

    A node whose probe does not respond is reported only if `timeout_seconds` is given.
    """
    wait_seconds = timeout_seconds or _RESPONSE_TIMEOUT_SECONDS
    if len(set(node_ids)) < 2:
        return None
    probes = {
        node_id: start_actor_on_node(node_id, ConnectivityProbe)
        for node_id in sorted(set(node_ids), key=get_node_name)
    }
    try:
        addresses = _collect_results(
            {
                node_id: actor.submit(ConnectivityProbe.open_port)
                for node_id, actor in probes.items()
            },
            wait_seconds,
        )
        failures = _collect_results(
            {
                n: probes[n].submit(ConnectivityProbe.list_unreachable_nodes, addresses)
                for n in addresses
            },
            wait_seconds,
        )
    finally:
        for actor in probes.values():
            actor.kill()
    errors = [
        f"{get_node_name(node_id)} cannot reach "
        f"{', '.join(map(get_node_name, unreachable_ids[:_MAX_LISTED_NODES]))}"
        for node_id, unreachable_ids in failures.items()
        if unreachable_ids
    ]
    if timeout_seconds:
        errors += [
            f"{get_node_name(node_id)} did not respond"
            for node_id in probes
            if node_id not in failures
        ]
    if not errors:
        return None
    omitted_count = len(errors) - _MAX_LISTED_NODES
    suffix = f", and {omitted_count} more nodes fail" if omitted_count > 0 else ""
    hint = "check the routes and firewalls: workers need every TCP port between the nodes"
    return f"{'; '.join(errors[:_MAX_LISTED_NODES])}{suffix}; {hint}"


def _collect_results(calls: dict[str, ray.ObjectRef], timeout_seconds: float) -> dict:
    """Return the results of those `calls` that succeed within `timeout_seconds`, by node id."""
    ray.wait(list(calls.values()), num_returns=len(calls), timeout=timeout_seconds)
    results = {}
    for node_id, call in calls.items():
        with suppress(RayError):
            results[node_id] = ray.get(call, timeout=0)
    return results
