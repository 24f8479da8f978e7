"""The `doctor` command's checks of a machine or a cluster."""

import socket
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from detectors.base.errors import InputError
from orchestrator.cluster import CheckResult, ThroughputResult, start_driver
from orchestrator.managed_subprocess import (
    PendingCall,
    RemoteObject,
    SubprocessError,
    reset_cached_log,
)
from orchestrator.store import Store
from orchestrator.study.resources import Hardware, ResourceRequest, Resources
from orchestrator.tracking import start_health_check

if TYPE_CHECKING:
    from orchestrator.cluster.driver import Cluster


def run_doctor_checks(
    store_uri: str, address: str | None, tracking_uri: str | None, *, benchmark: bool
) -> tuple[list[CheckResult], list[ThroughputResult]]:
    """Check the store, the cluster's nodes and MLflow. Return the results and any throughputs.

    If `address` is None, a cluster is started on this machine.
    """
    host, log = socket.gethostname(), reset_cached_log("doctor")
    with start_health_check() as mlflow, start_driver(address) as driver:
        mlflow_check = mlflow.submit(lambda remote: remote.check_mlflow(tracking_uri), log)
        pending_start: PendingCall[RemoteObject[Cluster]]
        if address:
            pending_start = driver.create(lambda remote: remote.join_cluster(address, None), log)
        else:
            hardware = Hardware.detect_local()
            resource_request = ResourceRequest.from_resources(Resources(), hardware)
            pending_start = driver.create(
                lambda remote: remote.start_embedded_cluster(hardware, resource_request), log
            )
        cluster = pending_start.result()
        try:
            store: Store | None = _open_writable_store(store_uri)
            store_results = []
        except (InputError, OSError) as error:
            hint = "check the address and the credentials, or the directory's permissions"
            store, store_results = None, [CheckResult("store", host, False, f"{error}; {hint}")]
        node_results, throughputs = cluster.call(log).run_diagnostics(store, benchmark)
        if store:
            _remove_empty_directories(store)
        return [
            *store_results,
            *node_results,
            _wait_for_mlflow_check(mlflow_check, host),
        ], throughputs


def _open_writable_store(store_uri: str) -> Store:
    store = Store(store_uri)
    probe_file = store.probes / uuid.uuid4().hex
    probe_file.write_bytes(b"")
    probe_file.remove()
    return store


def _remove_empty_directories(store: Store) -> None:
    """Remove the directories that the checks created, so that no partial store remains."""
    if not store.root.is_local:
        return
    for directory in (store.probes, store.root):
        with suppress(OSError):
            Path(directory.path).rmdir()


def _wait_for_mlflow_check(mlflow_check: PendingCall[str], host: str) -> CheckResult:
    try:
        return CheckResult("MLflow", host, True, mlflow_check.result())
    except (InputError, SubprocessError) as error:
        return CheckResult("MLflow", host, False, str(error))
