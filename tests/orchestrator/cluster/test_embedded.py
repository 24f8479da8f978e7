"""The embedded Ray and MLflow use only loopback, and exit with the command."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

from detectors.models.build import build_detector
from tests.studies import (
    count_trained_steps,
    list_descendant_processes,
    list_mlflow_runs,
    read_run_record,
    read_weights_by_run,
    run_locally,
    start_detsweep,
    wait_until,
    write_study,
)

pytestmark = pytest.mark.slow

PAUSE_PLUGIN_SOURCE = """
import os, pathlib, time
from torch import nn

class Pause(nn.Module):
    '''Changes nothing. It waits at the training step that PAUSE_AT counts.'''

    calls = 0

    def forward(self, maps):
        self.calls += self.training
        if str(self.calls) == os.environ.get("PAUSE_AT"):
            pathlib.Path(__file__).with_name("paused").touch()
            time.sleep(3600)
        return maps
"""


def test_sigint_and_sigkill_leave_no_processes_and_run_resumes_exactly(cli, tmp_path):
    (tmp_path / "pause_part.py").write_text(PAUSE_PLUGIN_SOURCE)
    settings = {"model.neck.pause": "pause_part:Pause", "train.precision": "fp32"}
    study = write_study(tmp_path, set=settings | {"train.steps": 30, "train.checkpoint_every": 4})
    store, pause_marker = tmp_path / "detsweep-store", tmp_path / "paused"
    database = f"sqlite:///{store}/mlflow.db"
    # This caches the dry run for the commands below.
    assert cli("plan", study, "--store", store).returncode == 0

    for pause_step, stop_signal, status in (
        ("10", signal.SIGINT, 130),
        ("18", signal.SIGKILL, -signal.SIGKILL),
    ):
        command = start_detsweep("run", study, cwd=tmp_path, env={"PAUSE_AT": pause_step})
        try:
            wait_until(lambda: pause_marker.exists() or command.poll() is not None)  # noqa: B023
            assert pause_marker.exists(), command.communicate()
            pause_marker.unlink()
            wait_until((store / "mirror.json").exists)  # the MLflow database exists by then
            wait_until(
                lambda: [r.info.status for r in list_mlflow_runs(database)[1]] == ["RUNNING"]
            )
            processes = list_descendant_processes(tmp_path)
            assert {"raylet", "gcs_server"} <= {process.name() for process in processes}
            ray_temp_directory = next(Path(p.cwd()) for p in processes if p.name() == "raylet")
            command.send_signal(stop_signal)
            _, stderr = command.communicate(timeout=120)
        finally:
            command.kill()
        assert command.returncode == status and "Traceback" not in stderr
        assert ("The same command resumes" in stderr) == (stop_signal == signal.SIGINT)
        wait_until(
            lambda: not list_descendant_processes(tmp_path),
            0 if stop_signal == signal.SIGINT else 60,
        )
        assert not ray_temp_directory.exists()
        assert [run.info.status for run in list_mlflow_runs(database)[1]] == ["KILLED"]
        (run,) = json.loads(cli("status", study, "--json", "--store", store).stdout)["runs"]
        assert run["state"] == "pending"

    assert cli("run", study, "--store", store).returncode == 0
    attempts = json.loads(next(store.glob("runs/*/provenance.json")).read_text())["attempts"]
    assert [attempt["from_step"] for attempt in attempts] == [0, 8, 16]
    run_locally(study, tmp_path / "unbroken")
    assert count_trained_steps(tmp_path / "unbroken") == 30
    assert read_weights_by_run(store) == read_weights_by_run(tmp_path / "unbroken") != {}
    client, (mlflow_run,) = list_mlflow_runs(database)
    steps = sorted(
        point.step for point in client.get_metric_history(mlflow_run.info.run_id, "loss")
    )
    assert (mlflow_run.info.status, steps) == ("FINISHED", list(range(2, 31, 2)))


# Sets up a network namespace whose default route is a veth link that reaches no host.
ISOLATED_NETWORK_SCRIPT = """
ip link set lo up
ip link add out type veth peer name end
for link in out end; do ip link set $link addrgenmode none arp off up; done
ip address add 192.0.2.2/24 dev out
ip route add default via 192.0.2.1
exec sleep 3600
"""


@pytest.fixture(scope="module")
def network_namespace():
    """The id of the process that owns an isolated network namespace, and a prefix to enter it."""
    unshare = ["unshare", "--map-root-user", "--net"]
    with suppress(OSError):
        if subprocess.run([*unshare, "ip", "link"], capture_output=True).returncode == 0:
            with subprocess.Popen(
                [*unshare, "sh", "-ec", ISOLATED_NETWORK_SCRIPT]
            ) as namespace_process:
                wait_until(lambda: psutil.Process(namespace_process.pid).name() == "sleep", 30)
                nsenter_prefix = ["nsenter", f"--target={namespace_process.pid}", "--user", "--net"]
                yield namespace_process.pid, [*nsenter_prefix, "--preserve-credentials"]
                namespace_process.kill()
            return
    (pytest.fail if os.environ.get("CI") else pytest.skip)("cannot make a network namespace")


def count_outbound_packets(pid):
    """Return the number of packets sent on the `out` link in the namespace of process `pid`."""
    lines = Path(f"/proc/{pid}/net/dev").read_text().splitlines()
    return next(int(line.split()[10]) for line in lines if line.split()[0] == "out:")


def list_listening_addresses(nsenter_prefix):
    """Return the addresses of the listening TCP and UDP sockets in the namespace."""
    output = subprocess.check_output([*nsenter_prefix, "ss", "-Hlntu"], text=True)
    return {line.split()[4] for line in output.splitlines()}


def build_clean_prefix(nsenter_prefix):
    """Extend the prefix to unset the tests' telemetry opt-outs, which detsweep must not need."""
    variables = ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "CI", "PYTEST_CURRENT_TEST")
    return [*nsenter_prefix, "env", *(f"--unset={name}" for name in variables)]


@pytest.fixture(scope="module")
def two_worker_study(tmp_path_factory, network_namespace):
    """The directory of a study that ran in the namespace, and the addresses that it listened on."""
    directory, (_, nsenter_prefix), addresses = (
        tmp_path_factory.mktemp("two"),
        network_namespace,
        set(),
    )
    # An odd batch size gives uneven shards. With 20 test images, each rank evaluates some.
    settings = {"train.batch": 5, "train.precision": "fp32", "train.steps": 6, "train.lr": 2e-4}
    settings |= {"model.head": {"type": "single_path", "width": 4}, "train.log_every": 1}
    resource_options = ["--set=resources.workers=2", "--set=resources.cpus_per_worker=0.5"]
    study = write_study(directory, set=settings)
    process = start_detsweep(
        "run", study, *resource_options, cwd=directory, wrapper=build_clean_prefix(nsenter_prefix)
    )

    def has_exited():
        addresses.update(list_listening_addresses(nsenter_prefix))
        return process.poll() is not None

    wait_until(has_exited, pause=lambda _: time.sleep(0.05))  # a port may be open briefly
    assert process.returncode == 0, process.communicate()
    return directory, addresses


def test_two_workers_match_losses_and_weights_of_one_worker(two_worker_study):
    directory, _ = two_worker_study
    (run,) = run_locally(directory / "study.yaml", directory / "alone")[0].runs
    stores = two_worker_store, _ = directory / "detsweep-store", directory / "alone"
    assert [
        attempt["workers"]
        for attempt in read_run_record(two_worker_store, run.id, "provenance.json")["attempts"]
    ] == [2]
    assert "world_rank=1" in next((two_worker_store / "logs").iterdir()).read_text()

    def load_from_both_stores(pattern):
        return [safetensors.torch.load_file(next(store.glob(pattern))) for store in stores]

    curves = [read_run_record(store, run.id, "journal.json")["curve"] for store in stores]
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
    detection_sets = load_from_both_stores("runs/*/evaluations/*/detections.safetensors")
    assert torch.equal(*(detections["images"].bincount() for detections in detection_sets))

    # Relative to the size of the update: weights that barely changed would pass an absolute
    # tolerance.
    torch.manual_seed(0)
    initial_weights = build_detector(run.config.model, 3).state_dict()
    actual, expected = load_from_both_stores("runs/*/weights.safetensors")
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    for suffix in ("weight", "bias", "running_mean", "running_var"):
        names = [name for name in expected if name.endswith(suffix)]
        update_norm = sum(
            (expected[name] - initial_weights[name]).square().sum() for name in names
        ).sqrt()
        error_norm = sum((expected[name] - actual[name]).square().sum() for name in names).sqrt()
        assert error_norm < 0.005 * update_norm, suffix


def test_embedded_services_listen_only_on_loopback_and_send_no_packets(
    network_namespace, two_worker_study
):
    (namespace_pid, nsenter_prefix), (directory, addresses) = network_namespace, two_worker_study
    ui = start_detsweep(
        "ui", "--port", 5123, cwd=directory, wrapper=build_clean_prefix(nsenter_prefix)
    )
    try:
        assert "http://127.0.0.1:5123" in ui.stdout.readline()
        url = "http://127.0.0.1:5123/api/2.0/mlflow/experiments/get-by-name?experiment_name=trial"
        fetch_script = f"from urllib.request import urlopen; print(urlopen({url!r}).read())"
        assert "experiment_id" in subprocess.check_output(
            [*nsenter_prefix, sys.executable, "-c", fetch_script], text=True
        )
        addresses |= list_listening_addresses(nsenter_prefix)
        assert ui.poll() is None
    finally:
        ui.kill()
        ui.communicate()
    wait_until(lambda: not list_descendant_processes(directory), 60)

    hosts = {address.rpartition(":")[0] for address in addresses}
    assert len(addresses) > 5 and hosts <= {"127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"}, addresses
    assert count_outbound_packets(namespace_pid) == 0
    subprocess.run([*nsenter_prefix, "bash", "-c", "echo > /dev/udp/192.0.2.1/9"], check=True)
    assert (
        count_outbound_packets(namespace_pid) == 1
    )  # confirms that the counter detects outbound traffic
