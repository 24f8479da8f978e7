"""`detsweep run`, with real Ray and MLflow."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from collections import Counter
from urllib.parse import quote

import pytest
import torch

from detectors.ops.devices import get_native_precision
from tests.studies import (
    count_trained_steps,
    list_mlflow_runs,
    read_run_record,
    run_detsweep,
    run_locally,
    write_study,
)

HEAD_FACTOR = {"head": {"plain": {}, "deep": {"model.head": {"type": "single_path", "width": 4}}}}


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """A directory with a study of four runs, whose name has spaces, accents and a percent sign."""
    directory = tmp_path_factory.mktemp("run") / "my résumé 100%"
    directory.mkdir()
    write_study(directory, factors=HEAD_FACTOR, seeds=[0, 1], set={"eval.every": 5})
    return directory


@pytest.fixture(scope="module")
def first_run(study_directory):
    """The completed process of the first `detsweep run` of the study."""
    result = run_detsweep("run", "study.yaml", cwd=study_directory)
    assert result.returncode == 0, result.stderr
    return result


def list_run_statuses(cli, directory):
    """Return the runs that `status --json` prints for the study in `directory`."""
    result = cli(
        "status", directory / "study.yaml", "--store", directory / "detsweep-store", "--json"
    )
    return json.loads(result.stdout)["runs"]


def test_run_prints_and_saves_table_and_logs_ray_output(cli, study_directory, first_run):
    runs = list_run_statuses(cli, study_directory)
    assert [run["state"] for run in runs] == ["done"] * 4
    saved_table = (study_directory / "detsweep-store/tables/trial.md").read_text()
    for row in ("baseline", "head=deep"):
        scores = [100 * run["metrics"]["mAP"] for run in runs if run["row"] == row]
        cell = f"{statistics.mean(scores):.2f} ± {statistics.stdev(scores):.2f}"
        assert cell in first_run.stdout and cell in saved_table.replace("*", "")
    assert "INFO" not in first_run.stdout + first_run.stderr
    (log,) = (study_directory / "detsweep-store/logs").iterdir()
    assert "Started a local Ray instance" in log.read_text()
    assert {path.name for path in study_directory.iterdir()} == {
        "study.yaml",
        "shapes",
        "detsweep-store",
    }


def test_run_in_reused_worker_equals_run_in_new_process(cli, study_directory, first_run, tmp_path):
    store = study_directory / "detsweep-store"
    (log,) = (store / "logs").iterdir()
    assert log.read_text().count("Started training worker group") == 1
    last_run_directory = store / "runs" / list_run_statuses(cli, study_directory)[-1]["id"]
    output = subprocess.check_output(
        [sys.executable, "-m", "detectors", last_run_directory / "config.json", tmp_path],
        env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
    )
    assert json.loads(output)["metrics"] == list_run_statuses(cli, study_directory)[-1]["metrics"]
    assert (tmp_path / "weights.safetensors").read_bytes() == (
        last_run_directory / "weights.safetensors"
    ).read_bytes()


def test_mlflow_has_one_complete_copy_of_each_run(cli, study_directory, first_run):
    store = study_directory / "detsweep-store"
    client, synced_runs = list_mlflow_runs(f"sqlite:///{quote(str(store))}/mlflow.db")
    runs = {run["id"]: run for run in list_run_statuses(cli, study_directory)}
    assert Counter(m.data.tags["detsweep.run_id"] for m in synced_runs) == Counter(list(runs))
    for synced_run in synced_runs:
        run = runs[synced_run.data.tags["detsweep.run_id"]]
        assert synced_run.info.status == "FINISHED"
        assert synced_run.data.metrics["mAP"] == run["metrics"]["mAP"]
        assert synced_run.data.params["seed"] == str(run["seed"])
        assert synced_run.data.params["train.lr"] == "0.01"
        assert synced_run.data.tags["detsweep.version.torch"] in torch.__version__
        losses = client.get_metric_history(synced_run.info.run_id, "loss")
        assert sorted(point.step for point in losses) == [2, 4, 6, 8, 10, 12]
        curve = read_run_record(store, run["id"], "journal.json")["curve"]
        assert {p.step: p.value for p in losses} == dict(
            zip(curve["step"], curve["loss"], strict=True)
        )
        scores = client.get_metric_history(synced_run.info.run_id, "mAP")
        assert sorted(point.step for point in scores) == [5, 10, 12]


def test_rerun_trains_only_new_runs(study_directory, first_run, tmp_path):
    store = shutil.copytree(study_directory / "detsweep-store", tmp_path / "store")
    rerun = run_detsweep("run", "study.yaml", "--store", store, cwd=study_directory)
    assert (rerun.returncode, rerun.stdout) == (0, first_run.stdout)
    assert "Starting Ray" not in rerun.stderr and count_trained_steps(store) == 4 * 12

    study, precision_override = (
        study_directory / "study.yaml",
        f"train.precision={get_native_precision(torch.device('cpu'))}",
    )
    run_locally(study, store, precision_override, "seeds=[0, 1, 2]")
    assert count_trained_steps(store) == 6 * 12
    run_locally(study, store, precision_override, "factors.head.wide={model.backbone.width: 6}")
    assert count_trained_steps(store) == 8 * 12
    plan, reopened = run_locally(study, store, precision_override, "eval.nms_iou=0.6")
    assert count_trained_steps(store) == 8 * 12
    assert all(len(reopened.get_run_directory(run.id).read_results()) == 2 for run in plan.runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("resources={workers: 999, gpus_per_worker: 1}", "resources.* needs 999 GPUs.* short"),
        ("data.path=nowhere", "data.path: .*nowhere"),
        ("data.path=null", "data.path: names no dataset"),
    ],
)
def test_run_rejects_invalid_study_before_creating_store(tmp_path, override, message):
    write_study(tmp_path)
    result = run_detsweep("run", "study.yaml", "--set", override, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(f"error: study.yaml.*{message}.*\n", result.stderr)
    assert not (tmp_path / "detsweep-store").exists()


def test_read_only_commands_import_neither_ray_nor_mlflow(study_directory, first_run):
    for command in (["--help"], *([name, "study.yaml"] for name in ("plan", "status", "table"))):
        result = run_detsweep(*command, cwd=study_directory, env={"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.returncode == 0 and "typer" in imported
        assert not imported & {"ray", "mlflow"}


@pytest.mark.idle
def test_latency_is_measured_after_all_training_finishes(cli, tmp_path):
    settings, table = {"resources.max_concurrent": 2}, {"metrics": ["mAP", "latency_ms"]}
    study = write_study(tmp_path, set=settings, factors=HEAD_FACTOR, table=table)
    result = cli("run", study, "--store", tmp_path / "store")
    assert result.returncode == 0 and "not timed" not in result.stderr, result.stderr
    latency_mtimes, result_mtimes = (
        [file.stat().st_mtime for file in tmp_path.glob(f"store/runs/*/evaluations/*/{name}.json")]
        for name in ("latency", "result")
    )
    assert len(latency_mtimes) == 2 and min(latency_mtimes) > max(result_mtimes)
    assert len(re.findall(r"\d \[[\d.]+, [\d.]+\]", result.stdout)) == 2  # each with its spread
