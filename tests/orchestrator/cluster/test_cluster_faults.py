"""Fault recovery of runs on hosts that share only an S3 store."""

import json
import shutil
import signal
from contextlib import suppress

import psutil
import pytest
import safetensors.torch
import torch

from tests.orchestrator.cluster.faults import (
    InstrumentedStudy,
    assert_same_runs,
    assert_synced,
    list_checkpoints_at,
    read_attempts,
    read_results,
    wait_until,
)
from tests.orchestrator.cluster.hosts import MLFLOW_URI, ON_ADA, ROOT, get_host_process
from tests.studies import read_weights_by_run

pytestmark = pytest.mark.slow


def list_hosts(attempt):
    """Return the sorted host names of the ranks of `attempt`."""
    return sorted(rank["host"] for rank in attempt["placement"])


def assert_finished_in_mlflow(cluster, store):
    """Assert that MLflow has every scored run of `store` as FINISHED."""
    assert_synced(cluster.list_synced_runs(store), dict.fromkeys(read_results(store), "FINISHED"))


def test_two_node_runs_recover_from_hung_rank_and_lost_node(cluster, tmp_path):
    shutil.copy(ROOT / "examples" / "own-neck" / "gate.py", tmp_path)
    settings = {"resources.workers": 2, "model.neck.context": {"type": "gate:ChannelGate"}}
    instrumented_study = InstrumentedStudy(tmp_path, set=settings, seeds=[0, 1])
    pause = instrumented_study.add_breakpoint(1)
    uri_with_credentials = MLFLOW_URI.replace("//", "//someone:open-sesame@")
    options = ["--address", "auto", "--store", "s3://store/calm"]
    with cluster.start_cli(
        "run",
        instrumented_study.study,
        *options,
        directory=tmp_path,
        env={"MLFLOW_TRACKING_URI": uri_with_credentials},
    ) as command:
        pause.wait_until_reached(command)
        exposed_texts = [cluster.query_dashboard("/api/jobs/")]
        for process in [
            *cluster.list_processes(),
            *get_host_process(command).children(recursive=True),
        ]:
            with suppress(psutil.Error):
                exposed_texts += process.cmdline()
        pause.resume_worker()
        command.assert_exit_status(0)
    reference_store = cluster.download_store("s3://store/calm", tmp_path / "calm")
    assert [[list_hosts(attempt) for attempt in run] for run in read_attempts(reference_store)] == [
        [["ada", "bob"]]
    ] * 2
    assert (
        instrumented_study.list_repeated_steps(0) == instrumented_study.list_repeated_steps(1) == []
    )
    assert_finished_in_mlflow(cluster, reference_store)

    logs = cluster.run_script(
        "on", "head", "sh", "-c", "cat /mnt/cache/*.log /mnt/cache/*/*/logs/*"
    )
    exposed_texts += [command.output, logs, json.dumps(cluster.list_synced_runs(reference_store))]
    exposed_texts += [
        file.read_text("latin-1") for file in reference_store.rglob("*") if file.is_file()
    ]
    exposed_texts += (worker_logs := [cluster.read_worker_logs(host) for host in ("ada", "bob")])
    assert "Ray" in logs and all("RayTrainWorker" in text for text in worker_logs)
    for secret in (*cluster.read_secrets(), "open-sesame"):
        assert not any(secret in text for text in exposed_texts)

    (instrumented_study.control_directory / "steps").unlink()
    hang_pause, node_loss_pause = (
        instrumented_study.add_breakpoint(6, seed=0, rank=1),
        instrumented_study.add_breakpoint(10, seed=1),
    )
    with cluster.start_study(
        instrumented_study, "s3://store/rough", "--set", "resources.hang_seconds=40"
    ) as command:
        hang_pause.wait_until_reached(command)
        node_loss_pause.wait_until_reached(command)
        cluster.remove_node("bob")
        cluster.add_node("dataless", hidden_directories=[tmp_path / "shapes"])
        wait_until(lambda: "the node is excluded" in command.output, command)
        cluster.add_node("bob")
        command.assert_exit_status(0)
    cluster.remove_node("dataless")
    assert "no progress for 40 s" in command.output and "node dataless" in command.output
    faulty_store = cluster.download_store("s3://store/rough", tmp_path / "rough")
    assert_same_runs(faulty_store, reference_store)
    assert (faulty_store / "tables/trial.md").read_text() == (
        reference_store / "tables/trial.md"
    ).read_text()
    assert instrumented_study.list_repeated_steps(0) == [
        4,
        5,
        6,
    ] and instrumented_study.list_repeated_steps(1) == [8, 9, 10]
    assert [[list_hosts(attempt) for attempt in run] for run in read_attempts(faulty_store)] == [
        [["ada", "bob"]] * 2
    ] * 2
    assert_finished_in_mlflow(cluster, faulty_store)


def test_runs_resume_after_sigkill_and_sigint_with_more_workers(cluster, tmp_path):
    instrumented_study = InstrumentedStudy(tmp_path, seeds=[0, 1])
    store = instrumented_study.store
    for stop_signal, seed in ((signal.SIGKILL, 0), (signal.SIGINT, 1)):
        pause = instrumented_study.add_breakpoint(6, seed)
        with cluster.start_study(instrumented_study, store, ON_ADA) as command:
            pause.wait_until_reached(command)
            wait_until(lambda seed=seed: list_checkpoints_at(store, 4, seed), command)
            subprocesses = get_host_process(command).children()
            get_host_process(command).send_signal(stop_signal)
            command.wait()
        assert command.returncode != 0 and "Traceback" not in command.output
        wait_until(cluster.is_empty)
        assert not psutil.wait_procs(subprocesses, timeout=120)[1]
        steps_before = instrumented_study.count_steps()
        pause.resume_worker()  # an orphaned worker would now continue
        states = {run.name: "KILLED" for run in store.glob("runs/*")}
        assert_synced(
            cluster.list_synced_runs(store), states | dict.fromkeys(read_results(store), "FINISHED")
        )
        assert instrumented_study.count_steps() == steps_before
    (single_worker_run_id,) = read_results(store)

    with cluster.start_study(instrumented_study, store, "--set", "resources.workers=2") as command:
        command.assert_exit_status(0)
    assert (
        instrumented_study.list_repeated_steps(0)
        == instrumented_study.list_repeated_steps(1)
        == [4, 5, 6]
    )
    assert [[attempt["workers"] for attempt in run] for run in read_attempts(store)] == [
        [1, 1],
        [1, 2],
    ]
    assert_finished_in_mlflow(cluster, store)
    reference_store = instrumented_study.train_reference()
    assert_same_runs(store, reference_store, [single_worker_run_id])
    for run, weights in read_weights_by_run(reference_store).items():
        actual, expected = map(safetensors.torch.load, (read_weights_by_run(store)[run], weights))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_training_continues_during_mlflow_outage_and_syncs_afterwards(cluster, tmp_path):
    instrumented_study = InstrumentedStudy(tmp_path, seeds=[0, 1])
    store, first_pause, second_pause = (
        instrumented_study.store,
        instrumented_study.add_breakpoint(6, seed=1),
        instrumented_study.add_breakpoint(10, seed=1),
    )

    def list_statuses():
        return sorted(run["status"] for run in cluster.list_synced_runs(store))

    cluster.run_script("mlflow-stop")
    with cluster.start_study(instrumented_study, store, ON_ADA) as command:
        first_pause.wait_until_reached(command)
        cluster.run_script("mlflow-start")
        wait_until(lambda: list_statuses() == ["FINISHED", "RUNNING"], command)
        cluster.run_script("mlflow-stop")
        first_pause.resume_worker()
        second_pause.wait_until_reached(command)
        cluster.run_script("mlflow-start")
        second_pause.resume_worker()
        command.assert_exit_status(0)
    assert (
        instrumented_study.list_repeated_steps(0) == instrumented_study.list_repeated_steps(1) == []
    )
    assert_same_runs(store, instrumented_study.train_reference())
    assert_finished_in_mlflow(cluster, store)

    sync_arguments = ["sync", "--store", store, "--tracking-uri", MLFLOW_URI]
    cluster.run_script("mlflow-stop")
    with cluster.start_cli(*sync_arguments, directory=tmp_path) as command:
        assert "MLflow cannot be written" in command.assert_exit_status(1).output
    cluster.run_script("mlflow-start", env=["MLFLOW_DATABASE=empty"])
    assert list_statuses() == []
    with cluster.start_cli(*sync_arguments, directory=tmp_path) as command:
        command.assert_exit_status(0)
    assert_finished_in_mlflow(cluster, store)
