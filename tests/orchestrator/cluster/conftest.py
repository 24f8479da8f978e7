"""Fixtures for the multi-host Ray cluster."""

from contextlib import ExitStack

import pytest

from tests.orchestrator.cluster.faults import wait_until
from tests.orchestrator.cluster.hosts import Cluster


@pytest.fixture(scope="session")
def cluster_cleanup():
    """An `ExitStack` that stops the cluster when it is closed."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def running_cluster(tmp_path_factory, cluster_cleanup):
    """The cluster that all tests of the session share."""
    cluster = Cluster(tmp_path_factory.mktemp("hosts"))
    cluster_cleanup.callback(cluster.stop_hosts)
    cluster.run_script("start")
    cluster.start_head()
    cluster.add_node("ada")
    cluster.add_node("bob")
    return cluster


@pytest.fixture
def cluster(running_cluster, cluster_cleanup, request):
    """A head without CPUs, and nodes ada and bob. Each test must leave the cluster empty."""
    yield running_cluster
    wait_until(running_cluster.is_empty)
    dependent_tests = [item for item in request.session.items if "cluster" in item.fixturenames]
    if request.node is dependent_tests[-1]:  # an idle cluster still uses a third of a CPU core
        cluster_cleanup.close()
