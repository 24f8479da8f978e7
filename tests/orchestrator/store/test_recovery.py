"""A corrupt, moved or concurrently used store recovers, or reports how to repair it."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

import detsweep
from orchestrator.planning.planner import make_plan
from orchestrator.runners.job_execution import execute_job
from orchestrator.scheduling.jobs import JobOutcome
from orchestrator.store import Store
from orchestrator.store.locks import LeaseExpiredError
from orchestrator.study.loader import load_study
from tests.orchestrator.search_helpers import (
    load_optuna_study,
    open_scheduler,
    run_search,
    write_search,
)
from tests.studies import (
    count_trained_steps,
    list_mlflow_runs,
    read_weights_by_run,
    run_locally,
    write_study,
)

FP32 = {"train.precision": "fp32"}


def read_files(directory):
    """Return the content of each file under `directory`, by path."""
    return {file: file.read_bytes() for file in Path(directory).rglob("*") if file.is_file()}


@pytest.mark.parametrize("has_checkpoints", [True, False])
@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda file: os.truncate(file, 9000)])
def test_run_restores_missing_or_truncated_weights(cli, tmp_path, corrupt_file, has_checkpoints):
    study, store = write_study(tmp_path, set=FP32), tmp_path / "store"
    (run,) = run_locally(study, store)[0].runs
    expected = read_weights_by_run(store), read_files(store / "runs" / run.id / "evaluations")
    corrupt_file(store / "runs" / run.id / "weights.safetensors")
    if not has_checkpoints:
        shutil.rmtree(store / "checkpoints")
    with pytest.raises(detsweep.InputError, match="run its study again"):
        detsweep.load_detector(run.id, store)
    planned_steps = json.loads(cli("plan", study, "--store", store, "--json").stdout)[
        "steps_to_run"
    ]
    run_locally(study, store)
    assert (
        read_weights_by_run(store),
        read_files(store / "runs" / run.id / "evaluations"),
    ) == expected
    assert count_trained_steps(store) - 12 == planned_steps == (0 if has_checkpoints else 12)


def test_restored_weights_that_differ_are_evaluated_again(tmp_path):
    study = write_study(tmp_path)
    (run,), store = run_locally(study, tmp_path / "store")[0].runs, Store(tmp_path / "store")
    run_directory = store.get_run_directory(run.id)
    original_result = run_directory.get_evaluation_directory(run.evaluation).result.file.read_json()
    # Simulate weights that were trained on another device.
    run_directory.provenance.file.write_json(
        run_directory.provenance.file.read_json() | {"weights_checksum": 1}
    )
    run_directory.get_evaluation_directory(run.evaluation).result.file.write_json(
        original_result | {"metrics": {"mAP": 0.99}}
    )
    run_directory.weights.remove()
    run_locally(study, store.uri)
    assert store.get_status(run.ref).metrics == original_result["metrics"]
    superseded_file = run_directory.superseded / f"1/evaluations/{run.evaluation}/result.json"
    assert superseded_file.read_json()["metrics"] == {"mAP": 0.99}


def test_partly_zeroed_weights_are_never_used(tmp_path):
    study, store = write_study(tmp_path), tmp_path / "store"
    (run,) = run_locally(study, store)[0].runs
    intact_weights = read_weights_by_run(store)
    (store / "runs" / run.id / "weights.safetensors").write_bytes(
        intact_weights[run.id][:-500] + bytes(500)
    )
    with pytest.raises(detsweep.InputError, match=f"detsweep redo {run.id}"):
        detsweep.load_detector(run.id, store)
    run_locally(study, store, "eval.nms_iou=0.5")
    assert read_weights_by_run(store)[run.id][-9000:] == intact_weights[run.id][-9000:]


def test_search_restores_weights_of_best_trial(tmp_path):
    file = write_search(tmp_path, trials=2)
    manifest, store = run_search(file)
    (row,), expected = manifest.search.rows, read_weights_by_run(store.uri)
    store.get_run_directory(row.trials[row.best[0]].runs[0].id).weights.remove()
    run_search(file)
    assert read_weights_by_run(store.uri) == expected


def test_manifest_order_ignores_mtimes_and_unrelated_files(tmp_path, caplog):
    study, store = write_study(tmp_path), Store(tmp_path / "store")
    store.create()
    plans = [make_plan(load_study(study, [f"train.steps={n}"]), "fp32") for n in (3, 2, 1)]
    for age, plan in enumerate(plans):
        file = Path(store.write_manifest(plan.manifest, plan.key).path)
        os.utime(file, (time.time() - 100 * age,) * 2)
    file.with_name("Thumbs.db").write_text("x")
    file.with_name(f"{'0' * 16}.json").write_text('{"name": "tri')
    assert list(store.list_manifests("trial")) == [plan.key for plan in plans]


@pytest.mark.slow
def test_moved_store_with_corrupt_databases_is_rebuilt(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = write_search(tmp_path, set=FP32, trials=2)
    manifest, _ = run_search(file, store="old")
    assert cli("sync", "--store", "old").returncode == 0
    (tmp_path / "old").rename(tmp_path / "new")
    for corrupt_names in (["optuna.db", "mirror.json"], ["mlflow.db"]):
        for name in corrupt_names:
            (tmp_path / "new" / name).write_bytes(b"torn" * 2000)
        result = cli("run", file, "--store", "new", "--set", "table.decimals=1")
        assert result.returncode == 0 and "behind" not in result.stderr, result.stderr
        assert not (tmp_path / "old").exists()
        assert len(load_optuna_study(manifest, Store(tmp_path / "new")).trials) == 2
    assert len(list_mlflow_runs(f"sqlite:///{tmp_path}/new/mlflow.db")[1]) == 2


def test_store_copy_does_not_inherit_locks(tmp_path):
    with open_scheduler(write_study(tmp_path)) as (plan, scheduler, store):
        scheduler.start_next_task()
        copy = Store(shutil.copytree(store.uri, tmp_path / "copy"))
        assert (
            plan.runs[0].id in store.locks.list_locked_names()
            and not copy.locks.list_locked_names()
        )


def test_command_with_expired_lease_writes_nothing(tmp_path):
    import torch

    study = write_study(tmp_path)
    with open_scheduler(study) as (_, scheduler, store):
        task, lease = scheduler.start_next_task(), store.locks.open_lease()
        (store.root / "claimants" / lease).write_json({"machine": "asleep", "beat": 0})
        run_locally(study, store.uri)
        files_before = read_files(store.uri)
        (Path(store.uri) / "runs" / task.name / "weights.safetensors").unlink()
        with pytest.raises(LeaseExpiredError, match="has stopped writing"):
            worker_store = Store(store.uri).with_lease(lease)
            execute_job(task.stages[0][0], worker_store, torch.device("cpu"), lambda: None)
        with pytest.raises(LeaseExpiredError):
            scheduler.complete_stage(task, 0, [JobOutcome("failed", "late")])
        assert read_files(store.uri).items() < files_before.items()


@pytest.mark.slow
def test_redo_replaces_result_only_after_new_run_completes(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    factors = {"nms": {"loose": {}, "tight": {"eval.nms_iou": 0.2}}}
    study = write_study(tmp_path, set=FP32, factors=factors)
    plan, store = run_locally(study, tmp_path / "detsweep-store")
    run, original_weights = plan.runs[0], read_weights_by_run(store.uri)
    run_directory = store.get_run_directory(run.id)
    results = run_directory.read_results()
    store.get_evaluation_directory(run.ref).result.update(metrics={"mAP": 0.99})
    assert cli("sync").returncode == 0

    (tmp_path / "shapes").rename(tmp_path / "moved")
    rejected = cli("redo", run.id[:6])
    assert rejected.returncode == 2 and store.get_status(run.ref).metrics == {"mAP": 0.99}
    completed = cli("redo", run.id[:6], "--set", "data.path=moved", "--json")
    assert completed.returncode == 0 and json.loads(completed.stdout)["id"] == run.id, (
        completed.stderr
    )
    assert (
        count_trained_steps(store.uri) == 24 and read_weights_by_run(store.uri) == original_weights
    )
    assert {k: r.metrics for k, r in run_directory.read_results().items()} == {
        key: result.metrics for key, result in results.items()
    }
    assert (run_directory.superseded / f"1/evaluations/{run.evaluation}/result.json").exists()
    (synced_run,) = list_mlflow_runs(f"sqlite:///{store.uri}/mlflow.db")[1]
    assert synced_run.data.metrics["mAP"] == results[run.evaluation].metrics["mAP"]
    assert not (store.redo_stores).list_names() and list(store.list_manifests()) == [plan.key]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("learning_rate", "exit_status", "state"), [(0.01, 0, "done"), (1e30, 1, "diverged")]
)
def test_redo_retrains_diverged_run(cli, tmp_path, learning_rate, exit_status, state):
    study = write_study(
        tmp_path, set={"train.lr": learning_rate, "data.val": "val", "train.keep_best": 5}
    )
    with open_scheduler(study, store="detsweep-store") as context:
        plan, scheduler, store = context
        scheduler.complete_stage(
            scheduler.start_next_task(), 0, [JobOutcome("diverged", "a bad device")]
        )
    assert cli("redo", plan.runs[0].id, "--store", store.uri).returncode == exit_status
    assert store.get_status(plan.runs[0].ref).state == state
    best_step = store.get_run_directory(plan.runs[0].id).provenance.read().best_step
    assert (best_step in (5, 10, 12)) == (state == "done")
