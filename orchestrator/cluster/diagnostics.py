"""`doctor`'s checks of every node. Unlike those of `run`, they continue after a failure."""

import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from detectors.base.text import pluralize
from orchestrator.cluster import CheckResult, ThroughputResult
from orchestrator.cluster.capacity import get_live_nodes, get_node_name, parse_node_resources
from orchestrator.cluster.daemon_threads import run_in_thread
from orchestrator.cluster.network import (
    COLLECTIVE_HINT,
    RENDEZVOUS_TIMEOUT_SECONDS,
    find_network_error,
)
from orchestrator.cluster.node_probe import NodeProbe, compute_fingerprints, count_real_gpus
from orchestrator.cluster.node_validation import NodeCheckError, NodeClient
from orchestrator.store import Store
from orchestrator.study.resources import Hardware, Node, ResourceRequest, Resources

_CHECK_TIMEOUT_SECONDS = 300


class _Rank(NamedTuple):
    client: NodeClient
    gpu: int | None


def run_diagnostics(
    store: Store | None, benchmark: bool, rendezvous_directory: Path | None
) -> tuple[list[CheckResult], list[ThroughputResult]]:
    """Check every node, the network and collectives, and with `benchmark` measure throughput.

    `store` is None if the driver itself cannot use it.
    """
    resources_by_node = {
        node_id: parse_node_resources(node_info["Resources"])
        for node_id, node_info in get_live_nodes().items()
    }
    clients = {
        n: NodeClient(n, _CHECK_TIMEOUT_SECONDS)
        for n in sorted(resources_by_node, key=get_node_name)
        if resources_by_node[n].cpus
    }
    if not clients:
        problem = "no node has a CPU to train on; if the cluster has scaled down, add one first"
        return [CheckResult("nodes", "cluster", False, problem)], []
    # Started first, so that the nodes import their libraries while the driver does.
    futures = [
        run_in_thread(list, _check_node(v, resources_by_node[n], store)) for n, v in clients.items()
    ]
    network_error = find_network_error(list(clients), _CHECK_TIMEOUT_SECONDS)
    results: list[CheckResult] = [result for future in futures for result in future.result()]
    if len(clients) > 1:
        success_message = f"{len(clients)} nodes reach each other"
        results.append(
            CheckResult("network", "cluster", not network_error, network_error or success_message)
        )
    failed_node_names = {
        result.where for result in results if result.check == "convolution" and not result.passed
    }
    usable_clients = {
        node_id: client
        for node_id, client in clients.items()
        if get_node_name(node_id) not in failed_node_names
    }
    if usable_clients and not network_error:
        ranks = _create_ranks(
            {
                node_id: count_real_gpus(resources_by_node[node_id].gpus)
                for node_id in usable_clients
            }
        )
        results.append(
            _run_check("collective", "cluster", _check_collective, ranks, rendezvous_directory)
        )
    throughputs: list[ThroughputResult] = []
    if benchmark:
        # Only one node of each size is measured.
        for node_id in {
            (resources_by_node[n].cpus, resources_by_node[n].gpus): n for n in usable_clients
        }.values():
            benchmark_result = _run_check(
                "benchmark",
                get_node_name(node_id),
                _measure_throughput,
                usable_clients[node_id],
                resources_by_node[node_id],
                throughputs,
            )
            if not benchmark_result.passed:
                results.append(benchmark_result)
    for client in clients.values():
        client.close()
    return results, throughputs


def _run_check[**P](
    check_name: str,
    node_name: str,
    check_function: Callable[P, str],
    *args: P.args,
    **kwargs: P.kwargs,
) -> CheckResult:
    try:
        return CheckResult(check_name, node_name, True, check_function(*args, **kwargs))
    except NodeCheckError as error:
        return CheckResult(check_name, node_name, False, str(error))


def _check_node(
    client: NodeClient, node_resources: Node, store: Store | None
) -> Iterator[CheckResult]:
    node_name = get_node_name(client.node_id)
    yield _run_check(
        "convolution",
        node_name,
        lambda: client.call(NodeProbe.check_convolutions, count_real_gpus(node_resources.gpus)),
    )
    expected = compute_fingerprints([])
    yield _run_check(
        "libraries", node_name, lambda: client.call(NodeProbe.check_fingerprints, [], expected)
    )
    yield _run_check("loader", node_name, lambda: client.call(NodeProbe.check_loader))
    if store:
        yield _run_check("store", node_name, client.check_store, store)


def _create_ranks(gpu_counts: dict[str, int]) -> list[_Rank]:
    """Return one rank per GPU. Without GPUs, return one per node, and at least two."""
    devices: list[tuple[str, int | None]] = [
        (n, gpu) for n in gpu_counts for gpu in range(gpu_counts[n])
    ]
    if not devices:
        devices += [(node_id, None) for node_id in gpu_counts] * (1 if len(gpu_counts) > 1 else 2)
    return [_Rank(NodeClient(node_id, _CHECK_TIMEOUT_SECONDS), gpu) for node_id, gpu in devices]


def _check_collective(ranks: list[_Rank], rendezvous_directory: Path | None) -> str:
    """Run an all-reduce as a starting worker group does, but without reserving the devices."""
    backend = "gloo" if ranks[0].gpu is None else "NCCL"
    hosts = ", ".join(dict.fromkeys(get_node_name(rank.client.node_id) for rank in ranks))
    try:
        address_futures = [
            run_in_thread(rank.client.call, NodeProbe.get_rendezvous_address) for rank in ranks
        ]
        address, *_ = [address_future.result() for address_future in address_futures]
        if rendezvous_directory:
            address = (rendezvous_directory / uuid.uuid4().hex).as_uri()
        futures = []
        for rank_index, (client, gpu) in enumerate(ranks):
            client.timeout_seconds = RENDEZVOUS_TIMEOUT_SECONDS
            futures.append(
                run_in_thread(
                    client.call,
                    NodeProbe.measure_collective_throughput,
                    address,
                    rank_index,
                    len(ranks),
                    gpu,
                )
            )
        bytes_per_second = min(future.result() for future in futures)
    except NodeCheckError as error:
        raise NodeCheckError(f"{backend} between {hosts}: {error}; {COLLECTIVE_HINT}") from None
    finally:
        for rank in ranks:
            rank.client.close()
    workers = pluralize(len(ranks), "worker")
    return f"{backend} sums {bytes_per_second / 1e9:.2f} GB/s of gradients over {workers}"


def _measure_throughput(
    client: NodeClient, node_resources: Node, throughputs: list[ThroughputResult]
) -> str:
    gpu_count = count_real_gpus(node_resources.gpus)
    thread_count = ResourceRequest.from_resources(
        Resources(gpus_per_worker=min(gpu_count, 1)), Hardware((node_resources,))
    ).threads
    device, rows = client.call(NodeProbe.measure_training_throughput, gpu_count, thread_count)
    throughputs += [
        ThroughputResult(get_node_name(client.node_id), device, thread_count, *row) for row in rows
    ]
    return device
