"""Result files as rows of a study, alongside trained rows."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from benchmarks.compare import write_results
from detectors.base.errors import InputError
from detectors.data.dataset import read_ground_truth
from detectors.evaluation.results.coco_dictionary import write_detections, write_ground_truth
from orchestrator.planning.planner import make_plan
from orchestrator.study.loader import load_study
from orchestrator.tracking import get_embedded_uri
from orchestrator.tracking.sync_loop import sync_store
from tests.detectors.evaluation.simulated_detectors import make_ground_truth
from tests.detectors.small_transformers import make_small_component
from tests.fake_stores import load_table
from tests.orchestrator.tables.test_latex import compile_latex
from tests.result_files import make_near_perfect_detections
from tests.studies import list_mlflow_runs, run_locally, write_study

EXTERNAL_RESULTS = {"files": "yolo/*.json", "parameters": 3.2e6, "latency_ms": 8, "device": "T4"}


def write_mixed_study(directory, results=EXTERNAL_RESULTS, **levels):
    """Write a study with a trained row, a row of three result files, and the extra `levels`."""
    factors = {"detector": {"ssd": {}, "yolo": {"results": results}, **levels}}
    table = {"metrics": ["mAP", "parameters"]}
    study = write_study(
        directory, set={"train.steps": 4}, factors=factors, seeds=[0, 1], table=table
    )
    ground_truth = read_ground_truth(directory / "shapes", "test")
    for seed in range(3):
        write_detections(
            ground_truth,
            make_near_perfect_detections(ground_truth, seed),
            directory / f"yolo/{seed}.json",
        )
    return study


@pytest.fixture(scope="module")
def mixed_study(tmp_path_factory):
    """The file, plan and store of a finished study with trained and external rows."""
    directory = tmp_path_factory.mktemp("mixed")
    study = write_mixed_study(
        directory, detr={"model.detector": make_small_component("detr"), "train.lr": 1e-4}
    )
    return study, *run_locally(study, directory / "store")


def test_external_rows_are_marked_and_need_no_source_files(cli, mixed_study, tmp_path):
    study, _, store = mixed_study
    shutil.copy(study, tmp_path)
    arguments = ("table", tmp_path / study.name, "--store", study.parent / "store")
    ssd, yolo, detr = json.loads(cli(*arguments, "--json").stdout)["rows"]
    assert [row["metrics"]["mAP"]["n"] for row in (ssd, yolo, detr)] == [2, 3, 2]
    assert yolo["metrics"]["mAP"]["mean"] == pytest.approx(1) and not ssd["trained_elsewhere"]
    assert yolo["difference"]["low"] > 0.5 and yolo["difference"]["more_seeds"] == 1
    text = cli(*arguments, "--set", "table.metrics=[mAP, parameters, fps]").stdout
    assert all(
        fragment in text for fragment in ("0.00¶", "3200.00‖", "125.00‖", "¶ Trained elsewhere")
    )
    assert "| FPS | FPS (T4, as given) |" in " ".join(text.split())
    stored_file = store.get_run_directory(yolo["runs"][1]["id"]).originals / "1.json"
    assert stored_file.read_bytes() == (study.parent / "yolo/1.json").read_bytes()
    for command in ("redo", "export"):
        options = ["--out", tmp_path / "m.onnx"] if command == "export" else []
        result = cli(command, yolo["runs"][0]["id"], *arguments[2:], *options)
        assert result.returncode == 2 and "trained elsewhere" in result.stderr


def test_mlflow_tags_external_runs_as_trained_elsewhere(mixed_study):
    store = mixed_study[2]
    assert sync_store(store, None) is None
    client, runs = list_mlflow_runs(get_embedded_uri(store))
    imported = [run for run in runs if "detsweep.trained_elsewhere" in run.data.tags]
    assert sorted(run.data.params["results"] for run in imported) == [
        f"yolo/{n}.json" for n in range(3)
    ]
    assert len(runs) == 7 and imported[0].data.metrics["mAP"] == pytest.approx(1)
    row = client.get_run(imported[0].data.tags["mlflow.parentRunId"]).data
    assert row.metrics["given/parameters_mean"] == 3.2e6 and "parameters_mean" not in row.metrics


@pytest.mark.slow
def test_table_with_external_rows_compiles_in_latex(mixed_study, tmp_path):
    _, plan, store = mixed_study
    text, _ = compile_latex(tmp_path, [load_table(plan.manifest, store)], r"\usepackage{booktabs}")
    assert {"ssd", "yolo", "detr", "elsewhere;", "Given"} <= set(text.split())


def test_external_run_ids_depend_on_file_content(tmp_path, cli):
    def list_run_ids():
        return [run.id for run in make_plan(load_study(study), "fp32").manifest.rows[1].runs]

    study = write_mixed_study(tmp_path)
    run_locally(study, tmp_path / "store")
    original_ids, file = list_run_ids(), tmp_path / "yolo/2.json"
    content = json.loads(file.read_text())
    file.unlink()
    (file := file.with_name("7.json")).write_text(json.dumps(content, indent=2))
    assert list_run_ids() == original_ids
    content["annotations"][0]["score"] = 0.123
    file.write_text(json.dumps(content))
    assert list_run_ids()[:2] == original_ids[:2] and list_run_ids()[2] != original_ids[2]
    assert "yolo/*.json" in cli("table", study, "--store", tmp_path / "store").stderr


@pytest.mark.parametrize(
    ("results", "override", "message"),
    [
        ("nowhere/*.json", "seeds=[0]", "no file matches"),
        ("yolo/*.json", "data.eval=val", "yolo/0.json"),
        ("yolo/*.json", "results=yolo/0.json", "belongs in a level"),
        ("yolo/*.json", "factors.rate={low: {}, high: {train.lr: 1}}", "cannot change the result"),
        (EXTERNAL_RESULTS | {"parameters": 3.2}, "seeds=[0]", "looks like millions"),
        (EXTERNAL_RESULTS | {"device": ""}, "seeds=[0]", "where latency_ms was measured"),
    ],
)
def test_plan_rejects_invalid_external_results(tmp_path, results, override, message):
    with pytest.raises(InputError, match=message):
        make_plan(load_study(write_mixed_study(tmp_path, results), [override]), "fp32")


def test_dataset_placeholder_selects_result_files_per_dataset(tmp_path):
    study = write_study(
        tmp_path,
        factors={"detector": {name: {"results": f"{{dataset}}/{name}*.json"} for name in "ab"}},
        datasets={"val": {"data.eval": "val", "train.steps": 3}, "test": {}},
        seeds={"first": 3},
    )
    for split in ("val", "test"):
        ground_truth = read_ground_truth(tmp_path / "shapes", split)
        for seed, name in enumerate("aabb"):
            write_detections(
                ground_truth,
                make_near_perfect_detections(ground_truth, seed),
                tmp_path / split / f"{name}{seed}.json",
            )
    plan, store = run_locally(study, tmp_path / "store")
    table = load_table(plan.load_manifest(store), store)
    assert table.rows_by_name["val: detector=b"].imported.files == ("val/b2.json", "val/b3.json")
    assert list(table.overall_differences) == ["detector=b"]


def test_partly_shifted_images_are_rejected_with_dataset_ids(tmp_path):
    study = write_study(tmp_path, factors={"detector": {"a": {"results": "a.json"}}})
    ground_truth = make_ground_truth(np.random.default_rng(0), 60, 3)
    names = np.array([f"{index:03}.jpg" for index in range(60)], "S")
    for index, name in enumerate(names):
        image = Image.new("RGB", (500, 500), (4 * index, 0, 0))
        image.save(tmp_path / name.decode())
    write_ground_truth(replace(ground_truth, files=names), tmp_path / "truth.json")
    run = make_near_perfect_detections(ground_truth, 0)
    write_results(replace(run, images=run.images - (run.images >= 40)), tmp_path / "a.json")
    overrides = [f"data.path={tmp_path / 'truth.json'}", "data.train=all", "data.eval=all"]
    with pytest.raises(InputError, match=r"ids 40 to 59 fit images 41 to 60 \(a shift of \+1"):
        make_plan(load_study(study, overrides), "fp32")
