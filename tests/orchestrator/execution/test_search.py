"""Prefix sharing and searches through the real command, with Ray and MLflow."""

import json
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from detectors.base import LOADER_COUNT_VARIABLE
from orchestrator.scheduling.optuna_study import get_storage_url
from tests.orchestrator.scheduling.test_prefix_sharing import EIGHT_SCHEDULES
from tests.orchestrator.search_helpers import run_search, write_search
from tests.studies import (
    count_trained_steps,
    list_descendant_processes,
    list_mlflow_runs,
    read_weights_by_run,
    run_locally,
    start_detsweep,
    wait_until,
    write_study,
)

pytestmark = pytest.mark.slow


def test_eight_schedules_share_prefixes_on_two_worker_groups(cli, tmp_path, monkeypatch):
    settings = {"train.steps": 90, "train.precision": "fp32", "resources.max_concurrent": 2}
    file, store = (
        write_study(tmp_path, set=settings, factors={"drops": EIGHT_SCHEDULES}),
        tmp_path / "store",
    )
    # As on GPUs, each worker keeps its loader from one run to the next.
    with monkeypatch.context() as patch:
        patch.setenv(LOADER_COUNT_VARIABLE, "1")
        result = cli("run", file, "--store", store)
    assert result.returncode == 0, result.stderr
    assert count_trained_steps(store) == 310

    run_locally(file, tmp_path / "alone", "design={rows: {x: {drops: 60+20}}}")
    assert read_weights_by_run(tmp_path / "alone").items() < read_weights_by_run(store).items()
    client, runs = list_mlflow_runs(f"sqlite:///{store}/mlflow.db")
    assert len(runs) == 8
    for run in runs:
        curve = client.get_metric_history(run.info.run_id, "loss")
        assert sorted(point.step for point in curve) == list(range(2, 91, 2))


def test_search_on_one_device_continues_after_divergence_and_pruning(cli, tmp_path):
    space = {"train.lr": [1e-5, 1e-2, 1e12], "train.schedule": ["constant", "wsd"]}
    search = {"trials": 9, "pruner": "asha", "sampler": "qmc", "retrain": 1}
    file = write_search(tmp_path, space, {"train.steps": 27, "train.precision": "fp32"}, **search)
    result = cli("run", file, "--json", "--store", tmp_path / "store")
    assert result.returncode == 0, result.stderr
    *trial_runs, retrained = runs = json.loads(result.stdout)["runs"]
    assert (len(trial_runs), retrained["state"]) == (9, "done")
    assert {run["state"] for run in trial_runs} == {"done", "pruned", "diverged"}
    assert all(run["step"] <= 5 for run in trial_runs if run["state"] == "diverged")

    # With one device, a later trial can run only if the pruned trials released it.
    assert trial_runs[-1]["trial"] > min(
        run["trial"] for run in trial_runs if run["state"] == "pruned"
    )
    _, synced_runs = list_mlflow_runs(f"sqlite:///{tmp_path}/store/mlflow.db")
    states = {
        run.data.tags["detsweep.run_id"]: run.data.tags["detsweep.state"] for run in synced_runs
    }
    assert states == {run["id"]: run["state"] for run in runs}


def test_search_resumes_after_sigkill_and_completes_all_trials(cli, tmp_path):
    settings = {"train.steps": 200, "train.precision": "fp32", "train.checkpoint_every": 20}
    file, store = write_search(tmp_path, set=settings, sampler="random"), tmp_path / "store"
    with start_detsweep("run", file, "--store", store, cwd=tmp_path) as first_command:
        try:
            wait_until(lambda: len(list(store.glob("runs/*/journal.json"))) > 1)
        finally:
            first_command.kill()
    wait_until(lambda: not list_descendant_processes(tmp_path))
    result = cli("run", file, "--store", store, "--json")
    assert result.returncode == 0, result.stderr
    assert [run["state"] for run in json.loads(result.stdout)["runs"]] == ["done"] * 3
    run_search(file, store="unbroken")
    assert read_weights_by_run(store) == read_weights_by_run(tmp_path / "unbroken")


def test_optuna_dashboard_lists_search_trials(tmp_path):
    manifest, store = run_search(write_search(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def fetch_json(path):
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return json.load(opener.open(f"http://127.0.0.1:{port}/api/{path}"))
        except OSError:
            assert server.poll() is None
            return None

    program = Path(sys.executable).with_name("optuna-dashboard")
    address = ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([program, get_storage_url(store), *address]) as server:
        try:
            (study,) = wait_until(lambda: fetch_json("studies"))["study_summaries"]
            trials = fetch_json(f"studies/{study['study_id']}")["trials"]
        finally:
            server.terminate()
    assert study["study_name"] == manifest.search.rows[0].optuna_study
    assert [t["values"] for t in trials] == [list(t.values) for t in manifest.trials]
