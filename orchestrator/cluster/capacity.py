"""A cluster's current nodes, and those that its autoscaler may add."""

import os
from pathlib import Path
from typing import Any

import ray
import yaml

from orchestrator.cluster.actors import Actor, start_actor
from orchestrator.study.resources import Hardware, Node

_MAX_NODES_PER_TYPE = 10_000
_HEAD_RESOURCE = "node:__internal_head__"
_POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def get_live_nodes() -> dict[str, dict[str, Any]]:
    """Return Ray's record of each live node, by node id."""
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def get_node_name(node_id: str) -> str:
    """Return the host name and IP address of the node `node_id`, for messages."""
    node_info = next(node_info for node_info in ray.nodes() if node_info["NodeID"] == node_id)
    return f"{node_info['NodeManagerHostname']} ({node_info['NodeManagerAddress']})"


def start_actor_on_node[Instance](node_id: str, actor_class: type[Instance]) -> Actor[Instance]:
    """Start an actor on the node `node_id`. It sees the node's GPUs, and reserves no resources."""
    options = {
        "num_cpus": 0,
        "label_selector": {"ray.io/node-id": node_id},
        "runtime_env": {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}},
    }
    return start_actor(actor_class, options)


def parse_node_resources(resources: dict[str, float]) -> Node:
    """Return the CPUs, GPUs and memory in Ray's `resources` mapping."""
    return Node(*(resources.get(resource_name, 0) for resource_name in ("CPU", "GPU", "memory")))


def get_max_hardware() -> Hardware:
    """Return the larger of the cluster's current nodes and those at its autoscaling limit."""
    node_resources = [node["Resources"] for node in get_live_nodes().values()]
    head = [
        parse_node_resources(resources)
        for resources in node_resources
        if _HEAD_RESOURCE in resources
    ]
    head_task = ray.remote(_read_max_worker_nodes).options(
        num_cpus=0, resources={_HEAD_RESOURCE: 0.001}
    )
    autoscaled_nodes = (*head, *ray.get(head_task.remote()))
    candidates = (tuple(map(parse_node_resources, node_resources)), autoscaled_nodes)
    return Hardware(
        max(candidates, key=lambda nodes: (sum(n.gpus for n in nodes), sum(n.cpus for n in nodes)))
    )


def list_max_worker_nodes(config: dict[str, Any]) -> list[Node]:
    """Return the worker nodes that the autoscaler `config` allows.

    If it limits the total count, the largest nodes are chosen.
    """
    max_count = min(config.get("max_workers", _MAX_NODES_PER_TYPE), _MAX_NODES_PER_TYPE)
    nodes = []
    for name, node_type in config.get("available_node_types", {}).items():
        default = 0 if name == config.get("head_node_type") else max_count
        nodes += [parse_node_resources(node_type.get("resources", {}))] * min(
            node_type.get("max_workers", default), max_count
        )
    return sorted(nodes, key=lambda node: (-node.gpus, -node.cpus))[:max_count]


def _read_max_worker_nodes() -> list[Node]:
    """Run on the head, which has the autoscaler's config or can query Kubernetes for it."""
    file = Path("~/ray_bootstrap_config.yaml").expanduser()
    config = yaml.safe_load(file.read_bytes()) if file.exists() else None
    if not config and "RAY_CLUSTER_NAME" in os.environ and _POD_NAMESPACE_FILE.exists():
        # Imported here, or every small actor that uses this module would import Ray Train.
        from orchestrator.cluster.ray_internals import read_kuberay_autoscaling_config

        try:
            namespace = _POD_NAMESPACE_FILE.read_text(encoding="utf-8")
            config = read_kuberay_autoscaling_config(os.environ["RAY_CLUSTER_NAME"], namespace)
        except OSError as error:  # only the head of an autoscaling cluster may read it
            print(f"assuming that the cluster has a fixed size: {error}")
    return list_max_worker_nodes(config or {})
