"""Runs with `train.steps: 0`, which only evaluate their initial weights."""

import json

import pytest

from detectors.base.errors import InputError
from detectors.data.synthetic import CLASSES
from tests.detectors.small_transformers import save_small_model
from tests.studies import count_trained_steps, run_locally, write_study


@pytest.mark.parametrize("schedule", ["constant", "cosine", "wsd", "polynomial"])
def test_zero_step_run_reproduces_detections_of_initial_weights(tmp_path, schedule):
    study = write_study(tmp_path)
    plan, store = run_locally(study, tmp_path / "store")
    (source_run,) = plan.manifest.rows[0].runs
    overrides = (
        f"init={source_run.id}",
        "train.steps=0",
        "train.warmup=5",
        f"train.schedule={schedule}",
    )
    plan, _ = run_locally(study, tmp_path / "store", *overrides, "seeds=[0, 1]")
    (zero_step_run,) = plan.manifest.rows[0].runs
    assert zero_step_run.id != source_run.id and count_trained_steps(tmp_path / "store") == 12
    actual, expected = (
        store.get_evaluation_directory(run).detections.read_bytes()
        for run in (zero_step_run, source_run)
    )
    assert actual == expected


def test_class_missing_from_weights_requires_mapping(tmp_path, cli):
    save_small_model("rt_detr", tmp_path / "model", ["oval", *CLASSES[1:]])
    detector = {"type": "transformers", "name": "model"}
    study = write_study(tmp_path, set={"model.detector": detector, "train.steps": 0})
    with pytest.raises(InputError, match="the weights do not know ellipse"):
        run_locally(study, tmp_path / "store")
    class_mapping = "model.detector.same_classes={ellipse: oval}"
    run_locally(study, tmp_path / "store", class_mapping)
    result = cli("status", study, "--set", class_mapping, "--store", tmp_path / "store", "--json")
    assert [run["state"] for run in json.loads(result.stdout)["runs"]] == ["done"]


def test_plan_reports_changed_weights_in_model_directory(tmp_path, cli):
    save_small_model("rt_detr", tmp_path / "model")
    detector = {"type": "transformers", "name": "model"}
    study = write_study(tmp_path, set={"model.detector": detector, "train.steps": 0})
    run_locally(study, tmp_path / "store")
    save_small_model("rt_detr", tmp_path / "model", CLASSES[::-1])
    result = cli(
        "plan", study, "--store", tmp_path / "store", "--json", "--set=train.precision=fp32"
    )
    assert json.loads(result.stdout)["not_reused"] == {
        "baseline": ["the pretrained weights differ"]
    }
