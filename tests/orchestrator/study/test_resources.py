"""Resource requests, and how many runs fit on given hardware."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detectors.base.errors import InputError
from orchestrator.study.resources import Hardware, Node, ResourceRequest, Resources

GIB = 2**30
TWO_NODES_OF_FOUR_GPUS = Hardware((Node(0, 0, 8 * GIB), *[Node(32, 4, 200 * GIB)] * 2))


@pytest.mark.parametrize(
    ("options", "cpus", "concurrency"),
    [
        ({}, 8, 8),
        ({"gpus_per_worker": 0.25}, 2, 32),
        ({"gpus_per_worker": 0.3}, 2, 24),  # three per GPU: leftover fractions cannot be combined
        ({"workers": 8}, 8, 1),
        ({"workers": 3}, 8, 2),
        ({"gpus_per_worker": 0}, 4, 16),
        ({"memory_per_worker": 80}, 8, 4),
    ],
)
def test_concurrency_is_derived_from_cluster_resources(options, cpus, concurrency):
    resource_request = ResourceRequest.from_resources(Resources(**options), TWO_NODES_OF_FOUR_GPUS)
    assert (
        resource_request.cpus,
        resource_request.count_run_slots(TWO_NODES_OF_FOUR_GPUS.nodes),
    ) == (cpus, concurrency)


@pytest.mark.parametrize(("gibibytes", "concurrency"), [(256, 16), (8, 2), (1, 1)])
def test_memory_limits_the_default_concurrency(gibibytes, concurrency):
    """A machine with too little memory for the default request still gets one run."""
    machine = Hardware((Node(64, 0, gibibytes * GIB),))
    assert (
        ResourceRequest.from_resources(Resources(), machine).count_run_slots(machine.nodes)
        == concurrency
    )


def test_request_omits_memory_for_nodes_of_unknown_memory():
    assert ResourceRequest.from_resources(Resources(), Hardware((Node(8, 1),))).bundle == {
        "CPU": 8,
        "GPU": 1,
    }


@pytest.mark.parametrize(
    ("options", "key", "message"),
    [
        ({"workers": 9}, "workers", "needs 9 GPUs (9 x 1), but there are 8: 1 short"),
        ({"cpus_per_worker": 40}, "cpus_per_worker", "room for only 0"),
        ({"memory_per_worker": 300}, "memory_per_worker", "the largest has 200.0 GiB"),
        ({"gpus_per_worker": 2}, "gpus_per_worker", "a worker uses at most one GPU"),
    ],
)
def test_unsatisfiable_request_is_rejected(options, key, message):
    with pytest.raises(InputError) as raised:
        ResourceRequest.from_resources(Resources(**options), TWO_NODES_OF_FOUR_GPUS)
    assert raised.value.key == f"resources.{key}" and message in raised.value.message


@given(
    st.lists(
        st.builds(Node, st.integers(1, 64), st.integers(1, 8), st.integers(1, 2**38)), min_size=1
    ),
    st.sampled_from([0.1, 0.25, 1 / 3, 0.5, 1]),
)
def test_default_request_fits_at_least_one_node(nodes, gpus):
    resource_request = ResourceRequest.from_resources(
        Resources(gpus_per_worker=gpus), Hardware(tuple(nodes))
    )
    assert any(
        node.cpus >= resource_request.cpus and node.memory >= resource_request.memory
        for node in nodes
    )
