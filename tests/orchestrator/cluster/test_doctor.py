"""The `doctor` command on the test hosts, and studies with a broken network or data loader."""

import json
import time

import pytest

from detectors.base import LOADER_COUNT_VARIABLE
from orchestrator.cluster import FAKE_GPUS_VARIABLE
from tests.orchestrator.cluster.faults import InstrumentedStudy, assert_same_runs, read_attempts
from tests.orchestrator.cluster.hosts import HEAD_ADDRESS, MLFLOW_URI, ON_ADA

pytestmark = pytest.mark.slow


def run_doctor(cluster, directory, status, store, tracking_uri, env=None):
    """Run `doctor`, expect exit `status`, and return (passed, message) by (check, node)."""
    options = [
        "--address",
        f"{HEAD_ADDRESS}:6379",
        "--store",
        store,
        "--tracking-uri",
        tracking_uri,
        "--json",
    ]
    with cluster.start_cli("doctor", *options, directory=directory, env=env) as command:
        checks = json.loads(command.assert_exit_status(status).stdout_text)["checks"]
    return {
        (check["check"], check["where"].split()[0]): (check["passed"], check["found"])
        for check in checks
    }


def test_doctor_passes_on_healthy_hosts(cluster, tmp_path):
    checks = run_doctor(
        cluster, tmp_path, 0, "s3://store/doctor", MLFLOW_URI, {FAKE_GPUS_VARIABLE: "1"}
    )
    node_checks = ("convolution", "libraries", "loader", "store")
    assert set(checks) == {(check, node) for check in node_checks for node in ("ada", "bob")} | {
        ("network", "cluster"),
        ("collective", "cluster"),
        ("MLflow", "head"),
    }
    assert "GB/s of gradients over 2 workers" in checks["collective", "cluster"][1]


def test_doctor_reports_each_of_five_faults(cluster, tmp_path):
    store = tmp_path / "store"
    store.mkdir()
    cluster.run_script("on", "ada", "mount", "-t", "tmpfs", "unshared", store)
    cluster.run_script("on", "bob", "mount", "-t", "tmpfs", "-o", "size=64m", "small", "/dev/shm")
    try:
        with cluster.partition_network("ada", "bob"):
            checks = run_doctor(cluster, tmp_path, 1, store, MLFLOW_URI.replace("5000", "5001"))
    finally:
        cluster.run_script("on", "bob", "umount", "--lazy", "/dev/shm")
    failed = {key: text for key, (passed, text) in checks.items() if not passed}
    expected = {
        ("convolution", "ada"): "Ray counts 4 GPUs, but torch",
        ("convolution", "bob"): "`nvidia-smi`",
        ("store", "ada"): "a directory that all nodes share",
        ("loader", "bob"): "--shm-size",
        ("network", "cluster"): f"ada ({cluster.host_addresses['ada']}) cannot reach bob",
        ("MLflow", "head"): "--tracking-uri",
    }
    assert failed.keys() == expected.keys()
    assert all(fragment in failed[key] for key, fragment in expected.items()), failed


def test_study_fails_promptly_after_network_partition(cluster, tmp_path):
    instrumented_study = InstrumentedStudy(tmp_path, set={"resources.workers": 2})
    pause = instrumented_study.add_breakpoint(6)
    with cluster.start_study(instrumented_study, instrumented_study.store) as command:
        pause.wait_until_reached(command)
        with cluster.partition_network("ada", "bob"):
            start_time = time.monotonic()
            pause.resume_worker()
            command.assert_exit_status(1)
            print(f"it ended after {time.monotonic() - start_time:.0f} s:\n{command.output}")
            assert time.monotonic() - start_time < 180
    last_line = command.output.splitlines()[-1]
    assert all(fragment in last_line for fragment in ("ada (", "cannot reach", "bob ("))


def test_killed_loader_is_retried_and_loader_error_is_reported(cluster, tmp_path):
    instrumented_study = InstrumentedStudy(
        tmp_path, set={"train.checkpoint_every": 1}, seeds=[0, 1]
    )
    first_pause, second_pause = (
        instrumented_study.add_breakpoint(2, seed=0),
        instrumented_study.add_breakpoint(0, seed=1),
    )
    with cluster.start_study(
        instrumented_study, instrumented_study.store, ON_ADA, env={LOADER_COUNT_VARIABLE: "1"}
    ) as command:
        host, pid = first_pause.wait_until_reached(command)
        (loader,) = cluster.find_process(host, pid).children()
        loader.kill()
        first_pause.resume_worker()
        second_pause.wait_until_reached(command)
        images = {file: file.read_bytes() for file in tmp_path.glob("shapes/**/*.jpg")}
        for file, content in images.items():
            file.write_bytes(content + b"edited")
        second_pause.resume_worker()
        command.assert_exit_status(1)
    assert (
        "DataLoader worker" in command.output
        and len(read_attempts(instrumented_study.store)[0]) == 2
    )
    assert "has changed since the study was planned" in command.output.splitlines()[-1]
    for file, content in images.items():
        file.write_bytes(content)
    (finished_run_id,) = (
        file.parent.name for file in instrumented_study.store.glob("runs/*/weights.*")
    )
    assert_same_runs(
        instrumented_study.store, instrumented_study.train_reference(), [finished_run_id]
    )
